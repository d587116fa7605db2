"""Comparisons of a column with a date."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import bayesspec
from bayesspec.cli import run_command

MODEL = "prior p ~ Beta(1, 1)\nlikelihood y ~ Bernoulli(p)\nquery m = mean(p)\n"


def make_visits(row_count):
    rng = np.random.default_rng(row_count)
    timestamps = pd.Timestamp("2025-12-01") + pd.to_timedelta(rng.integers(0, 90 * 24, row_count), "h")
    return pd.DataFrame({"day": timestamps, "y": rng.integers(0, 2, row_count)})


def compute_posterior(selected_rows):
    return stats.beta(1 + selected_rows.y.sum(), 1 + len(selected_rows) - selected_rows.y.sum())


@pytest.mark.parametrize(
    ("name", "row_count"), [("a.csv", 300), ("a.csv", 40_000), ("a.parquet", 300), ("a.xlsx", 300)]
)
def test_date_range_includes_whole_last_day(tmp_path, name, row_count):
    table, path = make_visits(row_count), tmp_path / name
    {".csv": table.to_csv, ".parquet": table.to_parquet, ".xlsx": table.to_excel}[path.suffix](path, index=False)
    spec = tmp_path / "spec.bayes"
    spec.write_text(f'data t = read("{name}", where="2026-01-01" <= day <= "2026-01-31")\n{MODEL}')
    expected = compute_posterior(table[table.day.dt.month == 1]).mean()
    assert bayesspec.run(spec)["m"].value == pytest.approx(expected, rel=1e-12)


def test_date_comparison_splits_rows_and_applies_to_predictive():
    table = make_visits(200)
    table.loc[0, "day"] = None
    spec = """
        define launch = "2026-01-15"
        define period = where(day >= launch, "after", "before")
        prior early ~ Beta(1, 1)
        prior late ~ Beta(1, 1)
        prior rate[period] ~ Beta(1, 1)
        define z = y
        likelihood y ~ Bernoulli(early) if day < launch
        likelihood y ~ Bernoulli(late) if day >= launch
        likelihood z ~ Bernoulli(rate[period])
        query then = mean(predictive(y, day="2026-03-01"))
        query before = mean(rate["before"])
    """
    report, launch = bayesspec.run(spec, data=table), datetime.datetime(2026, 1, 15)
    assert report["then"].value == pytest.approx(compute_posterior(table[table.day >= launch]).mean(), rel=1e-12)
    assert report["before"].value == pytest.approx(compute_posterior(table[table.day < launch]).mean(), rel=1e-12)
    assert "missing_rows" in [warning.code for warning in report.warnings]


def test_invalid_date_raises_error_unless_row_is_excluded(tmp_path):
    (tmp_path / "a.csv").write_text("day,y\n2026-01-05,1\n03/04/2026,0\n")
    spec = tmp_path / "spec.bayes"
    spec.write_text(f'data t = read("a.csv", where=day >= "2026-01-01")\n{MODEL}')
    with pytest.raises(bayesspec.SpecError, match=r"`day` holds '03/04/2026' in line 3 of a\.csv, which is no date"):
        bayesspec.run(spec)
    spec.write_text(f'data t = read("a.csv", where=day >= "2026-01-01" and y == 1)\n{MODEL}')
    assert bayesspec.run(spec)["m"].value == pytest.approx(2 / 3)


@pytest.mark.parametrize("condition", ['day > "b"', 'day > "2026-01-01 12:00"', 'day + 1 > "2026-01-01"', '2 < "a"'])
def test_ordering_comparison_with_non_date_raises_error(condition):
    with pytest.raises(bayesspec.SpecError, match="only a column and a date have an order"):
        bayesspec.run(MODEL.replace("(p)\nq", f"(p) if {condition}\nq"), data={"day": ["2026-01-05"], "y": [1]})


def test_predictive_with_non_date_text_raises_error():
    spec = 'prior p ~ Beta(1, 1)\nlikelihood y ~ Bernoulli(where(day > "2026-01-01", p, 0.5))\n'
    with pytest.raises(bayesspec.SpecError, match="date"):
        bayesspec.run(spec + 'query predictive(y, day="soon")', data={"day": ["2026-01-05"], "y": [1]})


def test_prior_depending_on_date_is_saved_and_reloaded(tmp_path):
    prior, likelihood = (
        'prior p[day] ~ Beta(where(day < "2026-01-15", 1, 5), 1)\n',
        "likelihood y ~ Bernoulli(p[day])\n",
    )
    (tmp_path / "first.bayes").write_text(f'{prior}{likelihood}data day = ["2026-01-05"]\ndata y = [1]\n')
    assert run_command(["run", str(tmp_path / "first.bayes"), "--sink", f"prior={tmp_path / 'saved.yaml'}"]) == 0
    (tmp_path / "next.bayes").write_text(f'prior "saved.yaml"\n{likelihood}query m = mean(p)')
    report = bayesspec.run(tmp_path / "next.bayes", data={"day": ["2026-01-05", "2026-02-01"], "y": [0, 0]})
    assert [row["value"] for row in report["m"].rows] == pytest.approx([2 / 4, 5 / 7])
    with pytest.raises(bayesspec.SpecError, match="'Monday' in row 1"):
        bayesspec.run(prior + likelihood, data={"day": ["Monday"], "y": [0]})


@pytest.mark.parametrize(
    ("name", "row_count"), [("a.csv", 900), ("a.csv", 40_000), ("a.parquet", 900), ("a.xlsx", 900)]
)
def test_date_equality_matches_whole_day(tmp_path, name, row_count):
    table, path = make_visits(row_count), tmp_path / name
    {".csv": table.to_csv, ".parquet": table.to_parquet, ".xlsx": table.to_excel}[path.suffix](path, index=False)
    is_on_date = table.day.dt.date == datetime.date(2026, 1, 5)
    for operator, selected_rows in [("==", table[is_on_date]), ("!=", table[~is_on_date])]:
        report = bayesspec.run(f'data t = read("a", where=day {operator} "2026-01-05")\n{MODEL}', data=path)
        assert (report.rows[0].used, report["m"].value) == (
            len(selected_rows),
            pytest.approx(compute_posterior(selected_rows).mean()),
        )
        assert not report.warnings


def test_date_equality_allows_non_date_labels(tmp_path):
    prior, likelihood = (
        'prior p[day] ~ Beta(where(day == "2026-01-05", 5, 1), 1)\n',
        "likelihood y ~ Bernoulli(p[day])\n",
    )
    bayesspec.run(prior + likelihood, data={"day": ["pilot"], "y": [1]}, output=tmp_path / "saved.yaml")
    (tmp_path / "next.bayes").write_text(f'prior "saved.yaml"\n{likelihood}query m = mean(p)')
    report = bayesspec.run(tmp_path / "next.bayes", data={"day": ["2026/01/05", "2026-01-05 bis"], "y": [0, 0]})
    actual = {row["group"]["day"]: row["value"] for row in report["m"].rows}
    assert actual == pytest.approx({"pilot": 2 / 3, "2026/01/05": 5 / 7, "2026-01-05 bis": 1 / 3})


def test_unquoted_date_error_suggests_quotes():
    with pytest.raises(bayesspec.SpecError) as raised:
        bayesspec.run(MODEL.replace("(p)\nq", "(p) if day > 2026-1-1\nq"), data={"day": ["2026-01-05"], "y": [1]})
    assert 'day >= "2026-01-05"' in raised.value.fix


@pytest.mark.parametrize("row_count", [300, 40_000])
def test_na_date_is_missing(tmp_path, row_count):
    table = make_visits(row_count)
    table.loc[::7, "day"] = None
    table.to_csv(tmp_path / "a.csv", na_rep="NA", index=False)
    spec = """
        define late = day >= "2026-01-15"
        define z = y
        prior p[late] ~ Beta(1, 1)
        prior rate ~ Gamma(1, rate=1)
        likelihood y ~ Bernoulli(p[late])
        likelihood z ~ Poisson(rate * (1 + late))
        query m = mean(p[0])
        query r = mean(rate * share)
        define share = mean(late)
    """
    report, complete_rows = bayesspec.run(spec, data=tmp_path / "a.csv"), table.dropna()
    late = complete_rows.day >= "2026-01-15"
    assert report["m"].value == pytest.approx(compute_posterior(complete_rows[~late]).mean(), rel=1e-12)
    assert report["r"].value == pytest.approx(
        (1 + complete_rows.y.sum()) / (1 + (1 + late).sum()) * late.mean(), rel=1e-12
    )
    assert report.rows[0].used == len(complete_rows)


@pytest.mark.parametrize(
    "zone", ["Europe/Berlin", "America/St_Johns", "UTC", datetime.timezone(datetime.timedelta(hours=-8))]
)
def test_zoned_timestamp_uses_local_date(tmp_path, zone):
    table = make_visits(900)
    table["day"] = table.day.dt.tz_localize(zone)
    table.loc[0, "day"] = None
    table.to_parquet(tmp_path / "a.parquet")
    spec = 'prior p[day] ~ Beta(1, 1)\nlikelihood y ~ Bernoulli(p[day])\ndata t = read("a", where=day == "2026-01-05")'
    expected = sorted({str(timestamp) for timestamp in table.day[table.day.dt.date == datetime.date(2026, 1, 5)]})
    for data in [table, pl.from_pandas(table), tmp_path / "a.parquet"]:
        (result,) = bayesspec.run(spec, data=data).values()
        assert [row["group"]["day"] for row in result.rows] == expected


@pytest.mark.parametrize(("cell", "label", "hint"), [("05/01/2026", "2026-01-05", "year first"), (True, "true", '"1"')])
def test_label_in_other_format_gives_warning(cell, label, hint):
    report = bayesspec.run(MODEL.replace("(p)\nq", f'(p) if a == "{label}"\nq'), data={"a": [cell], "y": [1]})
    assert [(warning.code, hint in warning.message) for warning in report.warnings] == [("unmatched_label", True)]
