"""Distributions with vector or matrix parameters. A vector or a matrix lies along the trailing axes."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special as sc

from bayesspec.distributions.analytic import AnalyticDistribution
from bayesspec.distributions.base import SCALE_FLOOR, Distribution
from bayesspec.distributions.generic.mode_finding import select_most_probable
from bayesspec.distributions.generic.quantile_search import PROBABILITY_TIE_RTOL
from bayesspec.distributions.parameters import (
    COUNT,
    NON_NEGATIVE,
    POSITIVE_COUNT,
    REAL,
    UNIT,
    Parameter,
    ParameterValues,
    Spelling,
)
from bayesspec.numerics.array_types import BoolArray, FloatArray, FloatLike
from bayesspec.numerics.root_finding import search_sorted, take_first_axis, to_leading_axis
from bayesspec.numerics.special import LOG_2PI, ignore_float_errors, log_gamma_density

_PROBABILITY_VECTOR_PARAMETER = Parameter("p", UNIT, rank=1)
_SUM_TOLERANCE = 1e-6  # Allows for probabilities that were rounded in a spec or in data.

_SYMMETRY_RTOL = 1e-8  # Allows for the rounding error of a computed matrix.


def _sums_to_one(p: FloatArray) -> BoolArray:
    """Return where `p` sums to 1 along its last axis, within `_SUM_TOLERANCE`."""
    return np.abs(p.sum(axis=-1) - 1) <= _SUM_TOLERANCE


def _find_simplex_error(p: FloatArray) -> str | None:
    """Return a message if any vector on the last axis of `p` does not sum to 1, else None."""
    is_invalid = ~_sums_to_one(p)
    return f"p must sum to 1, not {p.sum(axis=-1)[is_invalid].flat[0]:.7g}" if is_invalid.any() else None


def _transpose_matrices(matrix: FloatArray) -> FloatArray:
    """Return `matrix` with its last two axes swapped."""
    return np.swapaxes(matrix, -1, -2)


def _get_diagonals(matrix: FloatArray) -> FloatArray:
    """Return the diagonals over the last two axes of `matrix`."""
    return np.diagonal(matrix, axis1=-2, axis2=-1)


@ignore_float_errors
def compute_cholesky_factors(matrix: FloatArray) -> FloatArray:
    """Return the lower Cholesky factors of the batch `matrix`; NaN for one that is not symmetric positive definite."""
    factor = np.zeros(matrix.shape)
    for j in range(matrix.shape[-1]):
        column = matrix[..., j:, j] - np.einsum("...ik,...k->...i", factor[..., j:, :j], factor[..., j, :j])
        factor[..., j:, j] = column / np.sqrt(column[..., :1])
    scale = np.sqrt(_get_diagonals(matrix)[..., :, None] * _get_diagonals(matrix)[..., None, :])
    is_valid = (np.abs(matrix - _transpose_matrices(matrix)) <= _SYMMETRY_RTOL * scale) & np.isfinite(factor)
    return np.where(is_valid.all(axis=(-2, -1), keepdims=True), factor, np.nan)


def _invert_cholesky_factors(factor: FloatArray) -> FloatArray:
    """Return the inverses of the batch of triangular matrices `factor`, propagating NaN."""
    is_nan = np.isnan(factor)
    return np.where(is_nan, np.nan, np.linalg.inv(np.where(is_nan, np.eye(factor.shape[-1]), factor)))


def _compute_factor_log_determinant(factor: FloatArray) -> FloatArray:
    """Return the log determinant of each triangular `factor`, which is half that of the factored matrix."""
    return np.log(_get_diagonals(factor)).sum(axis=-1)


def _find_matrix_error(name: str, matrix: FloatArray) -> str | None:
    """Return a message about the parameter `name` if `matrix` is not symmetric positive definite, else None."""
    if matrix.shape[-1] != matrix.shape[-2]:
        return f"{name} must be square, not {matrix.shape[-2]} by {matrix.shape[-1]}"
    if not np.allclose(matrix, _transpose_matrices(matrix), rtol=_SYMMETRY_RTOL, atol=0):
        return f"{name} must be symmetric and positive definite, and it is not symmetric"
    return f"{name} must be positive definite" if np.isnan(compute_cholesky_factors(matrix)).any() else None


class Categorical(AnalyticDistribution):
    """The integers 1 to `category_count`, with the probabilities on the last axis of `p`."""

    parameters = (_PROBABILITY_VECTOR_PARAMETER,)
    domain = POSITIVE_COUNT
    unimodal = False
    p: FloatArray

    def find_parameter_error(self) -> str | None:
        """Return a message if `p` is not a vector of probabilities that sum to 1, else None."""
        return _find_simplex_error(self.p)

    @cached_property
    def valid(self) -> BoolArray:
        """Where the parameters of the Categorical distribution satisfy their constraints."""
        return UNIT.contains_values(self.p).all(axis=-1) & _sums_to_one(self.p)

    @cached_property
    def _probabilities(self) -> FloatArray:
        """The normalized probabilities, with shape ``(category_count, *shape)``."""
        return np.moveaxis(self.p / self.p.sum(axis=-1, keepdims=True), -1, 0)

    @property
    def _categories(self) -> FloatArray:
        """The values 1 to `category_count`, on a new axis before the batch axes."""
        return to_leading_axis(np.arange(1.0, len(self._probabilities) + 1), len(self.shape))

    def _get_support_bounds(self) -> tuple[FloatLike, FloatLike]:
        """Return the lower and upper bound of the support of the Categorical distribution."""
        return 1.0, float(self.p.shape[-1])

    def _look_up_category(self, table: FloatArray, x: FloatArray) -> FloatArray:
        """Return the row of `table`, shape ``(category_count, *shape)``, for the one-based category `x`;
        NaN for NaN.
        """
        return take_first_axis(table, np.nan_to_num(np.clip(x, 0, len(table))).astype(int) - 1) + 0 * x

    def _tabulate_tails(self, upper: bool) -> FloatArray:
        """Return P(X > k) if `upper`, else P(X <= k), for each category k along axis 0."""
        if upper:
            return np.concatenate([np.cumsum(self._probabilities[:0:-1], axis=0)[::-1], 0 * self._probabilities[:1]])
        return np.cumsum(self._probabilities, axis=0)

    def _log_density(self, x: FloatArray) -> FloatArray:
        """Return the log probability of the Categorical distribution at `x` in its support."""
        return self._look_up_category(np.log(self._probabilities), x)

    def _tail_probability(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return P(X > `x`) if `upper`, else P(X <= x), for the Categorical distribution."""
        return self._look_up_category(self._tabulate_tails(upper), x)

    def _invert_tail(self, p: FloatArray, upper: bool) -> FloatArray:
        """Return the quantile of the Categorical with probability `p` above it if `upper`, else below it."""
        sign = -1 if upper else 1
        return 1.0 + search_sorted(sign * self._tabulate_tails(upper), sign * p - PROBABILITY_TIE_RTOL * p)

    def _compute_moments(self) -> tuple[FloatLike, FloatLike]:
        """Return the mean and the variance of the Categorical distribution."""
        mean = (self._probabilities * self._categories).sum(axis=0)
        return mean, (self._probabilities * (self._categories - mean) ** 2).sum(axis=0)

    def _compute_mode(self) -> FloatLike:
        """Return the mode of the Categorical distribution."""
        return select_most_probable(self._categories, self._probabilities)

    def atoms(self) -> FloatArray:
        """Return the values of the Categorical that have positive probability, ``(atom_count, *shape)``."""
        return np.broadcast_to(self._categories, self._probabilities.shape)

    draw = Distribution.draw


