"""The vendors' tools, in the forms that their releases print."""

import json

import pytest

from gpusteward.host.base import ProgramFailedError
from gpusteward.vendors.amd.cross_check import AmdSmi
from gpusteward.vendors.common.telemetry import MIB, Reading
from gpusteward.vendors.common.tools import ToolError
from gpusteward.vendors.intel.cross_check import XpuSmi
from gpusteward.vendors.nvidia import cross_check as nvidia_smi
from gpusteward.vendors.types import HostContext
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine


def test_nvidia_smis_listing_gives_each_gpu_its_mig_devices():
    listing = (
        "GPU 0: NVIDIA H200 (UUID: GPU-a)\n"
        "  MIG 1c.3g.71gb  Device  0: (UUID: MIG-b)\n"
        "  MIG 1g.18gb     Device  3: (UUID: MIG-c)\n"
        "Unable to determine the device handle for gpu 0000:3B:00.0: Unknown Error\n"
        "Excluded GPU 0: 00000000:5E:00.0 (UUID: GPU-x)\n"
        "GPU 2: Tesla T4 (UUID: GPU-d)\n"
    )
    assert nvidia_smi.parse_listing(listing) == {
        "GPU-a": [("1c.3g.71gb", "MIG-b"), ("1g.18gb", "MIG-c")],
        "GPU-d": [],
    }


def tool_that_prints(kind, answers, before=""):
    """`answers` has the JSON for each call that the release accepts."""
    host = SimulatedHost(Machine("n=mi210+arc-b60,runtime=yes"))

    async def execute(argv, **_):
        if (call := " ".join(argv[1:-1])) not in answers:
            raise ProgramFailedError("unrecognized arguments")
        return before + json.dumps(answers[call], indent=4) + "\n"

    host.execute = execute
    return kind(HostContext(host, "/run/nvidia/driver"))


def with_unit(value, unit):
    return {"value": value, "unit": unit}


ASIC = {"market_name": "Aldebaran", "device_id": "0x740f", "asic_serial": "0xABCDEF0123456789"}
WITH_UNITS = {
    "gpu": 0,
    "usage": {"gfx_activity": with_unit(12, "%")},
    "power": {"socket_power": with_unit(43, "W")},
    "temperature": {"edge": with_unit(30, "C"), "hotspot": with_unit(38, "C")},
    "ecc": {"total_correctable_count": 2, "total_uncorrectable_count": 0},
    "mem_usage": {"total_vram": with_unit(65520, "MB"), "used_vram": with_unit(10, "MB")},
}
AMD_RELEASES = {
    "6.0": {
        "list": [{"gpu": 0, "bdf": "0000:C3:00.0"}],
        "static": [{"gpu": 0, "asic": ASIC, "driver": {"driver_version": "6.3.6"}}],
        "metric": [
            {
                "gpu": 0,
                "usage": {"gfx_usage": 12},
                "power": {"current_power": 43},
                "temperature": {"edge": 38, "hotspot": "N/A"},
                "ecc": {"total_correctable": 2, "total_uncorrectable": 0},
                "mem_usage": {"total_vram": 65520, "used_vram": 10},
            }
        ],
    },
    "6.3": {
        "list -e": {"error": "Parameter '-e' is invalid.", "code": -2},  # with exit status 0
        "list": [{"gpu": 0, "bdf": "0000:c3:00.0", "partition_id": 0}],
        "static --asic --driver --partition": [
            {
                "gpu": 0,
                "asic": ASIC | {"target_graphics_version": "gfx9010"},
                "driver": {"version": "6.3.6"},
                "partition": {"compute_partition": "N/A", "memory_partition": "N/A"},
            }
        ],
        "metric --usage --power --temperature --ecc --mem-usage": [WITH_UNITS],
    },
    "10.1": {
        "list -e": [
            {"gpu": 0, "bdf": "0000:c3:00.0", "render": "renderD129", "hip_uuid": "GPU-0abc"}
        ],
        "static --asic --driver --partition": {
            "gpu_data": [
                {
                    "gpu": 0,
                    "asic": ASIC | {"target_graphics_version": "gfx90a"},
                    "driver": {"version": "6.3.6"},
                    "partition": {"accelerator_partition": "N/A", "memory_partition": "N/A"},
                }
            ]
        },
        "metric --usage --power --temperature --ecc --mem-usage": {"gpu_data": [WITH_UNITS]},
    },
}


