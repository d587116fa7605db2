"""Compute the distribution of an expression of the variables that a fit integrated on a quadrature grid.

A sum over nodes would have an error of one node's weight in a quantile or an event. So one coordinate becomes a random
variable, with a density interpolated along the grid's lines, and the lines replace the nodes. If the expression has
breakpoints, a second coordinate is treated in the same way, and is then integrated adaptively.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

import numpy as np

from bayesspec.distributions import Distribution, Mixture
from bayesspec.expressions import (
    BOOLEAN_OPERATIONS,
    ZERO,
    Term,
    evaluate_expression,
    iterate_subexpressions,
    substitute_subexpressions,
    to_expression,
)
from bayesspec.expressions.expression import COMPARISONS
from bayesspec.expressions.inversion import is_invertible
from bayesspec.inference.engine import OutcomeEnumerator, QueryExpressionBuilder
from bayesspec.inference.quadrature.grid_cases import CASE_INDEX, GridCases
from bayesspec.inference.quadrature.grid_views import QuadratureGrid
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.model.random_variables import build_draw_expression, build_variable_leaf
from bayesspec.model.tensors import flatten_elements
from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray
from bayesspec.numerics.log_weights import normalize_log_weights
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.posterior.pushforward.dispatch import ExpressionDistribution
from bayesspec.posterior.pushforward.node_moments import compute_node_mixture_moments
from bayesspec.posterior.pushforward.variable_order import IntegrationContext

_SINGLE_ROW_IDS = np.zeros(1, dtype=np.int64)
_MAX_ROOT_SEARCH_NODES = 250_000  # Largest grid on which the expression is inverted numerically; limits run time.
_MAX_LINE_REFINEMENTS = 4  # If lines have not converged by this refinement, a breakpoint between them is assumed.
_SENSITIVITY_LOG_WEIGHT_DROP = 8  # Sensitivities are measured at nodes this close to the largest log weight...
_MAX_SENSITIVITY_NODES = 4000  # ...thinned to at most this many.
_SENSITIVITY_STEP = 1e-3  # Finite-difference step, in grid coordinates.
_SENSITIVITY_FRACTION_OFFSET = 0.01  # Keeps the reciprocal of a sensitivity of 0 finite.
_FLATNESS_PROBE_COORDINATES = (-0.9, 1.1)  # Asymmetric, so that an even function does not appear constant.


class _GridRule(Enum):
    """A method of computing a distribution from a grid."""

    LINES = auto()
    """Interpolate along the most sensitive axis, and sum over the lines."""
    NONSMOOTH_LINES = auto()
    """The same, although a breakpoint between the lines slows convergence."""
    EVENT_OVER_PLANES = auto()
    """Interpolate along two axes, integrate the event's probability over the outer one, and sum over the planes."""
    DISTRIBUTION_OVER_PLANE = auto()
    """Interpolate along both axes of a two-dimensional grid, and integrate over the outer one at low accuracy."""


@dataclass(frozen=True, eq=False)
class _InterpolatedConditionalSpec(DistributionSpec):
    """The distribution of a plane's inner coordinate, given its outer coordinate as the parameter ``outer``."""

    build_conditional: Callable[[FloatArray], Distribution] = Distribution
    coordinate_bounds: tuple[float, float] = (0.0, 0.0)

    def build_distribution(self, value_of: Callable[[Term], FloatArray]) -> Distribution:
        """Build the interpolated distribution at the outer coordinate, which `value_of` evaluates."""
        return self.build_conditional(value_of(flatten_elements(self.parameter_values["outer"])[0]))

    def get_support(self) -> tuple[Term, Term]:
        """Return the range of the inner coordinate on the grid, as constant expressions."""
        lower, upper = self.coordinate_bounds
        return to_expression(lower), to_expression(upper)


