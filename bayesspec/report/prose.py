"""Describing each kind of query result in English sentences."""

import math
import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bayesspec import number_format
from bayesspec.report.sentences import (
    CodeSpan,
    Sentence,
    StrongSpan,
    expand_template,
    fill_row_template,
    format_row_keys,
    make_code_span,
    prefix_row_keys,
)
from bayesspec.report.sheet import (
    KEY_NAMES_BY_QUERY,
    escape_unprintable,
    format_table_row,
    get_inner_query_function,
    group_rows_by_keys,
    list_numeric_columns,
    select_main_column,
)
from bayesspec.results import ReportTable

type RowDescriber = Callable[[ReportTable, int], Sentence]
"""Describes the row of a table at an index, in a sentence that is not yet capitalized."""
type TableDescriber = Callable[[ReportTable], list[Sentence]]

_MAX_DESCRIBED_ROWS = 4  # With more rows, one sentence gives their range.
_UNREMARKABLE_P_VALUES = (0.025, 0.975)  # The conventional two-sided 5% test.
_PROBABILITY_SUM_TOLERANCE = 0.01  # Allows for numerical error in probabilities that should sum to 1.
_STATISTIC_NAMES = {"sd": "standard deviation", "min": "minimum", "max": "maximum"}


def describe_result(table: ReportTable) -> list[Sentence]:
    """Describe `table` in a few sentences: usually one for each row, or one for the range of many rows."""
    if not table.row_count:
        verdict = ", so the requirement is not met" if "passed" in table.columns else ""
        return [[f"There are no rows to answer for{verdict}."]]
    if get_inner_query_function(table) == "require":
        return _describe_requirement(table)
    if table.query_function in _TABLE_DESCRIBERS:
        return _TABLE_DESCRIBERS[table.query_function](table)
    if table.row_count > _MAX_DESCRIBED_ROWS or table.query_function not in _ROW_DESCRIBERS:
        return [_describe_value_range(table)]
    return [_describe_row(table, row_index) for row_index in range(table.row_count)]


def _describe_row(table: ReportTable, row_index: int) -> Sentence:
    """Describe `table` at `row_index`, starting with the row's keys. A row of only NaN has no answer."""
    row = table.get_row(row_index)
    numbers = [value for name, value in row.items() if isinstance(value, float) and name not in ("observed", "error")]
    if all(map(math.isnan, numbers)):
        sentence = fill_row_template("there is no answer to {query}.", table, row_index)
    else:
        sentence = _ROW_DESCRIBERS[table.query_function](table, row_index)
    row_keys = format_row_keys(table, row_index, excluded_key=KEY_NAMES_BY_QUERY.get(table.query_function))
    return prefix_row_keys(sentence, row_keys)


def _make_percent_span(table: ReportTable, row_index: int, column_name: str) -> StrongSpan:
    """Return the probability in `table` at `row_index` and `column_name` as an emphasized percentage."""
    return StrongSpan(number_format.format_row_percent(column_name, table.get_row(row_index)))


def _describe_distribution(table: ReportTable, row_index: int) -> Sentence:
    """State the mean, or the median if it is not finite, and the 95% interval in `table` at `row_index`."""
    row = table.get_row(row_index)
    location = "a mean of {mean}" if math.isfinite(row["mean"]) else "a median of {median}"
    # The equal-tailed interval of a count holds more than its nominal mass.
    mass = "at least 95%" if number_format.has_integer_quantiles(row) else "95%"
    template = f"{{full_subject}} has {location}, and lies between {{lower}} and {{upper}} with {mass} probability."
    return fill_row_template(template, table, row_index)


def _describe_probability(table: ReportTable, row_index: int) -> Sentence:
    """State the probability in `table` at `row_index`. A conditional probability is named by its whole query."""
    is_conditional = re.search(r",\s*given\s*=", table.query)
    template = "{query} is {percent}." if is_conditional else "the probability that {subject} is {percent}."
    return fill_row_template(template, table, row_index, percent=_make_percent_span(table, row_index, "value"))


def _describe_interval(table: ReportTable, row_index: int) -> Sentence:
    """State the bounds and the mass of the interval in `table` at `row_index`."""
    template = "{full_subject} lies between {lower} and {upper} with probability {percent}."
    percent = _make_percent_span(table, row_index, "mass").replace(".0%", "%")
    return fill_row_template(template, table, row_index, percent=StrongSpan(percent))


def _describe_bayes_factor(table: ReportTable, row_index: int) -> Sentence:
    """State which hypothesis the Bayes factor in `table` at `row_index` favors, and how strongly."""
    row = table.get_row(row_index)
    first = make_code_span(table.metadata.get("first", "the first"))
    second = make_code_span(table.metadata.get("second", "the second"))
    favored, other = (first, second) if row["log10"] >= 0 else (second, first)
    ratio = number_format.format_ratio_from_log10(abs(row["log10"]), number_format.propagate_error("log10", row))
    if ratio == "inf":
        template = "the data favour {favored}: they are impossible under {other}."
    elif float(ratio) == 1:
        template = "the data favour neither {favored} nor {other}."
    else:
        strength = (row["reading"] or "").partition(" for ")[0]
        template = "the data favour {favored} over {other} by a factor of {ratio}"
        template += f": {strength}." if strength else "."
    return expand_template(template, favored=favored, other=other, ratio=StrongSpan(ratio))


