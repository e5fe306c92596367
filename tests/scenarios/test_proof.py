"""Proven before offered, and the GPU is the unit."""

import asyncio
import errno

import pytest

from gpusteward.host.tasks import TaskTimeoutError
from gpusteward.vendors import types
from gpusteward_lab.hardware.file_tree import CharDevice, File
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.light.devices import PluginError

GPU = "nvidia.com/gpu"


def reasons(status):
    return [gpu.verdict and (gpu.verdict.result, gpu.verdict.reason) for gpu in status.gpus]


@pytest.mark.parametrize(
    ("hardware", "resource", "count", "depth"),
    [
        ("h100:2", GPU, 2, "compute"),
        ("rtx-4090,driver=container", GPU, 1, "compute"),
        ("mi210:2", "amd.com/gpu", 2, "driver"),
        ("mi300x:2,partition=dpx", "amd.com/gpu", 4, "driver"),
        ("flex-170", "gpu.intel.com/i915", 1, "driver"),
        ("arc-b60", "gpu.intel.com/xe", 1, "driver"),
    ],
)
async def test_offers_what_it_has_proven_and_names_the_depth(
    bench, hardware, resource, count, depth
):
    node = await bench(hardware)
    status = await node.settled()
    assert status.state == "success"
    assert node.kubelet.counts() == {resource: (count, count)}
    assert {(gpu.verdict.result, gpu.verdict.depth) for gpu in status.gpus} == {("Pass", depth)}


async def test_no_list_has_a_healthy_gpu_before_its_kernel_has_finished(bench):
    node = await bench("t4", ["compute-stalled"])
    await node.until(lambda: node.machine.launches[0] and node.kubelet.devices.get(GPU))
    await node.more_passes()
    assert not any(
        device.healthy for listing in node.kubelet.history for device in listing.devices.values()
    )
    assert "nvidia GPU 0" in node.condition("Settled").message
    node.machine.fault("compute-stalled", clear=True)
    await node.settled("1/1")
    assert node.kubelet.healthy(GPU) == [node.machine.gpus[0].uuid]


@pytest.mark.parametrize(
    ("hardware", "fault", "result", "reason", "words"),
    [
        ("t4", "compute-broken", "Fault", "WrongResult", "values wrong"),
        ("t4", "uvm-missing", "Fault", "DeviceNodeMissing", "/dev/nvidia-uvm is missing"),
        ("t4", "uvm-stale", "Fault", "DeviceNodeStale", "but the kernel has"),
        (
            "t4,driver=container",
            "uvm-missing",
            "Fault",
            "DeviceNodeMissing",
            "/run/nvidia/driver/dev",
        ),
        ("t4", "off-bus", "Fault", "OffBus", "PCI bus"),
        ("t4", "library-missing", "CouldNotCheck", "LibraryMissing", "searched /usr/lib/"),
        (
            "t4",
            "version-mismatch",
            "CouldNotCheck",
            "VersionMismatch",
            "(590.44.01) do not match the kernel module (550.163.01)",
        ),
        ("h100:8", "fabric-down", "CouldNotCheck", "FabricNotReady", "NVSwitch fabric"),
        ("mi210", "compute-broken", "Fault", "DriverFailed", "renderD128"),
        ("flex-170", "compute-broken", "Fault", "DriverFailed", "renderD128"),
        ("arc-b60", "compute-broken", "Fault", "DriverFailed", "renderD128"),
    ],
)
async def test_a_flaw_is_named_and_the_gpu_returns_when_it_ends(
    bench, hardware, fault, result, reason, words
):
    node = await bench(hardware, [fault], probe_interval="1s")
    status = await node.settled()
    assert (status.state, set(reasons(status))) == ("failed", {(result, reason)})
    assert words in node.condition("GPUDegraded").message
    assert words in node.condition("GPUReady").message
    assert not node.condition("GPUReady").holds
    assert not any(
        device.healthy for listing in node.kubelet.history for device in listing.devices.values()
    )
    node.machine.fault(fault, clear=True)
    await node.settled("{0}/{0}".format(len(status.gpus)))
    assert not node.condition("GPUDegraded").holds


