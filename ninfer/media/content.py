"""A file's bytes, gathered piece by piece within the limits."""

import hashlib
import time
from dataclasses import dataclass, field

from .budget import Lease
from .error import TOO_LARGE, MediaError, in_units

PIECE = 1 << 18  # any pass over so many bytes takes under a millisecond
_SMALLEST_PIECE = 4096


def let_others_run() -> None:
    """Hands over the interpreter lock, for which the engine's thread would otherwise wait 5 ms."""
    time.sleep(0)


@dataclass(frozen=True)
class Content:
    data: bytes = field(repr=False)
    sha256: bytes


class Collector:
    def __init__(self, limit: int, lease: Lease) -> None:
        self.limit = limit
        self._lease = lease
        self._size = 0
        # Not one buffer: growing that copies it with the interpreter lock held, whereas a long join lets go.
        self._pieces: list[bytes] = []

    def expect(self, size: int) -> None:
        """Refuses a file early, by a size that it claims."""
        if size > self.limit:
            raise MediaError(f"it is larger than the limit of {in_units(self.limit)}", TOO_LARGE)

    def add(self, piece: bytes) -> None:
        self._size += len(piece)
        self.expect(self._size)
        self._lease.grow_to(self._size)
        if self._pieces and len(self._pieces[-1]) < _SMALLEST_PIECE:
            piece = self._pieces.pop() + piece
        self._pieces.append(piece)

    def finish(self) -> Content:
        data = b"".join(self._pieces)
        self._pieces.clear()
        return self.adopt(data)

    def adopt(self, data: bytes) -> Content:
        self.expect(len(data))
        if not data:
            raise MediaError("it is empty")
        return Content(data, hashlib.sha256(data).digest())
