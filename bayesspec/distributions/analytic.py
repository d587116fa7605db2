"""The base class of distributions with closed-form formulas, which handles bounds, invalid elements and
broadcasting.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesspec.distributions.base import DISCRETE_SCALE_FLOOR, SCALE_FLOOR, Distribution
from bayesspec.distributions.generic import integration, mode_finding, quantile_search
from bayesspec.numerics.array_types import BoolArray, DrawSize, FloatArray, FloatLike

_MAX_DIRECT_LOG_TAIL = -1e-5  # A log probability nearer to 0 is computed from the complementary tail.


class AnalyticDistribution(Distribution):
    """A subclass implements the private formulas, which may assume a proper element and a point in the support."""

    unimodal: Any = True
    separable = True
    quantile_ftol = 2e-5  # A third-order step from this error reaches about 1e-14.

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density at `x` in the support; the unnormalized one for an improper element."""
        raise NotImplementedError

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for `x` in the support."""
        return np.minimum(np.exp(integration.integrate_log_tail(self, x, upper)), 1)

    def _log_tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return log P(X > `x`) if `upper`, else log P(X <= x), accurately for probabilities near both 0 and 1."""
        result = Distribution._compute_log_tail(self, x, upper)
        return self.recompute_where(
            result,
            (result > _MAX_DIRECT_LOG_TAIL) & (x < np.inf),
            lambda distribution, x: np.log1p(-distribution.compute_tail_probability(x, not upper)),
            x,
        )

    def _invert_tail(self, p: FloatArray, upper: bool) -> FloatArray:
        """Return the point with probability `p` above it if `upper`, else at or below it."""
        return quantile_search.find_quantile(self, p, upper)

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance."""
        raise NotImplementedError

    def _compute_mode(self) -> FloatLike:
        """Return the mode; by default the lower bound of the support."""
        return self._get_support_bounds()[0]

    def _draw_values(self, rng: np.random.Generator, size: DrawSize) -> FloatArray:
        """Return random values of shape `size` from `rng`, assuming that all elements are valid and proper."""
        return Distribution.draw(self, rng, size)

    def _is_normalizable(self) -> BoolArray | bool:
        """Return where the density has a finite integral, given valid parameters."""
        return True

    @cached_property
    def _is_valid_and_proper(self) -> BoolArray:
        """`proper`, before broadcasting to the batch shape."""
        return self.valid & self._is_normalizable()

    @cached_property
    def proper(self) -> BoolArray:
        """Where each element of the batch is a valid distribution whose density integrates to 1."""
        return np.broadcast_to(self._is_valid_and_proper, self.shape)

    def _mask_and_broadcast(self, result: ArrayLike, is_defined: BoolArray) -> FloatArray:
        """Return `result` as floats broadcast against the batch shape, with NaN where `is_defined` is false."""
        result = np.asarray(result, float) if is_defined.all() else np.where(is_defined, result, np.nan)
        shape = np.broadcast_shapes(result.shape, self.shape)
        return result if result.shape == shape else np.broadcast_to(result, shape).copy()

    def log_density(self, x: Any) -> FloatArray:
        """Return `_log_density` at `x` in the support, -inf outside it, and NaN for invalid elements."""
        lower, upper = self._get_support_bounds()
        is_outside = np.isinf(x) | (x > np.floor(x)) if self.discrete else np.isinf(x)
        is_outside = is_outside | (x < lower) | (x > upper)
        result = self._log_density(x)
        return self._mask_and_broadcast(
            np.where(is_outside, -np.inf, result) if is_outside.any() else result, self.valid
        )

    def _evaluate_within_support(
        self, function: Callable[[FloatArray], FloatArray], x: FloatArray, value_below: float, value_above: float
    ) -> FloatArray:
        """Return ``function(x)`` inside the support, `value_below` below it and `value_above` from its
        upper bound on.
        """
        lower, upper = self._get_support_bounds()
        x = np.floor(x) if self.discrete else x
        is_below = (x < lower if self.has_atoms else x <= lower) | (x == -np.inf)
        is_above = x >= upper
        if is_below.any() or is_above.any():
            result = function(np.where(is_below | is_above, np.nan, x))
            result = np.where(is_below, value_below, np.where(is_above, value_above, result))
        else:
            result = function(x)
        return self._mask_and_broadcast(result, self._is_valid_and_proper)

    def compute_tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for any `x`."""
        return self._evaluate_within_support(lambda x: self._tail_probability(x, upper), x, upper, not upper)

    def cdf(self, x: Any) -> FloatArray:
        """Return P(X <= `x`) for the distribution."""
        return self.compute_tail_probability(x, False)

    def sf(self, x: Any) -> FloatArray:
        """Return P(X > `x`) for the distribution."""
        return self.compute_tail_probability(x, True)

    def log_cdf(self, x: Any) -> FloatArray:
        """Return log P(X <= `x`) for the distribution."""
        return self._evaluate_within_support(lambda x: self._log_tail_probability(x, False), x, -np.inf, 0.0)

    def log_sf(self, x: Any) -> FloatArray:
        """Return log P(X > `x`) for the distribution."""
        return self._evaluate_within_support(lambda x: self._log_tail_probability(x, True), x, 0.0, -np.inf)

    def _compute_quantile(self, p: FloatArray, upper: bool) -> FloatArray:
        """Return `upper_quantile` at `p` if `upper`, else `quantile`."""
        x = quantile_search.clip_quantiles_to_support(
            self._invert_tail(p, upper), p, upper, *self._get_support_bounds()
        )
        return self._mask_and_broadcast(x, self._is_valid_and_proper)

    def quantile(self, p: Any) -> FloatArray:
        """Return the smallest x with P(X <= x) >= `p` for the distribution."""
        return self._compute_quantile(p, False)

    def upper_quantile(self, q: Any) -> FloatArray:
        """Return the smallest x with P(X > x) <= `q` for the distribution."""
        return self._compute_quantile(q, True)

    def mean(self) -> FloatArray:
        """Return the mean of the distribution."""
        return self._mask_and_broadcast(self._compute_moments()[0], self._is_valid_and_proper)

    def variance(self) -> FloatArray:
        """Return the variance of the distribution."""
        return self._mask_and_broadcast(self._compute_moments()[1], self._is_valid_and_proper)

    def mode(self) -> FloatArray:
        """Return the mode of the distribution."""
        return self._mask_and_broadcast(self._compute_mode(), self._is_valid_and_proper)

    def draw(self, rng: np.random.Generator, size: DrawSize) -> FloatArray:
        """Return random values of shape `size` from `rng`, with NaN for invalid or improper elements."""
        is_usable = self._is_valid_and_proper
        # NumPy's generators reject a whole array for one invalid value, and 1 is valid for every parameter.
        sanitized = (
            self
            if is_usable.all()
            else type(self)(*(np.where(is_usable, array, 1.0) for array in self.values.values()))
        )
        return self._mask_and_broadcast(sanitized._draw_values(rng, size), is_usable)

    def _estimate_location_and_scale(self) -> tuple[FloatLike, FloatLike]:
        """Return the location and scale for `rough`; by default the mean and standard deviation."""
        mean, variance = self._compute_moments()
        return mean, np.sqrt(variance)

    def rough(self) -> tuple[FloatArray, FloatArray]:
        """Return `_estimate_location_and_scale`, or a grid search's result where that is not finite or is improper."""
        location, scale = (self._mask_and_broadcast(value, self.valid) for value in self._estimate_location_and_scale())
        needs_scan = self.valid & ~(self._is_valid_and_proper & np.isfinite(location + scale))
        if needs_scan.any():
            location = location.copy()
            scale = scale.copy()
            location[needs_scan], scale[needs_scan] = mode_finding.scan_location_and_scale(
                self.map(lambda array: array[needs_scan])
            )
        return location, np.maximum(scale, DISCRETE_SCALE_FLOOR if self.discrete else SCALE_FLOOR)


def mask_divergent_moment(tail_index: FloatLike, order: float, moment: FloatLike) -> FloatArray:
    """Return `moment` where `tail_index` exceeds the moment's `order`, and inf elsewhere."""
    return np.where(tail_index > order, moment, np.inf)
