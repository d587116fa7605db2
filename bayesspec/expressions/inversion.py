"""Solve an expression for a leaf that occurs more than once: in the branches of a `where`, or in a linear fraction."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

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
from bayesspec.expressions.calculus import find_preimages
from bayesspec.expressions.pattern_matching import match_affine

ExpressionEvaluator = Callable[[Term], Any]
_PLACEHOLDER = Term("hole")
_MAX_BRANCH_CONDITIONS = 3  # Each condition doubles the number of branches to solve.


def is_invertible(expression: Term, leaf: Term) -> bool:
    """Return whether `solve_for_leaf` can solve `expression` for `leaf`."""
    one = np.float64(1)
    return solve_for_leaf(expression, leaf, one, lambda _: one) is not None


def solve_for_leaf(
    expression: Term, leaf: Term, target: Any, evaluate: ExpressionEvaluator, include_inactive_branches: bool = False
) -> list[Any] | None:
    """Return every value of `leaf` at which `expression` equals `target` (NaN where none), or None if unsolvable.

    This extends `find_preimages`. `evaluate` gives the values of subexpressions without `leaf`. With
    `include_inactive_branches`, a branch's solution is kept even where the condition selects the other branch.
    """
    if leaf not in expression.leaves:
        return []
    solutions = find_preimages(expression, leaf, target, evaluate)
    if solutions is not None:
        return solutions
    if split := _split_first_branch(expression, leaf):
        condition, *branches = split
        solutions = []
        for branch, condition_value in zip(branches, (True, False), strict=True):
            roots = solve_for_leaf(branch, leaf, target, evaluate, include_inactive_branches)
            if roots is None:
                return None
            for root in roots:
                is_active = True
                if not include_inactive_branches:
                    condition_at_root = substitute_subexpressions(condition, {leaf: to_expression(root)})
                    is_active = (evaluate(condition_at_root) != 0) == condition_value
                solutions.append(np.where(is_active, root, np.nan))
        return solutions
    outer, middle, inner = _decompose_composition(expression, leaf)
    middle_values = find_preimages(outer, _PLACEHOLDER, target, evaluate)
    inner_values = _solve_all_targets(middle_values, lambda y: _invert_middle_function(middle, y, evaluate))
    return _solve_all_targets(
        inner_values, lambda y: solve_for_leaf(inner, leaf, y, evaluate, include_inactive_branches)
    )


def _solve_all_targets(targets: list[Any] | None, solve: Callable[[Any], list[Any] | None]) -> list[Any] | None:
    """Concatenate the results of `solve` for each of `targets`; None if `targets` or any result is None."""
    solutions = [None] if targets is None else [solve(target) for target in targets]
    return None if any(roots is None for roots in solutions) else [root for roots in solutions for root in roots or ()]


@lru_cache(maxsize=32)
def _split_first_branch(expression: Term, leaf: Term) -> tuple[Term, Term, Term] | None:
    """Return the condition of the first `where` that contains `leaf`, and `expression` with it true and with it false.

    Returns None if there are no such conditions, or more than `_MAX_BRANCH_CONDITIONS`.
    """
    conditions = list(
        dict.fromkeys(
            node.args[0] for node in iterate_subexpressions([expression]) if node.op == "where" and leaf in node.leaves
        )
    )
    if not 0 < len(conditions) <= _MAX_BRANCH_CONDITIONS:
        return None

    def select_branch(operand_index: int) -> Term:
        return rewrite_expression(
            expression,
            lambda node: node.args[operand_index] if node.op == "where" and node.args[0] is conditions[0] else node,
        )

    return conditions[0], select_branch(1), select_branch(2)


@lru_cache(maxsize=32)
def _decompose_composition(expression: Term, leaf: Term) -> tuple[Term, Term, Term]:
    """Return `outer`, `middle` and `inner` such that `expression` is outer(middle(inner)), composed at `_PLACEHOLDER`.

    The paths to `leaf` diverge at the root of `middle`, and all pass through `inner`.
    """
    branch_node = expression
    while branch_node.op != "where":
        dependent_args = [arg for arg in branch_node.args if leaf in arg.leaves]
        if len(dependent_args) != 1:
            break
        (branch_node,) = dependent_args
    descendants = list(iterate_subexpressions(branch_node.args, lambda node: leaf not in node.leaves))
    inner = next(
        (
            node
            for node in reversed(descendants)
            if leaf not in substitute_subexpressions(branch_node, {node: _PLACEHOLDER}).leaves
        ),
        leaf,
    )
    return (
        substitute_subexpressions(expression, {branch_node: _PLACEHOLDER}),
        substitute_subexpressions(branch_node, {inner: _PLACEHOLDER}),
        inner,
    )


def _invert_middle_function(expression: Term, y: Any, evaluate: ExpressionEvaluator) -> list[Any] | None:
    """Solve `expression` = `y` for `_PLACEHOLDER`, directly or as a linear fraction; None if neither applies.

    `evaluate` gives the values of the coefficients.
    """
    if expression is not _PLACEHOLDER:
        preimages = find_preimages(expression, _PLACEHOLDER, y, evaluate)
        if preimages is not None:
            return preimages
    forms = [match_affine(arg, [_PLACEHOLDER]) for arg in expression.args] if expression.op == "div" else [None]
    if not all(forms):
        return None
    (a, b), (c, d) = ([evaluate(form.get(key, ZERO)) for key in (_PLACEHOLDER, ONE)] for form in forms if form)
    return [(y * d - b) / (a - y * c)]  # y = (a x + b) / (c x + d)
