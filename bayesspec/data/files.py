"""The `read` source function: resolve a path or glob pattern, detect the file format, and choose a source class."""

import codecs
import glob
import gzip
import re
import shutil
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Literal

from bayesspec.data import cell_parsing
from bayesspec.data.source import Request, Source, SourceKind
from bayesspec.data.table_source import InputFile, ReadOptions, SmallFileSource
from bayesspec.data.temporary_files import COPY_BUFFER_BYTES, TemporaryFiles
from bayesspec.data.text_formats import DelimitedReader, JsonRecordReader, TextFile
from bayesspec.data.workbook import WorksheetReader
from bayesspec.errors import SpecError, suggest_closest_name

type _FileFormat = Literal["parquet", "workbook", "json", "text"]

SMALL_FILE_THRESHOLD_BYTES = 1 << 19
"""Up to this size, Python reads a file in less time than DuckDB takes to start."""
_FORMAT_DETECTION_BYTES = 256  # Enough for the whitespace before a first JSON key.
_GZIP_MAGIC_BYTES = b"\x1f\x8b"
_FORMAT_BY_MAGIC_BYTES: dict[bytes, _FileFormat] = {
    b"PAR1": "parquet",
    b"PK\x03\x04": "workbook",  # ZIP: xlsx and ods
    b"\xd0\xcf\x11\xe0": "workbook",  # OLE2: xls
}
_READER_BY_FORMAT: dict[_FileFormat, type[DelimitedReader | JsonRecordReader | WorksheetReader]] = {
    "text": DelimitedReader,
    "json": JsonRecordReader,
    "workbook": WorksheetReader,
}
_NUMBER_FORMAT_BY_DECIMAL_OPTION = {".": cell_parsing.DECIMAL_POINT_FORMAT, ",": cell_parsing.DECIMAL_COMMA_FORMAT}


def open_file_source(request: Request) -> Source:
    """Open the source for the `read(path, …)` call in `request`. The path may be a glob pattern, or `-` for stdin."""
    temporary_files = TemporaryFiles()
    try:
        return _open_matching_files(request, temporary_files)
    except BaseException as error:
        temporary_files.close()
        if isinstance(error, OSError | EOFError | zlib.error):
            cause = getattr(error, "strerror", None) or error
            raise SpecError(f"cannot read {request.arguments[0]}: {cause}", request.span) from None
        if isinstance(error, SpecError):
            error.span = error.span or request.span
        raise


READ_SOURCE_KIND = SourceKind("read", open_file_source, ("sheet", "delimiter", "decimal", "encoding", "footer"))


def _open_matching_files(request: Request, temporary_files: TemporaryFiles) -> Source:
    """Validate `request` and open its files as one source, with any working copies in `temporary_files`."""
    pattern = request.arguments[0] if len(request.arguments) == 1 else None
    if not isinstance(pattern, str):
        raise SpecError("`read` takes one path", fix='Write read("visits.csv").')
    options = _parse_read_options(request)
    if pattern == "-":
        paths = []
        files = [_spool_to_file(sys.stdin.buffer, "standard input", temporary_files)]
    else:
        paths = _resolve_paths(pattern, request.base_directory)
        files = [InputFile(path, _get_display_name(path, request.base_directory)) for path in paths]
    description = files[0].name if len(files) == 1 else pattern
    seekable_files = [_ensure_seekable_file(file, temporary_files) for file in files]
    source = _create_source(description, seekable_files, options, temporary_files)
    source.files = paths
    return source


def _create_source(
    description: str, files: Sequence[InputFile], options: ReadOptions, temporary_files: TemporaryFiles
) -> Source:
    """Create the source called `description` that suits the format and total size of `files`, read with `options`.

    Parquet and large text files go to DuckDB, whose source then owns `temporary_files`. Other files are read into
    memory, and `temporary_files` is closed.
    """
    file_name_by_format = {_detect_file_format(file): file.name for file in files}
    if len(file_name_by_format) > 1:
        raise SpecError(f"{description} matches files of different kinds: {' and '.join(file_name_by_format.values())}")
    (file_format,) = file_name_by_format
    if file_format == "parquet":
        from bayesspec.data.duckdb_source import ParquetSource

        return ParquetSource(description, files, options, temporary_files)
    is_large = sum(file.path.stat().st_size for file in files) > SMALL_FILE_THRESHOLD_BYTES
    if is_large and file_format == "json":
        from bayesspec.data.duckdb_source import LargeJsonSource

        paths = [TextFile(file, options.encoding).ensure_utf8_path(temporary_files) for file in files]
        return LargeJsonSource(description, paths, options, temporary_files)
    if is_large and file_format == "text":
        from bayesspec.data.duckdb_csv import LargeCsvSource

        return LargeCsvSource(description, [DelimitedReader(file, options) for file in files], options, temporary_files)
    readers = [_READER_BY_FORMAT[file_format](file, options) for file in files]
    source = SmallFileSource(description, readers, options)
    temporary_files.close()
    return source


