"""Runs windows through the engine's own prefill programs, and takes out what the head would read."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backend.operands import LANE, SEQUENCE
from ..backend.program import Program
from ..engine.shapes import Shape, prefill_shape
from ..engine.workspace import Workspace
from ..errors import ModelError
from .windows import Window

NOT_FINITE = "the model computes infinities or NaN; its weights may be damaged"


class Hidden(NamedTuple):
    """Rows of a Normed, on the host."""

    values: NDArray[Any]
    squares: NDArray[np.float32]


class Reader:
    def __init__(self, workspace: Workspace) -> None:
        """The workspace must be committed, and have one lane and no drafter."""
        self._workspace = workspace
        self._program = cache(self._finished)
        pages = min(workspace.limits.pages, workspace.page_tables.shape[1])
        workspace.page_tables[0][:pages].upload(np.arange(pages))

    def read(self, tokens: NDArray[np.int32], window: Window) -> Iterator[tuple[Hidden, NDArray[np.int32]]]:
        """For each chunk, the rows that predict a scored token, and those tokens."""
        workspace = self._workspace
        last = window.end - 1  # it is predicted, but need not be read
        self._admit(tokens[window.start : last])
        for first in range(window.start, last, workspace.limits.chunk):
            rows = min(workspace.limits.chunk, last - first)
            self._prefill(rows)
            if (skipped := max(0, window.first_scored - 1 - first)) < rows:
                normed = workspace.activations.residual.normed[skipped:rows]
                hidden = Hidden(normed.values.download(), normed.squares.download())
                self._check_weights()
                if not all(np.isfinite(part).all() for part in hidden):  # or the clamped logits would look uniform
                    raise ModelError(NOT_FINITE)
                yield hidden, tokens[first + skipped + 1 : first + rows + 1]

    def _check_weights(self) -> None:
        self._workspace.check()
        if loss := self._workspace.loss(0):
            raise loss

    def _admit(self, tokens: NDArray[np.int32]) -> None:
        lanes, lane = self._workspace.lanes, np.zeros((), LANE)
        lane["known"] = lane["limit"] = len(tokens)  # so nothing is drawn
        lanes.lanes[0].upload(lane)
        lanes.histories[0][: len(tokens)].upload(tokens)
        if ngrams := self._workspace.ngrams:
            ngrams.admit(0, tokens, 0)

    def _prefill(self, rows: int) -> None:
        sequence = np.zeros(1, SEQUENCE)
        sequence["rows"] = rows
        self._workspace.sequences.upload(sequence)
        if ngrams := self._workspace.ngrams:
            ngrams.expect([(0, rows)], 0)
        self._program(prefill_shape(self._workspace.limits, rows, 1)).run()

    def _finished(self, shape: Shape) -> Program:
        return self._workspace.record(shape).finish(self._workspace.scratch)
