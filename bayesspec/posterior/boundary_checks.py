"""Reject queries that depend on posterior mass which floating point cannot separate from a bound of the support."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from bayesspec.errors import NoAnswer
from bayesspec.expressions import Term, evaluate_expression
from bayesspec.numerics.array_types import FloatArray
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.discrete_outcomes import is_remaining_variable
from bayesspec.posterior.query_nodes import iterate_nested_leaves

_PROBE_VALUES = np.array([0.37, 3.1, 1e-4, 1e4])  # Arbitrary values of several magnitudes for the other leaves.
_EQUALITY_TOLERANCE = 1e-9  # Absolute and relative; well below any reported error.


def _find_boundary_mass_variables(
    analysis: Analysis, expressions: Sequence[Term]
) -> dict[Term, list[tuple[float, float]]]:
    """Find the variable leaves of `expressions` whose fit in `analysis` has mass that underflows at a bound.

    Each maps to its ``(bound, nearby_value)`` pairs, where `nearby_value` represents the mass next to the bound.
    """
    bounds_by_leaf = {}
    for leaf in iterate_nested_leaves(expressions, "unknown"):
        ref = leaf.value
        if not is_remaining_variable(analysis, leaf) or analysis.find_impossible_groups(ref.model_name).all():
            continue
        if bounds := analysis.get_fit(ref.model_name).unresolved_bounds.get(ref.name):
            bounds_by_leaf[leaf] = bounds
    return bounds_by_leaf


def _build_underflow_error(subject: str, leaf: Term) -> NoAnswer:
    """Build the error that `subject` depends on how close the variable `leaf` is to a bound."""
    from bayesspec.inference.unconstrained.boundary_mass import build_boundary_underflow_error

    return build_boundary_underflow_error(subject, leaf.value.name)


def check_ranking_resolvable(analysis: Analysis, expressions: Sequence[Term]) -> None:
    """Raise `NoAnswer` if a variable of `expressions` underflows at a bound in `analysis`, where all values tie."""
    for leaf in _find_boundary_mass_variables(analysis, expressions):
        raise _build_underflow_error("which is the best", leaf)


def check_expression_resolvable(analysis: Analysis, expression: Term) -> None:
    """Raise `NoAnswer` if `expression` differs between a bound and the mass that underflows to it in `analysis`.

    `rate + 1` and `rate > 0.01` are the same at 0 as just above it, while `log(rate)` and `rate > 0` are not.
    """
    bounds_by_leaf = _find_boundary_mass_variables(analysis, [expression])
    if not bounds_by_leaf:
        return
    checked_expressions = [expression]
    for average in iterate_nested_leaves([expression], "average"):
        checked_expressions += average.value.get_expressions()
    nearby_values = {leaf: bounds[0][1] for leaf, bounds in bounds_by_leaf.items()}
    for checked, leaf in product(checked_expressions, bounds_by_leaf):
        probes: dict[Term, FloatArray | float] = dict.fromkeys(checked.leaves, _PROBE_VALUES)
        for other_values, (bound, nearby_value) in product((probes, probes | nearby_values), bounds_by_leaf[leaf]):
            at_bound = evaluate_expression(checked, other_values | {leaf: bound})
            near_bound = evaluate_expression(checked, other_values | {leaf: nearby_value})
            if not np.allclose(at_bound, near_bound, _EQUALITY_TOLERANCE, _EQUALITY_TOLERANCE, equal_nan=True):
                raise _build_underflow_error("this expression", leaf)
