"""NVIDIA's `VgpuManager`: decide which vGPUs fit on a GPU, and create them.

A vGPU is time-sliced, such as A10-12Q, or MIG-backed, such as A100-1-10C, which runs on a GPU
instance. `set_vgpus` starts from what sysfs shows, so it can resume anywhere.
"""

import asyncio
import contextlib
import itertools
import math
import re
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from gpusteward.api.layouts import MigProfile, MigStatus, Slice
from gpusteward.api.node import GPUStatus
from gpusteward.host import pci, sriov
from gpusteward.host.base import Host, HostError
from gpusteward.vendors.nvidia import discovery, smi, sriov_manage, userspace, vgpu_sysfs
from gpusteward.vendors.nvidia.mig import apply as mig_apply
from gpusteward.vendors.nvidia.mig import placement, profiles
from gpusteward.vendors.nvidia.mig.discovery import MigGpu
from gpusteward.vendors.nvidia.mig.mode import set_mode
from gpusteward.vendors.nvidia.mig.task import InstanceChanges, MigReport
from gpusteward.vendors.nvidia.nvml import VgpuType
from gpusteward.vendors.nvidia.vgpu_sysfs import Vgpu, short_name
from gpusteward.vendors.types import DiscoveredGpu, HostContext

_SERIES = "QCBA"  # from the most capable to the least
_MIG_BACKED = re.compile(r".+-(\d)-(\d+)[A-Z](|ME|NOME|MEALL|GFX)")
_PROFILE_SUFFIXES = {"": "", "ME": "+me", "NOME": "-me", "MEALL": "+me.all", "GFX": "+gfx"}
_MDEV_NAMESPACE = uuid.uuid5(uuid.NAMESPACE_DNS, "gpusteward.io")
_TYPES_TIMEOUT, _TYPES_POLL_INTERVAL = 30.0, 0.25  # new VFs learn their types from a daemon


# What fits. No I/O.


def default_vgpus(types: Mapping[str, int]) -> dict[str, int]:
    """Choose two time-sliced vGPUs of the most capable series: shared, and fit for real work."""

    def rank(name: str) -> tuple[bool, int, int, str]:
        series = _SERIES.index(name[-1]) if name[-1] in _SERIES else 9
        return is_mig_backed(name), series, abs(types[name] - 2), name

    best = min(types, key=rank)
    return {best: types[best]}


def vgpu_misfit(gpu: GPUStatus, counts: Mapping[str, int]) -> str:
    """Say why a GPU cannot have these vGPUs, all of types that it has; empty if it can."""
    return _misfit(counts, gpu.vgpu_types or {}, gpu.mig.profiles if gpu.mig else ())


def only_adds_vgpus(gpu: GPUStatus, counts: Mapping[str, int]) -> bool:
    """Whether the GPU has vGPUs, and `set_vgpus` would leave all of them as they are.

    More MIG-backed vGPUs may fit only once the instances of the others have moved.
    """
    if not gpu.vgpus or any(counts.get(name, 0) < count for name, count in gpu.vgpus.items()):
        return False
    if not any(map(is_mig_backed, counts)):
        return True
    if not (gpu.mig and gpu.mig.profiles and gpu.vgpu_types):
        return False
    needed = _instances_needed(counts, gpu.vgpu_types, gpu.mig.profiles)
    return _place_around(gpu.slices, needed, gpu.mig.profiles) is not None


def is_mig_backed(vgpu_type: str) -> bool:
    return _MIG_BACKED.fullmatch(vgpu_type) is not None


def _refusal(counts: Mapping[str, int], capacities: Mapping[str, int], mig: MigStatus) -> str:
    """Like `_misfit`, for types that the GPU may not have."""
    for name in counts:
        if name not in capacities:
            return f"it has no type {name}; its types are {', '.join(capacities) or 'none'}"
        if is_mig_backed(name) and not mig.profiles:
            return "its driver lists no MIG profiles"
    return _misfit(counts, capacities, mig.profiles)


def _misfit(
    counts: Mapping[str, int], capacities: Mapping[str, int], table: Sequence[MigProfile]
) -> str:
    if any(map(is_mig_backed, counts)):
        return _mig_backed_misfit(counts, capacities, table)
    if len({re.sub(r".*-(\d+)[A-Z]+$", r"\1", name) for name in counts}) > 1:
        return "one GPU's vGPUs must be of one size"
    if sum(Fraction(count, capacities[name]) for name, count in counts.items()) > 1:
        return f"at most {min(capacities[name] for name in counts)} fit"
    return ""


def _mig_backed_misfit(
    counts: Mapping[str, int], capacities: Mapping[str, int], table: Sequence[MigProfile]
) -> str:
    if not all(map(is_mig_backed, counts)):
        return "one GPU cannot have both MIG-backed and time-sliced vGPUs"
    for name, count in counts.items():
        if count > capacities[name]:
            return f"it has room for {capacities[name]} x {name}"
    if not table:  # the GPU is off its driver just now
        return ""
    try:
        needed = _instances_needed(counts, capacities, table)
    except LookupError as error:
        return str(error)
    return "" if placement.place(table, needed) else placement.why_no_fit(table, needed)


