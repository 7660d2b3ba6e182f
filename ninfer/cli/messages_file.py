"""--messages: a conversation in a JSON file."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..chat.attachments import Attachment, find, replaced
from ..chat.request import ChatRequest, Message, Tool
from ..chat.vision import is_path
from ..errors import RequestError
from .layers import suggestion
from .user_files import read_json

log = logging.getLogger("ninfer")
_KEYS = ("messages", "tools")


def read_conversation(path: Path) -> tuple[list[Message], list[Tool] | None]:
    """Checks the outline, so that the commonest faults do not wait for the weights. The rest is checked as for HTTP."""
    given = read_json(path)
    conversation = given if isinstance(given, dict) else {"messages": given}
    messages, tools = map(conversation.get, _KEYS)
    if not isinstance(messages, list) or not messages:
        raise RequestError(f"{path}: messages must be a list of at least one message")
    if not isinstance(tools, list | None):
        raise RequestError(f"{path}: tools must be a list")
    for key in (key for key in conversation if key not in _KEYS):
        log.warning("%s: the key %r has no effect%s", path, key, suggestion(key, _KEYS))
    found = find(ChatRequest(messages))
    messages = replaced(messages, found, [_beside(item.attachment, path) for item in found])
    return [_with_nested_calls(message) for message in messages], tools and [_nested(tool) for tool in tools]


def _beside(attachment: Attachment, file: Path) -> Attachment:
    """A path is relative to the file that names it."""
    if not is_path(attachment.source):
        return attachment
    path = file.expanduser().absolute().parent / os.path.expanduser(str(attachment.source))
    return replace(attachment, part={"type": attachment.kind, "path": path, "detail": attachment.detail})


def _with_nested_calls(message: Any) -> Any:
    calls = message.get("tool_calls") if isinstance(message, dict) else None
    return {**message, "tool_calls": [_nested(call) for call in calls]} if isinstance(calls, list) else message


def _nested(record: Any) -> Any:
    """A call may be written as `ninfer` prints it, and a tool likewise without OpenAI's wrapper."""
    if not isinstance(record, dict) or "function" in record or "name" not in record:
        return record
    outer = {key: record[key] for key in ("id", "type") if key in record}
    return {"type": "function", **outer, "function": {key: value for key, value in record.items() if key not in outer}}
