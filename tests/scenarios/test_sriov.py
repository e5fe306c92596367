"""Intel's virtual functions, monitoring, by-path modes and annotation, on the simulator."""

import itertools
import os

import pytest

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.profile import PASSTHROUGH, Rule, Selector, Sriov
from gpusteward.api.vendor_settings import INTEL_REGISTER_ANNOTATION, IntelNodeSettings
from gpusteward.host.pci import DEVICES, virtual_functions
from gpusteward_lab.hardware.host import SimulatedHost

I915, XE, FOR_VMS = "gpu.intel.com/i915", "gpu.intel.com/xe", "gpu.intel.com/vf"
MONITOR = "gpu.intel.com/monitoring"
MODELS = {"flex-170": I915, "arc-b60": XE, "arrow-lake": I915}
COUNTS = {"pf": 1, "vfs": 2, "all": 3}  # with two VFs
BY_PATH = "/dev/dri/by-path"


def profile(select=None, replicas=None, **sriov):
    rule = Rule(select or Selector(), sriov=Sriov(**sriov), replicas=replicas)
    return DesiredConfig(profile="p", rules=(rule,))


async def reach(node, purpose=None, **spec):
    """Ask for something, and return what is offered once that has succeeded."""
    if purpose or spec:
        node.amend(purpose=purpose or node.request.spec.purpose, **spec)
    status = await node.settled()
    assert status.state == "success", node.condition("Settled")
    return node.offered()


def vf_drivers(node, index=0):
    host = SimulatedHost(node.machine)
    vfs = virtual_functions(host, node.machine.gpus[index].address)
    return [host.link_name(f"{DEVICES}/{vf}/driver") for vf in vfs]


def nodes_of(*gpus):
    drm = [gpu.drm[0] for gpu in gpus]
    return {f"/dev/dri/{name}" for d in drm for name in (f"card{d.card}", f"renderD{d.render}")}


def pf_id(node, index=0):
    return f"card{node.machine.gpus[index].drm[0].card}-0"


async def given(node, pod, resource=I915, count=1):
    """Return where a pod's device nodes and mounts lead on the host."""
    answer = (await node.kubelet.admit(pod, {resource: count})).answer
    return tuple(
        {item.container_path: os.readlink(item.host_path) for item in items}
        for items in (answer.devices, answer.mounts)
    )


def ever_offered(node, since=0):
    lists = node.kubelet.history[since:]
    return {
        (listed.resource, id) for listed in lists for id, d in listed.devices.items() if d.healthy
    }


@pytest.mark.parametrize("report", COUNTS)
@pytest.mark.parametrize("model", MODELS)
async def test_the_policy_chooses_what_is_offered_and_writes_nothing(bench, model, report):
    node = await bench(f"{model},vfs=2", purpose=DesiredConfig(sriov_report=report))
    assert await reach(node) == {MODELS[model]: COUNTS[report]}
    assert ((MODELS[model], pf_id(node)) in ever_offered(node)) == (report != "vfs")
    assert len(ever_offered(node)) == COUNTS[report]
    assert not node.machine.journal
    assert not node.condition("GPUDegraded").holds


@pytest.mark.parametrize("report", COUNTS)
async def test_a_card_without_vfs_is_offered_whatever_the_setting(bench, report):
    node = await bench("flex-170", purpose=DesiredConfig(sriov_report=report))
    assert await reach(node) == {I915: 1}


async def test_a_rule_overrides_the_policy_for_its_own_gpu_and_keeps_the_vfs(bench):
    node = await bench("flex-170:2,vfs=2", purpose=profile(Selector(index=(1,)), report="pf"))
    assert await reach(node) == {I915: 3}
    offered = node.kubelet.healthy(I915)
    assert (pf_id(node, 0) in offered, pf_id(node, 1) in offered) == (False, True)
    assert not node.machine.journal


async def test_with_pf_a_recreated_pod_gets_the_same_render_node(bench):
    node = await bench("arrow-lake,vfs=7", purpose=DesiredConfig(sriov_report="pf"))
    await reach(node)
    for _ in range(3):
        nodes, _ = await given(node, "player")
        assert nodes == {path: path for path in nodes_of(node.machine.gpus[0])}
        node.kubelet.release("player")
        await node.restart()
    assert (vf_drivers(node), node.machine.journal) == (["i915"] * 7, [])


