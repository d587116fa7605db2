"""What the command imports, in a process of its own."""

import subprocess
import sys

import pytest

COIN_SPEC = "data heads = 7\nprior p ~ Beta(1, 1)\nlikelihood heads ~ Binomial(20, p)\n"


def run_python(code):
    completed = subprocess.run([sys.executable, "-c", "import sys\n" + code], capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    return completed.stdout.strip()


@pytest.fixture
def run_coin_code(tmp_path):
    spec = tmp_path / "coin.bayes"
    spec.write_text(COIN_SPEC)
    return f"from bayesspec.cli import run_command; run_command(['run', {str(spec)!r}])\n"


def test_a_small_run_loads_nothing_heavy(run_coin_code):
    heavy_modules = [f"scipy.{name}" for name in ("stats", "optimize", "linalg")]
    heavy_modules += ["duckdb", "jinja2", "matplotlib", "pandas", "yaml"]
    # The compiled core of scipy.special links to scipy.linalg. Unregistering it exposes any other import of it.
    preamble = "import scipy.special; del sys.modules['scipy.linalg'], scipy.linalg\n"
    output = run_python(f"{preamble}{run_coin_code}print(sys.modules.keys() & {heavy_modules})")
    assert "Beta(8, 14)" in output
    assert output.endswith("set()")


def test_help_imports_no_numpy():
    output = run_python("from bayesspec.cli import run_command; run_command(['--help']); print('numpy' in sys.modules)")
    assert output.endswith("False")


def test_deferred_numpy_subpackages_load_on_first_use(run_coin_code):
    code = """
print("unittest" in sys.modules)
import numpy as np
from numpy.testing import assert_allclose
from scipy import stats
assert_allclose(np.ma.masked_invalid([1, np.nan, 3]).mean(), stats.norm(2).mean())
print(np.polynomial.Polynomial([1, 2])(3), "unittest" in sys.modules)
"""
    assert run_python(run_coin_code + code).splitlines()[-2:] == ["False", "7.0 True"]
