"""Quadrature and sampling beside NumPyro and an already compiled CmdStan, each at 4 chains of 1,000 draws.

Set CMDSTAN to CmdStan's directory, with its compiler on the PATH. All data are synthetic, except for the eight schools.
"""

import json
import shutil
from dataclasses import dataclass

import numpy as np
from harness import BAYESSPEC, PEERS, PYTHON, BenchmarkRow, Timing, make_process_job, time_jobs
from scipy.special import expit


@dataclass
class Job:
    """A spec whose one table is `columns`, and the peers' model of that name with their data."""

    model: str
    spec: str
    columns: dict
    peer_data: dict

    def write_files(self, directory):
        rows = np.column_stack(list(self.columns.values()))
        np.savetxt(directory / "data.csv", rows, "%.10g", ",", header=",".join(self.columns), comments="")
        (directory / "spec.bayes").write_text(f'data "data.csv"\n{self.spec}')
        (directory / "data.json").write_text(json.dumps({k: np.asarray(v).tolist() for k, v in self.peer_data.items()}))


def make_pooled_rates_job(group_count):
    rng = np.random.default_rng(1)
    n = rng.integers(20, 200, group_count)
    y = rng.binomial(n, rng.beta(6, 24, group_count))
    spec = """
        prior mu ~ Beta(1, 1)
        prior kappa ~ Gamma(2, rate=0.05)
        prior rate[site] ~ Beta(mu * kappa, (1 - mu) * kappa)
        likelihood y ~ Binomial(n, rate[site])
    """
    return Job(
        "pooled_rates", spec, {"site": np.arange(group_count), "n": n, "y": y}, {"N": group_count, "n": n, "y": y}
    )


def make_eight_schools_job():
    # Rubin (1981), as given in Gelman et al., Bayesian Data Analysis, section 5.5.
    columns = {"y": [28, 8, -3, 7, -1, 1, 18, 12], "se": [15, 10, 16, 11, 9, 11, 10, 18]}
    spec = """
        prior mu ~ Normal(0, sd=5)
        prior tau ~ HalfCauchy(5)
        prior theta[school] ~ Normal(mu, sd=tau)
        likelihood y ~ Normal(theta[school], sd=se)
    """
    return Job("eight_schools", spec, {"school": np.arange(8), **columns}, {"N": 8, **columns})


def _build_regression(x):
    """Return the priors, the linear predictor and the columns for the design `x`, whose first column is ones."""
    priors = "".join(f"prior b{i} ~ Normal(0, sd=2.5)\n" for i in range(x.shape[1]))
    columns = {f"x{i}": x[:, i] for i in range(1, x.shape[1])}
    return priors, " + ".join(["b0", *(f"b{name[1:]} * {name}" for name in columns)]), columns


def make_logistic_job(row_count, coefficient_count):
    rng = np.random.default_rng(2)
    x = np.column_stack([np.ones(row_count), rng.standard_normal((row_count, coefficient_count - 1)).round(4)])
    y = rng.binomial(1, expit(x @ rng.normal(0, 0.5, coefficient_count)))
    priors, predictor, columns = _build_regression(x)
    spec = f"{priors}likelihood y ~ Bernoulli(inv_logit({predictor}))\n"
    return Job("logistic", spec, {**columns, "y": y}, {"N": row_count, "K": coefficient_count, "x": x, "y": y})


def make_random_effects_job():
    """Simulate data with the size and design of the BUGS example "Seeds": 21 plates in a 2 x 2 layout."""
    rng = np.random.default_rng(3)
    seed, extract = np.repeat([0, 0, 1, 1], [5, 6, 5, 5]), np.repeat([0, 1, 0, 1], [5, 6, 5, 5])
    x, n = np.column_stack([np.ones(21), seed, extract, seed * extract]), rng.integers(4, 82, 21)
    y = rng.binomial(n, expit(x @ [-0.55, 0.06, 1.36, -0.84] + rng.normal(0, 0.35, 21)))
    priors, predictor, columns = _build_regression(x)
    spec = f"""{priors}
        prior sigma ~ Uniform(0, 10)
        prior effect[plate] ~ Normal(0, sd=sigma)
        likelihood y ~ Binomial(n, inv_logit({predictor} + effect[plate]))
    """
    columns = {"plate": np.arange(21), **columns, "n": n, "y": y}
    return Job("random_effects", spec, columns, {"N": 21, "K": 4, "x": x, "n": n, "y": y})


def _make_bayesspec_job(directory):
    return make_process_job(*BAYESSPEC, "run", "spec.bayes", "-o", "ours.json", cwd=directory)


def _compile_stan_model(model, directory):
    from cmdstanpy import CmdStanModel

    CmdStanModel(stan_file=shutil.copy(PEERS / f"{model}.stan", directory))


def _compare_with_peers(title, job, directory, goal, per_draw=False, repeats=3):
    """Time `job` in bayesspec and each peer. `per_draw` scales peer times to a minimum ESS of 10,000."""
    job.write_files(directory)
    _compile_stan_model(job.model, directory)
    flags = ["--effective"] if per_draw else []
    peers = {"CmdStan, draws only": ("with_cmdstan", *flags), "NumPyro": ("with_numpyro", *flags)}
    if not per_draw:
        peers = {"CmdStan with its `summary()`": ("with_cmdstan", "--diagnostics"), **peers}
    runs = [
        make_process_job(*PYTHON, PEERS / f"{script}.py", job.model, *arguments, cwd=directory)
        for script, *arguments in peers.values()
    ]
    bayesspec_timing, *peer_timings = time_jobs(
        _make_bayesspec_job(directory), *runs, repeats=repeats, warm_up=repeats > 1
    )
    for (peer, (script, *_)), timing in zip(peers.items(), peer_timings, strict=True):
        scale = 10_000 / float((directory / f"{script}.txt").read_text()) if per_draw else 1.0
        yield BenchmarkRow(title, bayesspec_timing, peer, Timing(timing.seconds * scale, timing.megabytes), goal)


def bench_pooled_rates(directory):
    yield from _compare_with_peers(
        "beta-binomial, 1,000 groups, every summary", make_pooled_rates_job(1000), directory, 8
    )


def bench_eight_schools(directory):
    yield from _compare_with_peers("eight schools", make_eight_schools_job(), directory, 2, repeats=7)


def bench_many_groups(directory):
    """Time may grow no faster than the groups, and memory must stay under 1 GB."""
    timings = {}
    for group_count in (1000, 10_000, 100_000):
        make_pooled_rates_job(group_count).write_files(directory)
        (timings[group_count],) = time_jobs(_make_bayesspec_job(directory), repeats=3)
    for group_count in (10_000, 100_000):
        linear = Timing(10 * timings[group_count // 10].seconds)
        yield BenchmarkRow(
            f"beta-binomial, {group_count:,} groups", timings[group_count], "ten runs of a tenth the size", linear, 1
        )


def bench_logistic(directory):
    yield from _compare_with_peers(
        "logistic, 3,000 rows, 6 coefficients", make_logistic_job(3000, 6), directory, 4, repeats=5
    )


def bench_large_logistic(directory):
    title = "logistic, 100,000 rows, 20 coefficients, per 10,000 effective draws"
    yield from _compare_with_peers(title, make_logistic_job(100_000, 20), directory, 2, per_draw=True, repeats=1)


def bench_random_effects(directory):
    title = "random effects on 21 plates, per 10,000 effective draws"
    yield from _compare_with_peers(title, make_random_effects_job(), directory, 2, per_draw=True)
