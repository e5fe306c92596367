"""Takes one GPU from the running driver, and gives it back, while the others keep working."""

import asyncio
import contextlib
import re

from gpusteward.host import pci
from gpusteward.host.base import Host, HostError
from gpusteward.host.devices import character_majors
from gpusteward.host.holders import holders, some_are_hidden
from gpusteward.vendors.nvidia import procfs, smi, userspace
from gpusteward.vendors.types import HostContext

# The driver's own daemons, cut to 15 bytes. They may keep a GPU open, but they are no tenants and
# will not end. Whether one is in the way of a change is for the driver to say.
YIELDING = (
    *(userspace.PERSISTENCE_DAEMON, "nvidia-vgpu-mgr", "nvidia-vgpud"),
    *("nv-fabricmanage", "nvidia-gridd", "nvidia-imex", "nvidia-powerd"),
)

_LOCK_TRIES, _LOCK_PAUSE = 10, 0.5
_DRM_LETS_GO_FROM = [580, 105]


async def release(context: HostContext, function: pci.Function) -> None:
    """Raise HostError if the GPU stays in use: the driver would spin in the unbind for ever."""
    host, address = context.host, function.address
    if not _bound(host, address):
        return
    _check_modesetting(host, function)
    complaint = await end_persistence(context, address)
    if host.find(unbind_lock(address)):
        await _take_lock(host, address)
    elif users := await asyncio.to_thread(_users, context, address):
        raise HostError("; ".join(filter(None, (f"{address} is open in {users}", complaint))))
    elif complaint and _persistence_daemon_is_hidden(context):
        raise HostError(f"nvidia-persistenced may have {address} open, unseen; {complaint}")


async def adopt(context: HostContext, function: pci.Function, *, persistent: bool = False) -> None:
    """`persistent` turns persistence mode on even where no daemon runs."""
    host, address, found = context.host, function.address, userspace.find_driver(context)
    if not _bound(host, address) or not found.folder:
        return
    if host.text(unbind_lock(address)) == "1":  # left by a release that no unbind followed
        await host.set(unbind_lock(address), "0\n")
    # Run with privileges, the driver's programs make the nodes that they miss.
    if userspace.has_program(host, found, "nvidia-smi"):
        await userspace.smi(context, address)
    if userspace.serves_vgpus(host, found):
        return
    uvm = f"{found.dev_root}/dev/nvidia-uvm"
    if not host.find(uvm) and userspace.has_program(host, found, "nvidia-modprobe"):
        await userspace.run(context, "nvidia-modprobe", "-u", "-c", "0")
    if persistent or userspace.persistence_daemon_runs(host, found):
        with contextlib.suppress(HostError):  # without it, the GPU is only slower to start
            await smi.set_persistence(context, address, on=True)


async def has_legacy_persistence(context: HostContext, address: str) -> bool:
    """Whether persistence mode is on with no daemon, as `nvidia-smi -pm 1` at boot leaves it."""
    if userspace.persistence_daemon_runs(context.host, userspace.find_driver(context)):
        return False
    try:
        return await smi.persistence(context, address)
    except HostError:
        return False


async def end_persistence(context: HostContext, address: str) -> str:
    """Make nvidia-persistenced close the GPU. Return why not, which matters only if it runs."""
    try:
        await smi.set_persistence(context, address, on=False)
    except HostError as error:
        return str(error)
    return ""


def _bound(host: Host, address: str) -> bool:
    return pci.driver_of(host, address) == "nvidia"


def _check_modesetting(host: Host, function: pci.Function) -> None:
    """With modesetting, nvidia_drm holds every GPU from inside the kernel, and the console too."""
    version = [int(each) for each in re.findall(r"\d+", userspace.module_version(host))]
    modesetting = host.text("/sys/module/nvidia_drm/parameters/modeset") == "Y"
    if modesetting and version < _DRM_LETS_GO_FROM and host.names(f"{function.path}/drm"):
        raise HostError(
            f"nvidia_drm holds {function.address}: load it with modeset=0, "
            "or use driver 580.105 or later, which can let go of one GPU"
        )


def _persistence_daemon_is_hidden(context: HostContext) -> bool:
    host = context.host
    return some_are_hidden(host) and userspace.persistence_daemon_runs(
        host, userspace.find_driver(context)
    )


def _users(context: HostContext, address: str) -> str:
    minor = procfs.describe(context.host, address).minor
    if minor is None:
        return ""
    numbers = userspace.gpu_node(userspace.Driver(), character_majors(context.host), minor).numbers
    found = holders(context.host, [numbers] if numbers else [])
    return ", ".join(f"{each.name} (pid {each.pid})" for each in found)


def unbind_lock(address: str) -> str:
    """Only a vGPU host driver has it. It is granted to an idle GPU, and keeps new users out."""
    return f"{procfs.GPUS}/{address}/unbindLock"


async def _take_lock(host: Host, address: str) -> None:
    for _ in range(_LOCK_TRIES):
        await host.set(unbind_lock(address), "1\n")
        if host.text(unbind_lock(address)) == "1":
            return
        await asyncio.sleep(_LOCK_PAUSE)
    raise HostError(f"the driver does not grant {unbind_lock(address)}: the GPU is still in use")
