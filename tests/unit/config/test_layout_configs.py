"""mig-parted's file, the device config manager's, and the device plugin's."""

import json

import pytest
import yaml

from gpusteward.api.desired_config import SharedResource
from gpusteward.api.layouts import Mig, Partition, PartitionGroup
from gpusteward.api.profile import Rule, Selector
from gpusteward.config import formats
from gpusteward.config.errors import ConfigError
from gpusteward.vendors.amd import configs
from gpusteward.vendors.amd.config_format import PARTITIONS
from gpusteward.vendors.nvidia.configs import device_plugin, mig_parted
from tests.support import real_file

MIG = """\
version: v1
mig-configs:
  mine:
    - devices: all
      mig-enabled: false
    - device-filter: "0x20B010DE"
      devices: [1]
      mig-enabled: true
      mig-devices: {"1g.5gb+me": 1, 3g.20gb: 1, 2g.10gb: 0}
"""
MIG_RULES = (
    Rule(
        Selector("nvidia", (1,), device_id=("20b0",)),
        mig=Mig(devices={"1g.5gb+me": 1, "3g.20gb": 1}),
    ),
    Rule(Selector("nvidia"), mig=Mig(enabled=False)),
)


def wrapped(text, key="config.yaml"):
    return yaml.safe_dump({"apiVersion": "v1", "kind": "ConfigMap", "data": {key: text}})


MIG_FORMS = {
    "clean": MIG,
    "no quotes": MIG.replace('"', ""),
    "all in quotes": MIG.replace("true", '"true"').replace(": 1", ": '1'").replace("[1]", "['1']"),
    "other case": MIG.replace("0x20B010DE", "0X20b010de").replace("3g.20gb", "3G.20GB"),
    "an id turned into a number": json.dumps(yaml.safe_load(MIG.replace('"', ""))),
    "in a ConfigMap": wrapped(MIG),
    "under its file's name": wrapped(MIG, "mig.yml"),
}


@pytest.mark.parametrize("text", MIG_FORMS.values(), ids=list(MIG_FORMS))
def test_the_last_mig_entry_becomes_the_first_rule(text):
    assert mig_parted.load(text) == {"mine": MIG_RULES}


def test_the_configs_of_several_documents_are_joined():
    assert list(mig_parted.load(f"{MIG}---\n{MIG.replace('mine', 'yours')}")) == ["mine", "yours"]


MIG_REFUSALS = {
    f"{MIG}---\n{MIG}": "mig-configs.mine is given twice",
    MIG.replace("mig-devices", "migDevices"): r"mine\[1\].migDevices; did you mean mig-devices",
    MIG.replace("true", "false"): r"mine\[1\].mig-devices must be empty",
    MIG.replace("false", "true"): r"mine\[0\].mig-devices must be .* {} for none",
    MIG.replace("true", "1"): "mig-enabled must be true or false",
    MIG.replace("3g.20gb", "3g20g"): r"did you mean 3g.20gb\?",
    MIG.replace("+me", ".me"): r"did you mean 1g.5gb\+me\?",
    MIG.replace("2g.10gb", "3G.20gb"): "has 3g.20gb twice",
    MIG.replace(": 1,", ": 9,"): "from 0 to 8, but is 9",
    MIG.replace("[1]", "[1, 1]"): "devices has 1 twice",
    MIG.replace("[1]", "[010]"): r"devices\[0\] must be a whole number",
    MIG.replace("0x20B010DE", "20B0"): "followed by 10DE",
}


@pytest.mark.parametrize(("text", "message"), MIG_REFUSALS.items(), ids=list(MIG_REFUSALS.values()))
def test_a_flaw_in_a_mig_file_is_named(text, message):
    with pytest.raises(ConfigError, match=message):
        mig_parted.load(text)


DPX = {"computePartition": "DPX", "memoryPartition": "NPS1"}


def dcm(*groups, services=("gpuagent",), **more):
    profiles = {"mine": {"profiles": groups, **more}, "good": {"profiles": [DPX]}}
    text = json.dumps(
        {"gpu-config-profiles": profiles, "gpuClientSystemdServices": {"names": services}}
    )
    return formats.read(PARTITIONS, "ConfigMap c", {"config.json": text})


def test_amds_groups_skipped_gpus_and_services_are_read():
    first = {"computePartition": "cpx", "memoryPartition": "nps1", "numGPUsAssigned": "2"}
    source = dcm(first, DPX, services=["a", "b.service"], skippedGPUs={"ids": [3, "0"]})
    groups = PartitionGroup(Partition("CPX", "NPS1"), 2), PartitionGroup(Partition("DPX", "NPS1"))
    assert source.configs["mine"] == (groups, (0, 3))
    assert source.services == ("a.service", "b.service")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (dcm(DPX | {"computePartition": "DXP"}), "[0].computePartition must be one of SPX, DPX"),
        (dcm(DPX | {"numGpusAssigned": 1}), "did you mean numGPUsAssigned?"),
        (dcm(DPX | {"numGPUsAssigned": 0}), "numGPUsAssigned must be a whole number from 1"),
        (dcm(DPX, DPX), "only one group can leave out numGPUsAssigned"),
        (dcm(DPX, DPX | {"memoryPartition": "NPS2"}), "one memoryPartition, but has NPS1, NPS2"),
        (dcm(DPX, skippedGPUs=[1]), "skippedGPUs must be a map with ids"),
        (dcm(), "profiles must be a list of 1 to"),
    ],
)
def test_a_flawed_amd_profile_spoils_no_other(source, words):
    (flaw,) = source.flaws()
    assert words in flaw
    assert "ConfigMap c, key config.json: " in flaw
    assert "gpu-config-profiles.mine." in flaw
    assert source.configs["good"].groups


