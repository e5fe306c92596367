"""What amdgpu says of a GPU's memory, and how far the agent acts on it."""

import errno

import pytest

from gpusteward.vendors.amd import kfd
from gpusteward.vendors.amd.driver import Amd
from gpusteward_lab.hardware.file_tree import File
from tests.healing import eager
from tests.unit.vendors.conftest import Rig

GPU = "amd.com/gpu"
POD = "/kubepods/pod0c1d2e3f-1111-2222-3333-444455556666/c"


async def problem(node):
    gpu = await node.gpu()
    return gpu.problem and gpu.problem.reason


def keep_asleep(node):
    """Nothing can wake a GPU whose render node is missing."""
    node.machine.override("/dev/dri/renderD128", None)
    node.machine.fault("asleep")


async def test_a_discovery_wakes_a_gpu_before_it_reads_the_counters():
    node = Rig("mi210")
    assert await problem(node) is None
    node.machine.fault("asleep")
    assert await problem(node) is None
    node.machine.fault("ecc")
    node.machine.fault("asleep")
    assert await problem(node) == "UncorrectableECC"
    assert node.machine.boot.sleeping_reads.total() == 0


@pytest.mark.parametrize("reason", [None, "UncorrectableECC"])
async def test_a_gpu_that_stays_asleep_is_not_asked_and_keeps_its_last_counts(reason):
    node = Rig("mi210")
    await node.discover()
    node.machine.fault("ecc", clear=not reason)
    await node.discover()
    keep_asleep(node)
    assert (await problem(node), node.machine.boot.sleeping_reads.total()) == (reason, 0)


async def test_a_record_outside_the_memory_is_no_failed_page():
    node = Rig("mi210")
    pages = "0x00042000 : 0x00001000 : R\n0x7fffffff : 0x00001000 : F\n"
    node.machine.override(f"{node.function().path}/ras/gpu_vram_bad_pages", pages)
    assert await problem(node) is None


async def test_a_sample_reads_each_counter_once():
    node, reads = Rig("mi210"), []
    node.machine.fault("bad-page")
    gpu = await node.gpu()
    counter = File(show=lambda: reads.append(1) or "ue: 2\nce: 3\n")
    node.machine.override(f"{node.function().path}/ras/gfx_err_count", counter)
    [reading] = (await node.vendor.telemetry.sample(node.context, [gpu])).values()
    assert (reading.uncorrected, reading.corrected, reading.deferred) == (2, 3, 1)
    assert (reading.bad_pages, len(reads)) == (1, 1)


async def test_a_bad_page_withdraws_its_gpu_until_the_pod_ends_and_resets_nothing(bench):
    node = await bench("mi300x:2", healing=eager())
    await node.finds("Proven", "Proven")
    pid = node.machine.start_process("train", 0, cgroup=POD)
    await node.kubelet.admit("train", {GPU: 2})
    node.machine.fault("bad-page", 0)
    await node.finds("BadPageInUse", "Proven")
    await node.more_passes()
    node.machine.end_process(pid)
    node.kubelet.release("train")
    await node.finds("Proven", "Proven")
    assert (node.disruptions, node.machine.boot.resets.total()) == ([], 0)


async def test_an_error_that_the_driver_has_recovered_from_gets_no_second_reset(bench):
    node = await bench("mi300x:2", healing=eager())
    await node.finds("Proven", "Proven")
    await node.kubelet.admit("train", {GPU: 2})
    node.granting = False
    node.machine.fault("ecc", 0)
    await node.until(lambda: node.status.ask)
    node.machine.fault("gpu-reset")
    await node.until(lambda: node.verdicts() == ["Proven", "Proven"] and not node.status.ask)
    assert node.machine.boot.resets.total() == 0

    node.machine.fault("ecc", 0)
    await node.until(lambda: node.verdicts()[0] == "UncorrectableECC")


async def test_a_gpu_that_the_driver_keeps_recovering_is_quarantined(bench):
    node = await bench("mi210", healing=eager(max_flaps=2))
    for flaps in range(3):
        await node.finds("Proven")
        assert (node.status.gpus[0].repairs.flaps if flaps else 0) == flaps
        await node.stop()  # so that it reads of the error and of the reset together
        node.machine.fault("ecc")
        node.machine.fault("gpu-reset")
        node.start()
    await node.finds("Quarantined")
    assert node.machine.boot.resets.total() == 0


@pytest.mark.parametrize("before_installation", [False, True])
async def test_a_gpu_over_its_limit_of_bad_pages_stays_out(bench, before_installation):
    faults = ["bad-page-limit@0"] if before_installation else []
    node = await bench("mi210:2", faults, healing=eager(reboot=True))
    if not before_installation:
        await node.finds("Proven", "Proven")
        node.machine.fault("bad-page-limit", 0)
    await node.finds("TooManyBadPages", "Proven")
    node.machine.fault("gpu-reset", 0)
    await node.more_passes()
    assert node.verdicts()[0] == "TooManyBadPages"
    await node.reboot()
    await node.finds("TooManyBadPages", "Proven")
    assert (node.offered(), node.disruptions) == ({GPU: 1}, [])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("RAS records:700 exceed threshold:655", "TooManyBadPages"),
        ("Saved bad pages 655 reaches threshold value 655", "TooManyBadPages"),
        ("RAS records:600 exceeds 90% of threshold:655", None),
        ("RAS records:0 exceeds 90% of threshold:0", None),
        (
            "{3} Uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!",
            "UncorrectableECC",
        ),
        (
            "socket: 0, die: 1, 2 new deferred hardware errors detected in umc block",
            "DeferredError",
        ),
        ("socket: 0, die: 1, 2 deferred hardware errors detected in total in umc block", None),
    ],
)
def test_lines_about_memory(text, reason):
    event = Amd().parse_log_line(f"amdgpu 0000:17:00.0: {text}")
    assert (event and event.reason) == reason


async def test_a_gpu_that_kfd_has_left_out_says_why_and_is_not_repaired(bench):
    node = await bench("mi210:2", ["no-kfd@0"], healing=eager(stall_after="0s"))
    await node.finds("ComputeUnsupported", "Proven")
    await node.more_passes()
    assert "PCIe atomics" in node.status.gpus[0].verdict.message
    assert (node.offered(), node.machine.journal) == ({GPU: 1}, [])


async def test_a_gpu_that_kfd_only_hides_is_not_called_unsupported():
    node = Rig("mi210")
    node.machine.override(f"{kfd.TOPOLOGY}/nodes/1/properties", File(error=errno.EPERM))
    assert await problem(node) == "PermissionDenied"
