"""`inspect`, `validate` and `snapshot` in a container, and on hosts that lack something."""

import asyncio
import json
import re

import pytest

from gpusteward_lab.hardware.abi.library import Export
from gpusteward_lab.hardware.abi.registry import LIBRARIES
from gpusteward_lab.hardware.file_tree import CharDevice, Folder, Link
from tests.unit.cli.test_snapshot import run, without_ids

RUNTIMES = ["docker", "cdi", "gvisor"]
LIBRARY_FOLDER = "/usr/lib/x86_64-linux-gnu"
NOT_SUPPORTED, CUDA_INVALID_DEVICE = 3, 101


def run_json(*args, code=0):
    return json.loads(run(*args, "-ojson", code=code).stdout)


def refuse(monkeypatch, soname, symbol, status):
    exports = LIBRARIES[soname].exports
    monkeypatch.setitem(exports, symbol, Export(lambda *_: status, exports[symbol].masks))


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_container_proves_the_gpus_that_it_was_given_and_no_other(on_host, runtime):
    machine = on_host("h100:4", inside=runtime, gpus=(1, 3)).machine
    result = run_json("validate")
    given = [machine.gpus[1], machine.gpus[3]]
    assert [(gpu["address"], gpu["uuid"]) for gpu in result["gpus"]] == [
        (gpu.address, gpu.uuid) for gpu in given
    ]
    for gpu in result["gpus"]:
        assert (gpu["deviceID"], gpu["driverVersion"]) == ("2330", machine.boot.nvidia_version)
        assert (gpu["verdict"]["result"], gpu["verdict"]["depth"]) == ("Pass", "compute")
        assert "whole /dev in view" in gpu["verdict"]["message"]
    assert machine.launches == {0: 0, 1: 1, 2: 0, 3: 1}
    assert result["labels"]["nvidia.com/gpu.count"] == "2"
    assert result["labels"]["nvidia.com/cuda.driver-version.full"] == machine.boot.nvidia_version
    others = f"GPUs at {machine.gpus[0].address}, {machine.gpus[2].address}"
    [warning] = result["warnings"]
    assert ("no PCI sysfs" if runtime == "gvisor" else others) in warning


@pytest.mark.parametrize(
    "path",
    [
        *("/sys", "/sys/bus/pci", "/sys/module", "/proc/driver/nvidia", "/proc/devices"),
        *("/proc/sys", "/proc/1", "/dev/nvidia-uvm-tools"),
    ],
)
def test_a_container_may_lack_any_of_the_kernels_files(on_host, path):
    machine = on_host("t4:2", inside="cdi", gpus=(1,)).machine
    machine.override(path, None)
    result = run_json("validate", "--cross-check")
    assert [gpu["uuid"] for gpu in result["gpus"]] == [machine.gpus[1].uuid]
    assert machine.launches == {0: 0, 1: 1}


def test_a_gpu_goes_by_its_uuid_where_the_sandbox_hides_its_pci_address(on_host, monkeypatch):
    machine = on_host("h100:2", inside="gvisor", gpus=(0, 1)).machine
    for symbol in ("nvmlDeviceGetPciInfo_v3", "nvmlDeviceGetHandleByPciBusId_v2"):
        refuse(monkeypatch, "libnvidia-ml.so.1", symbol, NOT_SUPPORTED)
    refuse(monkeypatch, "libcuda.so.1", "cuDeviceGetByPCIBusId", CUDA_INVALID_DEVICE)
    result = run_json("validate", "--cross-check")
    assert {gpu["address"] for gpu in result["gpus"]} == {gpu.uuid for gpu in machine.gpus}
    assert machine.launches == {0: 1, 1: 1}
    rows = result["crossCheck"]["comparisons"]
    assert [row["outcome"] for row in rows if row["check"] == "temperature"] == ["Agrees"] * 2


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("fault", ["compute-broken", "off-bus"])
def test_a_broken_gpu_fails_in_a_container_too(on_host, runtime, fault):
    on_host("t4:2", inside=runtime, gpus=(0, 1)).machine.fault(fault, 1)
    assert "1 of 2 GPUs passed" in run("validate", code=1).stdout


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_container_without_the_drivers_libraries_is_told_so(on_host, runtime):
    machine = on_host("t4", inside=runtime).machine
    machine.override(LIBRARY_FOLDER, Folder())
    machine.override("/proc/driver/nvidia", None)
    assert "libnvidia-ml.so.1 was not found" in run("validate", code=1).stdout


def test_a_sandbox_in_which_nvml_does_not_start_says_why(on_host):
    on_host("t4", "version-mismatch", inside="gvisor")
    shown = run("validate", code=1).stdout
    assert "there is no PCI sysfs here, and NVML cannot list the GPUs" in shown
    assert "version mismatch" in shown


def test_the_driver_is_found_where_gke_mounts_it_in_a_pod(on_host):
    machine = on_host("t4", inside="cdi").machine
    for path, node in list(machine.tree.walk(LIBRARY_FOLDER)):
        if not isinstance(node, Folder):
            machine.override(path.replace(LIBRARY_FOLDER, "/usr/local/nvidia/lib64"), node)
    machine.override("/usr/local/nvidia/bin/nvidia-smi", machine.tree.lookup("/bin/nvidia-smi")[1])
    machine.override(LIBRARY_FOLDER, Folder())
    machine.override("/usr/bin/nvidia-smi", None)
    assert "0 differ" in run("validate", "--cross-check").stdout


