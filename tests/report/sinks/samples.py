"""Runs on synthetic data with every kind of query, and constructed results for cases that no spec produces."""

import numpy as np

import bayesspec
from bayesspec.report import Provenance, Report, Result, ResultExtras

TEXT_COLUMNS = ("distribution", "parameters", "reading", "procedure", "passed")
SPECIAL_LABELS = [
    "<script>alert(1)</script>",
    "$\\frac{a$",
    "=1+1",
    "a|b`c*_[x](y)",
    "\x1b[31mred",
    "東京都",
    '"q",r',
    "_x",
]

ALL_QUERIES_SPEC = """
title "Does the new checkout convert better?"
data variant = ["A", "B"]
data visitors = [1000, 1000]
data orders = [40, 57]
data clinic = ["A", "B", "C", "D", "E", "F", "G", "H"]
data cured = [1, 9, 14, 30, 2, 55, 7, 0]
data treated = [3, 12, 40, 50, 9, 80, 8, 2]
data grams = [99.1, 101.3, 100.2, 98.7, 102.4, 100.9, 99.8, 100.4, 97.9, 101.1, 107]
data faults = [3, 5, 2, 4, 6, 3, 1]
data heads = 14
define a = 2
prior rate[variant] ~ Beta(2 * a, 4)
prior cure[clinic] ~ Beta(4, 4)
prior p ~ Beta(a, 2)
prior mu ~ Normal(97, sd=3)
prior pace ~ Gamma(6, rate=3)
prior idle ~ Cauchy(0, 5)
likelihood orders ~ Binomial(visitors, rate[variant])
likelihood cured ~ Binomial(treated, cure[clinic])
likelihood heads ~ Binomial(20, p)
likelihood grams ~ Normal(mu, sd=1.5)
likelihood faults ~ Poisson(pace)
query coin = posterior(p)
query rates = posterior(rate)
query clinics = posterior(cure)
query next_weight = predictive(grams)
query fitted = plug_in(grams)
query next_count = predictive(faults)
query heavy = abs(idle)
query range = interval(p, level=0.9)
query textbook = classical(p)
query b_wins = P(rate["B"] > rate["A"])
query average = mean(p)
query quantiles = quantile(p, [0.05, 0.5, 0.95])
query evidence()
query bf = bayes_factor(p == 0.5, p != 0.5)
query winner = best(cure)
query outlier = check(grams, statistic=max)
query ship = require(P(p > 0.5) > 0.99)
query learning = trajectory(pace)
query robust = sensitivity(P(p > 0.5), a=[1, 2, 5, 10])
query sample = draws(p, n=200)
"""

# The values of site b are all equal, so it has no posterior.
GROUPED_SPEC = """
data site = ["a", "a", "a", "b", "b", "b", "c", "c", "c"]
data arm = ["x", "y", "y", "x", "y", "x", "x", "y", "y"]
data y = [1.2, 2.5, 3.1, 4, 4, 4, 7.5, 6.1, 9.9]
data ok = [1, 0, 1, 1, 1, 0, 0, 0, 1]
by site
define k = 1
prior mu ~ Flat()
prior v ~ LogFlat()
likelihood y ~ Normal(mu, var=v)
likelihood ok ~ Bernoulli(p[arm])
model flat {
  prior p[arm] ~ Beta(k, 1)
}
model keen {
  prior p[arm] ~ Beta(8, 2)
}
query centre = posterior(flat.mu)
query both = posterior(mu)
query range = interval(flat.mu)
query winner = best(flat.p)
query models = compare()
query bf = bayes_factor(flat, keen)
query low = check(flat.y, statistic=min)
query path = trajectory(flat.p)
query sample = draws(flat.mu, n=50)
query varied = sensitivity(posterior(flat.p["x"]), k=[1, 2])
query gates = sensitivity(require(mean(flat.p["x"]) > 0.5), k=[1, 2])
"""


def run_level_rates(labels, hits, trials, title="Rates"):
    spec = {
        "title": title,
        "prior": {"rate[level]": "Beta(4, 4)"},
        "likelihood": {"hits": "Binomial(trials, rate[level])"},
    }
    return bayesspec.run(spec, data={"level": labels, "hits": hits, "trials": trials})


def run_many_levels(level_count):
    rng = np.random.default_rng(1)
    trials = rng.integers(5, 200, level_count)
    return run_level_rates(
        [f"s{i}" for i in range(level_count)], rng.binomial(trials, rng.beta(4, 4, level_count)), trials
    )


def run_with_special_labels():
    return run_level_rates(SPECIAL_LABELS, np.arange(8), np.full(8, 10), " ".join(SPECIAL_LABELS))


def to_object_array(values):
    return np.fromiter(values, dtype=object)


def make_result(name, query, query_function, keys=None, extras=None, **columns):
    columns = {
        column: to_object_array(values) if column in TEXT_COLUMNS else np.atleast_1d(np.asarray(values, float))
        for column, values in columns.items()
    }
    keys = {key: to_object_array(labels) for key, labels in (keys or {}).items()}
    return Result(name, query, query_function, "exact", keys, columns, {}, None, extras or ResultExtras())


def make_report(*results, title="A title", saved_prior=lambda: "prior:\n  p: Beta(15, 7)\n"):
    return Report(
        title, {result.name: result for result in results}, (), (), (), Provenance("ab12" * 16, 1), saved_prior
    )
