"""A source for in-memory columns, aggregated with NumPy."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

import numpy as np

from bayesspec.data import cell_parsing
from bayesspec.data.cell_parsing import CellColumn, FactorizedLabels
from bayesspec.data.source import GroupedAggregates, RowLocation, Source
from bayesspec.errors import Span, SpecError
from bayesspec.expressions import Aggregate, Term, evaluate_expression, iterate_subexpressions
from bayesspec.expressions.expression import BOOLEAN_OPERATIONS
from bayesspec.numerics.array_types import BoolArray, FloatArray
from bayesspec.numerics.segments import SegmentReducer

BATCH_ROW_COUNT = 1 << 17
"""Rows per streamed batch: 1 MB for each float64 column."""
_UNKNOWN_TRUTH_VALUE = 0.5  # Between false and true, so that AND is a minimum, OR a maximum and NOT is 1 - x.


class ArraySource(Source):
    """A table of in-memory columns.

    Parameters
    ----------
    description
        The table's name in messages.
    columns
        Columns of equal length by name: numeric arrays, or sequences of unparsed cells.
    spans
        For columns that are written in the spec, the source span of each cell.
    """

    is_in_memory = True

    def __init__(
        self, description: str, columns: Mapping[str, CellColumn], spans: Mapping[str, Sequence[Span]] | None = None
    ) -> None:
        """Hold `columns` by name as the table `description`. `spans` locate inline cells in the spec."""
        self.description = description
        self.columns = tuple(columns)
        self._raw_columns = columns
        self._spans = spans or {}
        self._values_by_leaf: dict[Term, np.ndarray] = {}
        self._encoded_columns: dict[str, FactorizedLabels] = {}
        self._invalid_number_masks: dict[str, BoolArray] = {}

    def aggregate(self, keys: Sequence[Term], aggregates: Sequence[Aggregate], where: Term) -> GroupedAggregates:
        """Compute `aggregates` over the rows that satisfy `where`, grouped by `keys` and sorted by label."""
        operands = [operand for item in aggregates for operand in (item.term, item.weight, item.where)]
        computed_keys = [key for key in keys if key.args]
        stored_keys = [key for key in keys if not key.args]
        evaluator = self._evaluate_rows([where, *operands, *computed_keys], stored_keys)
        row_indices = np.flatnonzero(evaluator.evaluate_mask(where))
        factorized_keys = []
        for key in keys:
            if key.args:
                labels, codes = cell_parsing.factorize_labels(evaluator.evaluate_values(key))
            else:
                labels, codes = self._encode_column(key.value[1])
            factorized_keys.append((labels, codes[row_indices]))
        reducer, group_labels = group_rows(factorized_keys, len(row_indices))
        with np.errstate(all="ignore"):
            values = {
                aggregate: reducer.aggregate(
                    aggregate.kind,
                    evaluator.evaluate_values(aggregate.term)[row_indices],
                    evaluator.evaluate_values(aggregate.weight)[row_indices],
                    evaluator.evaluate_mask(aggregate.where)[row_indices],
                )
                for aggregate in aggregates
            }
        return GroupedAggregates(reducer.group_count, dict(zip(keys, group_labels, strict=True)), values)

    def batches(self, columns: Sequence[Term], where: Term) -> Iterator[Mapping[Term, np.ndarray]]:
        """Yield `columns` of the rows that satisfy `where`, in batches of up to `BATCH_ROW_COUNT` rows."""
        evaluator = self._evaluate_rows([where, *columns])
        row_indices = np.flatnonzero(evaluator.evaluate_mask(where))
        for start in range(0, len(row_indices), BATCH_ROW_COUNT):
            batch_indices = row_indices[start : start + BATCH_ROW_COUNT]
            yield {column: evaluator.evaluate_values(column)[batch_indices] for column in columns}

    def locate(self, condition: Term, columns: Sequence[Term]) -> RowLocation:
        """Return the first row that satisfies `condition`, with its values of `columns` and any span in the spec."""
        evaluator = self._evaluate_rows([condition, *columns])
        row_index = int(np.argmax(evaluator.evaluate_mask(condition)))
        names = [leaf.value[1] for leaf in _find_column_leaves([*columns, condition])]
        values = {column: evaluator.evaluate_values(column).item(row_index) for column in columns}
        return RowLocation(self.describe_row(row_index), values, self._find_span(names, row_index))

    def detect_number_format(self, column: str) -> cell_parsing.NumberFormat:
        """Infer the decimal separator of `column` from its own cells."""
        return cell_parsing.infer_number_format(self._raw_columns[column], (), cell_parsing.PLAIN_NUMBER_FORMAT)

    def _find_span(self, names: Sequence[str], row_index: int) -> Span | None:
        """Return the span of the cell at `row_index` in the first of the columns `names` that has spans, or None."""
        return next((self._spans[name][row_index] for name in names if name in self._spans), None)

    def _evaluate_rows(self, expressions: Sequence[Term], keys: Sequence[Term] = ()) -> _ThreeValuedEvaluator:
        """Load the columns that `expressions` read, and return an evaluator for them on all rows.

        Raises `SpecError` if those columns and the columns `keys` differ in length, or if a numeric column has an
        invalid cell in a row that the row filter does not exclude.
        """
        expressions = [*expressions, self._exclusion_condition]
        leaves = _find_column_leaves(expressions)
        row_count = self._get_common_length([leaf.value[1] for leaf in (*leaves, *keys)] or self.columns[:1])
        evaluator = _ThreeValuedEvaluator({leaf: self._load_leaf(leaf) for leaf in leaves}, expressions, row_count)
        for leaf in leaves:
            name = leaf.value[1]
            if leaf.op == "number" and name in self._invalid_number_masks:
                is_invalid = self._invalid_number_masks[name] & ~evaluator.evaluate_mask(self._exclusion_condition)
                if is_invalid.any():
                    row_index = int(np.argmax(is_invalid))
                    cell = self._raw_columns[name][row_index]
                    span = self._find_span([name], row_index)
                    raise cell_parsing.build_invalid_number_error(name, cell, self.describe_row(row_index), span)
        return evaluator

    def _get_common_length(self, names: Sequence[str]) -> int:
        """Return the length of the columns `names` (0 for no columns), or raise `SpecError` if their lengths differ."""
        lengths = {name: len(self._raw_columns[name]) for name in names}
        if len(set(lengths.values())) > 1:
            details = ", ".join(f"`{name}` has {length:,}" for name, length in lengths.items())
            raise SpecError(f"the columns of {self.description} differ in length: {details}")
        return max(lengths.values(), default=0)

    def _encode_column(self, name: str) -> FactorizedLabels:
        """Return the distinct labels of the column `name` and each row's index into them, with caching."""
        if name not in self._encoded_columns:
            self._encoded_columns[name] = cell_parsing.factorize_labels(self._raw_columns[name])
        return self._encoded_columns[name]

    def _load_leaf(self, leaf: Term) -> np.ndarray:
        """Return the column that `leaf` reads, as strings for a `label` leaf and as floats otherwise, with caching."""
        if leaf not in self._values_by_leaf:
            name = leaf.value[1]
            if leaf.op == "label":
                labels, codes = self._encode_column(name)
                self._values_by_leaf[leaf] = np.take(labels, codes)
            else:
                self._values_by_leaf[leaf] = self._parse_numeric_column(name)
        return self._values_by_leaf[leaf]

    def _parse_numeric_column(self, name: str) -> FloatArray:
        """Parse the column `name` as floats. Invalid cells become NaN, and are recorded in `_invalid_number_masks`."""
        column = self._raw_columns[name]
        if isinstance(column, np.ndarray) and column.dtype.kind in "fiub":
            return column.astype(float, copy=False)
        distinct_cells, codes = cell_parsing.factorize_values(column)
        numbers = self.detect_number_format(name).parse_numbers(distinct_cells)
        if None in numbers:
            self._invalid_number_masks[name] = np.array([number is None for number in numbers])[codes]
        return np.array(numbers, dtype=float)[codes]


