"""Data sources: inline lists, data frames, files and databases behind one table interface."""

from bayesspec.data.column_matching import find_column
from bayesspec.data.connections import SQL_SOURCE_KIND
from bayesspec.data.dataframes import create_source_from_object
from bayesspec.data.files import READ_SOURCE_KIND
from bayesspec.data.in_memory import ArraySource
from bayesspec.data.source import GroupedAggregates, Request, RowLocation, Source, SourceKind
from bayesspec.hooks import hookimpl

__all__ = [
    "ArraySource",
    "GroupedAggregates",
    "Request",
    "RowLocation",
    "Source",
    "SourceKind",
    "bayesspec_sources",
    "create_source_from_object",
    "find_column",
]


@hookimpl
def bayesspec_sources() -> list[SourceKind]:
    """Register the built-in source functions `read` and `sql`."""
    return [READ_SOURCE_KIND, SQL_SOURCE_KIND]
