"""Conjugate families with a gamma prior on a rate or precision, or an inverse gamma prior on its reciprocal."""

import math
from typing import ClassVar

import numpy as np
from scipy.special import xlogy

from bayesspec import distributions as d
from bayesspec.expressions import Aggregate, Operand
from bayesspec.expressions.aggregates import total
from bayesspec.inference.conjugate.base import Family, Row, Statistics
from bayesspec.inference.conjugate.functions import equal, log, log1p, log_gamma, times_log, where
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.special import LOG_2PI, log_rising_factorial


class GammaFamily(Family):
    """Base class for a gamma prior and a likelihood proportional to ``theta^count exp(-theta exposure)``."""

    name = "gamma"
    prior = d.Gamma
    likelihood: ClassVar[type[d.Distribution]] = d.Gamma
    slot = "rate"
    link = "scale"
    procedure = "chi-square"

    def get_count_and_exposure(self, row: Row) -> tuple[Operand, Operand]:
        """Return the contributions of `row` to the count and the exposure, before scaling by `row.factor`."""
        return row.count, row.exposure

    def log_base_measure(self, row: Row) -> Operand:
        """Return the part of the log density of `row` that does not depend on the slot."""
        return 0.0

    def statistics(self, row: Row) -> dict[str, Aggregate]:
        """Declare the totals of the count and the exposure of `row`, scaled by its factor, as the statistics."""
        count, exposure = self.get_count_and_exposure(row)
        return {"count": total(count), "exposure": total(row.factor ** (1 / self.power) * exposure)}

    def constant(self, row: Row) -> Operand:
        """Return the terms of the log density of `row` that `log_likelihood` omits; only the evidence needs them."""
        count, _ = self.get_count_and_exposure(row)
        return times_log(count, row.factor) / self.power + self.log_base_measure(row)

    def impossible(self, row: Row) -> Operand:
        """Return an expression that is positive if the factor of `row` is negative, or 0 with a nonzero count."""
        count, _ = self.get_count_and_exposure(row)
        return (row.factor < 0) + equal(row.factor, 0) * count

    def update(self, prior: d.Gamma, s: Statistics) -> d.Gamma:
        """Return the gamma posterior: `prior` with the count in `s` added to its shape, the exposure to its rate."""
        return d.Gamma(prior.values["shape"] + s.count, prior.values["rate"] + s.exposure)

    def log_likelihood(self, theta: FloatArray, s: Statistics) -> FloatArray:
        """Return the log likelihood of `theta`, up to a constant, from the sufficient statistics `s`."""
        return xlogy(s.count, theta) - theta * s.exposure

    def log_evidence(self, prior: d.Gamma, s: Statistics) -> FloatArray:
        """Return the log marginal likelihood of the statistics `s` under `prior`, without the `constant` terms."""
        shape, rate = prior.values.values()
        return (
            log_rising_factorial(shape, s.count)
            - xlogy(s.count, rate + s.exposure)
            - shape * np.log1p(s.exposure / rate)
        )

    def flat(self) -> d.Gamma:
        """Return the improper Gamma(1, rate=0), whose density is constant."""
        return d.Gamma(1.0, 0.0)

    def estimate(self, s: Statistics) -> FloatArray:
        """Return the maximum-likelihood rate: the count over the exposure in the statistics `s`."""
        return s.count / s.exposure

    def confidence(self, s: Statistics) -> tuple[d.Gamma, d.Gamma]:
        """Return Gamma(count, exposure) from `s` twice: its quantiles are the lower and upper confidence limits."""
        return d.Gamma(s.count, s.exposure), d.Gamma(s.count, s.exposure)

    def predictive(self, posterior: d.Gamma, row: Row) -> d.Distribution | None:
        """Return the distribution of a new `row` with the gamma `posterior` integrated out, or None."""
        scaled_rate = posterior.values["rate"] / row.factor ** (1 / self.power)
        return self.build_compound_distribution(posterior.values["shape"], scaled_rate, row)

    def build_compound_distribution(self, shape: FloatArray, rate: FloatArray, row: Row) -> d.Distribution | None:
        """Return the predictive distribution of `row`, or None if it has no closed form.

        `shape` and `rate` are those of the gamma distribution of ``theta`` after scaling by the link's factor.
        """
        return None