def _find_column_leaves(expressions: Sequence[Term]) -> list[Term]:
    """Return the `number` and `label` leaves of `expressions`, in traversal order."""
    return [node for node in iterate_subexpressions(expressions) if node.op in ("number", "label")]


class _ThreeValuedEvaluator:
    """Evaluates `expressions` on `row_count` rows in SQL's three-valued logic: 0 false, 1/2 unknown, 1 true."""

    def __init__(self, leaf_values: Mapping[Term, np.ndarray], expressions: Sequence[Term], row_count: int) -> None:
        """Evaluate the conditions in `expressions` on `row_count` rows, from the columns in `leaf_values`."""
        self._row_count = row_count
        self._values = dict(leaf_values)
        self._truth_values: dict[Term, FloatArray] = {}
        for node in iterate_subexpressions(expressions):
            if node.op in BOOLEAN_OPERATIONS:
                self._truth_values[node] = self._evaluate_condition(node)
                self._values[node] = np.floor(self._truth_values[node])
            elif node.op == "where":
                condition, *branches = node.args
                self._values[node] = np.where(self.evaluate_mask(condition), *map(self.evaluate_values, branches))

    def evaluate_values(self, expression: Term) -> np.ndarray:
        """Return the value of `expression`, shape ``(row_count,)``. A condition that is unknown has the value 0."""
        return np.broadcast_to(evaluate_expression(expression, self._values), self._row_count)

    def evaluate_mask(self, condition: Term) -> BoolArray:
        """Return where `condition` is true, as opposed to false or unknown, shape ``(row_count,)``."""
        return np.broadcast_to(self._get_truth_value(condition) == 1, self._row_count)

    def _get_truth_value(self, expression: Term) -> FloatArray:
        """Return 0, 1/2 or 1 for `expression` used as a condition. A number is true if nonzero, and unknown if NaN."""
        if expression in self._truth_values:
            return self._truth_values[expression]
        value = evaluate_expression(expression, self._values)
        return np.where(np.isnan(value), _UNKNOWN_TRUTH_VALUE, value != 0)

    def _evaluate_condition(self, condition: Term) -> FloatArray:
        """Compute 0, 1/2 or 1 for the Boolean operation `condition`. A comparison with NaN is unknown."""
        if condition.op in ("and", "or"):
            combine = np.minimum if condition.op == "and" else np.maximum
            return reduce(combine, map(self._get_truth_value, condition.args))
        if condition.op == "not":
            return 1 - self._get_truth_value(condition.args[0])
        operand_values = {operand: evaluate_expression(operand, self._values) for operand in condition.args}
        truth_value = evaluate_expression(condition, operand_values)
        if condition.op in ("finite", "present"):
            return truth_value
        # Unlike `np.isnan`, comparing a value with itself also works for labels.
        has_nan_operand = reduce(np.logical_or, (value != value for value in operand_values.values()))
        return np.where(has_nan_operand, _UNKNOWN_TRUTH_VALUE, truth_value)


def group_rows(keys: Sequence[FactorizedLabels], row_count: int) -> tuple[SegmentReducer, list[np.ndarray]]:
    """Group `row_count` rows by the factorized label columns `keys`, with the groups sorted by label.

    Returns a reducer over the groups, and each key's labels, shape ``(group_count,)``. No keys give one group.
    """
    group_indices = np.zeros(row_count, np.intp)
    group_count = 1
    for labels, codes in keys:
        combinations, group_indices = np.unique(group_indices * len(labels) + codes, return_inverse=True)
        group_count = len(combinations)
    representative_rows = np.zeros(group_count, np.intp)
    representative_rows[group_indices] = np.arange(row_count)
    return SegmentReducer(group_indices, group_count), [labels[codes[representative_rows]] for labels, codes in keys]
