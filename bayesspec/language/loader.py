"""Read spec files, detect their format, and parse them into an AST."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, Literal

from bayesspec.encoding import decode_bytes
from bayesspec.errors import SourceDocument, Span, SpecError, suggest_closest_name
from bayesspec.language.ast import ExpressionNode, ModelSections, Spec
from bayesspec.language.bayes_reader import is_bayes_syntax, read_bayes_statements
from bayesspec.language.limits import MAX_SPEC_BYTES, MAX_STATEMENTS, LimitExceededError, build_size_limit_error
from bayesspec.language.parser import parse_source_expression
from bayesspec.language.source_map import MappedText
from bayesspec.language.statements import ParseErrorCollector, SpecStatement, assemble_spec
from bayesspec.language.syntax_errors import diagnose_foreign_line

if TYPE_CHECKING:
    from bayesspec.language.yaml_nodes import YamlEntry

SpecFormat = Literal["yaml", "bayes"]

_FORMAT_BY_SUFFIX: dict[str, SpecFormat] = {".bayes": "bayes", ".yaml": "yaml", ".yml": "yaml", ".json": "yaml"}
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl", ".gz")
_COLLECTOR_LOCK = threading.RLock()


def read_spec(path: Path) -> Spec:
    """Read and parse the spec file at `path`, in the format that `detect_spec_format` gives."""
    return parse_spec(read_document(path))


def read_document(path: Path) -> SourceDocument:
    """Read the text file at `path`, removing a byte order mark and converting line endings to LF.

    Raises `SpecError` if the file is unreadable, exceeds `MAX_SPEC_BYTES`, or has the suffix of a data table.
    """
    if path.suffix.lower() in TABLE_SUFFIXES:
        fix = "Name it under `data` in a spec, or after --data. `bayesspec new` writes a spec to start from."
        raise SpecError(f"{path} is a table of data, not a spec", fix=fix)
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_SPEC_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = str(getattr(error, "strerror", error)).lower()
        raise SpecError(f"cannot read {path}: {reason}", fix=_suggest_path_fix(path)) from None
    if len(content) > MAX_SPEC_BYTES:
        raise build_size_limit_error(str(path))
    text = _decode_content(content, path).removeprefix("\ufeff")
    return SourceDocument(str(path), text.replace("\r\n", "\n").replace("\r", "\n"))


def _suggest_path_fix(path: Path) -> str:
    """Return the fix for an unreadable `path`. If it does not exist, suggest the spec files in its directory."""
    with suppress(OSError, ValueError):
        spec_paths = sorted(str(entry) for entry in path.parent.iterdir() if entry.suffix.lower() in _FORMAT_BY_SUFFIX)
        if not path.exists() and (fix := suggest_closest_name(str(path), spec_paths, "specs there")):
            return fix
    return "Check the path."


def _decode_content(content: bytes, path: Path) -> str:
    """Decode `content` in its detected encoding, or raise a `SpecError` that names `path`."""
    try:
        return decode_bytes(content)[0]
    except UnicodeError:
        raise SpecError(f"{path} is not readable text", fix="Save it as UTF-8.") from None


def detect_spec_format(document: SourceDocument) -> SpecFormat:
    """Return the format of `document` from its file suffix or, if that is unknown, from its first statement."""
    suffix = PurePath(document.name).suffix.lower()
    if suffix in _FORMAT_BY_SUFFIX:
        return _FORMAT_BY_SUFFIX[suffix]
    return "bayes" if is_bayes_syntax(document.text) else "yaml"


def parse_spec(document: SourceDocument, spec_format: SpecFormat | None = None) -> Spec:
    """Parse the text of a spec.

    Parameters
    ----------
    document
        The source text, and the name that errors cite.
    spec_format
        "yaml" or "bayes". The default is the result of `detect_spec_format`.

    Raises
    ------
    SpecError
        With every independent syntax error, up to `MAX_REPORTED_ERRORS`.
    """
    spec, _ = parse_statements(document, spec_format or detect_spec_format(document))
    return spec


def parse_statements(document: SourceDocument, spec_format: SpecFormat) -> tuple[Spec, list[SpecStatement]]:
    """Parse `document` in `spec_format`, and return the spec and the statements that it was assembled from.

    Raises `SpecError` for syntax errors, an empty spec, or more than `MAX_STATEMENTS` statements.
    """
    read_statements = read_bayes_statements if spec_format == "bayes" else _read_yaml_statements
    with _open_parse_context(document) as error_collector:
        statements = list(islice(read_statements(document, error_collector), MAX_STATEMENTS + 1))
        if len(statements) > MAX_STATEMENTS:
            fix = "Many similar unknowns can be one that is indexed by a column, as in rate[segment]."
            cause = f"the spec has more than {MAX_STATEMENTS:,} statements, which is the limit"
            raise LimitExceededError(cause, statements[-1].node.span, fix)
        spec = assemble_spec(statements, error_collector)
    if not statements:
        fix = "Give it at least a prior and a query. `bayesspec new` writes a spec to start from."
        raise SpecError("the spec is empty", Span(document, 0, 0), fix)
    return spec, statements


def parse_saved_prior(document: SourceDocument) -> tuple[ModelSections, dict[str, Any]]:
    """Parse the saved prior in `document`.

    Return its `prior` and `define` sections, and its other top-level entries as JSON-like Python values.
    """
    from bayesspec.language.yaml_reader import read_sections, to_python_value

    with _open_parse_context(document) as error_collector:
        entries = _read_top_level_entries(document)
        if not any(key.value.lower() == "prior" for key, _ in entries):
            fix = "A saved prior is a file that the `prior` sink wrote."
            raise SpecError("this file has no `prior` section", Span(document, 0, 0), fix)
        metadata = {
            key.value: to_python_value(value) for key, value in entries if key.value.lower() not in ("prior", "define")
        }
        section_entries = [(key, value) for key, value in entries if key.value not in metadata]
        spec = assemble_spec(read_sections(section_entries, error_collector), error_collector)
        return spec.sections, metadata


def parse_expression(document: SourceDocument) -> ExpressionNode:
    """Parse all of `document` as one expression, or raise `SpecError`."""
    with _open_parse_context(document):
        return parse_source_expression(MappedText.from_document(document))


def _read_yaml_statements(document: SourceDocument, error_collector: ParseErrorCollector) -> Iterator[SpecStatement]:
    """Return an iterator over the statements of the YAML `document`, which adds errors to `error_collector`."""
    from bayesspec.language.yaml_reader import read_sections  # Lazy, since a .bayes spec does not need PyYAML.

    return read_sections(_read_top_level_entries(document), error_collector)


def _read_top_level_entries(document: SourceDocument) -> list[YamlEntry]:
    """Parse `document` as a YAML mapping and return its entries. An error says so if the text looks like .bayes."""
    from bayesspec.language.yaml_nodes import compose_yaml
    from bayesspec.language.yaml_reader import get_top_level_entries

    try:
        root = compose_yaml(document)
        return get_top_level_entries(root) if root else []
    except SpecError as error:
        if is_bayes_syntax(document.text):
            error.fix = "This looks like the .bayes format: give the file the extension `.bayes`."
        raise


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable the cycle collector in the block, where it would repeatedly traverse a large tree as that grows.

    Threads take turns, so that each restores the caller's setting and not another thread's pause.
    """
    with _COLLECTOR_LOCK:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


@contextmanager
def _open_parse_context(document: SourceDocument) -> Iterator[ParseErrorCollector]:
    """Check the size of `document`, and yield a new error collector.

    If parsing fails and `diagnose_foreign_line` finds a line in another language, raise its error instead.
    """
    if len(document.text) > MAX_SPEC_BYTES:
        raise build_size_limit_error(document.name)
    try:
        with _pause_garbage_collection():
            yield ParseErrorCollector()
    except SpecError as error:
        raise diagnose_foreign_line(document) or error from None
