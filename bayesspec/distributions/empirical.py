"""Distributions defined by weighted values: as atoms, or as draws of a continuous quantity."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bayesspec.distributions.base import SCALE_FLOOR, Distribution
from bayesspec.distributions.generic import mode_finding, quantile_search
from bayesspec.numerics.array_types import BoolArray, FloatArray, FloatLike, IndexArray
from bayesspec.numerics.root_finding import search_sorted, take_first_axis, to_leading_axis, unique_padded
from bayesspec.numerics.special import ignore_float_errors

_HISTOGRAM_BIN_COUNT = 1024  # A power of 2, for the FFT.

_HISTOGRAM_HALF_WIDTH = 20  # In rough scales.
_MODE_WIDTH_FACTOR = 3  # Converts the narrowest 20% interval to a bandwidth scale (empirical)...
_MAX_BANDWIDTH_REDUCTION = 20  # ...which is at most this many times below the rough scale.
_MIN_BIN_MASS = 1e-16  # The FFT's rounding error.
_DENSITY_BANDWIDTH_EXPONENT = 1 / 5  # The optimal rate for estimating a density...
_MODE_BANDWIDTH_EXPONENT = 1 / 7  # ...and for its derivative.
_KERNEL_ROUGHNESS = 0.28  # The integral of the squared Gaussian kernel, 1 / (2 sqrt(pi)).
_MIN_DIP_STANDARD_ERRORS = 7  # A local minimum is significant if it is this deep (empirical)...
_MIN_DIP_FRACTION = 0.01  # ...plus this fraction of the highest density.
_LANDMARK_PROBABILITIES = np.linspace(0.02, 0.98, 13)  # Quantiles 8% apart.


class EmpiricalDistribution(Distribution):
    """`values` of shape ``(value_count, row_count)``, with `weights` that broadcast to them and are normalized here.

    Values of weight 0 are ignored.
    """

    @ignore_float_errors
    def __init__(self, values: ArrayLike, weights: ArrayLike) -> None:
        """Store `values`, with `weights` normalized along axis 0. A NaN of positive weight invalidates its row."""
        values, weights = np.broadcast_arrays(np.asarray(values, float), np.asarray(weights, float))
        self.shape = values.shape[1:]
        self.values = {}
        self.valid = ((values == values) | (weights == 0)).all(axis=0) & (weights.sum(axis=0) > 0)
        self.weights = weights / np.where(self.valid, weights.sum(axis=0), np.nan)
        self.points = np.where(weights > 0, values, take_first_axis(values, weights.argmax(axis=0)))

    @cached_property
    def _sorted_points_and_weights(self) -> tuple[FloatArray, FloatArray]:
        """The points sorted along axis 0, and their weights."""
        order = np.argsort(self.points, axis=0)
        return np.take_along_axis(self.points, order, 0), np.take_along_axis(self.weights, order, 0)

    @cached_property
    def _cumulative_weights(self) -> tuple[FloatArray, FloatArray]:
        """The total weight of the k smallest points, and that of the others, for k from 0 to
        `value_count` on axis 0.
        """
        weights = self._sorted_points_and_weights[1]
        zeros = 0 * weights[:1]
        below = np.concatenate([zeros, np.cumsum(weights, axis=0)])
        above = np.concatenate([np.cumsum(weights[::-1], axis=0)[::-1], zeros])
        return below / below[-1], above / above[0]

    @cached_property
    def _point_range(self) -> tuple[FloatArray, FloatArray]:
        """The smallest and the largest point."""
        return self.points.min(axis=0), self.points.max(axis=0)

    def _get_support_bounds(self) -> tuple[FloatLike, FloatLike]:
        """Return the lower and upper bound of the support of the weighted values."""
        return self._point_range

    def _compute_log_tail(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return log P(X > `x`) if `upper`, else log P(X <= x), for the weighted values."""
        return np.log(self.sf(x) if upper else self.cdf(x))

    def mean(self) -> FloatArray:
        """Return the mean of the weighted values."""
        return (self.weights * self.points).sum(axis=0)

    def variance(self) -> FloatArray:
        """Return the variance of the weighted values."""
        mean = self.mean()
        return np.where(np.isinf(mean), np.inf, (self.weights * (self.points - mean) ** 2).sum(axis=0))

    def rough(self) -> tuple[FloatArray, FloatArray]:
        """Return a finite typical value and width of the weighted values, from which searches start."""
        low, location, high = self.quantile(to_leading_axis([0.16, 0.5, 0.84], len(self.shape)))
        return location, np.maximum(np.where(high > low, (high - low) / 2, self.sd()), SCALE_FLOOR)

    def map(self, fn: Callable[[FloatArray], FloatArray]) -> Distribution:
        """Return a copy of the weighted values with `fn`, which indexes or reshapes batch axes, applied to it."""
        columns = fn(np.arange(self.shape[0]))
        return type(self)(self.points[:, columns], self.weights[:, columns])


