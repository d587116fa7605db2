"""Alternative GROUP BY queries for one set of aggregates, from the fastest to the one that is always accurate."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayesspec.data.source import GroupedAggregates
from bayesspec.data.sql.columns import SqlRelation
from bayesspec.data.sql.compiler import SqlCompiler
from bayesspec.data.sql.dialects import Dialect
from bayesspec.data.sql.group_by import GroupByQuery, PrecisionLossError, find_complement_aggregates, is_count_aggregate
from bayesspec.data.sql.moments import ShiftedMoments
from bayesspec.expressions import ONE, ZERO, Aggregate, Term, apply_operation, evaluate_expression, to_expression
from bayesspec.numerics.array_types import FloatArray

type SampledColumns = Mapping[Term, np.ndarray]
"""The values of column leaves in the first rows of the table."""
type Shifts = Mapping[ShiftedMoments, Term]
"""The value about which each set of moments is taken."""

_MOMENT_FUNCTIONS = ("mean", "scatter")
_MAX_SMALL_INTEGER = 2.0**22  # Two billion integers up to this size add up exactly in float64, in any order.
_SAMPLED_INTEGER_BOUND = 2**16  # Leaves a margin below `_MAX_SMALL_INTEGER` for the rows outside the sample.
_FIXED_POINT_TARGET_BITS = 80  # The largest sampled addend becomes about 2^80, which leaves 2^47 of a 128-bit sum.
_MAX_FIXED_POINT_SCALE_BITS = 1000  # Keeps the scale below the float64 maximum of 2^1024.
# Factors by which cancellation may amplify rounding errors. Exact sums are rounded only once, so they allow more.
_MAX_FLOAT_SUM_AMPLIFICATION = 1e2
_MAX_EXACT_SUM_AMPLIFICATION = 1e5


@dataclass(frozen=True)
class AggregationStrategy:
    """A GROUP BY query, and the conditions under which its result is accurate."""

    sql: str
    group_by_query: GroupByQuery
    shifts: Shifts
    max_error_amplification: float | None = None
    """The allowed amplification of rounding errors. None marks the last strategy, which adds rows in table order."""
    violation_count: Aggregate | None = None
    """The number of rows that violate the strategy's assumptions, which must be zero."""

    def finalize_aggregates(self, groups: GroupedAggregates, aggregates: Sequence[Aggregate]) -> GroupedAggregates:
        """Derive the requested `aggregates` from the query result `groups`, or raise `PrecisionLossError`."""
        if self.violation_count and groups.values[self.violation_count].any():
            raise PrecisionLossError
        values = {item: groups.values[item] for item in aggregates if item.kind not in _MOMENT_FUNCTIONS}
        for aggregate in aggregates:
            if aggregate.kind not in _MOMENT_FUNCTIONS:
                continue
            moments = ShiftedMoments.from_aggregate(aggregate)
            shift = self.shifts[moments]
            shift_value = shift.value if shift.op == "const" else groups.values[Aggregate("max", shift)]
            values[aggregate], amplification = moments.compute_statistic(
                aggregate.kind, shift, shift_value, groups.values
            )
            if self.max_error_amplification and amplification > self.max_error_amplification:
                raise PrecisionLossError
        return GroupedAggregates(groups.group_count, groups.keys, values)


