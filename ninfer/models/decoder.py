"""A stack of layers between an embedding and a head: from a batch's tokens to its logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..backend import ops
from ..backend.memory import BF16, Arena, Tensor
from ..backend.operands import Batch, Matrix, Normed, Residual
from ..backend.program import Program
from .layers import Layer, Pass, State, row_stride


@dataclass(frozen=True)
class Activations:
    """Buffers for the largest batch. Smaller ones use their beginnings."""

    residual: Residual
    inner: Tensor
    mixed: Tensor
    last_rows: Normed
    logits: Tensor


@dataclass(frozen=True)
class Decoder:
    embedding: Matrix
    layers: Sequence[Layer]
    norm: Tensor
    eps: float
    head: Matrix
    max_positions: int

    @property
    def streamed_bytes(self) -> int:
        """The weights that every step reads in full."""
        matrices = [self.head, *(matrix for layer in self.layers for matrix in (*layer.project, layer.out))]
        return sum(matrix.data.nbytes for matrix in matrices)

    def reserve_activations(self, arena: Arena, rows: int, sequences: int) -> Activations:
        return Activations(
            residual=Residual.reserve(arena, rows, self.embedding.inputs),
            inner=arena.reserve((rows, max(layer.inner_width for layer in self.layers)), BF16),
            mixed=arena.reserve((rows, max(layer.mixed_width for layer in self.layers)), BF16),
            last_rows=Normed.reserve(arena, sequences, self.embedding.inputs),
            logits=arena.reserve((sequences, row_stride(self.head.outputs)), np.float32),
        )

    def record(self, program: Program, batch: Batch, buffers: Activations, states: Sequence[State]) -> Tensor:
        """Returns the logits of each sequence's last row."""
        rows, sequences = batch.rows.shape[0], batch.sequences.shape[0]
        step = Pass(program, batch, buffers.residual[:rows], buffers.inner, buffers.mixed)
        first_norm, *next_norms = [*(layer.norm for layer in self.layers), self.norm]

        ops.embed(program, batch, self.embedding, step.residual, first_norm)
        for layer, state, next_norm in zip(self.layers, states, next_norms, strict=True):
            layer.record(step, state, next_norm)
        final, logits = step.residual.normed, buffers.logits[:sequences]
        if batch.width != 1:
            final = buffers.last_rows[:sequences]
            ops.last_rows(program, batch, step.residual.normed, final)
        ops.linear(program, final, [self.head], logits, eps=self.eps)
        return logits
