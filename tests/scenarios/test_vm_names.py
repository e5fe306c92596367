"""No container's device may be offered under the name of a VM's."""

import pytest

from gpusteward.api.desired_config import DesiredConfig, SharedResource, SharingRequest
from gpusteward.api.policy import ResourceName
from gpusteward.api.profile import PASSTHROUGH, VGPU, Rule, Selector
from gpusteward.host.pci import Function
from gpusteward.vendors.nvidia import products
from gpusteward.vendors.vm_resources import vm_resource_kind

GPU, BOARD = "nvidia.com/gpu", "nvidia.com/TU104GL_TESLA_T4"
TO_VM = Rule(Selector(index=(0,)), mode=PASSTHROUGH)
RENAMING = SharingRequest(
    "c", True, resources=(SharedResource(GPU, Rule(replicas=2, resource_name=BOARD)),)
)
SOURCES = {
    "profile p": {"purpose": DesiredConfig(profile="p", rules=(TO_VM, Rule(resource_name=BOARD)))},
    "device plugin config c": {
        "purpose": DesiredConfig(profile="p", rules=(TO_VM,), sharing=RENAMING)
    },
    "the policy's resourceNames": {
        "purpose": DesiredConfig(profile="p", rules=(TO_VM,)),
        "resource_names": (ResourceName("*T4*", BOARD),),
    },
}


@pytest.mark.parametrize("source", SOURCES)
async def test_a_vms_resource_name_is_refused_for_containers_before_any_change(bench, source):
    node = await bench("t4:2")
    await node.settled()
    node.amend(**SOURCES[source])
    message = await node.waits("ResourceNameTaken")
    assert all(word in message for word in (source, "GPU 1", BOARD, "passed through"))
    assert (node.offered(), node.disruptions, node.machine.journal) == ({GPU: 2}, [], [])


async def test_the_refusal_names_the_gpu_that_vms_get_by_that_name(bench):
    node = await bench("t4:2", purpose=DesiredConfig(profile="p", rules=(TO_VM,)))
    await node.until(lambda: node.status.state == "success")
    node.amend(**SOURCES["profile p"])
    assert "VMs get nvidia GPU 0" in await node.waits("ResourceNameTaken")
    assert node.offered() == {BOARD: 1, GPU: 1}


async def test_a_name_for_another_model_fails_no_node(bench):
    node = await bench("t4", resource_names=(ResourceName("*A10*", "nvidia.com/GA102GL_A10"),))
    assert ((await node.settled()).state, node.offered()) == ("success", {GPU: 1})


@pytest.mark.parametrize(
    ("hardware", "mode"),
    [
        ("mi210+flex-170", PASSTHROUGH),
        ("mi210,driver=gim,vfs=1", VGPU),
        ("flex-170,vfs=1", VGPU),
        ("t4+l40s,driver=vgpu", VGPU),
    ],
)
async def test_every_name_that_vms_get_is_known_as_such(bench, hardware, mode):
    node = await bench(hardware, purpose=DesiredConfig(mode))
    await node.until(lambda: node.status.state == "success")
    assert node.offered()
    assert all(map(vm_resource_kind, node.offered()))


@pytest.mark.parametrize("device_id", products._BOARDS)
def test_every_built_in_board_name_is_known_as_a_vms(device_id):
    function = Function("0000:01:00.0", device_id=int(device_id, 16))
    assert vm_resource_kind(products.passthrough_resource(None, function))


@pytest.mark.parametrize(
    "name",
    ["gpu.shared", "a100", "A100", "4090", "H100_80GB", "GH200_96GB", "NVIDIA_A100-SXM4-80GB"],
)
def test_the_names_that_people_give_to_models_are_free(name):
    assert vm_resource_kind(f"nvidia.com/{name}") == ""


async def test_a_model_keeps_its_last_good_name_while_the_new_one_is_refused(bench):
    node = await bench("t4", resource_names=(ResourceName("*T4*", "nvidia.com/t4"),))
    await node.settled()
    node.amend(resource_names=(ResourceName("*T4*", BOARD),))
    await node.waits("ResourceNameTaken")
    assert node.offered() == {"nvidia.com/t4": 1}
