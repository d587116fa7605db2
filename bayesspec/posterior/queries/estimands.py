"""Helpers with which queries define their estimands and evaluate them."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from bayesspec.distributions import Distribution
from bayesspec.expressions import Term
from bayesspec.inference.engine import STANDARD_ERROR_MULTIPLIER
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.quadrature import QuadratureUnsupported
from bayesspec.numerics.root_finding import to_leading_axis
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.estimation import ColumnsAndScale, Estimands, PushforwardDistribution, estimate_with_error
from bayesspec.posterior.result_table import ResultTable

SUMMARY_INTERVAL_PROBABILITY = 0.95
"""Probability of the equal-tailed interval in a summary and in a trajectory."""
_SNAP_DISTANCE_IN_ERRORS = 1e-3  # So small a shift is negligible against the reported error.


def get_error_scale(distribution: Distribution) -> FloatArray:
    """Return the approximate scale of `distribution`, against which the error of an estimate is judged."""
    return distribution.rough()[1]


def build_estimands(
    compute_columns: Callable[[Distribution], Mapping[str, ArrayLike]],
    *,
    use_absolute_error: bool = False,
    tolerance_factor: float = 1.0,
) -> Estimands:
    """Return estimands that apply `compute_columns` to an expression's marginal distribution.

    Errors are judged against its scale, or against 1 with `use_absolute_error`. `tolerance_factor` scales the target.
    """

    def compute_columns_and_scale(distribution: PushforwardDistribution) -> ColumnsAndScale:
        marginal = distribution.build_marginal()
        return compute_columns(marginal), 1.0 if use_absolute_error else get_error_scale(marginal)

    return Estimands(compute_columns_and_scale, tolerance_factor=tolerance_factor)


def _compute_mean_and_error_scale(distribution: PushforwardDistribution) -> ColumnsAndScale:
    """Return the mean of `distribution` as the column `value`, and its scale, or the mean's magnitude if it has none.

    The mean may have a closed form where the marginal distribution is intractable.
    """
    mean = distribution.mean()
    try:
        return {"value": mean}, get_error_scale(distribution.build_marginal())
    except QuadratureUnsupported:
        return {"value": mean}, np.abs(mean)


MEAN_ESTIMANDS = Estimands(_compute_mean_and_error_scale, is_moment=True)


def reshape_points_for_batch(distribution: Distribution, points: ArrayLike) -> FloatArray:
    """Return the 1-D `points` along a new first axis, so that each broadcasts to the batch shape of `distribution`."""
    return to_leading_axis(points, len(distribution.shape))


def evaluate_estimands(
    analysis: Analysis, expression: Term, estimands: Estimands, rows: KeyedTable | None = None
) -> ResultTable:
    """Return a result table with `estimands` of `expression` in `analysis`, for `rows` or by default for all rows."""
    result, _ = estimate_with_error(analysis, expression, estimands, rows).to_result_table()
    return result


def compute_proportion_error(proportion: FloatArray, draw_count: FloatArray | float) -> FloatArray:
    """Return the error of a `proportion` of `draw_count` independent draws. It is positive even at 0 and 1."""
    return STANDARD_ERROR_MULTIPLIER * np.sqrt((proportion * (1 - proportion) + 1 / draw_count) / draw_count)


def snap_to_support_bounds(
    analysis: Analysis, expression: Term, result: ResultTable, *column_names: str
) -> ResultTable:
    """Set the values in `column_names` of `result` that are next to a constant bound of the support to that bound.

    This applies if `expression` is one variable of `analysis`, whose interpolated density ends just inside its support.
    """
    if expression.op != "unknown" or result.method != "quadrature":
        return result
    columns = dict(result.columns)
    support = analysis.get_variable(expression.value).prior.get_support()
    for bound in (bound.value for bound in support if bound.op == "const"):
        for name in column_names:
            is_at_bound = np.abs(columns[name] - bound) <= _SNAP_DISTANCE_IN_ERRORS * result.error
            columns[name] = np.where(is_at_bound, bound, columns[name])
    return replace(result, columns=columns)
