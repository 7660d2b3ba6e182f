"""Gets lanes the features of their pictures just before they read them. It touches no device, and never waits.

A lane holds only the pieces that come next in its prompt, and gives each up as it passes. So whoever holds room in the
pool can always go on and free it, and a prompt may have more media than the pool.
"""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..cache.features import FeatureCache
from ..errors import NInferError
from .job import Job
from .lane import Lane
from .pictures import Pictures, Piece

log = logging.getLogger("ninfer")
Pixels = NDArray[np.uint8]

_ITEMS_AHEAD = 4  # whose pixels a lane may have asked for


class Encoding(NamedTuple):
    """A run of the tower."""

    pixels: Pixels
    first_row: int  # of the pool, for its features


@dataclass
class _View:
    """What a lane has yet to read."""

    pictures: Pictures
    pieces: deque[Piece]
    held: int = 0  # the first so many
    pixels: dict[int, Future[Pixels]] = field(default_factory=dict)  # by item
    has_failed: bool = False


class Sight:
    def __init__(
        self, pool_tokens: int, wake: Callable[[], None], give_up: Callable[[Job, NInferError | None], None]
    ) -> None:
        """Any thread calls `wake` when pixels are in. `give_up` must end the job later; None cancels it."""
        self._features = FeatureCache(pool_tokens)
        self._wake = wake
        self._give_up = give_up
        self._views: dict[Lane, _View] = {}

    def enter(self, lane: Lane) -> None:
        pictures = lane.job.pictures
        if pictures and (pieces := deque(piece for piece in pictures.pieces if piece.end > lane.processed)):
            self._views[lane] = _View(pictures, pieces)

    def leave(self, lane: Lane) -> None:
        if view := self._views.pop(lane, None):
            for piece in islice(view.pieces, view.held):
                self._features.release(piece.key)
            _drop_pixels(view)

    def look_ahead(self) -> None:
        """Asks for the pixels that lanes will need next."""
        for lane, view in self._views.items():
            if not view.has_failed:
                self._ask(lane.job, view)

    def prepare(self, lane: Lane, rows: int, *, may_encode: bool) -> Encoding | int:
        """For a lane that would read `rows`: what has to be encoded first, or else how many it can read now."""
        if not (view := self._views.get(lane)):
            return rows
        while view.held < len(view.pieces) and (piece := view.pieces[view.held]).start <= lane.processed + rows:
            if piece.key in self._features:
                self._hold(view, piece)
                continue
            readable = max(piece.start - 1 - lane.processed, 0)  # MTP joins each row with the token after it
            if (pixels := self._pixels(lane.job, view, piece)) is None:
                # Alone, it waits, so that its chunks do not depend on timing. Others may need the room that it holds.
                return readable if len(self._views) > 1 else 0
            if not may_encode:
                return 0
            if not self._features.add(piece.key, piece.tokens):
                return readable
            return Encoding(pixels, self._hold(view, piece))
        return rows

    def pass_pieces(self, lane: Lane) -> None:
        """The device takes work in order, so what the step just planned reads can go to the next."""
        if view := self._views.get(lane):
            while view.pieces and view.pieces[0].end <= lane.processed:
                self._features.release(view.pieces.popleft().key)
                view.held -= 1
            if not view.pieces:
                self.leave(lane)

    def _hold(self, view: _View, piece: Piece) -> int:
        first_row = self._features.hold(piece.key)
        view.pictures.place(piece, first_row)
        view.held += 1
        return first_row

    def _ask(self, job: Job, view: _View) -> None:
        """One item at a time, in order. Pixels have a budget, which a later item must not take from an earlier one."""
        kept = {}
        for item in self._wanted_items(view):
            if (future := view.pixels.pop(item, None)) is None:
                _drop_pixels(view)
                future = _begin_decoding(view, item)
                future.add_done_callback(lambda _: self._wake())
            kept[item] = future
            if not future.done():
                break
            if future.cancelled() or future.exception():
                self._fail(job, view, None if future.cancelled() else _as_error(future.exception()))
                break
        _drop_pixels(view)
        view.pixels = kept

    def _wanted_items(self, view: _View) -> list[int]:
        """The next few with features that are neither kept nor on their way."""
        items: dict[int, None] = {}
        coming = set()
        for piece in islice(view.pieces, view.held, None):
            if piece.key not in self._features and piece.key not in coming:
                coming.add(piece.key)
                items[piece.item] = None
                if len(items) == _ITEMS_AHEAD:
                    break
        return list(items)

    def _pixels(self, job: Job, view: _View, piece: Piece) -> Pixels | None:
        if piece.item not in view.pixels and not view.has_failed:  # its features have only just been evicted
            self._ask(job, view)
        future = view.pixels.get(piece.item)
        if view.has_failed or not future or not future.done() or future.cancelled() or future.exception():
            return None
        pixels, patching = future.result(), view.pictures.patching
        count, rows, columns = view.pictures.items[piece.item].grid
        shapes = [(count, frames, rows * patching.size, columns * patching.size, 3) for frames in (1, patching.frames)]
        if pixels.shape not in shapes or pixels.dtype != np.uint8:
            self._fail(job, view, NInferError(f"an item has {pixels.dtype} pixels of {pixels.shape}, not {shapes[0]}"))
            return None
        return pixels[piece.first : piece.first + len(piece.pictures)]

    def _fail(self, job: Job, view: _View, error: NInferError | None) -> None:
        view.has_failed = True
        self._give_up(job, error)


def _begin_decoding(view: _View, item: int) -> Future[Pixels]:
    try:
        return view.pictures.items[item].pixels()
    except Exception as error:
        refused: Future[Pixels] = Future()
        refused.set_exception(error)
        return refused


def _drop_pixels(view: _View) -> None:
    while view.pixels:
        view.pixels.popitem()[1].cancel()


def _as_error(failure: BaseException | None) -> NInferError:
    if isinstance(failure, NInferError):
        return failure
    log.error("Decoding an item failed, so its request ends", exc_info=failure)
    return NInferError(f"an image or a video could not be decoded: {failure}")
