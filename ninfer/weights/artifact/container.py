"""An artifact's files: their headers, the directory, and the payload that runs through them."""

import mmap
import os
import stat
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from ...errors import ModelError
from ..files import file_in, refuse_impostor
from ..ngram_table import Extent
from . import version2
from .directory import Directory, Object, parse_directory, parse_json
from .layouts import PAGE, round_up

SUFFIX = ".ninfer"

_ENTRY_MAGIC = b"NINFER\0"
_PART_MAGIC = b"NINPRT\0\3"
_HEADER_BYTES = {2: 16, 3: 32}
_LONGEST_DIRECTORY = 100 << 20  # the largest published one has 7 MB
_LARGEST_RESOURCE = 256 << 20


@dataclass(frozen=True)
class Artifact:
    """What the entry file says. It keeps no file open."""

    path: Path
    version: int
    id: bytes  # empty in version 2
    payload_start: int
    directory: Directory

    @classmethod
    def open(cls, path: Path) -> Self:
        with _opened(path) as (file, size):
            header = file.read(max(_HEADER_BYTES.values()))
            version = _version(path, header)
            start, length = _HEADER_BYTES[version], int.from_bytes(header[8:16], "little")
            if length > _LONGEST_DIRECTORY:
                raise ModelError(f"{path} has a damaged header: it announces a directory of {length:,} bytes")
            _require_size(path, size, start + length, exactly=False)
            file.seek(start)
            directory = _directory(path, version, file.read(length))
        artifact = cls(path, version, header[16:start], round_up(start + length, PAGE), directory)
        _require_size(path, size, artifact.payload_start + directory.files[0].payload_bytes, exactly=version > 2)
        return artifact

    @property
    def paths(self) -> list[Path]:
        """Continuations need not exist until something in them is needed."""
        return [self.path.parent / file.name if file.name else self.path for file in self.directory.files]

    def read(self, name: str) -> bytes | None:
        """A resource, such as tokenizer.json."""
        holders = (component for component in self.directory.components.values() if name in component.resources)
        if (holder := next(holders, None)) is None:
            return None
        resource, payload = holder.resources[name], Payload(self)
        if resource.nbytes > _LARGEST_RESOURCE:
            raise ModelError(f"{self.place_of(name)} is too large: it has {resource.nbytes:,} bytes")
        payload.require(resource, name)
        return payload.bytes_at(resource.offset, resource.nbytes).tobytes()

    def place_of(self, name: str) -> str:
        return f"{name} in {self.path}"


