"""Sample a density far beyond its draws, for testing whether moments exist.

A *direction* is one way along one coordinate: first each coordinate downwards, then each upwards. For a direction whose
tail may be heavy, a *path* moves that coordinate outwards and maximizes over the others. A *probe* is a point on it.
"""

from dataclasses import dataclass, replace

import numpy as np

from bayesspec.inference.engine import PROBE_REPLICATE_COUNT
from bayesspec.inference.optimization.newton import compute_conditional_basis, count_stencil_points, maximize_newton
from bayesspec.inference.target_density import TargetDensity
from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray
from bayesspec.numerics.log_weights import resample_systematic
from bayesspec.numerics.special import log_sum_exp

PROBE_START_TAIL_PROBABILITY = 0.002
"""The probability beyond the first probe of a path."""
PROBE_LOG_TAIL_CUTOFF = 50.0
"""A path ends where the log probability beyond it is below minus this."""

# The other values are empirical unless a reason is given.
_RESAMPLED_DRAW_COUNT = 6000
_CENTRAL_RANKS = [960, 3000, 5040]  # The 16%, 50% and 84% quantiles of the resampled draws.
_OUTERMOST_DRAW_COUNT = 60  # The outer 1%, whose median gives the orientation of a tail.
_MAX_GAUSSIAN_TAIL_SCORE = 3.3  # In sds. A Gaussian has the start probability beyond 2.9.
_FAR_POINT_DISTANCE_SDS = 10.0
_FAR_POINT_LOG_DENSITY_CUTOFF = 35.0  # A Gaussian's log density falls by 50 at that distance.
_EDGE_LOG_DENSITY_DROP = 4  # A Gaussian's fall from its mode to the start of a path: 2.9^2 / 2.
_MAX_COVARIANCE_SCORE = 3  # Draws are clipped to this many sds, since their covariance may not exist.
_MIN_EIGENVALUE = 1e-14  # Keeps the covariance's square root invertible.
_REPLICATE_SCALE_RANGE = (0.3, 1.2)  # In sds of a cross-section's Laplace approximation.
_PATH_FINITE_DIFFERENCE_STEP = 0.5  # In sds. A path needs only rough maxima.
_PATH_NEWTON_ITERATIONS = 5
_MAX_PATH_STEPS = 12
_TYPICAL_ITERATIONS_PER_PATH = 15
_COST_PER_COORDINATE = 10  # Overhead of one point, in computed values.
_MAX_EVALUATION_COUNT = 3e8  # Computed values for all paths; about the cost of the draws.
_INITIAL_DECAY_RATE = 10.0  # Assumed fall of log mass per unit of log distance, before the first step.
_LOG_MASS_DROPS = (8, 14, 20)  # Intended fall of log mass in the first, second and later steps.
_MIN_LOG_GROWTH = 0.3  # Limits on the log of the factor by which a step multiplies the distance from the center.
_MAX_FIRST_LOG_GROWTH = 0.7
_MAX_LOG_GROWTH = 5
_USABLE_BOUNDS_FRACTION = 0.9
_MIN_STEPS_ACROSS_BOUNDS = 25  # Shortens the steps of a log coordinate, whose range is small.


@dataclass(frozen=True, eq=False)
class TailPathSamples:
    """Draws at the probes of several paths. The probes of one path are in outward order."""

    path_indices: IndexArray
    """The path of each probe, shape ``(probe_count,)``."""
    log_tail_probabilities: FloatArray
    """The log mass near each probe, which approximates the mass beyond it where it is decreasing."""
    points: FloatArray
    """Draws from the cross-section at each probe, shape ``(probe_count, PROBE_REPLICATE_COUNT, dimension)``."""
    far_points: FloatArray
    """One distant point for each direction that has one of positive density, with or without a path."""


