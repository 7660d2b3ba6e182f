"""What the kernel says of real threads and memory, once a placement has been carried out."""

import errno
import mmap
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest

from ninfer.backend.control_groups import ControlGroups
from ninfer.backend.device import Device, Event
from ninfer.backend.memory import Arena
from ninfer.cache.host import HostBlocks, Pinner
from ninfer.engine.options import EngineOptions
from ninfer.engine.request import Sampling, TokenRequest
from ninfer.engine.startup import open_device
from ninfer.errors import RequestError
from ninfer.host import binding, placed_device
from ninfer.host.placed_device import PlacedDevice, place_expert_workers
from ninfer.host.placement import Placement, Workers
from ninfer.host.topology import Topology
from tests.engine.serving import Reply, start


def thread_ids():
    return set(map(int, os.listdir("/proc/self/task")))


def policy_at(address):
    lines = [line.split() for line in Path("/proc/thread-self/numa_maps").read_text().splitlines()]
    return max((int(start, 16), policy) for start, policy, *_ in lines if int(start, 16) <= address)[1]


def threads_policy():
    """Memory with no policy of its own shows that of the thread."""
    return policy_at(np.frombuffer(mmap.mmap(-1, 1), np.uint8).ctypes.data)


def refuse(*_):
    raise OSError(errno.EPERM, os.strerror(errno.EPERM))


@pytest.fixture
def two_cores(monkeypatch):
    pair = sorted(os.sched_getaffinity(0))[:2]
    if len(pair) < 2:
        pytest.skip("needs two CPUs")
    monkeypatch.setattr(placed_device, "read_topology", lambda _: Topology((), None))
    monkeypatch.setattr(ControlGroups, "limit_cores", lambda _, cores: cores)
    with binding.running_on(frozenset(pair)):
        yield pair


@pytest.fixture
def node():
    try:
        first = int(Path("/sys/devices/system/node/has_memory").read_text().split(",")[0].split("-")[0])
        with binding.allocating_on(first):
            pass
        if threads_policy() == "default":
            return first
    except OSError:
        pass
    pytest.skip("memory cannot be bound here")


@pytest.fixture
def as_gpu(monkeypatch, two_cores):
    """Opens the CPU in place of GPU 0, with the placement that is given."""
    open_cpu = Device.__init__

    def pretend(self, which, **_):
        open_cpu(self, "cpu", processors=1)
        self.is_gpu = True

    def open_with(placement, **options):
        monkeypatch.setattr(Device, "__init__", pretend)
        monkeypatch.setattr(placed_device, "place_near_gpu", lambda *_: placement)
        return PlacedDevice(0, **options)

    return open_with


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from tests.models.published import publish
    from tests.models.test_logits import LLAMA

    folder = tmp_path_factory.mktemp("llama")
    publish(folder, LLAMA)
    return folder


def generate(core):
    return Reply(core, TokenRequest(list(range(1, 40)), Sampling(seed=1), max_tokens=4)).finished().tokens


def test_the_worker_is_pinned_and_gives_way_to_the_leader_while_nobody_else_is_bound(two_cores, model, caplog):
    before = thread_ids()
    with caplog.at_level("INFO", "ninfer"), start(model, "cpu", prefix_reuse=False) as core:
        started = thread_ids() - before - {core.inspect(lambda _: threading.get_native_id())}
        (worker,) = (thread for thread in started if len(os.sched_getaffinity(thread)) == 1)
        assert os.sched_getaffinity(0) == core.inspect(lambda _: os.sched_getaffinity(0)) == set(two_cores)
        replies = []
        for taken, free in (two_cores, two_cores[::-1]):
            for thread in started - {worker}:
                os.sched_setaffinity(thread, {taken})
            replies.append(generate(core))
            assert os.sched_getaffinity(worker) == {free}
    assert replies[0] == replies[1]
    assert "2 threads, each on its own core of CPUs" in caplog.text


@pytest.mark.parametrize(("options", "threads"), [({"affinity": False}, 2), ({"threads": 1}, 1), ({"threads": 3}, 3)])
def test_nothing_is_pinned_without_affinity_or_with_another_number_of_threads(two_cores, options, threads):
    before = thread_ids()
    with open_device(EngineOptions(device="cpu", **options)) as device:
        assert [os.sched_getaffinity(thread) for thread in thread_ids() - before] == [set(two_cores)] * threads
        assert device.processors == threads


def test_a_quota_limits_the_threads(two_cores, monkeypatch):
    monkeypatch.setattr(ControlGroups, "limit_cores", lambda *_: 1)
    with PlacedDevice("cpu") as device:
        assert (device.processors, device.placement) == (1, Placement(1))


