"""Parse YAML and .bayes specs into one abstract syntax tree (AST), and format that tree in either format."""

from bayesspec.language.conversion import convert_spec_format
from bayesspec.language.dict_reader import parse_spec_mapping
from bayesspec.language.expression_writer import format_expression
from bayesspec.language.loader import (
    detect_spec_format,
    parse_expression,
    parse_saved_prior,
    parse_spec,
    read_document,
    read_spec,
)
from bayesspec.language.quoting import format_identifier, format_string_literal
from bayesspec.language.schema import build_json_schema
from bayesspec.language.spec_writer import format_bayes_spec, format_yaml_spec

__all__ = [
    "build_json_schema",
    "convert_spec_format",
    "detect_spec_format",
    "format_bayes_spec",
    "format_expression",
    "format_identifier",
    "format_string_literal",
    "format_yaml_spec",
    "parse_expression",
    "parse_saved_prior",
    "parse_spec",
    "parse_spec_mapping",
    "read_document",
    "read_spec",
]
