"""The random nodes of an expression into which the posterior has been substituted.

Arrays in such an expression broadcast to ``(node_count, row_count)``. Its random nodes are:

- `variable`: a leaf that is independent of every other leaf. The value is an `IndependentVariable`.
- `noise`: a leaf that is linear in standard normals, which other leaves may share. See `GaussianCombination`.
- `draw`: a variable whose parameters are random. Its operands are a `token` leaf, then the distinct parameters.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bayesspec.distributions import Distribution, LogNormal, Normal, Point
from bayesspec.distributions.generalized_gamma import match_gamma_power
from bayesspec.expressions import Term, apply_operation, get_constant_value, to_expression
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.numerics.array_types import FloatArray

VariableIds = np.ndarray
"""The identity of the random quantity in each row. Rows with equal ids have equal values in a joint draw."""


@dataclass(frozen=True, eq=False)
class IndependentVariable:
    """A random variable with a numeric `distribution`, independent across distinct `ids`."""

    distribution: Distribution
    ids: VariableIds


@dataclass(frozen=True, eq=False)
class StandardNormalVector:
    """A vector of independent standard normals for each distinct value of `ids`."""

    ids: VariableIds


@dataclass(frozen=True, eq=False)
class GaussianCombination:
    """The sum of `loadings` times their standard normals, multiplied by each leaf in `powers` raised to its exponent.

    Loadings have shape ``(node_count, row_count, normal_count, response_count)``. `response_count` exceeds 1 only
    under a random covariance matrix.
    """

    loadings: Mapping[StandardNormalVector, FloatArray]
    powers: Mapping[Term, float] = field(default_factory=dict)

    def to_expression(self) -> Term:
        """Return the `noise` leaf for this combination."""
        return Term("noise", value=self)


@dataclass(frozen=True, eq=False)
class DrawToken:
    """The identity of a `draw` node, with its distribution before any rewriting of the operands."""

    distribution_spec: DistributionSpec
    ids: VariableIds


def build_standard_normal(ids: VariableIds) -> Term:
    """Return a `noise` leaf for a new standard normal variable per distinct value of `ids`."""
    return GaussianCombination({StandardNormalVector(ids): np.ones((1, 1, 1, 1))}).to_expression()


def build_variable_leaf(distribution: Distribution, ids: VariableIds) -> Term:
    """Return a new `variable` leaf with `distribution` and `ids`. A separable distribution is padded to two axes."""
    missing_axis_count = 2 - len(distribution.shape)
    if missing_axis_count > 0 and distribution.separable:
        new_axes = (None,) * missing_axis_count
        distribution = distribution.map(lambda array: array[new_axes])
    return Term("variable", value=IndependentVariable(distribution, ids))


def build_random_variable(distribution: Distribution, ids: VariableIds) -> Term:
    """Return an expression for a new random variable with `distribution` and `ids`.

    Where possible it is a constant, or a function of a standard normal or a gamma variable, which combine analytically.
    """
    if isinstance(distribution, Point):
        return to_expression(distribution.values["value"])
    if type(distribution) in (Normal, LogNormal):
        location, sd = map(to_expression, distribution.values.values())
        normal = location + sd * build_standard_normal(ids)
        return normal if isinstance(distribution, Normal) else apply_operation("exp", normal)
    if gamma_power := match_gamma_power(distribution):
        gamma, exponent = gamma_power
        return build_variable_leaf(gamma, ids) ** exponent
    return build_variable_leaf(distribution, ids)


def build_draw_expression(spec: DistributionSpec, ids: VariableIds) -> Term:
    """Return an expression for a new scalar random variable with `ids`, whose parameters in `spec` may be random."""
    parameters = list(dict.fromkeys(spec.get_expressions()))
    if not any(parameter.leaves for parameter in parameters):
        return build_random_variable(spec.build_distribution(get_constant_value), ids)
    if spec.distribution_class in (Normal, LogNormal):
        values = spec.get_canonical_parameters()
        location = values[spec.distribution_class.parameters[0].name]
        normal = location + values["sd"] * build_standard_normal(ids)
        return normal if spec.distribution_class is Normal else apply_operation("exp", normal)
    token = Term("token", value=DrawToken(spec, ids))
    return Term("draw", (token, *parameters))


def get_draw_spec(draw: Term) -> DistributionSpec:
    """Return the distribution of the node `draw`, with its current operands as the parameters."""
    token, *operands = draw.args
    spec = token.value.distribution_spec
    original_parameters = dict.fromkeys(spec.get_expressions())
    operand_by_parameter = dict(zip(original_parameters, operands, strict=True))
    return spec.map_expressions(operand_by_parameter.__getitem__)


def _collect_random_sources(expression: Term) -> set[Any]:
    """Return the independent random quantities that `expression` depends on. Each has an `ids` attribute."""
    sources: set[Any] = set()
    for leaf in expression.leaves:
        if leaf.op == "noise":
            sources.update(source for source, loading in leaf.value.loadings.items() if loading.any())
            sources.update(scale.value for scale in leaf.value.powers)
        else:
            sources.add(leaf.value[0] if leaf.op == "entry" else leaf.value)
    return sources


def are_independent(expressions: Sequence[Term]) -> bool:
    """Return whether no two of `expressions`, and no two rows of one expression, share a random quantity."""
    sources = [source for expression in expressions for source in _collect_random_sources(expression)]
    if len(set(sources)) < len(sources):
        return False
    return all(len(np.unique(source.ids)) == len(source.ids) for source in sources)
