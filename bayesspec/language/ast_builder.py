"""Build AST nodes from the rules of `grammar.lark`."""

from dataclasses import replace
from typing import Any, NamedTuple

from bayesspec.errors import Span, SpecError
from bayesspec.language import literal_parser, statements
from bayesspec.language.ast import (
    Binding,
    Call,
    ExpressionNode,
    Index,
    KeywordArgument,
    LikelihoodDeclaration,
    ListLiteral,
    Name,
    Number,
    OperatorSequence,
    PriorDeclaration,
    Text,
    UnaryOperation,
)
from bayesspec.language.limits import MAX_NESTING_DEPTH, build_nesting_limit_error
from bayesspec.language.source_map import join_spans
from bayesspec.language.statements import SpecStatement

type RuleChildren = list[Any]
"""The tokens of a rule, punctuation and keywords included, and the results of its subrules, in source order."""


class ParserToken(NamedTuple):
    """A token whose `type` is a terminal of the grammar.

    `value` is the AST node of a literal, the unquoted name of a NAME, and otherwise the operator or keyword text.
    """

    type: str
    value: Any
    span: Span


def _compute_span(children: RuleChildren) -> Span:
    """Return the span from the start of the first of `children` to the end of the last."""
    return join_spans(children[0].span, children[-1].span)


def _parse_prior_index_key(key: ExpressionNode) -> Name | Text | Number:
    """Return `key` as a column name or a label, folding a minus sign into a number. Otherwise raise `SpecError`."""
    if isinstance(key, Name | Text | Number):
        return key
    if isinstance(key, UnaryOperation) and key.operator == "-" and isinstance(key.operand, Number):
        return literal_parser.parse_data_number("-" + key.operand.text, key.span)
    fix = 'For example: `p[variant]`, or `p["A"]`. Compute a new column under `define`.'
    raise SpecError("the index of a prior is a column or one label", key.span, fix)


def _get_children(node: ExpressionNode) -> tuple[ExpressionNode, ...]:
    """Return the direct subexpressions of `node`."""
    match node:
        case ListLiteral(children) | OperatorSequence(children):
            return children
        case Index(base, keys):
            return (base, *keys)
        case Call(_, arguments, keywords):
            return (*arguments, *(keyword.value for keyword in keywords))
        case UnaryOperation(_, operand):
            return (operand,)
    return ()


