"""The sampling engine, for models that neither the exact engine nor quadrature can fit."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from bayesspec.errors import NoAnswer
from bayesspec.inference.conditioned_model import ConditionedModel
from bayesspec.inference.engine import (
    PROBE_REPLICATE_COUNT,
    STANDARD_ERROR_MULTIPLIER,
    Fit,
    Settings,
    TailProbes,
    WeightedPoints,
)
from bayesspec.inference.log_density import UnconstrainedPosterior
from bayesspec.inference.random_effects import IntegratedRandomEffect, find_integrable_effects, should_integrate_effect
from bayesspec.inference.sampling.adaptive import MAX_SAMPLED_DIMENSION, sample_density
from bayesspec.inference.sampling.centering import select_centering
from bayesspec.inference.sampling.importance import WeightedSample
from bayesspec.inference.tail_probes import sample_tail_paths
from bayesspec.inference.unconstrained.discrete_ranges import get_enumeration_unsupported_reason
from bayesspec.model.dataset.row_evaluator import count_nodes
from bayesspec.model.graph import LatentVariable
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.log_weights import (
    compute_effective_sample_size,
    normalize_log_weights,
    resample_systematic,
    sum_log_weights,
)
from bayesspec.numerics.monte_carlo import DrawWeights, RandomStream

MAX_RANDOM_EFFECTS = 1000
_MIN_ESS_FRACTION = 0.95  # Of the requested effective sample size (ESS), after the random effects' corrections.
_OVERSAMPLING_FACTORS = (1.05, 1.5, 4.0)
"""For each refinement of the random effects' rule, the multiple of the ESS that offsets its error (empirical)."""


class SampledFit(Fit):
    """A posterior represented by weighted draws."""

    method = "sampling"

    def __init__(self, model: ConditionedModel, settings: Settings) -> None:
        """Sample `model` under `settings`. If that fails, retry with every integrable random effect integrated out."""
        self.model = model
        all_effects = find_integrable_effects(model)
        preferred_effects = [effect for effect in all_effects if should_integrate_effect(model, effect)]
        try:
            self._sample_posterior(settings, preferred_effects)
        except NoAnswer:
            if len(preferred_effects) == len(all_effects):
                raise
            self._sample_posterior(settings, all_effects)

    def _sample_posterior(self, settings: Settings, effects: list[list[LatentVariable]]) -> None:
        """Draw and store the sample that `settings` requests, with `effects` integrated out and drawn afterwards.

        Their rule is refined until its weight corrections leave enough effective draws; otherwise raises `NoAnswer`.
        """
        rng = np.random.default_rng(settings.seed)
        for refinement_index, oversampling_factor in enumerate(_OVERSAMPLING_FACTORS):
            integrated_effects = [IntegratedRandomEffect(self.model, effect, refinement_index) for effect in effects]
            self._posterior = UnconstrainedPosterior(self.model, settings, integrated_effects)
            target_ess = int(settings.draws * oversampling_factor) if effects else settings.draws
            sample = _run_sampler(self._posterior, rng, target_ess)
            nodes = self._posterior.build_weighted_points(sample.points, sample.log_weights, rng)
            for integrated_effect in integrated_effects:
                nodes = integrated_effect.draw_levels(nodes, rng)
            uncorrected_ess = compute_effective_sample_size(sample.log_weights)
            ess_ratio = compute_effective_sample_size(nodes.log_weights) / uncorrected_ess
            if not effects or sample.effective_sample_size * ess_ratio >= _MIN_ESS_FRACTION * settings.draws:
                break
        else:
            variable = effects[0][0]
            raise NoAnswer(
                f"sampling did not converge for `{variable.name}`: its levels have several modes, or very long tails",
                variable.span,
                f"Give `{variable.name}` a more informative prior.",
            )
        self._sample = sample
        self._log_integral = sample.log_integral + sum_log_weights(nodes.log_weights)
        correction_variance = max(1 / ess_ratio - 1, 0) / uncorrected_ess
        standard_error = np.sqrt(sample.log_integral_error**2 + correction_variance)
        self._log_evidence_error = STANDARD_ERROR_MULTIPLIER * standard_error
        self._weighted_points = replace(nodes, log_weights=normalize_log_weights(nodes.log_weights))
        self.method_description = sample.algorithm_name
        self.unresolved_bounds = self._posterior.unresolved_bounds
        is_quasi_monte_carlo = not self._posterior.continuous_variables and not effects
        self._draws = DrawWeights(
            np.exp(self._weighted_points.log_weights),
            sample.batch_indices,
            sample.effective_sample_size * min(ess_ratio, 1.0),
            is_quasi_monte_carlo,
        )

    def compute_log_evidence(self) -> tuple[FloatArray, float]:
        """Return the log evidence, shape ``(1,)``, and `STANDARD_ERROR_MULTIPLIER` times its standard error."""
        log_constant = self._posterior.compute_omitted_log_constant(self._weighted_points)
        return np.array([self._log_integral + log_constant]), self._log_evidence_error

    def get_draws(self) -> tuple[WeightedPoints, DrawWeights]:
        """Return the posterior draws, and their weights and batches."""
        return self._weighted_points, self._draws

    def get_tail_probes(self) -> TailProbes:
        """Return points far beyond the draws, computing them on first use."""
        return self._tail_probes

    @cached_property
    def _tail_probes(self) -> TailProbes:
        """Probes into the tails of the sampled coordinates, followed by those of each integrated random effect."""
        posterior = self._posterior
        sample = self._sample
        rng = RandomStream.TAIL_PROBE_POINTS.create_generator(posterior.settings.seed)
        points = sample.points[resample_systematic(rng, sample.log_weights, 1)]
        path_indices = np.zeros(0, np.int64)
        log_tails = np.zeros(0)
        if posterior.continuous_variables:
            paths = sample_tail_paths(posterior.build_target_density(), sample.points, sample.log_weights, rng)
            points = np.vstack([points, paths.far_points, *paths.points])
            path_indices = paths.path_indices
            log_tails = paths.log_tail_probabilities
        nodes = posterior.build_weighted_points(points, np.zeros(len(points)), rng)
        for effect in posterior.integrated_effects:
            nodes = effect.draw_levels(nodes, rng, adapt_point_count=False)
        probes = TailProbes(WeightedPoints(self.model, nodes.state, np.zeros(len(points))), path_indices, log_tails)
        for effect in posterior.integrated_effects:
            probes = _append_effect_probes(probes, effect)
        return probes


