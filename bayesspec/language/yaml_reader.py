"""Read the statements of a spec in the YAML format."""

import json
import re
from collections.abc import Iterator, Sequence

from bayesspec.errors import Span, SpecError, suggest_closest_name
from bayesspec.language import statements, yaml_errors, yaml_keys
from bayesspec.language.ast import (
    Binding,
    ExpressionNode,
    LikelihoodDeclaration,
    ListLiteral,
    PriorDeclaration,
    SyntaxNode,
    Text,
)
from bayesspec.language.literal_parser import parse_data_number, parse_number_literal
from bayesspec.language.parser import RuleParser, parse_source_expression
from bayesspec.language.quoting import format_string_literal, is_signed_number, is_string_literal, unquote_literal
from bayesspec.language.source_map import truncate_for_message
from bayesspec.language.statements import (
    KEYWORD_BY_SECTION,
    MODEL_KEYWORDS,
    SECTION_BY_KEYWORD,
    ParseErrorCollector,
    SpecStatement,
)
from bayesspec.language.yaml_nodes import (
    YamlCollection,
    YamlEntry,
    YamlNode,
    YamlScalar,
    get_mapping_entries,
    is_null_node,
)

_SECTION_EXAMPLES = {
    "title": "title: Is the coin fair?",
    "data": "data:\n      y: [1, 0, 1]",
    "by": "by: [country, device]",
    "define": "define:\n      odds: p / (1 - p)",
    "prior": "prior:\n      p: Beta(1, 1)",
    "likelihood": "likelihood:\n      y: Bernoulli(p)",
    "model": "models:\n      fair:\n        define:\n          p: 0.5",
    "weight": "weight: 2",
    "query": "queries:\n      likely: P(p > 0.5)",
    "sink": 'sinks:\n      - console\n      - html("report.html")',
    "set": "settings:\n      seed: 1",
}
_TABLE_CALL_PATTERN = re.compile(r"\s*(?:read|sql)\s*\(")
_TABLE_FILE_PATTERN = re.compile(r"[^\"'(]*\.(?:csv|tsv|parquet|jsonl|xlsx|gz)", re.IGNORECASE)
# `p ~ Beta(1, 1)` and `y:[1, 0]` are malformed entries, while `year=2024/*.csv` is a path.
_PATH_PATTERN = re.compile(r"[^~=:(]+|.*\.[A-Za-z]\w*", re.DOTALL)


def get_top_level_entries(root: YamlNode) -> list[YamlEntry]:
    """Return the entries of the mapping `root` other than `$schema`. Raise `SpecError` if it is not a mapping."""
    if isinstance(root, YamlCollection) and root.is_mapping:
        return [(key, value) for key, value in get_mapping_entries(root) if key.value != "$schema"]
    fix = f"A spec has sections such as:\n    {_SECTION_EXAMPLES['prior']}"
    raise SpecError("this is not a YAML mapping of sections", root.span, fix)


def to_python_value(node: YamlNode) -> object:
    """Convert `node` to dictionaries, lists and strings. An unquoted null or JSON literal becomes its Python value."""
    if isinstance(node, YamlCollection):
        if node.is_mapping:
            return {key.value: to_python_value(value) for key, value in get_mapping_entries(node)}
        return [to_python_value(item) for item in node.items]
    if node.is_null:
        return None
    if node.style:
        return node.value
    try:
        return json.loads(node.value)
    except ValueError:
        return node.value


def read_sections(
    sections: Sequence[YamlEntry], error_collector: ParseErrorCollector, model_name: str | None = None
) -> Iterator[SpecStatement]:
    """Yield the statements in the `sections` of the model `model_name`, or of the top level if that is None.

    Errors, including unknown and duplicate sections, are added to `error_collector`.
    """
    valid_sections = list(SECTION_BY_KEYWORD.values() if model_name is None else MODEL_KEYWORDS)
    first_spans: dict[str, Span] = {}
    for key, value in sections:
        with error_collector:
            section = key.value.strip().lower()
            if section not in valid_sections:
                raise _build_unknown_section_error(key, valid_sections, model_name)
            if section in first_spans:
                raise statements.build_duplicate_error(f"section `{section}`", key.span, first_spans[section])
            first_spans[section] = key.span
            yield from _read_section(KEYWORD_BY_SECTION.get(section, section), value, error_collector, model_name)


def _build_unknown_section_error(key: YamlScalar, valid_sections: list[str], model_name: str | None) -> SpecError:
    """Build the error for a `key` that is not in `valid_sections`, in the model `model_name` or at the top level."""
    name = key.value.strip().lower()
    fix = suggest_closest_name(SECTION_BY_KEYWORD.get(name, name), valid_sections, "sections") or ""
    if not fix.startswith("Did"):
        fix += " An entry of a section is indented under it."
    container = "a spec" if model_name is None else "a model"
    return SpecError(f"`{truncate_for_message(key.value)}` is not a section of {container}", key.span, fix)


