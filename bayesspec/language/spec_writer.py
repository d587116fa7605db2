"""Format a spec as .bayes or YAML source text."""

import re
from collections.abc import Iterable, Iterator, Sequence

from bayesspec.errors import SourceDocument, SpecError
from bayesspec.language.ast import Binding, Call, ExpressionNode, ListLiteral, Name, Number, Spec, Text, UnaryOperation
from bayesspec.language.expression_writer import format_expression, format_likelihood_distribution, format_prior_key
from bayesspec.language.loader import parse_expression
from bayesspec.language.quoting import (
    format_identifier,
    format_string_literal,
    is_identifier,
    is_signed_number,
    is_string_literal,
    quote_yaml_string,
)
from bayesspec.language.statements import (
    MODEL_KEYWORDS,
    SECTION_BY_KEYWORD,
    SpecStatement,
    build_unnamed_query,
    is_table_call,
    iterate_spec_statements,
)

_NEEDS_QUOTES_PATTERN = re.compile(
    r"""^(?:[\s?:,\[\]{}#&*!|>'"%@`]|-(?![\w.(])|\.\.\.|(?:~|null|Null|NULL|<<|=)?$)|: | #|[ :]$"""
)
_FLOW_INDICATOR_PATTERN = re.compile(r"[,\[\]{}(:?]")
_PLAIN_PATH_PATTERN = re.compile(r"[\w./*-][\w./* -]*\.[A-Za-z]\w*")
_PLAIN_KEY_PATTERN = re.compile(r"\w+(?:[ -]\w+)*")


def format_bayes_spec(spec: Spec) -> str:
    """Return text in the .bayes format that parses back to `spec`."""
    return format_bayes_statements(list(iterate_spec_statements(spec)))


def format_yaml_spec(spec: Spec) -> str:
    """Return YAML text that parses back to `spec`."""
    return format_yaml_statements(list(iterate_spec_statements(spec)))


def format_bayes_statements(statements: Sequence[SpecStatement]) -> str:
    """Format `statements` and their comments as .bayes text, with each model's statements inside its block."""
    lines: list[str] = []
    for statement in _select_model_statements(statements, None):
        lines += _attach_comments(statement, _format_bayes_statement(statement))
        if statement.keyword == "model":
            for model_statement in _select_model_statements(statements, statement.node.value):
                line = _format_bayes_statement(model_statement)
                lines += _indent_lines(_attach_comments(model_statement, line))
            lines.append("}")
    return "".join(f"{line}\n" for line in lines)


def format_yaml_statements(statements: Sequence[SpecStatement]) -> str:
    """Format `statements` and their comments as YAML text, grouped into sections."""
    return "".join(f"{line}\n" for line in _format_yaml_sections(statements, None))


def format_yaml_scalar(text: str, *, in_flow: bool = False) -> str:
    """Return `text` as a YAML scalar, quoted only if necessary. `in_flow` is true inside `[…]` or `{…}`."""
    if not text.isprintable():
        return format_string_literal(text)
    needs_quotes = _NEEDS_QUOTES_PATTERN.search(text) or (in_flow and _FLOW_INDICATOR_PATTERN.search(text))
    return quote_yaml_string(text) if needs_quotes else text


def _select_model_statements(statements: Sequence[SpecStatement], model_name: str | None) -> list[SpecStatement]:
    """Return the `statements` inside the model `model_name`, or the top-level ones if that is None."""
    return [statement for statement in statements if statement.model_name == model_name]


def _indent_lines(lines: Iterable[str]) -> list[str]:
    """Indent each of `lines` by two spaces."""
    return [f"  {line}" for line in lines]


def _attach_comments(statement: SpecStatement, line: str) -> list[str]:
    """Return the leading comments of `statement`, then `line` with its inline comment appended."""
    if statement.inline_comment:
        line = f"{line}  {statement.inline_comment}"
    return [*statement.leading_comments, line]


def _format_bayes_statement(statement: SpecStatement) -> str:
    """Format `statement` as one .bayes line, without its comments. For a model, that is the opening line."""
    node = statement.node
    match statement.keyword:
        case "model":
            return f"model {format_identifier(node.value)} {{"
        case "prior" if not isinstance(node, Text):
            return f"prior {format_prior_key(node)} ~ {format_expression(node.distribution)}"
        case "likelihood":
            return f"likelihood {format_expression(node.observed)} ~ {format_likelihood_distribution(node)}"
        case "data" if _is_default_table(node):
            return f"data {format_expression(_extract_read_path(node.value) or node.value)}"
        case "query" if _is_unnamed_query(node):
            return f"query {node.name}"
        case "data" | "define" | "query" | "set":
            return f"{statement.keyword} {format_identifier(node.name)} = {format_expression(node.value)}"
        case "sink":
            return f"sink {_format_sink(node)}"
    return f"{statement.keyword} {format_expression(node)}"


def _is_default_table(binding: Binding) -> bool:
    """Return whether `binding` is a table called `data`, which can be written without a name."""
    return binding.name == "data" and is_table_call(binding.value)


def _extract_read_path(value: ExpressionNode) -> Text | None:
    """Return the path if `value` is `read("path")` with no other argument, and otherwise None."""
    match value:
        case Call("read", (Text() as path,), ()):
            return path
    return None


def _is_unnamed_query(query: Binding) -> bool:
    """Return whether the name of `query` is the source text of its value, so that it can be written without one."""
    try:
        value = parse_expression(SourceDocument("", query.name))
    except SpecError:
        return False
    return query == build_unnamed_query(value, query.name)


