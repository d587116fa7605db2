"""Rows that repeat are deduplicated, and statistics that are affine in the data come from totals."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bayesspec


def compute_moments(grid, log_density):
    weights = np.exp(log_density - log_density.max())
    mean = np.average(grid, weights=weights)
    evidence = special.logsumexp(log_density) + np.log(grid[1] - grid[0])
    return mean, np.sqrt(np.average((grid - mean) ** 2, weights=weights)), evidence


def assert_posterior_matches(report, expected):
    mean, sd, evidence = expected
    (row,) = report["x"].rows
    assert (row["mean"], row["sd"]) == pytest.approx((mean, sd), abs=1e-6 * sd)
    assert report["z"].rows[0]["log_evidence"] == pytest.approx(evidence, abs=1e-6)


@pytest.mark.parametrize("row_count", [300, 150_000])
def test_regression_on_repeated_rows_matches_grid(row_count):
    rng = np.random.default_rng(0)
    dose = rng.integers(0, 4, row_count)
    arm = rng.choice(["a", "b"], row_count)
    y = rng.binomial(1, special.expit(0.3 * dose - (arm == "b")))
    table = pd.DataFrame({"dose": dose, "arm": arm, "y": y})
    spec = """
        prior b ~ Normal(0, sd=2)
        likelihood y ~ Bernoulli(inv_logit(b * dose - (arm == "b")))
        query x = posterior(b)
        query z = evidence()
    """
    b = np.linspace(-0.5, 1.1, 20_001)
    row_counts = table.value_counts().items()
    log_likelihoods = (
        n * stats.bernoulli.logpmf(y, special.expit(b * dose - (arm == "b"))) for (dose, arm, y), n in row_counts
    )
    assert_posterior_matches(
        bayesspec.run(spec, data=table), compute_moments(b, stats.norm.logpdf(b, 0, 2) + sum(log_likelihoods))
    )


@pytest.mark.parametrize(
    ("likelihood", "log_density"),
    [
        ("Gamma(a, rate=r)", lambda y, a, r: stats.gamma.logpdf(y, a, scale=1 / r)),
        ("Weibull(a, rate=r)", lambda y, a, r: stats.weibull_min.logpdf(y, a, scale=r ** (-1 / a))),
    ],
)
def test_unknown_shape_with_conjugate_rate_matches_grid(likelihood, log_density):
    y = np.ceil(np.random.default_rng(1).gamma(2, 1.5, 60))
    spec = f"""
        prior a ~ Gamma(2, rate=1)
        prior r ~ Gamma(2, rate=1)
        likelihood y ~ {likelihood}
        query x = posterior(a)
        query z = evidence()
    """
    a = np.linspace(0.3, 9, 300)[:, None]
    log_r = np.linspace(-9, 2, 600)
    r = np.exp(log_r)
    joint = sum(n * log_density(value, a, r) for value, n in zip(*np.unique(y, return_counts=True), strict=True))
    joint = joint + stats.gamma.logpdf(a, 2) + stats.gamma.logpdf(r, 2) + log_r
    marginal = special.logsumexp(joint, axis=1) + np.log(log_r[1] - log_r[0])
    assert_posterior_matches(bayesspec.run(spec, data={"y": y}), compute_moments(a[:, 0], marginal))


def test_shape_per_level_matches_rowwise_model():
    rng = np.random.default_rng(2)
    data = {"g": ["a", "b"] * 30, "y": rng.gamma([1.0, 4.0] * 30)}
    spec = "prior r ~ Gamma(2, rate=1)\nquery x = mean(r)\nquery z = evidence()\n"
    levels = "prior a[g] ~ Gamma(2, rate=1)\nlikelihood y ~ Gamma(a[g], rate=r)"
    named = (
        'prior a ~ Gamma(2, rate=1)\nprior b ~ Gamma(2, rate=1)\nlikelihood y ~ Gamma(where(g == "a", a, b), rate=r)'
    )
    totals, rows = (bayesspec.run(spec + model, data=data) for model in (levels, named))
    assert totals["x"].value == pytest.approx(rows["x"].value, rel=1e-6)
    assert totals["z"].rows[0]["log_evidence"] == pytest.approx(rows["z"].rows[0]["log_evidence"], abs=1e-6)


def test_computed_labels_can_be_observed():
    spec = """
        define band = where(age < 30, "young", "old")
        prior w ~ Dirichlet([1, 1, 1], labels=["young", "old", "other"])
        likelihood band ~ Categorical(w)
        query m = mean(w)
    """
    rows = bayesspec.run(spec, data={"age": [20, 40, 50, None]})["m"].rows
    assert [row["value"] for row in rows] == pytest.approx([2 / 6, 3 / 6, 1 / 6])
