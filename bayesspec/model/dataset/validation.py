"""Conditions that each row of a likelihood factor must satisfy, and the error for the first row that violates one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from bayesspec.distributions import BINARY, COUNT, NON_NEGATIVE, POSITIVE, Censored, Multinomial
from bayesspec.errors import SpecError
from bayesspec.expressions import (
    ONE,
    ZERO,
    Term,
    apply_operation,
    build_presence_conditions,
    evaluate_expression,
    find_leaves,
    iterate_subexpressions,
    to_expression,
)
from bayesspec.expressions.pattern_matching import build_sum, match_separable_product
from bayesspec.model.compiler import CompiledModels
from bayesspec.model.data_bindings import SINGLE_ROW_TABLE
from bayesspec.model.dataset.requests import AggregatesRequest, build_count_aggregate
from bayesspec.model.dataset.summary_statistics import get_summary_statistic
from bayesspec.model.distribution_compiler import format_distribution_usage
from bayesspec.model.distribution_spec import DistributionSpec, build_in_domain_condition
from bayesspec.model.graph import COLUMN_OPS, LikelihoodFactor, SummaryStatistics
from bayesspec.model.tensors import flatten_elements

_SIGN_PRESERVING_OPERATIONS = ("add", "mul", "div", "pow", "sqrt")


@dataclass(frozen=True)
class RowCheck:
    """A `condition` that every row must satisfy, and the error text for a row that does not."""

    condition: Term
    message: str
    """A `str.format` template for the row's values of `message_arguments`."""
    message_arguments: tuple[Term, ...] = ()
    fix: str = "Correct the data, or choose a distribution that allows them."

    def format_message(self, row_values: Mapping[Term, np.ndarray], location_text: str) -> str:
        """Fill in the message from the failing row's column values `row_values`, and append `location_text`.

        If a value in the message is not finite, the columns that it was computed from are listed too.
        """
        arguments = [evaluate_expression(argument, row_values) for argument in self.message_arguments]
        texts = [value if np.asarray(value).dtype.kind in "OU" else f"{value:.15g}" for value in arguments]
        message = self.message.format(*texts) + location_text
        if not {"nan", "inf", "-inf"}.isdisjoint(map(str, texts)):
            for column in find_leaves(self.message_arguments, "number"):
                if column not in self.message_arguments:
                    message += f", where `{column.value[1]}` is {float(row_values[column]):.15g}"
        return message


def depends_only_on_columns(*expressions: Term) -> bool:
    """Return whether every non-constant leaf of `expressions` is a data column."""
    return all(leaf.op in COLUMN_OPS for expression in expressions for leaf in expression.leaves)


def _quote_for_template(text: str) -> str:
    """Return `text` in backticks, with its braces escaped for `str.format`."""
    return "`" + text.replace("{", "{{").replace("}", "}}") + "`"


def _find_sign_determining_multiplier(expression: Term, factor: LikelihoodFactor) -> Term | None:
    """Return `w` if `expression` is ``s * w``, where `w` is data and `s` is non-negative in `factor`, or else None."""
    product = match_separable_product(expression, lambda leaf: leaf.op not in COLUMN_OPS)
    latent_part, multiplier = product or (ONE, ONE)
    if not (multiplier.leaves and latent_part.leaves):
        return None

    def preserves_sign(node: Term) -> bool:
        return (
            node in factor.nonnegative_variables
            or node.op in _SIGN_PRESERVING_OPERATIONS
            or (node.op == "const" and node.value >= 0)
        )

    nodes = iterate_subexpressions([latent_part], lambda node: node.op in ("exp", "abs"))
    return multiplier if all(map(preserves_sign, nodes)) else None


def _get_censoring_flags(spec: DistributionSpec) -> list[Term]:
    """Return the `right=` and `left=` conditions of the `Censored` distribution `spec`."""
    return flatten_elements(spec.parameter_values["right"]) + flatten_elements(spec.parameter_values["left"])


