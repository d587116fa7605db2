"""Plots of densities and histograms."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayesspec import number_format
from bayesspec.numerics.array_types import FloatArray
from bayesspec.report.plots import rows
from bayesspec.report.plots.style import (
    BLUE,
    FONT_SIZE,
    GRAY,
    LIGHT_GRAY,
    LINE_WIDTH,
    ORANGE,
    SERIES_COLORS,
    add_legend,
    create_axes,
    escape_label,
    format_legend_title,
    format_row_label,
    format_series_label,
    format_subject_label,
    hide_y_axis,
    mask_infinite,
    set_x_tick_locator,
    style_axes,
)
from bayesspec.report.sentences import format_interval_name
from bayesspec.report.sheet import format_distribution_form, format_table_row, group_rows_by_keys
from bayesspec.report.sparkline import compute_min_spacing, compute_total_mass, compute_x_range, is_drawable
from bayesspec.results import DensityCurves, ReportTable

# All of these are empirical, chosen for legibility.
_MAX_BARS = 80  # A discrete distribution with more values is drawn as a curve.
_BAR_WIDTH_FRACTION = 0.7  # Of the spacing between discrete values.
_HISTOGRAM_BIN_COUNT = 40
_HISTOGRAM_RANGE_PROBABILITIES = (0.001, 0.999)
_POINT_MASS_HEIGHT_FRACTION = 0.92  # Of the height of the axes.
_LIKELIHOOD_TAIL_PROBABILITY = 0.02  # The mass of each tail that may lie outside the x range.
_PRIOR_TAIL_PROBABILITY = 0.03
_MIN_VISIBLE_PRIOR_MASS = 0.8  # A prior with less mass in the range of its curve does not extend the x range,
_MAX_PRIOR_RANGE_RATIO = 2.5  # nor does one that would widen it by more than this factor.
_POLE_MARGIN_DIVISOR = 100  # Next to a pole, 1% of the x range is ignored for the y limit.
_MAX_COMPARISON_HEIGHT_RATIO = 2  # Other curves are clipped at this multiple of the density's maximum.
_X_MARGIN_FRACTION = 0.04
_MIN_DISCRETE_MARGIN_SPACINGS = 0.6
_Y_MARGIN_FACTOR = 1.06
# The heights in a figure with densities above a forest plot.
_OVERLAY_BASE_HEIGHT_INCHES = 2.3
_OVERLAY_AXES_HEIGHT_INCHES = 1.7
_FOREST_PADDING_INCHES = 0.1


def plot_density(figure: Figure, table: ReportTable) -> None:
    """Draw the single distribution in `table` on `figure`, with its interval shaded.

    The data, the prior, the scaled likelihood and the plug-in density are added where they are available.
    """
    axes = create_axes(figure)
    curves = table.extras.compute_curves(0)
    assert curves
    if curves.observed_histogram:
        edges, densities = curves.observed_histogram
        axes.stairs(densities, edges, fill=True, facecolor=LIGHT_GRAY, edgecolor=GRAY, linewidth=0.7, label="data")
    comparisons = {
        "prior": (curves.prior, GRAY, "--"),
        "scaled likelihood": (curves.likelihood, ORANGE, ":"),
        "plug-in": (curves.plug_in, ORANGE, "--"),
    }
    for label, (values, color, line_style) in comparisons.items():
        if values is not None:
            _draw_curve(axes, curves, values, color=color, linestyle=line_style, linewidth=1.5, label=label, zorder=3)
    _draw_curve(axes, curves, curves.density, color=BLUE, label=format_distribution_form(table))
    _draw_point_masses(axes, curves, BLUE)
    intervals = zip(table.columns["lower"], table.columns["upper"], strict=True)
    _shade_intervals(axes, curves, intervals, BLUE, format_interval_name(table))
    _configure_axes(axes, [curves], format_subject_label(table))
    add_legend(figure)


def plot_overlaid_densities(figure: Figure, table: ReportTable) -> None:
    """Draw the density of each row of `table` on common axes of `figure`, above a forest plot of their intervals."""
    forest_height = rows.FOREST_ROW_HEIGHT_INCHES * table.row_count + _FOREST_PADDING_INCHES
    figure.set_figheight(_OVERLAY_BASE_HEIGHT_INCHES + forest_height)
    axes, forest_axes = figure.subplots(2, sharex=True, height_ratios=[_OVERLAY_AXES_HEIGHT_INCHES, forest_height])
    style_axes(axes)
    style_axes(forest_axes)
    drawn_curves = []
    for row_index in range(table.row_count):
        row_curves = table.extras.compute_curves(row_index)
        if not is_drawable(row_curves):
            continue
        # The prior, the likelihood and the data are not drawn, so they must not affect the axis limits.
        curves = replace(row_curves, prior=None, likelihood=None, plug_in=None, observed_histogram=None)
        color = SERIES_COLORS[row_index]
        interval = (table.columns["lower"][row_index], table.columns["upper"][row_index])
        _draw_curve(axes, curves, curves.density, color=color, label=format_row_label(table, row_index))
        _draw_point_masses(axes, curves, color)
        _shade_intervals(axes, curves, [interval], color)
        drawn_curves.append(curves)
    _configure_axes(axes, drawn_curves, "")
    axes.tick_params(bottom=False)
    rows.draw_intervals(forest_axes, table, SERIES_COLORS[: table.row_count])
    add_legend(figure)


def plot_predictive_check(figure: Figure, table: ReportTable) -> None:
    """Draw on `figure` the replicated statistic of the `check` in `table`, shaded above its observed value."""
    axes = create_axes(figure)
    curves = table.extras.compute_curves(0)
    assert curves
    observed = table.columns["observed"][0]
    texts = format_table_row(table, 0)
    _draw_curve(axes, curves, curves.density, color=BLUE, label="replicated")
    axes.axvline(observed, color=ORANGE, linewidth=LINE_WIDTH, label=f"observed, {texts['observed']}")
    _shade_intervals(axes, curves, [(observed, np.inf)], ORANGE, f"p-value {texts['p_value']}")
    statistic = escape_label(table.metadata.get("statistic", "statistic"))
    _configure_axes(axes, [curves], f"{statistic} of {format_subject_label(table)}", [observed])
    add_legend(figure)


def plot_histogram(figure: Figure, table: ReportTable) -> None:
    """Draw on `figure` a histogram of the draws in `table` for each of the first few groups, with common bins."""
    axes = create_axes(figure)
    series_keys = list(table.keys)[:-1]
    rows_by_series = group_rows_by_keys(table, series_keys)
    draws_by_series = {
        labels: table.columns["value"][row_indices]
        for labels, row_indices in islice(rows_by_series.items(), len(SERIES_COLORS))
    }
    edges = _compute_bin_edges(np.concatenate(list(draws_by_series.values())))
    alpha = 0.5 if series_keys else 0.75
    for (labels, draws), color in zip(draws_by_series.items(), SERIES_COLORS, strict=False):
        axes.stairs(*np.histogram(draws, edges), fill=True, color=color, alpha=alpha, label=format_series_label(labels))
    axes.set(xlabel=format_subject_label(table), ylabel="draws")
    add_legend(figure, format_legend_title(series_keys, len(rows_by_series)))


def _compute_bin_edges(draws: FloatArray) -> FloatArray:
    """Return histogram edges for `draws` without their extreme tails. Integers in a short range get a bin each."""
    draws = draws[np.isfinite(draws)]
    lower, upper = np.quantile(draws, _HISTOGRAM_RANGE_PROBABILITIES, method="nearest") if len(draws) else (0, 0)
    if upper - lower <= _MAX_BARS and np.all(draws == draws.round()):
        return np.arange(lower - 0.5, upper + 1)
    return np.linspace(lower, upper, _HISTOGRAM_BIN_COUNT + 1)


def _draw_curve(axes: Axes, curves: DensityCurves, values: FloatArray, **style: Any) -> None:
    """Plot `values` against the x of `curves` on `axes` in the line `style`, with markers for few discrete values."""
    if curves.discrete and len(curves.x) <= _MAX_BARS:
        style |= {"marker": "o", "markersize": 4, "linewidth": 0.8}
    axes.plot(curves.x, mask_infinite(values), **style)


def _draw_point_masses(axes: Axes, curves: DensityCurves, color: str) -> None:
    """Mark each point mass of `curves` on `axes` in `color`, with a line of fixed height and its probability."""
    height = _POINT_MASS_HEIGHT_FRACTION
    for location, probability in curves.point_masses:
        axes.axvline(location, ymax=height, color=color, linewidth=LINE_WIDTH, marker="o", markevery=[1], markersize=5)
        axes.annotate(
            number_format.format_percent(probability),
            xy=(location, height),
            xytext=(-6, 0),
            xycoords=axes.get_xaxis_transform(),
            textcoords="offset points",
            ha="right",
            va="center",
            color=color,
            size=FONT_SIZE,
        )


def _shade_intervals(
    axes: Axes, curves: DensityCurves, intervals: Iterable[tuple[float, float]], color: str, label: str = ""
) -> None:
    """Fill the area under the density of `curves` within `intervals` on `axes` in `color`, with one legend `label`."""
    x = curves.x
    density = np.nan_to_num(curves.density, posinf=0)
    for lower, upper in intervals:
        shaded_x = x[(lower <= x) & (x <= upper)]
        style: dict[str, Any] = {"color": color, "alpha": 0.22, "linewidth": 0, "label": label}
        if curves.discrete and len(x) <= _MAX_BARS and not curves.observed_histogram:
            bar_width = _BAR_WIDTH_FRACTION * compute_min_spacing(curves)
            axes.bar(shaded_x, np.interp(shaded_x, x, density), bar_width, **style)
        else:
            shaded_x = np.clip([lower, *shaded_x, upper], x[0], x[-1])
            axes.fill_between(shaded_x, np.interp(shaded_x, x, density), **style)
        label = ""


def _find_required_x_values(curves: DensityCurves, x_range: tuple[float, float]) -> list[float]:
    """Return the x values of `curves` that must be visible, in addition to `x_range`, the bulk of the densities.

    They cover the point masses, the data, the nearby part of the likelihood, and a prior that is not much wider.
    """
    range_width = np.ptp(x_range)
    x_values = [location for location, _ in curves.point_masses]
    if curves.observed_histogram:
        edges, _ = curves.observed_histogram
        x_values += [edges[0], edges[-1]]
    if curves.likelihood is not None:
        likelihood = DensityCurves(curves.x, curves.likelihood, curves.discrete)
        if is_drawable(likelihood):
            bounds = compute_x_range([likelihood], _LIKELIHOOD_TAIL_PROBABILITY)
            x_values += np.clip(bounds, x_range[0] - range_width / 2, x_range[1] + range_width / 2).tolist()
    if curves.prior is not None:
        prior = DensityCurves(curves.x, curves.prior, curves.discrete)
        if is_drawable(prior) and compute_total_mass(prior) > _MIN_VISIBLE_PRIOR_MASS:
            bounds = compute_x_range([prior], _PRIOR_TAIL_PROBABILITY)
            if np.ptp([*bounds, *x_range]) <= _MAX_PRIOR_RANGE_RATIO * range_width:
                x_values += bounds
    return x_values


def _compute_y_limit(curves: DensityCurves, x_range: tuple[float, float]) -> float:
    """Return the upper y limit for `curves`, ignoring a pole at an end of `x_range`, which would flatten the rest."""
    density = np.nan_to_num(curves.density, nan=0.0, posinf=np.finfo(float).max)
    if not curves.discrete and density.argmax() in (0, len(density) - 1):
        margin = np.ptp(x_range) / _POLE_MARGIN_DIVISOR
        is_interior = (curves.x > x_range[0] + margin) & (curves.x < x_range[1] - margin)
        density = density[is_interior] if density[is_interior].any() else np.nan_to_num(mask_infinite(curves.density))
    comparisons = [curves.prior, curves.likelihood, curves.plug_in]
    if curves.observed_histogram:
        comparisons.append(curves.observed_histogram[1])
    maxima = [np.nanmax(mask_infinite(values), initial=0) for values in comparisons if values is not None]
    clipped_maxima = np.minimum(maxima, _MAX_COMPARISON_HEIGHT_RATIO * density.max())
    return max([density.max(), *clipped_maxima])


def _configure_axes(
    axes: Axes, drawn_curves: list[DensityCurves], x_label: str, required_x: Iterable[float] = ()
) -> None:
    """Set the limits, the ticks and `x_label` of `axes`, so that `drawn_curves` and finite `required_x` are visible."""
    x_range = compute_x_range(drawn_curves)
    x_values = [*x_range, *filter(np.isfinite, required_x)]
    for curves in drawn_curves:
        x_values += _find_required_x_values(curves, x_range)
    lower, upper = min(x_values), max(x_values)
    y_limit = max(_compute_y_limit(curves, x_range) for curves in drawn_curves)
    is_discrete = all(curves.discrete for curves in drawn_curves)
    spacing = compute_min_spacing(drawn_curves[0]) if is_discrete else 0.0
    margin = max((upper - lower) * _X_MARGIN_FRACTION, _MIN_DISCRETE_MARGIN_SPACINGS * spacing)
    axes.set(xlim=(lower - margin, upper + margin), ylim=(0, y_limit * _Y_MARGIN_FACTOR), xlabel=x_label)
    set_x_tick_locator(axes, integers_only=spacing >= 1)
    if is_discrete:
        axes.set_ylabel("probability")
    else:
        hide_y_axis(axes)
