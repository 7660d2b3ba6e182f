"""Blocks in host memory, which is taken and pinned as it comes into use."""

import logging
import mmap
import threading
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from ..backend import transfers
from ..backend.device import Device
from ..errors import DeviceError
from .disk import ALIGNMENT

log = logging.getLogger("ninfer")


class Pinner:
    """Pins memory until the system first refuses. Any thread may use it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._pinned: list[NDArray[np.uint8]] = []
        self._is_refused = False

    def pin(self, memory: NDArray[np.uint8]) -> None:
        with self._lock, self._device.nearby():
            if self._is_refused:
                return
            if self._device.is_gpu:
                memory[:: mmap.PAGESIZE] = 0  # pinning holds up the device, so the page faults are taken before it
            try:
                transfers.pin(self._device, memory.ctypes.data, memory.nbytes)
                self._pinned.append(memory)
            except DeviceError as error:
                self._is_refused = True
                log.warning("No more host memory can be pinned, so the cache's copies will be slower: %s", error)

    def close(self) -> None:
        while self._pinned:
            with suppress(DeviceError):  # the device may have failed
                transfers.unpin(self._device, self._pinned.pop().ctypes.data)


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
            mapping = mmap.mmap(-1, blocks * self._stride, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with suppress(OSError):  # huge pages are quicker to pin, but a kernel need not have them
                mapping.madvise(mmap.MADV_HUGEPAGE)
            memory = np.frombuffer(mapping, np.uint8)
            self._pinner.pin(memory)
            self._slabs[slab], self._bases[slab] = memory, memory.ctypes.data
