"""Reference quadrature rules for integrating over a latent variable. They share no code with the engines."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, log_expit

from bayesspec.distributions import Dirichlet, Distribution
from bayesspec.numerics.array_types import FloatArray

type ReferenceRule = tuple[FloatArray, FloatArray]
"""Nodes, shape ``(node_count,)`` or ``(node_count, category_count)``, and log weights, shape ``(node_count,)``."""

_KNOT_TAIL_PROBABILITIES = expit(-np.arange(0.0, 36.0, 0.5))  # From the median to about machine epsilon.
_UNIFORM_KNOT_COUNT = 101  # Quantile knots alone leave one wide panel between two separated modes.
_GAUSS_LEGENDRE_ORDER = 16  # Nodes per panel (empirical).
_MAX_SUMMED_VALUES = 2_000_000  # Limits memory for a discrete prior.
_TANH_SINH_HALF_WIDTH = 3.5  # The outermost fractions are then within 1e-22 of 0 and 1.
_TANH_SINH_NODE_COUNTS = {2: 1001, 3: 201, 4: 101}  # Per axis, by category count: at most about 1e6 nodes in all.
_MAX_SIMPLEX_SIZE = max(_TANH_SINH_NODE_COUNTS)


def build_reference_rule(prior: Distribution, guides: Sequence[Distribution]) -> ReferenceRule:
    """Build a rule over the support of `prior` that is dense wherever `prior` or one of `guides` has mass.

    Guides only add knots, so an incorrect one does not bias the result. Raise `ValueError` for an unsupported prior.
    """
    if isinstance(prior, Dirichlet) and prior.values["alpha"].size <= _MAX_SIMPLEX_SIZE:
        return _build_simplex_rule(prior.values["alpha"].size)
    if prior.rank:
        raise ValueError(f"check_family integrates over one number, or a Dirichlet of up to {_MAX_SIMPLEX_SIZE} shares")
    knots = np.concatenate([_compute_quantile_knots(distribution) for distribution in (prior, *guides)])
    knots = knots[np.isfinite(knots)]
    knots = np.unique(np.clip(knots, *prior.support()))
    if prior.discrete:
        return _build_integer_rule(knots[0], knots[-1])
    uniform_knots = np.linspace(knots[0], knots[-1], _UNIFORM_KNOT_COUNT)
    return _build_gauss_legendre_rule(np.union1d(knots, uniform_knots))


def _compute_quantile_knots(distribution: Distribution) -> FloatArray:
    """Return the support bounds of `distribution` and its quantiles in both tails, as one unsorted 1-D array."""
    bounds = distribution.support()
    lower_quantiles = distribution.quantile(_KNOT_TAIL_PROBABILITIES)
    upper_quantiles = distribution.upper_quantile(_KNOT_TAIL_PROBABILITIES)
    return np.concatenate([np.ravel(knots) for knots in (*bounds, lower_quantiles, upper_quantiles)])


def _build_integer_rule(lower: float, upper: float) -> ReferenceRule:
    """Build the rule that sums over the integers from `lower` to `upper` inclusive, each with weight 1."""
    if upper - lower > _MAX_SUMMED_VALUES:
        raise ValueError(
            f"check_family sums over at most {_MAX_SUMMED_VALUES:,} values, but the range is {lower:,.0f} to "
            f"{upper:,.0f}: give it a narrower `prior`"
        )
    values = np.arange(lower, upper + 1)
    return values, np.zeros(len(values))


def _build_gauss_legendre_rule(knots: FloatArray) -> ReferenceRule:
    """Build a composite Gauss-Legendre rule with one panel between each pair of consecutive sorted `knots`."""
    standard_nodes, standard_weights = np.polynomial.legendre.leggauss(_GAUSS_LEGENDRE_ORDER)
    half_widths = np.diff(knots)[:, None] / 2
    nodes = knots[:-1, None] + half_widths * (standard_nodes + 1)
    return nodes.ravel(), np.log(half_widths * standard_weights).ravel()


def _build_simplex_rule(category_count: int) -> ReferenceRule:
    """Build a rule over probability vectors of length `category_count`, by stick breaking with tanh-sinh rules."""
    axis_node_count = _TANH_SINH_NODE_COUNTS[category_count]
    t, step = np.linspace(-_TANH_SINH_HALF_WIDTH, _TANH_SINH_HALF_WIDTH, axis_node_count, retstep=True)
    logits = np.pi * np.sinh(t)
    axis_log_weights = np.log(step * np.pi * np.cosh(t)) + log_expit(logits) + log_expit(-logits)
    probabilities = []
    remainder = np.ones(())
    log_weights = np.zeros(())
    for axis_indices in np.ix_(*[np.arange(axis_node_count)] * (category_count - 1)):
        probabilities.append(remainder * expit(logits[axis_indices]))
        log_weights = log_weights + np.log(remainder) + axis_log_weights[axis_indices]
        remainder = remainder * expit(-logits[axis_indices])
    nodes = np.stack(np.broadcast_arrays(*probabilities, remainder), axis=-1)
    return nodes.reshape(-1, category_count), log_weights.ravel()
