"""Tool calls: framing and names for every tool, and the schema for a strict one."""

import ipaddress
import itertools
import json
import re
import uuid
from datetime import date, datetime, time

import jsonschema
import pytest

from ninfer.chat.parser import ReplyParser
from ninfer.chat.prompt import Prompt
from ninfer.chat.request import ToolChoice
from ninfer.chat.schema import argument_types
from ninfer.engine.request import Update
from ninfer.errors import RequestError

from .rig import STOPS, accepts, follows, guide, json_call, samples, text_of, tokenizer, tool, xml_call

FORMS = {"xml": xml_call, "json": json_call}
STRING = {"type": "string"}
ONE_CALL = ToolChoice("required", parallel=False)
READ = tool("read", {"path": STRING, "limit": {"type": "integer"}}, ["path"])
STRICT_READ = tool("read", {"path": STRING, "limit": {"type": "integer"}, "all": {"type": "boolean"}}, ["path"], True)

# With every keyword that Claude Code's tools use.
AGENT = tool(
    "agent",
    {
        "prompt": {"type": "string", "description": "Anything"},
        "mode": {"type": "string", "enum": ["fast", "10", "a\nb"], "default": "fast"},
        "id": {"allOf": [{"type": "string", "pattern": "^[a-f]+$"}, {"pattern": "a|bb"}]},
        "title": {"type": "string", "minLength": 2, "maxLength": 6},
        "url": {"type": "string", "format": "uri"},
        "timeout": {"type": "integer", "exclusiveMinimum": 0, "maximum": 9007199254740991},
        "force": {"type": "boolean"},
        "lines": {"type": "array", "items": {"type": "number", "minimum": -9.5, "maximum": 99}, "maxItems": 2},
    },
    ["id", "timeout"],
    strict=True,
    additionalProperties=False,
    **{"$schema": "https://json-schema.org/draft/2020-12/schema"},
)
ODD_VALUES = [
    {"type": ["string", "null"]},
    {"type": ["string", "integer"]},
    {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
    {"anyOf": [STRING, {"type": "array", "items": {"type": "null"}}, {"const": True}]},
    {"enum": ["None", "1", 2, None, [1], False]},
    {"oneOf": [{"type": "integer", "minimum": 5}, {"type": "boolean"}]},
    {"type": "string", "nullable": True},
    {"pattern": "^a"},
    {"minimum": 70},
    {"const": ""},
    {"$ref": "#/$defs/tree"},
    {"type": "array", "items": {"$ref": "#/properties/b"}},
    {},
    True,
]


def parsed(tokens, tools):
    types = {entry["function"]["name"]: argument_types(entry["function"]["parameters"]) for entry in tools}
    parser = ReplyParser(tokenizer(), Prompt([0], "closed", types), STOPS)
    parser.feed(Update(tokens, 0, 0, "stop"))
    reply = parser.reply()
    assert (reply.finish_reason, reply.content) == ("tool_calls", "")
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


def read_markup(text, form):
    """One call's name and pairs, read without the product's parser."""
    if form == "json":
        body = re.fullmatch("<tool_call>\n(.*)\n</tool_call>", text, re.DOTALL)[1]
        [(_, name), (_, pairs)] = json.loads(body, object_pairs_hook=list)
        return name, pairs
    name, body = re.fullmatch("<tool_call>\n<function=(\\w+)>\n(.*)</function>\n</tool_call>", text, re.DOTALL).groups()
    pattern = r"<parameter=([^>]+)>\n(.*?)\n?</parameter>\s*(?=<parameter=|\Z)"
    assert not re.sub(pattern, "", body, flags=re.DOTALL)
    return name, re.findall(pattern, body, re.DOTALL)


@pytest.mark.parametrize("form", FORMS)
def test_sampled_calls_are_framed_and_name_a_tool(form):
    tools = [READ, tool("read_all"), tool("bash")]
    names = set()
    for tokens in samples(60, tools=tools, tool_choice=ONE_CALL, call_format=form):
        name, pairs = read_markup(text_of(tokens), form)
        [(parsed_name, arguments)] = parsed(tokens, tools)
        assert (parsed_name, set(arguments)) == (name, {key for key, _ in pairs})
        names.add(name)
    assert names == {"read", "read_all", "bash"}


@pytest.mark.parametrize(("word", "allowed"), [("true", True), ("True", True), ("TRUE", False), ("None", False)])
def test_a_strict_boolean_may_be_spelled_as_any_template_spells_it(word, allowed):
    assert accepts(xml_call("read", ("path", "a"), ("all", word)), tools=[STRICT_READ]) == allowed


@pytest.mark.parametrize("form", FORMS)
def test_sampled_strict_calls_match_the_schema(form):
    schema, seen = AGENT["function"]["parameters"], set()
    for tokens in samples(60, tools=[AGENT], tool_choice=ONE_CALL, call_format=form):
        _, pairs = read_markup(text_of(tokens), form)
        bare = {"prompt", "mode", "id", "title", "url"}
        arguments = {key: value if form == "json" or key in bare else json.loads(value.lower()) for key, value in pairs}
        assert len(arguments) == len(pairs)
        jsonschema.validate(arguments, schema)
        assert parsed(tokens, [AGENT]) == [("agent", arguments)]
        seen |= set(arguments)
    assert seen == set(schema["properties"])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("value", ODD_VALUES, ids=json.dumps)
def test_the_parser_reads_a_strict_value_as_a_valid_one(value, form):
    tree = {"type": "object", "properties": {"left": {"$ref": "#/$defs/tree"}}, "additionalProperties": False}
    odd = tool("f", {"a": value, "b": {"type": "null"}, "never": False}, ["a"], True, **{"$defs": {"tree": tree}})
    validator = jsonschema.Draft202012Validator(odd["function"]["parameters"])
    for tokens in samples(15, tools=[odd], tool_choice=ONE_CALL, call_format=form):
        [(_, arguments)] = parsed(tokens, [odd])
        validator.validate(arguments)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("date", date.fromisoformat),
        ("time", time.fromisoformat),
        ("date-time", datetime.fromisoformat),
        ("ipv4", ipaddress.IPv4Address),
        ("ipv6", ipaddress.IPv6Address),
        ("uuid", uuid.UUID),
        ("email", re.compile(r"[^@\s]+@[\w.-]+").fullmatch),
        ("hostname", re.compile(r"[A-Za-z0-9.-]{1,253}").fullmatch),
        ("uri", re.compile(r"[A-Za-z][\w+.-]*:[!-~]+").fullmatch),
        ("duration", re.compile(r"P(\d+[YMWD])*(T(\d+[HMS])+)?").fullmatch),
    ],
)
def test_formats_hold_in_raw_strings(name, read):
    tools = [tool("f", {"a": {"type": "string", "format": name}}, ["a"], True)]
    for tokens in samples(8, tools=tools, tool_choice=ONE_CALL):
        assert read(parsed(tokens, tools)[0][1]["a"]) is not None


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": "b+"}, "abbc", "ac"),
        ({"pattern": "^a|[|(]b$"}, "x|b", "xa"),
        ({"pattern": r"^\d\$"}, "1$ each", "٣$"),
        ({"minLength": 2, "maxLength": 3}, "狐<\n", "abcd"),
        ({"maxLength": 5000}, "<b>" * 50, "a\n</parameter>\nb"),
        ({"format": "uri"}, "https://example.com:8080/a%20b?q=1#top", "example com"),
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
    ],
)
def test_limits_on_a_raw_string(schema, good, bad):
    tools = [tool("f", {"a": STRING | schema}, ["a"], True)]
    assert accepts(xml_call("f", ("a", good)), tools=tools)
    assert not accepts(xml_call("f", ("a", bad)), tools=tools)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("read", [READ, STRICT_READ], ids=["loose", "strict"])
