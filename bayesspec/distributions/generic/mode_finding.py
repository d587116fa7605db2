"""Modes, local extrema and rough location and scale, from a log density alone."""

from typing import TYPE_CHECKING

import numpy as np

from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray
from bayesspec.numerics.root_finding import find_root, take_first_axis, to_leading_axis, unique_padded
from bayesspec.numerics.special import ignore_float_errors

if TYPE_CHECKING:
    from bayesspec.distributions.base import Distribution

# Distances from 1e-100 to 1e101, denser between 1e-12 and 1e12.
_SCAN_DISTANCES = np.r_[10.0 ** np.arange(-100, -12, 8), 2.0 ** np.arange(-40, 41), 10.0 ** np.arange(13, 102, 8)]
_LANDMARK_OFFSETS = np.sinh(np.linspace(-2.7, 2.7, 19)) * 0.8  # In landmark widths, out to 6.
_MAX_MODE_CANDIDATES = 4  # Local maxima of the search grid that are refined.
_DERIVATIVE_STENCILS = np.array([2, -27, 270, -490, 270, -27, 2]) / 180, np.array([1, -8, 13, 0, -13, 8, -1]) / 8
"""Weights for the second and third derivative, from seven values at unit spacing."""

_SCAN_GRID_SIZE = 129  # Evenly spaced points between finite bounds.
_ZOOM_GRID_SIZE = 17  # Each zoom narrows the bracket by a factor of 8...
_ZOOM_COUNT = 18  # ...so this many reach double precision.
_MAX_LOCATION = 1e100  # A maximum at the end of `_SCAN_DISTANCES` indicates an improper density.
_DENSE_LANDMARK_COUNT = 8  # With fewer landmarks, each gets all of `_LANDMARK_OFFSETS`...
_SPARSE_LANDMARK_COUNT = 20  # ...with fewer than this, half of them; and otherwise three.
_NEAR_BOUND_WIDTHS = 4  # A bound within this many landmark widths of the grid gets extra points...
_BOUND_APPROACH_FRACTIONS = (1e-9, 1e-4, 0.01, 0.1, 0.4)  # ...at these fractions of the gap.
_MIN_GAP_RATIO = 1e-11  # Of successive gaps in the grid. Below it, two points count as one.
_DISCRETE_TIE_ATOL = 1e-13  # Log probabilities this close are tied, and the smaller value is preferred.
_DIFFERENCE_STEP = 2e-3  # For the fourth-order stencil, relative to the bracket's width.
_EXTREMUM_RTOL = 1e-11  # Relative to the bracket's width.
_SLOPE_TOLERANCE = 1e-6  # In log density per bracket width. One more Newton step follows.
_KINK_LOG_DENSITY_ATOL = 1e-10  # A start that is better by more than this rounding error is retained.
_CDF_STENCIL_DIVISOR = 8  # The stencil's spacing is the rough scale divided by this (empirical).
_CDF_NEWTON_ITERATIONS = 4  # Empirical.
_CDF_STEP_TOLERANCE = 0.01  # Largest final Newton step, in stencil spacings.
_MASS_TIE_RTOL = 1e-12  # Masses this close differ only by rounding.
_MAX_CANDIDATE_LOG_DROP = 3  # A local maximum further below the grid's highest is not refined (empirical).
_BOUND_DISTANCE_RTOL = 1e-8  # In rough scales. It includes the first of `_BOUND_APPROACH_FRACTIONS`.
_BOUND_LOG_DENSITY_ATOL = 1e-7  # A bound whose log density is this close to the maximum is the mode.


def evaluate_log_density(distribution: Distribution, x: FloatArray) -> FloatArray:
    """Return the log density of `distribution` at `x`, with -inf in place of NaN and outside the support."""
    support_lower, support_upper = distribution.support()
    is_inside = (x >= support_lower) & (x <= support_upper) & np.isfinite(x)
    log_densities = distribution.log_density(np.where(is_inside, x, np.nan))
    return np.where(is_inside & (log_densities == log_densities), log_densities, -np.inf)


