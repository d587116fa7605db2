"""P-values for two problems of a prior: the data are extreme under it, or favor values outside its support."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import ndtr

from bayesspec import distributions as d
from bayesspec.distributions.generalized_gamma import make_gamma_power
from bayesspec.errors import BayesspecError
from bayesspec.inference.conditioned_model import ConditionedModel
from bayesspec.inference.conjugate.update import UpdateSteps
from bayesspec.inference.engine import Fit
from bayesspec.inference.marginalization.base import NodeSelector
from bayesspec.inference.marginalization.conjugate import ConjugateSolution, build_level_evaluator
from bayesspec.inference.marginalization.linear_gaussian.solver import (
    SCALE_FAMILY,
    LinearGaussianFactor,
    LinearGaussianSolution,
    LinearGaussianSolver,
)
from bayesspec.model.dataset.row_evaluator import VariableValues
from bayesspec.model.graph import LatentVariable, find_variable_names
from bayesspec.numerics.array_types import FloatArray, IndexArray
from bayesspec.numerics.quadrature import build_gauss_hermite_rule
from bayesspec.numerics.root_finding import to_leading_axis
from bayesspec.posterior.analysis import Analysis, ModelName
from bayesspec.posterior.maximum_likelihood import build_flat_prior_model
from bayesspec.posterior.pushforward.variable_order import compute_quantile_at_score

MAX_TESTED_LEVELS = 1000
"""A variable with more levels is tested at an evenly spaced subset of at most this size."""
_MAX_EXACT_TAIL_LEVELS = 50  # A family's exact predictive tail may be a long sum for each level.
_HERMITE_NODE_COUNT = 20  # Enough for the one significant digit that a warning prints.
_SCREENING_TAIL_PROBABILITY = 0.01  # A level whose estimate is less extreme under the prior is not tested further.
_BOUND_STEP_FACTORS = 3.0 ** np.arange(-2, 7)  # Steps from a bound, in multiples of its distance from the mode.


class PriorDiagnostic(NamedTuple):
    """One test of one variable's prior."""

    warning_code: Literal["prior_conflict", "prior_support"]
    variable_name: str
    p_values: FloatArray
    """Shape ``(level_count,)``; small where the warning applies."""


def _compute_expectation(function: Callable[[FloatArray], FloatArray], distribution: d.Distribution) -> FloatArray:
    """Return the mean of `function` under `distribution`, by Gauss-Hermite quadrature in its normal scores."""
    scores, weights = build_gauss_hermite_rule(_HERMITE_NODE_COUNT)
    points = compute_quantile_at_score(distribution, to_leading_axis(scores, 2))
    return np.tensordot(weights, function(points), 1)


def _compute_exceedance_probability(first: d.Distribution, second: d.Distribution) -> FloatArray:
    """Return P(`first` >= `second`) for independent draws, integrating over the narrower; 1 if either is improper."""
    is_first_narrower = first.rough()[1] < second.rough()[1]
    over_first = _compute_expectation(second.cdf, first)
    over_second = _compute_expectation(first.sf, second)
    probability = np.where(is_first_narrower, over_first, over_second)
    return np.where(first.proper & second.proper, probability, 1.0)


def _compute_conflict_p_values(prior: d.Distribution, lower: d.Distribution, upper: d.Distribution) -> FloatArray:
    """Return the smaller of P(`prior` >= `lower`) and P(`upper` >= `prior`), shape ``(level_count,)``.

    `lower` and `upper` are the confidence distributions for the two ends of an interval.
    """
    return np.minimum(_compute_exceedance_probability(prior, lower), _compute_exceedance_probability(upper, prior))[0]


