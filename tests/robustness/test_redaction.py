"""No message or output shows a password. None of these URLs is connected to."""

import contextlib
import sqlite3
import subprocess
import sys

import pytest

import bayesspec
from bayesspec.errors import SourceDocument, Span, SpecError, redact_credentials

URL = "postgresql://ann:hunter2@127.0.0.1/shop"
YAML_MODEL = "prior:\n  p: Beta(1, 1)\nlikelihood:\n  x: Bernoulli(p)\n"
BAYES_MODEL = "prior p ~ Beta(1, 1)\nlikelihood x ~ Bernoulli(p)\n"


@pytest.mark.parametrize("password", ["hunter2", "a@b", "a/b", "a:b", "a b", "a%40b", "123", "a#b?c", 'a"b'])
@pytest.mark.parametrize("prefix", ["postgresql://", "postgresql+psycopg://", "/tmp/postgresql:/", "postgres:"])
def test_redact_credentials_user_information_is_masked(prefix, password):
    actual = redact_credentials(f"cannot read {prefix}ann:{password}@host/shop")
    assert actual == f"cannot read {prefix}ann:***@host/shop"


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://host/shop?password={}&user=ann",
        "postgresql://host/shop?user=ann&sslpassword={}",
        'sql("host=h password={}")',
        "host=h password = '{}' user=ann",
        "postgresql://ann:{}",
    ],
)
def test_redact_credentials_other_forms_are_masked(template):
    actual = redact_credentials(template.format("hunter2"))
    assert actual == template.format("***")
    assert redact_credentials(actual) == actual


@pytest.mark.parametrize(
    "text", ["postgresql://ann@host:5432/shop", "sqlite:///C:/a@b.db", "password == 1", "http://[::1]:80", "a:b@c"]
)
def test_redact_credentials_without_password_changes_nothing(text):
    assert redact_credentials(text) == text


@pytest.mark.parametrize("unit", ["ab://", "ab://c:1 ", "password ", "password=)", "postgres+", "@"])
def test_redact_credentials_megabyte_line_finishes(unit):
    assert redact_credentials(unit * 200_000)


@pytest.mark.parametrize(("target", "expected"), [("nter", "***"), ("shop", "shop"), ("ann", "ann")])
@pytest.mark.parametrize("padding", [0, 70, 200])
def test_error_span_near_password_keeps_carets_aligned(target, expected, padding):
    text = " " * padding + URL.replace("hunter2", "hunter2" + "z" * padding)
    start = text.index(target)
    error = SpecError(
        f"`{target}` is unknown", Span(SourceDocument(URL, text), start, start + len(target)), f"Try {URL}"
    )
    _, line, carets, _ = str(error).splitlines()
    assert line[carets.index("^") : len(carets)] == expected
    actual = f"{error} {error!r} {error.args} {error.cause} {error.fix}"
    assert "nter" not in actual
    assert "zz" not in actual


@pytest.mark.parametrize(
    ("spec", "arguments"),
    [
        (YAML_MODEL, ["--data", URL]),
        (YAML_MODEL, ["--data", URL.replace("ql:", "ql+psycopg:")]),
        (YAML_MODEL, ["--data", "host=127.0.0.1 password=hunter2"]),
        (YAML_MODEL, ["--db", "w", URL]),
        (YAML_MODEL, ["--seed", URL]),
        (YAML_MODEL, ["--plugin", URL]),
        (YAML_MODEL, ["--set", f"w={URL}"]),
        (f"data: {URL}\n{YAML_MODEL}", []),
        (f'data: sql("{URL}", "SELECT 1")\n{YAML_MODEL}', []),
        (f'data: sql("{URL}" "SELECT 1"\n{YAML_MODEL}', []),
        (f'data: sql({URL}, "SELECT 1")\n{YAML_MODEL}', []),
        (f'data t = sql("{URL}, "SELECT 1")\n{BAYES_MODEL}', []),
    ],
)
def test_command_line_misplaced_url_shows_no_password(tmp_path, spec, arguments):
    path = tmp_path / ("spec.bayes" if BAYES_MODEL in spec else "spec.yaml")
    path.write_text(spec)
    command = [sys.executable, "-m", "bayesspec", "run", path.name, *arguments]
    actual = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert actual.returncode == 2
    assert "hunter2" not in actual.stdout + actual.stderr


def test_sinks_database_url_with_password_write_no_password(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.executescript("CREATE TABLE t AS SELECT 1 AS x")
    outputs = [tmp_path / f"out.{suffix}" for suffix in ("html", "json", "csv", "md", "yaml", "sqlite", "parquet")]
    databases = {"w": f"sqlite:///{tmp_path}/shop.db?password=hunter2"}
    report = bayesspec.run(f'data: sql("w", "SELECT x FROM t")\n{YAML_MODEL}', databases=databases, output=outputs)
    assert "hunter2" not in f"{report} {report!r}"
    assert not [path for path in outputs if b"hunter2" in path.read_bytes()]
