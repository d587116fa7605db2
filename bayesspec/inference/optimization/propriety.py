"""Numerical tests of whether a density's mass decays in every direction, so that it is integrable."""

from dataclasses import replace

import numpy as np

from bayesspec.inference.optimization.metropolis import apply_metropolis_step
from bayesspec.inference.optimization.newton import NewtonResult, build_initial_basis, maximize_newton
from bayesspec.inference.target_density import TargetDensity
from bayesspec.numerics.array_types import FloatArray

# All values are empirical. Distances and widths are in units of `TargetDensity.initial_scale`.
_FLAT_LOG_DENSITY_ATOL = 1e-7
_MAX_PLATEAU_LOG_DENSITY_DROP = 1e6  # Further below the mode, equal values may be due to rounding.

_BASE_WALKER_COUNT = 48
_WALKERS_PER_DIMENSION = 4
_WALK_START_ITERATIONS = 8
_WALK_START_SD = 0.3  # In sds of the Laplace approximation.
_WALK_STEPS_PER_DIMENSION = 12  # In one round; rounds continue while the walkers' width doubles.
_WALK_STEP_RANGE = (0.3, 2)
_MAX_WALK_WIDTH = 1e9

_MAX_RIDGE_SEARCH_AXES = 4
_RIDGE_SEARCH_DISTANCES = 2.0 ** np.array([0, 1, 2, 3, *range(4, 32, 2)])
_RIDGE_START_ITERATIONS = 30
_RIDGE_STEP_ITERATIONS = 15
_NEAR_MAXIMUM_LOG_DROP = 1  # A log density or log mass within this of the maximum has not decayed.
_NEARLY_FLAT_LOG_DENSITY_ATOL = 1e-3
_MIN_FLAT_RIDGE_DISTANCE = 1e5  # A profile that is flat this far out is unbounded.
_NARROW_RIDGE_LOG_VOLUME_DROP = 5
_RIDGE_LOG_MASS_CUTOFF = 15  # A profile is followed until its log mass has fallen by this.
_NEGLIGIBLE_LOG_MASS_DROP = 30  # A ridge further below the heaviest part of the profile is ignored.
_MIN_RIDGE_WIDTH_ULPS = 1e10


def check_no_plateau(target: TargetDensity, point: FloatArray, basis: FloatArray, log_density: float) -> None:
    """Raise `NoAnswer` if `target` becomes constant towards one of its bounds, even far below its mode.

    The mode is at `point`, with `basis` and `log_density`.
    """
    dimension = target.dimension
    # Use two lines to each bound, since on the exact axis of a funnel a constant density can have a finite integral.
    origins = np.stack([point, point + basis.sum(axis=1) / np.sqrt(dimension)])
    destinations = target.bounds[:, None, :] * np.array([[0.5], [1.0]])
    probes = np.where(np.eye(dimension, dtype=bool), destinations[:, :, None, None, :], origins[:, None, :])
    halfway, at_bound = target.evaluate_log_density(probes).swapaxes(0, 1)
    is_flat = np.abs(halfway - at_bound) < _FLAT_LOG_DENSITY_ATOL
    is_flat &= at_bound > log_density - _MAX_PLATEAU_LOG_DENSITY_DROP
    flat_axes = np.flatnonzero(is_flat.all(axis=1).any(axis=0))
    if flat_axes.size:
        raise target.build_improper_error(flat_axes[0])


def check_no_unbounded_ridge(target: TargetDensity, point: FloatArray, basis: FloatArray) -> None:
    """Raise `NoAnswer` if `target` has a ridge of infinite mass. Does nothing if it is known to be proper.

    Curved ridges are sought along the axes in which the mode at `point`, with `basis`, is widest or furthest out.
    """
    if target.is_proper:
        return
    origin = target.find_best_initial_point()
    target = replace(target, finite_difference_step=TargetDensity.finite_difference_step)
    _check_random_walk_bounded(target, origin)
    extents = (np.abs(basis).max(axis=1) + np.abs(point - origin)) / target.initial_scale
    for axis in np.argsort(-extents)[:_MAX_RIDGE_SEARCH_AXES]:
        if _has_unbounded_ridge(target, origin, int(axis)):
            raise target.build_improper_error(int(axis))


