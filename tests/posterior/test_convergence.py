"""Each rule of the convergence monitor, on a sequence of estimates of a known value that needs the rule."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest

from bayesspec.posterior.convergence import ESTIMATE_TOLERANCE, ConvergenceMonitor, RefinementStep

EXPENSIVE_NODE_COUNT = 100_000


class Outcome(NamedTuple):
    refinement_index: int
    reported_error: float
    true_error: float
    monitor: ConvergenceMonitor


def run_monitor(errors_by_column, monitor=None, magnitude=1.0, **step_options):
    """Refine until the monitor stops. Each column lists the signed error of its estimate at each refinement."""
    monitor = monitor or ConvergenceMonitor(1)
    step_options = {"inner_error": 0.0, "node_count": EXPENSIVE_NODE_COUNT} | step_options
    errors = np.array(list(errors_by_column.values())).T
    for index, (previous, current) in enumerate(pairwise(errors), 1):
        differences = dict(zip(errors_by_column, np.abs(current - previous)[:, None, None], strict=True))
        primary_difference = next(iter(differences.values()))
        scale = np.ones((1, 1))
        step = RefinementStep(
            index, np.array([0]), differences, primary_difference, scale, magnitude * scale, **step_options
        )
        reported_error, needs_refinement = monitor.update(step)
        if not needs_refinement[0]:
            break
    return Outcome(index, reported_error.item(), abs(current[0]), monitor)


def build_geometric_errors(first, ratio, count=14):
    return first / float(ratio) ** np.arange(count)


@pytest.mark.parametrize("ratio", [2, 3, 6, 10, 100])
@pytest.mark.parametrize("first_error", [1e-3, 3e-5])
def test_geometric_convergence_stops_near_tolerance_with_covering_error(first_error, ratio):
    errors = build_geometric_errors(first_error, ratio)
    outcome = run_monitor({"mean": errors, "sd": errors})
    assert outcome.true_error <= outcome.reported_error <= 2 * ESTIMATE_TOLERANCE


def test_extrapolation_fast_secondary_column_saves_refinement():
    # The change of 1.4e-6 exceeds the tolerance, but leaves an error of 1.4e-8.
    outcome = run_monitor({"mean": np.zeros(6), "sd": build_geometric_errors(1.4e-4, 100, 6)})
    assert outcome.refinement_index == 2


def test_primary_column_is_not_extrapolated_beyond_twice_tolerance():
    errors = build_geometric_errors(1.4e-4, 100, 6)
    assert run_monitor({"mean": errors, "sd": errors}).reported_error <= 2 * ESTIMATE_TOLERANCE


def test_tolerance_small_probability_keeps_three_digits():
    errors = build_geometric_errors(1e-7, 3)
    outcome = run_monitor({"probability": errors}, ConvergenceMonitor(1, is_probability=True), magnitude=1e-6)
    assert outcome.true_error <= outcome.reported_error <= 2e-9


@pytest.mark.parametrize(
    ("errors", "node_count"),
    [
        ([1e-5, 1.02e-5, 1e-7, 1e-9, 0, 0], EXPENSIVE_NODE_COUNT),
        ([1e-5, 1e-5, 1e-7, 1e-9, 0, 0], 100),
        ([1e-3, 1e-5, 1e-5, 1e-7, 1e-9, 0, 0], 100),
    ],
)
def test_coincidence_single_column_is_confirmed(errors, node_count):
    outcome = run_monitor({"value": errors}, node_count=node_count)
    assert outcome.true_error <= outcome.reported_error


def test_nonsmooth_integrand_coincidental_agreement_is_not_trusted():
    errors = [4e-4, -2e-4, 1e-4, 1e-4, -5e-5]
    outcome = run_monitor({"mean": errors, "sd": errors}, is_nonsmooth=True)
    assert outcome.true_error <= outcome.reported_error


def test_nonsmooth_quantile_search_stops_at_budget_but_moment_continues():
    errors = {"lower": build_geometric_errors(1e-3, -1.4, 30), "upper": np.zeros(30)}
    assert run_monitor(errors, is_nonsmooth=True).refinement_index == 9
    assert run_monitor(errors, ConvergenceMonitor(1, is_moment=True), is_nonsmooth=True).refinement_index > 20


def test_nonsmooth_slope_stencil_bias_is_reported():
    errors = 5e-4 + build_geometric_errors(1e-5, 3)
    outcome = run_monitor({"density": errors}, ConvergenceMonitor(1, tolerance_factor=30), is_nonsmooth=True)
    assert outcome.true_error <= outcome.reported_error


@pytest.mark.parametrize(
    ("errors", "is_probability", "step_options"),
    [
        ([1e-7] * 3, False, {}),
        ([3e-5] * 3, False, {"fit_error": 4e-5}),
        ([1e-4, 4e-7, 4e-7], False, {}),
        ([7e-7] * 3, True, {"is_interpolated": True}),
    ],
)
def test_shared_error_invisible_in_differences_is_reported(errors, is_probability, step_options):
    outcome = run_monitor({"first": errors, "second": errors}, ConvergenceMonitor(1, is_probability), **step_options)
    assert outcome.true_error <= outcome.reported_error


def test_mode_is_refined_only_while_it_converges():
    converged = build_geometric_errors(1e-9, 10)
    improving_mode = run_monitor({"mean": converged, "mode": build_geometric_errors(1e-1, 10)})
    plateau_mode = run_monitor({"mean": converged, "mode": build_geometric_errors(1e-1, -1)})
    assert (improving_mode.refinement_index, plateau_mode.refinement_index) == (5, 2)


def test_inner_error_dominant_stops_refinement():
    errors = build_geometric_errors(1e-4, 2)
    outcome = run_monitor({"mean": errors, "sd": errors}, inner_error=1e-3)
    assert outcome.refinement_index == 1
    assert outcome.reported_error >= 1e-3


def test_secondary_column_unconverged_widens_reported_error():
    outcome = run_monitor({"mean": np.zeros(4), "sd": np.zeros(4), "median": build_geometric_errors(1e-4, -1, 4)})
    assert outcome.reported_error >= 1e-4
    assert not outcome.monitor.failed_to_converge[0]


def test_growing_sd_is_flagged_as_divergent():
    outcome = run_monitor({"mean": np.zeros(5), "median": np.zeros(5), "sd": np.arange(5) / 10})
    assert outcome.monitor.sd_diverges[0]
    assert not outcome.monitor.failed_to_converge[0]


def test_oscillating_columns_fail_to_converge():
    errors = build_geometric_errors(1e-2, -1, 5)
    assert run_monitor({"mean": errors, "median": errors}).monitor.failed_to_converge[0]
