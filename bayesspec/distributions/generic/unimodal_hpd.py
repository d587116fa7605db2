"""The highest-density (HPD) interval of a unimodal distribution.

An interval is an array of shape ``(2, *shape)``: its lower and upper bounds. A NaN `probability` skips its element.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy import special as sc

from bayesspec.distributions.generic.mode_finding import evaluate_log_density
from bayesspec.distributions.generic.quantile_search import PROBABILITY_TIE_RTOL
from bayesspec.numerics.array_types import BoolArray, FloatArray, FloatLike
from bayesspec.numerics.root_finding import Jacobian, ResidualPair, find_root, find_root_2d, to_leading_axis
from bayesspec.numerics.special import recompute_where

if TYPE_CHECKING:
    from bayesspec.distributions.base import Distribution

# Log probabilities closer than this are tied.
LOG_PROBABILITY_TIE_ATOL = 1e-10
_MAX_NEWTON_ITERATIONS = 14  # Elements that need more go to the bracketed search (empirical).

_LOWER_TAIL_RTOL = 1e-13  # Relative tolerance of the search over the lower tail probability.
_EQUAL_DENSITY_ATOL = 1e-9  # Difference of log densities from which one more secant step suffices.
_FLAT_DENSITY_ATOL = 1e-12  # Log densities this close at both extremes indicate a flat density.
_DIFFERENCE_STEP = 1e-6  # For the slope of the log density, relative to the local scale.
_NEWTON_TOLERANCE = 1e-6  # Of the last step, in log density and local scales. Its error is about the square.
_MAX_START_FRACTION = 0.9  # Of the distance from the mode to a bound of the support.
_START_ITERATIONS = 2  # Steps toward the approximate density threshold, which need no CDF (empirical).
_MAX_HERMITE_STEP = 0.02  # Largest step, in local scales, whose mass is taken from Hermite's rule (empirical)...
_MAX_HERMITE_LOG_CHANGE = 0.04  # ...and its largest change of log density.
_COUNT_STEP_DIVISOR = 50  # The search over run lengths starts with steps of the scale divided by this.


def solve_where(
    distribution: Distribution,
    mask: BoolArray,
    solve: Callable[..., FloatArray],
    probability: FloatArray,
    *arguments: FloatArray,
) -> FloatArray:
    """Return ``solve(distribution, probability, *arguments)`` for the elements in `mask`, and NaN for the others.

    The result has shape ``(..., *distribution.shape)``.
    """
    if mask.all() or not distribution.separable:
        return np.where(mask, solve(distribution, np.where(mask, probability, np.nan), *arguments), np.nan)
    solved = solve(
        distribution.map(lambda array: array[mask]), probability[mask], *(argument[mask] for argument in arguments)
    )
    result = np.full((*solved.shape[:-1], *mask.shape), np.nan)
    result[..., mask] = solved
    return result


def compute_mass_outside(distribution: Distribution, lower: FloatArray, upper: FloatArray) -> FloatArray:
    """Return the probability under `distribution` outside the closed interval from `lower` to `upper`."""
    return distribution.cdf(np.nextafter(lower, -np.inf) if distribution.has_atoms else lower) + distribution.sf(upper)


def compute_interval_from_lower_tail(
    distribution: Distribution, probability: FloatArray, lower_tail: FloatArray
) -> FloatArray:
    """Return the interval of `distribution` that contains `probability` and has the mass `lower_tail` below it."""
    adjusted_tail = lower_tail * (1 + 4 * PROBABILITY_TIE_RTOL) if distribution.has_atoms else lower_tail
    return np.stack(
        [distribution.quantile(adjusted_tail), distribution.upper_quantile(np.maximum(1 - probability - lower_tail, 0))]
    )


def find_equal_density_interval(
    distribution: Distribution, probability: FloatArray, min_tail: FloatLike = 0.0, max_tail: FloatArray | None = None
) -> FloatArray:
    """Find the shortest interval of `distribution` containing `probability`, by a bracketed search on its lower tail.

    That tail lies from `min_tail` to `max_tail` (by default 1 - `probability`). The bounds have equal density unless
    the tail is at one of those limits.
    """
    max_tail = 1 - probability if max_tail is None else max_tail

    def compute_log_density_difference(lower_tail: FloatArray) -> FloatArray:
        bounds = compute_interval_from_lower_tail(distribution, probability, lower_tail)
        left, right = np.where(distribution.mass_at(bounds) > 0, np.inf, evaluate_log_density(distribution, bounds))
        return np.where(lower_tail == lower_tail, np.where(left == right, 0.0, left - right), np.nan)

    min_tail = min_tail + 0 * probability
    middle_tail = (min_tail + max_tail) / 2
    margin = _LOWER_TAIL_RTOL * (max_tail - min_tail)
    at_min = compute_log_density_difference(min_tail + margin)
    at_max = compute_log_density_difference(max_tail - margin)
    start = np.where((at_min < 0) & (at_max > 0), middle_tail, np.nan)
    root = find_root(
        compute_log_density_difference, min_tail, max_tail, start, rtol=_LOWER_TAIL_RTOL, ftol=_EQUAL_DENSITY_ATOL
    )
    is_flat = (np.abs(at_min) < _FLAT_DENSITY_ATOL) & (np.abs(at_max) < _FLAT_DENSITY_ATOL)
    lower_tail = np.select([is_flat, at_min >= 0, at_max <= 0], [middle_tail, min_tail, max_tail], root)
    return np.where(
        probability == probability, compute_interval_from_lower_tail(distribution, probability, lower_tail), np.nan
    )


@dataclass(frozen=True)
class _LocalDensity:
    """A density near the `bounds` of an interval. Each array has shape ``(2, *shape)``."""

    bounds: FloatArray
    log_density: FloatArray
    slope: FloatArray
    """Derivative of the log density."""
    scale: FloatArray
    """Distance to the mode or to the bound of the support, whichever is nearer."""

    @cached_property
    def density(self) -> FloatArray:
        """The exponential of `log_density`, which the start iterations do not need."""
        return np.exp(self.log_density)


class _HpdEquations:
    """The two equations of an HPD interval: equal densities at its bounds, and `probability` between them.

    Newton steps are expressed as changes of log density, which makes the Jacobian independent of the scale.
    """

    _local: _LocalDensity
    """At the bounds last passed to `linearize`."""
    _mass_slopes: FloatArray
    """Derivative of the interval's mass with respect to the log density at each of those bounds."""

    def __init__(self, distribution: Distribution, probability: FloatArray, mode: FloatArray) -> None:
        """Set up the equations for the interval of `distribution` around `mode` that holds `probability`."""
        self.distribution = distribution
        self.probability = probability
        self.mode = mode
        self.side = to_leading_axis([-1.0, 1.0], probability.ndim)
        self.support = np.stack([np.broadcast_to(bound, distribution.shape) for bound in distribution.support()])
        self._is_bounded = np.isfinite(self.support)
        self._mass_outside: FloatArray | None = None

    def approximate_bounds(self) -> FloatArray:
        """Return the points where the density is exp(-z^2 / 2) of its maximum, for the normal quantile z.

        They contain `probability` to second order. The result is NaN unless the density at both bounds of the support
        is lower by a factor of e.
        """
        z = sc.ndtri((1 - self.probability) / 2)
        target = self.distribution.log_density(self.mode) - z * z / 2
        max_distance = _MAX_START_FRACTION * np.abs(self.support - self.mode)
        bounds = self.mode + self.side * np.minimum(-z * self.distribution.rough()[1], max_distance)
        is_interior = (evaluate_log_density(self.distribution, self.support) < target - 1).all(axis=0)
        bounds = np.where(is_interior, bounds, np.nan)
        for _ in range(_START_ITERATIONS):
            local = self._evaluate_density(bounds)
            bounds = self._move_bounds(bounds, (target - local.log_density) / local.slope)
        return bounds

    def linearize(self, bounds: FloatArray) -> tuple[ResidualPair, Jacobian]:
        """Return the difference of log densities and the excess mass inside `bounds`, with their Jacobian."""
        local = self._evaluate_density(bounds)
        mass_outside = self._extrapolate_mass_outside(local)
        needs_cdf = np.isnan(mass_outside) & (bounds[0] == bounds[0])
        self._mass_outside = self.distribution.recompute_where(mass_outside, needs_cdf, compute_mass_outside, *bounds)
        self._local = local
        self._mass_slopes = self.side * local.density / local.slope
        residuals = local.log_density[1] - local.log_density[0], (1 - self.probability) - self._mass_outside
        return residuals, ((-1.0, 1.0), (self._mass_slopes[0], self._mass_slopes[1]))

    def apply_step(self, bounds: FloatArray, log_density_steps: FloatArray) -> tuple[FloatArray, BoolArray]:
        """Move `bounds` so as to change their log densities by `log_density_steps`; also return which converged."""
        new_bounds = self._move_bounds(bounds, log_density_steps / self._local.slope)
        is_small = np.abs(log_density_steps) < _NEWTON_TOLERANCE
        is_small &= np.abs(new_bounds - bounds) < _NEWTON_TOLERANCE * self._local.scale
        return new_bounds, (is_small & (self._mass_slopes < 0)).all(axis=0)

    def _evaluate_density(self, bounds: FloatArray) -> _LocalDensity:
        """Return the density at `bounds`, with its slope from a one-sided difference toward the mode."""
        scale = np.minimum(np.abs(bounds - self.mode), np.abs(self.support - bounds))
        neighbors = bounds - self.side * _DIFFERENCE_STEP * scale
        log_density = self.distribution.log_density(bounds)
        slope = (self.distribution.log_density(neighbors) - log_density) / (neighbors - bounds)
        return _LocalDensity(bounds, log_density, slope, scale)

    def _move_bounds(self, bounds: FloatArray, step: FloatArray) -> FloatArray:
        """Return `bounds` moved by `step`, damped so that each stays in the support and on its side of the mode."""
        # Near a bound of the support the density is a power of the distance, so the step is taken in its logarithm.
        gap = self.support - bounds
        gap_fraction = step / gap
        damping = recompute_where(1.0, self._is_bounded & (step == step), sc.exprel, -gap_fraction)
        moved = bounds + step * damping
        overshoots = self._is_bounded & (gap_fraction > 1)
        if overshoots.any():
            moved = np.where(overshoots, self.support - gap * np.exp(-gap_fraction), moved)
        return np.where((moved - self.mode) * self.side > 0, moved, (bounds + self.mode) / 2)

    def _extrapolate_mass_outside(self, local: _LocalDensity) -> FloatArray:
        """Return the mass outside the bounds of `local` from that at the previous bounds; NaN after a long step.

        Over a short step of a smooth density, Hermite's rule gives the change without another evaluation of the CDF.
        """
        mass_outside = np.full(self.probability.shape, np.nan)
        if self._mass_outside is None:
            return mass_outside
        previous = self._local
        step = local.bounds - previous.bounds
        is_short = np.abs(step) < _MAX_HERMITE_STEP * local.scale
        is_short &= np.abs(local.log_density - previous.log_density) < _MAX_HERMITE_LOG_CHANGE
        is_accurate = is_short.all(axis=0) & self.distribution.unimodal
        if not is_accurate.any():
            return mass_outside
        derivative_change = previous.density * previous.slope - local.density * local.slope
        step_mass = step * ((previous.density + local.density) / 2 + step * derivative_change / 12)
        return np.where(is_accurate, self._mass_outside - (self.side * step_mass).sum(axis=0), mass_outside)


