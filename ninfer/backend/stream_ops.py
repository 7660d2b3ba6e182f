"""The ops of a residual of several streams, and of its n-gram embedding. ninfer_streams.h says what they compute."""

import enum
from dataclasses import dataclass
from typing import Self

import numpy as np

from .library import constants, ffi
from .memory import BF16, Arena, Tensor
from .operands import Batch, Fields, Matrix, Residual, Strided, pointer_or_null
from .program import Program

STREAMS: int = constants.NINFER_STREAMS
WIDEST_STREAM: int = constants.NINFER_WIDEST_STREAM
NGRAM_TOKENS: int = constants.NINFER_NGRAM_TOKENS
MOST_NGRAM_HEADS: int = constants.NINFER_MOST_NGRAM_HEADS
NGRAM_DILATION: int = constants.NINFER_NGRAM_DILATION
NGRAM_REACH: int = constants.NINFER_NGRAM_REACH


class RecordFormat(enum.IntEnum):
    BF16 = constants.NINFER_RECORD_BF16
    FP8 = constants.NINFER_RECORD_FP8
    FOUR_BITS = constants.NINFER_RECORD_4_BITS

    def record_bytes(self, width: int) -> int:
        """Without padding."""
        return {RecordFormat.BF16: 2 * width, RecordFormat.FP8: width}.get(self, width // 2 + width // 16)


@dataclass(frozen=True)
class Streams:
    """The FP32 streams side by side, and each one's norm in BF16. Both are [rows, STREAMS * width]."""

    values: Tensor
    normed: Tensor

    @classmethod
    def reserve(cls, arena: Arena, rows: int, width: int) -> Self:
        return cls(arena.reserve((rows, STREAMS * width), np.float32), arena.reserve((rows, STREAMS * width), BF16))

    def __getitem__(self, rows: slice) -> "Streams":
        return Streams(self.values[rows], self.normed[rows])

    @property
    def rows(self) -> int:
        return self.values.shape[0]

    @property
    def width(self) -> int:
        """Of one stream."""
        return self.values.shape[1] // STREAMS

    def fields(self) -> Fields:
        return {"values": self.values.pointer, "normed": self.normed.pointer, "rows": self.rows, "width": self.width}


@dataclass(frozen=True)
class NgramHash:
    multipliers: tuple[int, ...]  # NGRAM_TOKENS of them
    sizes: tuple[int, ...]  # one for each head, like the offsets
    offsets: tuple[int, ...]
    separator: int

    @property
    def heads(self) -> int:
        return len(self.sizes)


@dataclass(frozen=True)
class RecordCoding:
    """How the records of a table become values."""

    format: RecordFormat
    width: int
    record_bytes: int  # from one record to the next
    shard_factors: Tensor  # float32
    shard_entries: int
    code_values: tuple[float, ...] = ()  # 16, for FOUR_BITS


@dataclass(frozen=True)
class NgramGate:
    """The FP32 weights with which an n-gram embedding joins the streams."""

    key_norm: Tensor  # [STREAMS * width], like the next two
    query_norm: Tensor
    conv_norm: Tensor
    conv_weight: Tensor  # [CONV_WIDTH, STREAMS * width]
    eps: float


def inject(
    program: Program,
    streams: Streams,
    y: Tensor | None,
    norm_weight: Tensor | None,
    *,
    gates: Tensor | None = None,
    gates_column: int = 0,
    starts: bool = False,
    eps: float = 0.0,
) -> None:
    """A row's gates are the STREAMS columns of FP32 `gates` from `gates_column` on."""
    assert not y or y.shape == (streams.rows, streams.width), "the layer's sum does not fit the streams"
    assert not gates or gates_column + STREAMS <= gates.shape[1], "there must be a gate for each stream"
    program.record(
        "NinferInject",
        streams=streams.fields(),
        y=pointer_or_null(y),
        gates=gates[0][gates_column:].pointer if gates else ffi.NULL,
        gates_stride=gates.shape[1] if gates else 0,
        starts=starts,
        norm_weight=pointer_or_null(norm_weight),
        eps=eps,
    )


def mix(program: Program, streams: Streams, lowered: Tensor, up: Matrix, layer: Residual) -> None:
    """FP32 `lowered` may be wider than the inputs of `up`."""
    assert layer.values.shape == (streams.rows, streams.width), "the layer's residual does not fit the streams"
    program.record(
        "NinferMix",
        streams=streams.fields(),
        lowered=lowered.pointer,
        lowered_stride=lowered.shape[1],
        up=up.fields(),
        layer={"values": layer.values.pointer, "normed": layer.normed.fields()},
    )


def hash_ngrams(program: Program, batch: Batch, histories: Tensor, hashing: NgramHash, entries: Tensor) -> None:
    """`histories` is that of the Lanes, and `entries` is int64 [rows, heads]."""
    assert entries.shape == (batch.rows.shape[0], hashing.heads), "the entries do not fit the batch and the heads"
    program.record(
        "NinferHashNgrams",
        **vars(hashing),
        heads=hashing.heads,
        batch=batch.fields(),
        histories=histories.pointer,
        history_stride=histories.shape[1],
        entries=entries.pointer,
    )


def look_up(
    program: Program, entries: Tensor, records: Tensor, coding: RecordCoding, out: Tensor, *, fetched: bool = False
) -> None:
    """`entries` and BF16 `out` may have any shapes. `records` is the table, or if `fetched` a record for each entry."""
    count = entries.nbytes // entries.dtype.itemsize
    assert out.nbytes == count * coding.width * BF16.itemsize, "the output does not fit the entries"
    assert not fetched or records.nbytes >= count * coding.record_bytes, "there must be a record for each entry"
    program.record(
        "NinferLookUp",
        **vars(coding) | {"shard_factors": coding.shard_factors.pointer},
        entries=entries.pointer,
        count=count,
        records=records.pointer,
        fetched=fetched,
        out=out.pointer,
    )


def add_ngrams(
    program: Program, batch: Batch, streams: Streams, projected: Tensor, gate: NgramGate, ring: Strided
) -> None:
    """`ring` is BF16 [rows, STREAMS * width] in every slot."""
    assert ring.first.shape[1] == streams.values.shape[1], "the ring does not fit the streams"
    program.record(
        "NinferAddNgrams",
        batch=batch.fields(),
        streams=streams.fields(),
        projected=projected.pointer,
        projected_stride=projected.shape[1],
        key_norm=gate.key_norm.pointer,
        query_norm=gate.query_norm.pointer,
        conv_norm=gate.conv_norm.pointer,
        eps=gate.eps,
        conv_weight=gate.conv_weight.pointer,
        ring=ring.first.pointer,
        ring_rows=ring.first.shape[0],
        slot_bytes=ring.stride_bytes,
    )
