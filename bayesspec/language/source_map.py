"""Map offsets in an extracted text, such as a YAML scalar, to spans in its source document."""

from collections.abc import Sequence
from typing import NamedTuple

from bayesspec.errors import SourceDocument, Span

_MAX_QUOTED_LENGTH = 60  # Characters of source text in an error message: under one terminal line.
_MAX_WHITESPACE_RATIO = 4  # Only this many times the quoted length is scanned, so a huge text costs nothing.


class MappedText(NamedTuple):
    """A `text` taken from `document`. `document_offsets[i]` locates `text[i]`, and one more entry marks the end."""

    document: SourceDocument
    text: str
    document_offsets: Sequence[int]

    @classmethod
    def from_document(cls, document: SourceDocument) -> MappedText:
        """Return the entire text of `document`, with the identity mapping."""
        return cls(document, document.text, range(len(document.text) + 1))

    def get_span(self, start: int, end: int) -> Span:
        """Return the span in the document of the characters of `self.text` from `start` to `end`."""
        return Span(self.document, self.document_offsets[start], self.document_offsets[end])


def join_spans(first: Span, last: Span) -> Span:
    """Return the span from the start of `first` to the end of `last`."""
    return Span(first.document, first.start, last.end)


def find_line_bounds(text: str, offset: int) -> tuple[int, int]:
    """Return the start and end offsets of the line of `text` that contains `offset`, excluding its newline."""
    start = text.rfind("\n", 0, offset) + 1
    end = text.find("\n", offset)
    return start, len(text) if end < 0 else end


def truncate_for_message(text: str, max_length: int = _MAX_QUOTED_LENGTH) -> str:
    """Return `text` on one line of at most `max_length` characters, with unprintable characters escaped."""
    single_line = " ".join(text[: _MAX_WHITESPACE_RATIO * max_length].split())
    escaped = "".join(character if character.isprintable() else f"\\u{ord(character):04x}" for character in single_line)
    return escaped if len(escaped) <= max_length else escaped[: max_length - 3] + "..."
