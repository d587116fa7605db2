"""Build the error, with a suggested fix, for a token that the grammar rejected."""

import re
from collections.abc import Container, Sequence

from bayesspec.errors import SourceDocument, Span, SpecError, suggest_closest_name
from bayesspec.language.ast_builder import ParserToken
from bayesspec.language.source_map import find_line_bounds, join_spans, truncate_for_message
from bayesspec.language.statements import KEYWORD_BY_SECTION

_ASSIGNMENT_LOOKAHEAD_LENGTH = 200  # Characters searched for `~` or `=` after a name: enough for a long index.
_CLOSING_BRACKETS = {"(": ")", "[": "]"}
_OPERAND_END_TOKEN_TYPES = ("NAME", "NUMBER", "TEXT", "LITERALS", "RPAR", "RSQB")
_STATEMENT_EXAMPLES = {
    "title": 'title "Is the coin fair?"',
    "data": 'data "visits.csv"` or `data y = [1, 0, 1]',
    "by": "by country, device",
    "define": "define odds = p / (1 - p)",
    "prior": "prior p ~ Beta(1, 1)",
    "likelihood": "likelihood y ~ Bernoulli(p)",
    "model": "model fair { define p = 0.5 }",
    "weight": "weight 2",
    "query": "query likely = P(p > 0.5)",
    "sink": 'sink html("report.html")',
    "set": "set seed = 1",
}
# Fixes for syntax from other languages and word processors, keyed by a regex for the start of the rejected text.
_FOREIGN_SYNTAX_FIXES = {
    r"[“”„‘’«»]": 'Use straight quotes, as in "text". Word processors put in the curly ones.',
    r"&": "Write `and`.",
    r"\|\|": "Write `or`.",
    r"\|": "For either condition write `or`. For a conditional probability write `P(event, given=condition)`.",
    r"!": "Write `not` to negate a condition, and `!=` for unequal.",
    r"<-": "Give a value with `=`. To compare with a negative number, write `< -`.",
    r"≤|=<": "Write `<=`.",
    r"≥|=>": "Write `>=`.",
    r"≠": "Write `!=`.",
    r"[×·⋅]": "Multiply with `*`.",
    r"÷": "Divide with `/`.",
    r"[−–—]": "Use the keyboard's minus sign, `-`.",
    r"∞": "Write `inf`.",
    r"\$": "Leave out a currency sign. A table's column is `table.column`.",
    r"//|/\*": "A comment starts with `#`.",
    r"\?|else\b": "Choose between two values with `where(condition, a, b)`.",
    r"in\b": 'Compare with each value: `x == "a" or x == "b"`.',
}
# The cause and the fix, keyed by the start of the line.
_FOREIGN_LINE_MESSAGES = {
    "```": ("this Markdown fence is no part of a spec", "Remove it, and the one that closes it."),
    "//": ("a comment starts with `#`, not `//`", "Write `#`, or remove the line."),
    "\x1b": ("this line starts with a terminal's colour code", "Copy the spec as plain text."),
}


def diagnose_foreign_line(document: SourceDocument) -> SpecError | None:
    """Return an error for the first line of `document` that starts with a Markdown fence, `//` or an ANSI escape.

    Such a pasted line is the likely cause of any other syntax error. Return None if there is none.
    """
    match = re.search(rf"(?m)^[ \t]*+({'|'.join(_FOREIGN_LINE_MESSAGES)})", document.text)
    if not match:
        return None
    cause, fix = _FOREIGN_LINE_MESSAGES[match[1]]
    return SpecError(cause, Span(document, *match.span(1)), fix)


def build_syntax_error(
    token: ParserToken,
    previous_tokens: Sequence[ParserToken],
    open_brackets: Sequence[ParserToken],
    accepted_types: Container[str],
    is_statement: bool,
) -> SpecError:
    """Build the error for a token that the grammar rejected.

    Parameters
    ----------
    token
        The rejected token.
    previous_tokens
        The tokens of the current statement or expression that were accepted.
    open_brackets
        The unclosed brackets among them, outermost first.
    accepted_types
        The terminals that the grammar would have accepted.
    is_statement
        True for a .bayes statement, and false for a standalone expression such as a YAML value.
    """
    if error := _diagnose_unclosed_delimiter(token, previous_tokens, open_brackets):
        return error
    if is_statement and not previous_tokens:
        return _build_unknown_statement_error(token)
    keyword = previous_tokens[0].value if is_statement else None
    usage = f"The form is `{_STATEMENT_EXAMPLES[keyword]}`." if keyword in _STATEMENT_EXAMPLES else None
    if token.type == "$END":
        return _build_incomplete_input_error(token, previous_tokens, usage)
    quoted_token = f"`{truncate_for_message(token.span.text)}`"
    if "TILDE" in accepted_types and not open_brackets and keyword in ("prior", "likelihood"):
        return SpecError(f"expected `~` here, not {quoted_token}", token.span, usage)
    if is_statement and _is_statement_header(previous_tokens):
        fix = None if keyword == "data" and token.value != "=" else _suggest_foreign_syntax_fix(token)
    else:
        fix = _suggest_foreign_syntax_fix(token)
        fix = fix or _suggest_misplaced_token_fix(token, previous_tokens, open_brackets, is_statement)
    return SpecError(f"unexpected {quoted_token}", token.span, fix or usage)


