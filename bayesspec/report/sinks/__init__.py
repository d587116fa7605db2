"""Output formats, their destinations, and writing a report to all of them atomically."""

from bayesspec.report.sinks.atomic_write import write_report
from bayesspec.report.sinks.base import Sink
from bayesspec.report.sinks.builtin import bayesspec_sinks
from bayesspec.report.sinks.destination import Destination, resolve_destination, validate_destinations
from bayesspec.report.sinks.overwriting import check_overwrite

__all__ = [
    "Destination",
    "Sink",
    "bayesspec_sinks",
    "check_overwrite",
    "resolve_destination",
    "validate_destinations",
    "write_report",
]
