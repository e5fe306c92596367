"""The files of a simulated host, and how its state changes."""

import errno
import os
import stat

import pytest

from gpusteward_lab.hardware.control import Control
from gpusteward_lab.hardware.control_server import serve_control
from gpusteward_lab.hardware.device_numbers import choose_majors
from gpusteward_lab.hardware.faults import Fault, FaultError
from gpusteward_lab.hardware.file_tree import File, FileTree, Folder, Link
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.journal import Write
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.models import catalogue

PCI = "/sys/bus/pci/devices"
KFD = "/sys/class/kfd/kfd/topology/nodes"


def host_of(hardware, **options):
    return SimulatedHost(Machine(f"a={hardware}", **options))


def table(host, path):
    return {name: int(value) for name, value in map(str.split, host.text(path).splitlines())}


@pytest.mark.parametrize("hardware", [*catalogue(), "none", "a100:8+h100:8", "mi300x:8+t4:3"])
def test_links_lead_somewhere_and_device_numbers_agree(hardware):
    host = host_of(hardware)
    for top in ("/dev", "/usr", "/sys/bus", "/sys/class", "/sys/module", "/sys/devices/pci0000:00"):
        for path, node in host.machine.tree.walk(top):
            assert not isinstance(node, Link) or host.locate(path), path
    assert len(host.names(PCI)) == len(host.machine.boot.topology.functions)
    for name in set(host.names("/dev/dri")) - {"by-path"}:
        device = host.lstat(f"/dev/dri/{name}").device
        assert host.text(f"/sys/class/drm/{name}/dev") == f"{os.major(device)}:{os.minor(device)}"
        assert f"{os.major(device)} drm" in host.text("/proc/devices")


def test_eight_h100s_sit_in_pairs_on_two_sockets_beside_four_switches():
    host = host_of("h100:8")
    paths = [host.resolve(f"{PCI}/{gpu.address}") for gpu in host.machine.gpus]
    assert [host.number(f"{path}/numa_node") for path in paths] == [0] * 4 + [1] * 4
    assert len({path.rsplit("/", 2)[0] for path in paths}) == 4
    assert [host.text(f"{PCI}/{name}/device") for name in host.names(PCI)].count("0x22a3") == 4
    assert host.read_bytes(f"{paths[0]}/config", 4) == bytes.fromhex("de103023")


def test_identity_outlasts_another_enumeration_order_and_differs_between_nodes():
    usual, shuffled = Machine("a=h100:8").gpus, Machine("a=h100:8", shuffle=1).gpus
    assert [gpu.uuid for gpu in usual] == [gpu.uuid for gpu in shuffled]
    assert list(range(8)) != [gpu.minor for gpu in usual] != [gpu.minor for gpu in shuffled]
    assert not {gpu.uuid for gpu in usual} & {gpu.uuid for gpu in Machine("b=h100:8").gpus}


def test_a_driver_container_leaves_nothing_on_the_host():
    host = host_of("t4,driver=container")
    host.machine.start_driver("compute")
    assert host.names("/usr/bin") == ["nsenter", "umount"]
    assert host.names("/usr/lib/x86_64-linux-gnu") == []
    assert host.names("/dev") == ["char", "dri", "kmsg"]
    assert stat.S_ISCHR(host.lstat("/run/nvidia/driver/dev/nvidia0").mode)
    library = host.resolve("/lib/x86_64-linux-gnu/libcuda.so", root="/run/nvidia/driver")
    assert library.endswith("/libcuda.so.550.163.01")