async def test_missing_libraries_list_the_folders_and_roots_searched(bench):
    async def uninstall(node):
        node.machine.override("/usr/lib", None)

    node = await bench("t4", prepare=uninstall)
    verdict = (await node.settled()).gpus[0].verdict
    assert verdict.result == "CouldNotCheck"
    assert "/usr/lib64" in verdict.message
    assert "/run/nvidia/driver" in verdict.message


async def test_mig_with_no_instances_gives_no_device(bench):
    node = await bench("a100+t4,mig=on")
    status = await node.settled()
    assert reasons(status) == [("CouldNotCheck", "MIGEnabled"), ("Pass", "Proven")]
    assert list(node.kubelet.devices[GPU]) == [node.machine.gpus[1].uuid]


async def test_a_node_with_the_wrong_minor_is_a_fault(bench):
    node = await bench("t4:2")
    await node.settled("2/2")
    first, second = node.machine.gpus
    wrong = CharDevice(node.machine.boot.majors.nvidia, second.minor)
    node.machine.override(f"/dev/nvidia{first.minor}", wrong)
    status = await node.settled("1/2")
    assert reasons(status) == [("Fault", "DeviceNodeStale"), ("Pass", "Proven")]


@pytest.mark.parametrize(("hardware", "resource"), [("h100:8", GPU), ("mi300x:8", "amd.com/gpu")])
async def test_losing_one_gpu_never_withdraws_the_others(bench, hardware, resource):
    node = await bench(hardware)
    await node.settled("8/8")
    node.kubelet.history.clear()
    node.machine.fault("off-bus", 2)
    await node.settled("7/8")
    await node.more_passes(10)
    counts = {
        sum(device.healthy for device in listing.devices.values())
        for listing in node.kubelet.history
    }
    assert counts == {7}
    assert node.kubelet.counts()[resource] == (8, 7)
    assert f"GPU 2 ({node.machine.gpus[2].address})" in node.condition("GPUDegraded").message
    grants = [await node.kubelet.admit(f"pod-{n}", {resource: 1}) for n in range(7)]
    assert len({grant.ids[resource][0] for grant in grants}) == 7


async def test_a_vanished_gpu_keeps_its_place_until_the_gpunode_is_made_anew(bench):
    node = await bench("t4:3")
    before = await node.settled("3/3")
    await node.stop()
    node.machine.override(f"/sys/bus/pci/devices/{before.gpus[0].address}", None)
    node.start()
    after = await node.settled("2/3")
    assert [(gpu.index, gpu.uuid) for gpu in after.gpus] == [
        (gpu.index, gpu.uuid) for gpu in before.gpus
    ]
    assert reasons(after)[0] == ("Fault", "OffBus")
    node.request = type(node.request)("another uid", 1, node.request.spec)
    await node.settled("2/2")


async def test_a_verdict_is_void_after_a_reboot(bench):
    node = await bench("t4")
    before = await node.settled("1/1")
    await node.stop()
    node.machine.reboot()
    node.machine.fault("compute-broken")
    node.kubelet.history.clear()
    node.start()
    after = await node.settled("0/1")
    assert after.gpus[0].verdict.fingerprint != before.gpus[0].verdict.fingerprint
    assert not any(
        device.healthy for listing in node.kubelet.history for device in listing.devices.values()
    )


async def test_a_verdict_is_void_when_the_driver_version_changes(bench):
    node = await bench("t4")
    await node.settled("1/1")
    node.machine.fault("compute-stalled")
    node.machine.override("/sys/module/nvidia/version", "560.35.03\n")
    await node.until(lambda: node.machine.launches[0] == 2 and not node.kubelet.healthy(GPU))
    node.machine.fault("compute-stalled", clear=True)
    status = await node.settled("1/1")
    assert status.labels["nvidia.com/cuda.driver-version.full"] == "560.35.03"


