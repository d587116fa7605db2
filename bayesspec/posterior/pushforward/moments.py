"""Compute the mean and variance of an expression: from independent operands if possible, and else by quadrature."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import product

import numpy as np

from bayesspec.distributions import Gamma
from bayesspec.distributions.generalized_gamma import make_gamma_power
from bayesspec.expressions import Term, apply_operation, evaluate_expression, find_leaves, get_constant_value
from bayesspec.expressions.calculus import compute_value_range
from bayesspec.expressions.pattern_matching import match_monomial, match_power_product
from bayesspec.numerics.array_types import BoolArray, FloatArray
from bayesspec.numerics.connected_components import find_connected_components
from bayesspec.numerics.quadrature import QuadratureUnsupported
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.posterior.pushforward import tail_index
from bayesspec.posterior.pushforward.breakpoints import BreakpointFinder
from bayesspec.posterior.pushforward.rules.expectation import ExpectationProblem, ValueAndError, compute_expectation
from bayesspec.posterior.pushforward.rules.nested import NestedIntegrator
from bayesspec.posterior.pushforward.rules.piecewise_linear import compute_piecewise_linear_moments, is_piecewise_linear
from bayesspec.posterior.pushforward.rules.tensor_product import integrate_tensor_product, supports_tensor_product_rule
from bayesspec.posterior.pushforward.variable_order import (
    IntegrationContext,
    LeafValues,
    OrderedVariables,
    validate_variable_count,
)

type MeanAndVariance = tuple[FloatArray, FloatArray]
type _Powers = tuple[tuple[Term, float], ...]
"""A product of powers, as pairs of a leaf and its exponent."""
type _Monomial = tuple[_Powers, FloatArray | float]
"""A product of powers and its coefficient."""
type _Polynomial = list[_Monomial]

_MAX_MONOMIAL_COUNT = 2000  # Limits the cost of expanding a product of sums.
_MAX_CONTINUOUS_VARIABLES = 2  # The cost of nested quadrature is exponential in this.
# Normal scores at which the scale of the expression is measured. They are asymmetric, to avoid points of symmetry.
_REFERENCE_SCORE = 0.3
_SCALE_PROBE_SCORE = -0.6
_FAR_SCALE_PROBE_SCORES = (8.0, 64.0, 512.0)  # Tried in turn where the expression is constant in the bulk.
_FAR_CHANGE_FRACTION = 1e-7  # The scale is then this fraction of the change at a far probe...
_REFERENCE_VALUE_FRACTION = 1e-4  # ...plus this fraction of the reference value (both empirical).
_MOMENT_ATOL = 1e-11  # In units of the scale for the mean, and of its square for the variance.
# A one-dimensional integral is exact if its error is within this relative tolerance plus this multiple of `atol`.
_EXACT_RTOL = 1e-8
_EXACT_ATOL_FACTOR = 10
_ERROR_FLOOR_ATOL_FACTOR = 1e10  # Errors are relative to the value plus this multiple of `atol`: a tenth of the scale.


@ignore_float_errors
def compute_moments(expression: Term, context: IntegrationContext) -> MeanAndVariance:
    """Return the mean and the variance of `expression`, and record the method and any heavy tail in `context`.

    A moment is infinite where it diverges, and NaN where it is undefined or too close to divergence to compute.
    """
    if not expression.leaves:
        return get_constant_value(expression), np.zeros(())
    if expression.op == "variable":
        return expression.value.distribution.mean(), expression.value.distribution.variance()
    return (
        _compute_gamma_power_moments(expression)
        or _combine_independent_operands(expression, context)
        or _MomentIntegrator(OrderedVariables(expression), context).compute_moments()
    )


def _compute_gamma_power_moments(expression: Term) -> MeanAndVariance | None:
    """Return the moments of `expression` if it is a multiple of a power of one gamma variable, and else None."""
    if len(expression.leaves) != 1:
        return None
    (variable,) = expression.leaves
    base = variable.value.distribution
    monomial = match_monomial(expression, variable) if isinstance(base, Gamma) else None
    if not monomial or not monomial[1]:
        return None
    factor = get_constant_value(monomial[0])
    distribution = make_gamma_power(base, monomial[1])
    return factor * distribution.mean(), factor**2 * distribution.variance()


def _combine_independent_operands(expression: Term, context: IntegrationContext) -> MeanAndVariance | None:
    """Return the moments of `expression` if it is a sum, product or ratio of independent operands, and else None.

    The methods used for the operands are recorded in `context`.
    """
    if expression.op not in ("add", "mul", "div"):
        return None
    operands = [expression.args[0], 1 / expression.args[1]] if expression.op == "div" else list(expression.args)
    operand_groups = find_connected_components(operands, lambda operand: operand.leaves)
    if len(operand_groups) <= 1 or expression in operands:
        return None
    operation = "add" if expression.op == "add" else "mul"
    parts = [apply_operation(operation, *group) for group in operand_groups]
    means, variances = zip(*(compute_moments(part, context) for part in parts), strict=True)
    if operation == "add":
        return np.asarray(sum(means)), np.asarray(sum(variances))
    return _compute_product_moments(parts, means, variances)


def _compute_product_moments(
    factors: list[Term], means: Sequence[FloatArray], variances: Sequence[FloatArray]
) -> MeanAndVariance:
    """Return the moments of the product of independent `factors`, given their `means` and `variances`."""
    mean: FloatArray = np.ones(())
    variance: FloatArray = np.zeros(())
    for factor_mean, factor_variance in zip(means, variances, strict=True):
        product_variance = variance * factor_variance + variance * factor_mean**2 + factor_variance * mean**2
        variance = np.where(np.isinf(variance + factor_variance), np.inf, product_variance)
        mean = mean * factor_mean
    if np.isinf(mean).any():
        # The product of an infinite mean and a factor that takes both signs has no mean.
        for factor in factors:
            ordered_variables = OrderedVariables(factor)
            lower, upper = compute_value_range(ordered_variables.expression, ordered_variables.variable_bounds)
            other_means = [value for other, value in zip(factors, means, strict=True) if other is not factor]
            mean = np.where((lower < 0) & (upper > 0) & np.isinf(math.prod(other_means)), np.nan, mean)
    return mean, np.where(np.isnan(mean), np.nan, variance)


class _MomentIntegrator:
    """Computes the moments of the expression of `ordered_variables` by quadrature, recording errors in `context`.

    If the expression is itself a draw, its conditional moments are analytic, and only its ancestors are integrated.
    """

    def __init__(self, ordered_variables: OrderedVariables, context: IntegrationContext) -> None:
        """Select the variables of `ordered_variables` to integrate over. Errors are recorded in `context`."""
        self._ordered_variables = ordered_variables
        self._context = context
        self._expression = ordered_variables.expression
        self._is_draw = self._expression in ordered_variables.distribution_specs
        self._variables = [
            variable for variable in ordered_variables.variables if not (self._is_draw and variable is self._expression)
        ]
        self._continuous_count = sum(not ordered_variables.is_discrete(variable) for variable in self._variables)
        if self._continuous_count > _MAX_CONTINUOUS_VARIABLES:
            raise QuadratureUnsupported(
                f"the moments need an integral over {self._continuous_count} continuous variables, "
                f"above the limit of {_MAX_CONTINUOUS_VARIABLES}"
            )
        validate_variable_count(len(self._variables))
        self._breakpoint_finder = BreakpointFinder(ordered_variables, self._expression, ordered_variables.shape)
        # Moments are always integrated at high accuracy.
        self._integral_context = IntegrationContext(node_weights=context.node_weights)
        self._piecewise_linear_integrator = self._build_piecewise_linear_integrator()

    def _build_piecewise_linear_integrator(self) -> NestedIntegrator | None:
        """Return an integrator if there are two continuous variables and the inner one has exact piecewise moments."""
        if not self._continuous_count == len(self._ordered_variables.variables) == 2:
            return None
        integrator = NestedIntegrator(self._ordered_variables, self._integral_context)
        expression = self._breakpoint_finder.expression
        is_applicable = all(is_piecewise_linear(expression, variable) for variable in integrator.inner_variable_masks)
        return integrator if is_applicable else None

    def compute_moments(self) -> MeanAndVariance:
        """Return the mean and the variance, with the code from `tail_index` in place of one that is not finite."""
        reference_values = self._ordered_variables.compute_values_at_scores({}, _REFERENCE_SCORE)
        reference_mean, reference_variance = self._compute_conditional_moments(reference_values)
        scale = self._estimate_scale(reference_mean, np.nan_to_num(np.sqrt(reference_variance), posinf=0.0))
        existence = tail_index.classify_expression_moments(self._ordered_variables, self._context)
        has_mean, has_variance = (np.equal(code, tail_index.FINITE_MOMENT) for code in existence)
        mean = reference_mean
        variance = np.asarray(np.nan)
        if np.any(has_mean):
            mean = reference_mean + self._integrate(
                lambda inner_mean, _: inner_mean - reference_mean, _MOMENT_ATOL * scale, has_mean
            )
        if np.any(has_variance):
            variance = self._integrate(
                lambda inner_mean, inner_variance: inner_variance + (inner_mean - mean) ** 2,
                _MOMENT_ATOL * scale**2,
                has_variance,
            )
        return tail_index.mask_nonexistent_moments(existence, mean, variance)

    def _compute_conditional_moments(self, values: LeafValues) -> MeanAndVariance:
        """Return the mean and the variance of the expression, given the `values` of the integrated variables."""
        if not self._is_draw:
            return evaluate_expression(self._expression, values), np.zeros(())
        distribution = self._ordered_variables.build_distribution(self._expression, values)
        return distribution.mean(), distribution.variance()

    def _integrate(
        self, function: Callable[[FloatArray, FloatArray], FloatArray], atol: FloatArray, is_needed: BoolArray
    ) -> FloatArray:
        """Return the expectation of ``function(conditional_mean, conditional_variance)`` to within `atol`.

        Non-finite values count as 0, and so do batch elements outside the mask `is_needed`.
        """

        def evaluate_finite(moments: MeanAndVariance) -> FloatArray:
            return np.where(is_needed, np.nan_to_num(function(*moments), posinf=0.0, neginf=0.0), 0.0)

        if self._piecewise_linear_integrator:
            expression = self._breakpoint_finder.expression
            value, error = self._piecewise_linear_integrator.compute_outer_expectation(
                lambda inner_slice: evaluate_finite(compute_piecewise_linear_moments(inner_slice, expression)),
                self._expression,
                self._ordered_variables.shape,
                atol,
            )
        else:
            value, error = self._compute_expectation(
                lambda values: evaluate_finite(self._compute_conditional_moments(values)), atol
            )
        if self._continuous_count > 1 or np.any(error > _EXACT_RTOL * np.abs(value) + _EXACT_ATOL_FACTOR * atol):
            self._context.record_method("quadrature", error / (np.abs(value) + _ERROR_FLOOR_ATOL_FACTOR * atol))
        return value

    def _compute_expectation(self, function: Callable[[LeafValues], FloatArray], atol: FloatArray) -> ValueAndError:
        """Integrate `function` to within `atol`: by the tensor product rule where that converges, else iteratively."""
        ordered_variables = self._ordered_variables
        shape = ordered_variables.shape
        context = self._integral_context

        def integrate_iteratively(tolerance: FloatArray) -> ValueAndError:
            return compute_expectation(
                ExpectationProblem(
                    ordered_variables, function, self._variables, shape, context, tolerance, self._breakpoint_finder
                )
            )

        if context.has_many_nodes(shape) or not supports_tensor_product_rule(ordered_variables):
            return integrate_iteratively(atol)
        value, error = integrate_tensor_product(ordered_variables, function, atol)
        is_unconverged = np.isinf(error)
        if not is_unconverged.any():
            return value, error
        fallback_value, fallback_error = integrate_iteratively(np.where(is_unconverged, atol, np.inf))
        return np.where(is_unconverged, fallback_value, value), np.where(is_unconverged, fallback_error, error)

    def _estimate_scale(self, reference_mean: FloatArray, conditional_sd: FloatArray) -> FloatArray:
        """Return `conditional_sd` plus the distances by which each variable moves the mean from `reference_mean`.

        Where that is 0, the scale is a small fraction of the change at a point far in the tails.
        """
        ordered_variables = self._ordered_variables

        def sum_changes(probes: Iterable[LeafValues]) -> FloatArray | float:
            return sum(_abs_or_zero(self._compute_conditional_moments(values)[0] - reference_mean) for values in probes)

        scale = conditional_sd + sum_changes(
            ordered_variables.compute_values_at_scores({variable: _SCALE_PROBE_SCORE}, _REFERENCE_SCORE)
            for variable in self._variables
        )
        for score in _FAR_SCALE_PROBE_SCORES:
            if np.all(scale > 0):
                break
            far_change = sum_changes(
                ordered_variables.approximate_values_at_scores({variable: sign * score})
                for variable in self._variables
                for sign in (-1, 1)
            )
            far_scale = _FAR_CHANGE_FRACTION * far_change + _REFERENCE_VALUE_FRACTION * _abs_or_zero(reference_mean)
            scale = np.where(scale > 0, scale, far_scale)
        return scale


def _abs_or_zero(values: FloatArray) -> FloatArray:
    """Return the absolute `values`, with 0 in place of NaN and infinity."""
    return np.nan_to_num(np.abs(values), posinf=0.0)


@ignore_float_errors
def compute_polynomial_mean(expression: Term, context: IntegrationContext) -> FloatArray | None:
    """Return the mean of `expression` by expanding it into products of powers of independent variables.

    Returns None if it has no such expansion, or the mean is not finite. The methods used are recorded in `context`.
    """
    if find_leaves([expression], "token"):
        return None
    polynomial = _expand_polynomial(expression, {})
    if polynomial is None:
        return None
    mean = sum(
        coefficient * math.prod(compute_moments(leaf**exponent, context)[0] for leaf, exponent in powers)
        for powers, coefficient in polynomial
    )
    return np.asarray(mean) if np.all(np.isfinite(mean)) else None


def _expand_polynomial(expression: Term, cache: dict[Term, _Polynomial | None]) -> _Polynomial | None:
    """Expand `expression` into monomials, memoized in `cache`. Return None if it is no polynomial or has too many."""
    if expression not in cache:
        polynomial = _expand_operation(expression, cache)
        is_usable = polynomial is not None and len(polynomial) <= _MAX_MONOMIAL_COUNT
        cache[expression] = polynomial if is_usable else None
    return cache[expression]


def _expand_operation(expression: Term, cache: dict[Term, _Polynomial | None]) -> _Polynomial | None:
    """Expand the root operation of `expression` from its operands' expansions, memoized in `cache`; None on failure."""
    if monomial := match_power_product(expression, expression.leaves):
        coefficient, exponents = monomial
        return [(tuple(exponents.items()), get_constant_value(coefficient))]
    operands = _get_polynomial_operands(expression)
    if not operands or expression in operands:
        return None
    expansions = [_expand_polynomial(operand, cache) for operand in operands]
    polynomials = [expansion for expansion in expansions if expansion is not None]
    if len(polynomials) < len(operands):
        return None
    if expression.op == "add":
        return [monomial for polynomial in polynomials for monomial in polynomial]
    if math.prod(map(len, polynomials)) > _MAX_MONOMIAL_COUNT:
        return None
    return [_multiply_monomials(monomials) for monomials in product(*polynomials)]


def _get_polynomial_operands(expression: Term) -> tuple[Term, ...]:
    """Return the summands of a sum, or the factors of a product, ratio or square. Empty for any other `expression`."""
    if expression.op in ("add", "mul"):
        return expression.args
    if expression.op == "div":
        return expression.args[0], 1 / expression.args[1]
    if expression.op == "pow" and expression.args[1].value == 2:
        return expression.args[0], expression.args[0]
    return ()


def _multiply_monomials(monomials: Sequence[_Monomial]) -> _Monomial:
    """Return the product of `monomials`, without the leaves whose exponents cancel."""
    exponents: dict[Term, float] = {}
    for powers, _ in monomials:
        for leaf, exponent in powers:
            exponents[leaf] = exponents.get(leaf, 0) + exponent
    nonzero_powers = tuple((leaf, exponent) for leaf, exponent in exponents.items() if exponent)
    return nonzero_powers, math.prod(coefficient for _, coefficient in monomials)
