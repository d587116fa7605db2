"""Every family and joint form, from a spec: exact, consistent with itself, and as docs/families.md says."""

import numpy as np
import pytest
from inference.conjugate.catalogue import (
    PAGE,
    find_minimal_summary,
    format_list_data,
    format_summary_data,
    get_observations,
    regenerate_tables,
    run_query,
)
from inference.conjugate.examples import BUILT_INS, FAMILIES, JOINT, Example, format_inline_data
from scipy import integrate, stats

from bayesspec import BayesspecError, NoAnswer

EXAMPLES = FAMILIES | JOINT
SCALAR_EXAMPLES = [name for name, example in EXAMPLES.items() if get_observations(example).ndim == 1]
Y = np.array([1.2, 2.5, 3.1, 1.7])


def test_examples_cover_built_in_families():
    assert FAMILIES.keys() == BUILT_INS.keys()


def test_families_page_is_up_to_date():
    page = PAGE.read_text("utf-8")
    assert page == regenerate_tables(page), "Run: python tests/inference/conjugate/catalogue.py"


@pytest.mark.parametrize("name", [name for name in SCALAR_EXAMPLES if EXAMPLES[name].proper])
def test_evidence_equals_product_of_predictives(name):
    example = EXAMPLES[name]
    rows = get_observations(EXAMPLES[name])[:3]
    steps = [
        run_query(
            example,
            format_list_data(rows[:row_count] if row_count else rows),
            f"density({'' if row_count else 'prior_'}predictive(y), {y})",
        )
        for row_count, y in enumerate(rows)
    ]
    evidence = run_query(example, format_list_data(rows), "evidence()")
    assert {result.method for result in [*steps, evidence]} == {"exact"}
    assert evidence["log_evidence"] == pytest.approx(sum(np.log(step.value) for step in steps), rel=1e-10)


@pytest.mark.parametrize("name", SCALAR_EXAMPLES)
def test_summary_matches_rows_or_is_rejected(name):
    example = EXAMPLES[name]
    rows = get_observations(EXAMPLES[name])
    queries = [f"sd({variable})" for variable in example.variable_names] + ["quantile(predictive(y), 0.7)"]
    answered = 0
    for query in queries + ["evidence()"] * example.proper:
        if statistic_names := find_minimal_summary(example, query):
            actual, expected = (
                run_query(example, data, query)
                for data in (format_summary_data(rows, statistic_names), format_list_data(rows))
            )
            assert actual.rows[0].pop("group") == expected.rows[0].pop("group")
            assert actual.rows[0] == pytest.approx(expected.rows[0], rel=1e-11)
            answered += 1
    needs_rows = ("categorical", "inverse gamma", "Weibull", "gamma-Pareto", "Lomax", "Laplace", "log-normal")
    assert bool(answered) != any(word in name for word in needs_rows)


def _make_weibull_factory(k):
    return lambda t: stats.weibull_min(k, scale=t ** (1 / k))


@pytest.mark.parametrize(
    ("prior", "density", "likelihood", "build_likelihood", "posterior"),
    [
        (
            "Exponential(rate=2)",
            stats.expon(0, 0.5).pdf,
            "Exponential(rate=t)",
            lambda t: stats.expon(0, 1 / t),
            "Gamma",
        ),
        ("InverseGamma(3, 2)", stats.invgamma(3, 0, 2).pdf, "Gamma(2, scale=t)", lambda t: stats.gamma(2, 0, t), None),
        (
            "InverseGamma(3, 2)",
            stats.invgamma(3, 0, 2).pdf,
            "Weibull(3, scale=t^(1/3))",
            _make_weibull_factory(3),
            None,
        ),
        (
            "InverseGamma(3, 2)",
            stats.invgamma(3, 0, 2).pdf,
            "Weibull(1.7, scale=t^(1/1.7))",
            _make_weibull_factory(1.7),
            None,
        ),
        ("LogFlat()", np.reciprocal, "Uniform(0, t)", lambda t: stats.uniform(0, t), "Pareto"),
        ("Truncated(LogFlat(), lower=0.5)", np.reciprocal, "Uniform(0, t)", lambda t: stats.uniform(0, t), "Truncated"),
    ],
)
def test_reparameterized_prior_is_exact(prior, density, likelihood, build_likelihood, posterior):
    def compute_moment(power):
        def integrand(t):
            return t**power * density(t) * build_likelihood(t).pdf(Y).prod()

        return sum(integrate.quad(integrand, *bounds, epsabs=0)[0] for bounds in ((0, Y.max()), (Y.max(), np.inf)))

    result = run_query(Example("y", (f"t ~ {prior}",), likelihood), format_list_data(Y), "posterior(t)")
    assert (result.method, result.rows[0]["distribution"]) == ("exact", posterior or "InverseGamma")
    assert result.rows[0]["mean"] == pytest.approx(compute_moment(1) / compute_moment(0), rel=1e-8)


@pytest.mark.parametrize(
    ("prior", "likelihood", "exposures"),
    [
        ("Gamma(2, rate=1)", "Poisson(e * t)", [0, 1]),
        ("Gamma(2, rate=1)", "Poisson(e * t)", [-1, 3]),
        ("Mixture([Point(1), Gamma(2, rate=1)])", "Exponential(rate=e * t)", [0, 1]),
        ("Pareto(shape=1, scale=1)", "Uniform(0, e * t)", [-1, 3]),
    ],
)
def test_impossible_row_factor_raises(prior, likelihood, exposures):
    with pytest.raises(BayesspecError, match=r"impossible|row 1"):
        run_query(
            Example("y", (f"t ~ {prior}",), likelihood),
            "\n".join(format_inline_data({"y": [1, 2], "e": exposures})),
            "mean(t)",
        )


def test_zero_count_with_zero_exposure_is_uninformative():
    example = Example("y", ("t ~ Gamma(2, rate=1)",), "Poisson(e * t)")
    assert run_query(example, "\n".join(format_inline_data({"y": [0, 2], "e": [0, 1]})), "mean(t)").value == 2


def test_uniform_bound_with_log_flat_prior_and_no_data_is_improper():
    with pytest.raises(NoAnswer, match="improper"):
        run_query(Example("y", ("t ~ LogFlat()",), "Uniform(0, t)"), "data y = []", "mean(t)")
