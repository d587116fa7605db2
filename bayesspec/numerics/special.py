"""Elementwise special functions that stay accurate where the textbook formula, or `scipy.special`, loses digits."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special as sc

from bayesspec.numerics.array_types import FloatArray, FloatLike

ignore_float_errors = np.errstate(all="ignore")

LOG_2PI = float(np.log(2 * np.pi))
# A difference of terms of size n log n is accurate to 1e-10 up to this shape.
SADDLE_POINT_DENSITY_THRESHOLD = 3e4
# The saddle-point tail has relative error of order shape^-1.5. Above this shape SciPy's gamma series is truncated.
_SADDLE_POINT_TAIL_THRESHOLD = 2e5
_BETA_SADDLE_POINT_TAIL_THRESHOLD = 5 * _SADDLE_POINT_TAIL_THRESHOLD  # For both shapes (empirical).

_MIN_STIRLING_SERIES_ARGUMENT = 15  # From here, five terms of the series reach double precision.
_MAX_DEVIANCE_SERIES_SQUARE = 0.01  # Up to this squared argument, seven terms reach double precision.
_MAX_DIRECT_LOG_GAMMA_ARGUMENT = 1e3  # Above this, a difference of log-gammas loses about four digits.
_MANTISSA_SPLITTER = 134217729.0  # 2**27 + 1.
_MIN_SIGNED_ROOT_DEVIANCE = 1e-5  # Below this, the tail correction cancels and is replaced by its limit.
_MAX_ROUNDING_AMPLIFICATION = 1e5  # Factor by which a beta tail may amplify the rounding error of x.
_MIN_UNROUNDED_COMPLEMENT = 1e-5  # Below this, y has lost five digits in x = 1 - y.


def recompute_where(result: Any, mask: Any, recompute: Callable[..., FloatArray], *arguments: Any) -> FloatArray:
    """Return `result` with ``recompute(*arguments)`` where `mask` is true, evaluating only those elements.

    All arrays are broadcast together. If `mask` is all false, `result` is returned as it is.
    """
    if not np.any(mask):
        return result
    result, mask, *broadcast_arguments = np.broadcast_arrays(result, mask, *arguments)
    result = result.astype(float)
    result[mask] = recompute(*(argument[mask] for argument in broadcast_arguments))
    return result


def multiply_log(factor: FloatLike, log_value: FloatArray) -> FloatArray:
    """Return ``factor * log_value``, with 0 * inf defined as 0."""
    product = factor * log_value
    return np.where(factor == 0, 0.0, product) if np.isinf(log_value).any() else product


@ignore_float_errors
def log1mexp(x: FloatLike) -> FloatArray:
    """Return ``log(1 - exp(x))`` for `x` <= 0."""
    # The two forms are equally accurate at -log(2).
    return np.where(x > -0.693, np.log(-np.expm1(x)), np.log1p(-np.exp(x)))


@ignore_float_errors
def log_sum_exp(log_values: FloatArray, axis: int = 0) -> FloatArray:
    """Return ``log(sum(exp(log_values)))`` along `axis`, in a third of the passes of SciPy's `logsumexp`."""
    maximum = log_values.max(axis=axis, keepdims=True, initial=-np.inf)
    maximum = np.where(np.isfinite(maximum), maximum, 0.0)
    return np.log(np.exp(log_values - maximum).sum(axis=axis)) + maximum.squeeze(axis)


@ignore_float_errors
def stirling_error(x: FloatLike) -> FloatArray:
    """Return the error of Stirling's formula at `x`: log Gamma(x) - ((x - 1/2) log x - x + log(2 pi) / 2)."""
    r = 1 / (x * x)
    series = (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r * (1 / 1680 - r / 1188)))) / x
    return recompute_where(
        series, x < _MIN_STIRLING_SERIES_ARGUMENT, lambda x: sc.gammaln(x) - (x - 0.5) * np.log(x) + x - LOG_2PI / 2, x
    )


@ignore_float_errors
def compute_deviance(count: FloatLike, expected: FloatLike, excess: FloatLike) -> FloatArray:
    """Return ``count * log(count / expected) - excess`` without cancellation.

    `excess` is ``count - expected``, which the caller knows more accurately than that subtraction gives.
    """
    v = excess / (count + expected)
    w = v * v
    series = 1 / 3 + w * (1 / 5 + w * (1 / 7 + w * (1 / 9 + w * (1 / 11 + w * (1 / 13 + w / 15)))))
    return recompute_where(
        v * (excess + 2 * count * w * series),
        w > _MAX_DEVIANCE_SERIES_SQUARE,
        lambda k, m, d: k * (np.log(k) - np.log(m)) - d,
        count,
        expected,
        excess,
    )


