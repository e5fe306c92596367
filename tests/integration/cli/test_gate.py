import signal
import subprocess
import sys

import pytest

from tests.support import PROGRAM, gpusteward


@pytest.fixture
def gate(tmp_path):
    started = []

    def start(*vendors):
        command = [PROGRAM, "gate", f"--folder={tmp_path}/ready", *vendors]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_it_waits_for_its_own_vendor_and_says_so(gate, tmp_path):
    (tmp_path / "ready").mkdir()
    (tmp_path / "ready/amd").touch()
    process = gate("nvidia")
    assert process.stdout.readline().startswith("waiting for the nvidia driver")
    (tmp_path / "ready/nvidia").touch()
    assert (process.stdout.read(), process.wait()) == ("the nvidia driver is ready\n", 0)


def test_with_no_vendor_any_driver_will_do(tmp_path):
    (tmp_path / "intel").touch()
    assert gpusteward("gate", f"--folder={tmp_path}").stdout == "the intel driver is ready\n"


def test_it_names_a_folder_that_it_cannot_read_and_fails_when_stopped(gate, tmp_path):
    (tmp_path / "ready").touch()
    process = gate()
    assert "ready: Not a directory" in process.stdout.readline()
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM


def test_it_loads_no_heavy_library(tmp_path):
    (tmp_path / "amd").touch()
    command = [sys.executable, "-Ximporttime", PROGRAM, "gate", f"--folder={tmp_path}"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "argparse" in loaded
    assert not loaded & {"typer", "rich", "httpx2", "msgspec"}
