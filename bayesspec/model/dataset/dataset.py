"""`Dataset`: cached results of a model's data requests, for a set of groups that can be selected or replicated."""

from collections.abc import Callable, Container, Iterable, Sequence
from functools import cache, partial

import numpy as np

from bayesspec.errors import SpecError
from bayesspec.expressions import Term, evaluate_expression
from bayesspec.model.dataset.keyed_table import KeyedTable, KeyIndex, LabelEncoder, concatenate_tables
from bayesspec.model.dataset.requests import ColumnRangeRequest, DataRequest, DistinctKeysRequest, ScanRequest
from bayesspec.model.graph import make_dimension_leaf
from bayesspec.numerics.array_types import FloatArray, IndexArray


class Dataset:
    """The data of a set of independently analyzed groups.

    Parameters
    ----------
    label_encoder
        Converts between labels and the codes in every `KeyedTable` of this dataset.
    groups
        One row for each group, with its labels in the `by` columns.
    fetch
        Returns the result of a request. The attribute of the same name caches it.
    get_dimension_name
        Returns the dimension name of a column leaf.
    """

    def __init__(
        self,
        label_encoder: LabelEncoder,
        groups: KeyedTable,
        fetch: Callable[[DataRequest], KeyedTable],
        get_dimension_name: Callable[[Term], str],
    ) -> None:
        """Store the `by` `groups` and the `label_encoder`, and cache the results of `fetch` by request."""
        self.label_encoder = label_encoder
        self.groups = groups
        self.fetch = cache(fetch)
        self.get_dimension_name = get_dimension_name
        self._levels_by_dims: dict[tuple[str, ...], tuple[KeyedTable, KeyIndex]] = {}

    def __len__(self) -> int:
        """Return the number of groups."""
        return len(self.groups)

    def get_levels(self, dims: tuple[str, ...]) -> KeyedTable:
        """Return the levels of a variable indexed by `dims`: one row for each group and combination of labels."""
        levels, _ = self._get_indexed_levels(dims)
        return levels

    def _get_indexed_levels(self, dims: tuple[str, ...]) -> tuple[KeyedTable, KeyIndex]:
        """Return the levels of `dims` and the index that looks them up by key, with caching."""
        if dims not in self._levels_by_dims:
            self._levels_by_dims[dims] = self.fetch(DistinctKeysRequest(dims)).find_distinct_keys(dims)
        return self._levels_by_dims[dims]

    def find_level_indices(self, dims: tuple[str, ...], keys: Sequence[Term], table: KeyedTable) -> IndexArray:
        """Return for each row of `table` the row of `get_levels(dims)` that the subscripts `keys` select, or -1."""
        _, level_index = self._get_indexed_levels(dims)
        key_columns = [self.get_label_codes(key, table) for key in keys]
        return level_index.find_key_ids([table.group_indices, *key_columns])

    def get_label_codes(self, key: Term, table: KeyedTable) -> IndexArray:
        """Return the label code of `key`, a text constant or a dimension leaf, for each row of `table`.

        A dimension that `table` lacks is looked up in the data. Raises `SpecError` unless the table's own dimensions
        determine it uniquely.
        """
        if key.op == "text":
            return np.full(len(table), self.label_encoder.encode_label(key.value))
        if key.value in table.label_codes:
            return table.label_codes[key.value]
        if key.value in self.groups.label_codes:
            return self.groups.label_codes[key.value][table.group_indices]
        table_dims = tuple(name for name in table.label_codes if name not in self.groups.label_codes)
        combinations = self.get_levels((*table_dims, key.value))
        key_index = KeyIndex(combinations.get_key_columns(table_dims))
        key_ids = key_index.find_key_ids(table.get_key_columns(table_dims))
        label_counts = np.bincount(key_index.key_ids, minlength=1)[key_ids]
        is_undetermined = (key_ids < 0) | (label_counts > 1)
        if is_undetermined.any():
            raise self._build_nonconstant_column_error(key.value, table, int(np.argmax(is_undetermined)), table_dims)
        return combinations.label_codes[key.value][key_index.first_row_indices[key_ids]]

    def get_leaf_values(
        self, leaves: Iterable[Term], table: KeyedTable, optional_columns: Container[Term] = ()
    ) -> dict[Term, np.ndarray]:
        """Return the values of the data `leaves` in each row of `table`. Other leaves, such as variables, are omitted.

        A column in `optional_columns` is NaN at a level that has no data, where any other column raises `SpecError`.
        """
        values = {}
        for leaf in leaves:
            if leaf in table.values:
                values[leaf] = table.values[leaf]
            elif leaf.op == "total":
                values[leaf] = table.values[leaf.value]
            elif leaf.op in ("dim", "label"):
                key = leaf if leaf.op == "dim" else make_dimension_leaf(self.get_dimension_name(leaf))
                values[leaf] = self.label_encoder.decode(self.get_label_codes(key, table))
            elif leaf.op == "reduced":
                reduction_table = self.fetch(leaf.value)
                value_by_group = np.full(len(self), np.nan)
                value_by_group[reduction_table.group_indices] = reduction_table.values[leaf.value]
                values[leaf] = value_by_group[table.group_indices]
            elif leaf.op == "number":
                values[leaf] = self._get_constant_column_values(leaf, table, leaf in optional_columns)
        return values

    def _get_constant_column_values(self, column: Term, table: KeyedTable, is_optional: bool) -> FloatArray:
        """Return for each row of `table` the one value that `column` has in the data rows with the same labels.

        Raises `SpecError` if the value varies, or if there is none. With `is_optional`, no value gives NaN.
        """
        request = ColumnRangeRequest(column, tuple(table.label_codes))
        ranges = self.fetch(request)
        dims = tuple(ranges.label_codes)
        key_index = KeyIndex(ranges.get_key_columns(dims))
        key_ids = key_index.find_key_ids(table.get_key_columns(dims))
        # The key ID -1 selects the appended row.
        bounds_by_key = np.append(ranges.values[request][key_index.first_row_indices], [[np.nan, np.nan]], axis=0)
        minimum, maximum = bounds_by_key[key_ids].T
        is_undetermined = np.where(key_ids < 0, not is_optional, minimum != maximum)
        if is_undetermined.any():
            row_index = int(np.argmax(is_undetermined))
            raise self._build_nonconstant_column_error(self.get_dimension_name(column), table, row_index, dims)
        return minimum

    def _build_nonconstant_column_error(
        self, name: str, table: KeyedTable, row_index: int, dims: Sequence[str]
    ) -> SpecError:
        """Build the error that the column `name` is not unique for the `dims` labels of `table` at `row_index`."""
        location = f" where {self.describe_row(table, row_index, dims)}" if dims else ""
        fix = f"In a predictive, set it, as in {name}=... A prior can use only a column with one value for each level."
        return SpecError(f"`{name}` does not have one value in the data{location}", fix=fix)

    def describe_row(self, table: KeyedTable, row_index: int, dims: Iterable[str] | None = None) -> str:
        """Describe the labels of `table` at `row_index` in `dims` (by default all), as in `variant is B`."""
        codes = {**self.groups.take_rows(table.group_indices).label_codes, **table.label_codes}
        names = codes if dims is None else dims
        return " and ".join(f"{name} is {self.label_encoder.decode(codes[name][row_index])}" for name in names)

    def select_groups(
        self, source_groups: IndexArray, fetch_scan: Callable[[ScanRequest], KeyedTable] | None = None
    ) -> Dataset:
        """Return a dataset whose group `i` is a copy of group `source_groups[i]`.

        If `fetch_scan` is given, it supplies the results of scan requests, so that the new groups can have other rows.
        """

        def fetch_for_groups(request: DataRequest) -> KeyedTable:
            if fetch_scan and isinstance(request, ScanRequest):
                return fetch_scan(request)
            return self.fetch(request).select_groups(source_groups)

        groups = KeyedTable(np.arange(len(source_groups)), self.groups.take_rows(source_groups).label_codes)
        return Dataset(self.label_encoder, groups, fetch_for_groups, self.get_dimension_name)

    def evaluate_request_on_rows(self, request: ScanRequest, rows: KeyedTable) -> KeyedTable:
        """Evaluate `request` on the in-memory `rows`, with one uncompacted result row for each row that it selects."""
        leaves = {leaf for expression in [request.where, *request.get_expressions()] for leaf in expression.leaves}
        leaf_values = self.get_leaf_values(leaves, rows)
        row_values = request.compute_row_values(len(rows), partial(evaluate_expression, values=leaf_values))
        is_selected = np.broadcast_to(evaluate_expression(request.where, leaf_values) != 0, len(rows))
        return KeyedTable(rows.group_indices, rows.label_codes, row_values).take_rows(is_selected)

    def build_prefix_dataset(
        self, table_name: str, rows: KeyedTable, source_groups: IndexArray, prefix_lengths: IndexArray
    ) -> Dataset:
        """Return a dataset whose group `i` has only the first `prefix_lengths[i]` rows of group `source_groups[i]`.

        `rows` are all rows of the table `table_name`; other tables are copied in full. Each prefix is merged from
        blocks whose sizes are powers of two, so all n prefixes cost O(n log n).
        """
        rows = rows.take_rows(np.argsort(rows.group_indices, kind="stable"))
        index_in_group = np.arange(len(rows)) - np.searchsorted(rows.group_indices, rows.group_indices)
        group_stride = int(index_in_group.max(initial=0)) + 1

        def fetch_scan(request: ScanRequest) -> KeyedTable:
            if request.table != table_name:
                return self.fetch(request).select_groups(source_groups)
            bit_count = max(int(prefix_lengths.max(initial=0)).bit_length(), 1)
            block_results = []
            for bit in range(bit_count):
                # Blocks of 2**bit rows act as groups. A prefix includes one of them if its length has this bit set.
                block_ids = rows.group_indices * group_stride + (index_in_group >> bit)
                block_counts = prefix_lengths >> bit
                prefix_block_ids = np.where(block_counts & 1, source_groups * group_stride + block_counts - 1, -1)
                blocks = KeyedTable(block_ids, rows.label_codes, rows.values)
                used_blocks = blocks.take_rows(np.isin(block_ids, prefix_block_ids))
                compacted_blocks = request.compact_rows(self.evaluate_request_on_rows(request, used_blocks))
                block_results.append(compacted_blocks.select_groups(prefix_block_ids))
            return concatenate_tables(block_results)

        return self.select_groups(source_groups, fetch_scan)