class MultivariateDistribution(Distribution):
    """A vector or matrix distribution, with `log_density`, `mean` and `draw`.

    A draw's `size` includes the event axes.
    """

    rank = 1

    def _mask_improper(self, values: FloatArray) -> FloatArray:
        """Return `values`, whose last `rank` axes are the event's, with NaN for improper batch elements."""
        return np.where(np.expand_dims(self.proper, tuple(range(-self.rank, 0))), values, np.nan)

    def _mask_outside_support(self, log_density: FloatArray, x: FloatArray, is_inside: BoolArray | bool) -> FloatArray:
        """Return `log_density` where `is_inside` and `x` is in the domain, else -inf; NaN for NaN or
        invalid elements.
        """
        event_axes = tuple(range(-self.rank, 0))
        is_inside = is_inside & self.domain.contains_values(x).all(axis=event_axes)
        return np.where(
            self.valid & ~np.isnan(x).any(axis=event_axes), np.where(is_inside, log_density, -np.inf), np.nan
        )


class Multinomial(MultivariateDistribution):
    """The counts of each category in `n` independent draws with probabilities `p`."""

    parameters = (Parameter("n", COUNT), _PROBABILITY_VECTOR_PARAMETER)
    domain = COUNT
    n: FloatArray
    p: FloatArray

    @staticmethod
    def get_sum_distribution(values: ParameterValues, draw_count: Any) -> tuple[type[Distribution], ParameterValues]:
        """Return `Multinomial` and its parameters for the sum of `draw_count` draws with parameter `values`."""
        return Multinomial, {"n": values["n"] * draw_count, "p": values["p"]}

    def find_parameter_error(self) -> str | None:
        """Return a message if `p` is not a vector of probabilities that sum to 1, else None."""
        return _find_simplex_error(self.p)

    @cached_property
    def valid(self) -> BoolArray:
        """Where the parameters of the Multinomial distribution satisfy their constraints."""
        return COUNT.contains_values(self.n) & Categorical(self.p).valid

    def log_density(self, x: Any) -> FloatArray:
        """Return the log probability of the Multinomial distribution at `x`; -inf outside its support."""
        # Independent Poisson counts, given their total.
        expected = self.n[..., None] * self.p / self.p.sum(axis=-1, keepdims=True)
        log_density = log_gamma_density(x + 1, expected).sum(axis=-1) - log_gamma_density(self.n + 1, self.n)
        return self._mask_outside_support(log_density, x, x.sum(axis=-1) == self.n)

    def mean(self) -> FloatArray:
        """Return the mean of the Multinomial distribution."""
        return self._mask_improper(self.n[..., None] * self.p)

    def draw(self, rng: np.random.Generator, size: Any) -> FloatArray:
        """Draw an array of shape `size` from the Multinomial distribution with `rng`."""
        n = np.where(self.valid, self.n, 0).astype(np.int64)
        p = np.where(self.valid[..., None], self.p, 1.0)
        return self._mask_improper(rng.multinomial(n, p / p.sum(axis=-1, keepdims=True), tuple(size)[:-1]))


