"""Match column names between a spec and a table, and between the headers of several files."""

import unicodedata
from collections.abc import Iterable, Sequence

from bayesspec.data.source import Source
from bayesspec.errors import SpecError


def normalize_column_name(name: str) -> str:
    """Return `name` in Unicode form NFC, case-folded, trimmed, and with each run of whitespace as one space."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def find_column(source: Source, name: str) -> str | None:
    """Return the column of `source` that equals `name`, exactly or else after normalization, or None.

    Raises `SpecError` if several columns match.
    """
    matches = [column for column in source.columns if column == name]
    if not matches:
        normalized_name = normalize_column_name(name)
        matches = [column for column in source.columns if normalize_column_name(column) == normalized_name]
    if len(matches) < 2:
        return matches[0] if matches else None
    if len(set(matches)) == 1:
        cause = f"{source.description} has {len(matches)} columns named `{matches[0]}`"
        raise SpecError(cause, fix="Give each column a name of its own.")
    choices = " or ".join(f"`{column}`" for column in matches)
    raise SpecError(f"`{name}` could be the column {choices} of {source.description}", fix="Spell it exactly.")


def align_headers(headers: Iterable[Sequence[str]]) -> tuple[list[str], list[dict[str, int]]]:
    """Return the union of the columns in `headers`, and for each header a map from column name to field index.

    Names that are equal after normalization take their first spelling. A name that one header repeats is listed
    again, so that `find_column` reports it as ambiguous.
    """
    columns: list[str] = []
    column_indices_by_file = []
    for header in headers:
        first_spellings = {normalize_column_name(column): column for column in columns if column not in header}
        names = [name if name in columns else first_spellings.get(normalize_column_name(name), name) for name in header]
        previous_columns = set(columns)
        columns += [
            name for i, name in enumerate(names) if name and (name not in previous_columns or name in names[:i])
        ]
        column_indices_by_file.append({name: i for i, name in enumerate(names)})
    return columns, column_indices_by_file
