"""A distribution whose parameters are symbolic expressions, and its symbolic support."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesspec.distributions import Censored, Distribution, Domain, Mixture, Point
from bayesspec.errors import Span
from bayesspec.expressions import ONE, Term, apply_operation, to_expression
from bayesspec.expressions.pattern_matching import build_conditional
from bayesspec.model.tensors import (
    ExpressionTensor,
    ExpressionVector,
    evaluate_tensor,
    flatten_elements,
    map_elements,
)


@dataclass(frozen=True, eq=False)
class DistributionSpec:
    """A distribution class with an expression for each parameter."""

    distribution_class: type[Distribution]
    parameter_values: Mapping[str, ExpressionTensor]
    """In the parameterization that the spec used, for example `var` rather than `sd`."""
    components: tuple[DistributionSpec, ...] = ()
    """The components of a `Mixture`, or the base of a `Truncated` or `Censored`."""
    labels: tuple[str, ...] | None = None
    """The names of the categories or elements."""
    span: Span | None = field(default=None, repr=False)

    def get_canonical_parameters(self) -> dict[str, Any]:
        """Return the parameter tensors by name, converted to the canonical parameterization where that is defined."""
        values: dict[str, Any] = dict(self.parameter_values)
        if self.components:
            return values
        for parameter in self.distribution_class.parameters:
            for spelling in parameter.spellings:
                if spelling.name in values and spelling.to_first:
                    values[parameter.name] = spelling.to_first(values.pop(spelling.name), self.parameter_values)
        return values

    def get_parameter(self, name: str) -> Any:
        """Return the tensor for the parameter `name` of any parameterization, or raise `AttributeError`."""
        if name in self.parameter_values:
            return self.parameter_values[name]
        canonical_values = self.get_canonical_parameters()
        if name in canonical_values:
            return canonical_values[name]
        for parameter in self.distribution_class.parameters:
            for spelling in parameter.spellings:
                if spelling.name == name and spelling.from_first:
                    return spelling.from_first(canonical_values[parameter.name], canonical_values)
        raise AttributeError(f"{self.distribution_class.__name__} has no parameter `{name}`")

    def get_expressions(self) -> list[Term]:
        """Return every scalar element of the parameters, followed by those of the components."""
        elements = [element for value in self.parameter_values.values() for element in flatten_elements(value)]
        return elements + [element for component in self.components for element in component.get_expressions()]

    def map_expressions(self, transform: Callable[[Term], Term]) -> DistributionSpec:
        """Return a copy with `transform` applied to every element of the parameters, in the components too."""
        values = {name: map_elements(transform, value) for name, value in self.parameter_values.items()}
        components = tuple(component.map_expressions(transform) for component in self.components)
        return replace(self, parameter_values=values, components=components)

    def build_distribution(self, evaluate: Callable[[Term], ArrayLike]) -> Distribution:
        """Build the numeric distribution, calling `evaluate` for the value of each canonical parameter element."""
        values: dict[str, Any] = {
            name: evaluate_tensor(value, evaluate) for name, value in self.get_canonical_parameters().items()
        }
        components = [component.build_distribution(evaluate) for component in self.components]
        if self.distribution_class is Mixture:
            return Mixture(components, list(np.moveaxis(values["weights"], -1, 0)))
        return self.distribution_class(*components, **values)

    def iterate_leaf_specs(self) -> Iterator[DistributionSpec]:
        """Yield the non-composite distributions inside this one, recursively, or itself if it has no components."""
        if not self.components:
            yield self
        for component in self.components:
            yield from component.iterate_leaf_specs()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one draw: ``()``, ``(size,)`` or ``(size, size)``."""
        if self.components:
            return self.components[0].shape
        sizes = [len(value) for value in self.parameter_values.values() if isinstance(value, ExpressionVector)]
        return tuple(sizes[:1]) * self.distribution_class.rank

    @property
    def is_discrete(self) -> bool:
        """Whether there are leaf distributions other than `Point`, and all of those are integer-valued."""
        leaf_specs = [spec for spec in self.iterate_leaf_specs() if spec.distribution_class is not Point]
        return bool(leaf_specs) and all(spec.distribution_class.domain.is_integer for spec in leaf_specs)

    @property
    def has_atoms(self) -> bool:
        """Whether any leaf distribution is a `Point` or is integer-valued."""
        return any(
            spec.distribution_class is Point or spec.distribution_class.domain.is_integer
            for spec in self.iterate_leaf_specs()
        )

    def get_point_mass_locations(self) -> list[Term]:
        """Return the location of each `Point` among the leaf distributions."""
        return [spec.get_expressions()[0] for spec in self.iterate_leaf_specs() if spec.distribution_class is Point]

    def build_domain_condition(self, value: Term) -> Term:
        """Build the condition that `value` is in the domain of any leaf distribution, regardless of the parameters."""
        domains = (spec.distribution_class.domain for spec in self.iterate_leaf_specs())
        return apply_operation("or", *(build_in_domain_condition(domain, value) for domain in domains))

    def get_support(self) -> tuple[Term, Term]:
        """Return expressions for the lower and upper bounds of the support of one element."""
        if self.components:
            lower_bounds, upper_bounds = zip(*(component.get_support() for component in self.components), strict=True)
            lower = reduce(build_minimum, lower_bounds)
            upper = reduce(build_maximum, upper_bounds)
        else:
            lower = to_expression(self.distribution_class.domain.lower)
            upper = to_expression(self.distribution_class.domain.upper)
        parameter_lower, parameter_upper = self._get_parameter_bounds()
        if parameter_lower is not None:
            lower = build_maximum(lower, to_expression(parameter_lower))
        if parameter_upper is not None:
            upper = build_minimum(upper, to_expression(parameter_upper))
        return lower, upper

    def _get_parameter_bounds(self) -> tuple[Any, Any]:
        """Return the lower and upper bounds that the parameters impose, each an expression, a number or None."""
        if self.components:
            return self.parameter_values.get("lower"), self.parameter_values.get("upper")
        if self.shape:
            return None, None
        probabilities = self.parameter_values.get("p")
        if isinstance(probabilities, ExpressionVector):  # The code of a category.
            return None, len(probabilities)
        return self.distribution_class.get_parameter_dependent_bounds(self.get_canonical_parameters())

    def strip_censoring(self) -> DistributionSpec:
        """Return the base distribution if this is `Censored`, and otherwise itself."""
        return self.components[0] if self.distribution_class is Censored else self


