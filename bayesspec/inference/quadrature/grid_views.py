"""A quadrature grid viewed as points, lines or planes, from which quantiles, densities and events are computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bayesspec.expressions import Term, apply_operation
from bayesspec.inference.quadrature.interpolated_distributions import GridLineDistribution, InterpolatedLineDistribution
from bayesspec.inference.quadrature.log_density_interpolation import LogDensityInterpolant
from bayesspec.inference.quadrature.sparse_grid import SparseGrid, pack_indices
from bayesspec.numerics.array_types import FloatArray, IndexArray
from bayesspec.numerics.log_weights import normalize_log_weights

_NODE_LOG_WEIGHT_CUTOFF = 55.0
"""Nodes further below the maximum are omitted from lines, so that no stencil spans a very steep drop (empirical)."""
_LINE_LOG_WEIGHT_CUTOFF = 36.0
"""Lines and planes further below the heaviest are omitted: exp(-36) is about the machine epsilon."""


@dataclass(frozen=True)
class GridLines:
    """The lines of a grid that run along one axis."""

    log_weights: FloatArray
    grid_coordinates: FloatArray
    """Each line's position, shape ``(line_count, dimension)``. The column of its own axis is unused."""
    distribution: GridLineDistribution
    """The distribution of the coordinate along each line, with batch shape ``(line_count, 1)``."""


@dataclass(frozen=True)
class GridPlanes:
    """The planes of a grid that an outer and an inner axis span."""

    log_weights: FloatArray
    grid_coordinates: FloatArray
    """Each plane's position, shape ``(plane_count, dimension)``. The columns of its two axes are unused."""
    marginal: GridLineDistribution
    """The distribution of the outer coordinate in each plane, with batch shape ``(plane_count, 1)``."""
    build_conditional: Callable[[FloatArray], InterpolatedLineDistribution]
    """Maps outer coordinates ``(..., plane_count, row_count)`` to the inner one's distribution, with that shape."""


@dataclass(frozen=True)
class _GridNodes:
    """Integer indices ``(node_count, column_count)`` with their log weights."""

    node_indices: IndexArray
    log_weights: FloatArray

    def group_into_lines(self, axis: int) -> _NodesByLine:
        """Group the nodes into lines along `axis`, omitting lines of negligible weight or without adjacent nodes."""
        other_axes = [other for other in range(self.node_indices.shape[1]) if other != axis]
        keys = pack_indices(self.node_indices[:, [*other_axes, axis]])
        order = np.argsort(keys, kind="stable")
        order = order[self.log_weights[order] > self.log_weights.max() - _NODE_LOG_WEIGHT_CUTOFF]
        keys = keys[order]
        node_indices = self.node_indices[order]
        log_weights = self.log_weights[order]

        starts_line = np.diff(keys - node_indices[:, axis], prepend=-1) != 0
        first_nodes = np.flatnonzero(starts_line)
        line_indices = np.cumsum(starts_line) - 1
        max_log_weights = np.maximum.reduceat(log_weights, first_nodes) if len(first_nodes) else log_weights
        relative_log_weights = log_weights - max_log_weights[line_indices]
        line_log_weights = max_log_weights + np.log(np.bincount(line_indices, np.exp(relative_log_weights)))

        has_cell = np.bincount(line_indices[:-1], np.diff(keys) == 1, len(first_nodes)) > 0
        is_line_kept = has_cell & (line_log_weights > line_log_weights.max(initial=-np.inf) - _LINE_LOG_WEIGHT_CUTOFF)
        is_node_kept = is_line_kept[line_indices]
        return _NodesByLine(
            lines=_GridNodes(node_indices[first_nodes[is_line_kept]], line_log_weights[is_line_kept]),
            line_indices=(np.cumsum(is_line_kept) - 1)[line_indices[is_node_kept]],
            axis_indices=node_indices[is_node_kept, axis],
            relative_log_weights=relative_log_weights[is_node_kept],
        )


