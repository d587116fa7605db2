"""Invertible maps, fitted to draws, that make funnels and curved ridges more nearly Gaussian.

`points` always has shape ``(point_count, dimension)``.
"""

import numpy as np
from scipy.special import ndtr

from bayesspec.numerics.array_types import FloatArray

# All values are empirical.
_MAX_TRANSPORT_MAPS = 4
_KNOT_NORMAL_SCORES = np.array([-3, -2.5, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 2.5, 3])
_MARGINAL_NORMAL_SCORES = np.linspace(-4.5, 4.5, 13)
_BASIS_KNOT_INDICES = [2, 4, 6, 8, 10]


class TransportMap:
    """Maps one conditioning axis to its normal score, and the other axes by an affine map that depends on it."""

    transforms_other_axes = True

    def __init__(self, conditioning_axis: int, knots: FloatArray, scores: FloatArray) -> None:
        """Map `conditioning_axis` piecewise linearly, taking its values `knots` to the normal `scores`."""
        self.conditioning_axis = conditioning_axis
        self.knots = knots
        self.normal_scores = scores

    def forward(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return `points` in mapped coordinates, and the log Jacobian of the map."""
        mapped_points, log_volume = self.apply_conditional_affine(
            points, points[:, self.conditioning_axis], inverse=True
        )
        mapped_points[:, self.conditioning_axis], slope = _interpolate_linear(
            points[:, self.conditioning_axis], self.knots, self.normal_scores
        )
        return mapped_points, np.log(slope) - log_volume

    def inverse(self, mapped_points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the preimages of `mapped_points`, and the log Jacobian of `forward` at them."""
        values, slope = _interpolate_linear(mapped_points[:, self.conditioning_axis], self.normal_scores, self.knots)
        points, log_volume = self.apply_conditional_affine(mapped_points, values, inverse=False)
        points[:, self.conditioning_axis] = values
        return points, -np.log(slope) - log_volume

    def apply_conditional_affine(
        self, points: FloatArray, values: FloatArray, inverse: bool
    ) -> tuple[FloatArray, FloatArray]:
        """Apply the affine map at the conditioning `values` to mapped `points`, or its `inverse` to unmapped ones.

        In both cases, also returns the log determinant of the map from mapped to unmapped coordinates.
        """
        raise NotImplementedError


class _RegressionMap(TransportMap):
    """A map in which each axis's location and log scale are linear splines in the conditioning axis."""

    def __init__(self, conditioning_axis: int, knots: FloatArray, location: FloatArray, log_scale: FloatArray) -> None:
        """Store the spline coefficients `location` and `log_scale`, for `knots` along `conditioning_axis`."""
        # The draws do not constrain the region beyond them, so the outermost knots lie far out.
        extension = np.ptp(knots) / 2
        super().__init__(
            conditioning_axis,
            np.r_[knots[0] - extension, knots, knots[-1] + extension],
            np.r_[-4, _KNOT_NORMAL_SCORES, 4],
        )
        self.location_coefficients = location
        self.log_scale_coefficients = log_scale

    def apply_conditional_affine(
        self, points: FloatArray, values: FloatArray, inverse: bool
    ) -> tuple[FloatArray, FloatArray]:
        """Scale and shift `points` by the splines at `values`, or the `inverse`. Also return the log scale sum."""
        features = _evaluate_spline_basis(values, self.knots[1:-1])
        location = features @ self.location_coefficients
        log_scale = features @ self.log_scale_coefficients
        mapped = (points - location) * np.exp(-log_scale) if inverse else location + points * np.exp(log_scale)
        return mapped, log_scale.sum(axis=1)


class _MarginalMap(TransportMap):
    """A map of one axis to its normal score, which leaves the other axes unchanged."""

    transforms_other_axes = False

    def apply_conditional_affine(
        self, points: FloatArray, values: FloatArray, inverse: bool
    ) -> tuple[FloatArray, FloatArray]:
        """Return a copy of `points` and a zero log determinant, for any `values` and `inverse`."""
        return points.copy(), np.zeros(len(points))


def fit_marginal_maps(points: FloatArray, ess: float) -> tuple[list[TransportMap], FloatArray]:
    """Fit maps for the axes of `points` that are clearly non-Gaussian at effective sample size `ess`.

    Axes that the others nearly determine are skipped. Returns the maps and the mapped points.
    """
    scores = standardize_columns(points)
    transport_maps = list[TransportMap]()
    variance_inflation = np.diag(np.linalg.pinv(scores.T @ scores / len(points), hermitian=True))
    for axis in np.flatnonzero(variance_inflation < 4):
        values = points[:, axis]
        inner_knots = _compute_knots(points[:, axis], _MARGINAL_NORMAL_SCORES[3:-3])
        # Beyond the last knots the steps double, which makes the tails heavier than exponential ones.
        lower_offsets, upper_offsets = np.diff(inner_knots)[[0, -1], None] * np.cumsum(1.5 * 2.0 ** np.arange(3))
        transport_map = _MarginalMap(
            int(axis),
            np.r_[inner_knots[0] - lower_offsets[::-1], inner_knots, inner_knots[-1] + upper_offsets],
            _MARGINAL_NORMAL_SCORES,
        )
        mapped_points, log_jacobian = transport_map.forward(points)
        gain = np.log(values.std() / mapped_points[:, axis].std()) + log_jacobian.mean()
        if gain > 0.015 * variance_inflation[axis] + 8 / ess:
            transport_maps = [*transport_maps, transport_map]
            points = mapped_points
    return transport_maps, points


def _compute_knots(values: FloatArray, scores: FloatArray) -> FloatArray:
    """Return the quantiles of `values` at the normal `scores`, slightly spread so that none coincide."""
    return np.quantile(values, ndtr(scores)) + 0.02 * values.std() * scores


def _interpolate_linear(x: FloatArray, x_knots: FloatArray, y_knots: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the piecewise linear function through `x_knots` and `y_knots` at `x`, and its slope; it extrapolates."""
    segment_indices = np.searchsorted(x_knots[1:-1], x)
    slope = (np.diff(y_knots) / np.diff(x_knots))[segment_indices]
    return y_knots[segment_indices] + slope * (x - x_knots[segment_indices]), slope


def _evaluate_spline_basis(values: FloatArray, knots: FloatArray) -> FloatArray:
    """Return a linear spline basis at `values`, which is constant beyond half the range of `knots` outside them."""
    width = np.ptp(knots)
    values = np.clip(values, knots[0] - width / 2, knots[-1] + width / 2)[:, None]
    return np.column_stack(
        [np.ones(len(values)), (values - knots[0]) / width, np.abs(values - knots[_BASIS_KNOT_INDICES]) / width]
    )


def fit_transport_maps(points: FloatArray, ess: float) -> tuple[list[TransportMap], FloatArray]:
    """Fit maps while each makes `points`, of effective sample size `ess`, clearly more Gaussian.

    Returns the maps and the mapped points.
    """
    transport_maps: list[TransportMap] = []
    while len(transport_maps) < min(_MAX_TRANSPORT_MAPS, points.shape[1] - 1):
        transport_map = _fit_regression_map(points, _select_conditioning_axis(points), max(1.0, len(points) / ess))
        mapped_points, log_jacobian = transport_map.forward(points)
        gain = _compute_log_volume(points) - _compute_log_volume(mapped_points) + log_jacobian.mean()
        if not gain > 0.03 + 1.5 * transport_map.location_coefficients.size / ess:
            break
        transport_maps.append(transport_map)
        points = mapped_points
    marginal_maps, points = fit_marginal_maps(points, ess)
    return [*transport_maps, *marginal_maps], points


def standardize_columns(points: FloatArray) -> FloatArray:
    """Return `points` with each column shifted and scaled to mean 0 and standard deviation 1."""
    centered = points - points.mean(axis=0)
    return centered / centered.std(axis=0)


def _compute_log_volume(points: FloatArray) -> float:
    """Return half the log determinant of the covariance of `points`."""
    scores = standardize_columns(points)
    return np.linalg.slogdet(scores.T @ scores / len(points))[1] / 2 + np.log(points.std(axis=0)).sum()


def _select_conditioning_axis(points: FloatArray) -> int:
    """Return the axis of `points` that best predicts the other axes' scale, and their nonlinear trend."""
    scores = standardize_columns(points)
    log_magnitudes = standardize_columns(np.log(np.abs(standardize_columns(points) - np.median(scores, axis=0)) + 1e-3))
    scores = standardize_columns(np.clip(scores, -4, 4))
    squares = standardize_columns(scores**2 - scores * np.mean(scores**3, axis=0))
    dependence = (scores.T @ log_magnitudes) ** 2 + (squares.T @ scores) ** 2
    return int(np.argmax(dependence.sum(axis=1) - np.diag(dependence)))


def _fit_regression_map(points: FloatArray, conditioning_axis: int, points_per_ess: float) -> _RegressionMap:
    """Fit a normal distribution to each axis of `points` given `conditioning_axis`, by Fisher scoring.

    `points_per_ess` is the number of resampled points that amount to one independent draw.
    """
    knots = _compute_knots(points[:, conditioning_axis], _KNOT_NORMAL_SCORES)
    # A tail may hold only copies of one heavy draw, and the scale would collapse on it. So duplicates are limited,
    # and each change of slope in the log scale has a standard normal prior.
    max_copy_count = int(np.ceil(1.5 * points_per_ess))
    points = points[
        np.r_[np.ones(max_copy_count, bool), (points[max_copy_count:] != points[:-max_copy_count]).any(axis=1)]
    ]
    features = _evaluate_spline_basis(points[:, conditioning_axis], knots)
    feature_count = features.shape[1]
    median = np.median(points, axis=0)
    products = (features[:, :, None] * features[:, None]).reshape(len(points), -1)
    prior = np.diag(points_per_ess / 2 * (np.arange(feature_count) > 1))
    projection = np.linalg.pinv(features.T @ features + prior) @ features.T
    centered = points - median
    log_scales = np.zeros_like(points)
    precisions = np.ones_like(points)
    for step in range(5):
        normal_matrices = (precisions.T @ products).reshape(-1, feature_count, feature_count)
        location = (
            np.linalg.pinv(normal_matrices, hermitian=True) @ ((precisions * centered).T @ features)[..., None]
        )[..., 0].T
        squares = (centered - features @ location) ** 2 * precisions
        squares[:, conditioning_axis] = 1
        # Log residuals find the scale from any start (E log chi-squared = -1.27), and scoring then refines it.
        log_squares = np.log(squares + 1e-300)
        change = (
            np.maximum(log_squares, log_squares.mean(axis=0) - 6) + 1.27 if step < 3 else np.minimum(squares, 12) - 1
        )
        log_scale = projection @ (log_scales + change / 2)
        log_scales = features @ log_scale
        precisions = np.exp(-2 * log_scales)
    location[0] += median
    location[:, conditioning_axis] = log_scale[:, conditioning_axis] = 0
    return _RegressionMap(conditioning_axis, knots, location, log_scale)
