"""Marginalization of one latent variable, at all its levels, by conjugate families."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from bayesspec.distributions import Distribution
from bayesspec.expressions import Term
from bayesspec.inference.conjugate import Family, Statistics
from bayesspec.inference.conjugate.matching import FamilyMatch
from bayesspec.inference.conjugate.update import UpdateSteps, compute_conjugate_update
from bayesspec.inference.marginalization.base import (
    FactorSolution,
    FactorSolver,
    MarginalizationNotApplicable,
    MarginalizedFactor,
    NodeSelector,
    compute_in_chunks,
)
from bayesspec.inference.marginalization.sufficient_statistics import (
    CONSTANT_STATISTIC,
    ROW_COUNT_STATISTIC,
    SufficientStatistics,
    merge_partial_aggregates,
    to_named_statistics,
)
from bayesspec.model.dataset.dataset import Dataset
from bayesspec.model.dataset.deduplication import ROW_COUNT
from bayesspec.model.dataset.requests import DataRequest
from bayesspec.model.dataset.row_evaluator import RowEvaluator, VariableValues
from bayesspec.model.graph import LatentVariable, LikelihoodFactor, ModelGraph, find_variable_refs
from bayesspec.model.random_variables import build_random_variable
from bayesspec.model.random_vectors import ElementFactory, build_distribution_elements
from bayesspec.model.tensors import flatten_elements
from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray
from bayesspec.numerics.segments import SegmentReducer

_VALUES_PER_LEVEL = 4  # Approximate number of temporary arrays in one conjugate update.


def get_index_keys(factor: LikelihoodFactor, variable_name: str) -> tuple[Term, ...]:
    """Return the index expressions of the first reference to `variable_name` in `factor`."""
    return next(ref.keys for ref in find_variable_refs(factor.get_expressions()) if ref.name == variable_name)


def build_level_evaluator(dataset: Dataset, graph: ModelGraph, variable: LatentVariable) -> RowEvaluator:
    """Build an evaluator for expressions of `graph` that has one row per level of `variable` in `dataset`."""
    return RowEvaluator(dataset, graph, dataset.get_levels(variable.index))


def build_random_elements(
    distribution: Distribution, level_indices: IndexArray, selector: NodeSelector
) -> ElementFactory:
    """Return a function from an element index to that element of one new random variable with `distribution`.

    The batch shape ``(node_count, level_count)`` is restricted to the nodes of `selector` and to `level_indices`.
    """
    selected = distribution.map(lambda array: selector.select_values(array, level_indices))
    if selected.rank:
        return build_distribution_elements(selected, level_indices)
    expression = build_random_variable(selected, level_indices)
    return lambda element: expression


class ConjugateFactor(MarginalizedFactor):
    """One latent variable and all its likelihood factors, each of which matches a conjugate family."""

    def __init__(
        self, graph: ModelGraph, variable: LatentVariable, matches: Sequence[tuple[LikelihoodFactor, FamilyMatch]]
    ) -> None:
        """Marginalize `variable` of `graph`. All `matches` must have the same prior class and exponent."""
        self.graph = graph
        self.variable = variable
        self.matches = matches
        self.marginalized_names = (variable.name,)
        self.likelihood_factors = tuple(factor for factor, _ in matches)
        self.exponent = matches[0][1].exponent
        family_names = dict.fromkeys(match.family.name for _, match in matches)
        self.description = f"the {' and '.join(family_names)} family"

    def build_sufficient_statistics(self, include_constants: bool) -> dict[Family, list[SufficientStatistics]]:
        """Declare each likelihood factor's statistics, grouped by family; with `include_constants`, for evidence."""
        statistics_by_family: dict[Family, list[SufficientStatistics]] = {}
        for factor, match in self.matches:
            dimensions = [key.value for key in get_index_keys(factor, self.variable.name) if key.op == "dim"]
            statistics = SufficientStatistics(factor, match, dimensions, include_constants)
            statistics_by_family.setdefault(match.family, []).append(statistics)
        return statistics_by_family

    @cached_property
    def has_node_dependent_statistics(self) -> bool:
        """Whether the likelihood involves another variable or a reduction, so statistics are recomputed per node."""
        expressions: list[Term] = []
        for factor in self.likelihood_factors:
            expressions += flatten_elements(factor.observed)
            expressions += factor.distribution_spec.get_expressions()
            expressions.append(factor.latent_condition)
        leaves = (leaf for expression in expressions for leaf in expression.leaves)
        return any(
            leaf.op == "reduced" or (leaf.op == "unknown" and leaf.value.name != self.variable.name) for leaf in leaves
        )

    def build_data_requests(self, include_constants: bool) -> list[DataRequest]:
        """Return one request per likelihood factor; with `include_constants`, it covers the evidence's constants."""
        statistics_by_family = self.build_sufficient_statistics(include_constants)
        return [statistics.data_request for group in statistics_by_family.values() for statistics in group]

    def bind_data(self, dataset: Dataset, include_constants: bool) -> ConjugateSolver:
        """Return a solver on the statistics of `dataset`, whose evidence is complete if `include_constants` is true."""
        return ConjugateSolver(self, dataset, include_constants)


