"""Sources for Python objects: pandas, Polars and Arrow tables, dicts of arrays, and lists of records.

The objects are duck-typed, so that none of those libraries is imported.
"""

import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bayesspec.data.cell_parsing import CellColumn
from bayesspec.data.in_memory import ArraySource
from bayesspec.data.source import Source
from bayesspec.errors import SpecError

_EXACT_INTEGER_BOUND = 2**53  # From this magnitude on, distinct integers can round to the same float64.


class LazyColumns(Mapping[str, CellColumn]):
    """A mapping from `names` to columns, which calls `load_column` on the first access to each name."""

    def __init__(self, names: Sequence[str], load_column: Callable[[str], CellColumn]) -> None:
        """Declare the columns `names`. `load_column` reads one when it is first accessed."""
        self._load_column = load_column
        self._columns: dict[str, CellColumn | None] = dict.fromkeys(names)

    def __getitem__(self, name: str) -> CellColumn:
        column = self._columns[name]
        if column is None:
            column = self._columns[name] = self._load_column(name)
        return column

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


def create_source_from_object(table: object, description: str) -> Source:
    """Wrap an in-memory `table` in a source that converts its columns on first use.

    Parameters
    ----------
    table
        A pandas or Polars data frame, an Arrow table, a structured array, a dict of columns or a list of records.
        Any other object raises `SpecError`.
    description
        The table's name in messages.
    """
    columnar_table = _to_columnar(table)
    keys = _get_column_names(columnar_table)
    if keys is None:
        fix = "Pass a pandas or Polars data frame, an Arrow table, or a dict of lists or arrays."
        raise SpecError(f"{description} is a {type(columnar_table).__name__}, not a table", fix=fix)
    key_by_name = {str(key): key for key in keys}

    def load_column(name: str) -> CellColumn:
        return _convert_column_values(columnar_table[key_by_name[name]], f"`{name}` of {description}")

    source = ArraySource(description, LazyColumns(list(key_by_name), load_column))
    source.columns = tuple(map(str, keys))  # Keeps duplicate names, which `find_column` reports.
    return source


def _to_columnar(table: Any) -> Any:
    """Make `table` indexable by column name: transpose records, collect a lazy frame, or reset a pandas index."""
    if isinstance(table, list | tuple) and table and all(isinstance(row, Mapping) for row in table):
        keys = dict.fromkeys(key for row in table for key in row)
        return {key: [row.get(key) for row in table] for key in keys}
    if hasattr(type(table), "collect"):
        return table.collect()
    if hasattr(type(table), "reset_index") and table.ndim == 2:
        # pandas stores the keys of a `groupby` in the index.
        index_names = [name for name in table.index.names if name is not None and name not in table.columns]
        return table.reset_index(index_names) if index_names else table
    return table


def _get_column_names(table: Any) -> Collection[Hashable] | None:
    """Return the column keys of `table`, or None if it is not a supported kind of table."""
    if isinstance(table, Mapping):
        return table.keys()
    if isinstance(table, np.ndarray):
        return table.dtype.names
    return table.column_names if hasattr(type(table), "column_names") else getattr(table, "columns", None)


def _convert_column_values(column: Any, description: str) -> CellColumn:
    """Convert `column` to a numeric array with NaN for missing values, or else to a list of cells with None for them.

    Raises a `SpecError` that names `description` if the column has more than one dimension.
    """
    if hasattr(column, "to_pylist") and not _is_non_null_numeric_arrow(column):
        # Arrow's conversion to NumPy would import pandas.
        column = column.to_pylist()
    if getattr(getattr(column, "dtype", None), "time_zone", None):
        # Polars would pass NumPy the time in UTC, which may fall on another day.
        column = column.to_list()
    # Without `object`, NumPy would convert the numbers in a mixed list to strings.
    values = np.asarray(column, dtype=object if isinstance(column, list | tuple) else None)
    if values.ndim > 1:
        raise SpecError(f"the column {description} has {values.ndim} dimensions", fix="Give one value for each row.")
    values = np.atleast_1d(values)
    is_missing = np.ma.getmask(column)
    if pandas := sys.modules.get("pandas"):
        # `pandas.NA` also occurs in plain lists that were made from a data frame.
        is_missing = is_missing | pandas.isna(values)
    has_rounded_integers = values.dtype.kind == "f" and np.nanmax(np.abs(values), initial=0) >= _EXACT_INTEGER_BOUND
    if has_rounded_integers and hasattr(column, "to_list"):
        # An integer column with a missing value converts to float, which would merge distinct long identifiers.
        values = np.array(column.to_list(), dtype=object)
    if values.dtype.kind not in "fiub":
        return _to_cell_list(values, is_missing)
    if values.dtype.kind == "b":
        values = values.astype(np.int8)
    return np.where(is_missing, np.nan, values) if np.any(is_missing) else values


def _to_cell_list(values: np.ndarray, is_missing: np.ndarray | np.bool_) -> list[object]:
    """Convert non-numeric `values` to hashable Python objects, with None where `is_missing` and 1 or 0 for Booleans."""
    if values.dtype.kind == "M":
        values = values.astype("datetime64[us]")
    elif values.dtype.kind in "mS":
        values = values.astype(str)
    cells = np.ma.array(values.astype(object), mask=is_missing).tolist()
    if set(map(type, cells)) <= {str, int, float, type(None)}:
        return cells
    for row_index, cell in enumerate(cells):
        if isinstance(cell, bool | np.bool_):
            cells[row_index] = int(cell)
        elif not isinstance(cell, Hashable):
            cells[row_index] = str(cell)
    return cells


def _is_non_null_numeric_arrow(column: Any) -> bool:
    """Return whether the Arrow array `column` has an integer or floating-point type and no nulls."""
    return not column.null_count and str(column.type).startswith(("int", "uint", "double", "float"))
