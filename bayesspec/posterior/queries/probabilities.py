"""`P`: the probability of an event, optionally conditional on another."""

from dataclasses import replace
from functools import partial

import numpy as np

from bayesspec.errors import NoAnswer, SpecError
from bayesspec.expressions import ONE, Term, apply_operation, substitute_subexpressions, to_expression
from bayesspec.inference.marginalization.conjugate import ConjugateFactor
from bayesspec.language import ast
from bayesspec.model.arguments import bind_arguments
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.model.tensors import map_elements
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.estimation import Estimands
from bayesspec.posterior.queries.elementwise import build_elementwise_query
from bayesspec.posterior.queries.estimands import compute_proportion_error, evaluate_estimands
from bayesspec.posterior.queries.scope import Query, QueryScope, Question
from bayesspec.posterior.result_index import build_result_index
from bayesspec.posterior.result_table import ResultTable


def evaluate_log_probability(
    analysis: Analysis, event: Term, rows: KeyedTable | None = None, avoid_underflow: bool = False
) -> ResultTable:
    """Return the log probability of `event` in `rows` of `analysis` as `value`, with the error of the probability.

    `avoid_underflow` keeps the logarithm finite for probabilities below the range of floating point.
    """
    estimands = Estimands(
        lambda distribution: ({"value": distribution.compute_log_probability(avoid_underflow)}, 1.0), "probability"
    )
    return evaluate_estimands(analysis, event, estimands, rows)


@ignore_float_errors
def _evaluate_probability(analysis: Analysis, event: Term) -> ResultTable:
    """Return the probability of `event` in `analysis` as the column `value`."""
    result = evaluate_log_probability(analysis, event)
    return result.with_columns(value=np.exp(result.columns["value"]))


def _match_point_condition(analysis: Analysis, condition: Term) -> tuple[Term, float] | None:
    """Return the leaf and the value if `condition` is ``variable == constant`` and can be imposed by substitution.

    That needs a continuous scalar variable that is independent of all others in `analysis`, and a value in its support.
    """
    if condition.op != "eq" or sorted(operand.op for operand in condition.args) != ["const", "unknown"]:
        return None
    constant, leaf = sorted(condition.args, key=lambda operand: operand.op)
    ref = leaf.value
    graph = analysis.graphs[ref.model_name]
    prior = graph.variables[ref.name].prior
    if graph.connected_variables[ref.name] != {ref.name} or prior.shape or prior.is_discrete:
        return None
    lower, upper = (constant if bound.leaves else bound for bound in prior.get_support())
    if not lower.value <= constant.value <= upper.value:
        return None
    if ref.keys and ref.name in graph.observed_ancestors:
        # The levels of an observed variable are known to be independent only under a conjugate update.
        factor = analysis.get_selected_plan(ref.model_name).find_marginalizing_factor(ref.name)
        if not isinstance(factor, ConjugateFactor):
            return None
    return leaf, constant.value


def _apply_point_conditions(analysis: Analysis, event: Term, condition: Term) -> tuple[Analysis, Term, Term]:
    """Fix the variables that conjuncts of `condition` set to constants.

    Return `analysis` and `event` with those values, and the remaining condition.
    """
    fixed_values = {}
    remaining_conjuncts = []
    for conjunct in condition.args if condition.op == "and" else (condition,):
        if point := _match_point_condition(analysis, conjunct):
            leaf, value = point
            fixed_values[leaf] = value
        else:
            remaining_conjuncts.append(conjunct)
    if not fixed_values:
        return analysis, event, condition
    replacements = {leaf: to_expression(value) for leaf, value in fixed_values.items()}
    event = substitute_subexpressions(event, replacements) & ONE
    return analysis.with_fixed_values(fixed_values), event, apply_operation("and", *remaining_conjuncts)


@ignore_float_errors
def _evaluate_conditional_probability(analysis: Analysis, event: Term, condition: Term) -> ResultTable:
    """Return the probability of `event` given `condition` in `analysis` as the column `value`."""
    rows = build_result_index(analysis, [event, condition])
    analysis, event, condition = _apply_point_conditions(analysis, event, condition)
    joint = evaluate_log_probability(analysis, event & condition, rows, avoid_underflow=True)
    marginal = evaluate_log_probability(analysis, condition, rows, avoid_underflow=True)
    log_marginal = marginal.columns["value"]
    if (log_marginal == -np.inf).all():
        reason = "has probability zero" if marginal.method != "sampling" else "is too rare to have been drawn"
        raise NoAnswer(f"the event that is given {reason}", fix="Give a narrow range of values, or a likelier event.")
    probability = np.minimum(np.exp(joint.columns["value"] - log_marginal), 1.0)
    ratio_error = (joint.error + probability * marginal.error) / np.exp(log_marginal)
    error = np.where(joint.error + marginal.error > 0, ratio_error, 0.0)
    result = joint.with_combined_method([joint, marginal])
    if result.effective_draws:
        # Both come from the same draws, so the ratio is a proportion of the draws that satisfy `condition`.
        error = np.fmin(error, compute_proportion_error(probability, result.effective_draws * np.exp(log_marginal)))
    return replace(result, columns={"value": probability}, error=error)


def _compile_probability(call: ast.Call, scope: QueryScope) -> Question:
    """Compile the `call` ``P(event, given=)`` in `scope` to the function that evaluates it."""
    arguments = bind_arguments(call, ["event"], ["given"])
    subject = scope.compile_event(arguments["event"])
    # A conjunction with 1 converts a binary variable to a Boolean expression.
    subject = replace(subject, value=map_elements(lambda event: event & ONE, subject.value))
    metadata = {"subject": arguments["event"].span.text}
    if "given" not in arguments:
        return build_elementwise_query(subject, _evaluate_probability, metadata)
    condition = scope.compile_event(arguments["given"]).value
    if not isinstance(condition, Term):
        raise SpecError("`given` is one event, and this is a list of them", arguments["given"].span)
    evaluate_element = partial(_evaluate_conditional_probability, condition=condition & ONE)
    return build_elementwise_query(subject, evaluate_element, metadata)


QUERIES = (Query("P", _compile_probability, is_value=True),)
