"""Weighted draws in independent batches, and the random streams that one seed provides."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from bayesspec.numerics.array_types import FloatArray, IndexArray

BATCH_COUNT = 16
"""Number of independent batches in a sample. A Monte Carlo error is estimated from the variance between them."""


class RandomStream(IntEnum):
    """The uses of random numbers after a fit. Each has its own stream, so that one query does not affect another."""

    EXPRESSION_VALUES = 1
    TAIL_PROBE_VALUES = 2
    TAIL_PROBE_POINTS = 3
    PREDICTIVE_CHECK = 4
    DRAWS_QUERY = 5
    BEST_QUERY = 6

    def create_generator(self, seed: int) -> np.random.Generator:
        """Return a generator at the start of this stream for `seed`."""
        return np.random.default_rng([seed, self.value])


@dataclass(frozen=True)
class DrawWeights:
    """The weight and the batch index of each draw, both of shape ``(draw_count,)``."""

    weights: FloatArray
    batch_indices: IndexArray
    effective_sample_size: float
    is_quasi_monte_carlo: bool = False
    """Whether all draws come from one distribution, so that each batch can be a quasi-Monte Carlo point set."""

    @classmethod
    def build_uniform(cls, size: int) -> DrawWeights:
        """Return equal weights for `size` draws from one distribution, which may use quasi-Monte Carlo."""
        return cls(np.full(size, 1 / size), np.arange(size) % BATCH_COUNT, size, is_quasi_monte_carlo=True)

    def resample_indices(self, count: int, rng: np.random.Generator) -> IndexArray:
        """Resample `count` draw indices by weight, with replacement, using `rng`."""
        return rng.choice(len(self.weights), count, p=self.weights / self.weights.sum())
