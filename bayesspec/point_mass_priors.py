"""Rewrite a non-conjugate prior that contains a `Point` as a discrete choice between its components.

Engines need a density, which a point mass lacks. The choice is a discrete latent variable, which they enumerate.
"""

from dataclasses import replace

from bayesspec.language import ast
from bayesspec.model.arguments import bind_arguments
from bayesspec.model.compiler import CompiledModels
from bayesspec.model.graph import LatentVariable, ModelGraph
from bayesspec.options import map_spec_sections
from bayesspec.posterior.analysis import AnalysisContext, has_non_enumerable_point_mass


def _get_point_value(node: ast.ExpressionNode) -> ast.ExpressionNode | None:
    """Return the argument of `node` if it is a call of `Point`, and otherwise None."""
    if isinstance(node, ast.Call) and node.name == "Point":
        return bind_arguments(node, ["value"])["value"]
    return None


def _rewrite_as_discrete_choice(prior: ast.PriorDeclaration) -> tuple[ast.Binding, list[ast.PriorDeclaration]] | None:
    """Rewrite a `Point` or `Mixture` `prior` as a definition, and the priors of the new variables that it uses.

    A mixture becomes nested `where` calls on a categorical variable. Any other distribution gives None.
    """
    call = prior.distribution
    span = call.span
    if point_value := _get_point_value(call):
        return ast.Binding(prior.name, point_value, span=prior.span), []
    if not isinstance(call, ast.Call) or call.name != "Mixture":
        return None

    def build_number(value: int) -> ast.Number:
        return ast.Number(value, str(value), span=span)

    arguments = bind_arguments(call, ["components"], ["weights"])
    assert isinstance(arguments["components"], ast.ListLiteral)
    components = arguments["components"].items
    ones = ast.ListLiteral((build_number(1),) * len(components), span=span)
    weights = arguments.get("weights", ones)
    total_weight = ast.Call("dot", (weights, ones), span=span)
    probabilities = ast.OperatorSequence((weights, total_weight), ("/",), span=span)
    choice = ast.Name(f"{prior.name}: component", span=span)
    priors = [replace(prior, name=choice.name, distribution=ast.Call("Categorical", (probabilities,), span=span))]
    value: ast.ExpressionNode | None = None
    for component_number, component in reversed(list(enumerate(components, 1))):
        component_value = _get_point_value(component)
        if component_value is None:
            component_value = ast.Name(f"{prior.name}: {component_number}", span=span)
            priors.append(replace(prior, name=component_value.name, distribution=component))
        is_chosen = ast.OperatorSequence((choice, build_number(component_number)), ("==",), span=span)
        value = component_value if value is None else ast.Call("where", (is_chosen, component_value, value), span=span)
    assert value
    return ast.Binding(prior.name, value, span=prior.span), priors


def _needs_rewrite(variable: LatentVariable, graph: ModelGraph, context: AnalysisContext) -> bool:
    """Return whether `variable` of `graph` has a point mass that an engine would receive under `context`."""
    if variable.name not in graph.observed_ancestors or not has_non_enumerable_point_mass(variable.prior):
        return False
    if context.settings.engine not in (None, "exact") or variable.prior.is_discrete:
        return True
    return not context.get_plan(graph, ()).find_marginalizing_factor(variable.name)


def rewrite_point_mass_priors(spec: ast.Spec, models: CompiledModels, context: AnalysisContext) -> ast.Spec | None:
    """Return `spec` with each point mass that no family marginalizes as a discrete choice; None if there is none.

    `models` is the compiled `spec`, and `context` supplies the plan and any forced engine.
    """
    spans = {
        variable.span
        for graph in models.graphs.values()
        for variable in graph.variables.values()
        if _needs_rewrite(variable, graph, context)
    }

    def rewrite_sections(sections: ast.ModelSections) -> ast.ModelSections:
        definitions = list(sections.definitions)
        priors: list[ast.PriorDeclaration] = []
        for prior in sections.priors:
            rewritten = _rewrite_as_discrete_choice(prior) if prior.span in spans else None
            if rewritten:
                definition, component_priors = rewritten
                definitions.append(definition)
                priors += component_priors
            else:
                priors.append(prior)
        return replace(sections, definitions=tuple(definitions), priors=tuple(priors))

    return map_spec_sections(spec, rewrite_sections) if spans else None
