"""A call from Python changes no global state and leaks nothing."""

import csv
import gc
import gzip
import os
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from threadpoolctl import threadpool_info

import bayesspec
from bayesspec.expressions import Term
from bayesspec.numerics.blas_threads import limit_blas_threads

SPEC = """
data shop = ["a", "東京", "a", "$b$"]
data y = [1, 0, 1, 1]
prior p[shop] ~ Beta(1, 1)
likelihood y ~ Bernoulli(p[shop])
query rates = posterior(p)
query first = posterior(p["a"])
query winner = best(p)
"""
FILE_SPEC = "prior m ~ Normal(0, sd=10)\nlikelihood y ~ Normal(m, sd=1)\nquery next = predictive(y)"


def render_html(_=None):
    return bayesspec.run(SPEC)._repr_html_()


def get_settings():
    return {
        "matplotlib": dict(matplotlib.rcParams.copy()),
        "warnings": list(warnings.filters),
        "numpy": np.geterr(),
        "blas": [library["num_threads"] for library in threadpool_info()],
        "interpreter": (gc.isenabled(), gc.get_threshold(), sys.getrecursionlimit(), csv.field_size_limit()),
        "environment": dict(os.environ),
    }


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.filterwarnings("error")
def test_run_in_four_threads_gives_identical_reports_and_keeps_settings():
    expected_html = render_html()
    expected_settings = get_settings()
    with ThreadPoolExecutor(4) as pool:
        actual = set(pool.map(render_html, range(12)))
    assert actual == {expected_html}
    assert get_settings() == expected_settings


@pytest.mark.parametrize("style", ["ggplot", "dark_background", "seaborn-v0_8-poster", "fivethirtyeight"])
def test_html_under_caller_style_is_unchanged(style):
    import matplotlib.style

    expected = render_html()
    with matplotlib.style.context([style, {"text.usetex": True, "svg.hashsalt": "salt"}]):
        actual = render_html()
    assert actual.splitlines() == expected.splitlines()


def test_blas_limit_overlapping_calls_restore_caller_value(monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    expected = threadpool_info()
    first = limit_blas_threads()
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(first.__enter__).result()
        with limit_blas_threads():
            other_thread.submit(first.__exit__, None, None, None).result()
            actual_limits = {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}
    assert actual_limits <= {1}
    assert threadpool_info() == expected


def test_term_built_in_four_threads_is_one_object(frequent_thread_switches):
    def build_terms(_):
        return [Term("exp", (Term("race", value=index),)) for index in range(20_000)]

    with ThreadPoolExecutor(4) as pool:
        expected, *others = pool.map(build_terms, range(4))
    assert all(actual == expected for actual in others)


def test_plugin_file_after_run_is_not_in_sys_modules(tmp_path):
    path = tmp_path / "empty.py"
    path.write_text("from bayesspec.plugin import hookimpl\n@hookimpl\ndef bayesspec_queries():\n    return []\n")
    bayesspec.run(SPEC, plugins=[path])
    assert "_bayesspec_plugin_empty" not in sys.modules


def count_threads_and_descriptors():
    return np.array([len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")])


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs /proc")
@pytest.mark.parametrize(("name", "copy_count"), [("large.csv", 0), ("large.csv.gz", 5)])
def test_run_on_large_file_with_reports_kept_leaks_nothing(tmp_path, monkeypatch, name, copy_count):
    content = b"y\n" + b"0.12345\n1.54321\n" * 40_000
    path = tmp_path / name
    path.write_bytes(gzip.compress(content) if copy_count else content)
    expected_html = bayesspec.run(FILE_SPEC, path)._repr_html_()
    gc.collect()
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    expected = count_threads_and_descriptors()
    reports = [bayesspec.run(FILE_SPEC, path) for _ in range(5)]
    assert reports[0]._repr_html_() == expected_html
    assert "data" in reports[1]["next"].plot().axes[0].get_legend_handles_labels()[1]
    assert (count_threads_and_descriptors() <= expected).all()
    assert len(list(temporary_directory.iterdir())) == copy_count
    del reports
    gc.collect()
    assert not list(temporary_directory.iterdir())
