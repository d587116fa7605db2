"""Create an `Analysis` from compiled models, with one scan of each table and a validation of its rows."""

from collections.abc import Sequence
from dataclasses import replace

from bayesspec.expressions import ONE, Aggregate, apply_operation
from bayesspec.model.compiler import CompiledModels, ErrorCollector
from bayesspec.model.dataset.dataset import Dataset
from bayesspec.model.dataset.requests import AggregatesRequest, DataRequest, build_count_aggregate
from bayesspec.model.dataset.scanner import TableScanner, list_used_tables
from bayesspec.model.dataset.validation import RowValidation
from bayesspec.model.graph import LikelihoodFactor
from bayesspec.posterior.analysis import Analysis, AnalysisContext, WarningCollector
from bayesspec.results import RowCount


def _build_used_rows_request(models: CompiledModels, table: str) -> AggregatesRequest:
    """Build a request that counts the rows of `table` that any likelihood factor of `models` includes."""
    conditions = dict.fromkeys(
        factor.included_rows for factor in models.get_likelihood_factors() if factor.table == table
    )
    return AggregatesRequest(table, (), ONE, (build_count_aggregate(apply_operation("or", *conditions)),))


def _fetch_row_count(scanner: TableScanner, request: AggregatesRequest, aggregate: Aggregate) -> int:
    """Fetch `request` from `scanner`, and return the count `aggregate` summed over all groups."""
    return int(scanner.fetch_aggregated_rows(request).values[aggregate].sum())


def create_analysis(
    scanner: TableScanner, context: AnalysisContext, warning_collector: WarningCollector, needs_evidence: bool
) -> Analysis:
    """Scan and validate the data, and return an analysis in which no model is fitted yet.

    Parameters
    ----------
    scanner
        The compiled models and their tables.
    context
        The conjugate families, engines and settings.
    warning_collector
        Receives warnings about the data, and later about the fits.
    needs_evidence
        Whether the scan must also compute the likelihood's normalizing constants.
    """
    models = scanner.models
    validations = {factor: RowValidation(factor) for factor in models.get_likelihood_factors()}
    impossible_row_requests = {
        model_name: [
            AggregatesRequest(factor.table, (), ONE, (validations[factor].out_of_support_row_count,))
            for factor in graph.likelihood_factors
            if validations[factor].support_checks
        ]
        for model_name, graph in models.graphs.items()
    }
    context = replace(context, impossible_row_requests=impossible_row_requests)
    requests: list[DataRequest] = [validation.request for validation in validations.values()]
    requests += [_build_used_rows_request(models, table) for table in list_used_tables(models)]
    for graph in models.graphs.values():
        for include_constants in {False, needs_evidence}:
            requests += context.get_plan(graph, ()).build_data_requests(include_constants)
    scanner.prefetch_aggregates(requests)
    _validate_rows(scanner, list(validations.values()), warning_collector)
    dataset = Dataset(scanner.label_encoder, scanner.groups, scanner.fetch, models.tables.get_dimension_name)
    return Analysis(models.graphs, dataset, context, warning_collector)


def _format_missing_rows_warning(models: CompiledModels, factor: LikelihoodFactor, row_count: int) -> str:
    """Format the warning that `factor` skips `row_count` rows with missing values. `models` names its table."""
    subject, verb = ("1 row has", "is") if row_count == 1 else (f"{row_count:,} rows have", "are")
    source = models.tables.sources[factor.table].description
    return f"In {source}, {subject} an empty cell that the line of `{factor.name}` needs, and {verb} left out of it."


def _validate_rows(
    scanner: TableScanner, validations: Sequence[RowValidation], warning_collector: WarningCollector
) -> None:
    """Raise an error if `validations` count invalid rows in `scanner`, or out-of-support rows under every model.

    Missing values and possibly misspelled labels are reported to `warning_collector`.
    """
    models = scanner.models
    errors = ErrorCollector()
    support_violations: dict[LikelihoodFactor, RowValidation] = {}
    for validation in validations:
        factor = validation.likelihood_factor
        with errors.capture_errors():
            if _fetch_row_count(scanner, validation.request, validation.invalid_row_count):
                raise validation.build_error(validation.validity_checks, models)
        if _fetch_row_count(scanner, validation.request, validation.out_of_support_row_count):
            support_violations[factor] = validation
        if missing_count := _fetch_row_count(scanner, validation.request, validation.missing_row_count):
            warning_collector.add_warning("missing_rows", _format_missing_rows_warning(models, factor, missing_count))
    errors.raise_if_errors()
    for message in scanner.generate_misspelling_warnings():
        warning_collector.add_warning("unmatched_label", message)
    if all(support_violations.keys() & graph.likelihood_factors for graph in models.graphs.values()):
        validation = next(iter(support_violations.values()))
        raise validation.build_error(validation.support_checks, models)


def compute_row_counts(scanner: TableScanner) -> tuple[RowCount, ...]:
    """Return the numbers of rows read, used and skipped for each table of `scanner` that a model uses."""
    row_counts = []
    for table in list_used_tables(scanner.models):
        request = _build_used_rows_request(scanner.models, table)
        read_count = scanner.count_rows_read(table)
        used_count = _fetch_row_count(scanner, request, request.aggregates[0])
        description = scanner.models.tables.sources[table].description
        row_counts.append(RowCount(description, read_count, used_count, read_count - used_count))
    return tuple(row_counts)
