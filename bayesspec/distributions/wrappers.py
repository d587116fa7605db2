"""Distributions derived from one base distribution: truncated, censored or shifted."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesspec.distributions.base import (
    DISCRETE_SCALE_FLOOR,
    SCALE_FLOOR,
    TAIL_UNDERFLOW_THRESHOLD,
    Distribution,
    format_spec_number,
)
from bayesspec.distributions.generic import integration, mode_finding, quantile_search
from bayesspec.numerics.array_types import BoolArray, DrawSize, FloatArray, FloatLike
from bayesspec.numerics.special import ignore_float_errors

_MIN_TAIL_FRACTION = 1e-4  # A smaller fraction of the base's tail probability loses over four digits.
_MAX_CANCELLATION_FACTOR = 100  # The Stein variance may lose two digits to cancellation.


def describe_component(distribution: Distribution, parameters: dict[str, Any]) -> dict[str, Any]:
    """Return a JSON-compatible record of the name of `distribution` and its `parameters`."""
    return {"distribution": distribution.name, "parameters": parameters}


def broadcast_distribution(
    distribution: Distribution, shape: tuple[int, ...], fn: Callable[[FloatArray], FloatArray] = lambda array: array
) -> Distribution:
    """Return `distribution` with its parameters broadcast to the batch `shape` and then mapped by `fn`."""
    return distribution.map(lambda array: fn(np.broadcast_to(array, shape + array.shape[len(distribution.shape) :])))


def to_component_index(distribution: Distribution, shape: tuple[int, ...], index: Any) -> tuple[Any, ...]:
    """Convert `index` into the broadcast batch `shape` to an index into the batch of `distribution`."""
    return tuple(np.broadcast_to(axis, shape)[index] for axis in np.indices(distribution.shape, sparse=True))


def describe_component_elements(distribution: Distribution, shape: tuple[int, ...]) -> list[dict[str, Any]]:
    """Return the name and parameters of `distribution` for each element of the broadcast batch `shape`, in C order."""
    parameters = distribution.describe_all_elements()
    indices = np.broadcast_to(np.arange(len(parameters)).reshape(distribution.shape), shape)
    return [describe_component(distribution, parameters[index]) for index in indices.ravel()]


class DistributionWrapper(Distribution):
    """A `base` distribution with additional array parameters, which `values` holds in the constructor's order."""

    def __init__(self, base: Distribution, **arrays: ArrayLike) -> None:
        """Store `base` and the wrapper's parameter `arrays`. The batch shape is that of all, broadcast."""
        self.base = base
        self.values = {name: np.asarray(array, float) for name, array in arrays.items()}
        vars(self).update(self.values)
        self.shape = np.broadcast_shapes(base.shape, *(array.shape for array in self.values.values()))
        self.discrete = base.discrete
        self.has_atoms = base.has_atoms
        self.unimodal = base.unimodal
        self.separable = base.separable

    def _broadcast_parameters(self) -> dict[str, FloatArray]:
        """Return the wrapper's own parameters by name, each broadcast to the batch shape."""
        return {name: np.broadcast_to(array, self.shape) for name, array in self.values.items()}

    def map(self, fn: Callable[[FloatArray], FloatArray]) -> Distribution:
        """Return a copy of the wrapper and its base with `fn`, which indexes or reshapes batch axes, applied to it."""
        return type(self)(
            broadcast_distribution(self.base, self.shape, fn),
            **{name: fn(array) for name, array in self._broadcast_parameters().items()},
        )

    def describe_element(self, index: Any = ()) -> dict[str, Any]:
        """Return the base's name and parameters, and the wrapper's own, for the batch element at `index`."""
        base_parameters = self.base.describe_element(to_component_index(self.base, self.shape, index))
        return describe_component(self.base, base_parameters) | super().describe_element(index)

    def describe_all_elements(self) -> list[dict[str, Any]]:
        """Return the base's name and parameters, and the wrapper's own, for every batch element in C order."""
        pairs = zip(describe_component_elements(self.base, self.shape), super().describe_all_elements(), strict=True)
        return [base_description | parameters for base_description, parameters in pairs]

    def format_spec(self, index: Any = (), digits: int | None = None) -> str:
        """Format the element at `index` in spec syntax to `digits` significant digits, omitting infinite parameters."""
        arguments = [
            f"{name}={format_spec_number(value, digits)}"
            for name, value in super().describe_element(index).items()
            if not np.isinf(value).all()
        ]
        base_spec = self.base.format_spec(to_component_index(self.base, self.shape, index), digits)
        return f"{type(self).__name__}({', '.join([base_spec, *arguments])})"


