"""`classical`: the maximum-likelihood estimate and the standard exact confidence interval."""

from functools import partial
from typing import NamedTuple

import numpy as np

from bayesspec import distributions as d
from bayesspec.errors import NoAnswer, SpecError
from bayesspec.expressions import ONE, Term, evaluate_expression, find_leaves
from bayesspec.expressions.pattern_matching import match_affine, match_monomial
from bayesspec.inference.marginalization.base import NodeSelector
from bayesspec.inference.marginalization.conjugate import ConjugateSolver
from bayesspec.inference.marginalization.linear_gaussian.solver import LinearGaussianSolution, LinearGaussianSolver
from bayesspec.language import ast
from bayesspec.model.arguments import bind_arguments
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.model.distribution_compiler import parse_interval_probability
from bayesspec.model.random_variables import StandardNormalVector
from bayesspec.model.tensors import flatten_elements
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.diagnostics.prior_data_conflict import sum_squared_loadings
from bayesspec.posterior.maximum_likelihood import build_flat_prior_model
from bayesspec.posterior.queries.elementwise import build_elementwise_query
from bayesspec.posterior.queries.scope import Query, QueryScope, Question
from bayesspec.posterior.query_nodes import RANDOM_LEAF_OPERATIONS
from bayesspec.posterior.result_index import build_result_index, find_computable_rows, partition_rows_by_structure
from bayesspec.posterior.result_table import ResultTable


class ConfidenceInterval(NamedTuple):
    """Maximum-likelihood estimates and their confidence limits, with the name of the procedure."""

    estimate: FloatArray
    lower: FloatArray
    upper: FloatArray
    procedure: str


def _make_no_procedure_error(reason: str) -> NoAnswer:
    """Build the error that no exact confidence procedure applies, for `reason`."""
    fix = "There is one for a proportion, a rate, a normal mean or variance, and linear combinations of coefficients."
    return NoAnswer(f"no textbook gives an exact confidence interval for this: {reason}", fix=fix)


def _compute_conjugate_interval(solver: ConjugateSolver, tail_probability: float) -> ConfidenceInterval:
    """Return the family's interval for each level of the variable of `solver`, with `tail_probability` on each side."""
    factor = solver.factor
    steps = None if factor.conditioning_variables else solver.compute_update_steps({})
    if steps is None or len(steps) > 1:
        raise _make_no_procedure_error("its likelihood involves other unknowns, or lines of several kinds")
    if any(likelihood.distribution_spec.distribution_class is d.Censored for likelihood in factor.likelihood_factors):
        raise _make_no_procedure_error("with censored data it depends on how the study was stopped")
    family, statistics = steps[0]
    confidence = family.confidence(statistics)
    estimate = family.estimate(statistics)
    if confidence is None or estimate is None or not family.procedure:
        raise _make_no_procedure_error(f"the {family.name} family has none")
    lower_confidence, upper_confidence = confidence
    domain = family.prior.domain
    # With no successes, or no failures, the interval extends to the bound of the domain.
    lower = np.where(lower_confidence.proper, lower_confidence.quantile(tail_probability), domain.lower)
    upper = np.where(upper_confidence.proper, upper_confidence.upper_quantile(tail_probability), domain.upper)
    is_undefined = np.isnan(estimate)

    def to_variable(parameter: FloatArray) -> FloatArray:
        return np.where(is_undefined, np.nan, parameter)[0] ** (1 / factor.exponent)

    return ConfidenceInterval(to_variable(estimate), to_variable(lower), to_variable(upper), family.procedure)


