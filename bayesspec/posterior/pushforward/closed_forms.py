"""Recognize expressions that have a named distribution, and draws whose parameters can be marginalized analytically."""

from collections.abc import Iterable

import numpy as np

from bayesspec import distributions as d
from bayesspec.distributions.generalized_gamma import make_gamma_power
from bayesspec.expressions import (
    ONE,
    ZERO,
    Term,
    get_constant_value,
    iterate_subexpressions,
    substitute_subexpressions,
    to_expression,
)
from bayesspec.expressions.pattern_matching import match_affine, match_monomial
from bayesspec.inference.conjugate import Family
from bayesspec.inference.conjugate.matching import FamilyMatch, match_family
from bayesspec.inference.conjugate.update import to_conjugate_prior
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.model.random_variables import build_variable_leaf, get_draw_spec
from bayesspec.model.tensors import evaluate_tensor, map_elements
from bayesspec.numerics.array_types import FloatArray
from bayesspec.posterior.pushforward import moments
from bayesspec.posterior.pushforward.variable_order import IntegrationContext


def find_closed_form(expression: Term) -> d.Distribution | None:
    """Return the analytic distribution of an `expression` in one variable, or None if no rule matches.

    The rules cover affine transforms, powers of a gamma, the exponential of a normal or t, and the odds of a beta.
    """
    if expression.op == "variable":
        return expression.value.distribution
    variable = _get_only_variable(expression.leaves)
    if variable is None:
        return None
    base = variable.value.distribution
    if coefficients := match_affine(expression, [variable]):
        scale = get_constant_value(coefficients[variable])
        shift = get_constant_value(coefficients[ONE])
        return _apply_affine_transform(base, scale, shift)
    return (
        _match_gamma_power(expression, variable)
        or _match_exponential(expression)
        or _match_beta_odds(expression, variable)
    )


def _get_only_variable(leaves: frozenset[Term]) -> Term | None:
    """Return the element of `leaves` if there is exactly one and it is an independent variable."""
    if len(leaves) != 1:
        return None
    (leaf,) = leaves
    return leaf if leaf.op == "variable" else None


def _apply_affine_transform(base: d.Distribution, scale: FloatArray, shift: FloatArray) -> d.Distribution | None:
    """Return the distribution of ``scale * x + shift`` for ``x ~ base``, or None if it has no closed form."""
    transformed = base.transform_affine(scale, shift) if np.all(scale != 0) else None
    if transformed is None and np.all(scale == 1) and (np.all(shift % 1 == 0) or not base.has_atoms):
        return d.Shifted(base, shift)
    return transformed


def _match_gamma_power(expression: Term, variable: Term) -> d.Distribution | None:
    """Return the distribution of `expression` if it is a positive multiple of a power of a gamma `variable`."""
    base = variable.value.distribution
    monomial = match_monomial(expression, variable) if isinstance(base, d.Gamma) else None
    if not monomial:
        return None
    factor, exponent = monomial
    if not exponent or not np.all(get_constant_value(factor) > 0):
        return None
    shape, rate = base.values.values()
    return make_gamma_power(d.Gamma(shape, rate / get_constant_value(factor) ** (1 / exponent)), exponent)


def _match_exponential(expression: Term) -> d.Distribution | None:
    """Return the distribution of `expression` if it is the exponential of a normal or Student's t variable."""
    operand = find_closed_form(expression.args[0]) if expression.op == "exp" else None
    if type(operand) is d.Normal:
        return d.LogNormal(*operand.values.values())
    if type(operand) is d.StudentT:
        return d.LogStudentT(*operand.values.values())
    return None


def _match_beta_odds(expression: Term, variable: Term) -> d.Distribution | None:
    """Return the beta prime distribution of `expression` if it is ``variable / (1 - variable)`` for a beta variable."""
    base = variable.value.distribution
    if expression.op != "div" or not isinstance(base, d.Beta):
        return None
    numerator, denominator = (match_affine(operand, [variable]) for operand in expression.args)
    if numerator == {ONE: ZERO, variable: ONE} and denominator == {ONE: ONE, variable: -ONE}:
        return d.BetaPrime(*base.values.values(), 1.0)
    return None


def has_exclusive_parents(draw: Term, expression: Term) -> bool:
    """Return whether the variables in the parameters of `draw` occur nowhere else in `expression`."""
    token = draw.args[0]
    return (draw.leaves - {token}).isdisjoint(substitute_subexpressions(expression, {draw: token}).leaves)


def marginalize_draws(expression: Term, families: Iterable[Family]) -> Term:
    """Replace draws in `expression` by independent variables that have their marginal distributions.

    A draw is replaced if its parents occur nowhere else and its marginal is known, as from conjugate `families`.
    """
    while replacement := _find_draw_replacement(expression, families):
        expression = substitute_subexpressions(expression, replacement)
    return expression


def _find_draw_replacement(expression: Term, families: Iterable[Family]) -> dict[Term, Term]:
    """Map the first draw in `expression` that can be marginalized, given `families`, to its new leaf. Empty if none."""
    for part in iterate_subexpressions([expression]):
        if part.op != "draw" or not has_exclusive_parents(part, expression):
            continue
        token = part.args[0]
        if marginal := _find_marginal_distribution(get_draw_spec(part), part.leaves - {token}, families):
            return {part: build_variable_leaf(marginal, token.value.ids)}
    return {}


def _find_marginal_distribution(
    spec: DistributionSpec, parents: frozenset[Term], families: Iterable[Family]
) -> d.Distribution | None:
    """Return the marginal distribution of a draw from `spec` over its `parents`, or None if it has no closed form.

    A Bernoulli or categorical draw needs only its mean probabilities. Others need one of the conjugate `families`.
    """
    if not parents:
        return spec.build_distribution(get_constant_value)
    is_categorical = spec.distribution_class in (d.Bernoulli, d.Categorical)
    if is_categorical and all(parent.op == "variable" for parent in parents):
        context = IntegrationContext()
        means = {parameter: moments.compute_polynomial_mean(parameter, context) for parameter in spec.get_expressions()}
        if context.method == "exact" and all(mean is not None for mean in means.values()):
            return spec.build_distribution(means.__getitem__)
    parent = _get_only_variable(parents)
    if parent is None:
        return None
    for family in families:
        predictive = _find_conjugate_predictive(spec, parent, family)
        if predictive is not None:
            return predictive
    return None


def _find_conjugate_predictive(spec: DistributionSpec, parent: Term, family: Family) -> d.Distribution | None:
    """Return the marginal distribution of a draw from `spec` if `parent` is conjugate in `family`, and else None."""
    match = match_family(family, spec, parent)
    if not isinstance(match, FamilyMatch):
        return None
    posterior = to_conjugate_prior(parent.value.distribution, family, match.exponent)
    if not posterior:
        return None
    parameters = {name: to_expression(value) for name, value in posterior.values.items()}
    if family.objection(match.build_row(), parameters):
        return None
    # The parameters of the row are scalars or tensors of constant expressions.
    row = match.build_row(
        convert_value=lambda value: evaluate_tensor(map_elements(to_expression, value), get_constant_value)
    )
    return family.predictive(posterior, row)
