"""Translate YAML parser errors into spec errors that show the corrected line."""

import re
from itertools import accumulate

import yaml

from bayesspec.errors import SourceDocument, Span, SpecError
from bayesspec.language.limits import MAX_NESTING_DEPTH, build_nesting_limit_error
from bayesspec.language.quoting import BACKTICKED_NAME_REGEX, STRING_LITERAL_REGEX, is_string_literal, quote_yaml_string
from bayesspec.language.source_map import find_line_bounds, truncate_for_message

_MAX_LINE_LENGTH = 500  # Characters of a line that are analyzed, which bounds the cost of the regular expressions.
_LOOKAHEAD_LENGTH = 80  # Characters after a scalar that are searched for the delimiter that ended it.
_MISSING_COLON_MESSAGE = "this line has no colon and space after its name"
_LINE_TOKEN_PATTERN = re.compile(rf"{STRING_LITERAL_REGEX}|{BACKTICKED_NAME_REGEX}|: |\s#|.")
_ENTRY_PATTERN = re.compile(r"(\s*(?:- +)?)(.*?)\s*")
_MISSING_COLON_PATTERN = re.compile(r"(\s*(?:- +)?)([^\s:~=(#][^:~=(#]*?) *(:(?=\S)|~|=(?!=)|<-) *(\S.*?)\s*")


def build_tag_error(span: Span) -> SpecError:
    """Build the error for the YAML tag, such as `!include`, that starts `span`."""
    tag = truncate_for_message(span.text.split()[0])
    fix = "Remove the tag: nothing in a spec is run as code. To negate a condition, write `not`."
    return SpecError(f"`{tag}` is a YAML tag, which a spec cannot have", span, fix)


def check_comma_truncation(span: Span) -> None:
    """Raise `SpecError` if the plain scalar at `span`, inside `[…]` or `{…}`, ended at a comma within parentheses."""
    if span.text.count("(") > span.text.count(")") and _get_following_text(span).lstrip().startswith(","):
        cause = "YAML splits this at the comma, because it is inside `{…}` or `[…]` without quotes"
        fix = _suggest_quoted_line(_get_source_line(span)) or "Put quotes around the whole expression."
        raise SpecError(cause, span, fix)


def diagnose_comment_truncation(error: SpecError, span: Span) -> SpecError:
    """Return a specific error if a ` #` inside quotes or brackets ended the scalar at `span`, and otherwise `error`."""
    line = _get_source_line(span)
    ends_at_hash = re.match(r"[ \t]+#", _get_following_text(span))
    if not ends_at_hash or len(_split_top_level(line, " #")) > 1:
        return error
    return SpecError("YAML reads ` #` as the start of a comment, even here", span, _suggest_quoted_line(line))


def diagnose_missing_colon(span: Span) -> SpecError | None:
    """Return an error if the line of `span` is like `p ~ Beta(1, 1)`, `a = 1` or `p:Beta(1, 1)`, and otherwise None."""
    match = _MISSING_COLON_PATTERN.fullmatch(_get_source_line(span))
    if not match:
        return None
    indent, name, separator, value = match.groups()
    advice = "Put a space after the colon" if separator == ":" else f"In YAML a colon replaces `{separator}`"
    return SpecError(_MISSING_COLON_MESSAGE, span, f"{advice}:\n    {indent}{name}: {value}")


