"""Split likelihood factors at `where` conditions, so that more variables are conjugate. The model is unchanged."""

from dataclasses import replace

from bayesspec.expressions import Term, iterate_subexpressions, rewrite_expression
from bayesspec.model.dataset.validation import depends_only_on_columns
from bayesspec.model.graph import LikelihoodFactor, ModelGraph, find_variable_refs

_MAX_BRANCH_COUNT = 64  # Per likelihood factor. Each independent condition doubles the count.


def split_likelihood_branches(graph: ModelGraph) -> ModelGraph:
    """Return `graph` with each likelihood factor that selects variables by `where` split into one factor per branch."""
    branches = tuple(branch for factor in graph.likelihood_factors for branch in _split_likelihood_factor(factor))
    return replace(graph, likelihood_factors=branches)


def _split_likelihood_factor(factor: LikelihoodFactor) -> list[LikelihoodFactor]:
    """Split `factor` recursively into its branches, or return it unsplit if they exceed `_MAX_BRANCH_COUNT`."""
    branches: list[LikelihoodFactor] = []
    pending = [factor]
    while pending:
        if len(branches) + len(pending) > _MAX_BRANCH_COUNT:
            return [factor]
        branch = pending.pop()
        if condition := _find_branch_condition(branch):
            pending.append(_restrict_to_branch(branch, condition, is_true=False))
            pending.append(_restrict_to_branch(branch, condition, is_true=True))
        else:
            branches.append(branch)
    return branches


def _find_branch_condition(factor: LikelihoodFactor) -> Term | None:
    """Return the condition of the outermost `where` in `factor` that has a latent variable in a branch, or None.

    Conditions that involve an indexed variable are skipped.
    """
    subexpressions = list(iterate_subexpressions(factor.distribution_spec.get_expressions()))
    for expression in reversed(subexpressions):
        if expression.op != "where":
            continue
        condition, *branches = expression.args
        if find_variable_refs(branches) and not any(ref.keys for ref in find_variable_refs([condition])):
            return condition
    return None


def _restrict_to_branch(factor: LikelihoodFactor, condition: Term, is_true: bool) -> LikelihoodFactor:
    """Restrict `factor` to where `condition` equals `is_true`, replacing each `where` on it by the selected branch."""

    def select_branch(expression: Term) -> Term:
        if expression.op == "where" and expression.args[0] is condition:
            return expression.args[1 if is_true else 2]
        return expression

    spec = factor.distribution_spec.map_expressions(lambda expression: rewrite_expression(expression, select_branch))
    restriction = condition if is_true else ~condition
    if depends_only_on_columns(restriction):
        return replace(factor, distribution_spec=spec, row_filter=factor.row_filter & restriction)
    return replace(factor, distribution_spec=spec, latent_condition=factor.latent_condition & restriction)
