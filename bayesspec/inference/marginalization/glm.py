"""Log densities of logit, probit and log-link regressions, computed from the linear predictor.

They stay on the log scale, where a probability cannot round to 0 or 1.
"""

import numpy as np
from scipy.special import log_ndtr

from bayesspec import distributions as d
from bayesspec.expressions import ONE, ZERO, Term, apply_operation
from bayesspec.expressions.pattern_matching import build_conditional, build_sum
from bayesspec.model.dataset.validation import depends_only_on_columns
from bayesspec.model.graph import LikelihoodFactor, find_variable_refs
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.segments import SegmentReducer
from bayesspec.numerics.special import multiply_log

_MAX_EXP_ARGUMENT = 700  # exp overflows just above 709, where softplus(x) equals x.
_FACTORS_PER_PRODUCT = 16  # Rows that share one logarithm; their product overflows only if the mean x exceeds 44.


def _compute_softplus(x: FloatArray) -> FloatArray:
    """Return log(1 + exp(`x`)) elementwise, correcting for overflow only if some element needs it."""
    result = np.exp(x)
    np.log1p(result, out=result)
    if np.fmax.reduce(x, axis=None, initial=0.0) > _MAX_EXP_ARGUMENT:
        return np.where(x > _MAX_EXP_ARGUMENT, x, result)
    return result


def sum_softplus(x: FloatArray, reducer: SegmentReducer) -> FloatArray:
    """Sum log(1 + exp(`x`)) over the rows in each segment of `reducer`. The rows are the last axis of `x`."""
    sums = _sum_softplus_by_products(x, reducer)
    return sums if np.isfinite(sums).all() else reducer.reduce_groups(_compute_softplus(x))


def _sum_softplus_by_products(x: FloatArray, reducer: SegmentReducer) -> FloatArray:
    """Sum log(1 + exp(`x`)) by segment of `reducer` as logs of products, which is fast but can overflow to inf."""
    factors = np.exp(x)
    factors += 1
    if reducer.group_count > 1:
        return np.log(reducer.reduce_groups(factors, np.multiply, 1.0))
    product_count = x.shape[-1] // _FACTORS_PER_PRODUCT
    grouped_row_count = product_count * _FACTORS_PER_PRODUCT
    grouped_factors = factors[..., :grouped_row_count].reshape(*x.shape[:-1], _FACTORS_PER_PRODUCT, product_count)
    products = np.concatenate([grouped_factors.prod(axis=-2), factors[..., grouped_row_count:]], axis=-1)
    return np.log(products).sum(axis=-1, keepdims=True)


def _flatten_operands(expression: Term, operation: str) -> list[Term]:
    """List the operands of nested applications of `operation` in `expression`, or just `expression` if it has none."""
    if expression.op != operation:
        return [expression]
    return [operand for argument in expression.args for operand in _flatten_operands(argument, operation)]


def _build_linear_predictor(expression: Term, sign: Term = ONE) -> Term:
    """Build `sign` * `expression`, grouping the summands without indexed variables so they form one matrix product."""
    summands = [sign * summand for summand in _flatten_operands(expression, "add")]
    indexed_summands = [summand for summand in summands if any(ref.keys for ref in find_variable_refs([summand]))]
    unindexed_sum = build_sum([summand for summand in summands if summand not in indexed_summands])
    return build_sum([unindexed_sum, *indexed_summands])


def _build_logit_log_density(y: Term, n: Term, predictor: Term) -> Term:
    """Build the binomial log density of `y` successes in `n` trials whose log odds are `predictor`."""
    if n is ONE:
        return -apply_operation("call", _compute_softplus, _build_linear_predictor(predictor, 1 - 2 * y))
    # Counting the rarer outcome avoids cancellation between two large terms.
    is_success_majority = 2 * y > n
    rarer_count = build_conditional(is_success_majority, n - y, y)
    log_odds = _build_linear_predictor(predictor, build_conditional(is_success_majority, -ONE, ONE))
    softplus = apply_operation("call", _compute_softplus, log_odds)
    return build_sum([rarer_count * log_odds, -n * softplus, apply_operation("log_choose", n, y)])


def _build_probit_log_density(y: Term, n: Term, predictor: Term) -> Term:
    """Build the binomial log density of `y` successes in `n` trials with probability ``normal_cdf(predictor)``."""
    if n is ONE:
        return apply_operation("call", log_ndtr, _build_linear_predictor(predictor, 2 * y - 1))
    z = _build_linear_predictor(predictor)
    success_summand = apply_operation("call", multiply_log, y, apply_operation("call", log_ndtr, z))
    failure_summand = apply_operation("call", multiply_log, n - y, apply_operation("call", log_ndtr, -z))
    return build_sum([success_summand, failure_summand, apply_operation("log_choose", n, y)])


def _build_poisson_log_density(y: Term, rate: Term) -> Term | None:
    """Build the Poisson log density of `y` if `rate` is a data-only exposure times exponentials, else return None."""
    factors = _flatten_operands(rate, "mul")
    exposure = apply_operation("mul", *(factor for factor in factors if factor.op != "exp"))
    if not depends_only_on_columns(exposure):
        return None
    predictor = _build_linear_predictor(build_sum([factor.args[0] for factor in factors if factor.op == "exp"]))
    y_log_exposure = build_conditional((y > 0) | (exposure < 0), y * apply_operation("log", exposure), ZERO)
    constant = y_log_exposure - apply_operation("log_gamma", y + 1)
    return build_sum([y * predictor, -exposure * apply_operation("exp", predictor), constant])


_BINOMIAL_BUILDERS_BY_LINK = {"inv_logit": _build_logit_log_density, "normal_cdf": _build_probit_log_density}


def build_glm_log_density(factor: LikelihoodFactor) -> Term | None:
    """Build one row's log density if `factor` is a logit, probit or Poisson regression, else return None."""
    y = factor.observed
    if not isinstance(y, Term):
        return None
    spec = factor.distribution_spec
    parameters = {name: value for name, value in spec.parameter_values.items() if isinstance(value, Term)}
    if spec.distribution_class is d.Poisson and "rate" in parameters:
        return _build_poisson_log_density(y, parameters["rate"])
    n = parameters.get("n", ONE)
    if spec.distribution_class in (d.Bernoulli, d.Binomial) and depends_only_on_columns(n):
        build_log_density = _BINOMIAL_BUILDERS_BY_LINK.get(parameters["p"].op)
        return build_log_density(y, n, parameters["p"].args[0]) if build_log_density else None
    return None


def build_log_odds_against(factor: LikelihoodFactor) -> Term | None:
    """Build the log odds against a row's outcome if `factor` is an unconditional Bernoulli logit, else return None."""
    spec = factor.distribution_spec
    if spec.distribution_class is not d.Bernoulli or factor.latent_condition is not ONE:
        return None
    probability = spec.parameter_values.get("p")
    y = factor.observed
    if isinstance(probability, Term) and isinstance(y, Term) and probability.op == "inv_logit":
        return _build_linear_predictor(probability.args[0], 1 - 2 * y)
    return None
