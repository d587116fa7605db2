"""Intervals against their definitions and brute force."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats as st

import bayesspec.distributions as D
from bayesspec.distributions.intervals import centered, equal_tail, hpd, shortest

pytestmark = pytest.mark.filterwarnings("error")


def get_class_name(distribution):
    return type(distribution).__name__


CONTINUOUS = [
    D.Beta([15, 0.5, 1, 1.05, 0.7, 1, 4e5, 2], [7, 0.6, 5, 20, 3, 0.5, 6e5, 1.3]),
    D.Gamma([0.5, 1.2, 3, 500], 2),
    D.LogNormal(0, [0.1, 2.5]),
    D.StudentT([1.5, 30], 2, 3),
    D.Laplace([1], 2),
    D.InverseGamma([1.3, 40], 2),
    D.Truncated(D.Normal(0, 1), [-1, -3, 2], [3, 2.5, 9]),
    D.Mixture([D.Normal(0, 1), D.Normal([1, 3, 6, 500], 0.5)], [1, 2]),
    D.Mixture([D.Normal([0], 0.01), D.Normal(0.5, 10), D.Gamma(90, 2)], [1, 2, 1]),
    D.Mixture([D.Beta([0.5], 8), D.Beta(20, 10)], [1, 2]),
    D.BatchMixture(np.zeros(3), D.Normal([[0, 0], [0.5, 8], [1, 20]], 1)),
]


@pytest.mark.parametrize("probability", [0.5, 0.95])
@pytest.mark.parametrize("distribution", CONTINUOUS, ids=get_class_name)
def test_intervals_continuous_satisfy_definitions(distribution, probability):
    for method in (equal_tail, centered, shortest):
        lower, upper, mass = method(distribution, probability)
        assert_allclose([distribution.cdf(upper) - distribution.cdf(lower), mass], probability, rtol=1e-9)
    tails = np.linspace(0, 1 - probability, 201)[:, None]
    assert (
        upper - lower
        <= (distribution.upper_quantile(1 - probability - tails) - distribution.quantile(tails)).min(axis=0)
        * (1 + 1e-9)
    ).all()

    lower, upper, mass = hpd(distribution, probability)
    assert_allclose(mass, distribution.cdf(upper) - distribution.cdf(lower), rtol=1e-9)
    assert_allclose(np.nansum(mass, axis=0), probability, rtol=1e-9)
    bounds, x = np.concatenate([lower, upper]), distribution.quantile(np.linspace(0.0005, 0.9995, 700)[:, None])
    boundary_log_densities = np.where(
        (bounds > distribution.support()[0]) & (bounds < distribution.support()[1]),
        distribution.log_density(bounds),
        np.nan,
    )
    assert_allclose(np.nanmax(boundary_log_densities, axis=0), np.nanmin(boundary_log_densities, axis=0), atol=1e-8)
    is_inside = ((x[:, None] >= lower) & (x[:, None] <= upper)).any(axis=1)
    assert_array_equal(is_inside, distribution.log_density(x) >= np.nanmin(boundary_log_densities, axis=0))


def test_centered_interval_is_symmetric_unless_clipped():
    lower, upper, _ = centered(D.Gamma([30, 1], 1), 0.95)
    assert_allclose([lower[0] + upper[0], lower[1]], [60, 0])


DISCRETE = [
    D.Poisson(4),
    D.Poisson(900),
    D.Binomial(11, 0.5),
    D.Binomial(10, 0.99),
    D.DiscreteUniform(1, 20),
    D.BetaBinomial(20, 0.5, 0.5),
    D.NegativeBinomial(3, 0.02),
    D.Categorical([0.45, 0.02, 0.3, 0.23]),
    D.Mixture([D.Poisson(2), D.Poisson(30)], [1, 1]),
    D.Mixture([D.Point(0), D.Poisson(2500)], [1, 3]),
    D.Mixture([D.Poisson(100), D.Poisson(2500)], [1, 1.2]),
    D.Truncated(D.Poisson(8), 7, 30),
]


@pytest.mark.parametrize("probability", [0.6, 0.9])
@pytest.mark.parametrize("distribution", DISCRETE, ids=get_class_name)
def test_intervals_discrete_match_enumeration(distribution, probability):
    k = np.arange(3000.0)
    masses = distribution.mass_at(k)
    order = np.argsort(-masses.round(13), kind="stable")
    expected_values = np.sort(order[: np.searchsorted(np.cumsum(masses[order]), probability - 1e-12) + 1])
    lower, upper, mass = hpd(distribution, probability)
    assert_array_equal(
        np.concatenate([np.arange(a, b + 1) for a, b in zip(lower, upper, strict=True)]), expected_values
    )
    assert_allclose(mass.sum(), masses[expected_values].sum())

    cumulative_masses = np.r_[0, np.cumsum(masses)]
    count = next(
        n for n in range(1, 3000) if (cumulative_masses[n:] - cumulative_masses[:-n]).max() >= probability - 1e-12
    )
    run_masses = (cumulative_masses[count:] - cumulative_masses[:-count]).round(12)
    assert_allclose(
        shortest(distribution, probability), [run_masses.argmax(), run_masses.argmax() + count - 1, run_masses.max()]
    )

    distance = abs(k - distribution.mean()).round(9)
    half_width = next(h for h in np.unique(distance) if masses[distance <= h].sum() >= probability - 1e-12)
    assert_allclose(centered(distribution, probability)[2], masses[distance <= half_width].sum())


def test_hpd_huge_discrete_support_is_minimal():
    lower, upper, mass = hpd(D.Binomial(2e9, 0.3), 0.9)
    oracle = st.binom(2e9, 0.3)
    assert 0.9 <= mass < 0.9 + oracle.pmf(lower)
    assert oracle.pmf([lower, upper]).min() >= oracle.pmf([lower - 1, upper + 1]).max()


def test_intervals_flat_density_have_exact_mass():
    assert_allclose(hpd(D.Beta(1, 1), 0.9), [[0.05], [0.95], [0.9]])
    assert_allclose(shortest(D.Truncated(D.Flat(), 0, 10), 0.5), [2.5, 7.5, 0.5])
    piecewise_uniform = D.Mixture([D.Uniform(0, 1), D.Uniform(2, 4)], [1, 1])
    assert_allclose(hpd(piecewise_uniform, 0.9), [[0, 2], [1, 3.6], [0.5, 0.4]], atol=1e-7)


def test_intervals_with_point_mass_select_it_first():
    distribution, z = D.Mixture([D.Point(0), D.Normal([5, 0.5], 1)], [0.4, 0.6]), st.norm.ppf(0.5 + 0.25 / 0.6)
    expected = [[0, 0.5 - z], [5 - z, np.nan]], [[0, 0.5 + z], [5 + z, np.nan]], [[0.4, 0.9], [0.5, np.nan]]
    assert_allclose(hpd(distribution, 0.9), expected)
    assert_allclose(hpd(distribution, 0.3), [[[0, 0]], [[0, 0]], [[0.4, 0.4]]])
    assert_allclose(shortest(distribution, 0.3), [[0, 0], [0, 0], [0.4, 0.4]])
    assert_allclose(shortest(distribution, 0.9)[0], [0, 0.5 - z])


def test_hpd_of_sample_approximates_exact_region():
    rng = np.random.default_rng(7)
    x = np.c_[rng.gamma(3, size=50000), rng.exponential(size=50000), rng.normal(rng.choice([-4, 4], 50000))]
    lower, upper, _ = hpd(D.Sample(x, [[1]]), 0.9)
    assert_allclose(lower, [[0.441, 0, -5.645], [np.nan, np.nan, 2.355]], atol=0.08)
    assert_allclose(upper, [[5.479, 2.303, -2.355], [np.nan, np.nan, 5.645]], atol=0.08)


@pytest.mark.parametrize("method", [equal_tail, centered, shortest, hpd])
@pytest.mark.parametrize("cls", [D.Beta, D.NegativeBinomial])
def test_intervals_invalid_or_empty_batch_give_nan_or_empty(cls, method):
    actual = np.array(method(cls([3, np.nan, -1], 0.4), 0.9))
    assert_allclose(actual[..., 0], method(cls(3, 0.4), 0.9))
    assert np.isnan(actual[..., 1:]).all()
    assert method(cls([], 0.4), 0.9)[0].size == 0


@pytest.mark.parametrize("scale", [1e-140, 1e140])
def test_hpd_extreme_scale_is_equivariant(scale):
    expected = np.array(hpd(D.Gamma([1.5, 3, 200], 1), 0.95)[:2])
    actual = np.array(hpd(D.Gamma([1.5, 3, 200], 1 / scale), 0.95)[:2])
    assert_allclose(actual / scale, expected, rtol=1e-9)
