"""A population of Markov chains with gradient-free moves, and the tempering that brings it to the posterior."""

from collections.abc import Iterator

import numpy as np

from bayesspec.inference.optimization.metropolis import apply_metropolis_step
from bayesspec.inference.sampling.proposal import MixtureProposal
from bayesspec.inference.sampling.random_walk import draw_differential_steps
from bayesspec.inference.target_density import LogDensityFunction, TargetDensity
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.log_weights import find_tempering_exponent, resample_systematic

# The first is an independent draw from the whole proposal, and the last are in effect a random walk.
_CRANK_NICOLSON_STEP_SIZES = np.array([1.0, 0.85, 0.6, 0.4, 0.25, 0.12, 0.04, 0.01])
_RANDOM_WALK_INTERVAL_SWEEPS = 3
_MAX_TEMPERING_STAGES = 60


class MarkovChainPopulation:
    """Parallel Metropolis-Hastings chains, whose steps leave a mixture proposal invariant."""

    def __init__(self, points: FloatArray, rng: np.random.Generator) -> None:
        """Start one chain at each of `points`, shape ``(chain_count, dimension)``, with steps drawn by `rng`."""
        self.points = points
        self._rng = rng
        self._step_size_probabilities = np.full(len(_CRANK_NICOLSON_STEP_SIZES), 1 / len(_CRANK_NICOLSON_STEP_SIZES))

    def run_sweeps(
        self, log_density: LogDensityFunction, proposal: MixtureProposal, state_count: int, thinning: int
    ) -> tuple[FloatArray, FloatArray]:
        """Advance the chains under `log_density` with steps from `proposal`, keeping one state per `thinning` sweeps.

        Returns the states ``(chain_count, state_count, dimension)``, and their log ratios of `log_density` to
        `proposal`. Also adapts the step size probabilities for the next run.
        """
        rng = self._rng
        mixture = proposal.mixture
        chain_count, dimension = self.points.shape
        log_densities = log_density(self.points)
        archive = self.points.copy()
        states = np.empty((chain_count, state_count, dimension))
        state_log_ratios = np.empty((chain_count, state_count))
        proposal_counts = np.ones(len(_CRANK_NICOLSON_STEP_SIZES))
        acceptance_counts = np.zeros(len(_CRANK_NICOLSON_STEP_SIZES))
        for sweep in range(state_count * thinning):
            if sweep % _RANDOM_WALK_INTERVAL_SWEEPS == 0:
                apply_metropolis_step(
                    log_density,
                    self.points,
                    log_densities,
                    draw_differential_steps(archive, chain_count, proposal.conditioning_axes, rng),
                    rng,
                )
                mapped_points, log_jacobian = proposal.apply_forward_maps(self.points)
                log_proposal, log_responsibilities = mixture.compute_log_density_and_responsibilities(mapped_points)
                log_ratio = log_densities - log_proposal - log_jacobian
            step_indices = rng.choice(len(_CRANK_NICOLSON_STEP_SIZES), chain_count, p=self._step_size_probabilities)
            component_probabilities = np.where(
                step_indices == 0, mixture.weights[:, None], np.exp(log_responsibilities)
            )
            component_indices = (component_probabilities.cumsum(axis=0)[:-1] < rng.random(chain_count)).sum(axis=0)
            proposed_mapped = mixture.propose_crank_nicolson(
                rng,
                mapped_points,
                component_indices,
                _CRANK_NICOLSON_STEP_SIZES[step_indices],
                np.equal(step_indices, 0),
            )
            points, log_jacobian = proposal.apply_inverse_maps(proposed_mapped)
            log_proposal, proposed_responsibilities = mixture.compute_log_density_and_responsibilities(proposed_mapped)
            proposed_log_densities = log_density(points)
            proposed_log_ratio = proposed_log_densities - log_proposal - log_jacobian
            is_accepted = np.isfinite(proposed_log_ratio) & (
                proposed_log_ratio - log_ratio > -rng.standard_exponential(chain_count)
            )
            self.points[is_accepted] = points[is_accepted]
            log_densities[is_accepted] = proposed_log_densities[is_accepted]
            mapped_points[is_accepted] = proposed_mapped[is_accepted]
            log_ratio[is_accepted] = proposed_log_ratio[is_accepted]
            log_responsibilities[:, is_accepted] = proposed_responsibilities[:, is_accepted]
            proposal_counts += np.bincount(step_indices, minlength=len(_CRANK_NICOLSON_STEP_SIZES))
            acceptance_counts += np.bincount(step_indices, is_accepted, len(_CRANK_NICOLSON_STEP_SIZES))
            states[:, sweep // thinning] = self.points
            state_log_ratios[:, sweep // thinning] = log_ratio
        # The next run favors the step sizes that moved furthest, and keeps some of each for chains in narrow regions.
        jump_distances = (acceptance_counts + 1e-3) / proposal_counts * (1 - np.sqrt(1 - _CRANK_NICOLSON_STEP_SIZES**2))
        self._step_size_probabilities = 0.25 / len(_CRANK_NICOLSON_STEP_SIZES) + 0.75 * jump_distances**2 / np.sum(
            jump_distances**2
        )
        return states, state_log_ratios


def compute_ess_and_drift(previous_states: FloatArray, states: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each coordinate's effective sample size in `states`, and its drift since `previous_states`.

    Both inputs have shape ``(chain_count, state_count, dimension)``. The drift is in standard errors. Each result is
    the worst over the location, the scale and the two tails.
    """
    tail_lower, lower, median, upper, tail_upper = np.quantile(states[:, -1], [0.01, 0.16, 0.5, 0.84, 0.99], axis=0)

    def iterate_statistics(run: FloatArray) -> Iterator[FloatArray]:
        scores = np.clip((run - median) / (upper - lower) * 2, -8, 8)
        yield from (scores, np.abs(scores), run < tail_lower, run > tail_upper)

    sample_sizes = []
    drifts = []
    for previous, current, ess_factor in zip(
        iterate_statistics(previous_states), iterate_statistics(states), (1, 1.5, 1.5, 1.5), strict=True
    ):
        means = current.mean(axis=1)
        changes = means - previous.mean(axis=1)
        sample_sizes.append(ess_factor * len(states) * current.var(axis=(0, 1)) / means.var(axis=0))
        drifts.append(np.abs(changes.mean(axis=0)) / changes.std(axis=0) * np.sqrt(len(states)))
    return np.nan_to_num(sample_sizes, nan=1.0).min(axis=0), np.nan_to_num(drifts, nan=np.inf).max(axis=0)


def run_tempered_smc(
    target: TargetDensity, initial_proposal: MixtureProposal, rng: np.random.Generator, chain_count: int
) -> MarkovChainPopulation:
    """Bring `chain_count` chains from `initial_proposal` to `target` by sequential Monte Carlo, using `rng`.

    Each stage has the density ``initial_proposal^(1 - exponent) * target^exponent``, and refits the moves. Raises
    `NoAnswer` if the exponent does not reach 1.
    """
    points, log_ratios = initial_proposal.draw_weighted_points(target, rng, 4 * chain_count)
    chains = MarkovChainPopulation(points[:chain_count], rng)
    exponent = 0.0

    def compute_tempered_log_density(positions: FloatArray) -> FloatArray:
        return exponent * target.evaluate_log_density(positions) + (1 - exponent) * initial_proposal.log_density(
            positions
        )

    for stage in range(_MAX_TEMPERING_STAGES):
        if np.isfinite(log_ratios).sum() < 10 * target.dimension:
            break
        increment = find_tempering_exponent(log_ratios, 1 - exponent, 1 / 3)
        exponent = 1.0 if increment == 1 - exponent else exponent + increment
        resampled_indices = resample_systematic(rng, increment * log_ratios, len(points))
        chains.points = points[resampled_indices[::4]]
        if exponent == 1:
            return chains
        proposal = initial_proposal.fit_to_points(points[resampled_indices], chain_count, split_components=False)
        points = chains.run_sweeps(compute_tempered_log_density, proposal, 4, 2)[0].reshape(-1, target.dimension)
        log_ratios = target.evaluate_log_density(points) - initial_proposal.log_density(points)
        target.report_progress(0.1 + 0.2 * stage / _MAX_TEMPERING_STAGES)
    widths = points.std(axis=0) / target.initial_scale
    raise target.build_convergence_error("sampling", int(widths.argmax()), "tempering did not reach the posterior")
