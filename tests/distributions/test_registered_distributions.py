"""The same checks for every registered distribution, against scipy.stats."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats as st

import bayesspec.distributions as D

REGISTERED = {cls.__name__: cls for cls in D.bayesspec_distributions()}
SCALE = np.array([[2.0, 0.6, 0.1], [0.6, 1.0, -0.3], [0.1, -0.3, 1.5]])


class TransformedOracle:
    """The distribution of g(X) for an increasing g, given with its inverse and the inverse's log slope."""

    def __init__(self, base, forward, inverse, log_slope, moments):
        self.logpdf = lambda x: base.logpdf(inverse(x)) + log_slope(x)
        self.cdf, self.sf = lambda x: base.cdf(inverse(x)), lambda x: base.sf(inverse(x))
        self.ppf, self.stats = lambda p: forward(base.ppf(p)), lambda: moments


def exponentiate_oracle(base):
    return TransformedOracle(base, np.exp, np.log, lambda x: -np.log(x), (np.inf, np.inf))


class TwoSidedLomaxOracle:
    def __init__(self, loc, shape, scale):
        half = st.lomax(shape, scale=scale)
        self.logpdf = lambda x: half.logpdf(abs(x - loc)) - np.log(2)
        self.cdf = lambda x: np.where(x < loc, half.sf(loc - x) / 2, 1 - half.sf(x - loc) / 2)
        self.sf = lambda x: self.cdf(2 * loc - x)
        self.ppf = lambda p: loc + np.sign(p - 0.5) * half.isf(2 * np.minimum(p, 1 - p))
        self.stats = lambda: (loc, half.moment(2))


class ParetoUniformOracle:
    """Uniform(0, theta) with a Pareto theta, by integration over theta."""

    def __init__(self, shape, scale):
        upper_bound = st.pareto(shape, scale=scale)

        def vectorize_tail_expectation(f):
            return np.vectorize(
                lambda x: upper_bound.expect(lambda t: f(x, t), lb=max(x, scale), epsabs=0, epsrel=1e-11)
            )

        self.logpdf = lambda x: np.log(vectorize_tail_expectation(lambda x, t: 1 / t)(x))
        self.sf = vectorize_tail_expectation(lambda x, t: 1 - x / t)
        self.cdf = lambda x: upper_bound.cdf(x) + x * np.exp(self.logpdf(x))
        self.ppf = lambda p: scale * np.array([1e-6, 0.1, 0.5, 1, 1.5, 4, 20])
        self.stats = lambda: (upper_bound.mean() / 2, upper_bound.moment(2) / 3 - upper_bound.mean() ** 2 / 4)


