"""Blocks in host memory, which is taken and pinned as it comes into use."""

import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..host.pinning import Pinner, map_slab
from .disk import ALIGNMENT


class HostBlocks:
    """Slabs of whole blocks, aligned for direct I/O. Asking for a block may allocate and pin its slab, which blocks."""

    def __init__(self, count: int, block_bytes: int, slab_blocks: int, pinner: Pinner) -> None:
        self._count = count
        self._stride = self.stride(block_bytes)
        self._slab_blocks = slab_blocks
        self._pinner = pinner
        self._lock = threading.Lock()
        self._slabs: dict[int, NDArray[np.uint8]] = {}
        self._bases = np.zeros(-(-count // slab_blocks), np.int64)  # 0 until a slab is ready

    @staticmethod
    def stride(block_bytes: int) -> int:
        return -(-block_bytes // ALIGNMENT) * ALIGNMENT

    def addresses(self, blocks: Sequence[int]) -> NDArray[np.int64]:
        slabs, places = np.divmod(np.array(blocks, np.int64), self._slab_blocks)
        for slab in set(slabs[self._bases[slabs] == 0].tolist()):
            self._allocate(slab)
        addresses: NDArray[np.int64] = self._bases[slabs] + places * self._stride
        return addresses

    def buffers(self, blocks: Sequence[int]) -> list[NDArray[np.uint8]]:
        """With their padding."""
        self.addresses(blocks)
        places = (divmod(block, self._slab_blocks) for block in blocks)
        return [self._slabs[slab][place * self._stride :][: self._stride] for slab, place in places]

    def close(self) -> None:
        self._slabs.clear()

    def _allocate(self, slab: int) -> None:
        with self._lock:
            if slab in self._slabs:
                return
            blocks = min(self._slab_blocks, self._count - slab * self._slab_blocks)
            memory = map_slab(blocks * self._stride)
            self._pinner.pin(memory)
            self._slabs[slab], self._bases[slab] = memory, memory.ctypes.data
