"""How much host memory and disk the experts take, settled before any of them is loaded."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..backend.control_groups import ControlGroups
from ..errors import DeviceError, RequestError
from ..host.extents import DIRECT_ALIGNMENT
from ..sizes import size_text

_MOST_HEADROOM = 4 << 30  # for the rest of this process, its workers, and the checkpoint's pages as they are read
_IN_MEMORY = ("tmpfs", "ramfs")
_REMOTE = ("nfs", "nfs4", "cifs", "smb3", "ceph", "lustre", "fuse.sshfs")


@dataclass(frozen=True)
class StorePlan:
    expert_bytes: tuple[int, ...]  # of one expert, for each layer
    expert_count: int  # in a layer
    folder: Path | None = None  # None if host memory holds them all
    host_slots: int = 0  # with a folder, how many it has room for
    notices: tuple[str, ...] = ()  # to be logged if this plan is carried out

    @property
    def experts(self) -> int:
        return len(self.expert_bytes) * self.expert_count

    @property
    def padded_bytes(self) -> list[int]:
        """Of one expert on disk, for each layer."""
        return [-(-nbytes // DIRECT_ALIGNMENT) * DIRECT_ALIGNMENT for nbytes in self.expert_bytes]

    @property
    def slot_bytes(self) -> int:
        return max(self.padded_bytes)

    @property
    def transit_slots(self) -> int:
        """The host slots that are kept for loans: two layers, so that a prefill can read ahead, or else one."""
        return self.expert_count * (2 if self.host_slots >= 4 * self.expert_count else 1)

    @property
    def host_bytes(self) -> int:
        return self.host_slots * self.slot_bytes if self.folder else sum(self.expert_bytes) * self.expert_count

    @property
    def least_host_bytes(self) -> int:
        """A layer for a step's misses and a layer for loans, so that neither ever waits for the other."""
        return min(2 * self.slot_bytes, sum(self.expert_bytes)) * self.expert_count

    @property
    def disk_bytes(self) -> int:
        """The file has every expert, so that dropping one from host memory writes nothing."""
        return sum(self.padded_bytes) * self.expert_count if self.folder else 0


def plan_store(
    expert_bytes: Sequence[int],
    expert_count: int,
    capacity: int | None = None,
    folder: str | os.PathLike[str] | None = None,
    *,
    reserved: int = 0,
) -> StorePlan:
    """Changes nothing and logs nothing. `reserved` is the host memory that the rest of the engine has yet to take.

    Raises RequestError for an option that cannot be met, and DeviceError if the machine is too small.
    """
    whole = StorePlan(tuple(expert_bytes), expert_count)
    free = max(free_memory() - reserved, 0)
    room = _automatic_room(whole, free) if capacity is None else _asked_room(whole, free, capacity)
    if room >= whole.host_bytes:
        return whole
    plan = replace(whole, folder=Path(), host_slots=room // whole.slot_bytes)
    chosen = choose_folder(folder, plan.disk_bytes)
    notices = []
    if capacity is None:
        notices.append(
            f"The experts take {size_text(whole.host_bytes)} and only {size_text(room)} of host memory can be spared, "
            f"so the rest are read from a file in {chosen}. --expert-folder chooses the disk"
        )
    if file_system(_nearest(chosen)) in _IN_MEMORY:
        notices.append(f"--expert-folder {chosen} is itself in memory, so it saves none")
    return replace(plan, folder=chosen, notices=tuple(notices))


def choose_folder(folder: str | os.PathLike[str] | None, nbytes: int) -> Path:
    chosen, faults = find_folder(folder, nbytes)
    if chosen:
        return chosen
    if folder is not None:
        message = f"--expert-folder {faults}, and the experts need {size_text(nbytes)} of disk"
        raise RequestError(f"{message}. Choose another, or keep them all in host memory", "expert_folder")
    raise DeviceError(
        f"the experts do not fit in host memory, so they need {size_text(nbytes)} of disk, but {faults}. "
        "Try --expert-folder, a larger --host-expert-capacity, or --quantize nvfp4 or int4"
    )


def find_folder(asked: str | os.PathLike[str] | None, nbytes: int) -> tuple[Path | None, str]:
    """The one that is asked for, or the first of the usual ones, with so much room. Otherwise, what is wrong."""
    if asked is not None:
        folder = Path(os.path.abspath(os.path.expanduser(asked)))
        return (None, f"{folder} {fault}") if (fault := _fault(folder, nbytes)) else (folder, "")
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    faults = []
    for folder in dict.fromkeys(Path(name) for name in (cache, "/var/tmp", _temporary()) if os.path.isabs(name)):
        fault = _fault(folder, nbytes)
        if not fault and (kind := file_system(_nearest(folder))) in _IN_MEMORY + _REMOTE:
            fault = f"is on {kind}"
        if not fault:
            return folder, ""
        faults.append(f"{folder} {fault}")
    return None, "; ".join(faults)


def free_memory(root: Path = Path("/")) -> int:
    """What can be taken without swapping, and within a container's limit."""
    installed = free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for words in _table(root / "proc/meminfo"):
        if words[0] == "MemAvailable:":
            free = int(words[1]) << 10
    return ControlGroups(root).limit_memory(installed, free)[1]


def spare_of(free: int) -> int:
    """What is taken of the free memory unless an option asks for more."""
    return free - min(_MOST_HEADROOM, free // 4)


def file_system(folder: Path) -> str | None:
    device = folder.stat().st_dev
    for words in _table(Path("/proc/self/mountinfo")):
        if words[2] == f"{os.major(device)}:{os.minor(device)}":
            return words[words.index("-") + 1]
    return None


def _automatic_room(whole: StorePlan, free: int) -> int:
    room = spare_of(free)
    if free < whole.least_host_bytes:
        raise DeviceError(
            f"the experts need at least {size_text(whole.least_host_bytes)} of host memory, even with the rest of "
            f"their {size_text(whole.host_bytes)} on disk, and {size_text(free)} is free. Try a smaller "
            "--host-cache-capacity, --quantize nvfp4 or int4, or more memory for the container"
        )
    return max(room, whole.least_host_bytes)


def _asked_room(whole: StorePlan, free: int, capacity: int) -> int:
    asked = f"--host-expert-capacity {size_text(capacity)}"
    if capacity < (least := whole.least_host_bytes):
        message = f"{asked} is too small: this model needs at least {least} bytes ({size_text(least)}), for two layers"
        raise RequestError(message, "host_expert_capacity")
    if min(capacity, whole.host_bytes) > free:
        message = f"{asked} exceeds the {size_text(free)} of host memory that is free. Lower it, or leave it out"
        raise RequestError(message, "host_expert_capacity")
    return capacity


def _temporary() -> str:
    try:
        return tempfile.gettempdir()
    except OSError:  # none can be written
        return ""


def _fault(folder: Path, nbytes: int) -> str | None:
    nearest = _nearest(folder)
    if not nearest.is_dir():
        return "is not a folder"
    if not os.access(nearest, os.W_OK | os.X_OK):
        return "cannot be written"
    free = shutil.disk_usage(nearest).free
    return f"has {size_text(free)} free" if free < nbytes else None


def _nearest(folder: Path) -> Path:
    """Itself, or the ancestor in which it would be made."""
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))


def _table(file: Path) -> list[list[str]]:
    try:
        return [line.split() for line in file.read_text(errors="replace").splitlines() if line]
    except OSError:
        return []
