"""Write normal likelihood factors and priors as weighted equations that are linear in the coefficients."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from bayesspec import distributions as d
from bayesspec.expressions import ONE, ZERO, Term, apply_operation, find_leaves, substitute_subexpressions
from bayesspec.expressions.pattern_matching import (
    build_cholesky_factor,
    build_sum,
    extract_common_factor,
    invert_lower_triangular,
    match_affine,
    match_monomial,
    match_proportionality_factor,
    match_separable_product,
)
from bayesspec.model.dataset.summary_statistics import build_rows_required_error, get_summary_statistic
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.model.graph import LatentVariable, LikelihoodFactor, find_variable_refs
from bayesspec.model.tensors import flatten_elements

type ModelFactor = LikelihoodFactor | LatentVariable
"""A likelihood factor, or a latent variable that represents its prior."""


@dataclass(frozen=True, eq=False)
class GaussianEquation:
    """States that in each row, response - design * coefficients is normal with mean 0 and precision `weight`."""

    source_factor: ModelFactor
    design: dict[Term, Term]
    """The multiplier of each coefficient leaf."""
    responses: tuple[Term, ...]
    """One response, or one per row of a matrix scale."""
    weight: Term
    """The precision. If a scale is marginalized, it is divided by the scale's precision."""
    log_jacobian: Term = ZERO
    """Added to each row's log density, for a transformed observation."""
    observation_count: Term = ONE
    """The number of observations that a row represents."""
    element_index: int = 0
    """The element of a vector that the equation defines, conditional on the earlier elements."""
    scale_keys: tuple[Term, ...] = ()
    """The index expressions of the marginalized scale."""
    sd_sign: Term = ONE
    """The density is 0 unless this is positive. `weight` has lost the sign of the sd by squaring it."""

    def list_expressions(self) -> list[Term]:
        """List the expressions that are evaluated on rows, which excludes coefficient leaves and `scale_keys`."""
        return [
            *self.design.values(),
            *self.responses,
            self.weight,
            self.log_jacobian,
            self.observation_count,
            self.sd_sign,
        ]


def list_factor_expressions(factor: ModelFactor) -> list[Term]:
    """List all expressions of `factor`. For a prior, these are the variable's own elements and the parameters."""
    if isinstance(factor, LikelihoodFactor):
        return factor.get_expressions()
    return [*flatten_elements(factor.to_tensor()), *factor.prior.get_expressions()]


def has_unbounded_flat_prior(variable: LatentVariable) -> bool:
    """Return whether the prior of `variable` is flat on the entire real line."""
    if variable.prior.distribution_class is not d.Flat:
        return False
    return all(bound.op == "const" and math.isinf(bound.value) for bound in variable.prior.get_expressions())


def _get_distribution_spec(factor: ModelFactor) -> DistributionSpec:
    """Return the likelihood or prior distribution of `factor`."""
    return factor.distribution_spec if isinstance(factor, LikelihoodFactor) else factor.prior


def _get_latent_condition(factor: ModelFactor) -> Term:
    """Return the condition on latent variables under which `factor` applies. A prior always applies."""
    return factor.latent_condition if isinstance(factor, LikelihoodFactor) else ONE


def _build_residuals(factor: ModelFactor) -> tuple[list[Term], Term] | None:
    """Return value - mean for each element of `factor` and a log Jacobian, or None if `factor` is not normal.

    A log-normal likelihood counts as normal in the log of its observation.
    """
    spec = _get_distribution_spec(factor)
    values = flatten_elements(factor.observed if isinstance(factor, LikelihoodFactor) else factor.to_tensor())
    log_jacobian = ZERO
    if spec.distribution_class is d.LogNormal and isinstance(factor, LikelihoodFactor):
        values = [apply_operation("log", values[0])]
        log_jacobian = -values[0]
    elif spec.distribution_class not in (d.Normal, d.MultivariateNormal):
        return None
    mean_name = spec.distribution_class.parameters[0].name
    means = flatten_elements(spec.parameter_values[mean_name])
    return [value - mean for value, mean in zip(values, means, strict=True)], log_jacobian