@ignore_float_errors
def log_rising_factorial(x: FloatLike, k: FloatLike) -> FloatArray:
    """Return log Gamma(`x` + `k`) - log Gamma(`x`), without cancellation at large `x`."""

    def compute_by_stirling(x: FloatArray, k: FloatArray) -> FloatArray:
        return (x - 0.5) * np.log1p(k / x) + k * (np.log(x + k) - 1) + stirling_error(x + k) - stirling_error(x)

    return recompute_where(
        sc.gammaln(x + k) - sc.gammaln(x), np.greater(x, _MAX_DIRECT_LOG_GAMMA_ARGUMENT), compute_by_stirling, x, k
    )


@ignore_float_errors
def log_beta(a: FloatLike, b: FloatLike) -> FloatArray:
    """Return log B(`a`, `b`), accurately also where one shape is far larger than the other."""

    def compute_by_stirling(a: FloatArray, b: FloatArray) -> FloatArray:
        small = np.minimum(a, b)
        large = np.maximum(a, b)
        return sc.gammaln(small) - log_rising_factorial(large, small)

    total = a + b
    return recompute_where(
        sc.gammaln(a) + sc.gammaln(b) - sc.gammaln(total),
        total > SADDLE_POINT_DENSITY_THRESHOLD,
        compute_by_stirling,
        a,
        b,
    )


