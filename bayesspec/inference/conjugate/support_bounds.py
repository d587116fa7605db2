"""Conjugate families for a parameter that bounds the likelihood's support: an upper limit or a population count."""

from collections.abc import Mapping

import numpy as np

from bayesspec import distributions as d
from bayesspec.expressions import ZERO, Aggregate, Operand
from bayesspec.expressions.aggregates import count, maximum, total
from bayesspec.inference.conjugate.base import Family, Row, Statistics, compute_min_tail_probability
from bayesspec.inference.conjugate.functions import log
from bayesspec.numerics.array_types import FloatArray


class ParetoUniform(Family):
    """Pareto prior on the upper bound of a uniform whose lower bound is 0."""

    name = "Pareto-uniform"
    prior = d.Pareto
    likelihood = d.Uniform
    slot = "upper"
    link = "scale"
    procedure = "exact, from the largest value"

    def objection(self, row: Row, prior: Mapping[str, object]) -> str | None:
        """Return the reason that `row` is not conjugate if its lower bound is not 0, else None; `prior` is unused."""
        return None if row.lower is ZERO else "the lower end of the uniform is not 0"

    def statistics(self, row: Row) -> dict[str, Aggregate]:
        """Declare the row count and the largest value of `row`, divided by its factor, as the statistics."""
        return {"n": count(), "largest": maximum(row.y / row.factor)}

    def impossible(self, row: Row) -> Operand:
        """Return the condition that the factor of `row` is not positive, which leaves the uniform no support."""
        return row.factor <= 0

    def update(self, prior: d.Pareto, s: Statistics) -> d.Pareto:
        """Return the Pareto posterior: `prior` plus the row count in `s` as shape, and the maximum as least scale."""
        return d.Pareto(prior.values["shape"] + s.n, np.maximum(prior.values["scale"], s.largest))

    def log_likelihood(self, theta: FloatArray, s: Statistics) -> FloatArray:
        """Return the log likelihood of `theta`, up to a constant, from the sufficient statistics `s`."""
        return np.where(theta >= s.largest, -s.n * np.log(theta), -np.inf)

    def constant(self, row: Row) -> Operand:
        """Return the terms of the log density of `row` that `log_likelihood` omits; only the evidence needs them."""
        return -log(row.factor)

    def predictive(self, posterior: d.Pareto, row: Row) -> d.Distribution:
        """Return the distribution of a new uniform `row` with the Pareto `posterior` of its bound integrated out."""
        return d.ParetoUniform(posterior.values["shape"], posterior.values["scale"] * row.factor)

    def estimate(self, s: Statistics) -> FloatArray:
        """Return the maximum-likelihood upper bound: the largest value in the statistics `s`; NaN without data."""
        return np.where(s.n > 0, s.largest, np.nan)

    def confidence(self, s: Statistics) -> tuple[d.Pareto, d.Pareto]:
        """Return Pareto(n, largest) from `s` twice: its quantiles are the lower and upper confidence limits."""
        return d.Pareto(s.n, s.largest), d.Pareto(s.n, s.largest)


class PoissonBinomial(Family):
    """Poisson prior on a binomial's `n`. The posterior is the observed count plus a Poisson number of failures."""

    name = "Poisson-binomial"
    prior = d.Poisson
    likelihood = d.Binomial
    slot = "n"
    closed = False

    def statistics(self, row: Row) -> dict[str, Aggregate]:
        """Declare the observed count and the success probability of `row` as the sufficient statistics."""
        return {"seen": total(row.y), "p": total(row.p)}

    def update(self, prior: d.Poisson, s: Statistics) -> d.ShiftedPoisson:
        """Return the posterior of `n`: the count in `s` plus a Poisson with the rate of `prior` times 1 - p."""
        return d.ShiftedPoisson(prior.values["rate"] * (1 - s.p), s.seen)

    def log_likelihood(self, theta: FloatArray, s: Statistics) -> FloatArray:
        """Return the log likelihood of `theta`, up to a constant, from the sufficient statistics `s`."""
        return d.Binomial(theta, s.p).log_density(s.seen)

    def log_evidence(self, prior: d.Poisson, s: Statistics) -> FloatArray:
        """Return the log marginal likelihood of the statistics `s` under `prior`, without the `constant` terms."""
        return d.Poisson(prior.values["rate"] * s.p).log_density(s.seen)

    def surprise(self, prior: d.Poisson, s: Statistics) -> FloatArray:
        """Return the smaller tail probability of the count in `s` under the predictive distribution of `prior`."""
        return compute_min_tail_probability(d.Poisson(prior.values["rate"] * s.p), s.seen)

    def predictive(self, posterior: d.Poisson, row: Row) -> d.Distribution:
        """Return the Poisson distribution for `row` whose rate is that of `posterior` times the row's `p`."""
        return d.Poisson(posterior.values["rate"] * row.p)


class BetaBinomialHypergeometric(Family):
    """Beta-binomial prior on the number of successes in a hypergeometric's population.

    The posterior is the observed count plus a beta-binomial number of successes among the undrawn items.
    """

    name = "beta-binomial-hypergeometric"
    prior = d.BetaBinomial
    likelihood = d.Hypergeometric
    slot = "successes"
    closed = False

    def objection(self, row: Row, prior: Mapping[str, object]) -> str | None:
        """Return the reason that `row` is not conjugate if its population is not the `n` of `prior`, else None."""
        return None if row.population is prior.get("n", row.population) else "the prior's `n` is not the population"

    def statistics(self, row: Row) -> dict[str, Aggregate]:
        """Declare the successes, the draws and the population size of `row` as the sufficient statistics."""
        return {"found": total(row.y), "draws": total(row.draws), "population": total(row.population)}

    def update(self, prior: d.BetaBinomial, s: Statistics) -> d.Shifted:
        """Return the posterior: the successes in `s`, plus an updated beta-binomial `prior` for the items not drawn."""
        n, alpha, beta = prior.values.values()
        return d.Shifted(d.BetaBinomial(n - s.draws, alpha + s.found, beta + s.draws - s.found), s.found)

    def log_likelihood(self, theta: FloatArray, s: Statistics) -> FloatArray:
        """Return the log likelihood of `theta`, up to a constant, from the sufficient statistics `s`."""
        return np.where(s.draws > 0, d.Hypergeometric(s.population, theta, s.draws).log_density(s.found), 0.0)

    def log_evidence(self, prior: d.BetaBinomial, s: Statistics) -> FloatArray:
        """Return the log marginal likelihood of the statistics `s` under `prior`, without the `constant` terms."""
        return d.BetaBinomial(s.draws, prior.values["alpha"], prior.values["beta"]).log_density(s.found)

    def surprise(self, prior: d.BetaBinomial, s: Statistics) -> FloatArray:
        """Return the smaller tail probability of the count in `s` under the predictive distribution of `prior`."""
        prior_predictive = d.BetaBinomial(s.draws, prior.values["alpha"], prior.values["beta"])
        return compute_min_tail_probability(prior_predictive, s.found)

    def predictive(self, posterior: d.BetaBinomial, row: Row) -> d.Distribution:
        """Return the beta-binomial distribution of the successes in the draws of `row`, given `posterior`."""
        return d.BetaBinomial(row.draws, posterior.values["alpha"], posterior.values["beta"])


FAMILIES = (ParetoUniform, PoissonBinomial, BetaBinomialHypergeometric)
