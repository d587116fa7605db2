"""Mixtures of multivariate t distributions, and their fit to draws.

`points` always has shape ``(point_count, dimension)``. `ess_per_point` is the effective sample size that each point
contributes, which is below 1 for correlated or resampled draws.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import gammaln

from bayesspec.inference.sampling.transport_maps import standardize_columns
from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray
from bayesspec.numerics.log_weights import (
    compute_effective_sample_size,
    compute_weighted_moments,
    normalize_log_weights,
    sum_log_weights,
)

# All values are empirical.
_MAX_COMPONENT_COUNT = 8
_BASE_DF = 12.0  # With the next, degrees of freedom that cost a Gaussian target about 3% of its ESS.
_DF_PER_DIMENSION = 3
_MAX_RETAINED_FRACTION = 1 - 1e-9  # Some shrinkage always remains, which keeps a covariance positive definite.
_POINT_LOG_WEIGHT_CUTOFF = 12  # Points further below a component's heaviest are ignored in its fit.
_MIN_EXCESS_ESS = 10  # A component is refitted if its ESS exceeds the dimension by this.
_MIN_COMPONENT_LOG_WEIGHT = -8.0
_MIN_SPLIT_POINTS_PER_DIMENSION = 30
_EM_STEPS_PER_SPLIT = 3
_MIN_SPLIT_GAIN = 0.01  # In mean log density of the held-out points.


@dataclass(frozen=True)
class StudentTComponent:
    """A weighted multivariate t distribution with the scale matrix ``scale_factor @ scale_factor.T``."""

    log_weight: float
    location: FloatArray
    scale_factor: FloatArray
    df: float

    @classmethod
    def from_gaussian(cls, log_weight: float, mean: FloatArray, scale_factor: FloatArray) -> StudentTComponent:
        """Return a component with `log_weight` that is slightly heavier-tailed than N(`mean`, `scale_factor`)."""
        return cls(log_weight, mean, scale_factor, _BASE_DF + _DF_PER_DIMENSION * len(mean))

    @cached_property
    def _whitening_matrix(self) -> FloatArray:
        """The transposed pseudo-inverse of `scale_factor`, computed with equilibrated rows."""
        widths = np.abs(self.scale_factor).max(axis=1)
        return (np.linalg.pinv(self.scale_factor / widths[:, None]) / widths).T

    @cached_property
    def _log_normalizing_constant(self) -> float:
        """The unweighted log density at `location`."""
        dimension = len(self.location)
        log_gamma_ratio = gammaln((self.df + dimension) / 2) - gammaln(self.df / 2)
        return log_gamma_ratio - dimension / 2 * np.log(self.df * np.pi) - np.linalg.slogdet(self.scale_factor)[1]

    def whiten_points(self, points: FloatArray) -> FloatArray:
        """Return `points` in the coordinates in which this component has location 0 and the identity scale."""
        return (points - self.location) @ self._whitening_matrix

    def log_density(self, points: FloatArray) -> FloatArray:
        """Return the log density at `points`, plus `log_weight`."""
        whitened = self.whiten_points(points)
        squared_norms = np.einsum("nd,nd->n", whitened, whitened)
        exponent = (self.df + len(self.location)) / 2
        return self.log_weight + self._log_normalizing_constant - exponent * np.log1p(squared_norms / self.df)

    def fit_weighted_points(
        self, points: FloatArray, log_weights: FloatArray, ess_per_point: float
    ) -> StudentTComponent:
        """Return a component with the total weight, mean and covariance of `points` under `log_weights`.

        The covariance is shrunk towards a multiple of this component's, according to the noise at `ess_per_point`.
        """
        dimension = len(self.location)
        ess = ess_per_point * compute_effective_sample_size(log_weights)
        mean, covariance = compute_weighted_moments(self.whiten_points(points), log_weights)
        # James-Stein shrinkage: each entry of the whitened covariance has a sampling variance of about 1 / ess.
        mean_variance = np.trace(covariance) / dimension
        deviation = covariance / mean_variance - np.eye(dimension)
        noise_fraction = dimension * (dimension + 1) / ess / (np.sum(deviation**2) + 1e-300)
        retained_fraction = np.clip(1 - noise_fraction, 0, _MAX_RETAINED_FRACTION)
        cholesky = np.sqrt(mean_variance) * np.linalg.cholesky(np.eye(dimension) + retained_fraction * deviation)
        location = self.location + self.scale_factor @ mean
        return StudentTComponent.from_gaussian(sum_log_weights(log_weights), location, self.scale_factor @ cholesky)


class StudentTMixture:
    """A normalized mixture of multivariate t distributions."""

    def __init__(self, components: Sequence[StudentTComponent]) -> None:
        """Mix `components`, normalizing their weights."""
        log_weights = normalize_log_weights(np.array([component.log_weight for component in components]))
        self.components = [
            replace(component, log_weight=log_weight)
            for component, log_weight in zip(components, log_weights, strict=True)
        ]
        self.weights = np.exp(log_weights)

    def merge_components(self) -> StudentTComponent:
        """Return one component with the mixture's mean, whose scale covers the spread within and between components."""
        if len(self.components) == 1:
            return self.components[0]
        mean = self.weights @ np.array([component.location for component in self.components])
        weighted_factors = [
            np.column_stack([component.scale_factor, component.location - mean]) * np.exp(component.log_weight / 2)
            for component in self.components
        ]
        return StudentTComponent.from_gaussian(0.0, mean, combine_scale_factors(weighted_factors))

    def compute_log_density_and_responsibilities(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the log density at `points`, and the log responsibilities ``(component_count, point_count)``."""
        log_joint = np.array([component.log_density(points) for component in self.components])
        max_log_joint = log_joint.max(axis=0)
        log_density = max_log_joint + np.log(np.exp(log_joint - max_log_joint).sum(axis=0))
        return log_density, log_joint - log_density

    def propose_crank_nicolson(
        self,
        rng: np.random.Generator,
        points: FloatArray,
        component_indices: IndexArray,
        step_sizes: FloatArray,
        is_independent: BoolArray,
    ) -> FloatArray:
        """Move `points` by Crank-Nicolson steps, drawn with `rng`, that leave their `component_indices` invariant.

        `step_sizes` are in (0, 1]. Where `is_independent`, the step size must be 1, and the result is a new draw.
        """
        proposed_points = np.empty_like(points)
        noise = rng.standard_normal(points.shape)
        for index, component in enumerate(self.components):
            rows = np.flatnonzero(component_indices == index)
            is_dependent = ~is_independent[rows]
            step_size = step_sizes[rows, None]
            whitened = np.where(is_dependent[:, None], component.whiten_points(points[rows]), 0)
            # The t is a scale mixture of normals, and the variance is drawn conditional on the point.
            chi_squared = rng.chisquare(component.df + is_dependent * points.shape[1])
            variance = (component.df + np.sum(whitened**2, axis=1)) / chi_squared
            whitened = np.sqrt(1 - step_size**2) * whitened + step_size * np.sqrt(variance)[:, None] * noise[rows]
            proposed_points[rows] = component.location + whitened @ component.scale_factor.T
        return proposed_points

    def draw(self, rng: np.random.Generator, draw_count: int) -> FloatArray:
        """Return `draw_count` independent draws from `rng`, shape ``(draw_count, dimension)``."""
        component_indices = rng.choice(len(self.components), draw_count, p=self.weights)
        origins = np.zeros((draw_count, len(self.components[0].location)))
        is_independent = np.ones(draw_count, bool)
        return self.propose_crank_nicolson(rng, origins, component_indices, np.ones(draw_count), is_independent)

    def run_em_step(self, points: FloatArray, log_weights: FloatArray, ess_per_point: float = 1.0) -> StudentTMixture:
        """Return the mixture after one EM step on `points` with `log_weights` and `ess_per_point`.

        A component with too few points keeps its shape, and at least a small weight.
        """
        _, log_responsibilities = self.compute_log_density_and_responsibilities(points)
        log_weights_by_component = log_responsibilities + normalize_log_weights(log_weights)
        components = []
        for component, point_log_weights in zip(self.components, log_weights_by_component, strict=True):
            is_used = point_log_weights > point_log_weights.max() - _POINT_LOG_WEIGHT_CUTOFF
            log_weight = sum_log_weights(point_log_weights)
            ess = compute_effective_sample_size(point_log_weights[is_used])
            if ess > _MIN_EXCESS_ESS + points.shape[1] and log_weight > _MIN_COMPONENT_LOG_WEIGHT:
                component = component.fit_weighted_points(points[is_used], point_log_weights[is_used], ess_per_point)
            components.append(replace(component, log_weight=max(log_weight, _MIN_COMPONENT_LOG_WEIGHT)))
        return StudentTMixture(components)

    def split_components(self, points: FloatArray) -> StudentTMixture:
        """Split each component that has enough of `points` in two, across its least Gaussian coordinate."""
        component_indices = self.compute_log_density_and_responsibilities(points)[1].argmax(axis=0)
        components = []
        for index, component in enumerate(self.components):
            members = points[component_indices == index]
            if len(members) < _MIN_SPLIT_POINTS_PER_DIMENSION * points.shape[1]:
                components.append(component)
                continue
            scores = standardize_columns(members)
            squared_scores = scores**2
            skewness = np.mean(scores * squared_scores, axis=0)
            excess_kurtosis = np.mean(squared_scores**2, axis=0) - 3
            jarque_bera = 4 * skewness**2 + excess_kurtosis**2
            is_above_mean = scores[:, jarque_bera.argmax()] > 0
            for half in (members[is_above_mean], members[~is_above_mean]):
                components.append(component.fit_weighted_points(half, np.full(len(half), -np.log(len(points))), 1.0))
        return StudentTMixture(components)


def combine_scale_factors(scale_factors: Sequence[FloatArray]) -> FloatArray:
    """Return a lower triangular square root of the sum of ``factor @ factor.T`` over `scale_factors`."""
    return np.linalg.qr(np.hstack(scale_factors).T).R.T


def fit_single_component(points: FloatArray, ess_per_point: float) -> StudentTComponent:
    """Fit one component to `points`, shrinking its correlations according to the noise at `ess_per_point`."""
    uncorrelated = StudentTComponent.from_gaussian(0.0, points.mean(axis=0), np.diag(points.std(axis=0)))
    return uncorrelated.fit_weighted_points(points, np.zeros(len(points)), ess_per_point)


def fit_mixture_by_splitting(mixture: StudentTMixture, points: FloatArray, ess_per_point: float) -> StudentTMixture:
    """Fit `mixture` to `points` by EM, splitting its components while that improves the fit to the last quarter.

    `ess_per_point` limits the number of parameters.
    """
    training_points, test_points = np.split(points, [3 * len(points) // 4])
    score = mixture.compute_log_density_and_responsibilities(test_points)[0].mean()
    while 2 * len(mixture.components) <= _MAX_COMPONENT_COUNT:
        parameter_count = len(mixture.components) * points.shape[1] ** 2
        if not parameter_count < 2 * ess_per_point * len(points):
            break
        candidate = mixture.split_components(training_points)
        for _ in range(_EM_STEPS_PER_SPLIT):
            candidate = candidate.run_em_step(training_points, np.zeros(len(training_points)), ess_per_point)
        candidate_score = candidate.compute_log_density_and_responsibilities(test_points)[0].mean()
        if not candidate_score > score + _MIN_SPLIT_GAIN:
            break
        mixture = candidate
        score = candidate_score
    return mixture.run_em_step(points, np.zeros(len(points)), ess_per_point)
