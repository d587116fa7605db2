import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from report.sinks.samples import make_report

from bayesspec.errors import NoAnswer, SpecError
from bayesspec.report.sinks import Destination, Sink, resolve_destination, validate_destinations, write_report

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and pipes")
SCRIPT = """
import sys
from bayesspec.errors import SpecError
from bayesspec.report import Provenance, Report
from bayesspec.report.sinks import bayesspec_sinks, resolve_destination, write_report
sinks = {sink.name: sink for sink in bayesspec_sinks()}
report = Report("東京 " * 2000, {}, (), (), (), Provenance("0", 1), str)
exec(sys.argv[1])
try:
    pairs = (argument.split("=") for argument in sys.argv[2:])
    write_report(report, [resolve_destination(name, path or None, sinks) for name, path in pairs], force=True)
except SpecError as error:
    sys.exit(str(error))
"""


def write_in_subprocess(*sinks, setup="", stdout=subprocess.PIPE, **options):
    return subprocess.run(
        [sys.executable, "-B", "-c", SCRIPT, setup, *sinks], stdout=stdout, stderr=subprocess.PIPE, **options
    )


def make_raising_function(error):
    def raise_error(*arguments):
        raise error

    return raise_error


def test_resolve_destination_extension_selects_sink(sinks, tmp_path):
    assert resolve_destination(None, "a.b.HTML", sinks, tmp_path) == Destination(sinks["html"], tmp_path / "a.b.HTML")
    assert (
        resolve_destination("json", None, sinks)
        == resolve_destination("json", "-", sinks)
        == Destination(sinks["json"], None)
    )
    with pytest.raises(SpecError, match="json and mine"):
        resolve_destination(None, "a.json", sinks | {"mine": Sink("mine", (".json",), str)})


@pytest.mark.parametrize(
    ("name", "path", "message"),
    [
        ("htlm", None, "Did you mean `html`"),
        (None, "a.xyz", "no sink is known"),
        ("parquet", None, "needs a file"),
        ("json", "../a.json", "outside"),
        ("json", "link/a.json", "outside"),
        ("json", "dangling.json", "outside"),
        ("json", "missing/a.json", "no directory"),
        ("json", ".", "is a directory"),
        ("json", "a\0b", "not a file name"),
    ],
)
def test_resolve_destination_invalid_name_or_path_raises(sinks, tmp_path, name, path, message):
    directory = tmp_path / "spec"
    directory.mkdir()
    (directory / "link").symlink_to(tmp_path)
    (directory / "dangling.json").symlink_to(tmp_path / "new.json")
    with pytest.raises(SpecError, match=message):
        resolve_destination(name, path, sinks, directory)


def test_validate_destinations_input_or_duplicate_path_raises(sinks, tmp_path):
    data = tmp_path / "data.csv"
    saved = tmp_path / "saved.yaml"
    hard_link = tmp_path / "twin.csv"
    data.touch()
    saved.touch()
    hard_link.hardlink_to(data)
    validate_destinations([Destination(sinks["prior"], saved)], [data], [saved])
    for name, path in (("csv", hard_link), ("prior", data), ("json", saved)):
        with pytest.raises(SpecError, match="would overwrite"):
            validate_destinations([Destination(sinks[name], path)], [data], [saved])
    with pytest.raises(SpecError, match="would both write"):
        validate_destinations(
            [resolve_destination("json", "a", sinks, tmp_path), resolve_destination("csv", "./a", sinks, tmp_path)], []
        )


@pytest.mark.parametrize(
    ("render", "expected_error", "message"),
    [
        (make_raising_function(ValueError("oops")), SpecError, "the mine sink cannot write .*: ValueError: oops"),
        (lambda report: None, SpecError, "mine sink.*not text"),
        (make_raising_function(NoAnswer("no closed form")), NoAnswer, "no closed form"),
        (make_raising_function(KeyboardInterrupt()), KeyboardInterrupt, None),
    ],
)
def test_write_report_failing_sink_writes_nothing(report, sinks, tmp_path, capsys, render, expected_error, message):
    existing_path = tmp_path / "old.json"
    existing_path.write_text("before")
    other_destinations = [
        resolve_destination("console", None, sinks),
        *(resolve_destination(None, name, sinks, tmp_path) for name in (existing_path.name, "a.db")),
    ]
    with pytest.raises(expected_error, match=message):
        write_report(report, [*other_destinations, Destination(Sink("mine", (), render), tmp_path / "b")])
    assert (list(tmp_path.iterdir()), existing_path.read_text(), capsys.readouterr().out) == (
        [existing_path],
        "before",
        "",
    )


def test_write_report_interrupt_leaves_no_file(report, sinks, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", make_raising_function(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        write_report(report, [resolve_destination(None, "a.json", sinks, tmp_path)])
    assert not list(tmp_path.iterdir())


@requires_posix
def test_write_report_existing_file_keeps_permissions_and_links(sinks, tmp_path):
    target = tmp_path / "real.yaml"
    link = tmp_path / "link.yaml"
    target.touch(0o600)
    link.symlink_to(target)
    write_report(make_report(), [resolve_destination(None, str(link), sinks)])
    assert link.is_symlink()
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("prior:\n  p: Beta(15, 7)\n", 0o600)


@requires_posix
@pytest.mark.parametrize("last", ["json=old", "sqlite=new.db"])
def test_write_report_file_size_limit_preserves_existing_files(tmp_path, last):
    (tmp_path / "old").write_text("before")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    process = write_in_subprocess("csv=small.csv", last, setup=limit, cwd=tmp_path)
    assert b"sink cannot write" in process.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old": "before"}


@requires_posix
def test_write_report_named_pipe_is_not_replaced(sinks, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_report(make_report(), [resolve_destination("prior", str(pipe), sinks)])
        assert reader.read().startswith(b"prior:")
    assert pipe.is_fifo()
    with pytest.raises(SpecError, match="needs a file"):
        resolve_destination("sqlite", str(pipe), sinks)


@requires_posix
def test_write_report_redirected_stdout_is_not_replaced(tmp_path):
    log = Path(tmp_path, "log")
    log.write_text("before\n")
    with log.open("a") as out:
        write_in_subprocess("csv=/dev/fd/1", stdout=out, check=True)
    assert log.read_text() == "before\nquery\n"


@requires_posix
def test_write_report_closed_pipe_exits_without_error():
    reader, writer = os.pipe()
    os.close(reader)
    process = write_in_subprocess("csv=", "console=", stdout=writer)
    os.close(writer)
    assert (process.returncode, process.stderr) == (0, b"")


def test_write_report_ascii_stdout_escapes_console_but_not_json():
    text, start, rest = write_in_subprocess(
        "console=", "json=", env=os.environ | {"PYTHONIOENCODING": "ascii"}
    ).stdout.partition(b"{")
    assert text.decode("ascii").startswith("\\u6771")
    assert json.loads(start + rest)["title"].startswith("東京")