class Truncated(DistributionWrapper):
    """`base` conditioned on `lower` <= X <= `upper`. The base may be improper."""

    lower: FloatArray
    upper: FloatArray

    def __init__(self, base: Distribution, lower: ArrayLike | None = None, upper: ArrayLike | None = None) -> None:
        """Restrict `base` to [`lower`, `upper`]. A bound of None is infinite."""
        super().__init__(base, lower=-np.inf if lower is None else lower, upper=np.inf if upper is None else upper)

    def _to_open_bound(self, x: FloatArray, direction: float) -> FloatArray:
        """Return the bound of an open interval that includes `x`: the next float in `direction` if there are atoms."""
        return np.nextafter(x, direction * np.inf) if self.has_atoms else x

    @cached_property
    def log_mass(self) -> FloatArray:
        """The log of the base's probability between the bounds."""
        return self.base.log_probability_between(
            self._to_open_bound(self.lower, -1), self._to_open_bound(self.upper, 1)
        )

    @cached_property
    def valid(self) -> BoolArray:
        """Where the base has positive mass between the bounds."""
        return self.log_mass > -np.inf

    @cached_property
    def proper(self) -> BoolArray:
        """Where the base has finite, positive mass between the bounds."""
        return np.isfinite(self.log_mass)

    @cached_property
    def _log_normalizer(self) -> FloatArray:
        """`log_mass` for a proper element, 0 for an improper one and NaN for an invalid one."""
        return np.where(self.proper, self.log_mass, np.where(self.valid, 0.0, np.nan))

    def _get_support_bounds(self) -> tuple[FloatLike, FloatLike]:
        """Return the lower and upper bound of the support of the truncated distribution."""
        support_lower, support_upper = self.base.support()
        lower, upper = (np.ceil(self.lower), np.floor(self.upper)) if self.discrete else (self.lower, self.upper)
        return np.maximum(support_lower, lower), np.minimum(support_upper, upper)

    def log_density(self, x: Any) -> FloatArray:
        """Return the log density of the truncated distribution at `x`; -inf outside its support."""
        return np.where((x < self.lower) | (x > self.upper), -np.inf, self.base.log_density(x)) - self._log_normalizer

    def mass_at(self, x: Any) -> FloatArray:
        """Return P(X == `x`) for the truncated distribution."""
        if self.discrete or not self.has_atoms:
            return super().mass_at(x)
        return np.exp(self.log_density(x)) * (self.base.mass_at(x) > 0)

    def log_probability_between(self, a: Any, b: Any) -> FloatArray:
        """Return log P(`a` < X < `b`) for the truncated distribution."""
        a = np.maximum(a, self._to_open_bound(self.lower, -1))
        b = np.minimum(b, self._to_open_bound(self.upper, 1))
        result = self.base.log_probability_between(a, b) - self._log_normalizer
        return np.where(self.proper, np.minimum(result, 0), result)

    def log_cdf(self, x: Any) -> FloatArray:
        """Return log P(X <= `x`) for the truncated distribution."""
        return np.where(self.proper, self.log_probability_between(-np.inf, self._to_open_bound(x, 1)), np.nan)

    def log_sf(self, x: Any) -> FloatArray:
        """Return log P(X > `x`) for the truncated distribution."""
        return np.where(self.proper, self.log_probability_between(x, np.inf), np.nan)

    def cdf(self, x: Any) -> FloatArray:
        """Return P(X <= `x`) for the truncated distribution."""
        return np.exp(self.log_cdf(x))

    def sf(self, x: Any) -> FloatArray:
        """Return P(X > `x`) for the truncated distribution."""
        return np.exp(self.log_sf(x))

    def _compute_quantile_from_base(self, p: FloatArray, upper: bool) -> FloatArray:
        """Return the quantile at `p`, an upper tail if `upper`, from the base's quantile function.

        The result is NaN where converting `p` to a probability of the base underflows or loses over four digits.
        """
        mass = np.exp(self.log_mass)
        lower_tail, upper_tail = (1 - p, p) if upper else (p, 1 - p)
        base_cdf = self.base.cdf(self._to_open_bound(self.lower, -1)) + lower_tail * mass
        base_sf = self.base.sf(self.upper) + upper_tail * mass
        tail = np.minimum(base_cdf, base_sf)
        is_accurate = (np.minimum(p, 1 - p) * mass > _MIN_TAIL_FRACTION * tail) & (tail > TAIL_UNDERFLOW_THRESHOLD)
        x = self.base.recompute_where(
            np.nan, is_accurate & (base_cdf <= base_sf), lambda distribution, p: distribution.quantile(p), base_cdf
        )
        return self.base.recompute_where(
            x, is_accurate & (base_cdf > base_sf), lambda distribution, q: distribution.upper_quantile(q), base_sf
        )

    def _compute_quantile(self, p: FloatArray, upper: bool) -> FloatArray:
        """Return `upper_quantile` at `p` if `upper`, else `quantile`: from the base where accurate, otherwise by
        search.
        """
        x = self._compute_quantile_from_base(p, upper) + np.zeros(np.broadcast_shapes(p.shape, self.shape))
        x = self.recompute_where(
            x,
            np.isnan(x) & (p > 0) & (p < 1) & self.proper,
            lambda distribution, p: quantile_search.find_quantile(distribution, p, upper),
            p,
        )
        return quantile_search.clip_quantiles_to_support(x, p, upper, *self.support())

    def quantile(self, p: Any) -> FloatArray:
        """Return the smallest x with P(X <= x) >= `p` for the truncated distribution."""
        return self._compute_quantile(p, False)

    def upper_quantile(self, q: Any) -> FloatArray:
        """Return the smallest x with P(X > x) <= `q` for the truncated distribution."""
        return self._compute_quantile(q, True)

    @cached_property
    @ignore_float_errors
    def _stein_moments(self) -> tuple[FloatArray, FloatArray]:
        """The mean and variance from the base's Stein kernel; NaN without one, or where the formula cancels."""
        if np.isnan(self.base.stein_kernel(self.lower)[2]).all():
            return np.full(self.shape, np.nan), np.full(self.shape, np.nan)
        base_mean = self.base.mean()
        bounds = np.stack(self.support())
        base_lower, base_upper = self.base.support()
        c0, c1, c2 = self.base.stein_kernel(base_mean)  # The kernel's Taylor coefficients about the base's mean.
        is_truncating = (bounds > base_lower) & (bounds < base_upper)
        offsets = np.where(is_truncating, bounds - base_mean, 0.0)
        boundary_terms = np.where(
            is_truncating, self.base.stein_kernel(bounds)[0] * np.exp(self.log_density(bounds)), 0.0
        )
        shift = boundary_terms[0] - boundary_terms[1]
        weighted_terms = offsets * boundary_terms
        variance = (weighted_terms[0] - weighted_terms[1] + c0 + c1 * shift) / (1 - c2) - shift**2
        magnitude = np.abs(weighted_terms).sum(axis=0) + c0 + (np.abs(c1) + np.abs(shift)) * boundary_terms.sum(axis=0)
        is_accurate = (magnitude < _MAX_CANCELLATION_FACTOR * variance) & self.proper
        return np.where(is_accurate, base_mean + shift, np.nan), np.where(is_accurate, variance, np.nan)

    @cached_property
    def _numerical_mean(self) -> FloatArray:
        """The mean from the Stein kernel where that is accurate, and otherwise by integration."""
        return self.recompute_where(
            self._stein_moments[0], np.isnan(self._stein_moments[0]), integration.integrate_mean
        )

    def variance(self) -> FloatArray:
        """Return the variance of the truncated distribution."""
        return self.recompute_where(
            self._stein_moments[1], np.isnan(self._stein_moments[1]), integration.integrate_variance, self.mean()
        )

    def mode(self) -> FloatArray:
        """Return the mode of a unimodal base clipped to the bounds, and otherwise search for it."""
        if np.all(self.unimodal):
            base_mode = self.base.mode()
            if not np.isnan(base_mode).any():
                return np.clip(base_mode, *self.support())
        return super().mode()

    @cached_property
    @ignore_float_errors
    def _location_and_scale(self) -> tuple[FloatArray, FloatArray]:
        """The base's rough location and scale, adjusted to the truncated support."""
        support_lower, support_upper = self.support()
        base_location, base_scale = self.base.rough()
        location = np.clip(np.round(base_location) if self.discrete else base_location, support_lower, support_upper)
        # A density that decreases from `location` has its mass within about the reciprocal of its value there.
        inverse_density = np.exp(-mode_finding.evaluate_log_density(self, location))
        scale = np.where(
            (location != base_location) & (inverse_density > 0) & (inverse_density < np.inf),
            inverse_density,
            base_scale,
        )
        return location, np.maximum(
            np.minimum(scale, (support_upper - support_lower) / 3),
            DISCRETE_SCALE_FLOOR if self.discrete else SCALE_FLOOR,
        )

    def landmarks(self) -> tuple[FloatArray, FloatArray]:
        """Return the rough location and scale, followed by the base's landmarks, clipped, if it has several."""
        location, scale = super().landmarks()
        locations, widths = broadcast_tables(self.base.landmarks(), self.shape)
        if len(locations) == 1:
            return location, scale
        return np.concatenate([location, np.clip(locations, *self.support())]), np.concatenate([scale, widths])

    def atoms(self) -> FloatArray:
        """Return the values of the truncated distribution that have positive probability, ``(atom_count, *shape)``."""
        (atoms,) = broadcast_tables([self.base.atoms()], self.shape)
        return np.where((atoms >= self.lower) & (atoms <= self.upper), atoms, np.nan)

    def transform_affine(self, scale: FloatLike, shift: FloatLike) -> Distribution | None:
        """Return the truncated distribution of ``scale * X + shift``, or None if there is none."""
        base = self.base.transform_affine(scale, shift)
        a = self.lower * scale + shift
        b = self.upper * scale + shift
        return base and Truncated(base, np.minimum(a, b), np.maximum(a, b))


