"""Weighted mixtures: of a few distributions of any classes, or along one axis of a single batch."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesspec.distributions.base import SCALE_FLOOR, TAIL_UNDERFLOW_THRESHOLD, Distribution, format_spec_number
from bayesspec.distributions.wrappers import (
    broadcast_distribution,
    broadcast_tables,
    describe_component,
    describe_component_elements,
    to_component_index,
)
from bayesspec.numerics.array_types import BoolArray, DrawSize, FloatArray, FloatLike
from bayesspec.numerics.root_finding import search_sorted, take_first_axis, to_leading_axis, unique_padded
from bayesspec.numerics.special import ignore_float_errors, log_sum_exp

ComponentReducer = Callable[[FloatArray, FloatArray], FloatArray]

_VALUE_CHUNK_SIZE = 1 << 18  # Component values per evaluation, which bounds memory.
_MAX_LANDMARKS = 24  # Components of a `BatchMixture` that serve as landmarks (empirical).
_MAX_ENUMERATED_ATOMS = 4096  # Per discrete component of a mixture that also has a density.

_MIN_WEIGHT = 5e-324  # The smallest positive float.
_MAX_SCALE = 1e300  # Keeps the rough scale finite.
_UNLISTED_TAIL_PROBABILITY = 1e-15  # Atoms further into a tail are not enumerated.
# Components narrower than this fraction of the mixture may be separate modes (empirical).
_NARROW_COMPONENT_RATIO = 0.6


def _mask_zero_weight_values(values: FloatArray, log_weights: FloatArray, fill_value: float) -> FloatArray:
    """Return `values` with `fill_value` wherever `log_weights` is -inf."""
    has_zero_weight = log_weights == -np.inf
    return np.where(has_zero_weight, fill_value, values) if has_zero_weight.any() else values


def _compute_weighted_mean(values: FloatArray, log_weights: FloatArray) -> FloatArray:
    """Return the mean of `values` along axis 0 under normalized `log_weights`, ignoring values of zero weight."""
    # The floor keeps an infinite moment infinite under a weight that underflows.
    return (_mask_zero_weight_values(values, log_weights, 0.0) * np.maximum(np.exp(log_weights), _MIN_WEIGHT)).sum(
        axis=0
    )


def _compute_log_weighted_mean(log_values: FloatArray, log_weights: FloatArray) -> FloatArray:
    """Return the log of the mean of ``exp(log_values)`` along axis 0 under normalized `log_weights`."""
    return log_sum_exp(_mask_zero_weight_values(log_values, log_weights, 0.0) + log_weights)


def _compute_component_minimum(values: FloatArray, log_weights: FloatArray) -> FloatArray:
    """Return the minimum along axis 0 of the `values` with nonzero weight; NaN if any of `log_weights` is NaN."""
    return (_mask_zero_weight_values(values, log_weights, np.inf) + 0 * np.exp(log_weights)).min(axis=0)


def _compute_log_point_mass(distribution: Distribution, x: FloatArray) -> FloatArray:
    """Return log P(X == `x`) under `distribution`."""
    return distribution.log_density(x) if distribution.discrete else np.log(distribution.mass_at(x))


class MixtureBase(Distribution):
    """The protocol methods of a weighted sum of distributions. A subclass implements `_reduce_components`."""

    def _reduce_components(
        self, combine: ComponentReducer, evaluate_component: Callable[..., FloatArray], *points: Any
    ) -> FloatArray:
        """Return ``combine(values, log_weights)``, with ``evaluate_component(component, *points)`` on axis 0 of
        `values`.
        """
        raise NotImplementedError

    @cached_property
    @ignore_float_errors
    def proper(self) -> BoolArray:
        """Where every component of the mixture has a density that integrates to 1."""
        return self._reduce_components(_compute_component_minimum, lambda component: 1.0 * component.proper) == 1

    @cached_property
    def _support(self) -> tuple[FloatArray, FloatArray]:
        """The smallest interval that contains the supports of all components with nonzero weight."""
        lower = self._reduce_components(_compute_component_minimum, lambda component: component.support()[0])
        upper = -self._reduce_components(_compute_component_minimum, lambda component: -component.support()[1])
        return lower, upper

    def support(self) -> tuple[FloatArray, FloatArray]:
        """Return the lower and upper bound of the support of the mixture."""
        return self._support

    def log_density(self, x: Any) -> FloatArray:
        """Return the log probability where `x` is an atom of any component, and the log density elsewhere."""
        log_density = self._reduce_components(
            _compute_log_weighted_mean, lambda component, x: component.log_density(x), x
        )
        if self.discrete or not self.has_atoms:
            return log_density
        log_mass = self._reduce_components(_compute_log_weighted_mean, _compute_log_point_mass, x)
        return np.where(log_mass > -np.inf, log_mass, log_density)

    def mass_at(self, x: Any) -> FloatArray:
        """Return P(X == `x`) for the mixture."""
        if not self.has_atoms:
            return super().mass_at(x)
        return self._reduce_components(_compute_weighted_mean, lambda component, x: component.mass_at(x), x)

    def cdf(self, x: Any) -> FloatArray:
        """Return P(X <= `x`) for the mixture."""
        return np.minimum(self._reduce_components(_compute_weighted_mean, lambda component, x: component.cdf(x), x), 1)

    def sf(self, x: Any) -> FloatArray:
        """Return P(X > `x`) for the mixture."""
        return np.minimum(self._reduce_components(_compute_weighted_mean, lambda component, x: component.sf(x), x), 1)

    def _compute_log_tail(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return log P(X > `x`) if `upper`, else log P(X <= x), from the components' log tails where it underflows."""

        def mix_log_tails(mixture: MixtureBase, x: FloatArray) -> FloatArray:
            return mixture._reduce_components(
                _compute_log_weighted_mean,
                lambda component, x: component.log_sf(x) if upper else component.log_cdf(x),
                x,
            )

        tail = self.sf(x) if upper else self.cdf(x)
        return self.recompute_where(np.log(tail), tail < TAIL_UNDERFLOW_THRESHOLD, mix_log_tails, x)

    def _integrate_log_probability(self, a: FloatArray, b: FloatArray) -> FloatArray:
        """Return log P(`a` < X <= `b`) as the weighted mean over the components."""
        exclusive_upper = np.nextafter(b, np.inf) if self.has_atoms else b
        return self._reduce_components(
            _compute_log_weighted_mean,
            lambda component, a, b: component.log_probability_between(a, b),
            a,
            exclusive_upper,
        )

    @cached_property
    def _numerical_mean(self) -> FloatArray:
        """The cached mean: the weighted mean of the components' means."""
        return self._reduce_components(_compute_weighted_mean, lambda component: component.mean())

    def variance(self) -> FloatArray:
        """Return the variance of the mixture."""
        mean = self.mean()
        variance = self._reduce_components(
            _compute_weighted_mean, lambda component, mean: component.variance() + (component.mean() - mean) ** 2, mean
        )
        return np.where(np.isinf(mean), np.inf, variance)

    @cached_property
    def _location_and_scale(self) -> tuple[FloatArray, FloatArray]:
        """The mean and standard deviation that result from treating each component's `rough` as its moments."""

        def compute_second_moment(component: Distribution, origin: FloatArray) -> FloatArray:
            location, scale = component.rough()
            return scale**2 + (location - origin) ** 2

        location = self._reduce_components(_compute_weighted_mean, lambda component: component.rough()[0])
        variance = self._reduce_components(_compute_weighted_mean, compute_second_moment, location)
        return location, np.clip(np.sqrt(variance), SCALE_FLOOR, _MAX_SCALE)


