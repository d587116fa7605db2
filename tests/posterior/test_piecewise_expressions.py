"""Densities and moments of expressions with branches, discontinuities and poles, against scipy.stats."""

import pytest
from scipy import integrate, optimize, stats

import bayesspec

A = stats.gamma(3, scale=0.25)
B = stats.beta(2, 2)
PRIORS = "prior a ~ Gamma(3, rate=4)\nprior b ~ Beta(2, 2)\n"


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("where(a > b, a, b)", A.pdf(0.7) * B.cdf(0.7) + B.pdf(0.7) * A.cdf(0.7)),
        ("(a + b + abs(a - b)) / 2", A.pdf(0.7) * B.cdf(0.7) + B.pdf(0.7) * A.cdf(0.7)),
        ("where(b > 0.6, a, b + 0.5)", A.pdf(0.7) * B.sf(0.6) + B.pdf(0.2)),
        ("a + 3 * (b > 0.4)", A.pdf(0.7) * B.cdf(0.4)),
    ],
)
def test_density_piecewise_expression_includes_every_branch(expression, expected):
    assert bayesspec.run(PRIORS + f"query d = density({expression}, 0.7)")["d"].value == pytest.approx(expected, 1e-7)


@pytest.mark.parametrize(("count", "maximum"), [(2, "ab"), (3, "where(ab > c, ab, c)")])
def test_density_maximum_of_grid_variables_matches_integral(count, maximum):
    spec = "".join(
        f"data y{name} = [0.5]\nprior {name} ~ StudentT(5, 0, scale=1)\nlikelihood y{name} ~ Normal({name}, sd=1)\n"
        for name in "abc"[:count]
    )
    (row,) = bayesspec.run(spec + f"define ab = where(a > b, a, b)\nquery d = density({maximum}, 0.7)")["d"].rows

    def compute_unnormalized_density(x):
        return stats.t.pdf(x, 5) * stats.norm.pdf(0.5, x)

    below, normalizer = (integrate.quad(compute_unnormalized_density, -12, end)[0] for end in (0.7, 12))
    assert row["value"] == pytest.approx(
        count * compute_unnormalized_density(0.7) * below ** (count - 1) / normalizer**count, abs=row["error"]
    )


def test_expected_loss_distant_arms_matches_integral_in_every_row():
    counts = {"a": (3, 5), "b": (900, 1000), "c": (4, 90000), "d": (1100, 250), "e": (2600, 1000), "f": (900, 40)}
    rows = [
        {"site": s, "arm": arm, "y": y}
        for s, arm_counts in counts.items()
        for arm, y in zip("AB", arm_counts, strict=True)
    ]
    spec = """
        by site
        prior rate[arm] ~ Gamma(1, rate=1)
        likelihood y ~ Poisson(rate[arm])
        define gain = rate["B"] - rate["A"]
        query loss = mean(where(gain > 0, gain, 0))
        query spread = sd(abs(gain))
    """
    report = bayesspec.run(spec, data=rows)
    for (a, b), loss, sd in zip(counts.values(), report["loss"]["value"], report["spread"]["value"], strict=True):
        first = stats.gamma(a + 1, scale=0.5)
        second = stats.gamma(b + 1, scale=0.5)
        breakpoints = [distribution.ppf(p) for distribution in (first, second) for p in (1e-12, 0.5, 1 - 1e-12)]
        expected = integrate.quad(
            lambda x, f=first, g=second: f.cdf(x) * g.sf(x), 0, max(breakpoints), points=breakpoints
        )[0]
        assert loss == pytest.approx(expected, rel=1e-8, abs=1e-10)
        mean_gain = (b - a) / 2
        assert sd**2 == pytest.approx((a + b + 2) / 4 + mean_gain**2 - (2 * expected - mean_gain) ** 2, rel=1e-6)


