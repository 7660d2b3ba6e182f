"""Structured output: what each kind of constraint lets through, and what is refused."""

import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer.chat.grammar import answers
from ninfer.chat.request import Constraint
from ninfer.errors import RequestError

from .rig import END, accepts, allowed, follows, guide, samples, spell, text_of

TREE = {
    "$defs": {"node": {"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}},
    "$ref": "#/$defs/node",
}
RECORD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "zone": {"type": "string", "minLength": 2, "maxLength": 5, "default": "eu"},
        "mode": {"enum": ["fast", "é", 3, None]},
        "id": {"allOf": [{"type": "string", "pattern": "^[a-f]+$"}, {"pattern": "a"}]},
        "timeout": {"type": "integer", "exclusiveMinimum": 0, "maximum": 9007199254740991, "format": "int64"},
        "day": {"type": "string", "format": "date"},
        "tags": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "uniqueItems": False},
        "env": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "number"}},
    },
    "required": ["zone", "id", "timeout"],
    "additionalProperties": False,
}


CHAIN = {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(12_000)} | {"12000": {}}}


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth - 1):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize("schema", [RECORD, TREE, {"type": ["number", "string"], "minimum": -2.5}, {}, True])
def test_whatever_is_sampled_matches_the_schema(schema):
    for tokens in samples(40, constraint=Constraint("json_schema", schema)):
        jsonschema.validate(json.loads(text_of(tokens)), schema)


def test_a_json_object_is_any_object():
    constraint = Constraint("json_object")
    assert all(isinstance(json.loads(text_of(tokens)), dict) for tokens in samples(30, constraint=constraint))
    assert accepts('{"a": [1, {"b": "\\u00e9\\ud83e\\udd8a 狐"}]}', constraint=constraint)
    assert not any(accepts(text, constraint=constraint) for text in ("[]", "```json\n{}\n```", "{} ", " {}", ""))


def test_properties_keep_the_order_of_the_schema():
    constraint = Constraint("json_schema", RECORD)
    assert accepts('{"zone": "eu", "id": "fa", "timeout": 9007199254740991}', constraint=constraint)
    assert not accepts('{"id": "fa", "zone": "eu", "timeout": 1}', constraint=constraint)


def test_whitespace_is_bounded_but_indented_json_fits():
    constraint = Constraint("json_schema", TREE)
    assert accepts(json.dumps([[[[None, []]]]], indent=4), constraint=constraint)
    for space in " \n\t":
        assert not follows(guide(constraint=constraint), "[[" + space * 50)
    assert not follows(guide(constraint=constraint), "[[" + "\n " * 2)


def test_a_schema_cannot_turn_its_own_enforcement_off():
    schema = {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}
    with pytest.raises(RequestError, match="uniqueItems"):
        guide(constraint=Constraint("json_schema", schema))


def test_data_that_looks_like_a_keyword_is_kept():
    schema = {"properties": {"format": {"const": {"format": "x"}}}, "required": ["format"], "type": "object"}
    assert accepts('{"format": {"format": "x"}}', constraint=Constraint("json_schema", schema))
    assert not accepts('{"format": {}}', constraint=Constraint("json_schema", schema))


@pytest.mark.parametrize("pattern", [r"\d{3}-\w+", "(yes|no)/é?", r"^a*$", "", r'"[^"]{0,4}"\n<think>'])
def test_a_regex_matches_the_whole_answer(pattern):
    for tokens in samples(20, constraint=Constraint("regex", pattern)):
        assert re.fullmatch(pattern, text_of(tokens), re.ASCII)


def test_every_choice_can_come_and_nothing_else():
    choices = ["a", "ab", "", 'say "/\\"', "🦊\n"]
    assert {text_of(tokens) for tokens in samples(80, constraint=Constraint("choice", choices))} == set(choices)


@settings(deadline=None, max_examples=60)
@given(st.text())
def test_a_choice_may_be_any_text(text):
    assert follows(guide(constraint=Constraint("choice", [text])), [*text.encode(), END])