def _project_onto_support(distribution: Distribution, points: FloatArray) -> FloatArray:
    """Return `points` clipped to the support of `distribution`, rounded if discrete, and made unique along axis 0.

    The result is sorted, and padded with NaN to at least one row.
    """
    points = np.clip(np.round(points) if distribution.discrete else points, *distribution.support())
    points = unique_padded(np.where(np.isfinite(points), points, np.nan))
    return points if len(points) else np.full((1, *points.shape[1:]), np.nan)


@ignore_float_errors
def scan_location_and_scale(distribution: Distribution) -> tuple[FloatArray, FloatArray]:
    """Estimate the location and scale of `distribution` by a grid search over all orders of magnitude.

    The location maximizes the density. The scale is the distance from it with most mass per unit of log distance.
    """
    support_lower, support_upper = (np.broadcast_to(bound, distribution.shape) for bound in distribution.support())
    distances = to_leading_axis(_SCAN_DISTANCES, len(distribution.shape))
    fractions = to_leading_axis(np.linspace(0, 1, _ZOOM_GRID_SIZE), len(distribution.shape))
    left = np.where(np.isfinite(support_lower), support_lower, 0.0)
    right = np.where(np.isfinite(support_upper), support_upper, 0.0)
    even_grid = left + (right - left) * to_leading_axis(np.linspace(0, 1, _SCAN_GRID_SIZE), len(distribution.shape))
    points = _project_onto_support(distribution, np.concatenate([left + distances, right - distances, even_grid]))
    for _ in range(_ZOOM_COUNT):
        best_index = evaluate_log_density(distribution, points).argmax(axis=0)
        left, location, right = get_bracketing_points(points, best_index)
        points = _project_onto_support(distribution, left + (right - left) * fractions)
    distances = np.maximum(distances, 1) if distribution.discrete else distances
    log_masses = np.maximum(
        evaluate_log_density(distribution, location + distances),
        evaluate_log_density(distribution, location - distances),
    ) + np.log(distances)
    best_index = np.where(log_masses < np.inf, log_masses, -np.inf).argmax(axis=0)
    # The mass of an improper density grows without bound, so its scale defaults to 1.
    scale = np.where((best_index == 0) | (best_index == len(distances) - 1), 1.0, distances.ravel()[best_index])
    return np.where(
        np.abs(location) < _MAX_LOCATION, location, np.clip(0, support_lower, support_upper)
    ), scale + 0 * location


@ignore_float_errors
def evaluate_search_grid(distribution: Distribution) -> tuple[FloatArray, FloatArray]:
    """Return points dense enough to resolve every mode of `distribution`, and their log densities.

    Both have shape ``(point_count, *shape)``. The points are sorted and padded with NaN.
    """
    landmarks, widths = distribution.landmarks()
    bounds = np.stack([np.broadcast_to(bound, distribution.shape) for bound in distribution.support()])
    widths = np.maximum(widths, 0.5) if distribution.discrete else widths
    # The first landmark always gets all offsets.
    if len(landmarks) < _DENSE_LANDMARK_COUNT:
        offsets = _LANDMARK_OFFSETS
    elif len(landmarks) < _SPARSE_LANDMARK_COUNT:
        offsets = _LANDMARK_OFFSETS[1::2]
    else:
        offsets = _LANDMARK_OFFSETS[5:14:4]
    first_points = landmarks[0] + widths[0] * to_leading_axis(_LANDMARK_OFFSETS, len(distribution.shape))
    other_points = landmarks[1:] + widths[1:] * to_leading_axis(offsets, landmarks.ndim)
    points = np.concatenate([first_points, *other_points])
    # A skewed density may have its mode between a bound of the support and the nearest of those points.
    interior = np.where((points > bounds[0]) & (points < bounds[1]), points, np.nan)
    outermost = np.stack([np.fmin.reduce(interior, axis=0), np.fmax.reduce(interior, axis=0)])
    is_near = np.abs(outermost - bounds) < _NEAR_BOUND_WIDTHS * np.fmax.reduce(widths, axis=0)
    near_bounds = np.where(is_near, bounds, np.nan)
    approach = near_bounds + (outermost - near_bounds) * to_leading_axis(_BOUND_APPROACH_FRACTIONS, bounds.ndim)
    approach = approach.reshape(2 * len(_BOUND_APPROACH_FRACTIONS), *distribution.shape)
    points = _project_onto_support(distribution, np.concatenate([points, bounds, approach]))
    if not distribution.discrete:
        # The order of the densities at two nearly equal points is rounding error, so one point is dropped.
        gaps = np.diff(points, axis=0)
        points[1:-1][gaps[:-1] < _MIN_GAP_RATIO * gaps[1:]] = np.nan
        points = _project_onto_support(distribution, points)
    return points, evaluate_log_density(distribution, points)


