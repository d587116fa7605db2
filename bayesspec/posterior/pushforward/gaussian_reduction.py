"""Rewrite the Gaussian combinations (`noise` leaves) of an expression in as few independent variables as possible."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from bayesspec.distributions import Gamma, Normal, StudentT
from bayesspec.expressions import (
    ONE,
    ZERO,
    Term,
    apply_operation,
    find_leaves,
    get_constant_value,
    rewrite_expression,
    substitute_subexpressions,
    to_expression,
)
from bayesspec.expressions.pattern_matching import build_sum, match_affine, match_power_product
from bayesspec.model.random_variables import GaussianCombination, StandardNormalVector, VariableIds, build_variable_leaf
from bayesspec.model.random_vectors import WishartVariable
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.connected_components import find_connected_components

_RANK_TOLERANCE = 1e-14  # A singular value or QR element below this fraction of the largest is rounding error.

type _Scale = tuple[Term, frozenset[tuple[Term, float]]]
"""The multiplier of a Gaussian combination: an arbitrary factor, and pairs of a leaf and its exponent."""


def merge_gaussian_combinations(expression: Term) -> Term:
    """Replace each linear combination of `noise` leaves in `expression` by one leaf for each distinct random scale."""
    if not find_leaves([expression], "noise"):
        return expression
    return rewrite_expression(expression, _merge_gaussian_operands)


def _merge_gaussian_operands(expression: Term) -> Term:
    """Merge the `noise` leaves in which the root operation of `expression` is linear. Operands are already merged."""
    noise_leaves = [leaf for leaf in expression.leaves if leaf.op == "noise"]
    if not noise_leaves or not expression.args:
        return expression
    if expression.op in ("lt", "le") and all(not side.leaves.isdisjoint(noise_leaves) for side in expression.args):
        difference = _merge_gaussian_operands(expression.args[0] - expression.args[1])
        return apply_operation(expression.op, difference, 0.0)
    linear_summands = [expression]
    nonlinear_summands = []
    if expression.op == "add":
        linear_summands = [summand for summand in expression.args if match_affine(summand, noise_leaves)]
        nonlinear_summands = [summand for summand in expression.args if summand not in linear_summands]
    coefficients = match_affine(build_sum(linear_summands), noise_leaves)
    if not coefficients:
        return expression
    intercept = coefficients.pop(ONE)
    return build_sum([intercept, *nonlinear_summands, *_build_merged_summands(coefficients, expression)])


def _build_merged_summands(coefficients: dict[Term, Term], expression: Term) -> list[Term]:
    """Return one summand for each distinct scale in the combination of `noise` leaves with these `coefficients`.

    The scale variables of each summand are ordered as in `expression`.
    """
    loadings_by_scale: dict[_Scale, dict[StandardNormalVector, FloatArray]] = defaultdict(dict)
    for leaf, coefficient in coefficients.items():
        constant, scale = _split_coefficient(coefficient, leaf.value)
        loadings = loadings_by_scale[scale]
        for source, loading in leaf.value.loadings.items():
            loadings[source] = loadings.get(source, 0.0) + constant[..., None, None] * loading
    variable_indices = {variable: index for index, variable in enumerate(find_leaves([expression], "variable"))}
    summands = []
    for (factor, powers), loadings in loadings_by_scale.items():
        ordered_powers = dict(sorted(powers, key=lambda item: variable_indices.get(item[0], -1)))
        summands.append(factor * GaussianCombination(loadings, ordered_powers).to_expression())
    return summands


def _split_coefficient(coefficient: Term, combination: GaussianCombination) -> tuple[FloatArray, _Scale]:
    """Factor `coefficient` times the scale of `combination` into a constant and a random scale."""
    variables = [leaf for leaf in coefficient.leaves if leaf.op == "variable"]
    power_product = match_power_product(coefficient, variables)
    if power_product and not power_product[0].leaves:
        factor = ONE
        constant = get_constant_value(power_product[0])
        exponents = dict(power_product[1])
    else:
        factor = coefficient
        constant = 1.0
        exponents = {}
    for leaf, exponent in combination.powers.items():
        exponents[leaf] = exponents.get(leaf, 0) + exponent
    nonzero_powers = frozenset((leaf, exponent) for leaf, exponent in exponents.items() if exponent)
    return np.asarray(constant), (factor, nonzero_powers)


def expand_random_matrices(expression: Term, is_marginal: bool) -> Term:
    """Rewrite `expression` in scalar variables and Gaussian combinations, without Wishart matrices.

    With `is_marginal`, only the distribution in each row is preserved, and not the dependence between rows.
    """
    expression = merge_gaussian_combinations(expression)
    element_leaves = find_leaves([expression], "entry")
    noise_leaves = find_leaves([expression], "noise")
    matrices = [leaf.value[0] for leaf in element_leaves]
    matrices += [scale.value for leaf in noise_leaves for scale in leaf.value.powers if scale.op == "spread"]
    if not matrices:
        return expression
    matrix: WishartVariable = matrices[0]
    element_leaves = [leaf for leaf in element_leaves if leaf.value[0] is matrix]
    noise_leaves = [leaf for leaf in noise_leaves if matrix.leaf in leaf.value.powers]
    replacements = _build_matrix_replacements(matrix, element_leaves, noise_leaves, is_marginal)
    return expand_random_matrices(substitute_subexpressions(expression, replacements), is_marginal)


def _build_matrix_replacements(
    matrix: WishartVariable, element_leaves: list[Term], noise_leaves: list[Term], is_marginal: bool
) -> dict[Term, Term]:
    """Map the `element_leaves` of `matrix`, and the `noise_leaves` that it scales, to expressions without it.

    They use its Bartlett decomposition or, if `is_marginal` and there is one leaf of rank one, a single gamma variable.
    """
    if is_marginal and not element_leaves and len(noise_leaves) == 1:
        reduced = _reduce_rank_one_combination(noise_leaves[0].value, matrix)
        if reduced:
            return {noise_leaves[0]: reduced}
    used_indices = [index for leaf in element_leaves for index in leaf.value[1:]]
    matrix_factor, covariance_factor = matrix.build_bartlett_factors(used_indices)
    replacements = {}
    for leaf in element_leaves:
        _, row, column = leaf.value
        replacements[leaf] = build_sum([a * b for a, b in zip(matrix_factor[row], matrix_factor[column], strict=True)])
    # Each column of the covariance factor multiplies an independent copy of each normal vector.
    copies: dict[tuple[StandardNormalVector, int], StandardNormalVector] = {}
    for leaf in noise_leaves:
        summands = []
        for row, column in np.ndindex(matrix.size, matrix.size):
            loadings = {
                copies.setdefault((source, column), StandardNormalVector(source.ids)): loading[..., row, None]
                for source, loading in leaf.value.loadings.items()
            }
            if any(loading.any() for loading in loadings.values()):
                combination = GaussianCombination(loadings, _get_powers_without_wishart(leaf.value, matrix))
                summands.append(covariance_factor[row][column] * combination.to_expression())
        replacements[leaf] = build_sum(summands)
    return replacements


def _get_powers_without_wishart(combination: GaussianCombination, matrix: WishartVariable) -> dict[Term, float]:
    """Return the exponents of the scale leaves of `combination`, other than the leaf of `matrix`."""
    return {leaf: exponent for leaf, exponent in combination.powers.items() if leaf is not matrix.leaf}


def _reduce_rank_one_combination(combination: GaussianCombination, matrix: WishartVariable) -> Term | None:
    """Rewrite `combination`, which `matrix` scales, as one normal variable over the root of one gamma precision.

    Returns None unless the loadings have rank one, that is, use a single linear combination of the responses.
    """
    loadings = _concatenate_loadings([combination.loadings.values()], axis=-2)[0]
    _, singular_values, directions = np.linalg.svd(np.nan_to_num(loadings), full_matrices=False)
    if (singular_values[..., 1:] > _RANK_TOLERANCE * singular_values[..., :1]).any():
        return None
    direction = [to_expression(element) for element in np.moveaxis(directions[..., 0, :], -1, 0)]
    precision = matrix.build_directional_precision(direction)
    norm = singular_values[..., 0] + 0 * loadings[..., 0, 0]  # Restores the NaN that the SVD did not see.
    normal = GaussianCombination(
        {StandardNormalVector(matrix.ids): norm[..., None, None]}, _get_powers_without_wishart(combination, matrix)
    )
    return precision**-0.5 * normal.to_expression()


def _concatenate_loadings(loading_groups: Sequence[Iterable[FloatArray]], axis: int) -> list[FloatArray]:
    """Concatenate each of `loading_groups` along `axis`, after broadcasting all arrays' node and row axes together."""
    groups = [list(group) for group in loading_groups]
    batch_shape = np.broadcast_shapes(*(loading.shape[:2] for group in groups for loading in group))
    return [
        np.concatenate([np.broadcast_to(loading, batch_shape + loading.shape[2:]) for loading in group], axis=axis)
        for group in groups
    ]


