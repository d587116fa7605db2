"""Scan large delimited files with DuckDB. Python detects the layout, and DuckDB's auto-detection is disabled."""

import csv
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from bayesspec.data import cell_parsing
from bayesspec.data.duckdb_source import DuckDbSource, UnreadableFileError, format_path_list
from bayesspec.data.header_detection import NumberedRow, get_nonempty_fields
from bayesspec.data.source import GroupedAggregates, RowLocation
from bayesspec.data.sql import Column, SqlRelation
from bayesspec.data.sql.dialects import DUCKDB_DIALECT, quote_sql_string
from bayesspec.data.sql.source import SAMPLE_ROW_COUNT
from bayesspec.data.table_source import ConcatenatedTables, ReadOptions
from bayesspec.data.temporary_files import TemporaryFiles
from bayesspec.data.text_formats import DelimitedReader
from bayesspec.errors import SpecError
from bayesspec.expressions import Aggregate, Term

# How much of the end of a file is searched for a footer. If that is not enough, the file is normalized.
_TAIL_BYTES = 120_000
_TAIL_LINE_COUNT = 300
_MIN_SAMPLE_ROWS_PER_FILE = 50  # For number format detection when many files share `SAMPLE_ROW_COUNT`.
_SCAN_BUFFER_BYTES = 1 << 22  # Bounds the memory of each DuckDB scan.
_MAX_LINE_BYTES = 1 << 20  # A line must fit in the scan buffer.


class _ReadMode(Enum):
    """How DuckDB reads the files, from fastest to most tolerant. A failed query advances to the next mode."""

    TYPED = auto()
    """DuckDB's CSV reader parses the numeric columns."""
    TEXT = auto()
    """Every column is read as text, which allows `yes`, thousands separators and empty rows."""
    NORMALIZED = auto()
    """DuckDB reads a copy that Python has rewritten. Writing the copy also reports a malformed row by line number."""


@dataclass(frozen=True)
class _PreparedCsvFile:
    """A UTF-8 file at `path` with one header line and the data rows of `reader`, without title or footer."""

    reader: DelimitedReader
    path: Path
    delimiter: str