class _PooledStatistics:
    """The statistics of all likelihood factors of one family, merged for each level of the variable."""

    def __init__(
        self, factor: ConjugateFactor, factor_statistics: list[SufficientStatistics], dataset: Dataset, level_count: int
    ) -> None:
        """Fetch `factor_statistics` from `dataset`, and map the rows to the `level_count` levels of `factor`."""
        self.factor_statistics = factor_statistics
        self.evaluators = [
            RowEvaluator(dataset, factor.graph, dataset.fetch(statistics.data_request))
            for statistics in factor_statistics
        ]
        name = factor.variable.name
        level_indices = [
            evaluator.get_level_indices(name, get_index_keys(statistics.likelihood_factor, name))
            for statistics, evaluator in zip(factor_statistics, self.evaluators, strict=True)
        ]
        self.level_reducer = SegmentReducer(np.concatenate(level_indices), level_count)
        self.is_data_only = all(statistics.is_data_only for statistics in factor_statistics)
        self.values_per_node = 0 if self.is_data_only else sum(map(len, self.evaluators))

    def _compute_pooled_arrays(self, state: VariableValues) -> list[FloatArray]:
        """Compute one array per statistic at the nodes of `state`, each of shape ``(node_count, level_count)``."""
        partial_aggregates = [
            statistics.compute_partial_aggregates(evaluator, state)
            for statistics, evaluator in zip(self.factor_statistics, self.evaluators, strict=True)
        ]
        return merge_partial_aggregates(self.factor_statistics, partial_aggregates, self.level_reducer)

    @cached_property
    def _data_only_statistics(self) -> Statistics:
        """The statistics, computed once. Valid only if `self.is_data_only`."""
        return to_named_statistics(self.factor_statistics[0], self._compute_pooled_arrays({}))

    def compute_statistics(self, state: VariableValues) -> Statistics:
        """Return the family's statistics for every level at the nodes of `state`."""
        if self.is_data_only:
            return self._data_only_statistics
        arrays = compute_in_chunks(self._compute_pooled_arrays, state, self.values_per_node)
        return to_named_statistics(self.factor_statistics[0], arrays)

    def count_rows_per_level(self) -> FloatArray:
        """Count the data rows of each level, including duplicates: shape ``(1, level_count)``."""
        if self.is_data_only:
            return vars(self._data_only_statistics)[ROW_COUNT_STATISTIC]
        row_counts = [evaluator.evaluate_broadcast(ROW_COUNT, {}) for evaluator in self.evaluators]
        return self.level_reducer.reduce_groups(np.concatenate(row_counts, axis=1))


