"""An inference plan bound to a dataset."""

import math
from functools import cached_property

import numpy as np

from bayesspec.distributions import Dirichlet, Flat, LogFlat, Normal
from bayesspec.errors import NoAnswer
from bayesspec.inference.marginalization.base import FactorSolution, FactorSolver, MarginalizedFactor
from bayesspec.inference.planner.selection import InferencePlan
from bayesspec.model.dataset.dataset import Dataset
from bayesspec.model.dataset.row_evaluator import VariableValues
from bayesspec.model.graph import LatentVariable
from bayesspec.model.propriety import is_improper
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.special import ignore_float_errors


@ignore_float_errors
def has_proper_prior(variable: LatentVariable) -> bool:
    """Return whether the prior of `variable` is proper. A flat prior never counts, as its bounds may be variables."""
    return variable.prior.distribution_class not in (Flat, LogFlat) and not is_improper(variable.prior)


def count_coordinates_per_level(variable: LatentVariable) -> int:
    """Return the degrees of freedom of one level of `variable`. A matrix is symmetric, and a Dirichlet sums to 1."""
    if len(variable.shape) == 2:
        return variable.shape[0] * (variable.shape[0] + 1) // 2
    return math.prod(variable.shape) - (variable.prior.distribution_class is Dirichlet)


def _build_improper_posterior_error(variable: LatentVariable, level_description: str) -> NoAnswer:
    """Build the error for an improper posterior of `variable`, at the level that `level_description` names, if any."""
    where_clause = f" where {level_description}" if level_description else ""
    prior = variable.prior
    is_fixed_scale_normal = prior.distribution_class is Normal and prior.get_expressions()[-1].op == "const"
    if is_fixed_scale_normal and has_proper_prior(variable):
        return NoAnswer(
            f"the posterior of `{variable.name}` is too nearly improper to compute{where_clause}: the data cannot "
            "distinguish it from other unknowns, and its prior is too wide for floating point to do so",
            variable.span,
            f"Narrow the prior of `{variable.name}`, or leave out a predictor that repeats others.",
        )
    return NoAnswer(
        f"the posterior of `{variable.name}` is improper{where_clause}: neither its prior nor the data constrain it",
        variable.span,
        f"Give `{variable.name}` a proper prior, or add data that inform it.",
    )


class ConditionedModel:
    """An inference plan with a solver for each of its marginalized factors, bound to one dataset.

    In every method, `state` maps each remaining (not marginalized) variable to its values at some nodes, with shape
    ``(node_count, level_count, *element_shape)``.
    """

    def __init__(self, plan: InferencePlan, dataset: Dataset) -> None:
        """Bind each marginalized factor of `plan` to `dataset`."""
        self.plan = plan
        self.graph = plan.graph
        self.dataset = dataset
        self.solvers = {factor: factor.bind_data(dataset, False) for factor in plan.marginalized_factors}
        self._constant_solutions: dict[MarginalizedFactor, FactorSolution] = {}

    def count_coordinates(self, variable: LatentVariable) -> int:
        """Return the degrees of freedom of `variable` over all its levels, in the group with the most levels."""
        group_indices = self.dataset.get_levels(variable.index).group_indices
        level_count = np.bincount(group_indices, minlength=1).max()
        return int(level_count) * count_coordinates_per_level(variable)

    @cached_property
    def continuous_dimension(self) -> int:
        """The number of continuous coordinates that remain for an engine to integrate over."""
        return sum(
            self.count_coordinates(variable)
            for variable in self.plan.remaining_variables
            if not variable.prior.is_discrete
        )

    def solve_factor(self, factor: MarginalizedFactor, state: VariableValues) -> FactorSolution:
        """Return the conditional posterior and evidence of `factor` given `state`; cached if independent of `state`."""
        if factor.conditioning_variables:
            return self.solvers[factor].solve({name: state[name] for name in factor.conditioning_variables})
        if factor not in self._constant_solutions:
            self._constant_solutions[factor] = self.solvers[factor].solve({})
        return self._constant_solutions[factor]

    def compute_unnormalized_log_likelihood(self, state: VariableValues) -> FloatArray:
        """Return the marginal log likelihood of `state` up to a constant, shape ``(node_count, group_count)``."""
        log_evidences = (self.solve_factor(factor, state).log_evidence for factor in self.solvers)
        return sum(log_evidences, np.zeros((1, len(self.dataset))))

    def compute_full_log_likelihood(self, state: VariableValues) -> FloatArray:
        """Return the marginal log likelihood of `state` with all constants, shape ``(node_count, group_count)``."""
        solvers: dict[MarginalizedFactor, FactorSolver] = {
            factor: factor.bind_data(self.dataset, True) for factor in self.solvers
        }
        log_evidences = (
            solver.solve({name: state[name] for name in factor.conditioning_variables}).log_evidence
            for factor, solver in solvers.items()
        )
        return sum(log_evidences, np.zeros((1, len(self.dataset))))

    def find_improper_groups(self, state: VariableValues) -> dict[int, NoAnswer]:
        """Return an error, by group index, where a marginalized variable is improper at every node of `state`."""
        errors_by_group: dict[int, NoAnswer] = {}
        for factor in self.solvers:
            if not factor.marginalized_names:
                continue
            for name, is_improper_level in self.solve_factor(factor, state).find_improper_levels().items():
                variable = self.graph.variables[name]
                levels = self.dataset.get_levels(variable.index)
                for level_index in np.flatnonzero(is_improper_level.all(axis=0)):
                    group_index = int(levels.group_indices[level_index])
                    if group_index not in errors_by_group:
                        description = self.dataset.describe_row(levels.take_rows([level_index]), 0, variable.index)
                        errors_by_group[group_index] = _build_improper_posterior_error(variable, description)
        return errors_by_group