class LargeCsvSource(DuckDbSource):
    """The delimited files of `readers`, too large to parse in Python. Queries are retried in each `_ReadMode`."""

    def __init__(
        self,
        description: str,
        readers: Sequence[DelimitedReader],
        options: ReadOptions,
        temporary_files: TemporaryFiles,
    ) -> None:
        """Sample rows from `readers` with `options`, and prepare DuckDB's scan, using `temporary_files`."""
        super().__init__(description, options, temporary_files)
        sample_row_count = max(SAMPLE_ROW_COUNT // len(readers), _MIN_SAMPLE_ROWS_PER_FILE)
        rows_by_file = [list(islice(reader.iterate_rows(), sample_row_count)) for reader in readers]
        self._sample_rows = ConcatenatedTables(readers, rows_by_file, options)
        self.columns = self._sample_rows.columns
        self._read_mode = _ReadMode.TYPED
        self._number_format_overrides: dict[str, cell_parsing.NumberFormat] = {}
        """The formats of columns whose first unambiguous decimal separator comes after `_sample_rows`."""
        self._prepared_files = [self._prepare_file(reader) for reader in readers]

    def aggregate(self, keys: Sequence[Term], aggregates: Sequence[Aggregate], where: Term) -> GroupedAggregates:
        """Compute `aggregates` by `keys` over the rows that satisfy `where`, retrying if DuckDB cannot parse a file."""
        return self._run_with_fallbacks(partial(super().aggregate, keys, aggregates, where))

    def locate(self, condition: Term, columns: Sequence[Term]) -> RowLocation:
        """Return the first row that satisfies `condition`, with its `columns`, retrying after a parse error."""
        return self._run_with_fallbacks(partial(super().locate, condition, columns))

    def batches(self, columns: Sequence[Term], where: Term) -> Iterator[Mapping[Term, np.ndarray]]:
        """Stream `columns` of the rows that satisfy `where`. A scan that is retried skips the rows already yielded."""
        yielded_row_count = 0
        while True:
            try:
                scanned_row_count = 0
                for batch in super().batches(columns, where):
                    start = max(yielded_row_count - scanned_row_count, 0)
                    scanned_row_count += len(batch[columns[0]])
                    if scanned_row_count > yielded_row_count:
                        yielded_row_count = scanned_row_count
                        yield {column: values[start:] for column, values in batch.items()}
                return
            except UnreadableFileError as error:
                self._advance_read_mode(error)

    def build_relation(self, leaves: Sequence[Term]) -> SqlRelation:
        """Build a subquery over all files that selects the columns read by `leaves`, in the current read mode."""
        names = list(dict.fromkeys(leaf.value[1] for leaf in leaves))
        formats = {leaf.value[1]: self._get_number_format(leaf.value[1]) for leaf in leaves if leaf.op == "number"}
        typed_names = set()
        if self._read_mode is _ReadMode.TYPED:
            typed_names = {name for name, number_format in formats.items() if number_format.decimal_separator == "."}
            typed_names -= {leaf.value[1] for leaf in leaves if leaf.op == "label"}
        columns = {}
        for i, name in enumerate(names):
            number_format = formats.get(name, cell_parsing.PLAIN_NUMBER_FORMAT)
            columns[name] = Column(f"n{i}", "parsed" if name in typed_names else "text", number_format)
        return SqlRelation(f"({_build_union_sql(self._build_selects(names, typed_names))})", columns)

    def _build_selects(self, names: Sequence[str], typed_names: Collection[str]) -> list[str]:
        """Build one SELECT of the columns `names`, as `n0`, `n1`, ..., for each run of files with the same layout.

        DuckDB parses the columns in `typed_names` as numbers. Files share a scan because each scan has its own buffers.
        """

        def get_layout_key(entry: tuple[_PreparedCsvFile, dict[str, int]]) -> tuple[str, Sequence[str], dict[str, int]]:
            file, column_indices = entry
            return file.delimiter, file.reader.layout.header, column_indices

        has_na = any("NA" in self._sample_rows.get_column(name) for name in typed_names)
        entries = zip(self._prepared_files, self._sample_rows.column_indices_by_file, strict=True)
        selects = []
        for (_, _, column_indices), run in groupby(entries, get_layout_key):
            fields = [f"f{column_indices[name]}" if name in column_indices else "NULL" for name in names]
            select_list = ", ".join(f"{field} AS n{i}" for i, field in enumerate(fields))
            used_indices = {column_indices[name] for name in names if name in column_indices}
            typed_indices = {column_indices[name] for name in typed_names if name in column_indices}
            scan = _build_csv_scan_sql([file for file, _ in run], typed_indices, used_indices - typed_indices, has_na)
            selects.append(f"SELECT {select_list or 1} FROM {scan}")
        return selects

    def describe_row(self, row_index: int) -> str:
        """Return the file name and line number of the data row with the zero-based `row_index` across all files."""
        for file in self._prepared_files:
            row_count = self._run_with_fallbacks(partial(self._count_rows, file.reader))
            if row_index < row_count:
                break
            row_index -= row_count
        reader = file.reader
        has_one_line_per_row = row_count == reader.text_file.count_lines() - reader.header_end_line
        if has_one_line_per_row:
            return reader.layout.describe_row(reader.header_end_line + row_index + 1)
        line_number, _ = next(islice(reader.iterate_rows(), row_index, None))
        return reader.layout.describe_row(line_number)

    def _get_number_format(self, column: str) -> cell_parsing.NumberFormat:
        """Return the number format of `column`: the one that a failed scan revealed, or else that of the sample."""
        return self._number_format_overrides.get(column) or self._sample_rows.detect_number_format(column)

    def _count_rows(self, reader: DelimitedReader) -> int:
        """Count the data rows in the currently prepared file of `reader`."""
        (file,) = (file for file in self._prepared_files if file.reader is reader)
        return self.fetch_rows(f"SELECT COUNT(*) FROM {_build_csv_scan_sql([file])}")[0][0]

    def _run_with_fallbacks[T](self, run_query: Callable[[], T]) -> T:
        """Return `run_query()`, retrying with the next read mode or a newly revealed number format after a failure."""
        while True:
            try:
                return run_query()
            except cell_parsing.NumberFormatMismatchError as error:
                if self._get_number_format(error.column) in cell_parsing.EXPLICIT_NUMBER_FORMATS:
                    raise
                self._number_format_overrides[error.column] = error.number_format
            except UnreadableFileError as error:
                self._advance_read_mode(error)

    def _advance_read_mode(self, error: UnreadableFileError) -> None:
        """Switch to the next more tolerant read mode, or raise `error` if there is none."""
        if self._read_mode is _ReadMode.NORMALIZED:
            raise error
        if self._read_mode is _ReadMode.TYPED:
            self._read_mode = _ReadMode.TEXT
        else:
            self._read_mode = _ReadMode.NORMALIZED
            self._prepared_files = [self._write_normalized_copy(file.reader) for file in self._prepared_files]

    def _prepare_file(self, reader: DelimitedReader) -> _PreparedCsvFile:
        """Return the file of `reader` in UTF-8 without title or footer lines. It is copied only if necessary."""
        preamble_line_count = reader.header_end_line if reader.header_end_line > 1 else 0
        path = reader.text_file.ensure_utf8_path(self.temporary_files, preamble_line_count)
        # DuckDB treats a quote that follows spaces as part of the value.
        padded_quote = re.search(f'({re.escape(reader.delimiter)}|\n) +"', "".join(reader.text_file.head_lines))
        footer_bytes = None if padded_quote else _measure_footer_bytes(reader, path)
        if footer_bytes is None:
            return self._write_normalized_copy(reader)
        if footer_bytes:
            data_bytes = path.stat().st_size - footer_bytes
            with self.temporary_files.allocate_copy_path(reader.layout.name) as copy_path:
                path = shutil.copyfile(path, copy_path)
                os.truncate(path, data_bytes)
        return _PreparedCsvFile(reader, path, reader.delimiter)

    def _write_normalized_copy(self, reader: DelimitedReader) -> _PreparedCsvFile:
        """Parse all data rows of `reader` in Python, and write them to a temporary comma-separated UTF-8 file."""
        reader.text_file.refine_encoding()
        with (
            self.temporary_files.allocate_copy_path(reader.layout.name) as path,
            path.open("w", encoding="utf-8", newline="") as stream,
        ):
            writer = csv.writer(stream)
            writer.writerow(range(len(reader.layout.header)))
            writer.writerows(cells for _, cells in reader.iterate_rows())
        return _PreparedCsvFile(reader, path, ",")


def _measure_footer_bytes(reader: DelimitedReader, path: Path) -> int | None:
    """Return the size of the footer at the end of `path`, the UTF-8 form of the file of `reader`.

    The result is None if the last lines are too few, or may not be one row each. Raises `SpecError` if it is unclear
    whether they are data.
    """
    with path.open("rb") as stream:
        stream.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        lines = stream.read().splitlines(keepends=True)[1:]
    # Rows are numbered relative to the last line, which is 0.
    tail_lines = lines[-_TAIL_LINE_COUNT:]
    rows: list[NumberedRow] = []
    for offset, line in enumerate(tail_lines, 1 - len(tail_lines)):
        cells = next(csv.reader([line.decode(errors="replace")], delimiter=reader.delimiter))
        if get_nonempty_fields(cells):
            rows.append((offset, cells))
    if len(rows) < reader.layout.tail_row_count:
        return None
    rows = rows[-reader.layout.tail_row_count :]
    first_offset, _ = rows[0]
    if any(line.count(b'"') % 2 for line in lines[first_offset - 1 :]):
        return None
    try:
        data_rows = reader.layout.strip_footer(rows, None)
    except SpecError:
        # Raise the error again with absolute line numbers, which cost a pass over the file.
        line_count = reader.text_file.count_lines()
        reader.layout.strip_footer([(line_count + offset, cells) for offset, cells in rows], None)
        raise
    if len(data_rows) == len(rows):
        return 0
    last_data_offset, _ = data_rows[-1]
    return sum(map(len, lines[len(lines) + last_data_offset :]))


def _build_union_sql(selects: Sequence[str]) -> str:
    """Join `selects` with UNION ALL as a balanced tree, which stays within the parser's depth limit."""
    middle = len(selects) // 2
    if not middle:
        return selects[0]
    return f"({_build_union_sql(selects[:middle])}) UNION ALL ({_build_union_sql(selects[middle:])})"


def _build_csv_scan_sql(
    files: Sequence[_PreparedCsvFile],
    typed_indices: Collection[int] = (),
    text_indices: Collection[int] = (),
    has_na: bool = False,
) -> str:
    """Build a filtered `read_csv` call for the data rows of `files`, which share a layout, as fields `f0`, `f1`, ....

    DuckDB parses the fields in `typed_indices` as numbers, and `text_indices` are the other fields that the query
    reads. With `has_na`, `NA` is read as NULL in every field.
    """
    header = files[0].reader.layout.header
    paths = format_path_list([file.path for file in files])
    field_types = ", ".join(f"f{i}: '{'DOUBLE' if i in typed_indices else 'VARCHAR'}'" for i in range(len(header)))
    null_strings = ", ".join(map(quote_sql_string, cell_parsing.MISSING_MARKERS if has_na else [""]))
    scan = (
        f"read_csv({paths}, auto_detect=false, header=true, columns={{{field_types}}}, "
        f"delim={quote_sql_string(files[0].delimiter)}, quote='\"', escape='\"', strict_mode=true, "
        f"nullstr=[{null_strings}], compression='none', hive_partitioning=false, "
        f"buffer_size={_SCAN_BUFFER_BYTES}, max_line_size={_MAX_LINE_BYTES})"
    )
    if typed_indices:
        return f"{scan} WHERE {_build_typed_row_guard(typed_indices, text_indices, has_na)}"
    return f"{scan} WHERE {_build_data_row_condition(header)}"


def _build_typed_row_guard(typed_indices: Collection[int], text_indices: Collection[int], has_na: bool) -> str:
    """Build an SQL condition that is true for ordinary rows, and fails the query for rows that need text mode.

    A row whose fields in `typed_indices` and `text_indices` are all blank may be empty, which only its other fields
    can show. With `has_na`, a NULL text field may have been the label `NA`.
    """
    nonblank_tests = [f"f{i} IS NOT NULL" for i in sorted(typed_indices)]
    nonblank_tests += [DUCKDB_DIALECT.quick_nonblank_test.format(f"f{i}") for i in sorted(text_indices)]
    requirements = [f"({' OR '.join(nonblank_tests)})"]
    if has_na:
        requirements += [f"f{i} IS NOT NULL" for i in sorted(text_indices)]
    return f"CASE WHEN {' AND '.join(requirements)} THEN TRUE ELSE ERROR('a row must be read as text') END"


def _build_data_row_condition(header: Sequence[str]) -> str:
    """Build an SQL condition on text fields that excludes empty rows and repetitions of `header`."""
    whitespace = quote_sql_string(cell_parsing.WHITESPACE_CHARACTERS)
    fields = [DUCKDB_DIALECT.trim.format(f"COALESCE(f{i}, '')", spaces=whitespace) for i in range(len(header))]
    nonblank_cases = " ".join(f"WHEN STRLEN({field}) > 0 THEN TRUE" for field in fields)
    is_data = f"CASE {nonblank_cases} END"
    if len(header) > 1:
        starts_like_header = f"{fields[0]} = {quote_sql_string(header[0])}"
        differs_from_header = f"[{', '.join(fields)}] <> [{', '.join(map(quote_sql_string, header))}]"
        is_data = f"CASE WHEN {starts_like_header} THEN {differs_from_header} AND {is_data} ELSE {is_data} END"
    # The first field alone decides most rows.
    is_nonblank = DUCKDB_DIALECT.quick_nonblank_test.format("f0")
    fast_test = f"{is_nonblank} AND NOT STARTS_WITH(f0, {quote_sql_string(header[0] or ' ')})"
    return f"CASE WHEN {fast_test} THEN TRUE ELSE {is_data} END"
