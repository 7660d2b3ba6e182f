"""Local files."""

import os
import stat
from pathlib import Path
from urllib.parse import unquote

from .content import PIECE, Collector
from .error import MediaError

_OUTSIDE = "its path leads outside --media-root"


def read_under_root(location: str, root: Path | None, into: Collector) -> None:
    """`location` is a file URL or a path, which starts at the root if it is relative."""
    if root is None:
        raise MediaError("it is not a data URI or an http(s) URL, and local paths need --media-root")
    if location[:5].lower() == "file:":
        location = unquote(location[5:].removeprefix("//localhost/").removeprefix("//"), errors="surrogateescape")
        location = "/" + location.lstrip("/")
    read_file(root / location, into, Path(os.path.realpath(root)))


def read_file(path: Path, into: Collector, root: Path | None = None) -> None:
    try:
        # This comes first so that no error tells whether something outside exists.
        if root and not Path(os.path.realpath(path)).is_relative_to(root):
            raise MediaError(_OUTSIDE)
        # O_PATH pins the file without opening it, which could block on a FIFO or disturb a device. What is checked is
        # then what is read, even if a link changes meanwhile.
        handle = os.open(os.path.realpath(path) if root else path, os.O_PATH)
        try:
            _read_pinned(handle, root, into)
        finally:
            os.close(handle)
    except OSError as error:
        raise MediaError(f"its file cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise MediaError("its path is not valid") from None


def _read_pinned(handle: int, root: Path | None, into: Collector) -> None:
    pinned = Path(f"/proc/self/fd/{handle}")
    if root and not pinned.readlink().is_relative_to(root):
        raise MediaError(_OUTSIDE)
    status = os.fstat(handle)
    if not stat.S_ISREG(status.st_mode):
        raise MediaError("its path is not a regular file")
    into.expect(status.st_size)
    with pinned.open("rb", buffering=0) as file:
        while piece := file.read(PIECE):
            into.add(piece)
