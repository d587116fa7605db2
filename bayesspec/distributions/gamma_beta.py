"""The gamma and beta distributions, and those of a gamma's reciprocal and a beta's odds."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import special as sc

from bayesspec.distributions.analytic import AnalyticDistribution, mask_divergent_moment
from bayesspec.distributions.base import Distribution
from bayesspec.distributions.generic import quantile_search
from bayesspec.distributions.location_scale import SCALE_PARAMETER, ScaleFamilyDistribution
from bayesspec.distributions.parameters import NON_NEGATIVE, POSITIVE, RATE_PARAMETER, UNIT, Parameter, ParameterValues
from bayesspec.numerics.array_types import BoolArray, DrawSize, FloatArray, FloatLike
from bayesspec.numerics.special import (
    compute_beta_tail,
    compute_gamma_tail,
    log_beta,
    log_beta_density,
    log_gamma_density,
    multiply_log,
    recompute_where,
)

_SHAPE_PARAMETER = Parameter("shape", NON_NEGATIVE)

_MAX_SERIES_ARGUMENT = 1e-2  # The series' relative error in the step is about the fourth power of this.
_MAX_IMPROVING_SERIES_ARGUMENT = 0.5  # Above this, the series may be worse than its start.
_MAX_LOG_ODDS = 600  # Keeps a guess finite and positive.


def _guess_gamma_quantile(shape: FloatArray, p: FloatArray, upper: BoolArray) -> FloatArray:
    """Approximate the Gamma(`shape`, 1) point with probability `p` above it (where `upper`) or below it.

    This is the Wilson-Hilferty cube with the next term of its expansion, or SciPy's inverse where that is inaccurate.
    """
    z = np.where(upper, -1, 1) * sc.ndtri(p)
    t = 1 / (3 * np.sqrt(shape))
    cube = shape * (1 - t * t + z * t - z * (z * z - 3) * t**3 / 12) ** 3
    is_inaccurate = z * z + 1 > shape
    guess = recompute_where(cube, is_inaccurate & upper, sc.gammainccinv, shape, p)
    return recompute_where(guess, is_inaccurate & ~upper, sc.gammaincinv, shape, p)


def _guess_beta_quantile_log_odds(a: FloatArray, b: FloatArray, p: FloatArray, upper: BoolArray) -> FloatArray:
    """Approximate the log odds of the Beta(`a`, `b`) point with probability `p` above it (where `upper`) or below it.

    This is formula 26.5.22 of Abramowitz and Stegun, or SciPy's inverse for shapes below 1.
    """

    def invert_exactly(a: FloatArray, b: FloatArray, p: FloatArray, upper: BoolArray) -> FloatArray:
        return np.where(upper, -1, 1) * sc.logit(sc.betaincinv(np.where(upper, b, a), np.where(upper, a, b), p))

    z = np.where(upper, 1, -1) * sc.ndtri(p)
    r = 1 / (2 * a - 1)
    s = 1 / (2 * b - 1)
    square = (z * z - 3) / 6
    h = 2 / (r + s)
    w = z * np.sqrt(h + square) / h - (s - r) * (square + 5 / 6 - 2 / (3 * h))
    return recompute_where(np.log(a / b) - 2 * w, (a < 1) | (b < 1), invert_exactly, a, b, p, upper)


class _LogDensityDerivatives(NamedTuple):
    """The first three derivatives of a log density at a point."""

    first: FloatArray
    second: FloatArray
    third: FloatArray
    inverse_scale: FloatArray
    """Sum of the reciprocal distances to the density's singularities, which bounds how fast the derivatives change."""


def _compute_quantile_by_series(
    distribution: Gamma | Beta, p: FloatArray, from_above: bool, start: FloatArray | None = None
) -> FloatArray:
    """Return quantiles of `distribution` at `p`, an upper tail if `from_above`, by the inverse CDF's Taylor series.

    This fast path evaluates one tail probability, at `start` or by default at `guess_quantile`. Where that point is too
    far off, the result starts a second series step, and then the general search.
    """
    upper = (p > 0.5) != from_above
    smaller_tail = np.minimum(p, 1 - p)
    guess = distribution.guess_quantile(smaller_tail, upper) if start is None else start
    tail_error = distribution.compute_elementwise_tail(guess, upper) - smaller_tail
    u = np.where(upper, 1.0, -1.0) * tail_error * np.exp(-distribution._log_density(guess))  # The Newton step.
    first, second, third, inverse_scale = distribution.compute_log_density_derivatives(guess)
    square = first * first
    third_order = (2 * square - second) / 6
    fourth_order = first * (square / 4 - second * (7 / 24)) + third / 24
    x = guess + u * (1 - u * (first / 2 - u * (third_order - u * fourth_order)))
    series_argument = np.abs(u) * (np.abs(first) + np.sqrt(np.abs(second)) + inverse_scale)
    is_inaccurate = ~((series_argument < _MAX_SERIES_ARGUMENT) & np.isfinite(x)) & (smaller_tail > 0)
    next_start = np.where(series_argument < _MAX_IMPROVING_SERIES_ARGUMENT, x, guess)
    refine = _compute_quantile_by_series if start is None else quantile_search.find_quantile
    return distribution.recompute_where(
        x, is_inaccurate, lambda distribution, p, start: refine(distribution, p, from_above, start), p, next_start
    )


