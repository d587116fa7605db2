"""Find the values of a variable at which an integrand or its derivative is discontinuous, for use as panel edges."""

from functools import partial
from itertools import combinations

import numpy as np

from bayesspec.expressions import Term, apply_operation, evaluate_expression, iterate_subexpressions, rewrite_expression
from bayesspec.expressions.calculus import find_denominators
from bayesspec.expressions.expression import COMPARISONS
from bayesspec.expressions.inversion import solve_for_leaf
from bayesspec.expressions.pattern_matching import build_conditional
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.root_finding import to_leading_axis, unique_padded
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.posterior.pushforward import tail_index
from bayesspec.posterior.pushforward.univariate_events import (
    UnivariateSlice,
    iterate_boundary_equations,
    move_variable_to_left,
)
from bayesspec.posterior.pushforward.variable_order import LeafValues, OrderedVariables

# Offsets from the outer variable's location, in units of its scale, between which intersections are bracketed.
_SEARCH_GRID_SCORES = np.array([-9, -6, -4, -2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 4, 6, 9, 14])
_MAX_INNER_BREAKPOINTS = 8  # The number of pairs to intersect is quadratic in this.
_INTERSECTION_RTOL = 1e-9  # Accuracy of an intersection, as a fraction of its bracket.
_EQUAL_BREAKPOINT_RTOL = 1e-9  # A smaller relative difference between two breakpoints is rounding error.


def replace_abs_with_where(expression: Term) -> Term:
    """Rewrite `expression` as ``where(x < 0, -x, x)`` if it is ``abs(x)``. Otherwise return it unchanged."""
    if expression.op != "abs":
        return expression
    operand = expression.args[0]
    return build_conditional(operand < 0, -operand, operand)


