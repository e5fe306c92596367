"""Golden values of all that decides whether an upgrade replaces an operand's pods.

`released.json` is what the first release computed. Never rewrite it: another revision or build id
makes every node replace its driver. `daemon_sets.json` may change with a pod template, on purpose.
"""

import json
from pathlib import Path

import msgspec
import pytest

from gpusteward.api.policy import PolicySpec
from gpusteward.controller.operands.agent import AgentSettings, Gate
from gpusteward.controller.operands.driver_spec import build_for, driver_spec_of
from gpusteward.controller.operands.operating_systems import System
from gpusteward.controller.operands.render import Renderer, enabled_operands
from gpusteward.vendors.registry import BUILT_IN_OPERANDS

GOLDEN = Path(__file__).with_name("golden")
DRIVER, MPS = "nvidia-driver", "nvidia-mps-control-daemon"
GATE = Gate("r.example/gpusteward:1", "IfNotPresent", ("chart",), {})
SYSTEMS = (System("ubuntu24.04", "6.8.0-1"), System("rhel9", "5.14.0"), System("sles15.6", "6.4"))
CONFIG_MAPS = {
    "options": {"nvidia.conf": "A=1", "nvidia-uvm.conf": "B=1", "notes": ""},
    "repositories": {"mirror.list": "deb x"},
}
TEMPLATE = {"spec": {"containers": [{"name": "main", "image": "nvcr.io/nvidia/driver:570"}]}}
FOR_BOTH_BUILT_INS = {
    "args": ["init", "-a"],
    "env": [{"name": "A", "value": "1"}],
    "config": {"name": "options"},
    "repoConfig": {"configMapName": "repositories"},
    "certConfig": {"name": "options"},
    "secretEnv": "secrets",
}
NVIDIA_DRIVER_ONLY = {
    "kernelModuleType": "open",
    "licensingConfig": {"secretName": "licence", "nlsEnabled": False},
}
# The operand, its settings, and the policy's RDMA settings. Together they set every hashed field.
DRIVERS = {
    "default": (DRIVER, {}, {}),
    "precompiled": (DRIVER, {"usePrecompiled": True}, {"enabled": True, "method": "dmabuf"}),
    "everything": (
        DRIVER,
        FOR_BOTH_BUILT_INS | NVIDIA_DRIVER_ONLY,
        {"enabled": True, "useHostMofed": True},
    ),
    "vgpu": ("nvidia-vgpu-manager", FOR_BOTH_BUILT_INS | {"repository": "r.io"}, {"enabled": True}),
    "custom": ("mine", {"role": "Driver", "template": TEMPLATE, "config": {"name": "options"}}, {}),
}


def golden(name):
    return json.loads((GOLDEN / name).read_text())


def driver_daemon_set(case, system):
    name, settings, rdma = DRIVERS[case]
    operands = {name: {"enabled": True, "version": "580.65.06"} | settings}
    policy = msgspec.convert({"operands": operands, "nvidia": {"rdma": rdma}}, PolicySpec)
    spec = driver_spec_of(name, policy, {}, CONFIG_MAPS.get)
    use, build = enabled_operands(policy)[name], build_for(spec, system)
    return Renderer(policy, {}).build(use, GATE, spec, CONFIG_MAPS.get, build)


def operand_daemon_set(name):
    policy = msgspec.convert({"operands": {name: {"enabled": True}}}, PolicySpec)
    return Renderer(policy, {}).operand(enabled_operands(policy)[name], GATE)


def identity(daemon_set):
    """Return what must stay the same for a DaemonSet to keep its running pods."""
    metadata, spec = daemon_set["metadata"], daemon_set["spec"]
    build = json.loads(metadata["annotations"].get("gpusteward.io/build", "{}"))
    return {
        "name": metadata["name"],
        "build": build,
        "selector": spec["selector"]["matchLabels"],
        "updateStrategy": spec["updateStrategy"],
    }


def identities():
    drivers = {
        f"{case} on {system.os}": identity(driver_daemon_set(case, system))
        for case in DRIVERS
        for system in SYSTEMS
    }
    return drivers | {MPS: identity(operand_daemon_set(MPS))}


def daemon_sets():
    """Return the driver's and the MPS daemon's DaemonSets, and the other templates' hashes."""
    others = {
        f"{case} on {system.os}": driver_daemon_set(case, system)
        for case in DRIVERS
        for system in SYSTEMS
    }
    others |= {name: operand_daemon_set(name) for name in list(BUILT_IN_OPERANDS)[2:]}
    others["agent"] = Renderer(PolicySpec(), {}).agent(AgentSettings(GATE.image), "info")
    hashes = {
        name: daemon_set["spec"]["template"]["metadata"]["annotations"]["gpusteward.io/revision"]
        for name, daemon_set in others.items()
    }
    whole = {DRIVER: driver_daemon_set("default", SYSTEMS[0]), MPS: operand_daemon_set(MPS)}
    return json.loads(msgspec.json.encode(whole | {"template hashes": hashes}))


def test_revisions_and_build_ids_are_those_of_the_first_release():
    assert identities() == golden("released.json")


@pytest.mark.parametrize("name", [DRIVER, MPS, "template hashes"])
def test_no_pod_template_changes_by_accident(name):
    assert daemon_sets()[name] == golden("daemon_sets.json")[name]
