"""`check`: the posterior predictive p-value of a test statistic."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bayesspec.distributions import Censored
from bayesspec.errors import SpecError
from bayesspec.expressions import ONE, Term, apply_operation, evaluate_expression, find_leaves
from bayesspec.expressions.aggregates import count
from bayesspec.inference.engine import Settings
from bayesspec.language import ast
from bayesspec.model.arguments import bind_arguments, parse_choice
from bayesspec.model.dataset.deduplication import ROW_COUNT, DistinctRowsRequest
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.model.dataset.summary_statistics import get_summary_statistic
from bayesspec.model.graph import COLUMN_OPS, LikelihoodFactor, find_dimensions
from bayesspec.model.tensors import flatten_elements
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.monte_carlo import RandomStream
from bayesspec.numerics.segments import SegmentReducer
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.queries.estimands import compute_proportion_error
from bayesspec.posterior.queries.plot_data import memoize_or_none
from bayesspec.posterior.queries.predictives import PredictiveRequest
from bayesspec.posterior.queries.scope import Query, QueryScope, Question
from bayesspec.posterior.query_nodes import iterate_nested_leaves
from bayesspec.posterior.replication import StatisticReplicator, compute_group_statistic
from bayesspec.posterior.result_index import find_computable_rows
from bayesspec.posterior.result_table import ResultTable
from bayesspec.posterior.variable_resolution import compute_effective_draws
from bayesspec.results import DensityCurves, ResultExtras

_TEST_STATISTIC_NAMES = ("mean", "sd", "min", "max")
_VALUE_CHUNK_SIZE = 2_000_000  # Values drawn together, to bound memory.
_MAX_REPLICATED_VALUES = 200_000_000  # Values in all replicates, to bound time...
_MIN_REPLICATE_COUNT = 200  # ...unless that would leave fewer replicates than this.
_MIN_VALUES_FOR_EARLY_STOP = 10_000_000  # A cheaper simulation always runs to the end.
_MAX_EARLY_STOP_REDUCTION = 10  # An early stop needs at least the `draws` setting divided by this.
_TIE_RELATIVE_TOLERANCE = 1e-12  # Rounding error of a statistic of discrete data.
_MAX_PLOTTED_GROUPS = 24
_MAX_PLOTTED_DISTINCT_VALUES = 60  # A statistic with more values is binned.
_HISTOGRAM_BIN_COUNT = 40
_HISTOGRAM_RANGE_PROBABILITIES = (0.001, 0.999)


class _Replicates(NamedTuple):
    """The outcome of simulating a test statistic."""

    replicate_count: int
    exceedance_counts: FloatArray
    """For each group, the replicates that reach its threshold."""
    plotted_chunks: list[FloatArray]
    """The statistics of the first `_MAX_PLOTTED_GROUPS` groups, in chunks of replicates."""


def _get_row_summary_expressions(factor: LikelihoodFactor, statistic_name: str) -> list[Term]:
    """Return expressions for the value, observation count and scatter that `statistic_name` needs from `factor`."""
    summary = factor.summary_statistics
    value = factor.observed
    n = ONE
    scatter = 0 * ONE
    if summary:
        value = get_summary_statistic(summary, "mean" if statistic_name == "sd" else statistic_name)
        n = get_summary_statistic(summary, "n")
        if statistic_name == "sd":
            scatter = get_summary_statistic(summary, "scatter")
    assert isinstance(value, Term)
    return [value, n * ROW_COUNT, scatter * ROW_COUNT]


def _aggregate_observations(
    analysis: Analysis, factors: Sequence[LikelihoodFactor], replicate: Term, statistic_name: str
) -> tuple[KeyedTable, FloatArray]:
    """Count the observations of `factors` in `analysis`, by the keys and columns that the predictive `replicate` uses.

    Return those aggregated rows, and each group's observed value of `statistic_name`.
    """
    dataset = analysis.dataset
    summary_expressions = _get_row_summary_expressions(factors[0], statistic_name)
    predictors = [replicate, *iterate_nested_leaves([replicate], *COLUMN_OPS, "dim", "unknown")]
    all_expressions = [*predictors, *summary_expressions]
    is_included = apply_operation("or", *(factor.included_rows for factor in factors))
    predictor_request = DistinctRowsRequest(
        factors[0].table,
        tuple(find_dimensions(all_expressions)),
        is_included,
        tuple(find_leaves(predictors, *COLUMN_OPS)),
    )
    rows = dataset.fetch(replace(predictor_request, columns=tuple(find_leaves(all_expressions, *COLUMN_OPS))))
    data = dataset.get_leaf_values({leaf for expression in summary_expressions for leaf in expression.leaves}, rows)
    values, counts, scatter = (
        evaluate_expression(expression, data) + np.zeros(len(rows)) for expression in summary_expressions
    )
    groups = SegmentReducer(rows.group_indices, len(dataset))
    observed = compute_group_statistic(statistic_name, groups, values, counts, scatter)
    counted_rows = replace(rows, values={**rows.values, count(): counts}).take_rows(counts > 0)
    return predictor_request.compact_rows(counted_rows), observed


def _build_replicate_histogram(statistics: FloatArray, group_index: int) -> DensityCurves | None:
    """Return the histogram for `group_index` of the finite `statistics`, shape ``(replicate_count, group_count)``."""
    values = statistics[:, group_index]
    values = values[np.isfinite(values)]
    if not len(values):
        return None
    distinct_values, counts = np.unique(values, return_counts=True)
    if len(distinct_values) <= _MAX_PLOTTED_DISTINCT_VALUES:
        return DensityCurves(distinct_values, counts / len(values), True)
    lower, upper = np.quantile(values, _HISTOGRAM_RANGE_PROBABILITIES)
    densities, edges = np.histogram(values, _HISTOGRAM_BIN_COUNT, (lower, upper), density=True)
    return DensityCurves((edges[1:] + edges[:-1]) / 2, densities)


def _simulate_replicates(replicator: StatisticReplicator, thresholds: FloatArray, settings: Settings) -> _Replicates:
    """Draw statistics from `replicator`, and count those that reach `thresholds`, shape ``(group_count,)``.

    A costly simulation stops once every p-value is as precise as `settings.draws` replicates make a p-value of 0.5.
    """
    values_per_replicate = max(replicator.values_per_replicate, 1)
    max_count = int(np.clip(_MAX_REPLICATED_VALUES // values_per_replicate, _MIN_REPLICATE_COUNT, 2 * settings.draws))
    exceedance_counts = np.zeros(len(thresholds))
    if not replicator.values_per_replicate:
        return _Replicates(max_count, exceedance_counts, [])
    chunk_size = max(1, _VALUE_CHUNK_SIZE // values_per_replicate)
    rng = RandomStream.PREDICTIVE_CHECK.create_generator(settings.seed)
    plotted_chunks = []
    n = 0
    while n < max_count:
        statistics = replicator.draw_statistics(min(chunk_size, max_count - n), rng)
        n += len(statistics)
        exceedance_counts += (statistics >= thresholds).sum(axis=0)
        plotted_chunks.append(statistics[:, :_MAX_PLOTTED_GROUPS])
        # The binomial variance p (1 - p) / n, with one pseudo-count on each side.
        max_variance = np.max((exceedance_counts + 1) * (n - exceedance_counts + 1)) / (n + 2) ** 3
        is_costly = n * values_per_replicate > _MIN_VALUES_FOR_EARLY_STOP
        if is_costly and n >= settings.draws / _MAX_EARLY_STOP_REDUCTION and 4 * max_variance < 1 / settings.draws:
            break
    return _Replicates(n, exceedance_counts, plotted_chunks)


def _evaluate_check(
    analysis: Analysis, request: PredictiveRequest, replicate: Term, statistic_name: str, metadata: Mapping[str, str]
) -> ResultTable:
    """Return each group's `observed` value of `statistic_name` in `analysis`, and its upper-tail `p_value`.

    `request` describes one replicated observation, and `replicate` is its expression. The result carries `metadata`.
    """
    factors = [observation.likelihood_factor for _, observation in request.branches]
    rows, observed = _aggregate_observations(analysis, factors, replicate, statistic_name)
    rows = rows.take_rows(find_computable_rows(analysis, [replicate], rows))
    branches = [(condition, observation.distribution_spec) for condition, observation in request.branches]
    replicator = StatisticReplicator(analysis, branches, rows, rows.values[count()], statistic_name)
    # Rounding must not break a tie of discrete data. Continuous data get no tolerance, since their values may
    # differ only in the last digits.
    can_tie = any(spec.has_atoms for _, spec in branches)
    thresholds = observed - _TIE_RELATIVE_TOLERANCE * np.abs(observed) if can_tie else observed
    replicates = _simulate_replicates(replicator, thresholds, analysis.context.settings)
    has_p_value = np.isin(np.arange(len(observed)), rows.group_indices) & ~np.isnan(observed)
    p_values = np.where(has_p_value, replicates.exceedance_counts / replicates.replicate_count, np.nan)
    effective_draws = compute_effective_draws(analysis, [replicate], replicates.replicate_count)
    extras = ResultExtras()
    if replicates.plotted_chunks and len(p_values) <= _MAX_PLOTTED_GROUPS:
        statistics = np.concatenate(replicates.plotted_chunks)
        extras = ResultExtras(memoize_or_none(partial(_build_replicate_histogram, statistics)))
    groups = KeyedTable(analysis.dataset.groups.group_indices)
    columns = {"observed": observed, "p_value": p_values}
    error = compute_proportion_error(p_values, effective_draws)
    return ResultTable(groups, columns, "sampling", error, effective_draws, metadata, extras)


def _compile_check(call: ast.Call, scope: QueryScope) -> Question:
    """Compile the `call` ``check(y, statistic=)`` in `scope` to the function that evaluates it."""
    arguments = bind_arguments(call, ["y"], ["statistic"])
    span = arguments["y"].span
    statistic_name = parse_choice(arguments.get("statistic"), _TEST_STATISTIC_NAMES)
    request = scope.compile_predictive(ast.Call("predictive", (arguments["y"],), span=call.span))
    factors = [observation.likelihood_factor for _, observation in request.branches]
    replicate = request.build_total()
    is_derived_from_summary = factors[0].summary_statistics and flatten_elements(factors[0].observed)[0].op != "sample"
    if not isinstance(replicate, Term) or factors[0].distribution_spec.labels or is_derived_from_summary:
        raise SpecError("`check` takes observations that are single numbers, and not labels", span)
    if any(factor.distribution_spec.distribution_class is Censored for factor in factors):
        reason = "replicated values are not censored, so they would always differ"
        raise SpecError(f"`check` does not apply to censored data: {reason}", span)
    metadata = {"subject": span.text, "statistic": statistic_name}
    return lambda analysis: _evaluate_check(analysis, request, replicate, statistic_name, metadata)


QUERIES = (Query("check", _compile_check),)
