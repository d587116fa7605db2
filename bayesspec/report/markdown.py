"""A report as GitHub-flavored Markdown, for a pull request or a CI summary."""

import re

from bayesspec.report import captions, prose
from bayesspec.report.sentences import CodeSpan, Sentence, StrongSpan, parse_warning_message
from bayesspec.report.sheet import FormattedColumn, format_spec_text, one_line, sheet
from bayesspec.results import ModelSummary, ReportContent, ReportTable

_MAX_DISPLAYED_ROWS = 20  # As on the console.


def render_report(report: ReportContent) -> str:
    """Return `report` as Markdown: the results in sentences, the warnings, the models, the data, then the tables."""
    tables = list(report.results.values())
    sentences = [sentence for table in tables for sentence in prose.describe_result(table)]
    blocks = [
        f"# {_render_plain_text(report.title or 'Results')}",
        "\n".join(f"- {_render_sentence(sentence)}" for sentence in sentences),
    ]
    for warning in report.warnings:
        message = _render_sentence(parse_warning_message(warning.message))
        blocks.append(f"> **Warning** ({_render_code_span(warning.code)}): {message}")
    for model in report.models:
        if model.statements:
            blocks += _render_model(model)
    if report.rows:
        items = [f"- {_render_code_span(count.table)}: {captions.describe_row_count(count)}" for count in report.rows]
        blocks += ["## Data", "\n".join(items)]
    blocks.append("## Results")
    for table in tables:
        blocks += _render_result(table)
    blocks.append(captions.describe_accuracy(tables))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _render_model(model: ModelSummary) -> list[str]:
    """Return a heading and a code block with the statements and the inference methods of `model`."""
    lines = [f"    {statement.role:<12}{format_spec_text(statement.text)}" for statement in model.statements]
    lines += [
        f"    method      {one_line(', '.join(names))}: {one_line(method)}"
        for method, names in model.group_variables_by_method().items()
    ]
    return [f"## Model {_render_code_span(model.name or '')}".strip(), "\n".join(lines)]


def _render_result(table: ReportTable) -> list[str]:
    """Return the Markdown blocks for `table`: its heading, its query and method, and its rows. Some may be empty."""
    query = _render_code_span(table.query) if table.query != table.name else ""
    blocks = [f"### {_render_code_span(table.name)}", f"{query} ({captions.describe_method(table)})".strip()]
    if summary := captions.summarize_single_row(table):
        return [*blocks, *map(_render_sentence, summary)]
    formatted = sheet(table, _MAX_DISPLAYED_ROWS)
    shared_distributions = ", ".join(
        f"{column.name} {_render_code_span(column.cells[0])}" for column in formatted.shared_distribution_columns
    )
    grid = _render_table(formatted.of("key") + formatted.body_columns)
    return [*blocks, shared_distributions, grid, captions.describe_interval_columns(table), formatted.note]


def _render_table(columns: list[FormattedColumn]) -> str:
    """Return `columns` as a Markdown table, with the numbers aligned right."""
    headings = [column.name if column.role == "key" else column.name.replace("_", " ") for column in columns]
    alignments = ["--:" if column.role == "figure" else ":--" for column in columns]
    rows = [list(map(_render_plain_text, headings)), alignments, *zip(*map(_format_cells, columns), strict=True)]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)


def _format_cells(column: FormattedColumn) -> list[str]:
    """Return the cells of `column` as Markdown, with keys and distributions as inline code."""
    if column.role == "figure":
        return column.cells
    render_cell = _render_plain_text if column.role == "words" else _render_code_span
    return list(map(render_cell, column.cells))


def _render_sentence(sentence: Sentence) -> str:
    """Return `sentence` as Markdown."""
    return "".join(map(_render_span, sentence))


def _render_span(span: str) -> str:
    """Return `span` as inline code, bold text or plain text, according to its class."""
    if isinstance(span, CodeSpan):
        return _render_code_span(span)
    text = _escape_markdown(span)
    return f"**{text}**" if isinstance(span, StrongSpan) else text


def _render_plain_text(text: str) -> str:
    """Return `text` on one line, with Markdown syntax escaped."""
    return _escape_markdown(one_line(text))


def _escape_markdown(text: str) -> str:
    """Escape markup, links and math in `text`. A zero-width space keeps an `@name` from notifying anyone."""
    return re.sub(r"[\\`*_\[\]<>&#~$!]|:(?=//)|(?<=www)\.", r"\\\g<0>", text).replace("@", "@&#8203;")


def _render_code_span(text: str) -> str:
    """Return `text` as inline code on one line, shortened if it is very long. Empty text stays empty."""
    text = format_spec_text(text)
    if not text:
        return ""
    longest_backtick_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest_backtick_run + 1)
    padding = " " if longest_backtick_run else ""
    return f"{fence}{padding}{text}{padding}{fence}"
