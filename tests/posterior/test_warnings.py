"""Each warning about a prior appears where it should, and nowhere else."""

import pytest
from scipy import stats

import bayesspec

REGRESSION = (
    "data x = [1, 2, 3, 4, 5, 6]\ndata y = [361, 360, 365, 370, 366, 372]\nprior b ~ Flat()\nprior s ~ LogFlat()\n"
)
REGRESSION += "likelihood y ~ Normal(a + b * x, sd=s)\n"
BINARY = "data x = [1, 2, 3, 4]\ndata y = [0, 1, 0, 1]\nprior a ~ Normal(0, sd=2)\nprior b ~ Normal(0, sd=1)\n"
SCALE_MODEL = "data y = [-30, 25, 14, -22, 31]\nlikelihood y ~ StudentT(4, 0, scale=s)\n"
MULTINOMIAL = "data y = [0, 100]\nlikelihood y ~ Multinomial(100, p)\n"
UNKNOWN_TRIAL_COUNT = "data y = 60\nlikelihood y ~ Binomial(n, 0.5)\n"
UNIFORM_UPPER_BOUND = "data y = [1, 2, 1, 1.5, 2, 1, 1.2, 1.9]\nlikelihood y ~ Uniform(0, t)\n"


def get_warning_codes(spec):
    return sorted({warning.code for warning in bayesspec.run(spec).warnings})


@pytest.mark.parametrize("heads", [0, 3, 8, 12, 25, 38, 42, 47, 50])
def test_prior_conflict_warning_follows_prior_predictive_tail(heads):
    predictive = stats.betabinom(50, 20, 20)
    is_in_tail = bool(min(predictive.cdf(heads), predictive.sf(heads - 1)) < 1e-3)
    assert (
        get_warning_codes(f"data y = {heads}\nprior p ~ Beta(20, 20)\nlikelihood y ~ Binomial(50, p)")
        == ["prior_conflict"] * is_in_tail
    )


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (REGRESSION + "prior a ~ Normal(0, sd=1)", ["prior_conflict"]),
        (REGRESSION + "prior a ~ Normal(350, sd=50)", []),
        (SCALE_MODEL + "prior s ~ Uniform(0, 5)", ["prior_support"]),
        (SCALE_MODEL + "prior s ~ Uniform(0, 500)", []),
        (BINARY + "likelihood y ~ Bernoulli(inv_logit(a + b * x))", []),
        (BINARY + "likelihood y ~ Bernoulli(inv_logit(a))", ["unused"]),
        (BINARY + "likelihood y ~ Bernoulli(a)", ["invalid_parameter", "unused"]),
        (BINARY + "likelihood y ~ Bernoulli(inv_logit(a + b * x))\nprior next ~ Normal(a, sd=1)", []),
        (MULTINOMIAL + "prior p ~ Dirichlet([50, 1])", ["prior_conflict"]),
        (MULTINOMIAL + "prior p ~ Dirichlet([1, 5])", []),
        (UNKNOWN_TRIAL_COUNT + "prior n ~ Poisson(10)", ["prior_conflict"]),
        (UNKNOWN_TRIAL_COUNT + "prior n ~ Poisson(110)", []),
        (UNIFORM_UPPER_BOUND + "prior t ~ Pareto(shape=1, scale=100)", ["prior_conflict", "prior_support"]),
        (UNIFORM_UPPER_BOUND + "prior t ~ Pareto(shape=1, scale=1)", []),
    ],
)
def test_prior_warning_codes_match_expected(spec, expected):
    assert get_warning_codes(spec) == expected