async def test_with_pf_all_of_fifty_replicas_are_of_the_physical_function(bench):
    node = await bench("arrow-lake,vfs=7", purpose=profile(replicas=50, report="pf"))
    assert await reach(node) == {I915: 50}
    assert set(node.kubelet.healthy(I915)) == {f"card0-{k}" for k in range(50)}
    assert (await given(node, "p", count=50))[0].keys() == nodes_of(node.machine.gpus[0])


async def test_each_vf_is_shared_on_its_own(bench):
    node = await bench("flex-170", purpose=profile(replicas=3, vfs=2))
    assert await reach(node) == {I915: 6}


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(COUNTS, 2)))
async def test_a_new_setting_reaches_a_running_node(bench, old, new):
    node = await bench("flex-170,vfs=2", purpose=DesiredConfig(sriov_report=old))
    await reach(node)
    assert await reach(node, DesiredConfig(sriov_report=new)) == {I915: COUNTS[new]}
    assert not node.machine.journal


async def test_a_vf_that_is_no_longer_to_be_offered_is_emptied_first(bench):
    node = await bench("flex-170,vfs=2")
    await reach(node)
    await given(node, "train")
    await node.until(lambda: any(gpu.holders for gpu in node.status.gpus))
    node.amend(purpose=DesiredConfig(sriov_report="pf"))
    await node.until(lambda: node.status.ask and node.status.ask.pods == ("default/train",))
    node.kubelet.release("train")
    assert await reach(node) == {I915: 1}
    assert not node.machine.journal


@pytest.mark.parametrize(
    ("old", "new", "offered"),
    [
        (profile(), profile(report="pf"), {I915: 1}),
        (profile(report="pf"), profile(), {I915: 2}),
        (profile(), profile(vf_mode=PASSTHROUGH), {I915: 1, FOR_VMS: 2}),
    ],
    ids=["to pf", "to vfs", "to VMs"],
)
async def test_a_function_is_offered_only_once_those_that_it_replaces_are_empty(
    bench, old, new, offered
):
    node = await bench("flex-170,vfs=2", purpose=old)
    await reach(node)
    await given(node, "train")
    before = ever_offered(node)
    node.granting = False
    node.amend(purpose=new)
    await node.waits("Queued")
    node.granting = True
    await node.waits("Emptying")
    assert ever_offered(node) == before
    node.kubelet.release("train")
    assert await reach(node) == offered


async def test_offering_more_disturbs_no_pod(bench):
    node = await bench("flex-170,vfs=2")
    await reach(node)
    await given(node, "train")
    assert await reach(node, DesiredConfig(sriov_report="all")) == {I915: 3}
    assert not node.disruptions


async def test_vfs_that_the_host_makes_later_are_followed(bench):
    node = await bench("flex-170")
    await reach(node)
    count = f"{DEVICES}/{node.machine.gpus[0].address}/sriov_numvfs"
    for vfs, offered in (("3", 3), ("0", 1)):
        node.machine.write(count, vfs.encode())
        await node.until(lambda: node.offered() == {I915: offered})  # noqa: B023
        assert await reach(node) == {I915: offered}


@pytest.mark.parametrize(("old", "new"), [(0, 2), (2, 4), (4, 2), (2, 0)])
async def test_the_count_of_vfs_changes_only_once_their_pods_are_gone(bench, old, new):
    node = await bench("flex-170", purpose=profile(vfs=old))
    assert await reach(node) == {I915: old or 1}
    await given(node, "train")
    writes = node.machine.journal
    node.amend(purpose=profile(vfs=new))
    await node.until(lambda: node.status.ask and node.status.ask.withdrawn)
    await node.more_passes()
    assert node.status.ask.pods == ("default/train",)
    assert (node.machine.journal, node.kubelet.healthy(I915)) == (writes, [])
    node.kubelet.release("train")
    assert await reach(node) == {I915: new or 1}
    assert vf_drivers(node) == ["i915"] * new


