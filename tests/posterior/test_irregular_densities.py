"""Modes, medians and HPD regions of densities with poles, discontinuities and gaps."""

import numpy as np
import pytest
from scipy import optimize, stats

import bayesspec


def evaluate_query(prior, query):
    return bayesspec.run(f"prior t ~ {prior}\nquery q = {query}")["q"].value


@pytest.mark.parametrize(
    ("prior", "reference", "expression", "function", "slope"),
    [
        ("InverseGamma(3, 4.6)", stats.invgamma(3, scale=4.6), "log(t)", np.log, lambda t: 1 / t),
        # These also have a pole with negligible mass.
        ("Normal(10, sd=1)", stats.norm(10), "t * (1 - t)", lambda t: t * (1 - t), lambda t: 2 * t - 1),
        (
            "Gamma(4, rate=2)",
            stats.gamma(4, scale=0.5),
            "exp(-1/t)",
            lambda t: np.exp(-1 / t),
            lambda t: np.exp(-1 / t) / t**2,
        ),
    ],
)
def test_mode_transformed_variable_is_central_maximum(prior, reference, expression, function, slope):
    bulk = reference.interval(0.9)
    options = {"xatol": 1e-10}
    expected_mode = optimize.minimize_scalar(lambda t: slope(t) / reference.pdf(t), bounds=bulk, options=options).x
    assert evaluate_query(prior, f"mode({expression})") == pytest.approx(function(expected_mode), rel=1e-6)


@pytest.mark.parametrize(
    ("prior", "expression", "extremum"),
    [("Gamma(4, rate=2)", "t + 1 / t", 2.0), ("LogNormal(0, sd=0.5)", "t * (1 - t)", 0.25)],
)
def test_mode_central_stationary_point_is_pole(prior, expression, extremum):
    assert evaluate_query(prior, f"mode({expression})") == pytest.approx(extremum)


def test_tail_underflow_does_not_affect_probability_or_density():
    assert evaluate_query("Normal(10, sd=1)", "P(t * exp(-t) <= 0)") == pytest.approx(
        stats.norm.cdf(-10), rel=1e-9, abs=0
    )
    assert evaluate_query("LogNormal(0, sd=0.5)", "density(t * (1 - t), 0)") == pytest.approx(stats.lognorm.pdf(1, 0.5))


def test_mode_ignores_prior_pole_with_negligible_mass():
    spec = "data y = 8\nprior t ~ Gamma(0.6, scale=5)\nlikelihood y ~ Poisson(t + 0.5)\nquery q = mode(t)"
    expected_mode = optimize.minimize_scalar(
        lambda t: -stats.gamma.logpdf(t, 0.6, scale=5) - stats.poisson.logpmf(8, t + 0.5), bounds=(1, 20)
    )
    assert bayesspec.run(spec)["q"].value == pytest.approx(expected_mode.x, abs=1e-4)


def test_hpd_piecewise_constant_density_starts_at_step():
    prior = "Mixture([Uniform(0, 1), Uniform(1, 2), Uniform(2, 3), Uniform(3, 4)], weights=[0.01, 0.6, 0.37, 0.02])"
    (row,) = bayesspec.run(f"prior t ~ {prior}\nquery q = interval(t, method=hpd)")["q"].rows
    assert [row["lower"], row["upper"], row["mass"]] == pytest.approx([1, 2 + 0.35 / 0.37, 0.95])


def test_median_bimodal_predictive_lies_between_modes():
    spec = "data y = [-18.1, 12.8, -17.2]\nprior k ~ DiscreteUniform(0, 60)\n"
    spec += "likelihood y ~ Mixture([Normal(k, sd=1), Normal(k - 30, sd=1)])\nquery q = predictive(y)"
    assert -14 < bayesspec.run(spec)["q"].rows[0]["median"] < 9
