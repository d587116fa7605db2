"""Plots with one mark for each row of a result: forest plots and bar charts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import expit

from bayesspec import number_format
from bayesspec.numerics.array_types import FloatArray
from bayesspec.report.plots.style import (
    BLUE,
    FONT_SIZE,
    GRAY,
    ORANGE,
    TEXT_COLOR,
    add_legend,
    create_axes,
    escape_label,
    format_row_label,
    format_series_label,
    format_subject_label,
    hide_y_axis,
    mask_infinite,
    set_tick_labels,
)
from bayesspec.report.sentences import format_interval_name
from bayesspec.report.sheet import (
    get_inner_query_function,
    group_rows_by_keys,
    select_evenly_spaced,
    select_main_column,
)
from bayesspec.results import ReportTable

# Empirical limits for legibility.
_MAX_LABELED_ROWS = 40
_MAX_RANKED_ROWS = 250
_MAX_BARS = 30
_TOP_BAR_COUNT = 15  # The bars that are kept of a comparison with more than `_MAX_BARS` alternatives.
_MIN_LINES_FOR_Y_LABEL = 5
_Y_LABEL_CHARACTERS_PER_LINE = 3
_MAX_QUERY_LABEL_LENGTH = 44
_MIN_LABELED_TAIL = 1e-4  # The 0.01% of the shortened bar labels.
_BAR_AXIS_MARGIN_FACTOR = 1.4  # Leaves space for the label beside the longest bar.
# Figure heights: a fixed part for the axis, and a part for each row.
_RANKED_HEIGHT_INCHES = 3.3
_FOREST_AXIS_HEIGHT_INCHES = 0.75
FOREST_ROW_HEIGHT_INCHES = 0.25
_BAR_AXIS_HEIGHT_INCHES = 0.45
_BAR_ROW_HEIGHT_INCHES = 0.3
_LIGHT_BLUE = "#9dbfe0"
_UNPOOLED_MARKER_STYLE: dict[str, Any] = {"marker": "x", "linestyle": "", "label": "own data alone"}


def plot_forest(figure: Figure, table: ReportTable) -> None:
    """Draw each row's estimate and interval in `table` on `figure`, with its unpooled estimate to show shrinkage."""
    axes = create_axes(figure)
    if table.row_count > _MAX_LABELED_ROWS:
        figure.set_figheight(_RANKED_HEIGHT_INCHES)
        _draw_ranked_intervals(axes, table)
    else:
        figure.set_figheight(_FOREST_AXIS_HEIGHT_INCHES + FOREST_ROW_HEIGHT_INCHES * table.row_count)
        draw_intervals(axes, table, [BLUE] * table.row_count, add_legend_labels=True)
    add_legend(figure)


def draw_intervals(axes: Axes, table: ReportTable, colors: Sequence[str], add_legend_labels: bool = False) -> None:
    """Draw a forest plot of `table` on `axes`, with one of `colors` for each row.

    Rows with equal keys, such as the intervals of one highest-density region, share a line. `add_legend_labels` gives
    the intervals and the point estimates entries in the legend.
    """
    rows_by_line = list(group_rows_by_keys(table, list(table.keys)).values())
    y = np.empty(table.row_count)
    for line_index, row_indices in enumerate(rows_by_line):
        y[row_indices] = line_index
    has_interval = "lower" in table.columns
    if has_interval:
        lower, upper = mask_infinite(table.columns["lower"]), mask_infinite(table.columns["upper"])
        label = format_interval_name(table) if add_legend_labels else ""
        axes.hlines(y, lower, upper, colors=list(colors), linewidth=2, alpha=0.6, label=label)
    estimate_column = _select_point_estimate_column(table)
    if estimate_column:
        estimates = mask_infinite(table.columns[estimate_column])
        label = estimate_column if add_legend_labels and has_interval else ""
        axes.scatter(estimates, y, s=26, linewidths=1, c=list(colors), zorder=3, label=label)
    unpooled_estimates = table.extras.compute_unpooled_estimates()
    if unpooled_estimates is not None:
        color = ORANGE if add_legend_labels else TEXT_COLOR
        axes.plot(mask_infinite(unpooled_estimates), y, color=color, markersize=5, zorder=4, **_UNPOOLED_MARKER_STYLE)
    if estimate_column == "log10":
        axes.axvline(0, color=GRAY, linewidth=1)
    _set_row_labels(axes, [format_row_label(table, row_indices[0]) for row_indices in rows_by_line])
    y_label = ""
    if len(rows_by_line) >= _MIN_LINES_FOR_Y_LABEL:
        y_label = escape_label(", ".join(table.keys), _Y_LABEL_CHARACTERS_PER_LINE * len(rows_by_line))
    axes.set(xlabel=_format_x_axis_label(table), ylabel=y_label)
    axes.grid(axis="x")


