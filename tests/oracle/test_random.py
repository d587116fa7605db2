"""A quick slice of the random specs. `sweep.py` runs as many as there is time for."""

from collections import Counter

import numpy as np
import pytest
from oracle.case import Case, Likelihood
from oracle.compare import Comparison
from oracle.sweep import check_seed

from bayesspec import distributions
from bayesspec.inference.conjugate.beta_dirichlet import BetaFamily


@pytest.mark.parametrize("seed", range(100, 160))
def test_random_spec_matches_reference(seed, tmp_path):
    counts = Counter()
    assert check_seed(seed, tmp_path, counts) == []
    assert not counts["beyond the oracle"]


def build_coin_case(prior, method):
    return Case({"y": np.array([1, 0, 1, 1])}, {"p": prior}, [Likelihood("y", "Bernoulli(p)")], method)


def test_comparison_detects_error_in_seventh_digit(monkeypatch):
    def update(self, prior, s):
        return distributions.Beta(prior.values["alpha"] + s.successes + 1e-6, prior.values["beta"] + s.failures)

    assert Comparison(build_coin_case("Beta(2, 3)", "exact")).run().failures == []
    monkeypatch.setattr(BetaFamily, "update", update)
    assert "wrong: mean" in Comparison(build_coin_case("Beta(2, 3)", "exact")).run().failures[0]


def test_comparison_detects_less_exact_method():
    failures = Comparison(build_coin_case("Truncated(Normal(0.5, sd=1), lower=0, upper=1)", "exact")).run().failures
    assert failures
    assert all(failure.startswith("method") for failure in failures)
