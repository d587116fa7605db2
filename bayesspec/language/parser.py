"""Tokenize source text and feed the tokens to the grammar, one statement or expression at a time."""

import re
from collections.abc import Container
from typing import Any, Literal

from lark import UnexpectedToken

from bayesspec.errors import Span
from bayesspec.language import literal_parser
from bayesspec.language.ast import ExpressionNode, Text
from bayesspec.language.ast_builder import ParserToken
from bayesspec.language.grammar import get_terminal_names, load_grammar
from bayesspec.language.limits import MAX_NESTING_DEPTH, MAX_TOKENS, LimitExceededError, build_nesting_limit_error
from bayesspec.language.quoting import (
    COMMENT_REGEX,
    NAME_REGEX,
    NUMBER_REGEX,
    STRING_LITERAL_REGEX,
    unquote_literal,
    unquote_name,
)
from bayesspec.language.source_map import MappedText
from bayesspec.language.syntax_errors import build_syntax_error

type StartRule = Literal["statement", "value", "observation_model"]

_TOKEN_PATTERN = re.compile(
    rf"(?:[^\S\n]|\ufeff|{COMMENT_REGEX})*+"
    rf"(?:(?P<NAME>{NAME_REGEX})|(?P<NUMBER>{NUMBER_REGEX})|(?P<TEXT>{STRING_LITERAL_REGEX})"
    r"|(?P<ARROW><-(?=\s))|(?P<COMPARE>[<>=!]=|[<>])"
    r"|(?P<POWER>\*\*|\^)|(?P<SIGN>[+-])|(?P<TIMES>[*/])|(?P<NEWLINE>\n\s*+)|(?P<OTHER>.|\Z))"
)


def parse_source_expression(source: MappedText, *, as_data: bool = False) -> ExpressionNode:
    """Parse all of `source` as one expression. With `as_data`, bare names in a list of literals are labels."""
    if literal_call := literal_parser.try_parse_literal_call(source, 0):
        call, end = literal_call
        if end == len(source.text):
            return call
    return RuleParser(source, "value", as_data=as_data).parse_rule()


class RuleParser:
    """Parses one instance of a start rule. `position` is the end offset of the last token that was accepted."""

    def __init__(self, source: MappedText, rule: StartRule, start: int = 0, *, as_data: bool = False) -> None:
        """Prepare to parse `rule` at offset `start` of `source`. With `as_data`, bare names in lists are labels."""
        self.source = source
        self.rule = rule
        self.position = start
        self.as_data = as_data
        self.tokens: list[ParserToken] = []
        self.open_brackets: list[ParserToken] = []

    def parse_rule(self) -> Any:
        """Consume the tokens of `self.rule` and return what `AstBuilder` builds for it, or raise `SpecError`."""
        state = load_grammar().parse_interactive("", start=self.rule)
        while True:
            accepted_types = state.choices()
            token, end = self._read_next_token(accepted_types)
            try:
                result = state.feed_token(token)  # type: ignore[arg-type]
            except UnexpectedToken:
                is_statement = self.rule == "statement"
                raise build_syntax_error(token, self.tokens, self.open_brackets, accepted_types, is_statement) from None
            if token.type == "$END":
                return result
            self.position = end
            self._record_token(token)

    def _read_next_token(self, accepted_types: Container[str]) -> tuple[ParserToken, int]:
        """Return the token after `self.position` and its end offset, without advancing.

        A word is a keyword only if its terminal is in `accepted_types`, the terminals that the grammar accepts next.
        """
        source = self.source
        is_single_line = self.rule == "statement" and not self.open_brackets
        for match in _TOKEN_PATTERN.finditer(source.text, self.position):
            token_type = str(match.lastgroup)
            if token_type != "NEWLINE" or (is_single_line and "LBRACE" not in accepted_types):
                break
        text = match[token_type]
        start, end = match.span(token_type)
        if not text or (is_single_line and self._is_statement_end(text)):
            return ParserToken("$END", "", source.get_span(self.position, self.position)), self.position
        span = source.get_span(start, end)
        terminal = get_terminal_names().get(text.lower(), "")
        if terminal in accepted_types and text != "[":
            return ParserToken(terminal, text.lower(), span), end
        if "LITERALS" in accepted_types and (literals := self._try_parse_literals(text, start)):
            node, end = literals
            return ParserToken("LITERALS", node, node.span), end
        if token_type == "TEXT" and is_single_line and "\n" in text:
            # The string is unterminated on this line, so the error points to its opening quote.
            return ParserToken("OTHER", text[0], source.get_span(start, start + 1)), end
        return _build_token(token_type, terminal, text, span), end

    def _is_statement_end(self, token_text: str) -> bool:
        """Return whether the current statement ends before `token_text`: at a newline, `;` or `}`, or after a brace."""
        return bool(self.tokens) and (token_text[0] in "\n;}" or self.tokens[-1].type in ("LBRACE", "RBRACE"))

    def _try_parse_literals(self, token_text: str, start: int) -> tuple[ExpressionNode, int] | None:
        """Return the list or call of literals that begins with `token_text` at `start`, and its end offset, or None."""
        if token_text != "[":
            return literal_parser.try_parse_literal_call(self.source, start)
        # A nested list that has already failed is not tried again at each of its opening brackets.
        if [token.type for token in self.tokens[-2:]] == ["LSQB", "LSQB"]:
            return None
        as_data = self.as_data or (self.rule == "statement" and self.tokens[0].type == "DATA")
        return literal_parser.try_parse_literal_list(self.source, start, as_data=as_data and not self.open_brackets)

    def _record_token(self, token: ParserToken) -> None:
        """Append `token` to `self.tokens`, update `self.open_brackets`, and enforce the depth and token limits."""
        self.tokens.append(token)
        if token.type in ("LPAR", "LSQB"):
            self.open_brackets.append(token)
        elif token.type in ("RPAR", "RSQB"):
            self.open_brackets.pop()
        if len(self.open_brackets) > MAX_NESTING_DEPTH:
            raise build_nesting_limit_error(token.span)
        if len(self.tokens) > MAX_TOKENS:
            cause = (
                f"this expression has more than {MAX_TOKENS:,} tokens (names, numbers and signs), which is the limit"
            )
            raise LimitExceededError(cause, self.tokens[0].span, "Split it into parts under `define`.")


def _build_token(token_type: str, terminal: str, text: str, span: Span) -> ParserToken:
    """Build a non-keyword token from `text` at `span`, which matched the group `token_type` of `_TOKEN_PATTERN`.

    `terminal` is the grammar's name for `text`, or empty. It is the type of a punctuation mark.
    """
    match token_type:
        case "NAME":
            return ParserToken(token_type, unquote_name(text), span)
        case "NUMBER":
            return ParserToken(token_type, literal_parser.parse_number_literal(text, span), span)
        case "TEXT":
            return ParserToken(token_type, Text(unquote_literal(text), span=span), span)
    value = "^" if token_type == "POWER" else text
    return ParserToken(terminal or token_type, value, span)
