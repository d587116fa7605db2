"""Distributions defined by a cumulative hazard H, whose survival function is exp(-H)."""

from typing import Any

import numpy as np
from scipy import special as sc

from bayesspec.distributions.analytic import mask_divergent_moment
from bayesspec.distributions.base import TAIL_UNDERFLOW_THRESHOLD, Distribution
from bayesspec.distributions.gamma_beta import Gamma
from bayesspec.distributions.location_scale import SCALE_PARAMETER, ScaleFamilyDistribution
from bayesspec.distributions.parameters import (
    NON_NEGATIVE,
    POSITIVE,
    RATE_PARAMETER,
    Parameter,
    ParameterValues,
    Spelling,
)
from bayesspec.numerics.array_types import BoolArray, FloatArray, FloatLike
from bayesspec.numerics.special import log1mexp, log_rising_factorial, multiply_log, recompute_where

_SHAPE_PARAMETER = Parameter("shape", POSITIVE)

_MAX_SERIES_STEP_RATIO = 0.02  # Below this |h| / x, four terms of the series have a relative error of 1e-14.
_ROUGH_HAZARDS = (0.2, 0.8, 1.8)  # Cumulative hazards near the median and one standard deviation either side.


def _compute_log_ratio(x: FloatArray, reference: FloatArray) -> FloatArray:
    """Return log(`x` / `reference`), accurately for a ratio near 1 and for one that overflows."""
    excess = (x - reference) / reference
    return recompute_where(
        np.log1p(excess), excess == np.inf, lambda x, reference: np.log(x) - np.log(reference), x, reference
    )


def _compute_log_gamma_second_difference(x: FloatArray | float, h: FloatArray) -> FloatArray:
    """Return log Gamma(`x` + 2 `h`) - 2 log Gamma(x + h) + log Gamma(x), by its Taylor series where that cancels."""

    def sum_series(x: FloatArray, h: FloatArray) -> FloatArray:
        return np.sum([sc.zeta(2 * k, x + h) * h ** (2 * k) / k for k in (1, 2, 3, 4)], axis=0)

    return recompute_where(
        log_rising_factorial(x + h, h) - log_rising_factorial(x, h),
        np.abs(h) < _MAX_SERIES_STEP_RATIO * x,
        sum_series,
        x,
        h,
    )


class SurvivalDistribution(ScaleFamilyDistribution):
    """A scale family whose subclass implements the cumulative hazard and its inverse."""

    def _cumulative_hazard(self, x: FloatArray) -> FloatArray:
        """Return -log P(X > `x`)."""
        raise NotImplementedError

    def _invert_cumulative_hazard(self, hazard: FloatArray) -> FloatArray:
        """Return the x whose cumulative hazard is `hazard`."""
        raise NotImplementedError

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for the lifetime distribution."""
        return np.exp(-self._cumulative_hazard(x)) if upper else -np.expm1(-self._cumulative_hazard(x))

    def _log_tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return log P(X > `x`) if `upper`, else log P(X <= x), for the lifetime distribution."""
        hazard = self._cumulative_hazard(x)
        if upper:
            return -hazard
        return self.recompute_where(
            log1mexp(-hazard),
            hazard < TAIL_UNDERFLOW_THRESHOLD,
            lambda distribution, x: distribution._compute_log_tail(x, False),
            x,
        )

    def _invert_tail(self, p: FloatArray, upper: bool) -> FloatArray:
        """Return the quantile of the lifetime distribution with probability `p` above it if `upper`, else below it."""
        return self._invert_cumulative_hazard(-np.log(p) if upper else -np.log1p(-p))

    def _estimate_location_and_scale(self) -> tuple[FloatLike, FloatLike]:
        """Return a finite typical value and width of the lifetime distribution, from which searches start."""
        lower, location, upper = (self._invert_cumulative_hazard(np.asarray(hazard)) for hazard in _ROUGH_HAZARDS)
        return location, (upper - lower) / 2


class Exponential(SurvivalDistribution):
    """Survival function exp(-rate x); improper if `rate` is 0."""

    parameters = (RATE_PARAMETER,)
    _scale_name_and_exponent = ("rate", -1)
    rate: FloatArray

    @staticmethod
    def get_sum_distribution(values: ParameterValues, draw_count: Any) -> tuple[type[Distribution], ParameterValues]:
        """Return `Gamma` and its parameters for the sum of `draw_count` draws with parameter `values`."""
        return Gamma, {"shape": draw_count, "rate": values["rate"]}

    def _is_normalizable(self) -> BoolArray | bool:
        """Return where `rate` is positive, so that the density has a finite integral."""
        return self.rate > 0

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density of the Exponential distribution at `x` in its support."""
        return np.where(self.rate > 0, np.log(self.rate), 0.0) - self.rate * x

    def _cumulative_hazard(self, x: FloatArray) -> FloatArray:
        """Return the cumulative hazard -log P(X > `x`) of the Exponential distribution."""
        return self.rate * x

    def _invert_cumulative_hazard(self, hazard: FloatArray) -> FloatArray:
        """Return the x at which the cumulative hazard of the Exponential distribution is `hazard`."""
        return hazard / self.rate

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the Exponential distribution."""
        return 1 / self.rate, self.rate**-2


