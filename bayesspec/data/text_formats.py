"""Readers for delimited text and JSON files, with detection of the encoding and the delimiter."""

import csv
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from bayesspec.data import cell_parsing
from bayesspec.data.header_detection import (
    HEADER_SEARCH_ROW_COUNT,
    NumberedRow,
    TableLayout,
    find_header,
    get_nonempty_fields,
)
from bayesspec.data.table_source import InputFile, ReadOptions, TableReader
from bayesspec.data.temporary_files import COPY_BUFFER_BYTES, TemporaryFiles
from bayesspec.encoding import decode_bytes
from bayesspec.errors import SpecError

_ENCODING_SAMPLE_BYTES = 1 << 19  # The encoding is guessed from this much, which covers a small file entirely.
_ASCII_SCAN_CHUNK_BYTES = _ENCODING_SAMPLE_BYTES // 2  # A sample taken at a chunk's start then covers the chunk.
_HEAD_CHARACTER_COUNT = 1 << 16  # Text at the start of a file that is searched for the delimiter and the header.
_DELIMITERS = "\t,;|"
_ENCODING_FIX_MESSAGE = 'Name its encoding, as in read(…, encoding="windows-1252"), or save it as UTF-8.'


class TextFile:
    """A text `file` with its first lines and its `encoding`, which is guessed if None."""

    def __init__(self, file: InputFile, encoding: str | None) -> None:
        """Read the first lines of `file` in `encoding`, or in a detected one. Raise `SpecError` if it is not text."""
        self.file = file
        self.encoding = encoding or _guess_encoding(file)
        self._is_encoding_guessed = not encoding
        with self.open_stream() as stream:
            self.head_lines = stream.readlines(_HEAD_CHARACTER_COUNT)
        if "\0" in "".join(self.head_lines[:1]):
            raise SpecError(f"{file.name} is not text in {self.encoding}", fix=_ENCODING_FIX_MESSAGE)

    def refine_encoding(self) -> None:
        """If the encoding was guessed from ASCII text, guess it again from the first chunk with other bytes."""
        if not self._is_encoding_guessed:
            return
        ascii_byte_count = 0
        with self.file.path.open("rb") as stream:
            while chunk := b"".join(stream.readlines(_ASCII_SCAN_CHUNK_BYTES)):
                if not chunk.isascii():
                    break
                ascii_byte_count += len(chunk)
        if ascii_byte_count:
            self.encoding = _guess_encoding(self.file, ascii_byte_count)

    def count_lines(self) -> int:
        """Read the whole file, and return its number of lines."""
        with self.open_stream() as stream:
            return sum(1 for _ in stream)

    def ensure_utf8_path(self, temporary_files: TemporaryFiles, preamble_line_count: int = 0) -> Path:
        """Return the path of the file in UTF-8, with its first `preamble_line_count` lines replaced by one placeholder.

        A copy is written to `temporary_files` only if the file needs either change.
        """
        if self.encoding == "utf-8" and not preamble_line_count:
            return self.file.path
        self.refine_encoding()
        with (
            self.open_stream() as stream,
            temporary_files.allocate_copy_path(self.file.name) as path,
            path.open("w", encoding="utf-8", newline="") as copy,
        ):
            for last_preamble_line in islice(stream, max(preamble_line_count - 1, 0), preamble_line_count):
                line_ending = last_preamble_line[len(last_preamble_line.rstrip("\r\n")) :]
                copy.write("header" + line_ending)
            shutil.copyfileobj(stream, copy, COPY_BUFFER_BYTES)
        return path

    @contextmanager
    def open_stream(self) -> Iterator[TextIO]:
        """Open the file as text with its line endings unchanged, and convert decoding errors to `SpecError`."""
        try:
            encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
            with self.file.path.open(encoding=encoding, newline="") as stream:
                yield stream
        except UnicodeError:
            raise SpecError(f"{self.file.name} is not all in {self.encoding}", fix=_ENCODING_FIX_MESSAGE) from None


def _guess_encoding(file: InputFile, byte_offset: int = 0) -> str:
    """Guess the encoding of `file` from a sample that starts at `byte_offset`, or raise `SpecError`."""
    with file.path.open("rb") as stream:
        stream.seek(byte_offset)
        sample = stream.read(_ENCODING_SAMPLE_BYTES)
    if len(sample) == _ENCODING_SAMPLE_BYTES:
        # Both sides of a line break byte are character boundaries, except in UTF-16, which needs the even one.
        last_line_break = max(sample.rfind(b"\n"), sample.rfind(b"\r"), 0)
        sample = sample[: last_line_break + last_line_break % 2]
    try:
        _, encoding = decode_bytes(sample)
    except UnicodeError:
        raise SpecError(f"{file.name} is not text in a known encoding", fix=_ENCODING_FIX_MESSAGE) from None
    return encoding


@dataclass(frozen=True)
class _DelimiterCandidate:
    """The header that results from splitting a file's first lines at `delimiter`."""

    delimiter: str
    header: list[str]
    header_end_line: int
    score: tuple[int, int, int]
    """The number of required columns in the header, of rows as wide as the header, and of header fields."""


