"""Spike-and-slab priors without a conjugate family, against a sum over the equivalent models."""

from itertools import product

import numpy as np
import pytest
from scipy import integrate, stats

import bayesspec

X = np.arange(1.0, 7)
Y = np.array([1.2, 0.9, 2.1, 1.7, 2.2, 2.0])
SPEC = """
prior a ~ Normal(0, sd=5)
prior b ~ Mixture([Point(0), Normal(0, sd=1)], weights=[1, 3])
prior c ~ Mixture([Point(0), Normal(0, sd=1)])
likelihood y ~ Normal(a + b * x + c * x^2, sd=0.4)
query z = evidence()
query no_b = P(b == 0)
query no_c = bayes_factor(c == 0, c != 0)
query all = posterior(c)
"""


def test_spike_and_slab_two_coefficients_match_model_enumeration():
    joint = {}
    for b, c in product((0, 1), repeat=2):
        cov = 25 + b * np.outer(X, X) + c * np.outer(X**2, X**2) + 0.16 * np.eye(6)
        joint[b, c] = (0.25, 0.75)[b] * 0.5 * stats.multivariate_normal(cov=cov).pdf(Y)
    total = sum(joint.values())
    report = bayesspec.run(SPEC, {"x": X, "y": Y})
    assert report["z"]["log_evidence"][0] == pytest.approx(np.log(total), abs=1e-8)
    assert report["no_b"].value == pytest.approx((joint[0, 0] + joint[0, 1]) / total, abs=1e-8)
    assert report["no_c"]["bayes_factor"][0] == pytest.approx((joint[0, 0] + joint[1, 0]) / (joint[0, 1] + joint[1, 1]))
    assert report["all"]["mode"][0] == report["all"]["median"][0] == 0


def test_spike_probability_logistic_regression_matches_grid():
    y = np.array([0, 0, 1, 0, 1, 1])
    grid = np.linspace(-12, 12, 801)
    spec = "prior a ~ Normal(0, sd=2)\nprior b ~ Mixture([Point(0), Normal(0, sd=1)])\n"
    spec += "likelihood y ~ Bernoulli(inv_logit(a + b * x))\nquery q = P(b == 0)"
    likelihood = stats.bernoulli.pmf(y, stats.logistic.cdf(grid[:, None, None] + grid[:, None] * X)).prod(axis=-1)
    given_b = stats.norm.pdf(grid, 0, 2) @ likelihood
    spike = given_b[400]
    slab = given_b @ stats.norm.pdf(grid) * (grid[1] - grid[0])
    assert bayesspec.run(spec, {"x": X, "y": y})["q"].value == pytest.approx(spike / (spike + slab), abs=1e-6)


def test_spike_probability_nonconjugate_slab_accepts_summary_data():
    spec = """
        data y = summary(n=3, sum=900)
        prior t ~ Mixture([Point(0.003), Lomax(shape=4, scale=0.002)], weights=[1, 2])
        likelihood y ~ Exponential(rate=t)
        query spike = P(t == 0.003)
    """

    def compute_likelihood(t):
        return (t * 300) ** 3 * np.exp(-900 * t)

    slab = integrate.quad(lambda t: compute_likelihood(t) * stats.lomax.pdf(t, 4, scale=0.002), 0, 0.1, epsabs=0)[0]
    expected = compute_likelihood(0.003) / (compute_likelihood(0.003) + 2 * slab)
    assert bayesspec.run(spec)["spike"].value == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("likelihood", "compute_likelihood"),
    [
        ("Poisson(t)", lambda t: stats.poisson.pmf([3, 5, 2], t)),
        ("Lomax(shape=3, scale=t)", lambda t: stats.lomax.pdf([3, 5, 2], 3, scale=t)),
        ("Normal(t, sd=t)", lambda t: stats.norm.pdf([3, 5, 2], t, t)),
        ("Gamma(t, rate=2)", lambda t: stats.gamma.pdf([3, 5, 2], t, scale=0.5)),
        ("Weibull(t, scale=4)", lambda t: stats.weibull_min.pdf([3, 5, 2], t, scale=4)),
    ],
)
def test_spike_and_slab_use_same_likelihood_constants(likelihood, compute_likelihood):
    spec = "data y = [3, 5, 2]\nprior t ~ Mixture([Point(2.5), Weibull(1.8, scale=3)])\n"
    spec += f"likelihood y ~ {likelihood}\nquery spike = P(t == 2.5)"
    slab = integrate.quad(
        lambda t: compute_likelihood(t).prod() * stats.weibull_min.pdf(t, 1.8, scale=3), 0, 40, epsabs=0
    )[0]
    assert bayesspec.run(spec)["spike"].value == pytest.approx(
        1 / (1 + slab / compute_likelihood(2.5).prod()), abs=1e-6
    )


def test_slab_partly_excluded_by_data_matches_integral():
    spec = """
        data y = [3.06, 3.31, 0.64, 0.63, 3.66]
        prior t ~ Mixture([Point(1.4), Cauchy(1.36, 18.5)], weights=[5, 1])
        likelihood y ~ Uniform(0, exp(t))
        query above = P(t > 1.4)
    """
    below, above = (
        integrate.quad(lambda t: np.exp(-5 * t) * stats.cauchy.pdf(t, 1.36, 18.5), *bounds, epsabs=0)[0]
        for bounds in ((np.log(3.66), 1.4), (1.4, 20))
    )
    assert bayesspec.run(spec)["above"].value == pytest.approx(above / (below + above + 5 * np.exp(-7)), rel=1e-4)


def test_slab_without_mean_leaves_mixture_mean_undefined():
    spec = "prior a ~ Normal(0, sd=1)\nprior b ~ Mixture([Point(0), Cauchy(0, 2.5)])\n"
    spec += "likelihood y ~ Bernoulli(inv_logit(a + b * x))\nquery all = posterior(b)"
    report = bayesspec.run(spec, {"x": [-2, -1, 1, 2], "y": [0, 0, 1, 1]})
    assert report["all"].rows[0]["mean"] is None
    assert [warning.code for warning in report.warnings] == ["heavy_tail"]


@pytest.mark.parametrize(
    ("event", "event_probability"),
    [
        ("abs(m) / s > 0.2", lambda m, s: m.sf(0.2 * s) + m.cdf(-0.2 * s)),
        ("m + s > 1", lambda m, s: m.sf(1 - s)),
    ],
)
def test_event_in_conjugate_spike_and_grid_variable_matches_integral(event, event_probability):
    spec = "prior s ~ HalfNormal(sd=2)\nprior m ~ Mixture([Point(0), Normal(0, sd=1)])\n"
    spec += f"likelihood y ~ Normal(m, sd=s)\nquery q = P({event})"
    y = np.array([0.27, 1.33, 2.05, 0.01])

    def evaluate_integrand(s, event_probability):
        precision = 1 + len(y) / s**2
        slab = stats.multivariate_normal.pdf(y, cov=s**2 * np.eye(len(y)) + 1)
        slab *= event_probability(stats.norm(y.sum() / s**2 / precision, precision**-0.5), s)
        return np.exp(-(s**2) / 8) * (
            slab + stats.norm.pdf(y, 0, s).prod() * event_probability(stats.norm(0, 1e-99), s)
        )

    event_mass, total_mass = (
        integrate.quad(evaluate_integrand, 0.1, 14, (function,), points=[1], epsabs=0)[0]
        for function in (event_probability, lambda m, s: 1)
    )
    row = bayesspec.run(spec, {"y": y})["q"].rows[0]
    assert abs(row["value"] - event_mass / total_mass) <= row["error"] < 1e-3
