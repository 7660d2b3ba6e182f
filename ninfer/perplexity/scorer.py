"""Applies the head to hidden rows, and scores the logits on the device."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend import ops
from ..backend.device import Device
from ..backend.memory import Arena, Tensor
from ..backend.operands import TOKEN_SCORE, Matrix, Normed
from ..backend.program import Program
from ..errors import ModelError
from ..models.decoder import Decoder
from ..models.layers import row_stride
from .reader import NOT_FINITE, Hidden
from .reference import KeptReference

# Logits stay small, and a GPU streams the head for so few rows, which keeps them in FP32 throughout.
SLAB_ROWS = 256
_LEAST_LOGPROB = -1e29  # only a logit that the op had to clamp gives less


def scorer_bytes(outputs: int, reference: KeptReference | None) -> int:
    """The large part of a Scorer's memory, for a head with so many outputs."""
    row_bytes = row_stride(max(outputs, reference.outputs if reference else 0)) * np.dtype(np.float32).itemsize
    return 2 * SLAB_ROWS * row_bytes + reference.head_bytes if reference else SLAB_ROWS * row_bytes


class _Head:
    """A head with a slab of its input and of its output."""

    def __init__(self, arena: Arena, matrix: Matrix, eps: float, columns: int) -> None:
        self.matrix = matrix
        self.eps = eps
        self.hidden = Normed.reserve(arena, SLAB_ROWS, matrix.inputs)
        self.logits = arena.reserve((SLAB_ROWS, row_stride(columns)), np.float32)

    def record(self, program: Program, rows: int) -> Tensor:
        ops.linear(program, self.hidden[:rows], [self.matrix], self.logits[:rows], eps=self.eps)
        return self.logits[:rows]


class Scorer:
    def __init__(self, device: Device, model: Decoder, reference: KeptReference | None) -> None:
        self._device = device
        arena = Arena(device)
        sizes = [model.head.outputs, *([reference.outputs] if reference else [])]
        self._token_count = min(sizes)  # models of one family pad their vocabulary differently
        self._head = _Head(arena, model.head, model.eps, max(sizes))
        self._reference = reference
        self._reference_head = reference and _Head(arena, reference.reserve_head(arena), reference.eps, max(sizes))
        self._tokens = arena.reserve((SLAB_ROWS,), np.int32)
        self._scores = arena.reserve((SLAB_ROWS,), TOKEN_SCORE)
        scratch_bytes = max(self._record(rows).scratch_bytes for rows in range(1, SLAB_ROWS + 1))
        self._scratch = arena.reserve((scratch_bytes,), np.uint8)
        arena.commit()
        if reference and self._reference_head:
            reference.begin_replay(self._reference_head.matrix)

    def score(self, hidden: Hidden, tokens: NDArray[np.int32]) -> NDArray[Any]:
        """A TOKEN_SCORE for each row. Rows must come in the order in which the reference read them."""
        slabs = [slice(first, first + SLAB_ROWS) for first in range(0, len(tokens), SLAB_ROWS)]
        return np.concatenate([self._score(Hidden(hidden.values[s], hidden.squares[s]), tokens[s]) for s in slabs])

    def _score(self, hidden: Hidden, tokens: NDArray[np.int32]) -> NDArray[Any]:
        rows = len(tokens)
        self._head.hidden.values[:rows].upload(hidden.values)
        self._head.hidden.squares[:rows].upload(hidden.squares)
        self._tokens[:rows].upload(tokens)
        if self._reference and self._reference_head:
            self._reference.replay(self._reference_head.hidden[:rows])
        program = self._record(rows).finish(self._scratch)
        program.run()
        scores = self._scores[:rows].download()
        if min(scores["logprob"].min(), scores["reference_logprob"].min()) < _LEAST_LOGPROB:
            raise ModelError(NOT_FINITE)
        return scores

    def _record(self, rows: int) -> Program:
        program = Program(self._device)
        logits = self._head.record(program, rows)
        reference = self._reference_head.record(program, rows) if self._reference_head else None
        ops.score(program, logits, self._tokens, self._scores, self._token_count, reference)
        return program
