"""A source for the result of a PostgreSQL or SQLite query, aggregated inside the database."""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import sqlalchemy
import sqlglot
from sqlglot import exp

from bayesspec.data.sql import Column, Kind, SqlSource, as_arrays
from bayesspec.data.sql.dialects import POSTGRES_DIALECT, SQLITE_DIALECT, quote_sql_identifier
from bayesspec.errors import SpecError

_BATCH_ROW_COUNT = 1 << 15  # Bounds the memory used by the driver's row tuples.
_CONNECT_TIMEOUT_SECONDS = 10  # The URL's `connect_timeout` overrides it.
_SQLITE_PROGRESS_INSTRUCTION_COUNT = 100_000  # Virtual machine instructions between checks for Ctrl-C.
_COLUMN_TYPE_BY_POSTGRES_OID: dict[object, Kind] = {
    16: "boolean",
    20: "integer",  # bigint
    21: "integer",  # smallint
    23: "integer",
    25: "text",
    700: "float",  # real
    701: "float",  # double precision
    1043: "text",  # varchar
    1114: "timestamp",
    1700: "float",  # numeric
}
_POSTGRES_SESSION_STATEMENTS = (
    # Every scan sees the same rows, in the same order.
    "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY",
    "SET LOCAL synchronize_seqscans = off",
    "SET LOCAL cursor_tuple_fraction = 1",
    "SET LOCAL standard_conforming_strings = on",
    "SET LOCAL extra_float_digits = 3",
    "SET LOCAL jit = off",
)


class DatabaseSource(SqlSource):
    """The rows of `query` on the connection `name` at `url`, read in one read-only transaction."""

    def __init__(self, name: str, url: str, query: str) -> None:
        """Connect to `url`, which messages call `name`, and read the columns of the single SELECT `query`."""
        self.description = f"the query on `{name}`"
        self._url = _parse_database_url(name, url)
        is_sqlite = self._url.get_backend_name() == "sqlite"
        self.dialect = SQLITE_DIALECT if is_sqlite else POSTGRES_DIALECT
        self.table = f"(\n{_extract_single_select(query, self.dialect.name)}\n) AS bayesspec_query"
        with self._translate_errors(f"cannot connect to `{name}`"):
            self._connection = self._open_sqlite() if is_sqlite else self._open_postgres()
        try:
            with (
                self._translate_errors(f"{self.description} failed"),
                self._execute_sql(f"SELECT * FROM {self.table} LIMIT 0") as result,
            ):
                fields = result.cursor.description
        except BaseException:
            self.close()
            raise
        self.columns = [field[0] for field in fields]
        self.stored = {field[0]: self._build_column(quote_sql_identifier(field[0]), field[1]) for field in fields}

    def stream(self, sql: str, is_text_column: Sequence[bool]) -> Iterator[list[np.ndarray]]:
        """Run `sql` and yield batches of columns: object arrays where `is_text_column` is true, or else floats."""
        with self._translate_errors(f"{self.description} failed"), self._execute_sql(sql) as result:
            for rows in result.partitions(_BATCH_ROW_COUNT):
                yield as_arrays(rows, is_text_column)

    def disconnect(self) -> None:
        """Close the connection, so that the transaction holds no locks. No query can follow."""
        self.close()

    def close(self) -> None:
        """End the transaction and close the connection."""
        self._connection.close()

    def _execute_sql(self, sql: str) -> sqlalchemy.CursorResult[Any]:
        """Execute `sql` in a server-side cursor, which accepts only a single SELECT statement."""
        options = {"no_parameters": True, "stream_results": True}
        return self._connection.exec_driver_sql(sql, execution_options=options)

    def _open_postgres(self) -> sqlalchemy.Connection:
        """Connect to PostgreSQL, with psycopg unless the URL names a driver, and begin a read-only transaction."""
        url = self._url if "+" in self._url.drivername else self._url.set(drivername="postgresql+psycopg")
        url = url.set(query={"connect_timeout": str(_CONNECT_TIMEOUT_SECONDS), **url.query})
        connection = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).connect()
        for statement in _POSTGRES_SESSION_STATEMENTS:
            connection.exec_driver_sql(statement)
        return connection

    def _open_sqlite(self) -> sqlalchemy.Connection:
        """Open the SQLite file read-only, record it in `self.files`, and begin a transaction."""
        path = Path(self._url.database or "").absolute()
        self.files = (path,)
        driver_connection = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)
        # Python handles Ctrl-C only while it runs bytecode, and an exception in this handler aborts the query.
        driver_connection.set_progress_handler(lambda: None, _SQLITE_PROGRESS_INSTRUCTION_COUNT)
        engine = sqlalchemy.create_engine("sqlite://", creator=lambda: driver_connection, poolclass=sqlalchemy.NullPool)
        connection = engine.connect()
        connection.exec_driver_sql("BEGIN")
        return connection

    def _build_column(self, identifier: str, type_code: object) -> Column:
        """Describe the column with the quoted `identifier` and DB-API `type_code`. SQLite columns are `mixed`."""
        if self.dialect is SQLITE_DIALECT:
            return Column(f"{identifier} COLLATE BINARY", "mixed")
        return Column(identifier, _COLUMN_TYPE_BY_POSTGRES_OID.get(type_code, "other"))

    @contextmanager
    def _translate_errors(self, message_prefix: str) -> Iterator[None]:
        """Convert driver errors in the block to a `SpecError` that starts with `message_prefix`, masking passwords."""
        try:
            yield
        except ImportError as error:
            fix = 'Install it with: pip install "psycopg[binary]"'
            raise SpecError(f"{message_prefix}: the driver {error.name} is not installed", fix=fix) from None
        except (sqlalchemy.exc.SQLAlchemyError, sqlite3.Error, UnicodeError) as error:
            driver_error = getattr(error, "orig", None) or error
            cause = str(driver_error).strip().partition("\n")[0]
            if cause == "interrupted":
                raise KeyboardInterrupt from None
            for password in (self._url.password, *self._url.normalized_query.get("password", ())):
                if password:
                    cause = cause.replace(password, "***")
            raise SpecError(f"{message_prefix}: {cause}") from None


