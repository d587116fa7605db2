"""A model for each built-in family and each joint form, and one made-up table that suits them all."""

from dataclasses import dataclass

import numpy as np

from bayesspec.registry import BUILT_IN_ORIGIN, load_registry

REGISTRY = load_registry()
BUILT_INS = {
    name: value for name, value in REGISTRY.families.items() if REGISTRY.origins["families", name] == BUILT_IN_ORIGIN
}
ROWS = 24


def build_table(base=0):
    """With a `base` of 1e9, the measurements and the counts lie near it, a few units apart."""
    rng = np.random.default_rng(7)
    trials = rng.integers(20, 30, ROWS) + base
    counts = rng.integers(1, 9, (3, ROWS)) + base
    z = rng.normal(size=ROWS).round(3)
    return {
        "g": np.array(["a", "b", "c"] * (ROWS // 3)),
        "id": np.array([f"r{row}" for row in range(ROWS)]),
        "flag": rng.integers(0, 2, ROWS),
        "kind": rng.integers(1, 4, ROWS),
        "few": rng.integers(0, 7, ROWS),
        "n": trials,
        "hits": rng.integers(3, 15, ROWS) + base // 2,
        **{f"k{i + 1}": column for i, column in enumerate(counts)},
        "k": counts.sum(axis=0),
        "w": rng.uniform(1, 1.5, ROWS).round(2),
        "z": z,
        "x": base + (5 + z / 2 + rng.uniform(-1, 1, ROWS)).round(3),
        "x2": base + rng.normal(5, 1, ROWS).round(3),
    }


@dataclass(frozen=True)
class Example:
    """`y` is the observation in terms of the table. `base` in a spec is the table's."""

    y: str
    priors: tuple[str, ...]
    likelihood: str

    @property
    def variable_names(self):
        return [prior.split(" ~ ")[0].split("[")[0] for prior in self.priors]

    @property
    def proper(self):
        return not any("Flat" in prior for prior in self.priors)

    def build_model_statements(self):
        return [*(f"prior {prior}" for prior in self.priors), f"likelihood y ~ {self.likelihood}"]


BETA = ("t[g] ~ Beta(2, 3)",)
GAMMA = ("t[g] ~ Gamma(3, rate=2)",)
DIRICHLET = ("t[g] ~ Dirichlet([1, 2, 3])",)
PAIR = "[x, x2]"
FAMILIES = {
    "beta-Bernoulli": Example("flag", BETA, "Bernoulli(t[g])"),
    "beta-binomial": Example("hits", BETA, "Binomial(n, t[g])"),
    "beta-geometric": Example("hits", BETA, "Geometric(t[g])"),
    "beta-negative binomial": Example("hits", BETA, "NegativeBinomial(n, t[g])"),
    "Dirichlet-categorical": Example("kind", DIRICHLET, "Categorical(t[g])"),
    "Dirichlet-multinomial": Example("[k1, k2, k3]", DIRICHLET, "Multinomial(k, t[g])"),
    "gamma-Poisson": Example("hits", GAMMA, "Poisson(w * t[g])"),
    "gamma-exponential": Example("x", GAMMA, "Exponential(rate=w * t[g])"),
    "gamma-gamma": Example("x", GAMMA, "Gamma(w, rate=t[g])"),
    "gamma-inverse gamma": Example("x", GAMMA, "InverseGamma(w, t[g])"),
    "gamma-Weibull": Example("x", GAMMA, "Weibull(w, rate=t[g])"),
    "gamma-Pareto": Example("x", GAMMA, "Pareto(shape=t[g], scale=base + 1)"),
    "gamma-Lomax": Example("x", GAMMA, "Lomax(shape=t[g], scale=w)"),
    "gamma-Laplace": Example("x", GAMMA, "Laplace(base + 5, 1 / t[g])"),
    "gamma-normal": Example("x", GAMMA, "Normal(base + 5, precision=w * t[g])"),
    "gamma-half-normal": Example("x", GAMMA, "HalfNormal(precision=t[g])"),
    "gamma-log-normal": Example("x", GAMMA, "LogNormal(1, precision=t[g])"),
    "normal-normal": Example("x", ("t[g] ~ Normal(base, sd=10)",), "Normal(t[g], sd=w)"),
    "normal-log-normal": Example("x", ("t[g] ~ Normal(0, sd=10)",), "LogNormal(t[g], sd=w)"),
    "Pareto-uniform": Example("x", ("t[g] ~ Pareto(shape=2, scale=1)",), "Uniform(0, t[g])"),
    "Poisson-binomial": Example("hits", ("t[id] ~ Poisson(base + 20)",), "Binomial(t[id], 0.5)"),
    "beta-binomial-hypergeometric": Example(
        "few", ("t[id] ~ BetaBinomial(40, 2, 3)",), "Hypergeometric(population=40, successes=t[id], draws=8)"
    ),
}
VARIANCE = "v ~ InverseGamma(3, 2)"
SCALE_MATRIX = "[[2, 1], [1, 2]]"
MATRICES = ("L", "S")
JOINT = {
    "normal-gamma": Example(
        "x", ("tau ~ Gamma(3, rate=2)", "m ~ Normal(base, precision=0.1 * tau)"), "Normal(m, precision=tau)"
    ),
    "normal-inverse-gamma": Example("x", (VARIANCE, "m ~ Normal(base, var=10 * v)"), "Normal(m, var=v)"),
    "the reference prior": Example("x", ("s ~ LogFlat()", "m ~ Flat()"), "Normal(m, sd=s)"),
    "log-normal, both unknown": Example("x", (VARIANCE, "m ~ Normal(0, var=10 * v)"), "LogNormal(m, var=v)"),
    "regression, known spread": Example(
        "x", ("a ~ Normal(base, sd=10)", "b ~ Normal(0, sd=2)"), "Normal(a + b * z, sd=w)"
    ),
    "regression, unknown spread": Example(
        "x", (VARIANCE, "a ~ Normal(base, var=10 * v)", "b ~ Normal(0, var=v)"), "Normal(a + b * z, var=v)"
    ),
    "correlated coefficients": Example(
        "x", (f"b ~ MultivariateNormal([base, 0], cov={SCALE_MATRIX})",), "Normal(dot(b, [1, z]), sd=w)"
    ),
    "group intercepts": Example(
        "x",
        ("m ~ Normal(base, sd=10)", "a[g] ~ Normal(m, sd=2)", "b ~ Normal(0, sd=2)"),
        "Normal(a[g] + b * z, sd=w)",
    ),
    "multivariate mean": Example(
        PAIR,
        (f"m ~ MultivariateNormal([base, base], cov={SCALE_MATRIX})",),
        f"MultivariateNormal(m, cov={SCALE_MATRIX})",
    ),
    "Wishart": Example(PAIR, (f"L ~ Wishart(5, {SCALE_MATRIX})",), "MultivariateNormal([base, base], precision=L)"),
    "inverse Wishart": Example(
        PAIR, (f"S ~ InverseWishart(5, {SCALE_MATRIX})",), "MultivariateNormal([base, base], cov=S)"
    ),
    "normal-Wishart": Example(
        PAIR,
        (f"L ~ Wishart(5, {SCALE_MATRIX})", "m ~ MultivariateNormal([base, base], precision=0.1 * L)"),
        "MultivariateNormal(m, precision=L)",
    ),
    "normal-inverse-Wishart": Example(
        PAIR,
        (f"S ~ InverseWishart(5, {SCALE_MATRIX})", "m ~ MultivariateNormal([base, base], cov=10 * S)"),
        "MultivariateNormal(m, cov=S)",
    ),
    "regression, several responses": Example(
        PAIR,
        (
            f"S ~ InverseWishart(5, {SCALE_MATRIX})",
            "a ~ MultivariateNormal([base, base], cov=10 * S)",
            "b ~ MultivariateNormal([0, 0], cov=S)",
        ),
        "MultivariateNormal(a + b * z, cov=S)",
    ),
}
CENSORED = {
    f"censored {name}": Example(value.y, value.priors, f"Censored({value.likelihood}, right=flag)")
    for name, value in FAMILIES.items()
    if BUILT_INS[name].censoring
}


def format_inline_data(columns):
    """Statements that give these columns as lists."""
    return [f"data {name} = {np.asarray(values).tolist()}".replace("'", '"') for name, values in columns.items()]
