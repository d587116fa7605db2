"""Each scalar distribution in docs/distributions.md equals the scipy.stats distribution in its table row."""

import math
import re

import pytest
from docs.pages import ROOT
from scipy import stats

import bayesspec

VALUES = {"mean": 1.5, "sd": 0.7, "df": 6, "loc": -1, "scale": 2.5, "lower": 2, "upper": 9, "shape": 3.5, "rate": 1.7}
VALUES |= {"mu": 0.4, "alpha": 4, "beta": 6, "p": 0.3, "n": 12, "shift": 3, "r": 5, "N": 30, "K": 11, "power": 1.4}
ROWS = re.findall(
    r"^\| `(\w+)\((.*?)\)`.*\| `(\w+\(.*\))` \|$", (ROOT / "docs/distributions.md").read_text("utf-8"), re.M
)
SCALARS = [row for row in ROWS if not re.match("Multi|Dirichlet|.*Wishart", row[0])]


@pytest.mark.parametrize(("name", "signature", "scipy_call"), SCALARS, ids=[row[0] for row in SCALARS])
def test_documented_scipy_equivalent_has_same_quantiles(name, signature, scipy_call):
    canonical_arguments = re.sub(r"(\w+)=(\\\|\w+=)*(?=,|$)", r"\1=\1", signature)
    spec = {
        "define": VALUES,
        "prior": {"x": f"{name}({canonical_arguments})"},
        "queries": {"q": "quantile(x, [0.21, 0.87])"},
    }
    expected = eval(f"stats.{scipy_call}", {"stats": stats, "exp": math.exp, **VALUES})
    assert bayesspec.run(spec)["q"]["value"] == pytest.approx(expected.ppf([0.21, 0.87]))
