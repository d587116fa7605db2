"""The results of a run, their renderers, the sinks that write them, and saved priors."""

from bayesspec.report.report import Report
from bayesspec.report.result import Result
from bayesspec.results import (
    DensityCurves,
    InferenceMethod,
    ModelSummary,
    Provenance,
    ReportTable,
    ReportWarning,
    ResultExtras,
    RowCount,
    StatementSummary,
)

__all__ = [
    "DensityCurves",
    "InferenceMethod",
    "ModelSummary",
    "Provenance",
    "Report",
    "ReportTable",
    "ReportWarning",
    "Result",
    "ResultExtras",
    "RowCount",
    "StatementSummary",
]
