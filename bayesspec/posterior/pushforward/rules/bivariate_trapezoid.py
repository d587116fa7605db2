"""Evaluate the CDF, survival function or density of an expression that is monotone in each of two variables.

The inner variable is handled analytically, and the outer one by the trapezoid rule. The batch is flattened: each
element has its own parameters and its own evaluation point, in arrays of shape ``(1, element_count)``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from bayesspec.expressions import (
    Term,
    evaluate_expression,
    find_leaves,
    get_constant_value,
    iterate_subexpressions,
    substitute_subexpressions,
    to_expression,
)
from bayesspec.expressions.calculus import build_derivative, find_preimages
from bayesspec.model.random_variables import build_variable_leaf
from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray
from bayesspec.numerics.quadrature import refine_trapezoid
from bayesspec.numerics.root_finding import take_first_axis
from bayesspec.numerics.transformed_rule import SinhLogitTransform

type DistributionFunctionName = Literal["cdf", "sf", "density"]

BIVARIATE_RTOL = 2e-8
"""Relative change in one halving at which an integral has converged."""
TRUNCATED_TAIL_PROBABILITY = 1e-18
"""Probability of each tail of the outer variable that the rule omits."""

_INITIAL_INTERVAL_COUNT = 24
_MAX_HALVINGS = 5
_TRUNCATION_DIVISOR = 20  # The omitted integral is estimated as the integrand at both ends over this (empirical).
_MAX_RESOLVED_DISTANCE_WIDTHS = 8  # A peak further than this many of its widths from the rule's center may be missed.
_MIN_BOUND_OFFSET = 1e-300  # These two move a bound of 0 or infinity to where an expression can be evaluated.
_MAX_BOUND_MAGNITUDE = 1e300


@dataclass(frozen=True, eq=False)
class BivariateQuery:
    """The points `target_values` at which to evaluate a distribution function of `expression`."""

    expression: Term
    target_values: FloatArray
    tail_quantiles: list[FloatArray]
    """The lower and the upper quantile at `TRUNCATED_TAIL_PROBABILITY` of the first variable, then of the second."""
    atol: FloatArray

    def map_arrays(self, transform: Callable[[FloatArray], FloatArray]) -> BivariateQuery:
        """Return a query with `transform` applied to every array, including those within the expression."""
        replacements = {
            part: to_expression(transform(get_constant_value(part)))
            for part in iterate_subexpressions([self.expression])
            if part.op == "fixed"
        }
        for leaf in self.expression.leaves:
            replacements[leaf] = build_variable_leaf(leaf.value.distribution.map(transform), leaf.value.ids)
        return BivariateQuery(
            substitute_subexpressions(self.expression, replacements),
            transform(self.target_values),
            [transform(quantile) for quantile in self.tail_quantiles],
            transform(self.atol),
        )

    def select_elements(self, element_indices: IndexArray) -> BivariateQuery:
        """Return the query for the elements at `element_indices` only."""
        return self.map_arrays(lambda array: np.broadcast_to(array, self.target_values.shape)[:, element_indices])

    def solve_for_variable(self, variable: Term, other_variable: Term, other_value: FloatArray) -> FloatArray:
        """Solve ``expression == target_values`` for `variable`, with `other_variable` at `other_value`.

        A solution within the support is preferred. The result is NaN where there is none at all.
        """
        evaluate = partial(evaluate_expression, values={other_variable: other_value})
        root, *other_roots = find_preimages(self.expression, variable, self.target_values, evaluate) or [np.nan]
        lower, upper = variable.value.distribution.support()
        for candidate in other_roots:
            root = np.where(np.isnan(root) | ((candidate > lower) & (candidate < upper)), candidate, root)
        return root


class _OuterIntegrand:
    """The integrand for the function `function_name` of `query`, over the variable at `outer_index` (0 or 1).

    Attributes
    ----------
    bounds
        The interval of the outer variable in which the inner variable can make the expression equal its target.
    has_root
        Whether there is such an interval.
    is_increasing
        Whether the expression increases with the inner variable.
    exterior_probability
        The probability of the outer values outside `bounds` at which the event is certain. It is 0 for a density.
    """

    def __init__(self, query: BivariateQuery, outer_index: int, function_name: DistributionFunctionName) -> None:
        """Set up the integrand of `function_name` for `query`, over its variable at `outer_index`."""
        self.query = query
        self._function_name = function_name
        variables = find_leaves([query.expression], "variable")
        self.outer_variable = variables[outer_index]
        self.inner_variable = variables[1 - outer_index]
        self._outer_distribution = self.outer_variable.value.distribution
        self._inner_distribution = self.inner_variable.value.distribution
        self._tail_quantiles = query.tail_quantiles[2 * outer_index : 2 * outer_index + 2]

        inner_lower, inner_upper = self._inner_distribution.support()
        inner_bounds = (
            np.maximum(inner_lower + _MIN_BOUND_OFFSET, -_MAX_BOUND_MAGNITUDE),
            np.minimum(inner_upper - _MIN_BOUND_OFFSET, _MAX_BOUND_MAGNITUDE),
        )
        edges = self._find_interval_edges(inner_bounds)
        truncated_edges = np.clip(edges, *self._tail_quantiles)
        midpoints = truncated_edges[:-1] / 2 + truncated_edges[1:] / 2
        value_at_lower, value_at_upper = (
            evaluate_expression(query.expression, {self.inner_variable: bound, self.outer_variable: midpoints})
            for bound in inner_bounds
        )
        min_value = np.minimum(value_at_lower, value_at_upper)
        max_value = np.maximum(value_at_lower, value_at_upper)
        target = query.target_values
        contains_root = (min_value < target) & (target < max_value) & (truncated_edges[:-1] < truncated_edges[1:])
        interval_index = contains_root.argmax(axis=0)
        self.has_root = contains_root.any(axis=0)
        self.bounds = take_first_axis(edges, interval_index), take_first_axis(edges, interval_index + 1)
        self.is_increasing = take_first_axis(value_at_lower < value_at_upper, interval_index)
        self.exterior_probability = np.zeros(target.shape)
        if function_name != "density":
            is_certain = ~contains_root & ((max_value <= target) == (function_name == "cdf")) & (edges[:-1] < edges[1:])
            masses = self._outer_distribution.probability_between(np.where(is_certain, edges[:-1], np.nan), edges[1:])
            self.exterior_probability = np.where(is_certain, masses, 0.0).sum(axis=0)

    def _find_interval_edges(self, inner_bounds: tuple[FloatArray, FloatArray]) -> FloatArray:
        """Return, sorted, the outer variable's bounds and its values that put the inner root at `inner_bounds`."""
        zeros = 0 * self.query.target_values  # Broadcasts to all elements, and is NaN for an invalid one.
        lower, upper = (bound + zeros for bound in self._outer_distribution.support())
        edges = [lower, upper]
        for inner_bound in inner_bounds:
            root = self.query.solve_for_variable(self.outer_variable, self.inner_variable, inner_bound) + zeros
            edges.append(np.where((root > lower) & (root < upper), root, upper))
        return np.sort(edges, axis=0)

    def build_rule(self) -> SinhLogitTransform:
        """Build the map from (0, 1) to `bounds` that concentrates points in the bulk of the outer variable."""
        return SinhLogitTransform(*self.bounds, *self._outer_distribution.rough(), *self._tail_quantiles)

    def evaluate_at(self, unit_points: FloatArray) -> FloatArray:
        """Return the transformed integrand at `unit_points` in [0, 1], shape ``(point_count, element_count)``."""
        points, jacobian = self.build_rule().compute_points_and_jacobian(unit_points[:, None, None])
        inner = self._inner_distribution
        root = self.query.solve_for_variable(self.inner_variable, self.outer_variable, points)
        outer_log_density = self._outer_distribution.log_density(points)
        if self._function_name == "density":
            values = np.exp(outer_log_density + inner.log_density(root))
            values = values / self._compute_abs_derivative(self.inner_variable, points, root)
            values = np.where(values == np.inf, 0.0, values)  # Rounding may put a root on the pole that it approaches.
        else:
            uses_cdf = self.is_increasing == (self._function_name == "cdf")
            below = inner.cdf(np.where(uses_cdf, root, np.nan)) if uses_cdf.any() else 0.0
            above = 0.0 if uses_cdf.all() else inner.sf(np.where(uses_cdf, np.nan, root))
            values = np.exp(outer_log_density) * np.where(uses_cdf, below, above)
        return np.where(self.has_root, values * jacobian, 0.0)[:, 0]

    def estimate_missed_density(self) -> FloatArray:
        """Estimate the density missed where the inner variable's bulk makes a narrow peak in the outer one's tail."""
        inner_location, inner_scale = self._inner_distribution.rough()
        peak = self.query.solve_for_variable(self.outer_variable, self.inner_variable, inner_location)
        outer_slope = self._compute_abs_derivative(self.outer_variable, peak, inner_location)
        inner_slope = self._compute_abs_derivative(self.inner_variable, peak, inner_location)
        distance = np.abs(peak - self._outer_distribution.rough()[0])
        is_far = distance * outer_slope > _MAX_RESOLVED_DISTANCE_WIDTHS * inner_scale * inner_slope
        return np.where(is_far, np.exp(self._outer_distribution.log_density(peak)) / outer_slope, 0.0)

    def _compute_abs_derivative(self, variable: Term, outer_value: FloatArray, inner_value: FloatArray) -> FloatArray:
        """Return the absolute derivative of the expression in `variable`, at `outer_value` and `inner_value`."""
        derivative = build_derivative(self.query.expression, variable)
        values = {self.outer_variable: outer_value, self.inner_variable: inner_value}
        return np.abs(evaluate_expression(derivative, values))


