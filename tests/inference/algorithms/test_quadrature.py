import numpy as np
import pytest
from inference.algorithms import targets
from inference.algorithms.targets import (
    LOG,
    LOGIT,
    REAL,
    build_gaussian,
    build_mixture,
    build_target,
    normal_log_density,
)
from scipy import integrate, optimize, special, stats

from bayesspec.expressions import Term, evaluate_expression, iterate_subexpressions
from bayesspec.inference.quadrature.integrate import integrate_density

PROBABILITIES = np.array([0.025, 0.5, 0.975])


def to_unconstrained(grid, t):
    leaves = [Term("coordinate", value=i) for i in range(t.shape[1])]
    return np.column_stack(
        [
            evaluate_expression(u, dict(zip(leaves, t.T, strict=True)))
            for u in grid.build_unconstrained_expressions(leaves)
        ]
    )


def compute_quantiles(grid, axis, probabilities=PROBABILITIES):
    """Return quantiles of u[axis], by inverting u[axis] = a + b sinh(t / c) on each line of `grid`."""
    lines = grid.get_lines(axis)
    unit = np.eye(grid.compute_grid_nodes()[0].shape[1])[axis]
    base, one, two = (
        to_unconstrained(grid, lines.grid_coordinates * (1 - unit) + t * unit)[:, axis] for t in (0, 1, 2)
    )
    c = 1 / np.arccosh((two - base)[0] / (one - base)[0] / 2)
    b = (one - base)[0] / np.sinh(1 / c)
    weights = np.exp(lines.log_weights)

    def compute_residual(x, probability):
        return weights @ lines.distribution.cdf(c * np.arcsinh((x - base[:, None]) / b))[:, 0] - probability

    node_values = to_unconstrained(grid, grid.compute_grid_nodes()[0])[:, axis]
    return np.array(
        [
            optimize.brentq(compute_residual, node_values.min(), node_values.max(), (p,), xtol=1e-10 * b, maxiter=500)
            for p in probabilities
        ]
    )


def refine_until_converged(estimate, get_refinement, tolerance):
    """Return `estimate` of `get_refinement(k)` once two successive values agree within `tolerance`."""
    k = 1
    previous = estimate(get_refinement(0))
    while np.abs((current := estimate(get_refinement(k))) - previous).max() > tolerance:
        k = k + 1
        previous = current
    return current


def build_random_target(seed):
    """Independent skewed or heavy-tailed coordinates under a random lower-triangular map of any scale."""
    rng = np.random.default_rng(seed)
    d = 1 + seed % 3
    families = [stats.loggamma(rng.uniform(1, 9)), stats.t(rng.uniform(5, 20)), stats.logistic(), stats.skewnorm(2)]
    components = [families[i] for i in rng.integers(len(families), size=d)]
    scales = 10 ** rng.uniform(-4, 5, d)
    scale_factor = scales[:, None] * (np.tril(rng.normal(0, 3, (d, d)), -1) + np.eye(d))
    center = scales * rng.normal(0, 100, d)
    inverse = np.linalg.inv(scale_factor)

    def log_density(u):
        return sum(component.logpdf(z) for component, z in zip(components, inverse @ (u - center).T, strict=True))

    return build_target(log_density, [REAL] * d, scale=100 * scales, seed=seed), components, center, scale_factor


@pytest.mark.parametrize("seed", range(15))
def test_random_target_actual_errors_are_within_reported_errors(seed):
    target, components, center, scale_factor = build_random_target(seed)
    integral = integrate_density(target)
    sd = np.sqrt(scale_factor**2 @ [component.var() for component in components])
    assert abs(integral.log_integral - np.log(np.diag(scale_factor)).sum()) <= integral.log_integral_error < 3e-7
    mean = refine_until_converged(
        lambda rule: np.exp(rule.log_weights) @ rule.points / sd, integral.get_expectation_rule, 1e-6
    )
    assert mean == pytest.approx(
        (center + scale_factor @ [component.mean() for component in components]) / sd, abs=1e-6
    )
    actual = refine_until_converged(lambda grid: compute_quantiles(grid, 0) / sd[0], integral.get_quadrature_grid, 1e-6)
    assert actual == pytest.approx(
        (center[0] + scale_factor[0, 0] * components[0].ppf(PROBABILITIES)) / sd[0], abs=1e-6
    )


def build_bimodal_target(first, second, sd):
    components = [
        build_gaussian(np.array(at), width * np.eye(len(at))) for at, width in ((first, sd), (second, 3 * sd))
    ]
    return build_target(build_mixture(components, [0.3, 0.7]), [REAL] * len(first), scale=50)


