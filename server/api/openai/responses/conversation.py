"""Input items, as the messages that the chat layer takes."""

from typing import Any

import orjson

from ninfer.chat.attachments import Attachment, kind_of
from ninfer.chat.request import CacheHint

from ...fields import Fields
from ...hints import marked_parts
from .sealing import unseal
from .tools import CUSTOM_ARGUMENT, SEARCH_NAME, Callee, Toolbox

_ROLES = ("system", "developer", "user", "assistant")
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class Conversation:
    """Each item is one message. The chat layer joins the model's messages that follow one another into one turn."""

    def __init__(self, instructions: str | None, toolbox: Toolbox) -> None:
        self.messages: list[dict[str, Any]] = []
        self.hints: list[CacheHint] = []
        self._items: list[Fields] = []  # that the messages came from
        self._marks: list[int] = []  # the numbers of parts after which the item being read has a cache hint
        self._toolbox = toolbox
        if instructions:
            self._append({"role": "system", "content": instructions}, Fields({}, "instructions"))

    def add(self, item: Fields) -> None:
        """Other kinds of item, such as the traces of hosted tools, mean nothing to this model and are skipped."""
        self._marks = []
        match item.optional("type", str) or "message":
            case "message" if (role := item.one_of("role", _ROLES)) != "assistant":
                self._append({"role": role, "content": self._content(item, "content")}, item)
            case "message":
                self._say(item, "content", self._text(item, "content"))
            case "reasoning":
                sealed = item.optional("encrypted_content", str) or ""
                text = self._text(item, "content") or unseal(sealed) or self._text(item, "summary")
                self._say(item, "reasoning_content", text)
            case "function_call":
                self._call(item, Callee.read("function", item).function_name, item.raw("arguments"))
            case "custom_tool_call":
                arguments = {CUSTOM_ARGUMENT: item.optional("input", str) or ""}
                self._call(item, Callee.read("custom", item).function_name, arguments)
            case "tool_search_call":
                self._call(item, SEARCH_NAME, item.raw("arguments"))
            case "function_call_output" | "custom_tool_call_output":
                self._result(item, self._content(item, "output"))
            case "tool_search_output":
                # Tools are shown where they were found, which leaves the head of the prompt as it was.
                found = [found for tool in item.children("tools") for found in self._toolbox.add(tool, deferred=True)]
                self._result(item, "\n".join(orjson.dumps(function).decode() for function in found))

    def spellings(self) -> dict[str, str]:
        """From paths in the messages to those in the request."""
        found = {"messages": "input"}
        for index, (message, item) in enumerate(zip(self.messages, self._items, strict=True)):
            found[f"messages[{index}]"] = found[f"messages[{index}].tool_calls[0].function"] = item.path
            if message["role"] == "tool":
                found[f"messages[{index}].content"] = item.where("output")
        return found

    def _append(self, message: dict[str, Any], item: Fields) -> None:
        self._items.append(item)
        self.hints += (CacheHint(len(self.messages), count) for count in self._marks)
        self.messages.append(message)

    def _say(self, item: Fields, key: str, text: str) -> None:
        if text:
            self._append({"role": "assistant", key: text}, item)

    def _call(self, item: Fields, name: str, arguments: object) -> None:
        call = {"id": item.optional("call_id", str), "function": {"name": name, "arguments": arguments}}
        self._append({"role": "assistant", "tool_calls": [call]}, item)

    def _result(self, item: Fields, content: object) -> None:
        self._append({"role": "tool", "tool_call_id": item.optional("call_id", str), "content": content}, item)

    def _content(self, item: Fields, name: str) -> str | list[dict[str, Any] | Attachment]:
        value = item.raw(name)
        if isinstance(value, str):
            return value
        if value is None:
            return ""
        if not isinstance(value, list):
            raise item.must_be(name, "a string or a list of parts")
        self._marks += marked_parts(value)
        return [_part(part) for part in item.children(name)]

    def _text(self, item: Fields, name: str) -> str:
        content = self._content(item, name)
        if isinstance(content, str):
            return content
        return "".join([part.get("text", "") for part in content if isinstance(part, dict)])


def _part(part: Fields) -> dict[str, Any] | Attachment:
    """The chat layer decides what becomes of anything but text."""
    kind = part.required("type", str)
    if kind in _TEXT_PARTS or kind == "refusal":
        return {"type": "text", "text": part.required("refusal" if kind == "refusal" else "text", str)}
    if media := kind_of(part.values):
        return Attachment(media, part.values, part.path)
    return {"type": kind}
