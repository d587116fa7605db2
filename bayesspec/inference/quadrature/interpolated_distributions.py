"""The distribution of one grid coordinate, on the grid's lines and between them."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from bayesspec.distributions.base import Distribution
from bayesspec.inference.quadrature.log_density_interpolation import LogDensityInterpolant
from bayesspec.numerics.array_types import FloatArray, IndexArray


class _InterpolatedDistribution(Distribution):
    """A distribution whose tail probabilities are computed directly, so that their logs are derived from them."""

    name = None
    separable = True

    def log_cdf(self, x: FloatArray) -> FloatArray:
        """Return log P(X <= `x`) for the interpolated distribution."""
        return np.log(self.cdf(x))

    def log_sf(self, x: FloatArray) -> FloatArray:
        """Return log P(X > `x`) for the interpolated distribution."""
        return np.log(self.sf(x))


class GridLineDistribution(_InterpolatedDistribution):
    """A batch of distributions, each that of the coordinate along one line of a grid."""

    name = None

    def __init__(self, interpolant: LogDensityInterpolant, line_indices: IndexArray) -> None:
        """Select `line_indices` of `interpolant`. Their shape is the batch shape."""
        super().__init__()
        self.interpolant = interpolant
        self.line_indices = line_indices
        self.shape = line_indices.shape

    @classmethod
    def from_interpolant(cls, interpolant: LogDensityInterpolant) -> GridLineDistribution:
        """Return the distributions of all lines of `interpolant`, with batch shape ``(line_count, 1)``."""
        return cls(interpolant, np.arange(interpolant.line_count)[:, None])

    def support(self) -> tuple[FloatArray, FloatArray]:
        """Return the lower and upper bound of the support of the coordinate along each grid line."""
        return self.interpolant.support(self.line_indices)

    def log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density of the coordinate along each grid line at `x`; -inf outside its support."""
        return self.interpolant.log_density(self.line_indices, x)

    def cdf(self, x: FloatArray) -> FloatArray:
        """Return P(X <= `x`) for the coordinate along each grid line."""
        return self.interpolant.compute_tail_probability(self.line_indices, x, upper=False)

    def sf(self, x: FloatArray) -> FloatArray:
        """Return P(X > `x`) for the coordinate along each grid line."""
        return self.interpolant.compute_tail_probability(self.line_indices, x, upper=True)

    def quantile(self, p: FloatArray) -> FloatArray:
        """Return the smallest x with P(X <= x) >= `p` for the coordinate along each grid line."""
        return self.interpolant.quantile(self.line_indices, p, upper=False)

    def upper_quantile(self, q: FloatArray) -> FloatArray:
        """Return the smallest x with P(X > x) <= `q` for the coordinate along each grid line."""
        return self.interpolant.quantile(self.line_indices, q, upper=True)

    def rough(self) -> tuple[FloatArray, FloatArray]:
        """Return each line's approximate mean and standard deviation."""
        location, scale = self.interpolant.location_and_scale
        return location[self.line_indices], scale[self.line_indices]

    def map(self, fn: Callable[[FloatArray], FloatArray]) -> GridLineDistribution:
        """Return the distributions after `fn` has indexed or reshaped the batch."""
        return GridLineDistribution(self.interpolant, fn(self.line_indices))


class InterpolatedLineDistribution(_InterpolatedDistribution):
    """A distribution between grid lines: the polynomial interpolant of its neighbors, a mixture with signed weights.

    Its error is absolute, so it has no relative accuracy in the far tails.
    """

    name = None

    def __init__(self, interpolant: LogDensityInterpolant, line_indices: IndexArray, weights: FloatArray) -> None:
        """Mix `line_indices` of `interpolant` with `weights`. Both have shape ``(*batch_shape, STENCIL_SIZE)``."""
        super().__init__()
        self._neighbor_distributions = GridLineDistribution(interpolant, line_indices)
        self._interpolation_weights = weights
        self.shape = line_indices.shape[:-1]

    def support(self) -> tuple[FloatArray, FloatArray]:
        """Return the lower and upper bound of the support of the distribution between grid lines."""
        return self._neighbor_support

    @cached_property
    def _neighbor_support(self) -> tuple[FloatArray, FloatArray]:
        """The smallest interval that contains the supports of all neighboring lines."""
        lower, upper = self._neighbor_distributions.support()
        return lower.min(axis=-1), upper.max(axis=-1)

    def log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density of the distribution between grid lines at `x`; -inf outside its support."""
        return np.log(self._interpolate_values(np.exp(self._neighbor_distributions.log_density(x[..., None])), np.inf))

    def cdf(self, x: FloatArray) -> FloatArray:
        """Return P(X <= `x`) for the distribution between grid lines."""
        return self._interpolate_values(self._neighbor_distributions.cdf(x[..., None]), 1.0)

    def sf(self, x: FloatArray) -> FloatArray:
        """Return P(X > `x`) for the distribution between grid lines."""
        return self._interpolate_values(self._neighbor_distributions.sf(x[..., None]), 1.0)

    def rough(self) -> tuple[FloatArray, FloatArray]:
        """Return the approximate mean and standard deviation of the line with the largest weight."""
        nearest = self._interpolation_weights.argmax(axis=-1)[..., None]
        line_indices = np.take_along_axis(self._neighbor_distributions.line_indices, nearest, axis=-1)[..., 0]
        return GridLineDistribution(self._neighbor_distributions.interpolant, line_indices).rough()

    def map(self, fn: Callable[[FloatArray], FloatArray]) -> InterpolatedLineDistribution:
        """Return the distributions after `fn` has indexed or reshaped the batch."""
        neighbors = self._neighbor_distributions
        return InterpolatedLineDistribution(
            neighbors.interpolant, fn(neighbors.line_indices), fn(self._interpolation_weights)
        )

    def _interpolate_values(self, values: FloatArray, max_value: float) -> FloatArray:
        """Return the weighted sum of the neighbors' `values` over the last axis, clipped to [0, `max_value`]."""
        return np.clip(np.einsum("...k,...k->...", values, self._interpolation_weights), 0, max_value)
