"""Faults as real state, what repairs each of them, and the driver container's contract."""

import errno
import os

import pytest

from gpusteward.host import pci
from gpusteward.host.base import HostError
from gpusteward.host.devices import character_majors, module_load, node_numbers
from gpusteward.host.holders import holders
from gpusteward_lab.hardware.faults import Fault, FaultError
from gpusteward_lab.hardware.file_tree import Folder
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine

ROOT = "/run/nvidia/driver"


class LabHost(SimulatedHost):
    """A simulated host that runs short shell commands about its first GPU."""

    def __init__(self, hardware, **options):
        super().__init__(Machine(f"a={hardware}", **options))
        self.address = self.machine.gpus[0].address

    async def sh(self, commands, root="/"):
        for command in commands.format(gpu=self.address).split("; "):
            match command.split():
                case ["echo", text, path]:
                    await self.set(path, text)
                case argv:
                    await self.execute(argv, root=root, deadline=10)

    @property
    def usable(self):
        return self.machine.usable(0)


def rebind(driver):
    folder = f"/sys/bus/pci/drivers/{driver}"
    return f"echo {{gpu}} {folder}/unbind; echo {{gpu}} {folder}/bind"


PCI_RESET = "echo 1 /sys/bus/pci/devices/{gpu}/reset"
RELOAD = "rmmod nvidia_drm nvidia_modeset nvidia_uvm nvidia; modprobe nvidia-uvm"
REPAIRS = [
    ("t4", "uvm-missing", "nvidia-modprobe -u -c 0"),
    ("t4", "uvm-stale", "nvidia-modprobe -u -c 0"),
    ("t4", "node-closed", "nvidia-smi"),
    ("t4", "module-unloaded", "modprobe -b -- nvidia-uvm"),
    ("t4,persistenced=off", "xid:119", "nvidia-smi -i {gpu} -r"),
    ("t4,persistenced=off", "xid:119", RELOAD),
    ("t4,persistenced=off", "ecc", "nvidia-smi -r"),
    ("mi210", "ecc", PCI_RESET),
    ("mi210", "node-closed", "rmmod amdgpu; modprobe amdgpu"),
    ("mi210", "kfd-locked", "rmmod amdgpu; modprobe amdgpu"),
    ("arc-b60", "node-closed", rebind("xe")),
    ("mi210", "module-unloaded", "modprobe amdgpu"),
    ("arc-b60", "wedged", rebind("xe")),
    ("flex-170", "wedged", "rmmod i915; modprobe i915"),
]


@pytest.mark.parametrize(("hardware", "fault", "repair"), REPAIRS)
async def test_a_fault_ends_with_its_repair_with_clear_or_with_a_reboot(hardware, fault, repair):
    node = LabHost(hardware)
    node.machine.fault(fault)
    assert not node.usable
    await node.sh(repair)
    assert node.usable
    for end in (lambda: node.machine.fault(fault, clear=True), node.machine.reboot):
        node.machine.fault(fault)
        assert not node.usable
        end()
        assert node.usable


def test_a_node_is_usable_only_with_the_right_numbers_and_mode():
    node = LabHost("t4")
    right = node_numbers(node, "/dev/nvidia-uvm")
    node.machine.put_node("/dev/nvidia-uvm", Folder())
    for numbers, mode, usable in (
        ((1, 3), 0o666, False),
        (right, 0o644, False),
        (right, 0o666, True),
    ):
        node.make_node("/dev/nvidia-uvm", numbers, mode)
        assert node.usable == usable
    node.make_link("/dev/char/1:3", "../null")
    assert [write.path for write in node.machine.journal] == ["mknod"] * 3


async def test_udev_links_the_kernels_nodes_and_leaves_nvidias_to_programs():
    node = LabHost("mi210+t4")

    def linked():
        return {node.resolve(f"/dev/char/{name}") for name in node.names("/dev/char")}

    assert {"/dev/kfd", "/dev/dri/renderD128"} <= linked()
    assert not any("nvidia" in path for path in linked())
    await node.sh("nvidia-modprobe -c 0 -c 255")
    assert {"/dev/nvidia0", "/dev/nvidiactl"} <= linked()


