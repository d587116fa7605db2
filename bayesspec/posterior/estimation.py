"""Compute functionals of an expression's distribution, with their error, by the most exact method that applies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from bayesspec.expressions import Term, find_leaves
from bayesspec.inference.engine import STANDARD_ERROR_MULTIPLIER
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.model.graph import find_dimensions
from bayesspec.numerics.array_types import FloatArray, IndexArray
from bayesspec.numerics.monte_carlo import BATCH_COUNT, DrawWeights
from bayesspec.numerics.quadrature import QuadratureUnsupported
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.boundary_checks import check_expression_resolvable
from bayesspec.posterior.convergence import (
    ESTIMATE_TOLERANCE,
    MAX_INDIVIDUALLY_REFINED_ROWS,
    ConvergenceMonitor,
    RefinementStep,
)
from bayesspec.posterior.discrete_outcomes import has_breakpoints
from bayesspec.posterior.estimate_table import EstimateColumns, EstimateTable, pad_elements
from bayesspec.posterior.pushforward.dispatch import ExpressionDistribution
from bayesspec.posterior.pushforward.monte_carlo import MonteCarloDistribution
from bayesspec.posterior.pushforward.node_moments import TailTruncationError
from bayesspec.posterior.pushforward.tail_index import BOTH_MOMENTS_FINITE
from bayesspec.posterior.pushforward.variable_order import METHODS_BY_EXACTNESS, IntegrationContext
from bayesspec.posterior.result_index import build_result_index, find_computable_rows, partition_rows_by_structure
from bayesspec.posterior.result_table import build_missing_values
from bayesspec.posterior.substitution import RefinementLimitReached
from bayesspec.posterior.variable_resolution import (
    QuadratureSubstitution,
    build_monte_carlo_distribution,
    find_continuous_remaining_leaves,
    find_splittable_subexpressions,
    get_draw_weights,
    get_required_fits,
)

type PushforwardDistribution = ExpressionDistribution | MonteCarloDistribution
type ColumnsAndScale = tuple[Mapping[str, ArrayLike], ArrayLike]
"""Columns, whose last axis broadcasts to the rows, and the scale against which their error is judged."""

_MAX_NODE_COUNT = 400_000  # Refinement stops after a step with more nodes, to bound its time (empirical).
_TYPICAL_GRID_LINE_COUNT = 2000  # Replaces the node count where the grid is integrated along lines.
_LEAF_CHUNK_SIZE = 200_000  # Nodes times rows in one evaluation of a single leaf, to bound memory.
_COMPOUND_CHUNK_SIZE = 20_000  # The same for other expressions, which may need an integral at each node.
_DRAW_CHUNK_SIZE = 2_000_000  # Draws times rows in one simulation, to bound memory.
_MIN_ROWS_FOR_ROUGH_RULE = 50  # With fewer rows, the cheap inner rule saves little time (empirical).
_INNER_ERROR_SCALE_FACTOR = 20
"""Converts an error in a CDF to one in a 2.5% quantile, in sds: about 1 / (normal density at 1.96)."""
_ROUGH_RELATIVE_TOLERANCE = 2e-5
"""Relative error of a probability up to which the cheap inner rule is accepted."""
_MIN_RELATIVE_ERROR = 1e-9
"""Relative tolerance of the inner integrals, and so the smallest error that a quadrature result reports."""


@dataclass(frozen=True)
class Estimands:
    """The functionals to compute from a distribution, and the properties that their error estimate depends on."""

    compute_columns: Callable[[PushforwardDistribution], ColumnsAndScale]
    unit: Literal["value", "probability"] = "value"
    """With "probability", the first column is a log probability."""
    tolerance_factor: float = 1.0
    """Multiple of the default tolerance, for a functional that depends on the density's slope."""
    is_moment: bool = False
    """Whether it is a moment, which converges with fewer nodes than a quantile."""
    uses_kernel_density: bool = False
    """Whether Monte Carlo uses a kernel density estimate, whose bias is common to all batches."""