def translate_yaml_error(error: yaml.MarkedYAMLError, document: SourceDocument) -> SpecError:
    """Convert PyYAML's `error` in `document` to a `SpecError` with a specific cause and fix."""
    problem = error.problem or ""
    context = error.context or ""
    problem_span = _convert_mark_to_span(error.problem_mark, document)
    context_span = _convert_mark_to_span(error.context_mark or error.problem_mark, document)
    if "nesting depth" in problem:
        return build_nesting_limit_error(problem_span)
    if problem_span.text == "\t" or "tab character" in problem:
        return SpecError("YAML does not allow a tab here", problem_span, "Indent with spaces, two for each level.")
    if "quoted scalar" in context:
        if "escape" in problem or "hexdecimal" in problem:  # The misspelling is libyaml's.
            fix = "Use single quotes around it, or write `/` or `\\\\` for each backslash."
            return SpecError("in YAML's double quotes a backslash starts an escape", problem_span, fix)
        return SpecError("this quote is never closed", context_span, "Close it with the same character that opens it.")
    if "simple key" in context:
        fix = "Write `name: value`, or indent the line further to continue the one above."
        return diagnose_missing_colon(context_span) or SpecError(_MISSING_COLON_MESSAGE, context_span, fix)
    return _build_structure_error(problem, context, problem_span, context_span)


def _convert_mark_to_span(mark: yaml.Mark | None, document: SourceDocument) -> Span:
    """Return the one-character span of `mark` in `document`, clamped to its content. None gives an empty span."""
    if not mark:
        return Span(document, 0, 0)
    offset = min(mark.index, len(document.text.rstrip()))
    return Span(document, offset, offset + 1)


def _build_structure_error(problem: str, context: str, problem_span: Span, context_span: Span) -> SpecError:
    """Build the error for a misplaced colon, indentation or bracket, or for missing quotes.

    `problem` and `context` are PyYAML's messages. It failed at `problem_span`, in a node that starts at `context_span`.
    """
    line = _get_source_line(problem_span)
    if "mapping values" in problem:
        return _build_unexpected_colon_error(problem_span, line)
    indent_width = len(line) - len(line.lstrip())
    if "block" in context and problem_span.column == indent_width + 1:
        fix = "Line it up with the entries that it belongs with. Either all of them start with `- `, or none."
        return SpecError("this line's indentation or dash does not fit the lines above it", problem_span, fix)
    if "flow" in context and (flow_error := _diagnose_flow_error(problem_span, context_span)):
        return flow_error
    if problem_span.text in ("]", "}") and not _has_balanced_brackets(line):
        fix = "Remove it, or add the opening bracket."
        return SpecError(f"this `{problem_span.text}` closes nothing", problem_span, fix)
    if quoting_fix := _suggest_quoted_line(line):
        return SpecError("YAML cannot read this without quotes", problem_span, quoting_fix)
    fix = "Check the brackets, commas and quotes on this line and the one above. A comment starts with `#`."
    return SpecError(f"YAML cannot read this: {problem}", problem_span, fix)


def _diagnose_flow_error(problem_span: Span, context_span: Span) -> SpecError | None:
    """Return the error at `problem_span` inside the `[…]` or `{…}` that opens at `context_span`.

    Return None unless a value, a comma or the closing bracket is missing. The cause is then usually missing quotes.
    """
    if problem_span.text == ",":
        fix = "Remove the comma. Missing data is `NA`."
        return SpecError("a value is missing before this comma", problem_span, fix)
    if problem_span.text == '"':
        fix = 'A quote inside double quotes is written `\\"`.'
        return SpecError("a comma is missing before this", problem_span, fix)
    opening_bracket = context_span.text
    if opening_bracket not in ("[", "{") or problem_span.text == "[":
        return None
    if context_span.line == problem_span.line and _has_balanced_brackets(_get_source_line(problem_span)):
        return None
    closing_bracket = "]" if opening_bracket == "[" else "}"
    return SpecError(f"this `{opening_bracket}` is never closed", context_span, f"Add the missing `{closing_bracket}`.")


