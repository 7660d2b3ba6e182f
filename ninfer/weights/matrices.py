"""Matrices on their way to the device. Each kind can put a run of its rows into the staging area."""

from dataclasses import dataclass
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..backend import ops
from ..backend.library import constants
from ..backend.memory import ALIGNMENT, BF16, Tensor
from ..backend.operands import ROW, SEQUENCE, Batch, Format, Matrix, Normed, Residual, Slab
from ..backend.program import Program

E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
NVFP4_GROUP = 16
NEVER_QUANTIZED = ("in_proj_a", "in_proj_b")  # the delta rule's gates: tiny, and their errors accumulate in its state
_SPAN: int = constants.NINFER_SQUARES_SPAN
_E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


class Staging:
    """Device memory for one slab on its way into a matrix, and the program that takes it there."""

    def __init__(self, memory: Tensor) -> None:
        self.program = Program(memory.arena.device)
        self._memory = memory
        self._used = 0

    @staticmethod
    def rows_within(nbytes: int, inputs: int) -> int:
        """The worst case is rows gathered in FP32 and BF16, beside their FP8 form."""
        return (nbytes - 12 * ALIGNMENT) // (8 * inputs + 32)

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        tensor = self._memory.view(shape, dtype, self._used)
        self._used += -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
        return tensor

    def upload(self, values: NDArray[Any], dtype: DTypeLike | None = None) -> Tensor:
        tensor = self.take(values.shape, dtype or values.dtype)
        tensor.upload(values)
        return tensor


class MatrixSource(Protocol):
    @property
    def format(self) -> Format: ...

    def stage(self, staging: Staging, first: int, last: int) -> Slab:
        """Rows `first` up to `last`. They are there once the staging program has run."""


@dataclass(frozen=True)
class Stored:
    """A matrix in a checkpoint's file."""

    format: Format
    codes: NDArray[Any]  # for BF16, any floating type
    row_scales: NDArray[np.float32]
    group_scales: NDArray[Any] | None = None

    def stage(self, staging: Staging, first: int, last: int) -> Slab:
        return Slab(
            self.format,
            staging.upload(self.codes[first:last], BF16 if self.format is Format.BF16 else None),
            staging.upload(self.row_scales[first:last]),
            None if self.group_scales is None else staging.upload(self.group_scales[first:last]),
        )


@dataclass(frozen=True)
class Widened:
    """A stored matrix as BF16 codes. This is exact: a code times its group's scale has at most 6 significant bits."""

    source: Stored
    format = Format.BF16

    def stage(self, staging: Staging, first: int, last: int) -> Slab:
        codes = self.source.codes[first:last]
        if self.source.group_scales is not None:
            values = _E2M1_VALUES[np.stack([codes & 15, codes >> 4], axis=-1)].reshape(len(codes), -1, NVFP4_GROUP)
            scales = self.source.group_scales[first:last, :, None].astype(np.float32)
            codes = (values * scales).reshape(len(codes), -1)
        return Slab(Format.BF16, staging.upload(codes, BF16), staging.upload(self.source.row_scales[first:last]))


@dataclass(frozen=True)
class Noise:
    """A random matrix, made on the device."""

    inputs: int
    seed: int
    deviation: float
    format = Format.BF16

    def stage(self, staging: Staging, first: int, last: int) -> Slab:
        codes = staging.take((last - first, self.inputs), BF16)
        ops.random_fill(staging.program, codes, seed=self.seed, deviation=self.deviation, first=first * self.inputs)
        return Slab(Format.BF16, codes, staging.upload(np.ones(last - first, np.float32)))


@dataclass(frozen=True)
class Gathered:
    """Some rows of a matrix that is already on the device, looked up as an embedding's are."""

    table: Matrix
    row_numbers: NDArray[np.int32]
    ones: Tensor  # the weights of a norm that changes nothing
    format = Format.BF16

    def stage(self, staging: Staging, first: int, last: int) -> Slab:
        count, width = last - first, self.table.inputs
        rows, sequences = np.zeros(count, ROW), np.zeros(1, SEQUENCE)
        rows["token"], sequences["rows"] = self.row_numbers[first:last], count
        batch = Batch(staging.upload(sequences), staging.upload(rows), staging.take((1, 1), np.int32), width=0)
        normed = Normed(staging.take((count, width), BF16), staging.take((count, -(-width // _SPAN)), np.float32))
        residual = Residual(staging.take((count, width), np.float32), normed)
        ops.embed(staging.program, batch, self.table, residual, self.ones)
        return Slab(Format.BF16, normed.values, staging.upload(np.ones(count, np.float32)))


@dataclass(frozen=True)
class Quantized:
    """A BF16 matrix without row scales, rounded on the device."""

    source: MatrixSource
    format: Format

    def stage(self, staging: Staging, first: int, last: int) -> Slab:
        wide = self.source.stage(staging, first, last).codes
        rows, inputs = wide.shape
        nvfp4 = self.format is Format.NVFP4
        slab = Slab(
            self.format,
            staging.take((rows, inputs // 2 if nvfp4 else inputs), np.uint8),
            staging.take((rows,), np.float32),
            staging.take((rows, inputs // NVFP4_GROUP), E4M3) if nvfp4 else None,
        )
        ops.quantize(staging.program, wide, slab)
        return slab
