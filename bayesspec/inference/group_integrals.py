"""Many low-dimensional integrals at once: one over the `k` coordinates of each level at each node.

Vector and matrix axes come first, so that all arithmetic is on long ``(node_count, level_count)`` arrays.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from bayesspec.numerics.array_types import FloatArray, IndexArray

type ConditionalLogDensity = Callable[[FloatArray], FloatArray]
"""Maps coordinates ``(k, point_count, node_count, level_count)`` to log densities, without the first axis."""
type ConditionalModes = tuple[FloatArray, FloatArray]
"""Each mode ``(k, node_count, level_count)``, and a triangular square root ``(k, k, ...)`` of its covariance."""
type ModePredictor = Callable[[FloatArray, FloatArray], ConditionalModes]
"""Guesses the modes from the prior's location and scale, each ``(k, node_count, level_count)``."""

# All values are empirical. Curvatures and steps are in units of the current basis.
_MAX_NEWTON_ITERATIONS = 24
_MIN_CURVATURE = 0.25  # One iteration at most doubles a basis vector...
_MAX_CURVATURE = 100.0  # ...or divides it by 10.
_MAX_RELIABLE_CURVATURE = 20  # Above this, the stencil is too wide to locate a mode that it brackets.
_MAX_CORRELATION = 0.95
_MIN_PIVOT = 0.02  # Keeps the Gram-Schmidt factor finite for an indefinite matrix.
_MAX_ACCEPTED_LOG_DENSITY_DROP = 0.3
_BACKTRACKING_FACTOR = 3
_TRUST_RADIUS_IN_STEPS = 2  # A step is limited to this multiple of earlier accepted steps...
_TRUST_RADIUS_IN_WIDTHS = 3  # ...or of the basis, whichever is larger.
_BASIS_CHANGE_ATOL = 0.2  # A converged basis changes by less than this...
_BASIS_CHANGE_PER_TOLERANCE = 0.15  # ...plus this multiple of the step tolerance.
_LATTICE_VARIANCE_FACTOR = 1.3  # Widens a lattice rule relative to the Laplace approximation.
_MIN_LATTICE_PROBABILITY = 1e-13  # Keeps the quantiles of a shifted lattice finite.
_TAIL_LOG_DISTANCES = np.arange(0.0, 56.0, 0.7)  # Log distances, in sds, at which a tail is tabulated.
_MIN_TAIL_LOG_MASS = -1e4  # Replaces -inf, so that the table can be interpolated.


def _multiply_matrix_vector(matrix: FloatArray, vector: FloatArray) -> FloatArray:
    """Return the batched product of `matrix` ``(k, k, ...)`` and `vector` ``(k, ...)``."""
    return np.einsum("ij...,j...->i...", matrix, vector)


def _multiply_by_covariance(scale_factor: FloatArray, vector: FloatArray) -> FloatArray:
    """Return ``scale_factor @ scale_factor.T @ vector``, batched over the trailing axes."""
    return _multiply_matrix_vector(scale_factor, _multiply_matrix_vector(scale_factor.swapaxes(0, 1), vector))


@cache
def _build_stencil(k: int) -> FloatArray:
    """Return finite-difference offsets in `k` dimensions, shape ``(k, point_count, 1, 1)``.

    In order: the origin, a step down each axis, a step up each axis, and a step up each pair of axes.
    """
    identity = np.eye(k)
    i, j = np.triu_indices(k, 1)
    return np.column_stack([np.zeros(k), -identity, identity, identity[:, i] + identity[:, j]])[..., None, None]


def _compute_newton_step(log_densities: FloatArray, k: int) -> tuple[FloatArray, FloatArray]:
    """From `log_densities` on the `k`-dimensional stencil, return a whitening change of basis and the Newton step."""
    central = log_densities[0]
    backward = log_densities[1 : k + 1]
    forward = log_densities[k + 1 : 2 * k + 1]
    pairwise_forward = log_densities[2 * k + 1 :]
    # Where the density is not concave, or the stencil leaves its support, the basis is only rescaled.
    curvature = np.fmax(2 * central - backward - forward, _MIN_CURVATURE)
    sqrt_curvature = np.sqrt(np.minimum(curvature, _MAX_CURVATURE))
    scaled_gradient = (forward - backward) / (2 * curvature) * sqrt_curvature
    # A parabola through points far from a mode mislocates it, so the stencil contracts before it moves.
    is_too_wide = (curvature > _MAX_RELIABLE_CURVATURE) & (central > np.maximum(backward, forward))
    scaled_gradient[~np.isfinite(scaled_gradient) | is_too_wide] = 0.0
    correlations = np.zeros((k, k, *central.shape))
    for i, j, both_forward in zip(*np.triu_indices(k, 1), pairwise_forward, strict=True):
        correlation = (forward[i] + forward[j] - central - both_forward) / np.sqrt(curvature[i] * curvature[j])
        clipped = np.clip(correlation, -_MAX_CORRELATION, _MAX_CORRELATION)
        correlations[j, i] = np.where(np.isfinite(correlation), clipped, 0.0)
    whitening_factor = _compute_whitening_factor(correlations)
    step = _multiply_by_covariance(whitening_factor, scaled_gradient) / sqrt_curvature
    return whitening_factor / sqrt_curvature[:, None], step


