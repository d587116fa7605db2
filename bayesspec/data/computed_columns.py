"""Extend a source with label columns that are computed from its stored columns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bayesspec.data import cell_parsing
from bayesspec.data.source import GroupedAggregates, RowLocation, Source
from bayesspec.expressions import ZERO, Aggregate, Term, apply_operation, build_presence_conditions, to_expression
from bayesspec.expressions.expression import rewrite_expression


class _ComputedColumn:
    """A label column encoded as a numeric expression, which any source can evaluate. Infinity encodes no label."""

    def __init__(self, definition: Term) -> None:
        """Derive from `definition` an expression for the numeric code of each row's label."""
        self.definition = definition
        self._code_by_label: dict[str, float] = {"": np.inf}
        code = self._encode_labels(definition)
        has_inputs = apply_operation("and", *build_presence_conditions([definition]))
        self.code_expression = apply_operation("where", has_inputs & apply_operation("finite", code), code, np.inf)
        self._label_by_code = {cell_parsing.to_label(float(code)): label for label, code in self._code_by_label.items()}

    def _encode_labels(self, expression: Term) -> Term:
        """Replace the text constants in the `where` branches of `expression` by numeric codes, and record the codes."""
        if expression.op == "where":
            condition, *branches = expression.args
            return apply_operation("where", condition, *map(self._encode_labels, branches))
        if expression.op != "text":
            return expression
        label = cell_parsing.to_label(expression.value)
        return to_expression(self._code_by_label.setdefault(label, len(self._code_by_label)))

    def build_equality_condition(self, label: str) -> Term:
        """Build the condition that this column equals `label`. It is `ZERO` if the column cannot have that label."""
        if len(self._code_by_label) > 1:
            code = self._code_by_label.get(label)
        else:
            # Without text constants, the column's labels are its numeric values.
            code = cell_parsing.PLAIN_NUMBER_FORMAT.parse_number(label)
        return ZERO if code is None else apply_operation("eq", self.code_expression, code)

    def decode_labels(self, codes: np.ndarray) -> np.ndarray:
        """Convert `codes`, the values of `code_expression` as numbers or strings, to an object array of labels."""
        distinct_codes, indices = cell_parsing.factorize_labels(codes)
        labels = [self._label_by_code.get(code, code) for code in distinct_codes]
        return np.array(labels, dtype=object)[indices]


class ComputedColumnSource(Source):
    """A wrapper that rewrites references to computed columns, and delegates every query to `base_source`."""

    def __init__(self, base_source: Source) -> None:
        """Wrap `base_source`, with no computed columns yet."""
        self._base_source = base_source
        self.description = base_source.description
        self.columns = base_source.columns
        self.files = base_source.files
        self.is_in_memory = base_source.is_in_memory
        self.computed_columns: dict[str, _ComputedColumn] = {}

    def add_column(self, name: str, definition: Term) -> None:
        """Add a label column called `name`, whose value in each row is the expression `definition`."""
        self.computed_columns[name] = _ComputedColumn(definition)
        self.columns = (*self._base_source.columns, *self.computed_columns)

    def aggregate(self, keys: Sequence[Term], aggregates: Sequence[Aggregate], where: Term) -> GroupedAggregates:
        """Compute `aggregates` over the rows that satisfy `where`, grouped by `keys`, which may be computed columns."""
        base_aggregates = {aggregate: self._to_base_aggregate(aggregate) for aggregate in aggregates}
        distinct_aggregates = list(dict.fromkeys(base_aggregates.values()))
        groups = self._base_source.aggregate(
            self._to_base_columns(keys), distinct_aggregates, self._to_base_expression(where)
        )
        values = {aggregate: groups.values[base_aggregate] for aggregate, base_aggregate in base_aggregates.items()}
        return GroupedAggregates(groups.group_count, self._decode_columns(keys, groups.keys), values)

    def batches(self, columns: Sequence[Term], where: Term) -> Iterator[Mapping[Term, np.ndarray]]:
        """Stream the stored or computed `columns` of the rows that satisfy `where`."""
        base_batches = self._base_source.batches(self._to_base_columns(columns), self._to_base_expression(where))
        return (self._decode_columns(columns, batch) for batch in base_batches)

    def locate(self, condition: Term, columns: Sequence[Term]) -> RowLocation:
        """Return the first row that satisfies `condition`, with its values of the stored or computed `columns`."""
        location = self._base_source.locate(self._to_base_expression(condition), self._to_base_columns(columns))
        base_values = {column: np.array([value]) for column, value in location.values.items()}
        row = self._decode_columns(columns, base_values)
        return replace(location, values={column: values.item() for column, values in row.items()})

    def set_row_filter(self, condition: Term) -> None:
        """Pass the spec's row filter `condition` to the base source, in terms of its stored columns."""
        self._base_source.set_row_filter(self._to_base_expression(condition))

    def get_progress(self) -> float | None:
        """Return the completed fraction of the base source's running scan, or None if it is not known."""
        return self._base_source.get_progress()

    def disconnect(self) -> None:
        """Release the base source's connections, threads and locks."""
        self._base_source.disconnect()

    def close(self) -> None:
        """Release the base source's connections and temporary files."""
        self._base_source.close()

    def _find_computed_column(self, expression: Term) -> _ComputedColumn | None:
        """Return the computed column that `expression` reads as a `label` leaf, or None for any other expression."""
        return self.computed_columns.get(expression.value[1]) if expression.op == "label" else None

    def _to_base_columns(self, columns: Sequence[Term]) -> list[Term]:
        """Return `columns` without duplicates, with each computed column replaced by its code expression."""
        base_columns = []
        for column in columns:
            computed = self._find_computed_column(column)
            base_columns.append(computed.code_expression if computed else column)
        return list(dict.fromkeys(base_columns))

    def _decode_columns(
        self, columns: Sequence[Term], base_values: Mapping[Term, np.ndarray]
    ) -> dict[Term, np.ndarray]:
        """Extract `columns` from the base source's result `base_values`, decoding the computed ones to labels."""
        values = {}
        for column in columns:
            if computed := self._find_computed_column(column):
                values[column] = computed.decode_labels(base_values[computed.code_expression])
            else:
                values[column] = base_values[column]
        return values

    def _to_base_aggregate(self, aggregate: Aggregate) -> Aggregate:
        """Rewrite the value, weight and condition of `aggregate` to read only stored columns."""
        operands = (aggregate.term, aggregate.weight, aggregate.where)
        return Aggregate(aggregate.kind, *map(self._to_base_expression, operands))

    def _to_base_expression(self, expression: Term) -> Term:
        """Rewrite `expression` to read only stored columns.

        The compiler inlines definitions, so a computed column occurs only in a `present` test, in an equality with a
        label, or as a number in a prior.
        """

        def rewrite_node(node: Term) -> Term:
            if node.op == "number" and node.value[1] in self.computed_columns:
                code = self.computed_columns[node.value[1]].code_expression
                return apply_operation("where", apply_operation("finite", code), code, np.nan)
            computed = self._find_computed_column(node.args[0]) if node.args else None
            if computed is None:
                return node
            if node.op == "present":
                return apply_operation("finite", computed.code_expression)
            return computed.build_equality_condition(node.args[1].value)

        return rewrite_expression(expression, rewrite_node)
