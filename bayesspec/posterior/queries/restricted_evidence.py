"""The evidence of a model that is restricted to an event, relative to that of the unrestricted model."""

from dataclasses import replace

import numpy as np

from bayesspec.distributions import Distribution
from bayesspec.errors import NoAnswer, Span
from bayesspec.expressions import Term, substitute_subexpressions
from bayesspec.expressions.smoothness import has_discontinuity
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.model.graph import ModelGraph, VariableRef, find_variable_names, find_variable_refs
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.evidence import compute_log_evidence
from bayesspec.posterior.queries.estimands import build_estimands, evaluate_estimands, reshape_points_for_batch
from bayesspec.posterior.queries.probabilities import evaluate_log_probability
from bayesspec.posterior.query_nodes import replace_scalar_posterior_form
from bayesspec.posterior.result_table import ResultTable

_MAX_LOG_EVIDENCE_ERROR = 0.5  # With a larger error, the Bayes factor has no significant digit.
_NEAR_ZERO = 1e-60  # Approximates the limit at 0; its square and inverse square are still normal floats.


def _is_continuous_comparison(analysis: Analysis, comparison: Term) -> bool:
    """Return whether both sides of `comparison` are continuous in variables whose `analysis` priors have no atoms."""
    has_atoms = any(analysis.get_variable(ref).prior.has_atoms for ref in find_variable_refs([comparison]))
    return not has_atoms and not has_discontinuity(comparison.args)


def _build_log_ratio_table(
    numerator: ResultTable, denominator: ResultTable, rows: KeyedTable, error: FloatArray | float
) -> ResultTable:
    """Return the only column of `numerator` minus that of `denominator` as `log_evidence` in `rows`, with `error`."""
    (log_numerator,) = numerator.columns.values()
    (log_denominator,) = denominator.columns.values()
    result = ResultTable(rows, {"log_evidence": log_numerator - log_denominator}, error=error)
    return result.with_combined_method([denominator, numerator])


def _compute_relative_error(log_probability: ResultTable) -> FloatArray:
    """Return the error of the probability in `log_probability` divided by that probability, or 0 if it is exact."""
    error = log_probability.error
    return np.where(error > 0, error / np.exp(log_probability.columns["value"]), 0.0)


@ignore_float_errors
def compute_restricted_log_evidence(analysis: Analysis, event: Term, rows: KeyedTable, span: Span) -> ResultTable:
    """Return, for `rows`, the log evidence of a model of `analysis` restricted to `event`, minus that of the model.

    This is the log ratio of the event's posterior to its prior probability, or density. Errors point to `span`.
    """
    if event.op in ("eq", "ne") and _is_continuous_comparison(analysis, event):
        if event.op == "eq":
            return _compute_savage_dickey_ratio(analysis, event, rows, span)
        return ResultTable(rows, {"log_evidence": np.zeros(len(rows))})
    prior_event = replace_scalar_posterior_form(event, "prior")
    prior = evaluate_log_probability(analysis, prior_event, rows, avoid_underflow=True)
    if (prior.columns["value"] == -np.inf).any():
        if event.op != "eq":
            cause = "the prior gives this event no probability, so the model cannot be restricted to it"
            raise NoAnswer(cause, span, "A point hypothesis is one equality. Make several a rival model.")
        return _compute_savage_dickey_ratio(analysis, event, rows, span)
    posterior = evaluate_log_probability(analysis, event, rows, avoid_underflow=True)
    error = _compute_relative_error(prior) + _compute_relative_error(posterior)
    if np.any(error > _MAX_LOG_EVIDENCE_ERROR):
        raise _make_rare_event_error(span)
    return _build_log_ratio_table(posterior, prior, rows, error)


