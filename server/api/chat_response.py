"""Deltas, as a Chat Completions response or its stream of chunks. There is no I/O here."""

import secrets
import time
from typing import Any

from ninfer.chat.reply import Delta, Reply

from ..http.content import event

DONE = b"data: [DONE]\n\n"


def whole_completion(model: str, reply: Reply) -> dict[str, Any]:
    message = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": reply.finish_reason}
    return _header("chat.completion", model) | {"choices": [choice], "usage": _usage(reply), "timings": _timings(reply)}


class ChunkEncoder:
    """The order is: the role, the text, the finish reason, the usage if it was asked for, and [DONE]."""

    def __init__(self, model: str, *, include_usage: bool) -> None:
        self._include_usage = include_usage
        self._header = _header("chat.completion.chunk", model) | ({"usage": None} if include_usage else {})

    def start(self) -> bytes:
        return event(self._chunk({"role": "assistant", "content": ""}))

    def encode(self, delta: Delta) -> bytes:
        events = b""
        if delta.reasoning:
            events += event(self._chunk({"reasoning_content": delta.reasoning}))
        if delta.content:
            events += event(self._chunk({"content": delta.content}))
        return events + self._finish(delta.reply) if delta.reply else events

    def _finish(self, reply: Reply) -> bytes:
        chunks = [self._chunk({}, reply.finish_reason)]
        if self._include_usage:
            chunks.append(self._header | {"choices": [], "usage": _usage(reply)})
        chunks[-1]["timings"] = _timings(reply)
        return b"".join(map(event, chunks)) + DONE

    def _chunk(self, delta: dict[str, str], finish_reason: str | None = None) -> dict[str, Any]:
        return self._header | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def _header(kind: str, model: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def _usage(reply: Reply) -> dict[str, Any]:
    prompt, output = len(reply.prompt_ids), len(reply.output_ids)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
    }


def _timings(reply: Reply) -> dict[str, float]:
    """llama.cpp's object, which many clients display."""
    timings: dict[str, float] = {"cache_n": 0}
    for phase, tokens, seconds, rate in (
        ("prompt", reply.prompt_ids, reply.prompt_seconds, reply.prompt_rate),
        ("predicted", reply.output_ids, reply.decode_seconds, reply.decode_rate),
    ):
        timings[f"{phase}_n"] = len(tokens)
        timings[f"{phase}_ms"] = 1000 * seconds
        timings[f"{phase}_per_token_ms"] = 1000 / rate if rate else 0.0
        timings[f"{phase}_per_second"] = rate
    if reply.draft_n:
        timings |= {"draft_n": reply.draft_n, "draft_n_accepted": reply.draft_n_accepted}
    return timings
