"""Small runs and decision queries. Each in-process job also checks that both sides agree."""

from pathlib import Path

import numpy as np
from harness import BAYESSPEC, PEERS, PYTHON, BenchmarkRow, make_process_job, time_jobs
from scipy import integrate, optimize, special

import bayesspec

SPECS = Path(__file__).parents[2] / "specs"
MODEL = "prior rate[arm] ~ Beta(1, 1)\nlikelihood hits ~ Binomial(shown, rate[arm])\n"


def simulate_arms(arm_count, seed):
    rng = np.random.default_rng(seed)
    shown = rng.integers(200, 5000, arm_count)
    return {
        "arm": np.arange(arm_count),
        "shown": shown,
        "hits": rng.binomial(shown, rng.uniform(0.04, 0.06, arm_count)),
    }


def bench_coin(directory):
    timing, peer_timing = time_jobs(
        make_process_job(*BAYESSPEC, "run", SPECS / "coin.yaml"),
        make_process_job(*PYTHON, PEERS / "coin.py"),
        repeats=9,
    )
    yield BenchmarkRow("14 heads in 20, whole process", timing, "conjugate-models", peer_timing, 2.5)


def bench_best(directory):
    from bayesian_testing.experiments import BinaryDataTest

    data = simulate_arms(20, 1)

    def run_bayesspec():
        return bayesspec.run(MODEL + "query q = best(rate)", data)["q"]

    def run_peer():
        test = BinaryDataTest()
        for arm, shown, hits in zip(*data.values(), strict=True):
            test.add_variant_data_agg(str(arm), int(shown), int(hits), a_prior=1, b_prior=1)
        return [row["prob_being_best"] for row in test.evaluate(sim_count=20_000)]

    assert run_bayesspec()["error"].max() < 1e-6
    np.testing.assert_allclose(run_bayesspec()["probability"], run_peer(), atol=0.02)
    timing, peer_timing = time_jobs(run_bayesspec, run_peer, repeats=31)
    yield BenchmarkRow("`best` of 20 arms, in process", timing, "bayesian-testing, 20,000 draws", peer_timing, 2)


def bench_hpd(directory):
    data, results = simulate_arms(100_000, 2), {}

    def run_bayesspec():
        results["bayesspec"] = bayesspec.run(MODEL + "query q = interval(rate, method=hpd)", data)["q"]["lower"]

    def find_hpd_lower_bound(a, b):
        def compute_width(tail):
            return special.betaincinv(a, b, tail + 0.95) - special.betaincinv(a, b, tail)

        return special.betaincinv(a, b, optimize.minimize_scalar(compute_width, bounds=(0, 0.05), method="bounded").x)

    def run_peer():
        results["peer"] = list(
            map(find_hpd_lower_bound, data["hits"] + 1.0, data["shown"] - data["hits"] + 1.0, strict=True)
        )

    timing, peer_timing = time_jobs(run_bayesspec, run_peer, repeats=3, warm_up=False)
    np.testing.assert_allclose(results["bayesspec"], results["peer"], atol=1e-5)
    yield BenchmarkRow("100,000 HPD intervals, in process", timing, "a loop of `scipy.optimize`", peer_timing, 10)


def bench_pairs(directory):
    data, results = simulate_arms(20_000, 3), {}
    data |= {"test": data["arm"] // 2, "arm": np.tile(["A", "B"], 10_000)}

    def run_bayesspec():
        results["bayesspec"] = bayesspec.run(MODEL + 'by test\nquery q = P(rate["B"] > rate["A"])', data)["q"]["value"]

    def compute_superiority_probability(a, b, c, d):
        log_normalizer, mean = special.betaln(c, d), c / (c + d)

        def evaluate_integrand(x):
            return np.exp((c - 1) * np.log(x) + (d - 1) * np.log1p(-x) - log_normalizer) * special.betainc(a, b, x)

        return integrate.quad(evaluate_integrand, 0, 1, points=[mean])[0]

    def run_peer():
        shapes = np.column_stack([data["hits"] + 1.0, data["shown"] - data["hits"] + 1.0]).reshape(-1, 4)
        results["peer"] = [compute_superiority_probability(*row) for row in shapes.tolist()]

    timing, peer_timing = time_jobs(run_bayesspec, run_peer, repeats=3, warm_up=False)
    np.testing.assert_allclose(results["bayesspec"], results["peer"], atol=1e-6)
    yield BenchmarkRow(
        "`P(B > A)` for 10,000 pairs, in process", timing, "a loop of `scipy.integrate.quad`", peer_timing, 10
    )
