"""Express the elements of random vectors and matrices as functions of independent scalar variables.

Elements are built on demand, and the first one requested depends on the fewest variables.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from bayesspec.distributions import (
    Beta,
    Binomial,
    Dirichlet,
    Distribution,
    Gamma,
    InverseWishart,
    Multinomial,
    MultivariateNormal,
    Wishart,
)
from bayesspec.errors import NoAnswer
from bayesspec.expressions import ONE, ZERO, Term, apply_operation, find_leaves, to_expression
from bayesspec.expressions.pattern_matching import (
    ExpressionMatrix,
    build_cholesky_factor,
    build_conditional,
    build_sum,
    extract_common_factor,
    invert_lower_triangular,
    match_proportionality_factor,
)
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.model.random_variables import (
    GaussianCombination,
    StandardNormalVector,
    VariableIds,
    build_draw_expression,
    build_standard_normal,
)
from bayesspec.model.tensors import ExpressionTensor, ExpressionVector, build_tensor, flatten_elements
from bayesspec.numerics.array_types import FloatArray, IndexArray

ElementFactory = Callable[[tuple[int, ...]], Term]
"""Returns the expression for the element at a 0-based index, which is ``()`` for a scalar."""


def _to_distribution_spec(distribution: Distribution) -> DistributionSpec:
    """Convert the batched `distribution` to a spec with one array-valued constant per parameter element."""

    def convert_parameter(array: FloatArray, rank: int) -> ExpressionTensor:
        element_shape = array.shape[array.ndim - rank :]
        return build_tensor(element_shape, lambda *index: to_expression(array[(..., *index)]))

    distribution_class = type(distribution)
    values = {
        parameter.name: convert_parameter(distribution.values[parameter.name], parameter.rank)
        for parameter in distribution_class.parameters
    }
    return DistributionSpec(distribution_class, values)


def build_random_elements(spec: DistributionSpec, ids: VariableIds) -> ElementFactory:
    """Return the element factory of a new random scalar, vector or matrix with the distribution `spec` and `ids`.

    Raises `NoAnswer` for an unsupported multivariate distribution.
    """
    distribution_class = spec.distribution_class
    if not spec.shape:
        return cache(lambda index: build_draw_expression(spec, ids))
    if distribution_class in (Wishart, InverseWishart):
        return WishartVariable(spec, ids).build_element
    if distribution_class not in _VECTOR_ELEMENT_BUILDERS:
        raise NoAnswer(f"the entries of a `{distribution_class.__name__}` cannot be queried", spec.span)
    return cache(_VECTOR_ELEMENT_BUILDERS[distribution_class](spec, ids))


def build_distribution_elements(distribution: Distribution, ids: VariableIds) -> ElementFactory:
    """Return the element factory of a new random vector or matrix with the numeric `distribution` and `ids`."""
    if not isinstance(distribution, Dirichlet):
        return build_random_elements(_to_distribution_spec(distribution), ids)
    # With one expression per element of `alpha`, a query about all elements would be quadratic in their count.
    alpha = distribution.values["alpha"]

    def sum_alphas(indices: Sequence[int] | IndexArray) -> Term:
        return to_expression(alpha[..., indices].sum(axis=-1))

    return cache(_build_stick_breaking_elements(alpha.shape[-1], sum_alphas, ids))


def _build_dirichlet_elements(spec: DistributionSpec, ids: VariableIds) -> ElementFactory:
    """Return the uncached element factory of a Dirichlet vector with the symbolic `spec` and `ids`."""
    alphas = flatten_elements(spec.parameter_values["alpha"])
    return _build_stick_breaking_elements(len(alphas), lambda indices: build_sum([alphas[i] for i in indices]), ids)


def _build_stick_breaking_elements(
    size: int, sum_alphas: Callable[[Sequence[int] | IndexArray], Term], ids: VariableIds
) -> ElementFactory:
    """Return the uncached element factory of a Dirichlet vector of `size` elements with `ids`, by stick breaking.

    Each requested element is a beta fraction of the mass that the earlier ones left. `sum_alphas` returns the total
    concentration at the indices that it is passed.
    """
    is_remaining = np.ones(size, dtype=bool)
    remaining_mass = ONE

    def build_element(index: tuple[int, ...]) -> Term:
        nonlocal remaining_mass
        is_remaining[index[0]] = False
        fraction = ONE
        if is_remaining.any():
            parameters = {"alpha": sum_alphas([index[0]]), "beta": sum_alphas(np.flatnonzero(is_remaining))}
            fraction = build_draw_expression(DistributionSpec(Beta, parameters), ids)
        available_mass = remaining_mass
        remaining_mass = available_mass * (1 - fraction)
        return available_mass * fraction

    return build_element


def _build_multinomial_elements(spec: DistributionSpec, ids: VariableIds) -> ElementFactory:
    """Return the uncached element factory of a multinomial vector with `spec` and `ids`.

    Each requested count is binomial, conditional on the earlier ones. The last one is the remainder.
    """
    probabilities = flatten_elements(spec.parameter_values["p"])
    total_count = flatten_elements(spec.parameter_values["n"])[0]
    earlier_counts: list[Term] = []
    earlier_probabilities: list[Term] = []

    def build_element(index: tuple[int, ...]) -> Term:
        remaining_count = total_count - build_sum(earlier_counts)
        probability = probabilities[index[0]] / (1 - build_sum(earlier_probabilities))
        if earlier_counts:
            probability = build_conditional(probability < 1, probability, ONE)  # The ratio may round above 1.
        if len(earlier_counts) == len(probabilities) - 1:
            count = remaining_count
        else:
            count = build_draw_expression(DistributionSpec(Binomial, {"n": remaining_count, "p": probability}), ids)
        earlier_counts.append(count)
        earlier_probabilities.append(probabilities[index[0]])
        return count

    return build_element


def _build_multivariate_normal_elements(spec: DistributionSpec, ids: VariableIds) -> ElementFactory:
    """Return the element factory of a multivariate normal vector with `spec` and `ids`.

    A matrix parameter that is a multiple of a `WishartVariable` stays symbolic. Any other is Cholesky-factorized.
    """
    means = flatten_elements(spec.parameter_values["mean"])
    parameterization = "cov" if "cov" in spec.parameter_values else "precision"
    scale_exponent = 0.5 if parameterization == "cov" else -0.5
    matrix: Any = spec.parameter_values[parameterization]
    if wishart_multiple := _match_wishart_multiple(matrix, parameterization):
        wishart, multiplier = wishart_multiple
        loadings = {StandardNormalVector(ids): np.ones((1, 1, 1))}
        scale = multiplier**scale_exponent
        return lambda index: means[index[0]] + scale * wishart.build_gaussian_response(loadings, index[0])
    multiplier, reduced_matrix = extract_common_factor([list(row) for row in matrix])
    covariance_factor = compute_covariance_factor(reduced_matrix, parameterization)
    normals = [build_standard_normal(ids) for _ in means]
    scale = multiplier**scale_exponent
    return lambda index: means[index[0]] + scale * _build_dot_product(covariance_factor[index[0]], normals)


def _match_wishart_multiple(matrix: ExpressionVector, parameterization: str) -> tuple[WishartVariable, Term] | None:
    """Return ``(wishart, c)`` if `matrix` is ``c`` times a Wishart variable of this `parameterization`, else None."""
    elements = flatten_elements(matrix)
    for wishart in {leaf.value[0] for leaf in find_leaves(elements, "entry")}:
        wishart_elements = [wishart.build_element(index) for index in product(range(wishart.size), repeat=2)]
        is_compatible = wishart.parameterization == parameterization and wishart.size == len(matrix)
        if is_compatible and (multiplier := match_proportionality_factor(elements, wishart_elements)):
            return wishart, multiplier
    return None


def _build_dot_product(first: Iterable[Term], second: Iterable[Term]) -> Term:
    """Build the sum of the elementwise products of `first` and `second`, which have equal length."""
    return build_sum([left * right for left, right in zip(first, second, strict=True)])


def compute_covariance_factor(matrix: ExpressionMatrix, parameterization: str) -> ExpressionMatrix:
    """Return a triangular ``F`` for which ``F @ F.T`` is the covariance.

    `matrix` is the covariance if `parameterization` is "cov", and otherwise the precision.
    """
    cholesky_factor = build_cholesky_factor(matrix)
    return cholesky_factor if parameterization == "cov" else _invert_and_transpose(cholesky_factor)


def _invert_and_transpose(matrix: ExpressionMatrix) -> ExpressionMatrix:
    """Return the transpose of the inverse of the lower triangular `matrix`."""
    return list(zip(*invert_lower_triangular(matrix), strict=True))


_VECTOR_ELEMENT_BUILDERS = {
    Dirichlet: _build_dirichlet_elements,
    Multinomial: _build_multinomial_elements,
    MultivariateNormal: _build_multivariate_normal_elements,
}


class WishartVariable:
    """A Wishart precision matrix or an inverse Wishart covariance matrix.

    Its elements remain `entry` leaves until they are expanded with `build_bartlett_factors`.
    """

    def __init__(self, spec: DistributionSpec, ids: VariableIds) -> None:
        """Create a random matrix with `ids`, from the `spec` of a `Wishart` or an `InverseWishart`."""
        scale: Any = spec.parameter_values["scale"]
        self.df = flatten_elements(spec.parameter_values["df"])[0]
        self.scale = [list(row) for row in scale]
        self.ids = ids
        self.size = len(self.scale)
        self.parameterization = "precision" if spec.distribution_class is Wishart else "cov"
        self.leaf = Term("spread", value=self)

    def build_element(self, index: tuple[int, ...]) -> Term:
        """Return the `entry` leaf at the (row, column) `index`. Symmetric elements share a leaf."""
        return Term("entry", value=(self, *sorted(index)))

    def build_gaussian_response(self, loadings: dict[StandardNormalVector, FloatArray], response_index: int) -> Term:
        """Return the `noise` leaf for element `response_index` of a zero-mean normal vector.

        Its covariance is the one that this matrix defines, times the sum of the squares of `loadings`, which have
        shape ``(node_count, row_count, normal_count)``.
        """
        unit_vector = np.eye(self.size)[response_index]
        response_loadings = {source: loading[..., None] * unit_vector for source, loading in loadings.items()}
        return GaussianCombination(response_loadings, {self.leaf: 1}).to_expression()

    def _build_chi_square(self, df: Term, divisor: Term = ONE) -> Term:
        """Return a new chi-squared variable with `df` degrees of freedom, divided by `divisor`."""
        return build_draw_expression(DistributionSpec(Gamma, {"shape": df / 2, "rate": divisor / 2}), self.ids)

    def build_directional_precision(self, direction: list[Term]) -> Term:
        """Return a new gamma variable distributed as ``1 / (d @ covariance @ d)``, where ``d`` is `direction`."""
        covariance_factor = compute_covariance_factor(self.scale, self.parameterization)
        projections = [_build_dot_product(direction, column) for column in zip(*covariance_factor, strict=True)]
        return self._build_chi_square(self.df - self.size + 1, _build_dot_product(projections, projections))

    def build_bartlett_factors(self, leading_indices: list[int]) -> tuple[ExpressionMatrix, ExpressionMatrix]:
        """Return factors ``F`` of this matrix and of the covariance, each ``F @ F.T``, by the Bartlett decomposition.

        The rows `leading_indices` are decomposed first, so they depend on the fewest new variables.
        """
        size = self.size
        is_covariance = self.parameterization == "cov"
        order = list(dict.fromkeys([*leading_indices, *range(size)]))
        scale_factor = build_cholesky_factor([[self.scale[i][j] for j in order] for i in order])
        bartlett_matrix = [self._build_bartlett_row(row_index) for row_index in range(size)]
        standard_factor = invert_lower_triangular(bartlett_matrix) if is_covariance else bartlett_matrix
        columns = list(zip(*standard_factor, strict=True))
        matrix_factor = [[_build_dot_product(row, column) for column in columns] for row in scale_factor]
        covariance_factor = matrix_factor if is_covariance else _invert_and_transpose(matrix_factor)
        inverse_order = [order.index(row_index) for row_index in range(size)]
        return [matrix_factor[i] for i in inverse_order], [covariance_factor[i] for i in inverse_order]

    def _build_bartlett_row(self, row_index: int) -> list[Term]:
        """Return row `row_index` of a Bartlett matrix: new standard normals, a chi variable, and then zeros."""
        zero_count = self.size - 1 - row_index
        normals = [build_standard_normal(self.ids) for _ in range(row_index)]
        df = self.df - (zero_count if self.parameterization == "cov" else row_index)
        diagonal = apply_operation("sqrt", self._build_chi_square(df))
        return [*normals, diagonal, *[ZERO] * zero_count]
