"""Split a variable at the known breakpoints of its density, into a discrete piece index and a position in the piece.

A grid converges slowly across a jump or a kink. Each piece is smooth, so the sum over the pieces converges fast.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from bayesspec.distributions import DiscreteUniform, Laplace, Mixture
from bayesspec.expressions import (
    ONE,
    ZERO,
    Term,
    apply_operation,
    get_constant_value,
    iterate_subexpressions,
    to_expression,
)
from bayesspec.expressions.expression import COMPARISONS
from bayesspec.inference.conditioned_model import ConditionedModel
from bayesspec.inference.engine import ElementExpressions
from bayesspec.inference.marginalization.sufficient_statistics import build_row_request
from bayesspec.inference.unconstrained.constraints import LOG_COORDINATE_BOUNDS
from bayesspec.inference.unconstrained.link_inversion import AffineLink
from bayesspec.inference.unconstrained.variable import UnconstrainedVariable
from bayesspec.model.dataset.row_evaluator import RowEvaluator, VariableValues
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.model.graph import LatentVariable, LikelihoodFactor, VariableRef, find_variable_refs, make_dimension_leaf
from bayesspec.numerics.array_types import FloatArray


def build_table_lookup(table: FloatArray, index: Term) -> Term:
    """Return the expression ``table[index]``, where `index` evaluates to whole numbers."""
    return apply_operation("call", lambda indices: table[np.asarray(indices, dtype=int)], index)


def _find_density_breakpoints(spec: DistributionSpec, value: Term) -> Iterator[Term]:
    """Yield expressions at whose zeros the density of `spec` at `value` is not smooth."""
    if spec.distribution_class is Laplace:
        location = spec.parameter_values["loc"]
        if isinstance(location, Term):
            yield value - location
    for component in spec.components:
        yield from _find_density_breakpoints(component, value)
        if spec.distribution_class is Mixture:
            yield from (value - bound for bound in component.get_support())
    yield from _find_expression_breakpoints(spec.get_expressions())


def _find_expression_breakpoints(expressions: Sequence[Term]) -> Iterator[Term]:
    """Yield expressions at whose zeros a comparison or `abs` of latent variables within `expressions` switches."""
    for expression in iterate_subexpressions(expressions, lambda candidate: not find_variable_refs([candidate])):
        if expression.op in COMPARISONS:
            yield expression.args[0] - expression.args[1]
        elif expression.op == "abs":
            yield expression.args[0]


def _solve_breakpoints(expressions: Iterable[Term], name: str) -> Iterator[tuple[AffineLink, Term]]:
    """Yield those `expressions` that are affine in a link of the variable `name`, with the link's value at the zero."""
    for expression in expressions:
        if affine_link := AffineLink.from_expression(expression, name):
            yield affine_link, -affine_link.offset / affine_link.slope


def _evaluate_on_rows(model: ConditionedModel, factor: LikelihoodFactor, expression: Term) -> FloatArray:
    """Return the values of the data `expression` on the rows of `factor` in `model`, as a flat array."""
    if not expression.leaves:
        return np.ravel(get_constant_value(expression))
    rows = model.dataset.fetch(build_row_request(factor, factor.get_expressions()))
    return RowEvaluator(model.dataset, model.graph, rows).evaluate(expression, {}).ravel()


def _locate_prior_breakpoints(variable: LatentVariable) -> Iterator[FloatArray]:
    """Yield arrays of the constant values of `variable` at which its prior density is not smooth."""
    leaf = VariableRef(variable.name, tuple(map(make_dimension_leaf, variable.index))).to_expression()
    for affine_link, root in _solve_breakpoints(_find_density_breakpoints(variable.prior, leaf), variable.name):
        if not root.leaves:
            yield from affine_link.find_preimages(np.ravel(get_constant_value(root)))


def _locate_likelihood_breakpoints(model: ConditionedModel, name: str) -> Iterator[FloatArray]:
    """Yield arrays of the values of the variable `name` at which the likelihood of a row of `model` is not smooth."""
    for factor in model.graph.likelihood_factors:
        if not isinstance(factor.observed, Term) or factor.summary_statistics:
            continue
        expressions = [
            *_find_density_breakpoints(factor.distribution_spec, factor.observed),
            *_find_expression_breakpoints([factor.latent_condition]),
        ]
        # The support of an unconditional factor restricts the variable's support instead.
        if factor.latent_condition is not ONE:
            expressions += [factor.observed - bound for bound in factor.distribution_spec.get_support()]
        for affine_link, root in _solve_breakpoints(expressions, name):
            yield from affine_link.find_preimages(_evaluate_on_rows(model, factor, root))


