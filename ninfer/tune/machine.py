"""How fast the host's memory, the link to the GPU and the disk are. Speeds are in bytes a second."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ..backend import transfers
from ..backend.device import Device
from ..backend.library import pointer
from ..backend.memory import Arena
from ..backend.program import Program
from ..errors import DeviceError
from ..host.pinning import Pinner, map_slab
from ..host.placed_device import PlacedDevice
from ..offload.expert_file import ExpertFile
from ..offload.store_plan import StorePlan, choose_folder, file_system, free_memory
from .clock import Deadline

MEMORY_BYTES = 768 << 20  # beyond the caches
_LINK_BYTES = 64 << 20
DISK_BYTES = 128 << 20
_PIECE_BYTES = 32 << 20  # between two looks at the clock
_MOST_EXPERTS = 256
_READS_AT_ONCE = 16
_SECONDS = 0.05  # for each figure


class MemorySpeed(NamedTuple):
    threads: int
    read: float


@dataclass(frozen=True)
class LinkSpeed:
    to_device: float
    to_host: float
    pinned: bool


@dataclass(frozen=True)
class DiskSpeed:
    folder: str
    file_system: str | None
    expert_bytes: int
    write: float
    read: float  # of several experts at once
    expert_seconds: float  # to read one alone


def measure_memory(
    near: Device, threads: Sequence[int], deadline: Deadline, found: Callable[[MemorySpeed], None], *, affinity: bool
) -> None:
    """Of the node that `near` has its experts on."""
    slab = map_slab(max(min(MEMORY_BYTES, free_memory() // 4) // _PIECE_BYTES, 1) * _PIECE_BYTES)
    with near.nearby():
        for piece in slab.reshape(-1, _PIECE_BYTES):  # pages that were never written are all the same page
            deadline.need()
            piece.fill(1)
    for count in threads:
        with PlacedDevice("cpu", threads=count, affinity=affinity) as device:
            program = Program(device)
            program.record("NinferReadMemory", source=pointer(slab.ctypes.data), bytes=slab.nbytes)
            found(MemorySpeed(count, slab.nbytes / min(_timings(partial(_run, program.finish()), deadline))))


def measure_link(device: Device, deadline: Deadline) -> LinkSpeed:
    """For the engine's thread."""
    arena, slab = Arena(device), map_slab(_LINK_BYTES)
    buffer = arena.reserve(slab.shape, slab.dtype)
    with closing(Pinner(device, "the link")) as pinner:
        is_pinned = pinner.pin(slab)
        arena.commit()
        try:
            device.synchronize()
            ends = buffer.address, slab.ctypes.data
            to_device, to_host = (
                slab.nbytes / min(_timings(partial(transfers.transfer, device, np.array([span])), deadline))
                for span in ((*ends, slab.nbytes), (*reversed(ends), slab.nbytes))
            )
        finally:
            arena.release()
    return LinkSpeed(to_device, to_host, is_pinned)


def measure_disk(folder: str | os.PathLike[str] | None, expert_bytes: int, deadline: Deadline) -> DiskSpeed:
    """Through a small file of experts, where offload would put its own."""
    count = max(min(DISK_BYTES // expert_bytes, _MOST_EXPERTS), 1)
    slot_bytes = StorePlan((expert_bytes,), count).slot_bytes
    chosen = choose_folder(folder, count * slot_bytes)
    random = np.random.default_rng(0)
    slab = map_slab(min(_READS_AT_ONCE, count) * slot_bytes)
    slab[:] = np.frombuffer(random.bytes(slab.nbytes), np.uint8)  # some disks compress
    buffers = list(slab.reshape(-1, slot_bytes))

    with closing(ExpertFile(StorePlan((expert_bytes,), count, chosen))) as file:

        def read(at_once: int) -> None:
            for error in file.read(random.permutation(count)[:at_once].tolist(), buffers[:at_once]):
                if error:
                    raise DeviceError(f"cannot read a file in {chosen}: {error.strerror}")

        start = time.perf_counter()
        for first in range(0, count, len(buffers)):
            deadline.need()
            experts = range(first, min(first + len(buffers), count))
            file.write(experts, buffers[: len(experts)])
        write = count * slot_bytes / (time.perf_counter() - start)
        together, alone = (statistics.median(_timings(partial(read, n), deadline)) for n in (len(buffers), 1))
    return DiskSpeed(str(chosen), file_system(chosen), expert_bytes, write, slab.nbytes / together, alone)


def _run(program: Program) -> None:
    program.run()
    program.device.synchronize()


def _timings(work: Callable[[], None], deadline: Deadline) -> list[float]:
    """At least two, since the first may have to wake something."""
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds) < _SECONDS:
        deadline.need(max(seconds, default=0))
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return seconds
