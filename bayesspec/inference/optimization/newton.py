"""Newton maximization with finite differences, from many starting points at once.

Each point has a *basis*, whose columns are uncorrelated directions about one standard deviation long. Differences are
taken in that basis, so the scales and correlations of the coordinates do not matter.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesspec.inference.target_density import TargetDensity
from bayesspec.numerics.array_types import BoolArray, FloatArray

# All values are empirical. Curvatures are in units of the current basis.
_INITIAL_BASIS_DIVISOR = 10  # A posterior is usually narrower than its initial points.
_LINE_SEARCH_STEP_LENGTHS = np.array([1 / 64, 1 / 12, 1 / 3, 1, 2.5, 12])  # Multiples of the Newton step.
_STEP_SCALE_REDUCTION = 200  # Applied to all step lengths after each of them overshot.
_STEP_SCALE_GROWTH = 12
_MIN_STEP_SCALE = 1e-8
_ROUNDING_RTOL = 1e-12  # Of a log density, whose terms may cancel...
_ROUNDING_MAGNITUDE = 100  # ...so this is added to its magnitude.
_MIN_GAIN = 0.4  # An iteration that gains less log density has stalled. In squared finite-difference steps.
_MAX_NEWTON_DECREMENT = 4  # At convergence, in squared finite-difference steps.
_MAX_STALLED_ITERATIONS = 6
_RELATIVE_DIFFERENCE_STEP = 1e-4  # Times sqrt(|log density|): keeps second differences well above rounding error.
_BOUNDARY_CURVATURE = 30.0  # Assumed where the stencil leaves the support, so that the basis contracts.
_MIN_CURVATURE = 1e-4
_MAX_CURVATURE = 1e6
_MAX_SCALED_CROSS_CURVATURE = 3
_MAX_WHITE_LOG_CURVATURE = 0.5  # A basis counts as white if its log curvatures are within this of 0...
_MIN_WHITE_EIGENVALUE = 0.5  # ...and the eigenvalues of their correlation matrix exceed this.


@dataclass(frozen=True)
class NewtonResult:
    """The final state of `maximize_newton`, with one row for each starting point."""

    points: FloatArray
    log_densities: FloatArray
    bases: FloatArray
    converged: BoolArray
    evaluation_count: int
    """Points evaluated for all rows together."""

    def compute_log_volume(self, fixed_axes: list[int]) -> float:
        """Return the log determinant of the first row's basis, in the coordinates other than `fixed_axes`."""
        return np.linalg.slogdet(np.delete(self.bases[0], fixed_axes, axis=0))[1]


@dataclass(frozen=True)
class _StencilEstimate:
    """Finite-difference derivatives of the log density at several points, each in its own basis."""

    gradient: FloatArray
    curvature: FloatArray
    """The negative Hessian."""
    best_points: FloatArray
    """The point of each stencil with the highest density."""
    best_log_densities: FloatArray


def count_stencil_points(direction_count: int) -> int:
    """Return the number of evaluations needed for a gradient and Hessian in `direction_count` directions."""
    return direction_count * (direction_count + 3) // 2


def build_initial_basis(target: TargetDensity) -> FloatArray:
    """Return a diagonal basis ``(dimension, dimension)`` with which to start maximizing `target`."""
    return np.diag(target.initial_scale / _INITIAL_BASIS_DIVISOR)


def compute_conditional_basis(basis: FloatArray, axes: list[int]) -> FloatArray:
    """Return the basis of the Gaussian with `basis`, conditional on the coordinates `axes`, whose rows are 0."""
    constraints = basis[axes] / np.linalg.norm(basis[axes], axis=1, keepdims=True)
    null_space = np.linalg.svd(constraints)[2][len(axes) :].T
    conditional_basis = basis @ null_space
    conditional_basis[axes] = 0
    return conditional_basis


def maximize_newton(
    target: TargetDensity,
    points: FloatArray,
    bases: FloatArray,
    max_iterations: int = 80,
    should_stop: Callable[[FloatArray, FloatArray], BoolArray] | None = None,
) -> NewtonResult:
    """Maximize the log density of `target` locally from each of `points`.

    Parameters
    ----------
    points
        Starting points, shape ``(point_count, dimension)``. One of zero density is returned unchanged.
    bases
        Initial bases, shape ``(point_count, dimension, direction_count)``. Each point moves within its basis's span.
    max_iterations
        A point that has not converged by then, or that stalls, has `converged` false.
    should_stop
        Given the active points and their log densities, returns which of them to abandon.
    """
    log_densities = target.evaluate_log_density(points)
    points = points.copy()
    bases = bases.copy()
    point_count, _, direction_count = bases.shape
    squared_step = target.finite_difference_step**2
    converged = np.zeros(point_count, bool)
    stall_counts = np.zeros(point_count, int)
    step_scales = np.ones(point_count)
    evaluation_count = 0
    active = np.flatnonzero(np.isfinite(log_densities) & (direction_count > 0))
    for _ in range(max_iterations):
        if not len(active):
            break
        previous_points = points[active]
        previous_values = log_densities[active]
        estimate = _estimate_derivatives(target, previous_points, previous_values, bases[active])
        basis_change, whitened_step, is_white = _compute_newton_step(estimate.gradient, estimate.curvature)

        step_lengths = step_scales[active, None] * _LINE_SEARCH_STEP_LENGTHS
        step = np.einsum("ndk,nk->nd", bases[active], whitened_step)
        line_points = np.clip(previous_points[:, None] + step_lengths[..., None] * step[:, None], *target.bounds)
        line_values = target.evaluate_log_density(line_points)
        candidates = np.concatenate([previous_points[:, None], line_points, estimate.best_points[:, None]], axis=1)
        candidate_values = np.column_stack([previous_values, line_values, estimate.best_log_densities])
        # Accepting a gain within rounding error would let a point drift along a plateau.
        rounding_error = _ROUNDING_RTOL * (_ROUNDING_MAGNITUDE + np.abs(previous_values))
        has_improved = candidate_values.max(axis=1) > previous_values + rounding_error
        selection = np.arange(len(active)), np.where(has_improved, candidate_values.argmax(axis=1), 0)
        points[active] = candidates[selection]
        log_densities[active] = candidate_values[selection]
        bases[active] = bases[active] @ basis_change

        step_scales[active] = _adapt_step_scales(step_scales[active], line_values.max(axis=1) <= previous_values)
        has_stalled = log_densities[active] - previous_values < _MIN_GAIN * squared_step
        stall_counts[active] = np.where(has_stalled, stall_counts[active] + 1, 0)
        newton_decrement = np.sum(estimate.gradient * whitened_step, axis=1)
        converged[active] = is_white & (newton_decrement < _MAX_NEWTON_DECREMENT * squared_step)
        evaluation_count += len(active) * (count_stencil_points(direction_count) + len(_LINE_SEARCH_STEP_LENGTHS))
        active = active[~converged[active] & (stall_counts[active] < _MAX_STALLED_ITERATIONS)]
        if should_stop:
            active = active[~should_stop(points[active], log_densities[active])]
    return NewtonResult(points, log_densities, bases, converged, evaluation_count)


