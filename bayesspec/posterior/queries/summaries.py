"""Queries that describe a whole distribution: its summary, its intervals, and draws from it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from bayesspec.distributions import BatchMixture, Distribution, intervals
from bayesspec.errors import SpecError
from bayesspec.expressions import Term
from bayesspec.language import ast
from bayesspec.model.arguments import bind_arguments, parse_choice
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.model.distribution_compiler import parse_interval_probability
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.monte_carlo import RandomStream
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.estimation import estimate_with_error
from bayesspec.posterior.queries.elementwise import add_element_keys, build_elementwise_query, get_keys_and_elements
from bayesspec.posterior.queries.estimands import (
    SUMMARY_INTERVAL_PROBABILITY,
    build_estimands,
    evaluate_estimands,
    reshape_points_for_batch,
    snap_to_support_bounds,
)
from bayesspec.posterior.queries.plot_data import build_plot_data
from bayesspec.posterior.queries.scope import Query, QueryScope, QuerySubject, Question
from bayesspec.posterior.result_index import (
    MAX_RESULT_ROWS,
    build_result_index,
    build_row_limit_error,
    find_computable_rows,
)
from bayesspec.posterior.result_table import ResultTable
from bayesspec.posterior.variable_resolution import draw_joint_samples

# The first is the default.
_INTERVAL_FUNCTIONS = {
    "equal_tail": intervals.equal_tail,
    "shortest": intervals.shortest,
    "centered": intervals.centered,
    "hpd": intervals.hpd,
}
_SUMMARY_QUANTILE_PROBABILITIES = (0.025, 0.5, 0.975)  # The median, and the limits of `SUMMARY_INTERVAL_PROBABILITY`.
_DEFAULT_DRAW_COUNT = 1000


def _build_closed_form_columns(distribution: Distribution) -> dict[str, np.ndarray]:
    """Return object arrays with the name and the parameters of each element of `distribution`, if it has a name."""
    names = np.full(distribution.shape, distribution.name, dtype=object)
    parameters = np.full(names.size, None, dtype=object)
    if distribution.name:
        parameters[:] = distribution.describe_all_elements()
    return {"distribution": names, "parameters": parameters.reshape(names.shape)}


def _compute_interval_and_median(distribution: Distribution) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the lower and upper limits of the equal-tailed 95% interval of `distribution`, and then its median."""
    if isinstance(distribution, BatchMixture) and not distribution.has_atoms:
        # Each step of a root search evaluates every component, so search for all three quantiles together.
        probabilities = reshape_points_for_batch(distribution, _SUMMARY_QUANTILE_PROBABILITIES)
        lower, median, upper = distribution.quantile(probabilities)
        return lower, upper, median
    lower, upper, _ = intervals.equal_tail(distribution, SUMMARY_INTERVAL_PROBABILITY)
    return lower, upper, distribution.median()


def _compute_summary_columns(distribution: Distribution) -> dict[str, np.ndarray]:
    """Return the closed form, mean, sd, median, mode and 95% interval of `distribution`, by column name."""
    lower, upper, median = _compute_interval_and_median(distribution)
    statistics = {"mean": distribution.mean(), "sd": distribution.sd(), "median": median, "mode": distribution.mode()}
    return {**_build_closed_form_columns(distribution), **statistics, "lower": lower, "upper": upper}


def build_summary_query(subject: QuerySubject, scope: QueryScope) -> Question:
    """Return a query that summarizes the distribution of each element of `subject`, compiled in `scope`."""

    def evaluate_element(analysis: Analysis, expression: Term) -> ResultTable:
        result = evaluate_estimands(analysis, expression, build_estimands(_compute_summary_columns))
        result = snap_to_support_bounds(analysis, expression, result, "mode")
        extras = build_plot_data(analysis, expression, result.row_keys, subject, scope.compilation_context)
        return replace(result, extras=extras)

    return build_elementwise_query(subject, evaluate_element)


