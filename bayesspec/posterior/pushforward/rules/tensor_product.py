"""Compute the mean of a smooth function of two independent variables, on the product of two grids of normal scores.

Nested adaptive panels need a quantile for every pair of points. A product grid needs one for every point of each axis.
"""

from collections.abc import Callable, Iterator

import numpy as np

from bayesspec.expressions.smoothness import find_nonsmooth_nodes
from bayesspec.numerics.array_types import BoolArray, FloatArray
from bayesspec.numerics.quadrature import refine_trapezoid
from bayesspec.numerics.root_finding import to_leading_axis
from bayesspec.posterior.pushforward.variable_order import LeafValues, OrderedVariables

_MAX_NORMAL_SCORE = 9.0  # The tail beyond has a probability of 1e-19.
_INITIAL_STEP = 0.75  # In normal scores.
_MAX_HALVINGS = 3
# The error estimate is the change in the last halving, which far exceeds the true error. So the tolerances are loose.
_RTOL = 1e-8
_ATOL_FACTOR = 100
_TRUNCATION_FACTOR = 50  # Bound on the integral beyond the grid, in multiples of the sum over its boundary (empirical).


def supports_tensor_product_rule(ordered_variables: OrderedVariables) -> bool:
    """Return whether `ordered_variables` are two independent continuous variables with a smooth expression."""
    is_smooth = not find_nonsmooth_nodes([ordered_variables.expression])
    is_continuous = not ordered_variables.distribution_specs and not any(
        variable.value.distribution.has_atoms for variable in ordered_variables.variables
    )
    return is_smooth and is_continuous and len(ordered_variables.variables) == 2


def integrate_tensor_product(
    ordered_variables: OrderedVariables, function: Callable[[LeafValues], FloatArray], atol: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the mean of `function` over the two `ordered_variables` by the trapezoid rule, and its absolute error.

    The error is infinite where it, with the truncated tails, exceeds `_RTOL` of the mean plus a multiple of `atol`.
    """
    first, second = ordered_variables.variables
    shape = ordered_variables.shape

    def evaluate_lines(halving_count: int) -> Iterator[FloatArray]:
        """Yield, for each score of `first`, the weighted values at the nodes that this halving adds."""
        step = _INITIAL_STEP / 2**halving_count
        scores = to_leading_axis(np.arange(-_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE + step / 2, step), 2)
        weights = step * np.exp(-(scores**2) / 2) / np.sqrt(2 * np.pi)
        second_points = ordered_variables.get_cached_quantiles(second, scores)
        for index, first_point in enumerate(ordered_variables.get_cached_quantiles(first, scores)):
            new_nodes = slice(1, None, 2) if halving_count and index % 2 == 0 else slice(None)
            yield weights[index] * weights[new_nodes] * function({first: first_point, second: second_points[new_nodes]})

    def sum_new_nodes(halving_count: int, _: BoolArray) -> FloatArray:
        return sum((line.sum(axis=0) for line in evaluate_lines(halving_count)), np.zeros(shape))

    def is_converged(mean: FloatArray, change: FloatArray) -> BoolArray:
        return change + truncation_error <= _RTOL * np.abs(mean) + _ATOL_FACTOR * atol

    estimate = np.zeros(shape)
    truncation_error = np.zeros(shape)
    for index, line in enumerate(evaluate_lines(0)):
        boundary_values = line if index in (0, len(line) - 1) else line[[0, -1]]
        truncation_error = truncation_error + _TRUNCATION_FACTOR * np.abs(boundary_values).sum(axis=0)
        estimate = estimate + line.sum(axis=0)
    mean, change = refine_trapezoid(estimate, sum_new_nodes, is_converged, _MAX_HALVINGS, dimension=2)
    return mean, np.where(is_converged(mean, change), change + truncation_error, np.inf)
