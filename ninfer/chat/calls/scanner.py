"""Lets a parser of streamed text be written as if it had the whole text.

A parser is a generator that yields whenever the text so far does not settle its next step. It never acts on a guess,
so where the text was split cannot change what it finds.
"""

import re
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Scanner:
    """To look ahead, note `position` and set it back. Each pattern is a run of characters, such as `[^<]*`."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ended = False

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self.position == len(self.text) and not self.ended:
            yield
        return self.text[self.position : self.position + 1]

    def take(self) -> Reading[str]:
        character = yield from self.peek()
        self.position += len(character)
        return character

    def sees(self, *literals: str) -> Reading[str]:
        """Whichever of them comes next, or nothing."""
        while True:
            ahead = self.text[self.position : self.position + max(map(len, literals))]
            found = next(filter(ahead.startswith, literals), "")
            if found or self.ended or not any(literal.startswith(ahead) for literal in literals):
                return found
            yield

    def accept(self, *literals: str) -> Reading[str]:
        found = yield from self.sees(*literals)
        self.position += len(found)
        return found

    def stream(self, pattern: re.Pattern[str], emit: Emit) -> Reading[None]:
        """Hands over the longest run, a piece at a time as it arrives."""
        while True:
            if (match := pattern.match(self.text, self.position)) and match[0]:
                self.position = match.end()
                emit(match[0])
            if self.position < len(self.text) or self.ended:
                return
            yield

    def run(self, pattern: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.stream(pattern, pieces.append)
        return "".join(pieces)

    def space(self) -> Reading[str]:
        return self.run(_SPACE)


def resume(reading: Reading[object]) -> bool:
    """Lets a parser read what has arrived. Returns whether it wants more."""
    with suppress(StopIteration):
        next(reading)
        return True
    return False
