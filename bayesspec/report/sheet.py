"""Selecting the rows of a result to display and formatting their cells. Every human-readable format uses this."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bayesspec import number_format
from bayesspec.numerics.array_types import IndexArray
from bayesspec.results import ReportTable

ColumnRole = Literal["key", "figure", "words", "law"]
"""What a column holds: row labels, numbers, other text, or distributions in spec syntax. Plugins and CSS use these."""
KEY_NAMES_BY_QUERY = {"trajectory": "n", "quantile": "p", "density": "at"}
"""The key that each of these queries adds to its rows."""

_COLUMN_HEADINGS_BY_QUERY = {
    **{name: {"lower": "2.5%", "upper": "97.5%"} for name in ("distribution", "trajectory")},
    **{name: {"value": name} for name in ("mean", "sd", "median", "mode", "estimate", "quantile", "density")},
    "P": {"value": "probability"},
}
_MAX_ROWS_BY_QUERY = {"draws": 5, "trajectory": 16}  # More rows of these queries add little information.
_ROW_LIMIT_SLACK = 1.5  # A table up to this multiple of the limit is shown whole, since shortening saves little.
_MAX_SPEC_TEXT_LENGTH = 400  # Characters; five terminal lines.
# Control characters, line separators, bidirectional marks, and surrogates.
_UNPRINTABLE_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class FormattedColumn:
    """A column's heading, its role, and its text in each displayed row."""

    name: str
    role: ColumnRole
    cells: list[str]


@dataclass(frozen=True)
class FormattedTable:
    """The displayed rows of a result, as columns of text."""

    columns: list[FormattedColumn]
    row_indices: list[int]
    """The index of each displayed row in the result."""
    note: str
    """Which rows are shown and how to get the others. Empty if all are shown."""
    shows_row_errors: bool = False
    """Whether `body_columns` includes the errors, because they are large and differ from row to row."""

    @property
    def shared_distribution_columns(self) -> list[FormattedColumn]:
        """The distribution columns whose text is the same in every row, and so is displayed once."""
        return [column for column in self.of("law") if len(set(column.cells)) == 1]

    @property
    def body_columns(self) -> list[FormattedColumn]:
        """The columns other than keys and shared distributions, with `error` only if `shows_row_errors`."""
        distributions = [column for column in self.of("law") if column not in self.shared_distribution_columns]
        values = [column for column in self.of("figure", "words") if column.name != "error" or self.shows_row_errors]
        return distributions + values

    def of(self, *roles: str) -> list[FormattedColumn]:
        """Return the columns that have one of `roles`, in table order."""
        return [column for column in self.columns if column.role in roles]


def escape_unprintable(text: str) -> str:
    """Replace line breaks and other characters in `text` that could control a terminal with backslash escapes."""
    return _UNPRINTABLE_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(source: str) -> str:
    """Return `source` stripped, with its lines joined by spaces and its unprintable characters escaped."""
    return escape_unprintable(re.sub(r"\s*\n\s*", " ", source.strip()))


def truncate_middle(text: str, max_length: int) -> str:
    """Shorten `text` to `max_length` with an ellipsis in the middle, because labels often differ only at one end."""
    if len(text) <= max_length:
        return text
    suffix_length = max_length // 3
    return f"{text[: max_length - suffix_length - 1]}…{text[len(text) - suffix_length :]}"


def format_spec_text(source: str) -> str:
    """Return `source`, a name, query or statement from a spec, on one printable line, shortened if it is very long."""
    return truncate_middle(one_line(source), _MAX_SPEC_TEXT_LENGTH)


def align_decimal_points(numbers: list[str], padding: str = " ") -> list[str]:
    """Append `padding` to the formatted `numbers`, so that their decimal points line up when aligned right."""
    fraction_lengths = [len(number) - len(re.split("[.e]", number)[0]) for number in numbers]
    max_length = max(fraction_lengths, default=0)
    return [
        number + padding * (max_length - length) if number[-1:].isdigit() else number
        for number, length in zip(numbers, fraction_lengths, strict=True)
    ]


def get_inner_query_function(table: ReportTable) -> str:
    """Return the query function of `table`, or under `sensitivity` that of the query inside it."""
    return table.metadata.get("inner", table.query_function)


def list_numeric_columns(table: ReportTable) -> list[str]:
    """Return the names of the float columns of `table`, except `error`."""
    return [name for name, column in table.columns.items() if column.dtype.kind == "f" and name != "error"]


def select_main_column(table: ReportTable) -> str | None:
    """Return the name of the numeric column of `table` that answers its query, or None if it has no numbers."""
    numeric_names = list_numeric_columns(table)
    candidates = ("bayes_factor", "probability", "p_value", *numeric_names)
    return next((name for name in candidates if name in numeric_names), None)


