"""Finding the rows of earlier batches among new rows, in a fixed number of passes for each set of columns."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln, xlog1py, xlogy

from bayesspec.report.saved_prior.fingerprints import (
    SAMPLE_DTYPE,
    Batch,
    Fingerprint,
    check_key,
    check_sorted,
    truncate_hashes,
)
from bayesspec.report.saved_prior.hashing import (
    BASE,
    CHUNK_ROWS,
    MODULUS,
    HashArray,
    Projection,
    choose_anchor_width,
    compute_powers,
    count_occurrences,
    find_indices,
)
from bayesspec.report.saved_prior.row_store import DiskArray, RowStore

SIGNIFICANCE_LEVEL = 1e-3
"""A match is a repeat if chance explains it with a lower probability than this, over all earlier batches.

It is as strict as it can be while 20 rows of a 0/1 column with 3 ones are still recognised.
"""
# Under the hypothesis of an overlap, the probability that a sampled row recurs, given that its context does:
_SINGLE_ROW_RECURRENCE = 0.95  # in a context of one row, which may have been corrected;
_SHARED_RECURRENCE = 0.5  # and in a context of many rows, of which a sliding window keeps only some.
_INVERSE_BASE = pow(BASE, -1, MODULUS)


@dataclass(frozen=True, eq=False)
class Match:
    """Rows of `batch` among the new rows: all of them, or an estimated `row_count`. `location` says where."""

    batch: Batch
    row_count: int
    location: str
    is_estimate: bool = False


@dataclass(frozen=True, eq=False)
class _Candidate:
    """One fingerprint of `batch`. `is_widest` says that no comparable fingerprint of it has more columns."""

    batch: Batch
    fingerprint: Fingerprint
    is_widest: bool


def find_matches(store: RowStore, batches: Sequence[Batch]) -> list[Match]:
    """Return one match for each of `batches` whose rows are in the non-empty `store`."""
    min_bits = math.log2(len(batches) / SIGNIFICANCE_LEVEL)
    is_sorted = check_sorted(Projection(store, store.observed_columns, store.context_columns))
    matches: list[Match] = []
    for (observed_columns, context_columns), candidates in _group_candidates(store, batches).items():
        for part in (store, *store.files):
            matches += _match_whole(Projection(part, observed_columns, context_columns), candidates, min_bits)
        projection = Projection(store, observed_columns, context_columns)
        matches += _match_runs(projection, candidates, min_bits, is_sorted)
        matches += _match_samples(projection, candidates, min_bits)
    best_matches: dict[int, Match] = {}
    for match in sorted(matches, key=lambda match: match.is_estimate):
        best_matches.setdefault(id(match.batch), match)
    return list(best_matches.values())


def _group_candidates(store: RowStore, batches: Sequence[Batch]) -> dict[tuple[Sequence[str], ...], list[_Candidate]]:
    """Group the fingerprints of `batches` by the observed and context columns of `store` to compare them with."""
    groups = defaultdict(list)
    for batch in batches:
        comparable = {
            (batch.observed_columns, fingerprint.context_columns): fingerprint
            for fingerprint in batch.fingerprints
            if store.columns.keys() >= {*batch.observed_columns, *fingerprint.context_columns}
        }
        # If the likelihood's columns were renamed, those that it uses now take their place.
        comparable = comparable or {(store.observed_columns, store.context_columns): batch.fingerprints[0]}
        for number, (columns, fingerprint) in enumerate(comparable.items(), 1):
            groups[columns].append(_Candidate(batch, fingerprint, number == len(comparable)))
    return dict(groups.items())


def _match_whole(projection: Projection, candidates: Sequence[_Candidate], min_bits: float) -> Iterator[Match]:
    """Yield the `candidates` whose rows equal those of `projection` as a multiset, unless that may be a coincidence.

    It is none if all comparable columns agree and the order or a key column does too, or if an independent batch would
    match with a probability below ``2**-min_bits``.
    """
    candidates = [candidate for candidate in candidates if candidate.batch.row_count == len(projection.store)]
    if not candidates:
        return
    sequence_hash, multiset_hash = projection.compute_digests()
    for candidate in candidates:
        fingerprint = candidate.fingerprint
        is_identical = fingerprint.sequence_hash == sequence_hash
        is_conclusive = candidate.is_widest and (is_identical or fingerprint.has_key)
        bits = fingerprint.sequence_bits if is_identical and not fingerprint.is_sorted else fingerprint.multiset_bits
        if fingerprint.multiset_hash == multiset_hash and (is_conclusive or bits >= min_bits):
            location = f"all used rows of {projection.store.name}" + ("" if is_identical else ", in another order")
            yield Match(candidate.batch, candidate.batch.row_count, location)


def _match_runs(
    projection: Projection, candidates: Sequence[_Candidate], min_bits: float, is_sorted: bool
) -> Iterator[Match]:
    """Yield the `candidates` that are a contiguous run in `projection`, with `min_bits` of evidence.

    A sorted batch is contained in many a longer one, so it counts only at an end of rows that are not `is_sorted`.
    """
    row_count = len(projection.store)
    candidates = [candidate for candidate in candidates if candidate.batch.row_count < row_count]
    if not candidates:
        return
    has_key = check_key(projection)
    starts: dict[_Candidate, int | None] = {}
    interior_candidates = []
    with ExitStack() as stack:
        prefix_hashes = _store_prefix_hashes(projection, stack)
        for candidate in candidates:
            fingerprint = candidate.fingerprint
            last_start = row_count - candidate.batch.row_count
            is_conclusive = candidate.is_widest and fingerprint.has_key and has_key
            # Half of the probability is allowed to the two ends, and half to the other positions.
            if is_conclusive or (
                fingerprint.sequence_bits >= min_bits + 2 and not (fingerprint.is_sorted and is_sorted)
            ):
                starts[candidate] = _verify_starts(prefix_hashes, candidate, np.array([0, last_start]))
            is_implausible = fingerprint.sequence_bits >= min_bits + math.log2(2 * last_start)
            if starts.get(candidate) is None and (is_conclusive or (is_implausible and not fingerprint.is_sorted)):
                interior_candidates.append(candidate)
        for width in {choose_anchor_width(candidate.batch.row_count) for candidate in interior_candidates}:
            same_width = [
                candidate
                for candidate in interior_candidates
                if choose_anchor_width(candidate.batch.row_count) == width
            ]
            starts |= _search_anchors(prefix_hashes, same_width, width)
    for candidate, start in starts.items():
        if start is not None:
            stop = start + candidate.batch.row_count
            location = f"rows {start + 1:,} to {stop:,} of the {row_count:,} used rows of {projection.store.name}"
            yield Match(candidate.batch, candidate.batch.row_count, location)


def _store_prefix_hashes(projection: Projection, stack: ExitStack) -> DiskArray:
    """Write the polynomial hash of every prefix of `projection`, from the empty one, to a file in `stack`."""
    prefix_hashes = DiskArray(stack)
    totals = np.zeros(1, np.uint64)
    prefix_hashes.append_values(totals)
    for chunk in projection.iterate_chunks():
        totals = totals[-1] + np.cumsum(chunk.rows * compute_powers(BASE, chunk.offset, len(chunk.rows)))
        prefix_hashes.append_values(totals)
    return prefix_hashes


def _verify_starts(prefix_hashes: DiskArray, candidate: _Candidate, starts: NDArray[np.intp]) -> int | None:
    """Return the first of `starts` at which `prefix_hashes` show the whole run of `candidate`, if any."""
    row_count = candidate.batch.row_count
    starts = starts[(starts >= 0) & (starts + row_count < prefix_hashes.length)]
    lower, upper = prefix_hashes.read_values(np.array([starts, starts + row_count]))
    shifted_hashes = np.uint64(BASE) ** starts.astype(np.uint64) * np.uint64(candidate.fingerprint.sequence_hash)
    return next(iter(starts[upper - lower == shifted_hashes].tolist()), None)


def _search_anchors(prefix_hashes: DiskArray, candidates: Sequence[_Candidate], width: int) -> dict[_Candidate, int]:
    """Return the start of each of `candidates` found by a Rabin-Karp search of `prefix_hashes` for `width` rows."""
    by_anchor = defaultdict(list)
    for candidate in candidates:
        by_anchor[candidate.fingerprint.anchor_hash].append(candidate)
    anchors = np.array(sorted(by_anchor), np.uint64)
    starts: dict[_Candidate, int] = {}
    for offset in range(0, prefix_hashes.length - width, CHUNK_ROWS):
        prefixes = prefix_hashes.read_values(slice(offset, offset + CHUNK_ROWS + width))
        windows = (prefixes[width:] - prefixes[:-width]) * compute_powers(_INVERSE_BASE, offset, len(prefixes) - width)
        hits = np.flatnonzero(find_indices(anchors, windows) >= 0)
        hits = hits[np.argsort(windows[hits], kind="stable")]
        hit_anchors, first_indices = np.unique(windows[hits], return_index=True)
        bounds = pairwise([*first_indices.tolist(), len(hits)])
        for anchor, (first, last) in zip(hit_anchors.tolist(), bounds, strict=True):
            for candidate in (match for match in by_anchor[anchor] if match not in starts):
                positions = offset + hits[first:last] - candidate.fingerprint.anchor_offset
                if (start := _verify_starts(prefix_hashes, candidate, positions)) is not None:
                    starts[candidate] = start
    return starts


def _match_samples(projection: Projection, candidates: Sequence[_Candidate], min_bits: float) -> Iterator[Match]:
    """Yield the `candidates` whose sampled rows recur in `projection`, with `min_bits` of evidence.

    A design recurs in independent batches, but a date does not. So if the contexts include a date, it is conclusive
    that every sampled row whose context recurs does so with the same count.
    """
    has_date = not projection.store.date_columns.isdisjoint(projection.context_columns)
    samples = {candidate: np.frombuffer(candidate.fingerprint.sample, SAMPLE_DTYPE) for candidate in candidates}
    pooled = np.concatenate(list(samples.values()))
    contexts: HashArray = np.unique(pooled["context"]).astype(np.uint64)
    rows: HashArray = np.unique(pooled["row"]).astype(np.uint64)
    context_counts = np.zeros(len(contexts), np.intp)
    row_counts = np.zeros(len(rows), np.intp)
    for chunk in projection.iterate_chunks():
        context_counts += count_occurrences(contexts, truncate_hashes(chunk.contexts))
        row_counts += count_occurrences(rows, truncate_hashes(chunk.rows))
    for candidate, sample in samples.items():
        context_sizes = context_counts[np.searchsorted(contexts, sample["context"])]
        is_comparable = context_sizes > 0
        is_recurring = is_comparable & (row_counts[np.searchsorted(rows, sample["row"])] == sample["count"])
        if not is_recurring.any():
            continue
        bits = _compute_overlap_bits(
            sample[is_comparable], context_sizes[is_comparable], is_recurring[is_comparable], candidate.is_widest
        )
        is_conclusive = has_date and candidate.is_widest and is_recurring[is_comparable].all()
        if is_conclusive or bits >= min_bits:
            row_count = min(round(candidate.batch.row_count * is_recurring.mean()), len(projection.store))
            location = f"in {projection.store.name}, which has {is_recurring.sum()} of {len(sample)} sampled rows"
            yield Match(candidate.batch, row_count, location, is_estimate=True)


def _compute_overlap_bits(
    sample: NDArray[np.void], context_sizes: NDArray[np.intp], is_recurring: NDArray[np.bool_], is_widest: bool
) -> float:
    """Return log2 of the likelihood ratio of an overlap to chance, which bounds the chance by Markov's inequality.

    Each row of `sample` has a context with `context_sizes` new rows, and `is_recurring` with the same count or not.
    Unless `is_widest`, other columns have told the batches apart, so a changed row in its own context rules it out.
    """
    counts = np.minimum(sample["count"], context_sizes)
    # The binomial probability of the same count. For a repeated row it is taken at its maximum over the frequency.
    frequencies = np.minimum(np.where(counts > 1, 1.0, sample["frequency"]), counts / context_sizes)
    other_counts = context_sizes - counts
    log_choices = gammaln(context_sizes + 1) - gammaln(counts + 1) - gammaln(other_counts + 1)
    probabilities = np.exp(log_choices + xlogy(counts, frequencies) + xlog1py(other_counts, -frequencies))
    # The count of a context's majority follows from its other counts.
    probabilities[(counts > 1) & (counts >= other_counts)] = 1.0
    single_row_recurrence = _SINGLE_ROW_RECURRENCE if is_widest else 1.0
    recurrences = _SHARED_RECURRENCE + (single_row_recurrence - _SHARED_RECURRENCE) / context_sizes
    with np.errstate(divide="ignore"):
        return float(np.log2(np.where(is_recurring, recurrences / probabilities, 0.0) + 1 - recurrences).sum())
