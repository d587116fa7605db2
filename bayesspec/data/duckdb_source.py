"""Sources that DuckDB scans: the shared base class, Parquet files and large JSON files."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb
import numpy as np

from bayesspec.data.sql import Column, Kind, SqlSource
from bayesspec.data.sql.dialects import DUCKDB_DIALECT, quote_sql_identifier, quote_sql_string
from bayesspec.data.sql.group_by import PrecisionLossError
from bayesspec.data.sql.source import SAMPLE_ROW_COUNT
from bayesspec.data.table_source import InputFile, ReadOptions
from bayesspec.data.temporary_files import TemporaryFiles
from bayesspec.data.time_zones import ZONED_TIMESTAMP_TYPE, build_local_timestamp_sql, parse_arrow_time_zones
from bayesspec.errors import SpecError
from bayesspec.numerics.array_types import FloatArray

if TYPE_CHECKING:
    from nanoarrow.c_array import CArray, CArrayView

_COLUMN_TYPE_BY_DUCKDB_TYPE: dict[str, Kind] = {
    "VARCHAR": "text",
    "BOOLEAN": "boolean",
    "FLOAT": "float",
    "DOUBLE": "float",
}


class UnreadableFileError(SpecError):
    """A DuckDB query on a file failed."""


class DuckDbSource(SqlSource):
    """An in-memory DuckDB that loads no extension and spills only into a private temporary directory.

    After `disconnect`, each query opens a database of its own, so that an idle source holds no thread.
    """

    dialect = DUCKDB_DIALECT
    is_parallel = True

    def __init__(self, description: str, options: ReadOptions, temporary_files: TemporaryFiles) -> None:
        """Open an in-memory DuckDB for the table `description` and `options`, closed with `temporary_files`."""
        self.description = description
        self.number_format = options.number_format
        self.temporary_files = temporary_files
        self._active_cursor: duckdb.DuckDBPyConnection | None = None
        self._resources = ExitStack()
        self._database: duckdb.DuckDBPyConnection | None = self._resources.enter_context(_open_database())
        # If a subclass's constructor fails, the caller can close only `temporary_files`.
        temporary_files.add_cleanup(self._resources.close)

    def fetch_rows(self, sql: str) -> list[tuple[Any, ...]]:
        """Run `sql`, and return its whole result as a list of row tuples."""
        with self._open_cursor() as cursor:
            return cursor.execute(sql).fetchall()

    def fetch_columns(self, sql: str, is_text_column: Sequence[bool], in_order: bool = False) -> list[np.ndarray]:
        """Run `sql`, and return its columns: strings where `is_text_column` is true, or else floats with NaN for NULL.

        `in_order` uses one thread. Without it, overflow of a fixed-point sum raises `PrecisionLossError`.
        """
        with self._open_cursor() as cursor:
            cursor.execute("SET threads = 1" if in_order else "RESET threads")
            try:
                columns = cursor.execute(sql).fetchnumpy().values()
            except (duckdb.OutOfRangeException, duckdb.ConversionException) as error:
                if not in_order and ("HUGEINT" in str(error) or "INT128" in str(error)):
                    raise PrecisionLossError from None
                raise
        return [
            np.ma.filled(column, "") if is_text else np.ma.filled(column.astype(float, copy=False), np.nan)
            for column, is_text in zip(columns, is_text_column, strict=True)
        ]

    def stream(self, sql: str, is_text_column: Sequence[bool]) -> Iterator[list[np.ndarray]]:
        """Run `sql`, and yield its Arrow batches as columns: strings where `is_text_column` is true, or else floats."""
        import nanoarrow

        with self._open_cursor() as cursor, ExitStack() as cleanup:
            relation = cursor.execute("RESET threads").sql(sql)
            batches = cleanup.enter_context(nanoarrow.c_array_stream(relation))
            while (batch := self._read_batch(batches)) is not None:
                views = (child.view() for child in batch.children)
                yield [
                    _decode_arrow_strings(view) if is_text else _decode_arrow_floats(view)
                    for view, is_text in zip(views, is_text_column, strict=True)
                ]

    def _read_batch(self, batches: Iterator[CArray]) -> CArray | None:
        """Return the next Arrow array of `batches`, or None after the last."""
        try:
            return next(batches, None)
        except RuntimeError as error:
            # nanoarrow wraps DuckDB's error in a private subclass of RuntimeError.
            raise duckdb.Error(str(error)) from None

    def get_progress(self) -> float | None:
        """Return the completed fraction of the running query, or None if there is none or DuckDB cannot estimate it."""
        cursor = self._active_cursor  # Read once, since the querying thread may reset it.
        if cursor is None:
            return None
        try:
            percent = cursor.query_progress()
        except duckdb.ConnectionException:
            return None
        return percent / 100 if percent >= 0 else None

    def disconnect(self) -> None:
        """Close the database, which ends its threads and removes its spill directory."""
        self._database = None
        self._resources.close()

    def close(self) -> None:
        """Close the database and delete the temporary copies of the input files."""
        self.disconnect()
        self.temporary_files.close()

    @contextmanager
    def _open_cursor(self) -> Iterator[duckdb.DuckDBPyConnection]:
        """Yield a cursor that reports progress, and convert DuckDB's errors in the block to `UnreadableFileError`."""
        cleanup = ExitStack()
        database = self._database or cleanup.enter_context(_open_database())
        cursor = self._active_cursor = cleanup.enter_context(database.cursor())
        try:
            cursor.execute("SET enable_progress_bar_print = false; SET enable_progress_bar = true")
            yield cursor
        except duckdb.Error as error:
            raise UnreadableFileError(f"cannot read {self.description}: {str(error).splitlines()[0]}") from None
        except RuntimeError as error:
            # DuckDB reports Ctrl-C as a RuntimeError, and leaves its threads running.
            cursor.interrupt()
            if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt) or "interrupted" in str(error):
                raise KeyboardInterrupt from None
            raise
        finally:
            self._active_cursor = None
            cleanup.close()


