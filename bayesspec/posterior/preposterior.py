"""Preposterior analysis (`after`): the result of a value query as a function of future observations.

Each hypothetical future dataset becomes one `by` group, so that a conjugate model refits all of them together.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bayesspec import distributions as d
from bayesspec.errors import NoAnswer, SpecError
from bayesspec.expressions import ONE, Term, apply_operation, to_expression
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.model.dataset.requests import ScanRequest
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.model.graph import LikelihoodFactor, find_dimensions, find_variable_refs
from bayesspec.model.tensors import build_tensor, flatten_elements, map_elements
from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray
from bayesspec.numerics.quadrature import QuadratureUnsupported
from bayesspec.posterior.analysis import Analysis, RefitInterpolant
from bayesspec.posterior.pushforward.variable_order import IntegrationContext
from bayesspec.posterior.query_nodes import PredictiveObservation, PreposteriorQuery
from bayesspec.posterior.result_index import align_result_to_rows
from bayesspec.posterior.result_table import ResultTable

MAX_FUTURE_OBSERVATIONS = 1000
"""Limit on observations that are simulated individually, because no sum is sufficient for them."""
MAX_REFITS = 3000
"""Limit on the fits of a non-conjugate model in one query."""
_FUTURE_DATASET_CHUNK_SIZE = 20_000  # Datasets per refit, to bound memory. Fewer if they have many observations.
_DATASET_OVERHEAD_IN_OBSERVATIONS = 10  # Fixed cost of one dataset (empirical).
_KNOT_NORMAL_SCORES = np.linspace(-5.2, 5.2, 41)
"""Normal scores of a continuous future observation at which a non-conjugate model is refitted."""
_CENTRAL_KNOT_OFFSETS = np.array([-4, 0, 4])  # From the middle knot; normal scores of about -1, 0 and 1.
_SPLINE_ERROR_REDUCTION = 4  # Halving the knot spacing divides the error by about 16; this leaves a margin of 4.

# For each distribution, the parameters for which the sum of several observations is a sufficient statistic.
_SUM_SUFFICIENT_PARAMETERS: dict[type[d.Distribution], tuple[str, ...]] = {
    **dict.fromkeys((d.Bernoulli, d.Binomial, d.Geometric, d.NegativeBinomial, d.Multinomial), ("p",)),
    **dict.fromkeys((d.Poisson, d.Exponential, d.Gamma), ("rate", "scale")),
    d.Normal: ("mean",),
}


def build_sum_spec(spec: DistributionSpec, draw_count: int | Term) -> DistributionSpec | None:
    """Return the distribution of the sum of `draw_count` independent draws from `spec`, or None if it has no name."""
    if draw_count == 1:
        return spec
    if spec.components:
        return None
    count = draw_count if isinstance(draw_count, Term) else float(draw_count)
    sum_distribution = spec.distribution_class.get_sum_distribution(spec.get_canonical_parameters(), count)
    if not sum_distribution:
        return None
    distribution_class, parameters = sum_distribution
    parameter_values = {name: map_elements(to_expression, value) for name, value in parameters.items()}
    return replace(spec, distribution_class=distribution_class, parameter_values=parameter_values)


@dataclass(frozen=True)
class _FutureObservations:
    """The future rows of one likelihood factor, which form a table of their own."""

    observation: PredictiveObservation
    likelihood_factor: LikelihoodFactor
    levels: KeyedTable
    """The levels that receive rows, sorted by group."""
    level_offsets: IndexArray
    """For each future row, the position of its level among its group's `levels`."""

    def get_levels_at_offset(self, group_indices: IndexArray, offset: IndexArray | int) -> tuple[KeyedTable, BoolArray]:
        """Return the level at `offset` within each of `group_indices`, and whether the group has that many levels.

        A group with too few gets its last level.
        """
        start = np.searchsorted(self.levels.group_indices, group_indices, "left")
        stop = np.searchsorted(self.levels.group_indices, group_indices, "right")
        levels = self.levels.take_rows(np.minimum(start + offset, stop - 1))
        return KeyedTable(group_indices, levels.label_codes), start + offset < stop

    def build_observation_expressions(self, rows: KeyedTable) -> list[tuple[Term, KeyedTable]]:
        """Return a predictive leaf for each element of each future row, with its level in each group of `rows`."""
        leaves_and_levels = []
        for offset in self.level_offsets:
            observation = replace(self.observation)  # Observations compare by identity, so a copy is a new draw.
            levels, _ = self.get_levels_at_offset(rows.group_indices, offset)
            for element in np.ndindex(observation.distribution_spec.shape):
                leaves_and_levels.append((Term("fresh", value=(observation, element)), levels))
        return leaves_and_levels


