"""Compute probabilities and densities in one variable, by splitting its support wherever an event can change."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from bayesspec.distributions import Distribution
from bayesspec.expressions import BOOLEAN_OPERATIONS, ZERO, Term, evaluate_expression, iterate_subexpressions
from bayesspec.expressions.calculus import build_derivative, find_denominators
from bayesspec.expressions.expression import COMPARISONS
from bayesspec.expressions.inversion import solve_for_leaf
from bayesspec.expressions.smoothness import has_discontinuity
from bayesspec.numerics.array_types import BoolArray, FloatArray
from bayesspec.numerics.root_finding import find_root, take_first_axis, to_leading_axis, unique_padded
from bayesspec.numerics.special import ignore_float_errors, log_sum_exp
from bayesspec.posterior.pushforward.variable_order import LeafValues

# Roots are bracketed on a grid. It has points at these offsets from the location, in units of the scale...
_SEARCH_GRID_SCORES = np.r_[
    -(10.0 ** np.array([40, 15, 8, 4, 2])), 0.7 * np.sinh(np.linspace(-4, 4, 29)), 10.0 ** np.array([2, 4, 8, 15, 40])
]
# ...and at these fractions of the distance from each finite bound to the location.
_BOUNDARY_DISTANCE_FRACTIONS = 10.0 ** -np.array([0.5, 1, 2, 4, 8, 15, 40, 200])
_MIN_BOUND_OFFSET = 1e-300  # Keeps a grid point above a lower bound of 0 from being subnormal.
_ROOT_START_FRACTION_BOUNDS = (0.05, 0.95)  # Keep the secant starting point away from the ends of its bracket.
_ROOT_STEP_DIVISOR = 8  # The first step of a root search is the bracket's width over this.
_ROOT_RESOLUTION = 1e-12  # Points closer than this, relative to their magnitude plus the scale, are the same root.
_MAX_ROOT_RESIDUAL_SCALES = 1e-6  # A "root" with a larger residual, in scales of the variable, is a jump.
_UNDERFLOW_LOG_DENSITY = -700  # About the log of the smallest float.
_INTERIOR_OFFSET_SCALES = 1.37  # Not a round number, so that an interior point is unlikely to be a special value.
_INTERIOR_OFFSET_DIVISOR = 1000  # The offset also includes the magnitude over this, so that it survives rounding.
_MIN_TAIL_DIFFERENCE_FRACTION = 1e-4  # A smaller difference of two tail probabilities has lost too many digits...
_MIN_RECOMPUTED_PROBABILITY = 1e-200  # ...and is recomputed, unless both are below this.


def select_interior_point(left: FloatArray, right: FloatArray, distribution: Distribution) -> FloatArray:
    """Return a finite point between `left` and `right`, which may be infinite.

    It is as near as is safe to the bulk of `distribution`, where an expression does not underflow.
    """
    location, scale = distribution.rough()
    half_line_point = np.where(np.isfinite(left), left + np.abs(left) + scale, right - np.abs(right) - scale)
    unbounded_point = np.where(np.isfinite(half_line_point), half_line_point, location)
    interior_point = np.where(np.isfinite(right - left), left / 2 + right / 2, unbounded_point)
    nearest = np.clip(location, left, right)
    # The breakpoints of a discrete variable are rounded, so the point must be able to stay a full step from them.
    max_offset = _INTERIOR_OFFSET_SCALES * scale + np.abs(nearest) / _INTERIOR_OFFSET_DIVISOR + distribution.discrete
    return np.clip(interior_point, nearest - max_offset, nearest + max_offset)


def compute_interval_probabilities(distribution: Distribution, left: FloatArray, right: FloatArray) -> FloatArray:
    """Return the probability between `left` and `right` of a `distribution` without atoms, and 0 where either is NaN.

    This is much faster than `Distribution.probability_between`, but a very small result may underflow to 0.
    """
    bounds = np.stack([left, right])
    is_upper_tail = left > distribution.rough()[0]
    is_nonempty = left < right
    tails = np.zeros(bounds.shape)
    tails = distribution.recompute_where(tails, is_nonempty & ~is_upper_tail, lambda d, x: d.cdf(x), bounds)
    tails = distribution.recompute_where(tails, is_nonempty & is_upper_tail, lambda d, x: d.sf(x), bounds)
    probabilities = np.abs(tails[1] - tails[0])
    larger_tail = tails.max(axis=0)
    has_cancellation = probabilities < _MIN_TAIL_DIFFERENCE_FRACTION * larger_tail
    has_cancellation &= larger_tail > _MIN_RECOMPUTED_PROBABILITY
    return distribution.recompute_where(
        probabilities, has_cancellation, lambda d, lower, upper: d.probability_between(lower, upper), left, right
    )


def move_variable_to_left(variable: Term, left: Term, right: Term) -> tuple[Term, Term]:
    """Return the sides of an equation equivalent to ``left == right`` that has `variable` only on its left."""
    if variable not in right.leaves:
        return left, right
    return (left - right, ZERO) if variable in left.leaves else (right, left)


def iterate_boundary_equations(event: Term, variable: Term) -> Iterator[tuple[Term, Term]]:
    """Yield the two sides of each equation at whose solutions in `variable` the value of `event` can jump."""
    for denominator, _ in find_denominators(event):
        if variable in denominator.leaves:
            yield denominator, ZERO
    for part in iterate_subexpressions([event], lambda part: variable not in part.leaves):
        if part.op in COMPARISONS:
            yield part.args[0], part.args[1]
        elif part.op in ("and", "or", "not", "where"):
            # A number that is used as a condition changes its truth value at 0.
            for condition in part.args[:1] if part.op == "where" else part.args:
                if condition.op not in BOOLEAN_OPERATIONS and variable in condition.leaves:
                    yield condition, ZERO


class UnivariateSlice:
    """One `variable` with its `distribution`, while the other variables have `fixed_values`.

    Results have the batch `shape`. In a list or a stack of points, NaN marks a batch element that lacks the point.
    """

    def __init__(
        self, variable: Term, distribution: Distribution, fixed_values: LeafValues, shape: tuple[int, ...]
    ) -> None:
        """Store `variable` with its `distribution`, the other variables' `fixed_values`, and the result `shape`."""
        self.variable = variable
        self.distribution = distribution
        self.fixed_values = fixed_values
        self.shape = shape

    def evaluate_at(self, expression: Term, points: FloatArray) -> FloatArray:
        """Evaluate `expression` with the variable at `points` and the others at their fixed values."""
        return np.asarray(evaluate_expression(expression, {**self.fixed_values, self.variable: points}))

    def _broadcast_and_stack(self, arrays: Sequence[FloatArray]) -> FloatArray:
        """Stack `arrays`, of which there may be none, into shape ``(len(arrays), *shape)``."""
        return np.array([np.broadcast_to(array, self.shape) for array in arrays]).reshape(len(arrays), *self.shape)

    @cached_property
    def search_grid(self) -> FloatArray:
        """Increasing points inside the support, along a new first axis, dense near the bulk and near finite bounds."""
        lower, upper = self.distribution.support()
        location, scale = self.distribution.rough()
        ndim = len(self.shape)
        grids = [location + scale * to_leading_axis(_SEARCH_GRID_SCORES, ndim)]
        for bound in (lower, upper):
            if np.isfinite(bound).any():
                grids.append(bound + (location - bound) * to_leading_axis(_BOUNDARY_DISTANCE_FRACTIONS, ndim))
        batch_shape = np.broadcast_shapes(*(grid.shape[1:] for grid in grids))
        points = np.concatenate([np.broadcast_to(grid, (len(grid), *batch_shape)) for grid in grids])
        clipped = np.clip(points, np.nextafter(lower, upper) + _MIN_BOUND_OFFSET, np.nextafter(upper, lower))
        clipped = np.where(np.isfinite(points), clipped, np.nan)
        is_inside = (points > lower) & (points < upper)
        return unique_padded(np.where(is_inside, points, clipped))

    @ignore_float_errors
    def solve_equation(self, left: Term, right: Term = ZERO) -> list[FloatArray]:
        """Return the variable's values at which `left` crosses `right`: analytically if possible, else by search."""
        left, right = move_variable_to_left(self.variable, left, right)
        evaluate = partial(evaluate_expression, values=self.fixed_values)
        roots = solve_for_leaf(left, self.variable, evaluate(right), evaluate)
        if roots is not None:
            return roots
        difference = left - right
        grid = self._extend_search_grid(self.find_monotonicity_breakpoints(left))
        return list(self.find_roots_on_grid(difference, grid))

    def find_poles(self, expression: Term) -> list[FloatArray]:
        """Return the values of the variable at which a denominator of `expression` is 0."""
        return [
            root
            for denominator, _ in find_denominators(expression)
            if self.variable in denominator.leaves
            for root in self.solve_equation(denominator)
        ]

    @ignore_float_errors
    def _bracket_poles(self, expression: Term) -> list[FloatArray]:
        """Return points just below and just above each pole of `expression`, in turn; NaN outside the support."""
        points = []
        for pole in self.find_poles(expression):
            offset = _ROOT_RESOLUTION * (np.abs(pole) + self.distribution.rough()[1])
            points += [pole - offset, pole + offset]
        lower, upper = self.distribution.support()
        return [np.where((point > lower) & (point < upper), point, np.nan) for point in points]

    @ignore_float_errors
    def find_monotonicity_breakpoints(self, expression: Term) -> list[FloatArray]:
        """Return unordered points between which `expression` is monotone: both sides of each pole, and the extrema."""
        pole_brackets = self._bracket_poles(expression)
        return pole_brackets + self._find_stationary_points(expression, pole_brackets)

    def _find_stationary_points(self, expression: Term, pole_brackets: list[FloatArray]) -> list[FloatArray]:
        """Return the points where the derivative of `expression` changes sign, adding `pole_brackets` to the grid."""
        derivative = build_derivative(expression, self.variable)
        return list(self.find_roots_on_grid(derivative, self._extend_search_grid(pole_brackets), is_strict=True))

    @ignore_float_errors
    def compute_local_extrema(self, expression: Term) -> list[FloatArray]:
        """Return the values that a smooth `expression` takes at its local extrema, excluding its poles."""
        pole_brackets = self._bracket_poles(expression)
        extrema = []
        for point in self._find_stationary_points(expression, pole_brackets):
            for below, above in zip(pole_brackets[::2], pole_brackets[1::2], strict=True):
                point = np.where((point >= below) & (point <= above), np.nan, point)
            extrema.append(self.evaluate_at(expression, point + np.zeros(self.shape)))
        return extrema

    def _extend_search_grid(self, points: list[FloatArray]) -> FloatArray:
        """Return `search_grid` with `points` inserted in order."""
        points = [point for point in points if np.isfinite(point).any()]
        if not points:
            return self.search_grid
        return unique_padded(self._broadcast_and_stack([*self.search_grid, *points]))

    def find_roots_on_grid(
        self, expression: Term, grid: FloatArray, is_strict: bool = False, relative_tolerance: float = 1e-15
    ) -> FloatArray:
        """Find a root of `expression` in each cell of `grid` where its sign changes, as ``(root_count, *shape)``.

        With `is_strict`, a change to or from 0 counts only as part of a change between opposite signs.
        `relative_tolerance` is the accuracy of a root, as a fraction of the width of its cell.
        """
        values = np.broadcast_to(self.evaluate_at(expression, grid), (len(grid), *self.shape))
        has_root = _find_sign_changes(values, is_strict)
        max_root_count = has_root.sum(axis=0).max(initial=0)
        cell_indices = np.argsort(~has_root, axis=0, kind="stable")[:max_root_count]
        if not len(cell_indices):
            return cell_indices
        grid = np.broadcast_to(grid, values.shape)
        lower = take_first_axis(grid, cell_indices)
        upper = take_first_axis(grid, cell_indices + 1)
        lower_value = take_first_axis(values, cell_indices)
        upper_value = take_first_axis(values, cell_indices + 1)
        direction = np.sign(np.sign(upper_value) - np.sign(lower_value))

        def evaluate_increasing(x: FloatArray) -> FloatArray:
            value = direction * self.evaluate_at(expression, x)
            # In a cell that starts at 0, the root is the end of the interval on which the expression is 0.
            value = np.where((lower_value == 0) & (value == 0), -1.0, value)
            return np.where(np.isnan(value) & ~np.isnan(x), 0.0, value)

        width = upper - lower
        secant_fraction = np.nan_to_num(lower_value / (lower_value - upper_value), nan=0.5)
        start = lower + np.clip(secant_fraction, *_ROOT_START_FRACTION_BOUNDS) * width
        start = np.where(take_first_axis(has_root, cell_indices), start, np.nan)
        step = width / _ROOT_STEP_DIVISOR
        return find_root(evaluate_increasing, lower, upper, start, step, atol=relative_tolerance * width)

    def find_breakpoints(self, event: Term) -> FloatArray:
        """Return the unordered values of the variable at which `event` can change, shape ``(count, *shape)``."""
        equations = dict.fromkeys(iterate_boundary_equations(event, self.variable))
        breakpoints = self._broadcast_and_stack([root for sides in equations for root in self.solve_equation(*sides)])
        return np.round(breakpoints) if self.distribution.discrete else breakpoints

    @ignore_float_errors
    def compute_log_probability(self, event: Term, avoid_underflow: bool = True) -> FloatArray:
        """Return the log probability of `event`, by summing over the intervals of the variable in which it holds.

        Without `avoid_underflow` it is faster, but a probability below the smallest float may come out as 0.
        """
        distribution = self.distribution
        lower, upper = distribution.support()
        nan_if_invalid = 0 * distribution.rough()[0]
        if distribution.has_atoms:
            lower, upper = lower - 1, upper + 1
        breakpoints = _sort_interior_breakpoints(self.find_breakpoints(event), lower, upper)
        edges = np.concatenate([self._broadcast_and_stack([lower]), breakpoints, self._broadcast_and_stack([upper])])
        left, right = edges[:-1], edges[1:]
        holds = (self.evaluate_at(event, select_interior_point(left, right, distribution)) != 0) & (left < right)
        if not distribution.has_atoms and not avoid_underflow:
            if len(breakpoints) == 1:
                return np.log(self._sum_tails(breakpoints[0], holds) + nan_if_invalid + np.zeros(self.shape))
            probabilities = compute_interval_probabilities(distribution, np.where(holds, left, np.nan), right)
            return np.log(np.minimum(probabilities.sum(axis=0), 1) + nan_if_invalid)
        log_masses = distribution.log_probability_between(np.where(holds, left, np.nan), right)
        log_masses = np.where(holds, log_masses, -np.inf)
        if distribution.has_atoms:
            is_distinct = (breakpoints > left[:-1]) & (breakpoints < upper)
            log_masses = np.concatenate([log_masses, self._compute_atom_log_masses(event, breakpoints, is_distinct)])
        return np.minimum(log_sum_exp(log_masses), 0.0) + nan_if_invalid

    def _sum_tails(self, threshold: FloatArray, is_included: BoolArray) -> FloatArray | float:
        """Return the mass below `threshold` where ``is_included[0]``, plus that above it where ``is_included[1]``."""
        probability: FloatArray | float = 0.0
        for mask, compute_tail in zip(is_included, (self.distribution.cdf, self.distribution.sf), strict=True):
            if mask.any():
                probability = probability + np.where(mask, compute_tail(np.where(mask, threshold, np.nan)), 0.0)
        return probability

    def _compute_atom_log_masses(self, event: Term, points: FloatArray, is_included: BoolArray) -> FloatArray:
        """Return the log mass at each of `points` where `event` holds and `is_included`, and ``-inf`` elsewhere."""
        distribution = self.distribution
        holds = (self.evaluate_at(event, points) != 0) & is_included
        log_masses = distribution.log_density(points) if distribution.discrete else np.log(distribution.mass_at(points))
        return np.where(holds, log_masses, -np.inf)

    @ignore_float_errors
    def compute_log_density(
        self, expression: Term, target: Term, compute_log_weight: Callable[[FloatArray], FloatArray] | None = None
    ) -> FloatArray:
        """Return the log density of `expression` at `target`, by change of variables summed over all preimages.

        `compute_log_weight`, if given, maps the preimages to the log of a factor for each contribution.
        """
        roots = self._broadcast_and_stack(self.solve_equation(expression, target))
        scale = self.distribution.rough()[1]
        # A root at a grid point is found in both adjacent cells.
        is_duplicate = np.abs(np.diff(roots, axis=0)) < _ROOT_RESOLUTION * (np.abs(roots[1:]) + scale)
        roots[1:][is_duplicate] = np.nan
        slope = np.abs(self.evaluate_at(build_derivative(expression, self.variable), roots))
        log_densities = self.distribution.log_density(roots)
        # Far in a tail, a slope of 0 is an underflow rather than a pole.
        log_densities = np.where((slope == 0) & (log_densities < _UNDERFLOW_LOG_DENSITY), np.nan, log_densities)
        log_weights = compute_log_weight(roots) if compute_log_weight and len(roots) else 0.0
        log_densities = log_densities - np.log(slope) + log_weights
        if has_discontinuity([expression]):
            residual = np.abs(self.evaluate_at(expression - target, roots))
            log_densities = np.where(residual < _MAX_ROOT_RESIDUAL_SCALES * slope * scale, log_densities, np.nan)
        return log_sum_exp(np.where(np.isnan(log_densities), -np.inf, log_densities))