def _append_effect_probes(probes: TailProbes, effect: IntegratedRandomEffect) -> TailProbes:
    """Return `probes` extended by paths into the tails of `effect`, with the other variables at the typical point."""
    typical_state = {name: values[:1] for name, values in probes.points.state.items()}
    path_indices, log_tails, effect_values = effect.build_tail_probes(typical_state)
    added_state = {name: values.repeat(len(path_indices), axis=0) for name, values in typical_state.items()}
    added_state |= effect_values
    state = {
        name: np.concatenate([values, added_state[name].repeat(PROBE_REPLICATE_COUNT, axis=0)])
        for name, values in probes.points.state.items()
    }
    first_path_index = probes.path_indices.max(initial=0) + 1
    return TailProbes(
        WeightedPoints(probes.points.model, state, np.zeros(count_nodes(state))),
        np.r_[probes.path_indices, first_path_index + path_indices],
        np.r_[probes.log_tail_probabilities, log_tails],
    )


def _run_sampler(posterior: UnconstrainedPosterior, rng: np.random.Generator, target_ess: int) -> WeightedSample:
    """Sample the continuous coordinates of `posterior` with `rng`, to an effective sample size of `target_ess`.

    If it has none, returns `target_ess` empty points of equal weight, with the exact sum over the discrete variables.
    """
    if not posterior.coordinate_offsets[-1]:
        uniform = DrawWeights.build_uniform(target_ess)
        return WeightedSample(
            points=np.zeros((target_ess, 0)),
            log_weights=np.log(uniform.weights),
            batch_indices=uniform.batch_indices,
            effective_sample_size=target_ess,
            log_integral=posterior.run_until_covered(posterior.sum_discrete_variables),
            log_integral_error=0.0,
            algorithm_name="independent draws",
        )

    def warm_start_effects(mode_point: FloatArray) -> None:
        for effect in posterior.integrated_effects:
            effect.set_warm_start(posterior.build_weighted_points(mode_point[None], np.zeros(1), rng).state)

    def draw_sample() -> tuple[WeightedSample, FloatArray, FloatArray]:
        posterior.replace_variables(select_centering(posterior))
        sample = sample_density(posterior.build_target_density(), rng, target_ess, warm_start_effects)
        return sample, sample.points, sample.log_weights

    return posterior.run_until_covered(draw_sample)


def get_unsupported_reason(model: ConditionedModel) -> str | None:
    """Return why sampling cannot fit `model`, or None if it can."""
    effect_count = sum(
        model.count_coordinates(variable) for effect in find_integrable_effects(model) for variable in effect
    )
    if effect_count > MAX_RANDOM_EFFECTS:
        return f"{effect_count:,} random effects are left to sample, and the limit is {MAX_RANDOM_EFFECTS:,}"
    sampled_count = model.continuous_dimension - effect_count
    if sampled_count > MAX_SAMPLED_DIMENSION:
        return f"{sampled_count:,} unknowns are left to sample, and the limit is {MAX_SAMPLED_DIMENSION}"
    if not model.plan.remaining_variables:
        return "every unknown has a closed form, and none is few enough numbers to sample"
    return get_enumeration_unsupported_reason(model)
