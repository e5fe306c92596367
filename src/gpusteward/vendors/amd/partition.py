"""Sets partition modes and reloads amdgpu, starting from whatever the hardware shows.

This module is AMD's `Partitioner`.
"""

import asyncio
import errno
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from gpusteward.api.layouts import Partition, PartitionStatus
from gpusteward.api.steps import Step
from gpusteward.host import holders, modules, pci
from gpusteward.host.base import Host, HostError
from gpusteward.host.devices import module_load, sysfs_numbers
from gpusteward.host.tasks import TaskError, View
from gpusteward.vendors import reasons
from gpusteward.vendors.amd import (
    discovery,
    ioctls,
    kfd,
    partition_plan,
    partition_state,
    reload_state,
)
from gpusteward.vendors.amd.reload_state import MODULE, MODULE_FOLDER, ReloadRecord, SavedGpu
from gpusteward.vendors.common.drm import drm_nodes
from gpusteward.vendors.common.repair import run_reset
from gpusteward.vendors.types import TASK_TIMEOUT, HostContext

# KFD lets go of a GPU a little after its process has ended, and our own probes come and go.
BUSY_TIMEOUT = 5.0
_POLL_INTERVAL = 0.1
# modprobe starts the GPUs one by one, and after a change of memory mode it also resets their hive.
_MODULE_TIMEOUT = 600.0

plan_layouts = partition_plan.plan_layouts


class AmdgpuReloader:
    """AMD's `DriverReloader`."""

    module = MODULE

    async def before_unbind(self, context: HostContext) -> None:
        await wait_until_kfd_is_closed(context.host)
        reload_state.require_reload(context.host)


async def partition(context: HostContext, step: Step) -> None:
    """Take a ReloadDriver or a Partition step. Raises HostError."""
    host = context.host
    if step.action == "ReloadDriver":
        # The kernel carries a load or an unload through, even if the agent that began it has died.
        while host.text(f"{MODULE_FOLDER}/initstate") in ("coming", "going"):
            await asyncio.sleep(_POLL_INTERVAL)
        current = await asyncio.to_thread(read_partitions, host, step.gpus)
        await reload(host, step.gpus, step.partitions, current)
    elif step.partition and step.partition.compute:
        await set_compute(host, step.gpus[0], step.partition.compute)


async def set_compute(host: Host, address: str, mode: str) -> None:
    """Set a GPU's compute mode, and retry for a while if the kernel answers EBUSY."""
    deadline = _now() + BUSY_TIMEOUT
    while (await asyncio.to_thread(partition_state.current_modes, host, address))[0] != mode:
        await _check_not_resetting(host, address)
        try:
            await host.set(partition_state.mode_file(address, "compute"), mode)
            return
        except HostError as error:
            if not (isinstance(error.__cause__, OSError) and error.__cause__.errno == errno.EBUSY):
                raise
            if _now() >= deadline:
                await _check_kfd_not_locked(host)
                why = await asyncio.to_thread(_why_busy, host, address)
                raise HostError(f"the kernel answers EBUSY: {why}") from error
        await asyncio.sleep(_POLL_INTERVAL)


async def wait_until_kfd_is_closed(host: Host) -> None:
    """Wait until no process has /dev/kfd open, or raise HostError with their names.

    An unbind or a reset of any GPU stops the queues of every such process.
    """
    deadline = _now() + BUSY_TIMEOUT
    while processes := await asyncio.to_thread(_kfd_processes, host):
        if _now() >= deadline:
            users = ", ".join(_describe(host, processes))
            raise HostError(f"that would stop {users}, which has /dev/kfd open")
        await asyncio.sleep(_POLL_INTERVAL)


def read_partitions(host: Host, addresses: Sequence[str]) -> dict[str, SavedGpu]:
    """Return the present partitions of those of these GPUs that are on amdgpu. It blocks."""
    functions = pci.read_bound_functions(host, addresses, [MODULE])
    gpus = (amd_gpu.gpu for amd_gpu in discovery.read_gpus(host, functions))
    return {
        gpu.function.address: SavedGpu(gpu.partition or PartitionStatus(), gpu.width)
        for gpu in gpus
    }


async def reload(
    host: Host,
    addresses: Sequence[str],
    desired: Mapping[str, Partition],
    current: Mapping[str, SavedGpu],
    while_unloaded: Callable[[], None] | None = None,
) -> None:
    """Reload amdgpu, or finish a reload, and leave the GPUs in the desired modes.

    `current` is what `read_partitions` gives for `addresses`. A GPU that is not in `desired` gets
    the compute mode back that it had. `while_unloaded` may block, and is called in a thread.
    """
    new_memory = {
        address: modes.memory
        for address, modes in desired.items()
        if modes.memory and address in current and current[address].status.memory != modes.memory
    }
    record = reload_state.read(host)
    only_finishing = record.under_way and not reload_state.needs_reload(host, record)
    if new_memory or while_unloaded or not only_finishing:
        driverless = dict.fromkeys(addresses, SavedGpu(PartitionStatus()))
        record = await _unload(host, new_memory, {**driverless, **current})
    try:
        if while_unloaded:
            await run_reset(while_unloaded)
    finally:
        await modules.load(host, MODULE, _MODULE_TIMEOUT)
    if record.left_request and (old_memory := _memory_modes_to_restore(host, record, desired)):
        record = await _unload(host, old_memory, record.gpus)
        await modules.load(host, MODULE, _MODULE_TIMEOUT)

    saved_compute = {address: saved.status.compute for address, saved in record.gpus.items()}
    desired_compute = {address: modes.compute for address, modes in desired.items()}
    for address, compute in (saved_compute | desired_compute).items():
        if compute and compute in partition_state.available_modes(host, address, "compute"):
            await set_compute(host, address, compute)
    reload_state.write(host, replace(record, under_way=False, stale_load=None, left_request=False))

    for address, memory in new_memory.items():
        if (actual := partition_state.current_modes(host, address)[1]) != memory:
            outcome = f"has {actual}" if actual else "has not come back"
            raise HostError(f"after the reload {address} {outcome}; see the kernel's log")


