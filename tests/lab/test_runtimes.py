"""The compute probes of AMD and Intel in a real child process, against the compiled shims."""

import asyncio
import subprocess
import sys

import pytest

from tests.lab.test_hardware import pytestmark, start

__all__ = ["pytestmark", "start"]

PROBE = """
import asyncio, pathlib, sys
from gpusteward.host import pci
from gpusteward.host.local import LocalHost
from gpusteward.vendors.types import HostContext
from gpusteward.vendors.driver_registry import DRIVERS

async def main():
    host = LocalHost(pathlib.Path("/run/host"))
    function = pci.read_function(host, sys.argv[1])
    [vendor] = (driver for driver in DRIVERS.values() if driver.pci_id == function.vendor_id)
    discovery = await vendor.discover(HostContext(host, "/"), [function])
    [gpu] = discovery.gpus
    edits = discovery.common_edits + gpu.devices[0].edits
    result = await vendor.probe(host, gpu, gpu.devices[0], edits, "compute")
    print(result.depth, result.reason, result.message)

asyncio.run(main())
"""


@pytest.mark.parametrize("model", ["mi210", "arc-b60"])
async def test_the_hosts_runtime_proves_a_gpu_and_finds_a_broken_one(start, model):
    daemon, _, address = await start(f"{model}:2,runtime=yes")

    async def probe():
        argv = daemon.inside(sys.executable, "-c", PROBE, address)
        child = await asyncio.create_subprocess_exec(*argv, stdout=subprocess.PIPE)
        return (await child.communicate())[0].decode()

    daemon.control.fault("compute-broken", 1)
    assert (await probe()).startswith("compute Proven")
    daemon.control.fault("compute-broken", 0)
    assert (await probe()).startswith("compute WrongResult")
