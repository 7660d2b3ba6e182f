"""Typed reading of JSON bodies. Every error names the path of its field, such as `messages[2].content`."""

import gc
import re
from collections.abc import Iterator
from typing import Any, TypeVar

import orjson

from ninfer.errors import RequestError

T = TypeVar("T")

MAX_DEPTH = 128
MAX_COMMAS = 2_000_000  # bounds the number of values, and so the time and memory that parsing takes

_KIND_NAMES = {bool: "true or false", int: "an integer", str: "a string", list: "a list", dict: "an object"}
_LONE_SURROGATE = re.compile(
    rb"""\\u[dD](?: [89abAB][0-9a-fA-F]{2} (?!\\u[dD][c-fC-F])              # a first half with no second
                 | (?<!\\u[dD][89abAB]..\\u[dD]) [c-fC-F][0-9a-fA-F]{2} )  # a second half with no first
    """,
    re.VERBOSE,
)


class Fields:
    """A JSON object and its path. A field that is null counts as absent, and one that is never read is ignored."""

    __slots__ = ("_index", "_name", "_owner", "values")

    def __init__(
        self, values: dict[str, Any], name: str = "", owner: "Fields | None" = None, index: int | None = None
    ) -> None:
        """It is the field `name` of `owner`, or the item at `index` in that field."""
        self.values = values
        self._name = name
        self._owner = owner
        self._index = index

    @property
    def path(self) -> str:
        """Put together on demand: a history has thousands of objects, and an error names one."""
        path = self._owner.where(self._name) if self._owner else self._name
        return path if self._index is None else f"{path}[{self._index}]"

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def where(self, name: str) -> str:
        return f"{path}.{name}" if (path := self.path) else name

    def must_be(self, name: str, expected: str, code: str | None = None) -> RequestError:
        return RequestError(f"{self.where(name)} must be {expected}", self.where(name), code)

    def unsupported(self, name: str) -> RequestError:
        return RequestError(f"this value of {self.where(name)} is not supported", self.where(name), "unsupported_value")

    def raw(self, name: str) -> Any:
        return self.values.get(name)

    def optional(self, name: str, kind: type[T]) -> T | None:
        """`kind` is bool, int, str, list or dict."""
        value = self.values.get(name)
        return value if value is None or type(value) is kind else self.required(name, kind)

    def required(self, name: str, kind: type[T]) -> T:
        value = self.values.get(name)
        if type(value) is not kind:  # isinstance would take true for an integer
            raise self.must_be(name, _KIND_NAMES[kind])
        return value

    def one_of(self, name: str, allowed: tuple[str, ...], default: str | None = None) -> str:
        """With no default, the field is required."""
        if (value := self.values.get(name)) is None:
            value = default
        if not isinstance(value, str) or value not in allowed:
            raise self.must_be(name, f"one of {', '.join(allowed)}")
        return value

    def child(self, name: str) -> "Fields":
        """An object, which is empty if it is absent."""
        return Fields(self.optional(name, dict) or {}, name, self)

    def children(self, name: str) -> Iterator["Fields"]:
        """A list of objects, which is empty if it is absent."""
        for index, item in enumerate(self.optional(name, list) or ()):
            if not isinstance(item, dict):
                raise self.must_be(f"{name}[{index}]", "an object")
            yield Fields(item, name, self, index)


def read_body(body: bytes) -> Fields:
    if len(body) > MAX_COMMAS and body.count(b",") > MAX_COMMAS:
        raise RequestError(f"the body has more than {MAX_COMMAS} commas", code="invalid_json")
    try:
        value = _parse(body)
    except orjson.JSONDecodeError as error:
        raise RequestError(f"the body is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(value, dict):
        raise RequestError("the body must be a JSON object", code="invalid_json")
    if _is_deeper(value, MAX_DEPTH):
        name = next(name for name, item in value.items() if _is_deeper(item, MAX_DEPTH - 1))[:200]
        raise RequestError(f"{name} is nested more than {MAX_DEPTH} deep", name, "invalid_json")
    return Fields(value)


def _parse(body: bytes) -> object:
    """A JavaScript client that shortens a text can cut a character in half, and then replays that half for good."""
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg or b"\0" in body:
            raise
    # Escaped backslashes are hidden meanwhile, so that each one left begins an escape. No JSON has a NUL.
    mended = _LONE_SURROGATE.sub(rb"\\ufffd", body.replace(b"\\\\", b"\0"))
    return orjson.loads(mended.replace(b"\0", b"\\\\"))


def _is_deeper(value: object, limit: int) -> bool:
    """The collector lists what containers hold in C, many times faster than a walk in Python would."""
    level, depth = [value], 0
    while level and depth <= limit:
        level, depth = gc.get_referents(*level), depth + 1
    return bool(level)
