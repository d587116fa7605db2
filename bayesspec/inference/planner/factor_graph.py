"""The model as a factor graph: which priors and likelihood factors involve which latent variables."""

from bayesspec.expressions import Term
from bayesspec.inference.marginalization.linear_gaussian.equations import ModelFactor, list_factor_expressions
from bayesspec.model.graph import LatentVariable, LikelihoodFactor, ModelGraph, find_variable_refs

type IndexKeys = tuple[Term, ...]
"""The index expressions of one reference to a variable."""


class FactorGraph:
    """The bipartite graph of the latent variables that are ancestors of an observation, and their factors."""

    def __init__(self, graph: ModelGraph) -> None:
        """Index the references to latent variables in the priors and likelihood factors of `graph`."""
        self.graph = graph
        self.variables = [
            variable for variable in graph.variables.values() if variable.name in graph.observed_ancestors
        ]
        self.factors: list[ModelFactor] = [*self.variables, *graph.likelihood_factors]
        self.references_by_factor = {factor: _collect_references(factor) for factor in self.factors}
        """For each factor, the distinct index keys of each variable that it involves."""
        self.factors_by_variable: dict[str, list[ModelFactor]] = {variable.name: [] for variable in self.variables}
        for factor, references in self.references_by_factor.items():
            for name in references:
                self.factors_by_variable[name].append(factor)

    def get_child_factors(self, variable: LatentVariable) -> list[ModelFactor]:
        """Return the factors that involve `variable`, other than its own prior."""
        return [factor for factor in self.factors_by_variable[variable.name] if factor is not variable]


def _collect_references(factor: ModelFactor) -> dict[str, list[IndexKeys]]:
    """Map the name of each latent variable in `factor` to the distinct index keys with which it is referenced."""
    references: dict[str, list[IndexKeys]] = {}
    refs = find_variable_refs(list_factor_expressions(factor))
    for name, keys in dict.fromkeys((ref.name, ref.keys) for ref in refs):
        references.setdefault(name, []).append(keys)
    return references


def describe_factor(factor: ModelFactor) -> str:
    """Return the phrase that names `factor` in messages to the user."""
    return f"the line of `{factor.name}`" if isinstance(factor, LikelihoodFactor) else f"the prior of `{factor.name}`"