class ConjugateSolver(FactorSolver):
    """A `ConjugateFactor` bound to data. `evaluator` has one row per level of the variable."""

    def __init__(self, factor: ConjugateFactor, dataset: Dataset, include_constants: bool) -> None:
        """Fetch the statistics of `factor` from `dataset`, with the evidence's constants if `include_constants`.

        Raise `MarginalizationNotApplicable` if a family that is not closed has several rows in one level.
        """
        self.factor = factor
        self.evaluator = build_level_evaluator(dataset, factor.graph, factor.variable)
        level_count = len(self.evaluator)
        self._statistics_by_family = {
            family: _PooledStatistics(factor, factor_statistics, dataset, level_count)
            for family, factor_statistics in factor.build_sufficient_statistics(include_constants).items()
        }
        self.values_per_node = _VALUES_PER_LEVEL * level_count
        for family, pooled in self._statistics_by_family.items():
            self.values_per_node += pooled.values_per_node
            if not family.closed and (pooled.count_rows_per_level() > 1).any():
                reason = f"the {family.name} family takes one row, and several share this unknown"
                raise MarginalizationNotApplicable(factor.variable.name, reason)

    def compute_update_steps(self, state: VariableValues) -> UpdateSteps:
        """Return each family with its statistics at the nodes of `state`."""
        return [(family, pooled.compute_statistics(state)) for family, pooled in self._statistics_by_family.items()]

    def build_prior(self, state: VariableValues) -> Distribution:
        """Build the variable's prior at the nodes of `state`, broadcastable to ``(node_count, level_count)``."""
        prior_spec = self.factor.variable.prior
        return prior_spec.build_distribution(lambda expression: self.evaluator.evaluate(expression, state))

    def solve(self, state: VariableValues) -> ConjugateSolution:
        """Update the prior with the statistics at each node of `state`, and return the solution."""
        return ConjugateSolution(self, self.build_prior(state), self.compute_update_steps(state))

    def compute_mle(self) -> VariableValues | None:
        """Return the family's maximum-likelihood estimate for each level, by variable name.

        Return None if it has none, if several families are involved, or if the statistics need other variables.
        """
        if self.factor.has_node_dependent_statistics and self.factor.conditioning_variables:
            return None
        (family, statistics), *other_steps = self.compute_update_steps({})
        if other_steps:
            return None
        with np.errstate(all="ignore"):
            theta = family.estimate(statistics)
            return None if theta is None else {self.factor.variable.name: theta ** (1 / self.factor.exponent)}


class ConjugateSolution(FactorSolution):
    """The posterior and evidence of a conjugate update at a batch of nodes."""

    def __init__(self, solver: ConjugateSolver, prior: Distribution, steps: UpdateSteps) -> None:
        """Apply `steps` to `prior`, the prior of the variable that `solver` marginalizes."""
        self.solver = solver
        self.prior = prior
        self.update_steps = steps
        self._unbroadcast_posterior, self._level_log_evidence = compute_conjugate_update(
            prior, steps, solver.factor.exponent
        )

    @cached_property
    def posterior(self) -> Distribution:
        """The posterior, broadcast to batch shape ``(node_count or 1, level_count)``."""
        batch_shape = self._unbroadcast_posterior.shape
        full_shape = np.broadcast_shapes(batch_shape, (1, len(self.solver.evaluator)))
        if batch_shape == full_shape:
            return self._unbroadcast_posterior

        def broadcast_parameter(array: FloatArray) -> FloatArray:
            return np.broadcast_to(array, full_shape + array.shape[len(batch_shape) :])

        return self._unbroadcast_posterior.map(broadcast_parameter)

    @cached_property
    def log_evidence(self) -> FloatArray:
        """The levels' log evidences summed by group, shape ``(node_count, group_count)``; NaN for an invalid prior."""
        log_constant = sum(vars(statistics)[CONSTANT_STATISTIC] for _, statistics in self.update_steps)
        level_log_evidence = np.where(self.prior.valid, self._level_log_evidence, np.nan) + log_constant
        return self.solver.evaluator.group_reducer.reduce_groups(np.atleast_2d(level_log_evidence))

    def find_improper_levels(self) -> dict[str, BoolArray]:
        """Return by variable name a mask of where the posterior is improper despite a valid prior and possible data."""
        is_possible = self.prior.valid & (self._level_log_evidence != -np.inf)
        return {self.solver.factor.variable.name: ~self.posterior.proper & is_possible}

    def build_posterior_expressions(
        self, name: str, level_indices: IndexArray, selector: NodeSelector
    ) -> ElementFactory:
        """Return an element factory for the posterior of `name` at `level_indices` and the nodes of `selector`."""
        return build_random_elements(self.posterior, level_indices, selector)
