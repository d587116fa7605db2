"""The style and the labels of all plots. Sizes suit a phone's width, and the colors suit color-blind readers.

Each artist is styled explicitly, because `rcParams` is shared with the caller's threads.
"""

import math
from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import FixedFormatter, MaxNLocator, NullLocator, ScalarFormatter
from numpy.typing import ArrayLike

from bayesspec.numerics.array_types import FloatArray
from bayesspec.report.sheet import one_line, truncate_middle
from bayesspec.results import ReportTable

FIGURE_WIDTH_INCHES = 5.0
_FIGURE_HEIGHT_INCHES = 2.7
BLUE = "#1f66ad"
ORANGE = "#d9720b"
GREEN = "#12866b"
GRAY = "#737d8a"
LIGHT_GRAY = "#eceef1"
SERIES_COLORS = (BLUE, ORANGE, GREEN, "#b0559b", "#56a8dc", "#8a6d1d", "#3b4350", "#c93c3c")
LINE_WIDTH = 1.8
TEXT_COLOR = "#2a313b"
FONT_SIZE = 10
_FONT_FAMILY = "DejaVu Sans"  # Bundled with matplotlib, so that text measures the same on every machine.
_AXIS_COLOR = "#9aa3af"
_AXIS_WIDTH = 0.8
_LAYOUT_PADDING = 0.04167  # Inches; matplotlib's default.
_LEGEND_FONT_SIZE = 9.5
_LEGEND_ROW_HEIGHT_INCHES = 0.21
_MAX_TICK_INTERVALS = 6
# Lengths in characters; empirical, for `FIGURE_WIDTH_INCHES` and `FONT_SIZE`.
_MAX_AXIS_LABEL_LENGTH = 56
_MAX_SERIES_LABEL_LENGTH = 22
_MAX_LEGEND_TITLE_LENGTH = 30
_MAX_LEGEND_WIDTH = 70
_LEGEND_HANDLE_WIDTH = 6


def create_figure() -> Figure:
    """Create an empty figure of the standard size."""
    layout = ConstrainedLayoutEngine(h_pad=_LAYOUT_PADDING, w_pad=_LAYOUT_PADDING, hspace=0.02, wspace=0.02)
    figure = Figure(
        figsize=(FIGURE_WIDTH_INCHES, _FIGURE_HEIGHT_INCHES),
        layout=layout,
        facecolor="white",
        edgecolor="white",
        frameon=True,
    )
    # The layout iterates from these margins, which are matplotlib's defaults.
    figure.subplotpars.update(left=0.125, bottom=0.11, right=0.9, top=0.88, wspace=0.2, hspace=0.2)
    return figure


def create_axes(figure: Figure) -> Axes:
    """Add one styled pair of axes to `figure`."""
    axes = figure.subplots()
    style_axes(axes)
    return axes


def style_axes(axes: Axes) -> None:
    """Style the frame, ticks, grid and future lines of the empty `axes`."""
    axes.set(facecolor="white", axisbelow=True, xmargin=0.05, ymargin=0.05)
    axes.set_prop_cycle(linewidth=[LINE_WIDTH], linestyle=["-"], markeredgewidth=[1])
    for side, spine in axes.spines.items():
        spine.set(visible=side in ("left", "bottom"), edgecolor=_AXIS_COLOR, linewidth=_AXIS_WIDTH)
    axes.grid(False, which="both")
    axes.tick_params(left=True, bottom=True, top=False, right=False, direction="out", length=3.5, width=_AXIS_WIDTH)
    axes.tick_params(color=_AXIS_COLOR, pad=3.5, labelcolor="#4a5361", labelsize=FONT_SIZE)
    axes.tick_params(grid_color="#e8ebef", grid_linewidth=_AXIS_WIDTH, grid_linestyle="-", grid_alpha=1)
    for axis in (axes.xaxis, axes.yaxis):
        formatter = ScalarFormatter(useOffset=True, useMathText=False, useLocale=False, usetex=False)
        formatter.set_powerlimits((-4, 7))
        axis.set_major_formatter(formatter)
        axis.set_minor_locator(NullLocator())
        axis.labelpad = 4
        axis.label.set(color=TEXT_COLOR, fontsize=FONT_SIZE)
        axis.get_offset_text().set(color="#4a5361", fontsize=FONT_SIZE)


def set_tick_labels(axis: Axis, positions: ArrayLike, labels: list[str]) -> None:
    """Put `labels` at `positions` on `axis`. matplotlib's `set_ticklabels` would swap the global warning filters."""
    axis.set_ticks(positions)
    axis.set_major_formatter(FixedFormatter(labels))