class Weibull(SurvivalDistribution):
    """Survival function exp(-(x / scale)^shape)."""

    parameters = (
        _SHAPE_PARAMETER,
        Parameter(
            "scale",
            POSITIVE,
            named=True,
            spellings=(
                Spelling(
                    "rate",
                    lambda rate, others: rate ** (-1 / others["shape"]),
                    lambda scale, others: scale ** (0 - others["shape"]),
                ),
            ),
        ),
    )
    scale: FloatArray

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density of the Weibull distribution at `x` in its support."""
        shape = self.values["shape"]
        log_z = np.log(x) - np.log(self.scale)
        return np.log(shape / self.scale) + multiply_log(shape - 1, log_z) - np.exp(shape * log_z)

    def _cumulative_hazard(self, x: FloatArray) -> FloatArray:
        """Return the cumulative hazard -log P(X > `x`) of the Weibull distribution."""
        return (x / self.scale) ** self.values["shape"]

    def _invert_cumulative_hazard(self, hazard: FloatArray) -> FloatArray:
        """Return the x at which the cumulative hazard of the Weibull distribution is `hazard`."""
        return self.scale * hazard ** (1 / self.values["shape"])

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the Weibull distribution."""
        h = 1 / self.values["shape"]
        mean = self.scale * sc.gamma(1 + h)
        return mean, mean**2 * np.expm1(_compute_log_gamma_second_difference(1.0, h))

    def _compute_mode(self) -> FloatLike:
        """Return the mode of the Weibull distribution."""
        return self._invert_cumulative_hazard(np.maximum(1 - 1 / self.values["shape"], 0))


class Pareto(SurvivalDistribution):
    """Survival function (x / scale)^-shape for x >= scale; improper if `shape` or `scale` is 0."""

    parameters = (Parameter("shape", NON_NEGATIVE, named=True), Parameter("scale", NON_NEGATIVE, named=True))
    domain = POSITIVE
    scale: FloatArray

    @staticmethod
    def get_parameter_dependent_bounds(values: ParameterValues) -> tuple[Any, Any]:
        """Return the bounds of the support that depend on parameter `values`: `scale`, and no upper one."""
        return values["scale"], None

    def _is_normalizable(self) -> BoolArray | bool:
        """Return where `shape` and `scale` are both positive, so that the density has a finite integral."""
        return (self.values["shape"] > 0) & (self.scale > 0)

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density of the Pareto distribution at `x` in its support."""
        shape = self.values["shape"]
        log_density = np.log(shape) - np.log(x) - self._cumulative_hazard(x)
        return recompute_where(log_density, ~self._is_valid_and_proper, lambda a, x: -(a + 1) * np.log(x), shape, x)

    def _cumulative_hazard(self, x: FloatArray) -> FloatArray:
        """Return the cumulative hazard -log P(X > `x`) of the Pareto distribution."""
        return self.values["shape"] * _compute_log_ratio(x, self.scale)

    def _invert_cumulative_hazard(self, hazard: FloatArray) -> FloatArray:
        """Return the x at which the cumulative hazard of the Pareto distribution is `hazard`."""
        return self.scale * np.exp(hazard / self.values["shape"])

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the Pareto distribution."""
        excess, variance = Lomax(**self.values)._compute_moments()
        return self.scale + excess, variance


class Lomax(SurvivalDistribution):
    """Survival function (1 + x / scale)^-shape: a Pareto shifted to start at 0."""

    parameters = (Parameter("shape", POSITIVE, named=True), Parameter("scale", POSITIVE, named=True))
    scale: FloatArray

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density of the Lomax distribution at `x` in its support."""
        shape = self.values["shape"]
        return np.log(shape / self.scale) - (shape + 1) * np.log1p(x / self.scale)

    def _cumulative_hazard(self, x: FloatArray) -> FloatArray:
        """Return the cumulative hazard -log P(X > `x`) of the Lomax distribution."""
        return self.values["shape"] * np.log1p(x / self.scale)

    def _invert_cumulative_hazard(self, hazard: FloatArray) -> FloatArray:
        """Return the x at which the cumulative hazard of the Lomax distribution is `hazard`."""
        return self.scale * np.expm1(hazard / self.values["shape"])

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the Lomax distribution."""
        shape = self.values["shape"]
        mean = self.scale / (shape - 1)
        return mask_divergent_moment(shape, 1, mean), mask_divergent_moment(shape, 2, mean**2 * shape / (shape - 2))


