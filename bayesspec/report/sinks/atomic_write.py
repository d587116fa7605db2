"""Writing a report to all of its destinations, or to none."""

import errno
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from bayesspec.errors import BayesspecError, SpecError
from bayesspec.report import Report
from bayesspec.report.sinks.base import CommitFunction, Sink
from bayesspec.report.sinks.destination import Destination, is_device, is_standard_output
from bayesspec.report.sinks.locking import lock_directory
from bayesspec.report.sinks.overwriting import check_overwrite, record_digest


class _PendingFile(NamedTuple):
    """The rendered content for a destination that is a regular file, and its path with symbolic links resolved."""

    destination: Destination
    real_path: Path
    content: Any


def write_report(
    report: Report,
    destinations: Sequence[Destination],
    *,
    force: bool = False,
    before_commit: Callable[[], None] | None = None,
) -> None:
    """Render `report` for all `destinations`, prepare every file, write the streams, and only then commit the files.

    `force` allows files that are not earlier outputs to be replaced. `before_commit` is called once nothing but the
    commits remains.
    """
    files = []
    streams = []
    for destination in destinations:
        with _translate_sink_errors(destination):
            content = _render_content(report, destination)
            path = destination.path
            if path and (destination.sink.store or not (is_device(path) or is_standard_output(path))):
                files.append(_PendingFile(destination, Path(os.path.realpath(path)), content))
            else:
                streams.append((destination, content))
    with ExitStack() as stack:
        commits = _prepare_files(stack, report, files, force)
        _write_streams(streams)
        if before_commit:
            before_commit()
        _commit_all(commits)


def _prepare_files(
    stack: ExitStack, report: Report, files: Sequence[_PendingFile], force: bool
) -> list[tuple[Destination, CommitFunction]]:
    """Stage the `files` of `report`, and return their commit functions in the order in which to call them.

    `stack` holds the locks and discards uncommitted changes. Raises `SpecError` if a file may not be overwritten;
    `force` is as in `write_report`.
    """
    commits = []
    for destination, path, content in files:
        if not destination.sink.store:
            with _translate_sink_errors(destination):
                commit = stack.enter_context(_prepare_atomic_replacement(content, path, destination.sink))
            commits.append((destination, commit))
    # Locks are taken in the order of their paths, so that two runs cannot deadlock.
    files = sorted(files, key=lambda file: file.real_path)
    destinations_by_directory = {
        path.parent: destination
        for destination, path, _ in files
        if destination.sink.keeps_state and not destination.sink.store
    }
    for directory in sorted(destinations_by_directory):
        with _translate_sink_errors(destinations_by_directory[directory]):
            stack.enter_context(lock_directory(directory))
    for destination, path, content in files:
        with _translate_sink_errors(destination):
            check_overwrite(destination, report.provenance, list(report), force, content)
            if destination.sink.store:
                commit = stack.enter_context(destination.sink.store(content, path))
                # A store is committed first, as it is likelier to fail than a rename.
                commits.insert(0, (destination, commit))
    return commits


def _commit_all(commits: Sequence[tuple[Destination, CommitFunction]]) -> None:
    """Call all `commits`. A `KeyboardInterrupt` during one is raised after the last."""
    interrupt = None
    for destination, commit in commits:
        try:
            with _translate_sink_errors(destination):
                commit()
        except KeyboardInterrupt as error:
            interrupt = error
    if interrupt:
        raise interrupt


def _write_streams(streams: Sequence[tuple[Destination, Any]]) -> None:
    """Write each content in `streams` to standard output or its device. A broken pipe is not an error."""
    for destination, content in streams:
        with _translate_sink_errors(destination), suppress(BrokenPipeError):
            if destination.path is None or is_standard_output(destination.path):
                _write_standard_output(content)
            else:
                destination.path.write_bytes(content)


def _render_content(report: Report, destination: Destination) -> Any:
    """Render `report` with the sink of `destination`.

    The result is bytes, except for text from the sink's `show` and for the input of its `store`, which may be anything.
    """
    sink = destination.sink
    if destination.path is None and sink.show:
        return sink.show(report, sys.stdout)
    content = sink.render(report)
    if sink.store or isinstance(content, bytes):
        return content
    if not isinstance(content, str):
        raise TypeError(f"it returned {type(content).__name__}, not text or bytes")
    return content.encode("utf-8", "backslashreplace")


@contextmanager
def _translate_sink_errors(destination: Destination) -> Iterator[None]:
    """Convert any exception but a `BayesspecError` to a `SpecError` that names the sink and path of `destination`."""
    try:
        yield
    except BayesspecError:
        raise
    except Exception as error:
        cause = (isinstance(error, OSError) and error.strerror) or f"{type(error).__name__}: {error}"
        target = destination.path or "to standard output"
        raise SpecError(f"the {destination.sink.name} sink cannot write {target}: {cause}", destination.span) from error


@contextmanager
def _prepare_atomic_replacement(content: bytes, path: Path, sink: Sink) -> Iterator[CommitFunction]:
    """Write `content` from `sink` to a temporary file beside `path`, and yield a function that renames it to `path`.

    The temporary file gets the permissions of the file that it replaces. It is deleted on exit if it was not renamed.
    """
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "it is a directory")
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "it is read-only")
    temporary_path = path.with_name(f".bayesspec-{os.urandom(8).hex()}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if not sink.recognize and not sink.keeps_state:
            record_digest(temporary_path, sink.name, content)
        yield lambda: os.replace(temporary_path, path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _write_standard_output(content: str | bytes) -> None:
    """Write `content` to standard output and flush it.

    Bytes bypass the stream's encoding, so that JSON and CSV are UTF-8 everywhere. They are decoded for a stream that
    accepts only text, such as a notebook's.
    """
    stream = sys.stdout
    try:
        if isinstance(content, bytes) and hasattr(stream, "buffer"):
            stream.flush()
            stream.buffer.write(content)
        else:
            stream.write(content if isinstance(content, str) else content.decode())
        stream.flush()
    except OSError:
        # Python flushes again as it exits, and would report the failure a second time.
        with open(os.devnull, "wb") as null_device:
            os.dup2(null_device.fileno(), stream.fileno())
        raise