UNIVARIATE = {
    "Normal": (st.norm, [(1, 2), (-300, 0.01)]),
    "StudentT": (st.t, [(5, 1, 2), (1.5, 0, 0.1), (300, -2, 1)]),
    "Cauchy": (st.cauchy, [(1, 2)]),
    "Laplace": (st.laplace, [(1, 2)]),
    "Uniform": (lambda a, b: st.uniform(a, b - a), [(0, 3), (-2, 5)]),
    "Gamma": (lambda a, b: st.gamma(a, scale=1 / b), [(3, 2), (0.3, 0.01), (1, 1), (900, 7)]),
    "Exponential": (lambda rate: st.expon(scale=1 / rate), [(2.5,)]),
    "InverseGamma": (lambda a, b: st.invgamma(a, scale=b), [(5, 2), (1.5, 3), (0.7, 1)]),
    "LogNormal": (lambda mu, sd: st.lognorm(sd, scale=np.exp(mu)), [(1, 0.5), (-3, 2)]),
    "Weibull": (lambda k, s: st.weibull_min(k, scale=s), [(2, 3), (0.6, 1), (70, 2)]),
    "HalfNormal": (lambda sd: st.halfnorm(scale=sd), [(2,)]),
    "HalfCauchy": (lambda s: st.halfcauchy(scale=s), [(2,)]),
    "Pareto": (lambda a, m: st.pareto(a, scale=m), [(3, 2), (1.5, 1)]),
    "Lomax": (lambda a, s: st.lomax(a, scale=s), [(3, 2), (1.5, 10)]),
    "Beta": (st.beta, [(15, 7), (0.5, 3), (1, 4), (2, 900)]),
    "Bernoulli": (st.bernoulli, [(0.3,), (0.8,)]),
    "Binomial": (st.binom, [(20, 0.3), (5000, 0.001), (100000, 0.5)]),
    "Poisson": (st.poisson, [(4.5,), (0.01,), (800.5,)]),
    "ShiftedPoisson": (st.poisson, [(4.5, 7)]),
    "Geometric": (lambda p: st.geom(p, loc=-1), [(0.3,), (0.001,)]),
    "NegativeBinomial": (st.nbinom, [(3.5, 0.3), (0.4, 0.05), (200, 0.9)]),
    "BetaBinomial": (st.betabinom, [(20, 2, 3), (12, 0.5, 0.7), (1500, 3, 4)]),
    "Hypergeometric": (st.hypergeom, [(50, 20, 10), (30, 25, 20)]),
    "DiscreteUniform": (lambda a, b: st.randint(a, b + 1), [(-3, 9)]),
    "Categorical": (lambda p: st.rv_discrete(values=(np.arange(len(p)) + 1, p))(), [([0.15, 0.6, 0.25],)]),
    "Point": (lambda value: st.randint(value, value + 1), [(3,)]),
    "BetaPrime": (lambda a, b, s: st.betaprime(a, b, scale=s), [(3, 5, 2), (0.6, 1.5, 1)]),
    "BetaNegativeBinomial": (st.betanbinom, [(3, 9, 4), (1, 12, 5)]),
    "Burr": (lambda k, c, s: st.burr12(c, k, scale=s), [(3, 2, 1.5), (6, 0.7, 2)]),
    "TwoSidedLomax": (TwoSidedLomaxOracle, [(1, 4, 2)]),
    "ParetoUniform": (ParetoUniformOracle, [(4, 2)]),
    "LogStudentT": (lambda *a: exponentiate_oracle(st.t(*a)), [(20, 1, 0.3)]),
    "LogLomax": (lambda a, s, m: exponentiate_oracle(st.lomax(a, loc=np.log(m), scale=s)), [(9, 4, 2)]),
}
MULTIVARIATE = {
    "Multinomial": (st.multinomial, (12, [0.2, 0.5, 0.3]), lambda n, p: n * np.array(p)),
    "Dirichlet": (st.dirichlet, ([2, 0.5, 7],), lambda a: st.dirichlet(a).mean()),
    "MultivariateNormal": (st.multivariate_normal, ([1, -2, 0.5], SCALE), lambda mean, cov: mean),
    "Wishart": (st.wishart, (6.5, SCALE), lambda *a: st.wishart(*a).mean()),
    "InverseWishart": (st.invwishart, (11.5, SCALE), lambda *a: st.invwishart(*a).mean()),
}
IMPROPER = {"Flat": ((0, 5), lambda x: 0 * x, 2), "LogFlat": ((), lambda x: -np.log(x), np.log(3))}
PROBABILITIES = np.array([1e-6, 0.013, 0.21, 0.52, 0.77, 0.985, 1 - 1e-5])


@pytest.fixture(
    params=[(name, values) for name, (_, cases) in UNIVARIATE.items() for values in cases], ids=str, scope="module"
)
def distribution_and_oracle(request):
    name, values = request.param
    return REGISTERED[name](*values), UNIVARIATE[name][0](*values)


def test_registered_classes_all_have_oracles():
    assert set(REGISTERED) == {*UNIVARIATE, *MULTIVARIATE, *IMPROPER}


def test_density_and_tails_match_oracle(distribution_and_oracle):
    distribution, oracle = distribution_and_oracle
    x = oracle.ppf(PROBABILITIES)
    assert_allclose(
        distribution.log_density(x),
        (oracle.logpmf if distribution.discrete else oracle.logpdf)(x),
        rtol=1e-9,
        atol=1e-9,
    )
    # scipy takes some discrete upper tails as 1 - cdf.
    atol = 1e-11 if distribution.discrete else 0
    assert_allclose(distribution.cdf(x), oracle.cdf(x), rtol=1e-9)
    assert_allclose(distribution.sf(x), oracle.sf(x), rtol=1e-9, atol=atol)
    assert_allclose(
        np.exp([distribution.log_cdf(x), distribution.log_sf(x)]), [distribution.cdf(x), distribution.sf(x)], rtol=1e-10
    )
    expected_mass = oracle.cdf(x[4] - distribution.discrete) - oracle.cdf(x[1])
    assert_allclose(distribution.probability_between(x[1], x[4]), max(expected_mass, 0), rtol=1e-9)
    assert_allclose(distribution.mass_at(x), oracle.pmf(x) if distribution.discrete else 0, rtol=1e-9)


