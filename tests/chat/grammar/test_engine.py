"""Guides on the real engine: with drafts, beside free lanes, and at a temperature where the model is no help."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

import ninfer

from .rig import tool

GREEDY = {"temperature": 0, "presence_penalty": 0, "max_tokens": 200}
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "city": {"enum": ["Paris", "Oslo", "Zürich"]},
    },
    "required": ["name", "age", "city"],
    "additionalProperties": False,
}
WEATHER = tool(
    "get_weather",
    {
        "city": {"type": "string", "pattern": "^[A-Z][a-z]{1,8}$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    ["city"],
    strict=True,
    additionalProperties=False,
)
ALICE = "Return JSON for: Alice is 30 and lives in Paris."


def together(engine, requests):
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda request: engine.chat(request[0], **request[1]), requests))


@pytest.fixture(scope="module")
def trained(backend, test_data):
    options = {"spec": "mtp", "spec_length_policy": "fixed", "max_concurrency": 4, "max_context": 1024}
    with ninfer.Engine(test_data / "models/tiny-qwen3.5", device=backend, **options) as engine:
        yield engine


def test_random_weights_obey_every_kind_of_constraint(backend):
    short = {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}
    common = {"enable_thinking": False, "max_tokens": 200, "seed": 1}
    wishes = [
        {"json_schema": short},
        {"regex": r"\d{3}-[a-f]{2}"},
        {"choice": ["yes", "no"], "enable_thinking": True, "thinking_budget": 3},
        {"grammar": 'root ::= "(" root ")" | "x"'},
        {"tools": [tool("f", {"a": {"const": 1}}, ["a"], True)], "tool_choice": "f"},
        {"max_tokens": 20, "ignore_eos": True},
    ]
    with ninfer.Engine("random:tiny", device=backend, spec="mtp", max_concurrency=6, max_context=1024) as engine:
        listed, code, choice, nest, called, free = together(engine, [("Hi", common | wish) for wish in wishes])
    jsonschema.validate(json.loads(listed.content), short)
    assert re.fullmatch(r"\d{3}-[a-f]{2}", code.content)
    assert (choice.content in ("yes", "no"), choice.reasoning.endswith("directly now.")) == (True, True)
    assert nest.content == "(" * (depth := len(nest.content) // 2) + "x" + ")" * depth
    assert [(call.name, json.loads(call.arguments)) for call in called.tool_calls] == [("f", {"a": 1})]
    assert (len(free.output_ids), free.finish_reason) == (20, "length")


def test_a_schema_that_the_model_would_meet_changes_nothing_and_spares_its_neighbours(trained):
    requests = [(ALICE, GREEDY), ("Count from 3 to 20.", GREEDY)]
    person, counted = together(trained, requests)
    bound, digits, *free = together(
        trained, [(ALICE, GREEDY | {"json_schema": PERSON}), ("Hello!", GREEDY | {"regex": r"\d{5}"}), *requests]
    )
    assert json.loads(bound.content) == {"name": "Alice", "age": 30, "city": "Paris"}
    assert (bound.output_ids, bool(bound.reasoning)) == (person.output_ids, True)
    assert bound.draft_n_accepted > len(bound.output_ids) / 2
    assert re.fullmatch(r"\d{5}", digits.content)
    assert [reply.output_ids for reply in free] == [person.output_ids, counted.output_ids]


def test_tool_choice_overrules_the_model(trained):
    asked, options = "What is the weather in Oslo and Rome?", GREEDY | {"tools": [WEATHER]}
    both, one, banned, forced = together(
        trained,
        [
            (asked, options),
            (asked, options | {"parallel_tool_calls": False}),
            (asked, options | {"tool_choice": "none", "max_tokens": 40}),
            ("Hello!", options | {"tool_choice": "get_weather"}),
        ],
    )
    assert [json.loads(call.arguments) for call in both.tool_calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert [json.loads(call.arguments) for call in one.tool_calls] == [{"city": "Oslo"}]
    assert not banned.tool_calls
    [call] = forced.tool_calls
    jsonschema.validate(json.loads(call.arguments), WEATHER["function"]["parameters"])


def test_a_budget_ends_the_reasoning_and_an_answer_follows(trained):
    reply = trained.chat(ALICE, thinking_budget=2, json_schema=PERSON, **GREEDY)
    assert reply.reasoning.endswith("based on the thinking directly now.")
    jsonschema.validate(json.loads(reply.content), PERSON)


def test_a_grammar_that_fails_midway_fails_its_request_alone(trained):
    with ThreadPoolExecutor() as pool:
        neighbour = pool.submit(trained.chat, "Count from 3 to 40.", **GREEDY)
        with pytest.raises(ninfer.NInferError, match="could not be enforced to the end"):
            trained.chat("Hello!", grammar='root ::= "a" loop\nloop ::= loop "b"', **GREEDY)
        assert re.findall(r"\d+", neighbour.result().content) == [str(number) for number in range(3, 41)]


def test_a_model_without_tags_follows_a_schema():
    try:
        engine = ninfer.Engine("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu", max_context=256)
    except ninfer.ModelError as error:
        pytest.skip(str(error))
    with engine:
        reply = engine.chat(ALICE, json_schema=PERSON, thinking_budget=0, **GREEDY)
    assert json.loads(reply.content) == {"name": "Alice", "age": 30, "city": "Paris"}


def test_of_a_thousand_hot_replies_each_that_finishes_is_valid(backend, test_data, tmp_path):
    hot = {
        "temperature": 1.5,
        "top_k": 0,
        "top_p": 1,
        "presence_penalty": 0,
        "enable_thinking": False,
        "max_tokens": 60,
    }
    # The tool is left out of the prompt, where it would take most of the time. The comment declares the form of calls.
    (template := tmp_path / "short.jinja").write_text(
        "{# <tool_call><function= #}<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n{{ '' }}"
    )
    calling = {"tools": [WEATHER], "tool_choice": "get_weather"}
    requests = [
        ("Hi", hot | {"seed": seed} | (calling if seed % 2 else {"json_schema": PERSON})) for seed in range(1000)
    ]
    options = {"spec": "none", "max_concurrency": 16, "max_context": 128, "chat_template": template}
    with ninfer.Engine(test_data / "models/tiny-qwen3.5", device=backend, **options) as engine:
        replies = together(engine, requests)
    answers = [reply.content for reply in replies[::2] if reply.finish_reason != "length"]
    calls = [reply.tool_calls for reply in replies[1::2] if reply.finish_reason != "length"]
    for answer in answers:
        jsonschema.validate(json.loads(answer), PERSON)
    for [call] in calls:
        assert call.name == "get_weather"
        jsonschema.validate(json.loads(call.arguments), WEATHER["function"]["parameters"])
    assert min(len(answers), len(calls)) > 400
    assert min(len(set(answers)), len({call.arguments for [call] in calls})) > 100
