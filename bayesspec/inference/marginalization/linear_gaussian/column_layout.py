"""Assign each coefficient its columns in the least-squares problem.

A subproblem's coefficients are arranged in nesting levels, such as classes, then schools, then the coefficients shared
by the whole subproblem. Each level lies in one level of the next nesting level, and an equation involves at most one
level at each depth. All levels at one depth can therefore reuse the same *local* columns, and the cost is linear in
their number. Only the last nesting level, whose levels are the subproblems, has *shared* columns: one set for each
level of a coefficient.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bayesspec.errors import NoAnswer
from bayesspec.inference.marginalization.linear_gaussian.row_compression import BoundEquation
from bayesspec.model.dataset.dataset import Dataset
from bayesspec.model.graph import LatentVariable, make_dimension_leaf
from bayesspec.numerics.array_types import FloatArray, IndexArray
from bayesspec.numerics.segments import SegmentReducer

MAX_SHARED_COLUMNS = 3000
"""Most shared columns in a subproblem, whose dense factorization takes cubic time."""
_MAX_MATRIX_ELEMENTS = 200_000_000  # Local rows times shared columns: 1.6 GB of floats.
_MIN_SHARED_COLUMN_LIMIT = 100  # This many shared columns are allowed whatever the number of local rows.

type IndexNames = tuple[str, ...]
"""The dimensions by which a variable is indexed."""
type RowLevels = dict[BoundEquation, IndexArray]
"""For each equation that involves an index, the level of that index in each of its rows."""


@dataclass(frozen=True, eq=False)
class NestingLevel:
    """One depth of nested grouping, with its contiguous range of columns. Its length is its number of levels."""

    first_column: int
    column_count: int
    subproblem_reducer: SegmentReducer
    """Groups its levels by subproblem."""
    parent_reducer: SegmentReducer
    """Groups its levels by the level of the next nesting level that contains them."""

    def __len__(self) -> int:
        return len(self.subproblem_indices)

    @property
    def subproblem_indices(self) -> IndexArray:
        """The subproblem of each level, shape ``(level_count,)``."""
        return self.subproblem_reducer.group_indices

    @property
    def parent_indices(self) -> IndexArray:
        """The level of the next nesting level that contains each level, shape ``(level_count,)``."""
        return self.parent_reducer.group_indices


class ColumnLayout:
    """The columns of the least-squares problem: those of each nesting level, finest first, then the responses.

    A coefficient precedes those that its prior depends on, so that the priors' equations form an upper triangle.
    """

    def __init__(
        self,
        dataset: Dataset,
        coefficients: Sequence[LatentVariable],
        subproblem_index_names: IndexNames,
        equations: Sequence[BoundEquation],
        response_count: int,
        max_nesting_depth: int | None = None,
    ) -> None:
        """Assign the columns, or raise `NoAnswer` if too many are shared.

        Parameters
        ----------
        dataset
            Supplies the levels of each index.
        coefficients
            The coefficients, parents before children.
        subproblem_index_names
            The index whose levels are the subproblems.
        equations
            The equations, whose rows determine which indexes are nested.
        response_count
            Number of response columns: the size of a matrix scale, otherwise 1.
        max_nesting_depth
            Most nesting levels before the last, or None for no limit.
        """
        self.dataset = dataset
        self.subproblem_index_names = subproblem_index_names
        self.response_count = response_count
        self.subproblem_count = len(dataset.get_levels(subproblem_index_names))
        self.columns_per_level = {
            variable.name: variable.shape[0] if variable.shape and response_count == 1 else 1
            for variable in coefficients
        }
        """The number of columns that one level of each coefficient occupies."""
        self.depth_by_name: dict[str, int] = {}
        """Each coefficient's position in `nesting_levels`."""
        self.nesting_levels: list[NestingLevel] = []
        self._first_columns: dict[str, IndexArray] = {}
        self.local_column_count = 0
        """The number of columns before those of the last nesting level."""

        children_first = coefficients[::-1]
        indexes, parent_reducers = self._find_nested_indexes(children_first, equations, max_nesting_depth)
        for index, parent_reducer in zip(indexes, parent_reducers, strict=True):
            local_coefficients = [variable for variable in children_first if variable.index == index]
            self.local_column_count += self._add_nesting_level(
                local_coefficients, self.find_subproblems(index), parent_reducer, is_last=False
            )
        self.local_names = list(self.depth_by_name)

        shared_coefficients = [variable for variable in children_first if variable.name not in self.depth_by_name]
        subproblem_indices = np.arange(self.subproblem_count)
        identity_reducer = SegmentReducer(subproblem_indices, self.subproblem_count)
        self.shared_column_count = self._add_nesting_level(
            shared_coefficients, subproblem_indices, identity_reducer, is_last=True
        )
        self.column_count = self.local_column_count + self.shared_column_count + response_count
        self._validate_column_count(shared_coefficients)

        self.padding_mask = self._build_padding_mask(shared_coefficients)
        local_counts = sum(
            nesting.column_count * np.bincount(nesting.subproblem_indices, minlength=self.subproblem_count)
            for nesting in self.nesting_levels[:-1]
        )
        self.coefficient_counts = local_counts + self.shared_column_count - self.padding_mask.sum(axis=0)
        """The number of columns that each subproblem would have in a dense layout, shape ``(subproblem_count,)``."""

    def find_subproblems(self, index: IndexNames) -> IndexArray:
        """Return the subproblem that contains each level of `index`, shape ``(level_count,)``."""
        keys = [make_dimension_leaf(name) for name in self.subproblem_index_names]
        return self.dataset.find_level_indices(self.subproblem_index_names, keys, self.dataset.get_levels(index))

    def get_column_indices(self, name: str, element: tuple[int, ...], level_indices: IndexArray) -> IndexArray:
        """Return the column of `element` of the coefficient `name` for each of `level_indices`.

        A vector's elements are in reverse order, since its prior conditions each element on the earlier ones.
        """
        column_count = self.columns_per_level[name]
        offset = column_count - 1 - element[0] if column_count > 1 else 0
        return self._first_columns[name][level_indices] + offset

    def find_finest_nesting(self, equation: BoundEquation) -> tuple[int, IndexArray]:
        """Return the depth of the finest nesting level in `equation`, and each row's level at that depth."""
        leaf = min(equation.levels_by_leaf, key=lambda leaf: self.depth_by_name[leaf.value.name], default=None)
        if leaf is None or leaf.value.name not in self.local_names:
            return len(self.nesting_levels) - 1, equation.subproblem_indices
        return self.depth_by_name[leaf.value.name], equation.levels_by_leaf[leaf]

    def _add_nesting_level(
        self,
        coefficients: Sequence[LatentVariable],
        subproblem_indices: IndexArray,
        parent_reducer: SegmentReducer,
        is_last: bool,
    ) -> int:
        """Append a nesting level that gives `coefficients` the next columns, and return its column count.

        `subproblem_indices` and `parent_reducer` locate its levels. If `is_last`, the levels of a coefficient within
        one subproblem get separate columns; otherwise all levels use the same ones.
        """
        first_column = self.local_column_count
        next_column = first_column
        for variable in coefficients:
            if is_last:
                positions = _rank_within_subproblem(self.find_subproblems(variable.index))
            else:
                positions = np.zeros_like(subproblem_indices)
            columns_per_level = self.columns_per_level[variable.name]
            self.depth_by_name[variable.name] = len(self.nesting_levels)
            self._first_columns[variable.name] = next_column + positions * columns_per_level
            next_column += (int(positions.max(initial=0)) + 1) * columns_per_level
        column_count = next_column - first_column
        subproblem_reducer = SegmentReducer(subproblem_indices, self.subproblem_count)
        self.nesting_levels.append(NestingLevel(first_column, column_count, subproblem_reducer, parent_reducer))
        return column_count

    def _build_padding_mask(self, shared_coefficients: Sequence[LatentVariable]) -> FloatArray:
        """Return 1 for each column of `shared_coefficients` that a subproblem with fewer levels leaves unused, else 0.

        The shape is ``(shared_column_count, subproblem_count)``.
        """
        mask = np.ones((self.shared_column_count, self.subproblem_count))
        for variable in shared_coefficients:
            first_columns = self._first_columns[variable.name] - self.local_column_count
            subproblem_indices = self.find_subproblems(variable.index)
            for offset in range(self.columns_per_level[variable.name]):
                mask[first_columns + offset, subproblem_indices] = 0.0
        return mask

    def _find_nested_indexes(
        self, coefficients: Sequence[LatentVariable], equations: Sequence[BoundEquation], max_depth: int | None
    ) -> tuple[list[IndexNames], list[SegmentReducer]]:
        """Select up to `max_depth` indexes of `coefficients` that are nested in the rows of `equations`.

        Selection is greedy, from the index with the most levels. Return the indexes, finest first, and for each the
        reducer that groups its levels by parent.
        """
        distinct_indexes = dict.fromkeys(variable.index for variable in coefficients)
        candidates = [index for index in distinct_indexes if index != self.subproblem_index_names]
        indexes: list[IndexNames] = []
        parent_reducers: list[SegmentReducer] = []
        finer_names: set[str] = set()
        finer_row_levels: RowLevels = {}  # Levels of the most recently selected index.
        for index in sorted(candidates, key=lambda index: -len(self.dataset.get_levels(index))):
            names = {variable.name for variable in coefficients if variable.index == index}
            row_levels = _find_unique_row_levels(equations, names, finer_names)
            if row_levels is None or len(indexes) == max_depth:
                continue
            subproblem_indices = self.find_subproblems(index)
            if indexes:
                finer_subproblems = self.find_subproblems(indexes[-1])
                parents = _find_parent_levels(finer_row_levels, row_levels, finer_subproblems, subproblem_indices)
                if parents is None:
                    continue
                parent_reducers[-1] = SegmentReducer(parents, len(self.dataset.get_levels(index)))
                finer_row_levels = {equation: parents[levels] for equation, levels in finer_row_levels.items()}
            indexes.append(index)
            parent_reducers.append(SegmentReducer(subproblem_indices, self.subproblem_count))
            finer_names |= names
            finer_row_levels |= row_levels
        return indexes, parent_reducers

    def _validate_column_count(self, shared_coefficients: Sequence[LatentVariable]) -> None:
        """Raise `NoAnswer`, naming the largest of `shared_coefficients`, if there are too many shared columns."""
        local_row_count = sum(len(nesting) * nesting.column_count for nesting in self.nesting_levels[:-1])
        memory_limit = max(_MAX_MATRIX_ELEMENTS // max(local_row_count, 1), _MIN_SHARED_COLUMN_LIMIT)
        limit = min(MAX_SHARED_COLUMNS, memory_limit)
        if self.shared_column_count > limit:
            largest = max(shared_coefficients, key=lambda variable: len(self.dataset.get_levels(variable.index)))
            cause = f"besides its nested group effects, this regression has {self.shared_column_count:,} coefficients"
            fix = f"Merge rare levels of `{largest.name}`, or split the data with `by`."
            raise NoAnswer(f"{cause}, and the limit at this size is {limit:,}", largest.span, fix)


def _rank_within_subproblem(subproblem_indices: IndexArray) -> IndexArray:
    """Return for each entry of `subproblem_indices` the number of earlier entries with the same value."""
    order = np.argsort(subproblem_indices, kind="stable")
    sorted_indices = subproblem_indices[order]
    ranks = np.zeros_like(subproblem_indices)
    ranks[order] = np.arange(len(order)) - np.searchsorted(sorted_indices, sorted_indices)
    return ranks


def _find_unique_row_levels(
    equations: Sequence[BoundEquation], names: set[str], finer_names: set[str]
) -> RowLevels | None:
    """Return each row's single level of the coefficients `names`, for those `equations` that involve them.

    Return None if a row has several levels, or if `names` occur in the prior of a variable whose columns would come
    later: one that is in neither `names` nor `finer_names`.
    """
    row_levels = {}
    for equation in equations:
        leaves = [leaf for leaf in equation.levels_by_leaf if leaf.value.name in names]
        if not leaves:
            continue
        source = equation.equation.source_factor
        if isinstance(source, LatentVariable) and source.name not in names and source.name not in finer_names:
            return None
        if len({leaf.value.keys for leaf in leaves}) > 1:
            return None
        row_levels[equation] = equation.levels_by_leaf[leaves[0]]
    return row_levels


def _find_parent_levels(
    fine_row_levels: Mapping[BoundEquation, IndexArray],
    coarse_row_levels: Mapping[BoundEquation, IndexArray],
    fine_subproblems: IndexArray,
    coarse_subproblems: IndexArray,
) -> IndexArray | None:
    """Return the coarse level that contains each fine level, or None if the two indexes are not nested.

    `fine_row_levels` and `coarse_row_levels` give each row's levels. `fine_subproblems` and `coarse_subproblems` give
    each level's subproblem: a fine level that shares no row with a coarse one gets any parent in its subproblem.
    """
    subproblem_count = int(max(fine_subproblems.max(initial=0), coarse_subproblems.max(initial=0))) + 1
    default_parents = np.full(subproblem_count, -1)
    default_parents[coarse_subproblems] = np.arange(len(coarse_subproblems))
    parents = default_parents[fine_subproblems]
    level_pairs = [
        (fine_levels, coarse_row_levels[equation])
        for equation, fine_levels in fine_row_levels.items()
        if equation in coarse_row_levels
    ]
    for fine_levels, coarse_levels in level_pairs:
        parents[fine_levels] = coarse_levels
    is_nested = all((parents[fine_levels] == coarse_levels).all() for fine_levels, coarse_levels in level_pairs)
    return parents if is_nested and (parents >= 0).all() else None
