"""A bounded summary of a batch, from which a later run recognises its rows and bounds the chance of a coincidence.

Information is measured in bits, as -log2 of the probability that an independent batch matches. Only the observed
columns contribute, given the context columns: a design, a list of stores or a row number recurs in every batch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln

from bayesspec.numerics.array_types import FloatArray
from bayesspec.report.saved_prior.hashing import (
    BASE,
    Chunk,
    HashArray,
    Projection,
    choose_anchor_width,
    compute_powers,
    count_occurrences,
    mix_bits,
)
from bayesspec.report.saved_prior.row_store import EXACT_INTEGER_BOUND, RowStore

SAMPLE_SIZE = 64  # A sampled 0/1 row gives about 1 bit, so an overlap of a quarter is significant.
SAMPLE_DTYPE = np.dtype([("context", "<u4"), ("row", "<u4"), ("count", "<u4"), ("frequency", "<f4")])
HEAD_ROWS = 4096  # Rows, or distinct values, from which a property of the whole batch is estimated.
_BUCKET_COUNT = 256  # Frequencies are counted by hash bucket. Merging values can only understate information.
_DOUBLETON_MARGIN = 3  # The 95% upper confidence limit of a Poisson mean after a count of 0.
_MAX_DECIMALS = 6  # Further decimal places add no information that could change a decision.


@dataclass(frozen=True)
class Fingerprint:
    """The summary of a batch's observed columns together with `context_columns`."""

    context_columns: tuple[str, ...]
    sequence_hash: int
    multiset_hash: int
    anchor_hash: int
    """The polynomial hash of the least probable window of rows, which starts at `anchor_offset`."""
    anchor_offset: int
    sequence_bits: float
    multiset_bits: float
    is_sorted: bool
    has_key: bool
    sample: bytes
    """Distinct rows as `SAMPLE_DTYPE`: two hashes, the row's count, and the frequency of its observed value."""


@dataclass(frozen=True)
class Batch:
    """Counted rows. The first fingerprint covers the likelihood's columns, and a second adds the other columns."""

    name: str
    row_count: int
    observed_columns: tuple[str, ...]
    fingerprints: tuple[Fingerprint, ...]


def summarize_batch(store: RowStore) -> Batch:
    """Compute the fingerprints of the non-empty `store`."""
    is_sorted = check_sorted(Projection(store, store.observed_columns, store.context_columns))
    # In sorted rows the row number predicts the observed value, so independent batches would agree.
    other_columns = [name for name in store.other_columns if not (is_sorted and _is_row_number(store, name))]
    contexts = dict.fromkeys([store.context_columns, (*store.context_columns, *other_columns)])
    projections = [Projection(store, store.observed_columns, columns) for columns in contexts]
    fingerprints = tuple(_compute_fingerprint(projection, is_sorted) for projection in projections)
    return Batch(store.name, len(store), store.observed_columns, fingerprints)


def check_sorted(projection: Projection) -> bool:
    """Return whether `projection` has equal rows and keeps them all adjacent, so that its order is not random."""
    run_values = np.empty(0, np.uint64)
    for chunk in projection.iterate_chunks():
        rows = np.concatenate([run_values, chunk.rows])
        run_values = rows[np.append(True, rows[1:] != rows[:-1])]
        if len(run_values) > HEAD_ROWS:
            return False
    return len(np.unique(run_values)) == len(run_values) < len(projection.store)


def check_key(projection: Projection) -> bool:
    """Return whether the context columns of `projection`, without row numbers, differ in all of its first rows."""
    store = projection.store
    columns = [name for name in projection.context_columns if not _is_row_number(store, name)]
    contexts = Projection(store, (), columns).read_chunk(0, HEAD_ROWS).contexts
    return bool(columns) and len(np.unique(contexts)) == len(contexts)


def _is_row_number(store: RowStore, column: str) -> bool:
    """Return whether `column` of `store` counts up from 0 or 1."""
    values = store.read_column(column, 0, HEAD_ROWS)
    return values[0] in (0, 1) and np.array_equal(values, values[0] + np.arange(len(values)))


def _compute_fingerprint(projection: Projection, is_sorted: bool) -> Fingerprint:
    """Summarize `projection`, whose batch `is_sorted` or not."""
    counts: FloatArray = np.zeros((_BUCKET_COUNT, _BUCKET_COUNT))
    for chunk in projection.iterate_chunks():
        np.add.at(counts, (_get_buckets(chunk.contexts), _get_buckets(chunk.outcomes)), 1.0)
    frequencies = counts.sum(axis=0) / len(projection.store)
    sequence_bits, multiset_bits = _estimate_information(counts, frequencies)
    if precision_bits := _estimate_precision_bits(projection.store, projection.observed_columns):
        sequence_bits = max(sequence_bits, precision_bits)
        multiset_bits = max(multiset_bits, precision_bits - math.log2(math.factorial(len(projection.store))))
    sequence_hash, multiset_hash = projection.compute_digests()
    anchor_offset, anchor_hash = _choose_anchor(projection, frequencies)
    return Fingerprint(
        context_columns=tuple(projection.context_columns),
        sequence_hash=sequence_hash,
        multiset_hash=multiset_hash,
        anchor_hash=anchor_hash,
        anchor_offset=anchor_offset,
        sequence_bits=round(sequence_bits, 1),
        multiset_bits=round(multiset_bits, 1),
        is_sorted=is_sorted,
        has_key=check_key(projection),
        sample=_sample_rows(projection, frequencies).tobytes(),
    )


def _get_buckets(hashes: HashArray) -> NDArray[np.intp]:
    """Return the bucket of each of `hashes`."""
    return (hashes % _BUCKET_COUNT).astype(np.intp)


