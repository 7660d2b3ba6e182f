"""Which cores and which node to use, as pure functions of a topology.

Nothing here knows what else runs on the machine, so no core is ever preferred to an equal one: every process would
prefer the same. Threads get a set of equal cores, within which the kernel balances them, and workers get a core each
only when they fill that set.
"""

from dataclasses import dataclass, replace
from itertools import groupby

from .topology import Core, Cpus, Topology, cpus_of

# On fewer cores, a thread could not get out of the way of the threads that it starts, nor of another process.
_LEAST_CORES = 2
# The engine's thread, which spins while it waits for the GPU, and the server.
_OTHER_BUSY_THREADS = 2
# Up to so many cores, one more worker matters more than a core for the server.
_FEW_CORES = 4
# An expert has only some dozens of tiles to hand out, and this many cores use up any socket's memory bandwidth.
_MOST_WORKERS = 32


@dataclass(frozen=True)
class Workers:
    """The threads that compute offloaded experts."""

    threads: int
    cores: tuple[Cpus, ...] = ()  # where each may run; with none, anywhere
    spins: bool = False  # while steps are running

    def describe(self) -> str:
        text = _threads_text(self.threads, frozenset().union(*self.cores), len(set(self.cores)) > 1)
        return text if self.spins else f"{text}, with too little CPU time to spin"


@dataclass(frozen=True)
class Placement:
    threads: int = 0  # of the CPU backend
    cpus: Cpus = frozenset()  # for the thread that drives the device, and those that it starts; empty is anywhere
    cores: tuple[Cpus, ...] = ()  # one for each of `threads`, or none
    node: int | None = None  # for pinned memory
    workers: Workers | None = None  # beside a GPU, if experts are offloaded

    def describe(self) -> str:
        if not self.threads:
            memory = "any node" if self.node is None else f"node {self.node}, the GPU's"
            return f"the engine on {_cpus_text(self.cpus)}; pinned memory on {memory}"
        return _threads_text(self.threads, frozenset().union(*self.cores) or self.cpus, bool(self.cores))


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
    chosen = _fastest(_nearest(topology.cores_within(allowed), topology.gpu_node))
    return Placement(cpus=_unless_all(cpus_of(chosen), allowed), node=topology.gpu_node)


def place_with_workers(topology: Topology, allowed: Cpus, quota: int, threads: int | None) -> Placement:
    """The engine near the GPU, and the expert workers beside it.

    A plea lasts tens of microseconds and ends with its slowest tile. So unless `threads` asks for more, the workers
    leave out efficient cores, and the other socket, whose cores would reach the experts through the link between them.
    """
    engine = place_near_gpu(topology, allowed)
    cores = topology.cores_within(allowed)
    near = _nearest(cores, topology.gpu_node)
    fast = _fastest(near)
    server_needs_a_core = _FEW_CORES < len(fast) == len(near)
    room = len(fast) - 1 - server_needs_a_core
    # Spinning past a quota would stop the whole container for the rest of the period.
    affordable = quota - _OTHER_BUSY_THREADS if quota < len(allowed) else len(allowed) - 1
    threads = threads or max(1, min(room, affordable, _MOST_WORKERS))
    spins = threads <= affordable

    if room <= threads < len(fast) and quota >= len(cores):  # a lower quota means that they are shared
        left, taken = fast[:-threads], fast[-threads:]
        workers = Workers(threads, tuple(core.cpus for core in taken), spins)
        return replace(engine, cpus=cpus_of(left) if len(left) >= _LEAST_CORES else engine.cpus, workers=workers)
    roomy = next((choice for choice in (fast, near) if threads < len(choice)), cores)
    return replace(engine, workers=Workers(threads, (cpus_of(roomy),) * threads, spins))


def _nearest(cores: list[Core], node: int | None) -> list[Core]:
    near = [core for core in cores if core.node == node]
    return near if len(near) >= _LEAST_CORES else cores


def _fastest(cores: list[Core]) -> list[Core]:
    fast = [core for core in cores if not core.is_efficient]
    return fast if len(fast) >= _LEAST_CORES else cores


def _unless_all(cpus: Cpus, allowed: Cpus) -> Cpus:
    return frozenset() if cpus == allowed else cpus


def _threads_text(threads: int, cpus: Cpus, has_own_cores: bool) -> str:
    place = ", each on its own core of" if has_own_cores else " on"
    return f"{threads} thread{'s' * (threads > 1)}{place} {_cpus_text(cpus)}"


def _cpus_text(cpus: Cpus) -> str:
    runs = [[cpu for _, cpu in run] for _, run in groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)
    return f"CPUs {text}" if cpus else "any CPU"
