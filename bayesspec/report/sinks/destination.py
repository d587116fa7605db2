"""Resolving the sink and the path of each output, and rejecting paths that must not be written."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from bayesspec.errors import Span, SpecError, suggest_closest_name
from bayesspec.report.sinks.base import Sink


@dataclass(frozen=True)
class Destination:
    """A sink and its file, or standard output if `path` is None. `span` is where a spec names the sink."""

    sink: Sink
    path: Path | None
    span: Span | None = field(default=None, compare=False, repr=False)


def resolve_destination(
    name: str | None,
    path: str | None,
    sinks: Mapping[str, Sink],
    base_directory: Path | None = None,
    span: Span | None = None,
) -> Destination:
    """Return the destination for the sink `name` in `sinks`, or if `name` is None, for the extension of `path`.

    A `path` of None or `-` is standard output. `base_directory` is given for a sink that a spec names: `path` is
    relative to it and cannot leave it. Raises `SpecError` at `span` for an unknown sink or an unusable path.
    """
    if name is not None and name not in sinks:
        raise SpecError(f"there is no sink called `{name}`", span, suggest_closest_name(name, sinks, "sinks"))
    sink = _find_sink_by_extension(path or "", sinks, span) if name is None else sinks[name]
    output_path = None if path is None or path == "-" else _resolve_output_path(path, base_directory, span)
    if (sink.binary and output_path is None) or (sink.store and (output_path is None or is_device(output_path))):
        example = f"results{sink.endings[0] if sink.endings else ''}"
        usage = f'{sink.name}("{example}")' if base_directory else f"--sink {sink.name}={example}"
        raise SpecError(f"the {sink.name} sink needs a file", span, f"Name one, as in {usage}.")
    return Destination(sink, output_path, span)


def validate_destinations(
    destinations: Sequence[Destination], input_paths: Sequence[Path], saved_prior_paths: Sequence[Path] = ()
) -> None:
    """Raise `SpecError` if `destinations` would write one file twice, or overwrite a file that the run reads.

    Those files are `input_paths`, a file redirected to standard input, and `saved_prior_paths`. The `prior` sink may
    replace the last.
    """
    input_paths = (*input_paths, Path("/dev/stdin"))
    files = [
        (destination, destination.path)
        for destination in destinations
        if destination.path and not is_device(destination.path)
    ]
    for destination, path in files:
        protected_paths = input_paths if destination.sink.name == "prior" else (*input_paths, *saved_prior_paths)
        if any(is_same_file(path, protected_path) for protected_path in protected_paths):
            cause = f"the {destination.sink.name} sink would overwrite {path}, which this run reads"
            raise SpecError(cause, destination.span, "Give the sink another file name.")
    for (first, path), (second, other_path) in combinations(files, 2):
        if is_same_file(path, other_path):
            cause = f"two sinks, {first.sink.name} and {second.sink.name}, would both write {other_path}"
            raise SpecError(cause, second.span, "Give each its own file.")


def is_device(path: Path) -> bool:
    """Return whether `path` is a device or a pipe, which is written to and never replaced."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def is_standard_output(path: Path) -> bool:
    """Return whether `path` is standard output, which is an ordinary file when the shell has redirected it to one."""
    with suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(1))
    return False


def _find_sink_by_extension(path: str, sinks: Mapping[str, Sink], span: Span | None) -> Sink:
    """Return the one of `sinks` with the longest extension of `path`. Raises `SpecError` at `span` unless unique."""
    endings = dict.fromkeys(ending for sink in sinks.values() for ending in sink.endings)
    matching_endings = [ending for ending in endings if path.lower().endswith(ending)]
    ending = max(matching_endings, key=len, default=None)
    matching_sinks = [sink for sink in sinks.values() if ending in sink.endings]
    if len(matching_sinks) > 1:
        names = " and ".join(sink.name for sink in matching_sinks)
        raise SpecError(f"the sinks {names} all write {ending} files", span, f"Name one: --sink NAME={path}")
    if not matching_sinks:
        fix = f"End it in one of {', '.join(endings)}, or name the sink: --sink NAME={path}"
        raise SpecError(f"no sink is known for the ending of `{path}`", span, fix)
    return matching_sinks[0]


def _resolve_output_path(text: str, base_directory: Path | None, span: Span | None) -> Path:
    """Return the output path that `text` names, relative to `base_directory` if one is given.

    Raises `SpecError` at `span` if it leaves `base_directory`, is a directory, or lies in one that does not exist.
    """
    if not text or not text.isprintable():
        raise SpecError(f"{text!r} is not a file name", span)
    path = Path(os.path.expanduser(text)) if base_directory is None else base_directory / text
    real_path = Path(os.path.realpath(path))
    if base_directory is not None and not real_path.is_relative_to(os.path.realpath(base_directory)):
        fix = "Use a path inside that directory, or give this one on the command line, with -o or --sink."
        raise SpecError(f"a sink in a spec cannot write `{text}`, which is outside the spec's directory", span, fix)
    if os.path.isdir(real_path) or text.endswith(("/", os.sep)):
        raise SpecError(f"cannot write {path}: it is a directory", span, "Add a file name.")
    if not is_device(path) and not os.path.isdir(real_path.parent):
        cause = f"cannot write {path}: there is no directory {real_path.parent}"
        raise SpecError(cause, span, "Create the directory first.")
    return path


def is_same_file(first: Path, second: Path) -> bool:
    """Return whether `first` and `second`, which need not exist, name one file."""
    if os.path.exists(first) and os.path.exists(second):
        return os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)
