"""Far tails and extreme parameters, against mpmath."""

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayesspec.distributions as D

log_gamma = mp.loggamma


@pytest.fixture(autouse=True)
def set_mpmath_precision():
    with mp.workdps(50):
        yield


def log_beta(a, b):
    return log_gamma(a) + log_gamma(b) - log_gamma(a + b)


def log_choose(n, k):
    return log_gamma(n + 1) - log_gamma(k + 1) - log_gamma(n - k + 1)


LOG_DENSITY = {
    "Beta": lambda x, a, b: (a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x) - log_beta(a, b),
    "Gamma": lambda x, a, b: a * mp.log(b) + (a - 1) * mp.log(x) - b * x - log_gamma(a),
    "InverseGamma": lambda x, a, b: a * mp.log(b) - (a + 1) * mp.log(x) - b / x - log_gamma(a),
    "BetaPrime": lambda x, a, b, s: a * mp.log(x / s) - (a + b) * mp.log1p(x / s) - log_beta(a, b) - mp.log(x),
    "StudentT": lambda x, n, m, s: (
        -(n + 1) / 2 * mp.log1p(((x - m) / s) ** 2 / n) - log_beta(n / 2, mp.mpf(0.5)) - mp.log(n * s * s) / 2
    ),
    "Binomial": lambda k, n, p: log_choose(n, k) + k * mp.log(p) + (n - k) * mp.log1p(-p),
    "Poisson": lambda k, m: k * mp.log(m) - m - log_gamma(k + 1),
    "NegativeBinomial": lambda k, r, p: log_choose(k + r - 1, k) + r * mp.log(p) + k * mp.log1p(-p),
    "BetaBinomial": lambda k, n, a, b: log_choose(n, k) + log_beta(a + k, b + n - k) - log_beta(a, b),
    "BetaNegativeBinomial": lambda k, r, a, b: log_choose(k + r - 1, k) + log_beta(a + r, b + k) - log_beta(a, b),
    "Hypergeometric": lambda k, size, successes, n: (
        log_choose(successes, k) + log_choose(size - successes, n - k) - log_choose(size, n)
    ),
}
CASES = [
    D.Beta(3e15, 7e15),
    D.Beta(2e6, 3e7),
    D.Beta(8e5, 9e5),
    D.Beta(4e4, 1e12),
    D.Beta(1000, 1e9),
    D.Beta(2.5, 1e15),
    D.Beta(0.1, 5e5),
    D.Gamma(0.1, 2),
    D.Gamma(1.9e5, 3),
    D.Gamma(2.1e5, 0.5),
    D.Gamma(1e14, 4),
    D.InverseGamma(1e9, 3e9),
    D.BetaPrime(3, 1e12, 1e12),
    D.StudentT(1e15, 0, 1),
    D.StudentT(3e5, 0, 1),
    D.StudentT(0.5, 0, 2),
    D.Binomial(2e9, 0.3),
    D.Binomial(2e9, 1e-9),
    D.Poisson(3e12),
    D.NegativeBinomial(1e12, 1 - 1e-11),
    D.NegativeBinomial(2.5, 1e-9),
    D.BetaBinomial(2e9, 30, 70),
    D.BetaPrime(4e6, 0.6, 7000),
    D.BetaBinomial(100, 3e15, 7e15),
    D.BetaBinomial(1e6, 3e8, 7e8),
    D.BetaBinomial(1e5, 5, 1e9),
    D.BetaNegativeBinomial(3, 2.5, 4),
    D.BetaNegativeBinomial(2, 3e15, 7e15),
    D.Hypergeometric(1e10, 3e9, 1e6),
]


def build_reference_log_density(distribution):
    values = [mp.mpf(float(value)) for value in distribution.values.values()]
    return lambda x: LOG_DENSITY[distribution.name](mp.mpf(x), *values)


