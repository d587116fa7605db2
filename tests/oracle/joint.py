"""Discontinuous events in two variables, and shortest intervals.

The reference grid has no edges at the discontinuities, so it checks only two digits. That detects a missing branch.
"""

import numpy as np
from oracle.case import format_bayes
from oracle.compare import to_float
from oracle.reference_integration import NodeValues

import bayesspec

TOLERANCE = 0.025
EVENTS = {
    "P(abs({a}) > abs({b}) + 0.013)": lambda a, b: (abs(a) > abs(b) + 0.013, True),
    "P({a} > 0.01 and {b} < 0.01)": lambda a, b: ((a > 0.01) & (b < 0.01), True),
    "P({a} + {b} > 0.053, given={b} > -0.01)": lambda a, b: (a + b > 0.053, b > -0.01),
    "P(where({a} > {b} + 0.013, {a}, {b}) < 0.01)": lambda a, b: (np.where(a > b + 0.013, a, b) < 0.01, True),
}


def _iterate_standardized_variables(comparison):
    """For each unknown on the grid, a text and the nodes' values, in widths of its interval from its median."""
    for i, text in enumerate(comparison.thresholds):
        conditional = comparison.reference.posterior(text).conditional
        row = comparison.report[f"post{i}"].rows[0]
        median = to_float(row["median"])
        width = to_float(row["upper"]) - to_float(row["lower"])
        if isinstance(conditional, NodeValues) and width > 0:
            yield f"(({text} - {median!r}) / {width!r})", (np.ravel(conditional.value) - median) / width


def _check_joint_event(comparison, rng):
    variables = list(_iterate_standardized_variables(comparison))
    if len(variables) < 2:
        return
    (a, first), (b, second) = (variables[i] for i in rng.permutation(len(variables))[:2])
    template, function = list(EVENTS.items())[rng.integers(len(EVENTS))]
    query = template.format(a=a, b=b)
    event, given = function(first, second)
    weights = comparison.reference.weights * given
    actual = bayesspec.run(format_bayes(comparison.case, {"q": query}))["q"].value
    expected = weights @ event / weights.sum()
    comparison.counts["joined"] += 1
    if not abs(actual - expected) < TOLERANCE:
        yield f"wrong: {query} is {actual!r}, not {expected!r}"


def _check_shortest_interval(comparison, rng):
    i = rng.integers(len(comparison.thresholds))
    text = list(comparison.thresholds)[i]
    equal_tailed = comparison.report[f"post{i}"].rows[0]
    query = f"interval({text}, method=shortest)"
    row = bayesspec.run(format_bayes(comparison.case, {"q": query}))["q"].rows[0]
    lower = to_float(row["lower"])
    upper = to_float(row["upper"])
    marginal = comparison.reference.posterior(text)
    mass = marginal.cdf(upper + 1e-9 * abs(upper)) - marginal.cdf(lower - 1e-9 * abs(lower) - 1e-300)
    comparison.counts["shortest"] += 1
    is_short = upper - lower <= 1.05 * (to_float(equal_tailed["upper"]) - to_float(equal_tailed["lower"]))
    if not (abs(mass - row["mass"]) < TOLERANCE and row["mass"] > 0.949 and is_short):
        yield f"wrong: {query} is {row}, with a mass of {mass}"


def find_failures(comparison, rng):
    with np.errstate(all="ignore"):
        return [*_check_joint_event(comparison, rng), *_check_shortest_interval(comparison, rng)]
