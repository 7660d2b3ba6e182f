"""Checks a caller's messages and tools, and copies them into the shape that templates expect, with all text escaped."""

import json
from collections.abc import Mapping
from typing import Any

from ..errors import RequestError
from .request import Message, Tool
from .tokenizer import Tokenizer

MAX_DEPTH = 100
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_MEDIA_PARTS = ("image", "image_url", "video", "video_url")


class Cleaner:
    """Every method takes a value and its `field`, the path such as `messages[2].content` that an error names."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def messages(self, value: object, field: str = "messages") -> list[Message]:
        if not isinstance(value, list | tuple) or not value:
            raise _must_be(field, "a list of at least one message")
        return [self._message(*item) for item in _objects(value, field)]

    def tools(self, value: object, field: str = "tools") -> list[Tool] | None:
        return [self._tool(*item) for item in _objects(value, field)] or None

    def _message(self, message: Message, field: str) -> Message:
        role = message.get("role")
        if not isinstance(role, str) or role not in _ROLES:
            raise _must_be(f"{field}.role", f"one of {', '.join(_ROLES)}")
        if role == "assistant":
            return self._assistant(message, field)
        content = self._text(_joined(message.get("content"), f"{field}.content"), f"{field}.content")
        return {"role": _ROLES[role], "content": content, **self._optional(message, field, "name", "tool_call_id")}

    def _assistant(self, message: Message, field: str) -> Message:
        """The model wrote this text, so its tags go back in as the tokens that they came out as."""
        content = "" if message.get("content") is None else _joined(message["content"], f"{field}.content")
        clean: dict[str, Any] = {"role": "assistant", "content": self._text(content, f"{field}.content", markup=True)}
        for key in ("reasoning", "reasoning_content"):
            if message.get(key) is not None:
                clean["reasoning_content"] = self._text(message[key], f"{field}.{key}", markup=True)
        if calls := [self._call(*item) for item in _objects(message.get("tool_calls"), f"{field}.tool_calls")]:
            clean["tool_calls"] = calls
        return clean

    def _call(self, call: Mapping[str, Any], field: str) -> Mapping[str, Any]:
        function = _function(call, field)
        where = f"{field}.function.arguments"
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments)
            except (ValueError, RecursionError):
                arguments = None
        if not isinstance(arguments, Mapping):
            raise _must_be(where, "a JSON object", "invalid_tool_history")
        name = self._text(function["name"], f"{field}.function.name")
        clean = {"name": name, "arguments": self._json(arguments, where)}
        return {**self._optional(call, field, "id"), "type": "function", "function": clean}

    def _tool(self, tool: Tool, field: str) -> Tool:
        if not isinstance(_function(tool, field).get("parameters"), Mapping | None):
            raise _must_be(f"{field}.function.parameters", "a JSON Schema object")
        clean: Tool = self._json(tool, field)
        return clean

    def _optional(self, owner: Mapping[str, Any], field: str, *keys: str) -> dict[str, str]:
        return {key: self._text(owner[key], f"{field}.{key}") for key in keys if owner.get(key) is not None}

    def _json(self, value: object, field: str, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise _must_be(field, f"nested at most {MAX_DEPTH} deep")
        if isinstance(value, Mapping):
            return {self._text(key, field): self._json(item, field, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._json(item, field, depth + 1) for item in value]
        return value if isinstance(value, int | float | None) else self._text(value, field)

    def _text(self, value: object, field: str, *, markup: bool = False) -> str:
        if not isinstance(value, str):
            raise _must_be(field, "a string")
        try:
            value.encode()
        except UnicodeEncodeError:
            raise _must_be(field, "valid Unicode") from None
        return self._tokenizer.escape(value, keep_markup=markup)


def _joined(content: object, field: str) -> str:
    """Content as one string, which every template can render."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise _must_be(field, "a string or a list of text parts")
    for part, where in _objects(content, field):
        if part.get("type") != "text":
            code = "vision_disabled" if part.get("type") in _MEDIA_PARTS else None
            raise _must_be(f"{where}.type", "text: no other kind of content is supported", code)
        if not isinstance(part.get("text"), str):
            raise _must_be(f"{where}.text", "a string")
    return "".join(part["text"] for part in content)


def _function(owner: Mapping[str, Any], field: str) -> Mapping[str, Any]:
    """The named function inside a tool or a tool call."""
    if owner.get("type", "function") != "function":
        raise _must_be(f"{field}.type", "function")
    function = owner.get("function")
    if not isinstance(function, Mapping):
        raise _must_be(f"{field}.function", "an object")
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise _must_be(f"{field}.function.name", "a string that is not empty")
    return function


def _objects(value: object, field: str) -> list[tuple[Mapping[str, Any], str]]:
    """The items of an optional list of objects, each with its own field."""
    if not isinstance(value, list | tuple | None):
        raise _must_be(field, "a list")
    items = [(item, f"{field}[{index}]") for index, item in enumerate(value or ())]
    for item, where in items:
        if not isinstance(item, Mapping):
            raise _must_be(where, "an object")
    return items


def _must_be(field: str, expected: str, code: str | None = None) -> RequestError:
    return RequestError(f"{field} must be {expected}", field, code)