def _check_random_walk_bounded(target: TargetDensity, origin: FloatArray) -> None:
    """Raise `NoAnswer` if differential-evolution walkers on `target`, started near `origin`, spread without limit.

    Their steps are differences between walkers, so they spread exponentially along any straight, flat ridge or cone.
    """
    dimension = target.dimension
    scale = target.initial_scale
    rng = np.random.default_rng(0)
    walker_count = _BASE_WALKER_COUNT + _WALKERS_PER_DIMENSION * dimension
    start = maximize_newton(target, origin[None], build_initial_basis(target)[None], _WALK_START_ITERATIONS)
    basis = start.bases[0] / np.maximum(1, np.abs(start.bases[0] / scale[:, None]).max(axis=0))
    points = start.points + _WALK_START_SD * rng.standard_normal((walker_count, dimension)) @ basis.T
    log_densities = target.evaluate_log_density(points)
    previous_width = 0.0
    while True:
        for _ in range(_WALK_STEPS_PER_DIMENSION * dimension):
            first, second = points[rng.integers(walker_count, size=(2, walker_count))]
            step_scales = rng.uniform(*_WALK_STEP_RANGE, (walker_count, 1)) / np.sqrt(dimension)
            apply_metropolis_step(
                target.evaluate_log_density, points, log_densities, step_scales * (first - second), rng
            )
        widths = np.ptp(np.quantile(points, [0.25, 0.75], axis=0), axis=0) / scale
        if widths.max() > _MAX_WALK_WIDTH:
            raise target.build_improper_error(int(widths.argmax()))
        if not widths.max() > 2 * previous_width:
            return
        previous_width = widths.max()


def _has_unbounded_ridge(target: TargetDensity, origin: FloatArray, axis: int) -> bool:
    """Return whether the profile of `target` along `axis` fails to decay in either direction from `origin`."""
    basis = np.delete(build_initial_basis(target), axis, axis=1)
    start = maximize_newton(target, origin[None], basis[None], _RIDGE_START_ITERATIONS)
    max_log_mass = -np.inf
    undecayed_log_masses = []
    for sign in (-1, 1):
        log_masses = _follow_profile(target, start, origin[axis], axis, sign)
        if log_masses is None:
            return True
        max_log_mass = max(max_log_mass, *log_masses)
        if len(log_masses) > 2 and log_masses[-1] > max(log_masses) - _NEAR_MAXIMUM_LOG_DROP:
            undecayed_log_masses.append(log_masses[-1])
    return any(log_mass > max_log_mass - _NEGLIGIBLE_LOG_MASS_DROP for log_mass in undecayed_log_masses)


def _follow_profile(
    target: TargetDensity, start: NewtonResult, origin: float, axis: int, sign: int
) -> list[float] | None:
    """Move `axis` geometrically from `origin` in direction `sign`, maximizing `target` over the other coordinates.

    `start` is the maximum at `origin`. Returns ``-inf`` followed by the Laplace estimate of the log mass of each step,
    or None if the profile is constant far out.
    """
    scale = target.initial_scale
    min_log_volume = start.compute_log_volume([axis]) - _NARROW_RIDGE_LOG_VOLUME_DROP
    current = start
    slope = np.zeros(target.dimension)
    max_log_density = start.log_densities[0]
    log_masses = [-np.inf]
    for distance in _RIDGE_SEARCH_DISTANCES:
        previous = current
        position = np.clip(origin + sign * distance * scale[axis], *target.bounds[:, axis])
        step = position - previous.points[0, axis]
        guesses = np.stack([previous.points[0], np.clip(previous.points[0] + slope * step, *target.bounds)])
        guesses[:, axis] = position
        best_guess = guesses[[target.evaluate_log_density(guesses).argmax()]]
        # The basis vector of a flat direction grows without limit, and would dominate the others.
        excess_lengths = np.maximum(1, np.abs(previous.bases / scale[:, None]).max(axis=1) / distance)
        current = maximize_newton(target, best_guess, previous.bases / excess_lengths[:, None], _RIDGE_STEP_ITERATIONS)
        slope = (current.points[0] - previous.points[0]) / step

        log_density = current.log_densities[0]
        max_log_density = max(max_log_density, log_density)
        change = abs(log_density - previous.log_densities[0])
        is_near_maximum = log_density > max_log_density - _NEAR_MAXIMUM_LOG_DROP
        # Where several directions are flat, the volume is noise and only the density is informative.
        is_flat = is_near_maximum and change < _NEARLY_FLAT_LOG_DENSITY_ATOL
        if is_flat and distance > _MIN_FLAT_RIDGE_DISTANCE and change < _FLAT_LOG_DENSITY_ATOL:
            return None
        log_volume = current.compute_log_volume([axis])
        log_masses.append(log_density + log_volume + np.log(distance))
        if is_near_maximum and log_volume < min_log_volume and _is_at_resolution_limit(target, current):
            break
        has_mass = is_flat or log_masses[-1] > max(log_masses) - _RIDGE_LOG_MASS_CUTOFF
        if position in target.bounds[:, axis] or not has_mass:
            break
    return log_masses


def _is_at_resolution_limit(target: TargetDensity, maximum: NewtonResult) -> bool:
    """Return whether the ridge of `target` at `maximum` is too narrow for floats to resolve after another step."""
    neighbors = maximum.points + np.diag(_MIN_RIDGE_WIDTH_ULPS * np.spacing(maximum.points[0]))
    return bool(np.any(target.evaluate_log_density(neighbors) < maximum.log_densities[0] - _NEAR_MAXIMUM_LOG_DROP))