async def test_modprobe_heeds_a_blacklist_only_when_asked_to():
    node = LabHost("mi210", faults=["module-unloaded"])
    node.machine.override("/etc/modprobe.d/site.conf", "blacklist amdgpu\n")
    await node.sh("modprobe -b amdgpu")
    assert not node.usable
    await node.sh("modprobe amdgpu")
    assert node.usable


def test_a_race_given_at_boot_hits_the_first_start_of_every_boot():
    node = LabHost("t4,driver=container", faults=["uvm-stale"])
    for _ in range(2):
        node.machine.start_driver("compute")
        numbers_on_disk = node_numbers(node, f"{ROOT}/dev/nvidia-uvm")
        assert numbers_on_disk[0] != character_majors(node)["nvidia-uvm"]
        node.machine.start_driver("compute")
        assert node.usable
        node.machine.reboot()


def test_an_armed_race_and_a_failed_remap_wait_in_the_machines_state(tmp_path):
    node = LabHost("t4:2", state=tmp_path)
    node.machine.fault("uvm-missing:next")
    node.machine.fault("remap-failed", 1)
    assert node.usable
    assert not LabHost("t4:2", state=tmp_path).usable
    machine = LabHost("t4:2", state=tmp_path).machine
    machine.reset_gpu(1)
    assert (machine.usable(0), machine.usable(1)) == (True, False)


@pytest.mark.parametrize(
    ("hardware", "fault", "words", "usable"),
    [
        ("t4", "xid:13", "NVRM: Xid (PCI:0000:17:00): 13, ", True),
        ("t4", "xid:79", "GPU has fallen off the bus", False),
        ("t4", "ecc", "): 48, ", False),
        ("mi210", "ecc", "amdgpu 0000:17:00.0: amdgpu: 1 uncorrectable hardware errors", False),
        ("mi210", "gpu-reset", "GPU reset(1) succeeded!", True),
        ("arc-b60", "wedged", "0000:17:00.0 as wedged.\\x0aIOCTLs", False),
        ("flex-170", "gpu-reset", "i915 0000:17:00.0: [drm] GT0: Resetting chip", True),
    ],
)
def test_the_drivers_log_their_errors_until_a_reboot(hardware, fault, words, usable):
    node = LabHost(hardware)
    node.machine.fault(fault)
    assert any(words in text for _, text in node.kernel_log(-1))
    assert node.usable == usable
    node.machine.reboot()
    assert node.kernel_log(-1) == []


@pytest.mark.parametrize(
    ("hardware", "fault", "words"),
    [
        ("t4", "held", "In use"),
        ("t4", "reset-fails", "Unknown Error"),
        ("rtx-4090,console=gpu", "xid:13", "primary GPU"),
    ],
)
async def test_a_refused_reset_repairs_nothing(hardware, fault, words):
    node = LabHost(f"{hardware},persistenced=off")
    node.machine.fault("xid:119")
    node.machine.fault(fault)
    with pytest.raises(HostError, match=words):
        await node.sh("nvidia-smi -r")
    assert not node.usable
    assert pci.read_function(node, node.address).console == ("console" in hardware)


async def test_a_reset_loses_mig_instances():
    node = LabHost("a100,mig=1g.10gb:2,persistenced=off")
    assert node.usable
    await node.sh("nvidia-smi -r")
    assert (node.machine.gpus[0].instances, node.usable) == ((), False)


def test_a_leftover_process_belongs_to_a_pod():
    node = LabHost("t4,persistenced=off", faults=["leftover"])
    [process] = holders(node, [node_numbers(node, "/dev/nvidia0")])
    assert process.pod_uid