def _evaluate_estimands(
    estimands: Estimands, distribution: PushforwardDistribution, row_count: int
) -> tuple[EstimateColumns, FloatArray]:
    """Return the columns of `estimands` on `distribution` and their scale, each ``(element_count, row_count)``."""
    columns, scale = estimands.compute_columns(distribution)

    def broadcast_to_rows(values: ArrayLike) -> np.ndarray:
        array = np.atleast_1d(values)
        return np.broadcast_to(array, (*array.shape[:-1], row_count)).reshape(-1, row_count)

    if {"mean", "lower", "upper"} <= columns.keys():
        # If the mean does not exist, the outermost nodes determine `scale`, so cap it at the interval's width.
        width = np.subtract(columns["upper"], columns["lower"])
        is_scale_valid = np.isfinite(columns["mean"]) | (width == 0)
        scale = np.where(is_scale_valid, scale, np.fmin(scale, width))
    return {name: broadcast_to_rows(values) for name, values in columns.items()}, broadcast_to_rows(scale)


def _compute_column_differences(
    estimands: Estimands, first: EstimateColumns, second: EstimateColumns
) -> EstimateColumns:
    """Return the absolute difference between two evaluations of `estimands`, `first` and `second`, by numeric column.

    Log probabilities are compared as probabilities. The difference is 0 if both are NaN, and infinite if one is.
    """
    differences = {}
    for name, values in first.items():
        if values.dtype == object:
            continue
        element_count = max(len(values), len(second[name]))
        a = pad_elements(values, element_count)
        b = pad_elements(second[name], element_count)
        if estimands.unit == "probability":
            a = np.exp(a)
            b = np.exp(b)
        is_equal = (a == b) | (np.isnan(a) & np.isnan(b))
        difference = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
        differences[name] = np.where(is_equal, 0.0, difference)
    return differences


def _select_first_finite_difference(columns: EstimateColumns, differences: EstimateColumns) -> FloatArray:
    """For each row, return the entry of `differences` for the first of `columns` that is finite, or else the last."""
    selected = list(differences.values())[-1][:1]
    for name, difference in reversed(differences.items()):
        element_count = len(columns[name])
        fallback = selected if len(selected) == element_count else selected[:1]
        selected = np.where(np.isfinite(columns[name]), difference[:element_count], fallback)
    return selected


def _compute_primary_difference(estimands: Estimands, columns: EstimateColumns, other: EstimateColumns) -> FloatArray:
    """Return the absolute difference between the first finite of `columns` and its value in `other` (`estimands`)."""
    return _select_first_finite_difference(columns, _compute_column_differences(estimands, columns, other))


def _compute_batch_standard_error(
    estimands: Estimands, distribution: MonteCarloDistribution, batch_indices: IndexArray, columns: EstimateColumns
) -> FloatArray:
    """Return the standard error of the first finite of `columns`, from its variation between independent batches.

    `columns` holds `estimands` on all draws of `distribution`. `batch_indices` has shape ``(draw_count,)``.
    """
    row_count = distribution.values.shape[1]
    if "mean" in columns and np.isfinite(columns["mean"]).all():
        # The other columns of a summary cost far more, and do not enter the error.
        columns = {"mean": columns["mean"]}
        estimands = Estimands(lambda batch: ({"mean": batch.mean()}, 1.0))
    squared_deviations = []
    for batch_index in range(BATCH_COUNT):
        in_batch = batch_indices == batch_index
        batch = replace(distribution, values=distribution.values[in_batch], weights=distribution.weights[in_batch])
        batch_columns, _ = _evaluate_estimands(estimands, batch, row_count)
        deviation = _compute_primary_difference(estimands, columns, batch_columns)
        # A batch contributes to the estimate in proportion to its weight, which one draw may dominate.
        squared_deviations.append((deviation * BATCH_COUNT * batch.weights.sum() / distribution.weights.sum()) ** 2)
    is_finite = np.isfinite(squared_deviations)
    variance = np.sum(squared_deviations, axis=0, where=is_finite) / is_finite.sum(axis=0)
    return np.sqrt(variance / (BATCH_COUNT - 1))


