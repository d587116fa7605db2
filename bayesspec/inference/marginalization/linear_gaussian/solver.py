"""The linear-Gaussian marginalization of means and regression coefficients, optionally with their scale."""

import math
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
from scipy.special import gammaln

from bayesspec import distributions as d
from bayesspec.expressions import Term, to_expression
from bayesspec.inference.conjugate import Statistics
from bayesspec.inference.conjugate.gamma import GammaNormal
from bayesspec.inference.conjugate.update import UpdateSteps, compute_conjugate_update
from bayesspec.inference.marginalization.base import FactorSolution, FactorSolver, MarginalizedFactor, NodeSelector
from bayesspec.inference.marginalization.conjugate import build_level_evaluator, build_random_elements
from bayesspec.inference.marginalization.linear_gaussian.column_layout import ColumnLayout
from bayesspec.inference.marginalization.linear_gaussian.equations import GaussianEquation, expand_summary_equation
from bayesspec.inference.marginalization.linear_gaussian.least_squares import LeastSquaresSystem
from bayesspec.inference.marginalization.linear_gaussian.qr_factor import Loadings
from bayesspec.inference.marginalization.linear_gaussian.row_compression import (
    BoundEquation,
    RowCompression,
    compress_equation,
)
from bayesspec.model.dataset.dataset import Dataset
from bayesspec.model.dataset.requests import DataRequest
from bayesspec.model.dataset.row_evaluator import VariableValues
from bayesspec.model.graph import LatentVariable, LikelihoodFactor, ModelGraph, find_variable_names
from bayesspec.model.random_variables import GaussianCombination
from bayesspec.model.random_vectors import ElementFactory, WishartVariable
from bayesspec.model.tensors import flatten_elements
from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray
from bayesspec.numerics.segments import SegmentReducer
from bayesspec.numerics.special import ignore_float_errors

SCALE_FAMILY = GammaNormal()
"""The family that updates a scalar scale from the residuals."""
_EXACT_FIT_RTOL = 4e-15  # A residual this small relative to the response's norm is rounding error.


class LinearGaussianFactor(MarginalizedFactor):
    """Normal priors and likelihood factors, from which the coefficients and optionally a scale are marginalized."""

    description = "the linear-Gaussian block"

    def __init__(
        self,
        graph: ModelGraph,
        coefficients: Sequence[LatentVariable],
        equations: Sequence[GaussianEquation],
        scale_variable: LatentVariable | None = None,
        precision_exponent: float = 1.0,
    ) -> None:
        """Marginalize `coefficients` of `graph`, listed parents first, out of `equations`.

        If `scale_variable` is given it is marginalized too, and its power `precision_exponent` multiplies every weight.
        """
        self.graph = graph
        self.coefficients = coefficients
        self.equations = equations
        self.scale_variable = scale_variable
        self.precision_exponent = precision_exponent
        self.marginalized_names = tuple(variable.name for variable in (*coefficients, scale_variable) if variable)
        sources = dict.fromkeys(equation.source_factor for equation in equations)
        self.likelihood_factors = tuple(source for source in sources if isinstance(source, LikelihoodFactor))
        self.has_matrix_scale = bool(scale_variable and scale_variable.shape)

    def build_row_compressions(self, include_constants: bool) -> list[RowCompression]:
        """Compress every equation. With `include_constants`, a `summary` always contributes its scatter."""
        compressions: list[RowCompression] = []
        for equation in self.equations:
            # A summary's scatter does not inform the means: only a latent scale and the evidence need it.
            needs_scatter = include_constants or bool(self.scale_variable or find_variable_names([equation.weight]))
            compressions += map(compress_equation, expand_summary_equation(equation, needs_scatter))
        return compressions

    def build_data_requests(self, include_constants: bool) -> list[DataRequest]:
        """Request the compressed rows of every equation; with `include_constants`, enough for the evidence."""
        compressions = self.build_row_compressions(include_constants)
        return [request for compression in compressions for request in compression.data_requests]

    def bind_data(
        self, dataset: Dataset, include_constants: bool, max_nesting_depth: int | None = None
    ) -> LinearGaussianSolver:
        """Return a solver on `dataset`, whose evidence is complete if `include_constants` is true.

        At most `max_nesting_depth` nested indexes get local columns; the others get shared columns.
        """
        return LinearGaussianSolver(self, dataset, include_constants, max_nesting_depth)

    def filter_by_source_type(self, source_type: type[LikelihoodFactor | LatentVariable]) -> LinearGaussianFactor:
        """Return a copy with only the equations from `source_type`, likelihoods or priors, and their coefficients."""
        equations = [equation for equation in self.equations if isinstance(equation.source_factor, source_type)]
        used_names = {leaf.value.name for equation in equations for leaf in equation.design}
        coefficients = [coefficient for coefficient in self.coefficients if coefficient.name in used_names]
        return LinearGaussianFactor(self.graph, coefficients, equations, self.scale_variable, self.precision_exponent)


