"""Refusing rows that a saved prior has already counted, and listing the batches for the next saved prior."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bayesspec.errors import Span, SpecError
from bayesspec.model.compiler import CompiledModels
from bayesspec.model.dataset.scanner import list_used_tables
from bayesspec.report.saved_prior.fingerprints import Batch, summarize_batch
from bayesspec.report.saved_prior.matching import Match, find_matches
from bayesspec.report.saved_prior.row_store import open_rows

MAX_SAMPLED_BATCHES = 400  # Over a year of daily batches. A sample is most of an entry, so older entries drop it.


def refuse_counted_rows(models: CompiledModels, batches: Sequence[Batch], path: Path, span: Span) -> None:
    """Raise `SpecError` at `span` if `models` use rows of the `batches` of the saved prior at `path`."""
    columns = {name for batch in batches for name in (*batch.observed_columns, *batch.fingerprints[-1].context_columns)}
    for table in list_used_tables(models):
        with open_rows(models, table, columns) as store:
            matches = find_matches(store, batches) if len(store) else []
        if matches:
            fix = (
                "Give only the new rows, or select them with `where=` in `read(…)` or `sql(…)`. "
                "If these rows are new observations, count them with --recount."
            )
            raise SpecError(f"the prior in {path} has already counted {_describe_matches(matches)}", span, fix)


def _describe_matches(matches: Sequence[Match]) -> str:
    """Describe the largest of `matches`, preferring an exact one, and count the others."""
    match = max(matches, key=lambda match: (not match.is_estimate, match.row_count))
    amount = f"about {match.row_count:,} of the " if match.is_estimate else ""
    noun = "row" if match.batch.row_count == 1 else "rows"
    text = (
        f"{amount}{match.batch.row_count:,} {noun} from {match.batch.name}, which would count twice: {match.location}"
    )
    return text + (f" ({len(matches):,} earlier batches match in total)" if len(matches) > 1 else "")


def list_batches(models: CompiledModels, earlier_batches: Sequence[Batch]) -> list[Batch]:
    """Return `earlier_batches`, then each file and each table that `models` use, without duplicates."""
    batches = list(earlier_batches)
    for table in list_used_tables(models):
        with open_rows(models, table, ()) as store:
            parts = store.files if len(store.files) == 1 else [*store.files, store]
            batches += [summarize_batch(part) for part in parts if len(part)]
    batches = list(dict.fromkeys(batches))
    return [*map(_drop_samples, batches[:-MAX_SAMPLED_BATCHES]), *batches[-MAX_SAMPLED_BATCHES:]]


def _drop_samples(batch: Batch) -> Batch:
    """Return `batch` without its samples. It is still recognised as a whole, or as a contiguous run."""
    return replace(batch, fingerprints=tuple(replace(fingerprint, sample=b"") for fingerprint in batch.fingerprints))
