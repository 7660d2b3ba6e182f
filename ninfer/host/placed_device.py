"""A device whose threads and pinned memory follow a placement on this machine."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Literal

from ..backend.control_groups import ControlGroups
from ..backend.device import CudaSync, Device
from . import binding, sysfs
from .placement import Placement, Workers, place_near_gpu, place_on_cpu, place_with_workers
from .topology import Topology

log = logging.getLogger("ninfer")


class PlacedDevice(Device):
    def __init__(
        self,
        which: Literal["cpu"] | int,
        *,
        threads: int | None = None,
        affinity: bool = True,
        portable: bool = False,
        sync: CudaSync = "auto",
    ) -> None:
        self._allowed = frozenset(os.sched_getaffinity(0))
        self._quota = ControlGroups().limit_cores(len(self._allowed))
        self._may_pin = affinity
        if which == "cpu":
            wanted = place_on_cpu(read_topology(None), self._allowed, self._quota, threads)
            self.placement = _permitted(wanted) if affinity else Placement(wanted.threads)
            with _bound(self.placement):  # the backend's threads inherit this
                super().__init__(which, processors=wanted.threads, cores=self.placement.cores, portable=portable)
        else:
            super().__init__(which, portable=portable, sync=sync)
            self.placement = Placement()
            if affinity:
                wanted = place_near_gpu(read_topology(self.pci_address), self._allowed)
                self.placement = _permitted(wanted)
                self._may_pin = self.placement.cpus == wanted.cpus

    def make_room_for_workers(self, threads: int | None) -> Workers:
        wanted = place_with_workers(read_topology(self.pci_address), self._allowed, self._quota, threads)
        assert wanted.workers
        if self._may_pin and _permitted(Placement(cpus=wanted.workers.cores[0])).cpus:
            self.placement = replace(wanted, node=self.placement.node)
            return wanted.workers
        unbound = replace(wanted.workers, cores=())
        self.placement = replace(self.placement, workers=unbound)
        return unbound

    @contextmanager
    def nearby(self) -> Iterator[None]:
        with _bound(self.placement if self.is_gpu else Placement()):
            yield

    def describe_placement(self) -> list[str]:
        parts = {"cores": self.placement, "workers": self.placement.workers}
        return [f"  {name:<8} {part.describe()}" for name, part in parts.items() if part]


def place_expert_workers(device: Device, threads: int | None) -> Workers:
    """Call this before the start-up report, and before the engine's thread starts, which then keeps out of their way.

    Beside the CPU backend, the workers sleep until it waits for one of them, and then take its cores.
    """
    if device.is_gpu and isinstance(device, PlacedDevice):
        return device.make_room_for_workers(threads)
    return Workers(threads or 1, spins=True) if device.is_gpu else Workers(device.processors)


def read_topology(pci_address: str | None) -> Topology:
    try:
        from . import hwloc

        return hwloc.read_topology(pci_address)
    except Exception as error:  # pyhwloc is absent, or it turns an errno into one of many types
        log.debug("Reading the kernel's CPU lists, since hwloc cannot be used: %s", error)
        return sysfs.read_topology(pci_address)


def _permitted(placement: Placement) -> Placement:
    """Tries each binding, and leaves out what the system refuses."""
    refusals = []
    try:
        if placement.cpus:
            with binding.running_on(placement.cpus):
                pass
    except OSError as error:
        refusals.append(f"threads cannot be pinned to cores ({error.strerror})")
        placement = replace(placement, cpus=frozenset(), cores=())
    try:
        if placement.node is not None:
            with binding.allocating_on(placement.node):
                pass
    except OSError as error:
        refusals.append(f"memory cannot be bound to the GPU's node ({error.strerror})")
        placement = replace(placement, node=None)
    if refusals:
        log.warning("Leaving it to the kernel, since %s. --no-affinity does not try", " and ".join(refusals))
    return placement


@contextmanager
def _bound(placement: Placement) -> Iterator[None]:
    """What was permitted at the start can fail later, when a container is resized. That is no reason to stop."""
    with ExitStack() as bindings:
        if placement.cpus:
            with suppress(OSError):
                bindings.enter_context(binding.running_on(placement.cpus))
        if placement.node is not None:
            with suppress(OSError):
                bindings.enter_context(binding.allocating_on(placement.node))
        yield