class Dirichlet(MultivariateDistribution):
    """Probability vectors with density proportional to the product of x^(alpha - 1); improper if any `alpha` is 0."""

    parameters = (Parameter("alpha", NON_NEGATIVE, rank=1),)
    domain = UNIT
    alpha: FloatArray

    def find_parameter_error(self) -> str | None:
        """Return a message if `alpha` has fewer than two entries, else None."""
        return "alpha must have at least two entries" if self.alpha.shape[-1] < 2 else None

    @cached_property
    def proper(self) -> BoolArray:
        """Where each element of the batch is a valid Dirichlet distribution whose density integrates to 1."""
        return self.valid & (self.alpha > 0).all(axis=-1)

    def log_density(self, x: Any) -> FloatArray:
        """Return the log density of the vectors on the last axis of `x`; unnormalized for an improper element."""
        # Independent gammas of rate n, given that they sum to 1.
        n = self.alpha.sum(axis=-1)
        log_density = log_gamma_density(self.alpha, x, n[..., None]).sum(axis=-1) - log_gamma_density(n, 1.0, n)
        if not self.proper.all():
            log_density = np.where(self.proper, log_density, sc.xlogy(self.alpha - 1, x).sum(axis=-1))
        return self._mask_outside_support(log_density, x, _sums_to_one(x))

    def mean(self) -> FloatArray:
        """Return the mean of the Dirichlet distribution."""
        return self._mask_improper(self.alpha / self.alpha.sum(axis=-1, keepdims=True))

    def draw(self, rng: np.random.Generator, size: Any) -> FloatArray:
        """Draw an array of shape `size` from the Dirichlet distribution with `rng`."""
        # Gamma(a) is Gamma(a + 1) U^(1 / a), which in logs does not underflow at small a.
        alpha = np.where(self.alpha > 0, self.alpha, 1.0)
        log_gammas = np.log(rng.standard_gamma(alpha + 1, size)) - rng.standard_exponential(size) / alpha
        return self._mask_improper(sc.softmax(log_gammas, axis=-1))


