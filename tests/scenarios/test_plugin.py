"""The device plugin, as the kubelet meets it."""

import json
import os

import pytest

from gpusteward.api.policy import ResourceName
from gpusteward.kubelet import device_plugin
from gpusteward.kubelet.device_plugin import DevicePlugin
from gpusteward.kubelet.types import ListedDevice
from gpusteward.vendors.nvidia.userspace import MULTIARCH
from gpusteward_lab.hardware.file_tree import Link

GPU = "nvidia.com/gpu"
CDI_RUNTIME = "containerd://2.0.4"


def sources(items):
    """Return where each container path leads on the host, through the agent's links."""
    return {item.container_path: os.readlink(item.host_path) for item in items}


async def answer(node, limits):
    await node.settled()
    return (await node.kubelet.admit("pod", limits)).answer


async def test_device_ids_and_numa_hints_are_the_vendors(bench):
    node = await bench("t4+mi300x+flex-170,partition=dpx")
    await node.settled()
    nvidia, amd, intel = node.machine.gpus
    listed = {
        resource: {device_id: device.numa_nodes for device_id, device in devices.items()}
        for resource, devices in node.kubelet.devices.items()
    }
    assert listed == {
        GPU: {nvidia.uuid: (nvidia.numa_node,)},
        "amd.com/gpu": dict.fromkeys((amd.address, "amdgpu_xcp_0"), (amd.numa_node,)),
        "gpu.intel.com/i915": {f"card{intel.drm[0].card}-0": (intel.numa_node,)},
    }


