"""The point mass, and the improper flat densities."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesspec.distributions.analytic import AnalyticDistribution
from bayesspec.distributions.base import Distribution
from bayesspec.distributions.location_scale import Uniform
from bayesspec.distributions.parameters import EXTENDED_REAL, POSITIVE, REAL, Parameter, ParameterValues
from bayesspec.numerics.array_types import BoolArray, FloatArray, FloatLike


class Point(AnalyticDistribution):
    """All probability at `value`."""

    parameters = (Parameter("value", REAL),)
    has_atoms = True
    value: ArrayLike

    def __init__(self, value: ArrayLike) -> None:
        """Place all probability at `value`. The distribution is discrete if every value is an integer."""
        super().__init__(value)
        self.discrete = not np.any(self.value > np.floor(self.value))

    @staticmethod
    def get_parameter_dependent_bounds(values: ParameterValues) -> tuple[Any, Any]:
        """Return the `value` in `values` as both the lower and the upper bound of the support."""
        return values["value"], values["value"]

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return 0, the log probability of the only value `x` in the support."""
        return 0 * x

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return NaN for any `x` and `upper`: the caller resolves the tails at and beyond the support's bounds."""
        return x * np.nan

    _log_tail_probability = _tail_probability

    def mass_at(self, x: Any) -> FloatArray:
        """Return P(X == `x`) for the point mass."""
        return np.exp(self.log_density(x))

    def log_probability_between(self, a: Any, b: Any) -> FloatArray:
        """Return log P(`a` < X < `b`) for the point mass."""
        is_inside = (a < self.value) & (self.value < b)
        return self._mask_and_broadcast(np.log(1.0 * is_inside), self.valid & (a == a) & (b == b))

    def _invert_tail(self, p: FloatArray, upper: bool) -> FloatArray:
        """Return `value`, which is the quantile for every `p` and either `upper`."""
        return self.value + 0 * p

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the point mass."""
        return self.value, 0.0

    def rough(self) -> tuple[FloatArray, FloatArray]:
        """Return the value and a width of 0."""
        return self.mean(), self.variance()

    def atoms(self) -> FloatArray:
        """Return the values of the point mass that have positive probability, ``(atom_count, *shape)``."""
        return self.mean()[None]

    def transform_affine(self, scale: FloatLike, shift: FloatLike) -> Distribution | None:
        """Return the point mass of ``scale * X + shift``, or None if there is none."""
        return Point(self.value * scale + shift)


class ImproperDistribution(AnalyticDistribution):
    """An unnormalized density. `log_density` and `log_probability_between` are defined; tails and moments are NaN."""

    def _is_normalizable(self) -> BoolArray | bool:
        """Return False: the density has no finite integral."""
        return False

    def _compute_log_measure(self, a: FloatArray, b: FloatArray) -> FloatArray:
        """Return the log integral of the density from `a` to `b`, both within the support."""
        raise NotImplementedError

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return NaN for any `x` and `upper`, since an improper density has no tail probabilities."""
        return x * np.nan

    _log_tail_probability = _tail_probability

    def _invert_tail(self, p: FloatArray, upper: bool) -> FloatArray:
        """Return NaN for any `p` and `upper`, since an improper density has no quantiles."""
        return p * np.nan

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return NaN for the mean and the variance, which do not exist."""
        return np.nan, np.nan

    def log_probability_between(self, a: Any, b: Any) -> FloatArray:
        """Return the log integral of the unnormalized density from `a` to `b`, within its support."""
        support_lower, support_upper = self.support()
        a = np.maximum(a, support_lower)
        b = np.minimum(b, support_upper)
        return np.where(a >= b, -np.inf, self._compute_log_measure(a, b))

    @cached_property
    def _location_and_scale(self) -> tuple[FloatArray, FloatArray]:
        """A start for searches: the point of the support nearest to 1, and a width of at most 1."""
        support_lower, support_upper = self.support()
        return np.clip(1.0, support_lower, support_upper), np.minimum(1.0, support_upper - support_lower)

    rough = Distribution.rough


class Flat(ImproperDistribution):
    """Density 1, between optional bounds."""

    parameters = (
        Parameter("lower", EXTENDED_REAL, named=True, default=-np.inf),
        Parameter("upper", EXTENDED_REAL, named=True, default=np.inf),
    )
    get_parameter_dependent_bounds = staticmethod(Uniform.get_parameter_dependent_bounds)
    get_parameter_constraints = staticmethod(Uniform.get_parameter_constraints)

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return 0, the unnormalized log density at every `x` in the support."""
        return 0 * x

    def _compute_log_measure(self, a: FloatArray, b: FloatArray) -> FloatArray:
        """Return the log integral of the density from `a` to `b`: the log of the interval's length."""
        return np.log(b - a)


class LogFlat(ImproperDistribution):
    """Density 1 / x on the positive numbers."""

    domain = POSITIVE

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the unnormalized log density -log `x`; -inf at 0."""
        return np.where(x == 0, -np.inf, -np.log(x))

    def _compute_log_measure(self, a: FloatArray, b: FloatArray) -> FloatArray:
        """Return the log integral of 1 / x from `a` to `b`."""
        return np.log(np.log1p((b - a) / a))
