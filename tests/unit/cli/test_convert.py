"""Every field of a vendor's settings is carried over, or named with a reason."""

import copy
import json
import re

import pytest
import yaml
from typer.testing import CliRunner

from gpusteward.cli import inputs
from gpusteward.cli.app import build
from tests.support import CHECKOUT, gpusteward, real_file

REAL = (
    "nvidia-clusterpolicy.yaml",
    "nvidia-helm-values.yaml",
    "amd-deviceconfig.yaml",
    "intel-gpudeviceplugin.yaml",
)


class Converted:
    def __init__(self, *documents, args=(), code=0):
        text = "".join(f"---\n{document}\n" for document in documents)
        result = CliRunner().invoke(
            build(), ["convert", *map(str, args)], text, catch_exceptions=False
        )
        assert result.exit_code == code, result.stderr
        self.text, self.report = result.stdout, result.stderr
        self.objects = {
            (item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(self.text)
        }
        self.policy = self.objects.get(("GPUPolicy", "default"), {}).get("spec")
        if code == 0:
            assert inputs.load(self.text.encode(), inputs.InputFiles()).respelled == []

    def rules(self, profile):
        return self.objects["GPUProfile", profile]["spec"]["gpus"]

    def reported(self, verdict):
        lines = re.findall(rf"(?m)^  {verdict}: (.*?): ", self.report)
        return {name for line in lines for name in line.split(", ")}


def custom(kind, spec, name="mine", group="nvidia.com"):
    return json.dumps(
        {"apiVersion": f"{group}/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
    )


def leaves(value, path=()):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, (*path, key))
    elif value not in (None, "", []):
        yield path


def without(document, path):
    document = parent = copy.deepcopy(document)
    for key in path[:-1]:
        parent = parent[key]
    del parent[path[-1]]
    return document


@pytest.mark.parametrize("name", REAL)
def test_each_field_of_a_real_file_is_reported_or_shows_in_the_result(name):
    document = yaml.safe_load(real_file(name).read_text())
    whole = Converted(json.dumps(document))
    assert "knows no such field" not in whole.report
    assert "cannot run" not in whole.report
    reported = whole.reported("not needed") | whole.reported("not supported")
    # The vendor's default is the same, so their absence changes nothing.
    implied = ("enabled", "mig.strategy", "metricsExporter.port")
    for path in leaves(document):
        if path[0] in ("apiVersion", "kind", "metadata"):
            continue
        if not reported & {".".join(path[:end]) for end in range(1, len(path) + 1)}:
            changes = Converted(json.dumps(without(document, path))).text != whole.text
            assert changes or ".".join(path).endswith(implied), path


def test_every_override_of_an_operand_is_carried():
    overrides = {
        "repository": "mirror.example/nv",
        "image": "own",
        "version": "2.10",
        "imagePullPolicy": "Always",
        "imagePullSecrets": ["pull"],
        "resources": {"limits": {"memory": "1Gi"}, "requests": {"cpu": "0.5"}},
        "args": ["--debug"],
        "env": [{"name": "ON", "value": "true"}],
    }
    sections = {
        "driver": "nvidia-driver",
        "vgpuManager": "nvidia-vgpu-manager",
        "toolkit": "nvidia-container-toolkit",
        "dcgmExporter": "dcgm-exporter",
        "vgpuDeviceManager": "vgpu-device-manager",
    }
    spec = {section: overrides | {"enabled": True} for section in sections}
    spec["vgpuDeviceManager"]["config"] = config = {"name": "layouts", "default": "A10-4Q"}
    spec["sandboxWorkloads"] = {"enabled": True, "defaultWorkload": "vm-vgpu"}
    converted = Converted(custom("ClusterPolicy", spec))
    for section, name in sections.items():
        assert spec[section].items() <= converted.policy["operands"][name].items()
    assert converted.policy["operands"]["nvidia-driver"]["osSuffix"] is True
    assert (converted.policy["nvidia"]["vgpuConfig"], converted.policy["defaultMode"]) == (
        config,
        "vm-vgpu",
    )
    assert "Copy ConfigMap layouts" in converted.report
    assert "Copy Secret pull" in converted.report


def test_partial_helm_values_get_the_charts_defaults_and_their_config_map():
    converted = Converted(
        """
USER-SUPPLIED VALUES:
driver: {enabled: false}
gds: {enabled: true}
toolkit: {instalDir: /opt}
devicePlugin:
  env: [{name: SECRET_KNOB, value: "1"}]
  config:
    create: true
    name: sharing
    default: any
    data:
      any: "sharing: {mps: {resources: [{name: nvidia.com/gpu, replicas: 4}]}}"
""",
        args=["--namespace=gpu"],
    )
    enabled = {name for name, spec in converted.policy["operands"].items() if spec["enabled"]}
    assert enabled == {"nvidia-container-toolkit", "dcgm-exporter", "nvidia-mps-control-daemon"}
    assert converted.policy["nvidia"] == {
        "migStrategy": "single",
        "pluginConfig": {"name": "sharing", "default": "any"},
    }
    assert converted.objects["ConfigMap", "sharing"]["metadata"]["namespace"] == "gpu"
    assert converted.rules("sharing-any")[0]["replicas"] == 4
    assert converted.reported("not supported") == {"gds", "toolkit", "devicePlugin.env"}
    assert "SECRET_KNOB" in converted.report


def test_a_driver_without_a_version_is_never_given_one():
    converted = Converted("mig: {strategy: mixed}")
    assert converted.policy["operands"]["nvidia-driver"] == {"enabled": True}
    assert "Mend operands.nvidia-driver, which cannot run: no image" in converted.report


def test_one_nvidia_driver_replaces_the_policys_and_another_is_reported():
    pools = {"driver": {"useNvidiaDriverCRD": True, "version": "550.1"}}
    items = [
        json.loads(text)
        for text in (
            custom("ClusterPolicy", pools),
            custom("NVIDIADriver", {"version": "535", "usePrecompiled": True}, "old"),
            custom(
                "NVIDIADriver",
                {"version": "580.2", "default": True, "nodeAffinity": {"a": "b"}},
                "x",
            ),
            custom("Secret", {"password": "hunter2"}),
        )
    ]
    converted = Converted(yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": items}))
    driver = converted.policy["operands"]["nvidia-driver"]
    assert driver == {"enabled": True, "version": "580.2", "osSuffix": True}
    assert converted.reported("not supported") == {"spec", "spec.nodeAffinity", "all of it"}
    assert "hunter2" not in converted.text + converted.report


def test_an_old_toolkit_in_a_mirror_gives_way_to_one_that_leaves_the_runtime_alone():
    env = [{"name": "CONTAINERD_SET_AS_DEFAULT", "value": "true"}, {"name": "A", "value": "b"}]
    toolkit = {"repository": "my.example/k8s", "version": "v1.17.8-ubuntu20.04", "env": env}
    converted = Converted(json.dumps({"toolkit": toolkit}))
    carried = converted.policy["operands"]["nvidia-container-toolkit"]
    assert (carried["env"], carried["repository"]) == (env[1:], "my.example/k8s")
    assert f"has the version {carried['version']}" in converted.report
    assert (converted.reported("not supported"), converted.reported("not needed")) == (
        {"toolkit.version"},
        {"toolkit.env"},
    )


@pytest.mark.parametrize(
    ("values", "lost"),
    [
        ("migManager: {enabled: false}", "migManager"),
        ("devicePlugin: {env: [{name: DEVICE_ID_STRATEGY, value: index}]}", "devicePlugin"),
        ("dcgmExporter: {config: {default: a}}", "dcgmExporter"),
        (
            "driver: {upgradePolicy: {maxParallelUpgrades: 20, maxUnavailable: 25%}}",
            "driver.upgradePolicy.maxUnavailable",
        ),
        ("USER-SUPPLIED VALUES:\nnull", None),
    ],
)
def test_what_would_behave_otherwise_is_called_unsupported(tmp_path, values, lost):
    (tmp_path / "values").write_text(values)
    assert Converted(args=[tmp_path / "values"]).reported("not supported") == {lost} - {None}


@pytest.mark.parametrize(
    ("upgrades", "disruption"),
    [
        ("waitForCompletion: {podSelector: app=train}", {"jobs": "Wait"}),
        ("gpuPodDeletion: {deleteEmptyDir: true}", {"localData": "Evict"}),
        ("podDeletion: {deleteEmptyDir: true}", {"localData": "Evict"}),
        ("drain: {enable: true, deleteEmptyDir: true}", {"localData": "Evict"}),
        ("drain: {deleteEmptyDir: true}", None),
        ("autoUpgrade: false, gpuPodDeletion: {deleteEmptyDir: true}", None),
        ("gpuPodDeletion: {deleteEmptyDir: false}", None),
    ],
)
def test_work_is_lost_only_where_nvidias_operator_was_told_to_lose_it(upgrades, disruption):
    converted = Converted(f"driver: {{upgradePolicy: {{{upgrades}}}}}")
    assert converted.policy.get("disruption") == disruption


def test_a_limit_on_the_wait_for_jobs_is_called_unsupported():
    wait = "waitForCompletion: {podSelector: app=train, timeoutSeconds: 600}"
    converted = Converted(f"driver: {{upgradePolicy: {{{wait}}}}}")
    assert converted.reported("not supported") == {
        "driver.upgradePolicy.waitForCompletion.timeoutSeconds"
    }


def test_a_config_map_that_nothing_names_is_not_put_to_use():
    def config_map(name, replicas):
        text = f"sharing: {{timeSlicing: {{resources: [{{name: gpu, replicas: {replicas}}}]}}}}"
        kind = {"apiVersion": "v1", "kind": "ConfigMap"}
        return json.dumps(kind | {"metadata": {"name": name}, "data": {"any": text}})

    converted = Converted(
        custom("ClusterPolicy", {}), config_map("old", 2), config_map("stale", -1)
    )
    assert converted.objects.keys() == {("GPUPolicy", "default"), ("GPUProfile", "sharing-any")}
    assert "nvidia" not in converted.policy
    assert "nothing uses it, and it is flawed" in converted.report


@pytest.mark.parametrize(
    "selector", [{"node-role.kubernetes.io/media": ""}, {"kubernetes.io/role": "a"}]
)
def test_a_pools_selector_is_never_widened(selector):
    converted = Converted(custom("GpuDevicePlugin", {"sharedDevNum": 2, "nodeSelector": selector}))
    assert converted.policy["nodeSelector"] == selector


def test_two_vendors_that_disagree_are_told_which_won():
    amd = {"driver": {"enable": True, "upgradePolicy": {"maxParallelUpgrades": 3}}}
    nvidia = {"driver": {"upgradePolicy": {"maxParallelUpgrades": 0, "maxUnavailable": "25%"}}}
    converted = Converted(custom("DeviceConfig", amd), custom("ClusterPolicy", nvidia))
    assert converted.policy["disruption"] == {"maxUnavailable": "25%"}
    assert "upgradePolicy.maxUnavailable of ClusterPolicy mine sets it" in converted.report


def test_a_device_config_brings_its_naming_its_mode_and_its_selector():
    spec = {
        "driver": {"driverType": "pf-passthrough"},
        "devicePlugin": {"devicePluginArguments": {"resource_naming_strategy": "mixed"}},
        "configManager": {"enable": True, "config": {"name": "parts"}},
        "selector": {"example.com/pool": "a"},
    }
    converted = Converted(custom("DeviceConfig", spec))
    assert converted.policy == {
        "amd": {"partitionConfig": {"name": "parts"}, "resourceNaming": "mixed"},
        "defaultProfile": "converted",
        "nodeSelector": {"example.com/pool": "a"},
    }
    assert converted.rules("converted") == [{"select": {"vendor": "amd"}, "mode": "vm-passthrough"}]


@pytest.mark.parametrize(
    "args",
    [
        ["-shared-dev-num=50", "-enable-monitoring", "-sriov-report=pf", "-deny-ids=0x1e30"],
        [
            "--shared-dev-num",
            "50",
            "-sriov-report pf",
            "-deny-ids",
            "0x1e30",
            "-enable-monitoring=1",
        ],
    ],
)
def test_intels_daemon_set_is_read_from_its_flags(args):
    plugin = {"name": "p", "image": "intel/intel-gpu-plugin:0.36.0", "args": [*args, "-wsl"]}
    converted = Converted(custom("DaemonSet", {"template": {"spec": {"containers": [plugin]}}}))
    intel = {"monitoring": "single", "nodeAnnotation": True, "sriovReport": "pf"}
    assert converted.policy == {"defaultProfile": "converted", "intel": intel}
    assert converted.rules("converted") == [
        {"select": {"vendor": "intel", "deviceID": ["1e30"]}, "exclude": True},
        {"select": {"vendor": "intel"}, "replicas": 50},
    ]
    assert "'1e30'" in converted.text  # which kubectl would take for a number
    assert converted.reported("not supported") == {"-wsl"}


def test_each_of_several_intel_plugins_gets_a_profile_for_its_nodes():
    converted = Converted(
        *(
            custom("GpuDevicePlugin", {"sharedDevNum": n, "nodeSelector": {"pool": name}}, name)
            for name, n in (("a", 2), ("b", 8))
        )
    )
    assert (converted.policy, converted.rules("intel-b")[0]["replicas"]) == ({}, 8)
    assert "--selector 'pool=b' gpusteward.io/profile=intel-b" in converted.report


@pytest.mark.parametrize("example", ["mig", "vgpu", "sharing", "partition"])
def test_a_config_alone_gives_profiles_and_no_policy(example):
    converted = Converted(args=[CHECKOUT / f"examples/{example}-configmap.yaml"])
    assert {kind for kind, _ in converted.objects} == {"GPUProfile"}


def test_amds_groups_become_indexes_unless_they_count_from_the_end():
    cpx, spx = ({"computePartition": mode, "memoryPartition": "NPS1"} for mode in ("CPX", "SPX"))
    two = cpx | {"numGPUsAssigned": 2}
    profiles = {
        "a_b": {"skippedGPUs": {"ids": [1]}, "profiles": [two, spx]},
        "z": {"profiles": [spx, two]},
    }
    converted = Converted(json.dumps({"gpu-config-profiles": profiles}))
    assert [
        (item["select"].get("index"), item.get("partition", {}).get("compute"))
        for item in converted.rules("amd-a-b")
    ] == [
        ([1], None),
        ([0, 2], "CPX"),
        (None, "SPX"),
    ]
    assert converted.reported("not supported") == {"z"}


def test_the_vendors_default_configs_convert_whole():
    names = ("nvidia-mig-configmap.yaml", "nvidia-vgpu-configmap.yaml", "amd-dcm-config.json")
    converted = Converted(args=[real_file(name) for name in (REAL[0], *names)])
    assert converted.reported("not supported") == set()
    assert converted.rules("mig-all-1g.10gb")
    assert converted.rules("vgpu-a10-4q")[0]["vgpu"] == {"A10-4Q": 6}
    for vendor, setting in (
        ("nvidia", "migConfig"),
        ("nvidia", "vgpuConfig"),
        ("amd", "partitionConfig"),
    ):
        assert ("ConfigMap", converted.policy[vendor][setting]["name"]) in converted.objects


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_gives_the_same(tmp_path, encoding):
    text = "driver:\n  enabled: 'True'\n  version: 580.10\nmig:\n  strategy: Mixed\n"
    (tmp_path / "v").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    clean = Converted(
        '{"driver": {"enabled": true, "version": "580.10"}, "mig": {"strategy": "mixed"}}'
    )
    assert Converted(args=[tmp_path / "v"]).text == clean.text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "it holds nothing"),
        ("gfd: {enabled: true}\nconfig: {map: {}}", "the device plugin's chart"),
        ("replicas: 3", "is none of these"),
        ("driver: yes", "driver must be a map"),
        ("mig: {strategy: both}", "mig.strategy is 'both'; valid: auto, mixed, none, single"),
        ("driver: {env: [{nam: A}]}", "unknown field driver.env[0].nam"),
        (custom("GpuDevicePlugin", {"sharedDevNum": 999}), "spec.sharedDevNum must be"),
        (custom("ClusterPolicy", {}, group="kyverno.io"), "found nothing to convert"),
    ],
)
def test_bad_input_gives_no_objects_and_names_the_field(text, words):
    converted = Converted(text, code=2)
    assert (converted.text, words in converted.report) == ("", True), converted.report


def test_standard_input_is_read_only_once():
    result = gpusteward("convert", "-", "-")
    assert (result.returncode, "only once" in result.stderr) == (2, True)
