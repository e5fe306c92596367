"""How `plan` and `apply` choose a config from a vendor's file."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from gpusteward.api.policy import PolicySpec
from gpusteward.api.vendor_settings import MIG_CONFIG_LABEL, PARTITION_CONFIG_LABEL
from gpusteward.cli import host, inputs
from gpusteward.cli.app import build
from gpusteward.cli.plan import proposal
from gpusteward.cli.view import ClusterView
from gpusteward.controller.cache.nodes import NodeRecord
from gpusteward.controller.node_spec import Catalog
from gpusteward.vendors.nvidia.configs import formats
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine
from tests.support import CHECKOUT

MIG, AMD, SHARING = (
    CHECKOUT / f"examples/{name}-configmap.yaml" for name in ("mig", "partition", "sharing")
)


def bare(path):
    return next(iter(yaml.safe_load(path.read_text())["data"].values()))


@pytest.fixture
def apply(monkeypatch, tmp_path):
    def run(hardware, *args, input=None):
        machine = Machine(f"n={hardware}")
        monkeypatch.setattr(host, "LocalHost", lambda _: SimulatedHost(machine))
        argv = ["apply", *map(str, args), "--root", str(tmp_path), "-o", "json"]
        return CliRunner().invoke(build(), argv, input=input, catch_exceptions=False), machine

    return run


@pytest.mark.parametrize("text", [AMD.read_text(), bare(AMD)], ids=["wrapped", "bare"])
def test_an_amd_profile_is_applied_by_name(apply, text):
    result, _ = apply("mi300x:4", "-f", "-", "--config", "two-split", input=text)
    assert result.exit_code == 0, result.output
    gpus = json.loads(result.stdout)["gpus"]
    assert [gpu["partition"]["compute"] for gpu in gpus] == ["DPX", "DPX", "SPX", "SPX"]


def test_a_built_in_name_needs_no_file(apply):
    result, _ = apply("mi300x:2", "--label", f"{PARTITION_CONFIG_LABEL}=qpx-nps1")
    assert [len(gpu["devices"]) for gpu in json.loads(result.stdout)["gpus"]] == [4, 4]


def test_sharing_is_said_to_need_a_kubelet(apply):
    result, machine = apply("t4", "-f", "-", input=bare(SHARING))
    answer = json.loads(result.stdout)
    assert (result.exit_code, answer["steps"], machine.journal) == (0, [], [])
    assert "sharing and resource names are not applied" in answer["warnings"][0]


@pytest.mark.parametrize(
    ("args", "text", "words"),
    [
        (["-f", MIG], None, "with --config: halves, whole"),
        (["-f", MIG, "--config", "halfs"], None, "valid: halves"),
        (["-f", MIG, "-f", AMD, "--config", "x"], None, "no such config in these files"),
        (["-f", MIG, "--config", "halves", "--config", "whole"], None, "are both for"),
        (["--label", "nvidia.com/mig-config=x"], None, "did you mean nvidia.com/mig.config?"),
        (["--label", MIG_CONFIG_LABEL], None, "must be nvidia.com/mig.config=NAME"),
        (["-f", "-"], bare(MIG).replace("-configs", "-config"), "did you mean mig-configs?"),
        (
            ["-f", "-"],
            MIG.read_text().replace("devices: all", "device: all"),
            "input: ConfigMap mig-layouts: key config.yaml: unknown field mig-configs.halves[0]",
        ),
    ],
)
def test_a_bad_file_or_name_harms_nothing(apply, args, text, words):
    result, machine = apply("a100", *args, input=text)
    assert (result.exit_code, machine.journal) == (2, [])
    assert words in result.output


def test_plan_tries_a_config_map_that_the_policy_does_not_name_only_when_asked():
    view = ClusterView({"n": NodeRecord("n")}, {}, Catalog(PolicySpec()))
    file = inputs.read([str(MIG)])
    assert proposal.with_files(view, file).catalog.sources == {}

    labels = inputs.labels_for_configs(["halves"], file)
    after = proposal.with_files(view, file, labels).relabelled(labels)
    assert labels == {MIG_CONFIG_LABEL: "halves"}
    assert list(after.catalog.sources[formats.MIG].configs) == ["halves", "whole"]
    (note,) = proposal.not_considered(view, after, file, ["n"])
    assert "that nvidia.migConfig.name names" in note
