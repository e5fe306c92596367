"""Switching GPUs between containers and VMs, on the simulator."""

import itertools

import pytest

from gpusteward.api.desired_config import DesiredConfig, VgpuRequest
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.profile import CONTAINER, MODES, PASSTHROUGH, VGPU, Rule, Selector
from gpusteward.host.pci import DEVICES
from gpusteward_lab.hardware.host import SimulatedHost

GPU, A10, A10_VGPU = "nvidia.com/gpu", "nvidia.com/GA102GL_A10", "nvidia.com/NVIDIA_A10-12Q"
OPERANDS = (
    OperandUse("dcgm-exporter", "DriverClient", ("nvidia",), (CONTAINER,)),
    OperandUse("nvidia-driver", "Driver", ("nvidia",), (CONTAINER,)),
    OperandUse("nvidia-vgpu-manager", "Driver", ("nvidia",), (VGPU,)),
)
# For each mode of an A10: its driver, what it offers, and its operands.
A10_IN = {
    CONTAINER: (["nvidia"], {GPU: 1}, ("dcgm-exporter", "nvidia-driver")),
    PASSTHROUGH: (["vfio-pci"], {A10: 1}, ()),
    VGPU: (["nvidia"], {A10_VGPU: 2}, ("nvidia-vgpu-manager",)),
}


TRANSITIONS = list(itertools.permutations(MODES, 2))


def state_of(node):
    assert node.status.state == "success", node.condition("Settled")
    return node.bindings(), node.offered(), node.status.operands


async def a10_in(bench, mode):
    node = await bench("a10,driver=container", operands=OPERANDS, purpose=DesiredConfig(mode))
    await node.settled()
    assert state_of(node) == A10_IN[mode]
    return node


def refusal_of(node):
    assert node.status.state == "failed"
    return node.condition("Settled").message


@pytest.mark.parametrize(("old", "new"), TRANSITIONS)
async def test_each_transition_leaves_nothing_of_the_old_mode(bench, old, new):
    node = await a10_in(bench, old)
    before = node.status.gpus[0].verdict
    status = await node.switch(new)
    assert state_of(node) == A10_IN[new]
    assert (status.mode, status.ask, status.steps) == (new, None, ())
    assert status.gpus[0].verdict.fingerprint != before.fingerprint
    host = SimulatedHost(node.machine)
    assert bool(host.find("/sys/module/nvidia")) == (new != PASSTHROUGH)
    assert bool(status.gpus[0].pci.vfs) == (new == VGPU)
    assert bool(list(node.options.cdi_dir.glob("*.json"))) == (new == CONTAINER)
    assert node.condition("DriverReady").holds == (new != PASSTHROUGH)


@pytest.mark.parametrize(("old", "new"), TRANSITIONS)
@pytest.mark.real_time
async def test_killed_anywhere_it_resumes(bench, old, new):
    """The agent is replaced at every write, every turn of the ask and every new step."""
    node = await a10_in(bench, old)
    node.die_at_each_write()
    node.amend(purpose=DesiredConfig(new))

    def moment():
        return node.status.steps, node.status.ask, node.request.spec

    while (await node.until(lambda: node.status.labels is not None)).state != "success":
        seen = moment()
        await node.until(lambda: moment() != seen or node.status.state == "success")  # noqa: B023
        if node.status.state != "success":
            await node.stop()
            node.start()
    assert node.deaths
    assert state_of(node) == A10_IN[new]


@pytest.mark.parametrize("steps_taken", [1, 2, 3])
@pytest.mark.parametrize(("old", "abandoned", "new"), [MODES, MODES[::-1], (VGPU, CONTAINER, VGPU)])
async def test_a_relabel_in_mid_change_is_the_new_target(bench, old, abandoned, new, steps_taken):
    node = await a10_in(bench, old)
    node.amend(purpose=DesiredConfig(abandoned))
    steps = len((await node.until(lambda: node.status.steps)).steps)
    await node.until(lambda: len(node.status.steps) <= max(0, steps - steps_taken))
    await node.switch(new)
    assert state_of(node) == A10_IN[new]


