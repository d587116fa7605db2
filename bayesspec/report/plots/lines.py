"""Line plots of a result against a number: the count of rows seen, a varied constant, or an evaluation point."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from bayesspec.numerics.array_types import IndexArray
from bayesspec.report.plots.style import (
    SERIES_COLORS,
    add_legend,
    create_axes,
    escape_label,
    format_legend_title,
    format_series_label,
    format_subject_label,
    mask_infinite,
    set_tick_labels,
    set_x_tick_locator,
)
from bayesspec.report.sentences import format_interval_name
from bayesspec.report.sheet import (
    KEY_NAMES_BY_QUERY,
    get_inner_query_function,
    group_rows_by_keys,
    select_evenly_spaced,
    select_main_column,
)
from bayesspec.results import ReportTable

# Empirical limits for legibility at the width of a figure.
_MAX_POINTS_PER_LINE = 400
_MAX_MARKED_POINTS = 12
_MAX_TICK_LABEL_LENGTH = 8
_MAX_Y_LABEL_LENGTH = 28
_MIN_LOG_SCALE_RATIO = 20  # Of the largest x to the smallest.


def plot_lines(figure: Figure, table: ReportTable) -> None:
    """Plot the main column of `table` against one key on `figure`, with a line for each combination of the others."""
    axes = create_axes(figure)
    x_key = _select_x_axis_key(table)
    x_labels = table.keys[x_key]
    series_keys = [key for key in table.keys if key != x_key]
    rows_by_series = group_rows_by_keys(table, series_keys)
    drawn_series = list(rows_by_series.items())[: len(SERIES_COLORS)]
    main_column = select_main_column(table) or ""
    column_name = "log10" if main_column == "bayes_factor" else main_column
    distinct_labels = dict.fromkeys(label for _, row_indices in drawn_series for label in x_labels[row_indices])
    positions = _compute_label_positions(list(distinct_labels))
    for (labels, row_indices), color in zip(drawn_series, SERIES_COLORS, strict=False):
        sorted_indices = np.array(sorted(row_indices, key=lambda row_index: positions[x_labels[row_index]]))
        drawn_indices = sorted_indices[select_evenly_spaced(len(sorted_indices), _MAX_POINTS_PER_LINE)]
        x = [positions[label] for label in x_labels[drawn_indices]]
        series_label = format_series_label(labels) if series_keys else None
        _draw_series(axes, table, column_name, drawn_indices, x, color, series_label)
    _set_x_ticks(axes, table, positions)
    axes.set(
        xlabel="rows seen" if table.query_function == "trajectory" else escape_label(x_key),
        ylabel=_format_y_axis_label(table, column_name),
    )
    axes.grid(axis="y")
    add_legend(figure, format_legend_title(series_keys, len(rows_by_series)))


def _draw_series(
    axes: Axes,
    table: ReportTable,
    column_name: str,
    row_indices: IndexArray,
    x: list[float],
    color: str,
    series_label: str | None,
) -> None:
    """Draw `column_name` of `table` at `row_indices` against `x` on `axes` in `color`, with a band for any interval.

    `series_label` is the legend entry. It is None for a single series, whose line and band are labeled instead.
    """
    has_interval = "lower" in table.columns
    line_label = series_label
    if series_label is None:
        line_label = column_name if has_interval and column_name != "lower" else ""
    marker = "o" if len(row_indices) <= _MAX_MARKED_POINTS else ""
    y = mask_infinite(table.columns[column_name][row_indices])
    axes.plot(x, y, label=line_label, color=color, marker=marker, markersize=4)
    if not has_interval:
        return
    lower = mask_infinite(table.columns["lower"][row_indices])
    upper = mask_infinite(table.columns["upper"][row_indices])
    if column_name == "lower":
        axes.plot(x, upper, color=color, marker=marker, markersize=4)
    band_label = format_interval_name(table) if series_label is None else ""
    axes.fill_between(x, lower, upper, color=color, alpha=0.16, linewidth=0, label=band_label)


def _set_x_ticks(axes: Axes, table: ReportTable, positions: dict[str, float]) -> None:
    """Set the x ticks of `axes` at round numbers, or at `positions`, by label, if `table` is a short `sensitivity`.

    In that case, the axis is logarithmic if the positions are positive and span a wide range.
    """
    if table.query_function != "sensitivity" or len(positions) > _MAX_MARKED_POINTS:
        set_x_tick_locator(axes, integers_only=table.query_function == "trajectory")
        return
    ticks = np.array(list(positions.values()))
    if 0 < ticks.min() <= ticks.max() / _MIN_LOG_SCALE_RATIO:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    set_tick_labels(axes.xaxis, ticks, [escape_label(label, _MAX_TICK_LABEL_LENGTH) for label in positions])


def _select_x_axis_key(table: ReportTable) -> str:
    """Return the key of `table` for the x axis: the query's own key, or the varied constant with the most values."""
    preferred_keys = KEY_NAMES_BY_QUERY.get(table.query_function) or table.metadata.get("varied", "")
    candidates = [key for key in map(str.strip, preferred_keys.split(",")) if key in table.keys] or list(table.keys)
    return max(candidates, key=lambda key: len(set(table.keys[key])))


def _compute_label_positions(labels: list[str]) -> dict[str, float]:
    """Return the x position of each of `labels`: its numeric value, or its index unless all are finite numbers."""
    try:
        numbers = np.array(labels, dtype=float)
    except ValueError:
        numbers = np.array([np.nan])
    positions = numbers.tolist() if np.isfinite(numbers).all() else range(len(labels))
    return dict(zip(labels, positions, strict=True))


def _format_y_axis_label(table: ReportTable, column_name: str) -> str:
    """Return the y axis label for `column_name` of `table`, which is the query's subject where that fits."""
    if table.query_function in ("quantile", "density"):
        return table.query_function
    subject = format_subject_label(table)
    if column_name in ("value", "mean", "lower") and len(subject) <= _MAX_Y_LABEL_LENGTH:
        return subject
    if column_name == "value" and get_inner_query_function(table) == "P":
        return "probability"
    return "log10 Bayes factor" if column_name == "log10" else column_name
