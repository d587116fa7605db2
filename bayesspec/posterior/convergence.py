"""Decide from successive grid refinements whether a quadrature result has converged, and estimate its error.

A *change* is the absolute difference between two successive refinements, divided by the row's scale. Each rule is a
method of `ConvergenceMonitor`, and `tests/posterior/test_convergence.py` has the sequence that needs it. Factors marked
empirical were calibrated against the reference integrals of `tests/oracle`.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.posterior.pushforward.warm_start import WarmStartCache

ESTIMATE_TOLERANCE = 5e-7
"""Target error, as a probability or as a fraction of the scale: half a unit in the sixth digit."""
MODE_TOLERANCE_FACTOR = 30.0
"""A mode is a root of the density's slope, and loses over one digit (empirical)."""
MAX_USABLE_CHANGE = 2e-3
"""If the final change is larger, Monte Carlo is more accurate than quadrature."""
MAX_INDIVIDUALLY_REFINED_ROWS = 60
"""Results with at most this many rows can afford extra refinements and per-row treatment."""

_TAIL_RELATIVE_TOLERANCE = 1e-3  # A small probability needs three significant digits...
_MIN_PROBABILITY_TOLERANCE = 1e-9  # ...down to this absolute error.
_MIN_SHARED_ERROR = 2e-7  # Relative rounding error of a fit's nodes, which no refinement reveals (empirical).
_TRUNCATED_PROBABILITY = 1e-16  # Mass beyond the outermost nodes.
_FAST_REDUCTION = 8  # Ratio of successive changes above which convergence counts as geometric.
_FAST_TOLERANCE_FACTOR = 3  # Change allowed after one fast reduction, in tolerances (empirical).
_STEADY_REDUCTION = 4  # Ratio that, if reached twice in succession, is extrapolated.
_EXTRAPOLATION_MARGIN = 1.5  # The next reduction is assumed to be this many times smaller than the last two.
_PRIMARY_TOLERANCE_FACTOR = 2  # Change allowed in the column whose error is reported, in tolerances.
_MAX_MODE_CHANGE_RATIO = 1 / 4  # A mode whose change falls more slowly lies on a plateau or a breakpoint.
_MAX_WARM_START_CHANGE = 1e-4  # Above this, the interpolated density may have spurious local maxima.
_COINCIDENCE_FRACTION = 1 / 50  # First agreement of a single column that is too close to be coincidence, in tolerances.
_MAX_CHEAP_EVALUATIONS = 1500  # Nodes times rows for which one more refinement costs about a millisecond.
_UNCONVERGED_TOLERANCE_FACTOR = 10  # A change or inner error of this many tolerances is clearly unconverged.
_SECONDARY_TOLERANCE_FACTOR = 20  # Change in any column that is added to the reported error, in tolerances.
_NONSMOOTH_FAST_REDUCTION = 12  # Ratio that, twice in succession, shows a breakpoint to be harmless (empirical).
_NONSMOOTH_REDUCTIONS = (1.4, 2.0)  # First-order error reduction over one and two refinements, each by sqrt(2).
_NONSMOOTH_SLOPE_ERROR = 1e-3  # Relative bias of a slope taken with the wide stencil that a rough density needs.
_NONSMOOTH_SLOPE_TOLERANCE = _NONSMOOTH_SLOPE_ERROR / 5  # Refining far below that bias gains nothing.
_MAX_NONSMOOTH_REFINEMENTS = 10  # For quantiles and modes, whose search makes each refinement expensive.
_INTERPOLATED_TAIL_ERROR = (
    1.6 * ESTIMATE_TOLERANCE
)  # Absolute error of a CDF interpolated along grid lines (empirical)...
_INTERPOLATED_TAIL_RELATIVE_ERROR = 1e-4  # ...and its relative error in a tail.


@dataclass(frozen=True)
class RefinementStep:
    """The result of one refinement for some rows. Arrays have shape ``(element_count or 1, len(row_indices))``."""

    refinement_index: int
    """At least 1, since refinement 0 has no predecessor to compare with."""
    row_indices: IndexArray
    differences: Mapping[str, FloatArray]
    """Absolute difference from the previous refinement, by column name."""
    primary_difference: FloatArray
    """The difference in the first finite column, whose error is reported."""
    scale: FloatArray
    """The unit of changes: about the posterior sd, or 1 for a probability."""
    magnitude: FloatArray
    """The unit of relative errors: `scale`, or the value of a probability."""
    inner_error: FloatArray | float
    """Error of the integrals evaluated within each node, which refinement does not reduce."""
    node_count: int
    fit_error: float = 0.0
    """Relative error that all nodes of the fit share."""
    is_nonsmooth: bool = False
    """Whether the integrand has a breakpoint between nodes."""
    is_interpolated: bool = False
    """Whether the distribution is interpolated along grid lines."""


