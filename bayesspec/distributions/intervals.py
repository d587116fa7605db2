"""Credible intervals for a batch of distributions. Each is (lower, upper, mass), with both bounds included.

The public functions are named after the `method` values of the `interval` query, which looks them up by name. A region
is an array of shape ``(2, interval_count, *shape)``: lower and upper bounds, padded with NaN.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special as sc

from bayesspec.distributions.base import Distribution
from bayesspec.distributions.generic import mode_finding, multimodal_hpd
from bayesspec.distributions.generic.quantile_search import FULL_PRECISION_RTOL, PROBABILITY_TIE_RTOL
from bayesspec.distributions.generic.unimodal_hpd import (
    compute_interval_from_lower_tail,
    compute_mass_outside,
    find_equal_density_interval,
    find_unimodal_hpd,
    solve_where,
)
from bayesspec.distributions.wrappers import broadcast_tables
from bayesspec.numerics.array_types import FloatArray, FloatLike
from bayesspec.numerics.root_finding import find_root, take_first_axis, to_leading_axis
from bayesspec.numerics.special import ignore_float_errors

CredibleInterval = tuple[FloatArray, FloatArray, FloatArray]

# Enumeration is exact for any discrete distribution, but with more values a search is cheaper for a unimodal one.
_SMALL_TABLE_ROW_COUNT = 256
_MAX_TABLE_SIZE = 2_000_000  # Values over the whole batch, which bounds memory.

_INTEGER_MARGIN = 1e-9  # Added to a half-width so that rounding cannot exclude the integer at its end.
_LOG_MASS_FTOL = 1e-7  # Error in the log excluded mass from which one more Newton step suffices.
_RANK_STEP_DIVISOR = 10  # The search over integers starts with steps of the scale divided by this.
_UNLISTED_TAIL_FRACTION = 1e-5  # Of the excluded mass. Values further into the tails are not enumerated.
_ATOM_MASS_ATOL = 1e-9  # Atoms whose total is this close to 1 are the whole distribution.
_INTERVAL_MASS_ATOL = 1e-6  # A larger error in an interval's mass indicates a plateau.
_TAIL_GRID_SIZE = 65  # Lower tail probabilities tried for the shortest interval (empirical).
_GRID_WIDTH_RTOL = 1e-9  # Widths this close on that grid are tied, and the first is chosen.
_REFINED_WIDTH_RTOL = 1e-13  # A refined interval is preferred unless it is wider beyond this rounding error.
_MIN_CONTINUOUS_MASS = 1e-12  # A smaller remainder beside the atoms is rounding error.


def _broadcast_probability(distribution: Distribution, probability: ArrayLike) -> FloatArray:
    """Broadcast `probability` against `distribution`, with NaN where that is improper or it is outside (0, 1)."""
    return np.where(
        np.broadcast_to(distribution.proper, distribution.shape) & np.greater(probability, 0) & np.less(probability, 1),
        probability,
        np.nan,
    )


def _attach_mass(distribution: Distribution, probability: FloatArray, bounds: ArrayLike) -> CredibleInterval:
    """Return the two `bounds` and their mass: `probability`, or the exact mass if `distribution` has atoms.

    All are NaN where `probability` is.
    """
    lower, upper = np.where(probability == probability, bounds, np.nan) + 0.0
    mass = (
        1 - compute_mass_outside(distribution, lower, upper)
        if distribution.has_atoms
        else np.where(np.isnan(lower + upper), np.nan, probability)
    )
    return lower, upper, mass


@ignore_float_errors
def equal_tail(distribution: Distribution, probability: ArrayLike) -> CredibleInterval:
    """Return the interval of `distribution` that leaves (1 - `probability`) / 2 in each tail."""
    tail = (1 - np.asarray(probability, float)) / 2
    return _attach_mass(
        distribution,
        _broadcast_probability(distribution, probability),
        [distribution.quantile(tail), distribution.upper_quantile(tail)],
    )


@ignore_float_errors
def centered(distribution: Distribution, probability: FloatLike) -> CredibleInterval:
    """Return the shortest interval about the mean of `distribution`, symmetric, that contains `probability`.

    It is then clipped to the support.
    """
    probability = _broadcast_probability(distribution, probability)
    mean = distribution.mean()
    scale = distribution.rough()[1]

    def compute_log_excess(half_width: FloatArray) -> Any:
        mass_outside = compute_mass_outside(distribution, mean - half_width, mean + half_width)
        log_excess = np.log((1 - probability) * (1 + PROBABILITY_TIE_RTOL * distribution.has_atoms) / mass_outside)
        if distribution.has_atoms:
            return log_excess
        log_densities = mode_finding.evaluate_log_density(
            distribution, np.stack([mean - half_width, mean + half_width])
        )
        return log_excess, -log_excess * mass_outside / np.exp(log_densities).sum(axis=0)

    def compute_half_width(rank: FloatArray) -> FloatArray:
        """Return the distance from the mean to the integer of this `rank` in nearness, from 0, plus a margin."""
        nearest = np.abs(mean - np.round(mean))
        return rank // 2 + np.where(rank % 2, 1 - nearest, nearest) + _INTEGER_MARGIN + 2 * rounding_error

    start = np.where(np.isfinite(mean), -sc.ndtri((1 - probability) / 2) * scale, np.nan)
    rounding_error = FULL_PRECISION_RTOL * np.abs(mean)
    if distribution.discrete:
        rank = find_root(
            lambda rank: compute_log_excess(compute_half_width(rank)),
            0,
            np.inf,
            2 * start,
            1 + scale / _RANK_STEP_DIVISOR,
            is_integer=True,
        )
        half_width = compute_half_width(rank)
    else:
        half_width = find_root(
            compute_log_excess,
            0,
            np.inf,
            start,
            scale,
            atol=rounding_error,
            ftol=0 if distribution.has_atoms else _LOG_MASS_FTOL,
        )
    # An atom as far from the mean as the one that completes the probability is included too.
    half_width = half_width * (1 + PROBABILITY_TIE_RTOL) + 2 * rounding_error if distribution.has_atoms else half_width
    bounds = (
        [np.ceil(mean - half_width), np.floor(mean + half_width)]
        if distribution.discrete
        else [mean - half_width, mean + half_width]
    )
    return _attach_mass(distribution, probability, np.clip(bounds, *distribution.support()))


def _tabulate_atoms(distribution: Distribution, probability: FloatArray) -> tuple[FloatArray, FloatArray] | None:
    """Return the sorted values of `distribution` and their masses, if it has only atoms and few enough; else None.

    Integers far outside any interval that contains `probability` are omitted.
    """
    values = distribution.atoms() if distribution.has_atoms else np.empty(0)
    if distribution.discrete and not len(values) and not np.all(distribution.unimodal):
        tail = (1 - probability) * _UNLISTED_TAIL_FRACTION
        first = distribution.quantile(tail)
        row_count = np.nan_to_num(distribution.upper_quantile(tail) - first).max(initial=0) + 1
        should_enumerate = row_count <= _SMALL_TABLE_ROW_COUNT or (
            row_count * probability.size <= _MAX_TABLE_SIZE and multimodal_hpd.is_multimodal(distribution).any()
        )
        if should_enumerate:
            values = first + to_leading_axis(np.arange(row_count), probability.ndim)
    if not len(values):
        return None
    masses = np.nan_to_num(distribution.mass_at(values))
    if not distribution.discrete and np.any(masses.sum(axis=0) + 0 * probability < 1 - _ATOM_MASS_ATOL):
        return None
    return np.asarray(values), masses


def _pad_region(region: FloatArray, interval_count: int) -> FloatArray:
    """Pad `region` with NaN to `interval_count` intervals."""
    return np.concatenate([region, np.full((2, interval_count - region.shape[1], *region.shape[2:]), np.nan)], axis=1)


def _find_region_by_modality(
    distribution: Distribution,
    probability: FloatArray,
    solve_multimodal: Callable[[Distribution, FloatArray], FloatArray],
) -> FloatArray:
    """Return a region of `distribution` that contains `probability`.

    It is the HPD interval where the density is unimodal, and the result of `solve_multimodal` elsewhere.
    """
    needs_general_solver = np.asarray((probability == probability) & np.logical_not(distribution.unimodal))
    if needs_general_solver.any():
        needs_general_solver &= (
            solve_where(
                distribution,
                needs_general_solver,
                lambda distribution, _: 1.0 * multimodal_hpd.is_multimodal(distribution),
                probability,
            )
            == 1
        )
    if needs_general_solver.all() and needs_general_solver.size:
        return solve_multimodal(distribution, probability)
    unimodal_region = solve_where(
        distribution,
        np.asarray(~needs_general_solver),
        lambda distribution, probability: find_unimodal_hpd(distribution, probability, distribution.mode()),
        probability,
    )[:, None]
    if not distribution.discrete and not np.all(distribution.unimodal):
        # A unimodal density may have a plateau, on which equal densities do not determine the bounds.
        needs_general_solver = needs_general_solver | (
            np.abs(1 - compute_mass_outside(distribution, *unimodal_region[:, 0]) - probability) > _INTERVAL_MASS_ATOL
        )
    if not needs_general_solver.any():
        return unimodal_region
    region = solve_where(distribution, needs_general_solver, solve_multimodal, probability)
    return np.where(needs_general_solver, region, _pad_region(unimodal_region, region.shape[1]))


def _search_shortest_interval(distribution: Distribution, probability: FloatArray) -> FloatArray:
    """Return the shortest interval of any `distribution` for `probability`, as a region of one interval.

    The best of a grid of lower tail probabilities is refined between its neighbors.
    """
    tails = (1 - probability) * to_leading_axis(np.linspace(0, 1, _TAIL_GRID_SIZE), probability.ndim)
    lower, upper = compute_interval_from_lower_tail(distribution, probability, tails)
    widths = np.nan_to_num(upper - lower, nan=np.inf)
    best_index = (widths <= widths.min(axis=0) * (1 + _GRID_WIDTH_RTOL)).argmax(axis=0)
    coarse = compute_interval_from_lower_tail(distribution, probability, take_first_axis(tails, best_index))
    min_tail = take_first_axis(tails, best_index - 1)
    max_tail = take_first_axis(tails, best_index + 1)
    refined = find_equal_density_interval(distribution, probability, min_tail, max_tail)
    is_improved = refined[1] - refined[0] <= (coarse[1] - coarse[0]) * (1 + _REFINED_WIDTH_RTOL)
    return np.where(is_improved, refined, coarse)[:, None]


@ignore_float_errors
def shortest(distribution: Distribution, probability: FloatLike) -> CredibleInterval:
    """Return the shortest single interval of `distribution` that contains `probability`; the central one if flat."""
    probability = _broadcast_probability(distribution, probability)
    if table := _tabulate_atoms(distribution, probability):
        return _attach_mass(distribution, probability, multimodal_hpd.find_shortest_atom_run(*table, probability))
    if distribution.has_atoms and not distribution.discrete:
        region = _search_shortest_interval(distribution, probability)
    else:
        region = _find_region_by_modality(distribution, probability, _search_shortest_interval)
    return _attach_mass(distribution, probability, region[:, 0])


class _ContinuousComponent(Distribution):
    """The distribution `full_distribution` conditioned on not taking any of its `atoms`, which have `masses`."""

    name = None

    def __init__(self, full_distribution: Distribution, atoms: FloatArray, masses: FloatArray) -> None:
        """Remove `atoms`, with their `masses`, from `full_distribution`, and compute the mass that remains."""
        self._full_distribution = full_distribution
        self._atoms = atoms
        self._atom_masses = masses
        self.shape = full_distribution.shape
        self.continuous_mass = 1 - masses.sum(axis=0)
        self.proper = self.continuous_mass > _MIN_CONTINUOUS_MASS

    def support(self) -> tuple[FloatArray, FloatArray]:
        """Return the lower and upper bound of the support of the distribution without its atoms."""
        return self._full_distribution.support()

    def log_density(self, x: Any) -> FloatArray:
        """Return the log density of the distribution without its atoms at `x`; -inf outside its support."""
        adjacent = np.nextafter(x, np.where(x < self.support()[1], np.inf, -np.inf))
        off_atoms = np.where(self._full_distribution.mass_at(x) > 0, adjacent, x)
        return self._full_distribution.log_density(off_atoms) - np.log(self.continuous_mass)

    def _subtract_atom_mass(self, tail: FloatArray, x: FloatArray, is_in_tail: np.ufunc) -> FloatArray:
        """Return the probability `tail` without the atoms for which ``is_in_tail(atom, x)``, renormalized."""
        atoms, masses = broadcast_tables([self._atoms, self._atom_masses], tail.shape)
        return np.clip((tail - (masses * is_in_tail(atoms, x)).sum(axis=0)) / self.continuous_mass, 0, 1)

    def cdf(self, x: Any) -> FloatArray:
        """Return P(X <= `x`) for the distribution without its atoms."""
        return self._subtract_atom_mass(self._full_distribution.cdf(x), x, np.less_equal)

    def sf(self, x: Any) -> FloatArray:
        """Return P(X > `x`) for the distribution without its atoms."""
        return self._subtract_atom_mass(self._full_distribution.sf(x), x, np.greater)

    def rough(self) -> tuple[FloatArray, FloatArray]:
        """Return a finite typical value and width of the distribution without its atoms, from which searches start."""
        return self._full_distribution.rough()

    def landmarks(self) -> tuple[FloatArray, FloatArray]:
        """Return the locations and widths of the density's features, which integration must resolve."""
        return self._full_distribution.landmarks()