@dataclass(frozen=True)
class _NodesByLine:
    """Nodes grouped into lines along one axis. The arrays have one element for each node."""

    lines: _GridNodes
    """The first node of each line, with the line's total weight."""
    line_indices: IndexArray
    axis_indices: IndexArray
    """The node's grid index along the axis."""
    relative_log_weights: FloatArray
    """Relative to the heaviest node of the same line."""


class QuadratureGrid:
    """The weighted nodes of one `SparseGrid`, in its grid coordinates t, optionally divided among discrete cases."""

    def __init__(self, grid: SparseGrid, nodes: _GridNodes | None = None) -> None:
        """View `nodes` of `grid`, or by default all its nodes of non-negligible weight."""
        self._sparse_grid = grid
        self._log_weight_cutoff = max(_NODE_LOG_WEIGHT_CUTOFF, grid.log_density_cutoff)
        if nodes is None:
            is_kept = grid.log_densities > grid.log_densities.max() - self._log_weight_cutoff
            nodes = _GridNodes(grid.node_indices[is_kept], normalize_log_weights(grid.log_densities[is_kept]))
        self._nodes = nodes
        self.dimension = len(grid.offset)
        self._lines_by_axis: dict[int, GridLines] = {}
        self._marginal_grids: dict[tuple[int, ...], QuadratureGrid] = {}

    def split_by_case(self, nodes: IndexArray, cases: IndexArray, log_weights: FloatArray) -> QuadratureGrid:
        """Return the grid of the pairs of `nodes` and `cases`, with `log_weights`. The case is an extra last column."""
        node_indices = np.column_stack([self._nodes.node_indices[nodes], cases])
        return QuadratureGrid(self._sparse_grid, _GridNodes(node_indices, normalize_log_weights(log_weights)))

    def select_cases(self, cases: FloatArray) -> QuadratureGrid:
        """Return this grid, which came from `split_by_case`, restricted to `cases` and renormalized."""
        is_selected = np.isin(self._nodes.node_indices[:, -1], cases)
        log_weights = normalize_log_weights(self._nodes.log_weights[is_selected])
        return QuadratureGrid(self._sparse_grid, _GridNodes(self._nodes.node_indices[is_selected], log_weights))

    def marginalize_axes(self, axes: tuple[int, ...]) -> QuadratureGrid:
        """Return the grid with its weights summed over `axes`, where every node then has index 0. Cached."""
        if not axes:
            return self
        if axes not in self._marginal_grids:
            self._marginal_grids[axes] = QuadratureGrid(self._sparse_grid, self._sum_over_axes(axes))
        return self._marginal_grids[axes]

    def _sum_over_axes(self, axes: tuple[int, ...]) -> _GridNodes:
        """Merge the nodes that differ only along `axes`."""
        nodes = self._nodes
        columns = [np.zeros(1, int) if axis in axes else column for axis, column in enumerate(nodes.node_indices.T)]
        minima = np.array([column.min() for column in columns])
        box_shape = [np.ptp(column) + 1 for column in columns]
        offsets = [column - minimum for column, minimum in zip(columns, minima, strict=True)]
        flat_indices = np.broadcast_to(np.ravel_multi_index(offsets, box_shape), len(nodes.node_indices))
        max_log_weight = nodes.log_weights.max()
        totals = np.bincount(flat_indices, np.exp(nodes.log_weights - max_log_weight))
        node_indices = minima + np.column_stack(np.unravel_index(np.flatnonzero(totals), box_shape))
        return _GridNodes(node_indices, max_log_weight + np.log(totals[totals > 0]))

    def find_significant_indices(self, log_weights: FloatArray) -> tuple[IndexArray, ...]:
        """Return, as `np.nonzero` does, the elements of `log_weights` within the grid's cutoff of their maximum."""
        return np.nonzero(log_weights > log_weights.max() - self._log_weight_cutoff)

    def build_unconstrained_expressions(self, grid_coordinates: Sequence[Term]) -> list[Term]:
        """Return each unconstrained coordinate as an expression in `grid_coordinates`.

        Coordinate i increases with ``grid_coordinates[i]``, and does not depend on later ones.
        """
        transform = self._sparse_grid.transform
        sinh_coordinates = [
            apply_operation("sinh", coordinate * (1 / scale))
            for coordinate, scale in zip(grid_coordinates, transform.sinh_scale, strict=True)
        ]
        return [
            apply_operation("add", center, *(sinh * slope for sinh, slope in zip(sinh_coordinates, row, strict=True)))
            for center, row in zip(transform.center, transform.matrix, strict=True)
        ]

    def compute_grid_nodes(self) -> tuple[FloatArray, FloatArray]:
        """Return the nodes' grid coordinates ``(node_count, column_count)`` and normalized log weights."""
        return self._compute_grid_coordinates(self._nodes), self._nodes.log_weights

    def compute_unconstrained_nodes(self) -> tuple[FloatArray, FloatArray]:
        """Return the nodes' unconstrained coordinates ``(node_count, dimension)`` and normalized log weights."""
        grid_coordinates, log_weights = self.compute_grid_nodes()
        return self._sparse_grid.transform.to_unconstrained(grid_coordinates), log_weights

    def get_lines(self, axis: int) -> GridLines:
        """Return the lines along `axis`, each with its interpolated distribution. Cached."""
        if axis not in self._lines_by_axis:
            grouped = self._nodes.group_into_lines(axis)
            distribution = GridLineDistribution.from_interpolant(self._build_interpolant(grouped, axis))
            grid_coordinates = self._compute_grid_coordinates(grouped.lines)
            self._lines_by_axis[axis] = GridLines(grouped.lines.log_weights, grid_coordinates, distribution)
        return self._lines_by_axis[axis]

    def build_planes(self, outer_axis: int, inner_axis: int) -> GridPlanes:
        """Return the planes of two axes, each as the marginal of `outer_axis` and the conditional of `inner_axis`."""
        inner = self._nodes.group_into_lines(inner_axis)
        inner_interpolant = self._build_interpolant(inner, inner_axis)
        is_other_column = np.arange(inner.lines.node_indices.shape[1]) != inner_axis
        projected_lines = _GridNodes(inner.lines.node_indices * is_other_column, inner.lines.log_weights)
        outer = projected_lines.group_into_lines(outer_axis)
        planes = outer.lines
        marginal = GridLineDistribution.from_interpolant(self._build_interpolant(outer, outer_axis))
        # Find the inner line that each node of the marginal is the sum of.
        marginal_indices = planes.node_indices[outer.line_indices]
        marginal_indices[:, outer_axis] = outer.axis_indices
        inner_line_by_node = np.searchsorted(pack_indices(projected_lines.node_indices), pack_indices(marginal_indices))

        def build_conditional(outer_coordinates: FloatArray) -> InterpolatedLineDistribution:
            positions = np.asarray(outer_coordinates, float)
            stencil_nodes, weights = marginal.interpolant.compute_stencil(marginal.line_indices, positions)
            line_indices = np.moveaxis(inner_line_by_node[stencil_nodes], 0, -1)
            return InterpolatedLineDistribution(inner_interpolant, line_indices, np.moveaxis(weights, 0, -1))

        log_weights = normalize_log_weights(planes.log_weights)
        return GridPlanes(log_weights, self._compute_grid_coordinates(planes), marginal, build_conditional)

    def _compute_grid_coordinates(self, nodes: _GridNodes) -> FloatArray:
        """Convert the indices of `nodes` to grid coordinates, leaving a case column unchanged."""
        grid = self._sparse_grid
        coordinates = nodes.node_indices.astype(float)
        coordinates[:, : self.dimension] = grid.spacing * (coordinates[:, : self.dimension] + grid.offset)
        return coordinates

    def _build_interpolant(self, nodes: _NodesByLine, axis: int) -> LogDensityInterpolant:
        """Build the interpolant of `nodes`, whose lines run along `axis`."""
        grid = self._sparse_grid
        return LogDensityInterpolant(
            nodes.line_indices, nodes.axis_indices, nodes.relative_log_weights, grid.spacing[axis], grid.offset[axis]
        )
