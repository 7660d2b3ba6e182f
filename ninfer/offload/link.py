"""Copies experts from the host to the device, beside the queue."""

import threading
import time
from concurrent.futures import Future
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..backend import transfers
from ..backend.device import Device, Event
from ..backend.transfers import Spans
from ..errors import DeviceError

TIMEOUT_SECONDS = 60.0  # for any wait that has the disk behind it
_NOTHING: Spans = np.zeros((0, 3), np.int64)

T = TypeVar("T")


class Link:
    """Any thread may use it. Once it is closed, a thread that a slow disk has held up cannot reach the device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._is_closed = False

    def copy(self, spans: Spans, after: Event | None = None) -> None:
        with self._lock:
            if self._is_closed:
                raise DeviceError("the engine is closed")
            transfers.transfer(self._device, spans, after)

    def wait(self, event: Event) -> None:
        """`Event.wait` is for the engine's thread alone."""
        self.copy(_NOTHING, event)

    def bytes_per_second(self, spans: Spans) -> float:
        """The better of two tries, since the first may have to wake the link."""
        seconds = []
        for _ in range(2):
            start = time.perf_counter()
            self.copy(spans)
            seconds.append(time.perf_counter() - start)
        return int(spans[:, 2].sum()) / min(seconds)

    def close(self) -> None:
        """Waits for the copy under way."""
        with self._lock:
            self._is_closed = True


def spans_of(targets: NDArray[np.int64], sources: NDArray[np.int64], nbytes: ArrayLike) -> Spans:
    """Sources of 0 are left out, and neighbours on both sides become one span."""
    spans: Spans = np.stack(np.broadcast_arrays(targets, sources, nbytes), axis=1)[sources != 0]
    if not len(spans):
        return spans
    follows = (spans[1:, :2] == spans[:-1, :2] + spans[:-1, 2:]).all(axis=1)
    firsts = np.flatnonzero(np.concatenate([[True], ~follows]))
    return np.column_stack([spans[firsts, :2], np.add.reduceat(spans[:, 2], firsts)])


def awaited(work: Future[T]) -> T:
    try:
        return work.result(TIMEOUT_SECONDS)
    except TimeoutError:
        raise DeviceError(f"experts did not arrive within {TIMEOUT_SECONDS:g} s") from None
