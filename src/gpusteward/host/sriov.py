"""Sets the number of a PCI function's SR-IOV virtual functions (VFs), and restores it."""

import errno

import msgspec

from gpusteward.host import locked_attributes, state_files
from gpusteward.host.base import Host, HostError
from gpusteward.host.pci import DEVICES, virtual_functions

_ERROR_HINTS: dict[int | None, str] = {
    errno.ENOENT: "it has no driver, or one that cannot configure SR-IOV",
    errno.ENOMEM: "check that the firmware enables SR-IOV and decoding above 4 GB",
}


class _VfRecord(msgspec.Struct):
    """A function as it was before an unbind, which ends its VFs. The names are the stored keys."""

    vfs: int
    binding: int


async def let_drivers_probe(host: Host, address: str) -> None:
    """Have the kernel bind drivers to the VFs that a function makes from now on."""
    attribute = f"{DEVICES}/{address}/sriov_drivers_autoprobe"
    if host.text(attribute) == "0":
        await host.set(attribute, "1")


async def set_vfs(host: Host, address: str, count: int) -> None:
    """Bring a function to this many VFs. Any change destroys all those that it has."""
    attribute = f"{DEVICES}/{address}/sriov_numvfs"
    present = int(await locked_attributes.current(host, address, "sriov_numvfs") or 0)
    if count == present:
        return
    total = host.number(f"{DEVICES}/{address}/sriov_totalvfs")
    if not total:
        raise HostError(f"{address} does not offer SR-IOV")
    if not 0 <= count <= total:
        raise HostError(f"{address} can have 0 to {total} VFs, not {count}")
    try:
        if present and count:
            await host.set(attribute, "0")  # the kernel takes a new count only from none
        await host.set(attribute, str(count))
    except HostError as error:
        if isinstance(error.__cause__, OSError) and (
            cause := _ERROR_HINTS.get(error.__cause__.errno)
        ):
            raise HostError(f"{error}: {cause}") from error
        raise
    if (reached := len(virtual_functions(host, address))) != count:
        raise HostError(f"the driver of {address} enabled {reached} VFs, not {count}")


def remember_vfs(host: Host, address: str) -> None:
    """Record a function's VFs before an unbind, so that even another agent can restore them."""
    count = len(virtual_functions(host, address)) or vfs_before_unbind(host, address)
    if count and (binding := _binding(host, address)):
        state_files.write(
            host, _record_path(address), msgspec.json.encode(_VfRecord(count, binding))
        )


def vfs_before_unbind(host: Host, address: str) -> int:
    """Return the recorded count, once the function has been unbound and bound again; else 0."""
    before = state_files.read(host, _record_path(address), _VfRecord)
    return before.vfs if before and _binding(host, address) not in (None, before.binding) else 0


async def restore_vfs(host: Host, address: str) -> None:
    """Make the recorded VFs again, if the function is back on a driver. It is tried once."""
    if not (count := vfs_before_unbind(host, address)):
        return
    try:
        if not virtual_functions(host, address):
            await set_vfs(host, address, count)
    except HostError:
        forget_vfs(host, address)
        raise
    forget_vfs(host, address)


def forget_vfs(host: Host, address: str) -> None:
    """Remove the record of `remember_vfs`."""
    if host.find(_record_path(address)):
        state_files.write(host, _record_path(address), b"")


def _binding(host: Host, address: str) -> int | None:
    """Return a number that differs for each bind: the kernel makes the driver link anew."""
    link = host.find(f"{DEVICES}/{address}/driver")
    return link.inode if link else None


def _record_path(address: str) -> str:
    return f"/run/gpusteward/reset-vfs-{address}.json"  # a reboot ends the VFs, and this
