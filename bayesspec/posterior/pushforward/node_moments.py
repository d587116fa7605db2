"""Compute the moments of a mixture over the nodes of a fit, and detect when the truncated tails affect them."""

import numpy as np

from bayesspec.numerics.array_types import BoolArray, FloatArray
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.posterior.pushforward.variable_order import IntegrationContext

# A node's log weight drop is the largest log weight minus its own.
_HEAVY_TAIL_LOG_WEIGHT_DROP = 28.0
_MAX_HEAVY_TAIL_MOMENT_FRACTION = 1e-3  # A moment with a larger contribution from beyond that drop is not reported.
_OUTERMOST_LOG_WEIGHT_DROP = 33.0  # Just inside the cutoff of the default grid.
_EXTENDED_OUTERMOST_LOG_WEIGHT_DROP = 90.0  # Just inside the cutoff of a grid with extended tails.
_MAX_TRUNCATED_MOMENT_FRACTION = 5e-8  # Contribution of the outermost nodes; a tenth of the quadrature tolerance.


class TailTruncationError(Exception):
    """The outermost nodes contribute to a moment, so it must be recomputed on a grid with extended tails."""


@ignore_float_errors
def compute_node_mixture_moments(
    log_weights: FloatArray, means: FloatArray, variances: FloatArray | float, context: IntegrationContext
) -> tuple[FloatArray, FloatArray]:
    """Return the mean and the variance of a mixture over nodes, each of shape ``(row_count,)``.

    Parameters
    ----------
    log_weights
        Normalized log weights of the nodes, shape ``(node_count,)``.
    means, variances
        The moments at each node, broadcastable to ``(node_count, row_count)``.
    context
        Its `has_heavy_tail` is set if a moment depends on nodes of negligible weight. That moment is NaN.

    Raises
    ------
    TailTruncationError
        If the outermost nodes affect a moment, and the tails of the grid can still be extended.
    """
    weights = np.exp(log_weights)[:, None]
    log_weight_drops = log_weights.max() - log_weights

    def apply_weights(values: FloatArray) -> FloatArray:
        return np.where(weights > 0, weights * values, 0.0)

    modal_mean = np.broadcast_to(means, apply_weights(means).shape)[log_weights.argmax()]
    # With one of the means as the origin, equal means give a variance of exactly 0 rather than a rounding error.
    origin = np.where(np.isfinite(modal_mean), modal_mean, 0.0)
    mean = origin + apply_weights(means - origin).sum(axis=0)
    # Here and in the masks below, index 0 refers to the mean and index 1 to the variance.
    contributions = np.broadcast_arrays(
        apply_weights(np.abs(means - modal_mean)), apply_weights(variances + (means - mean) ** 2)
    )
    totals = np.array([contribution.sum(axis=0) for contribution in contributions])

    def has_tail_contribution(min_drop: float, min_fraction: float) -> BoolArray:
        is_in_tail = log_weight_drops > min_drop
        tail_totals = np.array([contribution[is_in_tail].sum(axis=0) for contribution in contributions])
        return np.isfinite(totals) & (tail_totals > min_fraction * totals)

    is_heavy = has_tail_contribution(_HEAVY_TAIL_LOG_WEIGHT_DROP, _MAX_HEAVY_TAIL_MOMENT_FRACTION)
    outermost_drop = _EXTENDED_OUTERMOST_LOG_WEIGHT_DROP if context.has_extended_tails else _OUTERMOST_LOG_WEIGHT_DROP
    is_truncated = has_tail_contribution(outermost_drop, _MAX_TRUNCATED_MOMENT_FRACTION)
    # Differences between the means that do not affect the variance are too small to affect the mean.
    is_heavy[0] &= is_heavy[1]
    if not context.has_extended_tails and np.any(is_truncated & ~is_heavy):
        raise TailTruncationError
    is_heavy |= is_truncated & (is_heavy[1] | is_truncated[1])
    context.has_heavy_tail |= bool(is_heavy.any() or np.any(np.isnan(mean) & np.isfinite(modal_mean)))
    variance = np.where(np.isinf(mean), np.inf, totals[1])
    return np.where(is_heavy[0], np.nan, mean), np.where(is_heavy[1], np.nan, variance)
