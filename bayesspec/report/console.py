"""A report as text for a terminal or a pipe."""

from bayesspec import number_format
from bayesspec.report import captions, prose
from bayesspec.report.sentences import CodeSpan, Sentence
from bayesspec.report.sheet import (
    FormattedColumn,
    FormattedTable,
    escape_unprintable,
    format_spec_text,
    get_inner_query_function,
    one_line,
    sheet,
)
from bayesspec.report.sparkline import compute_x_range, is_drawable, render_sparkline
from bayesspec.report.terminal import (
    ANSI_BOLD,
    ANSI_BOLD_YELLOW,
    ANSI_CYAN,
    ANSI_DIM,
    COLUMN_GAP,
    INDENT,
    PLAIN_TERMINAL,
    Terminal,
    compute_display_width,
)
from bayesspec.results import ModelSummary, ReportContent, ReportTable, ReportWarning, RowCount

_MAX_DISPLAYED_ROWS = 20  # With its heading, a result fits a 24-line terminal.
_MAX_SPLIT_TABLE_ROWS = _MAX_DISPLAYED_ROWS // 2  # A split table lists each row twice.
# Widths in terminal columns, chosen for readability.
_MAX_HEADING_WIDTH = 80
_MAX_DENSITY_WIDTH = 48
_MAX_SPARKLINE_WIDTH = 26
_MIN_SPARKLINE_WIDTH = 12
_QUERIES_WITH_PROSE = ("compare", "best", "require")


def render_report(report: ReportContent, terminal: Terminal = PLAIN_TERMINAL) -> str:
    """Return `report` as text for `terminal`. The warnings come last, so that they do not scroll out of view."""
    tables = list(report.results.values())
    blocks = [
        terminal.format_title(one_line(report.title or "")),
        *(_render_model(model, terminal) for model in report.models if model.statements),
        _render_row_counts(report.rows, terminal),
        *(_render_result_lines(table, terminal) for table in tables),
        terminal.wrap_text(captions.describe_accuracy(tables), "", "", ANSI_DIM),
        _render_warnings(report.warnings, terminal),
    ]
    return terminal.join_blocks(blocks)


def render_result(table: ReportTable) -> str:
    """Return `table` and its heading as plain text, 80 columns wide."""
    return "\n".join(_render_result_lines(table, PLAIN_TERMINAL))


def _render_model(model: ModelSummary, terminal: Terminal) -> list[str]:
    """Return the lines, for `terminal`, that list the statements and the inference methods of `model`."""
    entries: list[tuple[str, str]] = [
        (statement.role, format_spec_text(statement.text)) for statement in model.statements
    ]
    for method, names in model.group_variables_by_method().items():
        entries.append(("method", f"{escape_unprintable(', '.join(names))}: {one_line(method)}"))
    heading = f"Model {escape_unprintable(model.name or '')}".strip()
    return [terminal.apply_style(heading, ANSI_BOLD), *terminal.format_labeled_entries(entries)]


def _render_row_counts(counts: tuple[RowCount, ...], terminal: Terminal) -> list[str]:
    """Return the lines of the Data section for `terminal`, or none if `counts` is empty."""
    lines = [terminal.apply_style("Data", ANSI_BOLD)] if counts else []
    for count in counts:
        lines += terminal.wrap_text(f"{escape_unprintable(count.table)}: {captions.describe_row_count(count)}")
    return lines


def _render_warnings(warnings: tuple[ReportWarning, ...], terminal: Terminal) -> list[str]:
    """Return the lines of the Warnings section for `terminal`, or none if `warnings` is empty."""
    lines = [terminal.apply_style("Warnings", ANSI_BOLD_YELLOW)] if warnings else []
    for warning in warnings:
        lines += terminal.wrap_text(f"{warning.code}: {one_line(warning.message)}", subsequent_indent=INDENT * 2)
    return lines


def _render_result_lines(table: ReportTable, terminal: Terminal) -> list[str]:
    """Return the lines for `table` on `terminal`: a heading, then a summary of its single row, or rows and notes."""
    lines = _render_heading(table, terminal)
    if summary := captions.summarize_single_row(table):
        return lines + _render_sentences(summary, terminal)
    formatted = sheet(table, _MAX_DISPLAYED_ROWS)
    if table.query_function in _QUERIES_WITH_PROSE or not table.row_count:
        lines += _render_sentences(prose.describe_result(table), terminal)
    shared_entries = [(column.name, column.cells[0]) for column in formatted.shared_distribution_columns]
    lines += terminal.format_labeled_entries(shared_entries)
    if get_inner_query_function(table) != "distribution":
        lines += terminal.format_table(formatted.of("key"), formatted.body_columns)
    elif table.row_count == 1:
        lines += _render_density(table, terminal)
        lines += terminal.format_table(formatted.of("key"), formatted.body_columns)
    else:
        lines += _render_distribution_table(table, formatted, terminal)
    for note in (captions.describe_interval_columns(table), formatted.note):
        lines += terminal.wrap_text(note, ansi_code=ANSI_DIM)
    return lines


