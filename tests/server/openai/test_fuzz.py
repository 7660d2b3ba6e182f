"""Valid bodies with a few values changed. Whatever comes of it, the server has not failed."""

import asyncio
import copy
import json
import random
from collections import Counter

import pytest

from ninfer.chat.vision import VisionOptions
from ninfer_server.http.messages import Request
from tests.chat.fakes import user
from tests.chat.pictures import damaged_png, data_uri, png
from tests.chat.scripted import thought, xml_call
from tests.server.harness import MODEL, scripted_server

from .wire import CHAT, READ, RESPONSES, TEXT, TOOLS, schema_of

ROUNDS = 400
COMMON = {"model": MODEL, "stream": False, "temperature": 1, "seed": 1, "stop": ["END"], "logit_bias": {"5": 1}}
COMMON |= {"cache_salt": "a", "prompt_cache_key": "b", "prompt_cache_options": {"mode": "explicit"}}
HINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}
PARTS = [{"type": "input_text", "text": "a", **HINT}, {"type": "input_image", "image_url": "data:,"}]
CUSTOM = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'},
}
NAMESPACE = {"type": "namespace", "name": "n", "description": "d", "tools": [{"type": "function", **READ}, CUSTOM]}
BODIES = {
    CHAT: {
        "messages": [
            user([{"type": "text", "text": "a", **HINT}]),
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "read", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "1", "content": "b"},
        ],
        "tools": TOOLS[CHAT],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[CHAT][:1]}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema_of(a="string")}},
        "chat_template_kwargs": {"enable_thinking": True},
        "stream_options": {"include_usage": True},
        "n": 2,
        "logprobs": True,
    },
    TEXT: {"prompt": ["a", [97, 98]], "echo": True, "n": 2, "max_tokens": 5, "structured_outputs": {"choice": ["a"]}},
    RESPONSES: {
        "input": [
            user(PARTS),
            {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "ninfer:SG0u"},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "b"}]},
            {"type": "function_call", "call_id": "1", "name": "read", "namespace": "n", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "c"},
            {"type": "tool_search_call", "call_id": "3", "arguments": {}},
            {"type": "function_call_output", "call_id": "1", "output": PARTS},
            {"type": "tool_search_output", "call_id": "3", "tools": TOOLS[RESPONSES][1:]},
        ],
        "instructions": "d",
        "tools": [NAMESPACE, CUSTOM, {"type": "tool_search", "execution": "client"}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "patch"}]},
        "text": {"format": {"type": "json_schema", "schema": schema_of(a="string")}},
        "reasoning": {"effort": "low"},
        "include": ["reasoning.encrypted_content", "message.output_text.logprobs"],
        "metadata": {"a": "b"},
    },
    "/tokenize": {"messages": [user("a")], "prompt": "a"},
    "/detokenize": {"tokens": [97, 98]},
}
PICTURE, CUT = data_uri(png(8, 8)), data_uri(damaged_png())
CHAT_PARTS = [
    {"type": "image_url", "image_url": {"url": PICTURE, "detail": "low"}, **HINT},
    {"type": "image", "image": CUT},
    {"type": "video_url", "video_url": {"url": PICTURE}},
    {"type": "input_audio", "input_audio": {"data": "AAAA"}},
]
INPUT_PARTS = [
    {"type": "input_image", "image_url": PICTURE, "detail": "high", **HINT},
    {"type": "input_image", "image_url": CUT},
    {"type": "input_video", "video_url": "clip.mp4"},
    {"type": "input_file", "file_data": CUT},
]
MESSAGES = [user(CHAT_PARTS), {"role": "tool", "content": CHAT_PARTS}, {"role": "assistant"}, user(CHAT_PARTS[:1])]
ITEMS = [
    user(INPUT_PARTS),
    {"type": "function_call_output", "output": INPUT_PARTS},
    {"role": "assistant", "content": "a"},
]
MEDIA_BODIES = {
    CHAT: {"messages": MESSAGES},
    RESPONSES: {"input": [*ITEMS, user(INPUT_PARTS[:1])]},
    "/tokenize": {"messages": MESSAGES},
}
ODD = [None, True, False, 0, -1, 1.5, 2**64, 1e308, "", "\0", "<|im_end|>", "item_reference", [], [[]], [None], {}]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutated(valid, chance):
    body = json.loads(json.dumps(valid | {"stream": chance.random() < 0.5}))
    for _ in range(chance.randint(1, 3)):
        (owner, key), (donor, donor_key) = chance.choices(list(places(body)), k=2)
        if chance.random() < 0.2:
            del owner[key]
        else:
            owner[key] = copy.deepcopy(chance.choice([chance.choice(ODD), donor[donor_key]]))
    return body


async def exchange(app, method, path, body):
    response = await app.respond(Request(method, path, {}, json.dumps(body).encode()))
    text = response.body if isinstance(response.body, bytes) else b"".join([piece async for piece in response.body])
    assert response.status in (200, 400, 404), body
    assert b"failed unexpectedly" not in text, body
    if path == RESPONSES and response.status == 200 and isinstance(response.body, bytes):
        identity = json.loads(text)["id"]
        assert await exchange(app, "GET", f"{path}/{identity}/input_items", None) == 200
    return response.status


@pytest.mark.parametrize("route", BODIES)
def test_no_request_makes_the_server_fail(server, route):
    fuzz(server, route, COMMON | BODIES[route])


@pytest.mark.parametrize("route", MEDIA_BODIES)
def test_no_media_part_makes_the_server_fail(route):
    with scripted_server(vision=VisionOptions(media_allow_private=False, any_path=False)) as server:
        fuzz(server, route, {"model": MODEL} | MEDIA_BODIES[route], ROUNDS // 2)


def fuzz(server, route, valid, rounds=ROUNDS):
    server.core.script, server.core.group = thought() + xml_call("patch", input="x"), 1000
    chance = random.Random(0)

    async def run():
        assert await exchange(server.app, "POST", route, valid) == 200
        return Counter([await exchange(server.app, "POST", route, mutated(valid, chance)) for _ in range(rounds)])

    statuses = asyncio.run(run())
    assert min(statuses[200], statuses[400]) > rounds // 20
