"""Integrate over one or two continuous variables: analytically over the inner one, and numerically over the other."""

import math
from collections.abc import Callable

import numpy as np

from bayesspec.expressions import BOOLEAN_OPERATIONS, Term, evaluate_expression, iterate_subexpressions
from bayesspec.expressions.expression import COMPARISONS
from bayesspec.expressions.inversion import is_invertible
from bayesspec.expressions.pattern_matching import match_affine
from bayesspec.numerics.array_types import BoolArray, FloatArray
from bayesspec.numerics.quadrature import QuadratureUnsupported
from bayesspec.numerics.root_finding import to_leading_axis
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.posterior.pushforward.breakpoints import BreakpointFinder
from bayesspec.posterior.pushforward.rules.constant_branches import compute_outer_branch_log_density
from bayesspec.posterior.pushforward.rules.expectation import ExpectationProblem, ValueAndError, compute_expectation
from bayesspec.posterior.pushforward.univariate_events import UnivariateSlice
from bayesspec.posterior.pushforward.variable_order import (
    IntegrationContext,
    LeafValues,
    OrderedVariables,
    validate_variable_count,
)

_MAX_INTEGRATION_COST = 150  # Each slice costs 1, plus 1 for every `_POINTS_PER_COST_UNIT` points in each row...
_POINTS_PER_COST_UNIT = 400  # ...(both empirical).
_PROBABILITY_ATOL = 1e-300  # So a tail probability keeps its relative accuracy.
_SCALED_DENSITY_ATOL = 1e-13  # For a density times its scale.
# Sensitivities use asymmetric normal scores, to avoid points of symmetry.
_SENSITIVITY_SCORES = (-0.93, -0.31, 0.37, 0.97)
_FIXED_VARIABLE_SCORE = 0.2
_MAX_SENSITIVITY = 1e300  # Replaces an infinite change.
_INVERTIBLE_PREFERENCE = 3  # Weight of a sensitivity if the variable can be solved for without a search (empirical).
_UNIVARIATE_COMPARISON_PENALTY = 0.5  # For each comparison in that variable alone (empirical).
_INNER_SWITCH_SENSITIVITY_RATIO = 3  # A batch element switches to an inner variable this many times more sensitive.

type _SensitivityFractions = dict[Term, FloatArray]
"""Each variable's fraction of the total change in a quantity, for each batch element."""