def _compute_scale_interval(least_squares: LinearGaussianSolution, tail_probability: float) -> ConfidenceInterval:
    """Return the chi-square interval for the scale variable of `least_squares`, with `tail_probability` on each side.

    The limits are reversed if the variable is a negative power of the precision.
    """
    scatter = least_squares.residual_scatter[..., 0, 0]
    exponent = 1 / least_squares.solver.factor.precision_exponent
    confidence = d.Gamma(least_squares.degrees_of_freedom / 2, scatter / 2)

    def to_variable(precision: FloatArray) -> FloatArray:
        return np.where(least_squares.is_singular, np.nan, precision**exponent)[0]

    return ConfidenceInterval(
        to_variable(least_squares.qr_factor.observation_count / scatter),
        to_variable(confidence.quantile(tail_probability)),
        to_variable(confidence.upper_quantile(tail_probability)),
        "chi-square",
    )


def _compute_coefficient_interval(
    analysis: Analysis,
    least_squares: LinearGaussianSolution,
    expression: Term,
    rows: KeyedTable,
    tail_probability: float,
) -> ConfidenceInterval:
    """Return the t or z interval in `rows` of `analysis` for `expression`, with `tail_probability` on each side.

    `expression` must be an affine function of the coefficients of `least_squares`.
    """
    factor = least_squares.solver.factor
    leaves = find_leaves([expression], "unknown")
    multipliers = match_affine(expression, leaves)
    coefficient_names = {coefficient.name for coefficient in factor.coefficients}
    if not multipliers or not {leaf.value.name for leaf in leaves} <= coefficient_names:
        raise _make_no_procedure_error("it is not linear in the coefficients of one regression")
    data = analysis.dataset.get_leaf_values(expression.leaves, rows)
    selector = NodeSelector()
    has_several_variances = factor.scale_variable and len(least_squares.degrees_of_freedom[0]) > len(analysis.dataset)
    estimate = evaluate_expression(multipliers.pop(ONE), data)
    loadings: dict[StandardNormalVector, FloatArray] = {}
    for leaf, multiplier_expression in multipliers.items():
        ref = leaf.value
        level_indices = analysis.find_level_indices(ref, rows)
        multiplier = np.asarray(evaluate_expression(multiplier_expression, data))
        mean, leaf_loadings = least_squares.compute_marginal(ref.name, ref.element, level_indices, selector)
        estimate = estimate + multiplier * mean[0]
        for source, loading in leaf_loadings.items():
            loadings[source] = loadings.get(source, 0.0) + multiplier[..., None] * loading[0]
        subproblems = least_squares.layout.find_subproblems(factor.graph.variables[ref.name].index)[level_indices]
        other_sources = loadings.keys() - leaf_loadings.keys()
        if has_several_variances and any((source.ids != subproblems).any() for source in other_sources):
            raise _make_no_procedure_error("its terms have different unknown variances")
    estimate = np.where(least_squares.is_singular[0, subproblems], np.nan, estimate)
    standard_error = np.sqrt(sum_squared_loadings(loadings.values()))
    pivot: d.Distribution = d.Normal(0.0, 1.0)
    if factor.scale_variable:
        degrees_of_freedom = least_squares.degrees_of_freedom[0, subproblems]
        residual_variance = least_squares.residual_scatter[0, subproblems, 0, 0] / degrees_of_freedom
        standard_error = standard_error * np.sqrt(residual_variance)
        pivot = d.StudentT(degrees_of_freedom, 0.0, 1.0)
    half_width = standard_error * pivot.upper_quantile(tail_probability)
    procedure = "t" if factor.scale_variable else "z"
    return ConfidenceInterval(estimate, estimate - half_width, estimate + half_width, procedure)


def _transform_interval(
    analysis: Analysis, interval: ConfidenceInterval, expression: Term, rows: KeyedTable
) -> ConfidenceInterval:
    """Map the per-level `interval` of one variable through its monotone function `expression`, in `analysis` `rows`."""
    leaves = find_leaves([expression], "unknown")
    leaf = leaves[0]
    if len(leaves) > 1 or not (match_affine(expression, leaves) or match_monomial(expression, leaf)):
        raise _make_no_procedure_error("it is not one unknown, or a multiple or a power of one")
    data = analysis.dataset.get_leaf_values(expression.leaves, rows)
    level_indices = analysis.find_level_indices(leaf.value, rows)
    estimate, first_limit, second_limit = (
        evaluate_expression(expression, {**data, leaf: values[level_indices]})
        for values in (interval.estimate, interval.lower, interval.upper)
    )
    if interval.procedure == "z" and not match_affine(expression, leaves):
        raise _make_no_procedure_error("it is not linear in the mean")
    lower = np.minimum(first_limit, second_limit)
    upper = np.maximum(first_limit, second_limit)
    return ConfidenceInterval(estimate, lower, upper, interval.procedure)


