"""The `Sink` record, which declares an output format."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, TextIO

from bayesspec.report import Report

type CommitFunction = Callable[[], None]


@dataclass(frozen=True)
class Sink:
    """An output format. Most need only three fields: `Sink("latex", (".tex",), render)`."""

    name: str
    endings: tuple[str, ...]
    """The file extensions, each with its dot, by which `-o` selects this sink."""
    render: Callable[[Report], Any]
    """Returns the file's content: text, which is written as UTF-8, or bytes. With `store`, its first argument."""
    _: KW_ONLY
    binary: bool = False
    """Whether the sink needs a file, and cannot go to standard output."""
    show: Callable[[Report, TextIO], str] | None = None
    """Used in place of `render` on standard output, to adapt the text to that stream's width and encoding."""
    store: Callable[[Any, Path], AbstractContextManager[CommitFunction]] | None = None
    """For a sink that adds to a file. Entering the context prepares the change and yields the function that commits
    it. Leaving without a commit rolls the change back."""
    recognize: Callable[[Path, Collection[str]], bool] | None = None
    """Given an existing, non-empty file and this run's query names, whether the file is an earlier output of this sink.
    An `OSError` or a `ValueError` counts as False."""
    includes_warnings: bool = False
    """Whether the output holds the report's warnings. If not, the command line prints them to standard error."""

    @property
    def keeps_state(self) -> bool:
        """Whether later runs build on this sink's file, so that skipping the sink loses a batch."""
        return self.store is not None or self.name == "prior"
