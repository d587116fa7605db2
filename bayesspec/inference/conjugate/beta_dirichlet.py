"""Conjugate families with beta and Dirichlet priors on outcome probabilities."""

from typing import ClassVar

import numpy as np
from scipy.special import xlog1py, xlogy

from bayesspec import distributions as d
from bayesspec.expressions import ONE, Aggregate, Operand
from bayesspec.expressions.aggregates import total
from bayesspec.expressions.pattern_matching import build_sum
from bayesspec.inference.conjugate.base import Family, Row, Statistics, compute_min_tail_probability
from bayesspec.inference.conjugate.functions import equal, log_choose, log_gamma
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.special import log_rising_factorial

# The terms of the rising-factorial evidence grow as n log n and cancel, while those of the generic form grow as n.
_MAX_RISING_FACTORIAL_TRIALS = 1e5


class BetaFamily(Family):
    """Base class for a beta prior and a likelihood proportional to ``p^successes (1 - p)^failures``."""

    prior = d.Beta
    slot = "p"

    def update(self, prior: d.Beta, s: Statistics) -> d.Beta:
        """Return the beta posterior: `prior` plus the successes and failures in the statistics `s`."""
        return d.Beta(prior.values["alpha"] + s.successes, prior.values["beta"] + s.failures)

    def log_likelihood(self, theta: FloatArray, s: Statistics) -> FloatArray:
        """Return the log likelihood of `theta`, up to a constant, from the sufficient statistics `s`."""
        return xlogy(s.successes, theta) + xlog1py(s.failures, -theta)

    def log_evidence(self, prior: d.Beta, s: Statistics) -> FloatArray | None:
        """Return the log evidence of `s` under `prior`, or None above `_MAX_RISING_FACTORIAL_TRIALS` trials."""
        trial_count = s.successes + s.failures
        a, b = prior.values.values()
        if np.max(trial_count, initial=0) > _MAX_RISING_FACTORIAL_TRIALS:
            return None
        return (
            log_rising_factorial(a, s.successes)
            + log_rising_factorial(b, s.failures)
            - log_rising_factorial(a + b, trial_count)
        )

    def flat(self) -> d.Beta:
        """Return Beta(1, 1), the beta distribution of constant density."""
        return d.Beta(1.0, 1.0)

    def estimate(self, s: Statistics) -> FloatArray:
        """Return the maximum-likelihood probability: the proportion of successes in the statistics `s`."""
        return s.successes / (s.successes + s.failures)


def _get_success_probability_distribution(distribution: d.Beta, row: Row) -> d.Beta:
    """Return the distribution of the slot: `distribution` itself, or that of its complement where `row.offset` is 1."""
    a, b = distribution.values.values()
    return d.Beta(np.where(row.offset, b, a), np.where(row.offset, a, b))


class BetaBinomial(BetaFamily):
    """Beta prior on the success probability of a binomial, or on its complement."""

    name = "beta-binomial"
    likelihood: ClassVar[type[d.Distribution]] = d.Binomial
    procedure = "Clopper-Pearson"
    complement = True

    def get_trial_count(self, row: Row) -> Operand:
        """Return the number of trials in `row`."""
        return row.n

    def statistics(self, row: Row) -> dict[str, Aggregate]:
        """Declare the total successes and failures of `row`, swapped if the slot is ``1 - theta``."""
        counts = row.y, self.get_trial_count(row) - row.y
        successes, failures = reversed(counts) if row.offset is ONE else counts
        return {"successes": total(successes), "failures": total(failures)}

    def constant(self, row: Row) -> Operand:
        """Return the terms of the log density of `row` that `log_likelihood` omits; only the evidence needs them."""
        return log_choose(row.n, row.y)

    def predictive(self, posterior: d.Beta, row: Row) -> d.Distribution:
        """Return the beta-binomial distribution of the successes in the trials of `row`, given `posterior`."""
        return d.BetaBinomial(row.n, **_get_success_probability_distribution(posterior, row).values)

    def confidence(self, s: Statistics) -> tuple[d.Beta, d.Beta]:
        """Return the betas whose quantiles are the lower and upper Clopper-Pearson limits for the statistics `s`."""
        return d.Beta(s.successes, s.failures + 1), d.Beta(s.successes + 1, s.failures)


class BetaBernoulli(BetaBinomial):
    """Beta prior on the success probability of a Bernoulli: a binomial with one trial."""

    name = "beta-Bernoulli"
    likelihood = d.Bernoulli

    def get_trial_count(self, row: Row) -> Operand:
        """Return 1, the number of trials in any `row`."""
        return 1.0

    def constant(self, row: Row) -> Operand:
        """Return 0 for any `row`: `log_likelihood` omits nothing."""
        return 0.0

    def predictive(self, posterior: d.Beta, row: Row) -> d.Distribution:
        """Return the Bernoulli distribution for `row` whose probability is the mean of `posterior`."""
        return d.Bernoulli(_get_success_probability_distribution(posterior, row).mean())


