"""The lasting states that keep an NVIDIA GPU out, and those that do not."""

from dataclasses import replace

import pynvml
import pytest

from gpusteward.api.vendor_settings import RdmaSettings
from gpusteward.vendors.nvidia import gpu_reset, nvml
from gpusteward.vendors.nvidia.health import NvmlHealth, evaluate
from gpusteward.vendors.nvidia.nvml import SWITCH, NvmlGpu

V100, A100, L40S, H100 = (7, 0), (8, 0), (8, 9), (9, 0)
ECC, PENDING, FABRIC = "UncorrectableECC", "RowRemapPending", "FabricNotReady"
CONTAINED = NvmlHealth(1, remap_pending=True, action=0)
STATES = {
    "a contained error needs nothing": (NvmlHealth(1), H100, False, None),
    "elsewhere any error needs a reset": (NvmlHealth(1), L40S, False, ECC),
    "an uncontained one does": (NvmlHealth(1, action=1), A100, True, ECC),
    "a whole GPU takes its remap at once": (CONTAINED, A100, False, ECC),
    "MIG tenants are spared a remap that can wait": (CONTAINED, A100, True, None),
    "unless the driver cannot vouch": (NvmlHealth(1, remap_pending=True), A100, True, ECC),
    "a remap for corrected errors": (NvmlHealth(remap_pending=True), L40S, False, PENDING),
    "a page to retire": (NvmlHealth(retirement_pending=True), V100, False, PENDING),
    "a failed remap comes first": (
        NvmlHealth(1, True, True, action=2),
        A100,
        False,
        "RowRemapFailed",
    ),
    "a reboot comes before a reset": (NvmlHealth(1, action=2), L40S, False, "FatalXID"),
    "the driver asks to drain": (NvmlHealth(action=4), H100, True, "RecoverableXID"),
    "a fabric is awaited": (NvmlHealth(fabric="has not started"), H100, False, FABRIC),
    "but not in MIG mode": (NvmlHealth(fabric="has not started"), H100, True, None),
}


@pytest.mark.parametrize(
    ("state", "chip", "mig_enabled", "reason"), STATES.values(), ids=list(STATES)
)
def test_a_gpu_is_out_only_if_it_needs_something(state, chip, mig_enabled, reason):
    verdict = evaluate(state, chip, mig_enabled=mig_enabled, has_switches=True)
    assert (verdict and verdict.reason) == reason


async def problems(node):
    return [gpu.problem and gpu.problem.reason for gpu in (await node.discover()).gpus]


async def probe(node):
    discovery = await node.discover()
    gpu = discovery.gpus[0]
    access = discovery.common_edits + gpu.devices[0].edits
    return await node.vendor.probe(node.host, gpu, gpu.devices[0], access, "compute")


@pytest.mark.parametrize("model", ["rtx-4090", "t4", "a100"])
async def test_an_ecc_error_takes_one_gpu_out_until_it_is_reset(rig, model):
    node = rig(f"{model}:2")
    before = await node.gpu()
    assert await problems(node) == [None, None]
    node.machine.fault("ecc", 0)
    assert await problems(node) == [ECC, None]
    assert (await node.gpu()).devices == before.devices
    assert "ECC_UNCORRECTABLE" in (await probe(node)).message
    await node.vendor.repairer.reset(node.context, await node.gpu())
    assert await problems(node) == [None, None]
    assert (await probe(node)).passed


async def test_a_failed_remap_outlasts_a_reset(rig):
    node = rig("l40s")
    node.machine.fault("remap-failed", 0)
    await node.vendor.repairer.reset(node.context, await node.gpu())
    assert await problems(node) == ["RowRemapFailed"]


@pytest.mark.parametrize(("version", "reason"), [("550.90.07", None), ("570.1", "RecoverableXID")])
async def test_a_recent_driver_tells_of_a_needed_reset_without_the_log(rig, version, reason):
    node = rig("l40s,driver=container")
    node.machine.start_driver("compute", version=version)
    node.machine.fault("xid:13", 0)
    assert (await probe(node)).passed
    node.machine.fault("xid:119", 0)
    assert await problems(node) == [reason]
    assert (await probe(node)).result == "Fault"


async def test_a_bad_version_loads_and_fails_its_proof(rig):
    node = rig("l40s,driver=container")
    node.machine.start_driver("compute", version="570.99")
    assert await problems(node) == [None]
    assert (await probe(node)).result == "Fault"


async def test_only_a_host_with_switches_waits_for_its_fabric(rig):
    board, lone = rig("h100:8"), rig("h100")
    for node in (board, lone):
        node.machine.fault("fabric-down")
    assert await problems(lone) == [None]
    gpu = await board.gpu()
    assert (gpu.problem.result, gpu.problem.reason) == ("CouldNotCheck", FABRIC)
    assert "fabric" in gpu.problem.message
    board.machine.fault("fabric-down", clear=True)
    assert await problems(board) == [None] * 8


async def test_the_administrator_is_told_while_persistence_mode_is_off(rig):
    node = rig("t4:2")
    assert (await node.discover()).warnings == ()
    await node.host.execute(["nvidia-smi", "-i", "1", "-pm", "0"], deadline=5)
    [warning] = (await node.discover()).warnings
    assert warning.startswith("persistence mode is off on 1 of the NVIDIA GPUs")
    await node.host.execute(warning.split("`")[1].split(), deadline=5)
    assert (await node.discover()).warnings == ()
    assert (await rig("t4,driver=vgpu").discover()).warnings == ()


