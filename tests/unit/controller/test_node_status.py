"""What a Node shows, as a table of situations."""

import json
from dataclasses import replace

import msgspec
import pytest
from msgspec.structs import replace as changed

from gpusteward.api.agent_report import AgentReport
from gpusteward.api.conditions import condition
from gpusteward.api.desired_config import DesiredConfig, MigRequest, PartitionRequest
from gpusteward.api.node import NodeSpec, ResourceStatus
from gpusteward.api.vendor_settings import MIG_CONFIG_LABEL, PARTITION_CONFIG_LABEL
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.gpu_pods import uid_of_rejected_pod
from gpusteward.controller.node_spec import Role, role
from gpusteward.controller.node_status import condition_events, from_report
from gpusteward.vendors.amd.config_format import PARTITION_STATE_LABEL
from gpusteward.vendors.nvidia.configs.formats import MIG_STATE_LABEL

PRESENT, READY, STATE, MODE = (
    f"gpusteward.io/{name}" for name in ("present", "ready", "state", "applied-mode")
)
PRODUCT = "nvidia.com/gpu.product"

IS_READY = condition("GPUReady", True, "Proven", "8 of 8")
NOT_READY = condition("GPUReady", False, "WrongResult", "0 of 8")
REPORT = AgentReport(
    boot_id="boot",
    state="success",
    mode="container",
    resources=(ResourceStatus("nvidia.com/gpu", 8, 7, "list"),),
    labels={PRODUCT: "H100"},
    conditions=(IS_READY,),
)
FRESH = NodeRecord("n", boot_id="boot")
NODE = replace(
    FRESH,
    labels={PRESENT: "true", PRODUCT: "old"},
    owned=frozenset({PRESENT, PRODUCT}),
    counts={"nvidia.com/gpu": ("8", "7")},
)
SUCCESS = {PRESENT: "true", READY: "true", STATE: "success", MODE: "container", PRODUCT: "H100"}
PENDING = {PRESENT: "true", READY: "true", STATE: "pending", PRODUCT: "H100"}


def publish(node=NODE, agent_ready=True, **changes):
    gpu_node = GPUNodeRecord(status=changed(REPORT, **changes))
    return from_report(node, role(node, gpu_node), gpu_node, agent_ready=agent_ready)


LABELS = {
    "success": (publish(), SUCCESS),
    "success means visible": (
        publish(replace(NODE, counts={"nvidia.com/gpu": ("8", "8")})),
        PENDING,
    ),
    "another generation is pending": (publish(observed_generation=7), PENDING),
    "a dead agent is not ready": (publish(agent_ready=False), PENDING | {READY: "false"}),
    "another boot is not ready, and labels stay": (
        publish(boot_id="earlier"),
        PENDING | {READY: "false", PRODUCT: "old"},
    ),
    "labels stay while unknown": (publish(labels=None), SUCCESS | {PRODUCT: "old"}),
    "a label that is no longer true goes": (
        publish(labels={}),
        {key: value for key, value in SUCCESS.items() if key != PRODUCT},
    ),
    "a foreign label is not rewritten": (
        publish(replace(NODE, owned=frozenset({PRESENT}))),
        {key: value for key, value in SUCCESS.items() if key != PRODUCT},
    ),
    "an agent sets only descriptive labels": (
        publish(
            labels={
                PRODUCT: "H100",
                "node-role.kubernetes.io/control-plane": "",
                "nvidia.com/gpu.workload.config": "vm-vgpu",
                "nvidia.com/gpu.deploy.driver": "false",
                PRESENT: "false",
                "amd.com/gpu.vram": "not valid!",
            }
        ),
        SUCCESS,
    ),
    "a node that is not yet known says so": (
        publish(FRESH, boot_id="earlier"),
        {PRESENT: "unknown"},
    ),
    "a node with no GPU": (
        publish(FRESH, conditions=(changed(NOT_READY, reason="NoGPU"),)),
        {PRESENT: "false"},
    ),
    "an administrator's opt-out": (publish(replace(FRESH, labels={PRESENT: "false"})), {}),
}


@pytest.mark.parametrize(("published", "labels"), LABELS.values(), ids=list(LABELS))
def test_labels(published, labels):
    assert published.labels == labels


def test_an_agent_sets_no_other_condition_or_resource():
    published = publish(
        conditions=(IS_READY, condition("Ready", True, "Lie", "")),
        resources=(ResourceStatus("cpu", 9, 9, "x"), ResourceStatus("amd.com/gpu", 1, 1)),
    )
    assert (published.conditions, published.confirmed) == ((IS_READY,), ())


