"""Cache salts and hints on their way to the engine, and cached tokens on their way back."""

import json

import anthropic
import openai
import pytest

from ninfer.engine.request import Update
from tests.chat.fakes import PATIENCE, tokens, user
from tests.chat.scripted import END, spelled, thought

from .harness import MODEL, call, scripted_server
from .openai.wire import CHAT, RESPONSES, TEXT, USUAL, streamed, whole
from .wire import MESSAGES

ASKS = {route: {"model": MODEL, **fields} for route, fields in (USUAL | {MESSAGES: USUAL[CHAT]}).items()}
EPHEMERAL = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}


@pytest.fixture(scope="module")
def served():
    with scripted_server(thought() + "Hi") as served:
        yield served


def ask(served, route, **fields):
    status, body = call(served.app, ASKS[route] | fields, path=route)
    assert status == 200, body
    return body


def hinted(served):
    """The last line of the message before each hint."""
    request = served.core.requests[-1]
    heads = [spelled(request.prompt[:position]).rpartition("<|im_end|>")[0] for position in request.hints]
    return [head.removesuffix("\n</tool_response>").rpartition("\n")[2] for head in heads]


@pytest.mark.parametrize("route", ASKS)
def test_a_salt_reaches_the_engine_and_a_bad_one_is_named(served, route):
    ask(served, route, cache_salt="tenant 🦊")
    ask(served, route, prompt_cache_key="tenant")
    assert [request.cache_salt for request in served.core.requests[-2:]] == ["tenant 🦊", ""]
    for salt in (7, ["a"], "x" * 1025):
        status, body = call(served.app, ASKS[route] | {"cache_salt": salt}, path=route)
        assert status == 400 and body["error"]["message"].startswith("cache_salt must be")


def test_a_chain_of_responses_keeps_its_salt_until_it_is_given_another(served):
    response = ask(served, RESPONSES, cache_salt="ours")
    for fields in ({}, {}, {"cache_salt": "theirs"}, {}):
        response = ask(served, RESPONSES, previous_response_id=response["id"], **fields)
    assert [request.cache_salt for request in served.core.requests[-5:]] == ["ours"] * 3 + ["theirs"] * 2
    assert "theirs" not in json.dumps(response)


def alternating(marks):
    """A message for each mark, whose text is its index."""
    return [
        {"role": ("user", "assistant")[index % 2], "content": [{"type": "text", "text": str(index), **mark}]}
        for index, mark in enumerate(marks)
    ]


@pytest.mark.parametrize("mark", [EPHEMERAL, BREAKPOINT], ids=lambda mark: next(iter(mark)))
@pytest.mark.parametrize(("route", "field"), [(CHAT, "messages"), (RESPONSES, "input"), (MESSAGES, "messages")])
def test_a_mark_is_a_hint_at_the_end_of_its_message_and_changes_no_token(served, route, field, mark):
    ask(served, route, **{field: alternating([{}] * 7)})
    assert hinted(served) == []
    ask(served, route, **{field: alternating([mark, {}, {}, mark, {}, {}, {}])})
    assert hinted(served) == ["0", "3"]
    ask(served, route, **{field: alternating([mark] * 6 + [{}])})
    assert hinted(served) == ["2", "3", "4", "5"]
    assert len(set(served.core.prompts[-3:])) == 1


def texts(mark):
    """The first and the third have the mark."""
    words = ["one two three", "four five six", "", "seven eight", "nine"]
    return [{"type": "text", "text": text, **(mark if index in (0, 2) else {})} for index, text in enumerate(words)]


def failed(content):
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {}}]}
    return [
        user("Read"),
        use,
        user([{"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": content}]),
    ]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, lambda parts: {"messages": [user(parts)]}),
        (CHAT, lambda parts: {"messages": [{"role": "developer", "content": parts}, user("Go.")]}),
        (RESPONSES, lambda parts: {"input": [user(parts)]}),
        (RESPONSES, lambda parts: {"instructions": "Be brief.", "input": [{"role": "developer", "content": parts}]}),
        (MESSAGES, lambda parts: {"messages": [user(parts)]}),
        (MESSAGES, lambda parts: {"messages": [user([part]) for part in parts]}),
        (MESSAGES, lambda parts: {"system": parts}),
        (MESSAGES, lambda parts: {"messages": failed(parts)}),
    ],
)
def test_marks_inside_a_message_are_hints_before_their_last_words(served, route, fields):
    for mark in ({}, EPHEMERAL):
        ask(served, route, **fields(texts(mark)))
    plain, marked = served.core.requests[-2:]
    assert marked.prompt == plain.prompt
    hints = sorted({*marked.hints} - {*plain.hints})
    assert [spelled(marked.prompt[:position]).split()[-1] for position in hints] == ["two", "five"]