class LinearGaussianSolver(FactorSolver):
    """A `LinearGaussianFactor` bound to data, as one least-squares system per subproblem."""

    def __init__(
        self, factor: LinearGaussianFactor, dataset: Dataset, include_constants: bool, max_nesting_depth: int | None
    ) -> None:
        """Fetch the rows of `factor` from `dataset`; `include_constants` and `max_nesting_depth` as in `bind_data`."""
        self.factor = factor
        self.dataset = dataset
        scale = factor.scale_variable
        subproblem_index_names = scale.index if scale else ()
        response_count = scale.shape[0] if scale and factor.has_matrix_scale else 1
        equations = [
            BoundEquation(compression, dataset, factor.graph, subproblem_index_names)
            for compression in factor.build_row_compressions(include_constants)
        ]
        self.layout = ColumnLayout(
            dataset, factor.coefficients, subproblem_index_names, equations, response_count, max_nesting_depth
        )
        self.system = LeastSquaresSystem(self.layout, equations)
        self.values_per_node = self.system.values_per_node
        self.group_reducer = SegmentReducer(dataset.get_levels(subproblem_index_names).group_indices, len(dataset))
        self.scale_evaluator = build_level_evaluator(dataset, factor.graph, scale) if scale else None

    def solve(self, state: VariableValues) -> LinearGaussianSolution:
        """Factorize the least-squares system at the nodes of `state`, and return the solution."""
        return LinearGaussianSolution(self, state)

    def solve_without_priors(self) -> LinearGaussianSolution | None:
        """Return the least-squares solution of the likelihood equations alone, or None if they need other variables."""
        likelihood_only = self.factor.filter_by_source_type(LikelihoodFactor)
        for equation in likelihood_only.equations:
            names = find_variable_names(equation.list_expressions())
            if any(name not in likelihood_only.marginalized_names for name in names):
                return None
        return likelihood_only.bind_data(self.dataset, include_constants=False).solve({})

    @ignore_float_errors
    def compute_mle(self) -> VariableValues | None:
        """Return the maximum-likelihood coefficients and scale by name, or None if they depend on other variables."""
        solution = self.solve_without_priors()
        if not solution:
            return None
        coefficients = solution.solver.factor.coefficients
        estimates = {coefficient.name: _estimate_coefficient(solution, coefficient) for coefficient in coefficients}
        if scale := self.factor.scale_variable:
            covariance = solution.residual_scatter / solution.qr_factor.observation_count[..., None, None]
            if scale.prior.distribution_class is d.InverseWishart:
                estimates[scale.name] = covariance
            elif scale.prior.distribution_class is d.Wishart:
                estimates[scale.name] = np.linalg.pinv(np.nan_to_num(covariance))
            else:
                estimates[scale.name] = covariance[..., 0, 0] ** (-1 / self.factor.precision_exponent)
        return estimates


