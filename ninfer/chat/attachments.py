"""Finds the parts of a conversation that are not text, so that the rest of it can be prepared without them. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import RequestError
from ..media import Base64
from .messages import ROLES, is_text_or_parts
from .request import ChatRequest, Message

_KINDS = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("file", "input_file", "document"), "file"),
}


@dataclass(frozen=True)
class Attachment:
    """An API whose messages have another shape puts these among their parts, so that errors name the client's field."""

    kind: str  # image, video, or something that no model here reads
    part: Mapping[str, Any]  # as the client wrote it
    field: str
    is_new: bool = False  # even where the request says that its media is not

    @property
    def source(self) -> object:
        """Whatever stands where OpenAI, transformers or Anthropic would have it."""
        given = self._holder()
        if not isinstance(given, Mapping):
            return given
        if given.get("type") == "base64" and isinstance(data := given.get("data"), str):
            return data if data.startswith("data:") else Base64(data)
        return given.get("url")

    @property
    def detail(self) -> object:
        given = self._holder()
        return (given.get("detail") if isinstance(given, Mapping) else None) or self.part.get("detail") or "auto"

    def _holder(self) -> object:
        keys = (f"{self.kind}_url", self.kind, "url", "path", "source")
        return next((self.part[key] for key in keys if self.part.get(key) is not None), None)


class AttachmentError(RequestError):
    """An item cannot be shown to the model."""


class Found(NamedTuple):
    attachment: Attachment
    message: int
    part: int
    is_new: bool  # so its sender can still take it back, and a fault in it is worth a refusal
    is_answered: bool  # an assistant's message follows it


def kind_of(part: Mapping[str, Any]) -> str | None:
    """None for text, and for what is unknown."""
    kind = part.get("type")
    return _KINDS.get(kind) if isinstance(kind, str) else None


def find(request: ChatRequest) -> list[Found]:
    """The messages are not checked yet, and whatever is malformed is left for that check."""
    messages = request.messages if isinstance(request.messages, list | tuple) else ()
    found = [(item, index, part) for index, message in enumerate(messages) for part, item in _within(message, index)]
    if not found:
        return []
    roles = list(map(_role, messages))
    newest, is_new = _newest_query(roles), request.media_is_new
    answer = max((index for index, role in enumerate(roles) if role == "assistant"), default=-1)
    return [
        Found(item, index, part, index == newest if is_new is None else is_new or item.is_new, index < answer)
        for item, index, part in found
    ]


def replaced(messages: Sequence[Message], found: Sequence[Found], parts: Sequence[object]) -> list[Message]:
    """A copy with one of `parts` for each that was found. Cache hints count parts, so none is added or removed."""
    contents = {index: list(_parts(messages[index])) for index in {item.message for item in found}}
    for item, part in zip(found, parts, strict=True):
        contents[item.message][item.part] = part
    copy = list(messages)
    for index, content in contents.items():
        copy[index] = {**messages[index], "content": content}
    return copy


def _within(message: object, index: int) -> Iterator[tuple[int, Attachment]]:
    role = _role(message)
    if role in (None, "assistant") or not isinstance(message, Mapping):
        return
    if isinstance(message.get("content"), str):  # the usual case, which a long history has hundreds of times
        return
    parts = _parts(message)
    if role == "tool" and not is_text_or_parts([part for part in parts if not isinstance(part, Attachment)]):
        return  # a result that is some other JSON is shown as that
    for place, part in enumerate(parts):
        if isinstance(part, Attachment):
            yield place, part
        elif isinstance(part, (dict, Mapping)) and (kind := kind_of(part)):
            yield place, Attachment(kind, part, f"messages[{index}].content[{place}]")


def _role(message: object) -> str | None:
    role = message.get("role") if isinstance(message, (dict, Mapping)) else None  # the first test is much the quicker
    return ROLES.get(role) if isinstance(role, str) else None


def _parts(message: Message) -> Sequence[object]:
    content = message.get("content")
    return content if isinstance(content, list | tuple) else [content]


def _newest_query(roles: Sequence[str | None]) -> int | None:
    turns = [(index, role) for index, role in enumerate(roles) if role != "system"]
    # Some clients pass on a tool's image in a user message, right after the tool's result.
    last = [role for _, role in turns[-2:]]
    return turns[-1][0] if last[-1:] == ["user"] and last != ["tool", "user"] else None
