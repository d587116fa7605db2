"""Differences and ratios of two closed forms, in rows of very different widths, against mpmath."""

import mpmath as mp
import pytest
from scipy import integrate, optimize, stats

import bayesspec

# Successes and failures in the arms A and B of each site. Either arm may be much narrower, or have no successes.
SITES = {"even": (3, 17, 5, 14), "a": (9000, 51000, 1, 4), "b": (0, 6, 4000, 90000), "none": (0, 9, 0, 30)}


def build_beta_reference(a, b):
    def compute_density(x):
        return mp.exp((a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x)) / mp.beta(a, b) if 0 < x < 1 else 0

    mean = a / (a + b)
    sd = mp.sqrt(a * b / (a + b + 1)) / (a + b)
    return compute_density, [0, 1, *(mean + k * sd for k in (-8, -3, 0, 3, 8))]


def compute_reference_density(operator, t, counts, prior):
    f, first_breakpoints = build_beta_reference(prior + counts[0], prior + counts[1])
    g, second_breakpoints = build_beta_reference(prior + counts[2], prior + counts[3])
    mapped_breakpoints = [x - t if operator == "-" else x / t for x in second_breakpoints]

    def evaluate_integrand(a):
        return f(a) * g(a + t) if operator == "-" else f(a) * g(a * t) * a

    return float(
        mp.quad(evaluate_integrand, sorted({x for x in first_breakpoints + mapped_breakpoints if 0 <= x <= 1}))
    )


@pytest.mark.parametrize("prior", [0.5, 1.0])
@pytest.mark.parametrize(("operator", "points"), [("-", [-0.12, 0.03]), ("/", [0.4, 1.7])])
def test_density_difference_and_ratio_match_mpmath_in_every_row(operator, points, prior):
    rows = [(site, arm, c[i], c[i] + c[i + 1]) for site, c in SITES.items() for arm, i in (("A", 0), ("B", 2))]
    spec = f"""
        by site
        prior p[arm] ~ Beta({prior}, {prior})
        likelihood y ~ Binomial(n, p[arm])
        query d = density(p["B"] {operator} p["A"], {points})
    """
    report = bayesspec.run(spec, data=[dict(zip(("site", "arm", "y", "n"), row, strict=True)) for row in rows])
    assert len(report["d"].rows) == 8
    for row in report["d"].rows:
        expected = compute_reference_density(operator, float(row["group"]["at"]), SITES[row["group"]["site"]], prior)
        assert row["value"] == pytest.approx(expected, rel=1e-6, abs=1e-10), row["group"]


def test_density_far_tail_includes_bulk_of_both_variables():
    spec = "prior a ~ StudentT(14, 0, scale=1)\nprior b ~ StudentT(1.4, 2, scale=0.1)\nquery d = density(a - b, 40)\n"
    wide = stats.t(14)
    narrow = stats.t(1.4, 2, 0.1)
    intervals = [(-60, -50), (-50, -30), (-30, 1), (1, 3), (3, 20)]
    expected = sum(
        integrate.quad(lambda b: narrow.pdf(b) * wide.pdf(b + 40), *bounds, epsabs=0)[0] for bounds in intervals
    )
    assert bayesspec.run(spec)["d"].value == pytest.approx(expected, rel=1e-6, abs=0)


def test_ratio_at_support_bound_and_far_tail_is_accurate():
    priors = "prior a ~ Beta(1, 4)\nprior b ~ Beta(3, 2)\n"
    report = bayesspec.run(priors + "query d = density(a / b, 0)\nquery q = quantile(a / b, 1e-20)")
    assert report["d"].value == pytest.approx(4 * 0.6, rel=1e-7)
    assert report["q"].value == pytest.approx(1e-20 / 2.4, rel=1e-6, abs=0)


def test_hpd_ratio_with_pole_has_small_error():
    spec = "prior a ~ Beta(0.5, 10.5)\nprior b ~ Beta(3.5, 8.5)\nquery h = interval(a / b, method=hpd)"
    (row,) = bayesspec.run(spec)["h"].rows
    below = mp.quad(
        lambda b: build_beta_reference(3.5, 8.5)[0](b) * mp.betainc(0.5, 10.5, 0, b * row["upper"], regularized=True),
        [0, 1],
    )
    assert (row["lower"], float(below)) == pytest.approx((0, 0.95), abs=1e-8)
    assert row["error"] < 1e-6