class Burr(SurvivalDistribution):
    """Survival (1 + (x / scale)^power)^-shape: a Weibull whose rate has a gamma distribution."""

    parameters = (_SHAPE_PARAMETER, Parameter("power", POSITIVE), SCALE_PARAMETER)
    power: FloatArray
    scale: FloatArray

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density of the Burr distribution at `x` in its support."""
        shape = self.values["shape"]
        log_z = np.log(x) - np.log(self.scale)
        constant = np.log(shape * self.power / self.scale)
        return constant + multiply_log(self.power - 1, log_z) - (shape + 1) * np.logaddexp(0, self.power * log_z)

    def _cumulative_hazard(self, x: FloatArray) -> FloatArray:
        """Return the cumulative hazard -log P(X > `x`) of the Burr distribution."""
        return self.values["shape"] * np.logaddexp(0, self.power * np.log(x / self.scale))

    def _invert_cumulative_hazard(self, hazard: FloatArray) -> FloatArray:
        """Return the x at which the cumulative hazard of the Burr distribution is `hazard`."""
        t = hazard / self.values["shape"]
        return self.scale * np.exp((t + log1mexp(-t)) / self.power)

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the Burr distribution."""
        shape = self.values["shape"]
        h = 1 / self.power
        mean = self.scale * np.exp(sc.gammaln(1 + h) - log_rising_factorial(shape - h, h))
        variance = mean**2 * np.expm1(
            _compute_log_gamma_second_difference(1.0, h) + _compute_log_gamma_second_difference(shape, -h)
        )
        tail_index = shape * self.power
        return mask_divergent_moment(tail_index, 1, mean), mask_divergent_moment(tail_index, 2, variance)

    def _compute_mode(self) -> FloatLike:
        """Return the mode of the Burr distribution."""
        mode_power = np.maximum(self.power - 1, 0) / (self.values["shape"] * self.power + 1)
        return self.scale * mode_power ** (1 / self.power)


class LogLomax(SurvivalDistribution):
    """log(X / minimum) is Lomax: a Pareto whose shape has a gamma distribution."""

    parameters = (_SHAPE_PARAMETER, SCALE_PARAMETER, Parameter("minimum", POSITIVE))
    domain = POSITIVE
    _scale_name_and_exponent = ("minimum", 1)
    scale: FloatArray
    minimum: FloatArray

    @staticmethod
    def get_parameter_dependent_bounds(values: ParameterValues) -> tuple[Any, Any]:
        """Return the bounds of the support that depend on parameter `values`: `minimum`, and no upper one."""
        return values["minimum"], None

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density of the LogLomax distribution at `x` in its support."""
        shape = self.values["shape"]
        return np.log(shape / self.scale) - np.log(x) - self._cumulative_hazard(x) * (1 + 1 / shape)

    def _cumulative_hazard(self, x: FloatArray) -> FloatArray:
        """Return the cumulative hazard -log P(X > `x`) of the LogLomax distribution."""
        return self.values["shape"] * np.log1p(_compute_log_ratio(x, self.minimum) / self.scale)

    def _invert_cumulative_hazard(self, hazard: FloatArray) -> FloatArray:
        """Return the x at which the cumulative hazard of the LogLomax distribution is `hazard`."""
        return self.minimum * np.exp(self.scale * np.expm1(hazard / self.values["shape"]))

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return infinity for the mean and the variance, which both diverge."""
        return np.inf, np.inf


class ParetoUniform(SurvivalDistribution):
    """Uniform(0, theta) with theta ~ Pareto(shape, scale): flat up to the scale, and a power law beyond."""

    parameters = (_SHAPE_PARAMETER, SCALE_PARAMETER)
    scale: FloatArray

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density of the ParetoUniform distribution at `x` in its support."""
        shape = self.values["shape"]
        log_ratio = _compute_log_ratio(np.maximum(x, self.scale), self.scale)
        return -np.log1p(1 / shape) - np.log(self.scale) - (shape + 1) * log_ratio

    def _cumulative_hazard(self, x: FloatArray) -> FloatArray:
        """Return the cumulative hazard -log P(X > `x`) of the ParetoUniform distribution."""
        shape = self.values["shape"]
        uniform_hazard = -np.log1p(-x / self.scale * shape / (shape + 1))
        return np.where(x < self.scale, uniform_hazard, np.log1p(shape) + shape * _compute_log_ratio(x, self.scale))

    def _invert_cumulative_hazard(self, hazard: FloatArray) -> FloatArray:
        """Return the x at which the cumulative hazard of the ParetoUniform distribution is `hazard`."""
        shape = self.values["shape"]
        excess_hazard = hazard - np.log1p(shape)
        return self.scale * np.where(
            excess_hazard < 0, -np.expm1(-hazard) * (1 + 1 / shape), np.exp(excess_hazard / shape)
        )

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the ParetoUniform distribution."""
        mean, variance = Pareto(**self.values)._compute_moments()
        return mean / 2, variance / 3 + mean**2 / 12

    def _compute_mode(self) -> FloatLike:
        """Return NaN, since the density is constant at its maximum."""
        return np.nan
