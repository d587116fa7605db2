"""The queries of the spec language. Each uses only the distribution of an expression, and so works with any engine."""

from bayesspec.hooks import hookimpl
from bayesspec.posterior.queries import (
    best,
    frequentist,
    model_comparison,
    point_estimates,
    predictive_checks,
    probabilities,
    require,
    sensitivity,
    summaries,
    trajectory,
)
from bayesspec.posterior.queries.point_estimates import value_query
from bayesspec.posterior.queries.scope import Query, QueryScope, Question

__all__ = ["Query", "QueryScope", "Question", "value_query"]
_QUERY_MODULES = (
    point_estimates,
    probabilities,
    summaries,
    model_comparison,
    best,
    predictive_checks,
    frequentist,
    trajectory,
    sensitivity,
    require,
)


@hookimpl
def bayesspec_queries() -> list[Query]:
    """Return the built-in queries."""
    return [query for module in _QUERY_MODULES for query in module.QUERIES]