class BetaNegativeBinomial(BetaFamily):
    """Beta prior on the success probability of a negative binomial, which counts failures."""

    name = "beta-negative binomial"
    likelihood: ClassVar[type[d.Distribution]] = d.NegativeBinomial
    procedure = "exact, for sampling until a set number of successes"

    def get_success_count(self, row: Row) -> Operand:
        """Return the number of successes at which sampling stops in `row`."""
        return row.r

    def statistics(self, row: Row) -> dict[str, Aggregate]:
        """Declare the totals of the successes and the failures of `row` as the sufficient statistics."""
        return {"successes": total(self.get_success_count(row)), "failures": total(row.y)}

    def constant(self, row: Row) -> Operand:
        """Return the terms of the log density of `row` that `log_likelihood` omits; only the evidence needs them."""
        return log_choose(row.y + row.r - 1, row.y)

    def predictive(self, posterior: d.Beta, row: Row) -> d.Distribution:
        """Return the beta negative binomial distribution of the failures in `row`, given `posterior`."""
        return d.BetaNegativeBinomial(self.get_success_count(row), **posterior.values)

    def confidence(self, s: Statistics) -> tuple[d.Beta, d.Beta]:
        """Return the betas whose quantiles are the lower and upper exact confidence limits for the statistics `s`."""
        return d.Beta(s.successes, s.failures + 1), d.Beta(s.successes, s.failures)


class BetaGeometric(BetaNegativeBinomial):
    """Beta prior on the success probability of a geometric: a negative binomial with one success."""

    name = "beta-geometric"
    likelihood = d.Geometric

    def get_success_count(self, row: Row) -> Operand:
        """Return 1, the number of successes at which sampling stops in any `row`."""
        return 1.0

    def constant(self, row: Row) -> Operand:
        """Return 0 for any `row`: `log_likelihood` omits nothing."""
        return 0.0


class DirichletMultinomial(Family):
    """Dirichlet prior on the category probabilities of a multinomial."""

    name = "Dirichlet-multinomial"
    prior = d.Dirichlet
    likelihood: ClassVar[type[d.Distribution]] = d.Multinomial
    slot = "p"

    def statistics(self, row: Row) -> dict[str, list[Aggregate]]:
        """Declare the total of each category's count in `row` as the sufficient statistics."""
        return {"counts": [total(count) for count in row.y]}

    def update(self, prior: d.Dirichlet, s: Statistics) -> d.Dirichlet:
        """Return the Dirichlet posterior: `prior` plus the category counts in the statistics `s`."""
        return d.Dirichlet(prior.values["alpha"] + s.counts)

    def log_likelihood(self, theta: FloatArray, s: Statistics) -> FloatArray:
        """Return the log likelihood of `theta`, up to a constant, from the sufficient statistics `s`."""
        return xlogy(s.counts, theta).sum(axis=-1)

    def constant(self, row: Row) -> Operand:
        """Return the terms of the log density of `row` that `log_likelihood` omits; only the evidence needs them."""
        return log_gamma(row.n + 1) - build_sum([log_gamma(count + 1) for count in row.y])

    def log_evidence(self, prior: d.Dirichlet, s: Statistics) -> FloatArray:
        """Return the log marginal likelihood of the statistics `s` under `prior`, without the `constant` terms."""
        alpha = prior.values["alpha"]
        log_numerator = log_rising_factorial(alpha, s.counts).sum(axis=-1)
        return log_numerator - log_rising_factorial(alpha.sum(axis=-1), s.counts.sum(axis=-1))

    def estimate(self, s: Statistics) -> FloatArray:
        """Return the maximum-likelihood probabilities: the proportion of each category in the statistics `s`."""
        return s.counts / s.counts.sum(axis=-1, keepdims=True)

    def surprise(self, prior: d.Dirichlet, s: Statistics) -> FloatArray:
        """Return the smaller tail probability of the two most extreme counts in `s` under `prior`.

        It is multiplied by the number of categories minus 1, as a Bonferroni correction.
        """
        alpha, counts = np.broadcast_arrays(prior.values["alpha"], s.counts)
        trial_count = counts.sum(axis=-1, keepdims=True)
        marginals = d.BetaBinomial(trial_count, alpha, alpha.sum(axis=-1, keepdims=True) - alpha)
        # A beta-binomial tail is a long sum, so evaluate only the categories with the lowest and highest z-score.
        z_scores = (counts - marginals.mean()) / marginals.sd()
        extreme_indices = np.argsort(z_scores, axis=-1)[..., [0, -1]]

        def select_extremes(array: FloatArray) -> FloatArray:
            return np.take_along_axis(np.broadcast_to(array, counts.shape), extreme_indices, axis=-1)

        tail_probabilities = compute_min_tail_probability(marginals.map(select_extremes), select_extremes(counts))
        return tail_probabilities.min(axis=-1) * (counts.shape[-1] - 1)


class DirichletCategorical(DirichletMultinomial):
    """Dirichlet prior on the probabilities of a categorical, whose categories are numbered from 1."""

    name = "Dirichlet-categorical"
    likelihood = d.Categorical

    def statistics(self, row: Row) -> dict[str, list[Aggregate]]:
        """Declare, for each category, the number of times that `row` takes it as the sufficient statistics."""
        return {"counts": [total(equal(row.y, k + 1)) for k in range(len(row.p))]}

    def constant(self, row: Row) -> Operand:
        """Return 0 for any `row`: `log_likelihood` omits nothing."""
        return 0.0


FAMILIES = (
    BetaBernoulli,
    BetaBinomial,
    BetaGeometric,
    BetaNegativeBinomial,
    DirichletCategorical,
    DirichletMultinomial,
)
