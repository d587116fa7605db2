"""Location-scale families on the real line, scale families, and the half-normal and half-Cauchy distributions."""

from typing import Any

import numpy as np
from scipy import special as sc

from bayesspec.distributions.analytic import AnalyticDistribution, mask_divergent_moment
from bayesspec.distributions.base import Distribution
from bayesspec.distributions.parameters import NON_NEGATIVE, POSITIVE, REAL, SD_PARAMETER, Parameter, ParameterValues
from bayesspec.numerics.array_types import BoolArray, DrawSize, FloatArray, FloatLike
from bayesspec.numerics.special import LOG_2PI, log_rising_factorial, recompute_where

LOC_PARAMETER = Parameter("loc", REAL)
SCALE_PARAMETER = Parameter("scale", POSITIVE)

_POWER_TAIL_Z_SCORE = 1e100  # Beyond this, Student's t tail is a power law to double precision.
_MAX_FINITE_Z_SCORE = 1e308  # Keeps the log of an infinite z-score finite.


def log1p_square(z: FloatArray) -> FloatArray:
    """Return log(1 + `z`^2), also where the square overflows."""
    result = np.log1p(z * z)
    return recompute_where(result, result == np.inf, lambda z: 2 * np.log(np.abs(z)), z)


class SymmetricDistribution(AnalyticDistribution):
    """loc + scale Z for a standard variable Z that is symmetric about 0. A subclass describes Z's upper half."""

    _location_scale_names = ("loc", "scale")

    def _standard_log_density(self, z: FloatArray) -> FloatArray:
        """Return the log density of the standard variable Z at `z`."""
        raise NotImplementedError

    def _standard_log_sf(self, z: FloatArray) -> FloatArray:
        """Return log P(Z > `z`) for the standard variable Z and `z` >= 0."""
        raise NotImplementedError

    def _standard_upper_quantile(self, q: FloatArray) -> FloatArray:
        """Return the z with P(Z > z) = `q` <= 1/2, for the standard variable Z."""
        raise NotImplementedError

    def _estimate_location_and_scale(self) -> tuple[FloatLike, FloatLike]:
        """Return a finite typical value and width of the symmetric distribution, from which searches start."""
        return self.values[self._location_scale_names[0]], self.values[self._location_scale_names[1]]

    def _compute_z_score(self, x: FloatArray) -> FloatArray:
        """Return (`x` - loc) / scale."""
        loc, scale = self._estimate_location_and_scale()
        return (x - loc) / scale

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density of the symmetric distribution at `x` in its support."""
        return self._standard_log_density(self._compute_z_score(x)) - np.log(self._estimate_location_and_scale()[1])

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for the symmetric distribution."""
        return np.exp(self._log_tail_probability(x, upper))

    def _log_tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return log P(X > `x`) if `upper`, else log P(X <= x), for the symmetric distribution."""
        z = self._compute_z_score(x)
        log_smaller_tail = self._standard_log_sf(np.abs(z))
        return np.where((z > 0) == upper, log_smaller_tail, np.log1p(-np.exp(log_smaller_tail)))

    def _invert_tail(self, p: FloatArray, upper: bool) -> FloatArray:
        """Return the quantile of the symmetric distribution with probability `p` above it if `upper`, else below it."""
        loc, scale = self._estimate_location_and_scale()
        sign = np.sign(0.5 - p if upper else p - 0.5)
        return loc + scale * sign * self._standard_upper_quantile(np.minimum(p, 1 - p))

    def _compute_mode(self) -> FloatLike:
        """Return the mode of the symmetric distribution."""
        return self._estimate_location_and_scale()[0]

    def transform_affine(self, scale: FloatLike, shift: FloatLike) -> Distribution | None:
        """Return the symmetric distribution of ``scale * X + shift``, or None if there is none."""
        if np.any(scale == 0):
            return None
        loc, base_scale = self._estimate_location_and_scale()
        transformed_values = dict(
            zip(self._location_scale_names, (loc * scale + shift, base_scale * np.abs(scale)), strict=True)
        )
        return type(self)(**self.values | transformed_values)


class Normal(SymmetricDistribution):
    """The normal distribution with `mean` and standard deviation `sd`."""

    parameters = (Parameter("mean", REAL), SD_PARAMETER)
    _location_scale_names = ("mean", "sd")

    @staticmethod
    def get_sum_distribution(values: ParameterValues, draw_count: Any) -> tuple[type[Distribution], ParameterValues]:
        """Return `Normal` and its parameters for the sum of `draw_count` draws with parameter `values`."""
        return Normal, {"mean": values["mean"] * draw_count, "sd": values["sd"] * draw_count**0.5}

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density of the Normal distribution at `x` in its support."""
        return -0.5 * self._compute_z_score(x) ** 2 - (np.log(self.values["sd"]) + LOG_2PI / 2)

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for the Normal distribution."""
        return sc.ndtr(-self._compute_z_score(x) if upper else self._compute_z_score(x))

    def _log_tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return log P(X > `x`) if `upper`, else log P(X <= x), for the Normal distribution."""
        return sc.log_ndtr(-self._compute_z_score(x) if upper else self._compute_z_score(x))

    def _standard_upper_quantile(self, q: FloatArray) -> FloatArray:
        """Return the z >= 0 with P(Z > z) = `q`, for q <= 1/2, where Z has location 0 and scale 1."""
        return -sc.ndtri(q)

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the Normal distribution."""
        return self.values["mean"], self.values["sd"] ** 2

    def stein_kernel(self, x: FloatArray) -> tuple[FloatLike, FloatLike, FloatLike]:
        """Return t(`x`), t'(x) and t''/2 for the quadratic t with (t f)' = (mean - x) f, f being the density."""
        return self.variance(), 0.0, 0.0

    def sd(self) -> FloatArray:
        """Return the `sd` parameter with the batch shape; NaN where the parameters are invalid."""
        return self._mask_and_broadcast(self.values["sd"], self.valid)

    def _draw_values(self, rng: np.random.Generator, size: DrawSize) -> FloatArray:
        """Draw an array of shape `size` from the Normal distribution with `rng`."""
        return self.values["mean"] + self.values["sd"] * rng.standard_normal(size)


class StudentT(SymmetricDistribution):
    """Student's t distribution with `df` degrees of freedom, shifted by `loc` and multiplied by `scale`."""

    parameters = (Parameter("df", POSITIVE), LOC_PARAMETER, Parameter("scale", POSITIVE, named=True))
    df: FloatArray
    loc: FloatArray
    scale: FloatArray

    def _standard_log_density(self, z: FloatArray) -> FloatArray:
        """Return the log density at `z` of the StudentT distribution with location 0 and scale 1."""
        df = self.df
        return log_rising_factorial(df / 2, 0.5) - np.log(np.pi * df) / 2 - (df + 1) / 2 * log1p_square(z / np.sqrt(df))

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), using the asymptotic form in the far tails."""
        z = -self._compute_z_score(x) if upper else self._compute_z_score(x)
        # The square of z overflows inside stdtr, but there the tail is a power law.
        tail = sc.stdtr(self.df, z)
        is_far_tail = np.abs(z) > _POWER_TAIL_Z_SCORE
        if not is_far_tail.any():
            return tail
        asymptotic_tail = np.exp(
            self._standard_log_density(z) + np.log(np.minimum(np.abs(z), _MAX_FINITE_Z_SCORE)) - np.log(self.df)
        )
        return np.where(is_far_tail, np.where(z < 0, asymptotic_tail, 1 - asymptotic_tail), tail)

    _log_tail_probability = AnalyticDistribution._log_tail_probability
    _invert_tail = AnalyticDistribution._invert_tail

    def guess_quantile(self, p: FloatArray, upper: BoolArray) -> FloatArray:
        """Approximate the quantile with probability `p` above it (where `upper`) or below it, to start a search."""
        return self.loc + self.scale * np.where(upper, -1, 1) * np.where(p == 0.5, 0.0, sc.stdtrit(self.df, p))

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the StudentT distribution."""
        nan_if_undefined = np.where(self.df > 1, 1.0, np.nan)
        return nan_if_undefined * self.loc, nan_if_undefined * mask_divergent_moment(
            self.df, 2, self.scale**2 * (self.df / (self.df - 2))
        )

    def _draw_values(self, rng: np.random.Generator, size: DrawSize) -> FloatArray:
        """Draw an array of shape `size` from the StudentT distribution with `rng`."""
        return self.loc + self.scale * rng.standard_t(self.df, size)


