"""Weighted draws from a density, and its integral: by importance sampling where reliable, else by Markov chains.

ESS is the effective sample size, and *efficiency* is the ESS per draw.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bayesspec.errors import NoAnswer
from bayesspec.inference.optimization.mode_search import DensityMode, find_modes
from bayesspec.inference.optimization.propriety import check_no_unbounded_ridge
from bayesspec.inference.sampling.importance import (
    MIN_SAMPLING_EFFICIENCY,
    WeightedSample,
    compute_log_integral_tolerance,
    compute_sampling_efficiency,
    estimate_log_integral_by_bridge,
    run_importance_sampling,
)
from bayesspec.inference.sampling.nested_laplace import build_nested_laplace_proposal
from bayesspec.inference.sampling.proposal import MixtureProposal
from bayesspec.inference.sampling.smc import compute_ess_and_drift, run_tempered_smc
from bayesspec.inference.target_density import TargetDensity
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.log_weights import (
    compute_effective_sample_size,
    find_tempering_exponent,
    normalize_log_weights,
    resample_systematic,
    sum_log_weights,
)
from bayesspec.numerics.monte_carlo import BATCH_COUNT

MAX_SAMPLED_DIMENSION = 200
SAMPLING_FINITE_DIFFERENCE_STEP = 0.25
"""In sds. Sampling needs no exact mode, and wide differences smooth over kinks and a random effect's rule error."""

# The other values are empirical.
_BOUNDS_MARGIN_DIVISOR = 10  # A draw within a tenth of a coordinate bound counts as being at it.
_MAX_PROBABILITY_AT_BOUNDS = 1e-3  # More counts as an improper posterior.
_MAX_EAGER_RIDGE_SEARCH_DIMENSION = 12  # The search is quadratic in dimension; above this, it waits for a failure.
_MODE_LOG_MASS_CUTOFF = 12  # Lighter modes get no component in an adaptive proposal.
_BASE_PILOT_DRAWS = 1200
_PILOT_DRAWS_PER_COORDINATE = 20  # For each mixture component.
_MIN_LAPLACE_EFFICIENCY = 0.8
_SCORE_STANDARD_ERRORS = 2  # Width of the confidence bounds by which proposals are compared.

# Adaptive importance sampling.
_MAX_ADAPTATION_ROUNDS = 8
_BASE_ADAPTATION_DRAWS = 2400
_ADAPTATION_DRAWS_PER_COORDINATE = 60  # For each mixture component.
_MIN_FINITE_DRAWS_PER_COORDINATE = 10
_MIN_ROUNDS_BEFORE_STALL = 3
_MIN_EFFICIENCY_GROWTH = 1.15  # A round that improves on the best by a smaller factor has stalled.
_SUFFICIENT_EFFICIENCY = 0.55
_MIN_TEMPERED_EFFICIENCY = 0.1  # Weights are tempered to this before a refit.
_MIN_SPLITTING_EFFICIENCY = 0.1  # Below this, a refit adds no components.

# Markov chains.
_MAX_MCMC_COST = 1.5e8  # Moves for an ESS of `_REFERENCE_ESS`, each counted as the dimension plus `_BASE_MOVE_COST`.
_REFERENCE_ESS = 10_000
_BASE_MOVE_COST = 20
_MAX_MCMC_RUNS = 24
_STATES_PER_RUN = 12
_MAX_DRIFT_STANDARD_ERRORS = 4.0  # Drift between two runs that is consistent with stationarity.
_MIN_ESS_PER_CHAIN = 4.0  # Ensures that each chain is independent of its starting point.