def test_arguments_come_in_any_order(read, form):
    for pairs in itertools.permutations([("limit", 3), ("path", "a.txt"), ("all", "true" if form == "xml" else True)]):
        assert accepts(FORMS[form]("read", *pairs), tools=[read], call_format=form)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "pairs",
    [[], [("limit", 3)], [("path", "a"), ("path", "b")], [("path", "a"), ("size", 1)], [("path", "a"), ("limit", 1.5)]],
    ids=["empty", "missing", "repeated", "undeclared", "mistyped"],
)
def test_only_a_strict_tool_checks_its_arguments(pairs, form):
    assert accepts(FORMS[form]("read", *pairs), tools=[READ], call_format=form)
    assert not accepts(FORMS[form]("read", *pairs), tools=[STRICT_READ], call_format=form)


@pytest.mark.parametrize("read", [READ, STRICT_READ], ids=["loose", "strict"])
@pytest.mark.parametrize(
    "value",
    [
        "",
        "  x = 1\n",
        "grep '</parameter>' a.txt",
        "<config>\n  <parameter>1</parameter>\n</config>",
        "<think></think> <tool_call>\n<function=f>\n<parameter=x> </tool_call> </function>",
        "\x00🦊</parameter",
    ],
)
def test_a_string_may_look_like_tags(read, value):
    assert accepts(xml_call("read", ("path", value), ("limit", 1)), tools=[read])


