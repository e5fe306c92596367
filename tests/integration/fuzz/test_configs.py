"""A damaged config is refused with a reason, or makes objects that gpusteward accepts."""

import json
import random

import pytest
import yaml

from gpusteward.cli import host, inputs
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine
from tests import damage
from tests.support import CHECKOUT, real_file

CONFIGS = {
    "mig-configmap.yaml": "a100:2",
    "vgpu-configmap.yaml": "a10:2,driver=vgpu",
    "partition-configmap.yaml": "mi300x:4",
    "sharing-configmap.yaml": "t4:2",
}
PROFILES = ["divided.yaml", "mixed-use.yaml", "vgpu-profile.yaml"]
SETTINGS = [
    "nvidia-clusterpolicy.yaml",
    "nvidia-helm-values.yaml",
    "amd-deviceconfig.yaml",
    "intel-gpudeviceplugin.yaml",
]

pytestmark = pytest.mark.parametrize("seed", damage.SEEDS)


def damaged(rng, text, changes=1):
    if rng.random() < 0.3:
        return damage.text(rng, text)
    return json.dumps(damage.document(rng, yaml.safe_load(text), changes))


def converts_or_is_refused(file):
    done = damage.survived("convert", file, codes=[0, 2])
    if done.exit_code == 0 and done.stdout:
        inputs.load(done.stdout.encode(), inputs.InputFiles())


def dry_run(monkeypatch, hardware, *args, codes=(0, 1, 2)):
    machine = Machine(f"n={hardware}")
    monkeypatch.setattr(host, "LocalHost", lambda _: SimulatedHost(machine))
    damage.survived("apply", "--dry-run", *args, codes=codes)
    assert machine.journal == []


@pytest.mark.parametrize("name", CONFIGS)
def test_a_vendors_config(monkeypatch, tmp_path, name, seed):
    rng, file = random.Random(seed), tmp_path / name
    config_map = yaml.safe_load((CHECKOUT / "examples" / name).read_text())
    key, text = rng.choice(list(config_map["data"].items()))
    sections = [value for value in yaml.safe_load(text).values() if isinstance(value, dict)]
    chosen = key if name.startswith("sharing") else rng.choice(list(sections[0]))
    choice = ["--config", chosen, *(["--mode=vm-vgpu"] if name.startswith("vgpu") else [])]
    dry_run(monkeypatch, CONFIGS[name], "-f", CHECKOUT / "examples" / name, *choice, codes=[0])
    config_map["data"][key] = damaged(rng, text)
    file.write_text(json.dumps(config_map))
    converts_or_is_refused(file)
    dry_run(monkeypatch, CONFIGS[name], "-f", file, *choice)


@pytest.mark.parametrize("name", PROFILES)
def test_a_profile(monkeypatch, tmp_path, name, seed):
    file = tmp_path / name
    file.write_text(damaged(random.Random(seed), (CHECKOUT / "examples" / name).read_text()))
    dry_run(monkeypatch, "a100:2+a10+t4+mi300x+flex-170", "-f", file)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_vendors_settings(tmp_path, name, seed):
    rng, file = random.Random(seed), tmp_path / name
    file.write_text(damaged(rng, real_file(name).read_text(), rng.choice((1, 3, 9))))
    converts_or_is_refused(file)
