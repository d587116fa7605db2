"""Distributions on the integers with closed-form tail probabilities."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special as sc

from bayesspec.distributions.analytic import AnalyticDistribution
from bayesspec.distributions.base import Distribution
from bayesspec.distributions.generic.quantile_search import PROBABILITY_TIE_RTOL
from bayesspec.distributions.location_scale import Uniform
from bayesspec.distributions.parameters import (
    BINARY,
    COUNT,
    INTEGER,
    NON_NEGATIVE,
    POSITIVE,
    POSITIVE_UNIT,
    UNIT,
    Parameter,
    ParameterValues,
)
from bayesspec.numerics.array_types import DrawSize, FloatArray, FloatLike
from bayesspec.numerics.special import (
    SADDLE_POINT_DENSITY_THRESHOLD,
    compute_beta_tail,
    compute_complementary_logs,
    compute_gamma_tail,
    log1mexp,
    log_beta_density,
    log_binomial_pmf,
    log_gamma_density,
    multiply_log,
    recompute_where,
)

_MODE_TIE_RTOL = 1e-14  # A threshold this close above an integer is that integer plus rounding error...
_MAX_MODE_TIE_ATOL = 1e-3  # ...up to this absolute distance.
_MAX_POISSON_DRAW_RATE = 1e14  # NumPy's Poisson generator loses accuracy above this.


def compute_discrete_mode(threshold: FloatLike) -> FloatArray:
    """Return the largest integer below `threshold`, and at least 0, allowing for rounding error.

    This is the mode of counts with P(k) >= P(k - 1) exactly for k <= `threshold`; in a tie, the smaller value.
    """
    return np.maximum(np.ceil(threshold - np.minimum(_MODE_TIE_RTOL * np.abs(threshold), _MAX_MODE_TIE_ATOL)) - 1, 0)


def draw_poisson(rng: np.random.Generator, rate: FloatArray, size: DrawSize) -> FloatArray:
    """Return Poisson(`rate`) draws of shape `size` from `rng`, using the normal limit at very large rates."""

    def draw_normal_limit(rate: FloatArray) -> FloatArray:
        return np.round(rate + np.sqrt(rate) * rng.standard_normal(rate.shape))

    is_moderate = rate < _MAX_POISSON_DRAW_RATE
    counts = rng.poisson(np.where(is_moderate, rate, 0), size)
    return recompute_where(counts, ~is_moderate, draw_normal_limit, rate)


class Binomial(AnalyticDistribution):
    """The number of successes in `n` independent trials with success probability `p`."""

    parameters = (Parameter("n", COUNT), Parameter("p", UNIT))
    domain = COUNT
    n: FloatArray
    p: FloatArray

    @staticmethod
    def get_parameter_dependent_bounds(values: ParameterValues) -> tuple[Any, Any]:
        """Return the bounds of the support that depend on parameter `values`: no lower one, and `n`."""
        return None, values["n"]

    @staticmethod
    def get_sum_distribution(values: ParameterValues, draw_count: Any) -> tuple[type[Distribution], ParameterValues]:
        """Return `Binomial` and its parameters for the sum of `draw_count` draws with parameter `values`."""
        return Binomial, {"n": values["n"] * draw_count, "p": values["p"]}

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log probability of the Binomial distribution at `x` in its support."""
        return log_binomial_pmf(x, self.n, self.p)

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for the Binomial distribution."""
        return compute_beta_tail(x + 1, self.n - x, self.p, 1 - self.p, not upper)

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the Binomial distribution."""
        return self.n * self.p, self.n * self.p * (1 - self.p)

    def _compute_mode(self) -> FloatLike:
        """Return the mode of the Binomial distribution."""
        return compute_discrete_mode((self.n + 1) * self.p)

    def _draw_values(self, rng: np.random.Generator, size: DrawSize) -> FloatArray:
        """Draw an array of shape `size` from the Binomial distribution with `rng`."""
        return rng.binomial(self.n.astype(np.int64), self.p, size)