PASSED_THROUGH = {
    "t4": ("nvidia.com/TU104GL_TESLA_T4", GPU),
    "mi210": ("amd.com/gpu_pf", "amd.com/gpu"),
    "flex-170": ("gpu.intel.com/pf", "gpu.intel.com/i915"),
    "arc-b60": ("gpu.intel.com/pf", "gpu.intel.com/xe"),
}


@pytest.mark.parametrize("model", PASSED_THROUGH)
async def test_every_vendor_goes_to_a_vm_and_back(bench, model):
    for_vms, for_containers = PASSED_THROUGH[model]
    node = await bench(f"{model}:2")
    await node.settled("2/2")
    native = node.bindings()

    await node.switch(PASSTHROUGH)
    assert state_of(node)[:2] == (["vfio-pci"] * 2, {for_vms: 2})
    answer = (await node.kubelet.admit("vm", {for_vms: 1})).answer
    variable = "PCI_RESOURCE_" + for_vms.upper().replace("/", "_").replace(".", "_")
    [gpu] = [gpu for gpu in node.status.gpus if gpu.address == answer.envs[variable]]
    paths = {device.container_path for device in answer.devices}
    assert {"/dev/vfio/vfio", f"/dev/vfio/{gpu.pci.iommu_group}", "/dev/iommu"} < paths
    assert {device.permissions for device in answer.devices} == {"mrw"}
    node.kubelet.release("vm")

    await node.switch(None)  # with no label, our bindings are undone
    assert state_of(node)[:2] == (native, {for_containers: 2})
    assert not any(gpu.claimed or gpu.pci.driver_override for gpu in node.status.gpus)


@pytest.mark.parametrize(
    ("hardware", "resource"),
    [("mi300x,driver=gim,vfs=2", "amd.com/gpu_vf"), ("flex-170,vfs=2", "gpu.intel.com/vf")],
)
@pytest.mark.parametrize("mode", [PASSTHROUGH, VGPU])
async def test_virtual_functions_go_to_vms_and_their_parent_stays(bench, hardware, resource, mode):
    node = await bench(hardware, purpose=DesiredConfig(mode))
    status = await node.settled()
    assert (status.state, status.mode, node.offered()) == ("success", mode, {resource: 2})
    assert status.gpus[0].left_alone
    assert status.gpus[0].pci.vfs == 2


async def test_companions_are_bound_with_the_gpu_and_given_back(bench):
    node = await bench("rtx-4090")
    before = (await node.settled()).gpus[0].pci.companions
    assert list(before.values()) == ["snd_hda_intel"]
    status = await node.switch(PASSTHROUGH)
    assert (status.summary, list(status.gpus[0].pci.companions.values())) == ("1/1", ["vfio-pci"])
    assert (await node.switch(CONTAINER)).gpus[0].pci.companions == before


async def test_gpus_that_share_a_group_are_one_device(bench):
    node = await bench("t4:2,group=pairs", purpose=DesiredConfig(PASSTHROUGH))
    await node.settled()
    assert state_of(node)[:2] == (["vfio-pci"] * 2, {"nvidia.com/TU104GL_TESLA_T4": 1})


@pytest.mark.parametrize(
    ("hardware", "chosen", "other", "variable"),
    [
        ("t4", "GRID_T4-8Q", "T4-4Q", "MDEV_PCI_RESOURCE_NVIDIA_COM_GRID_T4-4Q"),
        ("a10", "NVIDIA_A10-12Q", "A10-6Q", "MDEV_PCI_RESOURCE_NVIDIA_COM_NVIDIA_A10-6Q"),
        ("l40s", "NVIDIA_L40S-24Q", "L40S-12Q", "PCI_RESOURCE_NVIDIA_COM_NVIDIA_L40S-12Q"),
    ],
)
async def test_one_syntax_serves_every_vgpu_interface(bench, hardware, chosen, other, variable):
    node = await bench(f"{hardware},driver=vgpu", purpose=DesiredConfig(VGPU))
    await node.settled()
    assert state_of(node)[1] == {f"nvidia.com/{chosen}": 2}

    await node.switch(None, profile="p", rules=(Rule(mode=VGPU, vgpu={other: 3}),))
    [(resource, count)] = state_of(node)[1].items()
    assert (resource.endswith(other), count) == (True, 3)
    assert list((await node.kubelet.admit("vm", {resource: 1})).answer.envs) == [variable]

    disruptions = list(node.disruptions)  # one more of the same takes nothing from the VM
    await node.switch(VGPU, vgpu=VgpuRequest(other))
    assert (state_of(node)[1], node.disruptions) == ({resource: 4}, disruptions)


