"""The driver pod's startup probe, as a shell runs it against the real nvidia-smi and the lab's."""

import shlex
import subprocess
from pathlib import Path

import pytest

from gpusteward.api.operand import NVIDIA_DRIVER
from gpusteward.vendors.registry import BUILT_IN_OPERANDS
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.programs.dispatch import run_program
from gpusteward_lab.hardware.state import DRIVER_ROOT
from tests.nvidia_packages import private_dev as private_dev

GPU_IS_LOST, UNKNOWN_ERROR = 15, 999
VALIDATIONS, REFCNT = "/run/nvidia/validations", "/sys/module/nvidia/refcnt"


class Container:
    """A folder that stands for the driver container's root. Its module is loaded."""

    def __init__(self, root):
        self.root = root
        self.put(REFCNT, "0")

    def put(self, path, text):
        file = self.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755)

    def answer_as(self, machine):
        status, output = run_program(machine, ["nvidia-smi", "-L"], DRIVER_ROOT, lambda: True)
        self.put("nvidia-smi", f"#!/bin/sh\nprintf %s {shlex.quote(output)}; exit {status}")

    def probe(self):
        """Return whether the probe passes, and what the kubelet would show of it."""
        *shell, line = BUILT_IN_OPERANDS[NVIDIA_DRIVER].container["startupProbe"]["exec"]["command"]
        line = line.replace(VALIDATIONS, f".{VALIDATIONS}").replace(REFCNT, f".{REFCNT}")
        env = {"PATH": f"{self.root}:/usr/bin:/bin", "LD_LIBRARY_PATH": str(self.root)}
        ended = subprocess.run([*shell, line], cwd=self.root, env=env, capture_output=True)
        passed = ended.returncode == 0
        assert Path(f"{self.root}{VALIDATIONS}/.driver-ctr-ready").exists() == passed
        return passed, ended.stdout.decode()


@pytest.mark.parametrize(
    ("count", "lost", "status", "passes", "said"),
    [
        pytest.param(2, 0b00, 0, True, "GPU 1:", id="all answer"),
        pytest.param(2, 0b01, GPU_IS_LOST, True, "GPU is lost", id="the first is lost"),
        pytest.param(2, 0b10, UNKNOWN_ERROR, True, "Unknown Error", id="the last is lost"),
        pytest.param(2, 0b11, GPU_IS_LOST, False, "GPU is lost", id="all are lost"),
        pytest.param(0, 0, 0, False, "No devices found", id="there is none"),
    ],
)
def test_a_driver_has_started_if_the_real_nvidia_smi_lists_any_gpu(
    real_nvidia, tmp_path, count, lost, status, passes, said
):
    source, library = Path(__file__).with_name("losing_nvml.c"), tmp_path / "libnvidia-ml.so.1"
    settings = f"-DCOUNT={count}", f"-DLOST={lost}", f"-DSTATUS={status}"
    subprocess.run(["cc", "-shared", "-fPIC", *settings, source, "-o", library], check=True)
    (tmp_path / "nvidia-smi").symlink_to(real_nvidia.program("nvidia-smi"))
    passed, output = Container(tmp_path).probe()
    assert (passed, said in output) == (passes, True)


@pytest.mark.parametrize(("lost", "passes"), [((0,), True), ((1,), True), ((0, 1), False)])
def test_a_gpu_that_was_dead_before_does_not_block_a_drivers_start(tmp_path, lost, passes):
    machine = Machine("n=h100:2,driver=container", faults=[f"off-bus@{index}" for index in lost])
    machine.start_driver("compute")
    container = Container(tmp_path)
    container.answer_as(machine)
    assert container.probe()[0] == passes


def test_a_gpu_that_answers_is_not_enough_without_the_module_or_the_daemons(tmp_path):
    machine = Machine("n=t4,driver=container")
    machine.start_driver("compute")
    container = Container(tmp_path)
    container.answer_as(machine)
    (tmp_path / REFCNT.lstrip("/")).unlink()
    assert container.probe() == (False, "")
    container.put(REFCNT, "0")
    container.put(f"{VALIDATIONS}/.driver-daemons-status", "Starting\n")
    assert container.probe() == (False, "")
    container.put(f"{VALIDATIONS}/.driver-daemons-status", "Ready\n")
    assert container.probe()[0]
