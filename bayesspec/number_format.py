"""Formatting numbers with as many digits as their scale and numerical error justify.

A *rounding exponent* is the power of ten of the last digit shown: -2 for 3.14. A *row* maps the column names of a
result table to the values in one of its rows.
"""

import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

type ResultRow = Mapping[str, Any]

MISSING_TEXT = "n/a"
_LOCATION_COLUMNS = ("mean", "median", "mode", "estimate", "lower", "upper")
_PROBABILITY_COLUMNS = ("probability", "p_value", "mass")
_QUANTILE_COLUMNS = ("median", "mode", "lower", "upper")
_POSITIONAL_PARAMETERS = ("alpha", "beta", "n", "p", "mean", "mu", "value")
_POSITIONAL_PARAMETERS_BY_DISTRIBUTION = {
    "Gamma": ("shape",),
    "InverseGamma": ("shape", "scale"),
    "Weibull": ("shape",),
    "Poisson": ("rate",),
    "Uniform": ("lower", "upper"),
    "DiscreteUniform": ("lower", "upper"),
}
# For normal draws, the standard error of each statistic divided by that of the mean.
_STANDARD_ERROR_RATIOS = {"median": 1.25, "lower": 2.7, "upper": 2.7, "mode": 10.0}

# Significant digits, chosen for readability.
_VALUE_DIGITS = 6  # A number that is shown without a scale.
_SUMMARY_DIGITS = 4  # A location, a probability, a ratio or a parameter.
_SCALE_DIGITS = 2  # A standard deviation, an interval's half-width or a tail probability.
_ERROR_DIGITS = 1
_FLOAT_DIGITS = 16  # As many as a float64 holds.

_MAX_LISTED_ITEMS = 6  # Keeps a vector parameter within a table cell.
_MAX_FIXED_EXPONENT = 15  # From 1e15, a float64 has no reliable fractional digit, so scientific notation is used.
_MAX_FIXED_MAGNITUDE = 10.0**_MAX_FIXED_EXPONENT
_MIN_FIXED_EXPONENT = -5  # Below 1e-5, leading zeros are hard to count.
_MIN_PADDED_ZERO_EXPONENT = -7  # A number that rounds to zero at a lower exponent is written as "0".
_MAX_FIXED_RATIO_LOG10 = 5  # A ratio from 1e5, or up to 1e-5, is written in scientific notation.
_UNLIMITED_EXPONENT = 300  # Near the range of a float64, so that it does not constrain the rounding.
_MIN_EXPONENT_NEAR_ONE = -10  # At most ten decimals for a probability near 1, where a float64 has only 16.
_EXACT_RELATIVE_TOLERANCE = 1e-14  # A number this close to its rounded value differs only by rounding error.
_BOUND_ERROR_MULTIPLE = 3  # Safety margin of a bound on a probability, in multiples of its error.
_CEILING_TOLERANCE = 1e-9  # Keeps rounding error from raising a bound by a whole digit.
_MAX_PROPAGATED_ERROR = 1e308  # A larger error could overflow when it is rounded to one digit.


def format_row_values(
    row: ResultRow, value_is_probability: bool = False, rounding_exponent: int | None = None
) -> dict[str, str]:
    """Return the text of each column of `row`, with `parameters` merged into `distribution`.

    Locations and the sd share `rounding_exponent`, which by default follows from the row's scale.
    `value_is_probability` says whether the column `value` holds a probability.
    """
    texts = {}
    for name, value in row.items():
        if name == "parameters":
            continue
        if name == "distribution":
            texts[name] = format_distribution(value, row.get("parameters")) if value else ""
        elif name == "passed":
            texts[name] = _format_verdict(value)
        elif isinstance(value, int | float):
            texts[name] = _format_numeric_cell(name, row, value_is_probability, rounding_exponent)
        else:
            texts[name] = "" if value is None else str(value)
    return texts


def _format_verdict(passed: bool | None) -> str:
    """Return the cell text for `passed`, the outcome of a `require`, which is None if it has no answer."""
    if passed is None:
        return "no answer"
    return "yes" if passed else "NO"


def _format_numeric_cell(name: str, row: ResultRow, value_is_probability: bool, rounding_exponent: int | None) -> str:
    """Format the number in column `name` of `row` by the rule for that column.

    `value_is_probability` and `rounding_exponent` are as in `format_row_values`.
    """
    value = row[name]
    if name == "error":
        return format_error(value)
    if name == "bayes_factor":
        return format_ratio_from_log10(row["log10"], propagate_error("log10", row))
    if name in ("probability", "value") and _is_exact_zero_probability(name, row):
        return format_number(value)
    if name in _PROBABILITY_COLUMNS or (name == "value" and value_is_probability):
        return format_probability(value, propagate_error(name, row))
    if _is_integer_quantile(name, row):
        return f"{round(value)}"
    if name in (*_LOCATION_COLUMNS, "sd"):
        return _format_on_row_scale(value, row, propagate_error(name, row), rounding_exponent)
    significant_digits = _VALUE_DIGITS if name in ("value", "observed") else _SUMMARY_DIGITS
    return format_number(value, propagate_error(name, row), significant_digits)