@np.errstate(all="ignore")
def sample_tail_paths(
    target: TargetDensity, points: FloatArray, log_weights: FloatArray, rng: np.random.Generator
) -> TailPathSamples:
    """Follow each possibly heavy tail of `target` outwards from a posterior sample, and draw along it with `rng`.

    The sample is `points`, shape ``(draw_count, dimension)``, with `log_weights`.
    """
    dimension = target.dimension
    draws = points[resample_systematic(rng, log_weights, _RESAMPLED_DRAW_COUNT)]
    order = draws.argsort(axis=0)
    lower, center, upper = np.take_along_axis(draws, order[_CENTRAL_RANKS], axis=0)
    order_by_direction = np.concatenate([order, order[::-1]], axis=1)
    edge_points = draws[order_by_direction[round(PROBE_START_TAIL_PROBABILITY * len(draws))]]
    outer_points = np.median(draws[order_by_direction[:_OUTERMOST_DRAW_COUNT]], axis=0)
    signed_widths = np.r_[lower - center, upper - center]
    is_heavy, far_points = _detect_heavy_tails(target, center, signed_widths, edge_points, outer_points)
    if not is_heavy.any():
        no_points = np.zeros((0, PROBE_REPLICATE_COUNT, dimension))
        return TailPathSamples(np.zeros(0, np.int64), np.zeros(0), no_points, far_points)

    scale_factor = _estimate_robust_scale_factor(draws, center, (upper - lower) / 2)
    axes = np.tile(np.arange(dimension), 2)[is_heavy]
    bases = np.array([compute_conditional_basis(scale_factor, [axis]) for axis in axes])
    coarse_target = replace(target, finite_difference_step=_PATH_FINITE_DIFFERENCE_STEP)
    path_indices, probes, bases = _trace_tail_paths(coarse_target, center, axes, edge_points[is_heavy], bases)

    replicates, log_totals = _sample_cross_sections(target, probes, bases, rng)
    log_masses = log_totals + _compute_log_section_volume(center, axes[path_indices], probes, bases)
    # Probe i is the first of path i, so `log_masses[path_indices]` is the mass at the start of each probe's path.
    log_tails = np.log(PROBE_START_TAIL_PROBABILITY) + log_masses - log_masses[path_indices]
    is_finite = np.isfinite(log_tails)
    path_indices = path_indices[is_finite]
    replicates = replicates[is_finite]
    last_probes = len(path_indices) - 1 - np.unique(path_indices[::-1], return_index=True)[1]
    far_points = np.vstack([far_points, replicates[last_probes, 0]])
    return TailPathSamples(path_indices, log_tails[is_finite], replicates, far_points)


def _estimate_robust_scale_factor(draws: FloatArray, center: FloatArray, scale: FloatArray) -> FloatArray:
    """Return a square root of the covariance of `draws`, after clipping them to a few `scale` from `center`."""
    scores = np.clip((draws - center) / scale, -_MAX_COVARIANCE_SCORE, _MAX_COVARIANCE_SCORE)
    eigenvalues, eigenvectors = np.linalg.eigh(np.atleast_2d(np.cov(scores.T)))
    return scale[:, None] * eigenvectors * np.sqrt(np.maximum(eigenvalues, _MIN_EIGENVALUE))


def _sample_cross_sections(
    target: TargetDensity, probes: FloatArray, bases: FloatArray, rng: np.random.Generator
) -> tuple[FloatArray, FloatArray]:
    """Importance-sample `target` around each of `probes`, within the span of its entry in `bases`, using `rng`.

    Returns resampled points ``(probe_count, PROBE_REPLICATE_COUNT, dimension)`` and each probe's log total weight. That
    replaces the Laplace estimate of the mass, which can be far too large where the maximization failed.
    """
    section_dimension = target.dimension - 1
    scales = np.linspace(*_REPLICATE_SCALE_RANGE, PROBE_REPLICATE_COUNT)[:, None]
    scores = rng.standard_normal((PROBE_REPLICATE_COUNT, section_dimension)) * scales
    candidates = probes[:, None] + scores @ bases.swapaxes(1, 2)
    squared_norms = np.minimum(np.sum(scores**2, axis=1), section_dimension)
    log_weights = target.evaluate_log_density(candidates) + squared_norms / 2
    gumbel_noise = rng.gumbel(size=(PROBE_REPLICATE_COUNT, PROBE_REPLICATE_COUNT))
    selected = (log_weights[:, None] + gumbel_noise).argmax(axis=2)
    return np.take_along_axis(candidates, selected[..., None], axis=1), log_sum_exp(log_weights, axis=1)


def _detect_heavy_tails(
    target: TargetDensity,
    center: FloatArray,
    signed_widths: FloatArray,
    edge_points: FloatArray,
    outer_points: FloatArray,
) -> tuple[BoolArray, FloatArray]:
    """Return for each direction whether the draws or `target` extend further than a Gaussian would.

    Also returns a far point for each of the other directions, where `target` is positive. Each direction has a row in
    `signed_widths` (its 16% or 84% quantile minus `center`), in `edge_points` (the draw at
    `PROBE_START_TAIL_PROBABILITY`) and in `outer_points` (the median of the outermost draws).
    """
    is_path_axis = np.tile(np.eye(len(center), dtype=bool), (2, 1))
    outer_offsets = outer_points - center
    multipliers = _FAR_POINT_DISTANCE_SDS * signed_widths / outer_offsets[is_path_axis]
    far_points = center + outer_offsets * multipliers[:, None]
    far_from_center = np.where(is_path_axis, far_points, center)
    far_from_outer = np.where(is_path_axis, far_points, outer_points)
    log_densities = target.evaluate_log_density(np.stack([edge_points, far_points, far_from_center, far_from_outer]))
    mode_log_density = np.median(log_densities[0]) + _EDGE_LOG_DENSITY_DROP + len(center) / 2
    has_distant_draws = (edge_points - center)[is_path_axis] / signed_widths > _MAX_GAUSSIAN_TAIL_SCORE
    has_distant_density = log_densities[1:].max(axis=0) > mode_log_density - _FAR_POINT_LOG_DENSITY_CUTOFF
    is_heavy = has_distant_draws | has_distant_density
    return is_heavy, far_points[~is_heavy & np.isfinite(log_densities[1])]


