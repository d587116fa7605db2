"""The long table as a Parquet file."""

import glob
import tempfile
from collections.abc import Collection
from pathlib import Path

import duckdb

from bayesspec.report import long_table
from bayesspec.report.json_format import encode_json_values, stringify_infinities
from bayesspec.report.sinks.recognition import is_long_table
from bayesspec.results import ReportContent

_ROW_CHUNK_SIZE = 1000  # Rows in one JSON line; DuckDB limits the size of a JSON object.


def _connect_in_memory() -> duckdb.DuckDBPyConnection:
    """Open an in-memory DuckDB database that never downloads extensions."""
    return duckdb.connect(config={"autoinstall_known_extensions": False})


def render_report(report: ReportContent) -> bytes:
    """Return the long table of `report` as the content of a Parquet file.

    DuckDB receives the columns as JSON lists, because passing it arrays of text would import pandas.
    """
    columns = long_table.build_flat_long_table(list(report.results.values()))
    names_by_field = {f"c{index}": name for index, name in enumerate(columns)}
    fields = names_by_field.items()
    field_types = {field: f"{long_table.get_sql_type(name, columns[name])}[]" for field, name in fields}
    select_list = ", ".join(f"unnest({field}) AS {long_table.quote_sql_identifier(name)}" for field, name in fields)
    chunks = (
        {field: stringify_infinities(columns[name][start : start + _ROW_CHUNK_SIZE]) for field, name in fields}
        for start in range(0, len(columns["query"]), _ROW_CHUNK_SIZE)
    )
    with tempfile.TemporaryDirectory() as directory, _connect_in_memory() as connection:
        json_path = Path(directory, "rows.jsonl")
        parquet_path = Path(directory, "rows.parquet")
        json_path.write_text("\n".join(encode_json_values(chunks)), "utf-8")
        relation = connection.read_json(str(json_path), columns=field_types, format="newline_delimited")
        relation.select(select_list).write_parquet(str(parquet_path))
        return parquet_path.read_bytes()


def recognize_parquet(path: Path, query_names: Collection[str]) -> bool:
    """Return whether DuckDB wrote `path`, with this sink's column types, as a long table for `query_names`."""
    pattern = glob.escape(str(path.absolute()))
    try:
        with _connect_in_memory() as connection:
            [(writer,)] = connection.execute("SELECT created_by FROM parquet_file_metadata(?)", [pattern]).fetchall()
            table = connection.read_parquet(pattern, hive_partitioning=False)
            types = list(map(str, table.types))
            has_sink_types = types[0] == "VARCHAR" and set(types) <= {"VARCHAR", "DOUBLE", "BOOLEAN"}
            if not str(writer).startswith("DuckDB") or not has_sink_types or table.columns[0] != "query":
                return False
            row_queries = (str(name) for (name,) in table.select("query").fetchall())
            return is_long_table(table.columns, row_queries, query_names)
    except duckdb.Error:
        return False
