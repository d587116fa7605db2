"""Find the member of a two-parameter family that has a given equal-tailed interval."""

import numpy as np
from scipy import special as sc

from bayesspec.distributions.base import Distribution
from bayesspec.distributions.parameters import Domain
from bayesspec.numerics.array_types import BoolArray, FloatArray
from bayesspec.numerics.root_finding import Jacobian, ResidualPair, find_root_2d, to_leading_axis
from bayesspec.numerics.special import ignore_float_errors

_START_COUNT = 6  # The best points of the start grid, which are refined together (empirical).
_LINE_SEARCH_FRACTIONS = 2.0 ** -np.arange(12)  # Fractions of the Newton step that are compared.

_LOG_START_VALUES = np.arange(-8, 16, 1.5)  # Parameters from 3e-4 to 2e6.
_DIFFERENCE_STEP = 1e-6  # For the forward-difference Jacobian, in log units or interval widths.
_MAX_NEWTON_ITERATIONS = 60  # Empirical.
_RESIDUAL_TOLERANCE = 1e-13  # Near the rounding error of the quantiles.
_STALLED_RESIDUAL_TOLERANCE = 1e-7  # Accepted once a step no longer halves the residual.


def _constrain_to_domain(domain: Domain, unconstrained: FloatArray) -> FloatArray:
    """Map `unconstrained` from the real line into `domain`, by a logistic or exponential function if it is bounded."""
    lower = domain.lower
    upper = domain.upper
    if np.isfinite(upper):
        return (
            lower + (upper - lower) * sc.expit(unconstrained) if np.isfinite(lower) else upper - np.exp(unconstrained)
        )
    return lower + np.exp(unconstrained) if np.isfinite(lower) else unconstrained


def _generate_start_values(domain: Domain, lower: float, upper: float) -> FloatArray:
    """Return unconstrained start values for a parameter in `domain`, from the interval `lower` to `upper`.

    They are locations and scales derived from the interval and, for a bounded domain, a grid of magnitudes.
    """
    middle = (lower + upper) / 2
    width = upper - lower
    if np.isinf(domain.lower) and np.isinf(domain.upper):
        unconstrained = np.r_[
            0, middle, middle - width, middle + width, np.log(abs(middle)), np.log(abs(lower * upper)) / 2
        ]
    else:
        log_magnitude, log_width, log_relative_width = log_scales = np.log(
            [abs(middle), width, np.divide(width, abs(middle))]
        )
        combinations = [
            log_magnitude - 2 * log_relative_width,
            log_width - 2 * log_relative_width,
            -log_magnitude - 2 * log_relative_width,
        ]
        unconstrained = np.r_[_LOG_START_VALUES, log_scales, -log_scales, -2 * log_scales, combinations]
    return unconstrained[np.isfinite(unconstrained)]


def _validate_interval(cls: type[Distribution], lower: float, upper: float, mass: float) -> None:
    """Raise `ValueError` unless `cls` is continuous with two scalar parameters, `mass` is in (0, 1), and `lower` to
    `upper` is an interval inside its domain.
    """
    name = cls.__name__
    domain = cls.domain
    if (
        len(cls.parameters) != 2
        or cls.rank
        or domain.is_integer
        or any(p.rank or p.domain.is_integer for p in cls.parameters)
    ):
        raise ValueError(f"an interval fixes only a continuous distribution with two parameters, and {name} is not one")
    if not 0 < mass < 1:
        raise ValueError(f"mass must lie between 0 and 1, not {mass:g}")
    if not lower < upper:
        raise ValueError(f"lower ({lower:g}) must be below upper ({upper:g})")
    if not domain.lower < lower < upper < domain.upper:
        raise ValueError(f"the interval of a {name} must lie strictly between {domain.lower:g} and {domain.upper:g}")


def _compute_residual_norm(residuals: FloatArray) -> FloatArray:
    """Return the norm of the location and log-width `residuals` on axis 0, with the first compressed; inf for NaN."""
    return np.nan_to_num(np.hypot(np.arcsinh(residuals[0]), residuals[1]), nan=np.inf)


