"""Posterior summaries, shared by the CmdStan and NumPyro scripts."""

import sys
from pathlib import Path

import numpy as np


def compute_min_effective_sample_size(draws):
    """Return the minimum ESS over the variables of `draws`, by Geyer's initial positive sequence.

    `draws` has shape ``(chain_count, draw_count, variable_count)``.
    """
    chain_count, draw_count, _ = draws.shape
    spectrum = np.fft.rfft(draws - draws.mean(axis=1, keepdims=True), 2 * draw_count, axis=1)
    covariance = np.fft.irfft(np.abs(spectrum) ** 2, axis=1)[:, :draw_count].mean(axis=0) / draw_count
    correlation = 1 - (covariance[0] - covariance) / draws.var(axis=(0, 1))
    pairs = correlation[0::2] + correlation[1::2]
    return (chain_count * draw_count / (2 * (pairs * np.cumprod(pairs > 0, axis=0)).sum(axis=0) - 1)).min()


def print_summary(variables):
    """Print summaries of `variables`, each ``(chain_count, draw_count, ...)``. `--effective` saves the minimum ESS."""
    draws = np.concatenate([np.reshape(values, (*values.shape[:2], -1)) for values in variables], axis=2)
    pooled_draws = draws.reshape(-1, draws.shape[2])
    np.savetxt(
        sys.stdout,
        np.vstack(
            [pooled_draws.mean(axis=0), pooled_draws.std(axis=0), np.quantile(pooled_draws, [0.5, 0.025, 0.975], 0)]
        ).T,
    )
    if "--effective" in sys.argv:
        Path(f"{Path(sys.argv[0]).stem}.txt").write_text(str(compute_min_effective_sample_size(draws)))
