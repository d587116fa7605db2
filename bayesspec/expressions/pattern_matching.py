"""Match expressions against algebraic forms (affine, monomial, separable), and build matrices of expressions."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from bayesspec.expressions.expression import (
    ONE,
    ZERO,
    Term,
    apply_operation,
    iterate_subexpressions,
    rewrite_expression,
)

ExpressionMatrix = Sequence[Sequence[Term]]
LinearCombination = dict[Term, Term]
"""Stands for the sum of each key times its value."""
PowerProduct = tuple[Term, dict[Term, float]]
"""Stands for a factor times each key to the power of its value."""
_MAX_EXPANDED_PRODUCTS = 400  # Summands from multiplying out one product, whose count grows exponentially.

_EXPONENT_DIGITS = 12  # Exponents are rounded so that, for example, 3 * (1 / 3) compares equal to 1.


def build_sum(expressions: Sequence[Term]) -> Term:
    """Return the sum of `expressions`, or `ZERO` if there are none."""
    return apply_operation("add", *expressions)


def flatten_sum(expression: Term) -> list[Term]:
    """Return the summands of `expression` from left to right, flattening nested sums."""
    summands = []
    pending = [expression]
    while pending:
        node = pending.pop()
        if node.op == "add":
            pending += reversed(node.args)
        else:
            summands.append(node)
    return summands


def match_affine(expression: Term, leaves: Collection[Term]) -> LinearCombination | None:
    """Return the coefficient in `expression` of each of `leaves` that occurs, with the intercept under the key `ONE`.

    Returns None if `expression` is not affine in `leaves`.
    """
    leaf_set = frozenset(leaves)
    forms: dict[Term, LinearCombination] = {}
    for node in iterate_subexpressions([expression], lambda node: node.leaves.isdisjoint(leaf_set)):
        operand_forms = [forms.get(arg, {ONE: arg}) for arg in node.args]
        varying_indices = [i for i, arg in enumerate(node.args) if arg in forms]
        if not node.args:
            forms[node] = {ONE: ZERO, node: ONE}
        elif node.op == "add":
            forms[node] = _collect_coefficients(item for arg in operand_forms for item in arg.items())
        elif node.op == "where" and 0 not in varying_indices:
            _, true_form, false_form = operand_forms
            forms[node] = {
                key: build_conditional(node.args[0], true_form.get(key, ZERO), false_form.get(key, ZERO))
                for key in true_form | false_form
            }
        elif (node.op == "mul" and len(varying_indices) == 1) or (node.op == "div" and varying_indices == [0]):
            (operand_index,) = varying_indices
            before = node.args[:operand_index]
            after = node.args[operand_index + 1 :]
            forms[node] = {
                key: ZERO if coefficient is ZERO else apply_operation(node.op, *before, coefficient, *after)
                for key, coefficient in operand_forms[operand_index].items()
            }
        else:
            return None
    return forms.get(expression, {ONE: expression})


def build_conditional(condition: Term, if_true: Term, if_false: Term) -> Term:
    """Return the expression ``where(condition, if_true, if_false)``, or `if_true` if the branches are identical."""
    return if_true if if_true is if_false else apply_operation("where", condition, if_true, if_false)


def match_power_product(expression: Term, leaves: Collection[Term]) -> PowerProduct | None:
    """Return `expression` as a factor free of `leaves` and an exponent for each leaf, or None if it has
    another form.
    """
    leaf_set = frozenset(leaves)
    forms: dict[Term, PowerProduct] = {}
    for node in iterate_subexpressions([expression], lambda node: node.leaves.isdisjoint(leaf_set)):
        form = _combine_power_products(node, [forms.get(arg, (arg, {})) for arg in node.args])
        if form is None:
            return None
        forms[node] = form
    return forms.get(expression, (expression, {}))


def _combine_power_products(expression: Term, operand_forms: Sequence[PowerProduct]) -> PowerProduct | None:
    """Return the power product of `expression`, given the `operand_forms`; None if its operation has no such form."""
    if not operand_forms:
        return ONE, {expression: 1.0}
    factors = [factor for factor, _ in operand_forms]
    exponents = [operand_exponents for _, operand_exponents in operand_forms]
    if expression.op == "add" and all(other == exponents[0] for other in exponents):
        return build_sum(factors), exponents[0]
    if expression.op in ("mul", "div"):
        return apply_operation(expression.op, *factors), _sum_exponents(exponents, is_quotient=expression.op == "div")
    if expression.op == "sqrt" or (expression.op == "pow" and expression.args[1].op == "const"):
        outer_power = 0.5 if expression.op == "sqrt" else expression.args[1].value
        # The root of an even power is an absolute value, which is no power of a leaf that may be negative.
        if outer_power % 1 and any(power % 2 == 0 for power in exponents[0].values()):
            return None
        return apply_operation(expression.op, *factors), {
            leaf: round(power * outer_power, _EXPONENT_DIGITS) for leaf, power in exponents[0].items()
        }
    return None


def _sum_exponents(operand_exponents: Sequence[dict[Term, float]], is_quotient: bool) -> dict[Term, float]:
    """Return each leaf's nonzero total over `operand_exponents`. The second is subtracted if `is_quotient`."""
    totals: dict[Term, float] = defaultdict(float)
    for index, exponents in enumerate(operand_exponents):
        sign = -1 if is_quotient and index == 1 else 1
        for leaf, power in exponents.items():
            totals[leaf] += sign * power
    return {leaf: power for leaf, power in totals.items() if power}


