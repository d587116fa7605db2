"""Simulation-based calibration (Talts et al. 2018): the posterior rank of a value drawn from the prior is uniform.

Set BAYESSPEC_CALIBRATION_RUNS for more runs.
"""

import os

import numpy as np
import pytest
from inference.specs import run_spec
from scipy import special, stats

RUN_COUNT = int(os.environ.get("BAYESSPEC_CALIBRATION_RUNS", "30"))


def simulate_logistic(rng):
    x = rng.standard_normal((3, 40)).round(3)
    b = rng.normal(0, 1.5, 4)
    spec = "".join(f"prior b{i} ~ Normal(0, sd=1.5);" for i in range(4))
    spec += "likelihood y ~ Bernoulli(inv_logit(b0 + b1 * x1 + b2 * x2 + b3 * x3))"
    y = rng.binomial(1, special.expit(b[0] + b[1:] @ x))
    return spec, {"x1": x[0], "x2": x[1], "x3": x[2], "y": y}, {f"b{i}": b[i] for i in range(4)}


def simulate_random_effects(rng):
    mu = rng.normal()
    tau = abs(rng.normal())
    effects = rng.normal(mu, tau, 8)
    spec = """prior mu ~ Normal(0, sd=1); prior tau ~ HalfNormal(sd=1); prior effect[g] ~ Normal(mu, sd=tau)
        likelihood y ~ Binomial(15, inv_logit(effect[g]))"""
    data = {"g": np.arange(8), "y": rng.binomial(15, special.expit(effects))}
    return spec, data, {"mu": mu, "tau": tau, 'effect["0"]': effects[0]}


def compute_ranks(simulate_model, seed):
    spec, data, true_values = simulate_model(np.random.default_rng(seed))
    queries = "".join(f"; query q{i} = P({name} < {value:.9f})" for i, (name, value) in enumerate(true_values.items()))
    report = run_spec(f"{spec}{queries}; set draws = 1000", seed=seed, **data)
    assert report["q0"].method == "sampling"
    return [report[f"q{i}"].value for i in range(len(true_values))]


@pytest.mark.parametrize("simulate_model", [simulate_logistic, simulate_random_effects])
def test_posterior_ranks_are_uniform(simulate_model):
    table = np.array([compute_ranks(simulate_model, seed) for seed in range(RUN_COUNT)])
    # A posterior of the wrong width shows best in the ranks' distance from the middle.
    p_values = [stats.kstest(column, "uniform").pvalue for column in (*table.T, *np.abs(2 * table.T - 1))]
    print(simulate_model.__name__, np.round(p_values, 3))
    assert min(p_values) > 0.002
