"""Likelihood factors from which no variable is marginalized, evaluated row by row or from sufficient statistics."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

import numpy as np

from bayesspec import distributions as d
from bayesspec.errors import NoAnswer
from bayesspec.expressions import ONE, Term, find_leaves
from bayesspec.expressions.pattern_matching import match_separable_product
from bayesspec.inference.conjugate import Family
from bayesspec.inference.conjugate.matching import FamilyMatch, match_family
from bayesspec.inference.marginalization.base import FactorSolution, FactorSolver, MarginalizedFactor, compute_in_chunks
from bayesspec.inference.marginalization.glm import build_glm_log_density, build_log_odds_against, sum_softplus
from bayesspec.inference.marginalization.sufficient_statistics import (
    CONSTANT_STATISTIC,
    SufficientStatistics,
    build_row_request,
    merge_partial_aggregates,
    to_named_statistics,
)
from bayesspec.model.dataset.dataset import Dataset
from bayesspec.model.dataset.deduplication import ROW_COUNT
from bayesspec.model.dataset.requests import DataRequest
from bayesspec.model.dataset.row_evaluator import RowEvaluator, VariableValues
from bayesspec.model.dataset.summary_statistics import build_rows_required_error
from bayesspec.model.dataset.validation import depends_only_on_columns
from bayesspec.model.distribution_spec import DistributionSpec, build_in_domain_condition
from bayesspec.model.graph import COLUMN_OPS, LikelihoodFactor, ModelGraph, find_dimensions
from bayesspec.model.tensors import evaluate_tensor
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.segments import SegmentReducer
from bayesspec.numerics.special import ignore_float_errors

type RowValueGetter = Callable[[Term], FloatArray]
"""Evaluates an expression on the rows, which are the last axis of the result."""

_ROW_CHUNK_SIZE = 4096  # Few enough for the columns to stay in the CPU cache while many nodes are evaluated.
_SLOT_LEAF = Term("slot")  # Replaces the row-independent factor of a parameter while families are matched.


@dataclass
class LikelihoodSolution(FactorSolution):
    """A log likelihood of shape ``(node_count, group_count)``. With nothing marginalized, it is the log evidence."""

    log_likelihood: FloatArray

    @property
    def log_evidence(self) -> FloatArray:
        """The log likelihood itself, since no variable is integrated out."""
        return self.log_likelihood


class RowwiseFactor(MarginalizedFactor):
    """One likelihood factor whose density is evaluated on every distinct row at every node."""

    description = "row by row"

    def __init__(self, graph: ModelGraph, likelihood_factor: LikelihoodFactor) -> None:
        """Wrap the single `likelihood_factor` of `graph`, marginalizing no variable."""
        self.graph = graph
        self.likelihood_factors = (likelihood_factor,)

    def build_data_requests(self, include_constants: bool) -> list[DataRequest]:
        """Request the distinct rows, whatever `include_constants` is. Raise an error if the data are a `summary`."""
        (factor,) = self.likelihood_factors
        if factor.summary_statistics:
            raise build_rows_required_error(factor.summary_statistics, "this model")
        return [build_row_request(factor, factor.get_expressions())]

    def bind_data(self, dataset: Dataset, include_constants: bool) -> RowwiseSolver:
        """Return a solver on the rows in `dataset`. It keeps all constants, whatever `include_constants` is."""
        (request,) = self.build_data_requests(include_constants)
        return RowwiseSolver(self.likelihood_factors[0], RowEvaluator(dataset, self.graph, dataset.fetch(request)))


class RowwiseSolver(FactorSolver):
    """A `RowwiseFactor` bound to its distinct rows."""

    def __init__(self, likelihood_factor: LikelihoodFactor, evaluator: RowEvaluator) -> None:
        """Prepare to evaluate `likelihood_factor` on the rows of `evaluator`, by a GLM fast path if one applies."""
        self.likelihood_factor = likelihood_factor
        self.evaluator = evaluator
        self.values_per_node = len(evaluator)
        self._glm_log_density = build_glm_log_density(likelihood_factor)
        self._has_duplicate_rows = bool(np.any(evaluator.evaluate(ROW_COUNT, {}) > 1))
        self._log_odds_against = None if self._has_duplicate_rows else build_log_odds_against(likelihood_factor)

    @ignore_float_errors
    def compute_log_densities(self, evaluate: RowValueGetter) -> FloatArray:
        """Return each distinct row's log density times its duplicate count, evaluating expressions with `evaluate`.

        The result is 0 where the factor's latent condition is false.
        """
        factor = self.likelihood_factor
        if self._glm_log_density:
            log_densities = evaluate(self._glm_log_density)
        else:
            distribution = factor.distribution_spec.build_distribution(evaluate)
            log_densities = distribution.log_density(evaluate_tensor(factor.observed, evaluate))
            if not distribution.proper.all():
                log_densities = np.where(distribution.proper, log_densities, -np.inf)
        if self._has_duplicate_rows:
            log_densities = log_densities * evaluate(ROW_COUNT)
        if factor.latent_condition is ONE:
            return log_densities
        return np.where(evaluate(factor.latent_condition), log_densities, 0.0)

    @ignore_float_errors
    def sum_log_densities(self, evaluate: RowValueGetter, reducer: SegmentReducer) -> FloatArray:
        """Sum the rows' log densities within each segment of `reducer`, evaluating expressions with `evaluate`."""
        if self._log_odds_against is not None:
            log_odds_against = evaluate(self._log_odds_against)
            if log_odds_against.shape[-1] == len(reducer.group_indices):
                return -sum_softplus(log_odds_against, reducer)
        return reducer.reduce_groups(self.compute_log_densities(evaluate))

    def compute_row_log_densities(self, state: VariableValues) -> FloatArray:
        """Return `compute_log_densities` at the nodes of `state`, with shape ``(node_count or 1, row_count)``."""
        log_densities = self.compute_log_densities(lambda expression: self.evaluator.evaluate(expression, state))
        return np.broadcast_to(log_densities, (len(log_densities), len(self.evaluator)))

    def validate_finite_density(self, state: VariableValues) -> None:
        """Raise `NoAnswer` if a scalar row has infinite density at several nodes of `state`, as a Weibull can at 0."""
        is_infinite_or_nan = ~(self.solve(state).log_likelihood < np.inf)
        if np.sum(is_infinite_or_nan) < 2:
            return
        infinite_node_counts = (self.compute_row_log_densities(state) == np.inf).sum(axis=0)
        row_indices = np.flatnonzero(infinite_node_counts > 1)
        factor = self.likelihood_factor
        if len(row_indices) and isinstance(factor.observed, Term):
            value = self.evaluator.evaluate_broadcast(factor.observed, {})[0, row_indices[0]]
            raise NoAnswer(
                f"`{factor.name}` is {value:g} in a row, where its density can be infinite: there is no posterior",
                factor.distribution_spec.span,
                "Leave such rows out with `if`, or record them as censored at the smallest value that can be measured.",
            )

    @cached_property
    def _chunk_evaluators(self) -> list[RowEvaluator]:
        """One evaluator for each run of up to `_ROW_CHUNK_SIZE` consecutive rows."""
        evaluator = self.evaluator
        if len(evaluator) <= _ROW_CHUNK_SIZE:
            return [evaluator]
        starts = range(0, len(evaluator), _ROW_CHUNK_SIZE)
        tables = (evaluator.keyed_table.take_rows(slice(start, start + _ROW_CHUNK_SIZE)) for start in starts)
        return [RowEvaluator(evaluator.dataset, evaluator.graph, table) for table in tables]

    def _sum_chunk_by_group(self, evaluator: RowEvaluator, state: VariableValues) -> list[FloatArray]:
        """Sum by group the log densities of the rows of `evaluator` at the nodes of `state`, as a one-item list."""
        sums = self.sum_log_densities(lambda expression: evaluator.evaluate(expression, state), evaluator.group_reducer)
        return [sums]

    def solve(self, state: VariableValues) -> LikelihoodSolution:
        """Compute each group's log likelihood at the nodes of `state`, in chunks of rows and of nodes."""
        chunk_sums = (
            compute_in_chunks(partial(self._sum_chunk_by_group, evaluator), state, len(evaluator))[0]
            for evaluator in self._chunk_evaluators
        )
        return LikelihoodSolution(reduce(np.add, chunk_sums))


