"""Drivers for batches of one-dimensional integrals: adaptive Gauss-Kronrod, trapezoid halving and Gauss-Hermite."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from bayesspec.numerics.array_types import FloatArray, FloatLike
from bayesspec.numerics.root_finding import to_leading_axis
from bayesspec.numerics.special import ignore_float_errors

# The positive nodes of the 21-point Kronrod rule; every second one belongs to the 10-point Gauss rule.
_KRONROD_POSITIVE_NODES = (
    0.148874338981631211,
    0.294392862701460198,
    0.433395394129247191,
    0.562757134668604683,
    0.679409568299024406,
    0.780817726586416897,
    0.865063366688984511,
    0.930157491355708226,
    0.973906528517171720,
    0.995657163025808081,
)
_MAX_SPLITS_PER_ITERATION = 8  # Panels bisected per batch element (empirical).
_POINT_CHUNK_SIZE = 1 << 20  # Points per call of the integrand, which bounds memory.

_END_PROBE_OFFSET = 1e-8  # Distance of a probe from the end of a panel, in half-widths.
_SPLIT_ERROR_RATIO = 1e3  # A panel whose error is this many times below the largest is not bisected yet.
_PROBE_Z_SCORE = 1.5  # Spacing of the three points that locate the integrand's mode.
_MAX_RULE_PRECISION = 4.0  # A Gauss-Hermite rule is narrowed by a factor of 2 at most...
_MAX_RULE_SHIFT = 20  # ...and shifted by at most this many standard deviations.
_HERMITE_RULE_SIZES = (10, 13, 16)  # Three sizes give two differences for the error estimate.
_MAX_SATURATION_JUMP = 1e-8  # A larger weighted change next to a probability of 0 or 1 indicates a kink.
_COARSE_ERROR_REDUCTION = 10  # Assumed error reduction from one rule size to the next (empirical).
_INITIAL_TRAPEZOID_STEP = 0.7  # In standard deviations.
_MAX_TRAPEZOID_Z_SCORE = 7.0  # The normal mass beyond is 3e-12.
_MAX_TRAPEZOID_HALVINGS = 4  # At most 321 evaluations.


class QuadratureUnsupported(Exception):
    """Quadrature does not apply or is over its budget, so the caller falls back to Monte Carlo."""


@cache
def _build_gauss_kronrod_rule() -> tuple[FloatArray, FloatArray]:
    """Return 23 points in (-1, 1), and weights of shape ``(5, 23)``: the Kronrod rule and four null rules for errors.

    The Kronrod-Gauss difference is accidentally zero for some kinks, so the second null rule is the interpolant's
    highest odd coefficient. The last two compare a probe just inside each end with the interpolant, to detect a jump
    beyond the outermost nodes.
    """
    from numpy.polynomial import legendre

    nodes = np.r_[-np.array(_KRONROD_POSITIVE_NODES[::-1]), 0, _KRONROD_POSITIVE_NODES]
    probes = np.array([-1, 1]) * (1 - _END_PROBE_OFFSET)
    coefficients = np.linalg.inv(legendre.legvander(nodes, 20))
    weights = np.zeros((5, 23))
    weights[:2, :21] = 2 * coefficients[0]
    weights[1, 1:21:2] -= legendre.leggauss(10)[1]
    weights[2, :21] = coefficients[19]
    weights[3:] = 0.25 * np.c_[legendre.legvander(probes, 20) @ coefficients, -np.eye(2)]
    return np.r_[nodes, probes], weights


def _integrate_panels(f: Callable[[FloatArray], FloatArray], left: FloatArray, right: FloatArray) -> FloatArray:
    """Integrate `f` over the panels from `left` to `right`, each of shape ``(panel_count, *batch)``.

    Returns left ends, right ends, integrals and error estimates, stacked on a new first axis.
    """
    nodes, weights = _build_gauss_kronrod_rule()
    table = np.stack([left, right, left, left])
    chunk_size = max(1, _POINT_CHUNK_SIZE // (len(nodes) * max(left[0].size, 1)))
    for start in range(0, len(left), chunk_size):
        a, b, value, error = table[:, start : start + chunk_size]
        half_width = (b - a) / 2
        points = (a + half_width) + half_width * to_leading_axis(nodes, left.ndim)
        flat_points = points.reshape(len(nodes) * len(a), *left.shape[1:])
        values = np.broadcast_to(f(flat_points), flat_points.shape).reshape(points.shape)
        sums = np.where(half_width == 0, 0.0, np.einsum("wn,n...->w...", weights, values) * half_width)
        value[...] = sums[0]
        error[...] = np.abs(sums[1:]).sum(axis=0)
    return table


@ignore_float_errors
def integrate_adaptive(
    f: Callable[[FloatArray], FloatArray],
    edges: ArrayLike,
    rtol: float = 1e-10,
    atol: FloatLike = 0.0,
    max_iterations: int = 50,
) -> tuple[FloatArray, FloatArray]:
    """Integrate `f` from ``edges[0]`` to ``edges[-1]`` by adaptive Gauss-Kronrod; return integrals and absolute errors.

    `edges` is finite, of shape ``(panel_count + 1, *batch)``, and `f` is elementwise on ``(point_count, *batch)``.
    Panels of zero width contribute 0. In each of at most `max_iterations`, every batch element bisects its worst
    panels, until all errors are within ``max(atol, rtol * abs(integral))``. A NaN affects only its own element.
    """
    edges = np.asarray(edges, float)
    table = _integrate_panels(f, edges[:-1], edges[1:])
    for _ in range(max_iterations):
        errors = table[3]
        tolerance = np.maximum(atol, rtol * np.abs(table[2].sum(axis=0)))
        is_active = errors.sum(axis=0) > tolerance
        if not is_active.any():
            break
        needs_split = is_active & (
            errors > np.maximum(tolerance / len(errors), errors.max(axis=0) / _SPLIT_ERROR_RATIO)
        )
        split_count = int(np.clip(needs_split.sum(axis=0).max(), 1, _MAX_SPLITS_PER_ITERATION))
        worst_indices = np.argpartition(-errors, split_count - 1, axis=0)[None, :split_count]
        left, right = np.take_along_axis(table[:2], worst_indices, axis=1)
        middle = (left + right) / 2
        halves = _integrate_panels(f, np.concatenate([left, middle]), np.concatenate([middle, right]))
        np.put_along_axis(table, worst_indices, halves[:, :split_count], axis=1)
        table = np.concatenate([table, halves[:, split_count:]], axis=1)
    return table[2].sum(axis=0), table[3].sum(axis=0)


@cache
def build_gauss_hermite_rule(size: int) -> tuple[FloatArray, FloatArray]:
    """Return `size` Gauss-Hermite points and weights for an expectation under the standard normal."""
    scores, weights = np.polynomial.hermite_e.hermegauss(size)
    return scores, weights / weights.sum()


@ignore_float_errors
def integrate_probability_over_normal(
    compute_probability: Callable[[FloatArray], FloatArray], ndim: int
) -> tuple[FloatArray, FloatArray]:
    """Return the expectation of the smooth ``compute_probability(z)`` for standard normal z, and its absolute error.

    `z` has a leading axis of points before `ndim` batch axes. Three Gauss-Hermite rules are centered on the integrand's
    mode, so that a small tail probability keeps its relative accuracy. The error is 1 if a kink is found.
    """
    probes = to_leading_axis([-_PROBE_Z_SCORE, 0.0, _PROBE_Z_SCORE], ndim)
    low, middle, high = np.log(compute_probability(probes)) - probes**2 / 2
    precision = np.nan_to_num((2 * middle - low - high) / _PROBE_Z_SCORE**2, nan=1.0, posinf=1.0).clip(
        1.0, _MAX_RULE_PRECISION
    )
    location = np.nan_to_num((high - low) / 3 / precision, posinf=0.0, neginf=0.0).clip(
        -_MAX_RULE_SHIFT, _MAX_RULE_SHIFT
    )
    means = []
    for scores, weights in map(build_gauss_hermite_rule, _HERMITE_RULE_SIZES):
        z_scores = to_leading_axis(scores, ndim)
        points = location + z_scores / np.sqrt(precision)
        values = compute_probability(points)
        reweighted = values * np.exp((z_scores**2 - points**2) / 2)
        means.append(np.tensordot(weights, reweighted, 1) / np.sqrt(precision))
    # At the end of a support the probability saturates at 0 or 1, and the rules may then agree by accident.
    jumps = np.abs(np.diff(values, axis=0)) * to_leading_axis(np.minimum(weights[1:], weights[:-1]), ndim)
    is_saturated = (values == 0) | (values == 1)
    has_kink = ((is_saturated[1:] | is_saturated[:-1]) & (jumps > _MAX_SATURATION_JUMP)).any(axis=0)
    coarse_change, fine_change = np.abs(np.diff(means, axis=0))
    return means[-1], np.where(has_kink, 1.0, np.maximum(fine_change, coarse_change / _COARSE_ERROR_REDUCTION))


def refine_trapezoid(
    estimate: FloatArray,
    sum_new_nodes: Callable[[int, FloatArray], FloatArray],
    is_converged: Callable[[FloatArray, FloatArray], FloatArray | bool],
    max_halvings: int,
    dimension: int = 1,
) -> tuple[FloatArray, FloatArray]:
    """Halve the step of a batch of trapezoid rules until each converges. Return the integrals and their last changes.

    Parameters
    ----------
    estimate
        The integrals at the initial step.
    sum_new_nodes
        Takes the number of halvings so far, this one included, and the mask of unconverged integrals. Returns the
        weighted sum over the nodes that this halving adds; its values outside the mask are ignored.
    is_converged
        Takes the integrals and their changes. Returns a mask, or one Boolean for the whole batch.
    max_halvings
        At least one halving is always made.
    dimension
        Number of axes of the grid. Each halving divides the weight of existing nodes by ``2**dimension``.
    """
    change = np.full(np.shape(estimate), np.inf)
    is_active = np.ones(np.shape(estimate), dtype=bool)
    for halving_count in range(1, max_halvings + 1):
        refined = estimate / 2**dimension + sum_new_nodes(halving_count, is_active)
        change = np.where(is_active, np.abs(refined - estimate), change)
        estimate = np.where(is_active, refined, estimate)
        is_active = np.broadcast_to(np.logical_not(is_converged(estimate, change)), estimate.shape)
        if not is_active.any():
            break
    return estimate, change


@ignore_float_errors
def integrate_normal_trapezoid(
    f: Callable[[FloatArray], FloatArray], ndim: int, is_converged: Callable[[FloatArray, FloatArray], bool]
) -> tuple[FloatArray, FloatArray]:
    """Return the expectation of ``f(z)`` for standard normal z by the trapezoid rule, and its last change.

    `z` has a leading axis of points before `ndim` batch axes. The step is halved until ``is_converged(estimate,
    change)``, at most `_MAX_TRAPEZOID_HALVINGS` times.
    """

    def sum_nodes(scores: FloatArray) -> FloatArray:
        densities = np.exp(-(scores**2) / 2) / np.sqrt(2 * np.pi)
        return np.tensordot(densities, f(to_leading_axis(scores, ndim)), 1)

    step = _INITIAL_TRAPEZOID_STEP
    max_score = _MAX_TRAPEZOID_Z_SCORE

    def sum_new_nodes(halving_count: int, _: FloatArray) -> FloatArray:
        halved_step = step / 2**halving_count
        return halved_step * sum_nodes(np.arange(halved_step - max_score, max_score, 2 * halved_step))

    estimate = step * sum_nodes(np.arange(-max_score, max_score + step / 2, step))
    return refine_trapezoid(estimate, sum_new_nodes, is_converged, max_halvings=_MAX_TRAPEZOID_HALVINGS)
