"""Moves state as plain bytes: within a device, and between a device and the host."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .device import Device, Event
from .library import check, ffi, library, pointer

Spans = NDArray[np.int64]  # [count, 3]: the target's address, the source's, and the bytes


def copy(device: Device, spans: Spans) -> None:
    """Queues copies within the device's memory."""
    check(library().ninfer_copy(device.handle, _native(spans), len(spans)))


def transfer(device: Device, spans: Spans, after: Event | None = None) -> None:
    """Copies to or from the host, beside the queue, and blocks until that is done. Any thread may call this.

    The device must stay open and `after` may not be recorded again meanwhile. No span may cross the end of a pinned
    range.
    """
    check(library().ninfer_transfer(device.handle, after.handle if after else ffi.NULL, _native(spans), len(spans)))


def pin(device: Device, address: int, nbytes: int) -> None:
    """Raises DeviceError where pinning is limited. Transfers then still work, more slowly."""
    check(library().ninfer_pin(device.handle, pointer(address), nbytes))


def unpin(device: Device, address: int) -> None:
    check(library().ninfer_unpin(device.handle, pointer(address)))


def _native(spans: Spans) -> Any:
    return ffi.from_buffer("NinferSpan[]", np.ascontiguousarray(spans, np.int64).reshape(-1).data)
