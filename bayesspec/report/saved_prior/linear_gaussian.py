"""Exporting a linear-Gaussian posterior as priors that the planner again recognizes as linear-Gaussian."""

from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from bayesspec import distributions as d
from bayesspec.expressions import ONE, ZERO, Term, rewrite_expression, to_expression
from bayesspec.expressions.pattern_matching import build_sum
from bayesspec.inference.marginalization.linear_gaussian.solver import SCALE_FAMILY, LinearGaussianSolution
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.model.graph import LatentVariable, make_dimension_leaf
from bayesspec.model.tensors import ExpressionTensor, ExpressionVector, build_tensor, flatten_elements, map_elements
from bayesspec.numerics.array_types import FloatArray
from bayesspec.report.saved_prior.builder import SavedPriorBuilder, make_cannot_save_error
from bayesspec.report.saved_prior.conditionals import GaussianConditional, GaussianFactorization, VariableElement
from bayesspec.report.saved_prior.conjugate import build_constant_prior, export_distribution, export_updated_variable
from bayesspec.report.saved_prior.lookup_tables import LevelLookupBuilder

MAX_CORRELATED_LEVELS = 300  # The file grows with the square of this number.
# A precision matrix has the square of its factor's condition number, so this limit keeps 12 digits.
_MAX_CONDITION_NUMBER = 100.0
_EMPTY_UPDATE_STEPS = [(SCALE_FAMILY, SimpleNamespace(count=np.zeros(()), exposure=np.zeros(())))]


class _NewLevelPrior(NamedTuple):
    """The original normal prior of one element, which a level without data keeps."""

    intercepts: list[Term]
    """One for each response."""
    slopes: dict[Term, Term]
    """By the leaf of each other coefficient that the mean depends on."""
    precision_factor: Term
    """Zero for a flat prior."""


