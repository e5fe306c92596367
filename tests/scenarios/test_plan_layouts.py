"""What `plan` predicts from a real agent's report, against what the agent then does."""

import json

import pytest
from msgspec import structs

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.labels import PROFILE_LABEL
from gpusteward.api.layouts import Mig, Partition
from gpusteward.api.meta import Metadata
from gpusteward.api.node import GPUNode
from gpusteward.api.policy import Disruption, PolicySpec
from gpusteward.api.profile import PASSTHROUGH, VGPU, Rule, Selector, Sriov
from gpusteward.api.vendor_settings import IntelNodeSettings
from gpusteward.cli.layouts import gpu_layouts
from gpusteward.cli.plan.evictions import affected_pods, decode_pod
from gpusteward.cli.plan.preview import preview_node
from gpusteward.cli.render.layout_chart import caption
from gpusteward.cli.render.plan import render_preview, render_previews
from gpusteward.cli.view import ClusterView
from gpusteward.controller.cache.nodes import NodeRecord
from gpusteward.controller.node_spec import Catalog
from tests.unit.cli.test_layout_chart import lines

GPU, I915 = "nvidia.com/gpu", "gpu.intel.com/i915"


def desired(rule):
    return DesiredConfig(profile="p", rules=(rule,))


def mig(replicas=None, **counts):
    devices = {name[1:].replace("_", "."): count for name, count in counts.items()}
    return Rule(mig=Mig(devices=devices), replicas=replicas)


def previewed(node, rule):
    record = NodeRecord("n", boot_id=node.status.boot_id, labels={PROFILE_LABEL: "p"})
    gpu_node = GPUNode(Metadata("n"), node.request.spec, node.status)
    view = ClusterView({"n": record}, {"n": gpu_node}, Catalog(PolicySpec(), {"p": (rule,)}))
    return preview_node(view, "n")


async def running(bench, hardware, rule, pods=(), **spec):
    """`pods` has each pod's limits."""
    node = await bench(hardware, purpose=desired(rule), **spec)
    assert (await node.settled()).state == "success", node.condition("Settled")
    for name, limits in dict(pods).items():
        await node.kubelet.admit(name, limits)
    await node.until(
        lambda: len({p for g in node.status.gpus for p in (*g.holders, *g.monitors)}) == len(pods)
    )
    return node


def evicted(node, preview, pods):
    def pod(name, limits):
        spec = {"containers": [{"resources": {"limits": limits}}]}
        metadata = {"name": name, "namespace": "default"}
        return decode_pod(json.dumps({"metadata": metadata, "spec": spec}).encode())

    gpus = [gpu for gpu in node.status.gpus if gpu.address in preview.disrupted]
    listed = [pod(*pair) for pair in pods.items()]
    affected = affected_pods(
        gpus, listed, Disruption(force=True), [], preview.keeps, preview.written
    )
    return {pod.pod for pod in affected}


def outline(layout):
    offered = [part.state != "withheld" for part in layout.parts]
    places = [(p.start / layout.width, p.size / layout.width) for p in layout.parts]
    return caption(layout), places, offered


