"""Distributions built from others, against scipy.stats, mpmath and brute force."""

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize
from scipy import stats as st

import bayesspec.distributions as D
from bayesspec.distributions.generic import integration

pytestmark = pytest.mark.filterwarnings("error")
PROBABILITIES = np.array([0.001, 0.3, 0.5, 0.975])


@pytest.mark.parametrize(
    ("distribution", "oracle"),
    [
        (D.Truncated(D.Normal(0, 1), -1, 3), st.truncnorm(-1, 3)),
        (D.Truncated(D.Normal(0, 1), 2, np.inf), st.truncnorm(2, np.inf)),
        (D.Truncated(D.Exponential(2), 900, 901), st.truncexpon(2, 900, 0.5)),
        (D.Truncated(D.LogFlat(), 1, 10), st.loguniform(1, 10)),
        (D.Truncated(D.LogFlat(), 1e-8, 1e8), st.loguniform(1e-8, 1e8)),
        (D.Truncated(D.Flat(), -2, 3), st.uniform(-2, 5)),
        (D.Truncated(D.Gamma(3, rate=0), 0, 5), st.powerlaw(3, scale=5)),
        (D.Truncated(D.Gamma(0.2, rate=0), 0, 5), st.powerlaw(0.2, scale=5)),
        (D.Truncated(D.Pareto(3.5, 0), 2, np.inf), st.pareto(3.5, scale=2)),
        (D.Truncated(D.Cauchy(0, 2), 0, np.inf), st.halfcauchy(scale=2)),
        (D.Shifted(D.Gamma(3, 2), -4), st.gamma(3, -4, 0.5)),
    ],
    ids=lambda distribution: distribution.format_spec() if isinstance(distribution, D.Distribution) else "",
)
def test_truncated_and_shifted_continuous_match_scipy(distribution, oracle):
    x = oracle.ppf(PROBABILITIES)
    assert distribution.proper
    assert_allclose(distribution.log_density(x), oracle.logpdf(x), atol=1e-9)
    assert_allclose([distribution.cdf(x), distribution.sf(x)], [PROBABILITIES, 1 - PROBABILITIES], rtol=1e-9)
    assert_allclose(
        [distribution.quantile(PROBABILITIES), distribution.upper_quantile(1 - PROBABILITIES)], [x, x], rtol=1e-9
    )
    assert_allclose([distribution.mean(), distribution.variance()], oracle.stats(), rtol=1e-9)


@pytest.mark.parametrize(
    ("distribution", "density", "breakpoints", "mode"),
    [
        (D.Truncated(D.Normal(0, 1), 13.3, np.inf), lambda x: mp.exp(-x * x / 2), [13.3, 13.5, 14, 20], 13.3),
        (D.Truncated(D.Normal(0, 1), -np.inf, -136), lambda x: mp.exp(-x * x / 2), [-137, -136.1, -136], -136),
        (D.Truncated(D.Beta(9001, 1001), 0, 0.25), lambda x: x**9000 * (1 - x) ** 1000, [0.248, 0.2497, 0.25], 0.25),
        (D.Truncated(D.Gamma(4, 1), 9000, 9002), lambda x: x**3 * mp.exp(-x), [9000, 9002], 9000),
        (D.Truncated(D.Beta(6, 0), 0, 0.5), lambda x: x**5 / (1 - x), [0, 0.5], 0.5),
        (D.Truncated(D.Normal(0, 1e9), 1, 2), lambda x: mp.exp(-x * x / 2e18), [1, 2], 1),
    ],
    ids=lambda distribution: distribution.format_spec() if isinstance(distribution, D.Distribution) else "",
)
def test_truncated_far_tail_matches_mpmath(distribution, density, breakpoints, mode):
    @mp.workdps(28)
    def integrate_density(weight, upper=mp.inf):
        return mp.quad(lambda x: weight(x) * density(x) / density(mp.mpf(mode)), [min(c, upper) for c in breakpoints])

    total = integrate_density(lambda x: 1)
    mean = integrate_density(lambda x: x) / total
    assert_allclose(
        [distribution.mean(), distribution.variance()],
        [float(mean), float(integrate_density(lambda x: (x - mean) ** 2) / total)],
        rtol=1e-9,
    )
    assert_allclose(float(integrate_density(lambda x: 1, float(distribution.quantile(0.3))) / total), 0.3, rtol=1e-9)
    assert_allclose(distribution.log_density(mode), -float(mp.log(total)), atol=1e-9)
    assert distribution.mode() == mode


