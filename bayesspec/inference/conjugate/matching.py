"""Match the structure of a likelihood against the declaration of a conjugate family."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bayesspec.distributions import Censored
from bayesspec.errors import SpecError
from bayesspec.expressions import ONE, ZERO, Aggregate, Term, to_expression
from bayesspec.expressions.aggregates import total
from bayesspec.expressions.pattern_matching import match_affine, match_monomial
from bayesspec.inference.conjugate.base import IMPOSSIBLE_STATISTIC, LINK_DESCRIPTIONS, Family, Row
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.model.tensors import ExpressionTensor, flatten_elements

# A Weibull's rate is (theta^(1/k))^-k, whose exponent can differ from -1 by rounding error.
_INTEGER_EXPONENT_RTOL = 1e-10


@dataclass(frozen=True, eq=False)
class FamilyMatch:
    """A likelihood whose slot equals ``offset + factor * theta ** family.power``, for the family's ``theta``."""

    family: Family
    distribution_spec: DistributionSpec
    """The likelihood without its censoring."""
    exponent: float = 1.0
    """``theta`` is the matched variable to this power: -1 for a variance where the family has a precision."""
    factor: Term = ONE
    offset: Term = ZERO
    observed: Term = ONE
    """0 in a right-censored row, otherwise 1."""

    def build_row(
        self, y: ExpressionTensor | None = None, convert_value: Callable[[Any], object] = lambda value: value
    ) -> Row:
        """Build the `Row` for the observation `y`. Each attribute passes through `convert_value` when it is read."""
        fixed_attributes = {"y": y, "factor": self.factor, "offset": self.offset, "observed": self.observed}

        def get_value(name: str) -> object:
            if name in fixed_attributes:
                return convert_value(fixed_attributes[name])
            try:
                parameter = self.distribution_spec.get_parameter(name)
            except AttributeError as error:
                cause = f"it reads `row.{name}`, but {error}"
                raise self._build_family_error(cause, "The observation is `row.y`.") from None
            return convert_value(parameter)

        return Row(get_value)

    def declare_statistics(self, y: ExpressionTensor) -> Mapping[str, Aggregate | Sequence[Aggregate]]:
        """Return the family's statistics for the observation `y`, plus `IMPOSSIBLE_STATISTIC`.

        Raise `SpecError` if a statistic is not an aggregate, since the family may come from a plugin.
        """
        statistics = self.family.statistics(self.build_row(y))
        for name, statistic in statistics.items():
            elements = statistic if isinstance(statistic, Sequence) else [statistic]
            if not all(isinstance(element, Aggregate) for element in elements):
                cause = f"its statistic `{name}` is not an aggregate"
                raise self._build_family_error(cause, "Write one such as total(row.y).")
        impossible_count = total(self.family.impossible(self.build_row(y)))
        return {**statistics, IMPOSSIBLE_STATISTIC: impossible_count}

    def _build_family_error(self, cause: str, fix: str) -> SpecError:
        """Build the error for a defect in the family's declaration, from its `cause` and a suggested `fix`."""
        return SpecError(f"the {self.family.name} family is broken: {cause}", fix=fix)


def match_family(family: Family, spec: DistributionSpec, variable: ExpressionTensor) -> FamilyMatch | str | None:
    """Match the likelihood `spec` against `family`, with `variable` as the latent variable.

    Returns
    -------
    The match; or the reason that the structure is not conjugate; or None if `family` is irrelevant, because it has
    another likelihood class or because `variable` does not occur in its slot.
    """
    uncensored_spec = spec.strip_censoring()
    if uncensored_spec.distribution_class is not family.likelihood:
        return None
    variable_leaves = frozenset(flatten_elements(variable))
    slot = uncensored_spec.get_parameter(family.slot)
    if not _contains_any_leaf(slot, variable_leaves):
        return None
    slot_names = (family.parameter.name, *(spelling.name for spelling in family.parameter.spellings))
    for name, value in uncensored_spec.parameter_values.items():
        if name not in slot_names and _contains_any_leaf(value, variable_leaves):
            return f"it also sets `{name}`"
    observed = _match_censoring(family, spec, variable_leaves)
    if observed is None:
        return "the family does not take this censoring"
    identity_match = FamilyMatch(family, uncensored_spec, observed=observed)
    if isinstance(variable, Term) and isinstance(slot, Term):
        return _match_link(identity_match, slot, variable)
    if flatten_elements(slot) != flatten_elements(variable):
        return f"`{family.slot}` is not the unknown itself"
    return identity_match


def _contains_any_leaf(tensor: ExpressionTensor, leaves: frozenset[Term]) -> bool:
    """Return whether any element of `tensor` depends on one of `leaves`."""
    return any(element.leaves & leaves for element in flatten_elements(tensor))


def _match_censoring(family: Family, spec: DistributionSpec, variable_leaves: frozenset[Term]) -> Term | None:
    """Return the condition that a row of `spec` is uncensored, or None if `family` cannot handle the censoring.

    Only right censoring that is independent of `variable_leaves` is supported.
    """
    if spec.distribution_class is not Censored:
        return ONE
    is_right_censored = flatten_elements(spec.parameter_values["right"])[0]
    is_left_censored = flatten_elements(spec.parameter_values["left"])[0]
    if not family.censoring or is_left_censored is not ZERO or is_right_censored.leaves & variable_leaves:
        return None
    return ~is_right_censored


def _match_link(identity_match: FamilyMatch, slot: Term, variable: Term) -> FamilyMatch | str:
    """Return `identity_match` with the factor, offset and exponent that express `slot` in terms of `variable`.

    Return the reason instead if the family's link does not allow that form.
    """
    family = identity_match.family
    is_affine_link = family.link == "affine"
    coefficients = match_affine(slot, [variable]) if is_affine_link or family.complement else None
    if coefficients:
        offset = coefficients[ONE]
        slope = coefficients[variable]
        is_complement = (offset, slope) == (ONE, to_expression(-1.0))
        if is_affine_link or is_complement:
            return replace(identity_match, factor=slope, offset=offset)
    factor, power = match_monomial(slot, variable) or (ONE, 0.0)
    if not power or (family.link != "scale" and factor is not ONE):
        return f"`{family.slot}` is not {LINK_DESCRIPTIONS[family.link]}"
    exponent = power / family.power
    if math.isclose(exponent, round(exponent), rel_tol=_INTEGER_EXPONENT_RTOL):
        exponent = float(round(exponent))
    return replace(identity_match, exponent=exponent, factor=factor)