def _read_section(
    keyword: str, node: YamlNode, error_collector: ParseErrorCollector, model_name: str | None
) -> Iterator[SpecStatement]:
    """Yield the `keyword` statements of the model `model_name` in `node`, adding entry errors to `error_collector`.

    `node` is one unnamed value, a mapping of named entries, or a list of either.
    """
    if is_null_node(node) and keyword != "weight":
        return
    is_list = isinstance(node, YamlCollection) and not node.is_mapping
    if is_list and keyword in ("title", "weight"):
        raise _build_section_structure_error(keyword, node)
    items = node.items if isinstance(node, YamlCollection) and is_list else [node]
    if keyword == "data" and any(map(_is_number_node, items)):
        raise _build_section_structure_error(keyword, node)
    for item in items:
        if isinstance(item, YamlScalar):
            with error_collector:
                for syntax_node in _parse_unnamed_entry(keyword, item, is_list):
                    yield SpecStatement(keyword, syntax_node, model_name, item.span)
        elif not item.is_mapping or keyword in ("title", "weight", "by", "sink"):
            raise _build_section_structure_error(keyword, item)
        else:
            yield from _read_named_entries(keyword, item, error_collector, model_name)


def _is_number_node(node: YamlNode) -> bool:
    """Return whether `node` is a scalar whose text is a number."""
    return isinstance(node, YamlScalar) and bool(is_signed_number(node.value))


def _read_named_entries(
    keyword: str, mapping: YamlCollection, error_collector: ParseErrorCollector, model_name: str | None
) -> Iterator[SpecStatement]:
    """Yield the `keyword` statements of the model `model_name` in `mapping`, adding errors to `error_collector`."""
    first_likelihood_keys: dict[str, YamlScalar] = {}
    for key, value in get_mapping_entries(mapping):
        with error_collector:
            if keyword == "model":
                yield from _read_candidate_model(key, value, error_collector)
            elif keyword == "likelihood":
                first_key = first_likelihood_keys.setdefault(key.value, key)
                if first_key is not key:
                    error = statements.build_duplicate_error(f"key `{key.value}`", key.span, first_key.span)
                    fix = "To give one name several lines, list them under it with `- `."
                    raise SpecError(error.cause, key.span, fix)
                yield from _read_likelihoods(key, value, model_name)
            else:
                syntax_node = _parse_named_entry(keyword, key, value)
                yield SpecStatement(keyword, syntax_node, model_name, _compute_entry_span(key, value))


def _read_likelihoods(key: YamlScalar, value: YamlNode, model_name: str | None) -> Iterator[SpecStatement]:
    """Yield a likelihood statement of the model `model_name` for the name `key`, for `value` or each of its items."""
    if isinstance(value, YamlCollection) and not value.is_mapping and value.items:
        for item in value.items:
            yield SpecStatement("likelihood", _parse_likelihood(key, item), model_name, item.span)
    else:
        yield SpecStatement("likelihood", _parse_likelihood(key, value), model_name, _compute_entry_span(key, value))


def _compute_entry_span(key: YamlScalar, value: YamlNode) -> Span:
    """Return the span from `key` to the end of `value`, or of `key` alone if `value` is an alias of an earlier node."""
    return Span(key.span.document, key.span.start, max(key.span.end, value.span.end))


def _read_candidate_model(
    key: YamlScalar, body: YamlNode, error_collector: ParseErrorCollector
) -> Iterator[SpecStatement]:
    """Yield the `model` statement named by `key`, then the statements in `body`, adding errors to `error_collector`."""
    name = yaml_keys.parse_plain_name(key.value, key.span)
    yield SpecStatement("model", Text(name, span=key.span), None, key.span)
    if isinstance(body, YamlCollection) and body.is_mapping:
        yield from read_sections(get_mapping_entries(body), error_collector, name)
    elif not is_null_node(body):
        raise _build_section_structure_error("model", body)


def _parse_unnamed_entry(keyword: str, scalar: YamlScalar, is_list_item: bool) -> Sequence[SyntaxNode]:
    """Parse `scalar`, an entry without a key, into the nodes of `keyword` statements.

    There is one node, except that a `by` entry is split at its commas unless `is_list_item`.
    """
    text = scalar.value.strip()
    match keyword:
        case "title":
            return [Text(text if scalar.is_block else scalar.value, span=scalar.span)]
        case "by" if is_list_item:
            return [yaml_keys.parse_column_name(text, scalar.span)]
        case "by":
            columns = yaml_keys.split_on_commas(scalar.to_mapped_text(), 0, len(scalar.value))
            return [yaml_keys.parse_column_name(column, span) for column, span in columns]
        case "weight":
            return [_parse_expression_node(scalar)]
        case "sink":
            return [statements.to_sink_call(_parse_expression_node(scalar))]
        case "query":
            return [statements.build_unnamed_query(_parse_expression_node(scalar), text)]
        case "data" if _TABLE_CALL_PATTERN.match(scalar.value):
            return [statements.build_table_binding(_parse_expression_node(scalar))]
        case "data" | "prior" if _PATH_PATTERN.fullmatch(text) or is_string_literal(text):
            path = _parse_label(scalar)
            return [statements.build_table_binding(path) if keyword == "data" else path]
    raise _build_section_structure_error(keyword, scalar)


