"""Hashes of rows and of runs of rows, modulo 2**64. Saved priors store them, so they must never change."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bayesspec.report.saved_prior.row_store import RowStore

type HashArray = NDArray[np.uint64]

CHUNK_ROWS = 1 << 17  # Rows in memory at once.
MODULUS = 1 << 64
BASE = 0x9E3779B97F4A7C15  # Of the polynomial hash. It is odd, so it has an inverse.
_MAX_ANCHOR_ROWS = 64  # Long enough that few windows of a 0/1 column equal the anchor by chance.


def mix_bits(values: HashArray) -> HashArray:
    """Apply the SplitMix64 output function, a bijection, to `values`."""
    values = values + np.uint64(BASE)
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


@dataclass(frozen=True, eq=False)
class Chunk:
    """The hashes of consecutive rows from `offset`: of their observed columns, their context columns, and both."""

    offset: int
    outcomes: HashArray
    contexts: HashArray
    rows: HashArray


@dataclass(frozen=True, eq=False)
class Projection:
    """The rows of `store`, reduced to `observed_columns` and `context_columns`."""

    store: RowStore
    observed_columns: Sequence[str]
    context_columns: Sequence[str]

    def read_chunk(self, offset: int, max_row_count: int) -> Chunk:
        """Hash up to `max_row_count` rows from `offset`."""
        outcomes = self._hash_columns(self.observed_columns, offset, max_row_count)
        contexts = self._hash_columns(self.context_columns, offset, max_row_count)
        return Chunk(offset, outcomes, contexts, mix_bits(mix_bits(contexts) + outcomes))

    def iterate_chunks(self) -> Iterator[Chunk]:
        """Yield the hashes of all rows, in order."""
        yield self._first_chunk
        for offset in range(CHUNK_ROWS, len(self.store), CHUNK_ROWS):
            yield self.read_chunk(offset, CHUNK_ROWS)

    def compute_digests(self) -> tuple[int, int]:
        """Return the polynomial hash of the rows, which depends on their order, and their sum, which does not."""
        sequence_hash = 0
        multiset_hash = 0
        for chunk in self.iterate_chunks():
            sequence_hash += int((chunk.rows * compute_powers(BASE, chunk.offset, len(chunk.rows))).sum())
            multiset_hash += int(chunk.rows.sum())
        return sequence_hash % MODULUS, multiset_hash % MODULUS

    @cached_property
    def _first_chunk(self) -> Chunk:
        """The whole of a small table, hashed only once."""
        return self.read_chunk(0, CHUNK_ROWS)

    def _hash_columns(self, columns: Sequence[str], offset: int, max_row_count: int) -> HashArray:
        """Hash the cells of `columns` in each of up to `max_row_count` rows from `offset`."""
        hashes = np.zeros(min(max_row_count, len(self.store) - offset), np.uint64)
        for column in columns:
            hashes = mix_bits(hashes ^ self.store.read_column(column, offset, max_row_count).view(np.uint64))
        return hashes


def compute_powers(base: int, first_exponent: int, length: int) -> HashArray:
    """Return `length` consecutive powers of `base`, from `first_exponent`."""
    factors = np.full(length, base, np.uint64)
    factors[:1] = pow(base, first_exponent, MODULUS)
    return np.cumprod(factors, out=factors)


def choose_anchor_width(row_count: int) -> int:
    """Return the rows in the anchor of a batch of `row_count` rows: a power of two, so that few widths occur."""
    return min(1 << row_count.bit_length() - 1, _MAX_ANCHOR_ROWS)


def find_indices(sorted_keys: HashArray, values: HashArray) -> NDArray[np.intp]:
    """Return the index of each of `values` in the non-empty `sorted_keys`, or -1 where it is absent."""
    indices = np.minimum(np.searchsorted(sorted_keys, values), len(sorted_keys) - 1)
    return np.where(sorted_keys[indices] == values, indices, -1)


def count_occurrences(sorted_keys: HashArray, values: HashArray) -> NDArray[np.intp]:
    """Return how often each of `sorted_keys` occurs in `values`. The keys may repeat."""
    values = np.sort(values)
    return np.searchsorted(values, sorted_keys, "right") - np.searchsorted(values, sorted_keys, "left")
