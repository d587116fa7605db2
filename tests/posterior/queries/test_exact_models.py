"""Decision queries on conjugate models, against scipy and direct sums."""

import numpy as np
import pytest
from posterior.queries.query_helpers import assert_query_result, build_unit_quadrature_rule, run_query
from scipy import special, stats

X, W = build_unit_quadrature_rule()
ARMS = """data arm = ["A", "B", "C"]
data n = [100, 120, 30]
data k = [12, 22, 3]
define a0 = 1
prior p[arm] ~ Beta(a0, 1)
likelihood k ~ Binomial(n, p[arm])"""
A, B, C = POSTERIORS = stats.beta(13, 89), stats.beta(23, 99), stats.beta(4, 28)
P_B_EXCEEDS_A = W @ (B.pdf(X) * A.cdf(X))
NODES_ABOVE_THRESHOLD = 0.15 + 0.85 * X
K = np.arange(100)
FUTURE_SUCCESSES = stats.betabinom(40, 23, 99)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ('P(p > p["A"])', [0, P_B_EXCEEDS_A, W @ (C.pdf(X) * A.cdf(X))]),
        (
            'P(p["B"] > p["A"], given=p["A"] > 0.15)',
            0.85 * W @ (A.pdf(NODES_ABOVE_THRESHOLD) * B.sf(NODES_ABOVE_THRESHOLD)) / A.sf(0.15),
        ),
        ('P(p["B"] > p["A"] and p["B"] > p["C"])', W @ (B.pdf(X) * A.cdf(X) * C.cdf(X))),
        ('P(p["A"] > 0.91, given=p["A"] > 0.9)', A.sf(0.91) / A.sf(0.9)),
        ('density(p["B"] - p["A"], 0)', W @ (A.pdf(X) * B.pdf(X))),
        ('mean(logit(p["B"]) - logit(p["A"]))', special.digamma([23, 99, 13, 89]) @ [1, -1, -1, 1]),
        ('mean(where(p["A"] > p["B"], p["A"] - p["B"], 0))', W @ (A.sf(X) * B.cdf(X))),
        ('P(p["A"] > prior(p["A"]))', A.mean()),
        ('sd(predictive(k, n=5, repeat=10, arm="A"))', stats.betabinom(50, 13, 89).std()),
        ('P(p["A"] > 0.15, given=predictive(k, n=50, arm="A") == 10)', stats.beta(23, 129).sf(0.15)),
        (
            'P(after(P(p["B"] > 0.15), predictive(k, n=4, repeat=10, arm="B")) > 0.9)',
            FUTURE_SUCCESSES.pmf(K[:41]) @ (stats.beta(23 + K[:41], 139 - K[:41]).sf(0.15) > 0.9),
        ),
        ('mean(after(P(p["B"] > p["A"]), predictive(k, n=10)))', P_B_EXCEEDS_A),
        ('mean(after(sd(p["B"])^2, predictive(k, n=40, arm="B")))', B.var() - FUTURE_SUCCESSES.var() / 162**2),
        ('sensitivity(P(p["A"] > 0.15), a0=[1, 10])', stats.beta([13, 22], 89).sf(0.15)),
        ('P(plug_in(k, n=10, arm="A", repeat=3) > 5)', stats.binom(30, 0.12).sf(5)),
    ],
)
def test_value_queries_three_beta_arms_match_reference(query, expected):
    assert_query_result(ARMS, query, expected)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ('p["B"] > p["A"], p["B"] < p["A"]', P_B_EXCEEDS_A / (1 - P_B_EXCEEDS_A)),
        ('p["B"] == p["A"], p["B"] != p["A"]', special.beta(35, 187) / special.beta(13, 89) / special.beta(23, 99)),
        ("p == 0.1, p != 0.1", [posterior.pdf(0.1) for posterior in POSTERIORS]),
        ('p["A"] == 0.9, p["A"] != 0.9', A.pdf(0.9)),
    ],
)
def test_bayes_factor_events_match_reference(query, expected):
    assert_query_result(ARMS, f"bayes_factor({query})", expected, "bayes_factor")


def test_best_three_beta_arms_matches_reference():
    max_cdf = np.prod([posterior.cdf(X) for posterior in POSTERIORS], axis=0)
    assert_query_result(
        ARMS,
        "best(p)",
        [W @ (posterior.pdf(X) * max_cdf / posterior.cdf(X)) for posterior in POSTERIORS],
        "probability",
    )
    assert_query_result(
        ARMS, "best(p)", [W @ (1 - max_cdf) - posterior.mean() for posterior in POSTERIORS], "expected_loss", 1e-6
    )


def test_check_max_count_matches_beta_binomial():
    max_cdf = stats.betabinom([100, 120, 30], [13, 23, 4], [89, 99, 28]).cdf(21).prod()
    assert_query_result(ARMS, "check(k, statistic=max)", 1 - max_cdf, "p_value")


@pytest.mark.parametrize("query", ['mean(1 / (p["B"] - p["A"]))', 'sd(p["B"] / p["C"]^2)'])
def test_moment_nonexistent_is_missing_or_infinite(query):
    assert run_query(ARMS, query).value in (None, np.inf)


def test_draws_beta_posterior_pass_ks_test():
    assert stats.kstest(run_query(ARMS, 'draws(p["C"], n=2000)')["value"], C.cdf).pvalue > 0.001


