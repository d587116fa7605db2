"""Compile a query's syntax to a function that evaluates it for every group, and every model that it refers to."""

from dataclasses import dataclass
from functools import partial

from bayesspec.errors import BayesspecError, SpecError, SpecErrorGroup
from bayesspec.expressions import find_leaves
from bayesspec.language import ast
from bayesspec.model.scope import UndeclaredNameError
from bayesspec.model.tensors import flatten_elements
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.queries.arithmetic import evaluate_query_arithmetic
from bayesspec.posterior.queries.elementwise import build_elementwise_query
from bayesspec.posterior.queries.scope import DISTRIBUTION_FORM_NAMES, QueryCompilationContext, QueryScope, Question
from bayesspec.posterior.queries.summaries import build_summary_query
from bayesspec.posterior.query_nodes import RANDOM_LEAF_OPERATIONS
from bayesspec.posterior.result_table import ResultTable, concatenate_results


@dataclass(frozen=True)
class PreparedQuery:
    """A compiled query, ready to be evaluated on an analysis."""

    query_name: str
    """The query function's name, or "distribution" for a summary, or "value" for arithmetic on value queries."""
    execute: Question


def _build_groupwise_query(query_name: str, compute_result: Question) -> PreparedQuery:
    """Return the query `query_name`, which applies `compute_result` to one `by` group at a time where necessary."""
    return PreparedQuery(query_name, partial(Analysis.evaluate_query, compute_result=compute_result))


def _compile_for_model(syntax: ast.ExpressionNode, scope: QueryScope) -> PreparedQuery:
    """Compile `syntax` for the model of `scope`, as a query call, a distribution's summary or arithmetic on values."""
    queries = scope.compilation_context.queries
    if isinstance(syntax, ast.Call) and syntax.name in queries and not scope.is_column_reduction(syntax):
        query = queries[syntax.name]
        compute_result = query.prepare(syntax, scope)
        if query.is_separable_by_group:
            return _build_groupwise_query(query.name, compute_result)
        return PreparedQuery(query.name, compute_result)
    subject = scope.compile_subject(syntax)
    is_distribution_form = isinstance(syntax, ast.Call) and syntax.name in DISTRIBUTION_FORM_NAMES
    if is_distribution_form or find_leaves(flatten_elements(subject.value), *RANDOM_LEAF_OPERATIONS):
        return _build_groupwise_query("distribution", build_summary_query(subject, scope))
    return _build_groupwise_query("value", build_elementwise_query(subject, evaluate_query_arithmetic))


def _compile_for_each_model(
    syntax: ast.ExpressionNode, context: QueryCompilationContext
) -> dict[QueryScope, PreparedQuery]:
    """Compile `syntax` for each model of `context` in which it is defined. Raise `SpecError` if there is none."""
    queries_by_scope: dict[QueryScope, PreparedQuery] = {}
    errors: list[SpecError] = []
    for model_name in context.models.graphs:
        scope = QueryScope(context, model_name)
        try:
            queries_by_scope[scope] = _compile_for_model(syntax, scope)
        except SpecError as error:
            # A name that is a constant in this model may be a latent variable in another.
            may_apply_to_other_model = isinstance(error, UndeclaredNameError) or (
                scope.uses_model_specific_define and not scope.depends_on_model
            )
            if not may_apply_to_other_model:
                raise
            errors.append(error)
    if not queries_by_scope:
        raise errors[0]
    return queries_by_scope


def compile_query(syntax: ast.ExpressionNode, context: QueryCompilationContext) -> PreparedQuery:
    """Check the query `syntax` against the models of `context`, without data, and compile it.

    If the result depends on the candidate model, it has rows for each model under the key `model`. An evaluation
    error without a span gets that of `syntax`.
    """
    queries_by_scope = _compile_for_each_model(syntax, context)
    dependent_scopes = [scope for scope in queries_by_scope if scope.depends_on_model]
    if not dependent_scopes:
        dependent_scopes = [scope for scope in queries_by_scope if scope.uses_model_specific_define]
    has_named_models = None not in context.models.graphs
    # `sensitivity` compiles its inner query again, which adds the model key.
    has_model_key = (
        has_named_models
        and bool(dependent_scopes)
        and queries_by_scope[dependent_scopes[0]].query_name != "sensitivity"
    )
    scopes = dependent_scopes if has_model_key else list(queries_by_scope)[:1]

    def compute_result(analysis: Analysis) -> ResultTable:
        try:
            results = {scope.model_name: queries_by_scope[scope].execute(analysis) for scope in scopes}
        except BayesspecError as error:
            if error.span or isinstance(error, SpecErrorGroup):
                raise
            raise type(error)(error.cause, syntax.span, error.fix) from None
        if not has_model_key:
            return next(iter(results.values()))
        label_encoder = analysis.dataset.label_encoder
        return concatenate_results([result.with_model_key(label_encoder, name) for name, result in results.items()])

    return PreparedQuery(queries_by_scope[scopes[0]].query_name, compute_result)
