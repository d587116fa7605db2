"""The `sql` source function. A spec contains only a connection's name, which is resolved to a URL here."""

import os
import re

from bayesspec.data.source import Request, Source, SourceKind
from bayesspec.errors import SpecError


def open_database_source(request: Request) -> Source:
    """Open the source for the `sql(name, query)` call in `request`.

    The URL comes from `request.databases`, or else from the environment variable `BAYESSPEC_DB_<NAME>`.
    """
    match request.arguments:
        case [str(name), str(query)] if re.fullmatch(r"[\w-]+", name):
            environment_variable = f"BAYESSPEC_DB_{name.upper().replace('-', '_')}"
        case _:
            fix = 'Write sql("warehouse", "SELECT …"), and give the address with --db warehouse=URL.'
            raise SpecError("`sql` takes the name of a connection, not its URL, and a query", request.span, fix)
    url = request.databases.get(name) or os.environ.get(environment_variable)
    if not url:
        fix = f"Give it with --db {name}=URL, or in the environment variable {environment_variable}."
        raise SpecError(f"the connection `{name}` has no address", request.span, fix)
    try:
        from bayesspec.data.database import DatabaseSource

        return DatabaseSource(name, url, query)
    except ImportError as error:
        fix = "Install it with: pip install sqlalchemy sqlglot"
        raise SpecError(f"`sql` needs {error.name}, which is not installed", request.span, fix) from None
    except SpecError as error:
        error.span = request.span
        raise


SQL_SOURCE_KIND = SourceKind("sql", open_database_source)
