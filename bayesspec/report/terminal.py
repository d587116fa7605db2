"""Text layout for a terminal. All widths are in terminal columns, of which an East Asian character takes two."""

import os
import shutil
import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TextIO

from bayesspec.report.sheet import FormattedColumn, align_decimal_points, truncate_middle
from bayesspec.report.sparkline import BLOCK_CHARACTERS

INDENT = "  "
COLUMN_GAP = "  "
ANSI_BOLD = "1"
ANSI_DIM = "2"
ANSI_CYAN = "36"
ANSI_BOLD_YELLOW = "1;33"

_DEFAULT_WIDTH = 80  # The conventional width, for files and pipes.
# Chosen so that tables stay legible in a narrow terminal.
_MIN_TERMINAL_WIDTH = 40
_RESERVED_BODY_WIDTH = 32  # Key columns are truncated to leave this much for the other columns.
_MIN_TRUNCATED_KEY_WIDTH = 6
_MIN_TRUNCATED_TEXT_WIDTH = 24
_ZERO_WIDTH_CATEGORIES = ("Mn", "Me", "Cf")  # Combining marks and format characters.
_ASCII_FALLBACKS = str.maketrans(dict(zip(BLOCK_CHARACTERS + "─═…→", [*" _..::=##-=", "...", "->"], strict=True)))


def compute_display_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    return sum(
        2 if unicodedata.east_asian_width(character) in "WF" else 1
        for character in text
        if unicodedata.category(character) not in _ZERO_WIDTH_CATEGORIES
    )


def _compute_total_width(padded_columns: Sequence[Sequence[str]]) -> int:
    """Return the width of `padded_columns`, each a list of equally wide texts, with a gap for each column."""
    return sum(compute_display_width(column[0]) + len(COLUMN_GAP) for column in padded_columns)


