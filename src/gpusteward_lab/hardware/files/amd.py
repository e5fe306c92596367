"""What amdgpu adds to sysfs: its attributes, and the KFD topology."""

import errno
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

from gpusteward_lab.hardware.device_numbers import DeviceNumber
from gpusteward_lab.hardware.faults import ActiveFaults, Fault
from gpusteward_lab.hardware.file_tree import (
    CharDevice,
    File,
    FileTree,
    Folder,
    Inode,
    attribute,
    rw_attribute,
    wo_attribute,
)
from gpusteward_lab.hardware.kernel import amdgpu, amdgpu_isolation, kfd, ras
from gpusteward_lab.hardware.models import MIB, AmdModel
from gpusteward_lab.hardware.pci_topology import domain, split_address
from gpusteward_lab.hardware.state import BootState, Gpu, digest

_KFD = "/sys/devices/virtual/kfd/kfd"
_CPU_LINK, _PCIE, _XGMI = 1, 2, 11
_CORES_PER_SOCKET = 64
_MEMORY_PER_SOCKET = 512 << 30
_SIMDS_PER_CU = 4
_MAX_NODES = 256
_FIRST_GPU_ID = 1000
_FIRST_BAD_PAGE = 0x4_2000
# Every node has these, in this order; a GPU's node has more.
_PROPERTIES = """cpu_cores_count simd_count mem_banks_count caches_count io_links_count
    p2p_links_count cpu_core_id_base simd_id_base max_waves_per_simd lds_size_in_kb gds_size_in_kb
    num_gws wave_front_size array_count simd_arrays_per_engine cu_per_simd_array simd_per_cu
    max_slots_scratch_cu gfx_target_version vendor_id device_id location_id domain drm_render_minor
    hive_id num_sdma_engines num_sdma_xgmi_engines num_sdma_queues_per_engine num_cp_queues"""


@dataclass(frozen=True)
class _KfdNode:
    """A node of KFD's topology: a socket, a GPU or a partition of a GPU."""

    socket: int
    memory: int
    properties: Mapping[str, int]
    gpu: int | None = None


def add(
    tree: FileTree, boot: BootState, faults: ActiveFaults, lock: AbstractContextManager[object]
) -> None:
    nodes = [
        _KfdNode(
            n,
            _MEMORY_PER_SOCKET,
            {"cpu_cores_count": _CORES_PER_SOCKET, "cpu_core_id_base": n * _CORES_PER_SOCKET},
        )
        for n in range(boot.topology.sockets)
    ]
    for gpu in sorted(boot.driven_by("amdgpu"), key=lambda gpu: boot.kfd_serials[gpu.address]):
        assert isinstance(gpu.model, AmdModel)
        folder = f"/sys/bus/pci/devices/{gpu.address}"
        tree.add_attributes(folder, _attributes(gpu, gpu.model))
        if not gpu.model.virtual:  # only the hypervisor resets a VF
            _add_recovery(tree, boot, gpu, lock)
        if gpu.model.integrated:  # it has no EEPROM with its name, and no ECC
            line = f"{gpu.model.device_id:04X},\t{gpu.model.revision:02X},\t{gpu.model.product}"
            tree.add("/usr/share/libdrm/amdgpu.ids", attribute(f"1.0.0\n{line}"))
        else:
            _add_ras(tree, boot, gpu, lock)
        _add_isolation(tree, boot, gpu)
        if gpu.partition:
            tree.folder(folder).entries.update(_mode_files(boot, gpu, gpu.model, faults))
        if gpu.index in faults[Fault.NO_KFD]:
            continue
        # With DRM minors one short, it is the last slot that goes without.
        slots = len(gpu.drm) - (gpu.index in faults[Fault.PARTITION_MISSING])
        nodes += _kfd_nodes(boot, gpu, gpu.model)[:slots]
    tree.add(f"{_KFD}/dev", attribute(f"{boot.majors.kfd}:0"))
    generation = len(nodes) + _MAX_NODES * max(boot.kfd_serials.values(), default=0)
    tree.add(f"{_KFD}/topology/generation_id", attribute(generation))
    for number in range(len(nodes)):
        tree.add(f"{_KFD}/topology/nodes/{number}", Folder(partial(_node_files, number, nodes)))
    _add_processes(tree, boot, nodes)
    tree.add_link("/sys/class/kfd/kfd", _KFD)
    tree.add("/dev/kfd", CharDevice(boot.majors.kfd, 0))


def _attributes(gpu: Gpu, model: AmdModel) -> dict[str, object]:
    identity = {"product_name": model.product, "unique_id": f"{gpu.unique_id:016x}"}
    return {"mem_info_vram_total": model.memory_mib * MIB, **({} if model.integrated else identity)}