def _integrate_trapezoid(
    query: BivariateQuery, build_integrand: Callable[[BivariateQuery], _OuterIntegrand]
) -> tuple[FloatArray, FloatArray]:
    """Integrate ``build_integrand(query)`` by the trapezoid rule, halving the step for unconverged elements only.

    Returns the integrals plus the exterior probability, and their absolute errors, each of shape ``(element_count,)``.
    """
    integrand = build_integrand(query)
    values = integrand.evaluate_at(np.linspace(0, 1, _INITIAL_INTERVAL_COUNT + 1))
    exterior_probability = integrand.exterior_probability[0]
    truncation_error = (values[0] + values[-1]) / _TRUNCATION_DIVISOR

    def sum_new_nodes(halving_count: int, is_active: BoolArray) -> FloatArray:
        active_integrand = integrand
        if halving_count > 1:
            active_integrand = build_integrand(query.select_elements(np.flatnonzero(is_active)))
        node_count = _INITIAL_INTERVAL_COUNT * 2 ** (halving_count - 1)
        midpoints = (np.arange(node_count) + 0.5) / node_count
        sums = np.zeros(len(is_active))
        sums[is_active] = active_integrand.evaluate_at(midpoints).mean(axis=0) / 2
        return sums

    def is_converged(integral: FloatArray, change: FloatArray) -> BoolArray:
        tolerance = np.maximum(BIVARIATE_RTOL * (integral + exterior_probability), query.atol[0])
        return ~(change > np.maximum(tolerance - truncation_error, truncation_error))

    estimate = values.sum(axis=0) / _INITIAL_INTERVAL_COUNT
    integral, change = refine_trapezoid(estimate, sum_new_nodes, is_converged, _MAX_HALVINGS)
    return integral + exterior_probability, change + truncation_error


