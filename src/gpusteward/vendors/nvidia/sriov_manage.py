"""Runs NVIDIA's sriov-manage, and finishes a run that was killed.

The script moves the GPU from nvidia to pci-pf-stub, sets its VFs there, and then binds it and the
VFs to nvidia. It dies with the agent's container. A GPU that it leaves on the stub would look like
somebody else's, so a record under /run says that the run was the agent's.
"""

import asyncio
import contextlib
import logging

from gpusteward.host import pci, state_files
from gpusteward.host.base import HostError
from gpusteward.vendors.nvidia import driver_lifecycle, userspace
from gpusteward.vendors.types import TASK_TIMEOUT, HostContext

log = logging.getLogger(__name__)

PROGRAM = "/usr/lib/nvidia/sriov-manage"
STUB = "pci-pf-stub"


async def run(context: HostContext, address: str, *, enable: bool) -> None:
    """Enable all of a GPU's VFs, or none. Raises HostError."""
    host, argv = context.host, [PROGRAM, "-e" if enable else "-d", address]
    state_files.write(host, _record_path(address), b"true")
    try:
        root = userspace.find_driver(context).root
        await asyncio.shield(host.execute(argv, root=root, deadline=TASK_TIMEOUT))
    except HostError:
        await finish_interrupted_run(context, address)
        raise
    state_files.write(host, _record_path(address), b"")


async def finish_interrupted_run(context: HostContext, address: str) -> None:
    """Bind the GPU and its VFs to nvidia again if a run has not ended well. It is tried once."""
    if not context.host.find(_record_path(address)):
        return
    try:
        await _rebind(context, pci.read_function(context.host, address))
    except HostError as error:
        log.warning("cannot give %s back to nvidia after sriov-manage: %s", address, error)
    state_files.write(context.host, _record_path(address), b"")


async def _rebind(context: HostContext, gpu: pci.Function) -> None:
    host, stub = context.host, f"{pci.DRIVERS}/{STUB}"
    addresses = (gpu.address, *pci.virtual_functions(host, gpu.address))
    unbound = [address for address in addresses if pci.driver_of(host, address) in (None, STUB)]
    if unbound and host.find(f"{stub}/remove_id"):
        with contextlib.suppress(HostError):  # the script had not added the id, or has removed it
            await host.set(f"{stub}/remove_id", f"{gpu.vendor_id or 0:04x} {gpu.device_hex}")
    for address in unbound:
        if pci.driver_of(host, address) == STUB:
            await host.set(f"{stub}/unbind", address)
    for address in unbound:
        await host.set(f"{pci.DRIVERS}/nvidia/bind", address)
    if unbound or host.text(driver_lifecycle.unbind_lock(gpu.address)) == "1":
        await driver_lifecycle.adopt(context, gpu)


def _record_path(address: str) -> str:
    return f"/run/gpusteward/sriov-manage-{address}.json"
