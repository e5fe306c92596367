"""NVIDIA's `Repairer`: load missing modules, correct device nodes, and reset a GPU."""

import asyncio
import contextlib
import re
from collections.abc import Sequence

from gpusteward.api.profile import VGPU
from gpusteward.host import modules, pci
from gpusteward.host.base import Host, HostError
from gpusteward.vendors.abilities import Installation
from gpusteward.vendors.nvidia import (
    device_nodes,
    driver_lifecycle,
    gpu_reset,
    mps,
    processes,
    rdma,
    sriov_manage,
    userspace,
    vgpu,
    vgpu_sysfs,
)
from gpusteward.vendors.nvidia.mig import apply as mig_apply
from gpusteward.vendors.types import TASK_TIMEOUT, DiscoveredGpu, HostContext

# A file in modprobe.d hides those of the same name under the folders after it.
_MODPROBE_BASES = ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")


async def mend_nodes(context: HostContext, functions: Sequence[pci.Function]) -> None:
    """Load missing modules, correct device nodes, and restore MIG layouts that a reset has lost.

    It does all that can be done, and then raises HostError for the rest.
    """
    installed = await asyncio.to_thread(driver_lifecycle.installation, context)
    if installed.mode is None:
        raise HostError("no NVIDIA driver is installed, so there is no module to load")
    if not (installed.on_host or installed.ready):  # a load now would race with the container
        raise HostError("the driver container is not running, or has not finished starting")
    errors = []
    for name in await asyncio.to_thread(_wanted_modules, context, installed, functions):
        try:
            await _load_module(context.host, installed, name)
        except HostError as error:
            errors.append(str(error))
        if not modules.loaded(context.host, "nvidia"):  # each of the others would load it
            break
    errors += await device_nodes.repair_nodes(context, [gpu.address for gpu in functions])
    for function in () if errors else functions:
        try:
            await mig_apply.restore_layout(context, function.address)
        except HostError as error:
            errors.append(str(error))
    if errors:
        raise HostError("; ".join(errors))


async def reset(context: HostContext, gpu: DiscoveredGpu) -> None:
    """Reset an idle GPU and its NVLink peers, and give it back its MIG instances or its vGPUs."""
    if gpu.driver_mode != VGPU:
        await reset_gpu(context, gpu)
        return
    # A GPU that has vGPUs or VFs cannot be reset, so they are made again afterwards.
    gpu_reset.check_possible([gpu.function])
    await vgpu.remove_vgpus_and_vfs(context, gpu.function.address)
    await reset_gpu(context, gpu)
    if counts := vgpu_sysfs.count_types(gpu.devices):
        await vgpu.set_vgpus(context, gpu, counts)


async def reset_gpu(context: HostContext, gpu: DiscoveredGpu) -> None:
    """Reset a GPU that has no vGPUs, and restore its MIG layout.

    NVML is not asked first: it may refuse a GPU that nvidia-smi can still reset.
    """
    host, addresses = context.host, (gpu.function.address, *gpu.reset_with)
    functions = [await asyncio.to_thread(pci.read_function, host, address) for address in addresses]
    gpu_reset.check_possible(functions)
    if gpu.driver_mode != VGPU:
        mig_apply.save_layout(host, gpu)
    for address in addresses:  # an MPS server keeps its GPU open after its last client has gone
        with contextlib.suppress(HostError):  # a faulty GPU may refuse its old compute mode
            await mps.stop_daemon_at(context, address)  # the agent orders the daemon again
    async with gpu_reset.persistence_suspended(context, functions):
        try:
            await gpu_reset.trigger(context, functions)
        except gpu_reset.InUseError as error:
            users = await asyncio.to_thread(_describe_users, host, addresses)
            raise HostError(f"it cannot be reset while it is in use by {users}") from error
    await device_nodes.repair_nodes(context, addresses)  # the next discovery reports any errors
    await mig_apply.restore_layout(context, addresses[0])


async def finish_interrupted_steps(context: HostContext, functions: Sequence[pci.Function]) -> None:
    """Rebind GPUs and restore persistence mode, if an earlier agent died in the middle of a step.

    No plan could ask for this, as the GPU looks as if its administrator had set it up so.
    """
    for function in functions:
        if not function.virtual:
            with contextlib.suppress(HostError):  # the record stays, for the next discovery
                await sriov_manage.finish_interrupted_run(context, function.address)
                await gpu_reset.restore_persistence(context, function)


def _describe_users(host: Host, addresses: Sequence[str]) -> str:
    users = (processes.describe_gpu_users(host, address) for address in addresses)
    return ", ".join(filter(None, users)) or processes.describe_other_users(host, addresses[0])


def _wanted_modules(
    context: HostContext, installed: Installation, functions: Sequence[pci.Function]
) -> list[str]:
    if not any(gpu.reachable and gpu.driver in (None, "nvidia") for gpu in functions):
        return []
    if installed.mode == VGPU:
        return ["nvidia", userspace.VGPU_MODULE]
    return ["nvidia", "nvidia_uvm", *([rdma.PEERMEM] if rdma.should_load_peermem(context) else [])]


async def _load_module(host: Host, installed: Installation, name: str) -> None:
    if modules.loaded(host, name):
        return
    if source := await asyncio.to_thread(_blacklist_source, host, name):
        raise HostError(f"{name} is not loaded, and {source} blacklists it")
    # A driver that is installed for good has its modules with the host's, wherever the rest is.
    root = "/" if installed.on_host else installed.root
    await host.execute(["modprobe", name], root=root, deadline=TASK_TIMEOUT)


def _blacklist_source(host: Host, module: str) -> str:
    """Return where the host blacklists a module; empty if it does not.

    A driver container's modprobe never sees the host's blacklist.
    """
    name = module.replace("_", "[-_]")
    option = rf"(?:modprobe\.blacklist|module_blacklist)=(?:\S+,)?{name}(?:,\S*)?"
    if any(re.fullmatch(option, word) for word in (host.text("/proc/cmdline") or "").split()):
        return "the kernel's command line"
    paths: dict[str, str] = {}  # by the file's name
    for folder in (f"{base}/modprobe.d" for base in _MODPROBE_BASES):
        real_folder = host.locate(folder)
        for file in host.names(real_folder) if real_folder else ():
            if file.endswith(".conf"):
                paths.setdefault(file, f"{folder}/{file}")
    rule = re.compile(rf"\s*(blacklist\s+{name}|install\s+{name}\s+(\S*/)?(false|true))(\s|$)")
    for path in paths.values():
        real_path = host.locate(path)
        if real_path and any(map(rule.match, (host.text(real_path) or "").splitlines())):
            return path
    return ""
