"""Find the marginalization of a single latent variable, conditional on all the others."""

from collections.abc import Sequence

import numpy as np

from bayesspec.distributions import Distribution, Normal
from bayesspec.expressions import get_constant_value
from bayesspec.inference.conjugate import Family
from bayesspec.inference.conjugate.matching import FamilyMatch, match_family
from bayesspec.inference.conjugate.update import is_conjugate_prior
from bayesspec.inference.marginalization.base import MarginalizedFactor
from bayesspec.inference.marginalization.conjugate import ConjugateFactor
from bayesspec.inference.marginalization.enumeration import DiscreteEnumeration
from bayesspec.inference.planner.factor_graph import FactorGraph, describe_factor
from bayesspec.model.graph import LatentVariable, LikelihoodFactor, find_variable_names
from bayesspec.model.tensors import flatten_elements


def build_placeholder_prior(variable: LatentVariable) -> Distribution:
    """Build the prior of `variable` with NaN for each non-constant parameter, which suffices to test its class."""
    return variable.prior.build_distribution(
        lambda expression: np.nan if expression.leaves else get_constant_value(expression)
    )


def find_single_variable_marginalization(
    factor_graph: FactorGraph, variable: LatentVariable, families: Sequence[Family], exclusion_reason: str | None
) -> MarginalizedFactor | str:
    """Return a marginalization of `variable` in `factor_graph`, by `families` or enumeration, or why there is none.

    An `exclusion_reason` rules out the method that would otherwise be chosen. Enumeration can replace a family then.
    """
    likelihood_factors = []
    for child in factor_graph.get_child_factors(variable):
        if not isinstance(child, LikelihoodFactor):
            return f"{describe_factor(child)} depends on it"
        if len(factor_graph.references_by_factor[child][variable.name]) > 1:
            return f"a row of `{child.name}` involves several of its levels"
        likelihood_factors.append(child)
    factor_or_reason = _find_conjugate_factor(factor_graph, variable, likelihood_factors, families)
    is_conjugate = isinstance(factor_or_reason, ConjugateFactor)
    is_excluded = exclusion_reason is not None
    if is_conjugate and not is_excluded:
        return factor_or_reason
    is_enumerable = variable.index and variable.prior.is_discrete and not variable.shape
    if is_enumerable and (is_conjugate or not is_excluded):
        return DiscreteEnumeration(factor_graph.graph, variable, likelihood_factors)
    return factor_or_reason if exclusion_reason is None else exclusion_reason


def _find_conjugate_factor(
    factor_graph: FactorGraph,
    variable: LatentVariable,
    likelihood_factors: list[LikelihoodFactor],
    families: Sequence[Family],
) -> ConjugateFactor | str:
    """Match all `likelihood_factors` of `variable` in `factor_graph` to `families` that share a prior class.

    Return the conjugate factor, or the reason that there is none.
    """
    if _is_flat_at_new_levels(variable):
        return "its saved prior is flat at new levels, which only the linear-Gaussian block allows"
    matches_by_factor: list[list[FamilyMatch]] = []
    for factor in likelihood_factors:
        matches_or_reason = _find_family_matches(factor_graph, variable, factor, families)
        if isinstance(matches_or_reason, str):
            return matches_or_reason
        matches_by_factor.append(matches_or_reason)
    for first_match in matches_by_factor[0]:
        compatible_matches = (_find_match_with_same_prior(first_match, matches) for matches in matches_by_factor)
        selected_matches = [match for match in compatible_matches if match]
        if len(selected_matches) < len(likelihood_factors):
            continue
        if len(likelihood_factors) > 1 and not all(match.family.closed for match in selected_matches):
            return f"the {first_match.family.name} family takes one row, and several lines share this unknown"
        factor_matches = list(zip(likelihood_factors, selected_matches, strict=True))
        return ConjugateFactor(factor_graph.graph, variable, factor_matches)
    return "its lines would need priors of different kinds"


def _find_family_matches(
    factor_graph: FactorGraph, variable: LatentVariable, factor: LikelihoodFactor, families: Sequence[Family]
) -> list[FamilyMatch] | str:
    """Return the matches of `families` for `variable` in `factor` of `factor_graph`, or the reason if there is none."""
    if variable.name in find_variable_names([factor.latent_condition]):
        return f"it decides which rows {describe_factor(factor)} applies to, or which parameters they have"
    distribution_class = factor.distribution_spec.strip_censoring().distribution_class
    outcomes = [
        _match_family_and_prior(factor_graph, variable, factor, family)
        for family in families
        if family.likelihood is distribution_class
    ]
    matches = [outcome for outcome in outcomes if isinstance(outcome, FamilyMatch)]
    if matches:
        return matches
    reason = next(filter(None, outcomes), None) or _describe_missing_family(variable, factor)
    return f"in {describe_factor(factor)}, {reason}"


def _is_flat_at_new_levels(variable: LatentVariable) -> bool:
    """Return whether `variable` has a saved normal prior whose lookup defaults to infinite sd or zero precision."""
    if variable.prior.distribution_class is not Normal:
        return False
    scale = variable.prior.get_expressions()[-1]
    return scale.op == "call" and scale.args[-1].value in (0, np.inf)


def _find_match_with_same_prior(reference: FamilyMatch, matches: Sequence[FamilyMatch]) -> FamilyMatch | None:
    """Return the first of `matches` that has the prior class and exponent of `reference`, or None."""
    for match in matches:
        if match.family.prior is reference.family.prior and match.exponent == reference.exponent:
            return match
    return None


def _match_family_and_prior(
    factor_graph: FactorGraph, variable: LatentVariable, factor: LikelihoodFactor, family: Family
) -> FamilyMatch | str | None:
    """Match `factor` of `factor_graph` and the prior of `variable` against `family`.

    Return the match; or the reason that they are not conjugate; or None if `variable` is not in the family's slot.
    """
    (keys,) = factor_graph.references_by_factor[factor][variable.name]
    match = match_family(family, factor.distribution_spec, variable.to_tensor(keys))
    if not isinstance(match, FamilyMatch):
        return match
    if not is_conjugate_prior(build_placeholder_prior(variable), family, match.exponent):
        power_text = "" if match.exponent == 1 else f" on {variable.name}^{match.exponent:g}"
        expected_name = family.prior.__name__
        actual_name = variable.prior.distribution_class.__name__
        return f"the {family.name} family needs a `{expected_name}` prior{power_text}, not a `{actual_name}`"
    row = match.build_row(factor.observed)
    for spec in variable.prior.iterate_leaf_specs():
        if reason := family.objection(row, spec.get_canonical_parameters()):
            return reason
    return match


def _describe_missing_family(variable: LatentVariable, factor: LikelihoodFactor) -> str:
    """Return the message that no family covers the parameter of `factor` in which `variable` occurs."""
    spec = factor.distribution_spec.strip_censoring()
    parameter_names = [
        name
        for name, value in spec.parameter_values.items()
        if variable.name in find_variable_names(flatten_elements(value))
    ]
    parameter_text = f"the `{parameter_names[0]}`" if parameter_names else "a part"
    return f"no family takes {parameter_text} of a `{spec.distribution_class.__name__}`"
