"""Maximum-likelihood estimates (MLEs), in closed form or by numerical optimization."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from bayesspec.distributions import Flat, Uniform
from bayesspec.errors import NoAnswer
from bayesspec.expressions import to_expression
from bayesspec.inference.conditioned_model import ConditionedModel
from bayesspec.inference.engine import IMPOSSIBLE_DATA_ERROR, Settings
from bayesspec.inference.marginalization.conjugate import ConjugateFactor
from bayesspec.inference.target_density import TargetDensity
from bayesspec.model.dataset.row_evaluator import VariableValues
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.model.graph import LatentVariable, find_variable_names
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.posterior.analysis import Analysis, ModelName
from bayesspec.results import InferenceMethod

if TYPE_CHECKING:
    from bayesspec.inference.optimization.mode_search import DensityMode

_FINITE_DIFFERENCE_STEP = 1e-3  # In standard errors; balances truncation and rounding error (empirical).
_MAX_REFINEMENT_ITERATIONS = 12  # Newton steps with a fixed Hessian (empirical).
_LOG_DENSITY_TOLERANCE = 1e-9  # A decrease this small is rounding error.


def _replace_with_flat_prior(variable: LatentVariable) -> LatentVariable:
    """Return `variable` with a flat prior on its distribution's domain. A discrete or non-scalar one is unchanged."""
    prior = variable.prior
    if variable.shape or prior.is_discrete:
        return variable
    domains = [spec.distribution_class.domain for spec in prior.iterate_leaf_specs()]
    lower = min(domain.lower for domain in domains)
    upper = max(domain.upper for domain in domains)
    if prior.distribution_class in (Flat, Uniform) or prior.components:
        support_lower, _ = prior.get_support()
        if support_lower.op == "const" and support_lower.value >= 0:
            lower = 0.0
    flat_prior = DistributionSpec(Flat, {"lower": to_expression(lower), "upper": to_expression(upper)})
    return replace(variable, prior=flat_prior)


def build_flat_prior_model(analysis: Analysis, model_name: ModelName) -> ConditionedModel:
    """Return `model_name` with flat priors, bound to the data of `analysis` and cached there.

    An unconditional conjugate variable keeps its prior, since its family computes the MLE from the statistics alone.
    """
    if model_name not in analysis.flat_prior_models:
        graph = analysis.graphs[model_name]
        conjugate_names = {
            factor.variable.name
            for factor in analysis.context.get_plan(graph, ()).marginalized_factors
            if isinstance(factor, ConjugateFactor) and not factor.conditioning_variables
        }
        variables = {
            name: variable if name in conjugate_names else _replace_with_flat_prior(variable)
            for name, variable in graph.variables.items()
        }
        analysis.flat_prior_models[model_name] = analysis.build_conditioned_model(replace(graph, variables=variables))
    return analysis.flat_prior_models[model_name]


def compute_closed_form_mle(model: ConditionedModel) -> VariableValues:
    """Return the MLEs, shape ``(1, level_count, ...)``, of those variables of `model` that have a closed form."""
    estimates: dict[str, FloatArray] = {}
    for factor, solver in model.solvers.items():
        if factor.marginalized_names:
            estimates.update(solver.compute_mle() or {})
    return estimates


@ignore_float_errors
def get_maximum_likelihood_estimates(
    analysis: Analysis, model_name: ModelName
) -> tuple[VariableValues, InferenceMethod]:
    """Return the MLEs of the variables in the likelihood of `model_name`, and their method. `analysis` caches them."""
    if model_name not in analysis.maximum_likelihood_estimates:
        model = build_flat_prior_model(analysis, model_name)
        analysis.maximum_likelihood_estimates[model_name] = _compute_mle(analysis, model)
    return analysis.maximum_likelihood_estimates[model_name]


def _compute_mle(analysis: Analysis, model: ConditionedModel) -> tuple[VariableValues, InferenceMethod]:
    """Return the MLEs of `model` and their method: closed forms if all exist, else a search per group of `analysis`."""
    estimates = compute_closed_form_mle(model)
    expressions = (expression for factor in model.graph.likelihood_factors for expression in factor.get_expressions())
    if set(find_variable_names(expressions)) <= estimates.keys():
        return estimates, "exact"
    variables = {name: _replace_with_flat_prior(variable) for name, variable in model.graph.variables.items()}
    graph = replace(model.graph, variables=variables)
    exclusions = dict.fromkeys(graph.observed_ancestors, "it is maximized over")
    group_count = len(analysis.dataset)
    group_analyses = [analysis] if group_count == 1 else map(analysis.get_group_analysis, range(group_count))
    estimates_by_group = [
        _maximize_likelihood(group_analysis.build_conditioned_model(graph, exclusions), analysis.context.settings)
        for group_analysis in group_analyses
    ]
    estimates = {
        name: np.concatenate([group_estimates[name] for group_estimates in estimates_by_group], axis=1)
        for name in estimates_by_group[0]
    }
    return estimates, "quadrature"


def _refine_maximum(density: TargetDensity, mode: DensityMode) -> FloatArray:
    """Return the point of `mode` after further Newton steps on `density`, or unchanged if they make it worse.

    The mode search stops within a fraction of a standard error. In the mode's basis the Hessian is minus the
    identity, so the gradient is the Newton step.
    """
    point = mode.point
    offsets = _FINITE_DIFFERENCE_STEP * mode.basis.T
    for _ in range(_MAX_REFINEMENT_ITERATIONS if mode.is_regular else 0):
        difference = density.evaluate_log_density(point + offsets) - density.evaluate_log_density(point - offsets)
        gradient = difference / (2 * _FINITE_DIFFERENCE_STEP)
        if not np.all(np.abs(gradient) < 1):
            break
        point = point + mode.basis @ gradient
    log_density = density.evaluate_log_density(point[None])[0]
    return point if log_density >= mode.log_density - _LOG_DENSITY_TOLERANCE else mode.point


def _maximize_likelihood(model: ConditionedModel, settings: Settings) -> VariableValues:
    """Maximize the likelihood of the single-group `model` numerically under `settings`, and return the MLEs.

    Raise `NoAnswer` if there is no unique maximum.
    """
    from bayesspec.inference.log_density import UnconstrainedPosterior
    from bayesspec.inference.optimization.mode_search import find_modes
    from bayesspec.inference.optimization.propriety import check_no_unbounded_ridge

    likelihood = UnconstrainedPosterior(model, settings, include_priors=False)

    def find_maximum() -> tuple[FloatArray, FloatArray, FloatArray]:
        if not model.continuous_dimension:
            return np.zeros((1, 0)), np.zeros((1, 0)), np.zeros(1)
        density = likelihood.build_target_density()
        mode = max(find_modes(density), key=lambda candidate: candidate.log_density)
        check_no_unbounded_ridge(density, mode.point, mode.basis)
        point = _refine_maximum(density, mode)[None]
        return point, point, np.zeros(1)

    try:
        nodes = likelihood.build_weighted_points(likelihood.run_until_covered(find_maximum), np.zeros(1))
        if not len(nodes.log_weights):
            raise IMPOSSIBLE_DATA_ERROR
    except NoAnswer:
        cause = "the likelihood has no single highest point, so there is no maximum-likelihood estimate"
        raise NoAnswer(cause) from None
    best_index = nodes.log_weights.argmax()
    return {name: values[best_index, None] for name, values in nodes.state.items()}
