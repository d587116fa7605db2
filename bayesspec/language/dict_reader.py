"""Parse a spec from Python values. They are serialized as YAML first, so that an error can cite a line."""

import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from decimal import Decimal
from os import PathLike

from bayesspec.errors import SourceDocument, SpecError
from bayesspec.language.ast import Spec
from bayesspec.language.limits import MAX_NESTING_DEPTH, MAX_SPEC_BYTES, build_size_limit_error
from bayesspec.language.loader import parse_spec
from bayesspec.language.spec_writer import format_yaml_scalar

_DOCUMENT_NAME = "<spec>"


def parse_spec_mapping(mapping: Mapping[str, object]) -> Spec:
    """Parse `mapping`, which has the structure of a YAML spec. Its values may be NumPy arrays and scalars.

    Raises `SpecError` for a value of an unsupported type, an exceeded size limit or a syntax error.
    """
    chunks = []
    character_count = 0
    for chunk in _generate_yaml_chunks(mapping, 0, in_flow=False):
        chunks.append(chunk)
        character_count += len(chunk)
        if character_count > MAX_SPEC_BYTES:
            raise build_size_limit_error(_DOCUMENT_NAME)
    text = "".join(chunks).lstrip() + "\n"
    return parse_spec(SourceDocument(_DOCUMENT_NAME, text), "yaml")


def _generate_yaml_chunks(value: object, depth: int, *, in_flow: bool) -> Iterator[str]:
    """Yield the YAML text of `value`, nested `depth` deep, in chunks. `in_flow` is true inside `[…]` or `{…}`."""
    if depth > MAX_NESTING_DEPTH:
        raise SpecError(f"the spec is nested more than {MAX_NESTING_DEPTH} levels deep, which is the limit")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        yield "{" if in_flow else ""
        key_prefix = "" if in_flow else "\n" + "  " * depth
        for key, item in value.items():
            yield key_prefix + format_yaml_scalar(str(key), in_flow=in_flow) + ": "
            yield from _generate_yaml_chunks(item, depth + 1, in_flow=in_flow)
            yield ", " if in_flow else ""
        yield "}" if in_flow else ""
    elif isinstance(value, Sequence) and not isinstance(value, str | bytes):
        yield "["
        for index, item in enumerate(value):
            yield ", " if index else ""
            yield from _generate_yaml_chunks(item, depth + 1, in_flow=True)
        yield "]"
    else:
        yield _format_python_scalar(value, in_flow)


def _format_python_scalar(value: object, in_flow: bool) -> str:
    """Format `value` as a YAML scalar, inside `[…]` or `{…}` if `in_flow`. None and NaN become null.

    Raises `SpecError` unless `value` is None, a number, a string, a path or a date.
    """
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "null" if in_flow else ""
    if isinstance(value, int | float | Decimal):
        return str(value).lower()
    if isinstance(value, str | PathLike | date):
        return format_yaml_scalar(str(value), in_flow=in_flow)
    fix = "Give texts, numbers, lists, arrays and dictionaries. For a data frame's columns, give `dict(frame)`."
    raise SpecError(f"a spec cannot hold a value of type `{type(value).__name__}`", fix=fix)