def _parse_read_options(request: Request) -> ReadOptions:
    """Validate and convert the keyword options of the `read` call in `request`."""
    options = {
        name: int(value) if not isinstance(value, str) and value % 1 == 0 else value
        for name, value in request.options.items()
    }
    delimiter = _parse_delimiter(str(options["delimiter"])) if "delimiter" in options else None
    decimal = options.get("decimal")
    if decimal not in (None, ".", ","):
        raise SpecError(f'`decimal` must be "." or ",", but it is {decimal!r}')
    encoding = _parse_encoding(str(options["encoding"])) if "encoding" in options else None
    footer_row_count = options.get("footer")
    if footer_row_count is not None and not (isinstance(footer_row_count, int) and footer_row_count >= 0):
        raise SpecError(f"`footer` must be a count of rows, but it is {footer_row_count!r}")
    sheet = options.get("sheet")
    return ReadOptions(
        request.required_columns,
        sheet=str(sheet) if isinstance(sheet, float) else sheet,
        delimiter=delimiter,
        number_format=_NUMBER_FORMAT_BY_DECIMAL_OPTION.get(str(decimal)),
        encoding=encoding,
        footer_row_count=footer_row_count,
    )


def _parse_delimiter(option: str) -> str:
    """Return the single character that the `delimiter=` value `option` denotes, such as a tab for `tab`."""
    delimiter = "\t" if option in ("\\t", "tab") else option
    if len(delimiter) != 1 or delimiter in '"\r\n\0':
        cause = f"`delimiter` must be one character, and not a quote or a line break, but it is {option!r}"
        raise SpecError(cause, fix='Write delimiter=";" or "tab".')
    return delimiter


def _parse_encoding(option: str) -> str:
    """Return Python's canonical name for the text encoding `option`, or raise `SpecError` if there is none."""
    encoding = option
    try:
        encoding = codecs.lookup(option).name
        "".encode(encoding)  # Rejects codecs that are not text encodings, such as base64.
    except LookupError, ValueError:
        raise SpecError(f"`{encoding}` is not an encoding", fix='Try "utf-8" or "windows-1252".') from None
    return encoding


def _resolve_paths(pattern: str, base_directory: Path) -> list[Path]:
    """Return the sorted files that the path or glob `pattern` matches, relative to `base_directory`.

    Raises `SpecError` for a URL, a directory, or no match.
    """
    if re.match(r"\w[\w+.-]+://", pattern) or "\0" in pattern:
        raise SpecError("`read` takes local files only", fix="Download the file, and give its path.")
    path = base_directory / pattern
    if path.is_dir():
        raise SpecError(f"{pattern} is a directory", fix=f'Name its files, as in "{Path(pattern) / "*.csv"}".')
    if path.exists():
        matches = [path]
    else:
        matches = [base_directory / match for match in glob.glob(pattern, root_dir=base_directory, recursive=True)]
    # Excel creates a lock file `~$name.xlsx` beside an open workbook.
    paths = sorted(match for match in matches if not match.is_dir() and not match.name.startswith("~$"))
    if paths:
        return paths
    sibling_names = sorted(sibling.name for sibling in path.parent.iterdir()) if path.parent.is_dir() else []
    cause = f"there is no such file as {pattern} in {base_directory.absolute()}"
    raise SpecError(cause, fix=suggest_closest_name(path.name, sibling_names, "files there"))


def _get_display_name(path: Path, base_directory: Path) -> str:
    """Return `path` for use in messages: relative to `base_directory` if it lies inside it."""
    return str(path.relative_to(base_directory) if path.is_relative_to(base_directory) else path)


def _spool_to_file(stream: IO[bytes] | gzip.GzipFile, name: str, temporary_files: TemporaryFiles) -> InputFile:
    """Copy `stream` to a new file in `temporary_files`, and return that file with the display name `name`."""
    with temporary_files.allocate_copy_path(name) as path, path.open("wb") as copy:
        shutil.copyfileobj(stream, copy, COPY_BUFFER_BYTES)
    return InputFile(path, name)


def _ensure_seekable_file(file: InputFile, temporary_files: TemporaryFiles) -> InputFile:
    """Return `file`, or a seekable, uncompressed copy in `temporary_files` if it is a pipe or gzip-compressed."""
    if file.path.is_fifo():
        with file.path.open("rb") as stream:
            file = _spool_to_file(stream, file.name, temporary_files)
    elif not file.path.is_file():
        raise SpecError(f"{file.name} is not a file")
    if not _read_leading_bytes(file).startswith(_GZIP_MAGIC_BYTES):
        return file
    with gzip.open(file.path) as decompressed:
        return _spool_to_file(decompressed, file.name, temporary_files)


def _read_leading_bytes(file: InputFile) -> bytes:
    """Return the first `_FORMAT_DETECTION_BYTES` bytes of `file`."""
    with file.path.open("rb") as stream:
        return stream.read(_FORMAT_DETECTION_BYTES)


def _detect_file_format(file: InputFile) -> _FileFormat:
    """Detect the format of `file` from its first bytes, or from its extension for JSON. The default is `text`."""
    leading_bytes = _read_leading_bytes(file)
    has_json_extension = re.search(r"\.(json|jsonl|ndjson)(\.gz)?$", file.name, re.IGNORECASE)
    is_json = has_json_extension or re.match(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"', leading_bytes)
    return _FORMAT_BY_MAGIC_BYTES.get(leading_bytes[:4], "json" if is_json else "text")
