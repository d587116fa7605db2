"""The base class of sources whose rows are aggregated by an SQL engine."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import numpy as np

from bayesspec.data import cell_parsing
from bayesspec.data.source import GroupedAggregates, RowLocation, Source
from bayesspec.data.sql.aggregation_strategies import AggregationPlanner, AggregationStrategy
from bayesspec.data.sql.columns import NUMERIC_COLUMN_TYPES, Column, SqlRelation
from bayesspec.data.sql.compiler import INVALID_NUMBER_OP, SqlCompiler
from bayesspec.data.sql.dialects import Dialect
from bayesspec.data.sql.group_by import PrecisionLossError, is_count_aggregate
from bayesspec.expressions import ONE, Aggregate, Term, apply_operation, find_leaves

SAMPLE_ROW_COUNT = 2000
"""Rows at the start of a table from which number formats, JSON keys and the magnitudes of sums are estimated."""
_ROW_NUMBER_LEAF = Term("row")


class SqlSource(Source):
    """A table in an SQL engine. A subclass sets `dialect`, `table` and `stored`, and implements `stream`."""

    dialect: Dialect
    table: str
    """The SQL that follows FROM."""
    stored: Mapping[str, Column]
    """The SQL and the type of each column, by name."""
    number_format: cell_parsing.NumberFormat | None = None
    """The format of numbers that are stored as text, or None to detect it."""
    is_parallel = False
    """Whether the engine adds rows in a nondeterministic order, so that reproducible sums need fixed point."""

    @abstractmethod
    def stream(self, sql: str, is_text_column: Sequence[bool]) -> Iterator[list[np.ndarray]]:
        """Run a query, and yield its result in batches, each a list of columns.

        Parameters
        ----------
        sql
            A SELECT statement in this source's dialect.
        is_text_column
            For each result column, true for an object array of strings, and false for floats with NaN for NULL.
        """

    def fetch_columns(self, sql: str, is_text_column: Sequence[bool], in_order: bool = False) -> list[np.ndarray]:
        """Run `sql`, and return its whole result as columns, typed by `is_text_column` as in `stream`.

        `in_order` requires a parallel engine to add rows in table order.
        """
        batches = [as_arrays([], is_text_column), *self.stream(sql, is_text_column)]
        return [np.concatenate(chunks) for chunks in zip(*batches, strict=True)]

    def build_relation(self, leaves: Sequence[Term]) -> SqlRelation:
        """Return the table with the columns that `leaves` read, including the format of numbers stored as text."""
        columns = {leaf.value[1]: self.stored[leaf.value[1]] for leaf in leaves}
        numeric_names = {leaf.value[1] for leaf in leaves if leaf.op == "number"}
        for name, column in columns.items():
            if name in numeric_names and column.column_type in ("text", "mixed"):
                columns[name] = replace(column, number_format=self.number_format or self._detect_number_format(column))
        return SqlRelation(self.table, columns)

    def aggregate(self, keys: Sequence[Term], aggregates: Sequence[Aggregate], where: Term) -> GroupedAggregates:
        """Compute `aggregates` by `keys` over the rows that satisfy `where`, with the fastest accurate SQL query."""
        operands = [operand for item in aggregates for operand in (item.term, item.weight, item.where)]
        leaves = find_leaves([where, self._exclusion_condition, *keys, *operands], "number", "label")
        relation = self.build_relation(leaves)
        parsed_leaves = [
            leaf for leaf in leaves if relation.columns[leaf.value[1]].column_type not in NUMERIC_COLUMN_TYPES
        ]
        invalid_row_count = Aggregate("sum", ONE, where=self._build_invalid_number_condition(parsed_leaves))
        needs_sample = self.is_parallel and not all(map(is_count_aggregate, aggregates))
        sample = self._fetch_sample(leaves) if needs_sample else None
        scanned_rows = where | invalid_row_count.where
        planner = AggregationPlanner(self.dialect, relation, keys, aggregates, invalid_row_count, scanned_rows)
        for strategy in planner.generate_strategies(sample):
            with suppress(PrecisionLossError):
                groups = self._run_strategy(strategy)
                if np.any(groups.values.get(invalid_row_count, 0)):
                    self._raise_invalid_number_error(leaves)
                return strategy.finalize_aggregates(groups, aggregates)
        raise AssertionError("the last aggregation strategy raised PrecisionLossError")

    def _run_strategy(self, strategy: AggregationStrategy) -> GroupedAggregates:
        """Run the query of `strategy`, and return its counts, sums, minima and maxima by group."""
        query = strategy.group_by_query
        is_text_column = _get_text_column_flags(query.keys) + [False] * query.value_column_count
        sql = strategy.sql + (self.dialect.order_by_first_key if query.keys else "")
        columns = self.fetch_columns(sql, is_text_column, in_order=strategy.max_error_amplification is None)
        return query.parse_result(columns)

    def batches(self, columns: Sequence[Term], where: Term) -> Iterator[Mapping[Term, np.ndarray]]:
        """Stream `columns` of the rows that satisfy `where`. A batch with an invalid number raises `SpecError`."""
        leaves = find_leaves([*columns, where, self._exclusion_condition], "number", "label")
        has_invalid_number = self._build_invalid_number_condition(leaves)
        outputs = [*columns, has_invalid_number]
        sql = self._build_select(outputs, where | has_invalid_number, leaves)
        for *values, is_invalid in self.stream(sql, _get_text_column_flags(outputs)):
            if is_invalid.any():
                self._raise_invalid_number_error(leaves)
            yield dict(zip(columns, values, strict=True))

    def locate(self, condition: Term, columns: Sequence[Term]) -> RowLocation:
        """Return the first row that satisfies `condition`, with its `columns`, and its number if the engine has one."""
        leaves = find_leaves([condition, *columns], "number", "label", INVALID_NUMBER_OP)
        leaves = [Term("number", value=leaf.value) if leaf.op == INVALID_NUMBER_OP else leaf for leaf in leaves]
        outputs = [_ROW_NUMBER_LEAF, *columns]
        sql = self._build_select(outputs, condition, leaves, " LIMIT 1")
        row_number, *values = (column.item(0) for column in self.fetch_columns(sql, _get_text_column_flags(outputs)))
        description = (
            f"a row of {self.description}" if math.isnan(row_number) else self.describe_row(int(row_number) - 1)
        )
        return RowLocation(description, dict(zip(columns, values, strict=True)))

    def _build_select(self, outputs: Sequence[Term], where: Term, leaves: Sequence[Term], suffix: str = "") -> str:
        """Build a SELECT of `outputs` on the rows that satisfy `where`, reading the columns `leaves`, plus `suffix`."""
        relation = self.build_relation(leaves)
        input_sql = {_ROW_NUMBER_LEAF: self.dialect.row_number} if _ROW_NUMBER_LEAF in outputs else {}
        compiler = SqlCompiler(self.dialect, relation, [*outputs, where], input_sql)
        values = [compiler.compile_value(output) for output in outputs]
        condition = None if where is ONE else compiler.compile_condition(where)
        return compiler.builder.build_select(relation.sql, values, condition, suffix)

    def _fetch_sample(self, leaves: Sequence[Term]) -> dict[Term, np.ndarray]:
        """Return the values of the column `leaves` in the first `SAMPLE_ROW_COUNT` rows."""
        outputs = [ONE, *leaves]  # The constant keeps the select list non-empty.
        sql = self._build_select(outputs, ONE, leaves, f" LIMIT {SAMPLE_ROW_COUNT}")
        _, *columns = self.fetch_columns(sql, _get_text_column_flags(outputs))
        return dict(zip(leaves, columns, strict=True))

    def _detect_number_format(self, column: Column) -> cell_parsing.NumberFormat:
        """Infer the decimal separator of `column` from its text cells in the first `SAMPLE_ROW_COUNT` rows."""
        text_sql = column.sql
        if column.column_type == "mixed":
            text_sql = f"CASE WHEN NOT {self.dialect.is_number} THEN {self.dialect.mixed_to_text} END".format(text_sql)
        (cells,) = self.fetch_columns(f"SELECT {text_sql} AS o0 FROM {self.table} LIMIT {SAMPLE_ROW_COUNT}", [True])
        return cell_parsing.infer_number_format(cells, (), cell_parsing.PLAIN_NUMBER_FORMAT)

    def _build_invalid_number_condition(self, leaves: Sequence[Term]) -> Term:
        """Build the condition that a `number` leaf in `leaves` has an invalid cell in a row that is not excluded."""
        conditions = (Term(INVALID_NUMBER_OP, value=leaf.value) for leaf in leaves if leaf.op == "number")
        return apply_operation("or", *conditions) & ~self._exclusion_condition

    def _raise_invalid_number_error(self, leaves: Sequence[Term]) -> NoReturn:
        """Raise the `SpecError` for the first invalid cell in the columns that `leaves` read as numbers."""
        column_ids = [leaf.value for leaf in leaves if leaf.op == "number"]
        outputs = [Term(op, value=column_id) for op in (INVALID_NUMBER_OP, "label") for column_id in column_ids]
        location = self.locate(self._build_invalid_number_condition(leaves), outputs)
        invalid_ids = (
            column_id for column_id in column_ids if location.values[Term(INVALID_NUMBER_OP, value=column_id)]
        )
        column_id = next(invalid_ids)
        cell = location.values[Term("label", value=column_id)]
        raise cell_parsing.build_invalid_number_error(column_id[1], cell, location.description)


def as_arrays(rows: Iterable[Sequence[object]], texts: Sequence[bool]) -> list[np.ndarray]:
    """Transpose a database driver's rows into the list of columns that `SqlSource.stream` yields.

    Parameters
    ----------
    rows
        The row tuples of one batch.
    texts
        For each column, true for an object array, and false for a float array with NaN for None.
    """
    columns = list(zip(*rows, strict=True)) or [()] * len(texts)
    return [
        np.array(column, dtype=object if is_text else float) for column, is_text in zip(columns, texts, strict=True)
    ]


def _get_text_column_flags(outputs: Sequence[Term]) -> list[bool]:
    """Return for each of `outputs` whether it is a `label` leaf, which SQL returns as text."""
    return [output.op == "label" for output in outputs]
