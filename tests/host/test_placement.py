"""Reading topologies and choosing placements. The cases that use hwloc need Python 3.12."""

import os
import sys
from dataclasses import replace

import pytest

from ninfer.host import placed_device, sysfs
from ninfer.host.placement import Placement, Workers, place_near_gpu, place_on_cpu, place_with_workers
from ninfer.host.topology import Core, Topology

from .machines import ARM_HYBRID, INTEL_HYBRID, READERS, TWO_SOCKETS


@pytest.fixture(params=READERS)
def read(request, tmp_path):
    return lambda machine: request.param(machine, tmp_path)


def cpus(*numbers):
    return frozenset(numbers)


def cores_of(placement):
    return [sorted(core) for core in placement.cores]


@pytest.mark.parametrize(
    ("machine", "nodes", "efficient", "gpu_node"),
    [
        (TWO_SOCKETS, [0, 0, 0, 0, 1, 1, 1, 1], [], 1),
        (replace(TWO_SOCKETS, near_gpu=TWO_SOCKETS.nodes[0]), [0, 0, 0, 0, 1, 1, 1, 1], [], 0),
        (replace(TWO_SOCKETS, near_gpu=list(range(16))), [0, 0, 0, 0, 1, 1, 1, 1], [], None),
        (INTEL_HYBRID, [0] * 8, [8, 9, 10, 11], None),
        (ARM_HYBRID, [0] * 6, [0, 1, 2], None),
    ],
)
def test_every_reader_finds_the_machine(read, machine, nodes, efficient, gpu_node):
    topology = read(machine)
    assert [sorted(core.cpus) for core in topology.cores] == machine.cores
    assert [core.node for core in topology.cores] == nodes
    assert [min(core.cpus) for core in topology.cores if core.is_efficient] == efficient
    assert topology.gpu_node == gpu_node


def test_the_readers_agree_on_this_machine():
    hwloc = pytest.importorskip("ninfer.host.hwloc")
    before = os.sched_getaffinity(0)
    devices = sorted(os.listdir("/sys/bus/pci/devices")) if os.path.isdir("/sys/bus/pci/devices") else []
    for address in (None, "ffff:ff:1f.7"):
        found, listed = hwloc.read_topology(address), sysfs.read_topology(address)
        assert found.cores_within(frozenset(before)) == listed.cores_within(frozenset(before))
        assert found.gpu_node is listed.gpu_node is None
    assert all(hwloc.read_topology(each).gpu_node in (None, sysfs.read_topology(each).gpu_node) for each in devices[:2])
    assert os.sched_getaffinity(0) == before


def test_hwloc_is_preferred_and_its_failure_is_survived(monkeypatch):
    hwloc = pytest.importorskip("ninfer.host.hwloc")
    monkeypatch.setattr(hwloc, "topology_of", lambda *_: "from hwloc")
    assert placed_device.read_topology(None) == "from hwloc"
    monkeypatch.setattr(hwloc, "topology_of", lambda *_: 1 / 0)
    assert placed_device.read_topology(None) == sysfs.read_topology(None)


def test_the_kernels_lists_stand_in_for_hwloc(monkeypatch):
    monkeypatch.setitem(sys.modules, "ninfer.host.hwloc", None)
    monkeypatch.delattr("ninfer.host.hwloc", raising=False)
    monkeypatch.setattr(sysfs, "read_topology", lambda address: f"lists for {address}")
    assert placed_device.read_topology("0000:01:00.0") == "lists for 0000:01:00.0"


def test_without_sysfs_every_cpu_is_a_core(tmp_path):
    topology = sysfs.read_topology("0000:01:00.0", tmp_path)
    assert cores_of(place_on_cpu(topology, cpus(2, 3, 5), 3, None)) == [[2], [3], [5]]
    assert place_near_gpu(topology, cpus(2, 3, 5)) == Placement()


def test_each_physical_core_gets_one_worker(read):
    placement = place_on_cpu(read(TWO_SOCKETS), TWO_SOCKETS.cpus, 16, None)
    assert (placement.threads, cores_of(placement), placement.node) == (8, TWO_SOCKETS.cores, None)
    assert placement.describe() == "8 threads, each on its own core of CPUs 0-15"


def test_a_cpu_set_is_kept_to_even_where_it_splits_cores(read):
    placement = place_on_cpu(read(TWO_SOCKETS), cpus(2, 3, 10, 13), 4, None)
    assert (placement.threads, cores_of(placement)) == (3, [[2, 10], [3], [13]])
    assert placement.describe() == "3 threads, each on its own core of CPUs 2-3,10,13"


def test_threads_that_do_not_fill_the_cores_are_not_tied_to_any(read):
    topology = read(TWO_SOCKETS)
    assert place_on_cpu(topology, TWO_SOCKETS.cpus, 3, None) == Placement(3)
    assert place_on_cpu(topology, TWO_SOCKETS.cpus, 3, 8) == Placement(8)
    assert place_on_cpu(topology, cpus(0, 8), 2, None) == Placement(1)
    for threads in (1, 4, 7, 9, 100):
        assert place_on_cpu(topology, TWO_SOCKETS.cpus, 16, threads) == Placement(threads)
    assert Placement(1).describe() == "1 thread on any CPU"


