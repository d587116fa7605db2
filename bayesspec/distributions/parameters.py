"""The declarations of a distribution's parameters, which the spec checker reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesspec.numerics.array_types import BoolArray

ParameterValues = Mapping[str, Any]
"""Arrays or expressions, by parameter name."""
ParameterConversion = Callable[[Any, ParameterValues], Any]


@dataclass(frozen=True)
class Domain:
    """An interval of real numbers, or of integers if `is_integer`, described in messages by `words`.

    A bound, even an infinite one, belongs to the interval only if it is not open.
    """

    words: str
    lower: float = -inf
    upper: float = inf
    lower_open: bool = True
    upper_open: bool = True
    is_integer: bool = False

    def contains_values(self, values: ArrayLike) -> BoolArray:
        """Return elementwise whether `values` lie in this domain. NaN does not."""
        x = np.asarray(values, float)
        is_above_lower = x > self.lower if self.lower_open else x >= self.lower
        is_inside = is_above_lower & (x < self.upper if self.upper_open else x <= self.upper)
        return is_inside & (x == np.floor(x)) if self.is_integer else is_inside


REAL = Domain("a finite number")
EXTENDED_REAL = Domain("a number", lower_open=False, upper_open=False)
POSITIVE = Domain("a positive number", 0)
NON_NEGATIVE = Domain("a number that is not negative", 0, lower_open=False)
UNIT = Domain("a number from 0 to 1", 0, 1, False, False)
POSITIVE_UNIT = Domain("a number above 0 and at most 1", 0, 1, True, False)
INTEGER = Domain("a whole number", is_integer=True)
COUNT = Domain("a whole number that is not negative", 0, lower_open=False, is_integer=True)
POSITIVE_COUNT = Domain("a whole number from 1 up", 1, lower_open=False, is_integer=True)
BINARY = Domain("0 or 1", 0, 1, False, False, True)


@dataclass(frozen=True)
class Spelling:
    """An alternative parameterization of one parameter, with conversions to and from the canonical one.

    `to_first` and `from_first` take the value and the other parameters. They use only arithmetic, so that they also
    apply to expressions.
    """

    name: str
    to_first: ParameterConversion | None
    from_first: ParameterConversion | None


@dataclass(frozen=True)
class Parameter:
    """A parameter in its canonical form. `rank` counts its trailing axes, and `named` makes it keyword-only."""

    name: str
    domain: Domain
    rank: int = 0
    named: bool = False
    default: float | None = None
    spellings: tuple[Spelling, ...] = ()


def _make_power_spelling(name: str, power: float) -> Spelling:
    """Return the spelling `name`, whose value is the canonical parameter raised to `power`."""
    return Spelling(name, lambda value, _: value ** (1 / power), lambda canonical, _: canonical**power)


SD_PARAMETER = Parameter(
    "sd", POSITIVE, named=True, spellings=(_make_power_spelling("var", 2), _make_power_spelling("precision", -2))
)
RATE_PARAMETER = Parameter(
    "rate",
    NON_NEGATIVE,
    named=True,
    spellings=(Spelling("scale", lambda scale, _: 1 / scale, lambda rate, _: 1 / rate),),
)