def _add_isolation(tree: FileTree, boot: BootState, gpu: Gpu) -> None:
    """Add the isolation attributes. Linux 6.12 has `run_cleaner_shader` even if it does nothing."""
    folder, modes = f"/sys/bus/pci/devices/{gpu.address}", amdgpu_isolation.modes(boot, gpu)
    store = partial(amdgpu_isolation.set_modes, boot, gpu.address)
    tree.add(f"{folder}/enforce_isolation", rw_attribute(" ".join(map(str, modes)), store))
    if amdgpu_isolation.has_cleaner_shader(gpu) or boot.spec.firmware_nps:
        run = wo_attribute(partial(amdgpu_isolation.run_cleaner_shader, boot, gpu.address))
        tree.add(f"{folder}/run_cleaner_shader", replace(run, selector=True))


def _add_processes(tree: FileTree, boot: BootState, nodes: Sequence[_KfdNode]) -> None:
    """Add KFD's folder for each process that computes, with its memory and its queue."""
    for number, node in enumerate(nodes):
        render = DeviceNumber(boot.majors.drm, node.properties.get("drm_render_minor", -1))
        for task, size in boot.allocations(render).items():
            folder, gpu_id = f"{_KFD}/proc/{task.pid}", _FIRST_GPU_ID + number
            tree.add(f"{folder}/vram_{gpu_id}", attribute(size))
            tree.add(f"{folder}/queues/{number}/gpuid", attribute(gpu_id))


def _add_ras(
    tree: FileTree, boot: BootState, gpu: Gpu, lock: AbstractContextManager[object]
) -> None:
    """Add the RAS counters, which are computed at each read.

    A reset, or the end of a process, changes them without a new tree.
    """

    def counts() -> str:
        with lock:
            # The read wakes nothing. Registers without power are all ones, which means an error.
            boot.sleeping_reads[gpu.address] += boot.has(Fault.ASLEEP, gpu)
            errors = sum(ras.errors(boot, gpu)) + boot.sleeping_reads[gpu.address]
            return f"ue: {errors}\nce: 0\nde: {int(boot.has(Fault.BAD_PAGE, gpu))}\n"

    def bad_pages() -> str:
        with lock:
            flags = "R" * sum(ras.errors(boot, gpu))
            if boot.has(Fault.BAD_PAGE, gpu):
                flags += "P" if ras.page_is_pending(boot, gpu) else "R"
        pages = enumerate(flags, _FIRST_BAD_PAGE)
        return "".join(f"{page:#010x} : 0x00001000 : {flag}\n" for page, flag in pages)

    folder = f"/sys/bus/pci/devices/{gpu.address}/ras"
    tree.add(f"{folder}/gfx_err_count", attribute("ue: 0\nce: 0"))
    tree.add(f"{folder}/umc_err_count", File(show=counts))
    tree.add(f"{folder}/gpu_vram_bad_pages", File(show=bad_pages))


def _add_recovery(
    tree: FileTree, boot: BootState, gpu: Gpu, lock: AbstractContextManager[object]
) -> None:
    """Add the debugfs file that resets a GPU when it is read."""

    def recover() -> str:
        with lock:
            return f"{ras.recover(boot, gpu)}\n"

    for device in gpu.drm[:1]:
        tree.add(f"/sys/kernel/debug/dri/{device.card}/amdgpu_gpu_recover", File(show=recover))


def _mode_files(
    boot: BootState, gpu: Gpu, model: AmdModel, faults: ActiveFaults
) -> dict[str, Inode]:
    """Return the attributes of the compute and memory partition modes."""
    lingering = gpu.index in faults[Fault.KFD_LINGERS]
    switch = partial(amdgpu.set_compute, boot, gpu.address, lingering=lingering)
    if boot.spec.firmware_nps:  # Linux 6.12 lists compute modes by the number of dies alone
        return {
            "current_compute_partition": rw_attribute(gpu.partition, switch),
            "available_compute_partition": attribute(", ".join(model.compute_modes)),
            "current_memory_partition": attribute(gpu.memory_mode),
        }
    request = partial(amdgpu.request_memory, boot, gpu.address)
    select, selected = (
        partial(amdgpu.select_config, boot, gpu.address),
        boot.xcp_configs[gpu.address],
    )
    config: dict[str, Inode] = {
        "xcp_config": replace(rw_attribute(selected, select), selector=True),
        "supported_xcp_configs": attribute(", ".join(model.compute_modes)),
        "supported_nps_configs": attribute(", ".join(amdgpu.memory_modes(model, selected))),
    }
    # Linux 6.12 refuses the power settings during a reset, but reads the mode from a dead register.
    resetting = kfd.is_resetting(boot, gpu)
    level = File(error=errno.EPERM) if resetting else attribute("auto")
    return {
        "power_dpm_force_performance_level": level,
        "compute_partition_config": Folder(config.copy),
        "current_compute_partition": rw_attribute("SPX" if resetting else gpu.partition, switch),
        "available_compute_partition": attribute(", ".join(amdgpu.compute_modes(gpu))),
        "current_memory_partition": rw_attribute(gpu.memory_mode, request),
        "available_memory_partition": attribute(", ".join(model.memory_modes)),
    }