@dataclass(frozen=True)
class AggregationPlanner:
    """Builds the strategies for `aggregates` over the rows of `relation` that satisfy `where`, grouped by `keys`."""

    dialect: Dialect
    relation: SqlRelation
    keys: Sequence[Term]
    aggregates: Sequence[Aggregate]
    invalid_row_count: Aggregate
    """The count of rows with an invalid number, which the queries also compute."""
    where: Term

    def generate_strategies(self, sample: SampledColumns | None) -> Iterator[AggregationStrategy]:
        """Yield the strategies in the order in which to try them. The last never raises `PrecisionLossError`.

        Given a `sample` of the table, the earlier ones use exact sums, which do not depend on the order of addition.
        """
        moment_aggregates = [aggregate for aggregate in self.aggregates if aggregate.kind in _MOMENT_FUNCTIONS]
        all_moments = list(dict.fromkeys(map(ShiftedMoments.from_aggregate, moment_aggregates)))
        direct_aggregates = [self.invalid_row_count]
        direct_aggregates += [aggregate for aggregate in self.aggregates if aggregate.kind not in _MOMENT_FUNCTIONS]
        shifts = {moments: _choose_shift(moments, sample) for moments in all_moments}
        sql_aggregates = list(direct_aggregates)
        for moments, shift in shifts.items():
            sql_aggregates += moments.build_aggregates(shift)
        sql_aggregates = list(dict.fromkeys(sql_aggregates))
        if sample is None:
            query = GroupByQuery(self.keys, sql_aggregates, self.where)
            yield self._build_strategy(query, shifts, _MAX_FLOAT_SUM_AMPLIFICATION)
        else:
            yield from self._generate_exact_sum_strategies(sql_aggregates, shifts, sample)
        yield self._build_two_pass_strategy(direct_aggregates, all_moments)

    def _build_strategy(
        self, query: GroupByQuery, shifts: Shifts, max_error_amplification: float
    ) -> AggregationStrategy:
        """Compile `query` to a single-scan strategy with the constant `shifts` and `max_error_amplification`."""
        return AggregationStrategy(query.build_sql(self.dialect, self.relation), query, shifts, max_error_amplification)

    def _generate_exact_sum_strategies(
        self, sql_aggregates: Sequence[Aggregate], shifts: Shifts, sample: SampledColumns
    ) -> Iterator[AggregationStrategy]:
        """Yield strategies that compute `sql_aggregates`, with moments about `shifts`, in order-independent arithmetic.

        If `sample` shows sums of small integers, the first adds those as floats. The next adds all in fixed point.
        """
        scales = {}
        integer_sums = []
        for aggregate in sql_aggregates:
            if aggregate.kind == "sum" and not is_count_aggregate(aggregate):
                addends = _evaluate_on_sample(aggregate.term, aggregate.where, sample)
                scales[aggregate] = _choose_fixed_point_scale(addends)
                if np.all((addends % 1 == 0) & (abs(addends) < _SAMPLED_INTEGER_BOUND)):
                    integer_sums.append(aggregate)
        if integer_sums:
            yield self._build_integer_sum_strategy(sql_aggregates, shifts, scales, integer_sums)
        query = GroupByQuery(self.keys, sql_aggregates, self.where, scales)
        yield self._build_strategy(query, shifts, _MAX_EXACT_SUM_AMPLIFICATION)

    def _build_integer_sum_strategy(
        self,
        sql_aggregates: Sequence[Aggregate],
        shifts: Shifts,
        scales: Mapping[Aggregate, float],
        integer_sums: Sequence[Aggregate],
    ) -> AggregationStrategy:
        """Build a strategy for `sql_aggregates` and `shifts` that assumes `integer_sums` have small integer addends.

        The other sums use their fixed-point `scales`. One count covers both the rows that violate the assumption and
        those with invalid numbers, which saves a column; the next strategy distinguishes them.
        """
        complements = find_complement_aggregates(sql_aggregates, integer_sums)
        violations = (
            aggregate.where & ~_build_small_integer_condition(aggregate.term)
            for aggregate in integer_sums
            if aggregate not in complements
        )
        violation_count = Aggregate("sum", ONE, where=apply_operation("or", self.invalid_row_count.where, *violations))
        selected = [item for item in sql_aggregates if item != self.invalid_row_count or item in self.aggregates]
        remaining_scales = {aggregate: scale for aggregate, scale in scales.items() if aggregate not in integer_sums}
        query = GroupByQuery(self.keys, [*selected, violation_count], self.where, remaining_scales, integer_sums)
        strategy = self._build_strategy(query, shifts, _MAX_EXACT_SUM_AMPLIFICATION)
        return replace(strategy, violation_count=violation_count)

    def _build_two_pass_strategy(
        self, direct_aggregates: Sequence[Aggregate], all_moments: Sequence[ShiftedMoments]
    ) -> AggregationStrategy:
        """Build the fallback strategy: `direct_aggregates` as they are, and `all_moments` about each group's mean."""
        shifts = {moments: Term("group_mean", value=i) for i, moments in enumerate(all_moments)}
        sql_aggregates = list(direct_aggregates)
        for moments, shift in shifts.items():
            sql_aggregates += [*moments.build_aggregates(shift), Aggregate("max", shift)]
        relation, input_sql = self._join_group_means(shifts) if shifts else (self.relation, {})
        query = GroupByQuery(self.keys, sql_aggregates, self.where)
        return AggregationStrategy(query.build_sql(self.dialect, relation, input_sql, trim_keys=True), query, shifts)

    def _join_group_means(self, shifts: Shifts) -> tuple[SqlRelation, dict[Term, str]]:
        """Join each row to its group's means. Return the joined relation, and the SQL for each leaf in `shifts`."""
        key_count = len(self.keys)
        # The total weight and the weighted sum, whose ratio is the mean.
        sums_by_leaf = {leaf: moments.build_aggregates(ZERO)[:2] for moments, leaf in shifts.items()}
        means_query = GroupByQuery(self.keys, [item for sums in sums_by_leaf.values() for item in sums], self.where)
        input_sql = {}
        for leaf, sums in sums_by_leaf.items():
            weight_index, sum_index = (key_count + means_query.aggregates.index(aggregate) for aggregate in sums)
            input_sql[leaf] = f"COALESCE(means.o{sum_index} / NULLIF(means.o{weight_index}, 0), 0)"
        compiler = SqlCompiler(self.dialect, self.relation, self.keys)
        outputs = [compiler.compile_value(key) for key in self.keys]
        outputs += [column_compiler.raw_value for column_compiler in compiler.column_compilers.values()]
        rows_sql = compiler.builder.build_select(self.relation.sql, outputs or [compiler.compile_condition(ONE)], None)
        means_sql = means_query.build_sql(self.dialect, self.relation, trim_keys=True)
        join_condition = " AND ".join(f"members.o{i} = means.o{i}" for i in range(key_count)) or "TRUE"
        columns = {
            name: replace(column, sql=f"members.o{i}")
            for i, (name, column) in enumerate(self.relation.columns.items(), key_count)
        }
        joined_sql = f"({rows_sql}) AS members JOIN ({means_sql}) AS means ON {join_condition}"
        return SqlRelation(joined_sql, columns), input_sql