def _build_future_observations(
    analysis: Analysis, observation: PredictiveObservation, repeat_count: int, table: str
) -> _FutureObservations:
    """Describe `repeat_count` rows of `observation` at each of its levels in `analysis`, in a new table named `table`.

    One row with their sum replaces them if the sum is sufficient.
    """
    spec = observation.distribution_spec
    latent_parameters = {
        name for name, value in spec.parameter_values.items() if find_variable_refs(flatten_elements(value))
    }
    is_sum_sufficient = latent_parameters <= set(_SUM_SUFFICIENT_PARAMETERS.get(spec.distribution_class, ()))
    sum_spec = build_sum_spec(spec, repeat_count) if is_sum_sufficient else None
    if sum_spec:
        spec = sum_spec
        repeat_count = 1
    group_dimensions = analysis.dataset.groups.label_codes
    dimensions = tuple(name for name in find_dimensions(spec.get_expressions()) if name not in group_dimensions)
    levels = analysis.dataset.get_levels(dimensions)
    max_level_count = np.bincount(levels.group_indices, minlength=1).max()
    if max_level_count * repeat_count > MAX_FUTURE_OBSERVATIONS:
        raise NoAnswer(
            "no total stands for these observations, "
            f"and at most {MAX_FUTURE_OBSERVATIONS:,} can be followed one by one",
            spec.span,
        )
    factor = replace(
        observation.likelihood_factor,
        table=table,
        observed=build_tensor(spec.shape, lambda *element: Term("number", value=(table, element))),
        distribution_spec=spec,
        row_filter=ONE,
        non_missing_condition=ONE,
        latent_condition=ONE,
    )
    level_offsets = np.repeat(np.arange(max_level_count), repeat_count)
    return _FutureObservations(replace(observation, distribution_spec=spec), factor, levels, level_offsets)