@np.errstate(all="ignore")
def sample_density(
    target: TargetDensity,
    rng: np.random.Generator,
    target_ess: float = _REFERENCE_ESS,
    mode_callback: Callable[[FloatArray], None] | None = None,
) -> WeightedSample:
    """Draw a weighted sample from `target` with `rng`, to an effective sample size of at least `target_ess`.

    `mode_callback` receives the heaviest mode's point before any draw. Raises `NoAnswer` if `target` has too many
    coordinates, is zero everywhere or improper, or if no algorithm converges.
    """
    if target.dimension > MAX_SAMPLED_DIMENSION:
        raise NoAnswer(
            f"{target.dimension:,} unknowns are left to sample, and the limit is {MAX_SAMPLED_DIMENSION}",
            fix="Use fewer groups or predictors, or priors under which they can be integrated out in closed form.",
        )
    target = replace(target, finite_difference_step=SAMPLING_FINITE_DIFFERENCE_STEP)
    modes = find_modes(target)
    if mode_callback:
        mode_callback(modes[0].point)
    target.report_progress(0.1)
    try:
        sample = _sample_from_laplace_proposal(target, modes, rng, target_ess)
        sample = sample or _sample_non_gaussian(target, modes, rng, target_ess)
    except np.linalg.LinAlgError:
        check_no_unbounded_ridge(target, modes[0].point, modes[0].basis)
        widest_axis = int(np.argmax(np.abs(modes[0].basis).max(axis=1) / target.initial_scale))
        reason = "the covariance of the draws became singular or infinite"
        raise target.build_convergence_error("sampling", widest_axis, reason) from None
    _check_mass_within_bounds(target, sample)
    target.report_progress(1.0)
    return sample


def _check_mass_within_bounds(target: TargetDensity, sample: WeightedSample) -> None:
    """Raise `NoAnswer` if a non-negligible part of `sample` lies near the coordinate bounds of `target`."""
    margins = np.abs(target.bounds) / _BOUNDS_MARGIN_DIVISOR
    is_at_bound = (sample.points < target.bounds[0] + margins[0]) | (sample.points > target.bounds[1] - margins[1])
    probability_by_axis = np.exp(sample.log_weights) @ is_at_bound
    if probability_by_axis.max() > _MAX_PROBABILITY_AT_BOUNDS:
        raise target.build_improper_error(int(probability_by_axis.argmax()))


def _draw_pilot_sample(
    target: TargetDensity, proposal: MixtureProposal, rng: np.random.Generator
) -> tuple[FloatArray, FloatArray]:
    """Return a small sample from `proposal`, drawn with `rng`, and its log importance weights for `target`."""
    coordinate_count = target.dimension * len(proposal.core_mixture.components)
    draw_count = _BASE_PILOT_DRAWS + _PILOT_DRAWS_PER_COORDINATE * coordinate_count
    return proposal.draw_weighted_points(target, rng, draw_count)


def _sample_from_laplace_proposal(
    target: TargetDensity, modes: list[DensityMode], rng: np.random.Generator, target_ess: float
) -> WeightedSample | None:
    """Importance-sample `target` to `target_ess` with `rng`, from the Laplace approximation at `modes`.

    The proposal's moments are first matched to a pilot sample. Returns None unless it is a close fit.
    """
    proposal = MixtureProposal.from_modes(modes)
    pilot = _draw_pilot_sample(target, proposal, rng)
    if compute_sampling_efficiency(pilot[1]) < _MIN_LAPLACE_EFFICIENCY:
        return None
    sample = run_importance_sampling(target, proposal.match_moments(*pilot), rng, target_ess, pilot, is_gaussian=True)
    return sample if sample.effective_sample_size else None


def _sample_with_adaptive_proposal(
    target: TargetDensity, initial_proposal: MixtureProposal, rng: np.random.Generator, target_ess: float
) -> WeightedSample | None:
    """Refit `initial_proposal` to weighted draws of `target` while its efficiency grows, then sample to `target_ess`.

    Draws use `rng`. Returns None if no proposal gives reliable weights.
    """
    coordinate_count = target.dimension * len(initial_proposal.core_mixture.components)
    draw_count = _BASE_ADAPTATION_DRAWS + _ADAPTATION_DRAWS_PER_COORDINATE * coordinate_count
    proposal = initial_proposal
    best_efficiency = 0.0
    for round_index in range(_MAX_ADAPTATION_ROUNDS):
        proposal = proposal.add_defensive_components()
        points, log_weights = proposal.draw_weighted_points(target, rng, draw_count)
        if np.isfinite(log_weights).sum() < _MIN_FINITE_DRAWS_PER_COORDINATE * target.dimension:
            break
        efficiency = compute_sampling_efficiency(log_weights)
        is_stalled = round_index >= _MIN_ROUNDS_BEFORE_STALL and efficiency < _MIN_EFFICIENCY_GROWTH * best_efficiency
        best_efficiency = max(efficiency, best_efficiency)
        if is_stalled and best_efficiency < MIN_SAMPLING_EFFICIENCY:
            break
        is_final = efficiency > _SUFFICIENT_EFFICIENCY or is_stalled or round_index == _MAX_ADAPTATION_ROUNDS - 1
        if round_index and efficiency > MIN_SAMPLING_EFFICIENCY and is_final:
            sample = run_importance_sampling(target, proposal, rng, target_ess, (points, log_weights))
            if sample.effective_sample_size:
                return sample
            points = sample.points
            log_weights = sample.log_weights
        # Tempering the weights keeps enough points to fit to, and errs towards a wide proposal.
        log_weights = find_tempering_exponent(log_weights, 1.0, _MIN_TEMPERED_EFFICIENCY) * log_weights
        resampled_points = points[resample_systematic(rng, log_weights, len(points))]
        ess = compute_effective_sample_size(log_weights)
        try:
            proposal = initial_proposal.fit_to_points(resampled_points, ess, efficiency > _MIN_SPLITTING_EFFICIENCY)
        except np.linalg.LinAlgError:
            break
    return None


