"""The rows that a likelihood uses, as canonical cells that do not depend on the container, in temporary files."""

import re
import tempfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from bayesspec.data import Source, cell_parsing
from bayesspec.data.column_matching import normalize_column_name
from bayesspec.data.computed_columns import ComputedColumnSource
from bayesspec.errors import SpecError
from bayesspec.expressions import ONE, Term, apply_operation, find_leaves
from bayesspec.expressions.aggregates import count
from bayesspec.model.compiler import CompiledModels
from bayesspec.model.graph import COLUMN_OPS, find_dimensions
from bayesspec.model.tensors import flatten_elements
from bayesspec.numerics.array_types import FloatArray

MAX_OTHER_COLUMNS = 16  # Bounds the scan of a wide table. Identifiers and dates are usually among the first columns.
EXACT_INTEGER_BOUND = 2.0**53  # A float64 rounds larger identifiers into each other, so they are treated as text.
_DROPPED_BITS = 16  # Leaves 11 significant digits of a fraction, fewer than spreadsheets and CSV writers keep.
_TEXT_SCALE = 2.0**64  # Moves the checksum of a text above EXACT_INTEGER_BOUND without rounding it.
_SEPARATOR = "\0"
_DECIMAL_COMMA = re.compile(r",(?=[0-9]+(?:\0|$))")
_DATE_PATTERN = re.compile(r"[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}|[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{4}")
# Each pattern begins with a literal, which `re` searches for quickly.
_DATE_REPLACEMENTS = (
    (re.compile(r"/(?<=[0-9]{4}/)([0-9]{2})/"), r"-\1-"),
    (re.compile(r"T(?<=-[0-9]{2}T)"), " "),
    (re.compile(r"\.(?<=:[0-9]{2}\.)0+(?![0-9])"), ""),
    (re.compile(r"Z(?<=[0-9]Z)(?=\0|$)"), "+00:00"),
    (re.compile(r" 00:00:00(?=\0|$)"), ""),
)


class DiskArray:
    """An array of 8-byte items in an unnamed temporary file, which is closed with `stack`."""

    def __init__(self, stack: ExitStack) -> None:
        """Create an empty temporary file that is closed with `stack`."""
        self._file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self.length = 0

    def append_values(self, values: NDArray[np.float64 | np.uint64]) -> None:
        """Write `values` at the end of the file."""
        self._file.write(values.tobytes())
        self._file.flush()
        self.length += len(values)

    def read_values(self, index: slice | NDArray[np.intp]) -> NDArray[np.uint64]:
        """Return a copy of the bits at `index`. The mapping is released, so resident memory stays bounded."""
        return np.array(np.memmap(self._file, np.uint64, "r", shape=self.length)[index])


@dataclass(frozen=True, eq=False)
class RowStore:
    """The rows `start` to `stop` of a table's used rows. Column names are case-folded."""

    name: str
    columns: Mapping[str, DiskArray]
    observed_columns: tuple[str, ...]
    context_columns: tuple[str, ...]
    """The remaining columns that the likelihood uses."""
    other_columns: tuple[str, ...]
    date_columns: frozenset[str]
    start: int
    stop: int
    files: Sequence[RowStore] = ()
    """The rows of each file, if the table has several."""

    def __len__(self) -> int:
        return self.stop - self.start

    def read_column(self, column: str, offset: int, max_row_count: int) -> FloatArray:
        """Return up to `max_row_count` canonical cells of `column`, from the row at `offset`."""
        start = self.start + offset
        return self.columns[column].read_values(slice(start, min(start + max_row_count, self.stop))).view(np.float64)


