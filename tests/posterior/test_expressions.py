"""Random expressions of independent variables against direct simulation with scipy.stats.

BAYESSPEC_EXPRESSIONS=1000 runs more of them.
"""

import os

import numpy as np
import pytest
from scipy import integrate, special, stats

import bayesspec

PRIORS = {
    "Beta(3, 7)": stats.beta(3, 7),
    "Beta(0.5, 2)": stats.beta(0.5, 2),
    "Beta(4000, 9000)": stats.beta(4000, 9000),
    "Gamma(5, rate=2)": stats.gamma(5, scale=0.5),
    "Exponential(rate=3)": stats.expon(scale=1 / 3),
    "InverseGamma(30, 14)": stats.invgamma(30, scale=14),
    "LogNormal(0, sd=0.4)": stats.lognorm(0.4),
    "Normal(0.4, sd=0.7)": stats.norm(0.4, 0.7),
    "StudentT(12, 1, scale=0.3)": stats.t(12, 1, 0.3),
    "Uniform(0.2, 1.5)": stats.uniform(0.2, 1.3),
    "Pareto(shape=11, scale=0.5)": stats.pareto(11, scale=0.5),
    "Truncated(Normal(0, sd=1), lower=0.3)": stats.truncnorm(0.3, np.inf),
    "Poisson(2.5)": stats.poisson(2.5),
    "Binomial(4, 0.3)": stats.binom(4, 0.3),
}
EXPRESSIONS = [
    *("a + b", "a - 2 * b", "a * b", "a / (1 + b^2)", "abs(a - b)", "a^2 + b", "inv_logit(a - b)", "a * (1 - a)"),
    *("where(a > b, a, b)", "where(a > 0.4, b, 0)", "sqrt(a^2 + b^2)", "exp(-a^2) * b", "a + b + c", "a * b - c"),
    *("(a - 0.5)^2", "-3 * a + 1", "log(1 + a^2)", "(a > 0.35) + b", "a * b + a"),
]
FUNCTIONS = {
    "where": np.where,
    "inv_logit": special.expit,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
}
DRAW_COUNT = 400_000


@pytest.mark.parametrize("seed", range(int(os.environ.get("BAYESSPEC_EXPRESSIONS", 16))))
def test_random_expression_matches_simulation(seed):
    rng = np.random.default_rng(seed)
    priors = dict(zip("abc", rng.choice(list(PRIORS), 3), strict=True))
    expression = rng.choice(EXPRESSIONS)
    draws = {name: 1.0 * PRIORS[prior].rvs(DRAW_COUNT, random_state=rng) for name, prior in priors.items()}
    values = eval(expression.replace("^", "**"), FUNCTIONS | draws)
    threshold = np.quantile(values, 0.7) + 1e-4 * values.std()
    low = np.quantile(draws["a"], 0.3)
    spec = "".join(f"prior {name} ~ {prior}\n" for name, prior in priors.items())
    spec += f"define x = {expression}\nquery all = x\nquery hpd = interval(x, level=0.8, method=hpd)\n"
    spec += f"query tail = P(x > {threshold:.17g})\nquery given = P(x > {threshold:.17g}, given=a >= {low:.17g})\n"
    report = bayesspec.run(spec)
    row = report["all"].rows[0]
    sampling_error = 5 / np.sqrt(DRAW_COUNT)
    tolerance = sampling_error + (0.02 if report["all"].method == "sampling" else 0.0)
    assert row["mean"] == pytest.approx(values.mean(), abs=tolerance * values.std() + 1e-12), spec
    assert row["sd"] == pytest.approx(values.std(), rel=4 * tolerance, abs=1e-12), spec
    for name, p in (("lower", 0.025), ("median", 0.5), ("upper", 0.975)):
        assert (
            np.mean(values < row[name] - 1e-9) - tolerance / 2
            <= p
            <= np.mean(values <= row[name] + 1e-9) + tolerance / 2
        ), spec
    intervals = report["hpd"].rows
    covered_fraction = sum(
        np.mean((values >= interval["lower"] - 1e-9) & (values <= interval["upper"] + 1e-9)) for interval in intervals
    )
    assert covered_fraction == pytest.approx(sum(interval["mass"] for interval in intervals), abs=tolerance), spec
    assert covered_fraction > 0.8 - tolerance, spec
    assert report["tail"].value == pytest.approx(np.mean(values > threshold), abs=tolerance / 2), spec
    assert report["given"].value == pytest.approx(np.mean(values[draws["a"] >= low] > threshold), abs=tolerance), spec


def evaluate_query(priors, query):
    return bayesspec.run(f"{priors}\nquery q = {query}")["q"].value


@pytest.mark.parametrize(("low", "high"), [(0.0, 0.3), (0.29, 0.31), (0.29999, 0.30001)])
def test_conditional_probability_narrow_interval_in_outer_variable_matches_integral(low, high):
    model = "data y = []\nprior p ~ Beta(1, 1)\nlikelihood y ~ Bernoulli(p)"
    expected = integrate.quad(lambda p: stats.binom.sf(21, 50, p), low, high, epsabs=0)[0] / (high - low)
    assert evaluate_query(model, f"P(predictive(y, repeat=50) >= 22, given={low} < p < {high})") == pytest.approx(
        expected, rel=1e-6
    )


def test_preposterior_given_fixed_parameter_equals_type_one_error():
    model = "data y = []\nprior p ~ Beta(1, 1)\nlikelihood y ~ Bernoulli(p)"
    k = np.arange(51)
    expected = stats.binom.pmf(k, 50, 0.3) @ (stats.beta.sf(0.3, 1 + k, 51 - k) > 0.975)
    query = "P(after(P(p > 0.3), predictive(y, repeat=50)) > 0.975, given=p == 0.3)"
    assert evaluate_query(model, query) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(("shift", "max_trials"), [(0.0, 30), (0.0, 3000), (0.05, 30)])
def test_comparison_probability_many_groups_matches_integral(shift, max_trials):
    rng = np.random.default_rng(max_trials)
    n = rng.integers(1, max_trials, (60, 2))
    y = rng.binomial(n, rng.uniform(0.02, 0.2, n.shape))
    data = {"test": np.repeat(np.arange(60), 2), "arm": ["A", "B"] * 60, "n": n.ravel(), "y": y.ravel()}
    spec = "by test\nprior r[arm] ~ Beta(1, 1)\nlikelihood y ~ Binomial(n, r[arm])\n"
    actual = bayesspec.run(spec + f'query q = P(r["B"] > r["A"] + {shift})', data)["q"]["value"]
    x = np.linspace(0, 1, 100_001)[:, None]
    integrand = stats.beta.pdf(x, y[:, 0] + 1, n[:, 0] - y[:, 0] + 1) * stats.beta.sf(
        x + shift, y[:, 1] + 1, n[:, 1] - y[:, 1] + 1
    )
    expected = integrate.simpson(integrand, x=x[:, 0], axis=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_nonexistent_moments_are_null_or_infinite_with_warning():
    report = bayesspec.run("prior m ~ Normal(0.5, sd=1)\nprior k ~ Gamma(2, rate=1)\nquery a = k / m\nquery b = exp(k)")
    assert report["a"].rows[0]["mean"] is None
    assert report["b"].rows[0]["mean"] == np.inf
    assert [warning.code for warning in report.warnings] == ["heavy_tail"]