class Payload:
    """The files' payloads as one run of bytes. Each file is checked and mapped when it is first needed."""

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self._starts = [0, *accumulate(file.payload_bytes for file in artifact.directory.files)]
        self._mapped: dict[int, NDArray[np.uint8]] = {}

    def require(self, item: Object, purpose: str) -> None:
        """Raises whatever reading the object would, so that a model is refused before it starts to load."""
        if item.novelty:
            raise ModelError(f"{self.artifact.place_of(purpose)} has the {item.novelty}, which NInfer does not know")
        self._pieces(item.offset, item.nbytes)

    def bytes_at(self, offset: int, count: int) -> NDArray[np.uint8]:
        """A view of one file, or a copy if the bytes are in several."""
        pieces = self._pieces(offset, count)
        return pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, np.uint8), *pieces])

    def seams_within(self, offset: int, count: int) -> list[int]:
        """Where among these bytes another file begins."""
        return self._starts[bisect_right(self._starts, offset) : bisect_left(self._starts, offset + count)]

    def extents(self, offset: int, count: int) -> tuple[Extent, ...]:
        """Where these bytes are, for a reader that opens the files itself."""
        extents = []
        for start, end in pairwise([offset, *self.seams_within(offset, count), offset + count]):
            index = bisect_right(self._starts, start) - 1
            place = self._header_bytes(index) + start - self._starts[index]
            extents.append(Extent(self.artifact.paths[index], place, end - start))
        return tuple(extents)

    def _header_bytes(self, index: int) -> int:
        return PAGE if index else self.artifact.payload_start

    def _pieces(self, offset: int, count: int) -> list[NDArray[np.uint8]]:
        assert 0 <= offset <= offset + count <= self._starts[-1], "the bytes leave the payload"
        pieces = []
        while count:
            index = bisect_right(self._starts, offset) - 1
            if index not in self._mapped:
                self._mapped[index] = self._map(index)
            pieces.append(self._mapped[index][offset - self._starts[index] :][:count])
            offset, count = offset + len(pieces[-1]), count - len(pieces[-1])
        return pieces

    def _map(self, index: int) -> NDArray[np.uint8]:
        artifact, count = self.artifact, self._starts[index + 1] - self._starts[index]
        path, start = artifact.paths[index], self._header_bytes(index)
        if index and not os.path.exists(file_in(path.parent, path.name)):
            raise ModelError(
                f"{path} is missing: it is file {index + 1} of the {len(artifact.paths)} of {artifact.path}"
            )
        with _opened(path) as (file, size):
            if index:
                self._check_continuation(path, index, file.read(_HEADER_BYTES[3]))
            _require_size(path, size, start + count, exactly=artifact.version > 2)
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(content, np.uint8, count, start)

    def _check_continuation(self, path: Path, index: int, header: bytes) -> None:
        if not header.startswith(_PART_MAGIC):
            raise _wrong_file(path, header, "not a continuation of an artifact")
        _require_size(path, len(header), _HEADER_BYTES[3], exactly=False)
        if header[16:] != self.artifact.id:
            raise ModelError(f"{path} belongs to another artifact than {self.artifact.path}; download them together")
        if (found := int.from_bytes(header[8:16], "little")) != index:
            raise ModelError(f"{path} holds continuation {found}, but must hold continuation {index}")


@contextmanager
def _opened(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise ModelError(f"{path} is not a regular file")
        with path.open("rb") as file:
            yield file, os.fstat(file.fileno()).st_size
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error


def _version(path: Path, header: bytes) -> int:
    if not header.startswith(_ENTRY_MAGIC) or header == _ENTRY_MAGIC:
        advice = f"give a {SUFFIX} file, or the folder that holds config.json and the safetensors files"
        raise _wrong_file(path, header, f"a file, but not an artifact; {advice}")
    version = header[len(_ENTRY_MAGIC)]
    if version not in _HEADER_BYTES:
        advice = "download a current file" if version < min(_HEADER_BYTES) else "it may need a newer NInfer"
        raise ModelError(f"{path} is an artifact of version {version}, but only 2 and 3 can be read; {advice}")
    return version


def _wrong_file(path: Path, header: bytes, otherwise: str) -> ModelError:
    refuse_impostor(path, header)
    if _ENTRY_MAGIC.startswith(header) or _PART_MAGIC.startswith(header):
        return ModelError(f"{path} is {'truncated' if header else 'empty'}")
    if header.startswith(_PART_MAGIC):
        return ModelError(f"{path} is a continuation of an artifact; give the first file, whose name ends in {SUFFIX}")
    return ModelError(f"{path} is {otherwise}")


def _require_size(path: Path, size: int, needed: int, *, exactly: bool) -> None:
    if size < needed:
        raise ModelError(
            f"{path} is truncated: it has {size:,} bytes and needs {'at least ' * (not exactly)}{needed:,}"
        )
    if exactly and size > needed:
        raise ModelError(f"{path} is too long: it has {size:,} bytes, but the directory accounts for {needed:,}")


def _directory(path: Path, version: int, text: bytes) -> Directory:
    try:
        root = parse_json(text)
        return version2.parse_directory(root) if version == 2 else parse_directory(root)
    except ModelError as error:
        if version == 2:
            reason = f"is a version 2 artifact that cannot be read as it is ({error})"
            raise ModelError(f"{path} {reason}; {version2.HOW_TO_UPGRADE}") from None
        raise ModelError(f"{path} has a damaged directory: {error}") from None
