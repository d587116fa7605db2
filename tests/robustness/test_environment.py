"""The command under OS errors and signals: previous results stay intact, and the message names the cause."""

import gzip
import json
import os
import pty
import resource
import select
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

# Under a file size limit Python would cache truncated bytecode, so -B disables that cache.
COMMAND = [sys.executable, "-B", "-m", "bayesspec", "run", "spec.bayes"]
SPEC = 'title "Café θ"\nprior p[shop] ~ Beta(1, 1)\nlikelihood y ~ Bernoulli(p)\nquery mean(p)\n'
INFINITE_QUERY = (
    "WITH RECURSIVE r(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM r) SELECT i % 3 AS shop, i % 2 AS y FROM r"
)
PREVIOUS_REPORT = '{"format": 1, "title": "earlier", "warnings": [], "data": [], "results": {}}'


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    monkeypatch.delenv("BAYESSPEC_DEBUG", raising=False)
    (tmp_path / "scratch").mkdir()
    (tmp_path / "spec.bayes").write_text('data "shops.csv"\n' + SPEC, encoding="utf-8")
    (tmp_path / "shops.csv").write_text("shop,y\n" + "".join(f"é{i},{i % 2}\n" for i in range(5000)), encoding="utf-8")
    (tmp_path / "out.json").write_text(PREVIOUS_REPORT)
    return tmp_path


def run_spec(*arguments, prefix=(), **options):
    return subprocess.run([*prefix, *COMMAND, *arguments], capture_output=True, timeout=120, check=False, **options)


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))


def assert_directory_unchanged(directory):
    assert (directory / "out.json").read_text() == PREVIOUS_REPORT
    assert not any((directory / "scratch").iterdir())
    assert not [path for path in directory.iterdir() if "out.json" in path.name and path.name != "out.json"]


def test_output_above_file_size_limit_keeps_previous_report(directory):
    process = run_spec("-o", "out.json", preexec_fn=limit_file_size)
    assert process.returncode == 2 and b"out.json" in process.stderr and b"too large" in process.stderr
    assert_directory_unchanged(directory)


def test_compressed_stdin_above_file_size_limit_names_tmpdir(directory):
    compressed = gzip.compress((directory / "shops.csv").read_bytes(), mtime=0)
    process = run_spec("--data", "-", "-o", "out.json", input=compressed, preexec_fn=limit_file_size)
    assert (
        process.returncode == 2 and b"working copy of standard input" in process.stderr and b"TMPDIR" in process.stderr
    )
    assert_directory_unchanged(directory)


def test_output_in_read_only_directory_keeps_previous_report(directory):
    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("root may write anywhere")
    (directory / "locked").mkdir(mode=0o555)
    unprivileged_prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    process = run_spec("-o", "out.json", "-o", "locked/out.csv", prefix=unprivileged_prefix)
    assert process.returncode == 2 and b"locked" in process.stderr and b"permission" in process.stderr.lower()
    assert_directory_unchanged(directory)


def test_closed_stdout_pipe_exits_silently():
    with subprocess.Popen([*COMMAND, "--sink", "csv"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert child.stderr.read() == b""
    assert child.returncode == 0


def test_kill_during_write_leaves_complete_report(directory):
    initial_paths = set(directory.iterdir())
    with subprocess.Popen([*COMMAND, "-o", "out.json", "-o", "out.parquet"]) as child:
        while child.poll() is None and set(directory.iterdir()) == initial_paths:
            time.sleep(0.0005)
        child.kill()
    actual = (directory / "out.json").read_text(encoding="utf-8")
    assert actual == PREVIOUS_REPORT or len(json.loads(actual)["results"]["mean(p)"]["rows"]) == 5000


def test_concurrent_sqlite_outputs_are_both_stored():
    children = [subprocess.Popen([*COMMAND, "-o", "runs.sqlite"]) for _ in range(2)]
    assert [child.wait() for child in children] == [0, 0]
    with closing(sqlite3.connect("runs.sqlite")) as database:
        assert database.execute("SELECT COUNT(*) FROM runs").fetchone() == (2,)


def test_ascii_locale_prints_results_and_errors():
    ascii_environment = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    successful_run = run_spec(env=ascii_environment)
    failed_run = run_spec("--set", "θ=1", env=ascii_environment)
    assert successful_run.returncode == 0 and b"Caf" in successful_run.stdout and not successful_run.stderr
    assert failed_run.returncode == 2 and b"is not under `define`" in failed_run.stderr


def interrupt_after_progress_bar(*arguments, signal_number=signal.SIGINT):
    """Send `signal_number` once the progress bar appears. Return the exit status and the terminal output."""
    master_fd, slave_fd = pty.openpty()
    terminal_output = b""
    deadline = time.monotonic() + 60
    with subprocess.Popen([*COMMAND, "-o", "out.json", *arguments], stderr=slave_fd) as child:
        try:
            for marker in (b" [", b"Stopped"):
                while marker not in terminal_output and time.monotonic() < deadline:
                    terminal_output += os.read(master_fd, 4096) if select.select([master_fd], [], [], 0.1)[0] else b""
                if marker == b" [":
                    child.send_signal(signal_number)
            return child.wait(20), terminal_output
        finally:
            child.kill()
            os.close(master_fd)
            os.close(slave_fd)


def test_sigint_during_sql_query_leaves_no_file(directory):
    sqlite3.connect("empty.db").close()
    (directory / "spec.bayes").write_text(f'data sql("shop", "{INFINITE_QUERY}")\n{SPEC}', encoding="utf-8")
    status, terminal_output = interrupt_after_progress_bar("--db", "shop=sqlite:///empty.db")
    assert status == 130 and b"Traceback" not in terminal_output
    assert_directory_unchanged(directory)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_scan_leaves_no_file(directory, signal_number):
    import duckdb

    duckdb.sql("COPY (SELECT 'a' AS shop, 1 AS y FROM range(5000000)) TO 'part.parquet'")
    for index in range(400):
        (directory / f"part{index}.parquet").symlink_to("part.parquet")
    status, terminal_output = interrupt_after_progress_bar("--data", "part*.parquet", signal_number=signal_number)
    assert status == 128 + signal_number and b"Traceback" not in terminal_output
    assert_directory_unchanged(directory)
