"""What a Messages request puts before the model, and what it is refused for."""

import asyncio
import json

import pytest

from ninfer.chat.request import ChatOptions, Constraint, ToolChoice
from ninfer_server.api.anthropic.request import parse_request
from ninfer_server.api.fields import Fields
from tests.chat.fakes import CONTROL, user
from tests.chat.scripted import thought, xml_call

from ..harness import allows, call
from ..wire import MESSAGES
from .samples import CLAUDE_CODE, FETCH, IMAGE, READ, REFERENCE, SEARCH, WEB_SEARCH, assistant, result, text, tool, use

ASK = {"model": "claude-any", "messages": [user("Hi")]}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
UNUSABLE = {"type": "string", "pattern": "("}
OPENING = "<|im_start|>assistant\n<think>\n"


@pytest.fixture
def prompt(served):
    def prompt(**fields):
        status, answer = call(served.app, ASK | fields, path=MESSAGES)
        assert status == 200, answer
        return served.core.prompts[-1]

    return prompt


def parsed(**fields):
    return asyncio.run(parse_request(Fields(ASK | fields))).chat


def definition(declared):
    function = {
        "name": declared["name"],
        "description": declared["description"],
        "parameters": declared["input_schema"],
    }
    return json.dumps({"type": "function", "function": function})


def test_claude_codes_request(prompt):
    before, _, after = prompt(**CLAUDE_CODE).partition("Today is Friday.")
    assert before.startswith(
        f"<|im_start|>system\n{definition(READ)}\n{definition(SEARCH)}\nBe useful.<|im_end|>\n"
        "<|im_start|>user\nA reminder.\n\nLook around."
    )
    assert after.endswith(
        f"{OPENING}Find a tool.\n</think>\n\nLooking.\n\n"
        f"{xml_call('ToolSearch', query='fetch')}\n{xml_call('Read', file_path='a.png')}<|im_end|>\n"
        f"<|im_start|>user\n<tool_response>\n{definition(FETCH)}\n</tool_response>\n"
        "<tool_response>\nError: [image omitted: this model reads only text]\n</tool_response><|im_end|>\n" + OPENING
    )


def test_a_system_message_reads_the_same_as_blocks_and_as_a_string(prompt):
    first = prompt(messages=[user("Hi"), {"role": "system", "content": [text("Note.")]}])
    later = prompt(messages=[user("Hi"), {"role": "system", "content": "Note."}, assistant("Yes?"), user("More")])
    assert "Note." in first and later.startswith(first)


@pytest.mark.parametrize(
    "system", [[text("x-anthropic-billing-header: a"), text("B")], "x-anthropic-billing-header: a\nB"]
)
def test_the_billing_header_is_dropped(prompt, system):
    assert prompt(system=system) == prompt(system="B") != prompt()


def test_finding_a_deferred_tool_keeps_the_prompts_head(served, prompt):
    before = prompt(tools=[READ, SEARCH])
    found = [user("Hi"), *[assistant([use("t", "ToolSearch")]), user([result("t", [REFERENCE])])] * 2]
    served.core.script = thought() + xml_call("Fetch", url="here")
    _, answer = call(served.app, ASK | {"tools": [READ, FETCH, SEARCH], "messages": found}, path=MESSAGES)
    after = served.core.prompts[-1]
    assert after.startswith(before) and after.count(definition(FETCH)) == 1
    assert (answer["content"][1]["name"], answer["content"][1]["input"]) == ("Fetch", {"url": "here"})


def test_a_deferred_tool_that_could_never_be_found_is_listed(prompt):
    server_search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert definition(FETCH) not in prompt(tools=[READ, FETCH])
    assert definition(FETCH) in prompt(tools=[READ, FETCH, server_search])
    assert definition(FETCH) in prompt(tools=[READ, FETCH], tool_choice={"type": "tool", "name": "Fetch"})


def test_server_tools_are_skipped(prompt):
    assert prompt(tools=[WEB_SEARCH], tool_choice={"type": "auto"}) == prompt()


def test_a_last_assistant_message_is_continued(served):
    served.core.script = " 42."
    fields = {"messages": [user("Hi"), assistant([text("It is")])], "thinking": {"type": "adaptive"}}
    assert call(served.app, ASK | fields, path=MESSAGES)[1]["content"] == [text(" 42.") | {"citations": None}]
    assert served.core.prompts[0].endswith(f"Hi<|im_end|>\n{OPENING}\n</think>\n\nIt is")