def _factor_out_parameter(spec: DistributionSpec, parameter_name: str) -> tuple[Term, DistributionSpec] | None:
    """Split the parameter `parameter_name` of `spec` into a factor without data columns and a data-only factor.

    Return the first factor, and `spec` with `_SLOT_LEAF` in its position. Return None if there is no such split, or if
    the rest of `spec` depends on more than the data.
    """
    uncensored_spec = spec.strip_censoring()
    parameter = uncensored_spec.parameter_values[parameter_name]
    if not isinstance(parameter, Term):
        return None
    factors = match_separable_product(parameter, lambda leaf: leaf.op not in COLUMN_OPS)
    if not factors:
        return None
    shared_factor, row_factor = factors if find_leaves([parameter], *COLUMN_OPS) else (parameter, ONE)
    parameter_values = {**uncensored_spec.parameter_values, parameter_name: row_factor * _SLOT_LEAF}
    slot_spec = replace(uncensored_spec, parameter_values=parameter_values)
    if uncensored_spec is not spec:
        slot_spec = replace(spec, components=(slot_spec,))
    leaves = (leaf for expression in slot_spec.get_expressions() for leaf in expression.leaves)
    is_otherwise_data_only = all(leaf is _SLOT_LEAF or depends_only_on_columns(leaf) for leaf in leaves)
    return (shared_factor, slot_spec) if is_otherwise_data_only else None


def _find_closed_family_match(
    factor: LikelihoodFactor, slot_spec: DistributionSpec, families: Iterable[Family]
) -> FamilyMatch | None:
    """Return the first match of a closed family in `families` to `slot_spec`, with the observation of `factor`."""
    for family in families:
        match = match_family(family, slot_spec, _SLOT_LEAF)
        if not isinstance(match, FamilyMatch) or not family.closed:
            continue
        if not family.objection(match.build_row(factor.observed), {}):
            return match
    return None


