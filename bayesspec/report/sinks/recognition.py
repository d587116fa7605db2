"""Recognizing the files that the built-in sinks write, from their content.

Each public function is a `Sink.recognize`: it takes the `path` of a non-empty file and this run's `query_names`.
"""

import csv
import json
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import dropwhile, groupby, islice
from pathlib import Path

from bayesspec.report.long_table import VALUE_COLUMN_NAMES

_TEXT_COLUMN_NAMES = frozenset({"distribution", "parameters", "reading", "procedure", "passed"})
_MAX_INSPECTED_ROWS = 1000  # Identifies the format; matching every cell of a large output would outlast the run.
# The csv sink writes every number as a float, so `3` is never one of its cells.
_FLOAT_CELL = re.compile(r"|-?(?:inf|\d+\.\d+|\d+(?:\.\d+)?e[-+]?\d+)")
_UNNAMED_QUERY = re.compile(r"(?:posterior|predictive|mean|sd|median|interval|quantile|P|best|compare)\(.*\)")
_CONSOLE_START = re.compile(r"(?:(?:.+\n)+═+\n\n)?(?P<body>(?s:.*))")
_CONSOLE_HEADING = re.compile(r"\S.* ─+ (?:exact|quadrature|sampling)(?:, (?:relative )?error .+)?")
_CONSOLE_SECTION = re.compile(r"Model(?: .+)?|Data|Warnings|An error is that of the computation, .*| .*")
_MARKDOWN_LAYOUT = re.compile(
    r"# .+\n\n(?:(?:- .+\n)+\n)?(?:> \*\*Warning\*\* .+\n\n)*(?:## Model.*\n\n(?:    .+\n)+\n)*"
    r"(?:## Data\n\n(?:- `.+\n)+\n)?## Results\n\n### `.+`\n\n"
    r"(?:`.+` )?\((?:exact|quadrature|sampling)(?:, .+)?\)\n(?:(?:### `.+`|[^#\n].*)?\n)*+"
)
_HTML_FOOTER = re.compile(r"<footer>Made by bayesspec from the spec with hash <code>\w+</code>, with seed \d+\.</")


def _read_text(path: Path, prefix: str = "") -> str:
    """Return the text of `path`, or an empty string if it does not start with `prefix`."""
    with path.open(encoding="utf-8", newline="") as file:
        return prefix + file.read() if file.read(len(prefix)) == prefix else ""


def recognize_console(path: Path, query_names: Collection[str]) -> bool:
    """Return whether `path` has a query heading, and only blocks of the console sink, for any `query_names`."""
    match = _CONSOLE_START.match(_read_text(path))
    blocks = match["body"].split("\n\n") if match else []
    first_lines = [block.partition("\n")[0] for block in blocks]
    other_lines = [line for line in first_lines if not _CONSOLE_HEADING.fullmatch(line)]
    return len(other_lines) < len(first_lines) and all(map(_CONSOLE_SECTION.fullmatch, other_lines))


def recognize_markdown(path: Path, query_names: Collection[str]) -> bool:
    """Return whether `path` has exactly the sections of the markdown sink, for any `query_names`."""
    return bool(_MARKDOWN_LAYOUT.fullmatch(_read_text(path, "# ")))


def recognize_html(path: Path, query_names: Collection[str]) -> bool:
    """Return whether `path` has the preamble, security policy and footer of the html sink, for any `query_names`."""
    text = _read_text(path).lstrip()
    has_preamble = text.startswith('<!doctype html>\n<html lang="en">\n<head>\n')
    has_policy = "content=\"default-src 'none'; style-src 'unsafe-inline'\"" in text
    return has_preamble and has_policy and bool(_HTML_FOOTER.search(text))


def recognize_json(path: Path, query_names: Collection[str]) -> bool:
    """Return whether `path` is one JSON document with exactly the keys of the json sink, for any `query_names`."""
    document = json.loads(_read_text(path, '{"format": 1, "title": '))
    if list(document) != ["format", "title", "warnings", "data", "results"]:
        return False
    results = document["results"]
    return isinstance(results, dict) and all(
        isinstance(result, dict) and {"query", "method", "rows"} <= result.keys() for result in results.values()
    )


def recognize_csv(path: Path, query_names: Collection[str]) -> bool:
    """Return whether `path` starts as a long table for `query_names`, with the csv sink's number format."""
    if not _has_csv_preamble(path):
        return False
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.reader(file)
        try:
            header = next(rows)
            indices = [index for index, name in enumerate(header) if name in VALUE_COLUMN_NAMES - _TEXT_COLUMN_NAMES]
            row_queries = []
            for row in islice(rows, _MAX_INSPECTED_ROWS):
                if len(row) != len(header) or not all(_FLOAT_CELL.fullmatch(row[index]) for index in indices):
                    return False
                row_queries.append(row[0].removeprefix("'"))
        except csv.Error:
            return False
    return is_long_table(header, row_queries, query_names)


def _has_csv_preamble(path: Path) -> bool:
    """Return whether the first line of `path` starts with the column `query` and ends with a bare line feed."""
    with path.open("rb") as file:
        return file.read(len("query,")) == b"query," and not file.readline().endswith(b"\r\n")


def is_long_table(header: Sequence[str], row_queries: Iterable[str], query_names: Collection[str]) -> bool:
    """Return whether a table with `header` and the first column `row_queries` has the layout of a sink's long table.

    Its columns must be `query`, key columns and value columns, and each query's rows must be contiguous. A user's table
    can have the columns `query,value` too, so one with rows must also have the columns of a posterior summary, or a
    query that is in `query_names` or is written as a call, such as `mean(p)`.
    """
    value_names = list(dropwhile(lambda name: name not in VALUE_COLUMN_NAMES, header[1:]))
    if header[0] != "query" or not value_names or not VALUE_COLUMN_NAMES.issuperset(value_names):
        return False
    names = [name for name, _ in groupby(row_queries)]
    if len(names) != len(set(names)):
        return False
    if not names or {"mean", "sd", "median", "mode", "lower", "upper"}.issubset(value_names):
        return True
    return any(name in query_names or _UNNAMED_QUERY.fullmatch(name) for name in names)


RECOGNIZERS_BY_SINK = {
    "console": recognize_console,
    "csv": recognize_csv,
    "html": recognize_html,
    "json": recognize_json,
    "markdown": recognize_markdown,
}
