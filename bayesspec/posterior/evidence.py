"""The evidence (marginal likelihood) of models, and the conditions under which it exists and is comparable."""

from collections.abc import Sequence

import numpy as np

from bayesspec.errors import NoAnswer, Span, SpecError
from bayesspec.expressions import ONE, apply_operation
from bayesspec.expressions.pattern_matching import build_sum
from bayesspec.inference.marginalization.conjugate import build_level_evaluator
from bayesspec.inference.target_density import ImpossibleDataError
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.model.dataset.requests import AggregatesRequest, build_count_aggregate
from bayesspec.model.graph import LatentVariable, ModelGraph, find_variable_names
from bayesspec.model.propriety import is_improper
from bayesspec.numerics.special import ignore_float_errors, log_sum_exp
from bayesspec.posterior.analysis import Analysis, ModelName
from bayesspec.posterior.result_table import ResultTable, concatenate_results


def find_improper_priors(analysis: Analysis, model_name: ModelName) -> list[LatentVariable]:
    """Return the variables of `model_name` that the data of `analysis` inform, with an improper prior at any level."""
    graph = analysis.graphs[model_name]

    def has_improper_level(variable: LatentVariable) -> bool:
        evaluator = build_level_evaluator(analysis.dataset, graph, variable)
        return is_improper(
            variable.prior,
            lambda parameter: np.nan if find_variable_names([parameter]) else evaluator.evaluate(parameter, {}),
        )

    return [
        variable
        for variable in graph.variables.values()
        if variable.name in graph.observed_ancestors and has_improper_level(variable)
    ]


def check_no_improper_priors(improper_variables: Sequence[LatentVariable]) -> None:
    """Raise `NoAnswer`, saying that the evidence is undefined, unless `improper_variables` is empty."""
    if improper_variables:
        variable = improper_variables[0]
        cause = f"the prior of `{variable.name}` is improper, so its constant is arbitrary and there is no evidence"
        fix = "Give it a proper prior. Rivals that all inherit one improper prior from the top level can be compared."
        raise NoAnswer(cause, variable.span, fix)


def compute_log_evidence(analysis: Analysis, model_name: ModelName) -> ResultTable:
    """Return the column `log_evidence` of `model_name` for each group of `analysis`. Improper priors are unnormalized.

    The value is ``-inf`` for a group whose data are impossible, and NaN for one whose fit failed otherwise.
    """
    rows = KeyedTable(analysis.dataset.groups.group_indices)
    try:
        fit = analysis.get_fit(model_name)
    except ImpossibleDataError:
        return ResultTable(rows, {"log_evidence": np.full(len(rows), -np.inf)})
    has_failed = analysis.record_group_failures(
        {group: error for group, error in fit.errors_by_group.items() if not isinstance(error, ImpossibleDataError)}
    )
    log_evidence, error = fit.compute_log_evidence()
    log_evidence = np.where(has_failed, np.nan, log_evidence)
    impossible_groups = [group for group in fit.errors_by_group if not has_failed[group]]
    log_evidence[impossible_groups] = -np.inf
    draws = fit.get_draws()[1] if fit.method == "sampling" else None
    effective_draws = draws.effective_sample_size if draws else None
    return ResultTable(rows, {"log_evidence": log_evidence}, fit.method, error, effective_draws)


def _find_mismatched_observations(analysis: Analysis, first: ModelGraph, second: ModelGraph) -> list[str]:
    """Return the observed names that the models `first` and `second` do not observe on the same rows of `analysis`."""
    first_observations = {(factor.name, factor.observed) for factor in first.likelihood_factors}
    second_observations = {(factor.name, factor.observed) for factor in second.likelihood_factors}
    if first_observations != second_observations:
        return [name for name, _ in first_observations ^ second_observations]
    mismatched_names = []
    for name, observed in first_observations:
        first_factors = [factor for factor in first.likelihood_factors if factor.observed == observed]
        second_factors = [factor for factor in second.likelihood_factors if factor.observed == observed]
        first_multiplicity = build_sum([factor.included_rows for factor in first_factors])
        second_multiplicity = build_sum([factor.included_rows for factor in second_factors])
        if first_multiplicity is second_multiplicity:
            continue
        mismatch_count = build_count_aggregate(apply_operation("ne", first_multiplicity, second_multiplicity))
        request = AggregatesRequest(first_factors[0].table, (), ONE, (mismatch_count,))
        if analysis.dataset.fetch(request).values[mismatch_count].any():
            mismatched_names.append(name)
    return mismatched_names


def check_models_comparable(analysis: Analysis, model_names: Sequence[ModelName], span: Span) -> None:
    """Raise an error unless `model_names` observe the same rows of `analysis` and share all their improper priors.

    An error about different rows points to `span`.
    """
    improper_by_model = [find_improper_priors(analysis, name) for name in model_names]
    shared_spans = set.intersection(*({variable.span for variable in variables} for variables in improper_by_model))
    check_no_improper_priors(
        [variable for variables in improper_by_model for variable in variables if variable.span not in shared_spans]
    )
    first, *others = (analysis.graphs[name] for name in model_names)
    for other in others:
        if mismatched_names := _find_mismatched_observations(analysis, first, other):
            cause = f"`{first.name}` and `{other.name}` do not describe the same rows of `{min(mismatched_names)}`"
            fix = "Give every rival a likelihood for the same data."
            raise SpecError(f"{cause}, so they cannot be compared", span, fix)


@ignore_float_errors
def compute_model_probabilities(analysis: Analysis, span: Span) -> ResultTable:
    """Return the `log_evidence` and posterior `probability` of each model in each group of `analysis`.

    Errors point to `span`.
    """
    model_names = list(analysis.graphs)
    check_models_comparable(analysis, model_names, span)
    results = [compute_log_evidence(analysis, name) for name in model_names]
    log_evidence = np.array([result.columns["log_evidence"] for result in results])
    log_joint = log_evidence + np.log([[analysis.graphs[name].prior_weight] for name in model_names])
    log_total = log_sum_exp(log_joint)
    analysis.record_failures_where(log_total == -np.inf, NoAnswer("the data are impossible under every model", span))
    if find_improper_priors(analysis, model_names[0]):
        log_evidence[:] = np.nan  # The prior's arbitrary constant cancels in the probabilities only.
    probabilities = np.exp(log_joint - log_total)
    keyed_results = []
    for index, name in enumerate(model_names):
        result = results[index].with_columns(log_evidence=log_evidence[index], probability=probabilities[index])
        keyed_results.append(result.with_model_key(analysis.dataset.label_encoder, name))
    return concatenate_results(keyed_results)