@contextmanager
def open_rows(models: CompiledModels, table: str, extra_columns: Collection[str]) -> Iterator[RowStore]:
    """Scan the rows of `table` that `models` use once, including any of `extra_columns` that it has."""
    source = models.tables.sources[table]
    condition = models.table_filters[table] & apply_operation(
        "or", *(line.included_rows for line in models.get_likelihood_factors() if line.table == table)
    )
    used, observed = _find_used_columns(models, table)
    unused = {name: Term("label", value=(table, column)) for name, column in _list_stored_columns(source).items()}
    unused = {name: leaf for name, leaf in unused.items() if name not in used}
    other_columns = list(unused)[:MAX_OTHER_COLUMNS]
    unused = {name: leaf for name, leaf in unused.items() if name in other_columns or name in extra_columns}
    try:
        with ExitStack() as stack:
            try:
                columns, date_columns = _store_columns(source, used | unused, condition, stack)
            except SpecError:
                # An unreadable column that the spec does not use must not fail the run.
                readable = {name: leaf for name, leaf in unused.items() if _is_readable(source, leaf, used, condition)}
                columns, date_columns = _store_columns(source, used | readable, condition, stack)
            rows = RowStore(
                name=source.description,
                columns=columns,
                observed_columns=tuple(sorted(observed)),
                context_columns=tuple(sorted(used.keys() - observed)),
                other_columns=tuple(sorted(columns.keys() & other_columns)),
                date_columns=frozenset(date_columns),
                start=0,
                stop=next(iter(columns.values())).length,
            )
            yield replace(rows, files=_split_into_files(rows, models, table, condition))
    except OSError as error:
        cause = f"cannot write the row hashes of {source.description} to the temporary directory: {error.strerror}"
        raise SpecError(cause, fix="Free disk space there, or set TMPDIR to another directory.") from None


def _list_stored_columns(source: Source) -> dict[str, str]:
    """Map folded names to the columns of `source`, without computed, unnamed and ambiguous columns."""
    computed = source.computed_columns if isinstance(source, ComputedColumnSource) else {}
    occurrences = Counter(map(normalize_column_name, source.columns))
    return {
        normalize_column_name(name): name
        for name in source.columns
        if name and occurrences[normalize_column_name(name)] == 1 and name not in computed
    }


def _find_used_columns(models: CompiledModels, table: str) -> tuple[dict[str, Term], set[str]]:
    """Return the leaf of each stored column of `table` that `models` read, and the observed columns' names."""
    source = models.tables.sources[table]
    computed = source.computed_columns if isinstance(source, ComputedColumnSource) else {}

    def list_stored_leaves(terms: Sequence[Term]) -> list[Term]:
        """Return the column leaves of `terms`, with those of its rule in place of a computed column."""
        leaves = find_leaves(terms, *COLUMN_OPS)
        rules = [computed[leaf.value[1]].definition for leaf in leaves if leaf.value[1] in computed]
        return [leaf for leaf in leaves if leaf.value[1] not in computed] + (list_stored_leaves(rules) if rules else [])

    lines = [line for line in models.get_likelihood_factors() if line.table == table]
    terms = [term for line in lines for term in (*line.get_expressions(), line.row_filter)]
    terms += filter(
        None,
        (models.tables.get_column(table, name, "label") for name in (*models.group_columns, *find_dimensions(terms))),
    )
    observed_terms = [term for line in lines for term in flatten_elements(line.observed)]
    observed_terms += [
        figure for line in lines if line.summary_statistics for _, figure in line.summary_statistics.statistics
    ]
    # "number" sorts after "label", so a column that is read both ways is kept as a number.
    used = {
        normalize_column_name(leaf.value[1]): leaf
        for leaf in sorted(list_stored_leaves(terms), key=lambda leaf: leaf.op)
    }
    return used, {normalize_column_name(leaf.value[1]) for leaf in list_stored_leaves(observed_terms)}


def _is_readable(source: Source, leaf: Term, used: Mapping[str, Term], condition: Term) -> bool:
    """Return whether `source` can read `leaf` beside the `used` columns, in the rows that satisfy `condition`."""
    try:
        for _ in source.batches([*used.values(), leaf], condition):
            pass
    except SpecError:
        return False
    return True


