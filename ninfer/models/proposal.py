"""The head that drafters draw from: the target's own, or a smaller one that is quicker to read."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..backend import ops
from ..backend.memory import Tensor
from ..backend.operands import SELECTOR_CANDIDATES, Encoding, Format, Logits, Matrix, Normed
from ..backend.program import Program
from ..errors import ModelError
from ..weights.artifact.checkpoint import ArtifactCheckpoint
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
    def embedded(target: Decoder, loader: Loader, token_count: int) -> "ProposalHead | None":
        """The one that an artifact brings, if it does."""
        checkpoint = loader.checkpoint
        proposal = checkpoint.proposal(target.head.outputs) if isinstance(checkpoint, ArtifactCheckpoint) else None
        if proposal is None:
            return None
        matrix = loader.table(proposal.module, proposal.rows, target.head.inputs)
        if proposal.tokens is None:
            return ProposalHead(matrix)
        real = proposal.tokens < token_count  # the head's spare rows must never be drawn
        if real.sum() < SELECTOR_CANDIDATES:
            raise ModelError(f"the proposal head has only {real.sum()} tokens; use --proposal-head full")
        return _IndexedHead(matrix, loader, np.where(real, proposal.tokens, -1))

    @staticmethod
    def shortlist(target: Decoder, loader: Loader, token_count: int, quantize: Format | None) -> "ProposalHead":
        """Its format is never wider than that of the target's head."""
        if token_count < Shortlist.SMALLEST_VOCABULARY:
            return ProposalHead.full(target)
        kind = target.head.encoding if quantize is None or target.head.format.bits <= quantize.bits else quantize
        return _ShortlistHead(target.head, loader, Shortlist(token_count), kind)

    def load(self, scratch: Tensor) -> None:
        """Must follow the loading of the target's weights."""

    def include(self, tokens: ArrayLike, scratch: Tensor) -> None:
        """Queues whatever it takes for the head to have these tokens, or the most frequent of them."""

    def record(self, program: Program, x: Normed, buffer: Tensor, eps: float) -> Logits:
        logits = buffer.view((x.values.shape[0], row_stride(self.matrix.outputs)))
        ops.linear(program, x, [self.matrix], logits, eps=eps)
        return Logits(logits, self.column_tokens)


class _IndexedHead(ProposalHead):
    def __init__(self, matrix: Matrix, loader: Loader, tokens: NDArray[np.int32]) -> None:
        self._column_tokens, self._tokens = loader.arena.reserve(tokens.shape, np.int32), tokens
        super().__init__(matrix, self._column_tokens)

    def load(self, scratch: Tensor) -> None:
        self._column_tokens.upload(self._tokens)


class _ShortlistHead(ProposalHead):
    def __init__(self, full: Matrix, loader: Loader, shortlist: Shortlist, kind: Encoding | Format) -> None:
        columns = len(shortlist.tokens)
        self._tokens = loader.arena.reserve((columns,), np.int32)
        super().__init__(loader.reserve(kind, columns, full.inputs), self._tokens)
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
            source = Quantized(source, self.matrix.encoding)
        fill_rows(self.matrix, columns.start, source, len(tokens), scratch)
        self._tokens[columns].upload(tokens)
