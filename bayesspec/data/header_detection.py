"""Find a table's header and data rows in a file that may also have title lines, totals and notes."""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from bayesspec.data.cell_parsing import EXPLICIT_NUMBER_FORMATS, NumberFormat, to_label
from bayesspec.data.column_matching import normalize_column_name
from bayesspec.errors import SpecError

type NumberedRow = tuple[int, Sequence[object]]
"""A row's one-based line or row number in its file, and its cells."""

HEADER_SEARCH_ROW_COUNT = 200
"""Rows at the start of a file that may be the header."""
_FOOTER_SEARCH_ROW_COUNT = 20  # Rows at the end of a file that may be totals or notes.
_MAX_SUMMED_ROWS = 100_000  # Bounds the memory used to verify a total row.
_MIN_ROWS_ABOVE_UNLABELED_TOTAL = 3  # Fewer rows too often add up to the next one by coincidence.
_TOTAL_RELATIVE_TOLERANCE = 1e-9  # Allows for floating-point rounding in a column sum.
_DEFAULT_MAX_LABEL_WORD_COUNT = 99  # With no data row to compare with, only a longer text counts as a note.
_ROW_PREVIEW_LENGTH = 80  # Characters of a row that an error message quotes.
_TOTAL_LABEL_PATTERN = re.compile(
    r"((grand|overall|sub)[ -]?)?(totals?|sum|summe|gesamt\w*|totale?|totaal|totalt|suma|somme"
    r"|итого|合计|合計)\b.{0,20}|(average|mean):?",
    re.IGNORECASE,
)


def get_nonempty_fields(cells: Sequence[object]) -> list[str]:
    """Return the trimmed text of those `cells` that are not blank."""
    return [text for text in map(to_label, cells) if text]