NORMALIZED = {
    "narrow and far": (build_target(lambda u: normal_log_density(u[:, 0], 1e3, 1e-8), [REAL]), 1e-4),
    "correlated": (
        build_target(build_gaussian(np.array([1e3, 1e6]), np.array([[1e-3, 0], [1e4, 141]])), [REAL] * 2),
        1e-7,
    ),
    "two distant modes": (build_bimodal_target([-50], [70], 1e-4), 1e-7),
    "two distant modes in a plane": (build_bimodal_target([-50, 3], [70, -40], 1e-2), 1e-7),
    "cauchy": (build_target(lambda u: stats.cauchy.logpdf(u[:, 0]), [REAL]), 1e-7),
    "funnel": (targets.build_funnel(2), 1e-7),
    "banana": (
        build_target(
            lambda u: normal_log_density(u[:, 0]) + normal_log_density(u[:, 1], u[:, 0] ** 2, 0.2), [REAL] * 2
        ),
        1e-7,
    ),
    "steep tail": (build_target(lambda u: stats.loggamma.logpdf(u[:, 0], 0.1), [LOG]), 1e-7),
    "mass at a coordinate bound": (
        build_target(lambda u: targets.logit_beta_log_density(u[:, 0], 0.5, 0.5), [LOGIT]),
        1e-6,
    ),
    "kink": (build_target(lambda u: stats.laplace.logpdf(u[:, 0], 0.3), [REAL]), 1e-6),
    "kinks in a plane": (build_target(lambda u: stats.laplace.logpdf(u, 0.3).sum(axis=1), [REAL] * 2), 1e-2),
    "discontinuity": (build_target(lambda u: np.where(u[:, 0] > 2, 2 - u[:, 0], np.nan), [REAL]), 1e-3),
    "half plane": (
        build_target(lambda u: normal_log_density(u).sum(axis=1) + np.log(2.0 * (u[:, 0] > u[:, 1])), [REAL] * 2),
        0.03,
    ),
}


@pytest.mark.parametrize("name", NORMALIZED)
def test_difficult_normalized_density_integrates_to_one(name):
    target, accuracy = NORMALIZED[name]
    integral = integrate_density(target)
    assert abs(integral.log_integral) <= integral.log_integral_error < 1.1 * accuracy


def test_eight_schools_heavy_tailed_second_moment_matches_integral():
    target = targets.build_eight_schools(1)

    def compute_moment(log_tau, power):
        # Given tau, the log density is a parabola in mu.
        low, middle, high = target.log_density_function(
            np.column_stack([np.exp(log_tau) * np.arange(-1, 2) + 9 * np.arange(-1, 2), [log_tau] * 3])
        )
        curvature = 2 * middle - low - high
        return (
            np.exp(25 + middle + (high - low) ** 2 / (8 * curvature) + power * log_tau)
            * (np.exp(log_tau) + 9)
            / np.sqrt(curvature)
        )

    total, second = (integrate.quad(compute_moment, -30, 15, (power,), epsrel=1e-11, limit=200)[0] for power in (0, 2))
    actual = refine_until_converged(
        lambda rule: np.exp(rule.log_weights + 2 * rule.points[:, 1]).sum(),
        integrate_density(target).get_expectation_rule,
        1e-5,
    )
    assert actual == pytest.approx(second / total, rel=1e-7)


@pytest.mark.parametrize("target", [targets.build_bioassay, targets.build_pumps, targets.build_prevalence])
def test_textbook_posterior_quantiles_converge(target):
    integral = integrate_density(target())
    rule = integral.get_expectation_rule(0)
    sd = np.sqrt(np.cov(rule.points[:, 0], aweights=np.exp(rule.log_weights)))
    median = (
        refine_until_converged(lambda grid: compute_quantiles(grid, 0) / sd, integral.get_quadrature_grid, 1e-6)[1] * sd
    )
    assert np.exp(rule.log_weights) @ special.ndtr((median - rule.points[:, 0]) / (0.4 * sd)) == pytest.approx(
        0.5, abs=0.03
    )


def test_nearly_gaussian_posterior_needs_few_nodes():
    target = targets.simulate_logistic(3000, 2)
    integral = integrate_density(target)
    assert len(integral.get_expectation_rule(0).points) <= 25
    assert target.log_density_function.point_count < 2500


def test_refinement_beyond_node_limit_returns_none():
    integral = integrate_density(build_target(lambda u: normal_log_density(u[:, 0]), [REAL]))
    assert integral.get_quadrature_grid(40) is None
    assert integral.get_expectation_rule(40) is None


