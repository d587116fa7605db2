import html as entities
import io
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from report.sinks.samples import SPECIAL_LABELS, make_report, make_result, run_many_levels, run_with_special_labels

import bayesspec
from bayesspec.errors import SpecError
from bayesspec.report import DensityCurves, ModelSummary, ResultExtras, StatementSummary, html, markdown
from bayesspec.report.html.graph import render_model_diagram
from bayesspec.report.html.mathml import render_statement

SCHOOLS_SPEC = """
data school = ["A", "B", "C"]
data score = [28, 8, -3]
data n = [10, 20, 30]
define se = 40 / sqrt(n)
prior mu ~ Normal(0, sd=10)
prior tau ~ HalfCauchy(5)
prior theta[school] ~ Normal(mu, sd=tau)
likelihood score ~ Normal(theta[school], sd=se)
"""
MEASUREMENT_PAGE = """<!doctype html><pre></pre><script>
onload = () => document.querySelector("pre").textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(
  ({contentDocument: page}) => ({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    plots: [...page.querySelectorAll(".result svg")].filter(svg => svg.getBoundingClientRect().height > 40).length,
    math: page.querySelector("math").getBoundingClientRect().width > 20,
    scripts: page.scripts.length,
    title: page.querySelector("h1").textContent.slice(0, 8),
  })))
</script>"""


@pytest.fixture(scope="module")
def page(report):
    return html.render_report(report)