def _select_proposal(
    target: TargetDensity, candidates: list[MixtureProposal], rng: np.random.Generator
) -> MixtureProposal:
    """Return the one of `candidates` whose pilot sample, drawn with `rng`, finds the most mass of `target`.

    A proposal that misses mass underestimates the integral. One with several modes is scored by the upper confidence
    bound of its estimate and the others by the lower, so modes are discarded only when they demonstrably miss mass.
    That happens in a funnel of unbounded density, where each optimization stalls at a different point of the neck.
    """
    scores = []
    for candidate in candidates:
        _, log_weights = _draw_pilot_sample(target, candidate, rng)
        margin = _SCORE_STANDARD_ERRORS / np.sqrt(compute_effective_sample_size(log_weights))
        is_multimodal = len(candidate.core_mixture.components) > 1
        scores.append(sum_log_weights(log_weights) + (margin if is_multimodal else -margin))
    return candidates[int(np.argmax(scores))]


def _sample_non_gaussian(
    target: TargetDensity, modes: list[DensityMode], rng: np.random.Generator, target_ess: float
) -> WeightedSample:
    """Sample `target` to `target_ess` with `rng`, when the Laplace approximation at `modes` is a poor fit.

    Tries adaptive importance sampling from `modes`, then from a nested Laplace approximation, then Markov chains.
    """
    best_mode = modes[0]
    if target.dimension <= _MAX_EAGER_RIDGE_SEARCH_DIMENSION:
        check_no_unbounded_ridge(target, best_mode.point, best_mode.basis)
    other_modes = [mode for mode in modes[1:] if mode.log_mass > best_mode.log_mass - _MODE_LOG_MASS_CUTOFF]
    mode_proposal = MixtureProposal.from_modes([best_mode, *other_modes])
    if sample := _sample_with_adaptive_proposal(target, mode_proposal, rng, target_ess):
        return sample
    candidates = [mode_proposal, MixtureProposal.from_initial_points(target)]
    if nested_proposal := build_nested_laplace_proposal(target, best_mode):
        candidates.append(nested_proposal)
    proposal = _select_proposal(target, candidates, rng)
    sample = _sample_with_adaptive_proposal(target, proposal, rng, target_ess) if proposal.transport_maps else None
    try:
        return sample or _sample_with_markov_chains(target, proposal, rng, target_ess)
    except NoAnswer:
        check_no_unbounded_ridge(target, best_mode.point, best_mode.basis)
        raise


