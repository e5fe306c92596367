"""The compute probes that the host's HIP or Level Zero makes possible."""

import pytest

from gpusteward.host.tasks import TaskError, TaskTimeoutError
from gpusteward.vendors.common import compute
from gpusteward_lab.hardware.abi.compute_runtime import ComputeRuntime
from gpusteward_lab.hardware.abi.hip import Hip
from gpusteward_lab.hardware.abi.library import StatusError

EVERY_DRIVER = pytest.mark.parametrize("model", ["mi210", "flex-170", "arc-b60"])


async def probe(node, depth="compute", index=0):
    discovery = await node.discover()
    gpu = discovery.gpus[index]
    edits = discovery.common_edits + gpu.devices[-1].edits
    return await node.vendor.probe(node.host, gpu, gpu.devices[-1], edits, depth)


def outline(result):
    return result.result, result.depth, result.reason


def crash(*_):
    raise SystemError("Segmentation fault")


@pytest.mark.parametrize("hardware", ["mi300x:2,partition=cpx", "flex-170:2", "arc-b60:2"])
async def test_a_kernel_runs_on_that_device_alone_and_pods_get_no_library(rig, hardware):
    node, plain = rig(f"{hardware},runtime=yes"), await rig(hardware).discover()
    discovery = await node.discover()
    assert (discovery.computes, plain.computes) == (True, False)
    assert (discovery.common_edits, discovery.gpus) == (plain.common_edits, plain.gpus)
    assert outline(await probe(node, index=1)) == ("Pass", "compute", "Proven")
    assert [bool(count) for count in node.machine.launches.values()] == [False, True]


@EVERY_DRIVER
async def test_a_gpu_that_answers_but_computes_wrongly_fails(rig, model):
    node = rig(f"{model},runtime=yes")
    node.machine.fault("compute-broken")
    assert outline(await probe(node)) == ("Fault", "compute", "WrongResult")


@EVERY_DRIVER
async def test_a_held_device_gets_no_kernel(rig, model):
    node = rig(f"{model},runtime=yes")
    result = await probe(node, "driver")
    assert (outline(result), result.deferred) == (("Pass", "driver", "Busy"), ("compute",))
    assert node.machine.launches == {0: 0}


async def test_a_kernel_that_does_nothing_fails(rig, monkeypatch):
    monkeypatch.setattr(ComputeRuntime, "fill", lambda *_: None)
    assert (await probe(rig("mi210,runtime=yes"))).reason == "WrongResult"


UNUSABLE = {
    "HIP does not load": ("mi210", "/opt/rocm/lib/libamdhip64.so.6.3", "text"),
    "HIP cannot make its kernels": ("mi210", "/opt/rocm/lib/libamd_comgr.so.2", None),
    "the loader does not load": ("arc-b60", "/lib/x86_64-linux-gnu/libze_loader.so.1", "text"),
    "nor does the driver": ("flex-170", "/lib/x86_64-linux-gnu/libze_intel_gpu.so.1", "text"),
}


@pytest.mark.parametrize(("model", "path", "content"), UNUSABLE.values(), ids=list(UNUSABLE))
async def test_a_runtime_that_is_no_use_does_not_cost_the_gpu(rig, model, path, content):
    node = rig(f"{model},runtime=yes")
    node.machine.override(path, content)
    result = await probe(node)
    assert outline(result) == ("Pass", "driver", "RuntimeUnusable")
    assert "no kernel was run" in result.message
    assert result.deferred == ("compute",)


async def test_a_loader_without_a_gpu_driver_is_no_runtime(rig):
    node = rig("flex-170,runtime=yes")
    node.machine.override("/lib/x86_64-linux-gnu/libze_intel_gpu.so.1", None)
    assert not (await node.discover()).computes


@pytest.mark.parametrize("model", ["mi210", "arc-b60"])
async def test_an_error_is_a_fault_and_a_full_gpu_is_busy(rig, monkeypatch, model):
    for code, reason in (("device_lost", "ComputeFailed"), ("out_of_memory", "Busy")):

        def refuse(self, *_, code=code):
            raise StatusError(getattr(self, code))

        monkeypatch.setattr(ComputeRuntime, "fill", refuse)
        assert (await probe(rig(f"{model},runtime=yes"))).reason == reason


async def test_a_crash_counts_only_once_the_runtime_has_started(rig, monkeypatch):
    node = rig("mi210,runtime=yes")
    monkeypatch.setattr(Hip, "fill", crash)
    with pytest.raises(TaskError, match="Segmentation fault"):
        await probe(node)
    monkeypatch.setattr(Hip, "discover", crash)
    assert outline(await probe(node)) == ("Pass", "driver", "RuntimeUnusable")


async def test_a_kernel_that_hangs_is_not_the_runtimes_fault(rig, monkeypatch):
    node = rig("mi210,runtime=yes")
    monkeypatch.setattr(compute, "TASK_TIMEOUT", 0.2)
    monkeypatch.setattr(node.machine, "count_launch", lambda _: node.machine.fault("hang"))
    with pytest.raises(TaskTimeoutError):
        await probe(node)


async def test_the_probe_is_given_what_the_runtime_links_to_but_not_the_c_library(rig, monkeypatch):
    node, views = rig("mi210,runtime=yes"), []
    folder, run = "/usr/lib/x86_64-linux-gnu", node.host.run
    for name in ("libnuma.so.1", "libc.so.6"):
        node.machine.override(f"{folder}/{name}", "")

    async def ldd(argv, deadline):
        lines = (
            f"\t{name} => {folder}/{name} (0x7f00)\n" for name in ("libnuma.so.1", "libc.so.6")
        )
        return f"{argv[1]}:\n{''.join(lines)}\tlibelf.so.1 => not found\n"

    def watched(task, request, view, deadline):
        views.append(view)
        return run(task, request, view, deadline)

    monkeypatch.setattr(node.host, "execute", ldd)
    monkeypatch.setattr(node.host, "run", watched)
    await probe(node)
    assert set(views[-1].libraries) == {"libamdhip64.so.6", "libamd_comgr.so.2", "libnuma.so.1"}
