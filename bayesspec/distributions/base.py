"""The distribution protocol, with a numerical fallback for every method but the log density."""

from collections.abc import Callable
from functools import cached_property, reduce, wraps
from inspect import isfunction
from typing import Any, ClassVar

import numpy as np

from bayesspec.distributions.generic import integration, inverse_cdf_sampling, mode_finding, quantile_search
from bayesspec.distributions.parameters import REAL, Domain, Parameter, ParameterValues
from bayesspec.numerics.array_types import BoolArray, DrawSize, FloatArray, FloatLike
from bayesspec.numerics.special import ignore_float_errors, log1mexp, recompute_where

TailFunction = Callable[["Distribution", FloatArray], FloatArray]

TAIL_UNDERFLOW_THRESHOLD = 1e-280
"""A smaller tail probability is near underflow, so its log is computed directly."""
SCALE_FLOOR = 1e-300
"""Lower limit that keeps a scale or a divisor positive."""
DISCRETE_SCALE_FLOOR = 0.5
"""Lower limit on the rough scale of a discrete distribution: half the spacing of its values."""

_LOG_UNDERFLOW_THRESHOLD = -600  # A smaller log probability is recomputed from log tails.
_MAX_LOG_TAIL_RATIO = -1e-4  # Two tails that are closer than this lose over four digits when subtracted.
_MIN_UNIFORM_DRAW = 2.0**-54  # Excludes 0, whose quantile may be infinite.
_TABULATION_DRAW_THRESHOLD = 100  # For more draws, tabulating the CDF is cheaper than root finding (empirical).
_POINT_METHOD_NAMES = (
    "log_density",
    "cdf",
    "sf",
    "log_cdf",
    "log_sf",
    "mass_at",
    "probability_between",
    "log_probability_between",
)
_QUANTILE_METHOD_NAMES = ("quantile", "upper_quantile")
_OTHER_METHOD_NAMES = (
    "support",
    "mean",
    "variance",
    "sd",
    "median",
    "mode",
    "draw",
    "rough",
    "landmarks",
    "atoms",
    "transform_affine",
)