def _memory_modes_to_restore(
    host: Host, record: ReloadRecord, desired: Mapping[str, Partition]
) -> dict[str, str]:
    """Return the memory modes that the load has replaced on a request that is no longer wanted."""
    if any(modes.memory for modes in desired.values()):
        return {}
    saved_memory = {address: saved.status.memory for address, saved in record.gpus.items()}
    return {
        address: memory
        for address, memory in saved_memory.items()
        if memory and partition_state.current_modes(host, address)[1] not in (memory, "")
    }


async def _unload(
    host: Host, new_memory: Mapping[str, str], current: Mapping[str, SavedGpu]
) -> ReloadRecord:
    """Record the reload, request the new memory modes and unload amdgpu. Return the record.

    The kernel cannot take a request back, so none is made unless the reload will work.
    """
    if why := await reload_state.why_cannot_reload(host):
        raise HostError(why)
    await _wait_until_module_is_unused(host)
    for address in current:
        await _check_not_resetting(host, address)
    previous = reload_state.read(host)
    gpus = {
        address: replace(saved, status=replace(saved.status, compute=saved.status.earlier))
        if saved.status.earlier  # the modes to give back are those from before the first try
        else saved
        for address, saved in current.items()
    }
    record = replace(previous, under_way=True, gpus=gpus, stale_load=module_load(host, MODULE))
    reload_state.write(host, record)
    try:
        for address, memory in new_memory.items():
            await host.set(partition_state.mode_file(address, "memory"), memory)
        await modules.unload(host, MODULE, _MODULE_TIMEOUT)
    except HostError:
        # An rmmod that is only late may yet finish, and then the driver is ours to load.
        if host.text(f"{MODULE_FOLDER}/initstate") == "live":
            left_request = previous.left_request or bool(new_memory)
            reload_state.write(host, replace(previous, left_request=left_request))
        raise
    return record


async def _check_not_resetting(host: Host, address: str) -> None:
    """Raise HostError during a GPU's reset.

    Linux 6.12 takes a new mode even then, and switches without telling KFD.
    """
    if await asyncio.to_thread(partition_state.is_resetting, host, address):
        raise HostError(f"{MODULE} is resetting {address}")


async def _check_kfd_not_locked(host: Host) -> None:
    """If KFD is locked, record that amdgpu needs a reload, and raise HostError.

    A locked KFD takes no new mode. No probe would find the lock, since a drained GPU gets none.
    """
    view = View({ioctls.KFD_NODE: ioctls.KFD_NODE})
    try:
        result = await host.run(ioctls.probe_kfd, ioctls.KFD_NODE, view, TASK_TIMEOUT)
    except TaskError:
        return
    if result.reason != reasons.KFD_LOCKED:
        return
    for address in filter(pci.normal_address, host.names(f"{pci.DRIVERS}/{MODULE}")):
        await _check_not_resetting(host, address)  # that lock ends with the reset
    reload_state.require_reload(host)
    raise HostError(f"{ioctls.KFD_NODE} is locked until {MODULE} is reloaded or the node rebooted")


async def _wait_until_module_is_unused(host: Host) -> None:
    """Wait until amdgpu's use count is zero, or raise HostError with the names of its users."""
    deadline = _now() + BUSY_TIMEOUT
    while references := host.number(f"{MODULE_FOLDER}/refcnt"):
        if _now() >= deadline:
            users = [f"module {name}" for name in host.names(f"{MODULE_FOLDER}/holders")]
            users += _describe(host, await asyncio.to_thread(_kfd_processes, host))
            who = f" by {', '.join(users)}" if users else f": its use count is {references}"
            raise HostError(f"{MODULE} is in use{who}")
        await asyncio.sleep(_POLL_INTERVAL)


def _why_busy(host: Host, address: str) -> str:
    """Explain why the kernel refuses to repartition a GPU with EBUSY. It blocks."""
    processes = _kfd_processes(host)
    if not processes:
        return "no process has /dev/kfd open, but KFD has not let go of one that has ended"
    nodes = drm_nodes(host, f"{pci.DEVICES}/{address}")
    on_this_gpu = holders.holders(host, {node.numbers for node in nodes if node.numbers})
    # A process outside any pod has no device cgroup, so it reaches every GPU.
    blocking = [process for process in processes if process in on_this_gpu or not process.pod_uid]
    if blocking:
        return f"/dev/kfd is held open by {', '.join(_describe(host, blocking))}"
    return (
        f"/dev/kfd is held open for other GPUs by {', '.join(_describe(host, processes))}; "
        "an older kernel repartitions no GPU while a pod uses any, and no kernel does while "
        "a privileged pod does, so end those pods or upgrade amdgpu"
    )


def _kfd_processes(host: Host) -> list[holders.Process]:
    numbers = sysfs_numbers(host, kfd.KFD)
    return holders.holders(host, [numbers] if numbers else [])


def _describe(host: Host, processes: list[holders.Process]) -> list[str]:
    pods = holders.pod_names(host)
    return [process.described(pods) for process in processes]


def _now() -> float:
    return asyncio.get_running_loop().time()
