"""A forced engine shares little code with the default one, and must give the same results."""

import numpy as np
import pytest
from inference.specs import assert_within_reported_error, get_first_estimate, run_spec
from scipy import special, stats

CONJUGATE = {
    "beta": ("prior t ~ Beta(2, 3); likelihood y ~ Binomial(20, t)", {"y": [7, 11]}),
    "gamma": ("prior t ~ Gamma(2, rate=1); likelihood y ~ Poisson(t * x)", {"y": [0, 2], "x": [1.5, 3]}),
    "lifetimes": ("prior t ~ Gamma(3, rate=2); likelihood y ~ Exponential(rate=t)", {"y": [1.2, 3.1, 0.4, 2]}),
    "pareto": ("prior t ~ Pareto(shape=3, scale=0.1); likelihood y ~ Uniform(0, t)", {"y": [0.1, 0.4, 0.2, 0.3]}),
    "normal-gamma": (
        """prior k ~ Gamma(3, rate=2); prior t ~ Normal(0, precision=0.5 * k)
        likelihood y ~ Normal(t, precision=k)""",
        {"y": [0.3, 1.9, -0.4, 1.1, 0.8]},
    ),
    "regression": (
        "prior a ~ Normal(0, sd=3); prior t ~ Normal(0, sd=2); likelihood y ~ Normal(a + t * x, sd=0.7)",
        {"y": [1.1, 1.4, 2.3, 2.2], "x": [1, 2, 3, 4]},
    ),
    "mixture prior": (
        "prior t ~ Mixture([Beta(20, 5), Beta(5, 20)], weights=[1, 2]); likelihood y ~ Binomial(6, t)",
        {"y": [3]},
    ),
}
EIGHT_SCHOOLS = {"g": range(8), "y": [28, 8, -3, 7, -1, 1, 18, 12], "se": [15, 10, 16, 11, 9, 11, 10, 18]}  # Rubin 1981
NONCONJUGATE = {
    "funnel": (
        """prior mu ~ Normal(0, sd=5); prior t ~ HalfCauchy(5); prior theta[g] ~ Normal(mu, sd=t)
        likelihood y ~ Normal(theta[g], sd=se); query first = mean(theta["0"])""",
        EIGHT_SCHOOLS,
    ),
    "pooled rates": (
        """prior t ~ Beta(2, 2); prior k ~ Gamma(2, rate=0.1); prior rate[g] ~ Beta(t * k, (1 - t) * k)
        likelihood y ~ Binomial(25, rate[g]); query first = mean(rate["0"])""",
        {"g": range(6), "y": [0, 14, 9, 17, 12, 11]},
    ),
    "censored": (
        """prior t ~ LogNormal(0, sd=0.7); prior life ~ LogNormal(1, sd=1)
        likelihood y ~ Censored(Weibull(t, scale=life), right=running)""",
        {"y": [0.4, 1.1, 2.5, 3, 3, 0.1], "running": [0, 0, 0, 1, 1, 0]},
    ),
}
QUERIES = "; query t = posterior(t); query above = P(t > 0.5); query fit = evidence()"


@pytest.mark.parametrize("name", CONJUGATE)
def test_forced_quadrature_reproduces_exact_results(name):
    spec, data = CONJUGATE[name]
    exact, forced = (run_spec(spec + QUERIES, engine, **data) for engine in ("exact", "quadrature"))
    for query in ("t", "above", "fit"):
        assert forced[query].method == "quadrature"
        assert_within_reported_error(forced[query], get_first_estimate(exact[query].rows[0]))
    expected = exact["t"].rows[0]
    actual = forced["t"].rows[0]
    for column in ("sd", "median", "lower", "upper"):
        assert actual[column] == pytest.approx(expected[column], abs=1e-6 * expected["sd"])


