"""The public `Report`, which adds mapping access and conversions to the content of a run."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bayesspec.errors import suggest_closest_name
from bayesspec.report import console, json_format, long_table
from bayesspec.report.result import Result
from bayesspec.results import ReportContent

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False, repr=False)
class Report(ReportContent, Mapping[str, Result]):
    """The results of a run, as a mapping from query name to `Result`, in the order of the spec.

    The attributes `title`, `warnings`, `models`, `rows` (the row counts of the data) and `provenance` describe the run.
    """

    results: Mapping[str, Result]
    saved_prior: Callable[[], str]
    """Returns the joint posterior as the text of a saved prior. Raises `NoAnswer` if it has no closed form."""

    def __getitem__(self, name: str) -> Result:
        if name not in self.results:
            raise KeyError(f"No query is named `{name}`. {suggest_closest_name(str(name), self.results, 'queries')}")
        return self.results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    @property
    def passed(self) -> bool:
        """Whether every `require` was met. One without an answer, or without rows, was not."""
        requirements = (result for result in self.values() if "passed" in result.columns)
        return all(len(result) > 0 and all(result["passed"]) for result in requirements)

    def to_dict(self) -> dict[str, Any]:
        """Return the document of `to_json` as Python values."""
        return json.loads(self.to_json())

    def to_json(self) -> str:
        """Return the report as strict JSON, in format 1."""
        return json_format.render_report(self)

    def to_frame(self) -> pandas.DataFrame:
        """Return all results in one long pandas data frame: the column `query`, then the keys, then the values."""
        return long_table.build_dataframe(list(self.values()))

    def __repr__(self) -> str:
        return console.render_report(self)

    def _repr_html_(self) -> str:
        """Return the HTML report for a notebook. The import is deferred because matplotlib is slow to load."""
        from bayesspec.report.html import render_fragment

        return render_fragment(self)