def _render_sentences(sentences: list[Sentence], terminal: Terminal) -> list[str]:
    """Wrap `sentences` for `terminal`, with backticks around each code span that contains a space."""

    def render_span(span: str) -> str:
        return f"`{span}`" if isinstance(span, CodeSpan) and " " in span else span

    return [line for sentence in sentences for line in terminal.wrap_text("".join(map(render_span, sentence)))]


def _render_heading(table: ReportTable, terminal: Terminal) -> list[str]:
    """Return the heading of `table` for `terminal`: the query, a horizontal rule and the method.

    A query that is too long goes on the lines below the rule.
    """
    name = format_spec_text(table.name)
    query = format_spec_text(table.query)
    method = captions.describe_method(table)
    available_width = min(terminal.width, _MAX_HEADING_WIDTH) - len(method) - 2
    max_title_width = available_width - 2
    title = query if name == query else f"{name} = {query}"
    continuation = ""
    if compute_display_width(terminal.replace_unencodable(title)) > max_title_width:
        title = "query" if name == query else terminal.truncate_to_width(name, max_title_width)
        continuation = f"= {query}"
    rule = "─" * (available_width - compute_display_width(terminal.replace_unencodable(title)))
    return [
        terminal.apply_style(title, ANSI_BOLD) + terminal.apply_style(f" {rule} {method}", ANSI_DIM),
        *terminal.wrap_text(continuation, subsequent_indent=INDENT * 2, ansi_code=ANSI_BOLD),
    ]


def _render_density(table: ReportTable, terminal: Terminal) -> list[str]:
    """Return a two-line sparkline and its axis for the first row of `table`, sized for `terminal`, or no lines."""
    curves = table.extras.compute_coarse_density(0)
    if not is_drawable(curves) or len(curves.x) < 2:
        return []
    x_range = compute_x_range([curves])
    width = min(_MAX_DENSITY_WIDTH, terminal.width - 2 * len(INDENT))
    lines = render_sparkline(curves, x_range, width, height=2)
    axis = terminal.apply_style(_render_axis(x_range, len(lines[0])), ANSI_DIM)
    return [*(INDENT + terminal.apply_style(line.rstrip(), ANSI_CYAN) for line in lines), INDENT + axis]


def _render_distribution_table(table: ReportTable, formatted: FormattedTable, terminal: Terminal) -> list[str]:
    """Lay out `formatted`, the displayed rows of the distribution summary `table`, with a sparkline for each row.

    If `terminal` is too narrow, the closed forms move to a separate table, or are omitted if there are many rows.
    """
    keys = formatted.of("key")
    distribution_columns = [column for column in formatted.body_columns if column.role == "law"]
    other_columns = [column for column in formatted.body_columns if column.role != "law"]

    def render_with_sparklines(columns: list[FormattedColumn]) -> list[str]:
        width = min(terminal.compute_remaining_width(keys, columns) - len(COLUMN_GAP), _MAX_SPARKLINE_WIDTH)
        return terminal.format_table(keys, columns + _build_sparkline_column(table, formatted.row_indices, width))

    if terminal.compute_remaining_width(keys, formatted.body_columns) > _MIN_SPARKLINE_WIDTH + len(COLUMN_GAP):
        return render_with_sparklines(formatted.body_columns)
    if distribution_columns and len(formatted.row_indices) <= _MAX_SPLIT_TABLE_ROWS:
        return [*render_with_sparklines(distribution_columns), "", *terminal.format_table(keys, other_columns)]
    return render_with_sparklines(other_columns)


def _build_sparkline_column(table: ReportTable, row_indices: list[int], width: int) -> list[FormattedColumn]:
    """Return a list of one column with a sparkline for each of `row_indices` in `table`, on a common axis.

    The list is empty if `width`, in terminal columns, is too small, or if no row has a density.
    """
    if width < _MIN_SPARKLINE_WIDTH:
        return []
    row_curves = [table.extras.compute_coarse_density(row_index) for row_index in row_indices]
    drawable_curves = [curves for curves in row_curves if is_drawable(curves)]
    if not drawable_curves:
        return []
    x_range = compute_x_range(drawable_curves)
    lines = [render_sparkline(curves, x_range, width, 1)[0] if is_drawable(curves) else "" for curves in row_curves]
    axis = _render_axis(x_range, max(map(len, lines)))
    return [FormattedColumn(axis, "words", lines)] if len(axis) <= width else []


def _render_axis(x_range: tuple[float, float], width: int) -> str:
    """Return the bounds of `x_range` joined by a rule, `width` characters long if they fit."""
    lower, upper = (number_format.format_tick(bound, x_range[1] - x_range[0]) for bound in x_range)
    if lower == upper:
        return lower
    rule = "─" * max(width - len(lower) - len(upper) - 2, 1)
    return f"{lower} {rule} {upper}"
