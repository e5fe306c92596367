"""Brings a GPU to a set of vGPUs. It starts from what sysfs shows, so it can resume anywhere."""

import asyncio
import contextlib
import itertools
import re
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpusteward.api.mig import MigProfile, MigStatus
from gpusteward.host import pci, sriov
from gpusteward.host.base import Host, HostError
from gpusteward.vendors.nvidia import handover, sizing, sriov_manage, userspace, vgpu_sysfs
from gpusteward.vendors.nvidia.mig import apply, backing
from gpusteward.vendors.nvidia.mig.handle import Handle
from gpusteward.vendors.nvidia.mig.mode import set_mode
from gpusteward.vendors.nvidia.mig.query import MigReport
from gpusteward.vendors.nvidia.mig.work import Work, slices_of, work_for
from gpusteward.vendors.nvidia.nvml import VgpuType
from gpusteward.vendors.nvidia.vgpu_sysfs import Instance
from gpusteward.vendors.types import HostContext

_UUIDS = uuid.uuid5(uuid.NAMESPACE_DNS, "gpusteward.io")
_TYPES_PATIENCE = 30.0  # new VFs learn their types from a daemon


@dataclass(frozen=True)
class _Room:
    """A place where one more vGPU of a type fits."""

    name: str
    attribute: str
    type_id: str = ""  # what a VF is to be told; an mdev takes a UUID instead


async def set_vgpus(
    context: HostContext,
    address: str,
    counts: Mapping[str, int],
    types: Sequence[VgpuType],
    mig: MigStatus,
) -> None:
    host, gpu, capacities = context.host, Handle(context, address), vgpu_sysfs.capacities(types)
    if reason := _refusal(counts, capacities, mig):
        raise HostError(f"{address} cannot have {vgpu_sysfs.spell(counts)}: {reason}")
    existing = await asyncio.to_thread(_instances, host, address)
    names = [vgpu_sysfs.short_name(vgpu_sysfs.full_name(host, each, types)) for each in existing]
    backed = any(map(backing.is_backed, counts))
    needed = backing.instances_for(counts, capacities, mig.profiles) if backed else {}
    # Nothing tells which instance a vGPU is on, so either all of them stay or none does.
    afresh = backed and not (Counter(names) <= Counter(counts) and await _has_room(gpu, needed))

    missing = Counter(counts)
    for instance, name in zip(existing, names, strict=True):
        if missing[name] > 0 and not afresh:
            missing[name] -= 1
        else:
            await _remove(host, instance)
    if backed:
        await _back(gpu, needed, in_use=bool(existing) and not afresh)
    elif mig.enabled:
        await apply.empty(gpu)
        await gpu.change("-mig", "0")  # now: once the VFs are gone, nothing may ask for it again
        await _set_vfs(context, address, 0)
        await set_mode(gpu, on=False)
    if not counts:
        await _set_vfs(context, address, 0)
    elif missing.total():
        await _enable_vfs(context, address)
        await _await_types(context, address)
        for name in missing.elements():
            await _create(host, address, name)


def _refusal(counts: Mapping[str, int], capacities: Mapping[str, int], mig: MigStatus) -> str:
    for name in counts:
        if name not in capacities:
            return f"it has no type {name}; its types are {', '.join(capacities) or 'none'}"
        if backing.is_backed(name) and not mig.profiles:
            return "its driver lists no MIG profiles"
    return sizing.misfit(counts, capacities, mig.profiles)


async def _has_room(gpu: Handle, needed: Mapping[str, int]) -> bool:
    if not (await gpu.mode()).enabled:
        return False
    report, table = await gpu.read()
    return backing.around(slices_of(report), needed, table) is not None


async def _back(gpu: Handle, needed: Mapping[str, int], *, in_use: bool) -> None:
    """Give a GPU the instances that its vGPUs are to run on."""
    if not (await gpu.mode()).enabled:
        await _set_vfs(gpu.context, gpu.address, 0)  # a GPU that has VFs cannot be reset
        await set_mode(gpu, on=True)
    # This unbinds the GPU, which ends its instances, and from Hopper on its MIG mode too.
    await _enable_vfs(gpu.context, gpu.address)
    await set_mode(gpu, on=True)

    def choose(report: MigReport, table: Sequence[MigProfile]) -> Work:
        if not in_use:
            return work_for(report.instances, apply.solved(table, needed))
        layout = backing.around(slices_of(report), needed, table) or ()
        return work_for((), [each for each in layout if not each.device])

    await apply.rebuild(gpu, choose)