@pytest.mark.parametrize(
    ("status", "result"),
    [
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "CouldNotCheck"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "CouldNotCheck"),
        (pynvml.NVML_ERROR_MEMORY, "CouldNotCheck"),
        (pynvml.NVML_ERROR_UNKNOWN, "Fault"),
    ],
)
async def test_an_error_of_the_host_after_nvml_has_started_is_not_the_gpus(
    rig, monkeypatch, status, result
):
    def fails(*_):
        raise pynvml.NVMLError(status)

    monkeypatch.setattr(nvml, "handle_of", fails)
    assert (await rig("t4").gpu()).problem.result == result


async def test_without_persistence_mode_discovery_waits_for_the_fabric(rig):
    node = rig("h100:8,persistenced=off")
    assert await problems(node) == [None] * 8
    node.machine.fault("fabric-down", 2)
    assert await problems(node) == [None, None, FABRIC, *[None] * 5]


async def test_before_hopper_cuda_tells_of_the_fabric(rig):
    node = rig("a100:8")
    node.machine.fault("fabric-down")
    verdict = await probe(node)
    assert (verdict.result, verdict.reason) == ("CouldNotCheck", FABRIC)
    assert "fabric" in verdict.message


def linked(chip, *peers):
    return NvmlGpu(capability=chip, links=dict.fromkeys(peers, 2))


SILENT = NvmlGpu()
BOARDS = {
    "a chain": ([linked(V100, "b"), linked(V100, "a", "c"), linked(V100, "b")], ("b", "c")),
    "a silent GPU's peer": ([SILENT, linked(V100, "a"), linked(V100)], ("b",)),
    "switches": ([SILENT, linked(V100, SWITCH), linked(V100, SWITCH)], ("b", "c")),
    "Ampere goes alone": ([linked(A100, "b"), linked(A100, "a"), SILENT], ()),
}


@pytest.mark.parametrize(("gpus", "others"), BOARDS.values(), ids=list(BOARDS))
def test_old_gpus_are_reset_with_their_nvlink_peers(gpus, others):
    assert gpu_reset.peers_reset_with("a", dict(zip("abc", gpus, strict=True))) == others


def with_rdma(rig, hardware, **options):
    node = rig(hardware)
    node.context = replace(node.context, rdma=RdmaSettings(enabled=True, **options))
    return node


async def test_peer_memory_is_part_of_the_verdict_and_is_mended(rig):
    node = with_rdma(rig, "a100,rdma=host", use_host_mofed=True)
    before, problem = node.poll(), (await node.gpu()).problem
    assert (problem.result, problem.reason) == ("CouldNotCheck", "PeerMemoryMissing")
    await node.vendor.repairer.mend_nodes(node.context, node.functions())
    assert node.poll() != before
    assert await problems(node) == [None]


@pytest.mark.parametrize(
    ("hardware", "method", "obstacle"),
    [
        ("a100", "auto", ""),
        ("a100", "dmabuf", ""),
        ("a100", "peermem", "nvidia_peermem"),
        ("a100,kernel=5.4.0-200-generic", "dmabuf", "5.12"),
        ("rtx-4090", "auto", "GeForce"),
    ],
)
async def test_dma_buf_does_without_the_module_where_it_can(rig, hardware, method, obstacle):
    node = with_rdma(rig, f"{hardware},rdma=host", use_host_mofed=True, method=method)
    text = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  550.163.01"
    node.machine.override("/proc/driver/nvidia/version", text)
    problem = (await node.gpu()).problem
    assert obstacle in problem.message if obstacle else problem is None
    await node.vendor.repairer.mend_nodes(node.context, node.functions())
    assert ("nvidia_peermem" in node.machine.boot.modules) == (method == "peermem")


@pytest.mark.parametrize(
    ("source", "named"), [("host", "mlx5_core"), ("container", "driver-ready")]
)
async def test_a_driver_container_awaits_the_network_driver(rig, source, named):
    node = with_rdma(rig, f"a100,driver=container,rdma={source}", use_host_mofed=source == "host")
    assert node.vendor.driver_manager.installation(node.context).awaits == ""
    node.machine.fault("network-driver-late")
    assert named in node.vendor.driver_manager.installation(node.context).awaits
    assert (
        node.vendor.driver_manager.installation(replace(node.context, rdma=RdmaSettings())).awaits
        == ""
    )
    node.machine.start_driver("compute")
    await node.vendor.repairer.mend_nodes(node.context, node.functions())
    assert "nvidia_peermem" not in node.machine.boot.modules


def test_without_a_network_card_no_network_driver_is_awaited(rig):
    node = with_rdma(rig, "a100,driver=container")
    for address in node.host.names("/sys/bus/pci/devices"):
        path = node.host.resolve(f"/sys/bus/pci/devices/{address}/vendor")
        if node.host.text(path) == "0x15b3":
            node.machine.override(path, "0x8086\n")
    assert node.vendor.driver_manager.installation(node.context).awaits == ""