class _Estimator:
    """Writes `estimands` of `expression` in `analysis` into `result`, for one subset of rows at a time."""

    def __init__(self, analysis: Analysis, expression: Term, estimands: Estimands, result: EstimateTable) -> None:
        """Prepare to compute `estimands` of `expression` under `analysis`, and to store them in `result`."""
        self.analysis = analysis
        self.expression = expression
        self.estimands = estimands
        self.result = result
        self.has_heavy_tail = False
        self._has_extended_tails = False
        self._is_probability = estimands.unit == "probability"
        self._is_smooth_moment = estimands.is_moment and not has_breakpoints([expression], self._find_grid_leaves())
        self._split_discrete = not self._is_smooth_moment and len(result.row_keys) <= MAX_INDIVIDUALLY_REFINED_ROWS
        self._monitor = self._create_monitor()

    def _find_grid_leaves(self) -> list[Term]:
        """Return the expression's leaves that are continuous, unmarginalized variables."""
        return list(find_continuous_remaining_leaves(self.analysis, self.expression))

    def _create_monitor(self) -> ConvergenceMonitor:
        """Return a monitor for every row of the result, with no refinement recorded."""
        return ConvergenceMonitor(
            len(self.result.row_keys), self._is_probability, self.estimands.is_moment, self.estimands.tolerance_factor
        )

    def _record_method(self, context: IntegrationContext) -> None:
        """Set the result's method to that of `context` if that is less exact."""
        self.result.method = max(self.result.method, context.method, key=METHODS_BY_EXACTNESS.index)

    def _split_row_chunks(self, row_indices: IndexArray, node_count: int) -> list[IndexArray]:
        """Split `row_indices` into chunks that can each be evaluated together at `node_count` nodes."""
        # Each level of a grid variable has its own grid axis, and each row has its own discrete outcomes.
        has_levels = any(find_dimensions([leaf]) for leaf in self._find_grid_leaves())
        if has_levels or (self._split_discrete and find_splittable_subexpressions(self.analysis, self.expression)):
            return list(row_indices[:, None])
        chunk_size = _COMPOUND_CHUNK_SIZE if self.expression.args else _LEAF_CHUNK_SIZE
        rows_per_chunk = max(1, chunk_size // node_count)
        return np.array_split(row_indices, -(-len(row_indices) // rows_per_chunk))

    def _estimate_node_count(self, refinement_index: int) -> int:
        """Return the approximate number of nodes at which the expression is evaluated at `refinement_index`."""
        if self._find_grid_leaves():
            return _TYPICAL_GRID_LINE_COUNT
        fits = get_required_fits(self.analysis, self.expression)
        node_sets = (fit.get_weighted_points(refinement_index, False) for fit in fits)
        return max((len(nodes.log_weights) for nodes in node_sets if nodes), default=1)

    def estimate_by_quadrature(self, row_indices: IndexArray, skip_refinement: bool) -> IndexArray:
        """Estimate the rows at `row_indices` exactly or by quadrature, and return those that failed to converge.

        With `skip_refinement`, only the coarsest grid is used and no row fails. If the grid's truncation affects a
        moment, the estimation restarts with extended tails.
        """
        try:
            return self._refine_until_converged(row_indices, skip_refinement)
        except TailTruncationError:
            self._has_extended_tails = True
            self._monitor = self._create_monitor()
            return self._refine_until_converged(row_indices, skip_refinement)

    def _refine_until_converged(self, row_indices: IndexArray, skip_refinement: bool) -> IndexArray:
        """Refine the rows at `row_indices` until they converge or a limit is reached, and return those that failed.

        With `skip_refinement`, only the first step runs and no row fails.
        """
        for refinement_index in count():
            # Most probabilities of a large result converge in two steps with the cheap inner rule.
            is_high_accuracy = (
                not self._is_probability or refinement_index > 1 or len(row_indices) < _MIN_ROWS_FOR_ROUGH_RULE
            )
            try:
                node_count = self._estimate_node_count(refinement_index)
                unconverged_chunks = [
                    self._run_refinement_step(chunk, refinement_index, is_high_accuracy)
                    for chunk in self._split_row_chunks(row_indices, node_count)
                ]
            except RefinementLimitReached:
                break
            row_indices = np.concatenate(unconverged_chunks)
            if skip_refinement or not len(row_indices) or (refinement_index > 1 and node_count > _MAX_NODE_COUNT):
                break
        if skip_refinement:
            return row_indices[:0]
        diverging_rows = row_indices[self._monitor.sd_diverges[row_indices]]
        if "sd" in self.result.columns and len(diverging_rows):
            self.result.columns["sd"][:, diverging_rows] = np.nan
            self.has_heavy_tail = True
        return row_indices[self._monitor.failed_to_converge[row_indices]]

    def _run_refinement_step(
        self, row_indices: IndexArray, refinement_index: int, is_high_accuracy: bool
    ) -> IndexArray:
        """Store the estimates of the rows at `row_indices` at `refinement_index`, and return those that need more.

        Without `is_high_accuracy`, the integrals within each node use a cheaper rule.
        """
        result = self.result
        warm_start = self._monitor.get_warm_starts(row_indices, refinement_index)
        context = IntegrationContext(is_high_accuracy, self._has_extended_tails, warm_start)
        substitution = QuadratureSubstitution(
            self.analysis, context, refinement_index, split_discrete=self._split_discrete
        )
        columns, scale = _evaluate_estimands(
            self.estimands,
            substitution.build_standalone_distribution(self.expression, result.row_keys.take_rows(row_indices)),
            len(row_indices),
        )
        magnitude = np.exp(next(iter(columns.values()))) if self._is_probability else scale
        error = context.error * (1.0 if self._is_probability else _INNER_ERROR_SCALE_FACTOR * scale)
        needs_refinement = np.zeros(len(row_indices), dtype=bool)
        if not is_high_accuracy:
            tolerance = np.minimum(ESTIMATE_TOLERANCE, _ROUGH_RELATIVE_TOLERANCE * magnitude)
            needs_refinement |= np.any(error > tolerance, axis=0)
        if substitution.is_refinable and refinement_index:
            previous_columns = {name: result.columns[name][:, row_indices] for name in columns}
            differences = _compute_column_differences(self.estimands, columns, previous_columns)
            fits = get_required_fits(self.analysis, self.expression)
            step = RefinementStep(
                refinement_index=refinement_index,
                row_indices=row_indices,
                differences=differences,
                primary_difference=_select_first_finite_difference(columns, differences),
                scale=scale,
                magnitude=magnitude,
                inner_error=error,
                node_count=self._estimate_node_count(refinement_index),
                fit_error=max((fit.relative_error for fit in fits), default=0.0),
                is_nonsmooth=substitution.is_nonsmooth and not self._is_smooth_moment,
                is_interpolated=bool(self._find_grid_leaves()),
            )
            error, is_unconverged = self._monitor.update(step)
            needs_refinement |= is_unconverged
        elif substitution.is_refinable:
            needs_refinement[:] = True
        result.set_rows(row_indices, columns, (error + _MIN_RELATIVE_ERROR * magnitude) * (context.method != "exact"))
        self._record_method(context)
        self.has_heavy_tail = context.has_heavy_tail or (self.has_heavy_tail and not refinement_index)
        return row_indices[needs_refinement]

    def estimate_by_monte_carlo(self, row_indices: IndexArray, skip_refinement: bool) -> None:
        """Estimate the rows at `row_indices` from draws. `skip_refinement` leaves out the costly parts of the error."""
        result = self.result
        draws = get_draw_weights(self.analysis, self.expression)
        chunk_count = -(-len(row_indices) * len(draws.weights) // _DRAW_CHUNK_SIZE)
        for chunk in np.array_split(row_indices, chunk_count):
            context = IntegrationContext()
            rows = result.row_keys.take_rows(chunk)
            distribution = build_monte_carlo_distribution(self.analysis, self.expression, rows, context, draws)
            columns, scale = _evaluate_estimands(self.estimands, distribution, len(chunk))
            error = self._estimate_monte_carlo_error(distribution, draws, columns, scale, skip_refinement)
            result.set_rows(chunk, columns, error)
            result.effective_draws = draws.effective_sample_size
            self._record_method(context)
            self.has_heavy_tail |= context.has_heavy_tail

    def _estimate_monte_carlo_error(
        self,
        distribution: MonteCarloDistribution,
        draws: DrawWeights,
        columns: EstimateColumns,
        scale: FloatArray,
        skip_refinement: bool,
    ) -> FloatArray:
        """Return the error of the first finite of `columns`, which were computed from `distribution`.

        `scale` and the effective size of `draws` give a lower bound, which is the whole error with `skip_refinement`.
        """
        estimands = self.estimands
        standard_error: FloatArray | float = 0.0
        if not skip_refinement:
            standard_error = _compute_batch_standard_error(estimands, distribution, draws.batch_indices, columns)
        if not self._is_probability and not draws.is_quasi_monte_carlo:
            # The few batches can underestimate the variance, especially if none contains a rare large weight.
            sd = np.where(np.isfinite(columns["sd"]), columns["sd"], scale) if "sd" in columns else scale
            standard_error = np.fmax(standard_error, sd / np.sqrt(draws.effective_sample_size))
        error = STANDARD_ERROR_MULTIPLIER * np.fmax(standard_error, scale / draws.effective_sample_size)
        if estimands.uses_kernel_density and not skip_refinement:
            # At a bound of the support, halving the bandwidth only halves the bias, so the bias is twice the change.
            narrow_distribution = replace(distribution, has_narrow_bandwidth=True)
            narrow_columns, _ = _evaluate_estimands(estimands, narrow_distribution, scale.shape[1])
            error = error + 2 * _compute_primary_difference(estimands, columns, narrow_columns)
        return error


def _estimate_refit_error(analysis: Analysis, expression: Term, estimands: Estimands, rows: KeyedTable) -> FloatArray:
    """Return how far `estimands` of `expression` change in `rows` if the refits of `analysis` shift by their errors.

    A sampled refit of `after` that is within its error of a threshold may have been counted on the wrong side.
    """

    def estimate_perturbed(error_multiple: float) -> EstimateColumns:
        perturbed = analysis.with_refit_perturbation(error_multiple)
        return estimate_with_error(perturbed, expression, estimands, rows, skip_refinement=True).columns

    lowered, unperturbed, raised = map(estimate_perturbed, (-1, 0, 1))
    return np.maximum(
        _compute_primary_difference(estimands, unperturbed, lowered),
        _compute_primary_difference(estimands, unperturbed, raised),
    )


def _build_missing_columns(estimands: Estimands, row_count: int) -> EstimateColumns:
    """Return the columns of `estimands` with `row_count` missing values. Placeholder draws give names and types."""
    values = np.arange(BATCH_COUNT)[:, None] / BATCH_COUNT
    placeholder = MonteCarloDistribution(
        values, np.ones(BATCH_COUNT), lambda: BOTH_MOMENTS_FINITE, IntegrationContext()
    )
    columns, _ = _evaluate_estimands(estimands, placeholder, 1)
    return {name: build_missing_values(column, (len(column), row_count)) for name, column in columns.items()}


@ignore_float_errors
def estimate_with_error(
    analysis: Analysis,
    expression: Term,
    estimands: Estimands,
    rows: KeyedTable | None = None,
    skip_refinement: bool = False,
) -> EstimateTable:
    """Compute functionals of an expression's distribution exactly, by quadrature or, failing both, by Monte Carlo.

    Parameters
    ----------
    analysis
        The models and data. Models are fitted as needed.
    expression
        The scalar quantity whose distribution is summarized.
    estimands
        The functionals to compute.
    rows
        The groups and levels to evaluate. By default, all that `expression` ranges over.
    skip_refinement
        Accept the first approximation, without a reliable error. That is enough for a plot.

    Returns
    -------
    The estimates and their error, with missing values in the rows that have no posterior.
    """
    if rows is None:
        rows = build_result_index(analysis, [expression])
    result = EstimateTable(rows, {}, np.full((1, len(rows)), np.nan))
    estimator = _Estimator(analysis, expression, estimands, result)
    computable_rows = np.flatnonzero(find_computable_rows(analysis, [expression], rows))
    if len(computable_rows):
        check_expression_resolvable(analysis, expression)
    for subset in partition_rows_by_structure(analysis, [expression], rows.take_rows(computable_rows)):
        try:
            remaining_rows = estimator.estimate_by_quadrature(computable_rows[subset], skip_refinement)
        except QuadratureUnsupported:
            remaining_rows = computable_rows[subset]
        if len(remaining_rows):
            estimator.estimate_by_monte_carlo(remaining_rows, skip_refinement)
    preposterior_queries = {leaf.value for leaf in find_leaves([expression], "after")}
    if not skip_refinement and any(query in preposterior_queries for query, _, _ in analysis.sampled_refits):
        result.error = result.error + _estimate_refit_error(analysis, expression, estimands, rows)
    if not result.columns:
        result.columns = _build_missing_columns(estimands, len(rows))
    analysis.warning_collector.has_heavy_tail |= estimator.has_heavy_tail and not skip_refinement
    return result
