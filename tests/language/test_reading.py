"""Parsing of both spec formats, from text, files and Python values."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import yaml

from bayesspec.errors import SourceDocument, SpecError
from bayesspec.language import (
    build_json_schema,
    convert_spec_format,
    format_bayes_spec,
    format_expression,
    parse_expression,
    parse_saved_prior,
    parse_spec,
    parse_spec_mapping,
    read_spec,
)
from bayesspec.language.grammar import prepare_cache_path

YAML = """\
# The question
title: Größe in €  # short
data: my visits/*.csv
prior:
  # Flat
  rate[variant]: Beta(1, 1)
likelihood:
  Order value: Exponential(rate=rate[variant]) if bought  # buyers only
models:
  fixed:  # no unknowns
    weight: 2
queries:
  - P(rate["#1"] > 0.5)
  - lift: interval(rate["B"] / rate["A"] - 1, method=hpd)
sinks:
  - console
settings:
  seed: 1
# The end
"""
BAYES = """\
# The question
title "Größe in €"  # short
data "my visits/*.csv"
# Flat
prior rate[variant] ~ Beta(1, 1)
likelihood `Order value` ~ Exponential(rate=rate[variant]) if bought  # buyers only
model fixed {  # no unknowns
  weight 2
}
query P(rate["#1"] > 0.5)
query lift = interval(rate["B"] / rate["A"] - 1, method=hpd)
sink console
set seed = 1
# The end
"""
JSON = json.dumps(yaml.safe_load(YAML), indent="\t", ensure_ascii=False)


def parse_text(text):
    return parse_spec(SourceDocument("spec", text))


def test_formats_parse_equally_and_convert_with_comments():
    assert parse_text(YAML) == parse_text(BAYES) == parse_text(JSON) == parse_spec_mapping(yaml.safe_load(YAML))
    assert convert_spec_format(SourceDocument("a.yaml", YAML)) == BAYES
    assert convert_spec_format(SourceDocument("a.bayes", BAYES)) == YAML


@pytest.mark.parametrize(
    ("source_text", "expected"),
    [
        (
            "data: {y: [1e-3, -2, no, NA, null, '\"7\"', 007, 12e456]}",
            'data y = [1e-3, -2, "no", "NA", "", "7", 007, "12e456"]',
        ),
        ("data y = [a, (-1), [true]]", 'data y = ["a", -1, ["true"]]'),
        ("data: sql('db', \"select 1\")", 'data sql("db", "select 1")'),
        ("data: year=2024/*.csv", 'data "year=2024/*.csv"'),
        ("data: C:\\new\\a (1).csv", 'data "C:\\\\new\\\\a (1).csv"'),
        ('define: {a: "b + c", d: \'"e"\', f: [on, -1]}', 'define a = b + c\ndefine d = "e"\ndefine f = [on, -1]'),
        ("BY: Order type, t.region", "by `Order type`\nby t.region"),
        ("By Order type", "by `Order type`"),
        ("define:\n  `a b`: `c d` ** 2", "define `a b` = `c d`^2"),
        (
            "likelihood:\n  Price [€]:\n  - A(1)\n  - B(2)",
            "likelihood `Price [€]` ~ A(1)\nlikelihood `Price [€]` ~ B(2)",
        ),
        (
            'prior:\n- a.yaml\n- p["A, B", -1, Order type]: B(1)',
            'prior "a.yaml"\nprior p["A, B", -1, `Order type`] ~ B(1)',
        ),
        ("define: &d {a: 1, b: 2}\nsettings: {<<: *d, b: 3}", "define a = 1\ndefine b = 2\nset a = 1\nset b = 3"),
        ("define:\n\xa0\xa0a:\xa01", "define a = 1"),
        ("data data = 1; define prior = weight + set", "data data = 1\ndefine prior = weight + set"),
        ("query query = prior(model)", "query query = prior(model)"),
        ("query P(a >  # why\n  1)", "query P(a > 1)"),
        ("model model\n{ weight weight }", "model model {\n  weight weight\n}"),
        (json.dumps({"$schema": "s.json", "title": "😀"}), 'title "😀"'),
    ],
)
def test_parse_spec_shorthand_formats_to_canonical_text(source_text, expected):
    assert format_bayes_spec(parse_text(source_text)) == expected + "\n"


def test_format_expression_omits_redundant_parentheses():
    source_text = "((-(2^2)) + ((-2)^(3^2)) * (a - (b - c))) < (1)"
    assert format_expression(parse_expression(SourceDocument("", source_text))) == "-2^2 + (-2)^3^2 * (a - (b - c)) < 1"


@pytest.mark.parametrize(
    "value",
    [
        'f("é😀", target)',
        "f(1,\n    target)",
        "'f(''a'', target)'",
        '"f(\\"\\u00e9\\",\\n\\x20 \\\n    target)"',
        ">-  # target\n    f(1,\n\n    target)",
        "|\n    f(`a b`,\n      target)",
        "&target f(1, target)",
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_span_in_any_yaml_scalar_style_locates_source_text(value, line_end):
    text = f"\ufefftitle: Größe 😀\ndefine:\n  a: {value}\n".replace("\n", line_end)
    span = parse_text(text).sections.definitions[0].value.arguments[1].span
    assert (span.start, span.text) == (text.rindex("target"), "target")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("name", "text"), [("a.YML", YAML), ("a.Bayes", BAYES), ("a.json", JSON)])
def test_read_spec_windows_encodings_and_crlf_parse_equally(tmp_path, encoding, name, text):
    (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    assert read_spec(tmp_path / name) == parse_text(BAYES)


def test_parse_spec_mapping_numpy_values_match_literals():
    data = {"y": np.array([[1.5, np.nan]]), "n": np.int64(3), "arm": np.array(["a, b", "null"]), "f": (True, None)}
    spec = parse_spec_mapping({"data": data, "prior": Path("a.yaml")})
    assert spec == parse_text(
        'data y = [[1.5, ""]]; data n = 3; data arm = ["a, b", "null"]; data f = [true, ""]; prior "a.yaml"'
    )


def test_parse_spec_mapping_unsupported_type_raises():
    with pytest.raises(SpecError, match="type `set`"):
        parse_spec_mapping({"data": {"y": {1, 2}}})


def test_parse_saved_prior_returns_other_keys_as_metadata():
    text = 'format: 1\nsaved_from: {title: "2", rows: [3, a]}\ndefine: {k: 2}\nprior:\n  p["A"]: Beta(3, k)\n'
    sections, metadata = parse_saved_prior(SourceDocument("saved.yaml", text))
    assert sections == parse_text('define k = 2; prior p["A"] ~ Beta(3, k)').sections
    assert metadata == {"format": 1, "saved_from": {"title": "2", "rows": [3, "a"]}}


def test_json_schema_accepts_spec_and_rejects_misspelled_section():
    jsonschema.validate(yaml.safe_load(YAML), build_json_schema())
    with pytest.raises(jsonschema.ValidationError, match="priors"):
        jsonschema.validate({"priors": {}}, build_json_schema())


def test_grammar_cache_in_world_writable_directory_is_disabled(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    directory = Path(prepare_cache_path()).parent
    assert directory.is_relative_to(tmp_path)
    directory.chmod(0o777)
    assert prepare_cache_path() is None
