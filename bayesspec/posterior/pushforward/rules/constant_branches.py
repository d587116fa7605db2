"""Compute the density from the branches of a piecewise expression that do not depend on the inner variable.

For example, ``max(a, b)`` does not depend on ``a`` where ``b`` is larger. A change of variables in ``a`` omits that.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from bayesspec.expressions import (
    ONE,
    ZERO,
    Term,
    iterate_subexpressions,
    rewrite_expression,
    substitute_subexpressions,
    to_expression,
)
from bayesspec.expressions.calculus import build_derivative
from bayesspec.expressions.expression import COMPARISONS
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.quadrature import QuadratureUnsupported
from bayesspec.posterior.pushforward.breakpoints import replace_abs_with_where
from bayesspec.posterior.pushforward.univariate_events import UnivariateSlice
from bayesspec.posterior.pushforward.variable_order import OrderedVariables

_MAX_BRANCH_DEPTH = 8  # The number of branches is exponential in this.


def _find_inner_independent_branches(
    expression: Term, inner_variable: Term, outer_variables: frozenset[Term], max_depth: int
) -> Iterator[tuple[Term, Term]]:
    """Yield the condition and value of each branch of `expression` with `outer_variables` but no `inner_variable`.

    Raises `QuadratureUnsupported` if that takes splitting on more than `max_depth` comparisons.
    """
    if outer_variables.isdisjoint(expression.leaves):
        return
    if inner_variable not in expression.leaves:
        yield ONE, expression
        return
    comparison = next((part for part in iterate_subexpressions([expression]) if part.op in COMPARISONS), None)
    if comparison is None:
        if build_derivative(expression, inner_variable) is ZERO:  # It cancels, as in a + b + abs(a - b).
            yield ONE, substitute_subexpressions(expression, {inner_variable: ZERO})
        return
    if not max_depth:
        raise QuadratureUnsupported(f"a branch of the expression depends on more than {_MAX_BRANCH_DEPTH} comparisons")
    for truth_value, case_condition in ((ONE, comparison), (ZERO, ~comparison)):
        case = substitute_subexpressions(expression, {comparison: truth_value})
        for condition, branch in _find_inner_independent_branches(case, inner_variable, outer_variables, max_depth - 1):
            yield case_condition & condition, branch


def compute_outer_branch_log_density(
    ordered_variables: OrderedVariables, inner_variable: Term, x: FloatArray
) -> FloatArray:
    """Return the log density at `x` from the branches that do not depend on `inner_variable`; ``-inf`` if none.

    A branch of the expression of `ordered_variables` contributes its density in the outer variable, times the
    conditional probability that it is taken.
    """
    outer_variables = frozenset(
        variable
        for variable in ordered_variables.variables
        if variable is not inner_variable and not ordered_variables.is_discrete(variable)
    )
    log_density = np.full(np.broadcast_shapes(x.shape, ordered_variables.shape), -np.inf)
    expression = rewrite_expression(ordered_variables.expression, replace_abs_with_where)
    branches = _find_inner_independent_branches(expression, inner_variable, outer_variables, _MAX_BRANCH_DEPTH)
    for condition, branch in branches:
        if len(ordered_variables.variables) > 2:
            raise QuadratureUnsupported(
                f"the density of a piecewise expression in {len(ordered_variables.variables)} random variables is "
                "needed, above the limit of 2"
            )
        (outer_variable,) = outer_variables
        outer_distribution = ordered_variables.build_distribution(outer_variable, {})
        outer_slice = UnivariateSlice(outer_variable, outer_distribution, {}, log_density.shape)
        compute_log_weight = partial(
            _compute_branch_log_probability, ordered_variables, condition, inner_variable, outer_variable
        )
        branch_log_density = outer_slice.compute_log_density(branch, to_expression(x), compute_log_weight)
        log_density = np.logaddexp(log_density, branch_log_density)
    return log_density


def _compute_branch_log_probability(
    ordered_variables: OrderedVariables, condition: Term, inner_variable: Term, outer_variable: Term, points: FloatArray
) -> FloatArray:
    """Return the log probability of `condition` over `inner_variable`, given `outer_variable` at `points`.

    Both variables belong to `ordered_variables`.
    """
    values = {outer_variable: points}
    distribution = ordered_variables.build_distribution(inner_variable, values)
    inner_slice = UnivariateSlice(inner_variable, distribution, values, points.shape)
    return inner_slice.compute_log_probability(condition, avoid_underflow=False)