FOUR, EIGHT = {"nvidia.com/GRID_T4-4Q": 4}, {"nvidia.com/GRID_T4-8Q": 2}
PROFILE_WINS = ("profile p overrides vGPU config T4-4Q",)


@pytest.mark.parametrize(
    ("is_default", "config", "labelled", "offered", "warnings"),
    [
        (True, "T4-4Q", True, FOUR, ("vGPU config T4-4Q overrides profile p",)),
        (True, "T4-4Q", False, EIGHT, PROFILE_WINS),
        (False, "T4-4Q", True, EIGHT, PROFILE_WINS),
        (False, "T4-8Q", True, EIGHT, ()),
        (False, "T4-5Q", True, EIGHT, ("profile p overrides vGPU config T4-5Q",)),
        (True, "", False, EIGHT, ()),
    ],
)
async def test_the_vgpu_label_wins_over_the_default_profile_only(
    bench, is_default, config, labelled, offered, warnings
):
    purpose = DesiredConfig(
        VGPU,
        profile="p",
        rules=(Rule(vgpu={"T4-8Q": 2}),),
        profile_is_default=is_default,
        vgpu=VgpuRequest(config, labelled=labelled),
    )
    node = await bench("t4,driver=vgpu", purpose=purpose)
    status = await node.settled()
    assert (status.state, node.offered(), status.warnings) == ("success", offered, warnings)


@pytest.mark.parametrize(
    "config",
    [{"problem": "there is no such config"}, {"rules": (Rule(Selector(index=(5,))),)}],
    ids=["unknown", "for other GPUs"],
)
async def test_the_default_profile_does_not_hide_a_wrong_vgpu_label(bench, config):
    purpose = DesiredConfig(
        VGPU,
        profile="p",
        rules=(Rule(vgpu={"T4-8Q": 2}),),
        profile_is_default=True,
        vgpu=VgpuRequest("mine", labelled=True, **config),
    )
    node = await bench("t4,driver=vgpu", purpose=purpose)
    await node.settled()
    assert node.condition("Settled").reason == "BadVGPUConfig"


async def test_a_missing_vgpu_fails_the_verdict_until_it_is_back(bench):
    node = await bench("t4,driver=vgpu", purpose=DesiredConfig(VGPU))
    lost = (await node.settled("1/1")).gpus[0].devices[0].id
    node.amend(paused=True)
    await node.more_passes()
    node.machine.write(f"/sys/bus/mdev/devices/{lost}/remove", b"1")
    status = await node.until(lambda: node.condition("GPUDegraded").reason == "WrongVGPUs")
    assert status.gpus[0].verdict.message == "it has 1 x T4-8Q, and should have 2 x T4-8Q"
    node.amend(paused=False)
    await node.settled("1/1")
    assert node.offered() == {"nvidia.com/GRID_T4-8Q": 2}


async def test_another_vgpu_manager_makes_them_and_the_agent_offers_them(bench):
    vgpu_operand = OperandUse(
        "vgpu-device-manager", "DriverClient", (), (VGPU,), creates_vgpus=True
    )
    node = await bench("t4,driver=vgpu", purpose=DesiredConfig(VGPU), operands=(vgpu_operand,))
    await node.until(
        lambda: "operand vgpu-device-manager create" in node.condition("Settled").message
    )
    await node.until(lambda: node.status.operands == (vgpu_operand.name,))
    assert node.machine.journal == []
    types = f"{DEVICES}/{node.machine.gpus[0].address}/mdev_supported_types"
    folder = f"{types}/{SimulatedHost(node.machine).names(types)[0]}"
    node.machine.write(f"{folder}/create", b"aa618089-8b16-4d01-a136-25a0f3c73123")
    await node.settled("1/1")
    assert (list(node.offered().values()), len(node.machine.journal)) == ([1], 1)


