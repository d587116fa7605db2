"""Find the mode of a density that may have a pole with negligible mass."""

import numpy as np

from bayesspec.distributions import Distribution, Truncated
from bayesspec.numerics.array_types import FloatArray

_EXCLUDED_TAIL_PROBABILITY = 0.01  # On each side. A pole with less mass than this is not reported as the mode.


def find_central_mode(distribution: Distribution, fallback: FloatArray) -> FloatArray:
    """Return the mode of `distribution` within its central 98% interval, or `fallback` where that is on a bound."""
    lower = distribution.quantile(_EXCLUDED_TAIL_PROBABILITY)
    upper = distribution.upper_quantile(_EXCLUDED_TAIL_PROBABILITY)
    mode = Truncated(distribution, lower, upper).mode()
    return np.where((mode > lower) & (mode < upper), mode, fallback)
