"""Compose untyped YAML nodes with spans from PyYAML's events, with limits on depth and alias expansion."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import yaml

from bayesspec.errors import SourceDocument, Span, SpecError, suggest_closest_name
from bayesspec.language import yaml_errors
from bayesspec.language.limits import (
    MAX_ALIAS_EXPANSION_CHARACTERS,
    MAX_NESTING_DEPTH,
    LimitExceededError,
    build_nesting_limit_error,
)
from bayesspec.language.source_map import MappedText, truncate_for_message

# These private-use characters replace text that YAML would reject, so that every offset is preserved.
_BACKTICK_PLACEHOLDER = "\U0010fffd"
_PADDING_PLACEHOLDER = "\U0010fffc"
_PLACEHOLDER_TRANSLATION = {ord(_BACKTICK_PLACEHOLDER): "`", ord(_PADDING_PLACEHOLDER): None}
_SURROGATE_PAIR_REGEX = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_UNPRINTABLE_PATTERN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]")
_SCALAR_PREFIX_PATTERN = re.compile(r"""(?:&\S+\s+(?:#.*\s+)*)?(?:["']|[|>].*)?""")
# Each match is the source text of one character. A whitespace escape matches no group, a numeric escape captures its
# hexadecimal code point, and any other character matches an empty group.
_PLAIN_CHARACTER_PATTERN = re.compile(r"()\S")
_CHARACTER_PATTERN_BY_STYLE = {
    "'": re.compile(r"()''|()\S"),
    '"': re.compile(rf"\\[\s_NLPtnvfr]|(){_SURROGATE_PAIR_REGEX}|\\(?:x(..)|u(.{{4}})|U(.{{8}}))|()\\?\S"),
}


@dataclass(slots=True)
class YamlScalar:
    """A scalar whose `value` is its decoded string. `style` is its quote or block indicator, and empty if plain."""

    value: str
    style: str | None
    span: Span

    @property
    def is_null(self) -> bool:
        """Whether this is an unquoted YAML null, which includes an empty value."""
        return not self.style and self.value in ("", "~", "null", "Null", "NULL")

    @property
    def is_block(self) -> bool:
        """Whether this is a literal (`|`) or folded (`>`) block scalar."""
        return self.style in ("|", ">")

    def to_mapped_text(self) -> MappedText:
        """Return the value with each non-whitespace character's source offset, through quotes, escapes and folding."""
        document = self.span.document
        value = self.value
        source_text = self.span.text
        prefix_match = _SCALAR_PREFIX_PATTERN.match(source_text) if source_text != value else None
        prefix_length = prefix_match.end() if prefix_match else 0
        start = self.span.start + prefix_length
        if source_text.startswith(value, prefix_length) and not (self.style and "\\" in value):
            return MappedText(document, value, range(start, start + len(value) + 1))
        pattern = _CHARACTER_PATTERN_BY_STYLE.get(self.style or "", _PLAIN_CHARACTER_PATTERN)
        matches = filter(_is_non_whitespace, pattern.finditer(document.text, start, self.span.end))
        offsets = []
        previous_end = start
        for character in value:
            match = None if character.isspace() else next(matches, None)
            if match:
                offsets.append(match.start())
                previous_end = match.end()
            else:
                offsets.append(previous_end)
        return MappedText(document, value, [*offsets, previous_end])


def _is_non_whitespace(match: re.Match[str]) -> bool:
    """Return whether `match`, the source text of one character of a scalar, decodes to anything but whitespace."""
    if not match.lastindex:
        return False
    code_point = match[match.lastindex]
    return not (code_point and chr(int(code_point, 16)).isspace())


@dataclass(slots=True)
class YamlCollection:
    """A sequence, or a mapping whose keys and values alternate in `items`. `is_flow` is true for `[…]` and `{…}`."""

    is_mapping: bool
    is_flow: bool
    span: Span
    items: list[YamlNode] = field(default_factory=list)


YamlNode = YamlScalar | YamlCollection
type YamlEntry = tuple[YamlScalar, YamlNode]


def is_null_node(node: YamlNode) -> bool:
    """Return whether `node` is a null scalar."""
    return isinstance(node, YamlScalar) and node.is_null


def compose_yaml(document: SourceDocument) -> YamlNode | None:
    """Parse `document` as YAML and return its root node, or None if it is empty. Raise `SpecError` if it is invalid."""
    if match := _UNPRINTABLE_PATTERN.search(document.text):
        cause = f"the control character U+{ord(match[0]):04X} is not allowed in YAML"
        raise SpecError(cause, Span(document, *match.span()), "Remove it, and save the spec as UTF-8 text.")
    try:
        root_nodes = _YamlComposer(document).compose_root_nodes()
    except yaml.MarkedYAMLError as error:
        raise yaml_errors.translate_yaml_error(error, document) from None
    root_nodes = [node for node in root_nodes if not is_null_node(node)]
    if len(root_nodes) > 1:
        raise SpecError("a second YAML document starts here", root_nodes[1].span, "Remove the `---` above it.")
    return root_nodes[0] if root_nodes else None


def _sanitize_yaml_text(text: str) -> str:
    """Replace common input in `text` that YAML rejects, without changing any offset.

    That is backticks, a byte order mark, no-break spaces as indentation or after `:` and `-`, and JSON surrogate pairs.
    """
    text = text.replace("`", _BACKTICK_PLACEHOLDER)
    if text.startswith("\ufeff"):
        text = "\n" + text[1:]
    if "\xa0" in text:
        text = re.sub(r"(?m)^[ \xa0]+|(?<=[:-])\xa0", lambda match: " " * len(match[0]), text)
    if text.lstrip().startswith("{"):
        text = re.sub(rf"\\\\|({_SURROGATE_PAIR_REGEX})", _decode_surrogate_pair, text)
    return text


def _decode_surrogate_pair(match: re.Match[str]) -> str:
    """Decode the escaped surrogate pair in `match`, padded to the same length. An escaped backslash is unchanged."""
    if not match[1]:
        return match[0]
    character = json.loads(f'"{match[0]}"')
    return character.ljust(len(match[0]), _PADDING_PLACEHOLDER)


class _YamlComposer:
    """Builds the nodes of one document without recursion, and tracks its anchors."""

    def __init__(self, document: SourceDocument) -> None:
        """Prepare to compose `document`, with placeholders for the characters that the YAML parser rejects."""
        self.document = document
        self.sanitized_text = _sanitize_yaml_text(document.text)
        self.has_placeholders = self.sanitized_text != document.text
        self.anchors: dict[str, YamlNode] = {}
        self.aliased_character_count = 0

    def compose_root_nodes(self) -> list[YamlNode]:
        """Consume the parser's events, and return the root node of each YAML document in the text."""
        document = self.document
        parent = YamlCollection(is_mapping=False, is_flow=False, span=Span(document, 0, 0))
        root_nodes = parent.items
        stack: list[tuple[YamlCollection, str | None]] = []  # The parent and the anchor of each open collection.
        node: YamlNode
        for event in iter(yaml.CSafeLoader(self.sanitized_text).get_event, None):
            span = Span(document, event.start_mark.index, event.end_mark.index)  # type: ignore[union-attr]
            if isinstance(event, yaml.ScalarEvent):
                node = self._build_scalar(event, span, parent.is_flow)
                anchor = event.anchor
            elif isinstance(event, yaml.CollectionStartEvent):
                stack.append((parent, event.anchor))
                parent = YamlCollection(isinstance(event, yaml.MappingStartEvent), bool(event.flow_style), span)
                if len(stack) > MAX_NESTING_DEPTH:
                    raise build_nesting_limit_error(span)
                if event.tag:
                    raise yaml_errors.build_tag_error(span)
                continue
            elif isinstance(event, yaml.CollectionEndEvent):
                node = parent
                end = span.end if node.is_flow or not node.items else node.items[-1].span.end
                node.span = Span(document, node.span.start, max(end, node.span.start))
                parent, anchor = stack.pop()
            elif isinstance(event, yaml.AliasEvent):
                node = self._resolve_alias(str(event.anchor), span, len(stack))
                anchor = None
            else:
                continue
            if anchor:
                self.anchors[anchor] = node
            parent.items.append(node)
        return root_nodes

    def _build_scalar(self, event: yaml.ScalarEvent, span: Span, in_flow: bool) -> YamlScalar:
        """Build the node for `event` at `span`. Reject a tag and, if `in_flow`, a call that a comma truncated."""
        value = event.value
        if in_flow and "(" in value and not event.style:
            yaml_errors.check_comma_truncation(span)
        if event.tag:
            raise yaml_errors.build_tag_error(span)
        if self.has_placeholders:
            value = value.translate(_PLACEHOLDER_TRANSLATION)
        return YamlScalar(value, event.style, span)

    def _resolve_alias(self, anchor: str, span: Span, depth: int) -> YamlNode:
        """Return the node of `anchor` for the alias at `span`, which is nested `depth` deep.

        Raises `SpecError` if `anchor` is undefined, or if its expansion exceeds the size or depth limit.
        """
        if anchor not in self.anchors:
            fix = suggest_closest_name(anchor, self.anchors, "anchors")
            fix = fix or "Put quotes around a value that starts with `*`."
            raise SpecError(f"the anchor `&{truncate_for_message(anchor)}` is not defined before this alias", span, fix)
        nodes = [self.anchors[anchor]]
        while nodes:
            scalar_length = sum(len(node.value) for node in nodes if isinstance(node, YamlScalar))
            self.aliased_character_count += len(nodes) + scalar_length
            if self.aliased_character_count > MAX_ALIAS_EXPANSION_CHARACTERS:
                cause = f"aliases repeat more than {MAX_ALIAS_EXPANSION_CHARACTERS:,} characters, which is the limit"
                raise LimitExceededError(cause, span, "Give the repeated value a name under `data` or `define`.")
            if depth > MAX_NESTING_DEPTH:
                raise build_nesting_limit_error(span)
            nodes = [item for node in nodes if isinstance(node, YamlCollection) for item in node.items]
            depth += 1
        return self.anchors[anchor]


def get_mapping_entries(mapping: YamlCollection) -> list[YamlEntry]:
    """Return the key-value pairs of `mapping`, preceded by those from merge keys (`<<`) that it does not override."""
    explicit_entries: list[YamlEntry] = []
    merged_entries: dict[str, YamlEntry] = {}
    for key, value in zip(mapping.items[::2], mapping.items[1::2], strict=True):
        if not isinstance(key, YamlScalar):
            raise SpecError("a key must be a name", key.span, "Put quotes around a name that starts with `[` or `{`.")
        if key.value != "<<" or key.style:
            explicit_entries.append((key, value))
            continue
        for entry in _iterate_merged_entries(value, key.span):
            merged_entries.setdefault(entry[0].value, entry)
    explicit_names = {key.value for key, _ in explicit_entries} if merged_entries else set()
    return [entry for name, entry in merged_entries.items() if name not in explicit_names] + explicit_entries


def _iterate_merged_entries(value: YamlNode, key_span: Span) -> Iterator[YamlEntry]:
    """Yield the entries of `value`, the mapping or sequence of mappings after the merge key at `key_span`."""
    mappings = value.items if isinstance(value, YamlCollection) and not value.is_mapping else [value]
    for mapping in mappings:
        if not (isinstance(mapping, YamlCollection) and mapping.is_mapping):
            raise SpecError("`<<` merges only mappings", key_span, "Follow it with an alias, as in `<<: *shared`.")
        yield from get_mapping_entries(mapping)