async def test_a_process_on_a_vf_is_awaited_even_if_the_vf_is_not_offered(bench):
    node = await bench("flex-170,vfs=2", purpose=profile(report="pf"))
    await reach(node)
    vf = node.machine.boot.gpu_functions[node.machine.boot.vfs(node.machine.gpus[0].address)[1]]
    pid = node.machine.start_process("ffmpeg", f"/dev/dri/renderD{vf.drm[0].render}")
    node.amend(purpose=profile(vfs=0, report="pf"))
    assert "ffmpeg" in await node.waits("HeldByProcess")
    assert not node.machine.journal
    node.machine.end_process(pid)
    await reach(node)
    assert not vf_drivers(node)


async def test_dividing_one_card_leaves_a_pod_on_the_other(bench):
    node = await bench("flex-170+arc-b60")
    await reach(node)
    await given(node, "train", XE)
    assert await reach(node, profile(Selector(index=(0,)), vfs=4)) == {I915: 4, XE: 1}
    healthy = [
        all(d.healthy for d in listing.devices.values())
        for listing in node.kubelet.history
        if listing.resource == XE
    ]
    assert healthy == sorted(healthy)


async def test_too_many_vfs_are_refused_before_anything_is_disturbed(bench):
    node = await bench("flex-170+arc-b60,vfs=2")
    before = await reach(node)
    node.amend(purpose=profile(vfs=8))
    assert (await node.settled()).state == "failed"
    assert "7" in node.condition("Settled").message
    assert (node.offered(), node.disruptions, node.machine.journal) == (before, [], [])


async def test_vfs_for_vms_are_refused_before_they_are_made_if_there_is_no_iommu(bench):
    node = await bench("flex-170,iommu=off")
    await reach(node)
    node.amend(purpose=profile(vfs=2, vf_mode=PASSTHROUGH))
    await node.settled()
    assert node.condition("Settled").reason == "NoIOMMU"
    assert (node.offered(), node.disruptions, node.machine.journal) == ({I915: 1}, [], [])


async def test_a_count_that_would_remove_an_excluded_vf_is_refused(bench):
    node = await bench("flex-170,vfs=2")
    await reach(node)
    spared = Rule(Selector(address=(node.status.gpus[-1].address,)), exclude=True)
    node.amend(purpose=DesiredConfig(profile="p", rules=(spared, Rule(sriov=Sriov(4)))))
    await node.settled()
    assert (node.condition("Settled").reason, node.machine.journal) == ("ExcludedGPU", [])


async def test_a_setting_that_changed_while_the_agent_was_away_is_followed(bench):
    node = await bench("flex-170,vfs=2")
    await reach(node)
    await node.stop()
    node.amend(purpose=DesiredConfig(sriov_report="pf"))
    node.start()
    assert (await reach(node), node.machine.journal) == ({I915: 1}, [])


async def test_vfs_that_went_to_vms_come_back_when_the_profile_is_taken_away(bench):
    node = await bench("flex-170", purpose=profile(vfs=2, vf_mode=PASSTHROUGH))
    await reach(node)
    assert await reach(node, DesiredConfig()) == {I915: 2}


async def test_new_vfs_for_containers_are_not_taken_for_those_that_were_bound_before(bench):
    node = await bench("flex-170", purpose=profile(vfs=2, vf_mode=PASSTHROUGH))
    await reach(node)
    assert await reach(node, profile(vfs=4)) == {I915: 4}
    assert not any(gpu.claimed for gpu in node.status.gpus)


async def test_vfs_get_their_driver_although_the_host_has_turned_autoprobe_off(bench):
    node = await bench("flex-170")
    await reach(node)
    node.machine.write(f"{DEVICES}/{node.machine.gpus[0].address}/sriov_drivers_autoprobe", b"0")
    assert await reach(node, profile(vfs=2)) == {I915: 2}


async def test_with_pf_vfs_that_have_no_driver_are_no_flaw(bench):
    async def prepare(node):
        folder = f"{DEVICES}/{node.machine.gpus[0].address}"
        node.machine.write(f"{folder}/sriov_drivers_autoprobe", b"0")
        node.machine.write(f"{folder}/sriov_numvfs", b"2")

    node = await bench("flex-170", prepare=prepare, purpose=DesiredConfig(sriov_report="pf"))
    assert await reach(node) == {I915: 1}
    assert (node.condition("GPUDegraded").holds, vf_drivers(node)) == (False, [None, None])


