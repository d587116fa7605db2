"""Where an expression is not continuous or not differentiable, from the properties of its operations."""

from collections.abc import Iterable

from bayesspec.expressions.expression import Term, iterate_subexpressions
from bayesspec.expressions.operations import OPERATIONS


def has_discontinuity(expressions: Iterable[Term]) -> bool:
    """Return whether any of `expressions` applies a discontinuous operation to a non-constant operand."""
    return any(node.leaves and not OPERATIONS[node.op].is_continuous for node in _iterate_operations(expressions))


def find_nonsmooth_nodes(expressions: Iterable[Term]) -> list[Term]:
    """Return the subexpressions of `expressions` that may have a jump or a kink as their leaves vary.

    A `where` with a constant condition is as smooth as its branches.
    """
    return [
        node
        for node in _iterate_operations(expressions)
        if not OPERATIONS[node.op].is_differentiable and (node.args[0] if node.op == "where" else node).leaves
    ]


def _iterate_operations(expressions: Iterable[Term]) -> Iterable[Term]:
    """Yield each subexpression of `expressions` that is an entry of `OPERATIONS`, operands first."""
    return (node for node in iterate_subexpressions(expressions) if node.op in OPERATIONS)
