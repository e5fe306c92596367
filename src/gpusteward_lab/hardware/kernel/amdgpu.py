"""amdgpu's compute and memory partition modes, by the rules of Linux 6.13."""

import errno
from collections.abc import Iterable

from msgspec.structs import replace

from gpusteward_lab.hardware.device_numbers import DeviceNumber
from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.file_tree import os_error
from gpusteward_lab.hardware.models import AmdModel
from gpusteward_lab.hardware.state import BootState, Gpu, Task

_LINGERING_TRIES = 3
_GFX950 = 90500


def probe(boot: BootState, address: str) -> None:
    """Start a GPU: apply a memory mode requested of an earlier load, and pick a compute mode."""
    gpu = boot.gpu_functions[address]
    _join_topology(boot, address)
    boot.isolation.pop(address, None)
    if not (isinstance(gpu.model, AmdModel) and gpu.partition):
        return
    memory = gpu.memory_mode or gpu.model.memory_modes[0]
    if address in boot.nps_requests and boot.nps_requests[address][1] != boot.modules["amdgpu"]:
        memory, _ = boot.nps_requests.pop(address)
    compute = {"NPS1": "SPX", "NPS2": "DPX"}.get(memory, "CPX")
    boot.gpu_functions[address] = replace(gpu, partition=compute, memory_mode=memory)
    boot.xcp_configs[address] = compute


def memory_modes(model: AmdModel, compute: str) -> list[str]:
    """Return the memory modes that go with a compute mode, as Linux 7.2 has them."""
    compatible = {"SPX": [], "DPX": ["NPS2"]}.get(compute, ["NPS4"])
    if compute in ("QPX", "CPX") and model.gfx_target == _GFX950:
        compatible.append("NPS2")
    return [mode for mode in model.memory_modes if mode in ("NPS1", *compatible)]


def compute_modes(gpu: Gpu) -> list[str]:
    """Return the compute modes that go with the GPU's present memory mode."""
    model = gpu.model
    assert isinstance(model, AmdModel)
    return [mode for mode in model.compute_modes if gpu.memory_mode in memory_modes(model, mode)]


def select_config(boot: BootState, address: str, written: str) -> None:
    """Choose the compute mode that `compute_partition_config` describes. Nothing is switched."""
    model = boot.gpu_functions[address].model
    assert isinstance(model, AmdModel)
    boot.xcp_configs[address] = _parse_mode(written, model.compute_modes)


def hive(boot: BootState, gpu: Gpu) -> list[Gpu]:
    """Return the GPUs of a GPU's xGMI hive, which joins neighbours of one model."""
    assert isinstance(gpu.model, AmdModel)
    same_model = [other for other in boot.gpus if other.model == gpu.model]
    first = same_model.index(gpu) // gpu.model.hive_size * gpu.model.hive_size
    return same_model[first : first + gpu.model.hive_size]


def render_node_users(boot: BootState, gpu: Gpu) -> set[Task]:
    """Return the processes that have one of a GPU's render nodes open."""
    renders = {DeviceNumber(boot.majors.drm, device.render or 0) for device in gpu.drm}
    return {file.task for file in boot.open_files if file.number in renders}


def set_compute(boot: BootState, address: str, written: str, *, lingering: bool = False) -> None:
    """Take a write to `current_compute_partition`.

    With `lingering`, KFD is still tearing a process down for the first few tries.
    """
    gpu = boot.gpu_functions[address]
    assert isinstance(gpu.model, AmdModel)
    mode = _parse_mode(written, compute_modes(gpu))
    if mode == gpu.partition:
        return
    if _has_kfd_process(boot, gpu) or _kfd_is_locked(boot, gpu):
        raise os_error(errno.EBUSY)
    if lingering and (tries := boot.kfd_refusals.pop(address, 0)) < _LINGERING_TRIES:
        boot.kfd_refusals[address] = tries + 1
        raise os_error(errno.EBUSY)
    count = gpu.model.compute_modes[mode]
    drm = tuple(replace(device, active=n < count) for n, device in enumerate(gpu.drm))
    boot.gpu_functions[address] = replace(gpu, partition=mode, drm=drm)
    _join_topology(boot, address)


def request_memory(boot: BootState, address: str, written: str) -> None:
    """Take a write to `current_memory_partition`, which takes effect at the next load.

    Writing the present mode is skipped, so it does not take an earlier request back.
    """
    gpu = boot.gpu_functions[address]
    assert isinstance(gpu.model, AmdModel)
    mode = _parse_mode(written, gpu.model.memory_modes)
    if mode != gpu.memory_mode:
        for member in hive(boot, gpu):
            if member.driver == "amdgpu":
                boot.nps_requests[member.address] = (mode, boot.modules["amdgpu"])


def _parse_mode(written: str, modes: Iterable[str]) -> str:
    """Return the mode that was written. The kernel compares only the beginning, in either case."""
    for mode in modes:
        if written.upper().startswith(mode):
            return mode
    raise os_error(errno.EINVAL)


def _join_topology(boot: BootState, address: str) -> None:
    """Move a GPU's KFD nodes to the end, which renumbers those of the other GPUs."""
    boot.kfd_serials[address] = next(boot.serials)


def _kfd_is_locked(boot: BootState, gpu: Gpu) -> bool:
    """Return whether KFD's lock prevents a switch.

    During the reset of its own hive, a GPU is switched without asking KFD.
    """
    resetting = boot.faults[Fault.RESETTING]
    in_own_hive = any(member.index in resetting for member in hive(boot, gpu))
    return not in_own_hive and bool(resetting or boot.has(Fault.KFD_LOCKED))


def _has_kfd_process(boot: BootState, gpu: Gpu) -> bool:
    """Return whether a KFD process is tied to the GPU.

    KFD ties a process to each GPU that its cgroup allows: for a pod, those that it uses.
    """
    kfd = DeviceNumber(boot.majors.kfd, 0)
    users = render_node_users(boot, gpu)
    return any(
        boot.spec.old_kfd or file.task in users or "kubepods" not in file.task.cgroup
        for file in boot.open_files
        if file.number == kfd
    )
