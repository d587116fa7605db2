"""Conversion of date labels to numbers with the same order: 2026-01-31 is 20260131."""

import re
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesspec.numerics.array_types import FloatArray

DATE_PATTERN = "^[0-9]{4}[-/](0[1-9]|1[0-2])[-/](0[1-9]|[12][0-9]|3[01])([ T] *[0-9].*)?$"
"""The year comes first, since 03/04/2026 is ambiguous. A time of day may follow."""


def parse_date_numbers(labels: ArrayLike) -> FloatArray:
    """Return each of `labels` as the number YYYYMMDD, or NaN if it is not a date."""
    match_date = re.compile(DATE_PATTERN).match

    @cache
    def parse_label(label: str) -> float:
        return float(label[:4] + label[5:7] + label[8:10]) if match_date(label) else np.nan

    return np.vectorize(parse_label, otypes=[float])(labels)


def normalize_date_labels(labels: ArrayLike) -> Any:
    """Return `labels` with each date written as YYYY-MM-DD, without a time of day. Other labels are unchanged."""
    match_date = re.compile(DATE_PATTERN).match

    @cache
    def normalize_label(label: str) -> str:
        return label[:10].replace("/", "-") if match_date(label) else label

    return np.vectorize(normalize_label, otypes=[object])(labels)[()]


def is_date(text: str) -> bool:
    """Return whether `text` is a date without a time of day."""
    return len(text) == len("2026-01-31") and bool(re.match(DATE_PATTERN, text))


def format_date_number(number: float) -> str:
    """Format `number`, of the form YYYYMMDD, as YYYY-MM-DD."""
    digits = f"{number:08.0f}"
    return f"{digits[:4]}-{digits[4:6]}-{digits[6:]}"
