"""`evidence`, `compare` and `bayes_factor`: compare models, or events within one model, by their evidence."""

import math
from collections.abc import Sequence

import numpy as np

from bayesspec.errors import NoAnswer, SpecError, suggest_closest_name
from bayesspec.expressions import ONE, Term
from bayesspec.language import ast
from bayesspec.model.arguments import bind_arguments
from bayesspec.model.tensors import flatten_elements
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.evidence import (
    check_models_comparable,
    check_no_improper_priors,
    compute_log_evidence,
    compute_model_probabilities,
    find_improper_priors,
)
from bayesspec.posterior.queries.restricted_evidence import compute_restricted_log_evidence
from bayesspec.posterior.queries.scope import Query, QueryScope, Question
from bayesspec.posterior.query_nodes import RANDOM_LEAF_OPERATIONS, iterate_nested_leaves
from bayesspec.posterior.result_index import build_result_index
from bayesspec.posterior.result_table import ResultTable

# Jeffreys's grades of evidence, each with its minimum Bayes factor.
_JEFFREYS_SCALE = ((1, "weak"), (3, "moderate"), (10, "strong"), (30, "very strong"), (100, "decisive"))
_MIN_GRADED_BAYES_FACTOR = 1.005  # A smaller one rounds to 1.00.


def _match_model_name(syntax: ast.ExpressionNode, scope: QueryScope) -> str | None:
    """Return the name of the model in `scope` that `syntax` names, bare or quoted, or None."""
    match syntax:
        case ast.Name(name=name) | ast.Text(value=name) if name in scope.models.graphs:
            return name
    return None


def _make_undefined_model_error(syntax: ast.ExpressionNode, scope: QueryScope) -> SpecError:
    """Build the error that `syntax` names no model, suggesting the closest name in `scope`."""
    suggestion = suggest_closest_name(syntax.span.text, filter(None, scope.models.graphs), "models")
    fix = suggestion or "Declare rivals under `models`."
    return SpecError(f"there is no model `{syntax.span.text}`", syntax.span, fix)


def _compile_evidence(call: ast.Call, scope: QueryScope) -> Question:
    """Compile the `call` ``evidence(model)`` to the function that evaluates it. The default is the model of `scope`."""
    model_argument = bind_arguments(call, [], ["model"]).get("model")
    if model_argument:
        model_name = _match_model_name(model_argument, scope)
        if not model_name:
            raise _make_undefined_model_error(model_argument, scope)
    else:
        model_name = scope.model_name
        scope.depends_on_model = True
    scope.compilation_context.needs_evidence = True

    def compute_result(analysis: Analysis) -> ResultTable:
        check_no_improper_priors(find_improper_priors(analysis, model_name))
        return compute_log_evidence(analysis, model_name)

    return compute_result


def _compile_compare(call: ast.Call, scope: QueryScope) -> Question:
    """Compile the `call` ``compare()`` to a function that returns the probability of each model in `scope`."""
    bind_arguments(call, [])
    if None in scope.models.graphs:
        raise SpecError("`compare` needs rival models", call.span, "Declare them under `models`.")
    scope.compilation_context.needs_evidence = True
    return lambda analysis: compute_model_probabilities(analysis, call.span)


def _describe_evidence(log_bayes_factor: FloatArray, labels: Sequence[str]) -> np.ndarray:
    """Return Jeffreys's grade of each `log_bayes_factor` as text that names the favored of the two `labels`."""
    magnitude = np.exp(np.abs(log_bayes_factor))
    descriptions = np.full(len(log_bayes_factor), None, dtype=object)
    for min_factor, grade in _JEFFREYS_SCALE:
        for label, is_favored in zip(labels, (log_bayes_factor > 0, log_bayes_factor < 0), strict=True):
            descriptions[is_favored & (magnitude >= min_factor)] = f"{grade} evidence for {label}"
    descriptions[magnitude < _MIN_GRADED_BAYES_FACTOR] = "no evidence either way"
    return descriptions


