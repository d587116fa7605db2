"""The built-in sinks.

Most runs use only the console, so the other renderers and the recognizers are imported on first use.
"""

from collections.abc import Collection
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TextIO

from bayesspec.hooks import hookimpl
from bayesspec.report import Report, console
from bayesspec.report.sinks.base import CommitFunction, Sink
from bayesspec.report.terminal import Terminal


@hookimpl
def bayesspec_sinks() -> list[Sink]:
    """Return the built-in sinks."""
    return [
        Sink(
            "console",
            (".txt",),
            console.render_report,
            show=_render_for_terminal,
            recognize=partial(_recognize_text, "console"),
            includes_warnings=True,
        ),
        Sink("json", (".json",), Report.to_json, recognize=partial(_recognize_text, "json"), includes_warnings=True),
        Sink("csv", (".csv",), _render_csv, recognize=partial(_recognize_text, "csv")),
        Sink("parquet", (".parquet",), _render_parquet, binary=True, recognize=_recognize_parquet),
        Sink(
            "sqlite",
            (".sqlite", ".sqlite3", ".db"),
            lambda report: report,
            binary=True,
            store=_append_sqlite_run,
            recognize=_recognize_sqlite,
        ),
        Sink(
            "markdown",
            (".md", ".markdown"),
            _render_markdown,
            recognize=partial(_recognize_text, "markdown"),
            includes_warnings=True,
        ),
        Sink(
            "html",
            (".html", ".htm"),
            _render_html,
            recognize=partial(_recognize_text, "html"),
            includes_warnings=True,
        ),
        Sink("prior", (".yaml", ".yml"), lambda report: report.saved_prior()),
    ]


def _render_for_terminal(report: Report, stream: TextIO) -> str:
    """Return `report` as console text for the width, the encoding and the ANSI support of `stream`."""
    return console.render_report(report, Terminal.from_stream(stream))


def _render_csv(report: Report) -> str:
    """Return the long table of `report` as CSV."""
    from bayesspec.report.csv_format import render_report

    return render_report(report)


def _render_markdown(report: Report) -> str:
    """Return `report` as Markdown."""
    from bayesspec.report.markdown import render_report

    return render_report(report)


def _render_html(report: Report) -> str:
    """Return `report` as a self-contained HTML page."""
    from bayesspec.report.html import render_report

    return render_report(report)


def _render_parquet(report: Report) -> bytes:
    """Return the long table of `report` as the content of a Parquet file."""
    from bayesspec.report.sinks.parquet import render_report

    return render_report(report)


def _append_sqlite_run(report: Report, path: Path) -> AbstractContextManager[CommitFunction]:
    """Return a context that adds `report` to the SQLite file at `path` and yields the function that commits it."""
    from bayesspec.report.sinks.sqlite import append_run

    return append_run(report, path)


def _recognize_text(sink_name: str, path: Path, query_names: Collection[str]) -> bool:
    """Return whether `path` is an earlier output of the text sink `sink_name`, given this run's `query_names`."""
    from bayesspec.report.sinks.recognition import RECOGNIZERS_BY_SINK

    return RECOGNIZERS_BY_SINK[sink_name](path, query_names)


def _recognize_parquet(path: Path, query_names: Collection[str]) -> bool:
    """Return whether `path` is an earlier output of the parquet sink, given this run's `query_names`."""
    from bayesspec.report.sinks.parquet import recognize_parquet

    return recognize_parquet(path, query_names)


def _recognize_sqlite(path: Path, query_names: Collection[str]) -> bool:
    """Return whether the sqlite sink can add a run with `query_names` to the file at `path`."""
    from bayesspec.report.sinks.sqlite import recognize_sqlite

    return recognize_sqlite(path, query_names)