class Gamma(ScaleFamilyDistribution):
    """Density proportional to x^(shape - 1) exp(-rate x); improper if `shape` or `rate` is 0."""

    parameters = (_SHAPE_PARAMETER, RATE_PARAMETER)
    _scale_name_and_exponent = ("rate", -1)
    rate: FloatArray

    @staticmethod
    def get_sum_distribution(values: ParameterValues, draw_count: Any) -> tuple[type[Distribution], ParameterValues]:
        """Return `Gamma` and its parameters for the sum of `draw_count` draws with parameter `values`."""
        return Gamma, {"shape": values["shape"] * draw_count, "rate": values["rate"]}

    def _is_normalizable(self) -> BoolArray | bool:
        """Return where `shape` and `rate` are both positive, so that the density has a finite integral."""
        return (self.values["shape"] > 0) & (self.rate > 0)

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density of the Gamma distribution at `x` in its support."""
        shape, rate = self.values.values()
        log_density = log_gamma_density(shape, x, rate)
        return recompute_where(
            log_density, ~self._is_valid_and_proper, lambda a, b, x: sc.xlogy(a - 1, x) - b * x, shape, rate, x
        )

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for the Gamma distribution."""
        return compute_gamma_tail(self.values["shape"], x * self.rate, upper)

    def guess_quantile(self, p: FloatArray, upper: BoolArray) -> FloatArray:
        """Approximate the quantile with probability `p` above it (where `upper`) or below it, to start a search."""
        return _guess_gamma_quantile(self.values["shape"], p, upper) / self.rate

    def _invert_tail(self, p: FloatArray, upper: bool) -> FloatArray:
        """Return the quantile of the Gamma distribution with probability `p` above it if `upper`, else below it."""
        return _compute_quantile_by_series(self, p, upper)

    def compute_elementwise_tail(self, x: FloatArray, upper: BoolArray) -> FloatArray:
        """Return P(X > `x`) where `upper` is true, and P(X <= x) elsewhere."""
        shape, rate = self.values.values()
        upper_tail = recompute_where(np.nan, upper, lambda a, z: compute_gamma_tail(a, z, True), shape, x * rate)
        return recompute_where(upper_tail, ~upper, lambda a, z: compute_gamma_tail(a, z, False), shape, x * rate)

    def compute_log_density_derivatives(self, x: FloatArray) -> _LogDensityDerivatives:
        """Return the first three derivatives of the log density at `x`."""
        shape, rate = self.values.values()
        reciprocal = 1 / x
        power_slope = (shape - 1) * reciprocal
        third = 2 * power_slope * reciprocal * reciprocal
        return _LogDensityDerivatives(power_slope - rate, -power_slope * reciprocal, third, reciprocal)

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the Gamma distribution."""
        mean = self.values["shape"] / self.rate
        return mean, mean / self.rate

    def stein_kernel(self, x: FloatArray) -> tuple[FloatLike, FloatLike, FloatLike]:
        """Return t(`x`), t'(x) and t''/2 for the quadratic t with (t f)' = (mean - x) f, f being the density."""
        return x / self.rate, 1 / self.rate, 0.0

    def _compute_mode(self) -> FloatLike:
        """Return the mode of the Gamma distribution."""
        return np.maximum(self.values["shape"] - 1, 0) / self.rate

    def _draw_values(self, rng: np.random.Generator, size: DrawSize) -> FloatArray:
        """Draw an array of shape `size` from the Gamma distribution with `rng`."""
        return rng.standard_gamma(self.values["shape"], size) / self.rate


class InverseGamma(ScaleFamilyDistribution):
    """The reciprocal of a Gamma(shape, rate=scale) variable; improper if `shape` or `scale` is 0."""

    parameters = (_SHAPE_PARAMETER, Parameter("scale", NON_NEGATIVE))
    domain = POSITIVE
    scale: FloatArray

    def _is_normalizable(self) -> BoolArray | bool:
        """Return where `shape` and `scale` are both positive, so that the density has a finite integral."""
        return (self.values["shape"] > 0) & (self.scale > 0)

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density of the InverseGamma distribution at `x` in its support."""
        shape, scale = self.values.values()
        log_density = log_gamma_density(shape, 1 / x, scale) - 2 * np.log(x)
        log_density = recompute_where(
            log_density, ~self._is_valid_and_proper, lambda a, b, x: -(a + 1) * np.log(x) - b / x, shape, scale, x
        )
        return recompute_where(log_density, 1 / x == np.inf, lambda: np.asarray(-np.inf))

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for the InverseGamma distribution."""
        return compute_gamma_tail(self.values["shape"], self.scale / x, not upper)

    def guess_quantile(self, p: FloatArray, upper: BoolArray) -> FloatArray:
        """Approximate the quantile with probability `p` above it (where `upper`) or below it, to start a search."""
        return self.scale / _guess_gamma_quantile(self.values["shape"], p, ~upper)

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the InverseGamma distribution."""
        shape = self.values["shape"]
        mean = self.scale / (shape - 1)
        return mask_divergent_moment(shape, 1, mean), mask_divergent_moment(shape, 2, mean**2 / (shape - 2))

    def _estimate_location_and_scale(self) -> tuple[FloatLike, FloatLike]:
        """Return a finite typical value and width of the InverseGamma distribution, from which searches start."""
        location = self.scale / np.maximum(self.values["shape"] - 1, 1)
        return location, location / np.sqrt(np.maximum(self.values["shape"] - 2, 1))

    def _compute_mode(self) -> FloatLike:
        """Return the mode of the InverseGamma distribution."""
        return self.scale / (self.values["shape"] + 1)

    def _draw_values(self, rng: np.random.Generator, size: DrawSize) -> FloatArray:
        """Draw an array of shape `size` from the InverseGamma distribution with `rng`."""
        return self.scale / rng.standard_gamma(self.values["shape"], size)


