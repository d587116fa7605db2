"""Decide from the tails of an expression whether its mean and variance exist.

The *tail index* is the power of ``1 / probability`` with which a quantity grows in its tail. The verdict on a moment is
an *existence code*: `FINITE_MOMENT`, `INFINITE_MOMENT` with the moment's sign, or `UNDEFINED_MOMENT`. The last two are
also the values that are reported in place of the moment.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from bayesspec.distributions import StudentT
from bayesspec.expressions import Term, evaluate_expression, iterate_subexpressions
from bayesspec.expressions.calculus import ValueRange, compute_value_range, find_denominators
from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray
from bayesspec.numerics.root_finding import take_first_axis, to_leading_axis
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.posterior.pushforward.variable_order import IntegrationContext, LeafValues, OrderedVariables

type MomentExistence = tuple[FloatArray | float, FloatArray | float]
"""The existence codes of the mean and of the variance."""
type _TailPath = Mapping[Term, int]
"""The variables that move into a tail together, each with -1 for its lower tail or 1 for its upper tail."""

FINITE_MOMENT = 0.0
INFINITE_MOMENT = np.inf
"""The moment is known to diverge."""
UNDEFINED_MOMENT = np.nan
"""The moment does not exist, or is too close to divergence to compute. Test for it with `np.isnan`."""
BOTH_MOMENTS_FINITE: MomentExistence = (FINITE_MOMENT, FINITE_MOMENT)


class TailIndexCutoffs(NamedTuple):
    """The largest estimated tail indices at which a mean and a variance are reported.

    In theory these are 1 and 1/2. Each estimator keeps a margin for its own noise and bias (empirical).
    """

    mean: float
    variance: float


_CLOSED_FORM_CUTOFFS = TailIndexCutoffs(0.96, 0.48)
_TAIL_PROBE_CUTOFFS = TailIndexCutoffs(0.88, 0.44)
_SAMPLE_CUTOFFS = TailIndexCutoffs(0.8, 0.42)
_MIN_POLE_ORDER = 0.5  # The square of a pole of lower order is integrable.

# Probes of closed forms.
_NEGATIVE_LOG_TAIL_PROBABILITIES = np.array([3, 6, 9, 12, 18, 30, 60, 120, 240]) * np.log(10)
_MAX_PROBED_VARIABLES = 40  # Each path evaluates every variable, so the cost is quadratic.
_MAX_JOINTLY_PROBED_VARIABLES = 3  # The number of joint paths is exponential in this.
_OFF_PATH_SCORE = 0.7  # Normal score of the variables that stay fixed; not 0, where a symmetric one would vanish.
_TAIL_INDEX_TOLERANCE = 1e-6  # Rounding error of a tail index that is exactly 1 or 1/2.
_MIN_RELATIVE_BOUND_DISTANCE = 1e-11  # A value closer to a bound, relatively or absolutely, has lost its digits.
_MIN_ABSOLUTE_BOUND_DISTANCE = 1e-290
_MAX_BOUNDED_GROWTH_RATIO = 2  # Growth between the last two probes up to which an expression counts as bounded.
_MIN_COMPLETE_PROBE_COUNT = 6  # With fewer resolved probes, the unresolved tail may contribute to a moment...
_TRUNCATED_PATH_CUTOFFS = TailIndexCutoffs(0.64, 0.32)  # ...and does so above these indices (empirical).
_UNDEFINED_MOMENT_INDICES = TailIndexCutoffs(0.97, 0.49)  # Above `_CLOSED_FORM_CUTOFFS`, but below divergence.
_EXTREME_STUDENT_T_VALUE = 1e100  # Overflows any increasing exponential.

# Hill's estimator. Each tail is a fraction of the total weight, with a minimum number of draws.
_MAX_EXTREME_DRAWS = 1000
_EXTREME_DRAW_DIVISOR = 10  # At most a tenth of the draws are examined.
_TAIL_FRACTION_AND_MIN_COUNT = (0.015, 100)
_FAR_TAIL_FRACTION_AND_MIN_COUNT = (0.003, 40)
_MIN_FAR_TAIL_INDEX = 0.28  # Index that the far tail must exceed to confirm a power law (empirical).

# Probes beyond the draws of a fit.
_REFERENCE_DRAW_COUNT = 1000  # About this many draws give the median and the mean absolute deviation.
_UNSAMPLED_LOG_TAIL_PROBABILITY = -9.5  # The draws do not reach beyond this.
_MIN_LOG_TAIL_SEPARATION = 8.0  # A slope over a shorter range of log tail probabilities is too noisy (empirical).


def classify_moments(tail_index: FloatArray, cutoffs: TailIndexCutoffs) -> tuple[FloatArray, FloatArray]:
    """Return the existence codes of the mean and variance: finite up to `cutoffs` of `tail_index`, else undefined."""
    mean_code = np.where(tail_index > cutoffs.mean, UNDEFINED_MOMENT, FINITE_MOMENT)
    variance_code = np.where(tail_index > cutoffs.variance, UNDEFINED_MOMENT, FINITE_MOMENT)
    return mean_code, variance_code


def mask_nonexistent_moments(
    existence: MomentExistence, mean: FloatArray, variance: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return `mean` and `variance`, each replaced by its code in `existence` (an infinity or NaN) where not finite."""
    mean_code, variance_code = existence
    return (
        np.where(mean_code == FINITE_MOMENT, mean, mean_code),
        np.where(variance_code == FINITE_MOMENT, variance, variance_code),
    )