def match_monomial(expression: Term, leaf: Term) -> tuple[Term, float] | None:
    """Return the factor and power for which `expression` is ``factor * leaf**power``, or None."""
    power_product = match_power_product(expression, [leaf]) or match_power_product(
        rewrite_expression(expression, _cancel_square_root), [leaf]
    )
    if power_product is None:
        return None
    factor, exponents = power_product
    return factor, exponents.get(leaf, 0.0)


def _cancel_square_root(expression: Term) -> Term:
    """Cancel the root if `expression` is an even power of a square root, as in the precision ``sqrt(s^2)^-2``."""
    if expression.op != "pow" or expression.args[1].op != "const" or expression.args[1].value % 2:
        return expression
    base, power = expression.args
    is_root = base.op == "sqrt" or (base.op == "pow" and base.args[1].value == 0.5)
    return base.args[0] ** (power / 2) if is_root else expression


def match_separable_product(expression: Term, is_outer: Callable[[Term], bool]) -> tuple[Term, Term] | None:
    """Factor `expression` into a part whose leaves all satisfy `is_outer` and a part with no such leaf,
    or return None.
    """
    outer_leaves = frozenset(filter(is_outer, expression.leaves))
    forms: dict[Term, tuple[Term, Term]] = {}

    def get_form(node: Term) -> tuple[Term, Term]:
        return forms.get(node) or ((ONE, node) if node.leaves.isdisjoint(outer_leaves) else (node, ONE))

    for node in _iterate_mixed_subexpressions(expression, outer_leaves):
        outer_factors, inner_factors = zip(*map(get_form, node.args), strict=True)
        if node.op in ("mul", "div", "sqrt"):
            forms[node] = apply_operation(node.op, *outer_factors), apply_operation(node.op, *inner_factors)
        elif node.op == "pow" and not node.args[1].leaves:
            forms[node] = outer_factors[0] ** node.args[1], inner_factors[0] ** node.args[1]
        else:
            return None
    return get_form(expression)


def match_sum_of_products(expression: Term, is_outer: Callable[[Term], bool]) -> LinearCombination | None:
    """Expand `expression` into a mapping from features to coefficients whose products sum to it, or return None.

    All leaves of a coefficient satisfy `is_outer`, and no leaf of a feature does.
    """
    outer_leaves = frozenset(filter(is_outer, expression.leaves))
    forms: dict[Term, LinearCombination] = {}

    def get_form(node: Term) -> LinearCombination:
        return forms.get(node) or ({ONE: node} if node.leaves <= outer_leaves else {node: ONE})

    for node in _iterate_mixed_subexpressions(expression, outer_leaves):
        operand_forms = [get_form(arg) for arg in node.args]
        if node.op == "add":
            forms[node] = _collect_coefficients(item for arg in operand_forms for item in arg.items())
        elif node.op == "div" and len(operand_forms[1]) == 1:
            ((feature, coefficient),) = operand_forms[1].items()
            forms[node] = _collect_coefficients((f / feature, c / coefficient) for f, c in operand_forms[0].items())
        elif node.op == "mul" and math.prod(map(len, operand_forms)) <= _MAX_EXPANDED_PRODUCTS:
            products = [(ONE, ONE)]
            for arg in operand_forms:
                products = [(f * g, c * d) for f, c in products for g, d in arg.items()]
            forms[node] = _collect_coefficients(products)
        else:
            return None
    return get_form(expression)


