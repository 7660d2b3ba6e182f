"""A request's tools, as the flat list of functions that a chat template takes, and the way back from a call."""

from dataclasses import dataclass
from typing import Any, Literal

from ninfer.chat.request import Tool
from ninfer.errors import RequestError

from ...fields import Fields

SEARCH_NAME = "tool_search"
CUSTOM_ARGUMENT = "input"
MAX_TOOLS = 4096  # with those inside namespaces, and those that searches found


@dataclass(frozen=True)
class Callee:
    """A tool as the client knows it."""

    kind: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None = None

    @property
    def function_name(self) -> str:
        """What the model calls it."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name

    @classmethod
    def read(cls, kind: Literal["function", "custom"], owner: Fields, namespace: str | None = None) -> "Callee":
        if not (name := owner.required("name", str)):
            raise owner.must_be("name", "a string that is not empty")
        return cls(kind, name, namespace or owner.optional("namespace", str))


class Toolbox:
    """Hosted tools, which OpenAI's servers would run, are left out: the model gets on without them."""

    def __init__(self, body: Fields) -> None:
        self.functions: list[Tool] = []
        self.spellings: dict[str, str] = {}
        self._callees: dict[str, Callee] = {}
        if len(body.optional("tools", list) or ()) > MAX_TOOLS:
            raise _too_many()
        tools = list(body.children("tools"))
        # Without a search that could find them, deferred tools would stay unknown to the model.
        searchable = any(map(_is_client_search, tools))
        for tool in tools:
            self.add(tool, deferred=None if searchable else False)

    def add(self, tool: Fields, *, deferred: bool | None) -> list[dict[str, Any]]:
        """Returns the functions that `tool` stands for. With `deferred` None, each says whether it is."""
        if tool.required("type", str) != "namespace":
            return self._add_one(tool, deferred)
        namespace, preface = tool.required("name", str), tool.optional("description", str)
        functions: list[dict[str, Any]] = []
        for member in tool.children("tools"):
            functions += self._add_one(member, deferred, namespace, None if functions else preface)
        return functions

    def callee(self, function_name: str) -> Callee:
        return self._callees.get(function_name) or Callee("function", function_name)

    def names_of(self, reference: Fields) -> list[str]:
        """The functions that an entry of `tool_choice` stands for."""
        kind = reference.required("type", str)
        if kind == "tool_search":
            return [name for name, callee in self._callees.items() if callee.kind == kind]
        if kind not in ("function", "custom", "namespace"):
            return []
        wanted = Callee.read("function", reference)
        if kind == "namespace":
            names = [name for name, callee in self._callees.items() if callee.namespace == wanted.name]
        elif wanted.function_name in self._callees:
            names = [wanted.function_name]
        else:  # the SDKs have no field for the namespace here
            names = [name for name, callee in self._callees.items() if callee.name == wanted.function_name]
        if not names:
            raise reference.must_be("name", "the name of one of the tools")
        return names

    def _add_one(
        self, tool: Fields, deferred: bool | None, namespace: str | None = None, preface: str | None = None
    ) -> list[dict[str, Any]]:
        if tool.raw("type") == "function":
            callee, signature = Callee.read("function", tool, namespace), _signature(tool)
        elif tool.raw("type") == "custom":
            callee, signature = Callee.read("custom", tool, namespace), _custom_signature(tool)
        elif _is_client_search(tool):
            callee, signature = Callee("tool_search", SEARCH_NAME), _signature(tool)
        else:
            return []
        function: dict[str, Any] = {"name": callee.function_name}
        if description := "\n\n".join(filter(None, (preface, tool.optional("description", str)))):
            function["description"] = description
        function |= signature
        if callee.function_name not in self._callees:
            if len(self._callees) == MAX_TOOLS:
                raise _too_many()
            self._callees[callee.function_name] = callee
            where = f"tools[{len(self.functions)}]"
            self.spellings |= {where: tool.path, f"{where}.function": tool.path}
            hidden = tool.optional("defer_loading", bool) if deferred is None else deferred
            entry: dict[str, Any] = {"type": "function", "function": function}
            if hidden:
                entry["defer_loading"] = True
            if callee.kind == "custom" and (grammar := _grammar(tool)):
                entry["input_grammar"] = grammar
                self.spellings[f"{where}.input_grammar"] = tool.where("format")
            self.functions.append(entry)
        elif not deferred and self._callees[callee.function_name] != callee:
            raise tool.must_be("name", f"unique, but another tool is also {callee.function_name!r:.200} to the model")
        return [function]


def _too_many() -> RequestError:
    return RequestError(f"tools must have at most {MAX_TOOLS} tools in all", "tools")


def _is_client_search(tool: Fields) -> bool:
    return bool(tool.raw("type") == "tool_search" and tool.raw("execution") == "client")


def _signature(tool: Fields) -> dict[str, Any]:
    signature: dict[str, Any] = {"parameters": tool.required("parameters", dict)} if "parameters" in tool else {}
    return signature | {"strict": True} if tool.optional("strict", bool) else signature


def _grammar(tool: Fields) -> dict[str, str] | None:
    text_format = tool.child("format")
    if not (definition := text_format.optional("definition", str)):
        return None
    return {"syntax": text_format.one_of("syntax", ("lark", "regex"), "lark"), "definition": definition}


def _custom_signature(tool: Fields) -> dict[str, Any]:
    """Free text is a function's one string argument. The model is shown its grammar, as well as held to it."""
    description = "The tool's whole input, as plain text."
    if grammar := _grammar(tool):
        description += f" It must follow this {grammar['syntax']} grammar:\n{grammar['definition']}"
    parameters = {
        "type": "object",
        "properties": {CUSTOM_ARGUMENT: {"type": "string", "description": description}},
        "required": [CUSTOM_ARGUMENT],
        "additionalProperties": False,
    }
    return {"parameters": parameters, "strict": True}