def _is_integer_quantile(name: str, row: ResultRow) -> bool:
    """Return whether column `name` of `row` is an integer quantile or mode of a discrete distribution."""
    if name not in _QUANTILE_COLUMNS or not has_integer_quantiles(row):
        return False
    return abs(row[name]) < _MAX_FIXED_MAGNITUDE and row[name] == round(row[name])


def find_common_rounding_exponent(rows: Sequence[ResultRow]) -> int | None:
    """Return one rounding exponent for all `rows`, so that their decimals align.

    Return None if no row has a scale, or if the rows' own exponents differ by more than 1.
    """
    row_exponents = []
    scale_exponents = []
    for row in rows:
        if scale := _compute_row_scale(row):
            row_exponents.append(_compute_row_rounding_exponent(row, scale))
            scale_exponents.append(_compute_rounding_exponent(scale, _SCALE_DIGITS))
    if not row_exponents or max(row_exponents) - min(row_exponents) > 1:
        return None
    return min(max(row_exponents), *scale_exponents)


def format_error(error: float) -> str:
    """Format the numerical `error` with one significant digit."""
    if not 0 < error < math.inf:
        return format_number(error)
    return _format_rounded(error, _compute_rounding_exponent(error, _ERROR_DIGITS), trim_zeros=True)


def format_number(x: float, error: float = 0.0, significant_digits: int = _VALUE_DIGITS) -> str:
    """Format `x` with `significant_digits` and at least two decimals, but not past the first digit of `error`."""
    if not math.isfinite(x) or x == 0:
        return _format_special_value(x)
    exponent = _compute_rounding_exponent(x, significant_digits)
    if abs(x) < _MAX_FIXED_MAGNITUDE:
        exponent = min(exponent, -2)
    if error:
        exponent = max(exponent, _compute_rounding_exponent(error, _ERROR_DIGITS))
    return _format_rounded(x, exponent, trim_zeros=not error and _is_exact_at_exponent(x, exponent))


def format_probability(probability: float, error: float = 0.0) -> str:
    """Format `probability`, not past the first digit of its absolute `error`.

    The text is never 0 or 1, since a float cannot distinguish certainty from near certainty. It is a bound instead,
    such as `< 0.001`.
    """
    if not math.isfinite(probability):
        return _format_special_value(probability)
    tail_probability = max(min(probability, 1 - probability), 0.0)
    min_exponent = _compute_rounding_exponent(error, _ERROR_DIGITS) if error else -_UNLIMITED_EXPONENT
    if probability > 0.5:
        min_exponent = max(min_exponent, _MIN_EXPONENT_NEAR_ONE)
    resolution = 10.0**min_exponent
    if tail_probability < resolution:
        tail_bound = max(tail_probability + _BOUND_ERROR_MULTIPLE * error, resolution)
        return _format_probability_bound(min(tail_bound, 0.5), is_near_one=probability > 0.5)
    exponent = min(
        _compute_rounding_exponent(probability, _SUMMARY_DIGITS),
        _compute_rounding_exponent(tail_probability, _SCALE_DIGITS),
    )
    exponent = max(exponent, min_exponent)
    return _format_rounded(probability, exponent, trim_zeros=not error and _is_exact_at_exponent(probability, exponent))


def _format_probability_bound(tail_bound: float, is_near_one: bool) -> str:
    """Round `tail_bound` up to one digit, and write it as `< 0.002`, or as `> 0.998` if `is_near_one`."""
    exponent = _compute_rounding_exponent(tail_bound, 1)
    rounded_bound = math.ceil(tail_bound / 10.0**exponent - _CEILING_TOLERANCE) * 10.0**exponent
    if is_near_one:
        return f"> {_format_rounded(1 - rounded_bound, exponent, trim_zeros=True)}"
    return f"< {_format_rounded(rounded_bound, exponent, trim_zeros=True)}"


def format_percent(probability: float, error: float = 0.0) -> str:
    """Format `probability`, with absolute `error`, as a percentage, unless it needs scientific notation."""
    text = format_probability(probability, error)
    *comparison, digits = text.split()
    if "e" in digits or not math.isfinite(probability):
        return text
    # A sentence has fewer digits than a table: one decimal of a percent, or two significant digits below 1%.
    if not comparison and 0.01 <= probability <= 0.99 and len(digits) > len("0.123"):
        digits = f"{probability:.3f}"
    elif not comparison and probability < 0.01 and len(digits.lstrip("0.")) > 2:
        digits = f"{probability:.1e}"
    return " ".join([*comparison, f"{Decimal(digits).scaleb(2):f}%"])


