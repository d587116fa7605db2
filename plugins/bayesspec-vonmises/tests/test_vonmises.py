import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from bayesspec_vonmises import CompoundVonMises, MeanDirection, VonMises
from scipy import integrate, stats

import bayesspec
from bayesspec.testing import check_family

ANGLES = np.array([2.9, -3.0, 3.1, 2.6, -2.7, 3.0])
GRID = (np.arange(20_000) + 0.5) * 2 * np.pi / 20_000 - np.pi


def run_queries(prior, likelihood, *queries, data=None):
    lines = [] if data else [f"data y = {ANGLES.tolist()}"]
    lines += [
        *(f"prior {declaration}" for declaration in prior),
        f"likelihood y ~ {likelihood}",
        *(f"query {q}" for q in queries),
    ]
    return list(bayesspec.run("\n".join(lines), data).values())


def compute_likelihood(grid, kappa):
    return stats.vonmises.pdf(ANGLES[:, None], kappa, grid).prod(axis=0)


@pytest.mark.parametrize(("mu", "mu_kappa", "kappa"), [(0.4, 2, 3), (3.1, 30, 24.9), (-3, 0.1, 25.1), (1, 500, 2000)])
def test_family_matches_integration(mu, mu_kappa, kappa):
    check_family(MeanDirection(), VonMises(mu, mu_kappa), {"kappa": kappa})


@pytest.mark.parametrize(("mu", "kappa"), [(0.3, 2), (3.1, 40), (-3.14, 1e4), (7, 1)])
def test_distribution_matches_scipy(mu, kappa):
    actual = VonMises(mu, kappa)
    expected = stats.vonmises(kappa, mu)
    x = np.array([-3.13, -1, 0.3, 3.12])
    assert actual.log_density(x) == pytest.approx(expected.logpdf(x), rel=1e-11)
    assert actual.cdf(x) == pytest.approx(expected.cdf(x) - expected.cdf(-np.pi), abs=1e-7)
    assert actual.cdf(actual.quantile([0.01, 0.7])) == pytest.approx([0.01, 0.7], rel=1e-9)


@pytest.mark.parametrize("distribution", [VonMises(3, 4), CompoundVonMises(-2.8, 5, 2)])
def test_draws_follow_density(distribution):
    assert stats.kstest(distribution.draw(np.random.default_rng(1), 1000), distribution.cdf).pvalue > 0.001


def test_hpd_across_branch_cut_has_two_intervals():
    mode, region = run_queries(["m ~ VonMises(0, 0)"], "VonMises(m, 4)", "mode(m)", "interval(m, method=hpd)")
    resultant = np.exp(1j * ANGLES).sum()
    assert mode.value == pytest.approx(np.angle(resultant))
    half_width = stats.vonmises.ppf(0.975, 4 * abs(resultant))
    assert region["lower"] == pytest.approx([-np.pi, mode.value - half_width])
    assert region["upper"] == pytest.approx([mode.value + half_width - 2 * np.pi, np.pi])


@pytest.mark.parametrize(("lower", "method"), [(-np.pi, "exact"), (0.0, "quadrature")])
def test_uniform_prior_on_full_circle_matches_grid(lower, method):
    prior = f"m ~ Uniform({lower!r}, {lower + 2 * np.pi!r})"
    grid = GRID + np.pi + lower
    mean, evidence = run_queries([prior], "VonMises(m, 4)", "mean(m)", "evidence()")
    assert mean.method == method
    assert mean.value == pytest.approx(np.average(grid, weights=compute_likelihood(grid, 4)), rel=1e-6)
    assert evidence["log_evidence"] == pytest.approx(np.log(compute_likelihood(grid, 4).mean()))


def test_latent_concentration_matches_integration():
    (mean,) = run_queries(["m ~ VonMises(0, 0)", "k ~ Gamma(2, rate=0.5)"], "VonMises(m, k)", "mean(k)")

    def compute_moment(power):
        def integrand(k):
            return k**power * stats.gamma.pdf(k, 2, scale=2) * compute_likelihood(GRID[::50], k).mean()

        return integrate.quad(integrand, 0, 100)[0]

    assert mean.method == "quadrature"
    assert mean.value == pytest.approx(compute_moment(1) / compute_moment(0), rel=1e-6)


def test_per_row_concentration_is_aggregated_in_sql(tmp_path):
    import duckdb

    kappa = np.array([0, 0.5, 3, 24, 26, 300])
    path = tmp_path / "angles.parquet"
    duckdb.sql(f"COPY (SELECT unnest({ANGLES.tolist()})::DOUBLE y, unnest({kappa.tolist()})::DOUBLE k) TO '{path}'")
    (evidence,) = run_queries(["m ~ VonMises(0, 0)"], "VonMises(m, k)", "evidence()", data=path)
    expected = np.log(compute_likelihood(GRID, kappa[:, None] + 1e-300).mean())
    assert evidence["log_evidence"] == pytest.approx(expected, rel=1e-11)


def test_degrees_are_rejected():
    with pytest.raises(bayesspec.SpecError, match="radians"):
        run_queries(["m ~ VonMises(0, 0)"], "VonMises(m, 4)", data={"y": [10.0, 200.0]})


def test_example_runs_through_entry_point():
    command = [sys.executable, "-m", "bayesspec", "run", Path(__file__).parents[1] / "homing.yaml", "--sink", "json"]
    results = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["results"]
    assert {result["method"] for result in results.values()} == {"exact"}
    assert results["heading"]["rows"][0]["distribution"] == "VonMises"
    assert results["next_bird"]["rows"][0]["distribution"] == "CompoundVonMises"
