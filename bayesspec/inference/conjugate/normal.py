"""Conjugate families with a normal prior on one mean. `LinearGaussianFactor` handles joint means and scales."""

from typing import ClassVar

import numpy as np

from bayesspec import distributions as d
from bayesspec.expressions import Aggregate, Operand, Term
from bayesspec.expressions.aggregates import mean, scatter, total
from bayesspec.inference.conjugate.base import Family, Row, Statistics
from bayesspec.inference.conjugate.functions import equal, log, where
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.special import LOG_2PI


class NormalNormal(Family):
    """Normal prior on a variable that enters the mean of a normal affinely, with known precision."""

    name = "normal-normal"
    prior = d.Normal
    likelihood: ClassVar[type[d.Distribution]] = d.Normal
    slot = "mean"
    link = "affine"
    procedure = "z"
    ancillary = ("scatter",)

    def transform_observation(self, row: Row) -> Term:
        """Return the normally distributed form of the observation in `row`, minus the link's offset."""
        return row.y - row.offset

    def statistics(self, row: Row) -> dict[str, Aggregate]:
        """Declare the total precision, the weighted mean and the weighted sum of squares of `row` as statistics."""
        value = self.transform_observation(row) / row.factor
        weight = row.precision * row.factor**2
        return {"precision": total(weight), "centre": mean(value, weight), "scatter": scatter(value, weight)}

    def constant(self, row: Row) -> Operand:
        """Return the log normalizer of `row`, and its squared-residual term if its weight in the statistics is 0."""
        # The statistics exclude a row whose weight is 0, by underflow too, so its squared residual belongs here.
        weight = row.precision * row.factor**2 if row.factor.leaves else row.factor
        excluded_residual = where(equal(weight, 0), row.precision * self.transform_observation(row) ** 2 / 2, 0)
        return (log(row.precision) - LOG_2PI) / 2 - excluded_residual

    def update(self, prior: d.Normal, s: Statistics) -> d.Normal:
        """Return the normal posterior, whose mean is the precision-weighted mean of `prior` and the data in `s`."""
        prior_mean, prior_sd = prior.values.values()
        precision = prior_sd**-2.0 + s.precision
        data_weight = np.where(s.precision > 0, s.precision / precision, 0.0)
        # Start from the mean with the larger weight, which avoids cancellation when the two are far apart.
        posterior_mean = np.where(
            data_weight > 0.5,
            s.centre + (prior_mean - s.centre) / prior_sd**2 / precision,
            prior_mean + data_weight * (s.centre - prior_mean),
        )
        return d.Normal(posterior_mean, precision**-0.5)

    def log_likelihood(self, theta: FloatArray, s: Statistics) -> FloatArray:
        """Return the log likelihood of `theta`, up to a constant, from the sufficient statistics `s`."""
        return -(s.precision * (theta - s.centre) ** 2 + s.scatter) / 2

    def log_evidence(self, prior: d.Normal, s: Statistics) -> FloatArray:
        """Return the log marginal likelihood of the statistics `s` under `prior`, without the `constant` terms."""
        prior_mean, prior_sd = prior.values.values()
        precision_ratio = s.precision * prior_sd**2
        squared_z_score = s.precision * (s.centre - prior_mean) ** 2 / (1 + precision_ratio)
        return -(np.log1p(precision_ratio) + squared_z_score + s.scatter) / 2

    def flat(self) -> d.Normal:
        """Return the improper normal with an infinite sd, whose density is constant."""
        return d.Normal(0.0, np.inf)

    def estimate(self, s: Statistics) -> FloatArray:
        """Return the maximum-likelihood value: the weighted mean in the statistics `s`; NaN without data."""
        return np.where(s.precision > 0, s.centre, np.nan)

    def confidence(self, s: Statistics) -> tuple[d.Normal, d.Normal]:
        """Return the sampling distribution of the mean in `s` twice: its quantiles are both confidence limits."""
        return d.Normal(s.centre, s.precision**-0.5), d.Normal(s.centre, s.precision**-0.5)


class NormalLogNormal(NormalNormal):
    """Normal prior on a variable that enters `mu` of a log-normal affinely, with known precision."""

    name = "normal-log-normal"
    likelihood = d.LogNormal
    slot = "mu"

    def transform_observation(self, row: Row) -> Term:
        """Return the log of the observed value of `row`, minus its offset."""
        return log(row.y) - row.offset

    def constant(self, row: Row) -> Operand:
        """Return the terms of the log density of `row` that `log_likelihood` omits; only the evidence needs them."""
        return super().constant(row) - log(row.y)


FAMILIES = (NormalNormal, NormalLogNormal)