class LinearGaussianSolution(FactorSolution):
    """The evidence and the posterior of the coefficients and scale at a batch of nodes."""

    def __init__(self, solver: LinearGaussianSolver, state: VariableValues) -> None:
        """Factorize the least-squares system of `solver` at the nodes of `state`."""
        self.solver = solver
        self.state = state
        self.layout = solver.layout
        self.qr_factor = solver.system.compute_qr_factor(state)
        self.degrees_of_freedom = self.qr_factor.observation_count - self.layout.coefficient_counts
        """Residual degrees of freedom, shape ``(node_count, subproblem_count)``."""

    @cached_property
    def residual_scatter(self) -> FloatArray:
        """The residual cross products, shape ``(node_count, subproblem_count, response_count, response_count)``.

        If a scale is marginalized, residuals that are only rounding error count as 0.
        """
        first_response = self.layout.shared_column_count
        residuals = self.qr_factor.shared_triangles[..., first_response:, first_response:]
        if self.solver.factor.scale_variable:
            response_norms = self.qr_factor.column_norms[-1][..., None, first_response:]
            residuals = np.where(np.abs(residuals) <= _EXACT_FIT_RTOL * response_norms, 0.0, residuals)
        return residuals.swapaxes(-1, -2) @ residuals

    @property
    def is_singular(self) -> BoolArray:
        """Where a coefficient is unidentified, shape ``(node_count, subproblem_count)``."""
        return self.qr_factor.is_singular

    @cached_property
    def scale_prior(self) -> d.Distribution:
        """The prior of the scale variable, which must exist, with batch shape ``(node_count, subproblem_count)``."""
        scale = self.solver.factor.scale_variable
        evaluator = self.solver.scale_evaluator
        assert scale and evaluator is not None
        return scale.prior.build_distribution(lambda expression: evaluator.evaluate_broadcast(expression, self.state))

    @property
    def scale_update_steps(self) -> UpdateSteps:
        """The gamma update of a scalar scale's precision, from the degrees of freedom and the residual scatter."""
        statistics = Statistics(count=self.degrees_of_freedom / 2, exposure=self.residual_scatter[..., 0, 0] / 2)
        return [(SCALE_FAMILY, statistics)]

    @cached_property
    @ignore_float_errors
    def scale_update(self) -> tuple[d.Distribution, FloatArray]:
        """The scale's posterior, and its term in the log evidence, shape ``(node_count, subproblem_count)``."""
        factor = self.solver.factor
        if factor.has_matrix_scale:
            return _update_wishart_prior(self.scale_prior, self.degrees_of_freedom, self.residual_scatter)
        return compute_conjugate_update(self.scale_prior, self.scale_update_steps, factor.precision_exponent)

    @cached_property
    @ignore_float_errors
    def log_evidence(self) -> FloatArray:
        """The log likelihood with the coefficients and any scale integrated out: ``(node_count, group_count)``."""
        log_constant = (
            self.qr_factor.log_normalizer
            - self.qr_factor.compute_log_determinant()
            - self.degrees_of_freedom * math.log(2 * math.pi) / 2
        )
        if self.solver.factor.scale_variable:
            _, residual_log_density = self.scale_update
        else:
            residual_log_density = -self.residual_scatter[..., 0, 0] / 2
        return self.solver.group_reducer.reduce_groups(self.layout.response_count * log_constant + residual_log_density)

    def find_improper_levels(self) -> dict[str, BoolArray]:
        """Return by name a ``(node_count, level_count)`` mask of unidentified coefficients and of an improper scale."""
        factor = self.solver.factor
        improper_masks = {}
        coefficients = _list_effectively_flat_coefficients(factor)
        if coefficients and self.is_singular.any():
            improper_masks = self._find_unidentified_levels(coefficients)
        if factor.scale_variable:
            scale_posterior, _ = self.scale_update
            improper_masks[factor.scale_variable.name] = ~scale_posterior.proper & self.scale_prior.valid
        return improper_masks

    def _find_unidentified_levels(self, coefficients: Sequence[LatentVariable]) -> dict[str, BoolArray]:
        """Return by name a ``(node_count, level_count)`` mask of the levels of `coefficients` that cause a singularity.

        These are the collinear levels, which a proper prior would fix, or all levels of a singular subproblem in
        which none of `coefficients` is collinear.
        """
        collinear_masks = {variable.name: self.qr_factor.find_collinear_levels(variable) for variable in coefficients}
        subproblems = {variable.name: self.layout.find_subproblems(variable.index) for variable in coefficients}
        is_unexplained = self.is_singular.copy()
        for name, is_collinear in collinear_masks.items():
            node_indices, level_indices = np.nonzero(is_collinear)
            is_unexplained[node_indices, subproblems[name][level_indices]] = False
        return {name: mask | is_unexplained[:, subproblems[name]] for name, mask in collinear_masks.items()}

    def compute_marginal(
        self, name: str, element: tuple[int, ...], level_indices: IndexArray, selector: NodeSelector
    ) -> tuple[FloatArray, Loadings]:
        """Return the posterior mean of `element` of the coefficient `name`, and its loadings at unit scale.

        The mean has shape ``(node_count, row_count)``: the nodes of `selector`, and a row for each of `level_indices`.
        """
        factor = self.solver.factor
        response_index = element[0] if factor.has_matrix_scale else 0
        coefficient = factor.graph.variables[name]
        return self.qr_factor.compute_marginal(coefficient, element, response_index, level_indices, selector)

    def build_posterior_expressions(
        self, name: str, level_indices: IndexArray, selector: NodeSelector
    ) -> ElementFactory:
        """Return a function from an element index of `name` to its posterior at `level_indices` and `selector`'s nodes.

        A coefficient is its mean plus normal noise, scaled by the same random variable that represents the scale.
        """
        factor = self.solver.factor
        if factor.scale_variable and name == factor.scale_variable.name:
            return selector.get_or_create(
                (self, "scale"),
                level_indices,
                lambda: build_random_elements(self.scale_update[0], level_indices, selector),
            )
        subproblem_indices = self.layout.find_subproblems(factor.graph.variables[name].index)[level_indices]

        def build_noise(element: tuple[int, ...], loadings: Loadings) -> Term:
            combination = GaussianCombination({vector: loading[..., None] for vector, loading in loadings.items()})
            unit_scale_noise = combination.to_expression()
            if not factor.scale_variable:
                return unit_scale_noise
            get_scale = self.build_posterior_expressions(factor.scale_variable.name, subproblem_indices, selector)
            if not factor.has_matrix_scale:
                return get_scale(()) ** (-factor.precision_exponent / 2) * unit_scale_noise
            scale_matrix: WishartVariable = get_scale((0, 0)).value[0]
            return scale_matrix.build_gaussian_response(loadings, element[0])

        def build_element(element: tuple[int, ...]) -> Term:
            mean, loadings = self.compute_marginal(name, element, level_indices, selector)
            return to_expression(mean) + build_noise(element, loadings)

        return build_element


