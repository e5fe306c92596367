"""Has amdgpu clear the local data share (LDS) and the registers between tenants.

amdgpu clears VRAM unasked, and these only with its cleaner shader. `run_cleaner_shader` runs that
once, which costs a pod nothing, and suits a partition that has one tenant at a time.
`enforce_isolation` runs it at every switch between processes, and lets only one run at a time. That
slows a pod with several processes, so it is set only where tenants share a partition, or where the
shader could not be run for the present tenant.

This module is AMD's `TenantIsolator`.
"""

import asyncio
import threading
from collections.abc import Collection, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from gpusteward.host import pci, state_files
from gpusteward.host.base import Host, HostError
from gpusteward.host.devices import module_load
from gpusteward.vendors.amd import kfd
from gpusteward.vendors.amd.discovery import AmdGpu
from gpusteward.vendors.amd.kfd import KfdNode
from gpusteward.vendors.amd.reload_state import MODULE
from gpusteward.vendors.types import Device, DiscoveredGpu

CLEAR_TIMEOUT = 3.0  # for the last tenant's queues to go, and for the shader; a pod waits meanwhile
_POLL_INTERVAL = 0.05

_ENFORCED = 1  # a mode of `enforce_isolation`; 2 leaves out KFD's processes, and 3 the shader
# By chip, the first MEC firmware that runs the shader; None if none does. Linux 6.12 has the files
# on these whatever their firmware. Later kernels have `run_cleaner_shader` only where it works.
_FIRST_FIRMWARE = {"gfx908": None, "gfx90a": 88, "gfx940": 153, "gfx941": 153, "gfx942": 153}

_RECORD_PATH = "/run/gpusteward/amdgpu-isolation-{}.json"
_record_lock = threading.Lock()  # the agent's loop and a pod's start both edit the record


class _IsolationRecord(msgspec.Struct, frozen=True):
    """What has been done to one GPU, by partition. The fields' names are the stored keys."""

    load: int | None  # of the module; another load has forgotten the modes
    former_modes: dict[int, int] = {}  # where we have set `enforce_isolation`
    uncleared: dict[int, str] = {}  # why the shader did not run before the present tenant


async def clear_device(host: Host, gpu: DiscoveredGpu, device: Device) -> None:
    """Run the cleaner shader on a partition, and record whether that worked. Raises HostError."""
    if not await asyncio.to_thread(_is_supported, host, gpu):
        return
    partition = _partition_number(gpu, device.id)
    failure = await _run_shader(host, gpu, device, partition)
    await asyncio.to_thread(_record_shader_run, host, gpu, partition, failure)


def isolate_processes(host: Host, gpu: DiscoveredGpu, shared: Collection[str]) -> list[str]:
    """Enforce isolation on the `shared` devices, and on those that could not be cleared.

    The other devices get their former modes back. Return why each device that is not shared was
    not cleared. Raises HostError.
    """
    with _record_lock:
        record = _read_record(host, gpu)
        partitions = {_partition_number(gpu, device_id) for device_id in shared}
        _set_modes(host, gpu, record, {*partitions, *record.uncleared})
    return [why for partition, why in record.uncleared.items() if partition not in partitions]


def end_isolation(host: Host, gpu: DiscoveredGpu) -> None:
    """Give every partition its former mode back. Raises HostError."""
    with _record_lock:
        _set_modes(host, gpu, replace(_read_record(host, gpu), uncleared={}), ())


def warnings(host: Host, gpus: Sequence[AmdGpu]) -> tuple[str, ...]:
    """Warn of the GPUs that would have a cleaner shader with a newer driver or firmware."""
    outdated = sum(
        not _has_shader(host, amd_gpu.gpu.function, node)
        for amd_gpu in gpus
        for node in amd_gpu.kfd_nodes[:1]
        if _FIRST_FIRMWARE.get(node.target)
    )
    message = (
        f"amdgpu has no cleaner shader for {outdated} of the AMD GPUs, so a pod can read what "
        "others have left in their registers and local memory; that takes Linux 6.12 and recent "
        "firmware"
    )
    return (message,) if outdated else ()