class ConvergenceMonitor:
    """Tracks the changes of each row of a result over successive refinements."""

    def __init__(
        self, row_count: int, is_probability: bool = False, is_moment: bool = False, tolerance_factor: float = 1.0
    ) -> None:
        """Monitor `row_count` rows. `tolerance_factor` is above 1 for estimands that depend on a density's slope."""
        self._row_count = row_count
        self._is_probability = is_probability
        self._is_moment = is_moment
        self._tolerance_factor = tolerance_factor
        self.failed_to_converge = np.zeros(row_count, dtype=bool)
        """Rows whose typical column last changed by more than `MAX_USABLE_CHANGE`."""
        self.sd_diverges = np.zeros(row_count, dtype=bool)
        """Rows whose sd keeps growing with the extent of the grid, so that the variance does not exist."""
        self._change = np.zeros(row_count)
        self._reduction = np.zeros(row_count)
        self._mode_change = np.full(row_count, np.inf)
        self._recent_primary_changes = np.zeros((2, row_count))
        self._search_results: dict[Hashable, FloatArray] = {}

    def get_warm_starts(self, row_indices: IndexArray, refinement_index: int) -> WarmStartCache:
        """Return earlier quantiles and modes of `row_indices`, as starting points at `refinement_index`."""
        is_fast = (self._reduction[row_indices] > _FAST_REDUCTION) | (refinement_index == 2)
        is_stable = (self._change[row_indices] < _MAX_WARM_START_CHANGE) & is_fast
        if refinement_index > 1 and not is_stable.all():
            self._search_results.pop("mode", None)
        return WarmStartCache(self._search_results, row_indices, self._row_count)

    @ignore_float_errors
    def update(self, step: RefinementStep) -> tuple[FloatArray, BoolArray]:
        """Record `step`. Return the absolute error of its primary column, and which of its rows need refinement."""
        previous_change = self._change[step.row_indices]
        tolerance = self._compute_tolerance(step)
        difference = self._widen_nonsmooth_difference(step) if step.is_nonsmooth else step.primary_difference
        error_floor = self._compute_shared_error(step, previous_change, tolerance)
        if step.is_nonsmooth and self._tolerance_factor > 1:
            tolerance = _NONSMOOTH_SLOPE_TOLERANCE
            error_floor = np.maximum(error_floor, _NONSMOOTH_SLOPE_ERROR * step.scale)

        changes = {
            name: np.nan_to_num(column / step.scale, posinf=np.inf).max(axis=0)
            for name, column in step.differences.items()
        }
        needs_refinement = self._is_mode_improving(step, changes.pop("mode", 0.0), tolerance)
        needs_refinement |= self._exceeds_extrapolated_tolerance(step, changes, tolerance)
        needs_refinement |= np.any(difference > _PRIMARY_TOLERANCE_FACTOR * tolerance * step.scale, axis=0)
        needs_refinement |= self._may_agree_by_coincidence(step, previous_change, tolerance)
        needs_refinement &= ~self._is_search_budget_spent(step)
        needs_refinement &= ~self._is_inner_error_dominant(step, tolerance)

        error_floor = np.maximum(error_floor, self._compute_secondary_error(step, tolerance))
        error = step.inner_error + np.maximum(difference, error_floor) + _TRUNCATED_PROBABILITY * self._is_probability
        return error, needs_refinement

    def _compute_tolerance(self, step: RefinementStep) -> FloatArray | float:
        """Return the change allowed in each row of `step`; it is relative for a small probability."""
        if self._is_probability:
            return np.clip(_TAIL_RELATIVE_TOLERANCE * step.magnitude[0], _MIN_PROBABILITY_TOLERANCE, ESTIMATE_TOLERANCE)
        return ESTIMATE_TOLERANCE * self._tolerance_factor

    def _widen_nonsmooth_difference(self, step: RefinementStep) -> FloatArray:
        """Bound the primary difference of `step` below by the two before it, extrapolated at first order.

        Across a breakpoint the error falls only with the node spacing, so one small difference may be a coincidence.
        """
        last, before_last = self._recent_primary_changes[:, step.row_indices]
        current = np.nan_to_num(step.primary_difference / step.scale).max(axis=0)
        self._recent_primary_changes[:, step.row_indices] = current, last
        is_fast = (before_last > _NONSMOOTH_FAST_REDUCTION * last) & (last > _NONSMOOTH_FAST_REDUCTION * current)
        extrapolated = np.maximum(last / _NONSMOOTH_REDUCTIONS[0], before_last / _NONSMOOTH_REDUCTIONS[1])
        return np.maximum(step.primary_difference, np.where(is_fast, 0.0, extrapolated) * step.scale)

    def _compute_shared_error(
        self, step: RefinementStep, previous_change: FloatArray, tolerance: FloatArray | float
    ) -> FloatArray:
        """Return the error that `step` may share with its predecessor, so that their difference does not show it.

        That is the fit's own error, a fraction of `previous_change` up to `tolerance`, and for an interpolated
        probability the interpolation error, whose sign alternates between refinements.
        """
        fit_error = max(_MIN_SHARED_ERROR, step.fit_error) * step.magnitude
        error = np.maximum(fit_error, np.minimum(previous_change / _FAST_REDUCTION, tolerance) * step.scale)
        if self._is_probability and step.is_interpolated:
            tail_error = np.minimum(_INTERPOLATED_TAIL_ERROR, _INTERPOLATED_TAIL_RELATIVE_ERROR * step.magnitude)
            return np.maximum(error, tail_error)
        return error

    def _is_mode_improving(
        self, step: RefinementStep, mode_change: FloatArray | float, tolerance: FloatArray | float
    ) -> BoolArray:
        """Record `mode_change`, and return the rows of `step` whose mode exceeds `tolerance` and still converges."""
        ratio = np.nan_to_num(mode_change / self._mode_change[step.row_indices], nan=1.0)
        self._mode_change[step.row_indices] = mode_change
        expected_ratio = np.where(ratio > 0, np.clip(2 * ratio, 1 / _FAST_REDUCTION, 1), 1)
        return (mode_change * expected_ratio > MODE_TOLERANCE_FACTOR * tolerance) & (ratio < _MAX_MODE_CHANGE_RATIO)

    def _exceeds_extrapolated_tolerance(
        self, step: RefinementStep, changes: Mapping[str, FloatArray], tolerance: FloatArray | float
    ) -> BoolArray:
        """Record the `changes` of each column, and return the rows of `step` whose largest exceeds `tolerance`.

        A change measures the coarser refinement's error, so the tolerance is relaxed where changes fall quickly.
        """
        rows = step.row_indices
        change = np.max(list(changes.values()), axis=0)
        self.sd_diverges[rows] = changes.get("sd", 0.0) > MAX_USABLE_CHANGE
        # One column alone may be ill-defined, as a median is between two equal modes, and draws would do no better.
        self.failed_to_converge[rows] = np.median(list(changes.values()), axis=0) > MAX_USABLE_CHANGE
        reduction = np.nan_to_num(self._change[rows] / change)
        steady_reduction = np.minimum(reduction, self._reduction[rows])
        self._reduction[rows] = reduction
        self._change[rows] = change
        fast_factor = np.where(reduction > _FAST_REDUCTION, _FAST_TOLERANCE_FACTOR, 1)
        extrapolated_reduction = np.minimum(steady_reduction / _EXTRAPOLATION_MARGIN, _FAST_REDUCTION)
        steady_factor = np.where(steady_reduction > _STEADY_REDUCTION, extrapolated_reduction, 1)
        return change > np.maximum(fast_factor, steady_factor) * tolerance

    def _may_agree_by_coincidence(
        self, step: RefinementStep, previous_change: FloatArray, tolerance: FloatArray | float
    ) -> BoolArray:
        """Return the rows of a single-column `step` whose agreement within `tolerance` needs confirmation.

        The first agreement does, unless it is very close. Where refinement is cheap it always does, and so does
        an agreement that follows a large `previous_change`.
        """
        if len(step.differences) > 1 or self._row_count > MAX_INDIVIDUALLY_REFINED_ROWS:
            return np.zeros(len(step.row_indices), dtype=bool)
        is_first = step.refinement_index == 1
        if step.node_count * self._row_count < _MAX_CHEAP_EVALUATIONS:
            return is_first | (previous_change > _UNCONVERGED_TOLERANCE_FACTOR * tolerance)
        return is_first & (self._change[step.row_indices] > _COINCIDENCE_FRACTION * tolerance)

    def _is_search_budget_spent(self, step: RefinementStep) -> BoolArray:
        """Return the rows of `step` with a usable quantile of a non-smooth integrand, at the last refinement."""
        needs_search = step.is_nonsmooth and not self._is_probability and not self._is_moment
        is_last = step.refinement_index + 1 >= _MAX_NONSMOOTH_REFINEMENTS
        return (needs_search and is_last) & ~self.failed_to_converge[step.row_indices]

    def _is_inner_error_dominant(self, step: RefinementStep, tolerance: FloatArray | float) -> BoolArray:
        """Return the rows of `step` whose inner error exceeds both their change and `tolerance` by a wide margin."""
        threshold = np.maximum(self._change[step.row_indices], _UNCONVERGED_TOLERANCE_FACTOR * tolerance)
        return np.all(step.inner_error > threshold * step.scale, axis=0)

    def _compute_secondary_error(self, step: RefinementStep, tolerance: FloatArray | float) -> FloatArray:
        """Return the largest difference in any column of `step` where it is far above `tolerance`, and otherwise 0."""
        change = self._change[step.row_indices]
        return np.where(change > _SECONDARY_TOLERANCE_FACTOR * tolerance, change * step.scale, 0)
