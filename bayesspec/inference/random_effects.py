"""Random effects that are integrated out level by level, so that the sampler need not draw them.

Given the other variables, each level is an independent integral, which a few points around its mode estimate. A fixed
lattice gives the smooth density that the sampler explores. A randomly shifted lattice gives an unbiased estimate and a
draw of the level. The ratio of the two estimates corrects the sampler's weights, so the rule's error reduces efficiency
but causes no bias.

`state` always holds the values of the other variables at some nodes.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce

import numpy as np

from bayesspec.expressions import Term, evaluate_expression, find_leaves, iterate_subexpressions
from bayesspec.inference.conditioned_model import ConditionedModel, has_proper_prior
from bayesspec.inference.engine import WeightedPoints
from bayesspec.inference.group_integrals import (
    ConditionalLogDensity,
    ConditionalModes,
    ModePredictor,
    build_mode_predictor,
    evaluate_lattice_rule,
    find_conditional_modes,
    find_tail_points,
    guess_modes_from_prior,
)
from bayesspec.inference.marginalization.base import MarginalizedFactor, compute_in_chunks
from bayesspec.inference.marginalization.likelihood import RowwiseSolver
from bayesspec.inference.tail_probes import PROBE_LOG_TAIL_CUTOFF, PROBE_START_TAIL_PROBABILITY
from bayesspec.inference.unconstrained.variable import UnconstrainedVariable, standard_normal_log_density
from bayesspec.model.dataset.row_evaluator import RowEvaluator, VariableValues, count_nodes
from bayesspec.model.graph import LatentVariable, find_variable_names, find_variable_refs
from bayesspec.numerics.array_types import FloatArray, IndexArray
from bayesspec.numerics.log_weights import resample_systematic
from bayesspec.numerics.segments import SegmentReducer
from bayesspec.numerics.special import ignore_float_errors, log_sum_exp

# All values are empirical.
_POINT_COUNTS_BY_DIMENSION = {1: (5, 20, 60), 2: (8, 34, 144), 3: (21, 101, 307)}
"""Lattice points at each refinement index, by the number of variables per level."""
_POINT_COUNT_MULTIPLIERS = (1, 1.63, 2.63, 4.25, 8)  # Successive sizes of the shifted lattice, relative to the fixed.
_MODE_TOLERANCE = 0.3  # In sds.
_WARM_START_MODE_TOLERANCE = 1.2
_PILOT_NODE_COUNT = 200  # Nodes on which the size of the shifted lattice is chosen.
_MAX_LOG_CORRECTION_VARIANCE = 0.03  # About the fraction of the effective sample size that the correction may cost.
_MAX_SAMPLED_EFFECT_SIZE = 50  # An effect with more coordinates is always integrated out.
# A smaller effect is integrated out if its rows are fewer than a factor times its squared coordinate count.
_POOLED_ROW_FACTOR = 10
_UNPOOLED_ROW_FACTOR = 1.5
_MIN_SQUARED_EFFECT_SIZE = 50
_EVALUATIONS_PER_LATTICE_POINT = 3  # Includes the mode search.
_VALUE_CHUNK_SIZE = 400_000  # Stored values per chunk of nodes, which bounds memory.
_PROBES_PER_PATH = 4


def find_integrable_effects(model: ConditionedModel) -> list[list[LatentVariable]]:
    """Return the sets of remaining variables of `model` in which each level affects only its own rows.

    Variables that share their rows level by level, such as an intercept and a slope, form one effect. Where two
    variables conflict, the one with more levels is preferred.
    """
    remaining_variables = model.plan.remaining_variables
    parent_names = find_variable_names(
        expression for variable in remaining_variables for expression in variable.prior.get_expressions()
    )
    effects: list[list[LatentVariable]] = []
    for variable in sorted(remaining_variables, key=model.count_coordinates, reverse=True):
        is_continuous_scalar = not variable.shape and not variable.prior.is_discrete
        if not is_continuous_scalar or variable.name in parent_names or model.count_coordinates(variable) < 2:
            continue
        overlapping = [effect for effect in effects if _have_common_factor(model, effect, [variable])]
        merged = [*(member for effect in overlapping for member in effect), variable]
        # Under an improper prior an integral may be infinite, which only the sampler's propriety checks would detect.
        if (
            len(merged) in _POINT_COUNTS_BY_DIMENSION
            and _is_separable_by_level(model, merged)
            and has_proper_prior(variable)
        ):
            effects = [*(effect for effect in effects if effect not in overlapping), merged]
    return effects


def should_integrate_effect(model: ConditionedModel, effect: Sequence[LatentVariable]) -> bool:
    """Return whether integrating out the variables of `effect` in `model` is likely to be faster than sampling them.

    Integration takes about 15 passes over the rows per draw, and a few levels with many rows are easy to sample.
    """
    coordinate_count = sum(map(model.count_coordinates, effect))
    row_count = sum(model.solvers[factor].values_per_node for factor in _find_dependent_factors(model, effect))
    is_pooled = any(find_variable_refs(variable.prior.get_expressions()) for variable in effect)
    row_factor = _POOLED_ROW_FACTOR if is_pooled else _UNPOOLED_ROW_FACTOR
    max_row_count = row_factor * max(coordinate_count**2, _MIN_SQUARED_EFFECT_SIZE)
    return coordinate_count > _MAX_SAMPLED_EFFECT_SIZE or row_count < max_row_count


def _find_dependent_factors(model: ConditionedModel, variables: Sequence[LatentVariable]) -> list[MarginalizedFactor]:
    """Return the factors of `model` that are conditioned on any of `variables`."""
    return [
        factor
        for factor in model.solvers
        if any(variable.name in factor.conditioning_variables for variable in variables)
    ]


def _have_common_factor(
    model: ConditionedModel, first: Sequence[LatentVariable], second: Sequence[LatentVariable]
) -> bool:
    """Return whether a factor of `model` depends on both a variable in `first` and a variable in `second`."""
    return not set(_find_dependent_factors(model, first)).isdisjoint(_find_dependent_factors(model, second))


def _is_separable_by_level(model: ConditionedModel, variables: Sequence[LatentVariable]) -> bool:
    """Return whether `variables` have the same levels, and each row of `model` that uses them uses one level only."""
    factors = _find_dependent_factors(model, variables)
    names = {variable.name for variable in variables}
    refs_by_likelihood = [
        find_variable_refs(likelihood_factor.get_expressions())
        for factor in factors
        for likelihood_factor in factor.likelihood_factors
    ]
    return (
        len({variable.index for variable in variables}) == 1
        and all(isinstance(model.solvers[factor], RowwiseSolver) for factor in factors)
        and all(len({ref.keys for ref in refs if ref.name in names}) == 1 for refs in refs_by_likelihood)
    )


class _LevelLikelihood:
    """The log density of one likelihood factor, summed by level, as a function of a random effect's values."""

    def __init__(self, solver: RowwiseSolver, variables: Sequence[UnconstrainedVariable]) -> None:
        """Sort the rows of `solver` by their level of the effect's `variables`."""
        names = {variable.name for variable in variables}
        variable_leaves = find_leaves(solver.likelihood_factor.get_expressions(), "unknown")
        self._effect_leaves = [leaf for leaf in variable_leaves if leaf.value.name in names]
        unsorted = solver.evaluator
        ref = self._effect_leaves[0].value
        level_indices = unsorted.get_level_indices(ref.name, ref.keys)
        row_order = np.argsort(level_indices, kind="stable")
        level_count = variables[0].coordinate_count
        self.solver = solver
        self.evaluator = RowEvaluator(unsorted.dataset, unsorted.graph, unsorted.keyed_table.take_rows(row_order))
        self._row_counts = np.bincount(level_indices, minlength=level_count)
        self._level_reducer = SegmentReducer(level_indices[row_order], level_count)
        self._get_fixed_subexpressions = cache(self._find_fixed_subexpressions)

    def _find_fixed_subexpressions(self, expression: Term) -> list[Term]:
        """Return the maximal non-constant subexpressions of `expression` that do not depend on the effect."""

        def is_fixed(subexpression: Term) -> bool:
            return subexpression.leaves.isdisjoint(self._effect_leaves)

        operands = (operand for parent in iterate_subexpressions([expression], is_fixed) for operand in parent.args)
        return [candidate for candidate in (expression, *operands) if candidate.leaves and is_fixed(candidate)]

    def build_log_density(self, state: VariableValues) -> Callable[[VariableValues], FloatArray]:
        """Build the function from the effect's values to each level's log likelihood, given `state`.

        Values and result have shape ``(point_count, node_count, level_count)``.
        """
        evaluate_fixed = cache(lambda subexpression: self.evaluator.evaluate(subexpression, state))

        def compute_chunk(effect_values: VariableValues) -> list[FloatArray]:
            row_values = {
                leaf: effect_values[leaf.value.name].repeat(self._row_counts, axis=-1) for leaf in self._effect_leaves
            }

            def evaluate_on_rows(expression: Term) -> FloatArray:
                fixed_values = {fixed: evaluate_fixed(fixed) for fixed in self._get_fixed_subexpressions(expression)}
                return np.atleast_2d(evaluate_expression(expression, row_values | fixed_values))

            return [self.solver.sum_log_densities(evaluate_on_rows, self._level_reducer)]

        def compute_log_density(effect_values: VariableValues) -> FloatArray:
            return compute_in_chunks(compute_chunk, effect_values, count_nodes(state) * len(self.evaluator))[0]

        return compute_log_density


