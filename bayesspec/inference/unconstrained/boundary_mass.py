"""Variables with mass closer to a bound than floats can resolve, as under ``Gamma(0.001, rate=0.001)``.

Near such a bound the prior is a power of the distance to it, and the log of that distance is known from the coordinate.
The rest of the model receives the nearest representable value, which is correct only if it is constant by then.
"""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
from scipy.special import log_expit

from bayesspec.errors import NoAnswer
from bayesspec.expressions import Term, apply_operation
from bayesspec.inference.conditioned_model import ConditionedModel, has_proper_prior
from bayesspec.inference.engine import ElementExpressions
from bayesspec.inference.target_density import LogDensityFunction
from bayesspec.inference.unconstrained.constraints import is_infinite_bound
from bayesspec.inference.unconstrained.variable import UnconstrainedVariable
from bayesspec.model.dataset.row_evaluator import VariableValues
from bayesspec.model.graph import find_variable_refs
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.special import ignore_float_errors

_BOUNDARY_LOG_MASS_CUTOFF = 14.0
"""A prior needs this transform if more than about exp(-14) of it lies beyond the base coordinate's limit."""
# The other values are empirical.
_SINH_SCALE = 2.0  # Base coordinate up to which the transform is nearly linear.
_MIN_BOUNDARY_EXPONENT = 1e-7  # A smaller exponent cannot be measured.
_EXPONENT_PROBE_FRACTIONS = (1.0, 0.9, 0.8)  # Fractions of the coordinate's limit at which the exponent is measured.
_EXPONENT_RTOL = 3e-7  # Two measurements must agree to this for the prior to count as a power law.
_MAX_PRIOR_LOG_MASS_DROP = 1e3  # The extended coordinate ends where the prior's log tail mass is minus this.
_PROBED_POINT_COUNT = 16  # Best initial points that are moved to the bound to test for mass.
_PROBE_LOG_MASS_CUTOFF = 30  # Boundary mass further below the best initial point is ignored.
_MIN_TESTED_LOG_WEIGHT = -40
_FLATNESS_STEP = 0.2  # Distance in the coordinate over which the rest of the model must be constant.
_FLATNESS_ATOL = 1e-8
_FLATNESS_RTOL = 1e-14
_NEGLIGIBLE_PROBABILITY = 1e-10
_MAX_INACCURATE_PROBABILITY = 1e3 * _NEGLIGIBLE_PROBABILITY  # Boundary mass at which the model may still vary.


def _apply_arcsinh(base_coordinates: FloatArray) -> FloatArray:
    """Convert `base_coordinates` of the ordinary transform to those of a `BoundaryMassVariable`."""
    return _SINH_SCALE * np.arcsinh(base_coordinates / _SINH_SCALE)


@ignore_float_errors
def _estimate_boundary_exponent(variable: UnconstrainedVariable, side: int) -> float:
    """Return the a for which the prior mass of `variable` within a distance x of a bound is proportional to x^a.

    `side` is 0 for the lower bound and 1 for the upper. Returns NaN unless the prior is such a power law, with an
    exponent so small that the mass beyond the coordinate's limit matters.
    """
    bound = (variable.lower, variable.upper)[side]
    if is_infinite_bound(bound):
        return np.nan
    limit = variable.coordinate_bounds[side]
    coordinates = np.outer(_EXPONENT_PROBE_FRACTIONS, np.full(variable.coordinate_count, limit))
    values, _ = variable.to_constrained(coordinates, {})
    log_densities = variable.get_prior({}).log_density(values)
    log_distances = np.log(np.abs(values - bound.value))
    slopes = np.diff(log_densities, axis=0) / np.diff(log_distances, axis=0)
    exponent = 1 + slopes[0, 0]
    is_small = _MIN_BOUNDARY_EXPONENT < exponent < _BOUNDARY_LOG_MASS_CUTOFF / abs(limit)
    return exponent if is_small and np.ptp(slopes) < _EXPONENT_RTOL * exponent else np.nan


