import json

import pytest
from typer.testing import CliRunner

from gpusteward.cli import host
from gpusteward.cli.app import build
from gpusteward.cli.render.progress import ProgressDisplay
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine
from tests.support import CHECKOUT

MIXED, HALVES = (CHECKOUT / f"examples/{name}.yaml" for name in ("mixed-use", "vgpu-profile"))


@pytest.fixture
def run(tmp_path):
    def invoke(*args, input=None):
        # An empty root, so that nothing could reach this machine's own GPUs.
        argv = [*map(str, args), "--root", str(tmp_path)]
        return CliRunner().invoke(build(), argv, input=input, catch_exceptions=False)

    return invoke


@pytest.fixture
def hardware(monkeypatch):
    def make(spec):
        machine = Machine(f"n={spec}")
        monkeypatch.setattr(host, "LocalHost", lambda _: SimulatedHost(machine))
        return machine

    return make


def drivers(machine):
    folders = (f"/sys/bus/pci/devices/{gpu.address}/driver" for gpu in machine.gpus)
    return [SimulatedHost(machine).link_name(folder) for folder in folders]


def test_a_profile_is_applied_proven_and_undone(hardware, run):
    machine = hardware("t4:4")
    result = run("apply", "-f", MIXED)
    assert result.exit_code == 0, result.output
    assert "success: 3 of 3 GPUs passed" in result.stdout
    assert drivers(machine) == ["nvidia", "nvidia", "vfio-pci", "nvidia"]
    assert "vm-passthrough" in run("inspect").stdout

    writes = machine.journal
    again = run("apply", "-f", "-", "-o", "json", input=MIXED.read_text())
    assert (json.loads(again.stdout)["steps"], machine.journal) == ([], writes)

    assert run("apply", "--mode", "container").exit_code == 0
    assert drivers(machine) == ["nvidia"] * 4
    assert "MODE " not in run("inspect").stdout


def test_vgpus_are_made(hardware, run):
    hardware("a10,driver=vgpu")
    result = run("apply", "-f", HALVES, "-o", "json")
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["gpus"][0]["vgpus"] == {"A10-12Q": 2}
    assert "vm-vgpu" in run("inspect").stdout


def test_a_gpu_keeps_its_rule_once_vfio_hides_its_uuid(hardware, run):
    machine = hardware("t4:2")
    uuid = json.loads(run("inspect", "-o", "json").stdout)["gpus"][1]["uuid"]
    text = MIXED.read_text().replace("index: [0, 1]", "index: [0]")
    result = run("apply", "-f", "-", input=text.replace("index: [2]", f"uuid: [{uuid}]"))
    assert drivers(machine) == ["nvidia", "vfio-pci"]
    assert "spec.gpus[2] of profile mixed-use applies to no GPU here" in result.stdout


def test_a_dry_run_names_steps_and_processes_and_writes_nothing(hardware, run):
    machine = hardware("t4")
    pid = machine.start_process("trainer", 0)
    result = run("apply", "--mode", "vm-passthrough", "--dry-run")
    assert (result.exit_code, machine.journal) == (0, [])
    assert "1. bind nvidia GPU 0" in result.stdout
    assert f"process {pid} (trainer)" in result.stdout


def test_a_process_is_awaited_until_the_timeout_or_its_end(hardware, run, monkeypatch):
    machine = hardware("t4")
    pid = machine.start_process("trainer", 0)
    result = run("apply", "--mode", "vm-passthrough", "--timeout", "1s")
    assert (result.exit_code, machine.journal) == (1, [])
    assert f"process {pid} (trainer)" in result.stdout.partition("not done within 1s")[2]

    def end_it_once_named(_, rows):
        if "trainer" in str(rows):
            machine.end_process(pid)

    monkeypatch.setattr(ProgressDisplay, "show", end_it_once_named)
    assert run("apply", "--mode", "vm-passthrough").exit_code == 0
    assert drivers(machine) == ["vfio-pci"]


def test_a_step_that_fails_is_named(hardware, run):
    machine = hardware("mi210")
    machine.override(f"/sys/bus/pci/devices/{machine.gpus[0].address}/driver_override", None)
    result = run("apply", "--mode", "vm-passthrough")
    assert (result.exit_code, drivers(machine)) == (1, ["amdgpu"])
    assert "failed: cannot bind amd GPU 0" in result.stdout


def test_a_gpu_that_fails_its_proof_fails_the_command(hardware, run):
    hardware("t4:2").fault("compute-broken", 1)
    result = run("apply", "--mode", "container")
    assert result.exit_code == 1
    assert "failed: 1 of 2 GPUs passed" in result.stdout


@pytest.mark.parametrize(
    ("spec", "args", "code", "words"),
    [
        ("t4,iommu=off", ["--mode", "vm-passthrough"], 1, "no IOMMU group"),
        ("a10", ["-f", HALVES], 1, "no vGPU host driver"),
        ("none", ["--mode", "container"], 1, "no NVIDIA, AMD or Intel GPU"),
        ("t4", ["--mode", "vm"], 2, "valid: container, vm-passthrough, vm-vgpu"),
        ("t4", [], 2, "-f"),
        ("t4", ["-f", "nowhere.yaml"], 2, "cannot read nowhere.yaml"),
        ("t4", ["-f", MIXED, "-f", HALVES], 2, "--profile: mixed-use, a10-halves"),
        ("t4", ["-f", MIXED, "--profile", "x"], 2, "valid: mixed-use"),
        ("t4", ["-f", CHECKOUT / "examples/vgpu-configmap.yaml"], 2, "--config: default, desktops"),
        ("t4", ["--mode", "vm-passthrough", "--timeout", "soon"], 2, "a duration"),
    ],
)
def test_a_bad_request_harms_nothing(hardware, run, spec, args, code, words):
    machine = hardware(spec)
    result = run("apply", *args)
    assert (result.exit_code, machine.journal) == (code, [])
    assert words in result.output