def test_require_indexed_variable_reports_every_level():
    assert list(run_query(ARMS, "require(P(p > 0.1) > 0.7)")["passed"]) == [
        posterior.sf(0.1) > 0.7 for posterior in POSTERIORS
    ]


def test_regression_flat_priors_matches_least_squares():
    x = np.arange(1.0, 9)
    y = np.array([2.1, 3.9, 6.5, 7.2, 11.0, 11.4, 14.9, 15.2])
    model = f"data x = {x.tolist()}\ndata y = {y.tolist()}\nprior a ~ Flat()\nprior b ~ Flat()\n"
    model += "prior sigma ~ LogFlat()\nlikelihood y ~ Normal(a + b * x, sd=sigma)"
    fit = stats.linregress(x, y)
    prefix_fit = stats.linregress(x[:4], y[:4])
    residual_scatter = ((y - fit.intercept - fit.slope * x) ** 2).sum()
    assert_query_result(model, "classical(b)", stats.t(6, fit.slope, fit.stderr).ppf(0.025), "lower")
    assert_query_result(model, "classical(sigma^2, level=0.9)", residual_scatter / stats.chi2(6).ppf(0.05), "upper")
    assert_query_result(model, "sd(plug_in(y, x=10))", np.sqrt(residual_scatter / 8))
    step = stats.t(6, fit.slope, np.sqrt(fit.stderr**2 + 2 * residual_scatter / 6))
    assert_query_result(model, "P(predictive(y, x=5) > predictive(y, x=4))", step.sf(0))
    trajectory = run_query(model, "trajectory(b, every=4)").rows
    assert (trajectory[0]["mean"], trajectory[1]["sd"]) == (None, np.inf)
    assert trajectory[1]["upper"] == pytest.approx(stats.t(2, prefix_fit.slope, prefix_fit.stderr).ppf(0.975))


def test_after_normal_mean_matches_closed_form_assurance():
    model = "data y = summary(n=4, mean=1.5, sd=2)\ndefine m = 20\nprior mu ~ Normal(0, sd=2)\n"
    model += "likelihood y ~ Normal(mu, sd=3)"
    current_variance = 1.44
    future_variance = 1 / (1 / 1.44 + np.array([1, 20, 500]) / 9)
    expected = stats.norm(0.96, np.sqrt(current_variance - future_variance)).sf(
        stats.norm.ppf(0.975) * np.sqrt(future_variance)
    )
    query = "sensitivity(P(after(P(mu > 0), predictive(y, repeat=m)) > 0.975), m=[1, 20, 500])"
    assert_query_result(model, query, expected)
    assert_query_result(model, "check(y, statistic=sd)", stats.chi2(3).sf(3 * 4 / 9), "p_value")


def test_queries_censored_exponential_match_closed_forms():
    model = "data t = [5, 10, 12, 10, 3]\ndata c = [0, 1, 0, 1, 0]\nprior r ~ Gamma(2, rate=10)\n"
    model += "likelihood t ~ Censored(Exponential(rate=r), right=c)"
    assert_query_result(model, "mean(exp(-12 * r))", (50 / 62) ** 5)
    assert_query_result(model, "P(predictive(t) > 20, given=predictive(t) > 10)", (60 / 80) ** 5)
    assert_query_result(model, "median(predictive(t, repeat=3))", stats.betaprime(3, 5, scale=50).median())


def test_queries_point_mass_prior_match_posterior_odds():
    model = "data k = 8\nprior p ~ Mixture([Point(0.5), Beta(1, 1)])\nlikelihood k ~ Binomial(10, p)"
    odds = 0.5**10 / special.beta(9, 3)
    assert_query_result(model, "bayes_factor(p == 0.5, p != 0.5)", odds, "bayes_factor")
    assert_query_result(model, "mean(after(P(p == 0.5), predictive(k, repeat=2)))", odds / (1 + odds))
    assert_query_result(model, "P(p == prior(p))", odds / (1 + odds) / 2)


SITES = """data site = ["x", "x", "x", "y", "y"]
data g = ["a", "a", "b", "a", "c"]
data k = [3, 4, 3, 0, 9]
data e = [1, 3, 3, 1, 2]
by site
prior rate[g] ~ Gamma(1, rate=1)
likelihood k ~ Poisson(rate[g] * e)"""


def test_best_groups_with_different_levels_compares_within_group():
    first_level_probability = stats.beta([8, 1], [4, 10]).sf([5 / 9, 2 / 5])
    assert_query_result(
        SITES, "best(rate)", np.c_[first_level_probability, 1 - first_level_probability].ravel(), "probability"
    )
    assert [row["value"] for row in run_query(SITES, 'P(rate["a"] > rate["b"])')] == [
        pytest.approx(first_level_probability[0]),
        None,
    ]


def test_after_groups_with_different_levels_matches_direct_sum():
    shape, rate = np.array([[8, 4, 1, 10], [5, 4, 2, 3]])[..., None]
    success = stats.gamma(shape + K, scale=1 / (rate + 5)).sf(1) > 0.9
    expected = (stats.nbinom(shape, rate / (rate + 5)).pmf(K) * success).sum(axis=1)
    assert_query_result(SITES, "P(after(P(rate > 1), predictive(k, e=5)) > 0.9)", expected)