class DelimitedReader(TableReader):
    """Reads CSV, TSV and similar files. The default delimiter is the one that yields the most required columns."""

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        """Choose the delimiter and find the header of `file`, from its first lines and `options`."""
        self.text_file = TextFile(file, options.encoding)
        delimiters = options.delimiter or _DELIMITERS
        candidates = [self._score_delimiter(delimiter, options.required_columns) for delimiter in delimiters]
        best = max(candidates, key=lambda candidate: candidate.score)
        if not get_nonempty_fields(best.header):
            raise SpecError(f"{file.name} is empty", fix="A table needs a line that names its columns.")
        self.delimiter = best.delimiter
        self.header_end_line = best.header_end_line
        header = list(map(cell_parsing.to_label, best.header))
        self.layout = TableLayout(header, file.name, "line", options.footer_row_count)
        if self.delimiter == ";":
            self.default_number_format = cell_parsing.INTEGER_ONLY_FORMAT

    def _score_delimiter(self, delimiter: str, required_columns: frozenset[str]) -> _DelimiterCandidate:
        """Split the first lines at `delimiter`, find the header with the most `required_columns`, and score it."""
        lines = self.text_file.head_lines[:HEADER_SEARCH_ROW_COUNT]
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, cells) for cells in reader] or [(0, [])]
        except csv.Error as error:
            raise SpecError(f"line {reader.line_num} of {self.text_file.file.name} cannot be read: {error}") from None
        match_count, header_index = find_header(rows, required_columns)
        header_end_line, header = rows[header_index]
        same_width_count = sum(len(cells) == len(header) > 1 for _, cells in rows[header_index:])
        return _DelimiterCandidate(delimiter, header, header_end_line, (match_count, same_width_count, len(header)))

    def _parse_records(self, lines: Iterable[str]) -> Iterator[NumberedRow]:
        """Parse `lines`, which follow the header, and yield each record with the number of its first line."""
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        first_line_number = self.header_end_line + 1
        line_number = first_line_number
        try:
            for cells in reader:
                yield line_number, cells
                line_number = first_line_number + reader.line_num
        except csv.Error as error:
            fix = 'A quoted cell ends in a quote just before the delimiter, and a quote inside it is written "".'
            raise SpecError(f"{self.layout.describe_row(line_number)} cannot be read: {error}", fix=fix) from None

    def iterate_rows(self) -> Iterator[NumberedRow]:
        """Stream the data rows from the file with their line numbers, each as wide as the header."""
        with self.text_file.open_stream() as stream:
            records = self._parse_records(islice(stream, self.header_end_line, None))
            yield from self.layout.iterate_data_rows(records)


class JsonRecordReader(TableReader):
    """Reads JSON objects, either one per line or all in one array. The columns are the union of their keys."""

    _RECORD_SEPARATOR_PATTERN = re.compile(r"[\s,\[\]\x1e]*")

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        """Parse all records of `file`, with `options`, and take their keys as the header; raise if there are none."""
        self.text_file = TextFile(file, options.encoding)
        with self.text_file.open_stream() as stream:
            self._records = list(self._parse_records(stream.read()))
        keys = dict.fromkeys(key for _, record in self._records for key in record)
        if not keys:
            raise SpecError(f"{file.name} is empty", fix='A table needs at least one row, such as {"column": 1}.')
        self.layout = TableLayout(list(keys), file.name, "line", None)

    def _parse_records(self, text: str) -> Iterator[tuple[int, dict[str, object]]]:
        """Yield each JSON object in `text` with the number of its first line. Any other value raises `SpecError`."""
        name = self.text_file.file.name
        decoder = json.JSONDecoder(parse_constant=lambda constant: None if constant == "NaN" else constant)
        line_number = 1
        record_start = record_end = 0
        while (separator := self._RECORD_SEPARATOR_PATTERN.match(text, record_end)) and separator.end() < len(text):
            line_number += text.count("\n", record_start, separator.end())
            record_start = separator.end()
            try:
                record, record_end = decoder.raw_decode(text, record_start)
            except (ValueError, RecursionError) as error:
                cause = f"line {line_number} of {name} is not JSON: {getattr(error, 'msg', error)}"
                fix = 'Each row is an object such as {"column": 1}, with no comment and no comma before its end.'
                raise SpecError(cause, fix=fix) from None
            if not isinstance(record, dict):
                cause = f"line {line_number} of {name} is not a JSON object"
                raise SpecError(cause, fix='Write each row as {"column": 1}.')
            yield line_number, record

    def iterate_rows(self) -> Iterator[NumberedRow]:
        """Yield the non-empty records with their line numbers. Arrays, objects and Booleans become JSON text."""
        for line_number, record in self._records:
            values = map(record.get, self.layout.header)
            cells = [json.dumps(value) if isinstance(value, list | dict | bool) else value for value in values]
            if any(map(cell_parsing.to_label, cells)):
                yield line_number, cells