class BreakpointFinder:
    """Finds the breakpoints of `expression` in any of the `ordered_variables`, for the batch `shape`.

    With `inner_variable`, the integrand is the expectation of `expression` over that variable. It also has a breakpoint
    wherever two breakpoints in `inner_variable` coincide.
    """

    def __init__(
        self,
        ordered_variables: OrderedVariables,
        expression: Term,
        shape: tuple[int, ...],
        inner_variable: Term | None = None,
    ) -> None:
        """Collect the comparisons and poles of `expression`, whose values have `shape`, in `ordered_variables`."""
        self.ordered_variables = ordered_variables
        self.expression = rewrite_expression(expression, replace_abs_with_where)
        self.shape = shape
        self.inner_variable = inner_variable
        self._comparisons = [part for part in iterate_subexpressions([self.expression]) if part.op in COMPARISONS]
        may_divide = any(part.op in ("div", "pow") for part in iterate_subexpressions([expression]))
        if may_divide and np.any(tail_index.has_pole(ordered_variables.expression, ordered_variables.variable_bounds)):
            self._comparisons += [denominator < 0 for denominator, _ in find_denominators(ordered_variables.expression)]

    @ignore_float_errors
    def __call__(self, variable: Term, fixed_values: LeafValues) -> FloatArray:
        """Return the breakpoints in `variable` given the `fixed_values`, along a new first axis padded with NaN."""
        known_variables = {variable, *fixed_values}
        comparisons = [
            comparison
            for comparison in self._comparisons
            if variable in comparison.leaves and comparison.leaves <= known_variables
        ]
        inner_variable = self._get_inner_variable_with_intersections(len(known_variables))
        if not comparisons and not inner_variable:
            return np.zeros(0)
        shape = np.broadcast_shapes(self.shape, *map(np.shape, fixed_values.values()))
        distribution = self.ordered_variables.build_distribution(variable, fixed_values)
        outer_slice = UnivariateSlice(variable, distribution, fixed_values, shape)
        breakpoints = [outer_slice.find_breakpoints(apply_operation("and", *comparisons))] if comparisons else []
        if inner_variable and not self.ordered_variables.is_discrete(inner_variable):
            breakpoints += self._find_breakpoint_intersections(outer_slice, inner_variable)
        return unique_padded(np.concatenate(breakpoints)) if breakpoints else np.zeros(0)

    def _get_inner_variable_with_intersections(self, known_count: int) -> Term | None:
        """Return the inner variable if it is in several comparisons, and all the others (`known_count`) have values."""
        if known_count + 1 != len(self.ordered_variables.variables):
            return None
        comparison_count = sum(self.inner_variable in comparison.leaves for comparison in self._comparisons)
        return self.inner_variable if comparison_count > 1 else None

    def _find_breakpoint_intersections(self, outer_slice: UnivariateSlice, inner_variable: Term) -> list[FloatArray]:
        """Find the values of the variable of `outer_slice` at which two breakpoints in `inner_variable` cross.

        The result is empty, or holds one array of shape ``(intersection_count, *outer_slice.shape)``.
        """
        equations = [
            move_variable_to_left(inner_variable, *sides)
            for sides in dict.fromkeys(iterate_boundary_equations(self.expression, inner_variable))
        ]

        def compute_inner_breakpoints(outer_values: FloatArray) -> list[FloatArray]:
            values = {**outer_slice.fixed_values, outer_slice.variable: outer_values}
            evaluate = partial(evaluate_expression, values=values)
            solutions = (
                solve_for_leaf(left, inner_variable, evaluate(right), evaluate, include_inactive_branches=True)
                for left, right in equations
            )
            return [root for roots in solutions for root in roots or ()]

        grid = _build_intersection_grid(outer_slice)
        grid_breakpoints = compute_inner_breakpoints(grid)
        pairs = [
            (i, j)
            for i, j in combinations(range(len(grid_breakpoints)), 2)
            if _has_crossing(grid_breakpoints[i], grid_breakpoints[j], len(grid))
        ]
        if not pairs or len(grid_breakpoints) > _MAX_INNER_BREAKPOINTS:
            return []
        first_indices, second_indices = np.transpose(pairs)
        pair_shape = (len(pairs), *outer_slice.shape)

        def compute_pair_differences(outer_values: FloatArray) -> FloatArray:
            """Return the difference within each pair of breakpoints, shape ``(point_count, *pair_shape)``."""
            template = np.zeros((len(outer_values), *pair_shape))
            breakpoints = np.array(np.broadcast_arrays(*compute_inner_breakpoints(outer_values), template)[:-1])
            pair_indices = np.arange(len(pairs))
            differences = breakpoints[first_indices, :, pair_indices] - breakpoints[second_indices, :, pair_indices]
            return np.moveaxis(differences, 0, 1)

        pair_slice = UnivariateSlice(
            outer_slice.variable, outer_slice.distribution, outer_slice.fixed_values, pair_shape
        )
        difference = apply_operation("call", compute_pair_differences, outer_slice.variable)
        intersections = pair_slice.find_roots_on_grid(difference, grid, relative_tolerance=_INTERSECTION_RTOL)
        return [intersections.reshape(-1, *outer_slice.shape)]


def _build_intersection_grid(outer_slice: UnivariateSlice) -> FloatArray:
    """Return increasing points within the support of `outer_slice`, with a second axis of length 1 for the pairs."""
    location, scale = outer_slice.distribution.rough()
    lower, upper = outer_slice.distribution.support()
    offsets = scale * to_leading_axis(_SEARCH_GRID_SCORES, len(outer_slice.shape) + 1)
    distance_to_bound = np.where(offsets < 0, location - lower, upper - location)
    return location + offsets / np.hypot(1, offsets / distance_to_bound)


def _has_crossing(first: FloatArray, second: FloatArray, point_count: int) -> bool:
    """Return whether ``first - second`` changes sign, beyond rounding, along a first axis of length `point_count`."""
    differences = np.where(np.isclose(first, second, rtol=_EQUAL_BREAKPOINT_RTOL, atol=0), 0.0, first - second)
    varies_along_grid = np.ndim(differences) > 0 and len(differences) == point_count
    return varies_along_grid and bool(np.any(differences[1:] * differences[:-1] < 0))
