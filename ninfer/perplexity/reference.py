"""What a comparison keeps of the reference, so that its model can leave the device before the other one loads.

Logits would take a megabyte a token. The head and the rows that it reads give the same logits from a hundredth of that.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ..backend.memory import Arena, Tensor
from ..backend.operands import Matrix, Normed
from ..errors import NInferError
from ..models.decoder import Decoder
from .reader import Hidden

_PIECE_BYTES = 32 << 20


class KeptReference:
    """Three files, each written once and then read once, in the same order."""

    def __init__(self, model: Decoder, head: IO[bytes], values: IO[bytes], squares: IO[bytes]) -> None:
        self.eps = model.eps
        self.outputs = model.head.outputs
        self.head_bytes = model.head.data.nbytes
        self._encoding, self._inputs = model.head.encoding, model.head.inputs
        self._head, self._values, self._squares = head, values, squares
        for piece in _pieces(model.head):
            _write(head, piece.download())

    def append(self, hidden: Hidden) -> None:
        _write(self._values, hidden.values)
        _write(self._squares, hidden.squares)

    def reserve_head(self, arena: Arena) -> Matrix:
        return Matrix.reserve(arena, self._encoding, self.outputs, self._inputs)

    def begin_replay(self, head: Matrix) -> None:
        """Fills the head. It is kept in the device's own layout, so the device must be of the kind that wrote it."""
        for file in (self._head, self._values, self._squares):
            file.seek(0)
        for piece in _pieces(head):
            _fill(piece, self._head)

    def replay(self, rows: Normed) -> None:
        """Uploads the next rows."""
        _fill(rows.values, self._values)
        _fill(rows.squares, self._squares)


@contextmanager
def keeping(model: Decoder) -> Iterator[KeptReference]:
    with _temporary_file() as head, _temporary_file() as values, _temporary_file() as squares:
        yield KeptReference(model, head, values, squares)


def _pieces(matrix: Matrix) -> list[Tensor]:
    return [matrix.data[first : first + _PIECE_BYTES] for first in range(0, matrix.data.nbytes, _PIECE_BYTES)]


def _temporary_file() -> IO[bytes]:
    try:
        return tempfile.TemporaryFile(buffering=0)  # a buffer that could not be written would fail again on closing
    except OSError as error:
        raise _no_room(error) from None


def _write(file: IO[bytes], array: NDArray[Any]) -> None:
    rest = array.reshape(-1).view(np.uint8).data
    try:
        while rest:
            rest = rest[file.write(rest) :]
    except OSError as error:
        raise _no_room(error) from None


def _no_room(error: OSError) -> NInferError:
    return NInferError(f"cannot keep the reference in a temporary file: {error.strerror}; set TMPDIR to another folder")


def _fill(tensor: Tensor, file: IO[bytes]) -> None:
    tensor.upload(np.frombuffer(file.read(tensor.nbytes), tensor.dtype))
