"""Infer a variable's posterior support: that of its prior, without the values that the rest of the model excludes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bayesspec.distributions import Mixture
from bayesspec.expressions import ONE, ZERO, Aggregate, Term, to_expression
from bayesspec.expressions.calculus import ValueRange, compute_value_range
from bayesspec.inference.conditioned_model import ConditionedModel
from bayesspec.inference.unconstrained.link_inversion import AffineLink
from bayesspec.model.dataset.requests import AggregatesRequest
from bayesspec.model.dataset.summary_statistics import rewrite_aggregate_for_summary
from bayesspec.model.distribution_spec import DistributionSpec, build_maximum, build_minimum
from bayesspec.model.graph import LatentVariable, LikelihoodFactor, find_dimensions
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.segments import SegmentReducer


class SupportConstraint(NamedTuple):
    """The inequality ``sign * expression >= sign * limit``, where `sign` is 1 or -1."""

    expression: Term
    limit: Term
    sign: int


class _Bound(NamedTuple):
    """A lower or upper bound on a variable or on its link."""

    value: Term
    is_lower: bool


def _iterate_domain_constraints(spec: DistributionSpec) -> Iterator[SupportConstraint]:
    """Yield the constraints that keep the scalar parameters of `spec` within their domains; none for a mixture."""
    if spec.distribution_class is Mixture:
        return
    for leaf_spec in spec.iterate_leaf_specs():
        for parameter in leaf_spec.distribution_class.parameters:
            if parameter.rank:
                continue
            names = (parameter.name, *(spelling.name for spelling in parameter.spellings))
            value = next(leaf_spec.parameter_values[name] for name in names if name in leaf_spec.parameter_values)
            for limit, sign in ((parameter.domain.lower, 1), (parameter.domain.upper, -1)):
                if np.isfinite(limit) and isinstance(value, Term):
                    yield SupportConstraint(value, to_expression(limit), sign)


def _iterate_likelihood_constraints(factor: LikelihoodFactor) -> Iterator[SupportConstraint]:
    """Yield the constraints under which the parameters of `factor` are valid and its support contains the data."""
    spec = factor.distribution_spec
    uncensored_spec = spec.strip_censoring()
    yield from _iterate_domain_constraints(spec)
    if uncensored_spec.components or not isinstance(factor.observed, Term):
        return
    parameters = uncensored_spec.get_canonical_parameters()
    bounds = uncensored_spec.distribution_class.get_parameter_dependent_bounds(parameters)
    # A right-censored row may be recorded below the lower bound, and a left-censored row above the upper.
    for bound, sign, censoring_parameter in zip(bounds, (-1, 1), ("right", "left"), strict=True):
        if isinstance(bound, Term) and spec.parameter_values.get(censoring_parameter, ZERO) is ZERO:
            yield SupportConstraint(bound, factor.observed, sign)


def _find_common_sign(model: ConditionedModel, factor: LikelihoodFactor | None, expression: Term) -> float:
    """Return the sign that the data `expression` has in all rows of `factor` in `model`; 0 if mixed or unknown."""
    if expression.op == "const":
        return np.sign(expression.value)
    if not factor:
        return 0.0
    minimum = Aggregate("min", expression)
    maximum = Aggregate("max", expression)
    dimensions = tuple(find_dimensions([expression]))
    table = model.dataset.fetch(AggregatesRequest(factor.table, dimensions, factor.included_rows, (minimum, maximum)))
    return float(np.all(table.values[minimum] > 0)) - float(np.all(table.values[maximum] < 0))


def _solve_constraint(
    model: ConditionedModel, variable: LatentVariable, constraint: SupportConstraint, factor: LikelihoodFactor | None
) -> tuple[AffineLink, _Bound] | None:
    """Solve `constraint` for a link of `variable`, and return the link and its bound; None if it gives no bound.

    The rows of `factor` in `model` determine the sign of a slope that depends on data.
    """
    affine_link = AffineLink.from_expression(constraint.expression, variable.name)
    if not affine_link:
        return None
    if constraint.limit is affine_link.offset:
        min_link, _ = compute_value_range(affine_link.link, {affine_link.leaf: _compute_prior_range(variable)})
        if np.all(min_link >= 0):
            return None  # The constraint concerns only the link's sign, which the prior already fixes.
    slope_sign = _find_common_sign(model, factor, affine_link.slope)
    if not slope_sign:
        return None
    link_limit = (constraint.limit - affine_link.offset) / affine_link.slope
    return affine_link, _Bound(link_limit, constraint.sign * slope_sign > 0)


def _compute_prior_range(variable: LatentVariable) -> ValueRange:
    """Return an interval that contains the prior support of `variable` at every level, whatever its parents are."""
    lower, upper = variable.prior.get_support()
    return np.min(compute_value_range(lower, {})[0]), np.max(compute_value_range(upper, {})[1])


def _invert_link_bound(
    variable: LatentVariable, affine_link: AffineLink, link_limits: FloatArray, is_lower: bool
) -> Iterator[_Bound]:
    """Yield the bound on `variable`, if there is one, that follows from a bound on the link of `affine_link`.

    `link_limits` has shape ``(level_count,)`` or ``(1,)``, and is a lower bound if `is_lower`.
    """
    if not len(link_limits) or not np.isfinite(link_limits).all():
        return
    if crossing := affine_link.find_unique_crossing(link_limits, _compute_prior_range(variable)):
        limits, is_increasing = crossing
        is_uniform = (limits == limits[0]).all()
        yield _Bound(to_expression(limits[0] if is_uniform else limits[None]), is_lower == is_increasing)


def _infer_bounds_from_likelihood(model: ConditionedModel, variable: LatentVariable) -> Iterator[_Bound]:
    """Yield the bounds on each level of `variable` that the unconditional likelihood factors of `model` imply."""
    dataset = model.dataset
    level_count = len(dataset.get_levels(variable.index))
    for factor in model.graph.likelihood_factors:
        if factor.latent_condition is not ONE:
            continue
        for constraint in _iterate_likelihood_constraints(factor):
            solution = _solve_constraint(model, variable, constraint, factor)
            if not solution:
                continue
            affine_link, bound = solution
            tightest = Aggregate("max" if bound.is_lower else "min", bound.value)
            (tightest,) = rewrite_aggregate_for_summary(tightest, factor.summary_statistics)
            dimensions = tuple(find_dimensions([constraint.expression]))
            table = dataset.fetch(AggregatesRequest(factor.table, dimensions, factor.included_rows, (tightest,)))
            level_indices = dataset.find_level_indices(variable.index, affine_link.leaf.value.keys, table)
            link_limits = SegmentReducer(level_indices, level_count).aggregate(tightest.kind, table.values[tightest])
            yield from _invert_link_bound(variable, affine_link, link_limits, bound.is_lower)


def _infer_bounds_from_priors(model: ConditionedModel, variable: LatentVariable) -> Iterator[_Bound]:
    """Yield the constant bounds on `variable` that keep the parameters of other priors in `model` valid."""
    for name in model.graph.observed_ancestors:
        for constraint in _iterate_domain_constraints(model.graph.variables[name].prior):
            solution = _solve_constraint(model, variable, constraint, None)
            if not solution:
                continue
            affine_link, (link_limit, is_lower) = solution
            if link_limit.op == "const":
                yield from _invert_link_bound(variable, affine_link, np.array([link_limit.value]), is_lower)


def infer_support(model: ConditionedModel, variable: LatentVariable) -> tuple[Term, Term]:
    """Return the lower and upper bounds of `variable`: its prior's, tightened by the rest of `model` for a scalar.

    A density that jumps to zero inside the integration range would make quadrature converge slowly.
    """
    lower, upper = variable.prior.get_support()
    if variable.shape:
        return lower, upper
    for bound in (*_infer_bounds_from_likelihood(model, variable), *_infer_bounds_from_priors(model, variable)):
        if bound.is_lower:
            lower = build_maximum(lower, bound.value)
        else:
            upper = build_minimum(upper, bound.value)
    return lower, upper
