"""Parse the names in YAML keys, where a name may contain any character, with or without backticks."""

import re
from collections.abc import Iterator

from bayesspec.errors import Span, SpecError
from bayesspec.language.ast import Name, Number, Text
from bayesspec.language.literal_parser import parse_data_number
from bayesspec.language.quoting import (
    BACKTICKED_NAME_REGEX,
    NAME_REGEX,
    STRING_LITERAL_REGEX,
    is_signed_number,
    is_string_literal,
    unquote_literal,
    unquote_name,
)
from bayesspec.language.source_map import MappedText

_BACKTICKED_NAME_PATTERN = re.compile(BACKTICKED_NAME_REGEX)
_QUALIFIED_NAME_PATTERN = re.compile(rf"({NAME_REGEX})\.({NAME_REGEX})")
_INDEXED_NAME_PATTERN = re.compile(rf"({BACKTICKED_NAME_REGEX}|[^\[\]`]++) *\[(.*)\]", re.DOTALL)
_LIST_ITEM_PATTERN = re.compile(rf"\s*+((?:{STRING_LITERAL_REGEX}(?=\s*(?:,|\Z))|{BACKTICKED_NAME_REGEX}|[^,])*+)(,)?")


def parse_plain_name(text: str, span: Span) -> str:
    """Return `text` without surrounding whitespace or backticks. Raise `SpecError` at `span` if it is blank."""
    text = text.strip()
    if not text:
        raise SpecError("a name is missing here", span)
    return unquote_literal(text) if _BACKTICKED_NAME_PATTERN.fullmatch(text) else text


def parse_column_name(text: str, span: Span) -> Name:
    """Parse `text`, at `span`, as `column` or `table.column`."""
    if match := _QUALIFIED_NAME_PATTERN.fullmatch(text.strip()):
        table, column = match.groups()
        return Name(unquote_name(column), unquote_name(table), span=span)
    return Name(parse_plain_name(text, span), span=span)


def split_on_commas(source: MappedText, start: int, end: int) -> Iterator[tuple[str, Span]]:
    """Yield the stripped text and span of each comma-separated item of `source` between `start` and `end`.

    Commas inside a quoted label or a backticked name do not separate items.
    """
    for match in _LIST_ITEM_PATTERN.finditer(source.text, start, end):
        item, comma = match.groups()
        item = item.rstrip()
        yield item, source.get_span(match.start(1), match.start(1) + len(item))
        if not comma:
            return


def parse_prior_key(source: MappedText) -> tuple[str, tuple[Name | Text | Number, ...], Span]:
    """Parse `source` as `p`, `p[a, b]` or `p["A"]`, and return the name, the index keys and the name's span."""
    full_span = source.get_span(0, len(source.text))
    if match := _INDEXED_NAME_PATTERN.fullmatch(source.text):
        index = tuple(_parse_prior_index_key(text, span) for text, span in split_on_commas(source, *match.span(2)))
        return parse_plain_name(match[1], full_span), index, source.get_span(*match.span(1))
    if re.search(r"[\[\]~]", source.text) and not _BACKTICKED_NAME_PATTERN.fullmatch(source.text):
        raise SpecError("this is not the name of an unknown", full_span, 'Write `p`, `p[column]` or `p["label"]`.')
    return parse_plain_name(source.text, full_span), (), full_span


def _parse_prior_index_key(text: str, span: Span) -> Name | Text | Number:
    """Parse `text`, at `span`, as one key of a prior's index: a quoted label, a number or a column name."""
    if is_string_literal(text):
        return Text(unquote_literal(text), span=span)
    if text.startswith(('"', "'", "“", "‘")):
        raise SpecError("this label's quotes do not match", span, 'Use straight quotes, as in `p["A"]`.')
    return parse_data_number(text, span) if is_signed_number(text) else parse_column_name(text, span)
