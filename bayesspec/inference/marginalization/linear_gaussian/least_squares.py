"""Assemble the equations' weighted rows, and reduce them to one triangular factor per level by QR factorization.

Rows and levels are on the last axis: row matrices have shape ``(node_count, column_count, row_count)``, and triangles
``(node_count, triangle_row_count, column_count, level_count)``. Both omit the columns before their nesting level's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from bayesspec.expressions import Term
from bayesspec.expressions.pattern_matching import match_separable_product
from bayesspec.inference.marginalization.base import compute_in_chunks
from bayesspec.inference.marginalization.linear_gaussian.column_layout import ColumnLayout
from bayesspec.inference.marginalization.linear_gaussian.qr_factor import QRFactor
from bayesspec.inference.marginalization.linear_gaussian.row_compression import BoundEquation
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.model.dataset.row_evaluator import RowEvaluator, VariableValues, count_nodes
from bayesspec.model.graph import LatentVariable, find_variable_refs
from bayesspec.numerics.array_types import FloatArray, IndexArray
from bayesspec.numerics.batched_qr import eliminate_leading_columns, update_triangular_factor
from bayesspec.numerics.segments import SegmentReducer
from bayesspec.numerics.special import ignore_float_errors

_ELEMENT_CHUNK_SIZE = 2_000_000  # Design matrix elements that are built at a time when precomputing: 16 MB.
_MIN_PRECOMPUTE_ROW_RATIO = 1.5  # Data rows per triangle row above which precomputing saves time (empirical).
_ALL_ROWS = slice(None)


@dataclass(frozen=True)
class _DesignRows:
    """Rows that enter the factorization at the nesting level `depth`."""

    depth: int
    level_indices: IndexArray
    """Each row's level at that depth."""
    build_matrix: Callable[[VariableValues], FloatArray]
    """Builds the weighted rows at the nodes of a state."""


class _DesignMatrixBuilder:
    """Builds the weighted design and response columns of one equation."""

    def __init__(self, bound_equation: BoundEquation, layout: ColumnLayout) -> None:
        """Look up in `layout` the column of each coefficient in each row of `bound_equation`."""
        self.bound_equation = bound_equation
        self.equation = bound_equation.equation
        self.depth, self.level_indices = layout.find_finest_nesting(bound_equation)
        self.first_column = layout.nesting_levels[self.depth].first_column
        self.column_count = layout.column_count - self.first_column
        self._columns_by_leaf = {
            leaf: layout.get_column_indices(leaf.value.name, leaf.value.element, level_indices) - self.first_column
            for leaf, level_indices in bound_equation.levels_by_leaf.items()
        }

    def build_matrix(self, state: VariableValues, weight: Term | None = None, rows: slice = _ALL_ROWS) -> FloatArray:
        """Build `rows` at the nodes of `state`, times the square root of `weight` (by default the equation's).

        The shape is ``(node_count, column_count, row_count)``, and the responses are the last columns.
        """
        equation = self.equation
        evaluator = self.bound_equation.evaluator
        if rows != _ALL_ROWS:
            evaluator = RowEvaluator(evaluator.dataset, evaluator.graph, evaluator.keyed_table.take_rows(rows))
        sqrt_weight = np.sqrt(evaluator.evaluate(weight or equation.weight, state))
        matrix = np.zeros((count_nodes(state), self.column_count, len(evaluator)))
        for leaf, multiplier in equation.design.items():
            columns = self._columns_by_leaf[leaf][rows]
            values = sqrt_weight * evaluator.evaluate(multiplier, state)
            if len(columns) and (columns == columns[0]).all():
                matrix[:, columns[0]] += values
            else:
                matrix[:, columns, np.arange(len(evaluator))] += values
        first_response_column = self.column_count - len(equation.responses)
        for column, response in enumerate(equation.responses, first_response_column):
            matrix[:, column] = sqrt_weight * evaluator.evaluate(response, state)
        return matrix


