"""Reads the device's counts of the rows that choose each expert, beside the queue and from any thread."""

import threading
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from ..backend import transfers
from ..backend.memory import Arena
from ..errors import DeviceError


class Usage:
    def __init__(self, arena: Arena, layers: int, expert_count: int) -> None:
        self._counters = arena.reserve((2, layers, expert_count), np.int32)
        self.pleading, self.streaming = self._counters[0], self._counters[1]  # for the two kinds of program
        self._lock = threading.Lock()
        self._seen = np.zeros((2, layers * expert_count), np.uint32)
        self._untaken = np.zeros(layers * expert_count, np.int64)
        self._lookups = 0
        self._is_closed = False

    def take(self) -> NDArray[np.int64]:
        """By number, since the last call."""
        with self._lock:
            self._read()
            counts, self._untaken = self._untaken, np.zeros_like(self._untaken)
        return counts

    def lookups(self) -> int:
        """All that pleading programs have counted."""
        with self._lock, suppress(DeviceError):  # which is for the engine's thread to report
            self._read()
        return self._lookups

    def add(self, counts: NDArray[np.integer]) -> None:
        """What pleading programs have counted somewhere else, by layer and expert."""
        with self._lock:
            self._untaken += counts.reshape(-1)
            self._lookups += int(counts.sum())

    def close(self) -> None:
        """The device is left alone from now on."""
        with self._lock:
            self._is_closed = True

    def _read(self) -> None:
        if self._is_closed:
            return
        now, counters = np.empty_like(self._seen), self._counters
        transfers.transfer(counters.arena.device, np.array([[now.ctypes.data, counters.address, now.nbytes]]))
        gained, self._seen = now - self._seen, now  # which is also right for a counter that has wrapped
        self._untaken += gained.sum(axis=0, dtype=np.int64)
        self._lookups += int(gained[0].sum())
