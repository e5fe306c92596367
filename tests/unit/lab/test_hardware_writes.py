"""Writing to a simulated host, running its programs, and the processes that get in the way."""

import asyncio
import errno
import os
import uuid
from contextlib import contextmanager

import pytest

from gpusteward.host import vfio
from gpusteward.host.base import HostError
from gpusteward.host.tasks import View
from gpusteward_lab.hardware.file_tree import Link
from gpusteward_lab.hardware.host import SimulatedHost, run_process
from gpusteward_lab.hardware.machine import Machine

BUS = "/sys/bus/pci"
ROOT = "/run/nvidia/driver"
SRIOV_MANAGE = "/usr/lib/nvidia/sriov-manage"


class LabHost(SimulatedHost):
    """A simulated host, with shortcuts for its first GPU."""

    def __init__(self, hardware):
        super().__init__(Machine(f"a={hardware}"))
        self.address = self.machine.gpus[0].address
        self.gpu = f"{BUS}/devices/{self.address}"

    def driver(self, folder=None):
        return self.link_name(f"{folder or self.gpu}/driver")

    def group(self, folder=None):
        return f"/dev/vfio/{self.link_name(f'{folder or self.gpu}/iommu_group')}"

    async def sh(self, command, root="/"):
        return await self.execute(command.split(), root=root, deadline=10)

    async def probe(self, group):
        nodes = {path: path for path in ("/dev/vfio/vfio", group)}
        return await self.run(vfio.probe, group, View(nodes), 10)

    async def until(self, condition):
        async with asyncio.timeout(10):
            while not condition():
                await asyncio.sleep(0.005)


@contextmanager
def refused(number):
    with pytest.raises(OSError) as caught:  # noqa: PT011
        yield
    assert errno.errorcode[caught.value.errno] == errno.errorcode[number]


async def test_binding_answers_as_the_kernel_does():
    node = LabHost("flex-170")
    assert not node.find(f"{BUS}/drivers/vfio-pci")
    await node.sh("modprobe vfio-pci")
    with refused(errno.ENODEV):
        node.write(f"{BUS}/drivers/vfio-pci/bind", node.address)
    node.write(f"{node.gpu}/driver_override", "vfio-pci\n")
    with refused(errno.EBUSY):
        node.write(f"{BUS}/drivers/vfio-pci/bind", node.address)
    with refused(errno.ENODEV):
        node.write(f"{BUS}/drivers/vfio-pci/unbind", node.address)
    node.write(f"{node.gpu}/driver/unbind", node.address)
    with refused(errno.ENODEV):
        node.write(f"{BUS}/drivers/i915/bind", node.address)
    with refused(errno.ENODEV):
        node.write(f"{BUS}/drivers_probe", "0000:ff:00.0")
    node.write(f"{BUS}/drivers_probe", node.address)
    assert (node.driver(), await node.probe(node.group())) == ("vfio-pci", vfio.GroupProbeResult())
    node.write(f"{node.gpu}/driver_override", "\n")
    assert node.text(f"{node.gpu}/driver_override") == "(null)"
    node.machine.reboot()
    assert (node.driver(), node.names("/dev/vfio")) == ("i915", [])


@pytest.mark.parametrize("model", ["t4", "mi300x", "arc-b60"])
def test_unbinding_removes_what_the_driver_made_and_binding_brings_it_back(model):
    node = LabHost(f"{model},persistenced=off" if model == "t4" else model)
    folders = ("/dev/dri", "/proc/driver/nvidia/gpus", "/sys/class/kfd/kfd/topology/nodes")
    before, driver = [node.names(folder) for folder in folders], node.driver()
    node.write(f"{node.gpu}/driver/unbind", node.address)
    left = [node.names(folder) for folder in folders]
    assert left == [["by-path", "card0"], [], ["0"] if driver == "amdgpu" else []]
    node.write(f"{BUS}/drivers/{driver}/bind", node.address)
    assert [node.names(folder) for folder in folders] == before


