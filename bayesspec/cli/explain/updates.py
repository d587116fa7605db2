"""Tabulate the update of a marginalized factor for a few levels: the prior, the data's statistics and the posterior."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bayesspec import number_format
from bayesspec.cli.explain.example_values import build_level_prior
from bayesspec.distributions import Distribution
from bayesspec.inference.conditioned_model import ConditionedModel
from bayesspec.inference.marginalization.base import FactorSolution, MarginalizedFactor, NodeSelector
from bayesspec.inference.marginalization.conjugate import ConjugateSolution
from bayesspec.inference.marginalization.linear_gaussian.solver import LinearGaussianSolution
from bayesspec.model.dataset.row_evaluator import VariableValues
from bayesspec.model.graph import LatentVariable, LikelihoodFactor, find_variable_names
from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray
from bayesspec.posterior.pushforward.dispatch import ExpressionDistribution
from bayesspec.posterior.pushforward.variable_order import IntegrationContext

MAX_DISPLAYED_LEVELS = 5
"""Number of levels that a truncated table shows."""

_MAX_EXTRA_LEVELS = 3  # A table is not truncated if that would hide only this many levels.
_MAX_DISPLAYED_ELEMENTS = 8  # Of a vector or matrix variable.
_SIGNIFICANT_DIGITS = 6

type TextColumns = dict[str, list[str]]
"""Columns of text by heading, with a cell for each displayed level."""


@dataclass(frozen=True)
class UpdateTable:
    """The formatted update of one variable, or of one element. Each list has a cell for each displayed level."""

    name: str
    key_columns: TextColumns
    prior: list[str]
    statistics: TextColumns
    posterior: list[str]
    level_count: int
    """The total number of levels, displayed or not."""


def build_update_tables(
    model: ConditionedModel, factor: MarginalizedFactor, state: VariableValues
) -> Iterator[UpdateTable]:
    """Solve `factor` of `model` conditional on `state`, and yield a table for each variable that it marginalizes.

    A vector without a joint closed form, as in a linear-Gaussian factor, gets a table for each of its first elements.
    """
    solution = model.solve_factor(factor, state)
    least_squares = _solve_without_priors(solution) if isinstance(solution, LinearGaussianSolution) else None
    for name in factor.marginalized_names:
        variable = model.graph.variables[name]
        levels, key_columns = _select_displayed_levels(model, variable)
        if not len(levels):
            continue
        priors = _format_priors(model, variable, levels, state)
        level_count = len(model.dataset.get_levels(variable.index))
        is_improper = _find_improper_levels(model, solution, variable)[levels]
        for suffix, statistics, posteriors in _iterate_element_updates(solution, least_squares, variable, levels):
            posteriors = ["improper" if is_improper[index] else text for index, text in enumerate(posteriors)]
            yield UpdateTable(name + suffix, key_columns, priors, statistics, posteriors, level_count)


def _select_displayed_levels(model: ConditionedModel, variable: LatentVariable) -> tuple[IndexArray, TextColumns]:
    """Return the indices of the first few levels of `variable` in `model`, in natural order, and their labels."""
    dataset = model.dataset
    level_table = dataset.get_levels(variable.index)
    label_ranks = [
        dataset.label_encoder.compute_natural_ranks(level_table.label_codes[name]) for name in reversed(variable.index)
    ]
    levels = np.lexsort([*label_ranks, level_table.group_indices])
    if len(levels) > MAX_DISPLAYED_LEVELS + _MAX_EXTRA_LEVELS:
        levels = levels[:MAX_DISPLAYED_LEVELS]
    displayed_rows = level_table.take_rows(levels)
    group_rows = dataset.groups.take_rows(displayed_rows.group_indices)
    label_codes = {**group_rows.label_codes, **displayed_rows.label_codes}
    return levels, {name: dataset.label_encoder.decode(codes).tolist() for name, codes in label_codes.items()}


def _find_improper_levels(model: ConditionedModel, solution: FactorSolution, variable: LatentVariable) -> BoolArray:
    """Return a mask of the levels of `variable` in `model` that have no proper posterior in `solution`.

    It includes all levels of a group in which another variable of `solution` has an improper level.
    """
    group_indices = model.dataset.get_levels(variable.index).group_indices
    is_improper = np.zeros(len(group_indices), dtype=bool)
    for name, mask in solution.find_improper_levels().items():
        if name == variable.name:
            is_improper |= mask[0]
        else:
            other_group_indices = model.dataset.get_levels(model.graph.variables[name].index).group_indices
            is_improper |= np.isin(group_indices, other_group_indices[mask[0]])
    return is_improper


def _format_priors(
    model: ConditionedModel, variable: LatentVariable, levels: IndexArray, state: VariableValues
) -> list[str]:
    """Format the prior of `variable` in `model` at each of `levels`, with its parameters evaluated at `state`.

    A prior that depends on a variable missing from `state`, which is marginalized jointly, is shown as source text.
    """
    prior = variable.prior
    if not state.keys() >= set(find_variable_names(prior.get_expressions())):
        source_text = prior.span.text if prior.span else prior.distribution_class.__name__
        return [source_text] * len(levels)
    return _format_level_distributions(build_level_prior(model, variable, state), levels)


def _iterate_element_updates(
    solution: FactorSolution, least_squares: LinearGaussianSolution | None, variable: LatentVariable, levels: IndexArray
) -> Iterator[tuple[str, TextColumns, list[str]]]:
    """Yield the name suffix, statistics and posteriors at `levels` for all of `variable`, or for each of its elements.

    The posteriors come from `solution`. The statistics of an element come from `least_squares`, if that is given.
    """
    if isinstance(solution, ConjugateSolution):
        yield "", _format_family_statistics(solution, levels), _format_level_distributions(solution.posterior, levels)
    elif isinstance(solution, LinearGaussianSolution) and variable is solution.solver.factor.scale_variable:
        scatter = solution.residual_scatter if variable.shape else solution.residual_scatter[..., 0, 0]
        statistics = {
            "degrees of freedom": _format_level_values(solution.degrees_of_freedom, levels),
            "sum of squares": _format_level_values(scatter, levels),
        }
        yield "", statistics, _format_level_distributions(solution.scale_update[0], levels)
    else:
        for element in list(np.ndindex(variable.shape))[:_MAX_DISPLAYED_ELEMENTS]:
            suffix = str([index + 1 for index in element]) if element else ""
            # Levels are formatted separately, since an improper one would hide the closed form of the others.
            posteriors = [_format_element_posterior(solution, variable, element, level) for level in levels]
            statistics = {}
            if least_squares:
                statistics = _format_least_squares_estimates(least_squares, variable, element, levels)
            yield suffix, statistics, posteriors


def _format_element_posterior(
    solution: FactorSolution, variable: LatentVariable, element: tuple[int, ...], level: int
) -> str:
    """Format the marginal posterior in `solution` of one `element` of `variable` at the index `level`."""
    expression = solution.build_posterior_expressions(variable.name, np.array([level]), NodeSelector())(element)
    marginal = ExpressionDistribution(expression, (), IntegrationContext()).build_marginal()
    return _format_level_distributions(marginal, np.zeros(1, int))[0]


def _format_family_statistics(solution: ConjugateSolution, levels: IndexArray) -> TextColumns:
    """Format the sufficient statistics of `solution` at `levels`, omitting those that only the evidence needs."""
    columns: TextColumns = {}
    for family, statistics in solution.update_steps:
        for name, values in vars(statistics).items():
            if name.isidentifier() and name not in family.ancillary:
                heading = f"{name} ({family.name})" if len(solution.update_steps) > 1 else name
                columns[heading.replace("_", " ")] = _format_level_values(values, levels)
    return columns


def _solve_without_priors(solution: LinearGaussianSolution) -> LinearGaussianSolution | None:
    """Solve the factor of `solution` by least squares from its likelihood equations alone; None if it has none."""
    factor = solution.solver.factor.filter_by_source_type(LikelihoodFactor)
    if not factor.equations:
        return None
    return factor.bind_data(solution.solver.dataset, False).solve(solution.state)


def _format_least_squares_estimates(
    least_squares: LinearGaussianSolution, variable: LatentVariable, element: tuple[int, ...], levels: IndexArray
) -> TextColumns:
    """Format the `least_squares` estimate of one `element` of `variable` at `levels`.

    Its standard error is included if the noise scale is known. The result is empty if the data alone identify no level.
    """
    if variable not in least_squares.solver.factor.coefficients:
        return {}
    subproblems = least_squares.layout.find_subproblems(variable.index)[levels]
    is_singular = least_squares.is_singular[:, subproblems]
    if is_singular.all():
        return {}
    mean, loadings = least_squares.compute_marginal(variable.name, element, levels, NodeSelector())
    estimates = {"least squares": mean}
    if not least_squares.solver.factor.scale_variable:
        estimates["standard error"] = np.sqrt(sum((loading**2).sum(axis=-1) for loading in loadings.values()))
    all_rows = np.arange(len(levels))
    return {
        heading: _format_level_values(np.where(is_singular, np.nan, values), all_rows)
        for heading, values in estimates.items()
    }


def _format_level_values(values: FloatArray, levels: IndexArray) -> list[str]:
    """Format `values`, of shape ``(node_count, level_count or 1, ...)``, at the first node and each of `levels`."""
    return [
        number_format.format_parameter(values[0, level % values.shape[1]].tolist(), _SIGNIFICANT_DIGITS)
        for level in levels
    ]


def _format_level_distributions(distribution: Distribution, levels: IndexArray) -> list[str]:
    """Format `distribution` at each of `levels` (its last batch axis): in spec syntax, or by mean and sd if unnamed."""
    shape = distribution.shape
    leading_index = (0,) * (len(shape) - 1)
    indices = [(*leading_index, level % shape[-1]) if shape else () for level in levels]
    if distribution.name:
        is_proper = np.broadcast_to(distribution.proper, shape)
        return [
            number_format.format_distribution(
                distribution.name, distribution.describe_element(index), _SIGNIFICANT_DIGITS
            )
            if is_proper[index]
            else distribution.format_spec(index, _SIGNIFICANT_DIGITS)
            for index in indices
        ]
    means = np.broadcast_to(distribution.mean(), shape)
    sds = np.broadcast_to(distribution.sd(), shape)
    format_number = number_format.format_parameter
    return [f"mean {format_number(means[index].item())}, sd {format_number(sds[index].item())}" for index in indices]
