"""Compile `predictive` and its variants: new observations of a likelihood factor, with some inputs overridden."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from bayesspec.distributions import Categorical, Multinomial
from bayesspec.errors import SpecError, suggest_closest_name
from bayesspec.expressions import ONE, ZERO, Term, find_leaves, substitute_subexpressions, to_expression
from bayesspec.expressions.pattern_matching import build_conditional, build_sum
from bayesspec.language import ast
from bayesspec.model.compiler import CompiledModels, compile_likelihood_factor
from bayesspec.model.distribution_compiler import compile_distribution_spec
from bayesspec.model.expression_compiler import ExpressionCompiler, substitute_level_keys
from bayesspec.model.graph import COLUMN_OPS, LikelihoodFactor, ModelGraph, find_dimensions, make_dimension_leaf
from bayesspec.model.scope import UndeclaredNameError
from bayesspec.model.tensors import ExpressionTensor, build_tensor, flatten_elements, get_tensor_shape, map_elements
from bayesspec.posterior.analysis import ModelName
from bayesspec.posterior.preposterior import MAX_FUTURE_OBSERVATIONS, build_sum_spec
from bayesspec.posterior.query_nodes import PredictiveObservation, replace_scalar_posterior_form


@dataclass(frozen=True)
class PredictiveRequest:
    """A request for `repeat_count` new observations of one observed name."""

    branches: Sequence[tuple[Term, PredictiveObservation]]
    """For each likelihood factor that may apply, its condition and its observation."""
    repeat_count: int
    is_comparable_to_data: bool
    """Whether it is one observation without overrides, which can be plotted over the data's histogram."""

    def build_total(self) -> ExpressionTensor:
        """Return the sum of the new observations, from the first branch whose condition holds, or else the last."""
        *conditional_branches, (_, default_observation) = self.branches
        total = _build_observation_total(default_observation, self.repeat_count)
        for condition, observation in reversed(conditional_branches):
            branch_total = _build_observation_total(observation, self.repeat_count)
            total = map_elements(partial(build_conditional, condition), branch_total, total)
        return total


def _build_observation_total(observation: PredictiveObservation, repeat_count: int) -> ExpressionTensor:
    """Return the sum of `repeat_count` independent copies of `observation`. Labeled categories sum to counts."""
    spec = observation.distribution_spec
    if spec.distribution_class is Categorical and spec.labels and repeat_count != 1:
        parameter_values = {"n": to_expression(repeat_count), **spec.parameter_values}
        counts_spec = replace(spec, distribution_class=Multinomial, parameter_values=parameter_values)
        return _build_observation_total(replace(observation, distribution_spec=counts_spec), 1)
    sum_spec = build_sum_spec(spec, repeat_count) if repeat_count else None
    if sum_spec:
        summands = [replace(observation, distribution_spec=sum_spec)]
    elif repeat_count <= MAX_FUTURE_OBSERVATIONS:
        summands = [replace(observation) for _ in range(repeat_count)]
    else:
        limit = f"`repeat` is at most {MAX_FUTURE_OBSERVATIONS:,}"
        raise SpecError(f"a total of this distribution is drawn term by term, so {limit}", spec.span)

    def build_element_sum(*element: int) -> Term:
        return build_sum([Term("fresh", value=(summand, element)) for summand in summands])

    return build_tensor(spec.shape, build_element_sum, spec.labels)


def _find_factor_inputs(factor: LikelihoodFactor, graph: ModelGraph) -> tuple[set[Term], set[str]]:
    """Return the numeric columns and the dimension names that `factor` or any variable of `graph` uses."""
    expressions = [*factor.get_expressions(), factor.row_filter]
    for variable in graph.variables.values():
        expressions += variable.prior.get_expressions()
        expressions += flatten_elements(variable.to_tensor())[:1]
    return set(find_leaves(expressions, "number")), set(find_dimensions(expressions))