def compute_reference_log_tail(distribution, x, upper):
    """Return the log tail at `x` by summation if short, else by integration with an Euler-Maclaurin correction."""
    log_f, sign, bound = (
        build_reference_log_density(distribution),
        1 if upper else -1,
        float(distribution.support()[upper]),
    )
    x, total = mp.mpf(float(x)) + (distribution.discrete and upper), 0
    log_scale = log_f(x)
    if distribution.discrete:
        for _ in range(150):
            total += (summand := mp.exp(log_f(x) - log_scale))
            if x == bound or summand < 1e-18:
                return float(mp.log(total) + log_scale)
            x += sign
        total += (mp.exp(log_f(x) - log_scale) - summand) / 24
        x, bound = x - sign / 2, bound + sign / 2
    length, scale = abs(bound - x), 1 / abs(mp.diff(log_f, x, h=abs(x) * mp.mpf(10) ** -20))
    scale = (
        min(scale, float(distribution.rough()[1]))
        if scale > 30 * abs(x) or abs(x - float(distribution.rough()[0])) < scale
        else scale
    )
    if length < 30 * scale:
        integral = mp.quad(
            lambda u: mp.exp(log_f(bound - sign * length * u**10) - log_scale) * 10 * length * u**9,
            [1e-30, 0.8, 1],
            maxdegree=4,
        )
    else:
        breakpoints = [v for v in (-40, -12, -3, 0, 1.5, 3, 6, 15, 60) if scale * mp.exp(v) < length]
        breakpoints += [mp.log(length / scale)] if mp.isfinite(length) else []
        integral = mp.quad(
            lambda v: mp.exp(log_f(x + sign * scale * mp.exp(v)) - log_scale + v) * scale,
            breakpoints,
            method="gauss-legendre",
            maxdegree=3,
        )
    return float(mp.log(total + integral) + log_scale)


@pytest.mark.parametrize("distribution", CASES, ids=lambda distribution: distribution.format_spec(digits=3))
def test_density_tails_and_quantiles_extreme_parameters_match_mpmath(distribution):
    for upper, p in [(False, 1e-12), (False, 0.3), (True, 1e-25)]:
        x = distribution.upper_quantile(p) if upper else distribution.quantile(p)
        tail = distribution.sf if upper else distribution.cdf
        assert_allclose(
            distribution.log_density(x), float(build_reference_log_density(distribution)(float(x))), rtol=0, atol=1e-9
        )
        if x < distribution.support()[1]:
            assert_allclose(np.log(tail(x)), compute_reference_log_tail(distribution, x, upper), rtol=0, atol=2e-9)
        step = max(
            1e-10 * min(abs(x), 1e4 * (distribution.rough()[1] + abs(x - distribution.rough()[0]))),
            4 * np.spacing(abs(x)),
            distribution.discrete,
        )
        assert (tail(x - step) - p) * (tail(x + step) - p) <= 0


@pytest.mark.parametrize(
    ("distribution", "x", "upper"),
    [
        (D.Gamma(3, 1), 5000, True),
        (D.Gamma(2000, 1), 10, False),
        (D.Beta(5000, 300), 0.2, False),
        (D.Beta(3e15, 7e15), 0.300001, True),
        (D.StudentT(1000, 0, 1), 500, True),
        (D.StudentT(3, 0, 1), -1e200, False),
        (D.Poisson(5), 2000, True),
        (D.Binomial(2e9, 0.3), 5.9e8, False),
        (D.BetaBinomial(5000, 3, 4000), 4000, True),
    ],
    ids=lambda value: value.format_spec() if hasattr(value, "format_spec") else str(value),
)
def test_log_tail_after_underflow_matches_mpmath(distribution, x, upper):
    assert_allclose(
        distribution.log_sf(x) if upper else distribution.log_cdf(x),
        compute_reference_log_tail(distribution, x, upper),
        rtol=1e-10,
    )


def test_gamma_quantile_tiny_shape_matches_mpmath():
    distribution = D.Gamma(0.001, 0.001)
    for p in (0.6, 0.975):
        assert_allclose(
            float(mp.gammainc(0.001, 0, float(distribution.quantile(p)) * 0.001, regularized=True)), p, rtol=1e-12
        )
    assert distribution.quantile(0.025) == 0


def test_negative_binomial_from_tiny_odds_matches_mpmath():
    distribution = D.NegativeBinomial.from_odds([3e14], 1e-14).map(lambda a: a[0])
    r, p = mp.mpf(3e14), 1 / (1 + mp.mpf(1e-14))
    masses = [float(mp.exp(LOG_DENSITY["NegativeBinomial"](k, r, p))) for k in range(5)]
    assert_allclose(
        [distribution.mass_at(4), distribution.cdf(4), distribution.mean()], [masses[4], sum(masses), 3], rtol=1e-11
    )


def test_probability_between_narrow_interval_keeps_relative_accuracy():
    assert_allclose(
        D.Normal(0, 1).probability_between(1, 1 + 2**-36), float(mp.ncdf(1 + 2**-36) - mp.ncdf(1)), rtol=1e-10
    )


def test_sf_heavy_discrete_tail_matches_closed_form():
    # The beta-geometric has P(X > k) = B(alpha, beta + k + 1) / B(alpha, beta).
    k = np.array([0, 300, 1e5, 1e12])
    expected = [float(mp.exp(log_beta(mp.mpf(0.3), mp.mpf(3 + i)) - log_beta(mp.mpf(0.3), 2))) for i in k]
    assert_allclose(D.BetaNegativeBinomial(1, 0.3, 2).sf(k), expected, rtol=1e-9)