def combine_moment_existence(first: MomentExistence, second: MomentExistence) -> MomentExistence:
    """Return the codes of `first` where they are not finite, and else those of `second`.

    An undefined mean makes the variance undefined.
    """
    mean_code = np.where(first[0] == FINITE_MOMENT, second[0], first[0])
    variance_code = np.where(first[1] == FINITE_MOMENT, second[1], first[1])
    return mean_code, np.where(np.isnan(mean_code), UNDEFINED_MOMENT, variance_code)


def has_pole(expression: Term, leaf_bounds: Mapping[Term, ValueRange]) -> BoolArray:
    """Return a mask of where `expression` is unbounded and has a denominator that changes sign within `leaf_bounds`."""
    crosses_zero: BoolArray | bool = False
    for denominator, order in find_denominators(expression):
        lower, upper = compute_value_range(denominator, leaf_bounds)
        crosses_zero = crosses_zero | ((lower < 0) & (upper > 0) & (order >= _MIN_POLE_ORDER))
    lower, upper = compute_value_range(expression, leaf_bounds)
    return crosses_zero & ~np.isfinite(upper - lower)


@ignore_float_errors
def classify_expression_moments(
    ordered_variables: OrderedVariables, context: IntegrationContext
) -> tuple[FloatArray, FloatArray]:
    """Return the existence codes of the mean and variance, from the expression's growth in the tails of its variables.

    The codes have the batch shape of `ordered_variables`. An undefined variance is recorded in `context`.
    """
    lower_index = np.zeros(ordered_variables.shape)
    upper_index = np.zeros(ordered_variables.shape)
    for path in _list_tail_paths(ordered_variables.variables):
        path_index, sign = _estimate_path_tail_index(ordered_variables, path)
        lower_index = np.where(sign == -1, np.fmax(lower_index, path_index), lower_index)
        upper_index = np.where(sign == 1, np.fmax(upper_index, path_index), upper_index)
    lower, upper = compute_value_range(ordered_variables.expression, ordered_variables.variable_bounds)
    lower_index = np.where(np.isfinite(lower), 0.0, lower_index)
    upper_index = np.where(np.isfinite(upper), 0.0, upper_index)
    tail_index = np.maximum(upper_index, lower_index)

    upper_code = np.where(upper_index > 1 - _TAIL_INDEX_TOLERANCE, INFINITE_MOMENT, FINITE_MOMENT)
    lower_code = np.where(lower_index > 1 - _TAIL_INDEX_TOLERANCE, INFINITE_MOMENT, FINITE_MOMENT)
    divergence_code = upper_code - lower_code  # Undefined (NaN) if both tails diverge.
    mean_code, variance_code = classify_moments(tail_index, _CLOSED_FORM_CUTOFFS)
    mean_code = np.where(divergence_code == FINITE_MOMENT, mean_code, divergence_code)
    variance_code = np.where(tail_index > 0.5 - _TAIL_INDEX_TOLERANCE, INFINITE_MOMENT, variance_code)
    is_singular = has_pole(ordered_variables.expression, ordered_variables.variable_bounds)
    mean_code = np.where(is_singular, UNDEFINED_MOMENT, mean_code)
    variance_code = np.where(np.isnan(mean_code), UNDEFINED_MOMENT, variance_code)
    context.has_heavy_tail |= bool(np.isnan(variance_code).any())
    return mean_code, variance_code


