"""Which of NVIDIA's drivers a node has, and how it gives up a GPU or makes way for another."""

import pytest

from gpusteward.host import vfio
from gpusteward.host.base import HostError
from gpusteward.host.holders import holders
from gpusteward.vendors.abilities import Installation
from gpusteward.vendors.nvidia import driver_lifecycle

ROOT = "/run/nvidia/driver"


def installation(node):
    return node.vendor.driver_manager.installation(node.context)


def ready_files(node):
    files = installation(node).ready_files
    assert set(files) <= set(node.vendor.driver_manager.ready_file_paths)
    return {path.removeprefix("/run/nvidia/validations/"): text for path, text in files.items()}


def container(rig, flavour, hardware="a10"):
    node = rig(f"{hardware},driver=container")
    node.machine.stop_driver()
    if flavour:
        node.machine.start_driver(flavour)
    return node


def users(node, index):
    numbers = (node.machine.boot.majors.nvidia, node.machine.gpus[index].minor)
    return [process.name for process in holders(node.host, [numbers])]


@pytest.mark.parametrize(
    ("hardware", "mode", "files"),
    [
        ("a10", "container", {"driver-ready", "toolkit-ready"}),
        ("a10,driver=vgpu", "vm-vgpu", {"host-vgpu-manager-ready"}),
    ],
)
async def test_a_hosts_own_driver_is_ready_and_never_cleared(rig, hardware, mode, files):
    node = rig(hardware)
    installed = installation(node)
    assert (installed.mode, installed.on_host, installed.ready, installed.in_the_way) == (
        mode,
        True,
        True,
        (),
    )
    assert set(ready_files(node)) == files
    await node.vendor.driver_manager.clear(node.context)
    assert node.machine.journal == []


def test_a_driver_container_is_announced_as_nvidias_containers_expect(rig):
    assert ready_files(container(rig, "compute")) == {
        "driver-ready": f"IS_HOST_DRIVER=false\nNVIDIA_DRIVER_ROOT={ROOT}\n"
        f"DRIVER_ROOT_CTR_PATH=/driver-root\nNVIDIA_DEV_ROOT={ROOT}\n"
        "DEV_ROOT_CTR_PATH=/driver-root\n"
    }
    assert ready_files(container(rig, "vgpu")) == {"vgpu-manager-ready": ""}


@pytest.mark.parametrize(("flavour", "mode"), [("compute", "container"), ("vgpu", "vm-vgpu")])
async def test_what_a_dead_container_left_is_not_ready_and_is_cleared(rig, flavour, mode):
    node = container(rig, flavour)
    installed = installation(node)
    assert (installed.mode, installed.on_host, installed.ready) == (mode, False, True)
    node.host.put_file("/run/nvidia/validations/.driver-ctr-ready", b"")
    node.machine.stop_driver(killed=True)
    installed = installation(node)
    assert (installed.mode, installed.ready, installed.ready_files) == (mode, False, {})
    assert {"nvidia", ROOT} <= set(installed.in_the_way)

    await node.vendor.driver_manager.clear(node.context)
    assert installation(node) == Installation()
    node.machine.start_driver("vgpu" if flavour == "compute" else "compute")
    assert installation(node).ready


def test_a_container_is_not_ready_until_its_daemons_are(rig):
    node = container(rig, "compute")
    for status, ready in ((b"NotReady\n", False), (b"Ready\n", True)):
        node.host.put_file("/run/nvidia/validations/.driver-daemons-status", status)
        assert installation(node).ready == ready


def test_a_container_is_alive_while_the_process_in_its_pid_file_is(rig):
    node = container(rig, "compute")
    node.machine.stop_driver(killed=True)
    node.host.put_file("/run/nvidia/nvidia-driver.pid", b"77\n")
    for name, ready in (("nvidia-driver", True), ("sshd", False)):
        node.machine.override("/proc/77/comm", name)
        assert installation(node).ready == ready


async def test_a_module_in_use_is_named_and_its_root_stays(rig):
    node = container(rig, "compute")
    node.machine.fault("held", 0)
    node.machine.stop_driver(killed=True)
    with pytest.raises(HostError, match="cannot unload nvidia"):
        await node.vendor.driver_manager.clear(node.context)
    assert ROOT in installation(node).in_the_way


