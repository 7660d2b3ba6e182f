"""The grammar of an answer under each kind of constraint."""

from collections.abc import Callable

from ..request import Constraint
from . import json_schema, lark
from .gbnf import gbnf_rules
from .lark import UnusableError


def source_of(constraint: Constraint) -> str:
    """The constraint's value as text, within the limits. It is quick, and equal texts make equal grammars."""
    value = constraint.value
    if constraint.kind == "json_object":
        return '{"type":"object"}'
    if constraint.kind == "json_schema":
        return json_schema.serialized(value)
    if constraint.kind == "choice":
        if not isinstance(value, list | tuple) or not value or not all(isinstance(choice, str) for choice in value):
            raise UnusableError("it must be a list of one or more strings")
        value = lark.one_of(*map(lark.literal, value))
    if not isinstance(value, str):
        raise UnusableError("it must be a string")
    lark.check_size(value)
    return value


def _json_rules(source: str) -> str:
    return f"start: {json_schema.rule(json_schema.parsed(source))}"


# From a constraint's kind and source to its Lark.
RULES: dict[str, Callable[[str], str]] = {
    "json_object": _json_rules,
    "json_schema": _json_rules,
    "regex": lambda pattern: f"start: {lark.regex(pattern)}",
    "choice": lambda choices: f"start: CHOICE\nCHOICE: {choices}",
    "grammar": gbnf_rules,
}