@pytest.mark.parametrize("release", AMD_RELEASES)
async def test_each_release_of_amd_smi_gives_the_same_answer(release):
    warning = "WARNING: User is missing the following required groups: render. [Help]\n"
    tool = tool_that_prints(AmdSmi, AMD_RELEASES[release], before=warning)
    [gpu] = await tool.list_gpus([])
    assert (gpu.address, gpu.memory_mib) == ("0000:c3:00.0", 65520)
    assert gpu.properties == {
        "UUID": "GPU-0000000000000abc" if release == "10.1" else "",
        "device id": "740f",
        "architecture": "" if release == "6.0" else "gfx90a",
        "partition mode": "",
        "partitions": "1",
        "driver version": "6.3.6",
    }
    assert gpu.nodes == (("/dev/dri/renderD129",) if release == "10.1" else ())
    assert await tool.read_sensors([gpu]) == {
        gpu.address: Reading(0.12, 10 * MIB, None, 38, 43, corrected=2, uncorrected=0)
    }
    assert "ABCDEF" not in "".join(run.output for run in tool.runs)


async def test_an_amd_smi_that_lists_no_partitions_does_not_count_them():
    modes = {"compute_partition": "CPX", "memory_partition": "NPS1"}
    answers = AMD_RELEASES["6.0"] | {"static": [{"gpu": 0, "partition": modes}]}
    [gpu] = await tool_that_prints(AmdSmi, answers).list_gpus([])
    assert (gpu.properties["partition mode"], gpu.properties["partitions"]) == ("cpx_nps1", "")


def metrics(**values):
    return [{"metrics_type": f"XPUM_STATS_{name}", "value": v} for name, v in values.items()]


def tiles(*values):
    return {f"tile_{number}": {"avg": 0, "current": value} for number, value in enumerate(values)}


XPU_STATISTICS = {
    "1.3": {"device_level": metrics(POWER=90, GPU_CORE_TEMPERATURE=44.0, MEMORY_USED=64.5)},
    "1.3 with two tiles": {
        "device_level": metrics(POWER=90),
        "tile_level": [
            {"data_list": metrics(POWER=30, GPU_CORE_TEMPERATURE=40, MEMORY_USED=60)},
            {"data_list": metrics(POWER=30, GPU_CORE_TEMPERATURE=44, MEMORY_USED=4.5)},
        ],
    },
    "2.0": {
        "power": {"gpu_power_w": tiles(50.0, 40.0)},
        "temperature": {"gpu_core_celsius": tiles(44.0, 40.0)},
        "memory": {"used_mib": tiles(60.0, 4.5)},
    },
}


@pytest.mark.parametrize("release", XPU_STATISTICS)
async def test_each_release_of_xpu_smi_gives_the_same_answer(release):
    size = 14248 * MIB
    listed = {"device_id": 0, "pci_bdf_address": "0000:4d:00.0", "pci_device_id": "0x20a"}
    answers = {
        "discovery": {"device_list": [listed]},
        "discovery -d 0": {"memory_physical_size_byte": size if release == "2.0" else str(size)},
        "stats -d 0": XPU_STATISTICS[release],
    }
    tool = tool_that_prints(XpuSmi, answers)
    [gpu] = await tool.list_gpus([])
    assert (gpu.properties["device id"], gpu.memory_mib) == ("020a", 14248)
    assert await tool.read_sensors([gpu]) == {
        "0000:4d:00.0": Reading(memory_used=int(64.5 * MIB), temperature=44, power=90)
    }


async def test_xpu_smi_may_list_nothing_or_name_an_error():
    assert await tool_that_prints(XpuSmi, {"discovery": {"device_list": None}}).list_gpus([]) == []
    failing = tool_that_prints(XpuSmi, {"discovery": {"error": "Level Zero Initialization Error"}})
    with pytest.raises(ToolError, match="Level Zero Initialization Error"):
        await failing.list_gpus([])
