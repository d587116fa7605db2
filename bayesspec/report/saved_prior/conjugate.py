"""Exporting the posterior of a variable with a conjugate update, from the parameters of its distribution."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from bayesspec import distributions as d
from bayesspec.distributions.generalized_gamma import GammaPower
from bayesspec.expressions import ZERO, Aggregate, Term, get_constant_value, to_expression
from bayesspec.inference.conjugate.update import UpdateSteps, compute_conjugate_update
from bayesspec.inference.marginalization.conjugate import ConjugateFactor, ConjugateSolution
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.model.graph import LatentVariable
from bayesspec.model.tensors import ExpressionTensor, build_tensor, flatten_elements
from bayesspec.numerics.array_types import FloatArray
from bayesspec.report.saved_prior.builder import SavedPriorBuilder, make_cannot_save_error
from bayesspec.report.saved_prior.lookup_tables import LevelLookupBuilder

# Between the bounds, the density of a normal this many times as wide varies by less than 1e-24.
_FLAT_NORMAL_SCALE_FACTOR = 1e12
_EMPTY_AGGREGATE_VALUES = {"min": np.inf, "max": -np.inf}


def export_conjugate_posterior(
    builder: SavedPriorBuilder, factor: ConjugateFactor, solution: ConjugateSolution, levels: LevelLookupBuilder
) -> None:
    """Add the variable of `factor` to `builder`, with the posterior in `solution` as its prior at each of `levels`."""
    likelihood_factor, match = factor.matches[0]
    statistics = match.family.statistics(match.build_row(likelihood_factor.observed))
    empty_statistics = SimpleNamespace(**{name: _evaluate_on_no_rows(value) for name, value in statistics.items()})
    empty_update = [(match.family, empty_statistics)]
    export_updated_variable(builder, factor.variable, solution.posterior, levels, empty_update, factor.exponent)


def _evaluate_on_no_rows(statistic: Aggregate | Iterable[Any]) -> FloatArray:
    """Return the value for an empty table of `statistic`, an aggregate or a nested sequence of aggregates."""
    if isinstance(statistic, Aggregate):
        return np.asarray(_EMPTY_AGGREGATE_VALUES.get(statistic.kind, 0.0))
    return np.array([_evaluate_on_no_rows(item) for item in statistic])


def export_updated_variable(
    builder: SavedPriorBuilder,
    variable: LatentVariable,
    posterior: d.Distribution,
    levels: LevelLookupBuilder,
    empty_update: UpdateSteps,
    exponent: float,
) -> Term | None:
    """Add `variable` to `builder`, with `posterior` as its prior at each of `levels`.

    `empty_update` is the conjugate update by no rows, which converts the prior of new levels to the posterior's form.
    If only `variable ** exponent` has a named distribution, add a helper for that power, define `variable` from it,
    and return the helper's expression. Otherwise return None.
    """
    original_spec = variable.prior.map_expressions(levels.resolve_for_new_level)
    new_level_prior = posterior
    if levels.key_columns:
        # For example, Uniform(0, 1) becomes Beta(1, 1).
        converted_prior = compute_conjugate_update(build_constant_prior(original_spec), empty_update, exponent)[0]
        new_level_prior = _replace_infinite_sd(converted_prior)
    if not _contains_gamma_power(posterior):
        export_distribution(builder, variable, posterior, levels, new_level_prior, original_spec)
        return None
    helper = builder.create_helper_variable(variable, "precision" if exponent == -2 else "rate")
    if levels.key_columns and any(expression.leaves for expression in original_spec.get_expressions()):
        reason = f"the prior of a new level is not constant, and would have to be converted to the power {exponent:g}"
        raise make_cannot_save_error(variable, reason)
    helper_posterior = _raise_to_power(posterior, exponent)
    helper_prior = _raise_to_power(new_level_prior, exponent)
    export_distribution(builder, helper, helper_posterior, levels, helper_prior, original_spec)
    builder.derived_variables[variable.name] = flatten_elements(helper.to_tensor(keys=()))[0] ** (1 / exponent)
    return flatten_elements(helper.to_tensor())[0]


def build_constant_prior(spec: DistributionSpec) -> d.Distribution:
    """Return the distribution that `spec` describes, with NaN for each parameter that is not a constant."""
    return spec.build_distribution(lambda expression: np.nan if expression.leaves else get_constant_value(expression))


def _replace_infinite_sd(prior: d.Distribution) -> d.Distribution:
    """Give each truncated normal with infinite sd in `prior` a finite sd so large that its density is unchanged.

    The normal family converts a uniform prior to such a distribution, which a spec cannot declare.
    """
    if isinstance(prior, d.Mixture):
        return d.Mixture([_replace_infinite_sd(component) for component in prior.components], prior.weights)
    if isinstance(prior, d.Truncated) and isinstance(prior.base, d.Normal) and np.isinf(prior.base.values["sd"]).all():
        max_magnitude = np.maximum(np.abs(prior.lower), np.abs(prior.upper))
        sd = np.nan_to_num(_FLAT_NORMAL_SCALE_FACTOR * max_magnitude, nan=np.inf, posinf=np.inf)
        return d.Truncated(d.Normal(0.0, sd), prior.lower, prior.upper)
    return prior


def _get_components(distribution: d.Distribution) -> tuple[d.Distribution, ...]:
    """Return the components of a mixture `distribution`, the base of a truncated one, or an empty tuple."""
    if isinstance(distribution, d.Mixture):
        return distribution.components
    return (distribution.base,) if isinstance(distribution, d.Truncated) else ()


def _get_parameter_arrays(distribution: d.Distribution) -> Mapping[str, FloatArray]:
    """Return the numeric parameters of `distribution` by name. A mixture's weights are stacked on the last axis."""
    if isinstance(distribution, d.Mixture):
        return {"weights": np.stack(distribution.weights, axis=-1)}
    return distribution.values


