"""A request's `system` and `messages`, in the shape that the chat service takes.

A client replays its history for as long as the conversation lasts, so a block that cannot be shown to the model is
replaced or left out, and never refused.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..fields import Fields
from .signatures import omitted_text
from .tools import Toolbox

_BILLING_HEADER = "x-anthropic-billing-header:"


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)


class History:
    """Neighbouring messages of the user, or of the assistant, make one turn."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._turn = _Turn("system")
        self.messages: list[dict[str, Any]] = []
        self.continues = False  # whether the reply goes on from the last message

    def read(self, body: Fields) -> Iterator[None]:
        """Pauses after every block, since there may be very many."""
        if not body.required("messages", list):
            raise body.must_be("messages", "a list of at least one message")
        for block in _blocks(body, "system"):
            self._add(block)
            yield None
        for message in body.children("messages"):
            role = message.one_of("role", ("user", "assistant", "system"))
            if "content" not in message:
                raise message.must_be("content", "a string or a list of blocks")
            if role != self._turn.role or role == "system":
                self._end_turn()
                self._turn = _Turn(role)
            for block in _blocks(message, "content"):
                if role == "user" and block.raw("type") == "tool_result":
                    yield from self._add_result(block)
                else:
                    self._add(block)
                yield None
            yield None
        unanswered = self._turn.role == "assistant" and not self._turn.calls
        self.continues = unanswered and any(self._turn.texts)
        if self.continues or not unanswered:
            self._end_turn()

    def _add(self, block: Fields) -> None:
        turn = self._turn
        match turn.role, block.required("type", str):
            case "assistant", "thinking":
                text = block.optional("thinking", str) or omitted_text(block.optional("signature", str) or "")
                turn.thoughts.append(text)
            case "assistant", "tool_use":
                function = {"name": block.required("name", str), "arguments": block.raw("input") or {}}
                turn.calls.append({"id": block.required("id", str), "type": "function", "function": function})
            case "assistant", kind if kind != "text":
                pass  # redacted thinking, or a server tool's traffic: a note in its place would be imitated
            case role, _:
                text = self._text(block)
                if role == "system" and text.startswith(_BILLING_HEADER):
                    text = text.partition("\n")[2].lstrip("\n")  # it differs from one request to the next
                turn.texts.append(text)

    def _add_result(self, block: Fields) -> Iterator[None]:
        texts = []
        for part in _blocks(block, "content"):
            texts.append(self._text(part))
            yield None
        content = _joined(texts)
        if block.optional("is_error", bool):
            content = f"Error: {content}"
        self._turn.results.append(
            {"role": "tool", "tool_call_id": block.required("tool_use_id", str), "content": content}
        )

    def _text(self, block: Fields) -> str:
        match block.required("type", str):
            case "text":
                return block.required("text", str)
            case "tool_reference":
                return self._toolbox.introduce(block.required("tool_name", str))
            case "search_result":
                return _joined([*_strings(block, "title", "source"), *map(self._text, _blocks(block, "content"))])
            case "document" if (source := block.child("source")).raw("type") in ("text", "content"):
                texts = [*_strings(source, "data"), *map(self._text, _blocks(source, "content"))]
                return _joined([*_strings(block, "title", "context"), *texts])
            case kind:
                return f"[{kind:.40} omitted: this server cannot read it]"

    def _end_turn(self) -> None:
        turn = self._turn
        self.messages += turn.results
        message: dict[str, Any] = {"role": turn.role, "content": _joined(turn.texts)}
        if reasoning := _joined(turn.thoughts):
            message["reasoning_content"] = reasoning
        if turn.calls:
            message["tool_calls"] = turn.calls
        if message["content"] or (turn.role != "system" and not turn.results):
            self.messages.append(message)


def _blocks(owner: Fields, name: str) -> Iterator[Fields]:
    value = owner.raw(name)
    if isinstance(value, str):
        return iter([Fields({"type": "text", "text": value}, owner.where(name))])
    if not isinstance(value, list | None):
        raise owner.must_be(name, "a string or a list of blocks")
    return owner.children(name)


def _strings(owner: Fields, *names: str) -> list[str]:
    return [owner.optional(name, str) or "" for name in names]


def _joined(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))