def _parse_database_url(name: str, url: str) -> sqlalchemy.URL:
    """Parse the PostgreSQL or SQLite `url` of the connection `name`, or raise a `SpecError` that does not quote it."""
    try:
        # Hosting services issue the short scheme `postgres:`, which SQLAlchemy does not accept.
        parsed_url = sqlalchemy.make_url(re.sub("^postgres:", "postgresql:", url))
    except sqlalchemy.exc.ArgumentError, ValueError:
        parsed_url = None
    # After an unescaped @, the end of the password would be parsed as the host name, which error messages show.
    has_unescaped_at = re.match(r"[^:]*://[^:/]*:[^@]*@[^?]*@", url)
    if parsed_url is None or has_unescaped_at or parsed_url.get_backend_name() not in ("postgresql", "sqlite"):
        fix = (
            "Write postgresql://user@host/database or sqlite:///file.db. "
            "A password follows the user name and a colon, with %40 for an @."
        )
        raise SpecError(f"the address of `{name}` is not a PostgreSQL or SQLite URL", fix=fix)
    return parsed_url


def _extract_single_select(query: str, dialect_name: str) -> str:
    """Return `query` verbatim without its semicolon, or raise `SpecError` unless it is one read-only SELECT.

    `dialect_name` selects sqlglot's parser.
    """
    try:
        nodes = sqlglot.parse(query, dialect_name)
    except (sqlglot.errors.SqlglotError, RecursionError) as error:
        raise SpecError(f"the query cannot be read: {str(error).splitlines()[0]}") from None
    statements = [node for node in nodes if node and not isinstance(node, exp.Semicolon)]
    writing_node_types = (exp.DML, exp.DDL, exp.Into, exp.Lock, exp.Command)
    if len(statements) != 1 or not isinstance(statements[0], exp.Query) or statements[0].find(*writing_node_types):
        raise SpecError("the query must be a single SELECT, which changes nothing")
    tokens = sqlglot.tokenize(query, dialect_name)
    tokens = [token for token in tokens if token.token_type != sqlglot.TokenType.SEMICOLON]
    return query[tokens[0].start : tokens[-1].end + 1]
