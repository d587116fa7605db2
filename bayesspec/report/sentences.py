"""Sentences as lists of text spans, so that each format can style names and numbers, and the templates for them."""

import re
from string import Formatter

from bayesspec.report.sheet import (
    escape_unprintable,
    format_table_row,
    get_inner_query_function,
    one_line,
    truncate_middle,
)
from bayesspec.results import ReportTable

_MAX_CODE_SPAN_LENGTH = 160  # Characters; two terminal lines.
_SUBJECT_TEMPLATES_BY_FORM = {
    "prior": "{subject} before the data",
    "predictive": "{new}",
    "prior_predictive": "{new} before the data",
    "plug_in": "{new} at the best-fitting values",
    "after": "{subject} after the new observations",
    "average": "{subject} over all the models",
}
_INTERVAL_NAMES = {
    "equal_tail": "interval",
    "hpd": "highest-density region",
    "classical": "confidence interval",
}


class CodeSpan(str):
    """Text from the spec, or a label, to be styled as code."""


class StrongSpan(str):
    """A number or a verdict, to be emphasized."""


type Sentence = list[str]


def format_interval_name(table: ReportTable) -> str:
    """Return the name of the interval from `lower` to `upper` in `table`, such as `90% confidence interval`."""
    query_function = get_inner_query_function(table)
    if query_function in ("distribution", "trajectory"):
        return "95% interval"
    percent = f"{float(table.metadata['level']) * 100:.10g}% " if "level" in table.metadata else ""
    method = "classical" if query_function == "classical" else table.metadata.get("interval", "")
    return percent + _INTERVAL_NAMES.get(method, f"{method} interval".strip())


def parse_warning_message(message: str) -> Sentence:
    """Split `message` into spans, with a `CodeSpan` for each text between backticks."""
    spans = re.split("`([^`]+)`", one_line(message))
    return [CodeSpan(span) if index % 2 else span for index, span in enumerate(spans)]


def expand_template(template: str, **spans: str) -> Sentence:
    """Split `template` into its literal texts and the `spans` that its `{name}` fields select. Drop empty spans."""
    sentence = []
    for literal, name, _, _ in Formatter().parse(template):
        sentence.append(literal)
        if name:
            sentence.append(spans[name])
    return [span for span in sentence if span]


def make_code_span(text: str) -> CodeSpan:
    """Return `text` as a `CodeSpan` on one line, shortened if it is long."""
    return CodeSpan(truncate_middle(one_line(text), _MAX_CODE_SPAN_LENGTH))


def format_row_keys(table: ReportTable, row_index: int, excluded_key: str | None = None) -> CodeSpan:
    """Return the keys of `table` at `row_index`, except `excluded_key`, as in `site = a, arm = x`."""
    labels = table.get_row_labels(row_index)
    return make_code_span(", ".join(f"{name} = {label}" for name, label in labels.items() if name != excluded_key))


def prefix_row_keys(sentence: Sentence, row_keys: CodeSpan) -> Sentence:
    """Start `sentence` with "For `row_keys`, ". If `row_keys` is empty, capitalize it, unless it starts with code."""
    if row_keys:
        return ["For ", row_keys, ", ", *sentence]
    first_span, *other_spans = sentence
    if isinstance(first_span, CodeSpan):
        return sentence
    return [first_span[0].upper() + first_span[1:], *other_spans]


def _build_subject_template(table: ReportTable) -> str:
    """Return a template that names the subject of `table` with its form, such as `a new value of {subject}`."""
    repeat_count = int(table.metadata.get("repeat", 1))
    if repeat_count == 1:
        prediction = "a new value of {subject}"
    else:
        prediction = f"the total of {repeat_count:,} new values of {{subject}}"
    if table.metadata.get("settings"):
        prediction += " with {settings}"
    return _SUBJECT_TEMPLATES_BY_FORM.get(table.metadata.get("form", ""), "{subject}").replace("{new}", prediction)


def fill_row_template(template: str, table: ReportTable, row_index: int, **extra_spans: str) -> Sentence:
    """Expand `template` with the values of `table` at `row_index`, and with `extra_spans`.

    Its fields can also be `query`, `subject`, `full_subject` (the subject with its form), `settings` and `interval`.
    """
    template = template.replace("{full_subject}", _build_subject_template(table))
    spans: dict[str, str] = {
        name: StrongSpan(escape_unprintable(text)) for name, text in format_table_row(table, row_index).items()
    }
    spans |= {
        "subject": make_code_span(table.metadata.get("subject", table.query)),
        "query": make_code_span(table.query),
        "settings": make_code_span(table.metadata.get("settings", "")),
        "interval": format_interval_name(table),
    }
    return expand_template(template, **spans | extra_spans)
