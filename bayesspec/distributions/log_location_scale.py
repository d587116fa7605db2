"""Distributions whose logarithm is normal or Student's t."""

from functools import cached_property
from typing import ClassVar

import numpy as np

from bayesspec.distributions.analytic import AnalyticDistribution
from bayesspec.distributions.base import Distribution
from bayesspec.distributions.location_scale import Normal, StudentT, SymmetricDistribution
from bayesspec.distributions.parameters import POSITIVE, REAL, SD_PARAMETER, Parameter
from bayesspec.numerics.array_types import DrawSize, FloatArray, FloatLike
from bayesspec.numerics.special import recompute_where


class LogLocationScaleDistribution(AnalyticDistribution):
    """exp(Y), where Y has `_log_distribution_class` with the same parameters in the same order."""

    domain = POSITIVE
    _log_distribution_class: ClassVar[type[SymmetricDistribution]]

    @cached_property
    def _log_distribution(self) -> SymmetricDistribution:
        """The distribution of log X."""
        return self._log_distribution_class(*self.values.values())

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density of the exponentiated distribution at `x` in its support."""
        log_x = np.log(x)
        return recompute_where(self._log_distribution._log_density(log_x) - log_x, x == 0, lambda: np.asarray(-np.inf))

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for the exponentiated distribution."""
        return self._log_distribution._tail_probability(np.log(x), upper)

    def _log_tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return log P(X > `x`) if `upper`, else log P(X <= x), for the exponentiated distribution."""
        return self._log_distribution._log_tail_probability(np.log(x), upper)

    def _invert_tail(self, p: FloatArray, upper: bool) -> FloatArray:
        """Return the quantile of the exponentiated with probability `p` above it if `upper`, else below it."""
        return np.exp(self._log_distribution._invert_tail(p, upper))

    def _estimate_location_and_scale(self) -> tuple[FloatLike, FloatLike]:
        """Return a finite typical value and width of the exponentiated distribution, from which searches start."""
        loc, scale = self._log_distribution._estimate_location_and_scale()
        return np.exp(loc), np.exp(loc) * scale

    def _draw_values(self, rng: np.random.Generator, size: DrawSize) -> FloatArray:
        """Draw an array of shape `size` from the exponentiated distribution with `rng`."""
        return np.exp(self._log_distribution._draw_values(rng, size))

    def transform_affine(self, scale: FloatLike, shift: FloatLike) -> Distribution | None:
        """Return the exponentiated distribution of ``scale * X + shift``, or None if there is none."""
        if np.any(shift != 0) or np.any(scale <= 0):
            return None
        # Adding the zero `shift` broadcasts against its shape.
        transformed = self._log_distribution.transform_affine(1.0, np.log(scale + shift))
        return transformed and type(self)(*transformed.values.values())


class LogNormal(LogLocationScaleDistribution):
    """exp(Y) for Y ~ Normal(mu, sd)."""

    parameters = (Parameter("mu", REAL), SD_PARAMETER)
    _log_distribution_class = Normal

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the LogNormal distribution."""
        mu, sd = self.values.values()
        return np.exp(mu + sd**2 / 2), -np.expm1(-(sd**2)) * np.exp(2 * (mu + sd**2))

    def _compute_mode(self) -> FloatLike:
        """Return the mode of the LogNormal distribution."""
        return np.exp(self.values["mu"] - self.values["sd"] ** 2)


class LogStudentT(LogLocationScaleDistribution):
    """exp(Y) for Y ~ StudentT.

    The density has a pole of negligible mass at 0; `mode` is the interior maximum, if any.
    """

    parameters = StudentT.parameters
    _log_distribution_class = StudentT

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return infinity for the mean and the variance, which both diverge."""
        return np.inf, np.inf

    def _compute_mode(self) -> FloatLike:
        """Return the mode of the LogStudentT distribution."""
        # With u = log x - loc, the slope vanishes where u^2 + (df + 1) u + df scale^2 = 0.
        df, loc, scale = self.values.values()
        discriminant = 1 - 4 * df * (scale / (df + 1)) ** 2
        u = -2 * df / (df + 1) * scale**2 / (1 + np.sqrt(discriminant))
        return np.where(discriminant > 0, np.exp(loc + u), 0.0)
