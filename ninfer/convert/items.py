"""What goes into the shards. Each item reads its source a slab at a time, and only when its turn comes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend.memory import BF16
from ..backend.operands import Encoding, Format
from ..errors import ModelError
from ..weights.matrices import Quantized, Run, Stacked
from ..weights.stored import Stored
from . import schemes
from .rounding import SLAB_WEIGHTS, Rounder, Tensors, global_divisor, row_peaks
from .shards import Outline, Piece


@dataclass(frozen=True)
class Copied:
    name: str
    outline: Outline
    read: Callable[[], NDArray[Any]]

    @property
    def outlines(self) -> dict[str, Outline]:
        return {self.name: self.outline}

    def pieces(self) -> Iterator[Piece]:
        values = self.read().reshape(-1)
        for first in range(0, len(values), SLAB_WEIGHTS):
            yield self.name, values[first : first + SLAB_WEIGHTS].astype(self.outline.dtype, copy=False)


@dataclass(frozen=True)
class Weights:
    """A module's matrix in the source."""

    module: str
    matrix: Stacked
    inputs: int
    rounder: Rounder

    def runs(self) -> Iterator[Run]:
        """Of at most a slab each."""
        if self.inputs > SLAB_WEIGHTS:
            raise ModelError(f"{self.module} has {self.inputs:,} inputs; the most is {SLAB_WEIGHTS:,}")
        step = self.rounder.slab_rows(self.inputs)
        for source, first, last in self.matrix.runs:
            yield from (Run(source, start, min(start + step, last)) for start in range(first, last, step))

    def slabs(self) -> Iterator[NDArray[Any]]:
        """In BF16."""
        for run in self.runs():
            rows = self._read(run)
            if not np.isfinite(row_peaks(rows)).all():
                raise ModelError(f"{self.module} has a weight that is not a finite number")
            yield rows

    def whole(self) -> NDArray[Any]:
        return np.concatenate(list(self.slabs()))

    @cached_property
    def peak(self) -> float:
        return max(float(row_peaks(rows).max()) for rows in self.slabs())

    @cached_property
    def nvfp4_scale(self) -> float | None:
        """The one global scale, if the source is NVFP4 throughout."""
        scales: set[float] = set()
        for source, first, last in self.matrix.runs:
            if not isinstance(source, Stored) or source.format is not Format.NVFP4:
                return None
            scales.update(np.unique(source.row_scales[first:last]).tolist())
        return scales.pop() if len(scales) == 1 and 0 < min(scales) < np.inf else None

    def _read(self, run: Run) -> NDArray[Any]:
        source, first, last = run
        if isinstance(source, Stored):
            plain = source.format is Format.BF16 and (source.row_scales[first:last] == 1).all()
            return np.ascontiguousarray(source.codes[first:last] if plain else source.decode(first, last), BF16)
        # A random model's noise is made on the device, and taken before any rounding.
        noise, staging = source.source if isinstance(source, Quantized) else source, self.rounder.staging()
        slab = noise.stage(staging, first, last)
        staging.program.finish().run()
        return slab.codes.download()


@dataclass(frozen=True)
class Encoded:
    weights: Weights
    encoding: Encoding
    fused: Sequence[Weights]  # the matrices that other engines join it with, itself included

    @property
    def outlines(self) -> dict[str, Outline]:
        parts = schemes.outlines(self.encoding, self.weights.matrix.rows, self.weights.inputs)
        return {f"{self.weights.module}.{part}": outline for part, outline in parts.items()}

    def pieces(self) -> Iterator[Piece]:
        for tensors in self._tensors():
            yield from ((f"{self.weights.module}.{part}", values) for part, values in tensors.items())

    def _tensors(self) -> Iterator[Tensors]:
        weights, rounder = self.weights, self.weights.rounder
        match self.encoding.format:
            case Format.BF16:
                yield from ({"weight": rows} for rows in weights.slabs())
            case Format.FP8:
                yield from map(rounder.fp8, weights.slabs())
            case Format.NVFP4:
                yield from self._nvfp4()
            case _:
                yield {"weight_shape": np.array([weights.matrix.rows, weights.inputs], np.int64)}
                yield from (rounder.integers(rows, self.encoding) for rows in weights.slabs())

    def _nvfp4(self) -> Iterator[Tensors]:
        weights, scale = self.weights, self.weights.nvfp4_scale
        if scale and all(other.nvfp4_scale == scale for other in self.fused):
            divisor = 1 / scale  # a second rounding could only lose
            yield from map(self._nvfp4_as_stored, weights.runs())
        else:
            divisor = global_divisor(max(other.peak for other in self.fused))
            yield from (weights.rounder.nvfp4(rows, divisor) for rows in weights.slabs())
        yield {"weight_global_scale": np.array([divisor], np.float32)}

    def _nvfp4_as_stored(self, run: Run) -> Tensors:
        slab = run.source.stage(self.weights.rounder.staging(), run.first, run.last)  # which checks the scales
        assert slab.group_scales
        return {"weight_packed": slab.codes.download().view(np.uint8), "weight_scale": slab.group_scales.download()}
