"""A batch's fingerprints as an entry under `counted`, in format 2."""

import base64
import struct
from collections.abc import Iterable, Mapping

import numpy as np

from bayesspec.language import format_string_literal
from bayesspec.report.saved_prior.fingerprints import SAMPLE_DTYPE, Batch, Fingerprint

# The `struct` code of each field of a `Fingerprint` that precedes the sample in `hashes`.
_DIGEST_FIELDS = {
    "sequence_hash": "Q",
    "multiset_hash": "Q",
    "anchor_hash": "Q",
    "anchor_offset": "Q",
    "sequence_bits": "d",
    "multiset_bits": "d",
    "is_sorted": "?",
    "has_key": "?",
}
_DIGEST = struct.Struct("<" + "".join(_DIGEST_FIELDS.values()))
_MAX_ROW_COUNT = 1 << 62  # Row indices are int64.


def write_batch(batch: Batch) -> str:
    """Return the YAML list item for `batch`."""
    lines = [
        f"  - data: {format_string_literal(batch.name)}",
        f"    rows: {batch.row_count}",
        f"    observed: {_write_names(batch.observed_columns)}",
        "    fingerprints:",
    ]
    for fingerprint in batch.fingerprints:
        digest = _DIGEST.pack(*(getattr(fingerprint, name) for name in _DIGEST_FIELDS))
        lines.append(f"      - context: {_write_names(fingerprint.context_columns)}")
        lines.append(f'        hashes: "{base64.b64encode(digest + fingerprint.sample).decode()}"')
    return "\n".join(lines)


def parse_batch(entry: Mapping[str, object]) -> Batch:
    """Return the batch that `entry` describes. Raises `ValueError` if a field is invalid."""
    match entry:
        case {"data": name, "rows": int(row_count), "observed": [_, *_] as observed, "fingerprints": [_, *_] as items}:
            if 0 < row_count < _MAX_ROW_COUNT:
                fingerprints = tuple(_parse_fingerprint(item, row_count) for item in items)
                return Batch(str(name), row_count, tuple(map(str, observed)), fingerprints)
    raise ValueError("invalid batch")


def _parse_fingerprint(item: object, row_count: int) -> Fingerprint:
    """Return the fingerprint in `item`, of a batch of `row_count` rows. Raises `ValueError` if it is invalid."""
    match item:
        case {"context": list(context), "hashes": str(text)}:
            content = base64.b64decode(text, validate=True)
            sample = np.frombuffer(content, SAMPLE_DTYPE, offset=_DIGEST.size)
            digest = dict(zip(_DIGEST_FIELDS, _DIGEST.unpack_from(content), strict=True))
            fingerprint = Fingerprint(context_columns=tuple(map(str, context)), sample=sample.tobytes(), **digest)
            is_sample_valid = (sample["count"] > 0) & (sample["frequency"] > 0) & (sample["frequency"] <= 1)
            if fingerprint.anchor_offset < row_count and is_sample_valid.all():
                return fingerprint
    raise ValueError("invalid fingerprint")


def _write_names(names: Iterable[str]) -> str:
    """Return `names` as a YAML flow sequence."""
    return f"[{', '.join(map(format_string_literal, names))}]"
