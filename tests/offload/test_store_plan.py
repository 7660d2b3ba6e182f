import logging
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from ninfer.backend.device import Device
from ninfer.errors import DeviceError, RequestError
from ninfer.offload import store_plan
from ninfer.offload.store import open_store
from ninfer.offload.store_plan import file_system, free_memory, plan_store

GIB = 1 << 30
LARGE = [2_764_800] * 48, 512  # 63.28 GiB


@pytest.fixture
def machine(monkeypatch, tmp_path):
    machine = SimpleNamespace(memory=128 * GIB, disk=500 * GIB, kinds={})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(store_plan, "free_memory", lambda: machine.memory)
    monkeypatch.setattr(store_plan, "file_system", lambda folder: machine.kinds.get(folder, "ext4"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=machine.disk))
    return machine


@pytest.mark.parametrize("capacity", [None, 2_764_800 * 48 * 512, 1000 * GIB])
def test_with_enough_memory_the_disk_does_not_matter(machine, capacity):
    machine.disk = 0
    plan = plan_store(*LARGE, capacity, "/dev/null/nowhere")
    assert (plan.host_bytes, plan.disk_bytes, plan.folder, plan.notices) == (2_764_800 * 48 * 512, 0, None, ())


def test_short_memory_brings_in_the_disk_with_one_notice(machine, tmp_path):
    machine.memory = 40 * GIB
    plan = plan_store(*LARGE, reserved=8 * GIB)
    assert 28 * GIB - 2_764_800 < plan.host_bytes <= 28 * GIB
    assert (plan.folder, plan.disk_bytes) == (tmp_path, 2_764_800 * 48 * 512)
    (notice,) = plan.notices
    assert "63.28 GiB" in notice and "28.00 GiB" in notice and str(tmp_path) in notice


def test_a_capacity_is_kept_to_without_a_notice_and_planning_makes_nothing(machine, tmp_path):
    plan = plan_store(*LARGE, 10 * GIB, tmp_path / "a" / "b")
    assert 10 * GIB - 2_764_800 < plan.host_bytes <= 10 * GIB and not plan.notices
    assert plan.folder == tmp_path / "a" / "b" and not list(tmp_path.iterdir())


def test_the_notice_comes_when_the_store_opens(machine, caplog):
    machine.memory = 50_000
    plan = plan_store([4096] * 8, 4)
    assert not caplog.records
    with Device("cpu") as device:
        open_store(device, plan).close()
    assert [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING] == [*plan.notices]
    assert len(plan.notices) == 1


@pytest.mark.parametrize(
    ("memory", "disk", "capacity", "folder", "error", "words"),
    [
        (2, 500, None, None, DeviceError, r"at least 2.64 GiB .* 2.00 GiB is free.*--quantize"),
        (32, 50, None, None, DeviceError, r"63.28 GiB of disk.* has 50.00 GiB free.*--expert-folder"),
        (32, 50, None, ".", RequestError, r"--expert-folder .* has 50.00 GiB free.*63.28 GiB"),
        (32, 500, None, "/dev/null/x", RequestError, r"--expert-folder /dev/null/x is not a folder"),
        (32, 500, 40 * GIB, None, RequestError, r"--host-expert-capacity 40.00 GiB exceeds the 32.00 GiB"),
        (32, 500, 0, None, RequestError, r"--host-expert-capacity .* at least .*2.64 GiB"),
    ],
)
def test_refusals_give_figures_and_flags(machine, memory, disk, capacity, folder, error, words):
    machine.memory, machine.disk = memory * GIB, disk * GIB
    with pytest.raises(error, match=words):
        plan_store(*LARGE, capacity, folder)


@pytest.mark.parametrize("kind", ["tmpfs", "nfs4"])
def test_the_default_folder_is_on_a_local_disk(machine, tmp_path, kind):
    machine.kinds[tmp_path] = kind
    assert plan_store(*LARGE, 10 * GIB).folder == Path("/var/tmp")


def test_a_chosen_folder_in_memory_gets_a_notice(machine, tmp_path):
    machine.kinds[tmp_path] = "tmpfs"
    (notice,) = plan_store(*LARGE, 10 * GIB, tmp_path).notices
    assert "itself in memory" in notice


def test_file_systems_are_recognised():
    assert file_system(Path("/proc/self")) == "proc"


def test_free_memory_is_the_machines_or_the_containers(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    write("proc/meminfo", "MemTotal: 900000 kB\nMemFree: 100 kB\nMemAvailable: 500000 kB\n")
    assert free_memory(tmp_path) == 500_000 * 1024
    write("proc/self/cgroup", "0::/\n")
    write("sys/fs/cgroup/memory.max", "300000000")
    write("sys/fs/cgroup/memory.current", "100000000")
    assert free_memory(tmp_path) == 200_000_000
