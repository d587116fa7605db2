"""Compute which of several independent variables is the largest, by one integral that all of them share."""

from functools import cache

import numpy as np

from bayesspec.distributions import Distribution
from bayesspec.numerics.array_types import BoolArray, FloatArray
from bayesspec.numerics.quadrature import QuadratureUnsupported
from bayesspec.numerics.root_finding import take_first_axis, to_leading_axis
from bayesspec.numerics.segments import SegmentReducer
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.numerics.transforms import SupportTransform
from bayesspec.posterior.pushforward.variable_order import compute_quantile_at_score

_PANEL_SCORES = (-6.5, -1.5, 1.5, 6.5)  # Initial panel edges, in normal scores.
_HEAVY_TAIL_PANEL_SCORES = (11.0, 18.0, 30.0)  # Further edges for the expected maximum, if a variance is infinite.
_NODES_PER_PANEL = 20
_PANEL_TOLERANCE = 2e-9  # Absolute error in the probability of a panel.
_MAX_SUBDIVISION_ROUNDS = 24
_SUBPANEL_COUNT = 2
_MAX_PANEL_COUNT = 64  # Subdivision stops if more panels of a group fail in one round; limits run time.
_TRUNCATION_ERROR = 1e-10  # Bounds the normal probability outside `_PANEL_SCORES`.


@cache
def _build_gauss_legendre_rule() -> tuple[FloatArray, FloatArray]:
    """Return Gauss-Legendre nodes and weights on [0, 1] along the first of four axes, with both ends at weight 0."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODES_PER_PANEL)
    return to_leading_axis(np.r_[0.0, (nodes + 1) / 2, 1.0], 3), to_leading_axis(np.r_[0.0, weights / 2, 0.0], 3)


@ignore_float_errors
def compute_argmax_statistics(
    alternatives: Distribution, groups: SegmentReducer, sign: float
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Compute each alternative's probability of being the best in its comparison group, and its expected loss.

    With G the product of a group's CDFs, the probability is the integral of G f / F. Over any panel these integrals sum
    to the known increase of G, so a panel that misses even the narrowest alternative is detected and split.

    Parameters
    ----------
    alternatives
        Independent continuous variables, with batch shape ``(node_count, alternative_count)``.
    groups
        Assigns each alternative to its comparison group.
    sign
        1 if the largest value is the best, and -1 if the smallest is.

    Returns
    -------
    The probabilities, the expected distances from the best value, and the absolute errors of the probabilities, each of
    shape ``(node_count, alternative_count)``.
    """
    if alternatives.has_atoms:
        raise QuadratureUnsupported("an alternative has point masses, so ties have positive probability")
    group_indices = groups.group_indices
    shape = np.broadcast_shapes(alternatives.shape, (1, len(group_indices)))

    def compute_group_maximum(values: FloatArray) -> FloatArray:
        return groups.reduce_groups(np.broadcast_to(values, (*np.shape(values)[:-2], *shape)), np.maximum, -np.inf)

    # The integration variable is the group's maximum of ``sign * x``, transformed to the real line.
    scores = _PANEL_SCORES if np.isfinite(alternatives.variance()).all() else _PANEL_SCORES + _HEAVY_TAIL_PANEL_SCORES
    edges = compute_group_maximum(sign * compute_quantile_at_score(alternatives, sign * to_leading_axis(scores, 2)))
    lower, upper = (sign * bound for bound in alternatives.support()[:: int(sign)])
    transform = SupportTransform(
        -compute_group_maximum(-lower), compute_group_maximum(upper), edges[1], edges[2] - edges[1]
    )
    unconstrained_edges = transform.to_unconstrained(edges)
    left, right = unconstrained_edges[:-1], unconstrained_edges[1:]
    nodes, weights = _build_gauss_legendre_rule()
    probabilities = np.zeros(shape)
    survival_integral = np.zeros(unconstrained_edges.shape[1:])
    error = np.zeros(unconstrained_edges.shape[1:])
    for round_index in range(_MAX_SUBDIVISION_ROUNDS + 1):
        maxima, jacobian = transform.to_constrained(left + (right - left) * nodes)
        point_weights = (right - left) * weights * jacobian
        points = sign * maxima[..., group_indices]
        log_cdfs = np.log(alternatives.cdf(points) if sign > 0 else alternatives.sf(points))
        log_group_cdf = groups.reduce_groups(log_cdfs)
        integrand = np.exp(log_group_cdf[..., group_indices] - log_cdfs + alternatives.log_density(points))
        integrand = np.nan_to_num(integrand, posinf=0.0)
        panel_probabilities = (integrand * point_weights[..., group_indices]).sum(axis=0)
        exact_totals = np.exp(log_group_cdf[-1]) - np.exp(log_group_cdf[0])
        panel_errors = np.abs(groups.reduce_groups(panel_probabilities) - exact_totals)
        needs_split = panel_errors > _PANEL_TOLERANCE
        needs_split &= round_index < _MAX_SUBDIVISION_ROUNDS and needs_split.sum(axis=0).max() <= _MAX_PANEL_COUNT

        probabilities += np.where(needs_split[..., group_indices], 0.0, panel_probabilities).sum(axis=0)
        panel_survival = (-np.expm1(log_group_cdf) * point_weights).sum(axis=0)
        survival_integral += np.where(needs_split, 0.0, panel_survival).sum(axis=0)
        error += np.where(needs_split, 0.0, panel_errors).sum(axis=0)
        if not needs_split.any():
            break
        left, right = _split_panels(left, right, needs_split)
    error += np.abs(1 - groups.reduce_groups(probabilities)) + _TRUNCATION_ERROR

    means = sign * alternatives.mean()
    max_mean = compute_group_maximum(means)
    first_edge = transform.to_constrained(unconstrained_edges[0])[0]
    expected_maximum = np.where(np.isfinite(max_mean), first_edge + survival_integral, max_mean)
    expected_losses = np.maximum(expected_maximum[..., group_indices] - means, 0.0)
    return np.minimum(probabilities, 1.0), expected_losses, error[..., group_indices]


def _split_panels(left: FloatArray, right: FloatArray, needs_split: BoolArray) -> tuple[FloatArray, FloatArray]:
    """Return the left and right edges of the subpanels of the panels from `left` to `right` where `needs_split`.

    All arrays have shape ``(panel_count, node_count, group_count)``. Panels of zero width pad the result.
    """
    order = np.argsort(~needs_split, axis=0, kind="stable")[: needs_split.sum(axis=0).max()]
    right = take_first_axis(np.where(needs_split, right, left), order)
    left = take_first_axis(left, order)
    edges = left + (right - left) * to_leading_axis(np.linspace(0, 1, _SUBPANEL_COUNT + 1), 3)
    return np.concatenate(edges[:-1]), np.concatenate(edges[1:])
