"""Fast paths that parse lists and calls of literals without the grammar. A spec may have 100,000s of them."""

import math
import re
from collections.abc import Iterable

from bayesspec.errors import Span, SpecError
from bayesspec.language.ast import Call, ExpressionNode, KeywordArgument, ListLiteral, Number, Text, UnaryOperation
from bayesspec.language.limits import MAX_NESTING_DEPTH, MAX_TOKENS, build_nesting_limit_error
from bayesspec.language.quoting import (
    IDENTIFIER_REGEX,
    NAME_REGEX,
    NUMBER_REGEX,
    OPERATOR_KEYWORDS,
    STRING_LITERAL_REGEX,
    WHITESPACE_AND_COMMENTS_REGEX,
    unquote_literal,
    unquote_name,
)
from bayesspec.language.source_map import MappedText, truncate_for_message

_LIST_ITEM_PATTERN = re.compile(
    rf"{WHITESPACE_AND_COMMENTS_REGEX}(?:(?P<opening>\[)|"
    rf"(?:(?P<number>[+-]?{NUMBER_REGEX})|(?P<string>{STRING_LITERAL_REGEX})|(?P<name>{NAME_REGEX})|(?P<closing>\]))"
    rf"{WHITESPACE_AND_COMMENTS_REGEX}(?P<comma>,)?)"
)
_ARGUMENT_PATTERN = re.compile(rf"(?:(?P<keyword>{IDENTIFIER_REGEX}) *= *)?(?P<number>-?{NUMBER_REGEX})")
_LITERAL_CALL_PATTERN = re.compile(
    rf"(?P<name>{IDENTIFIER_REGEX})\((?:(?:{IDENTIFIER_REGEX} *= *)?-?{NUMBER_REGEX}(?:, *|(?=\))))*+\)"
)


def parse_number_literal(text: str, span: Span) -> Number | UnaryOperation:
    """Parse `text`, at `span`, as a number in an expression: a minus sign becomes a `UnaryOperation`.

    Raises `SpecError` if the number overflows.
    """
    if text[0] == "-":
        magnitude = parse_number_literal(text[1:], Span(span.document, span.start + 1, span.end))
        return UnaryOperation("-", magnitude, span=span)
    value = float(text)
    if value == math.inf:
        raise SpecError(f"`{truncate_for_message(text)}` is too large a number", span, "For infinity, write `inf`.")
    return Number(value, text.removeprefix("+"), span=span)


def parse_data_number(text: str, span: Span) -> Number | Text:
    """Parse `text`, at `span`, as a signed number in data. One that overflows, such as 12e456, becomes a label."""
    value = float(text)
    return Number(value, text, span=span) if math.isfinite(value) else Text(text, span=span)


def build_call_node(name: str, arguments: Iterable[ExpressionNode | KeywordArgument], span: Span) -> Call:
    """Build the call of `name` at `span`, separating `arguments` into positional and keyword arguments.

    Raises `SpecError` for a repeated keyword, or a positional argument after a keyword.
    """
    positional_arguments: list[ExpressionNode] = []
    keywords: dict[str, KeywordArgument] = {}
    for argument in arguments:
        if isinstance(argument, KeywordArgument):
            if argument.name in keywords:
                raise SpecError(f"`{argument.name}` is given twice", argument.span, "Keep one of the two.")
            keywords[argument.name] = argument
        elif keywords:
            fix = f"Name this one too, or move it before `{next(iter(keywords))}=`."
            raise SpecError("an argument without a name follows a named one", argument.span, fix)
        else:
            positional_arguments.append(argument)
    return Call(name, tuple(positional_arguments), tuple(keywords.values()), span=span)


def try_parse_literal_call(source: MappedText, start: int) -> tuple[Call, int] | None:
    """Parse a call with only numeric arguments, such as `Gamma(2, rate=1)`, at offset `start` of `source`.

    Return the call and its end offset, or None if no such call starts there.
    """
    call_match = _LITERAL_CALL_PATTERN.match(source.text, start)
    if not call_match or call_match["name"].lower() in OPERATOR_KEYWORDS:
        return None
    arguments: list[ExpressionNode | KeywordArgument] = []
    for match in _ARGUMENT_PATTERN.finditer(source.text, call_match.end("name"), call_match.end()):
        value = parse_number_literal(match["number"], source.get_span(*match.span("number")))
        if match["keyword"]:
            arguments.append(KeywordArgument(match["keyword"], value, span=source.get_span(*match.span("keyword"))))
        else:
            arguments.append(value)
    call = build_call_node(call_match["name"], arguments, source.get_span(*call_match.span()))
    return call, call_match.end()


def try_parse_literal_list(source: MappedText, start: int, *, as_data: bool) -> tuple[ListLiteral, int] | None:
    """Parse a possibly nested list of literals whose `[` is at offset `start` of `source`.

    Return the list and its end offset, or None if it contains anything else. With `as_data`, a bare name is a label
    and a sign is part of its number.
    """
    open_lists: list[tuple[int, list[ExpressionNode]]] = []  # The start offset and the items of each.
    offset = start
    expects_item = True
    parse_number = parse_data_number if as_data else parse_number_literal
    while match := _LIST_ITEM_PATTERN.match(source.text, offset):
        opening, number, string, name, closing, comma = match.groups()
        item: ExpressionNode
        if closing:
            list_start, items = open_lists.pop()
            item = ListLiteral(tuple(items), span=source.get_span(list_start, match.end("closing")))
            if not open_lists:
                return item, match.end("closing")
        elif not expects_item or (name and not as_data):
            break
        elif number:
            item = parse_number(number, source.get_span(*match.span("number")))
        elif string:
            item = Text(unquote_literal(string), span=source.get_span(*match.span("string")))
        elif name:
            item = Text(unquote_name(name), span=source.get_span(*match.span("name")))
        offset = match.end()
        expects_item = bool(opening or comma)
        if not opening:
            open_lists[-1][1].append(item)
        elif len(open_lists) < MAX_NESTING_DEPTH:
            open_lists.append((match.start("opening"), []))
        else:
            raise build_nesting_limit_error(source.get_span(*match.span("opening")))
    _reject_long_nonliteral_list(open_lists, source.get_span(offset, offset))
    return None


def _reject_long_nonliteral_list(open_lists: list[tuple[int, list[ExpressionNode]]], span: Span) -> None:
    """Raise `SpecError` at `span`, where the literals end, if `open_lists` have too many items for the grammar.

    The grammar would stop at `MAX_TOKENS`, long before the actual error.
    """
    token_count = 2 * sum(len(items) for _, items in open_lists)  # Each item and its comma.
    if token_count > MAX_TOKENS:
        cause = "a list this long holds only plain numbers and labels, with commas between them"
        raise SpecError(cause, span, "Check the commas and the closing `]`, and put quotes around a label.")
