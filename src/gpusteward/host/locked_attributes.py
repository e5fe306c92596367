"""Reads `sriov_numvfs` and `driver_override`, which on most kernels wait for the device's lock.

The kernel holds that lock through a probe, a reset or an unbind, and an unbind lasts for as long
as the device is open. A plain read of one such device would hold up the polls of all others.
"""

import asyncio
import contextlib
from weakref import WeakKeyDictionary

from gpusteward.host.base import Host, HostError
from gpusteward.host.pci import DEVICES
from gpusteward.host.threads import detached

POLL_TIMEOUT, LOCK_TIMEOUT = 1.0, 30.0  # seconds

_last_seen: WeakKeyDictionary[Host, dict[str, str]] = WeakKeyDictionary()


def latest(host: Host, address: str, name: str) -> str:
    """Return an attribute's text, or while the device is locked the text last returned."""
    path, seen = f"{DEVICES}/{address}/{name}", _last_seen.setdefault(host, {})
    with contextlib.suppress(TimeoutError):
        seen[path] = detached(host.text, path).result(POLL_TIMEOUT) or ""
    return seen.get(path, "")


async def current(host: Host, address: str, name: str) -> str:
    """Return an attribute's text, or raise HostError if the device stays locked."""
    reading = detached(host.text, f"{DEVICES}/{address}/{name}")
    try:
        async with asyncio.timeout(LOCK_TIMEOUT):
            return await asyncio.wrap_future(reading) or ""
    except TimeoutError:
        raise HostError(
            f"the kernel has not finished an earlier change to {address}: "
            "an unbind waits until every process has closed the device"
        ) from None
