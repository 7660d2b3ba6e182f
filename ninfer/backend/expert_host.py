"""The native thread that answers a mailbox's pleas. ninfer_expert_host.h says what everything means."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..errors import DeviceError
from .device import Device, Resource
from .library import ffi, library, pointer, text_of
from .mailbox import Mailbox
from .operands import Expert

PCIE_4_BYTES_PER_SECOND = 25e9


@dataclass(frozen=True)
class ExpertCounters:
    pleas: int = 0
    device_misses: int = 0
    device_pairs: int = 0
    device_bytes: int = 0
    host_misses: int = 0
    host_pairs: int = 0
    host_bytes: int = 0
    disk_misses: int = 0
    lost_misses: int = 0
    host_seconds: float = 0.0
    disk_seconds: float = 0.0


class Wanted(NamedTuple):
    layer: int
    absent: list[int]  # on disk
    experts: list[int]  # all of the plea's, which must stay where they are


class ExpertHost(Resource):
    """Any thread may call its methods, also after it is closed. Close it before the mailbox or a home is freed."""

    def __init__(
        self,
        device: Device,
        mailbox: Mailbox,
        layers: Sequence[Expert],
        expert_count: int,
        chosen: int,
        homes: NDArray[np.uint64],
        pinned: NDArray[np.uint8],
        threads: int = 1,
        cores: Sequence[Collection[int]] = (),
        *,
        spins: bool | None = None,
        tiled: bool | None = None,
        share: float | None = None,
        link_bytes_per_second: float | None = None,
        portable: bool = False,
    ) -> None:
        """`layers` need no memory behind them. `cores` has the CPUs that each thread may run on, or is empty.

        Beside the CPU backend, which has the cores, the defaults are not to spin and, unless a link's speed is given,
        to leave it every miss that it can read.
        """
        shape = len(layers), expert_count
        for table, dtype in ((homes, np.uint64), (pinned, np.uint8)):
            assert table.shape == shape and table.dtype == dtype and table.flags.c_contiguous, (
                "tables are read in place"
            )
        assert mailbox.pairs.shape[0] == mailbox.rows * (chosen + 1), "the mailbox is for another model"
        assert mailbox.plea.arena.live, "the mailbox is not committed"
        assert len(cores) in (0, threads), "each thread needs its CPUs"
        cpus = np.zeros((threads, max((max(core) + 1 for core in cores), default=0)), np.uint8)
        for flags, core in zip(cpus, cores, strict=False):
            flags[list(core)] = 1
        if share is None and link_bytes_per_second is None and not device.is_gpu:
            share = 0
        experts = ffi.new("NinferExpert[]", [layer.fields() for layer in layers])
        sizes = ffi.new("int64_t[]", [layer.gate_up.data.nbytes + layer.down.data.nbytes for layer in layers])
        options = {
            "mailbox": mailbox.fields(),
            "rows": mailbox.rows,
            "chosen": chosen,
            "expert_count": expert_count,
            "layer_count": len(layers),
            "layers": experts,
            "expert_bytes": sizes,
            "homes": pointer(homes.ctypes.data),
            "pinned": pointer(pinned.ctypes.data),
            "tiled": device.is_gpu if tiled is None else tiled,
            "portable": portable,
            "cpu_device": not device.is_gpu,
            "spins": device.is_gpu if spins is None else spins,
            "threads": threads,
            "cpus": pointer(cpus.ctypes.data),
            "cpu_count": cpus.shape[1],
            "share": -1 if share is None else share,
            "link_bytes_per_second": link_bytes_per_second or PCIE_4_BYTES_PER_SECOND,
        }
        opened = ffi.new("NinferExpertHost**")
        if reason := library().ninfer_expert_host_open(ffi.new("NinferExpertHostOptions*", options), opened):
            raise DeviceError(f"cannot start the expert workers: {text_of(reason)}")
        # Destroying waits for the last reference, so a call that is under way while another thread closes is safe.
        self._handle = ffi.gc(opened[0], library().ninfer_expert_host_destroy)
        plea: Any = ffi.cast("NinferPlea*", mailbox.plea.address)
        plea.aborted = 0  # by an earlier host of this mailbox
        self._mailbox = mailbox
        super().__init__(device, _close, self._handle, (mailbox, homes, pinned))

    def wake(self) -> None:
        """A step is about to run."""
        library().ninfer_expert_host_wake(self._handle)

    def wanted(self) -> Wanted | None:
        """Blocks, without the interpreter lock, until a plea has experts that are on disk. None once closed."""
        wanted: Any = ffi.new("NinferWanted*")
        if not library().ninfer_expert_host_wanted(self._handle, wanted):
            return None
        experts = list(wanted.experts[0 : wanted.count])
        return Wanted(wanted.layer, experts[: wanted.absent_count], experts)

    def supplied(self) -> None:
        """Answers `wanted`: `homes` is updated, and the experts that still have none are lost."""
        library().ninfer_expert_host_supplied(self._handle)

    def counters(self) -> ExpertCounters:
        counters = ffi.new("NinferExpertCounters*")
        library().ninfer_expert_host_counters(self._handle, counters)
        return ExpertCounters(*(getattr(counters, field.name) for field in fields(ExpertCounters)))

    def check(self) -> None:
        """Raises if a wait has ended without its answer. The device's results are then incomplete for good."""
        plea: Any = ffi.cast("NinferPlea*", self._mailbox.plea.address)
        if self.release.alive and plea.failed:
            raise DeviceError(f"the device waited for an expert for more than {self._mailbox.timeout_seconds:g} s")

    def close(self) -> None:
        """Also ends the device's waits, now and later, and `wanted`."""
        self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _close(handle: Any, kept_alive: object) -> None:
    library().ninfer_expert_host_close(handle)
