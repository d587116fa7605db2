"""Tensors of symbolic expressions, as scalars or nested vectors, and lookup tables keyed by labels."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesspec.errors import Span, SpecError
from bayesspec.expressions import Term, to_expression
from bayesspec.language.limits import LimitExceededError
from bayesspec.model.categorical import LabelVariants
from bayesspec.numerics.array_types import FloatArray

MAX_TENSOR_ELEMENTS = 250_000
"""Scalar elements in one value. Each is a separate expression."""
MAX_TENSOR_RANK = 4
"""Axes of one value."""


@dataclass(frozen=True)
class ExpressionVector:
    """A sequence of equally shaped tensors, with optional `labels`. A matrix is a vector of rows."""

    items: tuple[ExpressionTensor, ...]
    labels: tuple[str, ...] | None = None

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    @property
    def element_labels(self) -> tuple[str, ...]:
        """`labels`, or the 1-based positions as strings if there are none."""
        return self.labels or tuple(str(index + 1) for index in range(len(self)))


ExpressionTensor = Term | ExpressionVector


def get_tensor_shape(value: ExpressionTensor) -> tuple[int, ...]:
    """Return the shape of `value`, which is ``()`` for a scalar."""
    if isinstance(value, Term):
        return ()
    item_shape = get_tensor_shape(value.items[0]) if value.items else ()
    return (len(value), *item_shape)


def format_shape(shape: tuple[int, ...]) -> str:
    """Format `shape` for a message, as in "2 x 3". The shape of a scalar is "1"."""
    return " x ".join(map(str, shape)) or "1"


def validate_tensor_size(shape: tuple[int, ...], span: Span) -> None:
    """Raise `LimitExceededError` at `span` if `shape` exceeds `MAX_TENSOR_RANK` or `MAX_TENSOR_ELEMENTS`."""
    if len(shape) > MAX_TENSOR_RANK:
        cause = f"this puts lists more than {MAX_TENSOR_RANK} deep in one another, which is the limit"
        raise LimitExceededError(cause, span)
    element_count = math.prod(shape)
    if element_count > MAX_TENSOR_ELEMENTS:
        cause = f"this has {element_count:,} entries, and the limit is {MAX_TENSOR_ELEMENTS:,}"
        raise LimitExceededError(cause, span, "Observations belong under `data`, where a list may be longer.")


def flatten_elements(value: ExpressionTensor) -> list[Term]:
    """Return the scalar elements of `value` in row-major order."""
    return [value] if isinstance(value, Term) else [element for item in value for element in flatten_elements(item)]


def build_tensor(
    shape: tuple[int, ...], build_element: Callable[..., Term], labels: tuple[str, ...] | None = None
) -> ExpressionTensor:
    """Build a tensor of `shape` with ``build_element(i, j, ...)`` at each 0-based index, and `labels` on axis 0."""
    if not shape:
        return build_element()
    items = tuple(build_tensor(shape[1:], partial(build_element, index)) for index in range(shape[0]))
    return ExpressionVector(items, labels)


def convert_array_to_tensor(array: ArrayLike) -> ExpressionTensor:
    """Return a tensor of scalar constants with the shape and values of `array`."""
    values = np.asarray(array)
    return build_tensor(values.shape, lambda *index: to_expression(values[index]))


def map_elements(
    function: Callable[..., Term], *values: ExpressionTensor, span: Span | None = None
) -> ExpressionTensor:
    """Apply `function` elementwise to `values`, broadcasting scalars and keeping the first labels among them.

    Raises `SpecError` at `span` if the non-scalar values differ in shape.
    """
    vectors = [value for value in values if isinstance(value, ExpressionVector)]
    if not vectors:
        return function(*values)
    shapes = {get_tensor_shape(vector) for vector in vectors}
    if len(shapes) > 1:
        raise SpecError(f"these lists have different lengths: {' and '.join(sorted(map(format_shape, shapes)))}", span)
    length = len(vectors[0])
    broadcast_values = [value.items if isinstance(value, ExpressionVector) else [value] * length for value in values]
    items = tuple(map_elements(function, *operands, span=span) for operands in zip(*broadcast_values, strict=True))
    labels = next((vector.labels for vector in vectors if vector.labels), None)
    return ExpressionVector(items, labels)


def evaluate_tensor(value: ExpressionTensor, evaluate: Callable[[Term], ArrayLike]) -> FloatArray:
    """Call `evaluate` on each element of `value`, and return one array of shape ``(*batch_shape, *tensor_shape)``."""
    if isinstance(value, Term):
        return np.asarray(evaluate(value), dtype=float)
    element_arrays = [np.asarray(evaluate(element), dtype=float) for element in flatten_elements(value)]
    broadcast_arrays = np.broadcast_arrays(*element_arrays)
    batch_shape = broadcast_arrays[0].shape
    return np.stack(broadcast_arrays, axis=-1).reshape(*batch_shape, *get_tensor_shape(value))


@dataclass(frozen=True, eq=False)
class LookupTable:
    """A vectorized function from combinations of labels to numbers.

    `listed_values` is keyed by the labels as the spec wrote them, and `variants` determines how they are matched.
    """

    listed_values: Mapping[tuple[str, ...], float]
    variants: LabelVariants

    @property
    def values(self) -> Mapping[tuple[str, ...], float]:
        """`listed_values` keyed by normalized labels. Those depend on `variants`, which a later prior may extend."""
        return self._normalize_keys() if self.variants.spans else self._nfc_values

    @cached_property
    def _nfc_values(self) -> Mapping[tuple[str, ...], float]:
        """The cached `values`, valid while no label is listed in two Unicode forms."""
        return self._normalize_keys()

    def _normalize_keys(self) -> Mapping[tuple[str, ...], float]:
        """Return `listed_values` with each label in the Unicode form in which it is matched."""
        label_columns = map(self.variants.normalize_labels, zip(*self.listed_values, strict=True))
        keys = zip(*label_columns, strict=True)
        return dict(zip(keys, self.listed_values.values(), strict=True))

    def __call__(self, *arguments: ArrayLike) -> FloatArray:
        """Look up `arguments`: one label array per column, then the default for unlisted labels. All broadcast."""
        *label_arguments, default = arguments
        label_arrays = np.broadcast_arrays(*(np.asarray(labels, dtype=object) for labels in label_arguments))
        label_columns = (self.variants.normalize_labels(labels.ravel().tolist()) for labels in label_arrays)
        values = self.values
        flat_results = [values.get(key, np.nan) for key in zip(*label_columns, strict=True)]
        results = np.array(flat_results, dtype=float).reshape(label_arrays[0].shape)
        return np.where(np.isnan(results), default, results)
