"""The fields that the generating routes of every API have in common.

Clients add fields with every release, so an unknown one is ignored. Only a constraint that would go unmet is refused.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from ninfer.chat.request import ChatOptions, Constraint
from ninfer.errors import RequestError

from .fields import Fields
from .spellings import respelled

_TEMPLATE_OPTIONS = ("enable_thinking", "preserve_thinking", "reasoning_effort", "thinking_budget")
# What vLLM and llama.cpp call them.
_OTHER_NAMES = {"thinking_budget": ("thinking_token_budget",), "repetition_penalty": ("repeat_penalty",)}

_Kind = Literal["json_schema", "regex", "choice", "grammar"]
_CONSTRAINT_KEYS: dict[str, tuple[_Kind, type]] = {
    "json": ("json_schema", dict),
    "regex": ("regex", str),
    "choice": ("choice", list),
    "grammar": ("grammar", str),
}


def read_options(body: Fields, **own: tuple[Any, str]) -> tuple[ChatOptions, dict[str, str]]:
    """The options, and the field that each came from. `own` has the value and field of those a route reads itself."""
    found = {}
    for option in dataclasses.fields(ChatOptions):
        name = next((name for name in (option.name, *_OTHER_NAMES.get(option.name, ())) if name in body), option.name)
        found[option.name] = own.get(option.name, (body.raw(name), name))
    match body.raw("reasoning"):  # the field of Responses, which some clients send to the other routes too
        case {"effort": effort} if effort is not None and "reasoning_effort" not in own:
            found["reasoning_effort"] = effort, "reasoning.effort"
    template = body.child("chat_template_kwargs")
    for name in _TEMPLATE_OPTIONS:
        if name in template:
            value, field = found[name]
            if value not in (None, template.raw(name)):
                raise RequestError(f"{field} and {template.where(name)} differ", field, "conflicting_template_option")
            found[name] = template.raw(name), template.where(name)
    spellings = {name: field for name, (_, field) in found.items()}
    with respelled(spellings):
        return ChatOptions(**{name: value for name, (value, _) in found.items()}), spellings


def read_constraint(body: Fields, output_format: Fields) -> Constraint | None:
    """`output_format` is the protocol's own field for it."""
    constraints = [*_from_format(output_format), *_from_extensions(body)]
    if len(constraints) > 1:
        first, second, *_ = constraints
        raise RequestError(f"{first.field} and {second.field} cannot both be given", second.field)
    return constraints[0] if constraints else None


def refuse_unsupported(body: Fields, neutral: Mapping[str, tuple[object, ...]]) -> None:
    """`neutral` has the fields that are not supported, each with the values beside null that ask for nothing."""
    for name, values in neutral.items():
        if name in body and body.raw(name) not in values:
            raise body.unsupported(name)


def _from_format(output_format: Fields) -> Iterator[Constraint]:
    kind = output_format.one_of("type", ("text", "json_object", "json_schema")) if output_format.values else "text"
    # Chat Completions nests what Responses has beside the type. llama.cpp also takes a schema with `json_object`.
    owner = output_format.child("json_schema") if "json_schema" in output_format else output_format
    if kind == "json_schema" or (kind == "json_object" and "schema" in owner):
        yield Constraint("json_schema", owner.required("schema", dict), owner.where("schema"))
    elif kind == "json_object":
        yield Constraint("json_object", field=output_format.path)


def _from_extensions(body: Fields) -> Iterator[Constraint]:
    """vLLM's `structured_outputs` and older `guided_*`, and llama.cpp's `json_schema` and `grammar`."""
    outputs = body.child("structured_outputs")
    refuse_unsupported(outputs, {"structural_tag": ()})
    if outputs.optional("json_object", bool):
        yield Constraint("json_object", field=outputs.where("json_object"))
    places = [(outputs, key, key) for key in _CONSTRAINT_KEYS]
    places += [(body, f"guided_{key}", key) for key in _CONSTRAINT_KEYS]
    places += [(body, "json_schema", "json"), (body, "grammar", "grammar")]
    for owner, name, key in places:
        kind, value_type = _CONSTRAINT_KEYS[key]
        if owner.raw(name) not in (None, ""):
            yield Constraint(kind, owner.required(name, value_type), owner.where(name))
