"""Grouped reductions of arrays."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from bayesspec.numerics.array_types import BoolArray, FloatArray, FloatLike, IndexArray

AggregateFunction = Literal["sum", "min", "max", "mean", "scatter"]


class SegmentReducer:
    """Reduces the last axis of arrays by group, without a loop over groups.

    `group_indices`, of shape ``(row_count,)``, assigns each row to a group from 0 to `group_count` - 1.
    """

    def __init__(self, group_indices: IndexArray, group_count: int) -> None:
        """Index the rows by `group_indices`, which are 0 to `group_count` - 1, sorting them if necessary."""
        self.group_indices = group_indices
        self.group_count = group_count
        self._sort_order = (
            None if np.all(group_indices[1:] >= group_indices[:-1]) else np.argsort(group_indices, kind="stable")
        )
        sorted_indices = group_indices if self._sort_order is None else group_indices[self._sort_order]
        self._segment_starts = np.flatnonzero(np.diff(sorted_indices, prepend=-1))
        self._nonempty_groups = sorted_indices[self._segment_starts]

    def reduce_groups(self, values: ArrayLike, ufunc: np.ufunc = np.add, empty: float = 0.0) -> FloatArray:
        """Reduce `values`, shape ``(..., row_count)``, by `ufunc` to ``(..., group_count)``; `empty` for an empty
        group.
        """
        values = np.asarray(values, dtype=float)
        values = np.broadcast_to(values, (*values.shape[:-1], len(self.group_indices)))
        if self._sort_order is not None:
            values = values[..., self._sort_order]
        if len(self._segment_starts) < len(self.group_indices):
            values = ufunc.reduceat(values, self._segment_starts, axis=-1)
        if len(self._segment_starts) == self.group_count:
            return values
        result = np.full((*values.shape[:-1], self.group_count), empty)
        result[..., self._nonempty_groups] = values
        return result

    def aggregate(
        self, kind: AggregateFunction, values: FloatLike, weight: FloatLike = 1.0, where: BoolArray | bool = True
    ) -> FloatArray:
        """Return each group's aggregate `kind` of `values`, over the rows in which `where` is true.

        Only "mean" and "scatter" (the sum of squared deviations from the mean) use `weight`.
        """
        if kind == "sum":
            return self.reduce_groups(np.where(where, values, 0.0))
        if kind == "min":
            return self.reduce_groups(np.where(where, values, np.inf), np.minimum, np.inf)
        if kind == "max":
            return self.reduce_groups(np.where(where, values, -np.inf), np.maximum, -np.inf)
        is_uniform = not np.ndim(weight)
        weights = np.where(where, weight, 0.0)
        total_weight = self.reduce_groups(weights)
        # Subtracting the value of the group's row of largest weight preserves the digits of data far from zero.
        if is_uniform:
            has_max_weight = weights > 0
        else:
            has_max_weight = weights == self.reduce_groups(weights, np.maximum)[..., self.group_indices]
        shift = np.where(total_weight > 0, self.aggregate("max", values, where=has_max_weight), 0.0)
        shifted = np.where(weights > 0, values - shift[..., self.group_indices], 0.0)
        shifted_mean = self.reduce_groups(weights * shifted) / np.where(total_weight > 0, total_weight, 1.0)
        if kind == "mean":
            return shift + shifted_mean
        return self.reduce_groups(weights * (shifted - shifted_mean[..., self.group_indices]) ** 2)
