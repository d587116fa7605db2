"""The kinds of expression leaf that only queries create, and rewrites of expressions that contain them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from bayesspec.errors import Span, SpecError
from bayesspec.expressions import (
    Term,
    find_leaves,
    iterate_subexpressions,
    rewrite_expression,
    substitute_subexpressions,
)
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.model.graph import LikelihoodFactor
from bayesspec.model.tensors import ExpressionTensor, flatten_elements, map_elements

if TYPE_CHECKING:
    from bayesspec.model.dataset.keyed_table import KeyedTable
    from bayesspec.numerics.array_types import FloatArray
    from bayesspec.posterior.analysis import Analysis
    from bayesspec.posterior.result_table import ResultTable

RANDOM_LEAF_OPERATIONS = ("unknown", "fresh", "average", "after")


@dataclass(frozen=True, eq=False)
class PredictiveObservation:
    """One new observation of a likelihood factor. A `fresh` leaf holds it together with an element index.

    Instances compare by identity: two copies are conditionally independent draws.
    """

    distribution_spec: DistributionSpec
    likelihood_factor: LikelihoodFactor
    model: str | None
    covariate_values: Mapping[Term, Term] = field(default_factory=dict)
    """The values that the query sets for column and dimension leaves."""

    def get_expressions(self) -> list[Term]:
        """Return the parameter expressions of the observation's distribution."""
        return self.distribution_spec.get_expressions()


@dataclass(frozen=True, eq=False)
class ModelAverage:
    """The value of an `average` leaf: one expression per candidate model, mixed by posterior model probability."""

    expressions_by_model: Mapping[str | None, Term]
    span: Span

    def get_expressions(self) -> list[Term]:
        """Return the expression of each model."""
        return list(self.expressions_by_model.values())


@dataclass(frozen=True, eq=False)
class ScalarSubquery:
    """The value of an `asked` leaf: a value query whose result is used as a number."""

    compute_result: Callable[[Analysis], ResultTable]

    def get_expressions(self) -> list[Term]:
        """Return an empty list, since the subquery is opaque to the enclosing expression."""
        return []


@dataclass(frozen=True, eq=False)
class PreposteriorQuery:
    """The value of an `after` leaf: the result that `subquery` will have once future observations are added."""

    subquery: ScalarSubquery
    future_observations: tuple[tuple[PredictiveObservation, int], ...]
    """Each observation with its repeat count."""
    span: Span
    approximate_quantiles: Callable[[Analysis, Term, KeyedTable, FloatArray], FloatArray]
    """Returns approximate quantiles of a predictive leaf in one row, at the given normal scores."""

    def get_expressions(self) -> list[Term]:
        """Return an empty list, since the subquery is opaque to the enclosing expression."""
        return []


def iterate_nested_leaves(expressions: Iterable[Term], *operations: str) -> Iterator[Term]:
    """Yield the leaves of `expressions` whose `op` is in `operations`, also inside predictives and model averages."""
    for node in iterate_subexpressions(expressions, lambda node: not node.leaves):
        if node.op in operations:
            yield node
        if node.op in ("fresh", "average"):
            container = node.value[0] if node.op == "fresh" else node.value
            yield from iterate_nested_leaves(container.get_expressions(), *operations)


def replace_posterior_form(value: ExpressionTensor, form: str) -> ExpressionTensor:
    """Return `value` with each posterior variable, also inside predictives, changed to `form`: "prior" or "plug_in".

    Raise `SpecError` if it contains `average` or `after`.
    """
    converted_observations: dict[PredictiveObservation, PredictiveObservation] = {}

    def convert_node(node: Term) -> Term:
        if node.op == "fresh":
            observation, element = node.value
            if observation not in converted_observations:
                spec = observation.distribution_spec.map_expressions(convert_expression)
                converted_observations[observation] = replace(observation, distribution_spec=spec)
            return Term("fresh", value=(converted_observations[observation], element))
        if node.op in ("average", "after"):
            cause = f"`{node.op}` depends on the data, so it has no {form.replace('_', '-')} form"
            raise SpecError(cause, node.value.span)
        if node.op == "unknown" and node.value.form == "posterior":
            return node.value.to_expression(form=form)
        return node

    def convert_expression(expression: Term) -> Term:
        return rewrite_expression(expression, convert_node)

    return map_elements(convert_expression, value)


def replace_scalar_posterior_form(expression: Term, form: str) -> Term:
    """Return the scalar `expression` with each posterior variable changed to `form`, as in `replace_posterior_form`."""
    return flatten_elements(replace_posterior_form(expression, form))[0]


def hoist_model_averages(expression: Term) -> Term:
    """Rewrite `expression` as one outermost model average, so that all averages in it share one draw of the model."""
    averages = find_leaves([expression], "average")
    if not averages or expression.op == "average":
        return expression
    first_average = averages[0].value
    expressions_by_model = {}
    for model_name in first_average.expressions_by_model:
        replacements = {leaf: leaf.value.expressions_by_model[model_name] for leaf in averages}
        expressions_by_model[model_name] = substitute_subexpressions(expression, replacements)
    return Term("average", value=ModelAverage(expressions_by_model, first_average.span))
