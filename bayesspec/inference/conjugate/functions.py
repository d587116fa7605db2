"""Expression builders for declaring statistics. NumPy and every SQL dialect can evaluate all of them."""

from bayesspec.expressions import ZERO, Operand, Term, apply_operation, pattern_matching, to_expression


def log(x: Operand) -> Term:
    """Build the expression for the natural logarithm of `x`."""
    return apply_operation("log", x)


def log1p(x: Operand) -> Term:
    """Build the expression for ``log(1 + x)``, accurate for small `x`."""
    return apply_operation("log1p", x)


def exp(x: Operand) -> Term:
    """Build the expression for the exponential of `x`."""
    return apply_operation("exp", x)


def sqrt(x: Operand) -> Term:
    """Build the expression for the square root of `x`."""
    return apply_operation("sqrt", x)


def sin(x: Operand) -> Term:
    """Build the expression for the sine of `x`, in radians."""
    return apply_operation("sin", x)


def cos(x: Operand) -> Term:
    """Build the expression for the cosine of `x`, in radians."""
    return apply_operation("cos", x)


def log_gamma(x: Operand) -> Term:
    """Build the expression for the log of the gamma function of `x`."""
    return apply_operation("log_gamma", x)


def log_choose(n: Operand, k: Operand) -> Term:
    """Build the expression for the log of the binomial coefficient `n` choose `k`."""
    return apply_operation("log_choose", n, k)


def equal(first: Operand, second: Operand) -> Term:
    """Build the condition that `first` and `second` have equal values. `==` tests expression identity instead."""
    return apply_operation("eq", first, second)


def where(condition: Term, then: Operand, otherwise: Operand) -> Term:
    """Build the expression that equals `then` where `condition` holds, and `otherwise` elsewhere."""
    return pattern_matching.build_conditional(condition, to_expression(then), to_expression(otherwise))


def times_log(count: Operand, x: Operand) -> Term:
    """Build the expression `count` * log(`x`), defined as 0 where `count` is 0."""
    return ZERO if log(x) is ZERO else where(equal(count, 0), 0, log(x) * count)
