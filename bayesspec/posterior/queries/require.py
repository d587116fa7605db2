"""`require`: a condition on value queries, whose failure sets the exit status of a run."""

from itertools import product

import numpy as np

from bayesspec.errors import SpecError
from bayesspec.expressions import BOOLEAN_OPERATIONS, Term, evaluate_expression, find_leaves
from bayesspec.language import ast
from bayesspec.model.arguments import bind_arguments
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.queries.arithmetic import Operands, evaluate_operands
from bayesspec.posterior.queries.scope import Query, QueryScope, Question
from bayesspec.posterior.query_nodes import RANDOM_LEAF_OPERATIONS
from bayesspec.posterior.result_table import ResultTable

_MAX_PERTURBED_OPERANDS = 10  # All 2**n combinations of signs are evaluated.


def _is_value_query_condition(expression: Term) -> bool:
    """Return whether `expression` is a constant, or is Boolean and has no random leaf outside its subqueries."""
    if find_leaves([expression], *RANDOM_LEAF_OPERATIONS):
        return False
    return expression.op in BOOLEAN_OPERATIONS or not expression.leaves


def _can_flip_within_error(condition: Term, operands: Operands) -> bool:
    """Return whether shifting `operands` by their errors changes the truth value of `condition` in any row."""
    _, values, errors = operands
    is_true = evaluate_expression(condition, values) != 0
    inexact_leaves = [leaf for leaf, error in errors.items() if np.any(error > 0)][:_MAX_PERTURBED_OPERANDS]
    for signs in product((-1, 1), repeat=len(inexact_leaves)):
        shifted = {leaf: values[leaf] + sign * errors[leaf] for leaf, sign in zip(inexact_leaves, signs, strict=True)}
        is_true_when_shifted = evaluate_expression(condition, {**values, **shifted}) != 0
        if np.any(is_true_when_shifted != is_true):
            return True
    return False


def _evaluate_requirement(analysis: Analysis, condition: Term, source_text: str) -> ResultTable:
    """Return the column `passed` for `condition` in `analysis`, with None where a subquery has no value.

    If numerical error could change the outcome, add a warning that quotes `source_text`.
    """
    operands = evaluate_operands(analysis, condition)
    rows, values, errors = operands
    if _can_flip_within_error(condition, operands):
        message = f"`{source_text}` is within its numerical error of going the other way."
        analysis.warning_collector.add_warning("close_call", message)
    passed = np.broadcast_to(evaluate_expression(condition, values) != 0, len(rows)).astype(object)
    for leaf in errors:
        passed[np.isnan(values[leaf])] = None
    max_error = np.max([np.zeros(len(rows)), *errors.values()], axis=0)
    metadata = {"subject": source_text}
    if len(errors) == len(rows) == 1:
        (leaf,) = errors
        metadata["figure"] = repr(float(values[leaf][0]))
    result = ResultTable(rows, {"passed": passed}, error=max_error, metadata=metadata)
    return result.with_combined_method([analysis.get_subquery_result(leaf.value) for leaf in errors])


def _compile_require(call: ast.Call, scope: QueryScope) -> Question:
    """Compile the `call` ``require(condition)`` in `scope` to the function that evaluates it."""
    syntax = bind_arguments(call, ["condition"])["condition"]
    condition = scope.compile_subject(syntax).value
    if not isinstance(condition, Term) or not _is_value_query_condition(condition):
        fix = "Say how sure you must be, as in require(P(p > 0.5) > 0.95)."
        raise SpecError("`require` takes a condition on value queries", syntax.span, fix)
    return lambda analysis: _evaluate_requirement(analysis, condition, syntax.span.text)


QUERIES = (Query("require", _compile_require),)
