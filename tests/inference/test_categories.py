"""A regression with an effect for each of a few levels that have many rows, which are sampled and not integrated."""

import numpy as np
import pytest
from scipy import stats

import bayesspec


@pytest.mark.parametrize("effect_sd", [0.0, 0.6])
def test_pooled_levels_with_many_rows_match_brute_force(effect_sd):
    rng = np.random.default_rng(6)
    level_count = 5
    row_count = 800
    g = np.arange(row_count) % level_count
    hours = rng.uniform(0.5, 2, row_count)
    y = rng.poisson(hours * np.exp(rng.normal(0, effect_sd, level_count)[g]))
    spec = """
        prior a ~ Normal(0, sd=1)
        prior s ~ HalfNormal(sd=1)
        prior u[g] ~ Normal(0, sd=s)
        likelihood y ~ Poisson(hours * exp(a + u[g]))
        query s = mean(s)
        query a = mean(a)
    """
    report = bayesspec.run(spec, data={"g": g, "hours": hours, "y": y})
    a = np.linspace(-3, 3, 301)
    sqrt_s = (np.arange(80) + 0.5) / 40
    eta = np.linspace(-3, 3, 1501)
    s = sqrt_s**2
    log_likelihoods = np.bincount(g, y)[:, None] * eta - np.bincount(g, hours)[:, None] * np.exp(eta)
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True)).T

    def integrate_effects(sd):
        masses = stats.norm.pdf(eta, a[:, None], sd) * (eta[1] - eta[0])
        return (masses / np.maximum(masses.sum(axis=1, keepdims=True), 1) @ likelihoods).prod(axis=1)

    joint = np.array([*map(integrate_effects, s)])
    joint *= (stats.norm.pdf(s) * sqrt_s)[:, None] * stats.norm.pdf(a)
    for name, grid, mass in (("s", s, joint.sum(axis=1)), ("a", a, joint.sum(axis=0))):
        (row,) = report[name].rows
        assert row["value"] == pytest.approx(np.average(grid, weights=mass), abs=1.3 * row["error"])
