"""Rounds slabs of BF16 rows on a device, into the tensors of compressed-tensors."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend import ops
from ..backend.device import Device
from ..backend.memory import ALIGNMENT, BF16, Arena
from ..backend.operands import Encoding, Format, Slab
from ..weights.staging import Staging
from ..weights.stored import E4M3

SLAB_WEIGHTS = 1 << 20
_LARGEST_E4M3 = 448
# Each is an E4M3 number, so a row's largest weight stays about exact, while the others meet a different grid.
_FP8_PEAKS = (_LARGEST_E4M3, 416, 352, 288)
_E4M3_VALUES = np.arange(256, dtype=np.uint8).view(E4M3).astype(np.float32)
_NVFP4_PEAK = _LARGEST_E4M3 * 4  # not times 6, so that the search has larger scales to try for every group
_LEAST_SCALE = 2.0**-100

Tensors = dict[str, NDArray[Any]]


def row_peaks(rows: NDArray[Any]) -> NDArray[np.float32]:
    """The largest magnitude in each BF16 row, found among the bits since those sort alike. NaN beats all."""
    peaks: NDArray[np.float32] = (rows.view(np.uint16) & 0x7FFF).max(axis=1).view(BF16).astype(np.float32)
    return peaks


def global_divisor(peak: float) -> float:
    """NVFP4's. As a power of two, it gives the same weights whether an engine divides by it or inverts it first."""
    return 2.0 ** math.floor(math.log2(_NVFP4_PEAK / max(peak, _LEAST_SCALE)))


class Rounder:
    def __init__(self, device: Device, *, search: bool) -> None:
        arena = Arena(device)
        self._memory = arena.reserve((8 * SLAB_WEIGHTS + 32 * ALIGNMENT,), np.uint8)
        arena.commit()
        self._search = search

    def slab_rows(self, inputs: int) -> int:
        return Staging.rows_within(self._memory.nbytes, inputs)

    def staging(self) -> Staging:
        return Staging(self._memory)

    def fp8(self, rows: NDArray[Any]) -> Tensors:
        peaks, wide = row_peaks(rows), rows.astype(np.float32)
        codes, scales = np.empty(rows.shape, np.uint8), np.empty(len(rows), BF16)
        least = np.full(len(rows), np.inf, np.float32)
        for peak_code in _FP8_PEAKS if self._search else _FP8_PEAKS[:1]:
            tried = np.maximum(peaks / peak_code, _LEAST_SCALE).astype(BF16).astype(np.float32)
            rounded = self._round(rows, Encoding(Format.FP8), tried).codes.download()
            # In units of the row's peak, so that the squares stay within FP32.
            misses = (_E4M3_VALUES[rounded] * tried[:, None] - wide) / np.maximum(peaks, _LEAST_SCALE)[:, None]
            errors = np.einsum("ij,ij->i", misses, misses)
            better = errors < least
            codes[better], scales[better], least[better] = rounded[better], tried[better], errors[better]
        return {"weight": codes.view(E4M3), "weight_scale": scales}

    def nvfp4(self, rows: NDArray[Any], divisor: float) -> Tensors:
        slab = self._round(rows, Encoding(Format.NVFP4), np.full(len(rows), 1 / divisor, np.float32))
        assert slab.group_scales
        return {"weight_packed": slab.codes.download(), "weight_scale": slab.group_scales.download()}

    def integers(self, rows: NDArray[Any], encoding: Encoding) -> Tensors:
        slab = self._round(rows, encoding)
        assert slab.group_scales
        scales = slab.group_scales.download().astype(np.float32) * slab.row_scales.download()[:, None]
        return {"weight_packed": slab.codes.download().view(np.int32), "weight_scale": scales.astype(BF16)}

    def _round(self, rows: NDArray[Any], encoding: Encoding, row_scales: NDArray[np.float32] | None = None) -> Slab:
        staging = self.staging()
        wide, slab = staging.upload(rows), Slab.empty(staging.take, encoding, *rows.shape)
        if row_scales is not None:
            slab.row_scales.upload(row_scales)
        ops.quantize(staging.program, wide, slab, search=self._search, row_scales_given=row_scales is not None)
        staging.program.finish().run()
        return slab
