"""The public API: over a scripted engine, and with a trained model on each backend."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import ninfer
from ninfer.chat.grammar import Guides
from ninfer.chat.request import Constraint, ToolChoice
from tests.chat.fakes import ScriptedCore, scripted, user, write_checkpoint
from tests.chat.scripted import xml_call


@pytest.fixture
def core():
    return ScriptedCore("Hm</think>Hi<|im_end|>")


@pytest.fixture
def engine(tmp_path, core):
    with scripted(core), ninfer.Engine(write_checkpoint(tmp_path)) as engine:
        yield engine
    assert core.closed


async def collect(stream):
    return [delta async for delta in stream]


def test_the_three_ways_to_ask_agree(engine):
    reply, deltas = engine.chat("Hello"), list(engine.stream([user("Hello")]))
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("Hm", "Hi", "stop")
    assert deltas == [
        ninfer.Delta(reasoning="H"),
        ninfer.Delta(reasoning="m"),
        ninfer.Delta(content="H"),
        ninfer.Delta(content="i"),
        ninfer.Delta(reply=reply),
    ]
    assert asyncio.run(collect(engine.stream_async("Hello"))) == deltas


@pytest.mark.parametrize("closes", [True, False], ids=["closed", "dropped"])
def test_leaving_a_stream_cancels_its_request(engine, core, closes):
    stream = engine.stream("Hello")
    next(stream)
    submission = core.next_submission()
    assert not submission.cancelled(wait=0)
    if closes:
        stream.close()
    else:
        del stream
    assert submission.cancelled(wait=0)


def test_dropping_an_async_stream_or_cancelling_its_task_cancels_its_request(engine, core):
    async def scenario():
        async for _ in engine.stream_async("Hello"):
            break
        assert await asyncio.to_thread(core.next_submission().cancelled)

        core.script = None
        task = asyncio.create_task(collect(engine.stream_async("Hello")))
        submission = await asyncio.to_thread(core.next_submission)
        task.cancel()
        assert await asyncio.to_thread(submission.cancelled)

    asyncio.run(scenario())


def test_a_stop_string_frees_the_lane_at_once(engine, core):
    stream = engine.stream("Hello", stop="Hi")
    reply = next(delta.reply for delta in stream if delta.reply)
    assert (reply.content, reply.stop_string) == ("", "Hi")
    assert core.next_submission().cancelled(wait=0)


def test_a_bad_option_is_refused(engine):
    with pytest.raises(ninfer.RequestError, match="top_p"):
        engine.chat("Hello", top_p=2)
    with pytest.raises(TypeError, match="temprature"):
        engine.chat("Hello", temprature=0)


WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather for a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city"],
        },
    },
}


@pytest.mark.parametrize(
    ("options", "choice", "constraint"),
    [
        ({"tool_choice": "required", "json_object": False}, ToolChoice("required"), None),
        ({"tool_choice": "get_weather"}, ToolChoice("required", ("get_weather",), False), None),
        ({"parallel_tool_calls": False, "regex": "a+"}, ToolChoice(parallel=False), Constraint("regex", "a+", "regex")),
        ({"tool_choice": "none", "json_schema": {}}, ToolChoice("none"), Constraint("json_schema", {}, "json_schema")),
        ({"json_object": True}, ToolChoice(), Constraint("json_object", None, "json_object")),
    ],
)
def test_tool_choices_and_constraints_reach_the_guide(engine, options, choice, constraint):
    with mock.patch.object(Guides, "build", return_value=None) as build:
        engine.chat("Hello", tools=[WEATHER], **options)
    [wishes] = build.call_args.args
    assert (wishes.tool_choice, wishes.constraint) == (choice, constraint)


@pytest.mark.parametrize(
    "options",
    [{"tool_choice": "get_time"}, {"tool_choice": {}}, {"parallel_tool_calls": 1}, {"choice": ["a"], "regex": "a"}],
)
def test_a_choice_that_cannot_be_met_is_refused(engine, options):
    with pytest.raises(ninfer.RequestError) as caught:
        engine.chat("Hello", tools=[WEATHER], **options)
    assert caught.value.field == next(iter(options))


@pytest.fixture(scope="module")
def trained(test_data, backend):
    with ninfer.Engine(
        test_data / "models/tiny-qwen3.5", device=backend, max_concurrency=4, max_context=2048
    ) as engine:
        yield engine


@pytest.mark.parametrize("callers", [1, 9], ids=["alone", "batched"])
def test_the_trained_model_gives_its_expected_tokens(test_data, trained, callers):
    def answer(case):
        return trained.chat(case["messages"], tools=case["tools"], enable_thinking=case["enable_thinking"], **greedy)

    greedy = {"temperature": 0, "presence_penalty": 0, "max_tokens": 300}
    cases = json.loads((test_data / "models/tiny-qwen3.5/expected.json").read_text())["cases"]
    with ThreadPoolExecutor(callers) as pool:
        replies = list(pool.map(answer, cases))
    assert len(cases) == 9
    for case, reply in zip(cases, replies, strict=True):
        assert (reply.prompt_ids, reply.output_ids) == (case["prompt_ids"], case["output_ids"])
        reasoning, _, content = case["output_text"].removesuffix("<|im_end|>").rpartition("\n</think>\n\n")
        calls = [xml_call(call.name, **json.loads(call.arguments)) for call in reply.tool_calls]
        assert (reply.reasoning, reply.content + "\n".join(calls)) == (reasoning, content)
        assert reply.finish_reason == ("tool_calls" if "<tool_call>" in content else "stop")


def test_the_trained_model_finishes_a_tool_loop(trained):
    messages = [user("What is the weather in Oslo for 3 days?")]
    reply = trained.chat(messages, tools=[WEATHER], temperature=0, max_tokens=200)
    [call] = reply.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo", "days": 3})
    messages += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    assert trained.chat(messages, tools=[WEATHER], temperature=0, max_tokens=200).content == "The result is: sunny"


@pytest.mark.parametrize("spec", ["none", "mtp"])
@pytest.mark.parametrize("think", [True, False])
def test_each_turn_of_the_trained_model_reuses_the_prompt_and_the_reply_before(test_data, backend, spec, think):
    options = {"tools": [WEATHER], "enable_thinking": think, "temperature": 0, "presence_penalty": 0, "max_tokens": 200}
    with ninfer.Engine(test_data / "models/tiny-qwen3.5", device=backend, max_context=2048, spec=spec) as engine:
        messages = [user("What is the weather in Oslo and Rome?")]
        calls = engine.chat(messages, **options)
        results = [{"role": "tool", "tool_call_id": call.id, "content": "sunny"} for call in calls.tool_calls]
        messages += [calls.message, *results]
        answer = engine.chat(messages, **options)
        messages += [answer.message, user("Count from 3 to 9.")]
        count = engine.chat(messages, **options)
        stranger = engine.chat(messages, cache_salt="another", **options)
    assert (calls.cached_tokens, answer.content) == (0, "The result is: sunny; sunny")
    for before, reply in [(calls, answer), (answer, count)]:
        known = [*before.prompt_ids, *before.output_ids]
        assert reply.prompt_ids[: len(known)] == known
        assert reply.cached_tokens >= len(known) - 1  # the token that ended the turn was drawn, but not read
    assert (stranger.cached_tokens, stranger.output_ids) == (0, count.output_ids)


def test_the_trained_model_resumes_before_the_turns_whose_reasoning_is_dropped(trained):
    options = {"tools": [WEATHER], "preserve_thinking": False, "temperature": 0, "max_tokens": 200, "cache_salt": "a"}
    messages = [user("What is the weather in Oslo?")]
    first = trained.chat(messages, **options)
    messages += [first.message, {"role": "tool", "content": "sunny"}]
    messages += [trained.chat(messages, **options).message, user("Hello!")]
    opening = len(first.prompt_ids) - first.prompt_ids[::-1].index(first.prompt_ids[0]) - 1  # the last <|im_start|>
    assert trained.chat(messages, **options).cached_tokens == opening


@pytest.mark.parametrize("reuse", [True, False])
def test_a_random_models_second_turn_is_reused_unless_that_is_off(backend, reuse):
    with ninfer.Engine("random:tiny", device=backend, max_context=2048, prefix_reuse=reuse, kv_dtype="int8") as engine:
        options = {"enable_thinking": False, "regex": "( [a-z]{4}){9}", "temperature": 0}
        messages = [user("one two " * 100)]
        first = engine.chat(messages, **options)
        second = engine.chat([*messages, first.message, user("More.")], **options)
    assert second.cached_tokens >= len(first.prompt_ids) if reuse else second.cached_tokens == 0


def test_a_budget_ends_the_trained_models_thinking_and_a_choice_binds_its_answer(trained):
    reply = trained.chat("Hello!", thinking_budget=2, choice=["red", "green"], temperature=0, max_tokens=200)
    assert "greeting" not in reply.reasoning
    assert (reply.content in ("red", "green"), reply.finish_reason) == (True, "stop")


def test_a_seed_repeats_a_sampled_reply(trained):
    def sample(seed):
        prompt = "Write a Python function named parse."
        return trained.chat(
            prompt, enable_thinking=False, temperature=1.5, top_p=1, max_tokens=32, seed=seed
        ).output_ids

    assert sample(1) == sample(1) != sample(2)


def test_closing_the_engine_ends_open_streams_and_refuses_new_ones(backend):
    with ninfer.Engine("random:tiny", device=backend, max_context=65_536) as engine:
        assert engine.max_context == 65_536
        stream = engine.stream("Hello", seed=0)
        assert next(stream).reasoning
    for attempt in (stream, engine.stream("Hello"), engine.stream("long enough for the worker " * 1000)):
        with pytest.raises(ninfer.NInferError, match="closed"):
            list(attempt)
