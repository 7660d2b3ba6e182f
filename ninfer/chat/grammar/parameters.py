"""Takes a strict tool's schema apart, so that its parameters can come in any order."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from ..schema import KINDS, ValueType, argument_types, kind_of
from . import json_schema, lark
from .json_schema import Schema
from .lark import UnusableError

MAX_PARAMETERS = 64  # llguidance remembers which of them have come in one word

_MOST_STEPS = 20_000
_ACROSS_PARAMETERS = ("minProperties", "maxProperties", "patternProperties", "enum", "const")
_ON_STRINGS = frozenset({"enum", "const", "pattern", "format", "minLength", "maxLength"})
_ROOT = "#/$defs/tool"

# Schemas that all hold. Their `$ref`, `allOf`, `anyOf` and `oneOf` are already accounted for.
Case = list[Schema]


@dataclass(frozen=True)
class Parameter:
    name: str
    required: bool
    schema: Schema  # it stands alone
    cases: list[Case]  # a value matches the schema if it matches one of them
    read_as: ValueType  # by the parser


def parameters_of(source: str) -> list[Parameter]:
    """The required ones come first."""
    root = json_schema.parsed(source)
    # After this the schema has no keyword that llguidance lacks, and each oneOf is an anyOf. It is also well formed,
    # apart from the parts that llguidance found no need to read.
    lark.check(f"start: {json_schema.rule(root)}")
    try:
        return _parameters(root)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise UnusableError("a keyword has the wrong form, or a $ref leads nowhere") from None


def _parameters(root: Schema) -> list[Parameter]:
    reader = _Reader(root)
    cases = [case for case in reader.cases(root) if "object" in kinds_of(case)]
    if len(cases) != 1:
        raise UnusableError("the parameters must be one object, not a choice of them or another type", "unsupported")
    [parts] = cases
    if keyword := next((keyword for keyword in _ACROSS_PARAMETERS if any(keyword in part for part in parts)), None):
        raise UnusableError(f"{keyword} is not supported at the top of a strict tool's schema", "unsupported")

    required = dict.fromkeys(name for part in parts for name in part.get("required", ()))
    names = required | dict.fromkeys(name for part in parts for name in part.get("properties", ()))
    if len(names) > MAX_PARAMETERS:
        raise UnusableError(f"a strict tool may have at most {MAX_PARAMETERS} parameters", "unsupported")
    parameters, types = [], argument_types(root)
    for name in names:
        schema = {"allOf": [p.get("properties", {}).get(name, p.get("additionalProperties", True)) for p in parts]}
        # The parser guesses a type where the schema names none, and would convert a value of any other.
        schema["allOf"].append({"type": sorted(types.of(name).kinds)})
        if cases := [case for case in map(_narrowed, reader.cases(schema)) if kinds_of(case)]:
            parameters.append(Parameter(name, name in required, reader.standing_alone(schema), cases, types.of(name)))
        elif name in required:
            raise UnusableError(f"no value matches the parameter {name}", "unsatisfiable")
    return parameters


def kinds_of(case: Case) -> set[str]:
    """The types that its `type`, `enum` and `const` leave, with integers among the numbers."""
    kinds = set(KINDS)
    for part in case:
        if named := part.get("type"):
            kinds &= {kind.replace("integer", "number") for kind in ([named] if isinstance(named, str) else named)}
    for members in enums_of(case):
        kinds &= set(map(kind_of, members))
    return kinds


def enums_of(case: Case) -> list[list[Any]]:
    return [part["enum"] for part in case if "enum" in part] + [[part["const"]] for part in case if "const" in part]


def _narrowed(case: Case) -> Case:
    """Without strings, if its limits on them contradict each other. A raw string's lexeme would be a dead end."""
    limits = [{keyword: value} for part in case for keyword, value in part.items() if keyword in _ON_STRINGS]
    if len(limits) > 1 and "string" in kinds_of(case):
        try:
            lark.check(f"start: {json_schema.rule({'type': 'string', 'allOf': limits})}")
        except UnusableError as error:
            if error.kind != "unsatisfiable":
                raise
            return [*case, {"type": sorted(KINDS - {"string"})}]
    return case


class _Reader:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps = 0

    def cases(self, schema: Schema | bool, depth: int = 0) -> list[Case]:
        if isinstance(schema, bool):
            return [[]] if schema else []
        if depth > json_schema.MAX_DEPTH:
            raise UnusableError("its references go round in a circle, or too far", "unsupported")
        choices = [[member] for member in schema.get("allOf", ())]
        choices += [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]
        if "$ref" in schema:
            choices.append([self._target(schema["$ref"])])
        cases = [[schema]]
        self._spend(1)
        for choice in choices:
            options = [case for member in choice for case in self.cases(member, depth + 1)]
            self._spend(len(cases) * len(options))
            cases = [case + option for case in cases for option in options]
        return cases

    def standing_alone(self, schema: Schema) -> Schema:
        """A part of the tool's schema, with a copy of the whole if it refers to that."""
        moved: Schema = json_schema.rewritten(schema, _refer_to_copy)
        if moved == schema:
            return schema
        whole = {keyword: value for keyword, value in self._root.items() if keyword not in ("$id", "$schema")}
        return moved | {"$defs": {"tool": json_schema.rewritten(whole, _refer_to_copy)}}

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise UnusableError("it has too many alternatives", "unsupported")

    def _target(self, reference: str) -> Any:
        target: Any = self._root
        for step in _pointer(reference).split("/")[1:]:
            name = unquote(step).replace("~1", "/").replace("~0", "~")
            target = target[int(name) if isinstance(target, list) else name]
        return target


def _refer_to_copy(schema: Schema) -> Schema:
    return schema | {"$ref": _ROOT + _pointer(schema["$ref"])} if "$ref" in schema else schema


def _pointer(reference: object) -> str:
    if not isinstance(reference, str) or not f"{reference}/".startswith("#/"):
        raise UnusableError("each $ref in a strict tool must be # or begin with #/", "unsupported")
    return reference[1:]