def _build_prior_transform(
    variable: UnconstrainedVariable, state: VariableValues
) -> Callable[[FloatArray], tuple[FloatArray, FloatArray]]:
    """Build the function from coordinates of `variable` to its values and the coordinates' log prior given `state`."""
    prior = variable.get_prior(state)
    location, scale, is_degenerate = variable.estimate_location_scale(state)

    def transform_coordinates(coordinates: FloatArray) -> tuple[FloatArray, FloatArray]:
        (values,), log_jacobian = variable.evaluate_transform([coordinates], state)
        log_prior = variable.compute_log_prior(values, prior) + log_jacobian
        if is_degenerate.any():
            normal_log_prior = standard_normal_log_density((coordinates - location) / scale) - np.log(scale)
            log_prior = np.where(is_degenerate, normal_log_prior, log_prior)
        return values, log_prior

    return transform_coordinates


def _select_nodes(state: VariableValues, node_indices: IndexArray) -> VariableValues:
    """Return `state` at `node_indices` only."""
    return {name: values[node_indices] for name, values in state.items()}


class IntegratedRandomEffect:
    """One to three variables with the same levels, integrated out per level by a lattice rule."""

    def __init__(self, model: ConditionedModel, variables: Sequence[LatentVariable], refinement_index: int) -> None:
        """Prepare to integrate `variables` out of `model`. `refinement_index` (0 to 2) selects the lattice's size."""
        self.unconstrained_variables = [UnconstrainedVariable(model, variable) for variable in variables]
        self.variable_names = [variable.name for variable in variables]
        self.point_count = _POINT_COUNTS_BY_DIMENSION[len(variables)][refinement_index]
        self._level_count = self.unconstrained_variables[0].coordinate_count
        solvers = [model.solvers[factor] for factor in _find_dependent_factors(model, variables)]
        self._level_likelihoods = [
            _LevelLikelihood(solver, self.unconstrained_variables)
            for solver in solvers
            if isinstance(solver, RowwiseSolver)
        ]
        self._guess_modes: ModePredictor = guess_modes_from_prior
        self._mode_tolerance = _MODE_TOLERANCE
        row_count = sum(len(likelihood.evaluator) for likelihood in self._level_likelihoods)
        coordinate_count = self._level_count * len(variables)
        self.values_per_node = self.point_count * coordinate_count + row_count
        self.evaluation_cost = _EVALUATIONS_PER_LATTICE_POINT * self.point_count * (coordinate_count + row_count)

    def _build_conditional_log_density(self, state: VariableValues) -> ConditionalLogDensity:
        """Build each level's unnormalized log posterior given `state`, as a function of its coordinates."""
        transforms = [_build_prior_transform(variable, state) for variable in self.unconstrained_variables]
        likelihoods = [likelihood.build_log_density(state) for likelihood in self._level_likelihoods]

        def compute_log_density(coordinates: FloatArray) -> FloatArray:
            transformed = (transform(column) for transform, column in zip(transforms, coordinates, strict=True))
            values, log_priors = zip(*transformed, strict=True)
            values_by_name = dict(zip(self.variable_names, values, strict=True))
            total = reduce(np.add, [*log_priors, *(likelihood(values_by_name) for likelihood in likelihoods)])
            return np.where(total < np.inf, total, -np.inf)

        return compute_log_density

    def _estimate_prior_location_scale(self, state: VariableValues) -> FloatArray:
        """Return the priors' locations and scales given `state`, shape ``(2, k, node_count, level_count)``."""
        shape = (count_nodes(state), self._level_count)
        estimates = [
            [np.broadcast_to(estimate, shape) for estimate in variable.estimate_location_scale(state)[:2]]
            for variable in self.unconstrained_variables
        ]
        return np.stack(estimates, axis=1)

    def _find_conditional_modes(self, state: VariableValues) -> tuple[ConditionalLogDensity, ConditionalModes]:
        """Return each level's log posterior given `state`, and its mode."""

        def build_log_density_for_nodes(node_indices: IndexArray) -> ConditionalLogDensity:
            return self._build_conditional_log_density(_select_nodes(state, node_indices))

        log_density = self._build_conditional_log_density(state)
        initial_modes = self._guess_modes(*self._estimate_prior_location_scale(state))
        modes = find_conditional_modes(log_density, build_log_density_for_nodes, initial_modes, self._mode_tolerance)
        return log_density, modes

    @ignore_float_errors
    def set_warm_start(self, state: VariableValues) -> None:
        """Start later mode searches from the modes at the single node in `state`. This changes the rule's error."""
        _, modes = self._find_conditional_modes(state)
        self._guess_modes = build_mode_predictor(modes, *self._estimate_prior_location_scale(state))
        self._mode_tolerance = _WARM_START_MODE_TOLERANCE

    def _integrate_levels(self, log_density: ConditionalLogDensity, modes: ConditionalModes) -> FloatArray:
        """Return the log integrals ``(node_count, level_count)`` of `log_density`, by the fixed rule around `modes`."""
        return log_sum_exp(evaluate_lattice_rule(log_density, modes, self.point_count)[1])

    def compute_log_integral(self, state: VariableValues) -> FloatArray:
        """Return the log likelihood of the effect's rows at each node of `state`, with all levels integrated out."""
        return self._integrate_levels(*self._find_conditional_modes(state)).sum(axis=1)

    def _constrain_values(self, coordinates: FloatArray, state: VariableValues) -> list[FloatArray]:
        """Return each variable's values at `coordinates` ``(k, ..., level_count)``, given `state`."""
        return [
            variable.evaluate_transform([column], state)[0][0]
            for variable, column in zip(self.unconstrained_variables, coordinates, strict=True)
        ]

    def _draw_chunk(
        self, state: VariableValues, node_count: int, point_count: int, rng: np.random.Generator
    ) -> list[FloatArray]:
        """Draw all levels at the `node_count` nodes of `state`, from lattices of `point_count` points shifted by `rng`.

        Returns each node's log weight correction, followed by each variable's values ``(node_count, level_count)``.
        """
        log_density, modes = self._find_conditional_modes(state)
        shift = rng.random((len(self.unconstrained_variables), 1, node_count, self._level_count))
        coordinates, log_masses = evaluate_lattice_rule(log_density, modes, point_count, shift)
        log_integrals = log_sum_exp(log_masses)
        cumulative_probabilities = np.exp(log_masses - log_integrals).cumsum(axis=0)
        point_indices = (cumulative_probabilities[:-1] < rng.random(log_integrals.shape)).sum(axis=0)
        drawn_coordinates = np.take_along_axis(coordinates, point_indices[None, None], axis=1)[:, 0]
        values = self._constrain_values(drawn_coordinates, state)
        log_corrections = log_integrals.sum(axis=1) - self._integrate_levels(log_density, modes).sum(axis=1)
        return [log_corrections, *values]

    def _draw_at_nodes(
        self, state: VariableValues, node_indices: IndexArray, point_count: int, rng: np.random.Generator
    ) -> tuple[VariableValues, FloatArray]:
        """Return a draw of all levels at `node_indices` of `state`, and each node's log weight correction.

        The lattices have `point_count` points and are shifted by `rng`. Nodes are processed in chunks.
        """
        value_count = len(node_indices) * self.values_per_node * point_count // self.point_count
        chunk_count = min(len(node_indices), 1 + value_count // _VALUE_CHUNK_SIZE)
        chunk_results = [
            self._draw_chunk(_select_nodes(state, chunk), len(chunk), point_count, rng)
            for chunk in np.array_split(node_indices, chunk_count)
        ]
        log_corrections, *values = map(np.concatenate, zip(*chunk_results, strict=True))
        log_corrections = np.where(np.isnan(log_corrections), -np.inf, log_corrections)
        return dict(zip(self.variable_names, values, strict=True)), log_corrections

    @ignore_float_errors
    def draw_levels(
        self, nodes: WeightedPoints, rng: np.random.Generator, adapt_point_count: bool = True
    ) -> WeightedPoints:
        """Return `nodes` with a draw of every level from `rng`, and weights corrected for the fixed rule's error.

        The new weights sum to the correction factor of the evidence. With `adapt_point_count`, the lattice grows until
        the corrections of a pilot sample have a small variance.
        """
        pilot_indices = resample_systematic(rng, nodes.log_weights, _PILOT_NODE_COUNT)
        point_count = self.point_count
        if adapt_point_count:
            for multiplier in _POINT_COUNT_MULTIPLIERS:
                point_count = round(self.point_count * multiplier)
                _, log_corrections = self._draw_at_nodes(nodes.state, pilot_indices, point_count, rng)
                if log_corrections.var() < _MAX_LOG_CORRECTION_VARIANCE:
                    break
        values, log_corrections = self._draw_at_nodes(nodes.state, np.arange(len(nodes.log_weights)), point_count, rng)
        return WeightedPoints(nodes.model, {**nodes.state, **values}, nodes.log_weights + log_corrections)

    @ignore_float_errors
    def build_tail_probes(self, state: VariableValues) -> tuple[IndexArray, FloatArray, dict[str, FloatArray]]:
        """Build paths on which all levels move into their conditional tails together, at the single node in `state`.

        Returns each probe's path index, its log tail probability, and the variables' values at it.
        """
        log_density, modes = self._find_conditional_modes(state)
        log_tails = np.linspace(np.log(PROBE_START_TAIL_PROBABILITY), -PROBE_LOG_TAIL_CUTOFF, _PROBES_PER_PATH)
        coordinates = find_tail_points(log_density, modes, self._integrate_levels(log_density, modes), log_tails)
        path_indices = np.arange(coordinates.shape[1]) // len(log_tails)
        values = self._constrain_values(coordinates[:, :, 0], state)
        values_by_name = dict(zip(self.variable_names, values, strict=True))
        return path_indices, np.resize(log_tails, len(path_indices)), values_by_name
