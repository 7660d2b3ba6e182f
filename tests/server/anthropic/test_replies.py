"""Scripted output, as the official SDK and its streaming accumulator read it."""

import json
import re

import anthropic
import pydantic
import pytest
from anthropic import types
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ninfer.chat.reply import Delta, Reply
from ninfer.errors import DeviceError, OverloadedError
from ninfer_server.api.anthropic.response import MessageEncoder
from tests.chat.fakes import tokens, user
from tests.chat.scripted import thought, xml_call

from ..wire import events_in, exchange, post
from .samples import READ, SEARCH, assistant, result

ASK = {"model": "claude-any", "max_tokens": 10_000, "messages": [user("Hi")]}
PROMPT = tokens("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n")
CALLS = (
    thought("Look.") + "One moment.\n\n" + xml_call("Read", limit=4, file_path="10115") + "\n" + xml_call("ToolSearch")
)
EVENT = pydantic.TypeAdapter(types.RawMessageStreamEvent)


def validated(item, validate):
    """Strictly, and with no field that the SDK does not declare but `timings` and `constraint`."""
    fields = {key: item[key] for key in item.keys() - {"timings", "constraint"}}
    return validate(json.dumps(fields), strict=True, extra="forbid")


def essence(message):
    """Everything but the random ids and our own additions."""
    left_out = {"id": True, "timings": True, "constraint": True, "content": {"__all__": {"id", "parsed_output"}}}
    return message.model_dump(exclude=left_out)


@pytest.fixture
def ask(served, client):
    """The whole message, once the streamed one has been found equal to it."""

    def ask(script=None, **fields):
        served.core.script = served.core.script if script is None else script
        raw = client.messages.with_raw_response.create(**ASK | fields)
        whole = validated(raw.json(), types.Message.model_validate_json)
        with client.messages.stream(**ASK | fields) as stream:
            assert essence(stream.get_final_message()) == essence(whole)
        return whole

    return ask


def streamed(served, **fields):
    events = list(events_in(exchange(served.port, post(stream=True, **fields)).content.splitlines(keepends=True)))
    for item in events:
        validated(item, EVENT.validate_json)
    return events


def test_a_message_has_thinking_text_and_exact_usage(ask):
    message = ask()
    thinking, text = message.content
    assert (thinking.thinking, text.text, message.model, message.stop_reason) == (
        "Hm.",
        "Hi 🦊",
        "claude-any",
        "end_turn",
    )
    assert thinking.signature and message.id.startswith("msg_")
    assert message.usage.to_dict(exclude_none=True) == {
        "input_tokens": len(PROMPT),
        "cache_read_input_tokens": 0,
        "output_tokens": 15,
        "output_tokens_details": {"thinking_tokens": 5},
    }


def test_fields_that_anthropics_schema_requires_are_there_even_when_null(ask):
    message = ask(CALLS, tools=[READ, SEARCH])
    _, text, call, _ = message.content
    assert {"stop_details", "container"} <= message.model_fields_set
    assert {"cache_creation", "inference_geo", "server_tool_use", "service_tier"} <= message.usage.model_fields_set
    assert "citations" in text.model_fields_set and call.caller.type == "direct"


def test_calls_take_their_types_from_the_schema(ask):
    message = ask(CALLS, tools=[READ, SEARCH])
    _, text, read, search = message.content
    assert (text.text, message.stop_reason) == ("One moment.", "tool_use")
    assert [(call.name, call.input) for call in (read, search)] == [
        ("Read", {"limit": 4, "file_path": "10115"}),
        ("ToolSearch", {}),
    ]
    assert read.id != search.id and re.fullmatch(r"toolu_\w+", read.id)


def test_events_come_in_anthropics_order(served):
    served.core.script = CALLS
    events = streamed(served, tools=[READ, SEARCH])
    names = " ".join(f"{item.get('delta', {}).get('type', item['type'])}{item.get('index', '')}" for item in events)
    blocks = [
        "(thinking_delta0 )+signature_delta0 ",
        "(text_delta1 )+",
        "(input_json_delta2 )+",
        "(input_json_delta3 )+",
    ]
    pattern = "".join(f"content_block_start{i} {deltas}content_block_stop{i} " for i, deltas in enumerate(blocks))
    assert re.fullmatch(f"message_start {pattern}message_delta message_stop", names)
    assert events[0]["message"]["usage"]["input_tokens"] == len(served.core.requests[0].prompt)


