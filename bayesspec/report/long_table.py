"""The long table, which stacks the rows of all results. Its columns are `query`, then the keys, then the values."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from bayesspec.errors import SpecError
from bayesspec.report.json_format import encode_json_values, stringify_infinities
from bayesspec.results import ReportTable

if TYPE_CHECKING:
    import pandas

type ColumnsByName = dict[str, np.ndarray]

_VALUE_COLUMNS_TEXT = """distribution parameters mean sd median mode lower upper value mass log_evidence bayes_factor
    log10 probability reading expected_loss observed p_value estimate procedure passed error"""
VALUE_COLUMN_NAMES = frozenset(_VALUE_COLUMNS_TEXT.split())
# No key takes these names even in a report without such a column, so that runs of different specs can be stacked.
_RESERVED_COLUMN_NAMES = VALUE_COLUMN_NAMES | {"run", "query"}


def build_long_table(tables: Sequence[ReportTable]) -> ColumnsByName:
    """Stack the rows of `tables`. Where a table lacks a column, a float column has NaN and any other has None."""
    row_counts = [table.row_count for table in tables]
    keys = _concatenate_columns([table.keys for table in tables], row_counts)
    values = _concatenate_columns([table.columns for table in tables], row_counts)
    query_names = np.array([table.name for table in tables], dtype=object)
    renamed_keys = dict(zip(_disambiguate_key_names(keys, values), keys.values(), strict=True))
    return {"query": np.repeat(query_names, row_counts), **renamed_keys, **values}


def build_flat_long_table(tables: Sequence[ReportTable]) -> ColumnsByName:
    """Return the long table of `tables` with `parameters` as JSON text, for formats without nested values."""
    columns = build_long_table(tables)
    if "parameters" in columns:
        has_parameters = columns["parameters"].astype(bool)
        texts = np.full(len(has_parameters), None)
        texts[has_parameters] = encode_json_values(stringify_infinities(columns["parameters"][has_parameters]))
        columns["parameters"] = texts
    return columns


def build_dataframe(tables: Sequence[ReportTable]) -> pandas.DataFrame:
    """Return the long table of `tables` as a data frame. Raises `SpecError` if pandas is not installed."""
    try:
        import pandas
    except ImportError:
        raise SpecError("a data frame needs pandas", fix="Install it: pip install pandas") from None
    return pandas.DataFrame(build_long_table(tables))


def get_sql_type(name: str, column: np.ndarray) -> str:
    """Return DOUBLE, BOOLEAN or TEXT for the long table's `column` called `name`."""
    if column.dtype.kind == "f":
        return "DOUBLE"
    return "BOOLEAN" if name == "passed" else "TEXT"


def quote_sql_identifier(name: str) -> str:
    """Return `name` as a double-quoted SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def _concatenate_columns(tables: Sequence[Mapping[str, np.ndarray]], row_counts: Sequence[int]) -> ColumnsByName:
    """Concatenate the columns of `tables`, which have `row_counts` rows, filling absent ones with NaN or None."""
    fill_values = {
        name: np.nan if column.dtype.kind == "f" else None for table in tables for name, column in table.items()
    }
    columns = {}
    for name, fill_value in fill_values.items():
        segments = [
            table[name] if name in table else np.full(row_count, fill_value)
            for table, row_count in zip(tables, row_counts, strict=True)
        ]
        columns[name] = np.concatenate(segments)
    return columns


def _disambiguate_key_names(key_names: Iterable[str], value_names: Iterable[str]) -> list[str]:
    """Prefix `key_names` with `group_` until they differ from each other, `value_names` and the reserved names.

    Letter case is ignored, as in a database.
    """
    used_names = {*_RESERVED_COLUMN_NAMES, *map(str.casefold, value_names)}
    unique_names = []
    for name in key_names:
        while name.casefold() in used_names:
            name = f"group_{name}"
        used_names.add(name.casefold())
        unique_names.append(name)
    return unique_names