async def test_each_gpu_has_its_own_mode_and_an_excluded_one_is_never_written_to(bench):
    node = await bench("a10:4")
    gpus = (await node.settled("4/4")).gpus
    await node.kubelet.admit("stays", {GPU: 1})
    await node.until(lambda: any(gpu.holders for gpu in node.status.gpus))
    for_vm, excluded = [gpu for gpu in node.status.gpus if not gpu.holders][:2]
    rules = (
        Rule(Selector(uuid=(for_vm.uuid,)), mode=PASSTHROUGH),
        Rule(Selector(address=(excluded.address.removeprefix("0000:").upper(),)), exclude=True),
    )
    status = await node.switch(None, profile="mixed", rules=rules)
    assert (status.state, node.offered()) == ("success", {GPU: 2, A10: 1})
    assert not [
        write for write in node.machine.journal if excluded.address in write.path + write.data
    ]
    assert status.gpus[excluded.index].left_alone == "profile mixed excludes it"
    for gpu in gpus:  # the others were never withdrawn
        lists = [listing.devices for listing in node.kubelet.history if listing.resource == GPU]
        healthy = [listed[gpu.uuid].healthy for listed in lists if gpu.uuid in listed]
        assert (healthy == sorted(healthy)) == (gpu.index not in (for_vm.index, excluded.index))

    node.machine.reboot()  # on VFIO, NVML cannot name the GPU, but its rule still finds it
    await node.until(lambda: node.status.boot_id != status.boot_id)
    await node.restart()
    assert node.offered() == {GPU: 2, A10: 1}


FIRST = Selector(index=(0,))
REFUSED = {
    "no IOMMU": ("t4,iommu=off", DesiredConfig(PASSTHROUGH), "in no IOMMU group"),
    "a network card in the group": (
        "t4:2,group=nic",
        DesiredConfig(PASSTHROUGH),
        "shares IOMMU group",
    ),
    "half a group": (
        "t4:2,group=pairs",
        DesiredConfig(rules=(Rule(FIRST, PASSTHROUGH),)),
        "pass both through",
    ),
    "no vGPU driver": ("a10", DesiredConfig(VGPU), "no vGPU host driver"),
    "two drivers": ("a10:2", DesiredConfig(rules=(Rule(FIRST, VGPU),)), "different host drivers"),
    "no virtual functions": ("mi210", DesiredConfig(VGPU), "valid modes for it: container"),
    "only the console": ("arrow-lake", DesiredConfig(PASSTHROUGH), "select it by address"),
}


@pytest.mark.parametrize(("hardware", "purpose", "words"), REFUSED.values(), ids=REFUSED)
async def test_a_bad_request_harms_nothing(bench, hardware, purpose, words):
    node = await bench(hardware)
    await node.settled()
    offered, lists = node.offered(), len(node.kubelet.history)
    node.amend(purpose=purpose)
    await node.settled()
    await node.more_passes()
    assert words in refusal_of(node)
    assert (node.offered(), len(node.kubelet.history)) == (offered, lists)
    assert (node.machine.journal, node.disruptions) == ([], [])


@pytest.mark.parametrize(
    ("vgpus", "words"),
    [
        ({"A10-13Q": 1}, "has no A10-13Q; valid: "),
        ({"A10-12Q": 3}, "at most 2 fit"),
        ({"A10-12Q": 1, "A10-4Q": 1}, "of one size"),
    ],
)
async def test_vgpus_that_cannot_be_made_leave_the_old_ones(bench, vgpus, words):
    node = await bench("a10,driver=vgpu", purpose=DesiredConfig(VGPU))
    await node.settled()
    writes = node.machine.journal
    await node.switch(VGPU, rules=(Rule(vgpu=vgpus),))
    assert words in refusal_of(node)
    assert (node.offered(), node.machine.journal) == ({A10_VGPU: 2}, writes)


