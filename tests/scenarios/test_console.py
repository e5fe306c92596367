"""The console on a GPU that is not of the VGA class, and so has no `boot_vga`."""

import pytest

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.profile import PASSTHROUGH
from gpusteward.host import pci
from gpusteward_lab.hardware.file_tree import Folder
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine
from tests.healing import eager

PORT = "drm/card0/card0-DP-1"
DARK = {"graphics": None, f"{PORT}/enabled": "disabled\n"}
CASES = {
    "a lit monitor": ("strix-halo", {"graphics": None}, True),
    "the first framebuffer": ("strix-halo", {f"{PORT}/enabled": "disabled\n"}, True),
    "boot_display": ("strix-halo,kernel=6.18.2", DARK, True),
    "the firmware's framebuffer": (
        "strix-halo",
        {"drm": None, "efi-framebuffer.0": Folder()},
        True,
    ),
    "no monitor": ("strix-halo", DARK, False),
    "an accelerator": ("mi210", {}, False),
    "a virtual display": (
        "mi210",
        {"drm/card1/card1-Virtual-1/enabled": "enabled\n", "graphics/fb0": Folder()},
        False,
    ),
}


@pytest.mark.parametrize(("hardware", "files", "console"), CASES.values(), ids=list(CASES))
def test_the_console_is_found_without_boot_vga(hardware, files, console):
    machine = Machine(f"n={hardware}")
    host, address = SimulatedHost(machine), machine.gpus[0].address
    for name, content in files.items():
        machine.override(f"{pci.DEVICES}/{address}/{name}", content)
    assert host.find(f"{pci.DEVICES}/{address}/boot_vga") is None
    assert pci.read_function(host, address).console == console


async def test_an_apu_serves_pods_and_is_not_given_to_vms_with_its_node(bench):
    node = await bench("strix-halo")
    [gpu] = (await node.settled()).gpus
    assert (gpu.model, node.offered()) == ("Radeon 8060S Graphics", {"amd.com/gpu": 1})
    assert (gpu.memory_mib, gpu.unified_memory_mib) == (512, 256 << 10)
    assert node.status.labels["amd.com/gpu.family"] == "GC_11_5_0"
    node.amend(purpose=DesiredConfig(PASSTHROUGH))
    assert "has the console" in await node.waits("NothingToSwitch")
    assert (node.bindings(), node.machine.journal) == (["amdgpu"], [])


async def test_an_apu_with_the_console_is_not_reset(bench):
    node = await bench("strix-halo", healing=eager())
    await node.finds("Proven")
    node.machine.log(f"amdgpu {node.machine.gpus[0].address}: amdgpu: GPU Recovery Failed: -110")
    await node.finds("GPUWedged")
    await node.more_passes()
    assert "no remedy" in node.status.gpus[0].repairs.outlook
    assert (node.disruptions, node.machine.boot.resets.total()) == ([], 0)