def _find_hpd_with_atoms(distribution: Distribution, probability: FloatArray) -> FloatArray:
    """Return the HPD region for `probability` of a `distribution` with both atoms and a density.

    Atoms have infinite density, so they are selected first, and the continuous component supplies the remainder.
    """
    atoms = distribution.atoms()
    masses = np.nan_to_num(distribution.mass_at(atoms))
    continuous = _ContinuousComponent(distribution, atoms, masses)
    remaining_mass = probability - masses.sum(axis=0)
    lower, upper = _find_region_by_modality(
        continuous,
        np.where(remaining_mass > PROBABILITY_TIE_RTOL, remaining_mass / continuous.continuous_mass, np.nan),
        multimodal_hpd.find_hpd_by_threshold,
    )
    is_covered = ((atoms[:, None] >= lower) & (atoms[:, None] <= upper)).any(axis=1)
    isolated_atoms = np.where(multimodal_hpd.select_hpd_atoms(masses, probability) & ~is_covered, atoms, np.nan)
    merged_bounds = (np.sort(np.concatenate([bounds, isolated_atoms]), axis=0) for bounds in (lower, upper))
    return np.stack([multimodal_hpd.compress_padded(bounds == bounds, bounds) for bounds in merged_bounds])


@ignore_float_errors
def hpd(d: Distribution, level: ArrayLike) -> CredibleInterval:
    """Find the highest-density region, which consists of several intervals if the density is multimodal.

    Parameters
    ----------
    d
        A batch of distributions.
    level
        Probability that the region contains, in (0, 1). It broadcasts against ``d.shape``.

    Returns
    -------
    The intervals' lower bounds, upper bounds and masses, each of shape ``(interval_count, *d.shape)``, ordered from
    left to right and padded with NaN.
    """
    probability = _broadcast_probability(d, level)
    if table := _tabulate_atoms(d, probability):
        region = multimodal_hpd.find_hpd_atom_runs(*table, probability)
    elif d.has_atoms and not d.discrete:
        region = _find_hpd_with_atoms(d, probability)
    else:
        region = _find_region_by_modality(d, probability, multimodal_hpd.find_hpd_by_threshold)
    lower, upper, mass = _attach_mass(d, probability, region)
    is_single_interval = len(lower) == 1 and np.all(d.unimodal)
    return lower, upper, mass if is_single_interval else 1 - compute_mass_outside(d, lower, upper)