async def test_a_restart_on_a_full_node_runs_no_kernel_and_keeps_the_verdicts(bench):
    node = await bench("t4:2")
    before = await node.settled("2/2")
    await node.kubelet.admit("train", {GPU: 2})
    after = await node.restart()
    assert node.machine.launches == {0: 1, 1: 1}
    assert [gpu.verdict.since for gpu in after.gpus] == [gpu.verdict.since for gpu in before.gpus]
    assert {(gpu.verdict.deferred, gpu.holders) for gpu in after.gpus} == {
        (("compute",), ("default/train",))
    }


async def test_a_held_gpu_without_a_verdict_gets_its_kernel_once_it_is_free(bench):
    node = await bench("t4", probe_interval="1s")
    await node.settled("1/1")
    await node.kubelet.admit("train", {GPU: 1})
    await node.stop()
    node.lose_every_record()
    (node.options.state_dir / "state.json").write_text('{"format": 1, "mem')
    launches = node.machine.launches[0]
    node.start()
    status = await node.settled("1/1")
    assert (status.gpus[0].verdict.depth, node.machine.launches[0]) == ("driver", launches)
    assert "state.json could not be used" in status.warnings[0]
    node.kubelet.release("train")
    await node.until(lambda: node.status.gpus[0].verdict.depth == "compute")


async def test_a_gpu_too_busy_for_a_context_passes_at_a_shallower_depth(bench):
    node = await bench("t4", ["busy"])
    verdict = (await node.settled("1/1")).gpus[0].verdict
    assert (verdict.depth, verdict.reason, verdict.deferred) == ("driver", "Busy", ("compute",))


async def test_an_idle_gpu_that_breaks_later_is_caught(bench):
    node = await bench("t4:2", probe_interval="1s")
    await node.settled("2/2")
    node.machine.fault("compute-broken", 1)
    await node.settled("1/2")
    assert node.kubelet.healthy(GPU) == [node.machine.gpus[0].uuid]


async def test_a_routine_probe_yields_to_a_pod(bench, monkeypatch):
    monkeypatch.setattr(types, "TASK_TIMEOUT", 1000)
    node = await bench("t4", probe_interval="1s")
    await node.settled("1/1")
    node.machine.fault("compute-stalled")
    node.machine.fault("compute-broken")  # would show, if the probe were let finish
    launches = node.machine.launches[0]
    await node.until(lambda: node.machine.launches[0] > launches)
    await node.kubelet.admit("train", {GPU: 1})
    node.machine.fault("compute-stalled", clear=True)
    await node.more_passes(10)
    assert node.status.summary == "1/1"


async def test_a_hung_driver_is_not_blamed_on_the_gpu_and_spares_other_vendors(bench, monkeypatch):
    monkeypatch.setattr(types, "TASK_TIMEOUT", 1000)
    node = await bench("t4+flex-170", ["hang@0"])
    await node.until(lambda: node.kubelet.healthy("gpu.intel.com/i915"))
    await node.kubelet.admit("encode", {"gpu.intel.com/i915": 1})
    monkeypatch.setattr(types, "TASK_TIMEOUT", 0.05)
    await node.stop()
    node.start()
    assert reasons(await node.settled())[0] == ("CouldNotCheck", "DriverUnresponsive")


async def test_a_stuck_library_holds_up_no_call_of_the_kubelet_and_probes_do_not_pile_up(
    bench, monkeypatch
):
    node = await bench("t4:2", probe_interval="1s", between_tenants=False)
    await node.settled("2/2")
    stuck, go_on, run = [], asyncio.Event(), SimulatedHost.run

    async def slow(self, task, request, view, deadline):
        stuck.append(task)
        await go_on.wait()
        return await run(self, task, request, view, deadline)

    monkeypatch.setattr(SimulatedHost, "run", slow)
    await node.until(lambda: len(stuck) == 3)  # a discovery, and a probe for each GPU
    await node.more_passes(100)
    assert len(stuck) == 3
    await node.kubelet.admit("train", {GPU: 1})
    await node.kubelet.pre_start("train")

    launches = sum(node.machine.launches.values())
    go_on.set()  # so it was only slow
    await node.until(lambda: sum(node.machine.launches.values()) > launches)
    assert [condition.holds for condition in node.signals].count(True) == 1
    assert node.offered() == {GPU: 2}


