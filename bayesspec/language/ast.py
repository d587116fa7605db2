"""The abstract syntax tree (AST) of both spec formats. Node equality ignores spans."""

from dataclasses import dataclass, field

from bayesspec.errors import Span


@dataclass(frozen=True, slots=True)
class SyntaxNode:
    """Base class of nodes. `span` is the node's location in its source document."""

    span: Span = field(compare=False, repr=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class Number(SyntaxNode):
    """A numeric literal. `text` is its source text, because `007` and `7` are different labels."""

    value: float
    text: str


@dataclass(frozen=True, slots=True)
class Text(SyntaxNode):
    """A string literal. `value` has its quotes removed and its escapes decoded."""

    value: str


@dataclass(frozen=True)
class Name(SyntaxNode):
    """An identifier, optionally qualified as `owner.name`. `true`, `false`, `inf` and `pi` are names too."""

    name: str
    owner: str | None = None


@dataclass(frozen=True)
class ListLiteral(SyntaxNode):
    """`[item, ...]`."""

    items: tuple[ExpressionNode, ...]


@dataclass(frozen=True)
class Index(SyntaxNode):
    """`base[key, ...]`."""

    base: ExpressionNode
    keys: tuple[ExpressionNode, ...]


@dataclass(frozen=True)
class KeywordArgument(SyntaxNode):
    """`name=value` in a call. The span covers only the name."""

    name: str
    value: ExpressionNode


@dataclass(frozen=True)
class Call(SyntaxNode):
    """`name(argument, ..., keyword=value, ...)`."""

    name: str
    arguments: tuple[ExpressionNode, ...] = ()
    keywords: tuple[KeywordArgument, ...] = ()


@dataclass(frozen=True)
class UnaryOperation(SyntaxNode):
    """`-operand` or `not operand`."""

    operator: str
    operand: ExpressionNode


@dataclass(frozen=True)
class OperatorSequence(SyntaxNode):
    """Operands joined by operators of one precedence. The node is flat, so a long sum does not deepen the tree.

    The operators are `+ -`, `* /`, `< <= > >= == !=`, `and`, `or`, or a single `^`.
    """

    operands: tuple[ExpressionNode, ...]
    operators: tuple[str, ...]


ExpressionNode = Number | Text | Name | ListLiteral | Index | Call | UnaryOperation | OperatorSequence


@dataclass(frozen=True)
class Binding(SyntaxNode):
    """`name = value` under `data`, `define`, `queries` or `settings`. The span covers only the name."""

    name: str
    value: ExpressionNode


@dataclass(frozen=True)
class PriorDeclaration(SyntaxNode):
    """`name[key, ...] ~ distribution`, where a key is a column or one level's label. The span covers only the name."""

    name: str
    index: tuple[Name | Text | Number, ...]
    distribution: ExpressionNode


@dataclass(frozen=True)
class LikelihoodDeclaration(SyntaxNode):
    """`observed ~ distribution if condition`."""

    observed: Name
    distribution: ExpressionNode
    condition: ExpressionNode | None = None


@dataclass(frozen=True)
class ModelSections:
    """The `define`, `prior` and `likelihood` sections of one model. `prior_files` are the paths of saved priors."""

    definitions: tuple[Binding, ...] = ()
    priors: tuple[PriorDeclaration, ...] = ()
    prior_files: tuple[Text, ...] = ()
    likelihoods: tuple[LikelihoodDeclaration, ...] = ()


@dataclass(frozen=True)
class CandidateModelDeclaration(SyntaxNode):
    """One entry of `models`. Its `sections` extend or override the top-level ones, and `weight` is its prior weight."""

    name: str
    sections: ModelSections
    weight: ExpressionNode | None = None


@dataclass(frozen=True)
class Spec:
    """The root of the tree, with shorthands expanded.

    `data: f.csv` is the binding `data = read("f.csv")`. An unnamed query is named by its source text. A sink is always
    a call, so `console` is `console()`.
    """

    title: str | None = None
    data: tuple[Binding, ...] = ()
    by: tuple[Name, ...] = ()
    sections: ModelSections = ModelSections()
    candidate_models: tuple[CandidateModelDeclaration, ...] = ()
    queries: tuple[Binding, ...] = ()
    sinks: tuple[Call, ...] = ()
    settings: tuple[Binding, ...] = ()
