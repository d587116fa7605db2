"""The interface of row-by-row file readers, and the source that loads small files into memory."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from bayesspec.data.cell_parsing import INTEGER_ONLY_FORMAT, PLAIN_NUMBER_FORMAT, NumberFormat, infer_number_format
from bayesspec.data.column_matching import align_headers
from bayesspec.data.dataframes import LazyColumns
from bayesspec.data.header_detection import NumberedRow, TableLayout
from bayesspec.data.in_memory import ArraySource


@dataclass(frozen=True)
class ReadOptions:
    """The validated options of a `read` call. None means that the value is detected from the file."""

    required_columns: frozenset[str]
    sheet: str | int | None = None
    delimiter: str | None = None
    number_format: NumberFormat | None = None
    encoding: str | None = None
    footer_row_count: int | None = None


@dataclass(frozen=True)
class InputFile:
    """A local file, and its name in messages. For a temporary copy, `name` is that of the original."""

    path: Path
    name: str


class TableReader(ABC):
    """Reads the rows of one file."""

    layout: TableLayout
    default_number_format = PLAIN_NUMBER_FORMAT
    """The format that applies if no cell identifies the decimal separator."""

    @abstractmethod
    def iterate_rows(self) -> Iterator[NumberedRow]:
        """Yield the data rows with their row numbers, each as wide as the header."""


class ConcatenatedTables:
    """Some or all rows of several files (`rows_by_file`, read by `readers`), with their columns matched by name."""

    def __init__(
        self, readers: Sequence[TableReader], rows_by_file: Sequence[Sequence[NumberedRow]], options: ReadOptions
    ) -> None:
        """Hold `rows_by_file` from `readers`, aligning their headers by name. `options` has the number format."""
        self.readers = readers
        self.rows_by_file = rows_by_file
        self._number_format = options.number_format
        self.columns, self.column_indices_by_file = align_headers(reader.layout.header for reader in readers)

    def get_column(self, name: str) -> list[object]:
        """Return the cells of the column `name` from all files, with None for the rows of files that lack it."""
        column: list[object] = []
        for rows, column_indices in zip(self.rows_by_file, self.column_indices_by_file, strict=True):
            column_index = column_indices.get(name)
            column += [None] * len(rows) if column_index is None else [cells[column_index] for _, cells in rows]
        return column

    def detect_number_format(self, name: str) -> NumberFormat:
        """Return the number format of the column `name`: the `decimal=` option, or else inferred from the cells."""
        if self._number_format:
            return self._number_format
        table_cells = (cell for rows in self.rows_by_file for _, cells in rows for cell in cells)
        is_integer_only = any(reader.default_number_format is INTEGER_ONLY_FORMAT for reader in self.readers)
        default_format = INTEGER_ONLY_FORMAT if is_integer_only else PLAIN_NUMBER_FORMAT
        return infer_number_format(self.get_column(name), table_cells, default_format)


class SmallFileSource(ArraySource):
    """All rows of `readers` in memory, which for small files is faster than starting DuckDB."""

    def __init__(self, description: str, readers: Sequence[TableReader], options: ReadOptions) -> None:
        """Read all rows of `readers` into memory, with `options`, as the table `description`."""
        self._tables = ConcatenatedTables(readers, [list(reader.iterate_rows()) for reader in readers], options)
        super().__init__(description, LazyColumns(self._tables.columns, self._tables.get_column))
        self.columns = self._tables.columns

    def detect_number_format(self, column: str) -> NumberFormat:
        """Return the number format of `column`: the `decimal=` option, or else inferred from the files' cells."""
        return self._tables.detect_number_format(column)

    def describe_row(self, row_index: int) -> str:
        """Return the file name and line or row number of the row with the zero-based `row_index` across all files."""
        rows_by_file = self._tables.rows_by_file
        file_starts = list(accumulate(map(len, rows_by_file), initial=0))
        file_index = bisect_right(file_starts, row_index) - 1
        row_number, _ = rows_by_file[file_index][row_index - file_starts[file_index]]
        return self._tables.readers[file_index].layout.describe_row(row_number)