def _find_sign_changes(values: FloatArray, is_strict: bool) -> BoolArray:
    """Return a mask of the cells between successive `values` (first axis) in which the sign changes.

    With `is_strict`, a zero counts only if the values before and after it have opposite signs.
    """
    before = np.sign(values[:-1])
    after = np.sign(values[1:])
    if not is_strict:
        return np.abs(after - before) > 0
    passes_zero = (after == 0) & (before != 0) & (np.roll(after, -1, 0) == -before)
    return (after * before < 0) | passes_zero


def _sort_interior_breakpoints(breakpoints: FloatArray, lower: FloatArray, upper: FloatArray) -> FloatArray:
    """Sort the `breakpoints` between `lower` and `upper` along the first axis, padded with `upper`.

    Entries that are padding in every batch element are dropped, except the first.
    """
    is_inside = (breakpoints > lower) & (breakpoints < upper)
    is_used = np.array([mask.any() for mask in is_inside], dtype=bool)
    is_used[:1] |= ~is_used.any()
    breakpoints = np.where(is_inside[is_used], breakpoints[is_used], upper)
    if len(breakpoints) <= 1:
        return breakpoints
    breakpoints = np.sort(breakpoints, axis=0)
    max_count = (breakpoints < upper).sum(axis=0).max(initial=0)
    return breakpoints[: max(1, max_count)]
