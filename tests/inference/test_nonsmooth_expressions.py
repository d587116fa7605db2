"""Expressions with branches, poles or a repeated variable, and marginals of three variables."""

import numpy as np
import pytest
from inference.specs import assert_within_reported_error, run_spec
from scipy import integrate, optimize, stats

Y = np.array([10.02, 9.87, 10.11, 9.95, 10.2, 9.91, 10.05, 9.99, 10.14, 9.83])
NODES, WEIGHTS = np.polynomial.legendre.leggauss(300)
CAPABILITY = {
    "where": "where((10.4 - m) / (3 * s) < (m - 9.62) / (3 * s), (10.4 - m) / (3 * s), (m - 9.62) / (3 * s))",
    "abs": "(0.39 - abs(m - 10.01)) / (3 * s)",
}


@pytest.mark.parametrize(
    ("prior", "form"), [("HalfNormal(sd=1)", "where"), ("HalfNormal(sd=1)", "abs"), ("LogFlat()", "where")]
)
def test_minimum_of_two_ratios_has_six_digits(prior, form):
    def integrate_over_s(function, upper=3.0):
        s = 0.01 + (upper - 0.01) * (NODES + 1) / 2
        weights = WEIGHTS * (upper - 0.01) * s ** (1.0 - len(Y)) * np.exp(-len(Y) * Y.var() / (2 * s**2))
        weights *= 1 / s if prior == "LogFlat()" else np.exp(-(s**2) / 2)
        return weights @ function(s, stats.norm(Y.mean(), s / len(Y) ** 0.5))

    total = integrate_over_s(lambda s, m: np.ones_like(s))

    def compute_upper_tail(x):
        return integrate_over_s(lambda s, m: m.cdf(10.4 - 3 * s * x) - m.cdf(9.62 + 3 * s * x), 0.13 / x) / total

    def compute_density(x):
        return integrate_over_s(lambda s, m: 3 * s * (m.pdf(10.4 - 3 * s * x) + m.pdf(9.62 + 3 * s * x)), 0.13 / x)

    def compute_mean(s, m):
        return (0.39 - stats.foldnorm.mean(abs(Y.mean() - 10.01) / m.std(), scale=m.std())) / (3 * s)

    spec = f"prior m ~ Flat(); prior s ~ {prior}; likelihood y ~ Normal(m, sd=s); query c = {CAPABILITY[form]}"
    actual = run_spec(spec, y=Y)["c"]
    row = actual.rows[0]
    assert actual.method == "quadrature" and row["error"] < 1e-6
    assert_within_reported_error(actual, integrate_over_s(compute_mean) / total, expected_error=1e-9)
    assert [compute_upper_tail(row[name]) for name in ("lower", "median", "upper")] == pytest.approx(
        [0.975, 0.5, 0.025], abs=4e-7
    )
    expected_mode = optimize.minimize_scalar(
        lambda x: -compute_density(x), bounds=(0.5, 1.5), options={"xatol": 1e-8}
    ).x
    assert row["mode"] == pytest.approx(expected_mode, abs=1e-5)


def test_mode_of_kinked_expression_per_level_matches_optimizer():
    """The second level's rows differ from the first's only by a shift, so that both have the same scatter."""
    spec = "prior m[g] ~ Flat(); prior s ~ HalfNormal(sd=1); likelihood y ~ Normal(m[g], sd=s)"
    query = "query c = mode((0.39 - abs(m - 10.01)) / (3 * s))"

    def compute_density(x):
        s = (NODES + 1) / 2 * 0.13 / x
        m = stats.norm(Y.mean(), s / 10**0.5)
        rows = s**-18.0 * np.exp(-10 * Y.var() / s**2 - s**2 / 2)
        return WEIGHTS @ (rows * s / x * (m.pdf(10.4 - 3 * s * x) + m.pdf(9.62 + 3 * s * x)))

    expected_mode = optimize.minimize_scalar(
        lambda x: -np.log(compute_density(x)), bounds=(0.5, 1.5), options={"xatol": 1e-8}
    ).x
    assert_within_reported_error(
        run_spec(f"{spec}; {query}", y=np.r_[Y, Y + 0.1], g=np.repeat([1, 2], 10))["c"],
        expected_mode,
        expected_error=1e-6,
    )