def test_the_same_digest_adopts_modules_in_use_and_another_waits_for_them():
    node = LabHost("t4,driver=container")
    machine = node.machine

    def marks():
        pid = node.text("/run/nvidia/nvidia-driver.pid")
        return pid, node.text("/proc/1/mountinfo"), node.lstat(f"{ROOT}/dev/nvidia0").inode

    machine.start_driver("compute", version="570.1", digest="a")
    load, before, pid = module_load(node, "nvidia"), marks(), machine.start_process("trainer", 0)
    node.make_link(f"{ROOT}/dev/extra", "null")
    machine.start_driver("compute", version="570.1", digest="a")
    assert (module_load(node, "nvidia"), node.find(f"{ROOT}/dev/extra")) == (load, None)
    assert not set(before) & set(marks())
    for digest in ("b", ""):
        with pytest.raises(OSError, match="in use"):
            machine.start_driver("compute", version="580.2", digest=digest)
    assert node.text("/sys/module/nvidia/version") == "570.1"
    machine.end_process(pid)
    machine.start_driver("compute", version="580.2", digest="b")
    assert node.text("/run/nvidia/nvidia-driver.state") == "b"
    assert " 580.2 " in node.text("/proc/driver/nvidia/version")
    assert node.locate("/usr/lib/x86_64-linux-gnu/libcuda.so.1", ROOT).endswith(".580.2")
    assert node.usable


def test_a_bad_version_loads_and_a_wrong_digest_gives_a_mismatch():
    machine = Machine("a=t4,driver=container")
    machine.start_driver("compute", version="580.99")
    assert machine.has(Fault.COMPUTE_BROKEN, machine.gpus[0])
    machine.start_driver("compute", version="570.1", digest="a")
    assert machine.usable(0)
    machine.start_driver("compute", version="580.2", digest="a")
    assert machine.has(Fault.VERSION_MISMATCH)


def test_a_stalled_pod_fails_until_it_is_recreated():
    machine = Machine("a=t4,driver=container", faults=["driver-stalled"])
    for _ in range(3):
        with pytest.raises(OSError, match="installer failed"):
            machine.start_driver("compute", pod="first")
    machine.start_driver("compute", pod="second")
    assert machine.usable(0)


@pytest.mark.parametrize("source", ["host", "container"])
async def test_peer_memory_needs_the_network_driver(source):
    node = LabHost(f"a100,driver=container,rdma={source}", faults=["network-driver-late"])
    node.machine.start_driver("compute", rdma=True)
    with pytest.raises(BlockingIOError):
        node.machine.reload_peermem(host_mofed=source == "host")
    with pytest.raises(HostError, match=os.strerror(errno.EINVAL)):
        await node.sh("modprobe nvidia-peermem", ROOT)
    node.machine.fault("network-driver-late", clear=True)
    assert bool(node.find("/run/mellanox/drivers/.driver-ready")) == (source == "container")
    node.machine.reload_peermem(host_mofed=source == "host")
    assert node.find("/sys/module/nvidia_peermem")
    node.machine.start_driver("compute")
    assert not node.find("/sys/module/nvidia_peermem")
    node.machine.start_driver("compute", rdma=True)
    assert node.find("/sys/module/nvidia_peermem")


def test_a_node_has_the_system_and_kernel_of_its_spec():
    node = LabHost("t4,os=rhel9.4,kernel=5.14.0-427.el9_4.x86_64")
    assert {"ID=rhel", 'VERSION_ID="9.4"'} <= set(node.text("/etc/os-release").splitlines())
    assert node.names("/lib/modules") == [node.text("/proc/sys/kernel/osrelease")]
    assert node.names("/lib/modules") == ["5.14.0-427.el9_4.x86_64"]


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ("xid", "needs a number"),
        ("hang:next", "valid faults with one: xid:NUMBER"),
        ("wedged", "needs an Intel GPU"),
        ("driver-stalled", "driver=container"),
        ("network-driver-late", "rdma=host"),
    ],
)
def test_a_fault_that_cannot_happen_says_what_it_needs(fault, advice):
    with pytest.raises(FaultError, match=advice):
        Machine("a=t4").fault(fault)
