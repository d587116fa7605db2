"""The long table as CSV, formatted one column at a time for speed."""

import re
from itertools import groupby
from typing import Any

import numpy as np
import orjson

from bayesspec.numerics.array_types import FloatArray
from bayesspec.report import long_table
from bayesspec.results import ReportContent

# A spreadsheet evaluates a cell with one of these prefixes as a formula, unless it is only a negative number.
_SPREADSHEET_INJECTION_PATTERN = re.compile(r"(?!-[0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?\Z)(?:[\t\r]|\s*[-=+@])")
# A semicolon or a tab is quoted too, since some spreadsheets would begin a new cell there.
_QUOTE_REQUIRED_PATTERN = re.compile('[,";\t\r\n]')
_ROW_CHUNK_SIZE = 4096  # Limits the size of the intermediate strings.


def render_report(report: ReportContent) -> str:
    """Return all results of `report` as one long table in CSV, with a header line."""
    columns = long_table.build_flat_long_table(list(report.results.values()))
    header = ",".join(_format_text_column(list(columns)))
    chunks = (
        _format_rows([column[start : start + _ROW_CHUNK_SIZE] for column in columns.values()])
        for start in range(0, len(columns["query"]), _ROW_CHUNK_SIZE)
    )
    return "\n".join([header, *chunks, ""])


def _format_rows(columns: list[np.ndarray]) -> str:
    """Return the CSV lines for `columns`, each of shape ``(row_count,)``, without a final newline."""
    column_texts: list[list[str]] = []
    for is_numeric, adjacent_columns in groupby(columns, lambda column: column.dtype.kind == "f"):
        if is_numeric:
            column_texts.append(_format_numeric_columns(np.column_stack(list(adjacent_columns))))
        else:
            column_texts += [_format_text_column(column.tolist()) for column in adjacent_columns]
    return "\n".join(map(",".join, zip(*column_texts, strict=True)))


def _format_numeric_columns(values: FloatArray) -> list[str]:
    """Return each row of `values`, shape ``(row_count, column_count)``, as comma-separated text. NaN is empty.

    Numbers have the shortest digits that round-trip. orjson writes them ten times as fast as `repr`.
    """
    json_bytes = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)
    text = json_bytes.translate(None, b"[null").decode()
    rows = text[:-2].split("],")[: len(values)]
    # orjson writes infinity as null too.
    for row_index in np.flatnonzero(np.isinf(values).any(axis=1)):
        rows[row_index] = ",".join(map(repr, values[row_index].tolist())).replace("nan", "")
    return rows


def _format_text_column(column: list[Any]) -> list[str]:
    """Return the CSV fields for `column`, which holds text, Booleans or None.

    Fields are quoted where necessary, and get a leading apostrophe if a spreadsheet would evaluate them.
    """
    fields = column
    if not set(map(type, column)) <= {str}:
        fields = ["" if value is None else value for value in column]
        fields = [value if isinstance(value, str) else str(value).lower() for value in fields]
    # One search of the whole column usually avoids a search of each field.
    all_text = "".join(fields)
    if any(character in all_text for character in "-=+@\t\r"):
        fields = [f"'{field}" if _SPREADSHEET_INJECTION_PATTERN.match(field) else field for field in fields]
    if _QUOTE_REQUIRED_PATTERN.search(all_text):
        fields = [
            '"' + field.replace('"', '""') + '"' if _QUOTE_REQUIRED_PATTERN.search(field) else field for field in fields
        ]
    return fields
