"""From the vendors' labels and ConfigMaps to a node's request, and back to their labels."""

import json
from dataclasses import replace

import msgspec
import pytest
import yaml
from msgspec.structs import replace as changed

from gpusteward.api.agent_report import AgentReport
from gpusteward.api.desired_config import MigRequest
from gpusteward.api.labels import (
    ABSENT_IN_BOOT_ANNOTATION,
    MODE_LABEL,
    PRESENT_LABEL,
    PROFILE_LABEL,
    STATE_LABEL,
)
from gpusteward.api.layouts import Partition, PartitionGroup
from gpusteward.api.node import NodeSpec
from gpusteward.api.policy import Healing, PolicySpec
from gpusteward.api.schema import structural
from gpusteward.api.vendor_settings import (
    INTEL_REGISTER_ANNOTATION,
    MIG_CONFIG_LABEL,
    PARTITION_CONFIG_LABEL,
    PLUGIN_CONFIG_LABEL,
    VGPU_CONFIG_LABEL,
    IntelNodeSettings,
)
from gpusteward.config.validate import schema_errors
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.node_spec import Catalog, Role, requested_spec
from gpusteward.controller.node_status import from_report
from gpusteward.controller.vendor_configs import ConfigEvents
from gpusteward.vendors.amd.config_format import PARTITION_STATE_LABEL
from gpusteward.vendors.config_sources import read_sources
from gpusteward.vendors.names import VENDOR_LISTS
from gpusteward.vendors.nvidia.configs import mig_parted
from gpusteward.vendors.nvidia.configs.formats import MIG_STATE_LABEL, VGPU_STATE_LABEL
from tests.support import CHECKOUT, real_file

MIG, AMD, PLUGIN = MIG_CONFIG_LABEL, PARTITION_CONFIG_LABEL, PLUGIN_CONFIG_LABEL
MIG_STATE, AMD_STATE = MIG_STATE_LABEL, PARTITION_STATE_LABEL
EXAMPLES = {
    item["metadata"]["name"]: item["data"]
    for path in CHECKOUT.glob("examples/*-configmap.yaml")
    for item in yaml.safe_load_all(path.read_text())
}
NAMING = {"nvidia": {"migConfig": {"name": "mig-layouts"}, "pluginConfig": {"name": "sharing"}}}


def request(labels, policy=NAMING, maps=EXAMPLES):
    policy = msgspec.convert(policy, PolicySpec)
    catalog = Catalog(policy, {"p": ()}, read_sources(policy, maps.get))
    spec = requested_spec(NodeRecord("n", labels=labels), None, catalog)
    stored = json.loads(msgspec.json.encode(spec))
    assert schema_errors(stored, structural(NodeSpec, VENDOR_LISTS, defaults=False), "spec") == []
    assert msgspec.convert(stored, NodeSpec) == spec  # or it would be written again and again
    return spec


def test_a_flaw_is_nothing_to_a_node_that_asks_for_no_config():
    assert request({}, maps={"default-dcm-config": {"config.json": "{"}}) == NodeSpec(
        healing=Healing()
    )


def test_the_policys_settings_reach_the_node():
    intel = {"byPath": "all", "sriovReport": "pf", "allocationPolicy": "packed"}
    policy = {"defaultProfile": "p", "amd": {"resourceNaming": "mixed"}, "intel": intel}
    spec = request({}, policy)
    assert (spec.extras, spec.purpose.sriov_report) == (IntelNodeSettings(by_path="all"), "pf")
    assert (spec.purpose.naming, spec.purpose.allocation) == ({"amd": "mixed"}, {"intel": "packed"})
    assert spec.purpose.profile_is_default
    assert not request({PROFILE_LABEL: "p"}, policy).purpose.profile_is_default


def test_a_label_wins_over_the_default_config():
    policy = {"nvidia": {"migConfig": {"name": "mig-layouts", "default": "whole"}}}
    plain, labelled = (request(item, policy).purpose.mig for item in ({}, {MIG: "halves"}))
    assert (plain.config, plain.labelled, len(plain.rules)) == ("whole", False, 1)
    assert (labelled.config, labelled.labelled, len(labelled.rules)) == ("halves", True, 2)


def test_a_built_in_mig_name_is_left_to_the_agent():
    for policy in ({}, NAMING):
        assert request({MIG: "all-1g.5GB"}, policy).purpose.mig == MigRequest("all-1g.5gb", True)
    assert "does not exist" in request({MIG: "all-1g.5gb"}, maps={}).purpose.mig.problem
    assert "valid: halves, all-" in request({MIG: "halfs"}).purpose.mig.problem


