"""Random effects, links, and models that must raise `NoAnswer`."""

import numpy as np
import pytest
from inference.specs import assert_within_reported_error, run_spec
from scipy import integrate, special, stats

from bayesspec import NoAnswer

X = np.random.default_rng(0).standard_normal((3, 30)).round(2)
COLUMNS = {"x1": X[0], "x2": X[1], "x3": X[2]}
FLAT_PRIORS = "prior a ~ Flat(); prior b ~ Flat(); prior c ~ Flat(); prior d ~ Flat();"
LINEAR_PREDICTOR = "a + b * x1 + c * x2 + d * x3"
EFFECTS = "prior u[g] ~ Normal(a, sd=s); likelihood y ~ Binomial(10, inv_logit(u[g]))"
UNANSWERABLE_MODELS = {
    "separation": (
        f"{FLAT_PRIORS} likelihood y ~ Bernoulli(inv_logit({LINEAR_PREDICTOR}))",
        {**COLUMNS, "y": 1 * (X[0] > 0)},
        "improper",
    ),
    "collinear": (
        f"{FLAT_PRIORS} likelihood y ~ Poisson(exp(a + b * x1 + c * x2 + d * (x1 + x2)))",
        {**COLUMNS, "y": np.arange(30) % 4},
        "improper",
    ),
    "log-flat scale": (
        f"prior a ~ Normal(0, sd=2); prior s ~ LogFlat(); {EFFECTS}",
        {"g": range(6), "y": [1, 9, 7, 8, 6, 9]},
        "improper",
    ),
    "too many effects": (
        f"prior a ~ Normal(0, sd=2); prior s ~ HalfNormal(sd=1); {EFFECTS}",
        {"g": range(1001), "y": np.arange(1001) % 7},
        "limit is 1,000",
    ),
    "infinite density": (
        "prior k ~ LogNormal(0, sd=1); prior s ~ LogNormal(0, sd=1); likelihood y ~ Weibull(k, scale=s)",
        {"y": [0, 1.5, 0.7]},
        "`y` is 0 in a row",
    ),
    "no value left": (
        "prior u ~ DiscreteUniform(0, 1); likelihood y ~ DiscreteUniform(0, u + 1)",
        {"y": [0, 7]},
        "impossible",
    ),
}


@pytest.mark.parametrize("name", UNANSWERABLE_MODELS)
def test_unanswerable_model_raises_no_answer(name):
    spec, data, cause = UNANSWERABLE_MODELS[name]
    with pytest.raises(NoAnswer, match=cause):
        run_spec(spec, **data)


@pytest.mark.parametrize(
    ("distribution", "y", "log_density"),
    [
        ("Bernoulli(inv_logit(u[g]))", [0, 1, 1, 1, 0, 1], lambda y, u: stats.bernoulli.logpmf(y, special.expit(u))),
        ("Binomial(9, normal_cdf(u[g]))", [0, 9, 4, 6, 2, 8], lambda y, u: stats.binom.logpmf(y, 9, special.ndtr(u))),
        (
            "Poisson(900 * exp(u[g]))",
            [40, 9000, 300, 2500, 0, 700],
            lambda y, u: stats.poisson.logpmf(y, 900 * np.exp(u)),
        ),
        ("Cauchy(u[g], 0.3)", [0.2, -3, 1, 4, -0.5, 0.1], lambda y, u: stats.cauchy.logpdf(y, u, 0.3)),
    ],
)
def test_random_effects_match_double_integral(distribution, y, log_density):
    s = 0.5 + 2.5 * (np.arange(300) + 0.5) / 300
    u = np.linspace(-20, 20, 10_001)
    prior = stats.norm.pdf(u, 0, s[:, None]) * (u[1] - u[0])
    likelihoods = np.exp(log_density(np.c_[y], u))
    level_evidences = prior @ likelihoods.T
    joint = level_evidences.prod(axis=1)
    first_level_mean = prior @ (u * likelihoods[0]) / level_evidences[:, 0]
    spec = f"""prior s ~ Uniform(0.5, 3); prior u[g] ~ Normal(0, sd=s); likelihood y ~ {distribution}
        query s = mean(s); query u = mean(u); query fit = evidence()"""
    report = run_spec(spec, g=range(6), y=y)
    expected_values = {
        "s": joint @ s / joint.sum(),
        "u": joint @ first_level_mean / joint.sum(),
        "fit": np.log(joint.mean()),
    }
    for query, expected in expected_values.items():
        assert_within_reported_error(report[query], expected, expected_error=report[query].rows[0]["error"] / 3)


