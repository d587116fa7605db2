"""The engine for models whose variables are all marginalized analytically."""

from functools import cached_property

import numpy as np

from bayesspec.errors import NoAnswer
from bayesspec.inference.conditioned_model import ConditionedModel
from bayesspec.inference.engine import (
    ENUMERATION_LOG_EVIDENCE_ERROR,
    IMPOSSIBLE_DATA_ERROR,
    Engine,
    Fit,
    Settings,
    WeightedPoints,
)
from bayesspec.inference.marginalization.enumeration import DiscreteEnumeration
from bayesspec.numerics.array_types import FloatArray

_MAX_LISTED_REASONS = 3  # Keeps the objection short.
_INVALID_PARAMETER_ERROR = NoAnswer(
    "a prior or a likelihood has a parameter outside its range, or a figure is beyond floating point",
    fix="Check the columns and constants that the parameters are computed from.",
)


class ExactFit(Fit):
    """A closed-form posterior, represented as one node of weight 1 with no remaining variables."""

    def __init__(self, model: ConditionedModel, settings: Settings) -> None:
        """Solve `model`, and record an error for each group that has no posterior. `settings` is unused."""
        self.model = model
        self._weighted_points = WeightedPoints(model, {}, np.zeros(1))
        # An enumeration sums over the likely values only, so it is not a closed form.
        has_enumeration = any(isinstance(factor, DiscreteEnumeration) for factor in model.solvers)
        self.method = "quadrature" if has_enumeration else "exact"
        with np.errstate(all="ignore"):
            log_likelihoods = model.compute_unnormalized_log_likelihood({})[0]
        self.errors_by_group = {
            **{int(group): _INVALID_PARAMETER_ERROR for group in np.flatnonzero(np.isnan(log_likelihoods))},
            **model.find_improper_groups({}),
            **{int(group): IMPOSSIBLE_DATA_ERROR for group in np.flatnonzero(log_likelihoods == -np.inf)},
        }

    @cached_property
    def _log_evidence(self) -> FloatArray:
        """The log evidence with all normalizing constants, shape ``(group_count,)``."""
        with np.errstate(all="ignore"):
            return self.model.compute_full_log_likelihood({})[0]

    def compute_log_evidence(self) -> tuple[FloatArray, float]:
        """Return the log evidence of each group, and its error, which is 0 unless a variable is enumerated."""
        return self._log_evidence, 0.0 if self.method == "exact" else ENUMERATION_LOG_EVIDENCE_ERROR

    def get_weighted_points(self, refinement_index: int, cover_tails: bool) -> WeightedPoints:
        """Return the single node, for any `refinement_index` and `cover_tails`."""
        return self._weighted_points

    def get_draws(self) -> tuple[WeightedPoints, None]:
        """Return the single node, and None since it has no sampling error."""
        return self._weighted_points, None


def _get_unsupported_reason(model: ConditionedModel) -> str | None:
    """Return why the first few remaining variables of `model` are not conjugate, or None if none remains."""
    reasons = [f"`{name}` is not conjugate: {reason}" for name, reason in model.plan.rejection_reasons.items()]
    return "; ".join(reasons[:_MAX_LISTED_REASONS]) or None


EXACT_ENGINE = Engine("exact", _get_unsupported_reason, ExactFit)
