"""Scalar expressions, their algebra, and aggregates of them."""

from bayesspec.expressions.aggregates import Aggregate
from bayesspec.expressions.expression import (
    BOOLEAN_OPERATIONS,
    ONE,
    ZERO,
    Operand,
    Term,
    apply_operation,
    build_presence_conditions,
    evaluate_expression,
    find_leaves,
    get_constant_value,
    iterate_subexpressions,
    rewrite_expression,
    substitute_subexpressions,
    to_expression,
)

__all__ = [
    "BOOLEAN_OPERATIONS",
    "ONE",
    "ZERO",
    "Aggregate",
    "Operand",
    "Term",
    "apply_operation",
    "build_presence_conditions",
    "evaluate_expression",
    "find_leaves",
    "get_constant_value",
    "iterate_subexpressions",
    "rewrite_expression",
    "substitute_subexpressions",
    "to_expression",
]
