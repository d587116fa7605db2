"""Formatting and parsing are inverses, and bad text raises only `SpecError`. SYNTAX_EXAMPLES sets the example count."""

import ast
import os

import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bayesspec.errors import SourceDocument, Span, SpecError
from bayesspec.language import ast as syntax
from bayesspec.language import (
    convert_spec_format,
    format_bayes_spec,
    format_expression,
    format_yaml_spec,
    parse_expression,
    parse_spec,
)

EXAMPLE_COUNT = int(os.environ.get("SYNTAX_EXAMPLES", 60))
property_settings = settings(
    max_examples=EXAMPLE_COUNT, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
EMPTY_SPANS = st.just(Span(SourceDocument("", ""), 0, 0))


def build_node_strategy(node_class, *fields):
    return st.builds(node_class, *fields, span=EMPTY_SPANS)


def build_tuple_strategy(elements, min_size=0, max_size=3, **options):
    return st.lists(elements, min_size=min_size, max_size=max_size, **options).map(tuple)


def make_number(text):
    return syntax.Number(float(text), text, span=Span(SourceDocument("", ""), 0, 0))


AMBIGUOUS_TOKENS = (
    "data prior weight model by set title query not if and NOT null no ~ << 1 -1 a.b # : - ? θ \"a\" 'a' `a`"
)
texts = (
    st.sampled_from(AMBIGUOUS_TOKENS.split())
    | st.text("ab1 .,:#'\"`\\[]{}()\n\t-=~*\xa0", max_size=5)
    | st.text(max_size=3)
)
words = st.sampled_from(["p", "x", "rate"]) | texts.filter(bool)
numbers = st.sampled_from(["0", "007", "1.5", ".5", "2.", "1e-3", "3E15"]).map(make_number)
signed_numbers = numbers | st.sampled_from(["-1", "-0.5", "+44"]).map(make_number)
labels = build_node_strategy(syntax.Text, texts)
names = build_node_strategy(syntax.Name, words, st.none() | words)


def build_call_strategy(operands):
    return build_node_strategy(
        syntax.Call,
        words,
        build_tuple_strategy(operands, max_size=2),
        build_tuple_strategy(
            build_node_strategy(syntax.KeywordArgument, words, operands), max_size=2, unique_by=get_name
        ),
    )


def get_name(item):
    return item.name


def build_operator_strategy(operands):
    def build_sequence_strategy(operator_names, max_size):
        return build_tuple_strategy(st.sampled_from(operator_names.split()), 1, max_size).flatmap(
            lambda operators: build_node_strategy(
                syntax.OperatorSequence,
                build_tuple_strategy(operands, len(operators) + 1, len(operators) + 1),
                st.just(operators),
            )
        )

    return (
        build_sequence_strategy("+ -", 2)
        | build_sequence_strategy("* /", 2)
        | build_sequence_strategy("< <= > >= == !=", 2)
        | build_sequence_strategy("and", 2)
        | build_sequence_strategy("or", 2)
        | build_sequence_strategy("^", 1)
    )


expressions = st.recursive(
    numbers | labels | names,
    lambda operands: (
        build_node_strategy(syntax.ListLiteral, build_tuple_strategy(operands))
        | build_node_strategy(syntax.Index, operands, build_tuple_strategy(operands, 1, 2))
        | build_node_strategy(syntax.UnaryOperation, st.sampled_from(["-", "not"]), operands)
        | build_call_strategy(operands)
        | build_operator_strategy(operands)
    ),
    max_leaves=5,
)
data_values = st.recursive(
    signed_numbers | labels,
    lambda operands: build_node_strategy(syntax.ListLiteral, build_tuple_strategy(operands)),
    max_leaves=5,
)
tables = build_node_strategy(
    syntax.Binding,
    st.just("data"),
    build_node_strategy(syntax.Call, st.just("read"), build_tuple_strategy(labels, 1, 1), st.just(())),
)
data = tables | build_node_strategy(
    syntax.Binding,
    words,
    numbers
    | build_node_strategy(syntax.ListLiteral, build_tuple_strategy(data_values))
    | build_call_strategy(expressions),
)
bindings = build_node_strategy(syntax.Binding, words, expressions)
unnamed_queries = expressions.map(lambda value: syntax.Binding(format_expression(value), value, span=value.span))
index_keys = names | labels | numbers | st.just(make_number("-1"))
sections = st.builds(
    syntax.ModelSections,
    build_tuple_strategy(bindings, max_size=2, unique_by=get_name),
    build_tuple_strategy(
        build_node_strategy(syntax.PriorDeclaration, words, build_tuple_strategy(index_keys, max_size=2), expressions),
        max_size=2,
        unique_by=get_name,
    ),
    build_tuple_strategy(labels, max_size=2, unique=True),
    build_tuple_strategy(
        build_node_strategy(syntax.LikelihoodDeclaration, names, expressions, st.none() | expressions), max_size=2
    ),
)
specs = st.builds(
    syntax.Spec,
    st.none() | texts,
    build_tuple_strategy(data, max_size=2, unique_by=get_name),
    build_tuple_strategy(names, max_size=2, unique=True),
    sections,
    build_tuple_strategy(
        build_node_strategy(syntax.CandidateModelDeclaration, words, sections, st.none() | expressions), max_size=1
    ),
    build_tuple_strategy(bindings | unnamed_queries, max_size=2, unique_by=get_name),
    build_tuple_strategy(build_call_strategy(expressions), max_size=2),
    build_tuple_strategy(bindings, max_size=1),
).filter(lambda spec: spec != syntax.Spec())


@property_settings
@given(expressions)
def test_format_expression_round_trips(expression):
    assert parse_expression(SourceDocument("--set", format_expression(expression))) == expression


@property_settings
@given(specs)
def test_format_spec_in_both_formats_round_trips(spec):
    assert parse_spec(SourceDocument("a.bayes", format_bayes_spec(spec))) == spec
    assert parse_spec(SourceDocument("a.yaml", format_yaml_spec(spec))) == spec
    assert yaml.compose(format_yaml_spec(spec), yaml.CSafeLoader).id == "mapping"


arithmetic = st.recursive(
    st.sampled_from("ab2"),
    lambda operands: (
        st.tuples(operands, st.sampled_from(["+", "-", "*", "/", "**", " < ", " == ", " and ", " or "]), operands)
        | st.tuples(st.just("-"), operands)
        | st.tuples(st.sampled_from(["(", "(not "]), operands, st.just(")"))
    ).map("".join),
    max_leaves=8,
)


@property_settings
@given(arithmetic)
def test_parse_expression_precedence_matches_python(text):
    def format_parenthesized(expression):
        match expression:
            case syntax.UnaryOperation(operator, operand):
                return f"({operator} {format_parenthesized(operand)})"
            case syntax.OperatorSequence((first, *others), operators):
                rest = (
                    f" {operator.replace('^', '**')} {format_parenthesized(x)}"
                    for operator, x in zip(operators, others, strict=True)
                )
                return f"({format_parenthesized(first)}{''.join(rest)})"
        return format_expression(expression)

    assert ast.dump(ast.parse(format_parenthesized(parse_expression(SourceDocument("", text))))) == ast.dump(
        ast.parse(text)
    )


SAMPLE_SPECS = {
    "a.yaml": """\
title: >
  A test  # of two pages
data:
  y: [1, -2, NA, "a b", &y [3]]  # counts
  t: read("f.csv", where=x < 1)
by: a, `b c`
prior:
  - saved.yaml
  - &shared
    r[v, "A"]: "Beta(1,\\n \\x31)"
likelihood:
  t.y:
    - 'B(r[''A'']) if not y'
models:
  m: {weight: 2, prior: {<<: *shared}, define: {k: *y}}
queries:
  - P(0 < r < 1, given=-x^2 > 1)
sinks: [console]
""",
    "a.bayes": """\
title "A test"  # of two pages
data y = [1, -2, NA,  # counts
  "a b", [3]]
data read("f.csv", where=x < 1)
by a, `b c`
prior r[v, "A"] ~ Beta(1, beta=1); prior "saved.yaml"
likelihood t.y ~ B(r['A']) if not y
model m { weight 2
  define k = [1, 2][1] }
query P(0 < r < 1, given=-x^2 > 1)
sink console
""",
}
INSERTIONS = [
    *"[]{}(),:#'\"`\\\n\t\r -~=&*!|>%@?;.\ufeff\x85\u2028\xa0\x00",
    ": ",
    "- ",
    "\n  ",
    "---\n",
    "1e999",
    "<<: ",
    "if ",
]
edits = st.tuples(st.integers(0, 400), st.integers(0, 6), st.sampled_from(INSERTIONS) | st.text(max_size=2))


@settings(property_settings, max_examples=5 * EXAMPLE_COUNT)
@given(st.sampled_from(sorted(SAMPLE_SPECS)), st.lists(edits, max_size=4))
def test_parse_spec_after_random_edits_raises_with_span_or_converts(name, changes):
    text = SAMPLE_SPECS[name]
    for offset, removed_count, inserted in changes:
        offset %= len(text)
        text = text[:offset] + inserted + text[offset + removed_count :]
    try:
        spec = parse_spec(SourceDocument(name, text))
    except SpecError as error:
        assert changes
        assert 0 <= error.span.start <= len(text)
        assert str(error).startswith(f"{name}:")
    else:
        assert parse_spec(SourceDocument("converted", convert_spec_format(SourceDocument(name, text)))) == spec