@ignore_float_errors
def _compute_bayes_factor(first: ResultTable, second: ResultTable, labels: Sequence[str]) -> ResultTable:
    """Return the Bayes factor of `first` over `second`, which hold `log_evidence` up to a shared constant.

    `labels` names the two hypotheses. The column `probability` is that of the first, at equal prior odds.
    """
    log_bayes_factor = first.columns["log_evidence"] - second.columns["log_evidence"]
    bayes_factor = np.exp(log_bayes_factor)
    columns = {
        "bayes_factor": bayes_factor,
        "log10": log_bayes_factor / math.log(10),
        "probability": 1 / (1 + np.exp(-log_bayes_factor)),
        "reading": _describe_evidence(log_bayes_factor, labels),
    }
    error = np.nan_to_num(bayes_factor * np.expm1(first.error + second.error), nan=0.0, posinf=np.inf)
    metadata = {"first": labels[0], "second": labels[1]}
    return ResultTable(first.row_keys, columns, error=error, metadata=metadata).with_combined_method([first, second])


def _compile_bayes_factor(call: ast.Call, scope: QueryScope) -> Question:
    """Compile the `call` ``bayes_factor(first, second)`` in `scope`, for two models or two events, to its evaluator."""
    hypotheses = list(bind_arguments(call, ["first", "second"]).values())
    labels = [hypothesis.span.text for hypothesis in hypotheses]
    model_names = [_match_model_name(hypothesis, scope) for hypothesis in hypotheses]
    if not any(model_names):
        return _compile_event_bayes_factor(hypotheses, labels, scope)
    if not all(model_names):
        raise _make_undefined_model_error(hypotheses[model_names.index(None)], scope)
    scope.compilation_context.needs_evidence = True

    def compute_result(analysis: Analysis) -> ResultTable:
        check_models_comparable(analysis, model_names, call.span)
        first, second = (compute_log_evidence(analysis, name) for name in model_names)
        is_impossible = np.maximum(first.columns["log_evidence"], second.columns["log_evidence"]) == -np.inf
        analysis.record_failures_where(is_impossible, NoAnswer("the data are impossible under both models"))
        return _compute_bayes_factor(first, second, labels)

    return compute_result


def _compile_hypothesis(syntax: ast.ExpressionNode, scope: QueryScope) -> Term:
    """Compile `syntax` in `scope` to one Boolean expression in posterior latent variables, or raise `SpecError`."""
    model_scopes = scope.models.scopes.values()
    declared_names = {name for model_scope in model_scopes for name in (*model_scope.priors, *model_scope.defines)}
    if isinstance(syntax, ast.Name) and syntax.name not in declared_names:
        raise _make_undefined_model_error(syntax, scope)
    event = scope.compile_event(syntax).value
    leaves = list(iterate_nested_leaves(flatten_elements(event), *RANDOM_LEAF_OPERATIONS, "asked"))
    are_posterior_variables = all(leaf.op == "unknown" and leaf.value.form == "posterior" for leaf in leaves)
    if not (isinstance(event, Term) and leaves and are_posterior_variables):
        raise SpecError("a hypothesis is a model's name, or one event about unknowns", syntax.span)
    return event & ONE


def _compile_event_bayes_factor(
    hypotheses: Sequence[ast.ExpressionNode], labels: Sequence[str], scope: QueryScope
) -> Question:
    """Compile the Bayes factor between two `hypotheses`, named `labels`, that are events in one model of `scope`."""
    events = [_compile_hypothesis(hypothesis, scope) for hypothesis in hypotheses]
    if len({leaf.value.model_name for leaf in iterate_nested_leaves(events, "unknown")}) > 1:
        raise SpecError("both events must be about the unknowns of one model", hypotheses[1].span)

    def compute_result(analysis: Analysis) -> ResultTable:
        rows = build_result_index(analysis, events)
        first = compute_restricted_log_evidence(analysis, events[0], rows, hypotheses[0].span)
        second = compute_restricted_log_evidence(analysis, events[1], rows, hypotheses[1].span)
        return _compute_bayes_factor(first, second, labels)

    return compute_result


QUERIES = (
    Query("evidence", _compile_evidence),
    Query("compare", _compile_compare),
    Query("bayes_factor", _compile_bayes_factor),
)
