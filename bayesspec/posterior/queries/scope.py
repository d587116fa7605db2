"""Resolve the names and calls of a query within one model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from bayesspec.distributions import Distribution
from bayesspec.errors import Span, SpecError
from bayesspec.expressions import ONE, Term, find_leaves
from bayesspec.language import ast
from bayesspec.model.arguments import bind_arguments
from bayesspec.model.compiler import CompiledModels
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.model.expression_compiler import ExpressionCompiler
from bayesspec.model.graph import COLUMN_OPS, find_variable_refs
from bayesspec.model.scope import UndeclaredNameError
from bayesspec.model.tensors import ExpressionTensor, ExpressionVector, flatten_elements, map_elements
from bayesspec.numerics.array_types import FloatArray
from bayesspec.posterior.analysis import Analysis, ModelName
from bayesspec.posterior.estimation import estimate_with_error
from bayesspec.posterior.pushforward.variable_order import compute_quantile_at_score
from bayesspec.posterior.queries.arithmetic import evaluate_query_arithmetic
from bayesspec.posterior.queries.estimands import build_estimands, reshape_points_for_batch
from bayesspec.posterior.queries.predictives import PredictiveRequest, compile_predictive_request, expand_list_arguments
from bayesspec.posterior.query_nodes import (
    RANDOM_LEAF_OPERATIONS,
    ModelAverage,
    PreposteriorQuery,
    ScalarSubquery,
    iterate_nested_leaves,
    replace_posterior_form,
)
from bayesspec.posterior.result_table import ResultTable

Question = Callable[[Analysis], ResultTable]
"""A compiled query: the function that computes its result from an analysis."""
PREDICTIVE_FORMS = {"predictive": "posterior", "prior_predictive": "prior", "plug_in": "plug_in"}
"""For each function that creates a new observation, the form of the latent variables in it."""
DISTRIBUTION_FORM_NAMES = ("posterior", "prior", *PREDICTIVE_FORMS, "after", "average")
_AFTER_USAGE = "Write it as after(P(p > 0.3), predictive(y, repeat=40))."


@dataclass(frozen=True)
class Query:
    """A function that a spec can call under `queries`."""

    name: str
    prepare: Callable[[ast.Call, QueryScope], Question]
    """Checks the call, without data, and returns the function that evaluates it on an analysis."""
    is_value: bool = False
    """Whether its result is one column `value`, so that it can be used in arithmetic, `after` and `require`."""
    is_separable_by_group: bool = True
    """Whether it may be evaluated for one `by` group at a time."""


@dataclass
class QueryCompilationContext:
    """The inputs that all queries of a spec share, and the requirements that compiling them collects."""

    models: CompiledModels
    queries: Mapping[str, Query]
    compile_with_constants: Callable[[Mapping[str, ast.ExpressionNode], ast.ExpressionNode], Callable[[], ResultTable]]
    """Compiles a query with some `define` constants overridden, and returns the function that evaluates it."""
    needs_evidence: bool = False
    plug_in_names: set[str] = field(default_factory=set)
    """The observed names that any query passes to `plug_in`."""
    subjects: list[tuple[Term, Span]] = field(default_factory=list)
    """Every element of every subject compiled so far."""


@dataclass(frozen=True)
class QuerySubject:
    """The compiled argument whose distribution a query describes."""

    value: ExpressionTensor
    metadata: Mapping[str, str]
    span: Span
    predictive_request: PredictiveRequest | None = None
    """Set if the argument is a single predictive call."""
    index_name: str = "index"
    """The name of the result key for a vector's elements."""


def _approximate_quantiles(analysis: Analysis, expression: Term, row: KeyedTable, scores: FloatArray) -> FloatArray:
    """Return unrefined quantiles of `expression` in one `row` of `analysis`, at the standard normal `scores`."""

    def compute_columns(distribution: Distribution) -> dict[str, FloatArray]:
        return {"value": compute_quantile_at_score(distribution, reshape_points_for_batch(distribution, scores))}

    estimands = build_estimands(compute_columns, use_absolute_error=True)
    return estimate_with_error(analysis, expression, estimands, row, skip_refinement=True).columns["value"][:, 0]