@pytest.mark.parametrize("maps", [{}, EXAMPLES], ids=["without a ConfigMap", "with one"])
@pytest.mark.parametrize("name", ["dpx-nps1", "DPX_NPS1"])
def test_a_plain_amd_name_always_works(name, maps):
    partitions = request({AMD: name}, maps=maps).purpose.partitions
    assert partitions.groups == (PartitionGroup(Partition("DPX", "NPS1")),)
    assert partitions.services == (("gpuagent.service",) if maps else ())


def dcm(text):
    return {"default-dcm-config": {"config.json": text}}


@pytest.mark.parametrize(
    ("policy", "maps", "reason"),
    [
        ({}, {}, ""),
        ({}, EXAMPLES, "NonExistentProfile"),
        ({"amd": {"partitionConfig": {"name": "gone"}}}, EXAMPLES, "ConfigMapNotPresent"),
        ({}, dcm("{"), "InvalidJSONInConfigMap"),
        (
            {},
            dcm(f"gpu-config-profiles: {{cpx_nps4_all: {{{'x' * 999}: 1}}}}"),
            "InvalidProfileInfo",
        ),
    ],
)
def test_amds_default_profiles_stand_only_where_there_is_no_config_map(policy, maps, reason):
    partitions = request({AMD: "cpx_nps4_all"}, policy, maps).purpose.partitions
    assert (partitions.reason, bool(partitions.problem), bool(partitions.groups)) == (
        reason,
        bool(reason),
        not reason,
    )


def test_a_plugin_configs_flags_go_over_the_policy_and_a_flawed_key_spoils_no_other():
    policy = {"nvidia": {"migStrategy": "single", "pluginConfig": {"name": "s"}}}
    data = {
        "good": "flags: {migStrategy: mixed, gdsEnabled: true}",
        "bad": "sharing: {resources: []}",
        "stray": "sharing: {mps: {resources: [{name: gpus, replicas: 2}]}}",
    }
    good, bad, stray = (request({PLUGIN: key}, policy, {"s": data}) for key in data)
    assert (good.purpose.naming, good.purpose.sharing.problem) == ({"nvidia": "mixed"}, "")
    assert "flags.gdsEnabled has no effect" in good.notes[0]
    assert "ConfigMap s, key bad: unknown field sharing.resources" in bad.purpose.sharing.problem
    assert "did you mean nvidia.com/gpu?" in stray.purpose.sharing.problem


def test_a_config_map_is_parsed_once_for_each_edit(monkeypatch):
    texts, load = [], mig_parted.load
    monkeypatch.setattr(mig_parted, "load", lambda text: texts.append(text) or load(text))
    for note in "aaabb":
        text = f"{EXAMPLES['mig-layouts']['config.yaml']}# {note}"
        request({MIG: "halves"}, maps={"mig-layouts": {"config.yaml": text}})
    assert len(texts) == 2


def test_every_config_of_nvidias_own_file_can_be_stored():
    data = yaml.safe_load(real_file("nvidia-mig-configmap.yaml").read_text())["data"]
    for name in mig_parted.load(data["config.yaml"]):
        assert request({MIG: name}, maps={"mig-layouts": data}).purpose.mig.rules


LABELS = {MIG: "halves", AMD: "dpx-nps1"}
NODE = NodeRecord("n", boot_id="boot", labels=LABELS)


def gpu_node(state="success", vendors=("nvidia", "amd"), compute="DPX", reason="", **more):
    partition = {"compute": compute, "memory": "NPS1"}
    status = {
        "bootID": "boot",
        "state": state,
        "labels": {},
        "gpus": [{"vendor": item, "partition": partition} for item in vendors],
        "conditions": [{"type": "Settled", "status": "False", "reason": reason}],
    }
    return GPUNodeRecord(spec=request(LABELS), status=msgspec.convert(status | more, AgentReport))


def published(record, node=NODE):
    return from_report(node, Role.MANAGED, record, agent_ready=True)


@pytest.mark.parametrize(
    ("record", "node", "expected"),
    [
        (gpu_node(), NODE, ("success", "success")),
        (gpu_node("failed"), NODE, ("failed", "failure")),
        (gpu_node(observedGeneration=7), NODE, ("pending", None)),
        (gpu_node(vendors=["amd"]), NODE, (None, "success")),
        (gpu_node(), replace(NODE, labels={MIG: "whole", AMD: "cpx-nps1"}), ("pending", None)),
        (changed(gpu_node(), spec=NodeSpec()), replace(NODE, labels={}), (None, None)),
    ],
    ids=["success", "failure", "an older request", "one vendor", "frozen", "nothing asked"],
)
def test_each_vendors_state_label_has_its_spelling(record, node, expected):
    labels = published(record, node).labels
    assert (labels.get(MIG_STATE), labels.get(AMD_STATE)) == expected


