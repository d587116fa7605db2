"""A nested Laplace approximation, for posteriors whose width depends on a few *conditioning* coordinates.

In a hierarchical model the joint mode lies far from the mass, but given the scale parameters the rest is nearly
Gaussian.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.special import ndtr

from bayesspec.inference.optimization.mode_search import DensityMode
from bayesspec.inference.optimization.newton import compute_conditional_basis, maximize_newton
from bayesspec.inference.sampling.proposal import MixtureProposal
from bayesspec.inference.sampling.student_t_mixture import StudentTComponent, StudentTMixture
from bayesspec.inference.sampling.transport_maps import TransportMap
from bayesspec.inference.target_density import TargetDensity
from bayesspec.numerics.array_types import FloatArray, IndexArray

# All values are empirical.
_MAX_CONDITIONING_AXES = 4
_SLICE_LOG_MASS_CUTOFF = 10.0
_TARGET_SLICE_COUNT = 16
_KNOT_NORMAL_SCORES = np.linspace(-3.75, 3.75, 31)


@dataclass(frozen=True)
class _LaplaceSlice:
    """The Laplace approximation of the other coordinates, at fixed values of the conditioning ones."""

    point: FloatArray
    basis: FloatArray
    log_mass: float


class _LaplaceSliceMap(TransportMap):
    """Maps the Gaussian of the heaviest slice to that of any other, interpolating geometrically between slices."""

    def __init__(self, slices: list[_LaplaceSlice], axis: int, remaining_axes: IndexArray) -> None:
        """Build the map of `remaining_axes` from `slices`, which are sorted along the conditioning `axis`."""
        log_masses, self._slice_positions = np.array([(section.log_mass, section.point[axis]) for section in slices]).T
        fine_positions = np.interp(np.arange(40 * len(slices) - 39) / 40, range(len(slices)), self._slice_positions)
        density = np.exp(
            np.interp(
                (fine_positions[1:] + fine_positions[:-1]) / 2, self._slice_positions, log_masses - log_masses.max()
            )
        )
        cumulative = np.concatenate([[0], np.cumsum(density * np.diff(fine_positions))])
        super().__init__(
            axis, np.interp(ndtr(_KNOT_NORMAL_SCORES), cumulative / cumulative[-1], fine_positions), _KNOT_NORMAL_SCORES
        )
        self._remaining_axes = remaining_axes
        self._slice_locations = np.array([section.point[remaining_axes] for section in slices])
        bases = [section.basis[remaining_axes] for section in slices]
        best = int(log_masses.argmax())
        # Each basis is rotated to lie nearest its inner neighbor, so that the map is continuous.
        for i in (*range(best + 1, len(bases)), *range(best - 1, -1, -1)):
            u, _, vt = np.linalg.svd(np.linalg.pinv(bases[i]) @ bases[i - 1 if i > best else i + 1])
            bases[i] = bases[i] @ u @ vt
        self._reference_location = self._slice_locations[best]
        self._interval_transforms = []
        for left, right in pairwise(bases):
            u, ratios, _ = np.linalg.svd(np.linalg.pinv(left) @ right)
            before = np.linalg.pinv(bases[best]).T @ u
            after = (left @ u).T
            log_volume = np.linalg.slogdet(before)[1] + np.linalg.slogdet(after)[1]
            self._interval_transforms.append(
                (before, after, np.linalg.pinv(before), np.linalg.pinv(after), np.log(ratios), log_volume)
            )

    def apply_conditional_affine(
        self, points: FloatArray, values: FloatArray, inverse: bool
    ) -> tuple[FloatArray, FloatArray]:
        """Map `points` from the heaviest slice to the slices at `values`, or the `inverse`.

        Also returns the log determinant of the map from the heaviest slice.
        """
        mapped = points.copy()
        log_volumes = np.empty(len(points))
        interval_indices = np.searchsorted(self._slice_positions[1:-1], values)
        fractions = np.clip(
            (values - self._slice_positions[interval_indices]) / np.diff(self._slice_positions)[interval_indices], -1, 2
        )[:, None]
        others = points[:, self._remaining_axes]
        for i, (before, after, before_inverse, after_inverse, log_ratios, log_volume) in enumerate(
            self._interval_transforms
        ):
            rows = np.flatnonzero(interval_indices == i)
            fraction = fractions[rows]
            centers = self._slice_locations[i] + fraction * (self._slice_locations[i + 1] - self._slice_locations[i])
            scales = np.exp(fraction * log_ratios)
            if inverse:
                others[rows] = (
                    self._reference_location + ((others[rows] - centers) @ after_inverse / scales) @ before_inverse
                )
            else:
                others[rows] = centers + ((others[rows] - self._reference_location) @ before * scales) @ after
            log_volumes[rows] = log_volume + fraction[:, 0] * log_ratios.sum()
        mapped[:, self._remaining_axes] = others
        return mapped, log_volumes


def build_nested_laplace_proposal(target: TargetDensity, mode: DensityMode) -> MixtureProposal | None:
    """Build the nested Laplace approximation of `target`, starting from `mode`.

    Returns None if its width depends on no coordinate, or if too few slices have finite mass.
    """
    if not mode.is_regular:
        # The maximization may have entered the neck of a funnel, where no width can be measured.
        mode = DensityMode(target.find_best_initial_point(), mode.log_density, np.diag(target.initial_scale / 4), False)
    conditioning_axes = _select_conditioning_axes(target, mode)
    if not conditioning_axes:
        return None
    best = _LaplaceSlice(mode.point, compute_conditional_basis(mode.basis, conditioning_axes), -np.inf)
    slices_by_axis = {}
    for axis in conditioning_axes if len(conditioning_axes) == 1 else 2 * conditioning_axes:
        slices = _compute_slices_along_axis(
            target, best, conditioning_axes, axis, float(np.linalg.norm(mode.basis[axis]))
        )
        slices_by_axis[axis] = slices = [section for section in slices if np.isfinite(section.log_mass)]
        if len(slices) < 3:
            return None
        best = max(slices, key=lambda section: section.log_mass)
    remaining_axes = np.delete(np.arange(target.dimension), conditioning_axes)
    unit_vectors = np.eye(target.dimension)[:, conditioning_axes]
    core = StudentTComponent.from_gaussian(
        0.0, best.point * (1 - unit_vectors.sum(axis=1)), np.column_stack([best.basis, unit_vectors])
    )
    return MixtureProposal(
        StudentTMixture([core]),
        [_LaplaceSliceMap(slices, axis, remaining_axes) for axis, slices in slices_by_axis.items()],
    )


def _select_conditioning_axes(target: TargetDensity, mode: DensityMode) -> list[int]:
    """Return the axes of `target` that explain how the log volume changes around `mode`, by forward selection."""
    dimension = target.dimension
    steps = np.diag(0.3 / np.linalg.norm(mode.whitening_matrix, axis=0))
    centers = mode.point + 0.01 * np.stack([mode.basis.T, -mode.basis.T])
    neighbor_log_densities = target.evaluate_log_density(centers[:, :, None] + np.concatenate([steps, -steps]))
    log_curvatures = np.log(
        np.abs(
            neighbor_log_densities[..., :dimension]
            + neighbor_log_densities[..., dimension:]
            - 2 * target.evaluate_log_density(centers)[..., None]
        )
    )
    slope = np.nan_to_num(log_curvatures[0] - log_curvatures[1], posinf=0, neginf=0).sum(axis=1) / 0.04
    rows = mode.basis / np.linalg.norm(mode.basis, axis=1, keepdims=True)
    conditioning_axes = list[int]()
    while len(conditioning_axes) < min(_MAX_CONDITIONING_AXES, dimension - 1):
        lengths = np.linalg.norm(rows, axis=1)
        scores = np.where(lengths > 1e-6, np.abs(rows @ slope) / lengths, 0)
        if not scores.max() > (2.5 if conditioning_axes else 1.0):
            break
        axis = int(scores.argmax())
        conditioning_axes.append(axis)
        rows = rows - np.outer(rows @ rows[axis], rows[axis]) / lengths[axis] ** 2
    return conditioning_axes


def _compute_slices_along_axis(
    target: TargetDensity, start: _LaplaceSlice, conditioning_axes: list[int], axis: int, initial_step: float
) -> list[_LaplaceSlice]:
    """Return slices of `target` in order along `axis`, one of the fixed `conditioning_axes`.

    They extend outwards from `start`, in steps that grow from `initial_step`, until the mass is negligible. More are
    then inserted between those with significant mass.
    """

    def compute_slice(guess: FloatArray, basis: FloatArray) -> _LaplaceSlice:
        maximum = maximize_newton(target, guess[None], basis[None], max_iterations=15)
        log_mass = maximum.log_densities[0] + maximum.compute_log_volume(conditioning_axes)
        return _LaplaceSlice(maximum.points[0], maximum.bases[0], log_mass if np.isfinite(log_mass) else -np.inf)

    def is_significant(section: _LaplaceSlice) -> bool:
        return section.log_mass > max(other.log_mass for other in slices) - _SLICE_LOG_MASS_CUTOFF

    slices = [compute_slice(start.point, start.basis)]
    for sign in (1, -1):
        for step in sign * initial_step * 1.5 ** np.arange(16):
            last_slice = slices[-1]
            if not is_significant(last_slice):
                break
            slices.append(
                compute_slice(last_slice.point + step * (np.arange(target.dimension) == axis), last_slice.basis)
            )
        slices.reverse()
    slices.sort(key=lambda section: section.point[axis])
    for _ in range(2 * _TARGET_SLICE_COUNT):
        intervals = [i for i in range(len(slices) - 1) if is_significant(slices[i]) or is_significant(slices[i + 1])]
        if not 0 < len(intervals) < _TARGET_SLICE_COUNT:
            break
        # Bisect the interval that is widest, weighted by the mass at its ends.
        log_masses, positions = np.array([(section.log_mass, section.point[axis]) for section in slices]).T
        i = max(intervals, key=lambda i: np.log(positions[i + 1] - positions[i]) + log_masses[i : i + 2].max() / 4)
        heavier_slice = max(slices[i : i + 2], key=lambda section: section.log_mass)
        slices.insert(i + 1, compute_slice((slices[i].point + slices[i + 1].point) / 2, heavier_slice.basis))
    return slices