def test_a_long_argument_streams_as_it_is_made(served, client):
    served.core.script = None
    with client.messages.create(**ASK, tools=[READ], stream=True) as stream:
        submission = served.core.next_submission()
        submission.send("</think><tool_call>\n<function=Read>\n<parameter=file_path>\n")
        block = next(item.content_block for item in stream if item.type == "content_block_start")
        assert (block.name, block.input) == ("Read", {})
        arguments = ""
        for number in range(300):
            submission.send(f"line {number}\n")
            while f"line {number}" not in arguments:
                arguments += next(stream).delta.partial_json


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None, max_examples=25)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.sampled_from(["summarized", "omitted"]))
def test_a_reply_is_the_same_wherever_token_boundaries_fall(served, ask, group, display):
    fields = {"tools": [READ, SEARCH], "thinking": {"type": "adaptive", "display": display}}
    script = f"🦊{CALLS}\nAnd 🦊 after."
    served.core.group = 1000
    expected = essence(ask(script, **fields))
    served.core.group = group
    assert essence(ask(script, **fields)) == expected


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_replayed_thinking_reaches_the_prompt_whether_or_not_it_was_shown(served, ask, display):
    fields = {"tools": [READ], "thinking": {"type": "adaptive", "display": display}}
    call = xml_call("Read", file_path="a.txt")
    message = ask(thought("A private 🦊.") + call, **fields)
    assert message.content[0].thinking == ("" if display == "omitted" else "A private 🦊.")
    replay = [user("Hi"), assistant(message.content), user([result(message.content[1].id, "Found.")])]
    ask(thought() + "Done.", messages=replay, **fields)
    assert served.core.prompts[-1].startswith(f"{served.core.prompts[0]}A private 🦊.\n</think>\n\n{call}<|im_end|>")


def test_a_stop_sequence_is_named_and_does_not_leak(ask):
    message = ask(thought("END here?") + "One END two", stop_sequences=["other", "END"])
    assert (message.content[1].text, message.stop_reason, message.stop_sequence) == ("One ", "stop_sequence", "END")


def test_thinking_that_is_cut_off_stays_thinking(ask):
    message = ask(thought("A long thought."), max_tokens=8)
    [block] = message.content
    assert (block.thinking, bool(block.signature), message.stop_reason) == ("A long t", True, "max_tokens")


def test_a_call_that_is_cut_off_is_never_completed(served, ask):
    script = thought() + xml_call("Read", file_path="a/very/long/path")
    fields = {"tools": [READ], "max_tokens": len(tokens(script[: script.index("/long")]))}
    message = ask(script, **fields)
    assert (message.content[1].name, message.content[1].input, message.stop_reason) == ("Read", {}, "max_tokens")
    arguments = "".join(item.get("delta", {}).get("partial_json", "") for item in streamed(served, **fields))
    assert arguments.endswith('"a/very')


def test_a_reply_that_fills_the_context_says_so(served, ask):
    served.core.max_context = len(PROMPT) + 9
    message = ask()
    assert (message.usage.output_tokens, message.stop_reason) == (9, "model_context_window_exceeded")


def test_timings_come_with_the_end(served, client):
    assert client.messages.create(**ASK).timings["predicted_per_second"] == 7
    assert streamed(served)[-2]["timings"]["prompt_n"] == len(PROMPT)


def test_input_tokens_leave_out_those_that_were_cached():
    reply = Reply(
        content="",
        reasoning="",
        finish_reason="stop",
        stop_string=None,
        reasoning_tokens=0,
        prompt_ids=range(1000),
        cached_tokens=900,
        output_ids=[],
        prompt_seconds=1,
        decode_seconds=0,
    )
    ending, _ = MessageEncoder("any", omit_thinking=False).encode(Delta(reply=reply))
    assert (ending["usage"]["input_tokens"], ending["usage"]["cache_read_input_tokens"]) == (100, 900)


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_has_the_wording_that_makes_claude_code_compact(served, client, stream):
    served.core.max_context = 100
    with pytest.raises(anthropic.BadRequestError) as caught:
        client.messages.create(**ASK | {"messages": [user("Hi" + "x" * 200)]}, stream=stream)
    error = validated(caught.value.body, types.ErrorResponse.model_validate_json).error
    assert error.type == "invalid_request_error"
    assert error.message == f"prompt is too long: {len(PROMPT) + 200} tokens > 100 maximum"


@pytest.mark.parametrize(
    ("refusal", "status", "kind"),
    [(OverloadedError("full"), 529, "overloaded_error"), (DeviceError("lost"), 503, "api_error")],
)
def test_the_engines_refusals_have_their_own_statuses(served, client, refusal, status, kind):
    served.core.refusal = refusal
    with pytest.raises(anthropic.APIStatusError) as caught:
        client.messages.create(**ASK, stream=True)
    answer = validated(caught.value.body, types.ErrorResponse.model_validate_json)
    assert (caught.value.status_code, answer.error.type, answer.request_id) == (status, kind, caught.value.request_id)


def test_a_failure_in_mid_stream_reaches_the_client_and_spares_the_server(served, client):
    served.core.script = None
    stream = client.messages.create(**ASK, stream=True)
    served.core.next_submission().send("", "error", DeviceError("the GPU fell off the bus"))
    with pytest.raises(anthropic.APIStatusError, match="fell off"):
        list(stream)
    served.core.script = thought() + "Back."
    assert client.messages.create(**ASK).content[1].text == "Back."


def test_models(served, client):
    [listed] = client.models.with_raw_response.list().json()["data"]
    model = validated(listed, types.ModelInfo.model_validate_json)
    assert (model.id, model.max_input_tokens) == ("org/model", served.core.max_context)
    assert list(client.models.list()) == [client.models.retrieve("org/model")]
    assert list(client.models.list(after_id="org/model")) == []
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.models.retrieve("other")
