"""Counts whose success probability is random or varies between trials. Their tail probabilities are sums."""

from functools import partial
from typing import Any

import numpy as np

from bayesspec.distributions.analytic import AnalyticDistribution, mask_divergent_moment
from bayesspec.distributions.discrete import Binomial, NegativeBinomial, compute_discrete_mode, draw_poisson
from bayesspec.distributions.generic import integration
from bayesspec.distributions.parameters import COUNT, POSITIVE, Parameter, ParameterValues
from bayesspec.numerics.array_types import BoolArray, DrawSize, FloatArray, FloatLike
from bayesspec.numerics.root_finding import to_leading_axis
from bayesspec.numerics.special import (
    SADDLE_POINT_DENSITY_THRESHOLD,
    log1mexp,
    log_beta,
    log_beta_density,
    log_binomial_pmf,
    recompute_where,
)

_MAX_TAIL_SUMMANDS = 2048  # A longer tail is cheaper to integrate (empirical).
_BETA_SHAPE_PARAMETERS = Parameter("alpha", POSITIVE), Parameter("beta", POSITIVE)

_SUMMAND_CHUNK_SIZE = 2**15  # Summands per evaluation, over the whole batch.
_INITIAL_BLOCK_SIZE = 32  # Summands per element in the first evaluation. Later blocks double the total.
_NEGLIGIBLE_SUMMAND_RATIO = 1e-18  # A summand this small relative to the sum ends a decreasing series.
_MAX_COMPLEMENT_LOG_TAIL = -1e-3  # The complement of a larger tail would lose over three digits.
_MAX_GENERATOR_POPULATION = 1e9  # The limit of NumPy's hypergeometric generator.


def _compute_log_beta_expectation(
    a: FloatArray, b: FloatArray, successes: FloatArray, failures: FloatArray
) -> FloatArray:
    """Return log B(`a` + `successes`, `b` + `failures`) - log B(a, b) - log B(successes + 1, failures + 1).

    This is the log expectation of the Beta(successes + 1, failures + 1) density under Beta(a, b). At large counts it is
    computed as likelihood * prior / posterior at the posterior mean, each in saddle-point form.
    """

    def compute_saddle_point(a: FloatArray, b: FloatArray, s: FloatArray, f: FloatArray) -> FloatArray:
        x = (a + s) / (a + b + s + f)
        y = (b + f) / (a + b + s + f)
        return (
            log_beta_density(s + 1, f + 1, x, y) + log_beta_density(a, b, x, y) - log_beta_density(a + s, b + f, x, y)
        )

    direct = log_beta(a + successes, b + failures) - log_beta(a, b) - log_beta(successes + 1, failures + 1)
    return recompute_where(
        direct,
        (a + successes > SADDLE_POINT_DENSITY_THRESHOLD) & (b + failures > SADDLE_POINT_DENSITY_THRESHOLD),
        compute_saddle_point,
        a,
        b,
        successes,
        failures,
    )


