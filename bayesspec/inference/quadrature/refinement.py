"""Successively finer grids under one transform, and the error that their differences imply."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from bayesspec.inference.optimization.mode_search import DensityMode
from bayesspec.inference.quadrature.sparse_grid import (
    EXTENDED_LOG_DENSITY_CUTOFF,
    LOG_DENSITY_CUTOFF_BY_DIMENSION,
    GridTransform,
    SparseGrid,
    flood_fill_grid,
)
from bayesspec.inference.target_density import TargetDensity
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.log_weights import compute_weighted_moments, sum_log_weights

MAX_NODES_BY_DIMENSION = {1: 150_000, 2: 500_000, 3: 1_500_000}
"""The limit on the nodes of one grid."""
_REFINEMENT_TOLERANCE = 1e-7  # Below half a unit in the sixth digit, which queries aim for.
_GRID_OFFSET_INCREMENTS = np.sqrt([2.0, 3.0, 7.0])  # Irrational, so that grids share no nodes and hence no errors.
# The other values are empirical.
_MAX_EVALUATION_COUNT = 1.2e9  # Computed values for one grid. It lowers the node limit of an expensive density...
_MAX_NODE_LIMIT_REDUCTION = 12  # ...by at most this factor.
_INITIAL_GRID_SPACING = 0.8  # In standard deviations at the mode.
_UNIVARIATE_REFINEMENT_RATIO = 1.9  # Ratio of successive spacings.
_MULTIVARIATE_REFINEMENT_RATIO = 1.4
_NODE_GROWTH_MARGIN = 0.9  # A finer grid is assumed to have at least this fraction of its predicted nodes.
_MIN_ROUNDING_ERROR = 1e-13
_FAST_REDUCTION = 25  # After a change falls by this ratio...
_FAST_ERROR_DIVISOR = 5  # ...the finer grid's error is taken to be the change divided by this.
_PREDICTED_REDUCTION_RANGE = (1.5, 100)  # Limits on the ratio of successive changes, for extrapolation.
_MAX_TRUNCATED_PROBABILITY = 1e-4  # More mass beyond the bounds counts as an improper posterior.
_TRUNCATED_TAIL_LENGTH = 4  # Assumed length of a tail beyond the bounds, in initial spacings.


@dataclass(frozen=True)
class GridMoments:
    """The statistics by which two rules are compared. In grid coordinates, the mean and covariance always exist."""

    log_integral: float
    mean: FloatArray
    covariance: FloatArray

    @classmethod
    def from_log_masses(cls, coordinates: FloatArray, log_masses: FloatArray) -> GridMoments:
        """Compute the statistics of `coordinates` ``(node_count, dimension)`` with unnormalized `log_masses`."""
        return cls(sum_log_weights(log_masses), *compute_weighted_moments(coordinates, log_masses))

    def compute_axis_differences(self, other: GridMoments) -> FloatArray:
        """Return, for each axis, the largest difference from `other` in the log integral or a standardized moment."""
        sd = np.sqrt(np.diag(self.covariance))
        covariance_differences = np.abs(self.covariance - other.covariance) / (2 * np.outer(sd, sd))
        differences = np.maximum(np.abs(self.mean - other.mean) / sd, covariance_differences.max(axis=0))
        differences = np.maximum(differences, abs(self.log_integral - other.log_integral))
        return np.nan_to_num(differences, nan=np.inf, posinf=np.inf)

    def compute_max_difference(self, other: GridMoments) -> float:
        """Return the largest of the axis differences from `other`."""
        return self.compute_axis_differences(other).max()


class GridSequence:
    """Successively finer grids under one transform, each computed on first use.

    A *change* is the `GridMoments.compute_max_difference` between two successive grids.
    """

    def __init__(
        self,
        target: TargetDensity,
        transform: GridTransform,
        modes: list[DensityMode],
        has_extended_tails: bool = False,
    ) -> None:
        """Prepare grids of `target` under `transform`, filled outwards from `modes`, of which the first is heaviest.

        `has_extended_tails` raises the log density cutoff and doubles the node limit. Raises `NoAnswer` if floats
        cannot resolve the first mode.
        """
        self.target_density = target
        self.transform = transform
        self.modes = modes
        self.has_extended_tails = has_extended_tails
        self.grids: list[SparseGrid] = []
        self.grid_moments: list[GridMoments] = []
        self._mode_points = np.array([mode.point for mode in modes])
        is_univariate = target.dimension == 1
        self._refinement_ratio = _UNIVARIATE_REFINEMENT_RATIO if is_univariate else _MULTIVARIATE_REFINEMENT_RATIO
        self._log_density_cutoff = LOG_DENSITY_CUTOFF_BY_DIMENSION[target.dimension]
        node_limit = MAX_NODES_BY_DIMENSION[target.dimension]
        affordable_node_count = _MAX_EVALUATION_COUNT / target.evaluation_cost
        self.max_node_count = int(np.clip(affordable_node_count, node_limit / _MAX_NODE_LIMIT_REDUCTION, node_limit))
        if has_extended_tails:
            self._log_density_cutoff = max(self._log_density_cutoff, EXTENDED_LOG_DENSITY_CUTOFF)
            self.max_node_count *= 2
        self._boundary_error = 0.0
        self._insufficient_node_count = 0
        self._rounding_error = _estimate_rounding_error(modes[0])
        if self._rounding_error > 1:
            reason = "floating point cannot resolve the posterior's mode, or cannot represent it"
            raise target.build_convergence_error("quadrature", 0, reason)
        self.tolerance = max(_REFINEMENT_TOLERANCE, self._rounding_error)

    def get_grid(self, refinement_index: int) -> SparseGrid | None:
        """Return the grid at `refinement_index`, computing any that are missing; None if it exceeds the node limit."""
        while len(self.grids) <= refinement_index:
            if not self._add_finer_grid(self.max_node_count):
                return None
        return self.grids[refinement_index]

    def refine_until_converged(self, node_fraction: float = 1.0) -> bool:
        """Add grids of up to `node_fraction` of the node limit, and return whether the error reached `tolerance`."""
        node_limit = MAX_NODES_BY_DIMENSION[self.target_density.dimension]
        max_node_count = min(self.max_node_count, int(node_fraction * node_limit))
        while self.estimate_discretization_error() > self.tolerance:
            if not self._add_finer_grid(max_node_count):
                return False
        return True

    def estimate_discretization_error(self) -> float:
        """Estimate the finest grid's error from the last change; infinite if there are fewer than two grids.

        Under algebraic convergence one change can be small by coincidence, so the last three are then extrapolated.
        """
        changes = [float(fine.compute_max_difference(coarse)) for coarse, fine in pairwise(self.grid_moments)]
        if not changes:
            return np.inf
        ratio = self._refinement_ratio
        if len(changes) > 2:
            # Convergence is algebraic if the previous change fell at under fourth order, or third order on average.
            extrapolated_first_change = changes[0] / ratio ** (3 * (len(changes) - 3))
            if changes[-2] * ratio**4 > min(changes[-3], extrapolated_first_change):
                return max(change / ratio ** (2 * age - 2) for age, change in enumerate(changes[:-4:-1]))
        # A change is the coarser grid's error. The finer grid's is smaller by about the ratio of successive changes.
        is_fast = len(changes) > 1 and changes[-2] > _FAST_REDUCTION * changes[-1]
        return changes[-1] / _FAST_ERROR_DIVISOR if is_fast else changes[-1]

    def predict_required_node_count(self) -> float:
        """Predict the size of the grid that reaches `tolerance`, if changes keep falling at their last ratio."""
        if len(self.grids) < 3:
            return np.inf
        previous_change, last_change = (
            fine.compute_max_difference(coarse) for coarse, fine in pairwise(self.grid_moments[-3:])
        )
        required_reduction = max(min(last_change, self.estimate_discretization_error()) / self.tolerance, 1.0)
        reduction_per_grid = np.clip(previous_change / last_change, *_PREDICTED_REDUCTION_RANGE)
        refinement_count = np.log(required_reduction) / np.log(reduction_per_grid)
        growth = self._refinement_ratio ** (self.target_density.dimension * refinement_count)
        return float(len(self.grids[-1].log_densities) * growth)

    def estimate_total_error(self) -> float:
        """Return the sum of the finest grid's discretization, boundary and rounding errors."""
        return self.estimate_discretization_error() + self._boundary_error + self._rounding_error

    @np.errstate(all="ignore")
    def _add_finer_grid(self, max_node_count: int) -> bool:
        """Append the next grid and return True, or return False if it needs more than `max_node_count` nodes."""
        if max_node_count <= self._insufficient_node_count:
            return False
        dimension = self.target_density.dimension
        refinement_index = len(self.grids)
        if refinement_index > 1:
            coarser_count = len(self.grids[-1].log_densities)
            if _NODE_GROWTH_MARGIN * coarser_count * self._refinement_ratio**dimension > max_node_count:
                return False
        grid = flood_fill_grid(
            self.target_density,
            self.transform,
            spacing=_INITIAL_GRID_SPACING / self._refinement_ratio**refinement_index,
            offset=(refinement_index + 1) * _GRID_OFFSET_INCREMENTS[:dimension] % 1,
            mode_points=self._mode_points,
            coarser_grid=self.grids[-1] if self.grids else None,
            max_node_count=max_node_count,
            log_density_cutoff=self._log_density_cutoff,
        )
        if grid is None:
            self._insufficient_node_count = max_node_count
            return False
        self.grids.append(grid)
        self.grid_moments.append(GridMoments.from_log_masses(grid.grid_coordinates, grid.log_masses))
        self._boundary_error = self._estimate_boundary_error(grid, self.grid_moments[-1].log_integral)
        return True

    def _estimate_boundary_error(self, grid: SparseGrid, log_integral: float) -> float:
        """Return the relative error of the integral (log `log_integral`) on `grid` due to adjacent zero densities.

        Those lie beyond the support or the coordinate bounds. Raises `NoAnswer` if the bounds truncate too much mass.
        """
        points, neighbor_log_masses = grid.find_boundary_points()
        probabilities = np.exp(neighbor_log_masses - log_integral)
        lower, upper = self.target_density.bounds
        is_outside = (points < lower) | (points > upper)
        # Beyond the bounds a tail continues for a few units of t, however small a cell is.
        truncated_by_axis = probabilities @ is_outside * _INITIAL_GRID_SPACING / grid.spacing[0]
        if truncated_by_axis.max() > _MAX_TRUNCATED_PROBABILITY:
            raise self.target_density.build_improper_error(int(truncated_by_axis.argmax()))
        return float(probabilities.sum() / 2 + _TRUNCATED_TAIL_LENGTH * truncated_by_axis.sum())


def _estimate_rounding_error(mode: DensityMode) -> float:
    """Return the relative error due to rounding the coordinates and the log density near `mode`."""
    coordinate_resolution = np.max(np.spacing(np.abs(mode.point)) / np.abs(mode.basis).max(axis=1))
    return float(max(2 * coordinate_resolution, 4 * np.spacing(abs(mode.log_density)), _MIN_ROUNDING_ERROR))
