"""Mixtures over the nodes of a fit, and other unnamed distributions whose moments are computed separately."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial

import numpy as np

from bayesspec import distributions as d
from bayesspec.distributions.analytic import AnalyticDistribution
from bayesspec.distributions.generic import mode_finding, quantile_search
from bayesspec.distributions.mixture import ComponentReducer
from bayesspec.numerics.array_types import BoolArray, FloatArray
from bayesspec.numerics.quadrature import QuadratureUnsupported
from bayesspec.posterior.pushforward.distribution import PushforwardDistribution
from bayesspec.posterior.pushforward.moments import MeanAndVariance
from bayesspec.posterior.pushforward.poles import find_central_mode
from bayesspec.posterior.pushforward.warm_start import Search, WarmStartCache

_MAX_DISCARDED_PROBABILITY = 1e-9  # In each row; well below the quadrature tolerance.
_MAX_DISTINCT_ATOMS = 16  # With more, the atoms are assumed to vary with the node.
_MAX_WARM_START_PROBABILITIES = 16  # Larger arrays of probabilities are not cached.
_MAX_SCALE_INFLATION = 20  # Ratio of the mixture's scale to the typical one above which it is replaced (empirical).
_MODE_BRACKET_DIVISOR = 4  # A warm-started mode is searched for within the scale over this...
_MODE_SHIFT_DIVISOR = 100  # ...and accepted if it moved by less than that radius over this.
_BOUNDARY_MASS_PROBABILITY = np.array(1e-9)  # Mass that must round to each bound for a density to count as U-shaped.
_NARROW_BANDWIDTH_EXPONENT_SHIFT = 1 / 14  # About halves a bandwidth that is a power of the draw count.


def mask_undefined_nodes(log_weights: FloatArray, is_undefined: BoolArray) -> FloatArray:
    """Give zero weight to undefined nodes if their total probability is negligible.

    Parameters
    ----------
    log_weights
        Normalized log weights, broadcastable to ``(node_count, row_count)``.
    is_undefined
        True where a node has no value, for example after overflow. Shape ``(node_count, row_count)``.

    Returns
    -------
    `log_weights` with ``-inf`` at undefined nodes. A row is unchanged if those nodes hold
    `_MAX_DISCARDED_PROBABILITY` or more, so that its result remains NaN.
    """
    undefined_probability = (np.exp(log_weights) * is_undefined).sum(axis=0)
    is_negligible = undefined_probability < _MAX_DISCARDED_PROBABILITY
    return np.where(is_undefined & is_negligible, -np.inf, log_weights)


class MomentOverrideMixin:
    """Makes a distribution take its mean and variance from `moment_function`, which is assigned after construction.

    The other attributes are copied from the `ExpressionDistribution` and its context, and used by `NodeMixture`.
    """

    moment_function: Callable[[], MeanAndVariance]
    has_boundary_mass = False
    is_nonsmooth = False
    warm_start: WarmStartCache | None = None

    @cached_property
    def _overridden_moments(self) -> MeanAndVariance:
        """The cached result of `moment_function`."""
        return self.moment_function()

    def mean(self) -> FloatArray:
        """Return the mean of the distribution, from `moment_function`."""
        return self._overridden_moments[0]

    def variance(self) -> FloatArray:
        """Return the variance of the distribution, from `moment_function`."""
        return self._overridden_moments[1]


class NodeMixture(MomentOverrideMixin, d.BatchMixture):
    """The mixture of `conditional`, of batch shape ``(node_count, row_count)``, over nodes with these `log_weights`."""

    name = None

    def __init__(self, log_weights: FloatArray, conditional: d.Distribution) -> None:
        """Mix `conditional` by `log_weights`, dropping undefined nodes if their total weight is negligible."""
        super().__init__(log_weights, conditional)
        is_defined = conditional.valid if isinstance(conditional, AnalyticDistribution) else conditional.proper
        if not np.all(is_defined):
            self._log_weight_matrix = mask_undefined_nodes(self._log_weight_matrix, ~is_defined)

    def _reduce_components(
        self, combine: ComponentReducer, evaluate_component: Callable[..., FloatArray], *points: FloatArray
    ) -> FloatArray:
        """Reduce `evaluate_component` at `points` over the nodes with `combine`, omitting negligible nodes with NaN."""

        def combine_defined_nodes(values: FloatArray, log_weights: FloatArray) -> FloatArray:
            combined = combine(values, log_weights)
            if np.isnan(combined).any() and not isinstance(self.conditional, AnalyticDistribution):
                return combine(values, mask_undefined_nodes(log_weights, np.isnan(values)))
            return combined

        return super()._reduce_components(combine_defined_nodes, evaluate_component, *points)

    @cached_property
    def _location_and_scale(self) -> tuple[FloatArray, FloatArray]:
        """A starting point and width for searches. A geometric mean replaces a scale that negligible nodes inflate."""
        location, scale = super()._location_and_scale
        if self.has_boundary_mass:
            sd = self.sd()
            if np.all(np.isfinite(sd) & (sd > 0)):
                return location, sd
        node_locations, node_scales = (
            np.broadcast_to(values, self._component_batch_shape) for values in self.conditional.rough()
        )
        modal_location = node_locations[self.log_weights.argmax()]
        log_distances = np.nan_to_num(np.log(np.hypot(node_scales, node_locations - modal_location)))
        typical_scale = 2 * np.exp(np.exp(self.log_weights) @ log_distances)
        is_inflated = (scale > _MAX_SCALE_INFLATION * typical_scale) & (typical_scale > 0) & (not self.has_atoms)
        return np.where(is_inflated, modal_location, location), np.where(is_inflated, typical_scale, scale)

    @cached_property
    def _atoms(self) -> FloatArray:
        """The atoms of all nodes. Raises `QuadratureUnsupported` if they vary by node, and so represent a density."""
        atoms = super().atoms()
        if self.is_nonsmooth and (np.diff(atoms, axis=0) > 0).sum(axis=0).max(initial=0) > _MAX_DISTINCT_ATOMS:
            raise QuadratureUnsupported("a point mass varies between nodes, which do not resolve the resulting density")
        return atoms

    def atoms(self) -> FloatArray:
        """Return the values of the mixture over nodes that have positive probability, ``(atom_count, *shape)``."""
        return self._atoms

    def log_density(self, x: FloatArray) -> FloatArray:
        """Return the log density at `x`. Raises `QuadratureUnsupported` if an atom varies by node."""
        if self.has_atoms and not self.discrete:
            self.atoms()
        return super().log_density(x)

    def landmarks(self) -> tuple[FloatArray, FloatArray]:
        """Return the locations and widths to search: only the bulk, if a density needs an integral at every node."""
        if isinstance(self.conditional, PushforwardDistribution):
            return d.Distribution.landmarks(self)
        return super().landmarks()

    def _search_with_warm_start(self, key: Hashable, search: Search) -> FloatArray:
        """Run `search`, from the previous refinement's result under `key` if there is a cache for these rows."""
        if self.warm_start and self.shape == self.warm_start.row_indices.shape:
            return self.warm_start.run_search(key, search)
        return search(None)

    def _invert_tail_probability(self, p: FloatArray, upper: bool) -> FloatArray:
        """Return the value with probability `p` above it if `upper`, and else below it."""
        search = partial(quantile_search.find_quantile, self, p, upper)
        if p.size > _MAX_WARM_START_PROBABILITIES:
            return search(None)
        return self._search_with_warm_start((upper, p.shape, p.tobytes()), search)

    def quantile(self, p: FloatArray) -> FloatArray:
        """Return the smallest x with P(X <= x) >= `p` for the mixture over nodes."""
        return self._invert_tail_probability(p, upper=False)

    def upper_quantile(self, q: FloatArray) -> FloatArray:
        """Return the smallest x with P(X > x) <= `q` for the mixture over nodes."""
        return self._invert_tail_probability(q, upper=True)

    def mode(self) -> FloatArray:
        """Return the mode. If the density is not smooth between nodes, it is refined from the CDF."""
        if self.is_nonsmooth and not self.has_atoms:
            return mode_finding.refine_mode_from_cdf(self, self._find_mode_on_search_grid())
        return self._search_with_warm_start("mode", self._find_mode_from_start)

    def _find_mode_from_start(self, start: FloatArray | None) -> FloatArray:
        """Return the local mode next to `start` if it is very close to it, and else the mode from a global search."""
        lower, upper = self.support()
        radius = self.rough()[1] / _MODE_BRACKET_DIVISOR
        if start is not None and not self.has_atoms and np.all((start - radius > lower) & (start + radius < upper)):
            mode = mode_finding.find_local_extremum(self, start - radius, start, start + radius)
            if np.all(np.abs(mode - start) < radius / _MODE_SHIFT_DIVISOR):
                return mode
        return self._find_mode_on_search_grid()

    def _find_mode_on_search_grid(self) -> FloatArray:
        """Return the mode from a global search, or NaN for a U-shaped density with mass at both bounds.

        A node of negligible weight may give the density a pole at a bound, so a mode within the central 98% interval
        takes precedence over one at a bound.
        """
        mode = super().mode()
        lower, upper = self.support()
        if self.has_boundary_mass:
            has_lower_mass = self.quantile(_BOUNDARY_MASS_PROBABILITY) <= lower
            has_upper_mass = self.upper_quantile(_BOUNDARY_MASS_PROBABILITY) >= upper
            is_u_shaped = has_lower_mass & has_upper_mass & (lower < upper)
            mode = np.where(is_u_shaped & (not self.has_atoms), np.nan, mode)
        boundary_rows = np.flatnonzero(~((mode > lower) & (mode < upper)))
        if self.has_atoms or not len(boundary_rows):
            return mode
        if not self.conditional.separable:
            is_rising = np.diff(self.search_grid[1], axis=0) > 0
            has_local_maximum = np.any(is_rising[:-1] & ~is_rising[1:], axis=0)
            needs_search = np.isin(np.arange(len(mode)), boundary_rows) & has_local_maximum
            return np.where(needs_search, find_central_mode(self, mode), mode) if needs_search.any() else mode
        mode = np.array(mode)
        boundary_mixture = self.map(lambda columns: columns[boundary_rows])
        mode[boundary_rows] = find_central_mode(boundary_mixture, mode[boundary_rows])
        return mode