def _store_columns(
    source: Source, leaves: Mapping[str, Term], condition: Term, stack: ExitStack
) -> tuple[dict[str, DiskArray], set[str]]:
    """Write the canonical cells of `leaves`, in the rows of `source` that satisfy `condition`, to files in `stack`.

    Return the files by column name, and the names of the columns that hold dates.
    """
    columns = {name: DiskArray(stack) for name in leaves}
    date_columns = set()
    for batch in source.batches(list(leaves.values()), condition):
        for name, leaf in leaves.items():
            numbers = _encode_labels(batch[leaf]) if leaf.op == "label" else batch[leaf]
            columns[name].append_values(_round_numbers(numbers))
            if leaf.op == "label" and _DATE_PATTERN.match(next(filter(None, batch[leaf]), "")):
                date_columns.add(name)
    return columns, date_columns


def _round_numbers(numbers: FloatArray) -> FloatArray:
    """Return `numbers` with one bit pattern for zero, one for NaN, and fractions rounded by `_DROPPED_BITS`."""
    numbers = np.where(np.isnan(numbers), np.inf, numbers) + 0.0
    rounded = (numbers.view(np.uint64) + (1 << _DROPPED_BITS - 1)) >> _DROPPED_BITS << _DROPPED_BITS
    return np.where(numbers == np.floor(numbers), numbers, rounded.view(np.float64))


def _encode_labels(labels: NDArray[np.object_]) -> FloatArray:
    """Return the value of each of `labels` that is a number or a truth value, and a scaled checksum of any other."""
    texts, codes = cell_parsing.factorize_values(labels.tolist())
    if not texts:
        return np.empty(0)
    joined_text = _SEPARATOR.join(texts)
    if joined_text.count(_SEPARATOR) >= len(texts):
        joined_text = _SEPARATOR.join(text.replace(_SEPARATOR, "") for text in texts)
    joined_text = _DECIMAL_COMMA.sub(".", normalize("NFC", joined_text))
    for pattern, replacement in _DATE_REPLACEMENTS:
        joined_text = pattern.sub(replacement, joined_text)
    texts = joined_text.split(_SEPARATOR)
    parsed = cell_parsing.PLAIN_NUMBER_FORMAT.parse_numbers(texts)
    numbers = np.array([np.inf if number is None else number for number in parsed])
    is_text = np.abs(numbers) >= EXACT_INTEGER_BOUND
    if is_text.any():
        encoded = joined_text.encode(errors="backslashreplace").split(_SEPARATOR.encode())
        checksums = np.fromiter(map(zlib.crc32, encoded), np.float64, len(encoded))
        numbers = np.where(is_text, (checksums + 1) * _TEXT_SCALE, numbers)
    return numbers[codes]


def _split_into_files(rows: RowStore, models: CompiledModels, table: str, condition: Term) -> list[RowStore]:
    """Return the non-empty part of `rows` from each file of `table` in `models`. Used rows satisfy `condition`."""
    source = models.tables.sources[table]
    if len(source.files) < 2 or table not in models.tables.file_openers or not len(rows):
        return []
    row_counts = []
    for path in source.files:
        try:
            file_source = models.tables.file_openers[table](path)
        except SpecError:
            return []
        try:
            row_counts.append(int(file_source.aggregate([], [count()], ONE).values[count()].sum()))
        finally:
            file_source.close()
    file_ends = np.cumsum(row_counts)
    used_ends = np.zeros_like(file_ends)
    offset = 0
    indicator = apply_operation("where", condition, 1, 0)
    for batch in source.batches([indicator], ONE):
        used_indices = offset + np.flatnonzero(batch[indicator])
        used_ends += np.searchsorted(used_indices, file_ends)
        offset += len(batch[indicator])
    if offset != file_ends[-1]:
        return []
    bounds = zip(source.files, [0, *used_ends.tolist()], used_ends.tolist(), strict=False)
    return [replace(rows, name=path.name, start=start, stop=stop) for path, start, stop in bounds if stop > start]