def test_gbnf_may_be_recursive():
    constraint = Constraint("grammar", '# sums\nroot ::= term ("+" term)*\nterm ::= [0-9] | "(" root ")"')
    for tokens in samples(30, constraint=constraint):
        text, count = text_of(tokens), 1
        while count:
            text, count = re.subn(r"\(\d\)|\d\+\d", "0", text)
        assert re.fullmatch(r"\d", text)
    assert accepts("(1+(2))+3", constraint=constraint)


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', "cats", "cat"),
        (r'root ::= "\u00e9" [\u0041-\u0043] "\U0001F98A"', "éB🦊", "éD🦊"),
        ('root ::= "a" . "b"{2,3}', "a\nbb", "a\nb"),
    ],
)
def test_gbnf_reads_as_in_llama_cpp(source, good, bad):
    assert accepts(good, constraint=Constraint("grammar", source))
    assert not accepts(bad, constraint=Constraint("grammar", source))


@pytest.mark.parametrize(
    ("kind", "value", "code", "words"),
    [
        ("json_schema", {"type": "string", "pattern": "("}, "invalid_json_schema", "unclosed group"),
        ("json_schema", {"type": "strin"}, "invalid_json_schema", "strin"),
        ("json_schema", {"$ref": "#/nowhere"}, "invalid_json_schema", "nowhere"),
        ("json_schema", "object", "invalid_json_schema", "must be an object"),
        ("json_schema", {"const": float("nan")}, "invalid_json_schema", "not JSON"),
        ("json_schema", {"const": "\ud800"}, "invalid_json_schema", "Unicode"),
        ("json_schema", {"type": "string", "pattern": "(?=a)"}, "unsupported_json_schema", "look-around"),
        ("json_schema", {"not": {"type": "null"}}, "unsupported_json_schema", "not"),
        ("json_schema", {"$ref": "other.json"}, "unsupported_json_schema", "other.json"),
        ("json_schema", {"description": "x" * 2**20}, "unsupported_json_schema", "larger than 1048576"),
        ("json_schema", nested(101), "unsupported_json_schema", "100 levels"),
        ("json_schema", {"type": "integer", "minimum": 3, "maximum": 2}, "unsatisfiable_json_schema", "minimum"),
        ("json_schema", CHAIN, "unsupported_json_schema", "too deep"),
        ("json_schema", False, "unsatisfiable_json_schema", "nothing matches"),
        ("json_schema", {"$ref": "#"}, "unsatisfiable_json_schema", "nothing matches"),
        ("regex", "(", "invalid_regex", "unclosed group"),
        ("regex", r"(a)\1", "invalid_regex", "backreferences"),
        ("regex", r"[^\s\S]", "invalid_regex", "nothing matches"),
        ("regex", 3, "invalid_regex", "must be a string"),
        ("choice", [], "invalid_choice", "one or more"),
        ("choice", ["a", 1], "invalid_choice", "strings"),
        ("grammar", "".join(f'r{n} ::= "a"\n' for n in range(1001)), "invalid_grammar", "1000 rules"),
        ("grammar", 'rule ::= "a"', "invalid_grammar", "root"),
        ("grammar", "root ::= missing", "invalid_grammar", "missing"),
        ("grammar", 'root ::= "a', "invalid_grammar", "end of input"),
        ("grammar", 'root ::= root "a"', "invalid_grammar", "nothing matches"),
        ("grammar", "root ::= " + "(" * 5000, "invalid_grammar", "too deeply"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_cannot_be_enforced_is_refused_in_one_line(kind, value, code, words):
    with pytest.raises(RequestError, match=words) as caught:
        guide(constraint=Constraint(kind, value, "response_format"))
    assert (caught.value.field, caught.value.code) == ("response_format", code)
    assert re.fullmatch("response_format [^\n]{,400}", str(caught.value))


def test_large_schemas_are_within_the_limits():
    assert accepts("[[]]", constraint=Constraint("json_schema", nested(100)))
    cities = {"enum": [f"city {number}" for number in range(5000)]}
    assert accepts('"city 4999"', constraint=Constraint("json_schema", cities))
    wide = {"type": "object", "properties": {f"p{number}": {"type": "integer"} for number in range(500)}}
    assert accepts('{"p7": 1, "p499": 2}', constraint=Constraint("json_schema", wide))


def test_a_grammar_is_compiled_once_and_its_guides_are_independent(monkeypatch):
    compiled, rules = [], answers.RULES["regex"]
    monkeypatch.setitem(answers.RULES, "regex", lambda source: compiled.append(source) or rules(source))
    first = guide(constraint=Constraint("regex", "once[xy]"))
    first.advance(spell("once"))
    second = guide(constraint=Constraint("regex", "once[xy]"))
    assert (allowed(first), allowed(second), compiled) == (set(b"xy"), set(b"o"), ["once[xy]"])