class LinearGaussianExporter:
    """Adds the joint posterior in `solution` to `builder`, as normal conditionals given the scale variable."""

    def __init__(self, builder: SavedPriorBuilder, solution: LinearGaussianSolution) -> None:
        """Factor the posterior in `solution`, to add its variables to `builder`."""
        self._builder = builder
        self._solution = solution
        self._factor = solution.solver.factor
        self._dataset = solution.layout.dataset
        self._factorization = GaussianFactorization(solution, builder.marginalized_helpers)
        self._levels_by_index = {
            variable.index: LevelLookupBuilder(self._dataset, variable.index) for variable in self._factor.coefficients
        }
        self._precision_helper: Term | None = None

    def export_posterior(self) -> None:
        """Add the scale variable to the builder, then each coefficient variable, conditional on the earlier ones."""
        self._export_scale()
        conditionals_by_variable: dict[LatentVariable, list[GaussianConditional]] = {}
        for conditional in self._factorization.iterate_conditionals():
            conditionals_by_variable.setdefault(conditional.variable_element.variable, []).append(conditional)
        for variable, conditionals in conditionals_by_variable.items():
            self._export_variable(variable, conditionals)

    def _export_scale(self) -> None:
        """Add the marginal posterior of the scale variable, if there is one, to the builder."""
        scale = self._factor.scale_variable
        if not scale:
            return
        posterior = self._solution.scale_update[0]
        levels = LevelLookupBuilder(self._dataset, scale.index)
        if self._factor.has_matrix_scale:
            original_spec = scale.prior.map_expressions(levels.resolve_for_new_level)
            new_level_prior = build_constant_prior(original_spec)
            export_distribution(self._builder, scale, posterior, levels, new_level_prior, original_spec)
        else:
            self._precision_helper = export_updated_variable(
                self._builder, scale, posterior, levels, _EMPTY_UPDATE_STEPS, self._factor.precision_exponent
            )

    def _build_precision(self, precision_factor: Term) -> Term:
        """Return `precision_factor` times the precision of the scalar scale variable, or unchanged if there is none."""
        scale = self._factor.scale_variable
        if not scale:
            return precision_factor
        if self._precision_helper:
            return precision_factor * self._precision_helper
        (scale_leaf,) = flatten_elements(scale.to_tensor())
        exponent = self._factor.precision_exponent
        return precision_factor * scale_leaf**exponent if exponent > 0 else precision_factor / scale_leaf**-exponent

    def _export_variable(self, variable: LatentVariable, conditionals: list[GaussianConditional]) -> None:
        """Add `variable` to the builder from its elements' `conditionals`, as a single prior if possible."""
        if self._factor.has_matrix_scale or not variable.shape:
            self._builder.variables.append(replace(variable, prior=self._build_conditional_spec(conditionals[0])))
        elif spec := self._build_multivariate_spec(variable, conditionals):
            self._builder.variables.append(replace(variable, prior=spec))
        else:
            self._export_elements(variable, conditionals)

    def _export_elements(self, variable: LatentVariable, conditionals: list[GaussianConditional]) -> None:
        """Add a scalar helper for each of `conditionals`, and define the vector `variable` as the list of helpers."""
        if variable.prior.labels:
            reason = "it must be written entry by entry, which loses its labels"
            raise make_cannot_save_error(variable, reason, "Leave out `labels`, or declare an unknown for each entry.")
        helpers = [self._builder.create_helper_variable(variable, str(index + 1)) for index in range(len(conditionals))]

        def substitute_helper(node: Term) -> Term:
            if node.op == "unknown" and node.value.name == variable.name:
                return node.value.to_expression(name=helpers[node.value.element[0]].name, element=())
            return node

        priors = [
            self._build_conditional_spec(conditional).map_expressions(
                lambda expression: rewrite_expression(expression, substitute_helper)
            )
            for conditional in conditionals
        ]
        self._builder.variables += [replace(helper, prior=prior) for helper, prior in zip(helpers, priors, strict=True)]
        self._builder.derived_variables[variable.name] = map_elements(substitute_helper, variable.to_tensor(keys=()))

    def _build_multivariate_spec(
        self, variable: LatentVariable, conditionals: list[GaussianConditional]
    ) -> DistributionSpec | None:
        """Combine the `conditionals` of the elements of the vector `variable` into one `MultivariateNormal`.

        Return None if the variable has levels or groups, or if its precision matrix would be ill-conditioned.
        """
        if self._levels_by_index[variable.index].key_columns:
            return None
        elements = [conditional.variable_element for conditional in conditionals]
        columns = [self._factorization.get_column_indices(element)[0] for element in elements]
        slopes = np.concatenate([conditional.slopes for conditional in conditionals])
        unit_triangle = np.eye(len(columns)) - slopes[:, columns]
        precision_root = np.sqrt([conditional.precision_factor for conditional in conditionals]) * unit_triangle
        if np.linalg.cond(precision_root / np.linalg.norm(precision_root, axis=0)) > _MAX_CONDITION_NUMBER:
            return None
        slopes[:, columns] = 0.0
        intercepts = np.concatenate([conditional.intercept for conditional in conditionals])
        joint_intercepts = np.linalg.solve(unit_triangle, intercepts)
        joint_slopes = np.linalg.solve(unit_triangle, slopes)
        precision = precision_root.T @ precision_root
        means = []
        for index, conditional in enumerate(conditionals):
            joint_conditional = replace(conditional, intercept=joint_intercepts[[index]], slopes=joint_slopes[[index]])
            means.append(self._build_conditional_means(joint_conditional)[0])
        # Only the upper triangle is read, so that the matrix is exactly symmetric.
        precision_tensor = build_tensor(
            precision.shape, lambda i, j: self._build_precision(to_expression(precision[min(i, j), max(i, j)]))
        )
        values = {"mean": ExpressionVector(tuple(means)), "precision": precision_tensor}
        return DistributionSpec(d.MultivariateNormal, values, labels=variable.prior.labels)

    def _build_conditional_spec(self, conditional: GaussianConditional) -> DistributionSpec:
        """Return `conditional` as a `Normal`, or as a `MultivariateNormal` if the scale variable is a matrix."""
        variable = conditional.variable_element.variable
        means = self._build_conditional_means(conditional)
        default = self._get_new_level_prior(conditional.variable_element).precision_factor
        precision_factor = self._levels_by_index[variable.index].build_lookup(conditional.precision_factor, default)
        scale = self._factor.scale_variable
        if not (scale and self._factor.has_matrix_scale):
            return DistributionSpec(d.Normal, {"mean": means[0], "precision": self._build_precision(precision_factor)})
        values: dict[str, ExpressionTensor] = {"mean": ExpressionVector(tuple(means))}
        if scale.prior.distribution_class is d.Wishart:
            values["precision"] = map_elements(lambda element: precision_factor * element, scale.to_tensor())
        else:
            values["cov"] = map_elements(lambda element: element / precision_factor, scale.to_tensor())
        return DistributionSpec(d.MultivariateNormal, values, labels=variable.prior.labels)

    def _get_new_level_prior(self, variable_element: VariableElement) -> _NewLevelPrior:
        """Return the prior of `variable_element` at a new level. It is all zeros if flat, or without levels."""
        variable = variable_element.variable
        levels = self._levels_by_index[variable.index]
        element_index = variable_element.element[0] if variable_element.element else 0
        prior_equations = [
            equation
            for equation in self._factor.equations
            if equation.source_factor is variable and equation.element_index == element_index
        ]
        if not prior_equations or not levels.key_columns:
            return _NewLevelPrior([ZERO] * self._factorization.layout.response_count, {}, ZERO)
        (equation,) = prior_equations
        element_leaf = flatten_elements(variable.to_tensor())[element_index]
        slopes = {
            leaf: -levels.resolve_for_new_level(coefficient)
            for leaf, coefficient in equation.design.items()
            if leaf is not element_leaf
        }
        nonzero_slopes = {leaf: slope for leaf, slope in slopes.items() if slope is not ZERO}
        intercepts = [*map(levels.resolve_for_new_level, equation.responses)]
        return _NewLevelPrior(intercepts, nonzero_slopes, levels.resolve_for_new_level(equation.weight))

    def _build_conditional_means(self, conditional: GaussianConditional) -> list[Term]:
        """Return the mean of `conditional` for each response, as a linear expression with lookups by level."""
        levels = self._levels_by_index[conditional.variable_element.variable.index]
        prior = self._get_new_level_prior(conditional.variable_element)
        posterior_slopes = dict(self._iterate_slopes(conditional, prior.slopes))
        slopes = {}
        for leaf in {**posterior_slopes, **prior.slopes}:
            parent_columns = [
                key.value for key in leaf.value.keys if key.op == "dim" and key.value not in levels.key_columns
            ]
            values = posterior_slopes.get(leaf, np.zeros(1))
            slopes[leaf] = levels.build_lookup(values, prior.slopes.get(leaf, ZERO), parent_columns)
        means = []
        for response_index, default in enumerate(prior.intercepts):
            intercept = levels.build_lookup(conditional.intercept[:, response_index], default)
            ref_changes = {"element": (response_index,)} if self._factor.has_matrix_scale else {}
            products = (slope * leaf.value.to_expression(**ref_changes) for leaf, slope in slopes.items())
            means.append(build_sum([intercept, *products]))
        return means

    def _iterate_slopes(
        self, conditional: GaussianConditional, prior_slopes: dict[Term, Term]
    ) -> Iterator[tuple[Term, FloatArray]]:
        """Yield the leaf of each variable in the mean of `conditional`, and its slopes, shape ``(level_count,)``.

        A variable is indexed by its grouping factors if each level here determines one of its levels, as for the leaves
        in `prior_slopes`. Its other levels get a leaf each. If the levels here are correlated, a helper is added.
        """
        variable = conditional.variable_element.variable
        remaining_slopes = conditional.slopes.copy()
        levels = self._levels_by_index[variable.index]
        level_indices = np.arange(len(levels))
        elements = self._factorization.variable_elements
        for predictor in elements[: elements.index(conditional.variable_element)]:
            columns = self._factorization.get_column_indices(predictor)
            index = predictor.variable.index
            aligned_leaf = _get_element_leaf(predictor, tuple(map(make_dimension_leaf, index)))
            if set(index) <= set(levels.key_columns) or aligned_leaf in prior_slopes:
                aligned_levels = self._dataset.find_level_indices(index, aligned_leaf.value.keys, levels.level_table)
                aligned_columns = columns[aligned_levels]
                yield aligned_leaf, remaining_slopes[level_indices, aligned_columns]
                remaining_slopes[level_indices, aligned_columns] = 0.0
            if remaining_slopes[:, np.unique(columns)].any():
                self._factorization.require_single_subproblem(variable)
                yield from self._iterate_level_slopes(variable, predictor, remaining_slopes[:, columns])
        if conditional.loadings is not None:
            helper = VariableElement(self._add_correlation_helper(variable), ())
            yield from self._iterate_level_slopes(variable, helper, conditional.loadings)

    def _iterate_level_slopes(
        self, variable: LatentVariable, predictor: VariableElement, slopes: FloatArray
    ) -> Iterator[tuple[Term, FloatArray]]:
        """Yield the leaf for each level of `predictor` that `variable` depends on, and its column of `slopes`.

        `slopes` has shape ``(level_count, predictor_level_count)``. Raises `NoAnswer` above `MAX_CORRELATED_LEVELS`.
        """
        used_levels = np.flatnonzero(slopes.any(axis=0))
        if len(used_levels) > MAX_CORRELATED_LEVELS:
            reason = f"it is correlated with {len(used_levels):,} levels, and the limit is {MAX_CORRELATED_LEVELS}"
            raise make_cannot_save_error(variable, reason)
        index = predictor.variable.index
        level_labels = self._levels_by_index[index].get_labels(index, used_levels)
        for level_index, labels in zip(used_levels, level_labels, strict=True):
            yield _get_element_leaf(predictor, tuple(map(to_expression, labels))), slopes[:, level_index]

    def _add_correlation_helper(self, variable: LatentVariable) -> LatentVariable:
        """Add and return a helper with an independent zero-mean normal for each level of `variable`.

        It has the precision of the scale variable, and carries the correlation between those levels.
        """
        scale = self._factor.scale_variable
        if scale and self._factor.has_matrix_scale:
            parameter_name = "precision" if scale.prior.distribution_class is d.Wishart else "cov"
            zero_mean = ExpressionVector((ZERO,) * scale.shape[0])
            prior = DistributionSpec(d.MultivariateNormal, {"mean": zero_mean, parameter_name: scale.to_tensor()})
        else:
            prior = DistributionSpec(d.Normal, {"mean": ZERO, "precision": self._build_precision(ONE)})
        helper = replace(self._builder.create_helper_variable(variable, "shared"), prior=prior)
        self._builder.variables.append(helper)
        return helper


def _get_element_leaf(variable_element: VariableElement, keys: tuple[Term, ...]) -> Term:
    """Return the expression leaf for `variable_element` at the level that `keys` select."""
    element_index = variable_element.element[0] if variable_element.element else 0
    return flatten_elements(variable_element.variable.to_tensor(keys))[element_index]