def _cast_arguments_to_arrays(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `method` so that its arguments are converted to float arrays."""

    @wraps(method)
    def call_with_arrays(self: Distribution, *points: Any) -> Any:
        return method(self, *(np.asarray(x, float) for x in points))

    return call_with_arrays


def _wrap_protocol_methods[T: type](cls: T) -> T:
    """Make the protocol methods defined in `cls` convert their points to float arrays and suppress NumPy's warnings.

    A point is annotated `Any` because callers pass an `ArrayLike`, while the method's body receives a `FloatArray`.
    """
    for name in (*_POINT_METHOD_NAMES, *_QUANTILE_METHOD_NAMES, *_OTHER_METHOD_NAMES):
        method = vars(cls).get(name)
        if isfunction(method):
            converting_method = method if name in _OTHER_METHOD_NAMES else _cast_arguments_to_arrays(method)
            setattr(cls, name, ignore_float_errors(converting_method))
    return cls


def format_spec_number(value: Any, digits: int | None = None) -> str:
    """Format `value`, a number or nested list, in spec syntax: to `digits` significant digits, or exactly if None."""
    if np.ndim(value):
        return f"[{', '.join(format_spec_number(element, digits) for element in value)}]"
    return repr(float(value)) if digits is None else f"{float(value):.{digits}g}"


@_wrap_protocol_methods
class Distribution:
    """A batch of distributions of one family. A subclass needs only `log_density` and `support`.

    Parameters are float arrays that broadcast to `shape`. An argument broadcasts against that and may have extra
    leading axes. A NaN argument, or an element with invalid parameters, gives NaN.
    """

    parameters: ClassVar[tuple[Parameter, ...]] = ()
    domain: ClassVar[Domain] = REAL
    rank: ClassVar[int] = 0
    name: str | None = None
    discrete: bool = False
    # True (for all, or as an array) where the density never falls and then rises again.
    unimodal: Any = False
    # Whether `map` can select elements cheaply. Otherwise an element is skipped by passing NaN as its argument.
    separable: bool = False
    # The relative error in a tail probability from which one more third-order step is trusted to reach the quantile.
    quantile_ftol: ClassVar[float] = 1e-8

    def __init_subclass__(cls) -> None:
        """Default the subclass's `name` and `discrete`, and make its protocol methods accept array-likes."""
        attributes = vars(cls)
        if "name" not in attributes:
            cls.name = cls.__name__
        if "domain" in attributes and "discrete" not in attributes:
            cls.discrete = cls.domain.is_integer
        _wrap_protocol_methods(cls)

    def __init__(self, *positional: Any, **named: Any) -> None:
        """Store the `positional` and `named` parameters as float arrays; raise if any is missing or unknown."""
        names = [parameter.name for parameter in self.parameters]
        defaults = {parameter.name: parameter.default for parameter in self.parameters if parameter.default is not None}
        arguments = defaults | dict(zip(names, positional, strict=False)) | named
        if len(positional) > len(names) or set(arguments) != set(names):
            raise TypeError(f"{type(self).__name__} takes ({', '.join(names)})")
        self.values: dict[str, FloatArray] = {name: np.asarray(arguments[name], float) for name in names}
        for name, value in self.values.items():
            if not hasattr(type(self), name):
                setattr(self, name, value)

    @staticmethod
    def get_parameter_dependent_bounds(values: ParameterValues) -> tuple[Any, Any]:
        """Return the lower and upper bound of the support for parameter `values`; None where `domain` gives the bound.

        Only arithmetic is used, so `values` may be expressions.
        """
        return None, None

    @staticmethod
    def get_parameter_constraints(values: ParameterValues) -> tuple[tuple[Any, str], ...]:
        """Return the relations that scalar parameter `values` must satisfy, each as (condition, description)."""
        return ()

    @staticmethod
    def get_sum_distribution(
        values: ParameterValues, draw_count: Any
    ) -> tuple[type[Distribution], ParameterValues] | None:
        """Return the class and parameters of the sum of `draw_count` independent draws with parameter `values`.

        Returns None if there is no closed form. Only arithmetic is used, so the arguments may be expressions.
        """
        return None

    def find_parameter_error(self) -> str | None:
        """Return a message if the vector or matrix parameters are invalid, else None."""
        return None

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The batch shape: the parameters' broadcast shape, without their own vector or matrix axes."""
        arrays = ((self.values[parameter.name], parameter.rank) for parameter in self.parameters)
        return np.broadcast_shapes(*(array.shape[: array.ndim - rank] for array, rank in arrays))

    @cached_property
    def valid(self) -> BoolArray:
        """Where the parameters satisfy their domains and constraints. It broadcasts to `shape`."""
        checks = [
            parameter.domain.contains_values(self.values[parameter.name]).all(axis=tuple(range(-parameter.rank, 0)))
            for parameter in self.parameters
        ]
        checks += [condition for condition, _ in self.get_parameter_constraints(self.values)] if checks else []
        return reduce(np.logical_and, (check for check in checks if not np.all(check)), np.asarray(True))

    @cached_property
    def proper(self) -> BoolArray:
        """Where the element is valid and its density integrates to 1, with the batch shape."""
        return np.broadcast_to(self.valid, self.shape)

    @cached_property
    def has_atoms(self) -> bool:
        """Whether any single value has positive probability."""
        return self.discrete

    def support(self) -> tuple[FloatArray, FloatArray]:
        """Return the lower and upper bound of the support, each with the batch shape; NaN where invalid."""
        lower, upper = (
            np.broadcast_to(np.where(self.valid, bound, np.nan), self.shape) for bound in self._get_support_bounds()
        )
        return lower, upper

    def _get_support_bounds(self) -> tuple[FloatLike, FloatLike]:
        """Return the bounds of the support, without broadcasting them or masking invalid elements."""
        lower, upper = self.get_parameter_dependent_bounds(self.values) if self.parameters else (None, None)
        return self.domain.lower if lower is None else lower, self.domain.upper if upper is None else upper

    def log_density(self, x: Any) -> FloatArray:
        """Return the log density at `x`, or the log probability at an atom; -inf outside the support."""
        raise NotImplementedError

    def cdf(self, x: Any) -> FloatArray:
        """Return P(X <= `x`)."""
        probability = np.exp(integration.integrate_log_tail(self, x, False))
        return np.where(x >= self.support()[1], 1.0, np.minimum(probability, 1))

    def sf(self, x: Any) -> FloatArray:
        """Return P(X > `x`)."""
        probability = np.exp(integration.integrate_log_tail(self, x, True))
        return np.where(x < self.support()[0], 1.0, np.minimum(probability, 1))

    def log_cdf(self, x: Any) -> FloatArray:
        """Return log P(X <= `x`), also where the probability underflows."""
        return self._compute_log_tail(x, False)

    def log_sf(self, x: Any) -> FloatArray:
        """Return log P(X > `x`), also where the probability underflows."""
        return self._compute_log_tail(x, True)

    def _compute_log_tail(self, x: FloatArray, upper: bool) -> FloatArray:
        """Return log P(X > `x`) if `upper`, else log P(X <= x), integrating in log space where the tail underflows."""
        tail = self.sf(x) if upper else self.cdf(x)
        support_lower, support_upper = self.support()
        underflow = (tail < TAIL_UNDERFLOW_THRESHOLD) & (x >= support_lower) & (x < support_upper) & np.isfinite(x)
        return self.recompute_where(
            np.log(tail), underflow, lambda distribution, x: integration.integrate_log_tail(distribution, x, upper), x
        )

    def recompute_where(self, result: Any, mask: Any, recompute: Callable[..., FloatArray], *points: Any) -> FloatArray:
        """Return `result` with ``recompute(distribution, *points)`` where `mask` is true.

        If `separable`, `recompute` receives only the masked elements. Otherwise the other elements' points are NaN.
        """
        if not np.any(mask):
            return result
        if not self.separable:
            return np.where(mask, recompute(self, *(np.where(mask, x, np.nan) for x in points)), result)
        shape = np.broadcast_shapes(np.shape(result), np.shape(mask), self.shape, *map(np.shape, points))
        mask = np.broadcast_to(mask, shape)
        selected = self.map(lambda a: np.broadcast_to(a, shape + a.shape[len(self.shape) :])[mask])
        return recompute_where(result, mask, lambda *x: recompute(selected, *x), *points)

    def mass_at(self, x: Any) -> FloatArray:
        """Return P(X == `x`)."""
        if self.discrete:
            return np.minimum(np.exp(self.log_density(x)), 1)
        return np.where(np.isnan(x + np.clip(self.support()[0], 0, 0)), np.nan, np.zeros(self.shape))

    def probability_between(self, a: Any, b: Any) -> FloatArray:
        """Return P(`a` < X < `b`)."""
        return np.exp(self.log_probability_between(a, b))

    def log_probability_between(self, a: Any, b: Any) -> FloatArray:
        """Return log P(`a` < X < `b`); for an improper element, the log integral of its unnormalized density."""
        if self.discrete:
            a = np.floor(a)
            b = np.ceil(b) - 1
        elif self.has_atoms:
            b = np.where(b == np.inf, b, np.nextafter(b, -np.inf))
        support_lower, support_upper = self.support()
        a, b, _ = np.broadcast_arrays(a, b, support_lower)
        is_defined = (a == a) & (b == b) & (support_lower == support_lower)
        is_empty = ((a >= b) | (a >= support_upper) | (b < support_lower)) & is_defined

        def subtract_in_log_space(distribution: Distribution, a: FloatArray, b: FloatArray) -> FloatArray:
            return distribution._subtract_tails(
                a, b, lambda distribution, x: distribution.log_cdf(x), lambda distribution, x: distribution.log_sf(x)
            )

        result = self._subtract_tails(
            a,
            b,
            lambda distribution, x: np.log(distribution.cdf(x)),
            lambda distribution, x: np.log(distribution.sf(x)),
        )
        underflows = (result < _LOG_UNDERFLOW_THRESHOLD) & ~is_empty
        result = self.recompute_where(result, underflows, subtract_in_log_space, a, b)
        cancels = np.isnan(result) & (a < b) & ~is_empty
        result = self.recompute_where(
            result, cancels, lambda distribution, a, b: distribution._integrate_log_probability(a, b), a, b
        )
        return np.where(is_empty, -np.inf, result)

    def _subtract_tails(self, a: FloatArray, b: FloatArray, log_cdf: TailFunction, log_sf: TailFunction) -> FloatArray:
        """Return log P(`a` < X <= `b`) as a difference of `log_cdf`, or of `log_sf` if `a` is above the median.

        The result is NaN where the difference cancels, and -inf where it underflows.
        """
        log_cdf_at_a = log_cdf(self, a)
        is_above_median = log_cdf_at_a > np.log(0.5)
        log_larger = self.recompute_where(np.nan, log_cdf_at_a <= np.log(0.5), log_cdf, b)
        log_larger = self.recompute_where(log_larger, is_above_median, log_sf, a)
        log_ratio = self.recompute_where(log_cdf_at_a, is_above_median, log_sf, b) - log_larger
        log_difference = np.where(log_ratio < _MAX_LOG_TAIL_RATIO, log_larger + log1mexp(log_ratio), np.nan)
        return np.where(log_larger == -np.inf, log_larger, log_difference)

    def _integrate_log_probability(self, a: FloatArray, b: FloatArray) -> FloatArray:
        """Return log P(`a` < X <= `b`) without subtracting tail probabilities."""
        return integration.compute_log_partial_expectation(self, a, b)

    def quantile(self, p: Any) -> FloatArray:
        """Return the smallest x with ``cdf(x) >= p``."""
        return quantile_search.find_quantile(self, p, False)

    def upper_quantile(self, q: Any) -> FloatArray:
        """Return the smallest x with ``sf(x) <= q``."""
        return quantile_search.find_quantile(self, q, True)

    def guess_quantile(self, p: FloatArray, upper: BoolArray) -> FloatArray:
        """Approximate the point with tail probability `p` <= 1/2 above it (where `upper`) or below it, to start a
        search.
        """
        return quantile_search.approximate_quantile(self, p, upper)

    def mean(self) -> FloatArray:
        """Return the mean: infinite if one tail diverges, and NaN if both do."""
        return self._numerical_mean

    @cached_property
    def _numerical_mean(self) -> FloatArray:
        """The cached mean, for classes that do not override `mean`."""
        return integration.integrate_mean(self)

    def variance(self) -> FloatArray:
        """Return the variance: inf if it diverges, and NaN if the mean is undefined."""
        return integration.integrate_variance(self, self.mean())

    def sd(self) -> FloatArray:
        """Return the standard deviation."""
        return np.sqrt(self.variance())

    def median(self) -> FloatArray:
        """Return the quantile at 1/2."""
        return self.quantile(0.5)

    def mode(self) -> FloatArray:
        """Return the most probable atom, or without atoms the point of highest density; NaN for a flat density."""
        return mode_finding.find_mode(self)

    def draw(self, rng: np.random.Generator, size: DrawSize) -> FloatArray:
        """Return random values of shape `size`, which includes the batch axes, by inverse CDF sampling with `rng`."""
        p = np.asarray(rng.uniform(_MIN_UNIFORM_DRAW, 1, size))
        uses_quantile_search = type(self).quantile is Distribution.quantile
        has_scalar_parameters = self.parameters and not any(parameter.rank for parameter in self.parameters)
        if (
            uses_quantile_search
            and has_scalar_parameters
            and not self.has_atoms
            and p.size > _TABULATION_DRAW_THRESHOLD
        ):
            return inverse_cdf_sampling.compute_tabulated_quantiles(self, p)
        return self.quantile(p)

    def transform_affine(self, scale: FloatLike, shift: FloatLike) -> Distribution | None:
        """Return the distribution of ``scale * X + shift``, or None if that is not in the same family."""
        return None

    def stein_kernel(self, x: FloatArray) -> tuple[FloatLike, FloatLike, FloatLike]:
        """Return t(`x`), t'(x) and t''/2 for the quadratic t with (t f)' = (mean - x) f; NaN if the
        density f has none.
        """
        return np.nan, np.nan, np.nan

    def rough(self) -> tuple[FloatArray, FloatArray]:
        """Return a cheap, finite estimate of location and scale, from which searches start."""
        return self._location_and_scale

    @cached_property
    def _location_and_scale(self) -> tuple[FloatArray, FloatArray]:
        """The cached result of `rough`."""
        return mode_finding.scan_location_and_scale(self)

    def landmarks(self) -> tuple[FloatArray, FloatArray]:
        """Return the locations and widths, each ``(landmark_count, *shape)``, of the density's modes,
        kinks and jumps.
        """
        location, scale = (np.broadcast_to(value, self.shape)[None] for value in self.rough())
        return location, scale

    @cached_property
    def search_grid(self) -> tuple[FloatArray, FloatArray]:
        """Sorted points around the landmarks and their log densities, each ``(point_count, *shape)``."""
        return mode_finding.evaluate_search_grid(self)

    def atoms(self) -> FloatArray:
        """Return the values of positive probability, ``(atom_count, *shape)``, padded with NaN.

        Optional if `discrete`.
        """
        return np.empty((0, *self.shape))

    def _broadcast_parameters(self) -> dict[str, FloatArray]:
        """Return the parameters by name, each broadcast to the batch shape followed by its own axes."""
        arrays = ((parameter, self.values[parameter.name]) for parameter in self.parameters)
        return {
            parameter.name: np.broadcast_to(array, self.shape + array.shape[array.ndim - parameter.rank :])
            for parameter, array in arrays
        }

    def map(self, fn: Callable[[FloatArray], FloatArray]) -> Distribution:
        """Return a copy with `fn`, which indexes or reshapes batch axes, applied to every parameter."""
        return type(self)(**{name: fn(value) for name, value in self._broadcast_parameters().items()})

    def describe_element(self, index: Any = ()) -> dict[str, Any]:
        """Return the parameters of the batch element at `index` by name, as Python numbers and lists."""
        return {name: value[index].tolist() for name, value in self._broadcast_parameters().items()}

    def describe_all_elements(self) -> list[dict[str, Any]]:
        """Return `describe_element` for every batch element, in C order."""
        size = int(np.prod(self.shape))
        values = self._broadcast_parameters()
        columns = [value.reshape(size, *value.shape[len(self.shape) :]).tolist() for value in values.values()]
        rows = zip(*columns, strict=True) if columns else [()] * size
        return [dict(zip(values, row, strict=True)) for row in rows]

    def format_spec(self, index: Any = (), digits: int | None = None) -> str:
        """Format the batch element at `index` in spec syntax, with numbers to `digits` significant digits or exact."""
        values = self.describe_element(index)
        arguments = []
        use_keyword = False
        for parameter in self.parameters:
            use_keyword = use_keyword or parameter.named or bool(parameter.spellings)
            if values[parameter.name] != parameter.default:
                arguments.append(
                    f"{parameter.name}=" * use_keyword + format_spec_number(values[parameter.name], digits)
                )
            use_keyword = use_keyword or values[parameter.name] == parameter.default
        return f"{type(self).__name__}({', '.join(arguments)})"
