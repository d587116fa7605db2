"""Start the quantile and mode searches of one grid refinement from the results of the previous one."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from bayesspec.numerics.array_types import FloatArray, IndexArray

type Search = Callable[[FloatArray | None], FloatArray]
"""Takes a starting point, or None for a cold start, and returns a result whose last axis is over rows."""


@dataclass(frozen=True)
class WarmStartCache:
    """A view, for the rows `row_indices`, of the search results that successive refinements share."""

    previous_results: dict[Hashable, FloatArray]
    """The last result of each search, shape ``(..., row_count)``. NaN marks a row without one."""
    row_indices: IndexArray
    row_count: int

    def run_search(self, key: Hashable, search: Search) -> FloatArray:
        """Run `search`, from the result stored under `key` if every row has one. Store and return its result."""
        stored = self.previous_results.get(key)
        start = None if stored is None else stored[..., self.row_indices]
        if start is not None and np.isnan(start).any():
            start = None
        result = search(start)
        if stored is None:
            stored = np.full((*result.shape[:-1], self.row_count), np.nan)
            self.previous_results[key] = stored
        stored[..., self.row_indices] = result
        return result
