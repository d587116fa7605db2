"""Resolution of the names and settings in a query, and the source spans of its errors."""

import numpy as np
import pytest
from scipy import stats

import bayesspec
from bayesspec.errors import SpecError


def test_predictive_table_prefix_selects_likelihood_factor(tmp_path):
    (tmp_path / "a.csv").write_text("y\n1\n1\n1\n")
    (tmp_path / "b.csv").write_text("y\n0\n0\n")
    spec = tmp_path / "two.bayes"
    spec.write_text(
        'data a = read("a.csv")\ndata b = read("b.csv")\nprior p ~ Beta(1, 1)\nprior q ~ Beta(1, 1)\n'
        "likelihood a.y ~ Bernoulli(p)\nlikelihood b.y ~ Bernoulli(q)\n"
        "query first = mean(predictive(a.y))\nquery second = mean(predictive(b.y))\nquery fit = check(b.y)\n"
    )
    report = bayesspec.run(spec)
    assert report["first"].value == pytest.approx(4 / 5)
    assert report["second"].value == pytest.approx(1 / 4)
    assert report["fit"]["observed"] == 0


def test_trajectory_of_summary_data_raises_spec_error():
    spec = "data y = summary(n=4, sum=3)\nprior p ~ Beta(1, 1)\nlikelihood y ~ Bernoulli(p)\nquery trajectory(p)"
    with pytest.raises(SpecError, match="`trajectory` needs the observations of `y`"):
        bayesspec.run(spec)


def test_text_constant_override_needs_no_quotes():
    spec = """
        define which = "a"
        data g = ["a", "b"]
        data y = [1, 0]
        prior p[g] ~ Beta(1, 1)
        likelihood y ~ Bernoulli(p[g])
        query m = mean(p[which])
    """
    assert bayesspec.run(spec, set={"which": "b"})["m"].value == pytest.approx(1 / 3)


def test_invalid_query_setting_error_spans_setting():
    spec = "data n = [5, 6]\ndata y = [1, 0]\nprior p ~ Beta(1, 1)\nlikelihood y ~ Binomial(n, p)\n"
    with pytest.raises(SpecError, match="it is -3") as caught:
        bayesspec.run(spec + "query predictive(y, n=-3)")
    assert caught.value.span.text == "n=-3"


def test_long_dirichlet_elements_have_beta_marginals():
    alpha = 1.0 + np.arange(300) % 7
    spec = (
        f"prior w ~ Dirichlet({alpha.tolist()})\ndata y = [2, 2, 300]\nlikelihood y ~ Categorical(w)\nquery s = sd(w)"
    )
    alpha[[1, 299]] += 2, 1
    np.testing.assert_allclose(bayesspec.run(spec)["s"]["value"], stats.beta(alpha, alpha.sum() - alpha).std())


def test_predictive_numeric_category_label_is_used_as_number():
    spec = """
        data c = [0, 0, 2]
        prior p ~ Dirichlet([1, 1, 1], labels=[0, 1, 2])
        likelihood c ~ Categorical(p)
        query m = mean(predictive(c))
        query number = density(predictive(c), 0)
        query text = density(predictive(c), "2")
    """
    assert [result.value for result in bayesspec.run(spec).values()] == pytest.approx([5 / 6, 3 / 6, 2 / 6])


def test_average_of_level_pooled_in_one_model_matches_weighted_mean():
    spec = """
        data g = ["a", "b"]
        data y = [2, 8]
        prior p[g] ~ Beta(1, 1)
        likelihood y ~ Binomial(10, p[g])
        model same { define p = 0.5 }
        model apart { }
        query m = mean(average(p["a"]))
    """
    same = stats.binom(10, 0.5).pmf([2, 8]).prod()
    apart = 1 / 11**2
    assert bayesspec.run(spec)["m"].value == pytest.approx((same / 2 + apart * 3 / 12) / (same + apart))


def test_beta_complement_has_beta_distribution():
    result = bayesspec.run("prior p ~ Beta(2, 5)\nquery q = posterior(1 - p)")["q"]
    assert result["distribution"][0] == "Beta"
    assert result["parameters"][0] == {"alpha": 5, "beta": 2}
