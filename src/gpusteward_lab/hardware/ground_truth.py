"""The ground truth about each GPU, read from the simulator's state and not through a library.

Tests and soaks compare what the product reports with it.
"""

from collections.abc import Mapping

import msgspec

from gpusteward_lab.hardware.device_numbers import DeviceNumber
from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.file_tree import CharDevice, FileTree
from gpusteward_lab.hardware.kernel import caps, gpu_nodes, kfd, mig
from gpusteward_lab.hardware.state import BootState, Gpu
from gpusteward_lab.hardware.userspace import nvidia_nodes

_DISABLING_FAULTS = (
    Fault.OFF_BUS,
    Fault.HANG,
    Fault.COMPUTE_BROKEN,
    Fault.COMPUTE_STALLED,
    Fault.VERSION_MISMATCH,
    Fault.LIBRARY_MISSING,
    Fault.XID,
    Fault.ECC,
    Fault.WEDGED,
    Fault.NO_KFD,
    Fault.FIRMWARE_MISSING,
    Fault.REMAP_FAILED,
    Fault.FABRIC_DOWN,
)


class GpuTruth(msgspec.Struct, frozen=True):
    """The ground truth about one GPU."""

    driver: str
    parts: int  # its MIG instances, compute partitions or VFs; 1 if it is whole
    setup: str  # differs after anything that no workload would survive
    usable: bool
    launches: int
    instances: frozenset[int] = frozenset()  # a number for each MIG instance that is never reused
    address: str = ""


class GroundTruth(msgspec.Struct, frozen=True):
    """The ground truth about a machine at one moment."""

    boot: str  # the boot id
    writes: int  # in the journal
    gpus: tuple[GpuTruth, ...]


def of_gpu(boot: BootState, tree: FileTree, gpu: Gpu, launches: int) -> GpuTruth:
    address, vfs = gpu.address, list(boot.vfs(gpu.address))
    partitions = [device for device in gpu.drm if device.active] if gpu.partition else []
    instances = frozenset(instance.serial for instance in gpu.instances)
    setup = boot.bindings.get(address), boot.resets[address], gpu.partition, gpu.mig, len(vfs)
    kfd_stops = boot.kfd_stops if gpu.driver == "amdgpu" else 0
    parts = len(instances) if gpu.mig else len(vfs or partitions) or 1
    works = usable(boot, tree, gpu)
    return GpuTruth(
        gpu.driver or "", parts, repr((setup, kfd_stops)), works, launches, instances, address
    )


def usable(boot: BootState, tree: FileTree, gpu: Gpu) -> bool:
    """Return whether a workload that is given this GPU's device nodes would work now.

    A workload may be any user's, except that a VM's runtime gives it its nodes.
    """
    if nodes := gpu_nodes.vm_nodes(boot, gpu):
        return not boot.has(Fault.OFF_BUS, gpu) and _can_open(tree, "", nodes, 0)
    if gpu.driver != gpu.model.driver or any(boot.has(fault, gpu) for fault in _DISABLING_FAULTS):
        return False
    if gpu.driver == "amdgpu" and kfd.is_locked(boot):
        return False
    nodes = gpu_nodes.compute_nodes(boot, gpu)
    if gpu.driver != "nvidia":
        return _can_open(tree, "", nodes, 0o006)
    root = boot.nvidia_root
    if boot.installed(root) != "compute" or "nvidia_uvm" not in boot.modules:
        return False
    if gpu.mig and not mig.devices(gpu):
        return False
    for minor, name in enumerate(nvidia_nodes.UVM):
        nodes[f"/dev/{name}"] = DeviceNumber(boot.majors.uvm, minor)
    read_only = {path: nodes.pop(path) for path in list(nodes) if caps.NODE_PREFIX in path}
    return _can_open(tree, root, nodes, 0o006) and _can_open(tree, root, read_only, 0o004)


def _can_open(tree: FileTree, root: str, nodes: Mapping[str, DeviceNumber], rights: int) -> bool:
    """Return whether these nodes exist with the right numbers and these permission bits."""
    try:
        actual = [(tree.lookup(root + path)[1], number) for path, number in nodes.items()]
    except OSError:
        return False
    return all(
        isinstance(node, CharDevice)
        and (node.major, node.minor) == number
        and node.permissions & rights == rights
        for node, number in actual
    )