def _compute_savage_dickey_ratio(analysis: Analysis, equality: Term, rows: KeyedTable, span: Span) -> ResultTable:
    """Return the log ratio of posterior to prior density at the point `equality`, in `rows` of `analysis`.

    If the fit is inexact or the prior has no density there, refit at the point if possible. Errors point to `span`.
    """
    quantity, other_side = sorted(equality.args, key=lambda operand: not operand.leaves)
    if other_side.leaves:
        quantity = quantity - other_side
        point = 0.0
    else:
        point = other_side.value
    prior = _evaluate_log_density(analysis, replace_scalar_posterior_form(quantity, "prior"), point, rows)
    has_prior_density = not np.isinf(prior.columns["value"]).any()
    model_name = find_variable_refs([quantity])[0].model_name
    if analysis.get_selected_plan(model_name).remaining_variables or not has_prior_density:
        refit_result = _refit_at_or_near_point(analysis, quantity, point, rows)
        if refit_result:
            return refit_result
    if not has_prior_density:
        raise NoAnswer("the prior's density at this point is zero or infinite, so it is no hypothesis", span)
    posterior = _evaluate_log_density(analysis, quantity, point, rows)
    is_inaccurate = (posterior.error > _MAX_LOG_EVIDENCE_ERROR) | (posterior.columns["value"] == -np.inf)
    if posterior.method != "exact" and np.any(is_inaccurate):
        raise _make_rare_event_error(span)
    return _build_log_ratio_table(posterior, prior, rows, prior.error + posterior.error)


def _make_rare_event_error(span: Span) -> NoAnswer:
    """Build the error that the hypothesis at `span` is too improbable for its evidence to be computed."""
    fix = "The data speak strongly against it. For a figure, make it a rival under `models`."
    return NoAnswer("this lies too far out in the posterior for its evidence to be computed", span, fix)


def _evaluate_log_density(analysis: Analysis, expression: Term, point: float, rows: KeyedTable) -> ResultTable:
    """Return the log density of `expression` at `point`, in `rows` of `analysis`, as the column `value`."""

    def compute_columns(distribution: Distribution) -> dict[str, FloatArray]:
        return {"value": distribution.log_density(reshape_points_for_batch(distribution, [point]))}

    return evaluate_estimands(analysis, expression, build_estimands(compute_columns, use_absolute_error=True), rows)


def _refit_at_or_near_point(analysis: Analysis, quantity: Term, point: float, rows: KeyedTable) -> ResultTable | None:
    """Return the log evidence ratio in `rows` of `analysis` with `quantity` fixed at `point`, or None if unsupported.

    If the refit fails at 0, retry just above it: a scale of 0 is invalid, but the evidence has a limit there.
    """
    try:
        return _refit_at_point(analysis, quantity, point, rows)
    except NoAnswer:
        if point:
            raise
        return _refit_at_point(analysis, quantity, _NEAR_ZERO, rows)


def _fix_variable(graph: ModelGraph, leaf: Term, value: float) -> ModelGraph:
    """Return `graph` without the scalar variable `leaf`, which is replaced by the constant `value`."""

    def substitute_value(expression: Term) -> Term:
        return substitute_subexpressions(expression, {leaf: Term("const", value=value)})

    variables = {
        name: replace(variable, prior=variable.prior.map_expressions(substitute_value))
        for name, variable in graph.variables.items()
        if name != leaf.value.name
    }
    factors = tuple(
        replace(
            factor,
            distribution_spec=factor.distribution_spec.map_expressions(substitute_value),
            latent_condition=substitute_value(factor.latent_condition),
        )
        for factor in graph.likelihood_factors
    )
    return replace(graph, variables=variables, likelihood_factors=factors)


def _refit_at_point(analysis: Analysis, quantity: Term, point: float, rows: KeyedTable) -> ResultTable | None:
    """Refit `analysis` with `quantity` fixed at `point`, and return the log ratio of the two evidences in `rows`.

    This is accurate in any tail. Return None unless `quantity` is a scalar variable whose prior depends on no other.
    """
    if quantity.op != "unknown" or quantity.value.keys or quantity.value.element:
        return None
    ref: VariableRef = quantity.value
    prior = analysis.get_variable(ref).prior
    if find_variable_names(prior.get_expressions()):
        return None
    lower, upper = prior.get_support()
    if not lower.leaves and not upper.leaves and not lower.value <= point <= upper.value:
        raise NoAnswer(f"the prior of `{ref.name}` rules out the value {point:g}")
    restricted_graph = _fix_variable(analysis.graphs[ref.model_name], quantity, point)
    restricted_analysis = analysis.with_dataset(analysis.dataset, {ref.model_name: restricted_graph})
    restricted = compute_log_evidence(restricted_analysis, ref.model_name).take_rows(rows.group_indices)
    unrestricted = compute_log_evidence(analysis, ref.model_name).take_rows(rows.group_indices)
    return _build_log_ratio_table(restricted, unrestricted, rows, restricted.error + unrestricted.error)
