"""A statement of a model in mathematical notation, as MathML."""

import unicodedata
from collections.abc import Iterable, Sequence

from markupsafe import Markup

from bayesspec.errors import SourceDocument
from bayesspec.language import parse_spec
from bayesspec.language.ast import (
    Call,
    ExpressionNode,
    Index,
    ListLiteral,
    Name,
    Number,
    OperatorSequence,
    Text,
    UnaryOperation,
)
from bayesspec.report.sheet import escape_unprintable, truncate_middle
from bayesspec.results import StatementSummary

_GREEK_LETTER_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
)
_SYMBOLS_BY_NAME = {"inf": "∞"} | {
    spelling: unicodedata.lookup(f"GREEK {case} LETTER {letter.replace('lambda', 'lamda').upper()}")
    for letter in _GREEK_LETTER_NAMES.split()
    for spelling, case in ((letter, "SMALL"), (letter.title(), "CAPITAL"))
}
_OPERATOR_SYMBOLS = {"-": "−", "*": "·", "<=": "≤", ">=": "≥", "==": "=", "!=": "≠"}
_OPERATOR_PRECEDENCE = {"or": 1, "and": 2, "not": 3, "+": 5, "-": 5, "*": 6, "/": 6, "^": 8}
_COMPARISON_PRECEDENCE = 4
_NEGATION_PRECEDENCE = 7
_ATOM_PRECEDENCE = 9
# Limits that keep a statement to a few lines.
_MAX_DISPLAYED_ITEMS = 12
_MAX_STRING_LENGTH = 60
_LINE_BREAK_OPPORTUNITY = Markup("<wbr>")
_ELLIPSIS = Markup("<mi>…</mi>")
_RADICAL_SIGN = Markup('<mo lspace="0" rspace="0">√</mo>')


def render_statement(statement: StatementSummary) -> Markup:
    """Return `statement` as a sequence of `<math>` elements, since browsers break a line only between them."""
    sections = parse_spec(SourceDocument("model", f"{statement.role} {statement.text}"), "bayes").sections
    parts = []
    for definition in sections.definitions:
        parts.append(_render_relation(_render_identifier(definition.name), "=", definition.value))
    for prior in sections.priors:
        variable = _render_identifier(prior.name)
        if prior.index:
            variable = _render_subscripted(variable, prior.index)
        parts.append(_render_relation(variable, "∼", prior.distribution))
    for likelihood in sections.likelihoods:
        parts.append(_render_relation(_render_expression(likelihood.observed), "∼", likelihood.distribution))
        if likelihood.condition:
            parts.append(_render_operator("if") + _render_expression(likelihood.condition))
    segments = _LINE_BREAK_OPPORTUNITY.join(parts).split(_LINE_BREAK_OPPORTUNITY)
    return Markup().join(_render_element("math", segment) for segment in segments)


def get_display_symbol(name: str) -> str:
    """Return the Greek letter or the infinity sign that `name` spells, or else `name` in printable form."""
    return _SYMBOLS_BY_NAME.get(name, escape_unprintable(name))


def _render_relation(left: Markup, operator: str, right: ExpressionNode) -> Markup:
    """Return the markup `left`, followed by the infix `operator` and the expression `right`."""
    return left + _render_operator(operator) + _render_expression(right)


def _render_expression(node: ExpressionNode, outer_precedence: int = 0) -> Markup:
    """Return `node` as MathML, in parentheses unless its precedence is above `outer_precedence`."""
    markup = _render_without_parentheses(node)
    return _wrap_in_delimiters(markup, "()") if _get_precedence(node) <= outer_precedence else markup


def _get_precedence(node: ExpressionNode) -> int:
    """Return the precedence of the outermost operator of `node`. A higher one binds more tightly."""
    match node:
        case OperatorSequence():
            return _OPERATOR_PRECEDENCE.get(node.operators[0], _COMPARISON_PRECEDENCE)
        case UnaryOperation():
            return _NEGATION_PRECEDENCE if node.operator == "-" else _OPERATOR_PRECEDENCE["not"]
        case Number() if node.text.startswith("-"):
            return _NEGATION_PRECEDENCE
    return _ATOM_PRECEDENCE


