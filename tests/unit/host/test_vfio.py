"""Machines that neither QEMU nor the simulator can be, as plain files."""

import pytest

from gpusteward.host import vfio
from gpusteward.host.base import HostError
from gpusteward.host.local import LocalHost
from gpusteward.host.pci import DEVICES, Function, read_function

GPU = "0000:05:00.0"


class Files(LocalHost):
    def __init__(self, root):
        super().__init__(root)
        self.root = root

    def put(self, folder, **files):
        for name, text in files.items():
            self.put_file(f"{folder}/{name}", text.encode())

    def link(self, path, target):
        link = self.root / path.lstrip("/")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)

    def add(self, address, vendor, class_id, group):
        self.put(f"{DEVICES}/{address}", **{"vendor": vendor, "class": class_id})
        self.link(f"{DEVICES}/{address}/iommu_group", f"../{group}")
        self.link(f"/sys/kernel/iommu_groups/{group}/devices/{address}", address)

    def topology(self):
        return vfio.iommu_topology(self, read_function(self, GPU))


@pytest.fixture
def host(tmp_path):
    host = Files(tmp_path)
    host.add(GPU, "0x1002", "0x030000", 7)
    return host


def test_an_apu_keeps_the_platforms_devices_but_not_its_own_audio(host):
    host.add("0000:05:00.1", "0x1002", "0x040300", 8)
    host.add("0000:05:00.2", "0x1022", "0x108000", 8)
    host.add("0000:05:00.3", "0x1022", "0x0c0330", 9)
    host.add("0000:05:00.4", "0x1002", "0x030000", 10)
    topology = host.topology()
    assert [member.address for member in topology.companions] == ["0000:05:00.1"]
    assert [member.address for member in topology.neighbours] == ["0000:05:00.2"]


def test_a_platform_device_can_be_a_neighbour(host):
    host.link("/sys/kernel/iommu_groups/7/devices/AMDI0020:00/driver", "../dw-apb-uart")
    assert host.topology().neighbours == (Function("AMDI0020:00", driver="dw-apb-uart"),)


def test_a_group_that_no_iommu_enforces_is_none(host):
    host.put("/sys/kernel/iommu_groups/7", name="vfio-noiommu\n")
    assert (host.topology().group, vfio.nodes(host, f"{DEVICES}/{GPU}")) == (None, ())


def test_iommufd_adds_two_nodes(host):
    host.put(f"{DEVICES}/{GPU}/vfio-dev/vfio3", dev="511:3")
    assert len(vfio.nodes(host, f"{DEVICES}/{GPU}")) == 2
    host.put("/sys/class/misc/iommu", dev="10:121")
    assert vfio.nodes(host, f"{DEVICES}/{GPU}")[2:] == (
        ("iommufd", "/dev/iommu", (10, 121)),
        ("device", "/dev/vfio/devices/vfio3", (511, 3)),
    )


ALIASES = """\
alias pci:v000010DEd00002330sv*sd*bc03sc02i00* nvidia
alias vfio_pci:v*d*sv*sd*bc*sc*i* vfio_pci
alias vfio_pci:v000010DEd00002342sv*sd*bc*sc*i* nvgrace_gpu_vfio_pci
alias vfio_pci:v00008086d0000E211sv*sd*bc*sc*i* xe_vfio_pci
"""
VARIANTS = {
    "v000010DEd00002330": "vfio-pci",
    "v000010DEd00002342": "nvgrace_gpu_vfio_pci",
    "v00008086d0000E211": "xe-vfio-pci",
}


@pytest.mark.parametrize(("ids", "driver"), VARIANTS.items())
async def test_the_most_specific_driver_is_asked_and_not_taken_at_its_word(host, ids, driver):
    host.put("/proc/sys/kernel", osrelease="6.19.0\n")
    host.put_file("/usr/lib/modules/6.19.0/modules.alias", ALIASES.encode())
    host.link("/lib", "/usr/lib")
    modalias = f"pci:{ids}sv00000000sd00000000bc03sc02i00\n"
    host.put(f"{DEVICES}/{GPU}", modalias=modalias, driver_override="(null)\n")
    host.put("/sys/bus/pci", drivers_probe="")
    for name in VARIANTS.values():
        host.put(f"/sys/bus/pci/drivers/{name}", bind="")
    with pytest.raises(HostError, match=f"^{driver} did not take {GPU}$"):
        await vfio.bind(host, GPU)
    assert vfio.is_vfio(driver)
    assert host.text(f"/sys/bus/pci/drivers/{driver}/bind") == GPU
    assert (vfio.override(host, GPU), host.text("/sys/bus/pci/drivers_probe")) == ("", GPU)