def broadcast_tables(tables: Iterable[FloatArray], shape: tuple[int, ...]) -> list[FloatArray]:
    """Broadcast each of `tables`, of shape ``(row_count, *batch)``, to ``(row_count, *shape)``."""
    padded = (table.reshape(len(table), *(1,) * (len(shape) + 1 - table.ndim), *table.shape[1:]) for table in tables)
    return [np.broadcast_to(table, (len(table), *shape)) for table in padded]


class Censored(DistributionWrapper):
    """A likelihood: where `right` (or `left`) is 1, the true value lies above (or below) the recorded one."""

    right: FloatArray
    left: FloatArray

    def __init__(self, base: Distribution, right: ArrayLike | None = None, left: ArrayLike | None = None) -> None:
        """Wrap `base` with the 0/1 censoring indicators `right` and `left`. None means no censoring."""
        super().__init__(base, right=0 if right is None else right, left=0 if left is None else left)

    def _get_support_bounds(self) -> tuple[FloatLike, FloatLike]:
        """Return the lower and upper bound of the support of the uncensored base."""
        return self.base.support()

    def log_density(self, x: Any) -> FloatArray:
        """Return the base's log density at `x`, or log P(X > x) if right-censored, or log P(X < x) if left-censored."""
        is_right_censored = self.right != 0
        is_left_censored = self.left != 0
        result = self.base.log_density(x) + np.where(
            (is_right_censored & is_left_censored) | np.isnan(self.right + self.left), np.nan, 0.0
        )
        result = self.base.recompute_where(
            result, is_right_censored & ~is_left_censored, lambda distribution, x: distribution.log_sf(x), x
        )
        exclusive_x = np.nextafter(x, -np.inf) if self.has_atoms else x
        return self.base.recompute_where(
            result, is_left_censored & ~is_right_censored, lambda distribution, x: distribution.log_cdf(x), exclusive_x
        )