def format_row_percent(name: str, row: ResultRow) -> str:
    """Format the probability in column `name` of `row` as a percentage."""
    if _is_exact_zero_probability(name, row):
        return "0%"
    return format_percent(row[name], propagate_error(name, row))


def format_ratio_from_log10(log10: float, error: float = 0.0) -> str:
    """Format the ratio `10 ** log10`, even beyond the range of a float. `error` is the absolute error of `log10`."""
    if not math.isfinite(log10):
        return _format_special_value(10.0**log10)
    power = math.floor(log10) if abs(log10) >= _MAX_FIXED_RATIO_LOG10 else 0
    mantissa = 10.0 ** (log10 - power)
    exponent = _compute_rounding_exponent(mantissa, _SUMMARY_DIGITS)
    if error:
        mantissa_error = mantissa * error * math.log(10)
        exponent = max(exponent, _compute_rounding_exponent(mantissa_error, _ERROR_DIGITS))
    return _format_rounded(mantissa, exponent, trim_zeros=not error) + (f"e{power}" if power else "")


def format_tick(x: float, axis_length: float) -> str:
    """Format the tick at `x`, to the second significant digit of `axis_length` or to the units if those are finer."""
    if axis_length > 0:
        max_exponent = 0 if axis_length < _MAX_FIXED_MAGNITUDE else _UNLIMITED_EXPONENT
        exponent = min(_compute_rounding_exponent(axis_length, _SCALE_DIGITS), max_exponent)
        return _format_rounded(x, exponent, trim_zeros=True)
    return format_number(x)


def format_distribution(
    name: str, parameters: Mapping[str, Any] | None, significant_digits: int = _SUMMARY_DIGITS
) -> str:
    """Write the distribution `name` in spec syntax, with its `parameters` rounded to `significant_digits`."""
    parameters = parameters or {}
    texts = {key: format_parameter(value, significant_digits) for key, value in parameters.items()}
    if name == "Mixture":
        return f"Mixture({texts['components']}, weights={texts['weights']})"
    if name == "Truncated":
        bounds = [f"{side}={texts[side]}" for side in ("lower", "upper") if math.isfinite(parameters[side])]
        base = format_parameter(parameters, significant_digits)
        return f"Truncated({', '.join([base, *bounds])})"
    positional_names = (*_POSITIONAL_PARAMETERS, *_POSITIONAL_PARAMETERS_BY_DISTRIBUTION.get(name, ()))
    arguments = []
    needs_keyword = False
    for key, text in texts.items():
        needs_keyword = needs_keyword or key not in positional_names
        arguments.append(f"{key}={text}" if needs_keyword else text)
    return f"{name}({', '.join(arguments)})"


def has_integer_quantiles(row: ResultRow) -> bool:
    """Return whether `row` has an interval whose bounds and median are integers, as for a discrete distribution."""
    return "lower" in row and all(float(row.get(name, 0)).is_integer() for name in ("lower", "median", "upper"))


def format_parameter(value: object, significant_digits: int = _SUMMARY_DIGITS) -> str:
    """Format `value` with `significant_digits`. It is a number, a distribution, or a list, which may be shortened."""
    if isinstance(value, Mapping):
        if "distribution" in value:
            return format_distribution(value["distribution"], value.get("parameters"), significant_digits)
        return format_distribution("", value, significant_digits)
    if isinstance(value, list | tuple):
        items = [format_parameter(item, significant_digits) for item in value[:_MAX_LISTED_ITEMS]]
        if len(value) > _MAX_LISTED_ITEMS:
            items.append("…")
        return f"[{', '.join(items)}]"
    if isinstance(value, int | float):
        return format_number(value, significant_digits=significant_digits)
    return MISSING_TEXT if value is None else str(value)


def _compute_row_scale(row: ResultRow) -> float:
    """Return the smaller of the sd and the interval's half-width in `row`, or 0 if neither is positive and finite."""
    half_width = (row.get("upper", 0) - row.get("lower", 0)) / 2
    return min((scale for scale in (row.get("sd", 0), half_width) if 0 < scale < math.inf), default=0.0)


def _compute_row_rounding_exponent(row: ResultRow, scale: float) -> int:
    """Return the rounding exponent that shows four digits of the location in `row` and at least two of `scale`."""
    magnitudes = (abs(row[name]) for name in _LOCATION_COLUMNS if math.isfinite(row.get(name, math.nan)))
    magnitude = max(next(magnitudes, 0.0), scale)
    return min(_compute_rounding_exponent(magnitude, _SUMMARY_DIGITS), _compute_rounding_exponent(scale, _SCALE_DIGITS))