@pytest.mark.parametrize("model", MODELS)
async def test_vfs_go_to_vms_and_back_while_their_card_is_never_unbound(bench, model):
    node = await bench(model, purpose=profile(vfs=2, vf_mode=PASSTHROUGH))
    pf, resource = node.machine.gpus[0], MODELS[model]
    binding = node.machine.boot.bindings[pf.address]
    assert await reach(node) == {resource: 1, FOR_VMS: 2}
    assert vf_drivers(node) == ["vfio-pci"] * 2
    assert (await given(node, "p", resource))[0].keys() == nodes_of(pf)
    node.kubelet.release("p")

    assert await reach(node, profile(vfs=3, vf_mode=PASSTHROUGH)) == {resource: 1, FOR_VMS: 3}
    assert await reach(node, profile(vfs=3)) == {resource: 3}
    assert await reach(node, profile(vfs=0)) == {resource: 1}
    assert node.machine.boot.bindings[pf.address] == binding
    assert pf.address not in {write.data.strip() for write in node.machine.journal}


async def test_sending_vfs_to_vms_leaves_a_pod_on_their_card(bench):
    node = await bench("arrow-lake,vfs=2", purpose=profile(report="pf"))
    await reach(node)
    await given(node, "player")
    assert await reach(node, profile(vf_mode=PASSTHROUGH)) == {I915: 1, FOR_VMS: 2}


async def test_the_console_stays_when_its_node_goes_to_vms(bench):
    node = await bench("arrow-lake,vfs=2", purpose=DesiredConfig(PASSTHROUGH))
    assert await reach(node) == {FOR_VMS: 2}
    assert node.bindings() == ["i915"]


async def test_vfs_are_not_taken_from_a_running_vm(bench):
    node = await bench("flex-170", purpose=profile(vfs=2, vf_mode=PASSTHROUGH))
    await reach(node)
    writes, pid = node.machine.journal, node.machine.start_process("qemu-kvm", 0)
    node.amend(purpose=profile(vfs=0))
    assert "qemu-kvm" in await node.waits("HeldByProcess")
    assert node.machine.journal == writes
    node.machine.end_process(pid)
    assert await reach(node) == {I915: 1}


WANTED = {
    "for containers": (profile(vfs=3), {I915: 3}),
    "for VMs": (profile(vfs=3, vf_mode=PASSTHROUGH), {I915: 1, FOR_VMS: 3}),
}


@pytest.mark.parametrize(("purpose", "offered"), WANTED.values(), ids=list(WANTED))
async def test_vfs_are_made_again_after_a_reboot_before_anything_is_offered(
    bench, purpose, offered
):
    node = await bench("flex-170", purpose=purpose)
    await reach(node)
    final, writes = ever_offered(node), node.machine.journal
    assert len(final) == sum(offered.values())
    await node.restart()
    assert node.machine.journal == writes

    await node.stop()
    node.machine.reboot()
    await node.kubelet.restart()
    since, too_early, record = len(node.kubelet.history), set(), node.machine.record
    node.machine.record = lambda path, data: (
        too_early.update(ever_offered(node, since) if path.endswith("numvfs") else ()),
        record(path, data),
    )
    node.start()
    assert await reach(node) == offered
    assert (too_early, ever_offered(node, since)) == (set(), final)


@pytest.mark.parametrize(("purpose", "offered"), WANTED.values(), ids=list(WANTED))
@pytest.mark.parametrize("vf_mode", [None, PASSTHROUGH])
async def test_killed_at_each_write_it_resumes(bench, vf_mode, purpose, offered):
    node = await bench("arrow-lake", purpose=profile(vfs=2, vf_mode=vf_mode))
    await reach(node)
    node.die_at_each_write()
    assert await reach(node, purpose) == offered
    assert len(node.deaths) >= 2


async def test_a_fault_on_a_card_takes_out_its_vfs(bench):
    node = await bench("flex-170:2,vfs=2")
    await reach(node)
    node.machine.fault("compute-broken", 0)
    node.amend(probe_interval="1s")
    await node.until(lambda: node.offered() == {I915: 2})


