"""The remedies: modules and device nodes, and a reset."""

import asyncio
import contextlib
from collections.abc import Sequence

from gpusteward.api.profile import VGPU
from gpusteward.host import modules, pci
from gpusteward.host.base import HostError
from gpusteward.vendors.abilities import Installation
from gpusteward.vendors.model import DEADLINE, Gpu, Site
from gpusteward.vendors.nvidia import (
    blacklist,
    devfiles,
    driver,
    keeper,
    mps,
    rdma,
    reset,
    sriov_manage,
)
from gpusteward.vendors.nvidia.mig import restore
from gpusteward.vendors.nvidia.mig.handle import Handle


async def mend(site: Site, functions: Sequence[pci.Function]) -> None:
    """Do all that can be done, and then raise HostError for the rest."""
    host, found = site.host, await asyncio.to_thread(keeper.installation, site)
    if found.mode is None:
        raise HostError("no NVIDIA driver is installed, so there is no module to load")
    if not (found.on_host or found.ready):  # a module loaded now would race with the container
        raise HostError("the driver container is not running, or has not finished starting")
    complaints = []
    for name in await asyncio.to_thread(_wanted_modules, site, found, functions):
        try:
            await _load(site, found, name)
        except HostError as error:
            complaints.append(str(error))
        if not modules.loaded(host, "nvidia"):  # each of the others would load it
            break
    complaints += await devfiles.make(site, [each.address for each in functions])
    for function in () if complaints else functions:
        try:
            await restore.finish(site, function.address)
        except HostError as error:
            complaints.append(str(error))
    if complaints:
        raise HostError("; ".join(complaints))


async def finish_interrupted(site: Site, functions: Sequence[pci.Function]) -> None:
    """Undo what a step had set aside for a moment when an earlier agent died in it.

    No plan could ask for this, as the GPU looks as if its administrator had set it up so.
    """
    for function in functions:
        if not function.virtual:
            with contextlib.suppress(HostError):  # the record stays, for the next survey
                await sriov_manage.finish_interrupted(site, function.address)
                await reset.restore_persistence(site, function)


def _wanted_modules(
    site: Site, found: Installation, functions: Sequence[pci.Function]
) -> list[str]:
    if not any(each.reachable and each.driver in (None, "nvidia") for each in functions):
        return []
    if found.mode == VGPU:
        return ["nvidia", driver.VGPU_MODULE]
    return ["nvidia", "nvidia_uvm", *([rdma.PEERMEM] if rdma.needs_module(site) else [])]


async def _load(site: Site, found: Installation, name: str) -> None:
    host = site.host
    if modules.loaded(host, name):
        return
    if place := await asyncio.to_thread(blacklist.naming, host, name):
        raise HostError(f"{name} is not loaded, and {place} blacklists it")
    # A driver that is installed for good has its modules with the host's, wherever the rest is.
    root = "/" if found.on_host else found.root
    await host.execute(["modprobe", name], root=root, deadline=DEADLINE)


async def reset_gpu(site: Site, gpu: Gpu) -> None:
    """NVML is not asked first: it may refuse a GPU that nvidia-smi can still reset."""
    addresses = (gpu.function.address, *gpu.reset_with)
    functions = [await asyncio.to_thread(pci.read_function, site.host, each) for each in addresses]
    reset.check_possible(functions)
    if gpu.mode != VGPU:
        restore.remember(site.host, gpu)
    for address in addresses:  # an MPS server keeps its GPU open after its last client has gone
        with contextlib.suppress(HostError):  # a sick GPU may refuse its old compute mode
            await mps.stop(site, address)  # the agent orders the daemon again
    async with reset.let_go(site, functions):
        try:
            await reset.trigger(site, functions)
        except reset.InUseError as error:
            named = [await asyncio.to_thread(Handle(site, each).users) for each in addresses]
            who = ", ".join(filter(None, named))
            who = who or await asyncio.to_thread(Handle(site, addresses[0]).other_users)
            raise HostError(f"it cannot be reset while it is in use by {who}") from error
    await devfiles.make(site, addresses)  # the next survey tells of any that stay wrong
    await restore.finish(site, addresses[0])