class _NestedElimination:
    """Merges rows into the triangles of their nesting level, and passes the reduced rows on to the next one."""

    def __init__(self, layout: ColumnLayout, design_rows: Sequence[_DesignRows]) -> None:
        """Precompute, for each nesting level of `layout`, the level of every row of `design_rows` that reaches it."""
        self._rows_by_depth = [
            [rows for rows in design_rows if rows.depth == depth] for depth in range(len(layout.nesting_levels))
        ]
        self._reducers_by_depth = []
        level_indices = np.zeros(0, dtype=np.int64)
        for nesting, entering_rows in zip(layout.nesting_levels, self._rows_by_depth, strict=True):
            level_indices = np.concatenate([level_indices, *(rows.level_indices for rows in entering_rows)])
            self._reducers_by_depth.append(SegmentReducer(level_indices, len(nesting)))
            level_indices = nesting.parent_indices[level_indices]

    def update_triangles(self, triangles: Sequence[FloatArray], state: VariableValues) -> list[FloatArray]:
        """Return `triangles`, one array per nesting level, updated with the rows at the nodes of `state`."""
        node_count, _, column_count, _ = triangles[0].shape
        updated_triangles = []
        reduced_rows = np.zeros((node_count, column_count, 0))
        stages = zip(triangles, self._rows_by_depth, self._reducers_by_depth, strict=True)
        for triangle, entering_rows, level_reducer in stages:
            matrix = np.concatenate([reduced_rows, *(rows.build_matrix(state) for rows in entering_rows)], axis=2)
            if level_reducer is self._reducers_by_depth[-1]:
                triangle = update_triangular_factor(triangle, matrix, level_reducer)
            else:
                triangle, reduced_rows = eliminate_leading_columns(triangle, matrix, level_reducer)
            updated_triangles.append(triangle)
        return updated_triangles


