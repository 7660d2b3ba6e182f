"""Chat Completions."""

import json
import math

import pydantic
import pytest

from ninfer.engine.request import Odds, Update
from ninfer.errors import OverloadedError
from tests.chat.fakes import tokens, user
from tests.chat.scripted import thought, xml_call
from tests.server.harness import MODEL

from .wire import CHAT, TOOLS, events, posted, refusal, streamed, whole

ASK = {"model": MODEL, "messages": [user("Hi")]}
PROMPT = tokens("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n")


def deltas(chunks):
    return [choice["delta"] for chunk in chunks for choice in chunk["choices"]]


def test_a_whole_completion(server):
    completion = whole(server, CHAT)
    message = {"role": "assistant", "reasoning_content": "Hm.", "content": "Hi 🦊", "refusal": None, "annotations": []}
    assert completion["choices"] == [{"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}]
    assert completion["usage"] == {
        "prompt_tokens": len(PROMPT),
        "completion_tokens": 15,
        "total_tokens": len(PROMPT) + 15,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 5},
    }
    assert completion["timings"] == pytest.approx(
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


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_streamed_completion(server, include_usage):
    chunks = streamed(server, CHAT, stream_options={"include_usage": include_usage})
    assert [(choice["delta"], choice["finish_reason"]) for chunk in chunks for choice in chunk["choices"]] == [
        ({"role": "assistant", "content": ""}, None),
        *(({"reasoning_content": character}, None) for character in "Hm."),
        *(({"content": character}, None) for character in "Hi 🦊"),
        ({}, "stop"),
    ]
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks if chunk.get("usage")] == [15] * include_usage
    assert chunks[-1]["timings"]["predicted_n"] == 15


@pytest.mark.parametrize("group", [1, [2, 7], 1000])
def test_the_sdk_accumulates_a_stream_into_the_whole_reply(server, client, group):
    calls = xml_call("read", path="é.txt", limit=3) + "\n" + xml_call("write", path="b", content='"x"\n')
    server.core.script, server.core.group = thought("Look.") + "Sure 🦊\n\n" + calls, group
    ask = ASK | {"tools": [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS[CHAT]]}
    ask |= {"logprobs": True, "top_logprobs": 1}
    with client.chat.completions.stream(**ask, stream_options={"include_usage": True}) as stream:
        accumulated = stream.get_final_completion()
    at_once = client.chat.completions.create(**ask)
    for completion in (accumulated, at_once):
        [choice] = completion.choices
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == ("Look.", "Sure 🦊", "tool_calls")
        assert [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls] == [
            ("read", {"path": "é.txt", "limit": 3}),
            ("write", {"path": "b", "content": '"x"\n'}),
        ]
    assert (accumulated.usage, accumulated.choices[0].logprobs) == (at_once.usage, at_once.choices[0].logprobs)


def test_a_calls_first_delta_names_it_and_its_arguments_follow_as_they_are_made(server):
    server.core.script = None
    lines = [f"line {number}\n" for number in range(300)]
    with posted(server, CHAT, stream=True, tools=TOOLS[CHAT]) as connection:
        chunks, submission = events(connection, CHAT), server.core.next_submission()
        parts = (part for chunk in chunks for delta in deltas([chunk]) for part in delta.get("tool_calls", ()))
        submission.send(thought() + "<tool_call>\n<function=write>\n<parameter=content>\n")
        first = next(parts)
        assert (first["index"], first["type"], first["function"]["name"]) == (0, "function", "write")
        assert first["id"]
        arguments = first["function"]["arguments"]
        for line in lines:
            submission.send(line)
            while line.strip() not in arguments:
                part = next(parts)
                assert (part.keys(), part["function"].keys()) == ({"index", "function"}, {"arguments"})
                arguments += part["function"]["arguments"]
        submission.send("\n</parameter>\n</function>\n</tool_call><|im_end|>", "stop")
        arguments += "".join(part["function"]["arguments"] for part in parts)
    assert json.loads(arguments) == {"content": "".join(lines)}


def test_good_calls_survive_an_undeclared_one_with_unique_ids_and_rising_indexes(server):
    calls = [xml_call("read", path="a"), xml_call("invented", x=1), xml_call("read", path="b")]
    server.core.script = thought() + "\n".join(calls)
    parts = [
        part for delta in deltas(streamed(server, CHAT, tools=TOOLS[CHAT])) for part in delta.get("tool_calls", ())
    ]
    assert [(part["index"], part["function"]["name"]) for part in parts if "id" in part] == list(
        enumerate(["read", "invented", "read"])
    )
    assert len({part["id"] for part in parts if "id" in part}) == 3
    assert json.loads("".join(part["function"]["arguments"] for part in parts if part["index"] == 0)) == {"path": "a"}
    assert [part["index"] for part in parts] == sorted(part["index"] for part in parts)


def test_a_reply_of_calls_alone_has_null_content_and_can_be_replayed(server):
    server.core.script = thought() + xml_call("read", path="a")
    message = whole(server, CHAT, tools=TOOLS[CHAT])["choices"][0]["message"]
    assert message["content"] is None
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "text"}
    whole(server, CHAT, tools=TOOLS[CHAT], messages=[user("Hi"), message, result])
    assert server.core.prompts[1].startswith(server.core.prompts[0] + server.core.script + "<|im_end|>")


