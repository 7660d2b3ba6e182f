"""What the generating routes must all do: samplers, constraints, tool choice, refusals and pings."""

import itertools

import pytest

from ninfer.chat.request import Constraint, ToolChoice
from ninfer.engine.request import Sampling
from ninfer.errors import DeviceError, OverloadedError
from tests.chat.fakes import user
from tests.chat.scripted import thought
from tests.server.harness import call, scripted_server

from .wire import CHAT, READ, RESPONSES, TEXT, TOOLS, USUAL, events, posted, refusal, schema_of, whole

SCHEMA = schema_of(name="string")
UNUSABLE = {"type": "object", "properties": {"a": {"type": "string", "pattern": "("}}}
UNUSABLE_TOOL = {"name": "f", "strict": True, "parameters": UNUSABLE}
NAMESPACE = {"type": "namespace", "name": "files", "description": "", "tools": TOOLS[RESPONSES]}

each_route = pytest.mark.parametrize("route", USUAL)


@pytest.fixture
def requests(server, monkeypatch):
    """What reaches the chat service."""
    seen, stream = [], server.service.stream_async
    monkeypatch.setattr(server.service, "stream_async", lambda *asked: seen.append(asked[0]) or stream(*asked))
    return seen


@each_route
def test_every_sampler_reaches_the_engine(server, route):
    samplers = {"temperature": 0.5, "top_k": 500, "top_p": 0.9, "min_p": 0.1, "seed": 7, "repetition_penalty": 1.1}
    samplers |= {"presence_penalty": 0.3, "frequency_penalty": -0.2}
    whole(server, route, **samplers, logit_bias={"65": -100}, priority=-3)
    [request] = server.core.requests
    assert (request.sampling, request.priority) == (Sampling(**samplers, logit_bias={65: -100}), -3)


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
@pytest.mark.parametrize(
    ("fields", "option", "value"),
    [
        ({"min_tokens": 3}, "min_tokens", 3),
        ({"ignore_eos": True}, "ignore_eos", True),
        ({"repeat_penalty": 1.2}, "repetition_penalty", 1.2),
        ({"thinking_budget": 50}, "thinking_budget", 50),
        ({"thinking_token_budget": 50}, "thinking_budget", 50),
        ({"chat_template_kwargs": {"preserve_thinking": False, "other": 1}}, "preserve_thinking", False),
        ({"reasoning_effort": "max"}, "reasoning_effort", "max"),
        ({"reasoning": {"effort": "minimal"}}, "reasoning_effort", "minimal"),
    ],
)
def test_an_option_under_each_of_its_names(server, requests, route, fields, option, value):
    whole(server, route, **fields)
    assert getattr(requests[0].options, option) == value


@pytest.mark.parametrize(
    ("route", "fields", "constraint"),
    [
        (CHAT, {"response_format": {"type": "json_object"}}, ("json_object", None, "response_format")),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}},
            ("json_schema", SCHEMA, "response_format.json_schema.schema"),
        ),
        (
            CHAT,
            {"response_format": {"type": "json_object", "schema": SCHEMA}},
            ("json_schema", SCHEMA, "response_format.schema"),
        ),
        (CHAT, {"structured_outputs": {"json": SCHEMA}}, ("json_schema", SCHEMA, "structured_outputs.json")),
        (CHAT, {"structured_outputs": {"choice": ["a"]}}, ("choice", ["a"], "structured_outputs.choice")),
        (CHAT, {"guided_regex": "a+"}, ("regex", "a+", "guided_regex")),
        (TEXT, {"grammar": 'root ::= "a"'}, ("grammar", 'root ::= "a"', "grammar")),
        (TEXT, {"json_schema": SCHEMA}, ("json_schema", SCHEMA, "json_schema")),
        (RESPONSES, {"structured_outputs": {"regex": "a+"}}, ("regex", "a+", "structured_outputs.regex")),
        (RESPONSES, {"text": {"format": {"type": "json_object"}}}, ("json_object", None, "text.format")),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_schema", "name": "n", "strict": True, "schema": SCHEMA}}},
            ("json_schema", SCHEMA, "text.format.schema"),
        ),
    ],
)
def test_each_way_to_ask_for_structured_output(server, requests, route, fields, constraint):
    whole(server, route, **fields)
    assert requests[0].constraint == Constraint(*constraint)
    assert server.core.requests[0].guide