@pytest.mark.parametrize(("machine", "fast"), [(INTEL_HYBRID, slice(0, 4)), (ARM_HYBRID, slice(3, 6))])
def test_performance_cores_come_first(read, machine, fast):
    topology, count = read(machine), len(machine.cores[fast])
    fast_cpus = frozenset(cpu for core in machine.cores[fast] for cpu in core)

    def place(threads, quota=100):
        return place_on_cpu(topology, machine.cpus, quota, threads)

    assert (cores_of(place(None)), place(None).cpus) == (machine.cores, fast_cpus)
    assert (cores_of(place(count)), place(count).cpus) == (machine.cores[fast], fast_cpus)
    assert place(2) == Placement(2, fast_cpus)
    assert place(None, quota=count) == Placement(count, fast_cpus)
    assert place(count + 1) == Placement(count + 1)
    assert place_near_gpu(topology, machine.cpus) == Placement(cpus=fast_cpus)


def test_efficiency_cores_serve_where_the_others_are_out_of_reach(read):
    topology = read(INTEL_HYBRID)
    assert cores_of(place_on_cpu(topology, cpus(9, 10), 2, None)) == [[9], [10]]
    assert place_on_cpu(topology, cpus(0, 1, 9, 10), 4, 1) == Placement(1)


def test_the_engine_and_its_memory_go_to_the_gpus_node(read):
    topology = read(TWO_SOCKETS)
    placement = place_near_gpu(topology, TWO_SOCKETS.cpus)
    assert placement.describe() == "the engine on CPUs 4-7,12-15; pinned memory on node 1, the GPU's"
    assert place_near_gpu(topology, cpus(0, 1, 6, 7)) == Placement(cpus=cpus(6, 7), node=1)
    for too_few in (cpus(0, 1, 2), cpus(0, 1, 7, 15)):
        assert place_near_gpu(topology, too_few) == Placement(node=1)


def machine_of(*sockets, gpu_node=None):
    """Each socket is a count of cores, which have one thread each."""
    nodes = [node for node, count in enumerate(sockets) for _ in range(count)]
    topology = Topology(tuple(Core(cpus(cpu), node) for cpu, node in enumerate(nodes)), gpu_node)
    return topology, frozenset(range(len(nodes)))


def test_expert_workers_take_the_gpus_socket_but_for_one_core(read):
    placement = place_with_workers(read(TWO_SOCKETS), TWO_SOCKETS.cpus, 16, None)
    assert (cores_of(placement.workers), placement.workers.spins) == (TWO_SOCKETS.cores[5:], True)
    assert (sorted(placement.cpus), placement.node) == (TWO_SOCKETS.near_gpu, 1)
    assert placement.workers.describe() == "3 threads, each on its own core of CPUs 5-7,13-15"


@pytest.mark.parametrize(("machine", "taken"), [(INTEL_HYBRID, slice(1, 4)), (ARM_HYBRID, slice(4, 6))])
def test_expert_workers_leave_out_efficient_cores_unless_asked(read, machine, taken):
    topology = read(machine)
    assert cores_of(place_with_workers(topology, machine.cpus, 100, None).workers) == machine.cores[taken]
    assert place_with_workers(topology, machine.cpus, 100, 5).workers == Workers(5, (machine.cpus,) * 5, spins=True)


def test_the_engine_keeps_two_cores_of_a_large_socket_to_itself():
    placement = place_with_workers(*machine_of(16, 16, gpu_node=1), 32, None)
    assert (placement.cpus, cores_of(placement.workers)) == (cpus(16, 17), [[cpu] for cpu in range(18, 32)])


def test_the_server_needs_no_fast_core_where_there_are_efficient_ones():
    topology = Topology(tuple(Core(cpus(cpu), is_efficient=cpu >= 8) for cpu in range(24)), None)
    placement = place_with_workers(topology, frozenset(range(24)), 24, None)
    assert (placement.cpus, cores_of(placement.workers)) == (frozenset(range(8)), [[cpu] for cpu in range(1, 8)])


@pytest.mark.parametrize(
    ("threads", "count", "where"), [(None, 32, range(64)), (8, 8, range(64)), (64, 64, range(128))]
)
def test_expert_workers_that_do_not_fill_a_socket_share_a_set(threads, count, where):
    placement = place_with_workers(*machine_of(64, 64, gpu_node=0), 128, threads)
    assert placement == Placement(0, frozenset(range(64)), (), 0, Workers(count, (frozenset(where),) * count, True))


def test_expert_workers_keep_to_a_cpu_set(read):
    topology = read(TWO_SOCKETS)
    assert cores_of(place_with_workers(topology, cpus(0, 1, 5, 6, 7, 15), 6, None).workers) == [[6], [7, 15]]
    assert cores_of(place_with_workers(topology, cpus(0, 1, 2), 3, None).workers) == [[1], [2]]
    assert place_with_workers(topology, cpus(3), 1, None).workers == Workers(1, (cpus(3),), spins=False)


@pytest.mark.parametrize(
    ("quota", "threads", "count", "spins"),
    [(8, None, 6, True), (3, None, 1, True), (2, None, 1, False), (8, 7, 7, False), (16, 16, 16, False)],
)
def test_expert_workers_never_spin_past_a_quota_or_on_the_engines_cpu(quota, threads, count, spins):
    topology, allowed = machine_of(16)
    workers = place_with_workers(topology, allowed, quota, threads).workers
    assert workers == Workers(count, (allowed,) * count, spins)
    assert workers.describe().endswith("on CPUs 0-15" if spins else "with too little CPU time to spin")
