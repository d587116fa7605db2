"""A saved prior recognises counted rows in any container, and accepts independent batches. All data are made up."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import bayesspec
from bayesspec import SpecError
from bayesspec.report.saved_prior import hashing, matching, recounts, row_store

BERNOULLI = ("prior p ~ Beta(1, 1)", "likelihood y ~ Bernoulli(p)\nquery m = mean(p)")
BY_VARIANT = ("prior p[variant] ~ Beta(1, 1)", "likelihood y ~ Bernoulli(p[variant])\nquery m = mean(p)")
NORMAL = ("prior p ~ Normal(0, sd=100)", "likelihood y ~ Normal(p, sd=1)\nquery m = mean(p)")
CONTAINERS = ["csv", "semicolon", "gz", "xlsx", "parquet", "json", "frame", "sql"]
TWENTY_ROWS = [0, 1, 0, 0, 1, 0, 0, 0, 1, 1, 0, 0, 1, 0, 0, 0, 1, 0, 1, 0]
TEN_ROWS = [0, 0, 1, 0, 1, 0, 0, 0, 1, 0]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_prior(model, data, data_statement="", **options):
    Path("saved.yaml").unlink(missing_ok=True)
    bayesspec.run("\n".join([data_statement, *model]), data, output="saved.yaml", **options)


def continue_prior(model, data, data_statement="", **options):
    return bayesspec.run("\n".join([data_statement, 'prior "saved.yaml"', model[1]]), data, **options)


def is_refused(model, data, **options):
    try:
        continue_prior(model, data, **options)
    except SpecError as error:
        if "already counted" not in str(error):
            raise
        return True
    return False


def generate_visits(rng, row_count, rate=0.3, first_id=1000):
    ids = first_id + np.arange(row_count)
    times = pd.Timestamp("2026-01-01") + pd.to_timedelta(ids * 4, unit="h")
    variants = rng.choice(["A", "B"], row_count)
    return pd.DataFrame({"id": ids, "time": times, "variant": variants, "y": rng.binomial(1, rate, row_count)})


def write_container(frame, container, stem):
    """Return the keyword arguments that read `frame` from `container`."""
    path = f"{stem}.{container}"
    match container:
        case "frame":
            return {"data": frame}
        case "sql":
            with closing(sqlite3.connect(path)) as connection:
                frame.to_sql("visits", connection, index=False)
            statement = 'data visits = sql("db", "SELECT * FROM visits")'
            return {"data": None, "data_statement": statement, "databases": {"db": f"sqlite:///{path}"}}
        case "semicolon":
            respelled = frame.astype({"y": float, "id": float}).rename(columns=str.upper).iloc[:, ::-1]
            respelled.to_csv(path, index=False, sep=";", decimal=",", lineterminator="\r\n")
        case "xlsx":
            frame.to_excel(path, index=False)
        case "parquet":
            frame.to_parquet(path, index=False)
        case "json":
            frame.to_json(path, orient="records", date_format="iso")
        case _:
            frame.to_csv(path, index=False)
    return {"data": path}


@pytest.mark.parametrize("second_container", CONTAINERS)
@pytest.mark.parametrize("first_container", CONTAINERS)
def test_counted_rows_in_any_container_are_refused(first_container, second_container):
    rng = np.random.default_rng([CONTAINERS.index(first_container), CONTAINERS.index(second_container)])
    visits = generate_visits(rng, 200, rate=rng.uniform(0.2, 0.5))
    counted = visits[50:150]
    save_prior(BY_VARIANT, **write_container(counted, first_container, "first"))
    repeats = [counted, counted.sort_values("y"), visits[50:], visits[::-1], visits.sample(frac=1, random_state=rng)]
    for index, frame in enumerate([*repeats, visits[80:180]]):
        assert is_refused(BY_VARIANT, **write_container(frame, second_container, f"repeat{index}")), index
    assert not is_refused(BY_VARIANT, **write_container(visits[150:], second_container, "new"))


@pytest.mark.parametrize(
    ("values", "location"),
    [(TWENTY_ROWS + TEN_ROWS, "1 to 20"), (TEN_ROWS + TWENTY_ROWS, "11 to 30"), ([1, *TWENTY_ROWS, 1], "2 to 21")],
)
def test_binary_column_after_growth_is_refused(values, location):
    save_prior(BERNOULLI, {"y": TWENTY_ROWS})
    with pytest.raises(SpecError, match=rf"(?s)counted 20 rows from .*rows {location} of.*where=.*--recount"):
        continue_prior(BERNOULLI, {"y": values})


def test_where_on_grown_file_selects_new_rows():
    visits = pd.DataFrame({"id": range(30), "y": TWENTY_ROWS + TEN_ROWS})
    visits.to_csv("visits.csv", index=False)
    save_prior(BERNOULLI, None, 'data visits = read("visits.csv", where=id < 20)')
    assert is_refused(BERNOULLI, "visits.csv")
    actual = continue_prior(BERNOULLI, None, 'data visits = read("visits.csv", where=id >= 20)')
    assert actual["m"].value == pytest.approx(11 / 32)


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame.assign(country="DE"),
        lambda frame: frame.drop(columns="time"),
        lambda frame: frame.assign(time=frame.time.dt.strftime("%d.%m.%Y")),
    ],
    ids=["added", "dropped", "respelled"],
)
def test_grown_table_with_changed_column_is_refused(change):
    visits = generate_visits(np.random.default_rng(1), 90)
    save_prior(BY_VARIANT, visits[:60])
    assert is_refused(BY_VARIANT, change(visits))


@pytest.mark.parametrize("values", [[1.372, 5.918, 3.004, 4.441], np.random.default_rng(2).normal(size=500)])
def test_measurements_after_sorting_or_growth_are_refused(values):
    save_prior(NORMAL, {"y": values})
    assert is_refused(NORMAL, {"y": np.sort(values)})
    assert is_refused(NORMAL, {"y": [*values, 2.5]})


def test_daily_table_after_one_more_day_is_refused():
    days = pd.DataFrame({"day": ["2026-01-01", "2026-01-02"], "y": [12, 15]})
    save_prior(NORMAL, days[:1])
    assert is_refused(NORMAL, days)


@pytest.mark.parametrize("columns", [["day", "variant", "y"], ["id", "variant", "y"]])
def test_sliding_export_with_rare_conversions_is_refused(columns):
    visits = generate_visits(np.random.default_rng(3), 37_000, rate=0.02)
    visits = visits.assign(day=visits.index // 1000)[columns]
    save_prior(BY_VARIANT, visits[:30_000])
    assert is_refused(BY_VARIANT, visits[7000:])
    assert not is_refused(BY_VARIANT, visits[30_000:])


def test_same_totals_on_another_day_are_accepted():
    save_prior(BERNOULLI, {"day": ["mon"] * 3, "y": [1, 0, 0]})
    assert not is_refused(BERNOULLI, {"day": ["tue"] * 3, "y": [1, 0, 0]})
    save_prior(BERNOULLI, {"y": TWENTY_ROWS * 10})
    assert not is_refused(BERNOULLI, {"y": TWENTY_ROWS[::-1] * 10})


@pytest.mark.parametrize("container", ["csv", "parquet"])
def test_file_of_filtered_glob_alone_is_refused(container):
    for name, values in {"a": [1, 9, 0], "b": [9], "c": [9, 0, 0, 1]}.items():
        write_container(pd.DataFrame({"y": values}), container, name)
    save_prior(BERNOULLI, None, f'data visits = read("*.{container}", where=y < 9)')
    with pytest.raises(SpecError, match=f"3 rows from c.{container}"):
        continue_prior(BERNOULLI, {"y": [0, 0, 1]})
    assert is_refused(BERNOULLI, {"y": [1, 0, 0, 0, 1]})


def test_run_across_chunks_is_refused(monkeypatch):
    for module in (hashing, matching):
        monkeypatch.setattr(module, "CHUNK_ROWS", 70)
    values = np.random.default_rng(4).integers(0, 2, 1000)
    save_prior(BERNOULLI, {"y": values[333:777]})
    with pytest.raises(SpecError, match="rows 334 to 777"):
        continue_prior(BERNOULLI, {"y": values})


def test_unreadable_unused_column_is_ignored():
    data = {"y": [1, 0], "matrix": np.eye(2), "short": [1], "nested": [{"a": 1}, {"a": 2}], "text": ["a\0b", "\udc80"]}
    save_prior(BERNOULLI, data)
    assert is_refused(BERNOULLI, data)


def test_computed_level_is_fingerprinted_by_its_columns():
    model = (
        "prior p[size] ~ Beta(1, 1)",
        'define size = where(id > 1010, "l", "s")\nlikelihood y ~ Bernoulli(p[size])',
    )
    visits = generate_visits(np.random.default_rng(5), 60)
    save_prior(model, visits[:40])
    assert is_refused(model, visits)
    assert not is_refused(model, visits[40:])


def test_saved_entry_is_bounded_and_has_no_cells(monkeypatch):
    monkeypatch.setattr(recounts, "MAX_SAMPLED_BATCHES", 1)
    rng = np.random.default_rng(6)
    first = generate_visits(rng, 20_000).assign(email="someone@example.com")
    save_prior(BERNOULLI, first)
    assert Path("saved.yaml").stat().st_size < 3500
    assert "someone" not in Path("saved.yaml").read_text()
    continue_prior(BERNOULLI, {"y": [1]}, output="saved.yaml")
    assert len(str(yaml.safe_load(Path("saved.yaml").read_text())["counted"][0])) < 400
    assert is_refused(BERNOULLI, first[::-1])


def test_run_without_saved_prior_hashes_no_rows(monkeypatch):
    monkeypatch.setattr(row_store, "DiskArray", None)
    assert bayesspec.run("\n".join(BERNOULLI), {"y": [1]})["m"].value == pytest.approx(2 / 3)


def generate_dated_rows(seed):
    """Return six days of ten rows, in which no column identifies a row."""
    rng = np.random.default_rng(seed)
    days = np.repeat([f"2026-03-0{day}" for day in range(1, 7)], 10)
    return pd.DataFrame({"day": days, "variant": rng.choice(["A", "B"], 60), "y": rng.binomial(1, 0.35, 60)})


@pytest.mark.parametrize("seed", range(5))
def test_recurring_dates_in_any_order_are_refused(seed):
    rows = generate_dated_rows(seed)
    save_prior(BY_VARIANT, rows[:20])
    assert is_refused(BY_VARIANT, rows[::-1])
    assert is_refused(BY_VARIANT, rows[10:].sample(frac=1, random_state=seed))
    assert not is_refused(BY_VARIANT, rows[20:])
    assert not is_refused(BY_VARIANT, generate_dated_rows(seed + 100))


def test_hashes_of_format_2_are_stable():
    save_prior(BERNOULLI, {"day": ["2026-01-31", "Z\u00fcrich", ""], "size": [0.1, -2, np.nan], "y": [1, 0, 0]})
    actual = yaml.safe_load(Path("saved.yaml").read_text())["counted"][0]["fingerprints"][1]["hashes"]
    assert actual[:32] == "kxikaM8NsAxTMJ+B61g07g2a+b26GarM"


def generate_independent_batch(rng, layout, rate):
    """Return a batch whose observed values are independent of every other batch's."""
    row_count = int(np.exp(rng.uniform(np.log(12), np.log(2000))))
    frame = pd.DataFrame({"variant": rng.choice(["A", "B"], row_count), "y": rng.binomial(1, rate, row_count)})
    unit_rates = np.random.default_rng(0).uniform(size=200)
    match layout:
        case "binary":
            return frame[["y"]]
        case "row_numbers":
            return frame.reset_index()
        case "sorted":
            return frame.sort_values(["variant", "y"], ignore_index=True).reset_index()
        case "panel":
            return pd.DataFrame({"unit": range(500, 700), "y": rng.binomial(1, unit_rates)})
        case "store_counts":
            return pd.DataFrame({"store": range(500, 700), "y": rng.poisson(1000**unit_rates * rate)})
        case "measurements":
            return pd.DataFrame({"y": rng.normal(0, 10 * rate, row_count).round(2)})
    return frame


LAYOUTS = ["binary", "variants", "row_numbers", "sorted", "panel", "store_counts", "measurements"]


def count_false_refusals(layout, trial_count):
    """Return how many of `trial_count` independent batches are refused, apart from identical ones."""
    rng = np.random.default_rng(LAYOUTS.index(layout))
    model = BY_VARIANT if layout in ("variants", "row_numbers", "sorted") else NORMAL
    refusal_count = 0
    for trial in range(trial_count):
        if trial % 5 == 0:
            rate = rng.choice([0.02, 0.1, 0.5])
            counted = generate_independent_batch(rng, layout, rate)
            save_prior(model, counted)
        batch = generate_independent_batch(rng, layout, rate)
        refusal_count += not batch.equals(counted) and is_refused(model, batch)
    return refusal_count


@pytest.mark.parametrize("layout", LAYOUTS)
def test_independent_batches_are_rarely_refused(layout):
    # At the bound of 1 in 1,000, more than one refusal in 150 trials has a probability of 1%.
    assert count_false_refusals(layout, 150) <= 1
