"""The body of a Chat Completions request, as a ChatRequest.

Clients add fields with every release, so an unknown one is ignored. Only a constraint that would go unmet is refused.
"""

from dataclasses import dataclass, fields
from typing import Any, TypeVar

from ninfer.chat.request import ChatOptions, ChatRequest
from ninfer.errors import RequestError

T = TypeVar("T")

_TEMPLATE_OPTIONS = ("enable_thinking", "preserve_thinking", "reasoning_effort")
_KIND_NAMES = {bool: "true or false", str: "a string", dict: "an object"}

# The fields that are not supported, each with the values beside null that ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "repetition_penalty": (1,),
    "min_tokens": (0,),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "function_call": ("auto", "none"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "store": (False,),
    "verbosity": ("medium",),
    "structured_outputs": ({},),
    "audio": (),
    "web_search_options": (),
    "grammar": ("",),
    "json_schema": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
}


@dataclass(frozen=True)
class Completion:
    chat: ChatRequest
    model: str | None
    stream: bool
    include_usage: bool


def parse_completion(body: dict[str, Any]) -> Completion:
    _refuse_unsupported(body)
    tools = None if body.get("tool_choice") == "none" else body.get("tools")
    if isinstance(tools, list) and tools:
        _refuse_tool_constraints(body, tools)
    stream_options = _optional(body, "stream_options", dict) or {}
    return Completion(
        ChatRequest(body.get("messages", ()), tools, _options(body)),
        model=_optional(body, "model", str),
        stream=bool(_optional(body, "stream", bool)),
        include_usage=bool(_optional(stream_options, "include_usage", bool, "stream_options.")),
    )


def _options(body: dict[str, Any]) -> ChatOptions:
    values = {field.name: body.get(field.name) for field in fields(ChatOptions)}
    for name, value in (_optional(body, "chat_template_kwargs", dict) or {}).items():
        if name in _TEMPLATE_OPTIONS and value is not None:
            if values[name] not in (None, value):
                raise RequestError(
                    f"{name} and chat_template_kwargs.{name} differ", name, "conflicting_template_option"
                )
            values[name] = value
    limit = "max_tokens" if body.get("max_completion_tokens") is None else "max_completion_tokens"
    values["max_tokens"] = body.get(limit)
    try:
        return ChatOptions(**values)
    except RequestError as error:
        if error.field != "max_tokens":
            raise
        raise RequestError(str(error).replace("max_tokens", limit), limit) from None


def _refuse_unsupported(body: dict[str, Any]) -> None:
    for name, neutral in _NEUTRAL.items():
        if body.get(name) is not None and body[name] not in neutral:
            raise _unsupported(name)
    if any((_optional(body, "logit_bias", dict) or {}).values()):
        raise _unsupported("logit_bias")


def _refuse_tool_constraints(body: dict[str, Any], tools: list[Any]) -> None:
    if _optional(body, "parallel_tool_calls", bool) is False:
        raise _unsupported("parallel_tool_calls")
    for index, tool in enumerate(tools):
        match tool:
            case {"function": {"strict": True}}:
                raise _unsupported(f"tools[{index}].function.strict")


def _unsupported(field: str) -> RequestError:
    return RequestError(f"this value of {field} is not supported", field, "unsupported_value")


def _optional(owner: dict[str, Any], name: str, kind: type[T], prefix: str = "") -> T | None:
    value = owner.get(name)
    if value is not None and not isinstance(value, kind):
        raise RequestError(f"{prefix}{name} must be {_KIND_NAMES[kind]}", prefix + name)
    return value