class Cauchy(SymmetricDistribution):
    """The Cauchy distribution with median `loc` and half interquartile range `scale`. It has no moments."""

    parameters = (LOC_PARAMETER, SCALE_PARAMETER)

    @staticmethod
    def get_sum_distribution(values: ParameterValues, draw_count: Any) -> tuple[type[Distribution], ParameterValues]:
        """Return `Cauchy` and its parameters for the sum of `draw_count` draws with parameter `values`."""
        return Cauchy, {"loc": values["loc"] * draw_count, "scale": values["scale"] * draw_count}

    def _standard_log_density(self, z: FloatArray) -> FloatArray:
        """Return the log density at `z` of the Cauchy distribution with location 0 and scale 1."""
        return -np.log(np.pi) - log1p_square(z)

    def _standard_log_sf(self, z: FloatArray) -> FloatArray:
        """Return log P(Z > `z`) for z >= 0, where Z has location 0 and scale 1."""
        return np.log(np.arctan2(1, z) / np.pi)

    def _standard_upper_quantile(self, q: FloatArray) -> FloatArray:
        """Return the z >= 0 with P(Z > z) = `q`, for q <= 1/2, where Z has location 0 and scale 1."""
        return np.where(q < 0.25, 1 / np.tan(np.pi * q), np.tan(np.pi * (0.5 - q)))

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return NaN for the mean and the variance, which do not exist."""
        return np.nan, np.nan


class Laplace(SymmetricDistribution):
    """Density proportional to exp(-|x - loc| / scale)."""

    parameters = (LOC_PARAMETER, SCALE_PARAMETER)

    def _standard_log_density(self, z: FloatArray) -> FloatArray:
        """Return the log density at `z` of the Laplace distribution with location 0 and scale 1."""
        return -np.abs(z) - np.log(2)

    _standard_log_sf = _standard_log_density

    def _standard_upper_quantile(self, q: FloatArray) -> FloatArray:
        """Return the z >= 0 with P(Z > z) = `q`, for q <= 1/2, where Z has location 0 and scale 1."""
        return -np.log(2 * q)

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the Laplace distribution."""
        return self.values["loc"], 2 * self.values["scale"] ** 2


