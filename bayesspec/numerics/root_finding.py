"""Batched root finding in one and two dimensions, and searching and indexing along the first axis of a batch."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from bayesspec.numerics.array_types import BoolArray, FloatArray, FloatLike, IndexArray
from bayesspec.numerics.special import ignore_float_errors

type ResidualPair = tuple[FloatArray, FloatArray]
type Jacobian = tuple[tuple[FloatLike, FloatLike], tuple[FloatLike, FloatLike]]
_MAX_ITERATIONS = 400  # Ample for bisection of a float's 64 bits, alternating with other steps.
# A root beyond this is reported as infinite. The margin keeps the function from overflowing.
_MAX_FINITE_ROOT = 1e300

_INITIAL_STEP_COUNT = 8  # The default expansion step is a finite bracket's width divided by this.
_FINAL_STEP_DIVISOR = 50  # A step accepted by `ftol` is at most `scale` divided by this (empirical).
_INTEGER_RTOL = 4e-16  # Two float spacings, for integers too large to be 1 apart.
_MIN_TOLERANCE = 1e-307  # Just above the subnormal floats.
_MIN_STEP_FRACTION = 0.9  # Of the tolerance, so that a step across the root closes the bracket.
_STALLED_VALUE_RATIO = 0.9  # A step that leaves more than this fraction of |f| has stalled (empirical).
_UNCHECKED_ITERATIONS = 4  # Steps need not shrink during the first iterations.
_SLOW_CHECK_START = 12  # From this iteration on...
_SLOW_CHECK_INTERVAL = 3  # ...at this interval...
_SUPERLINEAR_STEP_RATIO = 30  # ...a step must be this many times shorter than the last but one (empirical).
_EXPANSION_EXPONENT_BASE = 1.6  # The nth expansion multiplies the step by 2 ** (base ** n).


def _compute_ordinal_midpoint(lower: FloatArray, upper: FloatArray) -> FloatArray:
    """Return the median of all floats from `lower` to `upper`, or 0 where their signs differ."""
    bits = (np.abs(lower).view(np.int64) >> 1) + (np.abs(upper).view(np.int64) >> 1)
    return np.where((lower < 0) & (upper > 0), 0.0, np.where(lower < 0, -1, 1) * bits.view(float))


def _clip_to_finite(x: FloatArray) -> FloatArray:
    """Return `x` clipped to plus or minus `_MAX_FINITE_ROOT`."""
    return np.clip(x, -_MAX_FINITE_ROOT, _MAX_FINITE_ROOT)


class _Bracket:
    """The bounds on a batch of roots, and the safeguards that choose the next point between them."""

    def __init__(self, lower: FloatArray, upper: FloatArray, scale: FloatArray, is_integer: bool) -> None:
        """Start the bracket at [`lower`, `upper`], expanding by `scale`; if `is_integer`, from `lower` - 1."""
        self.lower = lower - 1 if is_integer else lower
        self.upper = upper
        self.is_integer = is_integer
        self.is_lower_evaluated = self.is_upper_evaluated = np.zeros(lower.shape, bool)
        self._expansion_step = scale
        self._fallback_count = np.zeros(lower.shape)
        self._was_step_accepted = np.zeros(lower.shape, bool)
        self._last_distance = self._earlier_distance = np.full(lower.shape, np.inf)

    def detect_stall(self, value: FloatArray, previous_value: FloatArray) -> BoolArray:
        """Return where, after repeated fallbacks, an accepted step barely reduced `previous_value` to `value`."""
        is_checked = self._was_step_accepted & (self._fallback_count > 1)
        is_bracketed = self.is_lower_evaluated & self.is_upper_evaluated
        return is_checked & is_bracketed & (np.abs(value) > _STALLED_VALUE_RATIO * np.abs(previous_value))

    def update_bounds(self, x: FloatArray, is_above: BoolArray, is_below: BoolArray) -> None:
        """Make `x` the upper bound where it `is_above` the root, and the lower bound where it `is_below`."""
        self.upper = np.where(is_above, x, self.upper)
        self.lower = np.where(is_below, x, self.lower)
        self.is_lower_evaluated = self.is_lower_evaluated | is_below
        self.is_upper_evaluated = self.is_upper_evaluated | is_above

    def select_root(self) -> FloatArray:
        """Return the root of a closed bracket: its upper bound, or the lower one if f was never negative."""
        return self.upper if self.is_integer else np.where(self.is_lower_evaluated, self.upper, self.lower)

    def choose_next_point(
        self,
        x: FloatArray,
        step: FloatArray,
        tolerance: FloatArray,
        is_above: BoolArray,
        is_active: BoolArray,
        is_stalled: BoolArray,
        iteration: int,
    ) -> FloatArray:
        """Return ``x + step`` where that makes progress within the bracket, and a fallback point elsewhere.

        `is_above` gives the side of the root on which `x` lies. Steps are lengthened to about `tolerance`, rejected
        where `is_stalled`, and must shrink faster as `iteration` grows. The result is NaN unless `is_active`.
        """
        min_step = tolerance if self.is_integer else _MIN_STEP_FRACTION * tolerance
        direction = np.where(is_above, -1, 1)
        candidate = np.ceil(x + step) if self.is_integer else x + step
        candidate = np.where(is_above, np.minimum(candidate, x - min_step), np.maximum(candidate, x + min_step))
        candidate = _clip_to_finite(candidate)
        if self.is_integer:
            candidate = np.minimum(candidate, self.upper - min_step)
        distance = np.abs(candidate - x)
        is_shrinking = (distance <= self._earlier_distance / 2) | (iteration < _UNCHECKED_ITERATIONS)
        if iteration >= _SLOW_CHECK_START and iteration % _SLOW_CHECK_INTERVAL == 0:
            # Steps that shrink by a constant ratio would take too long to cross many orders of magnitude.
            is_stalled = is_stalled | (distance > self._earlier_distance / _SUPERLINEAR_STEP_RATIO)
        is_rejected = is_active & ~((step * direction >= 0) & self._contains(candidate) & is_shrinking & ~is_stalled)
        self._was_step_accepted = ~is_rejected
        if is_rejected.any():
            candidate = np.where(is_rejected, self._compute_fallback_point(x, direction, min_step), candidate)
            growth = 2 ** (_EXPANSION_EXPONENT_BASE**self._fallback_count)
            self._expansion_step = np.where(is_rejected, self._expansion_step * growth, self._expansion_step)
            self._fallback_count = self._fallback_count + is_rejected
            distance = np.abs(candidate - x)
        self._earlier_distance = self._last_distance
        self._last_distance = distance
        return np.where(is_active, candidate, np.nan)

    def _contains(self, x: FloatArray) -> BoolArray:
        """Return where `x` lies strictly between the bounds."""
        return (x > self.lower) & (x < self.upper)

    def _compute_fallback_point(self, x: FloatArray, direction: IndexArray, min_step: FloatArray) -> FloatArray:
        """Step from `x` in `direction` by `min_step` or more until the root is bracketed, and then bisect.

        Bisection alternates between the arithmetic and the ordinal midpoint.
        """
        expanded = _clip_to_finite(x + direction * np.maximum(self._expansion_step, min_step))
        arithmetic_midpoint = self.lower / 2 + self.upper / 2
        ordinal_midpoint = _compute_ordinal_midpoint(np.asarray(self.lower), np.asarray(self.upper))
        midpoint = np.where(self._fallback_count % 2 == 0, arithmetic_midpoint, ordinal_midpoint)
        midpoint = np.where(self._contains(midpoint), midpoint, _clip_to_finite(arithmetic_midpoint))
        is_bracketed = self.is_lower_evaluated & self.is_upper_evaluated
        point = np.where(~is_bracketed & self._contains(expanded), expanded, midpoint)
        return np.clip(np.floor(point), self.lower + 1, self.upper - 1) if self.is_integer else point


def _initialize_search(
    lower: FloatArray, upper: FloatArray, start: ArrayLike | None, scale: ArrayLike | None, is_integer: bool
) -> tuple[_Bracket, FloatArray, FloatArray]:
    """Return the bracket from `lower` to `upper`, and `start` and `scale` with their defaults, all broadcast.

    The start is moved inside the bracket, and rounded if `is_integer`.
    """
    if start is None:
        start = np.where(np.isfinite(upper - lower), lower / 2 + upper / 2, np.clip(0.0, lower + 1, upper - 1))
    if scale is None:
        width = upper - lower
        scale = np.where(np.isfinite(width), width / _INITIAL_STEP_COUNT, np.maximum(np.abs(start), 1.0))
    lower, upper, x, step = np.broadcast_arrays(lower, upper, np.asarray(start, float), np.asarray(scale, float))
    if is_integer:
        x = np.clip(np.round(x), lower, upper)
    else:
        x = np.clip(x, np.nextafter(lower, upper), np.nextafter(upper, lower))
    return _Bracket(lower, upper, step, is_integer), _clip_to_finite(x), step


@ignore_float_errors
def find_root(
    f: Callable[[FloatArray], FloatArray | tuple[FloatArray, FloatArray]],
    lower: ArrayLike,
    upper: ArrayLike,
    start: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    *,
    rtol: float = 1e-14,
    atol: FloatLike = 0.0,
    ftol: FloatLike = 0.0,
    is_integer: bool = False,
) -> FloatArray:
    """Find the smallest x in [`lower`, `upper`] with ``f(x) >= 0``, for a batch of functions that change sign upwards.

    Parameters
    ----------
    f
        Maps an array to its values, or to ``(values, steps)`` where ``x + step`` estimates the root (by Newton's method
        or better). Without steps, secants are used. Finished elements are passed as NaN.
    lower, upper
        Bounds, which may be infinite. `f` is not evaluated at them unless `is_integer`.
    start, scale
        First point, and first step of the search for a sign change. With the bounds, they broadcast to the batch shape.
    rtol, atol, ftol
        An element is finished when its bracket is within ``atol + rtol * abs(x)``, or one short step after
        ``abs(f(x)) <= ftol``.
    is_integer
        Whether x takes only integer values.

    Returns
    -------
    The roots; a bound where `f` does not change sign; NaN where `f` or `start` is NaN.
    """
    bracket, x, initial_step = _initialize_search(
        np.asarray(lower, float), np.asarray(upper, float), start, scale, is_integer
    )
    max_final_step = initial_step / _FINAL_STEP_DIVISOR
    root = previous_x = previous_value = np.full(x.shape, np.nan)
    for iteration in range(_MAX_ITERATIONS):
        if np.isnan(x).all():
            break
        evaluation = f(x)
        if isinstance(evaluation, tuple):
            value, step = evaluation
        else:
            value = evaluation
            secant_step = -value * ((x - previous_x) / (value - previous_value))
            step = np.where(np.isfinite(previous_value), secant_step, np.nan)
        is_stalled = bracket.detect_stall(value, previous_value)
        previous_x = x
        previous_value = value
        is_above = (value >= 0) & (x == x)
        is_below = (value < 0) & (x == x)
        bracket.update_bounds(x, is_above, is_below)
        is_active = is_above | is_below

        if is_integer:
            tolerance = np.maximum(1.0, _INTEGER_RTOL * np.abs(x))
        else:
            estimate = x + step
            is_in_bracket = (estimate >= bracket.lower) & (estimate <= bracket.upper)
            # On a plateau, f may be small far from the root, so the step must be short too.
            is_converged = (np.abs(value) <= ftol) & is_in_bracket & (np.abs(step) <= max_final_step)
            root = np.where(is_converged, estimate, root)
            is_active = is_active & ~is_converged
            if not is_active.any():
                break
            tolerance = np.maximum(atol + rtol * np.abs(x), _MIN_TOLERANCE)
        is_infinite = (is_below & (x >= _MAX_FINITE_ROOT)) | (is_above & (x <= -_MAX_FINITE_ROOT))
        is_closed = is_active & ((bracket.upper - bracket.lower <= tolerance) | is_infinite)
        root = np.where(is_closed, bracket.select_root(), root)
        x = bracket.choose_next_point(x, step, tolerance, is_above, is_active & ~is_closed, is_stalled, iteration)
    return root


@ignore_float_errors
def find_root_2d(
    linearize: Callable[[FloatArray], tuple[ResidualPair, Jacobian]],
    apply_damped_step: Callable[[FloatArray, FloatArray], tuple[FloatArray, BoolArray]],
    start: FloatArray,
    max_iterations: int,
    stop_at_first: bool = False,
) -> FloatArray:
    """Solve a batch of systems of two equations in two variables by a damped Newton method.

    Parameters
    ----------
    linearize
        Maps points to the two residuals and their Jacobian, with one row per residual. Finished points are NaN.
    apply_damped_step
        Takes the points just linearized and the full Newton steps, in the coordinates of the Jacobian's columns.
        Returns the next points, and the mask of those that have converged. A NaN point abandons its system.
    start
        Initial points, shape ``(2, *batch)``.
    max_iterations
        Limit on the number of steps.
    stop_at_first
        Whether to stop when any system converges, as for several starts of one problem.

    Returns
    -------
    The roots, shape ``(2, *batch)``, with NaN for systems that have not converged.
    """
    roots = np.full(start.shape, np.nan)
    points = start
    for _ in range(max_iterations):
        (first, second), ((a, b), (c, d)) = linearize(points)
        steps = np.stack([b * second - d * first, c * first - a * second]) / (a * d - b * c)  # Cramer's rule.
        points, is_converged = apply_damped_step(points, steps)
        roots = np.where(is_converged, points, roots)
        points = np.where(is_converged, np.nan, points)
        if (stop_at_first and is_converged.any()) or np.isnan(points).any(axis=0).all():
            break
    return roots


def search_sorted(table: FloatArray, x: FloatLike, right: bool = False) -> IndexArray:
    """Count the elements of `table` that are below `x`, or at most `x` if `right`: a batched `np.searchsorted`.

    `table` has shape ``(row_count, *batch)`` and is sorted along axis 0. `x` broadcasts against the batch.
    """
    shape = np.broadcast_shapes(np.shape(x), table.shape[1:])
    count = np.zeros(shape, int)
    size = len(table)
    for bit in reversed(range(size.bit_length())):
        trial_count = count + (1 << bit)
        element = take_first_axis(table, trial_count - 1)
        count = np.where((trial_count <= size) & (element <= x if right else element < x), trial_count, count)
    return count


def take_first_axis(table: FloatArray, index: IndexArray | int) -> FloatArray:
    """Return ``table[index]`` along axis 0 for each batch element. `index` is clipped, and may have leading axes."""
    return table[(np.clip(index, 0, len(table) - 1), *np.indices(table.shape[1:], sparse=True))]


def to_leading_axis(values: ArrayLike, ndim: int) -> FloatArray:
    """Reshape `values` to ``(value_count, 1, ..., 1)``, with `ndim` trailing axes of length 1."""
    return np.reshape(values, (-1,) + (1,) * ndim)


def unique_padded(points: FloatArray) -> FloatArray:
    """Return each batch element's sorted distinct `points` along axis 0, with the minimum of NaN padding."""
    points = np.sort(points, axis=0)
    points[1:][points[1:] == points[:-1]] = np.nan
    return np.sort(points, axis=0)[: (points == points).sum(axis=0).max(initial=0)]
