"""Truncated and mixed priors on every family of one number, against what follows from the plain posterior."""

from dataclasses import replace

import numpy as np
import pytest
from inference.conjugate.catalogue import format_list_data, get_observations, run_query
from inference.conjugate.examples import BUILT_INS, FAMILIES

NAMES = [name for name, family in BUILT_INS.items() if not family.prior.rank]


def compute_values(name, prior, *queries):
    """The first figure of each query, under `prior` with PRIOR standing for the example's own."""
    example = FAMILIES[name]
    example_prior = example.priors[0].split(" ~ ")[1]
    changed = replace(example, priors=(f"t ~ {prior.replace('PRIOR', example_prior)}",))
    results = [run_query(changed, format_list_data(get_observations(example)), query) for query in queries]
    assert {result.method for result in results} == {"exact"}
    return [result.rows[0].get("log_evidence", result.rows[0].get("value")) for result in results]


@pytest.mark.parametrize("name", NAMES)
def test_truncated_prior_conditions_untruncated_posterior(name):
    lower, middle, upper = compute_values(name, "PRIOR", *(f"quantile(t, {p})" for p in (0.2, 0.5, 0.9)))
    inside = f"{lower} <= t <= {upper}"
    below = f"{lower} <= t <= {middle}"
    queries = ["evidence()", f"P({inside})", f"P({below})", f"P({lower} <= prior(t) <= {upper})"]
    evidence, mass, mass_below, prior_mass = compute_values(name, "PRIOR", *queries)
    actual = compute_values(name, f"Truncated(PRIOR, lower={lower}, upper={upper})", "evidence()", f"P(t <= {middle})")
    assert actual == pytest.approx([evidence + np.log(mass / prior_mass), mass_below / mass], rel=1e-9)


@pytest.mark.parametrize("name", NAMES)
def test_point_mass_weight_matches_savage_dickey_ratio(name):
    (point_mass,) = compute_values(name, "PRIOR", "quantile(t, 0.8)")
    queries = ["evidence()", "mean(t)", f"density(t, {point_mass})", f"density(prior(t), {point_mass})"]
    evidence, mean, after, before = compute_values(name, "PRIOR", *queries)
    at_spike = 0.25 * after / before
    in_slab = 0.75
    actual = compute_values(name, f"Mixture([Point({point_mass}), PRIOR], weights=[1, 3])", "evidence()", "mean(t)")
    total = at_spike + in_slab
    assert actual == pytest.approx(
        [evidence + np.log(total), (at_spike * point_mass + in_slab * mean) / total], rel=1e-9
    )
