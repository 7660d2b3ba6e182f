"""Host memory for many experts, taken and pinned all at once."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from ..backend.device import Device
from ..errors import DeviceError
from ..host.pinning import Pinner, map_slab
from ..sizes import size_text

SLAB_BYTES = 256 << 20  # small enough to keep every thread busy, and to use most of a limit on pinning
_MOST_THREADS = 16  # which zero pages as fast as the memory takes them


class Slabs:
    """Numbered slots. Two that are adjacent in memory are in one slab, so a copy may span both."""

    def __init__(self, device: Device, sizes: Sequence[int], count: int) -> None:
        """It has `count` slots of each size in turn."""
        shapes = [
            (min(most, count - first), size)
            for size in sizes
            for most in [max(SLAB_BYTES // size, 1)]
            for first in range(0, count, most)
        ]
        try:
            slabs = [map_slab(slots * size).reshape(slots, size) for slots, size in shapes]
        except OSError as error:
            raise DeviceError(
                f"cannot take {size_text(count * sum(sizes))} of host memory for the experts ({error.strerror}). "
                "Try a smaller --host-expert-capacity"
            ) from None
        self._pinner = Pinner(device, "offloaded experts")
        try:
            with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS), "ninfer-pin") as pool:
                pinned = list(pool.map(self._pinner.pin, (slab.reshape(-1) for slab in slabs)))
        except BaseException:
            self.unpin()
            raise
        self.buffers: list[NDArray[np.uint8]] = [slot for slab in slabs for slot in slab]
        self.addresses = np.concatenate([slab.ctypes.data + np.arange(len(slab)) * slab.shape[1] for slab in slabs])
        self.pinned = np.repeat(pinned, [len(slab) for slab in slabs])

    def unpin(self) -> None:
        """The memory itself lasts as long as something refers to it, such as a read that has not ended."""
        self._pinner.close()
