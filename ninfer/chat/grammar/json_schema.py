"""Checks a JSON Schema against our limits and hands it to llguidance."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from .formats import FORMATS
from .lark import UnusableError, check_size

Schema = dict[str, Any]

MAX_DEPTH = 100  # of objects and arrays; llguidance reads 128

# Enough for any indented layout, and too little for a model to get lost in.
WHITESPACE = r" {1,2}|\n[ \t]{0,40}"

_OPTIONS: dict[str, object] = {"json_allow_general_unicode_escapes": True}
_SPACED: dict[str, object] = {"whitespace_pattern": WHITESPACE}
_UNSPACED = {"whitespace_flexible": False, "item_separator": f",({WHITESPACE})?", "key_separator": f":({WHITESPACE})?"}
_HOLDS_SCHEMAS = frozenset(
    {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
)
_NAMES_SCHEMAS = frozenset({"properties", "patternProperties", "$defs", "definitions"})
_NOTES = frozenset({"title", "description", "examples", "$comment"})  # most of a real schema's size
# llguidance refuses these keywords even with values that ask for nothing. Zod writes the second for every record.
_NEUTRAL: dict[str, list[Any]] = {"uniqueItems": [False], "propertyNames": [{"type": "string"}, {}, True]}


def serialized(schema: object) -> str:
    """The schema as JSON, in its own order, if it is within the limits."""
    if not isinstance(schema, Mapping | bool):
        raise UnusableError("a schema must be an object")
    level: list[Any] = [schema]
    for _ in range(MAX_DEPTH + 1):
        containers = [value for value in level if isinstance(value, Mapping | list | tuple)]
        if not containers:
            break
        level = [child for value in containers for child in (value.values() if isinstance(value, Mapping) else value)]
    else:
        raise UnusableError(f"it is nested more than {MAX_DEPTH} levels deep", "unsupported")
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=dict)
    except (TypeError, ValueError):
        raise UnusableError("it is not JSON") from None
    check_size(text)
    return text


def parsed(text: str) -> Schema:
    """The schema, without the keywords that restrict nothing."""
    schema = json.loads(text)
    if schema is False:
        raise UnusableError("nothing matches it", "unsatisfiable")
    cleaned: Schema = {} if schema is True else rewritten(schema, _without_annotations)
    return cleaned


def rule(schema: Schema, *, spaced: bool = True) -> str:
    """The body of a Lark rule for the JSON values that match. Unless `spaced`, whitespace may only follow , and :"""
    options = _OPTIONS | (_SPACED if spaced else _UNSPACED)
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """Applies `change` to a schema and to those within it, but not to data, such as the members of an enum."""
    if isinstance(schema, list):
        return [rewritten(member, change) for member in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(change(schema))
    for keyword, value in result.items():
        if keyword in _HOLDS_SCHEMAS:
            result[keyword] = rewritten(value, change)
        elif keyword in _NAMES_SCHEMAS and isinstance(value, dict):
            result[keyword] = {name: rewritten(member, change) for name, member in value.items()}
    return result


def _without_annotations(schema: Schema) -> Schema:
    """The standard makes a format that is not known a mere note, like OpenAPI's int32."""
    return {
        keyword: value
        for keyword, value in schema.items()
        if keyword not in _NOTES
        and value not in _NEUTRAL.get(keyword, ())
        and (keyword != "format" or str(value) in FORMATS)
    }
