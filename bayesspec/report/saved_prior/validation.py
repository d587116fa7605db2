"""Rejecting models that use `mean(column)` or `sd(column)`, whose values would differ in the next batch."""

from collections.abc import Iterator
from dataclasses import fields

from bayesspec.errors import NoAnswer
from bayesspec.expressions import Term, find_leaves
from bayesspec.language import ast
from bayesspec.model.data_bindings import iterate_name_nodes
from bayesspec.model.graph import ModelGraph
from bayesspec.model.scope import ModelScope
from bayesspec.report.saved_prior.expression_printer import format_exact_number


def reject_column_reductions(scope: ModelScope, graph: ModelGraph) -> None:
    """Raise `NoAnswer` if a likelihood in `scope` uses a column's `mean` or `sd`, even through a definition.

    A prior may use one, since it is saved with its current value. The exception is a reduction within each group, in
    the prior of a variable of `graph` that no data depend on.
    """
    pending_nodes: list[object] = list(scope.sections.likelihoods)
    bindings = {**scope.tables.scalar_bindings, **scope.defines}
    while pending_nodes:
        node = pending_nodes.pop()
        for call in _iterate_reduction_calls(node):
            value = scope.compile_value(call)
            current_value = (
                f", {format_exact_number(value.value)}," if isinstance(value, Term) and value.op == "const" else ""
            )
            cause = f"`{call.span.text}` will differ in the next batch, where the unknowns would mean something else"
            raise NoAnswer(f"no prior can be saved: {cause}", call.span, f"Write a number{current_value} in its place.")
        pending_nodes += [bindings.pop(name.name) for name in iterate_name_nodes(node) if name.name in bindings]
    for variable in graph.variables.values():
        if variable.name not in graph.observed_ancestors and find_leaves(variable.prior.get_expressions(), "reduced"):
            cause = f"no prior can be saved: that of `{variable.name}` uses a `mean` or an `sd` within each group"
            raise NoAnswer(cause, variable.span, "Write a number in its place.")


def _iterate_reduction_calls(node: object) -> Iterator[ast.Call]:
    """Yield the outermost `mean` and `sd` calls within `node`, a syntax node or a tuple of them."""
    if isinstance(node, ast.Call) and node.name in ("mean", "sd"):
        yield node
    elif isinstance(node, tuple):
        for item in node:
            yield from _iterate_reduction_calls(item)
    elif isinstance(node, ast.SyntaxNode):
        yield from _iterate_reduction_calls(tuple(getattr(node, field.name) for field in fields(node)))
