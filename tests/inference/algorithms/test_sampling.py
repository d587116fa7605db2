from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from inference.algorithms import targets
from inference.algorithms.targets import LOG, REAL, build_gaussian, build_target, normal_log_density
from scipy import special, stats

from bayesspec.inference.quadrature.integrate import integrate_density
from bayesspec.inference.sampling import adaptive
from bayesspec.inference.sampling.adaptive import sample_density
from bayesspec.inference.sampling.importance import run_importance_sampling
from bayesspec.inference.sampling.proposal import MixtureProposal
from bayesspec.inference.sampling.student_t_mixture import StudentTComponent, StudentTMixture
from bayesspec.inference.sampling.transport_maps import fit_transport_maps
from bayesspec.numerics.log_weights import estimate_pareto_k
from bayesspec.numerics.monte_carlo import BATCH_COUNT


def sample_target(target, seed=0, **options):
    return sample_density(target, np.random.default_rng(seed), **options)


def estimate_mean_and_error(draws, values):
    """Return the weighted mean of `values` over `draws`, and its standard error from the variance between batches."""
    weights = np.exp(draws.log_weights)
    mean = weights @ values
    sums = np.bincount(draws.batch_indices, weights * (values - mean))
    return mean, np.sqrt(np.sum(sums**2) * BATCH_COUNT / (BATCH_COUNT - 1))


def test_random_target_standard_errors_are_calibrated():
    scores = []
    for seed in range(24):
        rng = np.random.default_rng(seed)
        d = 2 + seed % 7
        shapes = rng.uniform(3, 30, d)
        scales = 10 ** rng.uniform(-5, 6, d)
        scale_factor = scales[:, None] * (np.tril(rng.normal(0, 1, (d, d)), -1) + np.eye(d))

        def log_density(u, shapes=shapes, scale_factor=scale_factor):
            z = u @ np.linalg.inv(scale_factor).T
            return (shapes * z - np.exp(z) - special.gammaln(shapes)).sum(axis=1)

        draws = sample_target(build_target(log_density, [REAL] * d, scale=3 * scales, seed=seed), seed)
        mean, error = estimate_mean_and_error(draws, draws.points[:, -1])
        assert draws.effective_sample_size >= 10_000
        assert draws.log_integral_error <= 0.02
        integral = (draws.log_integral - np.log(scales).sum()) / draws.log_integral_error
        scores.append((integral, (mean - scale_factor[-1] @ special.digamma(shapes)) / error))
    assert np.abs(scores).max() < 4.5
    assert np.sqrt(np.mean(np.square(scores), axis=0)) == pytest.approx([1, 1], abs=0.45)


@pytest.mark.parametrize(("d", "budget"), [(6, 13_000), (20, 17_000)])
def test_nearly_gaussian_posterior_needs_few_evaluations(d, budget):
    target = targets.simulate_logistic(3000, d)
    assert sample_target(target).effective_sample_size >= 10_000
    assert target.log_density_function.point_count < budget


def test_extreme_scales_give_correct_moments():
    center = np.array([1e3, 1e6, 0, -5])
    scale_factor = np.diag([1e-8, 1e4, 1, 1e-3])
    scale_factor[2, 1] = 70
    draws = sample_target(build_target(build_gaussian(center, scale_factor), [REAL] * 4))
    assert abs(draws.log_integral) < 4 * draws.log_integral_error
    assert np.exp(draws.log_weights) @ (
        (draws.points - center) / np.linalg.norm(scale_factor, axis=1)
    ) ** 2 == pytest.approx(1, abs=0.06)


def test_funnel_neck_has_correct_mass():
    draws = sample_target(targets.build_funnel(10))
    assert abs(draws.log_integral) < 4 * draws.log_integral_error
    assert estimate_mean_and_error(draws, draws.points[:, 0] < -6)[0] == pytest.approx(stats.norm.cdf(-2), abs=0.006)


@pytest.mark.parametrize("start_seed", [0, 1, 2])
def test_eight_schools_matches_quadrature(start_seed):
    y = np.array([28, 8, -3, 7, -1, 1, 18, 12])
    se = np.array([15, 10, 16, 11, 9, 11, 10, 18])

    def log_density(u):
        return (normal_log_density(y, u[:, :1] + np.exp(u[:, 1:2]) * u[:, 2:], se) + normal_log_density(u[:, 2:])).sum(
            axis=1
        ) + u[:, 1]

    draws = sample_target(build_target(log_density, [REAL, LOG] + [REAL] * 8, seed=start_seed))
    assert (
        abs(draws.log_integral - integrate_density(targets.build_eight_schools(1)).log_integral)
        < 4 * draws.log_integral_error
    )