def _build_section_structure_error(keyword: str, node: YamlNode) -> SpecError:
    """Build the error, with an example, for a `node` whose structure is invalid in the section of `keyword`."""
    if isinstance(node, YamlCollection):
        description = _describe_collection(node)
    elif error := yaml_errors.diagnose_missing_colon(node.span):
        return error
    else:
        description = "a value without a name"
    cause = f"`{SECTION_BY_KEYWORD.get(keyword, keyword)}` cannot hold {description} here"
    return SpecError(cause, node.span, f"Write it like this:\n    {_SECTION_EXAMPLES[keyword]}")


def _describe_collection(collection: YamlCollection) -> str:
    """Return the words that error messages use for the type of `collection`."""
    return "named entries" if collection.is_mapping else "a list"


def _parse_named_entry(keyword: str, key: YamlScalar, value: YamlNode) -> PriorDeclaration | Binding:
    """Parse the entry `key`: `value` as a prior if `keyword` is "prior", and otherwise as a binding."""
    if keyword == "prior":
        name, index, span = yaml_keys.parse_prior_key(key.to_mapped_text())
        return PriorDeclaration(name, index, _parse_expression_node(value), span=span)
    name = yaml_keys.parse_plain_name(key.value, key.span)
    expression = _parse_data_value(value) if keyword == "data" else _parse_expression_node(value)
    return Binding(name, expression, span=key.span)


def _parse_likelihood(key: YamlScalar, value: YamlNode) -> LikelihoodDeclaration:
    """Parse the likelihood of the observed name `key` from `value`, a distribution with an optional `if condition`."""
    scalar = _require_scalar(value)
    try:
        distribution, condition = RuleParser(scalar.to_mapped_text(), "observation_model").parse_rule()
    except SpecError as error:
        raise yaml_errors.diagnose_comment_truncation(error, scalar.span) from None
    observed = yaml_keys.parse_column_name(key.value, key.span)
    return LikelihoodDeclaration(observed, distribution, condition, span=key.span)


def _require_scalar(node: YamlNode) -> YamlScalar:
    """Return `node` if it is a non-blank scalar, and otherwise raise `SpecError`."""
    if isinstance(node, YamlCollection):
        fix = "Write one expression, such as `Normal(0, sd=1)`, and check the indentation. Quote one that holds `: `."
        raise SpecError(f"expected an expression, not {_describe_collection(node)}", node.span, fix)
    if not node.value.strip():
        raise SpecError("a value is missing here", node.span, "Write it after the colon, or indented on the next line.")
    return node


def _parse_expression_node(node: YamlNode, *, as_data: bool = False) -> ExpressionNode:
    """Parse the scalar or sequence `node` as an expression. With `as_data`, names in a scalar's list are labels."""
    if isinstance(node, YamlCollection) and not node.is_mapping:
        return ListLiteral(tuple(map(_parse_expression_node, node.items)), span=node.span)
    scalar = _require_scalar(node)
    if is_signed_number(scalar.value) and not scalar.style:
        return parse_number_literal(scalar.value, scalar.span)
    try:
        return parse_source_expression(scalar.to_mapped_text(), as_data=as_data)
    except SpecError as error:
        raise yaml_errors.diagnose_comment_truncation(error, scalar.span) from None


def _parse_data_value(node: YamlNode) -> ExpressionNode:
    """Parse `node`, the value of a name under `data`, as a list or an expression. A bare file name is an error."""
    if isinstance(node, YamlCollection):
        return _parse_data_elements(node)
    if _TABLE_FILE_PATTERN.fullmatch(node.value):
        raise SpecError("a named table needs `read`", node.span, f"Write `read({format_string_literal(node.value)})`.")
    return statements.to_data_value(_parse_expression_node(node, as_data=True))


def _parse_data_elements(node: YamlNode) -> ExpressionNode:
    """Parse `node` as a number, a label or a nested list of them. A null becomes an empty label."""
    if isinstance(node, YamlScalar):
        if is_signed_number(node.value):
            return parse_data_number(node.value, node.span)
        return Text("", span=node.span) if node.is_null else _parse_label(node)
    if node.is_mapping:
        fix = 'Write a number, a list, `summary(n=10, mean=2.5)` or `read("file.csv")`. Quote a label that holds `: `.'
        raise SpecError("expected data, not named entries", node.span, fix)
    return ListLiteral(tuple(map(_parse_data_elements, node.items)), span=node.span)


def _parse_label(scalar: YamlScalar) -> Text:
    """Return the stripped value of `scalar` as text, unquoted if it is itself a string literal."""
    text = scalar.value.strip()
    return Text(unquote_literal(text) if is_string_literal(text) else text, span=scalar.span)
