"""Input items, as the messages that the chat layer takes."""

from typing import Any

import orjson

from ...fields import Fields
from .sealing import unseal
from .tools import CUSTOM_ARGUMENT, SEARCH_NAME, Callee, Toolbox

_ROLES = ("system", "developer", "user", "assistant")
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_MEDIA_PARTS = {"input_image": "image_url", "input_video": "video_url"}


class Conversation:
    """Each item is one message. The chat layer joins the model's messages that follow one another into one turn."""

    def __init__(self, instructions: str | None, toolbox: Toolbox) -> None:
        self.messages: list[dict[str, Any]] = []
        self.spellings = {"messages": "input"}
        self._toolbox = toolbox
        if instructions:
            self._append({"role": "system", "content": instructions}, "instructions")

    def add(self, item: Fields) -> None:
        """Other kinds of item, such as the traces of hosted tools, mean nothing to this model and are skipped."""
        match item.optional("type", str) or "message":
            case "message" if (role := item.one_of("role", _ROLES)) != "assistant":
                self._append({"role": role, "content": _content(item, "content")}, item.path)
            case "message":
                self._say(item, "content", _text(item, "content"))
            case "reasoning":
                sealed = item.optional("encrypted_content", str) or ""
                self._say(item, "reasoning_content", _text(item, "content") or unseal(sealed) or _text(item, "summary"))
            case "function_call":
                self._call(item, Callee.read("function", item).function_name, item.raw("arguments"))
            case "custom_tool_call":
                arguments = {CUSTOM_ARGUMENT: item.optional("input", str) or ""}
                self._call(item, Callee.read("custom", item).function_name, arguments)
            case "tool_search_call":
                self._call(item, SEARCH_NAME, item.raw("arguments"))
            case "function_call_output" | "custom_tool_call_output":
                self._result(item, _content(item, "output"))
            case "tool_search_output":
                # Tools are shown where they were found, which leaves the head of the prompt as it was.
                found = [found for tool in item.children("tools") for found in self._toolbox.add(tool, deferred=True)]
                self._result(item, "\n".join(orjson.dumps(function).decode() for function in found))

    def _append(self, message: dict[str, Any], path: str) -> None:
        self.spellings[f"messages[{len(self.messages)}]"] = path
        self.messages.append(message)

    def _say(self, item: Fields, key: str, text: str) -> None:
        if text:
            self._append({"role": "assistant", key: text}, item.path)

    def _call(self, item: Fields, name: str, arguments: object) -> None:
        self.spellings[f"messages[{len(self.messages)}].tool_calls[0].function"] = item.path
        call = {"id": item.optional("call_id", str), "function": {"name": name, "arguments": arguments}}
        self._append({"role": "assistant", "tool_calls": [call]}, item.path)

    def _result(self, item: Fields, content: object) -> None:
        self.spellings[f"messages[{len(self.messages)}].content"] = item.where("output")
        self._append({"role": "tool", "tool_call_id": item.optional("call_id", str), "content": content}, item.path)


def _content(item: Fields, name: str) -> str | list[dict[str, Any]]:
    value = item.raw(name)
    if isinstance(value, list):
        return [_part(part) for part in item.children(name)]
    if not isinstance(value, str | None):
        raise item.must_be(name, "a string or a list of parts")
    return value or ""


def _text(item: Fields, name: str) -> str:
    content = _content(item, name)
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _part(part: Fields) -> dict[str, Any]:
    """The chat layer decides what becomes of anything but text."""
    kind = part.required("type", str)
    if kind in _TEXT_PARTS or kind == "refusal":
        return {"type": "text", "text": part.required("refusal" if kind == "refusal" else "text", str)}
    if media := _MEDIA_PARTS.get(kind):
        return {"type": media, media: {"url": part.raw(media)}}
    return {"type": kind}
