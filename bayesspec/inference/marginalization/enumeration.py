"""Marginalization of an indexed integer variable, such as a latent class, by summing over each level's values."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayesspec.distributions import Distribution, Finite
from bayesspec.errors import NoAnswer
from bayesspec.inference.marginalization.base import (
    FactorSolution,
    FactorSolver,
    MarginalizedFactor,
    NodeSelector,
    compute_in_chunks,
)
from bayesspec.inference.marginalization.conjugate import build_level_evaluator, get_index_keys
from bayesspec.inference.marginalization.likelihood import RowwiseFactor
from bayesspec.model.dataset.dataset import Dataset
from bayesspec.model.dataset.requests import DataRequest
from bayesspec.model.dataset.row_evaluator import VariableValues, count_nodes
from bayesspec.model.graph import LatentVariable, LikelihoodFactor, ModelGraph
from bayesspec.model.random_variables import build_variable_leaf
from bayesspec.model.random_vectors import ElementFactory
from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray
from bayesspec.numerics.segments import SegmentReducer
from bayesspec.numerics.special import ignore_float_errors, log_sum_exp

MAX_ENUMERATED_VALUES = 8192
"""Most values that are summed for one level."""
_FULL_ENUMERATION_SIZE = 1024  # A support with fewer values is cheap enough to sum completely.
_LOG_DENSITY_CUTOFF = 30.0  # A term this far below the maximum, a ratio of 1e-13, is negligible.
_TAIL_CHECK_INTERVAL = 8  # Values between tests for a negligible tail, each of which evaluates the prior's SF.
_SKIPPED_PRIOR_PROBABILITY = 1e-100  # Prior mass below the first value, when the sum starts inside the support.
_MAX_TRUNCATED_NODE_FRACTION = 0.2  # An engine's outermost nodes have negligible weight, so some may be truncated.
_ASSUMED_VALUE_COUNT = 4  # Typical number of values per level, for choosing chunk sizes.


class DiscreteEnumeration(MarginalizedFactor):
    """An indexed discrete variable whose levels are conditionally independent, so each is summed out separately."""

    description = "a sum over each level's values"

    def __init__(
        self, graph: ModelGraph, variable: LatentVariable, likelihood_factors: Sequence[LikelihoodFactor]
    ) -> None:
        """Marginalize `variable` of `graph` out of `likelihood_factors`, whose rows each involve one level of it."""
        self.graph = graph
        self.variable = variable
        self.marginalized_names = (variable.name,)
        self.likelihood_factors = tuple(likelihood_factors)

    def build_data_requests(self, include_constants: bool) -> list[DataRequest]:
        """Request the distinct rows of each likelihood factor. `include_constants` has no effect on them."""
        return [
            request
            for factor in self.likelihood_factors
            for request in RowwiseFactor(self.graph, factor).build_data_requests(include_constants)
        ]

    def bind_data(self, dataset: Dataset, include_constants: bool) -> FactorSolver:
        """Return a solver on the rows in `dataset`. It keeps all constants, whatever `include_constants` is."""
        return _EnumerationSolver(self, dataset)


class _LogJointTable(NamedTuple):
    """Log prior plus log likelihood of each level, at consecutive integer values of the variable."""

    first_value: FloatArray
    """Shape ``(node_count or 1, level_count)``."""
    log_joint: FloatArray
    """Shape ``(value_count, node_count, level_count)``."""
    is_truncated: BoolArray
    """Where values outside the table may have non-negligible mass, shape ``(node_count, level_count)``."""


def _find_enumeration_start(prior: Distribution) -> FloatArray:
    """Return the first value to sum: the lower bound of `prior`, or an extreme quantile if its mass is far above."""
    lower = prior.support()[0]
    is_far_above_bound = prior.rough()[0] - lower > _FULL_ENUMERATION_SIZE
    if not np.any(is_far_above_bound):
        return lower
    return np.where(is_far_above_bound, prior.quantile(_SKIPPED_PRIOR_PROBABILITY), lower)


class _EnumerationSolver(FactorSolver):
    """A `DiscreteEnumeration` bound to data. `evaluator` has one row per level of the variable."""

    def __init__(self, factor: DiscreteEnumeration, dataset: Dataset) -> None:
        """Fetch the rows of `factor` from `dataset`, and map each row to its level."""
        self.variable = factor.variable
        self.evaluator = build_level_evaluator(dataset, factor.graph, factor.variable)
        self.row_solvers = [
            RowwiseFactor(factor.graph, likelihood_factor).bind_data(dataset, include_constants=True)
            for likelihood_factor in factor.likelihood_factors
        ]
        self.level_reducers = []
        for solver in self.row_solvers:
            keys = get_index_keys(solver.likelihood_factor, self.variable.name)
            level_indices = solver.evaluator.get_level_indices(self.variable.name, keys)
            self.level_reducers.append(SegmentReducer(level_indices, len(self.evaluator)))
        self.values_per_node = _ASSUMED_VALUE_COUNT * sum(solver.values_per_node for solver in self.row_solvers)

    def _compute_level_log_likelihoods(self, state: VariableValues) -> FloatArray:
        """Sum the log densities of each level's rows at the nodes of `state`: shape ``(node_count, level_count)``."""
        factor_sums = [
            level_reducer.reduce_groups(solver.compute_row_log_densities(state))
            for solver, level_reducer in zip(self.row_solvers, self.level_reducers, strict=True)
        ]
        return np.sum(np.broadcast_arrays(*factor_sums), axis=0)

    @ignore_float_errors
    def tabulate_log_joint(self, state: VariableValues) -> _LogJointTable:
        """Tabulate each level's log joint density at the nodes of `state`, over increasing values of the variable.

        Stop when every level has exhausted its support or has a negligible tail, or after `MAX_ENUMERATED_VALUES`.
        """
        prior = self.variable.prior.build_distribution(
            lambda expression: self.evaluator.evaluate_broadcast(expression, state)
        )
        lower, upper = prior.support()
        first_value = _find_enumeration_start(prior)
        has_small_support = upper - first_value < _FULL_ENUMERATION_SIZE
        log_joints = []
        max_log_joint = np.full((count_nodes(state), len(self.evaluator)), -np.inf)
        for step in range(MAX_ENUMERATED_VALUES):
            value = first_value + step
            log_prior = prior.log_density(value)
            state_with_value = {**state, self.variable.name: np.minimum(value, upper)}
            log_joint = log_prior + self._compute_level_log_likelihoods(state_with_value)
            log_joint = np.where(np.isnan(log_joint) | (log_prior == -np.inf), -np.inf, log_joint)
            log_joints.append(np.broadcast_to(log_joint, max_log_joint.shape))
            max_log_joint = np.maximum(max_log_joint, log_joints[-1])
            is_unfinished = value < upper
            if step % _TAIL_CHECK_INTERVAL == _TAIL_CHECK_INTERVAL - 1:
                has_mass = (log_joints[-1] > max_log_joint - _LOG_DENSITY_CUTOFF) | (max_log_joint == -np.inf)
                may_increase = (prior.log_sf(value) > -_LOG_DENSITY_CUTOFF) & (log_joints[-1] >= log_joints[-2])
                is_unfinished = is_unfinished & (has_small_support | has_mass | may_increase)
            if not is_unfinished.any():
                break
        has_mass_below = (first_value > lower) & (log_joints[0] > max_log_joint - _LOG_DENSITY_CUTOFF)
        return _LogJointTable(first_value, np.array(log_joints), is_unfinished | has_mass_below)

    def solve(self, state: VariableValues) -> FactorSolution:
        """Return a solution that sums over the variable at the nodes of `state` on first use."""
        return _EnumerationSolution(self, state)


