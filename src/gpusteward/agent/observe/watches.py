"""Wakes the loop when the kernel or a watched folder changes. The poll covers what these miss."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

from asyncinotify import Inotify, Mask

log = logging.getLogger(__name__)

_NETLINK_KOBJECT_UEVENT = 15
_FROM_KERNEL = 1
_SUBSYSTEMS = {b"SUBSYSTEM=" + name for name in (b"pci", b"drm", b"kfd", b"module")}
_CHANGES = Mask.CREATE | Mask.DELETE | Mask.MOVE | Mask.ATTRIB
# A new folder's parent is not watched, so look for missing folders this often.
_REWATCH = 5.0


def concerns_gpus(uevent: bytes) -> bool:
    return not _SUBSYSTEMS.isdisjoint(uevent.split(b"\0"))


async def watch_kernel(wake: Callable[[], None]) -> None:
    try:
        with socket.socket(
            socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_KOBJECT_UEVENT
        ) as uevents:
            uevents.setblocking(False)
            uevents.bind((0, _FROM_KERNEL))
            while True:
                with contextlib.suppress(OSError):  # on overflow, something may have been missed
                    if not concerns_gpus(await asyncio.get_running_loop().sock_recv(uevents, 8192)):
                        continue
                wake()
    except OSError as error:
        log.warning("no kernel events, so changes wait for the poll: %s", error)


async def watch_folders(folders: Sequence[Path], wake: Callable[[], None]) -> None:
    try:
        with Inotify() as inotify:
            while True:
                for folder in folders:
                    with contextlib.suppress(OSError):
                        inotify.add_watch(folder, _CHANGES)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_REWATCH):
                        async for _ in inotify:
                            wake()
    except OSError as error:
        log.warning("no file events, so changes wait for the poll: %s", error)
