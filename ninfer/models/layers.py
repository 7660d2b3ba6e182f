"""The layers that the architectures share. Each reads the residual stream through a norm, and adds to it.

A norm has no launch of its own. The op that writes the residual stream also multiplies it by the weight of the *next*
layer's norm, and the matmul that reads the result divides by the root mean square. So a layer owns its `norm`, but
it is the layer before that applies it.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from ..backend import ops
from ..backend.device import Device
from ..backend.mailbox import Whereabouts
from ..backend.memory import BF16, Tensor
from ..backend.operands import (
    CONV_WIDTH,
    DELTA_HEAD_SIZE,
    DELTA_UPDATE_BYTES,
    AttentionHeads,
    Batch,
    DeltaHeads,
    DeltaState,
    Expert,
    ExpertBank,
    Matrix,
    Normed,
    Residual,
    Strided,
)
from ..backend.program import Program
from ..backend.stream_ops import Streams

# Up to here a prefill keeps BF16 activations, since rounding a matrix would take longer than it saves. Hopper's own
# matmul is the faster for longer. The workspace sizes its scratch memory for so many rows too.
MOST_WIDE_ROWS, MOST_WIDE_ROWS_ON_HOPPER = 256, 448


def most_wide_rows(device: Device) -> int:
    return MOST_WIDE_ROWS_ON_HOPPER if device.has_warpgroup_mma else MOST_WIDE_ROWS


@dataclass(frozen=True)
class State:
    """A layer's bytes in every page and in every slot."""

    paged: Strided
    fixed: Strided
    width: int  # what `fixed` was sized for


class NgramProvider(Protocol):
    """Records how a batch gets its rows of the n-gram table, wherever that is kept."""

    def fetch(self, program: Program, batch: Batch) -> None:
        """Comes first in a pass, when the batch's rows have their tokens."""

    def look_up(self, program: Program, batch: Batch, out: Tensor) -> None:
        """Comes just before the rows are needed. `out` is BF16 [rows, heads * the table's width]."""


@dataclass(frozen=True)
class Pass:
    """One batch on its way through the layers, which all use the same buffers."""

    program: Program
    batch: Batch
    residual: Residual
    inner: Tensor  # what a layer's first matmul writes
    mixed: Tensor  # what a mixer makes of that
    streams: Streams | None = None  # if the model has several, and `residual` is only one layer's
    lowered: Tensor | None = None  # what the first matmul of their connections writes
    ngrams: NgramProvider | None = None
    uses: Tensor | None = None  # where a mixture counts the rows that choose each expert
    whereabouts: Whereabouts | None = None  # of its experts, if they are offloaded

    @property
    def narrows(self) -> bool:
        """Whether the dense layers use their matrices' narrow activations."""
        return self.batch.width == 0 and self.batch.rows.shape[0] > most_wide_rows(self.program.device)

    def buffers(self, layer: "Layer") -> tuple[Tensor, Tensor]:
        rows = self.batch.rows.shape[0]
        return self.inner.view((rows, layer.inner_width)), self.mixed.view((rows, layer.mixed_width))


@dataclass(frozen=True)
class Layer(ABC):
    norm: Tensor
    eps: float
    project: list[Matrix]

    @property
    def inner_width(self) -> int:
        return row_stride(sum(matrix.outputs for matrix in self.project))

    @property
    def mixed_width(self) -> int:
        return 0

    @property
    @abstractmethod
    def streamed(self) -> list[Matrix]:
        """The weights that every step reads in full."""

    @property
    def paged_bytes(self) -> int:
        """The state that grows with a sequence, for one page of tokens."""
        return 0

    def fixed_bytes(self, width: int) -> int:
        """The state that each sequence has once, if it decodes up to `width` rows at a time."""
        return 0

    def settled_bytes(self, width: int) -> int:
        """The leading part of `fixed_bytes` that a sequence can resume from, once it is settled."""
        return self.fixed_bytes(width)

    @property
    def heeds_marks(self) -> bool:
        """Whether a prefill leaves in each mark's spare slot all that a sequence needs to resume from there."""
        return not self.fixed_bytes(1)

    def settle(self, step: Pass, state: State) -> None:  # noqa: B027
        """Brings the accepted drafts into the state. Most layers have them there already."""

    @abstractmethod
    def record(self, step: Pass, state: State, next_norm: Tensor) -> None: ...


@dataclass(frozen=True)
class DenseLayer(Layer):
    """One whose last matmul is the same for every row."""

    out: Matrix

    @property
    def mixed_width(self) -> int:
        return self.out.inputs

    @property
    def streamed(self) -> list[Matrix]:
        return [*self.project, self.out]

    def record(self, step: Pass, state: State, next_norm: Tensor) -> None:
        mixed = self.mix(step, state, step.residual.normed)
        ops.add_linear(step.program, mixed, self.out, step.residual, next_norm, narrow=step.narrows)

    @abstractmethod
    def mix(self, step: Pass, state: State, x: Tensor | Normed) -> Tensor:
        """Everything between the norm and `out`."""


