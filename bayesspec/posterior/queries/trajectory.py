"""`trajectory`: the posterior given each prefix of the data's rows."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from bayesspec.distributions import Distribution, intervals
from bayesspec.errors import NoAnswer, SpecError
from bayesspec.expressions import ONE, Term, find_leaves
from bayesspec.language import ast
from bayesspec.model.arguments import bind_arguments
from bayesspec.model.data_bindings import SINGLE_ROW_TABLE
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.model.dataset.requests import RowsRequest
from bayesspec.model.dataset.summary_statistics import build_rows_required_error
from bayesspec.model.graph import COLUMN_OPS, LikelihoodFactor, ModelGraph, find_dimensions, find_variable_names
from bayesspec.numerics.array_types import FloatArray
from bayesspec.posterior.analysis import Analysis, ModelName
from bayesspec.posterior.preposterior import MAX_REFITS
from bayesspec.posterior.queries.elementwise import build_elementwise_query
from bayesspec.posterior.queries.estimands import SUMMARY_INTERVAL_PROBABILITY, build_estimands, evaluate_estimands
from bayesspec.posterior.queries.scope import Query, QueryScope, Question
from bayesspec.posterior.query_nodes import iterate_nested_leaves
from bayesspec.posterior.result_index import MAX_RESULT_ROWS, build_result_index, build_row_limit_error
from bayesspec.posterior.result_table import ResultTable

_SUGGESTED_STEP_COUNT = 20  # For the value of `every` that an error message proposes.


def _compute_trajectory_columns(distribution: Distribution) -> dict[str, FloatArray]:
    """Return the mean, sd and equal-tailed 95% interval of `distribution`, by column name."""
    lower, upper, _ = intervals.equal_tail(distribution, SUMMARY_INTERVAL_PROBABILITY)
    return {"mean": distribution.mean(), "sd": distribution.sd(), "lower": lower, "upper": upper}


def _find_informing_factors(analysis: Analysis, expression: Term) -> list[LikelihoodFactor]:
    """Return the likelihood factors of `analysis` that are connected to any variable of `expression`."""
    factors = []
    for leaf in iterate_nested_leaves([expression], "unknown"):
        graph = analysis.graphs[leaf.value.model_name]
        connected_names = graph.connected_variables[leaf.value.name]
        for factor in graph.likelihood_factors:
            if connected_names.intersection(find_variable_names(factor.get_expressions())):
                factors.append(factor)
    return factors


def _find_trajectory_table(analysis: Analysis, expression: Term) -> str:
    """Return the name of the table in `analysis` whose rows inform `expression`. Raise `SpecError` unless it is unique.

    Single values count as a table only if there is no other.
    """
    factors = _find_informing_factors(analysis, expression)
    tables = list(dict.fromkeys(factor.table for factor in factors))
    tables = [table for table in tables if table != SINGLE_ROW_TABLE] or tables
    if len(tables) != 1:
        reason = "several tables, or lists of different lengths, bear" if tables else "no data bear"
        raise SpecError(f"`trajectory` follows the rows of one table, and {reason} on this")
    for factor in factors:
        if factor.summary_statistics and factor.table == tables[0] == SINGLE_ROW_TABLE:
            raise build_rows_required_error(factor.summary_statistics, "`trajectory`")
    return tables[0]


def _find_referenced_graphs(analysis: Analysis, expression: Term) -> Mapping[ModelName, ModelGraph]:
    """Return the models of `analysis` that `expression` refers to, which is all of them if it has a model average."""
    if find_leaves([expression], "average"):
        return analysis.graphs
    model_names = {leaf.value.model_name for leaf in iterate_nested_leaves([expression], "unknown")}
    return {name: graph for name, graph in analysis.graphs.items() if name in model_names}


def _fetch_table_rows(analysis: Analysis, table: str) -> KeyedTable:
    """Fetch every row of `table`, with the keys and columns that the likelihood factors of `analysis` use."""
    expressions = []
    for graph in analysis.graphs.values():
        for factor in graph.likelihood_factors:
            if factor.table == table:
                expressions += [*factor.get_expressions(), factor.included_rows]
    columns = tuple(find_leaves(expressions, *COLUMN_OPS))
    return analysis.dataset.fetch(RowsRequest(table, tuple(find_dimensions(expressions)), ONE, columns))


def _evaluate_trajectory(analysis: Analysis, expression: Term, step_size: int) -> ResultTable:
    """Summarize `expression` given the first 0, `step_size`, 2 `step_size`, ... and all rows of each `analysis` group.

    The key `n` holds the number of rows. Each prefix is fitted as a group of its own.
    """
    dataset = analysis.dataset
    table = _find_trajectory_table(analysis, expression)
    rows = _fetch_table_rows(analysis, table)
    row_counts = np.bincount(rows.group_indices, minlength=len(dataset))
    prefix_counts = -(-row_counts // step_size) + 1
    if prefix_counts.sum() * len(build_result_index(analysis, [expression])) > MAX_RESULT_ROWS * len(dataset):
        raise build_row_limit_error("Take longer steps, as in every=1000.")
    source_groups = np.repeat(np.arange(len(dataset)), prefix_counts)
    step_indices = np.arange(len(source_groups)) - np.searchsorted(source_groups, source_groups)
    prefix_lengths = np.minimum(step_indices * step_size, row_counts[source_groups])
    prefix_dataset = dataset.build_prefix_dataset(table, rows, source_groups, prefix_lengths)
    prefix_analysis = analysis.with_dataset(prefix_dataset, _find_referenced_graphs(analysis, expression))
    if not prefix_analysis.is_vectorized and len(source_groups) > MAX_REFITS:
        cause = "this model is not conjugate, so each step needs a fit of its own"
        fix = f"Take longer steps, as in every={math.ceil(row_counts.max() / _SUGGESTED_STEP_COUNT)}."
        raise NoAnswer(f"{cause}, and there are more than {MAX_REFITS:,}", fix=fix)
    estimands = build_estimands(_compute_trajectory_columns)
    result = prefix_analysis.evaluate_query(partial(evaluate_estimands, expression=expression, estimands=estimands))
    analysis.warning_collector.has_heavy_tail |= prefix_analysis.warning_collector.has_heavy_tail
    prefix_indices = result.row_keys.group_indices
    result = result.add_keys(dataset.label_encoder, {"n": map(str, prefix_lengths[prefix_indices].tolist())})
    return result.with_group_indices(source_groups[prefix_indices]).sort_by_level(dataset.label_encoder)


def _compile_trajectory(call: ast.Call, scope: QueryScope) -> Question:
    """Compile the `call` ``trajectory(expression, every=)`` in `scope` to the function that evaluates it."""
    arguments = bind_arguments(call, ["expression"], ["every"])
    step_size = scope.evaluate_constant(arguments["every"]) if "every" in arguments else 1.0
    if not (1 <= step_size < 2**53 and step_size % 1 == 0):  # Floats represent every integer below 2**53.
        raise SpecError("`every` is a whole number of rows, from 1 up", arguments["every"].span)
    subject = scope.compile_subject(arguments["expression"])
    return build_elementwise_query(subject, partial(_evaluate_trajectory, step_size=int(step_size)))


QUERIES = (Query("trajectory", _compile_trajectory),)