def _build_subject_metadata(syntax: ast.ExpressionNode, request: PredictiveRequest | None) -> dict[str, str]:
    """Return the report's caption fields for the subject `syntax`, whose compiled predictive, if any, is `request`."""
    if not (isinstance(syntax, ast.Call) and syntax.name in DISTRIBUTION_FORM_NAMES and syntax.arguments):
        return {"subject": syntax.span.text, "form": "posterior"}
    metadata = {"subject": syntax.arguments[0].span.text, "form": syntax.name}
    if request:
        overrides = (keyword for keyword in syntax.keywords if keyword.name != "repeat")
        metadata["repeat"] = str(request.repeat_count)
        metadata["settings"] = ", ".join(f"{keyword.name} = {keyword.value.span.text}" for keyword in overrides)
    return metadata


def _check_single_model(subjects: Sequence[Term], requests: Sequence[PredictiveRequest], span: Span) -> None:
    """Raise an error at `span` unless the `subjects` and the predictive `requests` of an `after` use only one model."""
    model_names = {leaf.value.model_name for leaf in iterate_nested_leaves(subjects, "unknown")}
    model_names |= {observation.model for request in requests for _, observation in request.branches}
    if len(model_names) > 1 or find_leaves(subjects, "average"):
        cause = "`after` refits the one model that makes the predictions, and takes no `average`"
        # This error class lets the query compile for the other models.
        raise UndeclaredNameError(cause, span, "Ask within one model, as in after(mean(m.p), predictive(m.y)).")