@ignore_float_errors
def build_grid_marginal(
    cases: GridCases,
    build_expression: QueryExpressionBuilder,
    enumerate_outcomes: OutcomeEnumerator | None,
    context: IntegrationContext,
    refinement_index: int,
) -> ExpressionDistribution | None:
    """Build the distribution of a query's expression from a fit's grid, or return None if that is too expensive.

    Parameters
    ----------
    cases
        The grid, with the values of the fit's discrete variables.
    build_expression
        Builds the query's expression from expressions for the fit's variables.
    enumerate_outcomes
        Enumerates the discrete subexpressions of the query, if it has any.
    context
        Receives the method and errors. Its accuracy is lowered for a distribution over a plane.
    refinement_index
        How many times the grid has been refined.
    """
    expression_and_grid = cases.build_expression_and_grid(build_expression, enumerate_outcomes)
    if not expression_and_grid:
        return None
    expression, full_grid = expression_and_grid
    axes = cases.axis_leaves
    unused_axes = tuple(index for index, axis in enumerate(axes) if axis not in expression.leaves)
    grid = full_grid.marginalize_axes(unused_axes)
    builder = _GridDistributionBuilder(expression, axes, context)
    if expression.leaves.isdisjoint(axes):
        return builder.build_over_nodes(grid)

    quantities = builder.compared_expressions if builder.is_event else [expression]
    axis_order = builder.rank_axes_by_sensitivity(quantities, grid)
    has_inverse = all(is_invertible(quantity, axes[axis_order[0]]) for quantity in quantities)
    rule = builder.select_rule(len(axis_order), has_inverse, refinement_index)
    needs_root_search = not has_inverse or rule is _GridRule.EVENT_OVER_PLANES
    if refinement_index > 1 and needs_root_search and len(grid.compute_grid_nodes()[1]) > _MAX_ROOT_SEARCH_NODES:
        return None
    return builder.run_rule(rule, grid, axis_order)


def _find_compared_expressions(expression: Term) -> list[Term]:
    """Return the distinct quantities that `expression` compares with a constant, or whose absolute value it takes.

    A comparison of two non-constant operands contributes their difference.
    """
    quantities = []
    for part in iterate_subexpressions([expression]):
        if not (part.op in COMPARISONS or part.op == "abs") or not part.leaves - {CASE_INDEX}:
            continue
        left, right = (part.args[0], ZERO) if part.op == "abs" else part.args
        if left.leaves and right.leaves:
            quantities.append(left - right)
        else:
            quantities.append(left if left.leaves else right)
    return list(dict.fromkeys(quantities))