@dataclass(frozen=True)
class Terminal:
    """The width, the encoding and the ANSI support of an output stream, with methods that lay out text for it."""

    width: int = _DEFAULT_WIDTH
    encoding: str = "utf-8"
    supports_ansi: bool = False

    @classmethod
    def from_stream(cls, stream: TextIO) -> Terminal:
        """Detect the properties of `stream`. ANSI styles need a TTY, a capable `TERM`, and no `NO_COLOR`."""
        is_tty = stream.isatty()
        width = max(shutil.get_terminal_size().columns, _MIN_TERMINAL_WIDTH) if is_tty else _DEFAULT_WIDTH
        supports_ansi = is_tty and not os.environ.get("NO_COLOR") and os.environ.get("TERM", "dumb") != "dumb"
        return cls(width, stream.encoding or "utf-8", supports_ansi)

    def replace_unencodable(self, text: str) -> str:
        """Replace the characters of `text` that the encoding lacks with ASCII equivalents or backslash escapes."""
        if BLOCK_CHARACTERS.encode(self.encoding, "ignore").decode(self.encoding) != BLOCK_CHARACTERS:
            text = text.translate(_ASCII_FALLBACKS)
        return text.encode(self.encoding, "backslashreplace").decode(self.encoding)

    def apply_style(self, text: str, ansi_code: str) -> str:
        """Wrap `text` in the style `ansi_code`, unless that is empty or the terminal has no ANSI support."""
        return f"\x1b[{ansi_code}m{text}\x1b[0m" if self.supports_ansi and ansi_code else text

    def join_blocks(self, blocks: Sequence[Sequence[str]]) -> str:
        """Join the non-empty `blocks`, each a list of lines, with blank lines between them, into encodable text."""
        return self.replace_unencodable("\n\n".join("\n".join(block) for block in blocks if block) + "\n")

    def format_title(self, text: str) -> list[str]:
        """Return `text` as wrapped bold lines above a double rule, or no lines if it is empty."""
        lines = self.wrap_text(text, "", "")
        if not lines:
            return []
        rule = "═" * max(map(compute_display_width, lines))
        return [*(self.apply_style(line, ANSI_BOLD) for line in lines), rule]

    def wrap_text(
        self, text: str, initial_indent: str = INDENT, subsequent_indent: str = INDENT, ansi_code: str = ""
    ) -> list[str]:
        """Wrap `text` to the width, with `initial_indent` and `subsequent_indent`, in the style `ansi_code`."""
        # A NUL after each wide character makes textwrap count it twice.
        padded_text = "".join(
            character + "\0" if compute_display_width(character) == 2 else character
            for character in self.replace_unencodable(text)
        )
        lines = textwrap.wrap(
            padded_text,
            self.width,
            initial_indent=initial_indent,
            subsequent_indent=subsequent_indent,
            break_on_hyphens=False,
        )
        return [self.apply_style(line.replace("\0", ""), ansi_code) for line in lines]

    def format_labeled_entries(self, entries: Sequence[tuple[str, str]], indent: str = INDENT) -> list[str]:
        """Return the lines for `entries`, pairs of a label and a text, after `indent` and with the texts aligned."""
        label_width = max((len(indent + label + COLUMN_GAP) for label, _ in entries), default=0)
        subsequent_indent = " " * label_width + INDENT
        lines = []
        for label, text in entries:
            lines += self.wrap_text(text, (indent + label).ljust(label_width), subsequent_indent)
        return lines

    def compute_remaining_width(self, keys: Sequence[FormattedColumn], columns: Sequence[FormattedColumn]) -> int:
        """Return the width that a table of `keys` and `columns` leaves unused, which is negative if it does not fit."""
        padded_columns = [self._format_column(column, self.width) for column in columns]
        return self.width - _compute_total_width([*self._format_key_columns(keys), *padded_columns])

    def format_table(
        self, keys: Sequence[FormattedColumn], columns: Sequence[FormattedColumn], indent: str = INDENT
    ) -> list[str]:
        """Return the lines of an aligned table of `keys` and `columns`, each after `indent`.

        Columns that do not fit continue in a further block below, which repeats the keys.
        """
        padded_keys = self._format_key_columns(keys)
        available_width = self.width - len(indent) - _compute_total_width(padded_keys)
        blocks: list[list[list[str]]] = []
        for column in columns:
            padded_column = self._format_column(column, max(available_width, _MIN_TRUNCATED_TEXT_WIDTH))
            column_width = compute_display_width(padded_column[0])
            if not blocks or _compute_total_width(blocks[-1]) + column_width > available_width:
                blocks.append([])
            blocks[-1].append(padded_column)
        lines = []
        for block in blocks:
            rows = zip(*padded_keys, *block, strict=True)
            header, *body = ((indent + COLUMN_GAP.join(row)).rstrip() for row in rows)
            lines += ["", self.apply_style(header, ANSI_DIM), *body]
        return lines[1:]

    def _format_key_columns(self, keys: Sequence[FormattedColumn]) -> list[list[str]]:
        """Pad the columns `keys`, each truncated to an equal part of the width that is available to keys."""
        if not keys:
            return []
        max_width = (self.width - _RESERVED_BODY_WIDTH) // len(keys) - len(COLUMN_GAP)
        return [self._format_column(key, max(max_width, _MIN_TRUNCATED_KEY_WIDTH)) for key in keys]

    def _format_column(self, column: FormattedColumn, max_width: int) -> list[str]:
        """Return the heading and the cells of `column`, padded to one width.

        Numbers are aligned right, at the decimal point. Other text is aligned left and truncated to `max_width`.
        """
        if column.role == "figure":
            cells = align_decimal_points(column.cells)
        else:
            cells = [self.truncate_to_width(cell, max_width) for cell in column.cells]
        texts = [self.truncate_to_width(column.name, max_width), *cells]
        width = max(map(compute_display_width, texts))
        if column.role == "figure":
            return [" " * (width - compute_display_width(text)) + text for text in texts]
        return [text + " " * (width - compute_display_width(text)) for text in texts]

    def truncate_to_width(self, text: str, max_width: int) -> str:
        """Return `text` in encodable characters, shortened in the middle until it fits `max_width`."""
        length = min(len(text), max_width)
        while True:
            truncated = self.replace_unencodable(truncate_middle(text, length))
            if compute_display_width(truncated) <= max_width or length <= 1:
                return truncated
            length -= 1


PLAIN_TERMINAL = Terminal()