def plot_probability_bars(figure: Figure, table: ReportTable) -> None:
    """Draw a bar on `figure` for each probability in `table`.

    With many rows, a comparison keeps only the most probable alternatives, and another query gets a forest plot.
    """
    is_comparison = table.query_function in ("best", "compare")
    has_many_rows = table.row_count > _MAX_BARS
    if has_many_rows and not is_comparison:
        plot_forest(figure, table)
        return
    column_name = select_main_column(table) or ""
    probabilities = table.columns[column_name]
    x_label = _format_probability_axis_label(table)
    is_single_comparison = is_comparison and len(table.keys) == 1
    row_indices = list(range(table.row_count))
    if is_single_comparison or has_many_rows:
        row_indices = np.argsort(-probabilities, kind="stable").tolist()
    if has_many_rows:
        row_indices = row_indices[:_TOP_BAR_COUNT]
        x_label += f" (top {_TOP_BAR_COUNT} of {table.row_count:,})"
    names = [format_row_label(table, row_index) for row_index in row_indices]
    percents = [number_format.format_row_percent(column_name, table.get_row(row_index)) for row_index in row_indices]
    _draw_bars(figure, names, probabilities[row_indices], percents, x_label, highlight_largest=is_single_comparison)


def _format_probability_axis_label(table: ReportTable) -> str:
    """Return the axis label that says what the probabilities in `table` are."""
    goal = "lowest" if table.metadata.get("goal") == "min" else "highest"
    labels = {"best": f"probability of being {goal}", "compare": "posterior probability", "check": "p-value"}
    return labels.get(get_inner_query_function(table), escape_label(table.query))


def plot_bayes_factor(figure: Figure, table: ReportTable) -> None:
    """Draw on `figure` the probabilities of the two hypotheses in the one-row `table`, given even prior odds."""
    names = [format_series_label([table.metadata.get(side, side)]) for side in ("first", "second")]
    log_odds = np.log(10) * table.columns["log10"][0]
    probabilities = expit(log_odds * np.array([1, -1]))
    error = number_format.propagate_error("probability", table.get_row(0))
    percents = [number_format.format_percent(probability, error) for probability in probabilities.tolist()]
    _draw_bars(figure, names, probabilities, percents, "probability, from even odds", highlight_largest=True)


def _format_bar_label(percent: str, probability: float) -> str:
    """Return `percent`, the text of `probability`, or a short bound if it is long and within 0.01% of 0 or 1."""
    if len(percent) <= len("> 99.99%") and "e" not in percent:
        return percent
    if probability < _MIN_LABELED_TAIL:
        return "< 0.01%"
    return "> 99.99%" if probability > 1 - _MIN_LABELED_TAIL else percent


