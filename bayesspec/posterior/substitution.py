"""Replace the leaves of a query's expression, for some result rows, by posterior random variables and arrays."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from bayesspec.distributions import Categorical
from bayesspec.errors import NoAnswer, SpecError
from bayesspec.expressions import Term, apply_operation, find_leaves, rewrite_expression, to_expression
from bayesspec.expressions.pattern_matching import build_conditional
from bayesspec.inference.engine import Fit, WeightedPoints
from bayesspec.inference.marginalization.base import NodeSelector
from bayesspec.model.dataset.dataset import Dataset
from bayesspec.model.dataset.keyed_table import KeyedTable, KeyIndex
from bayesspec.model.graph import COLUMN_OPS, LatentVariable, VariableRef, make_dimension_leaf
from bayesspec.model.propriety import is_improper
from bayesspec.model.random_variables import build_variable_leaf
from bayesspec.model.random_vectors import ElementFactory, build_random_elements
from bayesspec.model.tensors import flatten_elements, get_tensor_shape
from bayesspec.numerics.array_types import FloatArray, IndexArray
from bayesspec.numerics.quadrature import QuadratureUnsupported
from bayesspec.posterior.analysis import Analysis, ModelName
from bayesspec.posterior.evidence import compute_model_probabilities
from bayesspec.posterior.maximum_likelihood import get_maximum_likelihood_estimates
from bayesspec.posterior.preposterior import substitute_preposterior_query
from bayesspec.posterior.pushforward.dispatch import ExpressionDistribution
from bayesspec.posterior.pushforward.node_mixture import build_component_mixture
from bayesspec.posterior.pushforward.variable_order import IntegrationContext
from bayesspec.posterior.query_nodes import ModelAverage, PredictiveObservation, hoist_model_averages
from bayesspec.posterior.result_index import align_result_to_rows

if TYPE_CHECKING:
    from bayesspec.inference.unconstrained.constraints import ElementExpressions

_NUMERICAL_MLE_ERROR = 1e-6  # Error, as a probability, attributed to a numerically maximized likelihood (empirical).


class RefinementLimitReached(Exception):
    """A fit has no finer grid."""


def _select_element(values: FloatArray, element: tuple[int, ...]) -> FloatArray:
    """Index the trailing axes of `values` with `element`."""
    return values[(..., *element)]


def _concatenate_keys(rows: KeyedTable) -> IndexArray:
    """Return the group indices and label codes of `rows` as one array, for use in a cache key."""
    return np.concatenate(rows.get_key_columns(rows.label_codes))


def _check_covariates_constant(dataset: Dataset, observation: PredictiveObservation, rows: KeyedTable) -> None:
    """Raise `SpecError` if `observation` uses an unset column that varies in `dataset` within one of `rows`."""
    varying_names = []
    for column in find_leaves(observation.get_expressions(), "number"):
        try:
            dataset.get_leaf_values([column], rows)
        except SpecError:
            varying_names.append(dataset.get_dimension_name(column))
    if varying_names:
        observed_name = observation.likelihood_factor.name
        quoted_names = ", ".join(f"`{name}`" for name in varying_names)
        arguments = ", ".join(f"{name}=..." for name in varying_names)
        cause = f"a new `{observed_name}` depends on {quoted_names}, which the data do not settle"
        raise SpecError(cause, fix=f"Write predictive({observed_name}, {arguments}).")


class PosteriorSubstitution:
    """One joint substitution, in which all references to a latent variable become the same random variable.

    Parameters
    ----------
    analysis
        The models and data.
    context
        Receives the method and error of every fit and subquery that is used.
    get_fit_nodes
        Returns a fit's nodes, and the node index of each draw, or None to use all nodes in order.
    is_monte_carlo
        Whether the substituted expression will be simulated instead of integrated.
    """

    def __init__(
        self,
        analysis: Analysis,
        context: IntegrationContext,
        get_fit_nodes: Callable[[Fit], tuple[WeightedPoints, IndexArray | None]],
        is_monte_carlo: bool = False,
    ) -> None:
        """Start a substitution for `analysis` under `context`. `get_fit_nodes` supplies the nodes of each fit."""
        self.analysis = analysis
        self.context = context
        self.is_monte_carlo = is_monte_carlo
        self.grid_expressions: Mapping[str, list[ElementExpressions]] = {}
        """If set, expressions for each level of the unmarginalized variables, in place of their values at nodes."""
        self.is_refinable = False
        """Whether a distribution that was built depends on the grid's resolution."""
        self._get_fit_nodes = get_fit_nodes
        self._node_selections: dict[tuple[ModelName, str], tuple[WeightedPoints | None, NodeSelector]] = {}

    def _get_node_selection(self, model_name: ModelName, form: str) -> tuple[WeightedPoints | None, NodeSelector]:
        """Return the nodes, if any, of the variables of `model_name` in `form`, and the selector that memoizes them."""
        if (model_name, form) not in self._node_selections:
            nodes = node_indices = None
            if form == "posterior" and not self.grid_expressions:
                nodes, node_indices = self._get_fit_nodes(self.analysis.get_fit(model_name))
            self._node_selections[model_name, form] = nodes, NodeSelector(node_indices)
        return self._node_selections[model_name, form]

    def get_varying_nodes(self) -> list[WeightedPoints]:
        """Return the nodes of each fit across which an expression substituted so far varies."""
        return [nodes for nodes, selector in self._node_selections.values() if nodes and selector.varies_across_nodes]

    def build_distribution(self, expression: Term, rows: KeyedTable) -> ExpressionDistribution:
        """Return the distribution of `expression` in each of `rows`, as a mixture over the nodes of at most one fit."""
        substituted = self.substitute_posterior(expression, rows)
        varying_nodes = self.get_varying_nodes()
        if len(varying_nodes) > 1:
            raise QuadratureUnsupported("the expression depends on the nodes of more than one fit")
        log_weights = None
        if varying_nodes:
            self.is_refinable = True
            self.context.record_method("quadrature")
            log_weights = varying_nodes[0].log_weights
        return ExpressionDistribution(substituted, self.analysis.context.families, self.context, log_weights)

    def build_standalone_distribution(self, expression: Term, rows: KeyedTable) -> ExpressionDistribution:
        """Return the distribution of `expression` in `rows`, at the same resolution but with its own random variables.

        Only a substitution that has a grid supports this. This base class raises `QuadratureUnsupported`.
        """
        raise QuadratureUnsupported("a nested distribution cannot be built at fixed nodes")

    def substitute_posterior(
        self, expression: Term, rows: KeyedTable, form: str | None = None, covariates: Mapping[Term, Term] | None = None
    ) -> Term:
        """Return `expression` with random variables and arrays, whose last axis runs over `rows`, as its leaves.

        `form` overrides the form of every latent variable, such as "prior". `covariates` has the values of the column
        and dimension leaves at a new level.
        """
        substitute_node = partial(self._substitute_node, rows=rows, form=form, covariates=covariates or {})
        return rewrite_expression(hoist_model_averages(expression), substitute_node)

    def _substitute_node(self, node: Term, rows: KeyedTable, form: str | None, covariates: Mapping[Term, Term]) -> Term:
        """Return the random variable or array that replaces the leaf `node` in `rows`. Other nodes are unchanged.

        `form` overrides a latent variable's form, and `covariates` overrides data leaves.
        """
        match node.op:
            case "unknown":
                ref = replace(node.value, form=form or node.value.form)
                return self._substitute_fixed_or_latent(ref, rows, covariates)
            case "fresh":
                observation, element = node.value
                return self._substitute_predictive(observation, element, rows)
            case "asked":
                result = self.analysis.get_subquery_result(node.value)
                self.context.record_method(result.method)
                values, _ = align_result_to_rows(result, rows)
                return to_expression(values[None])
            case "average":
                return self._get_or_create(node, rows, lambda: self._substitute_model_average(node.value, rows))
            case "after":
                return self._get_or_create(
                    node,
                    rows,
                    lambda: substitute_preposterior_query(
                        self.analysis, node.value, rows, self.substitute_posterior, self.context, self.is_monte_carlo
                    ),
                )
        if node.op not in (*COLUMN_OPS, "dim", "reduced"):
            return node
        return covariates.get(node) or to_expression(self.analysis.dataset.get_leaf_values([node], rows)[node][None])

    def _get_or_create[T](self, key: Hashable, rows: KeyedTable, create: Callable[[], T]) -> T:
        """Return the value memoized for `key` and `rows`, calling `create` on first use."""
        _, selector = self._get_node_selection(None, "query")
        return selector.get_or_create(key, _concatenate_keys(rows), create)

    def _substitute_predictive(
        self, observation: PredictiveObservation, element: tuple[int, ...], rows: KeyedTable
    ) -> Term:
        """Return the random variable for `element` of the new `observation` in each of `rows`."""
        spec = observation.distribution_spec

        def substitute_parameter(expression: Term) -> Term:
            return self.substitute_posterior(expression, rows, None, observation.covariate_values)

        def build_elements() -> ElementFactory:
            _check_covariates_constant(self.analysis.dataset, observation, rows)
            # The element of a random vector that is substituted first depends on the fewest random variables.
            for parameter in spec.parameter_values.values():
                if element and len(get_tensor_shape(parameter)) == 1:
                    substitute_parameter(flatten_elements(parameter)[element[0]])
            return build_random_elements(spec.map_expressions(substitute_parameter), np.arange(len(rows)))

        return self._get_or_create(observation, rows, build_elements)(element)

    def _substitute_fixed_or_latent(self, ref: VariableRef, rows: KeyedTable, covariates: Mapping[Term, Term]) -> Term:
        """Return the fixed value of `ref` in the `rows` that have one, else its random variable under `covariates`."""
        fixed_values = self.analysis.get_fixed_values(ref, rows)[None]
        is_random = np.isnan(fixed_values)
        if is_random.all():
            return self._substitute_latent_variable(ref, rows, covariates)
        if is_random.any():
            variable = self._substitute_latent_variable(ref, rows, covariates)
            return build_conditional(to_expression(1.0 * is_random), variable, to_expression(fixed_values))
        return to_expression(fixed_values)

    def _resolve_levels(
        self, ref: VariableRef, rows: KeyedTable, covariates: Mapping[Term, Term]
    ) -> tuple[KeyedTable, IndexArray]:
        """Return the level that `ref` selects in each of `rows`, as keys and as indices, with -1 for a new level.

        `covariates` supplies the dimensions that `rows` lack.
        """
        dataset = self.analysis.dataset
        index = self.analysis.get_variable(ref).index
        label_codes = {}
        for name, key in zip(index, ref.keys, strict=True):
            is_unbound = key.op == "dim" and key.value not in rows.label_codes
            label_codes[name] = dataset.get_label_codes(covariates.get(key, key) if is_unbound else key, rows)
        levels = KeyedTable(rows.group_indices, label_codes)
        return levels, dataset.find_level_indices(index, [make_dimension_leaf(name) for name in index], levels)

    def _substitute_latent_variable(self, ref: VariableRef, rows: KeyedTable, covariates: Mapping[Term, Term]) -> Term:
        """Return the posterior, prior or plug-in value of `ref` in each of `rows`, according to its form.

        A new level, or a variable that no data inform, follows its prior. `covariates` has the data of a new level.
        """
        graph = self.analysis.graphs[ref.model_name]
        levels, level_indices = self._resolve_levels(ref, rows, covariates)
        if ref.form == "plug_in":
            return self._substitute_plug_in(ref, level_indices)
        is_new_level = bool((level_indices < 0).any())
        nodes, selector = self._get_node_selection(ref.model_name, ref.form)
        if ref.form == "prior" or is_new_level or ref.name not in graph.observed_ancestors:
            variable = graph.variables[ref.name]
            prior_covariates = covariates if is_new_level else {}
            build_prior = partial(self._build_prior_elements, variable, levels, ref.form, prior_covariates)
            return selector.get_or_create(ref.name, _concatenate_keys(levels), build_prior)(ref.element)
        if self.grid_expressions:
            return self.grid_expressions[ref.name][level_indices[0]][ref.element]
        assert nodes
        if factor := nodes.model.plan.find_marginalizing_factor(ref.name):
            get_element = selector.get_or_create(
                ref.name,
                level_indices,
                lambda: nodes.get_solution(factor).build_posterior_expressions(ref.name, level_indices, selector),
            )
            return get_element(ref.element)
        selector.varies_across_nodes = True
        node_values = selector.select_values(nodes.state[ref.name], level_indices)
        return to_expression(_select_element(node_values, ref.element))

    def _substitute_plug_in(self, ref: VariableRef, level_indices: IndexArray) -> Term:
        """Return the maximum-likelihood estimates of `ref` at `level_indices`. Raise `NoAnswer` if any is missing."""
        estimates, method = get_maximum_likelihood_estimates(self.analysis, ref.model_name)
        if ref.name not in estimates or (level_indices < 0).any():
            span = self.analysis.get_variable(ref).span
            raise NoAnswer(f"the data give no maximum-likelihood value of `{ref.name}` here", span)
        self.context.record_method(method, 0.0 if method == "exact" else _NUMERICAL_MLE_ERROR)
        return to_expression(_select_element(estimates[ref.name][:, level_indices], ref.element))

    def _build_prior_elements(
        self, variable: LatentVariable, levels: KeyedTable, form: str, covariates: Mapping[Term, Term]
    ) -> ElementFactory:
        """Create random variables from the prior of `variable` at `levels`. Raise `NoAnswer` if it is improper.

        The variables in its parameters are taken in `form`, and the columns from `covariates`.
        """
        prior = variable.prior.map_expressions(
            lambda parameter: self.substitute_posterior(parameter, levels, form, covariates)
        )
        if is_improper(prior):
            cause = f"this needs the prior of `{variable.name}` by itself, and that is improper"
            raise NoAnswer(cause, variable.span, f"Give `{variable.name}` a proper prior.")
        return build_random_elements(prior, KeyIndex(levels.get_key_columns(levels.label_codes)).key_ids)

    def _substitute_model_average(self, average: ModelAverage, rows: KeyedTable) -> Term:
        """Return the mixture of the expressions of `average` in `rows`, weighted by posterior model probability."""
        result = compute_model_probabilities(self.analysis, average.span)
        probabilities_by_group = result.columns["probability"].reshape(len(self.analysis.dataset), -1)
        probabilities_by_model = probabilities_by_group[rows.group_indices].T
        self.context.record_method(result.method, np.max(result.error))
        weights = []
        expressions = []
        for expression, probabilities in zip(average.get_expressions(), probabilities_by_model, strict=True):
            if probabilities.any():
                weights.append(probabilities[None])
                expressions.append(expression)
        if not self.is_monte_carlo:
            components = [
                self.build_standalone_distribution(expression, rows).build_marginal() for expression in expressions
            ]
            return build_variable_leaf(build_component_mixture(components, weights), np.arange(len(rows)))
        model_distribution = Categorical(np.stack(weights, axis=-1))
        drawn_model = self._get_or_create(
            "model", rows, lambda: build_variable_leaf(model_distribution, rows.group_indices)
        )
        mixture = self.substitute_posterior(expressions[0], rows)
        for category, expression in enumerate(expressions[1:], start=2):  # Categories are numbered from 1.
            is_drawn = apply_operation("eq", drawn_model, category)
            mixture = build_conditional(is_drawn, self.substitute_posterior(expression, rows), mixture)
        return mixture
