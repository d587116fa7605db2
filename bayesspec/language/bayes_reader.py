"""Read the statements of a spec in the .bayes format."""

import re
from collections.abc import Iterator

from bayesspec.errors import SourceDocument, SpecError
from bayesspec.language.parser import RuleParser
from bayesspec.language.quoting import COMMENT_REGEX
from bayesspec.language.source_map import MappedText, find_line_bounds
from bayesspec.language.statements import MODEL_KEYWORDS, SECTION_BY_KEYWORD, ParseErrorCollector, SpecStatement

_STATEMENT_SEPARATOR_PATTERN = re.compile(rf"(?:[\s;\ufeff]++|{COMMENT_REGEX})*+")
_KEYWORD_REGEX = rf"(?:{'|'.join([*SECTION_BY_KEYWORD, 'weight'])})"
_ERROR_RECOVERY_PATTERN = re.compile(
    rf"^(?:[a-z]|[ \t]*+(?:{_KEYWORD_REGEX}[ \t]++[^\s=]|\}}))", re.MULTILINE | re.IGNORECASE
)
_FIRST_STATEMENT_PATTERN = re.compile(
    rf"{_STATEMENT_SEPARATOR_PATTERN.pattern}{_KEYWORD_REGEX}[ \t]++[^\s:]", re.IGNORECASE
)


def is_bayes_syntax(text: str) -> bool:
    """Return whether `text` starts like a .bayes statement: a keyword that is followed by a space and no colon."""
    return bool(_FIRST_STATEMENT_PATTERN.match(text))


def read_bayes_statements(document: SourceDocument, error_collector: ParseErrorCollector) -> Iterator[SpecStatement]:
    """Yield the statements of `document` with their `model_name` set, and add syntax errors to `error_collector`."""
    open_model: SpecStatement | None = None
    for statement in _iterate_statements(MappedText.from_document(document), error_collector):
        keyword = statement.keyword
        # Error recovery may have skipped a brace, so placement is checked only until the first error.
        if not error_collector.errors and _is_misplaced(keyword, is_inside_model=open_model is not None):
            error_collector.add_error(_build_misplaced_statement_error(statement, open_model))
        if keyword not in MODEL_KEYWORDS:
            open_model = None
        statement.model_name = open_model.node.value if open_model else None
        if keyword == "model":
            open_model = statement
        if keyword != "}":
            yield statement
    if open_model and not error_collector.errors:
        error = SpecError("this model's `{` is never closed", open_model.full_span, "Add the missing `}`.")
        error_collector.add_error(error)


def _is_misplaced(keyword: str, is_inside_model: bool) -> bool:
    """Return whether `keyword` is invalid inside a model block if `is_inside_model`, or else at the top level."""
    if is_inside_model:
        return keyword not in (*MODEL_KEYWORDS, "}")
    return keyword in ("weight", "}")


def _build_misplaced_statement_error(statement: SpecStatement, open_model: SpecStatement | None) -> SpecError:
    """Build the error for a `statement` that is invalid inside `open_model`, or at the top level if that is None."""
    if open_model:
        cause = f"`{statement.keyword}` is not allowed inside the model `{open_model.node.value}`"
        fix = f"A model holds {', '.join(MODEL_KEYWORDS)}. Close it with `}}` before this line."
        return SpecError(cause, statement.full_span, fix)
    fix = "A model is written `model name { … }`."
    return SpecError(f"`{statement.keyword}` is outside any model", statement.full_span, fix)


def _iterate_statements(source: MappedText, error_collector: ParseErrorCollector) -> Iterator[SpecStatement]:
    """Yield the statements of `source` with their `full_span` set, closing braces included.

    A syntax error is added to `error_collector`, and parsing resumes at the next line that starts like a statement.
    """
    text = source.text
    start = _skip_separators(text, 0)
    while start < len(text):
        parser = RuleParser(source, "statement", start)
        try:
            statements = parser.parse_rule()
        except SpecError as error:
            error_collector.add_error(error)
            if parser.tokens and parser.tokens[0].type == "MODEL":
                # Without the model's name, its statements would be reported as duplicates of others.
                return
            error_offset = max(start, error.span.start) if error.span else start
            _, line_end = find_line_bounds(text, error_offset)
            recovery_match = _ERROR_RECOVERY_PATTERN.search(text, line_end)
            end = recovery_match.start() if recovery_match else len(text)
        else:
            end = parser.position
            for statement in statements:
                statement.full_span = source.get_span(start, end)
                yield statement
        start = _skip_separators(text, end)


def _skip_separators(text: str, offset: int) -> int:
    """Return the first offset in `text`, from `offset` on, that is past all whitespace, semicolons and comments."""
    match = _STATEMENT_SEPARATOR_PATTERN.match(text, offset)
    return match.end() if match else offset
