"""Run one query on a model, and compare the result with an independent reference value."""

import numpy as np

import bayesspec


def run_query(model, query):
    return bayesspec.run(f"{model}\nquery q = {query}\n")["q"]


def assert_query_result(model, query, expected, column="value", rtol=1e-8):
    """Assert that `column` is within its reported error of `expected`, and that this error is at most 3%."""
    result = run_query(model, query)
    error = result["error"] if result.method != "exact" else 0.0
    expected = np.broadcast_to(expected, len(result))
    assert np.all(np.abs(result[column] - expected) <= 1.5 * error + rtol * np.abs(expected) + 1e-14), result
    assert np.all(error <= 0.03 * np.maximum(np.abs(expected), 1)), result


def build_unit_quadrature_rule(size=200):
    """Return `size` Gauss-Legendre nodes and weights on (0, 1)."""
    nodes, weights = np.polynomial.legendre.leggauss(size)
    return (nodes + 1) / 2, weights / 2
