"""In-memory tables keyed by group and label codes, for aggregates, data rows, levels and result rows."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from bayesspec.model.categorical import LabelVariants
from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray

_DIGIT_RUN_PATTERN = re.compile(r"(\d+)")
_MAX_PADDED_DIGITS = 24  # Bounds the size of every sort key if one label has a very long number.
_UNMATCHED_KEY = -2  # Differs from every combined key, and from the -1 that marks an invalid one.


class LabelEncoder:
    """Assigns each label an integer code that is shared by all columns and by the label's Unicode forms."""

    def __init__(self) -> None:
        """Start with no labels. Codes count up from 0 in order of first use."""
        self._code_by_label: dict[str, int] = defaultdict(count().__next__)
        self.variants = LabelVariants()
        """The labels whose Unicode forms have separate codes. A scanner sets it from its models."""
        self._first_form_by_normalized: dict[str, str] = {}
        self._rank_cache: dict[bytes, IndexArray] = {}
        self._label_by_code = np.empty(0, dtype=object)

    def encode(self, labels: Iterable[str]) -> IndexArray:
        """Return the codes of `labels`, assigning the next unused code to each new label."""
        labels = labels.tolist() if isinstance(labels, np.ndarray) else list(labels)
        if not "".join(labels).isascii():
            distinct_labels = list(dict.fromkeys(labels))
            normalized_labels = self.variants.normalize_labels(distinct_labels)
            first_form_by_label = {
                label: self._get_first_unicode_form(normalized, label)
                for normalized, label in zip(normalized_labels, distinct_labels, strict=True)
            }
            labels = map(first_form_by_label.__getitem__, labels)
        return np.fromiter(map(self._code_by_label.__getitem__, labels), np.int64)

    def encode_label(self, label: str) -> int:
        """Return the code of one `label`, assigning one if it is new."""
        return int(self.encode([label])[0])

    def _get_first_unicode_form(self, normalized: str, label: str) -> str:
        """Return the first form seen of the `normalized` label, recording `label` as that form if there is none."""
        return normalized if normalized.isascii() else self._first_form_by_normalized.setdefault(normalized, label)

    def decode(self, codes: IndexArray) -> np.ndarray:
        """Return the labels of `codes`, as an object array of the same shape."""
        if len(self._label_by_code) < len(self._code_by_label):
            self._label_by_code = np.array(list(self._code_by_label), dtype=object)
        return self._label_by_code[codes]

    def compute_natural_ranks(self, codes: IndexArray) -> IndexArray:
        """Return the dense rank of each label in `codes` in natural order: 2 before 10, and ad2 before ad10."""
        distinct_codes, indices = np.unique(codes, return_inverse=True)
        cache_key = distinct_codes.tobytes()
        if cache_key not in self._rank_cache:
            order = _argsort_natural(self.decode(distinct_codes).tolist())
            self._rank_cache[cache_key] = np.argsort(order)
        return self._rank_cache[cache_key][indices]


def _argsort_natural(labels: list[str]) -> IndexArray:
    """Return the indices that sort `labels` in natural order. Ties, such as 007 and 7, are in lexicographic order."""
    lexicographic_order = np.array(sorted(range(len(labels)), key=labels.__getitem__), dtype=np.int64)
    try:
        numbers = _parse_numeric_sort_keys(labels, labels[lexicographic_order[0]], labels[lexicographic_order[-1]])
    except ValueError, IndexError:
        sort_keys = _build_padded_sort_keys(labels)
        return np.array(sorted(lexicographic_order.tolist(), key=sort_keys.__getitem__), dtype=np.int64)
    return lexicographic_order[np.argsort(numbers[lexicographic_order], kind="stable")]


def _parse_numeric_sort_keys(labels: list[str], first_label: str, last_label: str) -> FloatArray:
    """Parse `labels` as numbers, or as integers after a common prefix (ad1 to ad99999), or raise `ValueError`.

    `first_label` and `last_label` are the lexicographic extremes, whose common prefix is shared by all labels.
    """
    prefix = first_label.rstrip("0123456789")
    if not (prefix[:1].isalpha() and last_label.startswith(prefix)):
        return np.array(labels, dtype=float)
    suffixes = list(map(itemgetter(slice(len(prefix), None)), labels))
    if not "".join(suffixes).isdecimal():
        raise ValueError(f"not every label is {prefix!r} followed by digits")
    return np.array(suffixes, dtype=float)


def _build_padded_sort_keys(labels: list[str]) -> list[str]:
    """Return `labels` case-folded, with each run of digits zero-padded to a common width, for natural sorting."""
    # One joined string is much faster to split than each label separately.
    tokens = _DIGIT_RUN_PATTERN.split("\0".join(labels).casefold())
    digit_runs = tokens[1::2]
    width = min(max(map(len, digit_runs), default=0), _MAX_PADDED_DIGITS)
    tokens[1::2] = map(str.zfill, digit_runs, repeat(width))
    sort_keys = "".join(tokens).split("\0")
    # The lengths differ only if a label contains the separator.
    return sort_keys if len(sort_keys) == len(labels) else labels