class GammaPoisson(GammaFamily):
    """Gamma prior on a Poisson rate."""

    name = "gamma-Poisson"
    likelihood = d.Poisson
    procedure = "Garwood"

    def get_count_and_exposure(self, row: Row) -> tuple[Operand, Operand]:
        """Return what `row` adds to the gamma's shape (its count y) and rate (1)."""
        return row.y, 1.0

    def log_base_measure(self, row: Row) -> Operand:
        """Return the terms of the log density of `row` that do not depend on the conjugate parameter."""
        return -log_gamma(row.y + 1)

    def build_compound_distribution(self, shape: FloatArray, rate: FloatArray, row: Row) -> d.Distribution:
        """Return the negative binomial predictive distribution of `row` under a Gamma(`shape`, `rate`) posterior."""
        return d.NegativeBinomial.from_odds(shape, 1 / rate)

    def confidence(self, s: Statistics) -> tuple[d.Gamma, d.Gamma]:
        """Return the gammas whose quantiles are the lower and upper exact Poisson limits for the statistics `s`."""
        return d.Gamma(s.count, s.exposure), d.Gamma(s.count + 1, s.exposure)


class GammaExponential(GammaFamily):
    """Gamma prior on an exponential rate, with optional right censoring."""

    name = "gamma-exponential"
    likelihood = d.Exponential
    censoring = True

    def get_count_and_exposure(self, row: Row) -> tuple[Operand, Operand]:
        """Return what `row` adds to the gamma's shape (1 unless it is censored) and rate (y)."""
        return row.observed, row.y

    def build_compound_distribution(self, shape: FloatArray, rate: FloatArray, row: Row) -> d.Distribution:
        """Return the Lomax predictive distribution of `row` under a Gamma(`shape`, `rate`) posterior."""
        return d.Lomax(shape, rate)


class GammaGamma(GammaFamily):
    """Gamma prior on the rate of a gamma with known shape."""

    name = "gamma-gamma"

    def get_count_and_exposure(self, row: Row) -> tuple[Operand, Operand]:
        """Return what `row` adds to the gamma's shape (its shape) and rate (y)."""
        return row.shape, row.y

    def log_base_measure(self, row: Row) -> Operand:
        """Return the terms of the log density of `row` that do not depend on the conjugate parameter."""
        return times_log(row.shape - 1, row.y) - log_gamma(row.shape)

    def build_compound_distribution(self, shape: FloatArray, rate: FloatArray, row: Row) -> d.Distribution:
        """Return the beta prime predictive distribution of `row` under a Gamma(`shape`, `rate`) posterior."""
        return d.BetaPrime(row.shape, shape, rate)


class GammaInverseGamma(GammaFamily):
    """Gamma prior on the scale of an inverse gamma with known shape."""

    name = "gamma-inverse gamma"
    likelihood = d.InverseGamma
    slot = "scale"

    def get_count_and_exposure(self, row: Row) -> tuple[Operand, Operand]:
        """Return what `row` adds to the gamma's shape (its shape) and rate (1 / y)."""
        return row.shape, 1 / row.y

    def log_base_measure(self, row: Row) -> Operand:
        """Return the terms of the log density of `row` that do not depend on the conjugate parameter."""
        return -(row.shape + 1) * log(row.y) - log_gamma(row.shape)

    def build_compound_distribution(self, shape: FloatArray, rate: FloatArray, row: Row) -> d.Distribution:
        """Return the beta prime predictive distribution of `row` under a Gamma(`shape`, `rate`) posterior."""
        return d.BetaPrime(shape, row.shape, 1 / rate)


class GammaWeibull(GammaFamily):
    """Gamma prior on the rate of a Weibull with known shape, with optional right censoring."""

    name = "gamma-Weibull"
    likelihood = d.Weibull
    censoring = True

    def get_count_and_exposure(self, row: Row) -> tuple[Operand, Operand]:
        """Return what `row` adds to the gamma's shape (1 unless it is censored) and rate (y^shape)."""
        return row.observed, row.y**row.shape

    def log_base_measure(self, row: Row) -> Operand:
        """Return the terms of the log density of `row` that do not depend on the conjugate parameter."""
        return row.observed * log(row.shape) + times_log(row.observed * (row.shape - 1), row.y)

    def build_compound_distribution(self, shape: FloatArray, rate: FloatArray, row: Row) -> d.Distribution:
        """Return the Burr predictive distribution of `row` under a Gamma(`shape`, `rate`) posterior."""
        return d.Burr(shape, row.shape, rate ** (1 / row.shape))


class GammaPareto(GammaFamily):
    """Gamma prior on the shape of a Pareto with known scale, with optional right censoring."""

    name = "gamma-Pareto"
    likelihood = d.Pareto
    slot = "shape"
    censoring = True

    def get_count_and_exposure(self, row: Row) -> tuple[Operand, Operand]:
        """Return what `row` adds to the gamma's shape (1 unless it is censored) and rate (log(y / scale))."""
        return row.observed, where(row.y < row.scale, 0, log(row.y / row.scale))

    def log_base_measure(self, row: Row) -> Operand:
        """Return the terms of the log density of `row` that do not depend on the conjugate parameter."""
        return where(row.observed & (row.y < row.scale), -math.inf, -row.observed * log(row.y))

    def build_compound_distribution(self, shape: FloatArray, rate: FloatArray, row: Row) -> d.Distribution:
        """Return the log-Lomax predictive distribution of `row` under a Gamma(`shape`, `rate`) posterior."""
        return d.LogLomax(shape, rate, row.scale)