class NestedIntegrator:
    """Computes probabilities and expectations over `ordered_variables`, recording errors in `context`.

    The inner variable is the one to which the expression is most sensitive. Otherwise the outer integrand would be a
    narrow peak that the panels may miss. So the nodes and rows that are far more sensitive to another variable use that
    one instead.

    Attributes
    ----------
    inner_variable, outer_variables
        The default choice for the entire batch.
    inner_variable_masks
        Each inner variable in use, with the mask of the batch elements that use it.
    has_cost_limit
        Whether to raise `QuadratureUnsupported`, in favor of Monte Carlo, above `_MAX_INTEGRATION_COST`.
    """

    def __init__(self, ordered_variables: OrderedVariables, context: IntegrationContext) -> None:
        """Choose which of `ordered_variables` is solved exactly; the rest are integrated, under `context`."""
        self.ordered_variables = ordered_variables
        self.context = context
        self.has_cost_limit = False
        candidates = _list_inner_candidates(ordered_variables)
        validate_variable_count(len(ordered_variables.variables))
        self.inner_variable = candidates[0]
        self.inner_variable_masks: dict[Term, BoolArray | bool] = {self.inner_variable: True}
        if len(candidates) > 1:
            self._select_inner_variables(candidates)
        self.outer_variables = self._list_outer_variables(self.inner_variable)

    def _list_outer_variables(self, inner_variable: Term) -> list[Term]:
        """Return all variables other than `inner_variable`, in topological order."""
        return [variable for variable in self.ordered_variables.variables if variable is not inner_variable]

    @ignore_float_errors
    def _select_inner_variables(self, candidates: list[Term]) -> None:
        """Set `inner_variable` and `inner_variable_masks` from the two best of several `candidates`."""
        expression = self.ordered_variables.expression
        comparisons = [part for part in iterate_subexpressions([expression]) if part.op in COMPARISONS]
        differences = [comparison.args[0] - comparison.args[1] for comparison in comparisons]
        # A comparison in one variable alone gives exact panel edges in the outer integral, so it cannot be missed.
        joint_differences = [difference for difference in differences if len(difference.leaves) > 1]
        quantities = [expression]
        if expression.op in BOOLEAN_OPERATIONS and differences:
            quantities = joint_differences or differences
        fractions = {
            quantity: self._compute_sensitivity_fractions(quantity) for quantity in (*quantities, *joint_differences)
        }
        ranking = sorted(
            candidates,
            key=lambda variable: _score_inner_candidate(variable, comparisons, quantities, fractions),
            reverse=True,
        )
        self.inner_variable = ranking[0]
        self.inner_variable_masks = {self.inner_variable: True}
        # The panels cannot miss the single step of a linear comparison, and a second choice would double the work.
        if not (expression.op in COMPARISONS and match_affine(differences[-1], self.ordered_variables.variables)):
            self.inner_variable_masks = self._assign_inner_variables(ranking[1], list(fractions.values()))

    def _assign_inner_variables(
        self, alternative: Term, fractions: list[_SensitivityFractions]
    ) -> dict[Term, BoolArray | bool]:
        """Return the masks of the batch elements that use `inner_variable` and `alternative`, omitting an empty one.

        An element uses a continuous `alternative` if its total in `fractions` is far larger.
        """
        default_total, alternative_total = (
            np.sum([fraction[variable] for fraction in fractions], axis=0)
            for variable in (self.inner_variable, alternative)
        )
        uses_alternative = alternative_total > _INNER_SWITCH_SENSITIVITY_RATIO * default_total
        uses_alternative &= not self.ordered_variables.is_discrete(alternative)
        masks = {self.inner_variable: ~uses_alternative, alternative: uses_alternative}
        return {variable: mask for variable, mask in masks.items() if mask.any()}

    def _compute_sensitivity_fractions(self, quantity: Term) -> _SensitivityFractions:
        """Return each variable's fraction of the total sensitivity of `quantity`, or 0 if it is constant."""
        sensitivities = {
            variable: self._compute_sensitivity(quantity, variable) for variable in self.ordered_variables.variables
        }
        total = sum(sensitivities.values())
        return {variable: np.nan_to_num(sensitivity / total) for variable, sensitivity in sensitivities.items()}

    def _compute_sensitivity(self, quantity: Term, variable: Term) -> FloatArray:
        """Return the total variation of `quantity` as `variable` crosses its bulk.

        It takes several steps, since the quantity may have an extremum or a pole between two points.
        """
        scores = {variable: to_leading_axis(_SENSITIVITY_SCORES, 2)}
        values = self.ordered_variables.approximate_values_at_scores(scores, _FIXED_VARIABLE_SCORE)
        shape = (len(_SENSITIVITY_SCORES), *self.ordered_variables.shape)
        changes = np.diff(np.broadcast_to(evaluate_expression(quantity, values), shape), axis=0)
        return np.nan_to_num(np.abs(changes), posinf=_MAX_SENSITIVITY).sum(axis=0)

    def build_slice(
        self, fixed_values: LeafValues, shape: tuple[int, ...], inner_variable: Term | None = None
    ) -> UnivariateSlice:
        """Build the slice in `inner_variable`, or the default one, with the others at `fixed_values`; count its cost.

        Its batch shape is `shape` broadcast with the shapes of `fixed_values`.
        """
        inner_variable = inner_variable or self.inner_variable
        shape = np.broadcast_shapes(shape, *map(np.shape, fixed_values.values()))
        if self.has_cost_limit:
            self.context.accumulated_cost += 1 + math.prod(shape[:-1]) / _POINTS_PER_COST_UNIT
            if self.context.accumulated_cost > _MAX_INTEGRATION_COST:
                raise QuadratureUnsupported(f"nested quadrature exceeded its cost limit of {_MAX_INTEGRATION_COST}")
        distribution = self.ordered_variables.build_distribution(inner_variable, fixed_values)
        return UnivariateSlice(inner_variable, distribution, fixed_values, shape)

    def compute_outer_expectation(
        self,
        function: Callable[[UnivariateSlice], FloatArray],
        event: Term,
        shape: tuple[int, ...],
        atol: FloatArray | float,
    ) -> ValueAndError:
        """Return the mean over the outer variables of `function` of the inner slice, and its error.

        `function` must be smooth except at the breakpoints of `event`. The result has the batch `shape`, and `atol` is
        its absolute tolerance.
        """
        total: FloatArray = np.zeros(())
        total_error: FloatArray | float = 0.0
        for inner_variable, mask in self.inner_variable_masks.items():

            def evaluate_masked(
                values: LeafValues, inner_variable: Term = inner_variable, mask: BoolArray | bool = mask
            ) -> FloatArray:
                return np.where(mask, function(self.build_slice(values, shape, inner_variable)), 0.0)

            outer_variables = self._list_outer_variables(inner_variable)
            find_breakpoints = BreakpointFinder(self.ordered_variables, event, shape, inner_variable)
            problem = ExpectationProblem(
                self.ordered_variables, evaluate_masked, outer_variables, shape, self.context, atol, find_breakpoints
            )
            value, error = compute_expectation(problem)
            total = total + value
            total_error = total_error + error
        return total, total_error

    @ignore_float_errors
    def compute_log_outer_expectation(
        self,
        log_function: Callable[[UnivariateSlice], FloatArray],
        event: Term,
        shape: tuple[int, ...],
        scale: FloatArray | float = 1.0,
    ) -> FloatArray:
        """Return the log of the mean over the outer variables of ``exp(log_function(slice))``, and record the error.

        The function must be smooth wherever the conditional probability of `event` is, and broadcast with `shape`. For
        a density, `scale` is an array that makes it dimensionless; for a probability it is the scalar 1.
        """
        shape = np.broadcast_shapes(shape, self.ordered_variables.shape)
        if not self.outer_variables:
            return log_function(self.build_slice({}, shape))
        atol = _PROBABILITY_ATOL if np.ndim(scale) == 0 else _SCALED_DENSITY_ATOL / scale
        value, error = self.compute_outer_expectation(
            lambda inner_slice: np.exp(log_function(inner_slice)), event, shape, atol
        )
        if not all(map(self.ordered_variables.is_discrete, self.outer_variables)):
            # Near a pole, only the relative error of a density is meaningful.
            self.context.record_method("quadrature", error / np.maximum(value, 1 / scale))
        return np.log(value)

    def compute_inner_independent_log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density at `x` from the expression's branches that do not depend on the inner variable."""
        log_densities = [
            np.where(mask, compute_outer_branch_log_density(self.ordered_variables, inner_variable, x), -np.inf)
            for inner_variable, mask in self.inner_variable_masks.items()
        ]
        return np.max(log_densities, axis=0)

    def compute_log_probability(
        self, event: Term, shape: tuple[int, ...] = (), avoid_underflow: bool = False
    ) -> FloatArray:
        """Return the log probability of `event`, whose constants broadcast with the variables' batch and `shape`.

        With `avoid_underflow` and no outer variables, it stays accurate below the smallest float.
        """
        avoid_underflow = avoid_underflow and not self.outer_variables
        log_probability = self.compute_log_outer_expectation(
            lambda inner_slice: inner_slice.compute_log_probability(event, avoid_underflow), event, shape
        )
        return np.minimum(log_probability, 0.0)


