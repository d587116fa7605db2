"""The command neither loses a batch nor saves it twice, and leaves no temporary file."""

import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from bayesspec.cli import run_command

COMMAND = [sys.executable, "-m", "bayesspec", "run", "spec.yaml"]
FIRST_PRIOR = "prior:\n  p: Beta(1, 1)\n"
SPEC = """\
data: a.csv
prior: belief.yaml
likelihood:
  y: Bernoulli(p)
sinks:
  - prior("belief.yaml")
  - sqlite("runs.db")
  - json("spec.json")
"""
SIGNAL_PLUGIN = """
import signal
from contextlib import contextmanager
from bayesspec.plugin import Sink, hookimpl

@contextmanager
def prepare_store(content, path):
    yield lambda: signal.raise_signal(signal.SIGTERM)

@hookimpl
def bayesspec_sinks():
    return [Sink("signal", (".signal",), str, store=prepare_store)]
"""
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("spec.yaml").write_text(SPEC)
    Path("belief.yaml").write_text(FIRST_PRIOR)
    Path("a.csv").write_text("y\n1\n1\n0\n")


def assert_saved_once():
    assert "Beta(3, 2)" in Path("belief.yaml").read_text()
    with closing(sqlite3.connect("runs.db")) as database:
        assert database.execute("SELECT count(*) FROM runs").fetchone() == (1,)


@pytest.mark.parametrize("output", ["report.md", "other.yaml", "other.db", "./belief.yaml", "runs.db"])
def test_output_option_keeps_stateful_sinks(output):
    assert run_command(["run", "spec.yaml", "-o", output]) == 0
    assert_saved_once()
    assert Path(output).exists()
    assert not Path("spec.json").exists()


def test_output_onto_replaced_data_requires_force(capsys):
    Path("b.csv").write_text("y\n0\n")
    arguments = ["run", "spec.yaml", "--data", "b.csv", "-o", "a.csv"]
    assert run_command(arguments) == 2
    assert "--force" in capsys.readouterr().err
    assert Path("a.csv").read_text() == "y\n1\n1\n0\n"
    assert run_command([*arguments, "--force"]) == 0


@pytest.mark.parametrize(("sink", "expected"), [("csv", True), ("prior", True), ("json", False), ("console", False)])
def test_warnings_omitted_by_sink_reach_standard_error(sink, expected, capsys):
    Path("belief.yaml").write_text("prior:\n  p: Beta(1, 1000000)\n")
    assert run_command(["run", "spec.yaml", "--sink", sink]) == 0
    actual = "warning: " in capsys.readouterr().err
    assert actual == expected


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_standard_output_commits_nothing():
    with open("/dev/full", "wb") as full_device:
        process = subprocess.run([*COMMAND, "--sink", "console"], stdout=full_device, stderr=subprocess.PIPE)
    assert process.returncode == 2
    assert Path("belief.yaml").read_text() == FIRST_PRIOR
    assert sorted(os.listdir()) == ["a.csv", "belief.yaml", "spec.yaml"]


@posix
def test_signal_during_commit_finishes_run():
    Path("plugin.py").write_text(SIGNAL_PLUGIN)
    subprocess.run([*COMMAND, "--plugin", "plugin.py", "-o", "z.signal"], check=True)
    assert_saved_once()


@posix
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP"])
def test_signal_while_spooling_removes_temporary_files(signal_name, tmp_path):
    signal_number = getattr(signal, signal_name)
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    with subprocess.Popen(
        [*COMMAND, "--data", "-"],
        stdin=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(temporary_directory)},
        preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL),
    ) as process:
        # This exceeds the pipe's buffer, so the write returns only once the command is spooling.
        process.stdin.write(b"y\n" + b"1\n" * 20_000_000)
        process.stdin.flush()
        assert os.listdir(temporary_directory)
        process.send_signal(signal_number)
    assert process.returncode == 128 + signal_number
    assert not os.listdir(temporary_directory)


def test_usage_error_with_password_is_redacted(capsys):
    assert run_command(["run", "spec.yaml", "--db", "w", "postgresql://user:hunter2@localhost/db"]) == 2
    assert "hunter2" not in capsys.readouterr().err
