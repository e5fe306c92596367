"""NVIDIA's driver where the clouds' systems keep it, and libraries that are no driver."""

import pytest

from gpusteward.api.profile import CONTAINER
from gpusteward.host.base import HostError
from gpusteward.snapshot.replay import replay_context
from gpusteward.snapshot.take import take_snapshot
from gpusteward.vendors.nvidia import userspace
from gpusteward.vendors.types import HostContext
from gpusteward_lab.hardware.driver_layouts import LAYOUTS, MULTIARCH
from gpusteward_lab.hardware.file_tree import Link
from gpusteward_lab.hardware.spec import SpecError, parse_node

GKE = "/home/kubernetes/bin/nvidia"
SYSROOT = "/x86_64-bottlerocket-linux-gnu/sys-root"
FOLDERS = {
    "gke": f"{GKE}/lib64",
    "aks": "/usr/bin/lib64",
    "bottlerocket": f"{SYSROOT}/usr/lib/nvidia/tesla",
    "rhcos": "/usr/lib64",
}


@pytest.mark.parametrize("host", LAYOUTS)
async def test_the_driver_is_found_with_no_setting_and_is_never_in_the_way(rig, host):
    node = rig(f"a100,host={host}")
    discovery = await node.discover()
    assert discovery.gpus[0].problem is None
    assert (
        discovery.common_edits.view().libraries[userspace.CUDA]
        == f"{FOLDERS[host]}/libcuda.so.550.163.01"
    )
    installation = node.vendor.driver_manager.installation(node.context)
    assert (installation.on_host, installation.ready, installation.in_the_way) == (True, True, ())
    assert "GPU 0" in await userspace.run(node.context, "nvidia-smi", "-L")


@pytest.mark.parametrize("host", LAYOUTS)
async def test_a_snapshot_finds_the_same_driver(rig, host):
    node = rig(f"t4,host={host}")
    assert userspace.find_driver(
        replay_context(await take_snapshot(node.context))
    ) == userspace.find_driver(node.context)


async def test_nvidia_smi_runs_when_driver_root_names_a_root_with_no_c_library(rig):
    node = rig("t4,host=gke")
    with pytest.raises(HostError, match="No such file"):
        await node.host.execute(["/bin/nvidia-smi"], root=GKE, deadline=5)
    with pytest.raises(HostError, match="couldn't find libnvidia-ml"):
        await node.host.execute([f"{GKE}/bin/nvidia-smi"], deadline=5)
    assert "GPU 0" in await userspace.run(HostContext(node.host, GKE), "nvidia-smi", "-L")


@pytest.mark.parametrize(
    ("driver_root", "in_container"), [("/run/nvidia/driver", f"/host{GKE}"), (GKE, "/driver-root")]
)
def test_operands_are_told_where_gkes_driver_is_mounted(rig, driver_root, in_container):
    node = rig("t4,host=gke")
    ready_files = node.vendor.driver_manager.installation(
        HostContext(node.host, driver_root)
    ).ready_files
    lines = ready_files["/run/nvidia/validations/driver-ready"].splitlines()
    assert {f"NVIDIA_DRIVER_ROOT={GKE}", f"DRIVER_ROOT_CTR_PATH={in_container}"} < set(lines)


@pytest.mark.parametrize(
    ("host", "icd"), [("gke", "nvidia_icd.json"), ("rhcos", "nvidia_icd.x86_64.json")]
)
async def test_vulkan_finds_the_driver(rig, host, icd):
    mounts = (await rig(f"t4,host={host}").discover()).common_edits.mounts
    assert f"/etc/vulkan/icd.d/{icd}" in {mount.path for mount in mounts}


def test_only_rhcos_takes_a_driver_container():
    assert parse_node("n=t4,host=rhcos,driver=container").os_id == "rhcos"
    with pytest.raises(SpecError, match="host=gke has its own driver"):
        parse_node("n=t4,host=gke,driver=container")


@pytest.mark.parametrize("version", ["535.1", "570.1"], ids=["another version", "the same version"])
async def test_a_library_with_no_kernel_module_is_not_the_hosts_driver(rig, version):
    node = rig("t4,driver=container")
    node.machine.override(f"{MULTIARCH}/libnvidia-ml.so.{version}", b"")
    node.machine.override(f"{MULTIARCH}/{userspace.NVML}", Link(f"libnvidia-ml.so.{version}"))
    for context in (node.context, replay_context(await take_snapshot(node.context))):
        before = node.vendor.driver_manager.installation(context)
        assert (before.on_host, before.mode) == (False, None)
    node.machine.start_driver("compute", version="570.1")
    after = node.vendor.driver_manager.installation(node.context)
    assert (after.on_host, after.mode, after.ready) == (False, CONTAINER, True)
    assert (await node.gpu()).problem is None


@pytest.mark.parametrize("aliases", [None, "# no module of NVIDIA's"])
def test_a_driver_that_the_host_loaded_by_hand_is_the_hosts(rig, aliases):
    node = rig("t4")
    node.machine.override(f"/lib/modules/{node.machine.spec.kernel}/modules.alias", aliases)
    assert node.vendor.driver_manager.installation(node.context).on_host


def test_a_hosts_driver_that_is_not_loaded_is_still_the_hosts(rig):
    node = rig("t4,vfio=all")
    installation = node.vendor.driver_manager.installation(node.context)
    assert (installation.on_host, installation.ready) == (True, False)