class CompoundDiscreteDistribution(AnalyticDistribution):
    """A subclass implements the ratio of successive probabilities, so that a short tail is a sum of
    running products.
    """

    domain = COUNT

    def _compute_pmf_ratio(self, k: FloatArray) -> FloatArray:
        """Return P(`k` + 1) / P(k)."""
        raise NotImplementedError

    def _sum_log_tail(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return log P(X > `x`) if `upper`, else log P(X <= x), by summation; NaN where that needs too
        many summands.
        """
        first = x + upper
        remaining_count = np.abs(self._get_support_bounds()[upper] - first) + np.zeros(self.shape)
        # The summands are relative to the probability of `first`.
        total = np.ones(remaining_count.shape)
        last_summand = np.ones(remaining_count.shape)
        summed_count = 0
        is_active = remaining_count > 0
        while is_active.any() and summed_count < _MAX_TAIL_SUMMANDS:
            block_size = np.clip(_SUMMAND_CHUNK_SIZE // remaining_count.size, 1, _INITIAL_BLOCK_SIZE + summed_count)
            offsets = summed_count + to_leading_axis(np.arange(block_size), remaining_count.ndim)
            ratios = (
                self._compute_pmf_ratio(first + offsets) if upper else 1 / self._compute_pmf_ratio(first - offsets - 1)
            )
            summands = last_summand * np.cumprod(np.where(offsets < remaining_count, ratios, 0.0), axis=0)
            total = total + summands.sum(axis=0)
            last_summand = summands[-1]
            summed_count += len(offsets)
            may_contribute = (last_summand > _NEGLIGIBLE_SUMMAND_RATIO * total) | np.logical_not(self.unimodal)
            is_active = (remaining_count > summed_count) & may_contribute
        return np.where(is_active, np.nan, np.log(total) + self._log_density(first))

    def _log_tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return log P(X > `x`) if `upper`, else log P(X <= x), by summation where short and otherwise
        by integration.
        """
        # Summands decrease away from the location, so the outer tail is summed and the inner one is its complement.
        location, scale = self._estimate_location_and_scale()
        is_above = x >= np.floor(location)
        is_short = (scale < _MAX_TAIL_SUMMANDS / 4) & self._is_valid_and_proper
        log_outer = self.recompute_where(
            np.nan, is_above & is_short, lambda distribution, x: distribution._sum_log_tail(x, True), x
        )
        log_outer = self.recompute_where(
            log_outer, ~is_above & is_short & (x == x), lambda distribution, x: distribution._sum_log_tail(x, False), x
        )
        log_inner = np.where(log_outer < _MAX_COMPLEMENT_LOG_TAIL, log1mexp(log_outer), np.nan)
        log_tail = np.where(is_above == upper, log_outer, log_inner)
        integrate_log_tail = partial(integration.integrate_log_tail, upper=upper)
        log_tail = self.recompute_where(log_tail, np.isnan(log_tail) & (x == x), integrate_log_tail, x)
        return np.minimum(log_tail, 0)

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for the count distribution."""
        return np.exp(self._log_tail_probability(x, upper))


class BetaBinomial(CompoundDiscreteDistribution):
    """Binomial(n, p) with p ~ Beta(alpha, beta)."""

    parameters = (Parameter("n", COUNT), *_BETA_SHAPE_PARAMETERS)
    n: FloatArray
    alpha: FloatArray
    beta: FloatArray

    @property
    def unimodal(self) -> BoolArray:
        """Where the probabilities are not U-shaped."""
        return (self.alpha >= 1) | (self.beta >= 1)

    @staticmethod
    def get_parameter_dependent_bounds(values: ParameterValues) -> tuple[Any, Any]:
        """Return the bounds of the support that depend on parameter `values`: no lower one, and `n`."""
        return None, values["n"]

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log probability of the BetaBinomial distribution at `x` in its support."""
        return _compute_log_beta_expectation(self.alpha, self.beta, x, self.n - x) - np.log1p(self.n)

    def _compute_pmf_ratio(self, k: FloatArray) -> FloatArray:
        """Return P(X = `k` + 1) / P(X = k) for the BetaBinomial distribution."""
        return (self.n - k) * (k + self.alpha) / ((k + 1) * (self.n - k - 1 + self.beta))

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the BetaBinomial distribution."""
        concentration = self.alpha + self.beta
        mean = self.n * self.alpha / concentration
        return mean, mean * (self.beta / concentration) * (concentration + self.n) / (concentration + 1)

    def _compute_mode(self) -> FloatLike:
        """Return the mode of the BetaBinomial distribution."""
        a = self.alpha
        b = self.beta
        interior_mode = np.minimum(compute_discrete_mode((self.n + 1) * (a - 1) / (a + b - 2)), self.n)
        return np.where(a + b > 2, interior_mode, np.where(a > b, self.n, 0.0))

    def _draw_values(self, rng: np.random.Generator, size: DrawSize) -> FloatArray:
        """Draw an array of shape `size` from the BetaBinomial distribution with `rng`."""
        return Binomial(self.n, rng.beta(self.alpha, self.beta, size))._draw_values(rng, size)


class BetaNegativeBinomial(CompoundDiscreteDistribution):
    """NegativeBinomial(r, p) with p ~ Beta(alpha, beta). Its tail falls as k^-alpha."""

    parameters = (NegativeBinomial.parameters[0], *_BETA_SHAPE_PARAMETERS)
    r: FloatArray
    alpha: FloatArray
    beta: FloatArray

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log probability of the BetaNegativeBinomial distribution at `x` in its support."""
        r = self.r
        return _compute_log_beta_expectation(self.alpha, self.beta, r, x) + np.log(r) - np.log(r + x) - np.log1p(r + x)

    def _compute_pmf_ratio(self, k: FloatArray) -> FloatArray:
        """Return P(X = `k` + 1) / P(X = k) for the BetaNegativeBinomial distribution."""
        return (k + self.r) * (k + self.beta) / ((k + 1) * (k + (self.r + self.alpha + self.beta)))

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the BetaNegativeBinomial distribution."""
        r = self.r
        a = self.alpha
        b = self.beta
        mean = r * b / (a - 1)
        variance = mean * (r + a - 1) / (a - 1) * (b + a - 1) / (a - 2)
        return mask_divergent_moment(a, 1, mean), mask_divergent_moment(a, 2, variance)

    def _estimate_location_and_scale(self) -> tuple[FloatLike, FloatLike]:
        """Return a finite typical value and width of the BetaNegativeBinomial, from which searches start."""
        r = self.r
        a = self.alpha
        b = self.beta
        return r * b / a, np.sqrt(r * b / a * (1 + r / a) * (1 + b / a) * np.minimum(a, 1))

    def _compute_mode(self) -> FloatLike:
        """Return the mode of the BetaNegativeBinomial distribution."""
        return np.where(self.r > 1, compute_discrete_mode((self.r - 1) * (self.beta - 1) / (self.alpha + 1)), 0.0)

    def _draw_values(self, rng: np.random.Generator, size: DrawSize) -> FloatArray:
        """Draw an array of shape `size` from the BetaNegativeBinomial distribution with `rng`."""
        r, a, b = (rng.standard_gamma(shape, size) for shape in self.values.values())
        return draw_poisson(rng, r * b / a, size)


class Hypergeometric(CompoundDiscreteDistribution):
    """The number of successes in `draws` without replacement from a `population` that contains `successes`."""

    parameters = tuple(Parameter(name, COUNT, named=True) for name in ("population", "successes", "draws"))
    population: FloatArray
    successes: FloatArray
    draws: FloatArray

    @staticmethod
    def get_parameter_dependent_bounds(values: ParameterValues) -> tuple[Any, Any]:
        """Return the fewest and the most successes that are possible for parameter `values`."""
        # max(0, d) = (d + |d|) / 2 and min(a, b) = (a + b - |a - b|) / 2, with |d| written as arithmetic.
        total = values["successes"] + values["draws"]
        excess = total - values["population"]
        difference = values["successes"] - values["draws"]
        return (excess + (excess**2) ** 0.5) / 2, (total - (difference**2) ** 0.5) / 2

    @staticmethod
    def get_parameter_constraints(values: ParameterValues) -> tuple[tuple[Any, str], ...]:
        """Return the conditions, with descriptions, that `successes` and `draws` in `values` fit the population."""
        return tuple(
            (values[name] <= values["population"], f"{name} no greater than population")
            for name in ("successes", "draws")
        )

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log probability of the Hypergeometric distribution at `x` in its support."""
        population = self.population
        successes = self.successes
        draws = self.draws
        p = draws / np.maximum(population, 1)
        return (
            log_binomial_pmf(x, successes, p)
            + log_binomial_pmf(draws - x, population - successes, p)
            - log_binomial_pmf(draws, population, p)
        )

    def _compute_pmf_ratio(self, k: FloatArray) -> FloatArray:
        """Return P(X = `k` + 1) / P(X = k) for the Hypergeometric distribution."""
        return (
            (self.successes - k)
            * (self.draws - k)
            / ((k + 1) * (k + (1 + self.population - self.successes - self.draws)))
        )

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the Hypergeometric distribution."""
        population = np.maximum(self.population, 1)
        mean = self.draws * self.successes / population
        return mean, mean * (population - self.successes) / population * (population - self.draws) / np.maximum(
            population - 1, 1
        )

    def _compute_mode(self) -> FloatLike:
        """Return the mode of the Hypergeometric distribution."""
        return compute_discrete_mode((self.draws + 1) * (self.successes + 1) / (self.population + 2))

    def _draw_values(self, rng: np.random.Generator, size: DrawSize) -> FloatArray:
        """Draw an array of shape `size` from the Hypergeometric distribution with `rng`."""
        if np.any(self.population >= _MAX_GENERATOR_POPULATION):
            return super()._draw_values(rng, size)
        population, successes, draws = (value.astype(np.int64) for value in self.values.values())
        return rng.hypergeometric(successes, population - successes, draws, size)
