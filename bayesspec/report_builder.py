"""Answer a session's queries, and assemble the results into a report."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from bayesspec.errors import BayesspecError, NoAnswer
from bayesspec.language import ast, format_expression, format_identifier
from bayesspec.model.data_bindings import iterate_name_nodes
from bayesspec.posterior.analysis import Analysis, ModelName, WarningCollector
from bayesspec.posterior.analysis_builder import compute_row_counts
from bayesspec.posterior.diagnostics.model_warnings import warn_about_model_structure, warn_about_prior_conflicts
from bayesspec.posterior.result_table import QUERY_KEY_PREFIX, ResultTable
from bayesspec.report import ModelSummary, Provenance, Report, ReportWarning, Result, StatementSummary
from bayesspec.results import InferenceMethod
from bayesspec.session import Session

_MAX_LISTED_GROUPS = 5  # Named in one `group_failed` warning.
_MOMENT_COLUMNS = ("mean", "sd", "value")


def _decode_key_columns(analysis: Analysis, table: ResultTable) -> dict[str, np.ndarray]:
    """Return the labels of each row of `table` by key name, decoded by `analysis`; None where a key does not apply.

    A key that a query adds gets a trailing underscore if a data column has its name.
    """
    dataset = analysis.dataset
    row_codes = table.row_keys.label_codes
    group_codes = dataset.groups.take_rows(table.row_keys.group_indices).label_codes
    key_columns: dict[str, np.ndarray] = {}
    for name, codes in {**group_codes, **row_codes}.items():
        display_name = name.removeprefix(QUERY_KEY_PREFIX)
        if display_name != name and (display_name in row_codes or display_name in key_columns):
            display_name += "_"
        key_columns[display_name] = np.where(codes < 0, np.array(None), dataset.label_encoder.decode(codes))
    return key_columns


def _build_result(analysis: Analysis, binding: ast.Binding, query_function: str, table: ResultTable) -> Result:
    """Convert `table`, which `analysis` gave for the query `binding` (a call of `query_function`), to a `Result`."""
    columns = dict(table.columns)
    if table.method != "exact":
        columns["error"] = np.broadcast_to(table.error, len(table)).astype(float)
    query_text = " ".join(map(str.strip, binding.value.span.text.splitlines()))
    key_columns = _decode_key_columns(analysis, table)
    return Result(
        binding.name,
        query_text,
        query_function,
        table.method,
        key_columns,
        columns,
        table.metadata,
        table.effective_draws,
        table.extras,
    )


def _iterate_report_warnings(collector: WarningCollector) -> Iterator[ReportWarning]:
    """Yield the warnings in `collector`, and then one `group_failed` warning for each cause of failed groups."""
    yield from (ReportWarning(code, message) for code, message in collector.warnings)
    for cause, groups in collector.failed_groups_by_cause.items():
        listed_groups = list(groups)[:_MAX_LISTED_GROUPS]
        omitted_count = len(groups) - len(listed_groups)
        suffix = f", and {omitted_count:,} more" if omitted_count else ""
        yield ReportWarning("group_failed", f"There is no answer for {'; '.join(listed_groups)}{suffix}: {cause}.")


def _list_parent_names(*nodes: ast.ExpressionNode | None) -> tuple[str, ...]:
    """Return the distinct names that `nodes` refer to, in order of first use."""
    return tuple(dict.fromkeys(node.name for node in iterate_name_nodes(nodes)))


def _describe_inference_methods(session: Session, model_name: ModelName) -> tuple[InferenceMethod, dict[str, str]]:
    """Return the engine name for `model_name` in `session`, and for each variable a phrase on how it is inferred.

    A model that cannot be planned, and that no query needed, gives "exact" and no phrases.
    """
    try:
        model, engine = session.analysis.get_model_and_engine(model_name)
    except BayesspecError:
        return "exact", {}
    descriptions = {variable.name: f"by {engine.name}" for variable in model.plan.remaining_variables}
    for factor in model.plan.marginalized_factors:
        condition = f" given {', '.join(factor.conditioning_variables)}" if factor.conditioning_variables else ""
        descriptions.update(dict.fromkeys(factor.marginalized_names, f"exact{condition}, by {factor.description}"))
    return engine.name, descriptions


def summarize_model(session: Session, model_name: ModelName) -> ModelSummary:
    """Return the statements of `model_name` in `session` as text, with their dependencies and inference methods."""
    sections = session.models.scopes[model_name].sections
    method, descriptions = _describe_inference_methods(session, model_name)
    statements = []
    for binding in sections.definitions:
        text = f"{format_identifier(binding.name)} = {format_expression(binding.value)}"
        statements.append(StatementSummary("define", binding.name, text, _list_parent_names(binding.value)))
    for prior in sections.priors:
        index = f"[{', '.join(map(format_expression, prior.index))}]" if prior.index else ""
        text = f"{format_identifier(prior.name)}{index} ~ {format_expression(prior.distribution)}"
        parent_names = _list_parent_names(prior.distribution)
        statements.append(StatementSummary("prior", prior.name, text, parent_names, descriptions.get(prior.name, "")))
    for likelihood in sections.likelihoods:
        condition = f" if {format_expression(likelihood.condition)}" if likelihood.condition else ""
        text = f"{format_expression(likelihood.observed)} ~ {format_expression(likelihood.distribution)}{condition}"
        parent_names = _list_parent_names(likelihood.distribution, likelihood.condition)
        statements.append(StatementSummary("likelihood", likelihood.observed.name, text, parent_names))
    return ModelSummary(model_name, tuple(statements), method)


def build_provenance(session: Session, spec_text: str, spec_paths: Sequence[Path]) -> Provenance:
    """Record the hash of `spec_text`, the seed, and the files that `session` reads, `spec_paths` included."""
    data_paths = [path for source in session.tables.sources.values() for path in source.files]
    spec_hash = hashlib.sha256(spec_text.encode(errors="backslashreplace")).hexdigest()
    prior_paths = tuple(saved_prior.path for saved_prior in session.saved_priors)
    prior_texts = tuple(saved_prior.text for saved_prior in session.saved_priors)
    return Provenance(spec_hash, session.context.settings.seed, (*spec_paths, *data_paths), prior_paths, prior_texts)


def _answer_queries(session: Session) -> dict[str, Result]:
    """Execute each query of `session`, and warn where heavy tails left a moment undefined. Return results by name."""
    collector = session.warning_collector
    results = {}
    for binding, prepared_query in session.queries:
        collector.has_heavy_tail = False
        table = prepared_query.execute(session.analysis)
        result = _build_result(session.analysis, binding, prepared_query.query_name, table)
        results[binding.name] = result
        moments = [column for name, column in result.columns.items() if name in _MOMENT_COLUMNS]
        if collector.has_heavy_tail and (not moments or any(np.isnan(column).any() for column in moments)):
            cause = f"The tails in `{binding.name}` are too heavy for a mean or an sd to be computed"
            collector.add_warning("heavy_tail", f"{cause}. Use the median and an interval.")
    return results


def build_report(session: Session, provenance: Provenance) -> Report:
    """Answer the queries of `session`, run the model diagnostics, and return the report with its `provenance`."""
    analysis = session.analysis
    if not len(analysis.dataset):
        fix = "Check the data and any `where=`. Without `by`, empty data answer from the prior."
        cause = "no row has a label in the `by` columns, so there is no group to answer for"
        raise NoAnswer(cause, session.spec.by[0].span, fix)
    results = _answer_queries(session)
    warn_about_prior_conflicts(analysis)
    warn_about_model_structure(analysis)

    def render_saved_prior() -> str:
        from bayesspec.report.saved_prior.save import export_saved_prior

        return export_saved_prior(analysis, session.models, session.saved_priors)

    models = tuple(summarize_model(session, model_name) for model_name in analysis.graphs)
    row_counts = compute_row_counts(session.scanner)
    warnings = tuple(_iterate_report_warnings(session.warning_collector))
    return Report(session.spec.title, results, warnings, models, row_counts, provenance, render_saved_prior)
