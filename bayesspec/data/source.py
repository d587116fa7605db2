"""The interface that every data source implements, and the records that it exchanges."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bayesspec.errors import Span
from bayesspec.expressions import ONE, Aggregate, Term, apply_operation
from bayesspec.numerics.array_types import FloatArray


@dataclass(frozen=True)
class GroupedAggregates:
    """The result of a GROUP BY, as arrays of shape ``(group_count,)`` in any order. No keys give exactly one group."""

    group_count: int
    keys: Mapping[Term, np.ndarray]
    values: Mapping[Aggregate, FloatArray]


@dataclass(frozen=True)
class RowLocation:
    """A row's description for messages, such as `line 7 of visits.csv`, and its values of the requested columns."""

    description: str
    values: Mapping[Term, Any]
    span: Span | None = None
    """The position of the row in the spec, for inline data."""


class Source(ABC):
    """A table. Expressions read its columns through `number` and `label` leaves, whose `value[1]` is the column name.

    Numbers are returned as float64, with NaN for an empty or `NA` cell. Labels are returned as object arrays of trimmed
    `str`, with "" for an empty cell. In a column read as `number`, a cell that is neither missing nor a number raises
    a `SpecError` that names it. Entirely empty rows are skipped.

    Conditions use SQL's three-valued logic: a comparison with NaN is unknown, also under `not`, and selects no row. An
    aggregate is unspecified if its expression is NaN in a selected row, so callers also count the rows that fail
    `finite`.
    """

    description: str
    """The table's name in messages and reports. It never contains a password."""
    columns: Sequence[str]
    files: Sequence[Path] = ()
    """The local files that the table is read from, which no sink may overwrite."""
    is_in_memory = False
    _exclusion_condition = ~ONE
    """True in the rows for which the row filter is false, as opposed to true or unknown."""

    @abstractmethod
    def aggregate(self, keys: Sequence[Term], aggregates: Sequence[Aggregate], where: Term) -> GroupedAggregates:
        """Compute aggregates for each group of rows.

        Parameters
        ----------
        keys
            What to group by: `label` leaves, or expressions that are a number in every row and are returned as labels.
        aggregates
            The reductions to compute.
        where
            The condition that selects the rows.

        Returns
        -------
        One entry for each combination of `keys` that occurs in the selected rows.
        """

    @abstractmethod
    def batches(self, columns: Sequence[Term], where: Term) -> Iterator[Mapping[Term, np.ndarray]]:
        """Stream the selected rows in table order, in batches of bounded size.

        Parameters
        ----------
        columns
            The expressions to evaluate, at least one. Each batch maps them to arrays of shape ``(row_count,)``.
        where
            The condition that selects the rows.
        """

    @abstractmethod
    def locate(self, condition: Term, columns: Sequence[Term]) -> RowLocation:
        """Find the first row that satisfies a condition, for an error message.

        Parameters
        ----------
        condition
            A condition that at least one row satisfies.
        columns
            The expressions whose values in that row are returned.
        """

    def describe_row(self, row_index: int) -> str:
        """Return a phrase for messages, such as `row 7 of visits`, for the row with the zero-based `row_index`."""
        return f"row {row_index + 1} of {self.description}"

    def set_row_filter(self, condition: Term) -> None:
        """Record the spec's row filter, so that invalid numbers raise no error in rows where `condition` is false.

        This does not filter the results of queries.
        """
        self._exclusion_condition = apply_operation("where", ~condition, 1, 0)

    def get_progress(self) -> float | None:
        """Return the completed fraction of the running scan, or None if it is not known. Any thread may call this."""
        return None

    def disconnect(self) -> None:  # noqa: B027
        """Release connections, threads and locks once the results are computed. Only plots may still request rows."""

    def close(self) -> None:  # noqa: B027
        """Release connections and temporary files."""


@dataclass(frozen=True)
class Request:
    """A source call such as `read("visits.csv", delimiter=";")`, without its `where=`, which the caller applies."""

    arguments: Sequence[str | float]
    options: Mapping[str, str | float]
    required_columns: frozenset[str]
    """The names that the spec uses but does not declare. The header is the first line with the most of them."""
    base_directory: Path
    """The directory against which relative paths are resolved."""
    databases: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Connection URLs from `--db`, by name."""
    span: Span | None = None


@dataclass(frozen=True)
class SourceKind:
    """A function that a spec can call under `data`, such as `read` or `sql`."""

    name: str
    open: Callable[[Request], Source]
    options: tuple[str, ...] = ()
    """The names of the keyword options that the function accepts."""
