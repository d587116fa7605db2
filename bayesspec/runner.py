"""The Python entry point: load a spec, answer its queries and write the report."""

import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bayesspec.errors import SourceDocument
from bayesspec.language import ast, parse_expression, parse_spec, parse_spec_mapping, read_document
from bayesspec.numerics.blas_threads import limit_blas_threads
from bayesspec.options import RunOptions
from bayesspec.registry import PluginLike, Registry, load_registry
from bayesspec.report import Report
from bayesspec.report.sinks import (
    Destination,
    check_overwrite,
    resolve_destination,
    validate_destinations,
    write_report,
)
from bayesspec.report_builder import build_provenance, build_report
from bayesspec.session import Session

type SpecLike = str | os.PathLike[str] | Mapping[str, object]


@dataclass(frozen=True)
class LoadedSpec:
    """A spec's syntax tree and source text, with its path if it was read from a file."""

    spec: ast.Spec
    text: str
    path: Path | None = None

    @property
    def directory(self) -> Path:
        """The directory that relative paths in the spec start from."""
        return self.path.parent if self.path else Path()

    def open_session(self, registry: Registry, options: RunOptions) -> Session:
        """Open the spec's tables and compile it, with the extensions in `registry` and the caller's `options`."""
        return Session(self.spec, self.directory, registry, options)


def load_spec(spec: SpecLike) -> LoadedSpec:
    """Parse `spec`: a mapping, source text (a string with a line break or a `~` statement), or else a path."""
    if isinstance(spec, Mapping):
        syntax_tree = parse_spec_mapping(spec)
        return LoadedSpec(syntax_tree, repr(syntax_tree))
    if isinstance(spec, str) and re.search(r"\n| ~ |~\s*[A-Z]\w+\(", spec):
        return LoadedSpec(parse_spec(SourceDocument("<spec>", textwrap.dedent(spec))), spec)
    document = read_document(Path(spec))
    return LoadedSpec(parse_spec(document), document.text, Path(spec))


def run_session(
    loaded: LoadedSpec, session: Session, destinations: Sequence[Destination], force: bool = False
) -> Report:
    """Check that `destinations` may be written, given `force`, and then answer the `session` of the spec `loaded`."""
    provenance = build_provenance(session, loaded.text, [loaded.path] if loaded.path else [])
    validate_destinations(destinations, provenance.input_paths, provenance.saved_prior_paths)
    query_names = [binding.name for binding, _ in session.queries]
    for destination in destinations:
        check_overwrite(destination, provenance, query_names, force)
    with limit_blas_threads():
        return build_report(session, provenance)


def parse_constant_override(name: str, text: str) -> ast.ExpressionNode:
    """Parse `text`, the value that the caller gives for the `define` constant `name`."""
    return parse_expression(SourceDocument(f"<set {name}>", text))


def _format_constant_value(value: object) -> str:
    """Return the Python or NumPy `value` in the syntax of a spec expression."""
    python_value = value.tolist() if hasattr(value, "tolist") else value
    return str(python_value).lower() if isinstance(python_value, bool) else str(python_value)


def run(
    spec: SpecLike,
    data: object = None,
    *,
    set: Mapping[str, object] | None = None,
    output: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    databases: Mapping[str, str] | None = None,
    engine: str | None = None,
    seed: int | None = None,
    plugins: Sequence[PluginLike] = (),
    recount: bool = False,
    force: bool = False,
) -> Report:
    """Answer a spec's queries. Nothing is printed, and the spec's own sinks are not used.

    Parameters
    ----------
    spec
        The path of a spec, its text in either syntax, or a dict with the structure of the YAML.
    data
        Replaces the spec's only table: a path, a pandas, Polars or Arrow table, or a dict of arrays.
    set
        Values that replace `define` constants: numbers, lists, or expressions as text.
    output
        Files to write. The file extension selects the sink.
    databases
        The URL of each connection that `sql(...)` names.
    engine
        `exact`, `quadrature` or `sampling`, to force one as a cross-check.
    seed
        Replaces the spec's random seed.
    plugins
        Python files or modules to load in addition to the installed plugins.
    recount
        Whether to accept rows that a saved prior has already counted.
    force
        Whether `output` may replace a file that is not an earlier output. A file that this run reads is never replaced.

    Raises
    ------
    SpecError
        The spec, the data or the call is wrong.
    NoAnswer
        The question has no trustworthy answer.
    """
    registry = load_registry(plugins)
    loaded = load_spec(spec)
    constants = {
        name: parse_constant_override(name, _format_constant_value(value)) for name, value in (set or {}).items()
    }
    paths = [output] if isinstance(output, str | os.PathLike) else output
    destinations = [resolve_destination(None, os.fspath(path), registry.sinks) for path in paths]
    options = RunOptions(data, constants, databases or {}, engine, seed, recount)
    session = loaded.open_session(registry, options)
    try:
        report = run_session(loaded, session, destinations, force)
        write_report(report, destinations, force=force)
    finally:
        for source in session.tables.sources.values():
            source.disconnect()
    return report