class MultivariateNormal(MultivariateDistribution):
    """The normal distribution of a vector with `mean`, and either the covariance `cov` or its inverse `precision`."""

    parameters = (
        Parameter("mean", REAL, rank=1),
        Parameter("cov", REAL, rank=2, named=True, spellings=(Spelling("precision", None, None),)),
    )
    cov: FloatArray

    def __init__(self, mean: ArrayLike, cov: ArrayLike | None = None, *, precision: ArrayLike | None = None) -> None:
        """Store `mean` and the covariance, from exactly one of `cov` and `precision`."""
        if (cov is None) == (precision is None):
            raise TypeError("MultivariateNormal takes one of cov and precision")
        self._matrix_argument = (
            ("cov", np.asarray(cov, float)) if precision is None else ("precision", np.asarray(precision, float))
        )
        matrix = self._matrix_argument[1]
        if precision is not None and matrix.shape[-1] == matrix.shape[-2]:
            inverse_factor = _invert_cholesky_factors(compute_cholesky_factors(matrix))
            matrix = _transpose_matrices(inverse_factor) @ inverse_factor
        super().__init__(mean, matrix)

    def find_parameter_error(self) -> str | None:
        """Return a message if the matrix is invalid or its size differs from that of `mean`, else None."""
        name, matrix = self._matrix_argument
        size = self.values["mean"].shape[-1]
        size_message = (
            f"the sizes differ: mean has {size} entries, and {name} is {matrix.shape[-2]} by {matrix.shape[-1]}"
        )
        return _find_matrix_error(name, matrix) or (size_message if size != matrix.shape[-1] else None)

    @cached_property
    def _cholesky_factor(self) -> FloatArray:
        """The lower Cholesky factor of `cov`; NaN if that is invalid."""
        return compute_cholesky_factors(self.cov)

    @cached_property
    def valid(self) -> BoolArray:
        """Where the parameters of the MultivariateNormal distribution satisfy their constraints."""
        return np.isfinite(self.values["mean"]).all(axis=-1) & np.isfinite(self._cholesky_factor[..., 0, 0])

    def log_density(self, x: Any) -> FloatArray:
        """Return the log density of the MultivariateNormal distribution at `x`; -inf outside its support."""
        z = np.einsum("...ij,...j->...i", _invert_cholesky_factors(self._cholesky_factor), x - self.values["mean"])
        constant = _compute_factor_log_determinant(self._cholesky_factor) + z.shape[-1] * LOG_2PI / 2
        return self._mask_outside_support(-0.5 * (z * z).sum(axis=-1) - constant, x, True)

    def mean(self) -> FloatArray:
        """Return the mean of the MultivariateNormal distribution."""
        return self._mask_improper(self.values["mean"])

    def draw(self, rng: np.random.Generator, size: Any) -> FloatArray:
        """Draw an array of shape `size` from the MultivariateNormal distribution with `rng`."""
        return self.values["mean"] + np.einsum("...ij,...j->...i", self._cholesky_factor, rng.standard_normal(size))