def plan_modes(
    modes: Sequence[int], former_modes: Mapping[int, int], isolated: Collection[int]
) -> tuple[list[int], dict[int, int]]:
    """Return the modes to write to `enforce_isolation`, and the former modes to remember. No I/O.

    amdgpu keeps the mode of a partition that a repartition has removed, so its former mode stays
    on record too.
    """
    new_modes, remembered = list(modes), dict(former_modes)
    for partition, mode in enumerate(modes):
        if partition in isolated and mode != _ENFORCED:
            new_modes[partition], remembered[partition] = _ENFORCED, mode
        elif partition not in isolated and partition in remembered:
            new_modes[partition] = remembered.pop(partition)
    return new_modes, remembered


def _set_modes(
    host: Host, gpu: DiscoveredGpu, record: _IsolationRecord, isolated: Collection[int]
) -> None:
    """Enforce isolation on exactly these partitions. A former mode is stored before it is lost."""
    path = f"{gpu.function.path}/enforce_isolation"
    words = (host.text(path) or "").split() if isolated or record.former_modes else []
    modes = [int(word) for word in words if word.isdecimal()]
    new_modes, former_modes = plan_modes(modes, record.former_modes, isolated)
    if new_modes != modes:
        # The write does not wake a GPU, and on some it talks to the firmware. A new tenant does.
        if pci.is_asleep(host, gpu.function.path) or not _is_supported(host, gpu):
            return
        _write_record(host, gpu, replace(record, former_modes=record.former_modes | former_modes))
        try:
            host.write(path, " ".join(map(str, new_modes)))
        except OSError as error:
            raise HostError(f"cannot write {path}: {error.strerror}") from error
    _write_record(host, gpu, replace(record, former_modes=former_modes))


async def _run_shader(host: Host, gpu: DiscoveredGpu, device: Device, partition: int) -> str:
    """Run the cleaner shader. Return why it has not run; empty if it has.

    The shader needs every compute unit, so it runs beside no process.
    """
    timeout_cause = "a process still computes on it"
    try:
        async with asyncio.timeout(CLEAR_TIMEOUT):
            while await asyncio.to_thread(kfd.has_queues, host, device):
                await asyncio.sleep(_POLL_INTERVAL)
            timeout_cause = f"the cleaner shader did not finish within {CLEAR_TIMEOUT:g}s"
            await host.set(f"{gpu.function.path}/run_cleaner_shader", str(partition))
    except TimeoutError:
        return timeout_cause
    except HostError as error:
        return str(error)
    return ""


def _record_shader_run(host: Host, gpu: DiscoveredGpu, partition: int, failure: str) -> None:
    with _record_lock:
        record = _read_record(host, gpu)
        failures = record.uncleared | {partition: failure}
        uncleared = {number: why for number, why in failures.items() if why}
        _write_record(host, gpu, replace(record, uncleared=uncleared))


def _partition_number(gpu: DiscoveredGpu, device_id: str) -> int:
    # KFD makes a GPU's nodes in the order of its partitions, and the devices follow the nodes.
    return [device.id for device in gpu.devices].index(device_id)


def _is_supported(host: Host, gpu: DiscoveredGpu) -> bool:
    nodes = (node for device in gpu.devices[:1] for node in kfd.nodes_of(host, device))
    return any(_has_shader(host, gpu.function, node) for node in nodes)


def _has_shader(host: Host, function: pci.Function, node: KfdNode) -> bool:
    first_firmware = _FIRST_FIRMWARE.get(node.target, 0)
    has_file = host.find(f"{function.path}/run_cleaner_shader") is not None
    return has_file and first_firmware is not None and node.firmware >= first_firmware


def _read_record(host: Host, gpu: DiscoveredGpu) -> _IsolationRecord:
    load = module_load(host, MODULE)
    record = state_files.read(host, _RECORD_PATH.format(gpu.function.address), _IsolationRecord)
    return record if record and record.load == load else _IsolationRecord(load)


def _write_record(host: Host, gpu: DiscoveredGpu, record: _IsolationRecord) -> None:
    if record != _read_record(host, gpu):
        state_files.write(
            host, _RECORD_PATH.format(gpu.function.address), msgspec.json.encode(record)
        )
