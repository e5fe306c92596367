"""`validate --cross-check` where amd-smi or xpu-smi means something else by a GPU's memory."""

import pytest

from gpusteward.crosscheck import sensors as sensor_check
from tests.integration.cli.test_cross_check import checks, report, rewrite_output

APU_POOL_MIB = 256 << 10


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(sensor_check, "_MIN_SAMPLE_PERIOD", 0.3)


@pytest.mark.parametrize(
    ("printed", "outcome"), [(512, "Agrees"), (APU_POOL_MIB, "NotChecked"), (4096, "Differs")]
)
def test_an_apus_memory_is_its_own_or_the_hosts_by_amd_smis_release(on_host, printed, outcome):
    host = on_host("strix-halo,runtime=yes")
    rewrite_output(host, lambda text: text.replace(f": {APU_POOL_MIB},", f": {printed},"))
    assert "memory size" in checks(report(code=int(outcome == "Differs")), outcome)


def test_memory_in_use_is_no_difference_on_a_gpu_without_vram(on_host):
    """The MI300A is one."""
    machine = on_host("mi300x,runtime=yes", "busy").machine
    for name in ("total", "used"):
        path = f"/sys/bus/pci/devices/{machine.gpus[0].address}/mem_info_vram_{name}"
        machine.override(path, None)
    result = report()
    assert "memory size" in checks(result, "Agrees")
    assert "memory used" in checks(result, "NotChecked")


def test_memory_in_use_is_no_difference_on_the_kernels_own_i915(on_host):
    on_host("flex-170,i915=upstream,runtime=yes", "busy")
    result = report()
    assert "memory size" in checks(result, "Agrees")
    assert "memory used" in checks(result, "NotChecked")