def _format_sink(call: Call) -> str:
    """Format the sink `call`, as a bare name if it has no arguments."""
    return format_expression(call) if call.arguments or call.keywords else format_identifier(call.name)


def _format_yaml_sections(statements: Sequence[SpecStatement], model_name: str | None) -> Iterator[str]:
    """Yield the YAML lines for the `statements` of the model `model_name`, or of the entire spec if that is None."""
    model_statements = _select_model_statements(statements, model_name)
    for keyword in SECTION_BY_KEYWORD if model_name is None else MODEL_KEYWORDS:
        section_statements = [statement for statement in model_statements if statement.keyword == keyword]
        if not section_statements:
            continue
        section = SECTION_BY_KEYWORD.get(keyword, keyword)
        if keyword != "model":
            yield from _format_yaml_section(section, section_statements)
            continue
        yield f"{section}:"
        for statement in section_statements:
            name = statement.node.value
            yield from _indent_lines(_attach_comments(statement, f"{_format_yaml_key(name)}:"))
            body_lines = _indent_lines(_format_yaml_sections(statements, name))
            yield from _indent_lines(body_lines)


def _format_yaml_section(section: str, statements: Sequence[SpecStatement]) -> Iterator[str]:
    """Yield the YAML lines of `section` with its `statements`.

    The section is a mapping if all entries have distinct keys, and otherwise a list. A single unnamed value is written
    on the section's line, except under `queries` and `sinks`.
    """
    entries = [_format_yaml_entry(statement) for statement in statements]
    keys = {key for key, _ in entries}
    if keys == {None} and len(statements) == 1 and section not in ("queries", "sinks"):
        _, value = entries[0]
        yield from _attach_comments(statements[0], f"{section}: {value}")
        return
    prefix = "- " if None in keys or len(keys) < len(entries) else ""
    yield f"{section}:"
    for statement, (key, value) in zip(statements, entries, strict=True):
        entry = value if key is None else f"{key}: {value}"
        yield from _indent_lines(_attach_comments(statement, prefix + entry))


def _format_yaml_entry(statement: SpecStatement) -> tuple[str | None, str]:
    """Return the YAML text of the key and of the value of `statement`. The key is None for an unnamed entry."""
    node = statement.node
    match statement.keyword:
        case "title":
            return None, format_yaml_scalar(node.value)
        case "by":
            return None, _format_yaml_column(node)
        case "weight":
            return None, format_yaml_scalar(format_expression(node))
        case "sink":
            return None, format_yaml_scalar(_format_sink(node))
        case "prior" if isinstance(node, Text):
            return None, _format_yaml_path(node)
        case "prior":
            return format_yaml_scalar(format_prior_key(node)), _format_yaml_value(node.distribution)
        case "likelihood":
            return _format_yaml_column(node.observed), format_yaml_scalar(format_likelihood_distribution(node))
        case "query" if _is_unnamed_query(node):
            return None, format_yaml_scalar(node.name)
        case "data" if _is_default_table(node):
            path = _extract_read_path(node.value)
            return None, _format_yaml_path(path) if path else _format_yaml_value(node.value)
        case "data" if isinstance(node.value, ListLiteral):
            return _format_yaml_key(node.name), _format_yaml_data(node.value)
    return _format_yaml_key(node.name), _format_yaml_value(node.value)


def _format_yaml_key(name: str) -> str:
    """Format `name` as a YAML key, in backticks unless it is words separated by single spaces or hyphens."""
    return format_yaml_scalar(name if _PLAIN_KEY_PATTERN.fullmatch(name) else format_identifier(name))


def _format_yaml_column(name: Name) -> str:
    """Format the column `name`, which may be qualified by its table, as a YAML scalar."""
    return _format_yaml_key(name.name) if name.owner is None else format_yaml_scalar(format_expression(name))


def _format_yaml_path(path: Text) -> str:
    """Format `path` as a YAML scalar, which contains a string literal unless `path` is a plain file path."""
    text = path.value if _PLAIN_PATH_PATTERN.fullmatch(path.value) else format_string_literal(path.value)
    return format_yaml_scalar(text)


def _format_yaml_value(value: ExpressionNode) -> str:
    """Format the expression `value` as a YAML sequence if that is safe, and otherwise as a scalar."""
    text = format_expression(value)
    return text if _is_flow_safe(value) else format_yaml_scalar(text)


def _is_flow_safe(value: ExpressionNode) -> bool:
    """Return whether the unquoted text of `value` is read back from YAML unchanged, even inside `[…]`.

    That holds for numbers, plain identifiers and lists of them.
    """
    match value:
        case ListLiteral(items):
            return all(map(_is_flow_safe, items))
        case Name(name, None):
            return bool(is_identifier(format_identifier(name)))
        case UnaryOperation(_, operand):
            return isinstance(operand, Number)
    return isinstance(value, Number)


def _format_yaml_data(value: ExpressionNode) -> str:
    """Format `value`, a list under `data` or one of its elements, in YAML flow style, quoting ambiguous labels."""
    if isinstance(value, ListLiteral):
        return f"[{', '.join(map(_format_yaml_data, value.items))}]"
    if not isinstance(value, Text):
        return format_expression(value)
    label = value.value
    is_ambiguous = is_signed_number(label) or is_string_literal(label) or label != label.strip()
    return format_yaml_scalar(format_string_literal(label) if is_ambiguous else label, in_flow=True)
