"""What a pod is given besides its GPU's node, under each injection and with a claim."""

import dataclasses
import json
import os
import stat

import pytest

from gpusteward.api.layouts import Mig
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.paths import DRIVER_LIBRARIES_FOLDER
from gpusteward.api.policy import Check
from gpusteward.api.profile import CONTAINER, Rule
from gpusteward.vendors.nvidia.userspace import MULTIARCH
from gpusteward_lab.hardware.driver_layouts import LAYOUTS
from gpusteward_lab.hardware.file_tree import Link
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.light.injection import container_view, with_cdi

GPU = "nvidia.com/gpu"
HOOK = "/usr/bin/nvidia-cdi-hook"
CONTAINERD = "containerd://2.0.4"
TRITON = "TRITON_LIBCUDA_PATH"
CARD, VIDEO = "/dev/dri/card1", 44


async def without_hook(node):
    node.machine.override(HOOK, None)


async def answer(node):
    await node.settled("1/1")
    return (await node.kubelet.admit("pod", {GPU: 1})).answer


def spec_of(node):
    [path] = node.options.cdi_dir.glob("nvidia.*")
    return json.loads(path.read_text())


def close_to_group(node, path):
    device = node.machine.tree.lookup(path)[1]
    node.machine.override(path, dataclasses.replace(device, permissions=0o660, group=VIDEO))


async def card_in_group(node):
    await without_hook(node)
    close_to_group(node, CARD)


@pytest.mark.parametrize(
    ("injection", "hook", "refreshed"),
    [("native", True, False), ("cdi", False, False), ("cdi", True, True), ("envvar", False, True)],
)
async def test_triton_is_told_of_libcuda_unless_the_linker_cache_is_refreshed(
    bench, injection, hook, refreshed
):
    prepare = None if hook else without_hook
    node = await bench("t4", prepare=prepare, injection=injection, runtime=CONTAINERD)
    given = with_cdi(await answer(node), node.options.cdi_dir)
    assert given.envs.get(TRITON) == (None if refreshed else MULTIARCH)
    assert ("not refreshed" in node.status.injection) != refreshed
    paths = {mount.container_path for mount in given.mounts}
    assert refreshed or f"{given.envs[TRITON]}/libcuda.so.1" in paths


async def test_triton_is_told_of_libcuda_with_a_claim(dra_bench):
    node = await dra_bench("t4", prepare=without_hook)
    await node.prepare("pod", *node.api.devices())
    assert node.view("pod").env[TRITON] == MULTIARCH


async def test_a_newer_toolkit_runs_its_newer_hooks(bench):
    commands = [
        "enable-cuda-compat",
        "update-ldcache",
        "disable-device-node-modification",
        "update-application-profile",
    ]

    async def prepare(node):
        node.machine.override(HOOK, "\0".join(sorted(commands)))

    node = await bench("t4", prepare=prepare, runtime=CONTAINERD)
    await node.settled("1/1")
    assert [hook["args"][1] for hook in spec_of(node)["containerEdits"]["hooks"]] == commands


@pytest.mark.parametrize(
    ("injection", "runtime"),
    [("native", CONTAINERD), ("native", "cri-o://1.32.0"), ("cdi", CONTAINERD)],
)
async def test_a_pod_gets_its_own_drm_nodes_by_path(bench, injection, runtime):
    node = await bench("t4:2", injection=injection, runtime=runtime)
    await node.settled("2/2")
    given = with_cdi((await node.kubelet.admit("pod", {GPU: 1})).answer, node.options.cdi_dir)
    nodes = container_view(node.machine, given, {}, node.options.state_dir).nodes
    [gpu] = [gpu for gpu in node.machine.gpus if f"/dev/nvidia{gpu.minor}" in nodes]
    assert {path: source for path, source in nodes.items() if "by-path" in path} == {
        f"/dev/dri/by-path/pci-{gpu.address}-card": f"/dev/dri/card{gpu.drm[0].card}",
        f"/dev/dri/by-path/pci-{gpu.address}-render": f"/dev/dri/renderD{gpu.drm[0].render}",
    }


@pytest.mark.parametrize(
    ("runtime", "version", "gids"),
    [
        (CONTAINERD, "0.7.0", [VIDEO]),
        ("cri-o://1.32.0", "0.7.0", [VIDEO]),
        ("cri-o://1.29.1", "0.5.0", None),
    ],
)
async def test_cdi_adds_a_pod_to_the_groups_of_its_nodes(bench, runtime, version, gids):
    node = await bench("t4", prepare=card_in_group, runtime=runtime)
    assert (await answer(node)).cdi_devices
    spec = spec_of(node)
    edits = spec["devices"][0]["containerEdits"]
    assert (spec["cdiVersion"], edits.get("additionalGids")) == (version, gids)
    owned = {device["hostPath"] for device in edits["deviceNodes"] if "gid" in device}
    assert owned == ({CARD} if gids else set())


