"""The sensors that amdgpu, i915 and xe show in sysfs, as of Linux 6.15."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from gpusteward_lab.hardware.file_tree import File, FileTree
from gpusteward_lab.hardware.kernel.telemetry import read_counters, read_sensors
from gpusteward_lab.hardware.models import MIB, AmdModel
from gpusteward_lab.hardware.state import BootState, Gpu


def add(tree: FileTree, boot: BootState, lock: AbstractContextManager[object]) -> None:
    for gpu in boot.driven_by("amdgpu"):
        _add_amd(tree, boot, gpu)
    for gpu in (*boot.driven_by("i915"), *boot.driven_by("xe")):
        _add_intel(tree, boot, gpu, lock)


def _add_amd(tree: FileTree, boot: BootState, gpu: Gpu) -> None:
    assert isinstance(gpu.model, AmdModel)
    path, sensors = boot.functions[gpu.address].path, read_sensors(boot, gpu)
    tree.add_attributes(
        path,
        {
            "gpu_busy_percent": sensors.percent,
            **({} if gpu.model.integrated else {"mem_busy_percent": sensors.percent // 2}),
            "mem_info_vram_used": sensors.memory_used(gpu.model.memory_mib * MIB),
        },
    )
    # The MI300 series has no sensor at the edge, and no mean of its power. An APU has no other.
    mi300 = gpu.model.dies > 1
    channels = {2: ("junction", sensors.degrees), 3: ("mem", sensors.degrees - 4)}
    channels = {} if gpu.model.integrated else channels
    channels |= {} if mi300 else {1: ("edge", sensors.degrees - 8)}
    files = {"name": "amdgpu", f"power1_{'input' if mi300 else 'average'}": sensors.watts * 10**6}
    for number, (label, degrees) in channels.items():
        files |= {f"temp{number}_label": label, f"temp{number}_input": degrees * 1000}
    tree.add_attributes(f"{path}/hwmon/hwmon{gpu.index + 1}", files)


def _add_intel(
    tree: FileTree, boot: BootState, gpu: Gpu, lock: AbstractContextManager[object]
) -> None:
    def counter(total: Callable[[float, float], float], gt: int = 0) -> File:
        def show() -> str:
            with lock:
                return f"{int(total(*read_counters(boot, gpu, gt)))}\n"

        return File(show=show)

    path, sensors, size = (
        boot.functions[gpu.address].path,
        read_sensors(boot, gpu),
        gpu.model.memory_mib * MIB,
    )
    idle = [counter(lambda _, idle: idle * 1000, gt) for gt in range(1 + gpu.model.media_gt)]
    degrees = sensors.degrees * 1000
    if gpu.driver == "xe":
        for gt, file in enumerate(idle):
            tree.add(f"{path}/tile0/gt{gt}/gtidle/idle_residency_ms", file)
        files = {"temp2_label": "pkg", "temp2_input": degrees}
        files |= {"temp3_label": "vram", "temp3_input": degrees - 4000}
    else:
        card, files = f"{path}/drm/card{gpu.drm[0].card}", {"temp1_input": degrees}
        for gt, file in enumerate(idle):
            tree.add(f"{card}/gt/gt{gt}/rc6_residency_ms", file)
        if size and not boot.spec.upstream_i915:
            tree.add_attributes(card, {"lmem_avail_bytes": size - sensors.memory_used(size)})
    if not gpu.model.integrated:
        folder = f"{path}/hwmon/hwmon{gpu.index + 1}"
        tree.add_attributes(folder, {"name": gpu.driver, **files})
        tree.add(f"{folder}/energy1_input", counter(lambda joules, _: joules * 1e6))
