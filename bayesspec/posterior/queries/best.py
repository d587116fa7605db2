"""`best`: the probability that each alternative is the largest or the smallest, and the expected loss of choosing it.

An *alternative* is one of the query's expressions in one result row. Those of one `by` group form a *comparison group*.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from bayesspec.distributions import Distribution, Mixture
from bayesspec.errors import SpecError
from bayesspec.expressions import Term
from bayesspec.language import ast
from bayesspec.model.arguments import bind_arguments, parse_choice
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.model.random_variables import are_independent
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.monte_carlo import RandomStream
from bayesspec.numerics.quadrature import QuadratureUnsupported
from bayesspec.numerics.segments import SegmentReducer
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.boundary_checks import check_ranking_resolvable
from bayesspec.posterior.convergence import MAX_USABLE_CHANGE, ConvergenceMonitor, RefinementStep
from bayesspec.posterior.estimation import estimate_with_error
from bayesspec.posterior.pushforward.rules.argmax import compute_argmax_statistics
from bayesspec.posterior.pushforward.variable_order import IntegrationContext
from bayesspec.posterior.queries.elementwise import add_element_keys, get_keys_and_elements
from bayesspec.posterior.queries.estimands import MEAN_ESTIMANDS, compute_proportion_error
from bayesspec.posterior.queries.scope import Query, QueryScope, Question
from bayesspec.posterior.result_index import build_result_index, find_computable_rows, partition_rows_by_structure
from bayesspec.posterior.result_table import ResultTable
from bayesspec.posterior.substitution import RefinementLimitReached
from bayesspec.posterior.variable_resolution import (
    QuadratureSubstitution,
    compute_effective_draws,
    draw_joint_samples,
    find_continuous_remaining_leaves,
)

_ROW_CHUNK_SIZE = 4000  # Approximate rows per comparison, to bound memory. A group is never split.
_MAX_NODE_ALTERNATIVE_PAIRS = 300_000  # Above this, sampling is faster than quadrature (empirical).
_VALUE_CHUNK_SIZE = 4_000_000  # Draws times alternatives in one simulation, to bound memory.
_DRAW_COUNT_FACTOR = 4  # Multiple of the `draws` setting, so that resampling adds little to the fit's own error.


def _build_alternatives(rows: KeyedTable, expressions: Sequence[Term]) -> tuple[KeyedTable, SegmentReducer]:
    """Return `rows` with each row repeated for each of `expressions`, and a reducer over their comparison groups."""
    alternatives = rows.take_rows(np.repeat(np.arange(len(rows)), len(expressions)))
    _, comparison_indices = np.unique(alternatives.group_indices, return_inverse=True)
    return alternatives, SegmentReducer(comparison_indices, int(comparison_indices.max(initial=-1)) + 1)


def _build_conditional_distributions(
    substitution: QuadratureSubstitution, expressions: Sequence[Term], rows: KeyedTable
) -> tuple[Distribution, FloatArray]:
    """Return the distributions of `expressions` in `rows` given each node of `substitution`, and the nodes' weights.

    The batch shape is ``(node_count, alternative_count)``. Raise `QuadratureUnsupported` if they are dependent.
    """
    distributions = [substitution.build_distribution(expression, rows) for expression in expressions]
    if not are_independent([distribution.expression for distribution in distributions]):
        raise QuadratureUnsupported("the alternatives are not independent given the fit's nodes")
    log_weights = distributions[-1].log_weights
    node_weights = np.ones(1) if log_weights is None else np.exp(log_weights)
    if len(expressions) == 1:
        return distributions[0].build_conditional(), node_weights
    # A mixture with one-hot weights selects each alternative's own expression.
    alternatives, _ = _build_alternatives(rows, expressions)
    one_hot_weights = np.tile(np.eye(len(expressions)), len(rows))[:, None]
    components = [
        substitution.build_distribution(expression, alternatives).build_conditional() for expression in expressions
    ]
    return Mixture(components, list(one_hot_weights)), node_weights


def _update_monitor(
    monitor: ConvergenceMonitor, refinement_index: int, change: FloatArray, inner_error: FloatArray, node_count: int
) -> tuple[FloatArray, bool]:
    """Record in `monitor` the `change` of each probability at `refinement_index`, which has `node_count` nodes.

    Return the errors, including `inner_error`, and whether all probabilities have converged.
    """
    difference = np.abs(change)[None]
    # The probabilities of one comparison sum to 1, so their errors are judged against 1.
    unit = np.ones_like(difference)
    row_indices = np.arange(len(change))
    step = RefinementStep(
        refinement_index, row_indices, {"probability": difference}, difference, unit, unit, inner_error, node_count
    )
    (error,), needs_refinement = monitor.update(step)
    return error, not needs_refinement.any()


def _compare_by_quadrature(
    analysis: Analysis, expressions: Sequence[Term], rows: KeyedTable, sign: float
) -> ResultTable:
    """Return each alternative's `probability` and `expected_loss` for the maximum of `sign` times `expressions`.

    Raise `QuadratureUnsupported` unless the alternatives in `rows` are independent given each node of the fit in
    `analysis`, and the grid converges.
    """
    if any(find_continuous_remaining_leaves(analysis, expression) for expression in expressions):
        raise QuadratureUnsupported("an alternative is a direct function of a variable on the grid")
    if len(partition_rows_by_structure(analysis, expressions, rows)) > 1:
        raise QuadratureUnsupported("the alternatives do not have the same random variables in all rows")
    alternatives, comparison_groups = _build_alternatives(rows, expressions)
    monitor = ConvergenceMonitor(len(alternatives), is_probability=True)
    result = None
    for refinement_index in count():
        context = IntegrationContext()
        substitution = QuadratureSubstitution(analysis, context, refinement_index)
        try:
            distribution, node_weights = _build_conditional_distributions(substitution, expressions, rows)
        except RefinementLimitReached:
            break
        node_count = len(node_weights)
        if node_count > 1 and node_count * len(alternatives) > _MAX_NODE_ALTERNATIVE_PAIRS:
            break
        probability, loss, error = (
            node_weights @ np.broadcast_to(statistic, (node_count, len(alternatives)))
            for statistic in compute_argmax_statistics(distribution, comparison_groups, sign)
        )
        error = error + context.error
        is_converged = node_count == 1
        if not is_converged and result:
            change = probability - result.columns["probability"]
            error, is_converged = _update_monitor(monitor, refinement_index, change, error, node_count)
        elif not is_converged:
            error = error + np.inf
        result = ResultTable(alternatives, {"probability": probability, "expected_loss": loss}, "quadrature", error)
        if is_converged:
            break
    if not result or not np.max(result.error) < MAX_USABLE_CHANGE:
        raise QuadratureUnsupported(f"no affordable grid gives probabilities with an error below {MAX_USABLE_CHANGE}")
    return result


def _compare_by_sampling(analysis: Analysis, expressions: Sequence[Term], rows: KeyedTable, sign: float) -> ResultTable:
    """Return each alternative's `probability` and `expected_loss` for the maximum of `sign` times `expressions`.

    They are estimated from joint draws of `rows` in `analysis`. Tied alternatives share a draw equally.
    """
    alternatives, comparison_groups = _build_alternatives(rows, expressions)
    comparison_indices = comparison_groups.group_indices
    settings = analysis.context.settings
    draw_count = _DRAW_COUNT_FACTOR * settings.draws
    rng = RandomStream.BEST_QUERY.create_generator(settings.seed)
    chunk_size = max(1, _VALUE_CHUNK_SIZE // len(alternatives))
    probability = np.zeros(len(alternatives))
    loss = np.zeros(len(alternatives))
    for start in range(0, draw_count, chunk_size):
        values = sign * draw_joint_samples(analysis, expressions, rows, min(chunk_size, draw_count - start), rng)
        values = values.transpose(1, 2, 0).reshape(-1, len(alternatives))
        maxima = comparison_groups.reduce_groups(values, np.maximum)[:, comparison_indices]
        is_best = 1.0 * (values == maxima)
        is_best /= comparison_groups.reduce_groups(is_best)[:, comparison_indices]
        probability += is_best.sum(axis=0) / draw_count
        loss += (maxima - values).sum(axis=0) / draw_count
    # A sample mean is always finite, so test separately whether every mean in the comparison group exists.
    means = [
        estimate_with_error(analysis, expression, MEAN_ESTIMANDS, rows, skip_refinement=True).columns["value"][0]
        for expression in expressions
    ]
    nan_if_undefined = np.where(np.isfinite(np.stack(means, axis=1)), 0.0, np.nan).ravel()
    loss += comparison_groups.reduce_groups(nan_if_undefined)[comparison_indices]
    effective_draws = compute_effective_draws(analysis, expressions, draw_count)
    error = compute_proportion_error(probability, effective_draws)
    columns = {"probability": probability, "expected_loss": loss}
    return ResultTable(alternatives, columns, "sampling", error, effective_draws)


def _compare_alternatives(
    analysis: Analysis, expressions: Sequence[Term], rows: KeyedTable, sign: float
) -> ResultTable:
    """Compare `expressions` across the `rows` of each group of `analysis`, by quadrature or else by sampling.

    `sign` is 1 for the maximum and -1 for the minimum. Rows without a posterior get NaN.
    """
    alternatives, _ = _build_alternatives(rows, expressions)
    probability, loss, error = np.full((3, len(alternatives)), np.nan)
    result = ResultTable(alternatives, {"probability": probability, "expected_loss": loss}, error=error)
    computable_rows = np.flatnonzero(find_computable_rows(analysis, expressions, rows))
    if not len(computable_rows):
        return result
    check_ranking_resolvable(analysis, expressions)
    group_indices = rows.group_indices[computable_rows]
    chunk_starts = np.unique(np.searchsorted(group_indices, group_indices[::_ROW_CHUNK_SIZE]))
    for chunk in np.split(computable_rows, chunk_starts[1:]):
        try:
            chunk_result = _compare_by_quadrature(analysis, expressions, rows.take_rows(chunk), sign)
        except QuadratureUnsupported:
            chunk_result = _compare_by_sampling(analysis, expressions, rows.take_rows(chunk), sign)
        alternative_indices = chunk[:, None] * len(expressions) + np.arange(len(expressions))
        result = result.overwrite_rows(alternative_indices.ravel(), chunk_result)
    return result


def _compile_best(call: ast.Call, scope: QueryScope) -> Question:
    """Compile the `call` ``best(levels, goal=)`` in `scope` to the function that evaluates it."""
    arguments = bind_arguments(call, ["levels"], ["goal"])
    subject = scope.compile_subject(arguments["levels"])
    goal = parse_choice(arguments.get("goal"), ("max", "min"))
    keys, expressions = get_keys_and_elements(subject)

    def compute_result(analysis: Analysis) -> ResultTable:
        rows = build_result_index(analysis, expressions)
        has_levels = bool(rows.label_codes.keys() - analysis.dataset.groups.label_codes.keys())
        if len(expressions) == 1 and not has_levels:
            cause = f"`{subject.span.text}` is one number, so there is nothing to choose between"
            fix = "Give a list, or an unknown with levels, such as rate[variant]. `by` groups are never compared."
            raise SpecError(cause, subject.span, fix)
        result = _compare_alternatives(analysis, expressions, rows, 1.0 if goal == "max" else -1.0)
        result = add_element_keys(analysis, result, keys, np.arange(len(result)) % len(expressions))
        return replace(result, metadata={**subject.metadata, "goal": goal})

    return compute_result


QUERIES = (Query("best", _compile_best),)
