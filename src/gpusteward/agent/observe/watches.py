"""Wakes the loop when the kernel or a watched folder changes. The poll covers what these miss."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

from asyncinotify import Inotify, Mask

from gpusteward.vendors.driver_registry import DRIVERS

log = logging.getLogger(__name__)

_NETLINK_KOBJECT_UEVENT = 15
_KERNEL_GROUP = 1
_VENDOR_SUBSYSTEMS = [name for vendor in DRIVERS.values() for name in vendor.uevent_subsystems]
_SUBSYSTEMS = {
    f"SUBSYSTEM={name}".encode() for name in ("pci", "drm", "module", *_VENDOR_SUBSYSTEMS)
}
_CHANGES = Mask.CREATE | Mask.DELETE | Mask.MOVE | Mask.ATTRIB
# A new folder's parent is not watched, so look for missing folders this often.
_REWATCH_INTERVAL = 5.0


def concerns_gpus(uevent: bytes) -> bool:
    """Whether a uevent is from a subsystem that can change a GPU."""
    return not _SUBSYSTEMS.isdisjoint(uevent.split(b"\0"))


async def watch_kernel(wake: Callable[[], None]) -> None:
    """Call `wake` at each uevent that may concern a GPU."""
    try:
        with socket.socket(
            socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_KOBJECT_UEVENT
        ) as uevents:
            uevents.setblocking(False)
            uevents.bind((0, _KERNEL_GROUP))
            while True:
                with contextlib.suppress(OSError):  # on overflow, something may have been missed
                    if not concerns_gpus(await asyncio.get_running_loop().sock_recv(uevents, 8192)):
                        continue
                wake()
    except OSError as error:
        log.warning("no kernel events, so changes wait for the poll: %s", error)


async def watch_folders(folders: Sequence[Path], wake: Callable[[], None]) -> None:
    """Call `wake` when a file comes, goes or changes its mode in one of these folders."""
    try:
        with Inotify() as inotify:
            while True:
                for folder in folders:
                    with contextlib.suppress(OSError):
                        inotify.add_watch(folder, _CHANGES)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_REWATCH_INTERVAL):
                        async for _ in inotify:
                            wake()
    except OSError as error:
        log.warning("no file events, so changes wait for the poll: %s", error)