def _estimate_coefficient(solution: LinearGaussianSolution, coefficient: LatentVariable) -> FloatArray:
    """Return the mean of `coefficient` in a one-node `solution`: ``(1, level_count, *shape)``, NaN where singular."""
    subproblem_indices = solution.layout.find_subproblems(coefficient.index)
    level_indices = np.arange(len(subproblem_indices))
    element_means = [
        solution.compute_marginal(coefficient.name, element, level_indices, NodeSelector())[0]
        for element in np.ndindex(coefficient.shape)
    ]
    means = np.where(solution.is_singular[:, subproblem_indices, None], np.nan, np.stack(element_means, axis=-1))
    return means.reshape(1, len(level_indices), *coefficient.shape)


def _list_effectively_flat_coefficients(factor: LinearGaussianFactor) -> Sequence[LatentVariable]:
    """List the coefficients of `factor` whose priors may be too weak to prevent a singular system.

    These are the ones with flat priors if there are any; otherwise all of them, unless the priors are hierarchical.
    """
    flat_coefficients = [coefficient for coefficient in factor.coefficients if _may_have_flat_prior(coefficient)]
    if flat_coefficients:
        return flat_coefficients
    # A proper prior is effectively flat where the data's rounding error outweighs it. But a narrow prior whose mean is
    # another coefficient also makes their columns look collinear, without any loss of precision.
    parent_names = (name for coefficient in factor.coefficients for name in _list_prior_mean_variables(coefficient))
    is_hierarchical = any(name in factor.marginalized_names for name in parent_names)
    return [] if is_hierarchical else factor.coefficients


def _list_prior_mean_variables(coefficient: LatentVariable) -> Collection[str]:
    """Return the names of the latent variables in the mean of the normal prior of `coefficient`."""
    return find_variable_names(flatten_elements(coefficient.prior.parameter_values["mean"]))


def _may_have_flat_prior(coefficient: LatentVariable) -> bool:
    """Return whether `coefficient` has a flat prior, or a saved prior, which has zero precision at unseen levels."""
    prior = coefficient.prior
    # A saved prior looks up its parameters by level with a `call` expression.
    return prior.distribution_class is d.Flat or any(expression.op == "call" for expression in prior.get_expressions())


def _update_wishart_prior(
    prior: d.Distribution, residual_df: FloatArray, residual_scatter: FloatArray
) -> tuple[d.Distribution, FloatArray]:
    """Update a Wishart or inverse Wishart `prior`, and return the posterior and its term in the log evidence.

    `residual_scatter` has shape ``(..., size, size)``, and `residual_df` degrees of freedom.
    """
    size = residual_scatter.shape[-1]
    # A Wishart's scale matrix is the inverse of a scatter matrix; an inverse Wishart's is the scatter matrix itself.
    convert_scale = np.linalg.inv if isinstance(prior, d.Wishart) else np.asarray

    def compute_log_normalizer(df: FloatArray, scatter: FloatArray) -> FloatArray:
        log_multigamma = gammaln((df[..., None] - np.arange(size)) / 2).sum(axis=-1)
        return log_multigamma + df * (size * math.log(2) - np.linalg.slogdet(scatter)[1]) / 2

    prior_df = prior.values["df"]
    prior_scatter = convert_scale(prior.values["scale"])
    posterior_df = prior_df + residual_df
    posterior_scatter = prior_scatter + residual_scatter
    scale = convert_scale(posterior_scatter)
    posterior = type(prior)(posterior_df, (scale + scale.swapaxes(-1, -2)) / 2)
    posterior_log_normalizer = compute_log_normalizer(posterior_df, posterior_scatter)
    return posterior, posterior_log_normalizer - compute_log_normalizer(prior_df, prior_scatter)