def _generate_validity_checks(factor: LikelihoodFactor) -> Iterator[RowCheck]:
    """Yield all checks on the rows of `factor` whose failure is an error in the data or spec, in reporting order."""
    spec = factor.distribution_spec
    message = f"two lines both describe this value of {_quote_for_template(factor.name)}, so it would be counted twice"
    fix = "Remove one line, or give the lines `if` conditions that exclude each other."
    yield RowCheck(~factor.already_observed_rows, message, fix=fix)
    yield from _generate_observation_checks(factor)
    for leaf_spec in spec.iterate_leaf_specs():
        yield from _generate_parameter_checks(leaf_spec, factor)
    if spec.distribution_class is Censored:
        yield from _generate_censoring_checks(factor)
    yield from _generate_finiteness_checks(factor)
    if factor.summary_statistics:
        yield from _generate_summary_checks(factor.summary_statistics, factor)
        yield from _generate_summary_range_checks(factor.summary_statistics, factor)


def _generate_observation_checks(factor: LikelihoodFactor) -> Iterator[RowCheck]:
    """Yield checks that each observed element of `factor` is a listed category, or is in the distribution's domain."""
    spec = factor.distribution_spec
    name = _quote_for_template(factor.name)
    for value in flatten_elements(factor.observed):
        if spec.labels and value.leaves and not find_leaves([value], "number"):
            choices = ", ".join(map(_quote_for_template, spec.labels))
            yield RowCheck(value > 0, f"{name} is `{{}}`, which is not one of {choices}", tuple(value.leaves)[:1])
        else:
            distribution_class = next(spec.iterate_leaf_specs()).distribution_class
            message = (
                f"{name} is {{}}, but a value of `{distribution_class.__name__}` is {distribution_class.domain.words}"
            )
            yield RowCheck(spec.build_domain_condition(value), message, (value,))


def _generate_parameter_checks(spec: DistributionSpec, factor: LikelihoodFactor) -> Iterator[RowCheck]:
    """Yield checks that the parameters of `spec`, a distribution within `factor`, satisfy their constraints."""
    distribution_class = spec.distribution_class
    parameter_values = spec.get_canonical_parameters()
    for parameter in distribution_class.parameters:
        if parameter.name not in parameter_values:
            continue
        requirement = f"`{parameter.name}` of `{distribution_class.__name__}` must be {parameter.domain.words}"
        fix = f"Check the data, and the order of the arguments. {format_distribution_usage(distribution_class)}"
        for element in flatten_elements(parameter_values[parameter.name]):
            is_in_domain = build_in_domain_condition(parameter.domain, element)
            yield RowCheck(is_in_domain, requirement + ", and it is {}", (element,), fix)
            if parameter.domain in (POSITIVE, NON_NEGATIVE):
                multiplier = _find_sign_determining_multiplier(element, factor)
                if multiplier is not None:
                    yield RowCheck(multiplier >= 0, requirement + ", and the data multiply it by {}", (multiplier,))
    for condition, description in distribution_class.get_parameter_constraints(parameter_values):
        yield RowCheck(to_expression(condition), f"`{distribution_class.__name__}` needs {description}")


def _generate_censoring_checks(factor: LikelihoodFactor) -> Iterator[RowCheck]:
    """Yield checks that the censoring flags of `factor` are 0 or 1, and not both 1."""
    flags = _get_censoring_flags(factor.distribution_spec)
    message = "a censoring flag must be 0 or 1, and it is {}"
    fix = "`right=` and `left=` take a condition that says which rows are censored, as in right=hours >= 3000."
    for flag in flags:
        yield RowCheck(build_in_domain_condition(BINARY, flag), message, (flag,), fix)
    yield RowCheck(
        ~apply_operation("and", *flags), f"{_quote_for_template(factor.name)} cannot be censored on both sides"
    )


