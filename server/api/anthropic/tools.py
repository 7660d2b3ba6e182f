"""A request's `tools` and `tool_choice`, in the shape that the chat service takes."""

from typing import Any

from ninfer.chat.request import ToolChoice

from ..fields import Fields


class Toolbox:
    def __init__(self, body: Fields) -> None:
        self._body = body
        self._by_name: dict[str, dict[str, Any]] = {}
        self._introduced: set[str] = set()
        self._server_searches = False
        self.tools: list[dict[str, Any]] = []
        self.spellings: dict[str, str] = {}  # from paths in `tools` to those in the request

    def add(self, tool: Fields) -> None:
        if (kind := tool.optional("type", str)) not in (None, "custom"):
            # Anthropic's own tools have no schema, and most would have to be run here.
            self._server_searches |= str(kind).startswith("tool_search_tool")
            return
        if not (name := tool.required("name", str)):
            raise tool.must_be("name", "a string that is not empty")
        function: dict[str, Any] = {"name": name}
        if description := tool.optional("description", str):
            function["description"] = description
        function["parameters"] = tool.required("input_schema", dict)
        if tool.optional("strict", bool):
            function["strict"] = True
        entry: dict[str, Any] = {"type": "function", "function": function}
        if tool.optional("defer_loading", bool):
            entry["defer_loading"] = True
        self._by_name.setdefault(name, entry)
        path = f"tools[{len(self.tools)}]"
        self.spellings |= {path: tool.path, f"{path}.function": tool.path}
        self.spellings[f"{path}.function.parameters"] = tool.where("input_schema")
        self.tools.append(entry)

    def introduce(self, name: str) -> str | dict[str, str]:
        """A deferred tool is defined at its first `tool_reference`, so that the prompt's head stays as it was."""
        if "defer_loading" not in self._by_name.get(name, ()) or name in self._introduced:
            return f"Tool: {name}"
        self._introduced.add(name)
        return {"type": "tool_reference", "tool_name": name}

    def settle(self) -> ToolChoice:
        """Call this last. A deferred tool that the model could not otherwise learn of is listed after all."""
        choice = self._choice()
        for tool in self.tools:
            name = tool["function"]["name"]
            if name not in self._introduced and (self._server_searches or name in (choice.names or ())):
                tool.pop("defer_loading", None)
        return choice

    def _choice(self) -> ToolChoice:
        choice = self._body.child("tool_choice")
        kind = choice.one_of("type", ("auto", "none", "any", "tool"), "auto")
        # Anthropic has the switch inside the choice, and some clients put it beside.
        parallel = not any(owner.optional("disable_parallel_tool_use", bool) for owner in (choice, self._body))
        if kind == "tool":
            if (name := choice.required("name", str)) not in self._by_name:
                raise choice.must_be("name", "that of a tool with an input_schema: server tools are not run here")
            return ToolChoice("required", (name,), parallel=False)
        if kind == "any":
            if not self.tools:
                raise choice.must_be("type", "auto or none, since no tool has an input_schema")
            return ToolChoice("required", parallel=parallel)
        return ToolChoice("auto" if kind == "auto" else "none", parallel=parallel)
