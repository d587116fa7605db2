"""Importance sampling to a given effective sample size (ESS), and bridge sampling for the draws of Markov chains."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from bayesspec.inference.sampling.proposal import MixtureProposal
from bayesspec.inference.sampling.random_walk import estimate_uncovered_mass
from bayesspec.inference.target_density import TargetDensity
from bayesspec.numerics.array_types import FloatArray, IndexArray
from bayesspec.numerics.log_weights import (
    compute_effective_sample_size,
    estimate_pareto_k,
    normalize_log_weights,
    sum_log_weights,
)
from bayesspec.numerics.monte_carlo import BATCH_COUNT

# All values are empirical.
MIN_SAMPLING_EFFICIENCY = 0.04
"""The least ESS per draw at which importance sampling is used."""
_DRAW_CHUNK_SIZE = 20_000
_EXTRA_DRAW_COUNT = 100  # Added to the predicted shortfall, so that one more chunk usually suffices...
_EXTRA_DRAW_FACTOR = 1.02  # ...after multiplying it by this.
_REJECTION_LOG_WEIGHT_DROP = 2  # Rejection control applies this far below the pilot's weighted mean weight.
_MAX_UNCOVERED_MASS = 2e-5
"""Small, because short walks find only a fraction of the mass that a proposal misses, and that mass lies far out."""
_MAX_REPAIRABLE_UNCOVERED_MASS = (0.02, 0.002)
"""Before and after a repair. With more uncovered mass, the proposal is better refitted."""
_MAX_GAUSSIAN_LOG_WEIGHT_RATIO = 2.5  # Largest over mean weight, below which a Gaussian target needs no walks.
_MAX_EFFICIENCY_LOSS = 1.3
"""The factor by which a run may be less efficient than its pilot. It applies once more for each repair."""
_MAX_PROPOSAL_REPAIRS = 4
_REPAIR_DRAW_FRACTION = 0.15
_MAX_PARETO_K = 0.7  # The usual limit for the tail of importance weights.
_MAX_UNTESTED_WEIGHT_RATIO = 20  # The tail's shape is ignored if no weight exceeds this multiple of a typical one.
_MAX_BRIDGE_ITERATIONS = 200
_BRIDGE_ATOL = 1e-6


@dataclass(frozen=True)
class WeightedSample:
    """Weighted draws from a density, with an estimate of its integral."""

    points: FloatArray
    """Shape ``(draw_count, dimension)``."""
    log_weights: FloatArray
    """Normalized."""
    batch_indices: IndexArray
    """Which of `BATCH_COUNT` independent batches each draw belongs to."""
    effective_sample_size: float
    """The smallest over the coordinates' means, or 0 if the sample is unreliable."""
    log_integral: float
    log_integral_error: float
    """The standard error of `log_integral`."""
    algorithm_name: str


def compute_log_integral_tolerance(target_ess: float) -> float:
    """Return the standard error that the log integral must reach when `target_ess` is requested."""
    return 2 / np.sqrt(target_ess)


def compute_sampling_efficiency(log_weights: FloatArray) -> float:
    """Return the effective sample size of `log_weights` divided by their number."""
    return compute_effective_sample_size(log_weights) / len(log_weights)


def run_importance_sampling(
    target: TargetDensity,
    proposal: MixtureProposal,
    rng: np.random.Generator,
    target_ess: float,
    pilot: tuple[FloatArray, FloatArray],
    is_gaussian: bool = False,
) -> WeightedSample:
    """Extend `pilot`, points and log weights for `target`, with draws from `proposal` and `rng` up to `target_ess`.

    Where the draws, or random walks from them, reveal mass that `proposal` undersamples, components are added there.
    The walks are skipped only if `target` `is_gaussian` and no weight is large. An unreliable sample is returned with
    an effective sample size of 0.
    """
    sampler = _ImportanceSampler(target, proposal, rng, pilot)
    for repair_count in range(_MAX_PROPOSAL_REPAIRS + 1):
        is_reliable = sampler.draw_until_ess(target_ess, _MAX_EFFICIENCY_LOSS ** (1 + repair_count))
        may_skip_walks = is_reliable and is_gaussian and not repair_count
        if may_skip_walks and sampler.log_weights.max() < sampler.log_integral + _MAX_GAUSSIAN_LOG_WEIGHT_RATIO:
            return sampler.build_sample(sampler.effective_sample_size)
        uncovered_mass, uncovered_points = estimate_uncovered_mass(
            target, sampler.proposal, sampler.points, sampler.log_weights, sampler.log_integral, rng
        )
        if is_reliable and uncovered_mass < _MAX_UNCOVERED_MASS:
            return sampler.build_sample(sampler.effective_sample_size)
        if repair_count == _MAX_PROPOSAL_REPAIRS or uncovered_mass > _MAX_REPAIRABLE_UNCOVERED_MASS[repair_count > 0]:
            break
        if len(uncovered_points):
            sampler.repair_proposal(uncovered_points, target_ess)
    return sampler.build_sample(0.0)