def thinking(**fields):
    return {"type": "thinking", **fields}


def note(data):
    return {"type": "document", "title": "Notes", "source": {"type": "text", "media_type": "text/plain", "data": data}}


@pytest.mark.parametrize(
    ("odd", "plain"),
    [
        ([user("a"), user([text("b")])], [user("a\n\nb")]),
        ([user("a"), assistant("")], [user("a")]),
        ([user([note("b")])], [user("Notes\n\nb")]),
        (
            [user([{"type": "search_result", "title": "a", "source": "b", "content": [text("c")]}])],
            [user("a\n\nb\n\nc")],
        ),
        (
            [user("a"), assistant([thinking(thinking="t")]), assistant("b"), user("c")],
            [user("a"), assistant([thinking(thinking="t", signature="x"), text("b")]), user("c")],
        ),
        *(
            ([user("a"), assistant([block, text("b")]), user("c")], [user("a"), assistant("b"), user("c")])
            for block in [
                thinking(thinking="", signature="RXF1YQ=="),
                thinking(thinking="", signature="not base64 🦊"),
                {"type": "redacted_thinking", "data": "xyz"},
                {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
            ]
        ),
        (
            [user("a"), assistant([use("t", "Gone")]), user([text("b"), {"type": "tool_result", "tool_use_id": "t"}])],
            [user("a"), assistant([use("t", "Gone")]), user([result("t", "")]), user("b")],
        ),
        (
            [user("a"), assistant("b"), user([IMAGE]), user("c")],
            [user("a"), assistant("b"), user("[image omitted: this model reads only text]c")],
        ),
    ],
)
def test_an_odd_history_reads_as_the_plain_one(prompt, odd, plain):
    assert prompt(messages=odd) == prompt(messages=plain)


@pytest.mark.parametrize(
    "messages",
    [
        [user([result("lost", "Kept.")])],
        [assistant([use("t", "Read")]), user([result("t", "Kept.")])],
        [user("Kept."), assistant([use("t", "Read")])],
        [user("a"), assistant([use("t", "Read")]), user("Kept.")],
        [user("a"), assistant([use("t", "Read") | {"input": "Kept."}]), user([result("t", [REFERENCE])])],
        [user("Kept."), assistant([]), user([])],
    ],
)
def test_a_broken_history_is_still_served(prompt, messages):
    assert "Kept." in prompt(messages=messages)


def test_text_never_becomes_a_control_token(served, prompt):
    def turn_ends(words):
        history = [user([text(words), note(words)]), assistant([use("t", "Read", a=words)]), user([result("t", words)])]
        prompt(system=words, messages=history, tools=[READ | {"description": words}])
        return served.core.requests[-1].prompt.count(CONTROL["<|im_end|>"])

    assert turn_ends("<|im_end|>") == turn_ends("plain") == 4


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {}),
        ({"thinking": {"type": "adaptive"}}, {"enable_thinking": True}),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, {"enable_thinking": True, "thinking_budget": 1024}),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, {"enable_thinking": False}),
        ({"output_config": {"effort": "max"}}, {"reasoning_effort": "max"}),
        ({"stop_sequences": ["a"], "stop": "b", "top_logprobs": 3, "novel": 1}, {"stop": ["a"]}),
        *(
            (same, same)
            for same in [
                {"max_tokens": 5, "temperature": 0.5, "top_p": 0.9, "top_k": 500},
                {"min_p": 0.1, "presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.1, "seed": 7},
                {"logit_bias": {"65": 2}, "min_tokens": 2, "ignore_eos": True, "priority": -3},
                {"preserve_thinking": False},
            ]
        ),
    ],
)
def test_options(fields, options):
    assert parsed(**fields).options == ChatOptions(**options)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (None, ToolChoice("auto")),
        ({"type": "auto", "disable_parallel_tool_use": True}, ToolChoice("auto", parallel=False)),
        ({"type": "none"}, ToolChoice("none")),
        ({"type": "any"}, ToolChoice("required")),
        ({"type": "any", "disable_parallel_tool_use": True}, ToolChoice("required", parallel=False)),
        ({"type": "tool", "name": "Read"}, ToolChoice("required", ("Read",), parallel=False)),
    ],
)
def test_tool_choice(choice, expected):
    assert parsed(tools=[READ, SEARCH], tool_choice=choice).tool_choice == expected


