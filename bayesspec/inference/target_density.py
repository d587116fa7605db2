"""The input of mode search, quadrature and sampling, and the three errors that they raise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesspec.errors import NoAnswer
from bayesspec.numerics.array_types import BoolArray, FloatArray

_MIN_SCALES_WITHIN_BOUNDS = 100  # An initial scale is at most the width of the bounds divided by this.
_MAX_LISTED_COORDINATES = 6  # Keeps an error message short.

type LogDensityFunction = Callable[[FloatArray], FloatArray]
"""Maps points ``(point_count, dimension)`` to log densities ``(point_count,)``."""


class ImpossibleDataError(NoAnswer):
    """The data have probability zero, so there is no posterior and the evidence is 0."""


@dataclass(frozen=True)
class TargetDensity:
    """An unnormalized density in unconstrained coordinates, with starting points and bounds."""

    log_density_function: LogDensityFunction
    """Called only within `bounds`. NaN counts as ``-inf``."""
    initial_points: FloatArray
    """Starting points, shape ``(point_count, dimension)``. Most may have negligible density."""
    bounds: FloatArray
    """Lower and upper limits, shape ``(2, dimension)``, beyond which floats cannot represent the variables."""
    coordinate_names: Sequence[str]
    progress_callback: Callable[[float], None] | None = None
    is_proper: bool = False
    """Whether the density is known to be integrable, as it is under proper priors."""
    evaluation_cost: float = 1.0
    """The approximate number of values computed for each point."""
    finite_difference_step: float = 0.05
    """The shortest finite difference, in standard deviations. Mode search has about this accuracy."""

    @property
    def dimension(self) -> int:
        """The number of coordinates."""
        return len(self.coordinate_names)

    @cached_property
    def candidate_points(self) -> FloatArray:
        """The distinct `initial_points`, clipped to `bounds`."""
        return np.unique(np.clip(np.nan_to_num(self.initial_points), *self.bounds), axis=0)

    @cached_property
    def initial_scale(self) -> FloatArray:
        """A rough scale of each coordinate: the interquartile range of `candidate_points`, or 1 where that is 0."""
        lower, upper = np.quantile(self.candidate_points, [0.25, 0.75], axis=0)
        max_scale = np.ptp(self.bounds, axis=0) / _MIN_SCALES_WITHIN_BOUNDS
        return np.where(upper > lower, np.minimum(upper - lower, max_scale), 1.0)

    def is_within_bounds(self, points: FloatArray) -> BoolArray:
        """Return whether each of `points`, shape ``(..., dimension)``, lies within `bounds`."""
        return np.all((points >= self.bounds[0]) & (points <= self.bounds[1]), axis=-1)

    def evaluate_log_density(self, points: FloatArray) -> FloatArray:
        """Return the log density at `points` ``(..., dimension)``; ``-inf`` outside `bounds` or where not finite."""
        log_densities = np.full(points.shape[:-1], -np.inf)
        is_inside = self.is_within_bounds(points)
        if is_inside.any():
            inside_points = points.reshape(-1, self.dimension) if is_inside.all() else points[is_inside]
            with np.errstate(all="ignore"):
                inside_values = self.log_density_function(inside_points)
            log_densities[is_inside] = np.where(np.isfinite(inside_values), inside_values, -np.inf)
        return log_densities

    def find_best_initial_point(self) -> FloatArray:
        """Return the candidate point with the highest density, shape ``(dimension,)``."""
        return self.candidate_points[self.evaluate_log_density(self.candidate_points).argmax()]

    def report_progress(self, fraction: float) -> None:
        """Pass the completed `fraction`, capped at 1, to `progress_callback` if there is one."""
        if self.progress_callback:
            self.progress_callback(min(1.0, fraction))

    def build_improper_error(self, axis: int) -> NoAnswer:
        """Build the error for a density whose mass does not decay along the coordinate `axis`."""
        name = self.coordinate_names[axis]
        if self.is_proper:
            return NoAnswer(
                f"the posterior of `{name}` is improper, or has mass at values too extreme for floating point",
                fix=f"Check the prior of `{name}`: a vague one may need narrowing, and a LogNormal takes logarithms.",
            )
        return NoAnswer(
            f"the posterior is improper, or too nearly so to compute: its mass does not decay along `{name}`",
            fix=f"Give `{name}` a proper prior that rules out extreme values, or add data that constrain it.",
        )

    def build_impossible_data_error(self) -> NoAnswer:
        """Build the error for a density that was zero at every point tried."""
        names = ", ".join(f"`{name}`" for name in self.coordinate_names[:_MAX_LISTED_COORDINATES])
        if self.dimension > _MAX_LISTED_COORDINATES:
            names += " ..."
        return ImpossibleDataError(
            f"the data are impossible at every value of {names} that was tried",
            fix="Check that the priors allow values under which the data can occur.",
        )

    def build_convergence_error(self, method: str, axis: int, reason: str) -> NoAnswer:
        """Build the error saying that `method` did not converge for the coordinate `axis`, because of `reason`."""
        name = self.coordinate_names[axis]
        return NoAnswer(
            f"{method} did not converge for `{name}`: {reason}",
            fix=f"Give `{name}` a more informative prior, or rewrite the model so that the data identify it.",
        )
