"""Short captions for a result table, and the one-line summaries that replace a table with a single row."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from bayesspec import number_format
from bayesspec.report.prose import describe_compared_value, describe_result
from bayesspec.report.sentences import Sentence, StrongSpan, fill_row_template, format_interval_name
from bayesspec.report.sheet import get_inner_query_function
from bayesspec.results import ReportTable, RowCount

_NOMINAL_MASS_TOLERANCE = 5e-4  # A smaller difference is invisible in a percentage with one decimal.


def describe_method(table: ReportTable) -> str:
    """Return the inference method of `table` and the largest error of its rows, relative for a Bayes factor."""
    if "error" not in table.columns or get_inner_query_function(table) == "draws":
        return table.method
    errors = table.columns["error"]
    label = "error"
    if "bayes_factor" in table.columns:
        label = "relative error"
        with np.errstate(all="ignore"):
            errors = errors / table.columns["bayes_factor"]
    known_errors = errors[~np.isnan(errors)]
    if not known_errors.any():
        return table.method
    if len(known_errors) > 1:
        label += " up to"
    return f"{table.method}, {label} {number_format.format_error(float(known_errors.max()))}"


def describe_accuracy(tables: Sequence[ReportTable]) -> str:
    """Return a note that explains the numerical errors in `tables`, or an empty string if all are exact."""
    inexact_tables = [
        table for table in tables if table.method != "exact" and get_inner_query_function(table) != "draws"
    ]
    if not inexact_tables:
        return ""
    note = "An error is that of the computation, not the uncertainty of the answer."
    if not any(table.method == "sampling" for table in inexact_tables):
        return note
    note += " Under sampling it is three standard errors"
    draw_counts = {table.effective_draws for table in inexact_tables if table.effective_draws}
    if draw_counts:
        note += f", from {min(draw_counts):,.0f} effective draws"
    if len(draw_counts) > 1:
        note += " or more"
    return note + "."


def describe_interval_columns(table: ReportTable) -> str:
    """Return a note that names the confidence interval of a `classical` `table`, or an empty string for others."""
    if get_inner_query_function(table) != "classical":
        return ""
    return f"lower to upper: the {format_interval_name(table)}"


def describe_row_count(count: RowCount) -> str:
    """Return `count` as text, such as `12 rows read, 10 used, 2 left out`."""
    noun = "row" if count.read == 1 else "rows"
    usage = f"{count.used:,} used, {count.left_out:,} left out" if count.left_out else "none left out"
    return f"{count.read:,} {noun} read, {usage}"


def summarize_single_row(table: ReportTable) -> list[Sentence]:
    """Return sentences to show in place of `table`, if it has one row and no keys.

    The list is empty for any other table, and for queries that are clearer as a table.
    """
    if table.row_count != 1 or table.keys:
        return []
    if table.query_function in _SINGLE_ROW_SUMMARIZERS:
        return _SINGLE_ROW_SUMMARIZERS[table.query_function](table)
    return [fill_row_template("{value}", table, 0)] if set(table.columns) - {"error"} == {"value"} else []


def _summarize_interval(table: ReportTable) -> list[Sentence]:
    """State the interval in the one-row `table`, with its actual mass if that differs from the requested one."""
    mass = table.columns["mass"].item(0)
    if math.isclose(mass, float(table.metadata["level"]), abs_tol=_NOMINAL_MASS_TOLERANCE):
        template = "{lower} to {upper} ({interval})"
    else:
        template = "{lower} to {upper} ({interval}, which holds {percent})"
    return [fill_row_template(template, table, 0, percent=number_format.format_percent(mass))]


def _summarize_bayes_factor(table: ReportTable) -> list[Sentence]:
    """State which hypothesis the Bayes factor in the one-row `table` favors, then its numbers."""
    numbers = fill_row_template("factor {bayes_factor}, log10 {log10}, probability {probability}", table, 0)
    return [*describe_result(table), numbers]


def _summarize_requirement(table: ReportTable) -> list[Sentence]:
    """State whether the `require` in the one-row `table` is met, and the value that it compared."""
    passed = table.columns["passed"][0]
    verdict = "met" if passed else "NOT MET"
    if passed is None:
        verdict = f"no answer, so {verdict}"
    return [[StrongSpan(verdict), *describe_compared_value(table)]]


_SINGLE_ROW_SUMMARIZERS: dict[str, Callable[[ReportTable], list[Sentence]]] = {
    "interval": _summarize_interval,
    "bayes_factor": _summarize_bayes_factor,
    "require": _summarize_requirement,
    "check": describe_result,
    "evidence": lambda table: [fill_row_template("{log_evidence} (natural log)", table, 0)],
    "classical": lambda table: [
        fill_row_template("{estimate}, from {lower} to {upper} ({interval}, {procedure})", table, 0)
    ],
}
