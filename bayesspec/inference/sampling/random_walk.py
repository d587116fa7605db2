"""Random walks that are independent of a proposal, and so can find the mass that it misses."""

import numpy as np

from bayesspec.inference.optimization.metropolis import apply_metropolis_step
from bayesspec.inference.sampling.proposal import MixtureProposal
from bayesspec.inference.target_density import TargetDensity
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.log_weights import normalize_log_weights, resample_systematic

# All values are empirical.
_WALKER_COUNT = 250
_WALK_STEP_COUNT = 16
_NEIGHBOR_COUNT = 16
_EXTREME_DRAW_COUNT = 4
_UNCOVERED_LOG_WEIGHT_RATIO = 4.5
"""The log of a weight, relative to the mean one, that a run of ordinary length could miss."""
_MIN_REPAIR_LOG_WEIGHT_RATIO = 1.5
_MAX_UNCOVERED_POINTS = 40


def draw_differential_steps(
    archive: FloatArray, walker_count: int, favored_axes: list[int], rng: np.random.Generator
) -> FloatArray:
    """Draw `walker_count` symmetric steps with `rng`, each a multiple of the difference of two `archive` points.

    Most steps change one coordinate only, which is more often one of `favored_axes`.
    """
    dimension = archive.shape[1]
    first, second = archive[rng.integers(len(archive), size=(2, walker_count))]
    is_single_axis = rng.random((walker_count, 1)) < 0.6
    axes = rng.choice([*range(dimension), *(favored_axes * dimension)], (walker_count, 1))
    return (
        10 ** rng.uniform(-1.5, 0.5, (walker_count, 1))
        * np.where(is_single_axis, axes == np.arange(dimension), dimension**-0.5)
        * (first - second)
    )


def _find_nearest_neighbors(points: FloatArray, archive: FloatArray) -> FloatArray:
    """Return the rows of `archive` nearest to each of `points`, ``(point_count, _NEIGHBOR_COUNT, dimension)``."""
    location = archive.mean(axis=0)
    scale = archive.std(axis=0)
    point_scores = (points - location) / scale
    archive_scores = (archive - location) / scale
    return archive[
        np.argpartition(
            np.sum(archive_scores**2, axis=1) - 2 * point_scores @ archive_scores.T, _NEIGHBOR_COUNT, axis=1
        )[:, :_NEIGHBOR_COUNT]
    ]


def estimate_uncovered_mass(
    target: TargetDensity,
    proposal: MixtureProposal,
    draws: FloatArray,
    log_weights: FloatArray,
    log_integral: float,
    rng: np.random.Generator,
) -> tuple[float, FloatArray]:
    """Estimate the fraction of the mass of `target` that `proposal` almost never reaches, by walks with `rng`.

    Also returns the most undersampled points that the walks visited, in decreasing order of weight. `log_integral`
    is the log of the mean weight.

    Weights cannot reveal a region without draws. The walkers start from `draws`, mostly at the border of such a
    region, where `log_weights` are large or the draws end, and each represents proportionally less mass.
    """
    extreme_indices = np.argpartition(draws, [_EXTREME_DRAW_COUNT, -_EXTREME_DRAW_COUNT], axis=0)[
        np.r_[:_EXTREME_DRAW_COUNT, -_EXTREME_DRAW_COUNT:0]
    ]
    start_log_weights = np.logaddexp(
        normalize_log_weights(3 * np.minimum(log_weights, np.median(log_weights) + 2.5)),
        np.log(np.bincount(extreme_indices.ravel(), minlength=len(draws)) / extreme_indices.size / 2),
    )
    start_indices = resample_systematic(rng, start_log_weights, _WALKER_COUNT)
    walker_weights = np.exp(normalize_log_weights((log_weights - start_log_weights)[start_indices]))
    points = draws[start_indices]
    archive = draws[resample_systematic(rng, log_weights, 4 * _WALKER_COUNT)]
    log_densities = target.evaluate_log_density(points)
    uncovered_masses = []
    uncovered_points = points.copy()
    max_log_ratios = log_weights[start_indices] - log_integral
    neighbors = _find_nearest_neighbors(points, archive)
    walker_count, dimension = points.shape
    for _ in range(_WALK_STEP_COUNT):
        # Only the differences between nearby points lie along a thin, curved ridge.
        first, second = neighbors[np.arange(walker_count), rng.integers(_NEIGHBOR_COUNT, size=(2, walker_count))]
        local_steps = (first - second) * rng.uniform(0.3, 2.5, (walker_count, 1)) / np.sqrt(dimension)
        steps = np.where(
            rng.random((walker_count, 1)) < 0.4,
            local_steps,
            draw_differential_steps(archive, walker_count, proposal.conditioning_axes, rng),
        )
        apply_metropolis_step(target.evaluate_log_density, points, log_densities, steps, rng)
        log_ratios = log_densities - proposal.log_density(points) - log_integral
        uncovered_masses.append(walker_weights @ (log_ratios > _UNCOVERED_LOG_WEIGHT_RATIO))
        uncovered_points[log_ratios > max_log_ratios] = points[log_ratios > max_log_ratios]
        max_log_ratios = np.fmax(log_ratios, max_log_ratios)
    distinct_indices = np.unique(max_log_ratios, return_index=True)[1][::-1][:_MAX_UNCOVERED_POINTS]
    repair_indices = distinct_indices[max_log_ratios[distinct_indices] > _MIN_REPAIR_LOG_WEIGHT_RATIO]
    return float(np.mean(uncovered_masses[_WALK_STEP_COUNT // 2 :])), uncovered_points[repair_indices]