class KeyIndex:
    """Assigns IDs from 0 to the distinct rows of the non-negative integer `columns`, in lexicographic order.

    `key_ids` has the ID of each row, and `first_row_indices` has the first row with each ID.
    """

    def __init__(self, columns: Sequence[IndexArray]) -> None:
        """Assign a dense id to each distinct combination of the integer key `columns`."""
        self._radixes_and_keys: list[tuple[int, IndexArray]] = []
        self.key_ids = np.zeros(len(columns[0]), dtype=np.int64)
        for column in columns:
            radix = int(column.max(initial=0)) + 1
            keys, self.first_row_indices, self.key_ids = np.unique(
                self.key_ids * radix + column, return_index=True, return_inverse=True
            )
            self._radixes_and_keys.append((radix, keys))

    def find_key_ids(self, columns: Sequence[IndexArray]) -> IndexArray:
        """Look up each row of `columns`, and return its ID, or -1 if it is not in the index."""
        key_ids = np.zeros(len(columns[0]), dtype=np.int64)
        for (radix, keys), column in zip(self._radixes_and_keys, columns, strict=True):
            is_valid = (key_ids >= 0) & (column >= 0) & (column < radix)
            query_keys = np.where(is_valid, key_ids * radix + column, -1)
            # Consecutive keys, as the codes of one column usually are, need no search.
            is_dense = len(keys) and keys[-1] - keys[0] == len(keys) - 1
            indices = np.clip(query_keys - keys[0], 0, len(keys)) if is_dense else np.searchsorted(keys, query_keys)
            is_match = np.append(keys, _UNMATCHED_KEY)[indices] == query_keys
            key_ids = np.where(is_match, indices, -1)
        return key_ids


@dataclass(frozen=True, eq=False)
class KeyedTable:
    """A columnar table. Axis 0 of every array has length `row_count`."""

    group_indices: IndexArray
    """The `by` group of each row."""
    label_codes: Mapping[str, IndexArray] = field(default_factory=dict)
    """The `LabelEncoder` code of each row's label, by dimension name."""
    values: Mapping[Any, np.ndarray] = field(default_factory=dict)
    """The value columns, by the expression, aggregate or request that they result from."""

    def __len__(self) -> int:
        return len(self.group_indices)

    def take_rows(self, rows: IndexArray | BoolArray | list[int] | slice) -> KeyedTable:
        """Return a table of the `rows` selected by indices, a mask or a slice."""
        label_codes = {name: codes[rows] for name, codes in self.label_codes.items()}
        values = {key: column[rows] for key, column in self.values.items()}
        return KeyedTable(self.group_indices[rows], label_codes, values)

    def get_key_columns(self, dims: Iterable[str]) -> list[IndexArray]:
        """Return the group indices, followed by the label codes of each dimension in `dims`."""
        return [self.group_indices, *(self.label_codes[name] for name in dims)]

    def find_distinct_keys(self, dims: Sequence[str]) -> tuple[KeyedTable, KeyIndex]:
        """Return a table of the distinct combinations of group and labels in `dims`, and their `KeyIndex`."""
        key_index = KeyIndex(self.get_key_columns(dims))
        keys = KeyedTable(self.group_indices, {name: self.label_codes[name] for name in dims})
        return keys.take_rows(key_index.first_row_indices), key_index

    def select_groups(self, source_groups: IndexArray) -> KeyedTable:
        """Return a table whose group `i` has a copy of the rows of group `source_groups[i]`, or no rows for -1."""
        group_indices, row_indices = find_matching_index_pairs(source_groups, self.group_indices)
        rows = self.take_rows(row_indices)
        return KeyedTable(group_indices, rows.label_codes, rows.values)

    def join_keys(self, other: KeyedTable) -> KeyedTable:
        """Inner-join with `other` on the group and the shared dimensions. The result has labels but no values."""
        shared_dims = [name for name in self.label_codes if name in other.label_codes]
        key_index = KeyIndex(other.get_key_columns(shared_dims))
        key_ids = key_index.find_key_ids(self.get_key_columns(shared_dims))
        left_indices, right_indices = find_matching_index_pairs(key_ids, key_index.key_ids)
        label_codes = {**self.take_rows(left_indices).label_codes, **other.take_rows(right_indices).label_codes}
        return KeyedTable(self.group_indices[left_indices], label_codes)


def find_matching_index_pairs(left_keys: IndexArray, right_keys: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Return the arrays `i` and `j` of all pairs with ``left_keys[i] == right_keys[j]``, sorted by `i` and then `j`."""
    if len(left_keys) == 1:
        right_indices = np.flatnonzero(right_keys == left_keys[0])
        return np.zeros(len(right_indices), dtype=np.int64), right_indices
    order = np.argsort(right_keys, kind="stable")
    sorted_keys = right_keys[order]
    match_ends = np.searchsorted(sorted_keys, left_keys, "right")
    match_counts = match_ends - np.searchsorted(sorted_keys, left_keys, "left")
    left_indices = np.repeat(np.arange(len(left_keys)), match_counts)
    # For each left key, the offset from its pairs' positions in the result to their positions in `sorted_keys`.
    offsets = match_ends - np.cumsum(match_counts)
    return left_indices, order[np.arange(len(left_indices)) + offsets[left_indices]]


def concatenate_tables(tables: Sequence[KeyedTable]) -> KeyedTable:
    """Concatenate the rows of `tables`, keeping only the dimensions and value columns that all of them have."""
    if len(tables) == 1:
        return tables[0]
    group_indices = np.concatenate([table.group_indices for table in tables])
    label_codes = _concatenate_shared_columns([table.label_codes for table in tables])
    values = _concatenate_shared_columns([table.values for table in tables])
    return KeyedTable(group_indices, label_codes, values)


def _concatenate_shared_columns[K](mappings: Sequence[Mapping[K, np.ndarray]]) -> dict[K, np.ndarray]:
    """Concatenate the arrays of each key that occurs in all `mappings`."""
    shared_keys = [key for key in mappings[0] if all(key in mapping for mapping in mappings)]
    return {key: np.concatenate([mapping[key] for mapping in mappings]) for key in shared_keys}