class AstBuilder:
    """A lark transformer. Lark calls the method that is named after each rule or alias, with the rule's children."""

    def literal(self, children: RuleChildren) -> ExpressionNode:
        """Return the node that the tokenizer built for the one literal token in `children`."""
        return children[0].value

    def name(self, children: RuleChildren) -> Name:
        """Build a name from the `children` of `name` or `owner.name`."""
        owner = children[0].value if len(children) > 1 else None
        return Name(children[-1].value, owner, span=_compute_span(children))

    def spaced_name(self, children: RuleChildren) -> Name:
        """Build one column name by joining the words in `children` with spaces."""
        return Name(" ".join(word.value for word in children), span=_compute_span(children))

    def items(self, children: RuleChildren) -> tuple[ExpressionNode | KeywordArgument, ...]:
        """Return the `children` of a comma-separated list without the commas."""
        return tuple(children[::2])

    arguments = items

    def keyword(self, children: RuleChildren) -> KeywordArgument:
        """Build a keyword argument from the `children` of `name=value`."""
        name, _, value = children
        return KeywordArgument(name.value, value, span=name.span)

    def call(self, children: RuleChildren) -> Call:
        """Build a call from the `children` of `name(arguments)`."""
        arguments = children[2] if len(children) > 3 else ()
        return literal_parser.build_call_node(children[0].value, arguments, _compute_span(children))

    def indexed(self, children: RuleChildren) -> Index:
        """Build an index expression from the `children` of `base[keys]`."""
        base, _, keys, _ = children
        return Index(base, keys, span=_compute_span(children))

    def list_literal(self, children: RuleChildren) -> ListLiteral:
        """Build a list from the `children` of `[items]`."""
        items = children[1] if len(children) > 2 else ()
        return ListLiteral(items, span=_compute_span(children))

    def group(self, children: RuleChildren) -> ExpressionNode:
        """Return the expression in the `children` of `(expression)`, with a span that includes the parentheses."""
        return replace(children[1], span=_compute_span(children))

    def unary(self, children: RuleChildren) -> ExpressionNode:
        """Build a unary operation from `children`, an operator and its operand. A unary `+` is dropped."""
        operator, operand = children
        span = _compute_span(children)
        if operator.value == "+":
            return replace(operand, span=span)
        return UnaryOperation(operator.value, operand, span=span)

    def operator_sequence(self, children: RuleChildren) -> OperatorSequence:
        """Build an operator sequence from `children`, in which operands and operators alternate."""
        operators = tuple(operator.value for operator in children[1::2])
        return OperatorSequence(tuple(children[::2]), operators, span=_compute_span(children))

    def value(self, children: RuleChildren) -> ExpressionNode:
        """Return the one expression in `children`, or raise if its depth exceeds `MAX_NESTING_DEPTH`.

        Later stages recurse over the tree. Counting brackets is not enough, since `---x` and `2^2^2` nest without any.
        """
        nodes = children
        for _ in range(MAX_NESTING_DEPTH + 1):
            nodes = [child for node in nodes if not isinstance(node, Number) for child in _get_children(node)]
            if not nodes:
                return children[0]
        raise build_nesting_limit_error(nodes[0].span)

    def observation_model(self, children: RuleChildren) -> tuple[ExpressionNode, ExpressionNode | None]:
        """Return the distribution and the optional condition from the `children` of `distribution if condition`."""
        condition = children[2] if len(children) > 1 else None
        return children[0], condition

    def index(self, children: RuleChildren) -> tuple[Name | Text | Number, ...]:
        """Return the validated keys of a prior's index from the `children` of `[keys]`."""
        return tuple(map(_parse_prior_index_key, children[1]))

    def title(self, children: RuleChildren) -> list[SpecStatement]:
        """Build the statement for the `children` of `title "text"` or `prior "path"`."""
        keyword, text = children
        return [SpecStatement(keyword.value, text.value)]

    prior_file = title

    def table(self, children: RuleChildren) -> list[SpecStatement]:
        """Build the statement that binds the default table, from the `children` of `data source`."""
        return [SpecStatement("data", statements.build_table_binding(children[1]))]

    def binding(self, children: RuleChildren) -> list[SpecStatement]:
        """Build a `data`, `define`, `query` or `set` statement from the `children` of `keyword name = value`."""
        keyword, name, _, value = children
        if keyword.value == "data":
            value = statements.to_data_value(value)
        return [SpecStatement(keyword.value, Binding(name.value, value, span=name.span))]

    def by(self, children: RuleChildren) -> list[SpecStatement]:
        """Build one statement per column from the `children` of `by column, ...`."""
        return [SpecStatement("by", column) for column in children[1::2]]

    def prior(self, children: RuleChildren) -> list[SpecStatement]:
        """Build the statement for the `children` of `prior name[index] ~ distribution`."""
        name = children[1]
        index = children[2] if len(children) > 4 else ()
        return [SpecStatement("prior", PriorDeclaration(name.value, index, children[-1], span=name.span))]

    def likelihood(self, children: RuleChildren) -> list[SpecStatement]:
        """Build the statement for the `children` of `likelihood observed ~ distribution if condition`."""
        _, observed, _, (distribution, condition) = children
        declaration = LikelihoodDeclaration(observed, distribution, condition, span=observed.span)
        return [SpecStatement("likelihood", declaration)]

    def model(self, children: RuleChildren) -> list[SpecStatement]:
        """Build the statement that opens a model block, from the `children` of `model name {`."""
        name = children[1]
        return [SpecStatement("model", Text(name.value, span=name.span))]

    def model_end(self, children: RuleChildren) -> list[SpecStatement]:
        """Build the statement that closes a model block, from the `}` token in `children`."""
        return [SpecStatement("}", children[0])]

    def weight(self, children: RuleChildren) -> list[SpecStatement]:
        """Build the statement for the `children` of `weight value`."""
        return [SpecStatement("weight", children[1])]

    def query(self, children: RuleChildren) -> list[SpecStatement]:
        """Build a query that is named by its source text, from the `children` of `query value`."""
        value = children[1]
        return [SpecStatement("query", statements.build_unnamed_query(value, value.span.text))]

    def sink(self, children: RuleChildren) -> list[SpecStatement]:
        """Build the statement for the `children` of `sink value`."""
        return [SpecStatement("sink", statements.to_sink_call(children[1]))]
