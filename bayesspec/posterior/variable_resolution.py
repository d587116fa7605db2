"""Build the distribution of a query's expression, at one refinement of a fit's grid or from seeded draws."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from bayesspec.errors import NoAnswer
from bayesspec.expressions import (
    BOOLEAN_OPERATIONS,
    Term,
    apply_operation,
    find_leaves,
    iterate_subexpressions,
    substitute_subexpressions,
)
from bayesspec.expressions.calculus import ValueRange, compute_value_range
from bayesspec.inference.builtin_engines import QUADRATURE_ENGINE
from bayesspec.inference.engine import Fit, WeightedPoints
from bayesspec.inference.marginalization.enumeration import DiscreteEnumeration
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.model.graph import VariableRef, find_dimensions
from bayesspec.numerics.array_types import FloatArray, IndexArray
from bayesspec.numerics.monte_carlo import DrawWeights, RandomStream
from bayesspec.numerics.quadrature import QuadratureUnsupported
from bayesspec.posterior.analysis import Analysis, has_non_enumerable_point_mass
from bayesspec.posterior.discrete_outcomes import (
    enumerate_outcomes,
    find_discrete_subexpressions,
    is_conditionally_smooth,
    is_remaining_variable,
)
from bayesspec.posterior.moment_existence import classify_moments_from_tail_probes
from bayesspec.posterior.pushforward import tail_index
from bayesspec.posterior.pushforward.dispatch import ExpressionDistribution
from bayesspec.posterior.pushforward.monte_carlo import (
    MonteCarloDistribution,
    classify_simulated_moments,
    simulate_expression,
)
from bayesspec.posterior.pushforward.variable_order import IntegrationContext
from bayesspec.posterior.query_nodes import RANDOM_LEAF_OPERATIONS, iterate_nested_leaves
from bayesspec.posterior.substitution import PosteriorSubstitution, RefinementLimitReached

if TYPE_CHECKING:
    from bayesspec.inference.unconstrained.constraints import ElementExpressions

_MAX_JOINT_GRID_FIT_ERROR = 2e-7  # In posterior sds; a joint grid must be more accurate than the estimates' tolerance.


def get_required_fits(analysis: Analysis, expression: Term) -> list[Fit]:
    """Return the fits of the models whose posterior `expression` uses, unless the data of `analysis` rule them out."""
    refs = (leaf.value for leaf in iterate_nested_leaves([expression], "unknown"))
    model_names = dict.fromkeys(ref.model_name for ref in refs if ref.form == "posterior")
    return [analysis.get_fit(name) for name in model_names if not analysis.find_impossible_groups(name).all()]


def _is_enumerated_variable(analysis: Analysis, leaf: Term) -> bool:
    """Return whether the variable `leaf` is a posterior that `analysis` marginalizes by discrete enumeration."""
    ref = leaf.value
    if ref.form != "posterior":
        return False
    factor = analysis.get_selected_plan(ref.model_name).find_marginalizing_factor(ref.name)
    return isinstance(factor, DiscreteEnumeration)


def _compute_prior_bounds(analysis: Analysis, expression: Term) -> dict[Term, ValueRange]:
    """Return the bounds of the prior's support in `analysis` for each variable leaf of `expression`."""
    bounds = {}
    for leaf in find_leaves([expression], "unknown"):
        lower, upper = analysis.get_variable(leaf.value).prior.get_support()
        bounds[leaf] = (compute_value_range(lower, {})[0], compute_value_range(upper, {})[1])
    return bounds


def find_continuous_remaining_leaves(analysis: Analysis, expression: Term) -> dict[Term, ValueRange]:
    """Return the leaves of `expression` that are continuous and unmarginalized in `analysis`, with their prior bounds.

    These are the *grid leaves*. Variables inside a predictive or a model average are not included.
    """
    return {
        leaf: bounds
        for leaf, bounds in _compute_prior_bounds(analysis, expression).items()
        if not analysis.get_variable(leaf.value).prior.is_discrete and is_remaining_variable(analysis, leaf)
    }


