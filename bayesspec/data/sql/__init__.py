"""The compiler from expressions to SQL, and `SqlSource`, which a plugin subclasses to add an SQL engine."""

from bayesspec.data.sql.columns import Column, Kind, SqlRelation
from bayesspec.data.sql.dialects import Dialect
from bayesspec.data.sql.source import SqlSource, as_arrays

__all__ = ["Column", "Dialect", "Kind", "SqlRelation", "SqlSource", "as_arrays"]