def test_truncated_zero_or_infinite_mass_is_not_proper():
    assert_array_equal(D.Truncated(D.LogFlat(), [0, 1, 1], [1, np.inf, 2]).proper, [False, False, True])
    assert_array_equal(D.Truncated(D.Beta(6, 0), 0.5, [1, 0.9]).proper, [False, True])
    assert_array_equal(D.Truncated(D.Gamma(0, 1), [0, 1], np.inf).proper, [False, True])
    assert np.isnan(D.Truncated(D.Beta(2, 2), 3, 4).log_density(3.5))


def generate_discrete_cases():
    k = np.arange(-5.0, 700)
    poisson, log_poisson = st.poisson.pmf, st.poisson.logpmf
    yield D.Truncated(D.Poisson(4), 1, 6), k, poisson(k, 4) * (k >= 1) * (k <= 6)
    yield D.Truncated(D.Poisson(2), 500, np.inf), k, np.exp(np.where(k >= 500, log_poisson(k, 2) + 2270, -np.inf))
    yield D.Truncated(D.Binomial(30, 0.5), 2.5, 11.5), k, st.binom.pmf(k, 30, 0.5) * (k > 2) * (k < 12)
    yield D.Shifted(D.BetaBinomial(40, 2, 3), -3), k, st.betabinom.pmf(k + 3, 40, 2, 3)
    yield D.Mixture([D.Point(0), D.Poisson(90.5)], [1, 30]), k, (k == 0) + 30 * poisson(k, 90.5)
    yield D.Mixture([D.Poisson(3.5), D.Poisson(300.5)], [1, 20]), k, poisson(k, 3.5) + 20 * poisson(k, 300.5)
    rates = np.array([[20.0], [24], [200]])
    yield D.BatchMixture(np.log([1, 2, 1.1]), D.Poisson(rates)), k, [1, 2, 1.1] @ poisson(k, rates)
    yield (
        D.Finite([[7], [2], [7], [40], [np.nan]], [[1], [2.5], [2], [1], [0]]),
        k,
        3 * (k == 7) + 2.5 * (k == 2) + (k == 40),
    )


@pytest.mark.parametrize(("distribution", "k", "masses"), list(generate_discrete_cases()))
def test_derived_discrete_distributions_match_enumeration(distribution, k, masses):
    masses = masses / masses.sum()
    assert distribution.discrete
    assert_allclose(distribution.mass_at(k), masses, rtol=1e-9, atol=1e-300)
    assert_allclose(distribution.cdf(k), np.cumsum(masses), rtol=1e-9, atol=1e-300)
    assert_array_equal(distribution.quantile(PROBABILITIES), k[np.searchsorted(np.cumsum(masses), PROBABILITIES)])
    assert_allclose(
        np.ravel([distribution.mean(), distribution.variance()]),
        [k @ masses, (k - k @ masses) ** 2 @ masses],
        rtol=1e-9,
    )
    assert_allclose(distribution.probability_between(2, 40), masses[(k > 2) & (k < 40)].sum(), rtol=1e-9)
    assert distribution.mode() == k[masses.argmax()]


def test_mixture_continuous_components_match_scipy():
    distribution = D.Mixture([D.Normal(0, 1), D.Gamma(40, 5), D.Normal(np.nan, 1)], [1, [3, 0.5], 0])
    w = np.array([0.25, 2 / 3])
    first, second = st.norm(), st.gamma(40, scale=0.2)
    x = distribution.quantile(PROBABILITIES[:, None])
    assert_allclose(w * first.cdf(x) + (1 - w) * second.cdf(x), np.c_[PROBABILITIES, PROBABILITIES], rtol=1e-11)
    assert_allclose(np.exp(distribution.log_density(x)), w * first.pdf(x) + (1 - w) * second.pdf(x))
    assert_allclose(distribution.variance(), w + (1 - w) * second.moment(2) - ((1 - w) * 8) ** 2)
    assert_allclose(distribution.mode(), [7.8, 0], atol=1e-9)
    assert_allclose(distribution.log_cdf(-200), np.log(w) + first.logcdf(-200))
    assert_allclose(distribution.draw(np.random.default_rng(0), (20000, 2)).mean(axis=0), (1 - w) * 8, atol=0.1)
    assert (
        distribution.map(lambda a: a[1]).format_spec(digits=2).endswith("Normal(nan, sd=1)], weights=[0.67, 0.33, 0])")
    )
    assert distribution.describe_all_elements()[1]["components"][1] == {
        "distribution": "Gamma",
        "parameters": {"shape": 40, "rate": 5},
    }


