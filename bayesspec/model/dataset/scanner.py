"""Execute data requests on the sources, with one scan of a table for all aggregates that are requested together."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from bayesspec.data import Source
from bayesspec.errors import SpecError
from bayesspec.expressions import (
    ONE,
    Aggregate,
    Term,
    apply_operation,
    build_presence_conditions,
    evaluate_expression,
    find_leaves,
    get_constant_value,
    iterate_subexpressions,
)
from bayesspec.model.compiler import CompiledModels
from bayesspec.model.data_bindings import SINGLE_ROW_TABLE
from bayesspec.model.dataset.aggregate_optimizer import compute_grouped_aggregates
from bayesspec.model.dataset.date_validation import build_invalid_date_conditions, build_invalid_date_error
from bayesspec.model.dataset.keyed_table import KeyedTable, KeyIndex, LabelEncoder, concatenate_tables
from bayesspec.model.dataset.label_validation import (
    build_misspelling_warning,
    check_unicode_duplicates,
    find_label_conditions,
)
from bayesspec.model.dataset.requests import (
    AggregatesRequest,
    ColumnRangeRequest,
    DataRequest,
    DistinctKeysRequest,
    ScanRequest,
    build_count_aggregate,
    expand_merge_aggregates,
)
from bayesspec.model.graph import COLUMN_OPS, ColumnReduction, find_variable_refs
from bayesspec.model.tensors import LookupTable
from bayesspec.numerics.array_types import FloatArray

_COUNT_ALL_ROWS = build_count_aggregate(ONE)


def build_reduction_aggregates(reduction: ColumnReduction) -> tuple[Aggregate, Aggregate]:
    """Build the aggregates for a column's mean or sd `reduction`: the non-missing count, and the mean or scatter."""
    is_present = apply_operation("and", *build_presence_conditions([reduction.expression]))
    moment = Aggregate(
        "mean" if reduction.aggregate_function == "mean" else "scatter", reduction.expression, where=is_present
    )
    return build_count_aggregate(is_present), moment


def finalize_reduction(reduction: ColumnReduction, row_counts: FloatArray, moments: FloatArray) -> FloatArray:
    """Return the mean or sample sd `reduction` from `row_counts` and `moments` (mean or scatter); NaN if empty."""
    with np.errstate(all="ignore"):
        values = moments if reduction.aggregate_function == "mean" else np.sqrt(moments / (row_counts - 1))
        return np.where(row_counts > 0, values, np.nan)


def compute_table_reduction(source: Source, reduction: ColumnReduction, where: Term) -> float:
    """Compute the mean or sd `reduction` over all rows of `source` that satisfy `where`, without grouping."""
    row_count, moment = build_reduction_aggregates(reduction)
    values = source.aggregate([], (row_count, moment), where).values
    return float(finalize_reduction(reduction, values[row_count], values[moment])[0])


