"""The requests that a model can make for data. Each result is a `KeyedTable` whose rows can be copied and merged."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from bayesspec.expressions import ONE, Aggregate, Term
from bayesspec.model.dataset.aggregate_optimizer import get_empty_aggregate_value
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.model.graph import ColumnReduction
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.batched_qr import update_triangular_factor
from bayesspec.numerics.segments import AggregateFunction, SegmentReducer

type EvaluateExpression = Callable[[Term], np.ndarray | float]
"""Returns an expression's value in each row, or one value for all rows."""


def expand_merge_aggregates(aggregates: Iterable[Aggregate]) -> tuple[Aggregate, ...]:
    """Return `aggregates` and the total weights and means that are needed to merge them, without duplicates."""
    return tuple(dict.fromkeys(required for aggregate in aggregates for required in get_merge_aggregates(aggregate)))


def get_merge_aggregates(aggregate: Aggregate) -> tuple[Aggregate, ...]:
    """Return the aggregates needed to merge partial results of `aggregate`.

    They are itself, then the total weight for a mean or scatter, then the mean for a scatter.
    """
    if aggregate.kind not in ("mean", "scatter"):
        return (aggregate,)
    total_weight = Aggregate("sum", aggregate.weight, where=aggregate.where)
    if aggregate.kind == "mean":
        return aggregate, total_weight
    return aggregate, total_weight, Aggregate("mean", aggregate.term, aggregate.weight, aggregate.where)


def merge_aggregate_by_segment(
    aggregate_function: AggregateFunction,
    reducer: SegmentReducer,
    values: FloatArray,
    weights: FloatArray | float = 1.0,
    means: FloatArray | float = 0.0,
) -> FloatArray:
    """Merge partial results of `aggregate_function` within each segment of `reducer`.

    `values`, `weights` and `means` are each row's results for `get_merge_aggregates`, with the rows on the last axis.
    """
    if aggregate_function == "scatter":
        return reducer.reduce_groups(values) + reducer.aggregate("scatter", means, weights)
    return reducer.aggregate(aggregate_function, values, weights)


def compute_per_row_aggregate(aggregate: Aggregate, evaluate_expression: EvaluateExpression) -> FloatArray:
    """Return `aggregate` over each row alone, with `evaluate_expression` supplying the rows' values."""
    value = 0.0 if aggregate.kind == "scatter" else evaluate_expression(aggregate.term)
    return np.where(evaluate_expression(aggregate.where), value, get_empty_aggregate_value(aggregate))


@dataclass(frozen=True)
class ScanRequest:
    """The base of requests on the rows of `table` that satisfy `where`, keyed by their labels in `dims`."""

    table: str
    dims: tuple[str, ...]
    where: Term

    def get_expressions(self) -> list[Term]:
        """Return the expressions that must be evaluated in each row, apart from `where`."""
        raise NotImplementedError

    def compute_row_values(self, row_count: int, evaluate_expression: EvaluateExpression) -> dict[Hashable, np.ndarray]:
        """Return the result's value columns before compaction, shape ``(row_count,)``, using `evaluate_expression`."""
        return {
            expression: np.broadcast_to(evaluate_expression(expression), row_count)
            for expression in self.get_expressions()
        }

    def compact_rows(self, table: KeyedTable) -> KeyedTable:
        """Return a result that is equivalent to `table` in as few rows as possible. By default it is unchanged."""
        return table


@dataclass(frozen=True)
class RowsRequest(ScanRequest):
    """A request for the values of `columns` in every selected row."""

    columns: tuple[Term, ...]

    def get_expressions(self) -> list[Term]:
        """Return the requested columns."""
        return list(self.columns)


@dataclass(frozen=True)
class AggregatesRequest(ScanRequest):
    """A request for `aggregates` by key. The result omits empty keys, and may be grouped more finely than `dims`."""

    aggregates: tuple[Aggregate, ...]

    def get_expressions(self) -> list[Term]:
        """Return the value, weight and condition of every aggregate."""
        return [operand for item in self.aggregates for operand in (item.term, item.weight, item.where)]

    def compute_row_values(self, row_count: int, evaluate_expression: EvaluateExpression) -> dict[Hashable, np.ndarray]:
        """Return the aggregates and merge aggregates over each of `row_count` rows, using `evaluate_expression`."""
        return {
            aggregate: np.broadcast_to(compute_per_row_aggregate(aggregate, evaluate_expression), row_count)
            for aggregate in expand_merge_aggregates(self.aggregates)
        }

    def compact_rows(self, table: KeyedTable) -> KeyedTable:
        """Merge the partial aggregates in `table` into one row for each combination of group and labels in `dims`."""
        keys, key_index = table.find_distinct_keys(self.dims)
        reducer = SegmentReducer(key_index.key_ids, len(keys))
        values = {}
        for aggregate in expand_merge_aggregates(self.aggregates):
            partial_results = (table.values[required] for required in get_merge_aggregates(aggregate))
            values[aggregate] = merge_aggregate_by_segment(aggregate.kind, reducer, *partial_results)
        return KeyedTable(keys.group_indices, keys.label_codes, values)


@dataclass(frozen=True)
class QRFactorRequest(ScanRequest):
    """A request for a few rows per key that have the same cross products of `features` as all of the key's rows."""

    features: tuple[Term, ...]

    def get_expressions(self) -> list[Term]:
        """Return the features."""
        return list(self.features)

    def compact_rows(self, table: KeyedTable) -> KeyedTable:
        """Replace each key's rows in `table` by the nonzero rows of their R factor, if that shrinks the table."""
        if not len(table):
            return table
        feature_count = len(self.features)
        has_one_key = all((column == column[0]).all() for column in table.get_key_columns(self.dims))
        if has_one_key:
            keys, _ = table.take_rows([0]).find_distinct_keys(self.dims)
            key_ids = np.zeros(len(table), dtype=np.int64)
        else:
            keys, key_index = table.find_distinct_keys(self.dims)
            key_ids = key_index.key_ids
        if len(table) <= feature_count * len(keys):
            return table
        design = np.stack([table.values[feature] for feature in self.features])[None]
        empty_factors = np.zeros((1, feature_count, feature_count, len(keys)))
        # Shape (feature_count, feature_count, key_count).
        r_factors = update_triangular_factor(empty_factors, design, SegmentReducer(key_ids, len(keys)))[0]
        row_indices, key_indices = np.nonzero(r_factors.any(axis=1))
        row_keys = keys.take_rows(key_indices)
        values = {feature: r_factors[row_indices, j, key_indices] for j, feature in enumerate(self.features)}
        return KeyedTable(row_keys.group_indices, row_keys.label_codes, values)


@dataclass(frozen=True)
class DistinctKeysRequest:
    """A request for the combinations of labels in `dims` that occur in the data."""

    dims: tuple[str, ...]


@dataclass(frozen=True)
class ColumnRangeRequest:
    """A request for the minimum and maximum of `column`, grouped by those `dims` that its table has."""

    column: Term
    dims: tuple[str, ...]


type DataRequest = ScanRequest | DistinctKeysRequest | ColumnRangeRequest | ColumnReduction
"""Only the result of a `ScanRequest` changes when rows are added or held out. The others describe the original data."""


def build_aggregate_leaf(aggregate: Aggregate) -> Term:
    """Build the leaf that evaluates to the column `aggregate` of a `KeyedTable`."""
    return Term("total", value=aggregate)


def build_count_aggregate(where: Term) -> Aggregate:
    """Build the aggregate that counts the rows that satisfy `where`."""
    return Aggregate("sum", ONE, where=where)
