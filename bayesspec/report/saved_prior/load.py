"""Reading the priors that an earlier run saved, and refusing to count their data twice."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bayesspec.errors import SourceDocument, Span, SpecError, suggest_closest_name
from bayesspec.language import ast, parse_saved_prior, read_document
from bayesspec.model.compiler import CompiledModels
from bayesspec.model.data_bindings import iterate_name_nodes
from bayesspec.report.saved_prior.data_digests import DataDigest, find_repeated_data

if TYPE_CHECKING:
    from bayesspec.report.saved_prior.fingerprints import Batch

SAVED_PRIOR_FORMAT_VERSION = 2
_METADATA_KEYS = ("format", "by", "helpers", "counted", "complete")
_FORMAT_LINE_PATTERN = re.compile(r"""^format *: *["']?([^\s"'#]+)""", re.MULTILINE)
_COMPLETE_LINE_PATTERN = re.compile(r"""^complete *: *["']?true\b""", re.MULTILINE | re.IGNORECASE)
_RESTORE_FILE_FIX = "Restore the file from a copy, or save it again from the data."


@dataclass(frozen=True)
class SavedPrior:
    """The metadata of the saved prior at `path`, which the spec names at `span`."""

    path: Path
    span: Span
    defines: tuple[ast.Binding, ...]
    """The file's definitions other than helpers."""
    helper_names: tuple[str, ...]
    data_digests: tuple[DataDigest, ...]
    """The byte digests from format 1."""
    batches: tuple[Batch, ...]
    text: str
    """The content of the file when this run read it."""

    @property
    def derived_variables(self) -> list[ast.Binding]:
        """The definitions that express a former latent variable in terms of helpers."""
        return [
            binding
            for binding in self.defines
            if any(node.name in self.helper_names for node in iterate_name_nodes(binding.value))
        ]


def load_saved_priors(spec: ast.Spec, base_directory: Path) -> tuple[ast.Spec, list[SavedPrior]]:
    """Read the saved priors that `spec` names, with paths relative to `base_directory`.

    Return the spec with each `prior: file` replaced by the file's declarations, and a `SavedPrior` for each file.
    Raises `SpecError` if a file is missing or invalid, or declares a name that the spec declares too.
    """
    saved_priors: list[SavedPrior] = []

    def inline_prior_files(sections: ast.ModelSections) -> ast.ModelSections:
        for file_name in sections.prior_files:
            file_sections, saved_prior = _read_saved_prior(base_directory / file_name.value, file_name, spec.by)
            _reject_duplicate_names(sections, file_sections, file_name)
            saved_priors.append(saved_prior)
            definitions = (*sections.definitions, *file_sections.definitions)
            priors = (*sections.priors, *file_sections.priors)
            sections = replace(sections, definitions=definitions, priors=priors)
        return replace(sections, prior_files=())

    sections = inline_prior_files(spec.sections)
    models = tuple(replace(model, sections=inline_prior_files(model.sections)) for model in spec.candidate_models)
    return replace(spec, sections=sections, candidate_models=models), saved_priors


def _read_saved_prior(
    path: Path, file_name: ast.Text, group_columns: Sequence[ast.Name]
) -> tuple[ast.ModelSections, SavedPrior]:
    """Parse and validate the saved prior at `path`, and return its declarations and its metadata.

    `file_name` is where the spec names it. The spec's `group_columns` must include those under the file's `by`.
    """
    try:
        document = read_document(path)
    except SpecError as error:
        fix = error.fix if path.exists() else "To start one, write a file that holds the first `prior:` section."
        raise SpecError(error.cause, file_name.span, fix) from None
    _validate_format(document)
    sections, metadata = parse_saved_prior(document)
    for key in metadata:
        if key not in _METADATA_KEYS:
            fix = suggest_closest_name(key, ("prior", "define", *_METADATA_KEYS), "keys")
            raise SpecError(f"`{key}` is not a key of a saved prior", _find_key_span(document, key), fix)
    if sections.prior_files:
        span = sections.prior_files[0].span
        raise SpecError("a saved prior cannot name another file", span, "List both in the spec.")
    group_names = {column.name.casefold() for column in group_columns}
    for name in _get_metadata_names(document, metadata, "by"):
        if name.casefold() not in group_names:
            cause = f"{file_name.value} holds a prior for each `{name}`, and this spec does not answer by that column"
            raise SpecError(cause, file_name.span, f"Add `{name}` under `by`.")
    helper_names = _get_metadata_names(document, metadata, "helpers")
    defines = tuple(binding for binding in sections.definitions if binding.name not in helper_names)
    digests = _parse_data_digests(document, metadata)
    batches = _read_batches(document, metadata)
    return sections, SavedPrior(path, file_name.span, defines, helper_names, digests, batches, document.text)


def _find_key_span(document: SourceDocument, key: str) -> Span:
    """Return the span of the top-level `key` in `document`, or an empty span at its start if not found."""
    match = re.search(f"^{re.escape(key)}", document.text, re.MULTILINE)
    return Span(document, *(match.span() if match else (0, 0)))


def _validate_format(document: SourceDocument) -> None:
    """Raise `SpecError` if `document` declares an unsupported format or is truncated.

    This precedes parsing, since such a file may not parse. A file without `format` is handwritten, and is accepted.
    """
    match = _FORMAT_LINE_PATTERN.search(document.text)
    if not match:
        return
    version = match[1]
    if version not in map(str, range(1, SAVED_PRIOR_FORMAT_VERSION + 1)):
        cause = (
            f"this saved prior has the format {version}, "
            f"and this version of bayesspec reads 1 to {SAVED_PRIOR_FORMAT_VERSION}"
        )
        # The slice keeps a very long number within the limit of `int`.
        is_newer = version.isdecimal() and int(version[:9]) > SAVED_PRIOR_FORMAT_VERSION
        raise SpecError(cause, Span(document, *match.span(1)), "Upgrade bayesspec." if is_newer else _RESTORE_FILE_FIX)
    if not _COMPLETE_LINE_PATTERN.search(document.text):
        end = len(document.text.rstrip())
        cause = "this saved prior is cut short: its last line, `complete: true`, is missing"
        raise SpecError(cause, Span(document, end, end), _RESTORE_FILE_FIX)


def _get_metadata_list(document: SourceDocument, metadata: Mapping[str, object], key: str) -> list[Any]:
    """Return the list under `key` in the `metadata` of `document`, empty if absent. Other types raise `SpecError`."""
    items = metadata.get(key) or []
    if not isinstance(items, list):
        raise SpecError(f"`{key}` of a saved prior is a list", _find_key_span(document, key), _RESTORE_FILE_FIX)
    return items


def _get_metadata_names(document: SourceDocument, metadata: Mapping[str, object], key: str) -> tuple[str, ...]:
    """Return the list under `key` in the `metadata` of `document` as strings."""
    return tuple(map(str, _get_metadata_list(document, metadata, key)))


def _parse_data_digests(document: SourceDocument, metadata: Mapping[str, object]) -> tuple[DataDigest, ...]:
    """Return the byte digests under `counted` in the `metadata` of `document`. Raises `SpecError` if invalid."""
    digests = []
    for item in filterfalse(_is_batch, _get_metadata_list(document, metadata, "counted")):
        entry = item if isinstance(item, dict) else {}
        sha256 = str(entry.get("sha256"))
        size_text = str(entry.get("bytes", 0))
        if not re.fullmatch("[0-9a-f]{64}", sha256) or not re.fullmatch("[0-9]{1,18}", size_text):
            cause = "an entry under `counted` has no valid `sha256` or `bytes`"
            raise SpecError(cause, _find_key_span(document, "counted"), _RESTORE_FILE_FIX)
        byte_count = int(size_text) if "bytes" in entry else None
        digests.append(DataDigest(str(entry.get("data", "earlier data")), sha256, byte_count))
    return tuple(digests)


def _is_batch(item: object) -> bool:
    """Return whether `item`, an entry under `counted`, holds row fingerprints and not a byte digest."""
    return isinstance(item, dict) and ("rows" in item or "fingerprints" in item)


def _read_batches(document: SourceDocument, metadata: Mapping[str, object]) -> tuple[Batch, ...]:
    """Return the batches under `counted` in `metadata`, the top-level keys of `document`."""
    from bayesspec.report.saved_prior.batch_entries import parse_batch

    try:
        return tuple(map(parse_batch, filter(_is_batch, _get_metadata_list(document, metadata, "counted"))))
    except ValueError:
        cause = "an entry under `counted` has no valid `data`, `rows`, `observed` or `fingerprints`"
        raise SpecError(cause, _find_key_span(document, "counted"), _RESTORE_FILE_FIX) from None


def _get_declarations(sections: ast.ModelSections) -> list[ast.Binding | ast.PriorDeclaration]:
    """Return the definitions and the priors of `sections`."""
    return [*sections.definitions, *sections.priors]


def _reject_duplicate_names(sections: ast.ModelSections, file_sections: ast.ModelSections, file_name: ast.Text) -> None:
    """Raise `SpecError` if the spec's `sections` and `file_sections`, from `file_name`, declare the same name.

    Choosing either declaration would silently discard the other.
    """
    saved_names = {declaration.name for declaration in _get_declarations(file_sections)}
    for declaration in _get_declarations(sections):
        if declaration.name in saved_names:
            cause = f"`{declaration.name}` is declared twice: here, and in the saved prior {file_name.value}"
            raise SpecError(cause, declaration.span, "Remove this one, so that the saved prior is used.")


def reject_repeated_data(saved_priors: Sequence[SavedPrior], models: CompiledModels) -> None:
    """Raise `SpecError` if `models` use rows that one of `saved_priors` has already counted."""
    for prior in saved_priors:
        if prior.batches:
            from bayesspec.report.saved_prior.recounts import refuse_counted_rows

            refuse_counted_rows(models, prior.batches, prior.path, prior.span)
        if not prior.data_digests:
            continue
        for name, earlier_digest, has_grown in find_repeated_data(models, prior.data_digests):
            description = f"the first rows of {name}" if has_grown else name
            if earlier_digest.name != Path(name).name:
                description += f" (as {earlier_digest.name})"
            cause = f"the prior in {prior.path} has already counted {description}, so these data would count twice"
            raise SpecError(cause, prior.span, "Give only the new batch of data, or insist with --recount.")