def _generate_finiteness_checks(factor: LikelihoodFactor) -> Iterator[RowCheck]:
    """Yield checks that the data operands in the parameters of `factor` are finite, except inside `where`."""
    message = f"the distribution of {_quote_for_template(factor.name)} uses a value that comes out as {{}}"
    fix = "Look for a division by 0, or the log or root of a negative number. `if` leaves such rows out."
    expressions = factor.distribution_spec.get_expressions()
    for node in iterate_subexpressions(expressions, lambda node: node.op == "where" or depends_only_on_columns(node)):
        for operand in node.args:
            if operand.leaves and operand.op != "label":
                yield RowCheck(apply_operation("finite", operand), message, (operand,), fix)


def _generate_summary_checks(summary: SummaryStatistics, factor: LikelihoodFactor) -> Iterator[RowCheck]:
    """Yield checks that `summary` has a valid `n` and `sd`, and an integer `sum` if `factor` is discrete."""
    statistics = dict(summary.statistics)
    name = _quote_for_template(summary.name)
    n = statistics["n"]
    yield RowCheck(
        build_in_domain_condition(COUNT, n), f"the `n` of {name} must be {COUNT.words}, and it is {{}}", (n,)
    )
    if "sd" in statistics:
        sd = statistics["sd"]
        yield RowCheck(
            build_in_domain_condition(NON_NEGATIVE, sd) | (n <= 1), f"the `sd` of {name} cannot be {{}}", (sd,)
        )
    if (
        "sum" in statistics
        and factor.distribution_spec.is_discrete
        and factor.observed is Term("sample", value=summary)
    ):
        total = statistics["sum"]
        message = f"the `sum` of {name} is {{}}, but its distribution has only whole values"
        yield RowCheck(apply_operation("eq", total, apply_operation("floor", total)), message, (total,))


def _generate_summary_range_checks(summary: SummaryStatistics, factor: LikelihoodFactor) -> Iterator[RowCheck]:
    """Yield checks that the `min`, `mean` and `max` of `summary` are in order, and within the support of `factor`."""
    statistics = dict(summary.statistics)
    name = _quote_for_template(summary.name)
    is_empty = statistics["n"] <= 0
    ordered_statistics = [
        (key, get_summary_statistic(summary, key))
        for key in ("min", "mean", "max")
        if key in statistics or (key == "mean" and "sum" in statistics)
    ]
    if isinstance(factor.observed, Term) and factor.observed.op == "sample":
        lower, upper = factor.distribution_spec.get_support()
        lower = lower if depends_only_on_columns(lower) else to_expression(-np.inf)
        upper = upper if depends_only_on_columns(upper) else to_expression(np.inf)
        for key, value in ordered_statistics:
            is_in_support = apply_operation("finite", value) & (lower <= value) & (value <= upper)
            if key in statistics:
                message = f"the `{key}` of {name} is {{}}, but its distribution has values from {{}} to {{}}"
            else:
                message = f"the `sum` of {name} is {{3}}, so its mean is {{0}}, but its values lie from {{1}} to {{2}}"
            yield RowCheck(is_in_support | is_empty, message, (value, lower, upper, statistics.get("sum", ZERO)))
    for (smaller_key, smaller), (larger_key, larger) in pairwise(ordered_statistics):
        message = f"the `{smaller_key}` of {name}, {{}}, is above its `{larger_key}`, {{}}"
        yield RowCheck((smaller <= larger) | is_empty, message, (smaller, larger))


