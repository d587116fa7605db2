"""Arithmetic on the results of value queries, with error propagation."""

from typing import NamedTuple

import numpy as np

from bayesspec.expressions import Term, evaluate_expression, find_leaves
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.result_index import align_result_to_rows, build_result_index
from bayesspec.posterior.result_table import ResultTable


class Operands(NamedTuple):
    """The result rows of an expression, the values of its leaves in them, and the errors of its subquery leaves."""

    rows: KeyedTable
    values: dict[Term, FloatArray]
    errors: dict[Term, FloatArray]


def evaluate_operands(analysis: Analysis, expression: Term) -> Operands:
    """Evaluate the data leaves and subqueries of the non-random `expression` on `analysis`, in each result row."""
    rows = build_result_index(analysis, [expression])
    values = analysis.dataset.get_leaf_values(expression.leaves, rows)
    errors = {}
    for leaf in find_leaves([expression], "asked"):
        values[leaf], errors[leaf] = align_result_to_rows(analysis.get_subquery_result(leaf.value), rows)
    return Operands(rows, values, errors)


@ignore_float_errors
def evaluate_query_arithmetic(analysis: Analysis, expression: Term) -> ResultTable:
    """Return the `value` of `expression`, a function of value queries, on `analysis`. It is NaN if any of them is.

    The error is the sum over the subqueries of the largest change that the error of each can cause.
    """
    rows, leaf_values, leaf_errors = evaluate_operands(analysis, expression)
    value = evaluate_expression(expression, leaf_values) + np.zeros(len(rows))
    error = np.zeros(len(rows))
    for leaf, leaf_error in leaf_errors.items():
        lowered = evaluate_expression(expression, {**leaf_values, leaf: leaf_values[leaf] - leaf_error})
        raised = evaluate_expression(expression, {**leaf_values, leaf: leaf_values[leaf] + leaf_error})
        error += np.fmax(np.abs(lowered - value), np.abs(raised - value))
        value = np.where(np.isnan(leaf_values[leaf]), np.nan, value)
    subquery_results = [analysis.get_subquery_result(leaf.value) for leaf in leaf_errors]
    return ResultTable(rows, {"value": value}, error=error).with_combined_method(subquery_results)
