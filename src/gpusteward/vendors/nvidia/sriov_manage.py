"""Runs NVIDIA's sriov-manage, and finishes a run that was killed.

The script moves the GPU from nvidia to pci-pf-stub, sets its VFs there, and then binds it and the
VFs to nvidia. It dies with the agent's container. A GPU that it leaves on the stub would look like
somebody else's, so a record under /run says whose run that was.
"""

import asyncio
import contextlib
import logging

from gpusteward.host import pci, records
from gpusteward.host.base import HostError
from gpusteward.vendors.nvidia import handover, userspace
from gpusteward.vendors.types import TASK_TIMEOUT, HostContext

log = logging.getLogger(__name__)

PROGRAM = "/usr/lib/nvidia/sriov-manage"
STUB = "pci-pf-stub"


async def run(context: HostContext, address: str, *, enable: bool) -> None:
    """Enable all of a GPU's VFs, or none. Raises HostError."""
    host, argv = context.host, [PROGRAM, "-e" if enable else "-d", address]
    records.write(host, _record(address), b"true")
    try:
        await asyncio.shield(
            host.execute(argv, root=userspace.find_driver(context).root, deadline=TASK_TIMEOUT)
        )
    except HostError:
        await finish_interrupted(context, address)
        raise
    records.write(host, _record(address), b"")


async def finish_interrupted(context: HostContext, address: str) -> None:
    """Give the GPU and its VFs back to nvidia if a run has not ended well. It is tried once."""
    if not context.host.find(_record(address)):
        return
    try:
        await _rebind(context, pci.read_function(context.host, address))
    except HostError as error:
        log.warning("cannot give %s back to nvidia after sriov-manage: %s", address, error)
    records.write(context.host, _record(address), b"")


async def _rebind(context: HostContext, gpu: pci.Function) -> None:
    host, stub = context.host, f"{pci.DRIVERS}/{STUB}"
    addresses = (gpu.address, *pci.virtual_functions(host, gpu.address))
    astray = [address for address in addresses if pci.driver_of(host, address) in (None, STUB)]
    if astray and host.find(f"{stub}/remove_id"):
        with contextlib.suppress(HostError):  # the script had not added the id, or has removed it
            await host.set(f"{stub}/remove_id", f"{gpu.vendor_id or 0:04x} {gpu.device_hex}")
    for address in astray:
        if pci.driver_of(host, address) == STUB:
            await host.set(f"{stub}/unbind", address)
    for address in astray:
        await host.set(f"{pci.DRIVERS}/nvidia/bind", address)
    if astray or host.text(handover.unbind_lock(gpu.address)) == "1":
        await handover.adopt(context, gpu)


def _record(address: str) -> str:
    return f"/run/gpusteward/sriov-manage-{address}.json"