class Bernoulli(AnalyticDistribution):
    """1 with probability `p`, and otherwise 0."""

    parameters = (Parameter("p", UNIT),)
    domain = BINARY
    p: FloatArray

    @staticmethod
    def get_sum_distribution(values: ParameterValues, draw_count: Any) -> tuple[type[Distribution], ParameterValues]:
        """Return `Binomial` and its parameters for the sum of `draw_count` draws with parameter `values`."""
        return Binomial, {"n": draw_count, "p": values["p"]}

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log probability of the Bernoulli distribution at `x` in its support."""
        return np.where(x == 1, np.log(self.p), np.log1p(-self.p)) + 0 * x

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for the Bernoulli distribution."""
        return (self.p if upper else 1 - self.p) + 0 * x

    def _invert_tail(self, p: FloatArray, upper: bool) -> FloatArray:
        """Return the quantile of the Bernoulli distribution with probability `p` above it if `upper`, else below it."""
        return 1.0 * (self.p > p * (1 + PROBABILITY_TIE_RTOL) if upper else 1 - self.p < p * (1 - PROBABILITY_TIE_RTOL))

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the Bernoulli distribution."""
        return self.p, self.p * (1 - self.p)

    def _compute_mode(self) -> FloatLike:
        """Return the mode of the Bernoulli distribution."""
        return self.p > 0.5


class Poisson(AnalyticDistribution):
    """The Poisson distribution with mean `rate`."""

    parameters = (Parameter("rate", NON_NEGATIVE),)
    domain = COUNT
    rate: FloatArray

    @staticmethod
    def get_sum_distribution(values: ParameterValues, draw_count: Any) -> tuple[type[Distribution], ParameterValues]:
        """Return `Poisson` and its parameters for the sum of `draw_count` draws with parameter `values`."""
        return Poisson, {"rate": values["rate"] * draw_count}

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log probability of the Poisson distribution at `x` in its support."""
        direct = multiply_log(x, np.log(self.rate)) - self.rate - sc.gammaln(x + 1)
        return recompute_where(direct, x > SADDLE_POINT_DENSITY_THRESHOLD, log_gamma_density, x + 1, self.rate)

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for the Poisson distribution."""
        return compute_gamma_tail(x + 1, self.rate, not upper)

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the Poisson distribution."""
        return self.rate, self.rate

    def _compute_mode(self) -> FloatLike:
        """Return the mode of the Poisson distribution."""
        return compute_discrete_mode(self.rate)

    def _draw_values(self, rng: np.random.Generator, size: DrawSize) -> FloatArray:
        """Draw an array of shape `size` from the Poisson distribution with `rng`."""
        return draw_poisson(rng, self.rate, size)


class ShiftedPoisson(AnalyticDistribution):
    """A Poisson(rate) count plus the integer `shift`."""

    parameters = (Parameter("rate", NON_NEGATIVE), Parameter("shift", INTEGER))
    domain = INTEGER
    rate: FloatArray
    shift: FloatArray

    @staticmethod
    def get_parameter_dependent_bounds(values: ParameterValues) -> tuple[Any, Any]:
        """Return the bounds of the support that depend on parameter `values`: `shift`, and no upper one."""
        return values["shift"], None

    @staticmethod
    def get_sum_distribution(values: ParameterValues, draw_count: Any) -> tuple[type[Distribution], ParameterValues]:
        """Return `ShiftedPoisson` and its parameters for the sum of `draw_count` draws with parameter `values`."""
        return ShiftedPoisson, {"rate": values["rate"] * draw_count, "shift": values["shift"] * draw_count}

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log probability of the ShiftedPoisson distribution at `x` in its support."""
        return Poisson(self.rate)._log_density(x - self.shift)

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for the ShiftedPoisson distribution."""
        return Poisson(self.rate)._tail_probability(x - self.shift, upper)

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the ShiftedPoisson distribution."""
        return self.rate + self.shift, self.rate

    def _compute_mode(self) -> FloatLike:
        """Return the mode of the ShiftedPoisson distribution."""
        return compute_discrete_mode(self.rate) + self.shift

    def _draw_values(self, rng: np.random.Generator, size: DrawSize) -> FloatArray:
        """Draw an array of shape `size` from the ShiftedPoisson distribution with `rng`."""
        return draw_poisson(rng, self.rate, size) + self.shift

    def transform_affine(self, scale: FloatLike, shift: FloatLike) -> Distribution | None:
        """Return the ShiftedPoisson distribution of ``scale * X + shift``, or None if there is none."""
        is_integer_shift = np.all(scale == 1) and np.all(INTEGER.contains_values(shift))
        return ShiftedPoisson(self.rate, self.shift + shift) if is_integer_shift else None


class NegativeBinomial(AnalyticDistribution):
    """The number of failures before success number `r`, which need not be an integer, with success probability `p`."""

    parameters = (Parameter("r", POSITIVE), Parameter("p", POSITIVE_UNIT))
    domain = COUNT
    r: ArrayLike
    p: FloatArray

    @classmethod
    def from_odds(cls, r: ArrayLike, odds: ArrayLike) -> NegativeBinomial:
        """Build the distribution from `r` and the failure `odds` (1 - p) / p, which stay accurate when p is near 1."""
        with np.errstate(all="ignore"):
            odds = np.asarray(odds, float)
            result = cls(r, 1 / (1 + odds))
            result._failure_probability = odds / (1 + odds)
        return result

    @cached_property
    def _failure_probability(self) -> FloatArray:
        """1 - p. `from_odds` overwrites it with a more accurate value."""
        return 1 - self.p

    def map(self, fn: Callable[[FloatArray], FloatArray]) -> Distribution:
        """Return a copy of the NegativeBinomial with `fn`, which indexes or reshapes batch axes, applied to it."""
        result: Any = super().map(fn)
        result._failure_probability = fn(np.broadcast_to(self._failure_probability, self.shape))
        return result

    @staticmethod
    def get_sum_distribution(values: ParameterValues, draw_count: Any) -> tuple[type[Distribution], ParameterValues]:
        """Return `NegativeBinomial` and its parameters for the sum of `draw_count` draws with parameter `values`."""
        return NegativeBinomial, {"r": values["r"] * draw_count, "p": values["p"]}

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log probability of the NegativeBinomial distribution at `x` in its support."""
        return (
            log_beta_density(self.r, x + 1, self.p, self._failure_probability)
            + compute_complementary_logs(self.p, self._failure_probability)[0]
            - np.log(self.r + x)
        )

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for the NegativeBinomial distribution."""
        return compute_beta_tail(self.r, x + 1, self.p, self._failure_probability, upper)

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the NegativeBinomial distribution."""
        mean = self.r * self._failure_probability / self.p
        return mean, mean / self.p

    def _compute_mode(self) -> FloatLike:
        """Return the mode of the NegativeBinomial distribution."""
        return compute_discrete_mode((self.r - 1) * self._failure_probability / self.p)

    def _draw_values(self, rng: np.random.Generator, size: DrawSize) -> FloatArray:
        """Draw an array of shape `size` from the NegativeBinomial distribution with `rng`."""
        odds = np.where(self._is_valid_and_proper, self._failure_probability / self.p, 0.0)
        return draw_poisson(rng, rng.standard_gamma(self.r, size) * odds, size)


