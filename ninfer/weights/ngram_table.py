"""Describes a table of n-gram embeddings, which is too large to load like other weights. Nothing here reads it."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from ..backend.stream_ops import RecordFormat


class Extent(NamedTuple):
    """Some bytes of a file."""

    path: Path
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Plane:
    """The same part of each of a shard's records. Row r's is at r // page_rows * page_bytes + r % page_rows * row_bytes
    of the extents, joined. Without pages, `page_rows` is 1 and `page_bytes` is `row_bytes`.
    """

    extents: tuple[Extent, ...]  # several only where one of an artifact's files ends, which may be at any byte
    row_bytes: int
    page_rows: int
    page_bytes: int


@dataclass(frozen=True)
class Shard:
    entries: int
    factor: float  # of all its values
    planes: tuple[Plane, ...]  # a record is their rows, joined. A random table has none


@dataclass(frozen=True)
class StoredTable:
    format: RecordFormat
    width: int  # the values of a record
    shards: tuple[Shard, ...]  # all but the last have as many entries as the first
    code_values: tuple[float, ...] = ()  # 16, for FOUR_BITS
    # Of a random table. It is FP8, and its records are uniform bytes & RANDOM_CODE_MASK.
    seed: int | None = None

    @property
    def entries(self) -> int:
        return sum(shard.entries for shard in self.shards)

    @property
    def shard_entries(self) -> int:
        return self.shards[0].entries

    @property
    def record_bytes(self) -> int:
        return self.format.record_bytes(self.width)

    @property
    def nbytes(self) -> int:
        """Of the records, without the padding of any pages."""
        return self.entries * self.record_bytes


RANDOM_CODE_MASK = 0xBF  # leaves E4M3 values below 2 in magnitude, and so no NaN


class HashConstants(NamedTuple):
    multipliers: tuple[int, ...]
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]


@runtime_checkable
class NgramCheckpoint(Protocol):
    """`module` is the one that holds the table and the constants: a layer's `ple.ple_embedding`."""

    def hash_constants(self, module: str, heads: int) -> HashConstants | None:
        """None if the checkpoint leaves them to be derived from its config."""

    def ngram_table(self, module: str, entries: int, width: int) -> StoredTable:
        """With at least so many entries."""
