"""The controller's writes to a Node, with the test standing in for agent and kubelet."""

import dataclasses
import json
import secrets

import msgspec
import pytest
from msgspec.structs import replace

from gpusteward.api.agent_report import AgentReport
from gpusteward.api.conditions import condition
from gpusteward.api.node import ResourceStatus
from gpusteward.api.policy import PolicySpec
from gpusteward.api.vendor_settings import INTEL_REGISTER_ANNOTATION, PARTITION_CONFIG_LABEL
from gpusteward.clock import Clock
from gpusteward.controller.cache.nodes import GPUNodeRecord, node_record
from gpusteward.controller.events import EventRecorder
from gpusteward.controller.node import NodeContext, NodeReconciler
from gpusteward.controller.node_spec import Catalog
from gpusteward.kube.api import MERGE, ApiError
from gpusteward.kube.kinds import GPU_NODE, NODE
from gpusteward.vendors.amd.config_format import PARTITION_STATE_LABEL

GPU = "nvidia.com/gpu"
REPORT = AgentReport(
    boot_id="boot",
    observed_generation=1,
    state="success",
    mode="container",
    resources=(ResourceStatus(GPU, 8, 8, "first"),),
    labels={"nvidia.com/gpu.product": "H100", "nvidia.com/gpu.count": "8"},
    conditions=(condition("GPUReady", True, "Proven", "fine"),),
)


class NodeRig:
    def __init__(self, api):
        self.api = api
        self.name = f"n{secrets.token_hex(4)}"
        self.reconciler = NodeReconciler(api, Clock(), EventRecorder(api, Clock()), lambda _: None)
        self.gpu_node = None

    async def read(self):
        return node_record(await self.api.get(NODE.path(self.name)))

    async def patch(self, body, subresource=""):
        await self.api.send("PATCH", NODE.path(self.name, subresource=subresource), body, MERGE)

    async def reconcile(self, report, node=None):
        gpu_node = self.gpu_node and replace(self.gpu_node, status=report)
        node = node or await self.read()
        await self.reconciler.reconcile(
            node, gpu_node, NodeContext(Catalog(PolicySpec()), agent_ready=True)
        )
        return await self.read()

    async def reconcile_afresh(self, report):
        """A run that changed the request has also changed the GPUNode's version."""
        raw = await self.api.get(GPU_NODE.path(self.name))
        self.gpu_node = msgspec.json.decode(raw, type=GPUNodeRecord)
        return await self.reconcile(report)


@pytest.fixture
async def rig(api):
    rig = NodeRig(api)
    taints = [{"key": key, "effect": "NoSchedule"} for key in ("gpusteward.io/not-ready", "theirs")]
    node = {
        "metadata": {"name": rig.name, "labels": {"kubernetes.io/os": "linux"}},
        "spec": {"taints": taints, "unschedulable": True},
        "status": {"nodeInfo": {"bootID": "boot"}},
    }
    await api.send("POST", NODE.path(), node)
    await patiently(lambda: rig.reconcile(None))
    rig.gpu_node = msgspec.json.decode(await api.get(GPU_NODE.path(rig.name)), type=GPUNodeRecord)
    await patiently(lambda: rig.reconcile(REPORT))
    yield rig
    await api.send("DELETE", NODE.path(rig.name))  # or a later test's controller would await it


async def patiently(write):
    """Kubernetes' own controllers also write to a Node, and the queue would try again too."""
    while True:
        try:
            return await write()
        except ApiError as error:
            if error.code != 409:
                raise


async def test_a_lists_numbers_are_written_once_and_never_asserted_again(rig):
    assert (await rig.read()).counts == {GPU: ("8", "8")}
    await rig.patch({"status": {"allocatable": {GPU: "0"}}}, "status")
    node = await patiently(lambda: rig.reconcile(REPORT))
    assert (node.counts[GPU], node.labels["gpusteward.io/state"]) == (("8", "0"), "pending")

    for confirmed, shown in (("", "0"), ("second", "7")):
        report = replace(REPORT, resources=(ResourceStatus(GPU, 8, 7, confirmed),))
        assert (await patiently(lambda: rig.reconcile(report))).counts[GPU] == ("8", shown)  # noqa: B023


async def test_a_stale_cache_writes_nothing(rig):
    stale = await rig.read()
    await rig.patch({"metadata": {"labels": {"nvidia.com/gpu.product": "mine"}}})
    with pytest.raises(ApiError, match="modified"):
        await rig.reconcile(replace(REPORT, labels={"nvidia.com/gpu.product": "A100"}), stale)
    assert (await rig.read()).labels["nvidia.com/gpu.product"] == "mine"


async def test_only_our_own_marks_are_lifted(rig):
    await rig.patch({"metadata": {"labels": {"nvidia.com/gpu.product": "mine"}}})
    node = await patiently(lambda: rig.reconcile(replace(REPORT, labels={})))
    assert node.labels["nvidia.com/gpu.product"] == "mine"
    assert "nvidia.com/gpu.count" not in node.labels
    keys = {taint["key"] for taint in node.taints}
    assert "theirs" in keys
    assert "gpusteward.io/not-ready" not in keys
    assert json.loads(await rig.api.get(NODE.path(rig.name)))["spec"]["unschedulable"]


async def test_a_state_that_the_vendors_manager_left_goes_once_we_take_the_request(rig):
    await rig.patch({"metadata": {"labels": {PARTITION_STATE_LABEL: "success"}}})
    amd = msgspec.convert(msgspec.to_builtins(REPORT) | {"gpus": [{"vendor": "amd"}]}, AgentReport)
    node = await patiently(lambda: rig.reconcile(amd))
    assert node.labels[PARTITION_STATE_LABEL] == "success"

    await rig.patch({"metadata": {"labels": {PARTITION_CONFIG_LABEL: "dpx-nps1"}}})
    await patiently(lambda: rig.reconcile_afresh(amd))
    assert PARTITION_STATE_LABEL not in (await rig.read()).labels


async def test_the_agents_annotation_comes_and_goes_and_is_written_once(rig):
    async def annotations(report):
        node = await patiently(lambda: rig.reconcile(report))
        found = json.loads(await rig.api.get(NODE.path(rig.name)))["metadata"]
        return node, found.get("annotations", {}).keys() & {INTEL_REGISTER_ANNOTATION, "other"}

    report = replace(REPORT, annotations={INTEL_REGISTER_ANNOTATION: "igpu,card0", "other": "x"})
    node, keys = await annotations(report)
    assert keys == {INTEL_REGISTER_ANNOTATION}
    await rig.reconcile(report, dataclasses.replace(node, version="1"))  # any write would conflict
    assert (await annotations(REPORT))[1] == set()


async def test_opting_a_node_out_removes_every_trace(rig):
    await rig.patch({"metadata": {"labels": {"gpusteward.io/present": "false"}}})
    node = await patiently(lambda: rig.reconcile(REPORT))
    assert (node.labels, node.conditions) == ({"gpusteward.io/present": "false"}, ())
    with pytest.raises(ApiError, match="not found"):
        await rig.api.get(GPU_NODE.path(rig.name))
