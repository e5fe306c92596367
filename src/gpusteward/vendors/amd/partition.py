"""Changes partition modes and reloads amdgpu, starting from whatever the hardware shows."""

import asyncio
import errno
import time
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from gpusteward.api.partition import Partition, PartitionStatus
from gpusteward.host import holders, modules, pci
from gpusteward.host.base import Host, HostError
from gpusteward.host.devices import module_load, sysfs_numbers
from gpusteward.host.native import TaskError, View
from gpusteward.vendors import reasons
from gpusteward.vendors.amd import ioctls, kfd, partition_state, reload_state
from gpusteward.vendors.amd.reload_state import MODULE, Before, Record
from gpusteward.vendors.common import repair
from gpusteward.vendors.common.drm import drm_nodes
from gpusteward.vendors.types import TASK_TIMEOUT

# KFD lets go of a GPU a little after its process has ended, and our own probes come and go.
BUSY_TIMEOUT = 5.0
_POLL_INTERVAL = 0.1
# modprobe starts the GPUs one by one, and after a change of memory mode it also resets their hive.
_MODULE_DEADLINE = 600.0


async def set_compute(host: Host, address: str, mode: str) -> None:
    give_up_at = time.monotonic() + BUSY_TIMEOUT
    while (await asyncio.to_thread(partition_state.current, host, address))[0] != mode:
        await _check_not_resetting(host, address)
        try:
            await host.set(partition_state.path(address, "compute"), mode)
            return
        except HostError as error:
            if not (isinstance(error.__cause__, OSError) and error.__cause__.errno == errno.EBUSY):
                raise
            if time.monotonic() >= give_up_at:
                await _check_not_locked(host)
                why = await asyncio.to_thread(_why_busy, host, address)
                raise HostError(f"the kernel answers EBUSY: {why}") from error
        await asyncio.sleep(_POLL_INTERVAL)


async def until_steady(host: Host) -> None:
    """The kernel carries a load or an unload through, even if the agent that began it has died."""
    while host.text(f"{reload_state.FOLDER}/initstate") in ("coming", "going"):
        await asyncio.sleep(_POLL_INTERVAL)


async def until_no_compute(host: Host) -> None:
    """An unbind or a reset of any GPU stops the queues of every process that has /dev/kfd open."""
    give_up_at = time.monotonic() + BUSY_TIMEOUT
    while processes := await asyncio.to_thread(_kfd_processes, host):
        if time.monotonic() >= give_up_at:
            users = ", ".join(_describe(host, processes))
            raise HostError(f"that would stop {users}, which has /dev/kfd open")
        await asyncio.sleep(_POLL_INTERVAL)


async def reload(
    host: Host,
    addresses: Sequence[str],
    wanted: Mapping[str, Partition],
    now: Mapping[str, Before],
    while_unloaded: Callable[[], None] | None = None,
) -> None:
    """Reload amdgpu, or finish a reload, and leave the GPUs in the modes that are wanted.

    `now` has those of `addresses` that are on amdgpu. A GPU that is not in `wanted` gets the
    compute mode back that it had. `while_unloaded` may block, and is called in a thread.
    """
    requests = {
        address: each.memory
        for address, each in wanted.items()
        if each.memory and address in now and now[address].status.memory != each.memory
    }
    record = reload_state.read(host)
    only_finishing = record.under_way and not reload_state.is_stale(host, record)
    if requests or while_unloaded or not only_finishing:
        driverless = dict.fromkeys(addresses, Before(PartitionStatus()))
        record = await _unload(host, requests, {**driverless, **now})
    try:
        if while_unloaded:
            await repair.run_reset(while_unloaded)
    finally:
        await modules.load(host, MODULE, _MODULE_DEADLINE)
    if record.left_request and (former := _former_memory_modes(host, record, wanted)):
        record = await _unload(host, former, record.gpus)
        await modules.load(host, MODULE, _MODULE_DEADLINE)
    earlier = {address: before.status.compute for address, before in record.gpus.items()}
    for address, compute in (earlier | {a: modes.compute for a, modes in wanted.items()}).items():
        if compute and compute in partition_state.available(host, address, "compute"):
            await set_compute(host, address, compute)
    reload_state.write(host, replace(record, under_way=False, stale_load=None, left_request=False))
    for address, mode in requests.items():
        if (found := partition_state.current(host, address)[1]) != mode:
            what = f"has {found}" if found else "has not come back"
            raise HostError(f"after the reload {address} {what}; see the kernel's log")