def reduce_to_independent_variables(expression: Term) -> Term:
    """Replace all `noise` leaves and random matrices in `expression` by functions of independent `variable` leaves.

    The distribution in each row is preserved, but not the dependence between rows.
    """
    expression = expand_random_matrices(expression, is_marginal=True)
    noise_leaves = find_leaves([expression], "noise")
    replacements: dict[Term, Term] = {}
    for component in find_connected_components(noise_leaves, lambda leaf: [*leaf.value.loadings, *leaf.value.powers]):
        precision = _find_shared_precision(component, expression)
        replacements.update(_orthogonalize_combinations(component, precision))
    return substitute_subexpressions(expression, replacements)


def _find_shared_precision(noise_leaves: list[Term], expression: Term) -> Gamma | None:
    """Return the distribution of a gamma variable whose root divides all `noise_leaves`, or None if there is none.

    It must be their only scale, and must not occur elsewhere in `expression`.
    """
    distinct_powers = {tuple(leaf.value.powers.items()) for leaf in noise_leaves}
    if len(distinct_powers) != 1:
        return None
    powers = distinct_powers.pop()
    if len(powers) != 1:
        return None
    precision, exponent = powers[0]
    if exponent != -0.5 or precision in expression.leaves or not isinstance(precision.value.distribution, Gamma):
        return None
    return precision.value.distribution