async def test_an_unbind_waits_for_persistenced_and_for_any_other_process():
    node = LabHost("t4:2")
    pid = node.machine.start_process("an-exporter-of-metrics", 0)
    assert node.text(f"/proc/{pid}/comm") == "an-exporter-of-"
    assert node.read_link(f"/proc/{pid}/fd/4") == f"/dev/nvidia{node.machine.gpus[0].minor}"
    unbind = asyncio.create_task(node.set(f"{node.gpu}/driver/unbind", node.address))
    await node.until(lambda: node.driver() is None)
    node.machine.end_process(pid)
    assert not node.find(f"/proc/{pid}")
    assert node.machine.gpus[0].driver == "nvidia"
    node.machine.reboot()
    with pytest.raises(HostError, match="restarted"):
        await unbind

    await node.sh(f"nvidia-smi -i {node.address} -pm 0")
    node.machine.fault("held", 0)
    unbind = asyncio.create_task(node.set(f"{node.gpu}/driver/unbind", node.address))
    await node.until(lambda: node.driver() is None)
    node.machine.fault("held", 0, clear=True)
    await unbind
    assert (await node.sh("nvidia-smi -L")).count("GPU-") == 1


async def test_a_process_holds_its_gpu_only_while_it_lives():
    node = LabHost("t4,persistenced=off")
    idle = node.number("/sys/module/nvidia/refcnt")
    library = "libnvidia-ml.so.1"
    nodes = {path: path for path in ("/dev/nvidiactl", "/dev/nvidia0")}
    view = View(nodes, {library: f"/usr/lib/x86_64-linux-gnu/{library}"})

    def use(native):
        native.load(library).nvmlInit_v2()
        return node.number("/sys/module/nvidia/refcnt")

    assert await run_process(node.machine, view, use) == idle + 2
    assert not node.machine.boot.open_files
    node.machine.fault("hang")
    hung = asyncio.create_task(run_process(node.machine, view, use))
    await node.until(lambda: node.number("/sys/module/nvidia/refcnt") == idle + 2)
    hung.cancel()
    await asyncio.wait([hung])
    assert not node.machine.boot.open_files


@pytest.mark.parametrize(
    ("hardware", "classes"),
    [
        ("t4:2", ["0302"]),
        ("rtx-4090", ["0300", "0403", "0604"]),
        ("t4:2,group=pairs", ["0302", "0302", "0604", "0604"]),
        ("t4,group=nic", ["0200", "0302", "0604", "0604"]),
        ("t4,iommu=off", []),
    ],
)
def test_who_shares_the_first_gpus_group(hardware, classes):
    node = LabHost(hardware)
    folder = f"{node.gpu}/iommu_group/devices"
    assert sorted(node.text(f"{folder}/{a}/class")[2:6] for a in node.names(folder)) == classes


async def test_a_group_is_viable_only_whole_and_opens_only_once():
    node = LabHost("t4,group=nic,vfio=0")
    assert "not viable" in (await node.probe(node.group())).fault
    node = LabHost("rtx-4090,vfio=all")
    assert not node.find("/sys/module/nvidia")
    assert await node.probe(node.group()) == vfio.GroupProbeResult()
    node.machine.fault("held")
    assert (await node.probe(node.group())).busy
    with pytest.raises(HostError, match="vfio_pci is in use"):
        await node.sh("rmmod vfio-pci")
    assert [write.path for write in node.machine.journal] == ["rmmod"]


@pytest.mark.parametrize(("option", "count"), [("", 4), (",iommufd=off", 2)])
def test_vfio_nodes_have_the_numbers_that_sysfs_gives(option, count):
    node = LabHost(f"gh200,vfio=0{option}")
    assert node.driver() == "nvgrace_gpu_vfio_pci"
    devices = vfio.nodes(node, node.gpu)
    assert len(devices) == count
    for device in devices:
        assert node.lstat(device.path).device == os.makedev(*device.numbers)


