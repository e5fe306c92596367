"""What the renderer makes of entry setting."""

import msgspec
import pytest
import yaml

from gpusteward.api.labels import CHANGING_TAINT, COMPONENT_LABEL
from gpusteward.api.paths import DRIVER_READY_FOLDER
from gpusteward.api.policy import PolicySpec
from gpusteward.controller.operands.agent import AgentSettings, Gate
from gpusteward.controller.operands.render import REVISION, Renderer, enabled_operands
from gpusteward.vendors.common.pod_templates import OperandError
from gpusteward.vendors.nvidia import vgpu_boards
from gpusteward.vendors.registry import BUILT_IN_OPERANDS
from tests.support import real_file

DRIVER, DCGM, VGPU = "nvidia-driver", "dcgm-exporter", "vgpu-device-manager"
DIGEST = "sha256:" + "a" * 64
SOME_IMAGE = {"image": "r.example/any:1"}
CHART = AgentSettings("r.example/team/gpusteward:1", "Never", ("chart",), "high", {"limits": {}})
GATE = Gate("r.example/gate:1", "Always", ("gate",), {"limits": {"cpu": "1"}})
TEMPLATE = {
    "metadata": {"labels": {"own": "yes"}},
    "spec": {
        "nodeSelector": {"pool": "a"},
        "initContainers": [{"name": "first", "image": "busybox"}],
        "containers": [
            {
                "name": "main",
                "image": "r.example:5000/team/mine:1",
                "args": ["old"],
                "env": [{"name": "A", "value": "1"}, {"name": "B", "value": "$(A)"}],
            },
            {"name": "side", "image": "quay.io/x/side:2"},
        ],
    },
}
EVERY = [*BUILT_IN_OPERANDS, "mine", "agent"]


def daemon_set(name, given=None, environ=None, **spec):
    if name == "agent":
        policy = msgspec.convert({"agent": given or {}, **spec}, PolicySpec)
        return Renderer(policy, environ or {}).agent(CHART, "info")
    operand = {"enabled": True} | ({} if name in BUILT_IN_OPERANDS else {"template": TEMPLATE})
    policy = msgspec.convert({"operands": {name: operand | (given or {})}, **spec}, PolicySpec)
    return Renderer(policy, environ or {}).operand(enabled_operands(policy)[name], GATE)


def pod(*args, **spec):
    return daemon_set(*args, **spec)["spec"]["template"]["spec"]


def main(*args, **spec):
    return pod(*args, **spec)["containers"][0]


def by_name(entries):
    return {entry["name"]: entry for entry in entries}


def test_nothing_runs_until_it_is_enabled():
    assert list(BUILT_IN_OPERANDS) == [
        *("nvidia-driver", "nvidia-vgpu-manager", "nvidia-container-toolkit", "dcgm-exporter"),
        *("amd-metrics-exporter", "vgpu-device-manager", "nvidia-mps-control-daemon"),
    ]
    assert enabled_operands(msgspec.convert({"operands": {DRIVER: SOME_IMAGE}}, PolicySpec)) == {}


ENVIRON = {"DRIVER_IMAGE": "env.example/driver:9", "MINE_IMAGE": "env.example/mine:9"}
IMAGES = {
    "all three": (DRIVER, {"repository": "r.io/a/", "image": "b", "version": "1"}, "r.io/a/b:1"),
    "a digest": (DRIVER, {"version": DIGEST}, f"nvcr.io/nvidia/driver@{DIGEST}"),
    "a tag, as written": (DRIVER, {"version": "5-rhel9"}, "nvcr.io/nvidia/driver:5-rhel9"),
    "image alone": (DRIVER, {"image": "localhost:5000/d:2"}, "localhost:5000/d:2"),
    "a whole name and a version": (DRIVER, {"image": "r.io/d", "version": "2"}, "r.io/d:2"),
    "the environment": (DRIVER, {}, "env.example/driver:9"),
    "defaults spelt out": (
        DRIVER,
        {"repository": "nvcr.io/nvidia", "image": "driver", "version": ""},
        "env.example/driver:9",
    ),
    "a pinned default": (VGPU, {}, "nvcr.io/nvidia/cloud-native/vgpu-device-manager:v0.5.0"),
    "a template's, by the environment": ("mine", {}, "env.example/mine:9"),
    "a template's, in another version": ("mine", {"version": "2"}, "r.example:5000/team/mine:2"),
    "a template's": ("yours", {}, "r.example:5000/team/mine:1"),
    "the chart's": ("agent", {}, "r.example/team/gpusteward:1"),
    "the chart's, in another version": ("agent", {"version": "2"}, "r.example/team/gpusteward:2"),
}


@pytest.mark.parametrize(("name", "given", "expected"), IMAGES.values(), ids=list(IMAGES))
def test_image(name, given, expected):
    assert main(name, given, ENVIRON)["image"] == expected


