"""`check` on aggregated rows of many observations, against the predictive distribution of the statistic."""

import numpy as np
import pytest
from scipy import integrate, stats

import bayesspec


def assert_p_value(report, expected):
    (row,) = report["c"].rows
    assert 0.02 < expected < 0.98
    assert row["p_value"] == pytest.approx(expected, abs=1.5 * row["error"])
    assert row["error"] < 0.015


def test_check_billion_observations_supports_mean_but_not_sd():
    n = 10**9
    successes = 3 * 10**8
    spec = f"data y = summary(n={n}, sum={successes})\nprior p ~ Beta(3e8, 7.001e8)\nlikelihood y ~ Bernoulli(p)\n"
    replicated = stats.betabinom(n, 3e8 + successes, 7.001e8 + n - successes)
    assert_p_value(
        bayesspec.run(spec + "query c = check(y)"), stats.norm.sf(successes, replicated.mean(), replicated.std())
    )
    with pytest.raises(bayesspec.NoAnswer, match="replicates every observation"):
        bayesspec.run(spec.replace("sum=", "sd=0.458257569725, sum=") + "query c = check(y, statistic=sd)")


@pytest.mark.parametrize("name", ["min", "max"])
@pytest.mark.parametrize("discrete", [False, True])
def test_check_extreme_of_two_aggregated_rows_matches_reference(name, discrete):
    rng = np.random.default_rng(3)
    n = 20_000
    size = np.repeat([1.0, 1.2], n)
    y = rng.poisson(30 * size) if discrete else rng.exponential(size)
    likelihood = "Poisson(r * size)" if discrete else "Exponential(rate=r / size)"
    spec = f"prior r ~ Gamma(1, rate=0.1)\nlikelihood y ~ {likelihood}\nquery c = check(y, statistic={name})"
    shape, rate = (y.sum(), size.sum()) if discrete else (len(y), np.sum(y / size))
    posterior = stats.gamma(1 + shape, scale=1 / (0.1 + rate))
    threshold = getattr(y, name)() - discrete

    def compute_exceedance_probability(probability):
        r = posterior.ppf(probability)
        sizes = np.array([1.0, 1.2])
        row_distributions = stats.poisson(r * sizes) if discrete else stats.expon(scale=sizes / r)
        return (
            np.prod(row_distributions.sf(threshold) ** n)
            if name == "min"
            else 1 - np.prod(row_distributions.cdf(threshold) ** n)
        )

    assert_p_value(
        bayesspec.run(spec, data={"y": y, "size": size}),
        integrate.fixed_quad(np.vectorize(compute_exceedance_probability), 0, 1, n=40)[0],
    )


def test_check_sd_two_normal_likelihoods_matches_chi_square():
    rng = np.random.default_rng(4)
    n = 50_000
    y = rng.normal(1, 2, n)
    side = rng.choice(["left", "right", "other"], n)
    lines = "".join(f'likelihood y ~ Normal(m, sd=2) if side == "{label}"\n' for label in ("left", "right"))
    included_y = y[side != "other"]
    expected = stats.chi2.sf((len(included_y) - 1) * included_y.var(ddof=1) / 4, len(included_y) - 1)
    spec = f"prior m ~ Flat()\n{lines}query c = check(y, statistic=sd)"
    assert_p_value(bayesspec.run(spec, data={"y": y, "side": side}), expected)


def test_check_large_offset_has_no_spurious_ties():
    z = 1e9 + 0.001 * np.random.default_rng(1).normal(size=100)
    spec = "prior m ~ Flat()\nlikelihood z ~ Normal(m, sd=0.001)\nquery c = check(z)"
    assert bayesspec.run(spec, data={"z": z})["c"]["p_value"] == pytest.approx([0.5], abs=0.015)
