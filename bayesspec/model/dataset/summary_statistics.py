"""Express aggregates over observations in terms of the statistics given in a `summary(...)`."""

import math
from dataclasses import replace

from bayesspec.errors import SpecError
from bayesspec.expressions import (
    ZERO,
    Aggregate,
    Term,
    apply_operation,
    iterate_subexpressions,
    substitute_subexpressions,
)
from bayesspec.expressions.calculus import build_derivative
from bayesspec.expressions.pattern_matching import build_conditional, match_monomial
from bayesspec.model.graph import SummaryStatistics


def get_summary_statistic(summary: SummaryStatistics, name: str) -> Term:
    """Return the statistic `name` of `summary`, or raise `SpecError` if it is neither given nor derivable.

    `mean` is derived from `sum`, and `scatter` (the sum of squared deviations from the mean) from `sd`.
    """
    statistics = dict(summary.statistics)
    if name == "scatter":
        has_several_observations = statistics["n"] > 1
        if has_several_observations is ZERO:
            return ZERO
        scatter = (statistics["n"] - 1) * get_summary_statistic(summary, "sd") ** 2
        return build_conditional(has_several_observations, scatter, ZERO)
    if name == "mean" and "sum" in statistics:
        return statistics["sum"] / statistics["n"]
    if name not in statistics:
        fix = f"Add {name}= to the summary, or give the observations themselves."
        raise SpecError(f"this needs the `{name}` of `{summary.name}`, which its summary lacks", summary.span, fix)
    return statistics[name]


def build_rows_required_error(summary: SummaryStatistics, requester: str) -> SpecError:
    """Build the error that `requester`, such as "this model", needs individual observations instead of `summary`."""
    cause = f"{requester} needs the observations of `{summary.name}` themselves: no figure of a summary stands for them"
    return SpecError(cause, summary.span, "Give them as a list or a column.")


def _compute_polynomial_degree(expression: Term, leaf: Term) -> float:
    """Return the degree of `expression` as a polynomial in `leaf`, or infinity if it is not recognized as one."""
    degrees: dict[Term, float] = {leaf: 1}
    for node in iterate_subexpressions([expression], lambda node: node is leaf or leaf not in node.leaves):
        operand_degrees = [degrees.get(operand, 0) for operand in node.args]
        has_constant_divisor = node.op == "div" and not operand_degrees[1]
        has_constant_condition = node.op == "where" and not operand_degrees[0]
        if node.op == "mul":
            degrees[node] = sum(operand_degrees)
        elif node.op == "add" or has_constant_divisor or has_constant_condition:
            degrees[node] = max(operand_degrees)
        elif node.op == "pow" and node.args[1].value == 2:
            degrees[node] = 2 * operand_degrees[0]
        else:
            degrees[node] = 1 if _is_guarded_multiple(node, leaf) else math.inf
    return degrees.get(expression, 0)


def _is_guarded_multiple(expression: Term, leaf: Term) -> bool:
    """Return whether `expression` is ``where(leaf == 0, 0, leaf * c)``, which keeps ``x * log(p)`` finite at p = 0."""
    if expression.op != "where" or expression.args[:2] != (apply_operation("eq", leaf, ZERO), ZERO):
        return False
    monomial = match_monomial(expression.args[2], leaf)
    return monomial is not None and monomial[1] == 1


def rewrite_aggregate_for_summary(
    aggregate: Aggregate, summary: SummaryStatistics | None, requester: str = "this model"
) -> tuple[Aggregate, ...]:
    """Rewrite `aggregate` over observations as aggregates over rows of `summary` statistics, whose sum equals it.

    With no `summary`, the aggregate is unchanged. Raises a `SpecError` that names `requester` if the statistics are
    insufficient: a sum may be quadratic in the observation, and any other aggregate only linear.
    """
    if summary is None:
        return (aggregate,)
    observation = Term("sample", value=summary)
    expression = aggregate.term
    n = get_summary_statistic(summary, "n")
    where = aggregate.where & (n > 0)
    degree = _compute_polynomial_degree(expression, observation)
    max_degree = 2 if aggregate.kind == "sum" else 1
    if observation in aggregate.weight.leaves | aggregate.where.leaves or degree > max_degree:
        raise build_rows_required_error(summary, requester)

    def substitute_statistic(name: str) -> Term:
        if not degree:
            return expression
        return substitute_subexpressions(expression, {observation: get_summary_statistic(summary, name)})

    if aggregate.kind in ("min", "max"):
        extreme_value = substitute_statistic(aggregate.kind)
        if degree and not match_monomial(expression, observation):
            raise build_rows_required_error(summary, requester)
        return (replace(aggregate, term=extreme_value, where=where),)
    value_at_mean = substitute_statistic("mean")
    if aggregate.kind == "sum":
        return (Aggregate("sum", _build_summary_total(expression, summary, value_at_mean, degree), where=where),)
    between_rows = Aggregate(aggregate.kind, value_at_mean, aggregate.weight * n, where)
    if aggregate.kind == "mean" or not degree:
        return (between_rows,)
    slope = build_derivative(expression, observation)
    scatter_within_row = aggregate.weight * slope**2 * get_summary_statistic(summary, "scatter")
    return between_rows, Aggregate("sum", scatter_within_row, where=where)


def _build_summary_total(expression: Term, summary: SummaryStatistics, value_at_mean: Term, degree: float) -> Term:
    """Build the sum of `expression`, a polynomial of `degree` at most 2, over the observations of one `summary` row.

    It is n times `value_at_mean`, plus the quadratic coefficient times the scatter.
    """
    observation = Term("sample", value=summary)
    statistics = dict(summary.statistics)
    if expression is observation and "sum" in statistics:
        return statistics["sum"]
    quadratic_coefficient = build_derivative(build_derivative(expression, observation), observation) / 2
    scatter_contribution = quadratic_coefficient * get_summary_statistic(summary, "scatter") if degree == 2 else ZERO
    return apply_operation("add", statistics["n"] * value_at_mean, scatter_contribution)
