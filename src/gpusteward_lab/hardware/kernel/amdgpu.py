"""amdgpu's partition modes, by the rules of Linux 6.13, and KFD's hold on a GPU."""

import errno
from collections.abc import Iterable

from msgspec.structs import replace

from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.file_tree import os_error
from gpusteward_lab.hardware.models import AmdModel
from gpusteward_lab.hardware.state import BootState, DeviceNumber, Gpu

_LINGERING_TRIES = 3
_GFX950 = 90500


def probe(boot: BootState, address: str) -> None:
    """Take up a memory mode that was asked of an earlier load, and choose a compute mode for it."""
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
    """Return those that go with a compute mode, as Linux 7.2 has them."""
    fitting = {"SPX": [], "DPX": ["NPS2"]}.get(compute, ["NPS4"])
    if compute in ("QPX", "CPX") and model.gfx_target == _GFX950:
        fitting.append("NPS2")
    return [mode for mode in model.memory_modes if mode in ("NPS1", *fitting)]


def compute_modes(gpu: Gpu) -> list[str]:
    """Return those that go with the GPU's present memory mode."""
    model = gpu.model
    assert isinstance(model, AmdModel)
    return [mode for mode in model.compute_modes if gpu.memory_mode in memory_modes(model, mode)]


def select_config(boot: BootState, address: str, written: str) -> None:
    """Choose the compute mode that `compute_partition_config` describes. Nothing is switched."""
    model = boot.gpu_functions[address].model
    assert isinstance(model, AmdModel)
    boot.xcp_configs[address] = _named(written, model.compute_modes)


def hive(boot: BootState, gpu: Gpu) -> list[Gpu]:
    """Neighbours of one model share a hive."""
    assert isinstance(gpu.model, AmdModel)
    alike = [other for other in boot.gpus if other.model == gpu.model]
    first = alike.index(gpu) // gpu.model.hive_size * gpu.model.hive_size
    return alike[first : first + gpu.model.hive_size]


def set_compute(boot: BootState, address: str, written: str, *, lingering: bool = False) -> None:
    """With `lingering`, KFD is still tearing a process down for the first few tries."""
    gpu = boot.gpu_functions[address]
    assert isinstance(gpu.model, AmdModel)
    mode = _named(written, compute_modes(gpu))
    if mode == gpu.partition:
        return
    if _has_process(boot, gpu) or _kfd_is_locked(boot, gpu):
        raise os_error(errno.EBUSY)
    if lingering and (tries := boot.kfd_refusals.pop(address, 0)) < _LINGERING_TRIES:
        boot.kfd_refusals[address] = tries + 1
        raise os_error(errno.EBUSY)
    count = gpu.model.compute_modes[mode]
    drm = tuple(replace(device, active=n < count) for n, device in enumerate(gpu.drm))
    boot.gpu_functions[address] = replace(gpu, partition=mode, drm=drm)
    _join_topology(boot, address)


def request_memory(boot: BootState, address: str, written: str) -> None:
    """Writing the present mode is skipped, so it does not take an earlier request back."""
    gpu = boot.gpu_functions[address]
    assert isinstance(gpu.model, AmdModel)
    mode = _named(written, gpu.model.memory_modes)
    if mode != gpu.memory_mode:
        for member in hive(boot, gpu):
            if member.driver == "amdgpu":
                boot.nps_requests[member.address] = (mode, boot.modules["amdgpu"])


def _named(written: str, modes: Iterable[str]) -> str:
    """The kernel compares only the beginning, in either case."""
    for mode in modes:
        if written.upper().startswith(mode):
            return mode
    raise os_error(errno.EINVAL)


def _join_topology(boot: BootState, address: str) -> None:
    """KFD adds a GPU's new nodes at the end, which renumbers those of the other GPUs."""
    boot.kfd_serials[address] = next(boot.serials)


def _kfd_is_locked(boot: BootState, gpu: Gpu) -> bool:
    """During the reset of its own hive, a GPU is switched without asking KFD."""
    resetting = boot.faults[Fault.RESETTING]
    own = any(member.index in resetting for member in hive(boot, gpu))
    return not own and bool(resetting or boot.has(Fault.KFD_LOCKED))


def _has_process(boot: BootState, gpu: Gpu) -> bool:
    """KFD ties a process to each GPU that its cgroup allows: for a pod, those that it uses."""
    kfd = DeviceNumber(boot.majors.kfd, 0)
    own = {DeviceNumber(boot.majors.drm, device.render or 0) for device in gpu.drm}
    users = {file.task for file in boot.open_files if file.number in own}
    return any(
        boot.spec.old_kfd or file.task in users or "kubepods" not in file.task.cgroup
        for file in boot.open_files
        if file.number == kfd
    )
