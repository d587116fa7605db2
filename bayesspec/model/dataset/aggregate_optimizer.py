"""Simplify aggregates before they are sent to a source, to reduce the work per row."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from bayesspec.data import GroupedAggregates, Source
from bayesspec.expressions import ONE, ZERO, Aggregate, Term, apply_operation, substitute_subexpressions

_MAX_SPECIALIZED_KEYS = 3  # Each key doubles the number of variants of an aggregate.


def get_empty_aggregate_value(aggregate: Aggregate) -> float:
    """Return the value of `aggregate` over no rows: inf for a minimum, -inf for a maximum, and otherwise 0."""
    return {"min": np.inf, "max": -np.inf}.get(aggregate.kind, 0.0)


def compute_grouped_aggregates(
    source: Source, keys: Sequence[Term], aggregates: Sequence[Aggregate]
) -> GroupedAggregates:
    """Compute `aggregates` over all rows of `source`, grouped by `keys`, in one scan.

    Whether a key is missing is constant within a group. So `source` computes a variant of each aggregate for each
    pattern of missing keys, most of which are plain counts or empty, and each group selects its own variant.
    """
    specialized_keys = keys[:_MAX_SPECIALIZED_KEYS]
    presence_conditions = [apply_operation("present", key) for key in specialized_keys]
    patterns = [
        dict(zip(presence_conditions, truth_values, strict=True))
        for truth_values in product((ONE, ZERO), repeat=len(specialized_keys))
    ]
    variants_by_aggregate = {
        aggregate: [
            replace(aggregate, where=substitute_subexpressions(aggregate.where, pattern)) for pattern in patterns
        ]
        for aggregate in aggregates
    }
    requested = dict.fromkeys(
        variant
        for variants in variants_by_aggregate.values()
        for variant in variants
        if not _is_trivially_empty(variant)
    )
    groups = source.aggregate(keys, list(requested), ONE)
    pattern_indices = np.zeros(groups.group_count, dtype=np.intp)
    for key in specialized_keys:
        pattern_indices = 2 * pattern_indices + (groups.keys[key] == "")
    values = {}
    for aggregate, variants in variants_by_aggregate.items():
        choices = [
            groups.values[variant] if variant in requested else get_empty_aggregate_value(variant)
            for variant in variants
        ]
        values[aggregate] = np.choose(pattern_indices, choices)
    return GroupedAggregates(groups.group_count, groups.keys, values)


def _is_trivially_empty(aggregate: Aggregate) -> bool:
    """Return whether `aggregate` has its empty value for any data, because it selects no row or sums zeros."""
    return aggregate.where is ZERO or (aggregate.kind == "sum" and aggregate.term is ZERO)
