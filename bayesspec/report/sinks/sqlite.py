"""A history of runs in a SQLite file."""

import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from itertools import repeat
from pathlib import Path

from bayesspec.errors import SpecError
from bayesspec.report import Report, long_table
from bayesspec.report.sinks.base import CommitFunction

SCHEMA_VERSION = 1
_LOCK_TIMEOUT_SECONDS = 60  # Long enough for a concurrent run to write all its outputs.
_SCHEMA_STATEMENTS = (
    "CREATE TABLE bayesspec_schema (version INTEGER NOT NULL)",
    f"INSERT INTO bayesspec_schema VALUES ({SCHEMA_VERSION})",
    "CREATE TABLE runs (run INTEGER PRIMARY KEY, time TEXT, spec_hash TEXT, seed TEXT, title TEXT, passed INTEGER)",
    "CREATE TABLE queries (run INTEGER REFERENCES runs, query TEXT, text TEXT, method TEXT)",
    "CREATE TABLE warnings (run INTEGER REFERENCES runs, code TEXT, message TEXT)",
    "CREATE TABLE results (run INTEGER REFERENCES runs, query TEXT)",
    "CREATE INDEX results_by_run ON results (run)",
)


@contextmanager
def append_run(report: Report, path: Path) -> Iterator[CommitFunction]:
    """Insert `report` into the SQLite file at `path` in one transaction, and yield the function that commits it.

    Leaving without a commit rolls back, and deletes the file if this call created it.
    """
    existed = path.exists()
    try:
        with closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            _ensure_schema(connection, path)
            _insert_run(connection, report)
            yield connection.commit
    finally:
        if not existed and path.exists() and not path.stat().st_size:
            path.unlink()


def recognize_sqlite(path: Path, query_names: Collection[str]) -> bool:
    """Return whether `path` is a database with this sink's tables or with none. Any `query_names` can be added."""
    try:
        with closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS)) as connection:
            names = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
    except sqlite3.OperationalError as error:
        raise SpecError(f"the sqlite sink cannot read {path}: {error}") from error
    except sqlite3.DatabaseError:
        return False
    return not names or "bayesspec_schema" in names


def _ensure_schema(connection: sqlite3.Connection, path: Path) -> None:
    """Create the tables through `connection` if absent. Raises `SpecError`, naming `path`, for another version."""
    if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'bayesspec_schema'").fetchone():
        for statement in _SCHEMA_STATEMENTS:
            connection.execute(statement)
    (version,) = connection.execute("SELECT max(version) FROM bayesspec_schema").fetchone()
    if version != SCHEMA_VERSION:
        cause = f"{path} holds runs in schema version {version}, and this bayesspec writes version {SCHEMA_VERSION}"
        raise SpecError(cause, fix="Write to a new file.")


def _insert_run(connection: sqlite3.Connection, report: Report) -> None:
    """Insert `report` as a new run, with its queries, warnings and results, through `connection`."""
    timestamp = datetime.now(UTC).isoformat(timespec="seconds")
    run_row = (timestamp, report.provenance.spec_hash, str(report.provenance.seed), report.title, report.passed)
    run_id = connection.execute("INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?)", run_row).lastrowid
    query_rows = [(run_id, name, result.query, result.method) for name, result in report.items()]
    connection.executemany("INSERT INTO queries VALUES (?, ?, ?, ?)", query_rows)
    warning_rows = [(run_id, warning.code, warning.message) for warning in report.warnings]
    connection.executemany("INSERT INTO warnings VALUES (?, ?, ?)", warning_rows)
    columns = long_table.build_flat_long_table(list(report.values()))
    _add_missing_columns(connection, columns)
    column_list = ", ".join(map(long_table.quote_sql_identifier, columns))
    placeholders = ", ?" * len(columns)
    result_rows = zip(repeat(run_id), *(column.tolist() for column in columns.values()))
    connection.executemany(f"INSERT INTO results (run, {column_list}) VALUES (?{placeholders})", result_rows)


def _add_missing_columns(connection: sqlite3.Connection, columns: long_table.ColumnsByName) -> None:
    """Add each of `columns` that the table `results` lacks, ignoring letter case, through `connection`."""
    lookup_sql = "SELECT 1 FROM pragma_table_info('results') WHERE name = ? COLLATE NOCASE"
    for name, column in columns.items():
        if not connection.execute(lookup_sql, [name]).fetchone():
            sql_type = long_table.get_sql_type(name, column)
            connection.execute(f"ALTER TABLE results ADD COLUMN {long_table.quote_sql_identifier(name)} {sql_type}")
