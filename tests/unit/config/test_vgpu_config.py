"""NVIDIA's vGPU ConfigMap, read into rules."""

import pytest
import yaml

from gpusteward.agent.plan.vgpus import wanted_vgpus
from gpusteward.api.desired_config import VgpuRequest
from gpusteward.api.node import GPUStatus
from gpusteward.api.profile import Rule, Selector
from gpusteward.config.errors import ConfigError
from gpusteward.vendors.nvidia.configs.vgpu import load
from tests.support import real_file

SAMPLE = """\
version: v1
vgpu-configs:
  halves:
    - devices: all
      vgpu-devices:
        A10-12Q: 2
    - device-filter: ["0x1EB810DE", "0x20b510de"]
      devices: [1, 0]
      vgpu-devices:
        T4-8Q: 2
"""
RULES = (
    Rule(Selector("nvidia", index=(0, 1), device_id=("1eb8", "20b5")), vgpu={"T4-8Q": 2}),
    Rule(Selector("nvidia"), vgpu={"A10-12Q": 2}),
)


def entry(text):
    return f"version: v1\nvgpu-configs:\n  mine:\n  - {{{text}}}\n"


SPELLINGS = {
    "clean": SAMPLE,
    "saved on Windows": "\ufeff" + SAMPLE.replace("\n", "\r\n"),
    "between document markers": f"---\n{SAMPLE}---\n",
    "ids without quotes": SAMPLE.replace('"', ""),
    "numbers in quotes": SAMPLE.replace(": 2", ': "2"'),
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=list(SPELLINGS))
def test_the_last_entry_becomes_the_first_rule(text):
    assert load(text) == {"halves": RULES}


def test_no_vgpus_is_a_rule_and_no_devices_is_none():
    assert load(entry("devices: all, vgpu-devices: {}")) == {"mine": (Rule(Selector("nvidia")),)}
    assert load(entry("devices: [], vgpu-devices: {T4-8Q: 2}")) == {"mine": ()}


def test_a_type_in_lower_case_is_the_drivers_own():
    gpu = GPUStatus("0000:3b:00.0", "nvidia", 0, vgpu_types={"A10-8Q": 3})
    rules = load(entry("devices: all, vgpu-devices: {a10-8q: 2}"))["mine"]
    assert wanted_vgpus(gpu, {}, VgpuRequest("mine", rules)) == {"A10-8Q": 2}
    assert wanted_vgpus(gpu, {}, VgpuRequest("a10-8q")) == {"A10-8Q": 3}


REFUSALS = {
    "": "vgpu-configs is missing",
    "a: [": "neither YAML nor JSON: line",
    "vgpu-configs: {}": "version is missing",
    SAMPLE.replace("v1", "v2"): "version must be one of v1",
    "version: v1\nvgpu-configs: {mine: []}": "vgpu-configs.mine must be a list",
    entry("devices: all"): r"vgpu-configs.mine\[0\].vgpu-devices is missing",
    entry("devices: all, vgpu_devices: {}"): "field .*vgpu_devices; did you mean vgpu-devices",
    entry("devices: all, vgpu-devices: "): "vgpu-devices must be .* for none, but is empty",
    entry("devices: 0, vgpu-devices: {}"): "devices must be all, or a list",
    entry("devices: [-1], vgpu-devices: {}"): r"devices\[0\] must be .* but is -1",
    entry("devices: all, vgpu-devices: {T4-8Q: 0}"): "vgpu-devices.T4-8Q must be .* 1 to 64",
    entry("devices: all, vgpu-devices: {T4-8Q: 65}"): "vgpu-devices.T4-8Q must be .* 1 to 64",
    entry("devices: all, vgpu-devices: {T4-8Q: true}"): "vgpu-devices.T4-8Q",
    entry("devices: all, vgpu-devices: {GRID T4-8Q: 1}"): "a name such as A10-12Q",
    entry("devices: all, vgpu-devices: {}, device-filter: 0x10DE1EB8"): "followed by 10DE",
}


@pytest.mark.parametrize(("text", "message"), REFUSALS.items(), ids=list(REFUSALS.values()))
def test_a_refusal_names_the_place_and_what_is_valid(text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


def test_nvidias_own_file_loads():
    manifest = yaml.safe_load(real_file("nvidia-vgpu-configmap.yaml").read_text())
    configs = load(manifest["data"]["config.yaml"])
    assert configs["A2-4C"] == (Rule(Selector("nvidia"), vgpu={"A2-4C": 4}),)
    assert Rule(Selector("nvidia", device_id=("1eb8",)), vgpu={"T4-8Q": 2}) in configs["default"]
