"""Densities drawn with block characters, and the measurements of `DensityCurves` that plots use too."""

from collections.abc import Sequence
from typing import TypeGuard

import numpy as np

from bayesspec.numerics.array_types import FloatArray
from bayesspec.results import DensityCurves

BLOCK_CHARACTERS = " ▁▂▃▄▅▆▇█"
_STEPS_PER_LINE = len(BLOCK_CHARACTERS) - 1
_DEFAULT_TAIL_PROBABILITY = 0.001  # Per tail. Empirical: the density beyond it is too low to see.
_MAX_COLUMNS_PER_VALUE = 4  # Keeps the bars of a distribution with few values narrow.
_BLANK_HEIGHT_STEPS = 0.2  # Subtracted before rounding up, so that a negligible mass is blank. Empirical.
_POINT_MASS_HALF_WIDTH = 1e-9  # Relative to the range of x; so narrow that a point mass falls within one column.


def compute_x_range(
    all_curves: Sequence[DensityCurves], tail_probability: float = _DEFAULT_TAIL_PROBABILITY
) -> tuple[float, float]:
    """Return the bounds of the range that omits at most `tail_probability` on either side of each of `all_curves`."""
    bounds = []
    for curves in all_curves:
        x, cumulative_mass = _compute_cumulative_mass(curves)
        total_mass = cumulative_mass[-1]
        bound_masses = [tail_probability * total_mass, (1 - tail_probability) * total_mass]
        lower_index, upper_index = np.searchsorted(cumulative_mass, bound_masses)
        if curves.discrete:
            bounds += [curves.x[lower_index // 2], curves.x[upper_index // 2]]
        else:
            bounds += [x[max(lower_index - 1, 0)], x[upper_index]]
    return float(min(bounds)), float(max(bounds))


def compute_min_spacing(curves: DensityCurves) -> float:
    """Return the smallest gap between the x values of `curves`, or 1 if there is only one value."""
    return float(np.diff(curves.x).min()) if len(curves.x) > 1 else 1.0


def is_drawable(curves: DensityCurves | None) -> TypeGuard[DensityCurves]:
    """Return whether `curves` exist and have a positive, finite total mass."""
    return curves is not None and len(curves.x) > 0 and 0 < compute_total_mass(curves) < np.inf


def compute_total_mass(curves: DensityCurves) -> float:
    """Return the probability within the x range of `curves`, including its point masses."""
    _, cumulative_mass = _compute_cumulative_mass(curves)
    return float(cumulative_mass[-1])


def render_sparkline(curves: DensityCurves, x_range: tuple[float, float], width: int, height: int) -> list[str]:
    """Draw the density of `curves` over `x_range` as `height` lines of at most `width` characters, top line first.

    Each column shows the mass in its bin, so that a narrow peak is never missed.
    """
    masses = _compute_column_masses(curves, x_range, width)
    full_scale = masses.max()
    if curves.point_masses:
        # Point masses are clipped at twice the tallest other column, so that the density stays visible.
        tallest_other = np.sort(masses)[-2 * len(curves.point_masses) - 1]
        full_scale = min(full_scale, 2 * tallest_other)
    fractions = masses / (full_scale or masses.max() or 1)
    steps = np.ceil(fractions * _STEPS_PER_LINE * height - _BLANK_HEIGHT_STEPS).astype(int)
    lines = []
    for line_index in reversed(range(height)):
        line_steps = np.clip(steps - _STEPS_PER_LINE * line_index, 0, _STEPS_PER_LINE)
        lines.append("".join(BLOCK_CHARACTERS[step] for step in line_steps))
    return lines


def _compute_column_masses(curves: DensityCurves, x_range: tuple[float, float], width: int) -> FloatArray:
    """Return the mass of `curves` for each of at most `width` columns that cover `x_range`.

    For a discrete distribution, every bin holds equally many values, and may be repeated over several columns.
    """
    lower, upper = x_range
    bin_count = width
    columns_per_bin = 1
    if curves.discrete:
        spacing = compute_min_spacing(curves)
        value_count = round((upper - lower) / spacing) + 1
        columns_per_bin = min(max(width // value_count, 1), _MAX_COLUMNS_PER_VALUE)
        values_per_bin = -(-value_count // width)
        bin_count = -(-value_count // values_per_bin)
        upper = lower + (bin_count * values_per_bin - 0.5) * spacing
        lower -= spacing / 2
    bin_edges = np.linspace(lower, upper, bin_count + 1)
    cumulative_mass = np.interp(bin_edges, *_compute_cumulative_mass(curves))
    return np.repeat(np.diff(cumulative_mass), columns_per_bin)


def _compute_cumulative_mass(curves: DensityCurves) -> tuple[FloatArray, FloatArray]:
    """Return the knots and the values of a piecewise linear CDF for `curves`. A discrete value has two knots."""
    x = curves.x
    if curves.discrete:
        probabilities = np.nan_to_num(curves.density, nan=0.0, posinf=0.0)
        cumulative_mass = np.cumsum(probabilities)
        half_spacing = compute_min_spacing(curves) / 2
        knots = np.column_stack([x - half_spacing, x + half_spacing])
        knot_masses = np.column_stack([cumulative_mass - probabilities, cumulative_mass])
        return knots.ravel(), knot_masses.ravel()
    cumulative_mass = np.concatenate([[0], np.cumsum(_compute_segment_masses(curves))])
    for location, probability in curves.point_masses:
        step_bounds = location + np.array([-_POINT_MASS_HALF_WIDTH, _POINT_MASS_HALF_WIDTH]) * np.ptp(x)
        knots = np.union1d(x, step_bounds)
        cumulative_mass = np.interp(knots, x, cumulative_mass) + probability * (knots >= step_bounds[1])
        x = knots
    return x, cumulative_mass


def _compute_segment_masses(curves: DensityCurves) -> FloatArray:
    """Return the mass between adjacent points of the continuous `curves`, shape ``(point_count - 1,)``.

    The trapezoid rule overstates the mass next to a pole. So each segment is capped at twice its lower rectangle, and
    the capped segments share the probability that remains.
    """
    widths = np.diff(curves.x)
    density = np.nan_to_num(curves.density, nan=0.0)
    with np.errstate(over="ignore"):
        trapezoid_masses = np.minimum(widths * (density[1:] / 2 + density[:-1] / 2), 1.0)
        capped_masses = np.minimum(trapezoid_masses, 2 * widths * np.minimum(density[1:], density[:-1]))
    excess_masses = trapezoid_masses - capped_masses
    total_excess = excess_masses.sum()
    remaining_mass = 1 - sum(mass for _, mass in curves.point_masses) - capped_masses.sum()
    return capped_masses + excess_masses * (np.clip(remaining_mass, 0, total_excess) / (total_excess or 1.0))
