"""Made-up machines, as hwloc's synthetic descriptions and as the sysfs trees that Linux would give them."""

from dataclasses import dataclass, field

import pytest

from ninfer.host import sysfs

GPU = "0000:c1:00.0"


@dataclass(frozen=True)
class Machine:
    synthetic: str
    cores: list[list[int]]
    nodes: list[list[int]]
    near_gpu: list[int]
    atoms: list[int] = field(default_factory=list)
    capacities: dict[int, int] = field(default_factory=dict)

    @property
    def cpus(self):
        return frozenset(cpu for core in self.cores for cpu in core)


# As on a Xeon, the second threads of all cores are numbered after the first.
TWO_SOCKETS = Machine(
    "pack:2 [numa] core:4 pu:2(indexes=0,8,1,9,2,10,3,11,4,12,5,13,6,14,7,15)",
    cores=[[core, core + 8] for core in range(8)],
    nodes=[[0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]],
    near_gpu=[4, 5, 6, 7, 12, 13, 14, 15],
)
# Four performance cores of two threads, and four efficiency cores of one.
INTEL_HYBRID = Machine(
    "pack:1 [numa] core:8 pu:2(indexes=0,1,2,3,4,5,6,7,8,12,9,13,10,14,11,15)",
    cores=[[0, 1], [2, 3], [4, 5], [6, 7], [8], [9], [10], [11]],
    nodes=[list(range(12))],
    near_gpu=list(range(12)),
    atoms=[8, 9, 10, 11],
)
# The slow cores come first, and one fast core clocks a little higher than the rest.
ARM_HYBRID = Machine(
    "pack:1 [numa] core:6 pu:1",
    cores=[[core] for core in range(6)],
    nodes=[list(range(6))],
    near_gpu=list(range(6)),
    capacities={0: 718, 1: 718, 2: 718, 3: 997, 4: 997, 5: 1024},
)


def write_sysfs(machine, root):
    def write(name, text):
        (root / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "sys" / name).write_text(f"{text}\n")

    def write_set(list_name, mask_name, cpus):
        write(list_name, ",".join(map(str, cpus)))
        write(mask_name, f"{sum(1 << cpu for cpu in cpus):08x}")

    write("devices/system/cpu/online", f"0-{max(machine.cpus)}")
    write("devices/system/node/online", f"0-{len(machine.nodes) - 1}")
    for node, cpus in enumerate(machine.nodes):
        write_set(f"devices/system/node/node{node}/cpulist", f"devices/system/node/node{node}/cpumap", cpus)
    for index, core in enumerate(machine.cores):
        package = next(cpus for cpus in machine.nodes if core[0] in cpus)
        for folder in (f"devices/system/cpu/cpu{cpu}/topology" for cpu in core):
            write_set(f"{folder}/thread_siblings_list", f"{folder}/core_cpus", core)
            write_set(f"{folder}/package_cpus_list", f"{folder}/package_cpus", package)
            write(f"{folder}/core_id", index)
            write(f"{folder}/physical_package_id", machine.nodes.index(package))
    for cpu, capacity in machine.capacities.items():
        write(f"devices/system/cpu/cpu{cpu}/cpu_capacity", capacity)
    if machine.atoms:
        write("devices/cpu_atom/cpus", f"{machine.atoms[0]}-{machine.atoms[-1]}")
        write("devices/cpu_core/cpus", f"0-{machine.atoms[0] - 1}")
    for address, cpus in (("0000:01:00.0", machine.nodes[0]), (GPU, machine.near_gpu)):
        folder = f"bus/pci/devices/{address}"
        write_set(f"{folder}/local_cpulist", f"{folder}/local_cpus", cpus)
        write(f"{folder}/class", "0x030200")
        write(f"{folder}/vendor", "0x10de")
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/hwloc-nofile-info").write_text("Architecture: x86_64\n")  # stands for uname
    (root / "proc/cpuinfo").write_text("".join(f"processor\t: {cpu}\n\n" for cpu in sorted(machine.cpus)))


def from_sysfs(machine, root):
    write_sysfs(machine, root)
    return sysfs.read_topology(GPU, root / "sys")


def from_hwloc_on_sysfs(machine, root):
    hwloc = pytest.importorskip("ninfer.host.hwloc")
    write_sysfs(machine, root)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HWLOC_FSROOT", str(root))
        patch.setenv("HWLOC_COMPONENTS", "linux,stop")  # the others would ask the real processor
        return hwloc.read_topology(GPU)


def from_synthetic(machine, root):
    """A description has only equal cores and no PCI devices, so those are added through hwloc's XML."""
    hwloc = pytest.importorskip("ninfer.host.hwloc")
    from xml.etree import ElementTree

    import pyhwloc
    from pyhwloc.bitmap import Bitmap
    from pyhwloc.topology import TypeFilter

    with pyhwloc.from_synthetic(machine.synthetic) as made:
        made.restrict(Bitmap.from_sched_set(set(machine.cpus)), 0)
        kinds = made.get_cpukinds()
        if machine.atoms:
            kinds.register(Bitmap.from_sched_set(set(machine.atoms)), 0, {"CoreType": "IntelAtom"})
            kinds.register(Bitmap.from_sched_set(set(machine.cpus) - set(machine.atoms)), 1, {"CoreType": "IntelCore"})
        for capacity in set(machine.capacities.values()):
            cpus = {cpu for cpu in machine.cpus if machine.capacities[cpu] == capacity}
            kinds.register(Bitmap.from_sched_set(cpus), capacity, {"LinuxCapacity": str(capacity)})
        tree = ElementTree.fromstring(made.export_xml_buffer())
    near = sum(1 << cpu for cpu in machine.near_gpu)
    holder = next(each for each in tree.iter("object") if int(each.get("cpuset"), 16) == near)
    ElementTree.SubElement(
        holder, "object", type="PCIDev", pci_busid=GPU, pci_type="0302 [10de:2330] [0000:0000] a1 00"
    )
    text = ElementTree.tostring(tree, "unicode").replace("><", ">\n<").replace(" />", "/>")
    with pyhwloc.from_xml_buffer(text).set_io_types_filter(TypeFilter.KEEP_ALL) as loaded:
        return hwloc.topology_of(loaded, GPU)


READERS = [from_sysfs, from_hwloc_on_sysfs, from_synthetic]