def test_mixture_mode_at_kink_or_jump_is_exact():
    assert D.Mixture([D.Laplace(1.234, 1), D.Normal(0, 3)], [1, 1]).mode() == 1.234
    assert D.Mixture([D.Pareto(3, 2), D.Pareto(5, 2.5)], [1, 1]).mode() == 2.5


def test_mixture_with_point_mass_matches_closed_form():
    distribution = D.Mixture([D.Point(0.3), D.Normal(0, 1)], [0.4, 0.6])
    assert distribution.has_atoms and not distribution.discrete
    assert distribution.median() == distribution.mode() == distribution.upper_quantile(0.3) == 0.3
    assert_allclose(distribution.log_density([0.3, 1]), np.log([0.4, 0.6 * st.norm.pdf(1)]))
    assert_allclose(distribution.probability_between(0.3, np.inf), 0.6 * st.norm.sf(0.3))
    assert_allclose(distribution.quantile(0.9), st.norm.ppf(0.5 / 0.6))
    truncated = D.Truncated(distribution, 0.3, np.inf)
    total = 0.4 + 0.6 * st.norm.sf(0.3)
    assert_allclose(
        [truncated.mass_at(0.3), truncated.mean()], [0.4 / total, (0.12 + 0.6 * st.norm.pdf(0.3)) / total], rtol=1e-9
    )
    assert truncated.median() == 0.3


def test_batch_mixture_of_betas_matches_scipy():
    rng = np.random.default_rng(5)
    a, b, w = rng.uniform(20, 30, (9, 4)), rng.uniform(50, 90, (9, 1)), rng.dirichlet(np.ones(9))
    distribution, components = D.BatchMixture(np.log(w) + 700, D.Beta(a, b)), st.beta(a, b)
    assert distribution.shape == (4,) and distribution.name is None
    for p in (1e-30, 0.025, 0.5):
        assert_allclose(
            [w @ components.cdf(distribution.quantile(p)), w @ components.sf(distribution.upper_quantile(p))],
            p,
            rtol=1e-9,
        )
    assert_allclose(
        distribution.variance(), w @ (components.var() + components.mean() ** 2) - (w @ components.mean()) ** 2
    )

    def compute_slope(x):
        return w @ (components.pdf(x) * ((a - 1) / x - (b - 1) / (1 - x)))

    assert_allclose(
        distribution.mode(),
        [optimize.brentq(lambda x, r=r: compute_slope(x)[r], 0.1, 0.5, xtol=1e-15) for r in range(4)],
        rtol=1e-9,
    )
    assert_allclose(distribution.draw(rng, (20000, 4)).mean(axis=0), distribution.mean(), atol=0.002)
    assert_allclose(distribution.map(lambda a: a[2:]).cdf(np.full((30000, 1), 0.3))[-1], (w @ components.cdf(0.3))[2:])


def test_censored_log_density_uses_tail_probabilities():
    distribution = D.Censored(D.Weibull([[2], [3]], 1), right=[0, 1, 0, 1], left=[0, 0, 1, 0])
    oracle = st.weibull_min([[2], [3]])
    expected = np.c_[oracle.logpdf(0.5), oracle.logsf(2), oracle.logcdf(0.1), oracle.logsf(90)]
    assert_allclose(distribution.log_density([0.5, 2, 0.1, 90]), expected)


def test_finite_fractional_values_are_atoms_but_not_discrete():
    distribution = D.Finite([[0.5, 1], [0.25, 2], [0.5, 3]], [[1], [1], [2]])
    assert distribution.has_atoms and not distribution.discrete
    assert_array_equal(
        [distribution.mode(), distribution.quantile(0.25), distribution.mass_at(0.5), distribution.sf(2)],
        [[0.5, 3], [0.25, 1], [0.75, 0], [0, 0.5]],
    )


