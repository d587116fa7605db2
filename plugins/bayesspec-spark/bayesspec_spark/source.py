"""The Spark SQL dialect, and the source that runs queries in a Spark session."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from uuid import uuid4

import numpy as np
from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession, types

from bayesspec.plugin import Column, Dialect, Kind, Span, SpecError, SqlSource, as_arrays

SPARK_DIALECT = Dialect(
    "spark",
    text="STRING",
    # In a quoted literal, Spark would interpret backslashes and ${variables}.
    quote=lambda text: f"CAST(X'{text.encode().hex()}' AS STRING)",
    trim="BTRIM({0}, {spaces})",
    opaque="CASE WHEN MONOTONICALLY_INCREASING_ID() >= 0 THEN {0} END",
    row_number="CAST(NULL AS DOUBLE)",
)
_BATCH_ROW_COUNT = 1 << 15  # Bounds the memory used by Spark's row objects.
# The first matching base class applies.
_COLUMN_TYPE_BY_SPARK_TYPE: dict[type, Kind] = {
    types.BooleanType: "boolean",
    types.StringType: "text",
    types.IntegralType: "integer",
    types.DecimalType: "integer",
    types.FractionalType: "float",
    types.TimestampType: "timestamp",
    types.TimestampNTZType: "timestamp",
    types.DataType: "other",
}


class SparkSource(SqlSource):
    """The table or view `name` in the active Spark session. Errors point to `span` in the spec."""

    dialect = SPARK_DIALECT

    def __init__(self, name: str, span: Span | None) -> None:
        self.description = f"the Spark table `{name}`"
        self._span = span
        self.table = f"bayesspec_{uuid4().hex}"
        with self._translate_errors():
            self._session = SparkSession.builder.getOrCreate()
            # Spark would interpret a name that is not in the catalog, such as csv.secrets, as a path.
            if not self._session.catalog.tableExists(name):
                raise SpecError(f"Spark has no table or view `{name}`", span)
            data_frame = self._session.table(name)
            # The view renames the columns to f0, f1, ..., so that queries need no quoted identifiers.
            data_frame.toDF(*(f"f{i}" for i in range(len(data_frame.columns)))).createTempView(self.table)
        self.columns = data_frame.columns
        self.stored = {
            field.name: Column(f"f{i}", _get_column_type(field.dataType)) for i, field in enumerate(data_frame.schema)
        }

    def stream(self, sql: str, is_text_column: Sequence[bool]) -> Iterator[list[np.ndarray]]:
        """Run `sql`, and yield batches of columns: object arrays where `is_text_column` is true, or else floats."""
        with self._translate_errors():
            rows = self._session.sql(sql).toLocalIterator()
            while batch := list(islice(rows, _BATCH_ROW_COUNT)):
                yield as_arrays(batch, is_text_column)

    def close(self) -> None:
        """Drop the temporary view. The Spark session stays open."""
        self._session.catalog.dropTempView(self.table)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert Spark and Py4J errors in the block to `SpecError`."""
        try:
            yield
        except (PySparkException, Py4JError) as error:
            raise SpecError(f"cannot read {self.description}: {str(error).splitlines()[0]}", self._span) from None


def _get_column_type(data_type: types.DataType) -> Kind:
    """Return the column type that corresponds to Spark's `data_type`."""
    return next(column_type for base, column_type in _COLUMN_TYPE_BY_SPARK_TYPE.items() if isinstance(data_type, base))
