"""The validated model graph: latent variables and likelihood factors.

Besides columns, its expressions have four types of leaf:

- `unknown`: an element of a latent variable. The value is a `VariableRef`.
- `dim`: a row's label in a dimension (a grouping column, such as `variant`). The value is the dimension's name.
- `reduced`: an aggregate of a column within each `by` group. The value is a `ColumnReduction`.
- `sample`: one of the observations that a `summary(...)` describes. The value is a `SummaryStatistics`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from bayesspec.errors import Span
from bayesspec.expressions import ONE, ZERO, Term, find_leaves
from bayesspec.language import ast
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.model.tensors import ExpressionTensor, build_tensor, flatten_elements
from bayesspec.numerics.connected_components import find_connected_components

COLUMN_OPS = ("number", "label")
"""The leaves that read a column, as numbers or as strings. Their value is ``(table, column_name)``."""


def make_dimension_leaf(name: str) -> Term:
    """Return the `dim` leaf for a row's label in the dimension `name`."""
    return Term("dim", value=name)


@dataclass(frozen=True)
class VariableRef:
    """A reference to one scalar element of one level of a latent variable."""

    name: str
    keys: tuple[Term, ...] = ()
    """The level: a `dim` leaf or a string constant for each index column."""
    element: tuple[int, ...] = ()
    """The 0-based index within a vector or a matrix."""
    model_name: str | None = None
    form: str = "posterior"
    """Which distribution of the variable a query refers to."""

    def to_expression(self, **changes: object) -> Term:
        """Return the `unknown` leaf for this reference, with the fields in `changes` replaced."""
        return Term("unknown", value=replace(self, **changes))  # type: ignore[arg-type]


@dataclass(frozen=True)
class ColumnReduction:
    """The `aggregate_function`, "mean" or "sd", of `expression` over the rows of `table`."""

    aggregate_function: str
    expression: Term
    table: str


@dataclass(frozen=True, eq=False)
class LatentVariable:
    """A variable declared under `prior`, with one instance per combination of levels of the dimensions in `index`."""

    name: str
    index: tuple[str, ...]
    prior: DistributionSpec
    model_name: str | None = None
    span: Span | None = field(default=None, repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the value at one level."""
        return self.prior.shape

    def to_tensor(self, keys: tuple[Term, ...] | None = None) -> ExpressionTensor:
        """Return the `unknown` leaves of all elements at the level `keys`, which defaults to each row's level."""
        if keys is None:
            keys = tuple(map(make_dimension_leaf, self.index))
        reference = VariableRef(self.name, keys, model_name=self.model_name)
        return build_tensor(self.shape, lambda *element: reference.to_expression(element=element), self.prior.labels)


@dataclass(frozen=True)
class SummaryStatistics:
    """The arguments of the `summary(...)` that is bound to `name`, as (statistic name, expression) pairs."""

    name: str
    statistics: tuple[tuple[str, Term], ...]
    span: Span | None = field(default=None, repr=False)


@dataclass(frozen=True, eq=False)
class LikelihoodFactor:
    """One likelihood statement, `name ~ distribution if condition`, applied to the rows of `table`."""

    name: str
    table: str
    observed: ExpressionTensor
    distribution_spec: DistributionSpec
    syntax: ast.LikelihoodDeclaration = field(repr=False)
    row_filter: Term = ONE
    """The `if` condition, if it depends only on columns."""
    non_missing_condition: Term = ONE
    """The condition that a row has all the values that this factor, and its counterparts in other models, need."""
    latent_condition: Term = ONE
    """The `if` condition, if it depends on more than columns."""
    nonnegative_variables: frozenset[Term] = frozenset()
    """The `unknown` leaves of the distribution whose priors exclude negative values."""
    already_observed_rows: Term = ZERO
    """The condition that an earlier factor observes the same value in a row, and shares a latent variable."""

    @property
    def included_rows(self) -> Term:
        """The condition that a row passes `row_filter` and has no missing value."""
        return self.row_filter & self.non_missing_condition

    def get_expressions(self) -> list[Term]:
        """Return the observed elements, the parameters, the latent condition and the statistics of any `summary`."""
        expressions = [*flatten_elements(self.observed), *self.distribution_spec.get_expressions()]
        expressions.append(self.latent_condition)
        sample_leaves = find_leaves(expressions, "sample")
        return expressions + [statistic for leaf in sample_leaves for _, statistic in leaf.value.statistics]

    @property
    def summary_statistics(self) -> SummaryStatistics | None:
        """The `summary` that is observed, or None for individual observations."""
        return next((leaf.value for leaf in find_leaves(flatten_elements(self.observed), "sample")), None)


def find_variable_refs(expressions: Iterable[Term]) -> list[VariableRef]:
    """Return the reference of each `unknown` leaf in `expressions`."""
    return [leaf.value for leaf in find_leaves(expressions, "unknown")]


def find_variable_names(expressions: Iterable[Term]) -> list[str]:
    """Return the distinct names of the latent variables that occur in `expressions`."""
    return list(dict.fromkeys(reference.name for reference in find_variable_refs(expressions)))


def find_dimensions(expressions: Iterable[Term]) -> list[str]:
    """Return the distinct names of the dimensions in `expressions`, as `dim` leaves or as keys of latent variables."""
    leaves = find_leaves(expressions, "unknown", "dim")
    keys = [key for leaf in leaves for key in (leaf.value.keys if leaf.op == "unknown" else [leaf])]
    return list(dict.fromkeys(key.value for key in keys if key.op == "dim"))


@dataclass(frozen=True, eq=False)
class ModelGraph:
    """One model. `variables` are in topological order: each follows those that its prior uses."""

    name: str | None
    variables: Mapping[str, LatentVariable]
    likelihood_factors: tuple[LikelihoodFactor, ...]
    prior_weight: float = 1.0

    @cached_property
    def observed_ancestors(self) -> frozenset[str]:
        """The names of the variables that a likelihood factor depends on, directly or through priors.

        The other variables follow their priors.
        """
        names = {name for factor in self.likelihood_factors for name in find_variable_names(factor.get_expressions())}
        for variable in reversed(list(self.variables.values())):
            if variable.name in names:
                names.update(find_variable_names(variable.prior.get_expressions()))
        return frozenset(names)

    @cached_property
    def connected_variables(self) -> Mapping[str, frozenset[str]]:
        """For each variable name, the names in its connected component, where priors and likelihoods are the edges."""
        edges = [
            [name, *find_variable_names(variable.prior.get_expressions())] for name, variable in self.variables.items()
        ]
        edges += [find_variable_names(factor.get_expressions()) for factor in self.likelihood_factors]
        edge_groups = find_connected_components(edges, lambda edge: edge)
        components = [frozenset(name for edge in edge_group for name in edge) for edge_group in edge_groups]
        return {name: component for component in components for name in component}
