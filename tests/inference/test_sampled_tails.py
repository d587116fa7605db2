"""A sampled moment is printed only if it exists. Which ones do follows from each model's algebra."""

import numpy as np
import pytest
from inference.specs import run_spec

from bayesspec.posterior.pushforward.tail_index import classify_sample_moments
from bayesspec.posterior.pushforward.variable_order import IntegrationContext

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 60)).round(3)
COINS = RNG.binomial(1, 0.5, 60)
COEFFICIENT_PRIORS = "".join(f"prior b{i} ~ Normal(0, sd=2.5);" for i in range(3))
NORMAL = "prior s ~ LogFlat(); prior m ~ Flat(); likelihood y ~ Normal(m, sd=s)"


def build_separated_model(prior, separated_row_count=8):
    """Every row with z = 1 is a success, so the upper tail of c is its prior's."""
    z = 1 * (np.arange(60) < separated_row_count)
    spec = (
        f"{COEFFICIENT_PRIORS} prior c ~ {prior}; likelihood y ~ Bernoulli(inv_logit(b0 + b1 * x1 + b2 * x2 + c * z))"
    )
    return spec, {"x1": X[0], "x2": X[1], "z": z, "y": np.maximum(COINS, z)}


def build_robust_regression(df, prior=""):
    likelihood = f"likelihood y ~ StudentT({df}, b0 + b1 * x1 + b2 * x2, scale=s)"
    spec = f"{COEFFICIENT_PRIORS} {prior} prior s ~ HalfNormal(sd=2); {likelihood}"
    return spec, {"x1": X[0], "x2": X[1], "y": X[0] + np.linspace(-1, 1, 60).round(3)}


# For each expression, how many of its mean and its sd are finite.
CASES = {
    # With n rows, m is a t with n - 1 degrees of freedom, and s has the same tail.
    "t with 2 df": (NORMAL, {"y": [1, 2, 4]}, {"m": 1, "s": 1, "predictive(y)": 1, "log(s)": 2, "1 / s": 2}),
    "t with 5 df": (NORMAL, {"y": [1, 2, 4, 3, 5, 0]}, {"m": 2, "s": 2, "s^3": 1, "exp(m / 100)": 0}),
    "a Cauchy tail beyond the draws": (*build_separated_model("Cauchy(0, 0.001)", 1), {"c": 0, "b1": 2, "exp(b1)": 2}),
    "an exponential tail": (*build_separated_model("Laplace(0, 0.6)"), {"c": 2, "exp(c)": 1, "b0": 2}),
    "a likelihood with a constant tail": (
        "prior m ~ Cauchy(0, 1); likelihood y ~ Mixture([Normal(m, sd=1), Normal(0, sd=10)], weights=[9, 1])",
        {"y": [0.1, -0.5, 0.3]},
        {"m": 0},
    ),
    "a heavy new observation": (*build_robust_regression(2), {"predictive(y, x1=0, x2=1)": 1, "s": 2}),
    "unknown degrees of freedom": (
        *build_robust_regression("nu", "prior nu ~ Gamma(2, rate=0.1);"),
        {"predictive(y, x1=0, x2=1)": 0, "nu": 2},
    ),
    "a count in a new group": (
        """prior a ~ Normal(0, sd=2); prior s ~ Uniform(0, 10); prior u[g] ~ Normal(0, sd=s)
        likelihood y ~ Binomial(20, inv_logit(a + u[g]))""",
        {"g": range(8), "y": [7, 4, 5, 6, 3, 5, 9, 12]},
        {'predictive(y, g="new")': 2, "1 / s": 0},
    ),
    "one level of an effect": (
        """prior a ~ Normal(0, sd=1); prior s ~ Uniform(0.1, 1); prior u[g] ~ StudentT(2, a, scale=s)
        likelihood y ~ Binomial(10, inv_logit(u[g]))""",
        {"g": range(6), "y": [10, 4, 5, 6, 3, 5]},
        {'u["0"]': 1, 'u["1"]': 2},
    ),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", CASES)
def test_sampled_moments_are_reported_only_if_they_exist(name, seed):
    spec, data, expected = CASES[name]
    report = run_spec(
        spec + "".join(f"; query q{i} = {expression}" for i, expression in enumerate(expected)),
        "sampling",
        seed,
        **data,
    )
    rows = [report[f"q{i}"].rows[0] for i in range(len(expected))]
    finite_counts = [
        sum(row[column] is not None and np.isfinite(row[column]) for column in ("mean", "sd")) for row in rows
    ]
    assert dict(zip(expected, finite_counts, strict=True)) == expected
    has_null = any(row["sd"] is None for row in rows)
    assert has_null == any(warning.code == "heavy_tail" for warning in report.warnings)


@pytest.mark.parametrize(
    ("draw", "is_light"),
    [
        (lambda rng, shape: rng.binomial(5, rng.beta(4, 16, shape)), True),
        (lambda rng, shape: rng.poisson(0.19, shape) / 7, True),
        (lambda rng, shape: rng.normal(40.0 * (rng.random(shape) < 0.008)), True),
        (lambda rng, shape: rng.zipf(2.5, shape), False),
        (lambda rng, shape: rng.standard_t(1.6, shape), False),
    ],
)
def test_sample_moment_classification_separates_light_from_power_tails(draw, is_light):
    values = draw(np.random.default_rng(0), (10_000, 100)).astype(float)
    assert np.all((classify_sample_moments(values, IntegrationContext())[1] == 0) == is_light)
