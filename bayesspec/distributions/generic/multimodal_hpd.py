"""Highest-density (HPD) regions that may consist of several intervals.

A region is an array of shape ``(2, interval_count, *shape)``: lower and upper bounds, padded with NaN.
"""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from bayesspec.distributions.generic import mode_finding
from bayesspec.distributions.generic.quantile_search import FULL_PRECISION_RTOL, PROBABILITY_TIE_RTOL
from bayesspec.distributions.generic.unimodal_hpd import LOG_PROBABILITY_TIE_ATOL, compute_mass_outside
from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray
from bayesspec.numerics.root_finding import find_root, search_sorted, take_first_axis, to_leading_axis

if TYPE_CHECKING:
    from bayesspec.distributions.base import Distribution

_MIN_LOG_DENSITY_DIP = 1e-9  # A smaller local minimum is rounding error.
_OUTERMOST_TAIL_FRACTION = 1e-7  # Of the excluded mass. The partition extends to this tail probability.
_MAX_EXCESS_MASS = 1e-7  # A region with more excess than this has a plateau at its threshold.
_STEP_OFFSET = 1e-12  # Relative distance from a jump at which the density is evaluated.
_PLATEAU_TILT = 1e-5  # Slope given to a plateau, in log density per scale.
_BOUND_FTOL = 1e-9  # In log density, for the bounds of an interval.
_THRESHOLD_ATOL = 1e-13  # In log density, for the threshold.
_MASS_FTOL = 1e-12  # In probability, for the region's mass.


def compress_padded(flags: BoolArray, values: FloatArray) -> FloatArray:
    """Return the `values` at which `flags` is true, in order along axis 0, padded with NaN to at least one row."""
    count = max(1, flags.sum(axis=0).max(initial=0))
    order = np.argsort(~flags, axis=0, kind="stable")[:count]
    return np.take_along_axis(np.where(flags, values, np.nan), order, axis=0)


def _find_run_boundaries(flags: BoolArray) -> tuple[BoolArray, BoolArray]:
    """Return masks of the first and of the last element of each run of true `flags` along axis 0."""
    padding = np.zeros_like(flags[:1])
    return flags & ~np.concatenate([padding, flags[:-1]]), flags & ~np.concatenate([flags[1:], padding])


def _find_flagged_rows(flags: BoolArray) -> tuple[IndexArray, BoolArray]:
    """Return the indices along axis 0 at which `flags` is true, padded with 0, and a mask that is false for padding."""
    row_indices = compress_padded(flags, to_leading_axis(np.arange(len(flags)), flags.ndim - 1))
    return np.nan_to_num(row_indices).astype(int), row_indices == row_indices


def is_multimodal(distribution: Distribution) -> BoolArray:
    """Return, for each element of `distribution`, whether its density has a local minimum on the search grid."""
    log_densities = distribution.search_grid[1]
    return np.asarray(
        (mode_finding.compute_unimodal_envelope(log_densities) - log_densities > _MIN_LOG_DENSITY_DIP).any(axis=0)
    )


def _build_monotone_partition(distribution: Distribution, probability: FloatArray) -> FloatArray:
    """Return sorted points between which the density of `distribution` is monotone.

    They are the search grid, the local extrema, and two quantiles far outside any region that contains `probability`.
    """
    points, log_densities = distribution.search_grid
    increments = np.diff(log_densities, axis=0)
    extrema = []
    for sign in (1.0, -1.0):
        is_extremum = (sign * increments[:-1] > 0) & ~(sign * increments[1:] > 0) & (points[2:] == points[2:])
        row_indices, is_present = _find_flagged_rows(is_extremum)
        left, start, right = mode_finding.get_bracketing_points(points, row_indices + 1)
        is_present &= np.isfinite(take_first_axis(log_densities, row_indices + 1)) & (probability == probability)
        extrema.append(
            mode_finding.find_local_extremum(distribution, left, np.where(is_present, start, np.nan), right, sign)
        )
    tail = (1 - probability) * _OUTERMOST_TAIL_FRACTION
    return np.sort(
        np.concatenate([points, *extrema, [distribution.quantile(tail), distribution.upper_quantile(tail)]]), axis=0
    )


def _compute_region_mass(distribution: Distribution, region: FloatArray) -> FloatArray:
    """Return the total probability under `distribution` of the disjoint intervals of `region`."""
    return np.nansum(1 - compute_mass_outside(distribution, *region), axis=0)


def find_hpd_by_threshold(distribution: Distribution, probability: FloatArray) -> FloatArray:
    """Return the HPD region of `distribution`: the set above the density threshold that contains `probability`."""
    points = _build_monotone_partition(distribution, probability)
    region = _find_superlevel_set(distribution, probability, points, np.zeros(distribution.shape))
    # A plateau crosses the threshold as a whole. A small slope includes it gradually, from the left.
    has_plateau = (_compute_region_mass(distribution, region) > probability + _MAX_EXCESS_MASS) & (
        not distribution.discrete
    )
    if not has_plateau.any():
        return region
    # Where two plateaus meet, the density may include both, so it is evaluated on either side of each point.
    support_lower, support_upper = distribution.support()
    scale = distribution.rough()[1]
    offset = _STEP_OFFSET * (scale + np.abs(points))
    offset_points = np.sort(
        np.clip(np.concatenate([points - offset, points + offset]), support_lower, support_upper), axis=0
    )
    return _find_superlevel_set(distribution, probability, offset_points, _PLATEAU_TILT * has_plateau / scale)


