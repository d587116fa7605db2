"""Warnings about a valid model that conflicts with its data, or is probably not what its author intended."""

import numpy as np

from bayesspec.distributions import Domain
from bayesspec.expressions import Term, evaluate_expression, find_leaves
from bayesspec.expressions.calculus import compute_value_range
from bayesspec.inference.engine import Fit
from bayesspec.inference.planner.candidates import build_placeholder_prior
from bayesspec.model.dataset.requests import ColumnRangeRequest
from bayesspec.model.graph import LikelihoodFactor, ModelGraph
from bayesspec.numerics.array_types import FloatArray, IndexArray
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.diagnostics.prior_data_conflict import (
    MAX_TESTED_LEVELS,
    PriorDiagnostic,
    iterate_prior_diagnostics,
)

_PRIOR_DRAW_COUNT = 400  # Gives a standard error of 0.015 at `_MAX_INVALID_PRIOR_FRACTION`.
_MAX_INVALID_PRIOR_FRACTION = 0.1  # Prior probability of an invalid parameter above which to warn (empirical).
_P_VALUE_THRESHOLDS = {"prior_conflict": 1e-3, "prior_support": 0.025}
# With no conflict, about this fraction of levels falls below the `prior_conflict` threshold.
_FALSE_POSITIVE_RATE = _P_VALUE_THRESHOLDS["prior_conflict"]
_FALSE_POSITIVE_MARGIN = 4  # Warn only above this multiple of the expected false positive count.
_MIN_PRINTED_P_VALUE = 1e-6  # A smaller one is printed as "under one in a million".
_WARNING_TEMPLATES = {
    "prior_conflict": "The prior of `{}`{} conflicts with the data: under it, data so far out have probability {}.",
    "prior_support": "The prior of `{}`{} rules out values that the data favour: the posterior presses on its bound.",
}


def _format_model_suffix(graph: ModelGraph) -> str:
    """Return the phrase " in the model ..." with the name of `graph`, or an empty string if it has none."""
    return f" in the model `{graph.name}`" if graph.name else ""


def _select_levels_for_warning(warning_code: str, p_values: FloatArray) -> IndexArray:
    """Return the indices of the levels whose `p_values` are below the threshold for `warning_code`.

    `p_values` has shape ``(level_count,)``. The result is empty if false positives could explain the count.
    """
    level_indices = np.flatnonzero(p_values < _P_VALUE_THRESHOLDS[warning_code])
    tested_level_count = min(len(p_values), MAX_TESTED_LEVELS)
    max_false_positives = _FALSE_POSITIVE_MARGIN * _FALSE_POSITIVE_RATE * tested_level_count
    return level_indices if len(level_indices) > max_false_positives else level_indices[:0]


def _format_prior_warning(
    analysis: Analysis, graph: ModelGraph, diagnostic: PriorDiagnostic, level_indices: IndexArray
) -> str:
    """Format the warning for `diagnostic` in `graph`, naming the worst of `level_indices` by its `analysis` labels."""
    worst_index = int(level_indices[diagnostic.p_values[level_indices].argmin()])
    levels = analysis.dataset.get_levels(graph.variables[diagnostic.variable_name].index)
    location = _format_model_suffix(graph)
    if labels := analysis.dataset.describe_row(levels, worst_index):
        location += f" where {labels}"
    if len(level_indices) > 1:
        location += ", among others"
    p_value = diagnostic.p_values[worst_index]
    p_value_text = f"{p_value:.1g}" if p_value > _MIN_PRINTED_P_VALUE else "under one in a million"
    return _WARNING_TEMPLATES[diagnostic.warning_code].format(diagnostic.variable_name, location, p_value_text)


@ignore_float_errors
def warn_about_prior_conflicts(analysis: Analysis) -> None:
    """Add a warning to `analysis` for each prior that conflicts with the data, in the models that are fitted."""
    completed_fits = [
        (group_analysis, model_name, fit)
        for group_analysis in (analysis, *analysis.group_analyses.values())
        for model_name, fit in group_analysis.fits.items()
        if isinstance(fit, Fit)
    ]
    reported_keys = set()
    for group_analysis, model_name, fit in completed_fits:
        for diagnostic in iterate_prior_diagnostics(group_analysis, model_name, fit):
            level_indices = _select_levels_for_warning(diagnostic.warning_code, diagnostic.p_values)
            key = (diagnostic.warning_code, model_name, diagnostic.variable_name)
            if len(level_indices) and key not in reported_keys:
                reported_keys.add(key)
                message = _format_prior_warning(group_analysis, fit.model.graph, diagnostic, level_indices)
                analysis.warning_collector.add_warning(diagnostic.warning_code, message)