VM, POD = {"mode": "vm-passthrough"}, {"mode": "container"}
CONFIG_STATES = {
    "all for VMs": ("halves", True, [VM, VM], ("failed", "failure")),
    "for VMs, or left alone": ("halves", True, [VM, {"leftAlone": "x"}], ("failed", "failure")),
    "one for containers": ("halves", True, [VM, POD], ("success", "success")),
    "the policy's default": ("halves", False, [VM], (None, None)),
    "no MIG": ("all-disabled", True, [VM], (None, "failure")),
}


@pytest.mark.parametrize(
    ("mig", "labelled", "gpus", "expected"), CONFIG_STATES.values(), ids=list(CONFIG_STATES)
)
def test_a_layout_that_no_gpu_gets_is_no_success(mig, labelled, gpus, expected):
    purpose = DesiredConfig(
        mig=MigRequest(mig, labelled), partitions=PartitionRequest("dpx", labelled)
    )
    asked = {MIG_CONFIG_LABEL: mig, PARTITION_CONFIG_LABEL: "dpx"} if labelled else {}
    both = [gpu | {"vendor": vendor} for vendor in ("nvidia", "amd") for gpu in gpus]
    report = changed(REPORT, gpus=msgspec.convert({"gpus": both}, AgentReport).gpus)
    gpu_node = GPUNodeRecord(spec=NodeSpec(purpose=purpose), status=report)
    node = replace(NODE, labels=NODE.labels | asked)
    labels = from_report(node, Role.MANAGED, gpu_node, agent_ready=True).labels
    assert (
        labels.get(MIG_STATE_LABEL),
        labels.get(PARTITION_STATE_LABEL),
    ) == expected
    assert labels[STATE] == "success"


TAINTS = {
    "after a pass": (publish(), True),
    "not while a verdict is missing": (publish(state="pending"), False),
    "not when every GPU failed": (publish(state="failed", conditions=(NOT_READY,)), False),
    "not on an old report": (publish(boot_id="earlier"), False),
    "with nothing to prove": (
        publish(conditions=(changed(NOT_READY, reason="NoManagedGPU"),)),
        True,
    ),
    "with no GPU": (publish(FRESH, conditions=(changed(NOT_READY, reason="NoGPU"),)), True),
}


@pytest.mark.parametrize(("published", "lifted"), TAINTS.values(), ids=list(TAINTS))
def test_the_startup_taint_is_lifted(published, lifted):
    assert published.lift_startup_taint is lifted


def test_a_node_without_gpus_is_looked_at_again_after_a_boot_or_an_unlabelling():
    absent = replace(
        FRESH, labels={PRESENT: "false"}, owned=frozenset({PRESENT}), absent_in_boot="boot"
    )
    assert role(absent, None) is Role.WITHOUT_GPU
    assert role(replace(absent, boot_id="next"), None) is Role.MANAGED
    assert role(replace(absent, labels={}), None) is Role.MANAGED
    assert role(replace(FRESH, linux=False), None) is Role.EXCLUDED


def test_events_tell_of_changes_but_not_of_each_step():
    def reasons(before, after):
        return [event.reason for event in condition_events(before, after)]

    sound, broken = (condition("GPUDegraded", holds, "R", str(holds)) for holds in (False, True))
    assert reasons([], [NOT_READY, sound]) == []
    assert reasons([NOT_READY, broken], [IS_READY, sound]) == ["GPUReady", "GPURecovered"]
    assert reasons([IS_READY, sound], [NOT_READY, broken]) == ["GPUNotReady", "GPUDegraded"]
    assert reasons([broken], [changed(broken, message="another GPU")]) == ["GPUDegraded"]
    assert reasons([IS_READY, broken], [IS_READY, broken]) == []


@pytest.mark.parametrize(
    ("reason", "resource", "controller", "deleted"),
    [
        ("UnexpectedAdmissionError", "nvidia.com/gpu", True, True),
        ("OutOfamd.com/gpu", "amd.com/gpu", True, True),
        ("UnexpectedAdmissionError", "nvidia.com/gpu", False, False),
        ("UnexpectedAdmissionError", "example.com/fpga", True, False),
        ("Evicted", "nvidia.com/gpu", True, False),
    ],
)
def test_only_rejected_gpu_pods_with_a_controller_are_deleted(
    reason, resource, controller, deleted
):
    pod = {
        "metadata": {
            "name": "p",
            "uid": "u",
            "ownerReferences": [{"uid": "o", "controller": controller}],
        },
        "spec": {"containers": [{"resources": {"limits": {resource: "1"}}}]},
        "status": {"reason": reason},
    }
    assert bool(uid_of_rejected_pod(json.dumps(pod).encode())) is deleted
