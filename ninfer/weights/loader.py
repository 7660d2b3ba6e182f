"""Gives each parameter its place on the device first, and fills the places once the memory plan is accepted."""

import copy
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tqdm import tqdm

from ..backend import ops
from ..backend.device import Device
from ..backend.memory import Arena, Tensor
from ..backend.operands import INTERLEAVE_ROWS, Format, Matrix
from ..errors import ModelError
from .checkpoint import Checkpoint
from .matrices import NEVER_QUANTIZED, NVFP4_GROUP, MatrixSource, Quantized, Staging, Stored, Widened

STAGING_BYTES = 32 << 20


@dataclass(frozen=True)
class _Part:
    """A source, and the rows of a matrix that it fills."""

    source: MatrixSource
    rows: int
    target: Matrix
    first_row: int
    interleaved: bool = False


class Loader:
    def __init__(self, device: Device, checkpoint: Checkpoint, quantize: Format | None = None) -> None:
        self.arena = Arena(device)
        self.checkpoint = checkpoint
        self.bytes_by_format: Counter[Format] = Counter()
        self._quantize = quantize
        self._constants: list[tuple[Tensor, NDArray[np.float32]]] = []
        self._parts: list[_Part] = []

    def reading(self, checkpoint: Checkpoint, quantize: Format | None) -> Self:
        """A loader for a drafter. What it places is counted, allocated and filled with this one's."""
        other = copy.copy(self)
        other.checkpoint, other._quantize = checkpoint, quantize
        return other

    def reserve(self, format: Format, outputs: int, inputs: int) -> Matrix:
        """A matrix that the caller fills."""
        matrix = Matrix.reserve(self.arena, format, outputs, inputs)
        self.bytes_by_format[format] += matrix.data.nbytes
        return matrix

    def constant(self, values: ArrayLike) -> Tensor:
        """A small FP32 tensor."""
        array = np.asarray(values, np.float32)
        tensor = self.arena.reserve(array.shape, np.float32)
        self._constants.append((tensor, array))
        return tensor

    def table(self, module: str, rows: int, width: int) -> Matrix:
        """An embedding or a head. It keeps the format that it has."""
        return self._stack([(self._find(module, rows, width), rows)], width)

    def linear(self, module: str, outputs: int, inputs: int) -> Matrix:
        return self.joined({module: outputs}, inputs)[0]

    def joined(self, outputs: Mapping[str, int], inputs: int) -> list[Matrix]:
        """Projections of one input, by module. Neighbours of one format become one matrix."""
        sources = [(self._narrowed(name, self._find(name, rows, inputs)), rows) for name, rows in outputs.items()]
        return [self._stack(list(run), inputs) for _, run in groupby(sources, key=lambda pair: pair[0].format)]

    def interleaved(self, gate: str, up: str, outputs: int, inputs: int) -> Matrix:
        """The two halves of a SwiGLU as one matrix."""
        halves = [self._find(module, outputs, inputs) for module in (gate, up)]
        if halves[0].format is halves[1].format:
            halves = list(map(self._narrowed, (gate, up), halves))
        else:
            halves = [Widened(half) if isinstance(half, Stored) else half for half in halves]
        matrix = self.reserve(halves[0].format, 2 * outputs, inputs)
        self._parts += [_Part(half, outputs, matrix, i * INTERLEAVE_ROWS, True) for i, half in enumerate(halves)]
        return matrix

    def load(self, staging: Tensor) -> None:
        """Allocates and fills everything, through `staging`, and lets go of the checkpoint's files."""
        self.arena.commit()
        for tensor, values in self._constants:
            tensor.upload(values)
        total = sum(part.rows * part.target.inputs for part in self._parts)
        with tqdm(desc="Loading", total=total, unit=" weights", unit_scale=True, leave=False, disable=None) as bar:
            for part in self._parts:
                for first, last in _slabs(part, staging):
                    _load_slab(part, Staging(staging), first, last)
                    bar.update((last - first) * part.target.inputs)
            self.arena.device.synchronize()
        del self._constants, self._parts, self.checkpoint

    def _find(self, module: str, outputs: int, inputs: int) -> MatrixSource:
        if inputs % NVFP4_GROUP:
            raise ModelError(f"{module} has {inputs} inputs; NInfer needs a multiple of {NVFP4_GROUP}")
        return self.checkpoint.matrix(module, outputs, inputs)

    def _narrowed(self, module: str, source: MatrixSource) -> MatrixSource:
        if self._quantize is None or source.format is not Format.BF16 or module.endswith(NEVER_QUANTIZED):
            return source
        return Quantized(source, self._quantize)

    def _stack(self, sources: list[tuple[MatrixSource, int]], inputs: int) -> Matrix:
        matrix = self.reserve(sources[0][0].format, sum(rows for _, rows in sources), inputs)
        first_row = 0
        for source, rows in sources:
            self._parts.append(_Part(source, rows, matrix, first_row))
            first_row += rows
        return matrix


def fill_rows(target: Matrix, first_row: int, source: MatrixSource, rows: int, staging: Tensor) -> None:
    """Queues the replacement of some rows of a matrix that is already allocated."""
    part = _Part(source, rows, target, first_row)
    for first, last in _slabs(part, staging):
        _load_slab(part, Staging(staging), first, last)


def _slabs(part: _Part, staging: Tensor) -> list[tuple[int, int]]:
    fitting = Staging.rows_within(min(staging.nbytes, STAGING_BYTES), part.target.inputs)
    slab_rows = fitting // INTERLEAVE_ROWS * INTERLEAVE_ROWS
    return [(first, min(first + slab_rows, part.rows)) for first in range(0, part.rows, slab_rows)]


def _load_slab(part: _Part, staging: Staging, first: int, last: int) -> None:
    slab = part.source.stage(staging, first, last)
    first_row = part.first_row + first * (2 if part.interleaved else 1)
    ops.pack(staging.program, slab, part.target, first_row, interleaved=part.interleaved)
    staging.program.finish().run()
