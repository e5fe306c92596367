"""The repairs that the kernel's own GPU drivers have in common. Each raises HostError."""

import asyncio
import errno
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from gpusteward.host import modules, pci, sriov, vfio
from gpusteward.host.base import Host, HostError
from gpusteward.host.devices import is_node
from gpusteward.host.threads import detached
from gpusteward.vendors.types import DeviceNode

T = TypeVar("T")

RESET_TIMEOUT = 180.0  # a whole hive takes a minute to reset


async def bind_drivers(host: Host, functions: Sequence[pci.Function], names: Sequence[str]) -> None:
    """Do for GPUs without a driver what udev does at boot: load what fits, and let it choose."""
    complaints = []
    for function in functions:
        try:
            if await asyncio.to_thread(_wants_driver, host, function, names):
                await _give_driver(host, function, names)
        except HostError as error:
            complaints.append(str(error))
    if complaints:
        raise HostError("; ".join(dict.fromkeys(complaints)))


def recreate_nodes(host: Host, nodes: Iterable[DeviceNode]) -> None:
    """Leave alone each node that is right, whatever owner and mode the host gives it."""
    for node in nodes:
        if is_node(host, node.source, node.numbers):
            continue
        try:
            if node.numbers:  # the modes are udev's defaults
                host.make_node(node.source, node.numbers, 0o660 if node.key == "card" else 0o666)
        except OSError as error:
            raise HostError(f"cannot make {node.source}: {error.strerror}") from error


async def rebind(host: Host, function: pci.Function) -> None:
    """Reset a GPU while it is off its driver. Its VFs end with that, and are made again."""
    address = function.address
    if not (driver := pci.driver_of(host, address)) or vfio.is_vfio(driver):
        raise HostError(f"{address} is not on its own driver")
    sriov.remember_vfs(host, address)
    try:
        # The display's setup by the firmware would not survive a reset of the function.
        await run_reset(_cycle, host, address, driver, not function.console)
    except OSError as error:
        raise HostError(f"cannot reset {address} and give it back to {driver}: {error}") from error
    finally:
        await sriov.restore_vfs(host, address)


async def run_reset(call: Callable[..., T], *arguments: Hashable) -> T:
    """Make a call that a broken GPU may hold up for ever. It goes on if the wait is cancelled."""
    try:
        async with asyncio.timeout(RESET_TIMEOUT):
            return await asyncio.wrap_future(detached(call, *arguments))
    except TimeoutError:
        raise HostError(f"the reset did not finish within {RESET_TIMEOUT:g}s") from None


def reset_function(host: Host, address: str) -> None:
    """Reset a PCI function that is off its driver. It blocks, and raises OSError."""
    try:
        host.write(f"{pci.DEVICES}/{address}/reset", "1")
    except OSError as error:
        # Where the bus has no way to, the driver's own reset as it starts must do.
        if error.errno not in (errno.ENOENT, errno.ENOTTY):
            raise


def _cycle(host: Host, address: str, driver: str, with_reset: bool) -> None:
    """If the agent dies in here, `bind_drivers` and `sriov.restore_vfs` finish the job."""
    host.write(f"{pci.DRIVERS}/{driver}/unbind", address)
    try:
        if with_reset:
            reset_function(host, address)
    finally:
        if not pci.driver_of(host, address):
            host.write(f"{pci.DRIVERS}/{driver}/bind", address)


def _wants_driver(host: Host, function: pci.Function, names: Sequence[str]) -> bool:
    if not function.reachable or pci.driver_of(host, function.address):
        return False
    if function.parent:  # a VF may be meant for a guest
        probed = host.text(f"{pci.DEVICES}/{function.parent}/sriov_drivers_autoprobe") != "0"
        if not probed or pci.driver_of(host, function.parent) not in names:
            return False
    return vfio.override(host, function.address) in ("", *names)


async def _give_driver(host: Host, function: pci.Function, names: Sequence[str]) -> None:
    """Where both i915 and xe fit, their `force_probe` rules make one of them decline."""
    address, obstacles = function.address, []
    for name in await asyncio.to_thread(_fitting, host, function, names):
        try:
            if modules.loaded(host, name):
                await host.set("/sys/bus/pci/drivers_probe", address)
            else:
                await _load(host, name)
        except HostError as error:
            obstacles.append(str(error))
        if pci.driver_of(host, address):
            return
    raise HostError("; ".join(obstacles) or f"no driver takes {address}; see the kernel's log")


async def _load(host: Host, name: str) -> None:
    """Given a module by name, modprobe heeds the blacklist only if asked to, and then succeeds."""
    await host.execute(["modprobe", "--use-blacklist", name], deadline=RESET_TIMEOUT)
    if not modules.loaded(host, name):
        raise HostError(f"the host blacklists {name}, so whatever brings its driver must load it")


def _fitting(host: Host, function: pci.Function, names: Sequence[str]) -> Sequence[str]:
    """Return the modules that are loaded or that list the device; all if there is no such list."""
    pattern = rf"(?m)^alias (pci:\S+) ({'|'.join(names)})$"
    aliases = re.findall(pattern, modules.alias_table(host))
    modalias = host.text(f"{function.path}/modalias") or ""
    listing = {name for alias, name in aliases if fnmatchcase(modalias, alias)}
    fitting = (name for name in names if name in listing or not aliases)
    return list(dict.fromkeys((*(n for n in names if modules.loaded(host, n)), *fitting)))
