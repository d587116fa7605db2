"""Posterior means, covariances and rank of the coefficients, from the triangular factor R of the least-squares problem.

Row j of R states that ``R[j, j] x[j] + sum(R[j, k] x[k] for k > j) = z[j] + e[j]``, where z is a response column and
the e are independent normals, which are standard when the scale's precision is 1.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesspec.inference.marginalization.base import NodeSelector
from bayesspec.inference.marginalization.linear_gaussian.column_layout import ColumnLayout
from bayesspec.model.graph import LatentVariable
from bayesspec.model.random_variables import StandardNormalVector
from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray
from bayesspec.numerics.special import ignore_float_errors

_COLLINEARITY_RTOL = 1e-13  # A pivot this small relative to its column's norm is rounding error.

type Loadings = dict[StandardNormalVector, FloatArray]
"""Weights on independent standard normal vectors, each of shape ``(node_count, row_count, normal_count)``."""


@dataclass(eq=False)
class QRFactor:
    """The block-triangular factor R of every subproblem at a batch of nodes."""

    layout: ColumnLayout
    triangles: list[FloatArray]
    """For each nesting level, its rows of R: shape ``(node_count, level_count, row_count, column_count)``."""
    observation_count: FloatArray
    """The number of observations and prior equations, shape ``(node_count, subproblem_count)``."""
    log_normalizer: FloatArray
    """The sum of their log normalizing constants without the terms in 2 pi, with the same shape."""

    @property
    def finest_triangles(self) -> FloatArray:
        """The triangles of the first nesting level."""
        return self.triangles[0]

    @property
    def shared_triangles(self) -> FloatArray:
        """The triangles of the last nesting level, one per subproblem, over the shared and response columns."""
        return self.triangles[-1]

    @cached_property
    def _pivots(self) -> list[FloatArray]:
        """For each nesting level, the absolute diagonal of R: shape ``(node_count, level_count, column_count)``."""
        return [
            _get_absolute_diagonal(triangle, nesting.column_count)
            for nesting, triangle in zip(self.layout.nesting_levels, self.triangles, strict=True)
        ]

    @cached_property
    def column_norms(self) -> list[FloatArray]:
        """For each nesting level, the norm of each column over the rows of a level and its descendants.

        Each array has shape ``(node_count, level_count, column_count)``.
        """
        norms = []
        descendant_squares = np.zeros(1)
        for nesting, triangle in zip(self.layout.nesting_levels, self.triangles, strict=True):
            squares = descendant_squares + np.einsum("nlrc,nlrc->nlc", triangle, triangle)
            norms.append(np.sqrt(squares))
            later_column_squares = squares[..., nesting.column_count :].swapaxes(1, 2)
            descendant_squares = nesting.parent_reducer.reduce_groups(later_column_squares).swapaxes(1, 2)
        return norms

    @cached_property
    def _collinear_masks(self) -> list[BoolArray]:
        """For each nesting level, which columns are combinations of earlier ones, shaped like `_pivots`."""
        return [
            pivots <= _COLLINEARITY_RTOL * norms[..., : pivots.shape[-1]]
            for pivots, norms in zip(self._pivots, self.column_norms, strict=True)
        ]

    @cached_property
    def is_singular(self) -> BoolArray:
        """Where the data and the priors leave a coefficient unidentified, shape ``(node_count, subproblem_count)``."""
        singular_masks = [
            nesting.subproblem_reducer.reduce_groups(is_collinear.any(axis=-1)) > 0
            for nesting, is_collinear in zip(self.layout.nesting_levels, self._collinear_masks, strict=True)
        ]
        return np.any(singular_masks, axis=0)

    def find_collinear_levels(self, coefficient: LatentVariable) -> BoolArray:
        """Return where `coefficient` has a column collinear with earlier ones, shape ``(node_count, level_count)``."""
        layout = self.layout
        depth = layout.depth_by_name[coefficient.name]
        first_column = layout.nesting_levels[depth].first_column
        subproblem_indices = layout.find_subproblems(coefficient.index)
        level_indices = np.arange(len(subproblem_indices))
        triangle_indices = level_indices if coefficient.name in layout.local_names else subproblem_indices
        element_masks = []
        for element_index in range(layout.columns_per_level[coefficient.name]):
            columns = layout.get_column_indices(coefficient.name, (element_index,), level_indices) - first_column
            element_masks.append(self._collinear_masks[depth][:, triangle_indices, columns])
        return np.any(element_masks, axis=0)

    @ignore_float_errors
    def compute_log_determinant(self) -> FloatArray:
        """Return log |det R| over the coefficient columns, shape ``(node_count, subproblem_count)``."""
        log_determinants = [
            nesting.subproblem_reducer.reduce_groups(np.log(pivots).sum(axis=-1))
            for nesting, pivots in zip(self.layout.nesting_levels, self._pivots, strict=True)
        ]
        return np.sum(log_determinants, axis=0)

    @cached_property
    @ignore_float_errors
    def _shared_means(self) -> FloatArray:
        """The shared coefficients' means: ``(node_count, subproblem_count, column_count, response_count)``."""
        size = self.layout.shared_column_count
        triangles = self.shared_triangles
        means = np.array(triangles[..., :size, size:])
        for j in reversed(range(size)):  # Back substitution.
            means[..., j, :] -= np.einsum("...k,...kd->...d", triangles[..., j, j + 1 : size], means[..., j + 1 :, :])
            means[..., j, :] /= triangles[..., j, j, None]
        return means

    @cached_property
    @ignore_float_errors
    def _shared_loadings(self) -> FloatArray:
        """The inverse of each subproblem's triangle of shared columns, or NaN where it is singular or not finite."""
        size = self.layout.shared_column_count
        triangles = self.shared_triangles[..., :size, :size]
        is_finite = np.isfinite(triangles).all(axis=(-2, -1))
        is_invertible = (is_finite & self._pivots[-1].all(axis=-1))[..., None, None]
        inverses = np.linalg.inv(np.where(is_invertible, triangles, np.eye(size)))
        return np.where(is_invertible, inverses, np.nan)

    @ignore_float_errors
    def compute_marginal(
        self,
        coefficient: LatentVariable,
        element: tuple[int, ...],
        response_index: int,
        level_indices: IndexArray,
        selector: NodeSelector,
    ) -> tuple[FloatArray, Loadings]:
        """Return the posterior of `element` of `coefficient` as a mean plus loadings on standard normals.

        The mean is for the response `response_index`, and has shape ``(node_count, row_count)``, with the nodes of
        `selector` and one row for each of `level_indices`.
        """
        layout = self.layout
        depth = layout.depth_by_name[coefficient.name]
        first_column = layout.nesting_levels[depth].first_column
        columns = layout.get_column_indices(coefficient.name, element, level_indices) - first_column
        if depth < len(layout.nesting_levels) - 1:
            return self._compute_local_marginal(depth, columns, response_index, level_indices, selector)

        subproblem_indices = layout.find_subproblems(coefficient.index)[level_indices]
        flat_indices = subproblem_indices * layout.shared_column_count + columns
        flat_size = layout.subproblem_count * layout.shared_column_count

        def select_columns(array: FloatArray) -> FloatArray:
            return selector.select_values(array.reshape(len(array), flat_size, array.shape[-1]), flat_indices)

        mean = select_columns(self._shared_means)[..., response_index]
        loading = select_columns(self._shared_loadings)
        return mean, self._assign_normal_vectors(depth, subproblem_indices, loading, selector)

    def _compute_local_marginal(
        self,
        first_depth: int,
        columns: IndexArray,
        response_index: int,
        level_indices: IndexArray,
        selector: NodeSelector,
    ) -> tuple[FloatArray, Loadings]:
        """Return the mean and loadings of the local `columns` at `level_indices` of the nesting level `first_depth`.

        `response_index`, `selector` and the shapes are as in `compute_marginal`.
        """
        layout = self.layout
        last_depth = len(layout.nesting_levels) - 1
        # The coefficient is a linear combination of columns with these weights. Substituting row j of R replaces
        # column j by one standard normal and the later columns, until only shared and response columns remain.
        weights = 1.0 * (columns[:, None] == np.arange(self.triangles[first_depth].shape[-1]))[None]
        loadings: Loadings = {}
        for depth in range(first_depth, last_depth):
            nesting = layout.nesting_levels[depth]
            triangles = selector.select_values(self.triangles[depth], level_indices)
            normal_weights = []
            for j in range(nesting.column_count):
                pivot = triangles[..., j, j]
                normal_weights.append(weights[..., j] / np.where(pivot == 0, np.nan, pivot))
                weights = weights - normal_weights[-1][..., None] * triangles[..., j, :]
            loadings |= self._assign_normal_vectors(depth, level_indices, np.stack(normal_weights, axis=-1), selector)
            weights = weights[..., nesting.column_count :]
            level_indices = nesting.parent_indices[level_indices]

        # The levels are now subproblems. If all rows have the same one, select it once and broadcast.
        subproblem_indices = level_indices[:1] if (level_indices == level_indices[:1]).all() else level_indices
        shared_means = selector.select_values(self._shared_means, subproblem_indices)
        inverses = selector.select_values(self._shared_loadings, subproblem_indices)
        shared_weights = weights[..., : layout.shared_column_count]
        response_weight = weights[..., layout.shared_column_count + response_index]
        mean = np.einsum("...p,...p->...", shared_weights, shared_means[..., response_index]) - response_weight
        if len(subproblem_indices) == 1:
            shared_loading = shared_weights @ inverses[:, 0]
        else:
            shared_loading = (shared_weights[..., None, :] @ inverses)[..., 0, :]
        return mean, loadings | self._assign_normal_vectors(last_depth, level_indices, shared_loading, selector)

    def _assign_normal_vectors(
        self, depth: int, level_indices: IndexArray, loading: FloatArray, selector: NodeSelector
    ) -> Loadings:
        """Attach each row of `loading` to the standard normal vector of its level in `level_indices` at `depth`.

        The vectors are memoized in `selector`. A row that requests the same level again reuses its vector, which
        preserves the correlation between coefficients.
        """
        cache_key = (self, depth, len(level_indices))
        vectors: list[StandardNormalVector] = selector.get_or_create(cache_key, level_indices[:0], list)
        loadings = {}
        is_unassigned = np.ones(len(level_indices), dtype=bool)
        for vector in vectors:
            is_match = is_unassigned & (vector.ids == level_indices)
            if is_match.any():
                loadings[vector] = _mask_loading_rows(is_match, loading)
                is_unassigned &= ~is_match
        if is_unassigned.any() or not loadings:
            vectors.append(StandardNormalVector(level_indices))
            loadings[vectors[-1]] = _mask_loading_rows(is_unassigned, loading)
        return loadings


def _mask_loading_rows(is_kept: BoolArray, loading: FloatArray) -> FloatArray:
    """Zero the rows of `loading`, shape ``(node_count, row_count, normal_count)``, where `is_kept` is false."""
    return loading if is_kept.all() else np.where(is_kept[:, None], loading, 0.0)


def _get_absolute_diagonal(triangles: FloatArray, size: int) -> FloatArray:
    """Return the absolute values of the first `size` diagonal elements over the last two axes of `triangles`."""
    return np.abs(triangles[..., np.arange(size), np.arange(size)])