@contextmanager
def _open_database() -> Iterator[duckdb.DuckDBPyConnection]:
    """Open an in-memory database with a spill directory, and release both at the end of the block."""
    with closing(TemporaryFiles()) as spill_directory:
        config: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "enable_external_file_cache": False,
            "python_enable_replacements": False,
            "temp_directory": str(spill_directory.allocate_path()),
            # Keeps the table on the streamed (probe) side of a join, whatever its estimated size.
            "disabled_optimizers": "join_order,build_side_probe_side",
        }
        with duckdb.connect(config=config) as database:
            yield database


class ParquetSource(DuckDbSource):
    """The concatenated rows of Parquet `files`, with columns matched by name."""

    def __init__(
        self, description: str, files: Sequence[InputFile], options: ReadOptions, temporary_files: TemporaryFiles
    ) -> None:
        """Open the Parquet `files` as one table, and read its column names, types and time zones."""
        super().__init__(description, options, temporary_files)
        self._files = files
        self.table = self._build_scan_sql(files)
        type_names = {
            name: type_name for name, type_name, *_ in self.fetch_rows(f"DESCRIBE SELECT * FROM {self.table}")
        }
        self.columns = list(type_names)
        time_zones = self._read_time_zones() if ZONED_TIMESTAMP_TYPE in type_names.values() else {}
        self.stored = {
            name: _build_column(quote_sql_identifier(name), type_name, time_zones.get(name, "UTC"))
            for name, type_name in type_names.items()
        }

    def _read_time_zones(self) -> dict[str, str]:
        """Return the time zone of each timestamp column that has one in the files' Arrow metadata."""
        metadata = f"parquet_kv_metadata({format_path_list([file.path for file in self._files])})"
        schemas = self.fetch_rows(f"SELECT DISTINCT value FROM {metadata} WHERE key = 'ARROW:schema' ORDER BY 1")
        return parse_arrow_time_zones(schema for (schema,) in schemas)

    def describe_row(self, row_index: int) -> str:
        """Return the file name and one-based row number for the zero-based `row_index` across all files."""
        for file in self._files[:-1]:
            row_count = self.fetch_rows(f"SELECT COUNT(*) FROM {self._build_scan_sql([file])}")[0][0]
            if row_index < row_count:
                return f"row {row_index + 1} of {file.name}"
            row_index -= row_count
        return f"row {row_index + 1} of {self._files[-1].name}"

    def _build_scan_sql(self, files: Sequence[InputFile]) -> str:
        """Build the `read_parquet` call that scans `files`."""
        # Parquet statistics omit NaN, and without `can_have_nan` DuckDB concludes from them that there is none.
        options = "union_by_name=true, hive_partitioning=false, can_have_nan=true"
        return f"read_parquet({format_path_list([file.path for file in files])}, {options})"