class QueryScope(ExpressionCompiler):
    """Compiles the arguments of one query. Unqualified names refer to the model `model_name` of `context`."""

    def __init__(self, context: QueryCompilationContext, model_name: ModelName) -> None:
        """Start a scope in `context` whose unqualified names refer to the model `model_name`."""
        self.compilation_context = context
        self.models = context.models
        self.model_name = model_name
        self.tables = context.models.tables
        self.model_scope = context.models.scopes[model_name]
        self.depends_on_model = False
        """Whether an unqualified name referred to a random quantity of this model."""
        self.uses_model_specific_define = False
        """Whether an unqualified name referred to a definition that differs between models."""
        self._index_name = "index"

    def resolve_name(self, name: ast.Name) -> ExpressionTensor:
        """Return the value of `name` in the model that qualifies it, or else in this one, recording that dependence."""
        if name.owner is not None and name.owner in self.models.scopes:
            return self.models.scopes[name.owner].resolve_name(replace(name, owner=None))
        value = self.model_scope.resolve_name(name)
        self.depends_on_model |= bool(find_variable_refs(flatten_elements(value)))
        definition_ids = {id(scope.defines.get(name.name)) for scope in self.models.scopes.values()}
        self.uses_model_specific_define |= len(definition_ids) > 1
        return value

    def count_pooled_keys(self, name: ast.Name) -> int:
        """Return how many index keys to ignore on `name`, which is unindexed in its model but indexed in another."""
        return self.models.scopes.get(name.owner or self.model_name, self.model_scope).count_pooled_keys(name)

    def get_category_labels(self, expression: Term) -> tuple[str, ...] | None:
        """Return the category labels of `expression` if it is a labeled variable or new observation, and else None."""
        if expression.op == "fresh":
            observation, element = expression.value
            return None if element else observation.distribution_spec.labels
        if expression.op == "unknown":
            return self.models.scopes[expression.value.model_name].get_category_labels(expression)
        return None

    def compile_subject(self, syntax: ast.ExpressionNode) -> QuerySubject:
        """Compile the argument `syntax`, whose distribution a query describes. Raise `SpecError` if it is only data."""
        request = self._match_single_predictive(syntax)
        metadata = _build_subject_metadata(syntax, request)
        value = map_elements(self._decode_category, request.build_total()) if request else self.compile_numeric(syntax)
        value = map_elements(self.model_scope.replace_labels_with_dimensions, value)
        elements = flatten_elements(value)
        if find_leaves(elements, "sample") or (
            find_leaves(elements, *COLUMN_OPS) and not find_leaves(elements, *RANDOM_LEAF_OPERATIONS, "asked")
        ):
            fix = "Ask about an unknown, or about a new observation, as in predictive(y)."
            raise SpecError(f"`{metadata['subject']}` is data, and has no distribution", syntax.span, fix)
        self.compilation_context.subjects += [(element, syntax.span) for element in elements]
        return QuerySubject(value, metadata, syntax.span, request, self._index_name)

    def _match_single_predictive(self, syntax: ast.ExpressionNode) -> PredictiveRequest | None:
        """Compile `syntax` if it is a predictive call that sets no column to a list, and otherwise return None."""
        if not (isinstance(syntax, ast.Call) and syntax.name in PREDICTIVE_FORMS and syntax.arguments):
            return None
        _, expanded_calls = expand_list_arguments(syntax, self.models)
        return None if expanded_calls else self.compile_predictive(syntax)

    def compile_event(self, syntax: ast.ExpressionNode) -> QuerySubject:
        """Compile `syntax` as a subject, and raise `SpecError` unless each element is Boolean or constant."""
        subject = self.compile_subject(syntax)
        if any(element.leaves and not self._is_boolean(element) for element in flatten_elements(subject.value)):
            fix = f"Compare it with something, as in {syntax.span.text} > 0."
            raise SpecError("this must be an event, which either holds or does not", syntax.span, fix)
        return subject

    def _is_boolean(self, expression: Term) -> bool:
        """Return whether `expression` is a logical expression, or a random quantity whose only values are 0 and 1."""
        if expression.op == "unknown":
            spec = self.models.graphs[expression.value.model_name].variables[expression.value.name].prior
        elif expression.op == "fresh":
            spec = expression.value[0].distribution_spec
        elif expression.op == "average":
            components = expression.value.get_expressions()
            return all(not component.leaves or self._is_boolean(component) for component in components)
        else:
            return expression is expression & ONE
        return spec.is_discrete and [bound.value for bound in spec.get_support()] == [0, 1]

    def compile_predictive(self, call: ast.Call) -> PredictiveRequest:
        """Compile a `call` of `predictive`, `prior_predictive` or `plug_in` to a request for new observations."""
        name = bind_arguments(call, ["y"], allow_extra_keywords=True)["y"]
        if not isinstance(name, ast.Name):
            fix = f"For a function of a new observation, put it outside, as in log({call.name}(y))."
            raise SpecError(f"`{call.name}` takes the name on the left of a likelihood line", name.span, fix)
        is_qualified = name.owner is not None and name.owner in self.models.scopes
        self.depends_on_model |= not is_qualified
        if call.name == "plug_in":
            self.compilation_context.plug_in_names.add(name.name)
        model_name = name.owner if is_qualified else self.model_name
        form = PREDICTIVE_FORMS[call.name]
        return compile_predictive_request(name, call.keywords, form, self.models, model_name, self)

    def compile_scope_call(self, call: ast.Call) -> ExpressionTensor:
        """Compile a `call` of a distribution form, a distribution, a column reduction or a nested value query."""
        if call.name in PREDICTIVE_FORMS:
            return self._compile_predictive_value(call)
        if call.name in ("posterior", "prior"):
            value = self.compile_numeric(bind_arguments(call, ["expression"])["expression"])
            return replace_posterior_form(value, call.name) if call.name == "prior" else value
        if call.name == "after":
            return self._compile_after(call)
        if call.name == "average":
            return self._compile_average(call)
        if call.name in self.model_scope.distribution_classes or self.is_column_reduction(call):
            return self.model_scope.compile_scope_call(call)
        return self._compile_subquery(call)

    def _compile_subquery(self, call: ast.Call) -> Term:
        """Compile a `call` of a value query to a leaf. Raise `SpecError` for any other function."""
        queries = self.compilation_context.queries
        if call.name not in queries:
            raise self.make_undefined_function_error(call, [*DISTRIBUTION_FORM_NAMES, *queries])
        if not queries[call.name].is_value:
            value_query_names = ", ".join(name for name, query in queries.items() if query.is_value)
            fix = f"Make it a query by itself. Those that give one number are: {value_query_names}."
            raise SpecError(f"`{call.name}` answers with a table, so it cannot stand in an expression", call.span, fix)
        return Term("asked", value=ScalarSubquery(queries[call.name].prepare(call, self)))

    def _compile_predictive_value(self, call: ast.Call) -> ExpressionTensor:
        """Compile a predictive `call` to the sum of its observations, or a vector of sums if it sets lists."""
        index_name, calls_by_label = expand_list_arguments(call, self.models)
        if not calls_by_label:
            return self.compile_predictive(call).build_total()
        self._index_name = index_name
        totals = tuple(self.compile_predictive(item).build_total() for item in calls_by_label.values())
        return ExpressionVector(totals, tuple(calls_by_label))

    def is_column_reduction(self, call: ast.Call) -> bool:
        """Return whether `call` is the `mean` or `sd` of a data column, as under `define`, instead of a query."""
        if call.name not in ("mean", "sd") or len(call.arguments) != 1 or not isinstance(call.arguments[0], ast.Name):
            return False
        elements = flatten_elements(self.resolve_name(call.arguments[0]))
        leaves = [leaf for element in elements for leaf in element.leaves]
        return bool(leaves) and all(leaf.op in COLUMN_OPS for leaf in leaves)

    def _compile_average(self, call: ast.Call) -> ExpressionTensor:
        """Compile the argument of the `call` ``average(distribution)`` in every model, to model-average leaves."""
        syntax = bind_arguments(call, ["distribution"])["distribution"]
        model_names = list(self.models.graphs)
        if model_names == [None]:
            raise SpecError("`average` mixes rival models, and this spec has none", call.span)
        self.compilation_context.needs_evidence = True
        values = [QueryScope(self.compilation_context, name).compile_subject(syntax).value for name in model_names]

        def build_average_leaf(*expressions: Term) -> Term:
            return Term("average", value=ModelAverage(dict(zip(model_names, expressions, strict=True)), call.span))

        return map_elements(build_average_leaf, *values, span=call.span)

    def _compile_refitted_query(self, syntax: ast.ExpressionNode) -> tuple[Term, list[Term]]:
        """Compile `syntax`, the first argument of `after`. Return it, and the subjects of the value queries in it."""
        previous_subject_count = len(self.compilation_context.subjects)
        expression = self.compile_scalar(syntax)
        subjects = [subject for subject, _ in self.compilation_context.subjects[previous_subject_count:]]
        if find_leaves([expression], *RANDOM_LEAF_OPERATIONS) or not any(iterate_nested_leaves(subjects, "unknown")):
            raise SpecError("this must be a value query about unknowns", syntax.span, _AFTER_USAGE)
        if find_leaves(subjects, "after"):
            raise SpecError("one `after` cannot hold another", syntax.span, "Give it all the predictives.")
        return expression, subjects

    def _compile_future_observations(self, calls: Sequence[ast.Call]) -> list[PredictiveRequest]:
        """Compile the predictive `calls` of an `after`. Raise `SpecError` if one matches several likelihood factors."""
        requests = [self.compile_predictive(call) for call in calls]
        for request, call in zip(requests, calls, strict=True):
            if len(request.branches) > 1:
                fix = "Set the data that choose between its lines."
                raise SpecError("`after` needs to know which line the new rows belong to", call.span, fix)
        return requests

    def _compile_after(self, call: ast.Call) -> Term:
        """Compile the `call` ``after(query, predictive, ...)`` to a preposterior leaf.

        If every repeat count is 0, return the query itself.
        """
        predictive_calls = [
            item for item in call.arguments[1:] if isinstance(item, ast.Call) and item.name == "predictive"
        ]
        if not predictive_calls or len(predictive_calls) < len(call.arguments) - 1 or call.keywords:
            cause = "`after` takes a value query, then one or more calls of `predictive`"
            raise SpecError(cause, call.span, _AFTER_USAGE)
        expression, subjects = self._compile_refitted_query(call.arguments[0])
        requests = self._compile_future_observations(predictive_calls)
        _check_single_model(subjects, requests, call.span)
        observations = tuple(
            (request.branches[0][1], request.repeat_count) for request in requests if request.repeat_count
        )
        if not observations:
            return expression
        if expression.op == "asked":
            subquery = expression.value
        else:
            subquery = ScalarSubquery(partial(evaluate_query_arithmetic, expression=expression))
        return Term("after", value=PreposteriorQuery(subquery, observations, call.span, _approximate_quantiles))
