"""Replace an equation's data rows by a few rows per key that have the same cross products.

A *key* is one combination of `by` group and index labels. A *feature* is an expression in data columns alone.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bayesspec.expressions import ONE, ZERO, Term, apply_operation, to_expression
from bayesspec.expressions.aggregates import mean, scatter, total
from bayesspec.expressions.pattern_matching import (
    build_conditional,
    build_sum,
    match_separable_product,
    match_sum_of_products,
)
from bayesspec.inference.marginalization.linear_gaussian.equations import GaussianEquation
from bayesspec.inference.marginalization.sufficient_statistics import build_row_request
from bayesspec.model.dataset.dataset import Dataset
from bayesspec.model.dataset.keyed_table import KeyedTable, concatenate_tables
from bayesspec.model.dataset.requests import (
    AggregatesRequest,
    QRFactorRequest,
    RowsRequest,
    ScanRequest,
    get_merge_aggregates,
)
from bayesspec.model.dataset.row_evaluator import RowEvaluator, VariableValues
from bayesspec.model.dataset.summary_statistics import get_summary_statistic
from bayesspec.model.dataset.validation import depends_only_on_columns
from bayesspec.model.graph import COLUMN_OPS, LikelihoodFactor, ModelGraph, find_dimensions
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.segments import SegmentReducer

_OBSERVATION_COUNT = Term("feature", value="count")
_LOG_NORMALIZER = Term("feature", value="logs")


class RowCompression:
    """The identity compression: an equation on a likelihood factor's rows, or for a prior on its variable's levels.

    `observation_count` and `log_normalizer` are expressions on the second table of `fetch_tables`. They sum to the
    number of observations, and to their log normalizing constant without the terms in 2 pi.
    """

    def __init__(self, equation: GaussianEquation) -> None:
        """Build the data request and the normalization expressions of `equation`. Rows of zero weight are ignored."""
        self.equation = equation
        weight = equation.weight
        count = equation.observation_count
        self.observation_count = build_conditional(weight > 0, count, ZERO)
        log_normalizer = count * _build_half_log(weight) + equation.log_jacobian * (count > 0)
        log_normalizer = log_normalizer + _build_sign_log_indicator(equation)
        self.log_normalizer = build_conditional(apply_operation("eq", weight, 0), ZERO, log_normalizer)
        self.data_requests: list[ScanRequest] = []
        source = equation.source_factor
        if isinstance(source, LikelihoodFactor):
            request = build_row_request(source, equation.list_expressions(), _list_grouping_dimensions(equation))
            self.data_requests = [RowsRequest(request.table, request.dims, _build_row_filter(source), request.columns)]

    def fetch_tables(self, dataset: Dataset) -> tuple[KeyedTable, KeyedTable]:
        """Fetch from `dataset` the table for `self.equation`, and the table for the normalization expressions."""
        source = self.equation.source_factor
        if isinstance(source, LikelihoodFactor):
            table = dataset.fetch(self.data_requests[0])
        else:
            table = dataset.get_levels(source.index)
        return table, table


class FeatureCompression(RowCompression):
    """Compression of a likelihood whose columns are sums of features, with multipliers that are constant per key.

    A few rows with the same cross products of features replace all rows of a key. One varying feature needs only its
    mean and scatter, which any database can compute; several need a QR factorization.
    """

    def __init__(
        self, equation: GaussianEquation, column_forms: Sequence[dict[Term, Term]], key_weight: Term, row_weight: Term
    ) -> None:
        """Rewrite `equation`, whose weight is `key_weight` times the data-only `row_weight`, for compressed rows.

        `column_forms` maps features to multipliers, for each design column and then each response.
        """
        used_features = dict.fromkeys(feature for form in column_forms for feature in form)
        varying_features = [feature for feature in used_features if feature is not ONE]
        self._features = [ONE, *varying_features] if ONE in used_features else varying_features
        leaves = {feature: _build_feature_leaf(index) for index, feature in enumerate(self._features)}
        columns = [
            build_sum([multiplier * leaves[feature] for feature, multiplier in form.items()]) for form in column_forms
        ]
        design_size = len(equation.design)
        design = dict(zip(equation.design, columns[:design_size], strict=True))
        self.equation = replace(equation, design=design, responses=tuple(columns[design_size:]), weight=key_weight)

        self.observation_count = _OBSERVATION_COUNT
        key_log_normalizer = _OBSERVATION_COUNT * _build_half_log(key_weight)
        self.log_normalizer = key_log_normalizer + _LOG_NORMALIZER + _build_sign_log_indicator(equation)
        self._sum_aggregates = {
            _OBSERVATION_COUNT: total(equation.observation_count),
            _LOG_NORMALIZER: total(equation.observation_count * _build_half_log(row_weight) + equation.log_jacobian),
        }

        factor = equation.source_factor
        assert isinstance(factor, LikelihoodFactor)
        dimensions = tuple(_list_grouping_dimensions(equation))
        row_filter = _build_row_filter(factor)
        aggregates = tuple(self._sum_aggregates.values())
        if len(varying_features) <= 1:
            varying_feature = varying_features[0] if varying_features else ZERO
            self._scatter_aggregate = scatter(varying_feature, row_weight)
            aggregates += (self._scatter_aggregate, mean(varying_feature, row_weight))
            self.data_requests = [AggregatesRequest(factor.table, dimensions, row_filter, aggregates)]
        else:
            weighted_features = tuple(apply_operation("sqrt", row_weight) * feature for feature in self._features)
            self.data_requests = [
                AggregatesRequest(factor.table, dimensions, row_filter, aggregates),
                QRFactorRequest(factor.table, dimensions, row_filter, weighted_features),
            ]

    def fetch_tables(self, dataset: Dataset) -> tuple[KeyedTable, KeyedTable]:
        """Fetch from `dataset` the compressed feature rows, and a table of each key's normalization sums."""
        aggregate_table, *qr_tables = (request.compact_rows(dataset.fetch(request)) for request in self.data_requests)
        sums = {leaf: aggregate_table.values[aggregate] for leaf, aggregate in self._sum_aggregates.items()}
        sum_table = KeyedTable(aggregate_table.group_indices, aggregate_table.label_codes, sums)
        if not qr_tables:
            return self._build_moment_rows(aggregate_table), sum_table
        (qr_table,) = qr_tables
        columns = [qr_table.values[expression] for expression in self.data_requests[1].get_expressions()]
        return _build_feature_table(qr_table, columns), sum_table

    def _build_moment_rows(self, aggregate_table: KeyedTable) -> KeyedTable:
        """Build for each key of `aggregate_table` one feature row from its mean, and one from a nonzero scatter."""
        aggregates = get_merge_aggregates(self._scatter_aggregate)
        scatters, total_weights, means = (aggregate_table.values[aggregate] for aggregate in aggregates)
        mean_columns = [np.sqrt(total_weights) * (1.0 if feature is ONE else means) for feature in self._features]
        scatter_columns = [np.sqrt(scatters) * (feature is not ONE) for feature in self._features]
        mean_rows = _build_feature_table(aggregate_table, mean_columns)
        scatter_rows = _build_feature_table(aggregate_table, scatter_columns).take_rows(scatters != 0)
        return concatenate_tables([mean_rows, scatter_rows])