def _compute_confidence_interval(
    analysis: Analysis, expression: Term, rows: KeyedTable, tail_probability: float
) -> ConfidenceInterval:
    """Return the exact interval for `expression` in `rows` of `analysis`, with `tail_probability` on each side.

    Raise `NoAnswer` if no standard procedure applies.
    """
    ref = find_leaves([expression], "unknown")[0].value
    model = build_flat_prior_model(analysis, ref.model_name)
    factor = model.plan.find_marginalizing_factor(ref.name)
    solver = model.solvers[factor] if factor else None
    if isinstance(solver, ConjugateSolver):
        return _transform_interval(analysis, _compute_conjugate_interval(solver, tail_probability), expression, rows)
    least_squares = None
    if isinstance(solver, LinearGaussianSolver) and not solver.factor.has_matrix_scale:
        least_squares = solver.solve_without_priors()
    if not least_squares:
        raise _make_no_procedure_error(f"the likelihood of `{ref.name}` is not of a standard kind")
    scale_variable = least_squares.solver.factor.scale_variable
    if scale_variable and ref.name == scale_variable.name:
        return _transform_interval(analysis, _compute_scale_interval(least_squares, tail_probability), expression, rows)
    return _compute_coefficient_interval(analysis, least_squares, expression, rows, tail_probability)


@ignore_float_errors
def _evaluate_classical(analysis: Analysis, expression: Term, tail_probability: float) -> ResultTable:
    """Return the estimate and confidence limits of `expression` in `analysis`, with `tail_probability` on each side."""
    rows = build_result_index(analysis, [expression])
    estimate, lower, upper = np.full((3, len(rows)), np.nan)
    procedure = np.full(len(rows), None, dtype=object)
    computable_rows = np.flatnonzero(find_computable_rows(analysis, [expression], rows, require_fit=False))
    for subset in partition_rows_by_structure(analysis, [expression], rows.take_rows(computable_rows)):
        row_indices = computable_rows[subset]
        interval = _compute_confidence_interval(analysis, expression, rows.take_rows(row_indices), tail_probability)
        estimate[row_indices] = interval.estimate
        lower[row_indices] = interval.lower
        upper[row_indices] = interval.upper
        procedure[row_indices] = interval.procedure
    if np.isnan(estimate).all():
        raise NoAnswer("these data are too few to give a maximum-likelihood estimate")
    return ResultTable(rows, {"estimate": estimate, "lower": lower, "upper": upper, "procedure": procedure})


def _compile_classical(call: ast.Call, scope: QueryScope) -> Question:
    """Compile the `classical` `call` in `scope`: a maximum-likelihood estimate with its confidence interval."""
    arguments = bind_arguments(call, ["unknown"], ["level"])
    subject = scope.compile_subject(arguments["unknown"])
    probability = parse_interval_probability(scope, arguments.get("level"))
    for expression in flatten_elements(subject.value):
        leaves = find_leaves([expression], *RANDOM_LEAF_OPERATIONS, "asked")
        are_variables = all(leaf.op == "unknown" for leaf in leaves)
        if not are_variables or len({(leaf.value.model_name, leaf.value.form) for leaf in leaves}) != 1:
            raise SpecError("`classical` takes an unknown of one model", subject.span)
    evaluate_element = partial(_evaluate_classical, tail_probability=(1 - probability) / 2)
    return build_elementwise_query(subject, evaluate_element, {"level": repr(probability)})


QUERIES = (Query("classical", _compile_classical),)
