"""The transform between one remaining variable and its unconstrained coordinates.

`state` always holds the values, at some nodes, of the variables that this one's prior or support depends on.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from bayesspec.distributions import Distribution
from bayesspec.expressions import Term, get_constant_value, to_expression
from bayesspec.inference.conditioned_model import ConditionedModel, count_coordinates_per_level, has_proper_prior
from bayesspec.inference.engine import IMPOSSIBLE_DATA_ERROR, ElementExpressions
from bayesspec.inference.marginalization.conjugate import build_level_evaluator
from bayesspec.inference.unconstrained.constraints import (
    REAL_COORDINATE_BOUNDS,
    build_constraining_transform,
    compute_coordinate_bounds,
    to_unconstrained,
)
from bayesspec.inference.unconstrained.support_inference import infer_support
from bayesspec.model.dataset.row_evaluator import VariableValues
from bayesspec.model.graph import LatentVariable, find_variable_refs
from bayesspec.numerics.array_types import BoolArray, FloatArray

_MIN_RELATIVE_SCALE = 1e-10  # Floats resolve a narrower prior to fewer than six digits.
# Each initial point is assigned a strategy from 0 to 9: below 6 a prior quantile, 6 or 7 a standard normal coordinate,
# and above 7 a value on the scale of the data. These proportions and the values below are empirical.
_STRATEGY_COUNT = 10
_FIRST_NORMAL_STRATEGY = 6
_LAST_NORMAL_STRATEGY = 7
_INITIAL_QUANTILE_RANGE = (0.002, 0.998)
_INITIAL_BOUNDS_FRACTION = 0.5  # Initial points stay this far inside the coordinate bounds.
_NONCENTERED_INITIAL_SDS = (0.0, 0.3, 1.0)


def standard_normal_log_density(score: FloatArray) -> FloatArray:
    """Return the log density of the standard normal distribution at `score`."""
    return -0.5 * (score**2 + np.log(2 * np.pi))


class UnconstrainedVariable:
    """A latent variable with its prior, its support, and the transform onto that support from the real line."""

    def __init__(self, model: ConditionedModel, variable: LatentVariable) -> None:
        """Infer the support of `variable` in `model`. Raises `ImpossibleDataError` if it is empty."""
        self.variable = variable
        self.name = variable.name
        self.evaluator = build_level_evaluator(model.dataset, model.graph, variable)
        self.lower, self.upper = infer_support(model, variable)
        self.coordinate_count = model.count_coordinates(variable)
        self.coordinates_per_level = count_coordinates_per_level(variable)
        is_discrete = variable.prior.is_discrete
        has_constant_bounds = not (self.lower.leaves or self.upper.leaves)
        if has_constant_bounds and np.any(
            get_constant_value(self.lower) >= get_constant_value(self.upper) + is_discrete
        ):
            raise IMPOSSIBLE_DATA_ERROR
        self.coordinate_bounds = (
            REAL_COORDINATE_BOUNDS if is_discrete else compute_coordinate_bounds(variable, self.lower, self.upper)
        )
        self._constant_prior = None if find_variable_refs(variable.prior.get_expressions()) else self._build_prior({})
        self._may_degenerate = not self._constant_prior and has_proper_prior(variable)

    def _build_prior(self, state: VariableValues) -> Distribution:
        """Construct the prior with its parameters evaluated at `state`."""
        return self.variable.prior.build_distribution(lambda expression: self.evaluator.evaluate(expression, state))

    def get_prior(self, state: VariableValues) -> Distribution:
        """Return the prior given `state`, which broadcasts to ``(node_count, level_count)``; cached if constant."""
        return self._constant_prior or self._build_prior(state)

    def evaluate_support(self, state: VariableValues) -> tuple[FloatArray, FloatArray]:
        """Return the lower and upper bounds given `state`, which broadcast to ``(node_count, level_count)``."""
        return self.evaluator.evaluate(self.lower, state), self.evaluator.evaluate(self.upper, state)

    def compute_log_prior(self, values: FloatArray, prior: Distribution) -> FloatArray:
        """Return the log density of `prior` at `values`; ``-inf`` where underflow has made a proper prior improper."""
        log_prior = prior.log_density(values)
        if self._may_degenerate and not prior.proper.all():
            return np.where(prior.proper, log_prior, -np.inf)
        return log_prior

    def estimate_location_scale(self, state: VariableValues) -> tuple[FloatArray, FloatArray, BoolArray]:
        """Return the prior's rough location and scale in coordinates given `state`, and where it is degenerate.

        A degenerate prior is too narrow for floats to resolve. There the scale is the smallest that they do resolve,
        and callers substitute a normal prior with that scale.
        """
        value_location, value_scale = self.get_prior(state).rough()
        lower, upper = self.evaluate_support(state)
        location = np.nan_to_num(to_unconstrained(value_location, lower, upper), posinf=0.0, neginf=0.0)
        is_unbounded = np.isinf(lower) & np.isinf(upper)
        linearized_scale = value_scale / (value_location - lower) + value_scale / (upper - value_location)
        scale = np.where(is_unbounded, value_scale, np.fmin(linearized_scale, 1.0))
        min_scale = _MIN_RELATIVE_SCALE * (np.abs(location) + ~is_unbounded)
        return location, np.maximum(scale, min_scale), scale < min_scale

    def build_transform(
        self, coordinates: Sequence[Term], lower: Term, upper: Term, get_discrete_value: Callable[[str], Term]
    ) -> tuple[ElementExpressions, Term]:
        """Return expressions in `coordinates` for one level's elements, within `lower` and `upper`, and log Jacobian.

        `get_discrete_value` maps a discrete variable's name to its expression, for subclasses that need one.
        """
        return build_constraining_transform(self.variable, coordinates, lower, upper)

    def evaluate_transform(
        self, columns: Iterable[FloatArray], state: VariableValues
    ) -> tuple[list[FloatArray], FloatArray]:
        """Return each element's values and the log Jacobian, given `state`.

        `columns` holds one array ``(..., node_count, level_count)`` for each coordinate of a level.
        """
        lower, upper = (
            to_expression(self.evaluator.evaluate(bound, state)) if bound.leaves else bound
            for bound in (self.lower, self.upper)
        )
        coordinates = [to_expression(column) for column in columns]
        elements, log_jacobian = self.build_transform(
            coordinates, lower, upper, lambda name: to_expression(state[name])
        )
        return [get_constant_value(element) for element in elements.values()], get_constant_value(log_jacobian)

    def to_constrained(self, coordinates: FloatArray, state: VariableValues) -> tuple[FloatArray, FloatArray]:
        """Transform `coordinates` ``(node_count, coordinate_count)`` to the variable's support given `state`.

        Returns values ``(node_count, level_count, *element_shape)`` and log Jacobians ``(node_count, level_count)``.
        """
        batch_shape = (len(coordinates), len(self.evaluator))
        columns = np.moveaxis(coordinates.reshape(*batch_shape, self.coordinates_per_level), -1, 0)
        elements, log_jacobian = self.evaluate_transform(columns, state)
        values = np.stack(elements, axis=-1).reshape(*batch_shape, *self.variable.shape)
        return values, np.broadcast_to(log_jacobian, batch_shape)

    def draw_initial_points(
        self, state: VariableValues, point_count: int, observed_values: FloatArray, rng: np.random.Generator
    ) -> FloatArray:
        """Draw starting coordinates ``(point_count, coordinate_count)`` with `rng`, one row for each node of `state`.

        For a scalar, the first is the prior's median and the second is 0. The others are prior quantiles, values on
        the scale of `observed_values`, or standard normal coordinates.
        """
        point_indices = np.arange(point_count)
        shape = (point_count, self.coordinate_count)
        normal_coordinates = rng.standard_normal(shape) * (point_indices > 1)[:, None]
        if self.variable.shape:
            return normal_coordinates * 10.0 ** rng.integers(-1, 1, (point_count, 1))
        prior = self.get_prior(state)
        lower, upper = self.evaluate_support(state)
        probabilities = np.where(point_indices[:, None] == 0, 0.5, rng.uniform(*_INITIAL_QUANTILE_RANGE, shape))
        observations = rng.choice(observed_values, shape)
        differences = np.abs(observations - rng.choice(observed_values, shape))
        data_scale_values = np.where(np.isinf(lower), observations, lower + differences)
        strategies = rng.integers(0, _STRATEGY_COUNT, point_count)
        strategies = np.where(point_indices < 2, point_indices * _FIRST_NORMAL_STRATEGY, strategies)[:, None]
        uses_prior = strategies < _FIRST_NORMAL_STRATEGY
        uses_data = strategies > _LAST_NORMAL_STRATEGY
        values = np.where(uses_prior, prior.quantile(probabilities), data_scale_values)
        coordinates = to_unconstrained(values, lower, upper)
        coordinates = np.where(np.isfinite(coordinates) & (uses_prior | uses_data), coordinates, normal_coordinates)
        return np.clip(coordinates, *np.multiply(self.coordinate_bounds, _INITIAL_BOUNDS_FRACTION))


class NonCenteredVariable(UnconstrainedVariable):
    """A variable whose coordinates are standardized by its prior's location and scale.

    That removes the funnel between the levels and their scale. The Jacobian keeps it exact for any prior.
    """

    def __init__(self, model: ConditionedModel, variable: LatentVariable) -> None:
        """Build the non-centered transform of `variable` in `model`."""
        super().__init__(model, variable)
        self.coordinate_bounds = REAL_COORDINATE_BOUNDS

    def to_constrained(self, coordinates: FloatArray, state: VariableValues) -> tuple[FloatArray, FloatArray]:
        """Return the values and log Jacobians at the standardized `coordinates`, given `state`.

        Where the prior is degenerate, the value is its location, and the Jacobian makes the coordinate standard normal.
        """
        location, scale, is_degenerate = self.estimate_location_scale(state)
        values, log_jacobian = super().to_constrained(location + scale * coordinates, state)
        log_jacobian = log_jacobian + np.log(scale)
        if is_degenerate.any():
            central_values, _ = super().to_constrained(location + 0 * coordinates, state)
            values = np.where(is_degenerate, central_values, values)
            log_ratio = standard_normal_log_density(coordinates) - self.get_prior(state).log_density(values)
            log_jacobian = np.where(is_degenerate, log_ratio, log_jacobian)
        return values, log_jacobian

    def draw_initial_points(
        self, state: VariableValues, point_count: int, observed_values: FloatArray, rng: np.random.Generator
    ) -> FloatArray:
        """Draw `point_count` normal points of varying sd with `rng`. `state` and `observed_values` are unused."""
        scores = rng.standard_normal((point_count, self.coordinate_count))
        return scores * rng.choice(_NONCENTERED_INITIAL_SDS, (point_count, 1))