@pytest.mark.parametrize(
    ("route", "tool_choice", "expected"),
    [
        *((route, mode, ToolChoice(mode)) for route in TOOLS for mode in ("none", "auto", "required")),
        (CHAT, {"type": "function", "function": {"name": "read"}}, ToolChoice("required", ("read",), False)),
        (
            CHAT,
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[CHAT][1:]}},
            ToolChoice("required", ("write",)),
        ),
        (CHAT, {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}, ToolChoice("none")),
        (RESPONSES, {"type": "function", "name": "read"}, ToolChoice("required", ("read",), False)),
        (
            RESPONSES,
            {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "web_search"}, TOOLS[RESPONSES][1]]},
            ToolChoice("auto", ("write",)),
        ),
    ],
)
def test_tool_choice(server, requests, route, tool_choice, expected):
    whole(server, route, tools=TOOLS[route], tool_choice=tool_choice)
    assert requests[0].tool_choice == expected
    assert server.core.requests[0].guide or expected.mode == "none"


@pytest.mark.parametrize(
    ("reference", "names"),
    [
        ({"type": "function", "name": "read", "namespace": "files"}, ("files__read",)),
        ({"type": "function", "name": "read"}, ("files__read",)),
        ({"type": "namespace", "name": "files"}, ("files__read", "files__write")),
        ({"type": "custom", "name": "patch"}, ("patch",)),
    ],
)
def test_a_choice_among_nested_and_custom_tools(server, requests, reference, names):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [reference]}
    whole(server, RESPONSES, tools=[NAMESPACE, {"type": "custom", "name": "patch"}], tool_choice=choice)
    assert requests[0].tool_choice == ToolChoice("required", names)


@pytest.mark.parametrize("route", TOOLS)
def test_parallel_calls_can_be_turned_off(server, requests, route):
    whole(server, route, tools=TOOLS[route], parallel_tool_calls=False)
    assert requests[0].tool_choice == ToolChoice(parallel=False)


@pytest.mark.parametrize(("route", "name"), [(CHAT, "messages"), (RESPONSES, "input")])
def test_leading_system_messages_merge_and_a_later_one_stays_in_place(server, route, name):
    roles = {"A": "developer", "B": "developer", "C": "user", "D": "system"}
    whole(server, route, **{name: [{"role": role, "content": text} for text, role in roles.items()]})
    head, rest = server.core.prompts[0].split("C<|im_end|>")
    assert head == "<|im_start|>system\nA\n\nB<|im_end|>\n<|im_start|>user\n"
    assert "D" in rest


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        *((route, {"model": None}, "model") for route in USUAL),
        *((route, {"temperature": "hot"}, "temperature") for route in USUAL),
        *((route, {"stream": "yes"}, "stream") for route in USUAL),
        *((route, {"logit_bias": {"99999": 1}}, "logit_bias") for route in USUAL),
        *((route, {"structured_outputs": {"regex": "("}}, "structured_outputs.regex") for route in USUAL),
        *((route, {"tool_choice": "required"}, "tool_choice") for route in TOOLS),
        *((route, {"tool_choice": "sometimes"}, "tool_choice") for route in TOOLS),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": [user(1)], "stream": True}, "messages[0].content"),
        (CHAT, {"max_completion_tokens": -1}, "max_completion_tokens"),
        (CHAT, {"thinking_token_budget": -1}, "thinking_token_budget"),
        (CHAT, {"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        (CHAT, {"chat_template_kwargs": []}, "chat_template_kwargs"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": 1}}, "chat_template_kwargs.enable_thinking"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}, "enable_thinking": True}, "enable_thinking"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"n": 129}, "n"),
        (CHAT, {"top_logprobs": 3}, "logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"functions": [READ]}, "functions"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
        (CHAT, {"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex"),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"schema": UNUSABLE}}, "stream": True},
            "response_format.json_schema.schema",
        ),
        (CHAT, {"tools": [{"type": "function", "function": UNUSABLE_TOOL}]}, "tools[0].function.parameters"),
        (CHAT, {"tools": TOOLS[CHAT], "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        *((TEXT, {"prompt": prompt}, "prompt") for prompt in (None, "", [], [1, "a"], [[]], [-1], [True], ["a"] * 129)),
        (TEXT, {"prompt": [10**6], "echo": True}, "prompt"),
        (TEXT, {"prompt": ["a"] * 65, "n": 2}, "prompt"),
        (TEXT, {"logprobs": 21}, "logprobs"),
        (TEXT, {"logprobs": 0, "echo": True}, "echo"),
        (TEXT, {"suffix": "end"}, "suffix"),
        (TEXT, {"best_of": 2}, "best_of"),
        *((RESPONSES, {"input": value}, "input") for value in (None, [], 1)),
        (RESPONSES, {"input": [user("Hi"), {"role": "pilot"}]}, "input[1].role"),
        (RESPONSES, {"input": [user([{"type": "input_text"}])]}, "input[0].content[0].text"),
        (RESPONSES, {"input": [{"type": "function_call_output", "output": 1}]}, "input[0].output"),
        (RESPONSES, {"input": [user([{"type": "input_image"}])], "instructions": "x"}, "input[0].content[0].type"),
        (RESPONSES, {"max_output_tokens": -1}, "max_output_tokens"),
        (RESPONSES, {"reasoning": {"effort": "heroic"}}, "reasoning.effort"),
        (RESPONSES, {"metadata": {"a": 1}}, "metadata.a"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": UNUSABLE}}}, "text.format.schema"),
        (
            RESPONSES,
            {"tools": [{"type": "web_search"}, NAMESPACE | {"tools": [{"type": "function", **UNUSABLE_TOOL}]}]},
            "tools[1].tools[0].parameters",
        ),
        (RESPONSES, {"tools": [NAMESPACE, {"type": "function", "name": "files__read"}]}, "tools[1].name"),
        (RESPONSES, {"tool_choice": {"type": "function", "name": "other"}}, "tool_choice.name"),
        (RESPONSES, {"tools": [{"type": "web_search"}] * 4097}, "tools"),
        (
            RESPONSES,
            {"tools": [NAMESPACE | {"tools": [{"type": "custom", "name": f"{n}"} for n in range(4097)]}]},
            "tools",
        ),
        (RESPONSES, {"tool_choice": {"type": "allowed_tools", "tools": [{}] * 513}}, "tool_choice.tools"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"content": "a", "parse_special": False}, "parse_special"),
        *(("/detokenize", {"tokens": ids}, "tokens") for ids in (None, ["a"], [-1], [10**6])),
    ],
)
def test_a_bad_field_is_a_400_that_names_it_as_the_client_did(server, route, fields, param):
    error = refusal(server, route, **fields)
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert param in error["message"]
    assert not server.core.requests


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 100_000], ids=range(5))
def test_a_body_that_is_no_json_object_is_a_400(server, body):
    for route in USUAL:
        status, answer = call(server.app, body, path=route)
        assert (status, answer["error"]["code"]) == (400, "invalid_json")