def build_minimum(first: Term, second: Term) -> Term:
    """Build the minimum of `first` and `second`, simplified if either is an infinite constant."""
    for operand, other in ((first, second), (second, first)):
        if operand.op == "const" and np.isinf(operand.value):
            return other if operand.value > 0 else operand
    return build_conditional(first < second, first, second)


def build_maximum(first: Term, second: Term) -> Term:
    """Build the maximum of `first` and `second`, simplified if either is an infinite constant."""
    for operand, other in ((first, second), (second, first)):
        if operand.op == "const" and np.isinf(operand.value):
            return operand if operand.value > 0 else other
    return build_conditional(first < second, second, first)


def build_in_domain_condition(domain: Domain, value: Term) -> Term:
    """Build the condition that `value` is in `domain`: the symbolic form of `Domain.contains_values`."""
    if any(np.isinf(bound) and domain.contains_values(np.asarray(bound)) for bound in (domain.lower, domain.upper)):
        return value <= np.inf  # False only for NaN.
    conditions = [
        apply_operation("finite", value),
        apply_operation("eq", value, apply_operation("floor", value)) if domain.is_integer else ONE,
    ]
    if np.isfinite(domain.lower):
        conditions.append(value > domain.lower if domain.lower_open else value >= domain.lower)
    if np.isfinite(domain.upper):
        conditions.append(value < domain.upper if domain.upper_open else value <= domain.upper)
    return apply_operation("and", *conditions)