@pytest.mark.parametrize(
    ("name", "given", "words"),
    [
        (DRIVER, {}, "set version.*DRIVER_IMAGE"),
        (DCGM, {"repository": "r.io"}, "version is not"),
        (DCGM, {"repository": "r.io", "image": "x"}, "version is not"),
        ("nvidia-vgpu-manager", {"version": "1"}, "repository is not"),
        (DRIVER, {"version": "sha256:short"}, "not a valid image"),
        (DRIVER, {"image": "r.io/Upper:1"}, "not a valid image"),
        (DRIVER, {"image": "https://r.io/d:1"}, "not a valid image"),
        ("agent", {"image": "r.io/d:1 "}, "not a valid image"),
        ("mine", {"template": {"spec": {"containers": [{"name": "a"}]}}}, "no image"),
        ("mine", {"template": {"spec": {"containers": []}}}, r"template: .*spec.containers"),
        ("mine", {"template": {"containers": []}}, "template: .*`spec`"),
        ("mine", {"template": TEMPLATE | {"metadata": None}}, "template: .*metadata"),
    ],
)
def test_what_cannot_work_says_why(name, given, words):
    with pytest.raises(OperandError, match=words):
        daemon_set(name, given)


def test_one_registry_serves_every_image_whose_place_is_not_spelt_out():
    mirror = {"operandDefaults": {"registry": "m.io/gpu"}}
    mine = pod("mine", {"role": "Independent"}, **mirror)
    assert [entry["image"] for entry in mine["containers"] + mine["initContainers"]] == [
        "m.io/gpu/team/mine:1",
        "m.io/gpu/x/side:2",
        "m.io/gpu/busybox",
    ]
    assert main(DRIVER, {"version": "1"}, **mirror)["image"] == "m.io/gpu/nvidia/driver:1"
    assert main(DRIVER, {}, ENVIRON, **mirror)["image"] == "m.io/gpu/driver:9"
    assert main("agent", **mirror)["image"] == "m.io/gpu/team/gpusteward:1"
    own = {"repository": "r.io", "version": "1"}
    assert main(DRIVER, own, **mirror)["image"] == "r.io/driver:1"
    assert main("agent", operandDefaults={"registry": "r.example/team"})["image"] == CHART.image


