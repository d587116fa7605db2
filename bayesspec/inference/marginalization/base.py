"""The three stages of a marginalization: structure, data and posterior.

`MarginalizedFactor.bind_data` returns a `FactorSolver`, whose `solve` returns a `FactorSolution`. A *node* is one
assignment of values to the conditioning variables. A `state` maps their names to arrays with the nodes along axis 0,
which has length 1 where a value is the same at every node.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from bayesspec.model.dataset.dataset import Dataset
from bayesspec.model.dataset.requests import DataRequest
from bayesspec.model.dataset.row_evaluator import VariableValues, count_nodes
from bayesspec.model.graph import LikelihoodFactor, ModelGraph, find_variable_names
from bayesspec.model.random_vectors import ElementFactory
from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray

_VALUE_CHUNK_SIZE = 200_000  # Floats per chunk of nodes, so that temporaries stay in the CPU cache.


class MarginalizationNotApplicable(Exception):
    """The data rule out a planned marginalization, so the model must be planned again without it."""

    def __init__(self, variable_name: str, reason: str) -> None:
        """Record that `variable_name` cannot be marginalized, and the `reason` to show to the user."""
        self.variable_name = variable_name
        self.reason = reason


@dataclass
class NodeSelector:
    """Selects nodes and levels from arrays, and memoizes the random variables that are built from the selection."""

    node_indices: IndexArray | None = None
    """The nodes to select, or None for all."""
    varies_across_nodes: bool = False
    """Whether any array passed to `select_values` had more than one node."""
    _cache: dict[Hashable, Any] = field(default_factory=dict)

    def select_values(self, array: FloatArray, level_indices: IndexArray) -> FloatArray:
        """Select `self.node_indices` and `level_indices` from `array`, shape ``(node_count, level_count, ...)``.

        A node axis of length 1 is kept as it is; a longer one sets `self.varies_across_nodes`.
        """
        self.varies_across_nodes |= len(array) > 1
        if self.node_indices is None or len(array) == 1:
            return array[:, level_indices]
        return array[np.ix_(self.node_indices, level_indices)]

    def get_or_create[T](self, key: Hashable, level_indices: IndexArray, create: Callable[[], T]) -> T:
        """Return the value cached for `key` and `level_indices`, calling `create` on first use."""
        cache_key = (key, level_indices.tobytes())
        if cache_key not in self._cache:
            self._cache[cache_key] = create()
        return self._cache[cache_key]


class FactorSolution(ABC):
    """The evidence of a marginalized factor, and the conditional posterior of its variables, at a batch of nodes."""

    @property
    @abstractmethod
    def log_evidence(self) -> FloatArray:
        """The log likelihood with the marginalized variables integrated out, shape ``(node_count, group_count)``."""

    def find_improper_levels(self) -> dict[str, BoolArray]:
        """Return by variable name a mask, shape ``(node_count, level_count)``, of where the posterior is improper."""
        return {}

    def build_posterior_expressions(
        self, name: str, level_indices: IndexArray, selector: NodeSelector
    ) -> ElementFactory:
        """Return a function from an element index of the variable `name` to an expression for its posterior.

        The expression has one row for each of `level_indices`, at the nodes of `selector`.
        """
        raise NotImplementedError


class FactorSolver(ABC):
    """A marginalized factor bound to its data."""

    values_per_node: int = 1
    """Approximate number of floats that `solve` processes per node, for choosing chunk sizes."""

    @abstractmethod
    def solve(self, state: VariableValues) -> FactorSolution:
        """Marginalize the factor's variables at each node of `state`, the values of the conditioning variables."""

    def compute_mle(self) -> VariableValues | None:
        """Return the maximum-likelihood estimates of the marginalized variables, or None without a closed form."""
        return None


class MarginalizedFactor(ABC):
    """Likelihood factors together with the latent variables, possibly none, that are integrated out of them."""

    graph: ModelGraph
    marginalized_names: tuple[str, ...] = ()
    likelihood_factors: tuple[LikelihoodFactor, ...]
    description: str
    """The method, as reports show it."""

    @cached_property
    def conditioning_variables(self) -> tuple[str, ...]:
        """Names of the other latent variables in the likelihood factors and in the marginalized variables' priors."""
        expressions = [expression for factor in self.likelihood_factors for expression in factor.get_expressions()]
        for name in self.marginalized_names:
            expressions += self.graph.variables[name].prior.get_expressions()
        return tuple(name for name in find_variable_names(expressions) if name not in self.marginalized_names)

    @abstractmethod
    def build_data_requests(self, include_constants: bool) -> list[DataRequest]:
        """Return the requests that `bind_data` fetches.

        Unless `include_constants` is true, terms of the log evidence that are equal at every node may be omitted.
        """

    @abstractmethod
    def bind_data(self, dataset: Dataset, include_constants: bool) -> FactorSolver:
        """Fetch the data from `dataset` and return a solver. `include_constants` is as in `build_data_requests`."""


def compute_in_chunks(
    compute: Callable[[VariableValues], Sequence[FloatArray]], state: VariableValues, values_per_node: int
) -> list[FloatArray]:
    """Call `compute` on chunks of the nodes in `state`, and concatenate each of its results along axis 0.

    The chunk size is inversely proportional to `values_per_node`. A result that does not vary by node keeps length 1.
    """
    node_count = count_nodes(state)
    chunk_size = max(1, _VALUE_CHUNK_SIZE // max(values_per_node, 1))
    if node_count <= chunk_size:
        return list(compute(state))
    chunk_results = []
    for start in range(0, node_count, chunk_size):
        nodes = slice(start, start + chunk_size)
        chunk_state = {name: values[nodes] if len(values) > 1 else values for name, values in state.items()}
        chunk_results.append(compute(chunk_state))
    results = [np.concatenate(chunks) for chunks in zip(*chunk_results, strict=True)]
    return [result if len(result) == node_count else result[:1] for result in results]
