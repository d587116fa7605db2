"""The continuity and differentiability of expressions whose answer is known."""

import numpy as np
import pytest

from bayesspec.expressions import Term, apply_operation
from bayesspec.expressions.smoothness import find_nonsmooth_nodes, has_discontinuity

X = Term("number", value=("table", "x"))
Y = Term("number", value=("table", "y"))
FLOOR = apply_operation("floor", X)
CALL = apply_operation("call", np.tanh, X)
BRANCH = apply_operation("where", X < 0, X, Y)


@pytest.mark.parametrize(
    ("expression", "is_discontinuous", "expected_nodes"),
    [
        (X, False, []),
        (apply_operation("exp", X) / (1 + Y**2), False, []),
        (X * apply_operation("floor", 2.5), False, []),
        (apply_operation("where", np.array([1.0, 0.0]), X, Y), False, []),
        (apply_operation("where", np.array([1.0, 0.0]), abs(X), Y), False, [abs(X)]),
        (abs(X - Y) + 1, False, [abs(X - Y)]),
        (CALL, False, [CALL]),
        (apply_operation("exp", FLOOR), True, [FLOOR]),
        (Y * (X < 0), True, [X < 0]),
        (BRANCH, True, [X < 0, BRANCH]),
    ],
)
def test_smoothness_known_expression_reports_jumps_and_kinks(expression, is_discontinuous, expected_nodes):
    assert has_discontinuity([expression]) == is_discontinuous
    assert find_nonsmooth_nodes([expression]) == expected_nodes


def test_smoothness_several_expressions_report_shared_node_once():
    assert has_discontinuity([Y, FLOOR + 1])
    assert find_nonsmooth_nodes([FLOOR + 1, FLOOR * Y]) == [FLOOR]