def _compare_prior_with_confidence(
    name: str, prior: d.Distribution, steps: UpdateSteps, exponent: float, level_count: int
) -> Iterator[PriorDiagnostic]:
    """Test the scalar `prior` of the variable `name`, with `level_count` levels, against its confidence distributions.

    They come from the only one of `steps`, whose parameter is the variable to the power `exponent`. A confidence CDF
    is a tail probability of the sufficient statistic, so its prior mean is the prior predictive tail probability.
    """
    if len(steps) != 1 or prior.rank:
        return
    family, statistics = steps[0]
    confidence = family.confidence(statistics)
    if confidence is None:
        return
    stride = -(-level_count // MAX_TESTED_LEVELS)
    tested_indices = np.arange(level_count)[::stride]

    def select_tested_levels(distribution: d.Distribution) -> d.Distribution:
        batch_rank = len(distribution.shape)
        return distribution.map(
            lambda array: np.broadcast_to(array, (1, level_count, *array.shape[batch_rank:]))[:, tested_indices]
        )

    # A negative power exchanges the two ends.
    ordered_confidence = confidence[:: int(np.sign(exponent))]
    lower, upper = (make_gamma_power(select_tested_levels(end), 1 / exponent) for end in ordered_confidence)
    prior = select_tested_levels(prior)
    support_p_values = np.ones(level_count)
    conflict_p_values = np.ones(level_count)
    support_lower, support_upper = prior.support()
    if isinstance(prior, d.Truncated | d.Uniform | d.Flat | d.Pareto):
        support_p_values[tested_indices] = np.fmin(lower.cdf(support_upper), upper.sf(support_lower))[0]
    estimate = np.where(lower.proper, lower.rough()[0], upper.rough()[0])
    is_extreme = np.minimum(prior.cdf(estimate), prior.sf(estimate))[0] < _SCREENING_TAIL_PROBABILITY
    if is_extreme.any():
        extreme = [distribution.map(lambda array: array[:, is_extreme]) for distribution in (prior, lower, upper)]
        conflict_p_values[tested_indices[is_extreme]] = _compute_conflict_p_values(*extreme)
    yield PriorDiagnostic("prior_support", name, support_p_values)
    yield PriorDiagnostic("prior_conflict", name, conflict_p_values)


def _diagnose_conjugate_prior(name: str, solution: ConjugateSolution) -> Iterator[PriorDiagnostic]:
    """Test the prior of the variable `name` against the sufficient statistics in its conjugate `solution`."""
    prior = solution.prior
    steps = solution.update_steps
    level_count = len(solution.solver.evaluator)
    yield from _compare_prior_with_confidence(name, prior, steps, solution.solver.factor.exponent, level_count)
    if len(steps) == 1 and level_count <= _MAX_EXACT_TAIL_LEVELS:
        family, statistics = steps[0]
        is_family_member = type(prior) is family.prior and np.all(prior.proper)
        p_values = family.surprise(prior, statistics) if is_family_member else None
        if p_values is not None:
            yield PriorDiagnostic("prior_conflict", name, np.broadcast_to(p_values, (1, level_count))[0])
    posterior = solution.posterior
    if isinstance(posterior, d.Truncated):
        margin = posterior.discrete / 2  # Includes the bounds of a discrete support.
        log_mass = posterior.base.log_probability_between(posterior.lower - margin, posterior.upper + margin)
        yield PriorDiagnostic("prior_support", name, np.where(posterior.base.proper, np.exp(log_mass), 1.0)[0])


def _compute_marginal_normal_tail(
    z: FloatArray, solution: LinearGaussianSolution, subproblem_indices: IndexArray
) -> FloatArray:
    """Return the normal tail probability beyond `z`, which is in units of the residual sd.

    If `solution` has an unknown scale, average over its prior in the subproblems at `subproblem_indices`.
    """
    factor = solution.solver.factor
    if not factor.scale_variable:
        return ndtr(-z)
    scale_prior = solution.scale_prior.map(lambda array: array[:, subproblem_indices])
    return _compute_expectation(lambda x: ndtr(-z * x ** (factor.precision_exponent / 2)), scale_prior)


def sum_squared_loadings(loadings: Iterable[FloatArray]) -> FloatArray:
    """Return the variance of a sum of independent standard normals, whose `loadings` run along each last axis."""
    return np.asarray(sum((loading**2).sum(axis=-1) for loading in loadings))


def _diagnose_regression_priors(solution: LinearGaussianSolution) -> Iterator[PriorDiagnostic]:
    """Test the priors of the scale and coefficients in the linear Gaussian `solution` against least squares."""
    solver = solution.solver
    factor = solver.factor
    least_squares = None if factor.has_matrix_scale else solver.solve_without_priors()
    if not least_squares:
        return
    if factor.scale_variable:
        _, scale_statistics = least_squares.scale_update_steps[0]
        yield from _compare_prior_with_confidence(
            factor.scale_variable.name,
            solution.scale_prior,
            [(SCALE_FAMILY, scale_statistics)],
            factor.precision_exponent,
            least_squares.layout.subproblem_count,
        )
    prior_factor = factor.filter_by_source_type(LatentVariable)
    prior = prior_factor.bind_data(solver.dataset, False).solve({})
    for coefficient in prior_factor.coefficients:
        if coefficient not in least_squares.solver.factor.coefficients:
            continue
        name = coefficient.name
        level_indices = np.arange(len(solver.dataset.get_levels(coefficient.index)))
        subproblem_indices = least_squares.layout.find_subproblems(coefficient.index)
        p_values = np.ones(len(level_indices))
        for element in np.ndindex(coefficient.shape):
            estimate, estimate_loadings = least_squares.compute_marginal(name, element, level_indices, NodeSelector())
            prior_mean, prior_loadings = prior.compute_marginal(name, element, level_indices, NodeSelector())
            sd = np.sqrt(sum_squared_loadings([*estimate_loadings.values(), *prior_loadings.values()]))
            z = np.where(least_squares.is_singular[:, subproblem_indices], np.nan, np.abs(estimate - prior_mean) / sd)
            p_values = np.fmin(p_values, _compute_marginal_normal_tail(z, solution, subproblem_indices)[0])
        yield PriorDiagnostic("prior_conflict", name, p_values)


def _compute_log_likelihood_gain_outside(
    bound: float, name: str, mode: VariableValues, model: ConditionedModel
) -> FloatArray:
    """Return how far the log likelihood of `model` outside `bound` exceeds its maximum inside, or 0; shape ``(1,)``.

    The scalar variable `name` takes several values on each side, and the other variables stay at `mode`.
    """
    outward_steps = (bound - mode[name].item()) * _BOUND_STEP_FACTORS
    state = {key: np.repeat(values, 2 * len(outward_steps), axis=0) for key, values in mode.items()}
    state[name] = bound + np.r_[outward_steps, -outward_steps][:, None]
    log_likelihoods = model.compute_unnormalized_log_likelihood(state)[:, 0]
    log_likelihoods = np.nan_to_num(log_likelihoods, nan=-np.inf, posinf=-np.inf)
    max_outside, max_inside = log_likelihoods.reshape(2, -1).max(axis=1, keepdims=True)
    return np.maximum(max_outside - max_inside, 0.0)


def _diagnose_prior_bounds(fit: Fit) -> Iterator[PriorDiagnostic]:
    """For each unindexed, unmarginalized variable of `fit`, test whether the likelihood rises past a prior bound."""
    model = fit.model
    bounded_variables = [
        variable
        for variable in model.plan.remaining_variables
        if variable.prior.distribution_class in (d.Uniform, d.Truncated, d.Flat) and not variable.index
    ]
    if not bounded_variables:
        return
    nodes = fit.get_draws()[0] if fit.method == "sampling" else fit.get_weighted_points(0, False)
    if not nodes:
        return
    mode = {name: values[nodes.log_weights.argmax(), None] for name, values in nodes.state.items()}
    for variable in bounded_variables:
        evaluator = build_level_evaluator(model.dataset, model.graph, variable)
        for bound_expression in variable.prior.get_support():
            if find_variable_names([bound_expression]):
                continue
            bound = evaluator.evaluate(bound_expression, mode).item()
            if np.isfinite(bound) and not variable.prior.is_discrete:
                gain = _compute_log_likelihood_gain_outside(bound, variable.name, mode, model)
                # One-sided likelihood ratio test.
                yield PriorDiagnostic("prior_support", variable.name, ndtr(-np.sqrt(2 * gain)))


def _build_t_confidence_distribution(
    least_squares: LinearGaussianSolution, coefficient: LatentVariable, level_count: int
) -> d.StudentT:
    """Return the confidence distribution of the scalar `coefficient` in `least_squares`, shape ``(1, level_count)``."""
    subproblem_indices = least_squares.layout.find_subproblems(coefficient.index)
    estimate, loadings = least_squares.compute_marginal(coefficient.name, (), np.arange(level_count), NodeSelector())
    residual_variance = least_squares.residual_scatter[..., 0, 0] / least_squares.degrees_of_freedom
    variance = residual_variance[:, subproblem_indices] * sum_squared_loadings(loadings.values())
    estimate = np.where(least_squares.is_singular[:, subproblem_indices], np.nan, estimate)
    return d.StudentT(least_squares.degrees_of_freedom[:, subproblem_indices], estimate, np.sqrt(variance))


def _iterate_least_squares_solutions(model: ConditionedModel) -> Iterator[LinearGaussianSolution]:
    """Yield the least-squares solution of each regression in `model` that has an unknown scalar scale."""
    for solver in model.solvers.values():
        if not isinstance(solver, LinearGaussianSolver):
            continue
        has_scalar_scale = solver.factor.scale_variable and not solver.factor.has_matrix_scale
        if has_scalar_scale and (least_squares := solver.solve_without_priors()):
            yield least_squares


def _diagnose_coefficient_priors(analysis: Analysis, model_name: ModelName, fit: Fit) -> Iterator[PriorDiagnostic]:
    """Test each scalar coefficient's prior in `model_name` against its t confidence distribution in `analysis`.

    This applies if `fit` has a regression with a non-conjugate scale, and no hierarchical prior.
    """
    graph = fit.model.graph
    has_nonconjugate_scale = any(
        isinstance(factor, LinearGaussianFactor) and factor.conditioning_variables for factor in fit.model.solvers
    )
    if not has_nonconjugate_scale:
        return
    if any(find_variable_names(variable.prior.get_expressions()) for variable in graph.variables.values()):
        return
    for least_squares in _iterate_least_squares_solutions(build_flat_prior_model(analysis, model_name)):
        for coefficient in least_squares.solver.factor.coefficients:
            if coefficient.shape:
                continue
            evaluator = build_level_evaluator(analysis.dataset, graph, coefficient)
            confidence = _build_t_confidence_distribution(least_squares, coefficient, len(evaluator))
            prior_spec = graph.variables[coefficient.name].prior
            prior = prior_spec.build_distribution(partial(evaluator.evaluate_broadcast, state={}))
            p_values = _compute_conflict_p_values(prior, confidence, confidence)
            yield PriorDiagnostic("prior_conflict", coefficient.name, p_values)


def iterate_prior_diagnostics(analysis: Analysis, model_name: ModelName, fit: Fit) -> Iterator[PriorDiagnostic]:
    """Yield every applicable test of the priors in `fit`, which is the fit of `model_name` in `analysis`."""
    model = fit.model
    for factor in model.solvers:
        if not factor.marginalized_names or factor.conditioning_variables:
            continue
        solution = model.solve_factor(factor, {})
        if isinstance(solution, LinearGaussianSolution):
            yield from _diagnose_regression_priors(solution)
        elif isinstance(solution, ConjugateSolution) and len(solution.solver.evaluator):
            yield from _diagnose_conjugate_prior(factor.marginalized_names[0], solution)
    yield from _diagnose_prior_bounds(fit)
    with suppress(BayesspecError):
        yield from _diagnose_coefficient_priors(analysis, model_name, fit)
