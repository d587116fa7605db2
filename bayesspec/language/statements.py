"""Statements, the intermediate form between both source formats and a `Spec`."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from bayesspec.errors import SourceDocument, Span, SpecError, SpecErrorGroup
from bayesspec.language.ast import (
    Binding,
    Call,
    CandidateModelDeclaration,
    ExpressionNode,
    ListLiteral,
    ModelSections,
    Name,
    Number,
    Spec,
    Text,
    UnaryOperation,
)
from bayesspec.language.expression_writer import format_expression, format_prior_key
from bayesspec.language.limits import MAX_REPORTED_ERRORS, LimitExceededError
from bayesspec.language.quoting import format_string_literal
from bayesspec.language.source_map import truncate_for_message

SECTION_BY_KEYWORD = {
    "title": "title",
    "data": "data",
    "by": "by",
    "define": "define",
    "prior": "prior",
    "likelihood": "likelihood",
    "model": "models",
    "query": "queries",
    "sink": "sinks",
    "set": "settings",
}
"""The YAML key for each top-level `.bayes` keyword."""

KEYWORD_BY_SECTION = {section: keyword for keyword, section in SECTION_BY_KEYWORD.items()}

MODEL_KEYWORDS = ("weight", "define", "prior", "likelihood")
"""The statements that are valid inside a model block."""

_BINDING_NOUN_BY_KEYWORD = {"data": "data name", "define": "definition of", "query": "query", "set": "setting"}


@dataclass(slots=True)
class SpecStatement:
    """A keyword and its AST node, inside the model `model_name` or at the top level.

    `node` is a `Text` for `title`, `model` and a saved prior, and otherwise what `Spec` stores for that keyword.
    """

    keyword: str
    node: Any
    model_name: str | None = None
    full_span: Span | None = None
    leading_comments: tuple[str, ...] = ()
    inline_comment: str = ""


class ParseErrorCollector:
    """Collects independent syntax errors. As a context manager, it records and suppresses one `SpecError`."""

    def __init__(self) -> None:
        """Start with no errors."""
        self.errors: list[SpecError] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> bool | None:
        if not isinstance(error, SpecError) or isinstance(error, SpecErrorGroup):
            return None
        self.add_error(error)
        return True

    def add_error(self, error: SpecError) -> None:
        """Record `error`. Raise all errors if it is a `LimitExceededError`, or `MAX_REPORTED_ERRORS` is reached."""
        self.errors.append(error)
        if len(self.errors) >= MAX_REPORTED_ERRORS or isinstance(error, LimitExceededError):
            self.raise_errors()

    def raise_errors(self) -> None:
        """Raise the recorded errors, if any, as one `SpecErrorGroup` in source order."""
        if self.errors:
            raise SpecErrorGroup(sorted(self.errors, key=lambda error: error.span.start if error.span else 0))


def build_duplicate_error(description: str, span: Span, first_span: Span) -> SpecError:
    """Build the error for an item with this `description` that occurs at `span` after occurring at `first_span`."""
    cause = f"duplicate {description}: it is already given on line {first_span.line}"
    return SpecError(cause, span, "Keep one of the two, or put their contents together.")


def build_table_binding(value: ExpressionNode) -> Binding:
    """Bind the name `data` to the table in `value`: a path, or a `read` or `sql` call. Otherwise raise `SpecError`."""
    if isinstance(value, Text):
        value = Call("read", (value,), span=value.span)
    if not is_table_call(value):
        fix = 'The form is `data "visits.csv"` or `data y = [1, 0, 1]`.'
        raise SpecError("data without a name must be a path in quotes, `read(…)` or `sql(…)`", value.span, fix)
    return Binding("data", value, span=value.span)


def is_table_call(value: ExpressionNode) -> bool:
    """Return whether `value` is a call of `read` or `sql`."""
    return isinstance(value, Call) and value.name in ("read", "sql")


def to_data_value(value: ExpressionNode) -> ExpressionNode:
    """Convert the elements of a list `value` under `data` to signed numbers and labels. Other nodes are unchanged."""
    if not isinstance(value, ListLiteral):
        return value
    items = (item if isinstance(item, Number | Text) else _to_data_element(item) for item in value.items)
    return ListLiteral(tuple(items), span=value.span)


def _to_data_element(item: ExpressionNode) -> ExpressionNode:
    """Convert the non-literal `item` of a data list: a name to a label, a negation to a number, a list recursively.

    Raises `SpecError` for any other expression.
    """
    match item:
        case ListLiteral():
            return to_data_value(item)
        case Name(name, None):
            return Text(name, span=item.span)
        case UnaryOperation("-", Number(value, text)) if text[0] not in "+-":
            return Number(-value, f"-{text}", span=item.span)
    # Evaluated as arithmetic, a date such as 2024-01-31 would silently become the number 1992.
    quoted_label = format_string_literal(truncate_for_message(item.span.text))
    fix = f"Write a label in quotes, as {quoted_label}. Compute under `define`."
    raise SpecError("a list of data holds only numbers and labels", item.span, fix)


def build_unnamed_query(value: ExpressionNode, source_text: str) -> Binding:
    """Bind `value` to its `source_text` as a name, or to its formatted text if that has a `#` or is unprintable."""
    is_usable_name = source_text.isprintable() and "#" not in source_text
    name = source_text.strip() if is_usable_name else format_expression(value)
    return Binding(name, value, span=value.span)


def to_sink_call(value: ExpressionNode) -> Call:
    """Return the sink `value` as a call, so that `console` becomes `console()`. Raise `SpecError` for other nodes."""
    if isinstance(value, Name) and value.owner is None:
        return Call(value.name, span=value.span)
    if isinstance(value, Call):
        return value
    raise SpecError("a sink is a name or a call", value.span, 'For example: `console`, or `html("report.html")`.')


def assemble_spec(statements: Iterable[SpecStatement], error_collector: ParseErrorCollector) -> Spec:
    """Group `statements` into a `Spec`, or raise the errors in `error_collector` together with any duplicates."""
    nodes: dict[tuple[str | None, str], list[Any]] = defaultdict(list)  # By model name and keyword.
    first_statements: dict[Hashable, SpecStatement] = {}
    for statement in statements:
        nodes[statement.model_name, statement.keyword].append(statement.node)
        if description := _describe_unique_key(statement):
            first = first_statements.setdefault((statement.model_name, description), statement)
            if first is not statement:
                error_collector.add_error(build_duplicate_error(description, statement.node.span, first.node.span))
    error_collector.raise_errors()

    def build_sections(model_name: str | None) -> ModelSections:
        priors = nodes[model_name, "prior"]
        return ModelSections(
            definitions=tuple(nodes[model_name, "define"]),
            priors=tuple(prior for prior in priors if not isinstance(prior, Text)),
            prior_files=tuple(prior for prior in priors if isinstance(prior, Text)),
            likelihoods=tuple(nodes[model_name, "likelihood"]),
        )

    def build_candidate_model(name: Text) -> CandidateModelDeclaration:
        weight = next(iter(nodes[name.value, "weight"]), None)
        return CandidateModelDeclaration(name.value, build_sections(name.value), weight, span=name.span)

    return Spec(
        title=next((title.value for title in nodes[None, "title"]), None),
        data=tuple(nodes[None, "data"]),
        by=tuple(nodes[None, "by"]),
        sections=build_sections(None),
        candidate_models=tuple(map(build_candidate_model, nodes[None, "model"])),
        queries=tuple(nodes[None, "query"]),
        sinks=tuple(nodes[None, "sink"]),
        settings=tuple(nodes[None, "set"]),
    )


def _describe_unique_key(statement: SpecStatement) -> str | None:
    """Describe what `statement` declares, for detecting and reporting duplicates. Return None if it may repeat."""
    node = statement.node
    match statement.keyword:
        case "title" | "weight":
            return statement.keyword
        case "model":
            return f"model `{node.value}`"
        case "by":
            return f"`by` column `{format_expression(node)}`"
        case "prior" if isinstance(node, Text):
            return f"saved prior `{node.value}`"
        case "prior":
            return f"prior for `{format_prior_key(node, quote_numbers=True)}`"
        case "data" | "define" | "query" | "set":
            return f"{_BINDING_NOUN_BY_KEYWORD[statement.keyword]} `{node.name}`"
    return None


def iterate_spec_statements(spec: Spec) -> Iterator[SpecStatement]:
    """Yield the statements of `spec` in section order. This is the inverse of `assemble_spec`."""
    if spec.title is not None:
        empty_span = Span(SourceDocument("", ""), 0, 0)
        yield SpecStatement("title", Text(spec.title, span=empty_span))
    yield from (SpecStatement("data", node) for node in spec.data)
    yield from (SpecStatement("by", node) for node in spec.by)
    yield from _iterate_section_statements(spec.sections, None)
    for model in spec.candidate_models:
        yield SpecStatement("model", Text(model.name, span=model.span))
        if model.weight is not None:
            yield SpecStatement("weight", model.weight, model.name)
        yield from _iterate_section_statements(model.sections, model.name)
    yield from (SpecStatement("query", node) for node in spec.queries)
    yield from (SpecStatement("sink", node) for node in spec.sinks)
    yield from (SpecStatement("set", node) for node in spec.settings)


def _iterate_section_statements(sections: ModelSections, model_name: str | None) -> Iterator[SpecStatement]:
    """Yield the `define`, `prior` and `likelihood` statements of `sections`, marked with `model_name`."""
    yield from (SpecStatement("define", node, model_name) for node in sections.definitions)
    yield from (SpecStatement("prior", node, model_name) for node in (*sections.prior_files, *sections.priors))
    yield from (SpecStatement("likelihood", node, model_name) for node in sections.likelihoods)
