import json
import math
import subprocess
import sys

import numpy as np
import pytest
from report.sinks.samples import ALL_QUERIES_SPEC, make_report, make_result

import bayesspec
from bayesspec.errors import SpecError


def test_json_output_is_strict_and_follows_format(report):
    document = json.loads(report.to_json(), parse_constant=pytest.fail)
    assert document == report.to_dict()
    assert list(document) == ["format", "title", "warnings", "data", "results"]
    assert [(row_count["read"], row_count["used"], row_count["left_out"]) for row_count in document["data"]][:2] == [
        (2, 2, 0),
        (8, 8, 0),
    ]
    results = document["results"]
    row = results["rates"]["rows"][0]
    assert (row["group"], row["parameters"]) == ({"variant": "A"}, {"alpha": 44, "beta": 964})
    assert row["mean"] == pytest.approx(44 / 1008, rel=1e-15)
    assert [results["heavy"]["rows"][0][name] for name in ("group", "mean", "distribution")] == [{}, "inf", None]
    assert results["outlier"]["effective_draws"] > 1000
    assert list(results["coin"]) == ["query", "method", "rows"]
    assert report.to_json() == bayesspec.run(ALL_QUERIES_SPEC).to_json()


def test_json_nested_nonfinite_parameters_and_absent_keys_are_converted():
    parameters = [{"upper": np.float64("inf"), "parts": [{"mean": np.array([1, np.nan])}]}]
    table = make_result("d", "d", "distribution", {"a": [None], "b": ["null"]}, parameters=parameters, mean=1)
    (row,) = make_report(table).to_dict()["results"]["d"]["rows"]
    assert row == {"group": {"b": "null"}, "parameters": {"upper": "inf", "parts": [{"mean": [1, None]}]}, "mean": 1}
    assert table.rows[0]["parameters"] == {"upper": math.inf, "parts": [{"mean": [1, None]}]}


def test_result_accessors_return_values_or_explain_errors(report):
    assert report["average"].value == pytest.approx(16 / 24)
    assert len(report["clinics"]) == len(list(report["clinics"])) == 8
    assert report["rates"]["variant"].tolist() == ["A", "B"]
    assert report["heavy"].rows[0]["mean"] == math.inf
    assert "Beta(16, 8)" in repr(report["coin"])
    with pytest.raises(SpecError, match="3 rows"):
        _ = report["quantiles"].value
    with pytest.raises(SpecError, match="its columns are"):
        _ = report["coin"].value
    with pytest.raises(KeyError, match="Did you mean `mean`"):
        report["coin"]["maen"]
    with pytest.raises(KeyError, match="Did you mean `coin`"):
        report["coins"]


@pytest.mark.parametrize(("cells", "passed"), [([True, True], True), ([True, False], False), ([True, None], False)])
def test_report_passed_requires_every_row(cells, passed):
    assert make_report(make_result("r", "require(x)", "require", {"g": "ab"}, passed=cells)).passed is passed


def test_report_passed_without_rows_is_false():
    report = make_report(make_result("r", "require(x)", "require", {"g": []}, passed=[]))
    assert not report.passed
    assert "not met" in str(report)


def test_to_frame_includes_all_rows_and_keys(report):
    assert list(report["quantiles"].to_frame()) == ["p", "value"]
    frame = report.to_frame()
    assert len(frame) == sum(map(len, report.values()))
    assert frame.query("query == 'rates' and variant == 'B'")["mean"].item() == pytest.approx(61 / 1008)


def test_sinks_import_loads_no_heavy_library():
    code = "import sys, bayesspec.report.sinks as s; s.bayesspec_sinks(); print(*sys.modules)"
    module_names = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"matplotlib", "jinja2", "duckdb", "pandas", "rich", "sqlite3"} & set(module_names)
