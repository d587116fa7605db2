"""The result of a query, with encoded keys, before it is converted for the report."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bayesspec.model.dataset.keyed_table import KeyedTable, LabelEncoder
from bayesspec.numerics.array_types import FloatArray, IndexArray
from bayesspec.posterior.pushforward.variable_order import METHODS_BY_EXACTNESS
from bayesspec.results import DensityCurves, InferenceMethod, ResultExtras

QUERY_KEY_PREFIX = "#"
"""Prefix of the keys that a query adds, which keeps their names distinct from data columns."""


@dataclass(frozen=True)
class ResultTable:
    """Columns of shape ``(row_count,)`` for the rows of `row_keys`."""

    row_keys: KeyedTable
    columns: Mapping[str, np.ndarray]
    method: InferenceMethod = "exact"
    error: Any = 0.0
    """Absolute error of the first column: one float, or an array with one for each row."""
    effective_draws: float | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    """Text for the report's captions and sentences."""
    extras: ResultExtras = field(default_factory=ResultExtras)

    def __len__(self) -> int:
        return len(self.row_keys)

    def take_rows(self, row_indices: IndexArray) -> ResultTable:
        """Return a table of the rows at `row_indices`."""
        return replace(
            self,
            row_keys=self.row_keys.take_rows(row_indices),
            columns={name: column[row_indices] for name, column in self.columns.items()},
            error=np.broadcast_to(self.error, len(self))[row_indices],
            extras=_concatenate_extras([self], row_indices),
        )

    def sort_by_level(self, label_encoder: LabelEncoder) -> ResultTable:
        """Sort stably by group, and then by the natural order of the data's labels in `label_encoder`."""
        return self.take_rows(compute_row_order(self.row_keys, label_encoder))

    def overwrite_rows(self, row_indices: IndexArray, source: ResultTable) -> ResultTable:
        """Copy `source` into the rows at `row_indices` in place, and return this table with the method of both."""
        for name, column in source.columns.items():
            self.columns[name][row_indices] = column
        self.error[row_indices] = source.error
        return self.with_combined_method([self, source])

    def add_keys(
        self, label_encoder: LabelEncoder, keys: Mapping[str, str | Iterable[str]], prepend: bool = False
    ) -> ResultTable:
        """Return this table with more `keys`, encoded by `label_encoder`: first if `prepend`, and otherwise last.

        Each key has one label for all rows, or one for each row.
        """
        new_codes = {}
        for name, labels in keys.items():
            if isinstance(labels, str):
                new_codes[QUERY_KEY_PREFIX + name] = np.full(len(self), label_encoder.encode_label(labels))
            else:
                new_codes[QUERY_KEY_PREFIX + name] = label_encoder.encode(labels)
        old_codes = self.row_keys.label_codes
        label_codes = {**new_codes, **old_codes} if prepend else {**old_codes, **new_codes}
        return replace(self, row_keys=KeyedTable(self.row_keys.group_indices, label_codes))

    def with_model_key(self, label_encoder: LabelEncoder, model_name: str | None) -> ResultTable:
        """Return this table with a first key `model` that holds `model_name`, encoded by `label_encoder`."""
        assert model_name is not None, "only a spec with named models has this key"
        return self.add_keys(label_encoder, {"model": model_name}, prepend=True)

    def with_group_indices(self, group_indices: IndexArray) -> ResultTable:
        """Return this table with its rows assigned to `group_indices`, shape ``(row_count,)``."""
        return replace(self, row_keys=KeyedTable(group_indices, self.row_keys.label_codes))

    def with_columns(self, **columns: np.ndarray) -> ResultTable:
        """Return this table with `columns` in place of all its columns."""
        return replace(self, columns=columns)

    def with_combined_method(self, sources: Sequence[ResultTable]) -> ResultTable:
        """Return this table with the least exact method and the fewest effective draws among `sources`."""
        methods: list[InferenceMethod] = ["exact", *(source.method for source in sources)]
        method = max(methods, key=METHODS_BY_EXACTNESS.index)
        effective_draws = min((source.effective_draws for source in sources if source.effective_draws), default=None)
        return replace(self, method=method, effective_draws=effective_draws)


