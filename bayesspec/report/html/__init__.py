"""A report as a self-contained HTML page, or as a fragment for a notebook."""

from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from bayesspec.report import captions, plots
from bayesspec.report.html.graph import render_model_diagram
from bayesspec.report.html.mathml import render_statement
from bayesspec.report.prose import describe_result
from bayesspec.report.sentences import CodeSpan, Sentence, StrongSpan, parse_warning_message
from bayesspec.report.sheet import FormattedColumn, align_decimal_points, one_line, sheet, truncate_middle
from bayesspec.results import ReportContent, ReportTable

MAX_PLOTS = 40  # Bounds the rendering time and the size of a page.
_MAX_CELL_LENGTH = 200  # Characters; cells do not wrap.
_SPAN_TEMPLATES = {CodeSpan: "<code>{}</code>", StrongSpan: "<strong>{}</strong>"}


def render_report(report: ReportContent) -> str:
    """Return `report` as an HTML document with inline styles and plots, and no scripts."""
    return str(_load_template_macros().render_page(report))


def render_fragment(report: ReportContent) -> str:
    """Return `report` as a `<div>` whose styles affect nothing outside it."""
    return str(_load_template_macros().render_fragment(report))


def render_result(table: ReportTable) -> str:
    """Return `table` and its plot as a `<div>` whose styles affect nothing outside it."""
    return str(_load_template_macros().render_result(table))


@cache
def _load_template_macros() -> Any:
    """Compile the Jinja template once, and return the module whose attributes are its macros."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "format_cells": _format_cells,
        "one_line": one_line,
        "render_sentence": _render_sentence,
        "truncate_middle": truncate_middle,
    }
    environment.globals |= {
        "captions": captions,
        "describe_result": describe_result,
        "max_plots": MAX_PLOTS,
        "parse_warning_message": parse_warning_message,
        "render_model_diagram": render_model_diagram,
        "render_plot": lambda table: Markup(plots.render_result_svg(table) or ""),
        "render_statement": render_statement,
        "sheet": sheet,
    }
    return environment.get_template("report.html.jinja").module


def _format_cells(column: FormattedColumn) -> list[str]:
    """Return the cells of `column`, with numbers padded to align at the decimal point and long text shortened."""
    if column.role == "figure":
        return align_decimal_points(column.cells, "\N{FIGURE SPACE}")
    return [truncate_middle(cell, _MAX_CELL_LENGTH) for cell in column.cells]


def _render_sentence(sentence: Sentence) -> Markup:
    """Return `sentence` as escaped HTML, with `<code>` and `<strong>` around the spans of those classes."""
    return Markup().join(Markup(_SPAN_TEMPLATES.get(type(span), "{}")).format(span) for span in sentence)
