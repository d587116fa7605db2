"""The `spark("database.table")` source function, for a table or view that Spark aggregates."""

import re

from bayesspec.plugin import Request, Source, SourceKind, SpecError, hookimpl


@hookimpl
def bayesspec_sources() -> list[SourceKind]:
    """Register the source function `spark`."""
    return [SourceKind("spark", _open_spark_source)]


def _open_spark_source(request: Request) -> Source:
    """Open the table or view that `request` names, or raise `SpecError` if its argument is not a plain name."""
    match request.arguments:
        # Anything more than a plain name could be a URL, or SQL that calls Java.
        case [str(name)] if re.fullmatch(r"\w+(\.\w+){0,2}", name, re.ASCII):
            from bayesspec_spark.source import SparkSource

            return SparkSource(name, request.span)
    fix = 'Write spark("database.table"). For a query, define a view in Spark and name that.'
    raise SpecError("`spark` takes the name of one table or view", request.span, fix)
