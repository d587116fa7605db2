import json
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from bayesspec.cli import run_command
from bayesspec.inference.quadrature.engine import QuadratureFit
from bayesspec.inference.sampling.engine import SampledFit

SPECS = sorted(path for path in (Path(__file__).parents[3] / "specs").rglob("*") if path.suffix in (".yaml", ".bayes"))
HIERARCHICAL_SPEC = """
data group = ["a", "b", "c"]
data y = [2, 5, 9]
prior spread ~ Uniform(0, 8)
prior p[group] ~ Beta(spread, 1)
likelihood y ~ Binomial(10, p[group])
"""
PLUGIN = """
import numpy as np
from bayesspec.plugin import POSITIVE, Distribution, Family, Parameter, count, distributions, hookimpl, total

class Gust(Distribution):
    parameters, domain = (Parameter("rate", POSITIVE),), POSITIVE

    def log_density(self, x):
        return np.where(x <= 0, -np.inf, np.log(2 * self.rate * x) - self.rate * x**2)

class GammaGust(Family):
    name, prior, likelihood, slot = "gamma-gust", distributions.Gamma, Gust, "rate"

    def statistics(self, row):
        return {"gusts": count(), "squares": total(row.y**2)}

    def update(self, prior, s):
        return distributions.Gamma(prior.values["shape"] + s.gusts, prior.values["rate"] + s.squares)

    def log_likelihood(self, theta, s):
        return s.gusts * np.log(theta) - theta * s.squares

@hookimpl
def bayesspec_distributions():
    return [Gust]

@hookimpl
def bayesspec_families():
    return [GammaGust()]
"""


@pytest.fixture(autouse=True)
def forbid_fitting(monkeypatch):
    for fit_class in (QuadratureFit, SampledFit):
        monkeypatch.setattr(fit_class, "__init__", lambda *arguments: pytest.fail("explain fitted a model"))


@pytest.fixture
def run_explain(tmp_path, capsys):
    def run_spec(spec, *options):
        if isinstance(spec, str):
            (tmp_path / "spec.bayes").write_text(spec, "utf-8")
            spec = tmp_path / "spec.bayes"
        status = run_command(["explain", str(spec), *options])
        out, err = capsys.readouterr()
        assert (status, err) == (0, "")
        return out

    return run_spec


@pytest.fixture
def explain_on_one_line(run_explain):
    """Return a function that runs `explain` and collapses whitespace, so that tests do not depend on line breaks."""
    return lambda *arguments: " ".join(run_explain(*arguments).split())


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (
            "data y = [1, 0, 1, 1]\nprior p ~ Beta(2, 3)\nlikelihood y ~ Bernoulli(p)",
            "prior Beta(2, 3) data successes = 3, failures = 1 posterior Beta(5, 4)",
        ),
        (
            "data y = [3, 4]\ndata t = [2, 0.5]\nprior r ~ Gamma(1, scale=2)\nlikelihood y ~ Poisson(r * t)",
            "prior Gamma(1, rate=0.5) data count = 7, exposure = 2.5 posterior Gamma(8, rate=3)",
        ),
        (
            "data y = [1, 3, 3]\nprior p ~ Dirichlet([1, 1, 1])\nlikelihood y ~ Categorical(p)",
            "counts = [1, 0, 2] posterior Dirichlet([2, 1, 3])",
        ),
        (
            "data y = [1, 2, 6]\nprior m ~ Flat()\nprior v ~ LogFlat()\nlikelihood y ~ Normal(m, var=v)",
            f"least squares = 3 posterior StudentT(df=2, loc=3, scale={(7 / 3) ** 0.5:.6g}) "
            "v prior LogFlat() data degrees of freedom = 2, sum of squares = 14 posterior InverseGamma(1, 7)",
        ),
    ],
)
def test_explain_conjugate_update_shows_prior_statistics_and_posterior(explain_on_one_line, spec, expected):
    text = explain_on_one_line(spec)
    assert expected in text
    assert "Engine: exact" in text


def test_explain_plugin_family_shows_its_update(explain_on_one_line, tmp_path):
    (tmp_path / "gust.py").write_text(PLUGIN)
    spec = "data y = [1, 2]\nprior r ~ Gamma(2, rate=1)\nlikelihood y ~ Gust(r)"
    text = explain_on_one_line(spec, "--plugin", str(tmp_path / "gust.py"))
    assert "r: by the gamma-gust family" in text
    assert "gusts = 2, squares = 5 posterior Gamma(4, rate=6)" in text


def test_explain_hierarchical_update_uses_example_hyperparameter(explain_on_one_line):
    text = explain_on_one_line(HIERARCHICAL_SPEC)
    assert "spread → p" in text
    assert "with spread = 4: prior Beta(4, 1) group successes failures posterior a 2 8 Beta(6, 9)" in text
    assert re.search("Engine: quadrature .* spread: .*`p`", text)