def group_rows_by_keys(table: ReportTable, key_names: Sequence[str]) -> dict[tuple[str | None, ...], list[int]]:
    """Return the row indices of `table`, grouped by their labels for `key_names`, in order of first appearance."""
    indices_by_labels: dict[tuple[str | None, ...], list[int]] = {}
    for row_index, *labels in zip(range(table.row_count), *(table.keys[name] for name in key_names), strict=True):
        indices_by_labels.setdefault(tuple(labels), []).append(row_index)
    return indices_by_labels


def format_table_row(table: ReportTable, row_index: int, rounding_exponent: int | None = None) -> dict[str, str]:
    """Return the text of each column of `table` at `row_index`.

    `rounding_exponent` is the power of ten of the last digit of locations. By default it follows from the row's scale.
    """
    row = table.get_row(row_index)
    query_function = get_inner_query_function(table)
    if query_function == "draws":
        row.pop("error", None)
    return number_format.format_row_values(row, query_function == "P", rounding_exponent)


def format_distribution_form(table: ReportTable) -> str:
    """Return the label for the distribution in `table`, such as `posterior` or `prior predictive`."""
    return table.metadata.get("form", "posterior").replace("plug_in", "plug-in").replace("_", " ")


def select_displayed_rows(table: ReportTable, max_rows: int) -> tuple[list[int], str]:
    """Return the indices of the `max_rows` most informative rows of `table`, and a phrase that describes them.

    A table that is only slightly longer is returned whole, with an empty phrase.
    """
    if table.row_count <= max_rows * _ROW_LIMIT_SLACK:
        return list(range(table.row_count)), ""
    if table.query_function in ("best", "compare"):
        most_probable_first = np.argsort(-table.columns["probability"], kind="stable")
        return most_probable_first[:max_rows].tolist(), f"the {max_rows} most probable"
    if table.query_function == "require":
        failures_first = np.argsort(table.columns["passed"].astype(bool), kind="stable")
        return failures_first[:max_rows].tolist(), f"{max_rows} (failures first)"
    if table.query_function == "trajectory":
        return select_evenly_spaced(table.row_count, max_rows).tolist(), f"{max_rows} (evenly spaced)"
    return list(range(max_rows)), f"the first {max_rows}"


def select_evenly_spaced(length: int, max_count: int) -> IndexArray:
    """Return up to `max_count` evenly spaced indices into a sequence of `length` items, including both ends."""
    positions = np.linspace(0, length - 1, min(length, max_count))
    return positions.round().astype(int)


def sheet(table: ReportTable, most: int = 30) -> FormattedTable:
    """Format the rows of a result for display, with the digits that the console shows.

    Parameters
    ----------
    table
        The result of one query.
    most
        The number of rows to keep of a long table. One up to half as long again is kept whole. `draws` and
        `trajectory` have their own limits.

    Returns
    -------
    The keys and the non-empty columns as text, with a note if rows were omitted.
    """
    row_indices, selection = select_displayed_rows(table, _MAX_ROWS_BY_QUERY.get(table.query_function, most))
    columns = []
    for name, labels in table.keys.items():
        cells = [escape_unprintable(labels[row_index] or "") for row_index in row_indices]
        columns.append(FormattedColumn(escape_unprintable(name), "key", cells))
    if "distribution" in table.columns and table.metadata.get("form", "posterior") == "posterior":
        priors = [one_line(table.extras.format_prior(row_index) or "") for row_index in row_indices]
        columns.append(FormattedColumn("prior", "law", priors))
    columns += _format_value_columns(table, row_indices)
    # A table without rows keeps its headings.
    columns = [column for column in columns if any(column.cells) or (not row_indices and column.name != "parameters")]
    note = f"Showing {selection} of {table.row_count:,} rows. To get all: -o results.csv" if selection else ""
    return FormattedTable(columns, row_indices, note, table.method == "sampling" and table.row_count > 1)


def _format_value_columns(table: ReportTable, row_indices: list[int]) -> list[FormattedColumn]:
    """Format the columns of `table` other than its keys at `row_indices`, with common rounding if possible."""
    exponent = number_format.find_common_rounding_exponent([table.get_row(row_index) for row_index in row_indices])
    row_texts = [format_table_row(table, row_index, exponent) for row_index in row_indices]
    headings = _COLUMN_HEADINGS_BY_QUERY.get(get_inner_query_function(table), {})
    columns = []
    for name, values in table.columns.items():
        cells = [escape_unprintable(texts.get(name, "")) for texts in row_texts]
        if name == "distribution":
            columns.append(FormattedColumn(format_distribution_form(table), "law", cells))
        else:
            role: ColumnRole = "words" if values.dtype.kind in "Ob" else "figure"
            columns.append(FormattedColumn(headings.get(name, escape_unprintable(name)), role, cells))
    return columns