class _ImportanceSampler:
    """A growing weighted sample, from a proposal to which components may be added."""

    def __init__(
        self,
        target: TargetDensity,
        proposal: MixtureProposal,
        rng: np.random.Generator,
        pilot: tuple[FloatArray, FloatArray],
    ) -> None:
        """Start from the points and log weights in `pilot`. Later draws for `target` use `proposal` and `rng`."""
        pilot_points, pilot_log_weights = pilot
        self.proposal = proposal
        self._target_density = target
        self._rng = rng
        self._pilot_efficiency = compute_sampling_efficiency(pilot_log_weights)
        typical_log_weight = sum_log_weights(2 * pilot_log_weights) - sum_log_weights(pilot_log_weights)
        self._log_weight_threshold = typical_log_weight - _REJECTION_LOG_WEIGHT_DROP
        self.points = pilot_points[:0]
        self.log_weights = pilot_log_weights[:0]
        self._draw_count = 0
        self._add_draws(pilot_points, pilot_log_weights)

    def _add_draws(self, points: FloatArray, log_weights: FloatArray) -> None:
        """Append `points` with `log_weights` under rejection control, and update the ESS and the log integral.

        A draw below the threshold is kept with probability weight / threshold, and then has the threshold's weight.
        """
        is_kept = log_weights - self._log_weight_threshold > -self._rng.standard_exponential(len(points))
        kept_log_weights = np.maximum(log_weights[is_kept], self._log_weight_threshold)
        self.points = np.concatenate([self.points, points[is_kept]])
        self.log_weights = np.concatenate([self.log_weights, kept_log_weights])
        self._draw_count += len(points)
        self.effective_sample_size = _compute_min_ess(self.points, self.log_weights)
        self.log_integral = sum_log_weights(self.log_weights) - np.log(self._draw_count)

    def draw_until_ess(self, target_ess: float, max_efficiency_loss: float) -> bool:
        """Add draws until the ESS reaches `target_ess`, and return whether it did so without heavy-tailed weights.

        Stops early if the efficiency falls below the pilot's divided by `max_efficiency_loss`.
        """
        min_efficiency = max(MIN_SAMPLING_EFFICIENCY, self._pilot_efficiency / max_efficiency_loss)
        while self.effective_sample_size < target_ess:
            shortfall = _EXTRA_DRAW_FACTOR * self._draw_count * (target_ess / self.effective_sample_size - 1)
            chunk_size = int(min(_DRAW_CHUNK_SIZE, self._draw_count, _EXTRA_DRAW_COUNT + shortfall))
            self._add_draws(*self.proposal.draw_weighted_points(self._target_density, self._rng, chunk_size))
            self._target_density.report_progress(0.3 + 0.7 * self.effective_sample_size / target_ess)
            is_efficient = self.effective_sample_size >= min_efficiency * self._draw_count
            if self.effective_sample_size < target_ess and not is_efficient:
                return False
        return self.effective_sample_size >= target_ess and not self._has_heavy_tailed_weights()

    def _has_heavy_tailed_weights(self) -> bool:
        """Return whether some weight is far above a typical one, and the weights' Pareto k is too high."""
        max_weight = np.exp(normalize_log_weights(self.log_weights).max())
        weight_ratio = compute_effective_sample_size(self.log_weights) * max_weight
        return weight_ratio > _MAX_UNTESTED_WEIGHT_RATIO and estimate_pareto_k(self.log_weights) > _MAX_PARETO_K

    def repair_proposal(self, uncovered_points: FloatArray, target_ess: float) -> None:
        """Add components around `uncovered_points`, and draw a fraction of `target_ess` or of the sample from them.

        Old and new draws are weighted as if from one mixture (Veach and Guibas 1995).
        """
        added_count = int(_REPAIR_DRAW_FRACTION * max(self._draw_count, target_ess))
        previous = self.proposal
        repair_mixture = previous.build_repair_mixture(uncovered_points)
        self.proposal = previous.add_mixture(repair_mixture, added_count / (self._draw_count + added_count))
        self.log_weights = self.log_weights + previous.log_density(self.points) - self.proposal.log_density(self.points)
        draws = self.proposal.draw_weighted_points(self._target_density, self._rng, added_count, repair_mixture)
        self._add_draws(*draws)

    def build_sample(self, effective_sample_size: float) -> WeightedSample:
        """Return the draws so far as a `WeightedSample` that reports `effective_sample_size`."""
        variance = max(1 / compute_effective_sample_size(self.log_weights) - 1 / self._draw_count, 0)
        return WeightedSample(
            points=self.points,
            log_weights=normalize_log_weights(self.log_weights),
            batch_indices=np.arange(len(self.points)) % BATCH_COUNT,
            effective_sample_size=effective_sample_size,
            log_integral=self.log_integral,
            log_integral_error=np.sqrt(variance),
            algorithm_name="importance sampling",
        )


def _compute_min_ess(points: FloatArray, log_weights: FloatArray) -> float:
    """Return the smallest of the ESS of `log_weights` and the ESS for the mean of each coordinate of `points`."""
    weights = np.exp(normalize_log_weights(log_weights))
    squared_deviations = (points - weights @ points) ** 2
    ess_by_coordinate = weights @ squared_deviations / (weights**2 @ squared_deviations)
    return float(np.fmin(compute_effective_sample_size(log_weights), np.min(ess_by_coordinate)))


def estimate_log_integral_by_bridge(
    posterior_log_ratios: FloatArray, proposal_log_ratios: FloatArray
) -> tuple[float, float]:
    """Return the log integral and its standard error, by the bridge sampling of Meng and Wong (1996).

    Both arguments are log ratios of target to proposal density: `posterior_log_ratios` at the states of Markov chains,
    shape ``(chain_count, state_count)``, and `proposal_log_ratios` at independent draws from the proposal.
    """
    log_integral = float(np.median(posterior_log_ratios))
    for _ in range(_MAX_BRIDGE_ITERATIONS):
        numerators = expit(proposal_log_ratios - log_integral)
        denominators = expit(log_integral - posterior_log_ratios)
        change = np.log(numerators.mean() / denominators.mean())
        log_integral += change
        if not abs(change) > _BRIDGE_ATOL:
            break
    independent_samples = (numerators, denominators.mean(axis=1))
    variance = sum(values.var() / values.mean() ** 2 / len(values) for values in independent_samples)
    return log_integral, float(np.sqrt(variance))