def compress_equation(equation: GaussianEquation) -> RowCompression:
    """Return a `FeatureCompression` of `equation` if its form allows one, and otherwise the identity compression."""
    if isinstance(equation.source_factor, LikelihoodFactor) and depends_only_on_columns(equation.observation_count):
        weight_factors = match_separable_product(equation.weight, _is_constant_within_key)
        columns = [*equation.design.values(), *equation.responses]
        matches = (match_sum_of_products(column, _is_constant_within_key) for column in columns)
        column_forms = [form for form in matches if form]
        if weight_factors and len(column_forms) == len(columns):
            return FeatureCompression(equation, column_forms, *weight_factors)
    return RowCompression(equation)


class BoundEquation:
    """A compressed equation with its rows, the subproblem of each row, and each row's level of every coefficient."""

    def __init__(
        self, compression: RowCompression, dataset: Dataset, graph: ModelGraph, subproblem_index_names: tuple[str, ...]
    ) -> None:
        """Fetch the rows of `compression` from `dataset`, for evaluating expressions of `graph`.

        The subproblems are the levels of `subproblem_index_names`.
        """
        self.compression = compression
        self.equation = compression.equation
        row_table, sum_table = compression.fetch_tables(dataset)
        self.evaluator = RowEvaluator(dataset, graph, row_table)
        self._sum_evaluator = RowEvaluator(dataset, graph, sum_table)
        scale_keys = self.equation.scale_keys
        self.subproblem_indices = dataset.find_level_indices(subproblem_index_names, scale_keys, row_table)
        self.levels_by_leaf = {
            leaf: self.evaluator.get_level_indices(leaf.value.name, leaf.value.keys) for leaf in self.equation.design
        }
        sum_subproblems = dataset.find_level_indices(subproblem_index_names, scale_keys, sum_table)
        self._subproblem_reducer = SegmentReducer(sum_subproblems, len(dataset.get_levels(subproblem_index_names)))

    def sum_by_subproblem(self, expression: Term, state: VariableValues) -> FloatArray:
        """Sum a normalization `expression` of the compression at `state`: shape ``(node_count, subproblem_count)``."""
        return self._subproblem_reducer.reduce_groups(self._sum_evaluator.evaluate(expression, state))


def _is_constant_within_key(leaf: Term) -> bool:
    """Return whether `leaf` is not a data column, and so has one value in all rows of a key."""
    return leaf.op not in COLUMN_OPS


def _build_half_log(expression: Term) -> Term:
    """Build log(`expression`) / 2."""
    return apply_operation("log", expression) / 2


def _build_sign_log_indicator(equation: GaussianEquation) -> Term:
    """Build an expression that is 0 where the sd of `equation` is positive, and ``-inf`` elsewhere."""
    return build_conditional(equation.sd_sign > 0, ZERO, to_expression(-np.inf))


def _list_grouping_dimensions(equation: GaussianEquation) -> list[str]:
    """List the dimensions that occur in `equation`, including the indexes of its coefficients and scale."""
    return find_dimensions([*equation.design, *equation.list_expressions(), *equation.scale_keys])


def _build_row_filter(factor: LikelihoodFactor) -> Term:
    """Build the condition for the rows that `factor` includes, excluding any `summary` with ``n = 0``."""
    summary = factor.summary_statistics
    has_observations = get_summary_statistic(summary, "n") > 0 if summary else ONE
    return factor.included_rows & has_observations


def _build_feature_leaf(index: int) -> Term:
    """Build the leaf that refers to column `index` of a compressed feature table."""
    return Term("feature", value=index)


def _build_feature_table(key_table: KeyedTable, columns: Sequence[FloatArray]) -> KeyedTable:
    """Build a table with the keys of `key_table` and with `columns` as the values of the feature leaves, in order."""
    values = {_build_feature_leaf(index): column for index, column in enumerate(columns)}
    return KeyedTable(key_table.group_indices, key_table.label_codes, values)