class GammaLomax(GammaFamily):
    """Gamma prior on the shape of a Lomax with known scale, with optional right censoring."""

    name = "gamma-Lomax"
    likelihood = d.Lomax
    slot = "shape"
    censoring = True

    def get_count_and_exposure(self, row: Row) -> tuple[Operand, Operand]:
        """Return what `row` adds to the gamma's shape (1 unless it is censored) and rate (log(1 + y / scale))."""
        return row.observed, log1p(row.y / row.scale)

    def log_base_measure(self, row: Row) -> Operand:
        """Return the terms of the log density of `row` that do not depend on the conjugate parameter."""
        return -row.observed * log(row.y + row.scale)

    def build_compound_distribution(self, shape: FloatArray, rate: FloatArray, row: Row) -> d.Distribution:
        """Return the shifted log-Lomax predictive distribution of `row` under a Gamma(`shape`, `rate`) posterior."""
        return d.Shifted(d.LogLomax(shape, rate, row.scale), -row.scale)


class GammaLaplace(GammaFamily):
    """Gamma prior on the reciprocal scale of a Laplace with known location."""

    name = "gamma-Laplace"
    likelihood = d.Laplace
    slot = "scale"
    power = -1.0

    def get_count_and_exposure(self, row: Row) -> tuple[Operand, Operand]:
        """Return what `row` adds to the gamma's shape (1) and rate (|y - loc|)."""
        return 1.0, abs(row.y - row.loc)

    def log_base_measure(self, row: Row) -> Operand:
        """Return the terms of the log density of `row` that do not depend on the conjugate parameter."""
        return -math.log(2)

    def build_compound_distribution(self, shape: FloatArray, rate: FloatArray, row: Row) -> d.Distribution:
        """Return the two-sided Lomax predictive distribution of `row` under a Gamma(`shape`, `rate`) posterior."""
        return d.TwoSidedLomax(row.loc, shape, rate)


class GammaNormal(GammaFamily):
    """Gamma prior on the precision of a normal with known mean."""

    name = "gamma-normal"
    likelihood = d.Normal
    slot = "precision"

    def get_count_and_exposure(self, row: Row) -> tuple[Operand, Operand]:
        """Return what `row` adds to the gamma's shape (1/2) and rate ((y - mean)^2 / 2)."""
        return 0.5, (row.y - row.mean) ** 2 / 2

    def log_base_measure(self, row: Row) -> Operand:
        """Return the terms of the log density of `row` that do not depend on the conjugate parameter."""
        return -LOG_2PI / 2


class GammaHalfNormal(GammaFamily):
    """Gamma prior on the precision of a half-normal."""

    name = "gamma-half-normal"
    likelihood = d.HalfNormal
    slot = "precision"

    def get_count_and_exposure(self, row: Row) -> tuple[Operand, Operand]:
        """Return what `row` adds to the gamma's shape (1/2) and rate (y^2 / 2)."""
        return 0.5, row.y**2 / 2

    def log_base_measure(self, row: Row) -> Operand:
        """Return the terms of the log density of `row` that do not depend on the conjugate parameter."""
        return math.log(2) - LOG_2PI / 2

    def build_compound_distribution(self, shape: FloatArray, rate: FloatArray, row: Row) -> d.Distribution:
        """Return the half-t predictive distribution of `row` under a Gamma(`shape`, `rate`) posterior."""
        return d.Truncated(d.StudentT(2 * shape, 0.0, np.sqrt(rate / shape)), 0.0, np.inf)


class GammaLogNormal(GammaFamily):
    """Gamma prior on the precision of a log-normal with known `mu`."""

    name = "gamma-log-normal"
    likelihood = d.LogNormal
    slot = "precision"

    def get_count_and_exposure(self, row: Row) -> tuple[Operand, Operand]:
        """Return what `row` adds to the gamma's shape (1/2) and rate ((log y - mu)^2 / 2)."""
        return 0.5, (log(row.y) - row.mu) ** 2 / 2

    def log_base_measure(self, row: Row) -> Operand:
        """Return the terms of the log density of `row` that do not depend on the conjugate parameter."""
        return -LOG_2PI / 2 - log(row.y)


FAMILIES = (
    GammaPoisson,
    GammaExponential,
    GammaGamma,
    GammaInverseGamma,
    GammaWeibull,
    GammaPareto,
    GammaLomax,
    GammaLaplace,
    GammaNormal,
    GammaHalfNormal,
    GammaLogNormal,
)
