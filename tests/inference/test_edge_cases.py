"""Discontinuities and kinks behind links, heavy tails, and the limits of floating point."""

import numpy as np
import pytest
from inference.specs import assert_within_reported_error, run_spec
from scipy import integrate, stats

from bayesspec import NoAnswer
from bayesspec.posterior.pushforward.tail_index import classify_sample_moments
from bayesspec.posterior.pushforward.variable_order import IntegrationContext

Y = np.array([0.3, 1.4, 0.9])
LINKED = {
    "root": ("Uniform(0, sqrt(t))", lambda t: stats.uniform.pdf(Y, 0, t**0.5), [1.96]),
    "square": ("Uniform(0, t^2 / 2)", lambda t: stats.uniform.pdf(Y, 0, t**2 / 2), [2.8**0.5]),
    "falling": ("Uniform(0, 3 / t)", lambda t: stats.uniform.pdf(Y, 0, 3 / t), [3 / 1.4]),
    "censored": (
        "Censored(Uniform(0, t), right=y > 1)",
        lambda t: np.where(Y > 1, stats.uniform.sf(Y, 0, t), stats.uniform.pdf(Y, 0, t)),
        [1.4],
    ),
    "kinks": ("Laplace(log(t), 0.5)", lambda t: stats.laplace.pdf(Y, np.log(t), 0.5), np.exp(Y)),
}


@pytest.mark.parametrize("name", LINKED)
def test_breakpoints_behind_link_give_six_digits(name):
    distribution, compute_likelihood, breakpoints = LINKED[name]

    def compute_moment(power):
        def compute_density(t):
            return t**power * stats.halfnorm.pdf(t, scale=2) * compute_likelihood(t).prod()

        return integrate.quad(compute_density, 0, 20, points=breakpoints, epsabs=0, epsrel=1e-11)[0]

    report = run_spec(
        f"prior t ~ HalfNormal(sd=2); likelihood y ~ {distribution}; query t = mean(t); query fit = evidence()", y=Y
    )
    for query, expected in {"t": compute_moment(1) / compute_moment(0), "fit": np.log(compute_moment(0))}.items():
        assert_within_reported_error(report[query], expected, expected_error=1e-10)
        assert report[query].rows[0]["error"] < 1e-6


def test_event_error_covers_coincidental_agreement_of_refinements():
    spec = """prior m ~ Beta(1, 1); prior k ~ Gamma(3.38, scale=3.54); prior p[g] ~ Gamma(k, rate=k / m)
        likelihood y ~ Poisson(n * p[g]); query high = P(k > 22.377463846114498)"""
    n = np.array([10, 7])
    y = np.array([2, 0])
    nodes, weights = np.polynomial.legendre.leggauss(200)
    m = (nodes[:, None] + 1) / 2

    def compute_density(k):
        return stats.gamma.pdf(k, 3.38, scale=3.54) * weights @ stats.nbinom.pmf(y, k, k / (k + m * n)).prod(axis=1)

    low, high = (
        integrate.quad(compute_density, *bounds, epsabs=0)[0] for bounds in ((0, 22.377463846), (22.377463846, 200))
    )
    assert_within_reported_error(run_spec(spec, g=[1, 2], n=n, y=y)["high"], high / (low + high))


def test_count_without_mean_has_small_error():
    spec = """prior a ~ Exponential(rate=0.1); prior b ~ Gamma(0.1, rate=0.1); prior r[g] ~ Gamma(a, rate=b)
        likelihood y ~ Poisson(r[g]); query next = predictive(y, g=9)"""
    assert run_spec(spec, g=[1, 2, 3, 4], y=[7, 1, 3, 12])["next"].rows[0]["error"] < 1e-3


def test_prior_wider_than_rounding_allows_raises_no_answer():
    spec = "prior a ~ Normal(0, sd={0}); prior b ~ Normal(0, sd={0}); likelihood y ~ Normal(a * x + b * x, 1)"
    data = {"x": [1, 2, 3, 4, 5], "y": [1.1, 1.9, 3.2, 3.9, 5.1]}
    assert run_spec(f"{spec.format(1e9)}; query a = sd(a)", **data)["a"].value == pytest.approx(1e9 / 2**0.5)
    with pytest.raises(NoAnswer, match="too wide for floating point"):
        run_spec(spec.format(1e18), **data)


def test_variable_without_levels_has_no_draws():
    spec = "prior u[a, b] ~ LogFlat(); likelihood y ~ Uniform(-5, 5 + u[a, b]); query d = draws(predictive(y), n=20)"
    assert not run_spec(spec, a=[], b=[], y=[])["d"].rows