def _find_piece_edges(variable: UnconstrainedVariable, model: ConditionedModel) -> FloatArray | None:
    """Return the bounds of `variable` with its sorted breakpoints in `model` between them.

    Returns None if there are no breakpoints, or if `variable` is not a scalar with constant bounds.
    """
    if variable.variable.shape or variable.lower.op != "const" or variable.upper.op != "const":
        return None
    lower, upper = variable.lower.value, variable.upper.value
    arrays = [*_locate_prior_breakpoints(variable.variable), *_locate_likelihood_breakpoints(model, variable.name)]
    breakpoints = np.unique(np.concatenate([[], *arrays]))
    breakpoints = breakpoints[(breakpoints > lower) & (breakpoints < upper)]
    return np.r_[lower, breakpoints, upper] if len(breakpoints) else None


class PiecewiseVariable(UnconstrainedVariable):
    """A variable represented by a discrete `piece_selector` and a coordinate u within the selected piece.

    The value is ``origin + scale / (exp(-u) + 1)`` in a bounded piece, and ``origin + scale * exp(u)`` otherwise.
    """

    def __init__(self, model: ConditionedModel, variable: LatentVariable, edges: FloatArray) -> None:
        """Split `variable` of `model` at the sorted `edges`, which include both bounds of its support."""
        super().__init__(model, variable)
        self.coordinate_bounds = LOG_COORDINATE_BOUNDS
        self._unsplit_variable = UnconstrainedVariable(model, variable)
        self._edges = edges
        lower, upper = edges[:-1], edges[1:]
        self._is_bounded = 1.0 * np.isfinite(upper - lower)
        self._piece_origins = np.where(np.isfinite(lower), lower, upper)
        self._piece_scales = np.where(self._is_bounded, upper - lower, np.where(np.isfinite(lower), 1.0, -1.0))
        uniform_prior = DistributionSpec(DiscreteUniform, {"lower": ZERO, "upper": to_expression(len(lower) - 1)})
        selector = replace(variable, name=f"the piece of {variable.name}", prior=uniform_prior)
        self.piece_selector = UnconstrainedVariable(model, selector)

    def build_transform(
        self, coordinates: Sequence[Term], lower: Term, upper: Term, get_discrete_value: Callable[[str], Term]
    ) -> tuple[ElementExpressions, Term]:
        """Return the value and log Jacobian as expressions in `coordinates` and the piece from `get_discrete_value`.

        `lower` and `upper` are unused, since the edges include them.
        """
        piece_index = get_discrete_value(self.piece_selector.name)
        origin = build_table_lookup(self._piece_origins, piece_index)
        scale = build_table_lookup(self._piece_scales, piece_index)
        is_bounded = build_table_lookup(self._is_bounded, piece_index)
        denominator = apply_operation("exp", -coordinates[0]) + is_bounded
        # The piece count cancels the uniform prior of the selector.
        log_scale = apply_operation("log", abs(scale) * len(self._piece_scales))
        log_jacobian = log_scale - coordinates[0] - 2 * apply_operation("log", denominator)
        return {(): origin + scale / denominator}, log_jacobian

    def draw_initial_points(
        self, state: VariableValues, point_count: int, observed_values: FloatArray, rng: np.random.Generator
    ) -> FloatArray:
        """Draw `point_count` values as if unsplit, and return each one's coordinate within its piece.

        `state`, `observed_values` and `rng` are as in the base class.
        """
        unsplit_coordinates = self._unsplit_variable.draw_initial_points(state, point_count, observed_values, rng)
        values, _ = self._unsplit_variable.to_constrained(unsplit_coordinates, state)
        piece_indices = np.searchsorted(self._edges[1:-1], values)
        denominators = self._piece_scales[piece_indices] / (values - self._piece_origins[piece_indices])
        coordinates = -np.log(denominators - self._is_bounded[piece_indices])
        return np.where(np.isfinite(coordinates), coordinates, rng.standard_normal(coordinates.shape))


def split_at_breakpoints(
    variables: Sequence[UnconstrainedVariable], model: ConditionedModel, max_piece_count: float
) -> list[UnconstrainedVariable]:
    """Return `variables`, with those that have breakpoints in `model` replaced by a `PiecewiseVariable`.

    A variable stays whole if splitting it would raise the number of piece combinations above `max_piece_count`.
    """
    split_variables = list(variables)
    for index, variable in enumerate(variables):
        edges = _find_piece_edges(variable, model)
        if edges is None:
            continue
        combination_count = (len(edges) - 1) ** variable.coordinate_count
        if combination_count <= max_piece_count:
            max_piece_count /= combination_count
            split_variables[index] = PiecewiseVariable(model, variable.variable, edges)
    return split_variables
