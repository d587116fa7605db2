"""Parameters that differ between levels, as `lookup` expressions whose default applies to new levels."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from bayesspec.expressions import (
    Term,
    apply_operation,
    get_constant_value,
    iterate_subexpressions,
    rewrite_expression,
    to_expression,
)
from bayesspec.model.dataset.dataset import Dataset
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.model.graph import make_dimension_leaf
from bayesspec.model.tensors import LookupTable
from bayesspec.numerics.array_types import FloatArray, IndexArray

# Tables that list every level share one list of labels, so a table omits the levels that equal its default only
# if they are more than this fraction.
_SPARSE_DEFAULT_FRACTION = 0.6
# An entry for each level is easier to read than a lookup, but repeats the distribution and is slower to parse.
_MAX_PER_LEVEL_PRIORS = 200
_MAX_LABEL_LENGTH = 100  # Labels become part of a YAML key, whose length is limited.


def _get_lookup_table(expression: Term) -> LookupTable | None:
    """Return the table of `expression` if it is a `lookup`, or else None."""
    return get_constant_value(expression.args[0]) if expression.op == "call" else None


class LevelLookupBuilder:
    """Builds `lookup` expressions over the levels of `index` in all `by` groups of `dataset`.

    Levels are in the dataset's order. `key_columns` are the `by` and index columns that identify one.
    """

    def __init__(self, dataset: Dataset, index: tuple[str, ...]) -> None:
        """Fetch the levels of `index` from `dataset`. The `by` columns and `index` are the lookup keys."""
        self.dataset = dataset
        self.level_table = dataset.get_levels(index)
        self.key_columns = tuple(dict.fromkeys([*dataset.groups.label_codes, *index]))

    def __len__(self) -> int:
        return len(self.level_table)

    def _get_label_codes(self, column_name: str) -> IndexArray:
        """Return the code of each level's label in the column `column_name`, shape ``(level_count,)``."""
        return self.dataset.get_label_codes(make_dimension_leaf(column_name), self.level_table)

    def get_labels(self, column_names: Sequence[str], level_indices: IndexArray) -> list[tuple[str, ...]]:
        """Return, for each of `level_indices`, the tuple of its normalized labels in `column_names`."""
        encoder = self.dataset.label_encoder
        columns = (encoder.decode(self._get_label_codes(name)[level_indices]).tolist() for name in column_names)
        return list(zip(*map(encoder.variants.normalize_labels, columns), strict=True))

    @cached_property
    def _sort_order(self) -> IndexArray:
        """The level indices in the natural order of their labels, by the first key column first."""
        encoder = self.dataset.label_encoder
        ranks = [encoder.compute_natural_ranks(self._get_label_codes(name)) for name in self.key_columns]
        return np.lexsort(ranks[::-1])

    def build_lookup(self, values: FloatArray, default: Term, parent_columns: Sequence[str] = ()) -> Term:
        """Return an expression that is `values`, broadcast to ``(level_count,)``, by level, and `default` elsewhere.

        `parent_columns` are further keys, in each of which a level has one label, so that the file records the nesting.
        Without key columns, the result is a constant.
        """
        values = np.broadcast_to(values, len(self))
        if not self.key_columns:
            return to_expression(values[0])
        level_indices = self._sort_order
        can_omit_levels = default.op == "const" and not parent_columns
        if can_omit_levels and np.mean(values == default.value) > _SPARSE_DEFAULT_FRACTION:
            level_indices = level_indices[values[level_indices] != default.value]
        if not len(level_indices):
            return default
        column_names = (*self.key_columns, *parent_columns)
        labels = self.get_labels(column_names, level_indices)
        values_by_labels = dict(zip(labels, values[level_indices].tolist(), strict=True))
        table = LookupTable(values_by_labels, self.dataset.label_encoder.variants)
        return apply_operation("call", table, *map(make_dimension_leaf, column_names), default)

    @cached_property
    def _known_labels(self) -> set[tuple[str, ...]]:
        """The labels in `key_columns` of all the levels."""
        return set(self.get_labels(self.key_columns, np.arange(len(self))))

    def resolve_for_new_level(self, expression: Term) -> Term:
        """Simplify `expression` for a new level: each lookup that lists only known levels becomes its default."""

        def resolve_lookup(node: Term) -> Term:
            table = _get_lookup_table(node)
            key_names = [key.value if key.op == "dim" else None for key in node.args[1:-1]]
            if table is None or not self.key_columns or not set(self.key_columns) <= set(key_names):
                return node
            labels_by_key = dict(zip(key_names, zip(*table.values, strict=True), strict=True))
            listed_levels = zip(*(labels_by_key[name] for name in self.key_columns), strict=True)
            return node.args[-1] if self._known_labels.issuperset(listed_levels) else node

        return rewrite_expression(expression, resolve_lookup)


def split_spec_by_level(
    spec: DistributionSpec, index: tuple[str, ...]
) -> dict[tuple[str, ...], DistributionSpec] | None:
    """Split `spec`, whose parameters are lookups by `index`, into a spec with constant parameters for each level.

    The result is keyed by the levels' labels, with the default under `()`. It is None if `spec` has another form, or
    if the levels are too many or their labels too long.
    """
    tables = _find_simple_lookups(spec, index)
    if tables is None or any(len(table.values) > _MAX_PER_LEVEL_PRIORS for table in tables.values()):
        return None
    levels = sorted({level for table in tables.values() for level in table.values})
    if any(len(label) > _MAX_LABEL_LENGTH for level in levels for label in level):
        return None
    # A default can be a limiting case with invalid parameters. In a lookup it fails only when a new level uses it.
    default_spec = _evaluate_lookups(spec, tables, ())
    if not np.all(default_spec.build_distribution(get_constant_value).valid):
        return None
    return {(): default_spec} | {level: _evaluate_lookups(spec, tables, level) for level in levels}


def _find_simple_lookups(spec: DistributionSpec, index: tuple[str, ...]) -> dict[Term, LookupTable] | None:
    """Return the table of each lookup in `spec`, or None if `spec` has components or a more complex parameter.

    Each parameter must be a constant, or a lookup by exactly `index` with a constant default.
    """
    keys = tuple(map(make_dimension_leaf, index))
    expressions = list(spec.get_expressions())
    tables = {node: table for node in iterate_subexpressions(expressions) if (table := _get_lookup_table(node))}
    if spec.components or any(expression.leaves and expression not in tables for expression in expressions):
        return None
    if any(lookup.args[1:-1] != keys or lookup.args[-1].leaves for lookup in tables):
        return None
    return tables


def _evaluate_lookups(
    spec: DistributionSpec, tables: dict[Term, LookupTable], level: tuple[str, ...]
) -> DistributionSpec:
    """Return `spec` with each lookup in `tables` replaced by its value at `level`, or by its default."""

    def evaluate_parameter(expression: Term) -> Term:
        if expression not in tables:
            return expression
        return to_expression(tables[expression].values.get(level, expression.args[-1]))

    return spec.map_expressions(evaluate_parameter)
