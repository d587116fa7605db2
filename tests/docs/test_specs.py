"""Every example in specs/ runs, and one value of each agrees with scipy or with a sum over a grid."""

import numpy as np
import pandas
import pytest
from docs.pages import ROOT
from scipy import integrate, special, stats

import bayesspec

SPECS = {path.stem: path for path in (ROOT / "specs").rglob("*") if path.suffix in (".yaml", ".bayes")}


def read_table(name):
    return pandas.read_csv(ROOT / "specs" / name)


def compute_exceedance_probability(first, second, factor=1.0):
    return integrate.quad(lambda u: first.sf(factor * second.ppf(u)), 0, 1, epsabs=1e-10)[0]


def build_grid(*ranges):
    """Return a mesh of 200 midpoints in each of `ranges`, with a last axis for the data's rows."""
    axes = [lower + (upper - lower) * (np.arange(200) + 0.5) / 200 for lower, upper in ranges]
    return [axis[..., None] for axis in np.meshgrid(*axes)]


def compute_grid_mean(value, log_prior, log_likelihood):
    return np.sum(special.softmax(log_prior + log_likelihood.sum(axis=-1, keepdims=True)) * value)


def compute_two_group_probability():
    visits = pandas.crosstab(*(read_table("course/visits.csv")[name] for name in ("variant", "converted")))
    return compute_exceedance_probability(*(stats.beta(1 + visits["yes"][arm], 1 + visits["no"][arm]) for arm in "BA"))


def compute_pooled_team_rate():
    team, log_size = build_grid((0, 1), (-3, 10))
    made, attempts = [3, 41, 12, 0, 66, 19, 8, 27], [3, 60, 25, 2, 80, 30, 10, 50]
    log_likelihood = stats.betabinom.logpmf(made, attempts, team * np.exp(log_size), (1 - team) * np.exp(log_size))
    return compute_grid_mean(
        team, stats.beta.logpdf(team, 2, 2) + stats.norm.logpdf(log_size, np.log(20)), log_likelihood
    )


def compute_slope_upper_bound():
    fit = stats.linregress([2, 4, 5, 7, 8, 10, 11, 13, 15, 16], [44, 55, 49, 61, 58, 71, 66, 72, 84, 79])
    return stats.t(8, fit.slope, fit.stderr).ppf(0.975)


def compute_gain_per_100_kg():
    design = np.c_[np.repeat(np.eye(3), 4, axis=0), [0, 40, 80, 120] * 3]
    tonnes = [4.1, 4.9, 5.3, 6.4, 4.8, 5.9, 6.2, 7.0, 3.9, 4.4, 5.5, 5.8]
    prior = np.diag([0.2, 0.2, 0.2, 10])
    return 100 * np.linalg.lstsq(np.r_[design, prior], np.r_[tonnes, prior @ [4, 4, 4, 0]])[0][-1]


def compute_logistic_slope():
    a, b = build_grid((-3, 2), (-0.5, 3))
    log_likelihood = stats.binom.logpmf([1, 2, 7, 12, 16, 19], 20, special.expit(a + b * np.arange(-2, 4)))
    return compute_grid_mean(b, stats.norm.logpdf(a, 0, 2.5) + stats.norm.logpdf(b, 0, 2.5), log_likelihood)


def compute_pooled_log_odds_ratio():
    events = np.array([[12, 30, 8, 45, 17, 21], [22, 41, 9, 78, 15, 40]])
    non_events = np.array([[150, 410, 90, 620, 200, 260], [148, 405, 92, 615, 198, 255]]) - events
    effect, variance = np.subtract(*np.log(events / non_events)), (1 / events + 1 / non_events).sum(axis=0)
    mu, tau = build_grid((-4, 3), (0, 3))
    log_likelihood = stats.norm.logpdf(effect, mu, np.sqrt(variance + tau**2))
    return compute_grid_mean(mu, stats.norm.logpdf(mu, 0, 2) + stats.norm.logpdf(tau, 0, 0.5), log_likelihood)


def compute_change_point_probability():
    def compute_evidence(counts):
        rates = np.linspace(0, 40, 4001)
        return stats.gamma.pdf(rates, 2, scale=4) @ stats.poisson.pmf(counts, rates[:, None]).prod(axis=1)

    tickets = [4, 6, 3, 5, 4, 7, 5, 11, 9, 13, 10, 12]
    weights = [compute_evidence(tickets[:week]) * compute_evidence(tickets[week:]) for week in range(1, 12)]
    return weights[4] / sum(weights)


def compute_classic_revenue():
    visits = read_table("worked/checkouts.csv").query("page == 'classic'")
    orders = visits["bought"].sum()
    basket = stats.invgamma(3 + orders, scale=80 + visits["spend"].sum())
    return stats.beta(2 + orders, 18 + len(visits) - orders).mean() * basket.mean()