def test_sample_moment_classification_uses_weights():
    x = stats.t.ppf((np.arange(20_000) + 0.5) / 20_000, 2.5)
    for df, has_variance in ((2, False), (5, True)):
        weights = stats.t.pdf(x, df) / stats.t.pdf(x, 2.5)
        assert (classify_sample_moments(x[:, None], IntegrationContext(), weights)[1] == 0) == has_variance


@pytest.mark.parametrize("seed", [0, 13])
def test_proposal_missing_one_side_of_funnel_is_rejected(seed):
    spec = "prior mu ~ Flat(); prior v ~ LogFlat(); likelihood y ~ Normal(mu, var=v); query mu = mean(mu)"
    assert_within_reported_error(run_spec(spec, "sampling", seed, y=[10000001, 10000003, 10000002])["mu"], 10000002)


def test_point_mass_per_level_event_is_accurate():
    spec = """prior t[g] ~ Mixture([Point(3), HalfCauchy(2)], weights=[1, 1])
        likelihood y ~ NegativeBinomial(t[g], 0.4); query low = P(t[1] < 2)"""

    def compute_likelihood(t):
        return stats.nbinom.pmf([2, 1], t, 0.4).prod()

    low, high = (
        integrate.quad(lambda t: stats.halfcauchy.pdf(t, 0, 2) * compute_likelihood(t), *bounds)[0]
        for bounds in ((0, 2), (2, 80))
    )
    actual = run_spec(spec, g=[1, 1, 2, 2], y=[2, 1, 5, 7])["low"]
    assert_within_reported_error(actual, low / (low + high + compute_likelihood(3)))
    assert actual.rows[0]["error"] < 2e-6


@pytest.mark.parametrize("x", [[1e-100, 1e-80, 1e-60, 1e-32], [1e-200, 1e-170, 1e-3, 1]])
def test_evidence_includes_rows_with_tiny_predictors(x):
    y = np.array([7, 11, 17, 62])
    b = np.linspace(50, 200, 3001)
    log_likelihoods = stats.norm.logpdf(y, b[:, None] * x).sum(axis=1)
    expected = log_likelihoods.max() + np.log(np.trapezoid(np.exp(log_likelihoods - log_likelihoods.max()), b) / 150)
    report = run_spec("prior b ~ Uniform(50, 200); likelihood y ~ Normal(b * x, sd=1); query e = evidence()", x=x, y=y)
    assert report["e"].rows[0]["log_evidence"] == pytest.approx(expected, abs=1e-6)


def test_bound_scaled_by_column_restricts_support():
    y = np.array([0.44, 0.23, 2.29, 0.8])
    w = np.array([1.61, 1.34, 1.43, 0.43])
    spec = "prior t ~ Weibull(2.2, scale=1.3); likelihood y ~ Uniform(0, w * t); query q = mean(t)"
    moment, total = (
        integrate.quad(lambda t, k: t ** (k - 4) * stats.weibull_min.pdf(t, 2.2, scale=1.3), max(y / w), 20, (k,))[0]
        for k in (1, 0)
    )
    assert_within_reported_error(run_spec(spec, y=y, w=w)["q"], moment / total)


def test_cancelling_levels_give_constant():
    spec = "prior u[g] ~ Normal(0, sd=1); likelihood y ~ Bernoulli(inv_logit(u[g])); query q = median(u / u[g] + 1)"
    assert run_spec(spec, y=[1, 0, 1], g=["a", "b", "a"])["q"]["value"].tolist() == pytest.approx([2, 2])


@pytest.mark.parametrize(
    "model",
    [
        "prior u[g] ~ Uniform(0, 1); likelihood y ~ Uniform(0, u[g])",
        "prior u[g] ~ DiscreteUniform(0, 2); likelihood y ~ Binomial(u[g], 0.9)",
    ],
)
def test_empty_support_at_one_level_raises_no_answer(model):
    with pytest.raises(NoAnswer, match="impossible"):
        run_spec(f"{model}; query q = mean(u)", engine="quadrature", y=[0, 7], g=["a", "b"])


def test_discrete_variable_without_levels_has_no_rows():
    spec = "prior u[g] ~ Mixture([Poisson(3), Point(0.5)]); likelihood y ~ Binomial(u[g], 0.9); query q = posterior(u)"
    assert not run_spec(spec, y=[], g=[])["q"].rows
