"""Helpers that run a spec whose data are arrays, and check its results."""

import json

import numpy as np

import bayesspec


def build_spec_text(statements, **data):
    """Return a spec with inline `data` and `statements`, which are separated by semicolons or newlines."""
    lines = [f"data {name} = {json.dumps(np.asarray(values).tolist())}" for name, values in data.items()]
    return "\n".join([*lines, *(line.strip() for line in statements.replace(";", "\n").splitlines())]) + "\n"


def run_spec(statements, engine=None, seed=None, **data):
    return bayesspec.run(build_spec_text(statements, **data), engine=engine, seed=seed)


def get_first_estimate(row):
    return next(row[name] for name in ("mean", "value", "log_evidence") if name in row)


def assert_within_reported_error(result, expected, row=0, expected_error=0.0):
    """Assert that the first estimate in `row` of `result` is within its error plus `expected_error` of `expected`."""
    actual = result.rows[row]
    assert abs(get_first_estimate(actual) - expected) <= actual["error"] + expected_error, (
        result.name,
        actual,
        expected,
    )