class Shifted(DistributionWrapper):
    """`base` plus the constant `shift`, which must be an integer if the base is discrete."""

    name = None
    shift: FloatArray

    def __init__(self, base: Distribution, shift: ArrayLike) -> None:
        """Add `shift` to `base`. The result is proper where the base is and the shift is finite."""
        super().__init__(base, shift=shift)
        self.proper = np.broadcast_to(base.proper & np.isfinite(self.shift), self.shape)

    def _get_support_bounds(self) -> tuple[FloatLike, FloatLike]:
        """Return the lower and upper bound of the support of the shifted distribution."""
        support_lower, support_upper = self.base.support()
        return support_lower + self.shift, support_upper + self.shift

    def log_density(self, x: Any) -> FloatArray:
        """Return the log density of the shifted distribution at `x`; -inf outside its support."""
        return self.base.log_density(x - self.shift)

    def mass_at(self, x: Any) -> FloatArray:
        """Return P(X == `x`) for the shifted distribution."""
        return self.base.mass_at(x - self.shift)

    def cdf(self, x: Any) -> FloatArray:
        """Return P(X <= `x`) for the shifted distribution."""
        return self.base.cdf(x - self.shift)

    def sf(self, x: Any) -> FloatArray:
        """Return P(X > `x`) for the shifted distribution."""
        return self.base.sf(x - self.shift)

    def quantile(self, p: Any) -> FloatArray:
        """Return the smallest x with P(X <= x) >= `p` for the shifted distribution."""
        return self.base.quantile(p) + self.shift

    def upper_quantile(self, q: Any) -> FloatArray:
        """Return the smallest x with P(X > x) <= `q` for the shifted distribution."""
        return self.base.upper_quantile(q) + self.shift

    def mean(self) -> FloatArray:
        """Return the mean of the shifted distribution."""
        return self.base.mean() + self.shift

    def variance(self) -> FloatArray:
        """Return the variance of the shifted distribution."""
        return self.base.variance() + 0 * self.shift

    def mode(self) -> FloatArray:
        """Return the mode of the shifted distribution."""
        return self.base.mode() + self.shift

    def draw(self, rng: np.random.Generator, size: DrawSize) -> FloatArray:
        """Draw an array of shape `size` from the shifted distribution with `rng`."""
        return self.base.draw(rng, size) + self.shift

    def rough(self) -> tuple[FloatArray, FloatArray]:
        """Return a finite typical value and width of the shifted distribution, from which searches start."""
        location, scale = self.base.rough()
        return location + self.shift, scale + 0 * self.shift

    def landmarks(self) -> tuple[FloatArray, FloatArray]:
        """Return the locations and widths of the density's features, which integration must resolve."""
        locations, widths = broadcast_tables(self.base.landmarks(), self.shape)
        return locations + self.shift, widths

    def atoms(self) -> FloatArray:
        """Return the values of the shifted distribution that have positive probability, ``(atom_count, *shape)``."""
        return broadcast_tables([self.base.atoms()], self.shape)[0] + self.shift
