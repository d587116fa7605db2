"""Simulate an expression of random variables, and estimate its distribution from the draws."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from bayesspec import distributions as d
from bayesspec.expressions import Term, evaluate_expression, find_leaves
from bayesspec.model.random_variables import GaussianCombination, StandardNormalVector, VariableIds
from bayesspec.numerics.array_types import FloatArray, IndexArray
from bayesspec.numerics.monte_carlo import BATCH_COUNT, DrawWeights
from bayesspec.numerics.root_finding import take_first_axis
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.posterior.pushforward import tail_index
from bayesspec.posterior.pushforward.domain_checks import build_undefined_expression_error
from bayesspec.posterior.pushforward.gaussian_reduction import expand_random_matrices, reduce_to_independent_variables
from bayesspec.posterior.pushforward.node_mixture import (
    FiniteWithMoments,
    MixtureWithMoments,
    NarrowBandwidthSample,
    SampleWithMoments,
)
from bayesspec.posterior.pushforward.variable_order import (
    IntegrationContext,
    OrderedVariables,
    compute_quantile_at_score,
)

# The generator of an embedded lattice rule for powers of two (Cools, Kuo and Nuyens 2006).
_LATTICE_GENERATING_VECTOR = (1, 182667, 469891, 498753, 110447, 446247, 250185, 118627, 245333, 283199)
_LATTICE_PROBABILITY_BOUNDS = (1e-17, 1 - 1e-16)  # Keep the normal scores finite.
_TIE_SAMPLE_SIZE = 2000  # Number of draws that are sorted to detect repeated values.
_MIN_DISCRETE_TIE_FRACTION = 0.98  # With more ties between sorted draws, the distribution is treated as discrete.
_POINT_MASS_SAMPLE_DIVISOR = 50  # A point mass must hold more than 1 / 50 of that sample...
_MIN_POINT_MASS_DRAWS = 8  # ...and more than this many draws.


@ignore_float_errors
def simulate_expression(
    expression: Term, draws: DrawWeights, rng: np.random.Generator, is_joint: bool = False
) -> tuple[FloatArray, OrderedVariables]:
    """Draw the random variables of `expression`, and evaluate it.

    Parameters
    ----------
    expression
        An expression whose node axis, if it has one, runs over the draws.
    draws
        The number, weights and batches of the draws, and whether they may use a lattice rule.
    rng
        The source of randomness.
    is_joint
        Whether rows that share a random variable must share its value. Otherwise only each row's marginal is correct.

    Returns
    -------
    The values, of shape ``(draw_count, row_count)``, and the variables that were drawn.

    Raises
    ------
    NoAnswer
        If a row is NaN at some draws of positive weight, but not at all draws.
    """
    if is_joint:
        reduced_expression = expand_random_matrices(expression, is_marginal=False)
    else:
        reduced_expression = reduce_to_independent_variables(expression)
    ordered_variables = OrderedVariables(reduced_expression)
    sampler = _LeafSampler(ordered_variables, draws, rng, is_joint)
    sampler.draw_leaves([ordered_variables.expression])
    values = np.atleast_2d(evaluate_expression(ordered_variables.expression, sampler.values)).astype(float)
    values = np.broadcast_to(values, (len(draws.weights), values.shape[1]))
    is_undefined = np.isnan(values) & (draws.weights > 0)[:, None]
    if (is_undefined.any(axis=0) & ~is_undefined.all(axis=0)).any():
        raise build_undefined_expression_error()
    return values, ordered_variables


class _LeafSampler:
    """Draws each random leaf once, after its parents. The arguments are as in `simulate_expression`."""

    def __init__(
        self, ordered_variables: OrderedVariables, draws: DrawWeights, rng: np.random.Generator, is_joint: bool
    ) -> None:
        """Prepare to sample `ordered_variables` at `draws` with `rng`. With `is_joint`, rows share random values."""
        self._ordered_variables = ordered_variables
        self._draws = draws
        self._draw_count = len(draws.weights)
        self._rng = rng
        self._is_joint = is_joint
        self._normal_vectors: dict[StandardNormalVector, FloatArray] = {}
        self.values: dict[Term, FloatArray] = {}
        """The draws of each leaf so far, broadcastable to ``(draw_count, row_count)``."""

    def draw_leaves(self, expressions: list[Term]) -> None:
        """Add to `values` the draws of each random leaf of `expressions` that has none yet."""
        for leaf in find_leaves(expressions, "variable", "noise", "token"):
            if leaf not in self.values:
                is_combination = leaf.op == "noise"
                self.values[leaf] = self._draw_combination(leaf.value) if is_combination else self._draw_variable(leaf)

    def _draw_combination(self, combination: GaussianCombination) -> FloatArray:
        """Return draws of the Gaussian `combination`, reusing the normal vectors that earlier leaves drew."""
        self.draw_leaves(list(combination.powers))
        total: FloatArray = np.zeros(())
        for source, loading in combination.loadings.items():
            if source not in self._normal_vectors:
                self._normal_vectors[source] = self._draw_normal_vector(source.ids, loading.shape[2])
            total = total + np.einsum("...k,...k->...", loading[..., 0], self._normal_vectors[source])
        for scale, exponent in combination.powers.items():
            total = total * self.values[scale] ** exponent
        return total

    def _draw_normal_vector(self, ids: VariableIds, size: int) -> FloatArray:
        """Return standard normals of shape ``(draw_count, row_count or 1, size)``, equal in rows with equal `ids`."""
        if (ids == ids[0]).all():
            ids = ids[:1]
        return _draw_once_per_id(ids, lambda rows: self._rng.standard_normal((self._draw_count, len(rows), size)))

    def _draw_variable(self, variable: Term) -> FloatArray:
        """Return draws of `variable`, an independent variable or a draw's token, after drawing its parents."""
        spec = self._ordered_variables.distribution_specs.get(variable)
        if spec is not None:
            self.draw_leaves(spec.get_expressions())
        distribution = self._ordered_variables.build_distribution(variable, self.values)
        ids = variable.value.ids
        lattice_axis = len(self.values)
        if self._draws.is_quasi_monte_carlo and not self._is_joint and lattice_axis < len(_LATTICE_GENERATING_VECTOR):
            scores = _draw_lattice_scores(_LATTICE_GENERATING_VECTOR[lattice_axis], self._draws, self._rng)
            return compute_quantile_at_score(distribution, scores[:, None])
        if not self._is_joint or len(np.unique(ids)) == len(ids):
            return distribution.draw(self._rng, (self._draw_count, len(ids)))
        if not distribution.separable:
            scores = _draw_once_per_id(ids, lambda rows: self._rng.standard_normal((self._draw_count, len(rows))))
            return compute_quantile_at_score(distribution, scores)

        def draw_rows(rows: IndexArray) -> FloatArray:
            selected = distribution.map(lambda parameter: parameter[:, rows % parameter.shape[1]])
            return selected.draw(self._rng, (self._draw_count, len(rows)))

        return _draw_once_per_id(ids, draw_rows)