def _compute_log_section_volume(
    center: FloatArray, axes: IndexArray, probes: FloatArray, bases: FloatArray
) -> FloatArray:
    """Return, for each of `probes`, the log of the volume of its `bases` times its distance from `center` on `axes`."""
    axis_offsets = (probes - center) * np.eye(len(center))[axes]
    return np.linalg.slogdet(np.concatenate([bases, axis_offsets[..., None]], axis=2))[1]


def _trace_tail_paths(
    target: TargetDensity, center: FloatArray, axes: IndexArray, edge_points: FloatArray, bases: FloatArray
) -> tuple[IndexArray, FloatArray, FloatArray]:
    """Step each of `edge_points` away from `center` along its entry of `axes`, maximizing `target` within `bases`.

    Returns the path index, position and basis of every probe, ordered by step and then by path.
    """
    dimension = target.dimension
    point_cost = target.evaluation_cost + _COST_PER_COORDINATE * dimension
    total_cost = _TYPICAL_ITERATIONS_PER_PATH * len(axes) * count_stencil_points(dimension) * point_cost
    # Without iterations the paths are straight.
    iteration_count = _PATH_NEWTON_ITERATIONS if total_cost < _MAX_EVALUATION_COUNT else 0
    maxima = maximize_newton(target, edge_points, bases, iteration_count)
    active_paths = np.arange(len(axes))
    probes = maxima.points
    bases = maxima.bases
    previous_probes = np.tile(center, (len(axes), 1))
    decay_rates = np.full(len(axes), _INITIAL_DECAY_RATE)
    log_masses = maxima.log_densities + _compute_log_section_volume(center, axes, probes, bases)
    min_log_masses = log_masses - np.log(PROBE_START_TAIL_PROBABILITY) - PROBE_LOG_TAIL_CUTOFF
    steps = [(active_paths, probes, bases)]
    for step_index in range(_MAX_PATH_STEPS):
        active_axes = axes[active_paths]
        growth = _compute_distance_growth(decay_rates, step_index)
        starts, log_growth = _extrapolate_probes(target, center, active_axes, previous_probes, probes, growth)
        maxima = maximize_newton(target, starts, bases, iteration_count)
        log_volumes = _compute_log_section_volume(center, active_axes, maxima.points, maxima.bases)
        new_log_masses = maxima.log_densities + log_volumes
        has_advanced = np.isfinite(new_log_masses) & (log_growth > 0)
        steps.append((active_paths[has_advanced], maxima.points[has_advanced], maxima.bases[has_advanced]))
        is_active = has_advanced & (new_log_masses > min_log_masses[active_paths])
        if not is_active.any():
            break
        active_paths = active_paths[is_active]
        previous_probes = probes[is_active]
        probes = maxima.points[is_active]
        bases = maxima.bases[is_active]
        decay_rates = ((log_masses - new_log_masses) / log_growth)[is_active]
        log_masses = new_log_masses[is_active]
    path_indices, probes, bases = map(np.concatenate, zip(*steps, strict=True))
    return path_indices, probes, bases


def _compute_distance_growth(decay_rates: FloatArray, step_index: int) -> FloatArray:
    """Return the factor in distance over which power tails with `decay_rates` lose the mass due at `step_index`."""
    log_mass_drop = _LOG_MASS_DROPS[min(step_index, len(_LOG_MASS_DROPS) - 1)]
    max_log_growth = _MAX_LOG_GROWTH if step_index else _MAX_FIRST_LOG_GROWTH
    return np.exp(np.clip(log_mass_drop / np.maximum(decay_rates, 1e-9), _MIN_LOG_GROWTH, max_log_growth))


def _extrapolate_probes(
    target: TargetDensity,
    center: FloatArray,
    axes: IndexArray,
    previous_probes: FloatArray,
    probes: FloatArray,
    growth: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Multiply the distance of `probes` from `center` along `axes` by `growth`, within the bounds of `target`.

    The other coordinates stay constant, or continue from `previous_probes` linearly in that distance or in its log,
    whichever has the highest density. Returns the new points and the log of the growth achieved.
    """
    is_path_axis = np.eye(target.dimension, dtype=bool)[axes]
    lower, upper = _USABLE_BOUNDS_FRACTION * target.bounds[:, axes]
    current = probes[is_path_axis]
    previous = previous_probes[is_path_axis]
    origin = center[axes]
    max_step = (upper - lower) / _MIN_STEPS_ACROSS_BOUNDS
    step = np.clip((growth - 1) * (current - origin), -max_step, max_step)
    destination = np.clip(current + step, lower, upper)
    log_growth = np.log((destination - origin) / (current - origin))
    linear_ratio = (destination - current) / (current - previous)
    logarithmic_ratio = log_growth / np.log((current - origin) / (previous - origin))
    step_ratios = np.stack([0 * current, linear_ratio, logarithmic_ratio])
    extrapolated = probes + step_ratios[..., None] * (probes - previous_probes)
    candidates = np.where(is_path_axis, destination[:, None], extrapolated)
    best_indices = target.evaluate_log_density(candidates).argmax(axis=0)
    return candidates[best_indices, np.arange(len(axes))], log_growth
