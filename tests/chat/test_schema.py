import pytest

from ninfer.chat.schema import argument_types

EVERYTHING = "array boolean null number object string"
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
DEFINITIONS = {
    "zip": STRING,
    "a/b c": INTEGER,
    "tree": {"anyOf": [INTEGER, {"$ref": "#/$defs/tree"}, {"type": "array", "items": {"$ref": "#/$defs/tree"}}]},
    "loop": {"$ref": "#/$defs/loop"},
}


def kinds(parameters, name="x"):
    return " ".join(sorted(argument_types(parameters).of(name).kinds))


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (STRING, "string"),
        ({"type": "STRING"}, "string"),
        ({"type": "dict"}, "object"),
        ({"type": ["integer", "null"]}, "null number"),
        ({"type": "boolean", "nullable": True}, "boolean null"),
        ({"enum": ["1", "2"]}, "string"),
        ({"enum": [1, True, None]}, "boolean null number"),
        ({"const": None}, "null"),
        ({"type": ["string", "number"], "const": "1"}, "string"),
        ({"anyOf": [STRING, {"type": "null"}]}, "null string"),
        ({"oneOf": [{"const": 1}, {"oneOf": [{"type": "array"}, False]}]}, "array number"),
        ({"allOf": [{"type": ["string", "integer"]}, {"description": "?"}, {"$ref": "#/$defs/zip"}]}, "string"),
        ({"$ref": "#/$defs/a~1b%20c"}, "number"),
        ({"$ref": "#/$defs/tree"}, "array number"),
        ({"$ref": "#/$defs/tree/anyOf/0"}, "number"),
        ({"$ref": "#"}, "object"),
        ({"properties": {}}, "object"),
        ({"items": {}}, "array"),
        ({"pattern": "^[0-9]+$"}, "string"),
        ({"minimum": 0}, "number"),
        ({"default": "8080"}, "string"),
        *[
            (unclear, EVERYTHING)
            for unclear in [
                {},
                True,
                False,
                "string",
                {"type": [{}], "enum": 3, "anyOf": "x", "$ref": 1},
                {"$ref": "#/$defs/loop"},
                {"$ref": "#/no/such/place"},
                {"$ref": "other.json"},
                {"allOf": [STRING, INTEGER]},
            ]
        ],
    ],
)
def test_an_arguments_type_is_found_however_it_is_written(schema, expected):
    assert kinds({"type": "object", "properties": {"x": schema}, "$defs": DEFINITIONS}) == expected


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        (None, EVERYTHING),
        ({"properties": []}, EVERYTHING),
        ({"additionalProperties": STRING}, "string"),
        ({"additionalProperties": STRING, "properties": {"x": INTEGER}}, "number"),
        ({"patternProperties": {"(": INTEGER}}, "number"),
        ({"$ref": "#/definitions/it", "definitions": {"it": {"properties": {"x": STRING}}}}, "string"),
        ({"allOf": [{"properties": {"x": STRING}}, {"properties": {"x": {}}}, {"$ref": "#"}]}, "string"),
        ({"oneOf": [{"properties": {"x": STRING}}, {"properties": {"x": {"type": "array"}}}]}, "array string"),
        ({"if": {}, "then": {"properties": {"x": STRING}}}, "string"),
    ],
)
def test_an_argument_is_found_wherever_it_is_declared(parameters, expected):
    assert kinds(parameters) == expected


@pytest.mark.parametrize(("links", "expected"), [(25, "string"), (5000, EVERYTHING)])
def test_references_that_double_at_each_step_are_read_once_and_not_without_end(links, expected):
    chain = {str(i): {"anyOf": [{"$ref": f"#/$defs/{i + 1}"} for _ in range(2)]} for i in range(links)}
    assert kinds({"properties": {"x": {"$ref": "#/$defs/0"}}, "$defs": {**chain, str(links): STRING}}) == expected
