"""Decision queries on model-averaged, hierarchical and sampled models, against grids of the joint density."""

import numpy as np
import pytest
from posterior.queries.query_helpers import assert_query_result, build_unit_quadrature_rule
from scipy import special, stats

import bayesspec
from bayesspec.inference.quadrature.engine import QuadratureFit

X, W = build_unit_quadrature_rule()
CANDIDATE_MODELS = """data k = [3, 4, 2]
model fair { define p = 0.5 }
model open {
  prior p ~ Beta(1, 1)
  weight 2
}
likelihood k ~ Binomial(10, p)"""
OPEN_POSTERIOR = stats.beta(10, 22)
FAIR_PROBABILITY = 0.5**30 / (0.5**30 + 2 * special.beta(10, 22))


def compute_model_average(function):
    return FAIR_PROBABILITY * function(0.5) + (1 - FAIR_PROBABILITY) * W @ (OPEN_POSTERIOR.pdf(X) * function(X))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("mean(average(p))", compute_model_average(lambda p: p)),
        ("P(average(p) == 0.5)", FAIR_PROBABILITY),
        ("P(average(predictive(k, repeat=2)) > 14)", compute_model_average(lambda p: stats.binom.sf(14, 20, p))),
        ("sd(average(p) - average(p))", 0),
        (
            "P(average(p) > 0.3 and average(p) < 0.4)",
            (1 - FAIR_PROBABILITY) * (OPEN_POSTERIOR.cdf(0.4) - OPEN_POSTERIOR.cdf(0.3)),
        ),
        (
            "P(average(p) > 0.6, given=average(p) >= 0.5)",
            (1 - FAIR_PROBABILITY)
            * OPEN_POSTERIOR.sf(0.6)
            / (FAIR_PROBABILITY + (1 - FAIR_PROBABILITY) * OPEN_POSTERIOR.sf(0.5)),
        ),
        (
            "P(average(predictive(k)) == 5 and average(predictive(k)) == 5)",
            compute_model_average(lambda p: stats.binom.pmf(5, 10, p) ** 2),
        ),
    ],
)
def test_average_repeated_in_expression_shares_model_draw(query, expected):
    assert_query_result(CANDIDATE_MODELS, query, expected)


Y = np.array([28, 8, -3, 7, -1, 1, 18, 12.0])
S = np.array([15, 10, 16, 11, 9, 11, 10, 18.0])
SCHOOLS = f"""data school = [1, 2, 3, 4, 5, 6, 7, 8]
data y = {Y.tolist()}
data s = {S.tolist()}
prior mu ~ Normal(0, sd=5)
prior tau ~ HalfCauchy(5)
prior theta[school] ~ Normal(mu, sd=tau)
likelihood y ~ Normal(theta[school], sd=s)"""


def test_queries_eight_schools_match_dense_grid():
    mu = (60 * X - 30)[:, None]
    tau = 5 * np.tan(np.pi * X / 2)[None, :]
    weights = 60 * W[:, None] * stats.norm.pdf(mu, 0, 5) * W
    weights = weights * stats.norm.pdf(Y, mu[..., None], np.hypot(tau[..., None], S)).prod(axis=-1)
    evidence = weights.sum()
    weights = weights / weights.sum()
    variance = 1 / (1 / tau[..., None] ** 2 + 1 / S**2)
    mean = variance * ((mu / tau**2)[..., None] + Y / S**2)
    first_exceeds_third = stats.norm.cdf((mean[..., 0] - mean[..., 2]) / np.sqrt(variance[..., 0] + variance[..., 2]))
    assert_query_result(SCHOOLS, "P(theta[1] > theta[3])", (weights * first_exceeds_third).sum(), rtol=1e-6)
    assert_query_result(SCHOOLS, "mean(tau^2 / (tau^2 + 100))", (weights * tau**2 / (tau**2 + 100)).sum(), rtol=1e-6)
    between_school_sd = np.sqrt(2 * (weights * tau**2).sum() + 2)
    assert_query_result(
        SCHOOLS, "sd(predictive(y, school=9, s=1) - predictive(y, school=10, s=1))", between_school_sd, rtol=1e-6
    )
    assert_query_result(SCHOOLS, "sd(predictive(y, school=9, s=1) - predictive(y, school=9, s=1))", np.sqrt(2))
    pooled = stats.multivariate_normal(np.zeros(8), np.diag(S**2) + 25).pdf(Y)
    assert_query_result(SCHOOLS, "bayes_factor(tau == 0, tau > 0)", pooled / evidence, "bayes_factor", 1e-6)


def test_queries_sampled_logistic_regression_match_sobol_reference():
    x = np.array([-2, -1, -1, 0, 0, 1, 1, 2, 0.5, -0.5])
    z = np.array([1, 0, 1, 0, 1, 0, 1, 0, 1, 1])
    hit = np.array([0, 0, 1, 0, 1, 1, 1, 1, 0, 0])
    model = f"data x = {x.tolist()}\ndata z = {z.tolist()}\ndata hit = {hit.tolist()}\n"
    model += "".join(f"prior {name} ~ Normal(0, sd=1.5)\n" for name in "abcd")
    model += "likelihood hit ~ Bernoulli(inv_logit(a + b * x + c * z + d * x * z))"
    theta = stats.norm(0, 1.5).ppf(stats.qmc.Sobol(4, seed=1).random(2**18))
    eta = theta @ [np.ones(10), x, z, x * z]
    weights = special.softmax((hit * eta - np.logaddexp(0, eta)).sum(axis=1))
    b = theta[:, 1]
    d = theta[:, 3]
    assert_query_result(model, "best([a, b, c, d])", np.bincount(theta.argmax(axis=1), weights), "probability")
    assert_query_result(model, "P(b > 0, given=d > 0)", weights @ ((b > 0) & (d > 0)) / (weights @ (d > 0)))


def test_after_too_many_refits_fails_before_refitting(monkeypatch):
    fits = []
    original_init = QuadratureFit.__init__
    monkeypatch.setattr(QuadratureFit, "__init__", lambda *arguments: fits.append(original_init(*arguments)))
    spec = """prior a ~ Normal(0, sd=2)\nprior s ~ HalfNormal(sd=2)\nlikelihood z ~ StudentT(4, a, scale=s)
        query q = mean(after(mean(s), predictive(z, repeat=2)))"""
    with pytest.raises(bayesspec.NoAnswer, match="each future needs its own fit"):
        bayesspec.run(spec, {"z": [0.3, -1.2, 0.8]})
    assert len(fits) == 1