@pytest.mark.parametrize("inside", [False, True])
def test_a_marked_tool_result_is_a_hint(served, inside):
    content = [{"type": "text", "text": "found", **(EPHEMERAL if inside else {})}]
    result = {"type": "tool_result", "tool_use_id": "1", "content": content, **({} if inside else EPHEMERAL)}
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {}}]}
    ask(served, MESSAGES, messages=[user("Read"), use, user([result]), *alternating([{}] * 3)[1:]])
    assert hinted(served) == ["found"]


def test_a_mark_beside_the_messages_is_for_the_last(served):
    ask(served, MESSAGES, system="Be brief.", messages=alternating([{}] * 3), **EPHEMERAL)
    assert hinted(served) == ["Be brief.", "2"]


@pytest.mark.parametrize("route", ASKS)
@pytest.mark.parametrize("value", [{"mode": "explicit", "ttl": "30m"}, {"ttl": "1y"}, "24h", "x" * 65, 7, [], True])
def test_no_value_of_a_hint_is_refused(served, route, value):
    names = ("prompt_cache_options", "prompt_cache_key", "prompt_cache_retention", "cache_control")
    messages = alternating([{"cache_control": value, "prompt_cache_breakpoint": value}])
    ask(served, route, **dict.fromkeys(names, value), messages=alternating([{}]), input=alternating([{}]))
    ask(served, route, messages=messages, input=messages)
    assert served.core.prompts[-1] == served.core.prompts[-2]


@pytest.fixture
def warm():
    """Its engine has 900 tokens of any prompt, and the question makes a prompt of 1,000."""
    with scripted_server() as served:

        def play(_, __, listener):
            listener(Update([], 0.25, 0.0, prompt_read=950, cached=900))
            listener(Update([*tokens(thought() + "Hi"), END], 0.5, 2.0, "stop", cached=900))

        served.core.script, served.core._play = "", play
        yield served


QUESTION = "x" * (1000 - len(tokens("<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n<think>\n")))


def assert_timings(timings):
    assert (timings["cache_n"], timings["prompt_n"], timings["prompt_per_second"]) == (900, 100, 200)


@pytest.mark.parametrize(("route", "fields"), [(CHAT, {"messages": [user(QUESTION)]}), (TEXT, {"prompt": "x" * 1000})])
@pytest.mark.parametrize("n", [1, 2])
def test_completions_count_cached_tokens_within_the_prompt(warm, route, fields, n):
    chunks = streamed(warm, route, **fields, n=n, stream_options={"include_usage": True})
    for reply in (whole(warm, route, **fields, n=n), chunks[-1]):
        usage = reply["usage"]
        assert (usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (1000, 900)
        assert_timings(reply["timings"])


def test_progress_starts_from_what_is_cached(warm):
    chunks = streamed(warm, CHAT, messages=[user(QUESTION)], return_progress=True, timings_per_token=True)
    assert chunks[1]["prompt_progress"] == {"total": 1000, "cache": 900, "processed": 950, "time_ms": 250}
    assert_timings(next(chunk for chunk in chunks if "timings" in chunk)["timings"])


def test_responses_count_cached_tokens_within_the_input(warm):
    with openai.OpenAI(base_url=f"{warm.url}/v1", api_key="unused") as client:
        with client.responses.stream(model=MODEL, input=QUESTION) as stream:
            accumulated = stream.get_final_response()
        for response in (accumulated, client.responses.create(model=MODEL, input=QUESTION)):
            assert (response.usage.input_tokens, response.usage.input_tokens_details.cached_tokens) == (1000, 900)
            assert_timings(response.timings)


def test_messages_count_cached_tokens_beside_the_input(warm):
    fields = {"model": MODEL, "messages": [user(QUESTION)], "max_tokens": 99}
    with anthropic.Anthropic(base_url=warm.url, api_key="unused", timeout=PATIENCE) as client:
        created = client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            accumulated = stream.get_final_message()
        start, *_ = client.messages.create(**fields, stream=True)
    for message in (created, accumulated):
        assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (100, 900)
    assert_timings(created.timings)
    # Some clients read only this one, to learn how full the context is.
    assert start.message.usage.input_tokens + start.message.usage.cache_read_input_tokens == 1000
