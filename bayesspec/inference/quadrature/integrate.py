"""Integrate a density of one to three coordinates on successively finer grids."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from bayesspec.inference.optimization.mode_search import DensityMode, find_modes
from bayesspec.inference.optimization.propriety import check_no_unbounded_ridge
from bayesspec.inference.quadrature.grid_views import QuadratureGrid
from bayesspec.inference.quadrature.refinement import MAX_NODES_BY_DIMENSION, GridMoments, GridSequence
from bayesspec.inference.quadrature.sparse_grid import GridTransform, halve_axis_spacing
from bayesspec.inference.target_density import TargetDensity
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.log_weights import normalize_log_weights
from bayesspec.numerics.quadrature import build_gauss_hermite_rule
from bayesspec.numerics.special import LOG_2PI

# All values are empirical. Errors are those of `GridMoments.compute_axis_differences`.
_COARSE_RULE_TOLERANCE = 1e-4  # The first grid or rule offered to queries is at least this accurate.
_MAX_DISCRETIZATION_ERROR = 0.1  # Above this there is no answer.
_CONVERGED_GRID_TOLERANCE_FACTOR = 3  # Error, in tolerances, of a grid that needs refinement on one axis only.
_GAUSS_HERMITE_ORDERS = (3, 5, 7, 9)
_GAUSS_HERMITE_TOLERANCE_FACTOR = 10  # The grid that validates those rules must be within this many tolerances.
_MIN_GAUSS_HERMITE_IMPROVEMENT = 4  # Ratio of the errors of successive rules.
_MAX_GAUSS_HERMITE_ERROR = 0.1  # After a worse rule, no higher order is tried.
_NEGLIGIBLE_MOMENT_FRACTION = 1e-10
_THINNING_LOG_WEIGHT_CUTOFF = 45.0  # Lighter negligible nodes are dropped without a representative.
_THINNING_STRIDE_PER_AXIS = 4
_POOR_TRANSFORM_TOLERANCE_FACTOR = 100  # Error, in tolerances, after the first trial that prompts other transforms.
# Fractions of `MAX_NODES_BY_DIMENSION`.
_FIRST_TRIAL_NODE_FRACTION = 0.025
_DEFAULT_TRIAL_NODE_FRACTION = 0.12
_ALTERNATIVE_TRIAL_NODE_FRACTION = 0.07
_ACCEPTABLE_NODE_FRACTION = 0.15
_ALTERNATIVE_TRANSFORM_PARAMETERS = ((False, 6.0, 1.0), (False, 12.0, 1.0), (False, 2.0, 0.04))
"""Arguments of `GridTransform.from_modes` for tails that follow the axes, for long curved ridges, and for funnels."""


@dataclass(frozen=True)
class ExpectationRule:
    """A quadrature rule for posterior expectations of smooth functions."""

    points: FloatArray
    """Unconstrained coordinates, shape ``(node_count, dimension)``."""
    log_weights: FloatArray
    """Normalized, shape ``(node_count,)``."""


class GridIntegral:
    """The integral of a density, with grids and rules from coarse to fine whose differences estimate their errors."""

    def __init__(self, grid_sequence: GridSequence) -> None:
        """Take the integral from the finest grid that `grid_sequence` has so far, which must have at least two."""
        self._grid_sequence = grid_sequence
        self._finest_moments = grid_sequence.grid_moments[-1]
        self._finest_grid = grid_sequence.grids[-1]
        self._initial_grid_count = len(grid_sequence.grids)
        self.log_integral = self._finest_moments.log_integral
        self.log_integral_error = grid_sequence.estimate_total_error()
        """An estimate of the absolute error of `log_integral`."""
        inaccurate_indices = [
            index
            for index, moments in enumerate(grid_sequence.grid_moments)
            if self._finest_moments.compute_max_difference(moments) > _COARSE_RULE_TOLERANCE
        ]
        self._first_refinement_index = min(max(inaccurate_indices, default=-1) + 1, self._initial_grid_count - 2)
        self._quadrature_grids: dict[tuple[int, int | None], QuadratureGrid] = {}
        self._rules: dict[int, ExpectationRule] = {}

    def extend_tails(self) -> GridIntegral | None:
        """Return this integral on grids with a larger log density cutoff and unthinned rules; None if too large."""
        current = self._grid_sequence
        extended = GridSequence(current.target_density, current.transform, current.modes, has_extended_tails=True)
        return GridIntegral(extended) if extended.get_grid(self._first_refinement_index + 1) else None

    def get_quadrature_grid(self, refinement_index: int, axis: int | None = None) -> QuadratureGrid | None:
        """Return the grid at `refinement_index`, for quantiles, densities and events; None beyond the node limit.

        Indices 0 and 1 always exist. Interpolation needs twice the nodes that a sum does. So if a query depends on one
        `axis` only, and the sums over the others have converged, a coarser grid is refined along that axis alone.
        """
        sequence = self._grid_sequence
        grid_index = self._first_refinement_index + refinement_index
        if axis is None or grid_index < self._initial_grid_count or sequence.target_density.dimension == 1:
            axis = None
        else:
            coarser_moments = sequence.grid_moments[self._initial_grid_count - 2]
            coarser_error = self._finest_moments.compute_max_difference(coarser_moments)
            grid_index -= 2 if coarser_error < _CONVERGED_GRID_TOLERANCE_FACTOR * sequence.tolerance else 1
        if (grid_index, axis) not in self._quadrature_grids:
            grid = sequence.get_grid(grid_index)
            if not grid:
                return None
            if axis is not None:
                grid = halve_axis_spacing(sequence.target_density, grid, axis)
            self._quadrature_grids[grid_index, axis] = QuadratureGrid(grid)
        return self._quadrature_grids[grid_index, axis]

    def get_expectation_rule(self, refinement_index: int) -> ExpectationRule | None:
        """Return the rule at `refinement_index`: Gauss-Hermite rules first, then grids; None beyond the node limit.

        Indices 0 and 1 always exist.
        """
        if refinement_index < len(self._gauss_hermite_rules):
            return self._gauss_hermite_rules[refinement_index]
        if refinement_index not in self._rules:
            grid = self.get_quadrature_grid(refinement_index - len(self._gauss_hermite_rules))
            if not grid:
                return None
            build_rule = ExpectationRule if self._grid_sequence.has_extended_tails else _build_thinned_rule
            self._rules[refinement_index] = build_rule(*grid.compute_unconstrained_nodes())
        return self._rules[refinement_index]

    @cached_property
    @np.errstate(all="ignore")
    def _gauss_hermite_rules(self) -> list[ExpectationRule]:
        """The reweighted Gauss-Hermite rules that reproduce the finest grid, each clearly better than the last."""
        sequence = self._grid_sequence
        is_accurate = self.log_integral_error < _GAUSS_HERMITE_TOLERANCE_FACTOR * sequence.tolerance
        if not is_accurate or sequence.has_extended_tails:
            return []
        target = sequence.target_density
        transform = sequence.transform
        # Moments are compared in the coordinates sinh(t), which are affine in the unconstrained ones.
        sinh_coordinates = np.sinh(self._finest_grid.grid_coordinates / transform.sinh_scale)
        reference = GridMoments.from_log_masses(sinh_coordinates, self._finest_grid.log_masses)
        inverse_matrix = np.linalg.inv(transform.matrix)
        eigenvalues, eigenvectors = np.linalg.eigh(reference.covariance)
        scale_factor = eigenvectors * np.sqrt(eigenvalues)
        rules = []
        max_error = _COARSE_RULE_TOLERANCE
        for order in _GAUSS_HERMITE_ORDERS:
            nodes, weights = build_gauss_hermite_rule(order)
            node_indices = np.array(list(product(range(order), repeat=target.dimension)))
            points = transform.center + (reference.mean + nodes[node_indices] @ scale_factor.T) @ transform.matrix.T
            log_lebesgue_weights = np.log(weights) + (LOG_2PI + nodes**2) / 2
            log_masses = target.evaluate_log_density(points) + log_lebesgue_weights[node_indices].sum(axis=1)
            log_masses += np.linalg.slogdet(transform.matrix @ scale_factor)[1]
            moments = GridMoments.from_log_masses((points - transform.center) @ inverse_matrix.T, log_masses)
            error = reference.compute_max_difference(moments)
            if error < max_error:
                rules.append(_build_thinned_rule(points, normalize_log_weights(log_masses)))
                max_error = max(error / _MIN_GAUSS_HERMITE_IMPROVEMENT, self.log_integral_error)
            elif error > _MAX_GAUSS_HERMITE_ERROR:
                break
        return rules


@np.errstate(all="ignore")
def _build_thinned_rule(points: FloatArray, log_weights: FloatArray) -> ExpectationRule:
    """Build a rule from `points` and normalized `log_weights`, keeping only a subsample of the negligible nodes.

    Those together contribute negligibly to the second moments of u, exp(u) and exp(-u), for each coordinate u. The
    subsample carries their weight, so that a function that grows faster is still detected.
    """
    centered_points = points - np.exp(log_weights) @ points
    log_contributions = log_weights
    for column in centered_points.T:
        for log_factor in (2 * np.log(np.abs(column)), 2 * column, -2 * column):
            log_contributions = np.fmax(log_contributions, normalize_log_weights(log_weights + log_factor))
    order = np.argsort(log_contributions)
    negligible_count = np.searchsorted(np.cumsum(np.exp(log_contributions[order])), _NEGLIGIBLE_MOMENT_FRACTION)
    negligible = order[:negligible_count]
    candidates = negligible[log_weights[negligible] > log_weights.max() - _THINNING_LOG_WEIGHT_CUTOFF]
    stride = _THINNING_STRIDE_PER_AXIS ** (points.shape[1] - 1)
    multiplicities = np.ones(len(points))
    multiplicities[negligible] = 0
    multiplicities[candidates[stride // 2 :: stride]] = stride
    is_kept = multiplicities > 0
    return ExpectationRule(points[is_kept], normalize_log_weights((log_weights + np.log(multiplicities))[is_kept]))


@np.errstate(all="ignore")
def integrate_density(target: TargetDensity) -> GridIntegral:
    """Integrate `target`, which has one to three coordinates.

    Raises `NoAnswer` if it is zero everywhere or improper, or if the finest grid does not resolve it.
    """
    modes = find_modes(target)
    target.report_progress(0.1)
    sequence = GridSequence(target, GridTransform.from_modes(modes), modes)
    sequence.refine_until_converged(_FIRST_TRIAL_NODE_FRACTION)
    if sequence.estimate_discretization_error() > _POOR_TRANSFORM_TOLERANCE_FACTOR * sequence.tolerance:
        check_no_unbounded_ridge(target, modes[0].point, modes[0].basis)
        sequence = _select_grid_sequence(sequence, modes)
    target.report_progress(0.5)
    if not sequence.refine_until_converged() and sequence.estimate_discretization_error() > _MAX_DISCRETIZATION_ERROR:
        moments = sequence.grid_moments
        worst_axis = int(moments[-1].compute_axis_differences(moments[-2]).argmax()) if len(moments) > 1 else 0
        reason = f"the posterior has detail finer than a grid of {sequence.max_node_count:,} nodes resolves"
        raise target.build_convergence_error("quadrature", worst_axis, reason)
    target.report_progress(1.0)
    return GridIntegral(sequence)


def _select_grid_sequence(default: GridSequence, modes: list[DensityMode]) -> GridSequence:
    """Briefly refine `default` and sequences with other transforms around `modes`, and return the most promising.

    That is the first that converges or is predicted to be small, or else the one predicted to need the fewest nodes.
    """
    target = default.target_density
    alternatives = [
        GridSequence(target, GridTransform.from_modes(modes, *parameters), modes)
        for parameters in _ALTERNATIVE_TRANSFORM_PARAMETERS
    ]
    sequences = [default, *alternatives]
    acceptable_node_count = _ACCEPTABLE_NODE_FRACTION * MAX_NODES_BY_DIMENSION[target.dimension]
    for sequence in sequences:
        fraction = _DEFAULT_TRIAL_NODE_FRACTION if sequence is default else _ALTERNATIVE_TRIAL_NODE_FRACTION
        if sequence.refine_until_converged(fraction) or sequence.predict_required_node_count() < acceptable_node_count:
            return sequence
    return min(
        sequences,
        key=lambda sequence: (sequence.predict_required_node_count(), sequence.estimate_discretization_error()),
    )