class FiniteWithMoments(MomentOverrideMixin, d.Finite):
    """An unnamed finite distribution whose moments come from `moment_function`."""

    name = None


class SampleWithMoments(MomentOverrideMixin, d.Sample):
    """An unnamed empirical distribution whose moments come from `moment_function`."""

    name = None


class MixtureWithMoments(MomentOverrideMixin, d.Mixture):
    """An unnamed mixture whose moments come from `moment_function`."""

    name = None


class NarrowBandwidthSample(d.Sample):
    """An empirical distribution with about half the usual bandwidth. The change in an estimate shows smoothing bias."""

    name = None

    def _estimate_kernel_density(self, bandwidth_exponent: float) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the kernel density estimate for an exponent slightly above `bandwidth_exponent`."""
        return super()._estimate_kernel_density(bandwidth_exponent + _NARROW_BANDWIDTH_EXPONENT_SHIFT)


def build_node_mixture(log_weights: FloatArray, conditional: d.Distribution) -> NodeMixture | FiniteWithMoments:
    """Mix `conditional` over its first batch axis with `log_weights`, of shape ``(node_count,)``.

    A mixture of finite distributions or point masses is flattened into one finite distribution.
    """
    if isinstance(conditional, d.Finite):
        points = conditional.points
        probabilities = conditional.weights
    elif isinstance(conditional, d.Point):
        points = conditional.mean()[None]
        probabilities = np.ones(1)
    else:
        return NodeMixture(log_weights, conditional)
    points, probabilities = np.broadcast_arrays(points, probabilities * np.exp(log_weights)[:, None])
    row_count = points.shape[-1]
    return FiniteWithMoments(points.reshape(-1, row_count), probabilities.reshape(-1, row_count))


def build_component_mixture(components: Sequence[d.Distribution], weights: Sequence[FloatArray]) -> d.Mixture:
    """Mix `components` with `weights`. The mixture has a name, and so is a closed form, only if all components do."""
    mixture = d.Mixture(components, weights)
    if not all(component.name for component in components):
        mixture.name = None
    return mixture
