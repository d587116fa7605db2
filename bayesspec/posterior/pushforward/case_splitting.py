"""Split an expression into a few mutually exclusive cases, each simpler than the original."""

from collections.abc import Sequence

import numpy as np

from bayesspec import distributions as d
from bayesspec.expressions import (
    BOOLEAN_OPERATIONS,
    Term,
    find_leaves,
    get_constant_value,
    iterate_subexpressions,
    rewrite_expression,
    substitute_subexpressions,
    to_expression,
)
from bayesspec.model.random_variables import build_random_variable
from bayesspec.numerics.array_types import FloatArray
from bayesspec.posterior.pushforward.variable_order import OrderedVariables

type WeightedCases = tuple[list[Term], Sequence[FloatArray]]
"""The expression in each case, and the probability of each case."""

_MAX_DISCRETE_CASES = 60  # Each case becomes a separate distribution (empirical).
_OMITTED_TAIL_PROBABILITY = 1e-16  # In each tail of a discrete variable; about double precision.


def split_by_mixture_component(expression: Term) -> WeightedCases | None:
    """Split `expression` by the components of its first mixture variable, or else at a point mass; None if neither."""
    for variable in find_leaves([expression], "variable"):
        mixture = variable.value.distribution
        if isinstance(mixture, d.Mixture):
            cases = [
                substitute_subexpressions(expression, {variable: build_random_variable(component, variable.value.ids)})
                for component in mixture.components
            ]
            return cases, mixture.weights
    return _split_by_point_mass(expression)


def split_by_discrete_value(ordered_variables: OrderedVariables, expression: Term) -> WeightedCases | None:
    """Split `expression` by the first of `ordered_variables` that is an integer with few values and is not a parent.

    Each value gives the distribution a separate mode or atom. Returns None if there is no such variable.
    """
    for variable in ordered_variables.variables:
        if variable.op != "variable" or variable in ordered_variables.parent_variables:
            continue
        distribution = variable.value.distribution
        if not distribution.discrete:
            continue
        lower = np.min(distribution.quantile(_OMITTED_TAIL_PROBABILITY))
        upper = np.max(distribution.upper_quantile(_OMITTED_TAIL_PROBABILITY))
        if upper - lower < _MAX_DISCRETE_CASES:
            values = np.arange(lower, upper + 1)
            cases = [substitute_subexpressions(expression, {variable: to_expression(value)}) for value in values]
            return cases, [distribution.mass_at(value) for value in values]
    return None


def _is_point_mass_branch(expression: Term) -> bool:
    """Return whether `expression` is a `where` whose condition, and at least one branch, is constant at each node."""
    if expression.op != "where":
        return False
    condition, if_true, if_false = expression.args
    return not condition.leaves and not (if_true.leaves and if_false.leaves)


def _select_point_mass_branch(expression: Term) -> Term:
    """Return the constant branch of `expression` if it satisfies `_is_point_mass_branch`, and else `expression`."""
    if not _is_point_mass_branch(expression):
        return expression
    return min(expression.args[1:], key=lambda branch: len(branch.leaves))


def _split_by_point_mass(expression: Term) -> WeightedCases | None:
    """Split `expression` into the branches of its first point-mass `where`, with a weight of 0 or 1 at each node.

    Returns None for an event, and unless taking all the constant branches makes the entire expression constant.
    """
    conditionals = [part for part in iterate_subexpressions([expression]) if _is_point_mass_branch(part)]
    if not conditionals or expression.op in BOOLEAN_OPERATIONS:
        return None
    if rewrite_expression(expression, _select_point_mass_branch).leaves:
        return None
    condition, *branches = conditionals[0].args
    true_weight = 1.0 * (get_constant_value(condition) != 0)
    cases = [substitute_subexpressions(expression, {conditionals[0]: branch}) for branch in branches]
    return cases, [true_weight, 1 - true_weight]