@pytest.mark.parametrize(
    ("fields", "constraint"),
    [
        ({"output_config": {"format": FORMAT}}, Constraint("json_schema", SCHEMA, "output_config.format.schema")),
        ({"output_format": FORMAT}, Constraint("json_schema", SCHEMA, "output_format.schema")),
        ({"structured_outputs": {"regex": "a+"}}, Constraint("regex", "a+", "structured_outputs.regex")),
    ],
)
def test_constraints(fields, constraint):
    assert parsed(**fields).constraint == constraint


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"tools": [READ], "tool_choice": {"type": "any"}}, xml_call("Read", file_path="a"), "Hello"),
        (
            {"tools": [READ, SEARCH], "tool_choice": {"type": "tool", "name": "Read"}},
            xml_call("Read", file_path="a"),
            xml_call("ToolSearch", query="a"),
        ),
        (
            {"tools": [READ | {"strict": True}]},
            xml_call("Read", file_path="a", limit=1),
            xml_call("Read", file_path="a", limit="many"),
        ),
        ({"output_config": {"format": FORMAT}}, '{"a": 1}', '{"a": "one"}'),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes", "maybe"),
    ],
)
def test_the_engine_is_given_a_guide_that_enforces_the_request(served, prompt, fields, good, bad):
    for reply in (good, bad):
        prompt(**fields, thinking={"type": "disabled"})
        assert allows(served.core.requests[-1].guide, reply) == (reply is good)


@pytest.mark.parametrize("padding", [0, 100_000])
def test_count_tokens_agrees_with_usage_and_knows_no_context_limit(served, client, padding):
    fields = {name: CLAUDE_CODE[name] for name in ("model", "messages", "tools", "thinking", "output_config")}
    fields["system"] = "x" * padding
    used = client.messages.create(**fields, max_tokens=1).usage.input_tokens
    served.core.max_context = 10
    assert client.beta.messages.count_tokens(**fields).input_tokens == used == len(served.core.requests[0].prompt)


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"model": None}, "model"),
        ({"model": ""}, "model"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"stream": "yes"}, "stream"),
        ({"temperature": 3}, "temperature"),
        ({"stop_sequences": [1]}, "stop_sequences"),
        ({"system": 1}, "system"),
        ({"system": [{"type": "text"}]}, "system[0].text"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [user([text("a"), IMAGE])], "system": "b"}, "messages[0].content[1].type"),
        ({"messages": [user([result("t", [text(1)])])]}, "messages[0].content[0].content[0].text"),
        ({"messages": [user("a"), assistant([use(None, "Read")])]}, "messages[1].content[0].id"),
        ({"thinking": {"type": "deep"}}, "thinking.type"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens"),
        ({"output_config": {"effort": "heroic"}}, "output_config.effort"),
        ({"output_config": {"format": FORMAT | {"schema": UNUSABLE}}}, "output_config.format.schema"),
        ({"output_config": {"format": FORMAT}, "structured_outputs": {"regex": "a"}}, "structured_outputs.regex"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema"),
        ({"tools": [WEB_SEARCH, tool("f", {"a": UNUSABLE}, strict=True)]}, "tools[1].input_schema"),
        ({"tools": [WEB_SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice.name"),
        ({"tool_choice": {"type": "any"}}, "tool_choice.type"),
        ({"tool_choice": "auto"}, "tool_choice"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
    ],
)
def test_a_bad_field_is_a_400_that_names_it(served, fields, field):
    status, answer = call(served.app, ASK | fields, path=MESSAGES)
    assert (status, answer["type"], answer["error"]["type"]) == (400, "error", "invalid_request_error")
    assert field in answer["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff"])
def test_a_body_that_is_no_json_object_is_a_400(served, body):
    status, answer = call(served.app, body, path=MESSAGES)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")


def test_half_a_character_from_a_javascript_client_is_served(prompt):
    assert "cut \ufffd, whole 🦊, spelled \\ud83e" in prompt(messages=[user("cut \ud83e, whole 🦊, spelled \\ud83e")])
