"""A trapezoid grid in sinh-transformed coordinates, evaluated only where the density is non-negligible.

*Grid coordinates* are written t, and unconstrained coordinates u. A *key* is a node's integer index vector packed into
one integer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from bayesspec.inference.optimization.mode_search import DensityMode
from bayesspec.inference.target_density import TargetDensity
from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray

LOG_DENSITY_CUTOFF_BY_DIMENSION = {1: 150.0, 2: 40.0, 3: 40.0}
"""A grid extends until the log density is this far below its maximum. In one dimension, tails are cheap to follow."""
EXTENDED_LOG_DENSITY_CUTOFF = 100.0
"""The cutoff for a moment that depends on the far part of a power tail."""
_KEY_BITS = 62  # Divided among the axes; a key stays a positive 64-bit integer.
# The other values are empirical.
_MIN_SHEAR_RATIO = 0.5  # Smaller off-diagonal entries, relative to the diagonal, are dropped from a transform.
_SEED_RADIUS = 5  # In nodes, around each mode.
_RAY_BUDGET_DIVISOR = 16  # One round's rays add at most the node limit divided by this.
_KEY_MARGIN_DIVISOR = 8  # Indices stay the node limit divided by this below overflow, which exceeds any ray.


@dataclass(frozen=True)
class GridTransform:
    """The map ``u = center + matrix @ sinh(t / sinh_scale)``: linear near the center, and geometric in the tails."""

    center: FloatArray
    matrix: FloatArray
    """Lower triangular, with a positive diagonal."""
    sinh_scale: FloatArray

    @classmethod
    def from_modes(
        cls,
        modes: Sequence[DensityMode],
        is_sheared: bool = True,
        min_sinh_scale: float = 4.0,
        step_size: float = 1.0,
    ) -> GridTransform:
        """Build a transform in which a unit of t is at most about `step_size` standard deviations at each of `modes`.

        It follows strong correlations if `is_sheared`, and is nearly linear for at least `min_sinh_scale` units of t.
        """
        narrowest = min(modes, key=lambda mode: mode.log_mass - mode.log_density)
        cholesky = np.linalg.qr(narrowest.basis.T).R.T
        cholesky = cholesky * np.sign(np.diag(cholesky))
        # A mild correlation costs few nodes, and without a shear each variable depends on one axis only.
        cholesky[np.abs(cholesky) < _MIN_SHEAR_RATIO * np.diag(cholesky)[:, None]] = 0
        if not is_sheared:
            cholesky = np.diag(np.diag(cholesky))
        widths = np.array([1 / np.linalg.norm(mode.whitening_matrix @ cholesky, axis=0) for mode in modes])
        distances = np.abs([np.linalg.solve(cholesky, mode.point - narrowest.point) for mode in modes])
        sinh_scale = np.maximum(min_sinh_scale, (distances / widths).max(axis=0))
        return cls(narrowest.point, cholesky * widths.min(axis=0) * step_size * sinh_scale, sinh_scale)

    def to_unconstrained(self, grid_coordinates: FloatArray) -> FloatArray:
        """Map `grid_coordinates`, shape ``(node_count, dimension)``, to unconstrained points."""
        return self.center + np.sinh(grid_coordinates / self.sinh_scale) @ self.matrix.T

    def to_grid_coordinates(self, points: FloatArray) -> FloatArray:
        """Map unconstrained `points`, shape ``(point_count, dimension)``, to grid coordinates."""
        return self.sinh_scale * np.arcsinh(np.linalg.solve(self.matrix, (points - self.center).T).T)

    def compute_log_jacobian(self, grid_coordinates: FloatArray) -> FloatArray:
        """Return the log Jacobian determinant of `to_unconstrained` at `grid_coordinates`, shape ``(node_count,)``."""
        log_determinant = np.linalg.slogdet(self.matrix / self.sinh_scale)[1]
        return np.log(np.cosh(grid_coordinates / self.sinh_scale)).sum(axis=1) + log_determinant


@dataclass(frozen=True)
class SparseGrid:
    """The evaluated nodes ``t = spacing * (node_indices + offset)``, sorted by key, with the log density of t."""

    transform: GridTransform
    spacing: FloatArray
    offset: FloatArray
    node_indices: IndexArray
    """Shape ``(node_count, dimension)``."""
    log_densities: FloatArray
    log_density_cutoff: float

    @cached_property
    def grid_coordinates(self) -> FloatArray:
        """The nodes' coordinates t, shape ``(node_count, dimension)``."""
        return self.spacing * (self.node_indices + self.offset)

    @cached_property
    def log_masses(self) -> FloatArray:
        """The log of each node's density times the volume of a cell."""
        return self.log_densities + np.log(self.spacing).sum()

    @property
    def is_within_cutoff(self) -> BoolArray:
        """Whether each node's log density is within `log_density_cutoff` of the maximum."""
        return self.log_densities > self.log_densities.max() - self.log_density_cutoff

    def find_boundary_points(self) -> tuple[FloatArray, FloatArray]:
        """Return the unconstrained points of the nodes of zero density, and the largest log mass next to each."""
        keys = pack_indices(self.node_indices)
        empty_nodes = np.flatnonzero(np.isneginf(self.log_densities))
        neighbor_keys = keys[empty_nodes, None] + _compute_neighbor_key_offsets(len(self.offset))
        neighbors = np.minimum(np.searchsorted(keys, neighbor_keys), len(keys) - 1)
        neighbor_log_masses = np.where(keys[neighbors] == neighbor_keys, self.log_masses[neighbors], -np.inf)
        return self.transform.to_unconstrained(self.grid_coordinates[empty_nodes]), neighbor_log_masses.max(axis=1)


