"""Host memory for copies to and from a device: in huge pages, on the device's node, and pinned."""

import logging
import mmap
import threading
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from ..backend import transfers
from ..backend.device import Device
from ..errors import DeviceError

log = logging.getLogger("ninfer")

_HUGE_PAGE = 2 << 20


def map_slab(nbytes: int) -> NDArray[np.uint8]:
    """Starts on a huge page, and never where another slab ends. Its pages are taken when they are first written."""
    mapping = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE
    with suppress(OSError):  # huge pages are quicker to pin and to read, but a kernel need not have them
        mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
    return memory[start : start + nbytes]


class Pinner:
    """Pins memory until the system first refuses. Any thread may use it, and several take their page faults at once."""

    def __init__(self, device: Device, slowed: str = "the cache's copies") -> None:
        self._device = device
        self._slowed = slowed
        self._lock = threading.Lock()
        self._pinned: list[NDArray[np.uint8]] = []
        self._is_refused = False

    def pin(self, memory: NDArray[np.uint8]) -> bool:
        """For memory that holds nothing yet. Returns whether it is pinned."""
        with self._device.nearby():
            if self._device.is_gpu:
                memory[:: mmap.PAGESIZE] = 0  # pinning holds up the device, so the page faults are taken before it
            return self.pin_filled(memory)

    def pin_filled(self, memory: NDArray[np.uint8]) -> bool:
        """For memory whose every page has been written."""
        with self._lock:
            if self._is_refused:
                return False
            try:
                transfers.pin(self._device, memory.ctypes.data, memory.nbytes)
            except DeviceError as error:
                self._is_refused = True
                message = "No more host memory can be pinned (see ulimit -l), so %s will be slower: %s"
                log.warning(message, self._slowed, error)
                return False
            self._pinned.append(memory)
            return True

    def close(self) -> None:
        while self._pinned:
            memory = self._pinned.pop()  # which must stay mapped until it is unpinned
            with suppress(DeviceError):  # the device may have failed
                transfers.unpin(self._device, memory.ctypes.data)