async def test_vfio_needs_an_iommu():
    node = LabHost("arc-b60,iommu=off")
    with pytest.raises(HostError, match="EINVAL"):
        await vfio.bind(node, node.address)


async def test_vfs_answer_as_the_kernel_does():
    node = LabHost("flex-170")
    count = f"{node.gpu}/sriov_numvfs"
    node.write(count, "2")
    node.write(count, "2\n")
    for text, number in (("32", errno.ERANGE), ("two", errno.EINVAL), ("3", errno.EBUSY)):
        with refused(number):
            node.write(count, text)
    assert node.link_name(f"{node.gpu}/virtfn1/physfn") == node.address
    assert len(node.names(f"{node.gpu}/virtfn1/drm")) == 2
    node.write(count, "0")
    node.write(f"{node.gpu}/sriov_drivers_autoprobe", "0")
    node.write(count, "1")
    assert (node.driver(f"{node.gpu}/virtfn0"), node.find(f"{node.gpu}/virtfn1")) == (None, None)
    node.write(f"{node.gpu}/driver/unbind", node.address)
    with refused(errno.ENOENT):
        node.write(count, "2")


def test_gim_makes_vfs_that_no_driver_takes():
    node = LabHost("mi300x,driver=gim,vfs=8")
    vf = f"{node.gpu}/virtfn7"
    assert (node.driver(), node.text(f"{vf}/device"), node.driver(vf)) == ("gim", "0x74b5", None)
    assert not node.find("/dev/kfd")


def test_a_removed_gpu_returns_with_a_rescan_and_without_its_override():
    node = LabHost("arc-b60,vfio=0")
    group = node.group()
    node.write(f"{node.gpu}/remove", "1")
    assert not node.find(node.gpu)
    node.write(f"{BUS}/rescan", "1")
    assert (node.driver(), node.group()) == ("xe", group)


def test_files_under_run_are_volatile_and_no_hardware_write():
    node = LabHost("t4,persistenced=off")
    node.put_file("/run/a/kept", b"1")
    node.put_file("/run/a/gone", b"2")
    node.remove_file("/run/a/gone")
    assert (node.names("/run/a"), node.text("/run/a/kept")) == (["kept"], "1")
    node.machine.reboot()
    assert (node.names("/run"), node.machine.journal) == ([], [])


async def test_driver_containers_take_turns():
    node = LabHost("a10,driver=container")
    assert node.driver() is None
    node.machine.start_driver("compute")
    load = node.lstat("/sys/module/nvidia").inode
    with refused(errno.EBUSY):
        node.machine.start_driver("vgpu")
    node.write("/run/nvidia/.lab-driver", "stop\n")
    assert (node.driver(), node.names(ROOT)) == (None, [])
    node.write("/run/nvidia/.lab-driver", "start vgpu\n")
    assert node.lstat("/sys/module/nvidia").inode != load
    assert node.names(f"{ROOT}/dev") == ["nvidia-caps", "nvidia0", "nvidiactl"]
    assert not node.find(f"{ROOT}/usr/lib/x86_64-linux-gnu/libcuda.so.1")
    assert len(node.names("/sys/class/mdev_bus")) == 32
    node.machine.stop_driver()
    assert (node.number(f"{node.gpu}/sriov_numvfs"), node.machine.journal) == (0, [])
    await vfio.bind(node, node.address)
    with refused(errno.ENODEV):
        node.machine.start_driver("compute")


async def test_a_driver_in_use_is_left_behind():
    node = LabHost("t4,driver=container")
    node.machine.start_driver("compute")
    pid = node.machine.start_process("trainer", 0)
    with refused(errno.EBUSY):
        node.machine.stop_driver()
    with pytest.raises(HostError, match="in use by: nvidia_uvm nvidia_modeset"):
        await node.sh("rmmod nvidia")
    with pytest.raises(HostError, match="not found"):
        await node.sh("modprobe -r nvidia-uvm")
    node.machine.end_process(pid)
    await node.sh("modprobe -r nvidia-uvm nvidia-modeset", ROOT)
    assert "nvidia" not in node.text("/proc/modules")
    assert f" {ROOT} " in node.text("/proc/1/mountinfo")
    await node.sh(f"nsenter --mount=/proc/1/ns/mnt umount -l {ROOT}")
    assert ROOT not in node.text("/proc/1/mountinfo")
    with pytest.raises(HostError, match="not installed"):
        await node.sh("nvidia-smi", ROOT)