VGPU_LABELS = {MODE_LABEL: "vm-vgpu", VGPU_CONFIG_LABEL: "T4-4Q"}


def test_the_agent_is_told_whether_the_vgpu_config_is_the_nodes_own():
    policy = {"nvidia": {"vgpuConfig": {"default": "T4-8Q"}}}
    assert request(VGPU_LABELS, policy).purpose.vgpu.labelled
    assert not request({}, policy).purpose.vgpu.labelled


@pytest.mark.parametrize(
    ("labels", "config", "key", "failed"),
    [
        ({MIG: "halves"}, "MIG config halves", MIG_STATE, "failed"),
        ({AMD: "dpx-nps1"}, "partition config dpx-nps1", AMD_STATE, "failure"),
        (VGPU_LABELS, "vGPU config T4-4Q", VGPU_STATE_LABEL, "failed"),
    ],
)
def test_a_state_label_does_not_say_success_for_an_overridden_config(labels, config, key, failed):
    labels = labels | {PROFILE_LABEL: "p"}

    def states(*warnings):
        record = changed(gpu_node(warnings=warnings), spec=request(labels))
        shown = published(record, replace(NODE, labels=labels)).labels
        return shown[STATE_LABEL], shown[key]

    assert states(f"profile p overrides {config}") == ("success", failed)
    assert states(f"{config} overrides profile p") == states() == ("success", "success")


def test_a_default_config_that_is_overridden_has_no_state_label():
    policy = {"defaultProfile": "p", "nvidia": {"migConfig": {"default": "all-balanced"}}}
    record = gpu_node(warnings=["profile p overrides MIG config all-balanced"])
    shown = published(changed(record, spec=request({}, policy)), replace(NODE, labels={}))
    assert (shown.labels[STATE_LABEL], shown.labels.get(MIG_STATE)) == ("success", None)


def test_a_vgpu_label_that_a_frozen_node_has_not_taken_up_is_pending():
    node = replace(NODE, labels=VGPU_LABELS | {VGPU_CONFIG_LABEL: "T4-8Q"})
    shown = published(changed(gpu_node(), spec=request(VGPU_LABELS)), node).labels
    assert shown[VGPU_STATE_LABEL] == "pending"


def test_only_intels_annotation_gets_through_and_it_stays_while_unknown():
    ours = {INTEL_REGISTER_ANNOTATION: "igpu,card0"}
    node = replace(NODE, annotations=ours)
    assert (
        published(gpu_node(annotations=ours | {ABSENT_IN_BOOT_ANNOTATION: "x"})).annotations == ours
    )
    assert published(gpu_node(labels=None), node).annotations == ours
    assert (
        published(
            gpu_node(bootID="earlier"), replace(node, labels={PRESENT_LABEL: "true"})
        ).annotations
        == ours
    )
    assert published(gpu_node(), node).annotations == {}


def events_after(*records, node=NODE):
    source, events = ConfigEvents(), []
    for record in records:
        source.observe_request(node, record)
        labels = published(record, node).labels
        before, node = node, replace(node, labels=LABELS | labels, owned=frozenset(labels))
        events += source.events(before, node, record)
    return events


def test_each_outcome_is_told_once_with_amds_reason():
    whole, split = (gpu_node(compute=item, observedGeneration=7) for item in ("SPX", "DPX"))
    stuck = gpu_node("failed", compute="SPX", reason="StepFailed")
    events = events_after(
        whole, stuck, gpu_node("pending"), stuck, gpu_node(), gpu_node("pending"), gpu_node()
    )
    reasons = ["PartitionFailure", "PartitionRetrying", "SuccessfullyPartitioned"]
    assert [item.reason for item in events] == reasons
    message = json.loads(events[-1].message)
    assert (message["SelectedProfile"], message["FinalStatus"]) == ("dpx-nps1", "Success")
    assert message["GPUStatus"][0]["PartitionType"] == "DPX-NPS1"
    assert [item[:2] for item in events_after(split, gpu_node())] == [
        (True, "RequestedPartitionConfigAlreadyExists")
    ]


def test_an_overridden_partition_config_is_told_as_a_failure_with_its_cause():
    cause = "profile p overrides partition config dpx-nps1"
    record = changed(gpu_node(warnings=[cause]), spec=request(LABELS | {PROFILE_LABEL: "p"}))
    [event] = events_after(record)
    assert (event.reason, json.loads(event.message)["Reason"]) == ("PartitionFailure", cause)


def test_a_new_leader_does_not_tell_it_again():
    shown = replace(NODE, labels=LABELS | {AMD_STATE: "success"}, owned=frozenset({AMD_STATE}))
    assert events_after(gpu_node(), gpu_node("pending"), gpu_node(), node=shown) == []