def _list_tail_paths(variables: Sequence[Term]) -> list[_TailPath]:
    """Return a path into each tail of each of `variables` and, if they are few, into each combination of tails."""
    paths: list[_TailPath] = [{variable: sign} for variable in variables[:_MAX_PROBED_VARIABLES] for sign in (-1, 1)]
    if 1 < len(variables) <= _MAX_JOINTLY_PROBED_VARIABLES:
        paths += [dict(zip(variables, signs, strict=True)) for signs in product((-1, 1), repeat=len(variables))]
    return paths


def _estimate_path_tail_index(ordered_variables: OrderedVariables, path: _TailPath) -> tuple[FloatArray, FloatArray]:
    """Return the tail index of the expression of `ordered_variables` along `path`, and the expression's sign there."""
    depths = _NEGATIVE_LOG_TAIL_PROBABILITIES
    scores = to_leading_axis(-ndtri(np.exp(-depths / len(path))), 2)
    path_scores = {variable: sign * scores for variable, sign in path.items()}
    values = ordered_variables.compute_values_at_scores(path_scores, _OFF_PATH_SCORE)
    probe_shape = (len(depths), *ordered_variables.shape)
    probes = np.broadcast_to(evaluate_expression(ordered_variables.expression, values), probe_shape)
    resolved_count = _count_resolved_probes(ordered_variables, path, values, probes)
    last = take_first_axis(probes, resolved_count - 1)
    previous = take_first_axis(probes, resolved_count - 2)

    # The step of a discrete variable from 0 to 1 does not indicate growth.
    offset = float(any(map(ordered_variables.is_discrete, ordered_variables.variables)))
    log_growth = np.log((np.abs(last) + offset) / (np.abs(previous) + offset))
    slope = log_growth / (depths[resolved_count - 1] - depths[resolved_count - 2])
    # A bounded expression may grow by a large factor from near 0 between two early probes, and a piecewise linear one
    # may become nonzero only at the last probe.
    is_bounded = (np.abs(probes[-1]) <= _MAX_BOUNDED_GROWTH_RATIO * np.abs(probes[-2])) | (probes[-2] == 0)
    slope = np.where(np.isfinite(probes[-1]) & is_bounded, 0.0, slope)
    has_slope = resolved_count >= 2
    ends_infinite = np.isinf(probes[-1])
    tail_index = np.where(has_slope, np.where(np.isinf(last), np.inf, slope), np.where(ends_infinite, np.inf, 0.0))

    # Floats cannot follow a variable far toward a bound such as 1. A moment is undefined unless the rest is negligible.
    is_truncated = (resolved_count < _MIN_COMPLETE_PROBE_COUNT) & ends_infinite
    affects_variance = is_truncated & (tail_index > _TRUNCATED_PATH_CUTOFFS.variance)
    affects_mean = tail_index > _TRUNCATED_PATH_CUTOFFS.mean
    min_index = np.where(affects_mean, _UNDEFINED_MOMENT_INDICES.mean, _UNDEFINED_MOMENT_INDICES.variance)
    tail_index = np.where(affects_variance, np.maximum(tail_index, min_index), tail_index)
    tail_index = np.where(_has_exponential_of_student_t(ordered_variables, path), np.inf, tail_index)
    return tail_index, np.sign(np.where(has_slope, last, probes[-1]))