class TwoSidedLomax(SymmetricDistribution):
    """A Laplace whose scale is InverseGamma(shape, scale): |X - loc| is Lomax."""

    parameters = (LOC_PARAMETER, Parameter("shape", POSITIVE), SCALE_PARAMETER)

    def _standard_log_density(self, z: FloatArray) -> FloatArray:
        """Return the log density at `z` of the TwoSidedLomax distribution with location 0 and scale 1."""
        shape = self.values["shape"]
        return np.log(shape / 2) - (shape + 1) * np.log1p(np.abs(z))

    def _standard_log_sf(self, z: FloatArray) -> FloatArray:
        """Return log P(Z > `z`) for z >= 0, where Z has location 0 and scale 1."""
        return -self.values["shape"] * np.log1p(z) - np.log(2)

    def _standard_upper_quantile(self, q: FloatArray) -> FloatArray:
        """Return the z >= 0 with P(Z > z) = `q`, for q <= 1/2, where Z has location 0 and scale 1."""
        return np.expm1(-np.log(2 * q) / self.values["shape"])

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the TwoSidedLomax distribution."""
        loc, shape, scale = self.values.values()
        nan_if_undefined = np.where(shape > 1, 1.0, np.nan)
        return nan_if_undefined * loc, nan_if_undefined * mask_divergent_moment(
            shape, 2, 2 * scale**2 / ((shape - 1) * (shape - 2))
        )

    def rough(self) -> tuple[FloatArray, FloatArray]:
        """Return a finite typical value and width of the TwoSidedLomax distribution, from which searches start."""
        location, scale = super().rough()
        return location, scale / self.values["shape"]


class Uniform(AnalyticDistribution):
    """Constant density from `lower` to `upper`."""

    parameters = (Parameter("lower", REAL), Parameter("upper", REAL))
    lower: FloatArray
    upper: FloatArray

    @staticmethod
    def get_parameter_dependent_bounds(values: ParameterValues) -> tuple[Any, Any]:
        """Return `lower` and `upper` from `values` as the bounds of the support."""
        return values["lower"], values["upper"]

    @staticmethod
    def get_parameter_constraints(values: ParameterValues) -> tuple[tuple[Any, str], ...]:
        """Return the condition, with its description, that `lower` in `values` is below `upper`."""
        return ((values["lower"] < values["upper"], "lower below upper"),)

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density of the Uniform distribution at `x` in its support."""
        return 0 * x - np.log(self.upper - self.lower)

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for the Uniform distribution."""
        return (self.upper - x if upper else x - self.lower) / (self.upper - self.lower)

    def _invert_tail(self, p: FloatArray, upper: bool) -> FloatArray:
        """Return the quantile of the Uniform distribution with probability `p` above it if `upper`, else below it."""
        width = self.upper - self.lower
        return self.upper - p * width if upper else self.lower + p * width

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the Uniform distribution."""
        return (self.lower + self.upper) / 2, (self.upper - self.lower) ** 2 / 12

    def _compute_mode(self) -> FloatLike:
        """Return NaN, since a constant density has no unique mode."""
        return np.nan

    def transform_affine(self, scale: FloatLike, shift: FloatLike) -> Distribution | None:
        """Return the Uniform distribution of ``scale * X + shift``, or None if there is none."""
        a = self.lower * scale + shift
        b = self.upper * scale + shift
        return None if np.any(scale == 0) else Uniform(np.where(scale > 0, a, b), np.where(scale > 0, b, a))