def _describe_predictive_check(table: ReportTable, row_index: int) -> Sentence:
    """State the observed statistic and the p-value in `table` at `row_index`, and whether they suggest misfit."""
    lower, upper = _UNREMARKABLE_P_VALUES
    is_unremarkable = lower <= table.get_row(row_index)["p_value"] <= upper
    verdict = "That is no sign of misfit." if is_unremarkable else "That is extreme: the model may not fit."
    template = (
        "the {statistic} of {subject} is {observed}; that of data replicated from the model is at least as large "
        "with probability {percent}. " + verdict
    )
    statistic = table.metadata.get("statistic", "statistic")
    percent = _make_percent_span(table, row_index, "p_value")
    return fill_row_template(
        template, table, row_index, statistic=_STATISTIC_NAMES.get(statistic, statistic), percent=percent
    )


def _make_template_describer(template: str) -> RowDescriber:
    """Return a function that describes a row by filling `template` with its values."""
    return lambda table, row_index: fill_row_template(template, table, row_index)


def _make_point_describer(template: str) -> RowDescriber:
    """Return a function that fills `template` for a row of a quantile or a density at `{point}`.

    Only a query with a list of points has the point as a key. Any other is described by its own text.
    """

    def describe_point(table: ReportTable, row_index: int) -> Sentence:
        point = table.get_row_labels(row_index).get(KEY_NAMES_BY_QUERY[table.query_function], "")
        row_template = template if point else "{query} is {value}."
        return fill_row_template(row_template, table, row_index, point=escape_unprintable(point))

    return describe_point


def _select_described_column(table: ReportTable) -> str | None:
    """Return the main column of `table`, or the first numeric one if that is all NaN. None if all are."""
    candidates = (select_main_column(table), *list_numeric_columns(table))
    return next((name for name in candidates if name and not np.isnan(table.columns[name]).all()), None)


def _describe_value_range(table: ReportTable, opening: str = "Across") -> Sentence:
    """State the minimum and the maximum of the main column of `table`, and how many rows lack a value.

    With several rows, the sentence starts with `opening` and the row count.
    """
    column_name = _select_described_column(table)
    if not column_name:
        return fill_row_template("There is no answer to {query}.", table, 0)
    values = table.columns[column_name]
    has_single_key = len(table.keys) == 1 and table.query_function != "sensitivity" and "index" not in table.keys
    spans = {"name": escape_unprintable(column_name).replace("_", " "), "key": make_code_span("".join(table.keys))}
    min_index = int(np.nanargmin(values))
    for extreme, row_index in (("min", min_index), ("max", int(np.nanargmax(values)))):
        spans[extreme] = StrongSpan(format_table_row(table, row_index)[column_name])
        if has_single_key:
            spans[f"{extreme}_row"] = make_code_span("".join(table.get_row_labels(row_index).values()))
        else:
            spans[f"{extreme}_row"] = format_row_keys(table, row_index)

    row_noun = "values of {key}" if has_single_key else "rows"
    template = f"{opening} {table.row_count:,} {row_noun}, " if table.row_count > 1 else "Here "
    template += _build_column_template(table, column_name)
    if spans["min"] == spans["max"]:
        template += " is {min}."
    elif table.keys:
        template += " runs from {min} ({min_row}) to {max} ({max_row})."
    else:
        template += " runs from {min} to {max}."
    if missing_count := np.count_nonzero(np.isnan(values)):
        template += f" There is no figure for {missing_count:,} of them."
    return fill_row_template(template, table, min_index, **spans)


def _build_column_template(table: ReportTable, column_name: str) -> str:
    """Return a template for the noun phrase that names the column `column_name` of `table`."""
    if table.query_function in ("distribution", "trajectory"):
        return "the {name} of {full_subject}"
    query = "{subject}" if table.query_function == "sensitivity" else "{query}"
    if column_name in ("value", "bayes_factor"):
        return query
    return f"the lower end of {query}" if column_name == "lower" else f"the {{name}} in {query}"


