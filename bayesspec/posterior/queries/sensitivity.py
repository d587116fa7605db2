"""`sensitivity`: evaluate a query for each combination of values of some `define` constants."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from bayesspec.errors import SpecError
from bayesspec.expressions import Term
from bayesspec.language import ast
from bayesspec.model.arguments import bind_arguments
from bayesspec.model.categorical import format_number_label
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.queries.scope import DISTRIBUTION_FORM_NAMES, Query, QueryScope, Question
from bayesspec.posterior.result_table import ResultTable, concatenate_results

MAX_COMBINATIONS = 10_000
"""Limit on the combinations in one query, each of which compiles and fits the models again."""


class _ConstantValue(NamedTuple):
    """One value of a varied constant, with its label in the result."""

    label: str
    syntax: ast.ExpressionNode


def _parse_constant_values(keyword: ast.KeywordArgument, scope: QueryScope) -> list[_ConstantValue]:
    """Return the values that `keyword` lists for a constant, with numbers evaluated in `scope`."""
    constant_values = []
    for item in keyword.value.items if isinstance(keyword.value, ast.ListLiteral) else [keyword.value]:
        value = scope.compile_value(item)
        if isinstance(value, Term) and value.op == "const":
            label = format_number_label(value.value)
            constant_values.append(_ConstantValue(label, ast.Number(value.value, label, span=item.span)))
        elif isinstance(item, ast.Text):
            constant_values.append(_ConstantValue(item.value, item))
        elif isinstance(item, ast.ListLiteral):
            constant_values.append(_ConstantValue(item.span.text, item))
        else:
            fix = f"Write {keyword.name}=[1, 2, 5]."
            raise SpecError(f"the values of `{keyword.name}` are constants in a list", item.span, fix)
    if not constant_values:
        raise SpecError(f"`{keyword.name}` needs at least one value", keyword.value.span)
    return constant_values


def _infer_query_name(query: ast.ExpressionNode, result: ResultTable) -> str:
    """Return the function that `query` calls, or else "distribution" or "value" according to its `result`."""
    if isinstance(query, ast.Call) and query.name not in DISTRIBUTION_FORM_NAMES:
        return query.name
    return "distribution" if "median" in result.columns else "value"


def _parse_combinations(call: ast.Call, scope: QueryScope) -> list[dict[str, _ConstantValue]]:
    """Return every combination of the constants' values, evaluated in `scope`, that the keywords of `call` list."""
    values_by_name = {keyword.name: _parse_constant_values(keyword, scope) for keyword in call.keywords}
    if not values_by_name or len(values_by_name) < len(call.keywords):
        fix = "Write it as sensitivity(P(p > 0.5), a=[1, 5, 20]), where `a` is under `define`."
        raise SpecError("`sensitivity` names each constant to vary once", call.span, fix)
    combination_count = math.prod(map(len, values_by_name.values()))
    if combination_count > MAX_COMBINATIONS:
        cause = f"this has {combination_count:,} combinations, and the limit is {MAX_COMBINATIONS:,}"
        raise SpecError(cause, call.span)
    return [dict(zip(values_by_name, values, strict=True)) for values in product(*values_by_name.values())]


def _compile_sensitivity(call: ast.Call, scope: QueryScope) -> Question:
    """Compile the `call` ``sensitivity(query, name=[...], ...)`` in `scope` to the function that evaluates it."""
    inner_query = bind_arguments(call, ["query"], allow_extra_keywords=True)["query"]
    combinations = _parse_combinations(call, scope)
    if isinstance(inner_query, ast.Call) and inner_query.name == call.name:
        raise SpecError("one `sensitivity` can vary several constants, so it holds no other", inner_query.span)

    def compile_combination(combination: dict[str, _ConstantValue]) -> Callable[[], ResultTable]:
        constants = {name: value.syntax for name, value in combination.items()}
        return scope.compilation_context.compile_with_constants(constants, inner_query)

    # Compiling the first combination now reports errors in the query before any data are read.
    evaluate_first = compile_combination(combinations[0])

    def compute_result(analysis: Analysis) -> ResultTable:
        results = []
        for index, combination in enumerate(combinations):
            evaluate = compile_combination(combination) if index else evaluate_first
            keys = {name: value.label for name, value in combination.items()}
            results.append(evaluate().add_keys(analysis.dataset.label_encoder, keys, prepend=True))
            if report_progress := analysis.context.settings.progress:
                report_progress((index + 1) / len(combinations))
        result = concatenate_results(results)
        metadata = {
            **result.metadata,
            "subject": inner_query.span.text,
            "inner": _infer_query_name(inner_query, result),
            "varied": ",".join(combinations[0]),
        }
        return replace(result, metadata=metadata)

    return compute_result


QUERIES = (Query("sensitivity", _compile_sensitivity, is_separable_by_group=False),)
