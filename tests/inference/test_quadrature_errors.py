"""Over seeded random models, quadrature's true error stays within the one that it reports.

Expected values come from Gauss-Legendre panels over SciPy's densities, with an edge at each breakpoint.
"""

import numpy as np
import pytest
from inference.specs import assert_within_reported_error, run_spec
from scipy import special, stats

NODES, WEIGHTS = np.polynomial.legendre.leggauss(12)


def build_panel_rule(lower, upper, panel_count, breakpoints=()):
    edges = np.unique(np.r_[np.linspace(lower, upper, panel_count + 1), breakpoints])
    half_widths = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half_widths * (1 + NODES)).ravel(), (half_widths * WEIGHTS).ravel()


def build_product_rule(first, second):
    x, dx = first
    y, dy = second
    return np.repeat(x, len(y))[:, None], np.tile(y, len(x))[:, None], np.log(np.outer(dx, dy)).ravel()


def simulate_bioassay(rng):
    x = np.linspace(-1, 1, 5)
    threshold = round(rng.normal(1, 0.5), 2)
    n = rng.integers(3, 20, 5)
    y = rng.binomial(n, special.expit(rng.normal() + 1.5 * x))
    a, t, log_area = build_product_rule(build_panel_rule(-9, 9, 30), build_panel_rule(-9, 14, 30, [threshold]))
    log_likelihood = stats.binom.logpmf(y, n, special.expit(a + t * x)).sum(axis=1)
    log_mass = log_area + log_likelihood + (stats.norm.logpdf(a, 0, 1.5) + stats.norm.logpdf(t, 0, 2))[:, 0]
    spec = "prior a ~ Normal(0, sd=1.5); prior t ~ Normal(0, sd=2); likelihood y ~ Binomial(n, inv_logit(a + t * x))"
    return spec, {"x": x, "n": n, "y": y}, log_mass, t, threshold, None


def simulate_pooled_counts(rng):
    group_count = rng.integers(3, 12)
    threshold = 2.0
    exposure = rng.uniform(1, 10, group_count).round(2)
    y = rng.poisson(exposure * rng.gamma(2, 1, group_count))
    u, v, log_area = build_product_rule(build_panel_rule(-9, 4, 26, [np.log(threshold)]), build_panel_rule(-12, 4, 26))
    t = np.exp(u)
    b = np.exp(v)
    log_likelihood = stats.nbinom.logpmf(y, t, b / (b + exposure)).sum(axis=1)
    log_mass = log_area + log_likelihood + (stats.gamma.logpdf(t, 2) + stats.gamma.logpdf(b, 2) + u + v)[:, 0]
    spec = """prior t ~ Gamma(2, rate=1); prior b ~ Gamma(2, rate=1); prior level[g] ~ Gamma(t, rate=b)
        likelihood y ~ Poisson(level[g] * exposure)"""
    data = {"g": np.arange(group_count), "exposure": exposure, "y": y}
    return spec, data, log_mass, t, threshold, (t + y[0]) / (b + exposure[0])


def simulate_pooled_means(rng):
    group_count = rng.integers(3, 10)
    threshold = 1.0
    se = rng.uniform(0.5, 3, group_count).round(2)
    y = rng.normal(1, np.hypot(se, rng.uniform(0, 3))).round(2)
    mu, t, log_area = build_product_rule(build_panel_rule(-20, 20, 60), build_panel_rule(0, 16, 24, [threshold]))
    log_likelihood = stats.norm.logpdf(y, mu, np.hypot(t, se)).sum(axis=1)
    log_mass = log_area + log_likelihood + (stats.norm.logpdf(mu, 0, 3) + stats.halfnorm.logpdf(t, scale=2))[:, 0]
    spec = """prior mu ~ Normal(0, sd=3); prior t ~ HalfNormal(sd=2); prior level[g] ~ Normal(mu, sd=t)
        likelihood y ~ Normal(level[g], sd=se)"""
    shrunk = mu + (y[0] - mu) * t**2 / (t**2 + se[0] ** 2)
    return spec, {"g": np.arange(group_count), "se": se, "y": y}, log_mass, t, threshold, shrunk


