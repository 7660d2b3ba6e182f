"""Turns the bare text of an argument into JSON of the type that the tool's schema gives it."""

import re

import orjson

from ..schema import ValueType, kind_of
from .loose_json import MAX_DEPTH, QUOTES, copy_value, quoted, scalar
from .scanner import Emit, Reading, Scanner

_BRACKETED = {"[": "array", "{": "object"}
_REST = re.compile(r".*", re.DOTALL)
_WORD = re.compile(r"[-+.0-9A-Za-z]*")
_DIGITS = frozenset("-0123456789")
_LONGEST_CONSTANT = len("false")


def copy_typed(scanner: Scanner, emit: Emit, typed: ValueType) -> Reading[None]:
    """The scanner holds the one value. A value that fits none of its types stays a string, for the tool to refuse."""
    if "string" in typed.kinds:
        other = yield from _unless_string(scanner, typed)
    else:
        yield from scanner.space()
        if (yield from scanner.peek()) in _BRACKETED:
            yield from copy_value(scanner, emit, 1)
            return
        word = (yield from scanner.run(_REST)).strip()
        if word[:1] in QUOTES and word[-1] == word[0]:
            word = word[1:-1]
        other = _fitting(scalar(word or "null"), typed)
    if other:
        emit(other)
        return
    scanner.position = 0
    emit('"')
    yield from scanner.stream(_REST, lambda text: emit(quoted(text)[1:-1]))
    emit('"')


def _unless_string(scanner: Scanner, typed: ValueType) -> Reading[str | None]:
    """Where a string would do, only text that is exactly a value of another allowed type is taken for one."""
    if typed.kinds == {"string"}:
        return None
    first = yield from scanner.peek()
    if _BRACKETED.get(first) in typed.kinds:
        text = yield from scanner.run(_REST)
        return None if text in typed.strings else _fitting(text, typed)
    if first in _DIGITS:
        yield from scanner.run(_WORD)
    else:
        for _ in range(_LONGEST_CONSTANT):
            yield from scanner.take()
    if (yield from scanner.peek()) or scanner.text in typed.strings:
        return None
    spelled_as_code = first in _DIGITS or scanner.text in ("true", "false", "null", "True", "False", "None")
    return _fitting(scalar(scanner.text), typed) if spelled_as_code else None


def _fitting(text: str | None, typed: ValueType) -> str | None:
    try:
        value = orjson.loads(text or "")
    except orjson.JSONDecodeError:
        return None
    return text if kind_of(value) in typed.kinds and _is_shallow(value) else None


def _is_shallow(value: object, depth: int = 1) -> bool:
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return depth < MAX_DEPTH and all(_is_shallow(item, depth + 1) for item in items)