async def test_native_lists_one_gpu_and_mounts_libraries_under_their_sonames(bench):
    node = await bench("t4:2,driver=container")
    given = await answer(node, {GPU: 1})
    (held,) = (await node.until(lambda: any(gpu.holders for gpu in node.status.gpus))).gpus[:1]
    minor = node.machine.gpus[0 if held.holders else 1].minor
    names = (f"nvidia{minor}", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset")
    assert sources(given.devices) == {
        f"/dev/{name}": f"/run/nvidia/driver/dev/{name}" for name in names
    }
    mounts = sources(given.mounts)
    cuda = [path for path in mounts if path.endswith("/libcuda.so.1")]
    assert len(cuda) == 2
    assert "/usr/lib64/libcuda.so.1" in cuda
    assert mounts["/usr/bin/nvidia-smi"] == "/run/nvidia/driver/usr/bin/nvidia-smi"
    assert dict(given.envs) == {"NVIDIA_VISIBLE_DEVICES": "void", "TRITON_LIBCUDA_PATH": MULTIARCH}


async def test_envvar_names_the_gpus_and_mounts_nothing(bench):
    node = await bench("t4:2", injection="envvar")
    given = await answer(node, {GPU: 2})
    assert set(given.envs["NVIDIA_VISIBLE_DEVICES"].split(",")) == {
        g.uuid for g in node.machine.gpus
    }
    assert not given.mounts
    assert {"/dev/nvidia0", "/dev/nvidia1"} <= sources(given.devices).keys()


async def test_cdi_names_a_device_of_a_spec_that_is_kept_in_place(bench):
    node = await bench("t4", runtime=CDI_RUNTIME)
    given = await answer(node, {GPU: 1})
    (path,) = node.options.cdi_dir.iterdir()
    spec = json.loads(original := path.read_text())
    assert [device.name for device in given.cdi_devices] == [
        f"{spec['kind']}={spec['devices'][0]['name']}"
    ]
    assert [*given.devices, *given.mounts] == []
    hooks = [hook["args"][1] for hook in spec["containerEdits"]["hooks"]]
    assert hooks == ["enable-cuda-compat", "update-ldcache"]
    path.write_text("{}")
    await node.until(lambda: path.read_text() == original)


@pytest.mark.parametrize(
    ("wanted", "runtime", "hook", "method", "state"),
    [
        ("auto", CDI_RUNTIME, True, "cdi", "success"),
        ("auto", "cri-o://1.31.0", True, "cdi", "success"),
        ("auto", CDI_RUNTIME, False, "native", "success"),
        ("auto", "containerd://1.6.20", True, "native", "success"),
        ("cdi", CDI_RUNTIME, False, "cdi", "success"),
        ("cdi", "containerd://1.6.20", True, "native", "failed"),
        ("native", CDI_RUNTIME, True, "native", "success"),
    ],
)
async def test_injection_follows_the_runtime_and_the_hook(
    bench, wanted, runtime, hook, method, state
):
    async def prepare(node):
        if not hook:
            node.machine.override("/usr/bin/nvidia-cdi-hook", None)

    node = await bench("t4", prepare=prepare, injection=wanted, runtime=runtime)
    status = await node.settled("1/1")
    assert (status.injection.partition(":")[0], status.state) == (method, state)
    assert bool((await answer(node, {GPU: 1})).cdi_devices) == (method == "cdi")


async def test_injection_stays_while_a_new_node_names_no_runtime(bench):
    node = await bench("t4", runtime=CDI_RUNTIME)
    await node.settled("1/1")
    node.amend(runtime="")
    assert (await node.settled("1/1")).injection.startswith("cdi")


async def test_unwritable_folders_cost_a_warning_and_not_the_gpu(bench):
    async def block(node):
        node.options.state_dir.write_text("in the way")
        node.options.cdi_dir.write_text("in the way")

    node = await bench("t4", prepare=block, runtime=CDI_RUNTIME)
    given = await answer(node, {GPU: 1})
    assert "/dev/nvidia0" in [device.host_path for device in given.devices]
    assert node.status.injection.startswith("native: cannot write")
    assert any("cannot write" in warning for warning in node.status.warnings)


async def test_an_old_answer_leads_to_the_upgraded_driver(bench):
    node = await bench("t4")
    given = await answer(node, {GPU: 1})
    cuda = sources(given.mounts)["/usr/lib64/libcuda.so.1"]
    folder = os.path.dirname(cuda)
    await node.stop()
    for stem in ("libcuda", "libnvidia-ml", "libnvidia-ptxjitcompiler"):
        old = f"{folder}/{stem}.so.550.163.01"
        node.machine.override(f"{folder}/{stem}.so.560.1", node.machine.tree.lookup(old)[1])
        node.machine.override(old, None)
        node.machine.override(f"{folder}/{stem}.so.1", Link(f"{stem}.so.560.1"))
    node.machine.override("/usr/bin/nvidia-smi", None)
    node.start()
    await node.settled()
    assert sources(given.mounts)["/usr/lib64/libcuda.so.1"] == f"{folder}/libcuda.so.560.1"
    assert sources(given.mounts)["/usr/bin/nvidia-smi"] == "/dev/null"


async def test_amd_and_intel_pods_get_their_own_nodes(bench):
    node = await bench("mi210+arc-b60")
    given = await answer(node, {"amd.com/gpu": 1, "gpu.intel.com/xe": 1})
    drm = [gpu.drm[0] for gpu in node.machine.gpus]
    drm_paths = {
        f"/dev/dri/{name}"
        for device in drm
        for name in (f"card{device.card}", f"renderD{device.render}")
    }
    assert sources(given.devices) == {path: path for path in {"/dev/kfd", *drm_paths}}
    by_path = f"/dev/dri/by-path/pci-{node.machine.gpus[1].address}"
    assert sources(given.mounts).keys() == {f"{by_path}-card", f"{by_path}-render"}
    assert not given.envs


@pytest.mark.real_time
async def test_a_restarted_kubelet_gets_the_same_ids(bench):
    node = await bench("t4:2")
    before = await node.settled()
    ids = node.kubelet.healthy(GPU)
    await node.kubelet.restart()
    await node.until(
        lambda: node.status.resources[0].confirmed not in ("", before.resources[0].confirmed)
    )
    assert node.kubelet.healthy(GPU) == ids


async def test_the_wait_for_a_missing_kubelet_is_named(bench):
    node = await bench("t4", prepare=lambda node: node.kubelet.stop())
    await node.until(lambda: node.condition("Settled").reason == "KubeletUnreachable")
    assert str(node.options.pod_resources_dir) in node.condition("Settled").message
    await node.kubelet.start()
    assert (await node.settled()).state == "success"


@pytest.mark.parametrize("socket", ["nvidia-gpu.sock", "unheard-of.sock"])
@pytest.mark.parametrize(
    "other_is_first", [True, False], ids=["the other first", "the other later"]
)
async def test_stands_back_for_another_plugin_and_takes_over_after_it(
    bench, socket, other_is_first
):
    other_plugins = []

    async def add_other_plugin(node):
        other_plugin = DevicePlugin(GPU, node.options.plugin_dir, None, lambda: None)
        other_plugin._new_socket = lambda: node.options.plugin_dir / socket
        assert not socket.startswith(device_plugin.SOCKET_PREFIX)
        other_plugin.publish((ListedDevice("theirs", True, None),))
        await other_plugin.register()
        await node.kubelet.until(lambda: node.kubelet.healthy(GPU) == ["theirs"])
        other_plugins.append(other_plugin)

    node = await bench("t4", prepare=add_other_plugin if other_is_first else None)
    if not other_is_first:
        await node.settled()
        await add_other_plugin(node)
    await node.until(lambda: node.condition("Settled").reason == "AnotherPlugin")
    node.machine.fault("uvm-missing")  # gives us something new to say
    await node.until(lambda: node.status.summary == "0/1")
    node.machine.fault("uvm-missing", clear=True)
    status = await node.settled("1/1")
    assert node.kubelet.healthy(GPU) == ["theirs"]
    assert (status.state, status.resources) == ("failed", ())
    assert socket in node.condition("Settled").message

    await other_plugins[0].close()
    await node.until(lambda: node.status.state == "success")
    assert node.kubelet.healthy(GPU) == [node.machine.gpus[0].uuid]


async def test_a_model_gets_its_own_name_but_not_from_under_a_pod(bench):
    node = await bench("t4:2+a10")
    await node.settled()
    await node.kubelet.admit("all", {GPU: 3})
    node.ask(resource_names=(ResourceName("*t4", "nvidia.com/t4"),))
    await node.until(lambda: node.condition("Settled").reason == "Held")
    assert node.kubelet.counts() == {GPU: (3, 1)}  # no other pod gets the T4s under this name
    await node.until(lambda: "default/all" in node.condition("Settled").message)


async def test_a_retired_resource_name_reads_zero(bench):
    node = await bench("t4:2+a10", resource_names=(ResourceName("*T4", "nvidia.com/t4"),))
    await node.settled()
    assert node.kubelet.counts() == {GPU: (1, 1), "nvidia.com/t4": (2, 2)}
    node.ask()
    await node.settled()
    assert node.kubelet.counts() == {GPU: (3, 3), "nvidia.com/t4": (0, 0)}


async def test_a_gpu_that_someone_bound_to_vfio_is_left_alone(bench):
    async def bind(node):
        link = Link("../../../bus/pci/drivers/vfio-pci")
        node.machine.override(f"/sys/bus/pci/devices/{node.machine.gpus[0].address}/driver", link)

    node = await bench("t4:2", prepare=bind)
    status = await node.settled("1/1")
    assert (status.gpus[0].left_alone, status.gpus[0].mode) == ("it is bound to vfio-pci", None)
    assert list(node.kubelet.devices[GPU]) == [node.machine.gpus[1].uuid]
    assert not node.condition("GPUDegraded").holds


async def test_the_stored_request_is_served_while_the_api_server_is_away(bench):
    node = await bench("t4", resource_names=(ResourceName("*", "nvidia.com/any"),))
    await node.settled()
    await node.stop()
    await node.kubelet.until(lambda: not node.kubelet.healthy("nvidia.com/any"))
    node.request = None
    node.start()
    await node.kubelet.until(lambda: node.kubelet.healthy("nvidia.com/any"))
    assert node.machine.launches == {0: 1}


async def test_a_settled_node_has_nothing_new_to_say(bench):
    node = await bench("t4", probe_interval="1s")
    before = await node.settled()
    lists = len(node.kubelet.history)
    await node.until(lambda: node.machine.launches[0] >= 2)
    await node.more_passes()
    assert (node.status, len(node.kubelet.history)) == (before, lists)


async def test_the_spec_asks_only_for_what_the_host_has(bench):
    socket = "/run/nvidia-persistenced/socket"

    async def prepare(node):
        node.machine.override("/usr/bin/nvidia-cdi-hook", b"an old one, with only update-ldcache")
        node.machine.override(socket, b"")

    node = await bench("t4,persistenced=off", prepare=prepare, runtime=CDI_RUNTIME)
    await node.settled("1/1")
    (path,) = node.options.cdi_dir.iterdir()
    assert [word in path.read_text() for word in ("ldcache", "compat", socket)] == [
        True,
        False,
        True,
    ]
    node.kubelet.history.clear()
    node.machine.restore(socket)
    await node.until(lambda: socket not in path.read_text())
    assert node.kubelet.history == []


async def test_cri_o_gets_device_nodes_under_the_hosts_own_paths(bench):
    node = await bench("mi210", runtime="cri-o://1.31.0")
    given = await answer(node, {"amd.com/gpu": 1})
    assert [device.host_path == device.container_path for device in given.devices] == [True] * 3
