"""Has amdgpu clear the local data share (LDS) and the registers between tenants.

amdgpu clears VRAM unasked, and these only with its cleaner shader. `run_cleaner_shader` runs that
once, which costs a pod nothing, and suits a partition that has one tenant at a time.
`enforce_isolation` runs it at every switch between processes, and lets only one run at a time. That
slows a pod with several processes, so it is set only where tenants share a partition, or where the
shader could not be run for the present one.
"""

import asyncio
import threading
from collections.abc import Collection, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from gpusteward.host import pci, records
from gpusteward.host.base import Host, HostError
from gpusteward.host.devices import module_load
from gpusteward.vendors.amd import kfd
from gpusteward.vendors.amd.kfd import KfdNode
from gpusteward.vendors.types import Device, DiscoveredGpu

CLEAR_TIMEOUT = 3.0  # for the last tenant's queues to go, and for the shader; a pod waits meanwhile

_ENFORCED = 1  # 2 leaves out KFD's processes, and 3 the shader
# By chip, the first MEC firmware that runs the shader; None if none does. Linux 6.12 has the files
# on these whatever their firmware. Later kernels have `run_cleaner_shader` only where it works.
_FIRST_FIRMWARE = {"gfx908": None, "gfx90a": 88, "gfx940": 153, "gfx941": 153, "gfx942": 153}

_record_lock = threading.Lock()  # a pass and a pod's start both edit the record


class _Record(msgspec.Struct, frozen=True):
    """Its tables are by partition."""

    load: int | None  # of the module; another load has forgotten the modes
    former_modes: dict[int, int] = {}  # where we have set `enforce_isolation`
    uncleared: dict[int, str] = {}  # why the shader did not run before the present tenant


def warnings(host: Host, nodes: Mapping[pci.Function, Sequence[KfdNode]]) -> tuple[str, ...]:
    """Warn of the GPUs that would have a cleaner shader with a newer driver or firmware."""
    behind = sum(
        not _has_shader(host, function, own[0])
        for function, own in nodes.items()
        if own and _FIRST_FIRMWARE.get(own[0].target)
    )
    message = (
        f"amdgpu has no cleaner shader for {behind} of the AMD GPUs, so a pod can read what others "
        "have left in their registers and local memory; that takes Linux 6.12 and recent firmware"
    )
    return (message,) if behind else ()


async def clear(host: Host, gpu: DiscoveredGpu, device: Device) -> None:
    """Run the shader on a partition, and record whether that worked. Raises HostError."""
    if not await asyncio.to_thread(_is_supported, host, gpu):
        return
    partition = _partition(gpu, device.id)
    failure = await _run_shader(host, gpu, device, partition)
    await asyncio.to_thread(_note, host, gpu, partition, failure)


def enforce(host: Host, gpu: DiscoveredGpu, shared: Collection[str]) -> list[str]:
    """Isolate the processes of these devices, and of those that could not be cleared.

    The others get their former modes back. Return why each was not cleared. Raises HostError.
    """
    with _record_lock:
        record = _read(host, gpu)
        partitions = {_partition(gpu, device_id) for device_id in shared}
        _set_modes(host, gpu, record, {*partitions, *record.uncleared})
    return [why for partition, why in record.uncleared.items() if partition not in partitions]


def release(host: Host, gpu: DiscoveredGpu) -> None:
    """Give every partition its former mode back. Raises HostError."""
    with _record_lock:
        _set_modes(host, gpu, replace(_read(host, gpu), uncleared={}), ())


def plan_modes(
    modes: Sequence[int], former: Mapping[int, int], isolated: Collection[int]
) -> tuple[list[int], dict[int, int]]:
    """No I/O. Return the modes to write, and the former ones of the partitions that stay ours.

    amdgpu keeps the mode of a partition that a repartition has removed, so that one stays ours.
    """
    wanted, ours = list(modes), dict(former)
    for partition, mode in enumerate(modes):
        if partition in isolated and mode != _ENFORCED:
            wanted[partition], ours[partition] = _ENFORCED, mode
        elif partition not in isolated and partition in ours:
            wanted[partition] = ours.pop(partition)
    return wanted, ours


def _set_modes(host: Host, gpu: DiscoveredGpu, record: _Record, isolated: Collection[int]) -> None:
    path = f"{gpu.function.path}/enforce_isolation"
    words = (host.text(path) or "").split() if isolated or record.former_modes else []
    modes = [int(word) for word in words if word.isdecimal()]
    wanted, ours = plan_modes(modes, record.former_modes, isolated)
    if wanted != modes:
        # The write does not wake a GPU, and on some it talks to the firmware. A new tenant does.
        if pci.is_asleep(host, gpu.function.path) or not _is_supported(host, gpu):
            return
        _write(host, gpu, replace(record, former_modes=record.former_modes | ours))
        try:
            host.write(path, " ".join(map(str, wanted)))
        except OSError as error:
            raise HostError(f"cannot write {path}: {error.strerror}") from error
    _write(host, gpu, replace(record, former_modes=ours))


async def _run_shader(host: Host, gpu: DiscoveredGpu, device: Device, partition: int) -> str:
    """Return why it has not run. It needs every compute unit, so it runs beside no process."""
    nodes, late = [node.path for node in device.edits.nodes], "a process still computes on it"
    try:
        async with asyncio.timeout(CLEAR_TIMEOUT):
            while await asyncio.to_thread(kfd.has_queues, host, nodes):
                await asyncio.sleep(0.05)
            late = f"the cleaner shader did not finish within {CLEAR_TIMEOUT:g}s"
            await host.set(f"{gpu.function.path}/run_cleaner_shader", str(partition))
    except TimeoutError:
        return late
    except HostError as error:
        return str(error)
    return ""


def _note(host: Host, gpu: DiscoveredGpu, partition: int, failure: str) -> None:
    with _record_lock:
        record = _read(host, gpu)
        failures = record.uncleared | {partition: failure}
        uncleared = {number: why for number, why in failures.items() if why}
        _write(host, gpu, replace(record, uncleared=uncleared))


def _partition(gpu: DiscoveredGpu, device_id: str) -> int:
    """KFD makes a GPU's nodes in the order of its partitions, and the devices follow the nodes."""
    return [device.id for device in gpu.devices].index(device_id)


def _is_supported(host: Host, gpu: DiscoveredGpu) -> bool:
    paths = {node.path for device in gpu.devices[:1] for node in device.edits.nodes}
    own = (n for n in kfd.read_nodes(host) if f"/dev/dri/renderD{n.render_minor}" in paths)
    return any(_has_shader(host, gpu.function, node) for node in own)


def _has_shader(host: Host, function: pci.Function, node: KfdNode) -> bool:
    first = _FIRST_FIRMWARE.get(node.target, 0)
    has_file = host.find(f"{function.path}/run_cleaner_shader") is not None
    return has_file and first is not None and node.firmware >= first


def _read(host: Host, gpu: DiscoveredGpu) -> _Record:
    load, record = module_load(host, "amdgpu"), records.read(host, _path(gpu), _Record)
    return record if record and record.load == load else _Record(load)


def _write(host: Host, gpu: DiscoveredGpu, record: _Record) -> None:
    if record != _read(host, gpu):
        records.write(host, _path(gpu), msgspec.json.encode(record))


def _path(gpu: DiscoveredGpu) -> str:
    return f"/run/gpusteward/amdgpu-isolation-{gpu.function.address}.json"
