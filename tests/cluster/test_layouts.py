"""The vendors' labels and ConfigMaps: the real controller and agents, on light nodes."""

import json

import pytest

from gpusteward.api.labels import APPLIED_PROFILE_LABEL, PROFILE_LABEL, STATE_LABEL
from gpusteward.api.vendor_settings import (
    MIG_CONFIG_LABEL,
    PARTITION_CONFIG_LABEL,
    PLUGIN_CONFIG_LABEL,
)
from gpusteward.vendors.amd.config_format import PARTITION_STATE_LABEL
from gpusteward.vendors.names import REQUEST_LABELS
from gpusteward.vendors.nvidia.configs.formats import MIG_STATE_LABEL
from gpusteward_lab.hardware.spec import parse_node
from gpusteward_lab.lab import Lab
from tests.admin import Cluster
from tests.support import CHECKOUT, eventually, gpusteward

GPU = "nvidia.com/gpu"
NODES = {"amd": "mi300x:2", "mig": "a100", "t4": "t4"}
MIG, AMD, SHARING = (
    CHECKOUT / f"examples/{key}-configmap.yaml" for key in ("mig", "partition", "sharing")
)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    nodes = [parse_node(f"{name}={hardware}") for name, hardware in NODES.items()]
    started = Lab.up(tmp_path_factory.mktemp("lab"), nodes, light=True, tied=True)
    yield started
    started.down()


@pytest.fixture
def cluster(lab):
    cluster = Cluster(lab)
    configs = {"migConfig": {"name": "mig-layouts"}, "pluginConfig": {"name": "sharing"}}
    cluster.set_policy({"nvidia": configs})
    yield cluster
    cluster.kubectl("delete", "pods,events", "--all", "--grace-period=1")
    cluster.label(" ".join(NODES), *(f"{key}-" for key in REQUEST_LABELS))
    for node in NODES:
        cluster.reaches(node, "container")
    cluster.settle()


def save(cluster, text):
    cluster.kubectl("apply", "--filename=-", input=text)


def shows(cluster, node, key, value):
    eventually(lambda: cluster.labels(node).get(key) or cluster.waiting(node), value)


def test_amds_label_is_answered_by_its_state_and_its_events(cluster):
    def event_for(reason):
        (message,) = eventually(lambda: cluster.events("amd", reason))
        return json.loads(message)

    cluster.label("amd t4", f"{PARTITION_CONFIG_LABEL}=dpx-nps1")
    shows(cluster, "amd", PARTITION_STATE_LABEL, "success")
    assert cluster.offered("amd") == {"amd.com/gpu": 4}
    gpus = event_for("SuccessfullyPartitioned")["GPUStatus"]
    assert [gpu["PartitionType"] for gpu in gpus] == ["DPX-NPS1"] * 2

    save(cluster, AMD.read_text())
    cluster.label("amd t4", f"{PARTITION_CONFIG_LABEL}=two-splat")
    shows(cluster, "amd", PARTITION_STATE_LABEL, "failure")
    assert "valid: two-split" in event_for("NonExistentProfile")["Reason"]
    assert cluster.offered("amd") == {"amd.com/gpu": 4}
    shows(cluster, "t4", STATE_LABEL, "success")
    assert PARTITION_STATE_LABEL not in cluster.labels("t4")

    cluster.kubectl("delete", "events", "--all")
    cluster.label("amd", f"{PARTITION_CONFIG_LABEL}=two-split")
    assert event_for("RequestedPartitionConfigAlreadyExists")["SelectedProfile"] == "two-split"
    assert cluster.labels("amd")[PARTITION_STATE_LABEL] == "success"


def test_a_mig_config_is_planned_applied_and_kept_through_a_bad_edit(cluster):
    tried = gpusteward(
        "plan", "mig", "-f", MIG, "--config", "halves", KUBECONFIG=cluster.lab.kubeconfig
    )
    assert (tried.returncode, "3g." in tried.stdout) == (0, True), tried.stdout + tried.stderr

    save(cluster, MIG.read_text())
    cluster.label("mig", f"{MIG_CONFIG_LABEL}=halves")
    shows(cluster, "mig", MIG_STATE_LABEL, "success")
    assert cluster.offered("mig") == {GPU: 2}
    writes = cluster.lab.hardware("mig").journal()

    save(cluster, MIG.read_text().replace("mig-devices", "mig_devices"))
    shows(cluster, "mig", MIG_STATE_LABEL, "failed")
    assert "halves[0].mig_devices; did you mean mig-devices?" in cluster.waiting("mig")
    assert (cluster.offered("mig"), cluster.lab.hardware("mig").journal()) == ({GPU: 2}, writes)

    cluster.label("mig", f"{MIG_CONFIG_LABEL}-")
    eventually(lambda: MIG_STATE_LABEL not in cluster.labels("mig"))


def test_replicas_follow_an_edit_and_outlast_a_mistake(cluster):
    save(cluster, SHARING.read_text())
    cluster.label("t4", f"{PLUGIN_CONFIG_LABEL}=quarters")
    eventually(lambda: cluster.offered("t4"), {GPU: 4})
    cluster.hold("tenant", {GPU: 1}, "t4")
    save(cluster, SHARING.read_text().replace("replicas: 4", "replicas: 8"))
    eventually(lambda: cluster.offered("t4"), {GPU: 8})

    save(cluster, SHARING.read_text().replace("    sharing:", "    flags:"))
    cluster.awaits("t4", "key quarters: unknown field flags.timeSlicing")
    cluster.label("t4", f"{PLUGIN_CONFIG_LABEL}=quarter")
    cluster.awaits("t4", "valid: quarters, first-for-notebooks")
    assert (cluster.offered("t4"), cluster.phase("tenant")) == ({GPU: 8}, "Running")


def test_an_edit_of_a_profile_reaches_one_node_at_a_time(cluster):
    def save_profile(name):
        kind = {"apiVersion": "gpusteward.io/v1alpha1", "kind": "GPUProfile"}
        spec = {
            "gpus": [
                {
                    "select": {"vendor": "nvidia"},
                    "mig": {"enabled": False},
                    "replicas": 2,
                    "resourceName": name,
                }
            ]
        }
        save(cluster, json.dumps(kind | {"metadata": {"name": "named"}, "spec": spec}))

    def stages():
        specs = (cluster.get("gpunode", node)["spec"] for node in ("mig", "t4"))
        return sorted(spec.get("grant", {}).get("stage", "") for spec in specs)

    old, new = "nvidia.com/old", "nvidia.com/new"
    save_profile(old)
    cluster.label("mig t4", f"{PROFILE_LABEL}=named")
    for node in ("mig", "t4"):
        shows(cluster, node, APPLIED_PROFILE_LABEL, "named")
        cluster.hold(f"on-{node}", {old: 1}, node)

    save_profile(new)
    eventually(stages, ["", "Granted"])
    eventually(lambda: sorted(cluster.allocatable(node)[old] for node in ("mig", "t4")), [0, 2])
    cluster.kubectl("delete", "pods", "--all", "--grace-period=1")
    for node in ("mig", "t4"):
        eventually(lambda: cluster.offered(node), {new: 2})  # noqa: B023