def _find_superlevel_set(
    distribution: Distribution, probability: FloatArray, points: FloatArray, tilt: FloatArray
) -> FloatArray:
    """Return the region of mass `probability` where the log density of `distribution` minus `tilt` * x is highest.

    The density must be monotone between the sorted `points`.
    """
    location, scale = distribution.rough()

    def evaluate_tilted_log_density(x: FloatArray) -> FloatArray:
        return mode_finding.evaluate_log_density(distribution, x) - tilt * np.nan_to_num(x - location)

    log_densities = evaluate_tilted_log_density(points)

    def find_region(negated_threshold: FloatArray) -> FloatArray:
        bounds = []
        for sign, flags in zip((1, -1), _find_run_boundaries(log_densities >= -negated_threshold), strict=True):
            row_indices, is_present = _find_flagged_rows(flags)
            inner = np.where(is_present, take_first_axis(points, row_indices), np.nan)
            outer = take_first_axis(points, row_indices - sign)
            outer = np.where(outer == outer, outer, inner)
            # An upper bound is found in -x, so that both bounds are the outermost points inside the region.
            root = find_root(
                partial(lambda sign, x: evaluate_tilted_log_density(sign * x) + negated_threshold, sign),
                sign * outer,
                sign * inner,
                rtol=FULL_PRECISION_RTOL,
                ftol=_BOUND_FTOL * (tilt == 0),
                is_integer=distribution.discrete,
            )
            bounds.append(np.where(outer == inner, inner, sign * root))
        return np.stack(bounds)

    def compute_excess_mass(negated_threshold: FloatArray) -> FloatArray:
        excess = _compute_region_mass(distribution, find_region(negated_threshold)) - probability * (
            1 - PROBABILITY_TIE_RTOL * distribution.discrete
        )
        return np.where(negated_threshold == negated_threshold, excess, np.nan)

    # This is near the threshold of a normal distribution's 95% interval.
    start = 2 + np.log(scale) + 0 * probability
    return find_region(
        find_root(compute_excess_mass, -np.inf, np.inf, start, 1.0, atol=_THRESHOLD_ATOL, ftol=_MASS_FTOL)
    )


def select_hpd_atoms(masses: FloatArray, probability: FloatArray) -> BoolArray:
    """Return the mask of atoms selected in decreasing order of `masses`, along axis 0, until they total `probability`.

    Among tied atoms, the earlier is selected first.
    """
    order = np.argsort(-masses, axis=0, kind="stable")
    sorted_masses = np.take_along_axis(masses, order, axis=0)
    previous_masses = np.concatenate([sorted_masses[:1], sorted_masses[:-1]])
    dense_ranks = np.cumsum(sorted_masses < previous_masses * (1 - LOG_PROBABILITY_TIE_ATOL), axis=0)
    order = np.take_along_axis(order, np.argsort(dense_ranks * len(masses) + order, axis=0), axis=0)
    sorted_masses = np.take_along_axis(masses, order, axis=0)
    preceding_mass = np.cumsum(sorted_masses, axis=0) - sorted_masses
    is_needed = (preceding_mass < probability * (1 - PROBABILITY_TIE_RTOL)) & (sorted_masses > 0)
    is_selected = np.zeros(masses.shape, bool)
    np.put_along_axis(is_selected, order, is_needed, axis=0)
    return is_selected


def find_hpd_atom_runs(values: FloatArray, masses: FloatArray, probability: FloatArray) -> FloatArray:
    """Return the HPD region for `probability` of atoms at sorted `values` with `masses`, as runs of adjacent atoms."""
    return np.stack(
        [compress_padded(flags, values) for flags in _find_run_boundaries(select_hpd_atoms(masses, probability))]
    )


def find_shortest_atom_run(values: FloatArray, masses: FloatArray, probability: FloatArray) -> FloatArray:
    """Return the bounds of the shortest interval that contains `probability`, for atoms at sorted `values`.

    `masses` are their probabilities. A tie goes to the most probable interval, and then to the first.
    """
    cumulative_masses = np.cumsum(masses, axis=0)
    preceding_masses = cumulative_masses - masses
    last_indices = search_sorted(cumulative_masses, preceding_masses + probability * (1 - PROBABILITY_TIE_RTOL))
    is_feasible = (last_indices < len(values)) & (masses > 0)
    widths = np.where(is_feasible, take_first_axis(values, last_indices) - values, np.inf)
    is_shortest = widths <= widths.min(axis=0) * (1 + PROBABILITY_TIE_RTOL)
    run_masses = np.where(is_shortest, take_first_axis(cumulative_masses, last_indices) - preceding_masses, 0.0)
    first_index = (run_masses >= run_masses.max(axis=0) * (1 - LOG_PROBABILITY_TIE_ATOL)).argmax(axis=0)
    last_index = take_first_axis(last_indices, first_index)
    return np.where(
        probability == probability, [take_first_axis(values, first_index), take_first_axis(values, last_index)], np.nan
    )