class Finite(EmpiricalDistribution):
    """Atoms at arbitrary values. Equal values are one atom."""

    name = None
    has_atoms = True

    def __init__(self, values: ArrayLike, weights: ArrayLike) -> None:
        """Store atoms at `values` with `weights`. The distribution is discrete if every value is an integer."""
        super().__init__(values, weights)
        self.discrete = not np.any(self.points > np.floor(self.points))

    def _count_points_below(self, x: FloatArray, right: bool) -> IndexArray:
        """Count the points below `x`, including those equal to it if `right`."""
        return search_sorted(self._sorted_points_and_weights[0], x, right)

    def _sum_weights(self, start: IndexArray, stop: IndexArray) -> FloatArray:
        """Return the total weight of the sorted points from index `start` up to `stop`, exclusive, from the smaller
        tail.
        """
        below, above = self._cumulative_weights
        from_below = take_first_axis(below, stop) - take_first_axis(below, start)
        from_above = take_first_axis(above, start) - take_first_axis(above, stop)
        total = np.maximum(np.where(take_first_axis(below, start) < 0.5, from_below, from_above), 0)
        return np.where(stop == start + 1, take_first_axis(self._sorted_points_and_weights[1], start), total)

    def mass_at(self, x: Any) -> FloatArray:
        """Return P(X == `x`) for the finite distribution."""
        return np.where(
            x == x, self._sum_weights(self._count_points_below(x, False), self._count_points_below(x, True)), np.nan
        )

    def log_density(self, x: Any) -> FloatArray:
        """Return the log probability of the finite distribution at `x`; -inf outside its support."""
        return np.log(self.mass_at(x))

    def cdf(self, x: Any) -> FloatArray:
        """Return P(X <= `x`) for the finite distribution."""
        return np.where(x == x, take_first_axis(self._cumulative_weights[0], self._count_points_below(x, True)), np.nan)

    def sf(self, x: Any) -> FloatArray:
        """Return P(X > `x`) for the finite distribution."""
        return np.where(x == x, take_first_axis(self._cumulative_weights[1], self._count_points_below(x, True)), np.nan)

    def log_probability_between(self, a: Any, b: Any) -> FloatArray:
        """Return log P(`a` < X < `b`) for the finite distribution."""
        return np.where(
            (a == a) & (b == b),
            np.log(self._sum_weights(self._count_points_below(a, True), self._count_points_below(b, False))),
            np.nan,
        )

    def quantile(self, p: Any) -> FloatArray:
        """Return the smallest x with P(X <= x) >= `p` for the finite distribution."""
        index = search_sorted(self._cumulative_weights[0][1:], p * (1 - quantile_search.PROBABILITY_TIE_RTOL))
        return quantile_search.clip_quantiles_to_support(
            take_first_axis(self._sorted_points_and_weights[0], index), p, False, *self.support()
        )

    def upper_quantile(self, q: Any) -> FloatArray:
        """Return the smallest x with P(X > x) <= `q` for the finite distribution."""
        index = search_sorted(-self._cumulative_weights[1][1:], -q * (1 + quantile_search.PROBABILITY_TIE_RTOL))
        return quantile_search.clip_quantiles_to_support(
            take_first_axis(self._sorted_points_and_weights[0], index), q, True, *self.support()
        )

    def atoms(self) -> FloatArray:
        """Return the values of the finite distribution that have positive probability, ``(atom_count, *shape)``."""
        return unique_padded(self._sorted_points_and_weights[0])

    def mode(self) -> FloatArray:
        """Return the mode of the finite distribution."""
        atoms = self.atoms()
        return mode_finding.select_most_probable(atoms, self.mass_at(atoms))


