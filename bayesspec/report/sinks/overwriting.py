"""Which existing files a sink may replace."""

import hashlib
import os
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from bayesspec.errors import SpecError
from bayesspec.language import read_document
from bayesspec.report import Provenance
from bayesspec.report.sinks.destination import Destination, is_same_file, is_standard_output

_DIGEST_ATTRIBUTE = "user.bayesspec.sha256"
_FORCE_FIX = "Give the sink another file name, or pass --force (`force=True` in Python) to write to this file."


def check_overwrite(
    destination: Destination,
    provenance: Provenance,
    query_names: Collection[str],
    force: bool,
    content: bytes | None = None,
) -> None:
    """Raise `SpecError` unless the sink of `destination` may write to its file as that file is now.

    `provenance` and `query_names` describe this run. `force` allows any file but a saved prior that has changed since
    this run read it. `content` is the rendered output; while it is None, a sink without `recognize` is not checked.
    """
    sink = destination.sink
    path = destination.path
    if path is None or is_standard_output(path):
        return
    for prior_path, text in zip(provenance.saved_prior_paths, provenance.prior_texts, strict=True):
        if is_same_file(path, prior_path):
            _check_prior_unchanged(destination, path, text)
            return
    if force or not path.is_file() or not path.stat().st_size:
        return
    if sink.name == "prior":
        cause = f"the prior sink would overwrite {path}, which is not a saved prior that this run continues"
    elif sink.recognize:
        with suppress(OSError, ValueError, RecursionError):
            if sink.recognize(path, query_names):
                return
        action = "modify" if sink.store else "overwrite"
        cause = f"the {sink.name} sink would {action} {path}, which is not recognized as an earlier {sink.name} output"
    elif sink.store or content is None or _is_reproducible(path, sink.name, content):
        return
    else:
        cause = f"the {sink.name} sink would overwrite {path}, and declares no `recognize` to identify its own output"
    raise SpecError(cause, destination.span, _FORCE_FIX)


def _check_prior_unchanged(destination: Destination, path: Path, expected_text: str) -> None:
    """Raise `SpecError`, at the span of `destination`, unless the saved prior at `path` still holds `expected_text`."""
    with suppress(SpecError):
        if read_document(path).text == expected_text:
            return
    cause = f"the saved prior {path} changed after this run read it, so this batch was not saved"
    raise SpecError(cause, destination.span, "Run the same command again, to continue from the new content.")


def _compute_digest(sink_name: str, content: bytes) -> bytes:
    """Return the value of the digest attribute for `content` written by the sink `sink_name`."""
    return f"{sink_name}:{hashlib.sha256(content).hexdigest()}".encode()


def record_digest(path: Path, sink_name: str, content: bytes) -> None:
    """Mark `path` as holding `content` from the sink `sink_name`, where the file system has extended attributes."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(path, _DIGEST_ATTRIBUTE, _compute_digest(sink_name, content))


def _is_reproducible(path: Path, sink_name: str, content: bytes) -> bool:
    """Return whether `path` already holds `content`, or is an unedited output of the sink `sink_name`."""
    if sys.platform == "linux":
        with suppress(OSError):
            if os.getxattr(path, _DIGEST_ATTRIBUTE) == _compute_digest(sink_name, path.read_bytes()):
                return True
    return path.stat().st_size == len(content) and path.read_bytes() == content
