"""The groups of tensors that ops take. Each mirrors a struct in ninfer_ops.h, which says what the fields mean."""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from .library import constants, ffi, library
from .memory import BF16, Arena, Tensor, struct_dtype
from .narrowing import NARROW_PADDING, Narrowing

PAGE_TOKENS: int = constants.NINFER_PAGE_TOKENS
INTERLEAVE_ROWS: int = constants.NINFER_INTERLEAVE_ROWS
DELTA_HEAD_SIZE: int = constants.NINFER_DELTA_HEAD_SIZE
CONV_WIDTH: int = constants.NINFER_CONV_WIDTH
OUTPUT_RING: int = constants.NINFER_OUTPUT_RING
MAX_WIDTH: int = constants.NINFER_MAX_WIDTH
LONGEST_MATCH: int = constants.NINFER_LONGEST_MATCH
BLOCK_CONV_GROUP: int = constants.NINFER_BLOCK_CONV_GROUP
SELECTOR_CANDIDATES: int = constants.NINFER_SELECTOR_CANDIDATES
MOST_ODDS: int = constants.NINFER_MOST_ODDS
MOST_STOPS: int = constants.NINFER_MOST_STOPS
MOST_EXPERTS: int = constants.NINFER_MOST_EXPERTS
MOST_CHOSEN: int = constants.NINFER_MOST_CHOSEN
IN_PROMPT: int = constants.NINFER_IN_PROMPT
DELTA_UPDATE_BYTES: int = ffi.sizeof("NinferDeltaUpdate")
NVFP4_GROUP = 16
INTEGER_GROUPS = (32, 64, 128)

LANE = struct_dtype("NinferLane")
SEQUENCE = struct_dtype("NinferSequence")
MARK = struct_dtype("NinferMark")
ROW = struct_dtype("NinferRow")
CHARTED = struct_dtype("NinferCharted")
ROUND = struct_dtype("NinferRound")
ODDS = struct_dtype("NinferOdds")
TOKEN_SCORE = struct_dtype("NinferTokenScore")
SIGNAL = struct_dtype("NinferSignal")

Fields = dict[str, object]


def pointer_or_null(tensor: Tensor | None) -> object:
    return tensor.pointer if tensor else ffi.NULL


class Format(enum.IntEnum):
    BF16 = constants.NINFER_BF16
    FP8 = constants.NINFER_FP8
    NVFP4 = constants.NINFER_NVFP4
    FP8_GROUPS = constants.NINFER_FP8_GROUPS
    INT4 = constants.NINFER_INT4
    INT5 = constants.NINFER_INT5
    INT6 = constants.NINFER_INT6
    INT8 = constants.NINFER_INT8

    @property
    def has_integer_codes(self) -> bool:
        return self >= Format.INT4

    @property
    def bits(self) -> int:
        """Of one code."""
        return {Format.BF16: 16, Format.NVFP4: 4, Format.INT4: 4, Format.INT5: 5, Format.INT6: 6}.get(self, 8)

    @property
    def low_bits(self) -> int:
        """Those of a code that are in a slab's `codes`. The rest are in its `high_bits`."""
        return 4 if self.bits < 8 else self.bits


class Packing(enum.IntEnum):
    BY_ROWS = constants.NINFER_BY_ROWS
    BY_ROWS_SIGNED = constants.NINFER_BY_ROWS_SIGNED
    GPTQ = constants.NINFER_GPTQ
    AWQ = constants.NINFER_AWQ