def _enumerate_atoms(distribution: Distribution) -> FloatArray:
    """Return the atoms of `distribution`. If it is discrete and lists none, return its non-negligible integers.

    At most `_MAX_ENUMERATED_ATOMS` integers around the median are returned.
    """
    atoms = distribution.atoms()
    if len(atoms) or not distribution.discrete:
        return atoms
    first = distribution.quantile(_UNLISTED_TAIL_PROBABILITY)
    last = distribution.upper_quantile(_UNLISTED_TAIL_PROBABILITY)
    count = int(np.clip(np.nan_to_num(last - first).max(initial=0) + 1, 1, _MAX_ENUMERATED_ATOMS))
    return np.maximum(first, distribution.median() - _MAX_ENUMERATED_ATOMS // 2) + to_leading_axis(
        np.arange(count), len(distribution.shape)
    )


class Mixture(MixtureBase):
    """A mixture of `components` of any classes. `weights` are normalized, and a component of weight 0 is ignored."""

    @ignore_float_errors
    def __init__(self, components: Sequence[Distribution], weights: Sequence[ArrayLike]) -> None:
        """Store `components` with normalized `weights`; raise `ValueError` if their counts differ."""
        self.components = tuple(components)
        unnormalized = np.stack(np.broadcast_arrays(*(np.asarray(weight, float) for weight in weights)))
        if len(unnormalized) != len(self.components):
            raise ValueError(f"{len(self.components)} components need as many weights, not {len(unnormalized)}")
        self._weights = unnormalized / np.where((unnormalized >= 0).all(axis=0), unnormalized.sum(axis=0), np.nan)
        self.weights = tuple(self._weights)
        self.shape = np.broadcast_shapes(unnormalized.shape[1:], *(component.shape for component in self.components))
        self.discrete = all(component.discrete for component in self.components)
        self.has_atoms = any(component.has_atoms for component in self.components)
        self.separable = all(component.separable for component in self.components)

    @cached_property
    def _broadcast_weights(self) -> FloatArray:
        """The normalized weights, with shape ``(component_count, *shape)``."""
        return broadcast_tables([self._weights], self.shape)[0]

    def _reduce_components(
        self, combine: ComponentReducer, evaluate_component: Callable[..., FloatArray], *points: Any
    ) -> FloatArray:
        """Stack ``evaluate_component(component, *points)`` over `components`, and `combine` it with the log weights."""
        component_values = (evaluate_component(component, *points) for component in self.components)
        values = np.stack(np.broadcast_arrays(*component_values, self.weights[0])[:-1])
        padding = tuple(range(1, values.ndim - self._weights.ndim + 1))
        return combine(values, np.expand_dims(np.log(self._weights), padding))

    def _concatenate_component_tables(self, tables: Sequence[FloatArray]) -> FloatArray:
        """Concatenate `tables`, one ``(row_count, *batch)`` array per component, with NaN where its weight is 0."""
        pairs = zip(broadcast_tables(tables, self.shape), self.weights, strict=True)
        return np.concatenate([np.where(weight > 0, table, np.nan) for table, weight in pairs])

    def landmarks(self) -> tuple[FloatArray, FloatArray]:
        """Return the components' landmarks, finite support bounds and, if `separable`, modes; each with a width."""
        location_tables = []
        width_tables = []
        for component in self.components:
            locations, widths = component.landmarks()
            points = (*component.support(), *[component.mode()] * component.separable)
            breakpoints = np.stack([np.broadcast_to(point, component.shape) for point in points])
            location_tables.append(
                np.concatenate([locations, np.where(np.isfinite(breakpoints), breakpoints, locations[0])])
            )
            width_tables.append(np.concatenate([widths, np.broadcast_to(widths[0], breakpoints.shape)]))
        return self._concatenate_component_tables(location_tables), self._concatenate_component_tables(width_tables)

    def atoms(self) -> FloatArray:
        """Return the sorted distinct atoms of all components, padded with NaN; none if all components are discrete."""
        if self.discrete:
            return super().atoms()
        return unique_padded(
            self._concatenate_component_tables([_enumerate_atoms(component) for component in self.components])
        )

    def draw(self, rng: np.random.Generator, size: DrawSize) -> FloatArray:
        """Return values of shape `size` from `rng`, each from a component selected by weight."""
        component_indices = search_sorted(np.cumsum(self._broadcast_weights, axis=0)[:-1], rng.random(size), right=True)
        result = np.full(component_indices.shape, np.nan)
        for index, component in enumerate(self.components):
            result = np.where(
                (component_indices == index) & (self.weights[index] > 0), component.draw(rng, size), result
            )
        return result

    def transform_affine(self, scale: FloatLike, shift: FloatLike) -> Distribution | None:
        """Return the mixture of ``scale * X + shift``, or None if there is none."""
        results = [component.transform_affine(scale, shift) for component in self.components]
        transformed = [result for result in results if result]
        return Mixture(transformed, self.weights) if len(transformed) == len(self.components) else None

    def map(self, fn: Callable[[FloatArray], FloatArray]) -> Distribution:
        """Return a copy of the mixture with `fn`, which indexes or reshapes batch axes, applied to it."""
        return Mixture(
            [broadcast_distribution(component, self.shape, fn) for component in self.components],
            [*map(fn, self._broadcast_weights)],
        )

    def describe_element(self, index: Any = ()) -> dict[str, Any]:
        """Return the weights, and each component's name and parameters, for the batch element at `index`."""
        return {
            "weights": [weight[index].tolist() for weight in self._broadcast_weights],
            "components": [
                describe_component(
                    component, component.describe_element(to_component_index(component, self.shape, index))
                )
                for component in self.components
            ],
        }

    def describe_all_elements(self) -> list[dict[str, Any]]:
        """Return the weight and the parameters of each component, for every batch element in C order."""
        weights = self._broadcast_weights.reshape(len(self.components), -1).T.tolist()
        rows = zip(
            weights, *(describe_component_elements(component, self.shape) for component in self.components), strict=True
        )
        return [{"weights": element_weights, "components": components} for element_weights, *components in rows]

    def format_spec(self, index: Any = (), digits: int | None = None) -> str:
        """Format the element at `index` as a `Mixture(...)` call, with numbers to `digits` significant digits."""
        component_specs = ", ".join(
            component.format_spec(to_component_index(component, self.shape, index), digits)
            for component in self.components
        )
        weights = format_spec_number(self.describe_element(index)["weights"], digits)
        return f"Mixture([{component_specs}], weights={weights})"