def _orthogonalize_combinations(noise_leaves: list[Term], precision: Gamma | None) -> dict[Term, Term]:
    """Map `noise_leaves` to triangular combinations of new independent variables, keeping their joint distribution.

    The variables are normal, or Student's t if the leaves share a gamma `precision`, which is then marginalized.
    """
    triangle = _compute_triangular_loadings(noise_leaves)
    first_source = next(source for leaf in noise_leaves for source in leaf.value.loadings)
    basis = _build_basis_variables(triangle.shape[-2], first_source.ids, precision)
    replacements = {}
    for index, leaf in enumerate(noise_leaves):
        coefficients = np.moveaxis(triangle[..., index], -1, 0)
        summands = [
            to_expression(coefficient) * variable if coefficient.any() else ZERO
            for coefficient, variable in zip(coefficients, basis, strict=True)
        ]
        replacement = build_sum(summands)
        if not precision:
            scales = (scale**exponent for scale, exponent in leaf.value.powers.items())
            replacement = apply_operation("mul", replacement, *scales)
        replacements[leaf] = replacement
    return replacements


def _compute_triangular_loadings(noise_leaves: list[Term]) -> FloatArray:
    """Return the R factor of the loadings of `noise_leaves`, shape ``(node_count, row_count, rank, leaf_count)``."""
    source_sizes = {
        source: loading.shape[2] for leaf in noise_leaves for source, loading in leaf.value.loadings.items()
    }
    loading_groups = [
        [leaf.value.loadings.get(source, np.zeros((1, 1, size, 1)))[..., 0] for source, size in source_sizes.items()]
        for leaf in noise_leaves
    ]
    loadings = np.stack(_concatenate_loadings(loading_groups, axis=-1), axis=-1)
    if len(noise_leaves) == 1:
        triangle = np.sqrt((loadings**2).sum(axis=-2, keepdims=True))
    else:
        triangle = np.linalg.qr(loadings, mode="r")
        tolerance = _RANK_TOLERANCE * np.abs(triangle).max(axis=-2, keepdims=True)
        triangle = np.where(np.abs(triangle) <= tolerance, 0.0, triangle)
    return triangle[..., triangle.any(axis=(0, 1, 3)), :]


def _build_basis_variables(count: int, ids: VariableIds, precision: Gamma | None) -> list[Term]:
    """Build `count` standard normal variables with these `ids`, all divided by the root of `precision` if it is given.

    In that case they are jointly multivariate t, and each is written as its conditional t given the earlier ones.
    """
    if precision is None:
        return [build_variable_leaf(Normal(0.0, 1.0), ids) for _ in range(count)]
    basis: list[Term] = []
    for index in range(count):
        degrees_of_freedom = 2 * precision.values["shape"] + index
        sum_of_squares = to_expression(2 * precision.values["rate"]) + build_sum([z * z for z in basis])
        scale = apply_operation("sqrt", sum_of_squares / to_expression(degrees_of_freedom))
        basis.append(scale * build_variable_leaf(StudentT(degrees_of_freedom, 0.0, 1.0), ids))
    return basis