def test_a_call_that_is_cut_off_is_not_completed(server):
    server.core.script = thought() + xml_call("write", content="x" * 500)
    [choice] = whole(server, CHAT, tools=TOOLS[CHAT], max_tokens=100)["choices"]
    arguments = choice["message"]["tool_calls"][0]["function"]["arguments"]
    assert choice["finish_reason"] == "length"
    assert arguments.endswith("xxx")
    chunks = streamed(server, CHAT, tools=TOOLS[CHAT], max_tokens=100)
    assert "".join(p["function"]["arguments"] for d in deltas(chunks) for p in d.get("tool_calls", ())) == arguments
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"


def test_thinking_that_is_cut_off_stays_reasoning(server):
    server.core.script = thought("Let me think about it.") + "Hi"
    [choice] = whole(server, CHAT, max_tokens=8)["choices"]
    message = choice["message"]
    assert (message["reasoning_content"], message["content"], choice["finish_reason"]) == ("Let me t", "", "length")


@pytest.mark.parametrize(
    ("fields", "content", "finish"),
    [
        ({"stop": " "}, "Hi", "stop"),
        ({"max_tokens": 99, "max_completion_tokens": 8}, "H", "length"),
        ({"max_tokens": 0}, "", "length"),
        ({"chat_template_kwargs": {"enable_thinking": False}, "max_tokens": 3}, "Hm.", "length"),
        ({"reasoning_effort": "none", "max_tokens": 3}, "Hm.", "length"),
        ({"reasoning_effort": "high", "max_tokens": 10**9}, "Hi 🦊", "stop"),
        ({"n": 1, "tool_choice": "auto", "tools": [], "novel": 1, "seed": None, "functions": []}, "Hi 🦊", "stop"),
        ({"store": True, "verbosity": "low", "response_format": {"type": "text"}, "grammar": ""}, "Hi 🦊", "stop"),
    ],
)
def test_fields_take_effect_and_hints_are_ignored(server, fields, content, finish):
    [choice] = whole(server, CHAT, **fields)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (content, finish)


def test_the_last_message_can_be_continued(server):
    server.core.script = " upon a time"
    messages = [user("Hi"), {"role": "assistant", "content": "Once"}]
    [choice] = whole(server, CHAT, messages=messages, continue_final_message=True)["choices"]
    assert server.core.prompts[0].endswith("</think>\n\nOnce")
    assert choice["message"]["content"] == " upon a time"


def test_the_sdk_parses_structured_output(server, client):
    class Person(pydantic.BaseModel):
        name: str

    server.core.script = thought() + '{"name": "Alice"}'
    assert client.chat.completions.parse(**ASK, response_format=Person).choices[0].message.parsed.name == "Alice"
    assert server.core.requests[0].guide


