"""Schemas made at random, most of them odd: each is either refused, or holds for everything that is sampled."""

import json
import random

import jsonschema
import pytest

from ninfer.chat.request import Constraint
from ninfer.errors import RequestError

from .rig import guide, sample, text_of, tool
from .test_calls import ONE_CALL, parsed

TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
DATA = ["", "a", "10", "null", "True", "[", " b\n", 0, 1, -2.5, True, False, None, [], [1], {}, {"a": "b"}]


def random_schema(chance, depth=0):
    if chance.random() < 0.05:
        return chance.random() < 0.7

    def inner():
        return random_schema(chance, depth + 1)

    makers = {
        "type": lambda: chance.choice([chance.choice(TYPES), chance.sample(TYPES, 2)]),
        "enum": lambda: chance.sample(DATA, 3),
        "const": lambda: chance.choice(DATA),
        "default": lambda: chance.choice(DATA),
        "pattern": lambda: chance.choice(["a", "^a*$", r"^\d", "b$|^1", "^$"]),
        "minLength": lambda: chance.randrange(3),
        "maxLength": lambda: chance.randrange(4),
        "minimum": lambda: chance.randrange(-3, 3),
        "maximum": lambda: chance.randrange(20),
        "maxItems": lambda: chance.randrange(3),
        "required": lambda: ["a"],
    }
    if depth < 2:
        makers |= {keyword: lambda: [inner(), inner()] for keyword in ("anyOf", "allOf", "oneOf")}
        makers |= {"items": inner, "additionalProperties": inner, "properties": lambda: {"a": inner()}}
    if depth < 1:
        makers["$ref"] = lambda: "#/$defs/shared"
    keywords = chance.sample([*makers, *["type"] * 6], chance.randrange(4))
    return {keyword: makers[keyword]() for keyword in keywords}


def wishes_and_reader(form, schema):
    if form == "answer":
        return {"constraint": Constraint("json_schema", schema)}, lambda tokens: json.loads(text_of(tokens))
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    return {"tools": tools, "tool_choice": ONE_CALL, "call_format": form}, lambda tokens: parsed(tokens, tools)[0][1]


def object_schema(chance):
    properties = {name: random_schema(chance) for name in "ab"}
    return tool("f", properties, ["a"], **{"$defs": {"shared": random_schema(chance, 1)}})["function"]["parameters"]


@pytest.mark.parametrize("form", ["answer", "xml", "json"])
def test_a_schema_that_is_accepted_holds(form):
    checked = 0
    for seed in range(250):
        schema = object_schema(random.Random(seed))
        wishes, read = wishes_and_reader(form, schema)
        try:
            accepted = guide(**wishes)
        except RequestError:
            continue
        if tokens := sample(accepted, seed, limit=200):
            jsonschema.validate(read(tokens), schema)
            checked += 1
    assert checked > 180


@pytest.mark.parametrize("form", ["answer", "xml", "json"])
def test_a_malformed_schema_is_at_worst_refused(form):
    outcomes = set()
    for seed in range(300):
        chance = random.Random(seed)
        places = [schema := object_schema(chance)]
        for place in places:
            children = place.values() if isinstance(place, dict) else place
            places += [child for child in children if isinstance(child, dict | list) and child not in DATA]
        keyword = chance.choice(
            ["$ref", "$id", "type", "enum", "required", "properties", "allOf", "format", "maxLength"]
        )
        chance.choice([place for place in places if isinstance(place, dict)])[keyword] = chance.choice(DATA)
        try:
            guide(**wishes_and_reader(form, schema)[0])
            outcomes.add("accepted")
        except RequestError:
            outcomes.add("refused")
    assert outcomes == {"accepted", "refused"}
