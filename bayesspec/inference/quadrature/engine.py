"""The quadrature engine, for up to three remaining continuous coordinates and any discrete variables."""

from functools import cache, cached_property
from typing import TYPE_CHECKING

import numpy as np

from bayesspec.inference.conditioned_model import ConditionedModel
from bayesspec.inference.engine import (
    ENUMERATION_LOG_EVIDENCE_ERROR,
    Fit,
    QueryExpressionBuilder,
    Settings,
    TailProbes,
    WeightedPoints,
)
from bayesspec.inference.log_density import UnconstrainedPosterior
from bayesspec.inference.quadrature.grid_cases import GridCases
from bayesspec.inference.quadrature.integrate import GridIntegral, integrate_density
from bayesspec.inference.unconstrained.discrete_ranges import get_enumeration_unsupported_reason
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.monte_carlo import DrawWeights
from bayesspec.numerics.quadrature import QuadratureUnsupported

if TYPE_CHECKING:
    from bayesspec.inference.sampling.engine import SampledFit

MAX_QUADRATURE_DIMENSIONS = 3
_MAX_PIECES_BY_DIMENSION = {1: 1000, 2: 120, 3: 8}  # Each combination of pieces costs one whole grid (empirical).


def _integrate_posterior(model: ConditionedModel, settings: Settings) -> tuple[UnconstrainedPosterior, GridIntegral]:
    """Return the unconstrained posterior of `model` under `settings`, and its integral."""
    max_piece_count = _MAX_PIECES_BY_DIMENSION[model.continuous_dimension]
    posterior = UnconstrainedPosterior(model, settings, max_piece_count=max_piece_count)

    def run_quadrature() -> tuple[GridIntegral, FloatArray, FloatArray]:
        integral = integrate_density(posterior.build_target_density())
        rule = integral.get_expectation_rule(1)
        assert rule
        return integral, rule.points, rule.log_weights

    return posterior, posterior.run_until_covered(run_quadrature)


class QuadratureFit(Fit):
    """A posterior integrated on grids, or only summed if all remaining variables are discrete."""

    method = "quadrature"

    def __init__(
        self,
        model: ConditionedModel,
        settings: Settings,
        solution: tuple[UnconstrainedPosterior, GridIntegral] | None = None,
    ) -> None:
        """Integrate the posterior of `model` under `settings`, unless `solution` already holds it and its integral."""
        self.model = model
        self._settings = settings
        self._get_cached_points = cache(self._build_weighted_points)
        self._get_grid_cases = cache(lambda grid: GridCases(grid, self._posterior))
        self._integral: GridIntegral | None = None
        if model.continuous_dimension:
            self._posterior, self._integral = solution or _integrate_posterior(model, settings)
            self._log_integral = self._integral.log_integral
            self.relative_error = max(self._integral.log_integral_error, ENUMERATION_LOG_EVIDENCE_ERROR)
            self.unresolved_bounds = self._posterior.unresolved_bounds
        else:
            self._posterior = UnconstrainedPosterior(model, settings)
            self._log_integral = self._posterior.run_until_covered(self._posterior.sum_discrete_variables)
            self.relative_error = ENUMERATION_LOG_EVIDENCE_ERROR

    @cached_property
    def with_extended_tails(self) -> Fit:
        """This fit on grids with a larger log density cutoff. Raises `QuadratureUnsupported` if they are too large."""
        if not self._integral:
            return self
        integral = self._integral.extend_tails()
        if not integral:
            raise QuadratureUnsupported
        return QuadratureFit(self.model, self._settings, (self._posterior, integral))

    def compute_log_evidence(self) -> tuple[FloatArray, float]:
        """Return the log evidence, shape ``(1,)``, and its absolute error."""
        nodes = self.get_weighted_points(0, False)
        assert nodes
        return np.array([self._log_integral + self._posterior.compute_omitted_log_constant(nodes)]), self.relative_error

    def get_weighted_points(self, refinement_index: int, cover_tails: bool) -> WeightedPoints | None:
        """Return the cached rule at `refinement_index`, a full grid if `cover_tails`; None beyond the finest."""
        if self._integral:
            return self._get_cached_points(refinement_index, cover_tails)
        # A sum has no refinements, so it is compared with itself once.
        return self._get_cached_points(0, False) if refinement_index < 2 else None

    def _build_weighted_points(self, refinement_index: int, cover_tails: bool) -> WeightedPoints | None:
        """Compute the result of `get_weighted_points` for `refinement_index` and `cover_tails`."""
        if not self._integral:
            return self._posterior.build_weighted_points(np.zeros((1, 0)), np.zeros(1))
        if cover_tails:
            grid = self._integral.get_quadrature_grid(refinement_index)
            return self._posterior.build_weighted_points(*grid.compute_unconstrained_nodes()) if grid else None
        rule = self._integral.get_expectation_rule(refinement_index)
        return self._posterior.build_weighted_points(rule.points, rule.log_weights) if rule else None

    def get_grid_cases(self, refinement_index: int, build_expression: QueryExpressionBuilder) -> GridCases | None:
        """Return the grid at `refinement_index` for the query of `build_expression`; None if there is no such grid."""
        if not self._integral:
            return None
        coarsest_grid = self._integral.get_quadrature_grid(0)
        if not coarsest_grid:
            return None
        axis = self._get_grid_cases(coarsest_grid).find_single_axis(build_expression)
        grid = self._integral.get_quadrature_grid(refinement_index, axis)
        return self._get_grid_cases(grid) if grid else None

    @cached_property
    def _sampled_fit(self) -> SampledFit:
        """A Monte Carlo fit of the same model, for queries that quadrature cannot answer."""
        from bayesspec.inference.sampling.engine import SampledFit

        return SampledFit(self.model, self._settings)

    def get_draws(self) -> tuple[WeightedPoints, DrawWeights]:
        """Return the draws and weights of a Monte Carlo fit of the same model, which runs on first use."""
        return self._sampled_fit.get_draws()

    def get_tail_probes(self) -> TailProbes:
        """Return the tail probes of the Monte Carlo fit behind `get_draws`."""
        return self._sampled_fit.get_tail_probes()


def get_unsupported_reason(model: ConditionedModel) -> str | None:
    """Return why quadrature cannot fit `model`, or None if it can."""
    if model.continuous_dimension > MAX_QUADRATURE_DIMENSIONS:
        return (
            f"{model.continuous_dimension:,} continuous unknowns are left, "
            f"and quadrature takes at most {MAX_QUADRATURE_DIMENSIONS}"
        )
    if not model.plan.remaining_variables:
        return f"every unknown has a closed form, and none is as few as {MAX_QUADRATURE_DIMENSIONS} numbers"
    return get_enumeration_unsupported_reason(model)