def _draw_column_extremes(analysis: Analysis, column: Term, rng: np.random.Generator) -> FloatArray:
    """Draw with `rng` between the minimum and the maximum of `column` in `analysis`. Without rows, return zeros."""
    request = ColumnRangeRequest(column, ())
    extremes = analysis.dataset.fetch(request).values[request]
    return rng.choice(extremes[0], _PRIOR_DRAW_COUNT) if len(extremes) else np.zeros(_PRIOR_DRAW_COUNT)


def _estimate_invalid_prior_fraction(analysis: Analysis, graph: ModelGraph, parameter: Term, domain: Domain) -> float:
    """Estimate the probability, under the priors of `graph`, that `parameter` lies outside `domain`.

    Each column of `analysis` is set to its minimum or maximum. Return 0 if this test does not apply.
    """
    lower, upper = compute_value_range(parameter, {})
    has_other_leaves = len(find_leaves([parameter], "unknown", "number")) < len(parameter.leaves)
    if has_other_leaves or (lower >= domain.lower and upper <= domain.upper):
        return 0.0
    variable_leaves = find_leaves([parameter], "unknown")
    priors = {leaf: build_placeholder_prior(graph.variables[leaf.value.name]) for leaf in variable_leaves}
    if any(prior.rank or not np.all(prior.proper) for prior in priors.values()):
        return 0.0
    # Columns may never reach their extremes together, so test a compound expression only if a variable can be negative.
    if all(prior.support()[0] >= 0 for prior in priors.values()) and parameter not in priors:
        return 0.0
    rng = np.random.default_rng(0)
    leaf_values = {leaf: prior.draw(rng, _PRIOR_DRAW_COUNT) for leaf, prior in priors.items()}
    for column in find_leaves([parameter], "number"):
        leaf_values[column] = _draw_column_extremes(analysis, column, rng)
    values = evaluate_expression(parameter, leaf_values)
    is_valid = (values >= domain.lower) & (values <= domain.upper)
    return float(np.mean(~is_valid))


def _warn_about_invalid_parameters(analysis: Analysis, graph: ModelGraph, factor: LikelihoodFactor) -> None:
    """Add a warning to `analysis` for each parameter of `factor` that the priors of `graph` often make invalid."""
    spec = factor.distribution_spec.strip_censoring()
    if spec.components:
        return
    for parameter in spec.distribution_class.parameters:
        used_spellings = (spelling.name for spelling in parameter.spellings if spelling.name in spec.parameter_values)
        name = next(used_spellings, parameter.name)
        expression = spec.parameter_values[name]
        if not isinstance(expression, Term) or not find_leaves([expression], "unknown"):
            continue
        domain = parameter.domain
        invalid_fraction = _estimate_invalid_prior_fraction(analysis, graph, expression, domain)
        if invalid_fraction > _MAX_INVALID_PRIOR_FRACTION:
            cause = f"In the line of `{factor.name}`{_format_model_suffix(graph)}, `{name}` must be {domain.words}"
            effect = f"for about {invalid_fraction:.0%} of the prior it is not, and that part is ruled out"
            fix = f"Is {'inv_logit' if domain.upper == 1 else 'exp'}(...) or Truncated(...) missing?"
            analysis.warning_collector.add_warning("invalid_parameter", f"{cause}; {effect}. {fix}")


@ignore_float_errors
def warn_about_model_structure(analysis: Analysis) -> None:
    """Add warnings to `analysis` for variables that no data inform, and for parameters that are often invalid."""
    graphs = [graph for graph in analysis.graphs.values() if graph.likelihood_factors]
    # A prior that several models inherit has one span, and is in use if any of them uses it.
    used_spans = {
        variable.span
        for graph in graphs
        for name, variable in graph.variables.items()
        if graph.connected_variables[name] & graph.observed_ancestors
    }
    for graph in graphs:
        for name, variable in graph.variables.items():
            if variable.span not in used_spans:
                message = f"No data inform `{name}`, so its posterior is its prior."
                analysis.warning_collector.add_warning("unused", message)
        for factor in graph.likelihood_factors:
            _warn_about_invalid_parameters(analysis, graph, factor)
