import asyncio
import json
import threading
from dataclasses import replace
from unittest import mock

import pytest

from ninfer.chat.grammar import Guides
from ninfer.chat.reply import Delta
from ninfer.chat.request import ChatOptions, ChatRequest, Constraint, TextRequest, ToolChoice
from ninfer.chat.template import Template
from ninfer.errors import ContextOverflow, RequestError

from .fakes import PATIENCE, tokens, user
from .scripted import JSON_TEMPLATE, json_call, scripted_service, spelled, thought, xml_call

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"zip": {"type": "string"}}}}}]
OPENING = len(tokens("<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n<think>\n"))


def ask(text="Hi", tools=None, **options):
    return ChatRequest([user(text)], tools, ChatOptions(**options))


def blocking(service, request):
    return list(service.stream(request))


def awaited(service, request):
    async def collect():
        return [delta async for delta in service.stream_async(request)]

    return asyncio.run(collect())


@pytest.fixture(params=[blocking, awaited])
def run(request):
    return request.param


@pytest.mark.parametrize(("run", "padding"), [(blocking, 0), (awaited, 5000)], ids=["in place", "in the worker"])
def test_a_call_is_typed_by_the_requests_schema_and_replays_as_it_was_made(run, padding):
    output = thought() + "I look.\n\n" + xml_call("f", zip="10115")
    with scripted_service(output, group=3) as service:
        first, *_, last = run(service, request := ask("Hi" + "!" * padding, TOOLS))
        run(service, replace(request, messages=[*request.messages, last.reply.message]))
    assert first == Delta(prompt_tokens=len(service.core.requests[0].prompt))
    assert [(call.name, json.loads(call.arguments)) for call in last.reply.tool_calls] == [("f", {"zip": "10115"})]
    assert (last.reply.content, last.reply.finish_reason) == ("I look.", "tool_calls")
    assert (last.reply.output_ids, last.reply.reasoning_tokens) == (tokens(f"{output}<|im_end|>"), 5)
    assert service.core.prompts[1].startswith(f"{service.core.prompts[0]}{output}<|im_end|>")


def test_a_template_with_the_json_form_gets_its_calls(run):
    with scripted_service(thought() + json_call("f", zip="1"), template=JSON_TEMPLATE) as service:
        assert run(service, ask(tools=TOOLS))[-1].reply.tool_calls[0].arguments == '{"zip":"1"}'


@pytest.mark.parametrize("request_", [ask(), replace(ask(tools=TOOLS), tool_choice=ToolChoice("none"))])
def test_no_call_is_returned_where_none_may_be_made(request_):
    with scripted_service(thought() + xml_call("f")) as service:
        reply = blocking(service, request_)[-1].reply
    assert (reply.content, reply.tool_calls) == (xml_call("f"), ())


@pytest.mark.parametrize(
    ("request_", "field"),
    [
        (replace(ask(tools=TOOLS), tool_choice=ToolChoice("required", ("g",))), "tool_choice"),
        (replace(ask(tools=TOOLS), tool_choice=ToolChoice("auto", ("f", "g"))), "tool_choice"),
        (replace(ask(tools=[]), tool_choice=ToolChoice("required")), "tool_choice"),
        (replace(ask(), constraint=Constraint("json_schema", {"type": "string", "pattern": "("}, "format")), "format"),
        (ask(logit_bias={263: 1}), "logit_bias"),
        (TextRequest(""), "prompt"),
        (TextRequest([263]), "prompt"),
        (TextRequest([1, "2"]), "prompt"),
    ],
)
def test_a_refusal_names_its_field_and_nothing_runs(run, request_, field):
    with scripted_service("") as service, pytest.raises(RequestError) as caught:
        run(service, request_)
    assert (caught.value.field, service.core.requests) == (field, [])


def test_a_call_cannot_be_required_of_a_template_that_has_none():
    with scripted_service("", template="{{ messages }}") as service, pytest.raises(RequestError, match="template"):
        blocking(service, replace(ask(tools=TOOLS), tool_choice=ToolChoice("required")))


@pytest.mark.parametrize("limit", [100, 5000], ids=["in place", "in the worker"])
def test_overflow_is_refused_before_streaming_with_its_counts(limit):
    with scripted_service("", max_context=limit) as service, pytest.raises(ContextOverflow) as caught:
        next(service.stream(ask("x" * limit)))
    assert (caught.value.tokens, caught.value.limit) == (limit + OPENING, limit)
    assert f"This model's maximum context length is {limit} tokens" in str(caught.value)


@pytest.mark.parametrize(("max_tokens", "made", "full"), [(8, 8, False), (32_000, 20, True), (None, 20, True)])
def test_cut_off_thinking_stays_reasoning_and_says_which_limit_it_met(max_tokens, made, full):
    with scripted_service("x" * 100, max_context=OPENING + 22) as service:
        reply = blocking(service, ask(max_tokens=max_tokens))[-1].reply
    assert (reply.reasoning, reply.content, reply.reasoning_tokens) == ("x" * made, "", made)
    assert (reply.finish_reason, reply.context_full) == ("length", full)


def test_a_turn_that_ends_while_thinking_is_continued_to_an_answer(run):
    with scripted_service(["Hm.", "Yes."]) as service:
        deltas = run(service, ask(max_tokens=50))
    reply, (first, second) = deltas[-1].reply, service.core.requests
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("Hm.", "Yes.", "stop")
    assert "".join(delta.content for delta in deltas) == "Yes."
    assert [delta.prompt_tokens for delta in deltas if delta.prompt_tokens] == [len(first.prompt)]
    assert (second.prompt, second.max_tokens) == (first.prompt + tokens("Hm.\n</think>\n\n"), 50 - 7)
    assert (reply.prompt_ids, spelled(reply.output_ids)) == (first.prompt, "Hm.\n</think>\n\nYes.<|im_end|>")
    assert reply.reasoning_tokens == 5