def test_logprobs_cover_the_answers_tokens(server):
    scored = whole(server, CHAT, logprobs=True, top_logprobs=2)["choices"][0]["logprobs"]["content"]
    assert bytes(byte for entry in scored for byte in entry["bytes"]).decode() == "Hi 🦊"
    drawn = {"token": "H", "logprob": -0.25, "bytes": [72]}
    assert scored[0] == drawn | {"top_logprobs": [drawn, {"token": "a", "logprob": -1.0, "bytes": [97]}]}
    assert whole(server, CHAT, logprobs=True)["choices"][0]["logprobs"]["content"][0] == drawn | {"top_logprobs": []}
    assert whole(server, CHAT, logprobs=False, top_logprobs=0)["choices"][0]["logprobs"] is None


def test_an_impossible_token_still_has_a_number(server):
    server.core.script = None
    with posted(server, CHAT, logprobs=True, top_logprobs=2, enable_thinking=False) as connection:
        odds = [Odds(0.0, [(65, 0.0), (66, -math.inf)])]
        server.core.next_submission().listener(Update([65], 0.5, 2.0, "length", odds=odds))
        [entry] = json.load(connection.getresponse())["choices"][0]["logprobs"]["content"]
    assert [other["logprob"] for other in entry["top_logprobs"]] == [0, -9999]


def test_several_choices_have_their_own_seeds_and_count_the_prompt_once(server):
    server.core.script = [thought() + text for text in ("A", "BB", "CCC")]
    completion = whole(server, CHAT, n=3, seed=2**64 - 2)
    assert [(c["index"], c["message"]["content"]) for c in completion["choices"]] == [(0, "A"), (1, "BB"), (2, "CCC")]
    assert [request.sampling.seed for request in server.core.requests] == [2**64 - 2, 2**64 - 1, 0]
    usage = completion["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(PROMPT), 9 + 10 + 11)
    assert usage["completion_tokens_details"] == {"reasoning_tokens": 15}
    whole(server, CHAT, n=3)
    assert len({request.sampling.seed for request in server.core.requests[3:]}) == 3


def test_several_choices_are_interleaved_in_a_stream(server, client):
    server.core.script = None
    with client.chat.completions.stream(**ASK, n=2, reasoning_effort="none") as stream:
        submissions = [server.core.next_submission() for _ in range(2)]
        pieces = (c for event in stream if event.type == "chunk" for c in event.chunk.choices if c.delta.content)
        for index, text, finish in [(1, "b", None), (0, "a", None), (1, "B", "length"), (0, "A<|im_end|>", "stop")]:
            submissions[index].send(text, finish)
            piece = next(pieces)
            assert (piece.index, piece.delta.content) == (index, text[0])
        stream.until_done()
        choices = stream.current_completion_snapshot.choices
    assert [(choice.message.content, choice.finish_reason) for choice in choices] == [("aA", "stop"), ("bB", "length")]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_every_choice(server, stream):
    server.core.script = None
    with posted(server, CHAT, n=3, stream=stream):
        submissions = [server.core.next_submission() for _ in range(3)]
    assert all(submission.cancelled() for submission in submissions)


def test_a_choice_that_is_refused_cancels_the_others(server):
    def fill_the_queue(prompt):
        server.core.refusal = OverloadedError("full")

    server.core.script = fill_the_queue
    assert refusal(server, CHAT, 429, n=2, stream=True)["code"] == "server_overloaded"
    assert server.core.next_submission().cancelled()


def test_a_choice_that_fails_cancels_the_others(server):
    server.core.script = None
    with posted(server, CHAT, n=2, stream=True) as connection:
        first, second = (server.core.next_submission() for _ in range(2))
        second.send("", "error", OverloadedError("lost"))
        assert list(events(connection, CHAT))[-1]["error"]["message"] == "lost"
        assert first.cancelled()
