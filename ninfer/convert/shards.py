"""Writes sharded safetensors a few rows at a time. The format's library would want a whole shard in memory."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..weights.files import DTYPES, INDEX

_TYPE_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}
_WORD = 8  # bytes of the header's length, and the widest alignment that a tensor needs


class Outline(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Piece = tuple[str, NDArray[Any]]  # a tensor's name and its next elements


class Item(Protocol):
    """Tensors that are made together, and stay in one shard."""

    @property
    def outlines(self) -> Mapping[str, Outline]: ...

    def pieces(self) -> Iterable[Piece]: ...


@dataclass(frozen=True)
class Shards:
    items: Sequence[Item]
    shard_bytes: int  # only a single item may exceed it

    @property
    def nbytes(self) -> int:
        return sum(map(_bytes_of, self.items))

    def write(self, folder: Path) -> Iterator[int]:
        """Yields the size of each piece that it has written."""
        shards = self._divide()
        names = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
        homes: dict[str, str] = {}
        for name, items in zip(names, shards, strict=True):
            yield from _write_shard(folder / name, items)
            homes |= {tensor: name for item in items for tensor in item.outlines}
        index = {"metadata": {"total_size": self.nbytes}, "weight_map": dict(sorted(homes.items()))}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")

    def _divide(self) -> list[list[Item]]:
        shards: list[list[Item]] = []
        room = 0
        for item in self.items:
            if not shards or _bytes_of(item) > room:
                shards.append([])
                room = self.shard_bytes
            shards[-1].append(item)
            room -= _bytes_of(item)
        return shards


def _bytes_of(item: Item) -> int:
    return sum(outline.nbytes for outline in item.outlines.values())


def _write_shard(path: Path, items: Sequence[Item]) -> Iterator[int]:
    outlines = {name: outline for item in items for name, outline in item.outlines.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    cursors, ends, end = {}, {}, 0
    # The format allows no gaps, so the widest types go first to keep every tensor aligned.
    for name, outline in sorted(outlines.items(), key=lambda pair: -pair[1].dtype.itemsize):
        cursors[name] = end
        ends[name] = end = end + outline.nbytes
        offsets = [cursors[name], end]
        header[name] = {"dtype": _TYPE_NAMES[outline.dtype], "shape": outline.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _WORD)

    with path.open("xb") as file:
        start = file.write(len(text).to_bytes(_WORD, "little") + text)
        for item in items:
            for name, values in item.pieces():
                assert values.dtype == outlines[name].dtype, f"{name} is not of its declared type"
                file.seek(start + cursors[name])
                cursors[name] += file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
                yield values.nbytes
    assert cursors == ends, "a tensor is not of its declared size"