def _list_inner_candidates(ordered_variables: OrderedVariables) -> list[Term]:
    """Return those of `ordered_variables` that can be the inner one: the non-parents, and only continuous ones if any.

    Raises `QuadratureUnsupported` if more than one continuous variable would remain for the outer integral.
    """
    variables = ordered_variables.variables
    non_parents = [variable for variable in variables if variable not in ordered_variables.parent_variables]
    continuous_candidates = [variable for variable in non_parents if not ordered_variables.is_discrete(variable)]
    continuous_count = sum(not ordered_variables.is_discrete(variable) for variable in variables)
    outer_count = continuous_count - 1 if continuous_candidates else continuous_count
    if outer_count > 1:
        raise QuadratureUnsupported(
            f"the outer integral would be over {outer_count} continuous variables, above the limit of 1"
        )
    return continuous_candidates or non_parents


def _score_inner_candidate(
    variable: Term, comparisons: list[Term], quantities: list[Term], fractions: dict[Term, _SensitivityFractions]
) -> float:
    """Score `variable` as the inner variable; the highest score is the best.

    The score sums its mean sensitivity `fractions` over `quantities`, favoring those that can be solved for it. Each of
    the `comparisons` in that variable alone lowers it, since the outer integral handles those exactly.
    """
    weights = [
        _INVERTIBLE_PREFERENCE if variable in quantity.leaves and is_invertible(quantity, variable) else 1
        for quantity in quantities
    ]
    mean_fractions = [fractions[quantity][variable].mean() for quantity in quantities]
    univariate_count = sum(comparison.leaves == {variable} for comparison in comparisons)
    return np.dot(weights, mean_fractions) - _UNIVARIATE_COMPARISON_PENALTY * univariate_count