def find_splittable_subexpressions(analysis: Analysis, expression: Term) -> list[Term] | None:
    """Return the discrete subexpressions given which `expression` is a function of the grid of one fit in `analysis`.

    The list is empty if it already is such a function. None means that the grid cannot give its distribution.
    """
    grid_leaves = find_continuous_remaining_leaves(analysis, expression)
    model_names = {leaf.value.model_name for leaf in iterate_nested_leaves([expression], "unknown")}
    if not grid_leaves or len(model_names) != 1:
        return None
    subexpressions = find_discrete_subexpressions(analysis, expression, grid_leaves)
    if not subexpressions:
        return subexpressions
    outer_nodes = iterate_subexpressions([expression], subexpressions.__contains__)
    has_outer_grid_leaf = any(node in grid_leaves for node in outer_nodes)
    return subexpressions if has_outer_grid_leaf and analysis.get_fit(*model_names).method == "quadrature" else None


def _fit_joint_grid(analysis: Analysis, marginalized_ref: VariableRef, grid_ref: VariableRef) -> Fit | None:
    """Refit a model of `analysis` with both `marginalized_ref` and `grid_ref` on its quadrature grid.

    Return None if quadrature does not apply, fails or is too inaccurate.
    """
    exclusions = {marginalized_ref.name: "a query joins it with a free unknown"}
    model = analysis.build_conditioned_model(analysis.graphs[grid_ref.model_name], exclusions)
    remaining_names = {variable.name for variable in model.plan.remaining_variables}
    if not {marginalized_ref.name, grid_ref.name} <= remaining_names or QUADRATURE_ENGINE.objection(model):
        return None
    try:
        fit = QUADRATURE_ENGINE.fit(model, analysis.context.settings)
    except NoAnswer:
        return None
    return fit if fit.relative_error < _MAX_JOINT_GRID_FIT_ERROR else None


def _get_joint_grid_fit(analysis: Analysis, expression: Term, grid_leaves: Mapping[Term, ValueRange]) -> Fit | None:
    """Return a fit, cached in `analysis`, that has both variables of `expression` on its grid, or None.

    This applies to a non-smooth function of one marginalized scalar variable and the only one of `grid_leaves`.
    """
    leaves = find_leaves([expression], *RANDOM_LEAF_OPERATIONS)
    if len(leaves) != 2 or len(grid_leaves) != 1 or find_dimensions(leaves):
        return None
    (grid_leaf,) = grid_leaves
    (other_leaf,) = set(leaves) - {grid_leaf}
    model_name = grid_leaf.value.model_name
    other_ref = other_leaf.value
    if other_leaf.op != "unknown" or other_ref.form != "posterior" or other_ref.model_name != model_name:
        return None
    is_smooth = is_conditionally_smooth(analysis, expression, grid_leaves)
    if is_smooth or analysis.get_fit(model_name).method != "quadrature":
        return None
    if has_non_enumerable_point_mass(analysis.get_variable(other_ref).prior):
        return None  # A grid needs a density.
    cache_key = (model_name, other_ref.name)
    if cache_key not in analysis.joint_grid_fits:
        analysis.joint_grid_fits[cache_key] = _fit_joint_grid(analysis, other_ref, grid_leaf.value)
    return analysis.joint_grid_fits[cache_key]


def _select_tail_extent(fit: Fit, context: IntegrationContext) -> Fit:
    """Return `fit`, with extended tails if `context` requests them."""
    return fit.with_extended_tails if context.has_extended_tails else fit