MIXED = mig(_3g_40gb=1, _1g_10gb=2)
ON_MIXED = {"big": {"nvidia.com/mig-3g.40gb": 1}, "small": {"nvidia.com/mig-1g.10gb": 1}}
FOUR = {name: {GPU: 1} for name in "abcd"}
MONITORED = {"a": {I915: 1}, "xpumd": {"gpu.intel.com/monitoring": 1}}
# The hardware, the rule before and after, the pods, and how many of them must go.
CHANGES = {
    "MIG on": ("a100", Rule(), mig(_1g_10gb=7, replicas=2), {"a": {GPU: 1}}, 1),
    "MIG kept in part": ("a100", MIXED, mig(_3g_40gb=1, _2g_20gb=2), ON_MIXED, 1),
    "MIG added to": ("a100", MIXED, mig(_3g_40gb=1, _1g_10gb=3), ON_MIXED, 0),
    "MIG off": ("a100", MIXED, Rule(mig=Mig(enabled=False)), ON_MIXED, 2),
    "AMD": ("mi300x", Rule(), Rule(partition=Partition("DPX")), {"a": {"amd.com/gpu": 1}}, 1),
    "fewer replicas": ("t4", Rule(replicas=4), Rule(replicas=3), FOUR, 1),
    "more replicas": ("t4", Rule(replicas=4), Rule(replicas=8), FOUR, 0),
    "to a VM": ("t4", Rule(replicas=4), Rule(mode=PASSTHROUGH), FOUR, 4),
    "VFs made": ("flex-170", Rule(), Rule(sriov=Sriov(4), replicas=2), MONITORED, 2),
    "VFs removed": ("flex-170,vfs=2", Rule(), Rule(sriov=Sriov(0)), MONITORED, 2),
    "VFs hidden": ("flex-170,vfs=2", Rule(), Rule(sriov=Sriov(report="pf")), MONITORED, 1),
    "the PF offered": ("flex-170,vfs=2", Rule(), Rule(sriov=Sriov(report="all")), MONITORED, 0),
    "VFs for VMs": ("flex-170", Rule(), Rule(sriov=Sriov(2, vf_mode=PASSTHROUGH)), MONITORED, 2),
    "vGPUs": (
        "a10,driver=vgpu",
        Rule(mode=VGPU, vgpu={"A10-6Q": 1}),
        Rule(mode=VGPU, vgpu={"A10-6Q": 3}),
        {},
        0,
    ),
}


@pytest.mark.parametrize(
    ("hardware", "old", "new", "pods", "count"), CHANGES.values(), ids=list(CHANGES)
)
async def test_plan_predicts_the_layout_and_the_evictions(bench, hardware, old, new, pods, count):
    node = await running(bench, hardware, old, pods, extras=IntelNodeSettings(monitoring="single"))
    preview = previewed(node, new)
    expected = evicted(node, preview, pods)
    assert len(expected) == count

    node.amend(purpose=desired(new))
    if expected:
        await node.until(lambda: node.status.ask and set(node.status.ask.pods) == expected)
    for pod in expected:
        node.kubelet.release(pod)
    status = await node.settled()
    assert status.state == "success"
    assert not preview.offers_nothing
    [layout] = preview.layouts
    assert outline(layout.after) == outline(gpu_layouts(status.gpus)[layout.address])


async def test_plan_marks_the_slice_that_is_kept(bench):
    node = await running(bench, "a100", MIXED, ON_MIXED)
    drawn = lines([render_preview(previewed(node, mig(_3g_40gb=1, _2g_20gb=2)))])
    [now], [then] = ([line for line in drawn if f" {word} " in line] for word in ("now", "then"))
    assert (then.count("="), then.count("+")) == (15, 14)
    assert now[then.index("=") + 1 : then.rindex("=") + 1] == "#" * 14


async def test_a_driver_reload_is_said_first_and_like_gpus_and_nodes_once(bench):
    node = await running(bench, "mi300x:2", Rule())
    preview = previewed(node, Rule(partition=Partition("CPX", "NPS4")))
    drawn = lines(render_previews([preview, structs.replace(preview, name="m")]), 200)
    assert drawn[:2] == [
        "n, m: 3 steps",
        "  the amd driver is reloaded, so every GPU that it serves must be emptied, 2 in all",
    ]
    assert drawn[5:7] == [
        "  amd 0-1  now   |-------------------------------|  spx_nps1",
        "           then  |+++|+++|+++|+++|+++|+++|+++|+++|  8x cpx_nps4",
    ]


async def test_only_the_gpus_that_change_are_drawn(bench):
    node = await running(bench, "t4:2", Rule())
    assert not previewed(node, Rule(mode=PASSTHROUGH)).layouts
    preview = previewed(node, Rule(Selector(index=(1,)), replicas=2))
    assert [change.after.index for change in preview.layouts] == [1]


@pytest.mark.parametrize("rule", [Rule(mig=Mig(enabled=True)), Rule(exclude=True)])
async def test_plan_warns_of_a_node_that_would_offer_nothing(bench, rule):
    node = await running(bench, "a100:2", Rule())
    assert "it would offer no device" in previewed(node, rule).warnings
    assert not previewed(node, structs.replace(rule, select=Selector(index=(1,)))).offers_nothing
