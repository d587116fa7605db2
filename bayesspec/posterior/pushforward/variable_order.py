"""Order the random variables of an expression topologically, and hold the options and diagnostics of an integration."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr

from bayesspec.distributions import Distribution, Finite
from bayesspec.expressions import (
    Term,
    evaluate_expression,
    get_constant_value,
    iterate_subexpressions,
    rewrite_expression,
)
from bayesspec.expressions.calculus import ValueRange, compute_value_range
from bayesspec.expressions.smoothness import find_nonsmooth_nodes
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.model.random_variables import get_draw_spec
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.quadrature import QuadratureUnsupported
from bayesspec.numerics.root_finding import to_leading_axis
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.posterior.pushforward.warm_start import WarmStartCache
from bayesspec.results import InferenceMethod

type LeafValues = Mapping[Term, FloatArray]
"""The values of some variables, by leaf."""

METHODS_BY_EXACTNESS: tuple[InferenceMethod, ...] = ("exact", "quadrature", "sampling")
MAX_INTEGRATION_VARIABLES = 6
"""Maximum number of variables, discrete ones included, that are summed or integrated over."""

_MAX_UNAVERAGED_NODE_COUNT = 16  # With more nodes, errors are averaged over the nodes rather than bounded at each.
_MAX_ENUMERATED_VALUES = 4_000_000  # Support values times batch elements; limits memory.
_MAX_FULL_SUPPORT_WIDTH = 200  # A narrower discrete support is enumerated entirely, without a quantile search.
_ENUMERATION_TAIL_PROBABILITY = 1e-17  # Omitted from each tail of a wider support; below double precision.


@dataclass
class IntegrationContext:
    """The options of an integration (the first four fields), and the state that it accumulates."""

    is_high_accuracy: bool = True
    """Whether to use adaptive panels over the full tails, rather than the cheaper rules."""
    has_extended_tails: bool = False
    """Whether the fit's nodes come from a grid that extends further into the tails."""
    warm_start: WarmStartCache | None = None
    has_boundary_mass: bool = False
    """Whether nearly all the mass may lie at one point, so that only the sd gives a scale."""
    method: InferenceMethod = "exact"
    """The least exact method used so far."""
    error: FloatArray | float = 0.0
    """The largest error of an integral so far, on the scale of a probability. Broadcastable to ``(row_count,)``."""
    has_heavy_tail: bool = False
    """Whether a moment was left undefined because of a heavy tail."""
    accumulated_cost: float = 0.0
    """The work done by integrators that have a cost limit."""
    node_weights: FloatArray | None = None
    """The weights of the nodes that the current expression varies over, shape ``(node_count,)``."""

    def has_many_nodes(self, shape: tuple[int, ...]) -> bool:
        """Return whether the batch `shape` has a node axis longer than `_MAX_UNAVERAGED_NODE_COUNT`."""
        return (
            self.node_weights is not None
            and len(self.node_weights) > _MAX_UNAVERAGED_NODE_COUNT
            and shape[-2:-1] == self.node_weights.shape
        )

    def average_over_nodes(self, values: FloatArray) -> FloatArray:
        """Return the weighted mean of `values` over the node axis if there are many nodes, and else `values` itself.

        In the mean, NaN counts as 0 and infinity as 1.
        """
        if not self.has_many_nodes(values.shape):
            return values
        return self.node_weights @ np.nan_to_num(values, posinf=1.0)

    def record_method(self, method: InferenceMethod, error: FloatArray | float = 0.0) -> None:
        """Record the use of `method` with this `error`, keeping the least exact method and each row's largest error."""
        self.method = max(self.method, method, key=METHODS_BY_EXACTNESS.index)
        errors = np.nan_to_num(self.average_over_nodes(np.atleast_1d(error)))
        row_errors = errors.reshape(-1, errors.shape[-1]).max(axis=0, initial=0.0)
        self.error = np.maximum(self.error, row_errors)