class QuadratureSubstitution(PosteriorSubstitution):
    """A substitution that uses each fit's quadrature nodes at `refinement_index`.

    `cover_tails` requests nodes that also resolve the tails. `split_discrete` allows the discrete subexpressions of a
    single row's expression to be enumerated, so that the rest is integrated on the grid.
    """

    def __init__(
        self,
        analysis: Analysis,
        context: IntegrationContext,
        refinement_index: int,
        cover_tails: bool = False,
        split_discrete: bool = False,
    ) -> None:
        """Substitute at the nodes of `refinement_index`; using a fit with no such nodes ends the refinement."""

        def get_fit_nodes(fit: Fit) -> tuple[WeightedPoints, None]:
            nodes = _select_tail_extent(fit, context).get_weighted_points(refinement_index, cover_tails)
            if not nodes:
                raise RefinementLimitReached
            return nodes, None

        super().__init__(analysis, context, get_fit_nodes)
        self.refinement_index = refinement_index
        self.is_nonsmooth = False
        """Whether the integrand of a standalone distribution is non-smooth between nodes."""
        self._split_discrete = split_discrete

    def build_standalone_distribution(self, expression: Term, rows: KeyedTable) -> ExpressionDistribution:
        """Return the distribution of `expression` in each of `rows`, with random variables of its own.

        It is integrated on a fit's grid where possible, and is otherwise a mixture over the fit's nodes.
        """
        analysis = self.analysis
        grid_leaves = find_continuous_remaining_leaves(analysis, expression)
        subexpressions = find_splittable_subexpressions(analysis, expression)
        self.context.has_boundary_mass |= any(fit.unresolved_bounds for fit in get_required_fits(analysis, expression))
        inner = QuadratureSubstitution(analysis, self.context, self.refinement_index, cover_tails=bool(grid_leaves))
        grid_fit = None
        if subexpressions is None:
            grid_fit = _get_joint_grid_fit(analysis, expression, grid_leaves)
        elif not subexpressions or (self._split_discrete and len(rows) == 1):
            grid_fit = analysis.get_fit(next(iter(grid_leaves)).value.model_name)
        if grid_fit:
            distribution = inner._build_grid_distribution(grid_fit, expression, subexpressions or [], rows)
        else:
            distribution = inner.build_distribution(expression, rows)
            is_smooth = is_conditionally_smooth(analysis, expression, grid_leaves)
            distribution = replace(distribution, is_nonsmooth=not is_smooth)
        if any(_is_enumerated_variable(analysis, leaf) for leaf in iterate_nested_leaves([expression], "unknown")):
            self.context.record_method("quadrature")
        self.is_refinable |= inner.is_refinable
        self.is_nonsmooth |= distribution.is_nonsmooth
        if _has_remaining_variable_pole(expression, grid_leaves):
            return replace(distribution, moment_function=lambda: _build_undefined_moments(self.context, len(rows)))
        return distribution

    def _build_grid_distribution(
        self, fit: Fit, expression: Term, subexpressions: Sequence[Term], rows: KeyedTable
    ) -> ExpressionDistribution:
        """Return the distribution of `expression` in `rows` on the grid of `fit`, summing over `subexpressions`."""
        from bayesspec.posterior.pushforward.grid_marginals import build_grid_marginal

        def build_expression(variables: Mapping[str, list[ElementExpressions]], outcomes: Iterable[Term]) -> Term:
            self.grid_expressions = variables
            replacements = dict(zip(subexpressions, outcomes, strict=False))
            return self.substitute_posterior(substitute_subexpressions(expression, replacements), rows)

        def enumerate_at_nodes(nodes: WeightedPoints) -> tuple[FloatArray, FloatArray]:
            substitution = PosteriorSubstitution(self.analysis, self.context, lambda _: (nodes, None))
            return enumerate_outcomes(subexpressions, partial(substitution.build_distribution, rows=rows))

        cases = _select_tail_extent(fit, self.context).get_grid_cases(self.refinement_index, build_expression)
        distribution = None
        if cases:
            enumerator = enumerate_at_nodes if subexpressions else None
            distribution = build_grid_marginal(cases, build_expression, enumerator, self.context, self.refinement_index)
        if not distribution:
            if self.refinement_index > 1:
                raise RefinementLimitReached
            raise QuadratureUnsupported("the two grid refinements that an error estimate needs are too costly")
        self.context.record_method("quadrature")
        self.is_refinable = True
        return distribution


def _has_remaining_variable_pole(expression: Term, grid_leaves: Mapping[Term, ValueRange]) -> bool:
    """Return whether `expression` has a pole within the bounds of `grid_leaves`, with its other leaves fixed at 1."""
    if not grid_leaves:
        return False
    bounds = {**dict.fromkeys(expression.leaves, (1.0, 1.0)), **grid_leaves}
    return bool(np.any(tail_index.has_pole(expression, bounds)))


def _build_undefined_moments(context: IntegrationContext, row_count: int) -> tuple[FloatArray, FloatArray]:
    """Flag a heavy tail in `context`, and return NaN as the mean and variance of `row_count` rows."""
    context.has_heavy_tail = True
    return np.full(row_count, np.nan), np.full(row_count, np.nan)


def _list_draw_weights(fits: Iterable[Fit]) -> list[DrawWeights]:
    """Return the draw weights of those of `fits` that have more than one node."""
    all_draws = (fit.get_draws()[1] for fit in fits)
    return [draws for draws in all_draws if draws]


