"""Every release is held to tests/stored_v1/README.md. Those files must never be written again."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import yaml

import bayesspec

FIXTURES = Path(__file__).parents[2] / "stored_v1"
NFC = "Caf\u00e9"
NFD = "Cafe\u0301"


@pytest.fixture(autouse=True)
def copy_fixtures(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def run_command(directory, *arguments):
    command = [sys.executable, "-m", "bayesspec", "run", *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, encoding="utf-8", check=False)


def read_tables(path):
    with closing(sqlite3.connect(path)) as connection:
        names = [name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        connection.row_factory = sqlite3.Row
        return {name: list(map(dict, connection.execute(f'SELECT * FROM "{name}"'))) for name in names}


@pytest.mark.parametrize("spec", ["follow_up.yaml", "_all.yaml"])
def test_rates_run_gives_stored_answer(spec):
    process = run_command("rates", spec, "--sink", "json")
    assert process.returncode == 0, process.stderr
    actual = json.loads(process.stdout)["results"]["rates"]["rows"]
    expected = json.loads(Path("rates/answer.json").read_bytes())["results"]["rates"]["rows"]
    for actual_row, expected_row in zip(actual, expected, strict=True):
        for key, value in expected_row.items():
            assert actual_row[key] == (pytest.approx(value, rel=1e-9) if isinstance(value, float) else value)


def test_rates_byte_digest_after_saving_is_carried_forward():
    expected = yaml.safe_load(Path("rates/saved_prior.yaml").read_bytes())["counted"][0]
    bayesspec.run("rates/follow_up.yaml", output="rates/saved_prior.yaml")
    actual = yaml.safe_load(Path("rates/saved_prior.yaml").read_bytes())["counted"][0]
    assert actual == expected
    for batch in ("rates/batch1.csv", "rates/batch2.csv"):
        with pytest.raises(bayesspec.SpecError, match="already counted"):
            bayesspec.run("rates/follow_up.yaml", batch)


def test_history_append_adds_run_and_keeps_earlier_runs():
    expected = read_tables("history/results.sqlite")
    process = run_command("history", "append.yaml")
    assert process.returncode == 0, process.stderr
    actual = read_tables("history/results.sqlite")
    assert [next(iter(row.values())) for row in actual["runs"]] == [1, 2, 3]
    for table, expected_rows in expected.items():
        assert len(actual[table]) == len(expected_rows) * 3 // 2
        for actual_row, expected_row in zip(actual[table], expected_rows, strict=False):
            assert expected_row.items() <= actual_row.items()


def test_two_unicode_forms_follow_up_keeps_both_levels():
    actual = bayesspec.run("two_unicode_forms/_follow_up.yaml")["r"]
    expected = {"B": 1 / 4, NFD: 3 / 4, NFC: 1 / 3}
    assert dict(zip(actual["g"], actual["value"], strict=True)) == pytest.approx(expected)
