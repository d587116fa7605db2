"""Convert table cells to numbers or labels. `sql/columns.py` implements the same rules in SQL."""

import datetime
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from itertools import count, repeat
from typing import Any, TypeGuard

import numpy as np

from bayesspec.errors import Span, SpecError
from bayesspec.expressions.dates import DATE_PATTERN
from bayesspec.numerics.array_types import IndexArray

type CellColumn = Sequence[Any] | np.ndarray
"""The cells of one column as the reader produced them: strings, numbers, dates or None."""
type FactorizedLabels = tuple[np.ndarray, IndexArray]
"""The sorted distinct labels of a column as an object array, and each row's index into them."""

WHITESPACE_CHARACTERS = " \t\r\n\u00a0\u202f\u200b\u3000\ufeff"
MISSING_MARKERS = ("", "NA")
BOOLEAN_VALUES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
UNICODE_MINUS = "\u2212"
INTEGER_LABEL_BOUND = 1e18
"""Integer-valued floats below this magnitude fit SQL's BIGINT, and their labels have no decimal point."""
CELL_PREVIEW_LENGTH = 60
"""Characters of a cell that an error message quotes."""

_UNSUPPORTED_MISSING_MARKERS = ("n/a", "na", "nan", "none", "null", "missing", "inf", "infinity")
_NUMERIC_TYPES = (float, int, Decimal, np.floating, np.integer, np.bool_)
_DIGIT_GROUP_SEPARATORS = " '\u00a0\u202f\u2019"
_PLAIN_NUMBER_PATTERN = re.compile(r"[-.0-9]*")
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")


@dataclass(frozen=True)
class NumberFormat:
    """The separators in a textual number. An empty string means that the separator is not allowed."""

    decimal_separator: str
    thousands_separator: str = ""

    @cached_property
    def pattern(self) -> str:
        """A regular expression for a number in this format, valid in Python and in every SQL dialect."""
        decimal = f"[{self.decimal_separator}]"
        separator = f"[{self.group_separators}]"
        grouped_digits = f"[1-9][0-9]{{0,2}}({separator}[0-9]{{2}})*({separator}[0-9]{{3}})+"
        mantissa = f"[0-9]+|{grouped_digits}"
        if self.decimal_separator:
            mantissa = f"({mantissa})({decimal}[0-9]*)?|{decimal}[0-9]+"
        return f"^[-+{UNICODE_MINUS}]?({mantissa})([eE][-+]?[0-9]+)?$"

    @property
    def group_separators(self) -> str:
        """Every character allowed between digit groups: the thousands separator, spaces and apostrophes."""
        return self.thousands_separator + _DIGIT_GROUP_SEPARATORS

    @cached_property
    def _matcher_and_translation(self) -> tuple[Callable[[str], re.Match[str] | None], dict[int, str | None]]:
        """The `match` method of `pattern`, and the `str.translate` table that converts a match to `float` syntax."""
        replacements = {UNICODE_MINUS: "-", self.decimal_separator or ".": "."} | dict.fromkeys(self.group_separators)
        return re.compile(self.pattern).match, str.maketrans(replacements)

    def parse_number(self, cell: object) -> float | None:
        """Return the value of `cell`, NaN if it is missing, or None if it is invalid. Boolean words are 1 and 0."""
        if cell is None:
            return math.nan
        if not isinstance(cell, str):
            if not isinstance(cell, _NUMERIC_TYPES):
                return None
            # A huge int overflows `float`, whereas its string converts to infinity.
            return float(str(cell) if type(cell) is int else cell)
        text = cell.strip(WHITESPACE_CHARACTERS)
        match_number, translation = self._matcher_and_translation
        if match_number(text):
            value = float(text.translate(translation))
            return value if math.isfinite(value) else None
        return math.nan if text in MISSING_MARKERS else BOOLEAN_VALUES.get(text.lower())

    def parse_numbers(self, cells: Sequence[Any]) -> list[float | None]:
        """Apply `parse_number` to all `cells`, with a fast path if they contain only digits, points and minus signs."""
        with suppress(TypeError, ValueError):
            if self.decimal_separator == "." and _PLAIN_NUMBER_PATTERN.fullmatch("".join(cells)):
                values = list(map(float, cells))
                if math.isfinite(sum(values)):
                    return list(values)
        return list(map(self.parse_number, cells))


DECIMAL_POINT_FORMAT = NumberFormat(".", ",")
DECIMAL_COMMA_FORMAT = NumberFormat(",", ".")
PLAIN_NUMBER_FORMAT = NumberFormat(".")
"""The default if no cell identifies the decimal separator: `1.234` is a decimal and `1,234` is invalid."""
INTEGER_ONLY_FORMAT = NumberFormat("")
"""The default for semicolon-delimited files, in which `1.234` is ambiguous and therefore invalid too."""
EXPLICIT_NUMBER_FORMATS = (DECIMAL_POINT_FORMAT, DECIMAL_COMMA_FORMAT)
"""The formats that an unambiguous cell or the `decimal=` option can select."""


