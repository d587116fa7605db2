"""Detect improper priors."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from bayesspec.distributions import Mixture, Normal
from bayesspec.expressions import Term, get_constant_value
from bayesspec.model.distribution_spec import DistributionSpec


def _evaluate_constant_or_nan(expression: Term) -> ArrayLike:
    """Return the value of `expression` if it is constant, and otherwise NaN."""
    return np.nan if expression.leaves else get_constant_value(expression)


def is_improper(prior: DistributionSpec, evaluate: Callable[[Term], ArrayLike] = _evaluate_constant_or_nan) -> bool:
    """Return whether `prior` cannot be normalized at some level. A `Mixture` always counts as proper.

    `evaluate` gives the value of each parameter, or NaN if that is not known yet.
    """
    if prior.distribution_class is Mixture:
        return False
    distribution = prior.build_distribution(evaluate)
    is_flat = isinstance(distribution, Normal) and np.isinf(distribution.values["sd"]).any()
    return bool(is_flat or np.any(distribution.valid & ~distribution.proper))
