"""Describe how the models read the rows of each table."""

from collections.abc import Iterator, Sequence

from bayesspec.cli.explain.engine_selection import EngineSelection
from bayesspec.inference.marginalization.base import MarginalizedFactor
from bayesspec.model.dataset.requests import QRFactorRequest, RowsRequest, ScanRequest


def describe_table_access(
    selections: Sequence[EngineSelection], table_name: str, group_columns: Sequence[str]
) -> list[str]:
    """Return a sentence for each way in which the models of `selections` read the table `table_name`.

    Each begins with the names of the likelihood factors concerned. `group_columns` are the table's `by` columns.
    """
    names_by_description: dict[str, list[str]] = {}
    for selection in selections:
        prefix = f"{selection.summary.name}." if selection.summary.name else ""
        for factor in selection.model.plan.marginalized_factors:
            names = [
                prefix + likelihood.name for likelihood in factor.likelihood_factors if likelihood.table == table_name
            ]
            for description in _describe_scans(factor, table_name, group_columns):
                names_by_description.setdefault(description, []).extend(names)
    return [f"{', '.join(dict.fromkeys(names))}: {description}" for description, names in names_by_description.items()]


def _describe_scans(factor: MarginalizedFactor, table_name: str, group_columns: Sequence[str]) -> Iterator[str]:
    """Yield a description of each scan of `table_name` that `factor` requests, given the `by` columns `group_columns`.

    Aggregating scans are described only if no scan fetches rows.
    """
    scans = [
        request
        for request in factor.build_data_requests(False)
        if isinstance(request, ScanRequest) and request.table == table_name
    ]
    streaming_scans = [scan for scan in scans if isinstance(scan, RowsRequest | QRFactorRequest)]
    for scan in streaming_scans or scans:
        key_columns = list(dict.fromkeys([*group_columns, *scan.dims]))
        grouping = f" for each {' and '.join(key_columns)}" if key_columns else ""
        if isinstance(scan, QRFactorRequest):
            size = len(scan.features)
            yield f"rows are fetched in batches, and only their {size} x {size} QR factor{grouping} is kept"
        elif isinstance(scan, RowsRequest):
            value_columns = [column.value[1] for column in scan.columns]
            column_list = ", ".join(dict.fromkeys([*value_columns, *key_columns]))
            yield f"no fixed statistics suffice, so rows are fetched in batches and held in memory ({column_list})"
        else:
            yield f"reduced to aggregates{grouping} inside the source"