def test_label_switching_modes_have_equal_mass():
    draws = sample_target(targets.build_label_switching(3))
    order = draws.points[:, :3].argsort(axis=1)
    probabilities = [
        estimate_mean_and_error(draws, (order == permutation).all(axis=1))[0] for permutation in permutations(range(3))
    ]
    assert probabilities == pytest.approx([1 / 6] * 6, abs=0.016)


@pytest.mark.parametrize("seed", [0, 1])
def test_kinked_mode_has_correct_mass(seed):
    components = [lambda u: -np.abs(u - 8).sum(axis=1) - 5 * np.log(2), lambda u: normal_log_density(u, -8).sum(axis=1)]
    draws = sample_target(
        build_target(targets.build_mixture(components, [0.3, 0.7]), [REAL] * 5, scale=8, seed=seed), target_ess=2500
    )
    assert estimate_mean_and_error(draws, draws.points[:, 0] > 0)[0] == pytest.approx(0.3, abs=0.035)


def build_banana(d, width, seed=0):
    def log_density(u):
        return (
            normal_log_density(u[:, 0])
            + normal_log_density(u[:, 1], u[:, 0] ** 2, width)
            + normal_log_density(u[:, 2:]).sum(axis=1)
        )

    return build_target(log_density, [REAL] * d, seed=seed)


@pytest.mark.parametrize(("d", "width"), [(2, 0.2), (4, 0.6)])
def test_curved_ridge_estimates_are_unbiased(d, width):
    scores = []
    for seed in range(16):
        draws = sample_target(build_banana(d, width, seed), seed)
        # The promised standard error is a hundredth of the sd.
        deviation = estimate_mean_and_error(draws, draws.points[:, 1])[0] - 1
        scores.append((100 * deviation / np.sqrt(2 + width**2), draws.log_integral / draws.log_integral_error))
    assert np.abs(scores).max() < 4.5
    assert np.abs(np.mean(scores, axis=0)).max() < 0.8


def test_unreliable_weights_fall_back_to_markov_chains(monkeypatch):
    monkeypatch.setattr(adaptive, "MIN_SAMPLING_EFFICIENCY", 1.0)
    draws = sample_target(build_banana(2, 0.2))
    mean, error = estimate_mean_and_error(draws, draws.points[:, 1])
    assert draws.algorithm_name == "tempered sequential Monte Carlo"
    assert abs(draws.log_integral) < 4 * draws.log_integral_error
    assert abs(mean - 1) < 4 * error < 0.08


def test_proposal_repair_recovers_uncovered_mass():
    target = build_target(lambda u: normal_log_density(u).sum(axis=1), [REAL] * 2)
    rng = np.random.default_rng(0)
    narrow = MixtureProposal(
        StudentTMixture([StudentTComponent(0.0, np.zeros(2), np.diag([0.6, 1.0]), 1000.0)]), defensive_weight=1e-9
    )
    with np.errstate(all="ignore"):
        draws = run_importance_sampling(target, narrow, rng, 10_000, narrow.draw_weighted_points(target, rng, 2000))
    tail, error = estimate_mean_and_error(draws, np.abs(draws.points[:, 0]) > 3)
    assert draws.effective_sample_size >= 10_000
    assert abs(draws.log_integral) < 4 * draws.log_integral_error
    assert abs(tail - 2 * stats.norm.cdf(-3)) < 4 * error < 0.0015


def test_duplicated_draws_do_not_collapse_transport_map():
    z = np.random.default_rng(0).standard_normal((3000, 3))
    points = np.column_stack([z[:, 0], z[:, 1:] * np.exp(z[:, :1] / 2)])
    points = np.vstack([points[z[:, 0] > -1.8], np.tile([-2.2, 0.3, -0.3], (50, 1)), np.tile([-3, 0.1, 0.1], (50, 1))])
    transport_map = fit_transport_maps(points, 1000)[0][0]
    # Given -3, the others have an sd of exp(-1.5), so these lie within one of their center.
    assert np.abs(transport_map.forward(np.array([[-3, 0.2, -0.2], [-3, -0.2, 0.2]]))[0][:, 1:]).max() < 5


def test_same_seed_is_reproducible_and_progress_ends_at_one():
    fractions = []
    first, second = (
        sample_target(replace(targets.build_prevalence(), progress_callback=fractions.append)) for _ in range(2)
    )
    assert first.points.tobytes() == second.points.tobytes()
    assert first.log_weights.tobytes() == second.log_weights.tobytes()
    assert fractions[-1] == 1


@pytest.mark.parametrize("shape", [0.2, 0.9])
def test_pareto_k_estimate_matches_shape(shape):
    weights = stats.genpareto(shape).rvs(200_000, random_state=0)
    assert estimate_pareto_k(np.log(weights)) == pytest.approx(shape, abs=0.12)
