"""Choose between centered and non-centered coordinates for hierarchical variables.

Non-centering removes the funnel in which their prior's scale approaches 0. Where the data exclude a small scale there
is no funnel, and non-centering would instead tie the variables to the scale along a thin curved ridge.
"""

from dataclasses import replace

import numpy as np

from bayesspec.inference.log_density import UnconstrainedPosterior
from bayesspec.inference.optimization.newton import build_initial_basis, maximize_newton
from bayesspec.inference.sampling.adaptive import SAMPLING_FINITE_DIFFERENCE_STEP
from bayesspec.inference.unconstrained.variable import NonCenteredVariable, UnconstrainedVariable
from bayesspec.model.graph import find_variable_names
from bayesspec.numerics.special import ignore_float_errors

_MAX_POOL_COUNT = 4  # Each pool costs one maximization.
_NEWTON_ITERATIONS = 20  # Only a rough maximum is needed.
_MIN_LOG_BAYES_FACTOR = 10.0  # Against complete pooling, for centered coordinates (empirical).


def _find_pooled_coordinates(posterior: UnconstrainedPosterior) -> list[list[int]]:
    """Return the largest pools of `posterior`: non-centered coordinates whose priors have the same scalar parents."""
    model = posterior.model
    columns_by_parents: dict[frozenset[str], list[int]] = {}
    for variable, columns in posterior.list_variable_columns():
        if not isinstance(variable, NonCenteredVariable):
            continue
        parent_names = frozenset(find_variable_names(variable.variable.prior.get_expressions()))
        if all(model.count_coordinates(model.graph.variables[name]) == 1 for name in parent_names):
            columns_by_parents.setdefault(parent_names, []).extend(columns)
    return sorted(columns_by_parents.values(), key=len, reverse=True)[:_MAX_POOL_COUNT]


@ignore_float_errors
def select_centering(posterior: UnconstrainedPosterior) -> list[UnconstrainedVariable]:
    """Return the continuous variables of `posterior`, centering each pool whose members the data show to differ."""
    pools = _find_pooled_coordinates(posterior)
    if not pools:
        return posterior.continuous_variables
    target = replace(posterior.build_target_density(), finite_difference_step=SAMPLING_FINITE_DIFFERENCE_STEP)
    basis = build_initial_basis(target)
    unrestricted = maximize_newton(target, target.find_best_initial_point()[None], basis[None], _NEWTON_ITERATIONS)
    centered_columns: set[int] = set()
    for pool in pools:
        start = np.where(np.isin(np.arange(target.dimension), pool), 0.0, unrestricted.points)
        fully_pooled = maximize_newton(target, start, np.delete(basis, pool, axis=1)[None], _NEWTON_ITERATIONS)
        # For normal data, this is the variance between the members over that within them.
        variance_ratio = 2 * (unrestricted.log_densities[0] - fully_pooled.log_densities[0]) / len(pool)
        log_bayes_factor = len(pool) * (variance_ratio - 1 - np.log(variance_ratio)) / 2
        if variance_ratio > 1 and log_bayes_factor > _MIN_LOG_BAYES_FACTOR:
            centered_columns.update(pool)
    return [
        variable if centered_columns.isdisjoint(columns) else UnconstrainedVariable(posterior.model, variable.variable)
        for variable, columns in posterior.list_variable_columns()
    ]
