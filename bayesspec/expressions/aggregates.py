"""Statistics as expressions: what a data source is asked to compute for each group of rows."""

from dataclasses import dataclass

from bayesspec.expressions.expression import ONE, Operand, Term, to_expression
from bayesspec.numerics.segments import AggregateFunction


@dataclass(frozen=True)
class Aggregate:
    """A reduction `kind` of the expression `term` over the rows in which `where` holds.

    `mean` is sum(w x) / sum(w) and `scatter` is sum(w (x - mean)^2), with w = `weight`; the other kinds take no weight.
    Over no rows `min` is inf, `max` is -inf and the others are 0. Rows outside `where` are ignored, even if NaN.
    """

    kind: AggregateFunction
    term: Term
    weight: Term = ONE
    where: Term = ONE


def total(term: Operand) -> Aggregate:
    """Return the aggregate that sums the expression `term` over rows."""
    return Aggregate("sum", to_expression(term))


def count() -> Aggregate:
    """Return the aggregate that counts rows."""
    return total(1.0)


def minimum(term: Term) -> Aggregate:
    """Return the aggregate for the smallest value of the expression `term`; inf over no rows."""
    return Aggregate("min", term)


def maximum(term: Term) -> Aggregate:
    """Return the aggregate for the largest value of the expression `term`; -inf over no rows."""
    return Aggregate("max", term)


def mean(term: Term, weight: Operand = 1.0) -> Aggregate:
    """Return the aggregate for the mean of the expression `term`, weighted by `weight`."""
    return Aggregate("mean", term, to_expression(weight))


def scatter(term: Term, weight: Operand = 1.0) -> Aggregate:
    """Return the aggregate for the sum of squared deviations of `term` from its mean, both weighted by `weight`."""
    return Aggregate("scatter", term, to_expression(weight))
