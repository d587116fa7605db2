"""Choose the points at which to plot one distribution, and evaluate its density there."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtri

from bayesspec.distributions import Distribution
from bayesspec.numerics.array_types import FloatArray
from bayesspec.posterior.queries.estimands import reshape_points_for_batch
from bayesspec.results import DensityCurves

# These affect only the appearance of plots, and are all empirical.
_MAX_DISCRETE_POINTS = 400
_MAX_POINT_MASSES = 6  # A distribution with more is plotted as a histogram.
_MIN_CONTINUOUS_MASS = 1e-3  # So is one with less mass outside its point masses.
_RANGE_PROBABILITIES = np.array([2e-4, 0.05, 0.5, 0.95, 1 - 2e-4])
_MAX_TAIL_WIDTH = 2  # Length of each plotted tail, in widths of the central 90% interval.
_CDF_GRID = np.sinh(np.linspace(-7, 7, 43))  # In units of the approximate scale, about the approximate location.
_MIN_TAIL_PROBABILITY = 1e-9  # Keeps normal scores finite.
_CENTRAL_SCORE = 2  # The CDF grid must extend past this normal score on both sides...
_MIN_CENTRAL_POINTS = 5  # ...and have this many points within it.
_HISTOGRAM_EDGE_COUNT = 41
_HISTOGRAM_MARGIN = 1e-3  # Fraction of the range by which the outer edges are moved outward.


def _evaluate_at_points(
    method: Callable[[FloatArray], FloatArray], distribution: Distribution, x: FloatArray
) -> FloatArray:
    """Apply `method` of the single-element `distribution` to the points `x`, and return a 1-D array."""
    return method(reshape_points_for_batch(distribution, x)).ravel()


def compute_plot_densities(distribution: Distribution, x: FloatArray) -> FloatArray:
    """Return the density of `distribution` at the points `x`, or its probability mass if it is discrete.

    The result is NaN at a point mass of a continuous distribution.
    """
    if distribution.discrete:
        return _evaluate_at_points(distribution.mass_at, distribution, x)
    density = np.exp(_evaluate_at_points(distribution.log_density, distribution, x))
    if not distribution.has_atoms:
        return density
    # At a point mass, `log_density` is a log probability, which does not belong on the curve.
    return np.where(_evaluate_at_points(distribution.mass_at, distribution, x) > 0, np.nan, density)


def _approximate_range_quantiles(distribution: Distribution) -> FloatArray:
    """Return approximate quantiles of `distribution` at `_RANGE_PROBABILITIES`.

    Without a closed form, each step of a root search is an integral, so one CDF evaluation is interpolated if possible.
    """
    if not distribution.name and not distribution.has_atoms:
        location, scale = (value.item() for value in distribution.rough())
        lower, upper = (bound.item() for bound in distribution.support())
        x = np.unique(np.clip(location + scale * _CDF_GRID, lower, upper))
        cdf = np.maximum.accumulate(_evaluate_at_points(distribution.cdf, distribution, x))
        scores = ndtri(np.clip(cdf, _MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY))
        central_count = np.count_nonzero(np.abs(scores) < _CENTRAL_SCORE)
        if central_count >= _MIN_CENTRAL_POINTS and scores[0] < -_CENTRAL_SCORE and scores[-1] > _CENTRAL_SCORE:
            return np.interp(ndtri(_RANGE_PROBABILITIES), scores, x)
    return _evaluate_at_points(distribution.quantile, distribution, _RANGE_PROBABILITIES)


def _find_point_masses(distribution: Distribution) -> tuple[tuple[float, float], ...]:
    """Return ``(location, probability)`` of each atom of `distribution`, if they are few and it also has a density."""
    locations = np.unique(distribution.atoms()) if distribution.has_atoms else np.zeros(0)
    locations = locations[np.isfinite(locations)]
    if not 0 < len(locations) <= _MAX_POINT_MASSES:
        return ()
    masses = _evaluate_at_points(distribution.mass_at, distribution, locations)
    has_density = masses.sum() < 1 - _MIN_CONTINUOUS_MASS
    return tuple(zip(locations.tolist(), masses.tolist(), strict=True)) if has_density else ()


def _build_histogram_curve(distribution: Distribution, lower: float, upper: float) -> DensityCurves:
    """Return the probabilities of `distribution` in equal bins from `lower` to `upper`, as a discrete curve."""
    margins = (upper - lower or 1.0) * np.linspace(-_HISTOGRAM_MARGIN, _HISTOGRAM_MARGIN, _HISTOGRAM_EDGE_COUNT)
    edges = np.linspace(lower, upper, _HISTOGRAM_EDGE_COUNT) + margins
    probabilities = np.diff(_evaluate_at_points(distribution.cdf, distribution, edges))
    return DensityCurves((edges[1:] + edges[:-1]) / 2, probabilities, True)


def build_density_curve(distribution: Distribution, point_count: int, extension: float) -> DensityCurves | None:
    """Return the density of `distribution` over its central range, or None if that range is not finite.

    The range gets `point_count` points. As many again cover it extended by `extension` times its width on each side.
    """
    lower, quantile_5, median, quantile_95, upper = _approximate_range_quantiles(distribution)
    if quantile_95 > quantile_5:
        max_tail_length = _MAX_TAIL_WIDTH * (quantile_95 - quantile_5)
        lower = max(lower, quantile_5 - max_tail_length)
        upper = min(upper, quantile_95 + max_tail_length)
    width = upper - lower
    if not np.isfinite(width):
        return None
    support_lower, support_upper = (bound.item() for bound in distribution.support())
    extended_lower = max(support_lower, lower - extension * width)
    extended_upper = min(support_upper, upper + extension * width)
    if distribution.discrete:
        step = np.ceil((extended_upper - extended_lower + 1) / _MAX_DISCRETE_POINTS)
        x = np.arange(np.ceil(extended_lower), extended_upper + 1, step)
        return DensityCurves(x, compute_plot_densities(distribution, x), True)
    point_masses = _find_point_masses(distribution)
    if distribution.has_atoms and not point_masses:
        return _build_histogram_curve(distribution, lower, upper)
    # A skewed density has its mode on the shorter side of the median, where the uniform grid is too coarse.
    radius = min(median - lower, upper - median)
    grids = [
        np.linspace(lower, upper, point_count),
        np.linspace(median - radius, median + radius, point_count // 3),
        np.linspace(extended_lower, extended_upper, point_count if extension else 0),
    ]
    x = np.unique(np.concatenate(grids))
    density = compute_plot_densities(distribution, x)
    is_defined = ~np.isnan(density)
    return DensityCurves(x[is_defined], density[is_defined], point_masses=point_masses)
