"""The table of operations on expressions, each with its NumPy function, SQL template and smoothness."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from bayesspec.expressions.dates import normalize_date_labels, parse_date_numbers
from bayesspec.numerics.array_types import BoolArray, FloatArray, FloatLike


@dataclass(frozen=True)
class Operation:
    """One operation. `sql_template` is a string, or a mapping by SQL dialect with the default under "".

    In a template `{0}`, `{1}` … are the operands, and steps such as `u := 1 + {0};` name a value `{u}`. NULL stands for
    NaN. No template may raise, and PostgreSQL raises on underflow as well as overflow, so there anything above 1e304 (a
    log of 700) becomes infinite, and anything with a log below -744 becomes 0. The templates of `add`, `mul`, `and` and
    `or` take two operands.
    """

    numpy_function: Callable[..., Any]
    sql_template: str | Mapping[str, str] | None = None
    is_continuous: bool = True
    """False if the operation itself introduces jumps. Those of `where` come from its condition."""
    is_differentiable: bool = True
    """False if the operation may introduce a jump or a kink."""


def _define_condition(predicate: Callable[..., Any], sql: str) -> Operation:
    """Return the operation that is 1.0 where `predicate` holds and 0.0 elsewhere, with the template `sql`."""
    return Operation(
        lambda *args: np.asarray(predicate(*args), dtype=float), sql, is_continuous=False, is_differentiable=False
    )


def _is_present(column: ArrayLike) -> BoolArray:
    """Return where `column` is not missing: not NaN for numbers, and not empty for labels."""
    column = np.asarray(column)
    return ~np.isnan(column) if column.dtype.kind == "f" else column != ""


def _log_choose(n: FloatLike, k: FloatLike) -> FloatArray:
    """Return the log of the binomial coefficient `n` choose `k`."""
    return np.where((k == 0) | (k == n), 0.0, -np.log1p(n) - special.betaln(n - k + 1, k + 1))


def _build_log_abs_sql(x: str) -> str:
    """Return SQL for the log of the absolute value of the SQL expression `x`, or NULL at 0."""
    return f"LN(ABS(NULLIF({x}, 0)))"


def _build_log1p_sql(x: str) -> str:
    """Return SQL for log(1 + `x`). The quotient corrects the rounding of 1 + x (Goldberg 1991, theorem 4)."""
    special_cases = f"WHEN 1 + {x} = 1 OR {x} = {{inf}} THEN {x} WHEN {x} = -1 THEN -{{inf}}"
    return f"CASE {special_cases} WHEN {x} > -1 THEN LN(1 + {x}) * ({x} / ((1 + {x}) - 1)) END"


def _build_stirling_error_sql(z: str) -> str:
    """Return SQL for log Γ(`z`) - (z - 1/2) log z + z - log √(2π), accurate to 3e-17 for z ≥ 10."""
    coefficients = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
    summands = " + ".join(f"{c:.17e} / POWER({z}, {2 * i + 1})" for i, c in enumerate(coefficients))
    return f"CASE WHEN {z} BETWEEN 1 AND 1e20 THEN {summands} ELSE 0 END"


def _build_log_rising_factorial_sql(x: str) -> str:
    """Return SQL for log Γ(`x` + 10) - log Γ(x)."""
    return f"LN({' * '.join(f'({x} + {i})' for i in range(10))})"


def _build_log_gamma_ratio_sql(m: str, k: str, log1p: str) -> str:
    """Return SQL for log Γ(`m` + `k`) - log Γ(m) for m ≥ 10, given the SQL `log1p` for log(1 + k / m).

    The leading terms of the two Stirling series are canceled analytically.
    """
    leading_terms = f"({m} - 5e-1) * {log1p} + {k} * (LN({m} + {k}) - 1)"
    return f"{leading_terms} + {_build_stirling_error_sql(f'({m} + {k})')} - {_build_stirling_error_sql(m)}"


def _build_log_gamma_sql(x: str) -> str:
    """Return the SQL template steps that assign log Γ(`x`) to `{g}`."""
    return (
        f"z := CASE WHEN {x} >= 10 AND {x} < 1e300 THEN {x} WHEN {x} > 0 AND {x} < 10 THEN {x} + 10 END;"
        f"g := CASE WHEN {x} IN (1, 2) THEN 0 WHEN {x} = 0 OR {x} >= 1e300 THEN {{inf}} ELSE ({{z}} - 5e-1) * LN({{z}})"
        f" - {{z}} + {math.log(2 * math.pi) / 2:.17e} + {_build_stirling_error_sql('{z}')}"
        f" - CASE WHEN {x} > 0 AND {x} < 10 THEN {_build_log_rising_factorial_sql(x)} ELSE 0 END END;"
    )


_LOG_CHOOSE_SETUP_SQL = (
    "k := CASE WHEN {1} <= 0 OR {1} >= {0} OR {0} >= 1e300 THEN NULL WHEN {1} < {0} - {1} THEN {1} ELSE {0} - {1} END;"
    "m := {0} - {k} + 1;"
)
_LOG_CHOOSE_EDGE_CASES_SQL = "CASE WHEN {1} = 0 OR {1} = {0} THEN 0 WHEN {1} < 0 OR {1} > {0} THEN -{inf}"
# erfc x by the midpoint rule with step 1/2 and its pole correction (Matta and Reichel 1971): relative error 1e-17.
_ERFC_SQUARED_NODES = [(i / 2 + 1 / 4) ** 2 for i in range(13)]
_NORMAL_CDF_SQL = (
    f"x := CASE WHEN ABS({{0}}) < 1e-20 OR ABS({{0}}) > 37 THEN 0 ELSE ABS({{0}}) * {math.sqrt(0.5):.17e} END;"
    f"t := {{x}} * EXP(-{{x}} * {{x}}) * ("
    + " + ".join(
        f"{math.exp(-node) / (2 * math.pi):.17e} / ({node:.17e} + {{x}} * {{x}})" for node in _ERFC_SQUARED_NODES
    )
    + f") + CASE WHEN {{x}} < {2 * math.pi:.17e} THEN 1 / (1 + EXP({4 * math.pi:.17e} * {{x}})) ELSE 0 END;"
    "CASE WHEN {0} < -37 THEN 0 WHEN {0} > 37 THEN 1 WHEN {0} < 0 THEN {t} ELSE 1 - {t} END"
)
_OPERANDS_IN_SAFE_RANGE_SQL = "ABS({0}) BETWEEN 1e-150 AND 1e150 AND ABS({1}) BETWEEN 1e-150 AND 1e150"
_LOG_PRODUCT_SQL, _LOG_QUOTIENT_SQL = (
    f"{_build_log_abs_sql('{0}')} {sign} {_build_log_abs_sql('{1}')}" for sign in "+-"
)
_LOG_POWER_SQL = "LEAST(GREATEST({1}, -1e300), 1e300) * LN(ABS({0}))"


OPERATIONS: dict[str, Operation] = {
    "add": Operation(lambda *args: reduce(operator.add, args), "{0} + {1}"),
    "mul": Operation(
        lambda *args: reduce(operator.mul, args),
        {
            "": "{0} * {1}",
            "postgres": f"{{0}} * CASE WHEN {_OPERANDS_IN_SAFE_RANGE_SQL} THEN {{1}}"
            f" WHEN {_LOG_PRODUCT_SQL} > 700 THEN {{1}} * {{inf}}"
            f" WHEN {_LOG_PRODUCT_SQL} < -744 THEN 0 ELSE {{1}} END",
        },
    ),
    "div": Operation(
        np.divide,
        {
            "": "CASE WHEN {1} = 0 THEN {0} * {inf} ELSE {0} / {1} END",
            "duckdb": "{0} / {1}",
            "postgres": f"CASE WHEN {_OPERANDS_IN_SAFE_RANGE_SQL} THEN {{0}} / {{1}}"
            " WHEN {1} = 0 THEN {0} * {inf}"
            f" WHEN {_LOG_QUOTIENT_SQL} > 700 THEN {{0}} * {{inf}} / {{1}}"
            f" WHEN {_LOG_QUOTIENT_SQL} < -744 THEN 0 ELSE {{0}} / {{1}} END",
        },
    ),
    "pow": Operation(
        np.power,
        {
            "": "POWER({0}, {1})",
            "postgres": "CASE WHEN {0} IS NULL OR {1} IS NULL OR {0} < 0 AND {1} <> FLOOR({1}) THEN NULL"
            " WHEN {0} = 0 AND {1} < 0 THEN {inf} WHEN {0} = 0 OR ABS({1}) < 1e-100 THEN POWER({0}, {1})"
            f" WHEN {_LOG_POWER_SQL} > 700 THEN POWER(SIGN({{0}}), {{1}}) * {{inf}}"
            f" WHEN {_LOG_POWER_SQL} < -744 THEN 0 ELSE POWER({{0}}, {{1}}) END",
        },
    ),
    "lt": _define_condition(operator.lt, "{0} < {1}"),
    "le": _define_condition(operator.le, "{0} <= {1}"),
    "eq": _define_condition(operator.eq, "{0} = {1}"),
    "ne": _define_condition(operator.ne, "{0} <> {1}"),
    "and": _define_condition(lambda *args: reduce(np.logical_and, args, True), "{0} AND {1}"),
    "or": _define_condition(lambda *args: reduce(np.logical_or, args, False), "{0} OR {1}"),
    "not": _define_condition(np.logical_not, "NOT {0}"),
    "finite": _define_condition(np.isfinite, "COALESCE(ABS({0}) < {inf}, FALSE)"),
    "present": _define_condition(_is_present, "{0} IS NOT NULL"),
    "where": Operation(np.where, "CASE WHEN {0} THEN {1} ELSE {2} END", is_differentiable=False),
    "exp": Operation(
        np.exp, {"": "EXP({0})", "postgres": "CASE WHEN {0} > 700 THEN {inf} WHEN {0} < -744 THEN 0 ELSE EXP({0}) END"}
    ),
    "log": Operation(np.log, "CASE WHEN {0} > 0 THEN LN({0}) WHEN {0} = 0 THEN -{inf} END"),
    "log10": Operation(np.log10, "CASE WHEN {0} > 0 THEN LOG10({0}) WHEN {0} = 0 THEN -{inf} END"),
    "log1p": Operation(np.log1p, _build_log1p_sql("{0}")),
    "sqrt": Operation(np.sqrt, "CASE WHEN {0} >= 0 THEN SQRT({0}) END"),
    "abs": Operation(np.abs, "ABS({0})", is_differentiable=False),
    "floor": Operation(
        np.floor,
        {"": "CASE WHEN ABS({0}) < 1e16 THEN FLOOR({0}) ELSE {0} END", "duckdb": "FLOOR({0})"},
        is_continuous=False,
        is_differentiable=False,
    ),
    "sin": Operation(np.sin, "CASE WHEN ABS({0}) < {inf} THEN SIN({0}) END"),
    "cos": Operation(np.cos, "CASE WHEN ABS({0}) < {inf} THEN COS({0}) END"),
    "sinh": Operation(np.sinh, "SINH({0})"),
    "logit": Operation(
        special.logit,
        "CASE WHEN {0} > 0 AND {0} < 1 THEN LN({0} / (1 - {0})) WHEN {0} IN (0, 1) THEN ({0} - 5e-1) * {inf} END",
    ),
    "inv_logit": Operation(
        special.expit, "CASE WHEN {0} < -700 THEN 0 WHEN {0} > 700 THEN 1 ELSE 1 / (1 + EXP(-{0})) END"
    ),
    "normal_cdf": Operation(special.ndtr, _NORMAL_CDF_SQL),
    "log_gamma": Operation(
        special.gammaln, {"": _build_log_gamma_sql("{0}") + "{g}", "duckdb": "CASE WHEN {0} >= 0 THEN LGAMMA({0}) END"}
    ),
    "log_choose": Operation(
        _log_choose,
        {
            "": _LOG_CHOOSE_SETUP_SQL + "j := {k} + 1; s := CASE WHEN {m} < 10 THEN {m} + 10 ELSE {m} END;"
            f"r := CASE WHEN {{k}} > 1e-20 THEN {{k}} / {{s}} ELSE 0 END; {_build_log_gamma_sql('{j}')}"
            f"{_LOG_CHOOSE_EDGE_CASES_SQL} ELSE"
            f" {_build_log_gamma_ratio_sql('{s}', '{k}', _build_log1p_sql('{r}'))} - {{g}}"
            f" + CASE WHEN {{m}} < 10 THEN {_build_log_rising_factorial_sql('{m}')}"
            f" - {_build_log_rising_factorial_sql('{m} + {k}')} ELSE 0 END END",
            "duckdb": f"{_LOG_CHOOSE_SETUP_SQL}{_LOG_CHOOSE_EDGE_CASES_SQL} ELSE"
            " CASE WHEN {m} < 200 THEN LGAMMA({0} + 1) - LGAMMA({m})"
            f" ELSE {_build_log_gamma_ratio_sql('{m}', '{k}', _build_log1p_sql('({k} / {m})'))} END"
            " - LGAMMA({k} + 1) END",
        },
    ),
    "day": Operation(parse_date_numbers),
    "date": Operation(normalize_date_labels),
    "call": Operation(lambda function, *args: function(*args), is_differentiable=False),
}
