"""The marginal posterior of the remaining variables, as a density in unconstrained coordinates.

Discrete variables are summed over. A *combination* is one joint value of them. `points` always holds unconstrained
coordinates, with shape ``(point_count, dimension)``.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from bayesspec.inference.conditioned_model import ConditionedModel, has_proper_prior
from bayesspec.inference.engine import IMPOSSIBLE_DATA_ERROR, Settings, WeightedPoints
from bayesspec.inference.marginalization.likelihood import RowwiseSolver
from bayesspec.inference.random_effects import IntegratedRandomEffect
from bayesspec.inference.target_density import TargetDensity
from bayesspec.inference.unconstrained.boundary_mass import BoundaryMassVariable
from bayesspec.inference.unconstrained.discrete_ranges import JointEnumeration, get_max_combinations
from bayesspec.inference.unconstrained.piecewise import PiecewiseVariable, split_at_breakpoints
from bayesspec.inference.unconstrained.variable import NonCenteredVariable, UnconstrainedVariable
from bayesspec.model.dataset.row_evaluator import VariableValues
from bayesspec.model.graph import LatentVariable, find_variable_refs
from bayesspec.model.tensors import flatten_elements
from bayesspec.numerics.array_types import FloatArray, IndexArray
from bayesspec.numerics.special import ignore_float_errors, log_sum_exp

_INITIAL_POINT_COUNT = 200  # Starting points for mode search (empirical).
_PILOT_POINT_COUNT = 24  # Initial points used to locate discrete ranges and to test propriety (empirical).
_MAX_CENTERED_COORDINATES = 2  # More coordinates with a hierarchical prior can form a funnel.
_MAX_COST_FOR_ALL_PIECES = 1500  # Computed values per point above which proportionally fewer pieces are allowed.
_BASE_EVALUATION_COST = 20  # Computed values per point for transforms and priors (empirical).
_BASE_VALUES_PER_NODE = 8  # Stored values per node, besides those of coordinates and factors (empirical).
_VALUE_CHUNK_SIZE = 400_000  # Stored values per chunk of nodes, which bounds memory.
_MAX_NODE_CHUNK_SIZE = 20_000
_TABLE_CHUNK_SIZE = 2**22  # Pairs of a point and a combination that are tabulated together.
# A pair is discarded if its log weight is this far below both the largest pair's and its own point's.
_GLOBAL_LOG_WEIGHT_CUTOFF = 45
_POINT_LOG_WEIGHT_CUTOFF = 25
_MMAP_THRESHOLD_BYTES = 30_000_000  # Just below the 32 MiB up to which glibc adjusts its threshold.


def _raise_mmap_threshold() -> None:
    """Allocate and free one large array, after which glibc keeps freed arrays up to that size for reuse.

    Otherwise the page faults of each temporary array cost more than the arithmetic on it.
    """
    np.empty(_MMAP_THRESHOLD_BYTES, dtype=np.uint8)


def _build_unconstrained_variables(
    model: ConditionedModel, variables: Sequence[LatentVariable], allow_noncentered: bool
) -> list[UnconstrainedVariable]:
    """Build the transform of each of `variables` in `model`.

    With `allow_noncentered`, scalars whose prior depends on other variables are non-centered, if they have enough
    coordinates to form a funnel.
    """
    pooled_variables = [
        variable
        for variable in variables
        if not variable.shape and find_variable_refs(variable.prior.get_expressions())
    ]
    noncentered_names: set[str] = set()
    if allow_noncentered and sum(map(model.count_coordinates, pooled_variables)) > _MAX_CENTERED_COORDINATES:
        noncentered_names = {variable.name for variable in pooled_variables}
    return [
        (NonCenteredVariable if variable.name in noncentered_names else UnconstrainedVariable)(model, variable)
        for variable in variables
    ]


class UnconstrainedPosterior:
    """The log posterior of a model's remaining variables in unconstrained coordinates, summed over discrete ones."""

    def __init__(
        self,
        model: ConditionedModel,
        settings: Settings,
        effects: Sequence[IntegratedRandomEffect] | None = None,
        include_priors: bool = True,
        max_piece_count: int = 0,
    ) -> None:
        """Choose the coordinates of the remaining variables of `model`.

        Parameters
        ----------
        settings
            Supplies the seed of the initial points, and the progress callback.
        effects
            Random effects to integrate out numerically. A sampler passes a sequence, even an empty one, which also
            enables non-centered coordinates.
        include_priors
            If false, the density is the likelihood on the priors' support.
        max_piece_count
            The most combinations of smooth pieces into which variables may be split at their breakpoints.
        """
        _raise_mmap_threshold()
        self.model = model
        self.settings = settings
        self.include_priors = include_priors
        self.integrated_effects = effects or ()
        integrated_names = {name for effect in self.integrated_effects for name in effect.variable_names}
        self._factors = [
            factor for factor in model.solvers if integrated_names.isdisjoint(factor.conditioning_variables)
        ]
        self._conditional_solvers = [model.solvers[factor] for factor in self._factors if factor.conditioning_variables]
        self._evaluation_cost = self._estimate_evaluation_cost()
        self.continuous_variables = self._build_continuous_variables(
            integrated_names, effects is not None, max_piece_count
        )
        self.piece_selectors = [
            variable.piece_selector for variable in self.continuous_variables if isinstance(variable, PiecewiseVariable)
        ]
        self._discrete_variables = [
            UnconstrainedVariable(model, variable)
            for variable in model.plan.remaining_variables
            if variable.prior.is_discrete
        ] + self.piece_selectors
        self.enumeration = JointEnumeration(self._discrete_variables, get_max_combinations(model))
        self.coordinate_offsets = np.cumsum([0, *(variable.coordinate_count for variable in self.continuous_variables)])
        self._node_chunk_size = self._compute_node_chunk_size()

    def _estimate_evaluation_cost(self) -> float:
        """Return the approximate number of values computed for one point and one combination."""
        factor_cost = sum(solver.values_per_node for solver in self._conditional_solvers)
        effect_cost = sum(effect.evaluation_cost for effect in self.integrated_effects)
        return _BASE_EVALUATION_COST + factor_cost + effect_cost

    def _build_continuous_variables(
        self, integrated_names: set[str], allow_noncentered: bool, max_piece_count: int
    ) -> list[UnconstrainedVariable]:
        """Build the transforms of the continuous remaining variables, except those in `integrated_names`.

        They are non-centered where `allow_noncentered` permits, and split into up to `max_piece_count` pieces in all.
        """
        latent_variables = [
            variable
            for variable in self.model.plan.remaining_variables
            if not variable.prior.is_discrete and variable.name not in integrated_names
        ]
        variables = _build_unconstrained_variables(self.model, latent_variables, allow_noncentered)
        if not max_piece_count:
            return variables
        affordable_piece_count = max_piece_count * _MAX_COST_FOR_ALL_PIECES / self._evaluation_cost
        return split_at_breakpoints(variables, self.model, min(max_piece_count, affordable_piece_count))

    def _compute_node_chunk_size(self) -> int:
        """Return the number of nodes that can be evaluated together within the memory limit."""
        # A `RowwiseSolver` bounds its own memory.
        solvers = [solver for solver in self._conditional_solvers if not isinstance(solver, RowwiseSolver)]
        values_per_node = _BASE_VALUES_PER_NODE + 2 * self.coordinate_offsets[-1]
        values_per_node += sum(solver.values_per_node for solver in solvers)
        values_per_node += sum(effect.values_per_node for effect in self.integrated_effects)
        return int(np.clip(_VALUE_CHUNK_SIZE // values_per_node, 1, _MAX_NODE_CHUNK_SIZE))

    def _build_state_and_log_prior(
        self, points: FloatArray, discrete_state: VariableValues
    ) -> tuple[VariableValues, FloatArray]:
        """Return all variables' values at `points` paired with `discrete_state`, and the log prior with its Jacobian.

        Without `include_priors`, the log prior is 0 on its support and ``-inf`` elsewhere.
        """
        state = dict(discrete_state)
        log_prior = np.zeros(max([len(points), *map(len, discrete_state.values())]))
        offsets = self.coordinate_offsets
        for variable, start, stop in zip(self.continuous_variables, offsets, offsets[1:], strict=False):
            state[variable.name], log_jacobian = variable.to_constrained(points[:, start:stop], state)
            log_prior += log_jacobian.sum(axis=1)
        for variable in (*self.continuous_variables, *self._discrete_variables):
            log_prior += variable.compute_log_prior(state[variable.name], variable.get_prior(state)).sum(axis=1)
        if not self.include_priors:
            log_prior = np.where(np.isfinite(log_prior), 0.0, -np.inf)
        return state, log_prior

    @ignore_float_errors
    def _compute_log_joint(self, points: FloatArray, discrete_state: VariableValues) -> FloatArray:
        """Return the log density of `points` crossed with `discrete_state`, ``(point_count, combination_count)``."""
        combination_count = max(map(len, discrete_state.values()), default=1)
        log_joint = np.empty(len(points) * combination_count)
        for start in range(0, len(log_joint), self._node_chunk_size):
            stop = min(start + self._node_chunk_size, len(log_joint))
            point_indices, combination_indices = np.divmod(np.arange(start, stop), combination_count)
            chunk_state = {name: values[combination_indices] for name, values in discrete_state.items()}
            state, total = self._build_state_and_log_prior(points[point_indices], chunk_state)
            total += sum(self.model.solve_factor(factor, state).log_evidence[:, 0] for factor in self._factors)
            log_joint[start:stop] = total + sum(
                effect.compute_log_integral(state) for effect in self.integrated_effects
            )
        return np.where(np.isnan(log_joint), -np.inf, log_joint).reshape(len(points), combination_count)

    def tabulate_log_joint(self, points: FloatArray) -> FloatArray:
        """Return the log density of `points` with every combination, ``(point_count, combination_count)``."""
        return self._compute_log_joint(points, self.enumeration.build_state(self.enumeration.enumerate_combinations()))

    def log_density(self, points: FloatArray) -> FloatArray:
        """Return the unnormalized log density at `points`, summed over the combinations, shape ``(point_count,)``."""
        chunk_size = max(1, _TABLE_CHUNK_SIZE // len(self.enumeration))
        chunks = [
            log_sum_exp(self.tabulate_log_joint(points[start : start + chunk_size]), axis=1)
            for start in range(0, len(points), chunk_size)
        ]
        return np.concatenate([np.zeros(0), *chunks])

    @ignore_float_errors
    def split_log_weights(self, points: FloatArray, log_weights: FloatArray) -> FloatArray:
        """Divide the `log_weights` of `points` among the combinations, giving ``(point_count, combination_count)``."""
        if len(self.enumeration) == 1:
            return log_weights[:, None]
        log_joint = self.tabulate_log_joint(points)
        log_conditionals = log_joint - log_sum_exp(log_joint, axis=1)[:, None]
        return np.where(np.isnan(log_conditionals), -np.inf, log_conditionals) + log_weights[:, None]

    @ignore_float_errors
    def build_weighted_points(
        self, points: FloatArray, log_weights: FloatArray, rng: np.random.Generator | None = None
    ) -> WeightedPoints:
        """Convert `points` with `log_weights` to values of the variables, adding the discrete ones.

        Each point is repeated for every combination of non-negligible weight or, given `rng`, gets one random one.
        """
        pair_log_weights = self.split_log_weights(points, log_weights)
        if rng:
            point_indices = np.arange(len(points))
            combination_indices = (pair_log_weights + rng.gumbel(size=pair_log_weights.shape)).argmax(axis=1)
        else:
            global_threshold = pair_log_weights.max() - _GLOBAL_LOG_WEIGHT_CUTOFF
            thresholds = np.minimum(global_threshold, log_weights[:, None] - _POINT_LOG_WEIGHT_CUTOFF)
            point_indices, combination_indices = np.nonzero(pair_log_weights > thresholds)
            log_weights = pair_log_weights[point_indices, combination_indices]
            log_weights = log_weights - log_sum_exp(log_weights)
        return self.build_points_for_combinations(points[point_indices], combination_indices, log_weights)

    @ignore_float_errors
    def build_points_for_combinations(
        self, points: FloatArray, combination_indices: IndexArray, log_weights: FloatArray
    ) -> WeightedPoints:
        """Convert `points`, each with its entry of `combination_indices`, to variable values with `log_weights`."""
        columns = [column[combination_indices] for column in self.enumeration.enumerate_combinations()]
        state, _ = self._build_state_and_log_prior(points, self.enumeration.build_state(columns))
        return WeightedPoints(self.model, state, log_weights)

    def _collect_observed_values(self) -> FloatArray:
        """Return the observations of all row-wise likelihood factors as one flat array, followed by 0 and 1."""
        columns = [
            solver.evaluator.evaluate(element, {}).ravel()
            for solver in self.model.solvers.values()
            if isinstance(solver, RowwiseSolver)
            for element in flatten_elements(solver.likelihood_factor.observed)
        ]
        return np.concatenate([*columns, [0.0, 1.0]])

    @cached_property
    @ignore_float_errors
    def initial_points(self) -> FloatArray:
        """Random starting points for mode search, drawn with each discrete variable at the middle of its range."""
        rng = np.random.default_rng(self.settings.seed)
        point_count = _INITIAL_POINT_COUNT if self.continuous_variables else 1
        observed_values = self._collect_observed_values()
        midpoints = [np.full(point_count, value_range.midpoint) for value_range in self.enumeration.ranges]
        state = dict(self.enumeration.build_state(midpoints))
        columns = [np.zeros((point_count, 0))]
        for variable in self.continuous_variables:
            coordinates = variable.draw_initial_points(state, point_count, observed_values, rng)
            state[variable.name] = variable.to_constrained(coordinates, state)[0]
            columns.append(coordinates)
        return np.concatenate(columns, axis=1)

    def build_target_density(self) -> TargetDensity:
        """Package the log density in the current coordinates as the input of mode search, quadrature or sampling."""
        variable_by_coordinate = [
            variable for variable in self.continuous_variables for _ in range(variable.coordinate_count)
        ]
        graph = self.model.graph
        observed_ancestors = [graph.variables[name] for name in graph.observed_ancestors]
        return TargetDensity(
            log_density_function=self.log_density,
            initial_points=self.initial_points,
            bounds=np.array([variable.coordinate_bounds for variable in variable_by_coordinate]).T,
            coordinate_names=[variable.name for variable in variable_by_coordinate],
            progress_callback=self.settings.progress,
            is_proper=self.include_priors and all(map(has_proper_prior, observed_ancestors)),
            evaluation_cost=self._evaluation_cost * len(self.enumeration),
        )

    def run_until_covered[T](self, run_algorithm: Callable[[], tuple[T, FloatArray, FloatArray]]) -> T:
        """Call `run_algorithm` until the discrete ranges and the transforms suit the posterior, and return its result.

        `run_algorithm` returns a result, points and their log weights. It is repeated after a discrete range is
        extended, or after an unnecessary `BoundaryMassVariable` is replaced by the ordinary transform.
        """
        pilot_points = self.initial_points[:_PILOT_POINT_COUNT]
        self.enumeration.initialize_ranges(lambda state: self._compute_log_joint(pilot_points, state).max(axis=0))
        self._validate_propriety(pilot_points)
        self.replace_variables(
            [self._select_boundary_transform(variable, columns) for variable, columns in self.list_variable_columns()]
        )
        while True:
            result, points, log_weights = run_algorithm()
            combination_probabilities = np.exp(self.split_log_weights(points, log_weights)).sum(axis=0)
            if self.enumeration.extend_ranges(combination_probabilities):
                continue
            if not self._remove_unneeded_boundary_transforms(points, log_weights):
                self._validate_propriety(points[log_weights.argmax(), None])
                return result

    def list_variable_columns(self) -> list[tuple[UnconstrainedVariable, range]]:
        """Return each continuous variable with the indices of its coordinates in a point."""
        column_ranges = (range(start, stop) for start, stop in pairwise(self.coordinate_offsets))
        return list(zip(self.continuous_variables, column_ranges, strict=True))

    def _select_boundary_transform(self, variable: UnconstrainedVariable, columns: range) -> UnconstrainedVariable:
        """Return `variable` (at `columns` of a point), or its `BoundaryMassVariable` if it may have mass at a bound."""
        candidate = BoundaryMassVariable.from_variable(self.model, variable) if self.include_priors else None
        if candidate and candidate.may_have_boundary_mass(self.log_density, self.initial_points, columns):
            return candidate
        return variable

    def _remove_unneeded_boundary_transforms(self, points: FloatArray, log_weights: FloatArray) -> bool:
        """Revert each `BoundaryMassVariable` that `points` and `log_weights` do not need. Return whether any was."""
        variables: list[UnconstrainedVariable] = []
        for variable, columns in self.list_variable_columns():
            if isinstance(variable, BoundaryMassVariable) and not variable.has_boundary_mass(
                self.log_density, points, log_weights, columns
            ):
                variables.append(variable.base_variable)
            else:
                variables.append(variable)
        return self.replace_variables(variables)

    def replace_variables(self, variables: list[UnconstrainedVariable]) -> bool:
        """Use `variables` as the continuous transforms. If they differ, discard `initial_points` and return True."""
        if variables == self.continuous_variables:
            return False
        self.continuous_variables = variables
        del self.initial_points
        return True

    @property
    def unresolved_bounds(self) -> dict[str, list[tuple[float, float]]]:
        """By variable, each bound with mass closer to it than floats resolve, and the value that represents it."""
        return {
            variable.name: variable.list_unresolved_bounds()
            for variable in self.continuous_variables
            if isinstance(variable, BoundaryMassVariable)
        }

    @ignore_float_errors
    def _validate_propriety(self, points: FloatArray) -> None:
        """Raise `NoAnswer` if, at `points`, a marginalized variable is improper or a row's density is infinite."""
        if len(self.enumeration) > 1:
            best_combinations = self.tabulate_log_joint(points).argmax(axis=1)
        else:
            best_combinations = np.zeros(len(points), dtype=int)
        state = self.build_points_for_combinations(points, best_combinations, np.zeros(len(points))).state
        for error in self.model.find_improper_groups(state).values():
            raise error
        for factor in self._factors:
            solver = self.model.solvers[factor]
            if isinstance(solver, RowwiseSolver):
                solver.validate_finite_density(state)

    @ignore_float_errors
    def compute_omitted_log_constant(self, nodes: WeightedPoints) -> float:
        """Return the constant that `log_density` omits from the log evidence, evaluated at the heaviest of `nodes`."""
        heaviest_index = nodes.log_weights.argmax()
        state = {name: values[heaviest_index, None] for name, values in nodes.state.items()}
        full_log_likelihood = self.model.compute_full_log_likelihood(state)
        log_constant = full_log_likelihood - self.model.compute_unnormalized_log_likelihood(state)
        return float(log_constant[0, 0])

    def sum_discrete_variables(self) -> tuple[float, FloatArray, FloatArray]:
        """Return the log integral of a model with no continuous coordinates, with one empty point and its log weight.

        This is such a model's algorithm for `run_until_covered`. Raises `ImpossibleDataError` if the sum is 0.
        """
        point = np.zeros((1, 0))
        log_integral = float(self.log_density(point)[0])
        if log_integral == -np.inf:
            raise IMPOSSIBLE_DATA_ERROR
        return log_integral, point, np.zeros(1)