def _adapt_step_scales(step_scales: FloatArray, has_overshot: BoolArray) -> FloatArray:
    """Return `step_scales` reduced where the whole line search `has_overshot`, and otherwise restored towards 1."""
    should_reduce = has_overshot & (step_scales > _MIN_STEP_SCALE)
    return np.where(should_reduce, step_scales / _STEP_SCALE_REDUCTION, np.minimum(1, step_scales * _STEP_SCALE_GROWTH))


def _estimate_derivatives(
    target: TargetDensity, points: FloatArray, log_densities: FloatArray, bases: FloatArray
) -> _StencilEstimate:
    """Differentiate the log density of `target` along `bases` at `points`, where its values are `log_densities`."""
    point_count, _, k = bases.shape
    h = np.maximum(target.finite_difference_step, _RELATIVE_DIFFERENCE_STEP * np.sqrt(np.abs(log_densities)))[:, None]
    steps = h[..., None] * bases.transpose(0, 2, 1)
    i, j = np.triu_indices(k, 1)
    stencil = points[:, None] + np.concatenate([steps, -steps, steps[:, i] + steps[:, j]], axis=1)
    stencil_values = target.evaluate_log_density(stencil)
    forward, backward, both_forward = np.split(stencil_values - log_densities[:, None], [k, 2 * k], axis=1)
    is_at_boundary = ~np.isfinite(forward + backward)
    one_sided_gradient = (np.maximum(forward, 0) - np.maximum(backward, 0)) / h
    gradient = np.where(is_at_boundary, one_sided_gradient, (forward - backward) / (2 * h))
    curvature = np.zeros((point_count, k, k))
    cross_curvature = (forward[:, i] + forward[:, j] - both_forward) / h**2
    curvature[:, i, j] = curvature[:, j, i] = np.where(np.isfinite(cross_curvature), cross_curvature, 0)
    curvature[:, range(k), range(k)] = np.where(is_at_boundary, _BOUNDARY_CURVATURE, -(forward + backward) / h**2)
    best = (np.arange(point_count), stencil_values.argmax(axis=1))
    return _StencilEstimate(np.nan_to_num(gradient), np.nan_to_num(curvature), stencil[best], stencil_values[best])


def _compute_newton_step(gradient: FloatArray, curvature: FloatArray) -> tuple[FloatArray, FloatArray, BoolArray]:
    """Return the change of basis that whitens `curvature`, the Newton step, and whether it was already nearly white.

    `gradient` has shape ``(point_count, k)`` and `curvature` ``(point_count, k, k)``. Negative eigenvalues are replaced
    by their absolute values, so that the step ascends.
    """
    k = gradient.shape[1]
    diagonal = np.maximum(np.abs(np.diagonal(curvature, axis1=1, axis2=2)), _MIN_CURVATURE)
    scale = diagonal**-0.5
    # A stencil far wider than the mode gives no reliable correlations.
    is_reliable = diagonal < _MAX_CURVATURE
    is_used = (is_reliable[:, None] & is_reliable[..., None]) | np.eye(k, dtype=bool)
    scaled_curvature = is_used * curvature * scale[:, None] * scale[..., None]
    scaled_curvature = np.clip(scaled_curvature, -_MAX_SCALED_CROSS_CURVATURE, _MAX_SCALED_CROSS_CURVATURE)
    eigenvalues, eigenvectors = np.linalg.eigh(scaled_curvature)
    principal_sds = np.maximum(np.abs(eigenvalues), _MIN_CURVATURE)[:, None] ** -0.5
    inverse_sqrt = (eigenvectors * principal_sds) @ eigenvectors.transpose(0, 2, 1)
    step = scale * (inverse_sqrt @ (inverse_sqrt @ (scale * gradient)[..., None]))[..., 0]
    has_unit_curvature = np.abs(np.log(diagonal)) < _MAX_WHITE_LOG_CURVATURE
    is_white = np.all(has_unit_curvature & (eigenvalues > _MIN_WHITE_EIGENVALUE), axis=1)
    return np.maximum(scale, _MAX_CURVATURE**-0.5)[..., None] * inverse_sqrt, step, is_white
