"""Quantiles of any distribution, as roots of its log tail probability."""

from typing import TYPE_CHECKING

import numpy as np
from scipy import special as sc

from bayesspec.numerics.array_types import BoolArray, FloatArray, FloatLike
from bayesspec.numerics.root_finding import find_root

if TYPE_CHECKING:
    from bayesspec.distributions.base import Distribution

# A jump of the CDF counts as reaching p if it falls short by less than this, which is rounding error.
PROBABILITY_TIE_RTOL = 1e-12
FULL_PRECISION_RTOL = 4e-16  # Two float spacings.
_MAX_SEARCHED_ATOMS = 32  # Atoms tested directly. Any others are left to root finding.

_MAX_SKEWNESS = 2  # That of an exponential distribution; the approximation fails beyond it.
_DIFFERENCE_STEP = 1e-5  # For the slope of the log density, relative to the local scale.
_ZERO_THRESHOLD = 1e-306  # `find_root` cannot distinguish a smaller root from 0.


def clip_quantiles_to_support(
    x: FloatArray, p: FloatArray, upper: bool, support_lower: FloatLike, support_upper: FloatLike
) -> FloatArray:
    """Clip the quantiles `x` to [`support_lower`, `support_upper`], with those bounds for a `p` of 0 or 1.

    `p` is an upper tail probability if `upper`. The result is NaN for `p` outside [0, 1].
    """
    x = np.clip(x, support_lower, support_upper)
    if np.all((p > 0) & (p < 1)):
        return x
    value_at_zero, value_at_one = (support_upper, support_lower) if upper else (support_lower, support_upper)
    return np.select([p == 0, p == 1, (p > 0) & (p < 1)], [value_at_zero, value_at_one, x], np.nan)


def approximate_quantile(distribution: Distribution, p: FloatArray, upper: BoolArray) -> FloatArray:
    """Approximate the point of `distribution` with probability `p` above it (where `upper`) or below it.

    This is the Wilson-Hilferty cube, with the skewness of a beta or gamma that is equally near the support's bounds.
    """
    location, scale = distribution.rough()
    support_lower, support_upper = distribution.support()
    skewness = np.clip(
        np.nan_to_num(2 * scale * (1 / (location - support_lower) - 1 / (support_upper - location))),
        -_MAX_SKEWNESS,
        _MAX_SKEWNESS,
    )
    t = np.where(upper, -1, 1) * sc.ndtri(p) / 6 - skewness / 36
    x = location + 2 * scale * t * (3 + skewness * t * (3 + skewness * t))
    margin = p * np.minimum(scale, support_upper - support_lower)
    return np.where(x <= support_lower, support_lower + margin, np.where(x >= support_upper, support_upper - margin, x))


def _find_quantile_atom(distribution: Distribution, p: FloatArray, upper: BoolArray) -> FloatArray:
    """Return the atom of `distribution` at which the CDF (the survival function where `upper`) jumps
    past `p`, or NaN.
    """
    quantile = np.full(p.shape, np.nan)
    for atom in distribution.atoms()[:_MAX_SEARCHED_ATOMS]:
        mass = distribution.mass_at(atom)
        cdf = distribution.cdf(atom)
        sf = distribution.sf(atom)
        crosses_cdf = (cdf >= p * (1 - PROBABILITY_TIE_RTOL)) & (cdf - mass < p * (1 - PROBABILITY_TIE_RTOL))
        crosses_sf = (sf <= p * (1 + PROBABILITY_TIE_RTOL)) & (sf + mass > p * (1 + PROBABILITY_TIE_RTOL))
        quantile = np.where(np.where(upper, crosses_sf, crosses_cdf), atom, quantile)
    return quantile


