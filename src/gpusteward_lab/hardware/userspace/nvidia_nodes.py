"""Creates NVIDIA's device nodes, as its programs do. The kernel neither makes nor removes them."""

from gpusteward_lab.hardware.device_numbers import MODESET_MINOR, NVIDIACTL_MINOR
from gpusteward_lab.hardware.file_tree import CharDevice, Link
from gpusteward_lab.hardware.kernel import caps, dev, mig
from gpusteward_lab.hardware.state import BootState

UVM = ("nvidia-uvm", "nvidia-uvm-tools")


def _expected_node(boot: BootState, name: str) -> CharDevice:
    """Return what a node should be, given its name below /dev."""
    if name.startswith(caps.NODE_PREFIX):
        number = int(name.removeprefix(caps.NODE_PREFIX))
        return CharDevice(boot.majors.caps, number, caps.permissions(number))
    if name in UVM:
        return CharDevice(boot.majors.uvm, UVM.index(name))
    minor = {"nvidiactl": NVIDIACTL_MINOR, "nvidia-modeset": MODESET_MINOR}.get(name)
    return CharDevice(boot.majors.nvidia, minor or int(name.removeprefix("nvidia")))


def make(boot: BootState, root: str, *names: str, linked: bool = False) -> None:
    """Create the named nodes in a root's /dev. With `linked`, link each in /dev/char too."""
    for name in names:
        node = _expected_node(boot, name)
        dev.ensure(boot, f"{root}/dev/{name}", node)
        if linked:
            dev.ensure(boot, f"{root}/dev/char/{node.major}:{node.minor}", Link(f"../{name}"))


def make_for_nvml(boot: BootState, root: str) -> None:
    """Make what NVML does when it runs with privilege and lists the MIG devices.

    A GPU instance with no compute instance is no device, so its node is not made.
    """
    names = ["nvidiactl", *(f"nvidia{gpu.minor}" for gpu in boot.driven_by("nvidia"))]
    devices = [device for gpu in boot.driven_by("nvidia") for device in mig.devices(gpu)]
    minors = (caps.CONFIG, caps.MONITOR, *(minor for device in devices for minor in device.minors))
    names += [f"{caps.NODE_PREFIX}{minor}" for minor in minors]
    make(boot, root, *names)
