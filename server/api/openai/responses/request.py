"""The body of a Responses request, as a ChatRequest and the settings that the response repeats."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ninfer.chat.request import ChatOptions, ChatRequest, ToolChoice

from ...fields import Fields
from ...options import read_constraint, read_options, refuse_unsupported
from ...pacing import collect
from ..tool_choice import read_tool_choice
from .conversation import Conversation
from .store import Store
from .tools import Toolbox

MAX_METADATA_PAIRS = 16

_UNSUPPORTED: dict[str, tuple[object, ...]] = {"background": (False,), "conversation": (), "prompt": ()}


@dataclass(frozen=True)
class ResponseRequest:
    chat: ChatRequest
    spellings: Callable[[], dict[str, str]]  # of the chat request's fields
    toolbox: Toolbox
    items: list[dict[str, Any]]  # the whole conversation, with what came from the store
    settings: dict[str, Any]  # fields of the response object
    stream: bool
    seal_reasoning: bool


async def read_request(body: Fields, store: Store) -> ResponseRequest:
    refuse_unsupported(body, _UNSUPPORTED)
    include = body.optional("include", list) or []
    options, spellings = _options(body, "message.output_text.logprobs" in include)
    items = []
    if (previous_id := body.optional("previous_response_id", str)) is not None:
        previous = store.get(previous_id, "previous_response_id")
        items = [
            Fields(item, "previous_response_id", body, index) for index, item in enumerate(previous.conversation())
        ]
        options = options.over(previous.options)
    items += await collect(_input_items(body, store))
    toolbox = Toolbox(body)
    conversation = Conversation(body.optional("instructions", str), toolbox)
    await collect(map(conversation.add, items))
    if not conversation.messages:
        raise body.must_be("input", "a string, or a list with at least one message")
    choice = read_tool_choice(body, toolbox.names_of)
    constraint = read_constraint(body, body.child("text").child("format"))
    return ResponseRequest(
        ChatRequest(
            conversation.messages, toolbox.functions, options, choice, constraint, cache_hints=conversation.hints
        ),
        lambda: spellings | toolbox.spellings | conversation.spellings(),
        toolbox,
        [item.values for item in items],
        _settings(body, options, choice),
        stream=bool(body.optional("stream", bool)),
        seal_reasoning="reasoning.encrypted_content" in include,
    )


def _options(body: Fields, with_logprobs: bool) -> tuple[ChatOptions, dict[str, str]]:
    top_logprobs = body.optional("top_logprobs", int) or (0 if with_logprobs else None)
    return read_options(
        body,
        max_tokens=(body.raw("max_output_tokens"), "max_output_tokens"),
        top_logprobs=(top_logprobs, "top_logprobs"),
    )


def _input_items(body: Fields, store: Store) -> Iterator[Fields]:
    if isinstance(body.raw("input"), str):
        yield Fields({"role": "user", "content": body.raw("input")}, "input")
        return
    if not isinstance(body.raw("input"), list | None):
        raise body.must_be("input", "a string or a list of items")
    for item in body.children("input"):
        kind = item.raw("type")
        if kind == "item_reference" or (kind is None and "id" in item and "role" not in item):
            yield Fields(store.output_item(item.required("id", str), item.where("id")), item.path)
        else:
            yield item


def _settings(body: Fields, options: ChatOptions, choice: ToolChoice) -> dict[str, Any]:
    """Clients need a number for each sampler, so one that was left to the server shows the API's nominal default."""
    text, metadata = body.child("text"), body.child("metadata")
    if len(metadata.values) > MAX_METADATA_PAIRS:
        raise body.must_be("metadata", f"an object of at most {MAX_METADATA_PAIRS} strings")
    return {
        "model": body.optional("model", str),
        "instructions": body.raw("instructions"),
        "previous_response_id": body.raw("previous_response_id"),
        "tools": [_listed_tool(tool.values) for tool in body.children("tools")],
        "tool_choice": body.raw("tool_choice") or choice.mode,
        "parallel_tool_calls": body.raw("parallel_tool_calls") is not False,
        "text": text.values | {"format": text.raw("format") or {"type": "text"}},
        "reasoning": {key: body.child("reasoning").raw(key) for key in ("effort", "summary")},
        "max_output_tokens": options.max_tokens,
        "max_tool_calls": body.optional("max_tool_calls", int),
        "temperature": _first(options.temperature, 1.0),
        "top_p": _first(options.top_p, 1.0),
        "presence_penalty": options.presence_penalty or 0.0,
        "frequency_penalty": options.frequency_penalty or 0.0,
        "top_logprobs": options.top_logprobs or 0,
        "store": body.optional("store", bool) is not False,
        "metadata": {key: metadata.required(key, str) for key in metadata.values},
        "prompt_cache_key": key if isinstance(key := body.raw("prompt_cache_key"), str) else None,
        "safety_identifier": body.optional("safety_identifier", str),
        "background": False,
        "service_tier": "default",
        "truncation": "disabled",
    }


def _listed_tool(tool: dict[str, Any]) -> dict[str, Any]:
    return {"description": None, "parameters": None, "strict": False} | tool if tool["type"] == "function" else tool


def _first(value: Any, fallback: Any) -> Any:
    return fallback if value is None else value
