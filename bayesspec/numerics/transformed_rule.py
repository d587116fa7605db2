"""A change of variable for the trapezoid rule, for integrands with endpoint singularities or heavy tails."""

import numpy as np

from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.special import ignore_float_errors

_MIN_RELATIVE_BOUND_DISTANCE = 1e-14
"""Smallest distance from a bound, relative to its magnitude, that floats resolve."""

_MAX_BOUND_DISTANCE = 1e3  # In widths of the integrand's support. Infinite bounds are moved in to here.
_MAX_RELATIVE_SCALE = 1.2  # Limits the node spacing in log odds when `scale` spans the interval (empirical).


class SinhLogitTransform:
    """Maps [0, 1] into (`lower`, `upper`), so that the log odds of the result are a scaled sinh of a linear function.

    The integrand is concentrated within about `scale` of `location`, and negligible outside (`support_lower`,
    `support_upper`).
    """

    @ignore_float_errors
    def __init__(
        self,
        lower: FloatArray,
        upper: FloatArray,
        location: FloatArray,
        scale: FloatArray,
        support_lower: FloatArray,
        support_upper: FloatArray,
    ) -> None:
        """Fit a map from (0, 1) to the interval `lower` to `upper` that is densest within `scale` of `location`."""
        max_distance = _MAX_BOUND_DISTANCE * (support_upper - support_lower)
        lower = np.maximum(lower, support_lower - max_distance)
        upper = np.minimum(upper, support_upper + max_distance)
        margin = np.minimum(scale, (upper - lower) / 2) / 2
        self._lower = lower
        self.location = np.clip(location, lower + margin, upper - margin)
        width_below, width_above = self._width_below, self._width_above = self.location - lower, upper - self.location
        self._log_odds_scale = 2 * np.minimum(scale / width_below + scale / width_above, _MAX_RELATIVE_SCALE)
        lower_gap = np.where(
            support_lower > lower, support_lower - lower, _MIN_RELATIVE_BOUND_DISTANCE * (np.abs(lower) + width_below)
        )
        upper_gap = np.maximum(upper - support_upper, _MIN_RELATIVE_BOUND_DISTANCE * (np.abs(upper) + width_above))
        log_odds_bounds = (
            np.log(lower_gap / (width_below + width_above - lower_gap) * width_above / width_below),
            np.log((width_below + width_above - upper_gap) / upper_gap * width_above / width_below),
        )
        self._min_coordinate, self._max_coordinate = (
            np.arcsinh(bound / self._log_odds_scale) for bound in log_odds_bounds
        )

    @ignore_float_errors
    def compute_points_and_jacobian(self, fraction: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the points to which `fraction`, in [0, 1], maps, and their derivatives with respect to it."""
        width_below = self._width_below
        width_above = self._width_above
        length = self._max_coordinate - self._min_coordinate
        sinh = np.sinh(self._min_coordinate + length * fraction)
        log_odds = self._log_odds_scale * sinh
        odds = np.exp(log_odds)
        harmonic_width = 1 / (1 / width_below + odds / width_above)
        lower_distance = odds * harmonic_width * (1 + width_below / width_above)
        points = np.where(
            lower_distance < width_below / 2,
            self._lower + lower_distance,
            self.location + np.expm1(log_odds) * harmonic_width,
        )
        return points, lower_distance * harmonic_width * np.sqrt(1 + sinh * sinh) * (
            self._log_odds_scale * length / width_below
        )
