import subprocess
import sys
from importlib.metadata import entry_points

import numpy as np
import pytest

from bayesspec import SpecError
from bayesspec.report import Provenance, Report, Result
from bayesspec.report.sinks import resolve_destination, write_report


def write_table(directory, labels, values):
    keys = {"arm": np.array(labels, dtype=object)}
    columns = {"value": np.array(values, dtype=float)}
    result = Result("mean_effect", "mean(effect)", "mean", "exact", keys, columns)
    report = Report(None, {result.name: result}, (), (), (), Provenance("0", 1), str)
    sinks = {sink.name: sink for sink in entry_points(group="bayesspec")["latex"].load().bayesspec_sinks()}
    write_report(report, [resolve_destination(None, str(directory / "tables.tex"), sinks)])
    return (directory / "tables.tex").read_text("utf-8")


def test_entry_point_sink_writes_table(tmp_path):
    text = write_table(tmp_path, list("ABCD"), [0.25, -3e-9, np.inf, np.nan])
    assert r"\caption{mean\_effect: \texttt{mean(effect)} (exact).}" in text
    assert r"\begin{tabular}{lr}" in text
    assert text.split("\\midrule\n")[1].splitlines()[:4] == [
        r"A & $0.25$ \\",
        r"B & $-3 \times 10^{-9}$ \\",
        r"C & $\infty$ \\",
        r"D & n/a \\",
    ]


def test_overwrite_replaces_only_earlier_tables(tmp_path):
    write_table(tmp_path, ["A"], [1])
    text = write_table(tmp_path, ["B"], [2])
    (tmp_path / "tables.tex").write_text(f"\\section{{Results}}\n{text}")
    with pytest.raises(SpecError, match="not recognized"):
        write_table(tmp_path, ["C"], [3])


def test_labels_with_special_characters_are_escaped(tmp_path):
    text = write_table(tmp_path, [r"\input{x} & 5%", "[1]^~$#"], [1, 2])
    assert r"\textbackslash{}input\{x\} \& 5\% & $1$" in text
    assert r"{[}1{]}\textasciicircum{}\textasciitilde{}\$\# & $2$" in text


def test_long_table_is_truncated_with_note(tmp_path):
    text = write_table(tmp_path, list(map(str, range(1000))), range(1000))
    assert "the first 40 of 1,000 rows" in text
    assert text.count(r"\\") == 41


def test_sink_named_in_spec_writes_file(tmp_path):
    spec = 'data y = 14\nprior p ~ Beta(1, 1)\nlikelihood y ~ Binomial(20, p)\nquery mean(p)\nsink latex("p.tex")'
    (tmp_path / "coin.bayes").write_text(spec)
    subprocess.run([sys.executable, "-m", "bayesspec", "run", tmp_path / "coin.bayes"], check=True)
    assert "$0.6818" in (tmp_path / "p.tex").read_text("utf-8")
