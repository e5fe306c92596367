"""What the cluster commands conclude from a Node and its GPUNode."""

import json
from dataclasses import replace

import msgspec
import pytest
from msgspec import structs

from gpusteward.api.conditions import GPU_READY, SETTLED, condition
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.labels import APPLIED_MODE_LABEL, MODE_LABEL, STATE_LABEL
from gpusteward.api.meta import Metadata
from gpusteward.api.node import (
    DeviceStatus,
    DriverStatus,
    GPUNode,
    GPUStatus,
    NodeSpec,
    NodeStatus,
    PciStatus,
)
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.operand import Operand
from gpusteward.api.policy import Disruption, Healing, PolicySpec
from gpusteward.api.profile import Rule
from gpusteward.api.steps import DisruptionGrant
from gpusteward.api.vendor_settings import NvidiaSettings, VendorConfig
from gpusteward.cli.commands import kubevirt
from gpusteward.cli.commands.explain import explanation
from gpusteward.cli.commands.set_labels import next_progress
from gpusteward.cli.inputs import ConfigMap, InputFiles
from gpusteward.cli.plan import proposal
from gpusteward.cli.plan.evictions import PodDisruptionBudget, affected_pods, decode_pod
from gpusteward.cli.plan.preview import preview_node
from gpusteward.cli.view import ClusterView, Progress
from gpusteward.controller.cache.nodes import NodeRecord
from gpusteward.controller.node_spec import Catalog
from gpusteward.vendors.nvidia.manifest import WORKLOAD_CONFIG_LABEL

VM = "vm-passthrough"
GPU = GPUStatus(
    "0000:01:00.0",
    "nvidia",
    0,
    uuid="GPU-1",
    driver="nvidia",
    pci=PciStatus(iommu_group=1),
    mode="container",
    in_service=True,
    devices=(DeviceStatus("GPU-1", "nvidia.com/gpu", True),),
    holders=("team/train",),
)
READY = condition(GPU_READY, True, "Proven", "fine")
DONE = {STATE_LABEL: "success", APPLIED_MODE_LABEL: "container"}


def view(labels=(), spec=None, generation=1, ready=READY, policy=None, reason="Offered", **status):
    report = NodeStatus(
        boot_id="boot",
        observed_generation=1,
        state="success",
        mode="container",
        gpus=(GPU,),
        labels={},
        conditions=(condition(SETTLED, True, reason, "as the agent says"),),
    )
    node = NodeRecord("n", boot_id="boot", labels=DONE | dict(labels), conditions=(ready,))
    metadata = Metadata("n", generation=generation)
    gpu_node = GPUNode(metadata, spec or NodeSpec(), structs.replace(report, **status))
    return ClusterView({"n": node}, {"n": gpu_node}, Catalog(policy or PolicySpec()))


ASKED, TAKEN_UP = {MODE_LABEL: VM}, NodeSpec(purpose=DesiredConfig(VM))
SHOWN = ASKED | {APPLIED_MODE_LABEL: VM}
LAGS = {
    "the controller has not seen the label": (view(ASKED), "pending"),
    "nor is an old failure taken": (
        view(ASKED | {STATE_LABEL: "failed"}, state="failed"),
        "pending",
    ),
    "the agent has not seen the spec": (view(SHOWN, TAKEN_UP, 2, mode=VM), "pending"),
    "the Node shows the old mode": (view(ASKED, TAKEN_UP, mode=VM), "pending"),
    "the report is from another boot": (view(SHOWN, TAKEN_UP, mode=VM, boot_id="old"), "pending"),
    "all agree": (view(SHOWN, TAKEN_UP, mode=VM), "success"),
    "someone else relabels": (view({MODE_LABEL: "container"}), "failed"),
    "the node is deleted": (replace(view(), nodes={}), "failed"),
}


@pytest.mark.parametrize(("cluster", "state"), LAGS.values(), ids=list(LAGS))
def test_set_takes_only_its_own_requests_outcome(cluster, state):
    assert next_progress({"n": Progress("pending", "", "")}, cluster, ASKED)["n"].state == state


def test_explain_names_where_each_part_of_the_request_is_from():
    policy = PolicySpec(default_mode="container", default_profile="p")
    assert explanation(view({WORKLOAD_CONFIG_LABEL: VM}, policy=policy), "n").asked == (
        "for NVIDIA GPUs, mode vm-passthrough, by the label nvidia.com/gpu.workload.config",
        "for other GPUs, mode container, by the policy's defaultMode",
        "profile p, by the policy's defaultProfile",
    )
    both = explanation(view({WORKLOAD_CONFIG_LABEL: VM, MODE_LABEL: "container"}), "n")
    assert "overrides nvidia.com/gpu.workload.config=vm-passthrough" in both.warnings[0]


def test_explain_names_who_holds_the_budget():
    since = "2025-01-01T00:00:00Z"
    cluster = view(
        spec=NodeSpec(grant=DisruptionGrant("a", "Queued", since)), state="pending", reason="Queued"
    )
    other = GPUNode(Metadata("m"), NodeSpec(grant=DisruptionGrant("b", "Granted", since)))
    result = explanation(replace(cluster, gpu_nodes={**cluster.gpu_nodes, "m": other}), "n")
    assert result.budget_holders == (f"m, since {since}",)
    assert "maxUnavailable" in result.remedies[0]


def test_explain_tells_a_dead_agent_from_an_absent_controller():
    dead = explanation(view(ready=condition(GPU_READY, False, "AgentNotReady", "x")), "n")
    assert (dead.state, dead.ready) == ("pending", False)
    assert "a running agent" in dead.remedies[0]
    unled = explanation(replace(view(ASKED), controller_absence="nobody leads"), "n")
    assert (unled.state, unled.warnings) == ("pending", ("nobody leads",))
    assert "a running controller" in unled.remedies[0]