def test_quantile_with_repeated_variable_matches_beta_prime():
    spec = "prior a ~ Gamma(3, rate=2); prior b ~ Gamma(4, rate=1); query q = quantile(1 - a / (2 * a + b), 0.2)"
    odds = stats.betaprime.ppf(0.8, 3, 4) / 2
    assert run_spec(spec)["q"].value == pytest.approx(1 - odds / (2 * odds + 1), abs=1e-8)


def test_ratio_with_denominator_near_zero_brackets_quantile():
    spec = """prior a ~ StudentT(5, 1, scale=1); prior b ~ StudentT(5, 2, scale=1)
        likelihood y ~ Cauchy(a, 1); likelihood z ~ Cauchy(b, 1); query q = quantile(a / b, 0.9)"""
    actual = run_spec(spec, y=0.5, z=1.0)["q"]

    def integrate_over_b(function):
        def compute_density(b):
            return stats.t.pdf(b, 5, 2) * stats.cauchy.pdf(1, b) * function(b)

        return sum(integrate.quad(compute_density, *bounds, epsabs=1e-12)[0] for bounds in ((-np.inf, 0), (0, np.inf)))

    def integrate_over_a(lower, upper):
        first, last = np.arctan([lower, upper])
        a = np.tan(first + (last - first) * (NODES + 1) / 2)
        return (last - first) * WEIGHTS @ (stats.t.pdf(a, 5, 1) * stats.cauchy.pdf(0.5, a) * (1 + a * a))

    def compute_lower_mass(x):
        return integrate_over_b(
            lambda b: integrate_over_a(-np.inf, x * b) if b > 0 else integrate_over_a(x * b, np.inf)
        )

    total_mass = integrate_over_b(lambda b: 1.0) * integrate_over_a(-np.inf, np.inf)
    error = actual.rows[0]["error"]
    assert error < 3e-6
    assert compute_lower_mass(actual.value - error) < 0.9 * total_mass < compute_lower_mass(actual.value + error)


def test_marginal_of_three_variables_with_kinks_matches_integral():
    spec = """prior a ~ Laplace(0, 1); prior b ~ Laplace(0, 0.5); prior s ~ HalfNormal(sd=1)
        likelihood y ~ Normal(a * u + b * v, sd=s); query a = a"""
    u = np.tile([1.0, 1, -1, -1], 3)
    v = np.tile([1.0, -1, 1, -1], 3)
    y = np.array([1.1, 0.2, -0.4, -0.9, 0.3, 0.9, 0.6, -1.2, 0.8, -0.5, -0.7, 0.1])
    row = run_spec(spec, u=u, v=v, y=y)["a"].rows[0]
    s = 0.1 + 3 * (NODES[:, None] + 1)

    def compute_mass(x, scale, upper):
        """The predictors are orthogonal, so that each coefficient can be integrated by itself."""
        pieces = [(-8, min(upper, 0)), (0, max(upper, 0))]
        c = np.concatenate([low + (high - low) * (NODES + 1) / 2 for low, high in pieces])
        weights = np.concatenate([(high - low) * WEIGHTS for low, high in pieces])
        return np.exp(-np.abs(c) / scale - 6 * (c - x @ y / 12) ** 2 / s**2) @ weights

    residual = y @ y - ((u @ y) ** 2 + (v @ y) ** 2) / 12
    other_factors = WEIGHTS * (s**-12.0 * np.exp(-residual / (2 * s**2) - s**2 / 2))[:, 0] * compute_mass(v, 0.5, 8)
    probabilities = [
        other_factors @ compute_mass(u, 1, row[name]) / (other_factors @ compute_mass(u, 1, 8))
        for name in ("lower", "median", "upper")
    ]
    assert probabilities == pytest.approx([0.025, 0.5, 0.975], abs=4e-7)


