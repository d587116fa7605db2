"""Compile a stored column to SQL for its numbers and labels, by the same rules as `cell_parsing`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from bayesspec.data import cell_parsing
from bayesspec.data.sql.query_builder import SqlFragment, SqlQueryBuilder
from bayesspec.expressions.dates import DATE_PATTERN

Kind = Literal["integer", "float", "parsed", "boolean", "text", "mixed", "timestamp", "other"]
"""The storage type of a column.

`integer` includes decimals. `parsed` is a float that the engine read from text, in which NaN and infinity are invalid.
`mixed` has a type for each cell. `other`, such as a date, is cast to text. So is `timestamp`, omitting midnight.
"""

NUMERIC_COLUMN_TYPES = ("boolean", "integer", "float")
_TEXT_CAST_TEMPLATES = {"other": "CAST({} AS {})", "timestamp": "REGEXP_REPLACE(CAST({} AS {}), ' 00:00:00$', '')"}
_BOOLEAN_PARSE_TEMPLATE = (
    "CASE LOWER({0}) "
    + "".join(f"WHEN '{word}' THEN {value:g} " for word, value in cell_parsing.BOOLEAN_VALUES.items())
    + "END"
)
_MISSING_MARKERS_SQL = ", ".join(f"'{marker}'" for marker in cell_parsing.MISSING_MARKERS)


@dataclass(frozen=True)
class Column:
    """A stored column: the SQL that reads it, its type, and the format of any numbers that it stores as text."""

    sql: str
    column_type: Kind
    number_format: cell_parsing.NumberFormat = cell_parsing.PLAIN_NUMBER_FORMAT


@dataclass(frozen=True)
class SqlRelation:
    """The SQL that follows FROM, and the columns that a query reads from it, by name."""

    sql: str
    columns: Mapping[str, Column]


class ColumnCompiler:
    """Compiles the ways of reading `column` within the query of `builder`."""

    def __init__(self, builder: SqlQueryBuilder, column: Column) -> None:
        """Register `column`, cast as its type requires, as an input of the query `builder`."""
        self._builder = builder
        self._column = column
        self._dialect = builder.dialect
        cast_template = _TEXT_CAST_TEMPLATES.get(column.column_type, "{}")
        self.raw_value = builder.register_input(cast_template.format(column.sql, self._dialect.text))

    def compile_untrimmed_label(self) -> SqlFragment:
        """Compile the cell as untrimmed text, empty if missing, in one expression that is valid after GROUP BY."""
        column_type = self._column.column_type
        dialect = self._dialect
        text = "CAST({0} AS {text})"
        value = "CAST({0} AS {double})"
        is_integer = (
            f"CASE WHEN ABS({value}) < {cell_parsing.INTEGER_LABEL_BOUND:.0e} THEN {value} = FLOOR({value}) END"
        )
        integer_case = f"WHEN {is_integer} THEN CAST(CAST({{0}} AS BIGINT) AS {{text}})"
        if column_type == "boolean":
            text = "CASE WHEN {0} THEN 'true' WHEN NOT {0} THEN 'false' END"
        elif column_type == "mixed":
            text = dialect.mixed_to_text
            text = f"CASE WHEN NOT {dialect.is_number} THEN {text} {integer_case} ELSE {text} END"
        elif column_type in ("float", "integer"):
            nan_case = f"WHEN {dialect.is_nan.format(value)} THEN NULL " if dialect.is_nan else ""
            text = f"CASE {nan_case}{integer_case} ELSE {text} END"
        return self._builder.fill_template(f"COALESCE({text}, '')", self.raw_value)

    def compile_label(self) -> SqlFragment:
        """Compile the cell as trimmed text, which is empty for a missing value."""
        label = self.compile_untrimmed_label()
        if self._column.column_type in NUMERIC_COLUMN_TYPES:
            return label
        return self._builder.fill_template(self._dialect.trim, label)

    def compile_has_label(self) -> SqlFragment:
        """Compile the condition that the cell is neither missing nor blank."""
        if self._column.column_type in ("integer", "boolean"):
            return self._builder.fill_template("{0} IS NOT NULL", self.raw_value)
        template = f"CASE WHEN {self._dialect.quick_nonblank_test} THEN TRUE ELSE {self._dialect.trim} <> '' END"
        return self._builder.fill_template(template, self.compile_untrimmed_label())

    def compile_day(self) -> SqlFragment:
        """Compile the cell's date as the number YYYYMMDD, or NULL if the cell is not a date."""
        digits = "REPLACE(REPLACE(SUBSTR({0}, 1, 10), '-', ''), '/', '')"
        return self._fill_date_template(f"CASE WHEN {self._dialect.regex_match} THEN CAST({digits} AS {{double}}) END")

    def compile_date(self) -> SqlFragment:
        """Compile the cell's date as the text YYYY-MM-DD, or its label if the cell is not a date."""
        date = "REPLACE(SUBSTR({0}, 1, 10), '/', '-')"
        return self._fill_date_template(f"CASE WHEN {self._dialect.regex_match} THEN {date} ELSE {{0}} END")

    def _fill_date_template(self, template: str) -> SqlFragment:
        """Fill `template` with the cell's label as `{0}` and `DATE_PATTERN` as `{pattern}`."""
        pattern = self._builder.quote_string(DATE_PATTERN)
        return self._builder.fill_template(template, self.compile_label(), pattern=pattern)

    def compile_number(self) -> SqlFragment:
        """Compile the cell as a double, which is NULL if the cell is missing or cannot be parsed."""
        column_type = self._column.column_type
        builder = self._builder
        if column_type == "boolean":
            return builder.fill_template(
                "CAST(CASE WHEN {0} THEN 1 WHEN NOT {0} THEN 0 END AS {double})", self.raw_value
            )
        if column_type in ("integer", "float", "parsed"):
            value = builder.fill_template("CAST({0} AS {double})", self.raw_value)
        else:
            value = self._compile_number_parsing()
        if column_type == "float":
            value = replace_nan_with_null(builder, value)
        return builder.assign_alias(builder.fill_template(self._dialect.number_wrapper, value))

    def compile_is_invalid_number(self) -> SqlFragment:
        """Compile the condition that the cell is text that is neither a missing marker nor a finite number."""
        if self._column.column_type in NUMERIC_COLUMN_TYPES:
            return SqlFragment("FALSE")
        is_nonfinite = "NOT ABS({0}) < {inf}"
        if self._column.column_type == "parsed":
            return self._builder.fill_template(is_nonfinite, self.raw_value)
        label = self._dialect.trim.format("{1}", spaces="{spaces}")
        template = f"CASE WHEN {{0}} IS NULL THEN {label} NOT IN ({_MISSING_MARKERS_SQL}) ELSE {is_nonfinite} END"
        return self._builder.fill_template(template, self.compile_number(), self._compile_raw_text())

    def _compile_raw_text(self) -> SqlFragment:
        """Compile a text or `mixed` cell as text, with whitespace and NULL preserved."""
        template = self._dialect.mixed_to_text if self._column.column_type == "mixed" else "{0}"
        return self._builder.fill_template(template, self.raw_value)

    def _compile_number_parsing(self) -> SqlFragment:
        """Compile the parsing of a text or `mixed` cell as a double in the column's number format, or NULL.

        The result is one expression, so that a cell which the fast cast parses is never trimmed or matched.
        """
        dialect = self._dialect
        number_format = self._column.number_format
        replacements = dict.fromkeys(number_format.group_separators, "")
        replacements[number_format.decimal_separator or "."] = "."
        replacements[cell_parsing.UNICODE_MINUS] = "-"
        literals = {"pattern": self._builder.quote_string(number_format.pattern)}
        trimmed = dialect.trim.format("{0}", spaces="{spaces}")
        normalized = trimmed
        for i, (old, new) in enumerate(replacements.items()):
            normalized = f"REPLACE({normalized}, {{character{i}}}, '{new}')"
            literals[f"character{i}"] = self._builder.quote_string(old)
        is_number = dialect.regex_match.format(trimmed, pattern="{pattern}")
        parsers = [
            f"CASE WHEN {is_number} THEN CAST({normalized} AS {{double}}) END",
            _BOOLEAN_PARSE_TEMPLATE.format(trimmed),
        ]
        if dialect.try_double:
            fast_cast = _build_fast_cast_template(dialect.try_double, number_format.decimal_separator)
            parsers = [fast_cast, _BOOLEAN_PARSE_TEMPLATE, *parsers]
        template = f"CAST(COALESCE({', '.join(parsers)}) AS {{double}})"
        if self._column.column_type == "mixed":
            template = f"CASE WHEN {dialect.is_number.format('{1}')} THEN CAST({{1}} AS {{double}}) ELSE {template} END"
        return self._builder.fill_template(template, self._compile_raw_text(), self.raw_value, **literals)


def _build_fast_cast_template(try_double: str, decimal_separator: str) -> str:
    """Build a template that parses text with the engine's cast `try_double`, given the `decimal_separator`.

    It gives NULL for text that the cast would misread: underscores, and points that are not decimal separators.
    """
    cast = try_double.format("REPLACE({0}, ',', '.')" if decimal_separator == "," else "{0}")
    is_safe = "INSTR({0}, '_') = 0"
    if decimal_separator != ".":
        is_safe += " AND INSTR({0}, '.') = 0"
    return f"CASE WHEN {is_safe} THEN {cast} END"


def replace_nan_with_null(builder: SqlQueryBuilder, value: SqlFragment) -> SqlFragment:
    """Map NaN in `value` to NULL in the dialect of `builder`. SQL treats NaN as equal to itself and above infinity."""
    is_nan = builder.dialect.is_nan
    return builder.fill_template(f"CASE WHEN NOT {is_nan} THEN {{0}} END", value) if is_nan else value