def _hive_id(gpu: Gpu, boot: BootState) -> int:
    """Return the id of a GPU's xGMI hive, or 0 for a GPU on its own."""
    hive = amdgpu.hive(boot, gpu)
    return hive[0].unique_id ^ hive[1].unique_id if len(hive) > 1 else 0


def _kfd_unique_id(boot: BootState, gpu: Gpu, partition: int) -> int:
    """Return a KFD node's `unique_id`.

    Since Linux 6.12, a partition has come to go by the serial number of its first die.
    """
    if gpu.partition in (None, "SPX") or boot.spec.firmware_nps:
        return 0 if gpu.model.integrated else gpu.unique_id
    assert isinstance(gpu.model, AmdModel)
    first_die = partition * gpu.model.dies // gpu.model.compute_modes[gpu.partition]
    return int.from_bytes(digest(gpu.unique_id, first_die)[:8])


def kfd_memory(model: AmdModel) -> int:
    """Return the bytes that KFD reports for a whole GPU.

    An APU computes in the host's memory, of which TTM allows half by default.
    """
    return _MEMORY_PER_SOCKET // 2 if model.integrated else model.memory_mib * MIB


def _kfd_nodes(boot: BootState, gpu: Gpu, model: AmdModel) -> list[_KfdNode]:
    renders = [device.render for device in gpu.drm if device.active and device.render]
    bus, device, _ = split_address(gpu.address)
    common = {
        "simd_count": model.compute_units // len(renders) * _SIMDS_PER_CU,
        "simd_per_cu": _SIMDS_PER_CU,
        "max_waves_per_simd": 8,
        "lds_size_in_kb": 64,
        "wave_front_size": 64,
        "gfx_target_version": model.gfx_target,
        "vendor_id": model.vendor_id,
        "device_id": model.device_id,
        "domain": domain(gpu.address),
        "hive_id": _hive_id(gpu, boot),
        "fw_version": model.firmware["mec"],
        "sdma_fw_version": model.firmware["sdma"],
        "num_xcc": model.dies // len(renders),
    }
    return [
        _KfdNode(
            max(gpu.numa_node, 0),
            kfd_memory(model) // len(renders),
            common
            | {"location_id": bus << 8 | device << 3 | number, "drm_render_minor": render}
            | {"unique_id": _kfd_unique_id(boot, gpu, number)},
            gpu.index,
        )
        for number, render in enumerate(renders)
    ]


def _node_files(number: int, nodes: Sequence[_KfdNode]) -> dict[str, Inode]:
    node = nodes[number]
    links: dict[str, list[dict[str, int]]] = {"io_links": [], "p2p_links": []}
    for other_number, other in enumerate(nodes):
        if other_number != number:
            folder, kind, weight = _link(node, other)
            links[folder].append(
                {"type": kind, "node_from": number, "node_to": other_number, "weight": weight}
            )
    counts = {"mem_banks_count": 1} | {f"{name}_count": len(v) for name, v in links.items()}
    is_gpu = node.gpu is not None
    bank = {"heap_type": int(is_gpu), "size_in_bytes": node.memory}
    return {
        "properties": _properties_file(
            {**dict.fromkeys(_PROPERTIES.split(), 0), **node.properties, **counts}
        ),
        "gpu_id": attribute(_FIRST_GPU_ID + number if is_gpu else 0),
        "name": attribute("ip discovery" if is_gpu else ""),
        "mem_banks": _numbered_folders([bank]),
        **{name: _numbered_folders(tables) for name, tables in links.items()},
    }


def _link(a: _KfdNode, b: _KfdNode) -> tuple[str, int, int]:
    """Return the folder, type and weight of a link. Indirect ones add up the hops' weights."""
    crossing = 32 if a.socket != b.socket else 0
    if a.gpu is None and b.gpu is None:
        return "io_links", _CPU_LINK, crossing
    if a.gpu is None or b.gpu is None:
        return "p2p_links" if crossing else "io_links", _PCIE, 20 + crossing
    if a.gpu == b.gpu:
        return "io_links", _XGMI, 13
    if a.properties["hive_id"] == b.properties["hive_id"] != 0:
        return "io_links", _XGMI, 15
    return "p2p_links", _PCIE, 40 + crossing


def _properties_file(values: Mapping[str, int]) -> File:
    return attribute("\n".join(f"{name} {value}" for name, value in values.items()))


def _numbered_folders(tables: Sequence[Mapping[str, int]]) -> Folder:
    def entry(table: Mapping[str, int]) -> Folder:
        return Folder(lambda: {"properties": _properties_file(table)})

    return Folder(lambda: {str(number): entry(table) for number, table in enumerate(tables)})