async def test_an_update_of_the_libraries_withdraws_even_a_held_gpu_at_once(bench):
    node = await bench("t4")
    await node.settled("1/1")
    await node.kubelet.admit("train", {GPU: 1})
    node.machine.fault("version-mismatch")
    await node.finds("VersionMismatch")


async def test_without_the_kernels_log_gpus_serve_on_and_a_warning_says_what_is_missed(bench):
    node = await bench("t4")
    await node.settled("1/1")
    node.machine.override("/dev/kmsg", None)
    status = await node.until(lambda: node.status.warnings)
    assert ("errors are not seen" in status.warnings[0], status.summary) == (True, "1/1")


async def test_a_container_may_not_restart_on_a_withdrawn_gpu(bench):
    node = await bench("t4")
    await node.settled("1/1")
    await node.kubelet.admit("train", {GPU: 1})
    await node.kubelet.pre_start("train")
    node.machine.fault("uvm-missing")
    await node.settled("0/1")
    with pytest.raises(PluginError, match="nvidia-uvm is missing"):
        await node.kubelet.pre_start("train")


async def test_a_passing_glitch_does_not_erase_a_compute_fault(bench):
    node = await bench("t4", ["compute-broken"])
    await node.settled("0/1")
    node.machine.fault("uvm-missing")
    await node.until(lambda: reasons(node.status) == [("Fault", "DeviceNodeMissing")])
    await node.restart()
    node.machine.fault("busy")
    node.machine.fault("uvm-missing", clear=True)
    await node.until(lambda: reasons(node.status) == [("Fault", "WrongResult")])
    assert not any(
        device.healthy for listing in node.kubelet.history for device in listing.devices.values()
    )


@pytest.mark.parametrize("cause", ["reset", "off-bus"])
async def test_one_gpus_trouble_does_not_rename_the_others_resources(bench, cause):
    def mode_file(node):
        return f"/sys/bus/pci/devices/{node.machine.gpus[2].address}/current_compute_partition"

    async def mix(node):
        node.machine.override(mode_file(node), "DPX\n")

    node = await bench("mi300x:3", prepare=mix)
    await node.settled("3/3")
    if cause == "reset":
        node.machine.override(mode_file(node), File(error=errno.EPERM))
    else:
        node.machine.fault("off-bus", 2)
    await node.settled("2/3")
    await node.more_passes(10)
    assert node.kubelet.counts() == {"amd.com/spx_nps1": (2, 2), "amd.com/dpx_nps1": (1, 0)}


async def test_stuck_probes_do_not_hold_up_other_gpus(bench, monkeypatch):
    monkeypatch.setattr(types, "TASK_TIMEOUT", 1000)
    node = await bench("t4:5", [f"compute-stalled@{gpu}" for gpu in range(3)])
    await node.until(lambda: len(node.kubelet.healthy(GPU)) == 2)
    assert node.status.state == "pending"


async def test_a_hung_gpu_loses_all_its_partitions_and_nothing_else(bench, monkeypatch):
    node = await bench("mi300x:2,partition=cpx", probe_interval="1s")
    await node.settled("2/2")
    hung = {f"/dev/dri/renderD{device.render}" for device in node.machine.gpus[0].drm}
    run = SimulatedHost.run

    async def timing_out(self, task, request, view, deadline):
        if hung & view.nodes.keys():
            raise TaskTimeoutError("no answer")
        return await run(self, task, request, view, deadline)

    node.kubelet.history.clear()
    monkeypatch.setattr(SimulatedHost, "run", timing_out)
    status = await node.until(lambda: node.status.summary == "1/2" and node.status.warnings)
    await node.settled()
    assert {
        sum(device.healthy for device in listing.devices.values())
        for listing in node.kubelet.history
    } == {8}
    assert (status.labels["amd.com/gpu.family"], len(status.warnings)) == ("AI", 1)
