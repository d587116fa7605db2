"""Univariate distributions along many grid lines, by local polynomial interpolation of their log densities."""

from functools import cache, cached_property

import numpy as np

from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray

STENCIL_SIZE = 10
"""The number of nodes in one interpolation stencil."""
_GAUSS_LEGENDRE_RULE = np.polynomial.legendre.leggauss(6)  # Integrates one cell.
_GAUSS_LEGENDRE_NODES = (_GAUSS_LEGENDRE_RULE[0] + 1) / 2
_GAUSS_LEGENDRE_WEIGHTS = _GAUSS_LEGENDRE_RULE[1] / 2
_MAX_LOG_DENSITY_OVERSHOOT = (
    0.5  # Above a cell's higher node. Near a steep drop, a polynomial overshoots without limit.
)
_QUANTILE_ATOL = 1e-9  # As a fraction of a cell.
_MAX_QUANTILE_ITERATIONS = 40  # Enough for bisection alone to reach that tolerance.


@cache
def _build_lagrange_matrix(size: int, shift: int) -> FloatArray:
    """Return the matrix from values at `size` consecutive integers, starting at ``-shift``, to polynomial coefficients.

    The coefficients are in increasing order of degree. The matrix is padded with zeros to `STENCIL_SIZE`.
    """
    nodes = np.arange(size, dtype=float) - shift
    matrix = np.zeros((STENCIL_SIZE, STENCIL_SIZE))
    for j in range(size):
        other_nodes = np.delete(nodes, j)
        matrix[:size, j] = np.poly(other_nodes)[::-1] / np.prod(nodes[j] - other_nodes)
    return matrix


@cache
def _build_lagrange_table() -> FloatArray:
    """Return every matrix of `_build_lagrange_matrix`, indexed by ``[size, shift]``."""
    matrices = [
        [_build_lagrange_matrix(max(2, size), shift) for shift in range(STENCIL_SIZE)]
        for size in range(STENCIL_SIZE + 1)
    ]
    return np.array(matrices)


def _evaluate_polynomial(coefficients: FloatArray, x: FloatArray) -> FloatArray:
    """Evaluate polynomials at `x` by Horner's rule. The first axis of `coefficients` is the degree."""
    total = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        total += coefficient
        total *= x
    return total + coefficients[0]


