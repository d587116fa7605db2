"""Syntax errors have the right location, cause and fix, and oversized input is rejected."""

import pytest

from bayesspec.errors import SourceDocument, SpecError
from bayesspec.language import parse_spec, parse_spec_mapping, read_spec
from bayesspec.language.limits import MAX_REPORTED_ERRORS, MAX_SPEC_BYTES, MAX_TOKENS


def capture_parse_error(name, text):
    with pytest.raises(SpecError) as raised:
        parse_spec(SourceDocument(name, text))
    return raised.value


@pytest.mark.parametrize(
    ("text", "expected_location", "expected_text"),
    [
        ("prior: {r[v]: Beta(1, 1), q: Beta(2, 2)}", "1:10", "{'r[v]': 'Beta(1, 1)', q: 'Beta(2, 2)'}"),
        ("define:\n  x: [a, Beta(1, 1)]", "2:10", "x: [a, 'Beta(1, 1)']"),
        ("define:\n  x: [1, 2] * 2", "2:14", "x: '[1, 2] * 2'"),
        ('queries: [P(r["B"] > 0.5), mean(p)]', "1:20", "['P(r[\"B\"] > 0.5)', mean(p)]"),
        ("prior:\n\tp: Beta(1, 1)", "2:1", "Indent with spaces"),
        ("prior:\n  p = Beta(1, 1)", "2:3", "  p: Beta(1, 1)"),
        ("prior:\n  p ~ Beta(1, 1)\n  q: Beta(1, 1)", "2:3", "  p: Beta(1, 1)"),
        ("prior:\n  p:Beta(1, 1)", "2:3", "space after the colon"),
        ("prior\n  p: Beta(1, 1)", "1:1", "with a colon"),
        ("prior:\n  p: ~ Beta(1, 1)", "2:6", "Leave out the `~`"),
        ("prior:\n  p: Beta(1, 1\nby: a", "2:10", "never closed"),
        ("prior:\n  p: Normal(0, sd: 1)", "2:18", "sd=1"),
        ("prior:\n  p: !!python/name:os.getcwd", "2:6", "YAML tag"),
        ('define:\n  q: r["a #1"]', "2:6", "q: 'r[\"a #1\"]'"),
        ("title: A: b", "1:9", "title: 'A: b'"),
        ("data:\n  y: [1, 2\nby: a", "2:6", "never closed"),
        ("data:\n  y: [1, 2]]", "2:12", "closes nothing"),
        ("data:\n  y: [1,, 2]", "2:9", "value is missing"),
        ("data:\n  t: my.csv", "2:6", 'read("my.csv")'),
        ("data: [1, 2]", "1:7", "y: [1, 0, 1]"),
        ('data: "C:\\data.csv"', "1:10", "backslash"),
        ('{"title": "a"\n "by": "b"}', "2:2", "comma is missing"),
        ("define:\n    a: 1\n  b: 2", "3:3", "indentation"),
        ("define:\n  a:\n  b: 2", "2:5", "value is missing"),
        ("setings:\n  seed: 1", "1:1", "`settings`"),
        ("models:\n  m:\n    wieght: 1", "3:5", "`weight`"),
        ("title: a\nTitle: b", "2:1", "duplicate"),
        ("likelihood:\n  y: A(1)\n  y: B(1)", "3:3", "list them"),
        ('prior:\n  p[1]: A(1)\n  p["1"]: A(1)', "3:3", "already given on line 2"),
        ("define: &a {b: *a}", "1:16", "anchor"),
        ("title: a\n---\ntitle: b", "3:1", "second YAML document"),
        ("prior p ~ Beta(1, 1)", "1:1", "`.bayes`"),
        ("```yaml\ntitle: a\n```", "1:1", "Markdown fence"),
        ('{\n  // why\n  "title": "a"\n}', "2:3", "starts with `#`"),
        ("models:\n  m:\n    weight:", "3:12", "value is missing"),
        ("# nothing", "1:1", "empty"),
    ],
)
def test_yaml_syntax_error_has_location_and_fix(text, expected_location, expected_text):
    message = str(capture_parse_error("a.yaml", text))
    assert message.startswith(f"a.yaml:{expected_location}:")
    assert expected_text in message