def _split_mantissa(x: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Split `x` into a high and a low part of at most 26 bits each, whose products are exact."""
    scaled = x * _MANTISSA_SPLITTER
    high = scaled - (scaled - x)
    return high, x - high


def _compute_beta_deviance(a: FloatArray, b: FloatArray, x: FloatArray, y: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the deviance of counts `a`, `b` from probabilities `x`, `y` = 1 - x, and the excess a - (a + b) x.

    The excess uses Dekker's exact product.
    """
    is_flipped = x > y
    count = np.where(is_flipped, b, a)
    fraction = np.minimum(x, y)
    n = a + b
    n1, n2 = _split_mantissa(n)
    s1, s2 = _split_mantissa(fraction)
    product = n * fraction
    rounding_error = (
        ((n1 * s1 - product) + n1 * s2 + n2 * s1) + n2 * s2 + (np.minimum(a, b) - (n - np.maximum(a, b))) * fraction
    )
    excess = np.where(is_flipped, -1, 1) * ((count - product) - np.nan_to_num(rounding_error))
    return compute_deviance(a, n * x, excess) + compute_deviance(b, n * y, -excess), excess


def _compute_saddle_point_log_beta_density(a: FloatArray, b: FloatArray, x: FloatArray, y: FloatArray) -> FloatArray:
    """Return the Beta(`a`, `b`) log density at `x` = 1 - `y`, in Loader's saddle-point form."""
    errors = stirling_error(a + b) - stirling_error(a) - stirling_error(b)
    value = (np.log(a / (a + b) * b) - LOG_2PI) / 2 + errors - _compute_beta_deviance(a, b, x, y)[0] - np.log(x * y)
    return np.where(x * y == 0, -np.inf, value)


@ignore_float_errors
def compute_complementary_logs(x: FloatLike, y: FloatLike) -> tuple[FloatArray, FloatArray]:
    """Return ``log(x)`` and ``log(y)`` for `x` + `y` = 1, both computed from the smaller of the two."""
    return np.where(x > y, np.log1p(-y), np.log(x)), np.where(x > y, np.log(y), np.log1p(-x))


@ignore_float_errors
def log_beta_density(
    a: FloatLike, b: FloatLike, x: FloatLike, y: FloatLike | None = None, log_normalizer: FloatLike | None = None
) -> FloatArray:
    """Return the Beta(`a`, `b`) log density at `x`, in Loader's saddle-point form at large shapes.

    `y` is an optional, more accurate 1 - x. `log_normalizer` is an optional precomputed log B(a, b), which the
    saddle-point form does not use.
    """
    log_x, log_y = (np.log(x), np.log1p(-x)) if y is None else compute_complementary_logs(x, y)
    direct = (
        multiply_log(a - 1, log_x)
        + multiply_log(b - 1, log_y)
        - (log_beta(a, b) if log_normalizer is None else log_normalizer)
    )
    return recompute_where(
        direct,
        (a > SADDLE_POINT_DENSITY_THRESHOLD) & (b > SADDLE_POINT_DENSITY_THRESHOLD),
        _compute_saddle_point_log_beta_density,
        a,
        b,
        x,
        1 - x if y is None else y,
    )


@ignore_float_errors
def log_binomial_pmf(k: FloatLike, n: FloatLike, p: FloatLike, q: FloatLike | None = None) -> FloatArray:
    """Return the log probability of `k` successes in `n` trials of probability `p`; `q` is an accurate 1 - p."""
    a = k + 1
    b = n - k + 1
    log_density = log_beta_density(a, b, p, q, log_beta(a, b) + np.log1p(n))
    # The saddle-point form ignores the given normalizer.
    is_saddle_point = (a > SADDLE_POINT_DENSITY_THRESHOLD) & (b > SADDLE_POINT_DENSITY_THRESHOLD)
    return log_density - np.where(is_saddle_point, np.log1p(n), 0.0)


@ignore_float_errors
def log_gamma_density(shape: FloatLike, x: FloatLike, rate: FloatLike = 1.0) -> FloatArray:
    """Return the Gamma(`shape`, `rate`) log density at `x`, in Loader's saddle-point form at large shapes."""

    def compute_saddle_point(a: FloatArray, x: FloatArray, rate: FloatArray) -> FloatArray:
        z = x * rate
        value = (np.log(a) - LOG_2PI) / 2 - stirling_error(a) - compute_deviance(a, z, a - z) - np.log(x)
        return np.where((z == 0) | (z == np.inf), -np.inf, value)

    direct = multiply_log(shape - 1, np.log(x)) - rate * x + (shape * np.log(rate) - sc.gammaln(shape))
    return recompute_where(
        direct, np.greater(shape, SADDLE_POINT_DENSITY_THRESHOLD), compute_saddle_point, shape, x, rate
    )


def _compute_saddle_point_tail(
    deviances: FloatArray, z_score: FloatArray, skewness: FloatArray, upper: bool
) -> FloatArray:
    """Return the Lugannani-Rice tail probability from `deviances`, `z_score` and `skewness`; the upper if `upper`."""
    w = np.sign(z_score) * np.sqrt(2 * deviances)
    correction = np.where(np.abs(w) < _MIN_SIGNED_ROOT_DEVIANCE, skewness / 6, 1 / w - 1 / z_score) * np.exp(
        -deviances - LOG_2PI / 2
    )
    return np.clip(sc.ndtr(-w) - correction if upper else sc.ndtr(w) + correction, 0, 1)


@ignore_float_errors
def compute_gamma_tail(shape: FloatLike, x: FloatLike, upper: bool) -> FloatArray:
    """Return the Gamma(`shape`, 1) probability above `x` if `upper`, else below it."""

    def compute_saddle_point(a: FloatArray, x: FloatArray) -> FloatArray:
        return _compute_saddle_point_tail(compute_deviance(a, x, a - x), (x - a) / np.sqrt(a), 2 / np.sqrt(a), upper)

    is_large = (shape > _SADDLE_POINT_TAIL_THRESHOLD) & (x < np.inf)
    incomplete_gamma = sc.gammaincc if upper else sc.gammainc
    direct = incomplete_gamma(shape, np.where(is_large, np.nan, x))
    return recompute_where(direct, is_large, compute_saddle_point, shape, x)


@ignore_float_errors
def compute_beta_tail(a: FloatLike, b: FloatLike, x: FloatLike, y: FloatLike, upper: bool) -> FloatArray:
    """Return the Beta(`a`, `b`) probability above `x` if `upper`, else below it. `y` is an accurate 1 - x."""

    def compute_saddle_point(a: FloatArray, b: FloatArray, x: FloatArray, y: FloatArray) -> FloatArray:
        deviances, excess = _compute_beta_deviance(a, b, x, y)
        sd = np.sqrt(a / (a + b) * b)
        return _compute_saddle_point_tail(deviances, -excess / sd, 2 * (b - a) / (a + b) / sd, False)

    if upper:
        a, b, x, y = b, a, y, x
    is_large = (a > _BETA_SADDLE_POINT_TAIL_THRESHOLD) & (b > _BETA_SADDLE_POINT_TAIL_THRESHOLD)
    # betaincc is several times slower, so it is used only where the rounding error of x matters.
    needs_complement = (x > y) & ((a > _MAX_ROUNDING_AMPLIFICATION) | (y < _MIN_UNROUNDED_COMPLEMENT)) & ~is_large
    result = sc.betainc(a, b, np.where(is_large | needs_complement, np.nan, x))
    result = recompute_where(result, needs_complement, sc.betaincc, b, a, y)
    return recompute_where(result, is_large, compute_saddle_point, a, b, x, y)