def test_expected_loss_hierarchical_rates_matches_best():
    spec = """
        prior m ~ Beta(1, 1)
        prior k ~ LogNormal(3, sd=1)
        prior p[arm] ~ Beta(m * k, (1 - m) * k)
        likelihood y ~ Binomial(n, p[arm])
        query loss = mean(where(p["B"] > p["A"], p["B"] - p["A"], 0))
        query arms = best(p)
    """
    report = bayesspec.run(spec, data={"arm": ["A", "B"], "y": [200, 19], "n": [2000, 200]})
    assert report["loss"].value == pytest.approx(report["arms"]["expected_loss"][0], abs=2e-7)


def test_density_reciprocal_difference_near_pole_matches_integral():
    spec = "prior a ~ Beta(0.5, 6.5)\nprior b ~ Beta(4000, 90000)\nquery d = density(1 / (b - a), [22.5, 23.5, 24.5])"
    a = stats.beta(0.5, 6.5)
    b = stats.beta(4000, 90000)

    def compute_density(x):  # With a = u^2, which removes the pole.
        return integrate.quad(lambda u: 2 * u * a.pdf(u * u) * b.pdf(1 / x + u * u), 0, 0.12)[0] / x**2

    assert bayesspec.run(spec)["d"]["value"] == pytest.approx(
        [compute_density(x) for x in (22.5, 23.5, 24.5)], rel=1e-5
    )


def test_function_of_difference_with_narrow_peak_is_accurate():
    spec = """
        prior a ~ Normal(0.15, sd=0.0005)
        prior b ~ Exponential(rate=5)
        query treated = posterior(1 / (b - a))
        query gap = posterior(abs(b - a))
    """
    report = bayesspec.run(spec)
    gain = stats.exponnorm(0.2 / 0.0005, -0.15, 0.0005)
    (treated,) = report["treated"].rows
    (gap,) = report["gap"].rows
    assert report["treated"].method == report["gap"].method == "quadrature"
    assert gain.cdf(1 / treated["upper"]) - gain.cdf(0) == pytest.approx(0.025, abs=1e-8)
    assert gain.cdf(gap["median"]) - gain.cdf(-gap["median"]) == pytest.approx(0.5, abs=1e-8)
    expected_mode = optimize.minimize_scalar(lambda x: -gain.pdf(1 / x) / x**2, bracket=(-7, -6.73, -6.6)).x
    assert treated["mode"] == pytest.approx(expected_mode, abs=1e-5)


def test_sampled_density_and_mode_error_covers_smoothing_bias():
    spec = """
        prior a ~ Normal(0.15, sd=0.01)
        prior b ~ Exponential(rate=6)
        prior c ~ Beta(1, 100000)
        query d = density(a + b + c, [0.13, 0.17, 0.4])
        query m = mode(a + b + c)
    """
    report = bayesspec.run(spec)
    total = stats.exponnorm(100 / 6, 0.15001, 0.01)
    expected_mode = optimize.minimize_scalar(lambda x: -total.pdf(x), bracket=(0.15, 0.17, 0.2)).x
    assert report["d"].method == "sampling" and report["d"].rows[2]["error"] < 0.15
    for row, expected in zip(
        report["d"].rows + report["m"].rows, [*total.pdf([0.13, 0.17, 0.4]), expected_mode], strict=True
    ):
        assert row["value"] == pytest.approx(expected, abs=row["error"])


def test_sampled_excess_with_atom_at_zero_matches_gamma():
    spec = "".join(f"prior {name} ~ Gamma(3, rate=1)\n" for name in "abc")
    report = bayesspec.run(
        spec + "define x = where(a + b + c > 8, a + b + c - 8, 0)\nquery s = x\nquery d = density(x, 1)"
    )
    (summary,) = report["s"].rows
    (density,) = report["d"].rows
    assert summary["upper"] == pytest.approx(stats.gamma.ppf(0.975, 9) - 8, abs=0.1)
    assert density["value"] == pytest.approx(stats.gamma.pdf(9, 9), abs=density["error"])
