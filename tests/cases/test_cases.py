"""Run every spec under specs/ through the CLI, and compare with the independently computed values in its comments.

#= query[key=label].column value [abs|rel tolerance]     1e-9 relative unless given; [2] is the second row
#warns code, #quiet, #exit status, #says text || other text, #args more arguments
"""

import json
import re
import shlex
from collections import defaultdict
from pathlib import Path

import pytest

from bayesspec.cli import run_command

SPEC_DIRECTORY = Path(__file__).parent / "specs"
CASES = sorted(path for path in SPEC_DIRECTORY.rglob("*") if path.suffix in (".yaml", ".bayes"))
EXPECTATION_PATTERN = re.compile(r"(\w+)(?:\[(.*?)\])?\.([\w.]+)\s+(.+?)(?:\s+(abs|rel)\s+(\S+))?")


def parse_directives(path):
    arguments_by_directive = defaultdict(list)
    for directive, argument in re.findall(r"^\s*#(=|\w+) ?(.*)$", path.read_text(encoding="utf-8-sig"), re.MULTILINE):
        arguments_by_directive[directive].append(argument.strip())
    return arguments_by_directive


def select_value(result, selector, column):
    rows = result["rows"]
    if column in ("method", "rows"):
        return result["method"] if column == "method" else len(rows)
    if selector and selector.isdigit():
        value = rows[int(selector) - 1]
    else:
        keys = dict(pair.split("=", 1) for pair in selector.split(",")) if selector else {}
        (value,) = (row for row in rows if keys.items() <= row["group"].items())
    for part in column.split("."):
        value = value[part]
    return value


def build_approximation(expected, tolerance_type, tolerance):
    if isinstance(expected, list):
        return [build_approximation(element, tolerance_type, tolerance) for element in expected]
    if type(expected) not in (int, float):
        return expected
    if tolerance_type == "abs":
        return pytest.approx(expected, rel=0, abs=tolerance)
    return pytest.approx(expected, rel=tolerance, abs=0 if expected else 1e-12)


@pytest.mark.parametrize("path", CASES, ids=lambda path: str(path.relative_to(SPEC_DIRECTORY)))
def test_spec_matches_its_directives(path, capsys):
    directives = parse_directives(path)
    status = run_command(["run", str(path), "--sink", "json", *shlex.split(" ".join(directives["args"]))])
    stdout, stderr = capsys.readouterr()
    assert status == int(*directives["exit"]), stderr
    error_text = stderr.replace(str(path), "").lower()
    for text in directives["says"]:
        assert any(option.strip().lower() in error_text for option in text.split("||")), stderr
    if status > 1:
        assert not stdout
        return
    report = json.loads(stdout, parse_constant=pytest.fail)
    codes = {warning["code"] for warning in report["warnings"]}
    assert codes >= set(directives["warns"])
    assert not (directives["quiet"] and codes)
    for line in directives["="]:
        name, selector, column, expected, tolerance_type, tolerance = EXPECTATION_PATTERN.fullmatch(line).groups()
        actual = select_value(report["results"][name], selector, column)
        assert actual == build_approximation(json.loads(expected), tolerance_type, float(tolerance or 1e-9)), line
