"""Split off the discrete subexpressions, such as a latent class or `theta > 0`, of an expression in grid variables.

*Grid leaves* refer to the continuous variables that are not marginalized, and so lie on a quadrature grid. The
probability of each discrete outcome is smooth in them. The grid can therefore divide each node's weight among the
outcomes, and still integrate the rest of the expression up to the boundary of an event.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import product

import numpy as np

from bayesspec.expressions import (
    BOOLEAN_OPERATIONS,
    Term,
    apply_operation,
    find_leaves,
    iterate_subexpressions,
    substitute_subexpressions,
)
from bayesspec.expressions.expression import COMPARISONS
from bayesspec.expressions.smoothness import find_nonsmooth_nodes
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.quadrature import QuadratureUnsupported
from bayesspec.numerics.root_finding import to_leading_axis
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.pushforward.dispatch import ExpressionDistribution
from bayesspec.posterior.query_nodes import RANDOM_LEAF_OPERATIONS

_MAX_OUTCOME_VALUES = 400  # For one subexpression; each value multiplies the grid's size (empirical).
_MAX_OUTCOME_COMBINATIONS = 64  # For several subexpressions; each combination costs an integral (empirical).
_TRUNCATED_TAIL_PROBABILITY = 1e-14  # Mass left out of each tail of a discrete distribution.


def is_remaining_variable(analysis: Analysis, leaf: Term) -> bool:
    """Return whether `leaf` is the posterior of a variable that `analysis` leaves to an engine, unmarginalized."""
    if leaf.op != "unknown" or leaf.value.form != "posterior":
        return False
    plan = analysis.get_selected_plan(leaf.value.model_name)
    return any(variable.name == leaf.value.name for variable in plan.remaining_variables)


def _find_other_random_leaves(analysis: Analysis, expression: Term) -> list[Term]:
    """Return the random leaves of `expression` other than the unmarginalized variables of `analysis`."""
    random_leaves = find_leaves([expression], *RANDOM_LEAF_OPERATIONS)
    return [leaf for leaf in random_leaves if not is_remaining_variable(analysis, leaf)]


def _get_leaf_spec(analysis: Analysis, leaf: Term) -> DistributionSpec | None:
    """Return the distribution of a predictive `leaf`, the prior in `analysis` of a variable leaf, or else None."""
    if leaf.op == "fresh":
        return leaf.value[0].distribution_spec
    return analysis.get_variable(leaf.value).prior if leaf.op == "unknown" else None


def _is_discrete_leaf(analysis: Analysis, leaf: Term) -> bool:
    """Return whether `leaf` is a discrete variable of `analysis` or a discrete predictive observation."""
    spec = _get_leaf_spec(analysis, leaf)
    return spec is not None and spec.is_discrete


def _has_varying_point_mass(
    analysis: Analysis, expression: Term, other_leaves: Sequence[Term], grid_leaves: Collection[Term]
) -> bool:
    """Return whether `expression` can depend on `grid_leaves` while all `other_leaves` are at point masses.

    The point masses are those of the leaves' distributions in `analysis`.
    """
    specs = [_get_leaf_spec(analysis, leaf) for leaf in other_leaves]
    locations_by_leaf = [spec.get_point_mass_locations() if spec else [] for spec in specs]
    for locations in product(*locations_by_leaf):
        substituted = substitute_subexpressions(expression, dict(zip(other_leaves, locations, strict=True)))
        if not substituted.leaves.isdisjoint(grid_leaves):
            return True
    return False


def has_breakpoints(expressions: Sequence[Term], leaves: Collection[Term]) -> bool:
    """Return whether any of `expressions` applies a non-smooth operation to a function of `leaves`."""
    return any(not node.leaves.isdisjoint(leaves) for node in find_nonsmooth_nodes(expressions))


def is_conditionally_smooth(analysis: Analysis, expression: Term, grid_leaves: Collection[Term]) -> bool:
    """Return whether the distribution of `expression` in `analysis`, given `grid_leaves`, is smooth in their values.

    It is if `expression` does not depend on them, or if it is smooth and also has continuous noise from other leaves.
    """
    if expression.leaves.isdisjoint(grid_leaves):
        return True
    other_leaves = _find_other_random_leaves(analysis, expression)
    if not other_leaves or any(_is_discrete_leaf(analysis, leaf) for leaf in other_leaves):
        return False
    if _has_varying_point_mass(analysis, expression, other_leaves, grid_leaves):
        return False
    operands = expression.args if expression.op in COMPARISONS else [expression]
    if has_breakpoints(operands, expression.leaves):
        return False
    # The minimum of a square is a bound of the support, and that bound varies with `grid_leaves`.
    squares = (node for node in iterate_subexpressions(operands) if node.op == "pow" and node.args[1].value == 2)
    return all(square.leaves.isdisjoint(other_leaves) for square in squares)


def find_discrete_subexpressions(
    analysis: Analysis, expression: Term, grid_leaves: Collection[Term]
) -> list[Term] | None:
    """Find discrete subexpressions of `expression` that contain every random leaf which `analysis` has on no grid.

    Each is a discrete leaf, or an event whose probability is smooth in `grid_leaves`. Return an empty list if there
    is no such random leaf, and None if one lies outside every such subexpression.
    """
    other_leaves = _find_other_random_leaves(analysis, expression)
    if not other_leaves:
        return []
    if any(leaf.op in ("average", "after") for leaf in other_leaves):
        return None
    if not expression.args:
        return [expression] if _is_discrete_leaf(analysis, expression) else None
    if expression.op in BOOLEAN_OPERATIONS and is_conditionally_smooth(analysis, expression, grid_leaves):
        return [expression]
    subexpressions: list[Term] = []
    for operand in expression.args:
        operand_subexpressions = find_discrete_subexpressions(analysis, operand, grid_leaves)
        if operand_subexpressions is None:
            return None
        subexpressions += operand_subexpressions
    return list(dict.fromkeys(subexpressions))


def _enumerate_outcome_values(
    expression: Term, build_distribution: Callable[[Term], ExpressionDistribution]
) -> FloatArray:
    """Return the integers that cover all but a negligible mass of `expression` under `build_distribution`."""
    if expression.op in BOOLEAN_OPERATIONS:
        return np.arange(2.0)
    distribution = build_distribution(expression).build_marginal()
    lower = np.min(distribution.quantile(_TRUNCATED_TAIL_PROBABILITY))
    upper = np.max(distribution.upper_quantile(_TRUNCATED_TAIL_PROBABILITY))
    if not upper - lower < _MAX_OUTCOME_VALUES:
        raise QuadratureUnsupported(f"a discrete subexpression has more than {_MAX_OUTCOME_VALUES} values")
    return np.arange(lower, upper + 1)


def _build_equality_event(expression: Term, value: float) -> Term:
    """Build the event that the discrete or Boolean `expression` equals `value`."""
    if expression.op in BOOLEAN_OPERATIONS:
        return expression if value else ~expression
    return apply_operation("eq", expression, value)


def enumerate_outcomes(
    subexpressions: Sequence[Term], build_distribution: Callable[[Term], ExpressionDistribution]
) -> tuple[FloatArray, FloatArray]:
    """Enumerate the joint outcomes of the discrete `subexpressions`, whose distributions `build_distribution` gives.

    Return their values, shape ``(outcome_count, len(subexpressions))``, and their log probabilities, shape
    ``(node_count, outcome_count)``. Raise `QuadratureUnsupported` if there are too many.
    """
    value_ranges = [_enumerate_outcome_values(expression, build_distribution) for expression in subexpressions]
    if len(subexpressions) == 1:
        conditional = build_distribution(subexpressions[0]).build_conditional()
        log_masses = conditional.log_density(to_leading_axis(value_ranges[0], 2))
        return value_ranges[0][:, None], log_masses[..., 0].T
    if np.prod([float(len(values)) for values in value_ranges]) > _MAX_OUTCOME_COMBINATIONS:
        raise QuadratureUnsupported(f"the discrete subexpressions have more than {_MAX_OUTCOME_COMBINATIONS} outcomes")
    outcomes = np.array(list(product(*value_ranges)))
    log_probabilities = []
    for outcome in outcomes:
        event = apply_operation("and", *map(_build_equality_event, subexpressions, outcome, strict=True))
        log_probability = build_distribution(event).build_conditional().log_density(1.0)
        log_probabilities.append(np.atleast_2d(log_probability))
    return outcomes, np.concatenate(np.broadcast_arrays(*log_probabilities), axis=1)
