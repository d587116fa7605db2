"""Transforms from the real line onto intervals, simplices and positive definite matrices, with their log Jacobians."""

import math
from collections.abc import Sequence

import numpy as np

from bayesspec.distributions import Dirichlet, MultivariateNormal
from bayesspec.errors import NoAnswer
from bayesspec.expressions import ZERO, Term, apply_operation, get_constant_value
from bayesspec.expressions.pattern_matching import build_sum
from bayesspec.inference.engine import ElementExpressions
from bayesspec.model.graph import LatentVariable
from bayesspec.numerics.array_types import FloatArray

REAL_COORDINATE_BOUNDS = (-1e150, 1e150)
"""Limits within which the square of a coordinate is finite."""
_MAX_LOG_COORDINATE = 300.0  # The square of its exponential is finite.
LOG_COORDINATE_BOUNDS = (-_MAX_LOG_COORDINATE, _MAX_LOG_COORDINATE)
_LOG_FLOAT_RESOLUTION = 36.0  # exp(-36) is about the machine epsilon.


def is_infinite_bound(bound: Term) -> bool:
    """Return whether `bound` is a constant that is infinite at every level."""
    return not bound.leaves and bool(np.isinf(get_constant_value(bound)).all())


def build_constraining_transform(
    variable: LatentVariable, coordinates: Sequence[Term], lower: Term, upper: Term
) -> tuple[ElementExpressions, Term]:
    """Return expressions in `coordinates` for the elements of one level of `variable`, and the log Jacobian.

    A scalar is mapped between `lower` and `upper`. Raises `NoAnswer` for a bounded vector other than a Dirichlet.
    """
    if variable.prior.distribution_class is Dirichlet:
        return _build_simplex_transform(coordinates)
    if len(variable.shape) == 2:
        return _build_positive_definite_transform(coordinates, variable.shape[0])
    if is_infinite_bound(lower) and is_infinite_bound(upper):
        return dict(zip(np.ndindex(variable.shape), coordinates, strict=True)), ZERO
    if variable.shape:
        cause = f"no family takes `{variable.name}`, and no engine supports a vector with bounded elements"
        raise NoAnswer(cause, variable.span)
    value, log_jacobian = _build_interval_transform(coordinates[0], lower, upper)
    return {(): value}, log_jacobian


def _build_simplex_transform(coordinates: Sequence[Term]) -> tuple[ElementExpressions, Term]:
    """Return the softmax of `coordinates` followed by 0, and its log Jacobian."""
    weights = [apply_operation("exp", coordinate) for coordinate in (*coordinates, ZERO)]
    total = build_sum(weights)
    elements: ElementExpressions = {(index,): weight / total for index, weight in enumerate(weights)}
    return elements, build_sum(list(coordinates)) - len(weights) * apply_operation("log", total)


def _build_positive_definite_transform(coordinates: Sequence[Term], size: int) -> tuple[ElementExpressions, Term]:
    """Return the `size` by `size` matrix whose log-Cholesky parameters are `coordinates`, and the log Jacobian."""
    lower_triangle = ((i, j) for i in range(size) for j in range(i + 1))
    coordinate_by_index = dict(zip(lower_triangle, coordinates, strict=True))
    cholesky = {
        (i, j): apply_operation("exp", coordinate) if i == j else coordinate
        for (i, j), coordinate in coordinate_by_index.items()
    }
    elements: ElementExpressions = {
        (i, j): build_sum([cholesky[i, k] * cholesky[j, k] for k in range(min(i, j) + 1)])
        for i, j in np.ndindex(size, size)
    }
    log_jacobian = build_sum([(size - i + 1) * coordinate_by_index[i, i] for i in range(size)]) + size * math.log(2)
    return elements, log_jacobian


def _build_interval_transform(coordinate: Term, lower: Term, upper: Term) -> tuple[Term, Term]:
    """Return an increasing map of `coordinate` between `lower` and `upper`, not both infinite, and its log Jacobian."""
    if is_infinite_bound(lower):
        return upper - apply_operation("exp", -coordinate), -coordinate
    if is_infinite_bound(upper):
        return lower + apply_operation("exp", coordinate), coordinate
    fraction = apply_operation("inv_logit", coordinate)
    value = lower + (upper - lower) * fraction
    return value, apply_operation("log", (upper - lower) * fraction * apply_operation("inv_logit", -coordinate))


def to_unconstrained(values: FloatArray, lower: FloatArray, upper: FloatArray) -> FloatArray:
    """Return the coordinates of scalar `values` between `lower` and `upper`: the identity, a log or a logit."""
    log_lower_distance = np.where(np.isinf(lower), 0.0, np.log(values - lower))
    log_upper_distance = np.where(np.isinf(upper), 0.0, np.log(upper - values))
    return np.where(np.isinf(lower) & np.isinf(upper), values, log_lower_distance - log_upper_distance)


def compute_coordinate_bounds(variable: LatentVariable, lower: Term, upper: Term) -> tuple[float, float]:
    """Return the range of coordinates in which `variable` is finite and distinguishable from `lower` and `upper`."""
    if variable.shape and variable.prior.distribution_class is not MultivariateNormal:
        return LOG_COORDINATE_BOUNDS if len(variable.shape) == 1 else REAL_COORDINATE_BOUNDS
    if is_infinite_bound(lower) and is_infinite_bound(upper):
        return REAL_COORDINATE_BOUNDS
    has_constant_width = not (is_infinite_bound(lower) or is_infinite_bound(upper) or (upper - lower).leaves)
    width = np.min(get_constant_value(upper - lower)) if has_constant_width else 1.0
    return -_compute_max_coordinate(lower, width), _compute_max_coordinate(upper, width)


def _compute_max_coordinate(bound: Term, width: float) -> float:
    """Return the largest u for which a distance of ``width * exp(-u)`` from `bound` survives rounding."""
    if is_infinite_bound(bound):
        return _MAX_LOG_COORDINATE
    magnitude = 1.0 if bound.leaves else np.max(np.abs(get_constant_value(bound)))
    if not magnitude:
        return _MAX_LOG_COORDINATE
    return min(_MAX_LOG_COORDINATE, _LOG_FLOAT_RESOLUTION - math.log(magnitude / width))