async def test_programs_make_the_nodes_of_a_driver_that_is_loaded_late():
    node = LabHost("t4,vfio=0")
    with pytest.raises(HostError, match="No such device"):
        await node.sh("modprobe nvidia")
    await vfio.restore(node, node.address)
    await node.sh("nvidia-smi")
    await node.sh("nvidia-modprobe -u -c=0")
    made = [name for name in node.names("/dev") if "nvidia" in name]
    assert made == ["nvidia-caps", "nvidia-uvm", "nvidia-uvm-tools", "nvidia0", "nvidiactl"]


async def test_mdevs_on_a_gpu_share_one_size_and_stay_while_in_use():
    node = LabHost("t4,driver=vgpu")
    types = f"{node.gpu}/mdev_supported_types"
    name = str(uuid.uuid4())
    node.write(f"{types}/nvidia-233/create", name)
    mdev = f"/sys/bus/mdev/devices/{name}"
    assert node.text(f"{mdev}/mdev_type/name") == "GRID T4-8Q"
    available = {t: node.number(f"{types}/{t}/available_instances") for t in node.names(types)}
    assert {t: n for t, n in available.items() if n} == {f"nvidia-{n}": 1 for n in (228, 233, 320)}
    for kind, text, number in (
        (233, name, errno.EEXIST),
        (233, "vm", errno.EINVAL),
        (232, str(uuid.uuid4()), errno.EINVAL),
    ):
        with refused(number):
            node.write(f"{types}/nvidia-{kind}/create", text)
    for path, entry in node.machine.tree.walk("/sys"):
        assert not isinstance(entry, Link) or node.locate(path), path
    group = node.group(mdev)
    assert await node.probe(group) == vfio.GroupProbeResult()

    vm = node.machine.start_process("qemu-kvm", group)
    removal = asyncio.create_task(node.set(f"{mdev}/remove", "1"))
    await node.until(lambda: node.machine.journal[-1].path.endswith("/remove"))
    assert node.find(mdev)
    node.machine.end_process(vm)
    await removal
    assert (node.find(mdev), node.find(group)) == (None, None)


async def test_newer_cards_take_a_type_on_each_vf():
    node = LabHost("l40s,driver=vgpu")
    with refused(errno.ENOENT):
        node.write(f"{node.gpu}/sriov_numvfs", "32")
    await node.sh(f"{SRIOV_MANAGE} -e ALL")
    first, second, third = (f"{node.gpu}/virtfn{number}" for number in range(3))
    assert not node.find("/sys/class/mdev_bus")
    assert "1155  : NVIDIA L40S-24Q" in node.text(f"{first}/nvidia/creatable_vgpu_types")
    for vf in (first, second):
        node.write(f"{vf}/nvidia/current_vgpu_type", "1155")
    assert node.text(f"{third}/nvidia/creatable_vgpu_types") == "ID    : vGPU Name"
    with refused(errno.EINVAL):
        node.write(f"{third}/nvidia/current_vgpu_type", "1155")
    assert await node.probe(node.group(first)) == vfio.GroupProbeResult()
    node.machine.fault("held")
    with refused(errno.EPERM):
        node.write(f"{first}/nvidia/current_vgpu_type", "0")
    with pytest.raises(HostError, match="unbindLock"):
        await node.sh(f"{SRIOV_MANAGE} -d {node.address}")
    node.machine.fault("held", clear=True)
    await node.sh(f"{SRIOV_MANAGE} -d {node.address}")
    assert node.names("/dev/vfio") == ["vfio"]
