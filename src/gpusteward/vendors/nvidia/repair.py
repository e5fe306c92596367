"""The remedies: modules and device nodes, and a reset."""

import asyncio
import contextlib
from collections.abc import Sequence

from gpusteward.api.profile import VGPU
from gpusteward.host import modules, pci
from gpusteward.host.base import HostError
from gpusteward.vendors.abilities import Installation
from gpusteward.vendors.nvidia import (
    blacklist,
    device_nodes,
    driver_lifecycle,
    gpu_reset,
    mps,
    rdma,
    sriov_manage,
    userspace,
)
from gpusteward.vendors.nvidia.mig import restore
from gpusteward.vendors.nvidia.mig.handle import Handle
from gpusteward.vendors.types import TASK_TIMEOUT, DiscoveredGpu, HostContext


async def mend(context: HostContext, functions: Sequence[pci.Function]) -> None:
    """Do all that can be done, and then raise HostError for the rest."""
    host, found = context.host, await asyncio.to_thread(driver_lifecycle.installation, context)
    if found.mode is None:
        raise HostError("no NVIDIA driver is installed, so there is no module to load")
    if not (found.on_host or found.ready):  # a module loaded now would race with the container
        raise HostError("the driver container is not running, or has not finished starting")
    complaints = []
    for name in await asyncio.to_thread(_wanted_modules, context, found, functions):
        try:
            await _load(context, found, name)
        except HostError as error:
            complaints.append(str(error))
        if not modules.loaded(host, "nvidia"):  # each of the others would load it
            break
    complaints += await device_nodes.make(context, [each.address for each in functions])
    for function in () if complaints else functions:
        try:
            await restore.finish(context, function.address)
        except HostError as error:
            complaints.append(str(error))
    if complaints:
        raise HostError("; ".join(complaints))


async def finish_interrupted(context: HostContext, functions: Sequence[pci.Function]) -> None:
    """Undo what a step had set aside for a moment when an earlier agent died in it.

    No plan could ask for this, as the GPU looks as if its administrator had set it up so.
    """
    for function in functions:
        if not function.virtual:
            with contextlib.suppress(HostError):  # the record stays, for the next survey
                await sriov_manage.finish_interrupted(context, function.address)
                await gpu_reset.restore_persistence(context, function)


def _wanted_modules(
    context: HostContext, found: Installation, functions: Sequence[pci.Function]
) -> list[str]:
    if not any(each.reachable and each.driver in (None, "nvidia") for each in functions):
        return []
    if found.mode == VGPU:
        return ["nvidia", userspace.VGPU_MODULE]
    return ["nvidia", "nvidia_uvm", *([rdma.PEERMEM] if rdma.needs_module(context) else [])]


async def _load(context: HostContext, found: Installation, name: str) -> None:
    host = context.host
    if modules.loaded(host, name):
        return
    if place := await asyncio.to_thread(blacklist.naming, host, name):
        raise HostError(f"{name} is not loaded, and {place} blacklists it")
    # A driver that is installed for good has its modules with the host's, wherever the rest is.
    root = "/" if found.on_host else found.root
    await host.execute(["modprobe", name], root=root, deadline=TASK_TIMEOUT)


async def reset_gpu(context: HostContext, gpu: DiscoveredGpu) -> None:
    """NVML is not asked first: it may refuse a GPU that nvidia-smi can still reset."""
    addresses = (gpu.function.address, *gpu.reset_with)
    functions = [
        await asyncio.to_thread(pci.read_function, context.host, each) for each in addresses
    ]
    gpu_reset.check_possible(functions)
    if gpu.driver_mode != VGPU:
        restore.remember(context.host, gpu)
    for address in addresses:  # an MPS server keeps its GPU open after its last client has gone
        with contextlib.suppress(HostError):  # a sick GPU may refuse its old compute mode
            await mps.stop(context, address)  # the agent orders the daemon again
    async with gpu_reset.persistence_suspended(context, functions):
        try:
            await gpu_reset.trigger(context, functions)
        except gpu_reset.InUseError as error:
            named = [await asyncio.to_thread(Handle(context, each).users) for each in addresses]
            who = ", ".join(filter(None, named))
            who = who or await asyncio.to_thread(Handle(context, addresses[0]).other_users)
            raise HostError(f"it cannot be reset while it is in use by {who}") from error
    await device_nodes.make(context, addresses)  # the next survey tells of any that stay wrong
    await restore.finish(context, addresses[0])