async def test_a_claim_gets_a_group_that_udev_sets_late(dra_bench):
    node = await dra_bench("t4")
    assert spec_of(node)["cdiVersion"] == "0.5.0"
    close_to_group(node, CARD)
    await node.until(lambda: spec_of(node)["cdiVersion"] == "0.7.0")
    assert spec_of(node)["devices"][0]["containerEdits"]["additionalGids"] == [VIDEO]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize("injection", ["native", "envvar"])
async def test_without_cdi_any_user_of_the_pod_may_open_a_groups_node(bench, injection):
    node = await bench("t4", prepare=card_in_group, injection=injection)
    [link] = [
        device.host_path for device in (await answer(node)).devices if device.container_path == CARD
    ]
    given, real = os.stat(link), node.machine.tree.lookup(CARD)[1]
    assert (given.st_mode, given.st_rdev) == (
        stat.S_IFCHR | 0o666,
        os.makedev(real.major, real.minor),
    )
    assert stat.S_IMODE(os.stat(os.path.dirname(os.readlink(link))).st_mode) == 0o700
    await node.more_passes()
    assert os.stat(link).st_ctime_ns == given.st_ctime_ns


async def test_graphics_files_are_found_where_nvidias_installers_put_them(bench):
    version = "550.163.01"
    expected = {  # in the pod, and on the host
        "/usr/lib64/vdpau/libvdpau_nvidia.so.1": f"{MULTIARCH}/vdpau/libvdpau_nvidia.so.{version}",
        "/usr/lib64/libnvidia-opticalflow.so": f"{MULTIARCH}/libnvidia-opticalflow.so.{version}",
        "/opt/named/libGLX_nvidia.so.0": f"{MULTIARCH}/libGLX_nvidia.so.{version}",
        f"{MULTIARCH}/nvidia/xorg/libglxserver_nvidia.so": (
            f"{MULTIARCH}/nvidia/xorg/libglxserver_nvidia.so.{version}"
        ),
        f"/lib/firmware/nvidia/{version}/gsp_tu10x.bin": (
            f"/usr/lib/firmware/updates/nvidia/{version}/gsp_tu10x.bin"
        ),
        "/usr/share/egl/egl_external_platform.d/20_nvidia_xcb.json": (
            "/etc/egl/egl_external_platform.d/20_nvidia_xcb.json"
        ),
    }

    async def prepare(node):
        for source in expected.values():
            node.machine.override(source, b"")
        node.machine.override(
            f"{MULTIARCH}/libGLX_nvidia.so.0", Link(f"libGLX_nvidia.so.{version}")
        )
        icd = json.dumps({"ICD": {"library_path": "/opt/named/libGLX_nvidia.so.0"}})
        node.machine.override("/etc/vulkan/icd.d/nvidia_icd.json", icd)

    given = await answer(await bench("t4", prepare=prepare))
    mounts = {mount.container_path: os.readlink(mount.host_path) for mount in given.mounts}
    assert expected.items() <= mounts.items()


@pytest.mark.parametrize("host", [*LAYOUTS, "rhcos,driver=container"])
async def test_on_each_clouds_host_a_gpu_is_divided_proven_and_given_to_a_pod(dra_bench, host):
    """Setting MIG mode takes the driver's own nvidia-smi."""
    node = await dra_bench(f"a100,host={host}", Rule(mig=Mig(devices={"3g.40gb": 2})))
    assert (node.status.state, node.status.gpus[0].verdict.depth) == ("success", "compute")
    await node.prepare("pod", next(iter(node.api.devices())))
    library = node.view("pod").libraries["libcuda.so.1"]
    assert node.machine.tree.lookup(library)[1].artifact == "libcuda.so.1"


async def test_an_administrators_check_can_run_nvidia_smi_on_gke(bench):
    node = await bench("t4,host=gke", checks=(Check("asks", ("nvidia-smi", "-L"), "driver"),))
    assert "check asks passed" in (await node.settled("1/1")).gpus[0].verdict.message


@pytest.mark.parametrize("host", [*LAYOUTS, "rhcos,driver=container"])
async def test_a_relative_link_leads_an_exporter_to_the_drivers_libraries(bench, host):
    exporter = OperandUse("dcgm-exporter", "DriverClient", ("nvidia",), (CONTAINER,))
    node = await bench(f"t4,host={host}", operands=(exporter,))
    if node.machine.spec.driver_container:
        node.machine.start_driver("compute")
    await node.settled("1/1")
    link = f"{DRIVER_LIBRARIES_FOLDER}/nvidia"
    assert node.machine.tree.read_link(link).startswith("../")
    assert node.machine.tree.lookup(f"{link}/libnvidia-ml.so.1")[1].artifact == "libnvidia-ml.so.1"
    node.amend(operands=())
    await node.until(lambda: not SimulatedHost(node.machine).find(link))
