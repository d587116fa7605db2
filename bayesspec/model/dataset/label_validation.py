"""Detect near-identical labels: a misspelling in the spec, or two Unicode forms in one column."""

import difflib
from unicodedata import normalize

import numpy as np

from bayesspec.data import Source
from bayesspec.data.cell_parsing import BOOLEAN_VALUES, PLAIN_NUMBER_FORMAT
from bayesspec.errors import SpecError
from bayesspec.expressions import ONE, Term, find_leaves, iterate_subexpressions
from bayesspec.expressions.dates import is_date, parse_date_numbers
from bayesspec.model.categorical import build_label_match, normalize_labels
from bayesspec.model.compiler import CompiledModels
from bayesspec.model.graph import LikelihoodFactor

_MIN_LABEL_SIMILARITY = 0.8  # The `difflib` ratio of one wrong character in five.
_MAX_SEARCHED_LABELS = 5000  # Bounds the time that `difflib` takes on a high-cardinality column.


def find_label_conditions(models: CompiledModels, table_name: str) -> dict[Term, tuple[Term, str]]:
    """Find the labels that `models` compare with a column of `table_name`, in its filter or likelihood factors.

    Returns a map from each condition `column == "label"` to the column's leaf and the label.
    """
    expressions = [models.table_filters[table_name]]
    for factor in models.get_likelihood_factors():
        if factor.table == table_name:
            expressions += _get_checked_expressions(factor)
    conditions = {}
    for node in iterate_subexpressions(expressions):
        if node.op in ("eq", "ne") and node.args[1].op == "text":
            label = normalize("NFC", node.args[1].value)
            for column in find_leaves([node], "label"):
                conditions[build_label_match(node.args[0], label)] = (column, label)
    return conditions


def _get_checked_expressions(factor: LikelihoodFactor) -> list[Term]:
    """Return the expressions of `factor` to search for misspelled labels.

    A categorical observation is omitted, because a category that never occurs is not an error.
    """
    spec = factor.distribution_spec
    expressions = spec.get_expressions() if spec.labels else factor.get_expressions()
    return [factor.row_filter, *expressions]


def build_misspelling_warning(source: Source, column: Term, label: str) -> str | None:
    """Build a warning for a `label` that never occurs in `column` of `source`, or return None if nothing explains it.

    The explanation is a similar label, another spelling of the same Boolean, or dates in an unsupported format.
    """
    data_labels = source.aggregate([column], [], ONE).keys[column][:_MAX_SEARCHED_LABELS]
    label_by_folded = {data_label.casefold(): data_label for data_label in data_labels}
    message = f'No row of {source.description} has `{column.value[1]}` equal to "{label}".'
    suggestions = []
    truth_value = BOOLEAN_VALUES.get(label.lower())
    if truth_value is not None:
        suggestions = [folded for folded in label_by_folded if PLAIN_NUMBER_FORMAT.parse_number(folded) == truth_value]
    if not suggestions:
        suggestions = difflib.get_close_matches(label.casefold(), label_by_folded, 1, _MIN_LABEL_SIMILARITY)
    if suggestions:
        return f'{message} Did you mean "{label_by_folded[suggestions[0]]}"?'
    if is_date(label) and any(data_labels) and np.isnan(parse_date_numbers(data_labels)).all():
        return f'{message} It holds "{max(data_labels)}", and a date is read only with the year first.'
    return None


def check_unicode_duplicates(column_name: str, labels: list[str]) -> None:
    """Raise `SpecError` if two `labels` of the column `column_name` are different Unicode forms of the same text.

    Any other program that reads the column would treat them as two levels.
    """
    normalized_labels = normalize_labels(labels)
    if normalized_labels is labels:
        return
    last_form_by_normalized = dict(zip(normalized_labels, labels, strict=True))
    for normalized, label in zip(normalized_labels, labels, strict=True):
        if last_form_by_normalized[normalized] != label:
            cause = f"`{label}` is stored in two ways in `{column_name}`: with accents joined to the letters, and apart"
            raise SpecError(cause, fix="Replace one by the other, or convert the data to Unicode's form NFC.")
