"""The numerical fallbacks of a distribution that implements only its log density and support."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special as sc
from scipy import stats as st

import bayesspec.distributions as D
from bayesspec.distributions.intervals import hpd

pytestmark = pytest.mark.filterwarnings("error")


class DensityOnly(D.Distribution):
    """Hides all but the log density and support of a built-in, whose closed forms are then the oracle."""

    def __init__(self, reference):
        self.log_density, self.support = reference.log_density, reference.support
        self.shape, self.discrete = reference.shape, reference.discrete


class VonMises(D.Distribution):
    parameters = (D.Parameter("mu", D.REAL), D.Parameter("kappa", D.POSITIVE))

    def support(self):
        return -np.pi, np.pi

    def log_density(self, x):
        return self.kappa * (np.cos(x - self.mu) - 1) - np.log(2 * np.pi * sc.i0e(self.kappa))


@pytest.mark.parametrize(
    "reference",
    [
        D.Normal([0, 1e6, -3e-9, np.nan], [1, 0.5, 1e-10, 1]),
        D.Gamma([0.1, 1, 3, 1e5], [2, 1e-6, 1e9, 1]),
        D.Beta([0.5, 2, 1, 3000], [3, 0.6, 1, 2]),
        D.StudentT([1, 1.5, 2, 2.3], 3, 2),
        D.Laplace(1.2345, 0.01),
        D.LogNormal(2, 3),
        D.Pareto([0.5, 1, 2, 3], 7),
        D.InverseGamma([1, 2.5], 3),
        D.Poisson([0.01, 4.5, 1e7 + 0.5]),
        D.NegativeBinomial(0.5, 1e-5),
        D.Binomial(7, 0.9),
        D.BetaNegativeBinomial(2, [0.7, 1.5, 2.5], 6.5),
    ],
    ids=lambda distribution: distribution.name,
)
def test_fallbacks_density_only_match_closed_forms(reference):
    distribution, p = DensityOnly(reference), np.array([[1e-9], [0.31], [0.9]])
    x, scale = reference.quantile(p), reference.rough()[1]
    assert_allclose(
        [distribution.cdf(x), distribution.sf(x)], [reference.cdf(x), reference.sf(x)], rtol=1e-9, atol=2e-15
    )
    assert_allclose(distribution.quantile(p), x, rtol=1e-9)
    assert_allclose((distribution.mode() - reference.mode()) / scale, 0 * reference.mode(), atol=2e-9)
    assert_allclose(distribution.mean(), reference.mean(), rtol=1e-9, atol=1e-15)
    assert_allclose(distribution.variance(), reference.variance(), rtol=1e-9)


def test_fallbacks_plugin_distribution_match_scipy():
    distribution, oracle = VonMises(0, [0.5, 40]), st.vonmises([0.5, 40])
    assert distribution.name == "VonMises" and distribution.format_spec(1) == "VonMises(0.0, 40.0)"
    assert_allclose(oracle.cdf(distribution.quantile(0.2)), 0.2, rtol=1e-8)
    assert_allclose(distribution.draw(np.random.default_rng(0), (400, 2)).std(axis=0), distribution.sd(), rtol=0.1)
    assert_allclose(D.elicit_from_interval(VonMises, 0.2, 0.9, 0.8).cdf([0.2, 0.9]), [0.1, 0.9], rtol=1e-9)


def test_hpd_periodic_density_has_two_intervals():
    distribution = VonMises(3, 8)
    assert_allclose(distribution.mode(), 3, rtol=1e-10)
    lower, upper, mass = hpd(distribution, 0.9)
    half_width = st.vonmises(8).ppf(0.95)
    assert_allclose([lower, upper], [[-np.pi, 3 - half_width], [3 + half_width - 2 * np.pi, np.pi]], rtol=1e-8)
    assert_allclose(mass.sum(), 0.9)


def test_batch_mixture_quantile_evaluates_at_most_three_cdfs():
    calls = []

    class CdfCounting(DensityOnly):
        def __init__(self, reference):
            super().__init__(reference)
            self.reference, self.rough = reference, reference.rough

        def cdf(self, x):
            calls.append(x)
            return self.reference.cdf(x)

    a = np.linspace(30, 36, 7)[:, None] * [1, 10]
    x = D.BatchMixture(np.zeros(7), CdfCounting(D.Beta(a, 400))).quantile(0.025)
    assert_allclose(st.beta.cdf(x, a, 400).mean(axis=0), 0.025, rtol=1e-9)
    assert len(calls) <= 3