def _compute_quantile_step(
    distribution: Distribution,
    x: FloatArray,
    sign: FloatArray,
    log_tail: FloatArray,
    residual: FloatArray,
    local_scale: FloatArray,
) -> FloatArray:
    """Return a third-order step from `x` toward the quantile of `distribution`, exact for a power-law tail.

    `log_tail` is the log of the lower (`sign` 1) or upper (-1) tail at `x`, and `residual` is `sign` times its excess
    over the target. `local_scale` limits the finite-difference step.
    """
    log_density = distribution.log_density(x)
    hazard = np.exp(log_density - log_tail)
    newton_step = -residual / hazard
    neighbor = x - sign * _DIFFERENCE_STEP * np.minimum(1 / hazard, local_scale)
    if distribution.discrete:
        neighbor = np.where(sign > 0, np.floor(neighbor), np.ceil(neighbor))
    slope = (distribution.log_density(neighbor) - log_density) / (neighbor - x)
    # Fit log tail = A + B log|x - C| to the first two derivatives.
    curvature = (sign * hazard - slope) * newton_step
    return newton_step * sc.exprel(np.where(np.isfinite(curvature), curvature, 0.0))


def _evaluate_selected_tail(distribution: Distribution, x: FloatArray, upper: BoolArray) -> FloatArray:
    """Return the survival function of `distribution` at `x` where `upper`, and its CDF elsewhere."""
    if upper.all():
        return distribution.sf(x)
    if not upper.any():
        return distribution.cdf(x)
    is_active = x == x
    tail = distribution.recompute_where(np.nan, is_active & upper, lambda distribution, x: distribution.sf(x), x)
    return distribution.recompute_where(tail, is_active & ~upper, lambda distribution, x: distribution.cdf(x), x)


def find_quantile(
    distribution: Distribution, probability: FloatArray, from_above: bool, start: FloatArray | None = None
) -> FloatArray:
    """Find the smallest x with ``cdf(x) >= probability`` under `distribution`, or ``sf(x) <= probability``.

    The second applies if `from_above`. The search begins at `start`, or by default at `guess_quantile`.
    """
    support_lower, support_upper = distribution.support()
    # The search uses the smaller tail, which has more digits.
    upper = (probability > 0.5) != from_above
    smaller_tail = np.minimum(probability, 1 - probability)
    smaller_tail = np.where(smaller_tail > 0, smaller_tail, np.nan)
    p = np.broadcast_to(smaller_tail, np.broadcast_shapes(smaller_tail.shape, distribution.shape))
    sign = np.where(upper, -1.0, 1.0)
    log_p = np.log(smaller_tail)
    location, scale = distribution.rough()
    atom = (
        _find_quantile_atom(distribution, p, upper) if distribution.has_atoms and not distribution.discrete else np.nan
    )

    def compute_residual_and_step(x: FloatArray) -> tuple[FloatArray, FloatArray]:
        log_tail = np.log(np.maximum(_evaluate_selected_tail(distribution, x, upper), 0))
        residual = sign * (log_tail - log_p) + PROBABILITY_TIE_RTOL * distribution.has_atoms
        bound_distance = np.minimum(x - support_lower, support_upper - x) + distribution.discrete
        local_scale = np.minimum(scale + np.abs(x - location), bound_distance)
        arguments = x, sign, log_tail, residual, local_scale
        is_active = x == x
        if is_active.mean() > 0.5:
            return residual, _compute_quantile_step(distribution, *arguments)
        return residual, distribution.recompute_where(np.nan, is_active, _compute_quantile_step, *arguments)

    start = distribution.guess_quantile(smaller_tail, upper) if start is None else start
    start = np.where(np.isnan(start), location, start)
    start = np.where((p == p) & np.isnan(atom) & distribution.proper, start, np.nan)
    root = find_root(
        compute_residual_and_step,
        support_lower,
        support_upper,
        start,
        scale,
        rtol=FULL_PRECISION_RTOL,
        ftol=distribution.quantile_ftol,
        is_integer=distribution.discrete,
    )
    root = np.where(np.abs(root) < _ZERO_THRESHOLD, 0.0, root)
    return clip_quantiles_to_support(
        np.where(np.isnan(atom), root, atom), probability, from_above, support_lower, support_upper
    )
