"""The curves that plots show, compared with scipy.stats."""

import numpy as np
import pytest
from scipy import stats

import bayesspec
from bayesspec.report.sparkline import compute_total_mass


def run_single_query(spec):
    (result,) = bayesspec.run(spec).values()
    return result


def test_curves_beta_binomial_match_scipy(report):
    curves = report["coin"].extras.compute_curves(0)
    np.testing.assert_allclose(curves.density, stats.beta(16, 8).pdf(curves.x), rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(curves.prior, stats.beta(2, 2).pdf(curves.x), rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(curves.likelihood[1:-1], stats.beta(15, 7).pdf(curves.x[1:-1]), rtol=1e-2)


def test_curves_predictive_include_histogram_and_plug_in(report):
    curves = report["next_weight"].extras.compute_curves(0)
    edges, densities = curves.observed_histogram
    assert (edges[0], edges[-1], densities @ np.diff(edges)) == pytest.approx((97.9, 107, 1))
    np.testing.assert_allclose(curves.plug_in, stats.norm(1108.8 / 11, 1.5).pdf(curves.x))


def test_unpooled_estimates_equal_proportions_by_level(report):
    np.testing.assert_allclose(
        report["clinics"].extras.compute_unpooled_estimates(), [1 / 3, 0.75, 0.35, 0.6, 2 / 9, 55 / 80, 7 / 8, 0]
    )


def test_curves_skewed_ratio_resolve_mode():
    curves = run_single_query(
        "prior a ~ Gamma(5, rate=1)\nprior b ~ Gamma(1.5, rate=1)\nquery a / b"
    ).extras.compute_curves(0)
    expected = stats.betaprime(5, 1.5)
    np.testing.assert_allclose(curves.density, expected.pdf(curves.x), atol=1e-4)
    assert curves.density.max() == pytest.approx(expected.pdf(4 / 2.5), rel=0.01)


def test_curves_spike_and_slab_separate_point_mass():
    result = run_single_query(
        "data y = 1\nprior m ~ Mixture([Point(0), Normal(0, sd=2)], weights=[1, 1])\nlikelihood y ~ Normal(m, 1)"
    )
    curves = result.extras.compute_curves(0)
    spike = stats.norm.pdf(1)
    slab = stats.norm.pdf(1, 0, 5**0.5)
    assert curves.point_masses == ((0, pytest.approx(spike / (spike + slab))),)
    assert compute_total_mass(curves) == pytest.approx(1, abs=2e-3)
    assert f"{100 * spike / (spike + slab):.1f}%" in [text.get_text() for text in result.plot().axes[0].texts]


def test_curves_without_data_have_no_likelihood():
    assert run_single_query("prior p ~ Beta(2, 3)\n").extras.compute_curves(0).likelihood is None


def test_histogram_grouped_draws_are_not_pooled(grouped_report):
    counts = [patch.get_data().values.sum() for patch in grouped_report["sample"].plot().axes[0].patches]
    assert counts == [50, 0, 50]