def style_painted_artists(figure: Figure) -> None:
    """Set the line ends, and the font but not the size of every text, in the painted `figure`."""
    for line in figure.findobj(Line2D):
        line.set_solid_capstyle("projecting")
    for text in figure.findobj(Text):
        font = FontProperties(
            family=[_FONT_FAMILY],
            style="normal",
            variant="normal",
            weight="normal",
            stretch="normal",
            size=text.get_fontsize(),
        )
        text.set(fontproperties=font, usetex=False, parse_math=True)


def escape_label(text: str, max_length: int = _MAX_AXIS_LABEL_LENGTH) -> str:
    """Return `text` on one line, shortened to `max_length` and escaped for matplotlib.

    matplotlib parses text between dollar signs as math, and omits a label that starts with `_` from a legend.
    """
    label = truncate_middle(one_line(text), max_length).replace("$", r"\$")
    return label.replace("_", "\u200b_", 1) if text.lstrip().startswith("_") else label


def format_subject_label(table: ReportTable) -> str:
    """Return the axis label for the subject of `table`, with the number of observations if it is their total."""
    label = escape_label(table.metadata.get("subject", table.query))
    repeat_count = table.metadata.get("repeat", "1")
    return label if repeat_count == "1" else f"{label}, total of {repeat_count}"


def format_series_label(labels: Iterable[str | None]) -> str:
    """Join the non-empty `labels` into one short, escaped label for a legend entry or a tick."""
    return escape_label(", ".join(filter(None, labels)), _MAX_SERIES_LABEL_LENGTH)


def format_row_label(table: ReportTable, row_index: int) -> str:
    """Return a short label from the keys of `table` at `row_index`, or from the table's name if there are none."""
    return format_series_label([", ".join(table.get_row_labels(row_index).values()) or table.name])


def format_legend_title(key_names: list[str], series_count: int) -> str | None:
    """Return the legend title for `series_count` series that differ in `key_names`, or None without keys.

    The title says so if there are more series than colors, since the others are not drawn.
    """
    if not key_names:
        return None
    title = escape_label(", ".join(key_names), _MAX_LEGEND_TITLE_LENGTH)
    if series_count > len(SERIES_COLORS):
        title += f" (the first {len(SERIES_COLORS)} of {series_count:,})"
    return title


def mask_infinite(values: FloatArray) -> FloatArray:
    """Return `values` with NaN, which matplotlib skips, in place of infinity."""
    return np.where(np.isfinite(values), values, np.nan)


def set_x_tick_locator(axes: Axes, integers_only: bool) -> None:
    """Give the x axis of `axes` a few ticks at round numbers, which are integers if `integers_only`."""
    axes.xaxis.set_major_locator(MaxNLocator(_MAX_TICK_INTERVALS, integer=integers_only, steps=[1, 2, 5, 10]))


def hide_y_axis(axes: Axes) -> None:
    """Remove the y ticks and the left spine of `axes`."""
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)


def _compute_legend_width(labels: list[str], column_count: int) -> int:
    """Estimate the width in characters of a legend with `labels` in `column_count` columns, filled one by one."""
    return sum(max(map(len, column)) + _LEGEND_HANDLE_WIDTH for column in np.array_split(labels, column_count))


def add_legend(figure: Figure, title: str | None = None) -> None:
    """Add a legend with `title` above the axes of `figure`, in as many columns as fit, and increase its height.

    A figure without labeled artists is unchanged.
    """
    labels = [label for axes in figure.axes for label in axes.get_legend_handles_labels()[1]]
    if not labels:
        return
    candidate_counts = range(len(labels), 1, -1)
    column_count = next(
        (count for count in candidate_counts if _compute_legend_width(labels, count) <= _MAX_LEGEND_WIDTH), 1
    )
    legend = figure.legend(
        loc="outside upper center",
        ncols=column_count,
        title=title,
        frameon=False,
        fontsize=_LEGEND_FONT_SIZE,
        title_fontsize=FONT_SIZE,
        labelcolor=TEXT_COLOR,
        handlelength=1.5,
        handleheight=0.7,
        handletextpad=0.5,
        columnspacing=1.2,
        labelspacing=0.5,
        borderpad=0.4,
        borderaxespad=0.5,
        numpoints=1,
        scatterpoints=1,
        markerscale=1,
    )
    legend.get_title().set_color(TEXT_COLOR)
    line_count = math.ceil(len(labels) / column_count) + bool(title)
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_HEIGHT_INCHES * line_count)
