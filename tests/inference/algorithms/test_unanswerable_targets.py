from dataclasses import replace

import numpy as np
import pytest
from inference.algorithms import targets
from inference.algorithms.targets import LOG, REAL, build_target, normal_log_density

from bayesspec.errors import NoAnswer
from bayesspec.inference.quadrature.integrate import integrate_density
from bayesspec.inference.sampling.adaptive import MAX_SAMPLED_DIMENSION, sample_density


def sample_target(target):
    return sample_density(target, np.random.default_rng(0))


IMPROPER = {
    "flat": build_target(lambda u: 0 * u[:, 0], [REAL]),
    "tail of 1/x": build_target(lambda u: -0.5 * np.log1p(u[:, 0] ** 2), [REAL]),
    "mass beyond the floats": build_target(lambda u: 0.001 * u[:, 0] - np.exp(u[:, 0]), [LOG]),
    "plateau far below the mode": build_target(lambda u: np.logaddexp(normal_log_density(u[:, 0]), -200), [LOG]),
    "eight schools": targets.build_eight_schools(0),
    "constant data": build_target(lambda u: 3 * normal_log_density(4, u[:, 0], np.exp(u[:, 1])), [REAL, LOG]),
    "separation": targets.build_separated_logistic(2),
    "quasi-separation": targets.build_separated_logistic(2, tie=True),
    "quasi-separation in three": targets.build_separated_logistic(3, tie=True),
    "sum": targets.build_unidentified_sum(2),
    "product": build_target(lambda u: normal_log_density(u[:, 0] * u[:, 1], 3, 0.2), [REAL] * 2),
}


@pytest.mark.parametrize("run_algorithm", [integrate_density, sample_target])
@pytest.mark.parametrize("name", IMPROPER)
def test_improper_density_raises_no_answer(run_algorithm, name):
    with pytest.raises(NoAnswer, match=r"improper.*`x\d`"):
        run_algorithm(IMPROPER[name])


@pytest.mark.parametrize(
    "target",
    [
        targets.build_separated_logistic(4),
        targets.build_separated_logistic(4, tie=True),
        targets.build_unidentified_sum(30),
    ],
)
def test_improper_density_in_many_dimensions_raises_no_answer(target):
    with pytest.raises(NoAnswer, match="improper"):
        sample_target(target)


def test_improper_error_names_offending_coordinate():
    with pytest.raises(NoAnswer, match="`x1`"):
        integrate_density(targets.build_eight_schools(0))


@pytest.mark.parametrize("run_algorithm", [integrate_density, sample_target])
def test_zero_density_raises_impossible_data(run_algorithm):
    with pytest.raises(NoAnswer, match="impossible"):
        run_algorithm(build_target(lambda u: np.nan * u[:, 0], [REAL] * 2))


def test_quadrature_on_thin_ring_raises_convergence_error():
    ring = build_target(lambda u: normal_log_density(np.hypot(*u.T), 3, 1e-6), [REAL] * 2)
    ring = replace(ring, initial_points=ring.initial_points[:10])
    with pytest.raises(NoAnswer, match="converge"):
        integrate_density(ring)


def test_sampling_on_thin_ring_raises_convergence_error(monkeypatch):
    monkeypatch.setattr("bayesspec.inference.sampling.adaptive._MAX_MCMC_COST", 5e6)
    ring = build_target(lambda u: normal_log_density(np.hypot(*u.T), 3, 1e-6), [REAL] * 2)
    with pytest.raises(NoAnswer, match="converge"):
        sample_target(replace(ring, initial_points=ring.initial_points[:10]))


def test_unidentified_sum_with_vague_prior_is_integrated():
    target = build_target(
        lambda u: normal_log_density(u.sum(axis=1), 3, 0.2) + normal_log_density(u, 0, 1e6).sum(axis=1), [REAL] * 2
    )
    assert integrate_density(target).log_integral == pytest.approx(normal_log_density(3, 0, np.sqrt(2) * 1e6), abs=1e-6)


def test_dimension_above_limit_raises_before_any_evaluation():
    target = build_target(lambda u: normal_log_density(u).sum(axis=1), [REAL] * (MAX_SAMPLED_DIMENSION + 1))
    with pytest.raises(NoAnswer, match="limit is 200"):
        sample_target(target)
    assert target.log_density_function.call_count == 0
