"""Format expression nodes as source text, with the minimum of parentheses."""

from bayesspec.language.ast import (
    Call,
    ExpressionNode,
    Index,
    LikelihoodDeclaration,
    ListLiteral,
    Name,
    Number,
    OperatorSequence,
    PriorDeclaration,
    Text,
    UnaryOperation,
)
from bayesspec.language.quoting import format_identifier, format_string_literal

(
    _OR_PRECEDENCE,
    _AND_PRECEDENCE,
    _NOT_PRECEDENCE,
    _COMPARISON_PRECEDENCE,
    _SUM_PRECEDENCE,
    _PRODUCT_PRECEDENCE,
    _SIGN_PRECEDENCE,
    _POWER_PRECEDENCE,
    _ATOM_PRECEDENCE,
) = range(9)
_PRECEDENCE_BY_OPERATOR = {
    "or": _OR_PRECEDENCE,
    "and": _AND_PRECEDENCE,
    "+": _SUM_PRECEDENCE,
    "-": _SUM_PRECEDENCE,
    "*": _PRODUCT_PRECEDENCE,
    "/": _PRODUCT_PRECEDENCE,
    "^": _POWER_PRECEDENCE,
}


def format_expression(expression: ExpressionNode) -> str:
    """Return source text that parses back to `expression`."""
    match expression:
        case Number(_, text):
            return text
        case Text(value):
            return format_string_literal(value)
        case Name(name, owner):
            return format_identifier(name) if owner is None else f"{format_identifier(owner)}.{format_identifier(name)}"
        case ListLiteral(items):
            return f"[{', '.join(map(format_expression, items))}]"
        case Index(base, keys):
            return f"{_format_operand(base, _ATOM_PRECEDENCE)}[{', '.join(map(format_expression, keys))}]"
        case Call(name, arguments, keywords):
            argument_texts = [format_expression(argument) for argument in arguments]
            for keyword in keywords:
                argument_texts.append(f"{format_identifier(keyword.name)}={format_expression(keyword.value)}")
            return f"{format_identifier(name)}({', '.join(argument_texts)})"
        case UnaryOperation(operator, operand):
            prefix = "not " if operator == "not" else operator
            return prefix + _format_operand(operand, _get_precedence(expression))
        case OperatorSequence((base, exponent), ("^",)):
            return f"{_format_operand(base, _ATOM_PRECEDENCE)}^{_format_operand(exponent, _SIGN_PRECEDENCE)}"
    min_precedence = _get_precedence(expression) + 1
    first_text, *other_texts = (_format_operand(operand, min_precedence) for operand in expression.operands)
    operators_and_texts = zip(expression.operators, other_texts, strict=True)
    return first_text + "".join(f" {operator} {text}" for operator, text in operators_and_texts)


def format_prior_key(prior: PriorDeclaration, *, quote_numbers: bool = False) -> str:
    """Format the left side of `prior`, as `p` or `p[a, b]`.

    With `quote_numbers`, `p[1]` and `p["1"]`, which denote the same level, give the same text.
    """
    keys = [
        format_string_literal(key.text) if quote_numbers and isinstance(key, Number) else format_expression(key)
        for key in prior.index
    ]
    return format_identifier(prior.name) + (f"[{', '.join(keys)}]" if keys else "")


def format_likelihood_distribution(likelihood: LikelihoodDeclaration) -> str:
    """Format the right side of `likelihood`: its distribution, then `if condition` if it has one."""
    condition = "" if likelihood.condition is None else f" if {format_expression(likelihood.condition)}"
    return format_expression(likelihood.distribution) + condition


def _format_operand(expression: ExpressionNode, min_precedence: int) -> str:
    """Format `expression`, in parentheses if its precedence is below `min_precedence`."""
    text = format_expression(expression)
    return text if _get_precedence(expression) >= min_precedence else f"({text})"


def _get_precedence(expression: ExpressionNode) -> int:
    """Return the precedence of the outermost operator of `expression`. A higher value binds more tightly."""
    if isinstance(expression, OperatorSequence):
        return _PRECEDENCE_BY_OPERATOR.get(expression.operators[0], _COMPARISON_PRECEDENCE)
    if isinstance(expression, UnaryOperation):
        return _NOT_PRECEDENCE if expression.operator == "not" else _SIGN_PRECEDENCE
    if isinstance(expression, Number) and expression.text.startswith("-"):
        return _SIGN_PRECEDENCE
    return _ATOM_PRECEDENCE
