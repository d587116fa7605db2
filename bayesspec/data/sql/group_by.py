"""Build one GROUP BY query of counts, sums, minima and maxima, and parse its result."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bayesspec.data import cell_parsing
from bayesspec.data.in_memory import group_rows
from bayesspec.data.source import GroupedAggregates
from bayesspec.data.sql.columns import SqlRelation
from bayesspec.data.sql.compiler import SqlCompiler
from bayesspec.data.sql.dialects import Dialect
from bayesspec.data.sql.query_builder import SqlFragment, SqlQueryBuilder
from bayesspec.expressions import ONE, Aggregate, Term
from bayesspec.expressions.expression import BOOLEAN_OPERATIONS
from bayesspec.numerics.segments import SegmentReducer

_UFUNC_AND_IDENTITY = {"sum": (np.add, 0.0), "min": (np.minimum, np.inf), "max": (np.maximum, -np.inf)}
_COUNT_ALL_ROWS = Aggregate("sum", ONE)
# Rounding a scaled addend of this size to an integer has a relative error below 3e-14.
_MIN_FULL_PRECISION_MAGNITUDE = 2.0**44


class PrecisionLossError(Exception):
    """An aggregation strategy would overflow or lose precision on these data, so the next one must be tried."""


def is_count_aggregate(aggregate: Aggregate) -> bool:
    """Return whether `aggregate` counts rows, as a sum of ones or of a condition."""
    return aggregate.kind == "sum" and (aggregate.term is ONE or aggregate.term.op in BOOLEAN_OPERATIONS)


def find_complement_aggregates(
    aggregates: Collection[Aggregate], integer_sums: Collection[Aggregate] = ()
) -> dict[Aggregate, tuple[Aggregate, Aggregate]]:
    """Map those `aggregates` that are exactly the difference of two others to that (minuend, subtrahend) pair.

    They are counts of rows with missing cells, and sums of `1 - y` (failures) where `integer_sums` includes the sum of
    `y`. Omitting them from a query saves columns, each of which slows a scan with many groups.
    """
    differences = {}
    for aggregate in aggregates:
        row_count = replace(_COUNT_ALL_ROWS, where=aggregate.where)
        conditions = aggregate.where.args if aggregate.where.op == "and" else [aggregate.where]
        if aggregate == row_count and all(condition.op == "present" for condition in conditions):
            differences[replace(aggregate, where=~aggregate.where)] = _COUNT_ALL_ROWS, aggregate
        elif aggregate in integer_sums and aggregate not in differences:
            differences[replace(aggregate, term=1 - aggregate.term)] = row_count, aggregate
    computed_aggregates = set(aggregates) - differences.keys()
    return {
        complement: pair
        for complement, pair in differences.items()
        if complement in aggregates and computed_aggregates.issuperset(pair)
    }


class GroupByQuery:
    """The query for `aggregates` over the rows that satisfy `where`, grouped by `keys`.

    A sum in `fixed_point_scales` is computed in 128-bit integers, in units of 1 / scale. Unlike a sum of floats, it
    does not depend on the order in which threads add the rows. Neither do `integer_sums`, which have small integer
    addends.
    """

    def __init__(
        self,
        keys: Sequence[Term],
        aggregates: Sequence[Aggregate],
        where: Term,
        fixed_point_scales: Mapping[Aggregate, float] | None = None,
        integer_sums: Collection[Aggregate] = (),
    ) -> None:
        """Plan the SQL outputs that compute `aggregates`, grouped by `keys`, over the rows where `where` holds."""
        self.keys = keys
        self.where = where
        self._fixed_point_scales = fixed_point_scales or {}
        self._integer_sums = integer_sums
        self._complement_aggregates = find_complement_aggregates(aggregates, integer_sums)
        self.aggregates = [item for item in dict.fromkeys(aggregates) if item not in self._complement_aggregates]
        self._values_and_conditions = [
            (ONE, aggregate.where & aggregate.term)
            if is_count_aggregate(aggregate)
            else (aggregate.term, aggregate.where)
            for aggregate in self.aggregates
        ]
        self.value_column_count = len(self.aggregates) + len(self._fixed_point_scales)

    def build_sql(
        self,
        dialect: Dialect,
        relation: SqlRelation,
        input_sql: Mapping[Term, str] | None = None,
        trim_keys: bool = False,
    ) -> str:
        """Build the query on `relation` in `dialect`, with `input_sql` as the SQL of any leaves that are not columns.

        It selects the keys, the aggregates, and for each fixed-point sum the count of addends that lose precision.
        With `trim_keys`, SQL groups by the trimmed labels; otherwise `parse_result` merges the groups.
        """
        operands = [operand for pair in self._values_and_conditions for operand in pair]
        computed_keys = [key for key in self.keys if key.args]
        compiler = SqlCompiler(dialect, relation, [self.where, *operands, *computed_keys], input_sql)
        compiled_keys = [_compile_key(compiler, key, trim_keys) for key in self.keys]
        labels = [label for _, label in compiled_keys]
        value_columns = self._compile_value_columns(compiler)
        group_by = f" GROUP BY {', '.join(grouping.sql for grouping, _ in compiled_keys)}" if compiled_keys else ""
        condition = None if self.where is ONE else compiler.compile_condition(self.where)
        return compiler.builder.build_select(relation.sql, [*labels, *value_columns], condition, group_by)

    def _compile_value_columns(self, compiler: SqlCompiler) -> list[SqlFragment]:
        """Compile the aggregates with `compiler`, followed by the count of inexact addends of each fixed-point sum."""
        builder = compiler.builder
        columns = []
        inexact_counts = []
        for aggregate, (expression, condition) in zip(self.aggregates, self._values_and_conditions, strict=True):
            value = compiler.compile_value(expression)
            if condition is not ONE:
                value = builder.fill_template(
                    "CASE WHEN {0} THEN {1} END", compiler.compile_condition(condition), value
                )
            if aggregate in self._fixed_point_scales:
                column, inexact_count = _compile_fixed_point_sum(builder, value, self._fixed_point_scales[aggregate])
                inexact_counts.append(inexact_count)
            else:
                template = self._get_aggregate_template(aggregate, builder.dialect)
                _, identity = _UFUNC_AND_IDENTITY[aggregate.kind]
                column = _build_aggregate_fragment(template, value, builder.dialect, identity)
            columns.append(column)
        return columns + inexact_counts

    def _get_aggregate_template(self, aggregate: Aggregate, dialect: Dialect) -> str:
        """Return the SQL function template for `aggregate`. Non-integer sums use the most accurate one of `dialect`."""
        if is_count_aggregate(aggregate):
            return "COUNT({0})"
        if aggregate.kind == "sum" and aggregate not in self._integer_sums:
            return dialect.sum
        return aggregate.kind.upper() + "({0})"

    def parse_result(self, columns: Sequence[np.ndarray]) -> GroupedAggregates:
        """Convert the query's result `columns` to groups sorted by label, merging labels that are equal when trimmed.

        Raises `PrecisionLossError` if a fixed-point sum is too small for the rounding of its addends to be negligible.
        """
        key_columns = columns[: len(self.keys)]
        value_columns = columns[len(self.keys) :]
        row_count = len(columns[0])
        reducer, labels = group_rows(list(map(cell_parsing.factorize_labels, key_columns)), row_count)
        if reducer.group_count < row_count:
            # Three or more partial sums of a group must be added in an order that does not depend on the engine's.
            order = np.lexsort([np.unique(column, return_inverse=True)[1] for column in key_columns])
            reducer = SegmentReducer(reducer.group_indices[order], reducer.group_count)
            value_columns = [column[order] for column in value_columns]
        inexact_counts = iter(value_columns[len(self.aggregates) :])
        values = {}
        for aggregate, column in zip(self.aggregates, value_columns, strict=False):
            if aggregate in self._fixed_point_scales:
                if np.any(np.abs(column) < next(inexact_counts) * _MIN_FULL_PRECISION_MAGNITUDE):
                    raise PrecisionLossError
                column = column / self._fixed_point_scales[aggregate]
            ufunc, identity = _UFUNC_AND_IDENTITY[aggregate.kind]
            with np.errstate(all="ignore"):
                values[aggregate] = reducer.reduce_groups(column, ufunc, identity)
        for complement, (minuend, subtrahend) in self._complement_aggregates.items():
            values[complement] = values[minuend] - values[subtrahend]
        return GroupedAggregates(reducer.group_count, dict(zip(self.keys, labels, strict=True)), values)


def _compile_key(compiler: SqlCompiler, key: Term, trim_keys: bool) -> tuple[SqlFragment, SqlFragment]:
    """Compile `key` with `compiler`, and return its GROUP BY expression and its selected label.

    Unless `trim_keys` is set, a stored column is grouped by its raw value, so that it is converted once per group.
    """
    if key.args:
        alias = compiler.builder.assign_alias(compiler.compile_value(key))
        return alias, alias
    column_compiler = compiler.get_column_compiler(key)
    if trim_keys:
        alias = compiler.builder.assign_alias(column_compiler.compile_label())
        return alias, alias
    return column_compiler.raw_value, column_compiler.compile_untrimmed_label()


def _compile_fixed_point_sum(
    builder: SqlQueryBuilder, value: SqlFragment, scale: float
) -> tuple[SqlFragment, SqlFragment]:
    """Build with `builder` the 128-bit integer sum of `value` times `scale`, and the count of inexact addends."""
    dialect = builder.dialect
    scaled_value = builder.fill_template("{0} * {1}", value, SqlFragment(dialect.format_constant(scale)))
    inexact_template = f"CASE WHEN {{0}} <> 0 AND ABS({{0}}) < {_MIN_FULL_PRECISION_MAGNITUDE:e} THEN 1 END"
    inexact_count = _build_aggregate_fragment(
        "COUNT({0})", builder.fill_template(inexact_template, scaled_value), dialect
    )
    total = _build_aggregate_fragment("SUM(CAST({0} AS HUGEINT))", builder.assign_alias(scaled_value), dialect)
    return total, inexact_count


def _build_aggregate_fragment(
    template: str, value: SqlFragment, dialect: Dialect, empty_value: float = 0.0
) -> SqlFragment:
    """Apply the aggregate `template` to `value`, as a double of `dialect` that is `empty_value` for no rows."""
    aggregate_sql = f"CAST({template.format(value.sql)} AS {dialect.double})"
    return SqlFragment(f"COALESCE({aggregate_sql}, {dialect.format_constant(empty_value)})", value.referenced_aliases)
