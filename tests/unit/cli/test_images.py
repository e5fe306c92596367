"""`images` lists what the chart and the controller would have nodes pull."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from gpusteward.cli.app import build
from tests.artifacts import VERSION

OWN = f"registry.example.com/team/gpusteward:{VERSION}"
IMAGE = {"image": {"repository": "registry.example.com/team"}}
DRIVER = "nvcr.io/nvidia/driver"
MIRROR = "mirror.example.com:5000/gpu"


def values(registry="", **operands):
    enabled = {
        name.replace("_", "-"): {"enabled": True} | settings for name, settings in operands.items()
    }
    return IMAGE | {"policy": {"operands": enabled, "operandDefaults": {"registry": registry}}}


def policy(**operands):
    header = {"apiVersion": "gpusteward.io/v1alpha1", "kind": "GPUPolicy"}
    return header | {"metadata": {"name": "default"}, "spec": values(**operands)["policy"]}


COMPILED = values(nvidia_driver={"version": "580.82.07"})
PRECOMPILED = values(nvidia_driver={"version": "580", "usePrecompiled": True})


@pytest.fixture
def images(tmp_path):
    def run(*args):
        """A map among the arguments becomes a file."""
        words = []
        for number, arg in enumerate(args):
            if isinstance(arg, dict):
                (tmp_path / f"{number}.yaml").write_text(yaml.safe_dump(arg))
                arg = f"--filename={tmp_path}/{number}.yaml"
            words.append(arg)
        return CliRunner().invoke(build(), ["images", *words], catch_exceptions=False)

    return run


def lines(done):
    assert done.exit_code == 0, done.stderr
    return done.stdout.splitlines()


def test_only_what_is_enabled_is_listed_and_each_image_once(images):
    given = values(
        dcgm_exporter={"version": "4"},
        amd_metrics_exporter={"enabled": False},
        nvidia_mps_control_daemon={},
    )
    done = images(given)
    assert (lines(done), done.stderr) == ([OWN, "nvcr.io/nvidia/k8s/dcgm-exporter:4"], "")


@pytest.mark.parametrize(
    ("given", "flags", "tags"),
    [
        (
            COMPILED,
            ["--os=ubuntu24.04", "--os=rhel9.4"],
            ["580.82.07-ubuntu24.04", "580.82.07-rhel9"],
        ),
        (COMPILED, ["--os=Ubuntu 22.04.5 LTS", "--kernel=6.8"], ["580.82.07-ubuntu22.04"]),
        (
            PRECOMPILED,
            ["--os=ubuntu24.04", "--kernel=6.8.0-60-generic", "--kernel=6.14.0+nv"],
            ["580-6.8.0-60-generic-ubuntu24.04", "580-6.14.0_nv-ubuntu24.04"],
        ),
        (values(nvidia_driver={"version": "580.82.07-rhel9"}), [], ["580.82.07-rhel9"]),
    ],
)
def test_a_drivers_tag_follows_the_system(images, given, flags, tags):
    assert lines(images(given, *flags)) == [OWN, *(f"{DRIVER}:{tag}" for tag in tags)]


def test_a_driver_needs_none_of_its_config_maps_at_hand(images):
    named = {"config": {"name": "a"}, "certConfig": {"name": "b"}, "version": "580.82.07"}
    listed = lines(images(values(nvidia_driver=named), "--os=rhel9"))
    assert listed == [OWN, f"{DRIVER}:580.82.07-rhel9"]


def test_every_container_of_a_users_operand_counts(images):
    pod = {
        "containers": [{"name": "a", "image": "a:1"}, {"name": "b", "image": "x.example/b:1"}],
        "initContainers": [{"name": "c", "image": "x.example/c:1"}],
    }
    given = values(tool={"template": {"spec": pod}, "version": "2"})
    assert lines(images(given)) == [OWN, "a:2", "x.example/b:1", "x.example/c:1"]


def test_with_a_mirror_it_says_where_each_image_goes_and_which_do_not_move(images):
    given = values(
        MIRROR, nvidia_driver={"version": "580.82.07"}, dcgm_exporter={"image": "x.io/y:1"}
    )
    done = images(given, "--os=rhel9", "-o", "json")
    assert [tuple(image.values()) for image in json.loads(done.stdout)] == [
        (OWN, OWN, ["controller"]),
        (OWN, f"{MIRROR}/team/gpusteward:{VERSION}", ["agent", "dcgm-exporter"]),
        ("x.io/y:1", "x.io/y:1", ["dcgm-exporter"]),
        (f"{DRIVER}:580.82.07-rhel9", f"{MIRROR}/nvidia/driver:580.82.07-rhel9", ["nvidia-driver"]),
    ]
    assert f"controller will pull {OWN} as written" in done.stderr
    assert "dcgm-exporter will pull x.io/y:1 as written" in done.stderr
    assert lines(images(given, "--os=rhel9")) == [OWN, "x.io/y:1", f"{DRIVER}:580.82.07-rhel9"]


def test_a_policy_that_spells_out_the_mirror_keeps_the_tag_that_nodes_pull(images):
    given = values(MIRROR, nvidia_driver={"repository": f"{MIRROR}/nvidia", "version": "580.82.07"})
    assert lines(images(given, "--os=rhel9"))[1:] == [f"{MIRROR}/nvidia/driver:580.82.07-rhel9"]


def test_later_values_override_earlier_ones_and_null_removes(images):
    first = values(dcgm_exporter={"version": "4"}, nvidia_driver={})
    second = {
        "image": {"version": "9"},
        "controller": {"env": [{"name": "DCGM_EXPORTER_IMAGE", "value": "x.io/y:1"}]},
        "policy": {"operands": {"nvidia-driver": None, "dcgm-exporter": {"version": None}}},
    }
    assert lines(images(first, second)) == ["registry.example.com/team/gpusteward:9", "x.io/y:1"]


def test_a_policy_alone_cannot_name_gpustewards_own_image_and_says_so(images):
    given = policy(registry=MIRROR, dcgm_exporter={"version": "4"}, nvidia_mps_control_daemon={})
    alone = images(given)
    assert lines(alone) == ["nvcr.io/nvidia/k8s/dcgm-exporter:4"]
    assert "own image is not listed" in alone.stderr
    assert lines(images(given, IMAGE | {"createPolicy": False})) == [OWN, *lines(alone)]


def test_it_reads_what_helm_get_values_prints_through_a_windows_pipe():
    printed = "USER-SUPPLIED VALUES:\n" + yaml.safe_dump(IMAGE)
    piped = printed.replace("\n", "\r\n").encode("utf-16")
    assert lines(CliRunner().invoke(build(), ["images", "-f", "-"], input=piped)) == [OWN]


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ([COMPILED], "nvidia-driver: its image depends on the nodes' OS: give --os"),
        ([PRECOMPILED, "--os=rhel9"], "give --kernel"),
        ([COMPILED, "--os=ubuntu"], "'ubuntu' is not known"),
        ([COMPILED, "--os=ubuntu24.04.1"], "is not known"),
        ([PRECOMPILED, "--os=rhel9", "--os=rhel8", "--kernel=5.14"], "once for each --os"),
        ([values(nvidia_driver={})], "nvidia-driver: no image: set version"),
        ([values(nvidia_drver={})], "did you mean nvidia-driver?"),
        ([values(dcgm_exporter={"verison": "4"})], "policy.operands.dcgm-exporter.verison"),
        ([{"image": {"repository": "https://x.io"}}], "not a valid image reference"),
        ([{"driver": {"enabled": True}}], "convert"),
        (
            [{"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": {"name": "a"}}],
            "convert",
        ),
        ([IMAGE | {"createPolicy": False}], "give your GPUPolicy"),
        ([COMPILED, policy()], "give one"),
        ([{"controller": {"env": [{"name": "A_IMAGE", "valueFrom": {"a": 1}}]}}], "give a value"),
        (["-f", "nowhere.yaml"], "cannot read nowhere.yaml"),
    ],
)
def test_what_would_give_a_wrong_list_is_refused(images, args, complaint):
    done = images(*args)
    assert (done.exit_code, done.stdout) == (2, "")
    assert complaint in done.stderr
