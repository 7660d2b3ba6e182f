"""A prompt's images and videos as the engine needs them: charted, cut into pieces, and written into the prefix key."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backend.vision_ops import PATCH_BLOCK, Patching
from ..errors import RequestError
from ..models.vision_chart import Picture, chart_of
from .request import MediaItem


@dataclass(frozen=True)
class Optics:
    """What an engine with a vision tower can take."""

    patching: Patching
    picture_tokens: int  # the most of one picture
    piece_tokens: int  # the most that one step encodes, unless a single picture has more
    pool_tokens: int  # whose features are kept


class Piece(NamedTuple):
    """Pictures of one item that are encoded in one step, and whose features are kept together."""

    key: bytes
    item: int
    first: int  # among the item's pictures
    pictures: Sequence[Picture]  # with their features counted from the piece's first

    @property
    def start(self) -> int:
        return self.pictures[0].start

    @property
    def end(self) -> int:
        return self.pictures[-1].end

    @property
    def tokens(self) -> int:
        return len(self.pictures) * self.pictures[0].rows * self.pictures[0].columns


class Pictures:
    def __init__(self, items: Sequence[MediaItem], length: int, optics: Optics | None, salt: str = "") -> None:
        """For a prompt of `length` tokens. Raises RequestError."""
        if optics is None:
            raise RequestError("Images and video need --vision.", "media", "vision_disabled")
        self.items, self.patching = items, optics.patching
        self.pieces = [piece for number, item in enumerate(items) for piece in _cut(number, item, optics, salt)]
        pictures = [picture for piece in self.pieces for picture in piece.pictures]
        # MTP reads one token ahead, so without that token a single row could need two pieces at once.
        ends = [-1, *(picture.end for picture in pictures)]
        if ends[-1] > length or any(picture.start <= end for picture, end in zip(pictures, ends, strict=False)):
            raise RequestError("Pictures must lie in the prompt, in order, with a token between any two.", "media")
        self.chart = chart_of(pictures)

    def place(self, piece: Piece, first_row: int) -> None:
        """Has the chart name these rows of the pool."""
        for picture in piece.pictures:
            first, count = 1 + first_row + picture.first_feature, picture.end - picture.start
            self.chart.entries["feature"][picture.start : picture.end] = np.arange(first, first + count)

    def stamped(self, prompt: NDArray[np.int32]) -> NDArray[np.int32]:
        """The prompt for the prefix key: each picture's tokens give way to a hash of it, in numbers that no token has.

        So does the token before it, after which MTP has seen the first feature already.
        """
        stamped = prompt.copy()
        for piece in self.pieces:
            item = self.items[piece.item]
            for index, picture in enumerate(piece.pictures, piece.first):
                span = slice(max(picture.start - 1, 0), picture.end)
                name = _name(item, self.patching, index, picture.start - span.start) + prompt[span].tobytes()
                words = np.frombuffer(hashlib.shake_256(name).digest(4 * (span.stop - span.start)), "<i4")
                stamped[span] = words | np.int32(-(2**31))
        return stamped


def _cut(number: int, item: MediaItem, optics: Optics, salt: str) -> Iterator[Piece]:
    count, *sides = item.grid
    if count != len(item.starts) or min(item.grid) < 1 or any(side % PATCH_BLOCK for side in sides):
        raise RequestError(f"A grid of {item.grid} patches cannot fill {len(item.starts)} pictures.", "media")
    rows, columns = (side // PATCH_BLOCK for side in sides)
    if (tokens := rows * columns) > optics.picture_tokens:
        message = f"A picture has {tokens} tokens, and this engine has memory to encode {optics.picture_tokens}."
        raise RequestError(message, "media", "media_budget_exceeded")
    together = max(optics.piece_tokens // tokens, 1)
    for first in range(0, count, together):
        starts = item.starts[first : first + together]
        pictures = [Picture(start, rows, columns, index * tokens) for index, start in enumerate(starts)]
        yield Piece(hashlib.sha256(_name(item, optics.patching, first, salt)).digest(), number, first, pictures)


def _name(item: MediaItem, patching: Patching, *details: object) -> bytes:
    """The disk cache keeps hashes of these, so they are spelled without the names of classes."""
    return ascii((item.digest.hex(), *map(int, item.grid), patching.scale, patching.offset, *details)).encode()
