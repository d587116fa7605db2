"""A bayesspec sink that writes each answer as a LaTeX table."""

import re
from collections.abc import Collection
from pathlib import Path

from bayesspec.plugin import Report, Result, Sink, hookimpl, one_line, sheet

_MAX_DISPLAYED_ROWS = 40  # About one page.
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    # At the start of a row, these would be read as options of the `\\` before them.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
)
_TABLES_PATTERN = re.compile(
    r"(?:\\begin\{table\}\[htbp\]\n\\centering\n"
    r"\\caption\{.*: \\texttt\{.*\} \((?:exact|quadrature|sampling)\)\..*\}\n"
    r"\\begin\{tabular\}\{[lr]*\}\n\\toprule\n.* \\\\\n\\midrule\n(?:.* \\\\\n)*"
    r"\\bottomrule\n\\end\{tabular\}\n\\end\{table\}\n\n?)+"
)


@hookimpl
def bayesspec_sinks() -> list[Sink]:
    """Return the `latex` sink, for files that end in `.tex`."""
    return [Sink("latex", (".tex",), render_report, recognize=recognize_tables)]


def recognize_tables(path: Path, query_names: Collection[str]) -> bool:
    """Return whether `path` holds nothing but tables as `render_report` writes them, for any `query_names`."""
    return bool(_TABLES_PATTERN.fullmatch(path.read_text("utf-8")))


def render_report(report: Report) -> str:
    """Return one LaTeX table for each result in `report`."""
    return "\n".join(map(_render_table, report.values()))


def _render_table(result: Result) -> str:
    """Return `result` as a `table` environment with booktabs rules, captioned with its query and method."""
    formatted = sheet(result, _MAX_DISPLAYED_ROWS)
    columns = formatted.of("key", "figure", "words")
    cells = [map(_render_number if column.role == "figure" else _escape_text, column.cells) for column in columns]
    name, query, note = map(_escape_text, (result.name, result.query, formatted.note))
    caption = rf"{name}: \texttt{{{query}}} ({result.method}). {note}"
    alignments = "".join("r" if column.role == "figure" else "l" for column in columns)
    lines = [
        r"\begin{table}[htbp]",
        r"\centering",
        rf"\caption{{{caption.strip()}}}",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        " & ".join(_escape_text(column.name) for column in columns) + r" \\",
        r"\midrule",
        *(" & ".join(row) + r" \\" for row in zip(*cells, strict=True)),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _escape_text(text: str) -> str:
    """Return `text` on one line, with LaTeX's special characters escaped."""
    return one_line(text).translate(_ESCAPES)


def _render_number(number: str) -> str:
    """Return the formatted `number` in math mode, with any exponent as a power of ten. `n/a` stays text."""
    if number == "n/a":
        return number
    mantissa, _, exponent = number.replace("inf", r"\infty").partition("e")
    return rf"${mantissa} \times 10^{{{exponent}}}$" if exponent else f"${mantissa}$"