def compute_quantile_at_score(distribution: Distribution, score: FloatArray | float) -> FloatArray:
    """Return the quantile of `distribution` at the normal `score`, computed from the nearer tail for accuracy."""
    tail = ndtr(-np.abs(score))
    below = distribution.quantile(np.where(score <= 0, tail, np.nan)) if np.any(score <= 0) else np.nan
    above = distribution.upper_quantile(np.where(score > 0, tail, np.nan)) if np.any(score > 0) else np.nan
    return np.where(score <= 0, below, above)


class OrderedVariables:
    """The random variables of an expression, ordered so that the distribution of each depends only on earlier ones.

    Attributes
    ----------
    expression
        The given expression with each draw replaced by its token, so that every variable is a leaf.
    variables
        The independent variables, followed by the tokens of the draws.
    distribution_specs
        The distribution of each draw, by token. Its parameters are expressions of earlier variables.
    expressions
        `expression`, followed by the parameters of the draws.
    parent_variables
        The variables that occur in a parameter of a draw.
    """

    def __init__(self, expression: Term) -> None:
        """Replace each draw in `expression` by its token, and list its variables, the independent ones first."""
        self.distribution_specs: dict[Term, DistributionSpec] = {}
        self._quantile_cache: dict[tuple[Term, bytes], FloatArray] = {}
        self.expression = rewrite_expression(expression, self._replace_draw_with_token)
        independent_variables = [part for part in iterate_subexpressions([expression]) if part.op == "variable"]
        self.variables = [*independent_variables, *self.distribution_specs]
        parameters = [parameter for spec in self.distribution_specs.values() for parameter in spec.get_expressions()]
        self.expressions = [self.expression, *parameters]
        self.parent_variables = frozenset[Term]().union(*(parameter.leaves for parameter in parameters))

    def _replace_draw_with_token(self, expression: Term) -> Term:
        """If `expression` is a draw, record its distribution spec and return its token. Otherwise return it as is."""
        if expression.op != "draw":
            return expression
        token = expression.args[0]
        self.distribution_specs[token] = get_draw_spec(expression)
        return token

    def build_distribution(self, variable: Term, values: LeafValues) -> Distribution:
        """Return the distribution of `variable`, conditional on the `values` of its parents."""
        if variable in self.distribution_specs:
            spec = self.distribution_specs[variable]
            return spec.build_distribution(lambda parameter: evaluate_expression(parameter, values))
        return variable.value.distribution

    def is_discrete(self, variable: Term) -> bool:
        """Return whether `variable` takes only integers or finitely many values, and so can be summed over."""
        if variable in self.distribution_specs:
            return self.distribution_specs[variable].is_discrete
        return variable.value.distribution.discrete or isinstance(variable.value.distribution, Finite)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The broadcast batch shape of all constants and variables, with at least two axes."""
        constants = [part for part in iterate_subexpressions(self.expressions) if part.op == "fixed"]
        constant_shapes = [np.shape(get_constant_value(constant)) for constant in constants]
        variable_shapes = [
            variable.value.distribution.shape for variable in self.variables if variable not in self.distribution_specs
        ]
        return np.broadcast_shapes((1, 1), *constant_shapes, *variable_shapes)

    def compute_values_at_scores(
        self, scores: Mapping[Term, ArrayLike], default_score: float = 0.0
    ) -> dict[Term, FloatArray]:
        """Return each variable's conditional quantile at its normal score in `scores`, or else at `default_score`."""
        values: dict[Term, FloatArray] = {}
        for variable in self.variables:
            score = np.asarray(scores.get(variable, default_score))
            values[variable] = compute_quantile_at_score(self.build_distribution(variable, values), score)
        return values

    @ignore_float_errors
    def approximate_values_at_scores(
        self, scores: Mapping[Term, ArrayLike], default_score: float = 0.0
    ) -> dict[Term, FloatArray]:
        """Approximate `compute_values_at_scores` for `scores` and `default_score`, without computing quantiles.

        Each value is ``location + score * scale``, with the offset shrunk so that it stays within the support.
        """
        values: dict[Term, FloatArray] = {}
        for variable in self.variables:
            distribution = self.build_distribution(variable, values)
            location, scale = distribution.rough()
            lower, upper = distribution.support()
            offset = scale * np.asarray(scores.get(variable, default_score))
            distance_to_bound = np.where(offset < 0, location - lower, upper - location)
            shrunk_offset = offset / np.hypot(1, offset / distance_to_bound)
            values[variable] = location + np.where(offset == 0, 0.0, shrunk_offset)
        return values

    @cached_property
    def variable_bounds(self) -> dict[Term, ValueRange]:
        """The lower and upper bound of each variable's support, over all values of its parents."""
        bounds: dict[Term, ValueRange] = {}
        for variable in self.variables:
            if variable in self.distribution_specs:
                lower, upper = self.distribution_specs[variable].get_support()
                bounds[variable] = compute_value_range(lower, bounds)[0], compute_value_range(upper, bounds)[1]
            else:
                bounds[variable] = variable.value.distribution.support()
        return bounds

    def get_cached_quantiles(self, variable: Term, scores: FloatArray) -> FloatArray:
        """Return the quantiles of an independent `variable` at normal `scores` of shape ``(point_count, 1, ..., 1)``.

        They are cached because a search for a quantile of the expression integrates many times over the same panels.
        """
        key = (variable, scores.tobytes())
        if key not in self._quantile_cache:
            self._quantile_cache[key] = compute_quantile_at_score(variable.value.distribution, scores.reshape(-1, 1, 1))
        quantiles = self._quantile_cache[key]
        return quantiles.reshape(len(quantiles), *(1,) * (scores.ndim - 3), *quantiles.shape[1:])

    @cached_property
    def has_opaque_call(self) -> bool:
        """Whether evaluating the expression calls a Python function, such as the refit of an `after` query."""
        return any(part.op == "call" for part in iterate_subexpressions([self.expression]))

    @cached_property
    def is_smooth_event(self) -> bool:
        """Whether the expression is one comparison of smooth functions."""
        return find_nonsmooth_nodes([self.expression]) == [self.expression]