def _describe_best_alternatives(table: ReportTable, template: str) -> list[Sentence]:
    """Fill `template` for the most probable alternative in each comparison group of `table`.

    The last key names the alternatives, and the other keys the groups. If there are many groups, or if their
    probabilities do not sum to 1, state the range of the probabilities instead.
    """
    probabilities = np.nan_to_num(table.columns["probability"], posinf=0.0)
    key_names = list(table.keys)
    # The probabilities sum to 1 in each group, so their total is the number of groups.
    group_count = probabilities.sum()
    if group_count > _MAX_DESCRIBED_ROWS + 0.5 or not probabilities.any():
        return [_describe_value_range(table)]
    is_single_group = group_count < 1.5
    rows_by_group = group_rows_by_keys(table, [] if is_single_group else key_names[:-1])
    groups = [row_indices for row_indices in rows_by_group.values() if probabilities[row_indices].any()]
    group_totals = [probabilities[row_indices].sum() for row_indices in groups]
    if not np.allclose(group_totals, 1, atol=_PROBABILITY_SUM_TOLERANCE):
        return [_describe_value_range(table)]
    goal = "lowest" if table.metadata.get("goal") == "min" else "highest"
    sentences = []
    for row_indices in groups:
        best_index = row_indices[int(probabilities[row_indices].argmax())]
        if is_single_group:
            name = ", ".join(table.get_row_labels(best_index).values())
            row_keys = CodeSpan()
        else:
            name = table.keys[key_names[-1]][best_index]
            row_keys = format_row_keys(table, best_index, excluded_key=key_names[-1])
        percent = _make_percent_span(table, best_index, "probability")
        sentence = fill_row_template(template, table, best_index, goal=goal, name=make_code_span(name), percent=percent)
        sentences.append(prefix_row_keys(sentence, row_keys))
    return sentences


def _describe_requirement(table: ReportTable) -> list[Sentence]:
    """State whether the `require` in `table` is met, and in how many rows."""
    failed_count = table.row_count - np.count_nonzero(table.columns["passed"].astype(bool))
    verdict = StrongSpan("is not met" if failed_count else "is met")
    template = "The requirement {subject} {verdict}"
    if table.row_count > 1:
        template += f" in {failed_count or table.row_count:,} of {table.row_count:,} rows"
    sentence = fill_row_template(template, table, 0, verdict=verdict)
    return [[*sentence, *describe_compared_value(table), "."]]


def describe_compared_value(table: ReportTable) -> Sentence:
    """Return a parenthesis with the value that the `require` in `table` compared, or no spans unless there is one."""
    if "figure" not in table.metadata or table.row_count != 1:
        return []
    value = float(table.metadata["figure"])
    error = number_format.propagate_error("value", table.get_row(0))
    return [" (the figure is ", StrongSpan(number_format.format_number(value, error)), ")"]


def _describe_trajectory(table: ReportTable) -> list[Sentence]:
    """Describe the last row of each group's trajectory in `table`, or their range if there are many groups."""
    group_keys = [key for key in table.keys if key != "n"]
    last_indices = [row_indices[-1] for row_indices in group_rows_by_keys(table, group_keys).values()]
    if len(last_indices) > _MAX_DESCRIBED_ROWS:
        keys = {name: table.keys[name][last_indices] for name in group_keys}
        columns = {name: column[last_indices] for name, column in table.columns.items()}
        return [_describe_value_range(replace(table, keys=keys, columns=columns), "With all the data seen, across")]
    template = "after {n} rows, {subject} has a mean of {mean}, with a 95% interval from {lower} to {upper}."
    sentences = []
    for row_index in last_indices:
        sentence = fill_row_template(template, table, row_index, n=table.keys["n"][row_index])
        sentences.append(prefix_row_keys(sentence, format_row_keys(table, row_index, excluded_key="n")))
    return sentences


_ROW_DESCRIBERS: dict[str, RowDescriber] = {
    "distribution": _describe_distribution,
    "P": _describe_probability,
    "interval": _describe_interval,
    "bayes_factor": _describe_bayes_factor,
    "check": _describe_predictive_check,
    "evidence": _make_template_describer("the natural logarithm of the evidence is {log_evidence}."),
    "classical": _make_template_describer(
        "the maximum-likelihood estimate of {subject} is {estimate}, with its {interval} from {lower} to {upper}."
    ),
    "sd": _make_template_describer("the standard deviation of {full_subject} is {value}."),
    **{
        name: _make_template_describer(f"the {name} of {{full_subject}} is {{value}}.")
        for name in ("mean", "median", "mode", "estimate")
    },
    "quantile": _make_point_describer("the {point} quantile of {full_subject} is {value}."),
    "density": _make_point_describer("the density of {full_subject} at {point} is {value}."),
    "value": _make_template_describer("{query} is {value}."),
}
_TABLE_DESCRIBERS: dict[str, TableDescriber] = {
    "compare": lambda table: _describe_best_alternatives(
        table, "the most probable model is {name}, with probability {percent}."
    ),
    "best": lambda table: _describe_best_alternatives(
        table,
        "the most likely to have the {goal} {subject} is {name}, with probability {percent}. "
        "Choosing it has an expected loss of {expected_loss}.",
    ),
    "trajectory": _describe_trajectory,
    "draws": lambda table: [
        fill_row_template(f"There are {table.row_count:,} random draws of {{full_subject}}.", table, 0)
    ],
}
