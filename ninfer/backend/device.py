"""A CPU or a GPU with its one in-order queue."""

import ctypes.util
import importlib.util
import os
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal, Self

from .control_groups import ControlGroups
from .library import check, constants, ffi, library, text_of

CudaSync = Literal["spin", "blocking", "yield", "auto"]


def cuda_device_count() -> int:
    """Raises DeviceError, with the reason, when CUDA cannot be used at all."""
    count = ffi.new("int32_t*")
    check(library().ninfer_cuda_device_count(count))
    return int(count[0])


def find_cublaslt() -> str | None:
    """The nvidia-cublas wheel's library, or else the toolkit's."""
    nvidia = importlib.util.find_spec("nvidia")
    folders = [*(nvidia.submodule_search_locations or [] if nvidia else []), os.getenv("CUDA_HOME", "/usr/local/cuda")]
    for folder in folders:
        for pattern in ("*/lib/libcublasLt.so.1[23]", "lib64/libcublasLt.so.1[23]"):
            if found := sorted(Path(folder).glob(pattern)):
                return str(found[-1])
    return ctypes.util.find_library("cublasLt")


class Device:
    """Closing a device releases everything that was made on it, the newest first."""

    def __init__(
        self,
        which: Literal["cpu"] | int,
        *,
        processors: int | None = None,
        portable: bool = False,
        cublaslt: bool = True,
        sync: CudaSync = "auto",
        cores: Sequence[Collection[int]] = (),
    ) -> None:
        """`cores` has the CPUs of one core for each of the CPU backend's threads, if they are to be pinned."""
        assert len(cores) in (0, processors), "each thread needs a core"
        core_of = {cpu: core for core, cpus in enumerate(cores) for cpu in cpus}
        core_of_cpu = ffi.new("int32_t[]", [core_of.get(cpu, -1) for cpu in range(max(core_of, default=-1) + 1)])
        self.is_gpu = which != "cpu"
        self.cublaslt = find_cublaslt() if self.is_gpu and cublaslt else None
        path = ffi.new("char[]", os.fsencode(self.cublaslt)) if self.cublaslt else ffi.NULL
        options = {
            "ordinal": which if self.is_gpu else constants.NINFER_CPU,
            "processors": processors
            or (0 if self.is_gpu else ControlGroups().limit_cores(len(os.sched_getaffinity(0)))),
            "portable": portable,
            "cublaslt_path": path,
            "sync": getattr(constants, f"NINFER_SYNC_{sync.upper()}"),
            "core_of_cpu": core_of_cpu,
            "cpu_count": len(core_of_cpu),
        }
        opened = ffi.new("NinferDevice**")
        check(library().ninfer_device_open(ffi.new("NinferDeviceOptions*", options), opened))
        self.handle = opened[0]
        self._resources: weakref.WeakKeyDictionary[Resource, None] = weakref.WeakKeyDictionary()  # oldest first
        self._abandoned: deque[Resource] = deque()
        info = self._info()
        self.name = text_of(info.name)
        self.compute_capability: int = info.compute_capability
        self.has_warpgroup_mma = bool(info.warpgroup_mma)
        self.processors: int = info.processors
        self.total_bytes: int = info.total_bytes
        self.pci_address = text_of(info.pci_address).lower() or None

    def nearby(self) -> AbstractContextManager[None]:
        """Within this, the calling thread runs and takes host memory near the device, if it has been placed."""
        return nullcontext()

    def describe_placement(self) -> list[str]:
        return []

    def _info(self) -> Any:
        info: Any = ffi.new("NinferDeviceInfo*")
        check(library().ninfer_device_info(self.handle, info))
        if not self.is_gpu:
            info.total_bytes, info.free_bytes = ControlGroups().limit_memory(info.total_bytes, info.free_bytes)
        return info

    def free_bytes(self) -> int:
        return int(self._info().free_bytes)

    def synchronize(self) -> None:
        Event(self).record().wait()

    def abandon(self, resource: "Resource") -> None:
        """Keeps it until `release_abandoned` or `close`. Any thread may call this, and it never waits."""
        self._abandoned.append(resource)

    def release_abandoned(self) -> None:
        while self._abandoned:
            self._abandoned.popleft().release()

    def close(self) -> None:
        if self.handle is not None:
            for resource in reversed(list(self._resources)):
                resource.release()
            library().ninfer_device_close(self.handle)
            self.handle = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Resource:
    """Something native that ends when it is released or collected, or at the latest with its device."""

    def __init__(self, device: Device, destroy: Callable[..., object], *arguments: object) -> None:
        self.device = device
        self.release = weakref.finalize(self, destroy, *arguments)
        self.release.atexit = False  # a daemon thread may still be using it
        device._resources[self] = None


class Event(Resource):
    """A mark in the device's queue."""

    def __init__(self, device: Device) -> None:
        created = ffi.new("NinferEvent**")
        check(library().ninfer_event_create(device.handle, created))
        self.handle = created[0]
        super().__init__(device, library().ninfer_event_destroy, self.handle)

    def record(self) -> Self:
        check(library().ninfer_event_record(self.handle))
        return self

    def wait(self) -> None:
        """Blocks, without the interpreter lock, until the queue has passed the mark."""
        check(library().ninfer_event_wait(self.handle))

    def seconds_since(self, earlier: "Event") -> float:
        seconds = ffi.new("double*")
        check(library().ninfer_event_seconds_between(earlier.handle, self.handle, seconds))
        return float(seconds[0])