@pytest.fixture(scope="module", params=[2, 3])
def gaussian_grid(request):
    scale_factor = np.array([[1, 0, 0], [0.8, 0.6, 0], [0, 0, 2]])[: request.param, : request.param]
    return integrate_density(
        build_target(build_gaussian(np.zeros(request.param), scale_factor), [REAL] * request.param)
    ).get_quadrature_grid(1)


def test_unconstrained_expressions_omit_zero_slopes(gaussian_grid):
    leaves = [Term("coordinate", value=i) for i in range(gaussian_grid.compute_grid_nodes()[0].shape[1])]
    expressions = gaussian_grid.build_unconstrained_expressions(leaves)
    assert [sum(node.op == "sinh" for node in iterate_subexpressions([u])) for u in expressions] == [1, 2, 1][
        : len(leaves)
    ]


def test_line_distribution_has_relative_accuracy_in_tails():
    grid = integrate_density(build_target(lambda u: normal_log_density(u[:, 0]), [REAL])).get_quadrature_grid(2)
    distribution = grid.get_lines(0).distribution
    t = np.linspace(-5, 5, 9)
    u = to_unconstrained(grid, t[:, None])[:, 0]
    assert distribution.cdf(t)[0] == pytest.approx(stats.norm.cdf(u), rel=1e-5, abs=0)
    assert distribution.sf(t)[0] == pytest.approx(stats.norm.sf(u), rel=1e-5, abs=0)
    tails = np.array([1e-12, 0.01, 0.5, 0.99])
    assert distribution.cdf(distribution.quantile(tails))[0] == pytest.approx(tails, rel=1e-7, abs=0)
    assert distribution.sf(distribution.upper_quantile(tails))[0] == pytest.approx(tails, rel=1e-7, abs=0)
    assert distribution.cdf([-np.inf, np.inf, np.nan])[0] == pytest.approx([0, 1, np.nan], nan_ok=True)
    assert integrate.quad(lambda x: np.exp(distribution.log_density(x)).item(), -7, 7)[0] == pytest.approx(1)


def test_split_grid_has_lines_for_each_case(gaussian_grid):
    t, log_weights = gaussian_grid.compute_grid_nodes()
    u = to_unconstrained(gaussian_grid, t)
    # Tilting a standard normal by exp(u / 2) moves it by 1/2, and multiplies its mass by exp(1/8).
    table = np.column_stack([log_weights, log_weights + u[:, 0] / 2])
    significant_indices = gaussian_grid.find_significant_indices(table)
    lines = gaussian_grid.split_by_case(*significant_indices, table[significant_indices]).get_lines(0)
    tilted = np.exp(lines.log_weights) * (lines.grid_coordinates[:, -1] == 1)
    probability = 1 / (1 + np.exp(-1 / 8))
    below = stats.norm.cdf(to_unconstrained(gaussian_grid, np.full((1, u.shape[1]), 0.3))[0, 0], 0.5)
    assert tilted.sum() == pytest.approx(probability)
    assert tilted @ lines.distribution.cdf(0.3)[:, 0] == pytest.approx(probability * below)


def test_planes_factor_into_marginal_and_conditional(gaussian_grid):
    planes = gaussian_grid.build_planes(1, 0)
    assert planes.marginal.shape == (len(planes.log_weights), 1)
    t_outer = planes.marginal.quantile(np.array([0.1, 0.5, 0.7]))
    heaviest = planes.log_weights.argmax()
    lines = gaussian_grid.get_lines(0)
    expected = np.exp(lines.log_weights) @ lines.distribution.cdf(0.4)[:, 0]
    assert planes.build_conditional(t_outer).cdf(0.4)[heaviest] == pytest.approx(expected, abs=5e-3)


def test_interpolated_conditional_follows_curved_ridge():
    integral = integrate_density(
        build_target(
            lambda u: normal_log_density(u[:, 0]) + normal_log_density(u[:, 1], np.sin(u[:, 0]), 0.7), [REAL] * 2
        )
    )
    t = np.column_stack([np.linspace(-2, 2, 7), np.linspace(1, -0.5, 7)])

    def compute_residual(grid):
        u = to_unconstrained(grid, t)
        conditional = grid.build_planes(0, 1).build_conditional(t[None, :, 0])
        assert conditional.quantile(conditional.cdf(t[:, 1]))[0] == pytest.approx(t[:, 1], abs=1e-6)
        return conditional.cdf(t[:, 1])[0] - stats.norm.cdf(u[:, 1], np.sin(u[:, 0]), 0.7)

    assert refine_until_converged(compute_residual, integral.get_quadrature_grid, 1e-6) == pytest.approx(0, abs=1e-6)
