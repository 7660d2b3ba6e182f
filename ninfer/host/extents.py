"""What to read or write, and how far that has got. Both ways of doing I/O share this."""

import errno
import fcntl
import os
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

Buffer = memoryview | NDArray[Any]  # contiguous

DIRECT_ALIGNMENT = 4096
_DIRECT: int = getattr(os, "O_DIRECT", 0)


class Extent(NamedTuple):
    """Consecutive bytes of a file, and the buffers that hold them in order."""

    file: int
    offset: int
    buffers: Sequence[Buffer]


class EndOfFile(OSError):
    def __init__(self) -> None:
        super().__init__(errno.ENODATA, "the file ends too soon")


def open_direct(path: str | os.PathLike[str], flags: int, mode: int = 0o600) -> int:
    """Opens a file to bypass the page cache, if its file system can.

    Offsets, addresses and sizes should be multiples of DIRECT_ALIGNMENT. An extent that the kernel refuses for its
    alignment still succeeds, but turns direct I/O off for the file.
    """
    file = os.open(path, flags, mode)
    _set_direct(file, True)  # afterwards, since an open that fails for O_DIRECT has already created the file
    return file


def open_unlinked(folder: str | os.PathLike[str]) -> int:
    """A new file for direct I/O that has no name, so that it ends with the process however that ends."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as temporary:
        file = os.dup(temporary.fileno())
    _set_direct(file, True)
    return file


def _set_direct(file: int, wanted: bool) -> bool:
    try:
        flags = fcntl.fcntl(file, fcntl.F_GETFL)
        fcntl.fcntl(file, fcntl.F_SETFL, flags | _DIRECT if wanted else flags & ~_DIRECT)
    except OSError:
        return False
    return True


def as_bytes(buffer: Buffer) -> memoryview:
    # NumPy's own view, because the buffer protocol does not know types such as BF16.
    view = buffer if isinstance(buffer, memoryview) else buffer.view("u1").data
    return view.cast("B") if view.nbytes else memoryview(bytearray())


class Progress:
    """The rest of an extent: the kernel may move fewer bytes than it was asked for."""

    def __init__(self, extent: Extent, writing: bool) -> None:
        self.file = extent.file
        self.offset = extent.offset
        self.rest = [view for view in map(as_bytes, extent.buffers) if view.nbytes]
        self.writing = writing
        self.error: OSError | None = None
        self._realigned = False
        if not writing and any(view.readonly for view in self.rest):
            raise ValueError("cannot read into a read-only buffer")
        if self.offset < 0:  # which io_uring would take for the file's own position
            raise ValueError("an offset cannot be negative")

    @property
    def finished(self) -> bool:
        return self.error is not None or not self.rest

    def advance(self, result: int) -> None:
        """`result` is a system call's: a count of bytes, or minus an error number."""
        if result > 0:
            self.offset += result
            while self.rest and result >= len(self.rest[0]):
                result -= len(self.rest.pop(0))
            if result:
                self.rest[0] = self.rest[0][result:]
        elif result == 0:
            self.error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) if self.writing else EndOfFile()
        elif result == -errno.EINVAL and not self._realigned and _set_direct(self.file, False):
            self._realigned = True
        elif result != -errno.EINTR:
            self.error = OSError(-result, os.strerror(-result))
