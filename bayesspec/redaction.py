"""Find and mask database passwords in the text of messages."""

import re
from collections.abc import Iterator

PASSWORD_MASK = "***"  # Of fixed length, so that it does not give the length of the password.
# `://user:`, where pathlib may have collapsed the slashes, and a mistyped PostgreSQL URL may have none.
_URL_USER = r"(?:(?<=\w\w):/{1,2}|\bpostgres(?:ql)?(?:\+\w++)?:)[^\s:/\[]*+:"
_URL_PORT_OR_PASSWORD = _URL_USER + r"""(?!\d++(?![\w%]))([^\s/"'`]++)"""
_PASSWORD_PARAMETER = (
    r"""(?i)[?&](?:ssl)?password=([^&"`]++)"""
    r"""|\b(?:ssl|pg)?password\s*+=(?!=)\s*+(?:'((?:\\.|[^'])*+)|"((?:\\.|[^"])*+)|(\S*[^\s"'`),]))"""
)


def _iterate_password_matches(line: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end index of each password in `line`, in linear time. The ranges may overlap."""
    # The substring tests are far faster than the patterns, which matters on a line of inline data.
    if "password" in line.lower():
        for match in re.finditer(_PASSWORD_PARAMETER, line):
            yield match.span(match.lastindex or 0)
    if ":/" not in line and "postgres" not in line:
        return
    # A password may hold any character unescaped, so it extends to the last `@` of the line.
    last_at_index = line.rfind("@")
    if user := re.search(_URL_USER, line[: last_at_index + 1]):
        yield user.end(), last_at_index
    # A truncated URL has no `@`. Whatever follows the colon is then a password, unless it is a port number.
    for match in re.compile(_URL_PORT_OR_PASSWORD).finditer(line, last_at_index + 1):
        yield match.span(1)


def find_password_ranges(line: str) -> list[tuple[int, int]]:
    """Return the index ranges of the passwords in `line`, sorted, disjoint and not empty."""
    merged: list[tuple[int, int]] = []
    for start, end in sorted(_iterate_password_matches(line)):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        elif start < end:
            merged.append((start, end))
    return merged


def _redact_line(line: str) -> str:
    """Replace each password in `line` with the mask."""
    pieces = []
    previous_end = 0
    for start, end in find_password_ranges(line):
        pieces.append(line[previous_end:start])
        previous_end = end
    return PASSWORD_MASK.join([*pieces, line[previous_end:]])


def redact_credentials(text: str) -> str:
    """Replace each password in `text` with `***`: in a URL's user information or query, or a libpq string."""
    return "\n".join(map(_redact_line, text.split("\n")))


def map_to_redacted_range(line: str, start: int, end: int) -> tuple[int, int]:
    """Map the range `start` to `end` of `line` to the redacted line. Part of a password maps to its whole mask."""
    for password_start, password_end in reversed(find_password_ranges(line)):
        length_change = len(PASSWORD_MASK) - (password_end - password_start)
        start = start + length_change if start >= password_end else min(start, password_start)
        if end > password_start:
            end = max(end, password_end) + length_change
    return start, end