class LogDensityInterpolant:
    """One normalized distribution for each line of a grid.

    A *cell* lies between two consecutive nodes of a line, and there is no mass outside the cells. In every method,
    `line_indices` broadcasts against the other arrays.
    """

    def __init__(
        self,
        line_indices: IndexArray,
        grid_indices: IndexArray,
        log_densities: FloatArray,
        spacing: float,
        offset: float,
    ) -> None:
        """Interpolate `log_densities` at the positions ``spacing * (grid_indices + offset)`` on `line_indices`.

        The arrays have shape ``(node_count,)``, and are sorted by line and then by grid index. Lines are numbered from
        0, and each has at least one cell.
        """
        self.spacing = spacing
        self.offset = offset
        self.line_count = int(line_indices.max(initial=-1)) + 1
        self._log_densities = log_densities
        self._index_origin = grid_indices.min(initial=0) - 1
        self._line_key_stride = grid_indices.max(initial=0) - self._index_origin + 2
        starts_cell = (np.diff(line_indices) == 0) & (np.diff(grid_indices) == 1)
        self._cell_nodes = np.flatnonzero(starts_cell)
        self._cell_lines = line_indices[self._cell_nodes]
        self._cell_grid_indices = grid_indices[self._cell_nodes]
        self._cell_keys = self._cell_lines * self._line_key_stride + (self._cell_grid_indices - self._index_origin)
        line_offsets = np.searchsorted(self._cell_lines, np.arange(self.line_count + 1))
        self._first_cells = line_offsets[:-1]
        self._last_cells = line_offsets[1:] - 1
        # Each cell's stencil is as nearly centered as its run of consecutive nodes allows.
        run_offsets = np.flatnonzero(np.concatenate([[True], ~starts_cell, [True]]))
        cell_runs = np.cumsum(~starts_cell)[self._cell_nodes]
        self._stencil_sizes = np.minimum(STENCIL_SIZE, np.diff(run_offsets))[cell_runs]
        centered_starts = self._cell_nodes - (STENCIL_SIZE // 2 - 1)
        last_starts = run_offsets[cell_runs + 1] - self._stencil_sizes
        self._stencil_starts = np.clip(centered_starts, run_offsets[cell_runs], last_starts)
        higher_ends = np.maximum(log_densities[self._cell_nodes], log_densities[self._cell_nodes + 1])
        self._max_log_densities = higher_ends + _MAX_LOG_DENSITY_OVERSHOOT

    def compute_stencil(self, line_indices: IndexArray, x: FloatArray) -> tuple[IndexArray, FloatArray]:
        """Return the nodes around `x` on `line_indices`, and their interpolation weights, ``(STENCIL_SIZE, ...)``."""
        cells, fractions, _ = self._locate_cell(line_indices, x)
        sizes = self._stencil_sizes[cells]
        shifts = (self._cell_nodes - self._stencil_starts)[cells]
        lagrange_coefficients = np.moveaxis(_build_lagrange_table()[sizes, shifts], (-2, -1), (0, 1))
        weights = _evaluate_polynomial(lagrange_coefficients, fractions)
        stencil_offsets = np.arange(STENCIL_SIZE).reshape(-1, *[1] * cells.ndim)
        return self._stencil_starts[cells] + np.minimum(stencil_offsets, sizes - 1), weights

    def support(self, line_indices: IndexArray) -> tuple[FloatArray, FloatArray]:
        """Return the start of the first cell and the end of the last cell of each of `line_indices`."""
        lower = self._compute_position(self._first_cells[line_indices], 0.0)
        upper = self._compute_position(self._last_cells[line_indices], 1.0)
        return lower, upper

    def log_density(self, line_indices: IndexArray, x: FloatArray) -> FloatArray:
        """Return the normalized log density at `x` on `line_indices`; ``-inf`` outside the cells."""
        cells, fractions, is_inside = self._locate_cell(line_indices, x)
        log_normalizers = np.log(self._line_masses[line_indices] * self.spacing)
        log_densities = self._interpolate_log_density(cells, fractions) - log_normalizers
        return np.where(is_inside, log_densities, np.where(np.isnan(x), x, -np.inf))

    def compute_tail_probability(self, line_indices: IndexArray, x: FloatArray, upper: bool) -> FloatArray:
        """Return the probability below `x` on `line_indices`, or above it if `upper`."""
        cells, fractions, _ = self._locate_cell(line_indices, x)
        tail_masses = self._cumulative_masses[int(upper), cells] + self._integrate_partial_cell(cells, fractions, upper)
        return np.minimum(1, tail_masses / self._line_masses[line_indices])

    def quantile(self, line_indices: IndexArray, p: FloatArray, upper: bool) -> FloatArray:
        """Return the position on `line_indices` with probability `p` below it, or above it if `upper`."""
        line_indices, p = np.broadcast_arrays(line_indices, p)
        tail_masses = p * self._line_masses[line_indices]
        cells = self._find_quantile_cells(line_indices, tail_masses, upper)
        partial_masses = tail_masses - self._cumulative_masses[int(upper), cells]
        x = self._compute_position(cells, self._invert_partial_cell(cells, partial_masses, upper))
        x = np.where(p == 1, self.support(line_indices)[not upper], x)
        return np.where((p >= 0) & (p <= 1), x, np.nan)

    def _find_quantile_cells(self, line_indices: IndexArray, tail_masses: FloatArray, upper: bool) -> IndexArray:
        """Bisect `line_indices` for the cell in which the lower (or `upper`) tail's mass reaches `tail_masses`."""
        cumulative_masses = self._cumulative_masses[int(upper)]
        near = self._first_cells[line_indices]
        far = self._last_cells[line_indices]
        if upper:
            near, far = far, near
        step_towards_near = 1 if upper else -1
        while np.any(near != far):
            middle = (near + far + (not upper)) // 2
            is_before_quantile = cumulative_masses[middle] < tail_masses
            far = np.where(is_before_quantile | (near == far), far, middle + step_towards_near)
            near = np.where(is_before_quantile, middle, near)
        return near

    def _invert_partial_cell(self, cells: IndexArray, masses: FloatArray, upper: bool) -> FloatArray:
        """Return the fraction of each of `cells` that has `masses` below it, or above it if `upper`.

        Newton's method is safeguarded by bisection. It needs only a few iterations here, which `find_root` would
        make slower with its overhead.
        """
        min_widths = np.zeros(masses.shape)
        max_widths = np.ones(masses.shape)
        widths = np.clip(masses / self._cell_masses[cells], 0, 1)
        for _ in range(_MAX_QUANTILE_ITERATIONS):
            fractions = 1 - widths if upper else widths
            excess = self._integrate_partial_cell(cells, fractions, upper) - masses
            min_widths = np.where(excess < 0, widths, min_widths)
            max_widths = np.where(excess < 0, max_widths, widths)
            newton_widths = widths - excess / np.exp(self._interpolate_log_density(cells, fractions))
            is_bracketed = (newton_widths >= min_widths) & (newton_widths <= max_widths)
            previous_widths = widths
            widths = np.where(is_bracketed, newton_widths, (min_widths + max_widths) / 2)
            if not np.any(np.abs(widths - previous_widths) > _QUANTILE_ATOL):
                break
        return 1 - widths if upper else widths

    @cached_property
    def location_and_scale(self) -> tuple[FloatArray, FloatArray]:
        """Each line's mean and standard deviation, treating the density as uniform within each cell."""
        probabilities = self._cell_masses / self._line_masses[self._cell_lines]
        midpoints = self._compute_position(np.arange(len(probabilities)), 0.5)
        mean = np.add.reduceat(probabilities * midpoints, self._first_cells)
        variance = np.add.reduceat(probabilities * (midpoints - mean[self._cell_lines]) ** 2, self._first_cells)
        return mean, np.sqrt(variance + self.spacing**2 / 12)

    def _compute_position(self, cells: IndexArray, fractions: FloatArray | float) -> FloatArray:
        """Return the coordinate at `fractions` (0 to 1) of the way through `cells`."""
        return self.spacing * (self._cell_grid_indices[cells] + fractions + self.offset)

    def _locate_cell(self, line_indices: IndexArray, x: FloatArray) -> tuple[IndexArray, FloatArray, BoolArray]:
        """Return the last cell of `line_indices` that starts at or below `x`, or else the first.

        Also returns the fraction of that cell below `x`, and whether `x` lies in it.
        """
        positions = x / self.spacing - self.offset
        key_offsets = np.fmin(np.fmax(positions - self._index_origin, 0), self._line_key_stride - 1).astype(int)
        cells = np.searchsorted(self._cell_keys, line_indices * self._line_key_stride + key_offsets, side="right") - 1
        cells = np.maximum(cells, self._first_cells[line_indices])
        fractions = positions - self._cell_grid_indices[cells]
        return cells, np.clip(fractions, 0, 1), (fractions >= 0) & (fractions <= 1)

    def _interpolate_log_density(self, cells: IndexArray, fractions: FloatArray) -> FloatArray:
        """Return the unnormalized log density at `fractions` of the way through `cells`."""
        return np.minimum(_evaluate_polynomial(self._coefficients[:, cells], fractions), self._max_log_densities[cells])

    def _integrate_partial_cell(self, cells: IndexArray, fractions: FloatArray, upper: bool) -> FloatArray:
        """Return the unnormalized mass of `cells` below `fractions`, or above them if `upper`, by Gauss-Legendre."""
        start = fractions if upper else 0.0
        width = 1 - fractions if upper else fractions
        coefficients = self._coefficients[:, cells]
        max_log_densities = self._max_log_densities[cells]
        densities = (
            np.exp(np.minimum(_evaluate_polynomial(coefficients, start + width * node), max_log_densities))
            for node in _GAUSS_LEGENDRE_NODES
        )
        return width * sum(weight * density for weight, density in zip(_GAUSS_LEGENDRE_WEIGHTS, densities, strict=True))

    @cached_property
    def _coefficients(self) -> FloatArray:
        """Each cell's log density as a polynomial in the fraction of the cell, ``(STENCIL_SIZE, cell_count)``."""
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(self._log_densities, (0, STENCIL_SIZE)), STENCIL_SIZE)
        # Cells whose stencils have the same size and shift share one matrix.
        stencil_codes = (self._stencil_sizes * STENCIL_SIZE + self._cell_nodes - self._stencil_starts).astype(np.uint8)
        order = np.argsort(stencil_codes, kind="stable")
        cells_by_code = np.split(order, np.cumsum(np.bincount(stencil_codes))[:-1])
        coefficients = np.empty((len(stencil_codes), STENCIL_SIZE))
        for stencil_code, cells in enumerate(cells_by_code):
            if len(cells):
                matrix = _build_lagrange_matrix(*divmod(stencil_code, STENCIL_SIZE))
                coefficients[cells] = windows[self._stencil_starts[cells]] @ matrix.T
        return coefficients.T

    @cached_property
    def _cell_masses(self) -> FloatArray:
        """The unnormalized mass of each cell, in units of `spacing`."""
        values = np.vander(_GAUSS_LEGENDRE_NODES, STENCIL_SIZE, increasing=True) @ self._coefficients
        np.minimum(values, self._max_log_densities, out=values)
        return _GAUSS_LEGENDRE_WEIGHTS @ np.exp(values, out=values)

    @cached_property
    def _line_masses(self) -> FloatArray:
        """The sum of `_cell_masses` on each line."""
        return np.add.reduceat(self._cell_masses, self._first_cells)

    @cached_property
    def _cumulative_masses(self) -> FloatArray:
        """The mass below and above each cell on its line, ``(2, cell_count)``, each summed from its own tail."""
        columns = np.arange(len(self._cell_lines)) - self._first_cells[self._cell_lines] + 1
        table = np.zeros((len(self._first_cells), columns.max(initial=0) + 2))
        table[self._cell_lines, columns] = self._cell_masses
        below = table.cumsum(axis=1)
        above = table[:, ::-1].cumsum(axis=1)[:, ::-1]
        return np.stack([below[self._cell_lines, columns - 1], above[self._cell_lines, columns + 1]])
