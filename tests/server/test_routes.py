"""The routes over a scripted engine, read by the official SDK."""

import asyncio
import json

import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ninfer.chat.request import ChatOptions
from ninfer.errors import DeviceError, OverloadedError
from ninfer_server.http.messages import Request
from tests.chat.fakes import tokens, user

ASK = {"model": "org/model", "messages": [user("Hi")]}
TOOL = {"type": "function", "function": {"name": "grep", "parameters": {"type": "object"}}}
PROMPT = tokens("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n")


@pytest.fixture
def client(port):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0) as client:
        yield client


def call(app, body, method="POST", path="/v1/chat/completions"):
    encoded = body if isinstance(body, bytes) else json.dumps(body).encode()
    response = asyncio.run(app.respond(Request(method, path, {}, encoded)))
    return response.status, json.loads(response.body)


def test_health_follows_the_engine(app, core):
    assert call(app, b"", "GET", "/health") == (200, {"status": "ok"})
    core.healthy = False
    assert call(app, b"", "GET", "/health") == (503, {"status": "unavailable"})


def test_models(client):
    [model] = client.models.list()
    assert (model.id, model.owned_by, model.max_model_len) == ("org/model", "ninfer", 20_000)
    assert client.models.retrieve("org/model").id == "org/model"
    with pytest.raises(openai.NotFoundError, match="other"):
        client.models.retrieve("other")


def test_a_whole_completion(client):
    completion = client.chat.completions.create(**ASK)
    [choice] = completion.choices
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == ("Hm.", "Hi 🦊", "stop")
    assert completion.usage.to_dict() == {
        "prompt_tokens": len(PROMPT),
        "completion_tokens": 15,
        "total_tokens": len(PROMPT) + 15,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 5},
    }
    assert completion.timings == pytest.approx(
        {
            "cache_n": 0,
            "prompt_n": len(PROMPT),
            "prompt_ms": 500,
            "prompt_per_token_ms": 500 / len(PROMPT),
            "prompt_per_second": 2 * len(PROMPT),
            "predicted_n": 15,
            "predicted_ms": 2000,
            "predicted_per_token_ms": 2000 / 14,
            "predicted_per_second": 7,
        }
    )
    assert completion._request_id.startswith("req_")


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_streamed_completion(client, include_usage):
    chunks = list(client.chat.completions.create(**ASK, stream=True, stream_options={"include_usage": include_usage}))
    assert [(choice.delta.to_dict(), choice.finish_reason) for chunk in chunks for choice in chunk.choices] == [
        ({"role": "assistant", "content": ""}, None),
        *(({"reasoning_content": character}, None) for character in "Hm."),
        *(({"content": character}, None) for character in "Hi 🦊"),
        ({}, "stop"),
    ]
    assert len({chunk.id for chunk in chunks}) == 1
    assert [chunk.usage.completion_tokens for chunk in chunks if chunk.usage] == [15] * include_usage
    assert chunks[-1].timings["predicted_n"] == 15


@pytest.mark.parametrize(
    ("fields", "content", "finish"),
    [
        ({"stop": " "}, "Hi", "stop"),
        ({"max_tokens": 99, "max_completion_tokens": 8}, "H", "length"),
        ({"max_tokens": 0}, "", "length"),
        ({"chat_template_kwargs": {"enable_thinking": False}, "max_tokens": 3}, "Hm.", "length"),
        (
            {"n": 1, "logit_bias": {"5": 0}, "tool_choice": "auto", "tools": [], "novel": 1, "seed": None},
            "Hi 🦊",
            "stop",
        ),
    ],
)
def test_fields_take_effect_and_neutral_ones_are_ignored(app, fields, content, finish):
    [choice] = call(app, ASK | fields)[1]["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (content, finish)


def test_tools_reach_the_prompt_unless_they_are_ruled_out(app, core):
    call(app, ASK | {"tools": [TOOL]})
    assert json.dumps(TOOL) in "".join(map(chr, core.next_submission().request.prompt))
    call(app, ASK | {"tools": [TOOL], "tool_choice": "none"})
    assert core.next_submission().request.prompt == PROMPT


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": [user(1)], "stream": True}, "messages[0].content"),
        ({"model": 1}, "model"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_completion_tokens": -1}, "max_completion_tokens"),
        ({"stream": "yes"}, "stream"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"chat_template_kwargs": []}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"enable_thinking": False}, "enable_thinking": True}, "enable_thinking"),
        ({"n": 2}, "n"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": [TOOL], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "parallel_tool_calls": False}, "parallel_tool_calls"),
        ({"tools": [{"function": {"name": "f", "strict": True}}]}, "tools[0].function.strict"),
    ],
)
def test_a_bad_field_is_a_400_that_names_it(app, fields, param):
    status, body = call(app, ASK | fields)
    assert (status, body["error"]["type"], body["error"]["param"]) == (400, "invalid_request_error", param)
    assert param in body["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"a": "\\ud800"}', b"[" * 100_000], ids=range(6))
def test_a_body_that_is_no_json_object_is_a_400(app, body):
    status, answer = call(app, body)
    assert (status, answer["error"]["code"]) == (400, "invalid_json")


def test_a_long_prompt_is_refused_before_the_stream_starts(client):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 20000 tokens") as caught:
        client.chat.completions.create(**ASK | {"messages": [user("x" * 20_000)]}, stream=True)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("refusal", "status", "code"),
    [(OverloadedError("full"), 429, "server_overloaded"), (DeviceError("lost"), 503, "service_unavailable")],
)
def test_the_engines_refusals_have_their_own_statuses(app, core, refusal, status, code):
    core.refusal = refusal
    answer = call(app, ASK | {"stream": True})
    assert (answer[0], answer[1]["error"]["code"]) == (status, code)


def test_a_wrong_model_or_method(app):
    assert call(app, ASK | {"model": "other"})[0] == 404
    assert call(app, b"", "GET")[0] == 405


def test_a_failure_in_mid_stream_reaches_the_client(client, core):
    core.script = None
    stream = client.chat.completions.create(**ASK, stream=True)
    core.next_submission().send("", "error", DeviceError("the GPU fell off the bus"))
    with pytest.raises(openai.APIError, match="fell off"):
        list(stream)


KEYS = st.sampled_from(["role", "content", "type", "text", "function", "name", "arguments", "tool_calls", "strict"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "user", "assistant", "text", "{}"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
FIELDS = [*vars(ChatOptions()), "messages", "tools", "tool_choice", "logit_bias", "chat_template_kwargs", "n"]
MESSAGES = st.builds(lambda rest: [{"role": "assistant"} | rest], st.dictionaries(KEYS, VALUES, max_size=2))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None, max_examples=300)
@given(st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=2) | st.fixed_dictionaries({"messages": MESSAGES}))
def test_no_request_is_a_500(app, fields):
    assert call(app, ASK | fields)[0] in (200, 400)
