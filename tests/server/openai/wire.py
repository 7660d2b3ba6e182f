"""Requests as plain HTTP. Every reply is checked strictly against the SDK's types, which the SDK itself does not do."""

import http.client
import json
from contextlib import closing, contextmanager

from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.chat.fakes import PATIENCE
from tests.server.harness import MODEL

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
USUAL = {CHAT: {"messages": [{"role": "user", "content": "Hi"}]}, TEXT: {"prompt": "Hi"}, RESPONSES: {"input": "Hi"}}
_WHOLE = {CHAT: ChatCompletion, TEXT: Completion, RESPONSES: Response}
_EVENT = TypeAdapter(ResponseStreamEvent)


def schema_of(**properties):
    return {"type": "object", "properties": {name: {"type": kind} for name, kind in properties.items()}}


READ = {"name": "read", "description": "Reads a file.", "parameters": schema_of(path="string", limit="integer")}
WRITE = {"name": "write", "parameters": schema_of(path="string", content="string")}
TOOLS = {
    CHAT: [{"type": "function", "function": function} for function in (READ, WRITE)],
    RESPONSES: [{"type": "function", **function} for function in (READ, WRITE)],
}


@contextmanager
def posted(server, route, **fields):
    """Leaving the block disconnects."""
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)) as connection:
        connection.request("POST", route, json.dumps({"model": MODEL, **USUAL.get(route, {}), **fields}))
        yield connection


def post(server, route, **fields):
    with posted(server, route, **fields) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


def whole(server, route, **fields):
    status, body = post(server, route, **fields)
    assert status == 200, body
    _WHOLE[route].model_validate_json(json.dumps(body), strict=True)
    return body


def refusal(server, route, status=400, **fields):
    answer, body = post(server, route, **fields)
    assert answer == status, body
    assert body["error"].keys() == {"message", "type", "param", "code"}
    return body["error"]


def streamed(server, route, **fields):
    with posted(server, route, stream=True, **fields) as connection:
        return list(events(connection, route))


def events(connection, route):
    response = connection.getresponse()
    assert (response.status, response.headers["content-type"]) == (200, "text/event-stream"), response.read()
    name, count, done = None, 0, False
    for line in response:
        key, _, value = line.decode().rstrip("\n").partition(": ")
        if key == "event":
            name = value
        elif key == "data":
            assert not done
            if not (done := value == "[DONE]"):
                yield _checked(json.loads(value), route, name, count)
                count += 1
    assert done == (route != RESPONSES)


def _checked(event, route, name, count):
    if route == RESPONSES:
        assert (event["type"], event["sequence_number"]) == (name, count)
        _EVENT.validate_json(json.dumps(event), strict=True)
    elif "error" not in event and route == CHAT:
        ChatCompletionChunk.model_validate_json(json.dumps(event), strict=True)
    elif "error" not in event:
        # The SDK uses the whole reply's type for chunks, though OpenAI's too have no reason until the last.
        choices = [choice | {"finish_reason": choice["finish_reason"] or "stop"} for choice in event["choices"]]
        Completion.model_validate_json(json.dumps(event | {"choices": choices}), strict=True)
    return event
