"""Qwen4Exp's n-gram embedding: rows of a vast table, chosen by hashing each token with the two before it."""

import math
from dataclasses import dataclass

from ..backend import ops, stream_ops
from ..backend.memory import BF16, Tensor
from ..backend.operands import Matrix, Strided
from ..backend.stream_ops import (
    NGRAM_REACH,
    NgramGate,
    NgramHash,
)
from ..weights.ngram_table import StoredTable
from .layers import Layer, Pass, State


@dataclass(frozen=True)
class NgramLayer(Layer):
    """Adds to the streams themselves. `project` gives a key for each stream, and then the value."""

    gate: NgramGate
    hashing: NgramHash
    table: StoredTable

    @property
    def mixed_width(self) -> int:
        return self.project[0].inputs

    @property
    def streamed(self) -> list[Matrix]:
        return self.project

    def fixed_bytes(self, width: int) -> int:
        return math.prod(self._ring_shape(width)) * int(BF16.itemsize)

    def record(self, step: Pass, state: State, next_norm: Tensor) -> None:
        assert step.streams and step.ngrams, "an n-gram embedding needs streams, and a provider of its rows"
        projected, embedding = step.buffers(self)
        ring = Strided(state.fixed.first.view(self._ring_shape(state.width), BF16), state.fixed.stride_bytes)
        step.ngrams.look_up(step.program, step.batch, embedding)
        ops.linear(step.program, embedding, self.project, projected)
        stream_ops.add_ngrams(step.program, step.batch, step.streams, projected, self.gate, ring)

    def _ring_shape(self, width: int) -> tuple[int, int]:
        return NGRAM_REACH + width, self.gate.conv_weight.shape[1]
