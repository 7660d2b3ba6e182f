"""The CPU device keeps within its control groups, which are made up here as folders."""

import pytest

from ninfer.backend.control_groups import ControlGroups
from ninfer.backend.device import Device

VERSION_2 = "0::/pod/box\n"
VERSION_1 = "5:cpuset:/other\n4:cpu,cpuacct:/pod/box\n3:memory:/pod/box\n1:name=systemd:/other\n"


@pytest.fixture
def groups(tmp_path):
    def make(memberships, files):
        paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": memberships}
        for path, text in paths.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(str(text))
        return ControlGroups(tmp_path)

    return make


def quota_1(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": 100_000}


QUOTAS = {
    "unlimited": (VERSION_2, {"pod/box/cpu.max": "max 100000\n"}, 16),
    "own-group": (VERSION_2, {"pod/box/cpu.max": "200000 50000\n"}, 4),
    "part-of-a-core": (VERSION_2, {"pod/box/cpu.max": "10000 100000\n"}, 1),
    "above-the-cores": (VERSION_2, {"pod/box/cpu.max": "6400000 100000\n"}, 16),
    "tighter-parent": (VERSION_2, {"pod/box/cpu.max": "800000 100000\n", "pod/cpu.max": "250000 100000\n"}, 3),
    "own-group-as-root": (VERSION_2, {"cpu.max": "200000 100000\n"}, 2),
    "namespace": ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
    "version-1": (VERSION_1, quota_1("pod/box", 500_000) | quota_1("other", 100_000), 5),
    "version-1-unlimited": (VERSION_1, quota_1("pod/box", -1), 16),
}


@pytest.mark.parametrize(("memberships", "files", "cores"), QUOTAS.values(), ids=QUOTAS)
def test_the_tightest_quota_limits_the_cores(groups, memberships, files, cores):
    assert groups(memberships, files).limit_cores(16) == cores


def memory_2(group, limit, usage, statistics=""):
    return {f"{group}/memory.max": limit, f"{group}/memory.current": usage, f"{group}/memory.stat": statistics}


MEMORY_1 = {
    "memory/pod/box/memory.limit_in_bytes": 500,
    "memory/pod/box/memory.usage_in_bytes": 400,
    "memory/pod/box/memory.stat": "active_file 1\ntotal_active_file 30\ntotal_inactive_file 70\n",
    "memory/memory.limit_in_bytes": 2**63 - 4096,
    "memory/memory.usage_in_bytes": 900,
}
LIMITS = {
    "unlimited": (VERSION_2, memory_2("pod/box", "max", 100), (1000, 600)),
    "own-group": (VERSION_2, memory_2("pod/box", 500, 400), (500, 100)),
    "page-cache": (VERSION_2, memory_2(".", 500, 400, "anon 300\nactive_file 30\ninactive_file 70\n"), (500, 200)),
    "over-the-limit": (VERSION_2, memory_2("pod/box", 500, 510), (500, 0)),
    "fuller-host": (VERSION_2, memory_2("pod/box", 900, 100), (900, 600)),
    "fuller-parent": (VERSION_2, memory_2("pod/box", 500, 100) | memory_2("pod", 800, 750), (500, 50)),
    "version-1": (VERSION_1, MEMORY_1, (500, 200)),
}


@pytest.mark.parametrize(("memberships", "files", "total_and_free"), LIMITS.values(), ids=LIMITS)
def test_the_tightest_limit_bounds_the_memory(groups, memberships, files, total_and_free):
    assert groups(memberships, files).limit_memory(1000, 600) == total_and_free


def test_without_control_groups_nothing_is_limited(tmp_path):
    assert ControlGroups(tmp_path).limit_cores(16) == 16
    assert ControlGroups(tmp_path).limit_memory(1000, 600) == (1000, 600)


def test_the_cpu_device_keeps_within_them(groups, monkeypatch):
    limited = groups(VERSION_2, {"cpu.max": "100000 100000"} | memory_2("pod", 500, 400))
    monkeypatch.setattr("ninfer.backend.device.ControlGroups", lambda: limited)
    with Device("cpu") as device, Device("cpu", processors=3) as chosen:
        assert (device.processors, chosen.processors) == (1, 3)
        assert (device.total_bytes, device.free_bytes()) == (500, 100)
