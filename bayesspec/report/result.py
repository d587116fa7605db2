"""The public `Result`, which adds row and column access, conversions and plots to a `ReportTable`."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesspec.errors import SpecError, suggest_closest_name
from bayesspec.report import console, json_format, long_table
from bayesspec.results import ReportTable

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure


class Result(ReportTable):
    """The result of one query: a table with a row for each level, group or model."""

    def __len__(self) -> int:
        return self.row_count

    def __getitem__(self, name: str) -> np.ndarray:
        """Return the column `name`, or the key of that name if there is no such column. Shape ``(row_count,)``."""
        columns = {**self.keys, **self.columns}
        if name not in columns:
            raise KeyError(
                f"`{self.name}` has no column `{name}`. {suggest_closest_name(str(name), columns, 'columns')}"
            )
        return columns[name]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.rows)

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """The rows as in the JSON output, except that an infinite value is Python's `inf`."""
        return json_format.to_python_rows(self)

    @property
    def value(self) -> float | None:
        """The single value of a one-row value query, or None if it does not exist. Other results raise `SpecError`."""
        if "value" not in self.columns:
            raise SpecError(
                f"`{self.name}` has no single value: its columns are {', '.join(self.columns)}",
                fix=f"Take one, as in result[{next(iter(self.columns))!r}], or use result.rows.",
            )
        if len(self) != 1:
            raise SpecError(
                f"`{self.name}` has no single value: it has {len(self):,} rows",
                fix="Use result['value'] for all of them, or result.rows.",
            )
        return self.rows[0]["value"]

    def to_frame(self) -> pandas.DataFrame:
        """Return the keys and the columns as a pandas data frame."""
        return long_table.build_dataframe([self]).drop(columns="query")

    def plot(self) -> Figure:
        """Return the plot for this query as a matplotlib figure. Raises `SpecError` if there are no numbers to plot."""
        from bayesspec.report.plots import plot_result

        return plot_result(self)

    def __repr__(self) -> str:
        return console.render_result(self)

    def _repr_html_(self) -> str:
        """Return the result as HTML for a notebook. The import is deferred because matplotlib is slow to load."""
        from bayesspec.report.html import render_result

        return render_result(self)