def _is_statement_header(tokens: Sequence[ParserToken]) -> bool:
    """Return whether `tokens`, the start of a statement, are only its keyword and at most one name."""
    return len(tokens) == 1 or (len(tokens) == 2 and tokens[1].type == "NAME")


def _build_incomplete_input_error(
    end_token: ParserToken, previous_tokens: Sequence[ParserToken], usage: str | None
) -> SpecError:
    """Build the error for incomplete input, at `end_token` after `previous_tokens`. `usage` is the fix, if set."""
    cause = "a value is missing"
    if previous_tokens:
        cause = f"something is missing after `{truncate_for_message(previous_tokens[-1].span.text)}`"
    return SpecError(cause, end_token.span, usage or "Complete the expression.")


def _diagnose_unclosed_delimiter(
    token: ParserToken, previous_tokens: Sequence[ParserToken], open_brackets: Sequence[ParserToken]
) -> SpecError | None:
    """Return an error if `token` was rejected because of an unclosed quote or bracket, and otherwise None.

    `open_brackets` are the unclosed brackets among `previous_tokens`.
    """
    if opening_quote := _find_unclosed_quote(token, previous_tokens):
        subject = "this name in backticks is empty or" if opening_quote.value == "`" else "this quote is"
        return SpecError(
            f"{subject} never closed", opening_quote.span, "Close it with the same character that opens it."
        )
    if not open_brackets:
        return None
    bracket = open_brackets[-1]
    closing_bracket = _CLOSING_BRACKETS[bracket.value]
    follows_keyword = len(previous_tokens) > 1 and _is_keyword_parsed_as_name(previous_tokens[-1])
    if token.type in ("$END", "RBRACE") or _starts_new_statement(token) or follows_keyword:
        fix = f"Add the missing `{closing_bracket}`."
        return SpecError(f"this `{bracket.value}` is never closed", bracket.span, fix)
    if token.type in ("RPAR", "RSQB") and token.value != closing_bracket:
        cause = f"`{token.value}` does not match the `{bracket.value}` at column {bracket.span.column}"
        return SpecError(cause, token.span, f"Close that one first, with `{closing_bracket}`.")
    return None


def _find_unclosed_quote(token: ParserToken, previous_tokens: Sequence[ParserToken]) -> ParserToken | None:
    """Return the first multi-line string in `previous_tokens`, else `token` if it is a lone quote, else None."""
    for previous_token in previous_tokens:
        if previous_token.type == "TEXT" and "\n" in previous_token.span.text:
            return previous_token
    return token if token.type == "OTHER" and token.value in ('"', "'", "`") else None


def _starts_new_statement(token: ParserToken) -> bool:
    """Return whether `token` is a statement keyword or `}`, and is the first token on its line."""
    text = token.span.document.text
    line_start, _ = find_line_bounds(text, token.span.start)
    is_first_on_line = not text[line_start : token.span.start].strip()
    return is_first_on_line and token.span.text in (*_STATEMENT_EXAMPLES, "}")


def _is_keyword_parsed_as_name(token: ParserToken) -> bool:
    """Return whether `token` is a statement keyword in column 1 that was read as a name, as after an open bracket."""
    return token.type == "NAME" and token.value in _STATEMENT_EXAMPLES and token.span.column == 1


def _build_unknown_statement_error(token: ParserToken) -> SpecError:
    """Build the error for a .bayes statement whose first `token` is not a keyword."""
    word = truncate_for_message(token.span.text)
    following_text = token.span.document.text[token.span.end : token.span.end + _ASSIGNMENT_LOOKAHEAD_LENGTH]
    if token.type != "NAME":
        fix = _suggest_foreign_syntax_fix(token)
        fix = fix or "To continue the line above, put brackets around the whole expression."
    elif re.match(r"(\[.*?\])? *(~|=|<-)", following_text):
        fix = "Begin the line with `prior` or `likelihood` (for `~`), or with `data`, `define` or `query` (for `=`)."
    else:
        fix = suggest_closest_name(KEYWORD_BY_SECTION.get(word, word), _STATEMENT_EXAMPLES, "keywords") or ""
    return SpecError(f"a statement cannot begin with `{word}`", token.span, fix)


