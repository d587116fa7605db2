"""A family's sufficient statistics for one likelihood factor.

The data source aggregates them if they can be written in terms of data-only aggregates. Otherwise the distinct rows
are fetched, and aggregated at each node.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from bayesspec.expressions import (
    Aggregate,
    Term,
    find_leaves,
    iterate_subexpressions,
    substitute_subexpressions,
    to_expression,
)
from bayesspec.expressions.aggregates import count, total
from bayesspec.expressions.pattern_matching import build_conditional, build_sum, flatten_sum, match_affine
from bayesspec.inference.conjugate import Statistics
from bayesspec.inference.conjugate.matching import FamilyMatch
from bayesspec.model.dataset.deduplication import ROW_COUNT, DistinctRowsRequest
from bayesspec.model.dataset.requests import (
    AggregatesRequest,
    ScanRequest,
    build_aggregate_leaf,
    build_count_aggregate,
    compute_per_row_aggregate,
    get_merge_aggregates,
    merge_aggregate_by_segment,
)
from bayesspec.model.dataset.row_evaluator import RowEvaluator, VariableValues
from bayesspec.model.dataset.summary_statistics import rewrite_aggregate_for_summary
from bayesspec.model.dataset.validation import depends_only_on_columns
from bayesspec.model.graph import COLUMN_OPS, LikelihoodFactor, find_dimensions
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.segments import SegmentReducer

CONSTANT_STATISTIC = "(constant)"
"""Name of the statistic that sums `Family.constant` over rows."""
ROW_COUNT_STATISTIC = "(rows)"
"""Name of the statistic that counts rows."""

type StatisticKey = str | tuple[str, int]
"""The name of a scalar statistic, or the name and element index of a vector statistic."""
type PartialAggregate = list[FloatArray]
"""A statistic in each fetched row, shape ``(node_count, row_count)``, then the aggregates needed to merge it."""


def build_row_request(
    factor: LikelihoodFactor, expressions: Sequence[Term], extra_dimensions: Sequence[str] = ()
) -> DistinctRowsRequest:
    """Request the distinct rows of `factor`, with what `expressions` read and the labels of `extra_dimensions`."""
    columns = tuple(find_leaves(expressions, *COLUMN_OPS))
    dimensions = tuple(dict.fromkeys([*find_dimensions(expressions), *extra_dimensions]))
    return DistinctRowsRequest(factor.table, dimensions, factor.included_rows, columns)


def _list_aggregate_expressions(aggregates: Sequence[Aggregate]) -> list[Term]:
    """List the value, weight and filter expressions of all `aggregates`."""
    return [
        expression for aggregate in aggregates for expression in (aggregate.term, aggregate.weight, aggregate.where)
    ]


def _is_node_dependent(aggregate: Aggregate) -> bool:
    """Return whether `aggregate` involves a latent variable, and so differs between nodes."""
    return bool(find_leaves(_list_aggregate_expressions([aggregate]), "unknown"))


def _drop_constant_summands(aggregate: Aggregate) -> Aggregate:
    """Remove node-independent summands, such as a log factorial, if `aggregate` is a sum; else return it unchanged."""
    if aggregate.kind != "sum":
        return aggregate
    summands = flatten_sum(aggregate.term)
    varying_summands = [summand for summand in summands if _is_node_dependent(replace(aggregate, term=summand))]
    return replace(aggregate, term=build_sum(varying_summands))


def _rewrite_with_data_totals(aggregate: Aggregate) -> Term | None:
    """Express `aggregate` through data-only totals, or return None unless it is a sum that is affine in the data.

    Such a sum equals the row count times its summand evaluated at the means of the data-only subexpressions.
    """

    def is_feature(expression: Term) -> bool:
        return bool(expression.leaves) and depends_only_on_columns(expression)

    if aggregate.kind != "sum" or not depends_only_on_columns(aggregate.where):
        return None
    summand = aggregate.term
    arguments = [argument for parent in iterate_subexpressions([summand], is_feature) for argument in parent.args]
    features = filter(is_feature, [summand, *arguments])
    totals = {feature: build_aggregate_leaf(replace(aggregate, term=feature)) for feature in features}
    if match_affine(substitute_subexpressions(summand, totals), totals.values()) is None:
        return None
    row_count = build_aggregate_leaf(build_count_aggregate(aggregate.where))
    means = {feature: feature_total / row_count for feature, feature_total in totals.items()}
    return build_conditional(row_count > 0, row_count * substitute_subexpressions(summand, means), to_expression(0))


class SufficientStatistics:
    """The aggregates that a family needs from one likelihood factor, and the data request that supplies them."""

    def __init__(
        self,
        likelihood_factor: LikelihoodFactor,
        match: FamilyMatch,
        grouping_dimensions: Sequence[str],
        include_constants: bool,
    ) -> None:
        """Declare the statistics of the family in `match` for `likelihood_factor`, grouped by `grouping_dimensions`.

        Unless `include_constants` is true, node-independent terms that only the evidence needs are replaced by 0.
        """
        self.likelihood_factor = likelihood_factor
        self.grouping_dimensions = tuple(grouping_dimensions)
        self._include_constants = include_constants
        self.vector_lengths: dict[str, int] = {}
        """The length of each statistic that the family declares as a list."""
        self.aggregates_by_statistic: dict[StatisticKey, tuple[Aggregate, ...]] = {}
        """The aggregates that add up to each statistic: exactly one, unless the data are a `summary`."""
        family = match.family
        statistics = {
            **match.declare_statistics(likelihood_factor.observed),
            CONSTANT_STATISTIC: total(family.constant(match.build_row(likelihood_factor.observed))),
            ROW_COUNT_STATISTIC: count(),
        }
        for name, statistic in statistics.items():
            is_ancillary = name in (CONSTANT_STATISTIC, *family.ancillary)
            if isinstance(statistic, Aggregate):
                self.aggregates_by_statistic[name] = self._expand_aggregate(statistic, is_ancillary)
                continue
            self.vector_lengths[name] = len(statistic)
            for index, element in enumerate(statistic):
                self.aggregates_by_statistic[name, index] = self._expand_aggregate(element, is_ancillary)

    def _expand_aggregate(self, aggregate: Aggregate, is_ancillary: bool) -> tuple[Aggregate, ...]:
        """Return aggregates that add up to `aggregate` under the latent condition, rewritten for `summary` data.

        If `is_ancillary` and constants are not requested, node-independent terms are dropped.
        """
        factor = self.likelihood_factor
        aggregate = replace(aggregate, where=aggregate.where & factor.latent_condition)
        if not is_ancillary:
            return rewrite_aggregate_for_summary(aggregate, factor.summary_statistics, "this model")
        if self._include_constants:
            return rewrite_aggregate_for_summary(aggregate, factor.summary_statistics, "the evidence")
        if not _is_node_dependent(aggregate):
            return (total(0.0),)
        varying_aggregate = _drop_constant_summands(aggregate)
        return rewrite_aggregate_for_summary(varying_aggregate, factor.summary_statistics, "this model")

    @cached_property
    def _aggregates(self) -> list[Aggregate]:
        """The distinct aggregates of all statistics, in order of declaration."""
        groups = self.aggregates_by_statistic.values()
        return list(dict.fromkeys(aggregate for aggregates in groups for aggregate in aggregates))

    @cached_property
    def _derived_aggregates(self) -> dict[Aggregate, Term | None]:
        """Each aggregate that depends on more than the data, with its expression in data-only totals or None."""
        return {
            aggregate: _rewrite_with_data_totals(aggregate)
            for aggregate in self._aggregates
            if not depends_only_on_columns(*_list_aggregate_expressions([aggregate]))
        }

    @property
    def is_data_only(self) -> bool:
        """Whether every statistic depends on the data alone, and so is the same at all nodes."""
        return not self._derived_aggregates

    @cached_property
    def data_request(self) -> ScanRequest:
        """A request for aggregates if every statistic reduces to data-only ones, and otherwise for distinct rows."""
        factor = self.likelihood_factor
        derived_expressions = [expression for expression in self._derived_aggregates.values() if expression]
        if len(derived_expressions) < len(self._derived_aggregates):
            return build_row_request(factor, _list_aggregate_expressions(self._aggregates), self.grouping_dimensions)
        aggregates = [aggregate for aggregate in self._aggregates if aggregate not in self._derived_aggregates]
        if derived_expressions:
            aggregates += [leaf.value for leaf in find_leaves([ROW_COUNT, *derived_expressions], "total")]
        dimensions = tuple(dict.fromkeys([*self.grouping_dimensions, *find_dimensions(derived_expressions)]))
        return AggregatesRequest(factor.table, dimensions, factor.included_rows, tuple(dict.fromkeys(aggregates)))

    def compute_partial_aggregates(
        self, evaluator: RowEvaluator, state: VariableValues
    ) -> dict[StatisticKey, PartialAggregate]:
        """Evaluate every statistic in each fetched row of `evaluator` at the nodes of `state`, ready for merging."""

        def evaluate_aggregate(aggregate: Aggregate) -> FloatArray:
            if aggregate in evaluator.keyed_table.values:
                return evaluator.keyed_table.values[aggregate][None]
            if isinstance(self.data_request, AggregatesRequest) and (expression := self._derived_aggregates[aggregate]):
                return evaluator.evaluate_broadcast(expression, state)
            row_values = compute_per_row_aggregate(
                aggregate, lambda expression: evaluator.evaluate_broadcast(expression, state)
            )
            return row_values * evaluator.evaluate(ROW_COUNT, state) if aggregate.kind == "sum" else row_values

        partial_aggregates = {}
        for key, (first_aggregate, *other_aggregates) in self.aggregates_by_statistic.items():
            first_values, *merge_values = map(evaluate_aggregate, get_merge_aggregates(first_aggregate))
            values = sum(map(evaluate_aggregate, other_aggregates), first_values)
            partial_aggregates[key] = [values, *merge_values]
        return partial_aggregates


def merge_partial_aggregates(
    factor_statistics: Sequence[SufficientStatistics],
    partial_aggregates: Sequence[Mapping[StatisticKey, PartialAggregate]],
    reducer: SegmentReducer,
) -> list[FloatArray]:
    """Merge the `partial_aggregates` of several `factor_statistics` of one family by the segments of `reducer`.

    `reducer` covers the factors' concatenated rows. Return one ``(node_count, segment_count)`` array per statistic.
    """
    arrays = []
    for key, aggregates in factor_statistics[0].aggregates_by_statistic.items():
        partials_by_factor = [partials[key] for partials in partial_aggregates]
        row_values = map(_concatenate_columns, zip(*partials_by_factor, strict=True))
        arrays.append(merge_aggregate_by_segment(aggregates[0].kind, reducer, *row_values))
    return arrays


def _concatenate_columns(arrays: Sequence[FloatArray]) -> FloatArray:
    """Concatenate `arrays` of shape ``(node_count or 1, row_count)`` along axis 1, broadcasting the node axis."""
    if len(arrays) == 1:
        return arrays[0]
    node_count = max(map(len, arrays))
    return np.concatenate([np.broadcast_to(array, (node_count, array.shape[1])) for array in arrays], axis=1)


def to_named_statistics(statistics: SufficientStatistics, arrays: Sequence[FloatArray]) -> Statistics:
    """Name the `arrays` from `merge_partial_aggregates` as `statistics` declares, stacking vectors on a last axis."""
    values = dict(zip(statistics.aggregates_by_statistic, arrays, strict=True))
    named_values = {key: array for key, array in values.items() if isinstance(key, str)}
    for name, length in statistics.vector_lengths.items():
        elements = np.broadcast_arrays(*(values[name, index] for index in range(length)))
        named_values[name] = np.stack(elements, axis=-1)
    return Statistics(**named_values)