class _GridDistributionBuilder:
    """Builds the distribution of `expression`, whose leaves are the coordinates `axes` of a grid and `CASE_INDEX`.

    An array of grid coordinates has a row for each point, a column for each axis, and a last column for the case index
    if the grid is split by case.
    """

    def __init__(self, expression: Term, axes: Sequence[Term], context: IntegrationContext) -> None:
        """Store `expression` in the grid `axes` and the `context`, and find the quantities that it compares."""
        self._expression = expression
        self._axes = axes
        self._context = context
        self.is_event = expression.op in BOOLEAN_OPERATIONS
        self.compared_expressions = _find_compared_expressions(expression)

    def select_rule(self, axis_count: int, has_inverse: bool, refinement_index: int) -> _GridRule:
        """Select the rule at `refinement_index` for an expression that uses `axis_count` axes.

        `has_inverse` says whether it can be solved analytically for the most sensitive axis.
        """
        # An event's own comparison is handled exactly along a line. Any other may put a breakpoint between the lines.
        smooth_comparison_count = 1 if self.is_event else 0
        has_breakpoint = (
            len(self.compared_expressions) > smooth_comparison_count or refinement_index >= _MAX_LINE_REFINEMENTS
        )
        if not has_breakpoint or axis_count == 1:
            return _GridRule.LINES
        if self.is_event:
            return _GridRule.EVENT_OVER_PLANES
        # A distribution takes dozens of integrals: too many for several planes, or for a root search in each.
        if axis_count == 2 and has_inverse and CASE_INDEX not in self._expression.leaves:
            return _GridRule.DISTRIBUTION_OVER_PLANE
        return _GridRule.NONSMOOTH_LINES

    def run_rule(self, rule: _GridRule, grid: QuadratureGrid, axis_order: Sequence[int]) -> ExpressionDistribution:
        """Build the distribution from `grid` by `rule`. `axis_order` lists the used axes, the most sensitive first."""
        compute_moments = partial(self._compute_moments, grid)
        match rule:
            case _GridRule.EVENT_OVER_PLANES:
                return self._build_over_planes(grid, axis_order[1], axis_order[0])
            case _GridRule.DISTRIBUTION_OVER_PLANE:
                self._context.is_high_accuracy = False
                distribution = self._build_over_planes(grid, axis_order[1], axis_order[0])
                return replace(distribution, moment_function=compute_moments)
            case _GridRule.LINES | _GridRule.NONSMOOTH_LINES:
                return replace(
                    self._build_over_lines(grid, axis_order),
                    moment_function=None if self.compared_expressions else compute_moments,
                    is_nonsmooth=rule is _GridRule.NONSMOOTH_LINES,
                )

    def rank_axes_by_sensitivity(self, quantities: Sequence[Term], grid: QuadratureGrid) -> list[int]:
        """Return the indices of the expression's axes, the most sensitive first.

        Sensitivity is how much `quantities` change along an axis in the bulk of `grid`.
        """
        coordinates, log_weights = grid.compute_grid_nodes()
        bulk_indices = np.flatnonzero(log_weights > log_weights.max() - _SENSITIVITY_LOG_WEIGHT_DROP)
        bulk_indices = bulk_indices[:: 1 + len(bulk_indices) // _MAX_SENSITIVITY_NODES]
        values = self._map_axes_to_columns(coordinates[bulk_indices])
        sensitivities = np.zeros(len(self._axes))
        for quantity in quantities:
            baseline = evaluate_expression(quantity, values)
            shifted_values = ({**values, axis: values[axis] + _SENSITIVITY_STEP} for axis in self._axes)
            changes = np.abs([evaluate_expression(quantity, shifted) - baseline for shifted in shifted_values])
            fractions = np.nan_to_num(changes / changes.sum(axis=0), nan=1.0)
            # Where a quantity is constant along the lines, the sum across them has a discontinuous summand. So the
            # fractions are averaged with exponent -2, which small ones dominate.
            inverse_squares = (1 / (fractions + _SENSITIVITY_FRACTION_OFFSET) ** 2).mean(axis=-1)
            sensitivities += 1 / np.sqrt(inverse_squares @ np.exp(log_weights[bulk_indices]))
        axis_order = np.argsort(-sensitivities, kind="stable").tolist()
        return [index for index in axis_order if self._axes[index] in self._expression.leaves]

    def build_over_nodes(self, grid: QuadratureGrid) -> ExpressionDistribution:
        """Build the distribution as a weighted sum over the nodes of `grid`, without interpolation."""
        coordinates, log_weights = grid.compute_grid_nodes()
        return ExpressionDistribution(self._substitute_coordinates(coordinates, {}), (), self._context, log_weights)

    def _build_over_planes(self, grid: QuadratureGrid, outer_axis: int, inner_axis: int) -> ExpressionDistribution:
        """Build the distribution as a mixture over the planes of `grid` spanned by `outer_axis` and `inner_axis`."""
        planes = grid.build_planes(outer_axis, inner_axis)
        inner_coordinates = grid.compute_grid_nodes()[0][:, inner_axis]
        outer_variable = build_variable_leaf(planes.marginal, _SINGLE_ROW_IDS)
        inner_spec = _InterpolatedConditionalSpec(
            Distribution,
            {"outer": outer_variable},
            build_conditional=planes.build_conditional,
            coordinate_bounds=(inner_coordinates.min(), inner_coordinates.max()),
        )
        variables = {
            self._axes[outer_axis]: outer_variable,
            self._axes[inner_axis]: build_draw_expression(inner_spec, _SINGLE_ROW_IDS),
        }
        expression = self._substitute_coordinates(planes.grid_coordinates, variables)
        return ExpressionDistribution(expression, (), self._context, planes.log_weights)

    def _build_over_lines(self, grid: QuadratureGrid, axis_order: Sequence[int]) -> ExpressionDistribution:
        """Build the distribution as a mixture over the lines of `grid` along the first axis of `axis_order`.

        Cases in which the expression does not depend on that axis use the later axes.
        """
        inner_axis, *other_axes = axis_order
        inner_leaf = self._axes[inner_axis]
        lines = grid.get_lines(inner_axis)

        def build_mixture(selection: IndexArray | BoolArray, inner_value: Term) -> ExpressionDistribution:
            expression = self._substitute_coordinates(lines.grid_coordinates[selection], {inner_leaf: inner_value})
            log_weights = normalize_log_weights(lines.log_weights[selection])
            return ExpressionDistribution(expression, (), self._context, log_weights)

        def build_interpolated_mixture(selection: IndexArray | BoolArray) -> ExpressionDistribution:
            distribution = lines.distribution.map(lambda parameter: parameter[selection])
            return build_mixture(selection, build_variable_leaf(distribution, _SINGLE_ROW_IDS))

        is_flat = self._find_flat_lines(lines.grid_coordinates, inner_leaf)
        if not is_flat.any() or (is_flat.all() and not other_axes):
            return build_interpolated_mixture(np.arange(len(lines.grid_coordinates)))
        if other_axes:
            flat_grid = grid.select_cases(lines.grid_coordinates[is_flat, -1]).marginalize_axes((inner_axis,))
            flat_distribution = self._build_over_lines(flat_grid, other_axes)
        else:
            flat_distribution = build_mixture(is_flat, ZERO)
        if is_flat.all():
            return flat_distribution
        components = [flat_distribution.build_marginal(), build_interpolated_mixture(~is_flat).build_marginal()]
        line_weights = np.exp(normalize_log_weights(lines.log_weights))
        mixture = Mixture(components, [line_weights[is_flat].sum(), line_weights[~is_flat].sum()])
        mixture.name = None
        return ExpressionDistribution(build_variable_leaf(mixture, _SINGLE_ROW_IDS), (), self._context)

    def _find_flat_lines(self, coordinates: FloatArray, axis: Term) -> BoolArray:
        """Return a mask of the lines at `coordinates` whose case makes the expression independent of `axis`.

        For example, the indicator of a spike-and-slab prior removes the slab's coordinate when it selects the spike.
        """
        if CASE_INDEX not in self._expression.leaves or (self.compared_expressions and not self.is_event):
            return np.zeros(len(coordinates), dtype=bool)
        values = self._map_axes_to_columns(coordinates)
        is_flat = np.ones(len(coordinates), dtype=bool)
        for quantity in self.compared_expressions or [self._expression]:
            left, right = (evaluate_expression(quantity, {**values, axis: t}) for t in _FLATNESS_PROBE_COORDINATES)
            is_flat &= np.atleast_2d(left == right).all(axis=1)
        # Rounding also flattens single lines where another operand is very large, so all lines of a case must be flat.
        return ~np.isin(coordinates[:, -1], coordinates[~is_flat, -1])

    def _compute_moments(self, grid: QuadratureGrid) -> tuple[FloatArray, FloatArray]:
        """Return the mean and the variance from the nodes of `grid`, or from its lines if there are breakpoints."""
        if self.compared_expressions:
            axis_order = self.rank_axes_by_sensitivity(self.compared_expressions, grid)
            marginal = self._build_over_lines(grid, axis_order).build_marginal()
            return marginal.mean(), marginal.variance()
        coordinates, log_weights = grid.compute_grid_nodes()
        values = evaluate_expression(self._expression, self._map_axes_to_columns(coordinates))
        return compute_node_mixture_moments(log_weights, values, 0.0, self._context)

    def _map_axes_to_columns(self, coordinates: FloatArray) -> dict[Term, FloatArray]:
        """Map each axis leaf, and `CASE_INDEX` if present, to its column of `coordinates`, as ``(point_count, 1)``."""
        leaves = [*self._axes, CASE_INDEX]
        return {leaf: column[:, None] for leaf, column in zip(leaves, coordinates.T, strict=False)}

    def _substitute_coordinates(self, coordinates: FloatArray, overrides: dict[Term, Term]) -> Term:
        """Return the expression with each leaf replaced by its entry in `overrides`, or else its `coordinates`."""
        constants = {leaf: to_expression(column) for leaf, column in self._map_axes_to_columns(coordinates).items()}
        return substitute_subexpressions(self._expression, constants | overrides)
