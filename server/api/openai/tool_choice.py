"""`tool_choice` and `parallel_tool_calls`. Chat Completions and Responses differ only in how they point at a tool."""

from collections.abc import Callable
from typing import Literal

from ninfer.chat.request import ToolChoice

from ..fields import Fields

MAX_ALLOWED_TOOLS = 512

_MODES: dict[str, Literal["auto", "none", "required"]] = {"auto": "auto", "none": "none", "required": "required"}


def read_tool_choice(body: Fields, names_of: Callable[[Fields], list[str]]) -> ToolChoice:
    """`names_of` gives the functions that a reference to a tool stands for."""
    parallel = body.optional("parallel_tool_calls", bool) is not False
    if not isinstance(body.raw("tool_choice"), dict):
        return ToolChoice(_MODES[body.one_of("tool_choice", tuple(_MODES), "auto")], parallel=parallel)
    choice = body.child("tool_choice")
    if choice.raw("type") != "allowed_tools":
        if not (names := names_of(choice)):
            raise choice.unsupported("type")
        return ToolChoice("required", tuple(names), parallel=False)
    allowed = choice.child("allowed_tools") if "allowed_tools" in choice else choice
    mode = _MODES[allowed.one_of("mode", tuple(_MODES), "auto")]
    if len(allowed.optional("tools", list) or ()) > MAX_ALLOWED_TOOLS:
        raise allowed.must_be("tools", f"a list of at most {MAX_ALLOWED_TOOLS} tools")
    names = list(dict.fromkeys(name for tool in allowed.children("tools") for name in names_of(tool)))
    if not names and mode == "required":
        raise allowed.must_be("tools", "a list of at least one function")
    return ToolChoice(mode, tuple(names), parallel) if names else ToolChoice("none")