def test_ratio_rows_with_different_narrow_variable_are_accurate():
    sds = {"a": (1e-5, 1.0), "b": (1.0, 1e-5), "c": (1.0, 0.01)}
    spec = """
        by site
        prior m[arm] ~ Flat()
        likelihood y ~ Normal(m[arm], sd=se)
        query window = P(1.69 < m["B"] / m["A"] < 1.7)
        query d = density(m["B"] / m["A"], 1.7)
    """
    rows = [
        {"site": site, "arm": arm, "y": y, "se": se}
        for site, arm_values in sds.items()
        for arm, y, se in zip("AB", (10, 18), arm_values, strict=True)
    ]
    report = bayesspec.run(spec, data=rows)

    def cdf(x, a, b):
        return mp.ncdf((10 * x - 18) / mp.hypot(a * x, b))  # A lies ten sds above 0.

    probabilities = [float(cdf(1.7, *arm_values) - cdf(1.69, *arm_values)) for arm_values in sds.values()]
    densities = [
        float(mp.diff(lambda x, arm_values=arm_values: cdf(x, *arm_values), 1.7)) for arm_values in sds.values()
    ]
    assert report["window"]["value"] == pytest.approx(probabilities, rel=1e-7)
    assert report["d"]["value"] == pytest.approx(densities, rel=1e-7)


def test_mode_difference_with_steep_edge_matches_root_of_slope():
    spec = "prior a ~ Normal(0.04, sd=0.0005)\nprior b ~ Gamma(0.5, rate=6)\nquery s = posterior(b - a)"
    (row,) = bayesspec.run(spec)["s"].rows

    def compute_slope(x):  # With b = u^2, which removes the pole.
        def evaluate_integrand(u):
            z = (u * u - x - 0.04) / 0.0005
            return z * mp.exp(-6 * u * u - z * z / 2)

        return float(mp.quad(evaluate_integrand, [0, 0.02, 0.04, 0.1]))

    assert row["mode"] == pytest.approx(optimize.brentq(compute_slope, -0.04, -0.039), abs=1e-8)
    assert (row["distribution"], row["parameters"]) == (None, None)


def test_odds_ratio_and_lift_with_repeated_variables_use_quadrature():
    report = bayesspec.run("""
        prior a ~ Beta(12, 90)
        prior b ~ Beta(20, 85)
        query odds = posterior(b * (1 - a) / (a * (1 - b)))
        query lift = posterior(100 * (b - a) / a)
    """)
    for name, distribution_class, ratio, mean in (
        ("odds", stats.betaprime, lambda x: x, 20 / 84 * 90 / 11),
        ("lift", stats.beta, lambda x: 1 + x / 100, 20 / 105 * 101 / 11),
    ):
        (row,) = report[name].rows
        a = distribution_class(12, 90)
        b = distribution_class(20, 85)
        assert report[name].method == "quadrature" and ratio(row["mean"]) == pytest.approx(mean, rel=1e-9)
        above = integrate.quad(lambda x, a, b, t: a.pdf(x) * b.sf(t * x), 0, 1, (a, b, ratio(row["upper"])))[0]
        assert above == pytest.approx(0.025, abs=1e-8)


def test_moments_fraction_and_log_ratio_match_closed_forms_in_every_row():
    counts = {"a": (0, 0), "b": (1, 4000), "c": (70, 3), "d": (90000, 91000)}
    rows = [
        {"site": s, "arm": arm, "y": y}
        for s, arm_values in counts.items()
        for arm, y in zip("AB", arm_values, strict=True)
    ]
    spec = """
        by site
        prior r[arm] ~ Gamma(0.5, rate=1)
        likelihood y ~ Poisson(r[arm])
        query share = sd(r["B"] / (r["A"] + r["B"]))
        query ratio = mean(log(r["B"] / r["A"]))
    """
    report = bayesspec.run(spec, data=rows)
    shapes = [(a + 0.5, b + 0.5) for a, b in counts.values()]
    assert report["share"]["value"] == pytest.approx([stats.beta.std(b, a) for a, b in shapes], rel=1e-8)
    assert report["ratio"]["value"] == pytest.approx([float(mp.psi(0, b) - mp.psi(0, a)) for a, b in shapes], abs=1e-9)