def pack_indices(indices: IndexArray) -> IndexArray:
    """Return one integer key for each row of `indices`. The keys sort in the rows' lexicographic order."""
    dimension = indices.shape[1]
    bits = _KEY_BITS // dimension
    return (indices + (1 << (bits - 1))) @ (1 << (bits * np.arange(dimension)[::-1]))


def _unpack_keys(keys: IndexArray, dimension: int) -> IndexArray:
    """Invert `pack_indices`: return the indices of `keys`, shape ``(len(keys), dimension)``."""
    bits = _KEY_BITS // dimension
    shifts = bits * np.arange(dimension)[::-1]
    return ((keys[:, None] >> shifts) & ((1 << bits) - 1)) - (1 << (bits - 1))


def _compute_neighbor_key_offsets(dimension: int) -> IndexArray:
    """Return what one step up, and then down, each of `dimension` axes adds to a key."""
    forward = 1 << (_KEY_BITS // dimension * np.arange(dimension))
    return np.concatenate([forward, -forward])


def _sort_unique_keys(keys: IndexArray) -> IndexArray:
    """Return the distinct `keys`, flattened and sorted."""
    keys = np.sort(keys, axis=None)
    return keys[np.diff(keys, prepend=-1) != 0]


def _is_key_absent(keys: IndexArray, sorted_keys: IndexArray) -> BoolArray:
    """Return whether each of `keys` is missing from the non-empty `sorted_keys`."""
    return sorted_keys[np.minimum(np.searchsorted(sorted_keys, keys), len(sorted_keys) - 1)] != keys


def _evaluate_grid_log_density(
    target: TargetDensity, transform: GridTransform, grid_coordinates: FloatArray
) -> FloatArray:
    """Return the log density of `target` at `grid_coordinates`, including the Jacobian of `transform`."""
    log_densities = target.evaluate_log_density(transform.to_unconstrained(grid_coordinates))
    return np.nan_to_num(log_densities + transform.compute_log_jacobian(grid_coordinates), nan=-np.inf, neginf=-np.inf)


@np.errstate(all="ignore")
def halve_axis_spacing(target: TargetDensity, grid: SparseGrid, axis: int) -> SparseGrid:
    """Return `grid` with half the spacing along `axis`, evaluating `target` beside each node within the cutoff."""
    dimension = len(grid.offset)
    step = np.eye(dimension, dtype=int)[axis]
    spacing = grid.spacing / (1 + step)
    offset = grid.offset * (1 + step)
    old_indices = grid.node_indices * (1 + step)
    seed_indices = old_indices[grid.is_within_cutoff]
    new_keys = np.concatenate([pack_indices(seed_indices + step), pack_indices(seed_indices - step)])
    new_indices = _unpack_keys(_sort_unique_keys(new_keys), dimension)
    new_log_densities = _evaluate_grid_log_density(target, grid.transform, spacing * (new_indices + offset))
    log_densities = np.concatenate([grid.log_densities, new_log_densities])
    indices = np.concatenate([old_indices, new_indices])
    order = np.argsort(pack_indices(indices), kind="stable")
    return SparseGrid(grid.transform, spacing, offset, indices[order], log_densities[order], grid.log_density_cutoff)


def flood_fill_grid(
    target: TargetDensity,
    transform: GridTransform,
    spacing: float,
    offset: FloatArray,
    mode_points: FloatArray,
    coarser_grid: SparseGrid | None,
    max_node_count: int,
    log_density_cutoff: float,
) -> SparseGrid | None:
    """Evaluate `target` on the grid with `transform`, `spacing` and `offset`, by flood fill.

    The fill starts at `mode_points` and at the mass of `coarser_grid`, and stops `log_density_cutoff` below the
    maximum. Returns None if it needs more than `max_node_count` nodes, or indices too large for a key.
    """
    dimension = target.dimension
    seed_indices = _compute_seed_indices(transform.to_grid_coordinates(mode_points) / spacing - offset)
    if coarser_grid:
        seed_indices = np.concatenate([seed_indices, _compute_refined_indices(coarser_grid, spacing, offset)])
    pending_keys = _sort_unique_keys(pack_indices(seed_indices))
    keys = np.zeros(0, int)
    log_densities = np.zeros(0)
    key_steps = _compute_neighbor_key_offsets(dimension)
    max_index = (1 << (_KEY_BITS // dimension - 1)) - max_node_count // _KEY_MARGIN_DIVISOR
    max_ray_length = 1.0
    while len(pending_keys):
        indices = _unpack_keys(pending_keys, dimension)
        if len(keys) + len(pending_keys) > max_node_count or np.abs(indices).max() > max_index:
            return None
        new_log_densities = _evaluate_grid_log_density(target, transform, spacing * (indices + offset))
        insertion_points = np.searchsorted(keys, pending_keys)
        keys = np.insert(keys, insertion_points, pending_keys)
        log_densities = np.insert(log_densities, insertion_points, new_log_densities)
        neighbor_keys = key_steps[:, None] + pending_keys[new_log_densities > log_densities.max() - log_density_cutoff]
        directions, nodes = np.nonzero(_is_key_absent(neighbor_keys, keys))
        # Rays that lengthen from round to round cross a long tail in few calls.
        affordable_length = max_node_count // (_RAY_BUDGET_DIVISOR * len(directions) + 1)
        ray_length = max(1, min(int(max_ray_length), affordable_length))
        ray_keys = neighbor_keys[directions, nodes, None] + key_steps[directions, None] * np.arange(ray_length)
        pending_keys = _sort_unique_keys(ray_keys)
        pending_keys = pending_keys[_is_key_absent(pending_keys, keys)]
        max_ray_length = min(max_node_count, max_ray_length * (1 + 1 / dimension**2))
    node_indices = _unpack_keys(keys, dimension)
    return SparseGrid(transform, np.full(dimension, spacing), offset, node_indices, log_densities, log_density_cutoff)


def _compute_seed_indices(centers: FloatArray) -> IndexArray:
    """Return the node indices in a ball around each of `centers`, fractional indices ``(mode_count, dimension)``."""
    dimension = centers.shape[1]
    cube = product(range(-_SEED_RADIUS, _SEED_RADIUS + 1), repeat=dimension)
    ball = np.array([step for step in cube if np.dot(step, step) <= _SEED_RADIUS**2])
    return (np.rint(centers).astype(int)[:, None] + ball).reshape(-1, dimension)


def _compute_refined_indices(coarser_grid: SparseGrid, spacing: float, offset: FloatArray) -> IndexArray:
    """Return the indices, on the grid with `spacing` and `offset`, of the nodes that lie in cells of `coarser_grid`.

    Cells below its log-density cutoff are skipped. `spacing` must be at least half that of `coarser_grid`.
    """
    centers = coarser_grid.grid_coordinates[coarser_grid.is_within_cutoff] / spacing - offset
    half_widths = coarser_grid.spacing / spacing / 2
    first_indices = np.ceil(centers - half_widths).astype(int)
    has_second_node = first_indices + 1 < centers + half_widths
    corners = np.array(list(product((0, 1), repeat=len(offset))))
    return np.concatenate([first_indices[has_second_node[:, corner == 1].all(axis=1)] + corner for corner in corners])