def _former_memory_modes(
    host: Host, record: Record, wanted: Mapping[str, Partition]
) -> dict[str, str]:
    """Return the modes that a load has replaced on a request that is no longer wanted."""
    if any(modes.memory for modes in wanted.values()):
        return {}
    former = {address: before.status.memory for address, before in record.gpus.items()}
    return {
        address: mode
        for address, mode in former.items()
        if mode and partition_state.current(host, address)[1] not in (mode, "")
    }


async def _unload(host: Host, requests: Mapping[str, str], now: Mapping[str, Before]) -> Record:
    """The kernel cannot take a request back, so make none unless the reload will work."""
    if obstacle := await reload_state.obstacle(host):
        raise HostError(obstacle)
    await _until_unused(host)
    for address in now:
        await _check_not_resetting(host, address)
    earlier = reload_state.read(host)
    gpus = {
        address: replace(each, status=replace(each.status, compute=each.status.earlier))
        if each.status.earlier  # the modes to give back are those from before the first try
        else each
        for address, each in now.items()
    }
    record = replace(earlier, under_way=True, gpus=gpus, stale_load=module_load(host, MODULE))
    reload_state.write(host, record)
    try:
        for address, mode in requests.items():
            await host.set(partition_state.path(address, "memory"), mode)
        await modules.unload(host, MODULE, _MODULE_DEADLINE)
    except HostError:
        # An rmmod that is only late may yet finish, and then the driver is ours to load.
        if host.text(f"{reload_state.FOLDER}/initstate") == "live":
            left_request = earlier.left_request or bool(requests)
            reload_state.write(host, replace(earlier, left_request=left_request))
        raise
    return record


async def _check_not_resetting(host: Host, address: str) -> None:
    """Linux 6.12 takes a new mode during a reset, and then switches without telling KFD."""
    if await asyncio.to_thread(partition_state.is_resetting, host, address):
        raise HostError(f"{MODULE} is resetting {address}")


async def _check_not_locked(host: Host) -> None:
    """A locked KFD takes no new mode. Ask for the reload here, as no emptied GPU is probed."""
    view = View({ioctls.KFD_NODE: ioctls.KFD_NODE})
    try:
        verdict = await host.run(ioctls.probe_kfd, ioctls.KFD_NODE, view, TASK_TIMEOUT)
    except TaskError:
        return
    if verdict.reason != reasons.KFD_LOCKED:
        return
    for address in filter(pci.normal_address, host.names(f"{pci.DRIVERS}/{MODULE}")):
        await _check_not_resetting(host, address)  # that lock ends with the reset
    reload_state.mark_stale(host)
    raise HostError(f"{ioctls.KFD_NODE} is locked until {MODULE} is reloaded or the node rebooted")


async def _until_unused(host: Host) -> None:
    give_up_at = time.monotonic() + BUSY_TIMEOUT
    while references := host.number(f"{reload_state.FOLDER}/refcnt"):
        if time.monotonic() >= give_up_at:
            users = [f"module {name}" for name in host.names(f"{reload_state.FOLDER}/holders")]
            users += _describe(host, await asyncio.to_thread(_kfd_processes, host))
            who = f" by {', '.join(users)}" if users else f": its use count is {references}"
            raise HostError(f"{MODULE} is in use{who}")
        await asyncio.sleep(_POLL_INTERVAL)


def _why_busy(host: Host, address: str) -> str:
    processes = _kfd_processes(host)
    if not processes:
        return "no process has /dev/kfd open, but KFD has not let go of one that has ended"
    nodes = drm_nodes(host, f"{pci.DEVICES}/{address}")
    on_this_gpu = holders.holders(host, {node.numbers for node in nodes if node.numbers})
    if reaching := [each for each in processes if each in on_this_gpu or not each.pod_uid]:
        return f"/dev/kfd is held open by {', '.join(_describe(host, reaching))}"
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
    return [each.described(pods) for each in processes]