class LargeJsonSource(DuckDbSource):
    """The JSON records in the UTF-8 files at `paths`, too large to parse in Python."""

    def __init__(
        self, description: str, paths: Sequence[Path], options: ReadOptions, temporary_files: TemporaryFiles
    ) -> None:
        """Open the JSON files `paths` as one table, with a column for each key that their records use."""
        super().__init__(description, options, temporary_files)
        arguments = f"{format_path_list(paths)}, format='auto', compression='uncompressed', hive_partitioning=false"
        names = self._fetch_keys(f"FROM read_json_objects({arguments}) LIMIT {SAMPLE_ROW_COUNT}")
        if not options.required_columns.issubset(names):
            names = self._fetch_keys(f"FROM read_json_objects({arguments})")
        self.columns = sorted(filter(None, names))
        column_types = ", ".join(f"{quote_sql_string(name)}: 'JSON'" for name in self.columns)
        self.table = f"read_json({arguments}, columns={{{column_types}}})"
        self.stored = {name: Column(quote_sql_identifier(name), "mixed") for name in self.columns}

    def _fetch_keys(self, records_sql: str) -> list[str]:
        """Return the distinct keys of the JSON objects that the query `records_sql` selects."""
        sql = f"SELECT key FROM (SELECT UNNEST(json_keys(json)) AS key FROM ({records_sql})) GROUP BY 1"
        return [key for (key,) in self.fetch_rows(sql)]


def format_path_list(paths: Sequence[Path]) -> str:
    """Format `paths` as an SQL list, absolute and escaped so that DuckDB reads none as a URL or a glob pattern."""
    literals = (quote_sql_string(glob.escape(str(path.absolute()))) for path in paths)
    return f"[{', '.join(literals)}]"


def _build_column(identifier: str, type_name: str, time_zone: str) -> Column:
    """Describe the column with the quoted `identifier` and DuckDB `type_name`. Zoned timestamps use `time_zone`."""
    if type_name == ZONED_TIMESTAMP_TYPE:
        return Column(build_local_timestamp_sql(identifier, time_zone), "text")
    if type_name.startswith("TIMESTAMP"):
        return Column(identifier, "timestamp")
    is_decimal = type_name.startswith("DECIMAL") and type_name.endswith(")")
    if is_decimal or type_name.endswith(("INT", "INTEGER")):
        return Column(identifier, "integer")
    return Column(identifier, _COLUMN_TYPE_BY_DUCKDB_TYPE.get(type_name, "other"))


def _decode_arrow_floats(view: CArrayView) -> FloatArray:
    """Copy the Arrow float64 array `view` to NumPy, with NaN for null."""
    values = np.frombuffer(view.buffer(1), float, len(view)).copy()
    if view.null_count:
        validity_bitmap = np.frombuffer(view.buffer(0), np.uint8)
        is_null = np.unpackbits(validity_bitmap, count=len(view), bitorder="little") == 0
        values[is_null] = np.nan
    return values


def _decode_arrow_strings(view: CArrayView) -> np.ndarray:
    """Decode the Arrow string array `view` to an object array of `str`."""
    # UTF-8 never contains the byte FF, so it can terminate each string, and one call decodes them all.
    offsets = np.frombuffer(view.buffer(1), np.int32, len(view) + 1)
    utf8_bytes = np.frombuffer(view.buffer(2), np.uint8, offsets[-1])
    terminated_bytes = np.insert(utf8_bytes, offsets[1:], 0xFF).tobytes()
    strings = terminated_bytes.decode(errors="surrogateescape").split("\udcff")[:-1]
    return np.array(strings, dtype=object)
