"""Deltas, as the events of a Messages stream or as one whole message. There is no I/O here."""

import json
import secrets
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import orjson

from ninfer.chat.reply import Delta, Reply

from ..extras import extras
from .signatures import sign

Event = dict[str, Any]

# Anthropic's schema requires these, so clients that are generated from it do too.
_UNUSED_IN_MESSAGE = dict.fromkeys(("stop_details", "container"))
_UNUSED_IN_USAGE = dict.fromkeys(("cache_creation_input_tokens", "server_tool_use"))
_UNUSED_IN_FIRST_USAGE = dict.fromkeys(("cache_creation", "inference_geo", "service_tier"))


class MessageEncoder:
    def __init__(self, model: str, *, omit_thinking: bool) -> None:
        self._model = model
        self._omit_thinking = omit_thinking
        self._omitted: list[str] = []
        self._index = -1
        self._open: str | None = None  # the type of the block that has started and not stopped

    def start(self, prompt_tokens: int) -> Event:
        """How much of the prompt was cached is not known yet, so the last usage corrects this one."""
        message: Event = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            **_UNUSED_IN_MESSAGE,
            "usage": _usage(prompt_tokens, cached=0, output=0, thinking=0) | _UNUSED_IN_FIRST_USAGE,
        }
        return {"type": "message_start", "message": message}

    def encode(self, delta: Delta) -> Iterator[Event]:
        if delta.reasoning:
            if self._open != "thinking":
                yield from self._start_block(type="thinking", thinking="", signature="")
            if self._omit_thinking:
                self._omitted.append(delta.reasoning)
            else:
                yield self._delta(type="thinking_delta", thinking=delta.reasoning)
        if delta.content:
            if self._open != "text":
                yield from self._start_block(type="text", text="", citations=None)
            yield self._delta(type="text_delta", text=delta.content)
        for call in delta.calls:
            if call.opens:
                call_id = f"toolu_{call.id.removeprefix('call_')}"
                caller = {"type": "direct"}
                yield from self._start_block(type="tool_use", id=call_id, name=call.name, input={}, caller=caller)
            if call.arguments:
                yield self._delta(type="input_json_delta", partial_json=call.arguments)
            if call.closes:
                yield from self._stop_block()
        if delta.reply:
            yield from self._stop_block()
            yield _ending(delta.reply)
            yield {"type": "message_stop"}

    def _start_block(self, **block: object) -> Iterator[Event]:
        yield from self._stop_block()
        self._index += 1
        self._open = str(block["type"])
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _stop_block(self) -> Iterator[Event]:
        if self._open == "thinking":
            yield self._delta(type="signature_delta", signature=sign("".join(self._omitted)))
            self._omitted.clear()
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}
        self._open = None

    def _delta(self, **delta: str) -> Event:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}


class WholeMessage:
    """Adds up the events that a stream would have sent, so that the two cannot disagree."""

    def __init__(self, start: Event) -> None:
        self.message: dict[str, Any] = start["message"]
        self._pieces: defaultdict[str, list[str]] = defaultdict(list)  # of the open block's fields

    def add(self, event: Event) -> None:
        match event["type"]:
            case "content_block_start":
                self.message["content"].append(event["content_block"])
            case "content_block_delta":
                [name] = event["delta"].keys() - {"type"}
                self._pieces[name].append(event["delta"][name])
            case "content_block_stop":
                block = self.message["content"][-1]
                block |= {name: "".join(pieces) for name, pieces in self._pieces.items()}
                self._pieces.clear()
                if "partial_json" in block:
                    block["input"] = _input(block.pop("partial_json"))
            case "message_delta":
                self.message |= event["delta"] | {key: event[key] for key in ("timings", "constraint") if key in event}
                self.message["usage"] |= event["usage"]


def _input(arguments: str) -> object:
    """A call that was cut short has no input: with part of it, the call could be taken for complete and be run."""
    try:
        json.loads(arguments, parse_int=str)
    except (ValueError, RecursionError):
        return {}
    return orjson.Fragment(arguments)  # as it was written, whatever the size of its numbers


def _ending(reply: Reply) -> Event:
    return {
        "type": "message_delta",
        "delta": {"stop_reason": _stop_reason(reply), "stop_sequence": reply.stop_string, **_UNUSED_IN_MESSAGE},
        "usage": _usage(len(reply.prompt_ids), reply.cached_tokens, len(reply.output_ids), reply.reasoning_tokens),
        **extras(reply),
    }


def _stop_reason(reply: Reply) -> str:
    if reply.finish_reason == "length":
        return "model_context_window_exceeded" if reply.context_full else "max_tokens"
    if reply.finish_reason == "tool_calls":
        return "tool_use"
    return "end_turn" if reply.stop_string is None else "stop_sequence"


def _usage(prompt: int, cached: int, output: int, thinking: int) -> dict[str, Any]:
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "output_tokens": output,
        "output_tokens_details": {"thinking_tokens": thinking},
        **_UNUSED_IN_USAGE,
    }
