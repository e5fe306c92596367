"""The machine under test: the real kernel inside `guest.py`'s QEMU, and elsewhere the simulator."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from gpusteward.host import sriov, vfio
from gpusteward.host.local import LocalHost
from gpusteward.host.pci import DEVICES, read_function
from gpusteward.host.tasks import View
from tests.support import CHECKOUT

# No option chooses the real kernel, so that these tests can never rebind a developer's devices.
IN_GUEST = "gpusteward.guest" in Path("/proc/cmdline").read_text().split()


@dataclass
class Rig:
    host: object
    card: str  # has an audio function in its group
    audio: str
    divisible: str  # has SR-IOV
    crowded: str  # shares its group with a stranger
    stranger: str

    def __post_init__(self):
        self.writes = []
        self.before_write = lambda path: None
        write = self.host.write

        def watched(path, text):
            self.before_write(path)
            self.writes.append((path, text))
            write(path, text)

        self.host.write = watched

    def function(self, address):
        return read_function(self.host, address)

    def binding(self, address):
        return self.function(address).driver, vfio.override(self.host, address)

    def nodes(self, address):
        return {node.key: node for node in vfio.nodes(self.host, f"{DEVICES}/{address}")}

    async def probe(self, address, task=vfio.probe):
        nodes = self.nodes(address)
        view = View({node.path: node.path for node in nodes.values()})
        return await self.host.run(task, nodes["group"].path, view, 120)


@pytest.fixture
async def rig(monkeypatch):
    if not IN_GUEST:
        yield simulated()
        return
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    addresses = [f"0000:{end}" for end in ("01:00.0", "01:00.1", "02:00.0", "03:01.0", "03:02.0")]
    rig = Rig(LocalHost(Path("/host")), *addresses)
    before = [rig.binding(address) for address in addresses]
    yield rig
    host = LocalHost(Path("/host"))
    await sriov.set_vfs(host, rig.divisible, 0)
    for address in addresses:
        await vfio.restore(host, address)
    assert [rig.binding(address) for address in addresses] == before


@pytest.fixture
def host():
    """The machine, for tests that leave its PCI devices alone."""
    return LocalHost(Path("/host")) if IN_GUEST else simulated().host


def pytest_collection_modifyitems(items):
    if IN_GUEST:
        items.sort(key=lambda item: item.path.name == "test_reboot.py")


@pytest.fixture
def real_kernel():
    if not IN_GUEST:
        pytest.skip("only `make test-kernel` runs this")


def simulated():
    # Imported here, because the guest would take long over it and has no use for it.
    from gpusteward_lab.hardware.host import SimulatedHost
    from gpusteward_lab.hardware.machine import Machine

    machine = Machine("n=mi210+rtx-4090+flex-170,group=nic,persistenced=off")
    host = SimulatedHost(machine)
    crowded, card, divisible = (gpu.address for gpu in machine.boot.gpus)
    functions = [read_function(host, address) for address in host.names(DEVICES)]
    (stranger,) = (function.address for function in functions if function.class_id == 0x0200)
    return Rig(host, card, f"{card[:-1]}1", divisible, crowded, stranger)
