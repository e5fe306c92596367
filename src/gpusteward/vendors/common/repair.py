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
    """Bind one of the named drivers to each GPU that has none, as udev does at boot."""
    errors = []
    for function in functions:
        try:
            if await asyncio.to_thread(_needs_driver, host, function, names):
                await _bind_driver(host, function, names)
        except HostError as error:
            errors.append(str(error))
    if errors:
        raise HostError("; ".join(dict.fromkeys(errors)))


def recreate_nodes(host: Host, nodes: Iterable[DeviceNode]) -> None:
    """Make the device nodes that are missing or have the wrong numbers. It blocks.

    A node that is right is left alone, whatever owner and mode the host gives it.
    """
    for node in nodes:
        if is_node(host, node.source, node.numbers):
            continue
        try:
            if node.numbers:  # the modes are udev's defaults
                host.make_node(node.source, node.numbers, 0o660 if node.key == "card" else 0o666)
        except OSError as error:
            raise HostError(f"cannot make {node.source}: {error.strerror}") from error


async def rebind(host: Host, function: pci.Function) -> None:
    """Unbind a GPU, reset it and bind it again. Its VFs end with that, and are made again."""
    address = function.address
    if not (driver := pci.driver_of(host, address)) or vfio.is_vfio(driver):
        raise HostError(f"{address} is not on its own driver")
    sriov.remember_vfs(host, address)
    try:
        # The display's setup by the firmware would not survive a reset of the function.
        await run_reset(_unbind_reset_bind, host, address, driver, not function.console)
    except OSError as error:
        raise HostError(f"cannot reset {address} and give it back to {driver}: {error}") from error
    finally:
        await sriov.restore_vfs(host, address)


async def run_reset(call: Callable[..., T], *arguments: Hashable) -> T:
    """Make a blocking call that resets a GPU, and wait at most `RESET_TIMEOUT` for it.

    A broken GPU may hold the call up for ever. It goes on in its thread if the wait ends.
    """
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


def _unbind_reset_bind(host: Host, address: str, driver: str, with_reset: bool) -> None:
    # If the agent dies in here, `bind_drivers` and `sriov.restore_vfs` finish the job.
    host.write(f"{pci.DRIVERS}/{driver}/unbind", address)
    try:
        if with_reset:
            reset_function(host, address)
    finally:
        if not pci.driver_of(host, address):
            host.write(f"{pci.DRIVERS}/{driver}/bind", address)


def _needs_driver(host: Host, function: pci.Function, names: Sequence[str]) -> bool:
    """Whether a function has no driver, and is not meant for VFIO or for a guest."""
    if not function.reachable or pci.driver_of(host, function.address):
        return False
    if function.parent:  # a VF may be meant for a guest
        probed = host.text(f"{pci.DEVICES}/{function.parent}/sriov_drivers_autoprobe") != "0"
        if not probed or pci.driver_of(host, function.parent) not in names:
            return False
    return vfio.override(host, function.address) in ("", *names)


async def _bind_driver(host: Host, function: pci.Function, names: Sequence[str]) -> None:
    """Try each module that fits a function, until one has taken it.

    Where both i915 and xe fit, their `force_probe` rules make one of them decline.
    """
    address, errors = function.address, []
    for name in await asyncio.to_thread(_candidate_modules, host, function, names):
        try:
            if modules.loaded(host, name):
                await host.set("/sys/bus/pci/drivers_probe", address)
            else:
                await _load_module(host, name)
        except HostError as error:
            errors.append(str(error))
        if pci.driver_of(host, address):
            return
    raise HostError("; ".join(errors) or f"no driver takes {address}; see the kernel's log")


async def _load_module(host: Host, name: str) -> None:
    """Load a module, unless the host blacklists it.

    Given a module by name, modprobe heeds the blacklist only if asked to, and then succeeds.
    """
    await host.execute(["modprobe", "--use-blacklist", name], deadline=RESET_TIMEOUT)
    if not modules.loaded(host, name):
        raise HostError(f"the host blacklists {name}, so whatever brings its driver must load it")


def _candidate_modules(host: Host, function: pci.Function, names: Sequence[str]) -> Sequence[str]:
    """Return the modules that are loaded or that list the device; all if there is no such list."""
    pattern = rf"(?m)^alias (pci:\S+) ({'|'.join(names)})$"
    aliases = re.findall(pattern, modules.alias_table(host))
    modalias = host.text(f"{function.path}/modalias") or ""
    listing = {name for alias, name in aliases if fnmatchcase(modalias, alias)}
    loaded = (name for name in names if modules.loaded(host, name))
    fitting = (name for name in names if name in listing or not aliases)
    return list(dict.fromkeys((*loaded, *fitting)))
