"""A grid whose weights are divided among *cases*: combinations of discrete values, and outcomes of a query."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import repeat

import numpy as np

from bayesspec.expressions import Term, get_constant_value, rewrite_expression, to_expression
from bayesspec.inference.engine import ElementExpressions, OutcomeEnumerator, QueryExpressionBuilder, WeightedPoints
from bayesspec.inference.log_density import UnconstrainedPosterior
from bayesspec.inference.quadrature.grid_views import QuadratureGrid
from bayesspec.inference.unconstrained.piecewise import build_table_lookup
from bayesspec.inference.unconstrained.variable import UnconstrainedVariable
from bayesspec.numerics.array_types import FloatArray, IndexArray
from bayesspec.numerics.quadrature import QuadratureUnsupported

CASE_INDEX = Term("coordinate", value="case")
"""The leaf for a case's index: ``combination_index * outcome_count + outcome_index``."""
_MAX_NODE_CASE_PAIRS = 8_000_000  # Bounds memory.


class GridCases:
    """Expresses queries in the coordinates of one grid and `CASE_INDEX`, and divides the grid's weights to match."""

    def __init__(self, grid: QuadratureGrid, posterior: UnconstrainedPosterior) -> None:
        """Wrap `grid`, whose weights are those of `posterior` summed over its discrete variables."""
        self.full_grid = grid
        self._posterior = posterior
        self.axis_leaves = [Term("coordinate", value=axis) for axis in range(grid.dimension)]

    @cached_property
    def _significant_pairs(self) -> tuple[IndexArray, IndexArray, FloatArray]:
        """The node index, combination index and log weight of each non-negligible pair of the two."""
        log_weights = self._posterior.split_log_weights(*self.full_grid.compute_unconstrained_nodes())
        nodes, combinations = self.full_grid.find_significant_indices(log_weights)
        return nodes, combinations, log_weights[nodes, combinations]

    @cached_property
    def _grid_by_combination(self) -> QuadratureGrid:
        """The grid with one case for each combination of discrete values."""
        return self.full_grid.split_by_case(*self._significant_pairs)

    @cached_property
    def _weighted_points(self) -> WeightedPoints:
        """The variables' values at each of `_significant_pairs`."""
        nodes, combinations, log_weights = self._significant_pairs
        points, _ = self.full_grid.compute_unconstrained_nodes()
        return self._posterior.build_points_for_combinations(points[nodes], combinations, log_weights)

    def find_single_axis(self, build_expression: QueryExpressionBuilder) -> int | None:
        """Return the grid axis on which the query of `build_expression` depends; None unless there is exactly one."""
        coordinates = self.full_grid.build_unconstrained_expressions(self.axis_leaves)
        expression = build_expression(_build_variable_expressions(self._posterior, coordinates, 1), repeat(CASE_INDEX))
        used_axes = [axis for axis, leaf in enumerate(self.axis_leaves) if leaf in expression.leaves]
        return used_axes[0] if len(used_axes) == 1 else None

    def build_expression_and_grid(
        self, build_expression: QueryExpressionBuilder, enumerate_outcomes: OutcomeEnumerator | None
    ) -> tuple[Term, QuadratureGrid] | None:
        """Return the query of `build_expression` in `axis_leaves` and `CASE_INDEX`, and the grid with those cases.

        `enumerate_outcomes` lists the values of the query's discrete parts, if it has any. Returns None if there are
        too many pairs of a node and a case.
        """
        posterior = self._posterior
        coordinates = self.full_grid.build_unconstrained_expressions(self.axis_leaves)
        if not enumerate_outcomes:
            expression = build_expression(_build_variable_expressions(posterior, coordinates, 1), ())
            return expression, self._grid_by_combination if CASE_INDEX in expression.leaves else self.full_grid
        nodes, combinations, pair_log_weights = self._significant_pairs
        outcome_values, log_probabilities = enumerate_outcomes(self._weighted_points)
        outcome_count = len(outcome_values)
        if len(nodes) * outcome_count > _MAX_NODE_CASE_PAIRS:
            return None
        log_weights = np.nan_to_num(pair_log_weights[:, None] + log_probabilities, nan=-np.inf, neginf=-np.inf)
        pairs, outcomes = self.full_grid.find_significant_indices(log_weights)
        discrete_parts = [
            build_table_lookup(np.tile(column, len(posterior.enumeration)), CASE_INDEX) for column in outcome_values.T
        ]
        cases = combinations[pairs] * outcome_count + outcomes
        grid = self.full_grid.split_by_case(nodes[pairs], cases, log_weights[pairs, outcomes])
        variable_expressions = _build_variable_expressions(posterior, coordinates, outcome_count)
        return build_expression(variable_expressions, discrete_parts), grid


def _build_variable_expressions(
    posterior: UnconstrainedPosterior, coordinates: Sequence[Term], outcome_count: int
) -> dict[str, list[ElementExpressions]]:
    """Return, by name and level, each variable of `posterior` in terms of unconstrained `coordinates` and the case.

    Each combination of discrete values has `outcome_count` consecutive cases.
    """
    discrete_state = posterior.enumeration.build_state(posterior.enumeration.enumerate_combinations())
    expressions: dict[str, list[ElementExpressions]] = {
        name: [{(): build_table_lookup(np.repeat(column, outcome_count), CASE_INDEX)} for column in values.T]
        for name, values in discrete_state.items()
    }
    for variable, offset in zip(posterior.continuous_variables, posterior.coordinate_offsets, strict=False):
        size = variable.coordinates_per_level
        expressions[variable.name] = [
            _build_level_expressions(variable, level, coordinates[offset + level * size :][:size], expressions)
            for level in range(len(variable.evaluator))
        ]
    return expressions


def _build_level_expressions(
    variable: UnconstrainedVariable,
    level: int,
    coordinates: Sequence[Term],
    known_expressions: Mapping[str, list[ElementExpressions]],
) -> ElementExpressions:
    """Return the elements of `variable` at `level` in terms of that level's `coordinates`.

    Variables in its bounds are taken from `known_expressions`. Raises `QuadratureUnsupported` if one is missing.
    """

    def substitute_leaf(expression: Term) -> Term:
        if expression.op == "unknown":
            ref = expression.value
            if ref.name not in known_expressions:
                raise QuadratureUnsupported
            parent_level = variable.evaluator.get_level_indices(ref.name, ref.keys)[level]
            return known_expressions[ref.name][parent_level][ref.element]
        if expression.args:
            return expression
        is_data = expression.leaves or (expression.op == "fixed" and not callable(get_constant_value(expression)))
        return to_expression(variable.evaluator.evaluate_broadcast(expression, {})[0, level]) if is_data else expression

    lower = rewrite_expression(variable.lower, substitute_leaf)
    upper = rewrite_expression(variable.upper, substitute_leaf)
    elements, _ = variable.build_transform(coordinates, lower, upper, lambda name: known_expressions[name][level][()])
    return elements