def test_page_is_self_contained_and_has_sections_in_order(page):
    assert not re.search(r'<script|<link|@import|(src|href)="(?!#)|url\((?!#)', page)
    offsets = [
        page.index(part) for part in ("<h1>", "has a mean of", "<math>", "graph of the model", "rows read", "A plot")
    ]
    assert offsets == sorted(offsets)
    ids = re.findall(r' id="(.*?)"', page)
    assert len(ids) == len(set(ids))
    assert "matplotlib.pyplot" not in sys.modules


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_page_in_chromium_fits_phone_and_desktop_widths(page, tmp_path):
    pages = [(page, 360), (page, 1200), (html.render_report(run_with_special_labels()), 360)]
    frames = (f'<iframe width="{width}" srcdoc="{entities.escape(text)}"></iframe>' for text, width in pages)
    (tmp_path / "frames.html").write_text(MEASUREMENT_PAGE + '<meta charset="utf-8">' + "".join(frames), "utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}/profile", (tmp_path / "frames.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    actual = json.loads(entities.unescape(re.search("<pre>(.*?)</pre>", dom)[1]))
    expected = {"overflow": 0, "plots": 15, "math": True, "scripts": 0, "title": "Does the"}
    assert actual == [expected, expected, expected | {"plots": 1, "title": "<script>"}]


def test_page_special_labels_are_escaped():
    page = html.render_report(run_with_special_labels())
    assert "<script" not in page
    plot = ElementTree.fromstring(re.search(r'<figure role="img".*?(<svg.*?</svg>)', page, re.DOTALL)[1])
    texts = {text.replace("\u200b", "") for text in plot.itertext()}
    assert {SPECIAL_LABELS[1], SPECIAL_LABELS[2], SPECIAL_LABELS[3], SPECIAL_LABELS[5], SPECIAL_LABELS[7]} <= texts
    assert page == html.render_report(run_with_special_labels())


@pytest.mark.filterwarnings("error")
def test_page_candidate_models_and_failed_group_show_no_nan(grouped_report):
    page = html.render_report(grouped_report)
    assert page.count('<figure role="img"') == len(grouped_report) - 1
    assert "There is no answer for site = b" in page
    assert not re.search(r"\bnan\b", page)


def test_page_many_levels_stays_small():
    assert len(html.render_report(run_many_levels(5000))) < 150_000


def test_notebook_fragment_styles_are_scoped(report):
    for fragment in (report["coin"]._repr_html_(), run_with_special_labels()._repr_html_()):
        (styles,) = re.findall("<style.*?>(.*?)</style>", fragment, re.DOTALL)
        selectors = [selector.strip() for rule in re.findall(r"([^{}]+)\{", styles) for selector in rule.split(",")]
        assert all(selector.startswith((".bayesspec", "@media")) for selector in selectors)


def test_result_plot_returns_figure_with_legend_and_interval(report):
    figure = report["coin"].plot()
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels == ["prior", "scaled likelihood", "posterior", "95% interval"]
    shaded = figure.axes[0].collections[0].get_paths()[0].vertices[:, 0]
    assert (shaded.min(), shaded.max()) == (report["coin"]["lower"][0], report["coin"]["upper"][0])
    make_result("m", "mean(x)", "mean", {"k": ["$\\frac{$", "b"]}, value=[1, 2]).plot().savefig(io.BytesIO())
    with pytest.raises(SpecError, match="no figures"):
        report["ship"].plot()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fill", [np.nan, np.inf, None])
def test_renderers_missing_values_or_rows_show_no_nan(report, fill):
    def remove_values(table):
        rows = slice(0 if fill is None else 5)
        columns = {
            name: np.full_like(cells[rows], fill if cells.dtype.kind == "f" else None)
            for name, cells in table.columns.items()
        }
        return replace(
            table,
            keys={name: labels[rows] for name, labels in table.keys.items()},
            columns=columns,
            extras=ResultExtras(table.extras.compute_curves),
        )

    empty_report = make_report(*map(remove_values, report.values()))
    for text in (str(empty_report), markdown.render_report(empty_report), html.render_report(empty_report)):
        assert not re.search(r"\bnan\b", text)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "curves",
    [
        DensityCurves(np.array([3.0]), np.array([1.0]), True),
        DensityCurves(np.linspace(0, 1, 5), np.array([np.inf, 1, 0.6, 1, np.inf])),
        DensityCurves(np.linspace(0, 1e6, 201), np.full(201, 1e-6), True),
        DensityCurves(np.array([0.1, 0.25, 0.3]), np.array([0.2, 0.5, 0.3]), True),
    ],
    ids=["point", "poles", "thinned", "fractions"],
)
def test_renderers_degenerate_densities_are_drawn(curves):
    table = make_result(
        "d",
        "d",
        "distribution",
        extras=ResultExtras(lambda row: curves, compute_coarse_density=lambda row: curves),
        mean=3,
        median=3,
        lower=0,
        upper=3,
    )
    assert ("█" in repr(table)) == (len(curves.x) > 1)
    assert "<svg" in table._repr_html_()


@pytest.mark.parametrize(
    ("role", "text", "expected"),
    [
        ("prior", "theta[g] ~ Normal(mu_0, sd=2 * tau)", "θg∼Normal(μ0,sd=2·τ)"),
        ("define", "x = a - (b - c) / (d * e)", "x=a−(b−c)/(d·e)"),
        ("define", "x = (-a)^2 - sqrt(b + 1)", "x=(−a)2−√(b+1)"),
        ("likelihood", '`a<b` ~ Poisson(r) if not (k == "x" or k >= 2)', "a<b∼Poisson(r)ifnot(k=“x”ork≥2)"),
    ],
)
def test_mathml_statement_has_expected_symbols_and_parentheses(role, text, expected):
    tree = ElementTree.fromstring(f"<p>{render_statement(StatementSummary(role, 'x', text))}</p>")
    assert "".join(tree.itertext()).replace(" ", "") == expected


def test_diagram_puts_parents_above_children():
    (model,) = bayesspec.run(SCHOOLS_SPEC).models
    svg = ElementTree.fromstring(str(render_model_diagram(model)))
    y = {text.text: float(text.get("y")) for text in svg.iter("text")}
    assert y["μ"] == y["τ"] == y["n"] < y["θ"] == y["se"] < y["score"]
    assert sum(path.get("fill") == "none" for path in svg.iter("path")) == 6


def test_diagram_cyclic_dependency_is_drawn():
    lines = [("define", "s", "y"), ("prior", "m", "s"), ("likelihood", "y", "m")]
    model = ModelSummary(
        None, tuple(StatementSummary(role, name, name, (parent,)) for role, name, parent in lines), "exact"
    )
    assert [text.text for text in ElementTree.fromstring(str(render_model_diagram(model))).iter("text")] == [
        "s",
        "m",
        "y",
    ]
