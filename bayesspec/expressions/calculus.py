"""Symbolic derivatives, preimages and interval arithmetic of expressions."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from typing import Any

import numpy as np
from scipy import special

from bayesspec.expressions.expression import (
    BOOLEAN_OPERATIONS,
    ONE,
    ZERO,
    Term,
    apply_operation,
    get_constant_value,
    iterate_subexpressions,
)
from bayesspec.expressions.operations import OPERATIONS
from bayesspec.expressions.pattern_matching import build_conditional, build_sum, match_affine, match_monomial

ValueRange = tuple[Any, Any]
"""Lower and upper bound, each a number or an array."""

# For each increasing function of one operand: its derivative at x, where it has the value y, and its inverse.
_INCREASING_FUNCTIONS: dict[str, tuple[Callable[[Term, Term], Term], Callable[[Any], Any]]] = {
    "exp": (lambda x, y: y, np.log),
    "log": (lambda x, y: 1 / x, np.exp),
    "log10": (lambda x, y: 1 / (x * math.log(10)), lambda y: 10.0**y),
    "log1p": (lambda x, y: 1 / (1 + x), np.expm1),
    "sqrt": (lambda x, y: 0.5 / y, lambda y: np.where(y >= 0, y * y, np.nan)),
    "sinh": (lambda x, y: (1 + y * y) ** 0.5, np.arcsinh),
    "logit": (lambda x, y: 1 / (x * (1 - x)), special.expit),
    "inv_logit": (lambda x, y: y * apply_operation("inv_logit", -x), special.logit),
    "normal_cdf": (lambda x, y: apply_operation("exp", -0.5 * x * x) / math.sqrt(2 * math.pi), special.ndtri),
}

_DIFFERENCE_RELATIVE_STEP = 1e-4  # A central difference then has a relative error of about 1e-8.
_DIFFERENCE_MIN_STEP = 1e-9  # Keeps the step positive at 0.
_MAX_PREIMAGE_COUNT = 8  # Each `abs` or integer power doubles the count.


@lru_cache(maxsize=8)
def build_derivative(expression: Term, variable: Term) -> Term:
    """Return the derivative of `expression` with respect to `variable`, a leaf or subexpression. Jumps are ignored."""
    derivatives = {variable: ONE}
    for node in iterate_subexpressions(
        [expression], lambda node: node is variable or not variable.leaves <= node.leaves
    ):
        varying_indices = [i for i, arg in enumerate(node.args) if derivatives.get(arg, ZERO) is not ZERO]
        derivatives[node] = build_sum(
            [_build_partial_derivative(node, i) * derivatives[node.args[i]] for i in varying_indices]
        )
    return derivatives.get(expression, ZERO)


def _build_partial_derivative(expression: Term, operand_index: int) -> Term:
    """Return the derivative of `expression` with respect to operand `operand_index`; numerical if no rule gives it."""
    op = expression.op
    args = expression.args
    if op in _INCREASING_FUNCTIONS:
        return _INCREASING_FUNCTIONS[op][0](args[0], expression)
    match op:
        case "add":
            return ONE
        case "mul":
            return apply_operation("mul", *args[:operand_index], *args[operand_index + 1 :])
        case "div":
            return -expression / args[1] if operand_index else 1 / args[1]
        case "pow":
            return expression * apply_operation("log", args[0]) if operand_index else args[1] * args[0] ** (args[1] - 1)
        case "abs":
            return build_conditional(args[0] < 0, -ONE, ONE)
        case "where":
            if operand_index == 0:
                return ZERO
            return args[0] & ONE if operand_index == 1 else ~args[0]
        case "sin":
            return apply_operation("cos", args[0])
        case "cos":
            return -apply_operation("sin", args[0])
    return _build_central_difference(expression, operand_index)


def _build_central_difference(expression: Term, operand_index: int) -> Term:
    """Approximate the derivative of `expression` with respect to operand `operand_index`; 0 if piecewise constant."""
    op = expression.op
    args = expression.args
    if op in BOOLEAN_OPERATIONS or op in ("floor", "draw"):
        return ZERO
    step = _DIFFERENCE_RELATIVE_STEP * abs(args[operand_index]) + _DIFFERENCE_MIN_STEP
    above, below = (
        apply_operation(op, *args[:operand_index], args[operand_index] + shift, *args[operand_index + 1 :])
        for shift in (step, -step)
    )
    return (above - below) / (2 * step)


def find_preimages(expression: Term, leaf: Term, target: Any, evaluate: Callable[[Term], Any]) -> list[Any] | None:
    """Return every value of `leaf` at which `expression` equals `target`, with NaN where a branch has no solution.

    `evaluate` gives the values of subexpressions without `leaf`. Returns None if the operations cannot be inverted one
    at a time.
    """
    targets = [target]
    while expression is not leaf:
        dependent_indices = [i for i, arg in enumerate(expression.args) if leaf in arg.leaves]
        if len(dependent_indices) > 1 or expression.op == "where":
            if affine_form := match_affine(expression, [leaf]):
                return [(y - evaluate(affine_form[ONE])) / evaluate(affine_form[leaf]) for y in targets]
            if monomial := match_monomial(expression, leaf):
                return [x for y in targets for x in _invert_power(y / evaluate(monomial[0]), monomial[1])]
            return None
        operand_index = dependent_indices[0]
        other_operands = [evaluate(arg) for i, arg in enumerate(expression.args) if i != operand_index]
        inverses = [_invert_operation(expression.op, operand_index, other_operands, y) for y in targets]
        if None in inverses or len(targets) > _MAX_PREIMAGE_COUNT:
            return None
        expression = expression.args[operand_index]
        targets = [x for branch in inverses for x in branch or ()]
    return targets


def _invert_operation(op: str, operand_index: int, other_operands: list[Any], y: Any) -> list[Any] | None:
    """Return the values of operand `operand_index` for which `op` gives `y`, or None if it has no inverse.

    `other_operands` are the values of the remaining operands.
    """
    if op in _INCREASING_FUNCTIONS:
        return [_INCREASING_FUNCTIONS[op][1](y)]
    match op:
        case "add":
            return [y - sum(other_operands)]
        case "mul":
            return [y / math.prod(other_operands)]
        case "div":
            return [other_operands[0] / y if operand_index else y * other_operands[0]]
        case "pow":
            return [np.log(y) / np.log(other_operands[0])] if operand_index else _invert_power(y, other_operands[0])
        case "abs":
            return [np.where(y >= 0, sign * y, np.nan) for sign in (-1, 1)]
    return None


def _invert_power(y: Any, power: Any) -> list[Any]:
    """Return the solutions of ``x**power == y``: the positive one and, for an integer `power`, the negative; or NaN."""
    magnitude = np.abs(y) ** (1 / np.asarray(power, dtype=float))
    roots = [np.where(y >= 0, magnitude, np.nan)]
    if np.any(power % 1 == 0):
        roots.append(np.where((power % 1 == 0) & ((y < 0) == (power % 2 == 1)), -magnitude, np.nan))
    return roots


def find_denominators(expression: Term) -> list[tuple[Term, float]]:
    """Return the non-constant subexpressions at whose zeros `expression` may be infinite, each with its
    pole's order.
    """
    denominators = []
    for node in iterate_subexpressions([expression], lambda node: not node.leaves):
        if node.op == "div":
            denominators.append((node.args[1], 1.0))
        elif node.op == "pow" and node.args[1].op == "const" and node.args[1].value < 0:
            denominators.append((node.args[0], -node.args[1].value))
    return [pair for pair in denominators if pair[0].leaves]


def compute_value_range(expression: Term, ranges: Mapping[Term, ValueRange]) -> ValueRange:
    """Bound `expression` by interval arithmetic, given the `ranges` of its leaves. The bounds need not be tight."""
    node_ranges = dict(ranges)
    with np.errstate(all="ignore"):
        for node in iterate_subexpressions([expression], ranges.__contains__):
            if not node.args:
                node_ranges[node] = (-np.inf, np.inf) if node.leaves else (get_constant_value(node),) * 2
            else:
                lower, upper = _compute_operation_range(node.op, [node_ranges[arg] for arg in node.args])
                node_ranges[node] = np.where(np.isnan(lower), -np.inf, lower), np.where(np.isnan(upper), np.inf, upper)
    return node_ranges[expression]


def _compute_enclosing_range(values: list[Any]) -> ValueRange:
    """Return the elementwise minimum and maximum of `values`, ignoring NaN."""
    return reduce(np.fmin, values), reduce(np.fmax, values)


def _multiply_ranges(first: ValueRange, second: ValueRange) -> ValueRange:
    """Return the range of a product of values in the ranges `first` and `second`, with 0 * inf defined as 0."""
    return _compute_enclosing_range([np.where((a == 0) | (b == 0), 0.0, a * b) for a in first for b in second])


def _compute_power_range(base: ValueRange, power: Any) -> ValueRange:
    """Return the range of ``x**power`` for x in the range `base`, from its bounds and its one-sided limits at 0."""
    lower: Any = np.where(power % 1 == 0, base[0], np.maximum(base[0], 0.0))
    upper = base[1]
    signed_zeros = [
        np.where((lower < 0) & (upper >= 0), -0.0, np.nan),
        np.where((lower <= 0) & (upper > 0), 0.0, np.nan),
    ]
    bounds = [np.where(bound == 0, np.nan, bound) for bound in (lower, upper)]
    return _compute_enclosing_range([np.power(bound, power) for bound in [*bounds, *signed_zeros]])


def _compute_operation_range(op: str, operand_ranges: list[ValueRange]) -> ValueRange:
    """Return bounds on the operation `op`, given its `operand_ranges`; infinite if no rule applies."""
    if op in _INCREASING_FUNCTIONS or op == "floor":
        lower, upper = map(OPERATIONS[op].numpy_function, operand_ranges[0])
        return np.fmax(lower, 0.0) if op == "sqrt" else lower, upper
    match op:
        case "add":
            return sum(bounds[0] for bounds in operand_ranges), sum(bounds[1] for bounds in operand_ranges)
        case "mul":
            return reduce(_multiply_ranges, operand_ranges)
        case "div":
            return _multiply_ranges(operand_ranges[0], _compute_power_range(operand_ranges[1], -1.0))
        case "pow" if np.all(operand_ranges[1][0] == operand_ranges[1][1]):
            return _compute_power_range(operand_ranges[0], operand_ranges[1][0])
        case "pow" if np.all(operand_ranges[0][0] >= 0):
            log_base_range = _compute_operation_range("log", operand_ranges[:1])
            return _compute_operation_range("exp", [_multiply_ranges(log_base_range, operand_ranges[1])])
        case "abs":
            return np.maximum(0.0, np.maximum(operand_ranges[0][0], -operand_ranges[0][1])), np.maximum(
                -operand_ranges[0][0], operand_ranges[0][1]
            )
        case "where":
            return _compute_enclosing_range([*operand_ranges[1], *operand_ranges[2]])
        case "sin" | "cos":
            return -1.0, 1.0
    return (0.0, 1.0) if op in BOOLEAN_OPERATIONS else (-np.inf, np.inf)