def _find_stationary_point(
    distribution: Distribution, left: FloatArray, start: FloatArray, right: FloatArray, sign: float
) -> FloatArray:
    """Find where `sign` times the log density of `distribution` starts to decrease, between `left` and `right`.

    The search begins at `start`.
    """
    support_lower, support_upper = distribution.support()
    width = right - left

    def compute_decrement(k: FloatArray) -> FloatArray:
        return (
            np.nan_to_num(sign * (evaluate_log_density(distribution, k) - evaluate_log_density(distribution, k + 1)))
            + _DISCRETE_TIE_ATOL
        )

    def compute_slope_and_step(x: FloatArray) -> tuple[FloatArray, FloatArray]:
        h = _DIFFERENCE_STEP * np.minimum(width, np.minimum(x - support_lower, support_upper - x))
        h = np.maximum((x + h) - x, np.spacing(np.abs(x)))
        stencil = x + h * to_leading_axis([-2, -1, 1, 2], x.ndim)
        far_left, near_left, near_right, far_right = sign * evaluate_log_density(distribution, stencil)
        slope = (8 * (near_right - near_left) - (far_right - far_left)) / (12 * h)
        curvature = (far_left + far_right - near_left - near_right) / (3 * h * h)
        return np.nan_to_num(-slope * width), -slope / curvature

    if distribution.discrete:
        return find_root(compute_decrement, left, right, start, is_integer=True)
    return find_root(compute_slope_and_step, left, right, start, atol=_EXTREMUM_RTOL * width, ftol=_SLOPE_TOLERANCE)


def find_local_extremum(
    distribution: Distribution, left: FloatArray, start: FloatArray, right: FloatArray, sign: float = 1.0
) -> FloatArray:
    """Find the density's maximum (`sign` 1) or minimum (-1) for `distribution` from `start`, within
    [`left`, `right`].
    """
    stationary_point = _find_stationary_point(distribution, left, start, right, sign)
    # At a kink or a jump the slope has no root, and the landmark `start` is the extremum.
    start_log_density, final_log_density = evaluate_log_density(
        distribution, np.stack(np.broadcast_arrays(start, stationary_point))
    )
    return np.where(sign * (start_log_density - final_log_density) > _KINK_LOG_DENSITY_ATOL, start, stationary_point)


@ignore_float_errors
def refine_mode_from_cdf(distribution: Distribution, start: FloatArray) -> FloatArray:
    """Refine the mode of `distribution` near `start` by Newton steps on finite differences of its CDF.

    This suits a density with many small jumps, whose own slope is unreliable. Returns `start` where it fails.
    """
    support_lower, support_upper = distribution.support()
    step = distribution.rough()[1] / _CDF_STENCIL_DIVISOR
    x = start
    for _ in range(_CDF_NEWTON_ITERATIONS):
        cdf_values = distribution.cdf(x + step * to_leading_axis(np.arange(-3, 4), x.ndim))
        slope, curvature = (np.tensordot(weights, cdf_values, 1) for weights in _DERIVATIVE_STENCILS)
        relative_step = np.clip(-slope / curvature, -2, 2)
        x = x + step * relative_step
    is_mode = (
        (curvature < 0)
        & (np.abs(relative_step) < _CDF_STEP_TOLERANCE)
        & (x - 3 * step > support_lower)
        & (x + 3 * step < support_upper)
    )
    return np.where(is_mode, x, start)


