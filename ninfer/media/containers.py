"""Checks on a video's container, before FFmpeg reads it.

FFmpeg plays what there is of a truncated file, and it allocates whatever an MP4's tables claim.
"""

import json
import os
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress

from ..errors import NInferError
from . import trial
from .deadline import Deadline
from .error import TOO_LARGE, MediaError, in_units

# With these a demuxer has no protocol by which to open anything.
DEMUXER_OPTIONS = {
    "protocol_whitelist": "none",
    "enable_drefs": "0",
    "codec_whitelist": "none",  # opening would otherwise decode from every track, before any size is checked
    "max_streams": "64",
}
MAX_INDEX_BYTES = 128 << 20  # about two million frames
EXTERNAL = "it refers to other files, which are never opened"
_MOST_BOXES = 500_000
_PARENTS = {b"moov", b"trak", b"mdia", b"minf", b"dinf"}
_TRUNCATED = "it is a truncated video: the file is shorter than its header says"


def check_mp4(data: bytes, deadline: Deadline) -> None:
    if any(kind == b"dref" and not _is_self_contained(body) for kind, body in _boxes(memoryview(data))):
        raise MediaError(EXTERNAL)
    _try_demuxing(data, deadline)


def _try_demuxing(data: bytes, deadline: Deadline) -> None:
    """Two kilobytes of tables can make FFmpeg fill gigabytes, in more ways than a check could list, and nothing
    interrupts it. So a process that can be ended goes first."""
    command = [sys.executable, "-P", trial.__file__, json.dumps([MAX_INDEX_BYTES, DEMUXER_OPTIONS])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with open(os.memfd_create("video"), "w+b") as file:
        file.write(data)
        file.seek(0)
        child = subprocess.Popen(command, stdin=file, env=environment, start_new_session=True)
    try:
        while child.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                child.wait(min(deadline.slice(), 0.01))
    finally:
        child.kill()
        child.wait()
    if child.returncode == trial.TOO_MUCH_MEMORY:
        raise MediaError(f"its index of frames needs more than {in_units(MAX_INDEX_BYTES)} of memory", TOO_LARGE)
    if child.returncode < 0:
        raise MediaError("it is a corrupt video: it crashes the demuxer")
    if child.returncode:
        raise NInferError("the process that checks videos could not start")


def _boxes(file: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Every box, in the file's order."""
    pending = [(file, True)]
    for _ in range(_MOST_BOXES):
        if not pending:
            return
        rest, outermost = pending.pop()
        if len(rest) < 8:
            continue
        size, kind = struct.unpack_from(">I4s", rest)
        header = 16 if size == 1 else 8
        size = int.from_bytes(rest[8:16]) if size == 1 else size or len(rest)
        # Only for these boxes, since cameras append trailers that are not boxes at all.
        if outermost and size > len(rest) and kind in (b"moov", b"mdat", b"moof"):
            raise MediaError(_TRUNCATED)
        if size >= header:
            yield kind, rest[header:size]
            pending.append((rest[size:], outermost))
            if kind in _PARENTS:
                pending.append((rest[header:size], False))
    raise MediaError("it is a corrupt video: it has too many boxes")


def _is_self_contained(references: memoryview) -> bool:
    """By the first entry's flag. This is only for a clear message: the demuxer is unable to open anything."""
    return len(references) < 20 or bool(references[19] & 1)


def check_webm(data: bytes, _deadline: Deadline) -> None:
    """The file is a header and a segment, each a four-byte name, a size and a body."""
    at = 0
    for _ in range(2):
        at += 4
        if at >= len(data):
            raise MediaError(_TRUNCATED)
        length = 9 - data[at].bit_length()
        unknown = (1 << 7 * length) - 1
        size = int.from_bytes(data[at : at + length]) & unknown
        if size == unknown:  # a live recording
            return
        at += length + size
    if at > len(data):
        raise MediaError(_TRUNCATED)