def _interpolate_linear(x: FloatArray, known_x: FloatArray, known_y: FloatArray) -> FloatArray:
    """Interpolate `known_y` over the sorted `known_x`, both along axis 0, at `x`; constant beyond the ends."""
    right_index = search_sorted(known_x, x, right=True)
    left_x = take_first_axis(known_x, right_index - 1)
    right_x = take_first_axis(known_x, right_index)
    left_y = take_first_axis(known_y, right_index - 1)
    right_y = take_first_axis(known_y, right_index)
    fraction = np.where(right_x > left_x, (x - left_x) / (right_x - left_x), 0.0)
    y = np.where(fraction > 0, left_y + fraction * (right_y - left_y), left_y)
    return np.where(x == x, y, np.nan)


class _Histogram(NamedTuple):
    """Weighted draws in bins of equal width, which lie along axis 0."""

    edges: FloatArray
    masses: FloatArray
    bandwidth_scale: FloatArray
    effective_sample_size: FloatArray


class Sample(EmpiricalDistribution):
    """Weighted draws of a continuous quantity: interpolated quantiles, and a binned Gaussian kernel density."""

    name = None

    @cached_property
    def _cdf_at_points(self) -> FloatArray:
        """The CDF at each sorted point: the midpoint of its weight, rescaled to run from 0 to 1."""
        midpoints = self._cumulative_weights[0][:-1] + self._sorted_points_and_weights[1] / 2
        midpoints = np.maximum.accumulate(midpoints - midpoints[0], axis=0)
        return midpoints / np.maximum(midpoints[-1], SCALE_FLOOR)

    def cdf(self, x: Any) -> FloatArray:
        """Return P(X <= `x`) for the weighted sample."""
        return np.where(
            x >= self.support()[1], 1.0, _interpolate_linear(x, self._sorted_points_and_weights[0], self._cdf_at_points)
        )

    def sf(self, x: Any) -> FloatArray:
        """Return P(X > `x`) for the weighted sample."""
        return 1 - self.cdf(x)

    def log_probability_between(self, a: Any, b: Any) -> FloatArray:
        """Return log P(`a` < X < `b`) for the weighted sample."""
        return np.log(np.maximum(self.cdf(b) - self.cdf(a), 0))

    def quantile(self, p: Any) -> FloatArray:
        """Return the smallest x with P(X <= x) >= `p` for the weighted sample."""
        return quantile_search.clip_quantiles_to_support(
            _interpolate_linear(p, self._cdf_at_points, self._sorted_points_and_weights[0]), p, False, *self.support()
        )

    def upper_quantile(self, q: Any) -> FloatArray:
        """Return the smallest x with P(X > x) <= `q` for the weighted sample."""
        return self.quantile(1 - q)

    @cached_property
    @ignore_float_errors
    def _histogram(self) -> _Histogram:
        """The histogram from which the kernel density is computed."""
        location, scale = self.rough()
        support_lower, support_upper = self.support()
        first = np.maximum(support_lower, location - _HISTOGRAM_HALF_WIDTH * scale)
        last = np.minimum(support_upper, location + _HISTOGRAM_HALF_WIDTH * scale)
        edges = first + (last - first) * to_leading_axis(np.linspace(0, 1, _HISTOGRAM_BIN_COUNT + 1), len(self.shape))
        # In a multimodal sample, the narrowest 20% interval measures the width of one mode.
        quantiles = self.quantile(to_leading_axis(np.linspace(0, 1, 21), len(self.shape)))
        bandwidth_scale = np.clip(
            (quantiles[4:] - quantiles[:-4]).min(axis=0) * _MODE_WIDTH_FACTOR, scale / _MAX_BANDWIDTH_REDUCTION, scale
        )
        return _Histogram(edges, np.diff(self.cdf(edges), axis=0), bandwidth_scale, 1 / (self.weights**2).sum(axis=0))

    def _estimate_kernel_density(self, bandwidth_exponent: float) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the bin centers, the Gaussian kernel density there, and the bandwidth.

        The bandwidth shrinks as the effective sample size to the power `bandwidth_exponent`. The histogram is reflected
        at both ends, so that the density is not biased downward at a bound.
        """
        edges, masses, bandwidth_scale, sample_size = self._histogram
        bin_width = edges[1] - edges[0]
        bandwidth = bandwidth_scale * sample_size**-bandwidth_exponent
        angles = to_leading_axis(np.pi * np.arange(_HISTOGRAM_BIN_COUNT + 1) / _HISTOGRAM_BIN_COUNT, len(self.shape))
        spectrum = np.fft.rfft(np.concatenate([masses, masses[::-1]]), axis=0)
        kernel_spectrum = np.exp(-0.5 * (angles * bandwidth / bin_width) ** 2)
        smoothed_masses = np.fft.irfft(spectrum * kernel_spectrum, axis=0)[:_HISTOGRAM_BIN_COUNT]
        return edges[:-1] + bin_width / 2, np.maximum(smoothed_masses, _MIN_BIN_MASS) / bin_width, bandwidth

    @cached_property
    def _kernel_density(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The bin centers, density and bandwidth that `log_density` and `unimodal` use."""
        return self._estimate_kernel_density(_DENSITY_BANDWIDTH_EXPONENT)

    def log_density(self, x: Any) -> FloatArray:
        """Return the log kernel density at `x`; -inf outside the range of the draws."""
        bin_centers, density, _ = self._kernel_density
        support_lower, support_upper = self.support()
        edges = self._histogram.edges
        median = self._cached_median
        # Beyond the bins the draws are too sparse for a kernel, and the density is continued as an inverse square.
        nearest = np.clip(x, edges[0], edges[-1])
        log_decay = np.where(x == nearest, 0.0, 2 * np.log(np.abs((x - median) / (nearest - median))))
        return np.where(
            (x < support_lower) | (x > support_upper),
            -np.inf,
            np.log(_interpolate_linear(x, bin_centers, density)) - log_decay,
        )

    @cached_property
    def _cached_median(self) -> FloatArray:
        """The median, computed once."""
        return self.median()

    @property
    @ignore_float_errors
    def unimodal(self) -> BoolArray:
        """Where every local minimum of the kernel density is within its sampling error."""
        _, density, bandwidth = self._kernel_density
        envelope = mode_finding.compute_unimodal_envelope(density)
        standard_error = np.sqrt(_KERNEL_ROUGHNESS * envelope / (self._histogram.effective_sample_size * bandwidth))
        return ~(
            envelope - density > _MIN_DIP_STANDARD_ERRORS * standard_error + _MIN_DIP_FRACTION * density.max(axis=0)
        ).any(axis=0)

    def landmarks(self) -> tuple[FloatArray, FloatArray]:
        """Return the locations and widths of the density's features, which integration must resolve."""
        locations = self.quantile(to_leading_axis(_LANDMARK_PROBABILITIES, len(self.shape)))
        return locations, np.broadcast_to(self._histogram.bandwidth_scale, locations.shape)

    def mode(self) -> FloatArray:
        """Return the bin center of highest kernel density, or the extreme draw if that is the first or last bin."""
        # The mode is a root of the density's derivative, whose estimate needs a wider kernel.
        bin_centers, density, _ = self._estimate_kernel_density(_MODE_BANDWIDTH_EXPONENT)
        best_index = density.argmax(axis=0)
        support_lower, support_upper = self.support()
        mode = np.select(
            [support_lower == support_upper, best_index == 0, best_index == _HISTOGRAM_BIN_COUNT - 1],
            [support_lower, support_lower, support_upper],
            take_first_axis(bin_centers, best_index),
        )
        return np.where(self.valid, mode, np.nan)