def _build_small_integer_condition(expression: Term) -> Term:
    """Build the condition that `expression` is an integer of magnitude at most `_MAX_SMALL_INTEGER`."""
    is_integer = apply_operation("eq", expression, apply_operation("floor", expression))
    return is_integer & (abs(expression) <= _MAX_SMALL_INTEGER)


def _evaluate_on_sample(expression: Term, where: Term, sample: SampledColumns) -> FloatArray:
    """Return the finite values of `expression` in the rows of `sample` that satisfy `where`."""
    values, condition = np.broadcast_arrays(evaluate_expression(expression, sample), evaluate_expression(where, sample))
    return values[np.isfinite(values) & (condition != 0)]


def _choose_shift(moments: ShiftedMoments, sample: SampledColumns | None) -> Term:
    """Return a shift for `moments`: the median in `sample` if all values are within 50% of it, or else `ZERO`."""
    if not sample:
        return ZERO
    values = np.sort(_evaluate_on_sample(moments.expression, moments.where, sample))
    median = values[len(values) // 2] if len(values) else 0.0
    is_far_from_zero = median and np.all(np.abs(values - median) < abs(median) / 2)
    return to_expression(median) if is_far_from_zero else ZERO


def _choose_fixed_point_scale(addends: FloatArray) -> float:
    """Return the power of two that scales the largest of `addends` to about 2^80, but at least 1 to avoid underflow."""
    _, exponent = math.frexp(np.max(np.abs(addends), initial=0.0))
    scale_bits = min(max(_FIXED_POINT_TARGET_BITS - exponent, 0), _MAX_FIXED_POINT_SCALE_BITS)
    return 2.0**scale_bits
