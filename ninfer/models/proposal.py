"""The head that drafters draw from: the target's own, or a shortlist of its rows that is quicker to read."""

import numpy as np
from numpy.typing import ArrayLike

from ..backend import ops
from ..backend.memory import Tensor
from ..backend.operands import Format, Logits, Matrix, Normed
from ..backend.program import Program
from ..weights.loader import Loader, fill_rows
from ..weights.matrices import Gathered, MatrixSource, Quantized
from .decoder import Decoder
from .layers import row_stride
from .shortlist import Shortlist


class ProposalHead:
    def __init__(self, matrix: Matrix, column_tokens: Tensor | None = None) -> None:
        self.matrix = matrix
        self.column_tokens = column_tokens

    @staticmethod
    def full(target: Decoder) -> "ProposalHead":
        return ProposalHead(target.head)

    @staticmethod
    def shortlist(target: Decoder, loader: Loader, token_count: int, quantize: Format | None) -> "ProposalHead":
        """Its format is never wider than that of the target's head."""
        if token_count < Shortlist.SMALLEST_VOCABULARY:
            return ProposalHead.full(target)
        format = target.head.format if quantize is None or target.head.format is Format.NVFP4 else quantize
        return _ShortlistHead(target.head, loader, Shortlist(token_count), format)

    def load(self, scratch: Tensor) -> None:
        """Must follow the loading of the target's weights."""

    def include(self, tokens: ArrayLike, scratch: Tensor) -> None:
        """Queues whatever it takes for the head to have these tokens, or the most frequent of them."""

    def record(self, program: Program, x: Normed, buffer: Tensor, eps: float) -> Logits:
        logits = buffer.view((x.values.shape[0], row_stride(self.matrix.outputs)))
        ops.linear(program, x, [self.matrix], logits, eps=eps)
        return Logits(logits, self.column_tokens)


class _ShortlistHead(ProposalHead):
    def __init__(self, full: Matrix, loader: Loader, shortlist: Shortlist, format: Format) -> None:
        columns = len(shortlist.tokens)
        self._tokens = loader.arena.reserve((columns,), np.int32)
        super().__init__(loader.reserve(format, columns, full.inputs), self._tokens)
        self._full = full
        self._ones = loader.constant(np.ones(full.inputs))
        self._shortlist = shortlist

    def load(self, scratch: Tensor) -> None:
        self._fill(slice(0, self.matrix.outputs), scratch)

    def include(self, tokens: ArrayLike, scratch: Tensor) -> None:
        for columns in self._shortlist.include(tokens):
            self._fill(columns, scratch)

    def _fill(self, columns: slice, scratch: Tensor) -> None:
        tokens = self._shortlist.tokens[columns]
        source: MatrixSource = Gathered(self._full, tokens, self._ones)
        if self.matrix.format is not Format.BF16:
            source = Quantized(source, self.matrix.format)
        fill_rows(self.matrix, columns.start, source, len(tokens), scratch)
        self._tokens[columns].upload(tokens)
