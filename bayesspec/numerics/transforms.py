"""An unconstrained coordinate in which poles at the bounds of a support, and heavy tails, are smooth."""

import numpy as np
from scipy.special import expit

from bayesspec.numerics.array_types import FloatArray

_UNBOUNDED, _LOWER_BOUNDED, _UPPER_BOUNDED, _DOUBLY_BOUNDED = range(4)

_MAX_EXPONENT = 700  # exp() of this is still finite.
_MAX_LOG_ODDS = 36  # expit() of this is still below 1.


class SupportTransform:
    """Maps (`lower`, `upper`) to the real line: by log, logit, or if unbounded arcsinh((x - `location`) / `scale`)."""

    def __init__(self, lower: FloatArray, upper: FloatArray, location: FloatArray, scale: FloatArray) -> None:
        """Choose the map for each element by which of `lower` and `upper` is finite, with `location` and `scale`."""
        self.lower = lower
        self.upper = upper
        self.location = location
        self.scale = scale
        self.support_type = _LOWER_BOUNDED * np.isfinite(lower) + _UPPER_BOUNDED * np.isfinite(upper)

    def to_unconstrained(self, x: FloatArray) -> FloatArray:
        """Return the unconstrained coordinate of `x`, clipped to the range that `to_constrained` can invert."""
        lower_log_distance = np.log(x - self.lower)
        upper_log_distance = -np.log(self.upper - x)
        unconstrained = np.choose(
            self.support_type,
            [
                np.arcsinh((x - self.location) / self.scale),
                lower_log_distance,
                upper_log_distance,
                lower_log_distance + upper_log_distance,
            ],
        )
        return np.clip(
            unconstrained, -_MAX_EXPONENT, np.where(self.support_type == _DOUBLY_BOUNDED, _MAX_LOG_ODDS, _MAX_EXPONENT)
        )

    def to_constrained(self, t: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the point of the support at the unconstrained coordinate `t`, and its derivative in `t`."""
        first_type, *other_types = np.unique(self.support_type).tolist()
        x, slope = self._constrain_by_support_type(first_type, t)
        for support_type in other_types:
            other_x, other_slope = self._constrain_by_support_type(support_type, t)
            x = np.where(self.support_type == support_type, other_x, x)
            slope = np.where(self.support_type == support_type, other_slope, slope)
        return x, slope

    def _constrain_by_support_type(self, support_type: int, t: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return `to_constrained` of `t` as if every element had `support_type`."""
        if support_type == _UNBOUNDED:
            return self.location + self.scale * np.sinh(t), self.scale * np.cosh(t)
        if support_type == _DOUBLY_BOUNDED:
            width = self.upper - self.lower
            fraction = expit(t)
            return self.lower + width * fraction, width * fraction * expit(-t)
        distance = np.exp(t if support_type == _LOWER_BOUNDED else -t)
        return self.lower + distance if support_type == _LOWER_BOUNDED else self.upper - distance, distance
