"""What a tool's JSON Schema says about the type of each argument, however the schema is written.

Qwen's XML form writes a string bare, so only the schema tells `10115` the string from `10115` the number. A schema is
never refused here: what cannot be understood restricts nothing.
"""

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any
from urllib.parse import unquote

KINDS = frozenset({"string", "number", "boolean", "null", "array", "object"})

_PYTHON_NAMES = {
    "int": "number",
    "float": "number",
    "str": "string",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_KIND_NAMED = {**{kind: kind for kind in KINDS}, "integer": "number", **_PYTHON_NAMES}
_KEYWORDS_OF = {
    "object": ("properties", "additionalProperties", "required"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("pattern", "minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_LIKE_JSON = re.compile(r"[-0-9\[{]|(?i:true|false|null|none)$")
_LONGEST_CHAIN = 64  # of references and combinators

Schema = Mapping[str, Any]


@dataclass(frozen=True)
class ValueType:
    kinds: frozenset[str] = KINDS  # an integer is a number
    strings: frozenset[str] = frozenset()  # in its `enum` or `const`, which could be taken for other values

    def __or__(self, other: "ValueType") -> "ValueType":
        return ValueType(self.kinds | other.kinds, self.strings | other.strings)

    def __and__(self, other: "ValueType") -> "ValueType":
        return ValueType(self.kinds & other.kinds, self.strings | other.strings)


ANY, _NOTHING = ValueType(), ValueType(frozenset())


@dataclass(frozen=True)
class ArgumentTypes:
    declared: Mapping[str, ValueType] = field(default_factory=dict)
    others: ValueType = ANY

    def of(self, name: str) -> ValueType:
        return self.declared.get(name, self.others)


def kind_of(value: object) -> str:
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, int | float):
        return "number"
    if isinstance(value, str):
        return "string"
    return "null" if value is None else "object" if isinstance(value, Mapping) else "array"


def argument_types(parameters: Schema | None) -> ArgumentTypes:
    """An argument that several branches of the schema declare may have the type of any that gives it one."""
    reader = _Reader(parameters or {})
    declared: dict[str, ValueType] = {}
    others = _NOTHING
    for branch in reader.branches():
        for name, schema in _mapping(branch.get("properties")).items():
            typed = reader.type_of(schema)
            declared[name] = declared.get(name, _NOTHING) | (_NOTHING if typed == ANY else typed)
        # The patterns are not run: they come from outside, and could take any time.
        for schema in (branch.get("additionalProperties"), *_mapping(branch.get("patternProperties")).values()):
            if isinstance(schema, Mapping):
                others |= reader.type_of(schema)
    return ArgumentTypes({name: _or_any(typed) for name, typed in declared.items()}, _or_any(others))


class _Reader:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._known: dict[int, ValueType] = {}

    def branches(self) -> Iterator[Schema]:
        """The root, and every schema that it reaches by references and combinators."""
        pending: list[object] = [self._root]
        seen = set()
        while pending:
            schema = pending.pop()
            if isinstance(schema, Mapping) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                pending += [self._target(schema), schema.get("then"), schema.get("else")]
                pending += [part for keyword in ("allOf", "anyOf", "oneOf") for part in _list(schema.get(keyword))]

    def type_of(self, schema: object, depth: int = 0) -> ValueType:
        if not isinstance(schema, Mapping) or depth > _LONGEST_CHAIN:
            return _NOTHING if schema is False else ANY
        if id(schema) not in self._known:
            self._known[id(schema)] = _NOTHING  # a schema that refers to itself adds nothing by it
            self._known[id(schema)] = self._read(schema, lambda part: self.type_of(part, depth + 1))
        return self._known[id(schema)]

    def _read(self, schema: Schema, type_of: Callable[[object], ValueType]) -> ValueType:
        limits = [_named(schema), _listed(schema), *map(type_of, [self._target(schema), *_list(schema.get("allOf"))])]
        for keyword in ("anyOf", "oneOf"):
            if branches := _list(schema.get(keyword)):
                limits.append(reduce(operator.or_, map(type_of, branches)))
        typed = reduce(operator.and_, limits)
        if typed == ANY:
            typed = _implied(schema)
        return typed | ValueType(frozenset({"null"})) if schema.get("nullable") is True else typed

    def _target(self, schema: Schema) -> object:
        reference = schema.get("$ref")
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            return None
        place: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            steps = {str(index): item for index, item in enumerate(_list(place))} or _mapping(place)
            place = steps.get(step.replace("~1", "/").replace("~0", "~"))
        return place


def _named(schema: Schema) -> ValueType:
    names = _list(schema.get("type")) or [schema.get("type")]
    kinds = (_KIND_NAMED.get(name.lower()) for name in names if isinstance(name, str))
    return _or_any(ValueType(frozenset(filter(None, kinds))))


def _listed(schema: Schema) -> ValueType:
    values = [schema["const"]] if "const" in schema else _list(schema.get("enum"))
    strings = frozenset(value for value in values if isinstance(value, str) and _LIKE_JSON.match(value))
    return _or_any(ValueType(frozenset(map(kind_of, values)), strings))


def _implied(schema: Schema) -> ValueType:
    """What the author of a schema without a type must have meant."""
    kinds = {kind for kind, keywords in _KEYWORDS_OF.items() if any(keyword in schema for keyword in keywords)}
    if not kinds and schema.get("default") is not None:
        kinds = {kind_of(schema["default"])}
    return _or_any(ValueType(frozenset(kinds)))


def _or_any(typed: ValueType) -> ValueType:
    return typed if typed.kinds else ANY


def _list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def _mapping(value: object) -> Schema:
    return value if isinstance(value, Mapping) else {}
