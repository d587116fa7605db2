"""Queries that combine a remaining variable with a marginalized one."""

import numpy as np
import pytest
from inference.specs import assert_within_reported_error, run_spec
from scipy import integrate, optimize, stats

Y = np.array([0.2, 2.9, 1.4, -0.5, 3.3, 1.1, 2.2, 0.4])
CLASSES = "prior m ~ Normal(2, sd=2); prior z[g] ~ Bernoulli(0.4); likelihood y ~ Normal(z[g] * m, 1)"


def compute_posterior_mean(integrand, lower=-12.0, upper=14.0):
    """Return the posterior mean of `integrand` of the rows' class 1 probabilities, for m from `lower` to `upper`."""

    def compute_density(m, function):
        one = 0.4 * stats.norm.pdf(Y, m)
        zero = 0.6 * stats.norm.pdf(Y)
        return stats.norm.pdf(m, 2, 2) * (one + zero).prod() * function(one / (one + zero))

    numerator, denominator = (
        integrate.quad(compute_density, *bounds, (function,), epsabs=0, epsrel=1e-10)[0]
        for function, bounds in ((integrand, (lower, upper)), (lambda _: 1.0, (-12, 14)))
    )
    return numerator / denominator


def test_enumerated_classes_events_and_quantiles_are_accurate():
    queries = """query both = P(z[3] == 1 and m > 2.1); query two = P((z[3] + z[6]) * m > 2.1)
        query each = quantile(z * m, 0.9)"""
    report = run_spec(f"{CLASSES}; {queries}", g=np.arange(1, 9), y=Y)
    one = compute_posterior_mean(lambda p: p[2] + p[5] - 2 * p[2] * p[5], 2.1)
    expected_values = {
        "both": compute_posterior_mean(lambda p: p[2], 2.1),
        "two": one + compute_posterior_mean(lambda p: p[2] * p[5], 1.05),
    }
    for name, expected in expected_values.items():
        assert_within_reported_error(report[name], expected)
        assert report[name].rows[0]["error"] < 2e-6
    assert_within_reported_error(
        report["each"], optimize.brentq(lambda x: compute_posterior_mean(lambda p: p[2], x) - 0.1, 0.1, 6), row=2
    )
    assert report["each"].rows[2]["error"] < 3e-6


@pytest.mark.parametrize("threshold", [0.7, 3.0])
def test_closed_form_conditioned_on_remaining_variable_matches_integral(threshold):
    spec = f"""prior tau ~ HalfCauchy(2); prior t[g] ~ Normal(0, sd=tau); likelihood y ~ Normal(t[g], 1)
        query given = P(t[3] > 1, given=tau > {threshold}); query stepped = mean(t[3] * (tau > {threshold}))"""

    def compute_moment(function, lower):
        def compute_density(tau):
            shrinkage = tau**2 / (1 + tau**2)
            likelihood = stats.norm.pdf(Y, 0, np.hypot(1, tau)).prod()
            return stats.halfcauchy.pdf(tau, scale=2) * likelihood * function(shrinkage * Y[2], shrinkage**0.5)

        return integrate.quad(compute_density, lower, np.inf, epsabs=0, epsrel=1e-10)[0]

    report = run_spec(spec, g=np.arange(1, 9), y=Y)
    assert_within_reported_error(
        report["given"],
        compute_moment(lambda m, s: stats.norm.sf(1, m, s), threshold) / compute_moment(lambda *_: 1, threshold),
    )
    assert report["given"].rows[0]["error"] < 1e-4
    assert_within_reported_error(
        report["stepped"], compute_moment(lambda m, _: m, threshold) / compute_moment(lambda *_: 1, 0)
    )