class _PreposteriorRefitter:
    """Evaluates the subquery of `query` on the data of `analysis` extended by each of many future datasets."""

    def __init__(self, analysis: Analysis, query: PreposteriorQuery) -> None:
        """Prepare the future observations of the `after` `query`, to refit the models of `analysis` with them."""
        self.analysis = analysis
        self.preposterior_query = query
        self.refit_count = 0
        self.future_observations = [
            _build_future_observations(analysis, observation, repeat_count, f"future {index}")
            for index, (observation, repeat_count) in enumerate(query.future_observations)
        ]
        self.model_name = self.future_observations[0].observation.model
        graph = analysis.graphs[self.model_name]
        future_factors = [future.likelihood_factor for future in self.future_observations]
        self.graphs = {self.model_name: replace(graph, likelihood_factors=(*graph.likelihood_factors, *future_factors))}

    def _build_future_tables(self, source_groups: IndexArray, observed: FloatArray) -> dict[str, KeyedTable]:
        """Return the future rows by table name, with one group for each of `source_groups` and row of `observed`."""
        tables = {}
        dataset_count = len(source_groups)
        start = 0
        for future in self.future_observations:
            columns = flatten_elements(future.likelihood_factor.observed)
            row_count = len(future.level_offsets)
            stop = start + row_count * len(columns)
            values = observed[:, start:stop].reshape(-1, len(columns))
            start = stop
            dataset_indices = np.repeat(np.arange(dataset_count), row_count)
            offsets = np.tile(future.level_offsets, dataset_count)
            levels, has_level = future.get_levels_at_offset(source_groups[dataset_indices], offsets)
            groups = self.analysis.dataset.groups.take_rows(levels.group_indices)
            label_codes = {**levels.label_codes, **groups.label_codes}
            table = KeyedTable(dataset_indices, label_codes, dict(zip(columns, values.T, strict=True)))
            tables[future.likelihood_factor.table] = table.take_rows(has_level)
        return tables

    def refit_future_datasets(self, source_groups: IndexArray, observed: FloatArray) -> ResultTable:
        """Return the subquery's result with one group for each future dataset. Sampled results are cached.

        Dataset ``i`` is the group ``source_groups[i]`` with the added observations ``observed[i]``.
        """
        query = self.preposterior_query
        cache_key = (query, source_groups.tobytes(), observed.tobytes())
        if cache_key in self.analysis.sampled_refits:
            return self.analysis.sampled_refits[cache_key]
        future_tables = self._build_future_tables(source_groups, observed)
        current_dataset = self.analysis.dataset

        def fetch_scan(request: ScanRequest) -> KeyedTable:
            if request.table in future_tables:
                return dataset.evaluate_request_on_rows(request, future_tables[request.table])
            return request.compact_rows(current_dataset.fetch(request)).select_groups(source_groups)

        dataset = current_dataset.select_groups(source_groups, fetch_scan)
        future_analysis = self.analysis.with_dataset(dataset, self.graphs, self.analysis.context.without_forced_engine)
        if not future_analysis.is_vectorized:
            self.refit_count += len(source_groups)
        if self.refit_count > MAX_REFITS:
            cause = f"the model is not conjugate, so each future needs its own fit, and there are over {MAX_REFITS:,}"
            raise NoAnswer(cause, query.span, "Look fewer observations ahead, lower `draws`, or use conjugate priors.")
        result = future_analysis.evaluate_query(query.subquery.compute_result)
        if result.method == "sampling":
            self.analysis.sampled_refits[cache_key] = result
        return result

    def evaluate_at_observations(
        self, rows: KeyedTable, context: IntegrationContext, *observations: FloatArray
    ) -> FloatArray:
        """Return the subquery's value in each of `rows`, given one array of `observations` for each future element.

        The arrays broadcast to the result's shape, ``(..., row_count)``. Each distinct dataset is fitted once, and one
        with a non-finite observation gives NaN. The refits' method and error are recorded in `context`.
        """
        *columns, row_indices = np.broadcast_arrays(*observations, np.arange(len(rows))[None])
        flat_row_indices = row_indices.ravel()
        # Each row of `datasets` is a group index followed by the observations.
        datasets = np.stack([rows.group_indices[flat_row_indices], *(column.ravel() for column in columns)], axis=1)
        finite_indices = np.flatnonzero(np.isfinite(datasets).all(axis=1))
        unique_datasets, unique_indices = np.unique(datasets[finite_indices], axis=0, return_inverse=True)
        overhead = _DATASET_OVERHEAD_IN_OBSERVATIONS
        chunk_size = max(1, _FUTURE_DATASET_CHUNK_SIZE * overhead // (overhead + len(columns)))
        values = np.full(len(datasets), np.nan)
        for start in range(0, len(unique_datasets), chunk_size):
            chunk = unique_datasets[start : start + chunk_size]
            result = self.refit_future_datasets(chunk[:, 0].astype(np.int64), chunk[:, 1:])
            context.record_method(result.method, np.nanmax(np.append(result.error, 0.0)))
            in_chunk = (unique_indices >= start) & (unique_indices < start + chunk_size)
            output_indices = finite_indices[in_chunk]
            label_codes = rows.take_rows(flat_row_indices[output_indices]).label_codes
            result_rows = KeyedTable(unique_indices[in_chunk] - start, label_codes)
            refit_values, errors = align_result_to_rows(result, result_rows)
            values[output_indices] = refit_values + self.analysis.refit_perturbation * np.nan_to_num(errors)
        return values.reshape(row_indices.shape)


def _build_refit_interpolant(refitter: _PreposteriorRefitter, rows: KeyedTable, knots: FloatArray) -> RefitInterpolant:
    """Refit with `refitter` at the increasing `knots` of one future observation, and spline the result for `rows`."""
    from scipy.interpolate import CubicSpline

    def to_spline_coordinate(y: FloatArray) -> FloatArray:
        lower, center, upper = knots[len(knots) // 2 + _CENTRAL_KNOT_OFFSETS]
        return np.arcsinh((np.clip(y, knots[0], knots[-1]) - center) / (upper - lower))

    context = IntegrationContext()
    coordinates = to_spline_coordinate(knots)
    values = refitter.evaluate_at_observations(rows, context, knots[:, None])
    if not np.isfinite(values).all():
        raise NoAnswer(
            "some of the observations to come would leave this without an answer", refitter.preposterior_query.span
        )
    # Estimate the error from a spline through the even knots, weighted by the normal density at the odd ones.
    coarse_spline = CubicSpline(coordinates[::2], values[::2])
    residuals = np.abs(coarse_spline(coordinates[1::2]) - values[1::2])
    scores = np.linspace(_KNOT_NORMAL_SCORES[1], _KNOT_NORMAL_SCORES[-2], len(residuals))[:, None]
    context.record_method("quadrature", np.max(np.exp(-(scores**2) / 2) * residuals) / _SPLINE_ERROR_REDUCTION)
    splines = [CubicSpline(coordinates, row_values) for row_values in values.T]

    def interpolate_result(y: FloatArray) -> FloatArray:
        coordinates_by_row = np.moveaxis(to_spline_coordinate(y + np.zeros((1, len(rows)))), -1, 0)
        return np.stack([spline(x) for spline, x in zip(splines, coordinates_by_row, strict=True)], axis=-1)

    return RefitInterpolant(interpolate_result, context.method, context.error)


def _get_refit_interpolant(
    refitter: _PreposteriorRefitter, rows: KeyedTable, leaf: Term, levels: KeyedTable
) -> RefitInterpolant:
    """Return the cached interpolant of `refitter` for `rows`, with knots at quantiles of `leaf` at ``levels[0]``."""
    analysis = refitter.analysis
    query = refitter.preposterior_query
    cache_key = (query, analysis.refit_perturbation, np.concatenate(rows.get_key_columns(rows.label_codes)).tobytes())
    if cache_key not in analysis.refit_interpolants:
        knots = np.unique(query.approximate_quantiles(analysis, leaf, levels.take_rows([0]), _KNOT_NORMAL_SCORES))
        analysis.refit_interpolants[cache_key] = _build_refit_interpolant(refitter, rows, knots)
    return analysis.refit_interpolants[cache_key]


def _check_future_levels_exist(refitter: _PreposteriorRefitter, rows: KeyedTable) -> None:
    """Raise `SpecError` if a future observation of `refitter` names a level that the group of one of `rows` lacks."""
    futures = refitter.future_observations
    expressions = (expression for future in futures for expression in future.observation.get_expressions())
    for ref in find_variable_refs(expressions):
        if not find_dimensions([ref.to_expression()]) and (refitter.analysis.find_level_indices(ref, rows) < 0).any():
            cause = f"`after` can add observations only to levels of `{ref.name}` that the data have"
            raise SpecError(cause, refitter.preposterior_query.span)


def substitute_preposterior_query(
    analysis: Analysis,
    query: PreposteriorQuery,
    rows: KeyedTable,
    substitute_posterior: Callable[[Term, KeyedTable], Term],
    context: IntegrationContext,
    is_monte_carlo: bool,
) -> Term:
    """Return the result of `query` in `rows` as an expression in the random variables of its future observations.

    `substitute_posterior` creates those variables. The expression refits `analysis` when evaluated, or interpolates
    between refits for one continuous observation of a non-conjugate model. Several such observations raise
    `QuadratureUnsupported` unless `is_monte_carlo`. `context` receives the method and error.
    """
    refitter = _PreposteriorRefitter(analysis, query)
    _check_future_levels_exist(refitter, rows)
    futures = refitter.future_observations
    leaves_and_levels = [pair for future in futures for pair in future.build_observation_expressions(rows)]
    observations = [substitute_posterior(leaf, levels) for leaf, levels in leaves_and_levels]
    # The result needs a row axis even if the observations are the same in all rows.
    observations[0] += to_expression(np.zeros((1, len(rows))))
    is_conjugate = not analysis.get_selected_plan(refitter.model_name).remaining_variables
    is_discrete = all(future.observation.distribution_spec.is_discrete for future in futures)
    if not (is_conjugate or is_discrete):
        if len(observations) == 1:
            interpolant = _get_refit_interpolant(refitter, rows, *leaves_and_levels[0])
            context.record_method(interpolant.method, interpolant.error)
            return apply_operation("call", interpolant.function, *observations)
        if not is_monte_carlo:
            raise QuadratureUnsupported("an integral over several continuous future observations needs too many refits")
    return apply_operation("call", partial(refitter.evaluate_at_observations, rows, context), *observations)
