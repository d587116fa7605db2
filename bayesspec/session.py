"""One spec, compiled and connected to its data."""

import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from bayesspec.data import Source, create_source_from_object
from bayesspec.errors import SourceDocument, Span, SpecError
from bayesspec.expressions import Term, to_expression
from bayesspec.inference.engine import Settings
from bayesspec.language import ast, format_identifier, parse_expression
from bayesspec.model.compiler import CompiledModels, ErrorCollector, compile_models
from bayesspec.model.data_bindings import open_tables
from bayesspec.model.dataset.keyed_table import LabelEncoder
from bayesspec.model.dataset.scanner import TableScanner, compute_table_reduction
from bayesspec.model.graph import ColumnReduction
from bayesspec.options import RunOptions, list_spec_sections, override_constants, resolve_settings
from bayesspec.point_mass_priors import rewrite_point_mass_priors
from bayesspec.posterior.analysis import Analysis, AnalysisContext, WarningCollector
from bayesspec.posterior.analysis_builder import create_analysis
from bayesspec.posterior.queries.compiler import PreparedQuery, compile_query
from bayesspec.posterior.queries.scope import QueryCompilationContext
from bayesspec.posterior.result_index import check_levels_exist
from bayesspec.posterior.result_table import ResultTable
from bayesspec.registry import Registry
from bayesspec.report.saved_prior.load import load_saved_priors, reject_repeated_data


class Session:
    """A spec with its open tables, compiled models and compiled queries. The tables close when it is collected."""

    def __init__(self, spec: ast.Spec, directory: Path, registry: Registry, options: RunOptions) -> None:
        """Compile `spec`, whose paths start from `directory`, with the extensions in `registry` and with `options`.

        Raises every `SpecError` that can be detected without reading rows.
        """
        self.registry = registry
        self.options = options
        self.warning_collector = WarningCollector()
        self.spec, self.saved_priors = load_saved_priors(override_constants(spec, options.constants), directory)
        error_collector = ErrorCollector()
        settings = Settings()  # With these, the rest of a spec whose own settings are invalid can still be checked.
        with error_collector.capture_errors():
            settings = resolve_settings(self.spec, options, registry)
        self.context = AnalysisContext(list(registry.families.values()), list(registry.engines.values()), settings)
        open_replacement = None if options.data is None else self._open_replacement_source
        self.tables = open_tables(self.spec, registry.sources, directory, options.databases, open_replacement)
        weakref.finalize(self, self.tables.close)
        self._resolve_reduction_cached = cache(self._resolve_reduction)
        try:
            self._compile_spec(error_collector)
        except BaseException:
            self.tables.close()
            raise

    def _compile_spec(self, error_collector: ErrorCollector) -> None:
        """Compile the models and the queries, and then raise all errors in `error_collector` together."""
        self.models = self._compile_models(self.spec, error_collector)
        self.compilation_context = QueryCompilationContext(
            self.models, self.registry.queries, self._compile_with_constants
        )
        self.scanner = TableScanner(self.models, LabelEncoder())
        self.queries: list[tuple[ast.Binding, PreparedQuery]] = []
        bindings = list(self.spec.queries)
        if not bindings and not error_collector.errors:
            bindings = self._build_default_queries()
        for binding in bindings:
            with error_collector.capture_errors():
                self.queries.append((binding, compile_query(binding.value, self.compilation_context)))
        error_collector.raise_if_errors()

    def _compile_models(self, spec: ast.Spec, error_collector: ErrorCollector) -> CompiledModels:
        """Compile the models of `spec`, rewriting non-conjugate point masses. Errors go to `error_collector`."""
        distributions = self.registry.distributions
        models = compile_models(spec, self.tables, distributions, self._resolve_reduction_cached, error_collector)
        if error_collector.errors:
            return models
        rewritten_spec = rewrite_point_mass_priors(spec, models, self.context)
        if rewritten_spec is None:
            return models
        return compile_models(
            rewritten_spec, self.tables, distributions, self._resolve_reduction_cached, error_collector
        )

    def _open_replacement_source(self, call: ast.Call | None, open_call: Callable[[ast.Call, Path], Source]) -> Source:
        """Open the caller's data in place of the spec's table `call`.

        A path is opened by `open_call`, and inherits the options of `call` if that is a `read`.
        """
        if not isinstance(self.options.data, str | os.PathLike):
            return create_source_from_object(self.options.data, "the data given")
        path = os.fspath(self.options.data)
        span = Span(SourceDocument("--data", path), 0, len(path))
        keywords = call.keywords if call and call.name == "read" else ()
        return open_call(ast.Call("read", (ast.Text(path, span=span),), keywords, span=span), Path())

    def _resolve_reduction(self, reduction: ColumnReduction, row_filter: Term) -> Term:
        """Return `reduction` over the rows that pass `row_filter` as a constant, or under `by` as a per-group leaf."""
        if self.spec.by:
            return Term("reduced", value=reduction)
        return to_expression(compute_table_reduction(self.tables.sources[reduction.table], reduction, row_filter))

    def _build_default_queries(self) -> list[ast.Binding]:
        """Return a `posterior` query for each variable that the user declared, for a spec that has no queries."""
        helper_names = {name for saved_prior in self.saved_priors for name in saved_prior.helper_names}
        prior_names = [prior.name for sections in list_spec_sections(self.spec) for prior in sections.priors]
        names = [name for name in prior_names if name not in helper_names]
        names += [binding.name for saved_prior in self.saved_priors for binding in saved_prior.derived_variables]
        if not names:
            raise SpecError("the spec has no unknowns and no queries", fix="Declare an unknown under `prior`.")
        texts = [f"posterior({format_identifier(name)})" for name in dict.fromkeys(names)]
        calls = [parse_expression(SourceDocument("the default query", text)) for text in texts]
        return [ast.Binding(text, call, span=call.span) for text, call in zip(texts, calls, strict=True)]

    def _compile_with_constants(
        self, constants: Mapping[str, ast.ExpressionNode], query: ast.ExpressionNode
    ) -> Callable[[], ResultTable]:
        """Recompile the models and `query` with other `constants`, and return a function that answers the query."""
        error_collector = ErrorCollector()
        models = self._compile_models(override_constants(self.spec, constants), error_collector)
        error_collector.raise_if_errors()
        compilation_context = replace(self.compilation_context, models=models, needs_evidence=False, subjects=[])
        prepared_query = compile_query(query, compilation_context)

        def answer_query() -> ResultTable:
            scanner = self.scanner.copy_with_models(models)
            needs_evidence = compilation_context.needs_evidence
            return prepared_query.execute(
                create_analysis(scanner, self.context, self.warning_collector, needs_evidence)
            )

        return answer_query

    @cached_property
    def analysis(self) -> Analysis:
        """The models bound to their data. The first access reads and validates the rows, but fits nothing."""
        if not self.options.recount:
            reject_repeated_data(self.saved_priors, self.models)
        needs_evidence = self.compilation_context.needs_evidence
        analysis = create_analysis(self.scanner, self.context, self.warning_collector, needs_evidence)
        error_collector = ErrorCollector()
        for expression, span in self.compilation_context.subjects:
            with error_collector.capture_errors():
                check_levels_exist(analysis, expression, span)
        error_collector.raise_if_errors()
        return analysis