@pytest.mark.parametrize(
    ("text", "expected_location", "expected_text"),
    [
        ("prior p = Beta(1, 1)", "1:9", "expected `~`"),
        ("prio p ~ Beta(1, 1)", "1:1", "`prior`"),
        ("p ~ Beta(1, 1)", "1:1", "Begin the line with"),
        ("define a <- 3", "1:10", "`=`"),
        ("query P(a && b)", "1:11", "`and`"),
        ("query P(a | b)", "1:11", "given="),
        ("query P(a = 1 = b)", "1:15", "`==`"),
        ("query P(a > 5%)", "1:14", "0.05"),
        ("query r[“B”]", "1:9", "straight quotes"),
        ("query 2x", "1:8", "2 * x"),
        ("query 1e999", "1:7", "`inf`"),
        ("query f(a=1, a=2)", "1:14", "twice"),
        ("query f(a=1, 2)", "1:14", "without a name"),
        ("query f(a]", "1:10", "does not match"),
        ('query P(r["B] > 1)\nquery r["A"]', "1:11", "quote is never closed"),
        ("prior p ~ Beta(1,\nlikelihood y ~ B(p)", "1:15", "never closed"),
        ("data f.csv", "1:6", "in quotes"),
        ("data y = [2024-01-31]", "1:11", '"2024-01-31"'),
        ("model a { weight 1", "1:1", "never closed"),
        ("model a {\nquery x\n}", "2:1", "inside the model"),
        ("weight 2", "1:1", "outside any model"),
        ('title "a"; title "b"', "1:18", "duplicate title"),
        ("model a {}; model a {}", "1:19", "duplicate model"),
        ("set seed = 1; set seed = 2", "1:19", "duplicate setting"),
    ],
)
def test_bayes_syntax_error_has_location_and_fix(text, expected_location, expected_text):
    message = str(capture_parse_error("a.bayes", text))
    assert message.startswith(f"a.bayes:{expected_location}:")
    assert expected_text in message


def test_independent_errors_are_reported_together():
    bayes_error = capture_parse_error("a.bayes", "define a = (1\ndefine b = 2\ndefine b = 3\nqery a\nquery 5%")
    yaml_error = capture_parse_error("a.yaml", "define:\n  a: (1\n  b: 2\n  b: 3\nqery: a\nqueries: 5%")
    assert [error.span.line for error in bayes_error.errors] == [1, 3, 4, 5]
    assert [error.span.line for error in yaml_error.errors] == [2, 4, 5, 6]
    assert len(capture_parse_error("a.bayes", "query 5%\n" * 1000).errors) == MAX_REPORTED_ERRORS


EXPONENTIAL_ALIASES = "data:\n  a0: &a0 [1]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
NESTED_ALIASES = "data:\n  a0: &a0 [1]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100))
OVERSIZED_SPECS = {
    "brackets": "query " + "(" * 100_000,
    "lists": "data y = " + "[" * 100_000,
    "signs": "query " + "-" * 2000 + "1",
    "powers": "query 2" + "^2" * 2000,
    "indices": "query a" + "[1]" * 2000,
    "terms": "query 1" + "+1" * MAX_TOKENS,
    "flow": "data: " + "[" * 100_000,
    "block": "data:\n" + "- " * 100_000,
    "alias size": EXPONENTIAL_ALIASES,
    "alias depth": NESTED_ALIASES,
}


@pytest.mark.parametrize("name", OVERSIZED_SPECS)
def test_parse_spec_above_limit_raises(name):
    assert "which is the limit" in capture_parse_error("spec", OVERSIZED_SPECS[name]).cause


def test_error_late_in_long_list_has_exact_span():
    text = "data y = [" + "1, " * MAX_TOKENS + "2 3]"
    assert capture_parse_error("a.bayes", text).span.start == text.index("3")


def test_parse_spec_mapping_cyclic_input_raises():
    mapping = {}
    mapping["data"] = mapping
    with pytest.raises(SpecError, match="nested"):
        parse_spec_mapping(mapping)


def test_read_spec_unreadable_file_raises(tmp_path):
    with open(tmp_path / "large.yaml", "wb") as file:
        file.truncate(MAX_SPEC_BYTES + 1)
    for name, expected_text in [
        ("large.yaml", "larger than 32 MB"),
        ("absent.yaml", "no such file"),
        ("", "directory"),
    ]:
        with pytest.raises(SpecError, match=expected_text):
            read_spec(tmp_path / name)


@pytest.mark.parametrize("template", ["data y = {}\ndefine s = {}", "data:\n  y: {}\ndefine:\n  s: {}"])
def test_parse_spec_long_list_and_sum_are_within_limits(template):
    values = list(range(-50_000, 50_000))
    spec = parse_spec(SourceDocument("spec", template.format(values, " + ".join(f"b{n} * x{n}" for n in range(500)))))
    assert [item.value for item in spec.data[0].value.items] == values
    assert len(spec.sections.definitions[0].value.operands) == 500
