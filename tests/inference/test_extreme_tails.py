"""Mass that lies far out: in a slow tail, or beyond floating point."""

import mpmath as mp
import numpy as np
import pytest
from inference.specs import assert_within_reported_error, run_spec
from scipy import integrate, stats

from bayesspec import NoAnswer


@pytest.mark.parametrize("shape", [0.93, 1.1])
def test_mean_in_slow_power_tail_is_accurate(shape):
    spec = f"""prior v ~ InverseGamma({shape}, 1.2); prior tau ~ HalfCauchy(0.7); prior k ~ Normal(0, sd=tau)
        likelihood y ~ Normal(k, var=v); query v = mean(v)"""
    v = np.exp(np.arange(-8, 120, 0.1))[:, None]
    tau = np.exp(np.arange(-40, 90, 0.1))
    mass = v * stats.invgamma.pdf(v, shape, scale=1.2) * tau * stats.halfcauchy.pdf(tau, scale=0.7)
    mass *= stats.norm.pdf(1.3, 0, np.sqrt(v + tau**2))
    actual = run_spec(spec, y=[1.3])["v"]
    assert_within_reported_error(actual, (mass * v).sum() / mass.sum())
    assert actual.rows[0]["error"] < 2e-5


def test_sd_dominated_by_low_weight_nodes_is_accurate():
    def compute_moment(power):
        def compute_density(t):
            likelihood = stats.lognorm.pdf(5.7, np.sqrt(t + 0.5), scale=np.exp(0.5))
            return stats.halfnorm.pdf(t, scale=1.53) * likelihood * np.exp(power / 2 + power**2 * (t + 0.5) / 2)

        return integrate.quad(compute_density, 0, 40, epsabs=0, epsrel=1e-12)[0]

    spec = "prior t ~ HalfNormal(sd=1.53); likelihood y ~ LogNormal(0.5, var=t + 0.5); query s = sd(predictive(y))"
    assert_within_reported_error(
        run_spec(spec, y=[5.7])["s"],
        np.sqrt(compute_moment(2) / compute_moment(0) - (compute_moment(1) / compute_moment(0)) ** 2),
    )


def integrate_from_zero(function, power, upper):
    """Integrate x^(`power` - 1) `function`(x) from 0 to `upper`, subtracting the singularity analytically."""
    regular_part = mp.quad(lambda x: x ** (power - 1) * (function(x) - function(0)), mp.linspace(0, upper, 11))
    return regular_part + function(0) * mp.mpf(upper) ** power / power


@pytest.mark.parametrize(("shape", "background"), [(1e-3, 2.0), (1e-3, 0.7), (1e-5, 1.0), (0.02, 1.5)])
def test_vague_gamma_keeps_mass_below_smallest_float(shape, background):
    y = [3, 1, 4, 2, 5]

    def compute_mass(power=0, upper=30):
        def compute_likelihood(r):
            return mp.exp(-0.001 * r) * mp.fprod(
                (r + background) ** k * mp.exp(-r - background) / mp.factorial(k) for k in y
            )

        return (
            integrate_from_zero(compute_likelihood, mp.mpf(shape) + power, upper)
            * mp.mpf(0.001) ** shape
            / mp.gamma(shape)
        )

    spec = f"""prior r ~ Gamma({shape}, rate=0.001); likelihood y ~ Poisson(r + {background})
        query r = r; query fit = evidence(); query low = P(r < 0.5); query next = mean(predictive(y))
        query top = quantile(r, 0.99999)"""
    report = run_spec(spec, y=y)
    mean = compute_mass(1) / compute_mass()
    for name, expected in {
        "r": mean,
        "fit": mp.log(compute_mass()),
        "low": compute_mass(0, 0.5) / compute_mass(),
        "next": mean + background,
    }.items():
        assert_within_reported_error(report[name], float(expected))
        assert report[name].rows[0]["error"] < 2e-6
    assert float(compute_mass(0, report["top"].value) / compute_mass()) == pytest.approx(0.99999, abs=1e-9)


def test_vague_beta_keeps_mass_at_both_bounds():
    def compute_mass(power):
        def compute_likelihood(p):
            return p**power * (0.3 + 0.4 * p) ** 7 * (0.7 - 0.4 * p) ** 3

        low = integrate_from_zero(lambda p: compute_likelihood(p) * (1 - p) ** -0.998, mp.mpf(0.001), 0.5)
        return low + integrate_from_zero(lambda q: compute_likelihood(1 - q) * (1 - q) ** -0.999, mp.mpf(0.002), 0.5)

    actual = run_spec("prior p ~ Beta(0.001, 0.002); likelihood y ~ Binomial(10, 0.3 + 0.4 * p); query p = p", y=7)["p"]
    assert_within_reported_error(actual, float(compute_mass(1) / compute_mass(0)))
    assert actual.rows[0]["error"] < 1e-6
    assert actual.rows[0]["mode"] is None


@pytest.mark.parametrize(
    ("rate", "query"), [("r + 1", "log(r)"), ("r + 1", "P(r > 0)"), ("r + 1", "best([r, 0])"), ("r^0.001", "r")]
)
def test_dependence_on_underflowed_values_raises_no_answer(rate, query):
    with pytest.raises(NoAnswer, match="depends on how close"):
        run_spec(f"prior r ~ Gamma(0.001, rate=0.001); likelihood y ~ Poisson({rate}); query {query}", y=[1, 0, 2])


def test_overflow_at_negligible_node_is_ignored():
    spec = """prior k ~ Exponential(rate=3); prior r ~ Exponential(rate=1); likelihood y ~ Weibull(k, rate=r)
        query late = P(predictive(y) > 2); query middle = median(predictive(y))"""
    y = np.array([9.5, 0.07, 0.04, 0.96])

    def compute_survival(x):
        def compute_density(k, added):
            return np.exp(-3 * k) * k**4 * y.prod() ** k * (1 + (y**k).sum() + added * x**k) ** -5

        return np.divide(
            *(integrate.quad(compute_density, 0, 20, (added,), epsabs=0, epsrel=1e-11)[0] for added in (1, 0))
        )

    report = run_spec(spec, y=y)
    assert_within_reported_error(report["late"], compute_survival(2))
    assert compute_survival(report["middle"].value) == pytest.approx(0.5, abs=1e-6)


def test_overflow_at_negligible_node_with_inner_integral_is_ignored():
    spec = """prior k ~ Exponential(scale=0.6); prior r ~ Truncated(Exponential(rate=1), lower=0.5, upper=2)
        likelihood y ~ Weibull(k, rate=r); query next = predictive(y)"""
    y = np.array([0.73, 3.59, 16.6, 4.54])

    def compute_joint_density(r, k, x):
        return np.exp(-k / 0.6 - r * (1 + (y**k).sum() + x**k)) * (k * r) ** 4 * y.prod() ** k

    report = run_spec(spec, y=y)
    row = report["next"].rows[0]
    beyond, total = (
        integrate.dblquad(compute_joint_density, 0, 8, 0.5, 2, (x,), epsabs=0)[0] for x in (row["median"], 0.0)
    )
    assert beyond / total == pytest.approx(0.5, abs=1e-6)
    assert row["error"] < 1e-4 * (row["upper"] - row["lower"])
    assert [warning.code for warning in report.warnings] == ["heavy_tail"]
