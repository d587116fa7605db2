"""Evaluate expressions on the rows of a table, at many values of the latent variables at once."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from bayesspec.errors import SpecError, suggest_closest_name
from bayesspec.expressions import ONE, Term, evaluate_expression, find_leaves, iterate_subexpressions
from bayesspec.expressions.pattern_matching import match_affine
from bayesspec.model.dataset.dataset import Dataset
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.model.graph import ModelGraph, VariableRef
from bayesspec.numerics.array_types import FloatArray, IndexArray
from bayesspec.numerics.segments import SegmentReducer

type VariableValues = Mapping[str, FloatArray]
"""The values of latent variables by name, each of shape ``(node_count, level_count, *element_shape)``."""

_MAX_ELEMENTWISE_SUM_ROWS = 16  # With more rows, an affine sum is evaluated as a matrix product (empirical).


def count_nodes(variable_values: VariableValues) -> int:
    """Return the length of the node axis of `variable_values` after broadcasting, or 1 if there are no variables."""
    return max((len(values) for values in variable_values.values()), default=1)


def build_missing_level_error(dataset: Dataset, graph: ModelGraph, ref: VariableRef) -> SpecError:
    """Build the error for `ref`, which selects a level of a variable in `graph` that `dataset` does not have."""
    dims = graph.variables[ref.name].index
    for name, key in zip(dims, ref.keys, strict=True):
        codes = np.unique(dataset.get_levels(dims).label_codes[name])
        labels = dataset.label_encoder.decode(codes).tolist()
        if key.op == "text" and key.value not in labels:
            fix = suggest_closest_name(key.value, labels, "levels")
            return SpecError(f"`{ref.name}` has no level `{key.value}`", fix=fix)
    return SpecError(f"`{ref.name}` has no level {', '.join(str(key.value) for key in ref.keys)}")


@dataclass(frozen=True)
class _EvaluationPlan:
    """What is precomputed to evaluate one expression repeatedly."""

    data_values: dict[Term, np.ndarray]
    """The values of the largest subexpressions that depend on no variable."""
    variable_leaves: list[Term]
    matrix_products: list[tuple[Term, list[Term], FloatArray]]
    """Each affine sum, its leaves (`ONE` for the intercept), and its design matrix, ``(leaf_count, row_count)``."""


class RowEvaluator:
    """Evaluates expressions of `graph` on the rows of `table`, caching whatever depends only on `dataset`."""

    def __init__(self, dataset: Dataset, graph: ModelGraph, table: KeyedTable) -> None:
        """Prepare to evaluate expressions of `graph` on the rows of `table`, a table of `dataset`."""
        self.dataset = dataset
        self.graph = graph
        self.keyed_table = table
        self.get_level_indices = cache(self._find_level_indices)
        self._get_evaluation_plan = cache(self._build_evaluation_plan)

    def __len__(self) -> int:
        """Return the number of rows."""
        return len(self.keyed_table)

    @cached_property
    def group_reducer(self) -> SegmentReducer:
        """The reducer from the table's rows to the dataset's groups."""
        return SegmentReducer(self.keyed_table.group_indices, len(self.dataset))

    def _find_level_indices(self, name: str, keys: tuple[Term, ...]) -> IndexArray:
        """Return for each row the level of variable `name` that the subscripts `keys` select, or raise `SpecError`."""
        level_indices = self.dataset.find_level_indices(self.graph.variables[name].index, keys, self.keyed_table)
        if (level_indices < 0).any():
            raise build_missing_level_error(self.dataset, self.graph, VariableRef(name, keys))
        return level_indices

    def _build_evaluation_plan(self, expression: Term) -> _EvaluationPlan:
        """Precompute the data-only subexpressions of `expression`, and the design matrices of its affine sums."""
        variable_leaves = find_leaves([expression], "unknown")
        # A lookup needs its default only at the levels that it does not list.
        outside_lookups = set(iterate_subexpressions([expression], lambda node: node.op == "call"))
        optional_columns = expression.leaves - outside_lookups
        leaf_values = self.dataset.get_leaf_values(expression.leaves, self.keyed_table, optional_columns)
        # Only an unindexed variable of a single group has the same value in every row.
        scalar_leaves = frozenset(leaf for leaf in variable_leaves if not leaf.value.keys and len(self.dataset) == 1)
        data_values = {}
        matrix_products = []
        pending = [expression]
        visited = {expression}
        while pending:
            node = pending.pop()
            if node.leaves <= leaf_values.keys():
                data_values[node] = evaluate_expression(node, leaf_values)
            elif coefficients := self._find_affine_form(node, scalar_leaves, leaf_values):
                columns = (evaluate_expression(coefficient, leaf_values) for coefficient in coefficients.values())
                design = np.array([np.broadcast_to(column, len(self)) for column in columns])
                matrix_products.append((node, list(coefficients), design))
            else:
                pending += [operand for operand in node.args if operand not in visited]
                visited.update(node.args)
        return _EvaluationPlan(data_values, variable_leaves, matrix_products)

    def _find_affine_form(
        self, expression: Term, scalar_leaves: frozenset[Term], leaf_values: Mapping[Term, np.ndarray]
    ) -> dict[Term, Term] | None:
        """Return the coefficient of each of `scalar_leaves` if `expression` should be a matrix product, or else None.

        That needs enough rows, and a sum that is affine in those leaves, with all its other leaves in `leaf_values`.
        """
        if expression.op != "add" or len(self) <= _MAX_ELEMENTWISE_SUM_ROWS:
            return None
        has_data_coefficients = expression.leaves - scalar_leaves <= leaf_values.keys()
        return match_affine(expression, scalar_leaves) if has_data_coefficients else None

    def evaluate(self, expression: Term, state: VariableValues) -> FloatArray:
        """Evaluate `expression` at the variable values `state`, broadcastable to ``(node_count, row_count)``."""
        plan = self._get_evaluation_plan(expression)
        values = dict(plan.data_values)
        for leaf in plan.variable_leaves:
            ref = leaf.value
            values_by_level = state[ref.name][(..., *ref.element)]
            if values_by_level.shape[1] == 1 and not ref.keys:
                values[leaf] = values_by_level
            else:
                values[leaf] = values_by_level[:, self.get_level_indices(ref.name, ref.keys)]
        for affine_sum, leaves, design in plan.matrix_products:
            columns = np.broadcast_arrays(*(np.ones((1, 1)) if leaf is ONE else values[leaf] for leaf in leaves))
            values[affine_sum] = np.concatenate(columns, axis=1) @ design
        return np.atleast_2d(evaluate_expression(expression, values))

    def evaluate_broadcast(self, expression: Term, state: VariableValues) -> FloatArray:
        """Evaluate `expression` at the variable values `state`, with shape ``(node_count or 1, row_count)``."""
        values = self.evaluate(expression, state)
        return np.broadcast_to(values, (len(values), len(self)))