class TableScanner:
    """Executes data requests on the tables of `models`, and caches the aggregates by `by` and index columns."""

    def __init__(self, models: CompiledModels, label_encoder: LabelEncoder) -> None:
        """Prepare to scan the tables of `models`, encoding labels with `label_encoder`. Nothing is read yet."""
        self.models = models
        self.label_encoder = label_encoder
        label_encoder.variants = models.tables.label_variants
        self._aggregated_rows_by_table: dict[str, list[KeyedTable]] = {}

    def copy_with_models(self, models: CompiledModels) -> TableScanner:
        """Return a scanner for other `models` of the same tables, which shares this scanner's cache and label codes."""
        scanner = TableScanner(models, self.label_encoder)
        scanner._aggregated_rows_by_table = self._aggregated_rows_by_table
        return scanner

    def select_available_dims(self, table_name: str, dims: Iterable[str]) -> tuple[str, ...]:
        """Return those `dims` that are columns of the table `table_name`, in order and without duplicates."""
        return tuple(name for name in dict.fromkeys(dims) if self.models.tables.get_column(table_name, name))

    def _get_key_columns(self, table_name: str, dims: Iterable[str]) -> dict[str, Term]:
        """Return the `label` leaf of each of `dims`, which must be columns of the table `table_name`."""
        columns = {}
        for name in dims:
            column = self.models.tables.get_column(table_name, name, "label")
            assert column
            columns[name] = column
        return columns

    def _build_source_aggregates(self, request: AggregatesRequest) -> dict[Aggregate, Aggregate]:
        """Map the aggregates of `request`, their merge aggregates and the row count to their filtered forms."""
        where = self.models.table_filters[request.table] & request.where
        aggregates = expand_merge_aggregates((_COUNT_ALL_ROWS, *request.aggregates))
        return {aggregate: replace(aggregate, where=where & aggregate.where) for aggregate in aggregates}

    def prefetch_aggregates(self, requests: Iterable[DataRequest]) -> None:
        """Compute and cache the aggregates that `requests` need and the cache lacks, with one scan per table."""
        uncached_by_table: dict[str, list[AggregatesRequest]] = {}
        for request in requests:
            for aggregates_request in self._to_aggregate_requests(request):
                if self._find_cached_rows(aggregates_request) is None:
                    uncached_by_table.setdefault(aggregates_request.table, []).append(aggregates_request)
        for table_name, table_requests in uncached_by_table.items():
            aggregated_rows = self._scan_table(table_name, table_requests)
            self._aggregated_rows_by_table.setdefault(table_name, []).append(aggregated_rows)

    def _scan_table(self, table_name: str, requests: Sequence[AggregatesRequest]) -> KeyedTable:
        """Compute all `requests` in one scan of `table_name`, grouped by the `by` columns and all their dimensions.

        The scan also validates dates and labels. A table's first scan counts the rows with each label that the spec
        names, for `generate_misspelling_warnings`.
        """
        requested_dims = [name for request in requests for name in request.dims]
        dims = self.select_available_dims(table_name, [*self.models.group_columns, *requested_dims])
        aggregates = [_COUNT_ALL_ROWS]
        for request in requests:
            aggregates += self._build_source_aggregates(request).values()
        invalid_date_conditions = build_invalid_date_conditions(self.models, table_name)
        aggregates += map(build_count_aggregate, invalid_date_conditions)
        if table_name not in self._aggregated_rows_by_table:
            aggregates += map(build_count_aggregate, find_label_conditions(self.models, table_name))
        keys = self._get_key_columns(table_name, dims)
        source = self.models.tables.sources[table_name]
        result = compute_grouped_aggregates(source, list(dict.fromkeys(keys.values())), aggregates)
        for condition, column in invalid_date_conditions.items():
            if result.values[build_count_aggregate(condition)].any():
                raise build_invalid_date_error(source, condition, column)
        for name, key in keys.items():
            check_unicode_duplicates(name, result.keys[key].tolist())
        label_codes = {name: self.label_encoder.encode(result.keys[key]) for name, key in keys.items()}
        return KeyedTable(np.zeros(result.group_count, dtype=np.int64), label_codes, result.values)

    def _to_aggregate_requests(self, request: DataRequest) -> list[AggregatesRequest]:
        """Return the aggregate requests from which `request` is computed, or none if it needs individual rows."""
        match request:
            case AggregatesRequest():
                return [request]
            case ColumnReduction():
                return [AggregatesRequest(request.table, (), ONE, build_reduction_aggregates(request))]
            case ColumnRangeRequest(column=column, dims=dims):
                table_name = column.value[0]
                available_dims = self.select_available_dims(table_name, dims)
                extremes = (Aggregate("min", column), Aggregate("max", column))
                return [AggregatesRequest(table_name, available_dims, apply_operation("present", column), extremes)]
            case DistinctKeysRequest(dims=dims) if dims:
                return [AggregatesRequest(name, columns, ONE, ()) for name, columns in self._find_level_sources(dims)]
        return []

    def _find_level_sources(self, dims: tuple[str, ...]) -> list[tuple[str, tuple[str, ...]]]:
        """Return the (table name, column names) pairs whose labels are the levels of `dims`.

        Tables that the likelihood does not use are included only if no used table has those columns.
        """
        usages = self._find_index_usages(dims)
        used_tables = [table_name for table_name, _ in usages]
        if not used_tables:
            used_tables = [factor.table for factor in self.models.get_likelihood_factors()]
        candidates = [name for name in self.models.tables.sources if self.select_available_dims(name, dims) == dims]
        table_names = [name for name in candidates if name in used_tables] or candidates
        return list(dict.fromkeys([*((name, dims) for name in table_names), *usages]))

    def _find_index_usages(self, dims: tuple[str, ...]) -> list[tuple[str, tuple[str, ...]]]:
        """Return the (table name, column names) with which likelihood factors subscript variables indexed by `dims`."""
        return [
            (factor.table, tuple(key.value for key in ref.keys))
            for graph in self.models.graphs.values()
            for factor in graph.likelihood_factors
            for ref in find_variable_refs(factor.get_expressions())
            if graph.variables[ref.name].index == dims and all(key.op == "dim" for key in ref.keys)
        ]

    def _find_cached_rows(self, request: AggregatesRequest) -> KeyedTable | None:
        """Return the first cached scan result that has all dimensions and aggregates of `request`, or None."""
        for cached_rows in self._aggregated_rows_by_table.get(request.table, ()):
            has_dims = set(request.dims) <= cached_rows.label_codes.keys()
            if has_dims and set(self._build_source_aggregates(request).values()) <= cached_rows.values.keys():
                return cached_rows
        return None

    def fetch_aggregated_rows(self, request: AggregatesRequest) -> KeyedTable:
        """Return the result of `request` for the keys that have rows, with every group index still 0."""
        self.prefetch_aggregates([request])
        cached_rows = self._find_cached_rows(request)
        assert cached_rows is not None
        values = {
            aggregate: cached_rows.values[source_aggregate]
            for aggregate, source_aggregate in self._build_source_aggregates(request).items()
        }
        table = KeyedTable(cached_rows.group_indices, cached_rows.label_codes, values)
        has_rows = values[_COUNT_ALL_ROWS] > 0
        if not has_rows.all():
            table = table.take_rows(has_rows)
        self._refuse_ambiguous_labels(table)
        return table

    def _refuse_ambiguous_labels(self, table: KeyedTable) -> None:
        """Raise `SpecError` if a row of `table` has a label that is listed in two Unicode forms."""
        if not self.label_encoder.variants.spans:
            return
        for name, codes in table.label_codes.items():
            self.label_encoder.variants.refuse_ambiguous_labels(name, self.label_encoder.decode(np.unique(codes)))

    def count_rows_read(self, table_name: str) -> int:
        """Return the number of rows in the table `table_name` before filtering, scanning it if necessary."""
        self.prefetch_aggregates([AggregatesRequest(table_name, (), ONE, ())])
        first_scan = self._aggregated_rows_by_table[table_name][0]
        return int(first_scan.values[_COUNT_ALL_ROWS].sum())

    def generate_misspelling_warnings(self) -> Iterator[str]:
        """Yield a warning for each label in the spec that no row of a scanned table has and that seems misspelled."""
        for table_name, (first_scan, *_) in self._aggregated_rows_by_table.items():
            for condition, (column, label) in find_label_conditions(self.models, table_name).items():
                match_counts = first_scan.values.get(build_count_aggregate(condition))
                if match_counts is None or match_counts.any():
                    continue
                if warning := build_misspelling_warning(self.models.tables.sources[table_name], column, label):
                    yield warning

    def _drop_unlabeled_rows(self, table: KeyedTable, dims: Iterable[str]) -> KeyedTable:
        """Return the rows of `table` that have a non-empty label in every one of `dims`."""
        has_labels = np.ones(len(table), dtype=bool)
        for name in dims:
            has_labels &= table.label_codes[name] != self.label_encoder.encode_label("")
        return table if has_labels.all() else table.take_rows(has_labels)

    @cached_property
    def groups(self) -> KeyedTable:
        """One row for each `by` group in the data or in a saved prior, in natural order. No `by` gives one group."""
        group_columns = self.models.group_columns
        if not group_columns:
            return KeyedTable(np.zeros(1, dtype=np.int64))
        tables = [
            self._drop_unlabeled_rows(self.fetch_aggregated_rows(request), group_columns)
            for request in self._to_aggregate_requests(DistinctKeysRequest(group_columns))
        ]
        if not tables:
            raise SpecError(f"no one table has all of the `by` columns: {', '.join(group_columns)}")
        tables += [levels for levels in self._saved_prior_levels if set(group_columns) <= levels.label_codes.keys()]
        groups, _ = concatenate_tables(tables).find_distinct_keys(group_columns)
        ranks = [self.label_encoder.compute_natural_ranks(groups.label_codes[name]) for name in reversed(group_columns)]
        groups = groups.take_rows(np.lexsort(ranks))
        return KeyedTable(np.arange(len(groups)), groups.label_codes)

    @cached_property
    def _saved_prior_levels(self) -> list[KeyedTable]:
        """The levels listed by each distinct `lookup` in the priors. They remain levels even if the data lack them."""
        tables: dict[tuple[object, ...], KeyedTable] = {}
        variables = (variable for graph in self.models.graphs.values() for variable in graph.variables.values())
        for variable in variables:
            for node in iterate_subexpressions(variable.prior.get_expressions()):
                lookup = get_constant_value(node.args[0]) if node.op == "call" else None
                if not isinstance(lookup, LookupTable):
                    continue
                dims = tuple(key.value for key in node.args[1:-1])
                if set(variable.index) <= {*dims, *self.models.group_columns}:
                    label_columns = zip(*lookup.values, strict=True)
                    label_codes = dict(zip(dims, map(self.label_encoder.encode, label_columns), strict=True))
                    levels = KeyedTable(np.zeros(len(lookup.values), int), label_codes)
                    tables.setdefault((dims, tuple(lookup.values)), levels)
        return list(tables.values())

    def _assign_groups(self, table: KeyedTable) -> KeyedTable:
        """Assign the rows of `table` to `by` groups. If it lacks a `by` column, copy rows to all matching groups."""
        if not self.models.group_columns:
            return table
        shared_dims = [name for name in self.models.group_columns if name in table.label_codes]
        # The rows of `table` all have group index 0, so the groups' keys must too.
        group_keys = KeyedTable(np.zeros_like(self.groups.group_indices), self.groups.label_codes)
        key_index = KeyIndex(group_keys.get_key_columns(shared_dims))
        row_key_ids = key_index.find_key_ids(table.get_key_columns(shared_dims))
        grouped_rows = KeyedTable(row_key_ids, table.label_codes, table.values).select_groups(key_index.key_ids)
        group_labels = self.groups.take_rows(grouped_rows.group_indices).label_codes
        return KeyedTable(grouped_rows.group_indices, {**group_labels, **grouped_rows.label_codes}, grouped_rows.values)

    def fetch(self, request: DataRequest) -> KeyedTable:
        """Return the result of `request`, with each row assigned to its `by` group."""
        match request:
            case DistinctKeysRequest():
                return self._fetch_distinct_keys(request) if request.dims else self.groups
            case AggregatesRequest():
                return self._assign_groups(self.fetch_aggregated_rows(request))
            case ScanRequest():
                return self._assign_groups(self._fetch_by_streaming(request))
        (aggregates_request,) = self._to_aggregate_requests(request)
        table = aggregates_request.compact_rows(self.fetch(aggregates_request))
        columns = [table.values[aggregate] for aggregate in aggregates_request.aggregates]
        if isinstance(request, ColumnReduction):
            values = finalize_reduction(request, *columns)
        else:
            values = np.stack(columns, axis=-1)
        return KeyedTable(table.group_indices, table.label_codes, {request: values})

    def _fetch_distinct_keys(self, request: DistinctKeysRequest) -> KeyedTable:
        """Return each group's label combinations for `request`, from the data and saved priors. Rows may repeat."""
        tables = []
        for aggregates_request in self._to_aggregate_requests(request):
            columns = aggregates_request.dims
            labeled_rows = self._drop_unlabeled_rows(self.fetch_aggregated_rows(aggregates_request), columns)
            rows = self._assign_groups(labeled_rows)
            label_codes = {name: rows.label_codes[column] for name, column in zip(request.dims, columns, strict=True)}
            tables.append(KeyedTable(rows.group_indices, label_codes))
        required_dims = {*request.dims, *self.models.group_columns}
        for levels in self._saved_prior_levels:
            if {*levels.label_codes, *self.models.group_columns} == required_dims:
                tables.append(self._assign_groups(levels))
        if not tables:
            raise SpecError(f"no one table has all of the columns: {', '.join(request.dims)}")
        return concatenate_tables(tables)

    def _fetch_by_streaming(self, request: ScanRequest) -> KeyedTable:
        """Compute `request` by streaming its table's rows and compacting periodically, without assigning groups."""
        dims = self.select_available_dims(request.table, [*self.models.group_columns, *request.dims])
        request = replace(request, dims=dims)
        empty_label_codes = {name: np.zeros(0, int) for name in dims}
        empty_values = request.compute_row_values(0, lambda _: 0.0)
        # The first table is the compacted result so far, and the others are pending batches.
        tables = [KeyedTable(np.zeros(0, int), empty_label_codes, empty_values)]
        for batch in self._iterate_batches(request):
            tables.append(batch)
            # Compacting only when the row count has doubled keeps the total work linear, for any number of keys.
            if sum(map(len, tables[1:])) >= len(tables[0]):
                tables = [request.compact_rows(concatenate_tables(tables))]
        return request.compact_rows(concatenate_tables(tables))

    def _iterate_batches(self, request: ScanRequest) -> Iterator[KeyedTable]:
        """Yield batches of the rows that `request` selects, with their label codes and uncompacted values."""
        keys = self._get_key_columns(request.table, request.dims)
        columns = list(dict.fromkeys([*find_leaves(request.get_expressions(), *COLUMN_OPS), *keys.values()]))
        batches: Iterable[Mapping[Term, np.ndarray]]
        if columns:
            source = self.models.tables.sources[request.table]
            batches = source.batches(columns, self.models.table_filters[request.table] & request.where)
        else:
            # A source cannot stream zero columns, and only the number of rows matters.
            counts = self.fetch_aggregated_rows(AggregatesRequest(request.table, (), request.where, ()))
            batches = [{ONE: np.ones(int(counts.values[_COUNT_ALL_ROWS].sum()))}]
        for batch in batches:
            row_count = len(next(iter(batch.values())))
            label_codes = {name: self.label_encoder.encode(batch[key]) for name, key in keys.items()}
            values = request.compute_row_values(row_count, partial(evaluate_expression, values=batch))
            table = KeyedTable(np.zeros(row_count, int), label_codes, values)
            self._refuse_ambiguous_labels(table)
            yield table


def list_used_tables(models: CompiledModels) -> Sequence[str]:
    """Return the names of the tables that the likelihood factors of `models` read, without `SINGLE_ROW_TABLE`."""
    table_names = dict.fromkeys(factor.table for factor in models.get_likelihood_factors())
    return [name for name in table_names if name != SINGLE_ROW_TABLE]
