"""A power of a gamma variable, such as a standard deviation whose precision is gamma."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from bayesspec.distributions.base import Distribution
from bayesspec.distributions.gamma_beta import Gamma, InverseGamma
from bayesspec.numerics.array_types import BoolArray, FloatArray, FloatLike
from bayesspec.numerics.special import log_rising_factorial

_LEGENDRE_NODES, _LEGENDRE_WEIGHTS = np.polynomial.legendre.leggauss(12)  # Ample for the smooth trigamma function.

_MIN_QUADRATURE_SHAPE_RATIO = 10  # Above this shape / |power|, a second difference of log-gammas cancels.


class GammaPower(Distribution):
    """The distribution of ``G ** power``, where G has the gamma distribution `base`."""

    name = None
    unimodal = True
    separable = True

    def __init__(self, base: Distribution, power: float) -> None:
        """Store the gamma distribution `base` and the exponent `power`."""
        self.base = base
        self.power = power
        self._gamma_shape = base.values["shape"]
        self._gamma_rate = base.values["rate"]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The batch shape, which is that of the gamma distribution `base`."""
        return self.base.shape

    @cached_property
    def valid(self) -> BoolArray:
        """Where the parameters of the gamma distribution `base` are valid."""
        return self.base.valid

    @cached_property
    def proper(self) -> BoolArray:
        """Where the gamma distribution `base`, and so its power, has a finite integral."""
        return self.base.proper

    def _get_support_bounds(self) -> tuple[FloatLike, FloatLike]:
        """Return the lower and upper bound of the support of the power of a gamma variable."""
        return 0.0, np.inf

    def _invert_power(self, x: FloatArray) -> FloatArray:
        """Return the value of the gamma variable whose power is `x`, with negative `x` treated as 0."""
        return np.abs(np.maximum(x, 0.0)) ** (1 / self.power)

    def log_density(self, x: Any) -> FloatArray:
        """Return the log density of the power of a gamma variable at `x`; -inf outside its support."""
        log_density = (
            self.base.log_density(self._invert_power(x)) + (1 / self.power - 1) * np.log(x) - np.log(abs(self.power))
        )
        return np.where((x <= 0) | (x == np.inf), -np.inf, log_density)

    def cdf(self, x: Any) -> FloatArray:
        """Return P(X <= `x`) for the power of a gamma variable."""
        return (self.base.cdf if self.power > 0 else self.base.sf)(self._invert_power(x))

    def sf(self, x: Any) -> FloatArray:
        """Return P(X > `x`) for the power of a gamma variable."""
        return (self.base.sf if self.power > 0 else self.base.cdf)(self._invert_power(x))

    def quantile(self, p: Any) -> FloatArray:
        """Return the smallest x with P(X <= x) >= `p` for the power of a gamma variable."""
        return (self.base.quantile if self.power > 0 else self.base.upper_quantile)(p) ** self.power

    def upper_quantile(self, q: Any) -> FloatArray:
        """Return the smallest x with P(X > x) <= `q` for the power of a gamma variable."""
        return (self.base.upper_quantile if self.power > 0 else self.base.quantile)(q) ** self.power

    def mean(self) -> FloatArray:
        """Return the mean of the power of a gamma variable."""
        finite_mean = np.exp(
            log_rising_factorial(self._gamma_shape, self.power) - self.power * np.log(self._gamma_rate)
        )
        return np.where(self._gamma_shape + self.power <= 0, np.inf, finite_mean)

    def variance(self) -> FloatArray:
        """Return the variance without cancellation at large shapes; inf if the second moment diverges."""
        from scipy.special import polygamma

        shape = self._gamma_shape
        power = self.power
        # log(E[X^2] / E[X]^2) is a second difference of log-gamma: for a large shape, the integral of its curvature.
        nodes = (_LEGENDRE_NODES + 1) / 2
        weights = _LEGENDRE_WEIGHTS / 2
        curvature = polygamma(1, shape[..., None] + power * nodes) + polygamma(
            1, shape[..., None] + power * (2 - nodes)
        )
        log_ratio = np.where(
            shape > _MIN_QUADRATURE_SHAPE_RATIO * abs(power),
            power * power * (curvature * nodes) @ weights,
            log_rising_factorial(shape + power, power) - log_rising_factorial(shape, power),
        )
        return np.where(shape + 2 * power <= 0, np.inf, self.mean() ** 2 * np.expm1(log_ratio))

    def mode(self) -> FloatArray:
        """Return the mode of the power of a gamma variable."""
        return (np.maximum(self._gamma_shape - self.power, 0.0) / self._gamma_rate) ** self.power

    def rough(self) -> tuple[FloatArray, FloatArray]:
        """Return a finite typical value and width of the power of a gamma variable, from which searches start."""
        location = (self._gamma_shape / self._gamma_rate) ** self.power
        return location, location * np.minimum(abs(self.power) / np.sqrt(self._gamma_shape), 1.0)

    def map(self, fn: Callable[[FloatArray], FloatArray]) -> Distribution:
        """Return a copy with `fn`, which indexes or reshapes batch axes, applied to it."""
        return GammaPower(self.base.map(fn), self.power)


def make_gamma_power(base: Distribution, power: float) -> Distribution:
    """Return the distribution of the gamma `base` to `power`: `base` for 1, `InverseGamma` for -1, else
    `GammaPower`.
    """
    if power == 1:
        return base
    return InverseGamma(*base.values.values()) if power == -1 else GammaPower(base, power)


def match_gamma_power(distribution: Distribution) -> tuple[Distribution, float] | None:
    """Return the gamma distribution and the power of it that `distribution` is, or None if it is no such power."""
    if isinstance(distribution, GammaPower):
        return distribution.base, distribution.power
    if isinstance(distribution, InverseGamma):
        return Gamma(*distribution.values.values()), -1.0
    return (distribution, 1.0) if isinstance(distribution, Gamma) else None
