"""`bayesspec new` writes a spec that runs, and never modifies existing files."""

import errno
import shlex
from pathlib import Path

import pytest
from docs.pages import capture_command

from bayesspec.cli.templates import load_templates


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def list_files():
    return sorted(path.as_posix() for path in Path().rglob("*"))


def test_new_without_arguments_lists_templates():
    status, output = capture_command("new")
    assert status == 0
    assert not list_files()
    for template in load_templates().values():
        assert any(line.split(maxsplit=1) == [template.name, template.description] for line in output.splitlines())
    assert max(map(len, output.splitlines())) <= 80


@pytest.mark.parametrize("name", load_templates())
def test_new_suggested_command_writes_report(name):
    status, output = capture_command("new", name, "my work")
    assert status == 0
    status, output = capture_command(*shlex.split(output.splitlines()[-1])[1:])
    assert status == 0
    assert "warning" not in output
    assert "<svg" in Path("report.html").read_text("utf-8")
    assert "made up" in Path("my work", f"{name}.yaml").read_text("utf-8")


@pytest.mark.parametrize("existing_file", ["ab-test.yaml", "ab-test.csv"])
def test_new_existing_file_is_not_overwritten(existing_file):
    Path(existing_file).write_text("mine")
    status, output = capture_command("new", "ab-test")
    assert (status, list_files(), Path(existing_file).read_text()) == (2, [existing_file], "mine")
    assert f"{existing_file} already exists" in output


def test_new_dangling_symlink_is_not_followed():
    Path("coin.yaml").symlink_to("elsewhere.yaml")
    assert (capture_command("new", "coin")[0], list_files()) == (2, ["coin.yaml"])


@pytest.mark.parametrize(("error", "expected"), [(OSError(errno.ENOSPC, "disk full"), 2), (KeyboardInterrupt(), 130)])
def test_new_failure_on_second_file_leaves_no_file(monkeypatch, error, expected):
    original_open = Path.open

    def open_or_fail(path, mode="r", *arguments, **keywords):
        if mode == "xb" and path.suffix == ".csv":
            raise error
        return original_open(path, mode, *arguments, **keywords)

    monkeypatch.setattr(Path, "open", open_or_fail)
    assert (capture_command("new", "ab-test", "directory")[0], list_files()) == (expected, [])


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["abtest"], "Did you mean `ab-test`?"),
        (["zzz"], "The templates are: ab-test"),
        (["coin", "mine.yaml"], "takes a directory"),
        (["coin", "no/such"], "cannot write into"),
    ],
)
def test_new_invalid_arguments_report_fix(arguments, expected_text):
    status, output = capture_command("new", *arguments)
    assert (status, list_files()) == (2, [])
    assert expected_text in output