def get_draw_weights(analysis: Analysis, expression: Term) -> DrawWeights:
    """Return the weights for simulating `expression` in `analysis`: those of its first fit with draws, else equal."""
    if fit_draws := _list_draw_weights(get_required_fits(analysis, expression)):
        return fit_draws[0]
    # Quasi-Monte Carlo point sets need a power of two.
    return DrawWeights.build_uniform(1 << (2 * analysis.context.settings.draws).bit_length())


def build_monte_carlo_substitution(
    analysis: Analysis, context: IntegrationContext, draws: DrawWeights, rng: np.random.Generator
) -> PosteriorSubstitution:
    """Return a substitution that has one node of each fit in `analysis` for each of `draws`.

    A fit with other weights is resampled with `rng`. The method "sampling" is recorded in `context`.
    """

    def get_fit_nodes(fit: Fit) -> tuple[WeightedPoints, IndexArray | None]:
        nodes, fit_draws = fit.get_draws()
        if fit_draws is None or fit_draws is draws:
            return nodes, None
        return nodes, fit_draws.resample_indices(len(draws.weights), rng)

    context.record_method("sampling")
    return PosteriorSubstitution(analysis, context, get_fit_nodes, is_monte_carlo=True)


def build_monte_carlo_distribution(
    analysis: Analysis, expression: Term, rows: KeyedTable, context: IntegrationContext, draws: DrawWeights
) -> MonteCarloDistribution:
    """Simulate `expression` in `analysis` for each of `rows`, with the weights `draws`, and return its distribution.

    The existence of its moments is tested on first use. `context` receives the method and any heavy tail.
    """
    rng = RandomStream.EXPRESSION_VALUES.create_generator(analysis.context.settings.seed)
    substituted = build_monte_carlo_substitution(analysis, context, draws, rng).substitute_posterior(expression, rows)
    values, ordered_variables = simulate_expression(substituted, draws, rng)
    values = np.broadcast_to(values, (len(values), len(rows)))
    grid_leaves = find_continuous_remaining_leaves(analysis, expression)

    @cache
    def get_moment_existence() -> tail_index.MomentExistence:
        if _has_remaining_variable_pole(expression, grid_leaves) or np.any(
            tail_index.has_pole(ordered_variables.expression, ordered_variables.variable_bounds)
        ):
            return _build_undefined_moments(context, len(rows))
        lower, upper = compute_value_range(expression, _compute_prior_bounds(analysis, expression))
        if np.all(np.isfinite(upper - lower)) or ordered_variables.expression.op in BOOLEAN_OPERATIONS:
            return 0.0, 0.0
        sample_existence = classify_simulated_moments(ordered_variables, values, draws, context)
        fits = [] if ordered_variables.has_opaque_call else get_required_fits(analysis, expression)
        probe_existence = classify_moments_from_tail_probes(analysis, expression, rows, fits, values, context)
        return tail_index.combine_moment_existence(probe_existence, sample_existence)

    return MonteCarloDistribution(values, draws.weights, get_moment_existence, context)


def draw_joint_samples(
    analysis: Analysis, expressions: Sequence[Term], rows: KeyedTable, draw_count: int, rng: np.random.Generator
) -> FloatArray:
    """Return independent, equally weighted draws by `rng` from the joint distribution of `expressions` in all `rows`.

    The distribution is the posterior of `analysis`. The shape is ``(len(expressions), draw_count, row_count)``.
    """

    def concatenate_rows(*arrays: FloatArray) -> FloatArray:
        return np.concatenate([np.broadcast_to(array, (draw_count, len(rows))) for array in arrays], axis=1)

    draws = replace(DrawWeights.build_uniform(draw_count), is_quasi_monte_carlo=False)
    substitution = build_monte_carlo_substitution(analysis, IntegrationContext(), draws, rng)
    substituted = [substitution.substitute_posterior(expression, rows) for expression in expressions]
    values, _ = simulate_expression(apply_operation("call", concatenate_rows, *substituted), draws, rng, is_joint=True)
    return values.reshape(draw_count, len(expressions), len(rows)).swapaxes(0, 1)


def compute_effective_draws(analysis: Analysis, expressions: Sequence[Term], draw_count: int) -> float:
    """Return the effective sample size of `draw_count` draws of `expressions` resampled from the fits of `analysis`."""
    fits = dict.fromkeys(fit for expression in expressions for fit in get_required_fits(analysis, expression))
    return 1 / (1 / draw_count + sum(1 / draws.effective_sample_size for draws in _list_draw_weights(fits)))
