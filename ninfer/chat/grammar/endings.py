"""Keeps the tags that end a value in the XML form out of the JSON strings within one.

The parser would end the value there, and a strict call would lose the rest. The grammar of a raw string excludes those
tags itself, but llguidance's grammar of JSON cannot be told to.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_SPACE = rb"[^\n!-~]*"  # all of Unicode's whitespace that a JSON string can hold, and more
_ENDING = re.compile(
    rb"</parameter>%s(<parameter=|</function>|</tool_call>)|</function>%s</tool_call>" % (_SPACE, _SPACE)
)
_BEGUN = re.compile(rb"</(parameter|function)(>%s(<[/a-z_]*)?)?\Z" % _SPACE)


class Endings:
    def __init__(self, texts: Sequence[bytes], mask_of: Callable[[Iterable[int]], NDArray[np.uint32]]) -> None:
        self._candidates = {token: text for token, text in enumerate(texts) if ord("=") in text or ord(">") in text}
        self._mask_of = mask_of
        self.completing = lru_cache(64)(self._completing)

    def _completing(self, tail: bytes) -> NDArray[np.uint32]:
        """The tokens that would complete an ending."""
        return self._mask_of(token for token, text in self._candidates.items() if _ENDING.search(tail + text))


def tail_of(text: bytes) -> bytes:
    """As much of the end of a call as an ending could begin in."""
    return begun[0] if (begun := _BEGUN.search(text)) else text[-len("</parameter") :]


def is_begun(tail: bytes) -> bool:
    return bool(_BEGUN.match(tail))
