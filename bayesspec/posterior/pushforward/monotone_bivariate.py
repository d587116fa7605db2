"""The distribution of a monotone function, such as a difference or a ratio, of two independent closed-form variables.

Adaptive quadrature does as much work for every row as the hardest row needs. Here each point of each row uses a
trapezoid rule whose step is halved only as needed, and only the points that do not converge use adaptive quadrature.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from bayesspec.distributions import Distribution
from bayesspec.distributions.analytic import AnalyticDistribution
from bayesspec.expressions import Term, find_leaves, iterate_subexpressions, substitute_subexpressions
from bayesspec.expressions.calculus import build_derivative, compute_value_range, find_denominators, find_preimages
from bayesspec.expressions.simplification import eliminate_repeated_leaves
from bayesspec.model.random_variables import build_variable_leaf
from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray
from bayesspec.posterior.pushforward.distribution import PushforwardDistribution, is_smooth_without_repeats
from bayesspec.posterior.pushforward.rules.bivariate_trapezoid import (
    BIVARIATE_RTOL,
    TRUNCATED_TAIL_PROBABILITY,
    BivariateQuery,
    DistributionFunctionName,
    integrate_density_in_halves,
    integrate_outer_variable,
)
from bayesspec.posterior.pushforward.rules.expectation import ValueAndError
from bayesspec.posterior.pushforward.variable_order import IntegrationContext

_ELEMENT_CHUNK_SIZE = 1024  # Evaluation points integrated together; limits the size of temporaries.
_MIN_SCALED_DENSITY = 1e-12  # Density times scale, below which a density has only absolute accuracy.
_BOUND_OFFSET_SCALES = 1e-9  # Distance inside a bound at which the density is probed.


def _is_simple_continuous(distribution: Distribution) -> bool:
    """Return whether `distribution` has no atoms, and is analytic or else separable and unimodal."""
    is_simple = isinstance(distribution, AnalyticDistribution) or (
        distribution.separable and bool(np.all(distribution.unimodal))
    )
    return is_simple and not distribution.has_atoms


def _is_monotone_bivariate(expression: Term) -> bool:
    """Return whether `expression` is monotone in each of two simple continuous variables, and solvable for either."""
    variables = find_leaves([expression], "variable")
    if len(variables) != 2 or len(expression.leaves) != 2 or not is_smooth_without_repeats(expression):
        return False
    if not all(_is_simple_continuous(variable.value.distribution) for variable in variables):
        return False
    bounds = {variable: variable.value.distribution.support() for variable in variables}
    denominators = [denominator for denominator, _ in find_denominators(expression)]
    derivatives = [build_derivative(expression, variable) for variable in variables]
    for quantity in denominators + derivatives:
        lower, upper = compute_value_range(quantity, bounds)
        if np.any((lower < 0) & (upper > 0)):
            return False
    placeholder = np.float64(1)
    with np.errstate(all="ignore"):
        return all(find_preimages(expression, variable, placeholder, lambda _: placeholder) for variable in variables)


def build_bivariate_pushforward(expression: Term, context: IntegrationContext) -> PushforwardDistribution | None:
    """Build the distribution of an `expression` that is monotone in two variables, or is a function of such a part.

    An example of the latter is ``1 / (a - b)``. Returns None if neither holds. Errors are recorded in `context`.
    """
    bivariate_parts = [part for part in iterate_subexpressions([expression]) if len(part.leaves) == 2]
    for part in reversed(bivariate_parts):
        other_parts = iterate_subexpressions([expression], {part}.__contains__)
        if any(other in expression.leaves for other in other_parts):
            continue
        simplified_part = eliminate_repeated_leaves(part)
        if not _is_monotone_bivariate(simplified_part):
            continue
        bivariate = MonotoneBivariate(simplified_part, context)
        if part is expression:
            return bivariate
        leaf = build_variable_leaf(bivariate, find_leaves([part], "variable")[0].value.ids)
        univariate_expression = substitute_subexpressions(expression, {part: leaf})
        return PushforwardDistribution(univariate_expression, context, moment_expression=expression)
    return None


class MonotoneBivariate(PushforwardDistribution):
    """The distribution of an `expression` that satisfies `_is_monotone_bivariate`, by the trapezoid rule."""

    name = None

    def __init__(self, expression: Term, context: IntegrationContext) -> None:
        """Prepare `expression`, choosing per element which variable to integrate over. Errors go to `context`."""
        super().__init__(expression, context)
        variables = find_leaves([expression], "variable")
        first_sensitivity, second_sensitivity = (
            np.ptp(self._evaluate_at_scores({variable: [-1.0, 1.0]}), axis=0) for variable in variables
        )
        # The rule integrates over the variable with the smaller effect, so that the integrand has no steep step.
        self._outer_variable_index = (first_sensitivity >= second_sensitivity).astype(int)
        self._tail_quantiles: list[FloatArray] = []
        for variable in variables:
            self._tail_quantiles.append(variable.value.distribution.quantile(TRUNCATED_TAIL_PROBABILITY))
            self._tail_quantiles.append(variable.value.distribution.upper_quantile(TRUNCATED_TAIL_PROBABILITY))

    def cdf(self, x: FloatArray) -> FloatArray:
        """Return P(X <= `x`) for the expression in two variables."""
        return np.minimum(self._evaluate_function("cdf", x, 1.0), 1.0)

    def sf(self, x: FloatArray) -> FloatArray:
        """Return P(X > `x`) for the expression in two variables."""
        return np.minimum(self._evaluate_function("sf", x, 1.0), 1.0)

    def log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density at `x`."""
        lower, upper = self.support()
        scale = self.rough()[1]
        inward_offset = _BOUND_OFFSET_SCALES * scale * ((x == lower) * 1.0 - (x == upper))
        density = self._evaluate_function("density", x + inward_offset, scale)
        # At a bound the trapezoid rule has an empty range. The density there is 0 if it is negligible just inside.
        is_at_bound = inward_offset != 0
        needs_adaptive_rule = is_at_bound & (density * scale > _MIN_SCALED_DENSITY)
        density = np.where(is_at_bound, 0.0, density)
        if needs_adaptive_rule.any():
            take_bound_elements = partial(_take_elements, density.shape, np.nonzero(needs_adaptive_rule))
            bound_query = BivariateQuery(self.expression, x, [], scale).map_arrays(take_bound_elements)
            density[needs_adaptive_rule] = _integrate_adaptively("density", bound_query)[0]
        return np.log(density)

    def _evaluate_function(
        self, function_name: DistributionFunctionName, x: FloatArray, scale: FloatArray | float
    ) -> FloatArray:
        """Evaluate the CDF, survival function or density (`function_name`) at `x`, and record the error.

        The result times `scale` is dimensionless. Elements that one rule does not converge for go to a costlier one.
        """
        x = x + np.where(self.valid, np.zeros(self.shape), np.nan)
        value = np.full(x.shape, np.nan)
        error = np.zeros(x.shape)
        is_density = function_name == "density"
        atol = np.asarray(_MIN_SCALED_DENSITY / scale * is_density)
        query = BivariateQuery(self.expression, x, self._tail_quantiles, atol)

        def apply_rule(mask: BoolArray, integrate: Callable[[BivariateQuery], ValueAndError]) -> None:
            flat_indices = np.flatnonzero(mask)
            for start in range(0, len(flat_indices), _ELEMENT_CHUNK_SIZE):
                indices = np.unravel_index(flat_indices[start : start + _ELEMENT_CHUNK_SIZE], x.shape)
                value[indices], error[indices] = integrate(query.map_arrays(partial(_take_elements, x.shape, indices)))

        def find_unconverged() -> BoolArray:
            return ~(np.isfinite(value) & (error <= np.maximum(BIVARIATE_RTOL * value, atol)))

        for outer_index in (0, 1):
            integrate = partial(integrate_outer_variable, outer_index=outer_index, function_name=function_name)
            apply_rule(np.isfinite(x) & (self._outer_variable_index == outer_index), integrate)
        if is_density:
            apply_rule(np.isfinite(x) & find_unconverged(), integrate_density_in_halves)
        # Adaptive panels find any step in a probability, but they can miss a narrow peak in a density.
        needs_adaptive_rule = np.isnan(value) if is_density else find_unconverged()
        apply_rule(~np.isnan(x) & needs_adaptive_rule, partial(_integrate_adaptively, function_name))
        # Near a pole, only the relative error of a density is meaningful.
        scaled_error = np.where(np.isfinite(value), error / np.maximum(value, 1 / scale), 0.0)
        self.context.record_method("quadrature", scaled_error)
        return value


def _take_elements(shape: tuple[int, ...], indices: tuple[IndexArray, ...], array: FloatArray) -> FloatArray:
    """Broadcast `array` to `shape`, and return its elements at `indices` with shape ``(1, element_count)``."""
    return np.broadcast_to(array, shape)[indices][None]


def _integrate_adaptively(function_name: DistributionFunctionName, query: BivariateQuery) -> ValueAndError:
    """Evaluate the function `function_name` for `query` by general nested quadrature, and return it with its error."""
    context = IntegrationContext()
    distribution = PushforwardDistribution(query.expression, context)
    match function_name:
        case "cdf":
            return distribution.cdf(query.target_values)[0], context.error
        case "sf":
            return distribution.sf(query.target_values)[0], context.error
        case "density":
            density = np.exp(distribution.log_density(query.target_values))
            return density[0], (context.error / distribution.rough()[1])[0]