@pytest.mark.parametrize(
    ("option", "count"), [("", 1), (",partition=dpx", 2), (",partition=cpx", 8)]
)
def test_partitions_share_out_a_gpu_and_its_slots_always_exist(option, count):
    host = host_of(f"mi300x:8{option}")
    nodes = [table(host, f"{KFD}/{name}/properties") for name in host.names(KFD)]
    partitions = [node for node in nodes if node["simd_count"]]
    assert len({node["drm_render_minor"] for node in partitions}) == 8 * count
    assert {node["simd_count"] // node["simd_per_cu"] for node in partitions} == {304 // count}
    assert {node["location_id"] & 7 for node in partitions} == set(range(count))
    assert len(host.names("/sys/devices/platform")) == 8 * 7


def test_mi210s_form_hives_of_four():
    host = host_of("mi210:8")
    links = [table(host, f"{KFD}/2/io_links/{n}/properties") for n in range(4)]
    assert sorted(link["type"] for link in links) == [2, 11, 11, 11]
    assert len(host.names(f"{KFD}/2/p2p_links")) == 5


def test_the_integrated_gpu_is_the_console():
    host = host_of("arc-b60+arrow-lake")
    assert host.machine.gpus[0].address == "0000:00:02.0"
    assert [a for a in host.names(PCI) if host.text(f"{PCI}/{a}/boot_vga") == "1"] == [
        "0000:00:02.0"
    ]


def test_faults_show_in_the_files_until_cleared():
    host = host_of("t4:2", faults=["off-bus@0", "pci-id-unreadable@1", "uvm-stale"])
    lost, nameless = (f"{PCI}/{gpu.address}" for gpu in host.machine.gpus)
    assert (host.read_bytes(f"{lost}/config", 2), host.text(f"{lost}/vendor")) == (
        b"\xff\xff",
        "0x10de",
    )
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        host.read_bytes(f"{nameless}/device")

    def uvm_is_current():
        return f"{os.major(host.lstat('/dev/nvidia-uvm').device)} nvidia-uvm" in host.text(
            "/proc/devices"
        )

    assert not uvm_is_current()
    host.machine.fault("uvm-stale", clear=True)
    assert uvm_is_current()


def test_a_reboot_reloads_modules_and_keeps_only_boot_faults():
    host = host_of("t4", faults=["busy"])

    def marks():
        return host.text("/proc/sys/kernel/random/boot_id"), host.lstat("/sys/module/nvidia").inode

    before = marks()
    host.machine.fault("hang")
    assert marks() == before
    host.machine.reboot()
    assert not set(marks()) & set(before)
    assert [fault for fault in Fault if host.machine.has(fault)] == ["busy"]


def test_an_override_reaches_through_links_until_restored():
    host = host_of("t4")
    path = f"{PCI}/{host.machine.gpus[0].address}/numa_node"
    real_path = host.resolve(path)
    host.machine.override(path, "7\n")
    assert host.number(real_path) == 7
    host.machine.override(path, None)
    assert host.find(real_path) is None
    host.machine.restore(path)
    assert host.number(real_path) == -1


def test_even_a_refused_write_is_remembered_across_boots(tmp_path):
    with pytest.raises(PermissionError):
        Machine("a=t4", state=tmp_path).write("/proc/devices", b"1")
    assert Machine("a=t4", state=tmp_path).journal == [Write("/proc/devices", "1")]


def test_majors_of_real_drivers_are_avoided():
    assert not set(choose_majors(taken={120, 122})) & {120, 122, 195, 226}


def test_the_control_socket_works_in_a_deep_folder(tmp_path):
    machine, path = Machine("a=t4+mi210"), tmp_path / ("deep" * 30) / "control.sock"
    control = Control(path)
    with serve_control(machine, path):
        control.fault("hang", 1)
        with pytest.raises(FaultError, match="valid GPUs: 0, 1"):
            control.fault("hang", 2)
        assert control.gpus() == machine.gpus
        assert (control.journal(), control.launches()) == ([], {0: 0, 1: 0})
    assert [machine.has(Fault.HANG, gpu) for gpu in machine.gpus] == [False, True]
    assert not path.exists()


def test_a_machine_reads_all_time_from_its_clock():
    now = 5000.0
    host = SimulatedHost(Machine("n=flex-170", clock=lambda: now))
    energy = f"{PCI}/{host.machine.gpus[0].address}/hwmon/hwmon1/energy1_input"
    assert host.number(energy) == 0
    now += 2
    host.machine.log("later")
    assert (host.clock(), host.number(energy)) == (5002, 120_000_000)
    assert b",2000000,-;later" in host.machine.boot.log.record(0)


def test_a_lookup_sees_a_folder_that_was_replaced_after_an_earlier_lookup():
    tree = FileTree(epoch="")
    tree.add("/a/b/file", File(b"old"))
    tree.add("/link", Link("a/b"))
    assert tree.read("/link/file") == b"old"
    tree.add("/a", Folder())
    with pytest.raises(FileNotFoundError, match="/link/file"):
        tree.read("/link/file")
