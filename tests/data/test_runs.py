"""End-to-end runs on tables: groups, missing values, replaced data, and the number of scans."""

import gzip
import io
import sys
from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import bayesspec
from bayesspec.data import ArraySource, files
from bayesspec.data.duckdb_source import DuckDbSource

SHOPS = {
    "shop": ["a", "a", "b", "b", "c", None, "c"],
    "region": ["n", "n", "n", "n", "s", "s", "s"],
    "y": [1, 0, 1, None, 0, 1, 0],
    "x": [1.5, 2.5, 3.0, 4.0, 5.0, 6.0, 5.0],
}
RATES_SPEC = "prior p[shop] ~ Beta(1, 1); likelihood y ~ Bernoulli(p); query q = mean(p)"
EXPECTED_RATES = {("a",): 2 / 4, ("b",): 2 / 3, ("c",): 1 / 4}


def run_statements(statements, data=None):
    return bayesspec.run(statements.replace("; ", "\n"), data)


def get_values_by_group(report):
    return {tuple(row["group"].values()): row["value"] for row in report.to_dict()["results"]["q"]["rows"]}


@pytest.fixture(params=["python", "duckdb"])
def data_directory(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.param == "duckdb":
        monkeypatch.setattr(files, "SMALL_FILE_THRESHOLD_BYTES", 0)
    table = pd.DataFrame(SHOPS)
    table.to_csv("shops.csv", index=False)
    table[:3].to_csv("part1.csv.gz", index=False)
    table[3:].to_csv("part2.csv.gz", index=False)
    table.to_parquet("shops.parquet")
    table.to_json("shops.jsonl", orient="records", lines=True)
    return tmp_path


@pytest.mark.parametrize("path", ["shops.csv", "part*.csv.gz", "shops.parquet", "shops.jsonl", "-"])
def test_rows_with_missing_values_are_counted_and_dropped(data_directory, monkeypatch, path):
    piped = io.BytesIO(gzip.compress((data_directory / "shops.csv").read_bytes()))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped))
    report = run_statements(RATES_SPEC, path)
    assert get_values_by_group(report) == pytest.approx(EXPECTED_RATES)
    assert [(count.read, count.used) for count in report.rows] == [(7, 5)]
    assert [warning.code for warning in report.warnings] == ["missing_rows"]


@pytest.mark.parametrize(
    "model", ["by region, shop; prior p ~ Beta(1, 1)", "prior p[region, shop] ~ Beta(1, 1)"], ids=["by", "index"]
)
def test_two_keys_with_filter_give_expected_groups(data_directory, model):
    report = run_statements(
        f'data read("shops.csv", where=x > 2); {model}; likelihood y ~ Bernoulli(p); query q = mean(p)'
    )
    assert get_values_by_group(report) == pytest.approx({("n", "a"): 1 / 3, ("n", "b"): 2 / 3, ("s", "c"): 1 / 4})


def test_missing_key_in_one_factor_does_not_affect_another(data_directory):
    model = "prior m[region] ~ Flat(); likelihood x ~ Normal(m, sd=1); query q = mean(m)"
    report = run_statements(f"{RATES_SPEC.replace('query q', 'query other')}; {model}", "shops.csv")
    assert get_values_by_group(report) == pytest.approx({("n",): 11 / 4, ("s",): 16 / 3})


def test_na_is_valid_label_and_missing_number(data_directory):
    (data_directory / "na.csv").write_text("shop,y\na,NA\nNA,1\n,1\n" + "a,1\n" * 30)
    assert get_values_by_group(run_statements(RATES_SPEC, "na.csv")) == pytest.approx({("a",): 31 / 32, ("NA",): 2 / 3})


def test_failed_group_gives_none_and_warning(data_directory):
    model = "by shop; prior m ~ Flat(); prior s ~ LogFlat(); likelihood x ~ Normal(m, sd=s); query q = median(m)"
    report = run_statements(model, "shops.csv")
    assert get_values_by_group(report) == pytest.approx({("a",): 2.0, ("b",): 3.5, ("c",): None})
    assert "group_failed" in [warning.code for warning in report.warnings]


def test_summary_in_second_table_combines_with_rows(data_directory):
    (data_directory / "earlier.csv").write_text("shop,n,average\na,8,1\nb,2,0.5\nc,3,10\n")
    report = run_statements(
        'data now = read("shops.csv"); data earlier = read("earlier.csv"); data z = summary(n=n, mean=average); '
        "prior m[shop] ~ Flat(); likelihood x ~ Normal(m, sd=1); likelihood z ~ Normal(m, sd=1); query q = mean(m)"
    )
    assert get_values_by_group(report) == pytest.approx({("a",): 12 / 10, ("b",): 8 / 4, ("c",): 40 / 5})


def test_count_summary_with_product_of_variables_matches_rows():
    model = "prior a ~ Beta(3, 2); prior b ~ Gamma(2, rate=1); likelihood y ~ Poisson(a * b); query q = mean(a)"
    rows, summary = (
        get_values_by_group(run_statements(f"data y = {y}; {model}"))
        for y in ("[0, 3, 1, 4, 2, 2]", "summary(n=6, sum=12)")
    )
    assert summary == pytest.approx(rows, rel=1e-6)