class BatchMixture(MixtureBase):
    """The mixture over axis 0 of `conditional`, whose batch shape broadcasts to ``(node_count, row_count)``.

    Its own shape is ``(row_count,)``. `log_weights`, of shape ``(node_count,)`` or ``(node_count, row_count)``, are
    normalized by the constructor.
    """

    name = None
    quantile_ftol = 1e-4  # Each evaluation sums over all nodes; a third-order step from here reaches about 1e-12.

    @ignore_float_errors
    def __init__(self, log_weights: ArrayLike, conditional: Distribution) -> None:
        """Store the batch `conditional`, with `log_weights` normalized along axis 0."""
        unnormalized = np.asarray(log_weights, float)
        self.log_weights = unnormalized - log_sum_exp(unnormalized)
        self.conditional = conditional
        self._log_weight_matrix = self.log_weights.reshape(len(unnormalized), -1)
        self._component_batch_shape = np.broadcast_shapes(self._log_weight_matrix.shape, conditional.shape)
        self.shape = self._component_batch_shape[1:]
        self.discrete = conditional.discrete
        self.has_atoms = conditional.has_atoms

    def _reduce_components(
        self, combine: ComponentReducer, evaluate_component: Callable[..., FloatArray], *points: Any
    ) -> FloatArray:
        """Reduce ``evaluate_component(conditional, *points)`` over the nodes with `combine`, in chunks of points."""
        shape = np.broadcast_shapes(self.shape, *map(np.shape, points))
        result = np.full(shape, np.nan).reshape(-1, *self.shape)
        flat_points = [np.broadcast_to(x, shape).reshape(len(result), 1, *self.shape) for x in points]
        # Root finding passes NaN for points that have converged.
        active_indices = (
            np.flatnonzero(~np.isnan(flat_points[0]).all(axis=(1, 2))) if flat_points else np.arange(len(result))
        )
        chunk_size = max(1, _VALUE_CHUNK_SIZE // int(np.prod(self._component_batch_shape)))
        for start in range(0, len(active_indices), chunk_size):
            chunk = active_indices[start : start + chunk_size]
            values = evaluate_component(self.conditional, *(x[chunk] for x in flat_points))
            result[chunk] = combine(
                np.broadcast_to(values, (len(chunk), *self._component_batch_shape)).swapaxes(0, 1),
                self._log_weight_matrix[:, None],
            )
        return result.reshape(shape)

    def landmarks(self) -> tuple[FloatArray, FloatArray]:
        """Return the mixture's rough location and scale and, if its components are much narrower, some of theirs."""
        location, scale = super().landmarks()
        log_weights = self._log_weight_matrix
        locations, widths = (np.broadcast_to(x, self._component_batch_shape) for x in self.conditional.rough())
        mean_log_width = _compute_weighted_mean(np.log(widths), log_weights)
        if not np.any(mean_log_width < np.log(_NARROW_COMPONENT_RATIO * scale)):
            return location, scale
        order = np.argsort(locations, axis=0)
        if len(order) > _MAX_LANDMARKS:
            # Select the components at evenly spaced quantiles of the weights.
            weights = np.broadcast_to(np.exp(log_weights), self._component_batch_shape)
            cumulative_weights = np.cumsum(take_first_axis(weights, order), axis=0)
            probabilities = to_leading_axis((np.arange(_MAX_LANDMARKS) + 0.5) / _MAX_LANDMARKS, 1)
            ranks = search_sorted(cumulative_weights, probabilities)
        else:
            ranks = np.argsort(order, 0)
        node_indices = take_first_axis(order, ranks)
        locations = take_first_axis(np.where(log_weights > -np.inf, locations, np.nan), node_indices)
        widths = take_first_axis(np.where(log_weights > -np.inf, widths, np.nan), node_indices)
        return np.concatenate([location, locations]), np.concatenate([scale, widths])

    def atoms(self) -> FloatArray:
        """Return the values of the mixture that have positive probability, ``(atom_count, *shape)``."""
        (atoms,) = broadcast_tables([self.conditional.atoms()], self._component_batch_shape)
        return unique_padded(np.where(self._log_weight_matrix > -np.inf, atoms, np.nan).reshape(-1, *self.shape))

    def draw(self, rng: np.random.Generator, size: DrawSize) -> FloatArray:
        """Return values of shape `size` from `rng`: from nodes selected by weight if `separable`, else by inversion."""
        if not self.conditional.separable:
            return super().draw(rng, size)
        cumulative_weights = np.broadcast_to(
            np.cumsum(np.exp(self._log_weight_matrix), axis=0), self._component_batch_shape
        )
        node_indices = search_sorted(cumulative_weights, rng.random(size) * cumulative_weights[-1], right=True)
        row_indices = np.arange(self.shape[0])
        selected = broadcast_distribution(
            self.conditional, self._component_batch_shape, lambda array: array[node_indices, row_indices]
        )
        return selected.draw(rng, size)

    def transform_affine(self, scale: FloatLike, shift: FloatLike) -> Distribution | None:
        """Return the mixture of ``scale * X + shift``, or None if there is none."""
        transformed = self.conditional.transform_affine(scale, shift)
        return transformed and BatchMixture(self.log_weights, transformed)

    def map(self, fn: Callable[[FloatArray], FloatArray]) -> Distribution:
        """Return a copy of the mixture with `fn`, which indexes or reshapes batch axes, applied to it."""
        take = partial(np.take, indices=np.atleast_1d(fn(np.arange(self.shape[0]))), axis=1)
        log_weights = self.log_weights if self._log_weight_matrix.shape[1] == 1 else take(self._log_weight_matrix)
        return BatchMixture(log_weights, broadcast_distribution(self.conditional, self._component_batch_shape, take))
