"""Choose example values for the variables that remain for an engine, at which to show the conditional updates."""

import numpy as np

from bayesspec import number_format
from bayesspec.distributions import Distribution
from bayesspec.inference.conditioned_model import ConditionedModel
from bayesspec.inference.marginalization.conjugate import build_level_evaluator
from bayesspec.model.dataset.row_evaluator import VariableValues
from bayesspec.model.graph import LatentVariable
from bayesspec.numerics.array_types import FloatArray

_MAX_LISTED_ELEMENTS = 4  # A longer vector is described rather than printed.
# A vague prior's median can be as small as 1e-300. Only a median of 0, or within these magnitudes, is a usable example.
_MIN_EXAMPLE_MAGNITUDE = 1e-9
_MAX_EXAMPLE_MAGNITUDE = 1e15


def build_example_state(model: ConditionedModel) -> VariableValues:
    """Return a typical prior value for each remaining variable of `model`, of shape ``(1, level_count, ...)``."""
    state: dict[str, FloatArray] = {}
    # The prior of a remaining variable depends only on earlier remaining variables.
    for variable in model.plan.remaining_variables:
        prior = build_level_prior(model, variable, state)
        level_count = len(model.dataset.get_levels(variable.index))
        state[variable.name] = np.broadcast_to(_choose_typical_value(prior), (1, level_count, *variable.shape))
    return state


def build_level_prior(model: ConditionedModel, variable: LatentVariable, state: VariableValues) -> Distribution:
    """Build the prior of each level of `variable` in `model`, with its hyperparameters at their values in `state`."""
    evaluator = build_level_evaluator(model.dataset, model.graph, variable)
    return variable.prior.build_distribution(lambda expression: evaluator.evaluate_broadcast(expression, state))


def format_example_value(state: VariableValues, name: str) -> str:
    """Format the value of `name` in `state`, as in ``tau = 5``, or in words if it is long or varies by level."""
    values = state[name][0]
    if len(values) and (values == values[0]).all() and values[0].size <= _MAX_LISTED_ELEMENTS:
        return f"{name} = {number_format.format_parameter(values[0].tolist())}"
    return f"{name} in the middle of its prior"


def _choose_typical_value(prior: Distribution) -> FloatArray:
    """Return a central value of `prior`: the mean of a vector or matrix, or else the median.

    A seeded draw replaces a non-finite mean, and a point inside the support an extreme or missing median. A continuous
    scalar is rounded to two significant digits if it then stays inside the support.
    """
    if prior.rank:
        mean = prior.mean()
        return mean if np.isfinite(mean).all() else prior.draw(np.random.default_rng(0), prior.shape)
    median = prior.median()
    if prior.discrete:
        return median
    lower, upper = prior.support()
    interior_point = np.where(np.isfinite(upper - lower), (lower + upper) / 2, np.clip(0.0, lower + 1, upper - 1))
    magnitude = np.abs(median)
    is_usable = (median == 0) | ((magnitude > _MIN_EXAMPLE_MAGNITUDE) & (magnitude < _MAX_EXAMPLE_MAGNITUDE))
    value = np.where(prior.proper & is_usable, median, interior_point)
    rounding_unit = 10.0 ** (np.floor(np.log10(np.abs(value))) - 1)
    rounded = np.round(value / rounding_unit) * rounding_unit
    return np.where((lower < rounded) & (rounded < upper), rounded, value)
