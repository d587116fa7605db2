"""The plot for each kind of query. Only matplotlib's `Figure` is used, since pyplot has global state."""

from collections.abc import Callable

from matplotlib.figure import Figure

from bayesspec.errors import SpecError
from bayesspec.numerics.blas_threads import limit_blas_threads
from bayesspec.report.plots import densities, lines, rows
from bayesspec.report.plots.style import create_figure, style_painted_artists
from bayesspec.report.plots.svg_output import render_svg
from bayesspec.report.sheet import get_inner_query_function, group_rows_by_keys, select_main_column
from bayesspec.report.sparkline import is_drawable
from bayesspec.results import ReportTable

type PlotFunction = Callable[[Figure, ReportTable], None]

# Empirical limits for legibility.
_MIN_LINE_POINTS = 5  # Fewer quantiles or densities are drawn as a forest plot.
_MAX_DENSITY_ROWS = 24  # One density can have a row for each interval of its highest-density region.
_MAX_OVERLAID_DENSITIES = 4


def plot_result(table: ReportTable) -> Figure:
    """Return the plot for `table` as a matplotlib figure. Raises `SpecError` if it has no rows or no numbers."""
    plot_function = _select_plot_function(table)
    if plot_function is None:
        raise SpecError(f"`{table.name}` has no figures to plot")
    return _draw_figure(plot_function, table)


def render_result_svg(table: ReportTable) -> str | None:
    """Return the plot for `table` as an `<svg>` element, or None if there is none or it would only repeat one row."""
    plot_function = _select_plot_function(table)
    is_redundant = table.row_count == 1 and plot_function in (rows.plot_forest, rows.plot_probability_bars)
    if plot_function is None or is_redundant:
        return None
    return render_svg(_draw_figure(plot_function, table), table.name)


def _draw_figure(plot_function: PlotFunction, table: ReportTable) -> Figure:
    """Return a new, styled figure on which `plot_function` has drawn `table`."""
    figure = create_figure()
    # Curves are computed on first use, and must not depend on whether another run holds the BLAS limit.
    with limit_blas_threads():
        plot_function(figure, table)
    style_painted_artists(figure)
    return figure


def _select_plot_function(table: ReportTable) -> PlotFunction | None:
    """Return the plot function for the query and the row count of `table`, or None without rows or numbers."""
    if not table.row_count or select_main_column(table) is None:
        return None
    if table.query_function in ("trajectory", "sensitivity"):
        return lines.plot_lines
    if table.query_function in ("quantile", "density") and table.row_count >= _MIN_LINE_POINTS:
        return lines.plot_lines
    if table.query_function == "draws":
        return densities.plot_histogram
    if density_plot := _select_density_plot(table):
        return density_plot
    if table.query_function == "bayes_factor" and table.row_count == 1:
        return rows.plot_bayes_factor
    if get_inner_query_function(table) in ("best", "compare", "P", "check"):
        return rows.plot_probability_bars
    return rows.plot_forest


def _select_density_plot(table: ReportTable) -> PlotFunction | None:
    """Return the function that plots the densities of `table`, or None if it has none or too many."""
    if table.query_function not in ("distribution", "interval", "check") or table.row_count > _MAX_DENSITY_ROWS:
        return None
    if not is_drawable(table.extras.compute_curves(0)):
        return None
    group_count = len(group_rows_by_keys(table, list(table.keys)))
    if group_count == 1:
        return densities.plot_predictive_check if table.query_function == "check" else densities.plot_density
    if group_count == table.row_count <= _MAX_OVERLAID_DENSITIES and table.query_function != "check":
        return densities.plot_overlaid_densities
    return None
