"""Apply a query to each element of a scalar, vector or matrix subject."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from bayesspec.errors import SpecError
from bayesspec.expressions import Term
from bayesspec.model.tensors import ExpressionTensor, ExpressionVector, get_tensor_shape
from bayesspec.numerics.array_types import IndexArray
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.queries.scope import QuerySubject, Question
from bayesspec.posterior.result_table import ResultTable, concatenate_results

type ElementEvaluator = Callable[[Analysis, Term], ResultTable]


def _iterate_keyed_elements(subject: QuerySubject) -> Iterator[tuple[dict[str, str], Term]]:
    """Yield each element of `subject` with its labels by key: none, the vector's index name, or `row` and `column`."""
    rank = len(get_tensor_shape(subject.value))
    if rank > 2:
        raise SpecError("a query takes a number, a list or a matrix", subject.span)
    key_names = [(), (subject.index_name,), ("row", "column")][rank]

    def iterate_elements(tensor: ExpressionTensor, labels: tuple[str, ...]) -> Iterator[tuple[dict[str, str], Term]]:
        if isinstance(tensor, ExpressionVector):
            for label, item in zip(tensor.element_labels, tensor.items, strict=True):
                yield from iterate_elements(item, (*labels, label))
        else:
            yield dict(zip(key_names, labels, strict=True)), tensor

    return iterate_elements(subject.value, ())


def get_keys_and_elements(subject: QuerySubject) -> tuple[dict[str, list[str]], tuple[Term, ...]]:
    """Flatten `subject`. Return the label of each element by key name, and the elements' expressions."""
    element_keys, expressions = zip(*_iterate_keyed_elements(subject), strict=True)
    return {name: [keys[name] for keys in element_keys] for name in element_keys[0]}, expressions


def build_elementwise_query(
    subject: QuerySubject, evaluate_element: ElementEvaluator, metadata: Mapping[str, str] | None = None
) -> Question:
    """Return a query that applies `evaluate_element` to each element of `subject`, and concatenates the keyed results.

    `metadata` is added to that of `subject`, for the report's captions.
    """
    keyed_elements = list(_iterate_keyed_elements(subject))

    def compute_result(analysis: Analysis) -> ResultTable:
        label_encoder = analysis.dataset.label_encoder
        result = concatenate_results(
            [evaluate_element(analysis, element).add_keys(label_encoder, keys) for keys, element in keyed_elements]
        )
        if len(keyed_elements) > 1:
            result = result.sort_by_level(label_encoder)
        return replace(result, metadata={**subject.metadata, **(metadata or {})})

    return compute_result


def add_element_keys(
    analysis: Analysis, result: ResultTable, keys: Mapping[str, list[str]], element_indices: IndexArray
) -> ResultTable:
    """Append `keys` to `result`. Each row gets the labels at its entry of `element_indices`, encoded by `analysis`."""
    row_labels = {name: np.array(labels, dtype=object)[element_indices] for name, labels in keys.items()}
    return result.add_keys(analysis.dataset.label_encoder, row_labels)
