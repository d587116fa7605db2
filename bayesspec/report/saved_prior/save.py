"""The `prior` sink: the exact joint posterior as a `prior:` section, or the reason why there is none."""

from collections.abc import Sequence
from dataclasses import replace

from bayesspec.errors import NoAnswer
from bayesspec.inference.conditioned_model import ConditionedModel
from bayesspec.inference.exact import EXACT_ENGINE
from bayesspec.inference.marginalization.conjugate import ConjugateFactor
from bayesspec.inference.marginalization.linear_gaussian.solver import LinearGaussianFactor
from bayesspec.model.compiler import CompiledModels
from bayesspec.model.data_bindings import iterate_name_nodes
from bayesspec.model.graph import ModelGraph
from bayesspec.model.scope import ModelScope
from bayesspec.posterior.analysis import Analysis, ModelName, WarningCollector
from bayesspec.report.saved_prior.builder import COMBINE_BATCHES_FIX, SavedPriorBuilder, make_cannot_save_error
from bayesspec.report.saved_prior.conjugate import export_conjugate_posterior
from bayesspec.report.saved_prior.file_format import render_saved_prior
from bayesspec.report.saved_prior.linear_gaussian import LinearGaussianExporter
from bayesspec.report.saved_prior.load import SavedPrior
from bayesspec.report.saved_prior.lookup_tables import LevelLookupBuilder
from bayesspec.report.saved_prior.validation import reject_column_reductions


def export_saved_prior(analysis: Analysis, models: CompiledModels, earlier_priors: Sequence[SavedPrior]) -> str:
    """Return the exact joint posterior as the text of a saved prior.

    Parameters
    ----------
    analysis
        The run's model and data.
    models
        The compiled spec, whose data the file lists as counted.
    earlier_priors
        The saved priors that the spec read. Their definitions and counted data are carried forward.

    Raises
    ------
    NoAnswer
        If there are several models, or if the posterior could be written only approximately.
    """
    if len(analysis.graphs) > 1:
        cause = "rival models have no one joint posterior that a `prior:` section can hold"
        raise NoAnswer(cause, fix=f"Save each model from a spec of its own. Or: {COMBINE_BATCHES_FIX}")
    ((model_name, scope),) = models.scopes.items()
    graph = analysis.graphs[model_name]
    reject_column_reductions(scope, graph)
    model = _require_exact_model(analysis, model_name)
    builder = _create_builder(scope, graph, earlier_priors)
    if not model.graph.variables:
        raise NoAnswer("the model has no unknowns, so there is no posterior to save")
    _export_posteriors(builder, model)
    return render_saved_prior(builder, models, earlier_priors)


def _require_exact_model(analysis: Analysis, model_name: ModelName) -> ConditionedModel:
    """Return the model `model_name` of `analysis` as planned for the exact engine, even if another was forced.

    Raises `NoAnswer` if the exact engine does not apply, or if some group has no posterior.
    """
    if analysis.context.settings.engine:
        context = replace(analysis.context, settings=replace(analysis.context.settings, engine=None))
        analysis = Analysis(analysis.graphs, analysis.dataset, context, WarningCollector())
    model, engine = analysis.get_model_and_engine(model_name)
    if engine is not EXACT_ENGINE:
        variable = model.plan.remaining_variables[0]
        reason = f"it has no closed form, since {model.plan.rejection_reasons[variable.name]}"
        raise make_cannot_save_error(variable, reason)
    for group_index, error in analysis.get_fit(model_name).errors_by_group.items():
        group_description = analysis.dataset.describe_row(analysis.dataset.groups, group_index)
        condition = f" where {group_description}" if group_description else ""
        raise NoAnswer(f"no prior can be saved{condition}: {error.cause}", error.span, error.fix)
    return model


def _create_builder(scope: ModelScope, graph: ModelGraph, earlier_priors: Sequence[SavedPrior]) -> SavedPriorBuilder:
    """Return an empty builder for the model `graph`, with the names in `scope` reserved.

    Helpers of `earlier_priors` that only priors use are rewritten or integrated out, so their names are available.
    """
    helper_names = list(dict.fromkeys(name for prior in earlier_priors for name in prior.helper_names))
    other_definitions = [binding for binding in scope.sections.definitions if binding.name not in helper_names]
    used_names = {node.name for node in iterate_name_nodes((*other_definitions, *scope.sections.likelihoods))}
    used_names |= graph.variables.keys() - graph.observed_ancestors
    marginalized_helpers = set(helper_names) - used_names
    reserved_names = {*scope.priors, *scope.defines, *scope.tables.get_all_names()} - marginalized_helpers
    return SavedPriorBuilder(
        scope.distribution_classes,
        reserved_names,
        helper_names=[name for name in helper_names if name in used_names],
        marginalized_helpers=marginalized_helpers,
    )


def _export_posteriors(builder: SavedPriorBuilder, model: ConditionedModel) -> None:
    """Add every variable of `model` to `builder`: with its posterior, or with its prior if no data depend on it."""
    graph = model.graph
    for factor in model.plan.marginalized_factors:
        if not factor.marginalized_names:
            continue
        if isinstance(factor, ConjugateFactor):
            conjugate_solution = factor.bind_data(model.dataset, False).solve({})
            levels = LevelLookupBuilder(model.dataset, factor.variable.index)
            export_conjugate_posterior(builder, factor, conjugate_solution, levels)
        elif isinstance(factor, LinearGaussianFactor):
            gaussian_solution = factor.bind_data(model.dataset, False, max_nesting_depth=1).solve({})
            LinearGaussianExporter(builder, gaussian_solution).export_posterior()
        else:
            reason = f"it is found by {factor.description}, and has no closed form"
            raise make_cannot_save_error(graph.variables[factor.marginalized_names[0]], reason)
    builder.variables += [
        variable for variable in graph.variables.values() if variable.name not in graph.observed_ancestors
    ]