def _contains_gamma_power(distribution: d.Distribution) -> bool:
    """Return whether `distribution`, or a component at any depth, is a `GammaPower`."""
    return isinstance(distribution, GammaPower) or any(map(_contains_gamma_power, _get_components(distribution)))


def _raise_to_power(distribution: d.Distribution, exponent: float) -> d.Distribution:
    """Return the distribution of `x ** exponent`, where the positive x has `distribution`.

    That is a point mass or a `GammaPower` whose base is the result, or a mixture or a truncation of those.
    """
    if isinstance(distribution, d.Mixture):
        components = [_raise_to_power(component, exponent) for component in distribution.components]
        return d.Mixture(components, distribution.weights)
    if isinstance(distribution, d.Truncated):
        with np.errstate(divide="ignore"):
            bounds = [np.maximum(bound, 0.0) ** exponent for bound in (distribution.lower, distribution.upper)]
        return d.Truncated(_raise_to_power(distribution.base, exponent), np.minimum(*bounds), np.maximum(*bounds))
    if isinstance(distribution, GammaPower):
        return distribution.base
    return d.Point(distribution.values["value"] ** exponent)


def export_distribution(
    builder: SavedPriorBuilder,
    variable: LatentVariable,
    posterior: d.Distribution,
    levels: LevelLookupBuilder,
    new_level_prior: d.Distribution,
    original_spec: DistributionSpec,
) -> None:
    """Add `variable` to `builder`, with a prior whose parameters look up those of `posterior` at each of `levels`.

    Other levels get `new_level_prior`, which is `original_spec` in the form of the posterior. Where a parameter of it
    is NaN, they get the expression in `original_spec` instead.
    """
    spec = _PosteriorSpecBuilder(builder, variable, levels).build_spec(posterior, new_level_prior, original_spec)
    builder.variables.append(replace(variable, prior=spec))


@dataclass(frozen=True)
class _PosteriorSpecBuilder:
    """Converts the posterior of `variable` at `levels` to a `DistributionSpec` for the saved prior in `builder`."""

    builder: SavedPriorBuilder
    variable: LatentVariable
    levels: LevelLookupBuilder

    def build_spec(
        self, posterior: d.Distribution, new_level_prior: d.Distribution, original_spec: DistributionSpec
    ) -> DistributionSpec:
        """Return `posterior` as a spec, with defaults for new levels from `new_level_prior` or `original_spec`."""
        distribution_class = type(posterior)
        components = _get_components(posterior)
        if not components and distribution_class not in self.builder.distribution_classes.values():
            raise make_cannot_save_error(self.variable, "it is of a kind that a spec cannot name")
        if isinstance(posterior, d.Truncated) and not isinstance(new_level_prior, d.Truncated):
            new_level_prior = d.Truncated(new_level_prior)
        if type(new_level_prior) is not distribution_class:
            reason = (
                f"it is a `{distribution_class.__name__}`, but the prior of a new level would be "
                f"a `{type(new_level_prior).__name__}`"
            )
            raise make_cannot_save_error(self.variable, reason)
        original_values = original_spec.get_canonical_parameters()
        values = {
            name: self._build_parameter(posterior, new_level_prior, name, original_values.get(name))
            for name in _get_parameter_arrays(posterior)
        }
        original_components = original_spec.components or [original_spec] * len(components)
        component_specs = map(
            self.build_spec, components, _get_components(new_level_prior), original_components, strict=False
        )
        return DistributionSpec(distribution_class, values, tuple(component_specs), self.variable.prior.labels)

    def _build_parameter(
        self,
        posterior: d.Distribution,
        new_level_prior: d.Distribution,
        name: str,
        original_value: ExpressionTensor | None,
    ) -> ExpressionTensor:
        """Return the parameter `name` of `posterior` as a tensor of lookups by level.

        Their default is that parameter of `new_level_prior`, or `original_value` if the parameter has a NaN.
        """
        ranks = {"weights": 1}
        if not _get_components(posterior):
            ranks = {parameter.name: parameter.rank for parameter in posterior.parameters}
        values = _get_parameter_arrays(posterior)[name]
        defaults = _get_parameter_arrays(new_level_prior)[name]
        shape = values.shape[values.ndim - ranks.get(name, 0) :]
        values_by_level = np.broadcast_to(values, (1, len(self.levels), *shape))[0]
        if np.isnan(values_by_level).any():
            raise make_cannot_save_error(self.variable, f"its parameter `{name}` is beyond floating point (NaN)")

        def get_default(element: tuple[int, ...]) -> Term:
            if not self.levels.key_columns:
                return ZERO
            if not np.isnan(defaults).any():
                return to_expression(defaults.reshape(shape)[element])
            if original_value is None:
                reason = "the prior of a new level cannot be put in the form of the others"
                fix = f"Write its prior as a `{type(posterior).__name__}`."
                raise make_cannot_save_error(self.variable, reason, fix)
            flat_index = int(np.ravel_multi_index(element, shape)) if shape else 0
            return flatten_elements(original_value)[flat_index]

        def build_element(*element: int) -> Term:
            return self.levels.build_lookup(values_by_level[:, *element], get_default(element))

        return build_tensor(shape, build_element)