def _instances_needed(
    counts: Mapping[str, int], capacities: Mapping[str, int], table: Sequence[MigProfile]
) -> Counter[str]:
    """Count the GPU instances that MIG-backed vGPUs need, by profile. Raises LookupError.

    From Blackwell on, several vGPUs of one type can share an instance.
    """
    needed = Counter[str]()
    for name, count in counts.items():
        profile = _backing_profile(name, table)
        per_instance = max(capacities[name] // max(profile.most, 1), 1)
        needed[profile.name] += math.ceil(count / per_instance)
    return needed


def _backing_profile(vgpu_type: str, table: Sequence[MigProfile]) -> MigProfile:
    """Return the MIG profile that a vGPU type runs on. Raises LookupError.

    The driver's answer comes first: DC-1-24Q runs on a 1g.24gb+gfx, which its name does not show.
    Without that, the names decide. They can round differently, as GB200-3-95C and 3g.93gb do.
    """
    if named := next((profile for profile in table if vgpu_type in profile.vgpu_types), None):
        return named
    match = _MIG_BACKED.fullmatch(vgpu_type)
    assert match
    slices, gigabytes, suffix = int(match[1]), int(match[2]), _PROFILE_SUFFIXES[match[3]]
    distances = {
        profile: abs(name.gigabytes - gigabytes)
        for profile in table
        if (name := profiles.parse(profile.name)).slices == slices and name.suffix == suffix
    }
    if not distances:
        raise LookupError(f"it has no MIG profile for {vgpu_type}")
    return min(distances, key=distances.__getitem__)


def _place_around(
    existing: Sequence[Slice], needed: Mapping[str, int], table: Sequence[MigProfile]
) -> placement.Layout | None:
    """Return a layout that keeps every GPU instance, whatever a guest has made inside it."""
    instances = {
        Slice(profiles.parse(part.profile).instance, part.start, part.size, f"at {part.start}")
        for part in existing
    }
    layout = placement.place(table, needed, list(instances))
    return layout if layout is not None and instances <= set(layout) else None


# Changing the hardware.


@dataclass(frozen=True)
class _FreeSlot:
    """A sysfs attribute through which one more vGPU of a type can be created."""

    type_name: str
    attribute: str
    type_id: str = ""  # what to write for a VF; an mdev takes a UUID instead


async def set_vgpus(context: HostContext, gpu: DiscoveredGpu, counts: Mapping[str, int]) -> None:
    """Bring an idle GPU to exactly these vGPUs. With none, its VFs go too."""
    types, mig = await discovery.query_vgpu_types(context, gpu) if counts else ([], gpu.mig)
    await _apply(context, gpu.function.address, counts, types, mig or MigStatus())


async def remove_vgpus_and_vfs(context: HostContext, address: str) -> None:
    """Remove a GPU's vGPUs and VFs, and leave its MIG mode alone."""
    await _apply(context, address, {}, [], MigStatus())


async def _apply(
    context: HostContext,
    address: str,
    counts: Mapping[str, int],
    types: Sequence[VgpuType],
    mig: MigStatus,
) -> None:
    host, gpu, capacities = context.host, MigGpu(context, address), vgpu_sysfs.capacities(types)
    if reason := _refusal(counts, capacities, mig):
        raise HostError(f"{address} cannot have {profiles.format_counts(counts)}: {reason}")
    existing = await asyncio.to_thread(_list_vgpus, host, address)
    names = [short_name(vgpu_sysfs.type_name(host, vgpu, types)) for vgpu in existing]
    mig_backed = any(map(is_mig_backed, counts))
    needed = _instances_needed(counts, capacities, mig.profiles) if mig_backed else {}
    # Nothing shows which instance a vGPU is on, so either all of them stay or none does.
    recreate_all = mig_backed and not (
        Counter(names) <= Counter(counts) and await _instances_can_stay(gpu, needed)
    )
    missing = Counter(counts)
    for vgpu, name in zip(existing, names, strict=True):
        if missing[name] > 0 and not recreate_all:
            missing[name] -= 1
        else:
            await _remove_vgpu(host, vgpu)
    if mig_backed:
        await _create_instances(gpu, needed, keep_existing=bool(existing) and not recreate_all)
    elif mig.enabled:
        await mig_apply.destroy_instances(gpu)
        # Now: once the VFs are gone, no step may be planned that would ask for it.
        await smi.change(context, address, "-mig", "0")
        await _set_vfs(context, address, 0)
        await set_mode(gpu, on=False)
    if not counts:
        await _set_vfs(context, address, 0)
    elif missing.total():
        await _enable_vfs(context, address)
        await _wait_for_types(context, address)
        for name in missing.elements():
            await _create_vgpu(host, address, name)


async def _instances_can_stay(gpu: MigGpu, needed: Mapping[str, int]) -> bool:
    if not (await gpu.read_mode()).enabled:
        return False
    report, table = await gpu.read_instances()
    return _place_around(placement.current_layout(report), needed, table) is not None


async def _create_instances(gpu: MigGpu, needed: Mapping[str, int], *, keep_existing: bool) -> None:
    """Give a GPU the MIG instances that its vGPUs are to run on."""
    if not (await gpu.read_mode()).enabled:
        await _set_vfs(gpu.context, gpu.address, 0)  # a GPU that has VFs cannot be reset
        await set_mode(gpu, on=True)
    # This unbinds the GPU, which ends its instances, and from Hopper on its MIG mode too.
    await _enable_vfs(gpu.context, gpu.address)
    await set_mode(gpu, on=True)

    def plan(report: MigReport, table: Sequence[MigProfile]) -> InstanceChanges:
        if not keep_existing:
            return placement.changes(report.instances, mig_apply.require_layout(table, needed))
        layout = _place_around(placement.current_layout(report), needed, table) or ()
        return placement.changes((), [part for part in layout if not part.device])

    await mig_apply.change_instances(gpu, plan)


def _list_vgpus(host: Host, address: str) -> list[Vgpu]:
    return vgpu_sysfs.list_vgpus(host, [address])[address]


async def _remove_vgpu(host: Host, vgpu: Vgpu) -> None:
    if vgpu.mediated:
        await host.set(f"{vgpu.folder}/remove", "1")
    else:
        await host.set(vgpu_sysfs.type_attribute(vgpu.address), "0")


async def _create_vgpu(host: Host, address: str, name: str) -> None:
    before = await asyncio.to_thread(_list_vgpus, host, address)
    slots = (slot for slot in _free_slots(host, address) if slot.type_name == name)
    slot = await asyncio.to_thread(next, slots, None)
    if slot is None:
        raise HostError(f"the driver has no room for a further {name} on {address}")
    # An mdev's UUID is derived, so that it is the same after a reboot.
    uuids = (str(uuid.uuid5(_MDEV_NAMESPACE, f"{address} {name} {n}")) for n in itertools.count())
    taken = {vgpu.address for vgpu in before}
    await host.set(slot.attribute, slot.type_id or next(id for id in uuids if id not in taken))
    if len(await asyncio.to_thread(_list_vgpus, host, address)) <= len(before):
        raise HostError(f"the driver took the write to {slot.attribute}, but made no {name}")


def _free_slots(host: Host, address: str) -> Iterator[_FreeSlot]:
    taken = {vgpu.parent for vgpu in _list_vgpus(host, address)}  # a VF has room for one
    free_vfs = [vf for vf in pci.virtual_functions(host, address) if vf not in taken]
    for parent in (address, *free_vfs):
        listing = host.text(f"{pci.DEVICES}/{parent}/nvidia/creatable_vgpu_types") or ""
        for type_id, name in re.findall(r"^ *(\d+)\s*: (.*\S)", listing, re.MULTILINE):
            yield _FreeSlot(short_name(name), vgpu_sysfs.type_attribute(parent), type_id)
        mdev_types = f"{pci.DEVICES}/{parent}/mdev_supported_types"
        for folder in (f"{mdev_types}/{name}" for name in host.names(mdev_types)):
            if host.number(f"{folder}/available_instances"):
                yield _FreeSlot(short_name(host.text(f"{folder}/name") or ""), f"{folder}/create")


async def _wait_for_types(context: HostContext, address: str) -> None:
    host = context.host

    def offers_types() -> bool:
        return bool(_list_vgpus(host, address)) or any(_free_slots(host, address))

    if await asyncio.to_thread(offers_types):
        return
    with contextlib.suppress(HostError):  # it gives the driver the types, and ends
        await userspace.run(context, "nvidia-vgpud")
    try:
        async with asyncio.timeout(_TYPES_TIMEOUT):
            while not await asyncio.to_thread(offers_types):
                await asyncio.sleep(_TYPES_POLL_INTERVAL)
    except TimeoutError:
        message = f"the driver offers no vGPU type on {address}; see nvidia-vgpu-mgr's log"
        raise HostError(message) from None


async def _enable_vfs(context: HostContext, address: str) -> None:
    """Enable a GPU's VFs, unless it has them or makes its vGPUs without."""
    host, path = context.host, f"{pci.DEVICES}/{address}"
    # A T4 offers SR-IOV too, but makes its vGPUs without.
    if not host.names(f"{path}/mdev_supported_types") and not pci.virtual_functions(host, address):
        await _set_vfs(context, address, host.number(f"{path}/sriov_totalvfs") or 0)


async def _set_vfs(context: HostContext, address: str, count: int) -> None:
    """Enable all VFs or none. Most releases of the driver leave that to their own script."""
    host = context.host

    def done() -> bool:
        return bool(pci.virtual_functions(host, address)) == bool(count)

    if done():
        return
    script_error = f"{sriov_manage.PROGRAM} did not finish its work"
    await smi.disable_persistence(context, address)
    try:
        await sriov_manage.run(context, address, enable=bool(count))
    except HostError as error:
        script_error = str(error)
    if pci.driver_of(host, address) == sriov_manage.STUB:
        raise HostError(f"{script_error}, and left {address} bound to {sriov_manage.STUB}")
    if not done():
        try:
            await sriov.set_vfs(host, address, count)
        except HostError as error:
            raise HostError(f"{script_error}; and then, {error}") from error