def test_explain_many_levels_truncates_table(explain_on_one_line, tmp_path):
    (tmp_path / "rows.csv").write_text("g,y\n" + "".join(f"s{i},{i % 2}\n" for i in range(3000, 0, -1)))
    text = explain_on_one_line('data "rows.csv"\nprior p[g] ~ Beta(1, 1)\nlikelihood y ~ Bernoulli(p[g])')
    assert "s4 0 1 Beta(1, 2) s5 1 0 Beta(2, 1) and 2,995 more" in text
    assert "3,000 rows read, none left out y: reduced to aggregates for each g inside the source" in text


@pytest.mark.parametrize(
    "model",
    [
        "prior a ~ Normal(2, sd=1)\nlikelihood y ~ Normal(a, sd=abs(a))",
        "prior a ~ Gamma(2, rate=1)\nlikelihood y ~ Poisson(a + 3)",
        "prior a ~ Gamma(2, rate=1)\nlikelihood y ~ Normal(0, sd=a)",
        "prior a ~ Gamma(2, rate=1)\nprior m ~ Normal(0, sd=1)\nlikelihood y ~ Normal(m, precision=a)",
        "prior a ~ Poisson(9)\nlikelihood y ~ Binomial(a, 0.5)",
    ],
)
def test_explain_nonconjugate_model_gives_reason(explain_on_one_line, model):
    assert re.search(
        r"Engine: quadrature .* and why: a( \(discrete\))?: (\S+ ){4,}.*Data",
        explain_on_one_line(f"data y = [2, 3]\n{model}"),
    )


def build_random_effects_spec(level_count):
    return f"""
    data id = {list(range(level_count))}
    data y = {[level % 2 for level in range(level_count)]}
    prior effect[id] ~ Normal(0, sd=1)
    prior base ~ Normal(0, sd=1)
    likelihood y ~ Bernoulli(inv_logit(base + effect[id]))
    """


def test_explain_sampled_model_gives_reason_against_quadrature(explain_on_one_line):
    text = explain_on_one_line(build_random_effects_spec(6))
    assert re.search(r"Engine: sampling .*effect \(6 numbers\).* Not by quadrature: 7 ", text)
    assert "rows are fetched in batches and held in memory (y, id)" in text


def test_explain_unsupported_model_reports_no_engine(explain_on_one_line):
    assert re.search(
        r"Engine: none No engine can take .*effect \(3,000 numbers\)",
        explain_on_one_line(build_random_effects_spec(3000)),
    )
    assert re.search(
        "Beta.6, 9.*Engine: none The exact engine cannot", explain_on_one_line(HIERARCHICAL_SPEC, "--engine", "exact")
    )


def test_explain_regression_reports_streamed_qr_factor(explain_on_one_line):
    spec = "data x = [1, 2, 4]\ndata y = [3, 5, 9]\nprior a ~ Flat()\nprior b ~ Flat()\n"
    text = explain_on_one_line(spec + "likelihood y ~ Normal(a + b * x, sd=1)")
    assert f"least squares = 2, standard error = {(3 / 14) ** 0.5:.6g}" in text
    assert "only their 3 x 3 QR factor is kept" in text


def test_explain_improper_posterior_predicts_no_answer(explain_on_one_line):
    text = explain_on_one_line(
        "data y = [4, 4]\nprior m ~ Flat()\nprior v ~ LogFlat()\nlikelihood y ~ Normal(m, var=v)"
    )
    assert text.count("posterior improper") == 2
    assert "There will be no answer" in text


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_explain_example_specs_fit_80_columns(run_explain):
    model_paths = [
        path for path in SPECS if re.search("likelihood", text := path.read_text("utf-8")) and "sql(" not in text
    ]
    assert model_paths
    for path in model_paths:
        text = run_explain(path)
        assert max(map(len, text.splitlines())) <= 80, path
        assert not re.search(r"\bnan\b", text), path


SPECIAL_CHARACTERS = 'a"b\\N <i>&lt;'
TWO_MODEL_SPEC = f"""
title {json.dumps(SPECIAL_CHARACTERS)}
data `{SPECIAL_CHARACTERS}` = [1, 0]
likelihood `{SPECIAL_CHARACTERS}` ~ Bernoulli(p)
model fair {{
  define p = 0.5
}}
model open {{
  prior p ~ Beta(1, 1)
}}
"""


def test_dot_several_models_get_one_cluster_each(run_explain):
    graph = run_explain(TWO_MODEL_SPEC, "--dot")
    assert (graph.count("subgraph cluster_"), graph.count(" -> ")) == (2, 2)
    assert r'label="a\"b\\N <i>&amp;lt;"' in graph


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_dot_special_characters_survive_graphviz(run_explain):
    svg = subprocess.run(
        ["dot", "-Tsvg"], input=run_explain(TWO_MODEL_SPEC, "--dot").encode(), capture_output=True, check=True
    )
    texts = {text.text for text in ElementTree.fromstring(svg.stdout).iterfind(".//{*}text")}
    assert {SPECIAL_CHARACTERS, "fair", "p = 0.5"} <= texts