async def test_a_type_that_only_the_new_driver_can_refuse_sends_the_node_back(bench):
    node = await a10_in(bench, CONTAINER)
    await node.switch(VGPU, vgpu=VgpuRequest("A10-13Q"))
    await node.until(lambda: node.offered() == {GPU: 1} and not node.status.ask)
    assert "has no A10-13Q" in refusal_of(node)
    assert node.status.operands == A10_IN[CONTAINER][2]


async def test_a_fresh_node_with_a_bad_request_offers_nothing(bench):
    node = await bench("t4", refusal="no such profile")
    await node.settled()
    assert (refusal_of(node), node.offered()) == ("no such profile", {})
    assert not node.condition("GPUReady").holds


async def test_the_last_good_request_is_rebuilt_after_a_reboot(bench):
    node = await bench("a10", purpose=DesiredConfig(PASSTHROUGH))
    boot = (await node.settled()).boot_id
    node.amend(purpose=DesiredConfig(), refusal="no such mode")
    node.machine.reboot()
    await node.until(lambda: node.status.boot_id != boot and node.status.summary == "1/1")
    assert (refusal_of(node), node.bindings()) == ("no such mode", ["vfio-pci"])
    assert GPU not in {listing.resource for listing in node.kubelet.history}


async def test_the_console_goes_to_a_vm_only_when_a_rule_says_so_outright(bench):
    node = await bench("arrow-lake+arc-b60", purpose=DesiredConfig(PASSTHROUGH))
    status = await node.settled()
    assert (status.state, node.bindings()[1]) == ("success", "vfio-pci")
    assert (status.gpus[0].mode, "has the console" in status.warnings[0]) == (CONTAINER, True)
    await node.switch(PASSTHROUGH, rules=(Rule(FIRST, PASSTHROUGH),))
    assert node.bindings() == ["vfio-pci"] * 2


@pytest.mark.parametrize("mode", [None, PASSTHROUGH])
async def test_installing_changes_nothing_on_gpus_that_are_on_vfio(bench, mode):
    node = await bench("a10:2,vfio=all", purpose=DesiredConfig(mode))
    await node.settled()
    assert state_of(node)[:2] == (["vfio-pci"] * 2, {A10: 2} if mode else {})
    await node.switch(None)  # the binding was not ours, so it is not ours to undo
    assert (node.offered(), node.machine.journal, node.disruptions) == ({}, [], [])


async def test_restarting_under_a_running_vm_writes_nothing(bench):
    node = await bench("a10", purpose=DesiredConfig(PASSTHROUGH))
    await node.settled()
    await node.kubelet.admit("vm", {A10: 1})
    node.machine.start_process("qemu-kvm", 0)
    writes, labels = node.machine.journal, node.status.labels
    await node.restart()
    await node.stop()
    node.lose_every_record()
    node.start()
    status = await node.settled("1/1")
    assert (node.machine.journal, node.offered(), status.labels) == (writes, {A10: 1}, labels)


async def test_a_passed_through_gpu_that_leaves_the_bus_is_withdrawn_until_it_is_back(bench):
    node = await bench("a10:2", purpose=DesiredConfig(PASSTHROUGH))
    await node.settled("2/2")
    path = f"{DEVICES}/{node.machine.gpus[1].address}"
    node.machine.override(path, None)
    await node.settled("1/2")
    assert node.offered() == {A10: 1}
    node.machine.restore(path)
    await node.settled("2/2")
    assert node.offered() == {A10: 2}


async def test_a_step_that_fails_is_named_and_tried_again(bench):
    node = await bench("t4")
    await node.settled()
    path = f"{SimulatedHost(node.machine).resolve(f'{DEVICES}/{node.machine.gpus[0].address}')}"
    node.machine.override(f"{path}/driver_override", "(null)\n")  # now read-only
    await node.switch(PASSTHROUGH)
    assert "cannot bind nvidia GPU 0" in refusal_of(node)
    assert node.status.ask.begun  # so the fault spreads to no other node
    node.machine.restore(f"{path}/driver_override")
    await node.until(lambda: node.status.state == "success")
    assert node.bindings() == ["vfio-pci"]