def enumerate_support(distribution: Distribution, shape: tuple[int, ...]) -> tuple[FloatArray, FloatArray]:
    """Return the values of a discrete `distribution` and their probabilities, broadcastable to ``(count, *shape)``.

    Negligible tails are omitted. Raises `QuadratureUnsupported` if there are too many values.
    """
    if isinstance(distribution, Finite):
        axes = (slice(None), *(None,) * (len(shape) - len(distribution.shape)))
        return distribution.points[axes], distribution.weights[axes]
    lower, upper = distribution.support()
    if not np.all(upper - lower < _MAX_FULL_SUPPORT_WIDTH):
        lower = distribution.quantile(_ENUMERATION_TAIL_PROBABILITY)
        upper = distribution.upper_quantile(_ENUMERATION_TAIL_PROBABILITY)
    value_count = np.nanmax(np.append(upper - lower, 0)) + 1
    total_count = value_count * np.prod(shape)
    if total_count > _MAX_ENUMERATED_VALUES:
        raise QuadratureUnsupported(
            f"the sum over a discrete variable needs {total_count:,.0f} values, "
            f"above the limit of {_MAX_ENUMERATED_VALUES:,}"
        )
    points = lower + to_leading_axis(np.arange(value_count), len(shape))
    probabilities = np.where(points <= upper, np.exp(distribution.log_density(points)), 0.0)
    return np.minimum(points, upper), probabilities


def validate_variable_count(variable_count: int) -> None:
    """Raise `QuadratureUnsupported` if `variable_count` exceeds `MAX_INTEGRATION_VARIABLES`."""
    if variable_count > MAX_INTEGRATION_VARIABLES:
        raise QuadratureUnsupported(
            f"the expression has {variable_count} random variables, above the limit of {MAX_INTEGRATION_VARIABLES}"
        )
