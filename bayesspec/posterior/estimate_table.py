"""The estimates of an expression for every result row, which are filled in by subsets of rows."""

from dataclasses import dataclass

import numpy as np

from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.numerics.array_types import FloatArray, IndexArray
from bayesspec.posterior.result_table import ResultTable, build_missing_values
from bayesspec.results import InferenceMethod

type EstimateColumns = dict[str, np.ndarray]
"""Float or object arrays of shape ``(element_count, row_count)``. An element is, for example, one of many quantiles."""


def pad_elements(values: np.ndarray, element_count: int) -> np.ndarray:
    """Extend the first axis of the 2-D array `values` with missing values, to at least `element_count`."""
    missing_count = element_count - len(values)
    if missing_count <= 0:
        return values
    return np.concatenate([values, build_missing_values(values, (missing_count, values.shape[1]))])


@dataclass
class EstimateTable:
    """Estimates and their error, shape ``(element_count or 1, row_count)``, for each row of `row_keys`."""

    row_keys: KeyedTable
    columns: EstimateColumns
    error: FloatArray
    method: InferenceMethod = "exact"
    effective_draws: float | None = None

    def set_rows(self, row_indices: IndexArray, columns: EstimateColumns, error: FloatArray) -> None:
        """Store `columns` and `error` in the rows at `row_indices`, padding where the element counts differ."""
        for name, values in columns.items():
            if name not in self.columns:
                self.columns[name] = build_missing_values(values, (1, len(self.row_keys)))
            self.columns[name] = pad_elements(self.columns[name], len(values))
            self.columns[name][:, row_indices] = pad_elements(values, len(self.columns[name]))
        self.error = pad_elements(self.error, len(np.atleast_2d(error)))
        has_several_elements = np.ndim(error) > 1 and len(error) > 1
        self.error[:, row_indices] = pad_elements(error, len(self.error)) if has_several_elements else error

    def to_result_table(self) -> tuple[ResultTable, IndexArray]:
        """Return a table with one row for each element of each row, and the element index of each of its rows."""
        element_count = max(map(len, self.columns.values()))
        row_indices, element_indices = np.divmod(np.arange(len(self.row_keys) * element_count), element_count)

        def flatten_column(values: np.ndarray) -> np.ndarray:
            return pad_elements(values, element_count).T.ravel() if len(values) > 1 else values[0][row_indices]

        columns = {name: flatten_column(values) for name, values in self.columns.items()}
        row_keys = self.row_keys.take_rows(row_indices)
        result = ResultTable(row_keys, columns, self.method, flatten_column(self.error), self.effective_draws)
        return result, element_indices