def _estimate_information(counts: FloatArray, frequencies: FloatArray) -> tuple[float, float]:
    """Return the bits in the sequence of outcomes, and in their multiset, from `counts[context, outcome]`.

    An outcome's probability is the larger of its entry in `frequencies` and its leave-one-out frequency in its context.
    """
    contexts, outcomes = np.nonzero(counts)
    cell_counts = counts[contexts, outcomes]
    context_counts = counts.sum(axis=1)
    conditional = (cell_counts - 1 + frequencies[outcomes]) / context_counts[contexts]
    sequence_bits = float(-cell_counts @ np.log2(np.maximum(conditional, frequencies[outcomes])))
    order_bits = float(gammaln(context_counts + 1).sum() - gammaln(cell_counts + 1).sum()) / math.log(2)
    return max(0.0, sequence_bits), max(0.0, sequence_bits - order_bits)


def _estimate_precision_bits(store: RowStore, columns: Sequence[str]) -> float:
    """Return the bits in a few distinct measurements in `columns` of `store`, which frequencies understate.

    A value has a probability of about its resolution over the interquartile range. Two values are spent on that range.
    """
    if not 2 < len(store) <= SAMPLE_SIZE:
        return 0.0
    bits_per_row = 0.0
    for column in columns:
        values = store.read_column(column, 0, len(store))
        if len(np.unique(values)) == len(values) and np.abs(values).max() < EXACT_INTEGER_BOUND:
            exact = (places for places in range(_MAX_DECIMALS) if np.allclose(values, values.round(places), 1e-10, 0))
            step_count = np.ptp(np.quantile(values, [0.25, 0.75])) * 10 ** next(exact, _MAX_DECIMALS)
            bits_per_row = max(bits_per_row, math.log2(max(step_count, 1)))
    return (len(store) - 2) * bits_per_row


def _choose_anchor(projection: Projection, frequencies: FloatArray) -> tuple[int, int]:
    """Return the offset and hash of the window of `projection` whose outcomes have the lowest `frequencies`."""
    width = choose_anchor_width(len(projection.store))
    best_offset = 0
    best_score = -1
    for chunk in projection.iterate_chunks():
        # Whole millibits add up exactly, so the choice is the same on every platform.
        millibits = np.rint(-1000 * np.log2(frequencies[_get_buckets(chunk.outcomes)])).astype(np.int64)
        totals = np.append(0, np.cumsum(millibits))
        scores = totals[width:] - totals[:-width]
        if scores.max(initial=-1) > best_score:
            best_offset = chunk.offset + int(scores.argmax())
            best_score = scores.max()
    return best_offset, int((projection.read_chunk(best_offset, width).rows * compute_powers(BASE, 0, width)).sum())


def truncate_hashes(hashes: HashArray) -> HashArray:
    """Return the 32 bits of `hashes` that a sample stores."""
    return hashes >> 32


def _sample_rows(projection: Projection, frequencies: FloatArray) -> NDArray[np.void]:
    """Draw a bottom-k sample of the distinct rows of `projection`, weighted to outcomes with low `frequencies`."""
    candidates = np.empty((3, 0), np.uint64)
    for chunk in projection.iterate_chunks():
        candidates = _keep_lowest_priorities(candidates, chunk, frequencies)
    rows, contexts, outcomes = candidates
    row_counts = np.zeros(len(rows), np.intp)
    outcome_counts = np.zeros(len(rows), np.intp)
    for chunk in projection.iterate_chunks():
        row_counts += count_occurrences(rows, chunk.rows)
        outcome_counts += count_occurrences(outcomes, chunk.outcomes)
    expected_counts = np.where(outcome_counts > 1, outcome_counts, _estimate_singleton_count(projection))
    sample = np.empty(len(rows), SAMPLE_DTYPE)
    sample["context"] = truncate_hashes(contexts)
    sample["row"] = truncate_hashes(rows)
    sample["count"] = row_counts
    sample["frequency"] = expected_counts / len(projection.store)
    return sample


def _keep_lowest_priorities(candidates: HashArray, chunk: Chunk, frequencies: FloatArray) -> HashArray:
    """Merge `chunk` into `candidates` (row, context and outcome hashes), with priorities scaled by `frequencies`."""
    merged = np.concatenate([candidates, [chunk.rows, chunk.contexts, chunk.outcomes]], axis=1)
    priorities = mix_bits(merged[0]) * frequencies[_get_buckets(merged[2])]
    if candidates.shape[1] == SAMPLE_SIZE:
        is_eligible = priorities <= priorities[SAMPLE_SIZE - 1]
        merged = merged[:, is_eligible]
        priorities = priorities[is_eligible]
    return merged[:, np.unique(priorities, return_index=True)[1][:SAMPLE_SIZE]]


def _estimate_singleton_count(projection: Projection) -> float:
    """Return the Good-Turing count, at most 1, of an outcome that occurs once in `projection`.

    The numbers of singletons and doubletons come from the `HEAD_ROWS` lowest outcome hashes.
    """
    values = np.empty(0, np.uint64)
    counts = np.empty(0)
    for chunk in projection.iterate_chunks():
        outcomes = chunk.outcomes if len(values) < HEAD_ROWS else chunk.outcomes[chunk.outcomes <= values[-1]]
        values, inverse = np.unique(np.concatenate([values, outcomes]), return_inverse=True)
        counts = np.bincount(inverse, np.append(counts, np.ones(len(outcomes))))[:HEAD_ROWS]
        values = values[:HEAD_ROWS]
    return min(1.0, 2 * (int((counts == 2).sum()) + _DOUBLETON_MARGIN) / max(int((counts == 1).sum()), 1))
