"""Everything that a plugin needs, in one place. The rest of the package may change without notice.

A plugin is a module with functions marked `@hookimpl`, each of which returns a list:

    bayesspec_distributions    subclasses of `Distribution`
    bayesspec_families         instances of `Family`
    bayesspec_sinks            instances of `Sink`
    bayesspec_sources          instances of `SourceKind` (provisional)
    bayesspec_queries          instances of `Query` (provisional)
    bayesspec_engines          instances of `Engine` (provisional)

It is loaded by `--plugin FILE.py`, or through an entry point in the group `bayesspec`. `distributions` holds the
built-in distributions, and `bayesspec.testing.check_family` checks a family against numerical integration.
"""

from bayesspec import distributions
from bayesspec.data import Request, Source, SourceKind
from bayesspec.data.sql import Column, Dialect, Kind, SqlSource, as_arrays
from bayesspec.distributions import (
    COUNT,
    NON_NEGATIVE,
    POSITIVE,
    REAL,
    UNIT,
    Distribution,
    Domain,
    Parameter,
    Spelling,
)
from bayesspec.errors import NoAnswer, Span, SpecError
from bayesspec.expressions import Aggregate, Term
from bayesspec.expressions.aggregates import count, maximum, mean, minimum, scatter, total
from bayesspec.hooks import hookimpl
from bayesspec.inference.builtin_engines import Engine, Fit, Settings
from bayesspec.inference.conjugate import Family, Row, Statistics
from bayesspec.inference.conjugate.functions import (
    cos,
    equal,
    exp,
    log,
    log1p,
    log_choose,
    log_gamma,
    sin,
    sqrt,
    times_log,
    where,
)
from bayesspec.posterior.queries import Query, QueryScope, Question, value_query
from bayesspec.report import Report, Result
from bayesspec.report.sheet import one_line, sheet
from bayesspec.report.sinks import Sink

__all__ = [  # noqa: RUF022
    "hookimpl",
    "NoAnswer",
    "SpecError",
    # Distributions
    "Distribution",
    "Domain",
    "Parameter",
    "Spelling",
    "distributions",
    "COUNT",
    "NON_NEGATIVE",
    "POSITIVE",
    "REAL",
    "UNIT",
    # Families
    "Family",
    "Row",
    "Statistics",
    "Aggregate",
    "count",
    "maximum",
    "mean",
    "minimum",
    "scatter",
    "total",
    "Term",
    "cos",
    "equal",
    "exp",
    "log",
    "log1p",
    "log_choose",
    "log_gamma",
    "sin",
    "sqrt",
    "times_log",
    "where",
    # Sinks
    "Report",
    "Result",
    "Sink",
    "one_line",
    "sheet",
    # Provisional: data sources
    "Request",
    "Source",
    "SourceKind",
    "Span",
    "Column",
    "Dialect",
    "Kind",
    "SqlSource",
    "as_arrays",
    # Provisional: queries and engines
    "Query",
    "QueryScope",
    "Question",
    "value_query",
    "Engine",
    "Fit",
    "Settings",
]