class Geometric(AnalyticDistribution):
    """The number of failures before the first success, with success probability `p`."""

    parameters = (Parameter("p", POSITIVE_UNIT),)
    domain = COUNT
    p: FloatArray

    @staticmethod
    def get_sum_distribution(values: ParameterValues, draw_count: Any) -> tuple[type[Distribution], ParameterValues]:
        """Return `NegativeBinomial` and its parameters for the sum of `draw_count` draws with parameter `values`."""
        return NegativeBinomial, {"r": draw_count, "p": values["p"]}

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log probability of the Geometric distribution at `x` in its support."""
        return np.log(self.p) + multiply_log(x, np.log1p(-self.p))

    def _log_tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return log P(X > `x`) if `upper`, else log P(X <= x), for the Geometric distribution."""
        log_sf = (x + 1) * np.log1p(-self.p)
        return log_sf if upper else log1mexp(log_sf)

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for the Geometric distribution."""
        return np.exp(self._log_tail_probability(x, upper))

    def _invert_tail(self, p: FloatArray, upper: bool) -> FloatArray:
        """Return the quantile of the Geometric distribution with probability `p` above it if `upper`, else below it."""
        return compute_discrete_mode((np.log(p) if upper else np.log1p(-p)) / np.log1p(-self.p))

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the Geometric distribution."""
        mean = (1 - self.p) / self.p
        return mean, mean / self.p


class DiscreteUniform(AnalyticDistribution):
    """Equal probability for each integer from `lower` to `upper`, inclusive."""

    parameters = (Parameter("lower", INTEGER), Parameter("upper", INTEGER))
    domain = INTEGER
    lower: FloatArray
    upper: FloatArray

    get_parameter_dependent_bounds = staticmethod(Uniform.get_parameter_dependent_bounds)

    @staticmethod
    def get_parameter_constraints(values: ParameterValues) -> tuple[tuple[Any, str], ...]:
        """Return the condition, with its description, that `lower` in `values` is at most `upper`."""
        return ((values["lower"] <= values["upper"], "lower no greater than upper"),)

    @property
    def _value_count(self) -> FloatArray:
        """The number of integers in the support."""
        return self.upper - self.lower + 1

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log probability of the DiscreteUniform distribution at `x` in its support."""
        return 0 * x - np.log(self._value_count)

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for the DiscreteUniform distribution."""
        return (self.upper - x if upper else x - self.lower + 1) / self._value_count

    def _invert_tail(self, p: FloatArray, upper: bool) -> FloatArray:
        """Return the quantile of the DiscreteUniform with probability `p` above it if `upper`, else below it."""
        return self.lower + compute_discrete_mode((1 - p if upper else p) * self._value_count)

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the DiscreteUniform distribution."""
        return (self.lower + self.upper) / 2, (self._value_count**2 - 1) / 12