def _draw_once_per_id(ids: VariableIds, draw_rows: Callable[[IndexArray], FloatArray]) -> FloatArray:
    """Call `draw_rows` on one row index for each distinct value of `ids`, and copy its draws (axis 1) to all rows."""
    _, first_rows, inverse = np.unique(ids, return_index=True, return_inverse=True)
    if len(first_rows) < len(ids):
        return draw_rows(first_rows)[:, inverse]
    return draw_rows(np.arange(len(ids)))


def _draw_lattice_scores(generator: int, draws: DrawWeights, rng: np.random.Generator) -> FloatArray:
    """Return normal scores, shape ``(draw_count,)``, from the axis of a rank-1 lattice that has this `generator`.

    Each batch of `draws` has its own random shift from `rng`. The tent transform makes the integrand periodic.
    """
    draw_count = len(draws.weights)
    points = np.arange(draw_count) // BATCH_COUNT * generator / (draw_count // BATCH_COUNT)
    shifted_points = (points + rng.random(BATCH_COUNT)[draws.batch_indices]) % 1
    probabilities = 1 - np.abs(2 * shifted_points - 1)
    return ndtri(np.clip(probabilities, *_LATTICE_PROBABILITY_BOUNDS))


@dataclass
class MonteCarloDistribution:
    """The distribution of an expression from weighted draws, with the same methods as `ExpressionDistribution`."""

    values: FloatArray
    """Shape ``(draw_count, row_count)``."""
    weights: FloatArray
    """Unnormalized, shape ``(draw_count,)``."""
    get_moment_existence: Callable[[], tail_index.MomentExistence]
    """Called only when a moment is needed."""
    context: IntegrationContext
    has_narrow_bandwidth: bool = False
    """Whether to estimate densities with about half the usual bandwidth, to measure the smoothing bias."""

    @cached_property
    def _is_discrete(self) -> bool:
        """Whether all values are integers, or nearly all values in some row are tied."""
        sorted_values = np.sort(self.values[:_TIE_SAMPLE_SIZE], axis=0)
        tie_fractions = (sorted_values[1:] == sorted_values[:-1]).mean(axis=0)
        is_integer = np.all((self.values % 1 == 0) | np.isnan(self.values))
        return bool(is_integer or tie_fractions.max(initial=0) > _MIN_DISCRETE_TIE_FRACTION)

    def _find_point_mass(self) -> FloatArray:
        """Return, for each row, the smallest value that many draws share, or NaN if there is none."""
        stride = max(1, len(self.values) // _TIE_SAMPLE_SIZE)
        sorted_values = np.sort(self.values[::stride], axis=0)
        run_length = max(len(sorted_values) // _POINT_MASS_SAMPLE_DIVISOR, _MIN_POINT_MASS_DRAWS)
        starts_run = sorted_values[run_length:] == sorted_values[:-run_length]
        if not starts_run.any():
            return np.full(sorted_values.shape[1], np.nan)
        return np.where(starts_run.any(axis=0), take_first_axis(sorted_values, starts_run.argmax(axis=0)), np.nan)

    @ignore_float_errors
    def build_marginal(self) -> d.Distribution:
        """Build each row's empirical distribution: finite, continuous, or continuous with one point mass."""
        weights = self.weights[:, None] / self.weights.sum()
        marginal: FiniteWithMoments | SampleWithMoments | MixtureWithMoments
        if self._is_discrete:
            marginal = FiniteWithMoments(self.values, weights)
        elif not np.isnan(point_mass := self._find_point_mass()).all():
            marginal = self._build_point_mass_mixture(point_mass, weights)
        elif self.has_narrow_bandwidth:
            return NarrowBandwidthSample(self.values, weights)
        else:
            marginal = SampleWithMoments(self.values, weights)
        marginal.moment_function = self._compute_moments
        return marginal

    def _build_point_mass_mixture(self, point_mass: FloatArray, weights: FloatArray) -> MixtureWithMoments:
        """Mix each row's `point_mass` with the other draws, given normalized `weights` of shape ``(draw_count, 1)``."""
        is_point_mass = self.values == point_mass
        sample_class = NarrowBandwidthSample if self.has_narrow_bandwidth else d.Sample
        continuous_part = sample_class(self.values, weights * ~is_point_mass)
        probability = (weights * is_point_mass).sum(axis=0)
        return MixtureWithMoments([d.Point(np.nan_to_num(point_mass)), continuous_part], [probability, 1 - probability])

    @ignore_float_errors
    def _compute_moments(self) -> tuple[FloatArray, FloatArray]:
        """Return each row's weighted mean and variance, or the code from `tail_index` for one that is not finite."""
        weights = self.weights[:, None] / self.weights.sum()
        values = np.where(weights > 0, self.values, 0.0)
        mean = (weights * values).sum(axis=0)
        variance = (weights * (values - mean) ** 2).sum(axis=0)
        return tail_index.mask_nonexistent_moments(self.get_moment_existence(), mean, variance)

    @ignore_float_errors
    def compute_log_probability(self, avoid_underflow: bool = False) -> FloatArray:
        """Return the log of the weighted fraction of nonzero draws in each row. `avoid_underflow` has no effect."""
        indicators = np.where(np.isnan(self.values), np.nan, self.values != 0)
        return np.minimum(np.log(self.weights @ indicators / self.weights.sum()), 0.0)

    def mean(self) -> FloatArray:
        """Return the weighted mean of each row, or NaN or an infinity where the distribution has no finite mean."""
        return self._compute_moments()[0]


def classify_simulated_moments(
    ordered_variables: OrderedVariables, values: FloatArray, draws: DrawWeights, context: IntegrationContext
) -> tail_index.MomentExistence:
    """Return which moments exist in each row of the simulated `values`, and record a heavy tail in `context`.

    If all of `ordered_variables` have closed forms that do not vary by draw, and the expression has no opaque call,
    their tails decide. Otherwise the tail index
    is estimated from `values`, of shape ``(draw_count, row_count)``, and the weights of `draws`.
    """
    has_closed_forms = draws.is_quasi_monte_carlo and ordered_variables.shape[0] == 1 and ordered_variables.variables
    if has_closed_forms and not ordered_variables.has_opaque_call:
        mean_code, variance_code = tail_index.classify_expression_moments(ordered_variables, context)
        return mean_code[0], variance_code[0]
    return tail_index.classify_sample_moments(values, context, draws.weights)
