"""Many draws from a log density alone, by inverting a table of each element's CDF.

Root finding costs thousands of density evaluations per draw, and a table 150. The table is evenly spaced in z, where t
= location + scale * sinh(z) is the value's unconstrained coordinate under a `SupportTransform`.
"""

from typing import TYPE_CHECKING

import numpy as np
from scipy import special as sc

from bayesspec.distributions.generic.mode_finding import evaluate_log_density
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.root_finding import search_sorted, take_first_axis, to_leading_axis
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.numerics.transforms import SupportTransform

if TYPE_CHECKING:
    from bayesspec.distributions.base import Distribution

# Values of z. The coarse grid estimates each element's location and scale for the fine one (sizes are empirical).
_COARSE_GRID = to_leading_axis(np.linspace(-4, 4, 33), 1)
_FINE_GRID = to_leading_axis(np.linspace(-3.8, 3.8, 121), 1)
_FINE_GRID_STEP = _FINE_GRID[1, 0] - _FINE_GRID[0, 0]
_ELEMENT_CHUNK_SIZE = 500  # Batch elements tabulated together, which bounds memory.
_MAX_TOTAL_MASS_ERROR = 1e-6
"""Limit on the difference of a table's total mass from 1. A kink, a narrow mode or a heavy tail exceeds it."""

_LINEAR_RANGE_WIDTHS = 10  # Scale of the arcsinh transform, in widths of the central 68% interval.
_MIN_LOG_DENSITY = -700  # Keeps differences of log densities finite.


def _build_support_transform(distribution: Distribution, quantiles: FloatArray) -> SupportTransform:
    """Return the transform of the support of `distribution`, given its 16%, 50% and 84% `quantiles`.

    On an unbounded support, it is nearly linear between them.
    """
    return SupportTransform(*distribution.support(), quantiles[1], _LINEAR_RANGE_WIDTHS * (quantiles[2] - quantiles[0]))


def _invert_cdf_table(
    distribution: Distribution, p: FloatArray, transform: SupportTransform, location: FloatArray, scale: FloatArray
) -> FloatArray:
    """Return the quantiles at `p` of a one-dimensional batch `distribution`; NaN where the table is inaccurate.

    `location` and `scale` are initial estimates in the unconstrained coordinate of `transform`, common to all elements.
    """

    def evaluate_log_density_in_z(z: FloatArray, location: FloatArray, scale: FloatArray) -> FloatArray:
        x, slope = transform.to_constrained(location + scale * np.sinh(z))
        return np.fmax(evaluate_log_density(distribution, x) + np.log(slope * scale * np.cosh(z)), _MIN_LOG_DENSITY)

    weights = sc.softmax(evaluate_log_density_in_z(_COARSE_GRID, location, scale), axis=0)
    t = location + scale * np.sinh(_COARSE_GRID)
    # From here on, each element has its own location and scale.
    location = (weights * t).sum(axis=0)
    scale = np.sqrt((weights * (t - location) ** 2).sum(axis=0))

    # Each cell is taken as exponential, and its mass is corrected for the curvature of the log density.
    log_densities = evaluate_log_density_in_z(_FINE_GRID, location, scale)
    increments = np.diff(log_densities, axis=0)
    curvatures = np.clip(np.gradient(increments, axis=0), -1, 1)
    masses = _FINE_GRID_STEP * np.exp(log_densities[:-1] - curvatures / 12) * sc.exprel(increments)
    cumulative_masses = np.cumsum(masses, axis=0)
    target_mass = p * cumulative_masses[-1]
    cell_index = search_sorted(cumulative_masses, target_mass)
    mass_fraction = 1 - (take_first_axis(cumulative_masses, cell_index) - target_mass) / take_first_axis(
        masses, cell_index
    )
    increment = take_first_axis(increments, cell_index)
    cell_fraction = np.where(increment == 0, mass_fraction, np.log1p(mass_fraction * np.expm1(increment)) / increment)
    z = _FINE_GRID[0] + _FINE_GRID_STEP * (cell_index + cell_fraction)
    x, _ = transform.to_constrained(location + scale * np.sinh(z))
    # The trapezoid rule is nearly exact for a smooth density that the table covers.
    total_mass = _FINE_GRID_STEP * np.exp(log_densities).sum(axis=0)
    return np.where(np.abs(total_mass - 1) < _MAX_TOTAL_MASS_ERROR, x, np.nan)


@ignore_float_errors
def compute_tabulated_quantiles(distribution: Distribution, p: FloatArray) -> FloatArray:
    """Return the quantiles at `p` of a continuous `distribution` with scalar parameters, to about 1e-5
    in probability.
    """
    shape = np.broadcast_shapes(p.shape, distribution.shape)
    flattened = distribution.map(lambda array: np.broadcast_to(array, shape).ravel())
    p = np.broadcast_to(p, shape).ravel()

    def select_elements(selection: FloatArray | slice) -> Distribution:
        return flattened.map(lambda array: array[selection])

    first_element = select_elements(slice(1))
    quantiles = first_element.quantile(to_leading_axis([0.16, 0.5, 0.84], 1))
    low, location, high = _build_support_transform(first_element, quantiles).to_unconstrained(quantiles)
    values = np.empty(len(p))
    for start in range(0, len(p), _ELEMENT_CHUNK_SIZE):
        chunk = slice(start, start + _ELEMENT_CHUNK_SIZE)
        chunk_distribution = select_elements(chunk)
        values[chunk] = _invert_cdf_table(
            chunk_distribution,
            p[chunk],
            _build_support_transform(chunk_distribution, quantiles),
            location,
            (high - low) / 2,
        )
    has_failed = ~np.isfinite(values)
    if has_failed.any():
        values[has_failed] = select_elements(has_failed).quantile(p[has_failed])
    return values.reshape(shape)
