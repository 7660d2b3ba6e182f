"""The limits that Linux control groups put on this process, such as a container's share of cores and memory."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# What versions 2 and 1 call the limit, the usage, and the prefix of the statistics that include subgroups.
_MEMORY_NAMES = [("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")]


class ControlGroups:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def limit_cores(self, cores: int) -> int:
        """Threads beyond the CPU quota would spend it early, and then all wait for the next period."""
        for folder in self._folders("cpu"):
            match _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"):
                case [quota, period]:
                    cores = min(cores, math.ceil(quota / period))
        return cores

    def limit_memory(self, total_bytes: int, free_bytes: int) -> tuple[int, int]:
        for folder in self._folders("memory"):
            for limit_name, usage_name, prefix in _MEMORY_NAMES:
                match _numbers(folder / limit_name, folder / usage_name):
                    case [limit, usage]:
                        used = max(usage - _page_cache_bytes(folder, prefix), 0)
                        total_bytes, free_bytes = min(total_bytes, limit), min(free_bytes, max(limit - used, 0))
        return total_bytes, free_bytes

    def _folders(self, controller: str) -> Iterator[Path]:
        """Every ancestor's limit binds. A container may see its own group as the root, which this reaches too."""
        for line in _read(self._root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = self._root / "sys/fs/cgroup" / (controller if controllers else "")
                group = PurePosixPath(path.lstrip("/"))
                yield from (mount / ancestor for ancestor in (group, *group.parents))


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def _numbers(*files: Path) -> list[int]:
    """Leaves out "max" and -1, which both mean unlimited."""
    return [int(word) for file in files for word in _read(file).split() if word.isdigit()]


def _page_cache_bytes(folder: Path, prefix: str) -> int:
    """It counts as usage, but gives way."""
    statistics = (line.partition(" ") for line in _read(folder / "memory.stat").splitlines())
    return sum(
        int(value) for name, _, value in statistics if name in (f"{prefix}active_file", f"{prefix}inactive_file")
    )