class LeastSquaresSystem:
    """The least-squares problems of a linear-Gaussian factor, which can be factorized at any nodes."""

    def __init__(self, layout: ColumnLayout, bound_equations: Sequence[BoundEquation]) -> None:
        """Prepare the rows of `bound_equations` in the columns of `layout`, pre-reducing data rows where possible."""
        self.layout = layout
        self.bound_equations = bound_equations
        self._prior_designs: list[tuple[_DesignMatrixBuilder, IndexArray]] = []
        """The builder of each prior equation, with the triangle row that it initializes for each level."""
        data_rows: list[_DesignRows] = []
        for bound_equation in bound_equations:
            builder = _DesignMatrixBuilder(bound_equation, layout)
            source = bound_equation.equation.source_factor
            if isinstance(source, LatentVariable):
                element = (bound_equation.equation.element_index,)
                columns = layout.get_column_indices(source.name, element, np.arange(len(bound_equation.evaluator)))
                self._prior_designs.append((builder, columns - builder.first_column))
            elif precomputed_rows := self._precompute_triangles(builder):
                data_rows += precomputed_rows
            else:
                data_rows.append(_DesignRows(builder.depth, builder.level_indices, builder.build_matrix))
        self._elimination = _NestedElimination(layout, data_rows)
        data_row_count = sum(len(rows.level_indices) for rows in data_rows)
        self.values_per_node = layout.column_count * (data_row_count + self._count_triangle_rows())

    def _count_triangle_rows(self, first_depth: int = 0) -> int:
        """Count the rows, including residual rows, in all triangles of the nesting levels from `first_depth` on."""
        layout = self.layout
        coefficient_rows = sum(len(nesting) * nesting.column_count for nesting in layout.nesting_levels[first_depth:])
        return coefficient_rows + layout.subproblem_count * layout.response_count

    def _allocate_triangles(self, node_count: int) -> list[FloatArray]:
        """Allocate zero triangles for `node_count` nodes. The last nesting level has a residual row per response."""
        layout = self.layout
        row_counts = [nesting.column_count for nesting in layout.nesting_levels]
        row_counts[-1] += layout.response_count
        return [
            np.zeros((node_count, row_count, layout.column_count - nesting.first_column, len(nesting)))
            for nesting, row_count in zip(layout.nesting_levels, row_counts, strict=True)
        ]

    @ignore_float_errors
    def _precompute_triangles(self, builder: _DesignMatrixBuilder) -> list[_DesignRows] | None:
        """Factorize the rows of `builder` once, and return the nonzero triangle rows as an equivalent smaller set.

        Return None if that saves too little, or if the nodes affect more than a weight factor common to all rows.
        """
        equation = builder.equation
        weight_factors = match_separable_product(
            equation.weight, lambda leaf: leaf.op == "unknown" and not leaf.value.keys
        )
        if not weight_factors:
            return None
        node_weight, row_weight = weight_factors
        if find_variable_refs([*equation.design.values(), *equation.responses, row_weight]):
            return None
        evaluator = builder.bound_equation.evaluator
        if len(evaluator) <= _MIN_PRECOMPUTE_ROW_RATIO * self._count_triangle_rows(builder.depth):
            return None

        triangles = self._factorize_fixed_rows(builder, row_weight)
        layout = self.layout
        subproblem_groups = layout.dataset.get_levels(layout.subproblem_index_names).group_indices
        design_rows = []
        for depth, (nesting, triangle) in enumerate(zip(layout.nesting_levels, triangles, strict=True)):
            row_indices, level_indices = np.nonzero(triangle[0].any(axis=1))
            group_table = KeyedTable(subproblem_groups[nesting.subproblem_indices[level_indices]])
            weight_evaluator = RowEvaluator(evaluator.dataset, evaluator.graph, group_table)
            matrix = np.ascontiguousarray(triangle[0, row_indices, :, level_indices].T)
            build_matrix = partial(_apply_row_weights, matrix, weight_evaluator, node_weight)
            design_rows.append(_DesignRows(depth, level_indices, build_matrix))
        return design_rows

    def _factorize_fixed_rows(self, builder: _DesignMatrixBuilder, weight: Term) -> list[FloatArray]:
        """Reduce the node-independent rows of `builder`, weighted by `weight`, to triangles, in chunks of rows."""
        triangles = self._allocate_triangles(1)
        level_count = len(self.layout.nesting_levels[builder.depth])
        chunk_size = max(_ELEMENT_CHUNK_SIZE // builder.column_count, level_count)
        for start in range(0, len(builder.bound_equation.evaluator), chunk_size):
            rows = slice(start, start + chunk_size)
            build_matrix = partial(builder.build_matrix, weight=weight, rows=rows)
            chunk = _DesignRows(builder.depth, builder.level_indices[rows], build_matrix)
            triangles = _NestedElimination(self.layout, [chunk]).update_triangles(triangles, {})
        return triangles

    def compute_qr_factor(self, state: VariableValues) -> QRFactor:
        """Factorize the prior and data rows of every subproblem at each node of `state`."""
        arrays = compute_in_chunks(self._factorize_chunk, state, self.values_per_node)
        observation_count, log_normalizer, *triangles = arrays
        return QRFactor(self.layout, triangles, observation_count, log_normalizer)

    @ignore_float_errors
    def _factorize_chunk(self, state: VariableValues) -> list[FloatArray]:
        """Return the observation count, log normalizer and triangles at the nodes of `state`, shaped for `QRFactor`."""
        layout = self.layout
        node_count = count_nodes(state)
        triangles = self._allocate_triangles(node_count)
        # A unit pivot keeps a padding column nonsingular without changing the determinant.
        diagonal = np.arange(layout.shared_column_count)
        triangles[-1][:, diagonal, diagonal] = layout.padding_mask
        # The prior equations are already triangular, so they are copied in without elimination.
        for builder, pivot_rows in self._prior_designs:
            triangle = triangles[builder.depth]
            triangle[:, pivot_rows, :, builder.level_indices] = np.moveaxis(builder.build_matrix(state), 2, 0)
        triangles = self._elimination.update_triangles(triangles, state)
        observation_count, log_normalizer = np.zeros((2, node_count, layout.subproblem_count))
        for equation in self.bound_equations:
            observation_count += equation.sum_by_subproblem(equation.compression.observation_count, state)
            log_normalizer += equation.sum_by_subproblem(equation.compression.log_normalizer, state)
        return [observation_count, log_normalizer, *(np.moveaxis(triangle, 3, 1) for triangle in triangles)]


def _apply_row_weights(matrix: FloatArray, evaluator: RowEvaluator, weight: Term, state: VariableValues) -> FloatArray:
    """Scale `matrix`, shape ``(column_count, row_count)``, by the square root of `weight` at each node of `state`.

    `evaluator` has one row per matrix row. The result has a leading node axis.
    """
    sqrt_weight = np.sqrt(evaluator.evaluate(weight, state))
    return np.broadcast_to(sqrt_weight[:, None] * matrix, (count_nodes(state), *matrix.shape))