def _sample_with_markov_chains(
    target: TargetDensity, initial_proposal: MixtureProposal, rng: np.random.Generator, target_ess: float
) -> WeightedSample:
    """Temper chains from `initial_proposal` to `target` with `rng`, then refit the proposal to ever longer runs.

    Returns as soon as the chains, or importance sampling from that proposal, reach `target_ess`. Raises `NoAnswer` if
    the budget is spent first.
    """
    dimension = target.dimension
    chain_count = BATCH_COUNT * int(max(target_ess / 6, 1000, 15 * dimension) / BATCH_COUNT)
    required_ess = max(target_ess, _MIN_ESS_PER_CHAIN * chain_count)
    budget = _MAX_MCMC_COST * max(1, target_ess / _REFERENCE_ESS)
    unthinned_run_cost = chain_count * _STATES_PER_RUN * (dimension + _BASE_MOVE_COST)
    thinning = 1
    chains = run_tempered_smc(target, initial_proposal, rng, chain_count)
    proposal = initial_proposal.fit_to_points(chains.points, chain_count / 3, split_components=False)
    states = chains.points[:, None].copy()
    base_proposals = [initial_proposal]
    if initial_proposal.transport_maps:
        # Transport maps from a poor approximation can be worse than none.
        base_proposals.append(MixtureProposal.from_initial_points(target))
    for run_index in range(_MAX_MCMC_RUNS):
        previous_states = states
        states, log_ratios = chains.run_sweeps(target.evaluate_log_density, proposal, _STATES_PER_RUN, thinning)
        ess, drift = compute_ess_and_drift(previous_states, states)
        points = states.reshape(-1, dimension)
        is_stationary = run_index > 0 and drift.max() < _MAX_DRIFT_STANDARD_ERRORS
        target.report_progress(0.3 + 0.6 * min(1, ess.min() / required_ess))
        if is_stationary and ess.min() >= required_ess:
            proposal_log_ratios = [
                proposal.draw_weighted_points(target, rng, chain_count)[1]
                for _ in range(_STATES_PER_RUN * thinning // 2)
            ]
            log_integral, error = estimate_log_integral_by_bridge(log_ratios, np.concatenate(proposal_log_ratios))
            if error <= compute_log_integral_tolerance(target_ess):
                return _build_chain_sample(points, float(ess.min()), log_integral, error)
        should_split = drift.max() < 3 * _MAX_DRIFT_STANDARD_ERRORS
        proposal = _refit_proposal(base_proposals, points, float(np.median(ess)), should_split, chains.points)
        if is_stationary and ess.min() > 2 * chain_count:
            sample = _try_importance_sampling(target, proposal, rng, target_ess)
            if sample:
                return sample
        budget -= unthinned_run_cost * thinning
        thinning = _increase_thinning(thinning, required_ess, ess.min(), drift.max())
        if budget < unthinned_run_cost * thinning:
            break
    if not is_stationary:
        raise target.build_convergence_error("sampling", int(drift.argmax()), "the chains were still drifting")
    reason = f"the longest run had {ess.min():,.0f} effective draws, and {required_ess:,.0f} are required"
    raise target.build_convergence_error("sampling", int(ess.argmin()), reason)


def _build_chain_sample(points: FloatArray, ess: float, log_integral: float, error: float) -> WeightedSample:
    """Wrap `points`, ordered by chain, as an equally weighted sample with `ess`, `log_integral` and its `error`."""
    log_weights = normalize_log_weights(np.zeros(len(points)))
    batch_indices = np.arange(len(points)) * BATCH_COUNT // len(points)
    algorithm_name = "tempered sequential Monte Carlo"
    return WeightedSample(points, log_weights, batch_indices, ess, log_integral, error, algorithm_name)


def _refit_proposal(
    base_proposals: list[MixtureProposal], points: FloatArray, ess: float, should_split: bool, test_points: FloatArray
) -> MixtureProposal:
    """Fit each of `base_proposals` to `points` with `ess`, and return the fit with most density at `test_points`.

    `should_split` allows the fits to add components.
    """
    fits = (proposal.fit_to_points(points, ess, should_split) for proposal in base_proposals)
    return max(fits, key=lambda fit: fit.log_density(test_points).mean())


def _try_importance_sampling(
    target: TargetDensity, proposal: MixtureProposal, rng: np.random.Generator, target_ess: float
) -> WeightedSample | None:
    """Importance-sample `target` from `proposal` with `rng` to `target_ess`; None if inefficient or unreliable."""
    pilot = _draw_pilot_sample(target, proposal, rng)
    if not compute_sampling_efficiency(pilot[1]) > MIN_SAMPLING_EFFICIENCY:
        return None
    sample = run_importance_sampling(target, proposal, rng, target_ess, pilot)
    return sample if sample.effective_sample_size else None


def _increase_thinning(thinning: int, required_ess: float, ess: float, drift: float) -> int:
    """Return the next run's `thinning`, to raise `ess` towards `required_ess`.

    While `drift`, in standard errors, is large, it grows only slowly: a better proposal gains more than a longer run.
    """
    growth = np.clip(1.3 * required_ess / ess, 1.1, 2.5) if drift < 2 * _MAX_DRIFT_STANDARD_ERRORS else 1.1
    return int(np.ceil(thinning * growth))
