"""Build the JSON Schema of the YAML format, for completion and validation in editors."""

from typing import Any

type JsonSchema = dict[str, Any]

_STRING_SCHEMA: JsonSchema = {"type": "string"}
_NULL_SCHEMA: JsonSchema = {"type": "null"}
_EXPRESSION_SCHEMA: JsonSchema = {"$ref": "#/definitions/expression"}


def build_json_schema() -> JsonSchema:
    """Return the schema of a YAML spec, with a description of each section. It does not validate expressions."""
    model_sections = {
        "define": _build_section_schema(
            "Constants, derived columns and derived parameters, such as `odds: p / (1 - p)`.",
            _build_mapping_schema(_EXPRESSION_SCHEMA),
        ),
        "prior": _build_section_schema(
            "Each unknown and its distribution, such as `p: Beta(1, 1)`. `p[column]` declares one for each level. "
            "A path names priors that the `prior` sink saved.",
            _build_mapping_schema(_STRING_SCHEMA),
            _STRING_SCHEMA,
        ),
        "likelihood": _build_section_schema(
            "Each observed name and its distribution, such as `y: Bernoulli(p)`. A trailing `if condition` limits "
            "the line to those rows, and a list gives one name several lines.",
            _build_mapping_schema(
                {"anyOf": [_STRING_SCHEMA, {"type": "array", "items": _STRING_SCHEMA, "minItems": 1}]}
            ),
        ),
    }
    weight = {"description": "The model's prior weight, 1 unless given.", "type": ["number", "string"]}
    model = {
        "type": ["object", "null"],
        "properties": model_sections | {"weight": weight},
        "additionalProperties": False,
    }
    settings = {
        "seed": {"description": "The seed of random draws. It has a fixed default.", "type": ["integer", "string"]},
        "engine": {
            "description": "Forces one method, as a cross-check.",
            "type": "string",
            "examples": ["exact", "quadrature", "sampling"],
        },
        "draws": {"description": "How many draws to take when sampling.", "type": ["integer", "string"]},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "bayesspec",
        "description": "Data, a model, and the questions to answer.",
        "type": "object",
        "additionalProperties": False,
        "properties": {
            "$schema": {"description": "Where an editor finds this schema.", **_STRING_SCHEMA},
            "title": {"description": "The heading of the results.", "type": ["string", "number", "null"]},
            "data": _build_section_schema(
                "The path of one table, whose columns become names. Or names, each with a number, a list, "
                "`summary(…)`, `read(…)` or `sql(…)`.",
                _build_mapping_schema({"$ref": "#/definitions/data"}),
                _STRING_SCHEMA,
            ),
            "by": _build_section_schema(
                "Columns. The whole spec is answered once for each group of rows.", _STRING_SCHEMA
            ),
            **model_sections,
            "models": _build_section_schema(
                "Rival models. Each starts from the top-level sections, and adds or replaces entries by name.",
                _build_mapping_schema(model),
            ),
            "queries": _build_section_schema(
                "The questions, named or in a list, such as `P(p > 0.5)`. With none, every unknown's posterior.",
                _build_mapping_schema(_EXPRESSION_SCHEMA),
                _STRING_SCHEMA,
            ),
            "sinks": _build_section_schema(
                'Where the answers go, such as `console` or `html("report.html")`.', _STRING_SCHEMA
            ),
            "settings": _build_section_schema(
                "`seed`, `engine` and `draws`.", _build_mapping_schema(_EXPRESSION_SCHEMA) | {"properties": settings}
            ),
        },
        "definitions": {
            "expression": {"type": ["string", "number", "boolean", "array"], "items": _EXPRESSION_SCHEMA},
            "data": {"type": ["string", "number", "boolean", "null", "array"], "items": {"$ref": "#/definitions/data"}},
        },
    }


def _build_mapping_schema(value_schema: JsonSchema) -> JsonSchema:
    """Return the schema of a mapping with arbitrary keys, whose values match `value_schema`."""
    return {"type": "object", "additionalProperties": value_schema}


def _build_section_schema(description: str, *value_schemas: JsonSchema) -> JsonSchema:
    """Return the schema, with `description`, of a section that is one of `value_schemas`, a list of them, or null."""
    return {
        "description": description,
        "anyOf": [*value_schemas, {"type": "array", "items": {"anyOf": [*value_schemas]}}, _NULL_SCHEMA],
    }