def test_a_policy_is_tried_and_what_has_no_bearing_is_said():
    driver = OperandUse("nvidia-driver", "Driver", ("nvidia",), ("container",))
    before = view(
        spec=NodeSpec(operands=(driver,), deployed=(driver.name,)),
        drivers=(DriverStatus("nvidia", "container", ready=True),),
    )
    policy = PolicySpec(
        default_mode="vm-vgpu",
        nvidia=NvidiaSettings(vgpu_config=VendorConfig("mine")),
        healing=Healing(delete_rejected_pods=True),
        operands={"nvidia-vgpu-manager": Operand(enabled=True, version="1")},
    )
    text = "{version: v1, vgpu-configs: {default: [{devices: all, vgpu-devices: {A10-8Q: 3}}]}}"
    maps = {
        "mine": ConfigMap("", {"config.yaml": text}),
        "stray": ConfigMap("", {"config.yaml": text}),
    }
    files = InputFiles({"idle": (Rule(),)}, policy, maps, ["Pod p"])
    after = proposal.with_files(before, files)

    result = preview_node(after, "n")
    assert [step.action for step in result.steps] == ["StopDriver", "StartDriver", "SetVGPUs"]
    assert result.steps[-1].vgpus == {"A10-8Q": 3}
    assert "the nvidia driver goes" in result.scope[0]
    assert [
        note.partition(":")[0] for note in proposal.not_considered(before, after, files, ["n"])
    ] == [
        "GPUProfile idle",
        "ConfigMap stray",
        "Pod p",
        "the GPUPolicy's changes to healing.deleteRejectedPods",
        "the GPUPolicy's CEL rules",
    ]


def budget(selector, allowed=0, namespace="team"):
    given = {"spec": {"selector": selector}, "status": {"disruptionsAllowed": allowed}}
    return msgspec.convert(
        {"metadata": {"name": "b", "namespace": namespace}, **given}, PodDisruptionBudget
    )


def expression(operator, *values):
    return {"matchExpressions": [{"key": "app", "operator": operator, "values": values}]}


BUDGETS = {
    "none": ([], "evict"),
    "exhausted": ([budget({"matchLabels": {"app": "train"}})], "await"),
    "with room": ([budget({}, allowed=1)], "evict"),
    "two with room": ([budget({}, allowed=1)] * 2, "await"),
    "elsewhere": ([budget({}, namespace="other")], "evict"),
    "no selector": ([budget(None)], "evict"),
    "in": ([budget(expression("In", "train"))], "await"),
    "not in": ([budget(expression("NotIn", "train"))], "evict"),
    "does not exist": ([budget(expression("DoesNotExist"))], "evict"),
}


@pytest.mark.parametrize(("budgets", "action"), BUDGETS.values(), ids=list(BUDGETS))
def test_only_holders_are_evicted_and_budgets_are_honoured(budgets, action):
    def pod(name):
        metadata = {"name": name, "namespace": "team", "labels": {"app": name}}
        spec = {"containers": [{"resources": {"limits": {"nvidia.com/gpu": 1}}}]}
        return decode_pod(json.dumps({"metadata": metadata, "spec": spec}).encode())

    result = affected_pods([GPU], [pod("train"), pod("bystander")], Disruption(force=True), budgets)
    assert [(pod.pod, pod.action) for pod in result] == [("team/train", action)]


@pytest.mark.parametrize(
    ("spec", "dead", "why"),
    [
        ({"restartPolicy": "Never"}, (), "disruption.jobs is Wait"),
        ({"volumes": [{"emptyDir": {}}]}, (), "disruption.localData is Wait"),
        ({"restartPolicy": "Never"}, ["team/train"], ""),
    ],
)
def test_work_is_awaited_unless_its_gpu_is_dead(spec, dead, why):
    spec = spec | {"containers": [{"resources": {"limits": {"nvidia.com/gpu": 1}}}]}
    pod = json.dumps({"metadata": {"name": "train", "namespace": "team"}, "spec": spec}).encode()
    [affected] = affected_pods([GPU], [decode_pod(pod)], Disruption(force=True), [], dead=dead)
    assert (affected.action, why in affected.why) == ("await" if why else "evict", True)


def test_kubevirt_gets_one_entry_a_resource_even_where_selectors_repeat():
    devices = (
        *GPU.devices,
        DeviceStatus("a", "nvidia.com/NVIDIA_L40S-24Q", True, "10DE:26B9"),
        DeviceStatus("b", "nvidia.com/NVIDIA_L40S-24Q", False, "10DE:26B9"),
        DeviceStatus("c", "nvidia.com/AD102GL_L40S", True, "10DE:26B9"),
        DeviceStatus("d", "nvidia.com/GRID_T4-8Q", True, "GRID T4-8Q", mediated=True),
    )
    stanza = kubevirt.permitted(
        view(gpus=(structs.replace(GPU, devices=devices),)).gpu_nodes.values()
    )
    assert [entry["resourceName"] for entry in stanza["pciHostDevices"]] == [
        "nvidia.com/AD102GL_L40S",
        "nvidia.com/NVIDIA_L40S-24Q",
    ]
    assert stanza["mediatedDevices"] == [
        {
            "mdevNameSelector": "GRID T4-8Q",
            "resourceName": "nvidia.com/GRID_T4-8Q",
            "externalResourceProvider": True,
        }
    ]
    assert kubevirt.shared_selectors(stanza) == ["10DE:26B9"]