class Beta(AnalyticDistribution):
    """Density proportional to x^(alpha - 1) (1 - x)^(beta - 1); improper if `alpha` or `beta` is 0."""

    parameters = (Parameter("alpha", NON_NEGATIVE), Parameter("beta", NON_NEGATIVE))
    domain = UNIT
    alpha: FloatArray
    beta: FloatArray

    @property
    def unimodal(self) -> BoolArray:
        """Where the density is not U-shaped."""
        return (self.alpha >= 1) | (self.beta >= 1)

    def _is_normalizable(self) -> BoolArray | bool:
        """Return where `alpha` and `beta` are both positive, so that the density has a finite integral."""
        return (self.alpha > 0) & (self.beta > 0)

    @cached_property
    def _log_normalizer(self) -> FloatArray:
        """log B(alpha, beta), or 0 for an improper element."""
        return np.where(self._is_valid_and_proper, log_beta(self.alpha, self.beta), 0.0)

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density of the Beta distribution at `x` in its support."""
        return log_beta_density(self.alpha, self.beta, x, log_normalizer=self._log_normalizer)

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for the Beta distribution."""
        return compute_beta_tail(self.alpha, self.beta, x, 1 - x, upper)

    def guess_quantile(self, p: FloatArray, upper: BoolArray) -> FloatArray:
        """Approximate the quantile with probability `p` above it (where `upper`) or below it, to start a search."""
        return 1 / (1 + np.exp(-_guess_beta_quantile_log_odds(self.alpha, self.beta, p, upper)))

    def _invert_tail(self, p: FloatArray, upper: bool) -> FloatArray:
        """Return the quantile of the Beta distribution with probability `p` above it if `upper`, else below it."""
        return _compute_quantile_by_series(self, p, upper)

    def compute_elementwise_tail(self, x: FloatArray, upper: BoolArray) -> FloatArray:
        """Return P(X > `x`) where `upper` is true, and P(X <= x) elsewhere."""
        a = self.alpha
        b = self.beta
        point = np.where(upper, 1 - x, x)
        complement = np.where(upper, x, 1 - x)
        return compute_beta_tail(np.where(upper, b, a), np.where(upper, a, b), point, complement, False)

    def compute_log_density_derivatives(self, x: FloatArray) -> _LogDensityDerivatives:
        """Return the first three derivatives of the log density at `x`."""
        lower_reciprocal = 1 / x
        upper_reciprocal = 1 / (1 - x)
        lower_slope = (self.alpha - 1) * lower_reciprocal
        upper_slope = (self.beta - 1) * upper_reciprocal
        lower_curvature = lower_slope * lower_reciprocal
        upper_curvature = upper_slope * upper_reciprocal
        return _LogDensityDerivatives(
            first=lower_slope - upper_slope,
            second=-lower_curvature - upper_curvature,
            third=2 * (lower_curvature * lower_reciprocal - upper_curvature * upper_reciprocal),
            inverse_scale=lower_reciprocal + upper_reciprocal,
        )

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the Beta distribution."""
        n = self.alpha + self.beta
        return self.alpha / n, (self.alpha / n) * (self.beta / n) / (n + 1)

    def stein_kernel(self, x: FloatArray) -> tuple[FloatLike, FloatLike, FloatLike]:
        """Return t(`x`), t'(x) and t''/2 for the quadratic t with (t f)' = (mean - x) f, f being the density."""
        n = self.alpha + self.beta
        return x * (1 - x) / n, (1 - 2 * x) / n, -1 / n

    def _compute_mode(self) -> FloatLike:
        """Return the mode; NaN for a flat or U-shaped density."""
        a = np.maximum(self.alpha - 1, 0)
        b = np.maximum(self.beta - 1, 0)
        # With neither shape above 1, a single shape below 1 still makes the density monotone.
        boundary_mode = np.where(self.unimodal & (self.alpha != self.beta), self.alpha > self.beta, np.nan)
        return np.where(a + b > 0, a / (a + b), boundary_mode)

    def _draw_values(self, rng: np.random.Generator, size: DrawSize) -> FloatArray:
        """Draw an array of shape `size` from the Beta distribution with `rng`."""
        return rng.beta(self.alpha, self.beta, size)

    def transform_affine(self, scale: FloatLike, shift: FloatLike) -> Beta | None:
        """Return the mirrored beta if `scale` is -1 and `shift` is 1, and otherwise None."""
        return Beta(self.values["beta"], self.values["alpha"]) if np.all((scale == -1) & (shift == 1)) else None


class BetaPrime(ScaleFamilyDistribution):
    """scale X / (1 - X) for X ~ Beta(alpha, beta): a Gamma(alpha) whose rate is Gamma(beta, rate=scale)."""

    parameters = (Parameter("alpha", POSITIVE), Parameter("beta", POSITIVE), SCALE_PARAMETER)
    alpha: FloatArray
    beta: FloatArray
    scale: FloatArray

    def _to_beta_fractions(self, x: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the value of the underlying beta variable that corresponds to `x`, and its complement."""
        return x / (x + self.scale), self.scale / (x + self.scale)

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density of the BetaPrime distribution at `x` in its support."""
        fraction, complement = self._to_beta_fractions(x)
        return (
            log_beta_density(self.alpha, self.beta, fraction, complement)
            + multiply_log(2, np.log(complement))
            - np.log(self.scale)
        )

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for the BetaPrime distribution."""
        return compute_beta_tail(self.alpha, self.beta, *self._to_beta_fractions(x), upper)

    def guess_quantile(self, p: FloatArray, upper: BoolArray) -> FloatArray:
        """Approximate the quantile with probability `p` above it (where `upper`) or below it, to start a search."""
        return self.scale * np.exp(
            np.clip(_guess_beta_quantile_log_odds(self.alpha, self.beta, p, upper), -_MAX_LOG_ODDS, _MAX_LOG_ODDS)
        )

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the BetaPrime distribution."""
        a = self.alpha
        b = self.beta
        mean = self.scale * a / (b - 1)
        return mask_divergent_moment(b, 1, mean), mask_divergent_moment(b, 2, mean**2 * (a + b - 1) / (a * (b - 2)))

    def _estimate_location_and_scale(self) -> tuple[FloatLike, FloatLike]:
        """Return a finite typical value and width of the BetaPrime distribution, from which searches start."""
        location = self.scale * self.alpha / self.beta
        return location, location * np.sqrt(1 / self.alpha + 1 / self.beta)

    def _compute_mode(self) -> FloatLike:
        """Return the mode of the BetaPrime distribution."""
        return self.scale * np.maximum(self.alpha - 1, 0) / (self.beta + 1)

    def _draw_values(self, rng: np.random.Generator, size: DrawSize) -> FloatArray:
        """Draw an array of shape `size` from the BetaPrime distribution with `rng`."""
        return self.scale * rng.standard_gamma(self.alpha, size) / rng.standard_gamma(self.beta, size)