@pytest.mark.parametrize("name", CONJUGATE | NONCONJUGATE)
def test_forced_sampling_agrees_within_reported_error(name):
    spec, data = (CONJUGATE | NONCONJUGATE)[name]
    default, forced = (run_spec(spec + QUERIES, engine, **data) for engine in (None, "sampling"))
    for query in ("t", "above", "fit", *(["first"] if "first" in spec else [])):
        actual = forced[query].rows[0]
        assert forced[query].method == "sampling"
        # The error is three standard errors, and one of this many estimates may exceed that.
        assert_within_reported_error(
            forced[query], get_first_estimate(default[query].rows[0]), expected_error=actual["error"] / 3
        )
    assert forced["above"].rows[0]["error"] < 3 * 0.005 * 1.5
    assert forced["fit"].rows[0]["error"] < 3 * 0.02


def test_sampling_with_same_seed_is_reproducible():
    spec, data = NONCONJUGATE["funnel"]
    runs = [run_spec(spec + QUERIES, "sampling", seed, **data) for seed in (1, 1, 2)]
    first, again, other = (repr([run[query].rows for query in ("t", "first", "fit")]) for run in runs)
    assert first == again != other


def test_forced_engine_does_not_apply_to_after_refits():
    spec = """prior p ~ Beta(1, 1); likelihood y ~ Binomial(20, p)
        query q = P(after(mean(p), predictive(y, repeat=3)) > 0.4512)"""
    # The mean will be (10 + k) / 82, which for k = 27 is 0.45122.
    assert_within_reported_error(run_spec(spec, "sampling", y=[9])["q"], stats.betabinom.sf(26, 60, 10, 12))


@pytest.mark.parametrize("seed", range(3))
def test_sampled_refit_near_threshold_increases_error(seed):
    b = np.linspace(-6, 6, 2001)
    k = np.arange(4)[:, None]
    joint = stats.norm.pdf(b) * stats.binom.pmf(2, 3, special.expit(b)) * stats.binom.pmf(k, 3, special.expit(b))
    threshold = joint[2] @ b / joint[2].sum() - 1e-6
    spec = f"""prior b[g] ~ Normal(0, sd=1); likelihood y ~ Binomial(3, inv_logit(b[g]))
        query q = P(after(mean(b["0"]), predictive(y, g="0")) > {threshold:.9f})"""
    assert_within_reported_error(
        run_spec(spec, seed=seed, g=range(4), y=[2, 1, 0, 3])["q"], joint[2:].sum() / joint.sum()
    )


@pytest.mark.parametrize("effect_sd", [0.1, 1.0, 30.0])
def test_pooled_variables_are_sampled_accurately_at_any_scale(effect_sd):
    y = (np.random.default_rng(0).standard_normal(8) * np.hypot(effect_sd, 0.2)).round(2)
    s = np.exp(np.linspace(-9, 7, 4001))[:, None]
    # A Laplace plus a normal has this density (Reed 2006).
    sides = [0.02 / s**2 + sign * y / s + special.log_ndtr(-sign * y / 0.2 - 0.2 / s) for sign in (-1, 1)]
    log_joint = (np.logaddexp(*sides) - np.log(2 * s)).sum(axis=1) + (stats.lognorm.logpdf(s, 2) + np.log(s))[:, 0]
    spec = "prior s ~ LogNormal(0, sd=2); query s = mean(log(s)); query fit = evidence()"
    spec += "".join(f"; prior b{i} ~ Laplace(0, s); likelihood y{i} ~ Normal(b{i}, sd=0.2)" for i in range(8))
    report = run_spec(spec, **{f"y{i}": value for i, value in enumerate(y)})
    expected_values = {
        "s": special.softmax(log_joint) @ np.log(s[:, 0]),
        "fit": special.logsumexp(log_joint) + np.log(0.004),
    }
    for query, expected in expected_values.items():
        assert_within_reported_error(report[query], expected, expected_error=report[query].rows[0]["error"] / 3)