def compute_row_order(rows: KeyedTable, label_encoder: LabelEncoder) -> IndexArray:
    """Return the stable order of `rows` by group and then by natural label order in `label_encoder`.

    Keys that a query added are ignored.
    """
    ranks = [
        label_encoder.compute_natural_ranks(codes)
        for name, codes in rows.label_codes.items()
        if not name.startswith(QUERY_KEY_PREFIX)
    ]
    return np.lexsort([*reversed(ranks), rows.group_indices])


def build_missing_values(template: np.ndarray, shape: int | tuple[int, ...]) -> np.ndarray:
    """Return an array of `shape` that holds None if `template` is an object array, and otherwise NaN."""
    return np.full(shape, None if template.dtype == object else np.nan)


def _concatenate_row_keys(tables: Sequence[KeyedTable]) -> KeyedTable:
    """Concatenate the groups and keys of `tables`, with the code -1 where a table lacks a key."""
    names = dict.fromkeys(name for table in tables for name in table.label_codes)
    label_codes = {
        name: np.concatenate([table.label_codes.get(name, np.full(len(table), -1)) for table in tables])
        for name in names
    }
    return KeyedTable(np.concatenate([table.group_indices for table in tables]), label_codes)


def _concatenate_columns(results: Sequence[ResultTable]) -> dict[str, np.ndarray]:
    """Concatenate the columns of `results`, with missing values where a result lacks a column."""
    templates = {name: column for result in results for name, column in result.columns.items()}
    columns = {}
    for name, template in templates.items():
        segments = [
            result.columns[name] if name in result.columns else build_missing_values(template, len(result))
            for result in results
        ]
        columns[name] = np.concatenate(segments)
    return columns


def concatenate_results(results: Sequence[ResultTable]) -> ResultTable:
    """Concatenate `results`, and sort the rows stably by group. A key or column that one lacks is missing there."""
    if len(results) == 1:
        return results[0]
    row_keys = _concatenate_row_keys([result.row_keys for result in results])
    combined = ResultTable(
        row_keys,
        _concatenate_columns(results),
        error=np.concatenate([np.broadcast_to(result.error, len(result)) for result in results]),
        metadata=next((result.metadata for result in results if result.metadata), {}),
        extras=_concatenate_extras(results),
    ).with_combined_method(results)
    if np.all(np.diff(row_keys.group_indices) >= 0):
        return combined
    return combined.take_rows(np.argsort(row_keys.group_indices, kind="stable"))


def _concatenate_extras(results: Sequence[ResultTable], row_indices: IndexArray | None = None) -> ResultExtras:
    """Return lazy plot data for the concatenation of `results`, restricted to `row_indices` if those are given."""
    starts = np.cumsum([0, *map(len, results)])

    def locate_row(row_index: int) -> tuple[ResultExtras, int]:
        if row_indices is not None:
            row_index = int(row_indices[row_index])
        result_index = int(np.searchsorted(starts, row_index, side="right")) - 1
        return results[result_index].extras, row_index - int(starts[result_index])

    def compute_curves(row_index: int) -> DensityCurves | None:
        extras, local_index = locate_row(row_index)
        return extras.compute_curves(local_index)

    def format_prior(row_index: int) -> str | None:
        extras, local_index = locate_row(row_index)
        return extras.format_prior(local_index)

    def compute_coarse_density(row_index: int) -> DensityCurves | None:
        extras, local_index = locate_row(row_index)
        return extras.compute_coarse_density(local_index)

    def compute_unpooled_estimates() -> FloatArray | None:
        segments = [result.extras.compute_unpooled_estimates() for result in results]
        if all(segment is None for segment in segments):
            return None
        filled_segments = [
            np.full(len(result), np.nan) if segment is None else segment
            for result, segment in zip(results, segments, strict=True)
        ]
        estimates = np.concatenate(filled_segments)
        return estimates if row_indices is None else estimates[row_indices]

    return ResultExtras(compute_curves, format_prior, compute_unpooled_estimates, compute_coarse_density)
