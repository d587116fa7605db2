"""Input above a limit is rejected quickly, large realistic specs run, and docs/limits.md lists the limits."""

import re
import resource
import sys
from importlib import import_module
from pathlib import Path

import pytest
from robustness.spec_runner import run_or_capture_error

import bayesspec

PACKAGE_DIRECTORY = Path(bayesspec.__file__).parent
LIMITS_PAGE = Path(__file__).parents[2] / "docs" / "limits.md"
NOT_LIMITS_ON_INPUT = {
    "posterior.convergence.MAX_INDIVIDUALLY_REFINED_ROWS",
    "posterior.convergence.MAX_USABLE_CHANGE",
    "inference.quadrature.refinement.MAX_NODES_BY_DIMENSION",
    "cli.explain.updates.MAX_DISPLAYED_LEVELS",
    "posterior.pushforward.variable_order.MAX_INTEGRATION_VARIABLES",
    "posterior.diagnostics.prior_data_conflict.MAX_TESTED_LEVELS",
}

COIN = "data y = [1, 0, 1]\nprior p ~ Beta(1, 1)\nlikelihood y ~ Bernoulli(p)\n"


def make_numbers(count):
    return [i % 7 + 1 for i in range(count)]


def make_identity_matrix(size):
    return [[int(row == column) for column in range(size)] for row in range(size)]


def repeat_lines(template, count):
    return "".join(template.format(i=i, next=i + 1) + "\n" for i in range(count))


def build_definition_chain(expression, count):
    """Define x0 as `p`, then `count` names as `expression`, in which `@` is the previous name."""
    return COIN + "define x0 = p\n" + repeat_lines("define x{next} = " + expression.replace("@", "x{i}"), count)


def build_exponential_aliases():
    return "define:\n  a0: &a0 [1, 1]\n" + repeat_lines("  a{next}: &a{next} [*a{i}, *a{i}]", 40)


OVERSIZED_SPECS = {
    "a huge spec": lambda: COIN + "#" * 33_000_000,
    "many statements": lambda: repeat_lines("prior u{i} ~ Beta(1, 1)", 100_000),
    "many models": lambda: COIN + repeat_lines("model m{i} {{\nweight 1\n}}", 1000),
    "a long sum": lambda: COIN + "query p" + " + p" * 100_000,
    "deep brackets": lambda: COIN + "query " + "abs(" * 10_000 + "p" + ")" * 10_000,
    "deep YAML": lambda: "define:\n  a: " + "[" * 10_000 + "]" * 10_000,
    "aliases that double": build_exponential_aliases,
    "lists that double": lambda: build_definition_chain("[@, @]", 60),
    "lists that multiply": lambda: build_definition_chain(f"[{', '.join('@' * 100)}]", 4),
    "a long chain": lambda: COIN + repeat_lines("define x{i} = x{next} + 1", 4000) + "define x4000 = p",
    "a deep chain": lambda: (
        COIN + repeat_lines("define x{i} = " + "abs(" * 50 + "x{next}" + ")" * 50, 45) + "define x45 = p"
    ),
    "a huge matrix": lambda: f"prior m ~ MultivariateNormal({make_numbers(510)}, cov={make_identity_matrix(510)})",
    "a huge unknown matrix": lambda: f"prior S ~ Wishart(200, {make_identity_matrix(100)})",
    "many categories": lambda: f"prior w ~ Dirichlet({make_numbers(20_000)})",
    "many components": lambda: f"prior p ~ Mixture([{', '.join(['Beta(1, 2)'] * 3000)}])",
    "many draws": lambda: COIN + "query draws(p, n=1e9)",
    "many combinations": lambda: (
        COIN
        + "define a = 1\ndefine b = 1\n"
        + f"query sensitivity(mean(a * b * p), a={make_numbers(1000)}, b={make_numbers(1000)})"
    ),
    "many unknowns to sample": lambda: (
        repeat_lines("prior b{i} ~ Cauchy(0, 1)", 400)
        + f"data y = 1\nlikelihood y ~ Cauchy({' + '.join(f'b{i}' for i in range(400))}, 1)\nquery mean(b1)"
    ),
}
LARGE_VALID_SPECS = {
    "a sum of 500 terms": (
        lambda: (
            repeat_lines("prior b{i} ~ Normal({i}, sd=1)", 500)
            + f"query mean({' + '.join(f'b{i}' for i in range(500))})"
        ),
        sum(range(500)),
    ),
    "100,000 numbers": (
        lambda: f"data y = {list(range(100_000))}\nprior m ~ Flat()\nlikelihood y ~ Normal(m, sd=1)\nquery mean(m)",
        49_999.5,
    ),
    "100,000 numbers in YAML": (
        lambda: (
            "prior: {m: Flat()}\nlikelihood:\n  y: Normal(m, sd=1)\nqueries: [mean(m)]\ndata:\n  y:\n"
            + repeat_lines("    - {i}", 100_000)
        ),
        49_999.5,
    ),
    "definitions that double": (lambda: build_definition_chain("@ + @", 90) + "query mean(x90)", 0.6 * 2**90),
    "a chain in order": (lambda: build_definition_chain("@ + 1", 1000) + "query mean(x1000)", 1000.6),
    "a chain backwards": (
        lambda: COIN + repeat_lines("define x{i} = x{next} + 1", 49) + "define x49 = p\nquery mean(x0)",
        49.6,
    ),
}


@pytest.fixture
def limit_memory():
    """Limit the address space to 1 GiB above its size after one warm-up run."""
    run_or_capture_error(COIN)
    previous_limits = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux":
        used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**30, previous_limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, previous_limits)


@pytest.mark.parametrize("name", OVERSIZED_SPECS)
def test_run_above_limit_fails_within_two_seconds(limit_memory, name):
    error = run_or_capture_error(OVERSIZED_SPECS[name](), timeout_seconds=2)
    assert isinstance(error, bayesspec.BayesspecError)
    assert re.search("limit|too deeply|from 1 to", error.cause)


@pytest.mark.parametrize("name", LARGE_VALID_SPECS)
def test_run_large_valid_spec_returns_expected_value(limit_memory, name):
    spec, expected = LARGE_VALID_SPECS[name]
    (result,) = run_or_capture_error(spec(), timeout_seconds=5).to_dict()["results"].values()
    assert result["rows"][0]["value"] == pytest.approx(expected)


def test_limits_page_matches_constants():
    documented_limits = {
        name: int(limit.replace(",", ""))
        for limit, name in re.findall(r"([\d,]+) \| `(\S+)` \|", LIMITS_PAGE.read_text())
    }
    actual_limits = {}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts).removesuffix(".__init__")
        for targets in re.findall(r"(?m)^([A-Z_, ]+) = ", path.read_text(encoding="utf-8")):
            for name in re.findall(r"\b(?:MOST|MAX)_\w+", targets):
                actual_limits[f"{module}.{name}"] = getattr(import_module(f"bayesspec.{module}"), name)
    assert documented_limits == {
        name: limit for name, limit in actual_limits.items() if name not in NOT_LIMITS_ON_INPUT
    }