@each_route
def test_overflow_has_the_code_and_the_wording_that_make_clients_compact(route):
    [(name, _)], text = USUAL[route].items(), "x" * 100
    with scripted_server(max_context=100) as server:
        error = refusal(server, route, stream=True, **{name: [user(text)] if route == CHAT else text})
    assert (error["code"], error["param"]) == ("context_length_exceeded", name)
    assert error["message"].startswith("This model's maximum context length is 100 tokens. However, your messages")


@each_route
def test_an_output_limit_beyond_the_context_is_clamped(route):
    with scripted_server("x" * 200, max_context=100) as server:
        assert whole(server, route, max_tokens=1000, max_output_tokens=1000)["usage"]["total_tokens"] == 100


@each_route
def test_other_refusals_have_their_own_statuses(server, route):
    assert refusal(server, route, 404, model="other")["code"] == "model_not_found"
    server.core.refusal = OverloadedError("full")
    assert refusal(server, route, 429, stream=True)["code"] == "server_overloaded"
    server.core.refusal = DeviceError("lost")
    assert refusal(server, route, 503)["code"] == "service_unavailable"


@each_route
def test_a_silent_request_gets_events_of_its_protocol_and_then_its_reply(route):
    with (
        scripted_server(limits={"heartbeat_seconds": 0.01}) as server,
        posted(server, route, stream=True) as connection,
    ):
        stream = events(connection, route)
        *_, ping = itertools.islice(stream, 5)
        server.core.next_submission().send(thought() + "Hi<|im_end|>", "stop")
        *_, last = stream
    if route == RESPONSES:
        assert (ping["type"], last["type"]) == ("response.in_progress", "response.completed")
    else:
        nothing = {"delta": {}} if route == CHAT else {"text": ""}
        assert ping["choices"] == [{"index": 0, **nothing, "logprobs": None, "finish_reason": None}]
        assert last["choices"][0]["finish_reason"] == "stop"


@each_route
@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels(server, route, stream):
    server.core.script = None
    with posted(server, route, stream=stream):
        submission = server.core.next_submission()
    assert submission.cancelled()
