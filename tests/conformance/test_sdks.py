"""The official SDKs against the real command and the trained tiny model, which drafts in every round."""

import json

import jsonschema
import pytest

from .conversations import TOOLS, ChatCompletions, Messages, Responses, StoredResponses, Wishes

TWO_CITIES = "What is the weather in Paris and Tokyo?"

with_stored_responses = pytest.mark.parametrize("api", [ChatCompletions, Responses, StoredResponses, Messages])


def finish_loop(chat, turn, wishes, *results):
    assert (turn.ending, turn.text) == ("calls", "")
    last = chat.report(dict(zip(turn.call_ids, results, strict=True)), wishes)
    assert (last.ending, last.text, last.calls) == ("answer", f"The result is: {'; '.join(results)}", [])
    for reply in (turn, last):
        assert reply.timings["draft_n_accepted"] >= reply.tokens[1] / 3
    return last


def reference_tokens(model, question):
    """How long transformers found the prompt and the output."""
    cases = json.loads((model / "expected.json").read_text())["cases"]
    [case] = [case for case in cases if case["messages"][0]["content"] == question]
    return len(case["prompt_ids"]), len(case["output_ids"])


@with_stored_responses
def test_one_call_with_typed_arguments_and_no_thinking(chat, model):
    question, wishes = "What is the weather in Oslo for 3 days?", Wishes(TOOLS)
    turn = chat.say(question, wishes)
    assert turn.calls == [("get_weather", {"city": "Oslo", "days": 3})]
    assert turn.tokens == reference_tokens(model, question)
    last = finish_loop(chat, turn, wishes, "sunny")
    assert turn.reasoning == last.reasoning == ""


@with_stored_responses
def test_parallel_calls_with_thinking(chat, model):
    wishes = Wishes(TOOLS, thinking=True)
    turn = chat.say(TWO_CITIES, wishes)
    assert turn.reasoning.strip() == "I should call get_weather."
    assert turn.calls == [("get_weather", {"city": "Paris"}), ("get_weather", {"city": "Tokyo"})]
    assert turn.tokens == reference_tokens(model, TWO_CITIES)
    assert finish_loop(chat, turn, wishes, "sunny, 18 C", "rain, 9 C").reasoning


def test_a_file_of_several_lines(chat):
    content, wishes = "def add(a, b):\n    return a + b", Wishes(TOOLS)
    turn = chat.say(f"Write this to notes.txt:\n{content}", wishes)
    assert turn.calls == [("write_file", {"path": "notes.txt", "content": content})]
    finish_loop(chat, turn, wishes, "written")


def test_digits_stay_a_string_where_the_schema_says_so(chat):
    turn = chat.say("Write this to notes.txt:\n1234", Wishes(TOOLS))
    assert turn.calls == [("write_file", {"path": "notes.txt", "content": "1234"})]


def test_choice_none_keeps_a_model_that_would_call_from_calling(chat):
    # Kept from its call, the model rambles, and rounding decides whether it ever ends.
    chat.extensions["stop"] = chat.extensions["stop_sequences"] = ["Paris", "."]
    turn = chat.say(TWO_CITIES, Wishes(TOOLS, choice="none"))
    assert turn.calls == []
    assert turn.text
    assert "<tool_call>" not in turn.text


def test_choice_required_makes_a_model_that_would_greet_call(chat):
    turn = chat.say("Hello!", Wishes(TOOLS, choice="required", thinking=True))
    assert turn.ending == "calls"
    assert {name for name, _ in turn.calls} <= {tool["name"] for tool in TOOLS}


def test_a_named_tool_is_called_in_place_of_the_fitting_one(chat):
    turn = chat.say(TWO_CITIES, Wishes(TOOLS, choice="bash"))
    assert (turn.ending, [name for name, _ in turn.calls]) == ("calls", ["bash"])


def test_parallel_calls_off_leaves_the_first(chat):
    turn = chat.say(TWO_CITIES, Wishes(TOOLS, parallel=False))
    assert (turn.ending, turn.calls) == ("calls", [("get_weather", {"city": "Paris"})])


@pytest.mark.parametrize("thinking", [False, True])
def test_a_schema_binds_the_answer_and_not_the_reasoning(chat, thinking):
    # Left alone, the model writes "Paris" and stops there.
    properties = {
        "name": {"type": "string", "maxLength": 20},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "city": {"enum": ["Oslo", "Rome"]},
        "married": {"type": "boolean"},
    }
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    turn = chat.say("Return JSON for: Alice is 30 and lives in Paris.", Wishes(schema=schema, thinking=thinking))
    answer = json.loads(turn.text)
    jsonschema.validate(answer, schema)
    assert (turn.ending, answer["name"], answer["age"]) == ("answer", "Alice", 30)
    assert turn.timings["draft_n_accepted"]
    assert bool(turn.reasoning) == thinking
    assert "{" not in turn.reasoning
