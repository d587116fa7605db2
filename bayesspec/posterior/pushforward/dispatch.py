"""Select the method for the distribution of an expression of random variables, and mix it over the nodes of a fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from bayesspec import distributions as d
from bayesspec.expressions import (
    BOOLEAN_OPERATIONS,
    Term,
    apply_operation,
    evaluate_expression,
    find_leaves,
    get_constant_value,
    iterate_subexpressions,
    substitute_subexpressions,
)
from bayesspec.inference.conjugate import Family
from bayesspec.model.random_variables import build_variable_leaf
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.special import ignore_float_errors, log_sum_exp
from bayesspec.posterior.pushforward import moments, tail_index
from bayesspec.posterior.pushforward.case_splitting import split_by_discrete_value, split_by_mixture_component
from bayesspec.posterior.pushforward.closed_forms import find_closed_form, has_exclusive_parents, marginalize_draws
from bayesspec.posterior.pushforward.distribution import PushforwardDistribution
from bayesspec.posterior.pushforward.domain_checks import check_expression_defined
from bayesspec.posterior.pushforward.gaussian_reduction import reduce_to_independent_variables
from bayesspec.posterior.pushforward.moments import MeanAndVariance
from bayesspec.posterior.pushforward.monotone_bivariate import build_bivariate_pushforward
from bayesspec.posterior.pushforward.node_mixture import (
    FiniteWithMoments,
    MixtureWithMoments,
    build_component_mixture,
    build_node_mixture,
    mask_undefined_nodes,
)
from bayesspec.posterior.pushforward.node_moments import compute_node_mixture_moments
from bayesspec.posterior.pushforward.rules.nested import NestedIntegrator
from bayesspec.posterior.pushforward.variable_order import (
    IntegrationContext,
    OrderedVariables,
    enumerate_support,
    validate_variable_count,
)

_MAX_MIXTURE_SPLIT_DEPTH = 4  # The number of cases is exponential in this.
_MAX_SKIPPED_PROBABILITY = 1e-13  # Total probability of the future datasets that an `after` query does not refit.


@dataclass
class ExpressionDistribution:
    """The distribution of `expression`, in closed form or by quadrature, mixed over the nodes of a fit.

    Its methods raise `QuadratureUnsupported` if the distribution needs Monte Carlo.
    """

    expression: Term
    """An expression whose leaves are random variables, with batch shape ``(node_count, row_count)``."""
    families: Sequence[Family]
    """The conjugate families that may marginalize the parameters of a draw."""
    context: IntegrationContext
    log_weights: FloatArray | None = None
    """Normalized log weights of the nodes, shape ``(node_count,)``. None if the expression does not vary by node."""
    moment_function: Callable[[], MeanAndVariance] | None = None
    """Overrides the mean and the variance, if the fit can compute them more accurately."""
    is_nonsmooth: bool = False
    """Whether a breakpoint lies between the nodes, so that refinement reduces the error slowly and irregularly."""

    def __post_init__(self) -> None:
        """Record the node weights, if there are any, in the integration context."""
        if self.log_weights is not None:
            self.context.node_weights = np.exp(self.log_weights)

    @ignore_float_errors
    def build_marginal(self) -> d.Distribution:
        """Build the distribution of the expression in each row, mixed over the nodes."""
        conditional = self.build_conditional()
        log_weights = self.log_weights
        if log_weights is None:
            if not self.moment_function:
                return conditional
            wrapper = MixtureWithMoments([conditional], [1.0])
            wrapper.moment_function = self.moment_function
            return wrapper

        def compute_mixture_moments() -> MeanAndVariance:
            return compute_node_mixture_moments(log_weights, conditional.mean(), conditional.variance(), self.context)

        marginal = build_node_mixture(log_weights, conditional)
        marginal.moment_function = self.moment_function or compute_mixture_moments
        marginal.has_boundary_mass = self.context.has_boundary_mass
        marginal.is_nonsmooth = self.is_nonsmooth
        marginal.warm_start = self.context.warm_start
        return marginal

    @ignore_float_errors
    def build_conditional(self) -> d.Distribution:
        """Build the distribution of the expression at each node, with batch shape ``(node_count, row_count)``."""
        return self._build_conditional(self.expression, _MAX_MIXTURE_SPLIT_DEPTH)

    def _build_conditional(self, expression: Term, max_split_depth: int) -> d.Distribution:
        """Build the distribution of `expression` at each node, splitting into cases up to `max_split_depth` times."""
        if expression.op == "variable":
            return expression.value.distribution
        if max_split_depth and (split := split_by_mixture_component(expression)):
            cases, weights = split
            components = [self._build_conditional(case, max_split_depth - 1) for case in cases]
            return build_component_mixture(components, weights)
        if expression.op in BOOLEAN_OPERATIONS:
            return d.Bernoulli(np.exp(self._compute_conditional_log_probability(expression, max_split_depth)))
        expression = self._simplify_expression(expression)
        if not expression.leaves:
            return d.Point(np.atleast_2d(get_constant_value(expression)))
        return find_closed_form(expression) or self._build_numerical_conditional(expression, max_split_depth > 0)

    def _build_numerical_conditional(self, expression: Term, can_split: bool) -> d.Distribution:
        """Build the distribution at each node of a simplified `expression`, by enumeration or quadrature.

        With `can_split`, each value of a discrete variable may become a mixture component.
        """
        ordered_variables = OrderedVariables(expression)
        check_expression_defined(ordered_variables)
        if all(map(ordered_variables.is_discrete, ordered_variables.variables)):
            return self._enumerate_distribution(ordered_variables)
        if can_split and (split := split_by_discrete_value(ordered_variables, expression)):
            cases, weights = split
            mixture = d.Mixture([self._build_conditional(case, 0) for case in cases], weights)
            mixture.name = None
            return mixture
        bivariate = build_bivariate_pushforward(expression, self.context) if self.context.node_weights is None else None
        pushforward = bivariate or PushforwardDistribution(expression, self.context)
        constant = pushforward.find_constant_value()
        return pushforward if constant is None else d.Point(constant)

    def _simplify_expression(self, expression: Term) -> Term:
        """Rewrite `expression` in as few random variables as possible, keeping its distribution in each row."""
        expression = marginalize_draws(reduce_to_independent_variables(expression), self.families)
        # With too many variables for quadrature, a draw and its only, exclusive parent are merged into one variable.
        draws = [part for part in iterate_subexpressions([expression]) if part.op == "draw" and part is not expression]
        for draw in draws:
            token = draw.args[0]
            has_one_parent = len(draw.leaves) == 2 and not find_leaves(draw.args[1:], "token")
            needs_merging = token in expression.leaves and len(expression.leaves) > 2
            if has_one_parent and needs_merging and has_exclusive_parents(draw, expression):
                marginal = build_variable_leaf(PushforwardDistribution(draw, self.context), token.value.ids)
                expression = substitute_subexpressions(expression, {draw: marginal})
        return expression

    def _enumerate_distribution(self, ordered_variables: OrderedVariables) -> d.Distribution:
        """Build the expression's finite distribution from all combinations of the discrete `ordered_variables`."""
        validate_variable_count(len(ordered_variables.variables))
        shape = ordered_variables.shape
        values: dict[Term, FloatArray] = {}
        weights = np.ones(shape)
        for variable in ordered_variables.variables:
            distribution = ordered_variables.build_distribution(variable, values)
            values[variable], probabilities = enumerate_support(distribution, weights.shape)
            weights = weights * probabilities
        if ordered_variables.has_opaque_call:
            weights = self._drop_negligible_combinations(weights, shape)
        nan_if_unneeded = np.where(weights > 0, 0.0, np.nan)
        needed_values = {variable: value + nan_if_unneeded for variable, value in values.items()}
        points = np.broadcast_to(evaluate_expression(ordered_variables.expression, needed_values), weights.shape)
        finite = FiniteWithMoments(points.reshape(-1, *shape), weights.reshape(-1, *shape))
        finite.moment_function = partial(self._compute_enumerated_moments, finite, ordered_variables)
        return finite

    def _drop_negligible_combinations(self, weights: FloatArray, shape: tuple[int, ...]) -> FloatArray:
        """Zero the `weights`, of shape ``(..., *shape)``, that total at most `_MAX_SKIPPED_PROBABILITY` in each row.

        The most probable combination at each node is always kept.
        """
        flat_weights = weights.reshape(-1, *shape)
        joint_weights = weights if self.log_weights is None else weights * np.exp(self.log_weights)[:, None]
        min_joint_weight = _MAX_SKIPPED_PROBABILITY / flat_weights[..., 0].size
        is_needed = (joint_weights > min_joint_weight) | (weights == flat_weights.max(axis=0))
        return np.where(is_needed, weights, 0.0)

    def _compute_enumerated_moments(self, finite: d.Finite, ordered_variables: OrderedVariables) -> MeanAndVariance:
        """Return the mean and variance of `finite`, masked where the untruncated `ordered_variables` give none."""
        bounds = ordered_variables.variable_bounds.values()
        is_bounded = all(np.isfinite(upper - lower).all() for lower, upper in bounds)
        if is_bounded or ordered_variables.has_opaque_call:
            existence = tail_index.BOTH_MOMENTS_FINITE
        else:
            existence = tail_index.classify_expression_moments(ordered_variables, self.context)
        mean = d.Finite.mean(finite)
        variance = (finite.weights * (finite.points - mean) ** 2).sum(axis=0)
        return tail_index.mask_nonexistent_moments(existence, mean, variance)

    @ignore_float_errors
    def compute_log_probability(self, avoid_underflow: bool = False) -> FloatArray:
        """Return the log probability in each row that the expression is nonzero.

        With `avoid_underflow`, an event in one variable stays accurate below the smallest float, at a higher cost.
        """
        event = self.expression
        if event.op not in BOOLEAN_OPERATIONS:
            event = apply_operation("ne", event, 0.0)
        log_probabilities = np.atleast_2d(
            self._compute_conditional_log_probability(event, _MAX_MIXTURE_SPLIT_DEPTH, avoid_underflow)
        )
        if self.log_weights is None:
            return log_probabilities
        log_weights = mask_undefined_nodes(self.log_weights[:, None], np.isnan(log_probabilities))
        log_joint = np.where(log_weights == -np.inf, -np.inf, log_probabilities + log_weights)
        return np.minimum(log_sum_exp(log_joint), 0.0)

    def _compute_conditional_log_probability(
        self, event: Term, max_split_depth: int, avoid_underflow: bool = False
    ) -> FloatArray:
        """Return the log probability of `event` at each node, splitting mixtures up to `max_split_depth` times.

        `avoid_underflow` is as in `compute_log_probability`.
        """
        if max_split_depth and (split := split_by_mixture_component(event)):
            cases, weights = split
            log_joint = []
            for case, weight in zip(cases, weights, strict=True):
                log_probability = self._compute_conditional_log_probability(case, max_split_depth - 1, avoid_underflow)
                log_joint.append(np.where(weight == 0, -np.inf, np.log(weight) + log_probability))
            return log_sum_exp(np.array(np.broadcast_arrays(*log_joint)))
        event = self._simplify_expression(event)
        if not event.leaves:
            return np.log(np.atleast_2d(get_constant_value(event)))
        ordered_variables = OrderedVariables(event)
        check_expression_defined(ordered_variables)
        if all(map(ordered_variables.is_discrete, ordered_variables.variables)) and ordered_variables.has_opaque_call:
            return np.log(self._enumerate_distribution(ordered_variables).mean())
        integrator = NestedIntegrator(ordered_variables, self.context)
        return integrator.compute_log_probability(ordered_variables.expression, avoid_underflow=avoid_underflow)

    @ignore_float_errors
    def mean(self) -> FloatArray:
        """Return the mean in each row. For a polynomial it is computed without building the distribution."""
        if self.log_weights is None and not self.moment_function and not split_by_mixture_component(self.expression):
            expression = self._simplify_expression(self.expression)
            if not find_closed_form(expression):
                mean = moments.compute_polynomial_mean(expression, self.context)
                if mean is not None:
                    return np.atleast_2d(mean)
        return self.build_marginal().mean()
