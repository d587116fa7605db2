"""Reject an expression that is undefined for values that its variables take with non-negligible probability."""

import numpy as np

from bayesspec.errors import NoAnswer
from bayesspec.expressions import Term, evaluate_expression, get_constant_value, iterate_subexpressions
from bayesspec.expressions.calculus import compute_value_range
from bayesspec.numerics.root_finding import to_leading_axis
from bayesspec.posterior.pushforward.variable_order import OrderedVariables

_RESTRICTED_DOMAIN_OPERATIONS = ("log", "log10", "log1p", "sqrt", "logit", "pow")
_PROBE_SCORES = (-6.0, 6.0)  # Normal scores with a tail probability of 1e-9.
_MAX_PROBED_VARIABLES = 40  # Each probe evaluates every variable, so the cost is quadratic.


def check_expression_defined(ordered_variables: OrderedVariables) -> None:
    """Raise `NoAnswer` if the expression of `ordered_variables` is NaN when one variable is far in a tail.

    The check runs only if the argument of a logarithm, root, logit or power may leave its domain.
    """
    restricted_operations = [
        part
        for part in iterate_subexpressions([ordered_variables.expression])
        if part.leaves and part.op in _RESTRICTED_DOMAIN_OPERATIONS
    ]
    if not any(_may_violate_domain(operation, ordered_variables) for operation in restricted_operations):
        return
    expressions = _select_expressions_to_check(ordered_variables.expression, restricted_operations)
    probe_shape = (len(_PROBE_SCORES), *ordered_variables.shape)
    for variable in ordered_variables.variables[:_MAX_PROBED_VARIABLES]:
        values = ordered_variables.compute_values_at_scores({variable: to_leading_axis(_PROBE_SCORES, 2)})
        is_valid_probe = np.all([~np.isnan(value + np.zeros(probe_shape)) for value in values.values()], axis=0)
        for expression in expressions:
            if np.any(np.isnan(evaluate_expression(expression, values)) & is_valid_probe):
                raise build_undefined_expression_error()


def _may_violate_domain(operation: Term, ordered_variables: OrderedVariables) -> bool:
    """Return whether the supports of `ordered_variables` let the first argument of `operation` leave its domain."""
    if operation.op == "pow":
        exponent = operation.args[1]
        if not exponent.leaves and np.all(get_constant_value(exponent) % 1 == 0):
            return False
    lower, upper = compute_value_range(operation.args[0], ordered_variables.variable_bounds)
    domain_lower = -1 if operation.op == "log1p" else 0
    return bool(np.any(lower < domain_lower) or (operation.op == "logit" and np.any(upper > 1)))


def _select_expressions_to_check(expression: Term, restricted_operations: list[Term]) -> list[Term]:
    """Return `expression`, its outermost `where` nodes, and the `restricted_operations` outside any `where`.

    A `where` is checked as a unit, because its condition may guard a branch against values outside the domain.
    """
    unguarded_parts = list(iterate_subexpressions([expression], lambda part: part.op == "where"))
    conditionals = [operand for part in unguarded_parts for operand in part.args if operand.op == "where"]
    unguarded_set = set(unguarded_parts)
    unguarded_operations = [operation for operation in restricted_operations if operation in unguarded_set]
    return [*conditionals, *unguarded_operations, expression]


def build_undefined_expression_error() -> NoAnswer:
    """Build the error for an expression that is NaN with non-negligible probability."""
    return NoAnswer(
        "this expression is not defined for some values that its unknowns take with non-negligible probability",
        fix="Keep the argument of a log or a root positive, for instance with where(...), or truncate the prior.",
    )
