"""The grammar of one call to any of a request's tools."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ...errors import RequestError
from . import json_calls, json_schema, lark, xml_calls
from .lark import UnusableError
from .parameters import parameters_of
from .wishes import CallFormat, Wishes

_FORMS = {"xml": xml_calls, "json": json_calls}


class Signature(NamedTuple):
    """All that the grammar takes from a tool. The schema of one that is not strict is never read."""

    position: int  # in the request's list
    name: str
    strict_schema: str | None


def callable_tools(wishes: Wishes) -> tuple[Signature, ...]:
    choice = wishes.tool_choice
    signatures = []
    for position, tool in enumerate(() if choice.mode == "none" else wishes.tools or ()):
        function = tool["function"]
        if choice.names is None or function["name"] in choice.names:
            with _blaming(position):
                schema = function.get("parameters")
                source = json_schema.serialized({} if schema is None else schema) if function.get("strict") else None
            signatures.append(Signature(position, function["name"], source))
    if sum(len(signature.strict_schema or "") for signature in signatures) > lark.MAX_SOURCE_BYTES:
        message = f"the strict tools' schemas are together larger than {lark.MAX_SOURCE_BYTES} bytes"
        raise RequestError(message, "tools", "unsupported_json_schema")
    return tuple(signatures)


def call_rules(call_format: CallFormat, tools: Sequence[Signature]) -> str:
    form = _FORMS[call_format]
    lines = [f"start: {lark.one_of(*(f'tool{tool.position}' for tool in tools))}", form.SHARED_RULES]
    for position, name, schema in tools:
        with _blaming(position):
            parameters = None if schema is None else parameters_of(schema)
            rules = list(form.call_rules(f"tool{position}", name, parameters))
            if parameters:  # on its own, so that a refusal can name it
                lark.check("\n".join([f"start: tool{position}", form.SHARED_RULES, *rules]))
        lines += rules
    return "\n".join(lines)


@contextmanager
def _blaming(position: int) -> Iterator[None]:
    try:
        yield
    except UnusableError as error:
        raise error.refusal(f"tools[{position}].function.parameters", "json_schema") from None