def test_quantiles_match_oracle(distribution_and_oracle):
    distribution, oracle = distribution_and_oracle
    x = oracle.ppf(PROBABILITIES)
    below, above = (PROBABILITIES, 1 - PROBABILITIES) if distribution.discrete else (oracle.cdf(x), oracle.sf(x))
    assert_allclose(distribution.quantile(below), x, rtol=1e-9)
    assert_allclose(distribution.upper_quantile(above[1:]), x[1:], rtol=1e-9)
    assert_array_equal([distribution.quantile(0), distribution.upper_quantile(0)], distribution.support())


def test_moments_and_mode_match_oracle(distribution_and_oracle):
    distribution, oracle = distribution_and_oracle
    with np.errstate(all="ignore"):
        mean, variance = oracle.stats()
    assert_allclose(distribution.mean(), mean, rtol=1e-9)
    assert_allclose(distribution.variance(), 0 if distribution.name == "Point" else variance, rtol=1e-9)
    quantiles = distribution.quantile(np.linspace(0.001, 0.999, 999))
    if distribution.name in ("Uniform", "ParetoUniform"):
        assert np.isnan(distribution.mode())
    else:
        assert distribution.log_density(distribution.mode()) >= distribution.log_density(quantiles).max() - 1e-12


def test_methods_outside_support_return_limits(distribution_and_oracle):
    distribution, _ = distribution_and_oracle
    x = np.array([-np.inf, distribution.support()[0] - 1, distribution.support()[1] + 1, np.inf, np.nan])
    assert_array_equal(distribution.log_density(x), [-np.inf] * 4 + [np.nan])
    assert_array_equal(distribution.cdf(x), [0, 0, 1, 1, np.nan])
    assert_array_equal(distribution.log_sf(x), [0, 0, -np.inf, -np.inf, np.nan])
    assert_array_equal(distribution.probability_between([-np.inf, 2, np.nan], [np.inf, 1, 1]), [1, 0, np.nan])


def test_draws_follow_cdf(distribution_and_oracle):
    distribution, _ = distribution_and_oracle
    draws, x = distribution.draw(np.random.default_rng(1), (20000,)), distribution.quantile([0.1, 0.5, 0.9])
    assert_allclose((draws[:, None] <= x).mean(axis=0), distribution.cdf(x), atol=0.015)


@pytest.mark.filterwarnings("error")
def test_batch_invalid_element_gives_nan_only_there(distribution_and_oracle):
    distribution, _ = distribution_and_oracle
    first = distribution.parameters[0].name
    batch = type(distribution)(
        **distribution.values | {first: np.stack([distribution.values[first], distribution.values[first] * np.nan])}
    )
    x = distribution.quantile([[0.3], [0.8]])
    for method, arguments in [
        *((name, (x,)) for name in ("log_density", "cdf", "sf", "log_cdf", "log_sf", "mass_at")),
        *((name, (np.array([[0.3], [0.8]]),)) for name in ("quantile", "upper_quantile")),
        *((name, ()) for name in ("mean", "sd", "median", "mode")),
        ("probability_between", (x, x + 2)),
    ]:
        actual = getattr(batch, method)(*arguments)
        assert_allclose(
            actual[..., 0], np.squeeze(getattr(distribution, method)(*arguments)), rtol=1e-12, err_msg=method
        )
        assert np.isnan(actual[..., 1]).all(), method
    assert_array_equal(np.isnan(batch.draw(np.random.default_rng(0), (3, 2))), [[False, True]] * 3)
    assert_array_equal(batch.proper, [True, False])
    assert (
        batch.map(lambda a: a[:1]).describe_all_elements()
        == [distribution.describe_element()]
        == [json.loads(json.dumps(batch.describe_element(0)))]
    )