@dataclass(frozen=True)
class Mlp(DenseLayer):
    """SwiGLU. `project` is one matrix, of gate and up rows interleaved."""

    @property
    def inner_width(self) -> int:
        return self.out.inputs

    @property
    def mixed_width(self) -> int:
        return 0

    def mix(self, step: Pass, state: State, x: Tensor | Normed) -> Tensor:
        gated, _ = step.buffers(self)
        ops.swiglu(step.program, x, self.project[0], gated, eps=self.eps, narrow=step.narrows)
        return gated


@dataclass(frozen=True)
class Mixture(Layer):
    """Each row goes through its `chosen` likeliest experts and a shared one. `project` is the router, and then the
    shared expert's gate.
    """

    routed: ExpertBank
    shared: Expert
    chosen: int

    @property
    def inner_width(self) -> int:
        return 2 * super().inner_width  # the logits are FP32

    @property
    def streamed(self) -> list[Matrix]:
        return [*self.project, self.shared.gate_up, self.shared.down]

    def record(self, step: Pass, state: State, next_norm: Tensor) -> None:
        program, batch, residual, eps = step.program, step.batch, step.residual, self.eps
        logits = step.inner.view((batch.rows.shape[0], super().inner_width), np.float32)
        ops.linear(program, residual.normed, self.project, logits, eps=eps)
        operands = program, batch, logits, self.routed, self.shared, residual, next_norm
        ops.experts(*operands, chosen=self.chosen, eps=eps, uses=step.uses, whereabouts=step.whereabouts)


@dataclass(frozen=True)
class Attention(DenseLayer):
    """Its keys and values are in the pool's pages, or in a ring of pages in each slot."""

    heads: AttentionHeads

    @property
    def paged_bytes(self) -> int:
        return 0 if self.heads.ring_pages else self.heads.page_bytes

    def fixed_bytes(self, width: int) -> int:
        return self.heads.ring_pages * self.heads.page_bytes

    def mix(self, step: Pass, state: State, x: Tensor | Normed) -> Tensor:
        projected, mixed = step.buffers(self)
        pages = state.fixed if self.heads.ring_pages else state.paged
        ops.linear(step.program, x, self.project, projected, eps=self.eps, narrow=step.narrows)
        ops.attention(step.program, step.batch, projected, self.heads, pages, mixed)
        return mixed

    def append(self, step: Pass, state: State) -> None:
        """Only caches the rows' keys and values. The queries must have the first matrix to themselves."""
        heads = replace(self.heads, query_heads=0, gated=False, bidirectional=False)
        replace(self, project=self.project[1:], heads=heads).mix(step, state, step.residual.normed)


@dataclass(frozen=True)
class DeltaNet(DenseLayer):
    """Gated DeltaNet: a recurrent state and the convolution's latest inputs, in place of a KV cache."""

    heads: DeltaHeads

    def fixed_bytes(self, width: int) -> int:
        return sum(self._part_bytes(width))

    def settled_bytes(self, width: int) -> int:
        recurrent, ring, _ = self._part_bytes(width)
        return recurrent + ring

    @property
    def heeds_marks(self) -> bool:
        return True

    def settle(self, step: Pass, state: State) -> None:
        projected, mixed = step.buffers(self)  # a held row is left out, so it may hold anything
        ops.delta_rule(step.program, step.batch, projected, self.heads, self._divided(state), mixed)

    def mix(self, step: Pass, state: State, x: Tensor | Normed) -> Tensor:
        projected, mixed = step.buffers(self)
        ops.linear(step.program, x, self.project, projected, eps=self.eps, narrow=step.narrows)
        ops.delta_rule(step.program, step.batch, projected, self.heads, self._divided(state), mixed)
        return mixed

    def _ring_shape(self, width: int) -> tuple[int, int]:
        return CONV_WIDTH - 1 + width, self.heads.conv_weight.shape[1]

    def _part_bytes(self, width: int) -> tuple[int, int, int]:
        """The recurrent state, the convolution's ring, and the updates of rows that may yet be rejected."""
        return (
            self.heads.value_heads * DELTA_HEAD_SIZE**2 * self.heads.state_format.element_bytes,
            math.prod(self._ring_shape(width)) * int(BF16.itemsize),
            self.heads.value_heads * width * DELTA_UPDATE_BYTES if width > 1 else 0,
        )

    def _divided(self, state: State) -> DeltaState:
        memory, (recurrent, ring, updates) = state.fixed.first, self._part_bytes(state.width)
        return DeltaState(
            recurrent=memory[:recurrent],
            conv_ring=memory.view(self._ring_shape(state.width), BF16, recurrent),
            updates=memory[recurrent + ring :] if updates else None,
            slot_bytes=state.fixed.stride_bytes,
        )


def row_stride(columns: int) -> int:
    """Rows start on 16-byte boundaries."""
    return -(-columns // 8) * 8