def _render_without_parentheses(node: ExpressionNode) -> Markup:
    """Return `node` as MathML, with no parentheses around the whole."""
    match node:
        case Number():
            return _render_element("mn", node.text.replace("-", "−"))
        case Text():
            return _render_element("mtext", f"“{truncate_middle(escape_unprintable(node.value), _MAX_STRING_LENGTH)}”")
        case Name():
            return _render_identifier(f"{node.owner}.{node.name}" if node.owner else node.name)
        case ListLiteral():
            return _wrap_in_delimiters(_join_with_commas(_render_truncated_items(node.items)), "[]")
        case Index():
            return _render_subscripted(_render_expression(node.base, _ATOM_PRECEDENCE - 1), node.keys)
        case Call():
            return _render_call(node)
        case UnaryOperation():
            return _render_operator(node.operator, "prefix") + _render_expression(node.operand, _get_precedence(node))
        case OperatorSequence(operators=["^"], operands=[base, exponent]):
            base_markup = _render_expression(base, _OPERATOR_PRECEDENCE["^"])
            return _render_script("msup", base_markup, _render_expression(exponent))
    return _render_operator_sequence(node)


def _render_call(call: Call) -> Markup:
    """Return `call` as MathML, with a radical sign for `sqrt` and vertical bars for `abs`."""
    match call:
        case Call(name="sqrt", arguments=[argument]):
            return _RADICAL_SIGN + _render_expression(argument, _OPERATOR_PRECEDENCE["^"])
        case Call(name="abs", arguments=[argument]):
            return _wrap_in_delimiters(_render_expression(argument), "||")
    arguments = _render_truncated_items(call.arguments)
    for keyword in call.keywords:
        arguments.append(_render_relation(_render_element("mtext", keyword.name), "=", keyword.value))
    return _render_element("mtext", call.name) + _wrap_in_delimiters(_join_with_commas(arguments), "()")


def _render_operator_sequence(node: OperatorSequence) -> Markup:
    """Return the first operands of `node` with their infix operators, after each of which the line may break."""
    markup, *other_operands = _render_truncated_items(node.operands, _get_precedence(node))
    for operator, operand in zip(node.operators, other_operands, strict=False):
        markup += _render_operator(operator) + _LINE_BREAK_OPPORTUNITY + operand
    return markup


def _render_identifier(name: str) -> Markup:
    """Return `name` as a MathML identifier. A name such as `mu_0` becomes a Greek letter with a subscript."""
    stem, _, suffix = name.partition("_")
    if stem in _SYMBOLS_BY_NAME and suffix.isalnum():
        subscript = _render_element("mn", suffix) if suffix.isdigit() else _render_identifier(suffix)
        return _render_script("msub", _render_identifier(stem), subscript)
    symbol = get_display_symbol(name)
    if len(symbol) == 1 and not symbol.isalpha():
        return _render_element("mi", symbol)
    return Markup('<mi class="name" mathvariant="normal">{}</mi>').format(symbol)


def _render_operator(operator: str, form: str = "infix") -> Markup:
    """Return an `<mo>` element for `operator`: a word with spacing around it, or a symbol in the MathML `form`."""
    if operator.isalpha():
        return Markup('<mo lspace="0.4em" rspace="0.4em">{}</mo>').format(operator)
    return Markup('<mo form="{}">{}</mo>').format(form, _OPERATOR_SYMBOLS.get(operator, operator))


def _render_truncated_items(items: Sequence[ExpressionNode], outer_precedence: int = 0) -> list[Markup]:
    """Render the first `items` as operands at `outer_precedence`, followed by an ellipsis if there are more."""
    rendered_items = [_render_expression(item, outer_precedence) for item in items[:_MAX_DISPLAYED_ITEMS]]
    if len(items) > _MAX_DISPLAYED_ITEMS:
        rendered_items.append(_ELLIPSIS)
    return rendered_items


def _join_with_commas(items: Iterable[Markup]) -> Markup:
    """Join `items` with commas, after each of which the line may break."""
    return (_render_operator(",") + _LINE_BREAK_OPPORTUNITY).join(items)


def _wrap_in_delimiters(content: Markup, delimiters: str) -> Markup:
    """Put `content` between the two characters of `delimiters`, such as `()`."""
    left, right = map(Markup('<mo stretchy="false" lspace="0" rspace="0">{}</mo>').format, delimiters)
    return left + content + right


def _render_subscripted(base: Markup, indices: Iterable[ExpressionNode]) -> Markup:
    """Return `base` with the comma-separated `indices` as its subscript."""
    return _render_script("msub", base, _join_with_commas(map(_render_expression, indices)))


def _render_script(tag: str, base: Markup, script: Markup) -> Markup:
    """Return the element `tag`, `msub` or `msup`, that attaches `script` to `base`, with no line break inside."""
    children = (_render_element("mrow", part.replace(_LINE_BREAK_OPPORTUNITY, "")) for part in (base, script))
    return _render_element(tag, *children)


def _render_element(tag: str, *children: str) -> Markup:
    """Return the element `tag` around `children`, escaping those that are not `Markup`."""
    return Markup("<{0}>{1}</{0}>").format(tag, Markup().join(children))
