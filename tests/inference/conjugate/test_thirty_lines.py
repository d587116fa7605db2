"""The tutorial's family supports every query. A Rayleigh is a Weibull of shape 2, so a built-in is its oracle."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
from inference.conjugate.examples import format_inline_data
from inference.conjugate.tutorial import FILES, write_files

import bayesspec
from bayesspec.plugin import SqlSource
from bayesspec.registry import load_registry

COLUMNS = {
    "year": ["y1", "y2"] * 6,
    "site": ["coast"] * 4 + ["hill"] * 4 + ["plain"] * 4,
    "speed": [1.42, 1.88, 1.04, 2.2, 0.86, 1.22, 0.56, 1.1, 0.7, 1.5, 0.95, 1.31],
}
SCALAR_MODEL = "prior r ~ Gamma(shape, rate=2)\nlikelihood speed ~ LIKELIHOOD(r)"
INDEXED_MODEL = "prior r[site] ~ Gamma(shape, rate=2)\nlikelihood speed ~ LIKELIHOOD(r[site])"
CANDIDATE_MODELS = (
    f"model wide {{\n{SCALAR_MODEL}\n}}\nmodel fixed {{\ndefine r = 0.5\nlikelihood speed ~ LIKELIHOOD(r)\n}}"
)
QUERIES = [
    *((SCALAR_MODEL, f"{name}(r)") for name in ("posterior", "prior", "mean", "sd", "median", "mode", "trajectory")),
    *((SCALAR_MODEL, f"interval(r, method={method})") for method in ("equal_tail", "shortest", "centered", "hpd")),
    (SCALAR_MODEL, "estimate(1 / sqrt(r), loss=absolute)"),
    (SCALAR_MODEL, "quantile(r, [0.1, 0.9])"),
    (SCALAR_MODEL, "density(predictive(speed), 1.5)"),
    (SCALAR_MODEL, "P(r > 0.5, given=r < 1)"),
    (SCALAR_MODEL, "predictive(speed)"),
    (SCALAR_MODEL, "P(prior_predictive(speed) > 2)"),
    (SCALAR_MODEL, "mean(plug_in(speed))"),
    (SCALAR_MODEL, "mean(after(mean(r), predictive(speed)))"),
    (SCALAR_MODEL, "evidence()"),
    (SCALAR_MODEL, "bayes_factor(r > 0.5, r == 0.5)"),
    (SCALAR_MODEL, "check(speed, statistic=max)"),
    (SCALAR_MODEL, "sensitivity(mean(r), shape=[1, 5])"),
    (SCALAR_MODEL, "draws(r, n=5)"),
    (SCALAR_MODEL, "require(P(r > 0.2) > 0.9)"),
    (INDEXED_MODEL, "best(r)"),
    (INDEXED_MODEL, 'P(r["coast"] < r["hill"])'),
    (CANDIDATE_MODELS, "compare()"),
    (CANDIDATE_MODELS, "bayes_factor(wide, fixed)"),
    (CANDIDATE_MODELS, "mean(average(r))"),
]
PRIORS = [
    "Truncated(Gamma(2, rate=2), lower=0.6, upper=3)",
    "Mixture([Point(0.5), Gamma(2, rate=2), Gamma(30, rate=20)], weights=[1, 2, 3])",
    "Elicit(Gamma, lower=0.2, upper=2, mass=0.9)",
    "Uniform(0.1, 4)",
    "Exponential(rate=2)",
]


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("tutorial")) / "rayleigh.py"


def run_model(model, queries, plugin=None, data=None, **options):
    model = model.replace("LIKELIHOOD(", "Rayleigh(" if plugin else "Weibull(2, rate=")
    lines = [
        *(data or format_inline_data(COLUMNS)),
        "define shape = 2",
        model,
        *(f"query {query}" for query in queries),
    ]
    return bayesspec.run("\n".join(lines), plugins=[plugin] if plugin else [], **options)


def assert_reports_close(actual, expected):
    for actual_result, expected_result in zip(actual.values(), expected.values(), strict=True):
        assert {name: list(keys) for name, keys in actual_result.keys.items()} == {
            n: list(k) for n, k in expected_result.keys.items()
        }
        column_names = [
            name for name in expected_result.columns if name not in ("distribution", "parameters", "reading", "error")
        ]
        errors = sum(result["error"] for result in (actual_result, expected_result) if "error" in result.columns)
        assert column_names
        for name in column_names:
            np.testing.assert_array_less(
                abs(actual_result[name].astype(float) - expected_result[name].astype(float)), 1e-6 + 4 * errors, name
            )


def test_tutorial_family_fits_in_35_lines():
    assert len([line for line in FILES["rayleigh.py"].splitlines() if line.strip()]) <= 35


@pytest.mark.parametrize(("model", "query"), QUERIES, ids=[query for _, query in QUERIES])
def test_query_matches_built_in_family(plugin, model, query):
    assert_reports_close(run_model(model, [query], plugin), run_model(model, [query]))


def test_queries_cover_registry(plugin):
    tested_queries = {query.split("(")[0] for _, query in QUERIES}
    assert load_registry().queries.keys() - tested_queries == {"classical"}
    with pytest.raises(bayesspec.NoAnswer, match="gamma-Rayleigh family has none"):
        run_model(SCALAR_MODEL, ["classical(r)"], plugin)


@pytest.mark.parametrize("prior", PRIORS)
def test_prior_with_levels_and_groups_is_exact(plugin, prior):
    model = f"by year\nprior r[site] ~ {prior}\nlikelihood speed ~ LIKELIHOOD(r[site])"
    actual = run_model(model, ["interval(r)", "evidence()"], plugin)
    assert {result.method for result in actual.values()} == {"exact"}
    assert_reports_close(actual, run_model(model, ["interval(r)", "evidence()"]))


def test_nonconjugate_prior_uses_quadrature(plugin):
    model = "prior r ~ LogNormal(0, sd=1)\nlikelihood speed ~ LIKELIHOOD(r)"
    actual = run_model(model, ["interval(r)", "evidence()"], plugin)
    assert {result.method for result in actual.values()} == {"quadrature"}
    assert_reports_close(actual, run_model(model, ["interval(r)", "evidence()"]))


def test_improper_prior_gives_gamma_posterior(plugin):
    (result,) = run_model("prior r ~ LogFlat()\nlikelihood speed ~ LIKELIHOOD(r)", ["r"], plugin).values()
    assert result.rows[0]["parameters"] == pytest.approx({"shape": 12, "rate": np.square(COLUMNS["speed"]).sum()})


def test_hierarchical_prior_matches_built_in_family(plugin):
    model = "prior b ~ Gamma(2, rate=1)\n" + INDEXED_MODEL.replace("rate=2", "rate=b")
    queries = ["mean(r)", "sd(b)", "evidence()", 'P(predictive(speed, site="new") > 2)']
    actual = run_model(model, queries, plugin)
    assert actual["mean(r)"].method == "quadrature"
    assert_reports_close(actual, run_model(model, queries))


def test_database_aggregates_without_fetching_rows(plugin, tmp_path, monkeypatch):
    with closing(sqlite3.connect(tmp_path / "wind.db")) as database, database:
        database.execute("CREATE TABLE wind (year TEXT, site TEXT, speed REAL)")
        database.executemany("INSERT INTO wind VALUES (?, ?, ?)", zip(*COLUMNS.values(), strict=True))
    monkeypatch.setattr(SqlSource, "batches", lambda *_: pytest.fail("rows were fetched"))
    data = ['data wind = sql("db", "SELECT * FROM wind")']
    url = f"sqlite:///{tmp_path}/wind.db"
    actual = run_model(INDEXED_MODEL, ["r", "evidence()"], plugin, data, databases={"db": url})
    assert_reports_close(actual, run_model(INDEXED_MODEL, ["r", "evidence()"]))


def test_saved_prior_update_equals_single_update(plugin, tmp_path):
    first, second = (
        format_inline_data({name: column[start::2] for name, column in COLUMNS.items()}) for start in (0, 1)
    )
    run_model(INDEXED_MODEL, ["r"], plugin, first, output=tmp_path / "saved.yaml")
    model = f'prior "{(tmp_path / "saved.yaml").as_posix()}"\nlikelihood speed ~ LIKELIHOOD(r[site])'
    assert_reports_close(run_model(model, ["r"], plugin, second), run_model(INDEXED_MODEL, ["r"]))