class _BranchCompiler:
    """Compiles likelihood factors of `models` again with `overrides`, which may replace constants and definitions.

    The override values are compiled in the query's `scope`, and latent variables are taken in `form`.
    """

    def __init__(
        self, overrides: Mapping[str, ast.KeywordArgument], form: str, models: CompiledModels, scope: ExpressionCompiler
    ) -> None:
        """Store the data `overrides` and the `form` of a predictive query on `models`, compiled in `scope`."""
        self._overrides = overrides
        self._form = form
        self._models = models
        self._scope = scope
        self.used_names: set[str] = set()
        """The overrides that a factor compiled so far depends on."""

    def _compile_overrides(
        self, factor: LikelihoodFactor, model_name: ModelName
    ) -> tuple[dict[str, ExpressionTensor], dict[Term, Term]]:
        """Compile the overrides for `factor` of `model_name`. Return their values by name, and by data leaf."""
        tables = self._models.tables
        scope = self._scope
        numeric_columns, dimensions = _find_factor_inputs(factor, self._models.graphs[model_name])
        values_by_name: dict[str, ExpressionTensor] = {}
        covariates: dict[Term, Term] = {}
        for name, keyword in self._overrides.items():
            syntax = keyword.value
            column = tables.get_column(factor.table, name)
            dimension_name = tables.get_dimension_name(column) if column else name
            is_dimension = dimension_name in dimensions
            is_numeric = column in numeric_columns
            value = scope.compile_label(syntax) if is_dimension and not is_numeric else scope.compile_value(syntax)
            values_by_name[name] = values_by_name[dimension_name] = value
            if column and get_tensor_shape(value):
                raise SpecError(f"`{name}` takes one value here", syntax.span)
            if is_dimension:
                covariates[make_dimension_leaf(dimension_name)] = scope.convert_to_label(value, syntax.span)
            if column and is_numeric and isinstance(value, Term):
                covariates[column] = scope.compile_scalar(syntax)
            if is_numeric or is_dimension:
                self.used_names.add(name)
        return values_by_name, covariates

    def compile_branch(self, factor: LikelihoodFactor, model_name: ModelName) -> tuple[Term, PredictiveObservation]:
        """Return the condition under which `factor` of `model_name` applies to a new row, and its new observation."""
        values_by_name, covariates = self._compile_overrides(factor, model_name)
        factor_scope = self._models.scopes[model_name].derive_scope(factor.table, values_by_name)
        try:
            spec = compile_distribution_spec(
                factor.syntax.distribution, factor_scope, factor_scope.distribution_classes, allow_censored=True
            ).strip_censoring()
        except SpecError as error:
            if not self._overrides:
                raise
            # The factor compiled without the overrides, so the error belongs to them.
            keywords = list(self._overrides.values())
            raise SpecError(error.cause, replace(keywords[0].span, end=keywords[-1].value.span.end)) from None
        condition = factor_scope.compile_scalar(factor.syntax.condition) & ONE if factor.syntax.condition else ONE
        # One override may be registered under both its column's name and its dimension's name.
        used_values = [values_by_name[name] for name in factor_scope.used_overrides]
        for name in self._overrides:
            if any(value is values_by_name[name] for value in used_values):
                self.used_names.add(name)

        def apply_overrides(expression: Term) -> Term:
            expression = factor_scope.replace_labels_with_dimensions(expression)
            expression = substitute_level_keys(covariates, substitute_subexpressions(expression, covariates))
            return expression if self._form == "posterior" else replace_scalar_posterior_form(expression, self._form)

        condition = apply_overrides(condition)
        return condition, PredictiveObservation(spec.map_expressions(apply_overrides), factor, model_name, covariates)


def _find_likelihood_factors(name: ast.Name, models: CompiledModels, model_name: ModelName) -> list[LikelihoodFactor]:
    """Return the factors of `model_name` in `models` that observe `name`. ``table.y`` selects those on that table."""
    factors = [factor for factor in models.graphs[model_name].likelihood_factors if factor.name == name.name]
    if name.owner in models.tables.named_tables and name.owner not in models.scopes:
        return [factor for factor in factors if factor.table == name.owner]
    return factors


def _require_likelihood_factors(
    name: ast.Name, models: CompiledModels, model_name: ModelName
) -> list[LikelihoodFactor]:
    """Return the factors of `model_name` in `models` that observe `name`.

    Raise `SpecError` if there is none, or if one failed to compile.
    """
    model_scope = models.scopes[model_name]
    observed_names = [factor.name for factor in models.graphs[model_name].likelihood_factors]
    statements = [statement for statement in model_scope.sections.likelihoods if statement.observed.name == name.name]
    if len(statements) > observed_names.count(name.name):
        # A statement failed to compile. Raise the same error again, so that it is reported only once.
        for statement in statements:
            compile_likelihood_factor(statement, model_scope)
    factors = _find_likelihood_factors(name, models, model_name)
    if not factors:
        fix = suggest_closest_name(name.name, observed_names, "observed names")
        raise UndeclaredNameError(f"no likelihood line describes `{name.name}`", name.span, fix)
    return factors


