"""Find the linear-Gaussian marginalizations of a model, each conditional on the variables outside it."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache

from bayesspec import distributions as d
from bayesspec.inference.conjugate.update import is_conjugate_prior
from bayesspec.inference.marginalization.linear_gaussian.equations import (
    GaussianEquation,
    ModelFactor,
    build_gaussian_equations,
    build_matrix_equations,
    factor_out_scale,
    has_unbounded_flat_prior,
)
from bayesspec.inference.marginalization.linear_gaussian.solver import SCALE_FAMILY, LinearGaussianFactor
from bayesspec.inference.planner.candidates import build_placeholder_prior
from bayesspec.inference.planner.factor_graph import FactorGraph, describe_factor
from bayesspec.model.graph import LatentVariable, LikelihoodFactor
from bayesspec.numerics.connected_components import find_connected_components


class LinearGaussianFinder:
    """Finds the *coefficients*, variables with normal or flat priors that enter only normal means, and linearly."""

    def __init__(self, factor_graph: FactorGraph) -> None:
        """Select the coefficients of `factor_graph`."""
        self.factor_graph = factor_graph
        self.coefficient_names = self._select_coefficients()
        self.rejection_reasons: dict[str, str] = {}
        """Why a scale variable cannot be marginalized with the coefficients. `iterate_candidates` fills it."""
        self._get_equations = cache(lambda factor: build_gaussian_equations(factor, self.coefficient_names))

    def iterate_candidates(self) -> Iterator[LinearGaussianFactor]:
        """Yield each connected set of coefficients alone, then each conjugate scale with the sets that it affects."""
        factor_graph = self.factor_graph
        components = find_connected_components(
            factor_graph.factors,
            lambda factor: self.coefficient_names.intersection(factor_graph.references_by_factor[factor]),
        )
        for factors in components:
            if coefficients := self._find_coefficients_in(factors):
                equations = [equation for factor in factors for equation in self._get_equations(factor) or ()]
                yield LinearGaussianFactor(factor_graph.graph, coefficients, equations)
        yield from self._iterate_candidates_with_scale(components)

    def _iterate_candidates_with_scale(
        self, components: Sequence[Sequence[ModelFactor]]
    ) -> Iterator[LinearGaussianFactor]:
        """Yield a candidate for each variable that is a conjugate scale of all the `components` that involve it."""
        for scale in self.factor_graph.variables:
            if scale.name in self.coefficient_names or scale.prior.is_discrete:
                continue
            children = set(self.factor_graph.get_child_factors(scale))
            factors = [factor for component in components if not children.isdisjoint(component) for factor in component]
            if not _has_only_coefficient_priors(factors, self.coefficient_names):
                continue
            if candidate := self._build_factor_with_scale(scale, factors):
                yield candidate

    def _list_eligible_variables(self) -> list[LatentVariable]:
        """List the variables that have a normal or unbounded flat prior, and only normal likelihood factors."""
        is_normal = cache(lambda factor: build_gaussian_equations(factor, ()) is not None)
        eligible_variables = []
        for variable in self.factor_graph.variables:
            has_normal_prior = variable.prior.distribution_class in (d.Normal, d.MultivariateNormal)
            if not has_normal_prior and not has_unbounded_flat_prior(variable):
                continue
            children = self.factor_graph.get_child_factors(variable)
            if all(is_normal(child) for child in children if isinstance(child, LikelihoodFactor)):
                eligible_variables.append(variable)
        return eligible_variables

    def _select_coefficients(self) -> set[str]:
        """Return the names of all eligible variables if they are jointly linear, else of a greedily chosen subset."""
        eligible_variables = self._list_eligible_variables()
        eligible_names = {variable.name for variable in eligible_variables}
        if self._are_jointly_linear(eligible_names, eligible_names):
            return eligible_names
        # Only one variable of a product can be a coefficient, so prefer the one with more dimensions. In a tie the
        # child comes first, since its parent can be selected only after it. The second pass retries such parents.
        children_first = eligible_variables[::-1]
        ranked_variables = sorted(children_first, key=lambda variable: -len(variable.index) - len(variable.shape))
        selected_names: set[str] = set()
        for variable in ranked_variables + ranked_variables:
            name = variable.name
            if name not in selected_names and self._are_jointly_linear(selected_names | {name}, [name]):
                selected_names.add(name)
        return selected_names

    def _are_jointly_linear(self, coefficient_names: Collection[str], added_names: Collection[str]) -> bool:
        """Return whether every factor that involves one of `added_names` is linear-Gaussian in `coefficient_names`."""
        factors_by_variable = self.factor_graph.factors_by_variable
        factors = list(dict.fromkeys(factor for name in added_names for factor in factors_by_variable[name]))
        if not _has_only_coefficient_priors(factors, coefficient_names):
            return False
        return all(build_gaussian_equations(factor, coefficient_names) is not None for factor in factors)

    def _find_coefficients_in(self, factors: Sequence[ModelFactor]) -> list[LatentVariable]:
        """List the coefficients whose priors are among `factors`, parents before children."""
        factor_set = set(factors)
        return [
            variable
            for variable in self.factor_graph.variables
            if variable.name in self.coefficient_names and variable in factor_set
        ]

    def _build_factor_with_scale(
        self, scale: LatentVariable, factors: Sequence[ModelFactor]
    ) -> LinearGaussianFactor | None:
        """Build the candidate that marginalizes `scale` together with the coefficients of `factors`, or return None.

        Every precision must be a multiple of one power of `scale`. If only the priors or the indexes prevent the
        marginalization, the reason is recorded in `self.rejection_reasons`.
        """
        equations = []
        exponents = set()
        unscaled_factors = []
        for factor in factors:
            scaled_equations = self._build_scaled_equations(factor, scale)
            if scaled_equations is None:
                unscaled_factors.append(factor)
                continue
            equations += [equation for equation, _ in scaled_equations]
            exponents |= {exponent for _, exponent in scaled_equations}
        if len(exponents) != 1 or any(isinstance(factor, LikelihoodFactor) for factor in unscaled_factors):
            return None
        exponent = exponents.pop()
        if reason := self._find_scale_rejection_reason(scale, exponent, equations, unscaled_factors):
            self.rejection_reasons[scale.name] = reason
            return None
        coefficients = self._find_coefficients_in(factors)
        return LinearGaussianFactor(self.factor_graph.graph, coefficients, equations, scale, exponent)

    def _find_scale_rejection_reason(
        self,
        scale: LatentVariable,
        exponent: float,
        equations: Sequence[GaussianEquation],
        unscaled_priors: Sequence[ModelFactor],
    ) -> str | None:
        """Return why `scale`, whose power `exponent` is the precision of `equations`, is not conjugate, or None.

        `unscaled_priors` are the coefficient priors whose precision is not a multiple of that power.
        """
        if not _has_conjugate_scale_prior(scale, exponent):
            return f"a `{scale.prior.distribution_class.__name__}` prior on it is not a gamma prior on the precision"
        if unscaled_priors:
            prior_text = describe_factor(unscaled_priors[0])
            return f"{prior_text} does not scale with it: its variance would have to be a multiple of the rows'"
        if not all(self._is_within_one_subproblem(equation, scale) for equation in equations):
            return "its levels share a coefficient"
        return None

    def _build_scaled_equations(
        self, factor: ModelFactor, scale: LatentVariable
    ) -> list[tuple[GaussianEquation, float]] | None:
        """Return the equations of `factor` with `scale` factored out of each weight, each with the power removed.

        Return None if `factor` is not linear-Gaussian, or if a weight is not a multiple of a power of `scale`.
        """
        if _has_wishart_prior(scale):
            matrix_equations = build_matrix_equations(factor, self.coefficient_names, scale)
            return None if matrix_equations is None else [(equation, 1.0) for equation in matrix_equations]
        equations = self._get_equations(factor)
        if equations is None:
            return None
        scaled_equations = list(filter(None, (factor_out_scale(equation, scale) for equation in equations)))
        return scaled_equations if len(scaled_equations) == len(equations) else None

    def _is_within_one_subproblem(self, equation: GaussianEquation, scale: LatentVariable) -> bool:
        """Return whether every coefficient in `equation` is indexed by the same level of `scale` as the equation."""
        for leaf in equation.design:
            coefficient = self.factor_graph.graph.variables[leaf.value.name]
            keys_by_dimension = dict(zip(coefficient.index, leaf.value.keys, strict=True))
            if tuple(keys_by_dimension.get(dimension) for dimension in scale.index) != equation.scale_keys:
                return False
        return True


def _has_wishart_prior(scale: LatentVariable) -> bool:
    """Return whether the prior of `scale` is Wishart or inverse Wishart."""
    return scale.prior.distribution_class in (d.Wishart, d.InverseWishart)


def _has_conjugate_scale_prior(scale: LatentVariable, exponent: float) -> bool:
    """Return whether `scale` has an (inverse) Wishart prior, or is a scalar whose power `exponent` is conjugate."""
    if _has_wishart_prior(scale):
        return True
    return not scale.shape and is_conjugate_prior(build_placeholder_prior(scale), SCALE_FAMILY, exponent)


def _has_only_coefficient_priors(factors: Sequence[ModelFactor], coefficient_names: Collection[str]) -> bool:
    """Return whether every prior among `factors` belongs to a variable in `coefficient_names`."""
    return all(isinstance(factor, LikelihoodFactor) or factor.name in coefficient_names for factor in factors)
