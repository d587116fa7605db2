"""The interface between engines and queries: a fit provides weighted points at successively finer resolutions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from bayesspec.errors import NoAnswer
from bayesspec.expressions import Term
from bayesspec.inference.conditioned_model import ConditionedModel
from bayesspec.inference.marginalization.base import FactorSolution, MarginalizedFactor
from bayesspec.inference.target_density import ImpossibleDataError
from bayesspec.model.dataset.row_evaluator import VariableValues
from bayesspec.numerics.array_types import FloatArray, IndexArray
from bayesspec.numerics.monte_carlo import DrawWeights
from bayesspec.numerics.quadrature import QuadratureUnsupported
from bayesspec.results import InferenceMethod

if TYPE_CHECKING:
    from bayesspec.inference.quadrature.grid_cases import GridCases

ENUMERATION_LOG_EVIDENCE_ERROR = 1e-9
"""Absolute error of a log evidence that is a truncated sum over a discrete variable."""
STANDARD_ERROR_MULTIPLIER = 3.0
"""The reported `error` of a sampled estimate, in standard errors."""
PROBE_REPLICATE_COUNT = 32
"""Draws from the density's cross-section at each tail probe."""
IMPOSSIBLE_DATA_ERROR = ImpossibleDataError(
    "the data are impossible under this model: they have probability zero whatever the unknowns are",
    fix="Check the data, and that the priors and constants allow them.",
)


@dataclass(frozen=True)
class Settings:
    """The options of a run that affect inference."""

    seed: int = 0
    engine: str | None = None
    """The name of the engine to force, or None for the first that applies."""
    draws: int = 10_000
    """The effective sample size of a sampled result."""
    progress: Callable[[float], None] | None = None
    """Called with the completed fraction of a fit."""


@dataclass(eq=False)
class WeightedPoints:
    """Quadrature nodes or draws of the remaining variables, with each marginalized factor's posterior at them."""

    model: ConditionedModel
    state: VariableValues
    """Values by variable name, shape ``(node_count, level_count, *element_shape)``."""
    log_weights: FloatArray
    """Shape ``(node_count,)``."""
    _solutions: dict[MarginalizedFactor, FactorSolution] = field(default_factory=dict)

    def get_solution(self, factor: MarginalizedFactor) -> FactorSolution:
        """Return the conditional posterior of the variables of `factor` at each node, computing it on first use."""
        if factor not in self._solutions:
            self._solutions[factor] = self.model.solve_factor(factor, self.state)
        return self._solutions[factor]


@dataclass(frozen=True, eq=False)
class TailProbes:
    """Points far into the posterior's tails, for testing whether moments exist. See `tail_probes.TailPathSamples`."""

    points: WeightedPoints
    """In order: one typical point, the far points, and `PROBE_REPLICATE_COUNT` replicates of each probe."""
    path_indices: IndexArray
    """The path that each probe lies on, shape ``(probe_count,)``."""
    log_tail_probabilities: FloatArray
    """Approximate log probability beyond each probe, shape ``(probe_count,)``."""


type ElementExpressions = dict[tuple[int, ...], Term]
"""An expression for each element of one level of a variable, by element index. A scalar has the index ``()``."""
type QueryExpressionBuilder = Callable[[Mapping[str, list[ElementExpressions]], Iterable[Term]], Term]
"""Builds a query's expression from those of each remaining variable's levels and of the query's discrete parts."""
type OutcomeEnumerator = Callable[[WeightedPoints], tuple[FloatArray, FloatArray]]
"""Returns the values ``(outcome_count, part_count)`` of an expression's discrete parts, and their log probabilities
``(node_count, outcome_count)``."""


class Fit(ABC):
    """The posterior of one model, as an engine computed it."""

    method: InferenceMethod
    model: ConditionedModel
    errors_by_group: Mapping[int, NoAnswer] = {}
    """The reason for each group that has no posterior, by group index."""
    unresolved_bounds: Mapping[str, list[tuple[float, float]]] = {}
    """By variable, each bound with mass closer to it than floats resolve, and the value that represents that mass."""
    method_description: str = ""
    relative_error: float = 0.0
    """The error that all nodes share, as a fraction of a posterior sd."""

    @abstractmethod
    def compute_log_evidence(self) -> tuple[FloatArray, float]:
        """Return the log evidence, shape ``(group_count,)``, and its absolute error."""

    @property
    def with_extended_tails(self) -> Fit:
        """This fit with nodes that extend further into the tails, or itself if it truncates none."""
        return self

    def get_weighted_points(self, refinement_index: int, cover_tails: bool) -> WeightedPoints | None:
        """Return the quadrature rule at `refinement_index`, or None beyond the finest.

        The difference between successive rules estimates their error. `cover_tails` requests a full grid in place of a
        smaller rule for smooth functions. Raises `QuadratureUnsupported` if the fit has only draws.
        """
        raise QuadratureUnsupported

    def get_grid_cases(self, refinement_index: int, build_expression: QueryExpressionBuilder) -> GridCases | None:
        """Return the grid at `refinement_index` for the query that `build_expression` builds; None beyond the finest.

        Raises `QuadratureUnsupported` if the fit has no grid.
        """
        raise QuadratureUnsupported

    @abstractmethod
    def get_draws(self) -> tuple[WeightedPoints, DrawWeights | None]:
        """Return posterior draws for Monte Carlo, and their weights and batches (None if there is only one node)."""

    def get_tail_probes(self) -> TailProbes | None:
        """Return points in the tails beyond `get_draws`, for testing whether moments exist.

        The default, None, suits a fit that has no random draws.
        """
        return None


@dataclass(frozen=True)
class Engine:
    """A named inference algorithm. A model is fitted by the first engine that has no objection to it."""

    name: InferenceMethod
    objection: Callable[[ConditionedModel], str | None]
    """Returns why the engine cannot fit a model, or None if it can."""
    fit: Callable[[ConditionedModel, Settings], Fit]
