"""QR factorization of many small least-squares problems whose rows are interleaved in one array."""

import numpy as np

from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.segments import SegmentReducer

_ROW_CHUNK_SIZE = 4096  # Rows per LAPACK call, which bounds the temporary copy.

_MIN_PIVOT_FRACTION = 1e-6  # Of the column norm. Below it, a reflection loses six digits or more.
_MIN_LAPACK_COLUMNS = 3  # Smaller factors are updated faster without LAPACK (empirical).


def eliminate_leading_columns(
    triangles: FloatArray, rows: FloatArray, segments: SegmentReducer
) -> tuple[FloatArray, FloatArray]:
    """Zero the first `pivot_count` columns of `rows` by orthogonal transformations into each group's `triangles`.

    `triangles` is upper triangular, of shape ``(node_count, pivot_count, column_count, group_count)``. `rows` has shape
    ``(node_count, column_count, row_count)``, and `segments` assigns them to groups. Both arrays are overwritten.
    Returns the updated triangles and the remaining columns of `rows`. The rows of `triangles` are the pivots, so a
    high-precision prior stored there causes no loss of digits in the data.
    """
    pivot_count = triangles.shape[1]
    for j in range(pivot_count):
        pivot = triangles[:, j, j, None].copy()
        column = rows[:, j, None]
        sum_of_squares = segments.reduce_groups(column**2)
        norm = np.sqrt(pivot**2 + sum_of_squares)
        nonzero_norm = np.where(norm > 0, norm, 1.0)
        sign = np.where(pivot < 0, -1.0, 1.0)
        pivot_row = triangles[:, j, j + 1 :]
        projection = segments.reduce_groups(column * rows[:, j + 1 :]) / nonzero_norm
        factor = np.where(norm > 0, sign * pivot_row / nonzero_norm + projection / (np.abs(pivot) + nonzero_norm), 0.0)
        reflected = rows[:, j + 1 :] - factor[..., segments.group_indices] * column
        is_pivot_small = (np.abs(pivot) < _MIN_PIVOT_FRACTION * norm) & (pivot != 0)
        if is_pivot_small.any():
            # A Householder reflection cancels all digits of a single dominant row; a Givens rotation does not.
            is_dominant_row = is_pivot_small[..., segments.group_indices] & (
                column**2 == sum_of_squares[..., segments.group_indices]
            )
            cosine = (np.abs(pivot) / nonzero_norm)[..., segments.group_indices]
            scaled_pivot_row = (sign * pivot_row / nonzero_norm)[..., segments.group_indices]
            reflected = np.where(is_dominant_row, cosine * rows[:, j + 1 :] - scaled_pivot_row * column, reflected)
        rows[:, j + 1 :] = reflected
        triangles[:, j, j + 1 :] = np.where(norm > 0, pivot / nonzero_norm * pivot_row + projection, pivot_row)
        triangles[:, j, j] = norm[:, 0]
    return triangles, rows[:, pivot_count:]


def update_triangular_factor(triangles: FloatArray, rows: FloatArray, segments: SegmentReducer) -> FloatArray:
    """Return the R factors of each group's `triangles` stacked on its `rows`, as grouped by `segments`.

    Shapes and overwriting are as in `eliminate_leading_columns`, with square triangles. A single group uses LAPACK.
    """
    if segments.group_count != 1 or triangles.shape[1] < _MIN_LAPACK_COLUMNS:
        return eliminate_leading_columns(triangles, rows, segments)[0]
    triangle = triangles[..., 0]
    for start in range(0, rows.shape[-1], _ROW_CHUNK_SIZE):
        stacked = np.concatenate([triangle.swapaxes(1, 2), rows[..., start : start + _ROW_CHUNK_SIZE]], axis=2)
        triangle = np.linalg.qr(stacked.swapaxes(1, 2), mode="r")
    return triangle[..., None]
