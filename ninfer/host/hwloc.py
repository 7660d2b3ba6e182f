"""The topology from hwloc. Importing this fails without pyhwloc, which needs Python 3.12."""

from contextlib import suppress

import pyhwloc  # type: ignore[import-not-found, unused-ignore]
from pyhwloc.topology import TopologyFlags, TypeFilter  # type: ignore[import-not-found, unused-ignore]

from .topology import Cpus, Topology


def read_topology(pci_address: str | None) -> Topology:
    machine = pyhwloc.from_this_system()
    # Without the second flag, hwloc runs the calling thread on every CPU in turn, also on those of other programs.
    machine.set_flags(TopologyFlags.INCLUDE_DISALLOWED | TopologyFlags.DONT_CHANGE_BINDING)
    if pci_address:
        machine.set_io_types_filter(TypeFilter.KEEP_IMPORTANT)
    for plugin in ("cuda", "nvml", "pci"):  # they would wake every GPU, and the kernel lists PCI devices without them
        with suppress(ValueError):  # it is not loaded
            machine.set_components(plugin)
    with machine:
        return topology_of(machine, pci_address)


def topology_of(machine: pyhwloc.Topology, pci_address: str | None) -> Topology:
    cpu_kinds = machine.get_cpukinds()
    kinds = [cpu_kinds.get_info(index) for index in range(cpu_kinds.n_kinds())]
    return Topology.of(
        cores=[frozenset(core.cpuset or ()) for core in list(machine.iter_cores()) or machine.iter_cpus()],
        nodes={node.os_index: frozenset(node.cpuset or ()) for node in machine.iter_numa_nodes()},
        atoms=frozenset(
            cpu for cpus, _, facts in kinds if facts.get("CoreType") in ("IntelAtom", "IntelLowPower") for cpu in cpus
        ),
        capacities={
            cpu: int(facts["LinuxCapacity"]) for cpus, _, facts in kinds if "LinuxCapacity" in facts for cpu in cpus
        },
        near_gpu=_cpus_near(machine, pci_address) if pci_address else frozenset(),
    )


def _cpus_near(machine: pyhwloc.Topology, pci_address: str) -> Cpus:
    for device in machine.iter_pci_devices():
        bus = device.pci_id
        if f"{bus.domain:04x}:{bus.bus:02x}:{bus.dev:02x}.{device.func:x}" == pci_address:
            holder = device.parent
            while holder is not None and holder.is_io():
                holder = holder.parent
            return frozenset(holder.cpuset or ()) if holder is not None else frozenset()
    return frozenset()
