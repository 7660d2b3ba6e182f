"""Copies what a model meant as JSON, as it arrives, so that the copy is valid whatever the original was.

It mends bad escapes, raw line breaks and stray quotes in strings, Python's quotes and constants, bare words, and
missing or extra commas and brackets. Valid JSON keeps its value and the spelling of its numbers.
"""

import json
import math
import re
import sys
from collections.abc import Callable
from typing import Any

from .scanner import Emit, Reading, Scanner, resume

QUOTES = ('"', "'")
MAX_DEPTH = 96  # deeper brackets are read as text, because the clients' own parsers have limits

_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_HEX = frozenset("0123456789abcdefABCDEF")
_PLAIN = re.compile(r"""[^"'\\]*""")
_BARE_VALUE = re.compile(r"[^,\]}<\n]*")
_BARE_KEY = re.compile(r"[^:,\]}<\n]*")
_SEPARATORS = re.compile(r"[\s,]*")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def scalar(word: str) -> str | None:
    """The JSON for a number or a constant."""
    if _NUMBER.fullmatch(word):
        # Many parsers refuse a number that no double can hold.
        return word if math.isfinite(number := float(word)) else repr(math.copysign(sys.float_info.max, number))
    return _CONSTANTS.get(word.lower())


def mended(text: str) -> Any:
    """The value that `text` begins with."""
    scanner = Scanner()
    scanner.text, scanner.ended = text.lstrip(), True
    pieces: list[str] = []
    resume(copy_value(scanner, pieces.append))
    return json.loads("".join(pieces))


def copy_value(scanner: Scanner, emit: Emit, depth: int = 0) -> Reading[None]:
    first = yield from scanner.peek()
    if first in QUOTES:
        emit('"')
        yield from read_string(scanner, lambda text: emit(quoted(text)[1:-1]))
        emit('"')
    elif first == "{" and depth < MAX_DEPTH:
        yield from copy_object(scanner, emit, lambda _: copy_value(scanner, emit, depth + 1))
    elif first == "[" and depth < MAX_DEPTH:
        emit("[")
        yield from _items(scanner, emit, lambda: copy_value(scanner, emit, depth + 1))
        emit("]")
    else:
        word = yield from read_word(scanner)
        emit(scalar(word or "null") or quoted(word))


def copy_object(scanner: Scanner, emit: Emit, copy_member: Callable[[str], Reading[None]]) -> Reading[bool]:
    """`copy_member` is given each key, and reads its value. Returns whether the object had its closing bracket."""

    def member() -> Reading[None]:
        pieces: list[str] = []
        if (yield from scanner.peek()) in QUOTES:
            yield from read_string(scanner, pieces.append)
        else:
            pieces.append((yield from scanner.run(_BARE_KEY)).strip())
        yield from scanner.space()
        yield from scanner.accept(":")
        yield from scanner.space()
        emit(f"{quoted(key := ''.join(pieces))}:")
        yield from copy_member(key)

    emit("{")
    closed = yield from _items(scanner, emit, member)
    emit("}")
    return closed


def read_word(scanner: Scanner) -> Reading[str]:
    return (yield from scanner.run(_BARE_VALUE)).strip()


def read_string(scanner: Scanner, emit: Emit) -> Reading[None]:
    """Hands over the characters that the string stands for."""
    quote = yield from scanner.take()
    while True:
        yield from scanner.stream(_PLAIN, emit)
        character = yield from scanner.take()
        if not character or (character == quote and (yield from _may_follow_string(scanner))):
            return
        emit((yield from _escaped(scanner, quote)) if character == "\\" else character)


def _items(scanner: Scanner, emit: Emit, copy_item: Callable[[], Reading[None]]) -> Reading[bool]:
    """A tag, like the end of the text, closes whatever is open."""
    yield from scanner.take()
    separator = ""
    while True:
        yield from scanner.run(_SEPARATORS)
        if (yield from scanner.accept("]", "}")):
            return True
        if (yield from scanner.peek()) in ("", "<"):
            return False
        emit(separator)
        separator = ","
        yield from copy_item()


def _may_follow_string(scanner: Scanner) -> Reading[bool]:
    """If not, the quote just read was meant to be inside the string."""
    start = scanner.position
    space = yield from scanner.space()
    follows = "\n" in space or not (yield from scanner.peek())
    follows = follows or bool((yield from scanner.sees(",", ":", "]", "}", "</tool_call>")))
    scanner.position = start
    return follows


def _escaped(scanner: Scanner, quote: str) -> Reading[str]:
    """What follows a backslash. If that is no escape, as in `\\d`, the backslash was meant literally."""
    if letter := (yield from scanner.accept(*_ESCAPES, quote)):
        return _ESCAPES.get(letter, letter)
    unit = yield from _code_unit(scanner, "u")
    if unit is None:
        return "\\"
    start = scanner.position
    if 0xD800 <= unit < 0xDC00 and 0xDC00 <= (low := (yield from _code_unit(scanner, "\\u")) or 0) < 0xE000:
        return chr(0x10000 + ((unit - 0xD800) << 10) + low - 0xDC00)
    scanner.position = start
    return "\ufffd" if 0xD800 <= unit < 0xE000 else chr(unit)


def _code_unit(scanner: Scanner, prefix: str) -> Reading[int | None]:
    start, digits = scanner.position, ""
    if (yield from scanner.accept(prefix)):
        while len(digits) < 4 and (yield from scanner.peek()) in _HEX:
            digits += yield from scanner.take()
    if len(digits) == 4:
        return int(digits, 16)
    scanner.position = start
    return None