def _compute_whitening_factor(correlations: FloatArray) -> FloatArray:
    """Return a triangular square root of the inverse of `correlations` ``(k, k, ...)``, by Gram-Schmidt.

    Only the part below the diagonal is read; the diagonal is taken to be 1.
    """
    factor = np.zeros_like(correlations)
    for j in range(len(correlations)):
        factor[j, j] = 1.0
        if j:
            projections = _multiply_matrix_vector(factor[:j, :j].swapaxes(0, 1), correlations[j, :j])
            factor[:j, j] = -_multiply_matrix_vector(factor[:j, :j], projections)
            factor[:, j] /= np.sqrt(np.maximum(1 - np.sum(projections**2, axis=0), _MIN_PIVOT))
    return factor


def guess_modes_from_prior(location: FloatArray, scale: FloatArray) -> ConditionalModes:
    """Return modes at the prior's `location` with its `scale` as their sds, each ``(k, node_count, level_count)``."""
    return location, np.eye(len(location))[..., None, None] * scale


def build_mode_predictor(modes: ConditionalModes, prior_location: FloatArray, prior_scale: FloatArray) -> ModePredictor:
    """Build a function that predicts the modes under any prior, from `modes` at one reference node.

    Removing that node's prior, a normal with `prior_location` and `prior_scale`, leaves a quadratic approximation of
    each level's log likelihood. The predictor combines it with the new prior.
    """
    k = len(prior_location)
    reference_points, reference_factor = modes
    gradient = (reference_points - prior_location) / prior_scale**2
    relative_factor = np.moveaxis(reference_factor / prior_scale[:, None], (0, 1), (2, 3))
    inverse_factor = np.linalg.pinv(np.nan_to_num(relative_factor))
    eigenvalues, eigenvectors = np.linalg.eigh(inverse_factor.swapaxes(2, 3) @ inverse_factor - np.eye(k))
    relative_curvature = np.einsum("nlia,nla,nlja->ijnl", eigenvectors, np.maximum(eigenvalues, 0), eigenvectors)
    curvature = relative_curvature / (prior_scale * prior_scale[:, None])

    def predict_modes(location: FloatArray, scale: FloatArray) -> ConditionalModes:
        conditional_sd = (curvature[range(k), range(k)] + scale**-2.0) ** -0.5
        correlations = curvature * conditional_sd * conditional_sd[:, None]
        scale_factor = conditional_sd[:, None] * _compute_whitening_factor(correlations)
        gradient_at_location = gradient + _multiply_matrix_vector(curvature, reference_points - location)
        points = location + _multiply_by_covariance(scale_factor, gradient_at_location)
        fallback_points, fallback_factor = guess_modes_from_prior(location, scale)
        is_valid = np.isfinite(points).all(axis=0) & (conditional_sd > 0).all(axis=0)
        return np.where(is_valid, points, fallback_points), np.where(is_valid, scale_factor, fallback_factor)

    return predict_modes


def find_conditional_modes(
    log_density: ConditionalLogDensity,
    build_log_density_for_nodes: Callable[[IndexArray], ConditionalLogDensity],
    initial_modes: ConditionalModes,
    tolerance: float,
) -> ConditionalModes:
    """Maximize `log_density` for every node and level, by Newton's method with backtracking from `initial_modes`.

    A node is finished when the steps of all its levels are below `tolerance` sds. `build_log_density_for_nodes`
    restricts `log_density` to the indices of the unfinished nodes.
    """
    points, basis = initial_modes
    k, node_count, _ = points.shape
    mode_points = np.empty_like(points)
    mode_bases = np.empty_like(basis)
    identity = np.eye(k)[..., None, None]
    max_basis_change = _BASIS_CHANGE_ATOL + _BASIS_CHANGE_PER_TOLERANCE * tolerance
    active_nodes = np.arange(node_count)
    step = np.zeros_like(points)
    trust_radius = np.zeros_like(points)
    log_densities = np.full(points.shape[1:], -np.inf)
    for iterations_left in range(_MAX_NEWTON_ITERATIONS, 0, -1):
        trial_points = points + step
        stencil_values = log_density(
            trial_points[:, None] + _multiply_matrix_vector(basis[:, :, None], _build_stencil(k))
        )
        is_accepted = stencil_values[0] >= log_densities - _MAX_ACCEPTED_LOG_DENSITY_DROP
        basis_change, whitened_step = _compute_newton_step(stencil_values, k)

        widths = np.abs(basis).sum(axis=1)
        min_radius = np.maximum(_TRUST_RADIUS_IN_STEPS * np.abs(step), _TRUST_RADIUS_IN_WIDTHS * widths)
        trust_radius = np.where(is_accepted, np.maximum(trust_radius, min_radius), 0.0)
        newton_step = _multiply_matrix_vector(basis, whitened_step)
        shrink_factor = np.fmax((np.abs(newton_step) / trust_radius).max(axis=0), 1.0)
        step = np.where(is_accepted, newton_step / shrink_factor, step / _BACKTRACKING_FACTOR)
        points = np.where(is_accepted, trial_points, points)
        log_densities = np.where(is_accepted, stencil_values[0], log_densities)
        is_feasible = log_densities > -np.inf
        basis = np.where(is_accepted & is_feasible, _multiply_matrix_vector(basis[:, :, None], basis_change), basis)

        has_basis_changed = (np.abs(basis_change - identity) > max_basis_change).any(axis=(0, 1))
        is_unconverged = ~is_accepted | (np.abs(whitened_step) > tolerance).any(axis=0) | has_basis_changed
        is_active = (is_unconverged & is_feasible).any(axis=1) & (iterations_left > 1)
        if is_active.all():
            continue
        mode_points[:, active_nodes] = points + step
        mode_bases[:, :, active_nodes] = basis
        if not is_active.any():
            break
        points, basis, step, log_densities, trust_radius = (
            array[..., is_active, :] for array in (points, basis, step, log_densities, trust_radius)
        )
        active_nodes = active_nodes[is_active]
        log_density = build_log_density_for_nodes(active_nodes)
    return mode_points, mode_bases