async def test_one_gpu_leaves_and_returns_while_the_other_stays_persistent(rig):
    node = container(rig, "compute", "a10:2")
    (daemon,) = users(node, 0)
    assert daemon in node.vendor.driver_manager.releasing_processes
    await node.vendor.driver_manager.release(node.context, node.function())
    assert (users(node, 0), users(node, 1)) == ([], [daemon])
    await vfio.bind(node.host, node.function().address)

    away = node.function()
    await vfio.restore(node.host, away.address)
    await node.vendor.driver_manager.adopt(node.context, away)
    assert users(node, 0) == [daemon]


async def test_a_gpu_that_the_driver_never_had_gets_its_node(rig):
    node = rig("a10:2,vfio=0")
    await vfio.restore(node.host, node.function().address)
    source = (await node.gpu()).devices[0].edits.nodes[0].source
    assert not node.host.find(source)
    await node.vendor.driver_manager.adopt(node.context, node.function())
    assert node.host.find(source)


async def test_a_gpu_that_stays_open_is_not_released(rig):
    node = rig("a10")
    pid = node.machine.start_process("trainer", 0)
    with pytest.raises(HostError, match=rf"open in trainer \(pid {pid}\)"):
        await node.vendor.driver_manager.release(node.context, node.function())


async def test_a_vgpu_driver_must_grant_its_lock(rig, monkeypatch):
    monkeypatch.setattr(driver_lifecycle, "_LOCK_RETRY_INTERVAL", 0)
    node = rig("t4,driver=vgpu")
    pid = node.machine.start_process("nvidia-smi", 0)
    with pytest.raises(HostError, match=r"does not grant .*unbindLock"):
        await node.vendor.driver_manager.release(node.context, node.function())
    node.machine.end_process(pid)
    await node.vendor.driver_manager.release(node.context, node.function())
    assert node.machine.boot.unbind_locks == {node.function().address}
    await node.vendor.driver_manager.adopt(node.context, node.function())
    assert node.machine.boot.unbind_locks == set()


async def test_modesetting_that_would_hang_the_unbind_is_refused(rig):
    node = rig("a10")
    node.machine.override("/sys/module/nvidia_drm/parameters/modeset", "Y\n")
    with pytest.raises(HostError, match="modeset=0"):
        await node.vendor.driver_manager.release(node.context, node.function())
    assert node.machine.journal == []
    node.machine.override("/sys/module/nvidia/version", "580.105.08\n")
    await node.vendor.driver_manager.release(node.context, node.function())
    assert users(node, 0) == []


async def test_with_no_driver_there_is_nothing_to_do(rig):
    node = container(rig, None)
    assert installation(node) == Installation()
    await node.vendor.driver_manager.release(node.context, node.function())
    await node.vendor.driver_manager.adopt(node.context, node.function())
    await node.vendor.driver_manager.clear(node.context)
    assert node.machine.journal == []


async def test_libraries_are_found_where_talos_has_them(rig):
    node, usual, theirs = rig("t4"), "/usr/lib/x86_64-linux-gnu", "/usr/local/glibc/usr/lib"
    for name in node.host.names(usual):
        node.machine.override(
            f"{theirs}/{name}", node.machine.tree.lookup(f"{usual}/{name}", follow=False)[1]
        )
    node.machine.override(usual, None)
    discovery = await node.discover()
    [gpu] = discovery.gpus
    access = discovery.common_edits + gpu.devices[0].edits
    assert {path.rpartition("/")[0] for path in access.view().libraries.values()} == {theirs}
    assert (await node.vendor.probe(node.host, gpu, gpu.devices[0], access, "compute")).passed


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ('RegistryDwords: "RMDisableScrubOnFree=1"', "RMDisableScrubOnFree"),
        ('RegistryDwords: "A=1; rmdisablescrubonfree = 0x1"', "RMDisableScrubOnFree"),
        ('RegistryDwordsPerDevice: "pci=0000:17:00.0;RMDisableScrubOnFree=1"', "RMDisableScrub"),
        ("InitializeSystemMemoryAllocations: 0", "NVreg_InitializeSystemMemoryAllocations"),
        ('RegistryDwords: "RMDisableScrubOnFree=0x0;RMDisableFastScrubber=1"', ""),
        ("InitializeSystemMemoryAllocations: 1", ""),
    ],
)
async def test_an_nvidia_module_that_does_not_scrub_is_warned_of(rig, line, named):
    node = rig("t4")
    node.machine.override("/proc/driver/nvidia/params", f"ModifyDeviceFiles: 1\n{line}\n")
    warnings = (await node.discover()).warnings
    assert [named in warning for warning in warnings] == [True] * bool(named)