@pytest.mark.parametrize("name", EVERY)
def test_everyone_takes_the_same_overrides(name):
    secret = {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
    resources = {"requests": {"memory": "1Gi"}}
    given = SOME_IMAGE | {
        "imagePullPolicy": "Always",
        "imagePullSecrets": ["own", "all"],
        "resources": resources,
        "args": ["--new"],
        "env": [secret],
        "tolerations": [{"key": "own", "operator": "Exists"}],
        "labels": {"a": "own"},
        "annotations": {"c": "own"},
        "priorityClassName": "own",
    }
    defaults = {
        "imagePullSecrets": ["all"],
        "tolerations": [{"key": "all", "value": "x", "effect": "NoExecute"}],
        "labels": {"a": "all", "b": "all"},
        "annotations": {"c": "all", "d": "all"},
        "priorityClassName": "all",
    }
    template = daemon_set(name, given, operandDefaults=defaults)["spec"]["template"]
    spec, first = template["spec"], template["spec"]["containers"][0]
    assert (first["image"], first["imagePullPolicy"]) == (SOME_IMAGE["image"], "Always")
    assert (first["args"][-1], first["env"].count(secret)) == ("--new", 1)
    assert all(entry["resources"] == resources for entry in spec["containers"])
    secrets = [entry["name"] for entry in spec["imagePullSecrets"]]
    assert (secrets.count("own"), secrets.count("all")) == (1, 1)
    assert given["tolerations"][0] in spec["tolerations"]
    assert defaults["tolerations"][0] not in spec["tolerations"]
    labels = {"a": "own", "b": "all", COMPONENT_LABEL: name}
    assert template["metadata"]["labels"].items() >= labels.items()
    assert template["metadata"]["annotations"].items() >= {"c": "own", "d": "all"}.items()
    assert spec["priorityClassName"] == "own"

    plain = pod(name, SOME_IMAGE, operandDefaults=defaults)
    assert plain["priorityClassName"] == "all"
    assert defaults["tolerations"][0] in plain["tolerations"]


def test_args_and_env_reach_the_main_container_only():
    given = {"args": ["new"], "env": [{"name": "C", "value": "3"}, {"name": "A", "value": "2"}]}
    first, side = pod("mine", given)["containers"]
    assert first["args"] == ["new"]
    assert [tuple(entry.values()) for entry in first["env"]] == [
        ("A", "2"),
        ("B", "$(A)"),
        ("C", "3"),
    ]
    assert side == TEMPLATE["spec"]["containers"][1]
    assert main("mine")["args"] == ["old"]


def test_the_agent_keeps_the_charts_values_and_its_paths():
    spec = pod("agent", {"args": ["--log-level=debug"]})
    (agent,) = spec["containers"]
    assert agent["args"][:2] == ["agent", "--root=/host"]
    assert (agent["imagePullPolicy"], agent["resources"]) == ("Never", CHART.resources)
    assert (spec["priorityClassName"], spec["imagePullSecrets"]) == ("high", [{"name": "chart"}])


def rolling(most):
    return {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": most}}


ON_DELETE = {"type": "OnDelete"}


@pytest.mark.parametrize(
    ("name", "given", "default", "expected"),
    [
        (DCGM, {}, None, rolling(1)),
        ("agent", {}, None, rolling("10%")),
        (DCGM, {}, ON_DELETE, ON_DELETE),
        ("agent", {"updateStrategy": rolling(3)}, ON_DELETE, rolling(3)),
        (DRIVER, {}, rolling(3), ON_DELETE),
        ("nvidia-vgpu-manager", {}, None, ON_DELETE),
        ("mine", {"role": "Driver"}, rolling(3), ON_DELETE),
    ],
)
def test_update_strategy(name, given, default, expected):
    made = daemon_set(name, SOME_IMAGE | given, operandDefaults={"updateStrategy": default})
    assert made["spec"]["updateStrategy"] == expected


REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def required_labels(spec):
    """Return the labels that a node needs, for entry of the pod's alternatives."""
    terms = spec["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
    return [[expression["key"] for expression in term["matchExpressions"]] for term in terms]


def test_a_users_driver_keeps_its_own_affinity_and_a_malformed_one_is_named():
    def driver(terms):
        affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}
        template = {"spec": TEMPLATE["spec"] | {"affinity": affinity}}
        return pod("mine", {"role": "Driver", "template": template})

    spec = driver([{"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in "xy"])
    ours = ("gpusteward.io/deploy.mine", "gpusteward.io/keep.mine")
    assert required_labels(spec) == [[own, label] for own in "xy" for label in ours]
    assert spec["nodeSelector"] == {"pool": "a"}
    with pytest.raises(OperandError, match="nodeSelectorTerms"):
        driver("x")


@pytest.mark.parametrize("name", [*BUILT_IN_OPERANDS, "mine"])
def test_an_operand_follows_its_label_and_tolerates_our_taints(name):
    spec = pod(name, SOME_IMAGE, validation={"taintKey": "example.com/new"})
    deploy, keep = (f"gpusteward.io/{word}.{name}" for word in ("deploy", "keep"))
    if name in BUILT_IN_OPERANDS and BUILT_IN_OPERANDS[name].use.is_needed_by_pods:
        assert (spec["nodeSelector"], required_labels(spec)) == ({}, [[deploy], [keep]])
    else:
        assert (spec["nodeSelector"][deploy], "affinity" in spec) == ("true", False)
    tolerated = {entry["key"] for entry in spec["tolerations"]}
    assert tolerated == {CHANGING_TAINT, "example.com/new", "nvidia.com/gpu"}


def test_the_gate_comes_first_and_follows_the_agent():
    given = {"vendors": ["amd", "intel"], "resources": {"limits": {"cpu": 9}}}
    spec = pod("mine", given, hostPaths={"rootFS": "/mnt"})
    gate, own = spec["initContainers"]
    assert gate["args"] == ["gate", "amd", "intel"]
    assert (gate["image"], gate["imagePullPolicy"]) == (GATE.image, GATE.pull_policy)
    assert (gate["resources"], own["resources"]) == (GATE.resources, given["resources"])
    assert {"name": "gate"} in spec["imagePullSecrets"]
    (mount,) = gate["volumeMounts"]
    assert DRIVER_READY_FOLDER.startswith(mount["mountPath"])
    assert (
        by_name(spec["volumes"])[mount["name"]]["hostPath"]["path"] == f"/mnt{mount['mountPath']}"
    )


def test_only_a_drivers_clients_are_gated():
    gated = {name for name in BUILT_IN_OPERANDS if "initContainers" in pod(name, SOME_IMAGE)}
    assert gated == set(BUILT_IN_OPERANDS) - {
        DRIVER,
        "nvidia-vgpu-manager",
        "nvidia-mps-control-daemon",
    }
    assert len(pod("mine", {"role": "Independent"})["initContainers"]) == 1


@pytest.mark.parametrize("name", BUILT_IN_OPERANDS)
def test_host_paths_follow_the_policy(name):
    spec = pod(name, SOME_IMAGE, hostPaths={"rootFS": "/mnt/", "kubeletRoot": "/kubelet"})
    paths = {entry["hostPath"]["path"] for entry in spec["volumes"] if "hostPath" in entry}
    assert paths
    assert {path for path in paths if not path.startswith("/mnt/")} <= {"/kubelet/pod-resources"}


def test_a_driver_root_that_the_driver_cannot_use_is_refused():
    moved = {"hostPaths": {"driverRoot": "/opt/driver"}}
    with pytest.raises(OperandError, match="driverRoot must be /run/nvidia/driver"):
        daemon_set(DRIVER, SOME_IMAGE, **moved)
    assert (
        by_name(pod(DCGM, **moved)["volumes"])["driver-root"]["hostPath"]["path"] == "/opt/driver"
    )


SHARED = {"vgpuConfig": {"name": "shared", "default": "A10-4Q"}}
OWN_VARIABLE = {"env": [{"name": "DEFAULT_VGPU_CONFIG", "value": "lost"}]}


@pytest.mark.parametrize(
    ("given", "nvidia", "expected"),
    [
        ({}, {}, ("default-vgpu-devices-config", "default")),
        ({"config": {"name": "own"}}, {}, ("own", "default")),
        ({"config": {"default": "T4-1Q"}} | OWN_VARIABLE, {}, (vgpu_boards.CONFIG_MAP, "T4-1Q")),
        ({}, SHARED, ("shared", "A10-4Q")),
        ({"config": {"name": "own", "default": "x"}}, SHARED, ("own", "x")),
    ],
)
def test_the_vgpu_config(given, nvidia, expected):
    spec = pod(VGPU, given, nvidia=nvidia)
    (container,) = spec["containers"]
    env = {entry["name"]: entry.get("value") for entry in container["env"]}
    volume = by_name(spec["volumes"])["vgpu-config"]
    assert (volume["configMap"]["name"], env["DEFAULT_VGPU_CONFIG"]) == expected
    folder = by_name(container["volumeMounts"])["vgpu-config"]["mountPath"]
    assert env["CONFIG_FILE"] == f"{folder}/config.yaml"


def test_an_exporters_config_is_one_key_shown_as_the_file_that_it_reads():
    spec = pod(DCGM, {"config": {"name": "metrics", "default": "few.csv"}})
    (container,) = spec["containers"]
    mount = by_name(container["volumeMounts"])["metrics-config"]
    assert by_name(spec["volumes"])["metrics-config"]["configMap"] == {
        "name": "metrics",
        "items": [{"key": "few.csv", "path": mount["subPath"]}],
    }
    assert by_name(container["env"])["DCGM_EXPORTER_COLLECTORS"]["value"] == mount["mountPath"]
    assert "metrics-config" not in by_name(pod(DCGM)["volumes"])


def test_a_users_config_volume_is_repointed_or_added():
    given = {"config": {"name": "mine", "default": "fast"}, "role": "Independent"}
    added = pod("mine", given)
    assert added["volumes"] == [{"name": "config", "configMap": {"name": "mine"}}]
    assert added["containers"][0]["volumeMounts"][0]["mountPath"] == "/config"
    assert by_name(added["containers"][0]["env"])["DEFAULT_CONFIG"]["value"] == "fast"

    volume = {"name": "config", "configMap": {"name": "old", "defaultMode": 0o755}}
    repointed = pod(
        "mine", given | {"template": {"spec": TEMPLATE["spec"] | {"volumes": [volume]}}}
    )
    assert repointed["volumes"][0]["configMap"] == {"name": "mine", "defaultMode": 0o755}
    assert "volumeMounts" not in repointed["containers"][0]


def test_the_revision_changes_with_the_template_alone():
    def revision(given):
        return daemon_set(DCGM, given)["spec"]["template"]["metadata"]["annotations"][REVISION]

    assert revision({}) == revision({"updateStrategy": ON_DELETE}) != revision({"args": ["-v"]})


def test_the_generated_vgpu_config():
    configs = yaml.safe_load(vgpu_boards.default_config())["vgpu-configs"]
    assert configs["A10-4Q"] == [{"devices": "all", "vgpu-devices": {"A10-4Q": 6}}]
    assert configs["L40S-1Q"][0]["vgpu-devices"] == {"L40S-1Q": 32}
    t4 = {"device-filter": "0x1EB810DE", "devices": "all", "vgpu-devices": {"T4-8Q": 2}}
    assert t4 in configs["default"]


def test_the_generated_vgpu_config_agrees_with_nvidias():
    text = yaml.safe_load(real_file("nvidia-vgpu-configmap.yaml").read_text())["data"][
        "config.yaml"
    ]
    theirs = yaml.safe_load(text)["vgpu-configs"]
    ours = yaml.safe_load(vgpu_boards.default_config())["vgpu-configs"]
    assert [entry for entry in ours.pop("default") if entry not in theirs["default"]] == []
    assert ours == {name: theirs.get(name) for name in ours}