def _instances(host: Host, address: str) -> list[Instance]:
    return vgpu_sysfs.instances(host, [address])[address]


async def _remove(host: Host, instance: Instance) -> None:
    if instance.mediated:
        await host.set(f"{instance.folder}/remove", "1")
    else:
        await host.set(vgpu_sysfs.type_attribute(instance.address), "0")


async def _create(host: Host, address: str, name: str) -> None:
    before = await asyncio.to_thread(_instances, host, address)
    rooms = (each for each in _rooms(host, address) if each.name == name)
    room = await asyncio.to_thread(next, rooms, None)
    if room is None:
        raise HostError(f"the driver has no room for a further {name} on {address}")
    names = (str(uuid.uuid5(_UUIDS, f"{address} {name} {place}")) for place in itertools.count())
    taken = {each.address for each in before}
    await host.set(room.attribute, room.type_id or next(n for n in names if n not in taken))
    if len(await asyncio.to_thread(_instances, host, address)) <= len(before):
        raise HostError(f"the driver took the write to {room.attribute}, but made no {name}")


def _rooms(host: Host, address: str) -> Iterator[_Room]:
    taken = {each.parent for each in _instances(host, address)}  # a VF has room for one
    free = [vf for vf in pci.virtual_functions(host, address) if vf not in taken]
    for parent in (address, *free):
        listing = host.text(f"{pci.DEVICES}/{parent}/nvidia/creatable_vgpu_types") or ""
        for type_id, name in re.findall(r"^ *(\d+)\s*: (.*\S)", listing, re.MULTILINE):
            yield _Room(vgpu_sysfs.short_name(name), vgpu_sysfs.type_attribute(parent), type_id)
        types = f"{pci.DEVICES}/{parent}/mdev_supported_types"
        for folder in (f"{types}/{each}" for each in host.names(types)):
            if host.number(f"{folder}/available_instances"):
                yield _Room(
                    vgpu_sysfs.short_name(host.text(f"{folder}/name") or ""), f"{folder}/create"
                )


async def _enable_vfs(context: HostContext, address: str) -> None:
    host, path = context.host, f"{pci.DEVICES}/{address}"
    # A T4 offers SR-IOV too, but makes its vGPUs without.
    if not host.names(f"{path}/mdev_supported_types") and not pci.virtual_functions(host, address):
        await _set_vfs(context, address, host.number(f"{path}/sriov_totalvfs") or 0)


async def _await_types(context: HostContext, address: str) -> None:
    host = context.host

    def offers_types() -> bool:
        return bool(_instances(host, address)) or any(_rooms(host, address))

    if await asyncio.to_thread(offers_types):
        return
    with contextlib.suppress(HostError):  # it tells the driver the types, and ends
        await userspace.run(context, "nvidia-vgpud")
    try:
        async with asyncio.timeout(_TYPES_PATIENCE):
            while not await asyncio.to_thread(offers_types):
                await asyncio.sleep(0.25)
    except TimeoutError:
        message = f"the driver offers no vGPU type on {address}; see nvidia-vgpu-mgr's log"
        raise HostError(message) from None


async def _set_vfs(context: HostContext, address: str, count: int) -> None:
    """Enable all VFs or none. Most releases of the driver leave that to their own script."""
    host = context.host

    def reached() -> bool:
        return bool(pci.virtual_functions(host, address)) == bool(count)

    if reached():
        return
    complaint = f"{sriov_manage.PROGRAM} did not finish its work"
    await handover.end_persistence(context, address)
    try:
        await sriov_manage.run(context, address, enable=bool(count))
    except HostError as error:
        complaint = str(error)
    if pci.driver_of(host, address) == sriov_manage.STUB:
        raise HostError(f"{complaint}, and left {address} bound to {sriov_manage.STUB}")
    if not reached():
        try:
            await sriov.set_vfs(host, address, count)
        except HostError as error:
            raise HostError(f"{complaint}; and then, {error}") from error