def find_header(rows: Sequence[NumberedRow], required_columns: Iterable[str]) -> tuple[int, int]:
    """Choose the header among `rows`, and return how many `required_columns` it contains and its index.

    The row with the most matches wins. Ties go to the first row that is not all numbers and not much narrower than
    the median row.
    """
    required_names = set(map(normalize_column_name, required_columns))
    fields_by_row = [get_nonempty_fields(cells) for _, cells in rows]
    widths = sorted(len(fields) for fields in fields_by_row if fields) or [1]
    median_width = widths[(len(widths) - 1) // 2]
    min_header_width = min(median_width, 2 + median_width // 2)

    def score_row(row_index: int, fields: list[str]) -> tuple[int, bool, int]:
        match_count = len(required_names.intersection(map(normalize_column_name, fields)))
        is_plausible = len(fields) >= min_header_width and not all(map(_is_number, fields))
        return match_count, is_plausible, -row_index

    scores = (score_row(row_index, fields) for row_index, fields in enumerate(fields_by_row) if fields)
    match_count, _, negated_index = max(scores, default=(0, False, 0))
    return match_count, -negated_index


@dataclass(frozen=True)
class TableLayout:
    """A table's header and footer size, and how messages refer to its rows."""

    header: Sequence[str]
    name: str
    """The file or sheet, as messages name it."""
    row_noun: str
    """`line` in a text file, and `row` in a workbook."""
    footer_row_count: int | None
    """The value of the `footer=` option, or None to detect the footer."""

    @property
    def tail_row_count(self) -> int:
        """How many non-empty rows from the end of the file `strip_footer` needs."""
        return _FOOTER_SEARCH_ROW_COUNT + (self.footer_row_count or 0)

    def describe_row(self, row_number: int) -> str:
        """Return a phrase such as `line 7 of visits.csv` for the one-based `row_number`."""
        return f"{self.row_noun} {row_number} of {self.name}"

    def iterate_data_rows(self, rows: Iterable[NumberedRow]) -> Iterator[NumberedRow]:
        """Yield the `rows` below the header at the header's width, without empty rows, repeated headers or footer."""
        width = len(self.header)
        tail_row_count = self.tail_row_count
        tail_rows = deque[NumberedRow]()
        preceding_rows: list[NumberedRow] | None = []
        for row in rows:
            cells = row[1]
            first_field = to_label(cells[0]) if cells else ""
            if not first_field and not get_nonempty_fields(cells):
                continue
            if first_field == self.header[0] and self._is_repeated_header(cells):
                continue
            tail_rows.append(row)
            if len(tail_rows) <= tail_row_count:
                continue
            data_row = tail_rows.popleft()
            if preceding_rows is not None:
                preceding_rows.append(data_row)
                if len(preceding_rows) >= _MAX_SUMMED_ROWS:
                    preceding_rows = None
            yield data_row if len(data_row[1]) == width else self._normalize_row_width(data_row)
        yield from map(self._normalize_row_width, self.strip_footer(list(tail_rows), preceding_rows))

    def _is_repeated_header(self, cells: Sequence[object]) -> bool:
        """Return whether `cells` equal the header. In a table of one column, such a row counts as data."""
        return len(self.header) > 1 and list(map(to_label, cells)) == list(self.header)

    def _normalize_row_width(self, row: NumberedRow) -> NumberedRow:
        """Pad or truncate `row` to the header's width, or raise `SpecError` for extra values or a missing column."""
        row_number, cells = row
        width = len(self.header)
        if get_nonempty_fields(cells[width:]) or any(self.header[len(cells) :]):
            fix = "Put quotes around a cell that holds the delimiter, and keep an empty cell for each unknown value."
            cell_count = f"{len(cells)} cell{'s' * (len(cells) != 1)}"
            raise SpecError(f"{self.describe_row(row_number)} has {cell_count}, but the header has {width}", fix=fix)
        padding = [""] * (width - len(cells))
        return row_number, [*cells[:width], *padding]

    def strip_footer(
        self, tail_rows: Sequence[NumberedRow], preceding_rows: Sequence[NumberedRow] | None
    ) -> Sequence[NumberedRow]:
        """Return `tail_rows`, the last rows of the file, without trailing notes and a total row.

        A total is removed only if it equals the column sums, which needs all `preceding_rows` (None if unavailable).
        Raises `SpecError` if the remaining last rows still resemble a total or a note. `footer_row_count`, if set,
        replaces this detection.
        """
        if self.footer_row_count is not None:
            return tail_rows[: max(0, len(tail_rows) - self.footer_row_count)]
        notes_starts = (i for i in range(1, len(tail_rows)) if self._is_notes_start(tail_rows, i))
        data_end = next(notes_starts, len(tail_rows))
        if data_end and preceding_rows is not None:
            table = [cells for _, cells in (*preceding_rows, *tail_rows[:data_end])]
            if _is_last_row_column_sums(table):
                data_end -= 1
        ambiguous_start = data_end
        while ambiguous_start and self._is_last_row_footer_like(tail_rows[:ambiguous_start]):
            ambiguous_start -= 1
        if ambiguous_start < data_end:
            row_number, cells = tail_rows[ambiguous_start]
            preview = ", ".join(get_nonempty_fields(cells))[:_ROW_PREVIEW_LENGTH]
            raise SpecError(
                f"{self.describe_row(row_number)} looks like a total or a note, not like data: {preview}",
                fix=f"Leave it out with read(…, footer={len(tail_rows) - ambiguous_start}), "
                f"or keep it with read(…, footer={len(tail_rows) - data_end}).",
            )
        return tail_rows[:data_end]

    def _is_notes_start(self, tail_rows: Sequence[NumberedRow], start: int) -> bool:
        """Return whether `tail_rows` from index `start` on are all notes, set apart by a gap or a short row."""
        row_number, cells = tail_rows[start]
        previous_row_number, _ = tail_rows[start - 1]
        is_separated = row_number > previous_row_number + 1 or len(cells) < len(self.header)
        return is_separated and all(self._is_last_row_note([*tail_rows[:start], row]) for row in tail_rows[start:])

    def _is_last_row_footer_like(self, rows: Sequence[NumberedRow]) -> bool:
        """Return whether the last of `rows` is labeled as a total or resembles a note."""
        _, cells = rows[-1]
        return _has_total_label(cells) or self._is_last_row_note(rows)

    def _is_last_row_note(self, rows: Sequence[NumberedRow]) -> bool:
        """Return whether the last of `rows` resembles a note, in a table of several columns.

        A note has text in its first cell only, with more words than any first cell above it, or only punctuation.
        """
        *preceding_rows, (_, cells) = rows
        fields = get_nonempty_fields(cells)
        if len(fields) != 1 or len(get_nonempty_fields(self.header)) < 2:
            return False
        (text,) = fields
        if _is_number(text) or not to_label(cells[0]):
            return False
        labels = (to_label(row[0]) for _, row in preceding_rows if len(get_nonempty_fields(row)) > 1)
        max_word_count = max((len(label.split()) for label in labels), default=_DEFAULT_MAX_LABEL_WORD_COUNT)
        return len(text.split()) > max_word_count or not any(map(str.isalnum, text))


def _is_last_row_column_sums(rows: Sequence[Sequence[object]]) -> bool:
    """Return whether the last of `rows` is a total: labeled so or uniquely unlabeled, with column sums as numbers."""
    *data_rows, last_row = rows
    if not _has_total_label(last_row) and not _is_unlabeled_total_candidate(last_row, data_rows):
        return False
    numeric_indices = [i for i, cell in enumerate(last_row) if _is_number(to_label(cell))]
    for column_index in numeric_indices:
        column = [row[column_index] for row in data_rows if column_index < len(row)]
        total = last_row[column_index]
        if not any(_is_column_sum(number_format, column, total) for number_format in EXPLICIT_NUMBER_FORMATS):
            return False
    return bool(numeric_indices)


def _is_unlabeled_total_candidate(last_row: Sequence[object], data_rows: Sequence[Sequence[object]]) -> bool:
    """Return whether `last_row` has only numbers and a blank first cell, while all `data_rows` have a first cell.

    Few rows, or totals of only 0 and 1, do not qualify, because such sums match by coincidence.
    """
    if to_label(last_row[0]) or len(data_rows) < _MIN_ROWS_ABOVE_UNLABELED_TOTAL:
        return False
    fields = get_nonempty_fields(last_row)
    if not all(map(_is_number, fields)) or set(fields) <= {"0", "1"}:
        return False
    return all(to_label(row[0]) for row in data_rows)


def _is_column_sum(number_format: NumberFormat, column: Sequence[object], total: object) -> bool:
    """Return whether the cell `total` equals the sum of the numeric cells of `column`, parsed in `number_format`."""
    values = (value for value in map(number_format.parse_number, column) if value is not None and value == value)
    stated_sum = number_format.parse_number(total)
    return stated_sum is not None and math.isclose(sum(values), stated_sum, rel_tol=_TOTAL_RELATIVE_TOLERANCE)


def _has_total_label(cells: Sequence[object]) -> bool:
    """Return whether the first non-numeric text in `cells` is a word such as `Total` or `Mean`."""
    labels = [text for text in get_nonempty_fields(cells) if not _is_number(text)]
    return bool(labels) and _TOTAL_LABEL_PATTERN.fullmatch(labels[0]) is not None


def _is_number(text: str) -> bool:
    """Return whether `text` ends in a digit and parses as a number with either decimal separator."""
    return text[-1:].isdigit() and any(
        number_format.parse_number(text) is not None for number_format in EXPLICIT_NUMBER_FORMATS
    )
