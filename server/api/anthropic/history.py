"""A request's `system` and `messages`, in the shape that the chat service takes.

A client replays its history for as long as the conversation lasts, so a block that cannot be shown to the model is
replaced or left out. It is refused only before the first answer, when there is no conversation to lose.
"""

from collections.abc import Iterator
from typing import Any

from ninfer.chat.request import ALL_PARTS, CacheHint

from ..fields import Fields
from ..hints import is_marked
from .signatures import omitted_text
from .tools import Toolbox

_BILLING_HEADER = "x-anthropic-billing-header:"


class _Turn:
    __slots__ = ("calls", "has_results", "marks", "role", "texts", "thoughts")

    def __init__(self, role: str) -> None:
        self.role = role
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.calls: list[dict[str, Any]] = []
        self.has_results = False
        self.marks: list[int] = []  # the number of texts up to each cache hint outside the results


class History:
    """Neighbouring messages of the user, or of the assistant, make one turn."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._turn = _Turn("system")
        self._unreadable: Fields | None = None  # the first such block
        self.messages: list[dict[str, Any]] = []
        self.hints: list[CacheHint] = []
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
        if self._unreadable and not any(message["role"] == "assistant" for message in self.messages):
            code = "vision_disabled" if self._unreadable.raw("type") == "image" else "unsupported_value"
            raise self._unreadable.must_be("type", "text: this model reads nothing else", code)
        unanswered = self._turn.role == "assistant" and not self._turn.calls
        self.continues = unanswered and any(self._turn.texts)
        if self.continues or not unanswered:
            self._end_turn()
        if is_marked(body.values):  # beside the messages, a hint is for the last
            self._hint(ALL_PARTS)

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
                if text:
                    turn.texts.append(text)
        if is_marked(block.values):
            turn.marks.append(len(turn.texts))

    def _add_result(self, block: Fields) -> Iterator[None]:
        """A turn's results go before its text."""
        text = block.raw("content")
        parts: list[str | dict[str, str]] = [text, "\n"] if isinstance(text, str) else []
        marks = []
        for part in () if parts else _blocks(block, "content"):
            is_reference = part.raw("type") == "tool_reference"
            parts += [
                self._toolbox.introduce(part.required("tool_name", str)) if is_reference else self._text(part),
                "\n",
            ]
            if is_marked(part.values):
                marks.append(len(parts) - 1)
            yield None
        label = ["Error: "] if block.optional("is_error", bool) else []
        content = [*label, *parts[:-1]]
        self.messages.append({"role": "tool", "tool_call_id": block.required("tool_use_id", str), "content": content})
        self._turn.has_results = True
        for count in marks:
            self._hint(len(label) + count if count < len(parts) - 1 else ALL_PARTS)
        if is_marked(block.values):
            self._hint(ALL_PARTS)

    def _text(self, block: Fields) -> str:
        match block.required("type", str):
            case "text":
                return block.required("text", str)
            case "search_result":
                return _joined([*_strings(block, "title", "source"), *map(self._text, _blocks(block, "content"))])
            case "document" if (source := block.child("source")).raw("type") in ("text", "content"):
                texts = [*_strings(source, "data"), *map(self._text, _blocks(source, "content"))]
                return _joined([*_strings(block, "title", "context"), *texts])
            case kind:
                self._unreadable = self._unreadable or block
                return f"[{kind:.40} omitted: this model reads only text]"

    def _end_turn(self) -> None:
        turn = self._turn
        message: dict[str, Any] = {"role": turn.role, "content": _joined(turn.texts)}
        if any(0 < count < len(turn.texts) for count in turn.marks):
            message["content"] = [turn.texts[0], *(f"\n\n{text}" for text in turn.texts[1:])]
        if turn.thoughts and (reasoning := _joined(turn.thoughts)):
            message["reasoning_content"] = reasoning
        if turn.calls:
            message["tool_calls"] = turn.calls
        if message["content"] or (turn.role != "system" and not turn.has_results):
            self.messages.append(message)
        for count in turn.marks:
            self._hint(count if 0 < count < len(turn.texts) else ALL_PARTS)

    def _hint(self, parts: int) -> None:
        """In the latest message."""
        if self.messages:
            self.hints.append(CacheHint(len(self.messages) - 1, parts))


def _blocks(owner: Fields, name: str) -> Iterator[Fields]:
    value = owner.raw(name)
    if isinstance(value, str):
        return iter([Fields({"type": "text", "text": value}, name, owner)])
    if value is not None and not isinstance(value, list):
        raise owner.must_be(name, "a string or a list of blocks")
    return owner.children(name)


def _strings(owner: Fields, *names: str) -> list[str]:
    return [owner.optional(name, str) or "" for name in names]


def _joined(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))
