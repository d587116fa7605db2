"""Runs one model on batches of synthetic data through saved priors, and on all the data at once."""

from dataclasses import dataclass, field

import numpy as np
import pytest

import bayesspec


@dataclass
class Case:
    prior: str
    """Statements in `.bayes` syntax, which the saved prior replaces."""
    other_statements: str
    queries: list[str]
    columns: dict = field(default_factory=dict)
    """Columns beside, or in place of, those of `generate_columns`."""
    proper: bool = True
    tolerance: float = 1e-9


ROW_COUNT = 60
BATCH_SLICES = [slice(0, 24), slice(24, 42), slice(42, ROW_COUNT)]


def generate_columns(**extra_columns):
    """Each later batch lacks a level of `g` and of `store` that came before, and adds a new one."""
    rng = np.random.default_rng(7)
    g = np.array(["a", "b", "c"] * 8 + ["b", "c", "d"] * 6 + ["a", "d", "e"] * 6)
    x, z = rng.normal(size=(2, ROW_COUNT))
    store = np.char.add(g, rng.choice(["1", "2"], ROW_COUNT))
    k = rng.binomial(9, 0.4, ROW_COUNT)
    columns = {
        "g": g,
        "store": store,
        "day": np.array(["mon", "tue"] * 12 + ["tue", "wed"] * 18),
        "rival": np.roll(g, 1),
        "site": np.array(["x", "x", "y", "y"] * 6 + ["y", "z"] * 9 + ["x", "z"] * 9),
        "size": np.array([ord(label) - 95.0 for label in g]),
        "x": x,
        "z": z,
        "y": 1 + 2 * x - z + rng.normal(size=ROW_COUNT),
        "w": x + rng.normal(size=ROW_COUNT),
        "t": 1 + rng.gamma(2.0, size=ROW_COUNT),
        "k": k,
        "rest": 9 - k,
        "hit": rng.integers(0, 2, ROW_COUNT),
        "mode": rng.choice(["bus", "car", "on foot"], ROW_COUNT),
    }
    return columns | extra_columns


def build_spec(prior, other_statements, queries):
    return "\n".join([prior, other_statements, *(f"query q{i} = {query}" for i, query in enumerate(queries))]) + "\n"


def assert_results_equal(first, second, tolerance=1e-9):
    assert list(first) == list(second)
    for name in first:
        assert first[name].method == second[name].method, name
        assert [row["group"] for row in first[name]] == [row["group"] for row in second[name]], name
        for first_row, second_row in zip(first[name], second[name], strict=True):
            for column in first_row.keys() - {"group", "distribution", "parameters", "error"}:
                row_tolerance = tolerance + 10 * max(first_row.get("error") or 0, second_row.get("error") or 0)
                expected_value = (
                    None
                    if second_row[column] is None
                    else pytest.approx(second_row[column], rel=row_tolerance, abs=row_tolerance)
                )
                assert first_row[column] == expected_value, (name, column, first_row)


def assert_batches_match_single_run(case, directory, plugins=()):
    """Check that three chained batches give the results and log evidence of one run. Return the last saved prior."""
    columns = generate_columns(**case.columns)
    prior_path = directory / "saved.yaml"
    queries = [*case.queries, *(["evidence()"] if case.proper else [])]
    expected = bayesspec.run(build_spec(case.prior, case.other_statements, queries), columns, plugins=plugins)
    prior_path.unlink(missing_ok=True)
    log_evidence = 0.0
    for batch_index, batch_slice in enumerate(BATCH_SLICES):
        prior = f'prior "{prior_path.as_posix()}"' if batch_index else case.prior
        batch_queries = queries if batch_slice is BATCH_SLICES[-1] else ["evidence()" if case.proper else "1"]
        batch = {name: column[batch_slice] for name, column in columns.items()}
        report = bayesspec.run(
            build_spec(prior, case.other_statements, batch_queries), batch, output=prior_path, plugins=plugins
        )
        log_evidence += sum(list(report.values())[-1]["log_evidence"]) if case.proper else 0.0
    names = list(expected)[: len(case.queries)]
    actual_results = {name: report[name] for name in names}
    assert_results_equal({name: expected[name] for name in names}, actual_results, case.tolerance)
    if case.proper:
        assert log_evidence == pytest.approx(sum(list(expected.values())[-1]["log_evidence"]), rel=case.tolerance)
    return prior_path.read_text(encoding="utf-8")
