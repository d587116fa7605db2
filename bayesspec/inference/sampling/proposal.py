"""The sampler's approximation to the posterior: a heavy-tailed mixture in the coordinates of some transport maps."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from bayesspec.inference.optimization.mode_search import DensityMode
from bayesspec.inference.sampling.student_t_mixture import (
    StudentTComponent,
    StudentTMixture,
    combine_scale_factors,
    fit_mixture_by_splitting,
    fit_single_component,
)
from bayesspec.inference.sampling.transport_maps import TransportMap, fit_transport_maps
from bayesspec.inference.target_density import TargetDensity
from bayesspec.numerics.array_types import FloatArray

# All values are empirical. Weights are relative to the core mixture.
_MAX_FIT_POINTS = 16_000
_MIN_MODE_LOG_WEIGHT = -5.0  # Relative to the first mode, since a Laplace estimate of mass can be far too small.

# The defensive copies that every core component has.
_DEFAULT_DEFENSIVE_WEIGHT = 0.03
_FITTED_DEFENSIVE_WEIGHT = 0.06
_AUGMENTED_DEFENSIVE_WEIGHT = 0.02  # Where `add_defensive_components` supplies more.
_DEFENSIVE_SCALE = 1.2
_DEFENSIVE_DF = 2.0
_DEFENSIVE_AXIS_STRETCH = 2.0

# The components of `add_defensive_components`.
_WIDE_WEIGHT = 0.1
_WIDE_EXCESS_SCALE = 1.5  # Divided by the square root of the dimension.
_WIDE_DF = 3.0
_ELONGATED_TOTAL_WEIGHT = 0.15
_ELONGATED_AXIS_STRETCH = 2.5
_ELONGATED_DF = 4.0
_MAX_DEFENSIVE_AXES = 10  # In more dimensions, only the conditioning axes get an elongated component.

_MAX_REPAIR_COMPONENTS = 6
_REPAIR_DF = 4.0
_LOCAL_REPAIR_SCATTER = 0.5  # Fraction of the uncovered points' scatter in the component at one of them.


class MixtureProposal:
    """An importance proposal: a core t mixture, and wider *defensive* components that bound the weights.

    The mixtures are defined in *mapped* coordinates, to which `transport_maps` lead from the unconstrained ones.
    """

    def __init__(
        self,
        core_mixture: StudentTMixture,
        transport_maps: Sequence[TransportMap] = (),
        defensive_weight: float = _DEFAULT_DEFENSIVE_WEIGHT,
        extra_components: Sequence[StudentTComponent] = (),
    ) -> None:
        """Combine `core_mixture`, its defensive copies of relative `defensive_weight`, and `extra_components`.

        Each core component has one heavy-tailed copy, and one stretched along each conditioning axis of
        `transport_maps`.
        """
        self.core_mixture = core_mixture
        self.transport_maps = transport_maps
        axes = (transport.conditioning_axis for transport in transport_maps if transport.transforms_other_axes)
        self.conditioning_axes = list(dict.fromkeys(axes))
        defensive_components = [
            _build_defensive_component(component, defensive_weight, axis)
            for component in core_mixture.components
            for axis in (None, *self.conditioning_axes)
        ]
        self.mixture = StudentTMixture([*core_mixture.components, *defensive_components, *extra_components])

    @classmethod
    def from_modes(cls, modes: Sequence[DensityMode]) -> MixtureProposal:
        """Build the Laplace approximation at `modes`, with a floor on the weight of each relative to the first."""
        components = [
            StudentTComponent.from_gaussian(
                max(mode.log_mass - modes[0].log_mass, _MIN_MODE_LOG_WEIGHT), mode.point, mode.basis
            )
            for mode in modes
        ]
        return cls(StudentTMixture(components))

    @classmethod
    def from_initial_points(cls, target: TargetDensity) -> MixtureProposal:
        """Build a broad proposal around the initial points of `target`, for a mode far from the mass (a funnel)."""
        location = np.median(target.candidate_points, axis=0)
        component = StudentTComponent.from_gaussian(0.0, location, np.diag(target.initial_scale / 2))
        return cls(StudentTMixture([component]))

    def add_defensive_components(self) -> MixtureProposal:
        """Return a proposal with extra wide and elongated components, for tails known from only a few draws."""
        merged = self.core_mixture.merge_components()
        dimension = len(merged.location)
        wide_scale = 1 + _WIDE_EXCESS_SCALE / np.sqrt(dimension)
        wide_components = [
            StudentTComponent(
                np.log(_WIDE_WEIGHT) + core.log_weight, core.location, core.scale_factor * wide_scale, _WIDE_DF
            )
            for core in self.core_mixture.components
        ]
        axes = range(dimension) if dimension <= _MAX_DEFENSIVE_AXES else self.conditioning_axes
        elongated_components = [
            StudentTComponent(
                np.log(_ELONGATED_TOTAL_WEIGHT / len(axes)),
                merged.location,
                _stretch_scale_factor(merged.scale_factor, axis, _ELONGATED_AXIS_STRETCH),
                _ELONGATED_DF,
            )
            for axis in axes
        ]
        extra_components = [*wide_components, *elongated_components]
        return MixtureProposal(self.core_mixture, self.transport_maps, _AUGMENTED_DEFENSIVE_WEIGHT, extra_components)

    def match_moments(self, points: FloatArray, log_weights: FloatArray) -> MixtureProposal:
        """Return a proposal whose core has taken one EM step towards `points` with `log_weights`."""
        is_finite = np.isfinite(log_weights)
        mapped_points, _ = self.apply_forward_maps(points[is_finite])
        core_mixture = self.core_mixture.run_em_step(mapped_points, log_weights[is_finite])
        return MixtureProposal(core_mixture, self.transport_maps)

    def fit_to_points(self, points: FloatArray, ess: float, split_components: bool) -> MixtureProposal:
        """Return a proposal fitted to the equally weighted `points`, whose effective sample size is `ess`.

        A core of several components is refined by EM; a single one gains transport maps instead. `split_components`
        then allows more components.
        """
        stride = -(-len(points) // _MAX_FIT_POINTS)
        points, _ = self.apply_forward_maps(points[::stride])
        ess_per_point = min(1.0, ess / len(points))
        log_weights = np.zeros(len(points))
        added_maps: list[TransportMap] = []
        if len(self.core_mixture.components) > 1:
            core_mixture = self.core_mixture.run_em_step(points, log_weights, ess_per_point)
            core_mixture = core_mixture.run_em_step(points, log_weights, ess_per_point)
        else:
            added_maps, points = fit_transport_maps(points, ess_per_point * len(points))
            if self.transport_maps and not added_maps:
                # The coordinates are unchanged, so the current shape is the better target for shrinkage.
                core_mixture = self.core_mixture.run_em_step(points, log_weights, ess_per_point)
            else:
                core_mixture = StudentTMixture([fit_single_component(points, ess_per_point)])
        if split_components:
            core_mixture = fit_mixture_by_splitting(core_mixture, points, ess_per_point)
        return MixtureProposal(core_mixture, [*self.transport_maps, *added_maps], _FITTED_DEFENSIVE_WEIGHT)

    def build_repair_mixture(self, uncovered_points: FloatArray) -> StudentTMixture:
        """Build a mixture, in mapped coordinates, that covers `uncovered_points`, given in decreasing order of weight.

        Half of it is one component that spans them all, and half is centered on the first few.
        """
        core_factor = self.core_mixture.merge_components().scale_factor
        points, _ = self.apply_forward_maps(uncovered_points)
        mean = points.mean(axis=0)
        scatter = (points - mean).T / np.sqrt(len(points))
        spanning_component = StudentTComponent(0.0, mean, combine_scale_factors([core_factor, scatter]), _REPAIR_DF)
        local_factor = combine_scale_factors([core_factor, _LOCAL_REPAIR_SCATTER * scatter])
        centers = points[:_MAX_REPAIR_COMPONENTS]
        local_components = [
            StudentTComponent(-np.log(len(centers)), center, local_factor, _REPAIR_DF) for center in centers
        ]
        return StudentTMixture([spanning_component, *local_components])

    def add_mixture(self, mixture: StudentTMixture, fraction: float) -> MixtureProposal:
        """Return a copy of this proposal that takes `fraction` of its draws from `mixture`."""
        log_odds = np.log(fraction / (1 - fraction))
        added = [replace(component, log_weight=component.log_weight + log_odds) for component in mixture.components]
        combined = copy(self)
        combined.mixture = StudentTMixture([*self.mixture.components, *added])
        return combined

    def apply_forward_maps(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return unconstrained `points` in mapped coordinates, and the log Jacobian of that map."""
        total_log_jacobian = np.zeros(len(points))
        for transport in self.transport_maps:
            points, log_jacobian = transport.forward(points)
            total_log_jacobian += log_jacobian
        return points, total_log_jacobian

    def apply_inverse_maps(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return mapped `points` in unconstrained coordinates, and the log Jacobian of the *forward* map there."""
        total_log_jacobian = np.zeros(len(points))
        for transport in reversed(self.transport_maps):
            points, log_jacobian = transport.inverse(points)
            total_log_jacobian += log_jacobian
        return points, total_log_jacobian

    def log_density(self, points: FloatArray) -> FloatArray:
        """Return the proposal's normalized log density at the unconstrained `points`."""
        mapped_points, log_jacobian = self.apply_forward_maps(points)
        return self.mixture.compute_log_density_and_responsibilities(mapped_points)[0] + log_jacobian

    def draw_weighted_points(
        self,
        target: TargetDensity,
        rng: np.random.Generator,
        draw_count: int,
        submixture: StudentTMixture | None = None,
    ) -> tuple[FloatArray, FloatArray]:
        """Return `draw_count` unconstrained points from `rng`, and their unnormalized log weights for `target`.

        With `submixture`, only its components are drawn from, but the weights still use the whole proposal.
        """
        mapped_points = (submixture or self.mixture).draw(rng, draw_count)
        points, log_jacobian = self.apply_inverse_maps(mapped_points)
        log_densities = target.evaluate_log_density(points)
        mixture_log_densities = self.mixture.compute_log_density_and_responsibilities(mapped_points)[0]
        log_weights = log_densities - mixture_log_densities - log_jacobian
        return points, np.where(np.isfinite(log_weights), log_weights, -np.inf)


def _build_defensive_component(component: StudentTComponent, weight: float, axis: int | None) -> StudentTComponent:
    """Return a copy of `component` with relative `weight`: stretched along `axis`, or heavy-tailed if that is None."""
    component = replace(component, log_weight=component.log_weight + np.log(weight))
    if axis is None:
        return replace(component, scale_factor=component.scale_factor * _DEFENSIVE_SCALE, df=_DEFENSIVE_DF)
    return replace(component, scale_factor=_stretch_scale_factor(component.scale_factor, axis, _DEFENSIVE_AXIS_STRETCH))


def _stretch_scale_factor(scale_factor: FloatArray, axis: int, stretch: float) -> FloatArray:
    """Return `scale_factor` with the sd of `axis` multiplied by 1 + `stretch`, and the same conditionals given it."""
    direction = scale_factor[axis] / np.linalg.norm(scale_factor[axis])
    return scale_factor + stretch * np.outer(scale_factor @ direction, direction)