def _compile_interval(call: ast.Call, scope: QueryScope) -> Question:
    """Compile the `call` ``interval(distribution, level=, method=)`` in `scope` to the function that evaluates it."""
    arguments = bind_arguments(call, ["distribution"], ["level", "method"])
    subject = scope.compile_subject(arguments["distribution"])
    probability = parse_interval_probability(scope, arguments.get("level"))
    method = parse_choice(arguments.get("method"), list(_INTERVAL_FUNCTIONS))

    def compute_columns(distribution: Distribution) -> dict[str, ArrayLike]:
        lower, upper, mass = _INTERVAL_FUNCTIONS[method](distribution, probability)
        return {"lower": lower, "upper": upper, "mass": mass}

    def evaluate_element(analysis: Analysis, expression: Term) -> ResultTable:
        estimates = estimate_with_error(analysis, expression, build_estimands(compute_columns))
        result, segment_indices = estimates.to_result_table()
        result = snap_to_support_bounds(analysis, expression, result, "lower", "upper")
        if segment_indices.any():
            # An HPD region may have several segments. Rows that have fewer are padded with NaN.
            is_padding = (segment_indices > 0) & np.isnan(result.columns["lower"])
            result = result.take_rows(np.flatnonzero(~is_padding))
        extras = build_plot_data(analysis, expression, result.row_keys, subject, scope.compilation_context)
        return replace(result, extras=extras)

    return build_elementwise_query(subject, evaluate_element, {"level": repr(probability), "interval": method})


def _evaluate_draws(
    analysis: Analysis, keys: Mapping[str, list[str]], expressions: Sequence[Term], draw_count: int
) -> ResultTable:
    """Return `draw_count` joint draws of `expressions` from `analysis`, with a row for each level, element and draw.

    `keys` holds the label of each expression by key name.
    """
    rows = build_result_index(analysis, expressions)
    if draw_count * len(rows) * len(expressions) > MAX_RESULT_ROWS:
        raise build_row_limit_error("Ask for fewer draws, or for one level.")
    values = np.full((len(expressions), draw_count, len(rows)), np.nan)
    is_computable = find_computable_rows(analysis, expressions, rows)
    rng = RandomStream.DRAWS_QUERY.create_generator(analysis.context.settings.seed)
    computable_rows = rows.take_rows(is_computable)
    values[..., is_computable] = draw_joint_samples(analysis, expressions, computable_rows, draw_count, rng)
    row_indices, element_indices, draw_indices = np.indices((len(rows), len(expressions), draw_count)).reshape(3, -1)
    row_keys = KeyedTable(rows.group_indices, rows.label_codes).take_rows(row_indices)
    result = ResultTable(row_keys, {"value": values.transpose(2, 0, 1).ravel()}, "sampling")
    result = add_element_keys(analysis, result, keys, element_indices)
    draw_labels = list(map(str, range(1, draw_count + 1)))
    return add_element_keys(analysis, result, {"draw": draw_labels}, draw_indices)


def _compile_draws(call: ast.Call, scope: QueryScope) -> Question:
    """Compile the `call` ``draws(distribution, n=)`` in `scope` to the function that evaluates it."""
    arguments = bind_arguments(call, ["distribution"], ["n"])
    subject = scope.compile_subject(arguments["distribution"])
    draw_count = scope.evaluate_constant(arguments["n"]) if "n" in arguments else _DEFAULT_DRAW_COUNT
    if not (1 <= draw_count <= MAX_RESULT_ROWS and draw_count % 1 == 0):
        raise SpecError(f"`n` is a whole number from 1 to {MAX_RESULT_ROWS:,}", arguments["n"].span)
    keys, expressions = get_keys_and_elements(subject)
    return lambda analysis: replace(
        _evaluate_draws(analysis, keys, expressions, int(draw_count)), metadata=subject.metadata
    )


QUERIES = (Query("interval", _compile_interval), Query("draws", _compile_draws))