def _parse_repeat_and_overrides(
    keywords: Sequence[ast.KeywordArgument], scope: ExpressionCompiler
) -> tuple[int, dict[str, ast.KeywordArgument]]:
    """Return the value in `scope` of `repeat` among `keywords`, which defaults to 1, and the other keywords by name."""
    overrides: dict[str, ast.KeywordArgument] = {}
    for keyword in keywords:
        if keyword.name in overrides:
            raise SpecError(f"`{keyword.name}` is given twice", keyword.span)
        overrides[keyword.name] = keyword
    repeat = overrides.pop("repeat", None)
    if repeat is None:
        return 1, overrides
    repeat_count = scope.evaluate_constant(repeat.value)
    if not (0 <= repeat_count < 2**53 and repeat_count % 1 == 0):  # Floats represent every integer below 2**53.
        raise SpecError(f"`repeat` is a whole number of observations, and it is {repeat_count:g}", repeat.value.span)
    return int(repeat_count), overrides


def _make_unused_override_error(
    keyword: ast.KeywordArgument, factors: Sequence[LikelihoodFactor], models: CompiledModels
) -> SpecError:
    """Build the error that none of `factors` uses `keyword`, suggesting the closest of their inputs in `models`."""
    expressions = [
        expression
        for factor in factors
        for expression in (*factor.distribution_spec.get_expressions(), factor.row_filter)
    ]
    column_names = map(models.tables.get_dimension_name, find_leaves(expressions, *COLUMN_OPS))
    valid_names = [*column_names, *find_dimensions(factors[0].get_expressions()), "repeat"]
    fix = suggest_closest_name(keyword.name, valid_names, "names that can be set")
    return SpecError(f"the distribution of `{factors[0].name}` does not use `{keyword.name}`", keyword.span, fix)


def compile_predictive_request(
    name: ast.Name,
    keywords: Sequence[ast.KeywordArgument],
    form: str,
    models: CompiledModels,
    model_name: ModelName,
    scope: ExpressionCompiler,
) -> PredictiveRequest:
    """Compile new observations of `name` under the model `model_name` of `models`, with latent variables in `form`.

    `keywords` holds `repeat` and the overrides, whose values are compiled in `scope`.
    """
    factors = _require_likelihood_factors(name, models, model_name)
    repeat_count, overrides = _parse_repeat_and_overrides(keywords, scope)
    compiler = _BranchCompiler(overrides, form, models, scope)
    branches = [compiler.compile_branch(factor, model_name) for factor in factors]
    # An override that only another candidate model uses is valid.
    for other_model_name in models.graphs:
        for factor in _find_likelihood_factors(name, models, other_model_name):
            if compiler.used_names != overrides.keys():
                compiler.compile_branch(factor, other_model_name)
    for keyword in overrides.values():
        if keyword.name not in compiler.used_names:
            raise _make_unused_override_error(keyword, factors, models)
    branches = [(condition, observation) for condition, observation in branches if condition is not ZERO]
    if not branches:
        raise SpecError(f"no line of `{name.name}` applies to a row with these data", name.span)
    if sum(condition is ONE for condition, _ in branches) > 1:
        raise SpecError(f"several lines of `{name.name}` apply to such a row, so it has no one distribution", name.span)
    return PredictiveRequest(branches, repeat_count, not keywords)


def expand_list_arguments(call: ast.Call, models: CompiledModels) -> tuple[str, dict[str, ast.Call]]:
    """Expand a `call` that sets data columns of `models` to lists into one call for each position in the lists.

    Return the result's key name, and the calls by label. Both are empty if there is no such list.
    """
    tables = models.tables
    items_by_name = {
        keyword.name: keyword.value.items
        for keyword in call.keywords
        if isinstance(keyword.value, ast.ListLiteral)
        and any(tables.get_column(table, keyword.name) for table in tables.sources)
    }
    if len({len(items) for items in items_by_name.values()}) > 1:
        raise SpecError("the lists that are set here differ in length", call.span, "Give each a value for every row.")
    calls = {}
    for items in zip(*items_by_name.values(), strict=True):
        values = dict(zip(items_by_name, items, strict=True))
        keywords = tuple(replace(keyword, value=values.get(keyword.name, keyword.value)) for keyword in call.keywords)
        label = ", ".join(item.value if isinstance(item, ast.Text) else item.span.text for item in items)
        calls[label] = replace(call, keywords=keywords)
    return ", ".join(items_by_name), calls