def integrate_outer_variable(
    query: BivariateQuery, outer_index: int, function_name: DistributionFunctionName
) -> tuple[FloatArray, FloatArray]:
    """Evaluate the function `function_name` for `query` by integrating over the variable at `outer_index` (0 or 1).

    Returns the values and their absolute errors, each of shape ``(element_count,)``.
    """
    build_integrand = partial(_OuterIntegrand, outer_index=outer_index, function_name=function_name)
    value, error = _integrate_trapezoid(query, build_integrand)
    if function_name == "density":
        return value, error + build_integrand(query).estimate_missed_density()[0]
    return value, error + 2 * TRUNCATED_TAIL_PROBABILITY


def _build_half_integrand(outer_index: int, query: BivariateQuery) -> _OuterIntegrand:
    """Build the density's integrand over the variable at `outer_index`, on the half of the level curve near its bulk.

    The level curve is where the expression of `query` equals its target. It is split midway between the two bulks.
    """
    first = _OuterIntegrand(query, 0, "density")
    second = _OuterIntegrand(query, 1, "density")
    # Both bulks and the split point are first expressed as values of the first variable.
    first_bulk = first.build_rule().location
    second_bulk = query.solve_for_variable(first.outer_variable, first.inner_variable, second.build_rule().location)
    split_point = first_bulk / 2 + second_bulk / 2
    keeps_lower_half = first_bulk <= second_bulk
    integrand = first
    if outer_index == 1:
        integrand = second
        split_point = query.solve_for_variable(second.outer_variable, second.inner_variable, split_point)
        keeps_lower_half = keeps_lower_half == (first.is_increasing == second.is_increasing)
    lower, upper = integrand.bounds
    integrand.bounds = np.where(keeps_lower_half, lower, split_point), np.where(keeps_lower_half, split_point, upper)
    integrand.has_root = first.has_root & second.has_root
    return integrand


def integrate_density_in_halves(query: BivariateQuery) -> tuple[FloatArray, FloatArray]:
    """Return the density for `query` and its error, as the sum of two integrals, one over each variable.

    Each covers the region near the bulk of its own variable, where that may have a narrow peak or a pole.
    """
    first_value, first_error = _integrate_trapezoid(query, partial(_build_half_integrand, 0))
    second_value, second_error = _integrate_trapezoid(query, partial(_build_half_integrand, 1))
    return first_value + second_value, first_error + second_error