class _IntervalEquations:
    """The two equations that give a distribution of class `cls` the probability `tail` beyond `lower` and `upper`.

    Their variables, `unconstrained`, are the two parameters mapped to the real line, of shape ``(2, *batch)``.
    """

    def __init__(self, cls: type[Distribution], lower: float, upper: float, tail: float) -> None:
        """Set up the equations for the `cls` with probability `tail` below `lower` and above `upper`."""
        self.distribution_class = cls
        self.domains = [parameter.domain for parameter in cls.parameters]
        self.tail = tail
        self.lower, self.upper = self._unconstrain_value(np.array([lower, upper]))
        self.width = self.upper - self.lower
        is_unbounded = [np.isinf(domain.lower) and np.isinf(domain.upper) for domain in self.domains]
        self.difference_steps = _DIFFERENCE_STEP * np.where(is_unbounded, self.width, 1)
        self._best_residual_norm = np.inf

    def build_distribution(self, unconstrained: FloatArray) -> Distribution:
        """Return the distribution whose parameters are `unconstrained`, mapped into their domains."""
        return self.distribution_class(*map(_constrain_to_domain, self.domains, unconstrained, strict=True))

    def _unconstrain_value(self, x: FloatArray) -> FloatArray:
        """Map `x` from the distribution's domain to the real line."""
        domain = self.distribution_class.domain
        lower_part = np.log(x - domain.lower) if np.isfinite(domain.lower) else x
        return lower_part - (np.log(domain.upper - x) if np.isfinite(domain.upper) else 0)

    def compute_residuals(self, unconstrained: FloatArray) -> FloatArray:
        """Return the errors in the interval's location and log width, which are nearly linear in `unconstrained`."""
        distribution = self.build_distribution(unconstrained)
        lower = self._unconstrain_value(distribution.quantile(self.tail))
        upper = self._unconstrain_value(distribution.upper_quantile(self.tail))
        location_error = (lower + upper - self.lower - self.upper) / self.width
        return np.stack([location_error, np.log((upper - lower) / self.width)])

    def linearize(self, unconstrained: FloatArray) -> tuple[ResidualPair, Jacobian]:
        """Return the residuals at `unconstrained`, shape ``(2, start_count)``, and their forward differences."""
        offsets = np.c_[np.zeros(2), np.diag(self.difference_steps)]
        residuals, *perturbed = self.compute_residuals(unconstrained[:, None] + offsets[..., None]).swapaxes(0, 1)
        self._best_residual_norm = _compute_residual_norm(residuals).min()
        a, c = (perturbed[0] - residuals) / self.difference_steps[0]
        b, d = (perturbed[1] - residuals) / self.difference_steps[1]
        return (residuals[0], residuals[1]), ((a, b), (c, d))

    def search_line(self, unconstrained: FloatArray, steps: FloatArray) -> tuple[FloatArray, BoolArray]:
        """Move each start in `unconstrained` by the fraction of `steps` with the smallest residual.

        Returns the new points, and a mask that marks the best of them if it has converged.
        """
        trials = unconstrained[:, None] + to_leading_axis(_LINE_SEARCH_FRACTIONS, 1) * np.nan_to_num(steps)[:, None]
        norms = _compute_residual_norm(self.compute_residuals(trials))
        start_indices = np.arange(unconstrained.shape[1])
        is_stalled = self._best_residual_norm / 2 < norms.min() < _STALLED_RESIDUAL_TOLERANCE
        has_converged = norms.min() < _RESIDUAL_TOLERANCE or is_stalled
        is_best = start_indices == norms.min(axis=0).argmin()
        return trials[:, norms.argmin(axis=0), start_indices], is_best & has_converged


@ignore_float_errors
def elicit_from_interval(cls: type[Distribution], lower: float, upper: float, mass: float) -> Distribution:
    """Return the distribution of class `cls` with (1 - `mass`) / 2 below `lower` and as much above `upper`.

    Raises `ValueError` if the arguments are invalid or no such distribution is found.
    """
    lower = float(lower)
    upper = float(upper)
    mass = float(mass)
    _validate_interval(cls, lower, upper, mass)
    equations = _IntervalEquations(cls, lower, upper, tail=(1 - mass) / 2)
    start_values = [_generate_start_values(domain, lower, upper) for domain in equations.domains]
    grid = np.stack(np.meshgrid(*start_values)).reshape(2, -1)
    ranking = np.argsort(_compute_residual_norm(equations.compute_residuals(grid)))
    starts = grid[:, ranking[:_START_COUNT]]
    roots = find_root_2d(equations.linearize, equations.search_line, starts, _MAX_NEWTON_ITERATIONS, stop_at_first=True)
    is_converged = ~np.isnan(roots[0])
    if not is_converged.any():
        raise ValueError(f"no {cls.__name__} has {mass:g} of its mass from {lower:g} to {upper:g} with equal tails")
    return equations.build_distribution(roots[:, is_converged.argmax()])
