"""The byte digests that format 1 lists under `counted`. They are checked and carried forward, and never created."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bayesspec.data import Source
from bayesspec.expressions import ONE, Term, find_leaves
from bayesspec.expressions.aggregates import count
from bayesspec.model.compiler import CompiledModels
from bayesspec.model.dataset.scanner import list_used_tables
from bayesspec.model.graph import COLUMN_OPS, find_dimensions

_READ_CHUNK_SIZE = 1 << 20  # Bytes; bounds the memory used for a large file.
_MIN_PREFIX_LINE_COUNT = 10  # Two independent batches can have the same header and first few rows.


@dataclass(frozen=True)
class DataDigest:
    """The SHA-256 digest of a file of `byte_count` bytes or, if that is None, of the used values of a table."""

    name: str
    sha256: str
    byte_count: int | None = None


def find_repeated_data(
    models: CompiledModels, earlier_digests: Sequence[DataDigest]
) -> Iterator[tuple[str, DataDigest, bool]]:
    """Find the files and the in-memory tables of `models` that match one of `earlier_digests`.

    Yield the current name, the earlier digest, and whether only a prefix matches because the file has grown.
    """
    earlier_by_hash = {digest.sha256: digest for digest in earlier_digests}
    byte_counts = {digest.byte_count for digest in earlier_digests if digest.byte_count}
    for path in _find_data_files(models):
        *prefix_digests, file_digest = _hash_file_prefixes(path, byte_counts)
        for digest in (file_digest, *prefix_digests):
            if digest.sha256 in earlier_by_hash:
                yield str(path), earlier_by_hash[digest.sha256], digest is not file_digest
    if any(digest.byte_count is None for digest in earlier_digests):
        for digest in _hash_in_memory_tables(models):
            if digest.sha256 in earlier_by_hash:
                yield digest.name, earlier_by_hash[digest.sha256], False


def _find_data_files(models: CompiledModels) -> list[Path]:
    """Return the distinct files of the non-empty tables that `models` use."""
    sources = [models.tables.sources[table] for table in list_used_tables(models)]
    paths = (path for source in sources if source.files and _has_rows(source) for path in source.files)
    return list(dict.fromkeys(paths))


def _has_rows(source: Source) -> bool:
    """Return whether the files of `source` have data rows. Large files are assumed to, without a scan.

    Files with only a header are identical, but are not a repeated batch.
    """
    if sum(path.stat().st_size for path in source.files) > _READ_CHUNK_SIZE:
        return True
    return bool(source.aggregate([], [count()], ONE).values[count()].sum())


def _hash_file_prefixes(path: Path, byte_counts: Collection[int]) -> Iterator[DataDigest]:
    """Yield the digest of each prefix of `path` with one of `byte_counts`, shortest first, then of the whole file.

    Prefixes of only a few lines are skipped.
    """
    hasher = hashlib.sha256()
    file_size = path.stat().st_size
    prefix_sizes = sorted(byte_count for byte_count in byte_counts if byte_count < file_size)
    offset = 0
    line_count = 0
    with open(path, "rb") as file:
        for end in [*prefix_sizes, file_size]:
            while offset < end and (chunk := file.read(min(_READ_CHUNK_SIZE, end - offset))):
                hasher.update(chunk)
                offset += len(chunk)
                if line_count < _MIN_PREFIX_LINE_COUNT:
                    line_count += chunk.count(b"\n")
            if end == file_size or line_count >= _MIN_PREFIX_LINE_COUNT:
                yield DataDigest(path.name, hasher.hexdigest(), offset)


def _hash_in_memory_tables(models: CompiledModels) -> Iterator[DataDigest]:
    """Yield a digest for each non-empty inline list, data frame or standard input of `models`, but no database."""
    for table in list_used_tables(models):
        source = models.tables.sources[table]
        is_local = source.is_in_memory or source.description == "standard input"
        if not is_local or source.files:
            continue
        sha256 = _hash_columns(source, _find_used_columns(models, table), models.table_filters[table])
        if sha256:
            yield DataDigest(source.description, sha256)


def _find_used_columns(models: CompiledModels, table: str) -> list[Term]:
    """Return the column leaves of `table` that the likelihoods of `models` read or group by, sorted by name."""
    expressions = [
        expression
        for factor in models.get_likelihood_factors()
        if factor.table == table
        for expression in (*factor.get_expressions(), factor.row_filter)
    ]
    key_names = (*models.group_columns, *find_dimensions(expressions))
    label_columns = [models.tables.get_column(table, name, "label") for name in key_names]
    columns = {*find_leaves(expressions, *COLUMN_OPS), *filter(None, label_columns)}
    return sorted(columns, key=lambda leaf: (leaf.value[1], leaf.op))


def _hash_columns(source: Source, columns: Sequence[Term], row_filter: Term) -> str | None:
    """Return the hex SHA-256 of `columns` in the rows of `source` that pass `row_filter`, or None without values."""
    if not columns:
        return None
    hashers = {column: hashlib.sha256() for column in columns}
    is_empty = True
    for batch in source.batches(columns, row_filter):
        for column, hasher in hashers.items():
            values = batch[column]
            is_empty = is_empty and not len(values)
            if column.op == "label":
                hasher.update("".join(f"{label}\0" for label in values).encode(errors="backslashreplace"))
            else:
                hasher.update(np.where(np.isnan(values), np.inf, values).astype("<f8").tobytes())
    if is_empty:
        return None
    return hashlib.sha256(b"".join(hasher.digest() for hasher in hashers.values())).hexdigest()
