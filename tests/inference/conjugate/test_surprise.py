"""The prior predictive tails behind `prior_conflict`, against scipy.stats."""

import numpy as np
import pytest
from scipy import stats

from bayesspec import distributions as d
from bayesspec.inference.conjugate import Statistics
from bayesspec.inference.conjugate.beta_dirichlet import DirichletMultinomial
from bayesspec.inference.conjugate.support_bounds import BetaBinomialHypergeometric, PoissonBinomial


def test_dirichlet_surprise_applies_bonferroni_correction():
    actual = DirichletMultinomial().surprise(d.Dirichlet([20, 2, 2]), Statistics(counts=np.array([3.0, 14.0, 13.0])))
    assert actual == pytest.approx(2 * stats.betabinom.cdf(3, 30, 20, 4))


def test_poisson_binomial_surprise_equals_poisson_tail():
    actual = PoissonBinomial().surprise(d.Poisson(10), Statistics(seen=np.array(16.0), p=0.5))
    assert actual == pytest.approx(stats.poisson.sf(15, 5))


def test_hypergeometric_surprise_equals_beta_binomial_tail():
    sample = Statistics(found=np.array(9.0), draws=10.0, population=50.0)
    actual = BetaBinomialHypergeometric().surprise(d.BetaBinomial(50, 1, 20), sample)
    assert actual == pytest.approx(stats.betabinom.sf(8, 10, 1, 20))
