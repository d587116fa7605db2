"""The differences between SQL engines, apart from the per-operation templates in `expressions/operations.py`."""

import math
from collections.abc import Callable
from dataclasses import dataclass


def quote_sql_string(text: str) -> str:
    """Return `text` as a standard SQL string literal."""
    return "'" + text.replace("'", "''") + "'"


def quote_sql_identifier(name: str) -> str:
    """Return `name` as a double-quoted SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


@dataclass(frozen=True)
class Dialect:
    """The type names and SQL templates of one engine.

    In templates, `{0}` is the operand, `{spaces}` the characters trimmed from labels, and `{pattern}` a regular
    expression.
    """

    name: str
    """Selects an operation's dialect-specific template."""
    double: str = "DOUBLE"
    text: str = "VARCHAR"
    infinity: str = "CAST('Infinity' AS DOUBLE)"
    is_nan: str | None = "ISNAN({0})"
    """None if NaN is NULL. DuckDB needs a function: it decides comparisons from Parquet statistics, which omit NaN."""
    quote: Callable[[str], str] = quote_sql_string
    trim: str = "TRIM({0}, {spaces})"
    quick_nonblank_test: str = "FALSE"
    """A cheap condition that is true for most labels and for no blank one, which avoids trimming them."""
    regex_match: str = "{0} REGEXP {pattern}"
    try_double: str | None = None
    """A cast that gives NULL for invalid text, which avoids the regular expression for most cells."""
    number_wrapper: str = "{0}"
    """Applied to every number that is read from a column."""
    is_number: str = "FALSE"
    """The condition that a cell of a `mixed` column is a number."""
    mixed_to_text: str = "{0}"
    optimization_fence: str = ""
    """A subquery suffix that stops the optimizer from inlining the subquery's expressions at each use."""
    opaque: str = "{0}"
    """Wraps a condition to prevent predicate pushdown, which would duplicate every shared expression."""
    row_number: str = "ROW_NUMBER() OVER ()"
    sum: str = "SUM({0})"
    """The engine's most accurate floating-point sum."""
    order_by_first_key: str = ""
    """A query suffix that sorts the groups by their first label, if the engine does that faster than Python."""

    def format_constant(self, value: float) -> str:
        """Return SQL for `value` as a double at full precision, with NULL for NaN."""
        if math.isinf(value):
            return self.infinity if value > 0 else f"(-{self.infinity})"
        literal = "NULL" if math.isnan(value) else f"{value:.17e}"
        return f"CAST({literal} AS {self.double})"


DUCKDB_DIALECT = Dialect(
    "duckdb",
    # TRIM with a set of characters is twenty times slower than testing the first and last character.
    trim="CASE WHEN {0} BETWEEN '!' AND '~' AND {0}[-1] BETWEEN '!' AND '~' THEN {0}"
    " WHEN INSTR({spaces}, {0}[1]) + INSTR({spaces}, {0}[-1]) = 0 THEN {0} ELSE TRIM({0}, {spaces}) END",
    quick_nonblank_test="{0} BETWEEN '!' AND '~'",
    regex_match="REGEXP_MATCHES({0}, {pattern})",
    try_double="TRY_CAST({0} AS DOUBLE)",
    is_number="CAST({0} AS VARCHAR) BETWEEN '-' AND ':'",
    mixed_to_text="({0} ->> '$')",
    opaque="CASE WHEN RANDOM() >= 0 THEN {0} END",
    sum="FSUM({0})",
    order_by_first_key=" ORDER BY 1",
)
SQLITE_DIALECT = Dialect(
    "sqlite",
    double="REAL",
    text="TEXT",
    infinity="9e999",
    is_nan=None,
    is_number="TYPEOF({0}) IN ('integer', 'real')",
    mixed_to_text="CAST({0} AS TEXT)",
    optimization_fence=" LIMIT -1 OFFSET 0",
)
POSTGRES_DIALECT = Dialect(
    "postgres",
    double="DOUBLE PRECISION",
    text="TEXT",
    infinity="CAST('Infinity' AS DOUBLE PRECISION)",
    is_nan="{0} = CAST('NaN' AS DOUBLE PRECISION)",
    trim="BTRIM({0}, {spaces})",
    regex_match="{0} ~ {pattern}",
    number_wrapper="CASE WHEN ABS({0}) > 1e304 THEN {0} * {inf} ELSE {0} END",
    optimization_fence=" OFFSET 0",
)