def get_bracketing_points(points: FloatArray, index: IndexArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the sorted `points` before, at and after `index` on axis 0.

    A missing neighbor is replaced by the center.
    """
    center = take_first_axis(points, index)
    return (
        np.fmin(take_first_axis(points, index - 1), center),
        center,
        np.fmax(take_first_axis(points, index + 1), center),
    )


def compute_unimodal_envelope(values: FloatArray) -> FloatArray:
    """Return the smallest unimodal sequence along axis 0 that is nowhere below `values`."""
    return np.minimum(np.maximum.accumulate(values, axis=0), np.maximum.accumulate(values[::-1], axis=0)[::-1])


def select_most_probable(values: FloatArray, masses: FloatArray) -> FloatArray:
    """Return the one of `values` with the largest of `masses` along axis 0; the smallest value in a tie."""
    max_mass = np.fmax.reduce(masses, axis=0, initial=np.nan)
    return np.fmin.reduce(np.where(masses >= max_mass * (1 - _MASS_TIE_RTOL), values, np.nan), axis=0, initial=np.nan)


def find_mode(distribution: Distribution) -> FloatArray:
    """Return the most probable atom of `distribution`, or where it has none the maximum of its density."""
    if not distribution.has_atoms or distribution.discrete:
        return _find_density_maximum(distribution)
    atoms = distribution.atoms()
    if not len(atoms):
        return _find_density_maximum(distribution)
    masses = distribution.mass_at(atoms)
    mode = select_most_probable(np.where(masses > 0, atoms, np.nan), masses)
    return np.where(np.isnan(mode), _find_density_maximum(distribution), mode) if np.isnan(mode).any() else mode


def _find_mode_candidates(distribution: Distribution) -> FloatArray:
    """Return the highest local maxima of the search grid of `distribution`, refined, on axis 0 and padded with NaN."""
    points, log_densities = distribution.search_grid
    padding = np.full((1, *distribution.shape), -np.inf)
    is_candidate = log_densities > np.concatenate([padding, log_densities[:-1]])
    is_candidate &= log_densities >= np.concatenate([log_densities[1:], padding])
    is_candidate &= log_densities >= log_densities.max(axis=0) - _MAX_CANDIDATE_LOG_DROP
    count = np.clip(is_candidate.sum(axis=0).max(initial=0), 1, _MAX_MODE_CANDIDATES)
    indices = np.argsort(np.where(is_candidate, -log_densities, np.inf), axis=0, kind="stable")[:count]
    left, candidates, right = get_bracketing_points(points, indices)
    candidates = np.where(take_first_axis(is_candidate, indices), candidates, np.nan)
    start = np.where((take_first_axis(log_densities, indices) < np.inf) & (left < right), candidates, np.nan)
    return np.where(start == start, find_local_extremum(distribution, left, start, right), candidates)


def _find_density_maximum(distribution: Distribution) -> FloatArray:
    """Return the point of highest density of `distribution`; NaN if improper or if both bounds attain the maximum."""
    candidates = _find_mode_candidates(distribution)
    log_densities = evaluate_log_density(distribution, candidates)
    log_maximum = log_densities.max(axis=0)
    relative_densities = np.where(log_densities == log_maximum, 1.0, np.exp(log_densities - log_maximum))
    mode = np.where(distribution.proper, select_most_probable(candidates, relative_densities), np.nan)
    if distribution.discrete:
        return mode + 0.0
    support_lower, support_upper = distribution.support()
    points, grid_log_densities = distribution.search_grid

    def attains_maximum(bound: FloatArray, index: IndexArray | int, inward_step: int) -> BoolArray:
        # The density is zero at an open bound, so that of the adjacent point is used.
        is_adjacent = (
            np.abs(take_first_axis(points, index + inward_step) - bound)
            < _BOUND_DISTANCE_RTOL * distribution.rough()[1]
        )
        at_bound = take_first_axis(grid_log_densities, index)
        at_neighbor = np.where(is_adjacent, take_first_axis(grid_log_densities, index + inward_step), -np.inf)
        log_density = np.where(at_bound > -np.inf, at_bound, at_neighbor)
        return np.isfinite(bound) & (log_density >= log_maximum - _BOUND_LOG_DENSITY_ATOL)

    is_at_lower = attains_maximum(support_lower, 0, 1)
    is_at_upper = attains_maximum(support_upper, (points == points).sum(axis=0) - 1, -1)
    is_undefined = np.isnan(mode) | (is_at_lower & is_at_upper)
    return np.select([is_undefined, is_at_lower, is_at_upper], [np.nan, support_lower, support_upper], mode)