def _count_resolved_probes(
    ordered_variables: OrderedVariables, path: _TailPath, values: LeafValues, probes: FloatArray
) -> IndexArray:
    """Count the leading `probes` (first axis) that are not NaN and at which floats resolve the variables of `path`.

    Their `values` are resolved if they are finite and distinguishable from their bounds in `ordered_variables`.
    """
    is_resolved = ~np.isnan(probes)
    for variable, sign in path.items():
        bound = ordered_variables.variable_bounds[variable][sign > 0]
        min_distance = _MIN_RELATIVE_BOUND_DISTANCE * np.abs(bound) + _MIN_ABSOLUTE_BOUND_DISTANCE
        is_inside = np.isinf(bound) | (np.abs(values[variable] - bound) > min_distance)
        is_resolved = is_resolved & np.isfinite(values[variable]) & is_inside
    return np.cumprod(is_resolved, axis=0).sum(axis=0)


def _has_exponential_of_student_t(ordered_variables: OrderedVariables, path: _TailPath) -> BoolArray | bool:
    """Return a mask of where the expression of `ordered_variables` is exponential in a t variable along `path`.

    It then has no moments, however many degrees of freedom the variable has.
    """
    expression = ordered_variables.expression
    exponents = [part.args[-1] for part in iterate_subexpressions([expression]) if part.op in ("exp", "pow")]
    overflows: BoolArray | bool = False
    for variable, sign in path.items():
        is_student_t = variable.op == "variable" and isinstance(variable.value.distribution, StudentT)
        if is_student_t and any(variable in exponent.leaves for exponent in exponents):
            values = ordered_variables.compute_values_at_scores({}, _OFF_PATH_SCORE)
            extreme_value = evaluate_expression(expression, {**values, variable: sign * _EXTREME_STUDENT_T_VALUE})
            overflows = overflows | np.isinf(extreme_value)
    return overflows


def _estimate_sample_tail_index(
    distances: FloatArray, weights: FloatArray, tail_fraction: float, min_count: int
) -> FloatArray:
    """Return Hill's weighted estimate of each row's tail index from `distances`, which are in descending order.

    `distances` and their normalized `weights` have shape ``(extreme_count, row_count)``. The tail consists of the draws
    that hold `tail_fraction` of the weight, and of at least `min_count` draws.
    """
    is_in_tail = weights.cumsum(axis=0) < tail_fraction
    is_in_tail[:min_count] = True
    # Integer values tie at the threshold, and the step up from it is not part of the tail's slope.
    is_in_tail &= distances > np.where(is_in_tail, distances, np.inf).min(axis=0)
    tail_weights = weights * is_in_tail
    threshold = np.where(is_in_tail, distances, np.inf).min(axis=0)
    log_excess = np.where(tail_weights > 0, tail_weights * np.log(distances / threshold), 0.0)
    return np.nan_to_num(log_excess.sum(axis=0) / tail_weights.sum(axis=0), nan=0.0, posinf=0.0)


