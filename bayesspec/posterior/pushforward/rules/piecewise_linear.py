"""Compute the exact moments of an expression that is piecewise linear in a variable, such as ``max(b - a, 0)``."""

import numpy as np

from bayesspec.expressions import ZERO, Term, iterate_subexpressions
from bayesspec.expressions.calculus import build_derivative
from bayesspec.numerics.array_types import FloatArray
from bayesspec.posterior.pushforward.univariate_events import (
    UnivariateSlice,
    compute_interval_probabilities,
    select_interior_point,
)


def is_piecewise_linear(expression: Term, variable: Term) -> bool:
    """Return whether `expression` is piecewise linear in `variable`, and that has analytic partial moments.

    The variable must be continuous, with a finite variance and a quadratic Stein kernel.
    """
    if variable.op != "variable" or any(part.op in ("floor", "call") for part in iterate_subexpressions([expression])):
        return False
    distribution = variable.value.distribution
    if distribution.has_atoms or build_derivative(build_derivative(expression, variable), variable) is not ZERO:
        return False
    has_stein_kernel = distribution.stein_kernel(distribution.mean())[0] > 0
    return bool(np.all((has_stein_kernel & np.isfinite(distribution.variance())) | ~distribution.valid))


def compute_piecewise_linear_moments(inner_slice: UnivariateSlice, expression: Term) -> tuple[FloatArray, FloatArray]:
    """Return the mean and the variance of a piecewise linear `expression` over the variable of `inner_slice`.

    `expression` must have `where` in place of `abs`. The Stein kernel t of a density f satisfies
    ``(t f)' = (mean - x) f``, so the partial moments of each interval follow from its probability and t f at its edges.
    """
    distribution = inner_slice.distribution
    variable_mean = distribution.mean()
    lower, upper = (bound + np.zeros(inner_slice.shape) for bound in distribution.support())
    breakpoints = inner_slice.find_breakpoints(expression)
    breakpoints = np.where((breakpoints > lower) & (breakpoints < upper), breakpoints, upper)
    edges = np.sort([lower, upper, *breakpoints], axis=0)
    interior_edges = np.where((edges > lower) & (edges < upper), edges, np.nan)

    # The integrals over each interval of f, (x - mean) f and (x - mean)**2 f.
    probabilities = compute_interval_probabilities(distribution, edges[:-1], edges[1:])
    edge_products = distribution.stein_kernel(interior_edges)[0] * np.exp(distribution.log_density(interior_edges))
    first_moments = -np.diff(np.nan_to_num(edge_products), axis=0)
    second_moments = -np.diff(np.nan_to_num(edge_products * (interior_edges - variable_mean)), axis=0)
    constant, linear, quadratic = distribution.stein_kernel(variable_mean)  # Coefficients of t in (x - mean).
    second_moments = (second_moments + constant * probabilities + linear * first_moments) / (1 - quadratic)

    # In each interval the expression is ``intercept + slope * (x - variable_mean)``.
    points = select_interior_point(edges[:-1], edges[1:], distribution)
    derivative = build_derivative(expression, inner_slice.variable)
    slopes = np.where(probabilities > 0, inner_slice.evaluate_at(derivative, points), 0.0)
    intercepts = inner_slice.evaluate_at(expression, points) + slopes * (variable_mean - points)
    intercepts = np.where(probabilities > 0, intercepts, 0.0)
    mean = (intercepts * probabilities + slopes * first_moments).sum(axis=0)
    offsets = intercepts - mean
    variances = offsets**2 * probabilities + 2 * offsets * slopes * first_moments + slopes**2 * second_moments
    return mean, variances.sum(axis=0)
