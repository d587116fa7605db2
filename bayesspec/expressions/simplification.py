"""Rewrite quotients so that each leaf occurs once: (b - a) / a as b / a - 1, and p / (1 - p) likewise.

Interval arithmetic on such an expression is exact, and its moments follow from those of its operands.
"""

from collections.abc import Iterator
from itertools import product

from bayesspec.expressions import ONE, ZERO, Term, apply_operation, iterate_subexpressions, rewrite_expression
from bayesspec.expressions.pattern_matching import match_affine


def has_no_repeated_leaves(expression: Term) -> bool:
    """Return whether each non-constant leaf occurs only once in `expression`."""
    return all(
        sum(len(arg.leaves) for arg in node.args) == len(node.leaves)
        for node in iterate_subexpressions([expression])
        if node.args
    )


def eliminate_repeated_leaves(expression: Term) -> Term:
    """Return an equivalent of a two-leaf `expression` in which each leaf occurs once, or else `expression` itself."""
    if len(expression.leaves) != 2 or has_no_repeated_leaves(expression):
        return expression
    simplified = rewrite_expression(expression, _simplify_product)
    return simplified if has_no_repeated_leaves(simplified) else expression


def _iterate_factors(expression: Term, is_numerator: bool = True) -> Iterator[tuple[Term, bool]]:
    """Yield the factors of the nested products and quotients in `expression`, each with whether it is in the numerator.

    `is_numerator` says that of `expression` itself.
    """
    if expression.op not in ("mul", "div"):
        yield expression, is_numerator
        return
    for index, arg in enumerate(expression.args):
        yield from _iterate_factors(arg, is_numerator != (expression.op == "div" and index == 1))


def _simplify_product(expression: Term) -> Term:
    """Return `expression` with pairs of numerator and denominator factors merged by `_simplify_linear_fraction`."""
    if expression.op not in ("mul", "div") or has_no_repeated_leaves(expression):
        return expression
    factors = list(_iterate_factors(expression))
    numerators, denominators = (
        [factor for factor, is_numerator in factors if is_numerator == side] for side in (True, False)
    )
    for numerator, denominator in product(numerators, denominators):
        if numerator not in numerators or denominator not in denominators:
            continue
        if quotient := _simplify_linear_fraction(numerator, denominator):
            numerators[numerators.index(numerator)] = quotient
            denominators.remove(denominator)
    return apply_operation("mul", *numerators) / apply_operation("mul", *denominators)


def _simplify_linear_fraction(numerator: Term, denominator: Term) -> Term | None:
    """Rewrite `numerator` / `denominator` = (a x + b) / (c x + d) with one x, or return None.

    Only the cases b = 0 and d = 0 are rewritten, since they lose no digits.
    """
    shared_leaves = numerator.leaves & denominator.leaves
    if len(shared_leaves) != 1:
        return None
    (x,) = shared_leaves
    numerator_form = match_affine(numerator, [x])
    denominator_form = numerator_form and match_affine(denominator, [x])
    if not numerator_form or not denominator_form:
        return None
    a = numerator_form[x]
    b = numerator_form[ONE]
    c = denominator_form[x]
    d = denominator_form[ONE]
    if d is ZERO:
        return (a + b / x) / c
    return a / (c + d / x) if b is ZERO else None
