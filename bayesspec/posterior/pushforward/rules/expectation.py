"""Compute an expectation over ordered variables as an iterated integral, selecting a rule for each variable."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np
from scipy.special import ndtri

from bayesspec.expressions import Term
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.quadrature import (
    integrate_adaptive,
    integrate_normal_trapezoid,
    integrate_probability_over_normal,
)
from bayesspec.numerics.root_finding import to_leading_axis
from bayesspec.posterior.pushforward.variable_order import (
    IntegrationContext,
    LeafValues,
    OrderedVariables,
    compute_quantile_at_score,
    enumerate_support,
)

type ValueAndError = tuple[FloatArray, FloatArray | float]
"""An integral and an estimate of its absolute error."""

# Initial panel edges, in normal scores. The full set omits only mass that underflows.
_CENTRAL_PANEL_SCORES = (-7.0, 0.0, 7.0)
_FULL_PANEL_SCORES = (-37.0, -16.0, -7.5, -2.5, 2.5, 7.5, 16.0, 37.0)
_CENTRAL_TRUNCATION_ERROR = 3e-12  # Normal probability outside `_CENTRAL_PANEL_SCORES`.
_HIGH_ACCURACY_RTOL = 1e-9
# The low-accuracy tolerances suffice where errors are averaged over nodes, or the density is itself interpolated.
_LOW_ACCURACY_RTOL = 1e-7
_LOW_ACCURACY_PROBABILITY_ATOL = 1e-8  # Replaces a scalar `atol`, which is that of a probability.
_LOW_ACCURACY_ATOL_FACTOR = 1e5  # Multiplies an array `atol`, which carries the scale of the integrand.
_MAX_SUBDIVISION_ROUNDS = 40
_MAX_MANY_NODE_SUBDIVISION_ROUNDS = 2  # Each round needs new quantiles at every node.


@dataclass(frozen=True)
class ExpectationProblem:
    """The expectation of `function` over `variables`, conditional on `fixed_values`."""

    ordered_variables: OrderedVariables
    function: Callable[[LeafValues], FloatArray]
    """Maps the values of the variables to an array that is broadcastable with `shape`."""
    variables: Sequence[Term]
    """The variables to integrate over, outermost first."""
    shape: tuple[int, ...]
    """The batch shape of the result."""
    context: IntegrationContext
    atol: FloatArray | float
    find_breakpoints: Callable[[Term, LeafValues], FloatArray]
    """Given a variable and the values of the outer ones, returns the points where the integrand is not smooth."""
    fixed_values: LeafValues = field(default_factory=dict)


class ExpectationRule(Enum):
    """A method of integrating over one variable. All but `ENUMERATION` integrate over its normal score."""

    ENUMERATION = auto()
    """A sum over the support of a discrete variable."""
    BREAKPOINT_PANELS = auto()
    """Adaptive panels with an edge at each breakpoint of the integrand."""
    SHARED_TRAPEZOID = auto()
    """One trapezoid grid for all nodes. Adaptive panels would differ between nodes, and each need its own quantiles."""
    GAUSS_HERMITE = auto()
    """Few evaluations, for the probability of a smooth event at low accuracy."""
    ADAPTIVE_PANELS = auto()
    """The general rule."""


def select_expectation_rule(problem: ExpectationProblem, has_breakpoints: bool) -> ExpectationRule:
    """Select the rule for the outermost variable of `problem`, given whether the integrand `has_breakpoints` in it."""
    if problem.ordered_variables.is_discrete(problem.variables[0]):
        return ExpectationRule.ENUMERATION
    if has_breakpoints:
        return ExpectationRule.BREAKPOINT_PANELS
    if problem.context.has_many_nodes(problem.shape) and len(problem.variables) == 1:
        return ExpectationRule.SHARED_TRAPEZOID
    if not problem.context.is_high_accuracy and problem.ordered_variables.is_smooth_event:
        return ExpectationRule.GAUSS_HERMITE
    return ExpectationRule.ADAPTIVE_PANELS


def compute_expectation(problem: ExpectationProblem) -> ValueAndError:
    """Return the expectation that `problem` defines, and the error estimate of its outermost integral."""
    if not problem.variables:
        return problem.function(problem.fixed_values), 0.0
    integral = _OutermostIntegral(problem)
    breakpoints = integral.find_breakpoints()
    match select_expectation_rule(problem, has_breakpoints=len(breakpoints) > 0):
        case ExpectationRule.ENUMERATION:
            return integral.sum_over_support()
        case ExpectationRule.BREAKPOINT_PANELS:
            return integral.integrate_between_breakpoints(breakpoints)
        case ExpectationRule.SHARED_TRAPEZOID:
            return integral.integrate_shared_trapezoid()
        case ExpectationRule.GAUSS_HERMITE:
            return integral.integrate_gauss_hermite()
        case ExpectationRule.ADAPTIVE_PANELS:
            return integral.integrate_adaptive_panels()


class _OutermostIntegral:
    """The integral over the first variable of an `ExpectationProblem`, with a method for each `ExpectationRule`."""

    def __init__(self, problem: ExpectationProblem) -> None:
        """Select the first variable of `problem`, and build its distribution given the fixed values."""
        self._problem = problem
        self._variable = problem.variables[0]
        self._distribution = problem.ordered_variables.build_distribution(self._variable, problem.fixed_values)

    def find_breakpoints(self) -> FloatArray:
        """Return the integrand's breakpoints in the variable along a new first axis; none if it is discrete."""
        if self._problem.ordered_variables.is_discrete(self._variable):
            return np.zeros(0)
        return self._problem.find_breakpoints(self._variable, self._problem.fixed_values)

    def sum_over_support(self) -> ValueAndError:
        """Return the probability-weighted sum over the values of the discrete variable, and an error of 0."""
        points, weights = enumerate_support(self._distribution, self._problem.shape)
        return np.where(weights > 0, weights * self._evaluate_at_points(points), 0.0).sum(axis=0), 0.0

    def integrate_between_breakpoints(self, breakpoints: FloatArray) -> ValueAndError:
        """Integrate by adaptive panels, with an additional initial edge at each of the `breakpoints`."""
        context = self._problem.context
        has_many_nodes = context.has_many_nodes(self._problem.shape)
        is_low_accuracy = has_many_nodes or not context.is_high_accuracy
        default_edges = self._broadcast_scores(_CENTRAL_PANEL_SCORES if is_low_accuracy else _FULL_PANEL_SCORES)
        edges = np.sort(np.concatenate([default_edges, self._convert_to_scores(breakpoints)]), axis=0)
        atol = self._get_low_accuracy_atol() if is_low_accuracy else self._problem.atol
        max_rounds = _MAX_MANY_NODE_SUBDIVISION_ROUNDS if has_many_nodes else _MAX_SUBDIVISION_ROUNDS
        return integrate_adaptive(self._evaluate_integrand, edges, _HIGH_ACCURACY_RTOL, atol, max_rounds)

    def integrate_shared_trapezoid(self) -> ValueAndError:
        """Integrate by the trapezoid rule, halving the step until the node-averaged error is within tolerance."""
        atol = self._get_low_accuracy_atol()

        def is_converged(value: FloatArray, error: FloatArray) -> bool:
            excess_error = error - np.maximum(_LOW_ACCURACY_RTOL * np.abs(value), atol)
            return bool(np.all(self._problem.context.average_over_nodes(excess_error) <= 0))

        return integrate_normal_trapezoid(self._evaluate_at_scores, len(self._problem.shape), is_converged)

    def integrate_gauss_hermite(self) -> ValueAndError:
        """Integrate a smooth conditional probability by Gauss-Hermite rules."""
        return integrate_probability_over_normal(self._evaluate_at_scores, len(self._problem.shape))

    def integrate_adaptive_panels(self) -> ValueAndError:
        """Integrate by adaptive panels, over the full range of normal scores or, at low accuracy, the central one."""
        is_high_accuracy = self._problem.context.is_high_accuracy
        edges = self._broadcast_scores(_FULL_PANEL_SCORES if is_high_accuracy else _CENTRAL_PANEL_SCORES)
        rtol = _HIGH_ACCURACY_RTOL if is_high_accuracy else _LOW_ACCURACY_RTOL
        value, error = integrate_adaptive(
            self._evaluate_integrand, edges, rtol, self._problem.atol, _MAX_SUBDIVISION_ROUNDS
        )
        return value, error + (0.0 if is_high_accuracy else _CENTRAL_TRUNCATION_ERROR)

    def _get_low_accuracy_atol(self) -> FloatArray | float:
        """Return the relaxed absolute tolerance that the low-accuracy rules use."""
        atol = self._problem.atol
        return _LOW_ACCURACY_ATOL_FACTOR * atol if np.ndim(atol) else _LOW_ACCURACY_PROBABILITY_ATOL

    def _broadcast_scores(self, scores: Sequence[float]) -> FloatArray:
        """Repeat `scores` for each batch element, giving shape ``(len(scores), *shape)``."""
        shape = self._problem.shape
        return to_leading_axis(scores, len(shape)) + np.zeros(shape)

    def _convert_to_scores(self, points: FloatArray) -> FloatArray:
        """Return the normal scores of the variable's values `points`, clipped to the full range. NaN gives 0."""
        below = self._distribution.cdf(points)
        above = self._distribution.sf(points)
        scores = np.nan_to_num(np.where(below < 0.5, ndtri(below), -ndtri(above)))
        return scores.clip(_FULL_PANEL_SCORES[0], _FULL_PANEL_SCORES[-1]) + np.zeros(self._problem.shape)

    def _evaluate_at_points(self, points: FloatArray) -> FloatArray:
        """Return the expectation over the remaining variables at the values `points` (first axis) of the variable."""
        problem = self._problem
        fixed_values = {**problem.fixed_values, self._variable: points}
        if len(problem.variables) == 1:
            return problem.function(fixed_values)
        inner_problem = replace(
            problem, variables=problem.variables[1:], shape=(len(points), *problem.shape), fixed_values=fixed_values
        )
        return compute_expectation(inner_problem)[0]

    def _evaluate_at_scores(self, scores: FloatArray) -> FloatArray:
        """Return the expectation over the remaining variables at the variable's normal `scores` (first axis)."""
        ordered_variables = self._problem.ordered_variables
        # Until a panel is split, all batch elements have the same scores, whose quantiles can be cached.
        shared_scores = scores[(slice(None), *(slice(1),) * len(self._problem.shape))]
        if self._variable in ordered_variables.distribution_specs or not (scores == shared_scores).all():
            return self._evaluate_at_points(compute_quantile_at_score(self._distribution, scores))
        return self._evaluate_at_points(ordered_variables.get_cached_quantiles(self._variable, shared_scores))

    def _evaluate_integrand(self, scores: FloatArray) -> FloatArray:
        """Return the expectation over the remaining variables at `scores`, times the standard normal density."""
        return self._evaluate_at_scores(scores) * np.exp(-(scores**2) / 2) / np.sqrt(2 * np.pi)
