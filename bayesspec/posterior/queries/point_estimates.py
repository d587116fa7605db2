"""The value queries that compute one functional of a distribution, such as `mean` and `quantile`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from bayesspec.distributions import Distribution
from bayesspec.errors import Span, SpecError
from bayesspec.expressions import Term
from bayesspec.language import ast
from bayesspec.model.arguments import bind_arguments, parse_choice
from bayesspec.model.categorical import format_number_label
from bayesspec.model.tensors import ExpressionVector, flatten_elements
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.convergence import MODE_TOLERANCE_FACTOR
from bayesspec.posterior.estimation import ColumnsAndScale, Estimands, PushforwardDistribution, estimate_with_error
from bayesspec.posterior.queries.elementwise import ElementEvaluator, add_element_keys, build_elementwise_query
from bayesspec.posterior.queries.estimands import (
    MEAN_ESTIMANDS,
    build_estimands,
    evaluate_estimands,
    get_error_scale,
    reshape_points_for_batch,
    snap_to_support_bounds,
)
from bayesspec.posterior.queries.scope import Query, QueryScope, Question
from bayesspec.posterior.result_table import ResultTable

type DistributionFunctional = Callable[[Distribution], ArrayLike]


def _make_element_evaluator(functional: DistributionFunctional) -> ElementEvaluator:
    """Return an evaluator whose column `value` is `functional` of an expression's marginal distribution."""
    estimands = build_estimands(lambda distribution: {"value": functional(distribution)})
    return partial(evaluate_estimands, estimands=estimands)


def _make_elementwise_value_query(name: str, evaluate_element: ElementEvaluator) -> Query:
    """Return the value query `name`, which applies `evaluate_element` to each element of its only argument."""

    def compile_call(call: ast.Call, scope: QueryScope) -> Question:
        subject = scope.compile_subject(bind_arguments(call, ["distribution"])["distribution"])
        return build_elementwise_query(subject, evaluate_element)

    return Query(name, compile_call, is_value=True)


def value_query(name: str, figure: DistributionFunctional) -> Query:
    """Create a query that reduces a distribution to one number.

    Parameters
    ----------
    name
        The name by which a spec calls it, as ``name(expression)``.
    figure
        Returns one number for each element of a batched distribution, in the units of its values.

    Returns
    -------
    The query, to be returned from the hook `bayesspec_queries`.
    """
    return _make_elementwise_value_query(name, _make_element_evaluator(figure))


def _evaluate_mode(analysis: Analysis, expression: Term) -> ResultTable:
    """Return the mode of the distribution of `expression` in `analysis`, as the column `value`."""
    estimands = build_estimands(
        lambda distribution: {"value": distribution.mode()}, tolerance_factor=MODE_TOLERANCE_FACTOR
    )
    result = evaluate_estimands(analysis, expression, replace(estimands, uses_kernel_density=True))
    return snap_to_support_bounds(analysis, expression, result, "value")


_evaluate_mean = partial(evaluate_estimands, estimands=MEAN_ESTIMANDS)
_evaluate_median = _make_element_evaluator(lambda distribution: distribution.median())
_ESTIMATORS_BY_LOSS: dict[str, ElementEvaluator] = {
    "quadratic": _evaluate_mean,
    "absolute": _evaluate_median,
    "zero_one": _evaluate_mode,
}


def _compile_estimate(call: ast.Call, scope: QueryScope) -> Question:
    """Compile the `call` ``estimate(distribution, loss=)`` in `scope` to the Bayes estimator for that loss."""
    arguments = bind_arguments(call, ["distribution"], ["loss"])
    loss = parse_choice(arguments.get("loss"), list(_ESTIMATORS_BY_LOSS))
    return build_elementwise_query(scope.compile_subject(arguments["distribution"]), _ESTIMATORS_BY_LOSS[loss])


def _parse_evaluation_point(
    argument_name: str, point: Term, categories: tuple[str, ...], span: Span
) -> tuple[float, str]:
    """Return the number and the label of one `point` of the argument `argument_name`, which is "p" or "at".

    A text in `categories` becomes its 1-based position. An invalid point raises `SpecError` at `span`.
    """
    if argument_name == "at" and point.op == "text":
        if point.value in categories:
            return categories.index(point.value) + 1.0, point.value
        if not categories:
            with suppress(ValueError):
                return float(point.value), point.value  # A category whose label is a number counts as that number.
    if point.op != "const" or np.isnan(point.value):
        raise SpecError(f"`{argument_name}` is a constant number, or a list of them", span)
    if argument_name == "p" and not 0 <= point.value <= 1:
        raise SpecError(f"`p` lies from 0 to 1, and it is {point.value:g}", span, "For 95%, write 0.95.")
    return point.value, format_number_label(point.value)


def _compile_pointwise_query(
    argument_name: str, build_point_estimands: Callable[[list[float]], Estimands], call: ast.Call, scope: QueryScope
) -> Question:
    """Compile a `call` in `scope` that evaluates `build_point_estimands` at the points in `argument_name`.

    A list of points adds a key of that name to the result.
    """
    arguments = bind_arguments(call, ["distribution", argument_name])
    subject = scope.compile_subject(arguments["distribution"])
    point_tensor = scope.compile_value(arguments[argument_name])
    categories = scope.get_category_labels(flatten_elements(subject.value)[0]) or ()
    span = arguments[argument_name].span
    points = [_parse_evaluation_point(argument_name, item, categories, span) for item in flatten_elements(point_tensor)]
    estimands = build_point_estimands([value for value, _ in points])
    labels = [label for _, label in points]

    def evaluate_element(analysis: Analysis, expression: Term) -> ResultTable:
        result, point_indices = estimate_with_error(analysis, expression, estimands).to_result_table()
        if isinstance(point_tensor, ExpressionVector):
            return add_element_keys(analysis, result, {argument_name: labels}, point_indices)
        return result

    return build_elementwise_query(subject, evaluate_element)


def _build_quantile_estimands(probabilities: list[float]) -> Estimands:
    """Return estimands for the quantiles at `probabilities`."""
    return build_estimands(
        lambda distribution: {"value": distribution.quantile(reshape_points_for_batch(distribution, probabilities))}
    )


def _build_density_estimands(points: list[float]) -> Estimands:
    """Return estimands for the density at `points`, or for the probability where there is a point mass."""

    def compute_densities(distribution: PushforwardDistribution) -> ColumnsAndScale:
        marginal = distribution.build_marginal()
        densities = np.exp(marginal.log_density(reshape_points_for_batch(marginal, points)))
        scale = 1.0 if marginal.has_atoms else np.fmax(densities, 1 / get_error_scale(marginal))
        return {"value": densities}, scale

    return Estimands(compute_densities, uses_kernel_density=True)


QUERIES = (
    _make_elementwise_value_query("mean", _evaluate_mean),
    value_query("sd", lambda distribution: distribution.sd()),
    _make_elementwise_value_query("median", _evaluate_median),
    _make_elementwise_value_query("mode", _evaluate_mode),
    Query("estimate", _compile_estimate, is_value=True),
    Query("quantile", partial(_compile_pointwise_query, "p", _build_quantile_estimands), is_value=True),
    Query("density", partial(_compile_pointwise_query, "at", _build_density_estimands), is_value=True),
)
