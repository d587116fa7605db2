"""Select the compatible marginalizations that leave the fewest dimensions for an engine."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bayesspec.inference.conjugate import Family
from bayesspec.inference.marginalization.base import MarginalizedFactor
from bayesspec.inference.marginalization.conjugate import ConjugateFactor
from bayesspec.inference.marginalization.likelihood import AggregatedFactor, RowwiseFactor
from bayesspec.inference.marginalization.linear_gaussian.equations import ModelFactor, build_gaussian_equations
from bayesspec.inference.marginalization.linear_gaussian.row_compression import FeatureCompression, compress_equation
from bayesspec.inference.marginalization.linear_gaussian.solver import LinearGaussianFactor
from bayesspec.inference.planner.branch_splitting import split_likelihood_branches
from bayesspec.inference.planner.candidates import find_single_variable_marginalization
from bayesspec.inference.planner.factor_graph import FactorGraph
from bayesspec.inference.planner.linear_gaussian import LinearGaussianFinder
from bayesspec.model.dataset.requests import DataRequest, DistinctKeysRequest
from bayesspec.model.graph import LatentVariable, LikelihoodFactor, ModelGraph, find_variable_refs
from bayesspec.numerics.connected_components import find_connected_components

type FactorsByCandidate = Mapping[MarginalizedFactor, set[ModelFactor]]
"""The priors and likelihood factors that each candidate consumes. Two candidates conflict if they share one."""

_MAX_EXHAUSTIVE_CANDIDATES = 18  # The exhaustive search takes exponential time.
_ASSUMED_LEVEL_COUNT = 1000  # Levels per index, since planning precedes reading the data.
_DISCRETE_SCALAR_DIMENSIONS = 0.1  # Summing over one integer is much cheaper than integrating over one dimension.
_SCORE_DECIMALS = 6  # Rounding makes sums of fractional dimensions tie, whatever their order.
# Ranks of the cost per node, which break ties between candidates. Higher is cheaper.
_FIXED_STATISTICS_RANK = 0
_DEFAULT_COST_RANK = -1
_NODE_DEPENDENT_STATISTICS_RANK = -2


@dataclass(frozen=True, eq=False)
class InferencePlan:
    """A partition of a model's likelihood factors into marginalized factors, and the variables left for an engine."""

    graph: ModelGraph
    marginalized_factors: tuple[MarginalizedFactor, ...]
    remaining_variables: tuple[LatentVariable, ...]
    """The ancestors of observations that no factor marginalizes."""
    rejection_reasons: Mapping[str, str]
    """Why each remaining variable is not marginalized, by name."""

    def find_marginalizing_factor(self, name: str) -> MarginalizedFactor | None:
        """Return the factor that marginalizes the variable `name`, or None."""
        return next((factor for factor in self.marginalized_factors if name in factor.marginalized_names), None)

    def build_data_requests(self, include_constants: bool) -> list[DataRequest]:
        """Request every variable's levels and every factor's data; with `include_constants`, enough for evidence."""
        requests: list[DataRequest] = [
            DistinctKeysRequest(variable.index) for variable in self.graph.variables.values()
        ]
        for factor in self.marginalized_factors:
            requests += factor.build_data_requests(include_constants)
        return requests


def build_inference_plan(
    graph: ModelGraph, families: Sequence[Family], exclusion_reasons: Mapping[str, str] | None = None
) -> InferencePlan:
    """Plan which latent variables of a model are marginalized, without reading its data.

    Parameters
    ----------
    graph
        The model.
    families
        The conjugate families to try, in order of preference.
    exclusion_reasons
        The variables whose usual marginalization is ruled out, by name, each with the reason.

    Returns
    -------
    The plan. Its graph is `graph` after `split_likelihood_branches`.
    """
    graph = split_likelihood_branches(graph)
    factor_graph = FactorGraph(graph)
    candidates, known_reasons = _find_candidates(factor_graph, families, exclusion_reasons or {})
    factors_by_candidate = {candidate: _collect_consumed_factors(factor_graph, candidate) for candidate in candidates}
    selected = []
    for competing_candidates in find_connected_components(candidates, factors_by_candidate.__getitem__):
        ranked_candidates = sorted(competing_candidates, key=_score_candidate, reverse=True)
        selected += _select_disjoint_candidates(ranked_candidates, factors_by_candidate)

    marginalized_names = {name for candidate in selected for name in candidate.marginalized_names}
    remaining_variables = tuple(
        variable for variable in factor_graph.variables if variable.name not in marginalized_names
    )
    rejection_reasons = {}
    for variable in remaining_variables:
        if variable.name in known_reasons:
            rejection_reasons[variable.name] = known_reasons[variable.name]
        else:
            rejection_reasons[variable.name] = _describe_conflict(variable, selected, factors_by_candidate)

    covered_factors = {factor for candidate in selected for factor in candidate.likelihood_factors}
    for factor in graph.likelihood_factors:
        if factor not in covered_factors:
            selected.append(_build_unmarginalized_factor(graph, factor, families))
    return InferencePlan(graph, tuple(selected), remaining_variables, rejection_reasons)


def _collect_consumed_factors(factor_graph: FactorGraph, candidate: MarginalizedFactor) -> set[ModelFactor]:
    """Return the priors and likelihood factors of `factor_graph` that involve a variable of `candidate`."""
    return {factor for name in candidate.marginalized_names for factor in factor_graph.factors_by_variable[name]}


