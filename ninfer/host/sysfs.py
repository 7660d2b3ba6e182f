"""The topology from the kernel's CPU and node lists, for where there is no hwloc."""

import re
from pathlib import Path

from .topology import Cpus, Topology


def read_topology(pci_address: str | None, root: Path = Path("/sys")) -> Topology:
    """What a container hides is left out."""
    cpus, nodes = root / "devices/system/cpu", root / "devices/system/node"
    online = _cpu_list(cpus / "online")
    capacities = {cpu: _read(cpus / f"cpu{cpu}/cpu_capacity") for cpu in online}
    return Topology.of(
        cores=(_cpu_list(cpus / f"cpu{cpu}/topology/thread_siblings_list") & online | {cpu} for cpu in online),
        nodes={node: _cpu_list(nodes / f"node{node}/cpulist") for node in _cpu_list(nodes / "online")},
        atoms=_cpu_list(root / "devices/cpu_atom/cpus") | _cpu_list(root / "devices/cpu_lowpower/cpus"),
        capacities={cpu: int(text) for cpu, text in capacities.items() if text.isdigit()},
        near_gpu=_cpu_list(root / f"bus/pci/devices/{pci_address}/local_cpulist") if pci_address else frozenset(),
    )


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""


def _cpu_list(file: Path) -> Cpus:
    """Such as 0-3,8."""
    runs = re.findall(r"(\d+)(?:-(\d+))?", _read(file))
    return frozenset(cpu for first, last in runs for cpu in range(int(first), int(last or first) + 1))