def _generate_support_checks(factor: LikelihoodFactor) -> Iterator[RowCheck]:
    """Yield checks that the uncensored observations of `factor` lie in the support that its parameters define."""
    spec = factor.distribution_spec.strip_censoring()
    name = _quote_for_template(factor.name)
    observed = factor.observed
    if spec.distribution_class is Multinomial:
        total = build_sum(flatten_elements(observed))
        n = flatten_elements(spec.parameter_values["n"])[0]
        yield RowCheck(
            apply_operation("eq", total, n), f"the counts of {name} add up to {{}}, but `n` is {{}}", (total, n)
        )
    elif isinstance(observed, Term):
        is_censored = ZERO
        if factor.distribution_spec.distribution_class is Censored:
            is_censored = apply_operation("or", *_get_censoring_flags(factor.distribution_spec))
        domain = next(spec.iterate_leaf_specs()).distribution_class.domain
        lower, upper = spec.get_support()
        message = f"{name} is {{}}, but this `{spec.distribution_class.__name__}` has no value"
        if lower is not to_expression(domain.lower):
            yield RowCheck((observed >= lower) | is_censored, message + " below {}", (observed, lower))
        if upper is not to_expression(domain.upper):
            yield RowCheck((observed <= upper) | is_censored, message + " above {}", (observed, upper))


class RowValidation:
    """Aggregates that count the used, missing, invalid and out-of-support rows of the likelihood `factor`.

    A row that fails a validity check is an error. A row that only lies outside the support gives the model zero
    likelihood, which is a valid result if another candidate model allows the row. Checks that depend on latent
    variables are omitted.
    """

    def __init__(self, factor: LikelihoodFactor) -> None:
        """Collect the validity and support checks of `factor` that depend on data columns alone."""
        self.likelihood_factor = factor
        self.validity_checks = [
            check for check in _generate_validity_checks(factor) if depends_only_on_columns(check.condition)
        ]
        self.support_checks = [
            check
            for check in _generate_support_checks(factor)
            if depends_only_on_columns(check.condition) and factor.latent_condition is ONE
        ]
        has_filter_inputs = apply_operation("and", *build_presence_conditions([factor.row_filter]))
        may_pass_filter = factor.row_filter | ~has_filter_inputs
        self.used_row_count = build_count_aggregate(factor.included_rows)
        self.missing_row_count = build_count_aggregate(may_pass_filter & ~factor.non_missing_condition)
        self.invalid_row_count = build_count_aggregate(self._build_failure_condition(self.validity_checks))
        self.out_of_support_row_count = build_count_aggregate(self._build_failure_condition(self.support_checks))

    def _build_failure_condition(self, checks: list[RowCheck]) -> Term:
        """Build the condition that a row is used by the factor and fails at least one of `checks`."""
        passes_all_checks = apply_operation("and", *dict.fromkeys(check.condition for check in checks))
        return self.likelihood_factor.included_rows & ~passes_all_checks

    @cached_property
    def request(self) -> AggregatesRequest:
        """The request for the four row counts over the factor's table."""
        counts = (self.used_row_count, self.missing_row_count, self.invalid_row_count, self.out_of_support_row_count)
        return AggregatesRequest(self.likelihood_factor.table, (), ONE, counts)

    def build_error(self, checks: list[RowCheck], models: CompiledModels) -> SpecError:
        """Find the first row that fails one of `checks` in the data of `models`, and build that check's error."""
        factor = self.likelihood_factor
        expressions = [expression for check in checks for expression in (check.condition, *check.message_arguments)]
        # The observed columns come first, since the first column with a span determines the error's span.
        observed_columns = find_leaves(flatten_elements(factor.observed), *COLUMN_OPS)
        columns = list(dict.fromkeys([*observed_columns, *find_leaves(expressions, *COLUMN_OPS)]))
        condition = models.table_filters[factor.table] & self._build_failure_condition(checks)
        location = models.tables.sources[factor.table].locate(condition, columns)
        row_values = {column: np.asarray(value) for column, value in location.values.items()}
        failed_checks = (check for check in checks if not evaluate_expression(check.condition, row_values))
        check = next(failed_checks, checks[0])
        location_text = "" if factor.table == SINGLE_ROW_TABLE else f", in {location.description}"
        default_span = factor.summary_statistics.span if factor.summary_statistics else factor.syntax.span
        return SpecError(check.format_message(row_values, location_text), location.span or default_span, check.fix)