def test_transform_affine_maps_median(distribution_and_oracle):
    distribution, _ = distribution_and_oracle
    for scale, shift in [(2.5, 0), (-2, 1), (1, 3)]:
        transformed = distribution.transform_affine(scale, shift) or D.Point(scale * distribution.median() + shift)
        assert_allclose(transformed.median(), scale * distribution.median() + shift, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    "name",
    [name for name in UNIVARIATE if REGISTERED[name].get_sum_distribution is not D.Distribution.get_sum_distribution],
    ids=str,
)
def test_sum_distribution_matches_summed_draws(name):
    distribution = REGISTERED[name](*UNIVARIATE[name][1][0])
    cls, values = distribution.get_sum_distribution(distribution.values, 3)
    total, sums = cls(**values), distribution.draw(np.random.default_rng(2), (3, 20000)).sum(axis=0)
    x = total.quantile([0.2, 0.7])
    assert_allclose((sums[:, None] <= x).mean(axis=0), total.cdf(x), atol=0.015)


@pytest.mark.parametrize("name", MULTIVARIATE)
def test_multivariate_distributions_match_oracle(name):
    oracle, values, mean = MULTIVARIATE[name]
    distribution, frozen = REGISTERED[name](*values), oracle(*values)
    draws = distribution.draw(np.random.default_rng(3), (20000, *distribution.mean().shape))
    expected = [(frozen.logpmf if distribution.discrete else frozen.logpdf)(x) for x in draws[:5]]
    assert_allclose(distribution.log_density(draws[:5]), expected, rtol=1e-10)
    assert_allclose(distribution.mean(), mean(*values), rtol=1e-12)
    assert (abs(draws.mean(axis=0) - distribution.mean()) < 5 * draws.std(axis=0) / 20000**0.5).all()
    assert_allclose(draws.std(axis=0), frozen.rvs(20000, random_state=4).std(axis=0), rtol=0.15)
    assert distribution.proper and distribution.find_parameter_error() is None and distribution.shape == ()
    assert distribution.map(lambda a: a[None]).describe_all_elements() == [distribution.describe_element()]


@pytest.mark.parametrize(
    ("distribution", "expected_message"),
    [
        (D.Categorical([0.5, 0.4]), "sum to 1"),
        (D.MultivariateNormal([0, 0], [[1, 2], [2, 1]]), "cov must be positive definite"),
        (D.MultivariateNormal([0, 0], precision=[[1, 2], [0, 1]]), "precision must be symmetric"),
        (D.MultivariateNormal([0, 0], SCALE), "sizes differ"),
        (D.Wishart(2, SCALE), "df must be above 2"),
        (D.InverseWishart(9, SCALE[:2]), "square"),
    ],
)
def test_find_parameter_error_invalid_matrix_or_vector_gives_reason(distribution, expected_message):
    assert expected_message in distribution.find_parameter_error()


@pytest.mark.parametrize("name", IMPROPER)
def test_improper_distributions_have_density_but_no_moments(name):
    values, log_kernel, mass = IMPROPER[name]
    distribution, x = REGISTERED[name](*values), np.array([0.5, 4])
    assert not distribution.proper and np.isnan([distribution.mean(), distribution.cdf(1), distribution.median()]).all()
    assert_allclose(distribution.log_density(x), log_kernel(x))
    assert_allclose(distribution.probability_between(1, 3), mass)


def test_log_density_zero_parameter_is_unnormalized():
    assert_allclose(D.Gamma([0, 3], 0).log_density(2), [-np.log(2), np.log(4)])
    assert_allclose(D.Beta([0, 6], 0).log_density(0.5), np.log([4, 1 / 16]))
    assert not np.any([D.Gamma(3, 0).proper, D.Beta(6, 0).proper, D.InverseGamma(0, 0).proper])


def test_spellings_convert_to_canonical_parameters():
    assert D.Normal.parameters[1].spellings[1].to_first(4.0, {}) == 0.5
    rate = D.Weibull.parameters[1].spellings[0]
    assert_allclose(D.Weibull(2, rate.to_first(3.0, {"shape": 2})).sf(0.5), np.exp(-3 * 0.25))
    assert_allclose(D.MultivariateNormal([0, 0, 0], precision=np.linalg.inv(SCALE)).cov, SCALE)
    assert D.Gamma(3, 2.5).format_spec() == "Gamma(3.0, rate=2.5)"
    assert D.Flat(upper=1 / 3).format_spec(digits=3) == "Flat(upper=0.333)"
