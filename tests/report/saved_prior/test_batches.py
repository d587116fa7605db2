"""Several batches through a saved prior give the answers of one."""

import numpy as np
import pytest
from report.saved_prior.batches import ROW_COUNT, Case, assert_batches_match_single_run, generate_columns

from bayesspec import NoAnswer
from bayesspec.registry import load_registry

GAMMA = "Gamma(2, rate=1.5)"
# For each family: the prior, the observed column, and its distribution with the latent variable as {}.
FAMILIES = {
    "beta-Bernoulli": ("Beta(2, 3)", "hit", "Bernoulli({})"),
    "beta-binomial": ("Beta(0.5, 0.5)", "k", "Binomial(9, {})"),
    "beta-geometric": ("Beta(3, 3)", "k", "Geometric({})"),
    "beta-negative binomial": ("Beta(3, 3)", "k", "NegativeBinomial(4, {})"),
    "Dirichlet-categorical": ('Dirichlet([1, 2, 3], labels=["car", "on foot", "bus"])', "mode", "Categorical({})"),
    "Dirichlet-multinomial": ("Dirichlet([1, 2])", "counts", "Multinomial(9, {})"),
    "gamma-Poisson": (GAMMA, "k", "Poisson(2 * {})"),
    "gamma-exponential": (GAMMA, "t", "Censored(Exponential(rate={}), right=hit)"),
    "gamma-gamma": (GAMMA, "t", "Gamma(3, rate={})"),
    "gamma-inverse gamma": (GAMMA, "t", "InverseGamma(3, {})"),
    "gamma-Weibull": (GAMMA, "t", "Weibull(1.5, rate={})"),
    "gamma-Pareto": (GAMMA, "t", "Pareto(shape={}, scale=1)"),
    "gamma-Laplace": ("InverseGamma(3, 2)", "y", "Laplace(1, {})"),
    "gamma-normal": (GAMMA, "y", "Normal(1, precision={})"),
    "gamma-log-normal": ("InverseGamma(3, 2)", "t", "LogNormal(1, var={})"),
    "gamma-Lomax": (GAMMA, "t", "Lomax(shape={}, scale=2)"),
    "gamma-half-normal": (GAMMA, "t", "HalfNormal(precision={})"),
    "normal-normal": ("Normal(1, var=4)", "y", "Normal({}, sd=2)"),
    "normal-log-normal": ("Normal(1, precision=4)", "t", "LogNormal({}, sd=0.5)"),
    "Pareto-uniform": ("Pareto(shape=2, scale=3)", "t", "Uniform(0, {})"),
}
SHAPES = {
    "plain": ("theta", ""),
    "levels": ("theta[g]", ""),
    "by": ("theta", "by site"),
    "both": ("theta[g]", "by site"),
}


def make_single_variable_case(prior, observed, likelihood, shape, **options):
    name, by = SHAPES[shape]
    other_statements = f"{by}\ndefine counts = [k, rest]\nlikelihood {observed} ~ {likelihood.format(name)}"
    return Case(f"prior {name} ~ {prior}", other_statements, ["posterior(theta)", f"predictive({observed})"], **options)


def test_family_cases_cover_every_closed_family():
    families = load_registry().families.values()
    builtin_names = {
        family.name for family in families if family.closed and type(family).__module__.startswith("bayesspec.")
    }
    assert builtin_names == set(FAMILIES)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_batches_conjugate_family_match_single_run(family, shape, tmp_path):
    assert_batches_match_single_run(make_single_variable_case(*FAMILIES[family], shape), tmp_path)


COMPOSITE_AND_IMPROPER_PRIORS = {
    "uniform": ("Uniform(0, 1)", "hit", "Bernoulli({})", True),
    "narrow uniform": ("Uniform(0.2, 0.7)", "hit", "Bernoulli({})", True),
    "exponential": ("Exponential(scale=2)", "k", "Poisson({})", True),
    "truncated": ("Truncated(Gamma(2, rate=1), lower=3.5)", "k", "Poisson({})", True),
    "mixture": ("Mixture([Beta(20, 30), Beta(1, 1)], weights=[4, 1])", "k", "Binomial(9, {})", True),
    "spike": ("Mixture([Point(0.4), Truncated(Beta(1, 1), upper=0.6)])", "k", "Binomial(9, {})", True),
    "elicited": ("Elicit(Beta, lower=0.1, upper=0.5, mass=0.9)", "k", "Binomial(9, {})", True),
    "improper gamma": ("Gamma(0, rate=0)", "t", "Exponential(rate={})", False),
    "flat mean": ("Flat()", "y", "Normal({}, sd=2)", False),
    "bounded mean": ("Uniform(-1, 2)", "y", "Normal({}, sd=2)", True),
    "log-flat sd": ("LogFlat()", "y", "Normal(1, sd={})", False),
    "log-flat variance": ("LogFlat()", "y", "Normal(1, var={})", False),
    "bounded sd": ("Truncated(LogFlat(), lower=0.5, upper=3)", "y", "Normal(1, sd={})", True),
    "log-flat bound": ("LogFlat()", "t", "Uniform(0, {})", False),
    "Weibull scale": ("LogFlat()", "t", "Weibull(3, scale={})", False),
}