class WishartBase(MultivariateDistribution):
    """The parameters, density and Bartlett decomposition common to `Wishart` and `InverseWishart`."""

    parameters = (Parameter("df", NON_NEGATIVE), Parameter("scale", REAL, rank=2))
    rank = 2
    df: FloatArray
    scale: FloatArray

    @property
    def _dimension(self) -> int:
        """The number of rows of `scale`."""
        return self.scale.shape[-1]

    def find_parameter_error(self) -> str | None:
        """Return a message if `scale` is not a valid matrix or `df` is too small for its size, else None."""
        df_message = f"df must be above {self._dimension - 1} for a {self._dimension} by {self._dimension} matrix"
        return _find_matrix_error("scale", self.scale) or (
            df_message if np.any(self.df <= self._dimension - 1) else None
        )

    @cached_property
    def _cholesky_factor(self) -> FloatArray:
        """The lower Cholesky factor of `scale`; NaN if that is invalid."""
        return compute_cholesky_factors(self.scale)

    @cached_property
    def valid(self) -> BoolArray:
        """Where the parameters of the Wishart or inverse Wishart satisfy their constraints."""
        return NON_NEGATIVE.contains_values(self.df) & np.isfinite(self._cholesky_factor[..., 0, 0])

    @cached_property
    def proper(self) -> BoolArray:
        """Where each element of the batch is a valid Wishart or inverse Wishart whose density integrates to 1."""
        return self.valid & (self.df > self._dimension - 1)

    def _log_density(self, x: FloatArray, sign: int) -> FloatArray:
        """Return the log density at the matrices `x`: the Wishart's if `sign` is 1, and the inverse Wishart's if -1."""
        d = self._dimension
        df = self.df
        factor = compute_cholesky_factors(x)
        ratio = (
            _invert_cholesky_factors(self._cholesky_factor) @ factor
            if sign > 0
            else _invert_cholesky_factors(factor) @ self._cholesky_factor
        )
        unnormalized = (sign * df - d - 1) * _compute_factor_log_determinant(factor) - 0.5 * (ratio**2).sum(
            axis=(-2, -1)
        )
        log_gamma = sc.gammaln((df[..., None] - np.arange(d)) / 2).sum(axis=-1) + d * (d - 1) / 4 * np.log(np.pi)
        log_normalizer = (
            sign * df * _compute_factor_log_determinant(self._cholesky_factor) + df * d / 2 * np.log(2) + log_gamma
        )
        return self._mask_outside_support(
            unnormalized - np.where(self.proper, log_normalizer, 0.0), x, np.isfinite(factor[..., 0, 0])
        )

    def _draw_bartlett_factors(self, rng: np.random.Generator, size: Any) -> FloatArray:
        """Draw Cholesky factors of Wishart(df, identity) matrices from `rng`. `size` includes the two matrix axes."""
        df = np.where(self.proper, self.df, self._dimension)[..., None] - np.arange(self._dimension)
        diagonal = np.sqrt(np.maximum(rng.chisquare(df, tuple(size)[:-1]), SCALE_FLOOR))
        return np.tril(rng.standard_normal(size), -1) + diagonal[..., None] * np.eye(self._dimension)


class Wishart(WishartBase):
    """Positive definite matrices with `df` degrees of freedom and mean ``df * scale``."""

    def log_density(self, x: Any) -> FloatArray:
        """Return the log density of the Wishart distribution at `x`; -inf outside its support."""
        return self._log_density(x, 1)

    def mean(self) -> FloatArray:
        """Return the mean of the Wishart distribution."""
        return self._mask_improper(self.df[..., None, None] * self.scale)

    def draw(self, rng: np.random.Generator, size: Any) -> FloatArray:
        """Draw an array of shape `size` from the Wishart distribution with `rng`."""
        factor = self._cholesky_factor @ self._draw_bartlett_factors(rng, size)
        return self._mask_improper(factor @ _transpose_matrices(factor))


class InverseWishart(WishartBase):
    """The inverse of a Wishart matrix with `df` degrees of freedom and the inverse of `scale`."""

    def log_density(self, x: Any) -> FloatArray:
        """Return the log density of the InverseWishart distribution at `x`; -inf outside its support."""
        return self._log_density(x, -1)

    def mean(self) -> FloatArray:
        """Return the mean of the InverseWishart distribution."""
        excess_df = self.df[..., None, None] - self._dimension - 1
        divergent_mean = np.where(np.eye(self._dimension), np.inf, np.nan)
        return self._mask_improper(np.where(excess_df > 0, self.scale / excess_df, divergent_mean))

    def draw(self, rng: np.random.Generator, size: Any) -> FloatArray:
        """Draw an array of shape `size` from the InverseWishart distribution with `rng`."""
        inverse_factor = _invert_cholesky_factors(self._draw_bartlett_factors(rng, size))
        factor = self._cholesky_factor @ _transpose_matrices(inverse_factor)
        return self._mask_improper(factor @ _transpose_matrices(factor))
