"""Checks on a video's container, before FFmpeg reads it.

FFmpeg plays what there is of a truncated file, and it allocates whatever an MP4's tables claim.
"""

import struct
from collections.abc import Iterator

from .error import TOO_LARGE, MediaError

MAX_SAMPLES = 2_000_000  # of all tracks together
_MOST_BOXES = 500_000
_PARENTS = {b"moov", b"trak", b"mdia", b"minf", b"dinf", b"stbl", b"edts", b"mvex", b"moof", b"traf", b"udta", b"tref"}
_TRUNCATED = "it is a truncated video: the file is shorter than its header says"


def check_mp4(data: bytes) -> None:
    samples, pcm = 0, False
    for kind, body in _boxes(memoryview(data)):
        if kind == b"trak":
            pcm = False
        elif kind == b"cmov":
            raise MediaError("its header is compressed, which is not supported")
        elif kind == b"dref" and not _is_self_contained(body):
            raise MediaError("it refers to other files, which are never opened")
        elif kind == b"smhd":
            pcm = True  # sound, so far
        elif kind == b"stts":
            pcm &= int.from_bytes(body[4:8]) == int.from_bytes(body[12:16]) == 1  # its samples are indexed by the chunk
        elif kind in (b"stsz", b"stz2") and not pcm:
            samples += int.from_bytes(body[8:12])
        elif kind == b"trun":
            samples += int.from_bytes(body[4:8])
        if samples > MAX_SAMPLES:
            raise MediaError(f"its tracks have more than {MAX_SAMPLES:,} frames", TOO_LARGE)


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


def check_webm(data: bytes) -> None:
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