@cache
def _build_korobov_lattice(k: int, point_count: int) -> FloatArray:
    """Return the Korobov lattice with the least worst-case error, shape ``(k, point_count, 1, 1)``.

    It is shifted to be symmetric in the unit cube.
    """
    multipliers = np.array([value for value in range(1, point_count + 1, 2) if math.gcd(value, point_count) == 1])
    generators = (multipliers[:, None] ** np.arange(k))[..., None]
    lattices = generators * np.arange(point_count) / point_count % 1
    bernoulli_polynomial = lattices**2 - lattices + 1 / 6
    errors = np.prod(1 + 2 * np.pi**2 * bernoulli_polynomial, axis=1).sum(axis=1)
    # Rounding makes the choice between equivalent lattices independent of floating-point error.
    best_generator = generators[errors.round(6).argmin()]
    return (best_generator * (np.arange(point_count) + 0.5) / point_count % 1)[..., None, None]


def evaluate_lattice_rule(
    log_density: ConditionalLogDensity, modes: ConditionalModes, point_count: int, shift: FloatArray | float = 0.0
) -> tuple[FloatArray, FloatArray]:
    """Evaluate `log_density` on a lattice rule of `point_count` points around each of `modes`.

    Returns the coordinates ``(k, point_count, node_count, level_count)``, and their log masses, which sum to each
    integral. The lattice is mapped through the quantiles of a t distribution with 2 degrees of freedom. With a `shift`
    that is uniform on the unit cube, the sum is unbiased.
    """
    mode_points, scale_factor = modes
    k = len(mode_points)
    probabilities = _build_korobov_lattice(k, point_count) + shift
    probabilities = probabilities - (probabilities >= 1)
    probabilities = np.clip(probabilities, _MIN_LATTICE_PROBABILITY, 1 - _MIN_LATTICE_PROBABILITY)
    tail_products = probabilities * (1 - probabilities)
    scale_factor = scale_factor * np.sqrt(_LATTICE_VARIANCE_FACTOR * (k * point_count) ** (1 / k))
    quantiles = (probabilities - 0.5) / np.sqrt(tail_products)
    coordinates = mode_points[:, None] + _multiply_matrix_vector(scale_factor[:, :, None], quantiles)
    log_volume = np.log(scale_factor[range(k), range(k)] / 4).sum(axis=0) - np.log(point_count)
    return coordinates, log_density(coordinates) + log_volume - 1.5 * np.log(tail_products.prod(axis=0))


def find_tail_points(
    log_density: ConditionalLogDensity, modes: ConditionalModes, log_integrals: FloatArray, log_tails: FloatArray
) -> FloatArray:
    """Return the points, each way along each axis from `modes`, beyond which the log probability is about `log_tails`.

    `log_integrals` normalizes `log_density`. The result has shape ``(k, 2 * k * tail_count, node_count, level_count)``.
    """
    mode_points, scale_factor = modes
    k = len(mode_points)
    widths = scale_factor[range(k), range(k)]
    log_distances = _TAIL_LOG_DISTANCES[:, None, None]
    tail_points = []
    for direction in _build_stencil(k).swapaxes(0, 1)[1 : 2 * k + 1]:
        step = (direction * widths)[:, None]
        log_masses = log_density(mode_points[:, None] + step * np.exp(log_distances)) - log_integrals
        log_masses += log_distances + np.log(widths).sum(axis=0)
        # The maximum over all greater distances is non-increasing, so it can be inverted.
        log_masses = np.maximum(np.maximum.accumulate(log_masses[::-1])[::-1], _MIN_TAIL_LOG_MASS)
        drops = log_masses[:-1] - log_masses[1:] + 1e-9
        interval_fractions = np.clip((log_masses[:-1] - log_tails[:, None, None, None]) / drops, 0, 1)
        distances = np.exp(interval_fractions.sum(axis=1) * _TAIL_LOG_DISTANCES[1])
        tail_points.append(mode_points[:, None] + step * distances)
    return np.concatenate(tail_points, axis=1)
