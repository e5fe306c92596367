import json
import subprocess
import sys

import pytest
import yaml
from typer.testing import CliRunner

from gpusteward.cli import host
from gpusteward.cli.app import build
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine


def run(*args):
    return CliRunner().invoke(build(), [str(arg) for arg in args])


@pytest.fixture
def machine(monkeypatch):
    simulated = Machine("n=t4:2+mi210")
    monkeypatch.setattr(host, "LocalHost", lambda _: SimulatedHost(simulated))
    return simulated


def test_inspect_shows_gpus_and_labels_and_runs_no_kernel(machine):
    result = run("inspect")
    assert result.exit_code == 0
    assert result.stdout.count("not probed") == 3
    assert "nvidia.com/gpu.product=Tesla-T4" in result.stdout
    assert sum(machine.launches.values()) == 0


def test_validate_names_the_gpu_that_fails(machine):
    assert run("validate").exit_code == 0
    machine.fault("compute-broken", 1)
    result = run("validate")
    assert result.exit_code == 1
    assert f"nvidia GPU 1 ({machine.gpus[1].address}): WrongResult" in result.stdout
    assert "2 of 3 GPUs passed" in result.stdout


def test_json_and_yaml_say_the_same(machine):
    result = json.loads(run("inspect", "-o", "json").stdout)
    assert result == yaml.safe_load(run("inspect", "-o", "yaml").stdout)
    assert [gpu["model"] for gpu in result["gpus"]] == [
        "Tesla T4",
        "Tesla T4",
        "AMD Instinct MI210",
    ]


def test_a_name_is_neither_markup_nor_a_terminal_code(machine):
    machine.override(f"/sys/bus/pci/devices/{machine.gpus[2].address}/product_name", "[/x]\x1b[2J")
    shown = run("inspect").stdout
    assert "[/x]" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize(("command", "code"), [("inspect", 0), ("validate", 1)])
def test_a_host_without_gpus_is_told_so(tmp_path, command, code):
    (tmp_path / "sys/bus").mkdir(parents=True)
    result = run(command, "--root", tmp_path)
    assert (result.exit_code, result.stdout) == (
        code,
        "This host has no NVIDIA, AMD or Intel GPU.\n",
    )


def test_a_root_that_is_no_host_is_bad_input(tmp_path):
    result = run("inspect", "--root", tmp_path / "nowhere")
    assert result.exit_code == 2
    assert "nowhere" in result.stderr


@pytest.mark.parametrize("content", [None, "", "{", "[1]", "current-context: gone"])
def test_an_unusable_kubeconfig_is_bad_input(tmp_path, content):
    if content is not None:
        (tmp_path / "config").write_text(content)
    result = run("status", "--kubeconfig", tmp_path / "config")
    assert result.exit_code == 2
    assert "kubeconfig" in result.stderr


def test_the_agent_loads_no_terminal_library_and_no_vendor_library():
    code = "import sys, gpusteward.cli.entry, gpusteward.agent.main; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "grpclib" in loaded
    assert not loaded & {"rich", "typer", "pynvml", "gpusteward_lab"}