def _draw_bars(
    figure: Figure,
    names: list[str],
    probabilities: FloatArray,
    percents: list[str],
    x_label: str,
    highlight_largest: bool,
) -> None:
    """Draw a horizontal bar on `figure` for each of `probabilities`, between its texts in `names` and `percents`.

    `x_label` is the axis label. With `highlight_largest`, all bars but the longest are light.
    """
    figure.set_figheight(_BAR_AXIS_HEIGHT_INCHES + _BAR_ROW_HEIGHT_INCHES * len(probabilities))
    axes = create_axes(figure)
    lengths = np.nan_to_num(mask_infinite(probabilities))
    colors = [_LIGHT_BLUE if highlight_largest and length < lengths.max() else BLUE for length in lengths]
    bars = axes.barh(range(len(lengths)), lengths, height=0.66, color=colors, edgecolor="none", linewidth=0)
    bar_labels = list(map(_format_bar_label, percents, probabilities, strict=True))
    axes.bar_label(bars, bar_labels, padding=4, color=TEXT_COLOR, fontsize=FONT_SIZE)
    _set_row_labels(axes, names)
    axes.set(xlim=(0, (lengths.max() or 1) * _BAR_AXIS_MARGIN_FACTOR), xticks=[], xlabel=x_label)
    axes.spines["bottom"].set_visible(False)


def _draw_ranked_intervals(axes: Axes, table: ReportTable) -> None:
    """Draw the rows of `table` on `axes` without labels, sorted by estimate and thinned to evenly spaced ranks."""
    estimate_column = _select_point_estimate_column(table)
    has_interval = "lower" in table.columns
    estimates = mask_infinite(table.columns[estimate_column or "lower"])
    finite_count = np.count_nonzero(~np.isnan(estimates))
    sorted_indices = np.argsort(estimates, kind="stable")[:finite_count]
    ranks = select_evenly_spaced(len(sorted_indices), _MAX_RANKED_ROWS)
    row_indices = sorted_indices[ranks]
    if has_interval:
        lower = mask_infinite(table.columns["lower"][row_indices])
        upper = mask_infinite(table.columns["upper"][row_indices])
        axes.hlines(ranks, lower, upper, color=BLUE, linewidth=0.8, alpha=0.35, label=format_interval_name(table))
    unpooled_estimates = table.extras.compute_unpooled_estimates()
    if unpooled_estimates is not None:
        x = mask_infinite(unpooled_estimates[row_indices])
        axes.plot(x, ranks, color=ORANGE, markersize=3, markeredgewidth=0.7, **_UNPOOLED_MARKER_STYLE)
    if estimate_column:
        axes.plot(estimates[row_indices], ranks, color=BLUE, label=estimate_column if has_interval else "")
    hide_y_axis(axes)
    prefix = f"{len(row_indices)} of " if len(row_indices) < table.row_count else ""
    axes.set(xlabel=_format_x_axis_label(table), ylabel=f"{prefix}{table.row_count:,} rows, in order")
    axes.grid(axis="x")


def _set_row_labels(axes: Axes, names: list[str]) -> None:
    """Label y = 0, 1, ... on `axes` with `names`, from the top down, without tick marks or a spine."""
    set_tick_labels(axes.yaxis, range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(left=False)
    axes.spines["left"].set_visible(False)


def _select_point_estimate_column(table: ReportTable) -> str | None:
    """Return the column of `table` to mark with a dot, or None if it has only intervals.

    It is the median if some row has a finite median and no finite mean.
    """
    if "median" in table.columns:
        has_only_median = np.isfinite(table.columns["median"]) & ~np.isfinite(table.columns["mean"])
        if has_only_median.any():
            return "median"
    column_name = select_main_column(table)
    if column_name == "lower":
        return None
    return "log10" if column_name == "bayes_factor" else column_name


def _format_x_axis_label(table: ReportTable) -> str:
    """Return the x axis label for a forest plot of `table`: its subject if it has intervals, or else its query."""
    if "lower" in table.columns:
        return format_subject_label(table)
    prefixes = {"log10": "log10 of ", "log_evidence": "log of "}
    prefix = prefixes.get(_select_point_estimate_column(table) or "", "")
    return prefix + escape_label(table.query, _MAX_QUERY_LABEL_LENGTH)