@ignore_float_errors
def classify_sample_moments(
    values: FloatArray, context: IntegrationContext, weights: FloatArray | None = None
) -> MomentExistence:
    """Return each row's existence codes from Hill's estimate of the tail index of the draws `values`.

    `values` has shape ``(draw_count, row_count)``, and `weights`, equal by default, ``(draw_count,)``. An undefined
    variance is recorded in `context`.
    """
    weights = np.ones(len(values)) if weights is None else weights
    distances = np.abs(values - np.median(values, axis=0))
    extreme_count = min(len(values) // _EXTREME_DRAW_DIVISOR, _MAX_EXTREME_DRAWS) + 1
    extreme_indices = np.argpartition(distances, -extreme_count, axis=0)[-extreme_count:]
    order = np.argsort(-np.take_along_axis(distances, extreme_indices, axis=0), axis=0)
    extreme_indices = np.take_along_axis(extreme_indices, order, axis=0)
    extreme_distances = np.take_along_axis(distances, extreme_indices, axis=0)
    extreme_weights = weights[extreme_indices] / weights.sum()
    tail_index = _estimate_sample_tail_index(extreme_distances, extreme_weights, *_TAIL_FRACTION_AND_MIN_COUNT)
    # A rare, distant mixture component resembles a power law from a threshold below it, but not from one within it.
    far_index = _estimate_sample_tail_index(extreme_distances, extreme_weights, *_FAR_TAIL_FRACTION_AND_MIN_COUNT)
    tail_index = np.where(far_index > _MIN_FAR_TAIL_INDEX, tail_index, 0.0)
    mean_code, variance_code = classify_moments(tail_index, _SAMPLE_CUTOFFS)
    context.has_heavy_tail |= bool(np.isnan(variance_code).any())
    return mean_code, variance_code


@ignore_float_errors
def classify_conditional_moments(ordered_variables: OrderedVariables) -> MomentExistence:
    """Return each row's existence codes from the closed-form distributions of `ordered_variables` at several nodes.

    The first node is typical, and its codes take precedence. The others are far in the tails of the fit, and a moment
    that is not finite at one of them is undefined.
    """
    if ordered_variables.variables == [ordered_variables.expression]:
        distribution = ordered_variables.build_distribution(ordered_variables.expression, {})
        moments = distribution.mean(), distribution.variance()
        is_valid = np.isfinite(distribution.rough()[0])
        codes = tuple(np.where(np.isfinite(moment) | ~is_valid, FINITE_MOMENT, moment) for moment in moments)
    else:
        codes = classify_expression_moments(ordered_variables, IntegrationContext())
    mean_codes, variance_codes = (np.atleast_2d(code) for code in codes)
    far_mean_code, far_variance_code = (
        np.where((code != FINITE_MOMENT).any(axis=0), UNDEFINED_MOMENT, FINITE_MOMENT)
        for code in (mean_codes, variance_codes)
    )
    return combine_moment_existence((mean_codes[0], variance_codes[0]), (far_mean_code, far_variance_code))


@ignore_float_errors
def classify_moments_along_paths(
    draws: FloatArray, probe_values: FloatArray, path_indices: IndexArray, log_tail_probabilities: FloatArray
) -> MomentExistence:
    """Return each row's existence codes from the growth of an expression along paths into the tails of a fit.

    The tail index over the last two segments of a path shows whether a moment exists. That from the first probe to each
    probe beyond the draws shows whether the draws can estimate it.

    Parameters
    ----------
    draws
        The expression at the fit's draws, shape ``(draw_count, row_count)``.
    probe_values
        The expression at the probes, shape ``(probe_count, replicate_count, row_count)``.
    path_indices
        The path of each probe, shape ``(probe_count,)``. The probes of a path are in order of distance.
    log_tail_probabilities
        The log of the posterior mass beyond each probe, shape ``(probe_count,)``.
    """
    reference_draws = draws[:: max(1, len(draws) // _REFERENCE_DRAW_COUNT)]
    median = np.median(reference_draws, axis=0)
    is_defined = ~np.isnan(probe_values)
    mean_distances = np.sum(np.abs(probe_values - median), axis=1, where=is_defined) / is_defined.sum(axis=1)
    # The deviation of the draws is added, so that a probe near the median does not inflate the growth from it.
    magnitudes = mean_distances + np.abs(reference_draws - median).mean(axis=0)

    def compute_slope(inner: int, outer: int) -> FloatArray:
        log_growth = np.log(magnitudes[outer] / np.where(magnitudes[inner] > 0, magnitudes[inner], np.nan))
        separation = log_tail_probabilities[inner] - log_tail_probabilities[outer]
        return log_growth / max(separation, _MIN_LOG_TAIL_SEPARATION)

    tail_indices: list[FloatArray] = [np.zeros(draws.shape[1])]
    for path_index in np.unique(path_indices):
        probes = np.flatnonzero(path_indices == path_index).tolist()
        unsampled_probes = [i for i in probes if log_tail_probabilities[i] < _UNSAMPLED_LOG_TAIL_PROBABILITY]
        tail_indices += [compute_slope(probes[0], outer) for outer in unsampled_probes]
        segment_ends = [probes[-1]]  # Well-separated probes, from the outermost inward.
        for probe in reversed(probes):
            if log_tail_probabilities[probe] > log_tail_probabilities[segment_ends[-1]] + _MIN_LOG_TAIL_SEPARATION:
                segment_ends.append(probe)
        if len(segment_ends) > 2:
            outer, middle, inner = segment_ends[:3]
            tail_indices.append(np.minimum(compute_slope(middle, outer), compute_slope(inner, middle)))
    return classify_moments(np.fmax.reduce(tail_indices), _TAIL_PROBE_CUTOFFS)
