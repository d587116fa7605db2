"""The triangular factor of a linear-Gaussian posterior, read as a sequence of normal conditionals.

Row j of the factor says R[j, j] x[j] + sum(R[j, k] x[k] for k > j) = z[j] + noise, where the noise is independent and
has the precision of the scale variable. So each coefficient is normal about a linear function of those in later
columns. *Local* coefficients have a small triangle for each level. *Shared* ones have one for each subproblem.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular

from bayesspec.inference.marginalization.linear_gaussian.solver import LinearGaussianSolution
from bayesspec.model.graph import LatentVariable
from bayesspec.numerics.array_types import FloatArray, IndexArray
from bayesspec.report.saved_prior.builder import make_cannot_save_error


@dataclass(frozen=True)
class VariableElement:
    """One element of a coefficient variable, at all its levels. With a matrix scale, element 0 stands for them all."""

    variable: LatentVariable
    element: tuple[int, ...]


@dataclass
class GaussianConditional:
    """The normal distribution of `variable_element` at each level, with the mean `intercept + slopes @ columns`."""

    variable_element: VariableElement
    intercept: FloatArray
    """Shape ``(level_count, response_count)``."""
    slopes: FloatArray
    """Shape ``(level_count, column_count)``: for the local elements at the same level, then for the shared columns."""
    precision_factor: FloatArray
    """The precision as a multiple of the scale variable's, shape ``(level_count,)``."""
    loadings: FloatArray | None = None
    """For correlated levels, the mean's coefficients on auxiliary normals with the scale variable's precision. Shape
    ``(level_count, level_count)``."""


class GaussianFactorization:
    """The posterior `solution` as a product of conditionals, with the `marginalized_names` integrated out."""

    def __init__(self, solution: LinearGaussianSolution, marginalized_names: Collection[str]) -> None:
        """Order the coefficients of `solution`, shared ones first, to factor their joint posterior."""
        self.layout = solution.layout
        self._qr_factor = solution.qr_factor
        factor = solution.solver.factor
        shared_first = sorted(factor.coefficients, key=lambda variable: variable.name in self.layout.local_names)
        self.variable_elements = [
            VariableElement(variable, element)
            for variable in shared_first
            for element in ([(0,)] if factor.has_matrix_scale else np.ndindex(variable.shape))
            if variable.name not in marginalized_names
        ]
        """Each element's conditional depends only on earlier elements."""

    def require_single_subproblem(self, variable: LatentVariable) -> None:
        """Raise `NoAnswer` for `variable` if there are `by` groups or several subproblems.

        A prior can refer to individual levels of another variable only without groups, since a group may lack them.
        """
        if self.layout.subproblem_index_names or self.layout.dataset.groups.label_codes:
            reason = "within each group it is correlated with several levels of one unknown"
            raise make_cannot_save_error(variable, reason)

    def is_local(self, variable_element: VariableElement) -> bool:
        """Return whether `variable_element` has a separate triangle for each level, rather than shared columns."""
        return variable_element.variable.name in self.layout.local_names

    def get_column_indices(self, variable_element: VariableElement) -> IndexArray:
        """Return the factor's column for each level of `variable_element`, shape ``(level_count,)``."""
        variable = variable_element.variable
        level_indices = np.arange(len(self.layout.dataset.get_levels(variable.index)))
        return self.layout.get_column_indices(variable.name, variable_element.element, level_indices)

    def iterate_conditionals(self) -> Iterator[GaussianConditional]:
        """Yield the conditional of each of `variable_elements`, given the earlier ones."""
        shared_factor = self._reorder_shared_factor()
        local_count = self.layout.local_column_count
        for variable_element in self.variable_elements:
            columns = self.get_column_indices(variable_element)
            if self.is_local(variable_element):
                rows = self._qr_factor.finest_triangles[0, np.arange(len(columns)), columns]
            else:
                subproblem_indices = self.layout.find_subproblems(variable_element.variable.index)
                shared_rows = shared_factor[subproblem_indices, columns - local_count]
                rows = np.pad(shared_rows, ((0, 0), (local_count, 0)))
            yield self._build_conditional(variable_element, rows, columns)

    def _reorder_shared_factor(self) -> FloatArray:
        """Return the shared triangles, refactorized so that each kept element's rows involve only earlier elements.

        Rows and columns keep their original positions. The shape is ``(subproblem_count, row_count, column_count)``.
        """
        shared_count = self.layout.shared_column_count
        triangles = self._qr_factor.shared_triangles[0]
        columns_by_element = [
            np.unique(self.get_column_indices(variable_element)) - self.layout.local_column_count
            for variable_element in reversed(self.variable_elements)
            if not self.is_local(variable_element)
        ]
        kept_columns = np.concatenate([np.zeros(0, dtype=int), *columns_by_element])
        marginalized_columns = np.setdiff1d(np.arange(shared_count), kept_columns)
        response_columns = np.arange(shared_count, triangles.shape[-1])
        order = np.concatenate([marginalized_columns, kept_columns, response_columns])
        if (np.diff(order) > 0).all():
            return triangles
        inverse_order = np.argsort(order)
        return _compute_r_factor(triangles[..., order])[:, inverse_order][..., inverse_order]

    def _build_conditional(
        self, variable_element: VariableElement, rows: FloatArray, columns: IndexArray
    ) -> GaussianConditional:
        """Solve the factor's `rows`, one for each level, for `variable_element`, whose levels are in `columns`."""
        level_count = len(rows)
        response_count = self.layout.response_count
        are_levels_correlated = np.count_nonzero(rows[:, np.unique(columns)]) > level_count
        if are_levels_correlated:
            self.require_single_subproblem(variable_element.variable)
            inverse = solve_triangular(rows[:, columns], np.eye(level_count))
            solved_rows = inverse @ rows
            precision_factor, loadings = _decompose_covariance(inverse)
        else:
            diagonal = rows[np.arange(level_count), columns]
            solved_rows = rows / diagonal[:, None]
            precision_factor = diagonal**2
            loadings = None
        intercept = solved_rows[:, -response_count:]
        slopes = -solved_rows[:, :-response_count]
        slopes[:, np.unique(columns)] = 0.0
        return GaussianConditional(variable_element, intercept, slopes, precision_factor, loadings)


def _compute_r_factor(matrices: FloatArray) -> FloatArray:
    """Return R of the QR decomposition of `matrices`, shape ``(..., row_count, column_count)``."""
    return np.asarray(np.linalg.qr(matrices, mode="r"))


def _decompose_covariance(scale_factor: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return precisions w and a lower triangular L with `scale_factor @ scale_factor.T = diag(1 / w) + L @ L.T`.

    `scale_factor` and L have shape ``(level_count, level_count)``.
    """
    sds = np.linalg.norm(scale_factor, axis=1)
    singular_vectors, singular_values, _ = np.linalg.svd(scale_factor / sds[:, None])
    # Taking half the smallest eigenvalue of the correlation matrix keeps the remainder positive definite.
    independent_fraction = singular_values[-1] ** 2 / 2
    correlated_factor = sds[:, None] * singular_vectors * np.sqrt(singular_values**2 - independent_fraction)
    return 1 / (independent_fraction * sds**2), _compute_r_factor(correlated_factor.T).T