def infer_number_format(
    column_cells: Iterable[object], table_cells: Iterable[object], default_format: NumberFormat
) -> NumberFormat:
    """Return the format of the first of `column_cells` that is valid in only one format, or else `default_format`.

    If the column has separators but is ambiguous, `table_cells` (all cells of the table) decide. They may include
    codes and lists, so they must be unanimous. If `default_format` reads `1.234` as a decimal, they can only make that
    cell invalid, and never change its value.
    """
    has_ambiguous_cell = False
    for cell in filter(_has_point_or_comma, column_cells):
        if number_format := _find_unambiguous_format(cell):
            return number_format
        has_ambiguous_cell = True
    if not has_ambiguous_cell:
        return default_format
    table_formats = set(map(_find_unambiguous_format, filter(_has_point_or_comma, table_cells))) - {None}
    if table_formats == {DECIMAL_COMMA_FORMAT}:
        return DECIMAL_COMMA_FORMAT if default_format is INTEGER_ONLY_FORMAT else INTEGER_ONLY_FORMAT
    return DECIMAL_POINT_FORMAT if table_formats == {DECIMAL_POINT_FORMAT} else default_format


def _has_point_or_comma(cell: object) -> TypeGuard[str]:
    """Return whether `cell` is a string that contains `.` or `,`."""
    return isinstance(cell, str) and ("." in cell or "," in cell)


def _find_unambiguous_format(cell: str) -> NumberFormat | None:
    """Return the decimal-point or decimal-comma format if exactly one of them parses `cell`, or else None."""
    formats = [candidate for candidate in EXPLICIT_NUMBER_FORMATS if candidate.parse_number(cell) is not None]
    return formats[0] if len(formats) == 1 else None


def to_label(cell: object) -> str:
    """Convert `cell` to a trimmed string, which is empty for None and NaN.

    Booleans are lowercase, integer-valued floats have no `.0`, and timestamps at midnight have no time.
    """
    if isinstance(cell, str):
        return str(cell).strip(WHITESPACE_CHARACTERS)
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, bool | np.bool_):
        return str(cell).lower()
    if isinstance(cell, float | np.floating) and abs(float(cell)) < INTEGER_LABEL_BOUND and cell == int(cell):
        return str(int(cell))
    return str(cell).removesuffix(" 00:00:00") if isinstance(cell, datetime.datetime) else str(cell)


def factorize_values(cells: CellColumn) -> tuple[list[Any], IndexArray]:
    """Return the distinct values of `cells`, and each cell's index into them, shape ``(row_count,)``."""
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "fiu":
        values, codes = np.unique(cells, return_inverse=True)
        return values.tolist(), codes
    code_by_value: dict[object, int] = defaultdict(count().__next__)
    codes = np.fromiter(map(code_by_value.__getitem__, cells), np.intp, len(cells))
    return list(code_by_value), codes


def factorize_labels(cells: CellColumn) -> FactorizedLabels:
    """Convert `cells` with `to_label`, and return the sorted distinct labels and each cell's index into them."""
    values, codes = factorize_values(cells)
    if set(map(type, values)) == {str}:
        labels = list(map(str.strip, values, repeat(WHITESPACE_CHARACTERS)))
    else:
        labels = list(map(to_label, values))
    if labels != values:
        labels, merged_codes = factorize_values(labels)
        codes = merged_codes[codes]
    order = np.array(sorted(range(len(labels)), key=labels.__getitem__), np.intp)
    return np.array(labels, dtype=object)[order], np.argsort(order)[codes]


class NumberFormatMismatchError(SpecError):
    """A cell of `column` is a number only in `number_format`, which is not the format in use."""

    column: str
    number_format: NumberFormat


def build_invalid_number_error(column: str, cell: object, row_description: str, span: Span | None = None) -> SpecError:
    """Build the error for a non-numeric `cell` of `column`, with a fix that depends on what the cell resembles.

    `row_description` and `span` locate the cell. A number with the other decimal separator gives a
    `NumberFormatMismatchError`.
    """
    text = to_label(cell)
    preview = text[:CELL_PREVIEW_LENGTH]
    quoted_preview = repr(text if text == preview else preview + "…")
    subject = f"the column `{column}` holds {quoted_preview} in {row_description}"
    reason = "which is not a number"
    fix = "Correct the cell. If its value is unknown, leave it empty or write NA."
    number_format = _find_unambiguous_format(text) if _has_point_or_comma(text) else None
    if _AMBIGUOUS_NUMBER_PATTERN.fullmatch(text):
        reason = f"which could be {re.sub('[.,]', '', text)} or about {re.split('[.,]', text)[0]}"
        fix = 'Say which mark starts the decimals: read(…, decimal=".") or read(…, decimal=",").'
    elif number_format:
        separator = number_format.decimal_separator
        fix = f'Write every number the same way. If this way is right, say so: read(…, decimal="{separator}").'
        error = NumberFormatMismatchError(f"{subject}, whose decimal mark is not the one expected", span, fix)
        error.column = column
        error.number_format = number_format
        return error
    elif re.match(DATE_PATTERN, text):
        date = text[: len("YYYY-MM-DD")]
        fix = f'A column of dates can be compared with a date in double quotes: {column} >= "{date}".'
    elif any(map(str.isdigit, text)):
        fix = "Write a plain number, such as -1234.5, with no unit or other sign."
    elif text[:1].isalpha() and text.casefold() not in _UNSUPPORTED_MISSING_MARKERS:
        fix += f' If the column holds labels, use it as an index or compare it: {column} == "{preview}".'
    return SpecError(f"{subject}, {reason}", span, fix)
