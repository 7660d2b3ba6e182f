"""Prefix reuse as agents meet it: the official SDKs, the real command, and the trained tiny model with drafts."""

import json
import secrets

import pytest

from .conversations import TOOLS, ChatCompletions, Messages, Responses, StoredResponses, Wishes

GENERATION_PROMPT = 6  # tokens of "<|im_start|>assistant\n<think>\n"
OSLO = "What is the weather in Oslo for 3 days?"
THINKING = Wishes(TOOLS, thinking=True)

streamed_chat = pytest.mark.parametrize(("api", "streamed"), [(ChatCompletions, True)])


@pytest.fixture
def chat(chat):
    """It finds nothing that other tests have left."""
    chat.extensions["cache_salt"] = secrets.token_hex()
    return chat


def again_from_nothing(chat, wishes):
    """The last question of a conversation in Chat Completions, under a new salt."""
    question = chat.history[-2]["content"]
    del chat.history[-2:]
    chat.extensions["cache_salt"] = secrets.token_hex()
    turn = chat.say(question, wishes)
    assert turn.cached == 0
    return turn


def said(turn):
    return turn.reasoning, turn.text, turn.calls, turn.tokens


@pytest.mark.parametrize(
    ("api", "streamed"),
    [(ChatCompletions, True), (Responses, True), (StoredResponses, False), (Messages, False), (Messages, True)],
)
def test_each_turn_resumes_from_the_end_of_the_reply_and_usage_says_so(chat):
    first = chat.say(OSLO, THINKING)
    second = chat.report({first.call_ids[0]: "sunny"}, THINKING)
    third = chat.say("Hello!", THINKING)
    assert (first.cached, second.text) == (0, "The result is: sunny")
    for before, turn in ((first, second), (second, third)):
        # The token that ended the reply was drawn, but may never have been read.
        assert sum(before.tokens) - turn.cached in (0, 1)
        assert (turn.timings["cache_n"], turn.timings["prompt_n"]) == (turn.cached, turn.tokens[0] - turn.cached)
    assert second.timings["draft_n_accepted"] >= second.tokens[1] / 3  # so the drafter's state came back too


@streamed_chat
def test_thinking_that_is_dropped_after_twenty_tool_steps_costs_only_those_steps(chat):
    chat.extensions["preserve_thinking"] = False
    chat.say("The code for apple is 48213.", THINKING)
    calling = Wishes(TOOLS, thinking=True, choice="get_weather")
    first = turn = chat.say(OSLO, calling)
    for _ in range(20):
        before, turn = turn, chat.report({turn.call_ids[0]: "sunny"}, calling)
        assert turn.cached >= before.tokens[0] - GENERATION_PROMPT
    chat.report({turn.call_ids[0]: "sunny"}, Wishes(TOOLS, thinking=True, choice="none"))
    steps = list(chat.history)

    dropped = chat.say("Hello!", THINKING)
    assert dropped.cached == first.tokens[0] - GENERATION_PROMPT

    chat.history, chat.extensions["preserve_thinking"] = steps, True
    assert chat.say("Hello!", THINKING).tokens[0] > dropped.tokens[0] + 20


@streamed_chat
def test_thinking_that_is_kept_costs_nothing(chat):
    chat.extensions["preserve_thinking"] = True
    first = chat.say("The code for apple is 48213.", Wishes(thinking=True))
    turn = chat.say("What is the code for apple?", Wishes(thinking=True))
    assert first.reasoning and turn.cached >= sum(first.tokens) - 1
    assert "48213" in turn.text
    assert said(turn) == said(again_from_nothing(chat, Wishes(thinking=True)))


@streamed_chat
@pytest.mark.parametrize("replayed", [{"days": 3, "city": "Oslo"}, {"city": "Oslo", "days": 3, "metric": False}])
def test_a_call_that_is_replayed_differently_loses_only_its_turn(chat, replayed):
    first = chat.say(OSLO, THINKING)
    assert first.calls == [("get_weather", {"city": "Oslo", "days": 3})]
    chat.history[-1].tool_calls[0].function.arguments = json.dumps(replayed)
    turn = chat.report({first.call_ids[0]: "sunny"}, THINKING)
    assert first.tokens[0] - GENERATION_PROMPT <= turn.cached < sum(first.tokens) - 1
    assert turn.text == "The result is: sunny"


@streamed_chat
def test_a_new_question_reuses_the_system_text_and_the_tools(chat):
    head = [{"role": "system", "content": "You are a helpful assistant."}]
    chat.history = list(head)
    first = chat.say(OSLO, THINKING)
    chat.history = list(head)
    turn = chat.say("Run the command: echo hi", THINKING)
    assert turn.calls == [("bash", {"command": "echo hi"})]
    assert first.cached == 0 and turn.tokens[0] - 30 < turn.cached < turn.tokens[0]
    assert said(turn) == said(again_from_nothing(chat, THINKING))


@pytest.mark.parametrize("streamed", [False])
def test_a_salt_keeps_tenants_apart(chat):
    found = []
    for tenant in "abab":
        chat.history, chat.extensions["cache_salt"] = [], f"{tenant} in {type(chat).__name__}"
        turn = chat.say("Repeat after me: " + "one two three four " * 12, Wishes())
        found.append(turn.cached > turn.tokens[0] / 2 if turn.cached else None)
    assert found == [None, None, True, True]
