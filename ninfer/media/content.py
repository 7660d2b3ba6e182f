"""A file's bytes, gathered piece by piece within the limits."""

import hashlib
import io
import time
from dataclasses import dataclass, field

from .budget import Lease
from .error import TOO_LARGE, MediaError, in_units

PIECE = 1 << 18  # any pass over so many bytes takes under a millisecond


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
        self._buffer = io.BytesIO()

    def expect(self, size: int) -> None:
        """Refuses a file early, by a size that it claims."""
        if size > self.limit:
            raise MediaError(f"it is larger than the limit of {in_units(self.limit)}", TOO_LARGE)

    def add(self, piece: bytes) -> None:
        size = self._buffer.tell() + len(piece)
        self.expect(size)
        self._lease.grow_to(size)
        self._buffer.write(piece)

    def finish(self) -> Content:
        return self.adopt(self._buffer.getvalue())

    def adopt(self, data: bytes) -> Content:
        self.expect(len(data))
        if not data:
            raise MediaError("it is empty")
        return Content(data, hashlib.sha256(data).digest())
