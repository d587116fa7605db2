"""Error classes, and the source locations that their messages point to."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar

from bayesspec.redaction import PASSWORD_MASK, find_password_ranges, map_to_redacted_range, redact_credentials

_EXCERPT_WIDTH = 100  # Characters of a source line that a message shows.
_QUOTED_TEXT_PATTERN = r"""`[^`]*+`|"[^"]*+"|'[^'\s]*+'"""
_MAX_COMPARED_CHOICES = 5000  # Bounds the time of a fuzzy match against a column with many labels.
_MAX_LISTED_CHOICES = 12  # About one line of text.


@dataclass(frozen=True)
class SourceDocument:
    """A text that the user wrote, and the name that messages use for it."""

    name: str
    text: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Span:
    """The characters of `document` from index `start` up to, and not including, index `end`."""

    document: SourceDocument
    start: int
    end: int

    @property
    def text(self) -> str:
        """The source text that the span covers."""
        return self.document.text[self.start : self.end]

    @property
    def line(self) -> int:
        """The line number of the first character, from 1."""
        return self.document.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        """The column number of the first character, from 1."""
        return self.start - self.document.text.rfind("\n", 0, self.start)

    def _get_source_line(self) -> str:
        """Return the line of the document in which the span starts."""
        line_start = self.start - self.column + 1
        return self.document.text[line_start:].partition("\n")[0].rstrip("\r").replace("\t", " ")

    def redact_message(self, message: str) -> str:
        """Mask what `message` quotes of a password that the span overlaps, such as one token of an unquoted URL."""
        line = self._get_source_line()
        span_start = self.column - 1
        span_end = span_start + max(1, self.end - self.start)
        fragments: set[str] = set()
        for start, end in find_password_ranges(line):
            if start < span_end and span_start < end:
                fragments.update(re.findall(r"\w+", line[start:end]))
                fragments.update(re.findall(r"\w+|[^\w\s`\"']", line[max(start, span_start) : min(end, span_end)]))
        if not fragments:
            return message

        def mask_token(token: re.Match[str]) -> str:
            return PASSWORD_MASK if token[0] in fragments else token[0]

        def mask_quotation(quotation: re.Match[str]) -> str:
            return quotation[0] if PASSWORD_MASK in quotation[0] else re.sub(r"\w+|\S", mask_token, quotation[0])

        return re.sub(_QUOTED_TEXT_PATTERN, mask_quotation, message)

    def format_excerpt(self) -> str:
        """Return two lines: the source line, redacted and cut to `_EXCERPT_WIDTH`, and carets under the span."""
        source_line = self._get_source_line()
        span_start = self.column - 1
        start, end = map_to_redacted_range(source_line, span_start, span_start + self.end - self.start)
        line = redact_credentials(source_line)
        excerpt_start = max(0, start - _EXCERPT_WIDTH // 2) if len(line) > _EXCERPT_WIDTH else 0
        excerpt = line[excerpt_start : excerpt_start + _EXCERPT_WIDTH]
        indent = start - excerpt_start
        caret_count = max(1, min(end - start, len(excerpt) - indent))
        return f"    {excerpt}\n    {' ' * indent}{'^' * caret_count}"


class BayesspecError(Exception):
    """A failure that ends a run, with its `cause`, its source location `span` and the likely `fix`.

    No password appears in `cause`, `fix`, `args` or the rendered message.
    """

    exit_code: ClassVar[int]

    def __init__(self, cause: str, span: Span | None = None, fix: str | None = None) -> None:
        """Store `cause`, `span` and `fix`, masking any password."""
        self.span = span
        self.cause = cause
        self.fix = fix
        super().__init__(self.cause)

    @property
    def cause(self) -> str:
        """What went wrong."""
        return self._cause

    @cause.setter
    def cause(self, cause: str) -> None:
        """Store `cause` without its passwords."""
        self._cause = self._redact_message(cause)

    @property
    def fix(self) -> str | None:
        """The likely correction, if one is known."""
        return self._fix

    @fix.setter
    def fix(self, fix: str | None) -> None:
        """Store `fix` without its passwords."""
        self._fix = fix and self._redact_message(fix)

    def _redact_message(self, message: str) -> str:
        """Remove from `message` whole passwords, and fragments of a password under `self.span`."""
        redacted = redact_credentials(str(message))
        return self.span.redact_message(redacted) if self.span else redacted

    def __str__(self) -> str:
        span = self.span
        lines = [f"error: {self.cause}"]
        if span:
            document_name = redact_credentials(span.document.name)
            lines = [f"{document_name}:{span.line}:{span.column}: {lines[0]}", span.format_excerpt()]
        return "\n".join([*lines, self.fix] if self.fix else lines)


class SpecError(BayesspecError):
    """The spec, the data or the call is wrong."""

    exit_code = 2


class NoAnswer(BayesspecError):
    """The question has no trustworthy answer."""

    exit_code = 3


class SpecErrorGroup(SpecError):
    """Several independent `SpecError`s, reported together."""

    def __init__(self, errors: Iterable[SpecError]) -> None:
        """Keep the `errors` with distinct messages. The first supplies the group's cause, span and fix."""
        self.errors = tuple({str(error): error for error in errors}.values())
        super().__init__(self.errors[0].cause, self.errors[0].span, self.errors[0].fix)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.errors))


def suggest_closest_name(name: str, choices: Iterable[str], what: str = "names") -> str | None:
    """Return a fix that proposes the one of `choices` most similar to `name`, or else lists the first few.

    `what` is the plural noun for the choices in that list. The result is None if there are no choices.
    """
    import difflib

    unique_choices = list(dict.fromkeys(choices))
    if not unique_choices:
        return None
    choices_by_casefold = {choice.casefold(): choice for choice in unique_choices[:_MAX_COMPARED_CHOICES]}
    if matches := difflib.get_close_matches(name.casefold(), choices_by_casefold, n=1):
        return f"Did you mean `{choices_by_casefold[matches[0]]}`?"
    omitted_count = len(unique_choices) - _MAX_LISTED_CHOICES
    suffix = f", and {omitted_count:,} more" if omitted_count > 0 else ""
    return f"The {what} are: {', '.join(unique_choices[:_MAX_LISTED_CHOICES])}{suffix}."