@pytest.mark.parametrize("name", ["--now", "a b", "a;b", "*", "", "a.socket"])
def test_only_a_services_own_name_will_do(name):
    assert "gpuClientSystemdServices.names[0]" in dcm(DPX, services=[name]).problem


def plugin(resources, strategy="timeSlicing", more=""):
    return device_plugin.load(
        f"version: v1\nsharing: {{{strategy}: {{{more}resources: [{resources}]}}}}"
    )


UUID = "GPU-b1028956-cfa2-0990-bf4a-5da9abb51763"


def test_each_strategy_has_its_own_default_for_larger_requests():
    def rule(*args):
        return plugin("{name: gpu, replicas: '4'}", *args).resources[0].rule

    sliced = Rule(
        Selector("nvidia"), replicas=4, sharing="time-slicing", fail_requests_greater_than_one=False
    )
    assert plugin("{name: gpu, replicas: 4}").resources == (
        SharedResource("nvidia.com/gpu", sliced),
    )
    assert (rule("mps").sharing, rule("mps").fail_requests_greater_than_one) == ("mps", True)
    assert rule("mps", "failRequestsGreaterThanOne: no, ").fail_requests_greater_than_one is False


def test_names_and_devices_are_honoured():
    config = plugin(
        f"{{name: gpu, replicas: 2, devices: ['3', {UUID.upper()}], rename: small}},"
        "{name: gpu, replicas: 3, devices: 2}, {name: MIG-1G.5GB, replicas: 4}",
        more="renameByDefault: true, ",
    )
    assert [(e.rule.select, e.rule.replicas, e.rule.resource_name) for e in config.resources] == [
        (Selector("nvidia", (3,)), 2, "nvidia.com/small"),
        (Selector("nvidia", uuid=(UUID,)), 2, "nvidia.com/small"),
        (Selector("nvidia", (0, 1)), 3, "nvidia.com/gpu.shared"),
        (Selector("nvidia"), 4, "nvidia.com/mig-1g.5gb.shared"),
    ]


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        ("{name: gpu, replicas: 1}", r"resources\[0\].replicas must be .* from 2 to 256"),
        ("{name: gpu, replica: 2}", "did you mean replicas"),
        ("{name: gpu, replicas: 2, renameByDefault: true}", r"field .*\[0\].renameByDefault"),
        ("{name: gpu, replicas: 2, rename: example.com/x}", "rename must be a resource's name"),
        ("{name: mig-1g.5gb+me, replicas: 2}", "did you mean nvidia.com/mig-1g.5gb.me"),
        ("{name: gpu, replicas: 2, devices: ['0:1']}", "MIG instances are chosen by"),
        ("{name: gpu, replicas: 2, devices: []}", "a list of 1 to"),
        ("{name: gpu, replicas: 2}, {name: gpu, replicas: 3}", r"that .*\[0\] already does"),
        ("", "resources must be a list of 1 to"),
    ],
)
def test_a_flaw_in_a_plugin_config_is_named(resources, message):
    with pytest.raises(ConfigError, match=message):
        plugin(resources)


def test_a_flag_is_used_or_noted_unless_it_changes_nothing():
    settings = device_plugin.load("""
        flags:
          migStrategy: Mixed
          failOnInitError: true
          gdsEnabled: false
          mofedEnabled: true
          mpsRoot: null
          plugin: {deviceIDStrategy: index, sharedDevicesAllocationPolicy: packed}
    """).settings
    assert (settings.naming, settings.allocation) == ("mixed", "packed")
    noted = [note.split()[0] for note in settings.notes]
    assert noted == ["flags.mofedEnabled", "flags.plugin.deviceIDStrategy"]
    with pytest.raises(ConfigError, match=r"unknown field flags\.sharing"):
        device_plugin.load("flags: {sharing: {}}")


def test_every_entry_of_nvidias_own_mig_file_loads():
    text = real_file("nvidia-mig-configmap.yaml").read_text()
    given = yaml.safe_load(yaml.safe_load(text)["data"]["config.yaml"])["mig-configs"]
    assert {
        name: [rule.mig.devices for rule in reversed(rules)]
        for name, rules in mig_parted.load(text).items()
    } == {
        name: [entry.get("mig-devices", {}) for entry in config] for name, config in given.items()
    }


def test_amds_own_file_gives_the_profiles_that_need_no_file():
    profiles = configs.load(real_file("amd-dcm-config.json").read_text())
    assert profiles == (configs.DEFAULTS, ("amd-metrics-exporter.service", "gpuagent.service"))