@dataclass(frozen=True)
class Encoding:
    """All that rows of weights must have in common to share a matrix."""

    format: Format
    group: int = 0  # one of INTEGER_GROUPS for integers, 128 for FP8_GROUPS, and otherwise 0
    has_zeros: bool = False

    @staticmethod
    def of(kind: "Encoding | Format") -> "Encoding":
        """A bare format stands for its widest groups, without zeros."""
        return kind if isinstance(kind, Encoding) else Encoding(kind, 128 if kind >= Format.FP8_GROUPS else 0)

    @property
    def scale_type(self) -> DTypeLike | None:
        """Of the group scales, if there are any."""
        if self.format.has_integer_codes:
            return np.float16
        return {Format.NVFP4: ml_dtypes.float8_e4m3fn, Format.FP8_GROUPS: np.float32}.get(self.format)

    def groups(self, inputs: int) -> int:
        """How many group scales a row has."""
        columns = NVFP4_GROUP if self.format is Format.NVFP4 else self.group
        return -(-inputs // columns) if columns else 0


class KvFormat(enum.IntEnum):
    BF16 = constants.NINFER_KV_BF16
    INT8 = constants.NINFER_KV_INT8
    FP8 = constants.NINFER_KV_FP8
    NVFP4 = constants.NINFER_KV_NVFP4

    def vector_bytes(self, head_size: int) -> int:
        """Of one key or value, with its scales."""
        return {
            KvFormat.BF16: 2 * head_size,
            KvFormat.INT8: head_size + 2 * head_size // 64,
            KvFormat.FP8: head_size + -(-head_size // 128),
            KvFormat.NVFP4: head_size // 2 + head_size // 16,
        }[self]


class StateFormat(enum.IntEnum):
    FP32 = constants.NINFER_STATE_FP32
    FP16 = constants.NINFER_STATE_FP16
    BF16 = constants.NINFER_STATE_BF16

    @property
    def element_bytes(self) -> int:
        return 4 if self is StateFormat.FP32 else 2


@dataclass(frozen=True)
class Matrix:
    """Weights in the device's own layout."""

    data: Tensor
    encoding: Encoding
    outputs: int
    inputs: int
    narrowing: Narrowing = Narrowing.WIDE  # of a matmul that is told to narrow

    @classmethod
    def reserve(cls, arena: Arena, kind: Encoding | Format, outputs: int, inputs: int) -> Self:
        encoding = Encoding.of(kind)
        shape = ffi.new("NinferMatrix*", vars(encoding) | {"outputs": outputs, "inputs": inputs})
        nbytes = library().ninfer_matrix_bytes(arena.device.handle, shape)
        return cls(arena.reserve((nbytes,), np.uint8), encoding, outputs, inputs)

    @property
    def format(self) -> Format:
        return self.encoding.format

    def fields(self) -> Fields:
        return vars(self.encoding) | {"data": self.data.pointer, "outputs": self.outputs, "inputs": self.inputs}


@dataclass(frozen=True)
class Expert:
    """A SwiGLU MLP. `gate_up` is interleaved."""

    gate_up: Matrix
    down: Matrix

    @classmethod
    def reserve(
        cls, arena: Arena, gate_up: Encoding | Format, down: Encoding | Format, width: int, hidden: int
    ) -> Self:
        return cls(Matrix.reserve(arena, gate_up, 2 * hidden, width), Matrix.reserve(arena, down, width, hidden))

    def fields(self) -> Fields:
        return {"gate_up": self.gate_up.fields(), "down": self.down.fields()}


@dataclass(frozen=True)
class ExpertBank:
    """Experts of the same shapes and formats, one after another. Each one's two matrices are adjacent."""

    first: Expert
    data: Tensor  # uint8 [experts, the bytes of one]

    @classmethod
    def reserve(
        cls, arena: Arena, count: int, gate_up: Encoding | Format, down: Encoding | Format, width: int, hidden: int
    ) -> Self:
        start = arena.nbytes
        first = Expert.reserve(arena, gate_up, down, width, hidden)
        expert_bytes = arena.nbytes - start
        others = arena.reserve((count - 1, expert_bytes), np.uint8)
        return cls(first, replace(others, offset=start, shape=(count, expert_bytes)))

    def __len__(self) -> int:
        return self.data.shape[0]

    def __iter__(self) -> Iterator[Expert]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Expert:
        distance = self.data[index].offset - self.data.offset

        def moved(matrix: Matrix) -> Matrix:
            return replace(matrix, data=replace(matrix.data, offset=matrix.data.offset + distance))

        return Expert(moved(self.first.gate_up), moved(self.first.down))

    @property
    def expert_bytes(self) -> int:
        return self.data.shape[1]


@dataclass(frozen=True)
class Slab:
    """Rows of weights in checkpoint layout, on the device."""

    format: Format
    codes: Tensor  # of any shape and type: its size gives the slab's width
    row_scales: Tensor  # FP32 [rows]
    group_scales: Tensor | None = None
    group: int = 0
    high_bits: Tensor | None = None
    zeros: Tensor | None = None
    packing: Packing = Packing.BY_ROWS

    @classmethod
    def empty(
        cls, take: Callable[[tuple[int, ...], DTypeLike], Tensor], kind: Encoding | Format, rows: int, inputs: int
    ) -> Self:
        """A target for quantizing, in memory from `take(shape, dtype)`."""
        encoding = Encoding.of(kind)
        format, scale_type = encoding.format, encoding.scale_type
        high_bits = format.bits - format.low_bits
        return cls(
            format,
            take((rows, inputs * format.low_bits // 8), np.uint8),
            take((rows,), np.float32),
            None if scale_type is None else take((rows, encoding.groups(inputs)), scale_type),
            encoding.group,
            take((rows, inputs * high_bits // 8), np.uint8) if high_bits else None,
        )

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.format, self.group, self.zeros is not None)

    @property
    def shape(self) -> tuple[int, int]:
        rows = self.row_scales.shape[0]
        return rows, self.codes.nbytes * 8 // (self.format.low_bits * max(rows, 1))

    def fields(self) -> Fields:
        rows, inputs = self.shape
        return {
            "codes": self.codes.pointer,
            "high_bits": pointer_or_null(self.high_bits),
            "group_scales": pointer_or_null(self.group_scales),
            "zeros": pointer_or_null(self.zeros),
            "row_scales": self.row_scales.pointer,
            "format": self.format,
            "rows": rows,
            "inputs": inputs,
            "group": self.group,
            "packing": self.packing,
        }


@dataclass(frozen=True)
class Narrowed:
    """One side of a narrow matmul."""

    codes: Tensor
    group_scales: Tensor | None
    row_scales: Tensor

    @classmethod
    def empty(
        cls, take: Callable[[tuple[int, ...], DTypeLike], Tensor], narrowing: Narrowing, rows: int, inputs: int
    ) -> Self:
        rows, width = (-(-size // NARROW_PADDING) * NARROW_PADDING for size in (rows, inputs))
        grouped = narrowing is Narrowing.NVFP4
        return cls(
            take((rows, width // 2 if grouped else width), np.uint8),
            take((rows * width // NVFP4_GROUP,), np.uint8) if grouped else None,
            take((rows,), np.float32),
        )

    def fields(self) -> Fields:
        return {name: pointer_or_null(tensor) for name, tensor in vars(self).items()}


@dataclass(frozen=True)
class Batch:
    sequences: Tensor  # of SEQUENCE
    rows: Tensor  # of ROW
    page_tables: Tensor  # int32 [slots, pages]
    width: int  # the rows of each sequence when decoding; 0 for a prefill
    features: Tensor | None = None  # BF16 [any, hidden size], maybe mapped: what the charts put in place of tokens
    marks: Tensor | None = None  # of MARK, like `sequences`. Only a prefill has any

    def fields(self) -> Fields:
        return {
            "sequences": self.sequences.pointer,
            "sequence_count": self.sequences.shape[0],
            "rows": self.rows.pointer,
            "row_count": self.rows.shape[0],
            "width": self.width,
            "page_tables": self.page_tables.pointer,
            "page_table_stride": self.page_tables.shape[1],
        }


@dataclass(frozen=True)
class Lanes:
    """What each slot has seen and how it samples."""

    lanes: Tensor  # of LANE
    histories: Tensor  # int32 [slots, tokens]
    counts: Tensor  # int32 [slots, token ids]
    outputs: Tensor  # mapped int32 [slots, OUTPUT_RING]
    rounds: Tensor  # mapped, of ROUND, likewise
    copy_lengths: Tensor  # mapped int32 [slots]
    biases: Tensor  # float32, like `counts`
    charts: Tensor | None = None  # of CHARTED, like `histories`; without them, every prompt is plain text

    def fields(self) -> Fields:
        return {
            "lanes": self.lanes.pointer,
            "histories": self.histories.pointer,
            "history_stride": self.histories.shape[1],
        }


@dataclass(frozen=True)
class Masks:
    enabled: Tensor  # int32 [1]
    rows: Tensor  # mapped uint32 [slots]
    bits: Tensor  # mapped uint32 [slots, rows, words]


@dataclass(frozen=True)
class Logits:
    values: Tensor  # float32 [rows, stride]
    column_tokens: Tensor | None = None  # int32, for a head that has only some tokens


@dataclass(frozen=True)
class Normed:
    """Rows on their way through an RMSNorm: weighted, but not yet divided."""

    values: Tensor
    squares: Tensor

    @classmethod
    def reserve(cls, arena: Arena, rows: int, width: int) -> Self:
        spans = -(-width // constants.NINFER_SQUARES_SPAN)
        return cls(arena.reserve((rows, width), BF16), arena.reserve((rows, spans), np.float32))

    def __getitem__(self, rows: slice) -> "Normed":
        return Normed(self.values[rows], self.squares[rows])

    def fields(self) -> Fields:
        return {"values": self.values.pointer, "squares": self.squares.pointer}


@dataclass(frozen=True)
class Residual:
    """The FP32 residual stream, and its copy for the next layer to read."""

    values: Tensor
    normed: Normed

    @classmethod
    def reserve(cls, arena: Arena, rows: int, width: int) -> Self:
        return cls(arena.reserve((rows, width), np.float32), Normed.reserve(arena, rows, width))

    def __getitem__(self, rows: slice) -> "Residual":
        return Residual(self.values[rows], self.normed[rows])

    def fields(self, norm_weight: Tensor) -> Fields:
        return {"values": self.values.pointer, "norm_weight": norm_weight.pointer, "normed": self.normed.fields()}


@dataclass(frozen=True)
class Strided:
    """One layer's part of every page or slot: the part in the first, and the distance to the next."""

    first: Tensor
    stride_bytes: int


@dataclass(frozen=True)
class AttentionHeads:
    query_heads: int
    kv_heads: int
    head_size: int
    frequencies: Tensor  # float32, one for each rotary pair
    scale: float
    gated: bool = False
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    eps: float = 0.0
    window: int = 0
    bidirectional: bool = False
    ring_pages: int = 0  # in each slot, in place of the pool's
    rotary_scale: float = 1.0
    key_format: KvFormat = KvFormat.BF16
    value_format: KvFormat = KvFormat.BF16
    gates_apart: bool = False  # after the keys, and not each beside its query
    height_pairs: int = 0  # the rotary pairs that follow a chart's axes; if both are 0, positions are token indices
    width_pairs: int = 0

    @property
    def page_bytes(self) -> int:
        token_bytes = self.key_format.vector_bytes(self.head_size) + self.value_format.vector_bytes(self.head_size)
        return self.kv_heads * PAGE_TOKENS * token_bytes


@dataclass(frozen=True)
class DeltaHeads:
    key_heads: int
    value_heads: int
    conv_weight: Tensor  # float32 [CONV_WIDTH, channels]
    decay_rate: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    eps: float
    state_format: StateFormat = StateFormat.FP32
    sigmoid_gate: bool = False  # in place of SiLU


@dataclass(frozen=True)
class DeltaState:
    """One layer's parts of slot 0."""

    recurrent: Tensor
    conv_ring: Tensor  # [rows, channels]
    updates: Tensor | None  # for batches with drafts
    slot_bytes: int