def _find_hpd_by_newton(distribution: Distribution, probability: FloatArray, mode: FloatArray) -> FloatArray:
    """Find the HPD interval of `distribution` for `probability` around `mode` by Newton's method; NaN if it fails."""
    equations = _HpdEquations(distribution, probability, mode)
    return find_root_2d(
        equations.linearize, equations.apply_step, equations.approximate_bounds(), _MAX_NEWTON_ITERATIONS
    )


def _find_discrete_hpd(distribution: Distribution, probability: FloatArray, mode: FloatArray) -> FloatArray:
    """Find the shortest run of integers that contains `probability` under `distribution`, and includes `mode`.

    An outer search finds the run's length, and an inner one the most probable position for each length.
    """
    support_lower, support_upper = distribution.support()

    def find_best_run(count: FloatArray) -> FloatArray:
        def compute_shift_loss(first: FloatArray) -> FloatArray:
            difference = evaluate_log_density(distribution, first) - evaluate_log_density(distribution, first + count)
            return np.where(difference == difference, difference + LOG_PROBABILITY_TIE_ATOL, 0.0)

        min_first = np.maximum(support_lower, mode - count + 1)
        first = find_root(compute_shift_loss, min_first, mode, mode - count / 2, np.sqrt(count), is_integer=True)
        return np.stack([first, first + count - 1])

    def compute_log_excess(count: FloatArray) -> FloatArray:
        return np.log((1 - probability) * (1 + PROBABILITY_TIE_RTOL)) - np.log(
            compute_mass_outside(distribution, *find_best_run(count))
        )

    scale = distribution.rough()[1]
    start = -2 * sc.ndtri((1 - probability) / 2) * scale
    return find_best_run(
        find_root(
            compute_log_excess,
            1,
            support_upper - support_lower + 1,
            start,
            1 + scale / _COUNT_STEP_DIVISOR,
            is_integer=True,
        )
    )


def find_unimodal_hpd(distribution: Distribution, probability: FloatArray, mode: FloatArray) -> FloatArray:
    """Return the shortest interval that contains `probability` under the unimodal `distribution` with this `mode`."""
    if distribution.discrete:
        return _find_discrete_hpd(distribution, probability, mode)
    support_lower, support_upper = distribution.support()
    bounds = np.full((2, *probability.shape), np.nan)
    # Each solver gets the elements to which it applies and that the earlier ones left unsolved.
    for is_applicable, solve in (
        ((mode > support_lower) & (mode < support_upper), _find_hpd_by_newton),
        (
            mode == support_lower,
            lambda distribution, probability, mode: np.stack([mode, distribution.upper_quantile(1 - probability)]),
        ),
        (
            mode == support_upper,
            lambda distribution, probability, mode: np.stack([distribution.quantile(1 - probability), mode]),
        ),
        (True, lambda distribution, probability, _: find_equal_density_interval(distribution, probability)),
    ):
        is_pending = np.asarray(is_applicable & (probability == probability) & np.isnan(bounds).any(axis=0))
        if is_pending.any():
            bounds = np.where(is_pending, solve_where(distribution, is_pending, solve, probability, mode), bounds)
    return bounds
