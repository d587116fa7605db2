"""Model structures that the planner must recognize, against textbook results."""

import numpy as np
import pytest
from scipy import integrate, stats

import bayesspec

Y = np.array([1.2, 0.4, 2.2, 3.1, 1.7, 0.9])
DATA = f"""
data y = {Y.tolist()}
data c = [1, 0, 0, 1, 0, 1]
data g = ["a", "b", "a", "b", "c", "c"]
data k = [1, 0, 3, 2, 5, 1]
"""


def run_query(model, **options):
    return bayesspec.run(DATA + model.replace("; ", "\n"), **options)["q"]


@pytest.mark.parametrize("spread", ["sd=s", "var=s^2", "var=s * s", "sd=sqrt(s^2)", "precision=1 / s^2", "var=s"])
def test_scale_in_any_parameterization_is_exact(spread):
    result = run_query(
        f"prior s ~ LogFlat(); prior m ~ Flat(); likelihood y ~ Normal(m, {spread}); query q = posterior(m)"
    )
    assert result.method == "exact"
    assert result["upper"][0] == pytest.approx(stats.t(5, Y.mean(), stats.sem(Y)).ppf(0.975), rel=1e-9)


def test_shared_condition_on_mean_and_variance_is_exact():
    priors = "prior u ~ LogFlat(); prior v ~ LogFlat(); prior m ~ Normal(0, var=u); prior n ~ Normal(0, var=v); "
    chosen = run_query(priors + "likelihood y ~ Normal(where(c, m, n), var=where(c, u, v)); query q = posterior(m)")
    rows = Y[[0, 3, 5]]
    scale = np.sqrt((rows @ rows - rows.sum() ** 2 / 4) / 3 / 4)
    assert chosen.method == "exact"
    assert chosen["upper"][0] == pytest.approx(stats.t(3, rows.sum() / 4, scale).ppf(0.975), rel=1e-9)


def test_sd_with_normal_prior_excludes_negative_values():
    model = (
        "prior t ~ Normal(0, sd=2); prior e[g] ~ Normal(0, sd=t); likelihood y ~ Normal(e[g], sd=1); query q = mean(t)"
    )
    means = Y[[0, 1, 4]] / 2 + Y[[2, 3, 5]] / 2

    def integrand(t, power):
        return t**power * stats.norm.pdf(t, 0, 2) * stats.norm.pdf(means, 0, np.sqrt(t**2 + 0.5)).prod()

    mass, first = (integrate.quad(integrand, 0, 20, args=(power,), epsabs=0)[0] for power in (0, 1))
    assert run_query(model).value == pytest.approx(first / mass, abs=1e-6)


@pytest.mark.parametrize("rate", [20, 5000])
def test_enumeration_of_poisson_size_matches_direct_sum(rate):
    model = f"prior n[g] ~ Poisson({rate}); likelihood k ~ Binomial(n[g], {2 / rate}); query q = mean(n)"
    n = np.arange(7000)[:, None]
    weights = (
        stats.poisson.pmf(n, rate) * stats.binom.pmf([1, 0, 5], n, 2 / rate) * stats.binom.pmf([3, 2, 1], n, 2 / rate)
    )
    np.testing.assert_allclose(run_query(model)["value"], (n * weights).sum(axis=0) / weights.sum(axis=0), rtol=1e-9)


def test_enumeration_finds_second_mode():
    likelihood = "Mixture([Normal(n[g], sd=1), Normal(n[g] - 200, sd=1)], weights=[1, 1])"
    result = run_query(f"prior n[g] ~ DiscreteUniform(-10, 300); likelihood y ~ {likelihood}; query q = P(n > 100)")
    np.testing.assert_allclose(result["value"], 0.5, rtol=1e-9)


def test_enumeration_over_limit_raises():
    with pytest.raises(bayesspec.NoAnswer, match="spreads over"):
        run_query("prior n[g] ~ DiscreteUniform(0, 100000); likelihood y ~ Normal(n[g], sd=1e4); query q = evidence()")


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("prior t ~ Gamma(2, rate=1); likelihood y ~ Weibull(t, scale=1)", "`shape`"),
        ("prior t ~ Gamma(2, rate=1); likelihood y ~ Gamma(t, rate=1)", "no family takes the `shape` of a `Gamma`"),
        ("prior t ~ Uniform(0, 3); likelihood k ~ Poisson(2) if y > t", "decides which rows"),
        (
            "prior t ~ Gamma(2, rate=1); prior m ~ Normal(0, sd=1); likelihood y ~ Normal(m, precision=t)",
            "the prior of `m` does not scale with it",
        ),
    ],
)
def test_nonconjugate_model_reports_reason(model, reason):
    with pytest.raises(bayesspec.NoAnswer, match=reason):
        run_query(model + "; query q = mean(t)", engine="exact")
