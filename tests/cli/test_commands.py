"""The command line, in process."""

import json
import subprocess
import sys

import pytest
from scipy import stats

import bayesspec
from bayesspec.cli import run_command
from bayesspec.cli.commands import bayesspec as group

SPEC = """data: first.csv
define:
  a: 1
prior:
  p: Beta(a, 1)
likelihood:
  y: Bernoulli(p)
queries:
  q: P(p > 0.5)
sinks:
  - json("own.json")
"""


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spec.yaml").write_text(SPEC)
    (tmp_path / "first.csv").write_text("y\n1\n1\n0\n")
    (tmp_path / "second.csv").write_text("y\n0\n0\n")
    return lambda *arguments: (run_command(arguments), *capsys.readouterr())


def parse_answer(text):
    return json.loads(text)["results"]["q"]["rows"][0]["value"]


def test_spec_sink_without_override_is_used(run_cli, tmp_path):
    status, out, _ = run_cli("run", "spec.yaml", "--sink", "json", "--data", "second.csv", "--set", "a=4")
    assert (status, parse_answer(out)) == (0, pytest.approx(stats.beta.sf(0.5, 4, 3)))
    assert not (tmp_path / "own.json").exists()
    assert run_cli("run", "spec.yaml")[:2] == (0, "")
    assert parse_answer((tmp_path / "own.json").read_text()) == pytest.approx(stats.beta.sf(0.5, 3, 2))


@pytest.mark.parametrize(
    ("arguments", "status", "says"),
    [
        ("run spec.yaml --set b=2", 2, "`b` is not under `define`"),
        ("run spec.yaml --set a", 2, "NAME=VALUE"),
        ("run spec.yaml --db postgresql://me:secret@host/db?a=b", 2, "NAME=VALUE"),
        ("run spec.yaml --engine quadratur", 2, "Did you mean `quadrature`"),
        ("run spec.yaml --seed -1", 2, "whole number"),
        ("run spec.yaml -o first.csv", 2, "would overwrite"),
        ("run spec.yaml --plugin absent.py", 2, "absent.py"),
        ("run absent.yaml", 2, "cannot read"),
        ("run spec.yaml --data second.csv --set a=0", 3, "improper"),
        ("spec.yaml", 2, "bayesspec run spec.yaml"),
    ],
)
def test_invalid_arguments_write_nothing(run_cli, tmp_path, arguments, status, says):
    actual_status, out, err = run_cli(*arguments.split())
    assert (actual_status, out) == (status, "")
    assert says in err
    assert "secret" not in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first.csv", "second.csv", "spec.yaml"]


def test_check_reports_every_error(run_cli, tmp_path):
    (tmp_path / "bad.yaml").write_text(SPEC.replace("Bernoulli", "Bernouli").replace("P(p", "P(pp"))
    status, _, err = run_cli("check", "bad.yaml")
    assert (status, err.count("error:")) == (2, 2)
    assert run_cli("check", "spec.yaml")[:2] == (0, "spec.yaml: no mistakes found\n")


@pytest.mark.parametrize("command", group.commands)
def test_help_shows_an_example(run_cli, command):
    status, out, _ = run_cli(command, "--help")
    assert status == 0
    assert f"  bayesspec {command}" in out.partition("Example")[2]


def test_version(run_cli):
    assert run_cli("--version")[1] == f"bayesspec {bayesspec.__version__}\n"


def test_invalid_setting_with_sensitivity_is_reported(run_cli, tmp_path):
    spec = "settings: {seed: -1}\ndefine: {a: 1}\n"
    spec += "prior:\n  p: Beta(a, 1)\nqueries:\n  - sensitivity(mean(p), a=[1, 2])\n"
    (tmp_path / "spec.yaml").write_text(spec)
    status, _, message = run_cli("run", "spec.yaml")
    assert (status, "`seed` is a whole number" in message) == (2, True)


def test_forced_output_onto_redirected_input_is_refused(tmp_path):
    (tmp_path / "spec.bayes").write_text("prior p ~ Beta(1, 1)\nlikelihood y ~ Bernoulli(p)\n")
    data_path = tmp_path / "data.csv"
    data_path.write_text("y\n1\n")
    command = [sys.executable, "-m", "bayesspec", "run", "spec.bayes", "--data", "-", "-o", "data.csv", "--force"]
    with data_path.open() as standard_input:
        completed = subprocess.run(command, stdin=standard_input, cwd=tmp_path, capture_output=True)
    assert (completed.returncode, data_path.read_text()) == (2, "y\n1\n")
