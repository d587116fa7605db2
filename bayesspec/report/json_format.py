"""Results as strict JSON, where an infinite value is "inf" or "-inf" and a missing one is null."""

import math
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

import numpy as np

from bayesspec.results import ReportContent, ReportTable

FORMAT_VERSION = 1


def render_report(report: ReportContent) -> str:
    """Return the JSON document for `report`, with one line for each row so that it is easy to read and to diff."""
    warnings = list(map(asdict, report.warnings))
    row_counts = list(map(asdict, report.rows))
    title_json, warnings_json, data_json = encode_json_values([report.title, warnings, row_counts])
    named_tables = zip(encode_json_values(report.results), report.results.values(), strict=True)
    results_json = ",\n".join(f"  {name_json}: {_render_result(table)}" for name_json, table in named_tables)
    return (
        f'{{"format": {FORMAT_VERSION}, "title": {title_json},\n "warnings": {warnings_json},\n "data": {data_json},\n'
        f' "results": {{\n{results_json}}}}}\n'
    )


def to_python_rows(table: ReportTable) -> list[dict[str, Any]]:
    """Return the rows of `table` as dicts of built-in values, with the keys under `group` and None for NaN."""
    return _build_row_dicts(table, lambda column: [_to_builtin_value(value, float) for value in column.tolist()])


def encode_json_values(values: Iterable[object]) -> list[str]:
    """Return the JSON text of each of `values`. NaN and infinity both become null."""
    from orjson import OPT_SERIALIZE_NUMPY, dumps

    return [dumps(value, None, OPT_SERIALIZE_NUMPY).decode() for value in values]


def stringify_infinities(column: np.ndarray) -> list[object]:
    """Return `column`, shape ``(row_count,)``, as a list with "inf" or "-inf" for each infinity, even a nested one."""
    values = column.tolist()
    if column.dtype.kind == "f":
        for row_index in np.flatnonzero(np.isinf(column)):
            values[row_index] = str(values[row_index])
        return values
    # An infinity is encoded as null, so a column without a null needs no recursive conversion.
    (dicts_json,) = encode_json_values([[value for value in values if isinstance(value, dict)]])
    return [_to_builtin_value(value, str) for value in values] if "null" in dicts_json else values


def _render_result(table: ReportTable) -> str:
    """Return the JSON object for `table`: its query, its method, any effective draws, and its rows."""
    header: dict[str, object] = {"query": table.query, "method": table.method}
    if table.effective_draws is not None:
        header["effective_draws"] = table.effective_draws
    header_items = zip(header, encode_json_values(header.values()), strict=True)
    header_json = ", ".join(f'"{name}": {value_json}' for name, value_json in header_items)
    rows_json = ",\n   ".join(encode_json_values(_build_row_dicts(table, stringify_infinities)))
    return f'{{{header_json}, "rows": [\n   {rows_json}]}}'


def _build_row_dicts(table: ReportTable, convert_column: Callable[[np.ndarray], list[object]]) -> list[dict[str, Any]]:
    """Return a dict for each row of `table`: its keys under `group`, then the values that `convert_column` gives."""
    groups: list[dict[str, str]] = [{} for _ in range(table.row_count)]
    for name, labels in table.keys.items():
        for group, label in zip(groups, labels.tolist(), strict=True):
            if label is not None:
                group[name] = label
    rows: list[dict[str, Any]] = [{"group": group} for group in groups]
    for name, column in table.columns.items():
        for row, value in zip(rows, convert_column(column), strict=True):
            row[name] = value
    return rows


def _to_builtin_value(value: object, convert_infinity: Callable[[float], object]) -> object:
    """Convert `value` recursively to built-in types, with None for NaN and `convert_infinity` applied to infinity."""
    if isinstance(value, float):
        if math.isfinite(value):
            return float(value)
        return None if math.isnan(value) else convert_infinity(value)
    if isinstance(value, dict):
        return {name: _to_builtin_value(item, convert_infinity) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_builtin_value(item, convert_infinity) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return _to_builtin_value(value.tolist(), convert_infinity)
    return value