def test_forbidden_pinning_costs_one_notice(two_cores, model, caplog):
    before = thread_ids()
    with pytest.MonkeyPatch.context() as patch, caplog.at_level("INFO", "ninfer"):
        patch.setattr(os, "sched_setaffinity", refuse)
        with start(model, "cpu", prefix_reuse=False) as core:
            assert len(generate(core)) == 4
            assert all(os.sched_getaffinity(thread) == set(two_cores) for thread in thread_ids() - before)
    (notice,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "threads cannot be pinned to cores (Operation not permitted)" in notice
    assert "2 threads on any CPU" in caplog.text


def test_the_engines_thread_stays_near_the_device(two_cores, model, monkeypatch):
    monkeypatch.setattr(PlacedDevice, "nearby", lambda _: binding.running_on(frozenset(two_cores[1:])))
    with start(model, "cpu", prefix_reuse=False, threads=1) as core:
        assert core.inspect(lambda _: os.sched_getaffinity(0)) == set(two_cores[1:])
        assert os.sched_getaffinity(0) == set(two_cores)


def test_mapped_memory_and_the_host_tier_are_taken_on_the_node(as_gpu, two_cores, node, monkeypatch):
    seen = []
    with as_gpu(Placement(cpus=frozenset(two_cores[1:]), node=node)) as device:

        def note(*_):
            seen.append((os.sched_getaffinity(0), threads_policy()))

        monkeypatch.setattr("ninfer.backend.memory.check", note)
        monkeypatch.setattr("ninfer.backend.transfers.pin", note)
        Arena(device, mapped=True).commit()
        HostBlocks(1, 4096, 1, Pinner(device)).addresses([0])
        Arena(device).commit()
    assert seen == [(set(two_cores[1:]), f"prefer:{node}")] * 2 + [(set(two_cores), "default")]


def test_a_policy_that_the_thread_has_is_kept(node):
    with binding.allocating_on(node):
        with binding.allocating_on(node + 1):
            assert threads_policy() == f"prefer:{node}"
        assert threads_policy() == f"prefer:{node}"
    assert threads_policy() == "default"


def test_a_forbidden_node_costs_one_notice_and_the_thread_is_still_bound(as_gpu, two_cores, caplog):
    with as_gpu(Placement(cpus=frozenset(two_cores[1:]), node=1000)) as device:
        for _ in range(2):
            with device.nearby():
                assert os.sched_getaffinity(0) == set(two_cores[1:])
        assert "pinned memory on any node" in device.describe_placement()[0]
    (notice,) = caplog.messages
    assert "memory cannot be bound to the GPU's node" in notice


def test_a_gpu_is_not_placed_without_affinity(as_gpu, two_cores):
    with as_gpu(Placement(cpus=frozenset(two_cores[1:]), node=0), affinity=False) as device, device.nearby():
        assert (os.sched_getaffinity(0), device.placement) == (set(two_cores), Placement())


def test_a_binding_that_is_refused_later_is_passed_over(as_gpu, two_cores):
    with as_gpu(Placement(cpus=frozenset(two_cores[1:]))) as device, pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "sched_setaffinity", refuse)
        with device.nearby():
            assert os.sched_getaffinity(0) == set(two_cores)


def test_expert_workers_are_placed_and_reported(as_gpu, two_cores):
    with as_gpu(Placement()) as device:
        assert len(device.describe_placement()) == 1
        assert place_expert_workers(device, None) == Workers(1, (frozenset(two_cores[1:]),), spins=True)
        assert device.describe_placement()[1] == f"  workers  1 thread on CPUs {two_cores[1]}"


@pytest.mark.parametrize(
    ("affinity", "engine_is_bound", "notices"), [(False, False, 0), (True, False, 1), (True, True, 1)]
)
def test_expert_workers_that_may_not_be_pinned_still_spin(
    as_gpu, two_cores, caplog, affinity, engine_is_bound, notices
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "sched_setaffinity", refuse)
        with as_gpu(Placement(cpus=frozenset(two_cores[:engine_is_bound])), affinity=affinity) as device:
            assert place_expert_workers(device, None) == Workers(1, spins=True)
            assert device.describe_placement()[1] == "  workers  1 thread on any CPU"
    assert len(caplog.messages) == notices


def test_expert_workers_beside_the_cpu_backend_are_neither_pinned_nor_spinning(two_cores):
    with PlacedDevice("cpu") as device:
        assert place_expert_workers(device, None) == Workers(2)


@pytest.mark.parametrize("mode", ["spin", "yield", "blocking", "auto"])
def test_every_way_to_wait_finishes_the_work(backend, mode):
    with open_device(EngineOptions(device=backend, cuda_sync=mode)) as device:
        arena = Arena(device)
        tensor = arena.reserve((1 << 20,), np.uint8)
        arena.commit()
        first = Event(device).record()
        tensor.fill_bytes(7)
        (second := Event(device).record()).wait()
        assert second.seconds_since(first) >= 0
        assert (tensor.download() == 7).all()


def test_an_unknown_way_to_wait_is_refused():
    with pytest.raises(RequestError, match="cuda_sync must be one of"):
        EngineOptions(cuda_sync="nap")


def test_only_a_gpu_has_a_pci_address_and_it_is_spelled_as_in_sysfs(backend):
    with Device(backend) as device:
        assert (
            bool(re.fullmatch(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.\d", device.pci_address or "")) == device.is_gpu
        )
