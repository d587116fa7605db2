"""Store repeated rows, which are common with counts and categories, once with a frequency weight."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from bayesspec.data import cell_parsing
from bayesspec.expressions.aggregates import count
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.model.dataset.requests import EvaluateExpression, RowsRequest, build_aggregate_leaf
from bayesspec.numerics.array_types import IndexArray

ROW_COUNT = build_aggregate_leaf(count())
"""The leaf for the number of data rows that a deduplicated row represents."""
_PROBE_ROW_COUNT = 4096  # Approximate size of the subsample that is tested for duplicates first.
_MAX_DISTINCT_FRACTION = 0.995  # If more of the subsample is distinct, sorting all rows would save too little.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 divided by the golden ratio, as in Fibonacci hashing.


@dataclass(frozen=True)
class DistinctRowsRequest(RowsRequest):
    """A request for rows in any order, in which duplicates may be merged. `ROW_COUNT` gives each row's frequency."""

    def compute_row_values(self, row_count: int, evaluate_expression: EvaluateExpression) -> dict[Hashable, np.ndarray]:
        """Evaluate the columns on `row_count` rows with `evaluate_expression`, and give each row a frequency of 1."""
        values = super().compute_row_values(row_count, evaluate_expression)
        return {**values, count(): np.broadcast_to(1.0, row_count)}

    def compact_rows(self, table: KeyedTable) -> KeyedTable:
        """Merge equal rows of `table` and add their frequencies, unless a subsample shows almost no duplicates."""
        if not len(table):
            return table
        probe_stride = max(len(table) // _PROBE_ROW_COUNT, 1)
        probe = table.take_rows(slice(None, None, probe_stride))
        distinct_count = len(self._find_duplicate_runs(probe)[1])
        if distinct_count > _MAX_DISTINCT_FRACTION * len(probe):
            return table
        order, run_starts = self._find_duplicate_runs(table)
        first_row_indices = np.minimum.reduceat(order, run_starts)
        frequencies = np.add.reduceat(table.values[count()][order], run_starts)
        run_order = np.argsort(first_row_indices)
        distinct_rows = table.take_rows(first_row_indices[run_order])
        values = {**distinct_rows.values, count(): frequencies[run_order]}
        return KeyedTable(distinct_rows.group_indices, distinct_rows.label_codes, values)

    def _find_duplicate_runs(self, table: KeyedTable) -> tuple[IndexArray, IndexArray]:
        """Return a permutation of `table` that makes equal rows adjacent, and the start of each run of equal rows.

        Rows are sorted by a hash. A collision can split a run, but never merges different rows.
        """
        columns = table.get_key_columns(self.dims)
        columns += [_to_integer_keys(table.values[column]) for column in self.columns]
        hashes = np.zeros(len(table), np.uint64)
        for column in columns:
            hashes = (hashes ^ column.view(np.uint64)) * _HASH_MULTIPLIER
            hashes ^= hashes >> np.uint64(32)
        order = np.argsort(hashes)
        is_run_start = np.arange(len(table)) == 0
        for column in columns:
            is_run_start[1:] |= np.diff(column[order]) != 0
        return order, np.flatnonzero(is_run_start)


def _to_integer_keys(column: np.ndarray) -> IndexArray:
    """Return int64 keys that are equal where the values of `column` are identical: bit patterns or label codes."""
    if column.dtype == float:
        return column.view(np.int64)
    _, codes = cell_parsing.factorize_values(column)
    return codes.astype(np.int64)