def _decorrelate_residuals(residuals: list[Term], spec: DistributionSpec) -> list[tuple[Term, Term]]:
    """Transform the `residuals` of the normal `spec` into independent ones, each paired with its precision.

    Result i is residual i plus a linear combination of the earlier residuals.
    """
    if spec.distribution_class is not d.MultivariateNormal:
        return [(residuals[0], spec.get_parameter("precision"))]
    is_covariance = "cov" in spec.parameter_values
    matrix_rows = [list(row) for row in spec.get_parameter("cov" if is_covariance else "precision")]
    common_factor, matrix = extract_common_factor(matrix_rows)
    # In both cases W = `whitening_matrix` is lower triangular, and the precision is `precision_factor` * W' W.
    if is_covariance:
        whitening_matrix = invert_lower_triangular(build_cholesky_factor(matrix))
        precision_factor = common_factor**-1
    else:
        reversed_cholesky = build_cholesky_factor([row[::-1] for row in matrix[::-1]])
        whitening_matrix = [list(column[::-1]) for column in zip(*reversed_cholesky, strict=True)][::-1]
        precision_factor = common_factor
    independent_residuals = []
    for i, row in enumerate(whitening_matrix):
        earlier_summands = [row[j] / row[i] * residuals[j] for j in range(i)]
        residual = build_sum([*earlier_summands, residuals[i]])
        independent_residuals.append((residual, row[i] ** 2 * precision_factor))
    return independent_residuals


def _extract_sd_sign(spec: DistributionSpec) -> Term:
    """Return the factor of the `sd` in `spec` that contains latent variables and so may be negative, or 1."""
    sd = spec.parameter_values.get("sd")
    if not isinstance(sd, Term) or not find_variable_refs([sd]):
        return ONE
    factors = match_separable_product(sd, lambda leaf: leaf.op == "unknown")
    return factors[0] if factors else sd


def _split_design_and_response(
    residual: Term, coefficient_names: Collection[str]
) -> tuple[dict[Term, Term], Term] | None:
    """Write `residual` as design * coefficients - response, or return None if not affine in `coefficient_names`."""
    leaves = [leaf for leaf in find_leaves([residual], "unknown") if leaf.value.name in coefficient_names]
    multipliers = match_affine(residual, leaves)
    if multipliers is None:
        return None
    design = {leaf: multiplier for leaf, multiplier in multipliers.items() if leaf is not ONE}
    return design, -multipliers[ONE]


def build_gaussian_equations(factor: ModelFactor, coefficient_names: Collection[str]) -> list[GaussianEquation] | None:
    """Write `factor` as one independent scalar equation per element; an unbounded flat prior needs none.

    Return None unless `factor` is normal and `coefficient_names` enter only its mean, linearly.
    """
    if isinstance(factor, LatentVariable) and has_unbounded_flat_prior(factor):
        return []
    normal_form = _build_residuals(factor)
    if not normal_form:
        return None
    residuals, log_jacobian = normal_form
    spec = _get_distribution_spec(factor)
    condition = _get_latent_condition(factor)
    sd_sign = _extract_sd_sign(spec)
    equations = []
    for element_index, (residual, precision) in enumerate(_decorrelate_residuals(residuals, spec)):
        linear_form = _split_design_and_response(residual, coefficient_names)
        if not linear_form or any(ref.name in coefficient_names for ref in find_variable_refs([precision, condition])):
            return None
        design, response = linear_form
        equation = GaussianEquation(
            factor,
            design,
            (response,),
            weight=precision * condition,
            log_jacobian=log_jacobian,
            observation_count=condition,
            element_index=element_index,
            sd_sign=sd_sign,
        )
        equations.append(equation)
    return equations


def factor_out_scale(equation: GaussianEquation, scale: LatentVariable) -> tuple[GaussianEquation, float] | None:
    """Divide the weight of `equation` by a power of `scale`, and return the new equation and that power.

    Return None unless the weight is a multiple of a power of one level of `scale`, which occurs nowhere else.
    """
    leaves = [leaf for leaf in find_leaves(equation.list_expressions(), "unknown") if leaf.value.name == scale.name]
    if len(leaves) != 1:
        return None
    (scale_leaf,) = leaves
    weight, power = match_monomial(equation.weight, scale_leaf) or (ONE, 0.0)
    sd_sign = substitute_subexpressions(equation.sd_sign, {scale_leaf: ONE})
    scaled_equation = replace(equation, weight=weight, scale_keys=scale_leaf.value.keys, sd_sign=sd_sign)
    occurs_elsewhere = any(scale_leaf in expression.leaves for expression in scaled_equation.list_expressions())
    return (scaled_equation, power) if power and not occurs_elsewhere else None