def simulate_multimodal_model(rng):
    y = rng.normal(0, 6, rng.integers(2, 6)).round(2)
    threshold = round(rng.normal(0, 2), 2)
    t, width = build_panel_rule(-80, 80, 800, [threshold])
    log_mass = np.log(width) + stats.norm.logpdf(t, 0, 8) + stats.cauchy.logpdf(y, t[:, None], 0.5).sum(axis=1)
    return "prior t ~ Normal(0, sd=8); likelihood y ~ Cauchy(t, 0.5)", {"y": y}, log_mass, t[:, None], threshold, None


def simulate_kinked_model(rng):
    y = rng.laplace(1, 1, rng.integers(2, 12)).round(2)
    threshold = 0.777
    t, width = build_panel_rule(-30, 30, 300, [threshold, 0, *y])
    log_mass = np.log(width) + stats.laplace.logpdf(t, 0, 2) + stats.laplace.logpdf(y, t[:, None]).sum(axis=1)
    return "prior t ~ Laplace(0, 2); likelihood y ~ Laplace(t, 1)", {"y": y}, log_mass, t[:, None], threshold, None


def simulate_change_point(rng):
    x = np.arange(12)
    threshold = 5.5
    y = rng.poisson(np.where(x < rng.uniform(3, 8), 4, 1.5))
    t, width = build_panel_rule(0, 11, 22)
    log_likelihood = stats.poisson.logpmf(y, np.where(x < t[:, None], 4, 1.5)).sum(axis=1)
    spec = "prior t ~ Uniform(0, 11); likelihood y ~ Poisson(where(x < t, 4, 1.5))"
    return spec, {"x": x, "y": y}, np.log(width / 11) + log_likelihood, t[:, None], threshold, None


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    "simulate_model",
    [
        simulate_bioassay,
        simulate_pooled_counts,
        simulate_pooled_means,
        simulate_multimodal_model,
        simulate_kinked_model,
        simulate_change_point,
    ],
)
def test_random_model_actual_error_is_within_reported_error(simulate_model, seed):
    spec, data, log_mass, t, threshold, first_level_mean = simulate_model(np.random.default_rng(seed))
    spec += f"; query t = posterior(t); query below = P(t < {threshold}); query fit = evidence()"
    report = run_spec(spec + ("" if first_level_mean is None else "; query level = mean(level)"), **data)
    log_evidence = special.logsumexp(log_mass)
    weights = np.exp(log_mass - log_evidence)
    t = t[:, 0]
    sd = np.sqrt(weights @ (t - weights @ t) ** 2)
    assert report["t"].method == "quadrature"
    assert report["t"].rows[0]["error"] <= 1e-6 * sd
    assert report["t"].rows[0]["sd"] == pytest.approx(sd, rel=1e-6)
    assert_within_reported_error(report["t"], weights @ t)
    assert_within_reported_error(report["below"], weights @ (t < threshold))
    assert_within_reported_error(report["fit"], log_evidence)
    if first_level_mean is not None:
        assert_within_reported_error(report["level"], weights @ first_level_mean[:, 0])


def test_narrow_mode_far_from_prior_is_found():
    y = 1e6 + np.array([-1e-3, 0, 2e-3, 3e-3])
    row = run_spec("prior m ~ Cauchy(0, 1); likelihood y ~ Normal(m, sd=0.001); query m = m", y=y)["m"].rows[0]
    assert (row["mean"] - 1e6, row["sd"]) == pytest.approx((1e-3, 5e-4), rel=1e-5)


def test_two_equal_modes_use_quadrature():
    spec = "prior m ~ Normal(0, sd=10); likelihood y ~ Normal(m^2, sd=0.5); query m = m; query side = P(m > 0)"
    report = run_spec(spec, y=[9.2, 8.7, 9.1])
    assert report["m"].method == "quadrature"
    assert_within_reported_error(report["m"], 0.0)
    assert_within_reported_error(report["side"], 0.5)