class _EnumerationSolution(FactorSolution):
    """The evidence and posterior of an enumerated variable at a batch of nodes, each computed on first use."""

    def __init__(self, solver: _EnumerationSolver, state: VariableValues) -> None:
        """Store the `solver` and the `state` of the conditioning variables."""
        self.solver = solver
        self.state = state

    def _validate_truncation(self, is_truncated: BoolArray) -> None:
        """Raise `NoAnswer` if a level is true at too many nodes of `is_truncated`: ``(node_count, level_count)``."""
        if (is_truncated.mean(axis=0) > _MAX_TRUNCATED_NODE_FRACTION).any():
            variable = self.solver.variable
            cause = f"a level of `{variable.name}` spreads over more than {MAX_ENUMERATED_VALUES:,} values"
            raise NoAnswer(cause, variable.span, "Give it a narrower prior, or a continuous one.")

    @cached_property
    def log_evidence(self) -> FloatArray:
        """The log of the joint density summed over values, added up by group: ``(node_count, group_count)``."""

        def compute_chunk(state: VariableValues) -> list[FloatArray]:
            table = self.solver.tabulate_log_joint(state)
            if count_nodes(self.state) == 1:
                self._validate_truncation(table.is_truncated)
            return [self.solver.evaluator.group_reducer.reduce_groups(log_sum_exp(table.log_joint))]

        return compute_in_chunks(compute_chunk, self.state, self.solver.values_per_node)[0]

    @cached_property
    def _posterior(self) -> tuple[FloatArray, FloatArray]:
        """Each level's first value, and the probabilities from there: ``(node_count, level_count, value_count)``."""
        table = self.solver.tabulate_log_joint(self.state)
        self._validate_truncation(table.is_truncated)
        probabilities = np.exp(table.log_joint - log_sum_exp(table.log_joint))
        return table.first_value, np.moveaxis(probabilities, 0, -1)

    def build_posterior_expressions(
        self, name: str, level_indices: IndexArray, selector: NodeSelector
    ) -> ElementFactory:
        """Return a factory for the `Finite` posterior of `name` at `level_indices` and the nodes of `selector`."""
        first_value, probabilities = (selector.select_values(array, level_indices) for array in self._posterior)
        values = first_value + np.arange(probabilities.shape[-1])[:, None, None]
        posterior = Finite(values, np.moveaxis(probabilities, -1, 0))
        expression = build_variable_leaf(posterior, level_indices)
        return lambda element: expression