@pytest.mark.parametrize(
    ("script", "max_tokens", "runs"), [("", None, 2), ("Hm.", 7, 1), (xml_call("f"), None, 1), (thought(), None, 1)]
)
def test_a_turn_is_continued_at_most_once_and_only_if_that_can_help(script, max_tokens, runs):
    with scripted_service(script) as service:
        assert blocking(service, ask(tools=TOOLS, max_tokens=max_tokens))[-1].reply.content == ""
    assert len(service.core.requests) == runs


def test_each_run_gets_a_guide_that_was_built_on_another_thread():
    built = []

    def build(_, wishes):
        built.append((wishes, threading.current_thread()))
        return len(built)

    constraint, choice = Constraint("json_object"), ToolChoice(parallel=False)
    request = replace(ask(tools=TOOLS, thinking_budget=9, min_tokens=8), constraint=constraint, tool_choice=choice)
    with scripted_service(["Hm.", "{}", thought()]) as service, mock.patch.object(Guides, "build", build):
        awaited(service, request)
        awaited(service, ask())
    assert [request.guide for request in service.core.requests] == [1, 2, None]
    for (wishes, thread), expected in zip(built, [("open", 9, 8), ("closed", None, 1)], strict=True):
        assert (wishes.reasoning, wishes.thinking_budget, wishes.min_tokens) == expected
        assert (wishes.tools, wishes.tool_choice, wishes.constraint) == (TOOLS, choice, constraint)
        assert (wishes.call_format, thread is threading.current_thread()) == ("xml", False)


def test_the_further_samplers_reach_the_engine():
    with scripted_service(thought()) as service:
        blocking(service, ask(repetition_penalty=1.2, logit_bias={"262": -100, 3: 1}, priority=-4, top_logprobs=0))
    [request] = service.core.requests
    assert (request.sampling.repetition_penalty, request.sampling.logit_bias) == (1.2, {262: -100, 3: 1})
    assert (request.priority, request.top_logprobs) == (-4, 0)


def test_logprobs_are_those_of_the_answers_tokens():
    with scripted_service(thought() + "é!", group=4) as service:
        deltas = blocking(service, ask(top_logprobs=2))
    logprobs = deltas[-1].reply.logprobs
    assert [entry for delta in deltas for entry in delta.logprobs] == list(logprobs)
    assert [(entry.text, entry.logprob) for entry in logprobs] == [(b"\xc3", -0.25), (b"\xa9", -0.25), (b"!", -0.25)]
    assert [(entry.token, entry.text, entry.logprob) for entry in logprobs[2].top] == [
        (33, b"!", -0.25),
        (97, b"a", -1),
    ]


@pytest.mark.parametrize("prompt", ["<|im_start|>a<think>", tokens("<|im_start|>a<think>")])
def test_a_text_is_continued_as_it_stands(run, prompt):
    with scripted_service(output := f"<think>\na</think>\n{xml_call('f')}") as service:
        reply = run(service, TextRequest(prompt))[-1].reply
    assert (reply.prompt_ids, reply.content, reply.reasoning) == (tokens("<|im_start|>a<think>"), output, "")


@pytest.mark.parametrize("repeats", [1, 1000], ids=["in place", "in the worker"])
def test_tokens_are_counted_made_and_read_whatever_the_context_limit(repeats):
    text = "é<|im_end|>" * repeats
    with scripted_service(max_context=10, defaults=ChatOptions(enable_thinking=False)) as service:
        assert asyncio.run(service.count_tokens(ask(text))) == OPENING + len(text.encode()) + 4
        assert asyncio.run(service.tokenize(ask(text)))[6 : -OPENING + 2] == list(text.encode())
        assert asyncio.run(service.tokenize(text)) == tokens(text)
        assert asyncio.run(service.detokenize([*tokens(text), 0x80])) == text + "\ufffd"
        with pytest.raises(RequestError, match="from 0 to 262"):
            asyncio.run(service.detokenize([263] * repeats))


def test_a_text_too_long_to_tokenize_at_once_is_still_counted():
    with scripted_service() as service, mock.patch("ninfer.chat.prompt.LONGEST_TEXT", 100):
        with pytest.raises(RequestError, match="at most 100 characters"):
            asyncio.run(service.tokenize("x" * 101))
        assert asyncio.run(service.count_tokens(ask("x" * 1000))) == OPENING + 1000


def test_counting_happens_elsewhere_and_no_prompt_waits_for_it():
    busy = "{% for _ in range(99999) %}" * 2 + "{% endfor %}" * 2
    endless = "{% if '!' in messages[0].content %}" + busy + "{% endif %}x"

    async def scenario(service):
        counting = asyncio.create_task(service.count_tokens(ask("!" * 5000)))
        await asyncio.sleep(0)
        deltas = await asyncio.wait_for(asyncio.to_thread(blocking, service, ask("?" * 5000)), PATIENCE)
        assert (deltas[-1].reply.content, counting.done()) == ("Hi", False)

    with (
        scripted_service("Hi", template=endless) as service,
        mock.patch.object(Template, "render", side_effect=AssertionError("rendered in this process")),
    ):
        asyncio.run(scenario(service))


def test_warming_up_indexes_the_vocabulary_and_survives_a_failure(monkeypatch):
    calls = []

    def fail(guides):
        calls.append(guides)
        raise ValueError("no index")

    monkeypatch.setattr("ninfer.chat.grammar.Guides.prepare", fail)
    with scripted_service("Hi") as service:
        service.warm_up()
        assert len(calls) == 1
        assert list(service.stream(ChatRequest([user("Hi")])))[-1].reply
