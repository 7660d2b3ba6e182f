"""How images and video stand in a prompt. No I/O.

An item goes through the template as a *marker* with its number, which escaped text cannot contain. So it is found
again wherever the history's repair and the template have put it, and no text can pass for one. The rendered text then
gets one pad token for each picture, which is all that is tokenized and cached, and the pads are multiplied last.
"""

import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from .request import MediaShape

START, END, IMAGE_PAD, VIDEO_PAD = TOKENS = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"

# A part with this key stands for the item with the number that it gives. No JSON has such a key.
NUMBER = b"number"

_MARKER = re.compile("\ufdd0\ufdd4([0-9]+)\ufdd4")


class Pad(NamedTuple):
    place: int  # in the text
    tokens: int  # that it will become
    item: int
    picture: int


class Placement(NamedTuple):
    item: int
    starts: list[int]  # the position of each picture's first pad


def marker(number: int) -> str:
    """The last end token is there already, so that a cache hint after the item finds a seam behind its pads."""
    return f"\ufdd0\ufdd4{number:d}\ufdd4{END}"


class Outline:
    """A rendered text with its markers spelled out."""

    def __init__(self, marked: str, shapes: Sequence[MediaShape]) -> None:
        self.pads: list[Pad] = []
        self._begins: list[int] = []  # of the markers
        self._spans: list[tuple[int, int, int]] = []  # each one's end, and the new places of its beginning and end
        pieces, taken, length = [], 0, 0
        for match in _MARKER.finditer(marked) if shapes else ():
            pieces.append(marked[taken : match.start()])
            begin = length = length + len(pieces[-1])
            item, taken = int(match[1]), match.end()
            tokens, seconds = shapes[item]
            pad = VIDEO_PAD if seconds else IMAGE_PAD
            for picture, label in enumerate([f"<{time:.1f} seconds>" for time in seconds] or [""]):
                pieces.append(f"{END if picture else ''}{label}{START}{pad}")
                length += len(pieces[-1])
                self.pads.append(Pad(length - len(pad), tokens, item, picture))
            self._begins.append(match.start())
            self._spans.append((taken, begin, length))
        self.text = "".join([*pieces, marked[taken:]])
        self.extra_tokens = sum(pad.tokens - 1 for pad in self.pads)

    def moved(self, place: int) -> int:
        """Where a place in the marked text is now. One inside a marker goes to the item's beginning."""
        if not (count := bisect_right(self._begins, place)):
            return place
        end, new_begin, new_end = self._spans[count - 1]
        return new_begin if place < end else new_end + place - end


class Expansion:
    """Multiplies the pads, which lie at these `positions` of the outline's tokens."""

    def __init__(self, pads: Sequence[Pad], positions: Sequence[int]) -> None:
        self._pads, self._positions = pads, positions
        self._added = [0, *accumulate(pad.tokens - 1 for pad in pads)]

    def ids(self, outline: "array[int]") -> "array[int]":
        if not self._pads:
            return outline
        ids, taken = array("i"), 0
        for pad, position in zip(self._pads, self._positions, strict=True):
            ids += outline[taken:position] + outline[position : position + 1] * pad.tokens
            taken = position + 1
        return ids + outline[taken:]

    def moved(self, position: int) -> int:
        return position + self._added[bisect_left(self._positions, position)]

    def placements(self) -> list[Placement]:
        placements: list[Placement] = []
        for pad, position in zip(self._pads, self._positions, strict=True):
            if not pad.picture:
                placements.append(Placement(pad.item, []))
            placements[-1].starts.append(self.moved(position))
        return placements
