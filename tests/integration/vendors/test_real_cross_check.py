"""`validate --cross-check` against the real nvidia-smi."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.nvidia_packages import MULTIARCH


def test_the_real_nvidia_smi_in_a_sandbox_without_sysfs(real_nvidia, tmp_path):
    """Only NVML is a stand-in. The real libcuda finds no driver, so no GPU passes."""
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this process may not have a mount namespace")
    libraries, version = tmp_path / MULTIARCH, real_nvidia.version
    for folder in (libraries, tmp_path / "usr/bin", tmp_path / "dev"):
        folder.mkdir(parents=True)
    (tmp_path / "dev/ptmx").symlink_to("pts/ptmx")
    for name in ("ctl", "-uvm", "0", "1", "2"):
        (tmp_path / f"dev/nvidia{name}").touch()
    shutil.copy(real_nvidia.program("nvidia-smi"), tmp_path / "usr/bin")
    shutil.copy(real_nvidia.libraries / f"libcuda.so.{version}", libraries)
    source, nvml = Path(__file__).with_name("answering_nvml.c"), f"libnvidia-ml.so.{version}"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", libraries / nvml, source], check=True)
    for name in ("libcuda", "libnvidia-ml"):
        (libraries / f"{name}.so.1").symlink_to(f"{name}.so.{version}")

    command = [sys.executable, "-m", "gpusteward", "validate", "--cross-check", "-ojson"]
    ended = subprocess.run([*command, "--root", tmp_path], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (1, "")
    report = json.loads(ended.stdout)["crossCheck"]

    def agreeing(gpu):
        rows = (row for row in report["comparisons"] if row.get("gpu") == gpu)
        return {row["check"]: row["theirs"] for row in rows if row["outcome"] == "Agrees"}

    uuid = "GPU-00000000-1111-2222-3333-444444444444"
    assert agreeing("nvidia 0").items() >= {
        ("PCI address", "0000:1a:00.0"),
        ("model", "NVIDIA H100"),
        ("UUID", uuid),
        ("device id", "2330"),
        ("driver version", version),
        ("MIG mode", "Disabled"),
        ("memory size", "81559 MiB"),
        ("temperature", "41 C"),
        ("power", "70 W"),
        ("utilization", "7%"),
        ("memory used", "1000 MiB"),
        ("corrected errors", "5"),
        ("uncorrected errors", "0"),
        ("its device", uuid),
    }
    assert agreeing("nvidia 1")["its device"] == uuid.replace("0-", "1-")
    assert agreeing("nvidia 1").keys().isdisjoint({"power", "utilization", "corrected errors"})
    assert agreeing("nvidia 2")["verdict"] == "GPU requires reset"
    assert "41, [N/A], [Insufficient Permissions], 1000" in report["runs"][1]["output"]
    assert {row["area"] for row in report["comparisons"] if row["outcome"] == "Differs"} <= {
        "probe"
    }
