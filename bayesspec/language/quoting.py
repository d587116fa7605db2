"""The lexical syntax of numbers, names and strings, with functions that quote and unquote them."""

import re

NUMBER_REGEX = r"(?:[0-9]++(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][+-]?[0-9]++)?"
# \w leaves out combining marks, which accents and the scripts of South Asia need.
IDENTIFIER_REGEX = r"[^\W\d][\w\u0300-\u036f\u0900-\u0eff]*+"
BACKTICKED_NAME_REGEX = r"`(?:[^`\\\n]|\\.)++`"
NAME_REGEX = rf"(?:{IDENTIFIER_REGEX}|{BACKTICKED_NAME_REGEX})"
STRING_LITERAL_REGEX = r"""(?:"(?:[^"\\]|\\[\s\S])*+"|'(?:[^'\\]|\\[\s\S])*+')"""
COMMENT_REGEX = r"\#[^\n]*+"
WHITESPACE_AND_COMMENTS_REGEX = rf"\s*+(?:{COMMENT_REGEX}\s*+)*+"
OPERATOR_KEYWORDS = ("and", "or", "not", "if")

is_identifier = re.compile(IDENTIFIER_REGEX).fullmatch
is_string_literal = re.compile(STRING_LITERAL_REGEX).fullmatch
is_signed_number = re.compile(rf"[+-]?{NUMBER_REGEX}").fullmatch

_CONTROL_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t"}
_ESCAPE_BY_CHARACTER = {"\\": "\\\\"} | {character: "\\" + letter for letter, character in _CONTROL_CHARACTERS.items()}
_ESCAPE_PATTERN = re.compile(
    r"""\\(?:([\\"'`nrt])|u((?![dD][89a-fA-F])[0-9a-fA-F]{4})|U((?:000[0-9a-fA-F]|0010)[0-9a-fA-F]{4}))"""
)


def unquote_literal(literal: str) -> str:
    """Remove the enclosing quotes or backticks from `literal`, and decode its escapes.

    A backslash that starts no escape is kept, as in a Windows path.
    """
    content = literal[1:-1]
    return _ESCAPE_PATTERN.sub(_decode_escape, content) if "\\" in content else content


def _decode_escape(match: re.Match[str]) -> str:
    """Return the character that `match`, of `_ESCAPE_PATTERN`, encodes."""
    character, short_code, long_code = match.groups()
    if character:
        return _CONTROL_CHARACTERS.get(character, character)
    return chr(int(short_code or long_code, 16))


def unquote_name(text: str) -> str:
    """Return the name that `text` denotes: unquoted if it is in backticks, and otherwise unchanged."""
    return unquote_literal(text) if text[0] == "`" else text


def format_string_literal(text: str) -> str:
    """Return `text` as a double-quoted literal on one line. YAML decodes its escapes in the same way."""
    return _quote_and_escape(text, '"')


def format_identifier(text: str) -> str:
    """Return the name `text`, in backticks if it is not a plain identifier or is an operator keyword."""
    return text if is_identifier(text) and text.lower() not in OPERATOR_KEYWORDS else _quote_and_escape(text, "`")


def _quote_and_escape(text: str, quote: str) -> str:
    """Enclose `text` in the character `quote`, escaping that character, backslashes and unprintable characters."""
    if not text.isprintable() or "\\" in text:
        text = "".join(map(_escape_character, text))
    return quote + text.replace(quote, "\\" + quote) + quote


def _escape_character(character: str) -> str:
    """Return the escape sequence for `character` if it is a backslash or unprintable, and otherwise `character`."""
    if character in _ESCAPE_BY_CHARACTER or character.isprintable():
        return _ESCAPE_BY_CHARACTER.get(character, character)
    code_point = ord(character)
    return f"\\u{code_point:04x}" if code_point < 0x10000 else f"\\U{code_point:08x}"


def quote_yaml_string(text: str) -> str:
    """Return `text` as a single-quoted YAML scalar."""
    return "'" + text.replace("'", "''") + "'"
