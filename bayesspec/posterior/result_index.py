"""The rows of a query's result: one for each group, and for each level that its expression ranges over."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from bayesspec.errors import Span, SpecError
from bayesspec.expressions import Term, find_leaves
from bayesspec.model.dataset.keyed_table import KeyedTable, KeyIndex
from bayesspec.model.dataset.row_evaluator import build_missing_level_error
from bayesspec.model.graph import VariableRef, find_dimensions, find_variable_names, make_dimension_leaf
from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray
from bayesspec.posterior.analysis import Analysis, MissingLevelError, ModelName
from bayesspec.posterior.query_nodes import iterate_nested_leaves
from bayesspec.posterior.result_table import ResultTable, compute_row_order

MAX_RESULT_ROWS = 5_000_000
"""Limit on the rows of one result in each `by` group."""


def build_row_limit_error(fix: str) -> SpecError:
    """Build the error for a result with more than `MAX_RESULT_ROWS` rows, with the advice `fix`."""
    return SpecError(f"this asks for more than {MAX_RESULT_ROWS:,} rows", fix=fix)


def _collect_key_tables(analysis: Analysis, expressions: Sequence[Term]) -> list[KeyedTable]:
    """Return the keys in `analysis` of each indexed variable, subquery and other dimension in `expressions`."""
    dataset = analysis.dataset
    tables = []
    for leaf in iterate_nested_leaves(expressions, "unknown"):
        if any(key.op == "dim" for key in leaf.value.keys):
            tables.append(_get_referenced_levels(analysis, leaf.value))
    for leaf in iterate_nested_leaves(expressions, "asked", "after"):
        subquery = leaf.value if leaf.op == "asked" else leaf.value.subquery
        row_keys = analysis.get_subquery_result(subquery).row_keys
        if row_keys.label_codes:
            tables.append(row_keys)
    for leaf in iterate_nested_leaves(expressions, "dim"):
        if not any(leaf.value in table.label_codes for table in [*tables, dataset.groups]):
            tables.append(dataset.get_levels((leaf.value,)))
    return tables


def build_result_index(analysis: Analysis, expressions: Sequence[Term]) -> KeyedTable:
    """Return a sorted row for each group of `analysis` and each combination of levels that `expressions` range over."""
    tables = _collect_key_tables(analysis, expressions)
    if not tables:
        return KeyedTable(analysis.dataset.groups.group_indices)
    tables.sort(key=lambda table: (-len(table.label_codes), -len(table)))
    rows = tables[0]
    for table in tables[1:]:
        if not table.label_codes.keys() <= rows.label_codes.keys():
            rows = _join_row_keys(analysis, rows, table)
    row_order = compute_row_order(rows, analysis.dataset.label_encoder)
    return KeyedTable(rows.group_indices, rows.label_codes).take_rows(row_order)


def _join_row_keys(analysis: Analysis, rows: KeyedTable, other: KeyedTable) -> KeyedTable:
    """Add the dimensions of `other` to `rows`.

    If the data of `analysis` nest each row in one level of them, it gets that level. Otherwise, join the tables.
    """
    dataset = analysis.dataset
    try:
        parent_codes = {name: dataset.get_label_codes(make_dimension_leaf(name), rows) for name in other.label_codes}
        return KeyedTable(rows.group_indices, {**rows.label_codes, **parent_codes})
    except SpecError:
        if len(rows) * len(other) > MAX_RESULT_ROWS * len(dataset):
            raise build_row_limit_error("Name a level of one of its unknowns.") from None
        return rows.join_keys(other)


def _build_group_level_error(analysis: Analysis, ref: VariableRef) -> MissingLevelError:
    """Build the error, without a span, that the data of `analysis` lack the level which `ref` names."""
    error = build_missing_level_error(analysis.dataset, analysis.graphs[ref.model_name], ref)
    return MissingLevelError(error.cause, None, error.fix)


def _get_referenced_levels(analysis: Analysis, ref: VariableRef) -> KeyedTable:
    """Return the levels in `analysis` that match the literal keys of `ref`, keyed by its dimension keys.

    Raise `MissingLevelError` if a literal key matches none.
    """
    dataset = analysis.dataset
    index = analysis.get_variable(ref).index
    levels = dataset.get_levels(index)
    keys_by_dimension = list(zip(index, ref.keys, strict=True))
    for name, key in keys_by_dimension:
        if key.op == "text":
            levels = levels.take_rows(levels.label_codes[name] == dataset.label_encoder.encode_label(key.value))
            if not len(levels):
                raise _build_group_level_error(analysis, ref)
    label_codes = {key.value: levels.label_codes[name] for name, key in keys_by_dimension if key.op == "dim"}
    return KeyedTable(levels.group_indices, label_codes)


def is_hierarchical(analysis: Analysis, ref: VariableRef) -> bool:
    """Return whether the prior of the variable `ref` in `analysis` depends on other latent variables."""
    return bool(find_variable_names(analysis.get_variable(ref).prior.get_expressions()))


def check_levels_exist(analysis: Analysis, expression: Term, span: Span) -> None:
    """Raise `SpecError` at `span` if `expression` names a level that no group of `analysis` has.

    Inside a predictive or a model average, a hierarchical variable may have a new level.
    """
    direct_leaves = find_leaves([expression], "unknown")
    for leaf in iterate_nested_leaves([expression], "unknown"):
        ref: VariableRef = leaf.value
        if not any(key.op == "text" for key in ref.keys):
            continue
        allows_new_level = is_hierarchical(analysis, ref)
        if allows_new_level and leaf not in direct_leaves:
            continue
        try:
            _get_referenced_levels(analysis, ref)
        except MissingLevelError as error:
            fix = error.fix or ""
            if allows_new_level:
                fix += " For a new group, use a predictive, or declare another unknown with the same prior."
            raise SpecError(error.cause, span, fix) from None


def _find_rows_with_levels(analysis: Analysis, expressions: Sequence[Term], rows: KeyedTable) -> BoolArray:
    """Return a mask of the `rows` in which every level that `expressions` name exists or can be predicted as new.

    New levels, and groups that lack a named level, are recorded as warnings in `analysis`.
    """
    has_all_levels = np.ones(len(rows), dtype=bool)
    direct_leaves = set(find_leaves(expressions, "unknown"))
    for leaf in dict.fromkeys(iterate_nested_leaves(expressions, "unknown")):
        ref: VariableRef = leaf.value
        has_level = analysis.find_level_indices(ref, rows) >= 0
        if has_level.all():
            continue
        if leaf not in direct_leaves and is_hierarchical(analysis, ref):
            labels = ", ".join(key.value for key in ref.keys if key.op == "text")
            message = f"The data have no level {labels} of `{ref.name}`, so it is predicted as a new group."
            analysis.warning_collector.add_warning("new_group", message)
            continue
        error = _build_group_level_error(analysis, ref)
        if not find_dimensions([leaf]):
            analysis.record_group_failures(dict.fromkeys(rows.group_indices[~has_level].tolist(), error))
        has_all_levels &= has_level
    return has_all_levels


def _find_required_models(expressions: Sequence[Term]) -> list[ModelName]:
    """Return the models whose posterior `expressions` use outside an `average`, which tolerates a model without one."""
    averages = iterate_nested_leaves(expressions, "average")
    averaged_expressions = [expression for leaf in averages for expression in leaf.value.get_expressions()]
    averaged_leaves = set(iterate_nested_leaves(averaged_expressions, "unknown"))
    refs = [leaf.value for leaf in iterate_nested_leaves(expressions, "unknown") if leaf not in averaged_leaves]
    return list(dict.fromkeys(ref.model_name for ref in refs if ref.form == "posterior"))


def find_computable_rows(
    analysis: Analysis, expressions: Sequence[Term], rows: KeyedTable, require_fit: bool = True
) -> BoolArray:
    """Return a mask of the `rows` in which `expressions` have a value, and record the failed groups in `analysis`.

    A row needs the named levels, a posterior if `require_fit`, and with several groups, its subqueries' values.
    """
    is_computable = _find_rows_with_levels(analysis, expressions, rows)
    if require_fit:
        for model_name in _find_required_models(expressions):
            has_failed = analysis.record_group_failures(analysis.get_fit(model_name).errors_by_group)
            is_computable &= ~has_failed[rows.group_indices]
    for leaf in iterate_nested_leaves(expressions, "asked"):
        values, _ = align_result_to_rows(analysis.get_subquery_result(leaf.value), rows)
        if len(analysis.dataset) != 1:
            is_computable &= ~np.isnan(values)
    return is_computable


def align_result_to_rows(result: ResultTable, rows: KeyedTable) -> tuple[FloatArray, FloatArray]:
    """Look up each of `rows` in `result` by key, and return the `value` column and the error, with NaN if absent."""
    dimensions = result.row_keys.label_codes
    key_index = KeyIndex(result.row_keys.get_key_columns(dimensions))
    key_ids = key_index.find_key_ids(rows.get_key_columns(dimensions))
    result_row_indices = np.append(key_index.first_row_indices, -1)[key_ids]

    def align_column(values: FloatArray | float) -> FloatArray:
        # An absent row has the index -1, which selects the appended NaN.
        return np.append(np.broadcast_to(values, len(result)), np.nan)[result_row_indices]

    return align_column(result.columns["value"]), align_column(result.error)


def partition_rows_by_structure(analysis: Analysis, expressions: Sequence[Term], rows: KeyedTable) -> list[IndexArray]:
    """Partition the indices of `rows` into subsets in which `expressions` have the same random variables.

    Within a subset, two keys coincide in all rows or in none, and each level is in the data of `analysis` for all or
    none. In `rate - rate["A"]`, the row for A has one variable where the other rows have two.
    """
    get_codes = analysis.dataset.get_label_codes
    leaves = list(dict.fromkeys(iterate_nested_leaves(expressions, "unknown")))
    keys = list(dict.fromkeys(key for leaf in leaves for key in leaf.value.keys))
    masks = [get_codes(a, rows) == get_codes(b, rows) for a, b in combinations(keys, 2) if "dim" in (a.op, b.op)]
    masks += [analysis.find_level_indices(leaf.value, rows) < 0 for leaf in leaves if leaf.value.keys]
    indicators = [mask.astype(np.int64) for mask in masks if mask.any()]
    if not indicators:
        return [np.arange(len(rows))] if len(rows) else []
    structure_ids = KeyIndex(indicators).key_ids
    return [np.flatnonzero(structure_ids == structure_id) for structure_id in range(structure_ids.max() + 1)]
