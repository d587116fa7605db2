"""The truncated ranges over which the remaining discrete variables are summed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bayesspec.errors import NoAnswer
from bayesspec.expressions import Term
from bayesspec.expressions.calculus import compute_value_range
from bayesspec.inference.conditioned_model import ConditionedModel
from bayesspec.inference.unconstrained.variable import UnconstrainedVariable
from bayesspec.model.dataset.row_evaluator import VariableValues
from bayesspec.model.graph import find_variable_refs
from bayesspec.numerics.array_types import FloatArray

_MAX_MIXED_COMBINATIONS = 2**16  # With continuous variables, the sum is repeated at every point.
_MAX_DISCRETE_COMBINATIONS = 2**22
_FULL_ENUMERATION_SIZE = 5000  # A support with up to this many values is never truncated (empirical).
_LOG_DENSITY_CUTOFF = 36.0  # exp(-36) is about the machine epsilon.
_SEARCH_OFFSETS = (0, 10, 100, 10_000)  # Added to the other variables while one is searched (empirical).
_MAX_SEARCH_DISTANCE = 1e12
_SEARCH_DISTANCE_COUNT = 400  # Geometric steps of about 7% up to that distance.
_INITIAL_RADIUS_DIVISOR = 64  # An initial range extends at most the combination limit over this from its mode.
_VARIANCE_RTOL = 1e-7  # Fraction of a variance that may lie beyond one end of a range.


@dataclass
class EnumerationRange:
    """The integers from `lower` to `upper`, inclusive, that are enumerated for one level of `variable`."""

    variable: UnconstrainedVariable
    support_lower: float
    support_upper: float
    lower: float
    upper: float

    @property
    def values(self) -> FloatArray:
        """The enumerated integers, in increasing order."""
        return np.arange(self.lower, self.upper + 1)

    @property
    def size(self) -> float:
        """The number of enumerated integers."""
        return self.upper - self.lower + 1

    @property
    def midpoint(self) -> float:
        """The middle of the range, rounded down."""
        return (self.lower + self.upper) // 2

    def extend_bounds(self, extend_lower: bool, extend_upper: bool) -> bool:
        """Move each end flagged by `extend_lower` and `extend_upper` outwards by `size`, within the support.

        Returns whether the range changed.
        """
        size = self.size
        previous_bounds = (self.lower, self.upper)
        self.lower = max(self.support_lower, self.lower - size * extend_lower)
        self.upper = min(self.support_upper, self.upper + size * extend_upper)
        return (self.lower, self.upper) != previous_bounds


def get_max_combinations(model: ConditionedModel) -> int:
    """Return the limit on joint values of the discrete variables of `model`; it is lower if any is continuous."""
    return _MAX_MIXED_COMBINATIONS if model.continuous_dimension else _MAX_DISCRETE_COMBINATIONS


def get_enumeration_unsupported_reason(model: ConditionedModel) -> str | None:
    """Return a reason if the discrete variables of `model` exceed the combination limit even with two values each."""
    discrete_count = sum(
        model.count_coordinates(variable) for variable in model.plan.remaining_variables if variable.prior.is_discrete
    )
    if discrete_count > math.log2(get_max_combinations(model)):
        return f"{discrete_count:,} discrete unknowns are left to sum over together"
    return None


def _compute_integer_bounds(variable: UnconstrainedVariable) -> tuple[FloatArray, FloatArray]:
    """Return the minimum and maximum of each level of `variable`, over all values of the other variables."""

    def compute_extreme(bound: Term, side: int) -> FloatArray:
        if find_variable_refs([bound]):
            values = compute_value_range(bound, {})[side]
        else:
            values = variable.evaluator.evaluate(bound, {})
        return np.broadcast_to(values, (1, len(variable.evaluator)))[0]

    return np.ceil(compute_extreme(variable.lower, 0)), np.floor(compute_extreme(variable.upper, 1))


def _build_search_values(value_range: EnumerationRange) -> FloatArray:
    """Return sorted integers in the support of `value_range`, spaced geometrically from its midpoint and bounds."""
    distances = np.unique(np.round(np.geomspace(1, _MAX_SEARCH_DISTANCE, _SEARCH_DISTANCE_COUNT)))
    offsets = np.r_[-distances, 0, distances]
    origins = [value_range.midpoint, value_range.support_lower, value_range.support_upper]
    values = np.concatenate([origin + offsets for origin in origins if np.isfinite(origin)])
    return np.unique(values[(values >= value_range.support_lower) & (values <= value_range.support_upper)])


class JointEnumeration:
    """The Cartesian product of one `EnumerationRange` per level of each discrete variable. `len` gives its size."""

    def __init__(self, variables: Sequence[UnconstrainedVariable], max_combinations: int) -> None:
        """Create the ranges of `variables`: the whole support if it is small, and otherwise its value nearest 0.

        Raises `NoAnswer` for a vector, or for more than `max_combinations` combinations.
        """
        self.variables = variables
        self.max_combinations = max_combinations
        self.ranges: list[EnumerationRange] = []
        for variable in variables:
            if variable.variable.shape:
                raise NoAnswer(f"no engine can sum over the vector `{variable.name}`", variable.variable.span)
            for lower, upper in zip(*_compute_integer_bounds(variable), strict=True):
                if 0 <= upper - lower < _FULL_ENUMERATION_SIZE:
                    self.ranges.append(EnumerationRange(variable, lower, upper, lower, upper))
                else:
                    start = float(np.clip(0.0, lower, max(lower, upper)))
                    self.ranges.append(EnumerationRange(variable, lower, upper, start, start))
        self._validate_combination_count()

    def __len__(self) -> int:
        return math.prod(int(value_range.size) for value_range in self.ranges)

    def _validate_combination_count(self) -> None:
        """Raise `NoAnswer` if the product of the sizes of `self.ranges` exceeds `self.max_combinations`."""
        combination_count = math.prod(value_range.size for value_range in self.ranges)
        if combination_count > self.max_combinations:
            widest_range = max(self.ranges, key=lambda value_range: value_range.size)
            variable = widest_range.variable.variable
            raise NoAnswer(
                f"the sum over the discrete unknowns needs {combination_count:,.0f} terms, above the limit of "
                f"{self.max_combinations:,}; the widest is `{variable.name}`, from {widest_range.lower:,.0f} to "
                f"{widest_range.upper:,.0f}, and its posterior is too wide, or improper",
                variable.span,
                f"Give `{variable.name}` a prior with a shorter tail, or let it be continuous.",
            )

    def build_state(self, columns: Sequence[FloatArray]) -> VariableValues:
        """Stack `columns`, one ``(node_count,)`` array per range, into ``(node_count, level_count)`` per variable."""
        columns_by_name: dict[str, list[FloatArray]] = {variable.name: [] for variable in self.variables}
        for value_range, column in zip(self.ranges, np.broadcast_arrays(*columns), strict=True):
            columns_by_name[value_range.variable.name].append(column)
        no_levels = np.zeros((max(map(np.size, columns), default=1), 0))
        return {name: np.stack(levels, axis=-1) if levels else no_levels for name, levels in columns_by_name.items()}

    def enumerate_combinations(self) -> list[FloatArray]:
        """Return each range's value in every combination, shape ``(combination_count,)``. The last varies fastest."""
        grids = np.meshgrid(*(value_range.values for value_range in self.ranges), indexing="ij")
        return [grid.ravel() for grid in grids]

    def _build_profile_state(self, varied_range: EnumerationRange, values: FloatArray, offset: int) -> VariableValues:
        """Build a state with `varied_range` at `values`, and every other range at `offset` above its midpoint."""
        columns = [
            values if other is varied_range else np.array(min(other.midpoint + offset, other.support_upper))
            for other in self.ranges
        ]
        return self.build_state(columns)

    def initialize_ranges(self, compute_profile: Callable[[VariableValues], FloatArray]) -> None:
        """Position each truncated range around its mass, by two passes of coordinate-wise search.

        `compute_profile` returns the log density at each node of a discrete state, maximized over some points.
        """
        truncated_ranges = [
            value_range
            for value_range in self.ranges
            if value_range.support_upper - value_range.support_lower >= _FULL_ENUMERATION_SIZE
        ]
        # The data may be impossible at the other variables' current values, so larger ones are tried too.
        offsets = _SEARCH_OFFSETS if len(self.ranges) > 1 else (0,)
        max_radius = self.max_combinations // _INITIAL_RADIUS_DIVISOR
        for value_range in truncated_ranges * 2:
            values = _build_search_values(value_range)
            if not len(values):
                continue
            profiles = [compute_profile(self._build_profile_state(value_range, values, offset)) for offset in offsets]
            log_densities = np.max(profiles, axis=0)
            likely_indices = np.flatnonzero(log_densities > log_densities.max() - _LOG_DENSITY_CUTOFF)
            if likely_indices.size:
                mode = values[log_densities.argmax()]
                value_range.lower = max(values[max(likely_indices[0] - 1, 0)], mode - max_radius)
                value_range.upper = min(values[min(likely_indices[-1] + 1, len(values) - 1)], mode + max_radius)
        self._validate_combination_count()

    def extend_ranges(self, probabilities: FloatArray) -> bool:
        """Extend each range at any end that contributes to its variance, and return whether any range changed.

        `probabilities` is the posterior of each combination, shape ``(combination_count,)``.
        """
        joint = probabilities.reshape([len(value_range.values) for value_range in self.ranges])
        has_changed = False
        for axis, value_range in enumerate(self.ranges):
            marginal = joint.sum(axis=tuple(other for other in range(joint.ndim) if other != axis))
            values = value_range.values
            contributions = marginal * ((values - marginal @ values) ** 2 + 1)
            extend_lower, extend_upper = contributions[[0, -1]] * len(values) > _VARIANCE_RTOL * contributions.sum()
            has_changed |= value_range.extend_bounds(extend_lower, extend_upper)
        self._validate_combination_count()
        return has_changed
