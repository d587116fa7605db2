import csv
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pandas
import pytest
from report.sinks.samples import make_report, make_result, run_many_levels

from bayesspec.errors import SpecError
from bayesspec.report.sinks import Destination, Sink, resolve_destination, write_report


def write_file(report, path, sinks):
    write_report(report, [resolve_destination(None, str(path), sinks)])
    return path


def read_sql(path, query):
    with closing(sqlite3.connect(path)) as connection:
        return pandas.read_sql(query, connection)


READERS = {
    "csv": lambda path: pandas.read_csv(path, engine="pyarrow"),
    "parquet": pandas.read_parquet,
    "db": lambda path: read_sql(path, "SELECT * FROM results").drop(columns="run"),
}


@pytest.mark.parametrize("ending", READERS)
def test_long_table_numbers_round_trip_exactly(report, sinks, tmp_path, ending):
    frame = READERS[ending](write_file(report, tmp_path / f"out.{ending}", sinks))
    assert frame.columns[0] == "query"
    for name, table in report.items():
        rows = frame[frame["query"] == name]
        for column in (column for column, cells in table.columns.items() if cells.dtype.kind == "f"):
            np.testing.assert_array_equal(rows[column].to_numpy(float), table[column])
    assert json.loads(frame[frame["variant"] == "B"]["parameters"].iloc[0]) == {"alpha": 61, "beta": 947}
    assert frame["passed"].dropna().tolist() == [False]


@pytest.mark.parametrize("ending", READERS)
def test_long_table_many_rows_keep_order(sinks, tmp_path, ending):
    report = run_many_levels(2500)
    frame = READERS[ending](write_file(report, tmp_path / f"out.{ending}", sinks))
    (table,) = report.values()
    assert frame["level"].tolist() == [f"s{i}" for i in range(2500)]
    np.testing.assert_array_equal(frame["upper"], table["upper"])


@pytest.mark.parametrize("ending", READERS)
def test_long_table_colliding_keys_are_prefixed(sinks, tmp_path, ending):
    keys = {name: [name + "!"] for name in ("query", "Value", "run", "a", "A", 'x" y; --')}
    frame = READERS[ending](
        write_file(make_report(make_result("m", "m", "mean", keys, value=2)), tmp_path / f"o.{ending}", sinks)
    )
    assert list(frame) == ["query", "group_query", "group_Value", "group_run", "a", "group_A", 'x" y; --', "value"]
    assert frame.iloc[0].tolist() == ["m", *(name + "!" for name in keys), 2]


def test_csv_spreadsheet_formulas_are_escaped(sinks, tmp_path):
    plain = ["-5", "-0.5", "a,b", 'say "hi"', "two\nlines", "x;=1", "東京"]
    formulas = ["=1+1", "+5", "-2+3", "@SUM(A1)", " =1", "\tx", "-5\n=1"]
    table = make_result("=q", "m", "mean", {"=k": plain + formulas}, value=[-1] * 14)
    with write_file(make_report(table), tmp_path / "out.csv", sinks).open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["query", "'=k", "value"]
    assert rows == [["'=q", label, "-1.0"] for label in plain + [f"'{text}" for text in formulas]]


def test_sqlite_concurrent_runs_are_all_stored(report, sinks, tmp_path):
    path = tmp_path / "runs.db"
    other_report = make_report(make_result("m", "mean(x)", "mean", {"shop": "a"}, value=2))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda run_report: write_file(run_report, path, sinks), [report, other_report] * 2))
    runs = read_sql(path, "SELECT * FROM runs")
    assert runs["run"].tolist() == [1, 2, 3, 4]
    assert set(runs["spec_hash"]) == {report.provenance.spec_hash, other_report.provenance.spec_hash}
    assert pandas.to_datetime(runs["time"]).dt.tz is not None
    assert len(read_sql(path, "SELECT * FROM results")) == 2 * (sum(map(len, report.values())) + 1)


def test_sqlite_later_sink_failure_rolls_back(report, sinks, tmp_path):
    existing_path = write_file(report, tmp_path / "old.db", sinks)
    new_path = tmp_path / "new.db"
    broken = Destination(Sink("broken", (), str, store=lambda content, path: 1 / 0), tmp_path / "x")
    with pytest.raises(SpecError, match="broken"):
        write_report(
            report, [Destination(sinks["sqlite"], existing_path), Destination(sinks["sqlite"], new_path), broken]
        )
    assert len(read_sql(existing_path, "SELECT * FROM runs")) == 1
    assert list(tmp_path.iterdir()) == [existing_path]


def test_sqlite_unrelated_or_newer_file_is_refused_and_unchanged(report, sinks, tmp_path):
    text_path = tmp_path / "notes.db"
    newer_schema_path = write_file(report, tmp_path / "later.db", sinks)
    text_path.write_text("not a database " * 20)
    with closing(sqlite3.connect(newer_schema_path)) as connection, connection:
        connection.execute("UPDATE bayesspec_schema SET version = 2")
    for path, cause in ((text_path, "not recognized as an earlier sqlite"), (newer_schema_path, "schema version 2")):
        before = path.read_bytes()
        with pytest.raises(SpecError, match=cause):
            write_file(report, path, sinks)
        assert path.read_bytes() == before