def compute_claim_rate():
    units = read_table("worked/compressors.csv")
    log_shape, log_life = build_grid((-1.5, 2), (3, 8))
    life, months = stats.weibull_min(np.exp(log_shape), scale=np.exp(log_life)), units["months"].to_numpy()
    log_likelihood = np.where(units["status"] == "failed", life.logpdf(months), life.logsf(months))
    prior = stats.norm.logpdf(log_shape, 0.4, 0.5) + stats.norm.logpdf(log_life, np.log(80))
    return compute_grid_mean(life.cdf(24), prior, log_likelihood)


def compute_success_probability():
    p = (np.arange(20_000) + 0.5) / 20_000
    control = (0.8 * stats.beta.pdf(p, 12, 36) + 0.2) * stats.binom.pmf(6, 20, p)
    joint = stats.binom.pmf(np.arange(21)[:, None], 20, p) * control / control.sum()
    treated = np.arange(41)
    better = joint @ stats.beta.sf(p[:, None], 18 + treated, 64 - treated) / joint.sum(axis=1, keepdims=True)
    return joint.sum(axis=1) @ (better > 0.975) @ stats.betabinom.pmf(treated, 40, 18, 24)


# For each spec, a query, a column of its first row, and a function that computes that value independently.
REFERENCE_VALUES = {
    "coin": ("P(p > 0.5)", "value", lambda: stats.beta(15, 7).sf(0.5)),
    "01-coin": ("next_ten", "sd", lambda: stats.betabinom(10, 11, 5).std()),
    "02-estimates-and-intervals": ("confidence", "upper", lambda: stats.binomtest(2, 30).proportion_ci(0.9).high),
    "03-the-prior-matters": ("belief", "lower", lambda: stats.beta(17, 5).ppf(0.025)),
    "04-counts": ("overloaded", "value", lambda: stats.nbinom(44, 11 / 19).sf(45)),
    "05-lifetimes": ("five_years", "value", lambda: stats.lomax(8, scale=130).sf(60)),
    "06-normal-mean": ("over_the_limit", "value", lambda: stats.norm(6 / 4 / 1.29, 1.29**-0.5).sf(0)),
    "07-longest-wait": ("likeliest", "upper", lambda: stats.pareto(7, scale=11.4).ppf(0.95)),
    "08-number-of-tosses": ("twenty_or_more", "value", lambda: stats.poisson(6, loc=9).sf(19)),
    "09-rival-models": (
        "factor",
        "bayes_factor",
        lambda: stats.betabinom.pmf(17, 60, 2, 4) / stats.binom.pmf(17, 60, 1 / 6),
    ),
    "10-two-groups": ("b_is_better", "value", compute_two_group_probability),
    "11-mean-and-spread": ("next_person", "upper", lambda: stats.t(14, 262, 31 * np.sqrt(16 / 15)).ppf(0.975)),
    "12-partial-pooling": ("team_rate", "mean", compute_pooled_team_rate),
    "13-regression": ("marks_per_hour", "upper", compute_slope_upper_bound),
    "dirichlet": ("bike_beats_car", "value", lambda: stats.beta(8, 5).sf(0.5)),
    "censoring": ("median_life", "lower", lambda: stats.invgamma(5, scale=3558 * np.log(2)).ppf(0.025)),
    "normal-gamma": (
        "average",
        "mean",
        lambda: np.mean([330, 330, 331.2, 329.8, 330.9, 332.1, 330.4, 331.6, 329.5, 331]),
    ),
    "multivariate-normal": ("means", "mean", lambda: (40 + 401.2) / 11),
    "regression-with-groups": ("per_100_kg", "mean", compute_gain_per_100_kg),
    "logistic": ("slope", "mean", compute_logistic_slope),
    "meta-analysis": ("pooled", "mean", compute_pooled_log_odds_ratio),
    "change-point": ("when", "value", compute_change_point_probability),
    "truncated-prior": ("skilled", "value", lambda: np.divide(*stats.beta(17, 11).sf([0.7, 0.5]))),
    "mixture-prior": ("fair", "value", lambda: 1 / (1 + 0.2 / 51 / (0.8 * stats.binom.pmf(33, 50, 0.5)))),
    "improper-prior": ("per_100_km", "upper", lambda: stats.gamma(5.5, scale=100 / 325).ppf(0.975)),
    "elicited-prior": ("before", "upper", lambda: 0.85),
    "three-arms": ("revenues", "mean", compute_classic_revenue),
    "warranty": ("claim_rate", "mean", compute_claim_rate),
    "interim-look": ("will_succeed", "value", compute_success_probability),
    "release-gate": ("crash_rates", "upper", lambda: stats.gamma(37, scale=1000 / 21_500).ppf(0.975)),
}


@pytest.mark.parametrize("name", sorted(SPECS))
def test_example_spec_matches_reference_value(name):
    query, column, expected = REFERENCE_VALUES[name]
    report = bayesspec.run(SPECS[name])
    assert report[query][column][0] == pytest.approx(expected(), rel=1e-6)
    assert report.passed
    assert {warning.code for warning in report.warnings} <= {"new_group"}