def _suggest_foreign_syntax_fix(token: ParserToken) -> str | None:
    """Return the fix if `token` is syntax of another language or a typographic character, and otherwise None."""
    text = token.span.document.text
    start = token.span.start
    # The grammar accepts the first `/` of `//` as a division, and rejects only the second.
    offsets = (start, start - 1) if token.value == "/" else (start,)
    for regex, fix in _FOREIGN_SYNTAX_FIXES.items():
        if any(re.compile(regex).match(text, offset) for offset in offsets):
            return fix
    return None


def _suggest_misplaced_token_fix(
    token: ParserToken, previous_tokens: Sequence[ParserToken], open_brackets: Sequence[ParserToken], is_statement: bool
) -> str | None:
    """Return the fix for a `token` that is invalid after `previous_tokens`, or None if no specific fix applies.

    `open_brackets` are the unclosed brackets, and `is_statement` is true in a .bayes statement.
    """
    if token.value in ("~", "=") and not previous_tokens:
        return f"Leave out the `{token.value}`: in YAML the colon replaces it, as in `p: Beta(1, 1)`."
    if not previous_tokens or previous_tokens[-1].type not in _OPERAND_END_TOKEN_TYPES:
        return "A number, a name or a bracket should come here."
    if token.type in ("NAME", "IF") and token.value == "if":
        return "`if` only ends a likelihood line. Choose between two values with `where(condition, a, b)`."
    is_keyword = token.type in ("NAME", "LITERALS") and token.span.text in _STATEMENT_EXAMPLES
    if is_keyword and is_statement and not open_brackets:
        return "Start each statement on a new line, or put `;` between them."
    if token.type in ("NAME", "NUMBER", "TEXT", "LPAR"):
        return _suggest_missing_operator_fix(token, previous_tokens[-1], is_in_brackets=bool(open_brackets))
    return _suggest_punctuation_fix(token, previous_tokens[-1], open_brackets)


def _suggest_punctuation_fix(
    token: ParserToken, previous_token: ParserToken, open_brackets: Sequence[ParserToken]
) -> str | None:
    """Return the fix for a punctuation `token` after the operand `previous_token`, inside `open_brackets`, or None."""
    match token.type, token.value:
        case "OTHER", "%" if previous_token.type == "NUMBER":
            return f"Write a percentage as a fraction: {previous_token.value.value / 100:.12g}."
        case "OTHER", ":" if open_brackets and open_brackets[-1].value == "(":
            return "Name an argument with `=`, as in `Normal(0, sd=1)`."
        case "EQUAL", _:
            return "To compare two values, write `==`."
        case "COMMA", _ if previous_token.type == "NUMBER":
            return "Write a number with a decimal point and no separators, as 1234.5, and a list in brackets: [1, 2]."
        case "COMMA", _:
            return "Write a list in brackets, as in `[a, b]`."
        case "RPAR" | "RSQB", _:
            return "Nothing is open here: remove it, or add the opening bracket."
        case "DOT", _:
            return 'A dot only joins two names, as in `table.column`. A path needs quotes: "results.csv".'
    return None


def _suggest_missing_operator_fix(token: ParserToken, previous_token: ParserToken, is_in_brackets: bool) -> str:
    """Return the fix for an operand `token` that directly follows the operand `previous_token`.

    If `is_in_brackets`, the missing separator may be a comma.
    """
    previous_text = truncate_for_message(previous_token.span.text)
    is_adjacent = previous_token.span.end == token.span.start
    match token.type, previous_token.type:
        case "NAME", "NUMBER" if is_adjacent and token.value.startswith("_"):
            return "Write the number without separators."
        case "NAME", "NAME":
            words = truncate_for_message(join_spans(previous_token.span, token.span).text)
            return f'Add an operator or a comma. A name with spaces takes backticks, `{words}`, and a text "{words}".'
        case "NAME" | "LPAR", _ if is_adjacent:
            return f"To multiply, write `{previous_text} * {truncate_for_message(token.span.text)}`."
        case "NUMBER", "NAME" if not is_in_brackets:
            return f"Put an operator after `{previous_text}`, or its arguments in brackets, as in `Beta(1, 1)`."
    return f"Put {'a comma or ' if is_in_brackets else ''}an operator after `{previous_text}`."