def _match_matrix_weight(factor: ModelFactor, scale: LatentVariable) -> tuple[Term, tuple[Term, ...]] | None:
    """Return the precision of `factor` relative to that of the matrix `scale`, and the index keys of `scale`.

    Return None unless the precision is a multiple of a Wishart `scale`, or the covariance of an inverse Wishart one.
    """
    spec = _get_distribution_spec(factor)
    parameter_name = "precision" if scale.prior.distribution_class is d.Wishart else "cov"
    refs = find_variable_refs(list_factor_expressions(factor))
    scale_keys = next((ref.keys for ref in refs if ref.name == scale.name), None)
    if scale_keys is None or spec.shape != scale.shape[:1] or parameter_name not in spec.parameter_values:
        return None
    matrix_elements = flatten_elements(spec.parameter_values[parameter_name])
    multiplier = match_proportionality_factor(matrix_elements, flatten_elements(scale.to_tensor(scale_keys)))
    if multiplier is None:
        return None
    weight = multiplier**-1 if parameter_name == "cov" else multiplier
    return weight, scale_keys


def _split_common_design(
    residuals: Sequence[Term], coefficient_names: Collection[str]
) -> tuple[dict[Term, Term], tuple[Term, ...]] | None:
    """Return the design that all `residuals` share, keyed by element 0 of each coefficient, and their responses.

    Return None unless residual j is affine in only element j of `coefficient_names`, with equal multipliers for all j.
    """
    designs = []
    responses = []
    for j, residual in enumerate(residuals):
        linear_form = _split_design_and_response(residual, coefficient_names)
        if not linear_form:
            return None
        design, response = linear_form
        if any(leaf.value.element != (j,) for leaf in design):
            return None
        designs.append({leaf.value.to_expression(element=(0,)): multiplier for leaf, multiplier in design.items()})
        responses.append(response)
    if any(design != designs[0] for design in designs):
        return None
    return designs[0], tuple(responses)


def build_matrix_equations(
    factor: ModelFactor, coefficient_names: Collection[str], scale: LatentVariable
) -> list[GaussianEquation] | None:
    """Write `factor` as a list of one multi-response equation, with covariance proportional to that of `scale`.

    Return None unless all responses have the same design in `coefficient_names`, and `scale` occurs nowhere else.
    """
    normal_form = _build_residuals(factor)
    if not normal_form or _get_latent_condition(factor) is not ONE:
        return None
    weight_and_keys = _match_matrix_weight(factor, scale)
    if weight_and_keys is None:
        return None
    residuals, _ = normal_form
    linear_form = _split_common_design(residuals, coefficient_names)
    if linear_form is None:
        return None
    weight, scale_keys = weight_and_keys
    design, responses = linear_form
    equation = GaussianEquation(factor, design, responses, weight, scale_keys=scale_keys)
    refs = find_variable_refs(equation.list_expressions())
    occurs_elsewhere = any(ref.name == scale.name or ref.name in coefficient_names for ref in refs)
    return None if occurs_elsewhere else [equation]


def expand_summary_equation(equation: GaussianEquation, include_scatter: bool) -> Sequence[GaussianEquation]:
    """Replace an `equation` on `summary` data by one for the sample mean and one for the scatter about it.

    The scatter is taken as 0 unless `include_scatter` is true. An equation on ordinary rows is returned unchanged.
    """
    source = equation.source_factor
    summary = source.summary_statistics if isinstance(source, LikelihoodFactor) else None
    if not summary:
        return [equation]
    observation_leaf = Term("sample", value=summary)
    n = get_summary_statistic(summary, "n")
    response = equation.responses[0]
    multipliers = match_affine(response, [observation_leaf])
    if not multipliers or len(equation.responses) > 1 or observation_leaf in equation.log_jacobian.leaves:
        raise build_rows_required_error(summary, "this model")
    mean_response = substitute_subexpressions(response, {observation_leaf: get_summary_statistic(summary, "mean")})
    # The mean has n times the weight of a row, but must keep the normalizing constant of one row.
    log_jacobian = equation.observation_count * apply_operation("log", n) / -2
    mean_equation = replace(equation, responses=(mean_response,), weight=equation.weight * n, log_jacobian=log_jacobian)
    scatter_response = ZERO
    if include_scatter:
        residual_norm = apply_operation("sqrt", get_summary_statistic(summary, "scatter"))
        scatter_response = multipliers[observation_leaf] * residual_norm
    scatter_count = equation.observation_count * (n - 1)
    scatter_equation = replace(equation, design={}, responses=(scatter_response,), observation_count=scatter_count)
    return [mean_equation, scatter_equation]
