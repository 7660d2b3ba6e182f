"""Which cores and which node to use, as pure functions of a topology.

Nothing here knows what else runs on the machine, so no core is ever preferred to an equal one: every process would
prefer the same. Threads get a set of equal cores, within which the kernel balances them, and workers get a core each
only when they fill that set.
"""

from dataclasses import dataclass
from itertools import groupby

from .topology import Core, Cpus, Topology, cpus_of

# On fewer cores, a thread could not get out of the way of the threads that it starts, nor of another process.
_LEAST_CORES = 2


@dataclass(frozen=True)
class Placement:
    threads: int = 0  # of the CPU backend
    cpus: Cpus = frozenset()  # for the thread that drives the device, and those that it starts; empty is anywhere
    cores: tuple[Cpus, ...] = ()  # one for each of `threads`, or none
    node: int | None = None  # for pinned memory

    def describe(self) -> str:
        if not self.threads:
            memory = "any node" if self.node is None else f"node {self.node}, the GPU's"
            return f"the engine on {_cpus_text(self.cpus)}; pinned memory on {memory}"
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        if self.cores:
            return f"{threads}, each on its own core of {_cpus_text(frozenset().union(*self.cores))}"
        return f"{threads} on {_cpus_text(self.cpus)}"


def place_on_cpu(topology: Topology, allowed: Cpus, quota: int, threads: int | None) -> Placement:
    """`quota` is how many of the `allowed` CPUs may be busy at once."""
    cores = topology.cores_within(allowed)
    threads = threads or min(len(cores), quota)
    fast = _fastest(cores)
    chosen = fast if threads <= len(fast) else cores
    if threads == len(chosen) >= _LEAST_CORES and quota >= len(cores):  # a lower quota means that they are shared
        return Placement(threads, cpus_of(fast), tuple(core.cpus for core in chosen))
    return Placement(threads, _unless_all(cpus_of(chosen), allowed))


def place_near_gpu(topology: Topology, allowed: Cpus) -> Placement:
    cores = topology.cores_within(allowed)
    near = [core for core in cores if core.node == topology.gpu_node]
    chosen = _fastest(near if len(near) >= _LEAST_CORES else cores)
    return Placement(cpus=_unless_all(cpus_of(chosen), allowed), node=topology.gpu_node)


def _fastest(cores: list[Core]) -> list[Core]:
    fast = [core for core in cores if not core.is_efficient]
    return fast if len(fast) >= _LEAST_CORES else cores


def _unless_all(cpus: Cpus, allowed: Cpus) -> Cpus:
    return frozenset() if cpus == allowed else cpus


def _cpus_text(cpus: Cpus) -> str:
    runs = [[cpu for _, cpu in run] for _, run in groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)
    return f"CPUs {text}" if cpus else "any CPU"
