"""A machine's cores and NUMA nodes, as plain values. `hwloc` and `sysfs` read them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

Cpus = frozenset[int]  # hardware threads, by the kernel's numbers

# Cores of one design differ by a few per cent, when some of them may clock higher.
_LEAST_PERFORMANCE_CAPACITY = 0.8


@dataclass(frozen=True)
class Core:
    cpus: Cpus
    node: int = 0
    is_efficient: bool = False  # one of the slow cores of a hybrid processor


@dataclass(frozen=True)
class Topology:
    cores: tuple[Core, ...]
    gpu_node: int | None  # None if there is no GPU, or if it is no nearer to one node than to the others

    @classmethod
    def of(
        cls,
        *,
        cores: Iterable[Cpus],
        nodes: Mapping[int, Cpus],
        atoms: Cpus,
        capacities: Mapping[int, int],
        near_gpu: Cpus,
    ) -> Self:
        """Intel names its efficiency cores, the `atoms`. Other makers give each CPU a relative capacity."""
        least = _LEAST_PERFORMANCE_CAPACITY * max(capacities.values(), default=0)
        slow = atoms or {cpu for cpu, capacity in capacities.items() if capacity < least}

        def node_of(cpus: Cpus) -> int:
            # A memory expander may claim the same CPUs as their own node, which has the lower number.
            return min((node for node, members in nodes.items() if cpus & members), default=0)

        found = tuple(Core(cpus, node_of(cpus), cpus <= slow) for cpus in sorted(set(cores), key=min))
        near = {core.node for core in found if core.cpus & near_gpu}
        is_local = len(near) == 1 and any(core.node not in near for core in found)
        return cls(found, near.pop() if is_local else None)

    def cores_within(self, allowed: Cpus) -> list[Core]:
        """A sandbox may describe fewer CPUs than it lends. Each of the others counts as a core."""
        known = [Core(core.cpus & allowed, core.node, core.is_efficient) for core in self.cores if core.cpus & allowed]
        return known + [Core(frozenset({cpu})) for cpu in sorted(allowed - cpus_of(known))]


def cpus_of(cores: Iterable[Core]) -> Cpus:
    return frozenset(cpu for core in cores for cpu in core.cpus)