@pytest.mark.parametrize("shape", ["plain", "levels"])
@pytest.mark.parametrize("name", COMPOSITE_AND_IMPROPER_PRIORS)
def test_batches_composite_or_improper_prior_match_single_run(name, shape, tmp_path):
    *model, proper = COMPOSITE_AND_IMPROPER_PRIORS[name]
    case = make_single_variable_case(*model, shape, proper=proper)
    case.queries = ["posterior(theta)"]
    assert_batches_match_single_run(case, tmp_path)


def test_batches_flat_sd_prior_accepts_only_known_levels(tmp_path):
    """On the precision it is the kernel of a gamma with a negative shape, which no spec can name."""
    model = ("Flat(lower=0)", "y", "Normal(1, sd={})")
    assert_batches_match_single_run(
        make_single_variable_case(*model, "levels", proper=False, columns={"g": np.resize(["a", "b"], ROW_COUNT)}),
        tmp_path,
    )
    with pytest.raises(NoAnswer, match="outside its range"):
        assert_batches_match_single_run(make_single_variable_case(*model, "levels", proper=False), tmp_path)


TAU = "prior tau ~ Gamma(2, rate=1)\n"
REGRESSION_PRIORS = TAU + "prior a ~ Normal(0, precision=0.1 * tau)\nprior b ~ Normal(1, precision=0.2 * tau)\n"
EFFECTS = TAU + "prior m ~ Normal(0, precision=0.1 * tau)\nprior u[g] ~ Normal(m, precision=tau)\n"
VECTOR = "MultivariateNormal([0, 1], cov=v * [[4, 1], [1, 2]])"
PAIR = "define pair = [y, w]\n"
SIGMA = "InverseWishart(4, [[2, 0.5], [0.5, 1]])"
MATRIX_QUERIES = ["posterior(mu)", "mean(Sigma)", "sd(mu[1] - mu[2])"]
JOINT_CASES = {
    "normal-gamma": Case(
        TAU + "prior mu ~ Normal(0, precision=0.1 * tau)",
        "likelihood y ~ Normal(mu, precision=tau)",
        ["mu", "tau", "predictive(y)"],
    ),
    "normal-inverse-gamma by site": Case(
        "prior v ~ InverseGamma(3, 2)\nprior mu ~ Normal(1, var=5 * v)",
        "by site\nlikelihood y ~ Normal(mu, var=v)",
        ["mu", "v", "predictive(y)"],
    ),
    "normal-gamma at each level": Case(
        "prior tau[g] ~ Gamma(2, rate=1)\nprior mu[g] ~ Normal(0, precision=0.1 * tau[g])",
        "likelihood t ~ LogNormal(mu[g], precision=tau[g])",
        ["mu", "tau", "median(predictive(t))"],
    ),
    "reference prior": Case(
        "prior mu ~ Flat()\nprior sigma ~ LogFlat()",
        "likelihood y ~ Normal(mu, sd=sigma)",
        ["mu", "sigma", "predictive(y)"],
        proper=False,
    ),
    "reference prior at each level": Case(
        "prior mu[g] ~ Flat()\nprior sigma[g] ~ LogFlat()",
        "likelihood y ~ Normal(mu[g], sd=sigma[g])",
        ["mu", "sigma", 'predictive(y, g="e")'],
        proper=False,
    ),
    "flat intercepts": Case(
        "prior a[g] ~ Flat()\nprior b ~ Flat()\nprior sigma ~ LogFlat()",
        "likelihood y ~ Normal(a[g] + b * x, sd=sigma)",
        ["a", "b", "sigma", 'a["a"] - a["e"]', "predictive(y, x=2)"],
        proper=False,
    ),
    "truncated precision": Case(
        "prior tau ~ Truncated(Gamma(2, rate=1), lower=0.2)\nprior mu ~ Normal(0, precision=tau)",
        "likelihood y ~ Normal(mu, precision=tau)",
        ["mean(mu)", "tau"],
    ),
    "known sd": Case(
        "prior a ~ Normal(0, sd=3)\nprior b ~ Normal(a / 2, sd=2)",
        "likelihood y ~ Normal(a + b * t, sd=1 + hit)",
        ["a", "b", "a + 3 * b", "predictive(y, t=2, hit=0)"],
    ),
    "regression by site": Case(
        REGRESSION_PRIORS,
        "by site\nlikelihood y ~ Normal(a + b * t, precision=tau)",
        ["a", "b", "tau", "predictive(y, t=9)"],
    ),
    "vector": Case(
        REGRESSION_PRIORS.replace("prior tau ~ Gamma(2, rate=1)", "prior v ~ InverseGamma(3, 2)").replace(
            "* tau", "/ v"
        )
        + f"prior beta ~ {VECTOR}",
        "likelihood y ~ Normal(a + b * t + dot(beta, [x, z]), var=v)",
        ["beta", "a", "v", "predictive(y, t=1, x=2, z=-1)"],
    ),
    "vector at each level": Case(
        f"prior v ~ InverseGamma(3, 2)\nprior beta[g] ~ {VECTOR}",
        "likelihood y ~ Normal(dot(beta[g], [x, t]), var=v)",
        ["beta", "v", 'beta["a", 2]', "predictive(y, x=2, t=-1)"],
    ),
    "ill-conditioned vector": Case(
        "prior v ~ InverseGamma(3, 2)\nprior beta ~ MultivariateNormal([0, 0], cov=v * [[1e14, 0], [0, 1e14]])",
        "likelihood y ~ Normal(dot(beta, [1, far]), var=v)",
        ["beta", "v", "predictive(y, far=1e5)"],
        {"far": 1e5 + generate_columns()["x"]},
    ),
    "group effects": Case(
        EFFECTS + "prior b ~ Normal(0, precision=tau)",
        "likelihood y ~ Normal(u[g] + b * x, precision=tau)",
        ["u", "m", "b", "tau", 'u["a"] - u["e"]', 'predictive(y, g="unseen", x=1)'],
    ),
    "group effects by site": Case(
        EFFECTS, "by site\nlikelihood y ~ Normal(u[g], precision=tau)", ["u", "m", "tau", "predictive(y)"]
    ),
    "intercepts and slopes": Case(
        EFFECTS + "prior s[g] ~ Normal(u[g] / 2, precision=2 * tau)",
        "likelihood y ~ Normal(u[g] + s[g] * t, precision=tau)",
        ["u", "s", "m", "predictive(y, t=3)"],
    ),
    "nested levels": Case(
        EFFECTS + "prior s[store] ~ Normal(u[g], precision=2 * tau)",
        "likelihood y ~ Normal(s[store], precision=tau)",
        ["u", "s", "m", "tau", 's["a1"] - u["b"]'],
    ),
    "crossed levels": Case(
        EFFECTS + "prior e[day] ~ Normal(0, precision=2 * tau)",
        "likelihood y ~ Normal(u[g] + e[day], precision=tau)",
        ["u", "e", "m", "tau", 'e["mon"] - e["wed"]', 'predictive(y, g="a", day="wed")'],
    ),
    "two levels in a row": Case(
        "prior s[g] ~ Normal(0, sd=2)",
        "likelihood y ~ Normal(s[g] - s[rival], sd=1)",
        ["s", 's["a"] - s["d"]'],
    ),
    "crossed vectors": Case(
        f"prior v ~ InverseGamma(3, 2)\nprior beta[day] ~ {VECTOR}\nprior u[g] ~ Normal(0, var=v)",
        "likelihood y ~ Normal(u[g] + dot(beta[day], [1, x]), var=v)",
        ["beta", "u"],
    ),
    "crossed levels of several responses": Case(
        f"prior Sigma ~ {SIGMA}\nprior mu[day] ~ MultivariateNormal([0, 1], cov=Sigma)\n"
        "prior u[g] ~ MultivariateNormal([0, 0], cov=Sigma)",
        PAIR + "likelihood pair ~ MultivariateNormal(u[g] + mu[day], cov=Sigma)",
        ["mu", "u", "mean(Sigma)"],
    ),
    "a covariate of the levels": Case(
        TAU + "prior c ~ Normal(0, precision=tau)\nprior u[g] ~ Normal(c * size, precision=tau * size)",
        "data s = summary(n=k + 2, mean=y, sd=t)\nlikelihood s ~ Normal(u[g], precision=tau)",
        ["c", "u", "tau"],
    ),
    "multivariate normal": Case(
        "prior mu ~ MultivariateNormal([0, 1], cov=[[4, 1], [1, 2]])",
        PAIR + "likelihood pair ~ MultivariateNormal(mu, cov=[[2, 1], [1, 3]])",
        ["mu", "mu[1] - mu[2]"],
    ),
    "inverse Wishart alone": Case(
        f"prior Sigma ~ {SIGMA}", PAIR + "likelihood pair ~ MultivariateNormal([1, 0], cov=Sigma)", ["mean(Sigma)"]
    ),
    "normal-inverse-Wishart by site": Case(
        f"prior Sigma ~ {SIGMA}\nprior mu ~ MultivariateNormal([0, 1], cov=Sigma / 2)",
        PAIR + "by site\nlikelihood pair ~ MultivariateNormal(mu, cov=Sigma)",
        MATRIX_QUERIES,
    ),
    "normal-Wishart": Case(
        "prior Sigma ~ Wishart(4, [[2, 0.5], [0.5, 1]])\nprior mu ~ MultivariateNormal([0, 1], precision=2 * Sigma)",
        PAIR + "likelihood pair ~ MultivariateNormal(mu, precision=Sigma)",
        MATRIX_QUERIES,
    ),
    "several responses": Case(
        f"prior Sigma ~ {SIGMA}\nprior mu ~ MultivariateNormal([0, 1], cov=4 * Sigma)\n"
        "prior a[g] ~ MultivariateNormal([0, 0], cov=Sigma)",
        PAIR + "likelihood pair ~ MultivariateNormal(a[g] + mu * t, cov=Sigma)",
        [*MATRIX_QUERIES, "a"],
    ),
}
OTHER_CASES = {
    "constants under define": Case(
        "define weight = 10\ndefine guess = 0.3\nprior p[g] ~ Beta(weight * guess, weight * (1 - guess))",
        "likelihood hit ~ Bernoulli(p[g])",
        ["p"],
    ),
    "a column in a prior": Case("prior r[g] ~ Exponential(rate=1 / size)", "likelihood k ~ Poisson(r[g])", ["r"]),
    "a level of its own": Case(
        'prior p[g] ~ Beta(1, 1)\nprior p["e"] ~ Beta(30, 10)', "likelihood hit ~ Bernoulli(p[g])", ["p"]
    ),
    "a condition in a prior": Case(
        'prior p[g] ~ Beta(where(g == "e" or not g != "a", 9, 1), 2)', "likelihood hit ~ Bernoulli(p[g])", ["p"]
    ),
    "pairs of levels": Case("prior p[g, day] ~ Beta(1, 1)", "likelihood hit ~ Bernoulli(p[g, day])", ["p"]),
    "two lines and two unknowns": Case(
        f"prior r ~ {GAMMA}\nprior p ~ Beta(1, 1)",
        "likelihood k ~ Poisson(r) if x > 0\nlikelihood t ~ Exponential(rate=r)\nlikelihood hit ~ Bernoulli(p)",
        ["r", "p", "mean(r * p)"],
    ),
    "unknowns that no data inform": Case(
        "define c = 3\nprior p ~ Beta(1, 1)\nprior cost ~ Truncated(StudentT(c, -2, scale=2^-1), lower=-c)\n"
        "prior sales ~ Normal(10 - (p - 1) * -c, var=c)\nprior spare ~ Flat(upper=0)",
        "likelihood hit ~ Bernoulli(p)",
        ["cost", "mean(sales)"],
    ),
    "awkward labels": Case(
        "prior p[g] ~ Beta(1, 1)\nprior r[g] ~ Truncated(Gamma(2, rate=1), upper=9)",
        "likelihood hit ~ Bernoulli(p[g])\nlikelihood k ~ Poisson(r[g])",
        ["p", "r"],
        {"g": np.resize(['say "hi"', "it's, #1", "k: v]", "Zürich 東京", "a\\n", "x\ny", "007", "7", "NA"], ROW_COUNT)},
    ),
    "awkward names": Case(
        "prior `the rate: #1`[`my group`] ~ Beta(1, 1)",
        "likelihood hit ~ Bernoulli(`the rate: #1`[`my group`])",
        ["`the rate: #1`"],
        {"my group": generate_columns()["g"]},
    ),
}


@pytest.mark.parametrize("name", [*JOINT_CASES, *OTHER_CASES])
def test_batches_joint_and_other_models_match_single_run(name, tmp_path):
    assert_batches_match_single_run((JOINT_CASES | OTHER_CASES)[name], tmp_path)