def test_sample_weighted_draws_approximate_gamma():
    rng = np.random.default_rng(6)
    x = rng.exponential(2, (60000, 1))
    distribution, oracles = D.Sample(np.c_[x, x], np.c_[np.exp(-x / 2), x**2 * np.exp(-x / 2)]), st.gamma([1, 3])
    assert not distribution.has_atoms
    assert_allclose(
        [distribution.mean(), distribution.sd(), distribution.median()],
        [oracles.mean(), oracles.std(), oracles.median()],
        rtol=0.02,
    )
    assert_allclose(np.exp(distribution.log_density([[0.01, 1], [1, 3]])), oracles.pdf([[0.01, 1], [1, 3]]), rtol=0.06)
    assert_allclose(distribution.mode(), [0, 2], atol=0.15)
    assert_allclose(distribution.cdf(distribution.quantile(0.3)), 0.3)


@pytest.mark.parametrize(
    ("cls", "lower", "upper"),
    [
        *((cls, 2, 9) for cls in (D.Normal, D.Cauchy, D.Laplace, D.Uniform, D.Gamma, D.InverseGamma, D.Pareto)),
        *((cls, 3e6, 3.1e6) for cls in (D.Normal, D.Gamma, D.InverseGamma, D.LogNormal, D.Weibull, D.Pareto)),
        *((cls, 1e-7, 0.5) for cls in (D.Beta, D.Gamma, D.LogNormal, D.Weibull, D.Lomax, D.InverseGamma)),
        *((D.Beta, *bounds) for bounds in [(0.1, 0.3), (0.001, 0.999), (1e-6, 2e-6), (0.4999, 0.5001), (0.99, 0.9999)]),
    ],
)
def test_elicitation_valid_interval_reproduces_quantiles(cls, lower, upper):
    assert_allclose(D.elicit_from_interval(cls, lower, upper, 0.9).quantile([0.05, 0.95]), [lower, upper], rtol=1e-10)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ((D.Poisson, 1, 2, 0.9), "two parameters"),
        ((D.Beta, 0.5, 1.2, 0.9), "strictly between 0 and 1"),
        ((D.Normal, 2, 1, 0.9), "must be below"),
        ((D.Normal, 1, 2, 90), "between 0 and 1"),
        ((D.Lomax, 1, 2, 0.9), "no Lomax has"),
    ],
)
def test_elicitation_invalid_interval_raises_with_reason(arguments, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        D.elicit_from_interval(*arguments)


def test_mixture_mode_distant_points_is_most_probable():
    assert D.Mixture([D.Point(0), D.Point(1e6)], [1, 2]).mode() == 1e6


@pytest.mark.parametrize(
    "distribution",
    [
        D.Truncated(D.Gamma(1.2, 700), [2e-35, 1e-3, 0], [5e-31, 2e-3, 1e-4]),
        D.Truncated(D.Beta([0.03, 40, 3], 22), [1e-205, 0.7, 0], [0.97, 1, 0.2]),
        D.Truncated(D.Normal(-1.2666, 0.056425), [-1.9133, -1.3], -0.91033),
    ],
)
def test_truncated_moments_agree_with_integration(distribution):
    with np.errstate(all="ignore"):
        expected = [
            mean := integration.integrate_mean(distribution),
            integration.integrate_variance(distribution, mean),
        ]
    assert_allclose([distribution.mean(), distribution.variance()], expected, rtol=1e-9, equal_nan=False)


def test_truncated_quantile_near_bound_is_accurate():
    x = D.Truncated(D.Normal(0, 1e4), -66007, -6489).quantile(1e-15)
    assert_allclose(x + 66007, 1e-15 * st.norm.cdf(-0.6489) / st.norm.pdf(-66007, 0, 1e4), rtol=1e-4)


@pytest.mark.parametrize("cls", [D.Normal, D.Cauchy, D.Laplace, D.Uniform])
def test_elicitation_interval_centered_on_zero_reproduces_quantiles(cls):
    assert_allclose(D.elicit_from_interval(cls, -2, 2, 0.9).quantile([0.05, 0.95]), [-2, 2], rtol=1e-10)
