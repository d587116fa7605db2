"""The distribution, by quadrature, of an expression in one or two continuous variables that has no closed form."""

import operator
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike

from bayesspec.distributions import Distribution
from bayesspec.expressions import Term, apply_operation, evaluate_expression, iterate_subexpressions, to_expression
from bayesspec.expressions.calculus import ValueRange, compute_value_range
from bayesspec.expressions.simplification import has_no_repeated_leaves
from bayesspec.expressions.smoothness import find_nonsmooth_nodes, has_discontinuity
from bayesspec.numerics.array_types import BoolArray, FloatArray
from bayesspec.numerics.quadrature import QuadratureUnsupported
from bayesspec.numerics.root_finding import to_leading_axis, unique_padded
from bayesspec.posterior.pushforward import moments
from bayesspec.posterior.pushforward.poles import find_central_mode
from bayesspec.posterior.pushforward.rules.nested import NestedIntegrator
from bayesspec.posterior.pushforward.univariate_events import UnivariateSlice
from bayesspec.posterior.pushforward.variable_order import IntegrationContext, LeafValues, OrderedVariables

# Probes follow a Kronecker sequence. Each variable has its own irrational increment, so that no two move together.
_PROBE_SEQUENCE_INCREMENTS = np.sqrt([2, 3, 5, 7, 11, 13])
_PROBE_COUNT = 97
_MAX_PROBE_SCORE = 6
_CONSTANT_RTOL = 1e-14  # A smaller relative range of the probe values is rounding error.
# The location and scale come from a Latin hypercube. Each variable visits these scores with its own stride.
_SCALE_SAMPLE_SCORES = np.linspace(-1.5, 1.5, 11)
_SCORE_PERMUTATION_STRIDES = (1, 3, 4, 5, 2, 7)
_FLAT_RELATIVE_SCALE = 1e-3  # Minimum scale, relative to the median, where most of that sample is tied.
_MIN_SCALE = 1e-300
_MAX_LANDMARK_WIDTH_DIVISOR = 3  # A search finds features wider than the scale over this without a landmark.
_MAX_BOUND_DISTANCE_SCALES = 1.5  # A variable has mass at a bound that is within this many scales of its location.


def is_smooth_without_repeats(expression: Term) -> bool:
    """Return whether `expression` is smooth, has no square or `where`, and uses each variable only once."""
    if not has_no_repeated_leaves(expression) or find_nonsmooth_nodes([expression]):
        return False
    return not any(
        part.op == "where" or (part.op == "pow" and part.args[1].value == 2)
        for part in iterate_subexpressions([expression])
    )


