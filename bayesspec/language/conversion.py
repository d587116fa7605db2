"""Convert a spec between the YAML and .bayes formats, preserving its comments."""

import re
from bisect import bisect_right
from collections.abc import Iterator

from bayesspec.errors import SourceDocument
from bayesspec.language.loader import detect_spec_format, parse_statements
from bayesspec.language.quoting import BACKTICKED_NAME_REGEX, COMMENT_REGEX, STRING_LITERAL_REGEX
from bayesspec.language.source_map import find_line_bounds
from bayesspec.language.spec_writer import format_bayes_statements, format_yaml_statements
from bayesspec.language.statements import SpecStatement

_COMMENT_PATTERN = re.compile(COMMENT_REGEX)
_QUOTED_OR_COMMENT_PATTERN = re.compile(rf"{STRING_LITERAL_REGEX}|{BACKTICKED_NAME_REGEX}|{COMMENT_REGEX}")


def convert_spec_format(document: SourceDocument) -> str:
    """Return the spec in `document` as YAML if it is in the .bayes format, and in the .bayes format otherwise.

    Each comment stays with the statement that it precedes, follows on the same line, or is inside.
    Raises `SpecError` if `document` does not parse.
    """
    spec_format = detect_spec_format(document)
    _, statements = parse_statements(document, spec_format)
    if spec_format == "bayes":
        trailing_comments = _assign_comments(statements, _find_bayes_comments(document.text), document.text)
        return format_yaml_statements(statements) + trailing_comments
    trailing_comments = _assign_comments(statements, _find_yaml_comments(document), document.text)
    return format_bayes_statements(statements) + trailing_comments


def _assign_comments(statements: list[SpecStatement], comment_matches: Iterator[re.Match[str]], text: str) -> str:
    """Store each of `comment_matches`, from `text`, on the one of `statements` that it belongs to.

    Return the comments below the last statement, one per line.
    """
    located_statements = [(statement.full_span, statement) for statement in statements if statement.full_span]
    located_statements.sort(key=lambda entry: entry[0].start)
    start_offsets = [span.start for span, _ in located_statements]
    trailing_comments = ""
    for match in comment_matches:
        comment = "".join(character if character.isprintable() else " " for character in match[0]).rstrip()
        line_start, _ = find_line_bounds(text, match.start())
        next_index = bisect_right(start_offsets, match.start())
        previous_span, previous_statement = located_statements[next_index - 1]
        if next_index and previous_span.end > line_start:
            if previous_statement.inline_comment:
                previous_statement.leading_comments += (previous_statement.inline_comment,)
            previous_statement.inline_comment = comment
        elif next_index < len(located_statements):
            _, next_statement = located_statements[next_index]
            next_statement.leading_comments += (comment,)
        else:
            trailing_comments += comment + "\n"
    return trailing_comments


def _find_bayes_comments(text: str) -> Iterator[re.Match[str]]:
    """Yield a match for each comment in the .bayes source `text`, ignoring `#` inside quotes or backticks."""
    return (match for match in _QUOTED_OR_COMMENT_PATTERN.finditer(text) if match[0].startswith("#"))


def _find_yaml_comments(document: SourceDocument) -> Iterator[re.Match[str]]:
    """Yield a match for each comment in `document`: a `#` outside all scalars, or on a block scalar's first line."""
    from bayesspec.language.yaml_nodes import YamlScalar, compose_yaml

    text = document.text
    scalar_ranges = {(len(text), len(text))}  # The sentinel includes the text after the last scalar.
    pending_nodes = [compose_yaml(document)]
    while pending_nodes:
        node = pending_nodes.pop()
        if isinstance(node, YamlScalar):
            start = find_line_bounds(text, node.span.start)[1] if node.is_block else node.span.start
            scalar_ranges.add((start, node.span.end))
        elif node:
            pending_nodes += node.items
    offset = 0
    for start, end in sorted(scalar_ranges):
        yield from _COMMENT_PATTERN.finditer(text, offset, start)
        offset = end