def _format_on_row_scale(x: float, row: ResultRow, error: float, exponent: int | None) -> str:
    """Format `x`, a location or the sd in `row`, not past the first digit of `error`.

    `exponent` is the preferred rounding exponent, or None to derive it from the row's scale.
    """
    if not math.isfinite(x) or x == 0:
        return _format_special_value(x)
    scale = _compute_row_scale(row)
    if not scale:
        return format_number(x, error)
    if exponent is None:
        exponent = _compute_row_rounding_exponent(row, scale)
    if 0 < row.get("sd", 0) < math.inf:
        # A heavy tail can make the mean and the sd far larger than the interval that determines `exponent`.
        exponent = max(exponent, _compute_rounding_exponent(min(abs(x), row["sd"]), _VALUE_DIGITS))
    if abs(x) < _MAX_FIXED_MAGNITUDE:
        exponent = min(exponent, 0)
    if error:
        return _format_rounded(x, max(exponent, _compute_rounding_exponent(error, _ERROR_DIGITS)))
    lower, upper = row.get("lower", -math.inf), row.get("upper", math.inf)
    # A bound of an interval is not rounded to 0, nor is a proportion rounded to 0 or 1.
    if x in (lower, upper) or not lower < 0 < upper:
        exponent = min(exponent, _compute_rounding_exponent(x, _SCALE_DIGITS))
    if lower >= 0 and upper <= 1 and 0.5 < x < 1:
        exponent = min(exponent, _compute_rounding_exponent(1 - x, 1))
    return _format_rounded(x, exponent)


def propagate_error(name: str, row: ResultRow) -> float:
    """Return the absolute error of column `name` in `row`, to one significant digit, or 0 if it is unknown.

    The column `error` refers to the row's first number. It is propagated to the others to first order.
    """
    error = row.get("error", 0.0)
    probability = row.get("probability", math.nan)
    if "bayes_factor" in row:
        relative_error = error / row["bayes_factor"] if row["bayes_factor"] > 0 else 0.0
        if name == "log10":
            column_error = relative_error / math.log(10)
        else:
            column_error = relative_error * probability * (1 - probability)
    elif name == "probability" and "log_evidence" in row:
        column_error = error * probability * (1 - probability)
    elif name == "expected_loss":
        column_error = error * row[name]
    elif name in ("observed", "mass"):
        column_error = 0.0
    elif math.isfinite(row.get("mean", math.nan)):
        column_error = error * _STANDARD_ERROR_RATIOS.get(name, 1.0)
    else:
        column_error = error
    # Rounded as it is displayed, so that a number and its error end at the same digit.
    return float(f"{column_error:.0e}") if 0 < column_error < _MAX_PROPAGATED_ERROR else 0.0


def _is_exact_zero_probability(name: str, row: ResultRow) -> bool:
    """Return whether column `name` of `row` is exactly 0: for an event, or a model that cannot produce the data."""
    is_exact = name == "value" and not row.get("error")
    return row[name] == 0 and (is_exact or -math.inf in (row.get("log_evidence"), row.get("log10")))


def _compute_rounding_exponent(x: float, significant_digits: int) -> int:
    """Return the power of ten of the last digit when `x` is shown with `significant_digits`."""
    return Decimal(f"{x:.14e}").adjusted() - significant_digits + 1


def _is_exact_at_exponent(x: float, exponent: int) -> bool:
    """Return whether `x` is a multiple of `10 ** exponent`, up to rounding error."""
    return math.isclose(x, round(x, -exponent), rel_tol=_EXACT_RELATIVE_TOLERANCE)


def _format_special_value(x: float) -> str:
    """Format `x`, which is NaN, zero or infinite."""
    if math.isnan(x):
        return MISSING_TEXT
    return "0" if x == 0 else str(x)


def _format_rounded(x: float, exponent: int, trim_zeros: bool = False) -> str:
    """Format `x` rounded to a multiple of `10 ** exponent`, with at most the digits that a float holds.

    `trim_zeros` drops trailing zeros. Very large and very small numbers use scientific notation.
    """
    exponent = max(exponent, _compute_rounding_exponent(x, _FLOAT_DIGITS))
    rounded = Decimal(x).quantize(Decimal(1).scaleb(exponent))
    if not rounded:
        return f"{abs(rounded):f}" if _MIN_PADDED_ZERO_EXPONENT <= exponent < 0 and not trim_zeros else "0"
    if trim_zeros:
        rounded = rounded.normalize()
    if _MIN_FIXED_EXPONENT <= rounded.adjusted() < _MAX_FIXED_EXPONENT:
        return f"{rounded:f}"
    return f"{rounded:e}".replace("e+", "e")
