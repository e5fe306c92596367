"""The MEI interfaces to the firmware of Intel's discrete cards, in sysfs and in /dev."""

from gpusteward_lab.hardware.file_tree import CharDevice, FileTree, attribute
from gpusteward_lab.hardware.pci_topology import split_address
from gpusteward_lab.hardware.state import BootState


def add(tree: FileTree, boot: BootState) -> None:
    major = boot.majors.mei
    for minor, (address, interface) in boot.mei.items():
        bus, device, function = split_address(address)
        auxiliary = f"{interface}.{bus << 8 | device << 3 | function}"
        folder = f"{boot.functions[address].path}/{auxiliary}/mei/mei{minor}"
        tree.add(f"{folder}/dev", attribute(f"{major}:{minor}"))
        tree.add_link(f"/sys/class/mei/mei{minor}", folder)
        tree.add_link(f"/sys/dev/char/{major}:{minor}", folder)
        tree.add(f"/dev/mei{minor}", CharDevice(major, minor, 0o600))
