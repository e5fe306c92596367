"""The CRDs and the chart, as the API server and Helm judge them."""

import json
from functools import reduce

import msgspec
import pytest
import yaml

from gpusteward.api.policy import PolicySpec
from gpusteward.api.profile import ProfileSpec
from gpusteward_lab.lab import LabError
from tests.rules import ACCEPTED_RULES, REFUSED_RULES
from tests.support import CHECKOUT


def admit(lab, spec, name="default", kind="GPUPolicy"):
    policy = {
        "apiVersion": "gpusteward.io/v1alpha1",
        "kind": kind,
        "metadata": {"name": name},
    }
    manifest = json.dumps(policy | ({} if spec is None else {"spec": spec}))
    return json.loads(lab.kubectl("create", "--dry-run=server", "-ojson", "-f-", input=manifest))


def render(lab, *values):
    chart = str(CHECKOUT / "charts/gpusteward")
    text = lab.helm(
        "template", "x", chart, "--set=image.repository=r.example", *(f"--set={v}" for v in values)
    )
    return {
        (document["kind"], document["metadata"]["name"]): document
        for document in yaml.safe_load_all(text)
        if document
    }


def test_the_servers_defaults_are_the_models(control_plane):
    spec = admit(control_plane, None)["spec"]
    assert spec["hostPaths"]["rootFS"] == "/"
    assert spec["validation"]["interval"] == "5m"
    assert msgspec.convert(spec, PolicySpec) == PolicySpec()


def test_a_new_policy_shows_helm_that_no_controller_has_answered_it(control_plane):
    header = {"apiVersion": "gpusteward.io/v1alpha1", "kind": "GPUPolicy"}
    manifest = json.dumps(header | {"metadata": {"name": "default"}})
    control_plane.kubectl("create", "-f-", input=manifest)
    policy = json.loads(control_plane.kubectl("get", "gpupolicy/default", "-ojson"))
    control_plane.kubectl("delete", "gpupolicy/default")
    assert policy["status"]["observedGeneration"] != policy["metadata"]["generation"]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"nvidia": {"injection": "magic"}}, 'supported values: "auto", "cdi"'),
        ({"nvidia": {"injecton": "cdi"}}, "spec.nvidia.injecton"),
        ({"hostPaths": {"kubeletRoot": "var/lib"}}, "absolute path"),
        ({"hostPaths": {"state": "/a/../b"}}, "absolute path"),
        ({"hostPaths": {"state": "/"}}, "spec.hostPaths"),
        ({"hostPaths": {"state": "/run/x", "cdi": "/run/x"}}, "spec.hostPaths"),
        ({"validation": {"interval": "0s"}}, "at least 1s"),
        ({"validation": {"interval": "soon"}}, "such as 30s"),
        ({"validation": {"taintKey": "a b"}}, "spec.validation.taintKey"),
        ({"validation": {"taintKey": "node.kubernetes.io/unschedulable"}}, "own taints"),
        ({"nodeSelectorExpressions": [{"key": "a", "operator": "In"}]}, "need values"),
        (
            {"nodeSelectorExpressions": [{"key": "a", "operator": "Exists", "values": ["b"]}]},
            "take none",
        ),
        (
            {"nodeSelectorExpressions": [{"key": "gpusteward.io/ready", "operator": "Exists"}]},
            "a label that gpusteward sets",
        ),
        ({"defaultMode": "vm"}, 'supported values: "container", "vm-passthrough"'),
        ({"disruption": {"maxUnavailable": 0}}, "spec.disruption.maxUnavailable"),
        ({"disruption": {"maxUnavailable": "0%"}}, "spec.disruption.maxUnavailable"),
        ({"disruption": {"maxUnavailable": "2"}}, "spec.disruption.maxUnavailable"),
        ({"resourceNames": [{"model": "*", "name": "cpu"}]}, r"resourceNames\[0\].name"),
    ],
)
def test_a_bad_policy_is_refused_with_its_field(control_plane, spec, words):
    with pytest.raises(LabError, match=words):
        admit(control_plane, spec)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({"mode": "vm"}, "supported values"),
        ({"mode": "container", "exclude": True}, "exclude cannot be combined"),
        ({"mode": "container", "vgpu": {"A10-12Q": 2}}, "vgpu needs mode vm-vgpu"),
        ({"select": {"index": []}}, "select.index"),
        ({"select": {"address": ["3b"]}}, "select.address"),
    ],
)
def test_a_bad_profile_is_refused_with_its_field(control_plane, rule, words):
    with pytest.raises(LabError, match=words):
        admit(control_plane, {"gpus": [rule]}, "bad", "GPUProfile")


def test_the_server_and_the_commands_judge_layouts_alike(control_plane):
    stored = admit(control_plane, {"gpus": ACCEPTED_RULES}, "good", "GPUProfile")["spec"]
    given = {"gpus": ACCEPTED_RULES}
    assert msgspec.convert(stored, ProfileSpec) == msgspec.convert(given, ProfileSpec)
    for rule, words in REFUSED_RULES:
        with pytest.raises(LabError, match=words):
            admit(control_plane, {"gpus": [rule]}, "bad", "GPUProfile")


def test_layout_settings_go_from_the_chart_to_the_server(control_plane):
    values = (
        *("nvidia.migStrategy=mixed", "nvidia.migConfig.name=a", "nvidia.pluginConfig.default=b"),
        *("amd.resourceNaming=single", "amd.partitionConfig.name=c", "intel.sriovReport=pf"),
        *("intel.byPath=none", "intel.monitoring=split", "intel.nodeAnnotation=true"),
    )
    policy = render(control_plane, *(f"policy.{value}" for value in values))["GPUPolicy", "default"]
    spec = admit(control_plane, policy["spec"])["spec"]
    for item in values:
        path, value = item.split("=")
        assert str(reduce(dict.get, path.split("."), spec)).lower() == value


def test_the_policy_has_one_name(control_plane):
    with pytest.raises(LabError, match="must be named default"):
        admit(control_plane, {}, "other")


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("polcy.x=1", "polcy"),
        ("policy.nvidia.injection=magic", "injection"),
        ("policy.validation.interval=5d", "interval"),
        ("policy.amd.resourceNaming=none", "resourceNaming"),
        ("policy.intel.sriovreport=pf", "sriovreport"),
        ("controller.replicas=0", "replicas"),
        ("image.repository=", "Set image.repository"),
    ],
)
def test_a_bad_value_is_refused(control_plane, value, words):
    with pytest.raises(LabError, match=words):
        render(control_plane, value)


def test_values_reach_the_objects(control_plane):
    digest = "sha256:" + "a" * 64
    objects = render(
        control_plane,
        f"image.version={digest}",
        "image.pullSecrets={one}",
        "agent.resources.limits.memory=3Gi",
        "policy.validation.taintKey=example.com/gpu",
        "createPolicy=false",
    )
    pod = objects["Deployment", "gpusteward-controller"]["spec"]["template"]["spec"]
    agent = json.loads(pod["containers"][0]["args"][-1].removeprefix("--agent="))
    assert pod["containers"][0]["image"] == agent["image"] == f"r.example/gpusteward@{digest}"
    assert (pod["imagePullSecrets"], agent["pullSecrets"]) == ([{"name": "one"}], ["one"])
    assert agent["resources"]["limits"]["memory"] == "3Gi"
    assert pod["tolerations"][0]["key"] == "example.com/gpu"
    assert ("GPUPolicy", "default") not in objects