@pytest.mark.parametrize("coefficient_count", [2, 3])
def test_random_intercept_and_slopes_match_grid(coefficient_count):
    rng = np.random.default_rng(coefficient_count)
    g = np.repeat(np.arange(4), 6)
    x = np.vstack([np.ones(24), rng.normal(0.5, 0.7, (coefficient_count - 1, 24)).round(2)])
    y = rng.poisson(np.exp((rng.normal(0.2, 0.5, (coefficient_count, 4))[:, g] * x).sum(axis=0)))
    s = 0.4 + 0.8 * (np.arange(40) + 0.5) / 40
    axis_values = np.linspace(-4, 4, 61)
    u = np.stack(np.meshgrid(*[axis_values] * coefficient_count), axis=-1).reshape(-1, coefficient_count)
    likelihoods = np.exp((y * (u @ x) - np.exp(u @ x) - special.gammaln(y + 1)).reshape(-1, 4, 6).sum(axis=2))
    fixed = stats.norm.pdf(u[:, :-1], 0, 0.7).prod(axis=1) * (axis_values[1] - axis_values[0]) ** coefficient_count
    prior = stats.norm.pdf(u[:, -1], 0, s[:, None]) * fixed
    level_evidences = prior @ likelihoods
    joint = level_evidences.prod(axis=1)
    first_level_mean = prior @ (u[:, 0] * u[:, -1] * likelihoods[:, 0]) / level_evidences[:, 0]
    priors = "".join(
        f"prior u{i}[g] ~ Normal(0, sd={'s' if i == coefficient_count - 1 else 0.7});" for i in range(coefficient_count)
    )
    spec = f"""prior s ~ Uniform(0.4, 1.2); {priors}
        likelihood y ~ Poisson(exp({" + ".join(f"u{i}[g] * x{i}" for i in range(coefficient_count))}))
        query s = mean(s); query u = mean(u0 * u{coefficient_count - 1}); query fit = evidence()"""
    report = run_spec(spec, g=g, y=y, **{f"x{i}": column for i, column in enumerate(x)})
    expected_values = {
        "s": joint @ s / joint.sum(),
        "u": joint @ first_level_mean / joint.sum(),
        "fit": np.log(joint.mean()),
    }
    for query, expected in expected_values.items():
        assert_within_reported_error(report[query], expected, expected_error=report[query].rows[0]["error"] / 3)


def test_random_effect_scale_below_float_resolution_adds_no_mass():
    spec = f"prior a ~ Normal(3, sd=0.5); prior s ~ LogNormal(-45, sd=3); {EFFECTS}; query fit = evidence()"
    y = np.array([9, 10, 8, 10])
    a = np.linspace(-2, 8, 2001)
    density = stats.norm.pdf(a, 3, 0.5) * stats.binom.pmf(y[:, None], 10, special.expit(a)).prod(axis=0)
    assert_within_reported_error(
        run_spec(spec, g=range(4), y=y)["fit"], np.log(np.trapezoid(density, a)), expected_error=2e-3
    )


def test_evidence_of_many_rows_in_chunks_matches_grid():
    rng = np.random.default_rng(1)
    x = rng.standard_normal(10_000).round(3)
    b = np.linspace(0.3, 0.7, 201)
    y = rng.binomial(1, special.expit(0.5 * x))
    log_joint = special.log_expit(b[:, None] * x * (2 * y - 1)).sum(axis=1) + stats.norm.logpdf(b)
    spec = "prior b ~ Normal(0, sd=1); likelihood y ~ Bernoulli(inv_logit(b * x)); query fit = evidence()"
    assert_within_reported_error(run_spec(spec, x=x, y=y)["fit"], special.logsumexp(log_joint) + np.log(b[1] - b[0]))


@pytest.mark.parametrize("scale", [1, 300])
def test_evidence_with_overflowing_odds_product_matches_integral(scale):
    rng = np.random.default_rng(2)
    x = rng.standard_normal(101).round(5)
    b = np.linspace(0.5, 1, 40_001)
    y = rng.binomial(1, special.expit(x))
    log_joint = special.log_expit(scale * b[:, None] * x * (2 * y - 1)).sum(axis=1)
    expected = log_joint.max() + np.log(2 * integrate.simpson(np.exp(log_joint - log_joint.max()), x=b))
    spec = f"prior b ~ Uniform(0.5, 1); likelihood y ~ Bernoulli(inv_logit({scale} * b * x)); query fit = evidence()"
    assert_within_reported_error(run_spec(spec, x=x, y=y)["fit"], expected, expected_error=1e-5)


def test_two_unbounded_discrete_variables_match_double_sum():
    k = np.arange(120)[:, None]
    n = np.arange(200)
    joint = (
        stats.poisson.pmf(k, 8) * stats.poisson.pmf(n, k + 1) * stats.binom.pmf(6, n, 0.5) * stats.binom.pmf(4, n, 0.5)
    )
    spec = "prior k ~ Poisson(8); prior n ~ Poisson(k + 1); likelihood y ~ Binomial(n, 0.5); query n = mean(n)"
    assert_within_reported_error(run_spec(spec, y=[6, 4])["n"], joint.sum(axis=0) @ n / joint.sum())
