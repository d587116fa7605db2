"""Sums, moments and diagnostics of importance weights. `log_weights` is unnormalized, of shape ``(draw_count,)``."""

import numpy as np

from bayesspec.numerics.array_types import FloatArray, IndexArray

_TEMPERING_BACKOFF_FACTOR = 1.3  # Ratio of successive trial exponents (empirical).


def sum_log_weights(log_weights: FloatArray) -> float:
    """Return ``log(sum(exp(log_weights)))`` as a float, without the overhead of `scipy.special.logsumexp`."""
    maximum = log_weights.max(initial=-np.inf)
    return float(maximum + np.log(np.exp(log_weights - maximum).sum()) if np.isfinite(maximum) else maximum)


def normalize_log_weights(log_weights: FloatArray) -> FloatArray:
    """Return `log_weights` shifted so that their exponentials sum to 1."""
    shifted = log_weights - log_weights.max()
    return shifted - sum_log_weights(shifted)


def compute_weighted_moments(points: FloatArray, log_weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the mean and covariance of `points`, shape ``(draw_count, dimension)``, under `log_weights`."""
    weights = np.exp(normalize_log_weights(log_weights))
    mean = weights @ points
    centered = points - mean
    return mean, (centered.T * weights) @ centered


def compute_effective_sample_size(log_weights: FloatArray) -> float:
    """Return Kish's effective sample size of `log_weights`, or 0 if none is finite."""
    if not np.isfinite(log_weights).any():
        return 0.0
    return float(1 / np.exp(2 * normalize_log_weights(log_weights)).sum())


def find_tempering_exponent(log_weights: FloatArray, max_exponent: float, min_ess_fraction: float) -> float:
    """Find an exponent for the weights that preserves their effective sample size (ESS).

    Starting at `max_exponent`, the exponent is divided by a constant factor until the ESS is at least
    `min_ess_fraction` of the number of finite `log_weights`. The largest valid exponent may be higher.
    """
    finite_log_weights = log_weights[np.isfinite(log_weights)]
    min_ess = min_ess_fraction * len(finite_log_weights)
    exponent = max_exponent
    while compute_effective_sample_size(exponent * finite_log_weights) < min_ess:
        exponent /= _TEMPERING_BACKOFF_FACTOR
    return exponent


def resample_systematic(rng: np.random.Generator, log_weights: FloatArray, count: int) -> IndexArray:
    """Return `count` sorted draw indices, by systematic resampling of `log_weights` with one uniform from `rng`."""
    cumulative = np.cumsum(np.exp(normalize_log_weights(log_weights)))
    return np.searchsorted(cumulative, (np.arange(count) + rng.random()) / count * cumulative[-1])


def estimate_pareto_k(log_weights: FloatArray) -> float:
    """Estimate the Pareto shape k of the upper tail of ``exp(log_weights)``; inf if the fit is undefined.

    This is the diagnostic of Vehtari et al. (2024), with the estimator of Zhang and Stephens (2009).
    """
    tail_size = int(min(len(log_weights) / 5, 3 * np.sqrt(len(log_weights))))
    tail = np.exp(np.sort(log_weights)[-tail_size - 1 :] - log_weights.max())
    excess = tail[1:] - tail[0]
    grid_size = 30 + int(np.sqrt(tail_size))
    thetas = 1 / excess[-1] + (1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))) / (3 * excess[tail_size // 4])
    shapes = np.log1p(-thetas[:, None] * excess).mean(axis=1)
    log_likelihoods = tail_size * (np.log(-thetas / shapes) - shapes - 1)
    theta = np.exp(normalize_log_weights(log_likelihoods)) @ thetas
    return float(np.nan_to_num(np.log1p(-theta * excess).mean(), nan=np.inf))