class BoundaryMassVariable(UnconstrainedVariable):
    """A variable whose ordinary coordinate is the sinh of this one, which compresses its long flat tail."""

    def __init__(self, model: ConditionedModel, base_variable: UnconstrainedVariable, exponents: FloatArray) -> None:
        """Wrap `base_variable` of `model`. `exponents` has the prior's power at each bound, or NaN if not needed."""
        super().__init__(model, base_variable.variable)
        self.base_variable = base_variable
        self._boundary_exponents = exponents
        self._is_unresolved = ~np.isnan(exponents)
        extended_bounds = [-_MAX_PRIOR_LOG_MASS_DROP, _MAX_PRIOR_LOG_MASS_DROP] / exponents
        lower, upper = _apply_arcsinh(np.where(self._is_unresolved, extended_bounds, base_variable.coordinate_bounds))
        self.coordinate_bounds = lower, upper
        self.saturation_coordinates = _apply_arcsinh(np.array(base_variable.coordinate_bounds))[self._is_unresolved]
        """For each unresolved bound, the coordinate beyond which the value is constant."""

    @classmethod
    def from_variable(cls, model: ConditionedModel, variable: UnconstrainedVariable) -> BoundaryMassVariable | None:
        """Wrap `variable` of `model` if it is a scalar whose fixed, proper prior has boundary mass; otherwise None."""
        latent_variable = variable.variable
        is_plain_scalar = (
            type(variable) is UnconstrainedVariable
            and variable.coordinate_count
            and not latent_variable.shape
            and variable.lower.op == variable.upper.op == "const"
        )
        if not is_plain_scalar:
            return None
        if find_variable_refs(latent_variable.prior.get_expressions()) or not has_proper_prior(latent_variable):
            return None
        exponents = np.array([_estimate_boundary_exponent(variable, side) for side in (0, 1)])
        return None if np.isnan(exponents).all() else cls(model, variable, exponents)

    def build_transform(
        self, coordinates: Sequence[Term], lower: Term, upper: Term, get_discrete_value: Callable[[str], Term]
    ) -> tuple[ElementExpressions, Term]:
        """Apply sinh to `coordinates`, then the base transform with `lower`, `upper` and `get_discrete_value`."""
        sinh = apply_operation("sinh", coordinates[0] * (1 / _SINH_SCALE))
        elements, log_jacobian = super().build_transform([_SINH_SCALE * sinh], lower, upper, get_discrete_value)
        return elements, log_jacobian + apply_operation("log1p", sinh * sinh) / 2

    def to_constrained(self, coordinates: FloatArray, state: VariableValues) -> tuple[FloatArray, FloatArray]:
        """Return the nearest representable values at `coordinates` given `state`, and the log Jacobians.

        The Jacobian includes the ratio of the prior density at the exact value to that at the rounded one.
        """
        base_coordinates = _SINH_SCALE * np.sinh(coordinates / _SINH_SCALE)
        clipped_coordinates = np.clip(base_coordinates, *self.base_variable.coordinate_bounds)
        values, _ = self.base_variable.to_constrained(clipped_coordinates, state)
        bounds = (self.lower.value, self.upper.value)
        is_bounded = np.isfinite(bounds).all()
        log_width = np.log(bounds[1] - bounds[0]) if is_bounded else 0.0
        log_jacobian = np.log(np.cosh(coordinates / _SINH_SCALE)) - log_width
        for bound, sign, exponent in zip(bounds, (1, -1), self._boundary_exponents, strict=True):
            if not np.isfinite(bound):
                continue
            log_distance = log_width + log_expit(sign * base_coordinates) if is_bounded else sign * base_coordinates
            if np.isnan(exponent):
                log_jacobian += log_distance
            else:
                log_rounded_distance = np.log(np.abs(values - bound))
                log_jacobian += exponent * (log_distance - log_rounded_distance) + log_rounded_distance
        return values, log_jacobian

    def draw_initial_points(
        self, state: VariableValues, point_count: int, observed_values: FloatArray, rng: np.random.Generator
    ) -> FloatArray:
        """Convert the `point_count` points that the base variable draws from `state`, `observed_values` and `rng`."""
        return _apply_arcsinh(self.base_variable.draw_initial_points(state, point_count, observed_values, rng))

    def list_unresolved_bounds(self) -> list[tuple[float, float]]:
        """Return each bound that has boundary mass, paired with the value to which that mass is rounded."""
        bounds = np.array([self.lower.value, self.upper.value])[self._is_unresolved]
        values, _ = self.to_constrained(np.outer(self.saturation_coordinates, np.ones(self.coordinate_count)), {})
        return list(zip(bounds, values[:, 0], strict=True))

    def may_have_boundary_mass(
        self, log_density: LogDensityFunction, initial_points: FloatArray, columns: range
    ) -> bool:
        """Return whether `log_density` stays non-negligible when the best `initial_points` are moved to a bound.

        Both use the base variable's coordinates, which are at `columns` of a point.
        """
        log_densities = log_density(initial_points)
        best_points = initial_points[np.argsort(-log_densities)[:_PROBED_POINT_COUNT]]
        limits = np.array(self.base_variable.coordinate_bounds)[self._is_unresolved]
        probes = np.concatenate([_replace_column(best_points, column, limit) for column in columns for limit in limits])
        boundary_log_mass = log_density(probes).max() - np.log(np.nanmin(self._boundary_exponents))
        return bool(boundary_log_mass > log_densities.max() - _PROBE_LOG_MASS_CUTOFF)

    @ignore_float_errors
    def has_boundary_mass(
        self, log_density: LogDensityFunction, points: FloatArray, log_weights: FloatArray, columns: range
    ) -> bool:
        """Return whether `points` with `log_weights` have mass beyond `saturation_coordinates` in `columns`.

        Raises `NoAnswer` if `log_density`, apart from this variable's prior, is not constant there.
        """

        def compute_residual_log_density(probes: FloatArray) -> FloatArray:
            values, log_jacobian = self.to_constrained(probes[:, columns], {})
            return log_density(probes) - (log_jacobian + self.get_prior({}).log_density(values)).sum(axis=1)

        boundary_probability = 0.0
        inaccurate_probability = 0.0
        for column, limit in product(columns, self.saturation_coordinates):
            is_saturated = (points[:, column] / limit > 1) & (log_weights > _MIN_TESTED_LOG_WEIGHT)
            if not is_saturated.any():
                continue
            weights = np.exp(log_weights[is_saturated])
            inner_limit = limit - _FLATNESS_STEP * np.sign(limit)
            at_limit = compute_residual_log_density(_replace_column(points[is_saturated], column, limit))
            inside_limit = compute_residual_log_density(_replace_column(points[is_saturated], column, inner_limit))
            is_flat = np.abs(at_limit - inside_limit) < _FLATNESS_ATOL + _FLATNESS_RTOL * np.abs(at_limit)
            boundary_probability += weights.sum()
            inaccurate_probability += weights @ ~is_flat
        if inaccurate_probability > _MAX_INACCURATE_PROBABILITY:
            raise build_boundary_underflow_error("the model", self.name)
        return boundary_probability > _NEGLIGIBLE_PROBABILITY


def _replace_column(points: FloatArray, column: int, value: float) -> FloatArray:
    """Return a copy of `points` with `column` set to `value`."""
    return np.where(np.arange(points.shape[1]) == column, value, points)


def build_boundary_underflow_error(subject: str, name: str) -> NoAnswer:
    """Build the error saying that `subject` depends on values of the variable `name` that floats cannot resolve."""
    return NoAnswer(
        f"`{name}` has mass too close to the end of its range for floating point, and {subject} depends on how close",
        fix=f"Give `{name}` a less vague prior, such as one whose shape is 0.5 or more.",
    )