@pytest.mark.parametrize(
    "ending", ["</parameter><parameter=", "</parameter> \u00a0</function>", "</function></tool_call>"]
)
def test_a_json_string_cannot_end_the_strict_value_that_holds_it(ending):
    tools = [tool("f", {"a": {"type": "array"}}, ["a"], True)]
    assert not accepts(xml_call("f", ("a", f'["{ending}"]')), tools=tools)
    assert accepts(xml_call("f", ("a", f'["{ending[:-1]}", "</parameter><b>"]')), tools=tools)


def test_only_a_loose_value_may_have_the_closing_tag_on_a_line_of_its_own():
    call = xml_call("read", ("path", "a\n</parameter>\nb"))
    assert (accepts(call, tools=[READ]), accepts(call, tools=[STRICT_READ])) == (True, False)


@pytest.mark.parametrize("read", [READ, STRICT_READ], ids=["loose", "strict"])
def test_a_closing_tag_without_its_newline_still_ends_the_value(read):
    assert accepts(xml_call("read", ("path", "a.txt")).replace("txt\n", "txt"), tools=[read])


def test_a_strict_call_is_steered_to_a_missing_parameter_at_once():
    begun = "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n"
    tools = [tool("f", {"a": STRING, "b": STRING}, ["a", "b"], True)]
    assert follows(guide(tools=tools), begun + "<parameter=b")
    assert not follows(guide(tools=tools), begun + "</")


@pytest.mark.parametrize("form", FORMS)
def test_broken_framing_and_unknown_names_cannot_be_written(form):
    call = FORMS[form]("read", ("path", "a"))
    wishes = {"tools": [READ], "call_format": form}
    assert accepts(f"Let me look.\n\n{call}\n{call}", **wishes)
    for broken in (call.replace("read", "write"), call.removesuffix("</tool_call>"), call.replace("\n", "", 1)):
        assert not accepts(broken, **wishes)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("schema", [None, {"type": "strin", "pattern": "("}, {"$ref": "#"}, {"x": "y" * 2**21}], ids=id)
def test_the_schema_of_a_loose_tool_is_never_refused(schema, form):
    tools = [{"type": "function", "function": {"name": "mcp__a.b-c", "parameters": schema}}]
    assert accepts(FORMS[form]("mcp__a.b-c", ("any", "thing")), tools=tools, call_format=form)


@pytest.mark.parametrize("form", FORMS)
def test_strict_schemas_of_other_shapes(form):
    bare = {"type": "function", "function": {"name": "now", "strict": True}}
    base = {"$defs": {"base": {"properties": {"a": STRING}, "required": ["a"]}}, "allOf": [{"$ref": "#/$defs/base"}]}
    many = {f"p{number}": STRING for number in range(64)}
    tools = [bare, tool("merged", {"b": STRING}, strict=True, **base), tool("wide", many, many, True), READ]
    wishes, call = {"tools": tools, "call_format": form}, FORMS[form]
    assert accepts(call("now") + call("merged", ("b", "x"), ("a", "y")) + call("read", ("x", "y")), **wishes)
    assert accepts(call("wide", *((name, "x") for name in reversed(many))), **wishes)
    assert not accepts(call("now", ("a", "x")), **wishes)
    assert not accepts(call("merged", ("b", "x")), **wishes)


@pytest.mark.parametrize(
    ("keywords", "kind"),
    [
        ({"properties": {"a": {"type": "string", "pattern": "("}}}, "invalid"),
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, "unsupported"),
        ({"properties": {"a>b": STRING}}, "unsupported"),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, "unsupported"),
        ({"properties": {f"p{number}": STRING for number in range(65)}}, "unsupported"),
        ({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "unsupported"),
        ({"minProperties": 1}, "unsupported"),
        ({"required": ["a"], "additionalProperties": False}, "unsatisfiable"),
    ],
)
def test_a_strict_schema_that_cannot_be_enforced_is_refused(keywords, kind):
    with pytest.raises(RequestError) as caught:
        guide(tools=[READ, tool("f", strict=True, **keywords)])
    assert (caught.value.field, caught.value.code) == ("tools[1].function.parameters", f"{kind}_json_schema")


@pytest.mark.parametrize(
    ("wishes", "field"),
    [
        ({"tools": [READ], "tool_choice": ONE_CALL, "call_format": None}, "tool_choice"),
        ({"tools": [STRICT_READ], "call_format": None}, "tools"),
        ({"tools": [], "tool_choice": ONE_CALL}, "tool_choice"),
        ({"tools": [tool(name, strict=True, description="x" * 600_000) for name in "ab"]}, "tools"),
    ],
)
def test_other_refusals(wishes, field):
    with pytest.raises(RequestError) as caught:
        guide(**wishes)
    assert caught.value.field == field
