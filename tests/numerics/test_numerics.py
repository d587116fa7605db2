"""Root finding and integration against known answers."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bayesspec.numerics.batched_qr import eliminate_leading_columns
from bayesspec.numerics.quadrature import integrate_adaptive, refine_trapezoid
from bayesspec.numerics.root_finding import find_root, find_root_2d, search_sorted
from bayesspec.numerics.segments import SegmentReducer


def test_find_root_sign_only_reaches_any_magnitude():
    roots, calls = np.array([1e-250, -3e-20, 0, 0.7, -4e17, 2e290, np.nan]), []

    def compute_sign(x):
        calls.append(x)
        return np.sign(x - roots)

    assert_allclose(find_root(compute_sign, np.full(7, -np.inf), np.inf), roots, rtol=2e-14, atol=1e-306)
    assert len(calls) < 150


def test_find_root_secant_newton_and_integer_modes_are_accurate():
    target = np.array([1e-30, 2, 1e30])
    assert_allclose(find_root(lambda x: np.log(x**3 / target), np.zeros(3), np.inf), np.cbrt(target), rtol=1e-13)
    assert_allclose(find_root(lambda x: (x * x - 2, 1 / x - x / 2), 0, 9, ftol=1e-8), np.sqrt(2), rtol=1e-15)
    assert_array_equal(
        find_root(lambda k: k * k - [0, 49, 50, 1e20], np.zeros(4), np.inf, is_integer=True), [0, 7, 8, 1e10]
    )


def test_find_root_without_sign_change_returns_bound():
    assert_allclose(find_root(lambda x: x - [-5, 5], [1, 1], 2), [1, 2], rtol=1e-13)
    assert find_root(lambda x: np.tanh(x) - 2, 0, np.inf) == np.inf


def test_integrate_adaptive_kinks_and_jumps_stay_within_error():
    breakpoints = np.random.default_rng(0).random(300)
    edges = np.array([[0.0], [1.0]]) + 0 * breakpoints
    for f, expected in [
        (lambda x: 1.0 * (x > breakpoints), 1 - breakpoints),
        (lambda x: abs(x - breakpoints), (breakpoints**2 + (1 - breakpoints) ** 2) / 2),
        (lambda x: x ** (breakpoints / 2 - 0.3), 1 / (breakpoints / 2 + 0.7)),
    ]:
        actual, error = integrate_adaptive(f, edges, rtol=1e-9, max_iterations=60)
        assert_allclose(actual, expected, rtol=3e-9)
        assert (abs(actual - expected) <= 3 * error + 1e-15).all()


def test_integrate_adaptive_nan_affects_only_its_element():
    actual, _ = integrate_adaptive(np.sin, [[0, 0, 1], [np.pi, np.nan, 1]])
    assert_allclose(actual, [2, np.nan, 0])


def test_search_sorted_batch_matches_numpy():
    table, x = np.sort(np.random.default_rng(1).integers(0, 9, (13, 2)), axis=0), np.arange(-1, 10)
    for side in ("left", "right"):
        expected = [np.searchsorted(column, x, side) for column in table.T]
        assert_array_equal(search_sorted(table, x[:, None], side == "right").T, expected)


def test_find_root_slowly_converging_secants_are_accurate():
    rng = np.random.default_rng(2)
    roots, powers = 10 ** rng.uniform(-30, 30, 500), rng.uniform(0.1, 9, 500)
    assert_allclose(find_root(lambda x: (x / roots) ** powers - 1, np.zeros(500), np.inf), roots, rtol=1e-13)


def test_eliminate_leading_columns_dominant_row_keeps_residual():
    triangles, rows = np.array([1.0, 2.0]).reshape(1, 1, 2, 1), np.array([1e20, 5e20]).reshape(1, 2, 1)
    _, residuals = eliminate_leading_columns(triangles, rows, SegmentReducer(np.zeros(1, dtype=int), 1))
    # The dominant row fixes the coefficient breakpoints 5, so the residual of the pivot row (1, 2) is 3.
    assert abs(residuals.item()) == pytest.approx(3)


def linearize_circle_and_diagonal(points, squared_radii):
    x, y = points
    return (x * x + y * y - squared_radii, x - y), ((2 * x, 2 * y), (1.0, -1.0))


def apply_full_step(points, steps):
    return points + steps, (np.abs(steps) < 1e-9).all(axis=0)


def test_find_root_2d_batch_gives_roots_and_nan_without_solution():
    linearize = partial(linearize_circle_and_diagonal, squared_radii=np.array([2, 50, -1, np.nan]))
    actual = find_root_2d(linearize, apply_full_step, np.array([[3.0] * 4, [0.5] * 4]), max_iterations=30)
    assert_allclose(actual, [[1, 5, np.nan, np.nan]] * 2, rtol=1e-14)


def test_find_root_2d_stop_at_first_leaves_slower_starts_nan():
    linearize = partial(linearize_circle_and_diagonal, squared_radii=2)
    actual = find_root_2d(linearize, apply_full_step, np.array([[1e6, 1.1]] * 2), 60, stop_at_first=True)
    assert_allclose(actual, [[np.nan, 1]] * 2, rtol=1e-14)


def test_refine_trapezoid_parabola_stops_each_element_at_its_tolerance():
    active_masks = []

    def sum_new_nodes(halving_count, is_active):
        active_masks.append(is_active.tolist())
        step = 0.5**halving_count
        return np.where(is_active, step * (np.arange(step, 1, 2 * step) ** 2).sum(), np.nan)

    # With step h, the rule for x^2 on [0, 1] gives 1/3 + h^2 / 6, after a change of h^2 / 2.
    tolerances = np.array([0.05, 0.001, 0])
    actual, change = refine_trapezoid(np.full(3, 0.5), sum_new_nodes, lambda _, change: change < tolerances, 6)
    expected_steps = 0.5 ** np.array([2, 5, 6])
    assert_allclose(actual, 1 / 3 + expected_steps**2 / 6, rtol=1e-14)
    assert_allclose(change, expected_steps**2 / 2, rtol=1e-11)
    assert_array_equal(np.sum(active_masks, axis=0), [2, 5, 6])


def test_refine_trapezoid_two_dimensions_matches_bessel_function():
    def sum_grid(node_count):
        angles = 2 * np.pi * np.arange(node_count) / node_count
        return np.exp(np.cos(angles)[:, None] + 2 * np.cos(angles)).sum()

    def sum_new_nodes(halving_count, _):
        node_count = 2**halving_count
        return (sum_grid(node_count) - sum_grid(node_count // 2)) / node_count**2

    initial = np.array([sum_grid(1)])
    actual, change = refine_trapezoid(initial, sum_new_nodes, lambda _, change: change.max() < 1e-10, 8, dimension=2)
    assert_allclose(actual, np.i0(1) * np.i0(2), rtol=1e-13)
    assert change < 1e-10
