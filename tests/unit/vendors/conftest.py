"""The fixture that most tests of the vendors' hardware code use."""

import pytest

from gpusteward.host import pci
from gpusteward.vendors.common import vm_devices
from gpusteward.vendors.driver_registry import DRIVERS
from gpusteward.vendors.types import HostContext
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine
from tests.virtual_time import monotonic_clock


class Rig:
    """A simulated machine with one vendor's GPUs, and that vendor. No agent."""

    def __init__(self, hardware):
        self.machine = Machine(f"n={hardware}", clock=monotonic_clock())
        self.host = SimulatedHost(self.machine)
        self.context = HostContext(self.host, "/run/nvidia/driver")
        pci_id = self.function().vendor_id
        self.vendor = next(driver for driver in DRIVERS.values() if driver.pci_id == pci_id)

    def function(self, index=0):
        return pci.read_function(self.host, self.machine.gpus[index].address)

    def functions(self):
        return [self.function(index) for index in range(len(self.machine.gpus))]

    def poll(self):
        return self.vendor.poll(self.context, self.functions())

    def passed_through(self, function=None):
        return vm_devices.passed_through(self.host, self.vendor, function or self.function())

    async def discover(self):
        return await self.vendor.discover(self.context, self.functions())

    async def gpu(self):
        return (await self.discover()).gpus[0]


@pytest.fixture
def rig():
    return Rig
