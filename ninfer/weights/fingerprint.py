"""Tells checkpoints apart without reading gigabytes, so that state computed with one is never used with another."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import xxhash

from ..errors import ModelError

_READ_WHOLE = 512 << 20
_SAMPLES = 512  # over all the files
_SAMPLE_BYTES = 16 << 10
_CHUNK = 4 << 20
_BLOB_NAME = re.compile(r"[0-9a-f]{64}")


def describe_files(paths: Sequence[Path]) -> list[str]:
    """For each file, a text that changes when its bytes do. A needless change costs only a recomputation."""
    try:
        if sum(path.stat().st_size for path in paths) <= _READ_WHOLE:
            return [_hash_whole(path) for path in paths]
        return [f"{_stamp(path)} {_hash_samples(path, max(_SAMPLES // len(paths), 2))}" for path in paths]
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or paths[0].parent}: {error.strerror}") from error


def _stamp(path: Path) -> str:
    real, status = path.resolve(), path.stat()
    if real.parent.name == "blobs" and _BLOB_NAME.fullmatch(real.name):
        # The hub's cache names a file by its SHA-256. The time reveals an edit made through the snapshot's link.
        return f"{status.st_size} {status.st_mtime_ns} {real.name}"
    # Copying tools put the modification time back, but nothing can do that to the change time.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _hash_whole(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def _hash_samples(path: Path, count: int) -> str:
    """For file systems and images whose times mean nothing."""
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        last = max(os.fstat(file.fileno()).st_size - _SAMPLE_BYTES, 0)
        for sample in range(count):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, last * sample // (count - 1)))
    return digest.hexdigest()
