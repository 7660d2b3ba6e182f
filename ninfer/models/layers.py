"""The layers that the architectures share. Each reads the residual stream through a norm, and adds to it.

A norm has no launch of its own. The op that writes the residual stream also multiplies it by the weight of the *next*
layer's norm, and the matmul that reads the result divides by the root mean square. So a layer owns its `norm`, but
it is the layer before that applies it.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from ..backend import ops
from ..backend.memory import BF16, Tensor
from ..backend.operands import (
    CONV_WIDTH,
    DELTA_HEAD_SIZE,
    PAGE_TOKENS,
    AttentionHeads,
    Batch,
    DeltaHeads,
    Matrix,
    Residual,
    Strided,
)
from ..backend.program import Program

_BF16_BYTES, _FP32_BYTES = 2, 4


@dataclass(frozen=True)
class State:
    """A layer's bytes in every page and in every slot."""

    paged: Strided
    fixed: Strided


@dataclass(frozen=True)
class Pass:
    """One batch on its way through the layers, which all use the same buffers."""

    program: Program
    batch: Batch
    residual: Residual
    inner: Tensor  # what a layer's first matmul writes
    mixed: Tensor  # what a mixer makes of that

    def buffers(self, layer: "Layer") -> tuple[Tensor, Tensor]:
        rows = self.batch.rows.shape[0]
        return self.inner.view((rows, layer.inner_width)), self.mixed.view((rows, layer.mixed_width))


@dataclass(frozen=True)
class Layer(ABC):
    norm: Tensor
    eps: float
    project: list[Matrix]
    out: Matrix

    @property
    def inner_width(self) -> int:
        return row_stride(sum(matrix.outputs for matrix in self.project))

    @property
    def mixed_width(self) -> int:
        return self.out.inputs

    @property
    def paged_bytes(self) -> int:
        """The state that grows with a sequence, for one page of tokens."""
        return 0

    @property
    def fixed_bytes(self) -> int:
        """The state that each sequence has once."""
        return 0

    @abstractmethod
    def record(self, step: Pass, state: State, next_norm: Tensor) -> None: ...


@dataclass(frozen=True)
class Mlp(Layer):
    """SwiGLU. `project` is one matrix, of gate and up rows interleaved."""

    @property
    def inner_width(self) -> int:
        return self.out.inputs

    @property
    def mixed_width(self) -> int:
        return 0

    def record(self, step: Pass, state: State, next_norm: Tensor) -> None:
        gated, _ = step.buffers(self)
        ops.swiglu(step.program, step.residual.normed, self.project[0], gated, eps=self.eps)
        ops.add_linear(step.program, gated, self.out, step.residual, next_norm)


@dataclass(frozen=True)
class Attention(Layer):
    heads: AttentionHeads

    @property
    def paged_bytes(self) -> int:
        return self.heads.kv_heads * 2 * PAGE_TOKENS * self.heads.head_size * _BF16_BYTES

    def record(self, step: Pass, state: State, next_norm: Tensor) -> None:
        projected, mixed = step.buffers(self)
        ops.linear(step.program, step.residual.normed, self.project, projected, eps=self.eps)
        ops.attention(step.program, step.batch, projected, self.heads, state.paged, mixed)
        ops.add_linear(step.program, mixed, self.out, step.residual, next_norm)


@dataclass(frozen=True)
class DeltaNet(Layer):
    """Gated DeltaNet: a recurrent state and the convolution's latest inputs, in place of a KV cache."""

    heads: DeltaHeads

    @property
    def fixed_bytes(self) -> int:
        return self._recurrent_bytes + math.prod(self._ring_shape) * _BF16_BYTES

    def record(self, step: Pass, state: State, next_norm: Tensor) -> None:
        projected, mixed = step.buffers(self)
        ring = replace(state.fixed, first=state.fixed.first.view(self._ring_shape, BF16, self._recurrent_bytes))
        ops.linear(step.program, step.residual.normed, self.project, projected, eps=self.eps)
        ops.delta_rule(step.program, step.batch, projected, self.heads, state.fixed, ring, mixed)
        ops.add_linear(step.program, mixed, self.out, step.residual, next_norm)

    @property
    def _recurrent_bytes(self) -> int:
        return self.heads.value_heads * DELTA_HEAD_SIZE**2 * _FP32_BYTES

    @property
    def _ring_shape(self) -> tuple[int, int]:
        return CONV_WIDTH, self.heads.conv_weight.shape[1]


def row_stride(columns: int) -> int:
    """Rows start on 16-byte boundaries."""
    return -(-columns // 8) * 8