class PushforwardDistribution(Distribution):
    """The distribution of `expression`, by nested quadrature. The method and errors are recorded in `context`.

    `moment_expression`, if given, is the same quantity in variables from which its moments are easier to compute.
    """

    name = None

    def __init__(self, expression: Term, context: IntegrationContext, moment_expression: Term | None = None) -> None:
        """Prepare nested quadrature of `expression`. `moment_expression` is an equivalent one for the moments."""
        self._moment_expression = moment_expression or expression
        self.ordered_variables = OrderedVariables(expression)
        self.context = context
        self.expression = self.ordered_variables.expression
        self.shape = self.ordered_variables.shape
        self.values = {}
        self._integrator = NestedIntegrator(self.ordered_variables, context)
        inner_variable = self._integrator.inner_variable
        self.discrete = self.ordered_variables.is_discrete(inner_variable)
        if self.discrete and self.expression is not inner_variable:
            raise QuadratureUnsupported("the expression is a function of a discrete draw with a continuous parent")
        self._is_continuous = not has_discontinuity([self.expression])
        if self._is_continuous or self.discrete:
            self._atoms = np.empty((0, *self.shape))
        else:
            self._atoms = self._find_repeated_values()
        self.has_atoms = self.discrete or bool(len(self._atoms))
        self._integrator.has_cost_limit = context.node_weights is None and not is_smooth_without_repeats(
            self.expression
        )

    def _get_support_bounds(self) -> ValueRange:
        """Return the cached bounds of the support."""
        return self._support

    @cached_property
    def _support(self) -> ValueRange:
        """The bounds from interval arithmetic, tightened by extreme atoms and by monotonicity."""
        lower, upper = compute_value_range(self.expression, self.ordered_variables.variable_bounds)
        atoms = self.atoms()
        if len(atoms):
            min_atom = np.fmin.reduce(atoms)
            max_atom = np.fmax.reduce(atoms)
            log_mass_below = self._compute_comparison_log_probability(operator.lt, min_atom)
            log_mass_above = self._compute_comparison_log_probability(operator.gt, max_atom)
            lower = np.where(log_mass_below == -np.inf, min_atom, lower)
            upper = np.where(log_mass_above == -np.inf, max_atom, upper)
        if self._monotone_direction is None:
            return lower, upper
        variable = self._integrator.inner_variable
        bound_images = [
            evaluate_expression(self.expression, {variable: bound})
            for bound in self.ordered_variables.variable_bounds[variable]
        ]
        image_lower = image_upper = np.nan
        if np.ndim(bound_images[0]) == np.ndim(bound_images[1]) == 2:
            image_lower, image_upper = np.where(self._monotone_direction > 0, bound_images, bound_images[::-1])
        return np.fmax(lower, image_lower), np.fmin(upper, image_upper)

    @cached_property
    def valid(self) -> BoolArray:
        """True for the batch elements in which the expression has a value."""
        return ~np.isnan(self.rough()[0])

    def _compute_comparison_log_probability(
        self, compare: Callable[[Term, Term], Term], x: FloatArray, avoid_underflow: bool = False
    ) -> FloatArray:
        """Return the log probability of the event ``compare(expression, x)``, and NaN where `x` is NaN.

        With `avoid_underflow`, an event in one variable stays accurate below the smallest float.
        """
        event = compare(self.expression, to_expression(x))
        return self._integrator.compute_log_probability(event, x.shape, avoid_underflow) + 0 * np.sign(x)

    def cdf(self, x: FloatArray) -> FloatArray:
        """Return the probability that the expression is at most `x`."""
        return np.exp(self._compute_comparison_log_probability(operator.le, x))

    def sf(self, x: FloatArray) -> FloatArray:
        """Return the probability that the expression exceeds `x`."""
        return np.exp(self._compute_comparison_log_probability(operator.gt, x))

    def _compute_log_tail(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return the log of the survival function at `x` if `upper`, and else of the CDF, avoiding underflow."""
        return self._compute_comparison_log_probability(operator.gt if upper else operator.le, x, avoid_underflow=True)

    def mass_at(self, x: FloatArray) -> FloatArray:
        """Return the probability that the expression equals `x`."""
        if self.discrete or not self.has_atoms:
            return super().mass_at(x)
        return np.exp(self._compute_comparison_log_probability(partial(apply_operation, "eq"), x))

    def atoms(self) -> FloatArray:
        """Return the point masses of a non-discrete expression, shape ``(atom_count, *shape)``, padded with NaN."""
        return self._atoms

    def _evaluate_at_scores(self, scores: Mapping[Term, ArrayLike]) -> FloatArray:
        """Evaluate the expression with each variable at its approximate normal `scores`, or else at its location.

        Each value of `scores` has shape ``(point_count,)``, and the result ``(point_count, *shape)``.
        """
        leading_scores = {variable: to_leading_axis(score, 2) for variable, score in scores.items()}
        values = self.ordered_variables.approximate_values_at_scores(leading_scores)
        point_count = len(next(iter(leading_scores.values())))
        return np.broadcast_to(evaluate_expression(self.expression, values), (point_count, *self.shape))

    @cached_property
    def _probe_values(self) -> FloatArray:
        """The sorted values of the expression at quasi-random points that include the far tails of all variables."""
        probe_numbers = np.arange(1, _PROBE_COUNT + 1)
        scores = {
            variable: 2 * _MAX_PROBE_SCORE * (probe_numbers * increment % 1) - _MAX_PROBE_SCORE
            for variable, increment in zip(self.ordered_variables.variables, _PROBE_SEQUENCE_INCREMENTS, strict=False)
        }
        return np.sort(self._evaluate_at_scores(scores), axis=0)

    def _find_repeated_values(self) -> FloatArray:
        """Return the values that the expression takes at several probes, along a first axis padded with NaN."""
        is_repeated = self._probe_values[1:] == self._probe_values[:-1]
        return unique_padded(np.where(is_repeated, self._probe_values[1:], np.nan))

    def find_constant_value(self) -> FloatArray | None:
        """Return the expression's value if its variables cancel, as in the sum of a simplex. Otherwise return None."""
        if is_smooth_without_repeats(self.expression):
            return None
        minimum, median, maximum = self._probe_values[[0, len(self._probe_values) // 2, -1]]
        return median if np.all(maximum - minimum <= _CONSTANT_RTOL * np.abs(median)) else None

    def mode(self) -> FloatArray:
        """Return the mode, or NaN where it cannot be located."""
        if self.ordered_variables.has_opaque_call and not self.has_atoms:
            # The result of a refit saturates at its extremes, where the density has poles that no search reaches.
            return np.full(self.shape, np.nan)
        if self.has_atoms or find_nonsmooth_nodes([self.expression]) or self._integrator.outer_variables:
            return super().mode()
        return self._find_smooth_univariate_mode()

    def _find_smooth_univariate_mode(self) -> FloatArray:
        """Return the mode of a smooth expression in one variable, whose density has a pole at each local extremum.

        An interior maximum of the density is returned only if there is no such pole. Otherwise a maximum within the
        central 98% interval takes precedence, then a unique pole; several poles give NaN.
        """
        extrema = self._integrator.build_slice({}, self.shape).compute_local_extrema(self.expression)
        poles = np.array([np.full(self.shape, np.nan), *extrema])
        min_pole = np.fmin.reduce(poles)
        mode = np.where(min_pole == np.fmax.reduce(poles), min_pole, np.nan)
        has_no_pole = np.isnan(min_pole)
        if has_no_pole.any():
            mode = np.where(has_no_pole, super().mode(), mode)
        lower, upper = self.support()
        is_interior_mode = has_no_pole & (mode > lower) & (mode < upper)
        if is_interior_mode.all():
            return mode
        return np.where(is_interior_mode, mode, find_central_mode(self, mode))

    def log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density at `x`, or the log mass where `x` is an atom."""

        def compute_conditional_log_density(inner_slice: UnivariateSlice) -> FloatArray:
            if self.expression is inner_slice.variable:
                return inner_slice.distribution.log_density(x)
            log_density = inner_slice.compute_log_density(self.expression, to_expression(x))
            if all(map(self.ordered_variables.is_discrete, inner_slice.fixed_values)):
                return log_density
            # Within an integral, rounding may put a root on a pole that has no mass.
            return np.where(log_density == np.inf, -np.inf, log_density)

        scale = np.ones(self.shape) if self.discrete else self.rough()[1]
        log_density = self._integrator.compute_log_outer_expectation(
            compute_conditional_log_density, self.expression <= to_expression(x), x.shape, scale
        )
        log_density = log_density + 0 * np.sign(x)  # Propagates NaN from `x`.
        if not is_smooth_without_repeats(self.expression) and not self.discrete:
            log_density = np.logaddexp(log_density, self._integrator.compute_inner_independent_log_density(x))
        if self.discrete or not self.has_atoms:
            return log_density
        mass = self.mass_at(x)
        return np.where(mass > 0, np.log(mass), log_density)

    @cached_property
    def _monotone_direction(self) -> FloatArray | None:
        """1 where the expression increases in its only variable, and -1 where it decreases. None if not monotone."""
        if self._integrator.outer_variables or self.discrete or not self._is_continuous:
            return None
        inner_slice = self._integrator.build_slice({}, self.shape)
        if any(np.isfinite(x).any() for x in inner_slice.find_monotonicity_breakpoints(self.expression)):
            return None
        left_value, right_value = self._evaluate_at_scores({inner_slice.variable: [-1.0, 1.0]})
        return np.where(right_value >= left_value, 1.0, -1.0)

    def _transform_base_quantile(self, probability: FloatArray, is_lower_tail: BoolArray) -> FloatArray:
        """Evaluate the expression at the quantile of its only variable that has `probability` in one tail.

        That is the lower tail where `is_lower_tail`, and the upper tail elsewhere.
        """
        variable = self._integrator.inner_variable
        base = variable.value.distribution
        lower_quantile = base.quantile(np.where(is_lower_tail, probability, np.nan))
        upper_quantile = base.upper_quantile(np.where(is_lower_tail, np.nan, probability))
        base_quantile = np.where(is_lower_tail, lower_quantile, upper_quantile)
        return np.asarray(evaluate_expression(self.expression, {variable: base_quantile}))

    def quantile(self, p: FloatArray) -> FloatArray:
        """Return the value with lower-tail probability `p`, without a search if the expression is monotone."""
        if self._monotone_direction is None:
            return super().quantile(p)
        return self._transform_base_quantile(p, self._monotone_direction > 0)

    def upper_quantile(self, q: FloatArray) -> FloatArray:
        """Return the value with upper-tail probability `q`, without a search if the expression is monotone."""
        if self._monotone_direction is None:
            return super().upper_quantile(q)
        return self._transform_base_quantile(q, self._monotone_direction < 0)

    @cached_property
    def _moments(self) -> moments.MeanAndVariance:
        """The mean and the variance, which are computed together."""
        return moments.compute_moments(self._moment_expression, self.context)

    def mean(self) -> FloatArray:
        """Return the mean of the expression."""
        return self._moments[0] + np.zeros(self.shape)

    def variance(self) -> FloatArray:
        """Return the variance of the expression."""
        return self._moments[1] + np.zeros(self.shape)

    def landmarks(self) -> tuple[FloatArray, FloatArray]:
        """Return the locations and widths of the bulk and of steep steps in the density, each ``(count, *shape)``."""
        bulk_locations, bulk_widths = super().landmarks()
        locations = [bulk_locations]
        widths = [bulk_widths]
        for values, is_present in self._iterate_density_discontinuities():
            start, end = np.broadcast_to(evaluate_expression(self.expression, values), (2, *self.shape))
            width = np.abs(end - start)
            is_narrow = is_present & (width > 0) & (width < self.rough()[1] / _MAX_LANDMARK_WIDTH_DIVISOR)
            if is_narrow.any():
                locations.append(np.where(is_narrow, [(start + end) / 2], np.nan))
                widths.append(np.where(is_narrow, [width], np.nan))
        return np.concatenate(locations), np.concatenate(widths)

    def _iterate_density_discontinuities(self) -> Iterator[tuple[LeafValues, BoolArray | bool]]:
        """Yield the variables' values at two points across each step in the density, and a mask of where it exists.

        A step arises where the mass of a variable reaches a bound, or from a landmark of a nested pushforward variable.
        """
        ordered_variables = self.ordered_variables
        if ordered_variables.distribution_specs:
            return
        offsets = to_leading_axis([-0.5, 0.5], 2)
        bulk_values = ordered_variables.approximate_values_at_scores(
            dict.fromkeys(ordered_variables.variables, offsets)
        )
        for variable in ordered_variables.variables:
            distribution = variable.value.distribution
            location, scale = distribution.rough()
            for bound in ordered_variables.variable_bounds[variable]:
                yield {**bulk_values, variable: bound}, np.abs(bound - location) < _MAX_BOUND_DISTANCE_SCALES * scale
            if isinstance(distribution, PushforwardDistribution):
                landmarks, widths = distribution.landmarks()
                for landmark, width in zip(landmarks[1:], widths[1:], strict=True):
                    yield {**bulk_values, variable: landmark + width * offsets}, True

    @cached_property
    def _location_and_scale(self) -> tuple[FloatArray, FloatArray]:
        """The median and a robust, positive scale of the expression over a Latin hypercube of 11 points."""
        point_count = len(_SCALE_SAMPLE_SCORES)
        scores = {
            variable: _SCALE_SAMPLE_SCORES[np.arange(point_count) * stride % point_count]
            for variable, stride in zip(self.ordered_variables.variables, _SCORE_PERMUTATION_STRIDES, strict=False)
        }
        sample = np.sort(self._evaluate_at_scores(scores), axis=0)
        median = sample[5]
        scale = (sample[8] - sample[2]) / 1.8  # The scores with these indices are 0.9 and -0.9.
        fallback_scale = np.maximum(sample[-1] - sample[0], _FLAT_RELATIVE_SCALE * np.abs(median) + _MIN_SCALE)
        return median, np.where(scale > 0, scale, fallback_scale)