class AggregatedFactor(MarginalizedFactor):
    """A likelihood factor that is evaluated from a family's sufficient statistics, without a conjugate prior."""

    def __init__(
        self,
        graph: ModelGraph,
        likelihood_factor: LikelihoodFactor,
        match: FamilyMatch,
        parameter_expression: Term,
        domain_condition: Term,
    ) -> None:
        """Evaluate `likelihood_factor` of `graph` by the family of `match`, at ``theta`` = `parameter_expression`.

        The likelihood is 0 where `domain_condition` is false.
        """
        self.graph = graph
        self.likelihood_factors = (likelihood_factor,)
        self.match = match
        self.parameter_expression = parameter_expression
        self.domain_condition = domain_condition
        self.description = f"the statistics of the {match.family.name} family"

    @classmethod
    def from_likelihood_factor(
        cls, graph: ModelGraph, factor: LikelihoodFactor, families: Iterable[Family]
    ) -> AggregatedFactor | None:
        """Build the aggregated form of `factor` in `graph`, or return None if none of `families` can summarize it.

        The latent variables must enter through one parameter, as a multiplier that involves no data column.
        """
        uncensored_spec = factor.distribution_spec.strip_censoring()
        if uncensored_spec.components or find_leaves([factor.latent_condition], *COLUMN_OPS):
            return None
        domains = {parameter.name: parameter.domain for parameter in uncensored_spec.distribution_class.parameters}
        for name in uncensored_spec.parameter_values:
            factorization = _factor_out_parameter(factor.distribution_spec, name)
            if factorization is None:
                continue
            shared_factor, slot_spec = factorization
            if match := _find_closed_family_match(factor, slot_spec, families):
                domain_condition = build_in_domain_condition(domains.get(name, d.POSITIVE), shared_factor)
                return cls(graph, factor, match, shared_factor**match.exponent, domain_condition)
        return None

    def build_sufficient_statistics(self, include_constants: bool) -> SufficientStatistics:
        """Declare the statistics, grouped by the dimensions that the parameter and the latent condition use.

        Constants are included if `include_constants` is true, or if the factor applies only at some nodes.
        """
        (factor,) = self.likelihood_factors
        include_constants = include_constants or factor.latent_condition is not ONE
        dimensions = find_dimensions([self.parameter_expression, factor.latent_condition])
        return SufficientStatistics(replace(factor, latent_condition=ONE), self.match, dimensions, include_constants)

    def build_data_requests(self, include_constants: bool) -> list[DataRequest]:
        """Request the sufficient statistics; with `include_constants`, enough for the evidence."""
        return [self.build_sufficient_statistics(include_constants).data_request]

    def bind_data(self, dataset: Dataset, include_constants: bool) -> FactorSolver:
        """Return a solver on the statistics of `dataset`, whose evidence is complete if `include_constants` is true."""
        return _AggregatedSolver(self, self.build_sufficient_statistics(include_constants), dataset)


class _AggregatedSolver(FactorSolver):
    """An `AggregatedFactor` bound to data. `evaluator` has one row per distinct key of the grouping dimensions."""

    def __init__(self, factor: AggregatedFactor, statistics: SufficientStatistics, dataset: Dataset) -> None:
        """Fetch the `statistics` of `factor` from `dataset`, and merge them by key."""
        row_evaluator = RowEvaluator(dataset, factor.graph, dataset.fetch(statistics.data_request))
        key_table, key_index = row_evaluator.keyed_table.find_distinct_keys(statistics.grouping_dimensions)
        self.factor = factor
        self.evaluator = RowEvaluator(dataset, factor.graph, key_table)
        self.values_per_node = len(key_table)
        partial_aggregates = statistics.compute_partial_aggregates(row_evaluator, {})
        key_reducer = SegmentReducer(key_index.key_ids, len(key_table))
        arrays = merge_partial_aggregates([statistics], [partial_aggregates], key_reducer)
        self.statistics = to_named_statistics(statistics, arrays)

    @ignore_float_errors
    def solve(self, state: VariableValues) -> LikelihoodSolution:
        """Compute each group's log likelihood at the nodes of `state`, from the sufficient statistics."""
        factor = self.factor
        theta = self.evaluator.evaluate(factor.parameter_expression, state)
        is_in_domain = self.evaluator.evaluate(factor.domain_condition, state)
        log_constants = vars(self.statistics)[CONSTANT_STATISTIC]
        log_likelihoods = factor.match.family.log_likelihood(theta, self.statistics) + log_constants
        log_likelihoods = np.where(is_in_domain, log_likelihoods, -np.inf)
        is_active = self.evaluator.evaluate(factor.likelihood_factors[0].latent_condition, state)
        log_likelihoods = np.where(is_active, log_likelihoods, 0.0)
        return LikelihoodSolution(self.evaluator.group_reducer.reduce_groups(log_likelihoods))