class ScaleFamilyDistribution(AnalyticDistribution):
    """A family on the positive numbers that is closed under a change of units."""

    domain = NON_NEGATIVE
    # The parameter that has the variable's units, and their exponent in it.
    _scale_name_and_exponent = ("scale", 1)

    def transform_affine(self, scale: FloatLike, shift: FloatLike) -> Distribution | None:
        """Return the distribution in the same family of ``scale * X + shift``, or None if there is none."""
        if np.any(shift != 0) or np.any(scale <= 0):
            return None
        name, power = self._scale_name_and_exponent
        return type(self)(**self.values | {name: self.values[name] * np.asarray(scale + shift, float) ** power})


class HalfNormal(ScaleFamilyDistribution):
    """|Y| for Y ~ Normal(0, sd)."""

    parameters = (SD_PARAMETER,)
    _scale_name_and_exponent = ("sd", 1)

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density of the HalfNormal distribution at `x` in its support."""
        sd = self.values["sd"]
        return -0.5 * (x / sd) ** 2 - np.log(sd * np.sqrt(np.pi / 2))

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for the HalfNormal distribution."""
        return (sc.erfc if upper else sc.erf)(x / (self.values["sd"] * np.sqrt(2)))

    def _invert_tail(self, p: FloatArray, upper: bool) -> FloatArray:
        """Return the quantile of the HalfNormal with probability `p` above it if `upper`, else below it."""
        return (sc.erfcinv if upper else sc.erfinv)(p) * self.values["sd"] * np.sqrt(2)

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the HalfNormal distribution."""
        return self.values["sd"] * np.sqrt(2 / np.pi), self.values["sd"] ** 2 * (1 - 2 / np.pi)


class HalfCauchy(ScaleFamilyDistribution):
    """|Y| for Y ~ Cauchy(0, scale)."""

    parameters = (SCALE_PARAMETER,)
    scale: FloatArray

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density of the HalfCauchy distribution at `x` in its support."""
        return -np.log(self.scale * np.pi / 2) - log1p_square(x / self.scale)

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for the HalfCauchy distribution."""
        return (np.arctan2(self.scale, x) if upper else np.arctan2(x, self.scale)) * 2 / np.pi

    def _invert_tail(self, p: FloatArray, upper: bool) -> FloatArray:
        """Return the quantile of the HalfCauchy with probability `p` above it if `upper`, else below it."""
        tangent = np.tan(np.minimum(p, 1 - p) * np.pi / 2)
        return self.scale * np.where((p > 0.5) == upper, tangent, 1 / tangent)

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return infinity for the mean and the variance, which both diverge."""
        return np.inf, np.inf

    def _estimate_location_and_scale(self) -> tuple[FloatLike, FloatLike]:
        """Return a finite typical value and width of the HalfCauchy distribution, from which searches start."""
        return self.scale, self.scale