def _iterate_mixed_subexpressions(expression: Term, outer_leaves: frozenset[Term]) -> Iterator[Term]:
    """Yield the subexpressions of `expression` with leaves both in and outside `outer_leaves`, operands first."""
    return iterate_subexpressions(
        [expression], lambda node: node.leaves <= outer_leaves or node.leaves.isdisjoint(outer_leaves)
    )


def _collect_coefficients(pairs: Iterable[tuple[Term, Term]]) -> LinearCombination:
    """Return the linear combination of the (key, coefficient) `pairs`, summing the coefficients of equal keys."""
    summands = defaultdict(list)
    for key, coefficient in pairs:
        summands[key].append(coefficient)
    return {key: build_sum(coefficients) for key, coefficients in summands.items()}


def build_cholesky_factor(matrix: ExpressionMatrix) -> list[list[Term]]:
    """Return the lower triangular matrix L of expressions for which L L' equals `matrix`."""
    lower = [[ZERO] * len(matrix) for _ in matrix]
    for i, row in enumerate(matrix):
        for j in range(i + 1):
            remainder = row[j] - build_sum([lower[i][k] * lower[j][k] for k in range(j)])
            lower[i][j] = apply_operation("sqrt", remainder) if i == j else remainder / lower[j][j]
    return lower


def invert_lower_triangular(lower: ExpressionMatrix) -> list[list[Term]]:
    """Return the inverse of the lower triangular matrix of expressions `lower`."""
    inverse = [[ZERO] * len(lower) for _ in lower]
    for i, row in enumerate(lower):
        for j in range(i):
            inverse[i][j] = -build_sum([row[k] * inverse[k][j] for k in range(j, i)]) / row[i]
        inverse[i][i] = 1.0 / row[i]
    return inverse


def _move_constant_factors(outer: Term, inner: Term) -> tuple[Term, Term]:
    """Return `outer` and `inner` with the constant factors of `outer` moved to `inner`, preserving their product."""
    if outer.op not in ("mul", "div"):
        return (outer, inner) if outer.leaves else (ONE, outer * inner)
    varying, constants = zip(*(_move_constant_factors(arg, ONE) for arg in outer.args), strict=True)
    return apply_operation(outer.op, *varying), apply_operation(outer.op, *constants) * inner


def extract_common_factor(matrix: ExpressionMatrix) -> tuple[Term, ExpressionMatrix]:
    """Factor `matrix` into a scalar and a matrix, as v and V for ``v * V``. The scalar is `ONE` if none is common."""
    elements = [element for row in matrix for element in row if element is not ZERO]
    shared_leaves = frozenset.intersection(*(element.leaves for element in elements)) if elements else frozenset()
    scalars = set()
    cofactors = {ZERO: ZERO}
    for element in elements:
        split = match_separable_product(element, shared_leaves.__contains__)
        if split is None:
            return ONE, matrix
        scalar, cofactors[element] = _move_constant_factors(*split)
        scalars.add(scalar)
    if len(scalars) != 1:
        return ONE, matrix
    return scalars.pop(), [[cofactors[element] for element in row] for row in matrix]


def match_proportionality_factor(expressions: Sequence[Term], leaves: Sequence[Term]) -> Term | None:
    """Return the factor c, free of `leaves`, with ``expressions[i] == c * leaves[i]`` for all i, or None."""
    first, *others = (match_monomial(expression, leaf) for expression, leaf in zip(expressions, leaves, strict=True))
    if first is None or any(other != first for other in others):
        return None
    factor, power = first
    return factor if power == 1 and factor.leaves.isdisjoint(leaves) else None
