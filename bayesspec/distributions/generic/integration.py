"""Tail probabilities and moments from a log density alone, by integration or summation in log space.

The range is split at the distribution's landmarks. Each piece is integrated inward from both ends in the log of the
distance, which resolves narrow modes, endpoint singularities and heavy tails.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from bayesspec.numerics.array_types import BoolArray, FloatArray, FloatLike
from bayesspec.numerics.quadrature import integrate_adaptive
from bayesspec.numerics.root_finding import to_leading_axis
from bayesspec.numerics.special import ignore_float_errors, log_sum_exp

if TYPE_CHECKING:
    from bayesspec.distributions.base import Distribution

LogFunction = Callable[[FloatArray], FloatArray]

# Initial quadrature panels, as log distances relative to the scale (empirical).
_PANEL_EDGE_LOG_DISTANCES = (-150, -40, -18, -8, -3, 0, 1.5, 3, 7, 18, 45, 150)
# Beyond this many terms from either end, the Euler-Maclaurin formula is accurate to 1e-10.
_MAX_DIRECT_SUMMANDS = 256

_POWER_TOLERANCE = 1e-7  # An estimated exponent this close to -1 gives a divergent integral.
_LOG_DISTANCE_RANGE = 150  # Quadrature covers this many e-folds each side of the scale; the rest is extrapolated.
_MAX_EXPONENT = 700  # exp() of this is still finite.
_MIN_LOG_DISTANCE = -725  # exp() of this is still positive.
_RESOLVED_LOG_RANGE = 25  # A distance this many e-folds below the origin's magnitude still has five digits.
_MIN_INNER_LOG_RANGE = 13  # Quadrature starts at least this many e-folds below the scale.
_ROUNDING_ERROR = 4e-16  # Two float spacings.
_MAX_CONDITION_NUMBER = 1e12  # Limits the tolerance that rounding of the points can justify.
_QUADRATURE_RTOL = 1e-9  # Well below the six digits that results report.
_MAX_QUADRATURE_ITERATIONS = 25  # Empirical.
_SUMMAND_CHUNK_SIZE = 2**14  # Summands from each end per evaluation, over the whole batch.
_MIN_BLOCK_SIZE = 4  # Summands from each end per evaluation, for one element.
_NEGLIGIBLE_LOG_RATIO = 48  # A summand this many e-folds below the sum (1e-21) ends the summation.
_TAIL_SCALE_DIVISOR = 1e3  # A piece's scale is at least its distance from the landmarks divided by this.
_MAX_ZERO_ORIGIN_SCALES = 3  # A mean within this many scales of a bound at 0 is integrated about 0.


def _extrapolate_power_tail(
    log_f: LogFunction,
    origin: FloatArray,
    sign: float,
    log_distance: FloatArray,
    direction: float,
    is_integrable: BoolArray | bool,
) -> FloatArray:
    """Return the log integral of ``exp(log_f)`` over one end of a ray, by fitting a power of the distance.

    The ray leaves `origin` in the direction of `sign`. The integral covers distances above ``exp(log_distance)`` if
    `direction` is 1, and below it if -1. Where `is_integrable`, a divergent power is taken as a rounding artifact.
    """
    points = origin + sign * np.exp(np.stack([log_distance, log_distance - direction]))
    log_values = log_f(points)
    log_distances = np.log(np.abs(points - origin))
    power = (log_values[0] - log_values[1]) / (log_distances[0] - log_distances[1])
    is_reliable = np.isfinite(power + log_distances[0] + log_distances[1]) & ~(
        is_integrable & (power < _POWER_TOLERANCE - 1)
    )
    decay = -direction * (np.where(is_reliable, power, 0.0) + 1)
    log_edge_value = (
        log_values[0] + log_distance + np.where(is_reliable, power * (log_distance - log_distances[0]), 0.0)
    )
    log_integral = np.where(decay > _POWER_TOLERANCE, log_edge_value - np.log(decay), np.inf)
    return np.where(log_values[0] > -np.inf, log_integral, -np.inf)


def _integrate_log_ray(
    log_f: LogFunction,
    origin: FloatArray,
    sign: float,
    length: FloatArray,
    scale: FloatArray,
    is_integrable: BoolArray | bool,
) -> FloatArray:
    """Return the log integral of ``exp(log_f)`` from `origin` over `length`, possibly inf, in the direction of `sign`.

    `scale` is the distance over which the integrand varies. Where `is_integrable`, a pole at `origin` has finite mass.
    """
    is_active = (length > 0) & np.isfinite(origin)
    if not is_active.any():
        return np.full(origin.shape, -np.inf)
    origin = np.where(is_active, origin, np.nan)
    is_unbounded = length == np.inf
    log_scale = np.log(np.minimum(scale, length))
    log_magnitude = np.log(np.maximum(scale, np.abs(origin)))
    last = np.where(is_unbounded, np.minimum(log_magnitude + _LOG_DISTANCE_RANGE, _MAX_EXPONENT), np.log(length))
    first = np.where(origin == 0, log_scale - _LOG_DISTANCE_RANGE, np.log(np.abs(origin)) - _RESOLVED_LOG_RANGE)
    first = np.clip(first, _MIN_LOG_DISTANCE, log_scale - _MIN_INNER_LOG_RANGE)
    edges = np.clip(log_scale + to_leading_axis(_PANEL_EDGE_LOG_DISTANCES, origin.ndim), first, last)
    edges[0] = first
    edges[-1] = last
    has_width = (np.diff(edges, axis=0) > 0).reshape(len(edges) - 1, -1).any(axis=1)
    edges = edges[np.r_[True, has_width]]
    if len(edges) < 2:
        return np.where(is_active, np.nan, -np.inf)

    def log_integrand(log_distance: FloatArray) -> FloatArray:
        return log_f(origin + sign * np.exp(log_distance)) + log_distance

    midpoints = (edges[1:] + edges[:-1]) / 2
    log_maximum = np.fmax.reduce(log_integrand(np.concatenate([edges, midpoints])), axis=0)
    log_maximum = np.where(np.isfinite(log_maximum), log_maximum, 0.0)

    def scaled_integrand(log_distance: FloatArray) -> FloatArray:
        return np.exp(np.minimum(log_integrand(log_distance) - log_maximum, _MAX_EXPONENT))

    # Rounding of the log density and of the points limits the attainable accuracy.
    condition_number = np.minimum(np.abs(origin) / np.exp(log_scale), _MAX_CONDITION_NUMBER)
    atol = _ROUNDING_ERROR * (np.abs(log_maximum) + condition_number)
    integral, _ = integrate_adaptive(scaled_integrand, edges, _QUADRATURE_RTOL, atol, _MAX_QUADRATURE_ITERATIONS)
    log_inner = _extrapolate_power_tail(log_f, origin, sign, first, -1, is_integrable)
    log_outer = np.where(is_unbounded, _extrapolate_power_tail(log_f, origin, sign, last, 1, False), -np.inf)
    log_parts = np.stack([np.log(integral) + log_maximum, log_inner, log_outer])
    return np.where(is_active, log_sum_exp(log_parts), -np.inf)


def _integrate_log_interval(
    log_f: LogFunction, a: FloatArray, b: FloatArray, scale: FloatArray, is_integrable: BoolArray | bool = True
) -> FloatArray:
    """Return the log integral of ``exp(log_f)`` from `a` to `b`, as two rays that meet in the middle.

    `scale` and `is_integrable` are as in `_integrate_log_ray`.
    """
    half_width = (b - a) / 2
    return np.logaddexp(
        _integrate_log_ray(log_f, a, 1, half_width, scale, is_integrable),
        _integrate_log_ray(log_f, b, -1, half_width, scale, is_integrable),
    )


def _interpolate_between_integers(log_f: LogFunction) -> LogFunction:
    """Extend `log_f` from the integers to the reals, by a cubic through the nearest four values."""

    def interpolate(x: FloatArray) -> FloatArray:
        k = np.floor(x)
        t = x - k
        before, current, after, beyond = log_f(k + to_leading_axis([-1, 0, 1, 2], k.ndim))
        second_difference = after - 2 * current + before
        third_difference = beyond - 3 * after + 3 * current - before
        cubic = current + t * (after - current + (t - 1) * (second_difference / 2 + (t + 1) * third_difference / 6))
        return np.where(np.isfinite(cubic), cubic, current)

    return interpolate


def _sum_log_series(log_f: LogFunction, a: FloatArray, b: FloatArray, scale: FloatArray) -> FloatArray:
    """Return the log of the sum of ``exp(log_f(k))`` over the integers `a` < k <= `b`.

    Summands are added from both ends. Any remainder is integrated, with `scale` as in `_integrate_log_ray`.
    """
    log_sum = np.full(a.shape, -np.inf)
    left = a + 1
    right = b
    is_active = left <= right
    summed_count = 0
    while is_active.any() and summed_count < _MAX_DIRECT_SUMMANDS:
        max_block_size = _MAX_DIRECT_SUMMANDS - summed_count + _MIN_BLOCK_SIZE
        remaining_per_end = np.ceil((right - left + 1)[is_active].max() / 2)
        block_size = int(
            min(np.clip(_SUMMAND_CHUNK_SIZE // a.size, _MIN_BLOCK_SIZE, max_block_size), remaining_per_end)
        )
        offsets = to_leading_axis(np.arange(block_size), a.ndim)
        points = np.concatenate([left + offsets, right - offsets])
        is_new = np.concatenate([left + offsets <= right - offsets, left + offsets < right - offsets])
        is_new &= is_active & np.isfinite(points)
        log_summands = np.where(is_new, log_f(np.where(is_new, points, np.nan)), -np.inf)
        log_sum = np.logaddexp(log_sum, log_sum_exp(log_summands))
        left = left + block_size
        right = right - block_size
        summed_count += block_size
        log_innermost = np.maximum(log_summands[block_size - 1], log_summands[-1])
        is_active &= (left <= right) & (log_innermost >= log_sum - _NEGLIGIBLE_LOG_RATIO)
    if not is_active.any():
        return log_sum
    left = np.where(is_active, left, np.nan)
    right = np.where(is_active, right, np.nan)
    interpolant = _interpolate_between_integers(log_f)
    log_remainder = _integrate_log_interval(
        interpolant, left - 0.5, right + 0.5, np.maximum(scale, _MAX_DIRECT_SUMMANDS)
    )
    log_sum = np.logaddexp(log_sum, log_remainder)
    # The Euler-Maclaurin correction of the midpoint rule, from the slopes at both ends.
    end_points = np.stack([left, left - 1, right, right + 1])
    fractions = np.nan_to_num(np.where(np.isfinite(end_points), np.exp(log_f(end_points) - log_sum), 0.0))
    return log_sum + np.log1p((fractions[0] - fractions[1] + fractions[2] - fractions[3]) / 24)


@ignore_float_errors
def compute_log_partial_expectation(
    distribution: Distribution, a: FloatLike, b: FloatLike, log_weight: LogFunction | None = None
) -> FloatArray:
    """Return log E[w(X); `a` < X <= `b`] for X ~ `distribution` and w = ``exp(log_weight)`` or 1; inf if
    it diverges.
    """
    support_lower, support_upper = distribution.support()
    landmarks, widths = distribution.landmarks()
    scale = np.fmin.reduce(np.where(widths == 0, 1.0, widths), axis=0)
    exclusive_lower = support_lower - 1 if distribution.has_atoms else support_lower
    a, b, _ = np.broadcast_arrays(np.maximum(a, exclusive_lower), np.minimum(b, support_upper), scale)

    def log_f(x: FloatArray) -> FloatArray:
        return distribution.log_density(x) if log_weight is None else distribution.log_density(x) + log_weight(x)

    def log_f_without_atoms(x: FloatArray) -> FloatArray:
        return np.where(distribution.mass_at(x) > 0, -np.inf, log_f(x)) if distribution.has_atoms else log_f(x)

    def compute_piece_scale(left: FloatArray, right: FloatArray) -> FloatArray:
        # In a heavy tail, the density varies on the scale of the distance to the landmarks, not of their widths.
        distance = np.fmin.reduce([np.maximum(left - landmark, landmark - right) for landmark in landmarks], axis=0)
        return np.fmax(scale, np.where(distance < np.inf, distance / _TAIL_SCALE_DIVISOR, 0.0))

    start = a if distribution.discrete else np.maximum(a, support_lower)
    breakpoints = [start, *(np.fmin(np.maximum(landmark, start), b) for landmark in np.sort(landmarks, axis=0)), b]
    if distribution.discrete:
        log_parts = [
            _sum_log_series(log_f, np.floor(left), np.floor(right), compute_piece_scale(left, right))
            for left, right in pairwise(breakpoints)
        ]
    else:
        log_parts = [
            _integrate_log_interval(
                log_f_without_atoms, left, right, compute_piece_scale(left, right), distribution.proper
            )
            for left, right in pairwise(breakpoints)
        ]
        log_parts += [
            np.where((atom > a) & (atom <= b), log_f(atom + np.zeros(a.shape)), -np.inf)
            for atom in distribution.atoms()
        ]
    return np.where(np.isnan(a) | np.isnan(b) | np.isnan(scale), np.nan, log_sum_exp(np.stack(log_parts)))


def integrate_log_tail(distribution: Distribution, x: FloatArray, upper: bool) -> FloatArray:
    """Return log P(X > `x`) if `upper`, else log P(X <= x), by integrating the density of `distribution`."""
    return (
        compute_log_partial_expectation(distribution, x, np.inf)
        if upper
        else compute_log_partial_expectation(distribution, -np.inf, x)
    )


def _integrate_absolute_moment(
    distribution: Distribution, origin: FloatArray, power: int, a: FloatLike, b: FloatLike
) -> FloatArray:
    """Return E[|X - `origin`| ** `power`; `a` < X <= `b`] for X ~ `distribution`."""
    return np.exp(compute_log_partial_expectation(distribution, a, b, lambda x: power * np.log(np.abs(x - origin))))


def integrate_mean(distribution: Distribution) -> FloatArray:
    """Return the mean of `distribution` by integration: infinite if one tail diverges, and NaN if both do."""
    support_lower, support_upper = distribution.support()
    location, scale = distribution.rough()
    location = np.where(distribution.proper, location, np.nan)
    # About a bound of the support at 0, all contributions have one sign and nothing cancels.
    is_near_zero_bound = ((support_lower == 0) | (support_upper == 0)) & (
        np.abs(location) < _MAX_ZERO_ORIGIN_SCALES * scale
    )
    origin = np.where(is_near_zero_bound, 0.0, location)
    positive_part = _integrate_absolute_moment(distribution, origin, 1, origin, np.inf)
    negative_part = _integrate_absolute_moment(distribution, origin, 1, -np.inf, origin)
    return origin + positive_part - negative_part


def integrate_variance(distribution: Distribution, mean: FloatArray) -> FloatArray:
    """Return the variance of `distribution` about its `mean` by integration; inf where `mean` is infinite."""
    start = np.where(np.isfinite(mean), -np.inf, np.nan)
    return np.where(np.isinf(mean), np.inf, _integrate_absolute_moment(distribution, mean, 2, start, np.inf))