def _describe_conflict(
    variable: LatentVariable, selected: Sequence[MarginalizedFactor], factors_by_candidate: FactorsByCandidate
) -> str:
    """Return the message that names which of `selected` displaced the candidates for `variable`.

    That is the first one that shares a factor with them in `factors_by_candidate`.
    """
    required_factors: set[ModelFactor] = set()
    for candidate, factors in factors_by_candidate.items():
        if variable.name in candidate.marginalized_names:
            required_factors |= factors
    conflicting = next(
        candidate for candidate in selected if not factors_by_candidate[candidate].isdisjoint(required_factors)
    )
    return f"it is conjugate only if `{conflicting.marginalized_names[0]}` is known"


def _find_candidates(
    factor_graph: FactorGraph, families: Sequence[Family], exclusion_reasons: Mapping[str, str]
) -> tuple[list[MarginalizedFactor], dict[str, str]]:
    """List every conditional marginalization in `factor_graph` that `families` and `exclusion_reasons` allow.

    Also return, by variable name, the reason that a marginalization was rejected.
    """
    candidates = []
    reasons = {}
    for variable in factor_graph.variables:
        exclusion_reason = exclusion_reasons.get(variable.name)
        candidate_or_reason = find_single_variable_marginalization(factor_graph, variable, families, exclusion_reason)
        if isinstance(candidate_or_reason, str):
            reasons[variable.name] = candidate_or_reason
        else:
            candidates.append(candidate_or_reason)
    finder = LinearGaussianFinder(factor_graph)
    for candidate in finder.iterate_candidates():
        if exclusion_reasons.keys().isdisjoint(candidate.marginalized_names):
            candidates.append(candidate)
    return candidates, {**reasons, **finder.rejection_reasons, **exclusion_reasons}


def _estimate_dimension_count(variable: LatentVariable) -> float:
    """Estimate the number of dimensions that `variable` would add to an engine's integral."""
    if variable.prior.is_discrete and not variable.index:
        return _DISCRETE_SCALAR_DIMENSIONS
    return _ASSUMED_LEVEL_COUNT ** len(variable.index) * math.prod(variable.shape)


def _score_candidate(candidate: MarginalizedFactor) -> tuple[float, int]:
    """Return the dimensions that `candidate` removes, and its cost rank as a tie-breaker. Higher is better."""
    variables = candidate.graph.variables
    dimension_count = sum(_estimate_dimension_count(variables[name]) for name in candidate.marginalized_names)
    if not isinstance(candidate, ConjugateFactor):
        return dimension_count, _DEFAULT_COST_RANK
    if candidate.has_node_dependent_statistics:
        return dimension_count, _NODE_DEPENDENT_STATISTICS_RANK
    return dimension_count, _FIXED_STATISTICS_RANK


def _sum_scores(candidates: Sequence[MarginalizedFactor]) -> tuple[float, int]:
    """Return the total dimensions removed and the total cost rank of `candidates`."""
    scores = [_score_candidate(candidate) for candidate in candidates]
    total_dimension_count = sum(dimension_count for dimension_count, _ in scores)
    return round(total_dimension_count, _SCORE_DECIMALS), sum(cost_rank for _, cost_rank in scores)


def _select_disjoint_candidates(
    candidates: list[MarginalizedFactor], factors_by_candidate: FactorsByCandidate
) -> list[MarginalizedFactor]:
    """Select a high-scoring subset of `candidates`, given best first, that is disjoint in `factors_by_candidate`.

    Selection is greedy until at most `_MAX_EXHAUSTIVE_CANDIDATES` others remain, and exhaustive from there.
    """
    selected: list[MarginalizedFactor] = []
    while candidates:
        best, *others = candidates
        best_factors = factors_by_candidate[best]
        compatible = [candidate for candidate in others if factors_by_candidate[candidate].isdisjoint(best_factors)]
        if len(compatible) < len(others) <= _MAX_EXHAUSTIVE_CANDIDATES:
            with_best = [best, *_select_disjoint_candidates(compatible, factors_by_candidate)]
            without_best = _select_disjoint_candidates(others, factors_by_candidate)
            return selected + max(with_best, without_best, key=_sum_scores)
        selected.append(best)
        candidates = compatible
    return selected


def _build_unmarginalized_factor(
    graph: ModelGraph, factor: LikelihoodFactor, families: Sequence[Family]
) -> MarginalizedFactor:
    """Choose how to evaluate `factor` of `graph`, from which no variable is marginalized.

    Prefer the sufficient statistics of one of `families`, then a compressed Gaussian form, then the rows.
    """
    # A sampler adapts to each level of a remaining indexed variable through that level's own rows.
    if not factor.summary_statistics and any(ref.keys for ref in find_variable_refs(factor.get_expressions())):
        return RowwiseFactor(graph, factor)
    if aggregated_factor := AggregatedFactor.from_likelihood_factor(graph, factor, families):
        return aggregated_factor
    equations = build_gaussian_equations(factor, ())
    if not equations:
        return RowwiseFactor(graph, factor)
    compressions = map(compress_equation, equations)
    if factor.summary_statistics or all(isinstance(compression, FeatureCompression) for compression in compressions):
        return LinearGaussianFactor(graph, (), equations)
    return RowwiseFactor(graph, factor)
