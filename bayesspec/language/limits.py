"""Limits on the size of a spec. Each is far above what real specs need."""

from bayesspec.errors import Span, SpecError

MAX_SPEC_BYTES = 32_000_000
"""Bytes in a spec or a saved prior."""

MAX_NESTING_DEPTH = 64
"""Depth of nesting, in YAML and in an expression."""

MAX_TOKENS = 30_000
"""Tokens in one statement. A list of plain numbers or labels counts as one."""

MAX_STATEMENTS = 5000
"""Statements in one spec. In YAML, each entry of a section is one."""

MAX_ALIAS_EXPANSION_CHARACTERS = 200_000
"""Total characters that YAML aliases expand to."""

MAX_REPORTED_ERRORS = 20
"""Parsing stops after this many errors."""


class LimitExceededError(SpecError):
    """The input exceeds a size limit. Unlike other errors, this one stops parsing and compilation immediately."""


def build_nesting_limit_error(span: Span) -> SpecError:
    """Build the error for nesting deeper than `MAX_NESTING_DEPTH` at `span`."""
    cause = f"this is nested more than {MAX_NESTING_DEPTH} levels deep, which is the limit"
    return LimitExceededError(cause, span, "Give the inner parts names under `define`.")


def build_size_limit_error(document_name: str) -> SpecError:
    """Build the error for a document, called `document_name`, that is larger than `MAX_SPEC_BYTES`."""
    cause = f"{document_name} is larger than {MAX_SPEC_BYTES // 10**6} MB, which is the limit for a spec"
    fix = "Keep the data in a file of its own, such as a CSV file, and name that file under `data`."
    return LimitExceededError(cause, fix=fix)