def _build_unexpected_colon_error(colon_span: Span, line: str) -> SpecError:
    """Build the error for a colon at `colon_span`, in the source `line`, where YAML allows no new mapping entry."""
    line_prefix = line[: colon_span.column - 1]
    if ": " in line_prefix:
        if re.search(r"\w\((?:[^\"'()]*[ ,])?\w+$", line_prefix):
            fix = "For example: `Normal(0, sd=1)`."
            return SpecError("an argument is named with `=`, not a colon", colon_span, fix)
        return SpecError("YAML reads this colon as the start of another entry", colon_span, _suggest_quoted_line(line))
    previous_line = _find_previous_line(colon_span)
    if ": " not in previous_line.text and not previous_line.text.startswith("#"):
        fix = "End a section's name with a colon."
        return diagnose_missing_colon(previous_line) or SpecError(_MISSING_COLON_MESSAGE, previous_line, fix)
    fix = "Line it up with the entries that it belongs with, and check that the line above has its colon."
    return SpecError("YAML reads this line as part of the value above it", colon_span, fix)


def _find_previous_line(span: Span) -> Span:
    """Return the span of the last non-blank line above `span`, without its indentation."""
    text = span.document.text
    line_start, _ = find_line_bounds(text, span.start)
    start, end = find_line_bounds(text, len(text[:line_start].rstrip()))
    content = text[start:end].lstrip()
    return Span(span.document, end - len(content), end)


def _get_following_text(span: Span) -> str:
    """Return up to `_LOOKAHEAD_LENGTH` characters after `span`."""
    return span.document.text[span.end : span.end + _LOOKAHEAD_LENGTH]


def _get_source_line(span: Span) -> str:
    """Return the line on which `span` starts, truncated to `_MAX_LINE_LENGTH` and without trailing whitespace."""
    start, end = find_line_bounds(span.document.text, span.start)
    return span.document.text[start : min(end, start + _MAX_LINE_LENGTH)].rstrip()


def _has_balanced_brackets(text: str) -> bool:
    """Return whether every unquoted square and curly bracket in `text` is closed, and none before it is opened."""
    depth_changes = ((token in "[{") - (token in "]}") for token in _LINE_TOKEN_PATTERN.findall(text))
    depths = list(accumulate(depth_changes, initial=0))
    return min(depths) == depths[-1] == 0


def _split_top_level(text: str, separator: str) -> list[str]:
    """Split `text` at each `separator` that is outside all brackets and quotes."""
    parts = [""]
    depth = 0
    for token in _LINE_TOKEN_PATTERN.findall(text):
        depth += (token in "([{") - (token in ")]}")
        if token == separator and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return parts


def _suggest_quoted_line(line: str) -> str | None:
    """Return a fix that shows `line` with its values quoted, or None if it needs no quotes or is too large."""
    match = _ENTRY_PATTERN.fullmatch(_split_top_level(line, " #")[0])
    if not match or len(line) >= _MAX_LINE_LENGTH - 1 or line.count("[") + line.count("{") > MAX_NESTING_DEPTH:
        return None
    indent, content = match.groups()
    comma = "," if content.endswith(",") else ""
    quoted_content = _quote_entry(content.removesuffix(","), in_flow=bool(comma)) + comma
    if quoted_content.count("'") > content.count("'"):
        return f"Put it in quotes:\n    {indent}{quoted_content}"
    return None


def _quote_entry(entry: str, *, in_flow: bool) -> str:
    """Quote the value of `entry`, a `key: value` or a bare value, where YAML requires it; the key too if `in_flow`."""
    key, *value_parts = _split_top_level(entry.strip(), ": ")
    if not value_parts:
        return _quote_value(key)
    value = ": ".join(value_parts).strip()
    return f"{_quote_value(key) if in_flow else key}: {_quote_value(value)}"


def _quote_value(value: str) -> str:
    """Quote `value` if YAML would misread it. In a `[…]` or `{…}` collection, quote the entries instead."""
    content = value[1:-1]
    if value[:1] + value[-1:] in ("[]", "{}") and _has_balanced_brackets(content):
        entries = (_quote_entry(entry, in_flow=True) for entry in _split_top_level(content, ","))
        return value[0] + ", ".join(entries) + value[-1]
    needs_quotes = re.search(r"""[,\[\]{}]|: |:$| #|^["'*&!|>%@]|^- """, value) and not is_string_literal(value)
    return quote_yaml_string(value) if needs_quotes else value