@pytest.mark.parametrize("report", COUNTS)
async def test_the_annotation_lists_the_cards_on_offer_once_each(bench, report):
    purpose = profile(replicas=2, report=report)
    node = await bench(
        "arrow-lake,vfs=2", purpose=purpose, extras=IntelNodeSettings(node_annotation=True)
    )
    await reach(node)
    cards = sorted({id.partition("-")[0] for id in node.kubelet.healthy(I915)})
    records = (f"igpu,{card},i915,Intel® Graphics,Xe-LPG,Arrow Lake-S,0" for card in cards)
    assert node.status.annotations == {INTEL_REGISTER_ANNOTATION: ":".join(records)}
    assert len(cards) == COUNTS[report]


async def test_a_card_whose_id_cannot_be_read_is_offered_and_listed(bench):
    node = await bench(
        "flex-170", ["pci-id-unreadable"], extras=IntelNodeSettings(node_annotation=True)
    )
    assert await reach(node) == {I915: 1}
    assert node.status.annotations == {
        INTEL_REGISTER_ANNOTATION: f"dgpu,card1,i915,,,,{14248 << 20}"
    }


async def test_the_annotation_and_the_monitor_follow_the_setting_and_the_last_card(bench):
    node = await bench("flex-170")
    assert (await reach(node), node.status.annotations) == ({I915: 1}, {})
    extras = IntelNodeSettings(monitoring="single", node_annotation=True)
    assert await reach(node, extras=extras) == {I915: 1, MONITOR: 1}
    assert node.status.annotations.keys() == {INTEL_REGISTER_ANNOTATION}
    assert await reach(node, DesiredConfig(PASSTHROUGH)) == {"gpu.intel.com/pf": 1}
    assert not node.status.annotations


async def test_a_monitor_gets_every_offered_card_and_leaves_them_free(bench):
    purpose, extras = DesiredConfig(sriov_report="pf"), IntelNodeSettings(monitoring="single")
    node = await bench("flex-170+arc-b60,vfs=2", purpose=purpose, extras=extras)
    assert await reach(node) == {I915: 1, XE: 1, MONITOR: 1}
    assert node.kubelet.healthy(MONITOR) == ["all"]
    nodes, _ = await given(node, "xpumd", MONITOR)
    wanted = nodes_of(*node.machine.gpus) | {f"/dev/mei{n}" for n in range(3)}
    assert nodes == {path: path for path in wanted}
    assert (await given(node, "train"))[0].keys() == nodes_of(node.machine.gpus[0])


async def test_a_split_monitor_gets_only_its_drivers_cards(bench):
    node = await bench("flex-170+arc-b60", extras=IntelNodeSettings(monitoring="split"))
    assert await reach(node) == {I915: 1, XE: 1, f"{I915}_monitoring": 1, f"{XE}_monitoring": 1}
    nodes, _ = await given(node, "xpumd", f"{XE}_monitoring")
    assert {path for path in nodes if "mei" not in path} == nodes_of(node.machine.gpus[1])
    assert len(nodes) == 3


async def test_a_monitor_is_asked_to_leave_before_its_cards_change(bench):
    node = await bench("flex-170,vfs=2", extras=IntelNodeSettings(monitoring="single"))
    await reach(node)
    await given(node, "xpumd", MONITOR)
    node.amend(purpose=profile(vfs=0))
    await node.until(lambda: node.status.ask and node.status.ask.pods == ("default/xpumd",))
    await node.until(lambda: not node.kubelet.healthy(MONITOR))  # or its successor would be next
    node.kubelet.release("xpumd")
    assert await reach(node) == {I915: 1, MONITOR: 1}


async def test_by_path_changes_for_new_pods_with_no_disruption(bench):
    node = await bench("flex-170")
    await reach(node)
    links = f"{BY_PATH}/pci-{node.machine.gpus[0].address}"
    card, render = sorted(nodes_of(node.machine.gpus[0]))
    modes = {
        "all": {BY_PATH: BY_PATH},
        "none": {},
        "single": {f"{links}-card": card, f"{links}-render": render},
    }
    for mode, mounts in modes.items():
        await reach(node, extras=IntelNodeSettings(by_path=mode))
        assert (await given(node, "p"))[1] == mounts
        node.kubelet.release("p")
    assert not node.disruptions