def test_sum_of_two_variables_near_zero_matches_integral():
    spec = """prior a ~ Exponential(rate=1); prior b ~ Exponential(rate=1); likelihood y ~ Poisson(a * w + b)
        query total = a + b"""
    w = np.array([0.5, 2.0, 1.5])
    y = np.array([1, 3, 2])
    fraction = (NODES[:, None] + 1) / 2

    def compute_density(total):
        return (
            total * np.exp(-total) * WEIGHTS @ stats.poisson.pmf(y, total * (fraction * w + 1 - fraction)).prod(axis=1)
        )

    row = run_spec(spec, w=w, y=y)["total"].rows[0]
    below, total_mass = (integrate.quad(compute_density, 0, end, epsabs=0)[0] for end in (row["median"], 30))
    assert below / total_mass == pytest.approx(0.5, abs=4e-7)
    expected_mode = optimize.minimize_scalar(
        lambda x: -np.log(compute_density(x)), bounds=(0.5, 3), options={"xatol": 1e-8}
    ).x
    assert row["mode"] == pytest.approx(expected_mode, abs=1e-4)


def test_sum_of_two_spike_and_slab_variables_brackets_quantile():
    spec = """prior a ~ Mixture([Point(0), Cauchy(0, 1)], weights=[1, 1])
        prior b ~ Mixture([Point(0), Cauchy(0, 1)], weights=[1, 1])
        likelihood y ~ Normal(a, 1); likelihood z ~ Normal(b, 1); query q = quantile(a + b, 0.9)"""
    actual = run_spec(spec, y=1.5, z=0.8)["q"]

    def build_slab_rule(observed, upper):
        x = -12 + (upper + 12) * (NODES + 1) / 2
        return (upper + 12) / 2 * WEIGHTS * stats.cauchy.pdf(x) * stats.norm.pdf(observed, x), x

    def compute_lower_mass(x):
        weights, a = build_slab_rule(1.5, 12)
        point_masses = stats.norm.pdf([1.5, 0.8])
        both = weights @ [build_slab_rule(0.8, min(x - a_value, 12))[0].sum() for a_value in a]
        return (
            both
            + point_masses.prod()
            + point_masses[0] * build_slab_rule(0.8, min(x, 12))[0].sum()
            + point_masses[1] * build_slab_rule(1.5, min(x, 12))[0].sum()
        )

    error = actual.rows[0]["error"]
    assert error < 3e-6
    assert (
        compute_lower_mass(actual.value - error)
        < 0.9 * compute_lower_mass(30)
        < compute_lower_mass(actual.value + error)
    )


def test_predictive_density_with_kink_between_nodes_matches_integral():
    spec = """prior t ~ Uniform(1.36, 11.7); likelihood y ~ Laplace(t, w)
        query d = density(predictive(y, w=1.71), 5.985636)"""
    y = [5.8112974, 4.0546155, 5.985636]
    w = [1.71, 0.8, 1.71]

    def compute_mass(row_count):
        return integrate.quad(lambda t: stats.laplace.pdf(y, t, w)[:row_count].prod(), 1.36, 11.7, points=y, epsabs=0)[
            0
        ]

    assert_within_reported_error(run_spec(spec, y=y[:2], w=w[:2])["d"], compute_mass(3) / compute_mass(2))


def test_grid_line_constant_after_rounding_is_not_point_mass():
    spec = """prior a ~ Beta(1, 1); prior b ~ Mixture([Truncated(Beta(2, 3), upper=0.778), Beta(1, 2)], weights=[1, 14])
        likelihood y ~ Binomial(20, a * b + 0.1 * (1 - a)); query peak = mode(b)"""
    y = np.array([12, 11, 6, 8])
    a = (NODES + 1) / 2

    def compute_density(b):
        prior = stats.beta.pdf(b, 2, 3) / stats.beta.cdf(0.778, 2, 3) + 14 * stats.beta.pdf(b, 1, 2)
        return prior * WEIGHTS @ stats.binom.pmf(y, 20, (a * b + 0.1 * (1 - a))[:, None]).prod(axis=1)

    expected_mode = optimize.minimize_scalar(
        lambda b: -np.log(compute_density(b)), bounds=(0.3, 0.77), options={"xatol": 1e-9}
    ).x
    assert run_spec(spec, y=y)["peak"].value == pytest.approx(expected_mode, abs=1e-5)
