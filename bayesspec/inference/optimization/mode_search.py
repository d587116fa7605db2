"""Find every mode of a density that has non-negligible mass, from rough starting points."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from bayesspec.inference.optimization.newton import (
    NewtonResult,
    build_initial_basis,
    count_stencil_points,
    maximize_newton,
)
from bayesspec.inference.optimization.propriety import check_no_plateau, check_no_unbounded_ridge
from bayesspec.inference.target_density import TargetDensity
from bayesspec.numerics.array_types import BoolArray, FloatArray

_MODE_LOG_MASS_CUTOFF = 36.0  # Lighter modes are discarded: exp(-36) is about the machine epsilon.

# The other values are empirical. First, the number of starting points.
_MAX_SEARCH_EVALUATIONS = 2e8  # Computed values, converted to points and clipped to the next two limits.
_MIN_SEARCH_POINTS = 10_000
_MAX_SEARCH_POINTS = 600_000
_TYPICAL_ITERATIONS_PER_START = 60
_MIN_BATCH_SIZE = 6
_MIN_START_COUNT = 10  # Starts that must reach a major mode before the search ends...
_MIN_DIFFICULT_START_COUNT = 40  # ...or this many in one dimension, or if the first mode is irregular.
_MAJOR_MODE_LOG_MASS_CUTOFF = 8
_LOG_MISS_PROBABILITY = -7  # Of missing one of several equal modes.
_MAX_IRREGULAR_MODES = 8  # This many irregular modes indicate a ridge or a funnel.
_FALLBACK_START_COUNT = 4096  # Random starts that are tried if no initial point has positive density.
_FALLBACK_LOG10_SCALE_RANGE = (-3, 6)
_SCREENED_START_COUNT = 96  # Starts that are tested for concavity on the segment to the first mode.
_CONCAVITY_ATOL = 0.01
_CONCAVITY_RTOL = 1e-9

# Whether two points belong to one basin. All but the distance are log densities.
_QUADRATIC_ATOL = 0.02
_QUADRATIC_RTOL = 0.2
_MAX_SAME_BASIN_DISTANCE_SDS = 5
_MAX_SAME_BASIN_GAIN = 1
_MAX_SAME_BASIN_DIP = 0.1

# The width of a mode.
_TWO_SD_LOG_DENSITY_DROP = 2  # That of a Gaussian.
_REGULAR_DROP_RANGE = (0.7, 6)  # Drops at 2 sds for which the basis needs no correction.
_MIN_SMOOTH_LOG_DENSITY_DROP = 1.2  # Summed over both sides, at 2 sds.
_MAX_RESTARTS = 4
_RESTART_ITERATIONS = 12
_MIN_RESTART_GAIN = 0.05
_MIN_LOG_VOLUME_GAIN = 1
_WIDTH_SEARCH_RATIO = 4
_WIDTH_SEARCH_RADII = float(_WIDTH_SEARCH_RATIO) ** np.arange(-7, 11)
_MIN_MEASURED_DROP = 1e-3  # Keeps the log of a drop finite.
_MAX_WIDTH_RATIO = 1e3  # A width is at least that of the wider side divided by this.
_MAX_REGULAR_ASYMMETRY = 30  # Ratio of the widths of the two sides.


@dataclass(frozen=True)
class DensityMode:
    """A local maximum of a density, with its Laplace approximation."""

    point: FloatArray
    log_density: float
    basis: FloatArray
    """A square root of the covariance, which is about ``basis @ basis.T``."""
    is_regular: bool
    """Whether it is a smooth maximum, and not a kink, a boundary of the support or an unconverged point."""

    @cached_property
    def log_mass(self) -> float:
        """The Laplace estimate of the log mass, up to a constant that depends only on the dimension."""
        return self.log_density + np.linalg.slogdet(self.basis)[1]

    @cached_property
    def whitening_matrix(self) -> FloatArray:
        """The pseudo-inverse of `basis`, computed with equilibrated rows."""
        widths = np.abs(self.basis).max(axis=1)
        return np.linalg.pinv(self.basis / widths[:, None]) / widths

    def compute_mahalanobis_distance(self, points: FloatArray) -> FloatArray:
        """Return the distance of `points` ``(..., dimension)`` from the mode, in standard deviations."""
        return np.linalg.norm((points - self.point) @ self.whitening_matrix.T, axis=-1)


@np.errstate(all="ignore")
def find_modes(target: TargetDensity) -> list[DensityMode]:
    """Return the distinct modes of `target` that have non-negligible mass, in decreasing order of mass.

    Raises `NoAnswer` if the density is zero at every point tried, or is evidently improper.
    """
    modes = sorted(_run_multistart_search(target), key=lambda mode: -mode.log_mass)
    best = modes[0]
    check_no_plateau(target, best.point, best.basis, best.log_density)
    if not best.is_regular:
        check_no_unbounded_ridge(target, best.point, best.basis)
    modes = [mode for mode in modes if mode.log_mass >= best.log_mass - _MODE_LOG_MASS_CUTOFF]
    return [
        mode
        for index, mode in enumerate(modes)
        if not any(_is_same_basin(target, heavier, mode) for heavier in modes[:index])
    ]


def _run_multistart_search(target: TargetDensity) -> list[DensityMode]:
    """Maximize `target` from batches of starts until another mode is unlikely or the budget is spent; return all."""
    starts, log_densities = _find_feasible_starts(target)
    basis = build_initial_basis(target)
    maxima = maximize_newton(target, starts[:1], basis[None])
    modes = [_refine_mode(target, _extract_mode(maxima, 0))]
    pending_starts = _select_starts_in_other_basins(target, modes[0], starts[1:], log_densities[1:])
    budget = int(np.clip(_MAX_SEARCH_EVALUATIONS / target.evaluation_cost, _MIN_SEARCH_POINTS, _MAX_SEARCH_POINTS))
    max_batch_size = budget // (_TYPICAL_ITERATIONS_PER_START * count_stencil_points(target.dimension))
    reached_log_masses = [modes[0].log_mass]
    evaluation_count = maxima.evaluation_count
    while len(pending_starts) and evaluation_count < budget:
        missing_count = _count_missing_starts(modes, reached_log_masses)
        if missing_count <= 0:
            break
        batch_size = max(1, min(max(missing_count, _MIN_BATCH_SIZE), max_batch_size))
        batch, pending_starts = np.split(pending_starts, [batch_size])
        bases = np.repeat(basis[None], len(batch), axis=0)
        maxima = maximize_newton(target, batch, bases, should_stop=partial(_is_near_known_mode, modes))
        evaluation_count += maxima.evaluation_count
        for index in np.argsort(-maxima.log_densities):
            candidate = _extract_mode(maxima, int(index))
            mode = next((known for known in modes if _is_same_basin(target, known, candidate)), None)
            if mode is None:
                mode = _refine_mode(target, candidate)
                modes.append(mode)
            reached_log_masses.append(mode.log_mass)
    return modes


def _extract_mode(maxima: NewtonResult, index: int) -> DensityMode:
    """Return row `index` of `maxima` as a mode, which is regular if it converged."""
    return DensityMode(maxima.points[index], maxima.log_densities[index], maxima.bases[index], maxima.converged[index])


def _count_missing_starts(modes: list[DensityMode], reached_log_masses: list[float]) -> int:
    """Return how many more starts must reach one of the major `modes`; 0 or less if the search should end.

    `reached_log_masses` has the log mass of the mode that each earlier start reached.
    """
    if sum(not mode.is_regular for mode in modes) >= _MAX_IRREGULAR_MODES:
        return 0
    # Narrow modes with small basins are most common in one dimension, and beside an irregular mode.
    is_difficult = len(modes[0].point) == 1 or not modes[0].is_regular
    min_start_count = _MIN_DIFFICULT_START_COUNT if is_difficult else _MIN_START_COUNT
    min_log_mass = max(mode.log_mass for mode in modes) - _MAJOR_MODE_LOG_MASS_CUTOFF
    major_count = sum(mode.log_mass > min_log_mass for mode in modes)
    # Coupon collector: among k equal modes, k (log k + c) starts miss one with probability exp(-c).
    required_count = int(max(min_start_count, major_count * (np.log(major_count) - _LOG_MISS_PROBABILITY)))
    return required_count - sum(log_mass > min_log_mass for log_mass in reached_log_masses)


def _find_feasible_starts(target: TargetDensity) -> tuple[FloatArray, FloatArray]:
    """Return the starting points of `target` that have positive density, and their log densities, highest first.

    If there are none, their coordinates are recombined and perturbed on many scales. Raises `ImpossibleDataError` if
    that fails too.
    """
    starts = target.candidate_points
    log_densities = target.evaluate_log_density(starts)
    if not np.isfinite(log_densities).any():
        rng = np.random.default_rng(0)
        shape = (_FALLBACK_START_COUNT, target.dimension)
        scales = 10 ** rng.uniform(*_FALLBACK_LOG10_SCALE_RANGE, (_FALLBACK_START_COUNT, 1))
        starts = np.take_along_axis(starts, rng.integers(len(starts), size=shape), axis=0)
        starts = starts + scales * target.initial_scale * rng.standard_normal(shape)
        log_densities = target.evaluate_log_density(starts)
    order = np.argsort(-log_densities)[: np.isfinite(log_densities).sum()]
    if not len(order):
        raise target.build_impossible_data_error()
    return starts[order], log_densities[order]


def _select_starts_in_other_basins(
    target: TargetDensity, mode: DensityMode, starts: FloatArray, log_densities: FloatArray
) -> FloatArray:
    """Order `starts`, given in decreasing order of `log_densities`, by how likely they are to reach a new mode.

    Returns none if `mode` is regular and the log density of `target` is concave between it and each screened start.
    """
    ranks = starts.argsort(axis=0).argsort(axis=0).astype(float)
    squared_norms = np.sum(ranks**2, axis=1)
    squared_distances = squared_norms[:, None] + squared_norms - 2 * ranks @ ranks.T
    # Interleave the highest starts with those that are furthest from any higher one.
    is_higher = np.tri(len(starts), k=-1, dtype=bool)
    isolation = np.where(is_higher, squared_distances, np.inf).min(axis=1, initial=np.inf)
    isolation_ranks = np.argsort(np.argsort(-isolation))
    order = np.argsort(np.minimum(2 * isolation_ranks, 1 + 2 * np.arange(len(starts))))
    starts = starts[order]
    screened = starts[:_SCREENED_START_COUNT]
    at_start = log_densities[order][:_SCREENED_START_COUNT]
    at_half = target.evaluate_log_density(mode.point + 0.5 * (screened - mode.point))
    at_quarter = target.evaluate_log_density(mode.point + 0.25 * (screened - mode.point))
    tolerance = _CONCAVITY_ATOL + _CONCAVITY_RTOL * np.abs(at_start)
    is_nonconcave = at_half < (at_start + mode.log_density) / 2 - tolerance
    is_nonconcave |= at_quarter < (at_half + mode.log_density) / 2 - tolerance
    if mode.is_regular and not is_nonconcave.any():
        return starts[:0]
    has_local_minimum = np.minimum(at_half, at_quarter) < at_start - tolerance
    return np.concatenate([screened[has_local_minimum], screened[~has_local_minimum], starts[_SCREENED_START_COUNT:]])


def _is_near_known_mode(modes: list[DensityMode], points: FloatArray, log_densities: FloatArray) -> BoolArray:
    """Return which `points` are close to one of `modes`, with `log_densities` that match its Laplace approximation."""
    is_near = np.zeros(len(points), bool)
    for mode in modes:
        predicted_drop = mode.compute_mahalanobis_distance(points) ** 2 / 2
        mismatch = np.abs(mode.log_density - log_densities - predicted_drop)
        is_quadratic = mismatch < _QUADRATIC_ATOL + _QUADRATIC_RTOL * predicted_drop
        is_near |= (predicted_drop < 1 + points.shape[1] / 2) & is_quadratic
    return is_near


def _is_same_basin(target: TargetDensity, known: DensityMode, candidate: DensityMode) -> bool:
    """Return whether `candidate` duplicates the `known` mode of `target`: it is close, or no dip separates them."""
    are_regular = candidate.is_regular and known.is_regular
    if are_regular and known.compute_mahalanobis_distance(candidate.point) > _MAX_SAME_BASIN_DISTANCE_SDS:
        return False
    if _is_near_known_mode([known], candidate.point[None], np.array([candidate.log_density]))[0]:
        return True
    fractions = np.array([[0.25], [0.5], [0.75]])
    segment_values = target.evaluate_log_density(known.point + fractions * (candidate.point - known.point))
    has_no_dip = segment_values.min() > min(known.log_density, candidate.log_density) - _MAX_SAME_BASIN_DIP
    return bool(candidate.log_density < known.log_density + _MAX_SAME_BASIN_GAIN and has_no_dip)


def _refine_mode(target: TargetDensity, mode: DensityMode) -> DensityMode:
    """Check the basis of `mode` against `target` at 2 sds. If it is wrong, measure it again and resume maximizing.

    A kink stalls Newton's method and collapses its basis.
    """
    basis = _rotate_to_principal_axes(target, mode.basis)
    drops = mode.log_density - target.evaluate_log_density(mode.point + 2 * np.stack([basis.T, -basis.T]))
    min_drop, max_drop = _REGULAR_DROP_RANGE
    if mode.is_regular and np.all((drops > min_drop) & (drops < max_drop)):
        return mode
    # Wide finite differences mistake a kink for a smooth mode, but one that is far too narrow.
    is_regular = mode.is_regular and bool(drops.sum(axis=0).min() > _MIN_SMOOTH_LOG_DENSITY_DROP)
    mode = _maximize_mode_volume(target, replace(mode, is_regular=is_regular))
    if mode.is_regular:
        return mode
    for _ in range(_MAX_RESTARTS):
        maxima = maximize_newton(target, mode.point[None], mode.basis[None], max_iterations=_RESTART_ITERATIONS)
        if not maxima.log_densities[0] > mode.log_density + _MIN_RESTART_GAIN:
            break
        mode = _maximize_mode_volume(target, replace(mode, point=maxima.points[0], log_density=maxima.log_densities[0]))
    return mode


def _rotate_to_principal_axes(target: TargetDensity, basis: FloatArray) -> FloatArray:
    """Return the principal axes of the ellipsoid of `basis`, orthogonal in units of the initial scale of `target`."""
    return basis @ np.linalg.svd(np.nan_to_num(basis / target.initial_scale[:, None]))[2].T


def _maximize_mode_volume(target: TargetDensity, mode: DensityMode) -> DensityMode:
    """Measure the widths of `mode` on `target`, repeating along its principal axes while its volume clearly grows."""
    mode = _measure_mode_widths(target, mode)
    for _ in range(_MAX_RESTARTS):
        rotated = replace(mode, basis=_rotate_to_principal_axes(target, mode.basis), is_regular=False)
        candidate = _measure_mode_widths(target, rotated)
        if not candidate.log_mass > mode.log_mass + _MIN_LOG_VOLUME_GAIN:
            break
        mode = candidate
    return mode


def _measure_mode_widths(target: TargetDensity, mode: DensityMode) -> DensityMode:
    """Rescale each basis vector of `mode` to half the distance at which the log density of `target` has fallen by 2.

    The result is irregular if that distance differs greatly between the two sides.
    """
    directions = np.stack([mode.basis.T, -mode.basis.T])
    probes = mode.point + _WIDTH_SEARCH_RADII[:, None, None, None] * directions
    drops = mode.log_density - target.evaluate_log_density(probes)
    drops = np.maximum(np.concatenate([drops, np.full_like(drops[:1], np.inf)]), _MIN_MEASURED_DROP)
    outer_indices = np.maximum(1, (drops > _TWO_SD_LOG_DENSITY_DROP).argmax(axis=0))[None]
    inner_log_drops = np.log(np.take_along_axis(drops, outer_indices - 1, axis=0)[0])
    outer_log_drops = np.log(np.take_along_axis(drops, outer_indices, axis=0)[0])
    fractions = (np.log(_TWO_SD_LOG_DENSITY_DROP) - inner_log_drops) / (outer_log_drops - inner_log_drops)
    radii = _WIDTH_SEARCH_RADII[outer_indices[0] - 1] * _WIDTH_SEARCH_RATIO ** np.clip(np.nan_to_num(fractions), 0, 1)
    # The steeper side sets the width, unless the support ends there.
    max_radii = radii.max(axis=0)
    interior_radii = np.where(np.isfinite(outer_log_drops), radii, np.inf).min(axis=0)
    selected_radii = np.where(np.isfinite(interior_radii), interior_radii, max_radii)
    widths = np.maximum(selected_radii, max_radii / _MAX_WIDTH_RATIO) / 2
    is_asymmetric = np.any(max_radii > _MAX_REGULAR_ASYMMETRY * radii.min(axis=0))
    return replace(mode, basis=mode.basis * widths, is_regular=mode.is_regular and not is_asymmetric)