@pytest.mark.parametrize(
    "make_table",
    [
        dict,
        pa.table,
        pl.DataFrame,
        pl.LazyFrame,
        pd.DataFrame,
        lambda columns: pd.DataFrame(columns).set_index("shop"),
        lambda columns: pd.DataFrame(columns).to_records(),
        lambda columns: pd.DataFrame(columns).to_dict("records"),
    ],
)
def test_table_of_any_library_gives_same_posterior(make_table):
    assert get_values_by_group(run_statements(RATES_SPEC, make_table(SHOPS))) == pytest.approx(EXPECTED_RATES)


def test_data_argument_replaces_inline_lists():
    spec = f'data shop = ["old", "older"]; data y = [1, 1]; {RATES_SPEC}'
    assert get_values_by_group(run_statements(spec, SHOPS)) == pytest.approx(EXPECTED_RATES)
    for missing_column, columns in (("y", {"shop": ["a"]}), ("shop", {"other": [1]})):
        with pytest.raises(bayesspec.SpecError, match=f"has no column `{missing_column}`"):
            run_statements(spec, columns)


@pytest.mark.parametrize("extension", ["csv", "parquet"])
@pytest.mark.parametrize("model", [RATES_SPEC, "by shop; " + RATES_SPEC.replace("[shop]", "")], ids=["index", "by"])
def test_many_groups_need_one_scan_and_no_per_group_calls(tmp_path, monkeypatch, extension, model):
    group_count, path = 30_000, tmp_path / f"many.{extension}"
    rows = np.arange(3 * group_count)
    table = pl.DataFrame({"shop": [f"shop{i % group_count}" for i in rows], "y": np.where(rows % 99, rows % 2, np.nan)})
    table = table.fill_nan(None)
    table.write_parquet(path) if extension == "parquet" else table.write_csv(path, null_value="NA")
    queries, calls, fetch = [], [], DuckDbSource.fetch_columns
    monkeypatch.setattr(
        DuckDbSource, "fetch_columns", lambda self, sql, *a, **k: queries.append(sql) or fetch(self, sql, *a, **k)
    )
    run_statements(model, SHOPS | {"y": [1] * 7})
    sys.setprofile(lambda stack_frame, event, _: event == "call" and calls.append(stack_frame.f_code))
    try:
        report = run_statements(model, path)
    finally:
        sys.setprofile(None)
    assert len(get_values_by_group(report)) == group_count
    assert len([sql for sql in queries if "LIMIT" not in sql]) == 1
    assert max(Counter(calls).values()) < group_count


def test_numeric_column_equality_does_not_group_by_value(monkeypatch):
    group_counts, aggregate = [], ArraySource.aggregate

    def record_group_count(*arguments):
        result = aggregate(*arguments)
        group_counts.append(result.group_count)
        return result

    monkeypatch.setattr(ArraySource, "aggregate", record_group_count)
    spec = "define same = a == b\nprior p ~ Beta(1, 1)\nlikelihood same ~ Bernoulli(p)\nquery m = mean(p)"
    report = bayesspec.run(spec, data={"a": [0.5, 1.5, 2.5], "b": ["0.50", "1", "2.5"]})
    assert (report["m"].value, max(group_counts)) == (pytest.approx(3 / 5), 1)


@pytest.mark.parametrize(
    ("data", "counts"),
    [("data v = 2", [0, 0, 1]), ("data u = [7, 12, 25, 29]\ndefine v = floor(u / 10)", [1, 1, 2])],
)
def test_numeric_observation_matches_category_label(data, counts):
    model = 'prior p ~ Dirichlet([1, 1, 1], labels=["0", "1", "2"])\nlikelihood v ~ Categorical(p)\nquery m = mean(p)'
    expected = (1 + np.array(counts)) / (3 + sum(counts))
    assert bayesspec.run(f"{data}\n{model}")["m"]["value"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("band", "alpha"), [('where(age < 40, "a", "b")', 'where(band == "b", 5, 1)'), ("floor(age / 40)", "1 + 4 * band")]
)
def test_prior_depending_on_computed_level_is_evaluated(tmp_path, band, alpha):
    definition, likelihood_and_query = (
        f"define band = {band}\n",
        "likelihood y ~ Bernoulli(p[band])\nquery m = mean(p)\n",
    )
    pd.DataFrame({"age": [20, 30, None], "y": [1, 1, 1]}).to_parquet(tmp_path / "young.parquet")
    spec = f"{definition}prior p[band] ~ Beta({alpha}, 1)\n{likelihood_and_query}"
    assert bayesspec.run(spec, tmp_path / "young.parquet", output=tmp_path / "saved.yaml")["m"].value == 3 / 4
    (tmp_path / "next.bayes").write_text(f'{definition}prior "saved.yaml"\n{likelihood_and_query}')
    report = bayesspec.run(tmp_path / "next.bayes", {"age": [25, 50, 60], "y": [0, 0, 1]})
    assert report["m"]["value"] == pytest.approx([3 / 5, 6 / 8])


def test_nested_computed_levels_are_resolved():
    spec = """
        define decade = floor(age / 10)
        define is_adult = decade > 1
        prior mu[is_adult] ~ Normal(10 * is_adult, sd=1)
        prior m[decade] ~ Normal(mu[is_adult] + decade, sd=1)
        likelihood z ~ Normal(m[decade], sd=1)
        query m = mean(prior(m))
    """
    report = bayesspec.run(spec, {"age": [11, 15, 22, 28, 31], "z": [1, 1, 12, 12, 13]})
    assert report["m"]["value"] == pytest.approx([1, 12, 13])


def test_one_line_spec_without_spaces_is_not_read_as_path():
    assert bayesspec.run("prior t~Gamma(2,rate=4)")["posterior(t)"].rows[0]["mean"] == pytest.approx(0.5)
