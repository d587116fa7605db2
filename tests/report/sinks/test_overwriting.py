"""Which existing files a sink replaces, and what concurrent or interrupted writes commit."""

import os
import sqlite3
import sys
from contextlib import closing, contextmanager

import duckdb
import pytest
from report.sinks.samples import make_report

import bayesspec
from bayesspec import runner
from bayesspec.errors import SpecError
from bayesspec.report.sinks import Destination, Sink, atomic_write, locking, resolve_destination, write_report

COIN = "data y = 14\nprior p ~ Beta(1, 1)\nlikelihood y ~ Binomial(20, p)\nquery bias = mean(p)\n"
ROLLING = "prior: saved.yaml\nlikelihood:\n  y: Bernoulli(p)\nqueries:\n  bias: mean(p)\n"
ENDINGS = [".txt", ".json", ".csv", ".parquet", ".db", ".md", ".html"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "saved.yaml").write_text("prior:\n  p: Beta(1, 1)\n")


@pytest.mark.parametrize("ending", ENDINGS)
def test_overwrite_earlier_output_succeeds(ending, report, grouped_report, sinks):
    for earlier in (report, grouped_report, bayesspec.run(COIN), bayesspec.run(COIN.replace("bias = ", ""))):
        write_report(earlier, [resolve_destination(None, f"out{ending}", sinks)], force=True)
        bayesspec.run(COIN.replace("14", "3"), output=f"out{ending}")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((f"a{ending}", "notes\n") for ending in ENDINGS),
        ("a.csv", "query,clicks\nshoes,3\n"),
        ("a.csv", "query,value\nshoes,0.5\n"),
        ("a.csv", "query,value\nbias,3\n"),
        ("a.csv", "query,value,comment\nbias,0.5,check this\n"),
        ("a.json", '{"format": 1, "title": "Mine", "results": {}}'),
        ("a.md", "# Results\n\n## Results\n\nMy notes.\n"),
        ("a.txt", "Model\n  mine\n"),
        ("a.html", '<!doctype html>\n<html lang="en">\n<head>\n</head>Made by bayesspec'),
        ("a.yaml", "format: 1\nprior:\n  p: Beta(3, 4)\ncomplete: true\n"),
    ],
)
def test_overwrite_unrelated_file_is_refused_before_fitting(name, content, tmp_path, monkeypatch):
    (tmp_path / name).write_text(content)
    monkeypatch.delattr(runner, "build_report")
    with pytest.raises(SpecError, match="--force"):
        bayesspec.run(COIN, output=name)
    assert (tmp_path / name).read_text() == content


def test_overwrite_unrelated_database_or_parquet_requires_force():
    with closing(sqlite3.connect("a.db")) as database:
        database.execute("CREATE TABLE orders (price)")
    duckdb.sql("COPY (SELECT 'shoes' AS query, 0.5::DOUBLE AS value) TO 'a.parquet'")
    for name in ("a.db", "a.parquet"):
        with pytest.raises(SpecError, match="--force"):
            bayesspec.run(COIN, output=name)
        bayesspec.run(COIN, output=name, force=True)


def test_force_on_input_file_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("y\n1\n")
    with pytest.raises(SpecError, match="which this run reads"):
        bayesspec.run(ROLLING, "a.csv", output="a.csv", force=True)


def test_overwrite_file_created_during_run_is_refused(sinks, tmp_path):
    destination = resolve_destination(None, "a.csv", sinks)
    (tmp_path / "a.csv").write_text("y\n1\n")
    with pytest.raises(SpecError, match="--force"):
        write_report(make_report(), [destination])


def test_plugin_without_recognizer_replaces_only_its_own_output(tmp_path):
    path = tmp_path / "a.verdict"
    destinations = [Destination(Sink("verdict", (), lambda report: report.title), path)]
    write_report(make_report(title="first"), destinations)
    write_report(make_report(title="first"), destinations)
    if sys.platform == "linux" and os.listxattr(path):
        write_report(make_report(title="second"), destinations)
    path.write_text("edited")
    with pytest.raises(SpecError, match="--force"):
        write_report(make_report(title="first"), destinations)


@pytest.mark.parametrize("force", [False, True])
def test_prior_changed_by_concurrent_run_is_refused(force, sinks, tmp_path):
    slow_report = bayesspec.run(ROLLING, {"y": [0, 0]})
    bayesspec.run(ROLLING, {"y": [1]}, output="saved.yaml")
    expected = {"saved.yaml": (tmp_path / "saved.yaml").read_text()}
    with pytest.raises(SpecError, match="changed after this run read it"):
        write_report(
            slow_report, [resolve_destination(None, name, sinks) for name in ("a.db", "saved.yaml")], force=force
        )
    actual = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert actual == expected


def test_prior_lock_is_held_from_comparison_to_commit(tmp_path, monkeypatch):
    def require_lock(function):
        def call_locked(*arguments):
            with pytest.raises(TimeoutError), locking.lock_directory(tmp_path):
                pass
            function(*arguments)

        return call_locked

    monkeypatch.setattr(locking, "LOCK_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(atomic_write, "check_overwrite", require_lock(atomic_write.check_overwrite))
    monkeypatch.setattr(os, "replace", require_lock(os.replace))
    bayesspec.run(ROLLING, {"y": [1]}, output="saved.yaml")
    with locking.lock_directory(tmp_path):
        assert os.listdir(tmp_path) == ["saved.yaml"]


def test_interrupt_between_commits_completes_all(sinks, tmp_path):
    def raise_interrupt():
        raise KeyboardInterrupt

    @contextmanager
    def prepare_store(content, path):
        yield raise_interrupt

    interrupted = Destination(Sink("log", (), str, store=prepare_store), tmp_path / "log")
    with pytest.raises(KeyboardInterrupt):
        write_report(make_report(), [interrupted, resolve_destination(None, "a.json", sinks)])
    assert (tmp_path / "a.json").exists()