def test_a_node_that_a_container_was_not_given_is_no_fault_of_the_gpu(on_host):
    on_host("t4", inside="docker").machine.override("/dev/nvidia-uvm", None)
    [gpu] = run_json("validate", code=1)["gpus"]
    assert gpu["verdict"]["result"] == "CouldNotCheck"
    assert gpu["verdict"]["message"] == "this container was not given /dev/nvidia-uvm"


def test_a_stale_node_in_a_container_is_still_a_fault(on_host):
    machine = on_host("t4", inside="docker").machine
    machine.override("/dev/nvidia-uvm", CharDevice(machine.boot.majors.stale_uvm, 0))
    assert "DeviceNodeStale" in run("validate", code=1).stdout


def test_a_container_that_was_given_no_gpu_is_told_so(on_host):
    machine = on_host("t4+mi210", inside="docker", gpus=()).machine
    shown = run("validate", code=1).stdout
    assert shown.startswith("No GPU can be used here:")
    assert all(gpu.address in shown for gpu in machine.gpus)


@pytest.mark.parametrize("runtime", ["docker", "cdi"])
def test_a_pod_with_one_mig_device_proves_that_device(on_host, runtime):
    machine = on_host("a100:2,mig=3g.40gb+1g.10gb:2", inside=runtime, mig_device=1).machine
    [gpu] = run_json("validate", "--cross-check")["gpus"]
    [device] = gpu["devices"]
    assert (gpu["layout"], device["id"][:4], device["healthy"]) == ("1 x 1g.10gb", "MIG-", True)
    assert (machine.launches, machine.journal) == ({0: 1, 1: 0}, [])


def test_a_user_who_may_not_configure_mig_still_proves_each_device(on_host):
    machine = on_host("a100,mig=3g.40gb+1g.10gb:2").machine
    config = machine.tree.lookup("/dev/nvidia-caps/nvidia-cap1")[1]
    machine.override("/dev/nvidia-caps/nvidia-cap1", CharDevice(config.major, 999, 0o400))
    [gpu] = run_json("validate", "--cross-check")["gpus"]
    assert [device["healthy"] for device in gpu["devices"]] == [True] * 3


def test_amd_and_intel_gpus_need_only_their_render_nodes(on_host):
    machine = on_host("mi210:2+arc-b60:2,runtime=yes", inside="docker", gpus=(1, 2)).machine
    for gpu in machine.gpus:
        machine.override(f"/dev/dri/card{gpu.drm[0].card}", None)
    result = run_json("validate", "--cross-check")
    assert [gpu["address"] for gpu in result["gpus"]] == [gpu.address for gpu in machine.gpus[1:3]]
    assert len(result["warnings"]) == 2


def test_drm_gpus_that_cannot_be_found_without_sysfs_are_mentioned(on_host):
    on_host("mi210", inside="docker").machine.override("/sys/bus/pci", None)
    assert "the GPUs behind /dev/kfd are not found" in run("inspect").stdout


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_containers_snapshot_replays(on_host, tmp_path, runtime):
    machine = on_host("h100:2", inside=runtime, gpus=(1,)).machine
    run("snapshot", tmp_path / "file")
    assert machine.gpus[1].uuid not in (tmp_path / "file").read_text()
    live = without_ids(run("inspect", "-ojson").stdout)
    assert len(live["gpus"]) == 1
    assert without_ids(run("inspect", "--snapshot", tmp_path / "file", "-ojson").stdout) == live


def test_a_host_that_has_not_run_cuda_yet_is_not_at_fault(on_host):
    host = on_host("t4", "module-unloaded")
    for name in ("nvidia-uvm", "nvidia-uvm-tools"):
        host.machine.override(f"/dev/{name}", None)
    [gpu] = run_json("validate", code=1)["gpus"]
    assert gpu["verdict"]["result"] == "CouldNotCheck"
    assert "`nvidia-modprobe -u -c 0` loads it" in gpu["verdict"]["message"]
    assert host.machine.journal == []


async def test_the_command_that_validate_names_makes_the_missing_node(on_host):
    host = on_host("t4", "uvm-missing")
    shown = await asyncio.to_thread(run, "validate", code=1)
    command = re.search("is missing; `(.*)` makes it", shown.stdout)[1]
    await host.execute(command.split(), deadline=10)
    await asyncio.to_thread(run, "validate")


@pytest.mark.parametrize(
    ("path", "content", "words"),
    [
        ("/etc/nv_tegra_release", "# R36 (release), REVISION: 4.0", "Jetson"),
        ("/sys/devices/soc0/family", "Tegra\n", "Jetson"),
        ("/dev/dxg", CharDevice(10, 127), "WSL"),
    ],
)
def test_a_gpu_that_is_not_on_pci_is_called_unsupported(on_host, tmp_path, path, content, words):
    machine = on_host("none").machine
    machine.override(path, content)
    machine.override("/dev/nvidiactl", Link("null"))  # a Jetson has one
    shown = run("validate", code=1).stdout
    assert words in shown
    assert "does not support" in shown
    assert "has no" not in shown
    run("snapshot", tmp_path / "file")
    [warning] = run_json("inspect", "--snapshot", tmp_path / "file")["warnings"]
    assert words in warning
