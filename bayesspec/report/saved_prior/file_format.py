"""The layout of a saved prior, in format 2."""

import re
import textwrap
from collections.abc import Iterator, Sequence

from bayesspec.language import format_expression, format_identifier, format_string_literal
from bayesspec.language.limits import MAX_SPEC_BYTES
from bayesspec.model.compiler import CompiledModels
from bayesspec.model.graph import LatentVariable
from bayesspec.report.saved_prior.batch_entries import write_batch
from bayesspec.report.saved_prior.builder import SavedPriorBuilder
from bayesspec.report.saved_prior.data_digests import DataDigest
from bayesspec.report.saved_prior.expression_printer import ExpressionPrinter, make_size_limit_error
from bayesspec.report.saved_prior.load import SAVED_PRIOR_FORMAT_VERSION, SavedPrior
from bayesspec.report.saved_prior.lookup_tables import split_spec_by_level
from bayesspec.report.saved_prior.recounts import list_batches

_HEADER_COMMENT = """\
# The exact posterior from the data listed under `counted`, saved by bayesspec as the prior for the next batch.
# To use it, name this file in place of the spec's own priors: `prior: this-file.yaml`.
"""
_LOOKUP_COMMENT = (
    "# In `lookup(column, labels, values, default)`, the default is the original prior's, for new levels.\n"
)
_MAX_LINE_LENGTH = 200  # A longer value keeps its line breaks, for readability.
_PLAIN_SCALAR_PATTERN = re.compile(r"\w[^:#]*")


def _format_yaml_scalar(text: str) -> str:
    """Return the single line `text` as a YAML scalar, in quotes if necessary."""
    return text if _PLAIN_SCALAR_PATTERN.fullmatch(text) else "'" + text.replace("'", "''") + "'"


def _format_yaml_entry(key: str, text: str) -> str:
    """Return the indented mapping entry `key: text`. A long multiline text is a block scalar; any other is one line."""
    if "\n" in text and len(text) > _MAX_LINE_LENGTH:
        return f"  {_format_yaml_scalar(key)}: |-\n" + textwrap.indent(text, "    ")
    return f"  {_format_yaml_scalar(key)}: " + _format_yaml_scalar(re.sub("\n *", " ", text))


def _format_prior_entries(variable: LatentVariable, printer: ExpressionPrinter) -> Iterator[str]:
    """Yield the `prior:` entries of `variable`, using `printer`: a general one, and one for each level if few."""
    specs_by_level = split_spec_by_level(variable.prior, variable.index) if variable.index else None
    for labels, spec in (specs_by_level or {(): variable.prior}).items():
        indices = [*map(format_string_literal, labels)] or [*map(format_identifier, variable.index)]
        key = format_identifier(variable.name) + (f"[{', '.join(indices)}]" if indices else "")
        yield _format_yaml_entry(key, printer.format_distribution_spec(spec, variable.name))


def _format_define_entries(
    builder: SavedPriorBuilder, earlier_priors: Sequence[SavedPrior], printer: ExpressionPrinter
) -> list[str]:
    """Return the `define:` entries: from `earlier_priors`, the derived variables of `builder`, `printer`'s tables."""
    texts = {binding.name: format_expression(binding.value) for prior in earlier_priors for binding in prior.defines}
    texts |= {name: printer.format_tensor(value) for name, value in builder.derived_variables.items()}
    texts |= printer.definitions
    return [_format_yaml_entry(format_identifier(name), text) for name, text in texts.items()]


def _format_counted_entries(models: CompiledModels, earlier_priors: Sequence[SavedPrior]) -> list[str]:
    """Return the `counted:` items for the data that `earlier_priors` list and the data that `models` use."""
    digests = dict.fromkeys(digest for prior in earlier_priors for digest in prior.data_digests)
    batches = list_batches(models, [batch for prior in earlier_priors for batch in prior.batches])
    return [*map(_format_digest_entry, digests), *map(write_batch, batches)]


def _format_digest_entry(digest: DataDigest) -> str:
    """Return the YAML list item for `digest`."""
    lines = [f"  - data: {format_string_literal(digest.name)}"]
    if digest.byte_count is not None:
        lines.append(f"    bytes: {digest.byte_count}")
    lines.append(f"    sha256: {format_string_literal(digest.sha256)}")
    return "\n".join(lines)


def render_saved_prior(builder: SavedPriorBuilder, models: CompiledModels, earlier_priors: Sequence[SavedPrior]) -> str:
    """Return the YAML text of the saved prior in `builder`, which counts the data of `models`.

    The definitions and the counted data of `earlier_priors` are carried forward. Raises `NoAnswer` if it is too large.
    """
    printer = ExpressionPrinter(models.tables, builder)
    # Formatting the priors adds definitions and helper names, so it comes first.
    sections = {
        "prior": [entry for variable in builder.variables for entry in _format_prior_entries(variable, printer)],
        "define": _format_define_entries(builder, earlier_priors, printer),
        "counted": _format_counted_entries(models, earlier_priors),
    }
    lines = [f"format: {SAVED_PRIOR_FORMAT_VERSION}"]
    for key, names in (("by", models.group_columns), ("helpers", builder.helper_names)):
        if names:
            lines.append(f"{key}: [{', '.join(map(format_string_literal, names))}]")
    for key, entries in sections.items():
        if entries:
            lines += [f"{key}:", *entries]
    body = "\n".join([*lines, "complete: true", ""])
    text = _HEADER_COMMENT + (_LOOKUP_COMMENT if "lookup(" in body else "") + body
    if len(text.encode(errors="backslashreplace")) > MAX_SPEC_BYTES:
        raise make_size_limit_error()
    return text
